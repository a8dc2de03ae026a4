"""Parse ELF section and symbol tables.

pyelftools is too slow for artifacts with thousands of cubins and millions of symbols.
"""

import struct
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import compress
from typing import NamedTuple

from cudagate.binary import source as binary_source
from cudagate.binary.source import (
    FormatError,
    Source,
    SourceSlice,
    check_range,
    decode_name,
    find_all,
    read_up_to,
)

MAGIC = b"\x7fELF"
EM_X86_64, EM_AARCH64, EM_CUDA = 62, 183, 190
ET_REL, ET_EXEC, ET_DYN = 1, 2, 3
SHT_PROGBITS, SHT_SYMTAB, SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 1, 2, 6, 7, 8, 11
SHT_RELA, SHT_REL = 4, 9
SHF_ALLOC, SHF_EXECINSTR = 2, 4
STT_FUNC = 2
_SHN_XINDEX = 0xFFFF
_SYMBOL_BATCH_SIZE = 1 << 16


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name_offset: int
    info: int
    other: int
    section: int  # 0 if undefined
    value: int
    size: int


Function = tuple[bytes, int, int]  # name, section, size; a NamedTuple is slow to construct


@cache
def _get_layouts(bits: int, byte_order: str) -> tuple[struct.Struct, ...]:
    """Return the struct layouts of the file header, a section header and a symbol."""
    address_format = "Q" if bits == 64 else "I"
    symbol_format = "IBBHQQ" if bits == 64 else "IIIBBH"
    layouts = (
        f"16xHHI3{address_format}I6H",
        f"II4{address_format}II2{address_format}",
        symbol_format,
    )
    return tuple(struct.Struct(byte_order + layout) for layout in layouts)


def parse_machine(header: bytes) -> int:
    return int.from_bytes(header[18:20], "big" if header[5:6] == b"\2" else "little")


class Elf:
    """An ELF file. The header is parsed immediately and the tables lazily."""

    def __init__(self, source: Source) -> None:
        self.source = source
        header_bytes = read_up_to(source, 0, 64)
        check_range(source, 0, 16)
        if (
            not header_bytes.startswith(MAGIC)
            or header_bytes[4] not in (1, 2)
            or header_bytes[5] not in (1, 2)
        ):
            raise FormatError("the ELF header is corrupt")
        self.bits, self.order, self.abi_version = (
            32 * header_bytes[4],
            " <>"[header_bytes[5]],
            header_bytes[8],
        )
        header_layout, self._section_layout, self.symbol_layout = _get_layouts(
            self.bits, self.order
        )
        check_range(source, 0, header_layout.size)
        fields: tuple[int, ...] = header_layout.unpack_from(header_bytes)
        self.type, self.machine, self.version, _, self.segments_offset, self._sections_offset = (
            fields[:6]
        )
        self.flags, _, self.segment_size, self.segment_count = fields[6:10]
        self._section_size, self._header_section_count, self._names_index = fields[10:]

    @cached_property
    def _section_table(self) -> bytes:
        if not self._sections_offset:
            return b""
        entry_size, section_count = self._section_layout.size, self._header_section_count
        if self._section_size != entry_size:
            raise FormatError(
                f"the ELF section table is corrupt: entry size {self._section_size}, expected "
                f"{entry_size}"
            )
        if not section_count:  # the count overflows the header's field
            section_count = Section(
                *self._section_layout.unpack(self.source.read(self._sections_offset, entry_size))
            ).size
        return self._read_table(self._sections_offset, section_count * entry_size)

    @property
    def end(self) -> int:
        """The offset at which the header tables end. In a cubin they are at the end of the file."""
        segments_end = self.segments_offset + self.segment_size * self.segment_count
        return max(self._sections_offset + len(self._section_table), segments_end)

    def iter_sections(self) -> Iterator[Section]:
        return map(Section._make, self._section_layout.iter_unpack(self._section_table))

    def iter_sections_by_type(self, *types: int) -> Iterator[Section]:
        rows = self._section_layout.iter_unpack(self._section_table)
        return (Section._make(row) for row in rows if row[1] in types)

    def get_section(self, index: int) -> Section:
        if index * self._section_layout.size >= len(self._section_table):
            raise FormatError(f"the file refers to ELF section {index}, which does not exist")
        return Section._make(
            self._section_layout.unpack_from(self._section_table, index * self._section_layout.size)
        )

    def find_section(self, section_type: int) -> Section | None:
        return next(self.iter_sections_by_type(section_type), None)

    @cached_property
    def _section_names(self) -> bytes:
        index = self.get_section(0).link if self._names_index == _SHN_XINDEX else self._names_index
        return self.read_section(self.get_section(index))

    def get_section_name(self, section: Section) -> str:
        return decode_name(
            self._section_names[section.name_offset : section.name_offset + 128].partition(b"\0")[0]
        )

    def get_full_section_name(self, section: Section) -> str:
        """Like `get_section_name`, without the length limit, for sections named after kernels."""
        return decode_name(
            self._section_names[
                section.name_offset : self._section_names.find(0, section.name_offset)
            ]
        )

    def read_section(self, section: Section) -> bytes:
        return self._read_table(section.offset, section.size)

    def get_symbol_table(self, section_type: int) -> SymbolTable | None:
        table = self.find_section(section_type)
        return None if table is None else SymbolTable(self, table)

    def _read_table(self, offset: int, size: int) -> bytes:
        check_range(self.source, offset, size)
        binary_source.check_limit(size, binary_source.MAX_TABLE_SIZE, "an ELF table")
        return self.source.read(offset, size)


class SymbolTable:
    def __init__(self, elf: Elf, table: Section) -> None:
        self._elf, self._table, self._strings = elf, table, elf.get_section(table.link)
        self._layout = elf.symbol_layout
        if table.size % self._layout.size:
            raise FormatError("the ELF symbol table is corrupt")
        self._table_part = SourceSlice(elf.source, table.offset, table.size)
        self._strings_part = SourceSlice(elf.source, self._strings.offset, self._strings.size)

    def get_defined_functions(self, other_mask: bytes) -> list[Function]:
        """Return the defined functions for which `other_mask[st_other]` is non-zero."""
        table, strings = self._elf.read_section(self._table), self._elf.read_section(self._strings)
        entry_size, unpack, find = self._layout.size, self._layout.unpack_from, strings.find
        info_index, other_offset, section_index, size_index = (
            (1, 5, 3, 5) if self._elf.bits == 64 else (3, 13, 5, 2)
        )
        offsets = compress(
            range(0, len(table), entry_size), table[other_offset::entry_size].translate(other_mask)
        )
        functions, byte_budget = [], 4 * len(strings)
        for offset in offsets:
            row = unpack(table, offset)
            if row[info_index] & 0xF == STT_FUNC and row[section_index]:
                end = find(0, start := row[0])
                byte_budget -= end - start
                # Overlapping names could make a small table expand without bound.
                if end < 0 or byte_budget < 0:
                    raise FormatError("the ELF symbol names are corrupt")
                functions.append((strings[start:end], row[section_index], row[size_index]))
        return functions

    def get_symbol(self, index: int) -> Symbol:
        size = self._layout.size
        return self._build_symbol(self._layout.unpack(self._table_part.read(index * size, size)))

    def iter_symbols(self) -> Iterator[Symbol]:
        for block in self._iter_blocks():
            yield from map(self._build_symbol, self._layout.iter_unpack(block))

    def get_name(self, symbol: Symbol, max_length: int) -> bytes:
        return read_up_to(self._strings_part, symbol.name_offset, max_length).partition(b"\0")[0]

    def find_definitions(self, *names: str) -> dict[str, Symbol]:
        """Return the defined symbols among `names`. Fast if the string table has no match."""
        needles = [name.encode() + b"\0" for name in names]
        names_by_offset = {
            offset: needle[:-1].decode()
            for offset, needle in find_all(self._strings_part, *needles)
        }
        symbols = {}
        for block in self._iter_blocks() if names_by_offset else ():
            for fields in self._layout.iter_unpack(block):
                if fields[0] in names_by_offset and (symbol := self._build_symbol(fields)).section:
                    symbols[names_by_offset[fields[0]]] = symbol
        return symbols

    def _iter_blocks(self) -> Iterator[bytes]:
        step = _SYMBOL_BATCH_SIZE * self._layout.size
        return (
            read_up_to(self._table_part, offset, step)
            for offset in range(0, self._table.size, step)
        )

    def _build_symbol(self, fields: tuple[int, ...]) -> Symbol:
        if self._elf.bits == 64:
            return Symbol._make(fields)
        name_offset, value, size, info, other, section = fields
        return Symbol(name_offset, info, other, section, value, size)
