"""Comparisons, selection and the scalar move."""

import math
from collections.abc import Callable, Sequence

from cudagate.emulator.codegen.builder import Float, IrBuilder, Value
from cudagate.emulator.instructions.form import (
    BIT_TYPES,
    FLOAT_TYPES,
    INTEGER_TYPES,
    TYPE_WIDTHS,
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
from cudagate.emulator.instructions.formats import decode_float, is_nan_free
from cudagate.emulator.instructions.rounding import MINIMUM_NORMALS

_ORDERINGS = ("lt", "le", "gt", "ge")
SIGNED_CONDITIONS = {"eq": "eq", "ne": "ne", **{name: f"s{name}" for name in _ORDERINGS}}
_UNSIGNED_CONDITIONS = {
    **{name: f"u{name}" for name in _ORDERINGS},
    **dict(zip(("lo", "ls", "hi", "hs"), ("ult", "ule", "ugt", "uge"), strict=True)),
    "eq": "eq",
    "ne": "ne",
}
_FLOAT_CONDITIONS = {
    **{name: f"o{name}" for name in SIGNED_CONDITIONS},
    **{f"{name}u": f"u{name}" for name in SIGNED_CONDITIONS},
    "num": "ord",
    "nan": "uno",
}
_COMPARED_TYPES = (*BIT_TYPES, *INTEGER_TYPES, *FLOAT_TYPES, "f16x2", "bf16x2")
_ENCODINGS_OF_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def _take_comparison(parser: FormParser, type_name: str, may_flush: bool = False) -> Compute:
    """Return the comparison of two elements. `may_flush` allows .ftz for an integer type."""
    element_type = type_name.removesuffix("x2")
    is_float = element_type in FLOAT_TYPES
    flushes = (is_float or may_flush) and parser.take_flag("ftz") and type_name != "f64"
    if is_float:
        condition = _FLOAT_CONDITIONS[parser.require(*_FLOAT_CONDITIONS)]
        return lambda a, b: decode_float(a, element_type, flushes).compare_with(
            condition, decode_float(b, element_type, flushes)
        )
    conditions = SIGNED_CONDITIONS if is_signed_type(type_name) else _UNSIGNED_CONDITIONS
    condition = conditions[parser.require(*conditions)]
    return lambda a, b: a.compare_with(condition, b)


def _compare_elements(compare: Compute, type_name: str, operands: Sequence[Value]) -> list[Value]:
    if type_name.endswith("x2"):
        return list(map(compare, split_pair(operands[0]), split_pair(operands[1]), strict=True))
    return [compare(operands[0], operands[1])]


def _parse_set_predicate(parser: FormParser) -> Form:
    type_name = parser.require(*_COMPARED_TYPES)
    compare = _take_comparison(parser, type_name)
    combiner = parser.take("and", "or", "xor")

    def emit(_: IrBuilder, operands: Sequence[Value]) -> Sequence[Value]:
        results = _compare_elements(compare, type_name, operands)
        if len(results) == 1:
            results.append(~results[0])
        return [p.apply_binary(combiner, operands[2]) for p in results] if combiner else results

    return Form(("pred", "pred"), (type_name, type_name) + ("pred",) * bool(combiner), emit)


def _parse_set(parser: FormParser) -> Form:
    result_type = parser.require(*INTEGER_TYPES, *FLOAT_TYPES, "f16x2", "bf16x2")
    type_name = parser.require(*_COMPARED_TYPES)
    is_packed = type_name.endswith("x2")
    packed_results = ("u32", "s32", type_name)
    if result_type not in packed_results if is_packed else result_type.endswith(("x2", "64")):
        raise parser.create_error()
    compare = _take_comparison(parser, type_name, may_flush=result_type == "f16")
    combiner = parser.take("and", "or", "xor")
    width = 16 if is_packed else get_type_width(result_type)
    true_bits = _ENCODINGS_OF_ONE.get(result_type.removesuffix("x2"), -1)

    def compute(*operands: Value) -> Value:
        results = _compare_elements(compare, type_name, operands)
        if combiner:
            results = [result.apply_binary(combiner, operands[2]) for result in results]
        elements = [result.resize_to(width, is_signed=True) & true_bits for result in results]
        return join_pair(*elements) if is_packed else elements[0]

    return create_form(result_type, (type_name, type_name) + ("pred",) * bool(combiner), compute)


def _select_value(a: Value, b: Value, condition: Value) -> Value:
    """Select, and keep floating-point results as floats where no NaN payload can be lost."""
    if (a.source or b.source) and all(value.source or is_nan_free(value) for value in (a, b)):
        return condition.select_float(a.to_float(), b.to_float()).to_value()
    return condition.select_bits(a, b)


def _parse_select(parser: FormParser) -> Form:
    type_name = parser.require(*TYPE_WIDTHS)
    return create_form(type_name, (type_name, type_name, "pred"), _select_value)


def _parse_select_by_sign(parser: FormParser) -> Form:
    type_name = parser.require(*BIT_TYPES, *INTEGER_TYPES, "f32", "f64")
    sign_type = parser.require("s32", "f32")
    flushes = sign_type == "f32" and parser.take_flag("ftz")

    def compute(a: Value, b: Value, c: Value) -> Value:
        if sign_type == "s32":
            return _select_value(a, b, c.compare_with("sge", 0))
        return _select_value(a, b, decode_float(c, "f32", flushes).compare_with("oge", 0.0))

    return create_form(type_name, (type_name, type_name, sign_type), compute)


def _test_subnormal(x: Float) -> Value:
    return abs(x).compare_with("olt", MINIMUM_NORMALS[x.width]) & x.compare_with("one", 0.0)


def _test_finite(x: Float) -> Value:
    return abs(x).compare_with("olt", math.inf)


_CLASS_TESTS: dict[str, Callable[[Float], Value]] = {
    "finite": _test_finite,
    "infinite": lambda x: abs(x).compare_with("oeq", math.inf),
    "number": lambda x: x.compare_with("ord", x),
    "notanumber": Float.test_nan,
    "normal": lambda x: _test_finite(x) & ~_test_subnormal(x),  # PTX counts zero as normal
    "subnormal": _test_subnormal,
}


def _parse_class_test(parser: FormParser) -> Form:
    test = _CLASS_TESTS[parser.require(*_CLASS_TESTS)]
    type_name = parser.require("f32", "f64")
    return create_form("pred", (type_name,), lambda a: test(a.to_float()))


def _parse_move(parser: FormParser) -> Form:
    type_name = parser.require(*TYPE_WIDTHS)
    return create_form(type_name, (type_name,), lambda a: a)


PARSERS: dict[str, ParseForm] = {
    "setp": _parse_set_predicate,
    "set": _parse_set,
    "selp": _parse_select,
    "slct": _parse_select_by_sign,
    "testp": _parse_class_test,
    "mov": _parse_move,
}
