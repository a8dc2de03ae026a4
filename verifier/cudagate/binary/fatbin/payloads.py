"""Decompresses fatbin entries and reads their kernel names on worker threads."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

lazy import cramjam
lazy import zstandard
lazy from zstandard import ZstdDecompressor

from cudagate.binary import source as binary_source
from cudagate.binary.device_code import images, tile_ir
from cudagate.binary.device_code.images import ImageContents, NameSetPool
from cudagate.binary.fatbin.container import FatbinContainer, Payload
from cudagate.binary.records import Compression, Encoding, Image, ImageKind
from cudagate.binary.source import (
    WINDOW_SIZE,
    FileSource,
    FormatError,
    MemorySource,
    MiB,
    Source,
    SourceFile,
    SourceSlice,
    Spool,
    Stream,
    allocate_large_buffer,
    create_temporary_file,
    map_for_writing,
)
from cudagate.cuda.toolkits import TOOLKITS

MAX_BATCH_SIZE = 4 * binary_source.MiB  # images up to this size use the thread-local buffer
MAX_IN_MEMORY_SIZE = 24 * binary_source.MiB  # a larger image goes through a temporary file
_LZ4_MAX_RATIO = 255

_thread_local = threading.local()


def get_memory_cost(encoding: Encoding) -> int:
    """Return the memory, in bytes, that `open_decompressed` needs for `encoding`."""
    if encoding.compression is Compression.NONE:
        return 2 * MAX_BATCH_SIZE
    return encoding.stored_size + min(encoding.size, MAX_IN_MEMORY_SIZE)


@contextmanager
def open_decompressed(encoding: Encoding, stored_data: Source) -> Iterator[Source]:
    """Like `decompress_payload`, for a large payload; uses at most `get_memory_cost` bytes."""
    if encoding.compression is Compression.NONE:
        yield stored_data
        return
    _check_size(encoding)
    if encoding.size <= MAX_IN_MEMORY_SIZE:
        yield decompress_payload(encoding, stored_data.read(0, stored_data.size))
    elif encoding.compression is Compression.LZ4:
        # An LZ4 block cannot be decompressed in parts, so it is written directly to a file.
        with create_temporary_file(encoding.size) as file:
            with map_for_writing(file) as buffer:
                _decompress_lz4(stored_data.read(0, stored_data.size), buffer, encoding)
            yield FileSource(file)
    else:
        with Spool(encoding.size) as spool:
            _write_chunks(spool, _iter_zstd_chunks(stored_data), encoding)
            yield spool


def decompress_payload(encoding: Encoding, stored_data: bytes) -> Source:
    """Return the decompressed payload, which is valid until this thread's next call."""
    if encoding.compression is Compression.NONE:
        return MemorySource(stored_data)
    _check_size(encoding)
    # Faulting in new pages costs several times more than the decompression itself.
    if not hasattr(_thread_local, "buffer"):
        _thread_local.buffer = mmap.mmap(-1, MAX_BATCH_SIZE, flags=mmap.MAP_PRIVATE)
    buffer = (
        _thread_local.buffer
        if encoding.size <= MAX_BATCH_SIZE
        else allocate_large_buffer(encoding.size)
    )
    (_decompress_lz4 if encoding.compression is Compression.LZ4 else _decompress_zstd)(
        stored_data, buffer, encoding
    )
    return MemorySource(buffer, encoding.size)


def read_contents(image: Image, source: Source) -> ImageContents | None:
    """Parse `source`, the decompressed `image`. Return None if kernel names cannot be decoded."""
    if image.kind is ImageKind.TILE:
        return tile_ir.read_contents(source, image.toolkit)
    if image.kind is ImageKind.PTX:
        isa, target = images.parse_header(source)
        if target.number > image.arch.number:
            raise FormatError(f"the PTX text is for {target.compute}")
        if image.ptx_isa and isa > image.ptx_isa:
            raise FormatError(
                f"the text has PTX ISA {isa}, but the header declares {image.ptx_isa}"
            )
        return images.read_ptx_contents(source)
    elf = images.open_cubin(source)
    if (arch_number := images.get_arch_number(elf)) != image.arch.number:
        raise FormatError(f"the code is for sm_{arch_number}")
    return images.read_contents(elf)


def _check_size(encoding: Encoding) -> None:
    if (
        encoding.compression is Compression.LZ4
        and encoding.size > encoding.stored_size * _LZ4_MAX_RATIO
    ):
        raise _build_size_error(encoding)
    if encoding.size >> 40:  # a corrupt field, not a decompression bomb
        raise _build_size_error(encoding)
    binary_source.check_limit(encoding.size, binary_source.MAX_IMAGE_SIZE, "an image")


def _build_size_error(encoding: Encoding) -> FormatError:
    return FormatError(f"the payload does not decompress to the stated {encoding.size:,} bytes")


def _write_chunks(spool: Spool, chunks: Iterable[bytes], encoding: Encoding) -> None:
    bytes_written = 0
    for chunk in chunks:
        if bytes_written + len(chunk) > encoding.size:
            raise _build_size_error(encoding)
        spool.write(bytes_written, chunk)
        bytes_written += len(chunk)
    if bytes_written != encoding.size:
        raise _build_size_error(encoding)


def _decompress_lz4(stored_data: bytes, buffer: mmap.mmap, encoding: Encoding) -> None:
    try:
        size = cramjam.lz4.decompress_block_into(stored_data, buffer, encoding.size)
    except cramjam.DecompressionError:
        raise FormatError("the LZ4 data is corrupt") from None
    if size != encoding.size:
        raise _build_size_error(encoding)


def _decompress_zstd(stored_data: bytes, buffer: mmap.mmap, encoding: Encoding) -> None:
    try:
        if zstandard.frame_content_size(stored_data) not in (-1, encoding.size):
            raise _build_size_error(encoding)
        # Given the complete frame and a full-size output buffer, zstd allocates no window.
        with _get_decompressor().stream_reader(stored_data, len(stored_data)) as reader:
            size = reader.readinto(memoryview(buffer)[: encoding.size])
            if size != encoding.size or reader.read(1):
                raise _build_size_error(encoding)
    except zstandard.ZstdError:
        raise FormatError("the zstd data is corrupt") from None


def _iter_zstd_chunks(stored_data: Source) -> Iterator[bytes]:
    try:
        yield from zstandard.ZstdDecompressor().read_to_iter(
            SourceFile(stored_data), WINDOW_SIZE, WINDOW_SIZE
        )
    except zstandard.ZstdError:
        raise FormatError("the zstd data is corrupt") from None


def _get_decompressor() -> ZstdDecompressor:
    if not hasattr(_thread_local, "zstd"):
        _thread_local.zstd = zstandard.ZstdDecompressor()
    decompressor: ZstdDecompressor = _thread_local.zstd
    return decompressor


_MAX_THREADS = 4  # each costs memory, and one stream cannot feed more
_MAX_BYTES_IN_FLIGHT = 24 * MiB


def get_thread_count() -> int:
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpu_count or 1, _MAX_THREADS)


class ImagePool:
    """Threads and a memory budget, shared by all binaries that are being read."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(get_thread_count(), "cudagate-images")
        self._freed = threading.Condition()
        self._in_flight = 0

    def submit(self, cost: int, job: Callable[[], None]) -> Future[None]:
        """Submit `job` once `cost` bytes of the memory budget are free.

        A job whose `cost` exceeds the budget runs alone.
        """
        with self._freed:
            self._freed.wait_for(
                lambda: not self._in_flight or self._in_flight + cost <= _MAX_BYTES_IN_FLIGHT
            )
            self._in_flight += cost
        future = self._threads.submit(job)
        future.add_done_callback(lambda _: self._release_memory(cost))
        return future

    def _release_memory(self, cost: int) -> None:
        with self._freed:
            self._in_flight -= cost
            self._freed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)


class KernelReader:
    """Adds kernel names to the images of one binary. They are complete after `wait_for_jobs`."""

    def __init__(self, pool: ImagePool | None) -> None:
        self._pool = pool
        self._batch: list[tuple[FatbinContainer, Payload, bytes]] = []
        self._batch_size = 0
        self._running: deque[Future[None]] = deque()
        self._name_pool = NameSetPool()

    def on_payload(self, container: FatbinContainer, payload: Payload, stream: Stream) -> None:
        size = max(payload.encoding.size, payload.encoding.stored_size)
        if size > MAX_BATCH_SIZE:
            self._read_large_payload(container, payload, stream)
            return
        self._batch.append((container, payload, stream.read(payload.encoding.stored_size)))
        self._batch_size += size
        if self._batch_size >= MAX_BATCH_SIZE:
            batch, cost = (
                self._batch,
                sum(len(stored_data) for *_, stored_data in self._batch) + MiB,
            )
            self._batch, self._batch_size = [], 0
            self._run_job(cost, lambda: self._read_batch(batch))

    def wait_for_jobs(self) -> None:
        self._read_batch(self._batch)
        while self._running:
            self._running.popleft().result()

    def _run_job(self, cost: int, job: Callable[[], None]) -> None:
        if self._pool is None:
            job()
            return
        self._running.append(self._pool.submit(cost, job))
        while self._running and self._running[0].done():
            self._running.popleft().result()

    def _read_batch(self, batch: list[tuple[FatbinContainer, Payload, bytes]]) -> None:
        while batch:
            container, payload, stored_data = batch.pop()
            try:
                self._read_images(
                    container, payload, decompress_payload(payload.encoding, stored_data)
                )
            except FormatError as error:
                _record_error(container, payload.offsets, error)

    def _read_large_payload(
        self, container: FatbinContainer, payload: Payload, stream: Stream
    ) -> None:
        encoding = payload.encoding
        stored_data, start = Spool(encoding.stored_size), stream.position

        def read_payload() -> None:
            try:
                with stored_data, open_decompressed(encoding, stored_data) as source:
                    self._read_images(container, payload, source)
            except FormatError as error:
                _record_error(container, payload.offsets, error)

        for chunk in stream.iter_chunks(encoding.stored_size):
            stored_data.write(stream.position - start - len(chunk), chunk)
        self._run_job(get_memory_cost(encoding), read_payload)

    def _read_images(self, container: FatbinContainer, payload: Payload, source: Source) -> None:
        for index, offset in payload.offsets.items():
            image = container.images[index]
            data = SourceSlice(source, offset, image.size) if image.concatenated else source
            try:
                if contents := read_contents(image, data):
                    container.images[index] = contents.apply_to(image, self._name_pool)
            except FormatError as error:
                if _is_newer_format(image, data):
                    container.undecoded_indexes.add(index)
                else:
                    _record_error(container, [index], error)


def _is_newer_format(image: Image, data: Source) -> bool:
    """Return whether `image` declares a version of its format that the parsers predate."""
    if image.kind is ImageKind.PTX:
        return image.ptx_isa is not None and image.ptx_isa > TOOLKITS[-1].ptx_isa
    return image.kind is ImageKind.CUBIN and images.has_newer_abi(data)


def _record_error(container: FatbinContainer, indexes: Iterable[int], error: FormatError) -> None:
    for index in indexes:
        if index in container.flagged_indexes:
            container.undecoded_indexes.add(index)
            continue
        image = container.images[index]
        description = {
            ImageKind.PTX: f"{image.arch.compute} PTX",
            ImageKind.TILE: f"{image.arch.compute} Tile IR",
        }.get(image.kind, f"{image.arch} cubin")
        container.payload_errors.append(f"the {description} is corrupt: {error}")
