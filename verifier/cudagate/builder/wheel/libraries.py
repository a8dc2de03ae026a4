"""The provider of each library that a wheel links, on a user's machine and during tests."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from cudagate.binary.reader import read_binary
from cudagate.builder.environments import BUILD_VIRTUAL_PACKAGES, LockResolver, resolve_channels
from cudagate.builder.lock import Lock
from cudagate.builder.requirements import get_conda_requirements
from cudagate.builder.toolchain.cudnn_archive import ensure_cudnn_unpacked
from cudagate.builder.toolchain.custom_toolkit import (
    apply_toolkit_overrides,
    find_library_directories,
)
from cudagate.cuda.libraries import is_system_library
from cudagate.cuda.version import Version
from cudagate.matrix.model import Matrix
from cudagate.matrix.plan import Cell
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.providers import NvidiaComponent, find_component, find_provider, is_framework
from cudagate.packages.requirements import Requirement
from cudagate.repositories.conda.package_cache import fetch_packages
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.cache import Workspace, link_or_copy

# The first CUDA that has each nvidia-<name> wheel. Sources: the versions of the wheels, and the
# requirements of NVIDIA's cuda-toolkit metapackage.
_FIRST_CUDA = {
    **dict.fromkeys(
        ("cuda-runtime", "cuda-nvrtc", "cuda-cupti", "nvtx"), Version.from_parts(11, 7)
    ),
    **dict.fromkeys(
        ("cublas", "cufft", "curand", "cusolver", "cusparse"), Version.from_parts(11, 7)
    ),
    **dict.fromkeys(("cudnn", "nccl"), Version.from_parts(11, 7)),
    **dict.fromkeys(("npp", "nvjpeg"), Version.from_parts(11, 8)),
    "nvjitlink": Version.from_parts(12, 0),
    "nvfatbin": Version.from_parts(12, 4),
    "cufile": Version.from_parts(12, 6),
}
_FIRST_CUDNN = Version.from_parts(8, 5)
_VERSIONED_LIKE_CUDA = {"cuda-runtime", "cuda-nvrtc", "cuda-cupti", "nvtx", "nvjitlink", "nvfatbin"}
_FIRST_SHARED_LAYOUT_CUDA = 13  # wheels drop -cuNN and share nvidia/cuNN/lib
_FRAMEWORK_DIRECTORIES = {"torch": "torch/lib", "tensorflow": "tensorflow"}


@dataclass(frozen=True, kw_only=True)
class ExternalLibrary:
    """A library that is not bundled in the wheel. If no field is set, the driver provides it."""

    directory: str = ""  # relative to site-packages
    requirement: str = ""  # to add to Requires-Dist
    provided: bool = False  # the system must provide it


@dataclass(frozen=True, kw_only=True)
class WheelContext:
    cuda: Version
    cudnn: Version | None  # of the header that the build used
    declared: Sequence[Requirement]  # the project's own Requires-Dist
    provided: Sequence[str]  # globs from matrix.yaml


def classify_library(soname: str, file_name: str, context: WheelContext) -> ExternalLibrary | None:
    """Return how users obtain the library `soname`, or None if auditwheel may bundle it.

    `file_name` is the file that `soname` resolved to in the build, such as libcufft.so.11.4.1.4.
    """
    if is_system_library(soname) and soname.startswith(("libcuda", "libnv")):
        return ExternalLibrary()
    if any(fnmatchcase(soname, pattern) for pattern in context.provided):
        return ExternalLibrary(provided=True)
    component = find_component(soname)
    provider = find_provider(
        soname, [requirement for requirement in context.declared if requirement.is_required]
    )
    if not component:
        return (
            ExternalLibrary(directory=_FRAMEWORK_DIRECTORIES.get(provider.name, ""))
            if provider
            else None
        )
    if provider:
        return ExternalLibrary(directory=_get_library_directory(component, context.cuda))
    if versions := _get_version_specifier(component, file_name, context):
        name = _get_wheel_name(component, context.cuda)
        return ExternalLibrary(
            directory=_get_library_directory(component, context.cuda), requirement=name + versions
        )
    return ExternalLibrary(provided=True)


def _uses_shared_layout(component: NvidiaComponent, cuda: Version) -> bool:
    return component.in_toolkit and cuda.major >= _FIRST_SHARED_LAYOUT_CUDA


def _get_wheel_name(component: NvidiaComponent, cuda: Version) -> str:
    return f"nvidia-{component.wheel}" + (
        "" if _uses_shared_layout(component, cuda) else f"-cu{cuda.major}"
    )


def _get_library_directory(component: NvidiaComponent, cuda: Version) -> str:
    if _uses_shared_layout(component, cuda):
        return f"nvidia/cu{cuda.major}/lib"
    return component.wheel_directories[0]


def _get_version_specifier(
    component: NvidiaComponent, file_name: str, context: WheelContext
) -> str:
    """Return the version specifier to require, or an empty string if NVIDIA has no such wheel.

    It pins the minor release of the build, because a later one may drop a declared GPU, as cuDNN
    9.11 dropped Volta.
    """
    first_cuda = _FIRST_CUDA.get(component.wheel)
    if not first_cuda or context.cuda.release < first_cuda:
        return ""
    match = re.search(r"\.so\.(\d+\.\d+)\.\d", file_name)
    built_version = Version.parse(match[1]) if match else None
    if component.wheel in _VERSIONED_LIKE_CUDA:
        built_version = context.cuda
    elif component.wheel == "cudnn":
        built_version = context.cudnn or built_version
        if built_version and built_version < _FIRST_CUDNN:
            return ""
    if not built_version:
        return ""
    major, minor = built_version.release.parts
    if component.wheel != "cudnn" and any(map(is_framework, context.declared)):
        return f"=={major}.*"  # torch pins these exactly, and two pins would not resolve
    return f"=={major}.{minor}.*"


def stage_provided_libraries(
    cell: Cell, matrix: Matrix, sonames: Iterable[str], directory: Path
) -> tuple[str, ...]:
    """Populate `directory` for use in LD_LIBRARY_PATH, and return the library names in it.

    It receives only the libraries that match the `sonames` globs and their transitive dependencies,
    so a library that the wheel did not declare is still missing.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if not (patterns := tuple(sonames)):
        return ()
    available_libraries = _find_host_libraries(apply_toolkit_overrides(cell), matrix)
    queue = [
        name for name in available_libraries if any(fnmatchcase(name, glob) for glob in patterns)
    ]
    staged_libraries: dict[str, Path] = {}
    names_by_file: dict[Path, str] = {}
    while queue:
        name = queue.pop()
        if name in staged_libraries or name not in available_libraries:
            continue
        file = staged_libraries[name] = available_libraries[name].resolve()
        (directory / name).unlink(missing_ok=True)
        if file in names_by_file:
            (directory / name).symlink_to(names_by_file[file])
            continue
        names_by_file[file] = name
        link_or_copy(file, directory / name)  # not a symlink: it may be sent to another host
        binary = read_binary(file, device_code=False)
        queue += binary.host.needed if binary and binary.host else ()
        if component := find_component(name):  # cuDNN and NVRTC dlopen their other libraries
            queue += [
                sibling for sibling in available_libraries if find_component(sibling) is component
            ]
    return tuple(sorted(staged_libraries))


def _find_host_libraries(cell: Cell, matrix: Matrix) -> dict[str, Path]:
    """Return the shared libraries of the cell's host environment, keyed by file name.

    User-specified directories take precedence.
    """
    lock = Lock.from_file(Workspace.from_matrix_file(matrix.file).lock)
    if matrix.is_external:  # an external build has no lock file
        specs = get_conda_requirements(cell, matrix).host
        cached_packages = fetch_packages(
            solve_environment(
                specs, resolve_channels(matrix), virtual_packages=BUILD_VIRTUAL_PACKAGES
            )
        )
    else:
        cached_packages = fetch_packages(
            LockResolver(lock, matrix)
            .resolve_packages(cell)
            .select_for_format(PackageFormat.WHEEL)
            .host
        )
    directories = [
        *find_library_directories(cell, matrix),
        *(package.directory / "lib" for package in cached_packages.values()),
    ]
    if cell.cudnn_archive:
        directories.insert(0, ensure_cudnn_unpacked(cell.cudnn_archive, matrix).libraries)
    return {
        path.name: path
        for directory in reversed(directories)
        for path in directory.glob("*.so*")
        if path.is_file() and not is_system_library(path.name)
    }
