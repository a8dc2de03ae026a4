"""Formats the audit of a channel or package index as text or JSON."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from cudagate.checks.result import Verdict
from cudagate.commands.audit.verify_published import (
    AuditedBuild,
    AuditResult,
    AuditStatus,
    PackageHistory,
)
from cudagate.cuda.arch import Arch, Coverage
from cudagate.util.text import escape_control_characters, format_count, format_list

_COVERAGE_LABELS = {Coverage.NATIVE: "yes", Coverage.COMPATIBLE: "compat", Coverage.JIT: "jit"}
_STYLES = {AuditStatus.BROKEN: "red", AuditStatus.UNCHECKED: "yellow", AuditStatus.SKIPPED: "dim"}
_LEGEND = (
    "yes: native cubins   compat: a lower arch's   jit: PTX only   NO: no kernel runs   PART: "
    "some do not   -: the build never targeted that GPU"
)
_MAX_ERRORS = 3


def print_audit(console: Console, audit: AuditResult, patches: Sequence[Path]) -> None:
    lines = [line for history in audit.histories for line in _format_history(history)]
    lines += [(line, "") for line in _format_footer(audit, patches)]
    for text, style in lines:
        console.print(
            Text(escape_control_characters(text).replace("\n", " "), style), soft_wrap=True
        )


def audit_to_json(audit: AuditResult, patches: Sequence[Path]) -> dict[str, object]:
    return {
        "schema": 1,
        "verdict": audit.verdict.value,
        "source": audit.source.text,
        "packages": [
            {
                "name": history.name,
                "archs": [arch.sm for arch in history.archs],
                "first_bad": history.first_broken_build and history.first_broken_build.build.file,
                "last_good": history.last_good_build and history.last_good_build.build.file,
                "builds": [
                    _audited_build_to_json(audited_build, history.archs)
                    for audited_build in history.builds
                ],
            }
            for history in audit.histories
        ],
        "patches": [str(path) for path in patches],
    }


def _audited_build_to_json(audited_build: AuditedBuild, archs: Sequence[Arch]) -> dict[str, object]:
    build = audited_build.build
    return {
        "file": build.file,
        "version": build.version,
        "build": build.build,
        "subdir": build.subdir or None,
        "date": build.uploaded and build.uploaded.isoformat(),
        "sha256": audited_build.sha256 or build.sha256,
        "status": audited_build.status.value,
        "remark": audited_build.note,
        "facts_from": audited_build.facts_from or None,
        "held_to": [arch.sm for arch in audited_build.required_archs],
        "coverage": {
            arch.sm: audited_build.support[arch].coverage.value
            for arch in archs
            if arch in audited_build.support
        },
        "findings": [
            {
                "check": error.check,
                "severity": "error",
                "binary": error.binary,
                "message": error.message,
            }
            for error in audited_build.errors
        ],
    }


def _format_history(history: PackageHistory) -> Iterator[tuple[str, str]]:
    rows = [["date", history.name, *(arch.sm for arch in history.archs), ""]]
    has_multiple_subdirs = len({audited_build.build.subdir for audited_build in history.builds}) > 1
    for audited_build in history.builds:
        build = audited_build.build
        date = f"{build.uploaded:%Y-%m-%d}" if build.uploaded else "?"
        name = f"{build.subdir}/" * has_multiple_subdirs + build.file[len(build.name) + 1 :]
        rows.append(
            [
                date,
                name,
                *(_format_cell(audited_build, arch) for arch in history.archs),
                _format_status(audited_build, history),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = ["bold", *(_STYLES.get(audited_build.status, "") for audited_build in history.builds)]
    for row, style in zip(rows, styles, strict=True):
        yield "  ".join(map(str.ljust, row, widths, strict=False)).rstrip(), style
    yield "", ""
    files_by_errors: dict[tuple[str, ...], list[str]] = {}
    for audited_build in history.filter_by_status(AuditStatus.BROKEN):
        errors = tuple(f"[{error.check}] {error.message}" for error in audited_build.errors)
        files_by_errors.setdefault(errors, []).append(audited_build.build.file)
    for errors, names in files_by_errors.items():
        yield format_list(names, 2), "red"
        yield from ((f"  {error}", "") for error in errors[:_MAX_ERRORS])
        if len(errors) > _MAX_ERRORS:
            yield f"  {format_count(len(errors) - _MAX_ERRORS, 'more error')}: see --json", ""
    if files_by_errors:
        yield "", ""


def _format_cell(audited_build: AuditedBuild, arch: Arch) -> str:
    if not (support := audited_build.support.get(arch)):
        return ""
    if support.runs:
        return _COVERAGE_LABELS[support.coverage]
    if arch not in audited_build.required_archs:
        return "-"
    return "PART" if support.coverage is Coverage.PARTIAL else "NO"


def _format_status(audited_build: AuditedBuild, history: PackageHistory) -> str:
    if audited_build.status is AuditStatus.BROKEN:
        checks = format_list(dict.fromkeys(error.check for error in audited_build.errors))
        return (
            f"BROKEN ({checks}"
            f"){'  <- first bad' if audited_build is history.first_broken_build else ''}"
        )
    if audited_build is history.last_good_build and history.first_broken_build:
        return "good  <- last good"
    return (
        f"{audited_build.status.value}: {audited_build.note}"
        if audited_build.note
        else audited_build.status.value
    )


def _format_footer(audit: AuditResult, patches: Sequence[Path]) -> Iterator[str]:
    if any(history.archs for history in audit.histories):
        yield _LEGEND
        if not audit.has_explicit_archs:
            yield "Each build must support the GPUs of earlier builds; --arch overrides this."
    counts = {
        status: sum(len(history.filter_by_status(status)) for history in audit.histories)
        for status in AuditStatus
    }
    totals = format_list(f"{count} {status.value}" for status, count in counts.items() if count)
    yield f"{audit.source}: {totals or 'no CUDA builds'}."
    origins = Counter(
        audited_build.facts_from for history in audit.histories for audited_build in history.builds
    )
    for origin in filter(None, origins):
        yield (
            f"{format_count(origins[origin], 'build')}: analysis from {origin}, not from the file."
        )
    if audit.verdict is Verdict.UNCHECKED and not counts[AuditStatus.UNCHECKED]:
        yield "Nothing was checked."
    for path in patches:
        yield f"Wrote {shlex.quote(str(path))}"
    if patches:
        yield "To withdraw the broken builds, copy each into that subdir and run conda-index."
    elif any(build.format == "wheel" for build in audit.broken_builds):
        yield "To withdraw the broken wheels, yank them on the index."
