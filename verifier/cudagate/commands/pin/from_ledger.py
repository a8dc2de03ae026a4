"""Pins a build from the records in verified.json."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
lazy from rattler.exceptions import InvalidVersionError

from cudagate.analysis.installed.discovery import get_active_prefix
from cudagate.checks.context import Options
from cudagate.commands.common.metadata_filters import is_for_platform
from cudagate.commands.pin.incompatibilities import (
    check_index_metadata,
    check_ledger_entry,
    merge_incompatibilities,
)
from cudagate.commands.pin.install_commands import is_version_ambiguous
from cudagate.commands.pin.result import (
    CompatibleBuild,
    Incompatibility,
    Pin,
    PinAnswer,
    PinRequest,
    RejectedBuild,
    ResolvedDependencies,
    get_quality_key,
)
from cudagate.commands.pin.search import PackageSetSearch
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import FIRST_FREE_THREADED
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.providers import CUDNN
from cudagate.packages.requirements import Requirement, parse_conda_requirements
from cudagate.release.evaluate_cell import iter_system_library_notes
from cudagate.release.ledger import LEDGER_FILE, Ledger, ReleasedFile, parse_ledger
from cudagate.release.publish.destinations import find_file_sources
from cudagate.repositories.candidates import (
    BuildSource,
    Candidate,
    PublishedBuild,
    SourceAddress,
    get_version_key,
    to_url,
)
from cudagate.repositories.conda.config import CONDA_FORGE, NO_DEFAULTS
from cudagate.repositories.conda.index import open_channels
from cudagate.repositories.package_query import PackageQuery
from cudagate.repositories.package_reader import BuildReader, download_verified
from cudagate.repositories.pypi.index import PipIndex
from cudagate.util import http
from cudagate.util.errors import BlockedError, CannotCheckError, CudagateError, suggest_choice
from cudagate.util.text import format_list

# pip and conda package names -> the axis that they correspond to.
_AXIS_ALIASES = dict.fromkeys(("pytorch", "pytorch-gpu", "libtorch"), "torch") | dict.fromkeys(
    ("cudatoolkit", "cuda-toolkit", "cuda-version", "pytorch-cuda"), "cuda"
)


def iter_axis_incompatibilities(
    entry: ReleasedFile, request: PinRequest
) -> Iterator[Incompatibility]:
    values = _get_axis_values(entry)
    for query in (*request.additional_queries, *request.fixed_queries):
        axis = _normalize_axis_name(query.name)
        if axis in values and not _accepts_axis_value(query, values[axis], entry.format):
            yield Incompatibility(f"is built for {axis} {values[axis]}, not for {query}")


def matches_axis(entry: ReleasedFile, query: PackageQuery) -> bool:
    return _normalize_axis_name(query.name) in _get_axis_values(entry)


def iter_framework_requirements(entry: ReleasedFile, request: PinRequest) -> Iterator[str]:
    """Yield a requirement on the only torch version that `entry` is compatible with."""
    for axis, value in entry.axes.items():
        is_requested = any(
            _normalize_axis_name(q.name) == "torch" and q.versions
            for q in (*request.additional_queries, *request.fixed_queries)
        )
        if _normalize_axis_name(axis) == "torch" and _try_parse_version(value) and not is_requested:
            yield f"pytorch={value}" if entry.format == "conda" else f"torch=={value}.*"


def find_installed_torch() -> Version | None:
    """Return the torch version in the active environment, or None."""
    try:
        metadata_paths = get_active_prefix().glob("lib/python*/site-packages/torch-[0-9]*-info")
    except CudagateError:
        return None
    matches = (re.match(r"torch-([0-9]{1,4}\.[0-9]{1,4})", path.name) for path in metadata_paths)
    return max((Version.parse(match[1]) for match in matches if match), default=None)


def is_for_torch(entry: ReleasedFile, torch: Version | None) -> bool:
    build_torch_version = _try_parse_version(_get_axis_values(entry).get("torch", ""))
    return bool(build_torch_version and build_torch_version.release == torch)


def get_axis_versions(entry: ReleasedFile) -> list[Version]:
    """Return the versions of the extra axes of `entry`, as an ascending sort key."""
    return [
        _try_parse_version(value) or Version.from_parts(0)
        for _, value in sorted(entry.axes.items())
    ]


def _get_axis_values(entry: ReleasedFile) -> dict[str, str]:
    versions = {"cuda": entry.cuda, "cudnn": entry.cudnn, "python": entry.python}
    builtin_axes = {axis: str(version) for axis, version in versions.items() if version}
    return builtin_axes | {_normalize_axis_name(axis): value for axis, value in entry.axes.items()}


def _normalize_axis_name(name: str) -> str:
    name = name.lower().replace("_", "-")
    return "cudnn" if CUDNN.is_package(name) else _AXIS_ALIASES.get(name, name)


def _accepts_axis_value(query: PackageQuery, value: str, format: PackageFormat) -> bool:
    if not (release := _try_parse_version(value)):
        return query.versions.lstrip("= ") in ("", value)
    text = query.to_requirement(format)
    requirements = parse_conda_requirements([text]) if format == "conda" else ()
    versions = text.removeprefix(query.name_with_extras)
    return (
        requirements[0] if requirements else Requirement(query.name, text, versions, False)
    ).allows_release(release)


def _try_parse_version(value: str) -> Version | None:
    try:
        return Version.parse(value)
    except ValueError:
        return None


def select_best_cell(entry: ReleasedFile, request: PinRequest) -> ReleasedFile:
    """Return `entry` with the values of its best compatible cell, else of the closest one."""
    archs, zero_version = request.machine.archs, Version.from_parts(0)

    def get_cell_rank(cell: ReleasedFile) -> tuple[object, ...]:
        is_requested_python = request.python is None or cell.python == request.python.release
        if not (incompatibilities := check_ledger_entry(cell, request)):
            records = {arch: cell.archs[arch] for arch in archs}
            return True, is_requested_python, get_quality_key(records), cell.cuda or zero_version
        drivers = [item.driver.parts for item in incompatibilities if item.driver]
        driver_sort_key = [-part for parts in drivers for part in parts]
        return False, len(drivers) - len(incompatibilities), is_requested_python, driver_sort_key

    return replace(max(entry.split_by_cell(), key=get_cell_rank), serves=entry.serves)


def iter_cuda_notes(entry: ReleasedFile, request: PinRequest) -> Iterator[str]:
    if len({cell.cuda for cell in entry.serves}) > 1:
        compatible_cudas = (
            c.cuda for c in entry.split_by_cell() if c.cuda and not check_ledger_entry(c, request)
        )
        yield (f"the build supports several CUDA versions; the lines above are for {entry.cuda}")
        cuda_list = format_list(sorted(set(compatible_cudas)))
        yield f"  the installed CUDA version (such as torch's) must be among {cuda_list}"


_NO_LEDGER_HINT = "for a package with no ledger, pass --channel or --index-url"
_HASH_MISMATCH_FIX = "do not install it: notify the maintainer, or run `cudagate gate` again"


@dataclass(frozen=True)
class LoadedLedger:
    ledger: Ledger
    base_url: str = field(repr=False)

    @property
    def address(self) -> str:
        return f"{SourceAddress.from_location(self.base_url)}/{LEDGER_FILE}"


def load_ledger(location: str) -> LoadedLedger:
    """Load the ledger at `location`: a directory, a URL, or the JSON file in either."""
    url = to_url(location)
    if not http.get_url_file_name(url).endswith(".json"):
        url = f"{url}/{LEDGER_FILE}"
    display_name = str(http.get_local_path(url) or SourceAddress.from_location(url))
    if not (page := http.fetch_if_exists(url)):
        raise CannotCheckError(
            f"there is no ledger at {display_name}",
            f"set --ledger to the directory or URL that `cudagate gate` wrote; {_NO_LEDGER_HINT}",
        )
    return LoadedLedger(
        parse_ledger(page.content, display_name), url.partition("?")[0].rpartition("/")[0]
    )


def pin_from_ledger(
    request: PinRequest,
    loaded_ledger: LoadedLedger,
    formats: Sequence[PackageFormat],
    sources: Sequence[BuildSource],
    reader: BuildReader,
) -> PinAnswer:
    """Pin a build in the first of `formats` that the ledger has.

    Files are looked up in `sources`, or else next to the ledger. The gate has already checked each
    file; its dependencies are checked only if `sources` provide them.
    """
    entries = _find_package_entries(request, loaded_ledger, formats)
    format = entries[0].format
    format_sources = [source for source in sources if source.format == format]
    sibling_sources = _open_sibling_sources(loaded_ledger, format, request)
    compatible_entries, rejections = [], []
    platform_entries = [
        e for e in entries if is_for_platform(_to_published_build(e), request.subdir)
    ]
    for entry in (
        select_best_cell(file_entry, request) for file_entry in platform_entries or entries
    ):
        build = _to_published_build(entry)
        if not request.query.matches_version(build):
            continue
        incompatibilities = merge_incompatibilities(
            *check_index_metadata(build, request), *check_ledger_entry(entry, request)
        )
        incompatibilities += tuple(iter_axis_incompatibilities(entry, request))
        if incompatibilities:
            rejections.append(RejectedBuild(build, incompatibilities))
        else:
            compatible_entries.append(entry)
    pin, torch = None, find_installed_torch()
    compatible_entries.sort(
        key=lambda entry: (is_for_torch(entry, torch), _get_preference_key(entry, request)),
        reverse=True,
    )
    for entry in compatible_entries:
        outcome = _confirm_published_file(
            entry,
            format_sources or find_file_sources(loaded_ledger.ledger, entry, sibling_sources),
            request,
        )
        if isinstance(outcome, Pin):
            outcome = _add_dependencies(outcome, entry, format_sources, request, reader)
        if isinstance(outcome, Pin):
            source_addresses = (
                source.address for source in format_sources if outcome.dependencies.files
            )
            pin = replace(
                outcome,
                channels=(
                    *source_addresses,
                    *_get_dependency_channels(loaded_ledger.ledger, entry),
                ),
            )
            pinned_version_key = get_version_key(format, entry.version)
            rejections = [
                rejection
                for rejection in rejections
                if rejection.build.sort_key[0] >= pinned_version_key
            ]
            break
        rejections.append(outcome)
    rejections.sort(key=lambda rejection: rejection.build.sort_key, reverse=True)
    return PinAnswer(request, pin, tuple(rejections))


def _find_package_entries(
    request: PinRequest, loaded_ledger: LoadedLedger, formats: Sequence[PackageFormat]
) -> list[ReleasedFile]:
    ledger, query = loaded_ledger.ledger, request.query
    # A wheel's name may include its variant, and then differs from the package name.
    paths = {
        entry.path
        for release in ledger.releases
        for entry in release.artifacts
        if query.matches_name(release.package) or query.matches_name(entry.name)
    }
    if not paths:
        names = sorted({release.package for release in ledger.releases})
        fix = (
            f"{suggest_choice(query.name, names)} Or, {_NO_LEDGER_HINT}"
            if names
            else _NO_LEDGER_HINT
        )
        raise BlockedError(f"{loaded_ledger.address} has no build of {query.name}", fix)
    for format in formats:
        if entries := [
            entry for entry in ledger.entries if entry.path in paths and entry.format == format
        ]:
            return entries
    missing_kind, other_format = (
        ("wheel", "conda") if "wheel" in formats else ("conda package", "pip")
    )
    raise BlockedError(
        f"{loaded_ledger.address} has no {missing_kind} of {query.name}",
        f"use --format {other_format}",
    )


def _open_sibling_sources(
    loaded_ledger: LoadedLedger, format: PackageFormat, request: PinRequest
) -> list[BuildSource]:
    if format == "conda":
        return list(open_channels([loaded_ledger.base_url], [request.subdir]))
    return [PipIndex(f"{loaded_ledger.base_url}/simple")]


def _to_published_build(entry: ReleasedFile) -> PublishedBuild:
    try:
        get_version_key(entry.format, entry.version)
        tags = parse_wheel_filename(entry.file)[3] if entry.format == "wheel" else frozenset()
    except InvalidWheelFilename, ValueError, InvalidVersionError:
        raise CannotCheckError(
            f"the ledger's entry for {entry.file} has no valid name or version",
            f"restore the {LEDGER_FILE} that `cudagate gate` wrote",
        ) from None
    abi = ""
    if entry.python and entry.python >= FIRST_FREE_THREADED and not entry.serves:
        abi = f" *_cp{entry.python.compact}{'t' * entry.is_free_threaded}"
    return PublishedBuild(
        format=entry.format,
        name=entry.name,
        version=entry.version,
        build=entry.build,
        build_number=entry.build_number,
        file=entry.file,
        url="",
        subdir=entry.path.partition("/")[0],
        requirements=(f"python {entry.python.release}.*{abi}",) if entry.python else (),
        tags=tags,
    )


def _get_preference_key(entry: ReleasedFile, request: PinRequest) -> tuple[Any, ...]:
    zero_version = Version.from_parts(0)
    return (
        get_version_key(entry.format, entry.version),
        get_quality_key({arch: entry.archs[arch] for arch in request.machine.archs}),
        entry.build_number,
        get_axis_versions(entry),
        entry.python or zero_version,
        entry.cuda or zero_version,
        entry.cudnn or zero_version,
    )


def _confirm_published_file(
    entry: ReleasedFile, sources: Sequence[BuildSource], request: PinRequest
) -> Pin | RejectedBuild:
    """Return a Pin if a source serves exactly the bytes that passed the gate, else a rejection."""
    recorded_build = _to_published_build(entry)
    for source in sources:
        builds = source.list_builds(entry.name)
        if not (published_build := _find_published_build(recorded_build, builds)):
            continue
        if incompatibilities := check_index_metadata(published_build, request):
            # The build was revoked, yanked or patched after the gate.
            return RejectedBuild(published_build, incompatibilities)
        _verify_recorded_sha256(entry, source, published_build)
        return Pin(
            build=published_build,
            sha256=entry.sha256,
            records={arch: entry.archs[arch] for arch in request.machine.archs},
            source=source.address,
            has_ambiguous_version=is_version_ambiguous(published_build, builds),
            notes=tuple(_iter_pin_notes(entry, request)),
        )
    addresses = format_list(source.address for source in sources)
    return RejectedBuild(recorded_build, (Incompatibility(f"is not listed in {addresses}"),))


def _add_dependencies(
    pin: Pin,
    entry: ReleasedFile,
    sources: Sequence[BuildSource],
    request: PinRequest,
    reader: BuildReader,
) -> Pin | RejectedBuild:
    frameworks = tuple(iter_framework_requirements(entry, request))
    if source := next((source for source in sources if source.address == pin.source), None):
        fixed_queries = (*request.fixed_queries, *map(PackageQuery.from_string, frameworks))
        options = Options(waivers=entry.waivers)
        search = PackageSetSearch(
            replace(request, fixed_queries=fixed_queries), sources, reader, options
        )
        outcome = search.check_with_dependencies(Candidate(source, pin.build))
        if isinstance(outcome, RejectedBuild):
            return outcome
        if isinstance(outcome, CompatibleBuild):
            return replace(
                pin, notes=(*pin.notes, *outcome.notes), dependencies=outcome.dependencies
            )
    other_queries = (*request.additional_queries, *request.fixed_queries)
    notes = [
        f"{query} {'matches the build axes' if matches_axis(entry, query) else 'is not an axis'}; "
        "to verify it too, pass a --channel or --index-url that has it"
        for query in other_queries
    ]
    dependencies = ResolvedDependencies(
        extras=request.query.extras,
        additional_requirements=tuple(
            query.to_requirement(entry.format) for query in other_queries
        ),
        frameworks=frameworks,
    )
    return replace(pin, notes=(*pin.notes, *notes), dependencies=dependencies)


def _find_published_build(
    recorded_build: PublishedBuild, builds: Sequence[PublishedBuild]
) -> PublishedBuild | None:
    """Return the file in `builds` that an installer selects for `recorded_build`."""
    if recorded_build.format == "wheel":
        matches = [build for build in builds if build.file == recorded_build.file]
    else:
        key = (recorded_build.subdir, recorded_build.version, recorded_build.build)
        matches = [build for build in builds if (build.subdir, build.version, build.build) == key]
    return max(matches, key=lambda build: build.file.endswith(".conda"), default=None)


def _verify_recorded_sha256(
    entry: ReleasedFile, source: BuildSource, published_build: PublishedBuild
) -> None:
    with download_verified(source, replace(published_build, sha256=None, md5=None)) as (
        _,
        actual_sha256,
    ):
        if actual_sha256 != entry.sha256:
            raise BlockedError(
                f"{published_build.file} in {source.address} is not the file that was verified: "
                f"it has sha256 {actual_sha256}, and the ledger records {entry.sha256}",
                _HASH_MISMATCH_FIX,
            )
    if published_build.sha256 not in (None, entry.sha256):
        raise BlockedError(
            f"{source.address} lists {published_build.file} with sha256 "
            f"{published_build.sha256}, and the file "
            f"has {entry.sha256}, so installers will reject it",
            "regenerate the index",
        )


def _get_dependency_channels(ledger: Ledger, entry: ReleasedFile) -> tuple[SourceAddress, ...]:
    if entry.format == "wheel":
        return ()
    channels = next(
        r.channels for r in ledger.releases if any(e.path == entry.path for e in r.artifacts)
    )
    names = [*channels, *([] if NO_DEFAULTS in channels else [CONDA_FORGE])]
    return tuple(
        dict.fromkeys(SourceAddress.from_location(name) for name in names if name != NO_DEFAULTS)
    )


def _iter_pin_notes(entry: ReleasedFile, request: PinRequest) -> Iterator[str]:
    archs = request.machine.archs
    yield from iter_system_library_notes(entry)
    yield from iter_cuda_notes(entry, request)
    if tests_not_run := sorted({test for arch in archs for test in entry.archs[arch].not_run}):
        yield f"tests not run: {format_list(tests_not_run, 3)}"
    for waiver in entry.waivers:
        if not waiver.archs or set(waiver.archs) & set(archs):
            yield f"waived, {waiver.check}: {waiver.reason}"
    if entry.axes:
        yield f"built for {format_list(f'{axis} {value}' for axis, value in entry.axes.items())}"
