"""Compiles one kernel or variable of a PTX module into a shared library."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.compiler import compile_symbol
from cudagate.emulator.library import LIBRARY_NAME, ensure_library
from cudagate.emulator.native_toolchain import run_c_compiler
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.records import compute_digest
from cudagate.util.files import atomic_write


def build_symbol_library(
    module: PtxModule, name: str, checks: Collection[CheckKind], directory: Path, *, portable: bool
) -> Path:
    """Return a library in `directory` that exports the symbol `name` as `cudagate_code`.

    The file is named after its object code, so identical code is linked and stored once. Raises
    InvalidPtxError or UnsupportedPtxError, or CannotCheckError if the linker fails.
    """
    object_code = compile_symbol(module, name, checks, portable)
    library = directory / f"{compute_digest(object_code)}.so"
    if not library.exists():
        driver = ensure_library(portable=portable) / LIBRARY_NAME
        with atomic_write(library) as output, tempfile.TemporaryDirectory() as build_directory:
            Path(build_directory, "kernel.o").write_bytes(object_code)
            arguments = ("-shared", "-nostartfiles", "kernel.o", str(driver), "-lm")
            run_c_compiler((*arguments, "-o", output), Path(build_directory))
    return library
