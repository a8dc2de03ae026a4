"""Compare the verdicts of `verify` (without flags) and `doctor` with ground truth."""

from collections.abc import Iterator
from pathlib import Path

from cudagate.util.errors import ExitCode
from cudagate.util.text import format_count
from qa.corpus.results import Mismatch, Outcome
from support.corpus.cli_client import (
    CliReport,
    CudagateCli,
    matches_any_finding,
    summarize_findings,
)
from support.corpus.environments import Environment
from support.corpus.imports import get_import_error
from support.corpus.releases import Release

Mismatches = Iterator[tuple[Mismatch, str]]


def check_artifact(release: Release, path: Path, program: CudagateCli, outcome: Outcome) -> None:
    report = program.run_json("verify", path, "--isolated", report_name=release.file)
    label = "without CUDA" if release.no_cuda else "faulty" if release.fault else "sound"
    outcome.counts[label] += 1
    outcome.checked_kinds |= {Mismatch.FALSE_ERROR, Mismatch.MISS}
    if label == "sound":
        outcome.warning_count = len(report.list_findings("warning"))
    outcome.details.append(f"{label}; verify {_describe_report(report)}")
    outcome.mismatches += find_artifact_mismatches(release, report)


def find_artifact_mismatches(release: Release, report: CliReport) -> Mismatches:
    errors = report.list_findings("error")
    unexpected_errors = [error for error in errors if not release.expects_finding(error)]
    if unexpected_errors or (report.exit_code == ExitCode.BLOCKED and not release.fault):
        yield Mismatch.FALSE_ERROR, summarize_findings(unexpected_errors)
    reported_findings = errors if release.blocks else errors + report.list_findings("warning")
    missing_patterns = [
        pattern
        for pattern in release.findings
        if not matches_any_finding(pattern, reported_findings)
    ]
    if missing_patterns or (release.blocks and report.exit_code == ExitCode.PASSED):
        yield Mismatch.MISS, release.fault
    if release.no_cuda:
        if report.exit_code == ExitCode.PASSED:
            yield Mismatch.MISS, "the package passes, though it has no CUDA content"
    elif report.exit_code not in (ExitCode.PASSED, ExitCode.BLOCKED):
        yield Mismatch.UNCHECKED, str(report.document["artifacts"][0]["problem"])


def check_environment(
    environment: Environment, prefix: Path, program: CudagateCli, outcome: Outcome
) -> None:
    failure = get_import_error(environment, prefix)
    label = "failing at import" if failure else "failing later" if environment.fault else "sound"
    outcome.counts[label] += 1
    outcome.checked_kinds |= {Mismatch.FALSE_ERROR, Mismatch.MISS}
    outcome.details.append(f"{label}: {failure or environment.fault or 'the imports work'}")
    if failure and not environment.fault:
        outcome.mismatches.append(
            (Mismatch.LABEL, "the imports fail, and the environment declares no `fault`")
        )
    for machine in environment.machines:
        gpu, driver = machine.split(":")
        argv = ("doctor", "-p", str(prefix), "--gpu", gpu, "--driver", driver)
        report = program.run_json(*argv, report_name=f"{environment.name}.{machine}")
        outcome.details.append(f"{gpu} on {driver}: doctor {_describe_report(report)}")
        outcome.mismatches += find_environment_mismatches(environment, failure, report)


def find_environment_mismatches(
    environment: Environment, failure: str | None, report: CliReport
) -> Mismatches:
    defect, errors = failure or environment.fault, report.list_findings("error")
    if report.exit_code == ExitCode.PASSED:
        if defect:
            yield Mismatch.MISS, defect
    elif report.exit_code != ExitCode.BLOCKED:
        yield Mismatch.UNCHECKED, f"doctor exits with {report.exit_code}"
    elif not defect:
        yield Mismatch.FALSE_ERROR, summarize_findings(errors)
    elif environment.cause and not matches_any_finding(environment.cause, errors):
        yield (
            Mismatch.WRONG_CAUSE,
            f"no error matches {environment.cause!r}; {summarize_findings(errors)}",
        )


def check_emulated_imports(
    environment: Environment, prefix: Path, program: CudagateCli, outcome: Outcome
) -> None:
    """Compare the static errors on the first machine with the imports on the emulator."""
    argv = ("doctor", "-p", str(prefix), "--machine", environment.machines[0])
    static_errors = program.run_json(*argv).list_findings("error")
    report = program.run_json(*argv, "--emulate", report_name=f"{environment.name}.emulated")
    errors = report.list_findings("error")
    outcome.checked_kinds |= {Mismatch.FALSE_ERROR, Mismatch.MISS}
    outcome.details.append(f"doctor --emulate {_describe_report(report)}")
    if refuted_errors := [error for error in static_errors if error not in errors]:
        outcome.mismatches.append((Mismatch.FALSE_ERROR, summarize_findings(refuted_errors)))
    if errors and not static_errors:
        outcome.mismatches.append((Mismatch.MISS, summarize_findings(errors)))


def _describe_report(report: CliReport) -> str:
    counts = (
        format_count(len(report.list_findings(severity)), severity)
        for severity in ("error", "warning")
    )
    return f"exits with {report.exit_code}: {', '.join(counts)}"
