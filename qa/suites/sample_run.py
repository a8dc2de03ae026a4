"""Runs a seeded random sample of a suite's GPU tests under `cudagate emulate`.

The suite's directory has collected.json, results.jsonl and pytest.log. A run continues from the
results that are there.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

from cudagate.util.errors import CannotCheckError
from cudagate.util.files import write_atomically
from cudagate.util.serialization import from_document
from qa.suites.definition import DEFINITIONS_DIRECTORY, SuiteDefinition

_PLUGIN_DIRECTORY = Path(__file__).with_name("plugin")


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    STARTED = "started"  # the test has no result yet


@dataclass(frozen=True)
class CaseResult:
    node_id: str
    status: Status
    detail: str = ""
    seconds: float = 0
    has_launch: bool = False


def _format_result(result: CaseResult) -> str:
    return json.dumps(asdict(result)) + "\n"


def _get_test_file(node_id: str) -> str:
    return node_id.partition("::")[0]


@dataclass(frozen=True)
class SampleRun:
    suite: SuiteDefinition
    prefix: Path  # of the environment
    test_root: Path
    directory: Path

    @property
    def results_path(self) -> Path:
        return self.directory / "results.jsonl"

    def read_results(self) -> dict[str, CaseResult]:
        """Return the last record of each test."""
        lines = self.results_path.read_text().splitlines() if self.results_path.exists() else []
        results = (from_document(json.loads(line), CaseResult) for line in lines)
        return {result.node_id: result for result in results}

    def write_results(self, results: Sequence[CaseResult]) -> None:
        write_atomically(self.results_path, "".join(map(_format_result, results)))

    def list_gpu_tests(self) -> list[str]:
        path = self.directory / "collected.json"
        if not path.exists():
            self._run_pytest(["--collect-only", *self.suite.test_paths], output_path=str(path))
        node_ids = json.loads(path.read_text()) if path.exists() else []
        gpu_tests = {node_id for node_id in node_ids if re.search(self.suite.gpu_tests, node_id)}
        if not gpu_tests:
            path.unlink(missing_ok=True)
            raise CannotCheckError(f"no GPU test was collected; see {self.directory}/pytest.log")
        return sorted(gpu_tests)

    def draw_sample(self, sample_size: int, seed: int) -> list[str]:
        """Draw tests until `sample_size` of them are not known to be skipped."""
        node_ids, results = self.list_gpu_tests(), self.read_results()
        random.Random(seed).shuffle(node_ids)
        for index, node_id in enumerate(node_ids):
            if not sample_size:
                return node_ids[:index]
            sample_size -= node_id not in results or results[node_id].status is not Status.SKIPPED
        return node_ids

    def complete_sample(self, sample_size: int, seed: int, job_count: int) -> list[CaseResult]:
        """Run each test of the sample that has no result, and return the results of all."""
        while True:
            results = {
                node_id: result
                for node_id, result in self.read_results().items()
                if result.status is not Status.STARTED
            }
            self.write_results(list(results.values()))
            sample = self.draw_sample(sample_size, seed)
            if not (pending_ids := [node_id for node_id in sample if node_id not in results]):
                return [results[node_id] for node_id in sample]
            test_files = sorted(set(map(_get_test_file, pending_ids)))
            # The tests of one file share a process, which compiles their common kernels once.
            partitions = [
                [node_id for node_id in pending_ids if _get_test_file(node_id) in job_files]
                for job_files in (test_files[index::job_count] for index in range(job_count))
            ]
            with ThreadPoolExecutor(job_count) as pool:
                list(pool.map(self._run_tests, partitions))

    def _run_tests(self, node_ids: Sequence[str]) -> None:
        """Run `node_ids` in one process, and in a new one after each test that ends it."""
        timeout_seconds = self.suite.timeout_seconds
        while node_ids:
            exit_code = self._run_pytest(
                sorted(set(map(_get_test_file, node_ids))),
                output_path=str(self.results_path),
                node_ids=node_ids,
                timeout_seconds=timeout_seconds,
            )
            results = self.read_results()
            if results.keys().isdisjoint(node_ids):
                raise CannotCheckError(
                    f"pytest ran none of {len(node_ids)} tests, such as {node_ids[0]}; "
                    f"see {self.directory}/pytest.log"
                )
            for node_id in results.keys() & node_ids:
                if results[node_id].status is Status.STARTED:
                    with self.results_path.open("a") as stream:
                        stream.write(_format_result(self._describe_exit(node_id, exit_code)))
            node_ids = [node_id for node_id in node_ids if node_id not in results]

    def _describe_exit(self, node_id: str, exit_code: int) -> CaseResult:
        if exit_code == 128 + signal.SIGALRM:
            seconds = self.suite.timeout_seconds
            return CaseResult(node_id, Status.TIMEOUT, f"timed out after {seconds} s", seconds)
        return CaseResult(node_id, Status.CRASHED, f"the process exited with {exit_code}")

    def _run_pytest(self, arguments: Sequence[str], **plugin_settings: object) -> int:
        """Return pytest's own exit code."""
        report_path = self.directory / f"report-{uuid.uuid4()}.json"
        argv = [sys.executable, "-m", "cudagate", "emulate", f"--report={report_path}"]
        argv += [*self.suite.emulate_options, "--", "env", f"--chdir={self.test_root}"]
        argv += [str(self.prefix / "bin/python"), "-m", "pytest", f"--rootdir={self.test_root}"]
        argv += ["-p", "cudagate_suite", "-p", "no:cacheprovider", "--tb=short"]
        argv += ["--continue-on-collection-errors", *self.suite.pytest_options, *arguments]
        variables = {
            name: value.format(directory=self.directory)
            for name, value in self.suite.variables.items()
        }
        variables["CUDAGATE_SUITE_SETTINGS"] = json.dumps(plugin_settings)
        variables["PYTHONPATH"] = str(_PLUGIN_DIRECTORY)
        variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        waivers_directory = self.suite.waivers_directory
        working_directory = DEFINITIONS_DIRECTORY / waivers_directory if waivers_directory else None
        with (self.directory / "pytest.log").open("a") as log:
            subprocess.run(
                argv,
                cwd=working_directory,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if not report_path.exists():
            raise CannotCheckError(f"`cudagate emulate` failed; see {self.directory}/pytest.log")
        report = json.loads(report_path.read_text())
        report_path.unlink()
        return int(report["runs"][0]["exit_code"])
