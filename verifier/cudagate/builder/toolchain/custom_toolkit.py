"""Find and validate a CUDA toolkit or cuDNN in a user-specified directory."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from cudagate.builder.programs.versions import (
    get_cudnn_header_version,
    get_gcc_version,
    get_nvidia_tool_version,
)
from cudagate.builder.requirements import OLDEST_CONDA_GCC, select_host_gcc
from cudagate.builder.toolchain.cross_compilation import get_build_platform, is_cross_build
from cudagate.cuda.version import Version
from cudagate.matrix.model import Matrix, Route
from cudagate.matrix.plan import Cell
from cudagate.matrix.planning_rules import get_directory_variable, get_shim_route
from cudagate.util.errors import CannotCheckError, UsageError

CONTAINER_CUDA_HOME = "/usr/local/cuda"
OLD_GXX_NAMES = ("g++-6", "g++-5", "g++-4.9", "g++-4.8", "g++-49", "g++-48", "g++")
INCLUDE_DIRECTORIES = ("include", "targets/{target}/include", "include/{cpu}-linux-gnu")
LIBRARY_DIRECTORIES = ("lib64", "targets/{target}/lib", "lib/{cpu}-linux-gnu", "lib")


class NoToolchainError(CannotCheckError):
    """No toolchain is available for the cell on this machine. An optional cell is then skipped."""


@dataclass(frozen=True)
class InstallDirectories:
    root: Path
    include: Path
    libraries: Path


@dataclass(frozen=True)
class LocalTools:
    """The build tools that come from this machine instead of a channel."""

    toolkit: InstallDirectories | None = None
    cudnn: InstallDirectories | None = None
    gxx: Path | None = None  # for an nvcc that accepts none of conda-forge's

    def compute_digest(self) -> str:
        """Return a digest of the sizes and modification times of the tools' files.

        A toolkit is too large to hash on every run.
        """
        files = [self.gxx] if self.gxx else []
        if toolkit := self.toolkit:
            for directory in (toolkit.root / "bin", toolkit.root / "nvvm", toolkit.include):
                files += directory.rglob("*")
            files += toolkit.libraries.iterdir()
        if self.cudnn:
            files += [*self.cudnn.include.glob("cudnn*"), *self.cudnn.libraries.glob("libcudnn*")]
        file_stats = ((file, file.stat()) for file in sorted(files) if file.is_file())
        rows = [(str(file), status.st_size, status.st_mtime_ns) for file, status in file_stats]
        return hashlib.sha256(ascii(rows).encode()).hexdigest()


def apply_toolkit_overrides(cell: Cell) -> Cell:
    """Return `cell` with the toolkit and cuDNN directories from environment variables applied."""
    settings = cell.toolkit
    path, cudnn_path = (
        os.environ.get(_get_variable_name(component, cell)) for component in ("CUDA", "CUDNN")
    )
    if cell.route is Route.CLANG:
        path = None
    container_path = CONTAINER_CUDA_HOME if settings.container else None
    settings = replace(
        settings,
        path=_get_absolute_path(path) if path else settings.path or container_path,
        cudnn_path=_get_absolute_path(cudnn_path) if cudnn_path else settings.cudnn_path,
    )
    archive = None if settings.cudnn_path else cell.cudnn_archive
    return replace(cell, toolkit=settings, cudnn_archive=archive)


def format_toolkit_setting(cell: Cell) -> str:
    return f"`toolkits.{cell.cuda.release}.path` (or {_get_variable_name('CUDA', cell)})"


def format_cudnn_setting(cell: Cell) -> str:
    return f"`toolkits.{cell.cuda.release}.cudnn_path` (or {_get_variable_name('CUDNN', cell)})"


def find_library_directories(cell: Cell, matrix: Matrix) -> tuple[Path, ...]:
    """Return the local directories of the libraries that count as provided, cuDNN's first."""
    settings = apply_toolkit_overrides(cell).toolkit
    searches = ((cell.cudnn and settings.cudnn_path, "libcudnn.so*"), (settings.path, "libcudart*"))
    matches = (
        _find_directory_containing(cell, matrix.resolve_path(path), LIBRARY_DIRECTORIES, glob)
        for path, glob in searches
        if path
    )
    return tuple(dict.fromkeys(filter(None, matches)))


def find_local_tools(cell: Cell, matrix: Matrix) -> LocalTools:
    settings = cell.toolkit
    try:
        toolkit = _find_toolkit(cell, matrix.resolve_path(settings.path)) if settings.path else None
    except (UsageError, NoToolchainError) as error:
        if not settings.container:
            raise
        raise NoToolchainError(error.cause, f"build the cell in {settings.container}") from None
    cudnn = None
    if cell.cudnn and settings.cudnn_path:
        cudnn = _find_cudnn(cell, cell.cudnn, matrix.resolve_path(settings.cudnn_path))
    max_gcc = select_host_gcc(cell, matrix)
    requires_old_gcc = cell.route is Route.NVCC and max_gcc < OLDEST_CONDA_GCC
    return LocalTools(toolkit, cudnn, _find_old_gxx(cell, max_gcc) if requires_old_gcc else None)


def validate_nvcc_version(cell: Cell, nvcc: Path, fix: str) -> None:
    version = get_nvidia_tool_version(nvcc)
    if not version:
        raise UsageError(f"{nvcc} is missing, or does not run", fix)
    if not version.starts_with(cell.cuda):
        raise UsageError(f"{nvcc} is CUDA {version}, but this cell is for CUDA {cell.cuda}", fix)


def get_nvrtc_glob(cell: Cell) -> str:
    """Return a glob for the libnvrtc-builtins of the cell's CUDA release.

    No other NVRTC file name contains the minor version in every CUDA release.
    """
    return f"libnvrtc-builtins.so.{cell.cuda.release}*"


def _find_toolkit(cell: Cell, root: Path) -> InstallDirectories:
    fix = f"point {format_toolkit_setting(cell)} at a CUDA {cell.cuda} toolkit"
    _require_directory(root, fix)
    if cell.route is Route.NVRTC:
        if not (
            libraries := _find_directory_containing(
                cell, root, LIBRARY_DIRECTORIES, get_nvrtc_glob(cell)
            )
        ):
            raise UsageError(f"{root} has no NVRTC {cell.cuda.release} in lib64/ or lib/", fix)
        # cuda.h is optional on this route.
        include = _find_directory_containing(cell, root, INCLUDE_DIRECTORIES, "cuda.h")
        return InstallDirectories(root, include or root / "include", libraries)
    if not (root / "bin/nvcc").exists() and _find_directory_containing(
        cell, root, LIBRARY_DIRECTORIES, get_nvrtc_glob(cell)
    ):
        fix = f"set `toolkits.{cell.cuda.release}.route` to nvrtc, to build with its NVRTC"
    validate_nvcc_version(cell, root / "bin/nvcc", fix)
    toolkit = _find_install_directories(cell, root, "cuda.h", "libcudart*", fix)
    header = (toolkit.include / "cuda.h").read_text(errors="replace")
    if match := re.search(r"#define\s+CUDA_VERSION\s+(\d+)", header):
        header_version = Version.from_parts(int(match[1]) // 1000, int(match[1]) % 1000 // 10)
        if header_version != cell.cuda.release:
            raise UsageError(
                f"{toolkit.include}/cuda.h is CUDA {header_version}, not {cell.cuda}", fix
            )
    return toolkit


def _find_cudnn(cell: Cell, expected_version: Version, root: Path) -> InstallDirectories:
    fix = f"point {format_cudnn_setting(cell)} at a cuDNN {expected_version} installation directory"
    _require_directory(root, fix)
    cudnn = _find_install_directories(
        cell, root, "cudnn.h", f"libcudnn.so.{expected_version.major}", fix
    )
    header_version = get_cudnn_header_version(cudnn.include)
    if not header_version or not header_version.starts_with(expected_version):
        raise UsageError(
            f"{cudnn.include}/cudnn.h is cuDNN {header_version or '(unknown version)'}, "
            f"but this cell is for cuDNN {expected_version}",
            fix,
        )
    file = (cudnn.libraries / f"libcudnn.so.{expected_version.major}").resolve()
    match = re.fullmatch(r"libcudnn\.so\.(\d+\.\d+\.\d+)", file.name)
    if match and Version.parse(match[1]) != header_version:
        raise UsageError(
            f"{root} has the header of cuDNN {header_version} but the library {file.name}", fix
        )
    return cudnn


def _find_old_gxx(cell: Cell, max_gcc: int) -> Path:
    for name in OLD_GXX_NAMES:
        program = shutil.which(name)
        version = get_gcc_version(program) if program else None
        if (
            program
            and version
            and version.major <= max_gcc
            and cell.toolkit.gcc in (None, version.major)
        ):
            return Path(program).absolute()
    raise (UsageError if cell.toolkit.path else NoToolchainError)(
        f"nvcc {cell.cuda} requires g++ {max_gcc}{'' if cell.toolkit.gcc else ' or older'}, which "
        f"is not on PATH, and conda-forge starts at {OLDEST_CONDA_GCC}",
        f"install the compiler as g++-{max_gcc}, or set `toolkits.{cell.cuda.release}.route` to "
        f"{get_shim_route(cell.cuda)}",
    )


def _find_install_directories(
    cell: Cell, root: Path, header: str, library: str, fix: str
) -> InstallDirectories:
    include = _find_directory_containing(cell, root, INCLUDE_DIRECTORIES, header)
    libraries = _find_directory_containing(cell, root, LIBRARY_DIRECTORIES, library)
    if not include or not libraries:
        missing_file = f"lib64/{library} or lib/{library}" if include else f"include/{header}"
        if is_cross_build(cell, get_build_platform()):
            missing_file = (
                f"{library if include else header} under targets/{cell.platform.cuda_target}/"
            )
        raise UsageError(f"{root} has no {missing_file}", fix)
    return InstallDirectories(root, include, libraries)


def expand_platform_paths(cell: Cell, directories: Iterable[str]) -> list[str]:
    return [
        name.format(target=cell.platform.cuda_target, cpu=cell.platform.cpu) for name in directories
    ]


def _find_directory_containing(
    cell: Cell, root: Path, directories: Iterable[str], pattern: str
) -> Path | None:
    names = expand_platform_paths(cell, directories)
    if is_cross_build(cell, get_build_platform()):
        # The top-level directories of a toolkit that runs here are for the build platform.
        names = names[1:3] + ([] if (root / "bin/nvcc").exists() else names)
    return next((root / name for name in names if any((root / name).glob(pattern))), None)


def _require_directory(root: Path, fix: str) -> None:
    if not root.is_dir():
        raise NoToolchainError(f"the directory {root} does not exist", fix)


def _get_variable_name(component: str, cell: Cell) -> str:
    return get_directory_variable(component, cell.cuda)


def _get_absolute_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
