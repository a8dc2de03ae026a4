"""Compare the video and dot product forms with Python's integers."""

import math
import operator

import pytest

from support.fixtures.instruction_jit import assert_matches_reference
from support.fixtures.instruction_values import clamp_to_type, generate_columns, to_signed

OPERATIONS = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vabsdiff": lambda a, b: abs(a - b),
    "vmin": min,
    "vmax": max,
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
}


def split_word(word, count, is_signed):
    width = 32 // count
    parts = [(word >> index * width) % 2**width for index in range(count)]
    return [to_signed(part, width) for part in parts] if is_signed else parts


def to_s32(word):
    return to_signed(word, 32)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("opcode", OPERATIONS)
def test_simd_saturation(opcode, count):
    width = 32 // count

    def compute_expected(a, b, _):
        parts = split_word(a, count, True), split_word(b, count, False)
        results = [
            clamp_to_type(x, f"s{width}") for x in map(OPERATIONS[opcode], *parts, strict=True)
        ]
        return sum(result % 2**width << index * width for index, result in enumerate(results))

    columns = generate_columns("b32", "b32", "b32")
    assert_matches_reference(f"{opcode}{count}.s32.s32.u32.sat", columns, compute_expected)


@pytest.mark.parametrize(
    ("spelling", "selectors", "reference"),
    [
        ("vadd.u32.u32.u32.sat", ",,", lambda a, b: min(a + b, 2**32 - 1)),
        ("vsub.s32.u32.s32.sat", ",,", lambda a, b: clamp_to_type(a - to_s32(b), "s32")),
        (
            "vmin.s32.s32.u32.add",
            ",b2,h1,",
            lambda a, b, c: min(to_signed(a >> 16, 8), b >> 16) + c,
        ),
        ("vabsdiff.s32.u32.u32.max", ",,,", lambda a, b, c: max(abs(a - b), to_s32(c))),
        (
            "vmax.u32.s32.s32.sat",
            "b1,,h0,",
            lambda a, b, c: (
                clamp_to_type(max(to_s32(a), to_signed(b, 16)), "u8") << 8 | c & ~0xFF00
            ),
        ),
        ("vshl.u32.u32.u32.sat.clamp", ",,", lambda a, b: min(a << min(b, 32), 2**32 - 1)),
        ("vshr.s32.s32.u32.wrap", ",,", lambda a, b: to_s32(a) >> b % 32),
        ("vset.s32.u32.lt", ",,", lambda a, b: to_s32(a) < b),
        (
            "vmad.u32.u32.u32.po.sat.shr15",
            ",,,",
            lambda a, b, c: min(a * b + c + 1 >> 15, 2**32 - 1),
        ),
        (
            "vmad.s32.u32.u32.sat",
            ",-h0,b3,",
            lambda a, b, c: clamp_to_type(to_s32(c) - a % 2**16 * (b >> 24), "s32"),
        ),
        ("vmad.s32.s32.s32", ",,,-", lambda a, b, c: a * b - c),
        ("vsub2.u32.u32.u32", "h1,h20,h03,", lambda a, b, c: b - a << 16 | c % 2**16),
        (
            "vadd4.u32.u32.u32.add",
            "b20,b0000,b7777,",
            lambda a, b, c: c + 2 * (a % 256 + (b >> 24)),
        ),
        ("vset2.u32.u32.ge", "h0,,,", lambda a, b, c: c & ~0xFFFF | (a % 2**16 >= b % 2**16)),
        (
            "dp4a.s32.u32",
            ",,,",
            lambda a, b, c: c + math.sumprod(split_word(a, 4, True), split_word(b, 4, False)),
        ),
        (
            "dp2a.hi.u32.s32",
            ",,,",
            lambda a, b, c: c + math.sumprod(split_word(a, 2, False), split_word(b, 4, True)[2:]),
        ),
    ],
)
def test_form(spelling, selectors, reference):
    selectors = tuple(selectors.split(","))
    columns = generate_columns(*["b32"] * (len(selectors) - 1))
    assert_matches_reference(spelling, columns, reference, selectors=selectors)
