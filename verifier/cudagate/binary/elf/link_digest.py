"""Identifies the output of a link, in a way that `strip`, patchelf and auditwheel do not change."""

import hashlib
from pathlib import Path

from cudagate.binary.elf.link_info import read_link_info
from cudagate.binary.elf.sections import (
    EM_CUDA,
    ET_DYN,
    ET_EXEC,
    SHF_ALLOC,
    SHT_NOBITS,
    SHT_NOTE,
    SHT_PROGBITS,
    SHT_RELA,
    Elf,
)
from cudagate.binary.source import FileSource, FormatError, SourceSlice, iter_windows

_SHT_INIT_ARRAY, _SHT_FINI_ARRAY = 14, 15
_HASHED_TYPES = (SHT_PROGBITS, SHT_NOBITS, SHT_RELA, _SHT_INIT_ARRAY, _SHT_FINI_ARRAY)
_PATCHED_SECTIONS = (".interp", ".got", ".got.plt")  # a GOT starts with the address of .dynamic
_BUILD_ID_OFFSET = 16  # in its note


def compute_link_digest(path: Path) -> str:
    """Return the SHA-256 of the code, data, relocations and dynamic symbols in `path`.

    Library names, search paths and debug information are left out. Return "" unless `path` is a
    program or shared library with a section table.
    """
    with path.open("rb") as file:
        try:
            elf = Elf(source := FileSource(file))
            if elf.type not in (ET_EXEC, ET_DYN) or elf.machine == EM_CUDA:
                return ""
            sections = sorted(
                (name, section.size, section)
                for section in elf.iter_sections_by_type(*_HASHED_TYPES)
                if section.flags & SHF_ALLOC
                and (name := elf.get_section_name(section)) not in _PATCHED_SECTIONS
            )
            link_info = read_link_info(elf, path.name, scan_constants=False)
            imports = [(symbol.name, symbol.version) for symbol in link_info.imports]
            digest = hashlib.sha256(ascii(imports).encode() + link_info.exports.hashes)
            for name, size, section in sections:
                digest.update(ascii((name, size)).encode())
                if section.type != SHT_NOBITS:
                    for _, data in iter_windows(SourceSlice(source, section.offset, size)):
                        digest.update(data)
        except FormatError:
            return ""
    return digest.hexdigest() if sections else ""


def read_build_id(elf: Elf) -> str:
    """Return the GNU build ID in hexadecimal, or "" if there is none."""
    for section in elf.iter_sections_by_type(SHT_NOTE):
        if elf.get_section_name(section) == ".note.gnu.build-id":
            return elf.read_section(section)[_BUILD_ID_OFFSET:].hex()
    return ""
