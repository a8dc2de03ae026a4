"""Runs the gate and, if it passes, updates the release directory."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from cudagate.matrix.plan import Plan
from cudagate.packages.inventory import Inventory
from cudagate.release import history
from cudagate.release.atomic_swap import DirectorySwap, open_directory_swap
from cudagate.release.channel import populate_staging_directory
from cudagate.release.collect_artifacts import DistContents, collect_dist, describe_outdated_builds
from cudagate.release.decision import BlockReason, CellStatus, GateDecision, GateRule
from cudagate.release.evaluate_cell import evaluate_cell
from cudagate.release.history import read_previous_ledger
from cudagate.release.ledger import (
    LEDGER_FILE,
    Ledger,
    Release,
    ReleasedFile,
    UnbuiltCell,
    merge_entries_by_file,
    read_ledger,
)
from cudagate.release.publish.destinations import build_destinations, check_publishable
from cudagate.release.publish.pypi_limits import check_upload_limits
from cudagate.release.regressions import (
    RegressionReport,
    check_frozen_names,
    compare_with_baselines,
)
from cudagate.release.user_files import preserve_user_files, validate_user_files
from cudagate.testing.config import TestConfig
from cudagate.testing.results import StoredResults, compute_arch_evidence, load_results
from cudagate.testing.suite import compute_suite_digest, hash_suite_files
from cudagate.util.cache import Workspace
from cudagate.util.errors import UsageError
from cudagate.util.http import redact_urls
from cudagate.util.text import format_list
from cudagate.util.version import __version__


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    publish: bool = False
    restage: bool = False  # drop unpublished releases, and do not compare with them
    previous: str | None = None  # the path or URL of another ledger
    first_release: bool = False  # `previous` need not exist yet
    jobs: Mapping[str, str] = field(default_factory=dict)  # the result of each earlier CI job


def run_gate(plan: Plan, workspace: Workspace, options: GateOptions) -> GateDecision:
    if options.publish and plan.left_out:
        raise UsageError("a partial release cannot be published", "omit either --only or --publish")
    _validate_release_directory(workspace, plan)
    previous_ledger = None
    if options.previous is not None:
        package = plan.matrix.package.name
        previous_ledger = read_previous_ledger(
            options.previous, package, first_release=options.first_release
        )

    with open_directory_swap(workspace.release) as swap:
        local_ledger = _read_local_ledger(swap.directory)
        validate_user_files(swap.directory, local_ledger)
        ledger = (
            history.merge_ledgers(local_ledger, previous_ledger.ledger)
            if previous_ledger
            else local_ledger
        )
        if options.restage:
            ledger = history.remove_staged_releases(ledger, plan.matrix.package.name)
        incoming_directory = swap.staging_directory / ".incoming"
        dist_contents = collect_dist(plan, workspace.dist, incoming_directory)
        for message in describe_outdated_builds(plan, workspace, dist_contents):
            fix = "run `cudagate build`; list files that no build reads under `build.exclude`"
            if options.publish:
                dist_contents.reasons.append(BlockReason(GateRule.OUTDATED, message, fix))
            else:
                dist_contents.warnings.append(f"{message}; {fix}")
        stored_results = load_results(workspace.results)
        suite = compute_suite_digest(TestConfig.from_matrix(plan.matrix))
        decision = evaluate_release(plan, dist_contents, stored_results, suite, ledger, options)
        if not decision.passed:
            shutil.rmtree(incoming_directory, ignore_errors=True)
            return _withdraw_failed_files(decision, swap, local_ledger, stored_results, suite)

        ledger = history.add_release(ledger, decision.release)
        failed_entries = _find_newly_failed_files(ledger, stored_results, suite)
        warnings = [_format_failure_warning(entry, ledger) for entry in failed_entries]
        ledger = history.remove_staged_files(ledger, {entry.sha256 for entry in failed_entries})
        if options.publish:
            warnings += _iter_staged_release_warnings(ledger)
            ledger = history.mark_published(ledger)
        checked_files = {
            entry.sha256: dist_contents.selected[entry.cell, entry.format].copy
            for entry in decision.release.artifacts
        }
        warnings += populate_staging_directory(
            swap.staging_directory, ledger, checked_files, swap.directory, previous_ledger
        )
        shutil.rmtree(incoming_directory)
        warnings += preserve_user_files(swap.directory, local_ledger, swap.staging_directory)
        swap.commit()
    return replace(decision, release=ledger.releases[0], warnings=(*decision.warnings, *warnings))


def _withdraw_failed_files(
    decision: GateDecision,
    swap: DirectorySwap,
    ledger: Ledger,
    stored_results: StoredResults,
    suite: str,
) -> GateDecision:
    """Remove staged files that later failed tests. A blocked run changes nothing else."""
    failed_entries = _find_newly_failed_files(ledger, stored_results, suite)
    warnings = [_format_failure_warning(entry, ledger) for entry in failed_entries]
    if staged_entries := [
        entry for entry in failed_entries if entry.path not in ledger.published_files
    ]:
        updated_ledger = history.remove_staged_files(
            ledger, {entry.sha256 for entry in staged_entries}
        )
        warnings += populate_staging_directory(
            swap.staging_directory, updated_ledger, {}, swap.directory, None
        )
        warnings += preserve_user_files(swap.directory, ledger, swap.staging_directory)
        swap.commit()
    withdrawn_files = tuple(entry.file for entry in staged_entries)
    return replace(decision, warnings=(*decision.warnings, *warnings), withdrawn=withdrawn_files)


def evaluate_release(
    plan: Plan,
    dist_contents: DistContents,
    stored_results: StoredResults,
    suite: str,
    ledger: Ledger,
    options: GateOptions,
) -> GateDecision:
    """Apply every gate rule, even after one has failed. Writes nothing."""
    matrix = plan.matrix
    reasons = [*_check_job_results(options.jobs), *dist_contents.reasons]
    rows, files = [], hash_suite_files(TestConfig.from_matrix(matrix))
    for cell in plan.cells:
        for package_format in cell.get_formats(matrix):
            candidate = dist_contents.selected.get((cell.id, package_format))
            content = candidate.content if candidate else None
            file_results = (
                stored_results.by_sha256.get(content.sha256, ())
                if isinstance(content, Inventory)
                else ()
            )
            row, cell_reasons = evaluate_cell(
                CellStatus(cell=cell, format=package_format),
                candidate,
                matrix,
                file_results,
                suite,
                files,
            )
            rows.append(row)
            reasons += cell_reasons
    if all(row.is_exempt for row in rows):
        fix = "build at least one of them"
        reasons.append(
            BlockReason(GateRule.MISSING, "every cell is optional, and none was built", fix)
        )
    fix = "the file may record a failure: delete it, and run `cudagate test`"
    reasons += [
        BlockReason(GateRule.RESULT, message, fix) for message in stored_results.read_errors
    ]

    release = _build_release(plan, rows)
    baselines = history.select_baselines(ledger, release)
    comparison = compare_with_baselines(plan, rows, baselines)
    upload = check_upload_limits(release, matrix.publish, ledger, query_index=options.publish)
    return GateDecision(
        plan=plan,
        release=replace(release, waived_losses=tuple(comparison.waived)),
        rows=tuple(rows),
        reasons=(
            *dict.fromkeys([*reasons, *comparison.reasons]),  # cells may share a file
            *check_frozen_names(ledger, release, is_external=matrix.is_external),
            *check_publishable(release, matrix),
            *upload.reasons,
        ),
        warnings=(
            *dist_contents.warnings,
            *upload.warnings,
            *_iter_unused_setting_warnings(plan, comparison),
        ),
        compared_with=baselines,
    )


def _build_release(plan: Plan, rows: Sequence[CellStatus]) -> Release:
    package = plan.matrix.package
    entries = merge_entries_by_file(row.entry for row in rows if row.entry)
    return Release(
        package=package.name,
        version=package.version,
        build_number=package.build_number,
        gated=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        tool=__version__,
        published=False,
        waived_losses=(),
        partial=bool(plan.left_out),
        artifacts=entries,
        destinations=build_destinations(plan.matrix, entries),
        channels=tuple(map(redact_urls, plan.matrix.channels)),
        not_built=tuple(
            UnbuiltCell(cell=row.cell.id, format=row.format, reason=row.cell.optional)
            for row in rows
            if row.is_exempt
        ),
    )


_FAILED_JOB_FIX = "fix the error that the job printed, and run it again"


def _check_job_results(jobs: Mapping[str, str]) -> Iterator[BlockReason]:
    for name, result in jobs.items():
        if result != "success":
            message = f"the job {name} ended as {result!r}, not as 'success'"
            yield BlockReason(GateRule.JOB, message, _FAILED_JOB_FIX)


def _find_newly_failed_files(
    ledger: Ledger, stored_results: StoredResults, suite: str
) -> list[ReleasedFile]:
    """Return the files that passed the gate and later failed a test, for example on a GPU."""
    return [
        entry
        for entry in ledger.entries
        if (results := stored_results.by_sha256.get(entry.sha256))
        if any(
            compute_arch_evidence(results, entry.sha256, arch, suite).failed
            for arch in entry.archs or {result.arch for result in results}
        )
    ]


def _format_failure_warning(entry: ReleasedFile, ledger: Ledger) -> str:
    consequence = (
        "is retained, because it is published"
        if entry.path in ledger.published_files
        else "was removed from the release, so `pin` no longer offers it"
    )
    return f"{entry.file} has failed its tests since it passed the gate; it {consequence}"


def _iter_staged_release_warnings(ledger: Ledger) -> Iterator[str]:
    for release in ledger.releases[1:]:
        if not release.published and not release.partial:
            yield f"{release} was staged in the same channel, and is published with it"


def _iter_unused_setting_warnings(plan: Plan, comparison: RegressionReport) -> Iterator[str]:
    if plan.left_out:
        return
    policy = plan.matrix.gate
    for entry in policy.allow_loss:
        if entry not in comparison.used_waivers:
            yield f"an entry of gate.allow_loss matches no regression: {entry.reason}"
    target_archs = {arch.base_arch for cell in plan.cells for arch in cell.archs}
    if unused_archs := sorted(policy.evidence.by_arch.keys() - target_archs):
        yield f"gate.evidence lists {format_list(unused_archs)}, which no cell declares"


def _validate_release_directory(workspace: Workspace, plan: Plan) -> None:
    release_directory = workspace.release.resolve()
    for path in (plan.matrix.file, plan.matrix.source, workspace.dist, workspace.results):
        if path.resolve().is_relative_to(release_directory):
            raise UsageError(
                f"the release directory {workspace.release} contains {path}; a pass replaces it",
                "set --release to a dedicated directory",
            )
    if release_directory.is_relative_to(workspace.dist.resolve()):
        raise UsageError(
            f"the release directory {workspace.release} is inside {workspace.dist}",
            "set --release to a dedicated directory",
        )


def _read_local_ledger(directory: Path) -> Ledger:
    """Read the ledger in `directory`, which must be empty or gate-owned: a pass replaces it."""
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    if ".git" in names or (names - {".gitkeep"} and LEDGER_FILE not in names):
        contents = "a git repository" if ".git" in names else f"files but no {LEDGER_FILE}"
        raise UsageError(
            f"{directory} contains {contents}, so the gate does not replace it",
            "move the directory, or set --release to another directory",
        )
    return read_ledger(directory)
