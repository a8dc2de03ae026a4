"""Copy a bundle to another directory or host, rewriting its environment prefix."""

import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from cudagate.repositories.conda.relocation import replace_prefix
from cudagate.util.errors import CannotCheckError
from cudagate.util.subprocesses import ProcessLauncher

BUNDLE_SUBDIRECTORIES = ("agent", "emulator", "env", "provided", "suite")
_COPY_TIMEOUT = 3600
_COMMAND_TIMEOUT = 120
_MARKER = "cudagate-directory "
# A single line, for login shells such as csh. It also deletes old directories of killed runs.
_MKDIR_SCRIPT = (
    'case $1 in "~"|"~/"*) set -- "$HOME${1#?}";; esac; mkdir -p -- "$1" && cd -- "$1" && '
    "{ find . -maxdepth 1 -type d -name 'cudagate.????????' -mtime +2 -exec rm -rf {} + ; "
    f'made=$(mktemp -d "$(pwd -P)/cudagate.XXXXXXXX") && printf "\\n{_MARKER}%s\\n" "$made"; }}'
)


@contextmanager
def stage_bundle_copy(
    bundle: Path,
    workdir: str,
    launcher: ProcessLauncher,
    wrap_command: Callable[[Sequence[str]], list[str]],
) -> Iterator[PurePosixPath]:
    """Yield a copy of `bundle` under `workdir`. `wrap_command` makes a command run on the host."""
    mkdir_result = launcher.run_process(
        wrap_command(["sh", "-c", _MKDIR_SCRIPT, "sh", workdir]), _COMMAND_TIMEOUT
    )
    match = re.search(f"^{_MARKER}(/.*/cudagate\\.\\w{{8}})$", mkdir_result.stdout, re.MULTILINE)
    if mkdir_result.status != 0 or not match:
        raise CannotCheckError(
            f"could not create a directory under {workdir}: {mkdir_result.error_summary}"
        )
    root = PurePosixPath(match[1])
    try:
        copy_result = launcher.run_process(
            wrap_command(["tar", "-xf", "-", "-C", str(root)]),
            _COPY_TIMEOUT,
            write_stdin=lambda pipe: write_archive(bundle, root, pipe),
        )
        if copy_result.status != 0:
            raise CannotCheckError(
                f"could not copy the environment to {root}: {copy_result.error_summary}"
            )
        yield root
    finally:
        launcher.run_process(
            wrap_command(["rm", "-rf", "--", str(root)]), _COMMAND_TIMEOUT, cleanup=True
        )


def write_archive(bundle: Path, root: PurePosixPath, pipe: IO[bytes]) -> None:
    """Write `bundle` to `pipe` as a tar stream, relocated for extraction at `root`."""
    prefix_files = _find_files_with_prefix(bundle / "env")
    with tarfile.open(fileobj=pipe, mode="w|", bufsize=1 << 16, format=tarfile.GNU_FORMAT) as tar:
        for path in _iter_bundle_paths(bundle):
            with suppress(FileNotFoundError):  # a job on this machine is replacing a .pyc
                _add_tar_member(tar, path, bundle, root, rewrite=path in prefix_files)


def _iter_bundle_paths(bundle: Path) -> Iterator[Path]:
    for subdirectory in BUNDLE_SUBDIRECTORIES:
        yield bundle / subdirectory
        for directory, subdirectories, files in os.walk(bundle / subdirectory):
            yield from (Path(directory, name) for name in subdirectories + files)


def _add_tar_member(
    tar: tarfile.TarFile, path: Path, bundle: Path, root: PurePosixPath, *, rewrite: bool
) -> None:
    name = str(path.relative_to(bundle))
    if path.is_symlink() and path.is_file() and not path.resolve().is_relative_to(bundle):
        path = path.resolve()  # a provided library outside the bundle
    stat_result = path.lstat()
    member = tarfile.TarInfo(name)
    # Preserve mtime: Python uses a .pyc only if the source mtime matches.
    member.mode, member.mtime = stat_result.st_mode & 0o777, int(stat_result.st_mtime)
    if path.is_symlink():
        member.type = tarfile.SYMTYPE
        member.linkname = os.readlink(path).replace(str(bundle), str(root))
        tar.addfile(member)
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(member)
    elif rewrite:
        content = replace_prefix(path.read_bytes(), os.fsencode(bundle), os.fsencode(root))
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    else:
        with path.open("rb") as stream:
            member.size = os.fstat(stream.fileno()).st_size
            tar.addfile(member, stream)


def _find_files_with_prefix(prefix: Path) -> set[Path]:
    """Return the files that embed `prefix`: those that conda rewrote, and the scripts in bin/."""
    paths = {path for path in prefix.glob("bin/*") if path.lstat().st_size < 100_000}
    for record in prefix.glob("conda-meta/*.json"):
        entries = json.loads(record.read_bytes()).get("paths_data", {}).get("paths", [])
        paths |= {prefix / entry["_path"] for entry in entries if entry.get("prefix_placeholder")}
    return paths
