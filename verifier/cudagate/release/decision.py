"""Result types of the gate: per-cell status, block reasons and the decision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from cudagate.checks.result import Verification
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.version import Version
from cudagate.matrix.plan import Cell, Plan
from cudagate.packages.metadata import PackageFormat
from cudagate.release.ledger import Release, ReleasedFile
from cudagate.testing.results import ArchEvidence
from cudagate.util.errors import ExitCode
from cudagate.util.policy import Evidence


class GateRule(StrEnum):
    """The rules that can block a release. A failed check blocks under the check's name instead."""

    JOB = "failed-job"
    MISSING = "missing-cell"
    STRAY = "stray-file"
    DUPLICATE = "duplicate"
    UNREADABLE = "unreadable"
    PLAN = "not-as-planned"
    SIZE = "too-large"
    TESTS = "failed-tests"
    EVIDENCE = "evidence"
    INSTALL = "not-installed"
    KERNELS = "unlaunched-kernels"
    OUTDATED = "outdated-build"
    RESULT = "damaged-result"
    LOSS = "loss"
    FROZEN = "frozen-name"
    UNPUBLISHABLE = "unpublishable"


@dataclass(frozen=True)
class BlockReason:
    rule: str  # a GateRule, or the name of a check
    message: str
    fix: str = ""
    subject: str = ""  # the file name, or the cell if it has no file
    archs: tuple[Arch, ...] = ()  # empty if not specific to any GPU

    def __str__(self) -> str:
        subject = f"{self.subject}: " if self.subject else ""
        fix = f" Fix: {self.fix.rstrip('.')}." if self.fix else ""
        return f"[{self.rule}] {subject}{self.message.rstrip('.')}.{fix}"


@dataclass(frozen=True, kw_only=True)
class ArchStatus:
    """The coverage and evidence of one artifact on one target arch."""

    coverage: Coverage
    min_driver: Version | None
    evidence: Evidence
    required: Evidence
    test_evidence: ArchEvidence
    not_run: tuple[str, ...] = ()  # tests that were not run


@dataclass(frozen=True, kw_only=True)
class CellStatus:
    """The gate's result for one cell in one format."""

    cell: Cell
    format: PackageFormat
    file: str | None = None  # None: the cell was not built
    verification: Verification | None = None
    arch_statuses: Mapping[Arch, ArchStatus] = field(default_factory=dict)
    entry: ReleasedFile | None = None  # None: the artifact is absent or unreadable
    imports: bool = False  # a test run installed and imported the file

    @property
    def subject(self) -> str:
        return self.file or f"{self.cell.id} ({self.format})"

    @property
    def is_exempt(self) -> bool:
        return self.file is None and bool(self.cell.optional)


@dataclass(frozen=True, kw_only=True)
class GateDecision:
    plan: Plan
    release: Release  # as recorded in the ledger if the gate passes
    rows: tuple[CellStatus, ...]
    reasons: tuple[BlockReason, ...]
    warnings: tuple[str, ...] = ()
    compared_with: tuple[Release, ...] = ()
    withdrawn: tuple[str, ...] = ()  # staged files removed after a later test failure

    @property
    def passed(self) -> bool:
        return not self.reasons

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.PASSED if self.passed else ExitCode.BLOCKED

    @cached_property
    def reasons_by_subject(self) -> Mapping[str, list[BlockReason]]:
        grouped_reasons: dict[str, list[BlockReason]] = {}
        for reason in self.reasons:
            grouped_reasons.setdefault(reason.subject, []).append(reason)
        return grouped_reasons

    def get_block_reasons(
        self, row: CellStatus, arch: Arch | None = None
    ) -> tuple[BlockReason, ...]:
        """Return the reasons that block `row`; with `arch`, only those that apply to that GPU."""
        return tuple(
            reason
            for reason in self.reasons_by_subject.get(row.subject, ())
            if arch is None or not reason.archs or arch in reason.archs
        )
