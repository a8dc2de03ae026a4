import subprocess

import pytest

from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan

CELLS = "cuda: 12.9\npython: [3.12, 3.11]\narchs: sm_80\n"
MATRIX_HEADER = "package: {name: ops, version: 1.0}\n" + CELLS


def load_plan(tmp_path, text):
    (tmp_path / "matrix.yaml").write_text(text)
    return make_plan(load_matrix(tmp_path / "matrix.yaml"))


def test_one_abi3_wheel_supports_every_python(tmp_path):
    plan = load_plan(tmp_path, MATRIX_HEADER + "formats: wheel\nwheel: {abi3: true}")
    assert [cell.id for cell in plan.cells] == ["cuda129_py311"]
    assert "abi3 wheel that is built and tested with Python 3.11" in plan.dropped[0].reason
    plan = load_plan(tmp_path, MATRIX_HEADER + "formats: [conda, wheel]\nwheel: {abi3: true}")
    assert [cell.get_formats(plan.matrix) for cell in plan.cells] == [
        ("conda",),
        ("conda", "wheel"),
    ]


def test_an_abi3_wheel_belongs_to_one_cell(tmp_path):
    cells = load_plan(tmp_path, MATRIX_HEADER + "formats: wheel").cells
    for tag, expected_cell_ids in (("cp310", ["cuda129_py311"]), ("cp312", [])):
        filename = f"ops-1.0+cu129-{tag}-abi3-manylinux_2_28_x86_64.whl"
        assert [cell.id for cell in cells if cell.matches_wheel_name(filename)] == expected_cell_ids


def test_a_name_without_a_variant_label_requires_a_single_variant(run_plan, tmp_path):
    text = MATRIX_HEADER + "formats: wheel\nwheel: {variant: none}"
    assert load_plan(tmp_path, text).cells[0].wheel_stem == "ops-1.0-cp312-cp312"
    result = run_plan(text.replace("12.9", "[12.9, 13.0]"))
    assert (result.code, "would both be ops 1.0" in result.err) == (2, True)


@pytest.mark.parametrize(("size", "byte_count"), [("100 MB", 10**8), ("1.5GiB", 3 << 29)])
def test_max_size_is_parsed_and_enforced(tmp_path, size, byte_count):
    settings = load_plan(tmp_path, MATRIX_HEADER + f"wheel: {{max_size: {size}}}").matrix.wheel
    assert [
        bool(settings.get_size_error(wheel_size)) for wheel_size in (byte_count, byte_count + 1)
    ] == [False, True]


@pytest.mark.parametrize("tag", ["2_28", "2.28", "manylinux_2_28"])
def test_each_manylinux_tag_syntax_is_accepted(tmp_path, tag):
    assert (
        str(
            load_plan(
                tmp_path, MATRIX_HEADER + f"wheel: {{manylinux: {tag}}}"
            ).matrix.wheel.manylinux
        )
        == "2.28"
    )


@pytest.mark.parametrize(
    ("setting", "fix"), [("manylinux: 2_99", "2_17, 2_24"), ("max_size: 100", "100 MB")]
)
def test_an_invalid_setting_error_lists_valid_values(run_plan, setting, fix):
    result = run_plan(MATRIX_HEADER + f"wheel: {{{setting}}}")
    assert (result.code, fix in result.err) == (2, True)


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "\ufeff[project]\r\nversion = '2.1'\r\n"},
        {"setup.py": "setup(name='a-b', version=get())", "a_b/__init__.py": "__version__ = '2.1'"},
        {
            "setup.cfg": "[metadata]\nversion = attr: x.v.__version__",
            "src/x/v.py": '__version__="2.1"',
        },
        {"setup.py": "setup(version=open('version.txt').read())", "version.txt": "2.1\n"},
        {"setup.py": "setup(version=get())", "PKG-INFO": "Name: a\r\nVersion: 2.1+cpu\r\n"},
    ],
)
def test_the_version_comes_from_the_project(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (
        load_plan(tmp_path, MATRIX_HEADER.replace("1.0", "project")).matrix.package.version == "2.1"
    )


def test_the_version_comes_from_the_tag(run_plan, tmp_path, monkeypatch):
    def run_git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        subprocess.run(
            ["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True
        )

    def get_version():
        return load_plan(tmp_path, MATRIX_HEADER.replace("1.0", "tag")).matrix.package.version

    monkeypatch.delenv("GITHUB_REF_TYPE", raising=False)
    run_git("init")
    run_git("commit", "--allow-empty", "-m", "one")
    for version_source, cause in (("tag", "git finds no tag"), ("project", "no version was found")):
        result = run_plan(MATRIX_HEADER.replace("1.0", version_source))
        assert (result.code, cause in result.err) == (2, True)
    run_git("tag", "conv1d-v1.2.0rc1")
    assert get_version() == "1.2.0rc1"
    run_git("commit", "--allow-empty", "-m", "two")
    assert get_version() == "1.2.0rc1.post1.dev0"
    monkeypatch.setenv("GITHUB_REF_TYPE", "tag")
    monkeypatch.setenv("GITHUB_REF_NAME", "v3.0")
    assert get_version() == "3.0"
