"""A conda package, identified by its channel name, file name and sha256."""

import json
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
lazy from urllib.parse import quote

lazy from rattler import Channel, IndexJson, RepoDataRecord, SparseRepoData

from cudagate.util.errors import CannotCheckError
from cudagate.util.files import compute_file_sha256
from cudagate.util.serialization import to_document

SUBDIR = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
LOCAL = "local"

# These fields become path components, and lock files and channels are untrusted.
_FIELD_PATTERNS = {
    "sha256": re.compile(r"[0-9a-f]{64}"),
    "subdir": re.compile(r"[\w-]+"),
    "filename": re.compile(r"\w[\w.+!=-]*\.(conda|tar\.bz2)"),
    "name": re.compile(r"\w[\w.-]*"),
    "version": re.compile(r"[\w.+!-]+"),
    "build": re.compile(r"[\w.+!=-]+"),
}


@dataclass(frozen=True, kw_only=True)
class LockedPackage:
    """A lock file entry. It has no URL, since URLs contain host names and credentials."""

    name: str
    version: str
    build: str
    build_number: int = 0
    channel: str
    subdir: str
    filename: str
    sha256: str
    size: int
    depends: tuple[str, ...] = ()
    constrains: tuple[str, ...] = ()
    noarch: str | None = None
    site_packages: str | None = None  # only Pythons with an unusual layout declare it

    def to_json(self) -> dict[str, Any]:
        items = (
            (attribute.name, getattr(self, attribute.name)) for attribute in fields(LockedPackage)
        )
        return dict(to_document({key: value for key, value in items if value not in ((), None)}))


@dataclass(frozen=True, kw_only=True)
class CondaPackage(LockedPackage):
    """A locked package with its download source for the current run."""

    channels: tuple[str, ...] = field(default=(), compare=False, repr=False)
    file: Path | None = field(default=None, compare=False, repr=False)
    # The repodata has a `base_url`. Always false for a package from a lock file.
    is_relocated: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, pattern in _FIELD_PATTERNS.items():
            if not pattern.fullmatch(getattr(self, key)):
                raise CannotCheckError(
                    f"the record of the package {self.filename!r} has an invalid {key}: "
                    f"{getattr(self, key)!r}",
                    "reindex the channel, or run `cudagate lock` if it comes from a lock file",
                )

    @property
    def file_stem(self) -> str:
        return f"{self.name}-{self.version}-{self.build}"

    @property
    def match_spec(self) -> str:
        """A match spec that selects exactly this build."""
        return f"{self.name} =={self.version} {self.build}"

    def to_repodata_entry(self) -> dict[str, Any]:
        entry = self.to_json()
        del entry["channel"], entry["filename"]
        if self.site_packages:
            entry["python_site_packages_path"] = entry.pop("site_packages")
        return {"depends": [], **entry}

    @classmethod
    def from_repodata(cls, entry: Mapping[str, Any], **origin: Any) -> CondaPackage:
        noarch = entry.get("noarch")
        return cls(
            name=entry["name"],
            version=entry["version"],
            build=entry["build"],
            build_number=entry.get("build_number", 0),
            sha256=entry.get("sha256") or "",
            size=entry.get("size") or 0,
            depends=tuple(entry.get("depends") or ()),
            constrains=tuple(entry.get("constrains") or ()),
            noarch="generic" if noarch is True else noarch or None,
            site_packages=entry.get("python_site_packages_path"),
            **origin,
        )


def read_package_file(path: Path) -> CondaPackage:
    """Read a local .conda or .tar.bz2 file, for use as the solver's `include` argument."""
    path = path.absolute()
    sha256 = compute_file_sha256(path)
    try:
        record = IndexJson.from_package_archive(path)
    except Exception as error:  # rattler's errors share no base class
        raise CannotCheckError(
            f"{path} is not a readable conda package: {error}", "build or download it again"
        ) from None
    entry = {**json.loads(record.to_json()), "sha256": sha256, "size": path.stat().st_size}
    suffix = ".conda" if path.suffix == ".conda" else ".tar.bz2"
    return CondaPackage.from_repodata(
        entry,
        channel=LOCAL,
        subdir=entry.get("subdir") or SUBDIR,
        filename=f"{entry['name']}-{entry['version']}-{entry['build']}{suffix}",
        file=path,
    )


def to_rattler_record(package: CondaPackage, *, sha256: bool = True) -> RepoDataRecord:
    """Convert `package` to a rattler record. Its URL is a placeholder; cudagate downloads it."""
    section = "packages.conda" if package.filename.endswith(".conda") else "packages"
    entry = package.to_repodata_entry() | ({} if sha256 else {"sha256": None})
    repodata = json.dumps({section: {package.filename: entry}}).encode()
    channel = Channel(get_placeholder_url(package.channel))
    with SparseRepoData.from_bytes(channel, package.subdir, repodata) as sparse_repodata:
        return sparse_repodata.load_all_records()[0]


def get_placeholder_url(channel_name: str) -> str:
    return f"file:///channels/{quote(channel_name)}"
