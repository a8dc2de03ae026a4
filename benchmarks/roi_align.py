"""Benchmark torchvision's roi_align kernel on the emulator against its single-threaded CPU op."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.roi_align_timing import OUTPUTS
from cudagate.binary.reader import read_binary
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.emulator.check_kinds import ALL_CHECKS
from cudagate.emulator.compile_server import use_compile_server
from cudagate.emulator.compiler import INSTRUMENTED_CHECKS
from cudagate.emulator.environment import Emulator, merge_variables
from cudagate.emulator.machine import EmulatedMachine
from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CannotCheckError, CudagateError
from support.corpus import environments, releases
from support.measurement import BenchmarkTarget, describe_machine, print_targets

MACHINE = EmulatedMachine(Arch(120), Version.from_parts(580))
ENVIRONMENT_NAME = "stock-torch-2.14-vision"
KERNEL = "29roi_align_forward_kernel_implIf"  # a part of the mangled name, for floats
MAX_SLOWDOWN = 8


def copy_fatbin(prefix: Path, destination: Path) -> str:
    """Copy torchvision's roi_align fatbin to `destination` and return the mangled kernel name."""
    for library in sorted(prefix.glob("lib/*/site-packages/torchvision/_C*.so")):
        binary = read_binary(library)
        for fatbin in binary.fatbins if binary else ():
            names = (name for image in fatbin.images for name in image.kernels or ())
            if name := next((name for name in names if KERNEL in name), None):
                destination.write_bytes(
                    library.read_bytes()[fatbin.offset : fatbin.offset + fatbin.size]
                )
                return name
    raise CannotCheckError(f"torchvision in {prefix} has no roi_align kernel")


def measure_timings(prefix: Path, directory: Path, rounds: int) -> list[float]:
    """Return the median CPU seconds of the CPU op, and of the emulator with bounds checks only."""
    fatbin, trace = directory / "roi_align.fatbin", directory / "trace"
    kernel = copy_fatbin(prefix, fatbin)
    script = Path(__file__).with_name("roi_align_timing.py")
    with use_compile_server() as server_name:
        variables = Emulator.prepare_local(server_name).get_variables(
            MACHINE, trace, ALL_CHECKS - INSTRUMENTED_CHECKS, preload=False
        )
        process = subprocess.run(
            [prefix / "bin" / "python", "-I", "-B", script, fatbin, kernel, str(rounds)],
            env=merge_variables(os.environ, variables),
            capture_output=True,
            text=True,
        )
    if process.returncode:
        raise CannotCheckError(f"roi_align could not be timed:\n{process.stderr[-2000:]}")
    return [median(runs) for runs in zip(*json.loads(process.stdout), strict=True)]


def run_benchmark(prefix: Path, rounds: int) -> int:
    with tempfile.TemporaryDirectory() as directory:
        cpu_seconds, emulator_seconds = measure_timings(prefix, Path(directory), rounds)
    print(f"{describe_machine()}; {OUTPUTS:,} outputs; medians of {rounds}\n")
    print(f"CPU op: {cpu_seconds * 1000:.1f} ms; emulator: {emulator_seconds * 1000:.1f} ms\n")
    label, slowdown = "the emulator's CPU time over the CPU op's", emulator_seconds / cpu_seconds
    return print_targets([BenchmarkTarget(label, slowdown, MAX_SLOWDOWN, at_most=True)])


def create_torch_environment(corpus: Path) -> Path:
    return environments.create_environment(
        next(
            environment
            for environment in environments.load_environments()
            if environment.name == ENVIRONMENT_NAME
        ),
        corpus,
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roi_align", description=__doc__)
    parser.add_argument("--directory", type=Path, help="where the corpus is, or is fetched to")
    parser.add_argument("--prefix", type=Path, help="your own environment with torchvision 0.29")
    parser.add_argument("--rounds", type=int, default=21, choices=range(1, 200), metavar="N")
    args = parser.parse_args()
    try:
        with progress.use_listener(ProgressDisplay()):
            corpus = (args.directory or releases.get_default_directory()).absolute()
            return run_benchmark(args.prefix or create_torch_environment(corpus), args.rounds)
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
