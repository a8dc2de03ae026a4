"""The runner base class. Each module in `runners.kinds` exports a subclass as `RUNNER`."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import driver_meets_minimum
from cudagate.cuda.version import Version
from cudagate.matrix.model import RunnerSettings
from cudagate.util.subprocesses import ProcessLauncher, ProcessOutput


@dataclass(frozen=True, kw_only=True)
class JobCommand:
    """The command and metadata that a runner needs to execute a job."""

    argv: tuple[str, ...]  # runs on the runner and prints the report
    arch: Arch
    root: PurePosixPath  # the bundle's path on the runner
    token: str  # unique to this job
    timeout: int  # in seconds, excluding queue time


class Runner:
    """Base runner, which executes jobs on this machine."""

    tries_hardware = True
    is_remote = False  # its jobs run on a host that may not have cudagate
    default_jobs = 1  # concurrent tests can exhaust GPU memory
    attached = True  # the job's stdin is a pipe that closes when this process exits

    def __init__(self, settings: RunnerSettings, launcher: ProcessLauncher) -> None:
        self.settings, self.launcher = settings, launcher

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def jobs(self) -> int:
        return self.settings.jobs or self.default_jobs

    def is_enabled_by_default(self, *, archs_named: bool) -> bool:
        """Return whether this runner is used without being selected by --runner."""
        return True

    def supports_arch(self, arch: Arch) -> bool:
        return arch.base_arch in self.settings.archs

    def meets_minimum_driver(self, minimum_driver: Version) -> bool:
        """Return False if the configured driver is too old. The job checks the actual driver."""
        return self.settings.driver is None or driver_meets_minimum(
            self.settings.driver, minimum_driver
        )

    def stage_bundle(self, bundle: Path) -> AbstractContextManager[PurePosixPath]:
        """Return a context manager that yields the path of `bundle` on the runner."""
        return nullcontext(PurePosixPath(bundle))

    def submit_job(self, job: JobCommand) -> ProcessOutput:
        return self.launcher.run_process(job.argv, job.timeout)


def make_runner(settings: RunnerSettings, launcher: ProcessLauncher) -> Runner:
    runner_class: type[Runner] = importlib.import_module(
        f"cudagate.testing.backends.{settings.kind}"
    ).RUNNER
    return runner_class(settings, launcher)
