"""The kernel names in Tile IR bytecode, whose format NVIDIA's cuda-tile repository defines."""

import struct
from enum import IntEnum

from cudagate.binary import source as binary_source
from cudagate.binary.device_code.images import ImageContents
from cudagate.binary.fatbin.container import get_version
from cudagate.binary.source import FormatError, Source
from cudagate.cuda.version import Version

_MAGIC = b"\x7fTileIR\0"
_HEADER = struct.Struct("<8sBB2x")  # magic, major, minor
_END_SECTION, _STRING_SECTION, _FUNCTION_SECTION = 0, 1, 2
_ALIGNED_SECTION = 0x80
_KERNEL_FLAG, _HINTS_FLAG, _FORM_MASK = 0x2, 0x4, 0xC
# From this version on, each kernel has hints, and each function has argument attributes.
_EXTENDED_FUNCTIONS = Version.from_parts(13, 5)
_NEWEST_VERSION = Version.from_parts(13, 5)
_MAX_ATTRIBUTE_DEPTH = 16


class _AttributeTag(IntEnum):
    INTEGER = 1
    BOOL = 3
    TYPE = 4
    STRING = 5
    ARRAY = 6
    DICTIONARY = 10
    HINTS = 11


class _UnsupportedEncodingError(Exception):
    """The bytecode may be valid, but this reader cannot skip one of its constructs."""


class _BytecodeReader:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self.position = data, position

    def read_bytes(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise FormatError(
                f"the bytecode is truncated: offset {self.position} exceeds its size of "
                f"{len(self._data)} bytes"
            )
        return self._data[start : self.position]

    def read_byte(self) -> int:
        return self.read_bytes(1)[0]

    def read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.read_byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise FormatError("the bytecode has an integer of more than 64 bits")

    def skip_padding(self, alignment: int) -> None:
        self.read_bytes(-self.position % max(alignment, 1))


def read_contents(source: Source, declared_version: Version | None) -> ImageContents | None:
    """Parse the Tile IR module `source`, raising FormatError if it is invalid.

    Return None if the kernel names have an unsupported encoding.
    """
    binary_source.check_limit(source.size, binary_source.MAX_TABLE_SIZE, "a Tile IR module")
    reader = _BytecodeReader(source.read(0, source.size))
    magic, major, minor = _HEADER.unpack(reader.read_bytes(_HEADER.size))
    if magic != _MAGIC:
        raise FormatError(
            f"the image is not Tile IR bytecode: magic {magic!r}, expected {_MAGIC!r}"
        )
    version = get_version(major, minor)
    if declared_version and version > declared_version:
        raise FormatError(
            f"the bytecode has version {version}, but the header declares {declared_version}"
        )
    if version > _NEWEST_VERSION:
        return None
    sections = _read_sections(reader)
    try:
        indexes = _read_kernel_name_indexes(sections.get(_FUNCTION_SECTION, b"\0"), version)
    except _UnsupportedEncodingError:
        return None
    strings = _read_strings(sections.get(_STRING_SECTION, bytes(4)))
    if any(index >= len(strings) for index in indexes):
        raise FormatError(f"a kernel's name is outside the table of {len(strings):,} strings")
    return ImageContents([strings[index] for index in indexes], {}, version)


def _read_sections(reader: _BytecodeReader) -> dict[int, bytes]:
    sections = {}
    while (identifier := reader.read_byte()) != _END_SECTION:
        size = reader.read_varint()
        if identifier & _ALIGNED_SECTION:
            reader.skip_padding(reader.read_varint())
        sections[identifier & ~_ALIGNED_SECTION] = reader.read_bytes(size)
    return sections


def _read_strings(section: bytes) -> list[bytes]:
    reader = _BytecodeReader(section)
    string_count = reader.read_varint()
    reader.skip_padding(4)
    offsets = [
        offset for (offset,) in struct.iter_unpack("<I", reader.read_bytes(4 * string_count))
    ]
    if offsets != sorted(offsets):
        raise FormatError("the string offsets are not in ascending order")
    text = section[reader.position :]
    return [text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=False)]


def _read_kernel_name_indexes(section: bytes, version: Version) -> list[int]:
    reader, is_extended, indexes = _BytecodeReader(section), version >= _EXTENDED_FUNCTIONS, []
    for _ in range(reader.read_varint()):
        name_index = reader.read_varint()
        reader.read_varint()  # signature
        flags = reader.read_byte()
        reader.read_varint()  # source location
        if is_extended and flags & _FORM_MASK:
            raise _UnsupportedEncodingError  # an external implementation
        if flags & _KERNEL_FLAG:
            indexes.append(name_index)
            if is_extended or flags & _HINTS_FLAG:
                _skip_attribute(reader)
        if is_extended:
            _skip_attribute(reader)
        body = reader.read_bytes(reader.read_varint())
        if is_extended and not body and not flags & _KERNEL_FLAG:
            _skip_attribute(reader)  # the constant parameters of an external function
    return indexes


def _skip_attribute(reader: _BytecodeReader, depth: int = 0) -> None:
    if depth > _MAX_ATTRIBUTE_DEPTH:
        raise _UnsupportedEncodingError
    match tag := reader.read_varint():
        case _AttributeTag.INTEGER:
            reader.read_varint()  # type
            reader.read_varint()
        case _AttributeTag.BOOL | _AttributeTag.TYPE | _AttributeTag.STRING:
            reader.read_varint()
        case _AttributeTag.ARRAY | _AttributeTag.DICTIONARY | _AttributeTag.HINTS:
            for _ in range(reader.read_varint()):
                if tag != _AttributeTag.ARRAY:
                    reader.read_varint()  # key
                _skip_attribute(reader, depth + 1)
        case _:
            raise _UnsupportedEncodingError
