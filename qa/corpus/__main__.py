"""Compare cudagate's reports on released artifacts and real environments with ground truth."""

import argparse
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CudagateError, ExitCode, UsageError
from qa.corpus import expected_coverage, image_counts, verdicts
from qa.corpus.results import Mismatch, Outcome, format_summary, meets_targets
from support.corpus import environments, releases
from support.corpus.cli_client import CudagateCli, NoReportError
from support.corpus.environments import Environment
from support.corpus.releases import Release

_ARTIFACT_CHECKS = ("counts", "verdicts", "claims")
_ENVIRONMENT_CHECKS = ("environments", "emulated-imports")
_CHECKS = (*_ARTIFACT_CHECKS, *_ENVIRONMENT_CHECKS)


def select_entries(patterns: Sequence[str], *, held_out: bool) -> list[Release | Environment]:
    """Return the entries whose name prefix matches a glob in `patterns` (default: all)."""
    entries_by_name: dict[str, Release | Environment] = {
        entry.file: entry for entry in releases.select_releases()
    }
    entries_by_name |= {entry.name: entry for entry in environments.load_environments()}
    selected_entries: dict[str, Release | Environment] = {}
    for pattern in patterns or [""]:
        matching_entries = {
            name: entry for name, entry in entries_by_name.items() if fnmatch(name, f"{pattern}*")
        }
        if not matching_entries:
            raise UsageError(
                f"no artifact or environment matches {pattern!r}",
                "see releases.toml and environments.toml in support/corpus",
            )
        selected_entries |= matching_entries
    if held_out and not any(entry.held_out for entry in selected_entries.values()):
        raise UsageError("no selected entry is held out", "omit --held-out")
    return [entry for entry in selected_entries.values() if entry.held_out or not held_out]


def run_checks(
    entries: Sequence[Release | Environment],
    steps: Collection[str],
    directory: Path,
    program: CudagateCli,
) -> int:
    outcomes: list[Outcome] = []
    for entry in entries:
        if isinstance(entry, Release) and {"fetch", "record", *_ARTIFACT_CHECKS} & {*steps}:
            (path,) = releases.fetch_releases([entry], directory)
            with _record_outcome(
                Outcome(entry.file, "artifact", entry.held_out), outcomes
            ) as outcome:
                if "record" in steps:
                    image_counts.record_reference_counts(path)
                if "counts" in steps:
                    image_counts.check_image_counts(path, program, outcome)
                if "verdicts" in steps:
                    verdicts.check_artifact(entry, path, program, outcome)
                if "claims" in steps:
                    expected_coverage.check_declared_archs(entry, path, program, outcome)
        elif isinstance(entry, Environment) and {"fetch", *_ENVIRONMENT_CHECKS} & {*steps}:
            prefix = environments.create_environment(entry, directory)
            with _record_outcome(
                Outcome(entry.name, "environment", entry.held_out), outcomes
            ) as outcome:
                if "environments" in steps:
                    verdicts.check_environment(entry, prefix, program, outcome)
                if "emulated-imports" in steps:
                    verdicts.check_emulated_imports(entry, prefix, program, outcome)
    if not {*_CHECKS} & {*steps}:
        return ExitCode.PASSED
    if not outcomes:
        raise UsageError(
            "--only excludes every selected entry", "select other entries, or omit --only"
        )
    print("", *format_summary(outcomes), sep="\n")
    return ExitCode.PASSED if meets_targets(outcomes) else ExitCode.BLOCKED


@contextmanager
def _record_outcome(outcome: Outcome, outcomes: list[Outcome]) -> Iterator[Outcome]:
    """Record and print `outcome` on exit, converting a cudagate crash into a mismatch."""
    try:
        yield outcome
    except NoReportError as error:
        outcome.mismatches.append((Mismatch.UNCHECKED, str(error)))
    if outcome.details or outcome.mismatches:
        outcomes.append(outcome)
        print(outcome, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m qa.corpus", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="name prefixes or globs")
    parser.add_argument("--directory", type=Path, help="download directory (default: in the cache)")
    parser.add_argument(
        "--only", action="append", choices=("fetch", "record", *_CHECKS), help="may be repeated"
    )
    parser.add_argument("--held-out", action="store_true", help="run only held-out entries")
    parser.add_argument("--reports", type=Path, help="output directory for JSON and text reports")
    parser.add_argument("--program", type=shlex.split, help="the command that runs cudagate")
    args = parser.parse_args(arguments)
    program = CudagateCli(tuple(args.program or CudagateCli().command), args.reports)
    try:
        with progress.use_listener(ProgressDisplay()):
            entries = select_entries(args.names, held_out=args.held_out)
            directory = (args.directory or releases.get_default_directory()).absolute()
            return run_checks(entries, args.only or _CHECKS, directory, program)
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
