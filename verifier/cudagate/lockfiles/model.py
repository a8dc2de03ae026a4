"""Input and result types of the lock file readers, which raise ValueError for invalid files."""

import re
import sys
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cudagate.cuda.version import Version
from cudagate.packages.compatibility import to_free_threaded
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.repositories.package_set import PackageSet, SourcePackage
from cudagate.repositories.pypi.pylock import NoWheelError
from cudagate.repositories.pypi.solve import WheelSources
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.util.errors import UsageError, suggest_choice
from cudagate.util.text import format_list, read_text

MAX_PACKAGES = 20_000
MAX_LINES = 200_000
MAX_LINE_LENGTH = 1_000_000
_PYTHONS = tuple(Version.from_parts(3, minor) for minor in range(6, 18))


@dataclass(frozen=True, kw_only=True)
class InstallOptions:
    """The options that the user would pass to the installer."""

    glibc: Version
    python: Version | None = None
    extras: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    environment: str | None = None  # a pixi environment name
    members: frozenset[str] = frozenset()  # uv workspace members besides the root
    variant_target: VariantTarget | None = None


@dataclass(frozen=True, kw_only=True)
class PipRequest:
    """Unsolved pip requirements, to be solved with uv."""

    requirements: tuple[str, ...]
    sources: WheelSources
    constraints: tuple[str, ...] = ()
    # Directories, repositories and source archives, each with its marker.
    source_packages: tuple[tuple[SourcePackage, str], ...] = ()
    hashes: Mapping[str, frozenset[str]] = field(default_factory=dict)  # sha256s, by name
    # True under --no-binary and False under --only-binary, by name or for ":all:".
    from_source: Mapping[str, bool] = field(default_factory=dict)
    prefers_wheels: bool = False
    python: Version | None = None  # the one that the file was compiled for

    def must_build(self, name: str) -> bool:
        return self.from_source.get(name, self.from_source.get(":all:", False))

    def may_build(self, name: str) -> bool:
        return self.from_source.get(name, self.from_source.get(":all:", True))

    def allows_version(self, name: str, version: str) -> bool:
        """Return whether the file's requirements and constraints allow `name` at `version`."""
        requirements = map(Requirement, (*self.requirements, *self.constraints))
        matching_requirements = (
            requirement
            for requirement in requirements
            if canonicalize_name(requirement.name) == name
        )
        return all(
            not entry.url and entry.specifier.contains(version, prereleases=True)
            for entry in matching_requirements
        )


@dataclass(frozen=True)
class CondaRequest:
    """Unsolved conda specs, to be solved with rattler."""

    specs: tuple[str, ...]
    channels: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlatformVariant:
    """A pixi platform. pixi rejects it if a required virtual package is missing."""

    cuda: Version | None  # the CUDA version required of the driver
    packages: PackageSet


@dataclass(frozen=True, kw_only=True)
class LockContents:
    """A parsed file: either locked `packages`, or unsolved `conda` and `pip` requests."""

    format: str
    packages: PackageSet | None = None
    variants: tuple[PlatformVariant, ...] = ()  # by priority; the first compatible one is used
    conda: CondaRequest | None = None
    pip: PipRequest | None = None
    has_wheel_variants: bool = False  # `packages` depends on InstallOptions.variant_target
    # Keyed by option, such as --extra: the values that the file defines, and those installed.
    available: Mapping[str, Collection[str]] = field(default_factory=dict)
    selected: Mapping[str, Collection[str]] = field(default_factory=dict)

    @property
    def omission_notes(self) -> tuple[str, ...]:
        variant_notes = (
            "what an installer without wheel variants takes",
        ) * self.has_wheel_variants
        return variant_notes + tuple(
            f"what {option} can add: {format_list(sorted(omitted_names), 8)}"
            for option, names in self.available.items()
            if (omitted_names := set(names) - set(self.selected.get(option, ())))
        )

    def validate_option(self, option: str, requested_names: Iterable[str], file: Path) -> None:
        available_names = self.available.get(option, ())
        for name in sorted(set(requested_names) - set(available_names)):
            fix = (
                suggest_choice(name, sorted(available_names))
                if available_names
                else f"leave {option} out"
            )
            raise UsageError(f"{option} {name}: {file} does not define that name", fix)


def normalize_names(names: Iterable[str]) -> frozenset[str]:
    return frozenset(map(canonicalize_name, names))


def check_package_count(packages: Sized) -> None:
    if len(packages) > MAX_PACKAGES:
        raise ValueError(f"the file lists more than {MAX_PACKAGES:,} packages")


def check_text_size(text: str) -> None:
    """Raise ValueError if `text` is too large for the slow YAML and TOML parsers."""
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"the file has more than {MAX_LINES:,} lines")
    if max(map(len, text.split("\n"))) > MAX_LINE_LENGTH:
        raise ValueError(f"the file has a line of more than {MAX_LINE_LENGTH:,} characters")


def rewrite_extra_markers(marker: str) -> str:
    """Rewrite `extra == 'a'` as `'a' in extras`, since uv and Poetry allow multiple extras."""
    return re.sub(
        r"""\bextra\s*(==|!=)\s*("[^"]*"|'[^']*')""",
        lambda match: f"{match[2]} {'in' if match[1] == '==' else 'not in'} extras",
        marker,
    )


def get_default_python(directory: Path) -> Version:
    """Return the version in `directory`/.python-version, else the running Python version."""
    file = directory / ".python-version"
    text = read_text(file) if file.is_file() else ""
    pattern = r"(?m)^\D*?([23]\.[0-9]{1,2}(?:\.[0-9]{1,3})?)(t\b|\+freethreaded)?"
    if not (match := re.search(pattern, re.sub("#.*", "", text))):
        return Version.from_parts(*sys.version_info[:2])
    return to_free_threaded(Version.parse(match[1])) if match[2] else Version.parse(match[1])


def select_for_best_python(
    select_packages: Callable[[WheelHost], PackageSet],
    ranges: str,
    options: InstallOptions,
    directory: Path,
) -> PackageSet:
    """Call `select_packages` for the default Python, else for the oldest with locked wheels.

    `ranges` contains PEP 440 specifiers, with `||` between alternatives.
    """
    range_versions = map(Version.parse, re.findall(r"\b3\.[0-9]{1,2}\.[0-9]{1,3}\b", ranges))
    pythons = (
        [options.python]
        if options.python
        else [get_default_python(directory), *_PYTHONS, *range_versions]
    )
    hosts = [
        WheelHost(python, options.glibc, variant_target=options.variant_target)
        for python in dict.fromkeys(pythons)
    ]
    hosts = [host for host in hosts if any(map(host.satisfies_python, ranges.split("||")))]
    if not hosts:
        raise NoWheelError(f"the project requires Python {ranges}")
    is_pinned = options.python or (directory / ".python-version").is_file()
    results, failures = [], []
    for host in hosts[:1] if is_pinned else hosts:
        try:
            results.append(select_packages(host))
        except NoWheelError as error:
            failures.append(error)
            continue
        if not any(source.has_wheels for source in results[-1].sources):
            break
    if not results:
        raise failures[0]
    return min(results, key=lambda result: sum(source.has_wheels for source in result.sources))


def read_project_setting(directory: Path, *keys: str) -> Any:
    """Return the value at the path `keys` in `directory`/pyproject.toml, or None."""
    if not (file := directory / "pyproject.toml").is_file():
        return None
    try:
        return get_nested(tomllib.loads(read_text(file)), *keys)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{file} is not valid TOML: {error}") from None


def get_nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
