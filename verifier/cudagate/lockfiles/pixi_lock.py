"""Parses pixi.lock with rattler, the library that pixi writes it with."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

lazy from rattler import CondaLockedBinaryPackage, LockedPackage, LockFile, PypiLockedPackage

from cudagate.cuda.version import Version
from cudagate.lockfiles.model import (
    InstallOptions,
    LockContents,
    PlatformVariant,
    check_package_count,
)
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.package_set import (
    SourceKind,
    SourcePackage,
    build_mixed_set,
    parse_conda_url,
    parse_python_location,
    resolve_location,
)
from cudagate.util.cache import create_scratch_directory
from cudagate.util.errors import UsageError
from cudagate.util.text import format_list


def read_pixi_lock(text: str, directory: Path, options: InstallOptions) -> LockContents:
    with create_scratch_directory() as scratch_directory:
        (lock_path := scratch_directory / "pixi.lock").write_text(text, encoding="utf-8")
        try:
            environments = dict(LockFile.from_path(lock_path).environments())
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            raise ValueError(str(error)) from None
    name = options.environment or "default"
    if name not in environments or not (platforms := environments[name].platforms()):
        non_empty_names = sorted(
            key for key, environment in environments.items() if environment.platforms()
        )
        fix = (
            f"pass --environment with one of: {format_list(non_empty_names)}"
            if non_empty_names
            else "add a package"
        )
        raise UsageError(f"the pixi lock file has no packages in an environment {name}", fix)
    host_platforms = [platform for platform in platforms if str(platform.subdir) == SUBDIR]
    if not host_platforms:
        raise ValueError(
            f"the environment {name} has no platform for {SUBDIR}, "
            f"only for {format_list(platform.name for platform in platforms)}"
        )
    variants = []
    for platform in host_platforms:
        check_package_count(locked_packages := environments[name].packages(platform) or [])
        packages = build_mixed_set(
            [_convert_locked_package(package, directory) for package in locked_packages],
            options.glibc,
        )
        variants.append(PlatformVariant(_parse_cuda_version(platform.virtual_packages), packages))
    # The lock does not preserve the manifest's order, in which a CUDA platform must come first.
    variants.sort(key=lambda variant: variant.cuda or Version.from_parts(0), reverse=True)
    return LockContents(
        format="pixi.lock",
        packages=variants[0].packages,
        variants=tuple(variants),
        available={"--environment": set(environments)},
        selected={"--environment": {name}},
    )


def _parse_cuda_version(virtual_packages: Iterable[object]) -> Version | None:
    match = re.search(r"\b__cuda=([0-9]{1,3}(\.[0-9]{1,3})?)", " ".join(map(str, virtual_packages)))
    return Version.parse(match[1]) if match else None


def _convert_locked_package(
    package: LockedPackage, directory: Path
) -> PublishedBuild | SourcePackage:
    location = str(package.location).removeprefix("direct+")
    if isinstance(package, CondaLockedBinaryPackage):
        record = package.package_record
        assert record
        return parse_conda_url(
            resolve_location(location, directory),
            sha256=(record.sha256 and record.sha256.hex()) or None,
            md5=(record.md5 and record.md5.hex()) or None,
            size=record.size,
            depends=tuple(record.depends),
            constrains=tuple(record.constrains),
        )
    if not isinstance(package, PypiLockedPackage):
        return SourcePackage(package.name, kind=SourceKind.RECIPE)
    sha256 = None
    with suppress(AttributeError):  # rattler wraps the None of a package that has no hashes
        sha256 = package.hashes and package.hashes.sha256
    version = str(package.version or "")
    return parse_python_location(
        location, directory, package.name, version, sha256.hex() if sha256 else None
    )
