"""Directed rounding, and the modifiers that clamp or flush a floating-point value.

A rounding is one of ROUNDINGS, or "odd": truncate, and set the lowest bit if the result is inexact.
A value rounded to odd can be rounded again, to at least two bits fewer, with no double rounding.
"""

from collections.abc import Callable
from functools import cache

from cudagate.emulator.codegen.builder import Float, Value

ROUNDINGS = ("rn", "rz", "rm", "rp")
MINIMUM_NORMALS = {32: 2.0**-126, 64: 2.0**-1022}
OPERATIONS: dict[str, Callable[..., Float]] = {
    "add": Float.__add__,
    "sub": Float.__sub__,
    "mul": Float.__mul__,
    "div": Float.__truediv__,
    "fma": Float.multiply_add,
    "rcp": lambda a: 1.0 / a,
    "sqrt": lambda a: a.call_intrinsic("sqrt"),
}
_MXCSR_VALUES = {"rn": 0x1F80, "rm": 0x3F80, "rp": 0x5F80, "rz": 0x7F80}


def flush_subnormal(x: Float) -> Float:
    """Replace a subnormal with a zero of the same sign."""
    minimum_normal, number = MINIMUM_NORMALS[x.width], x.get_number()
    if number is not None and not 0 < abs(number) < minimum_normal:
        return x
    bits = x.to_raw_bits()
    is_subnormal = abs(x).compare_with("olt", minimum_normal)
    cleared = is_subnormal.resize_to(x.width, is_signed=True) >> 1
    return (bits & ~cleared).to_float()


def saturate_float(x: Float) -> Float:
    """Apply .sat: clamp to [+0, 1], and replace NaN with +0."""
    x = x.compare_with("ogt", 0.0).select_float(x, 0.0)
    return x.compare_with("olt", 1.0).select_float(x, 1.0)


def rectify_float(x: Float) -> Float:
    """Apply .relu: replace a negative number or -0 with +0, and keep NaN."""
    return x.compare_with("ole", 0.0).select_float(0.0, x)


def clamp_magnitude(x: Float, maximum: float) -> Float:
    """Clamp to [-maximum, maximum], and keep NaN."""
    x = x.compare_with("ogt", maximum).select_float(maximum, x)
    return x.compare_with("olt", -maximum).select_float(-maximum, x)


def redirect_rounding(bits: Value, nearest: Float, exact: Float, rounding: str) -> Value:
    """Return `exact` under `rounding`, given the encoding and the value of the nearest number."""
    truncated = bits - abs(nearest).compare_with("ogt", abs(exact)).resize_to(bits.width)
    if rounding == "rz":
        return truncated
    is_inexact = nearest.compare_with("one", exact)
    if rounding == "odd":
        return truncated | is_inexact.resize_to(bits.width)
    rounds_away = exact.compare_with("olt" if rounding == "rm" else "ogt", 0.0)
    return truncated + (is_inexact & rounds_away).resize_to(bits.width)


def round_to_single(x: Float, rounding: str) -> Float:
    nearest = x.resize_to(32)
    if rounding == "rn" or x.width == 32:
        return nearest
    return redirect_rounding(nearest.to_raw_bits(), nearest.resize_to(64), x, rounding).to_float()


def add_rounding_to_odd(a: Float, b: Float) -> Float:
    """Return a + b rounded to odd. The sum of finite operands must not overflow."""
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    bits = total.to_raw_bits()
    truncated = bits - ((bits ^ error.to_raw_bits()) >> a.width - 1)
    return error.compare_with("one", 0.0).select_float((truncated | 1).to_float(), total)


def _apply_under_mxcsr(opcode: str, rounding: str, *operands: Float) -> Float:
    """Emit the body of a helper. Volatile accesses keep the operation between the mode switches."""
    builder, type_name = operands[0].builder, operands[0].get_type()
    builder.declarations.add("declare void @llvm.x86.sse.ldmxcsr(ptr)")

    def set_rounding(name: str) -> None:
        builder.lines.append(f"store volatile i32 {_MXCSR_VALUES[name]}, ptr {control}")
        builder.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {control})")

    control = builder.emit_instruction("alloca i32")
    slots = [builder.emit_instruction(f"alloca {type_name}") for _ in operands]
    for operand, slot in zip(operands, slots, strict=True):
        builder.lines.append(f"store volatile {operand.get_typed_text()}, ptr {slot}")
    set_rounding(rounding)
    loaded = [operands[0].emit_like(f"load volatile {type_name}, ptr {slot}") for slot in slots]
    result = OPERATIONS[opcode](*loaded)
    builder.lines.append(f"store volatile {result.get_typed_text()}, ptr {slots[0]}")
    set_rounding("rn")
    return result


def _multiply_add_downward(a: Float, b: Float, c: Float) -> Float:
    """Emit the body of fma.rm.f32, with a fast path for a product that is small relative to `c`.

    That is how expf uses it. `c - nearest` is then exact, so a second fma gives the error's sign.
    """
    builder = a.builder
    nearest = a.multiply_add(b, c)
    difference = c - nearest
    is_exact = abs(difference).compare_with("olt", abs(c) * 0.5)
    mask_type = f"i{builder.lane_count}"
    mask = builder.emit_instruction(f"bitcast {is_exact.get_typed_text()} to {mask_type}")
    are_all_exact = builder.emit_instruction(f"icmp eq {mask_type} {mask}, -1")
    builder.lines += (f"br i1 {are_all_exact}, label %fast, label %general", "general:")
    general = builder.call_helper("fma.rm.general", _get_directed("fma", "rm"), a, b, c)
    builder.lines += (f"ret {general.get_typed_text()}", "fast:")
    is_too_high = a.multiply_add(b, difference).to_raw_bits().shift_right(31, is_signed=True)
    bits = nearest.to_raw_bits()
    step = bits.shift_right(31, is_signed=True) | 1
    return (bits - (step & is_too_high)).to_float()


@cache
def _get_directed(opcode: str, rounding: str) -> Callable[..., Float]:
    return lambda *operands: _apply_under_mxcsr(opcode, rounding, *operands)


def apply_rounded(opcode: str, rounding: str, *operands: Float) -> Float:
    """Apply one of OPERATIONS to f32 or f64 operands, with one of ROUNDINGS."""
    if rounding == "rn":
        return OPERATIONS[opcode](*operands)
    has_fast_path = (opcode, rounding, operands[0].width) == ("fma", "rm", 32)
    compute = _multiply_add_downward if has_fast_path else _get_directed(opcode, rounding)
    return operands[0].builder.call_helper(f"{opcode}.{rounding}", compute, *operands)
