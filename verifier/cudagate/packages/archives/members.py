"""Archive members: iterates over tar streams and zip files, and decompresses their data."""

import posixpath
import struct
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from queue import Queue
lazy import bz2
lazy import tarfile

from isal import igzip_lib, isal_zlib
lazy import indexed_bzip2
lazy import zstandard
lazy from isal import igzip

from cudagate.binary import source as binary_source
from cudagate.binary.fatbin.payloads import get_thread_count
from cudagate.binary.source import (
    FileSource,
    FormatError,
    MiB,
    Source,
    SourceFile,
    SourceSlice,
    Stream,
    is_zero,
    read_up_to,
)

CHUNK_SIZE = binary_source.MiB


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    path: str
    size: int = 0
    # Raises FormatError, at the latest after the last chunk, if the content is corrupt.
    chunks: Callable[[], Iterator[bytes]] = lambda: iter(())
    link: str | None = None
    crc: int | None = None  # only in a zip file


def normalize_member_path(name: str) -> str:
    """Return `name` without `./` and repeated slashes, as installers normalize it."""
    binary_source.check_limit(
        len(name), binary_source.MAX_PATH_LENGTH, "a member's path", "characters"
    )
    binary_source.check_limit(
        name.count("/"), binary_source.MAX_PATH_DEPTH, "the directory depth", "levels"
    )
    return posixpath.normpath(name)


def check_archive_limits(member_count: int, expanded_size: int) -> None:
    binary_source.check_limit(
        member_count, binary_source.MAX_MEMBER_COUNT, "the number of members", "members"
    )
    binary_source.check_limit(expanded_size, binary_source.MAX_EXPANDED_SIZE, "the expanded size")


_MAX_HEADER_SIZE = CHUNK_SIZE


class _ForwardOnlyFile:
    """A minimal file adapter for tarfile, whose own stream mode copies each byte several times."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.last_read = b""

    def tell(self) -> int:
        return self._stream.position

    def seek(self, offset: int) -> None:
        if offset < self._stream.position:
            raise FormatError("a tar header is corrupt")
        self._stream.skip(offset - self._stream.position)

    def read(self, count: int) -> bytes:
        binary_source.check_limit(abs(count), _MAX_HEADER_SIZE, "a tar header")
        self.last_read = self._stream.read(abs(count))
        return self.last_read


def iter_tar_members(chunks: Iterable[bytes]) -> Iterator[ArchiveMember]:
    return (member for _, member in iter_tar_entries(chunks) if member)


def iter_tar_entries(
    chunks: Iterable[bytes], check_limits: Callable[[int, int], None] = check_archive_limits
) -> Iterator[tuple[tarfile.TarInfo, ArchiveMember | None]]:
    """Yield each header, with its member if it is a file or a link.

    `check_limits` receives the member count and the expanded size so far.
    """
    stream = Stream(chunks)
    file, member_count, expanded_size = _ForwardOnlyFile(stream), 0, 0
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8", errors="backslashreplace")  # type: ignore[arg-type]
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if info.size < 0:
                raise FormatError(f"a tar header is corrupt: the size {info.size} is negative")
            member_count, expanded_size = member_count + 1, expanded_size + info.size
            check_limits(member_count, max(expanded_size, stream.position))
            yield info, _build_member(archive, info, stream)
    except FormatError:
        raise
    except (tarfile.TarError, RecursionError, ValueError, IndexError) as error:
        raise FormatError(f"the tar data is corrupt: {error}") from None
    # tarfile treats a corrupt header as the end of the archive.
    if not is_zero(file.last_read):
        raise FormatError(f"the tar header after member {member_count:,} is corrupt")
    while padding := stream.peek(CHUNK_SIZE):  # also verifies the decompressor's final CRC
        if not is_zero(padding):
            raise FormatError(f"the tar header after member {member_count:,} is blank")
        stream.skip(len(padding))
        check_limits(member_count, stream.position)


def _build_member(
    archive: tarfile.TarFile, info: tarfile.TarInfo, stream: Stream
) -> ArchiveMember | None:
    path = normalize_member_path(info.name)
    if info.issym():
        normalize_member_path(info.linkname)
        return ArchiveMember(path, link=info.linkname)
    if info.islnk():
        directory = posixpath.dirname(f"/{path}")
        return ArchiveMember(
            path, link=posixpath.relpath(f"/{normalize_member_path(info.linkname)}", directory)
        )
    if info.issparse():
        return ArchiveMember(path, info.size, partial(_iter_sparse_chunks, archive, info))
    return (
        ArchiveMember(path, info.size, partial(stream.iter_chunks, info.size))
        if info.isreg()
        else None
    )


def _iter_sparse_chunks(archive: tarfile.TarFile, info: tarfile.TarInfo) -> Iterator[bytes]:
    try:
        file = archive.extractfile(info)
        while file and (chunk := file.read(CHUNK_SIZE // 2)):
            yield chunk
    except tarfile.TarError, IndexError:
        raise FormatError(f"the sparse member {info.name} is corrupt") from None


_MIN_PARALLEL_SIZE = MiB  # bytes of bzip2 data
_PREFETCH_CHUNK_COUNT = 4
_CORRUPT_BZIP2 = "the bzip2 data is corrupt, or a CRC is wrong"
_BZIP2_BLOCK = bytes.fromhex("314159265359")
_BZIP2_END = bytes.fromhex("177245385090")
_MAX_TRAILER_SIZE = 1 << 16


class _ChunkFile:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._buffer = chunks, memoryview(b"")

    def read(self, size: int) -> bytes:
        self._buffer = self._buffer or memoryview(next(self._chunks, b""))
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(data)

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompress_zstd(compressed_chunks: Iterator[bytes]) -> Iterator[bytes]:
    reader = zstandard.ZstdDecompressor().stream_reader(
        _ChunkFile(compressed_chunks),  # type: ignore[arg-type]
        read_size=CHUNK_SIZE,
        read_across_frames=True,
        closefd=False,
    )
    try:
        while chunk := reader.read(CHUNK_SIZE):
            yield chunk
    except zstandard.ZstdError as error:
        for _ in compressed_chunks:  # a CRC error, if any, is more informative
            pass
        raise FormatError(f"the zstd data is corrupt: {error}") from None


def decompress_gzip(compressed_chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        with igzip.IGzipFile(fileobj=_ChunkFile(compressed_chunks)) as reader:  # type: ignore[no-untyped-call]
            while chunk := reader.read(CHUNK_SIZE):
                yield chunk
    except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise FormatError(f"the gzip data is corrupt: {error}") from None


def decompress_bzip2_serially(source: Source) -> Iterator[bytes]:
    try:
        with bz2.BZ2File(SourceFile(source)) as reader:
            while chunk := reader.read(CHUNK_SIZE):
                yield chunk
    except EOFError:
        raise FormatError("it is truncated: the bzip2 data ends early") from None
    except OSError as error:
        if error.errno:
            raise
        raise FormatError(_CORRUPT_BZIP2) from None


def decompress_bzip2(source: FileSource) -> Iterator[bytes]:
    # Only the standard reader distinguishes truncation or padding from the end of the stream.
    if source.size < _MIN_PARALLEL_SIZE or _count_trailing_bytes(source):
        yield from decompress_bzip2_serially(source)
        return
    try:
        with indexed_bzip2.IndexedBzip2FileRaw(source.descriptor, get_thread_count()) as reader:
            while chunk := reader.read(CHUNK_SIZE):
                yield chunk
            is_valid = _are_stream_crcs_valid(source, reader.bz2reader.block_offsets())
    except ValueError, RuntimeError, IndexError, ArithmeticError, EOFError:
        is_valid = False
    if not is_valid:
        raise FormatError(_CORRUPT_BZIP2)


def _are_stream_crcs_valid(source: Source, bit_offsets: Iterable[int]) -> bool:
    """Verify each stream's CRC, because indexed_bzip2 skips a block with a corrupt magic number."""
    combined_crc, has_ended = 0, False
    for offset in sorted(bit_offsets):
        bits = int.from_bytes(read_up_to(source, offset // 8, 11).ljust(11, b"\0"), "big")
        head = (bits << offset % 8).to_bytes(12, "big")[1:]
        magic, crc = head[:6], int.from_bytes(head[6:10], "big")
        if magic == _BZIP2_BLOCK:
            combined_crc, has_ended = (
                (combined_crc << 1 & 0xFFFFFFFF | combined_crc >> 31) ^ crc,
                False,
            )
        elif magic == _BZIP2_END:
            if crc != combined_crc:
                return False
            combined_crc, has_ended = 0, True
    return has_ended


def _count_trailing_bytes(source: Source) -> int:
    """Count the bytes after the end marker (48-bit magic and 32-bit CRC, at any bit offset)."""
    size = min(source.size, _MAX_TRAILER_SIZE)
    tail = int.from_bytes(source.read(source.size - size, size), "big")
    ends = [(tail >> shift).to_bytes(size, "big").rfind(_BZIP2_END) for shift in range(8)]
    if max(ends) < 0:
        raise FormatError("it is truncated: the bzip2 data has no end marker")
    return size - max(ends) - len(_BZIP2_END) - 4


@contextmanager
def prefetch_chunks(chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """Produce the chunks on another thread, so that decompression never waits for parsing."""
    queue: Queue[bytes | BaseException | None] = Queue(_PREFETCH_CHUNK_COUNT)
    cancel_event = threading.Event()

    def produce_chunks() -> None:
        try:
            for chunk in chunks:
                queue.put(chunk)
                if cancel_event.is_set():
                    return
            queue.put(None)
        except BaseException as error:
            queue.put(error)
        finally:
            getattr(chunks, "close", lambda: None)()

    def consume_chunks() -> Iterator[bytes]:
        while (item := queue.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item

    thread = threading.Thread(target=produce_chunks, name="cudagate-read-ahead")
    thread.start()
    try:
        yield consume_chunks()
    finally:
        cancel_event.set()
        while not queue.empty():
            queue.get()
        thread.join()


_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INPUT_CHUNK_SIZE = CHUNK_SIZE // 2
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class _DirectoryReader(SourceFile):
    """A file that rejects oversized reads, since zipfile reads the central directory at once."""

    def read(self, size: int | None = -1, /) -> bytes:
        binary_source.check_limit(size or 0, binary_source.MAX_TABLE_SIZE, "the list of members")
        data = super().read(size)
        check_archive_limits(data.count(b"PK\1\2"), 0)
        return data


def list_zip_members(source: Source) -> list[ArchiveMember]:
    """List a zip's members. For a duplicate path the last entry wins, as in installation."""
    try:
        with zipfile.ZipFile(_DirectoryReader(source)) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        if "not a zip" in str(error):
            raise FormatError(
                "it is truncated: the list of members at its end is missing"
            ) from None
        raise FormatError(f"the list of members is corrupt: {error}") from None
    check_archive_limits(len(infos), sum(info.file_size for info in infos))
    _check_layout(source, infos)
    members = {}
    for info in infos:
        if info.file_size or not info.filename.endswith("/"):
            path = normalize_member_path(info.filename)
            members[path] = ArchiveMember(
                path, info.file_size, partial(_iter_verified_chunks, source, info), crc=info.CRC
            )
    return list(members.values())


def _check_layout(source: Source, infos: list[zipfile.ZipInfo]) -> None:
    sorted_infos = sorted(infos, key=lambda info: info.header_offset)
    for info, next_info in pairwise(sorted_infos):
        if info.header_offset + _LOCAL_HEADER.size + info.compress_size > next_info.header_offset:
            raise FormatError(f"the members {info.filename} and {next_info.filename} overlap")
    # A corrupt length in the central directory makes zipfile silently skip later records.
    tail = read_up_to(source, max(0, source.size - (1 << 16) - 22), 1 << 17)
    offset = tail.rfind(b"PK\5\6")
    declared_count = int.from_bytes(tail[offset + 10 : offset + 12], "little")
    if declared_count not in (0xFFFF, len(infos) & 0xFFFF):
        raise FormatError(
            f"the list of members has {len(infos):,} of the stated {declared_count:,}"
        )


def _iter_verified_chunks(source: Source, info: zipfile.ZipInfo) -> Iterator[bytes]:
    crc = size = 0
    try:
        for chunk in _iter_chunks(source, info):
            size += len(chunk)
            if size > info.file_size:
                break
            crc = isal_zlib.crc32(chunk, crc)
            yield chunk
        if size != info.file_size:
            raise FormatError(f"the data does not expand to the stated {info.file_size:,} bytes")
        if crc != info.CRC:
            raise FormatError(f"the CRC is {crc:08x}, expected {info.CRC:08x}")
    except FormatError as error:
        raise FormatError(f"the member {info.filename} is corrupt: {error}") from None


def _iter_chunks(source: Source, info: zipfile.ZipInfo) -> Iterator[bytes]:
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
    header = source.read(info.header_offset, _LOCAL_HEADER.size + len(name))
    magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
    if magic != b"PK\3\4" or name_size != len(name) or not header.endswith(name):
        raise FormatError("the header disagrees with the list of members")
    if info.flag_bits & _ENCRYPTED:
        raise FormatError("the data is encrypted")
    compressed_data = SourceSlice(
        source, info.header_offset + len(header) + extra_size, info.compress_size
    )
    if info.compress_type == zipfile.ZIP_STORED:
        return (
            read_up_to(compressed_data, offset, CHUNK_SIZE)
            for offset in range(0, compressed_data.size, CHUNK_SIZE)
        )
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return _inflate_chunks(compressed_data, info.file_size)
    if info.compress_type == zipfile.ZIP_BZIP2:
        return decompress_bzip2_serially(compressed_data)
    raise FormatError(f"the compression method {info.compress_type} is not deflate, bzip2 or none")


def _inflate_chunks(source: Source, size: int) -> Iterator[bytes]:
    inflater, offset = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE), 0
    while source.size and not inflater.eof:
        data = read_up_to(source, offset, _INPUT_CHUNK_SIZE) if inflater.needs_input else b""
        offset += len(data)
        try:
            chunk = inflater.decompress(data, min(size + 1, CHUNK_SIZE))
        except isal_zlib.error:  # type: ignore[misc]  # the stubs do not make it an exception
            raise FormatError("the deflate data is corrupt") from None
        if chunk:
            yield chunk
        elif not data and not inflater.eof and (offset == source.size or not inflater.needs_input):
            raise FormatError("the deflate data ends early")
