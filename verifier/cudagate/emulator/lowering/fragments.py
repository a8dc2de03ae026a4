"""Lowers `wmma`, whose fragments have a layout that PTX leaves open (native/kernel/fragments.c)."""

import re
from collections.abc import Sequence

from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Operand
from cudagate.emulator.lowering.collectives import (
    ALL_LANES,
    Collective,
    emit_collective,
    get_exact_results,
)
from cudagate.emulator.lowering.context import FunctionContext, get_operands
from cudagate.emulator.lowering.matrices import ELEMENT_WIDTHS
from cudagate.emulator.lowering.memory import resolve_address, take_space
from cudagate.emulator.ptx.syntax import Expression, Instruction, IntegerLiteral

_SHAPE = re.compile(r"m(8|16|32)n(8|16|32)k(4|8|16)")
_TYPES = ("f16", "bf16", "tf32", "f32", "f64", "s8", "u8", "s32")
_MATRICES = ("a", "b", "c")  # in the order of `enum matrix_role`

type _Shape = tuple[int, int, int]


def lower_wmma(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    operation = modifiers.require("load", "store", "mma")
    modifiers.discard("sync", "aligned")
    match = _SHAPE.fullmatch(modifiers.take_matching(_SHAPE.fullmatch))
    if not match or int(match[1]) * int(match[2]) > 256:
        raise modifiers.create_error()
    shape = int(match[1]), int(match[2]), int(match[3])
    if operation == "mma":
        _lower_multiply(context, instruction, modifiers, shape)
    else:
        _lower_move(context, instruction, modifiers, shape, is_store=operation == "store")


def _get_dimensions(matrix: str, shape: _Shape) -> tuple[int, int]:
    m, n, k = shape
    return {"a": (m, k), "b": (k, n), "c": (m, n)}[matrix]


def _get_register_width(type_name: str) -> int:
    return max(32, ELEMENT_WIDTHS[type_name])


def _describe_fragment(
    modifiers: Modifiers,
    matrix: str,
    shape: _Shape,
    type_name: str,
    registers: Sequence[Expression],
) -> tuple[int, ...]:
    """Return the fields of `struct fragment_layout`. An f16 factor has each element repeated."""
    rows, columns = _get_dimensions(matrix, shape)
    expected_count = (
        rows * columns * ELEMENT_WIDTHS[type_name] // 32 // _get_register_width(type_name)
    )
    if type_name == "f16" and matrix != "c":
        expected_count = 8
    if len(registers) != expected_count or not 0 < expected_count <= 8:
        raise modifiers.create_error()
    type_index = list(ELEMENT_WIDTHS).index(type_name)
    return _MATRICES.index(matrix), rows, columns, type_index, len(registers)


def _read_fragment(
    context: FunctionContext, registers: Sequence[Expression], type_name: str
) -> list[Operand]:
    return [context.read_lanes(item, f"b{_get_register_width(type_name)}") for item in registers]


def _lower_move(
    context: FunctionContext,
    instruction: Instruction,
    modifiers: Modifiers,
    shape: _Shape,
    *,
    is_store: bool,
) -> None:
    matrix = modifiers.require("d").replace("d", "c") if is_store else modifiers.require(*_MATRICES)
    is_column_major, type_name = (
        modifiers.require("row", "col") == "col",
        modifiers.require(*_TYPES),
    )
    access = Access(take_space(context, modifiers), element_size=ELEMENT_WIDTHS[type_name] // 8)
    modifiers.require_empty()
    first, second, *strides = get_operands(instruction, 2, 3)
    address, data = (first, second) if is_store else (second, first)
    registers = context.get_elements(data)
    layout = _describe_fragment(modifiers, matrix, shape, type_name, registers)
    default_stride = IntegerLiteral(_get_dimensions(matrix, shape)[not is_column_major])
    base, access = resolve_address(context, address, access)
    operands = [base, context.read_lanes(strides[0] if strides else default_stride, "u32")]
    if is_store:
        collective, results = Collective.STORE_FRAGMENT, []
        operands += _read_fragment(context, registers, type_name)
    else:
        widths = [_get_register_width(type_name)] * len(registers)
        collective, results = (
            Collective.LOAD_FRAGMENT,
            get_exact_results(context, registers, *widths),
        )
    emit_collective(
        context, collective, ALL_LANES, results, operands, (is_column_major, *layout), access
    )


def _lower_multiply(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers, shape: _Shape
) -> None:
    modifiers.discard("row", "col", "rn")  # a fragment has one layout, however it was loaded
    types = list(iter(lambda: modifiers.take(*_TYPES), ""))
    if len(types) == 2:
        types[1:1] = "f16", "f16"
    saturates = types[:1] == ["s32"] and bool(modifiers.take("satfinite"))
    modifiers.require_empty()
    if len(types) != 4:
        raise modifiers.create_error()
    fragments = list(map(context.get_elements, get_operands(instruction, 4)))
    immediates, operands = [int(saturates)], []
    for matrix, type_name, registers in zip("cabc", types, fragments, strict=True):
        immediates += _describe_fragment(modifiers, matrix, shape, type_name, registers)
    for type_name, registers in zip(types[1:], fragments[1:], strict=True):
        operands += _read_fragment(context, registers, type_name)
    widths = [_get_register_width(types[0])] * len(fragments[0])
    results = get_exact_results(context, fragments[0], *widths)
    emit_collective(
        context, Collective.MULTIPLY_FRAGMENTS, ALL_LANES, results, operands, immediates
    )
