"""Creates $CUDAGATE_TOOLCHAIN: a cell's CUDA compiler, compiler cache, headers and cuDNN.

User-specified directories are symlinked into it, so spaces in their paths never reach a compiler.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

import cramjam
import msgspec

from cudagate.builder.inputs import compute_digest
from cudagate.builder.job import CAPTURES_DIRECTORY, BuildJob
from cudagate.builder.programs.cached_nvcc import OBJECTS_DIRECTORY, USED_KEYS_FILE
from cudagate.builder.programs.write_manifest import PLANNED_MANIFEST
from cudagate.builder.requirements import FIRST_CONDA_NVCC
from cudagate.builder.toolchain import activation
from cudagate.builder.toolchain.cross_compilation import QEMU, render_qemu_python_setup
from cudagate.builder.toolchain.custom_toolkit import (
    NoToolchainError,
    format_toolkit_setting,
    get_nvrtc_glob,
    validate_nvcc_version,
)
from cudagate.matrix.model import Matrix, Route
from cudagate.matrix.plan import Cell
from cudagate.matrix.planning_rules import get_shim_route
from cudagate.packages.metadata import CUDNN_ARCHIVE, Manifest, PackageFormat
from cudagate.repositories.conda.install import ensure_shared_env
from cudagate.repositories.conda.package import CondaPackage
from cudagate.repositories.conda.package_cache import fetch_packages
from cudagate.repositories.pypi.download import get_unpacked_wheel
from cudagate.util.cache import get_cache_directory, remove_tree
from cudagate.util.version import __version__


def uses_compiler_cache(cell: Cell, matrix: Matrix) -> bool:
    """Return whether `cell` uses the compiler cache.

    The cache requires nvcc 12 or later: older versions are not tested to list the headers of every
    arch.
    """
    is_recent_nvcc = cell.route is Route.NVCC and cell.cuda >= FIRST_CONDA_NVCC
    return matrix.build.compiler_cache and is_recent_nvcc


def link_object_cache(job: BuildJob) -> None:
    """Symlink the cell's object cache into its toolchain. Each compiler has a separate cache."""
    compiler_digest = compute_digest(
        ([package.sha256 for package in job.packages.build], job.local_tools.compute_digest())
    )
    objects_directory = _get_cache_directory(job) / compiler_digest[:16]
    objects_directory.mkdir(parents=True, exist_ok=True)
    (job.toolchain_directory / OBJECTS_DIRECTORY).symlink_to(objects_directory)
    # The PTX behind the cached objects is kept, saved and restored with them.
    (objects_directory / CAPTURES_DIRECTORY).mkdir(exist_ok=True)
    (job.toolchain_directory / CAPTURES_DIRECTORY).symlink_to(
        objects_directory / CAPTURES_DIRECTORY
    )


def prune_object_cache(job: BuildJob) -> None:
    """Delete the cached objects that `job` did not use, which leaves one build per cell."""
    (job.toolchain_directory / USED_KEYS_FILE).touch()
    used_keys, objects_directory = (
        [CAPTURES_DIRECTORY, *(job.toolchain_directory / USED_KEYS_FILE).read_text().split()],
        (job.toolchain_directory / OBJECTS_DIRECTORY).readlink(),
    )
    stale_directories = [
        directory
        for directory in _get_cache_directory(job).iterdir()
        if directory != objects_directory
    ]
    for path in (
        *stale_directories,
        *(entry for entry in objects_directory.iterdir() if entry.name not in used_keys),
    ):
        remove_tree(path)


def _get_cache_directory(job: BuildJob) -> Path:
    return get_cache_directory(OBJECTS_DIRECTORY) / job.directory.name


# The wheels that the NVRTC and clang routes need, with their sizes, which pip does not report in
# advance.
SHIM_WHEEL_SIZES = {activation.PTXAS_WHEEL: 19_516_527, activation.HEADERS_WHEEL: 875_592}
_CXX_RUNTIME = ("lib/libstdc++.so.6", "lib/libgcc_s.so.1")
_RECORDED_PACKAGES = ("python", "cudatoolkit", "cudnn", "sysroot_linux-64", "sysroot_linux-aarch64")


def prepare_toolchain(job: BuildJob) -> None:
    directory = job.toolchain_directory
    (directory / "bin").mkdir(parents=True)
    job.temp_directory.mkdir(exist_ok=True)
    _write_program_launcher(directory / "bin/cudagate-write-manifest", "write_manifest", directory)
    (directory / PLANNED_MANIFEST).write_text(json.dumps(_create_job_manifest(job).to_json()))
    lines = [
        f'export PATH="{directory}/bin:$PATH" TMPDIR={job.temp_directory}',
        *(f"export {name}={job.cores}" for name in activation.CPU_COUNT_VARIABLES),
        *{Route.NVCC: _set_up_nvcc, Route.NVRTC: _set_up_nvrtc, Route.CLANG: _set_up_clang}[
            job.cell.route
        ](job),
        activation.EXPORT_CUDA_ALIASES,
        *(_set_up_compiler_cache(job) if uses_compiler_cache(job.cell, job.matrix) else ()),
        *_set_up_host_compiler(job),
        activation.EXPORT_LINKERS,
        *(_set_up_cudnn(job) if job.cell.cudnn else ()),
        *(_set_up_cross_build(job) if job.packages.qemu else ()),
    ]
    (directory / "activate.sh").write_bytes(os.fsencode("\n".join(lines) + "\n"))


def _set_up_nvrtc(job: BuildJob) -> list[str]:
    cuda_home, local_toolkit = job.toolchain_directory / "cuda", job.local_tools.toolkit
    _link_assembler_and_headers(job, cuda_home)
    _create_symlinks(
        cuda_home / "bin", _find_package_files(job.packages.fatbinary, "bin/fatbinary")
    )
    nvrtc_files = list(
        local_toolkit.libraries.glob("libnvrtc*")
        if local_toolkit
        else _find_package_files(job.packages.host, "lib/libnvrtc*")
    )
    if not any(file.match(get_nvrtc_glob(job.cell)) for file in nvrtc_files):
        raise NoToolchainError(
            f"the channel's cudatoolkit has no NVRTC {job.cell.cuda}",
            f"set {format_toolkit_setting(job.cell)}",
        )
    # NVRTC's builtins need a C++ runtime, which a minimal system may not have.
    _create_symlinks(
        cuda_home / "nvrtc",
        [*nvrtc_files, *_find_package_files(job.packages.fatbinary, *_CXX_RUNTIME)],
    )
    _write_program_launcher(
        cuda_home / "bin/nvcc", "nvrtc_nvcc", cuda_home, libraries=cuda_home / "nvrtc"
    )
    _create_symlinks(job.toolchain_directory / "bin", [cuda_home / "bin/nvcc"])
    libraries = shlex.quote(str(local_toolkit.libraries)) if local_toolkit else '"$PREFIX/lib"'
    return [
        f"export CUDA_HOME={cuda_home} NVCC={cuda_home}/bin/nvcc",
        f"ln -sfn {libraries} {cuda_home}/lib64",
    ]


def _set_up_clang(job: BuildJob) -> list[str]:
    cuda_home = job.toolchain_directory / "cuda"
    _link_assembler_and_headers(job, cuda_home)
    (cuda_home / "bin/clang").symlink_to(
        ensure_shared_env("clang", job.packages.clang) / "bin/clang-18"
    )
    _write_program_launcher(cuda_home / "bin/nvcc", "clang_nvcc", cuda_home)
    _create_symlinks(job.toolchain_directory / "bin", [cuda_home / "bin/nvcc"])
    return [
        f"export CUDA_HOME={cuda_home} NVCC={cuda_home}/bin/nvcc",
        f'ln -sfn "$PREFIX/lib" {cuda_home}/lib64',
    ]


def _link_assembler_and_headers(job: BuildJob, cuda_home: Path) -> None:
    """Symlink ptxas, NVVM and the headers from NVIDIA's wheels into a shim's `cuda_home`."""
    assembler = get_unpacked_wheel(activation.PTXAS_WHEEL) / "nvidia/cuda_nvcc"
    runtime = get_unpacked_wheel(activation.HEADERS_WHEEL) / "nvidia/cuda_runtime"
    _create_symlinks(cuda_home / "bin", [assembler / "bin/ptxas"])
    _create_symlinks(cuda_home, [assembler / "nvvm"])
    headers = [*runtime.glob("include/*"), assembler / "include/crt"]
    if (local_toolkit := job.local_tools.toolkit) and (local_toolkit.include / "cuda.h").exists():
        headers = list(local_toolkit.include.iterdir())
    _create_symlinks(
        cuda_home / "include", (path for path in headers if not path.name.startswith("cudnn"))
    )


def _set_up_nvcc(job: BuildJob) -> list[str]:
    cuda_home, local_toolkit = job.toolchain_directory / "cuda", job.local_tools.toolkit
    if local_toolkit:
        cuda_home.mkdir()
        (cuda_home / "include").symlink_to(local_toolkit.include)
        (cuda_home / "lib64").symlink_to(local_toolkit.libraries)
        _create_symlinks(cuda_home, local_toolkit.root.iterdir())
        # Use a wrapper script: nvcc locates its components relative to argv[0].
        _write_script(job.toolchain_directory / "bin/nvcc", f'exec {cuda_home}/bin/nvcc "$@"')
        return [
            f'export CUDA_HOME={cuda_home} NVCC={cuda_home}/bin/nvcc PATH="$PATH:{cuda_home}/bin"'
        ]
    if job.cell.cuda >= FIRST_CONDA_NVCC:
        return activation.render_cuda_home_setup(str(cuda_home))
    fix = (
        f"set `toolkits.{job.cell.cuda.release}.route` to {get_shim_route(job.cell.cuda)}, set "
        f"{format_toolkit_setting(job.cell)}, or add a package with nvcc to `requirements.build`"
    )
    for prefix, packages in (("BUILD_PREFIX", job.packages.build), ("PREFIX", job.packages.host)):
        for nvcc in _find_package_files(packages, "bin/nvcc"):
            validate_nvcc_version(job.cell, nvcc, fix)
            return [f'export CUDA_HOME="${prefix}" NVCC="${prefix}/bin/nvcc"']
    raise NoToolchainError(f"no package of this cell has an nvcc {job.cell.cuda}", fix)


def _set_up_compiler_cache(job: BuildJob) -> list[str]:
    """Route nvcc calls from CMake, torch and $NVCC through the compiler cache."""
    link_object_cache(job)
    launcher, nvcc = (
        job.toolchain_directory / "bin/cudagate-cache",
        job.toolchain_directory / "bin/cached-nvcc",
    )
    _write_program_launcher(launcher, "cached_nvcc", job.toolchain_directory)
    _write_script(nvcc, f'exec {launcher} "$CUDACXX" "$@"')
    return [f"export CMAKE_CUDA_COMPILER_LAUNCHER={launcher} PYTORCH_NVCC={nvcc} NVCC={nvcc}"]


def _set_up_host_compiler(job: BuildJob) -> list[str]:
    """Put the host compiler first on PATH, where every nvcc version finds it without a flag."""
    bin_directory = job.toolchain_directory / "bin"
    if not (gxx := job.local_tools.gxx):
        return activation.render_conda_compiler_setup(str(bin_directory))
    (bin_directory / "g++").symlink_to(gxx)
    (bin_directory / "gcc").symlink_to(gxx.with_name(gxx.name.replace("g++", "gcc")))
    return [f"export CUDAHOSTCXX={bin_directory}/g++"]


def _set_up_cross_build(job: BuildJob) -> list[str]:
    qemu = ensure_shared_env("qemu", job.packages.qemu) / "bin" / QEMU
    return render_qemu_python_setup(job.cell, str(job.toolchain_directory), shlex.quote(str(qemu)))


def _set_up_cudnn(job: BuildJob) -> list[str]:
    root = job.toolchain_directory / "cudnn"
    if local_cudnn := job.cudnn_directories:
        _create_symlinks(root / "include", local_cudnn.include.glob("cudnn*"))
        _create_symlinks(root / "lib", local_cudnn.libraries.glob("libcudnn*"))
        (root / "lib64").symlink_to("lib")
    return activation.render_cudnn_exports(
        str(job.toolchain_directory), from_channel=not local_cudnn
    )


def _create_job_manifest(job: BuildJob) -> Manifest:
    cell, packages = job.cell, job.packages
    tools = {"cudagate": __version__}
    if job.format is PackageFormat.CONDA:
        tools |= {
            package.name: package.version
            for package in packages.builder
            if package.name == job.matrix.builder
        }
    tools |= {
        package.name: package.version
        for package in packages.build + packages.host
        if package.name in _RECORDED_PACKAGES
    }
    if cell.route is Route.NVRTC:
        tools["ptxas"] = activation.ASSEMBLER_VERSION
        tools["fatbinary"] = {package.name: package.version for package in packages.fatbinary}[
            "cuda-nvcc-tools"
        ]
    if cell.route is Route.CLANG:
        tools["clang"] = {package.name: package.version for package in packages.clang}["clang-18"]
        tools["ptxas"] = tools["libdevice"] = activation.ASSEMBLER_VERSION
    if packages.cudnn_archive:
        tools[CUDNN_ARCHIVE] = packages.cudnn_archive.sha256
    cudnn_sonames = []
    if (cudnn := job.cudnn_directories) and cell.cudnn:
        cudnn_sonames = sorted(
            library.name for library in cudnn.libraries.glob(f"libcudnn*.so.{cell.cudnn.major}")
        )
    return activation.create_planned_manifest(
        cell,
        job.matrix,
        tools,
        has_custom_toolkit=bool(job.local_tools.toolkit),
        cudnn_sonames=cudnn_sonames,
        keeps_ptx=bool(cell.cubins),
    )


def _write_program_launcher(
    path: Path, module: str, argument: Path, libraries: Path | None = None
) -> None:
    """Write a script that runs `module` from builder/programs with cudagate's own Python."""
    packages = [Path(__file__).parents[2], Path(cramjam.__path__[0]), Path(msgspec.__path__[0])]
    directories = [str(package.parent) for package in packages]
    code = (
        f"import sys; sys.path += {directories!a}; "
        f"from cudagate.builder.programs.{module} import main; sys.exit(main(sys.argv[1:]))"
    )
    # cudagate's Python may need the user's LD_LIBRARY_PATH, which the build does not inherit.
    library_path = ":".join(filter(None, (str(libraries or ""), os.environ.get("LD_LIBRARY_PATH"))))
    command = shlex.join([sys.executable, "-I", "-S", "-c", code, str(argument)])
    _write_script(path, f'export LD_LIBRARY_PATH={shlex.quote(library_path)}\nexec {command} "$@"')


def _write_script(path: Path, lines: str) -> None:
    path.write_bytes(os.fsencode(f"#!/bin/sh\n{lines}\n"))
    path.chmod(0o755)


def _find_package_files(packages: Iterable[CondaPackage], *patterns: str) -> list[Path]:
    directories = [cached_package.directory for cached_package in fetch_packages(packages).values()]
    return sorted(
        path for directory in directories for glob in patterns for path in directory.glob(glob)
    )


def _create_symlinks(directory: Path, targets: Iterable[Path]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for target in targets:
        if not os.path.lexists(directory / target.name):
            (directory / target.name).symlink_to(target)
