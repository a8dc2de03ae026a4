"""The approximate transcendental functions on f32, as polynomials in IEEE 754 arithmetic.

Each is within the error bound of the PTX manual, and gives the same bits on every host.
"""

import math
from collections.abc import Callable, Sequence

from cudagate.emulator.codegen.builder import Float
from cudagate.emulator.instructions.rounding import clamp_magnitude

_LN_2 = 0.6931471805599453
# Coefficients are in order of increasing degree. The first list is a minimax fit of 2^x on
# [-0.5, 0.5], and the others are Taylor series.
_EXP2_COEFFICIENTS = (
    1.0,
    0.6931472,
    0.24022648,
    0.055503324,
    0.009618437,
    0.0013398875,
    0.00015353362,
)
_ATANH_COEFFICIENTS = [2 / _LN_2 / (2 * index + 1) for index in range(6)]
_SINE_COEFFICIENTS = [(-1) ** index / math.factorial(2 * index + 1) for index in range(7)]
_EXPM1_COEFFICIENTS = [1 / math.factorial(index + 1) for index in range(8)]


def _evaluate_polynomial(x: Float, coefficients: Sequence[float]) -> Float:
    result = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _compute_exp2(x: Float) -> Float:
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the lowest bits.
    offset = x.coerce_operand(1.5 * 2**23)
    x = clamp_magnitude(x, 160.0)
    shifted = x + offset
    result = _evaluate_polynomial(x - (shifted - offset), _EXP2_COEFFICIENTS)
    exponent = shifted.to_raw_bits() - offset.to_raw_bits()
    half = exponent.shift_right(1, is_signed=True)  # 2^exponent itself may not be representable
    for part in half, exponent - half:
        result *= (part + 127 << 23).to_float()
    return result


def _compute_log2(x: Float) -> Float:
    is_subnormal = x.compare_with("olt", 2.0**-126)
    bits = is_subnormal.select_float(x * 2.0**24, x).to_raw_bits()
    exponent = (bits - 0x3F3504F3).shift_right(23, is_signed=True)  # relative to sqrt(1/2)
    mantissa = (bits - (exponent << 23)).to_float().resize_to(64)
    exponent = is_subnormal.select_bits(exponent - 24, exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    result = series.multiply_add(ratio, exponent.cast_to("sitofp", Float, 64)).resize_to(32)
    result = x.compare_with("oeq", math.inf).select_float(math.inf, result)
    result = x.compare_with("oeq", 0.0).select_float(-math.inf, result)
    return x.compare_with("ult", 0.0).select_float(math.nan, result)


def _compute_sine_of_turns(turns: Float) -> Float:
    """Return sin(2 pi turns) as f32, for an f64 in [-0.25, 0.25]."""
    angle = turns * math.tau
    return (angle * _evaluate_polynomial(angle * angle, _SINE_COEFFICIENTS)).resize_to(32)


def _reduce_to_turns(x: Float) -> Float:
    """Return x / (2 pi) modulo 1, as an f64 in [-0.5, 0.5]."""
    turns = x.resize_to(64) * (1 / math.tau)
    return turns - turns.call_intrinsic("roundeven")


def _compute_sine(x: Float) -> Float:
    turns = _reduce_to_turns(x)
    reflected = turns.coerce_operand(0.5).call_intrinsic("copysign", turns) - turns
    turns = abs(turns).compare_with("ogt", 0.25).select_float(reflected, turns)
    return x.compare_with("oeq", 0.0).select_float(x, _compute_sine_of_turns(turns))


def _compute_cosine(x: Float) -> Float:
    return _compute_sine_of_turns(-abs(_reduce_to_turns(x)) + 0.25)


def _compute_tanh(x: Float) -> Float:
    """Return e / (e + 2), where e = exp(2x) - 1. For |x| > 10, the result rounds to 1."""
    doubled = abs(clamp_magnitude(x, 10.0)).resize_to(64) * 2.0
    offset = doubled.coerce_operand(1.5 * 2**52)
    shifted = doubled.multiply_add(1 / _LN_2, offset)
    remainder = (shifted - offset).multiply_add(-_LN_2, doubled)
    scale = (shifted.to_raw_bits() + 1023 << 52).to_float()
    series = remainder * _evaluate_polynomial(remainder, _EXPM1_COEFFICIENTS)
    expm1 = series.multiply_add(scale, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).resize_to(32).call_intrinsic("copysign", x)


FUNCTIONS: dict[str, Callable[[Float], Float]] = {
    "ex2": _compute_exp2,
    "lg2": _compute_log2,
    "sin": _compute_sine,
    "cos": _compute_cosine,
    "tanh": _compute_tanh,
}
