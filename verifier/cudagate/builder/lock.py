"""The lock file, which stores the solved packages of each build environment."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudagate.cuda.version import Version
from cudagate.packages.compatibility import Platform
from cudagate.repositories.conda.package import CondaPackage, LockedPackage
from cudagate.util.errors import UsageError
from cudagate.util.files import write_atomically
from cudagate.util.serialization import SchemaNumberError, from_document, read_document, to_document

SCHEMA = 1


@dataclass(frozen=True)
class SolveRequest:
    """The specs, channels and platform of one conda environment, which determine its lock key."""

    specs: tuple[str, ...]
    channels: tuple[str, ...]
    platform: Platform = Platform.LINUX_64

    @property
    def key(self) -> str:
        # Store only a digest of the channels: their URLs contain hosts and possibly credentials.
        identity = [sorted(self.specs), self.channels, *self.platform.id_parts]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class SolvedEnvironment:
    specs: tuple[str, ...]
    packages: tuple[str, ...]  # keys of `LockFile.packages`


@dataclass(frozen=True, kw_only=True)
class LockedArchive:
    """A `cudnn_archives` entry, with the versions detected in the archive."""

    file: str
    sha256: str
    size: int
    cudnn: Version
    cuda: Version | None = None  # the library's target CUDA, if it records one


@dataclass(frozen=True)
class LockedWheel:
    """A wheel of pip's torch or of its dependencies."""

    file: str
    sha256: str  # empty, with size 0, if the index does not list it
    size: int

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+!-]*\.whl /[0-9a-f]*", f"{self.file} /{self.sha256}"):
            raise ValueError(f"{self.file!r} is not a wheel file name, or its sha256 is malformed")


@dataclass(frozen=True)
class LockFile:
    """The contents of matrix.lock."""

    environments: dict[str, SolvedEnvironment]
    packages: dict[str, LockedPackage]  # by channel name and file name
    cudnn_archives: dict[str, LockedArchive] = field(default_factory=dict)
    wheels: dict[str, tuple[LockedWheel, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        referenced_names = {
            name for environment in self.environments.values() for name in environment.packages
        }
        if missing_names := referenced_names - self.packages.keys():
            raise ValueError(f"`packages` has no record of {min(missing_names)}")


def _get_record_key(package: CondaPackage) -> str:
    """Return the key of `package`, including the subdir, as platforms can share a file name."""
    subdir = [] if package.subdir in (Platform.LINUX_64, "noarch") else [package.subdir]
    return "/".join([package.channel, *subdir, package.filename])


class Lock:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._environments: dict[str, SolvedEnvironment] = {}
        self._records: dict[str, LockedPackage] = {}
        self.archives: dict[str, LockedArchive] = {}  # by CudnnArchive.key
        self.wheels: dict[str, tuple[LockedWheel, ...]] = {}  # by SolveRequest.key

    @classmethod
    def from_file(cls, file: Path) -> Lock:
        """Read a lock file. Return an empty lock if `file` does not exist."""
        lock = cls(file)
        if not file.exists():
            return lock
        try:
            lock_file = from_document(read_document(file.read_bytes(), SCHEMA), LockFile)
        except SchemaNumberError as error:
            raise UsageError(f"{file} cannot be read: {error}", "upgrade cudagate") from None
        except ValueError as error:
            raise UsageError(
                f"{file} is not a valid lock file: {error}",
                "restore the file, or run `cudagate lock --update` to regenerate it",
            ) from None
        lock._environments, lock._records = lock_file.environments, lock_file.packages
        lock.archives, lock.wheels = lock_file.cudnn_archives, lock_file.wheels
        return lock

    @property
    def keys(self) -> set[str]:
        return {*self._environments, *self.archives, *self.wheels}

    def get_packages(
        self, environment: SolveRequest, channels: Sequence[str]
    ) -> tuple[CondaPackage, ...] | None:
        if not (entry := self._environments.get(environment.key)):
            return None
        records = (CondaPackage(**vars(self._records[name])) for name in entry.packages)
        return tuple(replace(record, channels=tuple(channels)) for record in records)

    def set_packages(self, environment: SolveRequest, packages: Sequence[CondaPackage]) -> None:
        names = tuple(map(_get_record_key, packages))
        self._environments[environment.key] = SolvedEnvironment(environment.specs, names)
        self._records |= zip(names, packages, strict=True)

    def retain_keys(self, keys: Iterable[str]) -> None:
        retained_keys = set(keys)
        self._environments = {
            key: environment
            for key, environment in self._environments.items()
            if key in retained_keys
        }
        self.archives = {
            key: archive for key, archive in self.archives.items() if key in retained_keys
        }
        self.wheels = {key: wheels for key, wheels in self.wheels.items() if key in retained_keys}

    def write_file(self) -> None:
        """Write the file with one package per line, so that updates produce readable diffs."""
        entries = dict(sorted(self._environments.items(), key=lambda row: (row[1].specs, row[0])))
        referenced_names = sorted({name for entry in entries.values() for name in entry.packages})
        document = {"schema": SCHEMA, "environments": to_document(entries)}
        if self.archives:
            document["cudnn_archives"] = to_document(dict(sorted(self.archives.items())))
        if self.wheels:
            document["wheels"] = to_document(dict(sorted(self.wheels.items())))
        json_prefix = json.dumps(document, indent=2).removesuffix("\n}")
        records = {name: json.dumps(self._records[name].to_json()) for name in referenced_names}
        rows = ",\n".join(f"    {json.dumps(name)}: {text}" for name, text in records.items())
        text = f'{json_prefix},\n  "packages": {{\n{rows}\n  }}\n}}\n'
        if not self.file.exists() or self.file.read_bytes() != text.encode():
            write_atomically(self.file, text)
