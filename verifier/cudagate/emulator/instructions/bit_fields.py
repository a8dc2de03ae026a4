"""Instructions that count, find, extract, insert or permute bits."""

import operator
from functools import reduce

from cudagate.emulator.codegen.builder import Value
from cudagate.emulator.instructions.form import (
    BIT_TYPES,
    INTEGER_TYPES,
    WORD_TYPES,
    Form,
    FormParser,
    ParseForm,
    create_elementwise_form,
    create_form,
    is_signed_type,
)
from cudagate.emulator.instructions.logic import shift_unbounded

# For each mode of prmt, the generic selectors that the control values 0 to 3 stand for.
_PERMUTATION_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _mask_count(count: Value, mask: int) -> Value:
    return count & mask if count.constant is None else count.coerce_operand(count.constant & mask)


def _create_low_mask(length: Value, width: int) -> Value:
    """Return `width` bits of which the lowest `length` are set."""
    return ~shift_unbounded("shl", length.builder.create_constant(-1, width), length)


def _extend_field(value: Value, length: Value, is_signed: bool) -> Value:
    """Extend the lowest `length` bits of `value`. A `length` of 0 gives 0."""
    mask = _create_low_mask(length, value.width)
    if not is_signed:
        return value & mask
    sign_bit = mask ^ mask >> 1
    return (value & mask ^ sign_bit) - sign_bit


def _count_leading_zeros(value: Value) -> Value:
    return value.call_intrinsic("ctlz", flag="false").resize_to(32)


def _parse_population_count(parser: FormParser) -> Form:
    type_name = parser.require(*BIT_TYPES)
    return create_form("u32", (type_name,), lambda a: a.call_intrinsic("ctpop").resize_to(32))


def _parse_leading_zeros(parser: FormParser) -> Form:
    return create_form("u32", (parser.require(*BIT_TYPES),), _count_leading_zeros)


def _parse_reverse(parser: FormParser) -> Form:
    type_name = parser.require(*BIT_TYPES)
    return create_elementwise_form(type_name, 1, lambda a: a.call_intrinsic("bitreverse"))


def _parse_find_highest(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES)
    returns_shift = parser.take_flag("shiftamt")

    def compute(a: Value) -> Value:
        if is_signed_type(type_name):
            a ^= a.shift_right(a.width - 1, is_signed=True)
        zero_count = _count_leading_zeros(a)
        if returns_shift:
            return zero_count.compare_with("eq", a.width).select_bits(-1, zero_count)
        return a.width - 1 - zero_count

    return create_form("u32", (type_name,), compute)


def _find_nth_set_bit(mask: Value, base: Value, offset: Value) -> Value:
    """Search upwards from `base`. A downward search is the same on the reversed mask."""
    is_downward = offset.compare_with("slt", 0)
    mask = is_downward.select_bits(mask.call_intrinsic("bitreverse"), mask)
    start = is_downward.select_bits(31 - base, base)
    is_base_only = offset.compare_with("eq", 0)
    candidates = mask & shift_unbounded("shl", is_base_only.select_bits(1, mask | -1), start)
    rank = offset.call_intrinsic("abs", flag="false").apply_intrinsic("umax", 1)
    index = mask.coerce_operand(0)  # the longest prefix that has fewer than `rank` set bits
    for step in 16, 8, 4, 2, 1:
        prefix_count = (candidates & _create_low_mask(index + step, 32)).call_intrinsic("ctpop")
        index = prefix_count.compare_with("ult", rank).select_bits(index + step, index)
    is_found = candidates.call_intrinsic("ctpop").compare_with("uge", rank)
    return is_found.select_bits(is_downward.select_bits(31 - index, index), -1)


def _parse_find_nth(parser: FormParser) -> Form:
    return create_form(
        parser.require("b32"),
        ("b32", "u32", "s32"),
        lambda mask, *rest: mask.builder.call_helper("fns", _find_nth_set_bit, mask, *rest),
    )


def _parse_extract(parser: FormParser) -> Form:
    type_name = parser.require(*INTEGER_TYPES)
    is_signed = is_signed_type(type_name)

    def compute(a: Value, start: Value, length: Value) -> Value:
        shifted = shift_unbounded("ashr" if is_signed else "lshr", a, _mask_count(start, 0xFF))
        return _extend_field(shifted, _mask_count(length, 0xFF), is_signed)

    return create_form(type_name, (type_name, "u32", "u32"), compute)


def _parse_insert(parser: FormParser) -> Form:
    type_name = parser.require(*BIT_TYPES)

    def compute(field: Value, base: Value, start: Value, length: Value) -> Value:
        start, length = _mask_count(start, 0xFF), _mask_count(length, 0xFF)
        mask = shift_unbounded("shl", _create_low_mask(length, base.width), start)
        return base & ~mask | shift_unbounded("shl", field, start) & mask

    return create_form(type_name, (type_name, type_name, "u32", "u32"), compute)


def _take_count_mask(parser: FormParser) -> int:
    return 31 if parser.require("clamp", "wrap") == "wrap" else -1


def _parse_mask(parser: FormParser) -> Form:
    count_mask = _take_count_mask(parser)

    def compute(start: Value, length: Value) -> Value:
        mask = _create_low_mask(_mask_count(length, count_mask), 32)
        return shift_unbounded("shl", mask, _mask_count(start, count_mask))

    return create_form(parser.require("b32"), ("u32", "u32"), compute)


def _parse_extend(parser: FormParser) -> Form:
    type_name, count_mask = parser.require(*WORD_TYPES), _take_count_mask(parser)
    is_signed = is_signed_type(type_name)
    return create_form(
        type_name,
        (type_name, "u32"),
        lambda a, length: _extend_field(a, _mask_count(length, count_mask), is_signed),
    )


def _select_byte(low: Value, high: Value, selectors: Value, index: int) -> Value:
    """Return byte `index` of prmt's result, in the lowest 8 bits."""
    if selectors.constant is not None:
        constant = selectors.constant >> 4 * index
        word, byte_offset = high if constant & 4 else low, 8 * (constant & 3)
        if constant & 8:
            return (word << 24 - byte_offset).shift_right(31, is_signed=True) & 0xFF
        return word >> byte_offset & 0xFF
    selector = selectors >> 4 * index
    word = (selector & 4).compare_with("ne", 0).select_bits(high, low)
    byte = word >> ((selector & 3) << 3) & 0xFF
    return (selector & 8).compare_with("ne", 0).select_bits(-(byte >> 7) & 0xFF, byte)


def _permute_bytes(low: Value, high: Value, selectors: Value) -> Value:
    parts = (_select_byte(low, high, selectors, index) << 8 * index for index in range(4))
    return reduce(operator.or_, parts)


def _parse_permute(parser: FormParser) -> Form:
    table = _PERMUTATION_MODES.get(parser.take(*_PERMUTATION_MODES))

    def compute(low: Value, high: Value, control: Value) -> Value:
        selectors = control
        if table:
            row = _mask_count(control, 3)
            selectors = control.coerce_operand(table[row.constant or 0])
            if row.constant is None:
                for index in 1, 2, 3:
                    selectors = row.compare_with("eq", index).select_bits(table[index], selectors)
        if selectors.constant is not None:
            return _permute_bytes(low, high, selectors)
        return low.builder.call_helper("prmt", _permute_bytes, low, high, selectors)

    return create_elementwise_form(parser.require("b32"), 3, compute)


PARSERS: dict[str, ParseForm] = {
    "popc": _parse_population_count,
    "clz": _parse_leading_zeros,
    "brev": _parse_reverse,
    "bfind": _parse_find_highest,
    "fns": _parse_find_nth,
    "bfe": _parse_extract,
    "bfi": _parse_insert,
    "bmsk": _parse_mask,
    "szext": _parse_extend,
    "prmt": _parse_permute,
}
