import pickle
import shutil
from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from cudagate.cuda.arch import Arch
from cudagate.matrix.model import RunnerSettings
from cudagate.testing.backends.base import make_runner
from cudagate.testing.bundle import build_bundle
from cudagate.testing.cached_environment import CachedEnvironment
from cudagate.testing.config import TestConfig
from cudagate.testing.environment import AGENT_DIRECTORY
from cudagate.testing.job import RunnerJob
from cudagate.testing.results import JobOutcome, JobResult
from cudagate.testing.session import execute_job
from cudagate.testing.suite import copy_suite
from cudagate.testing.targets import find_targets, read_dist_inventories
from cudagate.util.subprocesses import ProcessLauncher
from support.fixtures.demo_package import (
    PASSING_TEST,
    build_package_files,
    create_demo_project,
    write_files,
)
from support.fixtures.toolchain import create_once

# A conda package with today's pytest, and a cp27mu wheel with pytest 4.6.
FORMATS = {"3.13": "conda", "2.7": "wheel"}
EMPTY_BELOW_SM_80 = """
extern "C" __global__ void add_one(float *x, int n) {
#if __CUDA_ARCH__ >= 800
  x[threadIdx.x] += 1;
#endif
}
"""

# `step` is wrong only in the sm_75 cubin; `tile` and `spin` only in the compute_80 PTX.
ARCH_BRANCHES = """
#define KERNEL(name) extern "C" __global__ void name(float *x, int n)
#if __CUDA_ARCH__ >= 800
#define IS_NEWER true
#else
#define IS_NEWER false
#endif
KERNEL(add_one) { if (threadIdx.x < n) x[threadIdx.x] += 1; }
KERNEL(overrun) { x[n + threadIdx.x] = 1; }
KERNEL(step) { x[0] += IS_NEWER ? 1 : -1; }
KERNEL(tile) { x[IS_NEWER ? n : 0] = 1; }
KERNEL(spin) { while (IS_NEWER && *(volatile float *)x) {} x[0] = 0; }
"""
KERNEL_VARIANTS = {"hollow": EMPTY_BELOW_SM_80, "branches": ARCH_BRANCHES}


def get_shared_bundle(python, variant=""):
    def create_bundle(directory):
        files = build_package_files(kernels=KERNEL_VARIANTS[variant]) if variant else None
        plan = create_demo_project(
            directory / "project", python=python, kind=FORMATS[python], files=files
        )
        dist = directory / "project/dist"
        (target,), _ = find_targets(plan, dist, (), read_dist_inventories(plan, dist))
        config = TestConfig.from_matrix(plan.matrix)
        copy_suite(config, directory / "suite")
        (directory / "bundle").mkdir()
        bundle = build_bundle(
            target,
            config,
            directory / "suite",
            CachedEnvironment(directory / "bundle", launcher := ProcessLauncher(directory)),
            launcher,
            remote_archs=() if variant else target.archs,
        )
        (directory / "pickle").write_bytes(pickle.dumps(bundle))

    directory = create_once(f"runners-{python}{variant and '-'}{variant}", create_bundle)
    return pickle.loads((directory / "pickle").read_bytes())


class JobHarness:
    """Runs jobs with given test files in an environment that is installed once and shared."""

    def __init__(self, python, directory, variant=""):
        shared_bundle = get_shared_bundle(python, variant)
        directory.mkdir()
        for subdirectory in ("env", "emulator", "provided"):
            (directory / subdirectory).symlink_to(shared_bundle.directory / subdirectory)
        shutil.copytree(AGENT_DIRECTORY, directory / "agent")
        self.shared, self.bundle = shared_bundle, replace(shared_bundle, directory=directory)
        self.calls = ProcessLauncher(directory)

    def make_job(self, tests="", *, files=None, arch="sm_75", runner=None, timeout=120, **changes):
        suite = {"pytest.ini": "", "tests/test_demo.py": PASSING_TEST, "tests/test_more.py": tests}
        write_files(self.bundle.directory / "suite", suite | (files or {}))
        runner_instance = make_runner(
            runner or RunnerSettings(kind="emulated", name="emulated"), self.calls
        )
        return RunnerJob(
            replace(self.bundle, **changes), Arch.parse(arch), runner_instance, timeout
        )

    def run(self, *arguments, **options):
        job = self.make_job(*arguments, **options)
        initial_result = JobResult(
            file="demo", sha256="", arch=job.arch, runner="", suite="", outcome=JobOutcome.UNCHECKED
        )
        return execute_job(initial_result, job, PurePosixPath(self.bundle.directory))


@pytest.fixture
def harness(tmp_path):
    return JobHarness("3.13", tmp_path / "bündle")


@pytest.fixture
def empty_kernel_harness(tmp_path):
    return JobHarness("3.13", tmp_path / "bündle", "hollow")


@pytest.fixture
def arch_branch_harness(tmp_path):
    return JobHarness("3.13", tmp_path / "bündle", "branches")


@pytest.fixture(params=FORMATS)
def each_format_harness(request, tmp_path):
    return JobHarness(request.param, tmp_path / "bündle")


@pytest.fixture(autouse=True)
def clear_github_actions_variable(monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
