"""Writes a copy of the emulator that runs given fatbins on a host without cudagate."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path, PurePath

from cudagate.emulator.check_kinds import ALL_CHECKS, CheckKind
from cudagate.emulator.environment import Emulator
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.kernel_cache import KernelCache
from cudagate.emulator.library import ensure_library
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.module_records import DeviceModule
from cudagate.emulator.records import compute_digest
from cudagate.util.cache import link_or_copy

MAX_COMPILED_PTX_SIZE = 2_000_000
_CACHE_SUBDIRECTORY = "cache"

# The bytes of a fatbin, and the saved PTX of its cubins by their index.
type PortableImage = tuple[bytes, Mapping[int, bytes]]


def locate_portable_emulator(
    directory: PurePath, artifact_directory: PurePath | None = None
) -> Emulator:
    """Return the emulator that `write_portable_emulator` wrote, once it is at `directory`."""
    return Emulator(directory, directory / _CACHE_SUBDIRECTORY, "", artifact_directory)


def write_portable_emulator(
    images: Iterable[PortableImage],
    machines: Collection[EmulatedMachine],
    directory: Path,
    checks: Collection[CheckKind] = ALL_CHECKS,
) -> None:
    """Write the library, the module records of `images` for `machines`, and compiled kernels.

    PTX modules are compiled in the order of `images`, as long as they fit MAX_COMPILED_PTX_SIZE.
    """
    shutil.copytree(ensure_library(portable=True), directory, symlinks=True, dirs_exist_ok=True)
    cache = KernelCache.open_default(portable=True)
    output = KernelCache(directory / _CACHE_SUBDIRECTORY, portable=True)
    for subdirectory in ("modules", "symbols"):
        (output.directory / subdirectory).mkdir(parents=True, exist_ok=True)

    remaining_size, symbols = MAX_COMPILED_PTX_SIZE, dict[str, set[str]]()
    for content, saved_ptx in images:
        for ptx, kernels in _write_module_records(content, saved_ptx, machines, output).items():
            if (digest := compute_digest(ptx)) not in symbols and len(ptx) <= remaining_size:
                remaining_size -= len(ptx)
                symbols[cache.store_ptx(ptx)] = set()
                with suppress(InvalidPtxError, UnsupportedPtxError):  # its kernels record this
                    symbols[digest].update(cache.load_module(digest).variable_names)
            if digest in symbols:
                symbols[digest] |= kernels

    def copy_symbol(symbol: tuple[str, str]) -> None:
        path = cache.ensure_symbol(*symbol, checks)
        link_or_copy(path.resolve(), output.directory / "symbols" / path.name)

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(copy_symbol, [(ptx, name) for ptx in symbols for name in symbols[ptx]]))


def _write_module_records(
    content: bytes,
    saved_ptx: Mapping[int, bytes],
    machines: Collection[EmulatedMachine],
    output: KernelCache,
) -> dict[bytes, set[str]]:
    """Write the records of `content`. Return the kernels that can be launched from each PTX."""
    module, digest = DeviceModule(content), compute_digest(content)
    kernels_by_ptx: dict[bytes, set[str]] = {}
    paths_by_content: dict[bytes, Path] = {}
    for force_jit, machine in product((False, True), machines):
        record = module.build_record(machine, force_jit=force_jit)
        path = output.get_module_path(digest, machine, force_jit=force_jit)
        record_content = record.encode()
        if (first_path := paths_by_content.setdefault(record_content, path)) == path:
            path.write_bytes(record_content)
        else:
            path.symlink_to(first_path.name)
        own_ptx = None if record.image_index is None else saved_ptx.get(record.image_index)
        if ptx := own_ptx or record.ptx:
            kernels_by_ptx.setdefault(ptx, set()).update(record.kernels)
    return kernels_by_ptx
