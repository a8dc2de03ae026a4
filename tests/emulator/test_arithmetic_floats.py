"""Compare the floating-point forms with exact arithmetic on fractions, and with NumPy."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from cudagate.emulator.instructions.registry import get_form
from support.fixtures.instruction_jit import assert_matches_reference, run_form, run_variants
from support.fixtures.instruction_values import decode_number, encode_number, generate_columns

ROUNDINGS = ["rn", "rz", "rm", "rp"]
OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "rcp": 1, "sqrt": 1}
CANONICAL_NAN = 0x7FFFFFFF


def multiply_add_exactly(a, b, c, rounding):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if total := Fraction(a) * Fraction(b) + Fraction(c):
        return total
    signs = math.copysign(1, a) * math.copysign(1, b), math.copysign(1, c)
    return math.copysign(0, min(signs) if rounding == "rm" else max(signs))


def compute_exactly(opcode, rounding, a, b=None, c=None):
    """Return the exact result, or for sqrt a number that rounds as the exact result does."""
    if opcode in ("add", "sub"):
        return multiply_add_exactly(a, 1.0, b if opcode == "add" else -b, rounding)
    if opcode == "fma":
        return multiply_add_exactly(a, b, c, rounding)
    if opcode == "sqrt":
        if not 0 < a < math.inf:
            return math.nan if a < 0 else a
        scaled = int(Fraction(a) * 2**1400)
        root = math.isqrt(scaled)
        return Fraction(2 * root + (root * root != scaled), 2**701)
    operation = operator.mul if opcode == "mul" else operator.truediv
    a, b = (1.0, a) if opcode == "rcp" else (a, b)
    if a and b and math.isfinite(a) and math.isfinite(b):
        return operation(Fraction(a), Fraction(b))
    with np.errstate(all="ignore"):
        return float(operation(np.float64(a), np.float64(b)))


def assert_exact_form(spelling, is_baseline=False, columns=None):
    opcode, rounding, *modifiers, type_name = spelling.split(".")
    flushes = "ftz" in modifiers

    def compute_expected(*row):
        numbers = [decode_number(bits, type_name, flushes) for bits in row]
        result = compute_exactly(opcode, rounding, *numbers)
        if "sat" in modifiers:
            result = min(result, 1) if result > 0 else 0.0
        if "relu" in modifiers and result <= 0:
            result = 0.0
        return encode_number(result, type_name, rounding, flushes)

    columns = columns or generate_columns(*[type_name] * OPERAND_COUNTS[opcode])
    assert_matches_reference(spelling, columns, compute_expected, is_baseline=is_baseline)


def run_on_floats(spelling, *operands, is_baseline=False):
    columns = [np.array(operand, np.float32).view(np.uint32).tolist() for operand in operands]
    (results,) = run_form(spelling, *columns, is_baseline=is_baseline)
    return np.array(results, np.uint32).view(np.float32)


@pytest.mark.parametrize("type_name", ["f32", "f64"])
@pytest.mark.parametrize("opcode", OPERAND_COUNTS)
def test_each_rounding_is_exact(opcode, type_name):
    for rounding in ROUNDINGS:
        assert_exact_form(f"{opcode}.{rounding}.{type_name}")


@pytest.mark.parametrize(
    "spelling",
    [
        *(f"{opcode}.rn.{name}" for opcode in ("add", "mul", "fma") for name in ("f16", "bf16")),
        *(f"fma.{rounding}.bf16" for rounding in ROUNDINGS[1:]),
        *("add.rn.ftz.f32", "fma.rz.ftz.sat.f32", "div.rn.ftz.f32", "sqrt.rp.ftz.f32"),
        *("mul.rn.ftz.f16", "sub.rn.sat.f16", "fma.rn.ftz.relu.f16", "fma.rn.relu.bf16"),
    ],
)
def test_half_precision_and_modifiers_are_exact(spelling):
    assert_exact_form(spelling)


@pytest.mark.parametrize("spelling", ["fma.rn.f32", "fma.rm.f32", "fma.rp.f64", "fma.rn.f16"])
def test_a_cpu_without_fma_and_f16c_is_exact(spelling):
    assert_exact_form(spelling, is_baseline=True)


@pytest.mark.parametrize("addend", [12582913.0, -12582913.0, 1024.0, -1024.0])
def test_downward_fma_with_a_large_addend_is_exact(addend):
    """This is the fast path, which nvcc's expf uses with a factor of 252."""
    factors = [0, -0.0, 1e-45, -1e-45, 1e-20, -1e-20, 0.5, *np.linspace(-1, 1, 201)]
    for scale in 252, 2**-100:
        numbers = factors, [scale] * len(factors), [addend] * len(factors)
        columns = np.array(numbers, np.float32).view(np.uint32).tolist()
        assert_exact_form("fma.rm.f32", columns=columns)


def test_half_precision_fma_rounds_once():
    """Each product is a tie, and the addend is too small to change a sum in f32."""
    assert_exact_form("fma.rn.f16", columns=[[0x5E00, 0x5E00], [0x3C03, 0x3C01], [1, 0x8001]])
    assert_exact_form("fma.rn.bf16", columns=[[0x3FC0, 0x3FC0], [0x3F83, 0x3F81], [1, 0x8001]])


@pytest.mark.parametrize("spelling", ["fma.rn.f16", "fma.rn.bf16", "fma.rz.f32"])
def test_a_packed_form_applies_the_scalar_form_to_each_half(spelling):
    type_name = spelling.split(".")[-1]
    columns, width = generate_columns(*[type_name] * 3), int(type_name[-2:])

    def pack_halves(column):
        return [low | high << width for low, high in zip(column, reversed(column), strict=True)]

    expected = pack_halves(run_form(spelling, *columns)[0])

    assert run_form(f"{spelling}x2", *map(pack_halves, columns)) == [expected]


def test_mixed_precision_converts_all_operands_but_the_last():
    def compute_expected(a, b, c):
        numbers = decode_number(a, "f16"), decode_number(b, "f16"), decode_number(c, "f32")
        return encode_number(multiply_add_exactly(*numbers, "rp"), "f32", "rp")

    columns = generate_columns("f16", "f16", "f32")
    assert_matches_reference("fma.rp.f32.f16", columns, compute_expected)


@pytest.mark.parametrize("opcode", ["min", "max"])
@pytest.mark.parametrize(
    "suffix", ["f32", "f64", "ftz.f16", "NaN.bf16", "xorsign.abs.f32", "NaN.abs.f32"]
)
def test_extremum(opcode, suffix):
    *modifiers, type_name = suffix.split(".")
    select = min if opcode == "min" else max

    def compute_expected(*row):
        operands = [decode_number(bits, type_name, "ftz" in modifiers) for bits in row]
        numbers = [abs(x) if "abs" in modifiers else x for x in operands if not math.isnan(x)]
        if not numbers or ("NaN" in modifiers and len(numbers) < len(row)):
            return encode_number(math.nan, type_name)
        result = select(numbers, key=lambda x: (x, math.copysign(1, x)))
        if "xorsign" in modifiers:
            result *= math.prod(math.copysign(1, x) for x in operands)
        return encode_number(result, type_name)

    columns = generate_columns(*[type_name] * (3 if suffix == "NaN.abs.f32" else 2))
    assert_matches_reference(f"{opcode}.{suffix}", columns, compute_expected)


@pytest.mark.parametrize("spelling", ["min.f32", "max.f32", "mul.ftz.f32"])
@pytest.mark.parametrize("constant", [0, 0x80000000, 1, 0x3F800000, 0x7FC00000])
def test_a_constant_operand_gives_the_results_of_a_variable_operand(spelling, constant):
    (column,) = generate_columns("f32")
    expected = run_form(spelling, [constant] * len(column), column)

    assert run_form(spelling, constant, column) == expected


@pytest.mark.parametrize("suffix", ["ftz.f32", "f64", "f16"])
def test_comparison(suffix):
    type_name = suffix.removeprefix("ftz.")
    columns = generate_columns(type_name, type_name)
    a, b = (np.array([decode_number(x, type_name, "ftz" in suffix) for x in c]) for c in columns)
    is_unordered = np.isnan(a) | np.isnan(b)
    expected_results = {"nan": is_unordered, "num": ~is_unordered}
    for name in "eq", "ne", "lt", "ge":
        expected_results[name] = getattr(operator, name)(a, b) & ~is_unordered
        expected_results[f"{name}u"] = expected_results[name] | is_unordered

    for name, expected in expected_results.items():
        assert run_form(f"setp.{name}.{suffix}", *columns)[0] == expected.tolist(), name


@pytest.mark.parametrize(
    ("spelling", "operands", "expected"),
    [
        ("setp.lt.f16x2", [0x4000_3C00, 0x3C00_4000], [1, 0]),
        ("set.lt.u32.f16x2", [0x4000_3C00, 0x3C00_4000], [0xFFFF]),
        ("set.gt.bf16x2.bf16x2", [0x4000_3F80, 0x3F80_4000], [0x3F80_0000]),
        ("set.eq.f16.f64", [0, 1 << 63], [0x3C00]),
        ("slct.b32.f32", [1, 2, 0x80000000], [1]),
        ("slct.b32.f32", [1, 2, 0x80000001], [2]),
        ("slct.ftz.b32.f32", [1, 2, 0x80000001], [1]),
        ("slct.b32.f32", [1, 2, 0x7FC00000], [2]),
        ("copysign.f32", [0x80000000, 0x7FC00001], [0xFFC00001]),
        ("neg.ftz.f32", [1], [0x80000000]),
        ("neg.f16x2", [0x8001_3C00], [0x0001_BC00]),
        ("abs.f64", [0xBFF << 52], [0x3FF << 52]),
        ("add.f64", [0x7FF8_0000_0000_0123, 0], [0x7FF8_0000_0000_0123]),
        ("div.approx.f32", [0xFF000000, 0x7F000000], [0x80000000]),
        ("div.approx.f32", [0x7F800000, 0x7F000000], [CANONICAL_NAN]),
        ("div.approx.f32", [0x7F000000, 0x7E800000], [0x40000000]),
        ("div.full.f32", [0x7F000000, 0x7F000000], [0x3F800000]),
        ("rcp.approx.ftz.f64", [0x4008_0000_FFFF_FFFF], [0x3FD5_5555_0000_0000]),
        ("rcp.approx.ftz.f64", [0x800F_0000_0000_0000], [0xFFF << 52]),
        ("rsqrt.approx.ftz.f64", [0x000F_0000_0000_0000], [0x7FF << 52]),
        ("rsqrt.approx.ftz.f64", [0xBFF << 52], [0x7FFF_FFFF_0000_0000]),
        ("ex2.approx.ftz.f32", [0xC3000000], [0]),
        ("ex2.approx.ftz.f32", [0x807FFFFF], [0x3F800000]),
        ("lg2.approx.ftz.f32", [0x80000001], [0xFF800000]),
        ("sin.approx.ftz.f32", [0x80000001], [0x80000000]),
        ("ex2.approx.f16x2", [0xCE00_4200], [0x0001_4800]),
    ],
)
def test_case_specified_by_the_manual(spelling, operands, expected):
    results = run_form(spelling, *([operand] for operand in operands))

    assert results == [[value] for value in expected]


def test_class_tests():
    column = [0, 0x80000001, 0x00800000, 0xFF800000, 0x7FC00000]
    expected_results = {
        "finite": [1, 1, 1, 0, 0],
        "infinite": [0, 0, 0, 1, 0],
        "number": [1, 1, 1, 1, 0],
        "notanumber": [0, 0, 0, 0, 1],
        "normal": [1, 0, 1, 0, 0],
        "subnormal": [0, 1, 0, 0, 0],
    }
    for name, expected in expected_results.items():
        assert run_form(f"testp.{name}.f32", column) == [expected], name


@pytest.mark.parametrize(
    ("opcode", "reference", "limit", "maximum_ulp_error"),
    [
        ("ex2", np.exp2, 160, 1),
        ("lg2", np.log2, 4, 1),
        ("sin", np.sin, 100 * math.pi, 1),
        ("cos", np.cos, 100 * math.pi, 1),
        ("tanh", np.tanh, 12, 1),
        ("rsqrt", lambda x: 1 / np.sqrt(x), 4, 1),
    ],
)
def test_approximation_error(opcode, reference, limit, maximum_ulp_error):
    edge_values = np.array(generate_columns("f32")[0], np.uint32).view(np.float32)
    if opcode in ("sin", "cos"):
        edge_values = edge_values[~np.isfinite(edge_values) | (abs(edge_values) < limit)]
    operands = np.array([*edge_values, *np.linspace(-limit, limit, 20_000)], np.float32)
    with np.errstate(all="ignore"):
        expected = reference(operands.astype(np.float64)).astype(np.float32)

    actual = run_on_floats(f"{opcode}.approx.f32", operands)

    expected_bits = np.where(np.isnan(expected), CANONICAL_NAN, expected.view(np.uint32))
    errors = abs(actual.view(np.uint32).astype(np.int64) - expected_bits)
    is_exact_case = np.isin(operands, [0, np.inf, -np.inf]) | np.isnan(expected)
    assert not errors[is_exact_case].any()
    assert errors.max() <= maximum_ulp_error, operands[errors.argmax()]
    baseline = run_on_floats(f"{opcode}.approx.f32", operands, is_baseline=True)
    assert baseline.tobytes() == actual.tobytes()


def test_powers_of_two_are_exact():
    exponents = np.arange(-149.0, 128.0)

    assert run_on_floats("ex2.approx.f32", exponents).tolist() == (2**exponents).tolist()
    assert run_on_floats("lg2.approx.f32", 2**exponents).tolist() == exponents.tolist()


def test_only_a_computed_nan_is_canonical():
    def emit(builder, operands):
        x, condition = operands
        (total,) = get_form("add", ("f32",), 3).emit(builder, [x, x])
        select = get_form("selp", ("f32",), 4).emit
        alternatives = x, builder.create_constant(0x7FC00002, 32), builder.create_constant(0, 32)
        selected = [select(builder, [total, other, condition])[0] for other in alternatives]
        return [*selected, *get_form("cvt", ("f64", "f32"), 2).emit(builder, [total])]

    for results in run_variants(emit, [32, 1], [[0xFFC00001] * 2, [1, 0]]):
        assert results.tolist() == [
            [CANONICAL_NAN, 0xFFC00001],
            [CANONICAL_NAN, 0x7FC00002],
            [CANONICAL_NAN, 0],
            [0x7FFF_FFFF_E000_0000] * 2,
        ]
