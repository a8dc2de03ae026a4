"""cvt: conversions between integer and floating-point types, and packing."""

from cudagate.emulator.codegen.builder import CANONICAL_NAN, Float, Value
from cudagate.emulator.instructions.form import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    Compute,
    Form,
    FormParser,
    ParseForm,
    create_form,
    get_type_width,
    is_signed_type,
    join_pair,
    split_pair,
)
from cudagate.emulator.instructions.formats import (
    FORMATS,
    decode_float,
    encode_float,
    round_off_bits,
)
from cudagate.emulator.instructions.integers import clamp_integer, get_integer_range
from cudagate.emulator.instructions.rounding import (
    ROUNDINGS,
    apply_rounded,
    clamp_magnitude,
    rectify_float,
    saturate_float,
)

_INTEGER_TYPES = ("u8", "s8", *INTEGER_TYPES)
_PACKED_TYPES = (*(f"{name}x2" for name in FORMATS), "ue8m0x2")
_INTEGRAL_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_TF32_MAXIMUM = float.fromhex("0x1.ffcp127")


def _take_integer_to_integer(parser: FormParser, result_type: str, source_type: str) -> Compute:
    width, is_signed = get_type_width(result_type), is_signed_type(source_type)
    if not parser.take_flag("sat"):
        return lambda a: a.resize_to(width, is_signed)
    limits = get_integer_range(width, is_signed_type(result_type))
    return lambda a: clamp_integer(a, is_signed, *limits).resize_to(width, is_signed)


def _take_float_to_integer(parser: FormParser, result_type: str, source_type: str) -> Compute:
    rounding = parser.require(*_INTEGRAL_ROUNDINGS)
    flushes = parser.take_flag("ftz") and source_type == "f32"
    parser.take_flag("sat")  # this conversion saturates with or without it
    width, is_signed = get_type_width(result_type), is_signed_type(result_type)
    minimum, maximum = get_integer_range(width, is_signed)
    nan_result = 1 << width - 1 if width == 64 or source_type == "f64" else 0
    opcode = "fptosi" if is_signed or width < 32 else "fptoui"

    def convert(a: Value) -> Value:
        x = decode_float(a, source_type, flushes)
        if rounding != "rzi":
            x = x.call_intrinsic(_INTEGRAL_ROUNDINGS[rounding])
        bounded = x.compare_with("ogt", minimum).select_float(x, minimum)
        result = bounded.cast_to(opcode, Value, max(width, 32))
        result = x.compare_with("oge", maximum + 1).select_bits(maximum, result)
        if nan_result != -minimum:
            result = x.test_nan().select_bits(nan_result, result)
        return result.resize_to(width)

    return convert


def _convert_integer(a: Value, is_signed: bool, result_type: str, rounding: str) -> Float:
    """Return a float that rounds to `result_type` as the integer `a` does."""
    opcode, width = "sitofp" if is_signed else "uitofp", get_type_width(result_type)
    if a.width < 32:
        return a.resize_to(32, is_signed).cast_to("sitofp", Float, max(width, 32))
    if rounding == "rn" and width >= 32:
        return a.cast_to(opcode, Float, width)
    if a.width == 32:
        return a.cast_to(opcode, Float, 64)
    if width == 64:
        low, high = split_pair(a)
        upper = high.cast_to(opcode, Float, 64) * 2.0**32
        return apply_rounded("add", rounding, upper, low.cast_to("uitofp", Float, 64))
    magnitude = a.call_intrinsic("abs", flag="false") if is_signed else a
    rounded_to_odd = (a | (a & 0x7FF) + 0x7FF) & ~0x7FF
    representable = magnitude.compare_with("ult", 1 << 53).select_bits(a, rounded_to_odd)
    return representable.cast_to(opcode, Float, 64)


def _take_to_float(parser: FormParser, result_type: str, source_type: str) -> Compute:
    is_from_integer = source_type in _INTEGER_TYPES
    integral = "" if is_from_integer else parser.take(*_INTEGRAL_ROUNDINGS)
    rounding = "rn" if integral else parser.take(*ROUNDINGS) or "rn"
    has_ftz, saturates = parser.take_flag("ftz"), parser.take_flag("sat")
    layout = FORMATS.get(result_type)
    rectifies = layout is not None and parser.take_flag("relu")
    maximum = layout.maximum if layout and parser.take_flag("satfinite") else None
    if layout and layout.storage_width < 16 and (maximum is None or rounding != "rn"):
        raise parser.create_error()

    def convert(a: Value) -> Value:
        if is_from_integer:
            x = _convert_integer(a, is_signed_type(source_type), result_type, rounding)
        else:
            if result_type == "f64" and a.source and a.width == 32:  # the NaN payload is kept
                a = a.builder.wrap_bits(a.get_text(), 32)
            x = decode_float(a, source_type, has_ftz and source_type == "f32")
        if integral:
            x = x.call_intrinsic(_INTEGRAL_ROUNDINGS[integral])
        if saturates:
            x = saturate_float(x)
        if rectifies:
            x = rectify_float(x)
        if maximum is not None:
            x = clamp_magnitude(x, maximum)
        return encode_float(x, result_type, rounding, has_ftz and result_type == "f32")

    return convert


def _take_to_tf32(parser: FormParser) -> Compute:
    rounding = parser.require("rn", "rz", "rna")
    rectifies, is_finite = parser.take_flag("relu"), parser.take_flag("satfinite")

    def convert(a: Value) -> Value:
        x = rectify_float(a.to_float()) if rectifies else a.to_float()
        bits = (clamp_magnitude(x, _TF32_MAXIMUM) if is_finite else x).to_raw_bits()
        if rounding == "rn":
            bits = round_off_bits(bits, 13) << 13
        elif rounding == "rna":
            bits += 0x1000
        return x.test_nan().select_bits(CANONICAL_NAN, bits) & ~0x1FFF

    return convert


def _take_to_scale(parser: FormParser, source_type: str) -> Compute:
    """Convert to ue8m0, an exponent with no sign or fraction. 0 means 2^-127, and 255 is NaN."""
    rounds_up = parser.require("rz", "rp") == "rp"
    maximum = 254 if parser.take_flag("satfinite") else 255

    def convert(a: Value) -> Value:
        x = abs(decode_float(a, source_type))
        bits = x.to_raw_bits()
        if rounds_up:
            bits = x.compare_with("ogt", 2.0**-127).select_bits(bits + 0x7FFFFF, 0)
        exponent = (bits >> 23).apply_intrinsic("umin", maximum)
        return x.test_nan().select_bits(255, exponent).resize_to(8)

    return convert


def _convert_scale_to_bfloat(a: Value) -> Value:
    bits = (a.resize_to(16) << 7).apply_intrinsic("umax", 0x40)
    return a.compare_with("eq", 255).select_bits(0x7FFF, bits)


def _parse_pair(parser: FormParser, result_type: str, source_type: str) -> Form:
    result_element, source_element = result_type.removesuffix("x2"), source_type.removesuffix("x2")
    if source_type not in ("f32", *_PACKED_TYPES):
        raise parser.create_error()
    if source_element == "ue8m0":
        parser.require("rn")
        if result_element != "bf16":
            raise parser.create_error()
        convert: Compute = _convert_scale_to_bfloat
    elif result_element == "ue8m0":
        convert = _take_to_scale(parser, source_element)
    else:
        convert = _take_to_float(parser, result_element, source_element)
    if source_type == "f32":
        return create_form(
            result_type, ("f32", "f32"), lambda high, low: join_pair(convert(low), convert(high))
        )
    return create_form(
        result_type, (source_type,), lambda a: join_pair(*map(convert, split_pair(a)))
    )


def _parse_pack(parser: FormParser) -> Form:
    parser.require("sat")
    name = parser.require(*(f"{kind}{width}" for kind in "us" for width in (2, 4, 8, 16)))
    width = int(name[1:])
    operand_types = [parser.require("s32")] * 2
    if width < 16:
        operand_types.append(parser.require("b32"))
    limits = get_integer_range(width, is_signed_type(name))

    def compute(a: Value, b: Value, c: Value | None = None) -> Value:
        high, low = (clamp_integer(x, True, *limits) & (1 << width) - 1 for x in (a, b))
        packed = high << width | low
        return packed if c is None else c << 2 * width | packed

    return create_form("u32", operand_types, compute)


def _parse_convert(parser: FormParser) -> Form:
    if parser.take_flag("pack"):
        return _parse_pack(parser)
    result_type = parser.require(*_INTEGER_TYPES, *FLOAT_TYPES, *_PACKED_TYPES, "tf32")
    source_type = parser.require(*_INTEGER_TYPES, *FLOAT_TYPES, *_PACKED_TYPES)
    if result_type in _PACKED_TYPES:
        return _parse_pair(parser, result_type, source_type)
    if source_type in _PACKED_TYPES or (result_type == "tf32" and source_type != "f32"):
        raise parser.create_error()
    if result_type == "tf32":
        convert = _take_to_tf32(parser)
    elif result_type in FLOAT_TYPES:
        convert = _take_to_float(parser, result_type, source_type)
    elif source_type in FLOAT_TYPES:
        convert = _take_float_to_integer(parser, result_type, source_type)
    else:
        convert = _take_integer_to_integer(parser, result_type, source_type)
    return create_form(result_type, (source_type,), convert)


PARSERS: dict[str, ParseForm] = {"cvt": _parse_convert}
