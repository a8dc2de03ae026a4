"""`cudagate build`: builds the cells of a plan, and reports their outcomes."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.text import Text

from cudagate.builder.dist import BuildOutcome, BuildStatus, combine_exit_codes
from cudagate.builder.scheduler import BuildOptions, build_plan
from cudagate.commands.common.options import (
    add_matrix_options,
    add_reuse_option,
    get_workspace,
    load_plan,
)
from cudagate.matrix.plan import Plan
from cudagate.output.terminal import create_console, print_json, shorten_path
from cudagate.util.errors import UsageError
from cudagate.util.text import escape_control_characters

_STYLES = {
    BuildStatus.BUILT: "green",
    BuildStatus.UNCHANGED: "green",
    BuildStatus.REUSED: "green",
    BuildStatus.NOT_BUILT: "yellow",
}


def outcomes_to_json(outcomes: Sequence[BuildOutcome]) -> dict[str, Any]:
    return {
        "schema": 1,
        "builds": [
            {
                "cell": outcome.cell.id,
                "format": outcome.format,
                "status": outcome.status,
                "optional": bool(outcome.cell.optional),
                "file": outcome.file and str(outcome.file),
                "sha256": outcome.sha256,
                "changed": list(outcome.changed),
                "error": outcome.error and outcome.error.cause,
                "fix": outcome.error and outcome.error.fix,
                "log": outcome.log and str(outcome.log),
                "seconds": round(outcome.seconds, 1),
            }
            for outcome in outcomes
        ],
    }


def format_outcomes(outcomes: Sequence[BuildOutcome]) -> Iterator[Text]:
    """Yield one line per artifact, then each distinct error, then the totals."""
    width = max(len(outcome.cell.id) for outcome in outcomes)
    for outcome in outcomes:
        style = "red" if outcome.exit_code else _STYLES[outcome.status]
        prefix = f"{outcome.cell.id:{width}}  {outcome.format:5}  "
        yield Text.assemble(
            prefix,
            (f"{outcome.status:9}", style),
            f"  {escape_control_characters(_format_detail(outcome))}",
        )
    yield from format_build_errors(outcomes)
    totals = Counter(outcome.status for outcome in outcomes)
    yield Text()
    yield Text(", ".join(f"{totals[status]} {status}" for status in BuildStatus if totals[status]))


def format_build_errors(outcomes: Sequence[BuildOutcome]) -> Iterator[Text]:
    """Yield each distinct error once, below the IDs of the cells in which it occurred."""
    outcomes_by_error: dict[str, list[BuildOutcome]] = {}
    for outcome in outcomes:
        if outcome.error:
            outcomes_by_error.setdefault(str(outcome.error), []).append(outcome)
    for group in outcomes_by_error.values():
        yield Text()
        yield Text(", ".join(dict.fromkeys(outcome.cell.id for outcome in group)), "bold")
        yield from (Text(escape_control_characters(f"  {line}")) for line in _format_error(group))


def _format_detail(outcome: BuildOutcome) -> str:
    if not outcome.file:
        return (
            f"optional: {outcome.cell.optional}" if not outcome.exit_code else "see the error below"
        )
    notes = [f"{outcome.seconds:.0f} s"] if outcome.status is BuildStatus.BUILT else []
    notes += [f"changed: {', '.join(outcome.changed)}"] if outcome.changed else []
    return shorten_path(outcome.file) + (f" ({'; '.join(notes)})" if notes else "")


def _format_error(outcomes: Sequence[BuildOutcome]) -> Iterator[str]:
    error = outcomes[0].error
    assert error
    first_line, *other_lines = error.cause.splitlines()
    yield first_line
    yield from (f"  {line}" for line in other_lines)
    if error.fix:
        yield f"fix: {error.fix}"
    yield from (f"log: {shorten_path(outcome.log)}" for outcome in outcomes if outcome.log)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_options(parser, "recipes", "dist")
    parser.add_argument(
        "-j",
        "--jobs",
        type=int,
        metavar="N",
        help="cells to build at once (default: as many as the cores and the memory allow)",
    )
    parser.add_argument("--force", action="store_true", help="build unchanged cells too")
    add_reuse_option(parser)
    parser.add_argument(
        "--line-info",
        action="store_true",
        help="give nvcc -lineinfo, so that `test` reports source lines; not for a release",
    )
    parser.add_argument(
        "--locked", action="store_true", help="fail on a stale lock file instead of updating it"
    )


def _add_line_info(plan: Plan) -> Plan:
    settings = plan.matrix.build
    flags = f"{settings.env.get('NVCC_APPEND_FLAGS', '')} -lineinfo".lstrip()
    settings = replace(settings, env={**settings.env, "NVCC_APPEND_FLAGS": flags})
    return replace(plan, matrix=replace(plan.matrix, build=settings))


def run(args: argparse.Namespace) -> int:
    if args.jobs is not None and args.jobs < 1:
        raise UsageError(f"--jobs is {args.jobs}", "pass 1 or more, or omit the option")
    options = BuildOptions(jobs=args.jobs, force=args.force, locked=args.locked, reuse=args.reuse)
    plan = _add_line_info(load_plan(args)) if args.line_info else load_plan(args)
    outcomes = build_plan(plan, get_workspace(args), options)
    if args.json:
        print_json(outcomes_to_json(outcomes))
    else:
        terminal = create_console()
        for line in format_outcomes(outcomes):
            terminal.print(line, soft_wrap=True)
    return combine_exit_codes(outcome.exit_code for outcome in outcomes)
