"""Parses poetry.lock, which records file names and hashes; their URLs come from the index."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from cudagate.lockfiles.model import (
    InstallOptions,
    LockContents,
    check_package_count,
    get_nested,
    normalize_names,
    read_project_setting,
    rewrite_extra_markers,
    select_for_best_python,
)
from cudagate.repositories.candidates import PublishedBuild, SourceAddress
from cudagate.repositories.package_set import (
    PackageSet,
    SourceKind,
    SourcePackage,
    parse_wheel_url,
    resolve_location,
)
from cudagate.repositories.pypi.index import PipIndex
from cudagate.repositories.pypi.listings import fetch_listings, get_primary_index_url
from cudagate.repositories.pypi.pylock import build_package_set, select_wheel_or_source
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.util.errors import CannotCheckError


class _PoetryFile(msgspec.Struct):
    file: str
    hash: str = ""

    @property
    def sha256(self) -> str | None:
        return self.hash.removeprefix("sha256:") if self.hash.startswith("sha256:") else None


class _PoetrySource(msgspec.Struct):
    type: str = "legacy"
    url: str = ""


class _PoetryDependency(msgspec.Struct):
    version: str = "*"
    markers: str = ""
    # Only in pyproject.toml:
    platform: str = ""
    python: str = ""
    optional: bool = False


_Edges = dict[str, str | _PoetryDependency | list[_PoetryDependency]]


def _iter_dependencies(edges: _Edges) -> Iterator[tuple[str, _PoetryDependency]]:
    for name, value in edges.items():
        for edge in value if isinstance(value, list) else [value]:
            yield (
                canonicalize_name(name),
                _PoetryDependency(edge) if isinstance(edge, str) else edge,
            )


class _PoetryPackage(msgspec.Struct, eq=False):
    name: str
    version: str
    optional: bool = False
    groups: list[str] | None = None  # from lock-version 2.1 on, as are the markers
    markers: str | dict[str, str] = ""
    files: list[_PoetryFile] = []
    source: _PoetrySource = msgspec.field(default_factory=_PoetrySource)
    dependencies: _Edges = {}


class _Metadata(msgspec.Struct, rename="kebab"):
    python_versions: str = "*"
    lock_version: str = "1.0"
    files: dict[str, list[_PoetryFile]] = {}  # used by lock-version 1


class _PoetryLock(msgspec.Struct):
    metadata: _Metadata
    package: list[_PoetryPackage] = []
    extras: dict[str, list[str]] = {}


def read_poetry_lock(document: object, directory: Path, options: InstallOptions) -> LockContents:
    lock = msgspec.convert(document, _PoetryLock)
    if (version := lock.metadata.lock_version).partition(".")[0] not in ("1", "2"):
        raise ValueError(f"lock-version is {version}, expected 1.x or 2.x")
    check_package_count(lock.package)
    for package in lock.package:
        package.files = package.files or lock.metadata.files.get(package.name, [])
        package.name = canonicalize_name(package.name)
    locked_groups = normalize_names(
        group for package in lock.package for group in package.groups or ()
    )
    declared_groups = {} if locked_groups else _read_declared_groups(directory)
    all_groups = locked_groups or frozenset(declared_groups)
    groups = options.groups | (all_groups - _read_optional_groups(directory))
    indexes: dict[str, str] = {}

    def select_packages(host: WheelHost) -> PackageSet:
        if locked_groups:
            packages = [
                entry
                for entry in lock.package
                if _is_installed(entry, host, groups, options.extras)
            ]
        else:
            roots = [
                edge
                for name in groups
                for edge in _iter_dependencies(declared_groups.get(name, {}))
            ]
            packages = _traverse_legacy_lock(
                lock, host, options.extras, roots if declared_groups else None
            )
        indexes.update(
            {entry.name: entry.source.url for entry in packages if entry.source.type == "legacy"}
        )
        return build_package_set(
            [_select_file(package, host, directory) for package in packages], host
        )

    package_set = select_for_best_python(
        select_packages, _convert_to_pep_440(lock.metadata.python_versions), options, directory
    )
    return LockContents(
        format="poetry.lock",
        packages=_resolve_index_urls(package_set, indexes),
        available={"--extra": normalize_names(lock.extras), "--group": all_groups},
        selected={"--extra": options.extras, "--group": groups},
    )


def _read_optional_groups(directory: Path) -> frozenset[str]:
    groups = read_project_setting(directory, "tool", "poetry", "group")
    names = groups if isinstance(groups, dict) else ()
    return normalize_names(name for name in names if get_nested(groups, name, "optional"))


def _is_installed(
    package: _PoetryPackage, host: WheelHost, groups: Set[str], extras: Set[str]
) -> bool:
    markers = (
        package.markers if isinstance(package.markers, str) else package.markers.get(group, "")
        for group in package.groups or ()
        if canonicalize_name(group) in groups
    )
    return any(
        host.evaluate_marker(rewrite_extra_markers(marker), extras=extras) for marker in markers
    )


def _read_declared_groups(directory: Path) -> dict[str, _Edges]:
    """Read the project's direct dependencies by group, which a Poetry 1 lock does not record."""
    poetry = read_project_setting(directory, "tool", "poetry")
    if not get_nested(poetry, "dependencies"):
        return {}
    tables = {"main": poetry["dependencies"], "dev": poetry.get("dev-dependencies")}
    for name in get_nested(poetry, "group") or ():
        tables[name] = get_nested(poetry, "group", name, "dependencies")
    return {
        canonicalize_name(group): msgspec.convert(table, _Edges)
        for group, table in tables.items()
        if table
    }


def _traverse_legacy_lock(
    lock: _PoetryLock,
    host: WheelHost,
    extras: Set[str],
    roots: Sequence[tuple[str, _PoetryDependency]] | None,
) -> list[_PoetryPackage]:
    """Return the packages reachable from `roots`, which is None without a pyproject.toml.

    Before Poetry 2, only dependency edges had markers.
    """
    packages_by_name = defaultdict(list)
    for package in lock.package:
        packages_by_name[package.name].append(package)
    extra_names = normalize_names(
        re.split(r"[\s(\[]", entry)[0]
        for extra, entries in lock.extras.items()
        if canonicalize_name(extra) in extras
        for entry in entries
    )
    if roots is None:  # treat packages without dependents as roots
        dependency_names = {
            name for package in lock.package for name, _ in _iter_dependencies(package.dependencies)
        }
        roots = [
            (package.name, _PoetryDependency(f"=={package.version}", optional=package.optional))
            for package in lock.package
            if (package.name in extra_names or package.name not in dependency_names)
            and not _is_for_other_os(package)
        ]
    pending = [(name, edge) for name, edge in roots if name in extra_names or not edge.optional]
    visited: set[_PoetryPackage] = set()
    while pending:
        name, edge = pending.pop()
        if _is_edge_applicable(edge, host):
            candidates = packages_by_name[name]
            matching_packages = {
                entry
                for entry in candidates
                if len(candidates) == 1 or _is_version_allowed(edge.version, entry.version)
            }
            pending += (
                dependency
                for package in matching_packages - visited
                for dependency in _iter_dependencies(package.dependencies)
            )
            visited |= matching_packages
    return [package for package in lock.package if package in visited]


def _is_edge_applicable(edge: _PoetryDependency, host: WheelHost) -> bool:
    # The lock contains the edges of an extra only if that extra is requested.
    marker = re.sub(r"""\bextra\s*==\s*["'][^"']*["']""", 'os_name == "posix"', edge.markers)
    return (
        host.evaluate_marker(marker)
        and edge.platform in ("", "*", "linux")
        and _is_version_allowed(edge.python, host.full_version)
    )


def _is_for_other_os(package: _PoetryPackage) -> bool:
    return bool(package.files) and all(
        re.search(r"-(win|macosx)\w*\.whl$", file.file) for file in package.files
    )


def _is_version_allowed(ranges: str, version: str) -> bool:
    alternatives = _convert_to_pep_440(ranges).split("||")
    return any(
        SpecifierSet(specifier).contains(version, prereleases=True) for specifier in alternatives
    )


def _convert_to_pep_440(ranges: str) -> str:
    """Convert Poetry's `^3.9`, `~3.9`, `3.9` and `*` to PEP 440 specifiers, preserving `||`."""

    def convert_clause(match: re.Match[str]) -> str:
        operator, version = match[1] or "", match[2]
        major, minor = [*version.split("."), "0"][:2]
        if operator == "^" and major != "0":
            return f">={version},=={major}.*"
        if operator in ("^", "~"):
            return f">={version},=={major}.{minor}.*"
        if not operator and re.fullmatch(r"[0-9]+\.[0-9]+", version):
            return f"=={version}.*"
        return "" if version == "*" else f"{operator or '=='}{version}"

    pattern = r"(~=|[<>=!]=|[<>^~])?\s*([\w.*+!]+)"
    return "||".join(
        ",".join(map(convert_clause, re.finditer(pattern, part))) for part in ranges.split("||")
    )


def _select_file(
    package: _PoetryPackage, host: WheelHost, directory: Path
) -> PublishedBuild | SourcePackage:
    source_type, url = package.source.type, package.source.url
    if source_type == "git":
        return SourcePackage(package.name, package.version, SourceKind.REPOSITORY)
    if source_type == "directory":
        return SourcePackage(
            package.name, package.version, SourceKind.DIRECTORY, resolve_location(url, directory)
        )

    def get_url(file: _PoetryFile) -> str:
        return (
            resolve_location(file.file, Path("/"))
            if source_type == "legacy"
            else resolve_location(url, directory)
        )

    wheels = [
        parse_wheel_url(get_url(file), file.sha256)
        for file in package.files
        if file.file.endswith(".whl")
    ]
    archives = (
        file for file in package.files if file.file.endswith((".tar.gz", ".zip", ".tar.bz2"))
    )
    sources = (
        SourcePackage(package.name, package.version, url=get_url(file), sha256=file.sha256)
        for file in archives
    )
    return select_wheel_or_source(package.name, package.version, wheels, next(sources, None), host)


def _resolve_index_urls(package_set: PackageSet, indexes: dict[str, str]) -> PackageSet:
    packages: Sequence[PublishedBuild | SourcePackage] = (*package_set.builds, *package_set.sources)
    default_url = get_primary_index_url() if "" in indexes.values() else ""
    index_urls = {
        package.name: indexes[package.name] or default_url
        for package in packages
        if package.name in indexes
    }
    pages = fetch_listings([(PipIndex(url), name) for name, url in index_urls.items()])
    links_by_name = dict(zip(index_urls, pages, strict=True))

    def find_url(package: PublishedBuild | SourcePackage) -> str:
        if package.name not in links_by_name:
            return package.url
        for link in links_by_name[package.name]:
            if resolve_location(link.file, Path("/")) == package.url:
                return link.url
        raise CannotCheckError(
            f"{SourceAddress.from_location(index_urls[package.name])} does not list the "
            f"locked file of "
            f"{package.name} {package.version}",
            "run `poetry lock` again, or check the index",
        )

    return replace(
        package_set,
        builds=tuple(replace(package, url=find_url(package)) for package in package_set.builds),
        sources=tuple(replace(package, url=find_url(package)) for package in package_set.sources),
    )
