"""Queries on a build's index metadata, which need no package download."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from packaging.tags import Tag
from packaging.utils import canonicalize_name

from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import (
    get_python_abi_tags,
    matches_python_build,
    parse_tag_glibc,
)
from cudagate.packages.inventory import ArtifactKind, Inventory
from cudagate.packages.metadata import WheelMetadata, parse_cuda_label, parse_label
from cudagate.packages.providers import COMPONENTS
from cudagate.packages.requirements import (
    KNOWN_PYTHONS,
    Requirement,
    build_python_requirement,
    get_requirements,
    parse_conda_requirements,
)
from cudagate.repositories.candidates import PublishedBuild

_TOOLKIT_PACKAGES = ("cudatoolkit", "cuda-version", "cuda-cudart", "pytorch-cuda")


def get_requirements_on(build: PublishedBuild, *names: str) -> list[Requirement]:
    """Return the conda requirements of `build` on the packages in `names`."""
    specs = (spec for spec in build.requirements if spec.startswith(names))
    return [
        requirement for requirement in parse_conda_requirements(specs) if requirement.name in names
    ]


def all_accept_version(
    requirements: Iterable[Requirement], release: Version, *, exactly: bool = False
) -> bool:
    """Return whether all `requirements` accept `release`.

    Unless `exactly` is set, any version that starts with `release` also matches.
    """
    return all(
        requirement.allows_version(str(release)) if exactly else requirement.allows_release(release)
        for requirement in requirements
    )


def get_dependencies(
    build: PublishedBuild,
    metadata: WheelMetadata | None,
    extras: Sequence[str] = (),
    python: Version | None = None,
) -> list[Requirement]:
    """Return the requirements that are installed with `build`. A wheel requires `metadata`."""
    if metadata is None:
        return [
            requirement
            for requirement in parse_conda_requirements(build.depends, True, build.subdir, python)
            if requirement.is_required and requirement.name[:2] != "__"
        ]
    requirements = _get_wheel_requirements(build, metadata, python)
    return [
        requirement
        for requirement in requirements
        if requirement.is_required or canonicalize_name(requirement.parent_extra) in extras
    ]


def get_extras(build: PublishedBuild, metadata: WheelMetadata) -> set[str]:
    return {
        canonicalize_name(requirement.parent_extra)
        for requirement in _get_wheel_requirements(build, metadata)
        if requirement.parent_extra
    }


def _get_wheel_requirements(
    build: PublishedBuild, metadata: WheelMetadata, python: Version | None = None
) -> tuple[Requirement, ...]:
    return get_requirements(Inventory(build.file, "", ArtifactKind.WHEEL, wheel=metadata), python)


def get_required_cuda_versions(requirements: Iterable[Requirement]) -> tuple[Version, ...]:
    """Return the CUDA versions that all `requirements` allow, oldest first.

    The result is empty if the CUDA version is unconstrained.
    """
    all_releases = [toolkit.version for toolkit in TOOLKITS]
    releases = all_releases
    for requirement in requirements:
        if requirement.name == "cuda-toolkit":
            releases = [release for release in releases if requirement.allows_release(release)]
        elif (name_cuda := parse_cuda_label(requirement.name)) and not is_on_demand(
            requirement.name
        ):
            releases = [release for release in releases if release.starts_with(name_cuda)]
    return () if releases == all_releases else tuple(releases)


def is_on_demand(name: str) -> bool:
    """Return whether programs still run on a GPU that the NVIDIA package `name` has no code for."""
    return any(component.on_demand and component.is_package(name) for component in COMPONENTS)


def requires_driver(build: PublishedBuild) -> bool:
    """Return whether `build` depends on `__cuda`, so conda cannot install it without a driver."""
    return any(spec.partition(" ")[0] == "__cuda" for spec in build.depends)


@lru_cache(maxsize=1 << 14)
def get_cuda_versions(build: PublishedBuild) -> tuple[Version, ...]:
    """Return the CUDA versions that `build` allows, oldest first; empty if it declares none."""
    if specs := get_requirements_on(build, *_TOOLKIT_PACKAGES):
        return tuple(
            toolkit.version for toolkit in TOOLKITS if all_accept_version(specs, toolkit.version)
        )
    label_cuda = parse_label(build.name, _get_variant_label(build)).cuda
    return tuple(
        toolkit.version
        for toolkit in TOOLKITS
        if label_cuda and toolkit.version.starts_with(label_cuda)
    )


def is_non_cuda_variant(build: PublishedBuild) -> bool:
    """Return whether `build` is labelled as the variant for the CPU or for another GPU vendor."""
    return parse_label("", _get_variant_label(build)).is_without_cuda


def supports_python(build: PublishedBuild, python: Version) -> bool:
    is_exact, base_version = len(python.parts) > 2, Version.from_parts(*python.parts)
    if build.format == "conda":
        is_abi_compatible = matches_python_build(
            get_requirements_on(build, "python", "python_abi"), python
        )
        return is_abi_compatible and all_accept_version(
            get_requirements_on(build, "python"), base_version, exactly=is_exact
        )
    if not {(tag.interpreter, tag.abi) for tag in build.tags} & get_python_abi_tags(python):
        return False
    return all_accept_version(
        [build_python_requirement(build.requires_python)], base_version, exactly=is_exact
    )


@lru_cache(maxsize=1 << 14)
def get_python_versions(build: PublishedBuild) -> tuple[Version, ...]:
    """Return the Python versions that `build` supports; empty if it supports all or none."""
    supported_pythons = tuple(python for python in KNOWN_PYTHONS if supports_python(build, python))
    return () if supported_pythons == KNOWN_PYTHONS else supported_pythons


def supports_standard_python(build: PublishedBuild) -> bool:
    """Return False for a build that only PyPy or a free-threaded Python can install."""
    return any(supports_python(build, python) for python in KNOWN_PYTHONS)


def describe_pythons(releases: tuple[Version, ...]) -> str:
    if len(releases) == 1:
        return f"Python {releases[0]}"
    upper_bound_text = "or newer" if releases[-1] == KNOWN_PYTHONS[-1] else f"to {releases[-1]}"
    return f"Python {releases[0]} {upper_bound_text}"


def is_for_platform(build: PublishedBuild, subdir: str) -> bool:
    if build.format == "conda":
        return build.subdir in (subdir, "noarch")
    return any(_get_minimum_glibc(tag, subdir) for tag in build.tags)


def supports_glibc(build: PublishedBuild, subdir: str, glibc: Version) -> bool:
    if build.format == "conda":
        return all_accept_version(get_requirements_on(build, "__glibc"), glibc, exactly=True)
    return any(
        minimum <= glibc for tag in build.tags if (minimum := _get_minimum_glibc(tag, subdir))
    )


def _get_variant_label(build: PublishedBuild) -> str:
    if build.format == "conda":
        return build.build.lower()
    return build.version.partition("+")[2].lower() or build.variant_label


def _get_minimum_glibc(tag: Tag, subdir: str) -> Version | None:
    """Return the oldest glibc that `tag` allows, or None if `tag` is not for `subdir`."""
    system, _, cpu = subdir.partition("-")
    if tag.platform == "any" or (system, tag.platform) == ("win", "win_amd64"):
        return Version.from_parts(2)
    cpu_suffix = f"_{'x86_64' if cpu == '64' else cpu}"
    matches_subdir = system == "linux" and tag.platform.endswith(cpu_suffix)
    is_generic_linux = tag.platform.startswith("linux_")
    return (
        (Version.from_parts(2) if is_generic_linux else parse_tag_glibc(tag.platform))
        if matches_subdir
        else None
    )
