"""Where captures are, and the text that messages about them share."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

DEFAULT_OUTPUT_DIRECTORY = Path("dist")
SAVED_PTX_DIRECTORY = ".ptx"  # hidden, so that `dist/*` matches only packages
CAPTURE_FIX = "build under `cudagate capture -- BUILD`"
SHARED_CUDART_FIX = "give nvcc -cudart=shared (in CMake, -DCMAKE_CUDA_RUNTIME_LIBRARY=Shared)"


def describe_twin_use(name: str) -> str:
    return f"{name} links cudart statically, so the emulator used its test twin"


def is_trusted_directory(directory: Path, subject: Path) -> bool:
    """Return whether `directory` belongs to this user, to root or to the owner of `subject`.

    A twin is executable code, and a search upwards can reach a shared directory such as /tmp.
    """
    with suppress(OSError):
        return directory.stat().st_uid in (0, os.geteuid(), subject.stat().st_uid)
    return False


def list_package_directories(output_directory: Path) -> list[Path]:
    """Return `output_directory` and its subdirectories with captures, such as conda's linux-64."""
    paths = output_directory.glob(f"[!.]*/{SAVED_PTX_DIRECTORY}")
    return [output_directory, *sorted(path.parent for path in paths)]


def list_capture_files(output_directories: Iterable[Path]) -> list[Path]:
    directories = dict.fromkeys(path.resolve() / SAVED_PTX_DIRECTORY for path in output_directories)
    return [path for directory in directories for path in sorted(directory.glob("[!.]*.zip"))]
