"""Request and result types of `pin`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cudagate.analysis.target import Machine
from cudagate.cuda.arch import Arch, Coverage, get_weakest_coverage
from cudagate.cuda.version import Version
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.release.ledger import ArchRecord
from cudagate.repositories.candidates import PublishedBuild, SourceAddress
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.package_query import PackageQuery
from cudagate.util.errors import ExitCode
from cudagate.util.policy import Evidence

ArchRecords = Mapping[Arch, ArchRecord]


@dataclass(frozen=True, kw_only=True)
class PinRequest:
    query: PackageQuery
    additional_queries: tuple[PackageQuery, ...] = ()  # the other packages to pin
    fixed_queries: tuple[PackageQuery, ...] = ()  # --with
    machine: Machine
    python: Version | None = None  # None: any version, preferring the newest
    subdir: str = SUBDIR
    glibc: Version | None = None
    strict: bool = False  # require native cubins
    fleet: tuple[Machine, ...] = ()  # the machines that `machine` aggregates, if several
    variant_target: VariantTarget | None = None  # None: as pip does, ignore wheel variants

    @property
    def machines(self) -> tuple[Machine, ...]:
        """The machines that a build must run on."""
        return self.fleet or (self.machine,)


@dataclass(frozen=True)
class Incompatibility:
    cause: str  # printed after the build's name: "requires driver 450.80.02"
    driver: Version | None = None  # the driver version that would resolve it
    pythons: tuple[Version, ...] = ()  # the Python versions that would resolve it


@dataclass(frozen=True)
class RejectedBuild:
    build: PublishedBuild
    incompatibilities: tuple[Incompatibility, ...]
    verified: bool = True  # False: rejected from its metadata, without a download
    unreadable: bool = False
    runs_on: tuple[Arch, ...] = ()  # if a requested GPU is unsupported: the supported archs
    dependencies_checked: bool = True  # False: only the file itself was checked
    has_incompatible_kernels: bool = False  # no other dependency versions can help
    ends_search: bool = False  # older builds could not be checked either
    is_recommendable: bool = True  # False: too little is known to recommend it

    @property
    def is_resolvable(self) -> bool:
        """Whether another driver or Python version would resolve every incompatibility."""
        return all(item.driver or item.pythons for item in self.incompatibilities)

    @property
    def cause(self) -> str:
        return "; ".join(item.cause for item in self.incompatibilities)


@dataclass(frozen=True)
class VersionConstraint:
    """A version range that stops the installer from selecting an incompatible release."""

    name: str
    versions: str
    reason: str  # printed after the name: "9.11.0 no longer supports Tesla V100"

    @property
    def text(self) -> str:
        return f"{self.name}{self.versions}"


@dataclass(frozen=True)
class ResolvedFile:
    """One file of a solved package set."""

    build: PublishedBuild
    sha256: str
    size: int
    facts_from: str = ""  # the remote analysis cache used; empty if analyzed locally


@dataclass(frozen=True, kw_only=True)
class ResolvedDependencies:
    """The packages that are installed together with a pinned build."""

    files: tuple[ResolvedFile, ...] = ()  # the checked files; the pinned build is last
    is_verified: bool = False  # `files` covers everything that the installer installs
    unbuilt: tuple[str, ...] = ()  # packages with no wheel, which the installer builds
    python: Version | None = None  # the version that the set was solved for
    extras: tuple[str, ...] = ()
    additional_requirements: tuple[str, ...] = ()  # the user's other packages
    frameworks: tuple[str, ...] = ()  # requirements implied by the ledger entry's axes
    caps: tuple[VersionConstraint, ...] = ()
    system_libraries: tuple[str, ...] = ()  # libraries that the system must provide

    @property
    def requirements(self) -> tuple[str, ...]:
        return (
            *self.additional_requirements,
            *self.frameworks,
            *(constraint.text for constraint in self.caps),
        )


@dataclass(frozen=True, kw_only=True)
class CompatibleBuild:
    """A build that runs on the requested machines."""

    records: ArchRecords = field(hash=False)
    notes: tuple[str, ...] = ()
    dependencies: ResolvedDependencies = ResolvedDependencies()


@dataclass(frozen=True, kw_only=True)
class Pin:
    build: PublishedBuild
    sha256: str
    records: ArchRecords = field(hash=False)  # one for each arch of the machine
    source: SourceAddress
    channels: tuple[SourceAddress, ...] = ()  # the sources of its dependencies
    has_ambiguous_version: bool = False  # a loose `=version` also matches another version
    notes: tuple[str, ...] = ()
    dependencies: ResolvedDependencies = ResolvedDependencies()

    @property
    def spec(self) -> str:
        if self.build.format == "conda":
            return f"{self.build.name}={self.build.version}={self.build.build}"
        return format_pip_spec(
            self.build.name, self.build.version, is_ambiguous=self.has_ambiguous_version
        )

    @property
    def evidence(self) -> Evidence:
        return get_weakest_evidence(self.records)


@dataclass(frozen=True)
class PinAnswer:
    request: PinRequest
    pin: Pin | None
    rejected: tuple[RejectedBuild, ...]  # newest first; with a pin, none is older than it
    other_packages: tuple[str, ...] = ()  # without a pin: names or extras that may work

    @property
    def exit_code(self) -> ExitCode:
        if self.pin:
            return ExitCode.PASSED
        return (
            ExitCode.UNCHECKED
            if any(build.unreadable for build in self.rejected)
            else ExitCode.BLOCKED
        )


def get_weakest_evidence(records: ArchRecords) -> Evidence:
    levels = (record.proven_evidence for record in records.values())
    return min(levels, key=lambda level: level.rank)


def get_quality_key(records: ArchRecords) -> tuple[bool, int, int]:
    """Return a sort key for builds of one version: cubin over JIT, then evidence, then coverage."""
    coverage = get_weakest_coverage(record.coverage for record in records.values())
    return coverage is not Coverage.JIT, get_weakest_evidence(records).rank, coverage.rank


def format_pip_spec(name: str, version: str, *, is_ambiguous: bool) -> str:
    return f"{name}{'===' if is_ambiguous else '=='}{version}"
