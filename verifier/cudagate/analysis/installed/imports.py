"""Imports a module in a child process of an environment's interpreter."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cudagate.analysis.environment import Installation
from cudagate.analysis.target import Machine
from cudagate.util import progress

_TIMEOUT_SECONDS = 300  # a cold `import tensorflow` on a network disk takes minutes
_IMPORT_SCRIPT = "import sys; __import__(sys.argv[1])"
_EXCEPTION = re.compile(r"(?m)^[\w.]*(?:Error|Exception|Exit)\b.*")


@dataclass(frozen=True, kw_only=True)
class ImportTrace:
    """What the dynamic loader and the emulator recorded during one import."""

    loaded_paths: Mapping[str, str] = field(default_factory=dict)  # by soname
    # The CUDA libraries of which no version was loaded, each with the file that called dlopen.
    failed_opens: Mapping[str, str] = field(default_factory=dict)
    missing_symbols: tuple[str, ...] = ()  # CUDA API names that a lookup did not find
    launch_counts: Mapping[str, int] = field(default_factory=dict)  # by mangled name
    errors: tuple[str, ...] = ()
    handled_errors: tuple[str, ...] = ()  # recoverable errors that the host code read
    unsupported: tuple[str, ...] = ()  # the features that the emulator lacks


@dataclass(frozen=True)
class ImportResult:
    error: str | None = None  # Python's error message, if the import failed
    problem: str | None = None  # why the result is inconclusive
    process_id: int = 0
    trace: ImportTrace | None = None  # set if the import ran on the emulator


# Imports a module on a machine with one GPU.
type EmulatedImporter = Callable[[Installation, str, Machine], ImportResult]


def get_import_variables() -> dict[str, str]:
    """Return this process's variables, except those that may point at cudagate's packages."""
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}


def import_in_child(
    installation: Installation, module: str, variables: Mapping[str, str]
) -> ImportResult:
    if not (python := installation.python.launcher):
        return ImportResult(problem="was skipped, because the environment has no bin/python")
    # An empty working directory shadows no module.
    with tempfile.TemporaryDirectory() as directory, progress.track_task(f"importing {module}"):
        try:
            process = subprocess.Popen(
                [python, "-B", "-c", _IMPORT_SCRIPT, module],
                cwd=directory,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except OSError as error:
            return ImportResult(
                problem=f"was skipped, because {python} does not start: {error.strerror}"
            )
        with process:
            try:
                _, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                return ImportResult(problem=f"timed out after {_TIMEOUT_SECONDS} seconds")
            finally:
                process.kill()
    return ImportResult(_describe_failure(process.returncode, stderr), process_id=process.pid)


def _describe_failure(exit_code: int, stderr: str) -> str | None:
    if exit_code == 0:
        return None
    if exit_code < 0:
        return f"the process was killed: {signal.strsignal(-exit_code)}"
    # Of chained exceptions, the first is the cause and the last is what users see.
    exceptions = _EXCEPTION.findall(stderr)
    lines = (
        list(dict.fromkeys(exceptions[:1] + exceptions[-1:])) or stderr.strip().splitlines()[-1:]
    )
    return "; then ".join(line[:300] for line in lines) or f"exit status {exit_code}"
