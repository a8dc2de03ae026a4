"""Parses pylock.toml (PEP 751), both users' lock files and the output of uv's solver.

`packaging.pylock` is not used: it rejects wheels without a hash, which uv writes for an index that
lists no hashes.
"""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from packaging.utils import canonicalize_name

from cudagate.packages.wheel_variants import VariantMetadata
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.package_set import (
    PackageSet,
    SourceKind,
    SourcePackage,
    parse_python_location,
    parse_wheel_url,
    resolve_location,
)
from cudagate.repositories.pypi.target_python import WheelHost
from cudagate.repositories.pypi.variants import apply_priorities


class _File(msgspec.Struct):
    name: str = ""  # the file name, if the URL does not end in it
    url: str = ""
    path: str = ""
    size: int | None = None
    hashes: dict[str, str] = {}

    def get_url(self, directory: Path) -> str:
        return resolve_location(self.path or self.url, directory)


class _Entry(msgspec.Struct, rename="kebab"):
    name: str
    version: str = ""
    marker: str = ""
    wheels: list[_File] = []
    sdist: _File | None = None
    archive: _File | None = None
    directory: _File | None = None
    vcs: _File | None = None
    variants_json: dict[str, Any] | None = None


class Pylock(msgspec.Struct, rename="kebab"):
    lock_version: str
    packages: list[_Entry] = []
    requires_python: str = ""
    environments: list[str] = []
    extras: list[str] = []
    dependency_groups: list[str] = []
    default_groups: list[str] = []

    def select_packages(
        self,
        host: WheelHost,
        directory: Path,
        extras: Set[str] = frozenset(),
        groups: Set[str] = frozenset(),
    ) -> PackageSet:
        """Return the packages installed on `host` with `extras`, `groups` and the default groups.

        Raises ValueError if the lock is invalid or does not support `host`.
        """
        if self.lock_version.partition(".")[0] != "1":
            raise ValueError(f"lock-version is {self.lock_version}, expected 1.x")
        if self.environments and not any(map(host.evaluate_marker, self.environments)):
            raise NoWheelError(f"no entry of `environments` matches {host}")
        groups = {*groups, *self.default_groups}
        selected_packages = [
            _select_file(entry, host, directory)
            for entry in self.packages
            if host.evaluate_marker(entry.marker, extras=extras, dependency_groups=groups)
        ]
        return build_package_set(selected_packages, host)


def _select_file(entry: _Entry, host: WheelHost, directory: Path) -> PublishedBuild | SourcePackage:
    name = canonicalize_name(entry.name)
    if entry.vcs:
        return SourcePackage(name, entry.version, SourceKind.REPOSITORY)
    if artifact := entry.directory or entry.archive:
        sha256 = artifact.hashes.get("sha256")
        return parse_python_location(
            artifact.get_url(directory), directory, name, entry.version, sha256
        )
    wheels = [
        parse_wheel_url(file.get_url(directory), file.hashes.get("sha256"), file.size, file.name)
        for file in entry.wheels
    ]
    source = None
    if sdist := entry.sdist:
        url, sha256 = sdist.get_url(directory), sdist.hashes.get("sha256")
        source = SourcePackage(name, entry.version, url=url, sha256=sha256)
    if entry.variants_json is None:
        return select_wheel_or_source(name, entry.version, wheels, source, host)
    metadata = VariantMetadata.from_document(entry.variants_json).add_default_providers()
    priorities = dict.fromkeys(metadata.variants, 1)
    any_wheel = select_wheel_or_source(
        name, entry.version, apply_priorities(wheels, priorities), source, host
    )
    if not (target := host.variant_target):
        return any_wheel  # the caller selects again for each machine
    wheels = apply_priorities(wheels, metadata.rank_labels(target))
    if not (source or host.select_best_wheel(wheels)):
        raise NoVariantError(
            f"no variant of {name} {entry.version} supports {target.gpu} with a driver for "
            f"CUDA {target.cuda}"
        )
    return select_wheel_or_source(name, entry.version, wheels, source, host)


class NoVariantError(Exception):
    """A locked package has wheels for the requested Python, and none for the machine's GPU."""


class NoWheelError(ValueError):
    """A locked package has no file for the requested Python."""


def select_wheel_or_source(
    name: str,
    version: str,
    wheels: list[PublishedBuild],
    source: SourcePackage | None,
    host: WheelHost,
) -> PublishedBuild | SourcePackage:
    if wheel := host.select_best_wheel(wheels):
        return wheel
    if source:
        return replace(source, has_wheels=bool(wheels))
    raise NoWheelError(f"the lock file has no file of {name} {version} for {host}")


def build_package_set(
    selected_packages: list[PublishedBuild | SourcePackage], host: WheelHost
) -> PackageSet:
    """Build a PackageSet of `selected_packages` for `host`.

    Raises ValueError if `selected_packages` has two different files of one package.
    """
    packages_by_name: dict[str, PublishedBuild | SourcePackage] = {}
    for package in selected_packages:
        if (previous_package := packages_by_name.setdefault(package.name, package)) != package:
            raise ValueError(
                f"{package.name} is selected twice, as {previous_package.version} and "
                f"{package.version}"
            )
    return PackageSet(
        builds=tuple(
            package for package in packages_by_name.values() if isinstance(package, PublishedBuild)
        ),
        sources=tuple(
            package for package in packages_by_name.values() if isinstance(package, SourcePackage)
        ),
        python=host.python,
        glibc=host.glibc,
    )
