"""Solves pip requirements with uv, without building, and selects the files that pip would.

uv uses the first source that has the release, ignores the upper bound of Requires-Python and the
--hash values, and supports only some glibc versions.
"""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename
from packaging.version import Version as PipVersion
lazy from uv import find_uv_bin

from cudagate.cuda.version import Version
from cudagate.packages.compatibility import is_free_threaded
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.repositories.candidates import PublishedBuild, inherit_credentials, to_url
from cudagate.repositories.conda.solve import UnsolvableError
from cudagate.repositories.package_set import PackageSet, SourcePackage, parse_python_location
from cudagate.repositories.pypi.download import get_pip_settings, get_pypi_url, is_enabled
from cudagate.repositories.pypi.index import FileLink, PipIndex, parse_wheel_link
from cudagate.repositories.pypi.listings import FileListings
from cudagate.repositories.pypi.pylock import Pylock, build_package_set
from cudagate.repositories.pypi.target_python import DEFAULT_GLIBC, WheelHost
from cudagate.repositories.pypi.variants import filter_selectable_wheels
from cudagate.util import http
from cudagate.util.cache import create_scratch_directory, get_cache_directory
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.text import format_list


@dataclass(frozen=True)
class ProjectFiles:
    """The files that the package sources list for one project, as seen by pip on `host`."""

    name: str
    links: Sequence[FileLink]
    host: WheelHost
    uploaded_prior_to: datetime | None = None

    def select_pip_wheel(self, uv_wheel: PublishedBuild, hashes: Set[str]) -> PublishedBuild | None:
        """Return the wheel that pip selects for the release of `uv_wheel`.

        Return None if pip skips that release.
        """
        version = PipVersion(uv_wheel.version)
        candidates = self._parse_wheels(
            link for link in self.links if _get_wheel_version(link) == version
        )
        if not candidates:
            return self.host.select_best_wheel([uv_wheel])
        # A yanked file is only selected for an exact pin, in which case uv selected one too.
        candidates = [wheel for wheel in candidates if not wheel.withdrawn] or candidates
        if allowed_wheels := self._parse_wheels(
            file_link for file_link in self.links if file_link.hashes.get("sha256") in hashes
        ):
            if version.local and not any(wheel in allowed_wheels for wheel in candidates):
                return None  # `==1.0` also matches 1.0+cu128; the hashes disambiguate
            candidates = [wheel for wheel in candidates if wheel in allowed_wheels] or candidates
        best_wheel = self._select_best_wheel(candidates)
        is_same_wheel = best_wheel and (
            best_wheel.url == uv_wheel.url or (best_wheel.sha256 or "?") == uv_wheel.sha256
        )
        return uv_wheel if is_same_wheel else best_wheel

    def select_release_wheel(self, version: PipVersion) -> PublishedBuild | None:
        """Return the preferred wheel of `version`, or None if the host supports none."""
        wheels = self._parse_wheels(
            link for link in self.links if _get_wheel_version(link) == version
        )
        return self.host.select_best_wheel([w for w in wheels if not w.withdrawn] or wheels)

    def has_wheel_for(self, version: PipVersion) -> bool:
        releases = ((link, _get_wheel_version(link)) for link in self.links if link.yanked is None)
        matching_links = (
            link
            for link, release in releases
            if release and _parse_version(release.public) == version
        )
        return bool(self._select_best_wheel(self._parse_wheels(matching_links)))

    def list_skipped_versions(self) -> list[str]:
        """Return the versions that have wheels, but none that pip could install."""
        usable_versions = {
            variant
            for usable_version in self.get_usable_versions()
            for variant in (usable_version, PipVersion(usable_version.public))
        }
        listed_versions = {PipVersion(wheel.version) for wheel in self._parse_wheels(self.links)}
        return [str(version) for version in sorted(listed_versions - usable_versions)]

    def find_source_archives(self) -> dict[PipVersion, FileLink]:
        """Return the source archives that pip could build, by version."""
        archives = {}
        for link in (link for link in self.links if not link.file.endswith(".whl")):
            with suppress(ValueError):  # not a source archive
                version = parse_sdist_filename(link.file)[1]
                if link.yanked is None and self._is_candidate(link):
                    archives[version] = link
        return archives

    def get_usable_versions(self) -> set[PipVersion]:
        wheels = (
            candidate for candidate in self._parse_wheels(self.links) if not candidate.withdrawn
        )
        return {PipVersion(wheel.version) for wheel in wheels if self._select_best_wheel([wheel])}

    def _select_best_wheel(self, wheels: Sequence[PublishedBuild]) -> PublishedBuild | None:
        return self.host.select_best_wheel(filter(self._is_candidate, reversed(wheels)))

    def _is_candidate(self, file: FileLink | PublishedBuild) -> bool:
        """Apply --uploaded-prior-to, which exempts local files, and Requires-Python."""
        if self.uploaded_prior_to and not http.get_local_path(file.url):
            if file.uploaded is None:
                raise CannotCheckError(
                    "pip's setting `uploaded-prior-to` requires upload times, and the index has "
                    f"none for {file.file}",
                    "unset the setting, or use an index that lists upload times",
                )
            if file.uploaded >= self.uploaded_prior_to:
                return False
        return self._supports_python(file.requires_python)

    def _supports_python(self, requires_python: str) -> bool:
        try:
            return self.host.satisfies_python(requires_python)
        except ValueError:  # pip ignores a malformed range
            return True

    def _parse_wheels(self, links: Iterable[FileLink]) -> list[PublishedBuild]:
        wheels = [wheel for link in links if (wheel := parse_wheel_link(link, self.name))]
        return filter_selectable_wheels(wheels, self.links, self.host.variant_target)


def _get_wheel_version(link: FileLink) -> PipVersion | None:
    """Return the version in a wheel's file name, avoiding a slow parse of the full name."""
    return _parse_version(link.file.partition("-")[2].partition("-")[0])


@lru_cache(maxsize=256)
def _parse_version(text: str) -> PipVersion | None:
    try:
        return PipVersion(text)
    except ValueError:
        return None


_UV_GLIBCS = (17, 28, *range(31, 41))  # the manylinux levels that uv has a name for
_SOURCE_ONLY_HINT = re.compile(r"Wheels are required for `([\w.-]+)`")
_INVALID_WHEEL_WARNING = re.compile(r"WARN `?([^`\s]+)`? has (?:an )?(?:invalid|inconsistent) ")
# pip's settings determine what is installed, so only uv's connection variables are passed on.
_IGNORED_UV_VARIABLES = re.compile(
    r"UV_(?!NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_|CONCURRENT_|KEYRING_)"
)
_MAX_EXPLANATION_LINES = 12
# uv writes no wheel variant to a pylock.toml.
_VARIANT_OPTIONS = (
    "--preview-features=wheel-variants",
    "--format=requirements.txt",
    "--no-annotate",
)


@dataclass(frozen=True, repr=False)  # any URL may contain a password
class WheelSources:
    """The package sources to search, expressed as pip options."""

    index: str | None = None  # None: uv's own default
    extra_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    # True under --all-releases and False under --only-final, by name or for ":all:".
    prereleases: Mapping[str, bool] = field(default_factory=dict)
    uploaded_prior_to: datetime | None = None
    opened_indexes: tuple[PipIndex, ...] = ()  # the indexes, if the caller has already opened them

    @classmethod
    def from_pip_config(cls) -> WheelSources:
        """Return the sources configured by pip.conf and the PIP_* variables."""
        settings = get_pip_settings()
        return cls(
            index=settings.get("index-url"),
            extra_indexes=tuple(settings.get("extra-index-url", "").split()),
            find_links=tuple(settings.get("find-links", "").split()),
            no_index=is_enabled(settings.get("no-index", "")),
            uploaded_prior_to=_parse_upload_cutoff(settings.get("uploaded-prior-to", "")),
        )

    def allows_prereleases(self, name: str) -> bool | None:
        """Return whether pre-releases of `name` are allowed, or None if no option applies."""
        return self.prereleases.get(name, self.prereleases.get(":all:"))

    def list_project_files(self, names: Sequence[str], host: WheelHost) -> list[ProjectFiles]:
        return [
            ProjectFiles(name, links, host, self.uploaded_prior_to)
            for name, links in zip(names, self.listings.list_files(names), strict=True)
        ]

    @property
    def indexes(self) -> list[str]:
        urls = [] if self.no_index else [self.index, *self.extra_indexes]
        return [to_url(url) for url in urls if url]

    @cached_property
    def listings(self) -> FileListings:
        urls = self.indexes if self.index or self.no_index else [get_pypi_url(), *self.indexes]
        indexes = self.opened_indexes or (PipIndex(url, cache_pages=True) for url in urls)
        return FileListings(indexes, self.find_links)


def _parse_upload_cutoff(setting: str) -> datetime | None:
    """Parse pip's `uploaded-prior-to`: an ISO 8601 time, or an age in days such as P7D."""
    try:
        if duration := re.fullmatch(r"P([0-9]+)D", setting):
            return datetime.now(UTC) - timedelta(days=int(duration[1]))
        return datetime.fromisoformat(setting).astimezone() if setting else None
    except ValueError, OverflowError:
        raise UsageError(
            f"pip's setting `uploaded-prior-to` has the invalid value {setting!r}",
            "write an ISO 8601 time such as 2027-01-01, or a number of days such as P7D",
        ) from None


def solve_wheels(
    requirements: Iterable[str],
    *,
    python: Version,
    glibc: Version | None = None,
    indexes: Sequence[PipIndex] = (),
    constraints: Iterable[str] = (),
    machine: str | None = None,
    variant_target: VariantTarget | None = None,
) -> PackageSet:
    """Return the wheels that satisfy `requirements`.

    If `indexes` is empty, pip's configured indexes are searched. Raise UnsolvableError on a
    conflict, and another CannotCheckError on a server error.
    """
    host = WheelHost(python, glibc or DEFAULT_GLIBC, variant_target=variant_target)
    sources = WheelSources.from_pip_config()
    if indexes:
        primary_url, *extra_urls = (index.url for index in indexes)
        sources = WheelSources(primary_url, tuple(extra_urls), opened_indexes=tuple(indexes))
    return solve_for_host(
        replace(host, processor=machine) if machine else host,
        requirements,
        sources,
        constraints,
    )


def solve_for_host(
    host: WheelHost,
    requirements: Iterable[str],
    sources: WheelSources,
    constraints: Iterable[str] = (),
    *,
    provided_names: Iterable[str] = (),
    hashes: Mapping[str, Set[str]] | None = None,
) -> PackageSet:
    """Solve `requirements` for `host`, like `solve_wheels`.

    Packages in `provided_names` are provided elsewhere and omitted from the result. A package with
    no wheel is listed in the result's `sources`, and its dependencies are not solved. `hashes` maps
    a package name to the sha256 values that pip's --hash allows.
    """
    if is_free_threaded(host.python):
        raise CannotCheckError(
            "requirements cannot be solved for a free-threaded Python",
            "write a pylock.toml or a uv.lock with that Python, and check that file",
        )
    host = replace(host, use_pip_order=True)
    active_requirements = [
        requirement
        for requirement in map(_parse_requirement, requirements)
        if host.evaluate_marker(_format_marker(requirement))
    ]
    constraint_specs = [
        str(constraint)
        for constraint in map(_parse_requirement, constraints)
        if not _is_source(constraint)
    ]
    source_packages = {
        canonicalize_name(requirement.name): _make_source_package(requirement)
        for requirement in active_requirements
        if _is_source(requirement)
    }
    wheel_specs = [
        str(requirement) for requirement in active_requirements if not _is_source(requirement)
    ]
    direct_url_names = {
        canonicalize_name(requirement.name)
        for requirement in active_requirements
        if requirement.url
    }
    skipped_releases: list[str] = []
    if wheel_specs:
        sources.listings.require_access(canonicalize_name(active_requirements[0].name))
    while True:
        try:
            solution = _run_uv_compile(
                host, wheel_specs, constraint_specs, [*provided_names, *source_packages], sources
            )
        except UnsolvableError as error:
            source_only_names = set(
                map(canonicalize_name, _SOURCE_ONLY_HINT.findall(error.fix))
            ) - set(source_packages)
            if not source_only_names:
                detail = (
                    f"; pip skips {format_list(skipped_releases)} there" if skipped_releases else ""
                )
                explanation = [" ".join(error.explanation) + detail]
                raise UnsolvableError(
                    error.cause + detail, "change those requirements", explanation
                ) from None
            requirements_by_name = {
                canonicalize_name(requirement.name): requirement
                for requirement in active_requirements
            }
            source_packages |= {
                name: _make_source_package(requirements_by_name.get(name) or Requirement(name))
                for name in sorted(source_only_names)
            }
            continue
        index_builds = [build for build in solution.builds if build.name not in direct_url_names]
        builds, skipped_count = (
            {build.name: build for build in solution.builds},
            len(skipped_releases),
        )
        projects = sources.list_project_files([build.name for build in index_builds], host)
        for build, files in zip(index_builds, projects, strict=True):
            if wheel := files.select_pip_wheel(build, (hashes or {}).get(build.name, frozenset())):
                builds[build.name] = wheel
                continue
            skipped_releases.append(f"{build.name} {build.version}")
            if PipVersion(build.version) in files.find_source_archives():
                source_packages[canonicalize_name(build.name)] = SourcePackage(
                    build.name, build.version
                )
            else:
                unusable_versions = dict.fromkeys([build.version, *files.list_skipped_versions()])
                constraint_specs.append(
                    build.name + ",".join(f"!={version}" for version in unusable_versions)
                )
        if len(skipped_releases) == skipped_count:
            return PackageSet(
                builds=tuple(_add_credentials(build, sources) for build in builds.values()),
                sources=(*solution.sources, *source_packages.values()),
                python=host.python,
                glibc=host.glibc,
            )


def _add_credentials(build: PublishedBuild, sources: WheelSources) -> PublishedBuild:
    url = build.url
    for source in (*sources.indexes, *filter(http.is_url, sources.find_links)):
        url = inherit_credentials(source, url)
    return replace(build, url=url)


def _parse_requirement(text: str) -> Requirement:
    """Parse `text`.

    Only parsed requirements are passed to uv, which builds an editable one despite --no-build.
    """
    try:
        if text.isprintable():
            return Requirement(text)
    except InvalidRequirement, RecursionError:
        pass
    raise UsageError(
        f"{http.redact_urls(text)[:200]!r} is not a pip requirement",
        "use a value such as `torch>=2.4,<3`",
    )


def _format_marker(requirement: Requirement) -> str:
    return str(requirement.marker or "")


def _is_source(requirement: Requirement) -> bool:
    url = requirement.url
    if not url or not (http.is_url(url) and http.get_url_file_name(url).endswith(".whl")):
        return bool(url)
    return bool((path := http.get_local_path(url)) and path.is_dir())


def _make_source_package(requirement: Requirement) -> SourcePackage:
    name, url = canonicalize_name(requirement.name), requirement.url or ""
    version = next(
        (specifier.version for specifier in requirement.specifier if specifier.operator == "=="), ""
    )
    package = parse_python_location(url, Path(), name, version) if url else None
    return package if isinstance(package, SourcePackage) else SourcePackage(name, version)


def _run_uv_compile(
    host: WheelHost,
    requirements: Sequence[str],
    constraints: Sequence[str],
    excluded_names: Sequence[str],
    sources: WheelSources,
) -> PackageSet:
    if not requirements:
        return PackageSet(builds=(), python=host.python, glibc=host.glibc)
    glibc_minor = min(
        (minor for minor in _UV_GLIBCS if minor >= host.glibc.minor), default=_UV_GLIBCS[-1]
    )
    command = [
        *(
            find_uv_bin(),
            "pip",
            "compile",
            "requirements.in",
            "-c",
            "constraints.txt",
            "--excludes",
            "excludes.txt",
        ),
        *("--no-build", "--no-config", "--no-python-downloads", "--python", sys.executable),
        f"--python-version={host.full_version}",
        f"--python-platform={host.processor}-manylinux_2_{glibc_minor}",
        "--index-strategy=unsafe-best-match",  # as pip does
        *(_VARIANT_OPTIONS if host.variant_target else ["--format=pylock.toml"]),
        *("--no-header", "--color=never", "--no-progress"),
        f"--cache-dir={get_cache_directory('uv')}",
        *_get_prerelease_options(host, [*requirements, *constraints], sources),
    ]
    environment = {
        **{
            name: value
            for name, value in os.environ.items()
            if not _IGNORED_UV_VARIABLES.match(name)
        },
        "UV_NO_WRAP": "1",
        "RUST_LOG": "uv_resolver=warn",
        "UV_HTTP_TIMEOUT": str(round(http.get_http_timeout()) or 1),
    }
    if target := host.variant_target:
        environment["NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION"] = str(target.cuda)
        environment["NV_VARIANT_PROVIDER_FORCE_SM_ARCH"] = target.gpu.capability
    if certificates := get_pip_settings().get("cert") or os.environ.get("REQUESTS_CA_BUNDLE"):
        environment.setdefault("SSL_CERT_FILE", certificates)
    with create_scratch_directory() as directory:
        # Pass URLs in a file, because other users can read a command line.
        (directory / "requirements.in").write_text(
            "\n".join([*_format_source_options(sources), *requirements])
        )
        (directory / "constraints.txt").write_text("\n".join(constraints))
        (directory / "excludes.txt").write_text("\n".join(excluded_names))
        result = subprocess.run(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        # uv falls back to an older release.
        if invalid_wheel := _INVALID_WHEEL_WARNING.search(result.stderr):
            raise CannotCheckError(
                f"the index sent an invalid wheel for {invalid_wheel[1]}",
                "check whether the index requires a login, or exclude the release with !=",
            )
        if result.returncode:
            raise _parse_uv_error(http.redact_urls(result.stderr), host)
        try:
            solved_host = replace(host, glibc=max(host.glibc, Version.from_parts(2, glibc_minor)))
            if host.variant_target:
                return _select_pinned_wheels(result.stdout, solved_host, sources)
            return msgspec.convert(tomllib.loads(result.stdout), Pylock).select_packages(
                solved_host, directory
            )
        except ValueError as error:
            raise CannotCheckError(f"uv's output is invalid: {error}") from None


def _select_pinned_wheels(text: str, host: WheelHost, sources: WheelSources) -> PackageSet:
    """Return the file of each pinned requirement in `text`. Raises ValueError."""
    pins = [Requirement(line) for line in text.splitlines() if line[:1].isalnum()]
    releases = [pin for pin in pins if not pin.url]
    files = [parse_python_location(pin.url, Path(), pin.name) for pin in pins if pin.url]
    projects = sources.list_project_files([pin.name for pin in releases], host)
    for pin, project in zip(releases, projects, strict=True):
        if not (wheel := project.select_release_wheel(PipVersion(str(pin.specifier).lstrip("=")))):
            raise ValueError(f"it pins {pin}, and the index lists no wheel of it for {host}")
        files.append(wheel)
    return build_package_set(files, host)


def _get_prerelease_options(
    host: WheelHost, requirements: Iterable[str], sources: WheelSources
) -> list[str]:
    """Return the uv options that select pre-releases as pip does.

    If a specifier names a pre-release, pip selects the newest version; uv prefers a final release.
    """
    policy = dict(sources.prereleases)
    if ":all:" not in policy:
        for requirement in map(Requirement, requirements):
            if requirement.specifier.prereleases and host.evaluate_marker(
                _format_marker(requirement)
            ):
                policy.setdefault(canonicalize_name(requirement.name), True)
    return [
        ("--prerelease=" if name == ":all:" else f"--prerelease-package={name}=")
        + ("allow" if is_allowed else "disallow")
        for name, is_allowed in policy.items()
    ]


def _format_source_options(sources: WheelSources) -> list[str]:
    lines = [f"--find-links {to_url(url)}" for url in sources.find_links if _location_exists(url)]
    if sources.no_index:
        lines.append("--no-index")
    else:
        lines += [f"--index-url {to_url(sources.index)}"] if sources.index else []
        lines += [f"--extra-index-url {to_url(url)}" for url in sources.extra_indexes]
    if any(len(line.split()) > 2 for line in lines):
        raise UsageError("an index URL contains a space", "write a space as %20")
    return lines


def _location_exists(location: str) -> bool:
    """Return False for a missing --find-links directory, which pip ignores."""
    path = http.get_local_path(to_url(location))
    return not path or path.exists()


def _parse_uv_error(stderr: str, host: WheelHost) -> CannotCheckError:
    lines = [
        line.strip() for line in stderr.splitlines() if not line.startswith(("warning:", "WARN"))
    ]
    hints = [line for line in lines if line.startswith("hint:")]
    lines = [re.sub("^(error|cause): ", "", line) for line in lines if line and line not in hints]
    if "No solution found" not in stderr:
        return CannotCheckError(
            "uv could not solve the requirements:" + _format_explanation(lines),
            "check the network, and the index that `pip config list` shows",
        )
    cause = f"no set of wheels for {host} meets the requirements:" + _format_explanation(lines[1:])
    return UnsolvableError(cause, "\n".join(hints), lines[1 : _MAX_EXPLANATION_LINES + 1])


def _format_explanation(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line[:600]}" for line in lines[:_MAX_EXPLANATION_LINES])
