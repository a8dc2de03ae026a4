"""Read the registers, memory and launch bounds of each kernel from the metadata of a cubin."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from cudagate.binary.device_code.images import open_cubin
from cudagate.binary.elf.sections import ET_EXEC, SHT_SYMTAB, Elf
from cudagate.binary.source import MemorySource

_ATTRIBUTE_HEADER = struct.Struct("<BBH")  # format, attribute, and a value or a payload's size
_SYMBOL_VALUE = struct.Struct("<II")
_BLOCK_SHAPE = struct.Struct("<III")
_SIZED_FORMAT = 4
_MIN_STACK_SIZE, _REGISTER_COUNT = 0x12, 0x2F  # EIATTR_MIN_STACK_SIZE and EIATTR_REGCOUNT
_UNKNOWN_STACK_SIZE = 0xFFFFFFFF
LAUNCH_BOUNDS = (0x05, 0x10)  # EIATTR_MAX_THREADS and EIATTR_REQNTID
# From sm_90, a kernel's shared section starts with the bytes that the driver reserves.
_FIRST_ARCH_WITH_RESERVED_PREFIX, _RESERVED_SHARED_SIZE = 90, 1024


@dataclass(frozen=True, slots=True)
class KernelResources:
    register_count: int  # for each thread
    shared_size: int  # static, in bytes
    stack_size: int  # for each thread; 0 if recursion leaves it unknown
    max_threads: int  # 0 without launch bounds


def iter_attributes(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the ID and the bytes, with their header, of each attribute of a .nv.info section."""
    offset = 0
    while offset + _ATTRIBUTE_HEADER.size <= len(content):
        value_format, attribute, size = _ATTRIBUTE_HEADER.unpack_from(content, offset)
        end = offset + _ATTRIBUTE_HEADER.size + (size if value_format == _SIZED_FORMAT else 0)
        yield attribute, content[offset:end]
        offset = end


def read_kernel_resources(cubin: bytes, arch_number: int) -> dict[str, KernelResources]:
    """Return the resources of each function. Relocatable code has none until it is linked."""
    elf = open_cubin(MemorySource(cubin))
    if elf.type != ET_EXEC:
        return {}
    sections = {elf.get_full_section_name(section): section for section in elf.iter_sections()}

    def read_section(name: str) -> bytes:
        return elf.read_section(sections[name]) if name in sections else b""

    values = _read_function_values(elf, read_section(".nv.info"))
    reserved_size = _RESERVED_SHARED_SIZE * (arch_number >= _FIRST_ARCH_WITH_RESERVED_PREFIX)
    resources = {}
    for section_name, section in sections.items():
        if (name := section_name.removeprefix(".text.")) == section_name:
            continue
        shared_section = sections.get(f".nv.shared.{name}")
        stack_size = values.get((name, _MIN_STACK_SIZE), 0)
        resources[name] = KernelResources(
            # An old cubin has the count only in the high byte of the section's sh_info.
            register_count=values.get((name, _REGISTER_COUNT), section.info >> 24),
            shared_size=max(shared_section.size - reserved_size, 0) if shared_section else 0,
            stack_size=0 if stack_size == _UNKNOWN_STACK_SIZE else stack_size,
            max_threads=_read_max_threads(read_section(f".nv.info.{name}")),
        )
    return resources


def _read_function_values(elf: Elf, content: bytes) -> dict[tuple[str, int], int]:
    """Return the values in the common .nv.info section, by function name and attribute ID."""
    if (symbols := elf.get_symbol_table(SHT_SYMTAB)) is None:
        return {}
    values: dict[tuple[str, int], int] = {}
    for attribute, record in iter_attributes(content):
        payload = record[_ATTRIBUTE_HEADER.size :]
        if attribute in (_MIN_STACK_SIZE, _REGISTER_COUNT) and len(payload) == _SYMBOL_VALUE.size:
            symbol_index, value = _SYMBOL_VALUE.unpack(payload)
            section = elf.get_section(symbols.get_symbol(symbol_index).section)
            key = elf.get_full_section_name(section).removeprefix(".text."), attribute
            values[key] = max(value, values.get(key, 0))
    return values


def _read_max_threads(content: bytes) -> int:
    for attribute, record in iter_attributes(content):
        payload = record[_ATTRIBUTE_HEADER.size :]
        if attribute in LAUNCH_BOUNDS and len(payload) == _BLOCK_SHAPE.size:
            return math.prod(_BLOCK_SHAPE.unpack(payload))
    return 0
