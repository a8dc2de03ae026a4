"""Builds straight-line LLVM IR as text, on scalars or on vectors of lanes.

Operands are immutable. Each operator or method appends its instructions to the builder's current
`lines`, with the types of the builder's current `lane_count`.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import Self

CANONICAL_NAN = 0x7FFFFFFF  # the only f32 NaN that a GPU's arithmetic produces
_FLOAT_TYPES = {16: "half", 32: "float", 64: "double"}
_STRUCT_FORMATS = {32: "<f", 64: "<d"}

type _Signature = tuple[tuple[bool, int], ...]  # for each parameter: is it a float, and its width


class IrBuilder:
    """Appends instructions to `lines`, and the top-level texts they need to `declarations`.

    With `has_f16c` false, the code has no `half` conversions, which would become calls to the
    compiler's runtime library. On a CPU without FMA it calls the C library's `fma` and `fmaf`.
    """

    __slots__ = ("_name_count", "declarations", "has_f16c", "lane_count", "lines")

    def __init__(self, *, has_f16c: bool = True) -> None:
        self.lane_count = 1
        self.has_f16c = has_f16c
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._name_count = 0

    def create_name(self) -> str:
        self._name_count += 1
        return f"%v{self._name_count}"

    def create_constant(self, bits: int, width: int) -> Value:
        """Return a constant, which is valid for every `lane_count`."""
        return Value(self, "", width, bits & ((1 << width) - 1))

    def create_float(self, number: float, width: int) -> Float:
        bits = int.from_bytes(struct.pack(_STRUCT_FORMATS[width], number), "little")
        return Float(self, "", width, bits)

    def wrap_bits(self, text: str, width: int) -> Value:
        """Wrap an LLVM operand of type iN or <8 x iN>."""
        return Value(self, text, width)

    def get_bits(self, value: Value) -> str:
        """Return the LLVM operand of `value` as iN or <8 x iN>."""
        return value.get_text()

    def get_type(self, element_type: str) -> str:
        return element_type if self.lane_count == 1 else f"<{self.lane_count} x {element_type}>"

    def emit_instruction(self, text: str) -> str:
        """Append an instruction, and return the name of its result."""
        self._name_count += 1
        name = f"%v{self._name_count}"
        self.lines.append(f"{name} = {text}")
        return name

    def call_helper[T: Operand](
        self, name: str, compute: Callable[..., T], first: T, *rest: Operand
    ) -> T:
        """Call `compute` as an internal function, whose result has the type of `first`.

        `compute` may emit labels and allocas. It must be the same object in each call with the
        same `name`, since the definition is cached.
        """
        operands: tuple[Operand, ...] = (first, *rest)
        signature = tuple((isinstance(operand, Float), operand.width) for operand in operands)
        symbol, declarations = _define_helper(
            name, compute, signature, self.lane_count, self.has_f16c
        )
        self.declarations |= declarations
        arguments = ", ".join([operand.get_typed_text() for operand in operands])
        return first.emit_like(f"call {first.get_type()} {symbol}({arguments})")


@cache
def _define_helper(
    name: str,
    compute: Callable[..., Operand],
    signature: _Signature,
    lane_count: int,
    has_f16c: bool,
) -> tuple[str, frozenset[str]]:
    builder = IrBuilder(has_f16c=has_f16c)
    builder.lane_count = lane_count
    operands = [
        (Float if is_float else Value)(builder, builder.create_name(), width)
        for is_float, width in signature
    ]
    symbol = f"@cudagate.{name}.{operands[0].get_suffix()}"
    parameters = ", ".join(operand.get_typed_text() for operand in operands)
    result = compute(*operands).get_typed_text()
    header = f"define internal {operands[0].get_type()} {symbol}({parameters}) nounwind {{"
    definition = "\n".join((header, *builder.lines, f"ret {result}", "}"))
    return symbol, frozenset((definition, *builder.declarations))


class Operand:
    """An LLVM operand. `constant` has its bits if they are known, and is None otherwise."""

    __slots__ = ("_text", "builder", "constant", "width")

    def __init__(
        self, builder: IrBuilder, text: str, width: int, constant: int | None = None
    ) -> None:
        self.builder = builder
        self._text = text
        self.width = width
        self.constant = constant

    def get_type(self) -> str:
        raise NotImplementedError

    def get_text(self) -> str:
        raise NotImplementedError

    def get_typed_text(self) -> str:
        return f"{self.get_type()} {self.get_text()}"

    def get_suffix(self) -> str:
        """Return the type as it is spelled in the name of an intrinsic, such as v8f32."""
        element = f"{'f' if isinstance(self, Float) else 'i'}{self.width}"
        lane_count = self.builder.lane_count
        return element if lane_count == 1 else f"v{lane_count}{element}"

    def emit_like(self, instruction: str) -> Self:
        """Emit an instruction whose result has the type of this operand."""
        return type(self)(self.builder, self.builder.emit_instruction(instruction), self.width)

    def call_intrinsic(self, name: str, *rest: Self, flag: str = "") -> Self:
        """Call llvm.`name` on this operand and `rest`. `flag` is a final i1 argument."""
        type_name, symbol = self.get_type(), f"@llvm.{name}.{self.get_suffix()}"
        types = ", ".join([type_name] * (1 + len(rest))) + (", i1" if flag else "")
        self.builder.declarations.add(f"declare {type_name} {symbol}({types})")
        arguments = ", ".join([operand.get_typed_text() for operand in (self, *rest)])
        return self.emit_like(f"call {type_name} {symbol}({arguments}{flag and f', i1 {flag}'})")

    def cast_to[T: Operand](self, opcode: str, kind: type[T], width: int) -> T:
        """Emit an LLVM cast, such as sitofp, to `kind` of `width` bits."""
        result = kind(self.builder, "", width)
        instruction = f"{opcode} {self.get_typed_text()} to {result.get_type()}"
        result._text = self.builder.emit_instruction(instruction)
        return result


class Value(Operand):
    """The bits of a PTX value. Operators are LLVM's integer instructions; `>>` is logical.

    If `source` is set, the value is that floating-point result. It becomes bits, with the canonical
    NaN for f32, only where the bits are read. If `is_flushed`, it is known not to be subnormal.
    """

    __slots__ = ("is_flushed", "source")

    def __init__(
        self,
        builder: IrBuilder,
        text: str,
        width: int,
        constant: int | None = None,
        source: Float | None = None,
        is_flushed: bool = False,
    ) -> None:
        self.builder = builder
        self._text = text
        self.width = width
        self.constant = constant
        self.source = source
        self.is_flushed = is_flushed

    def get_type(self) -> str:
        lane_count = self.builder.lane_count
        return f"i{self.width}" if lane_count == 1 else f"<{lane_count} x i{self.width}>"

    def get_text(self) -> str:
        if self._text:
            return self._text
        if (source := self.source) is not None:
            if self.width == 32:
                canonical = Float(self.builder, "", 32, CANONICAL_NAN)
                source = source.test_nan().select_float(canonical, source)
            return source.to_raw_bits().get_text()
        if self.builder.lane_count == 1:
            return str(self.constant)
        return f"splat (i{self.width} {self.constant})"

    def coerce_operand(self, other: Value | int) -> Value:
        return self.builder.create_constant(other, self.width) if isinstance(other, int) else other

    def apply_binary(self, opcode: str, other: Value | int) -> Value:
        right = self.coerce_operand(other).get_text()
        instruction = f"{opcode} {self.get_type()} {self.get_text()}, {right}"
        return Value(self.builder, self.builder.emit_instruction(instruction), self.width)

    def __add__(self, other: Value | int) -> Value:
        return self.apply_binary("add", other)

    def __sub__(self, other: Value | int) -> Value:
        return self.apply_binary("sub", other)

    def __rsub__(self, other: int) -> Value:
        return self.coerce_operand(other) - self

    def __mul__(self, other: Value | int) -> Value:
        return self.apply_binary("mul", other)

    def __and__(self, other: Value | int) -> Value:
        return self.apply_binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.apply_binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.apply_binary("xor", other)

    def __lshift__(self, count: Value | int) -> Value:
        """The result is poison unless `count` is less than the width, as for every shift here."""
        return self.apply_binary("shl", count) if count else self

    def __rshift__(self, count: Value | int) -> Value:
        return self.apply_binary("lshr", count) if count else self

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return 0 - self

    def shift_right(self, count: Value | int, is_signed: bool) -> Value:
        return self.apply_binary("ashr" if is_signed else "lshr", count) if count else self

    def compare_with(self, condition: str, other: Value | int) -> Value:
        """Return the predicate of an icmp `condition`, such as slt."""
        right = self.coerce_operand(other).get_text()
        instruction = f"icmp {condition} {self.get_type()} {self.get_text()}, {right}"
        return Value(self.builder, self.builder.emit_instruction(instruction), 1)

    def apply_intrinsic(self, name: str, other: Value | int) -> Value:
        return self.call_intrinsic(name, self.coerce_operand(other))

    def resize_to(self, width: int, is_signed: bool = False) -> Value:
        """Truncate or extend to `width` bits."""
        if width == self.width:
            return self
        if (bits := self.constant) is not None:
            sign = bits >> (self.width - 1) << self.width if is_signed else 0
            return self.builder.create_constant(bits - sign, width)
        opcode = "trunc" if width < self.width else "sext" if is_signed else "zext"
        return self.cast_to(opcode, Value, width)

    def select_bits(self, if_true: Value | int, if_false: Value | int) -> Value:
        """Select by this predicate. At least one alternative must be a Value."""
        typed = if_false if isinstance(if_true, int) else if_true
        assert isinstance(typed, Value)
        return self._select(typed.coerce_operand(if_true), typed.coerce_operand(if_false))

    def select_float(self, if_true: Float | float, if_false: Float | float) -> Float:
        """Select by this predicate. At least one alternative must be a Float."""
        typed = if_true if isinstance(if_true, Float) else if_false
        assert isinstance(typed, Float)
        return self._select(typed.coerce_operand(if_true), typed.coerce_operand(if_false))

    def _select[T: Operand](self, if_true: T, if_false: T) -> T:
        alternatives = f"{if_true.get_typed_text()}, {if_false.get_typed_text()}"
        return if_true.emit_like(f"select {self.get_typed_text()}, {alternatives}")

    def to_float(self) -> Float:
        """Reinterpret as a float. The payload of an f32 NaN is unspecified."""
        if self.source is not None:
            return self.source
        if self.constant is not None:
            return Float(self.builder, "", self.width, self.constant)
        return self.cast_to("bitcast", Float, self.width)


class Float(Operand):
    """A floating-point operand. Operators round to nearest even."""

    __slots__ = ()

    def get_type(self) -> str:
        return self.builder.get_type(_FLOAT_TYPES[self.width])

    def get_text(self) -> str:
        if self._text:
            return self._text
        element_type = _FLOAT_TYPES[self.width]
        scalar = f"bitcast (i{self.width} {self.constant} to {element_type})"
        return scalar if self.builder.lane_count == 1 else f"splat ({element_type} {scalar})"

    def get_number(self) -> float | None:
        """Return the number that a constant represents, or None if this is not a constant."""
        if self.constant is None:
            return None
        data = self.constant.to_bytes(self.width // 8, "little")
        return float(struct.unpack(_STRUCT_FORMATS[self.width], data)[0])

    def coerce_operand(self, other: Float | float) -> Float:
        return other if isinstance(other, Float) else self.builder.create_float(other, self.width)

    def apply_binary(self, opcode: str, other: Float | float) -> Float:
        right = self.coerce_operand(other).get_text()
        instruction = f"{opcode} {self.get_type()} {self.get_text()}, {right}"
        return Float(self.builder, self.builder.emit_instruction(instruction), self.width)

    def __add__(self, other: Float | float) -> Float:
        return self.apply_binary("fadd", other)

    def __sub__(self, other: Float | float) -> Float:
        return self.apply_binary("fsub", other)

    def __mul__(self, other: Float | float) -> Float:
        return self.apply_binary("fmul", other)

    def __truediv__(self, other: Float | float) -> Float:
        return self.apply_binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Float:
        return self.coerce_operand(other) / self

    def __neg__(self) -> Float:
        return self.emit_like(f"fneg {self.get_typed_text()}")

    def __abs__(self) -> Float:
        return self.call_intrinsic("fabs")

    def multiply_add(self, factor: Float | float, addend: Float | float) -> Float:
        return self.call_intrinsic("fma", self.coerce_operand(factor), self.coerce_operand(addend))

    def compare_with(self, condition: str, other: Float | float) -> Value:
        """Return the predicate of an fcmp `condition`, such as olt."""
        right = self.coerce_operand(other).get_text()
        instruction = f"fcmp {condition} {self.get_type()} {self.get_text()}, {right}"
        return Value(self.builder, self.builder.emit_instruction(instruction), 1)

    def test_nan(self) -> Value:
        return self.compare_with("uno", self)

    def resize_to(self, width: int) -> Float:
        if width == self.width:
            return self
        return self.cast_to("fpext" if width > self.width else "fptrunc", Float, width)

    def to_raw_bits(self) -> Value:
        """Reinterpret as bits, with whichever NaN the host produced."""
        if self.constant is not None:
            return Value(self.builder, "", self.width, self.constant)
        return self.cast_to("bitcast", Value, self.width)

    def to_value(self, is_flushed: bool = False) -> Value:
        """Return this as the result of an arithmetic instruction. Emits nothing."""
        return Value(self.builder, "", self.width, None, self, is_flushed)
