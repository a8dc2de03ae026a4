"""Resolves requirements to the packages that pip would install, and classifies source packages.

uv runs with builds disabled, so this module reads and adds the requirements of source packages.
"""

import os
import re
import tarfile
import tomllib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from email.parser import HeaderParser
from functools import cache, partial
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion
from packaging.version import Version as PipVersion

from cudagate.lockfiles.model import PipRequest, get_nested, normalize_names
from cudagate.packages.inventory import UnreadableArtifact
from cudagate.repositories.package_reader import BuildReader
from cudagate.repositories.package_set import (
    PackageSet,
    SourceKind,
    SourcePackage,
    get_pip_tls_verify,
)
from cudagate.repositories.pypi.solve import ProjectFiles, solve_for_host
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.util import http
from cudagate.util.cache import RecordCache, create_scratch_directory
from cudagate.util.errors import CannotCheckError
from cudagate.util.text import format_byte_size

MAX_ARCHIVE_SIZE = 200_000_000
MAX_MEMBERS = 200_000
_MAX_MEMBER_SIZE = 1 << 20
_DEVICE_OR_BINARY = re.compile(r"\.(cu|cuh|ptx|cubin|fatbin|so(\.[0-9.]+)?)$")
_BUILD_FILES = ("setup.py", "build.py", "CMakeLists.txt", "meson.build", "Cargo.toml", "Makefile")
# wheel-stub is the backend of NVIDIA's placeholders, which download the real wheel.
_CUDA_KEYWORDS = re.compile(r"(?i)cuda|nvcc|nvidia|cpp_extension|wheel.stub")
_SKIPPED_DIRECTORIES = (
    "node_modules",
    "site-packages",
    "conda-meta",
    "build",
    "dist",
    "__pycache__",
)

_Member = tuple[str, Callable[[], bytes]]


@dataclass(frozen=True)
class SourceReview:
    cuda_reason: str = ""  # why it may contain CUDA code; empty if it cannot
    requirements: tuple[str, ...] | None = None  # None if known only after a build
    name: str = ""  # the project name, if declared


_REVIEW_CACHE = RecordCache("sources", SourceReview, revision=2)


def review_source(source: SourcePackage) -> SourceReview:
    """Scan `source` for CUDA code and read its requirements, without running any of it.

    Raises CannotCheckError on a server error.
    """
    if not source.url:
        return SourceReview("cudagate cannot read the source before the build")
    subdirectory = "".join(
        parse_qs(source.url.partition("#")[2]).get("subdirectory", [])[:1]
    ).strip("/")
    if (path := http.get_local_path(source.url)) and not os.path.exists(path):
        return SourceReview(f"{path} does not exist")
    if path and path.is_dir():
        return _review_members(_iter_directory_members(path / subdirectory))
    if source.sha256 and (cached_review := _REVIEW_CACHE.get(source.sha256 + subdirectory)):
        return cached_review
    with create_scratch_directory() as directory:
        try:
            sha256 = _download_archive(source, archive := directory / "source")
            review = _review_members(
                _filter_by_directory(subdirectory, _iter_archive_members(archive))
            )
        except _TooLargeError:
            return SourceReview(f"the archive is larger than {format_byte_size(MAX_ARCHIVE_SIZE)}")
        except tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError:
            return SourceReview("that archive cannot be read")
    _REVIEW_CACHE.put(sha256 + subdirectory, review)
    return review


class _TooLargeError(Exception):
    pass


def _download_archive(source: SourcePackage, target: Path) -> str:
    remaining_bytes = MAX_ARCHIVE_SIZE

    def count_bytes(byte_count: int) -> None:
        nonlocal remaining_bytes
        if (remaining_bytes := remaining_bytes - byte_count) < 0:
            raise _TooLargeError

    tls_verify = get_pip_tls_verify(source.url)
    return http.download_file(
        source.url, target, source.sha256, advance=count_bytes, verify=tls_verify
    )


def _iter_directory_members(root: Path) -> Iterator[_Member]:
    def read_member(path: Path) -> bytes:
        with path.open("rb") as stream:
            return stream.read(_MAX_MEMBER_SIZE)

    for directory, subdirectories, names in os.walk(root):
        if directory != str(root) and ("pyvenv.cfg" in names or "conda-meta" in subdirectories):
            subdirectories.clear()
            continue
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and name not in _SKIPPED_DIRECTORIES
        ]
        for path in filter(os.path.isfile, (Path(directory, name) for name in names)):
            yield str(path.relative_to(root)), partial(read_member, path)


def _iter_archive_members(archive: Path) -> Iterator[_Member]:
    """Yield the members of `archive`, with paths relative to its single top-level directory."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for name in zip_file.namelist():
                yield name.partition("/")[2], lambda: zip_file.open(name).read(_MAX_MEMBER_SIZE)  # noqa: B023
        return
    with tarfile.open(archive, "r|*") as tar:
        for member in tar:
            if member.offset + member.size > 10 * MAX_ARCHIVE_SIZE:
                raise _TooLargeError
            if member.isfile() and (stream := tar.extractfile(member)):
                yield member.name.partition("/")[2], partial(stream.read, _MAX_MEMBER_SIZE)


def _filter_by_directory(directory: str, members: Iterator[_Member]) -> Iterator[_Member]:
    prefix = f"{directory}/" if directory else ""
    return (
        (path.removeprefix(prefix), read_member)
        for path, read_member in members
        if path.startswith(prefix)
    )


def _review_members(members: Iterator[_Member]) -> SourceReview:
    cuda_reason, texts = "", {}
    for index, (path, read_member) in enumerate(members):
        name = path.rpartition("/")[2]
        if index >= MAX_MEMBERS:
            return SourceReview(f"the archive has more than {MAX_MEMBERS:,} files")
        if _DEVICE_OR_BINARY.search(name):
            cuda_reason = cuda_reason or f"the archive contains {name}"
        elif name in _BUILD_FILES and (path == name or name != "Makefile"):
            cuda_reason = cuda_reason or _describe_cuda_keyword(
                name, read_member().decode(errors="replace")
            )
        elif path in ("pyproject.toml", "PKG-INFO"):
            texts[path] = read_member().decode("utf-8-sig", "replace")
        elif egg_match := re.fullmatch(r"([^/]+/)?[^/]+\.egg-info/(PKG-INFO|requires\.txt)", path):
            texts[f"egg/{egg_match[2]}"] = read_member().decode(errors="replace")
    try:
        project = tomllib.loads(texts.get("pyproject.toml", ""))
    except tomllib.TOMLDecodeError, RecursionError:
        return SourceReview("pyproject.toml is not valid TOML")
    cuda_reason = cuda_reason or _describe_cuda_keyword(
        "pyproject.toml", str(project.get("build-system"))
    )
    name = get_nested(project, "project", "name") or get_nested(project, "tool", "poetry", "name")
    name = name or HeaderParser().parsestr(texts.get("PKG-INFO", "")).get("Name", "")
    requirements = _extract_requirements(project.get("project"), texts)
    return SourceReview(cuda_reason, requirements, canonicalize_name(str(name)))


def _describe_cuda_keyword(name: str, text: str) -> str:
    return f"its {name} mentions {match[0]}" if (match := _CUDA_KEYWORDS.search(text)) else ""


def _extract_requirements(project: object, texts: dict[str, str]) -> tuple[str, ...] | None:
    if isinstance(project, dict) and "dependencies'" not in str(project.get("dynamic")):
        extras = get_nested(project, "optional-dependencies")
        groups = {
            "": project.get("dependencies", []),
            **(extras if isinstance(extras, dict) else {}),
        }
        if all(isinstance(lines, list) for lines in groups.values()):
            return tuple(
                _add_extra_marker(str(line), extra)
                for extra, lines in groups.items()
                for line in lines
            )
    if requires_dist := HeaderParser().parsestr(texts.get("PKG-INFO", "")).get_all("Requires-Dist"):
        return tuple(map(str, requires_dist))
    if "egg/PKG-INFO" in texts:
        return tuple(_parse_egg_requires(texts.get("egg/requires.txt", "")))
    # Since version 2.2, metadata declares which fields a build may change.
    is_final = re.search(r"(?m)^Metadata-Version: 2\.[2-9]", pkg_info := texts.get("PKG-INFO", ""))
    return () if is_final and not re.search("(?im)^Dynamic: requires-dist", pkg_info) else None


def _parse_egg_requires(text: str) -> Iterator[str]:
    extra, marker = "", ""
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
        else:
            yield _add_extra_marker(f"{line} ; {marker}" if marker else line, extra)


def _add_extra_marker(requirement: str, extra: str) -> str:
    if not extra:
        return requirement
    specifier, _, marker = requirement.partition(";")
    return f"{specifier} ; {f'({marker}) and ' * bool(marker)}extra == {extra!r}"


_MAX_ITERATIONS = 50


def solve_pip_request(
    request: PipRequest,
    host: WheelHost,
    reader: BuildReader,
    installed_names: Set[str] = frozenset(),
) -> PackageSet:
    """Solve `request` for `host`, omitting the packages in `installed_names`."""
    return _PipSolver(request, host, reader).solve_request(installed_names)


def find_upgradable(
    request: PipRequest, host: WheelHost, installed_versions: Mapping[str, str]
) -> list[str]:
    """Return the names in `installed_versions` that `request` lists and that have a newer wheel."""
    requirements = list(_filter_requirements(request.requirements, host))
    constraints = [*requirements, *_filter_requirements(request.constraints, host)]
    names = sorted(installed_versions.keys() & {requirement.name for requirement in requirements})
    upgradable_names = []
    for name, files in zip(names, request.sources.list_project_files(names, host), strict=True):
        versions = _merge_specifiers(name, constraints, request).filter(files.get_usable_versions())
        with suppress(InvalidVersion):  # pip cannot compare it either
            if any(version > PipVersion(installed_versions[name]) for version in versions):
                upgradable_names.append(name)
    return upgradable_names


class _PipSolver:
    def __init__(self, request: PipRequest, host: WheelHost, reader: BuildReader) -> None:
        self._request, self._host, self._reader = request, host, reader
        self._review_source = cache(review_source)
        self._requested = list(_filter_requirements(request.requirements, host))
        self._constraints = list(_filter_requirements(request.constraints, host))

    def solve_request(self, installed_names: Set[str]) -> PackageSet:
        """Solve repeatedly, adding discovered requirements, until a fixed point is reached."""
        request, sources = self._request, self._collect_source_packages()
        wheel_requires: list[Requirement] = []
        prerelease_names: set[str] = set()
        for _ in range(_MAX_ITERATIONS):
            resolved_sources, requirements = self._resolve_sources(sources, wheel_requires)
            solution = solve_for_host(
                self._host,
                [
                    str(requirement)
                    for requirement in requirements
                    if requirement.name not in sources
                ],
                request.sources,
                [*request.constraints, *(f"{name}>=0.dev0" for name in sorted(prerelease_names))],
                provided_names=[*installed_names, *filter(_is_package_name, sources)],
                hashes=request.hashes,
            )
            dependencies = self._collect_wheel_requirements(solution, requirements)
            source_builds = solution.sources or self._find_source_builds(
                solution, [*requirements, *dependencies]
            )
            new_sources = {
                source.name: source for source in source_builds if source.name not in sources
            }
            sources |= new_sources
            new_requires = [
                requirement
                for requirement in dependencies
                if requirement.name in sources and requirement not in wheel_requires
            ]
            wheel_requires += new_requires
            # pip allows a dependency's pre-releases if a wheel's specifier for it names one.
            new_prerelease_names = {
                requirement.name
                for requirement in dependencies
                if requirement.specifier.prereleases
            }
            new_prerelease_names -= prerelease_names | {
                requirement.name for requirement in self._requested
            }
            prerelease_names |= new_prerelease_names
            if not (new_sources or new_requires or new_prerelease_names):
                _verify_hashes(solution, request.hashes)
                return replace(solution, sources=resolved_sources)
        raise _make_convergence_error()

    def _collect_source_packages(self) -> dict[str, SourcePackage]:
        sources: dict[str, SourcePackage] = {}
        for source, marker in self._request.source_packages:
            if any(_filter_requirements([f"any ; {marker}" if marker else "any"], self._host)):
                name = self._review_source(source).name or source.name
                previous_extras = sources.get(name, source).extras
                sources[name] = replace(source, name=name, extras=source.extras | previous_extras)
        for requirement in self._requested:
            if self._request.must_build(requirement.name) and not requirement.url:
                sources.setdefault(requirement.name, SourcePackage(requirement.name))
        return sources

    def _resolve_sources(
        self, sources: Mapping[str, SourcePackage], wheel_requires: Sequence[Requirement]
    ) -> tuple[tuple[SourcePackage, ...], list[Requirement]]:
        """Return the resolved `sources`, and the requirements of the file and of `sources`."""
        requirements = self._requested
        for _ in range(_MAX_ITERATIONS):
            constraints = [*requirements, *wheel_requires, *self._constraints]
            resolved_sources = tuple(
                self._locate_archive(source, constraints) for source in sources.values()
            )
            previous_requirements, requirements = requirements, list(self._requested)
            for source in resolved_sources:
                extras = (
                    normalize_names(requirement.extras)
                    for requirement in constraints
                    if requirement.name == source.name
                )
                texts = self._review_source(source).requirements or ()
                requirements += _filter_requirements(
                    texts, self._host, source.extras.union(*extras)
                )
            if requirements == previous_requirements:
                return resolved_sources, requirements
        raise _make_convergence_error()

    def _locate_archive(
        self, source: SourcePackage, constraints: Sequence[Requirement]
    ) -> SourcePackage:
        """Select the newest source archive on the index that `constraints` allow for `source`."""
        if source.url or source.kind is not SourceKind.ARCHIVE:
            return source
        (files,) = self._list_files([source.name])
        archives = files.find_source_archives()
        specifiers = _merge_specifiers(source.name, constraints, self._request)
        if not (version := max(specifiers.filter(archives), default=None)):
            return source
        link = archives[version]
        return replace(source, version=str(version), url=link.url, sha256=link.hashes.get("sha256"))

    def _collect_wheel_requirements(
        self, solution: PackageSet, requirements: Sequence[Requirement]
    ) -> list[Requirement]:
        """Return the requirements of the wheels in `solution`, including requested extras."""
        candidates, requires_by_name = solution.download_candidates, {}
        for candidate, summary in zip(
            candidates, self._reader.read_summaries(candidates), strict=True
        ):
            cached_analysis = summary or self._reader.analyze_fully(*candidate)
            if not isinstance(cached_analysis, UnreadableArtifact) and (
                wheel := cached_analysis.analysis.inventory.wheel
            ):
                requires_by_name[candidate.build.name] = wheel.requires_dist
        dependencies: list[Requirement] = []
        pending, visited = list(requirements), set[tuple[str, frozenset[str]]]()
        while pending:
            requirement = pending.pop()
            if (key := (requirement.name, normalize_names(requirement.extras))) not in visited:
                visited.add(key)
                active_requirements = list(
                    _filter_requirements(
                        requires_by_name.get(requirement.name, ()), self._host, key[1], lenient=True
                    )
                )
                dependencies += active_requirements
                pending += active_requirements
        return dependencies

    def _find_source_builds(
        self, solution: PackageSet, dependencies: Sequence[Requirement]
    ) -> list[SourcePackage]:
        """Return the packages that pip would build from source where uv selected a wheel.

        uv falls back to an older release that has a wheel; pip builds the newest release.
        """
        request, constraints = self._request, defaultdict(list)
        for requirement in (*dependencies, *self._constraints):
            constraints[requirement.name].append(requirement)
        url_names = {requirement.name for requirement in dependencies if requirement.url}
        builds = [
            build
            for build in solution.builds
            if build.name not in url_names and request.may_build(build.name)
        ]
        source_builds = []
        for build, files in zip(
            builds, self._list_files([build.name for build in builds]), strict=True
        ):
            version = PipVersion(build.version)
            specifiers = _merge_specifiers(build.name, constraints[build.name], request)
            allowed_versions = specifiers.filter([version, *files.find_source_archives()])
            newest_version = max(allowed_versions, default=version)
            is_newer = newest_version > version and not request.prefers_wheels
            if request.must_build(build.name) or (
                is_newer and not files.has_wheel_for(newest_version)
            ):
                source_builds.append(SourcePackage(build.name))
        return source_builds

    def _list_files(self, names: Sequence[str]) -> list[ProjectFiles]:
        return self._request.sources.list_project_files(names, self._host)


def _make_convergence_error() -> CannotCheckError:
    return CannotCheckError(
        "the requirements of the source packages do not converge",
        "lock the file with `uv pip compile` or pip-compile, and check the result",
    )


def _is_package_name(text: str) -> bool:
    return text[:1].isalnum() and text.replace("-", "").isalnum() and text.isascii()


def _filter_requirements(
    texts: Iterable[str], host: WheelHost, extras: Set[str] = frozenset(), *, lenient: bool = False
) -> Iterator[Requirement]:
    """Yield the requirements in `texts` whose markers match `host`.

    With `lenient`, skip malformed ones, since uv repairs some in the metadata of old wheels.
    """
    for text in texts:
        try:
            requirement = Requirement(text)
            marker = str(requirement.marker or "")
            applies = any(host.evaluate_marker(marker, extra=extra) for extra in ("", *extras))
        except InvalidRequirement, ValueError:
            if lenient:
                continue
            raise CannotCheckError(f"the requirement {text[:100]!r} cannot be evaluated") from None
        if applies:
            requirement.name, requirement.marker = canonicalize_name(requirement.name), None
            yield requirement


def _merge_specifiers(
    name: str, constraints: Sequence[Requirement], request: PipRequest
) -> SpecifierSet:
    specifiers = ",".join(
        str(requirement.specifier) for requirement in constraints if requirement.name == name
    )
    return SpecifierSet(specifiers, prereleases=request.sources.allows_prereleases(name))


def _verify_hashes(solution: PackageSet, hashes: Mapping[str, Set[str]]) -> None:
    for build in solution.builds:
        if build.name in hashes and build.sha256 and build.sha256 not in hashes[build.name]:
            raise CannotCheckError(
                f"the index lists {build.file} with sha256 {build.sha256}, "
                "which is not among the --hash values for it",
                "pass the --python that the file was compiled for, or compile it again",
            )
