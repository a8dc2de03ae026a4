"""Installs PyTorch from pip for wheel builds, because wheel users have that build."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version as PipVersion

from cudagate.builder.lock import LockedWheel, SolveRequest
from cudagate.cuda.version import Version
from cudagate.matrix.model import Matrix
from cudagate.matrix.plan import Cell
from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.conda.solve import UnsolvableError
from cudagate.repositories.package_query import get_spec_name
from cudagate.repositories.package_set import PackageSet
from cudagate.repositories.pypi.download import extract_wheel, get_pip_arguments, run_pip_download
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.util import http, progress
from cudagate.util.cache import (
    create_scratch_directory,
    get_cache_directory,
    get_or_create_entry,
    link_or_copy,
    walk_files,
)
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import compute_file_sha256
lazy from cudagate.repositories.pypi.solve import WheelSources, solve_for_host

# The conda packages that pip's torch and its nvidia-* wheels replace.
_REPLACED_CONDA_PACKAGES = ("pytorch", "pytorch-gpu", "libtorch", "cuda-libraries-dev")
_MIN_GLIBC = Version.from_parts(2, 28)  # the oldest on which cudagate builds
_DATA_DIRECTORY = re.compile(r"^[^/]+\.data/((pure|plat)lib/)?")
# torch's headers include those of cuBLAS, cuSPARSE and cuSOLVER. Toolkit files are not overwritten.
_LINK_NVIDIA_WHEELS_SCRIPT = """\
if [ -d "$CUDA_HOME/lib64" ] && [ ! -L "$CUDA_HOME/lib64" ]; then
  for _wheel in "$PREFIX"/lib/python$PY_VER/site-packages/nvidia/*/; do
    if [ -d "$_wheel/include" ]; then cp -rsn "$_wheel/include/." "$CUDA_HOME/include/" || :; fi
    for _library in "$_wheel"/lib/lib*.so.*; do
      _name="$CUDA_HOME/lib64/$(basename "${_library%%.so.*}").so"
      if [ -f "$_library" ] && [ ! -e "$_name" ]; then ln -s "$_library" "$_name"; fi
    done
  done
fi
"""


def get_torch_solve_request(cell: Cell, matrix: Matrix) -> SolveRequest | None:
    """Return the lock key of the cell's pip packages, or None if the cell has no pip packages."""
    if not cell.torch or PackageFormat.WHEEL not in cell.get_formats(matrix):
        return None
    specs = (
        _format_torch_requirement(cell.torch),
        f"python {cell.python.release}",
        cell.platform.cpu,
    )
    return SolveRequest(specs, (cell.torch_index,) if cell.torch_index else ())


def without_conda_torch(specs: Iterable[str]) -> tuple[str, ...]:
    return tuple(spec for spec in specs if get_spec_name(spec) not in _REPLACED_CONDA_PACKAGES)


def solve_torch(cell: Cell) -> tuple[LockedWheel, ...]:
    """Return the wheels of the cell's torch and its dependencies."""
    assert cell.torch
    host = WheelHost(cell.python.release, _MIN_GLIBC, cell.platform.cpu)
    sources = WheelSources.from_pip_config()
    if cell.torch_index:
        sources = replace(sources, extra_indexes=(cell.torch_index, *sources.extra_indexes))
    with progress.track_task(f"solving {_format_torch_requirement(cell.torch)} for pip"):
        solution = solve_for_host(host, [_format_torch_requirement(cell.torch)], sources)
        torch_version = _get_solved_torch_version(solution, cell)
        if torch_version.local and not torch_version.local.startswith(f"cu{cell.cuda.major}"):
            # A local version such as +cpu takes precedence over the public one on any pip index.
            solution = solve_for_host(host, [f"torch==={torch_version.public}"], sources)
    wheels = (
        LockedWheel(build.file, build.sha256 or "", _get_file_size(build))
        for build in solution.builds
    )
    return tuple(sorted(wheels, key=lambda wheel: wheel.file))


def get_wheel_download_size(wheels: Iterable[LockedWheel]) -> int:
    return sum(wheel.size for wheel in set(wheels) if not _get_cache_entry(wheel).is_dir())


def fetch_wheels(wheels: Iterable[LockedWheel], index: str) -> list[Path]:
    """Return the read-only cache directory of each unpacked wheel, downloading it if necessary."""
    return [_ensure_wheel_unpacked(wheel, index) for wheel in wheels]


def install_torch(wheels: Sequence[LockedWheel], cell: Cell, prefix: Path) -> str:
    """Link `wheels` into `prefix`, and return bash that adds their headers to $CUDA_HOME.

    Packages that conda has already installed, such as setuptools, are not replaced.
    """
    site_packages = prefix / cell.site_packages
    installed_names = {_parse_project_name(path.name) for path in site_packages.glob("*-info")}
    missing_wheels = [
        wheel for wheel in wheels if _parse_project_name(wheel.file) not in installed_names
    ]
    for directory in fetch_wheels(missing_wheels, cell.torch_index):
        for file in walk_files(directory):
            target = site_packages / _DATA_DIRECTORY.sub("", os.path.relpath(file.path, directory))
            if not target.exists():  # NVIDIA's wheels share their __init__.py
                target.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(Path(file.path), target)
    return _LINK_NVIDIA_WHEELS_SCRIPT


def _format_torch_requirement(torch: Version) -> str:
    return f"torch=={torch}" if len(torch.parts) > 2 else f"torch=={torch}.*"


def _get_solved_torch_version(solution: PackageSet, cell: Cell) -> PipVersion:
    for build in solution.builds:
        if build.name == "torch":
            return PipVersion(build.version)
    raise UnsolvableError(
        f"no index has a wheel of torch {cell.torch} for Python {cell.python}",
        "list another version under `axes.torch`, or set `wheel.torch_index`",
    )


def _get_file_size(build: PublishedBuild) -> int:
    path = http.get_local_path(build.url)
    return build.size or (path.stat().st_size if path else 0)


def _parse_project_name(file_name: str) -> str:
    return canonicalize_name(file_name.partition("-")[0])


def _get_cache_entry(wheel: LockedWheel) -> Path:
    return get_cache_directory("wheels") / f"{wheel.file.removesuffix('.whl')}-{wheel.sha256[:12]}"


def _ensure_wheel_unpacked(wheel: LockedWheel, index: str) -> Path:
    def download_and_unpack_wheel(directory: Path) -> None:
        requirement, options = get_pip_arguments(wheel.file)
        with create_scratch_directory() as download_directory:
            index_options = ["--extra-index-url", index] if index else []
            run_pip_download(
                [requirement.replace("==", "===")], download_directory, [*options, *index_options]
            )
            (file,) = download_directory.glob("*.whl")
            if wheel.sha256 not in ("", actual_sha256 := compute_file_sha256(file)):
                raise CannotCheckError(
                    f"pip fetched {file.name} with sha256 {actual_sha256}, "
                    f"and the lock has {wheel.file} with {wheel.sha256}",
                    "check pip's indexes; if they are correct, run `cudagate lock --update`",
                )
            extract_wheel(file, directory)

    return get_or_create_entry(_get_cache_entry(wheel), wheel.file, download_and_unpack_wheel)
