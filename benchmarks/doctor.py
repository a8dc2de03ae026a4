"""Benchmark `doctor` on the full torch stack: peak memory, and cached versus uncached time."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CudagateError, ExitCode
from support.corpus import environments, releases
from support.measurement import (
    BenchmarkTarget,
    Measurement,
    aggregate_runs,
    describe_machine,
    measure_command,
    print_targets,
)

ENVIRONMENT_NAME = "stock-torch-2.14-vision"
MAX_PEAK_MIB = 256
MAX_CACHED_RATIO = 0.1


def measure_cold_and_warm(
    prefix: Path, machine_spec: str, bytecode_directory: str
) -> tuple[Measurement, Measurement]:
    """Measure two runs that share an initially empty cudagate cache."""
    gpu, driver = machine_spec.split(":")
    command = [sys.executable, "-m", "cudagate", "doctor", "-p", str(prefix)]
    command += ["--gpu", gpu, "--driver", driver]
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "XDG_CACHE_HOME": cache}
        env |= {"PYTHONPYCACHEPREFIX": bytecode_directory, "PYTHONDONTWRITEBYTECODE": ""}
        cold_run = measure_command(command, exit_codes=(ExitCode.PASSED, ExitCode.BLOCKED), env=env)
        return cold_run, measure_command(
            command, exit_codes=(ExitCode.PASSED, ExitCode.BLOCKED), env=env
        )


def run_benchmark(directory: Path, rounds: int) -> int:
    environment = next(
        candidate
        for candidate in environments.load_environments()
        if candidate.name == ENVIRONMENT_NAME
    )
    prefix = environments.create_environment(environment, directory)
    print(f"{describe_machine()}; medians of {rounds}\n")
    with tempfile.TemporaryDirectory() as bytecode_directory:
        # A warm-up round writes the bytecode and fills the page cache. Otherwise only the first run
        # would include that overhead, which would bias the ratio.
        _, *run_pairs = (
            measure_cold_and_warm(prefix, environment.machines[0], bytecode_directory)
            for _ in range(rounds + 1)
        )
    cold_run, warm_run = (aggregate_runs(runs) for runs in zip(*run_pairs, strict=True))
    for name, measurement in (("first", cold_run), ("second", warm_run)):
        print(f"{name:<7}{measurement.seconds:6.2f} s {measurement.peak_mib:5.0f} MiB")
    print()
    peak_mib, ratio = max(cold_run.peak_mib, warm_run.peak_mib), warm_run.seconds / cold_run.seconds
    return print_targets(
        [
            BenchmarkTarget(
                "doctor: peak memory", peak_mib, MAX_PEAK_MIB, at_most=True, unit=" MiB"
            ),
            BenchmarkTarget(
                "doctor: second run relative to the first", ratio, MAX_CACHED_RATIO, at_most=True
            ),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doctor", description=__doc__)
    parser.add_argument(
        "--directory", type=Path, help="corpus directory; missing files are downloaded"
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N")
    args = parser.parse_args()
    try:
        with progress.use_listener(ProgressDisplay()):
            return run_benchmark(
                (args.directory or releases.get_default_directory()).absolute(), args.rounds
            )
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
