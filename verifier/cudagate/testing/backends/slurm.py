"""Runner that submits jobs to a Slurm cluster whose nodes share this machine's file system."""

import math
import os
import re
import shlex
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from cudagate.testing.backends.base import JobCommand, Runner
from cudagate.testing.backends.staging import stage_bundle_copy
from cudagate.util.errors import CannotCheckError
from cudagate.util.subprocesses import ProcessOutput

_OUTPUT_TIMEOUT_SECONDS = 30  # output can be delayed on a network file system
_ALLOCATION_VARIABLES = re.compile(
    r"SLURMD?_\w+|SRUN_DEBUG|CUDA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_SITE_SETTINGS = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "SLURM_JWT",
    "SLURM_ACCOUNT",
    "SLURM_QOS",
)


class SlurmRunner(Runner):
    is_remote = True
    default_jobs = 8

    @property
    def attached(self) -> bool:  # type: ignore[override]
        return self.settings.submit == "srun"

    def stage_bundle(self, bundle: Path) -> AbstractContextManager[PurePosixPath]:
        if self.settings.workdir:
            return stage_bundle_copy(bundle, self.settings.workdir, self.launcher, list)
        return super().stage_bundle(bundle)

    def submit_job(self, job: JobCommand) -> ProcessOutput:
        timeout, result = self.settings.queue_timeout + job.timeout, None
        try:
            if self.attached:
                result = self.launcher.run_process(
                    ["srun", *self.build_options(job), *job.argv],
                    timeout,
                    env=_get_submit_environment(),
                )
            else:
                result = self._run_sbatch(job, timeout)
        finally:
            if result is None or result.status != 0:
                with suppress(CannotCheckError):
                    self.launcher.run_process(
                        ["scancel", f"--name=cudagate-{job.token}"], 20, cleanup=True
                    )
        if "No such file or directory" in result.stderr:
            hint = "if the nodes cannot see that directory, set `workdir` to one that they share"
            return replace(result, stderr=f"{result.error_summary}\n{hint}")
        return result

    def build_options(self, job: JobCommand) -> list[str]:
        resources = {
            "partition": self.settings.partition,
            "gres": self.settings.gres.get_value(job.arch),
            "constraint": self.settings.constraint.get_value(job.arch),
        }
        return [
            *("--nodes=1", "--ntasks=1", f"--time={math.ceil(job.timeout / 60)}"),
            *(
                f"--{option}={value.replace('{arch}', job.arch.base_arch.sm)}"
                for option, value in resources.items()
                if value
            ),
            *self.settings.options,
            *(f"--job-name=cudagate-{job.token}", f"--chdir={job.root}"),
        ]

    def _run_sbatch(self, job: JobCommand, timeout: int) -> ProcessOutput:
        output_path = Path(job.root, f"{job.token}.out")
        argv = ["sbatch", "--wait", "--no-requeue", *self.build_options(job)]
        argv += [
            f"--output={_escape_sbatch_path(output_path)}",
            f"--wrap=exec {shlex.join(job.argv)}",
        ]
        result = self.launcher.run_process(argv, timeout, env=_get_submit_environment())
        deadline = time.monotonic() + (_OUTPUT_TIMEOUT_SECONDS if result.status == 0 else 0)
        while (
            not (output_path.is_file() and output_path.stat().st_size)
            and time.monotonic() < deadline
        ):
            self.launcher.raise_if_cancelled()
            time.sleep(0.5)
        if not output_path.is_file():
            return result
        return replace(result, stdout=output_path.read_text(errors="replace"))


def _get_submit_environment() -> dict[str, str]:
    """Return `os.environ` without the variables of an enclosing Slurm allocation.

    With SLURM_JOB_ID set, srun would start a step on the current node and ignore the requested GPU.
    """
    if not {"SLURM_JOB_ID", "SLURM_JOBID"} & os.environ.keys():
        return dict(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if name in _SITE_SETTINGS or not _ALLOCATION_VARIABLES.fullmatch(name)
    }


def _escape_sbatch_path(path: Path) -> str:
    """Escape `path` for sbatch file name patterns, where % expands unless there is a backslash."""
    special_char = "\\" if "\\" in str(path) else "%"
    return str(path).replace(special_char, special_char * 2)


RUNNER = SlurmRunner
