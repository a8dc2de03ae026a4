"""Benchmark cudagate against unpacking plus cuobjdump, and against decompression alone."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CudagateError, ExitCode
from support.corpus import releases
from support.measurement import (
    BenchmarkTarget,
    Measurement,
    aggregate_runs,
    describe_machine,
    measure_command,
    print_targets,
)

# The archs that each artifact was built for, so that every check has declared targets.
ARCHS_BY_ARTIFACT = {
    "bitsandbytes-0.48.2": "sm_75,sm_80,sm_86,sm_90",
    "libfaiss-1.9.0": "sm_75,sm_80,sm_86,sm_89",
    "cudnn-7.6.5": "sm_35,sm_61,sm_70,sm_75",
    "torch-1.0.1": "sm_35,sm_50,sm_60,sm_70",
    "torch-2.14.1": "sm_80,sm_86,sm_90,sm_100,sm_120",
}
SMALL_WHEEL = "torchvision-0.4.0"
REPEATED_WHEEL, REPEATED_MEMBER = "xformers-0.0.29", "xformers/_C_flashattention3.so"
MIN_SIZE_FOR_TARGETS = 100_000_000  # bytes; below this, start-up time dominates
MAX_PEAK_MIB = 128
MAX_VERIFY_SLOWDOWN = {"torch-1.0.1": 1.3, "torch-2.14.1": 1.5}  # for verify
_SLOW_BASELINE_SECONDS = 8  # a slower baseline runs only once
_EXIT_CODES = (ExitCode.PASSED, ExitCode.BLOCKED)
_CUDAGATE = (sys.executable, "-m", "cudagate")
_BASELINE = (sys.executable, "-m", "benchmarks.baselines")
_COLUMNS = "{:<20}{:>6}{:>12}{:>18}{:>18}{:>18}"


@dataclass(frozen=True)
class ArtifactTimings:
    name: str
    size: int
    decompress: Measurement
    baseline: Measurement
    inspect: Measurement
    verify: Measurement

    def __str__(self) -> str:
        measurements = (self.baseline, self.inspect, self.verify)
        cells = (f"{run.seconds:.2f} s {run.peak_mib:4.0f} MiB" for run in measurements)
        decompress_time = f"{self.decompress.seconds:.2f} s"
        return _COLUMNS.format(self.name, round(self.size / 1e6), decompress_time, *cells)

    def iter_targets(self) -> Iterator[BenchmarkTarget]:
        if self.size < MIN_SIZE_FOR_TARGETS:
            return
        name, baseline_seconds, inspect_seconds = (
            self.name,
            self.baseline.seconds,
            self.inspect.seconds,
        )
        slowdown = inspect_seconds / self.decompress.seconds
        yield BenchmarkTarget(
            f"{name}: inspect relative to decompression", slowdown, 1.5, at_most=True
        )
        if name == "torch-1.0.1":
            yield BenchmarkTarget(
                f"{name}: unpack + cuobjdump relative to inspect",
                baseline_seconds / inspect_seconds,
                3,
            )
        yield BenchmarkTarget(
            f"{name}: unpack + cuobjdump relative to verify",
            baseline_seconds / self.verify.seconds,
            2,
        )
        if limit := MAX_VERIFY_SLOWDOWN.get(name):
            slowdown = self.verify.seconds / self.decompress.seconds
            yield BenchmarkTarget(
                f"{name}: verify relative to decompression", slowdown, limit, at_most=True
            )
        peak = max(self.inspect.peak_mib, self.verify.peak_mib)
        yield BenchmarkTarget(f"{name}: peak memory", peak, MAX_PEAK_MIB, at_most=True, unit=" MiB")


def measure_artifact(name: str, path: Path, cuobjdump: Path, rounds: int) -> ArtifactTimings:
    """Measure the four commands interleaved, so that machine load affects them equally."""
    decompress_runs: list[Measurement] = []
    baseline_runs: list[Measurement] = []
    inspect_runs: list[Measurement] = []
    verify_runs: list[Measurement] = []
    for _ in range(rounds):
        decompress_runs.append(measure_command([*_BASELINE, "decompress", path]))
        inspect_runs.append(measure_command([*_CUDAGATE, "inspect", path]))
        verify_runs.append(_measure_verify(path, ARCHS_BY_ARTIFACT[name]))
        if not baseline_runs or baseline_runs[0].seconds < _SLOW_BASELINE_SECONDS:
            baseline_runs.append(measure_command([*_BASELINE, "unpack", path, cuobjdump]))
    return ArtifactTimings(
        name,
        path.stat().st_size,
        *map(aggregate_runs, (decompress_runs, baseline_runs, inspect_runs, verify_runs)),
    )


def measure_start_up(wheel: Path) -> BenchmarkTarget:
    """Time `verify` with bytecode cached by a warm-up run, as after a pip install."""
    with tempfile.TemporaryDirectory() as bytecode_directory:
        env = {
            **os.environ,
            "PYTHONPYCACHEPREFIX": bytecode_directory,
            "PYTHONDONTWRITEBYTECODE": "",
        }
        _, *runs = (_measure_verify(wheel, "sm_70,sm_75", env) for _ in range(8))
    seconds = aggregate_runs(runs).seconds
    return BenchmarkTarget(
        f"{SMALL_WHEEL}: verify, with start-up", seconds, 0.5, at_most=True, unit=" s"
    )


def measure_memory_growth(wheel: Path) -> Iterator[BenchmarkTarget]:
    peaks = []
    with tempfile.TemporaryDirectory() as directory:
        package = Path(directory, "inflated-1-0.conda")
        for size in (500_000_000, 5_000_000_000):
            writer = (sys.executable, "-m", "benchmarks.large_package")
            measure_command([*writer, wheel, REPEATED_MEMBER, str(size), package])
            peaks.append(_measure_verify(package, "sm_90").peak_mib)
    yield BenchmarkTarget(
        "a 5 GB member: peak memory", peaks[1], MAX_PEAK_MIB, at_most=True, unit=" MiB"
    )
    yield BenchmarkTarget(
        "a 5 GB member relative to 0.5 GB: peak memory", peaks[1] / peaks[0], 1.25, at_most=True
    )


def _measure_verify(path: Path, archs: str, env: dict[str, str] | None = None) -> Measurement:
    return measure_command(
        [*_CUDAGATE, "verify", path, "--arch", archs], exit_codes=_EXIT_CODES, env=env
    )


def run_benchmark(directory: Path, scenarios: list[str], rounds: int) -> int:
    inputs = {name: name for name in ARCHS_BY_ARTIFACT} | {
        "start-up": SMALL_WHEEL,
        "growth": REPEATED_WHEEL,
    }
    selected_releases = [releases.select_releases([inputs[scenario]])[0] for scenario in scenarios]
    paths = dict(zip(scenarios, releases.fetch_releases(selected_releases, directory), strict=True))
    cuobjdump = releases.get_reference_cuobjdump()

    print(f"{describe_machine()}; medians of {rounds}\n")
    print(_COLUMNS.format("", "MB", "decompress", "unpack+cuobjdump", "inspect", "verify"))
    targets: list[BenchmarkTarget] = []
    for scenario, path in paths.items():
        if scenario == "start-up":
            targets.append(measure_start_up(path))
        elif scenario == "growth":
            targets += measure_memory_growth(path)
        else:
            row = measure_artifact(scenario, path, cuobjdump, rounds)
            print(row, flush=True)
            targets += row.iter_targets()
    print()
    return print_targets(targets)


def main() -> int:
    scenarios = [*ARCHS_BY_ARTIFACT, "start-up", "growth"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify", description=__doc__)
    parser.add_argument(
        "--directory", type=Path, help="artifact directory; missing files are downloaded"
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N")
    parser.add_argument("--only", action="append", choices=scenarios, help="may be repeated")
    args = parser.parse_args()
    try:
        with progress.use_listener(ProgressDisplay()):
            return run_benchmark(
                args.directory or releases.get_default_directory(),
                args.only or scenarios,
                args.rounds,
            )
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
