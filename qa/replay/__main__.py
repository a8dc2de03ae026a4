"""Build and test each defect with conda-build, and check that the expected gate rules block it."""

import argparse
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.testing.results import load_results
from cudagate.util import progress
from cudagate.util.errors import CudagateError
from qa.replay.faults import DEFECTS, Defect, find_gate_mismatches
from support.defects import K40M_DRIVER
from support.sample_project import SampleProject, SampleProjectError


@dataclass
class ReplayResult:
    defect: Defect
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def replay_defect(defect: Defect, directory: Path) -> ReplayResult:
    result = ReplayResult(defect)
    try:
        with progress.track_task(f"replaying {defect.name}"):
            project = SampleProject.from_template(directory / defect.name)
            project.update_matrix(build={"command": defect.inject(project).strip()})
            project.run_cli("build")
            project.run_tests()
            _report_user_errors(result, project)
            _report_decision(result, project)
            if defect.pinned_build_prefix:
                _report_pin(result, project)
    except (SampleProjectError, CudagateError) as error:
        result.problems.append(f"the defect could not be replayed: {error}")
    return result


def _report_user_errors(result: ReplayResult, project: SampleProject) -> None:
    defect = result.defect
    results = load_results(project.directory / "results").results
    log = "\n".join(result.log for result in results if result.arch.sm == defect.gpu)
    for pattern in defect.error_patterns:
        if match := re.search(pattern, log):
            result.lines.append(f"user's error, reproduced here on an emulated {defect.gpu}:")
            result.lines += [f"  {line.removeprefix('E').strip()}" for line in match[0].split("\n")]
        else:
            result.problems.append(
                f"the tests on {defect.gpu} did not produce the error {pattern!r}"
            )
    if defect.quoted_error:
        result.lines += ["user's error, quoted from the reports:", f"  {defect.quoted_error}"]


def _report_decision(result: ReplayResult, project: SampleProject) -> None:
    decision = project.run_gate()
    result.lines.append(f"gate: {decision['verdict']}")
    reasons: dict[str, str] = {}
    for block in decision["blocks"]:
        reasons[block["rule"]] = f"{reasons.get(block['rule'], '')} {block['message']}"
        result.lines.append(f"  [{block['rule']}] {block['message']}")
    result.problems += find_gate_mismatches(result.defect, reasons)
    if (project.directory / "release").exists() != (decision["verdict"] == "pass"):
        result.problems.append("release/ is inconsistent with the verdict")


def _report_pin(result: ReplayResult, project: SampleProject) -> None:
    machine_options = ("--gpu", "Tesla K40m", "--driver", K40M_DRIVER, "--python", "2.7")
    pin_report = project.run_cli("pin", "gate-ops", *machine_options, exit_codes=(0, 1))
    result.lines.append(f"pin, for a Tesla K40m on driver {K40M_DRIVER}: {pin_report['spec']}")
    result.lines += [
        f"  skipped: {candidate['file']} {candidate['reason']}"
        for candidate in pin_report["rejected"]
    ]
    result.lines += [f"  {note}" for note in pin_report.get("notes", ())]
    if f"={result.defect.pinned_build_prefix}" not in (pin_report["spec"] or ""):
        result.problems.append(
            f"pin did not select a build that starts with {result.defect.pinned_build_prefix}"
        )


def main() -> int:
    names = [defect.name for defect in DEFECTS]
    parser = argparse.ArgumentParser(prog="nox -s replay_2018 --", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT")
    parser.add_argument(
        "--jobs", type=int, default=2, help="defects to replay concurrently (default: 2)"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="retain the projects in this directory"
    )
    args = parser.parse_args()
    if args.keep and any((args.keep / name).exists() for name in args.only):
        parser.error(f"{args.keep} already contains a replay; specify a new directory")

    start_time, failed_names = time.monotonic(), []
    directory_context = (
        nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory(prefix="replay-")
    )
    with (
        directory_context as directory,
        progress.use_listener(ProgressDisplay()),
        ThreadPoolExecutor(max(1, args.jobs)) as pool,
    ):
        selected_defects = [defect for defect in DEFECTS if defect.name in args.only]
        for result in pool.map(
            lambda defect: replay_defect(defect, Path(directory).absolute()), selected_defects
        ):
            lines = [*result.lines, *(f"WRONG: {problem}" for problem in result.problems)]
            print(f"\n{result.defect.name}: {result.defect.cause}", *lines, sep="\n  ", flush=True)
            failed_names += [result.defect.name] if result.problems else []
    summary = (
        f"FAILED: {', '.join(failed_names)}"
        if failed_names
        else "The gate returned the expected verdict for each build."
    )
    print(f"\n{summary} ({len(selected_defects)} builds, {time.monotonic() - start_time:.0f} s)")
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
