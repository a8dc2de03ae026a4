"""Pins a package without a ledger by verifying its published builds, newest first."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from packaging.utils import canonicalize_name

from cudagate.checks.context import Options
from cudagate.commands.common import metadata_filters
from cudagate.commands.pin.check_solution import NO_DEVICE_CODE
from cudagate.commands.pin.incompatibilities import (
    check_cuda_versions,
    check_index_metadata,
    check_wheel_requirements,
    merge_incompatibilities,
    select_recommended_builds,
)
from cudagate.commands.pin.install_commands import is_version_ambiguous
from cudagate.commands.pin.result import (
    CompatibleBuild,
    Incompatibility,
    Pin,
    PinAnswer,
    PinRequest,
    RejectedBuild,
    get_quality_key,
)
from cudagate.commands.pin.search import PackageSetSearch
from cudagate.cuda.arch import Coverage
from cudagate.cuda.toolkits import TOOLKITS, find_first_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.metadata import parse_cuda_label
from cudagate.packages.requirements import KNOWN_PYTHONS
from cudagate.repositories.candidates import BuildSource, Candidate, PublishedBuild
from cudagate.repositories.package_reader import BuildReader
from cudagate.repositories.pypi.index import PipIndex
from cudagate.repositories.pypi.variants import filter_selectable_wheels
from cudagate.util.errors import BlockedError
from cudagate.util.text import format_list


def find_alternative_packages(
    request: PinRequest,
    sources: Sequence[BuildSource],
    reader: BuildReader,
    candidates: Sequence[Candidate],
) -> tuple[str, ...]:
    """Return alternative names and extras. Only metadata is checked, so they may still fail."""
    majors = _get_compatible_cuda_majors(request)
    names = (
        name
        for name in _iter_names_for_majors(request.query.name, majors)
        if _has_compatible_build(name, request, sources)
    )
    return tuple(
        dict.fromkeys((*names, *_iter_compatible_extras(request, reader, candidates, majors)))
    )


def _get_compatible_cuda_majors(request: PinRequest) -> list[int]:
    first_versions = (
        toolkit.version for toolkit in map(find_first_toolkit, request.machine.archs) if toolkit
    )
    min_cuda_version = max(first_versions, default=Version.from_parts(0))
    releases = (toolkit.version for toolkit in TOOLKITS if toolkit.version >= min_cuda_version)
    majors = {release.major for release in releases if not check_cuda_versions([release], request)}
    return sorted(majors, reverse=True)


def _iter_names_for_majors(name: str, majors: Sequence[int]) -> Iterator[str]:
    if (cuda := parse_cuda_label(name)) and len(cuda.parts) == 1:
        other_majors = (major for major in majors if major != cuda.major)
        yield from (re.sub(rf"(?<![0-9]){cuda.major}(?![0-9])", str(m), name) for m in other_majors)


def _has_compatible_build(name: str, request: PinRequest, sources: Sequence[BuildSource]) -> bool:
    builds = (build for source in sources for build in source.list_builds(name))
    return any(not check_index_metadata(build, request) for build in builds)


def _iter_compatible_extras(
    request: PinRequest, reader: BuildReader, candidates: Sequence[Candidate], majors: Sequence[int]
) -> Iterator[str]:
    query, usable_candidates = request.query, {}
    for candidate in reversed(candidates):
        if candidate.build.format == "wheel" and not check_index_metadata(candidate.build, request):
            usable_candidates[candidate.build.version] = candidate
    seen_majors = set[int]()
    for candidate in list(usable_candidates.values())[::-1]:
        # Use only data that the search has already fetched.
        cache_entry, metadata = (
            reader.get_cached(candidate.build),
            reader.get_cached_metadata(candidate.build),
        )
        reader.evict_analysis(candidate.build)
        if metadata is None or (cache_entry and cache_entry.analysis.inventory.device_binaries):
            continue
        for extra in sorted(metadata_filters.get_extras(candidate.build, metadata), key=len):
            cuda, extras = parse_cuda_label(extra), (canonicalize_name(extra),)
            is_new = cuda and cuda.major in majors and cuda.major not in seen_majors
            if (
                cuda
                and is_new
                and not check_wheel_requirements(candidate.build, metadata, extras, request)
            ):
                seen_majors.add(cuda.major)
                if extras != query.extras:
                    yield replace(query, extras=extras).name_with_extras


_LARGE_BUILD_SIZE = 50 * 10**6  # above this, variants for other Python versions are not downloaded
_MAX_RELEASES_WITHOUT_CODE = 3  # consecutive releases
_MAX_ADVICE_CHECKS = 40

_SourceByBuild = dict[PublishedBuild, BuildSource]


def pin_from_published(
    request: PinRequest, sources: Sequence[BuildSource], reader: BuildReader, options: Options
) -> PinAnswer:
    candidates, search = (
        _list_candidates(request, sources),
        PackageSetSearch(request, sources, reader, options),
    )
    sorted_builds = sorted(candidates, key=_get_preference_key, reverse=True)
    rejections: list[RejectedBuild] = []
    for _, version_builds in groupby(
        sorted_builds, key=lambda build: _get_preference_key(build)[:2]
    ):
        compatible_builds: dict[PublishedBuild, CompatibleBuild] = {}
        for build in version_builds:
            if incompatibilities := check_index_metadata(build, request) or _get_skip_reasons(
                build, rejections
            ):
                rejections.append(RejectedBuild(build, incompatibilities, verified=False))
            elif not any(
                _is_large_sibling(build, other_build) for other_build in compatible_builds
            ):
                outcome = search.check_candidate(Candidate(candidates[build], build))
                if isinstance(outcome, RejectedBuild):
                    rejections.append(outcome)
                    reader.evict_analysis(build)
                    continue
                compatible_builds[build] = outcome
                if all(record.coverage is not Coverage.JIT for record in outcome.records.values()):
                    break  # with JIT, keep looking for a build of this version with cubins
        if compatible_builds:
            best_build = max(
                compatible_builds,
                key=lambda build: get_quality_key(compatible_builds[build].records),
            )
            return PinAnswer(
                request,
                _build_pin(best_build, compatible_builds[best_build], candidates, sources),
                tuple(rejections),
            )
    rejections = _refine_rejections(rejections, candidates, search, reader)
    alternatives = find_alternative_packages(
        request, sources, reader, [Candidate(candidates[b], b) for b in sorted_builds]
    )
    return PinAnswer(request, None, tuple(rejections), alternatives)


def _build_pin(
    build: PublishedBuild,
    compatible_build: CompatibleBuild,
    candidates: _SourceByBuild,
    sources: Sequence[BuildSource],
) -> Pin:
    address = candidates[build].address
    return Pin(
        build=build,
        sha256=compatible_build.dependencies.files[-1].sha256,
        records=compatible_build.records,
        source=address,
        channels=tuple(source.address for source in sources if source.address != address),
        has_ambiguous_version=is_version_ambiguous(build, candidates),
        notes=compatible_build.notes,
        dependencies=compatible_build.dependencies,
    )


def _list_candidates(request: PinRequest, sources: Sequence[BuildSource]) -> _SourceByBuild:
    """Map each installable build that matches `request` to its source."""
    query = request.query
    candidates: dict[tuple[str, ...], tuple[PublishedBuild, BuildSource]] = {}
    for source in sources:
        builds = source.list_builds(query.name)
        if isinstance(source, PipIndex) and any(build.variant_label for build in builds):
            builds = _select_variants(list(filter(query.matches_version, builds)), source, request)
        for build in sorted(builds, key=lambda build: not build.file.endswith(".conda")):
            if metadata_filters.is_for_platform(build, request.subdir) and query.matches_version(
                build
            ):
                key = (build.version, build.build) if build.format == "conda" else (build.file,)
                candidates.setdefault(key, (build, source))
        if builds and source.format == "conda":
            break  # channel priority: the first channel that has the name hides the others
    if not candidates:
        kind = "build" if sources[0].format == "conda" else "wheel"
        raise BlockedError(
            f"no {kind} of {query} for {request.subdir} is listed in "
            f"{format_list(dict.fromkeys(source.address for source in sources))}",
            "check the name, the versions and the address"
            + "; wheel variants count only with --wheel-variants"
            * (kind == "wheel" and not request.variant_target),
        )
    return dict(candidates.values())


def _select_variants(
    wheels: Sequence[PublishedBuild], index: PipIndex, request: PinRequest
) -> list[PublishedBuild]:
    """Return the `wheels` that the installer does not pass over for a preferred variant."""
    links = index.list_files(request.query.name)
    wheels = [wheel for wheel in wheels if metadata_filters.is_for_platform(wheel, request.subdir)]
    wheels = filter_selectable_wheels(wheels, links, request.variant_target)
    pythons = [request.python] if request.python else KNOWN_PYTHONS

    def is_preferred(variant: PublishedBuild, wheel: PublishedBuild) -> bool:
        return (
            variant.version == wheel.version
            and variant.variant_priority > wheel.variant_priority
            and not variant.withdrawn
            and any(
                metadata_filters.supports_python(variant, python)
                and metadata_filters.supports_python(wheel, python)
                for python in pythons
            )
        )

    variants = [wheel for wheel in wheels if wheel.variant_priority]
    return [wheel for wheel in wheels if not any(is_preferred(other, wheel) for other in variants)]


def _get_preference_key(build: PublishedBuild) -> tuple[Any, ...]:
    version, build_number, upload_time, _ = build.sort_key
    # pip selects a pre-release only if no final release matches.
    is_final = build.format == "conda" or not version.is_prerelease
    python, cuda = (
        metadata_filters.get_python_versions(build)[-1:],
        metadata_filters.get_cuda_versions(build)[:1],
    )
    return is_final, version, build_number, python, cuda, upload_time, build.file


def _get_skip_reasons(
    build: PublishedBuild, rejections: Sequence[RejectedBuild]
) -> tuple[Incompatibility, ...]:
    verified_rejections = [rejection for rejection in rejections if rejection.verified]
    if blocker := next(
        (rejection for rejection in verified_rejections if rejection.ends_search), None
    ):
        return (Incompatibility(f"was not read, as {blocker.build.file} cannot be checked"),)
    if len(
        {rejection.build.version for rejection in verified_rejections}
    ) >= _MAX_RELEASES_WITHOUT_CODE and all(
        NO_DEVICE_CODE in rejection.incompatibilities for rejection in verified_rejections
    ):
        return (
            Incompatibility("was not read, as no later release contains or installs device code"),
        )
    kernel_rejections = (
        rejection for rejection in verified_rejections if rejection.has_incompatible_kernels
    )
    return next(
        (
            _inherit_from_sibling(rejection)
            for rejection in kernel_rejections
            if _is_large_sibling(build, rejection.build)
        ),
        (),
    )


def _inherit_from_sibling(sibling: RejectedBuild) -> tuple[Incompatibility, ...]:
    prefix = "was not read: the same build for another Python"
    return tuple(
        replace(item, cause=f"{prefix} {item.cause}") for item in sibling.incompatibilities
    )


def _is_large_sibling(build: PublishedBuild, other_build: PublishedBuild) -> bool:
    return (build.size or 0) > _LARGE_BUILD_SIZE and _is_sibling(build, other_build)


def _is_sibling(build: PublishedBuild, other_build: PublishedBuild) -> bool:
    """Return whether the two builds differ only in their Python version."""
    return (
        (build.version, build.build_number) == (other_build.version, other_build.build_number)
        and metadata_filters.get_cuda_versions(build)
        == metadata_filters.get_cuda_versions(other_build)
        and metadata_filters.get_python_versions(build)
        != metadata_filters.get_python_versions(other_build)
    )


def _refine_rejections(
    rejections: Sequence[RejectedBuild],
    candidates: _SourceByBuild,
    search: PackageSetSearch,
    reader: BuildReader,
) -> list[RejectedBuild]:
    """Run cheap checks on `rejections` before recommending one for another driver or Python."""
    rejections_by_build, visited_builds = (
        {rejection.build: rejection for rejection in rejections},
        set[PublishedBuild](),
    )

    def iter_extra_reasons(build: PublishedBuild) -> Iterator[Incompatibility]:
        yield from search.check_wheel_metadata(Candidate(candidates[build], build))
        failed_siblings = (
            rejection
            for rejection in rejections
            if rejection.has_incompatible_kernels and _is_sibling(build, rejection.build)
        )
        yield from next(map(_inherit_from_sibling, failed_siblings), ())

    for rejection in rejections:
        if not rejection.verified and not rejection.build.withdrawn and rejection.is_resolvable:
            if (
                cache_entry := reader.get_cached(rejection.build)
            ) and cache_entry.analysis.inventory.device_binaries:
                outcome = search.check_file_only(
                    Candidate(candidates[rejection.build], rejection.build)
                )
                extra_reasons = (
                    outcome.incompatibilities if isinstance(outcome, RejectedBuild) else ()
                )
                has_no_dependencies = not metadata_filters.get_dependencies(
                    rejection.build, cache_entry.analysis.inventory.wheel
                )
                incompatibilities = merge_incompatibilities(
                    *rejection.incompatibilities, *extra_reasons
                )
                rejections_by_build[rejection.build] = RejectedBuild(
                    rejection.build, incompatibilities, dependencies_checked=has_no_dependencies
                )
            reader.evict_analysis(rejection.build)
    while pending_rejections := [
        rejection
        for rejection in select_recommended_builds(list(rejections_by_build.values()))
        if not rejection.verified and rejection.build not in visited_builds
    ]:
        for rejection in pending_rejections:
            visited_builds.add(rejection.build)
            if len(visited_builds) > _MAX_ADVICE_CHECKS:
                return [
                    replace(
                        entry,
                        is_recommendable=entry.build in visited_builds - {rejection.build}
                        or entry.verified,
                    )
                    for entry in rejections_by_build.values()
                ]
            extra_reasons = tuple(iter_extra_reasons(rejection.build))
            rejections_by_build[rejection.build] = replace(
                rejection,
                incompatibilities=merge_incompatibilities(
                    *rejection.incompatibilities, *extra_reasons
                ),
            )
            # The build's siblings have the same requirements.
            for sibling in [
                entry
                for entry in rejections_by_build.values()
                if extra_reasons and _is_sibling(entry.build, rejection.build)
            ]:
                if not sibling.verified:
                    rejections_by_build[sibling.build] = replace(
                        sibling,
                        incompatibilities=merge_incompatibilities(
                            *sibling.incompatibilities, *extra_reasons
                        ),
                    )
    return list(rejections_by_build.values())
