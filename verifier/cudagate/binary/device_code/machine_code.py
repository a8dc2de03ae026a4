"""Extract the code and data sections of a cubin, and the ptxas options that produced it."""

import hashlib
import re
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cudagate.binary.device_code.images import open_cubin, read_contents
from cudagate.binary.device_code.resources import LAUNCH_BOUNDS, iter_attributes
from cudagate.binary.elf.sections import (
    SHT_NOBITS,
    SHT_NOTE,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    Elf,
    Section,
)
from cudagate.binary.fatbin.container import ENTRY_SIZES, MAGIC, parse_concat_entry, parse_entry
from cudagate.binary.source import MemorySource, decode_name

# Line tables, notes and symbol indexes differ between two builds of the same program.
_CODE_SECTION = re.compile(
    r"\.(?:text|nv\.(?:constant\d+|global\.init|global|shared|info))(?:\.(.+))?"
)
_NOTE_OPTIONS = re.compile(rb"\0(-arch [^\0]*)\0")
_CONTAINER_HEADER = 16
_OPTIONS_FIELD = 20
_STT_OBJECT = 1
_REL_ENTRY, _RELA_ENTRY = struct.Struct("<QII"), struct.Struct("<QIIq")
_MAX_NAME_LENGTH = 1 << 16


@dataclass(frozen=True)
class MachineCode:
    kernels: frozenset[str]
    sections: Mapping[str, bytes]  # the content and the relocations of each section, by its name

    @classmethod
    def from_cubin(cls, cubin: bytes) -> MachineCode:
        """Parse `cubin`. Raises FormatError if it is invalid."""
        elf = open_cubin(MemorySource(cubin))
        sections = {
            name: _read_section(elf, section, name)
            for section in elf.iter_sections()
            if _CODE_SECTION.fullmatch(name := elf.get_full_section_name(section))
        }
        for table in elf.iter_sections_by_type(SHT_REL, SHT_RELA):
            if (name := elf.get_full_section_name(elf.get_section(table.info))) in sections:
                sections[name] += _describe_relocations(elf, table)
        return cls(frozenset(map(decode_name, read_contents(elf).kernels)), sections)

    def compute_digest(self, kernel_names: Collection[str] | None = None) -> str:
        """Return the SHA-256 of all code, or of `kernel_names` and their possible dependencies."""
        excluded_kernels = (
            frozenset() if kernel_names is None else self.kernels.difference(kernel_names)
        )
        hasher = hashlib.sha256()
        for name, content in sorted(self.sections.items()):
            if (match := _CODE_SECTION.fullmatch(name)) and match[1] not in excluded_kernels:
                hasher.update(ascii((name, len(content))).encode() + content)
        return hasher.hexdigest()


def _read_section(elf: Elf, section: Section, name: str) -> bytes:
    """Return the content of `section`, its size if SHT_NOBITS, or its launch bounds if .nv.info."""
    if section.type == SHT_NOBITS:
        return str(section.size).encode()
    content = elf.read_section(section)
    if not name.startswith(".nv.info"):
        return content
    return b"".join(
        record for attribute, record in iter_attributes(content) if attribute in LAUNCH_BOUNDS
    )


def _describe_relocations(elf: Elf, table: Section) -> bytes:
    """Return the entries of `table`, with each symbol's name in place of its index."""
    entry = _RELA_ENTRY if table.type == SHT_RELA else _REL_ENTRY
    content, symbols = elf.read_section(table), elf.get_symbol_table(SHT_SYMTAB)
    if not symbols or len(content) % entry.size:
        return content
    entries = [
        (offset, kind, symbols.get_name(symbols.get_symbol(index), _MAX_NAME_LENGTH), *addend)
        for offset, kind, index, *addend in entry.iter_unpack(content)
    ]
    return ascii(sorted(entries)).encode()


def read_variable_names(cubin: bytes) -> list[str]:
    """Return the names of the variables that `cubin` defines. Raises FormatError."""
    if not (table := open_cubin(MemorySource(cubin)).get_symbol_table(SHT_SYMTAB)):
        return []
    return [
        decode_name(table.get_name(symbol, _MAX_NAME_LENGTH))
        for symbol in table.iter_symbols()
        if symbol.section and symbol.info & 0xF == _STT_OBJECT
    ]


def read_note_options(cubin: bytes) -> list[str]:
    """Return the options in the note section of `cubin`, which ptxas writes since CUDA 12.8."""
    elf = open_cubin(MemorySource(cubin))
    notes = b"".join(
        elf.read_section(section) for section in elf.iter_sections() if section.type == SHT_NOTE
    )
    match = _NOTE_OPTIONS.search(notes)
    return decode_name(match[1]).split() if match else []


def read_entry_options(fatbin: bytes) -> list[list[str]]:
    """Return the ptxas options recorded for each image of `fatbin`, which must be valid."""
    options: list[list[str]] = []
    offset = _CONTAINER_HEADER
    while fatbin.startswith(MAGIC) and offset < len(fatbin):
        header_size, payload_size = ENTRY_SIZES.unpack_from(fatbin, offset)
        header = fatbin[offset : offset + header_size]
        offset += header_size + payload_size
        concat_entry = parse_concat_entry(header)
        headers = [member.header for member in concat_entry.members] if concat_entry else [header]
        options += [_parse_options(header) for header in headers if parse_entry(header).image]
    return options


def _parse_options(header: bytes) -> list[str]:
    (descriptor_offset,) = struct.unpack_from("<I", header, _OPTIONS_FIELD)
    descriptor = header[descriptor_offset : descriptor_offset + 8] if descriptor_offset else b""
    start, size = struct.unpack("<II", descriptor.ljust(8, b"\0"))
    return decode_name(header[start : start + size].rstrip(b"\0")).split()
