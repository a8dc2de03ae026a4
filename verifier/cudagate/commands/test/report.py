"""The terminal and JSON reports of `cudagate test`."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

lazy from rich.console import Console
lazy from rich.padding import Padding
lazy from rich.table import Table
lazy from rich.text import Text

from cudagate.matrix.model import Matrix
from cudagate.output.terminal import shorten_path
from cudagate.testing.kernel_coverage import describe_kernels
from cudagate.testing.results import (
    FAILURE_SEPARATOR,
    SCHEMA,
    CaseStatus,
    JobOutcome,
    JobResult,
    get_log_path,
    serialize_result,
)
from cudagate.testing.run import SessionResults
from cudagate.util.errors import ExitCode
from cudagate.util.policy import Evidence
from cudagate.util.text import escape_control_characters, format_count, format_list

VERDICTS = {ExitCode.PASSED: "pass", ExitCode.BLOCKED: "blocked", ExitCode.UNCHECKED: "unchecked"}
_STYLES = {
    JobOutcome.PASSED: "green",
    JobOutcome.FAILED: "bold red",
    JobOutcome.UNSUPPORTED: "yellow",
    JobOutcome.UNCHECKED: "yellow",
}
_MAX_TESTS = 5
_MAX_LOG_LINES = 15


def session_to_json(session: SessionResults) -> dict[str, Any]:
    def result_to_entry(result: JobResult) -> dict[str, Any]:
        path = session.paths.get(result)
        return {
            **serialize_result(result),
            "reused": result in session.reused,
            "path": path and str(path),
        }

    return {
        "schema": SCHEMA,
        "verdict": VERDICTS[session.exit_code],
        "results": [result_to_entry(result) for result in session.results],
        "earlier_failures": [result_to_entry(result) for result in session.earlier_failures],
        "untested": [
            {"what": item.what, "reason": item.reason, "required": item.required}
            for item in session.untested
        ],
    }


def print_session_results(console: Console, session: SessionResults, matrix: Matrix | None) -> None:
    def print_line(line: str, style: str = "") -> None:
        console.print(escape_control_characters(line), style=style, soft_wrap=True)

    for file, group in groupby(session.results, key=lambda result: result.file):
        results = list(group)
        print_line(file, "bold")
        _print_table(console, results, session)
        for problem, archs in group_archs_by_text(
            results, lambda result: [_describe_problem(result)]
        ):
            first_result = next(
                result for result in results if _describe_problem(result) == problem
            )
            print_line(f"  {archs}: {problem}", _STYLES[first_result.outcome])
            if first_result.log and (path := session.paths.get(first_result)):
                print_line(f"    log: {shorten_path(get_log_path(path).absolute())}")
        for text, archs in group_archs_by_text(results, _describe_kernel_coverage):
            print_line(f"  {archs}: {text}")
        for note, archs in group_archs_by_text(results, lambda result: result.notes):
            print_line(f"  note ({archs}): {note}")
        for cause, archs in group_archs_by_text(results, _get_unverified_reasons):
            print_line(f"  not cubin-verified ({archs}): {cause}", "yellow")
        print_line("")
    hardware_tests = {
        test.name: None
        for result in session.results
        for test in result.tests
        if test.needs_hardware
    }
    if hardware_tests:
        setting = "test.needs_hardware" if matrix else "--needs-hardware"
        print_line(
            f"These tests were not run, as {setting} lists them: {format_list(hardware_tests, 10)}"
        )
    for result in session.earlier_failures:
        print_line(
            f"{result.file} on {result.arch} failed earlier on {result.runner}: {result.reason}",
            "red",
        )
        rerun_options = f"--runner {shlex.quote(result.runner)} --arch {result.arch}"
        print_line(f"  fix: rerun it with {rerun_options}, or delete {session.paths[result]}")
    for item in session.untested:
        print_line(f"not tested: {item.what}: {item.reason}", "yellow" if item.required else "")
    insufficient_archs = {
        result.arch: None
        for result in session.results
        if matrix and result.evidence is not Evidence.NONE
        if not result.evidence.meets(matrix.gate.get_required_evidence(result.arch))
    }
    if arch_list := format_list(sorted(insufficient_archs)):
        print_line(
            f"gate.evidence requires stronger evidence on {arch_list}",
            "yellow",
        )
    print_line(format_summary(session), "bold")


def _print_table(console: Console, results: Sequence[JobResult], session: SessionResults) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("arch", "evidence", "passed", "failed", "not run", "runner", "GPU", "image"):
        is_numeric = title in ("passed", "failed", "not run")
        table.add_column(title, justify="right" if is_numeric else "left", overflow="fold")
    for result in results:
        gpu = f"{result.gpu.name} {result.gpu.driver or ''}" if result.gpu else ""
        runner = result.runner + (" (reused)" if result in session.reused else "")
        table.add_row(
            result.arch.sm,
            Text(get_evidence_label(result), style=_STYLES[result.outcome]),
            *(str(count) for count in (result.passed, result.failed, result.not_run)),
            *(
                Text(escape_control_characters(text))
                for text in (runner, gpu, _describe_images(result))
            ),
        )
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _get_unverified_reasons(result: JobResult) -> list[str]:
    is_unverified = result.evidence is Evidence.EMULATED and not result.bound
    return (
        [result.unbound or "the result does not record which arch's code ran"]
        if is_unverified
        else []
    )


def _describe_kernel_coverage(result: JobResult) -> list[str]:
    return [describe_kernels(result.kernels)] if result.tests else []


def get_evidence_label(result: JobResult) -> str:
    return "FAILED" if result.is_failure else result.evidence.value


def _describe_images(result: JobResult) -> str:
    text = "; ".join(
        image.selected
        + (f", ran PTX {image.ptx_ran}" if image.ptx_ran else "")
        + ("" if image.observed else " (inferred)")
        for image in result.images
    )
    text += ", cubin-verified" if result.bound and not result.on_hardware else ""
    return text + (", then with PTX JIT forced" if result.jit_tests else "")


def _describe_problem(result: JobResult) -> str:
    if not result.reason:
        return ""
    if not result.tests:
        lines = [line for line in result.log.splitlines()[1:] if line.strip()]
        details = [] if result.gpu else lines[-_MAX_LOG_LINES:]
    else:
        expected_status = CaseStatus.FAILED if result.is_failure else CaseStatus.NOT_RUN
        cases = [
            case
            for case in result.tests
            if case.status is expected_status and not case.needs_hardware
        ]
        names = [case.name for case in cases]
        if names and names[0] in result.reason:
            details = [f"the others are {format_list(names[1:], _MAX_TESTS)}"] if names[1:] else []
        else:
            label = "failed" if result.is_failure else "not run"
            details = [f"{label}: {format_list(names, _MAX_TESTS)}"] if names else []
        if case := next((case for case in cases if FAILURE_SEPARATOR in case.detail), None):
            failure = " ".join(case.detail.partition(FAILURE_SEPARATOR)[2].split())
            details.append(f"{case.name} failed, possibly for that reason: {failure}")
    return "\n    ".join([result.reason, *details])


def group_archs_by_text(
    results: Iterable[JobResult], get_texts: Callable[[JobResult], Iterable[str]]
) -> list[tuple[str, str]]:
    """Return each distinct text from `get_texts`, with the archs to which it applies."""
    archs_by_text: dict[str, list[str]] = {}
    for result in results:
        for text in filter(None, get_texts(result)):
            archs_by_text.setdefault(text, []).append(result.arch.sm)
    return [(text, format_list(names)) for text, names in archs_by_text.items()]


def format_summary(session: SessionResults) -> str:
    labels = [get_evidence_label(result).lower() for result in session.results]
    display_names = {"none": "with no evidence", "static": "static only"}
    counts = format_list(
        f"{labels.count(label)} {display_names.get(label, label)}"
        for label in dict.fromkeys(labels)
    )
    reused_text = f" ({len(session.reused)} reused; --force reruns)" if session.reused else ""
    untested_count = sum(item.required for item in session.untested)
    untested_text = f"; {untested_count} not tested" if untested_count else ""
    verdict = {ExitCode.BLOCKED: "failed", ExitCode.UNCHECKED: "incomplete"}.get(
        session.exit_code, "done"
    )
    job_count_text = format_count(len(labels), "job")
    crash_text = next(
        (f"on {result.arch}, {result.crash}; " for result in session.results if result.crash), ""
    )
    jobs_text = f"{job_count_text}: {counts}" if labels else job_count_text
    return f"{verdict}: {crash_text}{jobs_text}{reused_text}{untested_text}"
