"""Reads a project's name, version and dependencies without executing its code."""

import ast
import configparser
import os
import re
import subprocess
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from cudagate.util.errors import UsageError

_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_GIT_VERSIONS = re.compile(r"setuptools[_-]scm|hatch-vcs|versioneer|use_scm_version")
_LIMITED_API = re.compile(r"""(?m)^[^#\n]*(py-api|py[_-]limited[_-]api)["']?\s*[=:]\s*["']?cp3""")
_ASSIGNED_VERSION = re.compile(r"""(?m)^__version__\s*(?::\s*str\s*)?=\s*["']([0-9][^"']*)""")


@dataclass(frozen=True, kw_only=True)
class ProjectMetadata:
    name: str | None
    version: str | None
    is_versioned_by_git: bool
    is_abi3: bool
    summary: str | None
    license: str | None
    pythons: str | None  # such as ">=3.9"
    backend: str
    build_requires: tuple[str, ...]
    dependencies: tuple[str, ...]
    test_dependencies: tuple[str, ...]


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def read_metadata(directory: Path) -> ProjectMetadata:
    pyproject = read_toml(directory / "pyproject.toml")
    build_system = _get_table(pyproject, "build-system")
    sources = (
        _get_table(pyproject, "project"),
        _read_setup_py(directory / "setup.py"),
        _read_setup_cfg(directory / "setup.cfg"),
        _read_cmake_project(directory / "CMakeLists.txt"),
    )

    def get_first_value(value_type: type, *keys: str) -> Any:
        values = (source.get(key) for source in sources for key in keys)
        return next((value for value in values if isinstance(value, value_type)), None)

    build_files = "\n".join(read_text(directory / name) for name in _BUILD_FILES)
    extras = {
        **_get_table(pyproject, "dependency-groups"),
        **(get_first_value(dict, "optional-dependencies", "extras_require") or {}),
    }
    return ProjectMetadata(
        name=get_first_value(str, "name"),
        version=_detect_version(directory, build_files, sources, get_first_value(str, "name")),
        is_versioned_by_git=bool(_GIT_VERSIONS.search(build_files)),
        is_abi3=bool(_LIMITED_API.search(build_files)),
        summary=get_first_value(str, "description"),
        license=get_first_value(str, "license"),
        pythons=get_first_value(str, "requires-python", "python_requires"),
        backend=str(build_system.get("build-backend", "")),
        build_requires=_collect_strings(
            build_system.get("requires"), get_first_value(list, "setup_requires")
        ),
        dependencies=_collect_strings(get_first_value(list, "dependencies", "install_requires")),
        test_dependencies=_collect_strings(extras.get("test"), extras.get("tests")),
    )


def _detect_version(
    directory: Path,
    build_files: str,
    sources: Sequence[Mapping[str, Any]],
    name: str | None,
) -> str | None:
    """Return the version declared in `build_files`, or in a file that the build probably reads."""
    *python_files, cmake = sources
    declared_versions = (source.get("version") for source in python_files)
    versions = chain(
        declared_versions,
        _iter_dynamic_versions(directory, build_files, name),
        [cmake.get("version")],
    )
    return next(
        (
            version
            for version in versions
            if isinstance(version, str) and re.match("v?[0-9]", version)
        ),
        None,
    )


def _iter_dynamic_versions(directory: Path, build_files: str, name: str | None) -> Iterator[str]:
    for file in ("VERSION", "VERSION.txt", "version.txt"):
        if re.search(rf"""["'/ ]{re.escape(file)}["'\n]""", build_files):
            yield read_text(directory / file).strip()
    attribute = re.search(r"""\battr\s*[:=]\s*["']?([\w.]+)\.__version__""", build_files)
    module = attribute[1].replace(".", "/") if attribute else re.sub(r"\W", "_", name or "").lower()
    for source_root in (".", "src", "python") if module else ():
        for suffix in (".py", "/__init__.py", "/_version.py", "/version.py", "/__about__.py"):
            yield from _ASSIGNED_VERSION.findall(
                read_text(directory / source_root / f"{module}{suffix}")
            )
    # An sdist records the version in PKG-INFO.
    yield from re.findall(r"(?m)^Version: *(\S+)", read_text(directory / "PKG-INFO"))[:1]


def _collect_strings(*lists: object) -> tuple[str, ...]:
    items = (item for sequence in lists if isinstance(sequence, list | tuple) for item in sequence)
    return tuple(item for item in items if isinstance(item, str))


def read_toml(path: Path) -> Mapping[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}", "fix the syntax error, then run again"
        ) from None


def _get_table(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    table = document.get(name)
    return table if isinstance(table, dict) else {}


def _read_setup_py(path: Path) -> dict[str, Any]:
    """Return the arguments of setup() that are literals or variables assigned a literal."""
    try:
        tree = ast.parse(read_text(path))
    except SyntaxError, ValueError:
        return {}  # Python 2 syntax
    assignments = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    arguments = {}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "setup":
            for keyword in call.keywords:
                value = assignments.get(ast.unparse(keyword.value), keyword.value)
                try:
                    arguments[keyword.arg or ""] = ast.literal_eval(value)
                except ValueError, TypeError:
                    continue  # computed when setup.py runs
    return arguments


def _read_setup_cfg(path: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_text(path))
    except configparser.Error:
        return {}
    requires = parser.get("options", "install_requires", fallback="").strip().splitlines()
    metadata = dict(parser["metadata"]) if parser.has_section("metadata") else {}
    pythons = parser.get("options", "python_requires", fallback=None)
    return {**metadata, "install_requires": requires or None, "python_requires": pythons}


def _read_cmake_project(path: Path) -> dict[str, Any]:
    pattern = r"(?im)^\s*project\s*\(\s*([\w.-]+)(?:[^)]*?\bVERSION\s+([0-9.]+))?"
    match = re.search(pattern, read_text(path))
    return {"name": match[1], "version": match[2]} if match else {}


PROJECT, TAG = "project", "tag"
_GIT_DESCRIBE_OUTPUT = re.compile(r"(.*)-([0-9]+)-g[0-9a-f]+")


def read_project_version(source: Path) -> str:
    if version := parse_public_version(read_metadata(source).version or ""):
        return version
    raise UsageError(
        f"no version was found in the build files of {source}, or in its package's __version__",
        "set an explicit version, or `tag`",
    )


def read_tag_version(source: Path) -> str:
    """Return the version from the git tag: 1.2.0 at v1.2.0, 1.2.0.post3.dev0 3 commits later."""
    if os.environ.get("GITHUB_REF_TYPE") == "tag":  # a job's container may have no git
        tag, distance = os.environ.get("GITHUB_REF_NAME", ""), 0
    else:
        tag, distance = _find_nearest_tag(source)
    if not (
        version := parse_public_version(
            re.sub(r"^.*?(?<![0-9A-Za-z.])v?(?=[0-9])", "", tag, count=1)
        )
    ):
        raise UsageError(f"the tag {tag!r} contains no version", "tag the release like v1.2.0")
    if not distance:
        return version
    return f"{re.split(r'[.](?:post|dev)', version)[0]}.post{distance}.dev0"


def _find_nearest_tag(source: Path) -> tuple[str, int]:
    argv = ["git", "-C", str(source), "describe", "--tags", "--long", "--match", "*[0-9]*"]
    try:
        result = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    except OSError:
        raise UsageError("git cannot be run", "install git, or set an explicit version") from None
    if not (match := _GIT_DESCRIBE_OUTPUT.fullmatch(result.stdout.strip())):
        raise UsageError(
            f"git finds no tag for {source}: {result.stderr.strip().partition(chr(10))[0]}",
            "start the workflow from a tag like v1.2.0, and not from a branch"
            if os.environ.get("GITHUB_REF_TYPE")
            else "tag a commit like v1.2.0; in a shallow clone, run `git fetch --unshallow --tags`",
        )
    return match[1], int(match[2])


def parse_public_version(text: str) -> str | None:
    try:
        return Version(text).public.rpartition("!")[2]
    except InvalidVersion:
        return None
