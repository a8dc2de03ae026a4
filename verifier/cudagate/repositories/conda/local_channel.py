"""Creates and indexes local channels, for releases and for offline builds."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

lazy from rattler.index import index_fs

from cudagate.repositories.conda.package import SUBDIR, CondaPackage
from cudagate.repositories.conda.package_cache import CachedPackage, fetch_packages
from cudagate.repositories.conda.rattler_worker import RattlerError, run_in_child
from cudagate.util.cache import link_or_copy, remove_tree
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import write_atomically


def index_channel(directory: Path) -> None:
    """Write repodata.json for each subdir of `directory` from the packages in it."""
    (directory / "noarch").mkdir(parents=True, exist_ok=True)
    try:
        run_in_child(_run_indexer, directory.absolute())
    except RattlerError as error:
        raise CannotCheckError(
            f"could not index {directory} as a conda channel: {error}",
            "remove or rebuild the package that cannot be read",
        ) from None


async def _run_indexer(directory: Path) -> None:
    await index_fs(directory, write_zst=False, write_shards=False, force=True)


def write_repodata(directory: Path, entries: Mapping[str, Mapping[str, Any]]) -> None:
    """Write repodata.json from `entries`, keyed by `subdir/file name`, without opening packages."""
    for subdir in {SUBDIR, "noarch", *(path.split("/")[0] for path in entries)}:
        records = {
            path.split("/")[1]: entry
            for path, entry in sorted(entries.items())
            if path.startswith(f"{subdir}/")
        }
        repodata = {
            "info": {"subdir": subdir},
            "packages": {name: records[name] for name in records if not name.endswith(".conda")},
            "packages.conda": {name: records[name] for name in records if name.endswith(".conda")},
            "repodata_version": 1,
        }
        write_atomically(directory / subdir / "repodata.json", json.dumps(repodata))


_NO_HASHES = {"sha256": None, "md5": None}


def create_local_channel(
    packages: Iterable[CondaPackage], directory: Path, *, include_hashes: bool = True
) -> Path:
    """Create a channel in `directory` with only `packages`, as linked .conda files."""
    entries, cached_packages = {}, fetch_packages(packages)
    unpacked_packages = _select_unique_stems(cached_packages)
    for package, cached_package in cached_packages.items():
        path = f"{package.subdir}/{cached_package.archive.name}"
        (directory / package.subdir).mkdir(parents=True, exist_ok=True)
        (directory / path).unlink(missing_ok=True)
        link_or_copy(cached_package.archive, directory / path)
        entries[path] = _make_repodata_entry(cached_package) | (
            {} if include_hashes or package not in unpacked_packages else _NO_HASHES
        )
    write_repodata(directory, entries)
    return directory


def create_conda_pkgs_dir(packages: Iterable[CondaPackage], channel: Path, directory: Path) -> Path:
    """Create a CONDA_PKGS_DIRS in `directory` with the unpacked packages of a local `channel`."""
    url = channel.absolute().as_uri()
    for package, cached_package in _select_unique_stems(fetch_packages(packages)).items():
        target = directory / package.file_stem
        remove_tree(target)
        # conda ignores a package directory that is a symlink, and requires its own record inside.
        _link_children(cached_package.directory, target, skip="info")
        _link_children(
            cached_package.directory / "info", target / "info", skip="repodata_record.json"
        )
        record = {
            **_make_repodata_entry(cached_package),
            "fn": cached_package.archive.name,
            "channel": url,
            "url": f"{url}/{package.subdir}/{cached_package.archive.name}",
        }
        (target / "info" / "repodata_record.json").write_text(json.dumps(record))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "urls.txt").touch()  # marks the directory as writable for conda
    return directory


def create_rattler_pkgs_dir(packages: Iterable[CondaPackage], directory: Path) -> Path:
    """Create a rattler package cache (RATTLER_CACHE_DIR/pkgs) of `packages` in `directory`.

    rattler only uses the cache if the local channel lists no hashes; otherwise it unpacks the
    packages again.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for package, cached_package in _select_unique_stems(fetch_packages(packages)).items():
        remove_tree(directory / package.file_stem)
        (directory / package.file_stem).symlink_to(cached_package.directory)
    return directory


def _select_unique_stems(
    cached_packages: Mapping[CondaPackage, CachedPackage],
) -> dict[CondaPackage, CachedPackage]:
    """Return the packages with a unique file stem.

    A builder's cache is keyed by file stem, so the builder must unpack packages whose stem occurs
    on two platforms.
    """
    stem_counts = Counter(package.file_stem for package in cached_packages)
    return {
        package: cached_package
        for package, cached_package in cached_packages.items()
        if stem_counts[package.file_stem] == 1
    }


def _make_repodata_entry(cached_package: CachedPackage) -> dict[str, Any]:
    return {
        **cached_package.package.to_repodata_entry(),
        "sha256": cached_package.sha256,
        "md5": cached_package.md5,
        "size": cached_package.archive.stat().st_size,
    }


def _link_children(source: Path, target: Path, *, skip: str) -> None:
    target.mkdir(parents=True)
    for child in source.iterdir():
        if child.name == skip:
            continue
        if child.is_dir() and not child.is_symlink():
            os.symlink(child, target / child.name)
        else:
            link_or_copy(child, target / child.name)
