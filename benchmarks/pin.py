"""Benchmark `pin torch` for a V100 on driver 535: download size, and cold versus warm time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.counting_proxy import CountingProxy
from cudagate.repositories.pypi.download import get_pip_index_urls
from cudagate.util.errors import CannotCheckError, CudagateError
from cudagate.util.text import format_byte_size
from support.measurement import BenchmarkTarget, describe_machine, print_targets

MAX_DOWNLOAD_RATIO = 1.3
MAX_CACHED_RATIO = 0.05
_CUDAGATE = (sys.executable, "-m", "cudagate")


@dataclass(frozen=True)
class PinRun:
    seconds: float
    downloaded_bytes: int
    packages_read: int
    spec: str
    solution_bytes: int


def pin_torch(variables: Mapping[str, str]) -> PinRun:
    arguments = [
        "pin",
        "torch",
        "--machine",
        "V100:535",
        "--json",
        "--index-url",
        get_pip_index_urls()[0],
    ]
    with CountingProxy() as proxy:
        start_time = time.perf_counter()
        process = subprocess.run(
            [*_CUDAGATE, *arguments],
            env={**variables, **proxy.environment_variables},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start_time
    if process.returncode:
        raise CannotCheckError(
            f"pin exited with {process.returncode}:\n{process.stdout}{process.stderr}"
        )
    report = json.loads(process.stdout)
    size = sum(member["size"] for member in report["set"])
    return PinRun(
        seconds, proxy.received_bytes, process.stderr.count("verifying "), report["spec"], size
    )


def run_benchmark(cache: Path) -> int:
    variables = {**os.environ, "XDG_CACHE_HOME": str(cache), "CUDAGATE_FACTS": ""}
    variables |= {"PYTHONPYCACHEPREFIX": str(cache / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    # Write the bytecode first, so that compilation time does not bias the first run.
    subprocess.run([*_CUDAGATE, "pin", "--help"], env=variables, capture_output=True)
    print(f"{describe_machine()}\n")
    cold_run, warm_run = pin_torch(variables), pin_torch(variables)
    if cold_run.downloaded_bytes < cold_run.solution_bytes / 2:
        raise CannotCheckError(
            "the downloads were not counted", "configure pip with an https index"
        )
    print(f"{cold_run.spec}, a set of {format_byte_size(cold_run.solution_bytes)}")
    for name, pin_run in (("first", cold_run), ("second", warm_run)):
        print(f"{name:<7}{pin_run.seconds:7.2f} s {format_byte_size(pin_run.downloaded_bytes):>9}")
    print()
    download_ratio, time_ratio = (
        cold_run.downloaded_bytes / cold_run.solution_bytes,
        warm_run.seconds / cold_run.seconds,
    )
    return print_targets(
        [
            BenchmarkTarget(
                "pin: downloaded bytes relative to the package set",
                download_ratio,
                MAX_DOWNLOAD_RATIO,
                at_most=True,
            ),
            BenchmarkTarget(
                "pin: second run relative to the first", time_ratio, MAX_CACHED_RATIO, at_most=True
            ),
            BenchmarkTarget("pin: packages downloaded again", warm_run.packages_read, 0, True, ""),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pin", description=__doc__)
    parser.add_argument("--cache", type=Path, help="a new directory for the cache")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        parser.error("the first run requires an empty cache, so --cache must not exist yet")
    try:
        with tempfile.TemporaryDirectory() as directory:
            return run_benchmark((args.cache or Path(directory)).absolute())
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
