"""Driver versions: the minimum for an image or an API call, and what each one supports.

Beyond the tables, both are lower bounds: newer code needs at least `NEWEST_DRIVER`, and a newer
driver has at least `NEWEST_CUDA`.

Sources: NVIDIA's CUDA Compatibility guide (minor version compatibility), its Unix driver
deprecation schedule, and for compression the reports in ollama pull request 12258. Windows numbers
are from the CUDA Toolkit release notes, and Jetson numbers from what nvidia-smi prints there.
NVIDIA states no driver for concatenated entries or Tile IR targets. They are taken from the first
release whose nvJitLink reads such an entry, and whose tileiras accepts the target.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from cudagate.cuda.arch import Arch
from cudagate.cuda.toolkits import TOOLKITS, find_first_toolkit, find_toolkit
from cudagate.cuda.version import Version
from cudagate.util.errors import UsageError

ZSTD_DRIVER = Version.parse("550.54.14")  # the oldest that reads a zstd-compressed image
CONCAT_DRIVER = Version.parse("595.45.04")  # the oldest that reads a concatenated entry: CUDA 13.2
NEWEST_DRIVER, NEWEST_CUDA = TOOLKITS[-1].driver, TOOLKITS[-1].version

# From CUDA 11 on, one driver loads the cubins of an entire major release.
_MIN_DRIVER_BY_CUDA_MAJOR = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
_LOWEST_DRIVER_BRANCH = 100  # anything lower is a CUDA version
_MIN_FUTURE_ARCH = 100  # unknown archs from here on are newer than the table
_OLDEST_DRIVER = Version.parse("367.48")
_LAST_BRANCH = {"Fermi": 390, "Kepler": 470, "Maxwell": 580, "Pascal": 580, "Volta": 580}

# Driver, newest CUDA, newest PTX ISA. Branches 387 and 565 came with no toolkit of their own.
_BRANCHES = sorted(
    [(toolkit.driver, toolkit.version, toolkit.ptx_isa) for toolkit in TOOLKITS]
    + [
        (Version.parse("387.26"), Version.parse("9.1"), Version.parse("6.1")),
        (Version.parse("565"), Version.parse("12.7"), Version.parse("8.6")),
    ]
)

# Branches of releases numbered below the minimum Linux driver of the CUDA that they support.
_IRREGULAR_RELEASE_BRANCHES = {
    (520, 6): 520,  # Windows, CUDA 11.8
    (540, 4): 560,  # Jetson Orin with JetPack 6.1 and 6.2, CUDA 12.6
    (540, 5): 560,
    (580, 0): 580,  # Jetson Thor with JetPack 7, CUDA 13.0
}
_MAX_WINDOWS_BRANCH_OFFSET = 5  # Windows and WSL majors exceed the branch: 470 ends at 475.14

# Each minimum Linux driver version, and the equivalent Windows driver version.
_LINUX_TO_WINDOWS = {
    Version.parse(linux): Version.parse(windows)
    for linux, _, windows in (
        pair.partition(":")
        for pair in """
        367.48:369.30 384.81:385.54 390.46:391.29 396.26:397.44 410.48:411.31 418.39:418.96
        440.33:441.22 450.51.05:451.48 450.80.02:452.39 455.23:456.38 460.27.03:460.82
        465.19.01:465.89 470.42.01:471.11 495.29.05:496.04 510.39.01:511.23 515.43.04:516.01
        520.61.05:520.06 525.60.13:528.33 530.30.02:531.14 535.54.03:536.25 545.23.06:545.84
        550.54.14:551.61 555.42.02:555.85 560.28.03:560.76 570.26:570.65 575.51.03:576.02
        """.split()  # noqa: SIM905
    )
}
_WINDOWS_TO_LINUX = {windows: linux for linux, windows in _LINUX_TO_WINDOWS.items()}


def to_windows_driver(minimum_driver: Version) -> Version:
    """Convert a Linux `minimum_driver` to Windows. From CUDA 13, only the branch is published."""
    return _LINUX_TO_WINDOWS.get(minimum_driver) or Version.from_parts(minimum_driver.major)


def to_linux_driver(driver: Version) -> Version:
    """Normalize `driver` for comparison, replacing an irregular version with its branch."""
    branch = (
        _IRREGULAR_RELEASE_BRANCHES.get((driver.major, driver.minor))
        if len(driver.parts) > 1
        else None
    )
    return Version.from_parts(branch) if branch else driver


def get_driver_branch(driver: Version) -> int:
    """Return the branch of `driver`: 580 for 580.65.06 (Linux), 581.57 (Windows), 580.00 (Thor)."""
    major = to_linux_driver(driver).major
    known_branches = (first_driver.major for first_driver, _, _ in _BRANCHES)
    return max(
        (branch for branch in known_branches if 0 <= major - branch <= _MAX_WINDOWS_BRANCH_OFFSET),
        default=major,
    )


def parse_driver(text: str) -> Version:
    fix = (
        "specify the version as nvidia-smi prints it, such as 470.256.02, or as a branch, such as "
        "470"
    )
    try:
        driver = Version.parse(text.strip().lower().removeprefix("r"))
    except ValueError:
        raise UsageError(f"{text!r} is not a driver version", fix) from None
    if driver.major < _LOWEST_DRIVER_BRANCH:
        raise UsageError(f"{text} looks like a CUDA version, not a driver's", fix)
    return driver


def get_min_driver_for_toolkit(cuda: Version) -> Version | None:
    """Return the oldest driver that supports the cubins and runtime library of toolkit `cuda`."""
    if cuda < TOOLKITS[0].version:
        return _OLDEST_DRIVER
    if cuda.major > NEWEST_CUDA.major:
        return NEWEST_DRIVER
    if cuda.release > Version.from_parts(11, 0):
        return Version.parse(_MIN_DRIVER_BY_CUDA_MAJOR[cuda.major])
    toolkit = find_toolkit(cuda)
    return toolkit.driver if toolkit else None


def get_min_driver_for_ptx(isa: Version) -> Version:
    """Return the oldest driver that can compile PTX ISA version `isa`."""
    return next((driver for driver, _, newest_isa in _BRANCHES if newest_isa >= isa), NEWEST_DRIVER)


def get_first_tile_ir_cuda(gpu: Arch) -> Version:
    """Return the first CUDA release that compiles Tile IR for `gpu`, which is sm_80 or newer."""
    return Version.from_parts(13, {8: 2, 9: 3}.get(gpu.major, 1))


def is_driver_beyond_table(driver: Version) -> bool:
    """Whether `driver` may support a CUDA release after `NEWEST_CUDA`."""
    return driver.major > NEWEST_DRIVER.major


def get_min_driver_for_gpu(gpu: Arch) -> Version | None:
    """Return the oldest driver, from CUDA 8 on, that supports `gpu`."""
    if toolkit := find_first_toolkit(gpu.base_arch):
        return toolkit.driver
    return NEWEST_DRIVER if gpu.number >= _MIN_FUTURE_ARCH else None


def get_last_driver_branch(gpu: Arch) -> int | None:
    """Return the last branch that supports `gpu`, or None if current drivers still do."""
    return _LAST_BRANCH.get(gpu.generation)


def driver_supports_gpu(driver: Version, gpu: Arch) -> bool:
    min_driver, last_branch = get_min_driver_for_gpu(gpu), get_last_driver_branch(gpu)
    branch = get_driver_branch(driver)
    return (min_driver is None or branch >= min_driver.major) and (
        last_branch is None or branch <= last_branch
    )


def driver_has_dropped_gpu(driver: Version, gpu: Arch) -> bool:
    last_branch = get_last_driver_branch(gpu)
    return last_branch is not None and get_driver_branch(driver) > last_branch


def driver_predates_gpu(driver: Version, gpu: Arch) -> bool:
    return not driver_supports_gpu(driver, gpu) and not driver_has_dropped_gpu(driver, gpu)


def driver_meets_minimum(driver: Version, minimum_driver: Version) -> bool:
    """Return whether `driver` is at least `minimum_driver`.

    A bare branch, such as 470, is treated as the last release of that branch.
    """
    if len(driver.parts) > 2 or driver in _LINUX_TO_WINDOWS:  # a target can cover both systems
        minimum_driver = _WINDOWS_TO_LINUX.get(minimum_driver, minimum_driver)
    driver = to_linux_driver(driver)
    if len(driver.parts) > 1:
        return driver >= minimum_driver
    return driver.major >= minimum_driver.major or driver.major == get_driver_branch(minimum_driver)


def get_driver_cuda_version(driver: Version) -> Version | None:
    """Return the CUDA version that `driver` reports (conda's `__cuda`), or None before CUDA 8."""
    branch = get_driver_branch(driver)
    return max(
        (cuda for first_driver, cuda, _ in _BRANCHES if first_driver.major <= branch), default=None
    )


def get_first_driver_reporting(cuda: Version) -> Version:
    """Return the oldest driver that reports CUDA version `cuda` or newer."""
    drivers = (driver for driver, reported_cuda, _ in _BRANCHES if reported_cuda >= cuda.release)
    return next(drivers, NEWEST_DRIVER)


_TABLE_PATH = Path(__file__).with_name("driver_calls.txt")


@cache
def load_driver_call_versions() -> Mapping[str, Version]:
    """Map each symbol to its first CUDA release: cuCtxCreate_v4 is newer than cuCtxCreate."""
    _, *releases = _TABLE_PATH.read_text().split("\n\n")
    rows = ((Version.parse(cuda), names) for cuda, *names in map(str.split, releases))
    return {name: cuda for cuda, names in rows for name in names}
