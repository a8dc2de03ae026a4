"""Integer arithmetic, including the instructions that use the carry flag."""

from collections.abc import Sequence
from functools import cache

from cudagate.emulator.codegen.builder import Float, IrBuilder, Value
from cudagate.emulator.instructions.form import (
    INTEGER_TYPES,
    WORD_TYPES,
    Compute,
    Form,
    FormParser,
    ParseForm,
    create_elementwise_form,
    create_form,
    get_type_width,
    is_signed_type,
)

_PACKED_TYPES = ("u16x2", "s16x2")


def get_integer_range(width: int, is_signed: bool) -> tuple[int, int]:
    minimum = -(1 << width - 1) if is_signed else 0
    return minimum, minimum + (1 << width) - 1


def clamp_integer(value: Value, is_signed: bool, minimum: int, maximum: int) -> Value:
    """Clamp `value`, whose signedness is `is_signed`, to [minimum, maximum]."""
    lowest, highest = get_integer_range(value.width, is_signed)
    if minimum > lowest:
        value = value.apply_intrinsic("smax", minimum)
    if maximum < highest:
        value = value.apply_intrinsic("smin" if is_signed else "umin", maximum)
    return value


def _create_carry_form(
    parser: FormParser, type_name: str, operand_count: int, get_first_term: Compute
) -> Form:
    """Return the form that computes `get_first_term(*others)` plus or minus the last operand.

    A GPU subtracts by adding the complement, so the flag is then the inverse of the borrow that the
    manual describes. That is observable only in a chain that mixes additions and subtractions.
    """
    reads_carry, writes_carry = parser.opcode.endswith("c"), parser.take_flag("cc")
    is_subtraction = parser.opcode.startswith("sub")

    def emit(_: IrBuilder, operands: Sequence[Value]) -> Sequence[Value]:
        first, second = get_first_term(*operands[: operand_count - 1]), operands[operand_count - 1]
        if is_subtraction and not reads_carry:
            return first - second, first.compare_with("uge", second)
        total = partial = first + (~second if is_subtraction else second)
        if reads_carry:
            total += operands[-1].resize_to(total.width)
        if not writes_carry:
            return (total,)
        carry = partial.compare_with("ult", first)
        return total, carry | total.compare_with("ult", partial) if reads_carry else carry

    result_types = (type_name,) + ("pred",) * writes_carry
    operand_types = (type_name,) * operand_count + ("pred",) * reads_carry
    return Form(result_types, operand_types, emit, reads_carry, writes_carry)


def _parse_add(parser: FormParser) -> Form:
    opcode = parser.opcode
    if opcode.endswith("c") or "cc" in parser.remaining:
        return _create_carry_form(parser, parser.require(*INTEGER_TYPES), 2, lambda a: a)
    type_name = parser.require(*INTEGER_TYPES, *_PACKED_TYPES)
    if parser.take_flag("sat"):
        name = f"{type_name[0]}{opcode}.sat"
        return create_elementwise_form(type_name, 2, lambda a, b: a.apply_intrinsic(name, b))
    return create_elementwise_form(type_name, 2, lambda a, b: a.apply_binary(opcode, b))


def _multiply_wide(a: Value, b: Value, is_signed: bool) -> Value:
    return a.resize_to(2 * a.width, is_signed) * b.resize_to(2 * a.width, is_signed)


@cache
def _get_high_multiplier(is_signed: bool) -> Compute:
    def multiply_inline(a: Value, b: Value) -> Value:
        return (_multiply_wide(a, b, is_signed) >> a.width).resize_to(a.width)

    def multiply(a: Value, b: Value) -> Value:
        if a.width < 64 or a.builder.lane_count == 1:
            return multiply_inline(a, b)
        return a.builder.call_helper(f"mul.hi.{'us'[is_signed]}", multiply_inline, a, b)

    return multiply


def _create_product_form(
    parser: FormParser, type_name: str, result_type: str, mode: str, multiply: Compute
) -> Form:
    if parser.opcode.startswith("mul"):
        return create_form(result_type, (type_name, type_name), multiply)
    operand_types = (type_name, type_name, result_type)
    if (mode, type_name) == ("hi", "s32") and parser.take_flag("sat"):
        return create_form(
            result_type,
            operand_types,
            lambda a, b, c: multiply(a, b).apply_intrinsic("sadd.sat", c),
        )
    return create_form(result_type, operand_types, lambda a, b, c: multiply(a, b) + c)


def _parse_multiply(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES)
    width, is_signed = get_type_width(type_name), is_signed_type(type_name)
    uses_carry = parser.opcode == "madc" or (parser.opcode == "mad" and "cc" in parser.remaining)
    if width < 64 and not uses_carry and parser.take_flag("wide"):
        wide_type = f"{type_name[0]}{2 * width}"
        return _create_product_form(
            parser, type_name, wide_type, "wide", lambda a, b: _multiply_wide(a, b, is_signed)
        )
    mode = parser.require("lo", "hi")
    multiply = Value.__mul__ if mode == "lo" else _get_high_multiplier(is_signed)
    if uses_carry:
        return _create_carry_form(parser, type_name, 3, multiply)
    return _create_product_form(parser, type_name, type_name, mode, multiply)


def _parse_multiply_24(parser: FormParser) -> Form:
    type_name, mode = parser.require(*WORD_TYPES), parser.require("lo", "hi")
    is_signed = is_signed_type(type_name)

    def multiply(a: Value, b: Value) -> Value:
        a, b = ((factor << 8).shift_right(8, is_signed) for factor in (a, b))
        return a * b if mode == "lo" else (_multiply_wide(a, b, is_signed) >> 16).resize_to(32)

    return _create_product_form(parser, type_name, type_name, mode, multiply)


def _divide_as_floats(a: Value, b: Value, is_signed: bool) -> Value:
    """Divide vectors of at most 32 bits. Rounding cannot carry the quotient to an integer."""
    to_float, to_integer = ("sitofp", "fptosi") if is_signed else ("uitofp", "fptoui")
    quotient = a.cast_to(to_float, Float, 2 * a.width) / b.cast_to(to_float, Float, 2 * a.width)
    return quotient.cast_to(to_integer, Value, a.width)


@cache
def _get_divider(opcode: str, is_signed: bool) -> Compute:
    """Return div or rem. A zero divisor gives all ones, and the minimum over -1 wraps."""
    llvm_opcode = "us"[is_signed] + opcode

    def divide_inline(a: Value, b: Value) -> Value:
        is_zero = b.compare_with("eq", 0)
        is_undefined = is_zero
        if is_signed:
            is_undefined |= b.compare_with("eq", -1) & a.compare_with("eq", 1 << a.width - 1)
        b = is_undefined.select_bits(1, b)
        if a.width == 64 or a.builder.lane_count == 1:
            return is_zero.select_bits(-1, a.apply_binary(llvm_opcode, b))
        quotient = _divide_as_floats(a, b, is_signed)
        return is_zero.select_bits(-1, quotient if opcode == "div" else a - quotient * b)

    def divide(a: Value, b: Value) -> Value:
        is_scalar = a.builder.lane_count == 1
        if b.constant not in (None, 0, (1 << b.width) - 1) and (is_scalar or a.width < 64):
            return a.apply_binary(llvm_opcode, b)
        if is_scalar:
            return divide_inline(a, b)
        return a.builder.call_helper(llvm_opcode, divide_inline, a, b)

    return divide


def _parse_divide(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES)
    divide = _get_divider(parser.opcode, is_signed_type(type_name))
    return create_elementwise_form(type_name, 2, divide)


def _parse_absolute(parser: FormParser) -> Form:
    type_name = parser.require("s16", "s32", "s64")
    return create_elementwise_form(type_name, 1, lambda a: a.call_intrinsic("abs", flag="false"))


def _parse_negate(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES, *_PACKED_TYPES)
    return create_elementwise_form(type_name, 1, Value.__neg__)


def _parse_extremum(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES, *_PACKED_TYPES)
    has_relu = is_signed_type(type_name) and parser.take_flag("relu")
    name = type_name[0] + parser.opcode

    def compute(a: Value, b: Value) -> Value:
        result = a.apply_intrinsic(name, b)
        return result.apply_intrinsic("smax", 0) if has_relu else result

    return create_elementwise_form(type_name, 2, compute)


def _parse_absolute_difference(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES)
    maximum, minimum = f"{type_name[0]}max", f"{type_name[0]}min"
    return create_elementwise_form(
        type_name,
        3,
        lambda a, b, c: a.apply_intrinsic(maximum, b) - a.apply_intrinsic(minimum, b) + c,
    )


PARSERS: dict[str, ParseForm] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _parse_add),
    **dict.fromkeys(("mul", "mad", "madc"), _parse_multiply),
    **dict.fromkeys(("mul24", "mad24"), _parse_multiply_24),
    **dict.fromkeys(("div", "rem"), _parse_divide),
    **dict.fromkeys(("min", "max"), _parse_extremum),
    "abs": _parse_absolute,
    "neg": _parse_negate,
    "sad": _parse_absolute_difference,
}
