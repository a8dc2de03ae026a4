"""Lowers the instructions in which a warp works on one matrix (native/kernel/matrices.c)."""

import re

from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Operand
from cudagate.emulator.lowering.collectives import (
    ALL_LANES,
    Collective,
    emit_collective,
    get_exact_results,
)
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.lowering.memory import resolve_address, take_space
from cudagate.emulator.ptx.syntax import Expression, Instruction

# The width of each element type, in the order of `enum element_type`.
ELEMENT_WIDTHS = {
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "f32": 32,
    "f64": 64,
    "e4m3": 8,
    "e5m2": 8,
    "s4": 4,
    "u4": 4,
    "s8": 8,
    "u8": 8,
    "s32": 32,
}
_ACCUMULATOR_TYPES = ("f16", "f32", "f64", "s32")
_FACTOR_TYPES = tuple(name for name in ELEMENT_WIDTHS if name not in ("f32", "s32"))
_SHAPE = re.compile(r"m(8|16)n8k(4|8|16|32|64)")


def _get_fragment(
    context: FunctionContext,
    modifiers: Modifiers,
    expression: Expression,
    bit_count: int,
    width: int,
) -> tuple[Expression, ...]:
    """Return the registers, of `width` bits each, in which a lane has `bit_count` bits."""
    registers = context.get_elements(expression)
    if len(registers) * width != bit_count or not 0 < len(registers) <= 8:
        raise modifiers.create_error()
    return registers


def _lower_multiply(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.require("sync")
    modifiers.discard("aligned", "rn")
    if not (shape := _SHAPE.fullmatch(modifiers.take_matching(_SHAPE.fullmatch))):
        raise modifiers.create_error()
    m, k = int(shape[1]), int(shape[2])
    is_sparse = bool(modifiers.take("sp", "sp::ordered_metadata"))
    is_a_by_column = modifiers.require("row", "col") == "col"
    is_b_by_row = modifiers.require("row", "col") == "row"
    choices = _ACCUMULATOR_TYPES, _FACTOR_TYPES, _FACTOR_TYPES, _ACCUMULATOR_TYPES
    d, a, b, c = (modifiers.require(*names) for names in choices)
    saturates = d == "s32" and bool(modifiers.take("satfinite"))
    modifiers.require_empty()
    factor_width, is_volta = ELEMENT_WIDTHS[a], (m, k, a) == (8, 4, "f16")
    if (
        factor_width != ELEMENT_WIDTHS[b]
        or len({name == "f64" for name in (a, b, c, d)}) > 1
        or ((is_a_by_column or is_b_by_row) and not is_volta)
        or (is_sparse and ((m, factor_width) != (16, 16) or k < 16))
    ):
        raise modifiers.create_error()

    destination, *sources = get_operands(instruction, 6 if is_sparse else 4)
    lane_count, width = 8 if is_volta else 32, 64 if a == "f64" else 32
    matrix_bits = (
        m * 8 * ELEMENT_WIDTHS[d],
        m * k * factor_width >> is_sparse,
        k * 8 * factor_width,
        m * 8 * ELEMENT_WIDTHS[c],
    )
    outputs, *inputs = (
        _get_fragment(context, modifiers, expression, bit_count // lane_count, width)
        for expression, bit_count in zip((destination, *sources), matrix_bits, strict=False)
    )
    operands = [context.read_lanes(item, f"b{width}") for fragment in inputs for item in fragment]
    operands += (context.read_lanes(item, "b32") for item in sources[3:])
    results = get_exact_results(context, outputs, *[width] * len(outputs))
    # The fields of `struct matrix_product`.
    types = map(list(ELEMENT_WIDTHS).index, (a, b, c, d))
    flags = saturates, is_sparse, is_volta, is_a_by_column, is_b_by_row
    immediates = m, k, *types, *map(len, inputs), *flags
    emit_collective(context, Collective.MULTIPLY_MATRICES, ALL_LANES, results, operands, immediates)


def _lower_load_or_store(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.discard("aligned")
    for name in "sync", "m8n8", "b16":
        modifiers.require(name)
    count, is_transposed = (
        int(modifiers.require("x1", "x2", "x4")[1]),
        bool(modifiers.take("trans")),
    )
    access = Access(take_space(context, modifiers), element_size=16)
    modifiers.require_empty()
    is_store = instruction.opcode == "stmatrix"
    address, data = get_operands(instruction, 2)[:: 1 if is_store else -1]
    registers = _get_fragment(context, modifiers, data, 32 * count, 32)
    base, access = resolve_address(context, address, access)
    operands: list[Operand] = [base]
    operands += (context.read_lanes(item, "b32") for item in registers if is_store)
    results = [] if is_store else get_exact_results(context, registers, *[32] * count)
    collective = Collective.STORE_MATRICES if is_store else Collective.LOAD_MATRICES
    emit_collective(
        context, collective, ALL_LANES, results, operands, (count, is_transposed), access
    )


def _lower_transpose(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.discard("aligned")
    for name in "sync", "m8n8", "trans", "b16":
        modifiers.require(name)
    destination, source = get_operands(instruction, 2)
    results, operands = (
        get_exact_results(context, [destination], 32),
        [context.read_lanes(source, "b32")],
    )
    emit_collective(context, Collective.TRANSPOSE_MATRIX, ALL_LANES, results, operands)


LOWERINGS: dict[str, Lowering] = {
    "mma": _lower_multiply,
    **dict.fromkeys(("ldmatrix", "stmatrix"), _lower_load_or_store),
    "movmatrix": _lower_transpose,
}
