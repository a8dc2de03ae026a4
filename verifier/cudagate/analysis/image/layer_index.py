"""Scans a layer once into a cached SQLite file: its entries, with what the checks read of each.

Nothing is extracted. A row holds the analysis of a binary, or the text of Python source or of an
install record, so memory does not grow with the layer.
"""

import hashlib
import posixpath
import re
import sqlite3
import tarfile
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import closing, suppress
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cudagate.analysis.installed.file_tree import ANALYSIS_CACHE, FileAnalysis
from cudagate.binary.fatbin.payloads import ImagePool, KernelReader
from cudagate.binary.reader import HEAD_SIZE, detect_format, read_stream
from cudagate.binary.records import BinaryFormat
from cudagate.binary.source import LimitError, MiB, Stream
from cudagate.packages.archives.members import (
    ArchiveMember,
    iter_tar_entries,
    normalize_member_path,
)
from cudagate.repositories.oci.image import ContainerImage, Layer
from cudagate.util import progress
from cudagate.util.cache import (
    get_cache_directory,
    get_entry_lock_path,
    get_or_create_entry,
    remove_entry,
)
from cudagate.util.files import acquire_lock, compute_file_sha256

_REVISION = 1  # increment it when the same layer yields different rows
_DATABASE_NAME, _CHECKSUM_NAME = "layer.sqlite", "sha256"
_MAX_TEXT_SIZE = 64 * MiB  # conda's record of a large package has tens of megabytes
_TEXT_PATH = re.compile(
    r"\.(py|pth|egg-info|egg-link)$|/(METADATA|PKG-INFO|RECORD|WHEEL|pyvenv\.cfg)$"
    r"|-info/[^/]+\.(json|txt)$|/conda-meta/[^/]+\.json$|cudagate.*\.json$|/cudnn[^/]*\.h$"
    r"|/etc/(ld\.so\.(conf|preload)|passwd$)"
)
_RELOCATABLE_TYPE = b"\1\0"  # e_type of an object file, which the loader does not open


class EntryKind(IntEnum):
    DIRECTORY = 0
    SYMLINK = 1
    HARD_LINK = 2
    SPECIAL = 3  # a device or a FIFO
    EMPTY = 4
    DATA = 5  # its content is not stored
    TEXT = 6
    BINARY = 7
    OVERSIZED = 8  # `detail` has the limit that it exceeds


class LayerEntry(NamedTuple):
    path: str  # absolute and normalized
    kind: EntryKind
    detail: str = ""  # the target of a link, or the soname of a binary
    content: bytes | None = None  # compressed


type LimitCheck = Callable[[int, int], None]  # receives a layer's entry count and expanded size


def is_layer_cached(layer: Layer) -> bool:
    """Return whether `layer` has a valid index, and remove a corrupt one."""
    directory = _get_entry_directory(layer)
    if not directory.is_dir():
        return False
    with suppress(OSError, UnicodeError):
        if (
            compute_file_sha256(directory / _DATABASE_NAME)
            == (directory / _CHECKSUM_NAME).read_text()
        ):
            return True
    with acquire_lock(get_entry_lock_path(directory), f"the layer {layer.blob}"):
        remove_entry(directory)
    return False


def open_layer_index(
    image: ContainerImage, layer: Layer, description: str, check_limits: LimitCheck
) -> sqlite3.Connection:
    """Open the index of `layer`, and scan the layer first unless the cache has it."""

    def populate_entry(directory: Path) -> None:
        path = directory / _DATABASE_NAME
        with progress.track_task(description):
            image.stream_layer(layer, lambda chunks: _write_index(path, chunks, check_limits))
        (directory / _CHECKSUM_NAME).write_text(compute_file_sha256(path))

    directory = get_or_create_entry(
        _get_entry_directory(layer), f"the layer {layer.blob}", populate_entry
    )
    uri = f"{(directory / _DATABASE_NAME).as_uri()}?immutable=1"
    connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
    connection.execute("PRAGMA cache_size = -64")  # KiB; an image has hundreds of layers at most
    return connection


def _get_entry_directory(layer: Layer) -> Path:
    key = f"{layer.diff_id} {_REVISION} {ANALYSIS_CACHE.format_digest}"
    return get_cache_directory("layers") / hashlib.sha256(key.encode()).hexdigest()


def _write_index(path: Path, chunks: Iterator[bytes], check_limits: LimitCheck) -> None:
    path.unlink(missing_ok=True)  # left by a broken transfer
    # Some tools omit the padding and the end marker. The digest detects truncation.
    entries = iter_tar_entries(chain(chunks, [bytes(3 * tarfile.BLOCKSIZE)]), check_limits)
    with closing(sqlite3.connect(path)) as connection, ImagePool() as pool:
        connection.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE entries (path TEXT, kind INTEGER, detail TEXT, content BLOB);"
        )
        connection.executemany(
            "INSERT INTO entries VALUES (?, ?, ?, ?)",
            (_read_entry(info, member, pool) for info, member in entries),
        )
        connection.commit()


def _to_absolute_path(name: str) -> str:
    return posixpath.normpath(f"/{normalize_member_path(name).lstrip('/')}")


def _read_entry(info: tarfile.TarInfo, member: ArchiveMember | None, pool: ImagePool) -> LayerEntry:
    path = _to_absolute_path(info.name)
    if member is None:
        return LayerEntry(path, EntryKind.DIRECTORY if info.isdir() else EntryKind.SPECIAL)
    if info.issym():
        return LayerEntry(path, EntryKind.SYMLINK, info.linkname)
    if info.islnk():
        return LayerEntry(path, EntryKind.HARD_LINK, _to_absolute_path(info.linkname))
    if not member.size:
        return LayerEntry(path, EntryKind.EMPTY)
    if _TEXT_PATH.search(path):
        if member.size > _MAX_TEXT_SIZE:
            return LayerEntry(path, EntryKind.OVERSIZED, f"it exceeds {_MAX_TEXT_SIZE // MiB} MiB")
        return LayerEntry(path, EntryKind.TEXT, "", zstd.compress(b"".join(member.chunks()), 1))
    return _read_binary_entry(path, member, pool)


def _read_binary_entry(path: str, member: ArchiveMember, pool: ImagePool) -> LayerEntry:
    chunks, hasher = member.chunks(), hashlib.sha256()
    head = b""
    while len(head) < HEAD_SIZE and (chunk := next(chunks, b"")):
        head += chunk
    if (
        detect_format(path, head[:HEAD_SIZE]) is not BinaryFormat.ELF
        or head[16:18] == _RELOCATABLE_TYPE
    ):
        return LayerEntry(path, EntryKind.DATA)

    def iter_hashed_chunks() -> Iterator[bytes]:
        for chunk in chain([head], chunks):
            hasher.update(chunk)
            yield chunk

    stream = Stream(iter_hashed_chunks())
    try:
        binary = read_stream(path, BinaryFormat.ELF, stream, member.size, KernelReader(pool))
    except LimitError as error:
        return LayerEntry(path, EntryKind.OVERSIZED, error.cause)
    content = ANALYSIS_CACHE.encode_value(FileAnalysis(binary, hasher.hexdigest()))
    return LayerEntry(path, EntryKind.BINARY, (binary.host and binary.host.soname) or "", content)
