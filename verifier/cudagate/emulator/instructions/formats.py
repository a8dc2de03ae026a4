"""Decodes and encodes PTX's floating-point formats. Those narrower than f32 decode to f32."""

import math
from dataclasses import dataclass

from cudagate.emulator.codegen.builder import CANONICAL_NAN, Float, Value
from cudagate.emulator.instructions.rounding import (
    flush_subnormal,
    redirect_rounding,
    round_to_single,
)


@dataclass(frozen=True, slots=True)
class Format:
    """A format of at most 16 bits, which is stored in the lowest of `storage_width` bits."""

    storage_width: int
    exponent_width: int
    fraction_width: int
    maximum: float
    has_infinity: bool = False
    has_nan: bool = False

    @property
    def bias(self) -> int:
        return (1 << self.exponent_width - 1) - 1

    @property
    def sign_index(self) -> int:
        return self.exponent_width + self.fraction_width

    @property
    def magnitude_mask(self) -> int:
        """All bits but the sign, which is also the encoding of the canonical NaN."""
        return (1 << self.sign_index) - 1

    @property
    def exponent_mask(self) -> int:
        return self.magnitude_mask >> self.fraction_width << self.fraction_width


FORMATS = {
    "f16": Format(16, 5, 10, 65504.0, has_infinity=True, has_nan=True),
    "bf16": Format(16, 8, 7, float.fromhex("0x1.fep127"), has_infinity=True, has_nan=True),
    "e5m2": Format(8, 5, 2, 57344.0, has_infinity=True, has_nan=True),
    "e4m3": Format(8, 4, 3, 448.0, has_nan=True),
    "e3m2": Format(8, 3, 2, 28.0),
    "e2m3": Format(8, 2, 3, 7.5),
    "e2m1": Format(4, 2, 1, 6.0),
}


def round_off_bits(bits: Value, count: int) -> Value:
    """Shift right by `count`, rounding to nearest even."""
    return bits + (bits >> count & 1) + ((1 << count - 1) - 1) >> count


def _flush_encoded(bits: Value, layout: Format) -> Value:
    is_subnormal = (bits & layout.exponent_mask).compare_with("eq", 0)
    return is_subnormal.select_bits(bits & ~layout.magnitude_mask, bits)


def _decode_in_software(bits: Value, layout: Format) -> Float:
    bits = bits.resize_to(32)
    magnitude = bits & layout.magnitude_mask
    aligned = magnitude << 23 - layout.fraction_width
    result = (aligned.to_float() * 2.0 ** (127 - layout.bias)).to_raw_bits()
    if layout.has_nan:
        first_special = layout.exponent_mask if layout.has_infinity else layout.magnitude_mask
        is_special = magnitude.compare_with("sge", first_special)
        result = is_special.select_bits(aligned | 0x7F800000, result)
    return (result | bits >> layout.sign_index << 31).to_float()


def _encode_in_software(x: Float, layout: Format) -> Value:
    """Round to nearest even. If the format has no infinity, `x` must be in its range or NaN."""
    magnitude = abs(x)
    rebiased = magnitude.to_raw_bits() - (127 - layout.bias << 23)
    normal = round_off_bits(rebiased, 23 - layout.fraction_width)
    if layout.has_infinity:
        normal = normal.apply_intrinsic("umin", layout.exponent_mask)
    # The unit in the last place of `offset` is the smallest subnormal of the format.
    offset = x.coerce_operand(2.0 ** (24 - layout.bias - layout.fraction_width))
    subnormal = (magnitude + offset).to_raw_bits() - offset.to_raw_bits()
    is_subnormal = magnitude.compare_with("olt", 2.0 ** (1 - layout.bias))
    sign = x.to_raw_bits() >> 31 << layout.sign_index
    bits = is_subnormal.select_bits(subnormal, normal) | sign
    return x.test_nan().select_bits(layout.magnitude_mask, bits).resize_to(layout.storage_width)


def _encode_nearest(x: Float, type_name: str) -> Value:
    if type_name == "bf16":
        return x.test_nan().select_bits(0x7FFF, round_off_bits(x.to_raw_bits(), 16)).resize_to(16)
    if type_name == "f16" and x.builder.has_f16c:
        canonical = x.builder.create_constant(CANONICAL_NAN, 32).to_float()
        return x.test_nan().select_float(canonical, x).resize_to(16).to_raw_bits()
    return _encode_in_software(x, FORMATS[type_name])


def decode_float(value: Value, type_name: str, flushes: bool = False) -> Float:
    """Return the number that `value` encodes. If `flushes`, a subnormal becomes zero."""
    if (layout := FORMATS.get(type_name)) is None:
        x = value.to_float()
        return flush_subnormal(x) if flushes and not value.is_flushed else x
    if flushes:
        value = _flush_encoded(value, layout)
    if type_name == "bf16":
        return (value.resize_to(32) << 16).to_float()
    if type_name == "f16" and value.builder.has_f16c:
        return value.to_float().resize_to(32)
    return _decode_in_software(value, layout)


def encode_float(x: Float, type_name: str, rounding: str = "rn", flushes: bool = False) -> Value:
    """Round an f32 or f64 to `type_name`. If `flushes`, a subnormal result becomes zero."""
    if (layout := FORMATS.get(type_name)) is None:
        x = x.resize_to(64) if type_name == "f64" else round_to_single(x, rounding)
        return (flush_subnormal(x) if flushes else x).to_value(is_flushed=flushes)
    x = round_to_single(x, "odd")
    bits = _encode_nearest(x, type_name)
    if rounding != "rn":
        bits = redirect_rounding(bits, decode_float(bits, type_name), x, rounding)
    return _flush_encoded(bits, layout) if flushes else bits


def is_nan_free(value: Value) -> bool:
    """Return whether `value` is a 32-bit or 64-bit constant that does not encode a NaN."""
    if value.constant is None:
        return False
    number = value.to_float().get_number()
    return number is not None and not math.isnan(number)
