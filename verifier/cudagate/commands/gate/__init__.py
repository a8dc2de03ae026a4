"""`cudagate gate`: decides a release, and writes its reports."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cudagate.commands.common.machines import to_string_tuple
from cudagate.commands.common.options import (
    add_matrix_options,
    add_restage_option,
    get_workspace,
    load_plan,
    print_for_github,
    remove_html_report,
)
from cudagate.commands.gate.html_report import render_gate_html
from cudagate.commands.gate.report import (
    decision_to_json,
    format_gate_summary,
    format_verdict,
    iter_gate_annotations,
    print_decision,
)
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.plan import select_cells
from cudagate.matrix.planner import make_plan
from cudagate.output.terminal import create_console, discard_output, print_json
from cudagate.packages.reader import Location
from cudagate.release.decision import GateDecision
from cudagate.release.gate import GateOptions, run_gate
from cudagate.release.workflow import parse_job_results
from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.errors import UsageError
from cudagate.util.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_options(parser, "dist", "results", "release")
    parser.add_argument(
        "--publish",
        action="store_true",
        help="on a pass, freeze the file names: their contents can never change",
    )
    add_restage_option(parser)
    parser.add_argument(
        "--previous",
        metavar="PATH_OR_URL",
        help="a published release, or its verified.json, to compare with and to extend",
    )
    parser.add_argument(
        "--first-release", action="store_true", help="accept that --previous has no ledger yet"
    )
    parser.add_argument(
        "--jobs",
        metavar="JSON",
        help="GitHub's toJSON(needs); a job that did not succeed blocks the release",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="where to write the HTML report (default: report.html in the results directory)",
    )
    parser.add_argument(
        "--format",
        choices=("text", "github"),
        help="of standard output; github adds annotations and the step summary to text",
    )


def run(args: argparse.Namespace) -> int:
    plan, workspace = load_plan(args), get_workspace(args)
    options = GateOptions(
        publish=args.publish,
        restage=args.restage,
        previous=args.previous,
        first_release=args.first_release,
        jobs={} if args.jobs is None else parse_job_results(args.jobs),
    )
    report_path = (args.report or workspace.results / "report.html").absolute()
    if report_path.is_dir() or report_path.resolve().is_relative_to(workspace.release.resolve()):
        raise UsageError(
            f"the report cannot be written to {report_path}",
            "set --report to a file outside the release directory, which a block must not modify",
        )
    report_path.parent.mkdir(parents=True, exist_ok=True)
    remove_html_report(report_path)

    decision = run_gate(plan, workspace, options)
    # release/ is already updated, so a full disk must not change the exit code.
    written_path = write_report(decision, report_path)
    print_text = partial(
        print_decision, create_console(), decision, workspace.release, written_path
    )
    try:
        if args.json:
            print_json(decision_to_json(decision, workspace.release, written_path))
        elif args.format == "github":
            print_for_github(
                print_text, iter_gate_annotations(decision), format_gate_summary(decision)
            )
        else:
            print_text()
        sys.stdout.flush()
    except OSError as error:
        discard_output()
        with suppress(OSError):
            progress.log(f"warning: no output ({error.strerror}); {format_verdict(decision)}")
    return decision.exit_code


def write_report(decision: GateDecision, report_path: Path) -> Path | None:
    """Write the HTML report and return its path. On OSError, log a warning and return None."""
    try:
        write_atomically(report_path, render_gate_html(decision))
    except OSError as error:
        with suppress(OSError):
            progress.log(f"warning: {report_path} was not written ({error.strerror})")
        return None
    return report_path


def gate(
    matrix: Location = "matrix.yaml",
    *,
    only: str | Iterable[str] = (),
    dist: Location | None = None,
    results: Location | None = None,
    release: Location | None = None,
    publish: bool = False,
    restage: bool = False,
    previous: str | None = None,
    first_release: bool = False,
    jobs: Mapping[str, str] | None = None,
) -> GateDecision:
    """Run the gate, and update the release directory on a pass. Arguments match the CLI's.

    `jobs` maps the name of an earlier job to its result. No HTML report is written.
    """
    plan = select_cells(make_plan(load_matrix(Path(matrix))), list(to_string_tuple(only)))
    directories = {"dist": dist, "results": results, "release": release}
    overrides = {
        name: Path(directory).absolute() for name, directory in directories.items() if directory
    }
    options = GateOptions(
        publish=publish,
        restage=restage,
        previous=previous,
        first_release=first_release,
        jobs=jobs or {},
    )
    return run_gate(plan, replace(Workspace.from_matrix_file(Path(matrix)), **overrides), options)
