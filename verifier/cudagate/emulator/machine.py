"""The machine that the emulator presents to a program."""

from dataclasses import dataclass

from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import get_last_driver_branch
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version

MAX_DEVICE_COUNT = 16  # as in native/driver/limits.h


@dataclass(frozen=True, slots=True)
class EmulatedMachine:
    gpu: Arch
    driver: Version
    device_count: int = 1


def get_newest_driver(gpu: Arch) -> Version:
    """Return the newest known driver branch that supports `gpu`."""
    return Version.from_parts(get_last_driver_branch(gpu) or TOOLKITS[-1].driver.major)
