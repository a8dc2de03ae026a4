"""Lists the packages of a conda channel, from current or cached repodata."""

import hashlib
import json
import mmap
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urljoin
lazy from compression import zstd

lazy import rattler
lazy from rattler import PackageFormatSelection, RepoDataRecord, SparseRepoData

from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.candidates import (
    FileLocation,
    PublishedBuild,
    SourceAddress,
    is_link_allowed,
    to_url,
)
from cudagate.repositories.conda.config import (
    NO_DEFAULTS,
    Channel,
    load_conda_config,
    resolve_channels,
)
from cudagate.repositories.conda.download import (
    NotFoundError,
    download_from_channel,
    get_file_location,
)
from cudagate.repositories.conda.package import SUBDIR
from cudagate.util import http, progress
from cudagate.util.cache import (
    create_scratch_directory,
    get_cache_directory,
    get_entry_lock_path,
    remove_tree,
)
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import acquire_lock
from cudagate.util.text import format_list

CACHE_TTL_SECONDS = 3600
_BASE_URL = re.compile(rb'"base_url"\s*:\s*("(?:[^"\\]|\\.)*")')
_PROCESS_START_TIME = time.time()


def get_repodata_path(
    channel: Channel, subdir: str, *, refresh: bool = False, accept_stale: bool = True
) -> Path | None:
    """Return the path of repodata.json, or None if `channel` has no `subdir`.

    With `refresh`, a copy cached before this process started is fetched again.
    """
    if directory := http.get_local_path(channel.urls[0]):
        path = directory / subdir / "repodata.json"
        return path if path.is_file() else None
    key = hashlib.sha256(" ".join(channel.urls).encode()).hexdigest()[:16]
    path = get_cache_directory("repodata") / f"{key}-{subdir}.json"
    with acquire_lock(get_entry_lock_path(path), f"the index of {channel.name}"):
        min_mtime = _PROCESS_START_TIME if refresh else time.time() - CACHE_TTL_SECONDS
        if not path.exists() or path.stat().st_mtime < min_mtime:
            try:
                fetch_repodata(channel, subdir, path)
            except NotFoundError:
                path.unlink(missing_ok=True)
                return None
            except CannotCheckError as error:
                if not (accept_stale and path.exists()):
                    raise
                progress.log(f"{error.cause}; using the index from the cache")
    return path


def find_base_url(channel: Channel, subdir: str) -> str | None:
    """Return the directory of the packages of `subdir`, if its repodata names one (CEP 15)."""
    if not (path := get_repodata_path(channel, subdir)):
        return None
    # rattler does not expose the value, and parsing a large channel's JSON takes seconds.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        match = _BASE_URL.search(data)
        base_url = json.loads(match[1]) if match else ""
    if not base_url:
        return None
    url: str = urljoin(f"{channel.urls[0]}/{subdir}/", base_url).rstrip("/")
    if not is_link_allowed(channel.urls[0], url):
        raise CannotCheckError(
            f"the base_url of the channel {channel.name} is not an HTTP URL",
            "ask the channel's maintainer to correct it",
        )
    return url


def fetch_repodata(channel: Channel, subdir: str, path: Path) -> None:
    """Download the current repodata to `path`. Raises NotFoundError if there is none."""
    staging_directory = path.with_name(f".{path.name}.part")
    remove_tree(staging_directory)
    staging_directory.mkdir()
    compressed_path, uncompressed_path = (
        staging_directory / "repodata.json.zst",
        staging_directory / "repodata.json",
    )
    try:
        try:
            download_from_channel(channel, f"{subdir}/{compressed_path.name}", compressed_path)
            with zstd.open(compressed_path) as source, uncompressed_path.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
            is_valid = _is_repodata(uncompressed_path)
        except NotFoundError, EOFError, zstd.ZstdError:
            is_valid = False
        except http.HttpError as error:
            if not error.may_be_missing:
                raise
            is_valid = False
        if not is_valid:
            _download_uncompressed(channel, subdir, uncompressed_path)
            if not _is_repodata(uncompressed_path):
                raise CannotCheckError(
                    f"the channel {channel.name} returned a response that is not a package index",
                    "check the URL, and whether a proxy or a login page intercepts the request",
                )
        uncompressed_path.replace(path)
    finally:
        remove_tree(staging_directory)


def _download_uncompressed(channel: Channel, subdir: str, target: Path) -> None:
    try:
        download_from_channel(channel, f"{subdir}/repodata.json", target)
    except http.HttpError as error:
        # A 403 means a missing subdir only if another subdir of the channel is readable.
        other_subdirs = {"noarch", SUBDIR} - {subdir}
        if error.may_be_missing and any(
            _is_subdir_readable(channel, name, target) for name in other_subdirs
        ):
            raise NotFoundError(f"the channel {channel.name} has no {subdir}") from None
        raise


def _is_subdir_readable(channel: Channel, subdir: str, target: Path) -> bool:
    try:
        download_from_channel(channel, f"{subdir}/repodata.json", target)
    except CannotCheckError:
        return False
    return True


def _is_repodata(path: Path) -> bool:
    try:
        rattler.SparseRepoData(rattler.Channel("any"), "noarch", path).close()
    except OSError:
        return False
    return True


PATCH_FILE = "patch_instructions.json"
_REVOKED_MARKER = "package_has_been_revoked"
_PLACEHOLDER_URL = "https://channel.invalid/root/"  # keeps credentials away from rattler


class NoChannelError(CannotCheckError):
    """The server responds, but has no repodata at the channel's URL."""


class CondaChannel:
    format: PackageFormat = PackageFormat.CONDA

    def __init__(self, channel: Channel, address: SourceAddress, subdirs: Sequence[str]) -> None:
        self._channel = channel
        self.address = address
        self.subdirs = tuple(dict.fromkeys((*subdirs, "noarch")))

    @property
    def url(self) -> str:
        """The channel's URL including credentials, for a solver."""
        return self._channel.urls[0]

    @property
    def local_directory(self) -> Path | None:
        """The channel's directory, or None if the channel is remote."""
        return http.get_local_path(self._channel.urls[0])

    def list_names(self) -> list[str]:
        return sorted(
            {name for index in self.repodata_by_subdir.values() for name in index.package_names()}
        )

    def list_builds(self, name: str) -> list[PublishedBuild]:
        builds = []
        for subdir, index in self.repodata_by_subdir.items():
            try:
                records = index.load_records(name.lower(), PackageFormatSelection.BOTH)
                removed_files = {entry.file_name for entry in index.load_removed(name.lower())}
            except OSError as error:
                raise CannotCheckError(
                    f"{self.address} has a corrupt record of {name} in {subdir}: {error}",
                    "ask the channel's maintainer to reindex it",
                ) from None
            builds += [
                _convert_record(record, subdir)
                for record in records
                if record.file_name not in removed_files
            ]
        return builds

    def locate_file(self, build: PublishedBuild) -> FileLocation | None:
        is_in_channel = build.url.startswith(_PLACEHOLDER_URL)
        return (
            get_file_location(self._channel, build.url.removeprefix(_PLACEHOLDER_URL))
            if is_in_channel
            else None
        )

    def download_file(self, build: PublishedBuild, target: Path) -> None:
        if not build.url.startswith(_PLACEHOLDER_URL):  # the repodata sets another base_url
            if not is_link_allowed(self._channel.urls[0], build.url):
                raise CannotCheckError(f"{self.address} has no HTTP URL for {build.file}")
            http.download_file(build.url, target, verify=load_conda_config().ssl_verify)
            return
        try:
            download_from_channel(
                self._channel, build.url.removeprefix(_PLACEHOLDER_URL), target, size=build.size
            )
        except NotFoundError:
            raise CannotCheckError(
                f"{self.address} lists {build.file}, and does not have it",
                "ask the channel's maintainer to upload the file or to reindex the channel",
            ) from None

    def list_withdrawn_files(self, subdir: str) -> list[str]:
        """Return the file names that the channel's repodata patches have already removed."""
        return sorted(entry.file_name for entry in self.repodata_by_subdir[subdir].load_removed())

    def fetch_patch_instructions(self, subdir: str) -> dict[str, Any]:
        """Return the patch instructions of `subdir`, or {} if absent, as on most servers."""
        with create_scratch_directory() as directory:
            try:
                download_from_channel(
                    self._channel, f"{subdir}/{PATCH_FILE}", directory / PATCH_FILE
                )
                document = json.loads((directory / PATCH_FILE).read_bytes())
            except NotFoundError:
                return {}
            except http.HttpError as error:
                if error.may_be_missing:
                    return {}
                raise
            except ValueError:
                document = None
        if not isinstance(document, dict) or document.get("patch_instructions_version", 1) != 1:
            raise CannotCheckError(
                f"the {subdir}/{PATCH_FILE} of {self.address} is not a patch file of version 1",
                "pass --no-patches, and withdraw the broken builds manually",
            )
        return document

    @cached_property
    def repodata_by_subdir(self) -> dict[str, SparseRepoData]:
        """The repodata of each subdir, memory-mapped so that the files can be deleted early."""
        indexes = {}
        with create_scratch_directory() as directory:
            for subdir in self.subdirs:
                path = directory / f"{subdir}.json"
                try:
                    fetch_repodata(self._channel, subdir, path)
                except NotFoundError:
                    continue
                indexes[subdir] = rattler.SparseRepoData(
                    rattler.Channel(_PLACEHOLDER_URL), subdir, path
                )
        if not indexes:
            raise NoChannelError(
                f"{self.address} is not a conda channel: it has no repodata.json in "
                f"{format_list(self.subdirs)}",
                "check the channel's name or URL; a private channel also requires your credentials",
            )
        return indexes


def open_channels(locations: Iterable[str], subdirs: Sequence[str]) -> list[CondaChannel]:
    """Open channels by name, URL or path. An empty string selects the channels in .condarc."""
    channels = []
    for requested_location in locations:
        for location in [requested_location] if requested_location else _get_configured_channels():
            if (
                "://" in location
                or location.startswith(("/", ".", "~"))
                or _is_channel_directory(location)
            ):
                location = to_url(location)
            address = SourceAddress.from_location(location, configured=not requested_location)
            channels += [
                CondaChannel(channel, address, subdirs) for channel in resolve_channels(location)
            ]
    return channels


def _get_configured_channels() -> list[str]:
    if locations := [
        location for location in load_conda_config().channels if location != NO_DEFAULTS
    ]:
        return locations
    raise UsageError(
        "your conda configuration lists no channels", "specify a channel: --channel conda-forge"
    )


def _is_channel_directory(location: str) -> bool:
    return any(Path(location).glob("*/repodata.json*"))


def _convert_record(record: RepoDataRecord, subdir: str) -> PublishedBuild:
    return PublishedBuild(
        format=PackageFormat.CONDA,
        name=record.name.normalized,
        version=str(record.version),
        build=str(record.build),
        build_number=record.build_number,
        file=record.file_name,
        url=record.url,
        sha256=record.sha256.hex() if record.sha256 else None,
        md5=record.md5.hex() if record.md5 else None,
        size=record.size,
        uploaded=record.timestamp,
        withdrawn="revoked" if _REVOKED_MARKER in record.depends else "",
        subdir=subdir,
        requirements=(*record.depends, *record.constrains),
        constrains=tuple(record.constrains),
    )
