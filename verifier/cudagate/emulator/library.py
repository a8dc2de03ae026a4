"""Builds the driver library, which is independent of any program, once for each kind of CPU.

Its directory has libcuda.so.1, twin_loader.so, and in python/ the modules of hooks/.
"""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

from cudagate.emulator.native_toolchain import (
    C_FLAGS,
    NATIVE_DIRECTORY,
    describe_target,
    get_target_flags,
    run_c_compiler,
)
from cudagate.util import progress
from cudagate.util.cache import get_cache_directory, get_or_create_entry
lazy from cudagate.emulator.exports import (
    generate_alias_script,
    generate_cudnn_builds,
    generate_stubs,
)

LIBRARY_NAME = "libcuda.so.1"
TWIN_LOADER_NAME = "twin_loader.so"
HOOKS_SUBDIRECTORY = "python"
HOOKS_DIRECTORY = Path(__file__).parent / "hooks"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_INPUTS = (
    *("emulator/native/**/*.[ch]", "emulator/hooks/*.py", "cuda/*_calls.txt", "cuda/cudnn.py"),
    *("emulator/exports.py", "emulator/library.py", "emulator/native_toolchain.py"),
    "emulator/forwarded_calls.py",
)
_LINKER_FLAGS = ("-Wl,-Bsymbolic", f"-Wl,-soname,{LIBRARY_NAME}", "-lm", "-ldl", "-lpthread")


@functools.cache
def compute_build_key(patterns: Iterable[str], *, portable: bool) -> str:
    """Return a digest of the target CPU and of cudagate's files that match `patterns`."""
    digest = hashlib.sha256(describe_target(portable=portable).encode())
    for pattern in patterns:
        if not (paths := sorted(_PACKAGE_DIRECTORY.glob(pattern))):
            raise FileNotFoundError(f"no file in {_PACKAGE_DIRECTORY} matches {pattern}")
        for path in paths:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def ensure_library(*, portable: bool = False) -> Path:
    """Return the library's directory. A `portable` library also runs on other hosts."""
    key = compute_build_key(_LIBRARY_INPUTS, portable=portable)
    populate = functools.partial(_build_library, portable=portable)
    return get_or_create_entry(get_cache_directory("emulator") / key, "the emulator", populate)


def _list_translation_units(*, portable: bool) -> list[tuple[str | Path, ...]]:
    """Return the compiler arguments of each translation unit."""
    header = (NATIVE_DIRECTORY / "runtime/layout_writers.h").read_text()
    executor_flags = ("-O2", "-Wno-psabi", *get_target_flags(portable=portable))
    units: list[tuple[str | Path, ...]] = [
        (*executor_flags, NATIVE_DIRECTORY / "kernel/executor.c"),
        ("-O2", NATIVE_DIRECTORY / "libcuda.c"),
        ("-O1", "-I.", NATIVE_DIRECTORY / "libraries/libraries.c"),
        ("-I", NATIVE_DIRECTORY, "stubs.c"),
    ]
    for version in re.findall(r"\bX\((\d+)\)", header):
        units.append(
            (f"-DRUNTIME_VERSION={version}", NATIVE_DIRECTORY / "runtime/layout_writers.c")
        )
    return units


def _build_library(directory: Path, *, portable: bool) -> None:
    (build_directory := directory / "build").mkdir()
    (build_directory / "stubs.c").write_text(generate_stubs())
    (build_directory / "cudnn_builds.inc").write_text(generate_cudnn_builds())
    (build_directory / "aliases.ld").write_text(generate_alias_script())
    units = _list_translation_units(portable=portable)
    objects = [f"{index}.o" for index in range(len(units))]

    def compile_unit(arguments: Iterable[str | Path], output: str) -> None:
        run_c_compiler((*C_FLAGS, "-c", *arguments, "-o", output), build_directory)

    with progress.track_task("compiling the emulator"):
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            list(pool.map(compile_unit, units, objects))
        link_arguments = ("-shared", *objects, "aliases.ld", *_LINKER_FLAGS)
        run_c_compiler((*link_arguments, "-o", directory / LIBRARY_NAME), build_directory)
        loader_arguments = (*C_FLAGS, "-O1", "-shared", NATIVE_DIRECTORY / "twin_loader.c", "-ldl")
        run_c_compiler((*loader_arguments, "-o", directory / TWIN_LOADER_NAME), build_directory)
    shutil.rmtree(build_directory)
    # Some programs open the link-time name first, and must not get a real driver.
    (directory / "libcuda.so").symlink_to(LIBRARY_NAME)
    shutil.copytree(
        HOOKS_DIRECTORY, directory / HOOKS_SUBDIRECTORY, ignore=shutil.ignore_patterns("__*")
    )
