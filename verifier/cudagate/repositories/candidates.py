"""The files that a channel or an index lists, and their redacted URLs."""

import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable
from urllib.parse import SplitResult, urlsplit

from packaging.tags import Tag
lazy import rattler
lazy from packaging.version import Version

from cudagate.packages.metadata import PackageFormat
from cudagate.packages.wheel_variants import get_variant_label
from cudagate.util.errors import UsageError
from cudagate.util.http import is_url, redact_urls


@dataclass(frozen=True)
class SourceAddress:
    text: str  # a channel's name, or a URL with no credentials
    had_credentials: bool = False
    configured: bool = False  # the installer's own configuration lists it
    is_listed: bool = True  # False: a directory with no index, addressable only by URL

    @classmethod
    def from_location(cls, location: str, *, configured: bool = False) -> SourceAddress:
        if "://" not in location:
            return cls(location, configured=configured)
        public_url = strip_credentials(location)
        return cls(
            public_url.rstrip("/"), public_url.rstrip("/") != location.rstrip("/"), configured
        )

    def __str__(self) -> str:
        return self.text


def to_url(location: str) -> str:
    """Convert a URL or a path to a URL without a trailing slash."""
    if "://" not in location:
        return Path(os.path.abspath(os.path.expanduser(location))).as_uri()
    _parse_url(location)
    return location.rstrip("/")


def strip_credentials(url: str) -> str:
    """Return `url` without its user name, password, conda token and signed query string."""
    url_parts = _parse_url(url)
    if url_parts.scheme == "file":
        return url
    path = re.sub(r"/t/[^/]+(?=/|$)", "", url_parts.path, count=1)
    return f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{path}"


def inherit_credentials(source_url: str, url: str) -> str:
    """Add the credentials of `source_url` to `url` only if scheme and host match, as pip does."""
    source_parts, target_parts = _parse_url(source_url), _parse_url(url)
    if (source_parts.scheme, source_parts.netloc.rpartition("@")[2]) == (
        target_parts.scheme,
        target_parts.netloc,
    ):
        return target_parts._replace(netloc=source_parts.netloc).geturl()
    return url


def is_link_allowed(source_url: str, url: str) -> bool:
    """Return whether `url` may be fetched. A remote `source_url` must not link to local files."""
    return url.lower().startswith(("http://", "https://")) or (
        is_url(url) and source_url.lower().startswith("file://")
    )


def _parse_url(url: str) -> SplitResult:
    try:
        url_parts = urlsplit(url)
        is_valid = is_url(url) and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        # An unescaped / or # in a password ends the host early, so `redact` would miss it.
        redacted_url = redact_urls(re.sub(r"(?<=://).*@", "***@", url))
        raise UsageError(
            f"{redacted_url} is not an http, https or file URL",
            "check the URL; in a password, write special characters as %XX",
        )
    return url_parts


_MIN_DATETIME = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class PublishedBuild:
    format: PackageFormat
    name: str
    version: str
    build: str = ""  # conda's build string, or a wheel's build tag
    build_number: int = 0
    file: str
    url: str = field(repr=False)  # may contain credentials
    sha256: str | None = None
    md5: str | None = None
    size: int | None = None
    uploaded: datetime | None = None
    withdrawn: str = ""  # "revoked" or "yanked" if installers skip it
    subdir: str = ""
    requirements: tuple[str, ...] = ()  # conda's `depends` and `constrains`
    constrains: tuple[str, ...] = ()  # the requirements that do not install a package
    tags: frozenset[Tag] = frozenset()
    requires_python: str = ""
    metadata_sha256: str | None = None  # of a separate METADATA file; empty if not listed
    # Among the wheel variants of a release; 0 for one that is not selectable, or for no variant.
    variant_priority: int = field(default=0, compare=False)

    @property
    def variant_label(self) -> str:
        return get_variant_label(self.file)

    @property
    def depends(self) -> tuple[str, ...]:
        return self.requirements[: len(self.requirements) - len(self.constrains)]

    @property
    def sort_key(self) -> tuple[Any, int, datetime, bool]:
        """A key that sorts builds oldest first. On a tie, installers prefer the .conda file."""
        return (
            get_version_key(self.format, self.version),
            self.build_number,
            self.uploaded or _MIN_DATETIME,
            self.file.endswith(".conda"),
        )


class PackageFileSource(Protocol):
    @property
    def address(self) -> SourceAddress: ...

    def download_file(self, build: PublishedBuild, target: Path) -> None:
        """Download `build` to `target`. The caller verifies its hash."""


@dataclass(frozen=True)
class FileLocation:
    url: str = field(repr=False)  # includes credentials
    verify: str | bool = True


@runtime_checkable
class SeekableSource(Protocol):
    """A source whose files can be read with HTTP range requests."""

    def locate_file(self, build: PublishedBuild) -> FileLocation | None: ...


class Candidate(NamedTuple):
    """A build and the source to download it from."""

    source: PackageFileSource
    build: PublishedBuild


class BuildSource(PackageFileSource, Protocol):
    """A conda channel or a pip index."""

    @property
    def format(self) -> PackageFormat: ...

    def list_names(self) -> list[str]: ...

    def list_builds(self, name: str) -> list[PublishedBuild]: ...


def get_version_key(format: PackageFormat, version: str) -> Any:
    """Return a key that sorts versions as the installer does, ignoring a wheel's local version."""
    if format == "conda":
        return rattler.Version(version)
    return Version(Version(version).public)
