"""Benchmark the emulator on kernels.cu, as multiples of the time of plain one-thread C++ loops."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from cudagate.emulator.compiler import INSTRUMENTED_CHECKS
from cudagate.util.errors import CannotCheckError, CudagateError
from support.fixtures.toolchain import run_nvcc
from support.measurement import BenchmarkTarget, describe_machine, print_targets

MAX_MEAN_SLOWDOWN, MAX_SLOWDOWN, MAX_SANITIZED_MEAN_SLOWDOWN = 2.5, 6, 10
MAX_LAUNCH_MICROSECONDS = 6
MAX_SHADOW_RATIO = 4
_LAUNCH_KERNEL, _LAUNCH_COUNT = "tiny_launch", 2000
_ARRAY_MIBS = (32, 320)
_WORD_SIZE = 4
_SANITIZER_OFF = ("--skip-check", ",".join(sorted(INSTRUMENTED_CHECKS)))

type Timings = dict[str, tuple[float, float]]  # name → seconds of the kernel, and of the loop


def create_command(program: Path, options: Sequence[str]) -> list[str | Path]:
    return [sys.executable, "-m", "cudagate", "emulate", *options, "--", program]


def run_program(command: Sequence[str | Path]) -> str:
    """Return the standard output of `command`."""
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode or "WRONG" in process.stdout:
        raise CannotCheckError(f"the benchmark failed:\n{process.stdout}{process.stderr}")
    return process.stdout


def measure_kernels(command: Sequence[str | Path], round_count: int) -> Timings:
    """Return the best times of `round_count` runs."""
    timings: Timings = {}
    for _ in range(round_count):
        for name, kernel, loop, _ in map(str.split, run_program(command).splitlines()):
            best_kernel, best_loop = timings.get(name, (float(kernel), float(loop)))
            timings[name] = min(best_kernel, float(kernel)), min(best_loop, float(loop))
    return timings


def measure_shadow_ratio(program: Path, element_size: int, array_mib: int) -> float:
    """Return the sanitizer's extra memory, for each byte of an array that a kernel updates."""
    arguments = str(element_size), str(array_mib)
    plain_kib, sanitized_kib = (
        int(run_program([*create_command(program, options), *arguments]))
        for options in (_SANITIZER_OFF, ())
    )
    return (sanitized_kib - plain_kib) / 1024 / array_mib


def compile_program(name: str, directory: Path) -> Path:
    source = Path(__file__).with_name(f"{name}.cu")
    run_nvcc("-O2", "-arch=sm_80", "-cudart", "shared", source, "-o", directory / name)
    return directory / name


def run_benchmark(directory: Path, round_count: int) -> int:
    program, shadow_program = (compile_program(n, directory) for n in ("kernels", "shadow_memory"))
    print(describe_machine())
    plain = measure_kernels(create_command(program, _SANITIZER_OFF), round_count)
    sanitized = measure_kernels(create_command(program, ()), round_count)
    launch_microseconds = sanitized.pop(_LAUNCH_KERNEL)[0] / _LAUNCH_COUNT * 1e6
    slowdowns, sanitized_slowdowns = [], []
    print(f"{'kernel':16} {'loop':>9} {'emulator':>9} {'sanitizer':>10}")
    for name, (sanitized_seconds, other_loop_seconds) in sanitized.items():
        loop_seconds = min(plain[name][1], other_loop_seconds)
        slowdowns.append(plain[name][0] / loop_seconds)
        sanitized_slowdowns.append(sanitized_seconds / loop_seconds)
        ratios = f"{slowdowns[-1]:8.1f}× {sanitized_slowdowns[-1]:9.1f}×"
        print(f"{name:16} {loop_seconds * 1000:6.1f} ms {ratios}")
    for size in 2, 1:  # no target: a check that is exact to the byte has two stamps per element
        ratio = measure_shadow_ratio(shadow_program, size, _ARRAY_MIBS[0])
        print(f"shadow memory for {size}-byte elements: {ratio:.1f}×")
    rows = (
        ("geometric mean", geometric_mean(slowdowns), MAX_MEAN_SLOWDOWN, "×"),
        ("slowest kernel", max(slowdowns), MAX_SLOWDOWN, "×"),
        (
            "with the sanitizer",
            geometric_mean(sanitized_slowdowns),
            MAX_SANITIZED_MEAN_SLOWDOWN,
            "×",
        ),
        ("one launch", launch_microseconds, MAX_LAUNCH_MICROSECONDS, " µs"),
        *(
            (
                f"shadow of {mib} MiB",
                measure_shadow_ratio(shadow_program, _WORD_SIZE, mib),
                MAX_SHADOW_RATIO,
                "×",
            )
            for mib in _ARRAY_MIBS
        ),
    )
    return print_targets(
        BenchmarkTarget(label, value, limit, at_most=True, unit=unit)
        for label, value, limit, unit in rows
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench -- emulator", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as directory:
            return run_benchmark(Path(directory), max(args.rounds, 1))
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
