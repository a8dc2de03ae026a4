"""Errors that do not fail a run: those that a test expects, and those that a waiver accepts."""

import sys

import pytest

import cudagate

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SUITE = """
import ctypes
ops = ctypes.CDLL({library!r})

def test_expected(): ops.launch_unchecked(2048); assert ops.get_last_error() != 0
def test_unexpected(): ops.launch_unchecked(2049); assert ops.get_last_error() == 0
def test_expected_fault(): assert ops.fill_values(8, 9) == -700; ops.get_last_error()
def test_ignored(): ops.launch_unchecked(2048)
def test_waived(): ops.race()
"""
WAIVER = '[[tool.cudagate.waivers]]\nreason = "benign"\n'


@pytest.fixture(autouse=True)
def use_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def test_only_an_asserted_recoverable_error_or_a_waived_one_passes(ops_library, tmp_path, capfd):
    (tmp_path / "test_ops.py").write_text(SUITE.format(library=str(ops_library)))
    (tmp_path / "pyproject.toml").write_text(f'{WAIVER}check = "data-race"\nkernel = "count_*"')
    (run,) = cudagate.emulate([sys.executable, "-m", "pytest", "-q", "-rp"]).runs
    output = capfd.readouterr().out
    passed_tests = [line.split("::")[1] for line in output.splitlines() if "PASSED" in line]
    assert passed_tests == ["test_expected", "test_waived"]
    assert "the block is (2049,1,1)" in output
    assert {(error.test.partition("::")[2], error.kind) for error in run.errors} == {
        ("test_expected_fault", "out-of-bounds"),
        ("test_ignored", "launch-resources"),
    }


@pytest.mark.parametrize(
    ("scope", "is_waived"),
    [
        ('check = "data-race"\nkernel = "count_without_atomics"\nbinary = "ops.so"', True),
        ('check = "data-race"\nkernel = "count_without_atomics(int*)"\narchs = ["sm_80"]', True),
        ('check = "data-race"\nkernel = "fill"', False),
        ('check = "data-race"\narchs = ["sm_90"]', False),
        ('check = "data-race"\nbinary = "other.so"', False),
        ('check = "stream-race"\nkernel = "count_without_atomics"', False),
    ],
)
def test_a_waiver_accepts_only_what_it_names(ops_library, tmp_path, scope, is_waived):
    (tmp_path / "pyproject.toml").write_text(WAIVER + scope)
    code = f"import ctypes; ctypes.CDLL({str(ops_library)!r}).race()"
    result = cudagate.emulate([sys.executable, "-S", "-c", code])
    assert result.exit_code == (0 if is_waived else 1)
    assert any(note.startswith("waived: data-race") for note in result.runs[0].notes) == is_waived
