"""The dynamic segment of an ELF file: tags, symbol versions and relocations."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

lazy from elftools.elf.structs import ELFStructs

from cudagate.binary.elf.sections import SHT_DYNAMIC, Elf
from cudagate.binary.source import (
    FormatError,
    Source,
    SourceSlice,
    check_range,
    decode_name,
    read_up_to,
)

PF_X, PF_W = 1, 2
VERSION_INDEX, VERSION_HIDDEN = 0x7FFF, 0x8000
_DF_BIND_NOW, _DF_1_NOW, _VER_FLG_WEAK = 8, 1, 2
_MAX_RECORDS = 4096  # segments, dynamic tags or versions
_MAX_STRING_LENGTH = 1 << 16


class SymbolVersion(NamedTuple):
    number: int  # the index that symbols use to refer to it
    name: str
    library: str | None = None  # the library that must define it; None if this file does
    weak: bool = False  # the loader continues if the version is missing


@cache
def _get_elf_structs(bits: int, byte_order: str) -> Any:
    """Return pyelftools' record layouts, avoiding ELFFile, which parses every section."""
    structs: Any = ELFStructs(little_endian=byte_order == "<", elfclass=bits)
    structs.create_basic_structs()
    structs.create_advanced_structs()
    return structs


class DynamicSegment:
    """The dynamic segment, located through the program headers as the loader does."""

    def __init__(self, elf: Elf) -> None:
        self._source: Source = elf.source
        self._structs = _get_elf_structs(elf.bits, elf.order)
        layout = self._structs.Elf_Phdr
        if elf.segment_count > (_MAX_RECORDS if elf.segment_size == layout.sizeof() else 0):
            raise FormatError(
                f"the ELF program headers are corrupt: {elf.segment_count} entries of "
                f"{elf.segment_size} bytes, expected at most {_MAX_RECORDS} of {layout.sizeof()} "
                "bytes"
            )
        segments = [
            self._read_record(layout, elf.segments_offset + index * elf.segment_size)
            for index in range(elf.segment_count)
        ]
        self._loads = [segment for segment in segments if segment.p_type == "PT_LOAD"]
        self.has_interpreter = any(segment.p_type == "PT_INTERP" for segment in segments)
        stacks = [segment for segment in segments if segment.p_type == "PT_GNU_STACK"]
        self.stack_flags: int | None = stacks[-1].p_flags if stacks else None
        self._tags: dict[str, list[int]] = {}
        if any(elf.iter_sections()) and not elf.find_section(SHT_DYNAMIC):
            return  # linked statically, or debug information with the segments of its library
        for segment in self._loads:
            if segment.p_filesz:
                check_range(self._source, segment.p_offset, segment.p_filesz)
        for segment in segments:
            if segment.p_type == "PT_DYNAMIC" and segment.p_filesz:
                for tag in self._read_tags(segment.p_offset):
                    self._tags.setdefault(tag.d_tag, []).append(tag.d_val)

    @property
    def exists(self) -> bool:
        return bool(self._tags)

    def get_read_only_segments(self) -> list[SourceSlice]:
        return [
            SourceSlice(self._source, segment.p_offset, segment.p_filesz)
            for segment in self._loads
            if segment.p_filesz and not segment.p_flags & PF_W
        ]

    def get_strings(self, tag: str) -> tuple[str, ...]:
        return tuple(map(self._read_string, self._tags.get(tag, ())))

    def get_search_path(self, tag: str) -> tuple[str, ...]:
        """Return the directories of the last `tag` entry. Like the loader, ignore an empty one."""
        paths = self.get_strings(tag)
        return tuple(paths[-1].split(":")) if paths and paths[-1] else ()

    def get_value(self, tag: str) -> int | None:
        """Return the value of the last `tag` entry, which is the one that the loader uses."""
        return self._tags[tag][-1] if tag in self._tags else None

    @property
    def binds_now(self) -> bool:
        return bool(
            "DT_BIND_NOW" in self._tags
            or (self.get_value("DT_FLAGS") or 0) & _DF_BIND_NOW
            or (self.get_value("DT_FLAGS_1") or 0) & _DF_1_NOW
        )

    @cached_property
    def required_versions(self) -> tuple[SymbolVersion, ...]:
        versions: list[SymbolVersion] = []
        for address in self._tags.get("DT_VERNEED", ())[-1:]:
            for offset, verneed in self._iter_chain(
                self._structs.Elf_Verneed, self.get_file_offset(address), "vn"
            ):
                library = self._read_string(verneed.vn_file)
                for _, version in self._iter_chain(
                    self._structs.Elf_Vernaux, offset + verneed.vn_aux, "vna"
                ):
                    if len(versions) == _MAX_RECORDS:
                        raise FormatError(
                            "the list of needed symbol versions is not terminated after "
                            f"{_MAX_RECORDS} entries"
                        )
                    name, weak = (
                        self._read_string(version.vna_name),
                        version.vna_flags & _VER_FLG_WEAK,
                    )
                    index = version.vna_other & VERSION_INDEX
                    versions.append(SymbolVersion(index, name, library, weak=bool(weak)))
        return tuple(versions)

    @cached_property
    def version_definitions(self) -> tuple[SymbolVersion, ...]:
        definitions: list[SymbolVersion] = []
        for address in self._tags.get("DT_VERDEF", ())[-1:]:
            for offset, version in self._iter_chain(
                self._structs.Elf_Verdef, self.get_file_offset(address), "vd"
            ):
                if len(definitions) == _MAX_RECORDS:
                    raise FormatError(
                        "the list of defined symbol versions is not terminated after "
                        f"{_MAX_RECORDS} entries"
                    )
                name_offset = self._read_record(
                    self._structs.Elf_Verdaux, offset + version.vd_aux
                ).vda_name
                definitions.append(
                    SymbolVersion(version.vd_ndx & VERSION_INDEX, self._read_string(name_offset))
                )
        return tuple(definitions)

    def get_table(self, tag: str, size: int, skip: int = 0) -> SourceSlice:
        """Return the `size` bytes that start `skip` bytes after the address in `tag`."""
        address = self.get_value(tag)
        if address is None:
            raise FormatError(f"the dynamic section has no {tag}")
        return SourceSlice(self._source, self.get_file_offset(address) + skip, size)

    def _read_tags(self, offset: int) -> Iterator[Any]:
        layout = self._structs.Elf_Dyn
        for record_offset in range(
            offset, offset + _MAX_RECORDS * layout.sizeof(), layout.sizeof()
        ):
            tag = self._read_record(layout, record_offset)
            if tag.d_tag == "DT_NULL":
                return
            yield tag
        raise FormatError("the dynamic section is not terminated")

    def _iter_chain(self, layout: Any, offset: int, prefix: str) -> Iterator[tuple[int, Any]]:
        while True:
            record = self._read_record(layout, offset)
            yield offset, record
            if not record[f"{prefix}_next"]:
                return
            offset += record[f"{prefix}_next"]

    def _read_record(self, layout: Any, offset: int) -> Any:
        return layout.parse(self._source.read(offset, layout.sizeof()))

    def get_file_offset(self, address: int) -> int:
        for segment in reversed(self._loads):  # a later mapping replaces an earlier one
            if segment.p_vaddr <= address < segment.p_vaddr + segment.p_filesz:
                return int(address - segment.p_vaddr + segment.p_offset)
        raise FormatError(f"the dynamic section refers to {address:#x}, which is in no segment")

    def _read_string(self, index: int) -> str:
        if "DT_STRTAB" not in self._tags:
            raise FormatError("the dynamic section has no string table")
        offset = self.get_file_offset(self._tags["DT_STRTAB"][-1]) + index
        for max_length in (256, _MAX_STRING_LENGTH):
            text, terminator, _ = read_up_to(self._source, offset, max_length).partition(b"\0")
            if terminator:
                return decode_name(text)
        raise FormatError("a name in the dynamic section is not terminated")


# By ELF machine: the numbers of its JUMP_SLOT and COPY relocations.
_RELOCATION_TYPES = {
    3: (7, 5),
    21: (21, 19),
    22: (11, 9),
    40: (22, 20),
    62: (7, 5),
    183: (1026, 1024),
}
_RELOCATION_TYPES |= {243: (5, 4), 258: (5, 4)}
_DT_RELA = 7
_BATCH_SIZE = 1 << 15


class SymbolUse(IntEnum):
    """How a relocation uses a symbol. If there are several uses, the highest value applies."""

    LAZY = 1
    LOAD = 2
    COPY = 3


def get_symbol_uses(elf: Elf, dynamic: DynamicSegment) -> dict[int, SymbolUse]:
    """Return the use of each symbol that a relocation references, by symbol index."""
    jump_slot_type, copy_type = _RELOCATION_TYPES.get(elf.machine, (None, None))
    use_by_type = {copy_type: SymbolUse.COPY}
    if not dynamic.binds_now:
        use_by_type[jump_slot_type] = SymbolUse.LAZY
    shift = 32 if elf.bits == 64 else 8
    uses: dict[int, SymbolUse] = {}
    mask, default_use = (1 << shift) - 1, SymbolUse.LOAD
    for info in _iter_relocation_infos(elf, dynamic):
        if (index := info >> shift) and (relocation_type := info & mask):
            use = use_by_type.get(relocation_type, default_use)
            if use > uses.setdefault(index, use):
                uses[index] = use
    return uses


def _iter_relocation_infos(elf: Elf, dynamic: DynamicSegment) -> Iterator[int]:
    """Yield the `r_info` values, each of which encodes a symbol index and a relocation type."""
    word_size, format_code = elf.bits // 8, "Q" if elf.bits == 64 else "I"
    for tag, size_tag, relative_tag, word_count in (
        ("DT_RELA", "DT_RELASZ", "DT_RELACOUNT", 3),
        ("DT_REL", "DT_RELSZ", "DT_RELCOUNT", 2),
        ("DT_JMPREL", "DT_PLTRELSZ", "", 3 if dynamic.get_value("DT_PLTREL") == _DT_RELA else 2),
    ):
        # Relative relocations come first, use no symbol, and are the majority in a large library.
        entry_size, relative_count = word_count * word_size, dynamic.get_value(relative_tag) or 0
        entry_count = (dynamic.get_value(size_tag) or 0) // entry_size - relative_count
        if entry_count <= 0 or not dynamic.get_value(tag):
            continue
        table = dynamic.get_table(tag, entry_count * entry_size, skip=relative_count * entry_size)
        for offset in range(0, table.size, _BATCH_SIZE * entry_size):
            block = read_up_to(table, offset, _BATCH_SIZE * entry_size)
            yield from set(
                struct.unpack(f"{elf.order}{len(block) // word_size}{format_code}", block)[
                    1::word_count
                ]
            )
