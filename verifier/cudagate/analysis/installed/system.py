"""The host's library search paths: environment variables and /etc/ld.so.cache."""

import os
import platform
import posixpath
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cudagate.analysis.installed.file_tree import DiskTree

_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER_SIZE = 48
_ENTRY = struct.Struct("=iIIIQ")  # flags, name, path, OS version, hardware capabilities


def read_ld_cache(path: Path) -> dict[str, list[str]]:
    """Return the paths of each soname, in the loader's order, or {} if there is no valid cache."""
    try:
        return _parse_ld_cache(path.read_bytes())
    except OSError:
        return {}


def _read_tree_ld_cache(tree: DiskTree) -> dict[str, list[str]]:
    try:
        return _parse_ld_cache(tree.read_bytes("/etc/ld.so.cache"))
    except OSError:
        return {}


def _parse_ld_cache(data: bytes) -> dict[str, list[str]]:
    start = data.find(_MAGIC)  # before glibc 2.32, a table in the old format comes first
    if start < 0:
        return {}
    table = data[start:]

    def read_string(offset: int) -> str:
        return os.fsdecode(table[offset : table.index(b"\0", offset)])

    paths_by_soname: dict[str, list[str]] = {}
    try:
        (entry_count,) = struct.unpack_from("=I", table, len(_MAGIC))
        for index in range(entry_count):
            _, name_offset, path_offset, _, _ = _ENTRY.unpack_from(
                table, _HEADER_SIZE + index * _ENTRY.size
            )
            paths_by_soname.setdefault(read_string(name_offset), []).append(
                read_string(path_offset)
            )
    except struct.error, ValueError:
        return {}  # the loader also ignores a corrupt cache
    return paths_by_soname


SYSTEM_INCLUDES = ("/usr/local/cuda/include", "/usr/local/include", "/usr/include")
_INCLUDE_VARIABLES = ("CUDNN_INCLUDE_DIR", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_ROOT_VARIABLES = ("CUDNN_ROOT", "CUDNN_ROOT_DIR", "CUDNN_PATH", "CUDA_HOME", "CUDA_PATH")
_CACHE_SUFFIX = "/."  # marks a directory whose libraries must be listed in ld.so.cache


@dataclass(frozen=True, kw_only=True)
class System:
    library_path: tuple[str, ...]  # LD_LIBRARY_PATH
    preloads: tuple[str, ...]  # LD_PRELOAD
    cache: Mapping[str, list[str]]  # ld.so.cache
    trusted: tuple[str, ...]  # the directories that the loader searches last
    lib: str  # the expansion of $LIB
    include_directories: tuple[str, ...]
    # The driver libraries of an image that the host's driver, once mounted, precedes.
    shadowed_paths: frozenset[str] = frozenset()
    # The programs that replace Triton's own, by variable name, such as TRITON_PTXAS_PATH.
    ptxas_overrides: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def search_directories(self) -> tuple[str, ...]:
        """The directories that the loader searches after RUNPATH."""
        first_paths = (paths[0] for paths in self.cache.values())
        all_paths = (path for paths in self.cache.values() for path in paths)
        cache_directories = (
            posixpath.dirname(path) + _CACHE_SUFFIX for path in (*first_paths, *all_paths)
        )
        return tuple(dict.fromkeys((*cache_directories, *self.trusted)))

    def allows_path(self, candidate: str) -> bool:
        """Return whether the loader would open `candidate`, a path in `search_directories`."""
        directory, _, soname = candidate.rpartition("/")
        if not directory.endswith(_CACHE_SUFFIX):
            return candidate not in self.shadowed_paths
        return posixpath.normpath(candidate) in self.cache.get(soname, ())


NO_SYSTEM = System(
    library_path=(), preloads=(), cache={}, trusted=(), lib="lib64", include_directories=()
)


def read_system(tree: DiskTree) -> System:
    """Read the search paths for `tree`. For an image, this process's variables are ignored."""
    return build_system(tree, {} if tree.is_image else os.environ)


def build_system(
    tree: DiskTree, variables: Mapping[str, str], working_directory: str = "", cpu: str = ""
) -> System:
    """Return the search paths of a process with `variables`.

    `working_directory` and `cpu` default to those of this process.
    """

    def to_absolute_path(path: str) -> str:
        return os.path.abspath(os.path.join(working_directory, path))

    multiarch_paths = tree.glob_paths("/usr/lib", "*-linux-gnu/libc.so.6") + tree.glob_paths(
        "/lib", "*-linux-gnu"
    )
    native_paths = [
        path for path in multiarch_paths if (cpu or platform.machine()) in path
    ] or multiarch_paths
    lib = f"lib/{re.findall(r'[^/]+-linux-gnu', native_paths[0])[0]}" if native_paths else "lib64"
    library_path = variables.get("LD_LIBRARY_PATH", "")
    includes = [part for name in _INCLUDE_VARIABLES for part in variables.get(name, "").split(":")]
    includes += [f"{variables[name]}/include" for name in _ROOT_VARIABLES if variables.get(name)]
    return System(
        # An empty entry means the current directory.
        library_path=tuple(
            to_absolute_path(entry) for entry in re.split("[:;]", library_path) if library_path
        ),
        preloads=tuple(filter(None, re.split("[: ]", variables.get("LD_PRELOAD", "")))),
        cache=_read_tree_ld_cache(tree),
        trusted=(f"/{lib}", f"/usr/{lib}", "/lib", "/usr/lib"),
        lib=lib,
        ptxas_overrides={
            name: to_absolute_path(path)
            for name, path in variables.items()
            if name.startswith("TRITON_PTXAS") and name.endswith("_PATH")
        },
        include_directories=tuple(
            map(to_absolute_path, filter(None, (*includes, *SYSTEM_INCLUDES)))
        ),
    )
