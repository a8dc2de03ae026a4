"""Bitwise logic and shifts."""

from collections.abc import Sequence

from cudagate.emulator.codegen.builder import IrBuilder, Value
from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.form import (
    BIT_TYPES,
    INTEGER_TYPES,
    Form,
    FormParser,
    ParseForm,
    create_elementwise_form,
    create_form,
    is_signed_type,
)


def limit_count(count: Value, maximum: int) -> Value:
    if count.constant is not None:
        return count.coerce_operand(min(count.constant, maximum))
    return count.apply_intrinsic("umin", maximum)


def shift_unbounded(opcode: str, value: Value, count: Value) -> Value:
    """Apply shl, lshr or ashr. A `count` of at least the width shifts out every bit."""
    width = value.width
    if opcode == "ashr":
        return value.apply_binary(opcode, limit_count(count, width - 1).resize_to(width))
    if count.constant is not None:
        is_in_range = count.constant < width
        return value.apply_binary(opcode, count.constant) if is_in_range else value & 0
    count = count.resize_to(max(width, count.width))
    shifted = value.apply_binary(opcode, count.resize_to(width))
    return count.compare_with("ult", width).select_bits(shifted, 0)


def _parse_binary(parser: FormParser) -> Form:
    type_name, opcode = parser.require(*BIT_TYPES, "pred"), parser.opcode
    return create_elementwise_form(type_name, 2, lambda a, b: a.apply_binary(opcode, b))


def _parse_not(parser: FormParser) -> Form:
    return create_elementwise_form(parser.require(*BIT_TYPES, "pred"), 1, Value.__invert__)


def _parse_logical_not(parser: FormParser) -> Form:
    type_name = parser.require(*BIT_TYPES)
    return create_elementwise_form(
        type_name, 1, lambda a: a.compare_with("eq", 0).resize_to(a.width)
    )


def _evaluate_table(table: int, inputs: Sequence[Value]) -> Value:
    """Evaluate a truth table by Davio expansion on `inputs[0]`, its most significant input."""
    first, *rest = inputs
    row_count = 1 << len(rest)
    all_rows = (1 << row_count) - 1
    if_clear = table & all_rows
    difference = if_clear ^ (table >> row_count & all_rows)
    if not rest:
        term = first if difference else first.coerce_operand(0)
        return ~term if if_clear else term
    if not difference:
        return _evaluate_table(if_clear, rest)
    term = first if difference == all_rows else first & _evaluate_table(difference, rest)
    return term ^ _evaluate_table(if_clear, rest) if if_clear else term


def _parse_lookup(parser: FormParser) -> Form:
    parser.require("b32")
    combiner = parser.take("and", "or")

    def emit(_: IrBuilder, operands: Sequence[Value]) -> Sequence[Value]:
        if (table := operands[3].constant) is None:
            raise InvalidPtxError("the truth table of `lop3` must be a constant")
        result = _evaluate_table(table, operands[:3])
        if not combiner:
            return (result,)
        return result, result.compare_with("ne", 0).apply_binary(combiner, operands[4])

    predicate = ("pred",) if combiner else ()
    return Form(("b32", *predicate), ("b32",) * 4 + predicate, emit)


def _parse_shift(parser: FormParser) -> Form:
    if parser.opcode == "shl":
        type_name, opcode = parser.require(*BIT_TYPES), "shl"
    else:
        type_name = parser.require(*BIT_TYPES, *INTEGER_TYPES)
        opcode = "ashr" if is_signed_type(type_name) else "lshr"
    return create_form(type_name, (type_name, "u32"), lambda a, b: shift_unbounded(opcode, a, b))


def _parse_funnel_shift(parser: FormParser) -> Form:
    parser.require("b32")
    direction, mode = parser.require("l", "r"), parser.require("clamp", "wrap")

    def compute(low: Value, high: Value, count: Value) -> Value:
        result = high.call_intrinsic(f"fsh{direction}", low, count)
        if mode == "wrap":
            return result
        return count.compare_with("ult", 32).select_bits(result, low if direction == "l" else high)

    return create_form("b32", ("b32", "b32", "u32"), compute)


PARSERS: dict[str, ParseForm] = {
    **dict.fromkeys(("and", "or", "xor"), _parse_binary),
    **dict.fromkeys(("shl", "shr"), _parse_shift),
    "not": _parse_not,
    "cnot": _parse_logical_not,
    "lop3": _parse_lookup,
    "shf": _parse_funnel_shift,
}
