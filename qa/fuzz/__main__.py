"""Fuzz the parsers. Inputs that add coverage are saved, so each run resumes from the last."""

import argparse
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from cudagate.util.cache import get_cache_directory
from cudagate.util.errors import ExitCode
from support.fuzzing.seeds import build_seeds
from support.fuzzing.targets import TARGETS

_LIBFUZZER_LIMITS = ("-timeout=10", "-rss_limit_mb=2048", "-max_len=16384")


def run_fuzzer(target: str, seconds: int, directory: Path) -> bool:
    """Fuzz `target` for `seconds` and return True if no failure was found."""
    corpus = directory / target
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(build_seeds()[target]):
        (corpus / f"seed-{index}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={directory}/{target}-",
        *_LIBFUZZER_LIMITS,
    ]
    process = subprocess.run(
        [sys.executable, "-m", "qa.fuzz.worker", target, *options, str(corpus)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    totals = re.search(r"^#(\d+)\s+DONE\s+cov: (\d+)", process.stdout, re.MULTILINE)
    if process.returncode == 0 and totals:
        print(f"{target}: passed {int(totals[1]):,} inputs; {totals[2]} edges", flush=True)
        return True
    lines = [line for line in process.stdout.splitlines() if not line.startswith(("#", "INFO"))]
    print(f"{target}: FAILED", *(line[:200] for line in lines[-40:]), sep="\n  ")
    print(f"  to reproduce: python -m qa.fuzz {target} --replay FILE", flush=True)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m qa.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="duration per target (default: 30)")
    parser.add_argument(
        "--directory",
        type=Path,
        help="directory for the corpus and crashing inputs (default: in the cache)",
    )
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run only this input file")
    args = parser.parse_args()
    if unknown_targets := set(args.targets) - set(TARGETS):
        parser.error(f"unknown target {min(unknown_targets)!r}; use one of: {', '.join(TARGETS)}")
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    targets = args.targets or list(TARGETS)
    if args.replay:
        for target in targets:
            TARGETS[target](args.replay.read_bytes())
        return ExitCode.PASSED
    if importlib.util.find_spec("atheris") is None:
        print("atheris is not installed: run `nox -s fuzz`", file=sys.stderr)
        return ExitCode.UNCHECKED
    results = [
        run_fuzzer(target, args.seconds, args.directory or get_cache_directory("fuzz"))
        for target in targets
    ]
    return ExitCode.PASSED if all(results) else ExitCode.BLOCKED


if __name__ == "__main__":
    sys.exit(main())
