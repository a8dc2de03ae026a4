"""The `cudagate lock` command."""

import argparse

from cudagate.builder.dist import combine_exit_codes, get_cell_exit_code
from cudagate.builder.environments import lock_plan
from cudagate.commands.common.options import add_matrix_options, get_workspace, load_plan
from cudagate.output.terminal import print_json
from cudagate.util.errors import ExitCode
from cudagate.util.text import escape_control_characters, format_count, format_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_options(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing; exit 1 if it is stale")
    mode.add_argument("--update", action="store_true", help="solve again, for newer packages")


def run(args: argparse.Namespace) -> int:
    plan, workspace = load_plan(args), get_workspace(args)
    result = lock_plan(plan, workspace, check=args.check, update=args.update)
    stale_cell_ids = [cell.id for cell in result.stale]
    is_check_failed = args.check and bool(stale_cell_ids or result.unused)
    if args.json:
        problems = [{"cell": c.id, "error": e.cause, "fix": e.fix} for c, e in result.problems]
        print_json(
            {
                "schema": 1,
                "file": str(workspace.lock),
                "stale" if args.check else "solved": stale_cell_ids,
                "unused": result.unused,
                "not_locked": problems,
            }
        )
    else:
        for cell, error in result.problems:
            print(
                escape_control_characters(
                    f"{cell.id} is not locked{' (optional)' * bool(cell.optional)}: {error}"
                )
            )
        clauses = (
            [f"{'is missing' if args.check else 'now has'} {format_list(stale_cell_ids, 8)}"]
            if stale_cell_ids
            else []
        )
        if result.unused:
            verb = "has" if args.check else "lost"
            clauses.append(f"{verb} {format_count(result.unused, 'unused environment')}")
        up_to_date_text = "is up to date" + (" for the other cells" if result.problems else "")
        print(
            escape_control_characters(
                f"{workspace.lock} {' and '.join(clauses) or up_to_date_text}"
            )
        )
        if is_check_failed:
            print("  fix: run `cudagate lock` and commit the file")
    exit_codes = [get_cell_exit_code(cell, error) for cell, error in result.problems]
    return ExitCode.BLOCKED if is_check_failed else combine_exit_codes(exit_codes)
