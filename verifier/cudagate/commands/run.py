"""`cudagate run`: builds, verifies, tests and gates a plan, and prints a summary."""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from cudagate.builder.dist import BuildOutcome, combine_exit_codes
from cudagate.builder.scheduler import BuildOptions, build_plan
from cudagate.commands.build import format_build_errors
from cudagate.commands.common.options import (
    add_matrix_options,
    add_restage_option,
    add_reuse_option,
    get_workspace,
    load_plan,
    remove_html_report,
)
from cudagate.commands.gate import report as gate_report
from cudagate.commands.gate import write_report
from cudagate.commands.gate.report import decision_to_json
from cudagate.commands.plan import format_arch_range, format_columns
from cudagate.commands.verify import verify_against_plan
from cudagate.cuda.arch import Arch
from cudagate.matrix.plan import Plan
from cudagate.output.terminal import create_console, print_json, shorten_path
from cudagate.release.decision import CellStatus, GateDecision
from cudagate.release.gate import GateOptions, run_gate
from cudagate.testing.run import SessionResults, run_tests
from cudagate.testing.targets import PACKAGE_SUFFIXES, read_dist_inventories
from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.errors import ExitCode
from cudagate.util.files import iter_visible_files
from cudagate.util.text import escape_control_characters, format_list

_STAGES = ("build", "verify", "test", "gate")


@dataclass(frozen=True, kw_only=True)
class PipelineResult:
    builds: tuple[BuildOutcome, ...]
    test_results: SessionResults | None  # None when no artifact was built
    decision: GateDecision

    @property
    def exit_code(self) -> ExitCode:
        return self.decision.exit_code


def run_pipeline(
    plan: Plan,
    workspace: Workspace,
    *,
    force: bool = False,
    restage: bool = False,
    reuse: bool = False,
) -> PipelineResult:
    """Run every stage, even if an earlier one fails. Only the gate determines the verdict."""
    builds: tuple[BuildOutcome, ...] = ()
    if plan.matrix.is_external:
        files = iter_visible_files(workspace.dist)
        artifacts = [file for file in files if file.name.endswith(PACKAGE_SUFFIXES)]
    else:
        with _track_stage("build"):
            builds = build_plan(plan, workspace, BuildOptions(force=force, reuse=reuse))
            _report_counts("build", (build.status for build in builds))
        artifacts = [build.file for build in builds if build.file]
    test_results = None
    if artifacts:
        with _track_stage("verify"):
            inventories = read_dist_inventories(plan, workspace.dist)
            paths = {path.absolute() for path in artifacts}
            verify_result = verify_against_plan(
                tuple(inventory for path, inventory in inventories.items() if path in paths), plan
            )
            _report_counts(
                "verify", (verification.verdict for verification in verify_result.artifacts)
            )
        with _track_stage("test"):
            test_results = run_tests(plan, workspace, force=force, inventories=inventories)
            _report_counts("test", (result.outcome for result in test_results.results))
    with _track_stage("gate"):
        options = GateOptions(restage=restage, jobs=_get_failed_jobs(builds))
        decision = run_gate(plan, workspace, options)
    return PipelineResult(builds=builds, test_results=test_results, decision=decision)


def _track_stage(name: str) -> AbstractContextManager[progress.AdvanceCallback]:
    return progress.track_task(f"stage {_STAGES.index(name) + 1} of {len(_STAGES)}: {name}")


def _report_counts(stage: str, outcomes: Iterable[str]) -> None:
    counts = format_list(f"{count} {outcome}" for outcome, count in Counter(outcomes).items())
    progress.show_status(f"{stage} is done: {counts or 'there was nothing to do'}")


def _get_failed_jobs(builds: Sequence[BuildOutcome]) -> dict[str, str]:
    """Report a build failure as a job result, since dist/ omits failed optional cells."""
    has_failure = combine_exit_codes(build.exit_code for build in builds) is not ExitCode.PASSED
    return {"build": "failure"} if has_failure else {}


_MAX_BRIEF_ITEMS = 3  # per list; the HTML report has all items


def format_run_summary(
    result: PipelineResult, release: Path, report: Path | None, *, brief: bool
) -> Iterator[Text]:
    """Yield the summary lines. If `brief`, truncate long lists to fit a terminal."""
    decision, max_items = result.decision, _MAX_BRIEF_ITEMS if brief else None
    yield from _format_table(decision)
    yield from format_build_errors([build for build in result.builds if build.exit_code])
    sections = {**gate_report.collect_caveats(decision), "Not tested": _list_untested_items(result)}
    sections["Reasons"] = [str(reason) for reason in decision.reasons]
    yield Text()
    for heading, items in sections.items():
        if items:
            yield Text(heading, "bold")
            yield from (_escape_line(f"  {item}") for item in items[:max_items])
        if max_items and len(items) > max_items:
            yield Text(f"  and {len(items) - max_items} more, which the report lists", "dim")
    yield from map(_escape_line, gate_report.iter_scope_notes(decision))
    state = gate_report.describe_release_state(decision)
    report_text = shorten_path(report) if report else "not written"
    yield _escape_line(f"Release: {shorten_path(release)} ({state}). Report: {report_text}")
    yield _escape_line(
        gate_report.format_verdict(decision), "bold green" if decision.passed else "bold red"
    )


def _format_table(decision: GateDecision) -> Iterator[Text]:
    """Yield one line per build string, and more where results differ by format or arch."""
    rows = [row for row in decision.rows if not row.is_exempt]
    table = [["build", "GPUs", "code", "driver", "evidence"]]
    for cell_id in dict.fromkeys(row.cell.id for row in rows):
        rows_by_format = {
            row.format: _build_table_rows(row, decision) for row in rows if row.cell.id == cell_id
        }
        first_rows, *remaining_rows = rows_by_format.values()
        cell = next(row.cell for row in rows if row.cell.id == cell_id)
        name = cell.planned_build_string or cell.id
        rows_by_label = {name: first_rows}
        if any(other_rows != first_rows for other_rows in remaining_rows):
            rows_by_label = {f"{name} {format}": lines for format, lines in rows_by_format.items()}
        for label, lines in rows_by_label.items():
            table += [[label if line is lines[0] else "", *line] for line in lines]
    if rows:
        heading, *body_lines = format_columns(table)
        yield Text(heading, "bold")
        for text in map(_escape_line, body_lines):
            text.highlight_words(["BLOCKED", "missing", "unreadable"], "bold red")
            text.highlight_words(["emulated", "hardware"], "green")
            yield text
        yield from (Text(line, "dim") for line in gate_report.describe_evidence_levels(rows))


def _build_table_rows(row: CellStatus, decision: GateDecision) -> list[list[str]]:
    if row.cell.is_cpu:
        state = "BLOCKED" if decision.get_block_reasons(row) else gate_report.get_cpu_evidence(row)
        return [["none", "-", "-", state if row.file else "missing"]]
    archs_by_values: dict[tuple[str, str, str], list[Arch]] = {}
    for arch in row.cell.archs:
        values = ("-", "-", "unreadable" if row.file else "missing")
        if arch_status := row.arch_statuses.get(arch):
            evidence = "BLOCKED" if decision.get_block_reasons(row, arch) else arch_status.evidence
            driver_text = f">={arch_status.min_driver}" if arch_status.min_driver else "-"
            values = (arch_status.coverage, driver_text, evidence)
        archs_by_values.setdefault(values, []).append(arch)
    return [[format_arch_range(archs), *values] for values, archs in archs_by_values.items()]


def _list_untested_items(result: PipelineResult) -> Sequence[str]:
    """Return a line for each untested item, except for cells whose build failed."""
    unbuilt_cell_ids = {build.cell.id for build in result.builds if not build.file}
    untested_items = result.test_results.untested if result.test_results else ()
    return [
        f"{item.what}: {item.reason}"
        for item in untested_items
        if item.what not in unbuilt_cell_ids
    ]


def _escape_line(text: str, style: str = "") -> Text:
    """Return `text` as one line, so that a name from an artifact cannot inject a line."""
    return Text(escape_control_characters(text).replace("\n", "\\n"), style)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_options(parser)
    parser.add_argument("--force", action="store_true", help="rerun unchanged builds and tests too")
    add_reuse_option(parser)
    add_restage_option(parser)


def run(args: argparse.Namespace) -> int:
    plan, workspace = load_plan(args), get_workspace(args)
    report_path = workspace.results / "report.html"
    remove_html_report(report_path)
    result = run_pipeline(plan, workspace, force=args.force, restage=args.restage, reuse=args.reuse)
    written_path = write_report(result.decision, report_path)

    console = create_console(stderr=args.json)
    for line in format_run_summary(
        result, workspace.release, written_path, brief=console.is_terminal
    ):
        console.print(line, soft_wrap=True)
    if args.json:
        print_json(decision_to_json(result.decision, workspace.release, written_path))
    return result.exit_code
