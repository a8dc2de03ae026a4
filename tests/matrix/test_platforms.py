"""`platforms`: one cell per platform, and combinations that no route can build."""

ARM = """\
package: {name: demo, version: 1.0}
cuda: [11.8, 12.9]
python: 3.12
archs: [sm_80, sm_90]
platforms: [linux-64, linux-aarch64]
"""


def get_cell_ids(run):
    return [cell["id"] for cell in run.json["cells"]]


def test_each_platform_has_its_cells_and_the_default_one_keeps_its_names(run_plan):
    run = run_plan(ARM, "--json")
    assert get_cell_ids(run) == ["cuda118_py312", "cuda129_py312", "cuda129_py312_aarch64"]
    assert run.json["cells"][2]["platform"] == "linux-aarch64"
    assert "CUDA 11.8 × linux-aarch64: the nvrtc route is for linux-64 only" in run_plan(ARM).out


def test_only_accepts_a_platform_or_a_complete_cell_id(run_plan):
    assert get_cell_ids(run_plan(ARM, "--json", "--only", "linux-aarch64")) == [
        "cuda129_py312_aarch64"
    ]
    assert get_cell_ids(run_plan(ARM, "--json", "--only", "cuda129_py312")) == ["cuda129_py312"]


def test_a_platform_can_override_the_archs(run_plan):
    run = run_plan(
        ARM + "include: [{cuda: 12.9, platform: linux-aarch64, archs: [sm_87]}]", "--json"
    )
    assert [cell["archs"] for cell in run.json["cells"][1:]] == [["sm_80", "sm_90"], ["sm_87"]]


def test_a_platform_with_all_cells_dropped_is_an_error(run_plan):
    run = run_plan(ARM.replace(", 12.9", ""))
    assert run.code == 2
    assert "no cell is for linux-aarch64" in run.err


def test_windows_requires_an_external_builder(run_plan):
    windows_matrix = ARM.replace("linux-aarch64", "win-64")
    run = run_plan(windows_matrix)
    assert run.code == 2
    assert "builder: external" in run.err
    assert "cuda118_py312_win64" in get_cell_ids(
        run_plan(windows_matrix + "builder: external", "--json")
    )
