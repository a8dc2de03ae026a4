"""Whether a libcuda other than the machine's own works with the machine's kernel module.

Sources: "Forward Compatibility" in NVIDIA's CUDA Compatibility guide, and the branch list that
recent forward-compatibility libraries hold.
"""

import posixpath
import re
from enum import Enum, auto

from cudagate.analysis.environment import Environment
from cudagate.analysis.target import Machine
from cudagate.binary.records import DriverKind, DynamicLinkInfo
from cudagate.cuda.drivers import get_driver_branch, get_driver_cuda_version
from cudagate.cuda.libraries import DRIVER_SONAME
from cudagate.cuda.version import Version

_GEFORCE_NAME = re.compile(r"(?i)geforce|titan|\bgtx?\b|(?<!quadro )\brtx ?[2-9]0[5-9]0")


class DriverMatch(Enum):
    SAME_VERSION = auto()
    FORWARD_COMPATIBLE = auto()  # on a data-centre GPU
    OLDER = auto()  # error 803
    UNSUPPORTED_BRANCH = auto()  # error 803
    UNSUPPORTED_GPU = auto()  # error 804
    UNKNOWN = auto()


def match_driver(library: DynamicLinkInfo, machine: Machine) -> DriverMatch:
    """Return how the libcuda `library` relates to the kernel module of `machine`."""
    version, driver = library.release, machine.driver
    if version is None or driver is None:
        return DriverMatch.UNKNOWN
    if version == driver:
        return DriverMatch.SAME_VERSION
    branch = get_driver_branch(driver)
    if len(driver.parts) == 1 and branch == version.major:
        return DriverMatch.UNKNOWN
    if version < driver:
        return DriverMatch.OLDER
    if any(_GEFORCE_NAME.search(gpu.name) for gpu in machine.gpus):
        return DriverMatch.UNSUPPORTED_GPU
    if library.compatible_branches:
        is_supported = branch in library.compatible_branches
    else:  # a library supports the kernel modules of the previous CUDA major at most
        cuda, kernel_cuda = get_driver_cuda_version(version), get_driver_cuda_version(driver)
        is_supported = bool(cuda and kernel_cuda and cuda.major - kernel_cuda.major <= 1)
    return DriverMatch.FORWARD_COMPATIBLE if is_supported else DriverMatch.UNSUPPORTED_BRANCH


def is_host_driver(environment: Environment, path: str) -> bool:
    """Return whether the library at `path` belongs to the driver that this host has installed.

    A whole driver has NVML in the same directory, and a forward-compatibility package does not.
    """
    installation, tree = environment.installation, environment.tree
    library = tree.get_binary(path)
    if not (installation and library) or installation.disk.is_image:
        return False
    nvml_path = posixpath.join(posixpath.dirname(path), "libnvidia-ml.so.1")
    return library.path not in environment.owner_by_path and installation.disk.is_file(nvml_path)


def get_effective_driver(environment: Environment, machine: Machine) -> Version | None:
    """Return the version of the forward-compatibility libcuda that every process loads, if any."""
    if not (installation := environment.installation):
        return None
    system = installation.system
    directories = (*system.library_path, *system.search_directories)
    search_paths = (posixpath.join(directory, DRIVER_SONAME) for directory in directories)
    for path in (*system.preloads, *filter(system.allows_path, search_paths)):
        library = environment.tree.get_link_info(path)
        if library and library.driver and library.soname == DRIVER_SONAME:
            is_compatible = (
                library.driver is DriverKind.REAL
                and not is_host_driver(environment, path)
                and match_driver(library, machine) is DriverMatch.FORWARD_COMPATIBLE
            )
            return library.release if is_compatible else None
    return None
