"""GitHub Actions output of `verify`: annotations and the Markdown step summary."""

import re
from collections.abc import Iterator, Sequence

from cudagate.checks.finding import Severity
from cudagate.checks.result import Verification
from cudagate.output import verify_report
from cudagate.util.text import format_list

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_MAX_FINDINGS = 50  # per artifact
MAX_SUMMARY_BYTES = 900_000  # GitHub drops a step's summary past 1 MiB
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*_\[\]|#~$!]")


def iter_annotations(verifications: Sequence[Verification]) -> Iterator[str]:
    """Yield one workflow command per line. GitHub shows the first ten of each level."""
    for verification in verifications:
        if verification.problem:
            yield format_workflow_command(
                "error", "not checked", [f"{verification.title}: {verification.problem}"]
            )
        for finding in verification.findings:
            lines = [
                f"{verification.title}: {finding.message}",
                *verify_report.format_finding_details(finding),
            ]
            yield format_workflow_command(_COMMANDS[finding.severity], finding.check, lines)
        for entry in verification.waived:
            yield format_workflow_command(
                "notice",
                "waived",
                [f"{verification.title}: {verify_report.format_waived_finding(entry)}"],
            )
        if verification.checked and (
            unchecked_lines := verify_report.format_not_checked(verification.not_checked)
        ):
            yield format_workflow_command(
                "notice", "not checked", [f"{verification.title}:", *unchecked_lines]
            )


def format_workflow_command(
    level: str, title: str, lines: list[str], file: str | None = None, line_number: int = 0
) -> str:
    message = "%0A".join(verify_report.escape_line(line).replace("%", "%25") for line in lines)
    escaped_file = re.sub(
        "[%:,]", lambda match: f"%{ord(match[0]):02X}", verify_report.escape_line(file or "")
    )
    file_property = f"file={escaped_file}," if file else ""
    file_property += f"line={line_number}," if file and line_number else ""
    return f"::{level} {file_property}title=cudagate {title}::{message}"


def format_step_summary(verifications: Sequence[Verification]) -> str:
    lines = [
        "## cudagate verify",
        "",
        escape_markdown(verify_report.format_verify_summary(verifications)),
        "",
    ]
    size = 0
    for index, verification in enumerate(verifications):
        section = list(_format_section(verification))
        size += sum(len(line.encode()) + 1 for line in section)
        if size > MAX_SUMMARY_BYTES:
            lines += [f"The log has the other {len(verifications) - index} artifacts.", ""]
            break
        lines += section
    return "\n".join(lines) + "\n"


def escape_markdown(text: str) -> str:
    """Escape `text` for Markdown and HTML. An underscore inside a word needs no escaping."""
    escaped_text = (
        verify_report.escape_line(text)
        .replace("&", "&amp;")
        .replace("<", "&lt;")
        .replace(">", "&gt;")
    )

    def escape_match(match: re.Match[str]) -> str:
        surrounding_text = escaped_text[max(match.start() - 1, 0) : match.end() + 1]
        return match[0] if re.fullmatch(r"[^\W_]_[^\W_]", surrounding_text) else f"\\{match[0]}"

    return _MARKDOWN_SPECIAL_PATTERN.sub(escape_match, escaped_text)


def _format_section(verification: Verification) -> Iterator[str]:
    yield from (
        f"### {verify_report.VERDICTS[verification.verdict]}: "
        f"{escape_markdown(verification.title)}",
        "",
    )
    if verification.problem:
        yield from (f"**Why:** {escape_markdown(verification.problem)}", "")
    if verification.checked:
        yield from (escape_markdown(verify_report.describe_target(verification)), "")
    if rows := verify_report.build_gpu_rows(verification):
        yield "| Arch | GPUs such as | Code | Oldest driver | |\n|---|---|---|---|---|"
        for row in rows:
            cells = (row.arch, row.names, row.coverage.value, row.driver, row.note)
            yield f"| {' | '.join(map(escape_markdown, cells))} |"
        yield ""
    if unsupported_gpus := verify_report.list_unsupported_gpus(verification):
        yield f"- **no code for** {format_list(unsupported_gpus)}"
    for finding in verification.findings[:_MAX_FINDINGS]:
        yield f"- **{finding.severity}** `{finding.check}` {escape_markdown(finding.message)}"
        yield from (
            f"  - {escape_markdown(line)}" for line in verify_report.format_finding_details(finding)
        )
    if (omitted_count := len(verification.findings) - _MAX_FINDINGS) > 0:
        yield f"- and {omitted_count} more in the log"
    sections = {
        "waived": [verify_report.format_waived_finding(entry) for entry in verification.waived],
        "excused": verify_report.format_exemptions(verification),
        "not checked": verify_report.format_not_checked(verification.not_checked),
    }
    for heading, items in sections.items():
        yield from (f"- **{heading}** {escape_markdown(item)}" for item in items)
    yield ""
