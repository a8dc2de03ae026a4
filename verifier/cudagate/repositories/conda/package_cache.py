"""The conda package cache: each package is downloaded, verified, transmuted and extracted once.

Entries are keyed by sha256, so two builds with the same file name never collide.
"""

import copy
import errno
import hashlib
import io
import json
import os
import shutil
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
lazy from compression import zstd

lazy import indexed_bzip2
lazy from rattler.package_streaming import extract

from cudagate.repositories.conda.config import Channel, find_channel
from cudagate.repositories.conda.download import (
    MIN_PROGRESS_BAR_SIZE,
    NotFoundError,
    add_cancellation_check,
    download_from_channel,
)
from cudagate.repositories.conda.index import find_base_url
from cudagate.repositories.conda.package import CondaPackage
from cudagate.util import http, progress
from cudagate.util.cache import (
    get_cache_directory,
    get_entry_lock_path,
    link_or_copy,
    stage_directory,
    walk_files,
)
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import acquire_lock, compute_file_sha256
from cudagate.util.text import format_byte_size, format_count

_CHUNK_SIZE = 1 << 20
_EPOCH = (1980, 1, 1, 0, 0, 0)


class _ProgressReader:
    """A file wrapper that reports progress per read, since one member can dominate a package."""

    def __init__(self, decompressed_stream: Any, on_progress: Callable[[int], None]) -> None:
        self._decompressed, self._on_progress, self._reported_bytes = (
            decompressed_stream,
            on_progress,
            0,
        )

    def read(self, size: int) -> bytes:
        position = max(self._decompressed.tell_compressed() // 8, self._reported_bytes)
        self._on_progress(position - self._reported_bytes)
        self._reported_bytes = position
        return bytes(self._decompressed.read(size))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decompressed, name)


def transmute_package(
    source: Path, target: Path, stem: str, on_progress: Callable[[int], None]
) -> None:
    """Repack `source` as `target`.

    `on_progress` receives the size of each processed chunk, and may raise to cancel.
    """
    info_bytes = io.BytesIO()
    core_count = min(len(os.sched_getaffinity(0)), 8)
    with (
        indexed_bzip2.open(str(source), parallelization=core_count) as decompressed_stream,
        tarfile.TarFile(fileobj=_ProgressReader(decompressed_stream, on_progress)) as source_tar,
        zipfile.ZipFile(target, "w") as target_zip,
    ):
        target_zip.writestr(
            _make_zip_info("metadata.json"), json.dumps({"conda_pkg_format_version": 2})
        )
        with (
            target_zip.open(
                _make_zip_info(f"pkg-{stem}.tar.zst"), "w", force_zip64=True
            ) as zip_member,
            zstd.open(zip_member, "w", level=1) as stream,
            tarfile.TarFile(fileobj=stream, mode="w", copybufsize=_CHUNK_SIZE) as payload_tar,
            tarfile.TarFile(fileobj=info_bytes, mode="w") as info_tar,
        ):
            for member in source_tar:
                destination = info_tar if _is_info_member(member.name) else payload_tar
                if member.islnk() and _is_info_member(member.linkname) != _is_info_member(
                    member.name
                ):
                    member = _dereference_hard_link(member, source_tar)
                destination.addfile(
                    member, source_tar.extractfile(member) if member.isreg() else None
                )
        target_zip.writestr(
            _make_zip_info(f"info-{stem}.tar.zst"), zstd.compress(info_bytes.getvalue(), 1)
        )


def _make_zip_info(name: str) -> zipfile.ZipInfo:
    return zipfile.ZipInfo(name, _EPOCH)


def _is_info_member(name: str) -> bool:
    return name.removeprefix("./").split("/")[0] == "info"


def _dereference_hard_link(link: tarfile.TarInfo, archive: tarfile.TarFile) -> tarfile.TarInfo:
    """Convert a hard link to a regular file, because a link cannot span the two output archives."""
    member = copy.copy(archive.getmember(link.linkname))
    member.name = link.name
    return member


_MAX_PARALLEL_DOWNLOADS = 4


@dataclass(frozen=True)
class CachedPackage:
    package: CondaPackage
    archive: Path  # always a .conda
    sha256: str  # of `archive`; differs from the package's for a .tar.bz2
    md5: str
    directory: Path  # unpacked files; read-only, since environments hard-link them


def get_download_size(packages: Iterable[CondaPackage]) -> int:
    """Return the number of bytes that `fetch_packages` would download."""
    return sum(package.size for package in _select_uncached(packages))


def fetch_packages(packages: Iterable[CondaPackage]) -> dict[CondaPackage, CachedPackage]:
    requested_packages = sorted(set(packages), key=lambda package: -package.size)
    cached_packages = {
        package: cached_package
        for package in requested_packages
        if (cached_package := _get_verified_package(package))
    }
    missing_packages = [package for package in requested_packages if package not in cached_packages]
    if downloads := _select_uncached(missing_packages):
        size = format_byte_size(sum(package.size for package in downloads))
        progress.show_status(f"downloading {format_count(len(downloads), 'conda package')}, {size}")
    if not missing_packages:
        return cached_packages
    cancel_event, pool = threading.Event(), ThreadPoolExecutor(_MAX_PARALLEL_DOWNLOADS)
    with progress.track_task(
        "fetching packages", sum(package.size for package in missing_packages)
    ) as advance:
        try:
            for future in as_completed(
                [pool.submit(_fetch_package, package, cancel_event) for package in missing_packages]
            ):
                cached_package = future.result()
                cached_packages[cached_package.package] = cached_package
                advance(cached_package.package.size)
        finally:
            cancel_event.set()
            pool.shutdown(cancel_futures=True)
    return cached_packages


def ensure_package_unpacked(package: CondaPackage) -> Path:
    return fetch_packages([package])[package].directory


def _select_uncached(packages: Iterable[CondaPackage]) -> list[CondaPackage]:
    return [
        package
        for package in set(packages)
        if not package.file and not (_get_cache_entry(package) / "entry.json").exists()
    ]


def _get_cache_entry(package: CondaPackage) -> Path:
    return get_cache_directory("packages") / f"{package.name}-{package.sha256[:24]}"


def _read_cache_entry(package: CondaPackage) -> tuple[CachedPackage, str] | None:
    entry = _get_cache_entry(package)
    try:
        metadata = json.loads((entry / "entry.json").read_bytes())
        archive, directory = entry / f"{package.file_stem}.conda", entry / package.file_stem
        return CachedPackage(
            package, archive, metadata["sha256"], metadata["md5"], directory
        ), metadata["files"]
    except OSError, ValueError, KeyError, TypeError:
        return None


def _get_verified_package(package: CondaPackage) -> CachedPackage | None:
    """Return the cached package, or None if it is missing or was modified through a hard link."""
    try:
        cache_record = _read_cache_entry(package)
        return (
            cache_record[0]
            if cache_record and _compute_fingerprint(_get_cache_entry(package)) == cache_record[1]
            else None
        )
    except OSError:
        return None


def _compute_fingerprint(entry: Path) -> str:
    prefix_length, lines = len(str(entry)), []
    for file in walk_files(entry):
        name, status = file.path[prefix_length:], file.stat(follow_symlinks=False)
        if name != "/entry.json":
            # Use whole seconds, and no time for symlinks: only that survives a CI cache's tar.
            mtime = 0 if file.is_symlink() else int(status.st_mtime)
            lines.append(f"{name} {status.st_size} {mtime}")
    return hashlib.sha256(os.fsencode("\n".join(sorted(lines)))).hexdigest()


def _fetch_package(package: CondaPackage, cancel_event: threading.Event) -> CachedPackage:
    entry = _get_cache_entry(package)
    with acquire_lock(get_entry_lock_path(entry), package.file_stem):
        if cached_package := _get_verified_package(package):
            return cached_package
        with stage_directory(entry) as staging_directory:
            archive = staging_directory / f"{package.file_stem}.conda"
            if not _reuse_archive(package, archive):
                _download_as_conda(package, archive, cancel_event)
            sha256, md5 = _unpack_archive(archive, staging_directory / package.file_stem)
            _repair_linked_files(entry / package.file_stem, staging_directory / package.file_stem)
            metadata = {
                "sha256": sha256,
                "md5": md5,
                "files": _compute_fingerprint(staging_directory),
            }
            (staging_directory / "entry.json").write_text(json.dumps(metadata))
        cache_record = _read_cache_entry(package)
        assert cache_record
        return cache_record[0]


def _repair_linked_files(damaged_directory: Path, intact_directory: Path) -> None:
    """Rewrite each modified file in place, since environments have hard links to its inode."""
    for file in walk_files(intact_directory) if damaged_directory.exists() else ():
        damaged_path = damaged_directory / Path(file.path).relative_to(intact_directory)
        with suppress(OSError):  # removed, or a running program
            actual, expected = damaged_path.lstat(), file.stat(follow_symlinks=False)
            is_intact = (actual.st_size, actual.st_mtime) == (expected.st_size, expected.st_mtime)
            if actual.st_nlink > 1 and not file.is_symlink() and not is_intact:
                damaged_path.chmod(0o700)
                shutil.copy2(file.path, damaged_path)


def _reuse_archive(package: CondaPackage, archive: Path) -> bool:
    """Link the archive of a corrupt cache entry to `archive` if its sha256 is still valid.

    Return whether the archive was linked.
    """
    cache_record = _read_cache_entry(package)
    if not cache_record:
        return False
    progress.log(f"the cached copy of {package.file_stem} was changed; restoring it")
    cached_package = cache_record[0]
    if (
        not cached_package.archive.is_file()
        or compute_file_sha256(cached_package.archive) != cached_package.sha256
    ):
        return False
    link_or_copy(cached_package.archive, archive)
    return True


def _download_package(
    package: CondaPackage, target: Path, check_cancelled: Callable[[], None]
) -> None:
    channel = find_channel(package.channel, package.channels)
    download = partial(
        download_from_channel,
        target=target,
        sha256=package.sha256,
        size=package.size,
        check_cancelled=check_cancelled,
    )
    try:
        download(channel, f"{package.subdir}/{package.filename}")
    except (NotFoundError, http.HttpError) as error:
        # A lock file has no URLs, and the repodata is too large to fetch for every install.
        is_missing = not isinstance(error, http.HttpError) or error.may_be_missing
        if not (is_missing and (base_url := find_base_url(channel, package.subdir))):
            raise
        download(Channel(channel.name, (base_url,)), package.filename)


def _download_as_conda(package: CondaPackage, archive: Path, cancel_event: threading.Event) -> None:
    def check_cancelled(_count: int = 0) -> None:
        if cancel_event.is_set():
            raise CancelledError

    download_path = archive.with_name("download")
    if package.file:
        shutil.copyfile(package.file, download_path)
        if compute_file_sha256(download_path) != package.sha256:
            raise _make_file_changed_error(package)
    else:
        _download_package(package, download_path, check_cancelled)
    if package.filename.endswith(".conda"):
        download_path.rename(archive)
        return
    try:
        if package.size < MIN_PROGRESS_BAR_SIZE:
            transmute_package(download_path, archive, package.file_stem, check_cancelled)
        else:
            with progress.track_task(f"transmuting {package.file_stem}", package.size) as advance:
                transmute_package(
                    download_path,
                    archive,
                    package.file_stem,
                    add_cancellation_check(advance, check_cancelled),
                )
    except (tarfile.TarError, RuntimeError, ValueError, KeyError, EOFError) as error:
        raise _make_unpack_error(package.filename, error) from None
    download_path.unlink()


def unpack_local_package(package: CondaPackage, directory: Path) -> None:
    """Unpack a local package outside the cache, so that builds do not grow the cache."""
    assert package.file
    if _unpack_archive(package.file, directory)[0] != package.sha256:
        raise _make_file_changed_error(package)


def _make_file_changed_error(package: CondaPackage) -> CannotCheckError:
    return CannotCheckError(f"{package.file} changed while it was in use", "run the command again")


def _unpack_archive(archive: Path, directory: Path) -> tuple[str, str]:
    """Unpack an archive, and return the sha256 and md5 of the bytes that were read."""
    try:
        sha256, md5 = extract(archive, directory)
    except Exception as error:  # rattler reports no errno, so check the free space
        if shutil.disk_usage(archive.parent).free < 1 << 20 or "os error 28" in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory)) from None
        raise _make_unpack_error(archive.name, error) from None
    return sha256.hex(), md5.hex()


def _make_unpack_error(name: str, error: Exception) -> CannotCheckError:
    return CannotCheckError(
        f"{name} cannot be unpacked: {error}",
        "check the free disk space; if there is enough, the package itself is corrupt",
    )
