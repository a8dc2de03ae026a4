"""Compares a release with earlier ones, to find regressions and replaced files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from cudagate.checks.regressions import (
    is_coverage_regression,
    is_driver_regression,
    is_glibc_regression,
    is_ptx_regression,
)
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import to_windows_driver
from cudagate.matrix.model import AllowedRegression
from cudagate.matrix.plan import Plan
from cudagate.packages.compatibility import parse_tag_glibc
from cudagate.release.decision import BlockReason, CellStatus, GateRule
from cudagate.release.history import iter_replaced_files
from cudagate.release.ledger import ArchRecord, Ledger, Release, ReleasedFile
from cudagate.release.publish.pypi_limits import UPLOAD_WINDOW, is_warehouse
from cudagate.util.text import format_list


@dataclass(frozen=True)
class Regression:
    kind: str  # the value of `what` in `gate.allow_loss`
    change: str
    archs: tuple[Arch, ...] = ()

    def __str__(self) -> str:
        return f"{format_list(self.archs)}: {self.change}" if self.archs else self.change


def iter_regressions(
    old_entry: ReleasedFile, new_entry: ReleasedFile | None
) -> Iterator[Regression]:
    """Yield the regressions of one cell and format, one per arch so that each can be waived."""
    if new_entry is None:
        yield Regression("cell", f"the {old_entry.format} package was removed")
        return
    for arch, old_record in old_entry.archs.items():
        if old_record.coverage.is_runnable or arch in new_entry.archs:
            for kind, change in _iter_arch_regressions(old_record, new_entry.archs.get(arch)):
                yield Regression(kind, change, (arch,))
    if is_ptx_regression(old_entry.ptx, new_entry.ptx):
        yield Regression("ptx", "the PTX for newer GPUs was removed")
    # A ledger of release 0.1.0 records what the symbols need, although the tag may require more.
    tag_versions = filter(None, map(parse_tag_glibc, old_entry.file.rpartition("-")[2].split(".")))
    old_glibc = max(filter(None, (old_entry.glibc, min(tag_versions, default=None))), default=None)
    if is_glibc_regression(old_glibc, new_entry.glibc):
        yield Regression(
            "glibc",
            f"the minimum glibc version rose from {old_glibc or 'any'} to {new_entry.glibc}",
        )


def find_regression_waiver(
    regression: Regression, cell: str, waivers: Sequence[AllowedRegression]
) -> AllowedRegression | None:
    """Return the `gate.allow_loss` entry that matches `regression` and its archs, or None."""
    for entry in waivers:
        archs = {arch.base_arch for arch in entry.archs}
        if (
            fnmatchcase(cell, entry.cells)
            and (not entry.what or regression.kind in entry.what)
            and (not archs or (regression.archs and archs.issuperset(regression.archs)))
        ):
            return entry
    return None


def group_regressions(regressions: Sequence[Regression]) -> list[Regression]:
    """Merge the `regressions` that differ only in their archs."""
    archs: dict[tuple[str, str], dict[Arch, None]] = {}
    for regression in regressions:
        archs.setdefault((regression.kind, regression.change), {}).update(
            dict.fromkeys(regression.archs)
        )
    return [
        Regression(kind, change, tuple(affected_archs))
        for (kind, change), affected_archs in archs.items()
    ]


def _iter_arch_regressions(
    old_record: ArchRecord, new_record: ArchRecord | None
) -> Iterator[tuple[str, str]]:
    if new_record is None:
        yield "arch", "no longer declared"
        return
    if is_coverage_regression(old_record.coverage, new_record.coverage):
        yield "coverage", f"coverage fell from {old_record.coverage} to {new_record.coverage}"
    old_driver, new_driver = old_record.min_driver, new_record.min_driver
    # Older ledgers record a Windows package's minimum driver as a Linux driver version.
    if (
        old_driver
        and is_driver_regression(old_driver, new_driver)
        and new_driver != to_windows_driver(old_driver)
    ):
        yield "driver", f"the minimum driver version rose from {old_driver} to {new_driver}"
    if not new_record.proven_evidence.meets(old_record.proven_evidence):
        yield (
            "evidence",
            f"evidence fell from {old_record.proven_evidence} to {new_record.proven_evidence}",
        )


@dataclass
class RegressionReport:
    reasons: list[BlockReason] = field(default_factory=list)
    waived: list[str] = field(default_factory=list)
    used_waivers: set[AllowedRegression] = field(default_factory=set)


def compare_with_baselines(
    plan: Plan, rows: Sequence[CellStatus], baselines: Sequence[Release]
) -> RegressionReport:
    comparison = RegressionReport()
    rows_by_key = {(row.cell.id, row.format.value): row for row in rows}
    reported_regressions: set[tuple[str, Regression]] = set()
    for baseline in baselines:
        for old_entry in (
            cell_entry for entry in baseline.artifacts for cell_entry in entry.split_by_cell()
        ):
            row = rows_by_key.get((old_entry.cell, old_entry.format))
            if row is None and plan.left_out:
                continue  # a partial run does not cover the other cells
            label = row.subject if row else f"{old_entry.cell} ({old_entry.format})"
            regressions_by_waiver: dict[AllowedRegression | None, list[Regression]] = {}
            for regression in _iter_unreported_regressions(old_entry, row):
                if (label, regression) not in reported_regressions:
                    reported_regressions.add((label, regression))
                    waiver = find_regression_waiver(
                        regression, old_entry.cell, plan.matrix.gate.allow_loss
                    )
                    regressions_by_waiver.setdefault(waiver, []).append(regression)
            for waiver, regressions in regressions_by_waiver.items():
                for regression in group_regressions(regressions):
                    message = f"against {_describe_release(baseline)}, {regression}"
                    if waiver:
                        comparison.used_waivers.add(waiver)
                        comparison.waived.append(f"{label}: {message} ({waiver.reason})")
                    else:
                        fix = _format_regression_fix(regression, old_entry.cell, baseline)
                        comparison.reasons.append(
                            BlockReason(GateRule.LOSS, message, fix, label, regression.archs)
                        )
    return comparison


def check_frozen_names(
    ledger: Ledger, release: Release, *, is_external: bool = False
) -> Iterator[BlockReason]:
    max_build_number = max(
        (
            old_release.build_number
            for old_release in ledger.releases
            if old_release.key[:2] == release.key[:2]
        ),
        default=0,
    )
    bump_fix = (
        f"increase the build number: set package.build_number to {max_build_number + 1}, and "
        "rebuild"
    )
    if is_external:
        bump_fix = "increase the version or the build number in the project's build, and rebuild"
    if any(map(is_warehouse, release.destinations)):
        bump_fix += (
            f"; once the version has been on PyPI for {UPLOAD_WINDOW.days} days, only a new "
            "version can be uploaded"
        )
    conflict_fix = "release/ and --previous disagree; keep only the ledger that users have"
    for entry, published_entry in iter_replaced_files(ledger, release):
        yield BlockReason(
            GateRule.FROZEN,
            f"this file name was published with sha256 {published_entry.sha256[:12]}, "
            f"and the new file has {entry.sha256[:12]}",
            bump_fix
            if entry.file in {artifact.file for artifact in release.artifacts}
            else conflict_fix,
            entry.file,
        )


def _iter_unreported_regressions(
    old_entry: ReleasedFile, row: CellStatus | None
) -> Iterator[Regression]:
    """Yield regressions, except missing cells and evidence below policy, which already block."""
    if row is None or row.is_exempt:
        yield from iter_regressions(old_entry, None)
    elif row.entry:
        below_policy_archs = {
            arch
            for arch, status in row.arch_statuses.items()
            if not status.evidence.meets(status.required)
        }
        for regression in iter_regressions(old_entry, row.entry):
            if regression.kind != "evidence" or not below_policy_archs.issuperset(regression.archs):
                yield regression


def _describe_release(release: Release) -> str:
    return f"{release} ({'published' if release.published else 'staged'})"


def _format_regression_fix(regression: Regression, cell: str, baseline: Release) -> str:
    archs_clause = f", archs: [{', '.join(map(str, regression.archs))}]" if regression.archs else ""
    restage_hint = "" if baseline.published else "add --restage to discard the staged release, "
    return (
        f"fix the regression, {restage_hint}or waive it under gate.allow_loss: "
        f"{{cells: {cell}, what: {regression.kind}{archs_clause}, reason: WHY}}"
    )
