"""Verifies each published build, finds regressions and generates repodata patches."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from cudagate.analysis.environment import Environment
from cudagate.analysis.target import DeclaredTarget, Machine
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding
from cudagate.checks.fleet import run_checks_for_fleet
from cudagate.checks.result import Verdict
from cudagate.checks.runner import check_artifact
from cudagate.commands.common import metadata_filters
from cudagate.commands.common.supported_gpus import (
    GpuSupport,
    compute_gpu_support,
    get_platform_archs,
)
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.drivers import driver_meets_minimum, get_min_driver_for_toolkit
from cudagate.cuda.toolkits import find_first_toolkit, find_last_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.metadata import get_package_label
from cudagate.repositories.candidates import BuildSource, PublishedBuild, SourceAddress
from cudagate.repositories.conda.index import PATCH_FILE, CondaChannel
from cudagate.repositories.package_query import PackageQuery
from cudagate.repositories.package_reader import BuildReader
from cudagate.util import progress
from cudagate.util.cache import get_cache_directory
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import acquire_lock, write_json
from cudagate.util.text import format_byte_size, format_count, format_list


class AuditStatus(StrEnum):
    GOOD = "good"
    BROKEN = "broken"
    UNCHECKED = "unchecked"
    SKIPPED = "skipped"  # not a CUDA build, or already withdrawn


@dataclass(frozen=True, kw_only=True)
class AuditedBuild:
    build: PublishedBuild
    status: AuditStatus
    sha256: str | None = None
    support: Mapping[Arch, GpuSupport] = field(default_factory=dict)
    required_archs: tuple[Arch, ...] = ()  # the GPUs that it must run on
    errors: tuple[Finding, ...] = ()
    note: str = ""
    facts_from: str = ""  # the remote analysis cache used; empty if analyzed locally


@dataclass(frozen=True)
class PackageHistory:
    """One package's builds, oldest first."""

    name: str
    archs: tuple[Arch, ...]  # the columns of the report table
    builds: tuple[AuditedBuild, ...]

    def filter_by_status(self, status: AuditStatus) -> list[AuditedBuild]:
        return [audited_build for audited_build in self.builds if audited_build.status is status]

    @property
    def first_broken_build(self) -> AuditedBuild | None:
        return next(iter(self.filter_by_status(AuditStatus.BROKEN)), None)

    @property
    def last_good_build(self) -> AuditedBuild | None:
        """The build that an installer selects once the broken builds are withdrawn."""
        return max(
            self.filter_by_status(AuditStatus.GOOD),
            key=lambda audited_build: audited_build.build.sort_key,
            default=None,
        )


@dataclass(frozen=True)
class AuditResult:
    source: SourceAddress
    histories: tuple[PackageHistory, ...]
    has_explicit_archs: bool

    @property
    def broken_builds(self) -> list[PublishedBuild]:
        return [
            audited_build.build
            for history in self.histories
            for audited_build in history.filter_by_status(AuditStatus.BROKEN)
        ]

    @property
    def verdict(self) -> Verdict:
        statuses = {
            audited_build.status for history in self.histories for audited_build in history.builds
        }
        if AuditStatus.BROKEN in statuses:
            return Verdict.BLOCKED
        return (
            Verdict.PASS
            if statuses - {AuditStatus.SKIPPED} == {AuditStatus.GOOD}
            else Verdict.UNCHECKED
        )


type Instructions = dict[str, Any]

_RECORD_KEYS = ("packages", "packages.conda")  # file name -> fields of its repodata record
_FILE_LIST_KEYS = ("revoke", "remove")


def validate_patch_directory(
    patch_directory: Path, channel: CondaChannel, subdirs: Iterable[str]
) -> None:
    """Raise UsageError for a patch file that is unreadable or is located inside `channel`.

    conda-index applies a patch file in a channel's subdir automatically.
    """
    for subdir in dict.fromkeys((*subdirs, "noarch")):
        path = patch_directory / subdir / PATCH_FILE
        if (
            channel.local_directory
            and path.resolve().parent == (channel.local_directory / subdir).resolve()
        ):
            raise UsageError(
                f"{path} is in the channel itself, which audit never changes",
                "set --patches to another directory, and copy the files in once you have read them",
            )
        _read_instructions(path)


def write_patches(
    channel: CondaChannel, broken_builds: Sequence[PublishedBuild], patch_directory: Path
) -> list[Path]:
    """Add `broken_builds` to the patch file of each subdir, and return the file paths.

    A patch file replaces the channel's patch file, so it also includes the channel's instructions.
    """
    documents = {}
    lock_name = hashlib.sha256(bytes(patch_directory.resolve())).hexdigest()[:16]
    with acquire_lock(get_cache_directory("locks") / lock_name, f"{patch_directory}/"):
        for subdir in sorted({build.subdir for build in broken_builds}):
            path = patch_directory / subdir / PATCH_FILE
            published_instructions = channel.fetch_patch_instructions(subdir)
            if error := _get_schema_error(published_instructions):
                raise UsageError(
                    f"the {subdir}/{PATCH_FILE} of {channel.address} is invalid: {error}",
                    "pass --no-patches, and withdraw the broken builds manually",
                )
            merged_instructions = _merge_instructions(
                published_instructions, _read_instructions(path), path
            )
            file_names = (build.file for build in broken_builds if build.subdir == subdir)
            merged_instructions["remove"] = sorted(
                {*merged_instructions["remove"], *file_names, *channel.list_withdrawn_files(subdir)}
            )
            documents[path] = merged_instructions
        for path, merged_instructions in documents.items():
            # Resolve `path`, so that a symlink is not replaced by a regular file.
            write_json(path.resolve(), merged_instructions)
    return list(documents)


def _read_instructions(path: Path) -> Instructions:
    """Return the instructions in `path`, or an empty mapping if it does not exist."""
    try:
        document: Instructions = json.loads(path.read_bytes())
        if error := _get_schema_error(document):
            raise ValueError(error)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as cause:
        raise UsageError(
            f"cannot merge into {path}: {getattr(cause, 'strerror', None) or cause}",
            "correct or move that file, or set --patches to another directory, or --no-patches",
        ) from None
    return document


def _get_schema_error(document: object) -> str | None:
    if not isinstance(document, dict):
        return "expected a JSON object"
    if (version := document.get("patch_instructions_version", 1)) != 1:
        return f"expected patch_instructions_version 1, got {version!r}"
    for key in _RECORD_KEYS:
        records = document.get(key, {})
        if not isinstance(records, dict) or not all(
            isinstance(record, dict) for record in records.values()
        ):
            return f"expected {key!r} to map file names to objects"
    for key in _FILE_LIST_KEYS:
        names = document.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return f"expected {key!r} to be a list of file names"
    return None


def _merge_instructions(
    published_instructions: Mapping[str, Any], local_instructions: Mapping[str, Any], path: Path
) -> Instructions:
    """Return the union of `published_instructions` and `local_instructions`.

    If both set a record field, the local value takes precedence.
    """
    merged_instructions = {
        "patch_instructions_version": 1,
        **published_instructions,
        **local_instructions,
    }
    for key in _RECORD_KEYS:
        merged_instructions[key] = records = dict(published_instructions.get(key, {}))
        for file_name, fields in local_instructions.get(key, {}).items():
            published_fields = records.get(file_name, {})
            records[file_name] = published_fields | fields
            for field_name, value in published_fields.items():
                if fields.get(field_name, value) != value:
                    progress.log(
                        f"warning: {path} sets {field_name!r} of {file_name} to "
                        f"{fields[field_name]!r}, "
                        f"which overrides the channel's {value!r}"
                    )
    for key in _FILE_LIST_KEYS:
        merged_instructions[key] = sorted(
            {*published_instructions.get(key, ()), *local_instructions.get(key, ())}
        )
    return merged_instructions


_DRIVER_CHECK = "driver-floor"


@dataclass(frozen=True, kw_only=True)
class AuditScope:
    subdirs: tuple[str, ...]
    query: PackageQuery | None = None  # None: every package
    archs: tuple[Arch, ...] = ()  # empty: require the archs that earlier builds supported
    fleet: tuple[Machine, ...] = ()  # the machines' archs are included in `archs`
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class _Baseline:
    """An earlier build, with the archs that it had native cubins for."""

    build: PublishedBuild
    cuda: Version | None
    native_archs: frozenset[Arch]


def audit_source(source: BuildSource, scope: AuditScope, reader: BuildReader) -> AuditResult:
    builds_by_name = {
        name: _list_builds(source, name, scope) for name in _list_package_names(source, scope)
    }
    all_builds = [build for builds in builds_by_name.values() for build in builds]
    if not all_builds:
        raise CannotCheckError(
            f"{source.address} lists no build{f' of {scope.query}' if scope.query else ''} "
            f"for {format_list(scope.subdirs)}",
            "check the name and the address, or pass --platform",
        )
    uncached_builds = [
        build for build in all_builds if not _get_skip_reason(build) and _is_uncached(build, reader)
    ]
    download_size = sum(build.size or 0 for build in uncached_builds)
    reader.check_download_limit(download_size)
    if uncached_builds:
        size_text = (
            f", {format_byte_size(download_size)}"
            if all(build.size for build in uncached_builds)
            else ""
        )
        progress.log(f"downloading {format_count(len(uncached_builds), 'build')}{size_text}")
    histories = [
        _audit_package(name, builds, source, scope, reader)
        for name, builds in builds_by_name.items()
    ]
    # When auditing an entire channel, omit the many packages that do not use CUDA.
    relevant_histories = [
        history
        for history in histories
        if scope.query or history.builds != tuple(history.filter_by_status(AuditStatus.SKIPPED))
    ]
    return AuditResult(source.address, tuple(relevant_histories), bool(scope.archs))


def _is_uncached(build: PublishedBuild, reader: BuildReader) -> bool:
    is_cached = reader.is_cached(build)
    reader.evict_analysis(build)
    return not is_cached


def _list_package_names(source: BuildSource, scope: AuditScope) -> list[str]:
    return [scope.query.name] if scope.query else source.list_names()


def _list_builds(source: BuildSource, name: str, scope: AuditScope) -> list[PublishedBuild]:
    """Return the builds of `name` in `scope`, sorted by upload date.

    If any build has no upload date, sort by version instead.
    """
    builds = [
        build
        for build in source.list_builds(name)
        if (not scope.query or scope.query.matches_version(build))
        and _get_matching_subdirs(build, scope)
    ]
    builds.sort(key=lambda build: (build.sort_key, build.file))
    if all(build.uploaded for build in builds):
        builds.sort(key=lambda build: build.sort_key[2])
    return builds


def _get_matching_subdirs(build: PublishedBuild, scope: AuditScope) -> set[str]:
    return {subdir for subdir in scope.subdirs if metadata_filters.is_for_platform(build, subdir)}


def _get_skip_reason(build: PublishedBuild) -> str:
    if build.withdrawn:
        return f"already {build.withdrawn}"
    return "not a CUDA build" if metadata_filters.is_non_cuda_variant(build) else ""


def _audit_package(
    name: str,
    builds: Sequence[PublishedBuild],
    source: BuildSource,
    scope: AuditScope,
    reader: BuildReader,
) -> PackageHistory:
    audited_builds: list[AuditedBuild] = []
    all_baselines: list[_Baseline] = []
    for build in builds:
        if reason := _get_skip_reason(build):
            audited_builds.append(
                AuditedBuild(build=build, status=AuditStatus.SKIPPED, note=reason)
            )
            continue
        inventory, cache_entry = reader.read_inventory(source, build), reader.get_cached(build)
        reader.evict_analysis(build)
        if isinstance(inventory, UnreadableArtifact):
            audited_builds.append(
                AuditedBuild(build=build, status=AuditStatus.UNCHECKED, note=inventory.cause)
            )
            continue
        cuda = _get_cuda_version(build, inventory)
        baselines = [
            baseline
            for baseline in all_baselines
            if baseline.build.sort_key[0] <= build.sort_key[0]
            and baseline.build.variant_label == build.variant_label
            and _get_matching_subdirs(baseline.build, scope) & _get_matching_subdirs(build, scope)
        ]
        result = _audit_build(build, inventory, cuda, baselines, scope)
        audited_builds.append(replace(result, facts_from=cache_entry.origin if cache_entry else ""))
        support = audited_builds[-1].support
        native_archs = {
            arch
            for arch, gpu_support in support.items()
            if gpu_support.runs and gpu_support.coverage is Coverage.NATIVE
        }
        if inventory.device_binaries:
            all_baselines.append(_Baseline(build, cuda, frozenset(native_archs)))
    columns = {arch for entry in audited_builds for arch in entry.required_archs}
    columns.update(*(baseline.native_archs for baseline in all_baselines))
    return PackageHistory(name, scope.archs or tuple(sorted(columns)), tuple(audited_builds))


def _get_cuda_version(build: PublishedBuild, inventory: Inventory) -> Version | None:
    if inventory.manifest:
        return inventory.manifest.cuda
    return get_package_label(inventory).cuda or next(
        iter(metadata_filters.get_cuda_versions(build)), None
    )


def _audit_build(
    build: PublishedBuild,
    inventory: Inventory,
    cuda: Version | None,
    baselines: Sequence[_Baseline],
    scope: AuditScope,
) -> AuditedBuild:
    if not inventory.device_binaries and not _should_have_device_code(inventory, cuda, baselines):
        return AuditedBuild(build=build, status=AuditStatus.SKIPPED, note="no device code")
    support = compute_gpu_support(
        inventory, scope.archs or get_platform_archs(inventory), scope.options
    ).by_arch
    expected_archs = scope.archs or tuple(
        sorted(set(_iter_expected_archs(baselines, cuda, dict(support))))
    )
    required_archs = tuple(arch for arch in expected_archs if not _has_dropped_arch(cuda, arch))
    # A build whose CUDA is too new for a machine's driver is not broken, so skip that machine.
    old_driver_archs = {
        arch
        for machine in scope.fleet
        if _is_driver_too_old(machine, cuda)
        for arch in machine.archs
    }
    fleet = [
        machine
        for machine in scope.fleet
        if not _is_driver_too_old(machine, cuda) and set(machine.archs) <= set(required_archs)
    ]
    fleet_archs = {arch for machine in fleet for arch in machine.archs}
    required_archs = tuple(
        arch for arch in required_archs if arch in fleet_archs or arch not in old_driver_archs
    )
    results = [check_artifact(inventory, DeclaredTarget(), scope.options)]
    if required_archs:
        other_archs = tuple(arch for arch in required_archs if arch not in fleet_archs)
        target = DeclaredTarget(
            archs=other_archs,
            fleet=tuple(fleet),
            any_variant=True,
            archs_are_inferred=not scope.archs,
        )
        results[:0] = run_checks_for_fleet(
            [(Environment.from_artifact(inventory), target)], scope.options
        )
    driver_blocked_archs = old_driver_archs.union(
        *(error.archs for error in results[0].errors if fleet and error.check == _DRIVER_CHECK)
    )
    support = {
        arch: replace(gpu_support, blocking_check=_DRIVER_CHECK)
        if arch in driver_blocked_archs and gpu_support.runs
        else gpu_support
        for arch, gpu_support in support.items()
    }
    errors: dict[tuple[str, str | None], Finding] = {}
    for error in (error for result in results for error in result.errors):
        errors.setdefault((error.check, error.binary), error)
    status, note = AuditStatus.BROKEN if errors else AuditStatus.GOOD, ""
    if not errors and results[0].verdict is Verdict.UNCHECKED:
        status, note = AuditStatus.UNCHECKED, results[0].problem or ""
    elif not errors and scope.archs and not required_archs:
        noun = "machines" if scope.fleet else "GPUs"
        status, note = AuditStatus.SKIPPED, f"CUDA {cuda} supports none of these {noun}"
    declared_archs = inventory.manifest.archs if inventory.manifest else ()
    return AuditedBuild(
        build=build,
        status=status,
        sha256=inventory.sha256,
        support=support,
        required_archs=tuple(sorted({*required_archs, *declared_archs})),
        errors=tuple(errors.values()),
        note=note,
    )


def _should_have_device_code(
    inventory: Inventory, cuda: Version | None, baselines: Sequence[_Baseline]
) -> bool:
    """Return whether the absence of device code is an error.

    The result is false for a metapackage (no binaries) and for the CPU variant (no CUDA label,
    while earlier builds have a CUDA label).
    """
    if inventory.manifest or inventory.unread:
        return True
    if not inventory.binaries:
        return False
    if get_package_label(inventory).is_cuda:
        return bool(baselines) or check_artifact(inventory).verdict is Verdict.BLOCKED
    return any(baseline.cuda == cuda for baseline in baselines)


def _iter_expected_archs(
    baselines: Sequence[_Baseline], cuda: Version | None, support: dict[Arch, GpuSupport]
) -> Iterator[Arch]:
    """Yield the archs of `baselines` that the build must still support.

    A build for a different CUDA version may drop only the archs below its oldest supported arch.
    """
    oldest_arch = min(
        (arch for arch, gpu_support in support.items() if gpu_support.runs), default=None
    )
    for baseline in baselines:
        for arch in baseline.native_archs:
            first_toolkit = find_first_toolkit(arch)
            is_above_oldest = oldest_arch is None or arch > oldest_arch
            if cuda in (None, baseline.cuda) or (
                is_above_oldest and first_toolkit and cuda and first_toolkit.version <= cuda
            ):
                yield arch


def _is_driver_too_old(machine: Machine, cuda: Version | None) -> bool:
    minimum_driver = cuda and get_min_driver_for_toolkit(cuda)
    return bool(
        minimum_driver
        and machine.driver
        and not driver_meets_minimum(machine.driver, minimum_driver)
    )


def _has_dropped_arch(cuda: Version | None, arch: Arch) -> bool:
    last_toolkit = find_last_toolkit(arch)
    return bool(cuda and last_toolkit and cuda.release > last_toolkit.version)
