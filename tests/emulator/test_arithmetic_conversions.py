"""Compare cvt with exact arithmetic on fractions."""

import math
from fractions import Fraction
from itertools import pairwise

import pytest

from support.fixtures.instruction_jit import assert_matches_reference, run_form
from support.fixtures.instruction_values import (
    FLOAT_LAYOUTS,
    clamp_to_type,
    decode_integer,
    decode_number,
    encode_number,
    generate_columns,
)

ROUNDINGS = ["rn", "rz", "rm", "rp"]
INTEGRAL_ROUNDINGS = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
MAXIMA = {"f16": 65504, "e5m2": 57344, "e4m3": 448, "e3m2": 28, "e2m3": 7.5, "e2m1": 6}
MAXIMA |= {"bf16": (2 - 2**-7) * 2**127, "tf32": (2 - 2**-10) * 2**127}


def convert_exactly(bits, modifiers, result_type, source_type):
    flushes = "ftz" in modifiers
    if source_type in FLOAT_LAYOUTS:
        number = decode_number(bits, source_type, flushes and source_type == "f32")
    else:
        number = decode_integer(bits, source_type)
    rounding = next((name for name in modifiers if name.startswith("r") and name != "relu"), "rn")
    if rounding in INTEGRAL_ROUNDINGS:
        if math.isfinite(number):
            number = math.copysign(INTEGRAL_ROUNDINGS[rounding](number), number)
        rounding = "rn"
    if result_type not in FLOAT_LAYOUTS:
        width = int(result_type[1:])
        if math.isnan(number):
            return 1 << width - 1 if width == 64 or source_type == "f64" else 0
        saturates = "sat" in modifiers or source_type in FLOAT_LAYOUTS
        return clamp_to_type(number, result_type) if saturates else number
    if "sat" in modifiers:
        number = min(number, 1) if number > 0 else 0
    if "relu" in modifiers and number <= 0:
        number = 0
    if "satfinite" in modifiers and abs(number) > MAXIMA[result_type]:
        number = math.copysign(MAXIMA[result_type], number)
    result = encode_number(number, result_type, rounding, flushes and result_type == "f32")
    return result << 13 if result_type == "tf32" else result


def generate_sources(type_name):
    (column,) = generate_columns(type_name)
    if type_name not in FLOAT_LAYOUTS:
        return column
    limits = [sign * 2**width for sign in (1, -1) for width in (0, 7, 8, 15, 16, 31, 32, 63, 64)]
    numbers = [limit + Fraction(step, 2) for limit in limits for step in (-2, -1, 0, 1)]
    return column + [encode_number(number, type_name, "rz") for number in numbers]


def assert_conversion(suffix, column=None, is_baseline=False):
    *modifiers, result_type, source_type = suffix.split(".")
    assert_matches_reference(
        f"cvt.{suffix}",
        [column or generate_sources(source_type)],
        lambda bits: convert_exactly(bits, modifiers, result_type, source_type),
        is_baseline=is_baseline,
    )


@pytest.mark.parametrize("types", ["u8.s32", "s8.u64", "u32.s16", "s32.u32", "u64.s64", "s16.s64"])
def test_integer_to_integer(types):
    assert_conversion(types)
    assert_conversion(f"sat.{types}")


@pytest.mark.parametrize("result_type", ["u8", "s16", "u32", "s32", "u64", "s64"])
def test_float_to_integer(result_type):
    for rounding, source_type in zip(
        INTEGRAL_ROUNDINGS, ["f64", "f32", "f16", "bf16"], strict=True
    ):
        assert_conversion(f"{rounding}.{result_type}.{source_type}")


@pytest.mark.parametrize("result_type", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("source_type", ["s16", "u32", "s64", "u64"])
def test_integer_to_float(result_type, source_type):
    for rounding in ROUNDINGS:
        assert_conversion(f"{rounding}.{result_type}.{source_type}")


@pytest.mark.parametrize("types", ["f16.f32", "bf16.f32", "f32.f64", "f16.f64", "f16.bf16"])
def test_narrowing(types):
    for rounding in ROUNDINGS:
        assert_conversion(f"{rounding}.{types}")


@pytest.mark.parametrize(
    "suffix",
    [
        *("f32.f16", "f32.bf16", "f64.f32", "ftz.f64.f32", "rn.bf16.f64", "rz.ftz.f32.f64"),
        *("rni.f32.f32", "rmi.ftz.f32.f32", "rpi.f16.f16", "rzi.f64.f64", "rpi.ftz.s32.f32"),
        *("sat.f32.f32", "rn.sat.f32.s32", "rz.sat.f16.u64", "rn.relu.satfinite.f16.f32"),
        *("rn.tf32.f32", "rna.satfinite.tf32.f32", "rz.relu.tf32.f32", "rn.satfinite.bf16.f32"),
    ],
)
def test_modifiers(suffix):
    assert_conversion(suffix)


def test_an_integer_just_above_a_tie_is_rounded_once():
    assert_conversion("rn.bf16.u64", [2**63 + 2**55 + 1])
    assert_conversion("rp.bf16.s64", [2**62 + 1])


@pytest.mark.parametrize("suffix", ["rn.f16.f32", "rm.f16.f32", "f32.f16"])
def test_a_cpu_without_f16c_is_exact(suffix):
    assert_conversion(suffix, is_baseline=True)


@pytest.mark.parametrize("type_name", ["e5m2", "e4m3", "e3m2", "e2m3", "e2m1"])
def test_each_code_and_each_tie_of_a_packed_format(type_name):
    codes = range(2 << sum(FLOAT_LAYOUTS[type_name]))
    width = 4 if type_name == "e2m1" else 8
    numbers = [decode_number(code, type_name) for code in codes]
    halves = [encode_number(number, "f16") for number in numbers]
    ties = [encode_number((a + b) / 2, "f32") for a, b in pairwise(numbers)]
    sources = [(tie + step) % 2**32 for tie in ties for step in (-1, 0, 1)] + generate_sources(
        "f32"
    )

    def convert_pair(high, low):
        high, low = (convert_exactly(x, ["satfinite"], type_name, "f32") for x in (high, low))
        return high << width | low

    assert_matches_reference(
        f"cvt.rn.f16x2.{type_name}x2",
        [[code << width | 1 for code in codes]],
        lambda pair: halves[pair >> width] << 16 | halves[1],
    )
    spelling = f"cvt.rn.satfinite.{type_name}x2.f32"
    assert_matches_reference(spelling, [sources, sources[::-1]], convert_pair)


@pytest.mark.parametrize(
    ("suffix", "operands", "expected"),
    [
        ("rz.bf16x2.f32", [0x3F80FFFF, 0xC000FFFF], 0x3F80_C000),
        ("rn.satfinite.e4m3x2.f16x2", [0x7C00_BC00], 0x7EB8),
        ("rn.relu.f16x2.e5m2x2", [0xBC3C], 0x0000_3C00),
        ("rz.ue8m0x2.f32", [0x3FC00000, 0x7FC00000], 0x7FFF),
        ("rp.satfinite.ue8m0x2.bf16x2", [0x3FC0_7F7F], 0x80FE),
        ("rn.bf16x2.ue8m0x2", [0x7F00], 0x3F80_0040),
        ("pack.sat.s16.s32", [40000, 2**32 - 2], 0x7FFF_FFFE),
        ("pack.sat.u4.s32.b32", [2**32 - 1, 99, 0xABCDEF12], 0xCDEF120F),
    ],
)
def test_case_specified_by_the_manual(suffix, operands, expected):
    assert run_form(f"cvt.{suffix}", *([operand] for operand in operands)) == [[expected]]
