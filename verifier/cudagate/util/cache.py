"""The user cache: its paths, locks, atomic entries and compressed JSON records."""

import fcntl
import glob
import hashlib
import json
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
lazy import shutil
lazy import tempfile
lazy from compression import zstd

from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import acquire_lock, write_atomically
from cudagate.util.serialization import build_json_schema, encode_json, from_document, to_document
from cudagate.util.version import __version__

SHARED_TEMP_DIRECTORY = Path("/var/tmp")  # unlike /tmp, on disk and persistent
_SAFE_PATH_PATTERN = re.compile(r"[A-Za-z0-9/_.+@~-]+")


def get_cache_root() -> Path:
    """Return the user cache directory, at a path with no space, accent or shell character.

    Compilers insert their location into flags unquoted, conda-build pads a prefix by characters
    rather than bytes, and Python 2.7 cannot import sysconfig from a non-ASCII path.
    """
    xdg_cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))  # XDG ignores a relative path
    root = (xdg_cache_home if xdg_cache_home.is_absolute() else Path.home() / ".cache") / "cudagate"
    if _SAFE_PATH_PATTERN.fullmatch(str(root.resolve())):
        return root
    return _create_private_temp_directory(root) / hashlib.sha256(bytes(root)).hexdigest()[:8]


def _create_private_temp_directory(requested_root: Path) -> Path:
    directory = SHARED_TEMP_DIRECTORY / f"cudagate-{os.getuid()}"
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
        stat_result = directory.lstat()
        # Programs run from here, so no other user may own it or have write access.
        if stat_result.st_uid == os.getuid() and not stat_result.st_mode & (
            stat.S_IWGRP | stat.S_IWOTH
        ):
            return directory
        problem = "is owned by another user or writable by others"
    except OSError as error:
        problem = f"cannot be created: {error.strerror}"
    raise UsageError(
        f"compilers cannot work under {requested_root}, "
        f"and the fallback directory {directory} {problem}",
        "set XDG_CACHE_HOME to a path with no space, accent or shell character",
    )


@dataclass(frozen=True)
class Workspace:
    """The paths of one matrix.yaml: its siblings, unless an option overrides them."""

    recipes: Path
    dist: Path
    results: Path
    release: Path
    state: Path  # logs and build stamps; safe to delete
    lock: Path

    @classmethod
    def from_matrix_file(cls, matrix_file: Path) -> Workspace:
        root = matrix_file.absolute().parent
        return cls(
            recipes=root / "recipes",
            dist=root / "dist",
            results=root / "results",
            release=root / "release",
            state=root / ".cudagate",
            lock=root / f"{matrix_file.stem}.lock",
        )


USAGE_LOCK_NAME = ".in-use"
DIRECTORY_REGISTRY = ".created"  # has an empty file for each directory that cudagate created

_lock_descriptors: dict[Path, int] = {}
_descriptors_mutex = threading.Lock()


def get_cache_directory(name: str) -> Path:
    """Return cache subdirectory `name`, and block other processes from clearing the cache."""
    root = get_cache_root().resolve()
    _acquire_shared_lock(root)
    if not (root / name).is_dir():
        (root / DIRECTORY_REGISTRY).mkdir(parents=True, exist_ok=True)
        (root / DIRECTORY_REGISTRY / Path(name).parts[0]).touch()
        (root / name).mkdir(parents=True, exist_ok=True)
    return root / name


def _acquire_shared_lock(root: Path) -> None:
    with _descriptors_mutex:
        if root not in _lock_descriptors:
            descriptor = _open_usage_lock(root)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            _lock_descriptors[root] = descriptor


def _open_usage_lock(root: Path) -> int:
    root.mkdir(parents=True, exist_ok=True)
    return os.open(root / USAGE_LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)


@contextmanager
def lock_cache_exclusively() -> Iterator[Path]:
    """Yield the cache root while holding an exclusive lock on the cache."""
    root = get_cache_root().resolve()
    with _descriptors_mutex:
        if root in _lock_descriptors:
            os.close(_lock_descriptors.pop(root))
        descriptor = _open_usage_lock(root)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CannotCheckError(
                    f"another cudagate is using the cache at {root}",
                    "try again when that process has exited",
                ) from None
            yield root
        finally:
            os.close(descriptor)


def get_entry_lock_path(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.lock")


def get_or_create_entry(
    directory: Path, description: str, populate: Callable[[Path], object]
) -> Path:
    """Return `directory`. If it is missing, `populate` a staging directory and rename it."""
    if not directory.is_dir():
        with acquire_lock(get_entry_lock_path(directory), description):
            if not directory.is_dir():
                with stage_directory(directory) as staging_directory:
                    populate(staging_directory)
    return directory


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` on success. The caller holds its lock."""
    for stale_directory in directory.parent.glob(f".{glob.escape(directory.name)}.*.part"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    # Use a unique name: a child of a killed run may still write to the old staging directory.
    staging_directory = directory.with_name(f".{directory.name}.{os.urandom(4).hex()}.part")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        remove_entry(directory)
        staging_directory.rename(directory)
    finally:
        remove_tree(staging_directory)


def remove_entry(directory: Path) -> None:
    """Rename and then remove `directory`, so that an interruption leaves no partial entry."""
    trash_path = directory.with_name(f".{directory.name}.old")
    remove_tree(trash_path)
    if os.path.lexists(directory):
        directory.rename(trash_path)
        remove_tree(trash_path)


def remove_tree(path: Path) -> None:
    """Remove a file or directory tree, even if read-only. Symlinks are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(stat.S_IRWXU)
        for child in list(path.iterdir()):
            remove_tree(child)
        path.rmdir()


@contextmanager
def create_scratch_directory(parent_name: str = "scratch") -> Iterator[Path]:
    """Yield a temporary directory, with only a lock file, in cache subdirectory `parent_name`.

    Packages can be hard-linked there, and the system's temporary directory is often small or in
    memory. Also remove the directories left by killed runs.
    """
    parent = get_cache_directory(parent_name)
    with ExitStack() as stack:
        with acquire_lock(parent / ".lock", str(parent)):
            for stale_directory in parent.glob("[!.]*"):
                with suppress(OSError), _lock_and_remove(stale_directory):
                    pass
            directory = stack.enter_context(
                _lock_and_remove(Path(tempfile.mkdtemp(prefix="", dir=parent)))
            )
        yield directory


@contextmanager
def _lock_and_remove(directory: Path) -> Iterator[Path]:
    """Lock `directory` and remove it on exit. Raise OSError if another run holds the lock."""
    with (directory / ".held").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield directory
        finally:
            with suppress(OSError):
                remove_tree(directory)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        raise
    except OSError:  # another disk, or a file system with no hard links
        shutil.copy2(source, target, follow_symlinks=False)


def walk_files(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    """Yield every file and symlink under `directory`."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from walk_files(entry.path)
            else:
                yield entry


SHARED_LIST_KEY = "\0"  # marks a list reference; NUL occurs in no path or symbol


class RecordCache[T]:
    """A key-value cache for one type. A corrupt entry, or one in another format, is a miss.

    The format covers cudagate's version, the schema of `value_type`, and `revision`. Adding a field
    invalidates entries automatically; increment `revision` when the same input yields a different
    value with the same schema.
    """

    def __init__(self, directory_name: str, value_type: type[T], revision: int) -> None:
        self._directory_name, self._value_type, self._revision = (
            directory_name,
            value_type,
            revision,
        )

    def __contains__(self, key: str) -> bool:
        return self._get_entry_path(key).is_file()

    def get(self, key: str) -> T | None:
        try:
            return self.decode_value(self._get_entry_path(key).read_bytes())
        except OSError, zstd.ZstdError, ValueError, MemoryError:
            return None

    def put(self, key: str, value: T) -> None:
        compressed_entry = self.encode_value(value)
        with suppress(OSError):  # a full or read-only cache only costs time
            write_atomically(self._get_entry_path(key), compressed_entry)

    def encode_value(self, value: T) -> bytes:
        shared_lists: dict[tuple[str, ...], int] = {}
        body = encode_json(deduplicate_string_lists(to_document(value), shared_lists))
        return compress_with_checksum(encode_json(list(shared_lists)) + b"\n" + body)

    def decode_value(self, compressed_entry: bytes) -> T:
        header, _, body = zstd.decompress(compressed_entry).partition(b"\n")
        shared_lists = json.loads(header)
        document = json.loads(
            body,
            object_hook=lambda node: (
                shared_lists[node[SHARED_LIST_KEY]] if SHARED_LIST_KEY in node else node
            ),
        )
        return from_document(document, self._value_type)

    def _get_entry_path(self, key: str) -> Path:
        return (
            get_cache_directory(self._directory_name)
            / hashlib.sha256(encode_json([key, self.format_digest])).hexdigest()
        )

    @cached_property
    def format_digest(self) -> str:
        return hashlib.sha256(
            encode_json([__version__, self._revision, build_json_schema(self._value_type)])
        ).hexdigest()


def compress_with_checksum(data: bytes) -> bytes:
    """Return `data` as one zstd frame that records its content size and a checksum."""
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: True})


def deduplicate_string_lists(node: Any, shared_lists: dict[tuple[str, ...], int]) -> Any:
    """Replace each string list in `node` with a reference to one copy in `shared_lists`.

    All archs of a library repeat the same kernel names.
    """
    if isinstance(node, dict):
        return {key: deduplicate_string_lists(value, shared_lists) for key, value in node.items()}
    if not isinstance(node, list | tuple):
        return node
    if node and all(isinstance(item, str) for item in node):
        return {SHARED_LIST_KEY: shared_lists.setdefault(tuple(node), len(shared_lists))}
    return [deduplicate_string_lists(item, shared_lists) for item in node]
