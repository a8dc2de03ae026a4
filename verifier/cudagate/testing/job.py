"""A job tests one artifact on one arch. This module sends it to the agent and parses the report."""

import base64
import json
import os
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from cudagate.cuda.arch import Arch, select_ptx
from cudagate.cuda.drivers import get_driver_cuda_version, get_min_driver_for_ptx
from cudagate.cuda.version import Version
from cudagate.emulator.compile_server import use_compile_server
from cudagate.emulator.cubin_verification import CubinVerification
from cudagate.emulator.environment import Emulator
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.portable import locate_portable_emulator
from cudagate.testing.backends.base import JobCommand, Runner
from cudagate.testing.targets import ArtifactUnderTest
from cudagate.util.errors import CannotCheckError
from cudagate.util.policy import ALL_CHECKS, CheckKind, Waiver

AgentReport = dict[str, Any]  # as agent/cudagate_job.py writes it

ARTIFACT_INDEX_PATH = "emulator/artifact"  # in a bundle
TWINS_PATH = "emulator/twins"
_REPORT_PREFIX = "cudagate-report "
OVERHEAD_SECONDS = 360  # added to the test timeout to connect, probe and clean up
_LAUNCH_TIMEOUT_SECONDS = 60  # for a hardware job's launch detection on the emulator


@dataclass(frozen=True, kw_only=True)
class JobBundle:
    """The directory and settings shared by an artifact's jobs, built by `build_bundle`."""

    directory: Path
    target: ArtifactUnderTest
    command: str
    needs_hardware: tuple[str, ...]
    provided: tuple[str, ...]  # globs over the sonames that users' systems must have
    first_party_modules: frozenset[str]  # the artifact's top-level modules
    checks: frozenset[CheckKind] = ALL_CHECKS
    exempt_checks: tuple[CheckKind, ...] = ()  # test.skip_checks
    waivers: tuple[Waiver, ...] = ()
    cubin_verification: CubinVerification = field(default_factory=CubinVerification)
    twins: tuple[str, ...] = ()  # the binaries that the emulator replaces with their test twins
    test_only_modules: frozenset[str] = frozenset()  # installed only by the test tools
    has_selection: bool = False  # the user passed -k
    counts_every_kernel: bool = False  # the policy requires all kernels: use the full timeout
    has_tests: bool = True  # if False, `command` only imports the artifact
    installed_packages: tuple[str, ...] = ()

    def find_missing_provided_library(self, text: str) -> str | None:
        """Return the `provided` library that `text` reports as missing on the runner, or None."""
        names = re.findall(r"([\w.+-]+): cannot open shared object", text)
        return next(
            (name for name in names for glob in self.provided if fnmatchcase(name, glob)), None
        )


@dataclass(frozen=True)
class RunnerJob:
    bundle: JobBundle
    arch: Arch
    runner: Runner
    timeout: int  # for each run of the tests

    @property
    def minimum_driver(self) -> Version:
        return self.bundle.target.min_drivers[self.arch]

    @property
    def emulated_driver(self) -> Version:
        """The driver version to emulate. Defaults to the minimum, which is most likely to fail."""
        configured_driver = None if self.runner.tries_hardware else self.runner.settings.driver
        return configured_driver or self.minimum_driver

    @property
    def minimum_jit_driver(self) -> Version | None:
        """The oldest driver that compiles the shipped PTX, or None if no PTX supports this GPU."""
        target = self.bundle.target
        images = [
            image
            for binary in target.inventory.device_binaries
            for fatbin in binary.fatbins + binary.embedded
            for image in fatbin.ptx
        ]
        ptx_arch = select_ptx(
            target.declared_target.ptx or {image.arch for image in images}, self.arch
        )
        isa_versions = [
            image.ptx_isa for image in images if image.arch == ptx_arch and image.ptx_isa
        ]
        return (
            (get_min_driver_for_ptx(max(isa_versions)) or self.minimum_driver)
            if isa_versions
            else None
        )


def run_job(
    job: RunnerJob, root: PurePosixPath, *, isolate: bool = False, preload: bool = True
) -> AgentReport:
    """Run `job`. `root` is the bundle's path on the runner; `isolate` forks for each test.

    `preload` is that of `Emulator.get_variables`.
    """
    token = os.urandom(4).hex()
    with use_compile_server() as server_name:
        if job.runner.is_remote:
            emulator = locate_portable_emulator(root / "emulator", root / ARTIFACT_INDEX_PATH)
        else:
            emulator = Emulator.prepare_local(server_name, root / ARTIFACT_INDEX_PATH)
        if job.bundle.twins:
            emulator = replace(emulator, twin_directory=root / TWINS_PATH, twin_root=root / "env")
        machine = EmulatedMachine(job.arch.base_arch, job.emulated_driver)
        variables = emulator.get_variables(
            machine,
            root / token / "trace",
            job.bundle.checks,
            preload=preload,
            waivers=job.bundle.waivers,
        )
        if "torch" in job.bundle.first_party_modules:  # its kernels are under test
            variables["CUDAGATE_EMULATOR_TORCH_KERNELS"] = "1"
        payload = _build_job_payload(job, root, token, isolate, variables)
        return _submit_job(job, root, token, json.dumps(payload).encode())


def _submit_job(job: RunnerJob, root: PurePosixPath, token: str, payload: bytes) -> AgentReport:
    python, script = root / "env/bin/python", root / "agent/cudagate_job.py"
    output = job.runner.submit_job(
        JobCommand(
            argv=(str(python), "-E", "-S", str(script), base64.b64encode(payload).decode()),
            arch=job.arch,
            root=root,
            token=token,
            timeout=job.timeout * (4 if job.runner.tries_hardware else 1) + OVERHEAD_SECONDS,
        )
    )
    for line in output.stdout.split("\n"):
        try:
            report: AgentReport = json.loads(line.partition(_REPORT_PREFIX)[2])
        except ValueError:
            continue
        if report.get("token") == token:
            return report
    raise CannotCheckError(
        f"the job ended without a report from the runner: {output.error_summary}"
    )


def _build_job_payload(
    job: RunnerJob,
    root: PurePosixPath,
    token: str,
    isolate: bool,
    emulator_variables: dict[str, str],
) -> dict[str, Any]:
    bundle, directory, prefix = job.bundle, root / token, root / "env"
    trace_path = directory / "trace"
    return {
        "token": token,
        "directory": str(directory),
        "trace": str(trace_path),
        "attached": job.runner.attached,
        "arch": job.arch.base_arch.sm,
        "command": bundle.command,
        "timeout": job.timeout,
        "launch_seconds": job.timeout
        if bundle.counts_every_kernel
        else min(job.timeout, _LAUNCH_TIMEOUT_SECONDS),
        "needs_hardware": bundle.needs_hardware,
        "minimum_driver": _serialize_minimum_driver(job.minimum_driver, job.arch)
        if job.runner.tries_hardware
        else None,
        "jit": _serialize_minimum_driver(driver, job.arch)
        if (driver := job.minimum_jit_driver)
        else None,
        "emulator": emulator_variables,
        "watch": {
            "own": sorted(bundle.first_party_modules),
            "test_only": sorted(bundle.test_only_modules),
            "isolate": isolate,
            "selects": bundle.has_selection,
        },
        "environment": {
            "PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": str(root / "provided"),
            "LANG": "C.UTF-8",
            "CONDA_PREFIX": str(prefix),
            "PYTHON": f"{prefix}/bin/python",
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "OPENBLAS_THREAD_TIMEOUT": "4",  # idle threads of NumPy would spin beside other jobs
            "PYTEST_PLUGINS": "cudagate_pytest",
            "CUDAGATE_CELL": bundle.target.cell_id,
            "CUDAGATE_ARCH": job.arch.base_arch.sm,
        },
    }


def _serialize_minimum_driver(driver: Version, gpu: Arch) -> dict[str, Any]:
    cuda = get_driver_cuda_version(driver) or Version.from_parts(0, 0)
    # Jetson drivers use a separate version scheme, so only the CUDA version is compared.
    return {
        "driver": None if gpu.is_tegra else driver.parts,
        "cuda": cuda.major * 1000 + cuda.minor * 10,
    }
