"""Finds fatbin containers in a stream and parses their undocumented, little-endian headers.

The section table follows the fatbins in the file, so containers are assigned to sections later.

A container starts with 50 ED 55 BA, a u16 version (1), a u16 header size (16) and the u64 size of
its entries, which follow each other with no count. Zero bytes may occur between containers.

Offset  Type      Field
0, 2    u16, u16  kind: 1 PTX, 2 cubin, 8 LTO IR, 128 Tile IR, 256 concatenated; version
4, 8    u32, u64  size of the header, and of the padded payload after it
16, 56  u32, u64  compressed and decompressed size
20      u32       offset of the u32 offset and u32 length of the compiler options
24, 26  u16, u16  minor and major of the PTX ISA. For Tile IR, 26 has major * 256 + minor
28      u32       arch: 35, 90, 120
32, 36  u32, u32  offset and length of the source's name
40      u64       flags: a raw LZ4 block, a zstd frame, obfuscated, an `a` or an `f` target

Its header has the layout of any entry, with version 0.1 and arch 0. Its options field points at a
table: a u32 member count, the u32 size of the table, and one entry header per member. A member's
header has no size. In that field it has the member's offset in the decompressed payload.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from cudagate.binary import source as binary_source
from cudagate.binary.records import Compression, Encoding, Fatbin, Image, ImageKind
from cudagate.binary.source import FormatError, SkippedBytesCallback, Stream, decode_name
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.util.text import format_list

ENTRY_SIZES = struct.Struct("<4xIQ")  # header and payload size; enough to skip an entry
MIN_HEADER_SIZE = 48
MAX_HEADER_SIZE = 8 << 20  # a device link lists the name of every object here
_HEADER = struct.Struct("<H2x4xQI4xHHIIIQ8xQ")
_KINDS = {1: ImageKind.PTX, 2: ImageKind.CUBIN, 8: ImageKind.LTO, 128: ImageKind.TILE}
_LZ4, _ZSTD, _OBFUSCATED, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = (
    0x2000,
    0x8000,
    0x10000,
    0x100000,
    0x200000,
)
_ENTRY_VERSION = 0x0101
# The low byte describes the host. The last flag is on every cubin from sm_100 on.
_KNOWN_FLAGS = 0xFF | _LZ4 | _ZSTD | _OBFUSCATED | _ARCH_SPECIFIC | _FAMILY_SPECIFIC | 0x1000000
NEWER_CONTAINER_KIND = 0  # in `unknown_kinds`, for a container whose entries cannot be listed
_MAX_CONTAINER_VERSION = 15  # a higher one is corruption
_MAX_SOURCE_LENGTH = 512

get_arch = lru_cache(maxsize=512)(Arch)
get_version = lru_cache(maxsize=512)(Version.from_parts)


class FatbinEntry(NamedTuple):
    kind: int
    image: Image | None  # None for an unknown kind
    source: str | None = None
    readable: bool = False  # whether the payload can be parsed
    has_unknown_flags: bool = False  # they may select another encoding, or restrict the GPUs


def describe_unknown_kinds(kinds: Iterable[int]) -> str:
    """Describe the `unknown_kinds` of fatbins."""
    descriptions = {code: f"{kind} entries in a newer format" for code, kind in _KINDS.items()}
    descriptions[NEWER_CONTAINER_KIND] = "containers of a newer version"
    return format_list(
        descriptions.get(kind, f"entries of the unknown kind {kind}") for kind in sorted(set(kinds))
    )


def parse_entry(header: bytes) -> FatbinEntry:
    fields = _HEADER.unpack_from(header.ljust(_HEADER.size, b"\0"))
    (
        kind_code,
        padded_size,
        compressed_size,
        minor,
        major,
        arch_number,
        name_offset,
        name_size,
        flags,
        decompressed_size,
    ) = fields
    kind = _KINDS.get(kind_code)
    if kind is None or (kind is not ImageKind.TILE and _get_entry_version(header) > _ENTRY_VERSION):
        return FatbinEntry(kind_code, None)
    if not 10 <= arch_number <= 999:
        raise FormatError(f"an entry is for arch {arch_number}, which cannot exist")
    if name_offset and name_offset + name_size > len(header):
        raise FormatError(
            f"an entry's source name ends at byte {name_offset + name_size}, outside its header "
            f"of {len(header)} bytes"
        )

    compression, stored_size, size = _get_encoding(
        flags, padded_size, compressed_size, decompressed_size
    )
    if not stored_size or not size:
        raise FormatError(f"the {kind} entry for arch {arch_number} is empty")

    suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
    ptx_isa = get_version(major, minor) if kind is ImageKind.PTX else None
    toolkit = get_version(*divmod(major, 256)) if kind is ImageKind.TILE else None
    name = (
        header[name_offset : name_offset + min(name_size, _MAX_SOURCE_LENGTH)]
        if name_offset
        else b""
    )
    return FatbinEntry(
        kind_code,
        Image(
            kind, get_arch(arch_number, suffix), compression, stored_size, size, ptx_isa, toolkit
        ),
        decode_name(name.strip(b"\0 ")) or None,
        readable=kind is not ImageKind.LTO and not flags & _OBFUSCATED,
        has_unknown_flags=kind in (ImageKind.PTX, ImageKind.CUBIN) and bool(flags & ~_KNOWN_FLAGS),
    )


def _get_entry_version(header: bytes) -> int:
    return int.from_bytes(header[2:4], "little")


def parse_encoding(header: bytes) -> Encoding:
    _, padded_size, compressed_size, *_, flags, decompressed_size = _HEADER.unpack_from(header)
    return _get_encoding(flags, padded_size, compressed_size, decompressed_size)


def _get_encoding(
    flags: int, padded_size: int, compressed_size: int, decompressed_size: int
) -> Encoding:
    if not flags & (_LZ4 | _ZSTD):
        return Encoding(Compression.NONE, padded_size, padded_size)
    if compressed_size > padded_size:
        raise FormatError(
            f"an entry has {compressed_size:,} compressed bytes in a payload of {padded_size:,}"
        )
    return Encoding(
        Compression.ZSTD if flags & _ZSTD else Compression.LZ4, compressed_size, decompressed_size
    )


KIND = 256
_SUPPORTED_VERSION = (0, 1)
_FIXED_HEADER_SIZE = 64
# Payload offset, payload size, options offset, minor, major, name offset, name length.
_FIELDS = struct.Struct("<4xIQ4xIHH4xII24x")
_PAIR = struct.Struct("<II")


class ConcatMember(NamedTuple):
    entry: FatbinEntry
    header: bytes
    offset: int  # in the decompressed payload


class ConcatEntry(NamedTuple):
    encoding: Encoding
    members: tuple[ConcatMember, ...]


def parse_concat_entry(header: bytes) -> ConcatEntry | None:
    """Return None if `header` has another kind or an unsupported version. Raises FormatError."""
    if int.from_bytes(header[:2], "little") != KIND:
        return None
    _, _, table_offset, minor, major, _, _ = _unpack_fields(_FIELDS, header, 0)
    if (major, minor) != _SUPPORTED_VERSION:
        return None
    encoding = parse_encoding(header)
    member_count, table_size = _unpack_fields(_PAIR, header, table_offset)
    table = header[table_offset : table_offset + table_size]
    members, position, payload_end = [], _PAIR.size, 0
    for _ in range(member_count):
        member_header = table[position : position + _get_header_size(table, position)]
        position += len(member_header)
        offset, size, *_ = _FIELDS.unpack_from(member_header)
        if offset < payload_end or offset + size > encoding.size:
            raise FormatError(
                f"a concatenated image of {size:,} bytes at offset {offset:,} overlaps another "
                f"or exceeds the payload of {encoding.size:,} bytes"
            )
        payload_end = offset + size
        members.append(ConcatMember(_parse_member(member_header, encoding), member_header, offset))
    if position != table_size:
        raise FormatError(
            f"the {member_count:,} headers of a concatenated entry end at byte {position:,} "
            f"of a table of {table_size:,} bytes"
        )
    return ConcatEntry(encoding, tuple(members))


def _parse_member(header: bytes, encoding: Encoding) -> FatbinEntry:
    entry = parse_entry(header)
    if entry.image is None:
        return entry
    if entry.image.compression is not Compression.NONE:
        raise FormatError(f"the concatenated image for {entry.image.arch} is compressed twice")
    image = replace(
        entry.image,
        compression=encoding.compression,
        stored_size=max(1, encoding.stored_size * entry.image.size // encoding.size),
        concatenated=True,
    )
    return entry._replace(image=image)


def _get_header_size(table: bytes, position: int) -> int:
    """Return the header's size, up to its last string (NUL-terminated, padded to 8 bytes)."""
    _, _, options_offset, _, _, name_offset, name_size = _unpack_fields(_FIELDS, table, position)
    ends = [_FIXED_HEADER_SIZE, name_offset + name_size + 1 if name_offset else 0]
    if options_offset:
        text_offset, text_size = _unpack_fields(_PAIR, table, position + options_offset)
        ends += [options_offset + _PAIR.size, text_offset + text_size + 1 if text_offset else 0]
    return (max(ends) + 7) & ~7


def _unpack_fields(layout: struct.Struct, data: bytes, offset: int) -> tuple[int, ...]:
    if offset + layout.size > len(data):
        raise FormatError(
            "the member table of a concatenated entry is truncated: expected "
            f"{offset + layout.size} bytes, got {len(data)}"
        )
    return layout.unpack_from(data, offset)


MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<8xQ")
SIGNATURE = MAGIC + struct.pack("<HH", 1, _CONTAINER.size)  # with version and header size


def is_newer_container(prefix: bytes) -> bool:
    """Return whether `prefix` starts a container with a later version than 1."""
    version = int.from_bytes(prefix[len(MAGIC) : len(MAGIC) + 2], "little")
    return prefix.startswith(MAGIC) and 1 < version <= _MAX_CONTAINER_VERSION


@dataclass(slots=True)
class FatbinContainer:
    """The mutable form of `Fatbin`, used during parsing."""

    offset: int
    size: int = 0  # the bytes that could be parsed
    images: list[Image] = field(default_factory=list)
    source: str | None = None
    unknown_kinds: tuple[int, ...] = ()
    parse_error: str | None = None  # why its entries cannot be parsed
    payload_errors: list[str] = field(default_factory=list)
    flagged_indexes: set[int] = field(default_factory=set)  # of the images with unknown flags
    undecoded_indexes: set[int] = field(default_factory=set)  # of those in a newer format

    @property
    def end(self) -> int:
        return self.offset + self.size

    def to_fatbin(self, section: str, object_name: str | None = None) -> Fatbin:
        images, unknown_kinds = self.images, self.unknown_kinds
        if indexes := self.flagged_indexes | self.undecoded_indexes:
            kinds = {images[index].kind for index in indexes}
            codes = (code for code, kind in _KINDS.items() if kind in kinds)
            unknown_kinds = tuple(sorted({*unknown_kinds, *codes}))
            images = [
                image for index, image in enumerate(images) if index not in self.undecoded_indexes
            ]
        return Fatbin(
            images=tuple(images),
            section=section,
            offset=self.offset,
            size=self.size,
            source=self.source,
            object_name=object_name,
            unknown_kinds=unknown_kinds,
        )


class Payload(NamedTuple):
    """The stored bytes of one entry, and the readable images in them."""

    encoding: Encoding
    offsets: dict[int, int]  # index in the container's images → offset in the decompressed bytes


# Called with the stream at the payload, which it may consume.
PayloadCallback = Callable[[FatbinContainer, Payload, Stream], None]


def scan_containers(
    stream: Stream,
    size: int,
    on_skipped: SkippedBytesCallback,
    on_payload: PayloadCallback | None = None,
) -> Iterator[FatbinContainer]:
    """Yield each container in `size` bytes of `stream`; pass other bytes to `on_skipped`."""
    parser = _ContainerParser(stream, size, on_payload)
    while stream.skip_to(SIGNATURE, on_skipped):
        container = FatbinContainer(stream.position)
        container.parse_error = parser.parse_container(container)
        container.size = stream.position - container.offset
        if container.parse_error and container.size == len(SIGNATURE):
            on_skipped(container.offset, memoryview(SIGNATURE))  # may be ordinary data
        yield container


class _ContainerParser:
    def __init__(self, stream: Stream, size: int, on_payload: PayloadCallback | None) -> None:
        self._stream, self._size, self._on_payload = stream, size, on_payload
        self._count = self._decompressed_size = 0

    def parse_container(self, container: FatbinContainer) -> str | None:
        """Consume `container` up to its first error. Return the error message, or None."""
        stream = self._stream
        self._count_against_limits(0)
        prefix = stream.peek(_CONTAINER.size + ENTRY_SIZES.size)
        stream.skip(len(SIGNATURE))
        if len(prefix) < _CONTAINER.size:
            return "the file ends inside a container's header"
        (length,) = _CONTAINER.unpack_from(prefix)
        end = container.offset + _CONTAINER.size + length
        if end > self._size:
            return f"a container of {length:,} bytes extends past the end of the file"
        if length and (size_error := _get_entry_size_error(prefix[_CONTAINER.size :], length)):
            return size_error
        stream.skip(_CONTAINER.size - len(SIGNATURE))

        while stream.position < end:
            sizes = stream.peek(ENTRY_SIZES.size)
            if size_error := _get_entry_size_error(sizes, end - stream.position):
                return size_error
            header_size, payload_size = ENTRY_SIZES.unpack(sizes)
            header = stream.read(header_size)
            next_offset = stream.position + payload_size
            try:
                payload = self._add_entry(container, header)
            except FormatError as error:
                return str(error)
            if self._on_payload and payload:
                self._on_payload(container, payload, stream)
            stream.skip(next_offset - stream.position)
        return None

    def _add_entry(self, container: FatbinContainer, header: bytes) -> Payload | None:
        """Add the images of one entry. Return the entry's payload, or None if no
        image is readable.
        """
        entry = parse_entry(header)
        if entry.image is None and (concat_entry := parse_concat_entry(header)):
            self._count_against_limits(concat_entry.encoding.size)
            offsets = {}
            for member in concat_entry.members:
                self._count_against_limits(0)
                _add_image(container, member.entry)
                if member.entry.readable:
                    offsets[len(container.images) - 1] = member.offset
            return Payload(concat_entry.encoding, offsets) if offsets else None
        self._count_against_limits(entry.image.size if entry.image else 0)
        _add_image(container, entry)
        if entry.image and entry.readable:
            return Payload(entry.image.encoding, {len(container.images) - 1: 0})
        return None

    def _count_against_limits(self, size: int) -> None:
        self._count += 1
        self._decompressed_size += min(size, binary_source.MAX_IMAGE_SIZE)
        binary_source.check_limit(
            self._count, binary_source.MAX_IMAGE_COUNT, "the number of images", "images"
        )
        binary_source.check_limit(
            self._decompressed_size,
            binary_source.MAX_DEVICE_CODE_SIZE,
            "the decompressed device code",
        )


def _add_image(container: FatbinContainer, entry: FatbinEntry) -> None:
    if entry.image is None:
        container.unknown_kinds = tuple({*container.unknown_kinds, entry.kind})
    else:
        if entry.has_unknown_flags:
            container.flagged_indexes.add(len(container.images))
        container.images.append(entry.image)
        container.source = container.source or entry.source


def _get_entry_size_error(sizes: bytes, remaining: int) -> str | None:
    if len(sizes) < ENTRY_SIZES.size or remaining < MIN_HEADER_SIZE:
        return f"a container ends with {remaining} bytes that are not an entry"
    header_size, payload_size = ENTRY_SIZES.unpack(sizes)
    if not MIN_HEADER_SIZE <= header_size <= MAX_HEADER_SIZE or sizes.startswith(MAGIC):
        return "a container's entries end before its stated size"
    if header_size + payload_size > remaining:
        return (
            f"an entry of {header_size + payload_size:,} bytes extends past the end of its "
            "container"
        )
    return None
