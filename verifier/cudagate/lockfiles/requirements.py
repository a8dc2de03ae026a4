"""Parses requirements.txt as pip documents it. uv cannot be used: it would build editables."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from cudagate.cuda.version import Version
from cudagate.lockfiles.model import (
    PipRequest,
    check_package_count,
    check_text_size,
    normalize_names,
)
from cudagate.repositories.package_set import SourcePackage, parse_python_location, resolve_location
from cudagate.repositories.pypi.download import get_pip_settings, is_enabled
from cudagate.repositories.pypi.solve import WheelSources
from cudagate.util import http
from cudagate.util.text import read_text

MAX_FILES = 100
_SHORT_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable"}
_SHORT_OPTIONS |= {"-i": "--index-url", "-f": "--find-links", "-C": "--config-settings"}
_FLAG_OPTIONS = (
    "--no-index",
    "--pre",
    "--prefer-binary",
    "--require-hashes",
    "--no-require-hashes",
)
_IGNORED_OPTIONS = ("--trusted-host", "--use-feature", "--config-settings", "--global-option")
_PIP_CONFIG_KEYS = (  # of pip.conf
    *("constraint", "no-binary", "only-binary", "prefer-binary"),
    *("pre", "all-releases", "only-final"),
)
_ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
# Matches the target Python version in the header that pip-compile or uv writes.
_COMPILED_FOR = re.compile(
    r"(?im)^#.*(?:pip-compile with python |uv pip compile.* (?:--python(?:-version)?|-p)[ =])"
    r"(3\.[0-9]{1,2})"
)


def read_requirements(text: str, file: Path, working_directory: Path = Path()) -> PipRequest:
    """Parse `text`, the contents of `file`, as if pip ran in `working_directory`."""
    parser = _RequirementsParser(WheelSources.from_pip_config(), working_directory)
    parser.apply_settings(get_pip_settings())
    parser.parse_file(text, file, are_constraints=False)
    python_match = _COMPILED_FOR.search(text[:2000])
    return PipRequest(
        requirements=tuple(parser.requirements),
        constraints=tuple(parser.constraints),
        sources=parser.sources,
        source_packages=tuple(parser.source_packages),
        hashes=parser.hashes,
        from_source=parser.from_source,
        prefers_wheels=parser.prefers_wheels,
        python=Version.parse(python_match[1]) if python_match else None,
    )


@dataclass
class _RequirementsParser:
    sources: WheelSources
    working_directory: Path
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    source_packages: list[tuple[SourcePackage, str]] = field(default_factory=list)
    hashes: dict[str, frozenset[str]] = field(default_factory=dict)
    from_source: dict[str, bool] = field(default_factory=dict)
    prefers_wheels: bool = False
    visited_files: set[tuple[Path, bool]] = field(default_factory=set)

    def apply_settings(self, settings: Mapping[str, str]) -> None:
        for key in _PIP_CONFIG_KEYS:
            for value in settings.get(key, "").split():
                if key == "constraint":
                    try:
                        self._include_file(value, self.working_directory, are_constraints=True)
                    except ValueError as error:
                        raise ValueError(f"under pip's setting `constraint`, {error}") from None
                elif f"--{key}" not in _FLAG_OPTIONS or is_enabled(value):
                    self._apply_option(f"--{key}", value, self.working_directory)

    def parse_file(self, text: str, file: Path, are_constraints: bool) -> None:
        check_text_size(text)
        self.visited_files.add((file.resolve(), are_constraints))
        for line_number, line in _iter_logical_lines(text):
            try:
                self._parse_line(line, file.parent, are_constraints)
            except ValueError as error:
                raise ValueError(f"line {line_number}: {error}") from None
            check_package_count(self.requirements)
            check_package_count(self.constraints)

    def _parse_line(self, line: str, directory: Path, is_constraint: bool) -> None:
        match = re.search(r"(^|\s)-", line)
        requirement, option_text = (
            (line[: match.start()], line[match.start() :]) if match else (line, "")
        )
        options = list(_parse_options(shlex.split(option_text)))
        name = (
            self._add_requirement(requirement.strip(), directory, is_constraint)
            if requirement
            else ""
        )
        for option, value in options:
            if option == "--hash" and name:
                if value.startswith("sha256:"):
                    self.hashes[name] = self.hashes.get(name, frozenset()) | {value[7:].lower()}
            elif option == "--editable":
                self._add_requirement(value, directory, is_constraint)
            elif option in ("--requirement", "--constraint"):
                self._include_file(value, directory, option == "--constraint")
            else:
                self._apply_option(option, value, directory)

    def _add_requirement(self, text: str, directory: Path, is_constraint: bool) -> str:
        """Add the requirement or constraint `text`, and return its package name if it has one."""
        target, *marker = re.split(r";\s+|\s+;", text, maxsplit=1)
        url_match = re.fullmatch(r"([\w.-]+\s*(?:\[[^\]]*\])?)\s*@\s*(\S.*)", target)
        extras_match = re.fullmatch(r"(.*?)(\[[^\[\]]*\])?", target)
        assert extras_match
        is_path = re.match(r"[.~/]|[^\s<>=;]*/", target) or extras_match[1].endswith(
            _ARCHIVE_SUFFIXES
        )
        if url_match:
            name, url = url_match[1], url_match[2]
            base_directory = _select_base_directory(url, self.working_directory, directory)
            target = f"{name} @ {resolve_location(url, base_directory)}"
        elif is_path:
            egg_match = re.search(r"[#&]egg=([\w.-]+)", target)
            package = parse_python_location(
                extras_match[1],
                _select_base_directory(extras_match[1], self.working_directory, directory),
                egg_match[1] if egg_match else "",
            )
            if isinstance(package, SourcePackage):
                extra_names = normalize_names(re.findall(r"[\w.-]+", extras_match[2] or ""))
                if not is_constraint:
                    self.source_packages.append(
                        (replace(package, extras=extra_names), "".join(marker))
                    )
                return package.name
            target = f"{package.name}{extras_match[2] or ''} @ {package.url}"
        text = " ; ".join([target, *marker])
        try:
            name = canonicalize_name(Requirement(text).name)
        except InvalidRequirement:
            hint = "; pip writes == where conda writes =" * bool(re.match(r"[\w.-]+=\d", text))
            raise ValueError(
                f"{http.redact_urls(text)[:100]!r} is not a requirement{hint}"
            ) from None
        (self.constraints if is_constraint else self.requirements).append(text)
        return name

    def _include_file(self, location: str, directory: Path, are_constraints: bool) -> None:
        if len(self.visited_files) >= MAX_FILES:
            raise ValueError(f"the file includes more than {MAX_FILES} files")
        if not (file := http.get_local_path(resolve_location(location, directory))):
            raise ValueError(
                f"cannot include the URL {location}; download it, and include the copy"
            )
        if (file.resolve(), are_constraints) not in self.visited_files:
            try:
                self.parse_file(read_text(file), file, are_constraints)
            except ValueError as error:
                raise ValueError(f"{location}, {error}") from None

    def _apply_option(self, option: str, value: str, directory: Path) -> None:
        sources = self.sources
        if option == "--index-url":  # pip then discards earlier extra indexes
            index = resolve_location(
                value, _select_base_directory(value, self.working_directory, directory)
            )
            self.sources = replace(sources, index=index, extra_indexes=())
        elif option == "--extra-index-url":
            index = resolve_location(
                value, _select_base_directory(value, self.working_directory, directory)
            )
            self.sources = replace(sources, extra_indexes=(*sources.extra_indexes, index))
        elif option == "--find-links":  # only here, pip tries the file's directory first
            url = resolve_location(
                value, _select_base_directory(value, directory, self.working_directory)
            )
            self.sources = replace(sources, find_links=(*sources.find_links, url))
        elif option == "--no-index":
            self.sources = replace(sources, no_index=True)
        elif option == "--pre":
            self.sources = replace(sources, prereleases={**sources.prereleases, ":all:": True})
        elif option in ("--all-releases", "--only-final"):
            policy = _update_policy(sources.prereleases, value, option == "--all-releases")
            self.sources = replace(sources, prereleases=policy)
        elif option in ("--no-binary", "--only-binary"):
            self.from_source = _update_policy(self.from_source, value, option == "--no-binary")
        elif option == "--prefer-binary":
            self.prefers_wheels = True
        elif option not in (*_IGNORED_OPTIONS, *_FLAG_OPTIONS):
            raise ValueError(f"{option[:40]} is not an option that pip accepts there")


def _update_policy(policy: Mapping[str, bool], names: str, value: bool) -> dict[str, bool]:
    """Apply one of a pair of opposite options, such as --no-binary. A later name overrides."""
    new_policy = dict(policy)
    for name in map(canonicalize_name, filter(None, names.split(","))):
        if name == ":none:":
            new_policy = {
                key: old_value for key, old_value in new_policy.items() if old_value != value
            }
        else:
            new_policy = {name: value} if name == ":all:" else {**new_policy, name: value}
    return new_policy


def _select_base_directory(location: str, primary: Path, fallback: Path) -> Path:
    """Return the base for a relative `location`: `primary`, unless only `fallback` contains it."""
    primary_path, fallback_path = (
        http.get_local_path(resolve_location(location, base)) for base in (primary, fallback)
    )
    if primary_path and fallback_path and os.path.exists(fallback_path):
        only_fallback_is_project = _is_project(fallback_path) and not _is_project(primary_path)
        return fallback if only_fallback_is_project or not os.path.exists(primary_path) else primary
    return primary


def _is_project(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in ("pyproject.toml", "setup.py"))


def _iter_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, line), joining continuations, removing comments and expanding ${VARS}."""
    continued_lines: list[str] = []
    for line_number, line in enumerate([*text.split("\n"), ""], 1):
        if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
            continued_lines.append(line.rstrip()[:-1])
            continue
        logical_line = re.sub(
            r"(^|\s)#.*",
            "",
            "".join([*continued_lines, f" {line}" * bool(continued_lines) or line]),
        )
        logical_line = re.sub(
            r"\$\{([A-Z0-9_]+)\}", lambda match: os.environ.get(match[1]) or match[0], logical_line
        )
        if logical_line.strip():
            yield line_number - len(continued_lines), " ".join(logical_line.split())
        continued_lines = []


def _parse_options(tokens: list[str]) -> Iterator[tuple[str, str]]:
    token_iterator = iter(tokens)
    for token in token_iterator:
        option, _, value = token.partition("=")
        if token[:2] in _SHORT_OPTIONS:
            option, value = _SHORT_OPTIONS[token[:2]], token[2:]
        if option not in _FLAG_OPTIONS and not (value := value or next(token_iterator, "")):
            raise ValueError(f"{option[:40]} is not an option with a value")
        yield option, value
