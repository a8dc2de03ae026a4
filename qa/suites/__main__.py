"""Run third-party projects' GPU tests on their released packages, without a GPU."""

import argparse
import sys
import time
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CudagateError
from qa.suites import cuda_samples
from qa.suites.artifact_suites import ARTIFACT_SUITES, run_artifact_suite
from qa.suites.definition import list_suite_names, load_definition
from qa.suites.installation import ensure_environment, ensure_tests
from qa.suites.sample_run import SampleRun, Status
from qa.suites.summary import print_summary
from support.corpus import releases
from support.corpus.cli_client import NoReportError


def run_sampled_suite(name: str, directory: Path, args: argparse.Namespace) -> bool:
    """Run definitions/`name`.toml and print its results. Return True if they meet the target."""
    suite = load_definition(name)
    directory.mkdir(parents=True, exist_ok=True)
    prefix = (args.environment or ensure_environment(suite, directory / "environment")).absolute()
    run = SampleRun(suite, prefix, ensure_tests(suite, prefix, directory), directory)
    if args.retry:
        final_statuses = (Status.PASSED, Status.SKIPPED)
        results = run.read_results().values()
        run.write_results([result for result in results if result.status in final_statuses])
    elif not args.resume:
        for file_name in ("results.jsonl", "collected.json", "pytest.log"):
            (directory / file_name).unlink(missing_ok=True)
    sample = run.complete_sample(args.sample or suite.sample_size, args.seed, args.jobs)
    title = f"{name}, {len(sample)} of {len(run.list_gpu_tests())} GPU tests"
    return print_summary(title, sample, suite.explanations)


def run_suite(name: str, directory: Path, args: argparse.Namespace) -> bool:
    if name in ARTIFACT_SUITES:
        return run_artifact_suite(ARTIFACT_SUITES[name], directory, args.sample, args.skip)
    suite_directory = directory / "suites" / name
    if name != cuda_samples.SUITE_NAME:
        return run_sampled_suite(name, suite_directory, args)
    kept_statuses = [Status.PASSED] if args.retry else list(Status) if args.resume else []
    return cuda_samples.run_cuda_samples(suite_directory, args.sample, args.seed, kept_statuses)


def parse_arguments(suite_names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m qa.suites", description=__doc__)
    parser.add_argument("--only", choices=suite_names, help="run only this suite")
    parser.add_argument(
        "--sample",
        type=int,
        choices=range(1, 100_000),
        metavar="N",
        help="draw N tests; for an artifact's suite, at most N cases of each test function",
    )
    parser.add_argument("--directory", type=Path, help="where the corpus is, or is fetched to")
    sampled = parser.add_argument_group("suites in qa/suites/definitions, and cuda_samples")
    sampled.add_argument("--seed", type=int, default=0, help="the seed of the sample")
    sampled.add_argument(
        "--jobs", type=int, choices=range(1, 257), default=1, metavar="N", help="pytest processes"
    )
    sampled.add_argument("--resume", action="store_true", help="keep the last run's results")
    sampled.add_argument("--retry", action="store_true", help="keep its passes and skips only")
    sampled.add_argument(
        "--environment", type=Path, metavar="PREFIX", help="use this one, and install nothing"
    )
    parser.add_argument_group("suites of an artifact").add_argument(
        "--skip", action="append", default=[], metavar="TEXT", help="skip functions named so"
    )
    return parser.parse_args()


def main() -> int:
    suite_names = [*ARTIFACT_SUITES, *list_suite_names(), cuda_samples.SUITE_NAME]
    args = parse_arguments(suite_names)
    directory = (args.directory or releases.get_default_directory()).absolute()
    outcomes: list[bool] = []
    try:
        with progress.use_listener(ProgressDisplay()):
            for name in [args.only] if args.only else suite_names:
                start_time = time.monotonic()
                outcomes.append(run_suite(name, directory, args))
                print(f"  this run of {name} took {time.monotonic() - start_time:.0f} s")
    except (CudagateError, NoReportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
