"""The terminal, JSON and GitHub reports of a gate decision."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.version import Version
from cudagate.output.github import escape_markdown, format_workflow_command
from cudagate.release.decision import CellStatus, GateDecision
from cudagate.release.ledger import serialize_entry
from cudagate.testing.kernel_coverage import describe_kernels
from cudagate.util.policy import Evidence
from cudagate.util.serialization import to_document
from cudagate.util.text import escape_control_characters, format_count, format_list

EVIDENCE_DESCRIPTIONS = {
    Evidence.HARDWARE: "the tests passed on a GPU of that arch",
    Evidence.EMULATED: "PTX passed the tests on the CPU; no cubin or cuDNN kernel ran",
    Evidence.STATIC: "the images and libraries are present; no test has checked their results",
    Evidence.NONE: "a check or a test failed",
}


def describe_evidence_levels(rows: Sequence[CellStatus]) -> list[str]:
    """Return a description of each evidence level that occurs in `rows`."""
    present_levels = {
        arch_status.evidence for row in rows for arch_status in row.arch_statuses.values()
    }
    levels = (level for level in EVIDENCE_DESCRIPTIONS if level in present_levels - {Evidence.NONE})
    return [
        *(f"{level}: {EVIDENCE_DESCRIPTIONS[level]}." for level in levels),
        *_format_cubin_verified_count(rows),
    ]


def _format_cubin_verified_count(rows: Sequence[CellStatus]) -> Iterator[str]:
    arch_statuses = (arch_status for row in rows for arch_status in row.arch_statuses.values())
    if verified_flags := [
        arch_status.test_evidence.bound
        for arch_status in arch_statuses
        if arch_status.evidence is Evidence.EMULATED
    ]:
        yield (
            f"cubin-verified: {sum(verified_flags)} of {len(verified_flags)} emulated results ran "
            "the PTX that their arch gets, or that assembles to its cubin."
        )


def get_cpu_evidence(row: CellStatus) -> str:
    return "imports" if row.imports else "static"


def describe_cpu_variants(decision: GateDecision) -> Iterator[str]:
    """Yield the result of each passing CPU variant, which the GPU table does not show."""
    for row in decision.rows:
        if row.cell.is_cpu and row.verification and not decision.get_block_reasons(row):
            outcome = "installs and imports" if row.imports else "was read, and not installed"
            yield f"{row.file} {outcome}"


def describe_unverified_cubins(decision: GateDecision) -> Iterator[str]:
    """Yield the emulated results whose PTX was not verified to assemble to the shipped cubin."""
    for row in decision.rows:
        emulated_results = {
            arch: arch_status.test_evidence
            for arch, arch_status in row.arch_statuses.items()
            if arch_status.evidence is Evidence.EMULATED
        }
        if unverified_results := {
            arch: test_evidence
            for arch, test_evidence in emulated_results.items()
            if not test_evidence.bound
        }:
            cause = next(iter(unverified_results.values())).results[0].unbound
            yield f"{row.subject} on {format_list(unverified_results)}" + (
                f" ({cause})" if cause else ""
            )


def describe_twins(decision: GateDecision) -> Iterator[str]:
    """Yield the binaries whose emulated evidence comes from their test twins."""
    for row in decision.rows:
        if paths := {
            path
            for arch_status in row.arch_statuses.values()
            if arch_status.evidence is Evidence.EMULATED
            for result in arch_status.test_evidence.results
            for path in result.twins
        }:
            yield f"{row.subject}: {format_list(sorted(paths), 3)}"


def describe_minimum_drivers(decision: GateDecision) -> list[str]:
    """Return one line per driver version, listing the cells that have it as their minimum."""
    cells_by_driver: dict[Version, dict[str, None]] = {}
    for row in decision.rows:
        if minimum_drivers := [
            arch_status.min_driver
            for arch_status in row.arch_statuses.values()
            if arch_status.min_driver
        ]:
            cells_by_driver.setdefault(min(minimum_drivers), {})[row.cell.id] = None
    return [
        f"{minimum_driver}: {format_list(cell_ids, 4)}"
        for minimum_driver, cell_ids in sorted(cells_by_driver.items())
    ]


def describe_user_provided_libraries(decision: GateDecision) -> Iterator[str]:
    """Yield each library that no dependency installs, with the artifacts that require it."""
    entries = [row.entry for row in decision.rows if row.entry]
    for soname in sorted({name for entry in entries for name in entry.provided}):
        dependents = [entry for entry in entries if soname in entry.provided]
        for format in dict.fromkeys(entry.format for entry in dependents):
            cells = [entry.cell for entry in dependents if entry.format == format]
            noun = "wheel" if format == "wheel" else "conda package"
            affects_all_artifacts = len(cells) == sum(entry.format == format for entry in entries)
            yield f"{soname} for " + (
                f"every {noun}" if affects_all_artifacts else f"{noun}s {format_list(cells, 2)}"
            )


def format_verdict(decision: GateDecision) -> str:
    release = decision.release
    if not decision.passed:
        return f"BLOCKED: {release}, for {format_count(len(decision.reasons), 'reason')}"
    state = "partial" if release.partial else "published" if release.published else "staged"
    return f"PASSED: {release}, {format_count(len(release.artifacts), 'artifact')}, {state}"


def iter_scope_notes(decision: GateDecision) -> Iterator[str]:
    """Yield notes on whether the release is partial and which releases it was compared with."""
    if omitted_cells := decision.plan.left_out:
        yield (
            f"Partial: this run omitted {format_count(len(omitted_cells), 'cell')} of the plan. A "
            "partial release cannot be published."
        )
    if decision.compared_with:
        earlier_releases = format_list(dict.fromkeys(map(str, decision.compared_with)))
        yield f"This release was compared with {earlier_releases}."
    else:
        yield "There is no earlier release to compare with."


def list_verified_specs(decision: GateDecision) -> list[str]:
    """Return the release's install specs, conda first. A variant's wheels share one spec."""
    entries = sorted(decision.release.artifacts, key=lambda entry: entry.format)
    return list(dict.fromkeys(entry.spec for entry in entries))


def describe_unbuilt_cells(decision: GateDecision) -> Iterator[str]:
    cells_by_reason: dict[str, dict[str, None]] = {}
    for absence in decision.release.not_built:
        cells_by_reason.setdefault(absence.reason, {})[absence.cell] = None
    for reason, cells in cells_by_reason.items():
        yield f"{format_list(cells)}: {reason}"


def list_unrun_tests(decision: GateDecision) -> list[str]:
    """Return the tests that did not run on some arch, with one line per parametrized function."""
    arch_statuses = (
        arch_status for row in decision.rows for arch_status in row.arch_statuses.values()
    )
    cases: dict[str, list[str]] = {}
    for name in sorted({name for arch_status in arch_statuses for name in arch_status.not_run}):
        cases.setdefault(name.partition("[")[0], []).append(name)
    return [
        names[0] if len(names) == 1 else f"{function} ({len(names):,} cases)"
        for function, names in cases.items()
    ]


def describe_kernel_coverage(decision: GateDecision) -> Iterator[str]:
    """Yield each distinct kernel coverage summary, prefixed by cells and archs if not unique."""
    targets_by_text: dict[str, list[tuple[str, Arch]]] = {}
    for row in decision.rows:
        for arch, arch_status in row.arch_statuses.items():
            text = describe_kernels(arch_status.test_evidence.kernels)
            targets_by_text.setdefault(text, []).append((row.cell.id, arch))
    for text, pairs in targets_by_text.items():
        cells, archs = (format_list(sorted(set(values)), 4) for values in zip(*pairs, strict=True))
        yield text if len(targets_by_text) == 1 else f"{cells} on {archs}: {text}"


def describe_release_state(decision: GateDecision) -> str:
    """Return whether the release directory was written, left unchanged, or had files removed."""
    if decision.withdrawn:
        return f"{format_count(len(decision.withdrawn), 'failed file')} removed"
    return "written" if decision.passed else "unchanged"


def describe_waivers(decision: GateDecision) -> Iterator[str]:
    yield from dict.fromkeys(_describe_waived_findings(decision))  # cells may share a file
    yield from (f"[loss] {regression}" for regression in decision.release.waived_losses)


def _describe_waived_findings(decision: GateDecision) -> Iterator[str]:
    for row in decision.rows:
        for waived_finding in row.verification.waived if row.verification else ():
            finding = waived_finding.finding
            yield (
                f"[{finding.check}] {row.subject}: {finding.message} "
                f"({waived_finding.waiver.reason})"
            )


def describe_warnings(decision: GateDecision) -> Iterator[str]:
    """Yield the gate's warnings, then each distinct check warning with its cells."""
    yield from decision.warnings
    cells_by_warning: dict[tuple[str, str], dict[str, None]] = {}
    used_waivers = {waiver for entry in decision.release.artifacts for waiver in entry.waivers}
    for row in decision.rows:
        for finding in row.verification.warnings if row.verification else ():
            if finding.fields.get("waiver") in used_waivers:
                continue  # another cell uses this waiver
            cells_by_warning.setdefault((finding.check, finding.message), {})[row.cell.id] = None
    for (check, message), cell_ids in cells_by_warning.items():
        yield f"[{check}] {format_list(cell_ids, 3)}: {message}"


def list_unchecked_items(decision: GateDecision) -> list[str]:
    skipped_descriptions = (
        (
            f"[{skipped_check.check}] "
            f"{f'{skipped_check.binary}: ' if skipped_check.binary else ''}{skipped_check.reason}"
        )
        for row in decision.rows
        for skipped_check in (row.verification.not_checked if row.verification else ())
    )
    return list(dict.fromkeys((*_describe_untested_cells(decision), *skipped_descriptions)))


def _describe_untested_cells(decision: GateDecision) -> Iterator[str]:
    rows = [row for row in decision.rows if row.entry]
    for platform in decision.plan.matrix.gate.untested:
        if any(row.cell.platform is platform and not row.imports for row in rows):
            yield f"[tests] {platform}: listed under gate.untested"
    for file, count in Counter(row.file for row in rows if row.imports).items():
        if count > 1:
            yield f"[tests] {file}: covers {count} cells, and ran in one environment only"


def collect_caveats(decision: GateDecision) -> dict[str, list[str]]:
    """Return the non-blocking report sections by heading, omitting empty ones."""
    sections = {
        "CPU variants": list(describe_cpu_variants(decision)),
        "Kernels": list(describe_kernel_coverage(decision)),
        "Waived": list(describe_waivers(decision)),
        "Warnings": list(describe_warnings(decision)),
        "Not built (optional)": list(describe_unbuilt_cells(decision)),
        "Users must provide": list(describe_user_provided_libraries(decision)),
        "Not cubin-verified (the tested PTX was not shown to assemble to the cubin)": list(
            describe_unverified_cubins(decision)
        ),
        "Tested as a twin (a static cudart, relinked shared)": list(describe_twins(decision)),
        "Not checked": list_unchecked_items(decision),
        "Not run (they need hardware)": list_unrun_tests(decision),
    }
    return {heading: items for heading, items in sections.items() if items}


_STYLES = {
    Evidence.HARDWARE: "bold green",
    Evidence.EMULATED: "green",
    Evidence.STATIC: "yellow",
    Evidence.NONE: "red",
}
_COLUMN_WIDTH = len("compatible") + 1


def print_decision(
    console: Console, decision: GateDecision, release_directory: Path, report_path: Path | None
) -> None:
    rows = [row for row in decision.rows if not row.is_exempt]
    archs = decision.plan.archs
    label_width = max((len(_format_row_label(row, decision)) for row in rows), default=0)
    column_count = max(1, (console.width - label_width) // _COLUMN_WIDTH)
    for start in range(0, len(archs) if rows else 0, column_count):
        console.print(_build_grid(decision, rows, archs[start : start + column_count]), "")
    _print_lines(console, _format_legend(rows), "dim")
    if minimum_drivers := describe_minimum_drivers(decision):
        _print_list(console, "Oldest driver", minimum_drivers)
    for heading, items in collect_caveats(decision).items():
        _print_list(console, heading, items)
    if decision.passed:
        _print_list(console, "Verified", list_verified_specs(decision))
    else:
        _print_reasons(console, decision)
    console.print()
    state = describe_release_state(decision)
    path_lines = (
        f"Release: {_shorten_path(release_directory)} ({state})",
        f"Report: {_shorten_path(report_path) if report_path else 'not written'}",
    )
    _print_lines(console, (*iter_scope_notes(decision), *path_lines))
    style = "bold green" if decision.passed else "bold red"
    _print_lines(console, [format_verdict(decision)], style)


def _build_grid(decision: GateDecision, rows: Sequence[CellStatus], archs: Sequence[Arch]) -> Table:
    table = Table("cell", *map(str, archs), box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for row in rows:
        table.add_row(
            _format_row_label(row, decision),
            *(_format_arch_cell(decision, row, arch) for arch in archs),
        )
    return table


def _format_row_label(row: CellStatus, decision: GateDecision) -> str:
    return f"{row.cell.id} {row.format}" if len(decision.plan.matrix.formats) > 1 else row.cell.id


def _format_arch_cell(decision: GateDecision, row: CellStatus, arch: Arch) -> Text:
    if arch not in row.cell.archs:
        return Text("-", "dim")
    arch_status = row.arch_statuses.get(arch)
    if arch_status is None:
        return Text("unreadable" if row.file else "missing", "red")
    is_blocked = bool(decision.get_block_reasons(row, arch))
    text = (
        Text("BLOCKED", "bold red")
        if is_blocked
        else Text(arch_status.evidence, _STYLES[arch_status.evidence])
    )
    if arch_status.coverage is not Coverage.NATIVE:
        text.append(f"\n{arch_status.coverage}", "not bold")
    return text


def _format_legend(rows: Sequence[CellStatus]) -> list[str]:
    layout = (
        "Each square shows the evidence, and any coverage but native. A dash is an undeclared arch."
    )
    return [layout, *describe_evidence_levels(rows)] if rows else []


def _print_reasons(console: Console, decision: GateDecision) -> None:
    console.print("\nReasons", style="bold")
    for target_name, reasons in decision.reasons_by_subject.items():
        _print_lines(console, [f"  {target_name or 'the release'}"], "bold")
        for reason in reasons:
            _print_lines(console, [f"    [{reason.rule}] {reason.message}"])
            _print_lines(console, [f"      fix: {reason.fix}"] if reason.fix else [], "dim")


def _print_list(console: Console, heading: str, items: Iterable[str]) -> None:
    console.print(f"\n{heading}", style="bold")
    _print_lines(console, (f"  {item}" for item in items))


def _print_lines(console: Console, lines: Iterable[str], style: str = "") -> None:
    """Print `lines` unwrapped, for copying, and with newlines escaped to prevent injection."""
    for line in lines:
        console.print(
            Text(escape_control_characters(line).replace("\n", "\\n"), style), soft_wrap=True
        )


def _shorten_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def decision_to_json(
    decision: GateDecision, release_directory: Path, report: Path | None
) -> dict[str, object]:
    release = decision.release
    return {
        "schema": 1,
        "verdict": "pass" if decision.passed else "blocked",
        "reasons": [str(reason) for reason in decision.reasons],
        "blocks": [
            {
                "rule": str(reason.rule),
                "subject": reason.subject,
                "archs": [arch.sm for arch in reason.archs],
                "message": reason.message,
                "fix": reason.fix,
            }
            for reason in decision.reasons
        ],
        "warnings": list(describe_warnings(decision)),
        "waived": list(describe_waivers(decision)),
        "not_checked": list_unchecked_items(decision),
        "not_built": [vars(absence) for absence in release.not_built],
        "kernels": [
            {
                "file": row.file,
                "arch": arch.sm,
                "summary": describe_kernels(arch_status.test_evidence.kernels),
                "kernels": to_document(arch_status.test_evidence.kernels),
            }
            for row in decision.rows
            for arch, arch_status in row.arch_statuses.items()
        ],
        "withdrawn": list(decision.withdrawn),
        "partial": release.partial,
        "published": release.published,
        "artifacts": [serialize_entry(entry) for entry in release.artifacts],
        "release": str(release_directory) if decision.passed else None,
        "report": str(report) if report else None,
    }


_MAX_REASONS = 50


def iter_gate_annotations(decision: GateDecision) -> Iterator[str]:
    for reason in decision.reasons[:_MAX_REASONS]:
        yield format_workflow_command("error", reason.rule, [str(reason)])


def format_gate_summary(decision: GateDecision) -> str:
    lines = ["## cudagate gate", "", escape_markdown(format_verdict(decision)), ""]
    lines += [f"- {escape_markdown(str(reason))}" for reason in decision.reasons[:_MAX_REASONS]]
    return "\n".join([*lines, "", "The HTML report has every finding and test log.", ""])
