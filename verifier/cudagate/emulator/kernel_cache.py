"""The cache that the driver library reads, so that a warm run needs no compile server.

modules/IMAGE-ARCH-DRIVER-JIT   a module record; JIT is 1 under CUDA_FORCE_PTX_JIT
ptx/PTX.zst                     PTX that a module record or an artifact's index refers to
symbols/PTX-NAME-CHECKS.so      a link to the compiled kernel or variable in libraries/
symbols/PTX-NAME-CHECKS.error   a record of why it cannot be compiled
links/INPUTS-ARCH               the result of the driver's linker
cpu_libraries/LIBRARY           a link that cpu_libraries.py creates

IMAGE, INPUTS, PTX and NAME are digests, and CHECKS is the hexadecimal mask of enabled checks.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
lazy from compression import zstd

from cudagate.emulator.check_kinds import CheckKind, encode_checks
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.library import compute_build_key
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.records import compute_digest
from cudagate.util.cache import get_cache_directory
from cudagate.util.files import atomic_write, write_atomically
lazy from cudagate.emulator.kernel_build import build_symbol_library
lazy from cudagate.emulator.module_records import ModuleRecord, make_error_record
lazy from cudagate.emulator.ptx.module import PtxModule
lazy from cudagate.emulator.selection import CuResult

_CACHE_INPUTS = (
    *("emulator/**/*.py", "emulator/native/**/*.h"),
    *("binary/**/*.py", "cuda/*.py", "analysis/minimum_driver.py"),
)
_MAX_PARSED_MODULES = 8


@dataclass(frozen=True)
class KernelCache:
    directory: Path
    portable: bool = False

    @classmethod
    def open_default(cls, *, portable: bool = False) -> KernelCache:
        """Return the user's cache for this version of cudagate and this CPU."""
        key = compute_build_key(_CACHE_INPUTS, portable=portable)
        return cls(get_cache_directory("kernels") / key, portable)

    def get_module_path(self, digest: str, machine: EmulatedMachine, *, force_jit: bool) -> Path:
        name = f"{digest}-{machine.gpu.number}-{machine.driver}-{force_jit:d}"
        return self.directory / "modules" / name

    def store_ptx(self, ptx: bytes) -> str:
        """Store `ptx`, and return its digest."""
        digest = compute_digest(ptx)
        if not (path := self._get_ptx_path(digest)).exists():
            write_atomically(path, zstd.compress(ptx, 1))
        return digest

    def load_module(self, ptx_digest: str) -> PtxModule:
        return _parse_stored_module(self._get_ptx_path(ptx_digest))

    def store_module_record(self, path: Path, record: ModuleRecord) -> None:
        """Store `record` and its PTX. Invalid PTX that a driver would compile fails the load."""
        if record.ptx is not None:
            ptx_digest = self.store_ptx(record.ptx)
            try:
                if record.is_jit_compiled:
                    self.load_module(ptx_digest)
            except InvalidPtxError as error:
                record = _describe_compile_error(error)
            except UnsupportedPtxError:
                pass  # it is reported when a kernel is used
        write_atomically(path, record.encode())

    def ensure_symbol(self, ptx_digest: str, name: str, checks: Collection[CheckKind]) -> Path:
        """Compile the kernel or variable `name`, and return its .so or .error file."""
        stem = f"{ptx_digest}-{compute_digest(name.encode())}-{encode_checks(checks):x}"
        link_path = self.directory / "symbols" / f"{stem}.so"
        if link_path.exists():
            return link_path
        try:
            module, directory = self.load_module(ptx_digest), self.directory / "libraries"
            library = build_symbol_library(module, name, checks, directory, portable=self.portable)
        except (InvalidPtxError, UnsupportedPtxError) as error:
            error_path = link_path.with_suffix(".error")
            write_atomically(error_path, _describe_compile_error(error).encode())
            return error_path
        with atomic_write(link_path) as temporary_path:
            temporary_path.symlink_to(library.relative_to(link_path.parent, walk_up=True))
        return link_path

    def _get_ptx_path(self, digest: str) -> Path:
        return self.directory / "ptx" / f"{digest}.zst"


@functools.lru_cache(_MAX_PARSED_MODULES)
def _parse_stored_module(path: Path) -> PtxModule:
    return PtxModule(zstd.decompress(path.read_bytes()).decode(errors="replace"))


def _describe_compile_error(error: InvalidPtxError | UnsupportedPtxError) -> ModuleRecord:
    if isinstance(error, InvalidPtxError):
        return make_error_record(CuResult.CUDA_ERROR_INVALID_PTX, f"the PTX is invalid: {error}")
    message = f"the emulator does not support {error}"
    return make_error_record(CuResult.CUDA_ERROR_NOT_SUPPORTED, message)
