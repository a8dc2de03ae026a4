"""Instructions on the bytes and half-words of 32-bit registers: video and dot products."""

import re
from collections.abc import Callable

from cudagate.emulator.codegen.builder import Value
from cudagate.emulator.instructions.comparisons import SIGNED_CONDITIONS
from cudagate.emulator.instructions.form import (
    WORD_TYPES,
    Form,
    FormParser,
    ParseForm,
    create_form,
    is_signed_type,
)
from cudagate.emulator.instructions.integers import clamp_integer, get_integer_range

# The bit offset and the width of each part that a scalar video instruction can select.
_PARTS = {"": (0, 32), "h0": (0, 16), "h1": (16, 16), **{f"b{i}": (8 * i, 8) for i in range(4)}}

type _Operation = Callable[[Value, Value], Value]


def _compute_average(a: Value, b: Value) -> Value:
    total = a + b
    return (total + total.compare_with("sge", 0).resize_to(a.width)).shift_right(1, is_signed=True)


# The operands are signed, and wide enough that no operation overflows.
_OPERATIONS: dict[str, _Operation] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "absdiff": lambda a, b: (a - b).call_intrinsic("abs", flag="false"),
    "min": lambda a, b: a.apply_intrinsic("smin", b),
    "max": lambda a, b: a.apply_intrinsic("smax", b),
    "avrg": _compute_average,
}


def _extract_part(word: Value, type_name: str, offset: int, width: int) -> Value:
    return (word << 32 - offset - width).shift_right(32 - width, is_signed_type(type_name))


def _extract_wide(word: Value, type_name: str, part: tuple[int, int], width: int) -> Value:
    return _extract_part(word, type_name, *part).resize_to(width, is_signed_type(type_name))


def _insert_part(word: Value, part: Value, offset: int, width: int) -> Value:
    mask = (1 << width) - 1 << offset
    return word & ~mask | part << offset & mask


def _get_part(parser: FormParser, selector: str) -> tuple[int, int]:
    if selector not in _PARTS:
        raise parser.create_error()
    return _PARTS[selector]


def _take_types(parser: FormParser) -> tuple[str, str, str]:
    """Return the types of d, a and b. The result of a comparison is unsigned."""
    is_comparison = parser.opcode.startswith("vset")
    result_type = "u32" if is_comparison else parser.require(*WORD_TYPES)
    return result_type, parser.require(*WORD_TYPES), parser.require(*WORD_TYPES)


def _take_operation(parser: FormParser) -> _Operation:
    name = parser.opcode[1:].rstrip("24")
    if name == "set":
        condition = SIGNED_CONDITIONS[parser.require(*SIGNED_CONDITIONS)]
        return lambda a, b: a.compare_with(condition, b).resize_to(a.width)
    if name in ("shl", "shr"):
        opcode = "shl" if name == "shl" else "ashr"
        if parser.require("clamp", "wrap") == "wrap":
            return lambda a, b: a.apply_binary(opcode, b & 31)
        return lambda a, b: a.apply_binary(opcode, b.apply_intrinsic("umin", 32))
    return _OPERATIONS[name]


def _parse_scalar(parser: FormParser) -> Form:
    result_type, a_type, b_type = _take_types(parser)
    operation, saturates = _take_operation(parser), parser.take_flag("sat")
    secondary = _OPERATIONS.get(parser.take("add", "min", "max"))
    selectors = parser.take_selectors()
    if len(selectors) < 3 or any(selectors[3:]) or (secondary and selectors[0]):
        raise parser.create_error()
    result_part, a_part, b_part = (_get_part(parser, selector) for selector in selectors[:3])
    is_signed = is_signed_type(result_type)
    width = 128 if parser.opcode == "vshl" and (saturates or secondary) else 64

    def compute(a: Value, b: Value, c: Value | None = None) -> Value:
        a, b = _extract_wide(a, a_type, a_part, width), _extract_wide(b, b_type, b_part, width)
        result = operation(a, b)
        if saturates:
            result = clamp_integer(result, True, *get_integer_range(result_part[1], is_signed))
        if c is None:
            return result.resize_to(32)
        if secondary:
            return secondary(result, c.resize_to(width, is_signed)).resize_to(32)
        return _insert_part(c, result.resize_to(32), *result_part)

    third_type = (result_type,) if secondary or selectors[0] else ()
    return create_form(result_type, (a_type, b_type, *third_type), compute)


def _parse_multiply_add(parser: FormParser) -> Form:
    result_type, a_type, b_type = _take_types(parser)
    adds_one, saturates = parser.take_flag("po"), parser.take_flag("sat")
    shift = int(parser.take("shr7", "shr15")[3:] or 0)
    selectors = parser.take_selectors()
    if len(selectors) != 4 or selectors[0] or selectors[3] not in ("", "-"):
        raise parser.create_error()
    a_part, b_part = (_get_part(parser, selector.removeprefix("-")) for selector in selectors[1:3])
    negates_product = selectors[1].startswith("-") != selectors[2].startswith("-")
    negates_addend = selectors[3] == "-"
    is_signed = "s32" in (a_type, b_type) or negates_product or negates_addend

    def compute(a: Value, b: Value, c: Value) -> Value:
        product = _extract_wide(a, a_type, a_part, 128) * _extract_wide(b, b_type, b_part, 128)
        addend = c.resize_to(128, is_signed)
        total = (-product if negates_product else product) + (-addend if negates_addend else addend)
        result = (total + int(adds_one)).shift_right(shift, is_signed=True)
        if saturates:
            result = clamp_integer(result, True, *get_integer_range(32, is_signed))
        return result.resize_to(32)

    return create_form(result_type, (a_type, b_type, result_type), compute)


def _parse_indices(parser: FormParser, selector: str, pattern: str, default: range) -> list[int]:
    """Return the element indices of a selector such as b3210, starting with its last digit."""
    if selector and not re.fullmatch(pattern, selector):
        raise parser.create_error()
    return [int(digit) for digit in reversed(selector[1:])] or list(default)


def _parse_simd(parser: FormParser) -> Form:
    result_type, a_type, b_type = _take_types(parser)
    operation, mode = _take_operation(parser), parser.take("sat", "add")
    count = int(parser.opcode[-1])
    width = 32 // count
    selectors = parser.take_selectors()
    if len(selectors) != 4 or selectors[3]:
        raise parser.create_error()
    mask_pattern, pattern = ("h[01]+", "h[0-3]{2}") if count == 2 else ("b[0-3]+", "b[0-7]{4}")
    written_indices = sorted(set(_parse_indices(parser, selectors[0], mask_pattern, range(count))))
    a_indices = _parse_indices(parser, selectors[1], pattern, range(count))
    b_indices = _parse_indices(parser, selectors[2], pattern, range(count, 2 * count))
    limits = get_integer_range(width, is_signed_type(result_type))

    def compute(a: Value, b: Value, c: Value) -> Value:
        def get_element(index: int, type_name: str) -> Value:
            return _extract_part(a if index < count else b, type_name, index % count * width, width)

        for index in written_indices:
            element = operation(
                get_element(a_indices[index], a_type), get_element(b_indices[index], b_type)
            )
            if mode == "sat":
                element = clamp_integer(element, True, *limits)
            c = c + element if mode == "add" else _insert_part(c, element, index * width, width)
        return c

    return create_form(result_type, (a_type, b_type, result_type), compute)


def _parse_dot_product(parser: FormParser) -> Form:
    a_type, b_type = parser.require(*WORD_TYPES), parser.require(*WORD_TYPES)
    count = 4 if parser.opcode == "dp4a" else 2
    b_offset = 16 if count == 2 and parser.require("lo", "hi") == "hi" else 0
    width = 32 // count
    result_type = "s32" if "s32" in (a_type, b_type) else "u32"

    def compute(a: Value, b: Value, c: Value) -> Value:
        for index in range(count):
            a_part = _extract_part(a, a_type, index * width, width)
            c += a_part * _extract_part(b, b_type, b_offset + 8 * index, 8)
        return c

    return create_form(result_type, (a_type, b_type, result_type), compute)


_SCALAR_OPCODES = ("vadd", "vsub", "vabsdiff", "vmin", "vmax", "vshl", "vshr", "vset")
PARSERS: dict[str, ParseForm] = {
    **dict.fromkeys(_SCALAR_OPCODES, _parse_scalar),
    **{f"v{name}{count}": _parse_simd for name in (*_OPERATIONS, "set") for count in (2, 4)},
    "vmad": _parse_multiply_add,
    "dp4a": _parse_dot_product,
    "dp2a": _parse_dot_product,
}
