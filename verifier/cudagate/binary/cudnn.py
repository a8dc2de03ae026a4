"""Read the cuDNN version from a header or from machine code, without executing it."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping

from cudagate.binary.elf.sections import (
    EM_AARCH64,
    EM_X86_64,
    SHT_DYNSYM,
    SHT_NOBITS,
    SHT_SYMTAB,
    Elf,
    Symbol,
)
from cudagate.binary.records import CudnnBuild
from cudagate.binary.source import read_up_to
from cudagate.cuda.cudnn import decode_cudnn_version
from cudagate.cuda.version import Version

HEADER_NAME = re.compile(r"cudnn(_version)?(_v[0-9]+)?\.h")
_DEFINE = rb"^[ \t]*#[ \t]*define[ \t]+CUDNN_%b[ \t]+\(?([0-9]{1,4})\b"
_GET_VERSION, _GET_CUDA_VERSION = "cudnnGetVersion", "cudnnGetCudartVersion"
# From cuDNN 8 on: one number, a byte each for major, minor and patch.
_VERSION_OBJECTS = ("cudnn_graph_version", "cudnn_ops_infer_version")
# mov eax, N; then only add rsp, pop or leave; then ret
_X86_RETURN = re.compile(
    rb"(?=(?:\xb8|\x48\xc7\xc0)(...\x00)"
    rb"(?:\x48\x83\xc4.|\x48\x81\xc4....|\x41[\x5c-\x5f]|[\x5b\x5d\xc9]){0,8}\xc3)",
    re.DOTALL,
)
_ARM_RET, _ARM_MOVZ, _ARM_MOVK = 0xD65F03C0, 0x52800000, 0x72800000
_MAX_FUNCTION_SIZE = 2048
_CUDNN_VERSIONS, _CUDA_VERSIONS = range(1000, 1_000_000), range(5000, 100_000)
_SHN_RESERVED = 0xFF00


def parse_header_version(text: bytes) -> Version | None:
    """Return the version in cudnn.h (cuDNN 7 and older) or cudnn_version.h (8 and newer)."""
    matches = [
        re.search(_DEFINE % macro_suffix, text, re.MULTILINE)
        for macro_suffix in (b"MAJOR", b"MINOR", b"PATCHLEVEL")
    ]
    numbers = [int(match[1]) for match in matches if match]
    return Version.from_parts(*numbers) if len(numbers) == len(matches) else None


def read_cudnn(elf: Elf, name: str) -> CudnnBuild | None:
    """Return the cuDNN build that `elf` defines, if any. `name` is its soname or file name.

    libcudnn.so.8 and .9 only forward to their sub-libraries, so their version is None.
    """
    is_cudnn = name.startswith("libcudnn")
    for table_type in (SHT_DYNSYM, SHT_SYMTAB):
        symbols = elf.get_symbol_table(table_type)
        definitions = (
            symbols.find_definitions(_GET_VERSION, _GET_CUDA_VERSION, *_VERSION_OBJECTS)
            if symbols
            else {}
        )
        if _GET_VERSION not in definitions:
            continue
        bytes_by_symbol = {
            symbol: _read_symbol_bytes(elf, definition)
            for symbol, definition in definitions.items()
        }
        version_number = _find_returned_constant(
            elf, bytes_by_symbol[_GET_VERSION], _CUDNN_VERSIONS
        )
        version = (
            decode_cudnn_version(version_number)
            if version_number
            else _decode_version_object(bytes_by_symbol)
        )
        if version is None and not is_cudnn:
            return None  # a shim that loads cuDNN on first use
        cuda = _find_returned_constant(
            elf, bytes_by_symbol.get(_GET_CUDA_VERSION, b""), _CUDA_VERSIONS
        )
        release = Version.from_parts(cuda // 1000, cuda % 1000 // 10) if cuda else None
        return CudnnBuild(version, release, static=not is_cudnn)
    return None


def _read_symbol_bytes(elf: Elf, symbol: Symbol) -> bytes:
    if symbol.section >= _SHN_RESERVED:
        return b""
    section = elf.get_section(symbol.section)
    start = symbol.value - section.address
    if section.type == SHT_NOBITS or not 0 <= start < section.size:
        return b""
    return read_up_to(
        elf.source, section.offset + start, min(symbol.size or 16, _MAX_FUNCTION_SIZE)
    )


def _decode_version_object(bytes_by_symbol: Mapping[str, bytes]) -> Version | None:
    for name in _VERSION_OBJECTS:
        if len(value := bytes_by_symbol.get(name, b"")) == 4 and value[2] >= 8:
            return Version.from_parts(value[2], value[1], value[0])
    return None


def _find_returned_constant(elf: Elf, code: bytes, valid_range: range) -> int | None:
    """Return the only constant in `valid_range` that `code` returns, or None.

    cuDNN 8 and newer log the call before returning.
    """
    constants: Iterable[int] = ()
    if elf.machine == EM_X86_64:
        constants = (int.from_bytes(number, "little") for number in _X86_RETURN.findall(code))
    elif elf.machine == EM_AARCH64:
        constants = _iter_arm_return_values(code)
    candidates = {constant for constant in constants if constant in valid_range}
    return candidates.pop() if len(candidates) == 1 else None


def _iter_arm_return_values(code: bytes) -> Iterator[int]:
    """Yield the value of x0 at each `ret`, or 0 if it is not a constant."""
    value = 0
    for (instruction,) in struct.iter_unpack("<I", code[: len(code) // 4 * 4]):
        operation = instruction & 0x7F80001F  # with its register, which must be w0 or x0
        shift, immediate = 16 * (instruction >> 21 & 3), instruction >> 5 & 0xFFFF
        is_call_or_jump = instruction & 0x7C000000 == 0x14000000
        if instruction == _ARM_RET:
            yield value
        if operation == _ARM_MOVZ:
            value = immediate << shift
        elif operation == _ARM_MOVK and value:
            value = value & ~(0xFFFF << shift) | immediate << shift
        elif is_call_or_jump or not instruction & 0x1F:  # any other use of register 0
            value = 0
