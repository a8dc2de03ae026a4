"""Runs the subprocesses of a recording: nvcc, compiled programs, and isolated driver calls."""

import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_TIMEOUT_SECONDS = 60


class KitError(Exception):
    """The kit cannot record on this machine."""


def run_nvcc(*arguments: str | Path) -> None:
    try:
        subprocess.run(["nvcc", *arguments], capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise KitError("nvcc is not on PATH") from None
    except subprocess.CalledProcessError as error:
        raise KitError(f"nvcc failed: {error.stderr.strip()}") from None


def run_program(*command: str | Path) -> tuple[str, str]:
    """Return the exit status, or "timeout", and the standard output on one line."""
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "timeout", ""
    return str(process.returncode), " ".join(process.stdout.split())


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def call_in_new_process[T](function: Callable[..., T], *arguments: object, **variables: str) -> T:
    """Return `function(*arguments)`, called with a new driver and these environment variables."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_variables, (variables,)) as pool:
        return pool.submit(function, *arguments).result()
