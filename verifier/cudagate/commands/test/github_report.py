"""GitHub Actions output of `test`: annotations on source lines, and the step summary."""

import html
from collections.abc import Iterator, Sequence
from itertools import groupby

from cudagate.binary.device_code.kernel_names import format_short_name, get_qualified_name
from cudagate.commands.test.report import (
    format_summary,
    get_evidence_label,
    group_archs_by_text,
)
from cudagate.output.github import MAX_SUMMARY_BYTES, escape_markdown, format_workflow_command
from cudagate.output.source_locations import SourceIndex, SourceLocation
from cudagate.testing.results import CaseStatus, JobResult, SanitizerError
from cudagate.testing.run import SessionResults
from cudagate.util.text import format_list

_MAX_LOG_CHARACTERS = 8000

type _Annotation = tuple[str, str, SourceLocation | None]  # title, message, location


def iter_annotations(session: SessionResults, sources: SourceIndex) -> Iterator[str]:
    """Yield one annotation for each problem, with all its archs. GitHub shows ten of each level."""
    archs_by_annotation: dict[_Annotation, dict[str, None]] = {}
    first_messages: dict[tuple[str, SourceLocation], str] = {}
    for result in (*session.results, *session.earlier_failures):
        if result.is_failure or not session.has_enough_evidence(result):
            for title, message, location in _iter_problems(result, sources):
                if location:  # threads and addresses differ between archs
                    message = first_messages.setdefault((title, location), message)
                archs_by_annotation.setdefault((title, message, location), {})[result.arch.sm] = (
                    None
                )
    for (title, message, location), archs in archs_by_annotation.items():
        file, line = location or (None, 0)
        yield format_workflow_command(
            "error", title, [f"{format_list(archs)}: {message}"], file, line
        )
    for item in session.untested:
        level = "error" if item.required else "notice"
        yield format_workflow_command(level, "not tested", [f"{item.what}: {item.reason}"])


def _iter_problems(result: JobResult, sources: SourceIndex) -> Iterator[_Annotation]:
    failed_cases = [
        case for case in (*result.tests, *result.jit_tests) if case.status is CaseStatus.FAILED
    ]
    if result.crash or not failed_cases:
        title = "failed" if result.is_failure else "not checked"
        yield title, f"{result.file}: {result.reason or 'the evidence is static'}", None
    for error in result.errors:
        yield error.kind, _describe_error(error), _locate_error(error, sources)
    for case in failed_cases:
        if not case.detail.startswith(tuple(f"{error.kind}: " for error in result.errors)):
            yield "test failed", f"{case.name}: {case.detail}", sources.find_test(case.name)


def _describe_error(error: SanitizerError) -> str:
    text = ": ".join(filter(None, (format_short_name(error.kernel), error.message)))
    details = [f"{error.file}:{error.line}" if error.file else "", error.test]
    return f"{text} [{format_list(filter(None, details))}]" if any(details) else text


def _locate_error(error: SanitizerError, sources: SourceIndex) -> SourceLocation | None:
    """Return the error's line, or else the definition of its kernel, or else its test."""
    if file := sources.find_file(error.file):
        return file, error.line
    name = get_qualified_name(error.kernel).rpartition("::")[2]
    return (sources.find_kernel(name) if name else None) or sources.find_test(error.test)


def format_step_summary(session: SessionResults) -> str:
    text = f"## cudagate test\n\n{escape_markdown(format_summary(session))}\n\n"
    text += "".join(
        f"- **not tested** {escape_markdown(f'{item.what}: {item.reason}')}\n"
        for item in session.untested
    )
    for file, results in groupby(session.results, key=lambda result: result.file):
        section = "\n".join([f"\n### {escape_markdown(file)}\n", *_format_section(list(results))])
        if len((text + section).encode(errors="replace")) > MAX_SUMMARY_BYTES:
            return f"{text}\nThe log has the other artifacts.\n"
        text += f"{section}\n"
    return text.encode(errors="replace").decode()


def _format_section(results: Sequence[JobResult]) -> Iterator[str]:
    yield "| Arch | Evidence | Passed | Failed | Not run | Kernels launched |"
    yield "|---|---|--:|--:|--:|--:|"
    for result in results:
        kernels = f"{result.kernels.launched} of {result.kernels.shipped}" if result.kernels else ""
        counts = f"{result.passed} | {result.failed} | {result.not_run}"
        yield f"| {result.arch.sm} | {get_evidence_label(result)} | {counts} | {kernels} |"
    yield ""
    for text, archs in group_archs_by_text(results, _list_details):
        yield f"- **{archs}** {escape_markdown(text)}"
    if result_with_log := next(
        (result for result in results if result.reason and result.log), None
    ):
        log = result_with_log.log.partition("\n--- emulator trace ---")[0][-_MAX_LOG_CHARACTERS:]
        yield f"\n<details><summary>The end of the log for {result_with_log.arch.sm}</summary>\n"
        yield f"<pre>{html.escape(log)}</pre>\n</details>"


def _list_details(result: JobResult) -> list[str]:
    errors = (f"{error.kind}: {_describe_error(error)}" for error in result.errors[1:])
    return [result.reason, *errors, *(f"note: {note}" for note in result.notes)]
