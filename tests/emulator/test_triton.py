"""The released Triton on the emulator, with kernels/triton_program.py."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cudagate.repositories.pypi.download import get_unpacked_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

TRITON_REQUIREMENT = "triton==3.9.0"
PROGRAM = Path(__file__).with_name("kernels") / "triton_program.py"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("triton")
    program = PROGRAM.copy_into(directory)  # a new path gives new cubins, whose PTX is unknown
    variables = {
        "PYTHONPATH": str(get_unpacked_wheel(TRITON_REQUIREMENT)),
        "TRITON_CACHE_DIR": str(directory / "cache"),
    }
    report_path = directory / "report.json"
    argv = [sys.executable, "-m", "cudagate", "emulate", "--arch=sm_80,sm_90"]
    argv += [f"--report={report_path}", "--", "env", *map("=".join, variables.items())]
    process = subprocess.run([*argv, sys.executable, program], capture_output=True, text=True)
    outputs = process.stdout.splitlines()
    assert (process.returncode, len(outputs)) == (1, 2), process.stderr
    return {
        run["arch"]: SimpleNamespace(**run, values=json.loads(output), directory=directory)
        for run, output in zip(json.loads(report_path.read_text())["runs"], outputs, strict=True)
    }


@pytest.fixture(params=["sm_80", "sm_90"])
def run(runs, request):
    return runs[request.param]


def test_reduction_matrix_product_and_descriptor_sum_match_numpy(run):
    assert run.unsupported == []
    assert run.values["row_error"] < 1e-7
    assert [run.values[f"{name}_error"] for name in ("total", "product", "tile")] == [0, 0, 0]


def test_only_planted_bugs_are_reported_and_have_their_python_lines(run):
    source_lines = PROGRAM.read_text().splitlines()
    assert {(error["kind"], error["kernel"]) for error in run.errors} == {
        ("data-race", "sum_without_atomic"),
        ("data-race", "broadcast_without_barrier"),
        ("uninitialized-read", "sum_uninitialized"),
        ("out-of-bounds", "fill_without_mask"),
    }
    for error in run.errors:
        assert Path(error["file"]).name == PROGRAM.name
        assert source_lines[error["line"] - 1].endswith(f"# {error['kind']}")


def test_autotuner_selects_first_configuration_that_fits_and_stores_no_timing(run):
    assert (run.values["stage_count"], run.kernels["multiply_matrices"]) == (4, 2)
    (note,) = run.notes
    assert "1 of the 3 configurations of multiply_matrices (step=128" in note
    assert list(run.directory.rglob("*.autotune.json")) == []
