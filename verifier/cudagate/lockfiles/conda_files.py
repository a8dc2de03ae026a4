"""Reads conda's explicit and spec lists, environment.yml and conda-lock.yml, and solves specs."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.lockfiles.model import (
    CondaRequest,
    InstallOptions,
    LockContents,
    check_package_count,
    normalize_names,
)
from cudagate.lockfiles.requirements import read_requirements
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.conda.config import NO_DEFAULTS, load_conda_config
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.conda.solve import UnsolvableError, solve_conda
from cudagate.repositories.package_set import (
    PackageSet,
    SourcePackage,
    build_mixed_set,
    parse_conda_url,
    parse_python_location,
    resolve_location,
)
from cudagate.util.serialization import parse_yaml
from cudagate.util.text import format_list

_INSTALLED_CATEGORIES = frozenset({"main", "dev"})  # as by `conda-lock install`
_SELECTORS = {"sel(linux)": True, "sel(unix)": True, "sel(osx)": False, "sel(win)": False}


class _EnvironmentFile(msgspec.Struct):
    dependencies: list[str | dict[str, str | list[str]]]
    channels: list[str] | str = []


class _CondaLockEntry(msgspec.Struct):
    name: str
    version: str
    manager: str
    platform: str
    url: str
    hash: dict[str, str] = {}
    category: str = "main"


class _CondaLock(msgspec.Struct):
    package: list[_CondaLockEntry]
    version: str = "1"


def read_explicit_list(text: str, directory: Path, options: InstallOptions) -> LockContents:
    """Parse an @EXPLICIT list, including the wheels that conda-lock adds as `# pip` comments."""
    check_package_count(lines := text.split("\n"))
    files: list[PublishedBuild | SourcePackage] = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        try:
            if pip_match := re.fullmatch(r"# pip ([\w.-]+) *@ *(\S+).*", line):
                files.append(parse_python_location(pip_match[2], directory, pip_match[1]))
            elif line and line != "@EXPLICIT" and not line.startswith("#"):
                files.append(_parse_explicit_line(line.partition(" #")[0].strip(), directory))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    return LockContents(format="explicit", packages=build_mixed_set(files, options.glibc))


def _parse_explicit_line(line: str, directory: Path) -> PublishedBuild:
    location, _, digest = os.path.expandvars(line).partition("#")
    digest = digest.removeprefix("sha256:")
    url = resolve_location(location, directory)
    if len(digest) == 32:
        return _require_host_platform(parse_conda_url(url, md5=digest))
    return _require_host_platform(parse_conda_url(url, sha256=digest))


def _require_host_platform(build: PublishedBuild) -> PublishedBuild:
    if build.subdir != SUBDIR and re.match("(linux|osx|win)-", build.subdir):
        raise ValueError(f"{build.file} is for {build.subdir}, and this machine is {SUBDIR}")
    return build


def read_spec_list(text: str) -> LockContents:
    """Parse the output of `conda list --export`."""
    lines = filter(None, (line.partition("#")[0].strip() for line in text.split("\n")))
    check_package_count(specs := tuple(lines))
    if pip_specs := [spec for spec in specs if spec.endswith("=pypi_0")]:
        raise ValueError(
            f"conda cannot install {pip_specs[0]}; `conda env export` lists pip packages separately"
        )
    return LockContents(format="environment.yml", conda=CondaRequest(specs))


def read_environment(text: str, directory: Path) -> LockContents:
    document = msgspec.convert(parse_yaml(text), _EnvironmentFile)
    check_package_count(document.dependencies)
    specs, pip_lines = [], []
    for entry in document.dependencies:
        for key, value in entry.items() if isinstance(entry, dict) else [("sel(unix)", entry)]:
            values = [value] if isinstance(value, str) else value
            if key == "pip":
                pip_lines += values
            elif key not in _SELECTORS:
                raise ValueError(f"`{key}:` under dependencies is neither `pip:` nor a package")
            elif _SELECTORS[key]:
                specs += values
            check_package_count(specs)
            check_package_count(pip_lines)
    declared_channels = (
        [document.channels] if isinstance(document.channels, str) else document.channels
    )
    channels = (os.path.expandvars(channel) for channel in declared_channels if channel)
    pip_request = None
    if any(pip_lines):
        try:
            pip_request = read_requirements(
                "\n".join(pip_lines), directory / "environment.yml", directory
            )
        except ValueError as error:
            raise ValueError(f"under `pip:`, {error}") from None
    return LockContents(
        format="environment.yml",
        conda=CondaRequest(
            tuple(specs),
            tuple(
                resolve_location(channel, directory) if channel.startswith(".") else channel
                for channel in channels
            ),
        ),
        pip=pip_request,
    )


def read_conda_lock(text: str, directory: Path, options: InstallOptions) -> LockContents:
    lock = msgspec.convert(parse_yaml(text), _CondaLock)
    if lock.version != "1":
        raise ValueError(f"the lock file version is {lock.version}, expected 1")
    check_package_count(lock.package)
    host_entries = [entry for entry in lock.package if entry.platform == SUBDIR]
    if not host_entries:
        platforms = (
            format_list(dict.fromkeys(entry.platform for entry in lock.package)) or "nothing"
        )
        raise ValueError(f"the lock file is for {platforms}, and this machine is {SUBDIR}")
    categories = _INSTALLED_CATEGORIES | options.extras
    selected_entries = (
        entry for entry in host_entries if normalize_names([entry.category]) <= categories
    )
    return LockContents(
        format="conda-lock.yml",
        packages=build_mixed_set(
            [_convert_lock_entry(entry, directory) for entry in selected_entries], options.glibc
        ),
        available={"--extra": normalize_names(entry.category for entry in host_entries)},
        selected={"--extra": categories},
    )


def _convert_lock_entry(entry: _CondaLockEntry, directory: Path) -> PublishedBuild | SourcePackage:
    url, sha256 = os.path.expandvars(entry.url), entry.hash.get("sha256")
    if entry.manager == "pip":
        return parse_python_location(url, directory, entry.name, entry.version, sha256)
    # conda-lock installs an explicit list, so each package keeps its own requirements.
    return parse_conda_url(
        resolve_location(url, directory), sha256=sha256, md5=entry.hash.get("md5")
    )


def solve_conda_request(
    request: CondaRequest, cuda: Version | None, glibc: Version, gpu: Arch | None = None
) -> PackageSet:
    """Solve `request`. With `gpu`, set `__cuda_arch` as NVIDIA's conda plug-in does."""
    config = load_conda_config()
    requested_channels = [
        *request.channels,
        *([] if NO_DEFAULTS in request.channels else config.channels),
    ]
    channels = [channel for channel in dict.fromkeys(requested_channels) if channel != NO_DEFAULTS]
    virtual_packages = {"__cuda_arch": gpu.capability} if gpu else {}

    def solve_with_channels(channel_names: list[str]) -> PackageSet:
        return solve_conda(
            request.specs, channel_names, cuda=cuda, glibc=glibc, virtual=virtual_packages
        )

    # As the last channel, `defaults` only provides packages that no other has, so try without it.
    if len(channels) > 1 and channels[-1] == "defaults" and not config.default_channels:
        with suppress(UnsolvableError):
            return solve_with_channels(channels[:-1])
    return solve_with_channels(channels)
