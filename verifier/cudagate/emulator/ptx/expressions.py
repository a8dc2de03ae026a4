"""Parses operands and constant expressions."""

import ast
import operator
import re
import struct
from collections.abc import Callable
from functools import lru_cache

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.ptx.syntax import (
    Address,
    Expression,
    FloatLiteral,
    Group,
    IntegerLiteral,
    Name,
)

IDENTIFIER = r"[A-Za-z_$%][A-Za-z0-9_$]*"

_NAME = re.compile(rf"([!-]?)\s*({IDENTIFIER})(?:\.(\w+))?\s*(?:([-+].*)|\[(\d+)\])?", re.DOTALL)
_HEX_FLOAT = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL_FLOAT = re.compile(r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_INTEGER_LITERAL = re.compile(r"\b(?:0([0-7]+)|(0[xXbB][0-9a-fA-F]+|\d+))U?\b")
_INTEGER_EXPRESSION = re.compile(rf"(?>{_INTEGER_LITERAL.pattern}|[-+*/%<>&|^~()\s])+", re.ASCII)
_LIST_ITEM = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,])+")
_MAX_EXPRESSION_LENGTH = 400
_UNARY_OPERATORS: dict[type, Callable[[int], int]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
_BINARY_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: operator.mod,
    ast.LShift: lambda a, b: a << (b & 63),
    ast.RShift: lambda a, b: a >> (b & 63),
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def parse_operands(text: str) -> tuple[Expression, ...]:
    """Parse a comma-separated list."""
    return tuple(parse_operand(item.strip()) for item in _LIST_ITEM.findall(text.strip()))


@lru_cache(maxsize=1 << 16)
def parse_operand(text: str) -> Expression:
    if text == "WARP_SZ":
        return IntegerLiteral(32)
    if "|" not in text and (match := _NAME.fullmatch(text)):
        prefix, name, suffix, offset, index = match.groups()
        if index is None:
            return Name(name, prefix, suffix or "", evaluate_integer(offset) if offset else 0)
    if len(text) > 2 * _MAX_EXPRESSION_LENGTH and text.count("(") + text.count("{") > 100:
        raise InvalidPtxError(f"the operand `{text[:40]}…` is nested too deeply")
    brackets = text[:1] + text[-1:]
    if brackets == "[]" and text.count("[") == 1:
        base, *arguments = parse_operands(text[1:-1]) or (None,)
        if isinstance(base, Name | IntegerLiteral):
            return Address(base, tuple(arguments))
    elif brackets == "{}" and text.count("{") == 1:
        return Group("{", parse_operands(text[1:-1]))
    elif brackets == "()" and text.count("(") == 1 and not re.search(r"[-+*<|&]", text):
        return Group("(", parse_operands(text[1:-1]))
    elif text.count("|") == 1 and not text[0].isdigit() and text[0] != "(":
        return Group("|", tuple(parse_operand(part.strip()) for part in text.split("|")))
    return parse_number(text)


def parse_number(text: str) -> IntegerLiteral | FloatLiteral:
    if match := _HEX_FLOAT.fullmatch(text):
        width = 32 if match[2] else 64
        return FloatLiteral(int(match[2] or match[3], 16) ^ bool(match[1]) << width - 1, width)
    if _DECIMAL_FLOAT.fullmatch(text):
        return FloatLiteral(int.from_bytes(struct.pack(">d", float(text))), 64)
    return IntegerLiteral(evaluate_integer(text))


def evaluate_integer(text: str) -> int:
    """Evaluate a constant expression, such as `0x10` or `+4*(1<<3)`."""
    if len(text) <= _MAX_EXPRESSION_LENGTH and _INTEGER_EXPRESSION.fullmatch(text):
        if text.isdecimal() and (text[0] != "0" or text == "0"):
            return int(text)
        source = _INTEGER_LITERAL.sub(lambda match: match[2] or f"0o{match[1]}", text)
        try:
            return _evaluate_node(ast.parse(" ".join(source.split()), mode="eval").body)
        except SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError:
            pass
    raise InvalidPtxError(f"expected an operand or an integer constant, got `{text[:80]}`")


def _evaluate_node(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op, operand):
            return _UNARY_OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right):
            return _BINARY_OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
    raise ValueError(node)


def encode_number(number: IntegerLiteral | FloatLiteral, type_name: str, width: int) -> int:
    """Return the bits of `number` as an operand of type `type_name`, which has `width` bits."""
    if isinstance(number, FloatLiteral):
        if number.width == width:
            return number.bits
        data = number.bits.to_bytes(number.width // 8)
        (value,) = struct.unpack(">f" if number.width == 32 else ">d", data)
    elif type_name in ("f32", "f64") and number.value:
        value = number.value
    else:
        return int(number.value != 0) if width == 1 else number.value % (1 << width)
    try:
        return int.from_bytes(struct.pack({16: ">e", 32: ">f", 64: ">d"}[width], value))
    except KeyError, OverflowError, struct.error:
        raise InvalidPtxError(f"the constant {value} does not fit type .{type_name}") from None
