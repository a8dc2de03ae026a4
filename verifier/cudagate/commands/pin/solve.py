"""Solves a build's dependencies, with upper bounds that exclude incompatible versions."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

from packaging.utils import canonicalize_name

from cudagate.commands.common import metadata_filters
from cudagate.commands.pin.incompatibilities import (
    check_build_toolkit,
    check_cuda_versions,
    check_wheel_requirements,
)
from cudagate.commands.pin.install_commands import format_exact_requirement, is_version_ambiguous
from cudagate.commands.pin.result import Incompatibility, PinRequest, VersionConstraint
from cudagate.cuda.cudnn import get_cudnn_gpu_range
from cudagate.cuda.drivers import get_driver_cuda_version
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import is_free_threaded
from cudagate.packages.metadata import WheelMetadata, parse_cuda_label
from cudagate.packages.providers import CUDNN, FRAMEWORKS, is_nvidia_package
from cudagate.packages.requirements import KNOWN_PYTHONS
from cudagate.repositories.candidates import BuildSource, Candidate, PublishedBuild
from cudagate.repositories.conda.index import CondaChannel
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.conda.solve import UnsolvableError, solve_conda
from cudagate.repositories.pypi.index import PipIndex
from cudagate.repositories.pypi.solve import solve_wheels
from cudagate.repositories.pypi.target_python import DEFAULT_GLIBC
from cudagate.util.text import format_list

_MIN_UV_PYTHON = Version.from_parts(3, 7)
_UV_ERROR_PACKAGE_PATTERN = re.compile(
    r"versions of ([a-z][\w.-]*\w)|([a-z][\w.-]*\w)(?:[<>=]| was not found)"
)
_MAX_CONCURRENT_REQUESTS = 8


@dataclass(frozen=True)
class SolvedSet:
    candidates: tuple[Candidate, ...]
    python: Version | None
    unbuilt: tuple[str, ...] = ()  # packages with no wheel, which the installer builds

    @property
    def builds(self) -> list[PublishedBuild]:
        return [candidate.build for candidate in self.candidates]


class PackageSetSolver:
    def __init__(self, request: PinRequest, sources: Sequence[BuildSource]) -> None:
        self._request, self._sources = request, sources
        self._get_candidates = cache(self._read_candidates)

    @property
    def reported_cuda(self) -> Version:
        """The value of conda's `__cuda` on the machine with the oldest driver."""
        drivers = (machine.driver for machine in self._request.machines if machine.driver)
        return min(
            filter(None, map(get_driver_cuda_version, drivers)), default=TOOLKITS[-1].version
        )

    def get_unsolvable_reason(
        self, build: PublishedBuild, dependency_names: Collection[str]
    ) -> str:
        """Return why no solver can be used for `build` and `dependency_names`, or "" if one can."""
        subdir, python = self._request.subdir, self._select_python(build)
        if subdir != SUBDIR and (build.format == "conda" or not subdir.startswith("linux-")):
            return f"dependencies cannot be solved for {subdir} on this machine"
        if is_free_threaded(python):
            return "dependencies are not solved for a free-threaded Python"
        if build.format == "wheel" and not (python and python >= _MIN_UV_PYTHON):
            return f"uv solves only for standard CPython, from {_MIN_UV_PYTHON} on"
        return self._describe_unlisted_packages(dependency_names) if build.format == "conda" else ""

    def get_missing_source_reason(
        self, dependency_names: Collection[str], failure: UnsolvableError
    ) -> str:
        """Return a message if `failure` is due to a missing source.

        Raises if an index page is invalid.
        """
        if self._sources[0].format == "wheel":
            reported_names = {
                "".join(groups)
                for groups in _UV_ERROR_PACKAGE_PATTERN.findall("\n".join(failure.explanation))
            }
            self.validate_index_pages({*reported_names, *dependency_names} - {"python"})
        return self._describe_unlisted_packages(dependency_names)

    def validate_index_pages(self, names: Iterable[str]) -> None:
        """Fetch the index pages of `names`, since uv accepts a login page or a truncated page."""
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            list(executor.map(self._get_candidates, sorted(names)))

    def find_index_candidate(self, candidate: Candidate) -> Candidate:
        """Return the index's entry for `candidate`, which has more metadata than the solver's."""
        build = candidate.build
        matches = (
            entry for entry in self._get_candidates(build.name) if entry.build.file == build.file
        )
        return next((entry for entry in matches if entry.build.sha256 == build.sha256), candidate)

    def solve_dependencies(
        self, root: Candidate, extras: Sequence[str], constraints: Sequence[str]
    ) -> SolvedSet:
        """Solve the dependencies of `root`.

        Raises UnsolvableError for a conflict, and CannotCheckError for any other failure.
        """
        request, build = self._request, root.build
        other_specs = [
            query.to_requirement(build.format)
            for query in (*request.additional_queries, *request.fixed_queries)
        ]
        if build.format == "conda":
            python = [f"python={request.python}"] if request.python else []
            oldest_gpu = min(machine.archs[0] for machine in request.machines)
            solved_packages = solve_conda(
                [f"{build.name} =={build.version} {build.build}", *other_specs],
                [source.url for source in self._sources if isinstance(source, CondaChannel)],
                cuda=self.reported_cuda,
                glibc=request.glibc,
                virtual={"__cuda_arch": oldest_gpu.capability},
                constraints=[*constraints, *python],
            )
        else:
            wheel_python = self._select_python(build)
            assert wheel_python
            processor = request.subdir.partition("-")[2]
            is_ambiguous = is_version_ambiguous(
                build, (candidate.build for candidate in self._get_candidates(build.name))
            )
            solved_packages = solve_wheels(
                [format_exact_requirement(build, extras, is_ambiguous=is_ambiguous), *other_specs],
                python=wheel_python,
                glibc=request.glibc or _select_glibc(build, request.subdir),
                indexes=[source for source in self._sources if isinstance(source, PipIndex)],
                constraints=constraints,
                machine="x86_64" if processor == "64" else processor,
                variant_target=request.variant_target,
            )
        name = canonicalize_name(build.name)
        dependencies = (
            candidate
            for candidate in solved_packages.download_candidates
            if canonicalize_name(candidate.build.name) != name
        )
        return SolvedSet(
            (*dependencies, root),
            solved_packages.python,
            tuple(source.name for source in solved_packages.sources),
        )

    def _select_python(self, build: PublishedBuild) -> Version | None:
        """Return the requested Python, else the supported version nearest to the running one."""
        supported_pythons = [
            python for python in KNOWN_PYTHONS if metadata_filters.supports_python(build, python)
        ]
        current_python = Version.from_parts(*sys.version_info[:2])
        nearest_python = next(
            (python for python in supported_pythons if python >= current_python),
            max(supported_pythons, default=None),
        )
        return self._request.python or nearest_python

    def _describe_unlisted_packages(self, dependency_names: Collection[str]) -> str:
        if not (
            missing_names := [
                name for name in sorted(dependency_names) if not self._get_candidates(name)
            ]
        ):
            return ""
        option = "--channel" if self._sources[0].format == "conda" else "--index-url"
        return f"no specified source has {format_list(missing_names, 3)}; add one with {option}"

    def _read_candidates(self, name: str) -> list[Candidate]:
        return [
            Candidate(source, build)
            for source in self._sources
            for build in source.list_builds(name)
        ]


def _select_glibc(build: PublishedBuild, subdir: str) -> Version:
    """Return the oldest glibc, at least DEFAULT_GLIBC, that `build` supports."""
    versions = (Version.from_parts(2, minor) for minor in range(DEFAULT_GLIBC.minor, 60))
    return next(
        (
            version
            for version in versions
            if metadata_filters.supports_glibc(build, subdir, version)
        ),
        DEFAULT_GLIBC,
    )


@dataclass(frozen=True)
class IncompatibleDependency:
    """An incompatible package in a solved set, with the version range that excludes it."""

    build: PublishedBuild
    incompatibilities: tuple[Incompatibility, ...]
    versions: str = ""  # empty if no other release can help
    is_intrinsic: bool = False  # fails on the machines regardless of the other packages

    @property
    def constraint(self) -> VersionConstraint | None:
        reason = f"{self.build.version} {self.incompatibilities[0].cause}"
        return VersionConstraint(self.build.name, self.versions, reason) if self.versions else None

    @property
    def inherited_incompatibilities(self) -> tuple[Incompatibility, ...]:
        """The incompatibilities, reworded for the build that depends on this package."""
        package_label = f"{self.build.name} {self.build.version}"
        return tuple(
            replace(o, cause=f"depends on {package_label}, which {o.cause}")
            for o in self.incompatibilities
        )


def get_cuda_constraint(request: PinRequest) -> VersionConstraint | None:
    """Return an upper bound on cuda-version, since conda checks the local driver but no GPU."""
    compatible_versions = [
        toolkit.version
        for toolkit in TOOLKITS
        if not check_cuda_versions([toolkit.version], request)
    ]
    newer_versions = [
        toolkit.version
        for toolkit in TOOLKITS
        if compatible_versions and toolkit.version > compatible_versions[-1]
    ]
    if not newer_versions:
        return None
    reason = f"{newer_versions[0]} {check_cuda_versions(newer_versions[:1], request)[0].cause}"
    return VersionConstraint("cuda-version", f"<{newer_versions[0]}", reason)


def find_incompatible_dependency(
    packages: Sequence[tuple[PublishedBuild, WheelMetadata | None]], request: PinRequest
) -> IncompatibleDependency | None:
    """Return the first of `packages` with incompatible metadata, checking NVIDIA packages last."""
    sorted_packages = sorted(packages, key=lambda package: is_nvidia_package(package[0].name))
    incompatible_dependencies = (
        dependency
        for build, metadata in sorted_packages
        for dependency in _check_dependency_metadata(build, metadata, request)
    )
    return next(incompatible_dependencies, None)


def format_upper_bound(build: PublishedBuild) -> str:
    """Return a range below the minor version of `build`; patches rarely change GPU support."""
    release = _parse_minor_version(build)
    return f"<{release}" if release else f"<{build.version.partition('+')[0]}"


def _check_dependency_metadata(
    build: PublishedBuild, metadata: WheelMetadata | None, request: PinRequest
) -> Iterator[IncompatibleDependency]:
    is_requested = any(query.matches_name(build.name) for query in request.additional_queries)
    if metadata_filters.is_non_cuda_variant(build) and (is_requested or build.name in FRAMEWORKS):
        is_fixed = any(
            query.matches_name(build.name) and "cpu" in query.versions
            for query in request.fixed_queries
        )
        if not is_fixed:
            versions = "=*=*cuda*" if build.format == "conda" else f"!={build.version}"
            yield IncompatibleDependency(build, (Incompatibility("is not a CUDA build"),), versions)
    is_core = not metadata_filters.is_on_demand(build.name)
    if is_core and (incompatibilities := check_build_toolkit(build, request)):
        # If the name contains a CUDA version, all releases share it, so no constraint can help.
        yield IncompatibleDependency(
            build,
            incompatibilities,
            "" if parse_cuda_label(build.name) else format_upper_bound(build),
        )
    if metadata and (incompatibilities := check_wheel_requirements(build, metadata, (), request)):
        yield IncompatibleDependency(
            build,
            incompatibilities,
            "" if parse_cuda_label(build.name) else format_upper_bound(build),
        )
    if CUDNN.is_package(build.name) and (release := _parse_minor_version(build)):
        yield from _check_cudnn_gpu_support(build, release, request)


def _check_cudnn_gpu_support(
    build: PublishedBuild, release: Version, request: PinRequest
) -> Iterator[IncompatibleDependency]:
    cuda = next(iter(metadata_filters.get_cuda_versions(build)), None)
    gpu = request.machine.archs[0]

    def has_dropped_gpu(minor: int) -> bool:
        gpu_range = get_cudnn_gpu_range(Version.from_parts(release.major, minor), cuda)
        return bool(gpu_range and gpu < gpu_range[0])

    if has_dropped_gpu(release.minor):
        first_minor = next(filter(has_dropped_gpu, range(release.minor + 1)))
        cause = f"no longer supports {request.machine.format_gpus([gpu])}"
        yield IncompatibleDependency(
            build, (Incompatibility(cause),), f"<{release.major}.{first_minor}"
        )


def _parse_minor_version(build: PublishedBuild) -> Version | None:
    match = re.match(r"[0-9]{1,9}\.[0-9]{1,9}", build.version)
    return Version.parse(match[0]) if match else None
