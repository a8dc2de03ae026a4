"""Report the download size and disk usage of the pending builds, then download their packages."""

import shutil
from collections.abc import Sequence

from cudagate.builder.build_status import PendingBuild
from cudagate.builder.toolchain.cudnn_archive import ensure_cudnn_unpacked, is_unpacked
from cudagate.builder.toolchain.setup import SHIM_WHEEL_SIZES
from cudagate.builder.wheel.pytorch import fetch_wheels, get_wheel_download_size
from cudagate.matrix.model import Matrix, Route
from cudagate.repositories.conda.package_cache import fetch_packages, get_download_size
from cudagate.repositories.pypi.download import is_wheel_cached
from cudagate.util import progress
from cudagate.util.cache import get_cache_root
from cudagate.util.errors import CannotCheckError
from cudagate.util.text import format_byte_size, format_count

# The cache stores each package both packed and unpacked. See docs/tested.md for the measurement.
_DISK_PER_BYTE_DOWNLOADED = 3.5


def report_and_download(
    pending_builds: Sequence[PendingBuild], matrix: Matrix, parallelism: int
) -> None:
    download_size = _compute_download_size(pending_builds)
    summary = f"{format_count(len(pending_builds), 'artifact')} to build, {parallelism} at a time"
    if not download_size:
        progress.log(f"{summary}; nothing to download")
        return
    disk_bytes, free_bytes = (
        download_size * _DISK_PER_BYTE_DOWNLOADED,
        shutil.disk_usage(get_cache_root()).free,
    )
    progress.log(
        f"{summary}; {format_byte_size(download_size)} to download, for about "
        f"{format_byte_size(disk_bytes)} of disk\n"
        f"the cache is {get_cache_root()}, with {format_byte_size(free_bytes)} free"
    )
    if free_bytes < disk_bytes:
        progress.log("warning: not enough disk space; free disk space, or change XDG_CACHE_HOME")
    try:
        fetch_packages(
            {package for build in pending_builds for package in build.packages.conda_packages}
        )
        for archive in dict.fromkeys(
            filter(None, (build.cell.cudnn_archive for build in pending_builds))
        ):
            ensure_cudnn_unpacked(archive, matrix)
        for build in pending_builds:
            fetch_wheels(build.packages.wheels, build.cell.torch_index)
    except CannotCheckError as error:
        progress.log(f"warning: {error.cause}; each cell now fetches its own packages")


def _compute_download_size(pending_builds: Sequence[PendingBuild]) -> int:
    size = get_download_size(
        {package for build in pending_builds for package in build.packages.conda_packages}
    )
    size += get_wheel_download_size(
        wheel for build in pending_builds for wheel in build.packages.wheels
    )
    if any(build.cell.route is not Route.NVCC for build in pending_builds):
        size += sum(
            byte_count
            for wheel, byte_count in SHIM_WHEEL_SIZES.items()
            if not is_wheel_cached(wheel)
        )
    archive_sizes = {
        archive.key: locked_archive.size
        for build in pending_builds
        if (archive := build.cell.cudnn_archive) and not is_unpacked(archive)
        if (locked_archive := build.packages.cudnn_archive)
    }
    return size + sum(archive_sizes.values())
