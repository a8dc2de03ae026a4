import pytest

from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan

MATRIX_HEADER = "package: {name: demo, version: 1.0}\n"


@pytest.fixture
def plan_cells(run_plan):
    def get_cells(text, *options):
        result = run_plan(text, "--json", *options)
        assert result.code == 0, result.err
        return {cell["id"]: cell for cell in result.json["cells"]}

    return get_cells


def test_pairs_that_were_never_released_are_dropped_with_a_reason(run_plan, example_matrix):
    document = run_plan(example_matrix, "--json").json
    assert [cell["id"] for cell in document["cells"]] == [
        f"{pair}_{python}"
        for pair in ("cuda80_cudnn71", "cuda92_cudnn76", "cuda100_cudnn76", "cuda102_cudnn76")
        for python in ("py27", "py37")
    ]
    drop_reasons = {
        (entry["cuda"], entry["cudnn"]): entry["reason"] for entry in document["dropped"]
    }
    assert set(drop_reasons) == {("8.0", "7.6"), ("9.2", "7.1"), ("10.0", "7.1"), ("10.2", "7.1")}
    assert "released no cuDNN 7.6 for CUDA 8.0" in drop_reasons["8.0", "7.6"]


def test_a_cell_targets_only_archs_that_its_cudnn_supports(plan_cells, run_plan, example_matrix):
    cell = plan_cells(example_matrix)["cuda92_cudnn76_py27"]
    assert (cell["cubins"][-1], cell["ptx"]) == ("sm_70", ["compute_70"])
    assert cell["served_by"]["sm_75"] == "sm_70 cubin"
    assert "sm_75" not in cell["archs"]
    assert (
        "sm_75: the sm_70 cubin would run, but cuDNN 7.6 for CUDA 9.2"
        in run_plan(example_matrix).out
    )


def test_the_nvrtc_route_requires_a_cuda_11_driver_and_a_custom_nvcc_does_not(
    plan_cells, example_matrix
):
    cells_by_id = plan_cells(example_matrix + "toolkits: {10.0: {path: /opt/cuda-10.0}}\n")
    minimum_drivers = {
        id: (cell["route"], cell["min_driver"]["sm_35"], cell["cuda_floor"])
        for id, cell in cells_by_id.items()
    }
    assert minimum_drivers["cuda92_cudnn76_py27"] == ("nvrtc", "450.80.02", "11.0")
    assert minimum_drivers["cuda100_cudnn76_py27"] == ("nvcc", "410.48", "10.0")


def test_newer_archs_use_a_lower_cubin_or_ptx_and_removed_ones_are_dropped(plan_cells):
    cells_by_id = plan_cells(
        MATRIX_HEADER + "cuda: [11.1, 13.0]\npython: 3.10\narchs: 35 80 86 89 90"
    )
    cuda_11_cell, cuda_13_cell = cells_by_id["cuda111_py310"], cells_by_id["cuda130_py310"]
    assert (cuda_11_cell["coverage"]["sm_89"], cuda_11_cell["coverage"]["sm_90"]) == (
        "compatible",
        "jit",
    )
    assert cuda_13_cell["not_claimed"] == {"sm_35": "CUDA 13.0 has removed sm_35"}
    assert (cuda_13_cell["python"], cuda_13_cell["cudnn"]) == ("3.10", None)


def test_ptx_is_for_the_highest_arch_that_later_gpus_can_compile(plan_cells):
    (cell,) = plan_cells(MATRIX_HEADER + "cuda: 12.9\npython: 3.12\narchs: [80, 90a]").values()
    assert (cell["cubins"], cell["ptx"]) == (["sm_80", "sm_90a"], ["compute_80"])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("cuda: 12.9\narchs: [35, 75]", "sm_35: CUDA 12.9 has removed sm_35"),
        ("cuda: 10.2\narchs: [30, 75]", "ptxas 11.8"),
        ("cuda: 12.9\ncudnn: 9.11\narchs: [70, 75]", "supports sm_75 to sm_121 only"),
        ("cuda: 12.9\ncudnn: 8.9\narchs: [90, 120]", "supports sm_50 to sm_90 only"),
        ("cuda: 11.8\ncudnn: 9.1\narchs: [90, 120]", "supports sm_50 to sm_90 only"),
        ("cuda: 8.0\ncudnn: 7.6\narchs: 35", "every cell is dropped"),
        ("cuda: [12.9, 13.0]\narchs: {12: [75]}", "no list for CUDA 13.0"),
        ("cuda: [9.2.88, 9.2.148]\narchs: 35", "id cuda92_py37"),
        ("cuda: 12.9\narchs: 75\ntoolkits: {12: {route: nvrtc}}", "NVRTC route ends"),
        ("cuda: 12.9\narchs: 75\ninclude: {cudnn: 7.6}", "released no cuDNN 7.6 for CUDA 12.9"),
    ],
)
def test_an_unsatisfiable_matrix_is_an_error(run_plan, text, expected_message):
    result = run_plan(f"{MATRIX_HEADER}python: 3.7\n{text}")
    assert result.code == 2
    assert expected_message in result.err


def test_cudnn_9_supports_a_later_gpu_with_a_note(run_plan, plan_cells):
    text = MATRIX_HEADER + "cuda: 12.9\ncudnn: 9.1\npython: [3.11, 3.12]\narchs: [90, 120]"
    assert [cell["archs"] for cell in plan_cells(text).values()] == [["sm_90", "sm_120"]] * 2
    assert run_plan(text).err.count("cuDNN 9.1 for CUDA 12.9 is older than sm_120") == 1


def test_a_bare_cudnn_major_is_the_newest_for_each_cuda(plan_cells):
    cells_by_id = plan_cells(
        MATRIX_HEADER + "cuda: [8.0, 10.2]\ncudnn: 7.x\npython: 3.7\narchs: 35"
    )
    assert [cell["cudnn"] for cell in cells_by_id.values()] == ["7.2", "7.6"]


def test_extra_axes_include_exclude_and_archs_per_cuda(tmp_path):
    file = tmp_path / "matrix.yaml"
    file.write_text(
        MATRIX_HEADER
        + """
cuda: [11.8, 12.9]
python: 3.12
archs: {11: [35, 80], default: [80, 120]}
axes: {torch: [2.7, 2.10]}
exclude: [{cuda: 11, torch: 2.10}]
include: [{cuda: 13.0, python: 3.13, torch: 2.10, archs: 90}]
requirements: {host: ["pytorch {torch}.*"]}
"""
    )
    cells = make_plan(load_matrix(file)).cells
    assert [
        (cell.id, [arch.number for arch in cell.cubins], *cell.requirements.host) for cell in cells
    ] == [
        ("cuda118_torch27_py312", [35, 80], "pytorch 2.7.*"),
        ("cuda129_torch27_py312", [80, 120], "pytorch 2.7.*"),
        ("cuda129_torch210_py312", [80, 120], "pytorch 2.10.*"),
        ("cuda130_torch210_py313", [90], "pytorch 2.10.*"),
    ]
    assert len({cell.wheel_stem for cell in cells}) == len(cells)


def test_the_build_string_changes_with_the_archs_and_the_toolchain(plan_cells, example_matrix):
    texts = (
        example_matrix,
        example_matrix.replace("sm_37, ", ""),
        example_matrix + "toolkits: {10: {route: nvcc}}",
    )
    assert len({plan_cells(text)["cuda102_cudnn76_py37"]["build_string"] for text in texts}) == 3


def test_only_accepts_ids_globs_and_id_components(plan_cells, run_plan, example_matrix):
    assert list(plan_cells(example_matrix, "--only", "cuda102_cudnn76_py37")) == [
        "cuda102_cudnn76_py37"
    ]
    assert len(plan_cells(example_matrix, "--only", "cuda10*")) == 4
    assert list(plan_cells(example_matrix, "--only", "cuda92_py27")) == ["cuda92_cudnn76_py27"]
    result = run_plan(example_matrix, "--only", "cuda102_cudnn76_py38")
    assert (result.code, "did you mean" in result.err) == (2, True)


def test_an_exclude_that_matches_nothing_is_a_warning(run_plan, example_matrix):
    result = run_plan(example_matrix + "  - {cuda: 9.3}\n")
    assert result.code == 0
    assert "matrix.yaml:12: this `exclude` entry matches no cell" in result.err
