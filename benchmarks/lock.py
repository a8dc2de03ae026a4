"""Benchmark `doctor --lock` with torch: five machines versus one, and cached versus uncached."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from benchmarks.counting_proxy import CountingProxy
from cudagate.repositories.pypi.download import get_pip_index_urls
from cudagate.util.errors import CudagateError, ExitCode
from cudagate.util.text import format_byte_size
from support.measurement import (
    BenchmarkTarget,
    aggregate_runs,
    describe_machine,
    measure_command,
    print_targets,
)

REQUIREMENTS = "torch==2.10.0\ntorchvision\n"
FLEET = ("V100:535", "T4:470", "A100:550", "L4:570", "H100:580")
MAX_FLEET_RATIO = 1.2
MAX_CACHED_RATIO = 0.05


def write_lock(directory: Path) -> Path:
    argv = [
        find_uv_bin(),
        "pip",
        "compile",
        "-",
        "--quiet",
        "--no-config",
        "--python-version=3.11",
    ]
    argv += [f"--default-index={get_pip_index_urls()[0]}", "--output-file=pylock.toml"]
    subprocess.run(
        argv, input=REQUIREMENTS.encode(), cwd=directory, check=True, stdout=subprocess.DEVNULL
    )
    return directory / "pylock.toml"


def run_benchmark(directory: Path) -> int:
    lock = write_lock(directory)
    variables = {**os.environ, "CUDAGATE_FACTS": "", "PYTHONDONTWRITEBYTECODE": ""}
    variables["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")

    def measure_doctor(
        label: str, machine_count: int, cache: str, rounds: int = 1
    ) -> tuple[float, int]:
        argv = [sys.executable, "-m", "cudagate", "doctor", f"--lock={lock}", "--python=3.11"]
        argv += [f"--machine={spec}" for spec in FLEET[:machine_count]]
        with CountingProxy() as proxy:
            env = {
                **variables,
                **proxy.environment_variables,
                "XDG_CACHE_HOME": str(directory / cache),
            }
            exit_codes = (ExitCode.PASSED, ExitCode.BLOCKED)
            measurement = aggregate_runs(
                [measure_command(argv, exit_codes=exit_codes, env=env) for _ in range(rounds)]
            )
        print(
            f"{label:<28}{measurement.seconds:7.2f} s {format_byte_size(proxy.received_bytes):>9}",
            flush=True,
        )
        return measurement.seconds, proxy.received_bytes

    # Write the bytecode first, so that compilation time does not bias the first run.
    subprocess.run(
        [sys.executable, "-c", "import cudagate.commands.doctor.diagnose"], env=variables
    )
    print(f"{describe_machine()}\n")
    single_machine_seconds, _ = measure_doctor("one machine", 1, "one")
    fleet_seconds, _ = measure_doctor("five machines", len(FLEET), "five")
    measure_doctor("one machine, second run", 1, "one", rounds=3)
    cached_seconds, received_bytes = measure_doctor(
        "five machines, second run", len(FLEET), "five", rounds=3
    )
    print()
    return print_targets(
        [
            BenchmarkTarget(
                "lock: five machines relative to one",
                fleet_seconds / single_machine_seconds,
                MAX_FLEET_RATIO,
                at_most=True,
            ),
            BenchmarkTarget(
                "lock: second run relative to the first",
                cached_seconds / fleet_seconds,
                MAX_CACHED_RATIO,
                True,
            ),
            BenchmarkTarget(
                "lock: bytes downloaded by a second run", received_bytes, 0, at_most=True, unit=" B"
            ),
        ]
    )


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.lock", description=__doc__).parse_args()
    try:
        with tempfile.TemporaryDirectory() as directory:
            return run_benchmark(Path(directory))
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
