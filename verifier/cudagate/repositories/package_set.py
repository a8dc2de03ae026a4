"""The set of package files that an installer would install, each identified by its URL."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import InvalidWheelFilename, canonicalize_name

from cudagate.cuda.version import Version
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.wheel_variants import parse_wheel_name
from cudagate.repositories.candidates import Candidate, FileLocation, PublishedBuild, SourceAddress
from cudagate.repositories.conda.config import Channel, load_conda_config, resolve_channel_url
from cudagate.repositories.conda.download import download_from_channel, get_file_location
from cudagate.repositories.pypi.download import get_pip_settings
from cudagate.util import http

_CONDA_FILE = re.compile(r"(\w[\w.-]*)-([\w.+!]+)-([\w.+!=]+)\.(?:conda|tar\.bz2)")


class SourceKind(Enum):
    ARCHIVE = "source archive"
    DIRECTORY = "directory"
    REPOSITORY = "repository"
    RECIPE = "recipe"


@dataclass(frozen=True)
class SourcePackage:
    """A package that the installer builds from source, so there are no binaries to analyze yet."""

    name: str
    version: str = ""
    kind: SourceKind = SourceKind.ARCHIVE
    url: str = field(default="", repr=False)  # of the archive or directory, if known
    sha256: str | None = None
    extras: frozenset[str] = frozenset()  # extras requested for a directory
    has_wheels: bool = False  # for other Pythons or systems


@dataclass(frozen=True, kw_only=True)
class PackageSet:
    builds: tuple[PublishedBuild, ...]  # in the order of installation: conda packages first
    sources: tuple[SourcePackage, ...] = ()
    python: Version | None = None
    glibc: Version | None = None  # the version that the files were selected for

    @property
    def download_candidates(self) -> list[Candidate]:
        return [Candidate(DirectUrlSource(build), build) for build in self.builds]


class DirectUrlSource:
    """A file source that downloads one build directly from its URL, for `BuildReader`."""

    def __init__(self, build: PublishedBuild) -> None:
        self.format = build.format
        self.address = SourceAddress.from_location(build.url.rpartition("/")[0])

    def list_names(self) -> list[str]:
        return []

    def list_builds(self, name: str) -> list[PublishedBuild]:
        return []

    def locate_file(self, build: PublishedBuild) -> FileLocation | None:
        return (
            get_file_location(*channel_path)
            if (channel_path := _split_channel_url(build))
            else _get_direct_location(build)
        )

    def download_file(self, build: PublishedBuild, target: Path) -> None:
        if channel_path := _split_channel_url(build):
            download_from_channel(*channel_path, target, size=build.size)
        else:
            http.download_file(build.url, target, verify=_get_direct_location(build).verify)


def _split_channel_url(build: PublishedBuild) -> tuple[Channel, str] | None:
    if build.format is PackageFormat.WHEEL or build.url.count("/") < 4 or "?" in build.url:
        return None
    base_url, subdir, file_name = build.url.rsplit("/", 2)
    return resolve_channel_url(base_url), f"{subdir}/{file_name}"


def _get_direct_location(build: PublishedBuild) -> FileLocation:
    if build.format is PackageFormat.CONDA:
        return FileLocation(build.url, load_conda_config().ssl_verify)
    return FileLocation(build.url, get_pip_tls_verify(build.url))


def get_pip_tls_verify(url: str) -> str | bool:
    return (url.lower().startswith("https://") and get_pip_settings().get("cert")) or True


def resolve_location(location: str, directory: Path) -> str:
    """Return `location` as a URL, resolving a relative path against `directory`.

    Raises ValueError if it contains a NUL.
    """
    if "\0" in unquote(location):
        raise ValueError("a path or URL contains a NUL character")
    if "://" in location:
        return location
    path = os.path.expanduser(location.removeprefix("file:"))
    return Path(os.path.abspath(directory / path)).as_uri()


def parse_python_location(
    location: str, directory: Path, name: str = "", version: str = "", sha256: str | None = None
) -> PublishedBuild | SourcePackage:
    """Return the wheel, source archive, directory or repository at `location`.

    Raises ValueError if `location` or `sha256` is invalid.
    """
    url = resolve_location(location, directory)
    file_name = http.get_url_file_name(url)
    if file_name.endswith(".whl") and http.is_url(url):
        return parse_wheel_url(url, sha256)
    name = canonicalize_name(name) or file_name.partition("@")[0].removesuffix(".git")
    if not http.is_url(url):
        return SourcePackage(name, version, SourceKind.REPOSITORY)
    if (path := http.get_local_path(url)) and not os.path.isfile(path):
        return SourcePackage(name, version, SourceKind.DIRECTORY, url)
    return SourcePackage(name, version, url=url, sha256=_parse_digest(sha256, "sha256", 64))


def build_mixed_set(files: Iterable[PublishedBuild | SourcePackage], glibc: Version) -> PackageSet:
    """Build a set of conda packages followed by the wheels that are installed on top of them."""
    unique_files = dict.fromkeys(files)
    builds = [file for file in unique_files if isinstance(file, PublishedBuild)]
    return PackageSet(
        builds=tuple(sorted(builds, key=lambda build: build.format is PackageFormat.WHEEL)),
        sources=tuple(file for file in unique_files if isinstance(file, SourcePackage)),
        python=find_python_version(builds),
        glibc=glibc,
    )


def parse_wheel_url(
    url: str, sha256: str | None = None, size: int | None = None, file_name: str = ""
) -> PublishedBuild:
    """Describe the wheel at `url` from its file name. Raises ValueError if that is invalid."""
    file_name = file_name or http.get_url_file_name(url)
    try:
        name, version, build, tags = parse_wheel_name(file_name)
    except InvalidWheelFilename, ValueError:
        raise ValueError(f"{file_name[:200]!r} is not the name of a wheel") from None
    hash_match = re.search("#(?:.*&)?sha256=([^&]*)", url)
    return PublishedBuild(
        format=PackageFormat.WHEEL,
        name=name,
        version=str(version),
        build="".join(map(str, build)),
        build_number=build[0] if build else 0,
        file=file_name,
        url=_normalize_download_url(url),
        sha256=_parse_digest(sha256 or (hash_match and hash_match[1]), "sha256", 64),
        size=size,
        tags=tags,
    )


def parse_conda_url(
    url: str,
    *,
    sha256: str | None = None,
    md5: str | None = None,
    size: int | None = None,
    depends: tuple[str, ...] = (),
    constrains: tuple[str, ...] = (),
) -> PublishedBuild:
    """Describe the conda package at `url` from its file name. Raises ValueError if invalid."""
    file_name = http.get_url_file_name(url)
    if not (match := _CONDA_FILE.fullmatch(file_name)):
        raise ValueError(f"{file_name[:200]!r} is not the name of a conda package")
    return PublishedBuild(
        format=PackageFormat.CONDA,
        name=match[1].lower(),
        version=match[2],
        build=match[3],
        file=file_name,
        url=_normalize_download_url(url),
        sha256=_parse_digest(sha256, "sha256", 64),
        md5=_parse_digest(md5, "md5", 32),
        size=size,
        subdir=url.partition("#")[0].split("/")[-2],
        requirements=(*depends, *constrains),
        constrains=constrains,
    )


def find_python_version(builds: Iterable[PublishedBuild]) -> Version | None:
    """Return the version of the conda package `python` in `builds`, or None."""
    versions = (
        build.version
        for build in builds
        if build.name == "python" and build.format is PackageFormat.CONDA
    )
    match = re.match(r"[0-9]{1,2}(\.[0-9]{1,3}){1,2}", next(versions, ""))
    return Version.parse(match[0]) if match else None


def _normalize_download_url(url: str) -> str:
    if not http.is_url(url):
        raise ValueError(f"{http.redact_urls(url)[:200]!r} is not an http, https or file URL")
    return url.partition("#")[0]


def _parse_digest(text: str | None, algorithm: str, length: int) -> str | None:
    if text and not re.fullmatch(f"[0-9a-fA-F]{{{length}}}", text):
        raise ValueError(f"{text[:80]!r} is not a valid {algorithm}")
    return text.lower() if text else None
