"""Bounds-checked random and streaming access to bytes, with the input size limits."""

import io
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Protocol, Self
lazy import tempfile

from cudagate.util.errors import CannotCheckError

MiB = 1 << 20
GiB = 1 << 30

MAX_EXPANDED_SIZE = 64 * GiB  # the members of one artifact together
MAX_MEMBER_COUNT = 250_000  # per archive, directory or static library
MAX_PATH_DEPTH = 128  # parent directories of a member
MAX_PATH_LENGTH = 4096
MAX_METADATA_SIZE = 16 * MiB  # one file that is parsed as text
MAX_IMAGE_SIZE = 1 * GiB  # one cubin or PTX, decompressed
MAX_IMAGE_COUNT = 500_000  # containers and their entries in one binary
MAX_DEVICE_CODE_SIZE = 256 * GiB  # the images of one binary together, decompressed
MAX_TABLE_SIZE = 128 * MiB  # one ELF table that is loaded into memory


class LimitError(CannotCheckError):
    """The input exceeds a limit. The entire input is rejected rather than partially checked."""


def check_limit(amount: int, limit: int, description: str, unit: str = "") -> None:
    if amount > limit:
        limit_text = f"{limit:,} {unit}" if unit else _format_size(limit)
        raise LimitError(
            f"{description} exceeds the limit of {limit_text}",
            "the file is corrupt or a decompression bomb; if valid, check its parts separately",
        )


def _format_size(byte_count: int) -> str:
    return f"{byte_count // GiB} GiB" if byte_count >= GiB else f"{byte_count / MiB:g} MiB"


_EVICTION_INTERVAL = 0.004  # a decompressor writes about 8 MB in this time


def allocate_large_buffer(size: int) -> mmap.mmap:
    """Return an anonymous mapping, which, unlike malloc'd memory, is always returned to the OS."""
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every kernel supports this hint
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


@contextmanager
def create_temporary_file(size: int) -> Iterator[IO[bytes]]:
    """Yield an unnamed temporary file of `size` bytes.

    The file is preallocated, because an mmap write crashes the process if the disk is full.
    """
    with tempfile.TemporaryFile(prefix="cudagate-") as file:
        getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
        yield file


@contextmanager
def map_for_writing(file: IO[bytes]) -> Iterator[mmap.mmap]:
    """Yield a writable mapping of `file`. A thread evicts written pages to keep RSS low."""
    stop_event = threading.Event()
    with mmap.mmap(file.fileno(), 0) as buffer:

        def evict_pages() -> None:
            while not stop_event.wait(_EVICTION_INTERVAL):
                buffer.madvise(mmap.MADV_DONTNEED)

        thread = threading.Thread(target=evict_pages, name="cudagate-pages")
        thread.start()
        try:
            yield buffer
        finally:
            stop_event.set()
            thread.join()


_MAX_IN_MEMORY_SIZE = 8 * MiB
_ZEROS = bytes(4 * MiB)
WINDOW_SIZE = MiB
TRUNCATED = "it is truncated"  # message prefix for reads past the end


class FormatError(ValueError):
    """Malformed input. Parsers raise only this or LimitError."""


class Source(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Return exactly `count` bytes, or raise FormatError."""


def check_range(source: Source, offset: int, count: int) -> None:
    if offset < 0 or count < 0 or offset + count > source.size:
        raise FormatError(
            f"{TRUNCATED}: it has {source.size:,} bytes and refers to byte {offset + count:,}"
        )


def read_up_to(source: Source, offset: int, max_count: int) -> bytes:
    return source.read(offset, max(0, min(max_count, source.size - offset)))


def iter_windows(source: Source, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, bytes) for each window. Each extends `overlap` bytes into the next."""
    for offset in range(0, source.size, WINDOW_SIZE):
        yield offset, read_up_to(source, offset, WINDOW_SIZE + overlap)


def is_zero(data: bytes | memoryview) -> bool:
    return _ZEROS.startswith(data) if len(data) <= len(_ZEROS) else not bytes(data).strip(b"\0")


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")


class MemorySource:
    def __init__(self, data: bytes | mmap.mmap, size: int | None = None) -> None:
        self._data = data
        self.size = len(data) if size is None else size

    def read(self, offset: int, count: int) -> bytes:
        check_range(self, offset, count)
        return self._data[offset : offset + count]


class SourceSlice:
    """A byte range of another `Source`."""

    def __init__(self, parent: Source, offset: int, size: int) -> None:
        check_range(parent, offset, size)
        self._parent, self.offset, self.size = parent, offset, size

    def read(self, offset: int, count: int) -> bytes:
        check_range(self, offset, count)
        return self._parent.read(self.offset + offset, count)


class FileSource:
    """A `Source` backed by a file. Reads are positional, so threads can share it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.descriptor = file.fileno()
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, count: int) -> bytes:
        check_range(self, offset, count)
        data = os.pread(self.descriptor, count, offset)
        if len(data) != count:
            raise FormatError(
                f"the file was truncated while it was being read: expected {count} bytes, got "
                f"{len(data)}"
            )
        return data


class Spool:
    """Sparse storage for selected ranges of a stream. Unwritten ranges read as zeros.

    A large spool uses an unnamed temporary file, so a killed process leaves nothing behind.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._file: IO[bytes] | None = None
        self._memory = bytearray()
        if size <= _MAX_IN_MEMORY_SIZE:
            self._memory = bytearray(size)
        else:
            self._file = tempfile.TemporaryFile(prefix="cudagate-")  # noqa: SIM115

    def write(self, offset: int, data: bytes | memoryview) -> None:
        check_range(self, offset, len(data))
        if self._file is None:
            self._memory[offset : offset + len(data)] = data
        elif not is_zero(data):
            self._file.seek(offset)
            self._file.write(data)

    def read(self, offset: int, count: int) -> bytes:
        check_range(self, offset, count)
        if self._file is None:
            return bytes(memoryview(self._memory)[offset : offset + count])
        self._file.seek(offset)
        return self._file.read(count).ljust(count, b"\0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()


class SourceFile(io.RawIOBase):
    """A seekable file object over a `Source`, for libraries that require one."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, (0, self._position, self._source.size)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        if self._position >= self._source.size:
            return b""
        max_count = self._source.size if size is None or size < 0 else size
        data = read_up_to(self._source, self._position, max_count)
        self._position += len(data)
        return data


_MIN_MEMMEM_SIZE = 1 << 18


def find_bytes(data: bytes, needle: bytes, start: int = 0) -> int:
    """Like `bytes.find`, but use memmem, which is twice as fast and releases the GIL."""
    if len(data) - start < _MIN_MEMMEM_SIZE:
        return data.find(needle, start)
    index = data.find(needle, start, start + 512)
    return index if index >= 0 else _load_memmem()(data, needle, start)


def find_all(source: Source, *needles: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, needle) for each occurrence, one window at a time."""
    for offset, data in iter_windows(source, overlap=max(map(len, needles))):
        for needle in needles:
            index = find_bytes(data, needle)
            while 0 <= index < WINDOW_SIZE:
                yield offset + index, needle
                index = find_bytes(data, needle, index + 1)


@cache
def _load_memmem() -> Callable[[bytes, bytes, int], int]:
    try:
        import ctypes

        memmem = ctypes.CDLL(None).memmem
    except ImportError, OSError, AttributeError:
        return bytes.find
    memmem.restype = ctypes.c_void_p
    memmem.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)

    def call_memmem(data: bytes, needle: bytes, start: int) -> int:
        base = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
        address: int | None = memmem(base + start, len(data) - start, needle, len(needle))
        return -1 if address is None else address - base

    return call_memmem


SkippedBytesCallback = Callable[[int, memoryview], None]


class Stream:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._chunk = b""
        self._chunk_offset = 0  # in the chunk
        self.position = 0

    def peek(self, max_count: int) -> bytes:
        while len(self._chunk) - self._chunk_offset < max_count and self._load_next_chunk():
            pass
        return self._chunk[self._chunk_offset : self._chunk_offset + max_count]

    def read(self, count: int) -> bytes:
        """Return exactly `count` bytes, or raise FormatError."""
        if self._chunk_offset + count <= len(self._chunk):
            start = self._advance_position(count)
            return self._chunk[start : start + count]
        return b"".join(
            memoryview(chunk)[start:end] for chunk, start, end in self._iter_spans(count)
        )

    def iter_chunks(self, count: int) -> Iterator[bytes]:
        for chunk, start, end in self._iter_spans(count):
            yield chunk[start:end]

    def skip(self, count: int) -> None:
        if self._chunk_offset + count <= len(self._chunk):
            self._advance_position(count)
        else:
            for _ in self._iter_spans(count):
                pass

    def read_to_end(self) -> None:
        """Consume the rest of the stream, so that a decompressor verifies its CRC."""
        self._advance_position(len(self._chunk) - self._chunk_offset)
        for chunk in self._chunks:
            self.position += len(chunk)

    def skip_to(self, needle: bytes, on_skipped: SkippedBytesCallback) -> bool:
        """Advance to the next `needle`, or to the end. Pass the skipped bytes to `on_skipped`."""
        while (index := find_bytes(self._chunk, needle, self._chunk_offset)) < 0:
            # Buffer a tail only if it may start `needle`, because joining copies the entire chunk.
            tail_offset = self._chunk.find(
                needle[:1], max(self._chunk_offset, len(self._chunk) - len(needle) + 1)
            )
            self._emit_skipped(len(self._chunk) if tail_offset < 0 else tail_offset, on_skipped)
            if not self._load_next_chunk():
                self._emit_skipped(len(self._chunk), on_skipped)
                return False
        self._emit_skipped(index, on_skipped)
        return True

    def _emit_skipped(self, end: int, on_skipped: SkippedBytesCallback) -> None:
        if end > self._chunk_offset:
            on_skipped(self.position, memoryview(self._chunk)[self._chunk_offset : end])
            self._advance_position(end - self._chunk_offset)

    def _advance_position(self, count: int) -> int:
        self._chunk_offset += count
        self.position += count
        return self._chunk_offset - count

    def _load_next_chunk(self) -> bool:
        chunk = next(self._chunks, None)
        if chunk is not None:
            self._chunk, self._chunk_offset = self._chunk[self._chunk_offset :] + chunk, 0
        return chunk is not None

    def _iter_spans(self, count: int) -> Iterator[tuple[bytes, int, int]]:
        while count:
            if self._chunk_offset == len(self._chunk) and not self._load_next_chunk():
                raise FormatError(f"{TRUNCATED}: it ends after {self.position:,} bytes")
            step = min(count, len(self._chunk) - self._chunk_offset)
            start = self._advance_position(step)
            count -= step
            yield self._chunk, start, start + step
