"""The terminal, JUnit and GitHub reports of `doctor` for a fleet or a lock file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
lazy from xml.etree.ElementTree import Element, SubElement, fromstring

from cudagate.checks.finding import Finding, Severity
from cudagate.checks.result import Verdict, Verification
from cudagate.commands.doctor.diagnosis import Diagnosis, RootCause, get_package_key
from cudagate.commands.doctor.report import (
    HEADINGS,
    DoctorLine,
    format_cause,
    format_finding,
    format_limitations,
    format_package_details,
    is_nvidia_library_package,
    list_unsupported_parts,
    wrap_lines,
)
from cudagate.output.verify_report import escape_line
from cudagate.util.text import format_count, format_list
lazy from cudagate.output.github import escape_markdown, format_workflow_command
lazy from cudagate.output.junit import describe_finding, format_junit_document, sanitize_xml_text

ABSENT_LABEL, PARTIAL_LABEL, OVERALL_LABEL = "-", "runs, except", "the package set"
INSTALL_ERROR_FIX = (
    "require an older `cuda-version` or an older build in the file, or update the machine"
)
_MAX_CAUSES = 3  # for each machine
_MAX_WARNINGS = 3
_STYLES = dict(HEADINGS.values()) | {PARTIAL_LABEL: "yellow"}


class FleetRow(NamedTuple):
    title: str
    cells: tuple[str, ...]  # one for each machine


class SharedCause(NamedTuple):
    cause: RootCause
    machines: list[str]


def format_fleet_report(
    diagnosis: Diagnosis, width: int, *, verbose: bool = False
) -> Iterator[DoctorLine]:
    yield from wrap_lines(
        [DoctorLine(text=format_title(diagnosis), style="bold"), DoctorLine()], width
    )
    if rows := build_fleet_rows(diagnosis, verbose=verbose):
        yield from _format_table(
            [result.machine.label for result in diagnosis.machine_results], rows, width
        )
    yield from wrap_lines(_format_details(diagnosis, verbose), width)


def format_title(diagnosis: Diagnosis) -> str:
    if not (lock := diagnosis.lock):
        return str(diagnosis.image or diagnosis.prefix)
    details = [f"Python {lock.python}"] * bool(lock.python) + [f"glibc {lock.glibc}"]
    return f"{lock.file}, {'solved ' * lock.is_solved}for {' and '.join(details)}"


def build_fleet_rows(diagnosis: Diagnosis, *, verbose: bool = False) -> list[FleetRow]:
    """Return one row per package. Unless `verbose`, merge NVIDIA libraries with equal results."""
    columns = [
        {get_package_key(verification): verification for verification in verification.packages}
        for verification in diagnosis.machine_results
    ]
    rows: list[FleetRow] = []
    nvidia_groups: dict[tuple[str, ...], list[Verification]] = {}
    for result in sorted(
        diagnosis.packages,
        key=lambda verification: (is_nvidia_library_package(verification), verification.file),
    ):
        cells = tuple(_format_cell(column.get(get_package_key(result))) for column in columns)
        if is_nvidia_library_package(result) and not verbose:
            nvidia_groups.setdefault(cells, []).append(result)
        else:
            rows.append(FleetRow(str(result.package), cells))
    for cells, (first_package, *other_packages) in nvidia_groups.items():
        title = (
            f"{first_package.file} and {len(other_packages)} more"
            if other_packages
            else str(first_package.package)
        )
        rows.append(FleetRow(title, cells))
    unchecked_cells = (HEADINGS[Verdict.UNCHECKED][0],) * len(columns)
    rows += [
        FleetRow(name, unchecked_cells)
        for name in (diagnosis.lock.unbuilt if diagnosis.lock else ())
    ]
    overall_cells = tuple(HEADINGS[result.verdict][0] for result in diagnosis.machine_results)
    return [*rows, FleetRow(OVERALL_LABEL, overall_cells)] if rows else []


def group_causes(diagnosis: Diagnosis, max_count: int | None = None) -> list[SharedCause]:
    """Return each distinct root cause with the machines that it affects."""
    causes_by_key: dict[tuple[str, ...], SharedCause] = {}
    for result in diagnosis.machine_results:
        for cause in result.causes[:max_count]:
            key = (cause.package.file if cause.package else "", cause.finding.message)
            entry = causes_by_key.setdefault((*key, cause.finding.fix), SharedCause(cause, []))
            entry.machines.append(result.machine.label)
    return list(causes_by_key.values())


def list_unchecked_reasons(diagnosis: Diagnosis) -> list[str]:
    """Return the reasons why the verdict cannot be PASS."""
    reasons = [
        f"{verification.package}: {verification.problem}"
        for verification in diagnosis.packages
        if verification.problem
    ]
    reasons += diagnosis.not_checked
    machines = diagnosis.machine_results
    if empty_machines := [
        result.machine.label for result in machines if not (result.packages or result.refusal)
    ]:
        location = f" on {format_list(empty_machines)}" if diagnosis.packages else ""
        reasons.append(f"no package that is installed{location} contains or loads CUDA code")
    return reasons


def format_fleet_summary(diagnosis: Diagnosis) -> str:
    machines = diagnosis.machine_results
    if failing_machines := [
        result.machine.label for result in machines if result.verdict is Verdict.BLOCKED
    ]:
        ratio = f"{len(failing_machines)} of {len(machines)} machines: " * (len(machines) > 1)
        return f"It will fail on {ratio}{format_list(failing_machines, 6)}."
    if diagnosis.verdict is Verdict.UNCHECKED:
        return "No error was found, but not everything could be checked."
    qualifier = ", except the parts named" * any(map(list_unsupported_parts, diagnosis.packages))
    return (
        f"No errors on {format_count(len(machines), 'machine')}{qualifier}, "
        "by static analysis; no kernel was run."
    )


def _format_cell(verification: Verification | None) -> str:
    if verification is None:
        return ABSENT_LABEL
    is_partial = verification.verdict is Verdict.PASS and list_unsupported_parts(verification)
    return PARTIAL_LABEL if is_partial else HEADINGS[verification.verdict][0]


def _format_table(
    labels: Sequence[str], rows: Sequence[FleetRow], width: int
) -> Iterator[DoctorLine]:
    """Yield the table, split into several blocks if the machine columns exceed `width`."""
    rows = [FleetRow("", tuple(map(escape_line, labels))), *rows]
    title_width = max(len(escape_line(row.title)) for row in rows)
    widths = [max(len(row.cells[column]) for row in rows) + 2 for column in range(len(labels))]
    blocks: list[list[int]] = [[]]
    for index, column_width in enumerate(widths):
        if (
            blocks[-1]
            and title_width + column_width + sum(widths[column] for column in blocks[-1]) > width
        ):
            blocks.append([])
        blocks[-1].append(index)
    for block in blocks:
        for row in rows:
            cells = "".join(f"  {row.cells[column]}".ljust(widths[column]) for column in block)
            yield DoctorLine(
                escape_line(row.title).ljust(title_width),
                cells.rstrip(),
                _get_row_style(row, block),
            )
        yield DoctorLine()


def _get_row_style(row: FleetRow, block: Sequence[int]) -> str:
    cells = {row.cells[index] for index in block}
    return next((style for label, style in _STYLES.items() if label in cells), "")


def _format_details(diagnosis: Diagnosis, verbose: bool) -> Iterator[DoctorLine]:
    causes = group_causes(diagnosis, None if verbose else _MAX_CAUSES)
    for result in (result for result in diagnosis.machine_results if result.refusal):
        yield DoctorLine(text=f"On {result.machine.label}:")
        yield DoctorLine("error ", result.refusal, "bold red")
        yield DoctorLine("  fix: ", INSTALL_ERROR_FIX, "bold")
        yield DoctorLine()
    previous_machines: list[str] = []
    for cause, machines in causes:
        if machines != previous_machines:
            yield DoctorLine(text=f"On {format_list(previous_machines := machines)}:")
        yield from format_cause(cause)
        yield DoctorLine()
    if omitted_count := len(group_causes(diagnosis)) - len(causes):
        yield DoctorLine(text=f"There are more causes; -v shows the other {omitted_count}.")
    if verbose:
        for result in diagnosis.machine_results:
            yield DoctorLine(f"Each package on {result.machine}:", style="bold")
            yield from (
                line for package in result.packages for line in format_package_details(package)
            )
            yield DoctorLine()
    else:
        yield from _format_warnings(diagnosis, [entry.cause.finding for entry in causes])
    for finding in {finding.message: finding for finding in diagnosis.findings}.values():
        yield DoctorLine("The set as a whole:")
        yield from format_finding(finding)
    records = (result.package.record for result in diagnosis.packages if result.package)
    for note in dict.fromkeys(record.note for record in records if record and record.note):
        yield DoctorLine("note        ", note, "dim")
    yield from (
        DoctorLine("not checked ", reason, "yellow") for reason in list_unchecked_reasons(diagnosis)
    )
    yield from format_limitations(diagnosis, verbose)
    for limitation in diagnosis.lock.omitted_sections if diagnosis.lock else ():
        yield DoctorLine("not checked ", limitation, "dim")
    if not all(result.machine.driver for result in diagnosis.machine_results):
        yield DoctorLine("not checked ", "the driver: pass --machine GPU:DRIVER", "dim")
    yield DoctorLine(text=format_fleet_summary(diagnosis))


def _format_warnings(
    diagnosis: Diagnosis, reported_findings: Sequence[Finding]
) -> Iterator[DoctorLine]:
    """Yield unsupported parts and warnings of passing packages, except `reported_findings`.

    Failing packages are skipped because their errors take priority.
    """
    machines_by_line: dict[str, list[str]] = {}
    warnings: dict[tuple[str, str], tuple[Verification, Finding]] = {}
    for machine in diagnosis.machine_results:
        for verification in (
            verification
            for verification in machine.packages
            if verification.verdict is Verdict.PASS
        ):
            if unsupported_parts := list_unsupported_parts(verification):
                line = f"{verification.package}: {format_list(unsupported_parts, 4)}"
                machines_by_line.setdefault(line, []).append(machine.machine.label)
            for warning in (
                warning
                for warning in verification.warnings
                if not warning.optional and warning not in reported_findings
            ):
                warnings.setdefault((verification.file, warning.code), (verification, warning))
    for line, machines in machines_by_line.items():
        yield DoctorLine(
            f"{PARTIAL_LABEL} ", f"parts of {line} (on {format_list(machines, 4)})", "yellow"
        )
    for verification, warning in list(warnings.values())[:_MAX_WARNINGS]:
        yield DoctorLine(text=f"{verification.package}:")
        yield from format_finding(warning)
    if len(warnings) > _MAX_WARNINGS:
        yield DoctorLine(
            text=f"-v shows {format_count(len(warnings) - _MAX_WARNINGS, 'more warning')}."
        )


_MAX_SUMMARY_CAUSES = 50


def format_diagnosis_junit(diagnosis: Diagnosis) -> str:
    """Return JUnit XML with one suite per machine and one test case per package."""
    return format_junit_document("cudagate doctor", map(_build_suite, diagnosis.machine_results))


def merge_junit_reports(reports: Mapping[str, str | None]) -> str:
    """Merge the JUnit `reports` of several lock files. None marks an unchecked file."""
    suites = []
    for file, report in reports.items():
        name = sanitize_xml_text(file)
        if report is None:
            suites.append(Element("testsuite", name=name))
            case = SubElement(suites[-1], "testcase", classname=name, name=OVERALL_LABEL)
            SubElement(case, "error", message="not checked: the log has the cause")
            continue
        for suite in fromstring(report):
            suite.set("name", title := f"{name}: {suite.get('name')}")
            for case in suite:
                case.set("classname", title)
            suites.append(suite)
    return format_junit_document("cudagate doctor", suites)


def _build_suite(diagnosis: Diagnosis) -> Element:
    machine_label = sanitize_xml_text(diagnosis.machine.label)
    suite = Element("testsuite", name=machine_label)

    def add_case(name: str, findings: tuple[Finding, ...], problems: list[str]) -> None:
        case = SubElement(suite, "testcase", classname=machine_label, name=sanitize_xml_text(name))
        if errors := [finding for finding in findings if finding.severity is Severity.ERROR]:
            first_error = errors[0]
            failure = SubElement(
                case,
                "failure",
                type=first_error.check,
                message=sanitize_xml_text(first_error.message),
            )
            failure.text = _describe_findings(errors)
        elif problems:
            SubElement(
                case, "error", message=sanitize_xml_text(f"not checked: {'; '.join(problems)}")
            )
        if warnings := [finding for finding in findings if finding.severity is Severity.WARNING]:
            SubElement(case, "system-out").text = _describe_findings(warnings)

    causes = (cause.finding for cause in diagnosis.causes)
    add_case(OVERALL_LABEL, (*causes, *diagnosis.findings), list_unchecked_reasons(diagnosis))
    if diagnosis.refusal:
        SubElement(
            suite[0], "failure", message=sanitize_xml_text(diagnosis.refusal)
        ).text = INSTALL_ERROR_FIX
    for verification in diagnosis.packages:
        add_case(
            verification.file,
            verification.findings,
            [verification.problem] if verification.problem else [],
        )
    return suite


def _describe_findings(findings: list[Finding]) -> str:
    return "\n".join(
        sanitize_xml_text(line) for finding in findings for line in describe_finding(finding)
    )


def iter_diagnosis_annotations(diagnosis: Diagnosis) -> Iterator[str]:
    file = str(diagnosis.lock.file) if diagnosis.lock else None
    for entry in group_causes(diagnosis):
        finding = entry.cause.finding
        yield format_workflow_command(
            "error", finding.check, [_describe_cause(entry), *_get_fix_lines(finding)], file
        )
    for finding in {finding.message: finding for finding in diagnosis.findings}.values():
        level = "error" if finding.severity is Severity.ERROR else "warning"
        yield format_workflow_command(
            level, finding.check, [finding.message, *_get_fix_lines(finding)], file
        )
    for install_error in _list_install_errors(diagnosis):
        yield format_workflow_command(
            "error", "cannot install", [install_error, f"fix: {INSTALL_ERROR_FIX}"], file
        )
    for reason in list_unchecked_reasons(diagnosis):
        yield format_workflow_command("error", "not checked", [reason], file)


def format_diagnosis_summary(diagnosis: Diagnosis) -> str:
    lines = [f"## cudagate doctor: {escape_markdown(format_title(diagnosis))}", ""]
    lines += [escape_markdown(format_fleet_summary(diagnosis)), ""]
    if rows := build_fleet_rows(diagnosis):
        labels = [result.machine.label for result in diagnosis.machine_results]
        table = [["Package", *labels], ["---"] * (len(labels) + 1)]
        table += [[row.title, *row.cells] for row in rows]
        lines += [*(f"| {' | '.join(map(escape_markdown, row))} |" for row in table), ""]
    for entry in group_causes(diagnosis)[:_MAX_SUMMARY_CAUSES]:
        finding = entry.cause.finding
        lines.append(f"- **error** `{finding.check}` {escape_markdown(_describe_cause(entry))}")
        lines += [f"  - {escape_markdown(line)}" for line in _get_fix_lines(finding)]
    lines += [
        f"- **{finding.severity}** {escape_markdown(finding.message)}"
        for finding in diagnosis.findings
    ]
    lines += [
        f"- **error** {escape_markdown(install_error)}"
        for install_error in _list_install_errors(diagnosis)
    ]
    reasons = [
        *list_unchecked_reasons(diagnosis),
        *(diagnosis.lock.omitted_sections if diagnosis.lock else ()),
    ]
    lines += [f"- **not checked** {escape_markdown(reason)}" for reason in reasons]
    return "\n".join(lines) + "\n"


def _list_install_errors(diagnosis: Diagnosis) -> list[str]:
    return [
        f"On {result.machine.label}: {result.refusal}"
        for result in diagnosis.machine_results
        if result.refusal
    ]


def _describe_cause(entry: SharedCause) -> str:
    prefix = f"{entry.cause.package.package}: " if entry.cause.package else ""
    return f"On {format_list(entry.machines)}: {prefix}{entry.cause.finding.message}"


def _get_fix_lines(finding: Finding) -> list[str]:
    return [f"fix: {finding.fix}"] if finding.fix else []
