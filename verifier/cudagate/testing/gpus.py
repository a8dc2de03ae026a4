"""Detect a machine's GPUs through its CUDA driver."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import get_first_driver_reporting
from cudagate.cuda.version import Version

_PROBE_SCRIPT = Path(__file__).parent / "agent" / "cudagate_probe.py"
_PROBE_TIMEOUT_SECONDS = 60  # a cold driver initializes GPUs sequentially


@dataclass(frozen=True, kw_only=True)
class DetectedGpu:
    name: str
    arch: Arch
    driver: Version | None  # if unreported: the first branch for its CUDA version
    cuda: Version | None  # the newest CUDA that the driver supports
    real: bool  # False if libcuda does not use NVIDIA's kernel driver
    index: int = 0


@dataclass(frozen=True)
class GpuProbe:
    gpus: tuple[DetectedGpu, ...] = ()
    problem: str = ""  # the reason if `gpus` is empty


def detect_local_gpus() -> tuple[DetectedGpu, ...]:
    """Return this machine's GPUs, or an empty tuple if the driver is missing or broken."""
    return probe_local_driver().gpus


def probe_local_driver() -> GpuProbe:
    try:
        process = subprocess.run(
            [sys.executable, "-I", "-S", _PROBE_SCRIPT],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
        return parse_probe(json.loads(process.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return GpuProbe(problem=f"the CUDA driver did not respond in {_PROBE_TIMEOUT_SECONDS} s")
    except IndexError, ValueError:
        return GpuProbe(problem="the CUDA driver crashed when asked for its GPUs")


def parse_probe(probe_output: Mapping[str, Any]) -> GpuProbe:
    """Parse the output of agent/cudagate_probe.py, run locally or on a runner."""
    if not probe_output["gpus"]:
        return GpuProbe(problem=probe_output.get("problem") or "the CUDA driver finds no GPU")
    cuda = Version.from_parts(probe_output["cuda"] // 1000, probe_output["cuda"] % 1000 // 10)
    driver = (
        Version.parse(probe_output["driver"])
        if probe_output["driver"]
        else _get_driver_branch(cuda)
    )
    return GpuProbe(
        tuple(
            DetectedGpu(
                name=gpu["name"],
                arch=Arch.parse(gpu["arch"]),
                driver=driver,
                cuda=cuda,
                real=probe_output["kernel_device"] and not probe_output["emulator"],
                index=gpu["index"],
            )
            for gpu in probe_output["gpus"]
        )
    )


def _get_driver_branch(cuda: Version) -> Version | None:
    first_driver = get_first_driver_reporting(cuda)
    return Version.from_parts(first_driver.major) if first_driver else None
