"""The processes that run on the emulator with one trace, and the kernel that each is running."""

import os
import signal
from contextlib import suppress
from pathlib import Path

_TRACE_VARIABLE = b"CUDAGATE_EMULATOR_TRACE="


def read_running_kernels(trace_path: Path) -> dict[int, str]:
    """Map each process that launched a kernel to the one that it is running or died in, or ""."""
    return {
        int(path.suffix[1:]): path.read_bytes().partition(b"\0")[0].decode(errors="replace")
        for path in trace_path.parent.glob(f"{trace_path.name}.running.*")
    }


def find_live_processes(trace_path: Path) -> dict[int, str]:
    """Map each process that has `trace_path` in its environment to its name."""
    variable, processes = _TRACE_VARIABLE + bytes(trace_path), {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it exited, or belongs to another user
            if variable in (directory / "environ").read_bytes().split(b"\0"):
                name = (directory / "comm").read_text(errors="replace").strip()
                processes[int(directory.name)] = name
    return processes


def kill_process(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
