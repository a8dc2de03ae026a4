"""The ledger, verified.json: its records, which generate its schema, and reading and writing it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.version import Version
from cudagate.packages.metadata import PackageFormat, PublishService, TorchBuild
from cudagate.util.errors import CannotCheckError
from cudagate.util.policy import Evidence, Waiver
from cudagate.util.serialization import SchemaNumberError, from_document, read_document, to_document

LEDGER_FILE = "verified.json"

# A ledger may come from an untrusted server, and its values end up in file paths and shell
# commands.
_TOKEN_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.+!-]*"
_END = r"$(?!\n)"  # Python's $ alone allows a final newline
_Token = Annotated[str, Meta(pattern=f"^{_TOKEN_PATTERN}{_END}")]
_Path = Annotated[
    str, Meta(pattern=rf"^{_TOKEN_PATTERN}/{_TOKEN_PATTERN}\.(conda|tar\.bz2|whl){_END}")
]
_Address = Annotated[
    str, Meta(pattern=rf"^(https?://[A-Za-z0-9_.:~%+/\[\]-]+|[A-Za-z0-9_][A-Za-z0-9_.:/-]*|){_END}")
]
_Sha256 = Annotated[str, Meta(pattern=f"^[0-9a-f]{{64}}{_END}")]


@dataclass(frozen=True, kw_only=True)
class ArchRecord:
    """The coverage, minimum driver and test evidence of one artifact on one target arch."""

    coverage: Coverage
    min_driver: Version | None
    evidence: Evidence
    not_run: tuple[str, ...]  # tests that were not run
    bound: bool = False  # cubin-verified: the tested code matches this arch's cubin
    own_code: bool = False  # the tests ran this arch's code, and no other arch's PTX
    checks: tuple[str, ...] = ()  # the emulator's checks that ran; none in an earlier release

    @property
    def proven_evidence(self) -> Evidence:
        """`evidence`, downgraded to STATIC if emulation may have run another arch's PTX.

        Release 0.1.0 recorded `emulated` regardless of which PTX ran.
        """
        is_unproven = self.evidence is Evidence.EMULATED and not (self.own_code or self.bound)
        return Evidence.STATIC if is_unproven else self.evidence


@dataclass(frozen=True, kw_only=True)
class CudnnOrigin:
    """The published archive that provided a build's cuDNN."""

    file: str
    sha256: _Sha256
    library: str  # the path inside it


@dataclass(frozen=True, kw_only=True)
class ServedCell:
    """One of the cells that a file covers, with the gate's results for that cell."""

    cell: str
    python: Version | None
    cuda: Version | None
    cudnn: Version | None
    axes: Mapping[str, str]
    archs: Mapping[Arch, ArchRecord]
    ptx: tuple[Arch, ...]
    glibc: Version | None = None


@dataclass(frozen=True, kw_only=True)
class ReleasedFile:
    """One released file."""

    name: _Token  # the package name that installers use
    version: _Token  # a wheel's includes its local part
    build: _Token  # the cell's build string, for a wheel too
    build_number: int
    format: PackageFormat
    path: _Path  # relative to the ledger, with forward slashes
    sha256: _Sha256
    size: int
    cell: str
    python: Version | None
    is_free_threaded: bool = False
    cuda: Version | None  # None: the CPU variant
    cudnn: Version | None
    axes: Mapping[str, str]  # the cell's extra axes, such as torch
    archs: Mapping[Arch, ArchRecord]
    ptx: tuple[Arch, ...]
    glibc: Version | None = None  # the minimum version
    waivers: tuple[Waiver, ...]
    provided: tuple[str, ...] = ()  # sonames, or globs, that the user's system must provide
    cudnn_archive: CudnnOrigin | None = None
    torch: TorchBuild | None = None  # from the manifest, where the package has one
    # Set only if the file covers several cells. `cell` is then the first, and `archs` has the
    # lowest minimum driver for each GPU.
    serves: tuple[ServedCell, ...] = ()

    def split_by_cell(self) -> tuple[ReleasedFile, ...]:
        """Return one entry per covered cell, each with that cell's values."""
        return tuple(replace(self, serves=(), **vars(cell)) for cell in self.serves) or (self,)

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def spec(self) -> str:
        """The conda or pip requirement that selects exactly this build."""
        if self.format == PackageFormat.CONDA:
            return f"{self.name}={self.version}={self.build}"
        return f"{self.name}=={self.version}"


@dataclass(frozen=True, kw_only=True)
class UnbuiltCell:
    """An optional cell that was not built."""

    cell: str
    format: PackageFormat
    reason: str


@dataclass(frozen=True, kw_only=True)
class Destination:
    """A service that `cudagate publish` uploads files of the release to."""

    service: PublishService
    url: _Address = ""  # an index, channel or directory URL; empty for PyPI
    upload_url: _Address = ""  # empty: the service's default
    account: _Address = ""  # anaconda's owner, or GitHub's repository
    label: _Address = ""  # anaconda's label, or GitHub's tag
    files: tuple[_Token, ...]

    def __str__(self) -> str:
        if self.service is PublishService.GITHUB:
            return f"the release {self.label} of {self.account}"
        if self.service is PublishService.ANACONDA:
            return f"the channel {self.url}"
        return f"the index {self.url}" if self.url else "PyPI"


@dataclass(frozen=True, kw_only=True)
class Release:
    """The record of one successful gate run."""

    package: _Token
    version: _Token
    build_number: int
    gated: str  # UTC, ISO 8601
    tool: str  # cudagate's version
    published: bool  # the release's file names are frozen
    partial: bool  # only some cells were checked
    artifacts: tuple[ReleasedFile, ...]
    channels: tuple[str, ...]  # where its dependencies come from; no credentials
    not_built: tuple[UnbuiltCell, ...]
    waived_losses: tuple[str, ...]  # waived regressions, each with its reason
    destinations: tuple[Destination, ...] = ()

    def get_destination_files(self, destination: Destination) -> list[ReleasedFile]:
        entries = (entry for entry in self.artifacts if entry.file in destination.files)
        return list({entry.path: entry for entry in entries}.values())

    @property
    def key(self) -> tuple[str, str, int]:
        """The release's identity, which is equal for two runs of the gate on it."""
        return self.package, self.version, self.build_number

    def __str__(self) -> str:
        return f"{self.package} {self.version} build {self.build_number}"


@dataclass(frozen=True)
class Ledger:
    releases: tuple[Release, ...] = ()  # in the order gated, the latest first

    @cached_property
    def entries(self) -> tuple[ReleasedFile, ...]:
        """The most recent entry for each file, latest first."""
        entries_by_path: dict[str, ReleasedFile] = {}
        for release in self.releases:
            for entry in release.artifacts:
                entries_by_path.setdefault(entry.path, entry)
        return tuple(entries_by_path.values())

    def get_destinations(self, entry: ReleasedFile) -> tuple[Destination, ...]:
        """Return the services that the published file `entry` is uploaded to."""
        return tuple(self._destinations_by_file.get(entry.file, ()))

    @cached_property
    def _destinations_by_file(self) -> dict[str, list[Destination]]:
        destinations: dict[str, list[Destination]] = {}
        for release in self.releases:
            for destination in release.destinations if release.published else ():
                for file in destination.files:
                    destinations.setdefault(file, []).append(destination)
        return destinations

    @cached_property
    def sha256s(self) -> frozenset[str]:
        return frozenset(entry.sha256 for entry in self.entries)

    @cached_property
    def published_files(self) -> dict[str, ReleasedFile]:
        """The published files by path, since two platforms may share a file name."""
        releases = (release for release in self.releases if release.published)
        return {entry.path: entry for release in releases for entry in release.artifacts}


SCHEMA = 1


def read_ledger(directory: Path) -> Ledger:
    """Return the ledger in `directory`, or an empty ledger if the file does not exist."""
    path = directory / LEDGER_FILE
    try:
        return parse_ledger(path.read_bytes(), str(path))
    except FileNotFoundError:
        return Ledger()


def parse_ledger(data: bytes, source_name: str) -> Ledger:
    try:
        return from_document(read_document(data, SCHEMA, "releases"), Ledger)
    except SchemaNumberError as error:
        raise CannotCheckError(
            f"{source_name} cannot be read: {error}", "upgrade cudagate"
        ) from None
    except ValueError as error:
        raise CannotCheckError(
            f"{source_name} is not a valid ledger: {error}",
            f"restore the {LEDGER_FILE} that `cudagate gate` wrote",
        ) from None


def serialize_ledger(ledger: Ledger) -> dict[str, Any]:
    releases = [
        {**to_document(release), "artifacts": list(map(serialize_entry, release.artifacts))}
        for release in ledger.releases
    ]
    return {"schema": SCHEMA, "releases": releases}


def serialize_entry(entry: ReleasedFile) -> dict[str, Any]:
    served_cells = [
        {**to_document(cell), "ptx": [arch.compute for arch in cell.ptx]} for cell in entry.serves
    ]
    return {
        **to_document(entry),
        "ptx": [arch.compute for arch in entry.ptx],
        "serves": served_cells,
    }


def merge_entries_by_file(entries: Iterable[ReleasedFile]) -> tuple[ReleasedFile, ...]:
    """Merge the `entries` that share a file. `ReleasedFile.split_by_cell` is the inverse."""
    entries_by_file: dict[tuple[str, str], list[ReleasedFile]] = {}
    for entry in entries:
        entries_by_file.setdefault((entry.path, entry.sha256), []).append(entry)
    return tuple(
        group[0] if len(group) == 1 else _merge_entries(group) for group in entries_by_file.values()
    )


def _merge_entries(entries: Sequence[ReleasedFile]) -> ReleasedFile:
    archs = sorted({arch for entry in entries for arch in entry.archs})
    return replace(
        entries[0],
        archs={
            arch: min(
                (entry.archs[arch] for entry in entries if arch in entry.archs),
                key=_get_record_sort_key,
            )
            for arch in archs
        },
        glibc=max(filter(None, (entry.glibc for entry in entries)), default=None),
        waivers=tuple(dict.fromkeys(waiver for entry in entries for waiver in entry.waivers)),
        serves=tuple(
            ServedCell(
                cell=entry.cell,
                python=entry.python,
                cuda=entry.cuda,
                cudnn=entry.cudnn,
                axes=entry.axes,
                archs=entry.archs,
                ptx=entry.ptx,
                glibc=entry.glibc,
            )
            for entry in entries
        ),
    )


def _get_record_sort_key(record: ArchRecord) -> tuple[bool, Version]:
    return not record.coverage.is_runnable, record.min_driver or Version.from_parts(0)
