"""CUDA toolkit releases.

Sources: archs and PTX ISA, the release history in NVIDIA's PTX ISA manual; removals, LLVM's
clang/lib/Basic/Cuda.cpp; drivers, the CUDA Toolkit release notes (Linux x86-64, first general
release); gcc, Spack's build_systems/cuda.py and the CUDA tables of nixpkgs. For 13.5: the output of
its nvcc and its crt/host_config.h; the driver branch is that of NVIDIA's nvidia-ml-py 13.620.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version

# CUDA, PTX ISA, driver, newest gcc, archs added, archs removed. A driver with no dot is a branch
# whose exact minimum version is not published.
_ROWS = (
    ("8.0", "5.0", "367.48", 5, "20 21 30 32 35 37 50 52 53 60 61 62", ""),
    ("9.0", "6.0", "384.81", 6, "70", "20 21"),
    ("9.1", "6.1", "390.46", 6, "72", ""),
    ("9.2", "6.2", "396.26", 7, "", ""),
    ("10.0", "6.3", "410.48", 7, "75", ""),
    ("10.1", "6.4", "418.39", 8, "", ""),
    ("10.2", "6.5", "440.33", 8, "", ""),
    ("11.0", "7.0", "450.51.05", 9, "80", "30 32"),
    ("11.1", "7.1", "455.23", 10, "86", ""),
    ("11.2", "7.2", "460.27.03", 10, "", ""),
    ("11.3", "7.3", "465.19.01", 10, "", ""),
    ("11.4", "7.4", "470.42.01", 10, "87", ""),
    ("11.5", "7.5", "495.29.05", 11, "", ""),
    ("11.6", "7.6", "510.39.01", 11, "", ""),
    ("11.7", "7.7", "515.43.04", 11, "", ""),
    ("11.8", "7.8", "520.61.05", 11, "89 90", ""),
    ("12.0", "8.0", "525.60.13", 12, "90a", "35 37"),
    ("12.1", "8.1", "530.30.02", 12, "", ""),
    ("12.2", "8.2", "535.54.03", 12, "", ""),
    ("12.3", "8.3", "545.23.06", 12, "", ""),
    ("12.4", "8.4", "550.54.14", 13, "", ""),
    ("12.5", "8.5", "555.42.02", 13, "", ""),
    ("12.6", "8.5", "560.28.03", 13, "", ""),
    ("12.8", "8.7", "570.26", 14, "100 100a 101 101a 120 120a", ""),
    ("12.9", "8.8", "575.51.03", 14, "100f 101f 103 103a 103f 120f 121 121a 121f", ""),
    ("13.0", "9.0", "580.65.06", 15, "88 110 110a 110f", "50 52 53 60 61 62 70 72 101 101a 101f"),
    ("13.1", "9.1", "590.44.01", 15, "", ""),
    ("13.2", "9.2", "595.45.04", 15, "", ""),
    ("13.3", "9.3", "610", 15, "", ""),
    ("13.4", "9.4", "615", 16, "107 107a 107f", ""),
    ("13.5", "9.5", "620", 16, "", ""),
)
# The version that `13.x` resolves to in a matrix: a later release has no nvcc on conda-forge yet.
NEWEST_ON_CONDA_FORGE = Version.from_parts(13, 2)


@dataclass(frozen=True)
class Toolkit:
    version: Version
    ptx_isa: Version
    driver: Version
    newest_gcc: int
    archs: frozenset[Arch]  # the targets that its compiler accepts


def _iter_toolkits() -> Iterator[Toolkit]:
    archs: frozenset[Arch] = frozenset()
    for version, isa, driver, gcc, added_archs, removed_archs in _ROWS:
        archs = archs.union(map(Arch.parse, added_archs.split()))
        archs = archs.difference(map(Arch.parse, removed_archs.split()))
        yield Toolkit(Version.parse(version), Version.parse(isa), Version.parse(driver), gcc, archs)


TOOLKITS = tuple(_iter_toolkits())
_BY_RELEASE = {(row.version.major, row.version.minor): row for row in TOOLKITS}


def find_toolkit(version: Version) -> Toolkit | None:
    return _BY_RELEASE.get((version.major, version.minor))


def find_or_extrapolate_toolkit(version: Version) -> Toolkit | None:
    """Return the toolkit for `version`. An unknown later minor copies the newest toolkit."""
    newest_toolkit = TOOLKITS[-1]
    if (
        version.major == newest_toolkit.version.major
        and version.minor > newest_toolkit.version.minor
    ):
        return replace(newest_toolkit, version=version.release)
    return find_toolkit(version)


def find_toolkit_for_ptx(isa: Version) -> Toolkit | None:
    """Return the first toolkit that emits PTX ISA version `isa`, or None."""
    return next((toolkit for toolkit in TOOLKITS if toolkit.ptx_isa == isa), None)


def find_first_toolkit(arch: Arch) -> Toolkit | None:
    return next((toolkit for toolkit in TOOLKITS if arch in toolkit.archs), None)


def find_last_toolkit(arch: Arch) -> Toolkit | None:
    return next((toolkit for toolkit in reversed(TOOLKITS) if arch in toolkit.archs), None)
