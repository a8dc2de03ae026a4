"""The command-line options that several commands share."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.errors import UsageError
from cudagate.util.http import DEFAULT_DOWNLOAD_LIMIT
lazy from cudagate.matrix.loader import load_matrix
lazy from cudagate.matrix.plan import Plan, select_cells
lazy from cudagate.matrix.planner import make_plan
lazy from cudagate.repositories.package_reader import BuildReader

_DIRECTORY_HELP = {
    "recipes": "recipe directory",
    "dist": "artifact directory",
    "results": "test result directory",
    "release": "release directory",
}


def add_matrix_options(parser: argparse.ArgumentParser, *directory_names: str) -> None:
    """Add --matrix, --only, and an option for each workspace directory in `directory_names`."""
    parser.add_argument(
        "--matrix",
        type=Path,
        default=Path("matrix.yaml"),
        metavar="FILE",
        help="the matrix file (default: ./matrix.yaml)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CELL",
        help="select cells by id, glob or a token of the id such as py27; may be repeated",
    )
    for name in directory_names:
        parser.add_argument(
            f"--{name}",
            type=Path,
            metavar="DIR",
            dest=f"{name}_folder",
            help=f"{_DIRECTORY_HELP[name]} (default: {name}/ next to the matrix file)",
        )


def add_restage_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restage",
        action="store_true",
        help="on a pass, discard unpublished staged files; regressions against them do not block",
    )


def load_plan(args: argparse.Namespace) -> Plan:
    plan = select_cells(make_plan(load_matrix(args.matrix)), args.only)
    for note in plan.notes:
        progress.log(f"warning: {note}")
    return plan


def get_workspace(args: argparse.Namespace) -> Workspace:
    directories = {name: getattr(args, f"{name}_folder", None) for name in _DIRECTORY_HELP}
    overrides = {name: directory.absolute() for name, directory in directories.items() if directory}
    return replace(Workspace.from_matrix_file(args.matrix), **overrides)


def add_reuse_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="cache each build, and reuse it while its inputs are unchanged",
    )


_GIGABYTE = 10**9


def add_download_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--max-download",
        type=_parse_gigabytes,
        default=DEFAULT_DOWNLOAD_LIMIT,
        metavar="GB",
        help=f"stop before downloading more (default: {DEFAULT_DOWNLOAD_LIMIT // _GIGABYTE})",
    )
    parser.add_argument(
        "--facts",
        action="append",
        default=[],
        metavar="FOLDER_OR_URL",
        help="a published analysis cache, to trust instead of downloads; may be repeated "
        "(default: $CUDAGATE_FACTS)",
    )
    parser.add_argument(
        "--write-facts",
        type=Path,
        metavar="DIR",
        help="also write the analysis of each package there, as static files to publish",
    )


def create_build_reader(args: argparse.Namespace) -> BuildReader:
    return BuildReader(args.max_download, args.facts, args.write_facts)


def _parse_gigabytes(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,9})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes")
    return int(float(text) * _GIGABYTE)


def add_format_options(parser: argparse.ArgumentParser) -> None:
    output_group = parser.add_argument_group("output")
    output_group.add_argument(
        "--format",
        choices=("text", "json", "junit", "github"),
        help="output format; github adds annotations and the step summary to text",
    )
    output_group.add_argument(
        "--junit", type=Path, metavar="FILE", help="also write JUnit XML there"
    )
    output_group.add_argument(
        "-v", "--verbose", action="store_true", help="show every finding in full"
    )


def get_output_format(args: argparse.Namespace) -> str:
    if args.json and args.format not in (None, "json"):
        raise UsageError(
            f"--json cannot be combined with --format={args.format}: both write to stdout",
            "pass only one of these options",
        )
    if args.junit and args.junit.is_dir():
        raise UsageError(
            f"--junit {args.junit} is a directory", "specify a file, such as junit.xml"
        )
    return "json" if args.json else args.format or "text"


def print_for_github(
    print_text: Callable[[], None], annotations: Iterable[str], summary: str
) -> None:
    # The report contains untrusted names from packages, which the runner must not parse as
    # commands.
    token = os.urandom(16).hex()
    print(f"::stop-commands::{token}", flush=True)
    print_text()
    print(f"::{token}::")
    for line in annotations:
        print(line)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(summary)


_HEADER_SIZE = 4096
_JUNIT_HEADER = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<testsuites?\b")
_HTML_HEADER = re.compile(rb"<!DOCTYPE html>\n<html.*<title>(PASSED|BLOCKED)\b", re.DOTALL)
_EMULATE_HEADER = re.compile(rb'\s*\{\s*"schema": \d+,\s*"runs":')


def remove_junit_report(path: Path | None) -> None:
    if path:
        _remove_report(path, _JUNIT_HEADER, "a JUnit report", "--junit")


def remove_html_report(path: Path) -> None:
    _remove_report(path, _HTML_HEADER, "a report of the gate", "`cudagate gate --report`")


def remove_emulate_report(path: Path) -> None:
    _remove_report(path, _EMULATE_HEADER, "a report of `cudagate emulate`", "--report")


def _remove_report(path: Path, header_pattern: re.Pattern[bytes], kind: str, option: str) -> None:
    """Delete the previous report, which would misrepresent a run that ends in an error."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as stream:
            content = stream.read(_HEADER_SIZE)
        if not content or header_pattern.match(content):
            path.unlink()
            return
    raise UsageError(
        f"{path} exists and is not {kind}, so it is not overwritten",
        f"move the file, or set {option} to another path",
    )


class SingleDriverAction(argparse.Action):
    """Stores `--driver` and raises UsageError if it is repeated with a different value."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if namespace.driver not in (None, values):
            raise UsageError(
                f"--driver is specified twice, as {namespace.driver} and {values}, but --gpu and "
                "--driver describe one machine",
                "specify each machine as --machine GPU:DRIVER, as in --machine T4:470 --machine "
                "H100:580",
            )
        namespace.driver = values


def add_fleet_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--machine",
        action="append",
        default=[],
        metavar="GPU:DRIVER",
        help="such as V100:535, or a file with nvidia-smi's CSV; may be repeated "
        "(default: `machines` in [tool.cudagate])",
    )


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add_fleet_option(parser)
    parser.add_argument(
        "--gpu",
        action="append",
        default=[],
        metavar="NAME",
        help='such as "Tesla K40m", rtx2080ti or 6.1; may be repeated (default: this machine\'s)',
    )
    parser.add_argument(
        "--driver",
        action=SingleDriverAction,
        metavar="VERSION",
        help="such as 470.82.01 (default: this machine's)",
    )


def add_verification_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("when published builds are verified")
    group.add_argument(
        "--binary",
        action="append",
        default=[],
        metavar="GLOB",
        help="check only these binaries; may be repeated",
    )
    group.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="CHECK",
        help="skip a check; may be repeated",
    )
    group.add_argument("--waivers", type=Path, metavar="FILE", help="a waiver file, as for verify")
    add_download_options(group)
