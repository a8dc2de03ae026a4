"""The platforms, glibc versions and Python versions that a package supports.

Sources: auditwheel's manylinux policy, and glibc's NEWS for the unnumbered symbol versions.
"""

import platform as host
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache

from packaging.tags import Tag, compatible_tags, cpython_tags

from cudagate.binary.records import Binary
from cudagate.cuda.version import Version
from cudagate.packages.metadata import PackageLike
from cudagate.packages.requirements import (
    KNOWN_PYTHONS,
    Requirement,
    build_python_requirement,
    filter_allowed_releases,
    get_requirements,
)


class Platform(StrEnum):
    LINUX_64 = "linux-64"
    LINUX_AARCH64 = "linux-aarch64"
    WIN_64 = "win-64"

    @property
    def is_linux(self) -> bool:
        return self is not Platform.WIN_64

    @property
    def cpu(self) -> str:
        """The CPU architecture, as in `uname -m` and Linux wheel tags."""
        return "aarch64" if self is Platform.LINUX_AARCH64 else "x86_64"

    @property
    def id_parts(self) -> tuple[str, ...]:
        """The parts that the platform adds to a cell's id; none for the default platform."""
        return {"linux-aarch64": ("aarch64",), "win-64": ("win64",)}.get(self, ())

    @property
    def wheel_tag_pattern(self) -> str:
        """A regular expression for one platform tag. Excludes musl, as CUDA requires glibc."""
        return rf"(?:many)?linux[0-9_]*_{self.cpu}" if self.is_linux else "win_amd64"

    @property
    def cuda_target(self) -> str:
        """The directory under targets/ with a Linux toolkit's headers and libraries."""
        return "sbsa-linux" if self is Platform.LINUX_AARCH64 else "x86_64-linux"

    def accepts_wheel_tag(self, tag: str) -> bool:
        """Return whether the wheel platform `tag`, which may be dot-separated, matches."""
        return any(re.fullmatch(f"any|{self.wheel_tag_pattern}", part) for part in tag.split("."))


def get_host_platform() -> Platform | None:
    """Return the host's platform, or None if cudagate cannot build or test on it."""
    candidates = (
        platform for platform in Platform if platform.is_linux and host.system() == "Linux"
    )
    return next((platform for platform in candidates if platform.cpu == host.machine()), None)


def get_package_platforms(package: PackageLike) -> tuple[Platform, ...]:
    """Return the platforms on which an installer accepts `package`."""
    if conda := package.conda:
        return tuple(platform for platform in Platform if conda.subdir in (platform, "noarch"))
    tags = [tag.rpartition("-")[2] for tag in package.wheel.tags] if package.wheel else []
    return tuple(platform for platform in Platform if any(map(platform.accepts_wheel_tag, tags)))


_LEGACY_TAG_MINORS = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_MANYLINUX_TAG = re.compile(r"manylinux_2_([0-9]{1,3})_|(manylinux[0-9]+)_")
# The linker adds these versions for packed relocations, TLS descriptors and `-z mark-plt`.
_ABI_VERSION_ALIASES = {
    "GLIBC_ABI_DT_RELR": "GLIBC_2.36",
    "GLIBC_ABI_GNU2_TLS": "GLIBC_2.42",
    "GLIBC_ABI_GNU_TLS": "GLIBC_2.42",
    "GLIBC_ABI_DT_X86_64_PLT": "GLIBC_2.42",
}
# The glibc minor of a manylinux tag → the last N of GLIBCXX_3.4.N and CXXABI_1.3.N that it allows.
CXX_RUNTIMES = {17: (19, 7), 24: (22, 10), 28: (24, 11), 31: (28, 12), 34: (29, 13), 39: (33, 15)}
_GLIBC_VERSIONS = tuple(Version.from_parts(2, minor) for minor in range(60))


def parse_tag_glibc(platform: str) -> Version | None:
    """Return 2.17 for manylinux2014_x86_64, or None if `platform` implies no glibc version."""
    match = _MANYLINUX_TAG.match(platform)
    minor = match and int(match[1] or _LEGACY_TAG_MINORS.get(match[2], 0))
    return Version.from_parts(2, minor) if minor else None


def get_declared_glibc(
    tags: Iterable[str], requirements: Iterable[Requirement]
) -> tuple[Version, str] | None:
    """Return the oldest glibc that an installer accepts, and the tag or range that declares it."""
    platforms = (tag.rpartition("-")[2] for tag in tags)
    declarations = [
        (glibc, f"the tag {name}") for name in platforms if (glibc := parse_tag_glibc(name))
    ]
    if ranges := [
        requirement
        for requirement in requirements
        if requirement.name == "__glibc" and requirement.versions
    ]:
        declarations += [
            (glibc, f"`{ranges[0]}`")
            for glibc in filter_allowed_releases(_GLIBC_VERSIONS, ranges)[:1]
        ]
    return min(declarations, default=None)


def parse_symbol_version(symbol_version: str, family: str = "GLIBC") -> Version | None:
    """Return 2.14 for GLIBC_2.14, or None if the version is unknown or not in `family`."""
    name = _ABI_VERSION_ALIASES.get(symbol_version, symbol_version)
    match = re.fullmatch(rf"{family}_([0-9]{{1,4}}(?:\.[0-9]{{1,4}}){{1,3}})", name)
    return Version.parse(match[1]) if match else None


def get_required_symbol_versions(binary: Binary) -> set[str]:
    libraries = binary.host.symbol_versions if binary.host else {}
    return {name for names in libraries.values() for name in names}


def find_newest_required_version(
    binary: Binary, family: str = "GLIBC"
) -> tuple[Version, str] | None:
    """Return the highest release of `family` that `binary` requires, and its symbol version."""
    candidates = (
        (parse_symbol_version(name, family), name) for name in get_required_symbol_versions(binary)
    )
    return max(((release, name) for release, name in candidates if release), default=None)


FIRST_FREE_THREADED = Version.from_parts(3, 13)
# In the build string of python or python_abi.
_INTERPRETER_PATTERN = re.compile(r"cp[0-9]+(t?)|pypy|graalpy")


def to_free_threaded(python: Version) -> Version:
    """Return the free-threaded `python`: 3.13t sorts after 3.13, and its `release` is 3.13."""
    return Version((*python.parts, 0, 0, 0, 1), python.parts, f"{python}t")


def is_free_threaded(python: Version | None) -> bool:
    return python is not None and python.text.endswith("t")


def matches_python_build(requirements: Iterable[Requirement], python: Version) -> bool:
    """Return whether the conda `requirements` accept the interpreter variant of `python`."""
    builds = filter(
        None, (_INTERPRETER_PATTERN.search(requirement.build) for requirement in requirements)
    )
    return all(build[1] == "t" * is_free_threaded(python) for build in builds)


def get_supported_tags(python: Version, platforms: Sequence[str]) -> list[Tag]:
    """Return the wheel tags that `python` supports on `platforms`, in order of preference.

    Python 2.7 is assumed to be the wide Unicode build that conda and Linux distributions ship.
    """
    version = (python.major, python.minor)
    flags = (
        "mu" if version < (3, 3) else "m" if version < (3, 8) else "t" * is_free_threaded(python)
    )
    interpreter = f"cp{python.release.compact}"
    return [
        *cpython_tags(version, [interpreter + flags], platforms),
        *compatible_tags(version, interpreter, platforms),
    ]


@cache
def get_python_abi_tags(python: Version) -> set[tuple[str, str]]:
    """Return the (interpreter, ABI) pairs of `get_supported_tags`."""
    return {(tag.interpreter, tag.abi) for tag in get_supported_tags(python, ["any"])}


def get_supported_pythons(
    package: PackageLike, *, free_threaded: bool = False
) -> tuple[Version, ...]:
    """Return the Python releases that can install `package`, standard or `free_threaded`."""
    variants = {
        python: to_free_threaded(python) if free_threaded else python
        for python in KNOWN_PYTHONS
        if not free_threaded or python >= FIRST_FREE_THREADED
    }
    if wheel := package.wheel:
        tags = {tuple(tag.split("-")[:2]) for tag in wheel.tags}
        tagged_pythons = (
            python for python, variant in variants.items() if tags & get_python_abi_tags(variant)
        )
        return tuple(
            filter_allowed_releases(
                tagged_pythons, [build_python_requirement(wheel.requires_python or "")]
            )
        )
    ranges = [
        requirement
        for requirement in get_requirements(package)
        if requirement.name in ("python", "python_abi")
    ]
    return tuple(
        filter_allowed_releases(
            (
                python
                for python, variant in variants.items()
                if matches_python_build(ranges, variant)
            ),
            ranges,
        )
    )
