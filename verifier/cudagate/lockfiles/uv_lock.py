"""Parses uv.lock, a graph for all platforms, and selects what `uv sync` would install.

`uv export` is not used: it needs the complete workspace, and may build its members.
"""

from collections import defaultdict
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import msgspec

from cudagate.lockfiles.model import (
    InstallOptions,
    LockContents,
    check_package_count,
    normalize_names,
    read_project_setting,
    rewrite_extra_markers,
    select_for_best_python,
)
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.package_set import (
    PackageSet,
    SourceKind,
    SourcePackage,
    parse_wheel_url,
    resolve_location,
)
from cudagate.repositories.pypi.pylock import (
    NoWheelError,
    build_package_set,
    select_wheel_or_source,
)
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.util.http import is_url

_DIRECTORY_SOURCE_KEYS = ("editable", "virtual", "directory")


class _UvDependency(msgspec.Struct):
    name: str
    version: str | None = None
    source: dict[str, str] | None = None
    marker: str = ""
    extra: list[str] = []


class _UvFile(msgspec.Struct):
    url: str = ""
    path: str = ""
    hash: str = ""
    size: int | None = None

    @property
    def sha256(self) -> str | None:
        return self.hash.removeprefix("sha256:") if self.hash.startswith("sha256:") else None


class _UvPackage(msgspec.Struct, rename="kebab", eq=False):
    name: str
    source: dict[str, str]
    version: str = ""
    dependencies: list[_UvDependency] = []
    optional_dependencies: dict[str, list[_UvDependency]] = {}
    dev_dependencies: dict[str, list[_UvDependency]] = {}
    resolution_markers: list[str] = []
    sdist: _UvFile | None = None
    wheels: list[_UvFile] = []

    @property
    def source_directory(self) -> str | None:
        return next(
            (self.source[key] for key in _DIRECTORY_SOURCE_KEYS if key in self.source), None
        )


class _Manifest(msgspec.Struct, rename="kebab"):
    members: list[str] = []
    requirements: list[dict[str, object]] = []  # of a script
    dependency_groups: dict[
        str, list[dict[str, object]]
    ] = {}  # of a workspace with no root project


class _Conflict(msgspec.Struct):
    package: str = ""
    extra: str = ""
    group: str = ""


class _UvLock(msgspec.Struct, rename="kebab"):
    version: int
    requires_python: str
    package: list[_UvPackage]
    manifest: _Manifest = msgspec.field(default_factory=_Manifest)
    conflicts: list[list[_Conflict]] = []
    supported_markers: list[str] = []


def read_uv_lock(document: object, directory: Path, options: InstallOptions) -> LockContents:
    lock = msgspec.convert(document, _UvLock)
    if lock.version != 1:
        raise ValueError(f"the lock file version is {lock.version}, expected 1")
    check_package_count(lock.package)
    roots = [package for package in lock.package if package.source_directory == "."]
    members = [package for package in lock.package if package.name in lock.manifest.members]
    roots = roots or members
    member_names = {package.name for package in members} - {root.name for root in roots}
    roots += [package for package in members if package.name in member_names & options.members]
    if not (roots or lock.manifest.requirements or lock.manifest.dependency_groups):
        raise ValueError("the lock file is missing the project's own package, and may be truncated")
    all_groups = {
        *lock.manifest.dependency_groups,
        *(group for root in roots for group in root.dev_dependencies),
    }
    # uv needs --no-group for a default group that conflicts with a requested extra or group.
    conflicting_groups = {
        entry.group
        for conflict in lock.conflicts
        if any(item.extra in options.extras or item.group in options.groups for item in conflict)
        for entry in conflict
    }
    groups = (
        options.groups
        | (_read_default_groups(directory, all_groups) & all_groups) - conflicting_groups
    )
    enabled_extras = {
        _format_conflict_name(kind, root.name, name)
        for root in roots
        for kind, names in (("extra", options.extras), ("group", groups))
        for name in names
    } | {f"project-{len(root.name)}-{root.name}" for root in roots}
    for conflict in lock.conflicts:
        requested_names = [
            item.extra or item.group
            for item in conflict
            if item.extra in options.extras or item.group in groups
        ]
        if len(requested_names) > 1:
            raise ValueError(
                f"the lock file declares that {' and '.join(requested_names)} conflict"
            )
    root_edges = [
        _UvDependency(root.name, root.version, root.source, extra=sorted(options.extras))
        for root in roots
    ]
    root_edges += [
        edge for root in roots for name in groups for edge in root.dev_dependencies.get(name, ())
    ]
    workspace_requirements = [
        entry for name in groups for entry in lock.manifest.dependency_groups.get(name, ())
    ]
    root_edges += [
        msgspec.convert({**entry, "extra": entry.get("extras", [])}, _UvDependency)
        for entry in (*lock.manifest.requirements, *workspace_requirements)
    ]

    installed_names: set[str] = set()

    def select_packages(host: WheelHost) -> PackageSet:
        if lock.supported_markers and not any(map(host.evaluate_marker, lock.supported_markers)):
            raise NoWheelError(f"no environment in the lock file matches {host}")
        locked_packages = _find_reachable_packages(lock, root_edges, host, enabled_extras)
        installed_names.update(package.name for package in locked_packages)
        return build_package_set(
            [
                _select_file(package, host, directory)
                for package in locked_packages
                if "virtual" not in package.source
            ],
            host,
        )

    packages = select_for_best_python(select_packages, lock.requires_python, options, directory)
    return LockContents(
        format="uv.lock",
        packages=packages,
        available={
            "--extra": {extra for root in roots for extra in root.optional_dependencies},
            "--group": all_groups,
            "--package": member_names,
        },
        selected={"--extra": options.extras, "--group": groups, "--package": installed_names},
    )


def _read_default_groups(directory: Path, all_groups: Set[str]) -> Set[str]:
    setting = read_project_setting(directory, "tool", "uv", "default-groups")
    if setting == "all":
        return all_groups
    return normalize_names(["dev"] if setting is None else msgspec.convert(setting, list[str]))


def _format_conflict_name(kind: str, package: str, name: str) -> str:
    """Return the name that uv's markers use for a conflicting extra or group."""
    return f"{kind}-{len(package)}-{package}-{name}"


def _find_reachable_packages(
    lock: _UvLock, root_edges: list[_UvDependency], host: WheelHost, enabled_extras: Set[str]
) -> list[_UvPackage]:
    """Return the packages reachable from `root_edges` on `host`.

    An edge that enables a conflicting extra restarts the traversal, since that affects the edges
    already visited.
    """
    packages_by_name = defaultdict(list)
    for package in lock.package:
        packages_by_name[package.name].append(package)
    conflicting_extras = {
        _format_conflict_name("extra", item.package, item.extra)
        for conflict in lock.conflicts
        for item in conflict
    }
    pending, visited, active_extras = (
        list(root_edges),
        set[tuple[_UvPackage, str]](),
        set(enabled_extras),
    )
    while pending:
        edge = pending.pop()
        requested_extras = {
            _format_conflict_name("extra", edge.name, extra) for extra in edge.extra
        } & conflicting_extras
        if not host.evaluate_marker(
            rewrite_extra_markers(edge.marker), extras=active_extras | requested_extras
        ):
            continue
        if requested_extras - active_extras:
            pending, visited, active_extras = (
                list(root_edges),
                set(),
                active_extras | requested_extras,
            )
            continue
        package = _resolve_edge(edge, packages_by_name[edge.name], host, active_extras)
        for extra in ("", *edge.extra):
            if (package, extra) not in visited:
                visited.add((package, extra))
                pending += (
                    package.optional_dependencies.get(extra, ()) if extra else package.dependencies
                )
    return [package for package in lock.package if (package, "") in visited]


def _resolve_edge(
    edge: _UvDependency, candidates: list[_UvPackage], host: WheelHost, active_extras: Set[str]
) -> _UvPackage:
    matches = [
        package
        for package in candidates
        if edge.version in (None, package.version) and edge.source in (None, package.source)
    ]
    if len(matches) > 1:  # a script's requirement names no version
        matches = [
            package
            for package in matches
            if any(
                host.evaluate_marker(rewrite_extra_markers(marker), extras=active_extras)
                for marker in package.resolution_markers
            )
        ]
    if len(matches) != 1:
        raise ValueError(
            f"the lock file requires {edge.name}, and lists {len(matches) or 'no'} such packages"
        )
    return matches[0]


def _select_file(
    package: _UvPackage, host: WheelHost, directory: Path
) -> PublishedBuild | SourcePackage:
    if package.source_directory is not None:
        return SourcePackage(
            package.name,
            package.version,
            SourceKind.DIRECTORY,
            resolve_location(package.source_directory, directory),
        )
    if "git" in package.source:
        return SourcePackage(package.name, package.version, SourceKind.REPOSITORY)
    registry = package.source.get("registry", "")

    def get_url(file: _UvFile) -> str:
        if file.path and not is_url(registry):
            return resolve_location(file.path, directory / registry)
        return resolve_location(
            file.url or package.source.get("url") or package.source.get("path", ""), directory
        )

    wheels = [parse_wheel_url(get_url(file), file.sha256, file.size) for file in package.wheels]
    if not registry:  # a requirement on one file installs it, whatever its variant
        wheels = [replace(wheel, variant_priority=1) for wheel in wheels]
    source = None
    if sdist := package.sdist:
        source = SourcePackage(
            package.name, package.version, url=get_url(sdist), sha256=sdist.sha256
        )
    return select_wheel_or_source(package.name, package.version, wheels, source, host)
