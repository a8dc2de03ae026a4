"""Solves match specs, reproducibly for builds or with the user's conda configuration."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

lazy import rattler
lazy from rattler import Channel as RattlerChannel
lazy from rattler import MatchSpec, RepoDataRecord, SparseRepoData
lazy from rattler.exceptions import InvalidMatchSpecError

from cudagate.cuda.version import Version
from cudagate.repositories.conda.config import (
    CONDA_FORGE,
    Channel,
    get_search_order,
    load_conda_config,
    resolve_channels,
)
from cudagate.repositories.conda.index import find_base_url, get_repodata_path
from cudagate.repositories.conda.package import (
    SUBDIR,
    CondaPackage,
    get_placeholder_url,
    to_rattler_record,
)
from cudagate.repositories.conda.rattler_worker import RattlerError, run_in_child
from cudagate.repositories.package_query import add_version_wildcard, split_channel
from cudagate.repositories.package_set import PackageSet, find_python_version, parse_conda_url
from cudagate.repositories.pypi.target_python import DEFAULT_GLIBC
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.text import format_list

# The target machine: no GPU, and the oldest Linux that CUDA 12.9 and 13 support.
BASELINE_VIRTUAL_PACKAGES = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}
_MAX_EXPLANATION_LINES = 25
_CUDA_SPEC_PATTERN = re.compile(r"(?P<name>__cuda\w*).*?(?=, for|$)", re.MULTILINE)
_MISSING_SPEC_PATTERN = re.compile(r"No candidates were found for (.+?)(?: \*)?\.\s*$")
_FAILED_SPEC_PATTERN = re.compile(r"(?:[├└]─ )?(\w.*?)(?: \*)? cannot be installed because")
_DEPENDENCY_PATTERN = re.compile(r"\W*(.+) would require\n[ │├└─]*(.+?)(?: \*)?, (?:for )?which")

# A channel's name, a subdir, and the path of its repodata.json.
_Index = tuple[str, str, Path]
# Filled in the child process that calls rattler.
_repodata_cache: dict[tuple[str, Path], tuple[tuple[int, int], SparseRepoData]] = {}


class UnsolvableError(CannotCheckError):
    """The channels were read successfully, but no set of their packages satisfies the specs."""

    def __init__(self, cause: str, fix: str = "", explanation: Sequence[str] = ()) -> None:
        super().__init__(cause, fix)
        self.explanation = explanation  # lines of the solver's own output

    @property
    def cuda_requirements(self) -> dict[str, str]:
        """The unsatisfied `__cuda` and `__cuda_arch` specs by name, in the solver's order."""
        specs: dict[str, str] = {}
        for match in _CUDA_SPEC_PATTERN.finditer("\n".join(self.explanation)):
            specs.setdefault(match["name"], match[0])
        return specs


def solve_environment(
    specs: Iterable[str],
    channels: Iterable[str] = (),
    *,
    virtual_packages: Mapping[str, str] | None = None,
    include: Sequence[CondaPackage] = (),
    prefer: Sequence[CondaPackage] = (),
    constraints: Iterable[str] = (),
    accept_stale: bool = True,
    subdir: str = SUBDIR,
) -> tuple[CondaPackage, ...]:
    """Return the packages of an environment that satisfies `specs`, sorted by name.

    `virtual_packages` adds or overrides virtual packages, such as `{"__cuda": "11.0"}`. Packages in
    `include` are always part of the result, replacing channel packages of the same name. Packages
    in `prefer` are chosen over other builds where they are compatible. `constraints` restrict the
    candidates. `accept_stale` allows a cached index if a server fails.
    """
    channel_names = tuple(channels)
    solved_packages = solve_with_channels(
        get_search_order(channel_names),
        [add_version_wildcard(spec) for spec in specs],
        ["Strict", "Disabled"],  # ignore channel priority only if strict fails
        virtual_packages=virtual_packages,
        include=include,
        prefer=prefer,
        constraints=[add_version_wildcard(spec) for spec in constraints],
        accept_stale=accept_stale,
        subdir=subdir,
    )
    return tuple(
        package if package in include else replace(package, channels=channel_names)
        for package in solved_packages
    )


def solve_with_channels(
    channel_order: Sequence[Channel],
    specs: Sequence[str],
    priorities: Sequence[str],
    *,
    virtual_packages: Mapping[str, str] | None = None,
    include: Sequence[CondaPackage] = (),
    prefer: Sequence[CondaPackage] = (),
    constraints: Sequence[str] = (),
    accept_stale: bool = True,
    subdir: str = SUBDIR,
) -> tuple[CondaPackage, ...]:
    """Solve `specs` like `solve_environment`, with the channels in `channel_order`.

    `priorities` lists the rattler ChannelPriority names to try in order.
    """
    requested_specs = [*specs, *(package.match_spec for package in include)]
    parsed_specs = [_convert_spec(spec, channel_order) for spec in requested_specs]
    parsed_constraints = [_convert_spec(spec, channel_order) for spec in constraints]
    all_virtual_packages = {**BASELINE_VIRTUAL_PACKAGES, **(virtual_packages or {})}
    explanation = ""
    for refresh, priority in ((False, priorities[0]), *((True, name) for name in priorities)):
        indexes = _fetch_indexes(channel_order, subdir, refresh=refresh, accept_stale=accept_stale)
        try:
            solved_packages = run_in_child(
                _run_rattler_solver,
                parsed_specs,
                indexes,
                all_virtual_packages,
                include,
                prefer,
                parsed_constraints,
                priority=priority,
            )
        except RattlerError as error:
            explanation = str(error)
            continue
        return tuple(sorted([*include, *solved_packages], key=lambda package: package.name))
    lines = explanation.removeprefix("Cannot solve the request because of: ").splitlines()
    start_index, conflict, spec = _find_conflict(lines)
    raise UnsolvableError(
        f"no environment from {format_list(channel.name for channel in channel_order)} has "
        f"{format_list(requested_specs, 12)}{conflict and f' ({conflict})'}:\n"
        + "\n".join(f"  {line}" for line in lines[start_index:][:_MAX_EXPLANATION_LINES]),
        f"relax {spec or 'those requirements'}, or add a suitable channel under `channels`",
        lines[:_MAX_EXPLANATION_LINES],
    )


def _find_conflict(lines: Sequence[str]) -> tuple[int, str, str]:
    """Return the index of the solver's line on the unsatisfied spec, a summary, and that spec.

    Earlier sections may only list builds that were ruled out, so the last section is used.
    """
    for index, line in reversed(list(enumerate(lines))):
        if match := _MISSING_SPEC_PATTERN.match(line):
            return index, f"no package matches {match[1]}", match[1]
        if match := _FAILED_SPEC_PATTERN.match(line):
            cause = _DEPENDENCY_PATTERN.match("\n".join(lines[index + 1 : index + 3]))
            detail = f": {cause[1]} needs {cause[2]}" if cause else ""
            return index, f"{match[1]} cannot be installed{detail}", match[1]
    return 0, "", ""


def search_packages(
    spec: str, channels: Iterable[str] = (), subdir: str = SUBDIR
) -> tuple[CondaPackage, ...]:
    """Return the builds that match `spec`, newest first."""
    channel_names = tuple(channels)
    channel_order = get_search_order(channel_names)
    try:
        rattler_spec = _convert_spec(add_version_wildcard(spec), channel_order)
        matches = run_in_child(
            _find_matching_packages, rattler_spec, _fetch_indexes(channel_order, subdir)
        )
    except RattlerError as error:
        raise CannotCheckError(
            f"the channels' records of {spec} cannot be read: {error}", "reindex that channel"
        ) from None
    return tuple(replace(package, channels=channel_names) for package in matches)


def _convert_spec(spec: str, channel_order: Sequence[Channel]) -> str:
    channel_name, separator, package_spec = spec.partition("::")
    if separator and channel_name not in [channel.name for channel in channel_order]:
        raise UsageError(
            f"the requirement {package_spec!r} specifies a channel that is not listed",
            "add the channel under `channels`, and write NAME::PACKAGE",
        )
    rattler_spec = f"{get_placeholder_url(channel_name)}::{package_spec}" if separator else spec
    try:
        MatchSpec(rattler_spec)
    except InvalidMatchSpecError as error:
        raise UsageError(
            f"{spec!r} is not a conda requirement: {error}", "use a value such as `numpy >=1.16,<2`"
        ) from None
    return rattler_spec


def _fetch_indexes(
    channel_order: Sequence[Channel],
    subdir: str,
    *,
    refresh: bool = False,
    accept_stale: bool = True,
) -> list[_Index]:
    indexes = []
    for channel in channel_order:
        paths = {
            subdir_name: get_repodata_path(
                channel, subdir_name, refresh=refresh, accept_stale=accept_stale
            )
            for subdir_name in (subdir, "noarch")
        }
        if not any(paths.values()):
            raise CannotCheckError(
                f"there is no conda channel {channel.name!r}: it has no {subdir}/repodata.json",
                "check the channel name, your .condarc and, for a private channel, your "
                "credentials",
            )
        indexes += [
            (channel.name, subdir_name, path.absolute())
            for subdir_name, path in paths.items()
            if path
        ]
    return indexes


def _open_repodata(name: str, subdir: str, path: Path) -> SparseRepoData:
    status = path.stat()
    file_identity = (status.st_ino, status.st_mtime_ns)
    cache_entry = _repodata_cache.get((name, path))
    if not cache_entry or cache_entry[0] != file_identity:
        try:
            repodata = rattler.SparseRepoData(
                rattler.Channel(get_placeholder_url(name)), subdir, path
            )
        except OSError as error:
            raise CannotCheckError(
                f"{path}, the index of the channel {name}, is corrupt: {error}",
                "delete the file if it is in the cache; otherwise reindex that channel",
            ) from None
        cache_entry = _repodata_cache[name, path] = (file_identity, repodata)
    return cache_entry[1]


async def _find_matching_packages(spec: str, indexes: Sequence[_Index]) -> list[CondaPackage]:
    match_specs = [MatchSpec(spec)]
    records = [
        candidate
        for index in indexes
        for candidate in _open_repodata(*index).load_matching_records(match_specs)
    ]
    records.sort(key=lambda record: (record.version, record.build_number), reverse=True)
    return [_convert_record(record, indexes) for record in records if record.sha256]


async def _run_rattler_solver(
    specs: Sequence[str],
    indexes: Sequence[_Index],
    virtual_versions: Mapping[str, str],
    include: Sequence[CondaPackage],
    prefer: Sequence[CondaPackage],
    constraints: Sequence[str],
    *,
    priority: str,
) -> list[CondaPackage]:
    """Return the solved packages, except those in `include`."""

    def make_virtual_package(
        name: str, version: str, build: str = "0"
    ) -> rattler.GenericVirtualPackage:
        return rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
        )

    virtual_packages = [
        make_virtual_package(name, version) for name, version in virtual_versions.items()
    ]
    cpu = "aarch64" if any(subdir == "linux-aarch64" for _, subdir, _ in indexes) else "x86_64"
    pinned_records = [to_rattler_record(package) for package in include]
    # rattler only loads records reachable from the specs, so add these dependencies too.
    dependency_specs = [spec for package in include for spec in package.depends]
    included_names = {package.name for package in include}
    records = await rattler.solve_with_sparse_repodata(
        [rattler.MatchSpec(spec) for spec in (*specs, *dependency_specs)],
        [_open_repodata(*index) for index in indexes],
        locked_packages=[
            to_rattler_record(package) for package in prefer if package.name not in included_names
        ],
        constraints=[rattler.MatchSpec(spec) for spec in constraints],
        pinned_packages=pinned_records,
        additional_packages=pinned_records,
        virtual_packages=[*virtual_packages, make_virtual_package("__archspec", "1", cpu)],
        channel_priority=rattler.ChannelPriority[priority],
    )
    pinned_names = {record.name.normalized for record in pinned_records}
    return [
        _convert_record(record, indexes)
        for record in records
        if record.name.normalized not in pinned_names
    ]


def _convert_record(record: RepoDataRecord, indexes: Sequence[_Index]) -> CondaPackage:
    channel_url = str(record.channel)
    names_by_url = {
        RattlerChannel(get_placeholder_url(name)).base_url: name for name, *_ in indexes
    }
    path = record.url.removeprefix(channel_url)
    subdirs = (subdir for _, subdir, _ in indexes if path == f"{subdir}/{record.file_name}")
    subdir = next(subdirs, None)
    return CondaPackage.from_repodata(
        json.loads(record.to_json()),
        channel=names_by_url[channel_url],
        subdir=subdir or record.subdir,
        filename=record.file_name,
        is_relocated=subdir is None,
    )


def _get_package_url(package: CondaPackage, channel: Channel) -> str:
    base_url = package.is_relocated and find_base_url(channel, package.subdir)
    return f"{base_url or f'{channel.urls[0]}/{package.subdir}'}/{package.filename}"


_PRIORITIES = {"strict": "Strict", "disabled": "VersionFirst", "false": "VersionFirst"}
_ANY_KERNEL = "99"  # machine descriptions have no kernel version


def solve_conda(
    specs: Iterable[str],
    channels: Iterable[str] = (),
    *,
    cuda: Version | None,
    glibc: Version | None = None,
    virtual: Mapping[str, str] | None = None,
    constraints: Iterable[str] = (),
) -> PackageSet:
    """Solve `specs` for a machine whose driver reports `cuda`, without downloading packages.

    If `channels` is empty, the channels in .condarc are searched. Raise UnsolvableError on a
    conflict.
    """
    config, channel_order = load_conda_config(), _ChannelOrder()
    for channel_name in list(channels) or config.channels or [CONDA_FORGE]:
        channel_order.add_channel(channel_name)
    requested_specs = [channel_order.normalize_spec(spec) for spec in specs]
    all_constraints = [
        channel_order.normalize_spec(spec) for spec in (*constraints, *config.pinned_packages)
    ]
    glibc = glibc or DEFAULT_GLIBC
    virtual_packages = {"__glibc": str(glibc), "__linux": _ANY_KERNEL}
    virtual_packages |= {**({"__cuda": str(cuda)} if cuda else {}), **(virtual or {})}
    solved_packages = solve_with_channels(
        channel_order.channels,
        requested_specs,
        [_PRIORITIES.get(config.channel_priority, "Flexible")],
        virtual_packages=virtual_packages,
        constraints=all_constraints,
        accept_stale=False,
    )
    channels_by_name = {channel.name: channel for channel in channel_order.channels}
    builds = tuple(
        parse_conda_url(
            _get_package_url(package, channels_by_name[package.channel]),
            sha256=package.sha256,
            size=package.size or None,
            depends=package.depends,
            constrains=package.constrains,
        )
        for package in solved_packages
    )
    return PackageSet(builds=builds, python=find_python_version(builds), glibc=glibc)


class _ChannelOrder:
    """Channels in priority order.

    Different URLs can have the same name, so duplicate names get a numeric suffix.
    """

    def __init__(self) -> None:
        self.channels: list[Channel] = []

    def add_channel(self, channel_name: str) -> list[Channel]:
        return [self._register_channel(channel) for channel in resolve_channels(channel_name)]

    def normalize_spec(self, spec: str) -> str:
        """Return `spec` with its channel replaced by the registered name.

        A new channel is added first.
        """
        channel_name, package_spec = split_channel(spec)
        members = self.add_channel(channel_name) if channel_name else []
        return f"{members[0].name}::{package_spec}" if len(members) == 1 else package_spec

    def _register_channel(self, channel: Channel) -> Channel:
        for registered_channel in self.channels:
            if not set(registered_channel.urls).isdisjoint(channel.urls):
                return registered_channel
        if any(registered_channel.name == channel.name for registered_channel in self.channels):
            channel = replace(channel, name=f"{channel.name}-{len(self.channels) + 1}")
        self.channels.append(channel)
        return channel
