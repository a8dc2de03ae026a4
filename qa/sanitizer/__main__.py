"""Count the planted bugs that the sanitizer finds, and the sound programs that it flags."""

import argparse
import fnmatch
import sys
from collections import Counter
from pathlib import Path

from cudagate.util.cache import get_cache_directory
from cudagate.util.errors import CudagateError
from qa.sanitizer import cccl, indigo, samples, scor
from qa.sanitizer.programs import LABELS, Outcome, Program, run_program

_SUITES = {
    "indigo": indigo.iter_programs,
    "scor-micro": scor.iter_microbenchmarks,
    "scor-applications": scor.iter_applications,
    "cccl": cccl.iter_programs,
    "samples": samples.iter_programs,
}
_SAMPLE_COUNTS = {
    "development": 20,
    "held-out": 10,
}  # of NVIDIA's samples that the emulator can run
_MIN_DETECTION_RATE = 0.95
_SHOWN_FINDING_COUNT = 20


def classify_outcome(program: Program, outcome: Outcome) -> str:
    """Compare `outcome` with the authors' label, and with the corrections in labels.toml."""
    if program.has_bug and outcome.findings:
        return "found"
    if outcome.findings:
        patterns = LABELS["real_bugs"].get(program.name, {}).get("findings", ())
        is_explained = all(
            any(fnmatch.fnmatchcase(finding, f"{pattern}:*") for pattern in patterns)
            for finding in outcome.findings
        )
        return "real bug" if is_explained else "false alarm"
    if outcome.failure:
        return f"not run ({outcome.failure.partition(':')[0]})"
    if not program.has_bug:
        return "clean until the timeout" if outcome.is_truncated else "clean"
    return "not triggered" if program.name in LABELS["not_triggered"] else "missed"


def run_suite(suite: str, part: str, args: argparse.Namespace) -> Counter[str]:
    counts, completed_count = Counter[str](), 0
    for program in _SUITES[suite](args.directory, args.seed):
        if program.is_held_out != (part == "held-out"):
            continue
        if args.name and not any(fnmatch.fnmatchcase(program.name, name) for name in args.name):
            continue
        outcome = run_program(program, args.directory / "logs" / suite, args.timeout)
        counts[verdict := classify_outcome(program, outcome)] += 1
        if args.verbose or verdict not in ("found", "clean"):
            details = filter(None, [outcome.failure, *outcome.findings[:_SHOWN_FINDING_COUNT]])
            print(f"  {program.name}: {verdict}", *details, sep="\n    ", flush=True)
        completed_count += not outcome.failure
        if suite == "samples" and completed_count == _SAMPLE_COUNTS[part]:
            break
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m qa.sanitizer", description=__doc__)
    parser.add_argument("--only", action="append", choices=_SUITES, help="run only this suite")
    parser.add_argument("--part", choices=_SAMPLE_COUNTS, help="run only this part of each suite")
    parser.add_argument("--name", action="append", metavar="GLOB", help="run only these programs")
    parser.add_argument("--seed", type=int, default=0, help="selects the samples and the parts")
    parser.add_argument("--timeout", type=int, default=5, help="CPU seconds for each program")
    parser.add_argument("--verbose", action="store_true", help="print every program's findings")
    parser.add_argument("--directory", type=Path, help="where the suites are, or are fetched to")
    args = parser.parse_args()
    args.directory = (args.directory or get_cache_directory("sanitizer-suites")).absolute()
    totals = Counter[str]()
    try:
        for suite in args.only or _SUITES:
            for part in [args.part] if args.part else _SAMPLE_COUNTS:
                counts = run_suite(suite, part, args)
                summary = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
                print(f"{suite}, {part}: {summary}", flush=True)
                totals += counts
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    bug_count, false_alarm_count = totals["found"] + totals["missed"], totals["false alarm"]
    print(f"found {totals['found']} of {bug_count} bugs (target: {_MIN_DETECTION_RATE:.0%})")
    print(f"{false_alarm_count} false alarms (target: 0)")
    if not (bug_count or totals["clean"] or totals["real bug"] or false_alarm_count):
        print("error: no program ran", file=sys.stderr)
        return 3
    return int(totals["found"] < _MIN_DETECTION_RATE * bug_count or false_alarm_count > 0)


if __name__ == "__main__":
    sys.exit(main())
