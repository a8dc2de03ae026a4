"""A project's test suite: its files, command, pytest configuration and digest."""

import configparser
import hashlib
import os
import shlex
import shutil
import tomllib
from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from cudagate.builder.inputs import SourceTree, find_sources
from cudagate.matrix.model import Matrix, TestSettings
from cudagate.testing.config import TestConfig
from cudagate.util.errors import UsageError
from cudagate.util.files import compute_file_sha256

# File name -> section, in pytest's order of precedence.
CONFIG_FILES = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
# Other settings may need plugins or sources that a job does not have.
_COLLECTION_KEYS = ("python_files", "python_classes", "python_functions", "norecursedirs")


def read_collection_rules(directory: Path) -> str:
    """Return the test discovery settings configured in `directory`, as pytest.ini lines."""
    settings = _find_settings(directory)
    rules = {key: _format_value(settings[key]) for key in _COLLECTION_KEYS if key in settings}
    options = _format_value(settings.get("addopts", "")).split()
    if doctest_options := [
        option for option in options if option.startswith(("--doctest-m", "--doctest-glob="))
    ]:
        rules["addopts"] = " ".join(doctest_options)
    return "".join(f"{key} = {value}\n" for key, value in rules.items())


def read_test_paths(directory: Path) -> list[str]:
    return _format_value(_find_settings(directory).get("testpaths")).split()


def _find_settings(directory: Path) -> Mapping[str, Any]:
    configs = (_read_settings(directory / name, section) for name, section in CONFIG_FILES.items())
    return next(filter(None, configs), {})


def _read_settings(path: Path, section: str) -> Mapping[str, Any]:
    if not path.is_file():
        return {}
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if path.suffix == ".toml":
            table = tomllib.loads(text)
            for key in section.split("."):
                table = table.get(key, {})
            return dict(table.get("ini_options", table))
        parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
        parser.read_string(text)
        return dict(parser[section]) if parser.has_section(section) else {}
    except (ValueError, AttributeError, configparser.Error) as error:
        raise UsageError(
            f"{path} cannot be read: {error}", "fix the file, which may configure test discovery"
        ) from None


def _format_value(value: object) -> str:
    text = shlex.join(map(str, value)) if isinstance(value, list) else str(value or "")
    return " ".join(text.split())


def compute_suite_digest(config: TestConfig) -> str:
    """Return a machine-independent digest of the test files and settings."""
    files = {
        str(name): _find_test_tree(config, path).compute_digest()
        if path.is_dir()
        else compute_file_sha256(path)
        for name, path in _map_test_paths(config).items()
    }
    test = config.test
    identity = [files, test.command, sorted(test.needs_hardware), config.requirements]
    identity += [test.selection] if test.selection else []
    identity += config.pytest_arguments
    identity += sorted(map(str, test.skip_checks))
    identity += [
        (waiver.check, waiver.kernel, waiver.binary, *waiver.archs) for waiver in config.waivers
    ]
    identity += [rules] if (rules := _get_inherited_rules(config)) else []
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def hash_suite_files(config: TestConfig) -> tuple[tuple[str, str], ...]:
    """Return (path, short digest) for each test file, so that reports can name changed files."""
    digests: dict[str, str] = {}
    for name, path in _map_test_paths(config).items():
        file_digests = (
            _find_test_tree(config, path).compute_file_digests()
            if path.is_dir()
            else {"": compute_file_sha256(path)[:12]}
        )
        digests |= {
            str(name / relative_path): digest for relative_path, digest in file_digests.items()
        }
    return tuple(sorted(digests.items()))


def has_no_tests(config: TestConfig) -> bool:
    """Return whether `config` has the default test settings and they match no Python file."""
    test = config.test
    is_default = not test.command and test.files == TestSettings().files
    return is_default and not any(
        any(path.rglob("*.py")) for path in _map_test_paths(config).values()
    )


def require_tests(matrix: Matrix) -> None:
    if matrix.test.command and matrix.test.files == TestSettings().files:
        return
    for name in matrix.test.files:
        if not (matrix.source / name).exists():
            fix = f"set test.files, relative to package.source, or test.command in {matrix.file}"
            if has_no_tests(TestConfig.from_matrix(matrix)):
                fix += ", or accept kernels that never ran with `gate: {evidence: static}`"
            raise UsageError(f"there are no tests at {matrix.source / name}", fix)


def copy_suite(config: TestConfig, directory: Path) -> None:
    """Copy only the test files to `directory`, so that Python cannot import the project sources."""
    for name, path in sorted(_map_test_paths(config).items()):
        if (directory / name).exists():
            continue  # already copied with a parent directory
        if path.is_dir():
            _find_test_tree(config, path).copy_to(directory / name)
        else:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / name)
    directory.mkdir(exist_ok=True)
    # Without a config file, pytest would load one, and conftest.py, from parent directories.
    if not any((directory / name).exists() for name in CONFIG_FILES):
        (directory / "pytest.ini").write_text(f"[pytest]\n{_get_inherited_rules(config)}")


def _get_inherited_rules(config: TestConfig) -> str:
    """Return the project's test discovery settings, or "" if its config is among the test files."""
    names = {str(name) for name in _map_test_paths(config)}
    return "" if names & {".", *CONFIG_FILES} else read_collection_rules(config.source)


def build_test_command(config: TestConfig) -> str:
    if config.test.command:
        return config.test.command
    targets = [
        f"./{name}"
        for name, path in _map_test_paths(config).items()
        if path.is_dir() or (name.suffix == ".py" and name.name != "conftest.py")
    ]
    selection = ["-k", config.test.selection] if config.test.selection else []
    # Avoid -v: it crashes pytest 4.6 if Python's path contains a non-ASCII character.
    return shlex.join(
        ["python", "-m", "pytest", "-rpsxEf", *selection, *targets, *config.pytest_arguments]
    )


def get_test_tool_specs(extra_specs: tuple[str, ...], config: TestConfig) -> tuple[str, ...]:
    """Return the conda specs of the test tools."""
    return (*(["pytest"] if config.test.uses_pytest else []), *extra_specs)


def _map_test_paths(config: TestConfig) -> dict[Path, Path]:
    """Map each path in the job's suite directory to its source file or directory."""
    entries: dict[Path, Path] = {}
    for number, entry in enumerate(config.test.files, 1):
        path, normalized_path = config.source / entry, Path(os.path.normpath(entry))
        path_components = (
            [normalized_path.name]
            if normalized_path.is_absolute()
            else [part for part in normalized_path.parts if part != ".."]
        )
        if path.is_dir() or path.is_file():
            destination = Path(*path_components)
            if any(_paths_conflict(destination, path, *existing) for existing in entries.items()):
                destination = f"files-{number}" / destination
            entries[destination] = path
    return entries


def _paths_conflict(
    destination: Path, path: Path, other_destination: Path, other_path: Path
) -> bool:
    """Return whether two entries, such as tests and ../tests, copy different files to one path."""
    if len(destination.parts) > len(other_destination.parts):
        return _paths_conflict(other_destination, other_path, destination, path)
    if not other_destination.is_relative_to(destination):
        return False
    conflicting_path = path / other_destination.relative_to(destination)
    return conflicting_path.exists() and not conflicting_path.samefile(other_path)


def _find_test_tree(config: TestConfig, path: Path) -> SourceTree:
    is_data = not config.source.is_relative_to(path.resolve())
    tree = find_sources(path, astuple(config.workspace), is_data=is_data)
    return replace(
        tree, files=tuple(file for file in tree.files if not file.match("*.result.json"))
    )
