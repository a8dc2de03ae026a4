"""Check the packages of public failure reports, and count the reported causes that are found."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatch
from pathlib import Path

from uv import find_uv_bin

from cudagate.util.errors import ExitCode
from support.corpus.cli_client import (
    CliReport,
    CudagateCli,
    NoReportError,
    matches_any_finding,
    summarize_findings,
)

REPORTS_PATH = Path(__file__).with_name("reports.toml")


@dataclass(frozen=True)
class Entry:
    """One table of reports.toml, whose header describes the keys."""

    name: str
    group: str
    packages: list[str]
    machine: str
    python: str = "3.11"
    glibc: str = "2.35"
    is_windows: bool = False
    with_dependencies: bool = False
    provided: list[str] = field(default_factory=list)
    thread: str = ""
    symptom: str = ""
    cause: str = ""
    known_mismatch: str = ""


class Result(StrEnum):
    CAUGHT = "caught"
    WARNED = "warned"
    MISSED = "missed"
    PASSED = "passed"
    NOT_CHECKED = "not checked"
    FALSE_ERROR = "false error"
    NO_REPORT = "no report"


def load_entries() -> list[Entry]:
    tables = tomllib.loads(REPORTS_PATH.read_text())
    return [Entry(name=name, **table) for name, table in tables.items()]


def write_lock_file(entry: Entry, directory: Path) -> Path:
    lock_path = directory / "pylock.toml"
    platform = (
        "windows" if entry.is_windows else f"x86_64-manylinux_{entry.glibc.replace('.', '_')}"
    )
    argv = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--only-binary", ":all:"]
    argv += ["--python-version", entry.python, "--python-platform", platform, "-o", str(lock_path)]
    argv += [] if entry.with_dependencies else ["--no-deps"]
    process = subprocess.run(argv, input="\n".join(entry.packages), capture_output=True, text=True)
    if process.returncode:
        raise NoReportError(f"uv cannot lock the packages: {' '.join(process.stderr.split())}")
    return lock_path


def run_entry(entry: Entry, program: CudagateCli) -> CliReport:
    """Run `doctor --lock`, or `verify` for a Windows wheel, which `doctor` does not support."""
    with tempfile.TemporaryDirectory() as directory:
        lock_path = write_lock_file(entry, Path(directory))
        argv = [
            "doctor",
            "--lock",
            str(lock_path),
            "--python",
            entry.python,
            "--glibc",
            entry.glibc,
        ]
        if entry.is_windows:
            packages = tomllib.loads(lock_path.read_text())["packages"]
            argv = ["verify", "--isolated", *(package["wheels"][0]["url"] for package in packages)]
        argv += [argument for pattern in entry.provided for argument in ("--provided", pattern)]
        return program.run_json(*argv, "--machine", entry.machine, report_name=entry.name)


def score_report(entry: Entry, report: CliReport) -> tuple[Result, str]:
    """Return the result, and the finding that decides it."""
    errors, warnings = report.list_findings("error"), report.list_findings("warning")
    if not entry.cause:
        if errors:
            return Result.FALSE_ERROR, summarize_findings(errors)
        result = Result.PASSED if report.exit_code == ExitCode.PASSED else Result.NOT_CHECKED
        return result, summarize_findings(warnings)
    for result, findings in ((Result.CAUGHT, errors), (Result.WARNED, warnings)):
        if matches := [text for text in findings if matches_any_finding(entry.cause, [text])]:
            return result, summarize_findings(matches)
    return Result.MISSED, f"exit {report.exit_code}; {summarize_findings(errors)}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m qa.reports", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="GLOB", help="entry or group names")
    parser.add_argument("--reports", type=Path, help="output directory for JSON and text reports")
    parser.add_argument("--program", type=shlex.split, help="the command that runs cudagate")
    args = parser.parse_args(arguments)
    program = CudagateCli(tuple(args.program or CudagateCli().command), args.reports)
    entries = [
        entry
        for entry in load_entries()
        if any(fnmatch(entry.name, glob) or entry.group == glob for glob in args.patterns or ["*"])
    ]
    if not entries:
        parser.error(f"no entry or group of {REPORTS_PATH.name} matches {args.patterns}")
    counts, has_regression = Counter[tuple[str, Result]](), False
    for entry in entries:
        try:
            result, detail = score_report(entry, run_entry(entry, program))
        except NoReportError as error:
            result, detail = Result.NO_REPORT, str(error)
        print(f"{result:<12}{entry.name}: {detail}", flush=True)
        counts[entry.group, result] += 1
        is_wrong = result in (Result.MISSED, Result.WARNED, Result.FALSE_ERROR)
        has_regression |= (is_wrong and not entry.known_mismatch) or result is Result.NO_REPORT
    for (group, result), count in sorted(counts.items()):
        print(f"{group}: {count} {result}")
    return ExitCode.BLOCKED if has_regression else ExitCode.PASSED


if __name__ == "__main__":
    sys.exit(main())
