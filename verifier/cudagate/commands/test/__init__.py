"""`cudagate test`: runs the tests of artifacts, and reports their results."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from cudagate.commands.common.options import (
    add_matrix_options,
    get_output_format,
    get_workspace,
    load_plan,
    print_for_github,
)
from cudagate.commands.test.report import print_session_results, session_to_json
from cudagate.cuda.arch import parse_arch_list
from cudagate.matrix.model import Matrix
from cudagate.output.terminal import create_console, print_json
from cudagate.testing.run import SessionResults
from cudagate.util.errors import UsageError
from cudagate.util.policy import parse_skipped_checks
lazy from cudagate.commands.test.github_report import format_step_summary, iter_annotations
lazy from cudagate.output.source_locations import SourceIndex
lazy from cudagate.testing.config import TestConfig
lazy from cudagate.testing.run import run_tests
lazy from cudagate.testing.standalone import run_standalone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="*",
        metavar="ARTIFACT",
        help="wheels, conda packages or directories of them to test with no matrix",
    )
    add_matrix_options(parser, "dist", "results")
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        metavar="LIST",
        help="the archs to test; with a matrix, a subset of the declared archs",
    )
    parser.add_argument(
        "--runner",
        action="append",
        default=[],
        metavar="NAME",
        help="use only this runner, by name or kind, such as emulated; may be repeated",
    )
    parser.add_argument("--force", action="store_true", help="also rerun jobs that already passed")
    parser.add_argument(
        "--reinstall",
        action="store_true",
        help="install each environment again, with the newest dependencies; implies --force",
    )
    parser.add_argument(
        "--skip-check",
        action="append",
        default=[],
        metavar="KIND[,KIND]",
        help="turn checks of the emulator off; only those in test.skip_checks satisfy the gate",
    )
    parser.add_argument(
        "--format",
        choices=("text", "json", "github"),
        help="output format; github adds annotations and the step summary to text",
    )
    parser.set_defaults(junit=None)
    standalone_group = parser.add_argument_group(
        "with no matrix", "Options after `--` go to pytest, as in `-- -x`."
    )
    standalone_group.add_argument(
        "--tests", type=Path, metavar="DIR", help="the tests, which pytest runs"
    )
    standalone_group.add_argument(
        "-k", default="", dest="selection", metavar="EXPRESSION", help="select tests, as in pytest"
    )
    standalone_group.add_argument(
        "--with",
        action="append",
        default=[],
        dest="companions",
        metavar="REQUIREMENT",
        help="also install this requirement or package file; may be repeated",
    )
    standalone_group.add_argument(
        "--needs-hardware",
        action="append",
        default=[],
        metavar="GLOB",
        help="tests that only a real GPU can run; may be repeated",
    )
    standalone_group.add_argument(
        "--timeout",
        type=int,
        metavar="SECONDS",
        help="the timeout for one artifact on one arch (default: 600)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        archs = [arch for text in args.arch for arch in parse_arch_list(text).gpus]
    except ValueError as error:
        raise UsageError(f"--arch: {error}") from None
    _validate_mode_options(args)
    output_format, matrix = get_output_format(args), None
    skipped_checks = parse_skipped_checks(args.skip_check)
    if args.artifacts:
        config = TestConfig.from_options(
            args.tests, args.selection, args.needs_hardware, args.timeout, args.pytest_arguments
        )
        test_settings = replace(config.test, skip_checks=tuple(sorted(skipped_checks)))
        session_results = run_standalone(
            args.artifacts,
            replace(config, test=test_settings, reinstall=args.reinstall),
            archs=archs,
            extra_requirements=args.companions,
            runner_names=args.runner,
            results=args.results_folder,
        )
    else:
        plan = load_plan(args)
        session_results = run_tests(
            plan,
            get_workspace(args),
            archs=archs,
            runner_names=args.runner,
            force=args.force or args.reinstall,
            reinstall=args.reinstall,
            skipped_checks=skipped_checks,
        )
        matrix = plan.matrix
    _print_report(session_results, matrix, output_format)
    return session_results.exit_code


def _print_report(session: SessionResults, matrix: Matrix | None, output_format: str) -> None:
    def print_text() -> None:
        print_session_results(create_console(stderr=output_format == "json"), session, matrix)

    if output_format == "github":
        sources = SourceIndex(Path(os.environ.get("GITHUB_WORKSPACE", ".")))
        print_for_github(
            print_text, iter_annotations(session, sources), format_step_summary(session)
        )
    else:
        print_text()
    if output_format == "json":
        print_json(session_to_json(session))


def _validate_mode_options(args: argparse.Namespace) -> None:
    matrix_options = {
        "--matrix": args.matrix != Path("matrix.yaml"),
        "--only": args.only,
        "--dist": args.dist_folder,
    }
    standalone_options = {
        "--tests": args.tests,
        "-k": args.selection,
        "--with": args.companions,
        "--needs-hardware": args.needs_hardware,
        "--timeout": args.timeout is not None,
        "`-- PYTEST_OPTION`": args.pytest_arguments,
    }
    usage_hint = "write `cudagate test ARTIFACT --tests DIR --arch LIST`"
    for flag, value in (matrix_options if args.artifacts else standalone_options).items():
        if value and args.artifacts:
            raise UsageError(f"{flag} cannot be used with ARTIFACT arguments", usage_hint)
        if value:
            raise UsageError(
                f"{flag} needs an artifact to test", f"{usage_hint}, or use matrix.yaml"
            )
    for flag, value in {"--tests": args.tests, "--arch": args.arch}.items():
        if args.artifacts and not value:
            raise UsageError(f"an artifact that is tested with no matrix needs {flag}", usage_hint)
    if args.timeout is not None and args.timeout < 1:
        raise UsageError(
            f"--timeout must be at least 1, got {args.timeout}", "specify the timeout in seconds"
        )
