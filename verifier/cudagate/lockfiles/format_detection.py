"""Detects a lock file's format from its contents and parses it."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from cudagate.lockfiles import conda_files
from cudagate.lockfiles.model import (
    InstallOptions,
    LockContents,
    check_package_count,
    check_text_size,
    normalize_names,
    select_for_best_python,
)
from cudagate.lockfiles.pixi_lock import read_pixi_lock
from cudagate.lockfiles.poetry_lock import read_poetry_lock
from cudagate.lockfiles.requirements import read_requirements
from cudagate.lockfiles.uv_lock import read_uv_lock
from cudagate.repositories.pypi.pylock import NoWheelError, Pylock
from cudagate.util.errors import UsageError
from cudagate.util.http import redact_urls
from cudagate.util.text import read_text

FORMATS = (
    "requirements.txt, pylock.toml, uv.lock, poetry.lock, environment.yml, conda-lock.yml, "
    "pixi.lock or an explicit conda list"
)


def read_lock(file: Path, options: InstallOptions) -> LockContents:
    """Parse `file`. Raises UsageError if it is invalid.

    Only poetry.lock, which has no URLs, requires network access.
    """
    text = read_text(file)
    try:
        contents = _parse_by_detected_format(file, text, options)
    except NoWheelError as error:
        fix = "pass the --python and the --glibc of the machines, or lock it for them"
        raise UsageError(f"{file}: {error}", fix) from None
    except (ValueError, RecursionError) as error:
        cause = "the file is nested too deeply" if isinstance(error, RecursionError) else str(error)
        fix = "correct the file, or regenerate it with the tool that wrote it"
        raise UsageError(f"{file}: {redact_urls(cause[:1000])}", fix) from None
    contents.validate_option("--extra", options.extras, file)
    contents.validate_option("--group", options.groups, file)
    contents.validate_option("--package", options.members, file)
    contents.validate_option("--environment", filter(None, [options.environment]), file)
    return contents


def _parse_by_detected_format(file: Path, text: str, options: InstallOptions) -> LockContents:
    def has_line(pattern: str) -> bool:
        return bool(re.search(f"(?m)^{pattern}", text))

    check_text_size(text)
    if marker := re.search("(?m)^(<{7}|>{7}) ", text):
        line_number = text.count("\n", 0, marker.start()) + 1
        raise ValueError(f"line {line_number} is a conflict marker from a merge")
    if not has_line(r"[ \t]*[^#\s]"):
        raise ValueError("the file is empty")
    if has_line(r"[ \t]*@EXPLICIT[ \t]*$"):
        return conda_files.read_explicit_list(text, file.parent, options)
    if has_line(r"[ \t]*\[.*\]") or has_line(r"(lock-version|version) *= "):
        return _read_toml(file, tomllib.loads(text), options)
    if has_line("version *:") and has_line("environments *:"):
        return read_pixi_lock(text, file.parent, options)
    if has_line("package *:") and has_line("metadata *:"):
        return conda_files.read_conda_lock(text, file.parent, options)
    if file.suffix in (".yml", ".yaml") or has_line(r" *(dependencies|channels) *:(\s|$)"):
        return conda_files.read_environment(text, file.parent)
    if has_line(r"# \$ conda create --name <env> --file"):
        return conda_files.read_spec_list(text)
    if has_line(r"[ \t]*\{") or (file.suffix in (".lock", ".toml") and has_line(r"\S+ *[:=] ")):
        raise UsageError(f"{file} is in no format that cudagate reads", f"specify a {FORMATS}")
    return LockContents(format="requirements.txt", pip=read_requirements(text, file))


def _read_toml(file: Path, document: dict[str, Any], options: InstallOptions) -> LockContents:
    if "lock-version" in document:
        return _read_pylock(document, file.parent, options)
    if isinstance(metadata := document.get("metadata"), dict) and "content-hash" in metadata:
        return read_poetry_lock(document, file.parent, options)
    if "version" in document and "requires-python" in document:
        return read_uv_lock(document, file.parent, options)
    raise UsageError(
        f"{file} is not a lock file that cudagate reads, or is truncated",
        f"specify a {FORMATS}; `uv lock` and `pdm export -f pylock` write one from a "
        "pyproject.toml",
    )


def _read_pylock(document: object, directory: Path, options: InstallOptions) -> LockContents:
    lock = msgspec.convert(document, Pylock)
    check_package_count(lock.packages)
    groups = options.groups | normalize_names(lock.default_groups)
    packages = select_for_best_python(
        lambda host: lock.select_packages(host, directory, options.extras, groups),
        lock.requires_python,
        options,
        directory,
    )
    return LockContents(
        format="pylock.toml",
        packages=packages,
        has_wheel_variants=any(entry.variants_json for entry in lock.packages),
        available={
            "--extra": normalize_names(lock.extras),
            "--group": normalize_names([*lock.dependency_groups, *lock.default_groups]),
        },
        selected={"--extra": options.extras, "--group": groups},
    )
