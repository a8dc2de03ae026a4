"""Images on disk: an OCI layout directory, or an archive of a layout or from `docker save`."""

import posixpath
import sys
import tarfile
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from cudagate.binary.source import (
    FileSource,
    FormatError,
    GiB,
    Source,
    SourceFile,
    SourceSlice,
    check_limit,
    iter_windows,
)
from cudagate.packages.archives.members import (
    CHUNK_SIZE,
    decompress_gzip,
    decompress_zstd,
    normalize_member_path,
)
from cudagate.repositories.oci.documents import Blob, join_document, verify_chunks

MAX_EXPANDED_SIZE = 256 * GiB  # of all layers together
_MAX_ARCHIVE_MEMBERS = 20_000
_MAX_HEADER_SIZE = CHUNK_SIZE
_DECOMPRESSORS = {b"\x1f\x8b\x08": decompress_gzip, b"\x28\xb5\x2f\xfd": decompress_zstd}


def decompress_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress gzip or zstd, detected from the content. Other data is unchanged."""
    head = next(chunks, b"")
    decompressors = (entry for magic, entry in _DECOMPRESSORS.items() if head.startswith(magic))
    return next(decompressors, iter)(chain([head], chunks))


class Layout(ABC):
    is_remote = False

    @abstractmethod
    def has_blob(self, blob: Blob) -> bool: ...

    @abstractmethod
    def _iter_chunks(self, blob: Blob) -> Iterator[bytes]: ...

    def stream_blob[T](self, blob: Blob, consume_chunks: Callable[[Iterator[bytes]], T]) -> T:
        if not self.has_blob(blob):
            raise FormatError(f"{blob.path} is missing")
        return consume_chunks(self._iter_chunks(blob))

    def read_manifest(self, blob: Blob) -> bytes:
        return self.stream_blob(
            blob,
            lambda chunks: join_document(verify_chunks(chunks, blob.path, blob.digest, blob.size)),
        )


class DirectoryLayout(Layout):
    """An OCI layout. Only index.json and paths made of a validated digest are opened."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def has_blob(self, blob: Blob) -> bool:
        is_layout_path = blob.digest or blob.path == "index.json"
        return bool(is_layout_path) and (self._directory / blob.path).is_file()

    def _iter_chunks(self, blob: Blob) -> Iterator[bytes]:
        with (self._directory / blob.path).open("rb") as file:
            yield from iter(partial(file.read, CHUNK_SIZE), b"")


class _HeaderReader(SourceFile):
    """A file that rejects oversized reads, since tarfile reads an extended header at once."""

    def read(self, size: int | None = -1, /) -> bytes:
        check_limit(abs(size or 0), _MAX_HEADER_SIZE, "a tar header")
        return super().read(size)


class ArchiveLayout(Layout):
    def __init__(self, source: Source) -> None:
        self._members: dict[str, Source] = {}
        links = {}
        try:
            with tarfile.TarFile(fileobj=_HeaderReader(source)) as archive:
                for member_count, info in enumerate(archive, 1):
                    check_limit(member_count, _MAX_ARCHIVE_MEMBERS, "the archive", "members")
                    path = normalize_member_path(info.name)
                    if info.isreg():
                        self._members[path] = SourceSlice(source, info.offset_data, info.size)
                    elif info.issym() or info.islnk():  # a repeated layer
                        directory = posixpath.dirname(path) if info.issym() else ""
                        links[path] = posixpath.normpath(posixpath.join(directory, info.linkname))
        except (tarfile.TarError, RecursionError) as error:
            raise FormatError(f"it is not a valid tar archive: {error}") from None
        self._members |= {
            path: self._members[target] for path, target in links.items() if target in self._members
        }

    def has_blob(self, blob: Blob) -> bool:
        return posixpath.normpath(blob.path) in self._members

    def _iter_chunks(self, blob: Blob) -> Iterator[bytes]:
        return (chunk for _, chunk in iter_windows(self._members[posixpath.normpath(blob.path)]))


@contextmanager
def open_layout(path: Path | None) -> Iterator[Layout]:
    """Open a directory or an archive. None is the archive on standard input."""
    if path and path.is_dir():
        yield DirectoryLayout(path)
        return
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
        if not (path and path.is_file()) or _is_compressed(file):
            file = stack.enter_context(_spool_archive(file))
        yield ArchiveLayout(FileSource(file))


def _is_compressed(file: IO[bytes]) -> bool:
    head = file.read(4)
    file.seek(0)
    return head.startswith(tuple(_DECOMPRESSORS))


@contextmanager
def _spool_archive(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Copy a pipe or a compressed archive to an unnamed file, since the manifest may come last."""
    with tempfile.TemporaryFile(prefix="cudagate-") as copy:
        for chunk in decompress_chunks(iter(partial(file.read, CHUNK_SIZE), b"")):
            copy.write(chunk)
            check_limit(copy.tell(), MAX_EXPANDED_SIZE, "the archive")
        copy.flush()
        yield copy
