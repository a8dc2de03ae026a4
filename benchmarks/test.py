"""Benchmark `test` on a tiny wheel whose environment is cached, against `verify`."""

import platform
import sys
import tempfile
from pathlib import Path

from support.fixtures.demo_package import PASSING_TEST, build_package_files, write_files
from support.fixtures.packages import make_wheel
from support.measurement import (
    BenchmarkTarget,
    aggregate_runs,
    describe_machine,
    measure_command,
    print_targets,
)

MAX_CPU_RATIO = 4
RUN_COUNT = 5


def main() -> int:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        tag = f"py3-none-linux_{platform.machine()}"
        wheel = make_wheel(directory, build_package_files(), tag=tag)
        write_files(directory, {"tests/test_demo.py": PASSING_TEST})
        verify_command = [sys.executable, "-m", "cudagate", "verify", wheel, "--arch=sm_75"]
        test_command = [sys.executable, "-m", "cudagate", "test", wheel, "--arch=sm_75"]
        test_command += ["--tests", directory / "tests"]
        first_run = measure_command([*test_command, "--reinstall"])
        pairs = [
            (measure_command(verify_command), measure_command(test_command))
            for _ in range(RUN_COUNT)
        ]
    verify_seconds, test_seconds = (
        aggregate_runs(runs).cpu_seconds for runs in zip(*pairs, strict=True)
    )
    print(describe_machine())
    print(
        f"CPU time: verify {verify_seconds:.2f} s; test {first_run.cpu_seconds:.1f} s with the "
        f"installation, then {test_seconds:.2f} s"
    )
    ratio = test_seconds / verify_seconds
    return print_targets([BenchmarkTarget("test / verify", ratio, MAX_CPU_RATIO, at_most=True)])


if __name__ == "__main__":
    sys.exit(main())
