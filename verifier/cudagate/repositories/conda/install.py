"""Links cached packages into environments, including the shared read-only tool environments."""

import hashlib
import platform
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

lazy import rattler

from cudagate.repositories.conda.package import SUBDIR, CondaPackage, to_rattler_record
from cudagate.repositories.conda.package_cache import fetch_packages, unpack_local_package
from cudagate.repositories.conda.rattler_worker import RattlerError, run_in_child
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.cache import get_cache_directory, get_entry_lock_path, remove_entry, remove_tree
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import acquire_lock, write_atomically


def install_packages(
    packages: Iterable[CondaPackage], prefix: Path, *, link_scripts: bool = False
) -> None:
    """Install exactly `packages` into `prefix`.

    Files are hard-linked if `prefix` is on the cache's file system. An installed package with the
    same name, version and build is left unchanged. `link_scripts` runs post-link scripts, as conda
    would.
    """
    requested_packages, prefix = set(packages), prefix.absolute()
    cached_packages = fetch_packages(package for package in requested_packages if not package.file)
    # rattler identifies cached packages by name only, so pass a directory with only `packages`.
    cache_view = prefix / ".packages"
    remove_tree(cache_view)
    cache_view.mkdir(parents=True)
    try:
        for package in requested_packages:
            directory = (
                cache_view / "own" / package.file_stem
                if package.file
                else cached_packages[package].directory
            )
            if package.file:
                unpack_local_package(package, directory)
            (cache_view / package.file_stem).symlink_to(directory)
        run_in_child(_link_packages, requested_packages, cache_view, prefix, link_scripts)
    except RattlerError as error:
        raise CannotCheckError(
            f"could not install an environment into {prefix}: {error}",
            "check the free space and the permissions there",
        ) from None
    finally:
        shutil.rmtree(cache_view, ignore_errors=True)


async def _link_packages(
    packages: set[CondaPackage], cache_view: Path, prefix: Path, link_scripts: bool
) -> None:
    # `fetch_packages` has verified the hashes. Given a hash, rattler would unpack the package
    # again.
    records = [to_rattler_record(package, sha256=False) for package in packages]
    await rattler.install(
        records,
        prefix,
        cache_dir=cache_view,
        execute_link_scripts=link_scripts,
        show_progress=False,
    )


# glibc 2.17 is the oldest that conda-forge supports, so what this compiles runs on other hosts.
C_COMPILER_SPECS = (f"gcc_impl_{SUBDIR} 13.*", f"sysroot_{SUBDIR} 2.17.*")
_COMPLETION_MARKER = ".complete"


def ensure_tool_env(name: str, specs: Iterable[str], channels: Iterable[str] = ()) -> Path:
    """Return the prefix of an environment that satisfies `specs`.

    Once it exists, no network or solve is needed.
    """
    specs, channels = tuple(specs), tuple(channels)
    return _ensure_installed(
        _get_env_prefix(name, (*sorted(specs), *channels)),
        lambda: solve_environment(specs, channels),
    )


def ensure_shared_env(name: str, packages: Iterable[CondaPackage]) -> Path:
    """Return the prefix of a cached environment that contains exactly `packages`."""
    package_list = tuple(packages)
    return _ensure_installed(
        _get_env_prefix(name, sorted(package.sha256 for package in package_list)),
        lambda: package_list,
    )


def ensure_c_compiler() -> Path:
    """Return the path of a self-contained gcc that needs no activation."""
    return (
        ensure_tool_env("gcc", C_COMPILER_SPECS)
        / "bin"
        / f"{platform.machine()}-conda-linux-gnu-gcc"
    )


def _get_env_prefix(name: str, identity: Iterable[str]) -> Path:
    directory = get_cache_directory("envs")
    # An environment embeds its own path, so a relocated cache needs new environments.
    digest = hashlib.sha256(ascii([str(directory), *identity]).encode()).hexdigest()
    return directory / f"{name}-{digest[:12]}"


def _ensure_installed(prefix: Path, get_packages: Callable[[], Iterable[CondaPackage]]) -> Path:
    if not (prefix / _COMPLETION_MARKER).exists():
        with acquire_lock(get_entry_lock_path(prefix), f"the environment {prefix.name}"):
            if not (prefix / _COMPLETION_MARKER).exists():
                remove_entry(prefix)
                install_packages(get_packages(), prefix)
                write_atomically(prefix / _COMPLETION_MARKER, "")
    return prefix
