"""Floating-point arithmetic on f16, bf16, f32 and f64, and on packed pairs."""

import math
from collections.abc import Callable
from functools import cache, reduce

from cudagate.emulator.codegen.builder import Float, Value
from cudagate.emulator.instructions.form import (
    FLOAT_TYPES,
    Form,
    FormParser,
    ParseForm,
    create_elementwise_form,
    create_form,
    get_type_width,
)
from cudagate.emulator.instructions.formats import decode_float, encode_float
from cudagate.emulator.instructions.rounding import (
    OPERATIONS,
    ROUNDINGS,
    add_rounding_to_odd,
    apply_rounded,
    flush_subnormal,
    rectify_float,
    round_to_single,
    saturate_float,
)
from cudagate.emulator.instructions.transcendentals import FUNCTIONS

TYPES = (*FLOAT_TYPES, "f16x2", "bf16x2", "f32x2")
_OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "rcp": 1, "sqrt": 1}
_COARSE_NAN = 0x7FFFFFFF_00000000


def _take_flush(parser: FormParser, type_name: str) -> bool:
    """Take .ftz. ptxas accepts it on some f64 instructions, where it has no effect."""
    return parser.take_flag("ftz") and type_name != "f64"


def _create_float_form(
    parser: FormParser,
    type_name: str,
    operand_count: int,
    compute: Callable[..., Float],
    rounding: str = "rn",
) -> Form:
    """Return the form that decodes its operands, calls `compute`, and encodes with `rounding`."""
    element_type, flushes = type_name.removesuffix("x2"), _take_flush(parser, type_name)

    def compute_element(*operands: Value) -> Value:
        result = compute(*[decode_float(operand, element_type, flushes) for operand in operands])
        return encode_float(result, element_type, rounding, flushes)

    return create_elementwise_form(type_name, operand_count, compute_element)


@cache
def _get_bfloat_multiply_add(rounds_down: bool) -> Callable[..., Float]:
    """Return a * b + c rounded to odd. The product of two bf16 needs the range of f64."""

    def compute(a: Float, b: Float, c: Float) -> Float:
        product, addend = a.resize_to(64) * b.resize_to(64), c.resize_to(64)
        if rounds_down:  # an exact cancellation gives -0
            return -round_to_single(add_rounding_to_odd(-product, -addend), "odd")
        return round_to_single(add_rounding_to_odd(product, addend), "odd")

    name = "fma.bf16.rm" if rounds_down else "fma.bf16"
    return lambda a, b, c: a.builder.call_helper(name, compute, a, b, c)


def _get_operation(
    parser: FormParser, opcode: str, type_name: str, rounding: str
) -> Callable[..., Float]:
    """Return the operation on decoded operands. A 16-bit result is rounded when it is encoded."""
    if "f16" not in type_name:
        return lambda *operands: apply_rounded(opcode, rounding, *operands)
    if opcode == "fma" and type_name.startswith("bf16"):
        return _get_bfloat_multiply_add(rounding == "rm")
    if rounding != "rn":
        raise parser.create_error()
    if opcode == "fma":
        return lambda a, b, c: add_rounding_to_odd(a * b, c)
    return OPERATIONS[opcode]  # f32 has enough bits to make the double rounding innocuous


def _parse_arithmetic(parser: FormParser) -> Form:
    opcode = "fma" if parser.opcode == "mad" else parser.opcode
    type_name, rounding = parser.require(*TYPES), parser.take(*ROUNDINGS) or "rn"
    operation = _get_operation(parser, opcode, type_name, rounding)
    clamp = {"sat": saturate_float, "relu": rectify_float}.get(parser.take("sat", "relu"))

    def compute(*operands: Float) -> Float:
        return clamp(operation(*operands)) if clamp else operation(*operands)

    is_mixed = type_name == "f32" and opcode in ("add", "sub", "fma")
    if is_mixed and (narrow_type := parser.take("f16", "bf16")):
        operand_types = (narrow_type,) * (_OPERAND_COUNTS[opcode] - 1) + ("f32",)

        def compute_mixed(*operands: Value) -> Value:
            return compute(*map(decode_float, operands, operand_types, strict=True)).to_value()

        return create_form("f32", operand_types, compute_mixed)
    return _create_float_form(parser, type_name, _OPERAND_COUNTS[opcode], compute, rounding)


def _divide_approximately(a: Float, b: Float) -> Float:
    """A GPU multiplies by the reciprocal, which is flushed to zero for |b| > 2^126."""
    infinity = b.coerce_operand(math.inf).call_intrinsic("copysign", b)
    return a / abs(b).compare_with("ogt", 2.0**126).select_float(infinity, b)


def _parse_divide(parser: FormParser) -> Form:
    if mode := parser.take("approx", "full"):
        compute = _divide_approximately if mode == "approx" else OPERATIONS["div"]
        return _create_float_form(parser, parser.require("f32"), 2, compute)
    return _parse_arithmetic(parser)


def _compute_reciprocal_root(a: Float) -> Float:
    return 1.0 / a.call_intrinsic("sqrt")


def _create_coarse_form(compute: Callable[[Float], Float]) -> Form:
    """Return an .approx.ftz.f64 form, which reads and writes only the upper 32 bits."""

    def compute_upper_word(a: Value) -> Value:
        result = flush_subnormal(compute(flush_subnormal((a & -(1 << 32)).to_float())))
        rounded = result.to_raw_bits() + (1 << 31) & -(1 << 32)
        return result.test_nan().select_bits(_COARSE_NAN, rounded)

    return create_elementwise_form("f64", 1, compute_upper_word)


def _parse_root_or_reciprocal(parser: FormParser) -> Form:
    opcode = parser.opcode
    if opcode != "rsqrt" and "approx" not in parser.remaining:
        return _parse_arithmetic(parser)
    parser.require("approx")
    type_name = parser.require("f32", "f64")
    compute = _compute_reciprocal_root if opcode == "rsqrt" else OPERATIONS[opcode]
    if type_name == "f64" and opcode != "sqrt" and parser.take_flag("ftz"):
        return _create_coarse_form(compute)
    return _create_float_form(parser, type_name, 1, compute)


@cache
def _get_flushing_function(opcode: str) -> Callable[[Float], Float]:
    compute = FUNCTIONS[opcode]
    if opcode == "ex2":  # every subnormal operand gives 1
        return lambda a: flush_subnormal(compute(a))
    return lambda a: compute(flush_subnormal(a))  # no other operand gives a subnormal


def _parse_transcendental(parser: FormParser) -> Form:
    opcode = parser.opcode
    parser.require("approx")
    type_name = parser.require("f32", "f16", "f16x2", "bf16", "bf16x2")
    if type_name == "f32" and parser.take_flag("ftz"):
        name, compute = f"{opcode}.ftz", _get_flushing_function(opcode)
        return create_elementwise_form(
            type_name,
            1,
            lambda a: a.builder.call_helper(name, compute, a.to_float()).to_value(is_flushed=True),
        )
    return _create_float_form(
        parser, type_name, 1, lambda a: a.builder.call_helper(opcode, FUNCTIONS[opcode], a)
    )


def _parse_sign_operation(parser: FormParser) -> Form:
    compute = Float.__abs__ if parser.opcode == "abs" else Float.__neg__
    return _create_float_form(parser, parser.require(*TYPES), 1, compute)


def _select_extremum(a: Float, b: Float, is_minimum: bool) -> Float:
    """Return the minimum or maximum, where -0 < +0 and a NaN operand is ignored."""
    condition = "olt" if is_minimum else "ogt"
    if a.constant is not None:
        a, b = b, a
    result = a.compare_with(condition, b).select_float(a, b)
    number = b.get_number()
    if number is None or math.isnan(number):
        result = b.test_nan().select_float(a, result)
    elif number or (b.constant == 0 and not is_minimum):
        return result
    merged = a.to_raw_bits().apply_binary("or" if is_minimum else "and", b.to_raw_bits())
    return a.compare_with("oeq", b).select_float(merged.to_float(), result)


def _parse_extremum(parser: FormParser) -> Form:
    type_name, is_minimum = parser.require(*TYPES), parser.opcode == "min"
    element_type, flushes = type_name.removesuffix("x2"), _take_flush(parser, type_name)
    operand_count = 3 if type_name == "f32" and parser.operand_count == 4 else 2
    propagates_nan = parser.take_flag("NaN")
    xors_signs = operand_count == 2 and parser.take_flag("xorsign")
    uses_magnitudes = parser.take_flag("abs")
    if operand_count == 2 and xors_signs != uses_magnitudes:
        raise parser.create_error()

    def select_operand(a: Float, b: Float) -> Float:
        result = _select_extremum(a, b, is_minimum)
        return a.compare_with("uno", b).select_float(math.nan, result) if propagates_nan else result

    def compute(*operands: Value) -> Value:
        numbers = [decode_float(operand, element_type, flushes) for operand in operands]
        result = reduce(select_operand, map(abs, numbers) if uses_magnitudes else numbers)
        if xors_signs:
            signs = operands[0] ^ operands[1]
            result = signs.compare_with("slt", 0).select_float(-result, result)
        return encode_float(result, element_type)

    return create_elementwise_form(type_name, operand_count, compute)


def _parse_copy_sign(parser: FormParser) -> Form:
    type_name = parser.require("f32", "f64")
    sign_bit = 1 << get_type_width(type_name) - 1
    return create_elementwise_form(type_name, 2, lambda a, b: a & sign_bit | b & ~sign_bit)


PARSERS: dict[str, ParseForm] = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "mad"), _parse_arithmetic),
    **dict.fromkeys(("rcp", "sqrt", "rsqrt"), _parse_root_or_reciprocal),
    **dict.fromkeys(FUNCTIONS, _parse_transcendental),
    **dict.fromkeys(("abs", "neg"), _parse_sign_operation),
    **dict.fromkeys(("min", "max"), _parse_extremum),
    "div": _parse_divide,
    "copysign": _parse_copy_sign,
}
