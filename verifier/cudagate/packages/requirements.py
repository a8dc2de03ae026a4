"""Declared dependencies, with one interface for conda and pip version ranges."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

lazy import rattler
lazy from packaging import requirements
lazy from packaging.specifiers import SpecifierSet
lazy from packaging.utils import canonicalize_name
lazy from packaging.version import Version as PipVersion
lazy from rattler.exceptions import (
    InvalidMatchSpecError,
    InvalidVersionError,
    InvalidVersionSpecError,
)

from cudagate.cuda.version import Version
from cudagate.packages.conda_conditions import evaluate_condition
from cudagate.packages.metadata import PackageLike, WheelMetadata

KNOWN_PYTHONS = (
    Version.from_parts(2, 7),
    *(Version.from_parts(3, minor) for minor in range(4, 21)),
)
# The virtual packages that identify each system.
_SYSTEM_PACKAGES = {"linux": ("__linux", "__unix"), "osx": ("__osx", "__unix"), "win": ("__win",)}
_NUMBER = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,4}")
_EXTRA = re.compile(r"""extra == ["']([^"']+)""")


@dataclass(frozen=True)
class Requirement:
    name: str
    text: str  # as declared
    versions: str = ""  # the range alone
    is_conda: bool = True
    is_required: bool = True  # false for `constrains` and for a wheel's extras
    extras: frozenset[str] = frozenset()  # extras requested from the dependency
    build: str = ""  # a glob over conda's build strings
    parent_extra: str = ""  # the dependent's extra that enables it

    def allows_release(self, release: Version) -> bool:
        """Whether any version that starts with `release` is in the range."""
        matching_versions = [
            version for version in self.named_versions if version.starts_with(release)
        ]
        candidates = [
            f"{version}{suffix}"
            for version in (release, *matching_versions)
            for suffix in ("", ".1", ".999")
        ]
        return any(map(self.allows_version, candidates))

    def allows_version(self, version: str) -> bool:
        """Return whether exactly `version` is in the range."""
        return not self.versions or _build_version_matcher(self.versions, self.is_conda)(version)

    @property
    def named_versions(self) -> list[Version]:
        return [Version.parse(number) for number in _NUMBER.findall(self.versions)]

    def __str__(self) -> str:
        return self.text


def filter_allowed_releases(
    releases: Iterable[Version], requirements: Iterable[Requirement]
) -> list[Version]:
    ranges = list(requirements)
    return [
        release
        for release in releases
        if all(requirement.allows_release(release) for requirement in ranges)
    ]


def get_requirements(
    package: PackageLike, python: Version | None = None
) -> tuple[Requirement, ...]:
    """Return the requirements of `package`. Markers use `python`, or else the wheel's tag."""
    if conda := package.conda:
        return (
            *parse_conda_requirements(conda.depends, True, conda.subdir, python),
            *parse_conda_requirements(conda.constrains, False, conda.subdir, python),
        )
    return tuple(_iter_wheel_requirements(package.wheel, python)) if package.wheel else ()


def build_python_requirement(requires_python: str) -> Requirement:
    return Requirement("python", f"python {requires_python}", requires_python, is_conda=False)


def parse_conda_requirements(
    specs: Iterable[str], is_required: bool = True, subdir: str = "", python: Version | None = None
) -> tuple[Requirement, ...]:
    """Parse `specs`, skipping invalid ones: they neither install nor constrain anything.

    A `when` condition is evaluated for `subdir`, by default Linux, and `python`.
    """
    parsed_specs = (
        _parse_conda_requirement(spec, is_required, *((subdir, python) if "when" in spec else ()))
        for spec in specs
    )
    return tuple(filter(None, parsed_specs))


def _evaluate_condition_spec(text: str, subdir: str, python: Version | None) -> bool | None:
    if not (requirement := _parse_conda_requirement(text, True)):
        return None
    if requirement.name == "python" and python and not requirement.build:
        return requirement.allows_version(".".join(map(str, (*python.parts, 99)[:3])))
    if not any(requirement.name in names for names in _SYSTEM_PACKAGES.values()):
        return None
    if requirement.name not in _SYSTEM_PACKAGES.get(
        subdir.partition("-")[0], _SYSTEM_PACKAGES["linux"]
    ):
        return False
    return None if requirement.versions else True


@cache
def _parse_conda_requirement(
    text: str, is_required: bool, subdir: str = "", python: Version | None = None
) -> Requirement | None:
    try:
        spec = rattler.MatchSpec(text)
    except InvalidMatchSpecError:
        return None
    if not (name := spec.name.as_package_name()):
        return None
    if spec.condition:
        evaluate_spec = partial(_evaluate_condition_spec, subdir=subdir, python=python)
        applies = evaluate_condition(str(spec.condition), evaluate_spec)
        if not applies:
            # If only a solver can tell, the package may be installed, in any version.
            return (
                None if applies is False else Requirement(name.normalized, text, is_required=False)
            )
    versions = str(spec.version or "*").removeprefix("*")
    return Requirement(
        name.normalized, text, versions, is_required=is_required, build=spec.build or ""
    )


def _iter_wheel_requirements(wheel: WheelMetadata, python: Version | None) -> Iterator[Requirement]:
    if not wheel.requires_dist:
        return
    environment = _build_marker_environment(wheel, python)
    for text in wheel.requires_dist:
        try:
            requirement = requirements.Requirement(text)
            marker = requirement.marker
            extras = ["", *_EXTRA.findall(str(marker))]
            active_extras = [
                extra
                for extra in extras
                if not marker or marker.evaluate({**environment, "extra": extra})
            ]
        except ValueError:  # pip rejects it too, so it provides nothing
            continue
        for extra in [""] if "" in active_extras else active_extras:
            yield Requirement(
                canonicalize_name(requirement.name),
                text.partition(";")[0].strip(),
                str(requirement.specifier),
                is_conda=False,
                is_required=not extra,
                extras=frozenset(requirement.extras),
                parent_extra=extra,
            )


def _build_marker_environment(wheel: WheelMetadata, python: Version | None) -> dict[str, str]:
    """Return the marker variables for the platform in the tag of `wheel`, not for this host."""
    tag = wheel.tags[0] if wheel.tags else ""
    environment = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    if "-win" in tag:
        environment = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"}
        environment["platform_machine"] = "AMD64"
    if cpu := re.search(r"(x86_64|aarch64|ppc64le)$", tag):
        environment["platform_machine"] = cpu[1]
    if not python and (tag_match := re.match(r"cp([23])([0-9]{1,2})-cp", tag)):
        python = Version.from_parts(int(tag_match[1]), int(tag_match[2]))
    if python:
        environment |= {"python_version": str(python.release)}
        environment |= {"python_full_version": f"{python.release}.99"}
    return environment


@cache
def _build_version_matcher(versions: str, is_conda: bool) -> Callable[[str], bool]:
    """Return a predicate for the range `versions`. An invalid range or version always matches."""
    if not is_conda:

        def matches_pip(version: str) -> bool:
            try:
                return SpecifierSet(versions).contains(PipVersion(version), prereleases=True)
            except ValueError:
                return True

        return matches_pip

    def matches_conda(version: str) -> bool:
        try:
            return bool(rattler.VersionSpec(versions).matches(rattler.Version(version)))
        except InvalidVersionError, InvalidVersionSpecError:
            return True

    return cache(matches_conda)
