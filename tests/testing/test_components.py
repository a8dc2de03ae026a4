"""Unit tests of the runner code that needs no installed environment."""

import shutil

import pytest

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.repositories.conda.relocation import replace_prefix, restore_prefix
from cudagate.testing.agent.cudagate_events import matches_test_patterns
from cudagate.testing.config import TestConfig
from cudagate.testing.kernel_coverage import format_kernel_names
from cudagate.testing.run import create_runners, select_runner
from cudagate.testing.suite import compute_suite_digest, copy_suite
from cudagate.util.cache import create_scratch_directory
from cudagate.util.subprocesses import ProcessLauncher
from support.fixtures.demo_package import write_files, write_matrix


def test_the_first_runner_with_a_matching_gpu_and_driver_is_selected(tmp_path):
    extra_yaml = """
        runners:
          - {kind: local, archs: sm_20}
          - {kind: ssh, host: old, archs: [sm_75, sm_80], driver: "470.57"}
          - {kind: slurm, name: new, archs: sm_75}
    """
    runners = create_runners(
        write_matrix(tmp_path, extra_yaml).matrix.runners, ProcessLauncher(tmp_path)
    )

    def select_runner_name(arch, minimum_driver):
        return select_runner(runners, Arch(arch), Version.parse(minimum_driver)).name

    assert select_runner_name(75, "450.80") == "old"
    assert select_runner_name(75, "525.60") == "new"
    assert select_runner_name(80, "525.60") == "emulated"
    assert select_runner_name(70, "450.80") == "emulated"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*test_conv*", True),
        ("tests/test_conv.py", True),
        ("tests/test_conv.py::*", True),
        ("tests/test_conv.py::Big", True),
        ("tests/test_conv.py::Big::test_forward[3]", True),
        ("tests/", True),
        ("test_forward", True),
        ("test_for", False),
        ("tests/test_con", False),
        ("tests/test_conv.py::Big::test_forward[4]", False),
    ],
)
def test_each_pattern_syntax_matches_a_test_id(pattern, expected):
    assert matches_test_patterns("tests/test_conv.py::Big::test_forward[3]", [pattern]) is expected


def test_the_digest_depends_on_the_tests_but_not_their_path_or_caches(tmp_path):
    def compute_digest(directory, extra_yaml=""):
        return compute_suite_digest(
            TestConfig.from_matrix(write_matrix(tmp_path / directory, extra_yaml).matrix)
        )

    write_files(tmp_path / "a", {"tests/test_x.py": "", "tests/data/x.txt": "1"})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_files(tmp_path / "b", {"tests/__pycache__/x.pyc": "", "setup.py": ""})
    initial_digest = compute_digest("a")
    assert compute_digest("b", "test: {timeout: 5}") == initial_digest
    changed_digests = [
        compute_digest("b", "test: {needs_hardware: [x]}"),
        compute_digest("b", "test: {command: x}"),
    ]
    write_files(tmp_path / "b", {"tests/data/x.txt": "2"})
    assert len({initial_digest, *changed_digests, compute_digest("b")}) == 4


def test_only_the_test_files_are_copied(tmp_path):
    files = {"p/tests/test_x.py": "", "p/demo/__init__.py": "", "p/conftest.py": "", "data/x": ""}
    write_files(tmp_path, files)
    plan = write_matrix(tmp_path / "p", "test: {files: [tests, conftest.py, ../data]}")
    copy_suite(TestConfig.from_matrix(plan.matrix), tmp_path / "copy")
    copied_names = {path.name for path in (tmp_path / "copy").iterdir()}
    assert copied_names == {"tests", "conftest.py", "data", "pytest.ini"}


def copy_and_list_suite(directory, extra_yaml=""):
    copy_suite(
        TestConfig.from_matrix(write_matrix(directory, extra_yaml).matrix), directory / "copy"
    )
    files = (path for path in (directory / "copy").rglob("*") if path.is_file())
    return sorted(str(path.relative_to(directory / "copy")) for path in files)


def test_two_directories_with_the_same_name_are_both_copied(tmp_path):
    write_files(tmp_path, {"p/tests/test_a.py": "", "tests/test_b.py": ""})
    assert copy_and_list_suite(
        tmp_path / "p", "test: {files: [tests, ../tests, tests/test_a.py]}"
    ) == [
        "files-2/tests/test_b.py",
        "pytest.ini",
        "tests/test_a.py",
    ]


def test_data_of_any_name_is_copied_and_an_editors_files_are_not(tmp_path):
    data_files = ["tests/dist/test_x.py", "tests/expected.log", "tests/kernel.o"]
    editor_files = [".DS_Store", "._x.py", ".x.py.swp", "x.py~", "#x.py#", ".#x.py"]
    write_files(
        tmp_path, dict.fromkeys([*data_files, *(f"tests/{name}" for name in editor_files)], "")
    )
    assert copy_and_list_suite(tmp_path) == ["pytest.ini", *data_files]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "\ufeff[pytest]\r\naddopts = --cov\r\npython_files = a_*.py\r\n  b_*.py"),
        ("setup.cfg", "[tool:pytest]\npython_files = a_*.py b_*.py"),
        ("pyproject.toml", "[tool.pytest.ini_options]\npython_files = ['a_*.py', 'b_*.py']"),
    ],
)
def test_pytest_discovery_settings_are_copied_implicitly(tmp_path, name, text):
    write_files(tmp_path, {"tests/a_x.py": ""})
    initial_digest = compute_suite_digest(TestConfig.from_matrix(write_matrix(tmp_path).matrix))
    (tmp_path / name).write_text(text)
    copy_and_list_suite(tmp_path)
    pytest_ini_text = (tmp_path / "copy/pytest.ini").read_text().replace("'", "")
    assert pytest_ini_text == "[pytest]\npython_files = a_*.py b_*.py\n"
    assert (
        compute_suite_digest(TestConfig.from_matrix(write_matrix(tmp_path).matrix))
        != initial_digest
    )


def test_relocation_keeps_scripts_runnable_and_preserves_binary_size():
    script = b"#!/old/env/bin/python\n'/old/env'"
    assert replace_prefix(script, b"/old", b"/new") == b"#!/new/env/bin/python\n'/new/env'"
    assert replace_prefix(script, b"/old", b"/a b") == b"#!/usr/bin/env python\n'/a b/env'"
    assert replace_prefix(b"\0/old/lib:/old/x\0!", b"/old", b"/n") == b"\0/n/lib:/n/x\0\0\0\0\0!"
    assert replace_prefix(b"\0/old\0", b"/old", b"/longer") == b"\0/old\0"
    binary = b"\0-I/old/a:/old/b\0\0\0/old\0!"
    assert restore_prefix(replace_prefix(binary, b"/old", b"/n"), b"/old", b"/n") == binary


def test_only_scratch_directories_of_killed_runs_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_files(tmp_path, {"cudagate/test/killed/env/file": ""})
    with (
        create_scratch_directory("test") as first_directory,
        create_scratch_directory("test") as second_directory,
    ):
        assert set(first_directory.parent.glob("[!.]*")) == {first_directory, second_directory}
    assert not first_directory.exists()


def test_template_instantiations_are_grouped_in_kernel_lists():
    symbols = ["_Z4fillIfEvPT_", "_Z4fillIdEvPT_", "scale", "_Z3sumIfEvPT_", "_Z3sumIdEvPT_"]
    assert format_kernel_names(symbols[:2], 2) == "fill<float>(float*), fill<double>(double*)"
    assert format_kernel_names(symbols, 2) == "fill (2 instances), scale and 2 more"
