"""Computes the initial contents of `__device__` and `__constant__` variables."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.lowering.symbols import get_function_address
from cudagate.emulator.ptx.expressions import (
    IDENTIFIER,
    encode_number,
    evaluate_integer,
    parse_number,
)
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import Variable

_MAX_VARIABLE_SIZE = 1 << 32
_TOKEN = re.compile(r"[{}]|[^{},\s][^{},]*")
# An address, or one byte of it in a packed struct: `generic(table)+8`, `0xFF00(generic(table))`.
_ADDRESS = re.compile(
    rf"(?:0x(?P<mask>FF(?:00)*)\()?(?:generic\()?\s*(?P<name>{IDENTIFIER})\s*\)?"
    r"\s*(?P<addend>[-+][^)]*)?\)?\s*"
)


@dataclass(frozen=True, slots=True)
class Relocation:
    """`size` bytes at `offset` get those of `address of variable + addend`, from `first_byte`."""

    offset: int
    size: int
    first_byte: int
    variable: str
    addend: int


@dataclass(frozen=True, slots=True)
class GlobalVariable:
    name: str
    size: int
    initial_bytes: bytes  # the remaining bytes are zero
    relocations: tuple[Relocation, ...]
    is_managed: bool


def evaluate_variables(module: PtxModule, declared: Iterable[Variable]) -> list[GlobalVariable]:
    """Return the `declared` variables, followed by those whose addresses they contain."""
    pending, variables = list(declared), dict[str, GlobalVariable]()
    for variable in pending:
        if variable.name not in variables:
            value = variables[variable.name] = _evaluate_variable(module, variable)
            pending += map(
                module.get_variable, dict.fromkeys(r.variable for r in value.relocations)
            )
    return list(variables.values())


def _evaluate_variable(module: PtxModule, variable: Variable) -> GlobalVariable:
    if "extern" in variable.qualifiers or variable.space not in ("global", "const"):
        raise UnsupportedPtxError(f"the address of the .{variable.space} variable {variable.name}")
    data, relocations, size = bytearray(), [], variable.element_size
    for index, text in _iter_elements(variable):
        if index * size >= (variable.size or _MAX_VARIABLE_SIZE) or index * size < len(data):
            raise InvalidPtxError(f"too many initial values for {variable.name}")
        if address := _ADDRESS.fullmatch(text):
            name, first_byte = address["name"], len(address["mask"] or "FF") // 2 - 1
            bits = (get_function_address(module, name) or 0) >> 8 * first_byte
            if module.has_variable(name):
                addend = evaluate_integer(address["addend"] or "0")
                relocations.append(Relocation(index * size, size, first_byte, name, addend))
            elif not module.declares_function(name):
                raise InvalidPtxError(f"{variable.name} refers to {name}, which is not declared")
        else:
            bits = encode_number(parse_number(text.strip()), variable.type_name, 8 * size)
        data += bytes(index * size - len(data)) + (bits % 256**size).to_bytes(size, "little")
    total_size = variable.size or len(data)
    if not 0 < total_size < _MAX_VARIABLE_SIZE:
        raise UnsupportedPtxError(f"the variable {variable.name} of {total_size} bytes")
    is_managed = "managed" in variable.qualifiers
    return GlobalVariable(variable.name, total_size, bytes(data), tuple(relocations), is_managed)


def _iter_elements(variable: Variable) -> Iterator[tuple[int, str]]:
    """Yield the flat index and the text of each value. A short inner list leaves a gap."""
    shape = (*variable.dimensions, *([variable.vector_length] * (variable.vector_length > 1)))
    index, starts = 0, list[int]()
    for token in _TOKEN.findall(variable.initializer):
        if token == "{":
            starts.append(index)
        elif token != "}":
            yield index, token
            index += 1
        elif not starts:
            raise InvalidPtxError(f"unexpected `}}` in the initial value of {variable.name}")
        else:
            start = starts.pop()
            index = max(index, start + math.prod(shape[len(starts) :]))
