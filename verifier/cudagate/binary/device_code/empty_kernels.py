"""Detects empty kernel bodies in PTX and SASS, as an `#if __CUDA_ARCH__` guard leaves them.

NVIDIA does not document the encodings. They were derived from nvdisasm's output for sm_50 and
later, and for sm_35 from the same small programs assembled by ptxas 11.8. Unknown instructions are
assumed to have side effects.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from enum import Enum, IntEnum, auto
from functools import cached_property, lru_cache
from itertools import compress, cycle

from cudagate.binary.elf.sections import (
    SHT_REL,
    SHT_RELA,
    STT_FUNC,
    Elf,
    Function,
    Section,
    SymbolTable,
)

MAX_EMPTY_KERNEL_SIZE = 2048  # bytes
_VOLTA_BRANCH_SIGN = 7  # the byte that is 0 in a short branch forwards
_FIRST_KEPLER, _FIRST_MAXWELL, _FIRST_VOLTA = 32, 50, 70  # sm_30 is encoded as Fermi is


class KernelBody(Enum):
    HAS_EFFECTS = auto()  # or is an unknown opcode
    EXITS = auto()
    TRAPS = auto()
    CALLS = auto()  # has no side effects except those of its callees


class _Effect(IntEnum):
    SIDE_EFFECT = 0
    LOCAL = 1  # accesses only registers, constants and the thread's stack
    BRANCH = 2
    CALL = 3
    TRAP = 4


def _build_opcode_table(bits: int, *rows: tuple[_Effect, str]) -> bytes:
    """Return the effect of each opcode. Each row lists hexadecimal opcodes and opcode ranges."""
    table = bytearray(1 << bits)
    for effect, opcodes in rows:
        for first_opcode, _, last_opcode in (token.partition("-") for token in opcodes.split()):
            start, end = int(first_opcode, 16), int(last_opcode or first_opcode, 16) + 1
            table[start:end] = bytes([effect]) * (end - start)
    return bytes(table)


# By the low 9 bits: arithmetic, convergence, EXIT, LEPC, BMOV, LDC, LDL, STL, SHFL, LDCU and S2UR.
_VOLTA = _build_opcode_table(
    9,
    (_Effect.LOCAL, "000-13f 141 142 145 146 148 14d 14e 155 156 182 183 187 189 1ac 1c3"),
    (_Effect.BRANCH, "147"),
    (_Effect.CALL, "143"),
    (_Effect.TRAP, "15c"),
)
# By the top 16 bits: arithmetic, PRET, SSY, EXIT, LDL, STL, LDC, S2R and SYNC.
_MAXWELL = _build_opcode_table(
    16,
    (_Effect.LOCAL, "0000-7fff e270-e27f e290-e29f e300-e30f ef40-ef47 ef50-ef57 ef90-ef97"),
    (_Effect.LOCAL, "f0c8-f0cf f0f8-f0ff"),
    (_Effect.BRANCH, "e240-e24f"),
    (_Effect.CALL, "e200-e20f e220-e22f"),
    (_Effect.TRAP, "e3a0-e3af"),
)
# By the low 2 bits and then the top 12: SSY, EXIT, IADD32I, ISETP, LOP, MOV, STL, NOP and S2R.
_KEPLER = _build_opcode_table(
    14,
    (_Effect.LOCAL, "0148 0180 1400-1407 25b0-25bf 2db0-2dbf 2620 2e20 264c 2e4c 2740-2747"),
    (_Effect.LOCAL, "27a8-27ab 2858 2864"),
    (_Effect.BRANCH, "0120"),
    (_Effect.CALL, "0110"),
    (_Effect.TRAP, "0000"),
)


@lru_cache(maxsize=1024)
def classify_kernel_body(code: bytes, arch_number: int) -> KernelBody:
    if arch_number < _FIRST_KEPLER or not code or len(code) % 16:
        return KernelBody.HAS_EFFECTS
    effects = bytearray()
    for effect in _iter_effects(code, arch_number):
        if not effect:  # most kernels have one within a few instructions
            return KernelBody.HAS_EFFECTS
        effects.append(effect)
    # sm_87 starts each kernel with a branch forwards, which makes no loop.
    starts_with_branch = arch_number >= _FIRST_VOLTA and effects[1:2] == bytes([_Effect.BRANCH])
    if starts_with_branch and not code[16 + _VOLTA_BRANCH_SIGN]:
        effects[1] = _Effect.LOCAL
    if _Effect.CALL in effects:
        return KernelBody.CALLS
    if _Effect.TRAP in effects:
        return KernelBody.TRAPS
    # Every kernel ends with a branch to itself. Further branches may be an intentional wait loop.
    return KernelBody.EXITS if effects.count(_Effect.BRANCH) == 1 else KernelBody.HAS_EFFECTS


def _iter_effects(code: bytes, arch_number: int) -> Iterator[int]:
    """Yield the effect of each instruction in `code`.

    Before Volta, the first of every 4 or 8 words is a control word, which is skipped.
    """
    if arch_number >= _FIRST_VOLTA:
        return (_VOLTA[low_bits & 0x1FF] for (low_bits,) in struct.iter_unpack("<H14x", code))
    if arch_number >= _FIRST_MAXWELL:
        opcodes = compress(struct.iter_unpack("<6xH", code), cycle(range(4)))
        return (_MAXWELL[opcode] for (opcode,) in opcodes)
    words = compress(struct.iter_unpack("<Q", code), cycle(range(8)))
    return (_KEPLER[(word & 3) << 12 | word >> 52] for (word,) in words)


_DIAGNOSTIC_FUNCTIONS = frozenset({b"__assertfail", b"vprintf"})
_SHT_CUDA_INFO = 0x70000000
_SIZED_ATTRIBUTE, _EXTERNS = 4, 0x0F
_MAX_TABLE_SIZE = 4096
_SHN_RESERVED = 0xFF00

_MAX_EMPTY_PTX_SIZE = 1 << 14
_NOT_CODE = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)|\.loc\s[^\n]*", re.DOTALL)
_OPCODE = re.compile(rb"\s*(?:[\w$]+\s*:\s*)*(?:@!?[%\w]+\s+)?([.\w]*)")
_NO_EFFECT_OPCODE = re.compile(
    rb"\.|\Z|(?:mov|cvta?|add|sub|mul|mad|sh[lr]|and|x?or|not|neg|setp|selp|min|max|ret|exit"
    rb"|(?:ld|st)\.(?:param|local))\b"
)
_CALLEE = re.compile(rb"call[.\w]*\s*(?:\([^()]*\)\s*,\s*)?([%\w$]+)")


class EmptyKernelKind(Enum):
    SILENT = auto()  # the kernel only exits
    DIAGNOSTIC = auto()  # the kernel only traps, fails an assertion or prints


def find_empty_cubin_kernels(
    cubin: Elf, arch_number: int, symbols: SymbolTable, kernels: Iterable[Function]
) -> Iterator[tuple[bytes, EmptyKernelKind]]:
    calls = _KernelCalls(cubin, symbols)
    for name, section_index, size in kernels:
        if size > MAX_EMPTY_KERNEL_SIZE or section_index >= _SHN_RESERVED:
            continue
        code_section = cubin.get_section(section_index)
        if code_section.size > MAX_EMPTY_KERNEL_SIZE:
            continue
        body = classify_kernel_body(
            cubin.source.read(code_section.offset, code_section.size), arch_number
        )
        if body is KernelBody.EXITS:
            yield name, EmptyKernelKind.SILENT
        elif body is KernelBody.TRAPS or (
            body is KernelBody.CALLS and calls.calls_only_diagnostics(section_index)
        ):
            yield name, EmptyKernelKind.DIAGNOSTIC


class _KernelCalls:
    """The callees of a cubin's kernels, derived from attributes and relocations."""

    def __init__(self, cubin: Elf, symbols: SymbolTable) -> None:
        self._cubin, self._symbols = cubin, symbols

    def calls_only_diagnostics(self, section_index: int) -> bool:
        indexes: set[int] = set()
        for table in self._tables.get(section_index, {}).values():
            if table.size > _MAX_TABLE_SIZE:
                return False
            indexes.update(self._iter_symbol_indexes(table))
        callees = {
            self._symbols.get_name(symbol, max_length=64)
            for symbol in map(self._symbols.get_symbol, indexes)
            if symbol.info & 0xF == STT_FUNC and symbol.section != section_index
        }
        return bool(callees) and callees <= _DIAGNOSTIC_FUNCTIONS

    @cached_property
    def _tables(self) -> dict[int, dict[int, Section]]:
        """The attribute and relocation tables, by target section index and then by table type."""
        tables: dict[int, dict[int, Section]] = {}
        for section in self._cubin.iter_sections_by_type(SHT_REL, SHT_RELA, _SHT_CUDA_INFO):
            tables.setdefault(section.info, {})[section.type] = section
        return tables

    def _iter_symbol_indexes(self, table: Section) -> Iterator[int]:
        data = self._cubin.read_section(table)
        words = struct.unpack(f"<{len(data) // 4}I", data[: len(data) // 4 * 4])
        if table.type != _SHT_CUDA_INFO:
            yield from words[3 :: 4 if table.type == SHT_REL else 6]
            return
        index = 0
        while index < len(words):
            value_format, attribute, size = (
                words[index] & 0xFF,
                words[index] >> 8 & 0xFF,
                words[index] >> 16,
            )
            word_count = (size + 3) // 4 if value_format == _SIZED_ATTRIBUTE else 0
            if attribute == _EXTERNS:
                yield from words[index + 1 : index + 1 + word_count]
            index += 1 + word_count


def classify_ptx_kernel(text: bytes, name_end: int, limit: int) -> EmptyKernelKind | None:
    """Return the kind of empty body between `name_end` and `limit`, or None if it is not empty."""
    body = _extract_short_body(text, name_end, limit)
    if body is None:
        return None
    has_diagnostic = has_branch = False
    for statement in body.replace(b"{", b" ").replace(b"}", b" ").split(b";"):
        match = _OPCODE.match(statement)
        opcode = match[1] if match else b"?"
        callee = _CALLEE.search(statement) if opcode.startswith(b"call") else None
        if opcode in (b"trap", b"brkpt") or (callee and callee[1] in _DIAGNOSTIC_FUNCTIONS):
            has_diagnostic = True
        elif opcode.startswith(b"bra"):
            has_branch = True
        elif not _NO_EFFECT_OPCODE.match(opcode) or (not opcode and statement.strip()):
            return None
    return (
        EmptyKernelKind.DIAGNOSTIC
        if has_diagnostic
        else None
        if has_branch
        else EmptyKernelKind.SILENT
    )


def _extract_short_body(text: bytes, name_end: int, limit: int) -> bytes | None:
    """Return the body without comments; None for a declaration, a long body or a global access."""
    start = text.find(b"{", name_end, limit)
    if start < 0 or text.find(b";", name_end, start) >= 0:
        return None
    limit = min(limit, start + _MAX_EMPTY_PTX_SIZE)
    # Fast path: most kernels convert a global memory pointer in their first lines.
    access_offset = text.find(b"cvta.to.global", start, limit)
    if text.find(b"\n}", start, limit if access_offset < 0 else access_offset) < 0:
        return None
    code, depth = _NOT_CODE.sub(b" ", text[start:limit]), 0
    for brace in re.finditer(rb"[{}]", code):
        depth += 1 if brace[0] == b"{" else -1
        if not depth:
            return code[: brace.end()]
    return None
