"""The C compiler and the flags with which the emulator's native code is built."""

import functools
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from cudagate.util.errors import CannotCheckError
lazy from cudagate.repositories.conda.install import ensure_c_compiler

NATIVE_DIRECTORY = Path(__file__).parent / "native"
C_FLAGS = (
    "-std=gnu11",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-ffp-contract=off",  # PTX specifies where to fuse
)


def get_target_flags(*, portable: bool) -> tuple[str, ...]:
    """Return the flags for code that runs on this CPU or, if `portable`, on any of its kind."""
    if not portable:
        return ("-march=native",)
    return ("-march=x86-64-v2",) if platform.machine() == "x86_64" else ()


@functools.cache
def describe_target(*, portable: bool) -> str:
    """Return a cache key for the CPUs on which code with `get_target_flags` runs."""
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    return platform.machine() + (features[0] if features and not portable else "")


def run_c_compiler(arguments: Iterable[str | Path], directory: Path) -> None:
    """Run the C compiler in `directory`. Raise CannotCheckError if it fails."""
    process = subprocess.run(
        [ensure_c_compiler(), *arguments],
        cwd=directory,
        env={"PATH": os.defpath, "TMPDIR": str(directory)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise CannotCheckError(
            f"the emulator's C compiler exited with {process.returncode}: {process.stderr[-1500:]}",
            "if the disk is not full, this is a bug in cudagate; please report it",
        )
