"""The result of checking one package."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from cudagate.analysis.environment import Package
from cudagate.analysis.roles import Role
from cudagate.analysis.system_requirements import SystemRequirements
from cudagate.analysis.target import DeclaredTarget, Target
from cudagate.checks.finding import Finding, NotChecked, Severity
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.version import Version
from cudagate.packages.metadata import PackageLabel
from cudagate.util.errors import ExitCode
from cudagate.util.policy import Evidence, Waiver

RUN_TIME_KERNELS_PROBLEM = (
    "the kernels are compiled at run time, and only tests can check them on the declared GPUs"
)


class Verdict(StrEnum):
    PASS = "pass"
    BLOCKED = "blocked"
    UNCHECKED = "unchecked"

    @property
    def exit_code(self) -> ExitCode:
        return {
            "pass": ExitCode.PASSED,
            "blocked": ExitCode.BLOCKED,
            "unchecked": ExitCode.UNCHECKED,
        }[self]


@dataclass(frozen=True)
class WaivedFinding:
    finding: Finding
    waiver: Waiver


@dataclass(frozen=True, kw_only=True)
class Exemption:
    """Fatbins of one binary that the false-positive rules exempt from covering a GPU."""

    binary: str
    reason: str
    fatbins: int
    archs: tuple[Arch, ...]


@dataclass(frozen=True, kw_only=True)
class Verification:
    file: str
    sha256: str | None  # None when the file could not be read
    verdict: Verdict
    target: Target = field(default_factory=DeclaredTarget)
    label: PackageLabel = field(default_factory=PackageLabel)
    # For the target GPUs or, if there are none, for every GPU of the artifact's platform.
    needs: SystemRequirements = field(default_factory=SystemRequirements)
    findings: tuple[Finding, ...] = ()  # most severe first; excludes waived findings
    waived: tuple[WaivedFinding, ...] = ()
    excused: tuple[Exemption, ...] = ()
    checked: tuple[str, ...] = ()  # the checks that ran
    not_checked: tuple[NotChecked, ...] = ()
    location: str | None = None  # set only if another artifact has the same file name
    problem: str | None = None  # why the verdict is `unchecked`
    prefix: str | None = None  # the environment that it is installed in
    roles: Mapping[str, Role] = field(default_factory=dict)  # of the binaries with kernels
    package: Package | None = field(default=None, repr=False)  # set only for an installed package

    @property
    def coverage(self) -> Mapping[Arch, Coverage]:
        return self.needs.coverage

    @property
    def min_driver(self) -> Mapping[Arch, Version]:
        return self.needs.min_driver

    @property
    def binaries(self) -> Mapping[str, Mapping[Arch, Coverage]]:
        return self.needs.binaries

    @property
    def title(self) -> str:
        """The name that identifies this artifact in a report."""
        return self.location or self.file

    @property
    def needs_tests(self) -> bool:
        """Whether the verdict is `unchecked` only because kernels are compiled at run time."""
        return self.problem == RUN_TIME_KERNELS_PROBLEM

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity is Severity.ERROR)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity is Severity.WARNING)

    def get_evidence(self, gpu: Arch) -> Evidence:
        """Return STATIC if `gpu` has images, the coverage checks ran, and no error affects it."""
        is_checked = {"arch-coverage", "kernel-coverage"} <= set(self.checked)
        is_valid = all(error.archs and gpu not in error.archs for error in self.errors)
        is_runnable = self.coverage.get(
            gpu, Coverage.NONE
        ).is_runnable and not self.get_incompatible_checks(gpu)
        return (
            Evidence.STATIC
            if is_checked and is_valid and is_runnable and not self.problem
            else Evidence.NONE
        )

    def get_incompatible_checks(self, gpu: Arch) -> tuple[str, ...]:
        """Return the checks that report a possible failure on an undeclared `gpu` with images."""
        if self.target.archs:
            return ()
        check_names = (finding.check for finding in self.findings if gpu in finding.archs)
        return tuple(sorted({"driver-floor", "cudnn-arch"}.intersection(check_names)))


def get_overall_verdict(verifications: Iterable[Verification]) -> Verdict:
    """Return the combined verdict of `verifications`.

    The result is BLOCKED if any verdict is BLOCKED, PASS if there is at least one verdict and all
    are PASS, and UNCHECKED otherwise.
    """
    verdicts = {verification.verdict for verification in verifications}
    if Verdict.BLOCKED in verdicts:
        return Verdict.BLOCKED
    return Verdict.PASS if verdicts == {Verdict.PASS} else Verdict.UNCHECKED
