"""The environment variables that switch the emulator on. native/driver/settings.c reads them."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from cudagate.cuda.drivers import driver_supports_gpu, get_driver_cuda_version
from cudagate.emulator.check_kinds import ALL_CHECKS, CheckKind, encode_checks
from cudagate.emulator.kernel_cache import KernelCache
from cudagate.emulator.library import (
    HOOKS_SUBDIRECTORY,
    LIBRARY_NAME,
    TWIN_LOADER_NAME,
    ensure_library,
)
from cudagate.emulator.machine import EmulatedMachine
from cudagate.util.errors import CannotCheckError
from cudagate.util.policy import Waiver, select_emulator_waivers

_FILE_SYSTEM_ROOT = PurePath("/")
_PREFIX = "CUDAGATE_EMULATOR_"
_SEARCH_PATHS = ("LD_AUDIT", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")


@dataclass(frozen=True)
class Emulator:
    """Where a program finds the emulator, as paths on the host that runs the program."""

    library_directory: PurePath
    cache_directory: PurePath
    server_name: str = ""  # without a server, only code that is in the cache can run
    artifact_directory: PurePath | None = None  # see artifact_index.py
    requests_captures: bool = (
        False  # `artifact_directory` is a run directory of capture_requests.py
    )
    twin_directory: PurePath | None = None  # see twins.py
    twin_root: PurePath = _FILE_SYSTEM_ROOT

    @classmethod
    def prepare_local(
        cls, server_name: str, artifact_directory: PurePath | None = None
    ) -> Emulator:
        cache_directory = KernelCache.open_default().directory
        return cls(ensure_library(), cache_directory, server_name, artifact_directory)

    def get_variables(
        self,
        machine: EmulatedMachine,
        trace_path: PurePath,
        checks: Collection[CheckKind] = ALL_CHECKS,
        *,
        preload: bool = True,
        waivers: Iterable[Waiver] = (),
    ) -> dict[str, str]:
        """Return the variables that present `machine`.

        With `preload`, the library overrides every libcudart, and Python processes get its hooks.
        Without it, a program gets the library only if it links or opens libcuda.
        """
        directory = self.library_directory
        if set(str(directory)) & set(":;"):
            raise CannotCheckError(
                f"the emulator cannot load from {directory}: LD_LIBRARY_PATH splits at : and ;",
                "use a directory with neither in its name",
            )
        cuda = get_driver_cuda_version(machine.driver)
        settings = {
            "ARCH": machine.gpu.number,
            "DEVICE_COUNT": machine.device_count,
            "DRIVER": machine.driver,
            "CUDA": cuda.major * 1000 + cuda.minor * 10 if cuda else 0,
            "GPU_SUPPORTED": int(driver_supports_gpu(machine.driver, machine.gpu)),
            "CHECKS": encode_checks(checks),
            "WAIVERS": "\n".join(
                field.replace("\n", " ")
                for waiver in select_emulator_waivers(waivers, machine.gpu.sm)
                for field in (waiver.check, waiver.kernel, waiver.binary)
            ),
            "TRACE": trace_path,
            "CACHE": self.cache_directory,
            "SERVER": self.server_name,
            "ARTIFACT": self.artifact_directory or "",
            "REQUESTS_CAPTURES": int(self.requests_captures),
        }
        variables = {"LD_LIBRARY_PATH": str(directory)}
        if preload:
            # LD_PRELOAD also splits at spaces, but searches the library path for a bare name.
            has_space = " " in str(directory)
            variables["LD_PRELOAD"] = LIBRARY_NAME if has_space else str(directory / LIBRARY_NAME)
            variables["PYTHONPATH"] = settings["HOOKS"] = str(directory / HOOKS_SUBDIRECTORY)
        if preload and self.twin_directory:
            variables["LD_AUDIT"] = str(directory / TWIN_LOADER_NAME)
            variables["LD_LIBRARY_PATH"] += f":{self.twin_directory}"
            settings |= {"TWINS": self.twin_directory, "TWIN_ROOT": self.twin_root}
        return variables | {_PREFIX + name: str(value) for name, value in settings.items()}


def merge_variables(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with `variables`, which extend its search paths."""
    merged_environment = {**environment, **variables}
    for name in _SEARCH_PATHS:
        if variables.get(name) and environment.get(name):
            paths = [variables[name], environment[name]]
            # A sanitizer's runtime that the user preloads must stay first.
            merged_environment[name] = os.pathsep.join(
                paths[::-1] if name == "LD_PRELOAD" else paths
            )
    return merged_environment
