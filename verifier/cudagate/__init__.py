"""Build, verify, test and gate CUDA packages, so that none fails on a declared GPU."""

import os
lazy from collections.abc import Iterable
lazy from pathlib import Path

from cudagate.util.version import __version__ as __version__
lazy from cudagate.commands.diff.compare import Difference, diff
lazy from cudagate.commands.doctor.diagnose import doctor
lazy from cudagate.commands.doctor.diagnosis import Diagnosis
lazy from cudagate.commands.emulate import EmulationResult, emulate
lazy from cudagate.commands.gate import gate
lazy from cudagate.commands.inspect import Inspection, inspect_artifacts
lazy from cudagate.commands.pin import pin
lazy from cudagate.commands.pin.result import PinAnswer
lazy from cudagate.commands.verify import VerifyResult, verify
lazy from cudagate.matrix.loader import load_matrix
lazy from cudagate.matrix.plan import Plan, select_cells
lazy from cudagate.matrix.planner import make_plan
lazy from cudagate.packages.reader import Location
lazy from cudagate.release.decision import GateDecision
lazy from cudagate.util.errors import CudagateError

__all__ = [
    "CudagateError",
    "Diagnosis",
    "Difference",
    "EmulationResult",
    "GateDecision",
    "Inspection",
    "PinAnswer",
    "Plan",
    "VerifyResult",
    "diff",
    "doctor",
    "emulate",
    "gate",
    "inspect",
    "pin",
    "plan",
    "verify",
]


def inspect(
    artifacts: Location | Iterable[Location], *, kernels: bool = False, cross_check: bool = False
) -> tuple[Inspection, ...]:
    """Return an Inspection for each artifact. A read error is reported in it, not raised."""
    locations = [artifacts] if isinstance(artifacts, str | os.PathLike) else artifacts
    return inspect_artifacts(locations, kernels=kernels, compare=cross_check)


def plan(matrix: Location = "matrix.yaml", *, only: str | Iterable[str] = ()) -> Plan:
    """Return the build plan of the file `matrix`. Raise CudagateError if the file is invalid."""
    patterns = [only] if isinstance(only, str) else list(only)
    return select_cells(make_plan(load_matrix(Path(matrix))), patterns)
