"""Extract the decompressed images of a binary, so that they can be loaded and run."""

from collections.abc import Iterator
from pathlib import Path

from cudagate.binary.fatbin import container as container_format
from cudagate.binary.fatbin.container import FatbinContainer, Payload
from cudagate.binary.fatbin.payloads import decompress_payload
from cudagate.binary.reader import read_binary
from cudagate.binary.records import Binary, Fatbin, ImageKind
from cudagate.binary.source import (
    FileSource,
    FormatError,
    MemorySource,
    Source,
    SourceSlice,
    Stream,
    iter_windows,
)
from cudagate.util.errors import CannotCheckError


def read_payloads(
    path: Path, kinds: tuple[ImageKind, ...] = (ImageKind.CUBIN, ImageKind.PTX)
) -> Iterator[tuple[Fatbin, tuple[bytes, ...]]]:
    """Yield each loadable or embedded fatbin with one payload per image; empty if not in `kinds`.

    Trailing NUL bytes are stripped from PTX.
    """
    if binary := read_binary(path):
        yield from iter_payloads(binary, path, kinds)


def iter_payloads(
    binary: Binary, path: Path, kinds: tuple[ImageKind, ...]
) -> Iterator[tuple[Fatbin, tuple[bytes, ...]]]:
    """Like `read_payloads`, for a `binary` that is already parsed."""
    with path.open("rb") as file:
        for fatbin in binary.fatbins + binary.embedded:
            try:
                yield (
                    fatbin,
                    _extract_payloads(
                        fatbin, SourceSlice(FileSource(file), fatbin.offset, fatbin.size), kinds
                    ),
                )
            except FormatError as error:
                raise CannotCheckError(
                    f"{path}: an image at offset {fatbin.offset:#x} is corrupt: {error}",
                    "rebuild the file",
                ) from None


def extract_images(
    fatbin: Fatbin,
    content: bytes,
    kinds: tuple[ImageKind, ...] = (ImageKind.CUBIN, ImageKind.PTX),
) -> tuple[bytes, ...]:
    """Return the images of `kinds` in `content`, the bytes of `fatbin`. Raises FormatError."""
    return _extract_payloads(fatbin, MemorySource(content), kinds)


def _extract_payloads(
    fatbin: Fatbin, source: Source, kinds: tuple[ImageKind, ...]
) -> tuple[bytes, ...]:
    payloads: dict[int, bytes] = {}

    def collect_images(container: FatbinContainer, payload: Payload, stream: Stream) -> None:
        if indexes := [i for i in payload.offsets if container.images[i].kind in kinds]:
            data = decompress_payload(payload.encoding, stream.read(payload.encoding.stored_size))
            for index in indexes:
                payloads[index] = data.read(payload.offsets[index], container.images[index].size)

    stream = Stream(data for _, data in iter_windows(source))
    if stream.peek(len(container_format.MAGIC)) == container_format.MAGIC:
        next(container_format.scan_containers(stream, source.size, lambda *_: None, collect_images))
    elif fatbin.images[0].kind in kinds:  # a bare cubin or PTX
        payloads[0] = source.read(0, source.size)
    return tuple(
        payloads.get(index, b"").rstrip(b"\0" if image.kind is ImageKind.PTX else b"")
        for index, image in enumerate(fatbin.images)
    )
