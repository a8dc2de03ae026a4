"""Compare the integer, logic and bit-field forms with Python's integers."""

import operator

import pytest

from support.fixtures.instruction_jit import assert_matches_reference, run_form
from support.fixtures.instruction_values import (
    clamp_to_type,
    decode_integer,
    generate_columns,
    to_signed,
)

INTEGER_TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]


def assert_integer_form(spelling, type_names, compute_expected):
    """`compute_expected` receives the operands as numbers, each with the sign of its type."""

    def compute_from_bits(*row):
        decoded_types = [name.replace("count", "u32").replace("pred", "u1") for name in type_names]
        return compute_expected(*map(decode_integer, row, decoded_types, strict=True))

    assert_matches_reference(spelling, generate_columns(*type_names), compute_from_bits)


def divide_truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1


def compute_remainder(a, b):
    return a - b * divide_truncating(a, b) if b else -1


def get_bit(value, index):
    return value >> index & 1


@pytest.mark.parametrize("type_name", INTEGER_TYPES)
def test_arithmetic(type_name):
    width = int(type_name[1:])
    binary_references = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.hi": lambda a, b: a * b >> width,
        "div": divide_truncating,
        "rem": compute_remainder,
        "min": min,
        "max": max,
    }
    for opcode, reference in binary_references.items():
        assert_integer_form(f"{opcode}.{type_name}", [type_name] * 2, reference)
    assert_integer_form(f"mad.lo.{type_name}", [type_name] * 3, lambda a, b, c: a * b + c)
    assert_integer_form(f"sad.{type_name}", [type_name] * 3, lambda a, b, c: abs(a - b) + c)


@pytest.mark.parametrize(
    ("spelling", "type_names", "reference"),
    [
        ("abs.s32", "s32", abs),
        ("neg.s64", "s64", operator.neg),
        ("add.sat.s32", "s32 s32", lambda a, b: clamp_to_type(a + b, "s32")),
        ("sub.sat.s32", "s32 s32", lambda a, b: clamp_to_type(a - b, "s32")),
        ("min.relu.s32", "s32 s32", lambda a, b: max(min(a, b), 0)),
        ("mul.wide.u16", "u16 u16", operator.mul),
        ("mad.wide.s32", "s32 s32 s64", lambda a, b, c: a * b + c),
        ("mad.hi.sat.s32", "s32 s32 s32", lambda a, b, c: clamp_to_type((a * b >> 32) + c, "s32")),
        ("mul24.lo.s32", "s32 s32", lambda a, b: to_signed(a, 24) * to_signed(b, 24)),
        ("mul24.hi.u32", "u32 u32", lambda a, b: a % 2**24 * (b % 2**24) >> 16),
        (
            "mad24.hi.sat.s32",
            "s32 s32 s32",
            lambda a, b, c: clamp_to_type((to_signed(a, 24) * to_signed(b, 24) >> 16) + c, "s32"),
        ),
        ("add.u16x2", "u32 u32", lambda a, b: (a + b) % 2**16 | (a >> 16) + (b >> 16) << 16),
        ("and.b64", "b64 b64", operator.and_),
        ("or.pred", "pred pred", operator.or_),
        ("xor.b16", "b16 b16", operator.xor),
        ("not.pred", "pred", operator.not_),
        ("cnot.b32", "b32", operator.not_),
        ("shf.l.wrap.b32", "b32 b32 count", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
        ("shf.l.clamp.b32", "b32 b32 count", lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32),
        ("shf.r.wrap.b32", "b32 b32 count", lambda a, b, n: (b << 32 | a) >> n % 32),
        ("shf.r.clamp.b32", "b32 b32 count", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
        ("popc.b64", "b64", int.bit_count),
        ("clz.b32", "b32", lambda a: 32 - a.bit_length()),
        ("clz.b64", "b64", lambda a: 64 - a.bit_length()),
        ("brev.b32", "b32", lambda a: int(f"{a:032b}"[::-1], 2)),
        ("bfind.s64", "s64", lambda a: max(a, ~a).bit_length() - 1),
        ("bfind.shiftamt.u32", "u32", lambda a: 32 - a.bit_length() if a else -1),
        ("bmsk.clamp.b32", "count count", lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32)),
        ("bmsk.wrap.b32", "count count", lambda a, b: 2 ** (b % 32) - 1 << a % 32),
        ("szext.clamp.s32", "s32 count", lambda a, n: n and to_signed(a, min(n, 32))),
        ("szext.wrap.u32", "u32 count", lambda a, n: a % 2 ** (n % 32)),
    ],
)
def test_form(spelling, type_names, reference):
    assert_integer_form(spelling, type_names.split(), reference)


@pytest.mark.parametrize("width", [16, 32, 64])
def test_a_shift_count_is_clamped_to_the_width(width):
    assert_integer_form(f"shl.b{width}", [f"b{width}", "count"], lambda a, n: a << min(n, 64))
    for type_name in f"u{width}", f"s{width}":
        assert_integer_form(f"shr.{type_name}", [type_name, "count"], operator.rshift)


@pytest.mark.parametrize("opcode", ["add", "sub"])
@pytest.mark.parametrize("type_name", ["s32", "u64"])
def test_carry_flag(opcode, type_name):
    columns, width = generate_columns(type_name, type_name, "pred"), int(type_name[1:])
    is_subtraction = opcode == "sub"
    for spelling, operands in (f"{opcode}.cc", columns[:2]), (f"{opcode}c.cc", columns):
        totals = [
            a + (~b % 2**width if is_subtraction else b) + (carry[0] if carry else is_subtraction)
            for a, b, *carry in zip(*operands, strict=True)
        ]

        results, carries = run_form(f"{spelling}.{type_name}", *operands)

        assert results == [total % 2**width for total in totals]
        assert carries == [get_bit(total, width) for total in totals]


def test_multiply_add_with_carry():
    columns = generate_columns("u32", "u32", "u32", "pred")
    totals = [(a * b >> 32) + c + carry for a, b, c, carry in zip(*columns, strict=True)]

    assert run_form("madc.hi.cc.u32", *columns) == [
        [total % 2**32 for total in totals],
        [total >> 32 for total in totals],
    ]


@pytest.mark.parametrize("type_name", ["u32", "s32", "u64", "s64"])
def test_bit_fields(type_name):
    width = int(type_name[1:])

    def extract_field(a, start, length):
        start, length = start % 256, length % 256
        if type_name[0] == "s" and length:
            return to_signed(a >> start, length)
        return (a >> start) % 2**length

    def insert_field(a, b, start, length):
        for index in range(length % 256):
            b ^= (get_bit(a, index) ^ get_bit(b, start % 256 + index)) << start % 256 + index
        return b

    assert_integer_form(f"bfe.{type_name}", [type_name, "count", "count"], extract_field)
    assert_integer_form(f"bfi.b{width}", [type_name, type_name, "count", "count"], insert_field)


def test_find_nth_set_bit():
    masks, bases = generate_columns("b32", "count")
    offsets = [(index % 23 - 11) % 2**32 for index in range(len(masks) - 1)] + [2**31]

    def find_bit(mask, base, offset):
        offset = to_signed(offset, 32)
        indices = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
        found = [index for index in indices if get_bit(mask, index)][max(abs(offset), 1) - 1 :]
        return found[0] if found else -1

    assert_matches_reference("fns.b32", [masks, [base % 32 for base in bases], offsets], find_bit)


@pytest.mark.parametrize(
    ("mode", "get_selector"),
    [
        ("", lambda control, index: control >> 4 * index & 15),
        (".f4e", lambda control, index: control % 4 + index),
        (".b4e", lambda control, index: (control % 4 - index) % 8),
        (".rc8", lambda control, index: control % 4),
        (".ecl", lambda control, index: max(control % 4, index)),
        (".ecr", lambda control, index: min(control % 4, index)),
        (".rc16", lambda control, index: control % 2 * 2 + index % 2),
    ],
)
def test_byte_permutation(mode, get_selector):
    def permute_bytes(a, b, control):
        data = (b << 32 | a).to_bytes(8, "little")
        data += bytes(255 * (byte >> 7) for byte in data)
        return int.from_bytes([data[get_selector(control, index)] for index in range(4)], "little")

    assert_integer_form(f"prmt.b32{mode}", ["b32"] * 3, permute_bytes)


@pytest.mark.parametrize("table", [0x00, 0x0F, 0x1A, 0x96, 0xAA, 0xCA, 0xE8, 0xFF])
def test_lookup_of_the_canonical_operands_returns_the_table(table):
    operands = [0xF0F0F0F0] * 2, [0xCCCCCCCC] * 2, [0xAAAAAAAA] * 2

    results, predicates = run_form("lop3.and.b32", *operands, table, [1, 0])

    assert results == [table * 0x01010101] * 2
    assert predicates == [table != 0, False]


@pytest.mark.parametrize(
    ("spelling", "type_name", "constants"),
    [
        *(("div.s32", "s32", [divisor]) for divisor in (0, 7, 2**31, 2**32 - 1)),
        ("rem.u64", "u64", [10]),
        *(("shl.b64", "b64", [count]) for count in (3, 64)),
        ("shr.s16", "s16", [0x10001]),
        ("bfe.s32", "s32", [28, 0x108]),
        ("bfi.b32", "b32", [0x12345678, 8, 0]),
        ("prmt.b32", "b32", [0x89AB45EF, 0xD0F6]),
        ("prmt.b32.b4e", "b32", [0x89AB45EF, 6]),
    ],
)
def test_constant_operands_give_the_results_of_variable_operands(spelling, type_name, constants):
    (column,) = generate_columns(type_name)
    expected = run_form(spelling, column, *([constant] * len(column) for constant in constants))

    assert run_form(spelling, column, *constants) == expected


@pytest.mark.parametrize("type_name", ["u16", "s32", "u64"])
def test_comparison(type_name):
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        assert_integer_form(f"setp.{name}.{type_name}", [type_name] * 2, getattr(operator, name))


@pytest.mark.parametrize(
    ("spelling", "type_names", "reference"),
    [
        ("setp.hs.u32", "u32 u32", operator.ge),
        ("set.lo.xor.u32.u16", "u16 u16 pred", lambda a, b, c: -((a < b) ^ c)),
        ("set.gt.f32.s32", "s32 s32", lambda a, b: 0x3F800000 * (a > b)),
        ("selp.b64", "b64 b64 pred", lambda a, b, c: a if c else b),
        ("slct.b16.s32", "b16 b16 s32", lambda a, b, c: a if c >= 0 else b),
    ],
)
def test_selection(spelling, type_names, reference):
    assert_integer_form(spelling, type_names.split(), reference)


def test_the_second_predicate_combines_the_negated_comparison():
    results = run_form("setp.lt.or.s32", [1, 1, 3, 3], [2] * 4, [0, 1, 0, 1])

    assert results == [[1, 1, 0, 1], [0, 1, 1, 1]]
