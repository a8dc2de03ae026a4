"""Benchmark a released kernel's start-up time on the emulator, uncached and cached."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.roi_align import MACHINE, copy_fatbin
from cudagate.emulator.compile_server import use_compile_server
from cudagate.emulator.environment import Emulator, merge_variables
from cudagate.output.progress_display import ProgressDisplay
from cudagate.repositories.pypi.download import extract_wheel
from cudagate.util import progress
from cudagate.util.cache import remove_tree
from cudagate.util.errors import CannotCheckError, CudagateError
from support.corpus import releases
from support.measurement import BenchmarkTarget, describe_machine, print_targets

WHEEL = "torchvision-0.29.1-cp311-cp311-manylinux_2_28_x86_64.whl"
MAX_CACHED_PERCENT = 10  # percent

# Every argument is zero, so the kernel has no output to compute.
_LAUNCH_SCRIPT = """
import ctypes, os, sys, time
from benchmarks.roi_align_timing import Driver
zero = ctypes.c_uint64()
arguments = (ctypes.c_void_p * 32)(*[ctypes.addressof(zero)] * 32)
started = time.perf_counter()
driver = Driver()
module = driver.get("cuModuleLoad", os.fsencode(sys.argv[1]))
function = driver.get("cuModuleGetFunction", module, sys.argv[2].encode())
driver.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
driver.call("cuCtxSynchronize")
print(time.perf_counter() - started)
"""


def measure_start_time(fatbin: Path, kernel: str, emulator: Emulator) -> float:
    """Return the seconds that a new process takes to load the emulator and launch `kernel`."""
    variables = emulator.get_variables(MACHINE, fatbin.with_name("trace"), preload=False)
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCH_SCRIPT, fatbin, kernel],
        cwd=Path(__file__).parents[1],
        env=merge_variables(os.environ, variables),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise CannotCheckError(f"the kernel did not start:\n{process.stderr[-2000:]}")
    return float(process.stdout)


def run_benchmark(wheel: Path, rounds: int) -> int:
    times = []
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        fatbin, cache = directory / "roi_align.fatbin", directory / "kernels"
        extract_wheel(wheel, directory / "lib/python/site-packages")
        kernel = copy_fatbin(directory, fatbin)
        for _ in range(rounds):
            remove_tree(cache)
            with use_compile_server() as server_name:
                emulator = replace(Emulator.prepare_local(server_name), cache_directory=cache)
                times.append([measure_start_time(fatbin, kernel, emulator) for _ in range(2)])
    uncached_seconds, cached_seconds = map(median, zip(*times, strict=True))
    print(f"{describe_machine()}; medians of {rounds}\n")
    print(
        f"first launch {uncached_seconds * 1000:8.1f} ms\ncached       "
        f"{cached_seconds * 1000:8.1f} ms\n"
    )
    label, percent = "a cached start over the first", 100 * cached_seconds / uncached_seconds
    return print_targets(
        [BenchmarkTarget(label, percent, MAX_CACHED_PERCENT, at_most=True, unit="%")]
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel_cache", description=__doc__)
    parser.add_argument("--directory", type=Path, help="where the corpus is, or is fetched to")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 200), metavar="N")
    args = parser.parse_args()
    try:
        with progress.use_listener(ProgressDisplay()):
            corpus = (args.directory or releases.get_default_directory()).absolute()
            (wheel,) = releases.fetch_releases(releases.select_releases([WHEEL]), corpus)
            return run_benchmark(wheel, args.rounds)
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
