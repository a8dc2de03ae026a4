"""Files in release/ that the gate did not write: they are preserved, or the gate rejects them."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from cudagate.packages.metadata import PackageFormat
from cudagate.release.channel import CHECKSUMS_FILE
from cudagate.release.ledger import LEDGER_FILE, Ledger
from cudagate.util.cache import link_or_copy
from cudagate.util.errors import UsageError
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_list

# Packages where installers and upload globs look, and indexes that conda prefers to repodata.json.
_INSTALLER_INPUT = re.compile(
    r"(wheels|noarch|(linux|win|osx)-\w+)/"
    r"([^/]*\.(whl|conda|tar\.bz2)|(current_)?repodata\.json(\.zst|\.bz2)?|repodata\.jlap"
    r"|repodata_shards\.msgpack\.zst)",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r"(.+)\.(asc|sig|gpg|minisig|sigstore|sigstore\.json)", re.DOTALL)


def validate_user_files(release_directory: Path, ledger: Ledger) -> None:
    """Raise UsageError if `release_directory` offers installers a file that was not gated."""
    user_paths = _find_user_paths(release_directory, ledger)
    if ungated_paths := [
        path for path in user_paths if _INSTALLER_INPUT.fullmatch(path.as_posix())
    ]:
        raise UsageError(
            f"{release_directory} contains packages or indexes that the gate did not write, and "
            f"installers would use them: {format_list(ungated_paths, 5)}",
            "move the files out of that directory; to release a package, put it into dist/",
        )


def preserve_user_files(
    release_directory: Path, ledger: Ledger, staging_directory: Path
) -> list[str]:
    """Hard-link the user's files into the populated `staging_directory`, and return warnings.

    `ledger` is the ledger of `release_directory`. That directory is only read, so an error or
    SIGKILL causes no data loss.
    """
    validate_user_files(release_directory, ledger)
    user_paths = _find_user_paths(release_directory, ledger)
    directories = [Path()] if release_directory.exists() else []
    for path in user_paths:
        source, target = release_directory / path, staging_directory / path
        is_directory = _is_real_directory(source)
        if os.path.lexists(target) and not (is_directory and target.is_dir()):
            raise UsageError(
                f"the gate did not write {source}, and the release requires that path",
                "move the file, and run the gate again",
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_directory:
            target.mkdir(exist_ok=True)
            directories.append(path)
        else:
            link_or_copy(source, target)
    for path in reversed(directories):  # last, because a mode may be read-only
        shutil.copymode(release_directory / path, staging_directory / path)
    if stale_signatures := list(
        _find_stale_signatures(user_paths, release_directory, staging_directory)
    ):
        return [
            (
                f"the signed files have changed, so renew these signatures: "
                f"{format_list(stale_signatures, 5)}"
            )
        ]
    return []


def _find_user_paths(release_directory: Path, ledger: Ledger) -> list[Path]:
    """Return the relative paths that the gate did not write, each directory before its children."""
    if not release_directory.exists():
        return []
    generated_files = {Path(name) for name in _list_generated_files(ledger)}
    generated_directories = {parent for path in generated_files for parent in path.parents}
    user_paths = []
    for path in _walk_tree(release_directory):
        generated_paths = generated_directories if _is_real_directory(path) else generated_files
        if (relative_path := path.relative_to(release_directory)) not in generated_paths:
            user_paths.append(relative_path)
    return user_paths


def _list_generated_files(ledger: Ledger) -> Iterator[str]:
    yield from (LEDGER_FILE, CHECKSUMS_FILE)
    for entry in ledger.entries:
        yield entry.path
        if entry.format == PackageFormat.CONDA:
            yield from (f"{entry.path.partition('/')[0]}/repodata.json", "noarch/repodata.json")
        else:
            yield from (f"simple/{canonicalize_name(entry.name)}/index.html", "simple/index.html")


def _walk_tree(directory: Path) -> Iterator[Path]:
    """Yield the paths under `directory`; unlike `rglob`, raise OSError if one cannot be listed."""
    for path in sorted(directory.iterdir()):
        yield path
        if _is_real_directory(path):
            if path.is_mount():
                raise UsageError(
                    f"{path} is a mount point, and the gate replaces the directory above it",
                    "unmount the path, or set --release to another directory",
                )
            yield from _walk_tree(path)


def _is_real_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)


def _find_stale_signatures(
    user_paths: Collection[Path], release_directory: Path, staging_directory: Path
) -> Iterator[Path]:
    for path in user_paths:
        if (match := _SIGNATURE.fullmatch(str(path))) and Path(match[1]) not in user_paths:
            old_path, new_path = release_directory / match[1], staging_directory / match[1]
            if old_path.is_file() and (
                not new_path.is_file()
                or compute_file_sha256(old_path) != compute_file_sha256(new_path)
            ):
                yield path
