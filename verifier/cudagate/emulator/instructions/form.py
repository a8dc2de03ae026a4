"""An instruction form, which is an opcode with its modifiers, and the parser of the modifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudagate.emulator.codegen.builder import IrBuilder, Value
from cudagate.emulator.instructions.modifiers import Modifiers

BIT_TYPES = ("b16", "b32", "b64")
INTEGER_TYPES = ("u16", "u32", "u64", "s16", "s32", "s64")
FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
WORD_TYPES = ("u32", "s32")
TYPE_WIDTHS = {
    **{f"{kind}{width}": width for kind in "bus" for width in (8, 16, 32, 64)},
    "pred": 1,
    "e2m1x2": 8,
    "f64": 64,
    "f32x2": 64,
    "b128": 128,
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), 32),
}

type Compute = Callable[..., Value]


@dataclass(frozen=True, slots=True)
class Form:
    """The types and the semantics of an instruction. `emit` is defined for all operand values.

    The carry flag is the last operand if `reads_carry`, and the last result if `writes_carry`.
    """

    result_types: tuple[str, ...]
    operand_types: tuple[str, ...]
    emit: Callable[[IrBuilder, Sequence[Value]], Sequence[Value]]
    reads_carry: bool = False
    writes_carry: bool = False


class FormParser(Modifiers):
    """Consumes an instruction's modifiers. The registry rejects the form if any is left over."""

    def __init__(
        self,
        opcode: str,
        modifiers: tuple[str, ...],
        operand_count: int,
        selectors: tuple[str, ...],
    ) -> None:
        super().__init__(opcode, modifiers)
        self.operand_count = operand_count
        self.selectors = selectors

    def take_flag(self, name: str) -> bool:
        return bool(self.take(name))

    def take_selectors(self) -> tuple[str, ...]:
        """Remove and return the selectors, one for each operand."""
        selectors, self.selectors = self.selectors or ("",) * self.operand_count, ()
        if len(selectors) != self.operand_count:
            raise self.create_error()
        return selectors


type ParseForm = Callable[[FormParser], Form]


def get_type_width(name: str) -> int:
    return TYPE_WIDTHS[name]


def is_signed_type(name: str) -> bool:
    return name[0] == "s"


def create_form(result_type: str, operand_types: Sequence[str], compute: Compute) -> Form:
    """Return a form with one result, `compute(*operands)`."""
    return Form((result_type,), tuple(operand_types), lambda _, operands: (compute(*operands),))


def split_pair(value: Value) -> tuple[Value, Value]:
    """Return the low and the high half of a packed value."""
    if value.source is not None:
        value = value.builder.wrap_bits(value.get_text(), value.width)
    width = value.width // 2
    return value.resize_to(width), (value >> width).resize_to(width)


def join_pair(low: Value, high: Value) -> Value:
    width = 2 * low.width
    return low.resize_to(width) | high.resize_to(width) << low.width


def create_elementwise_form(type_name: str, operand_count: int, compute: Compute) -> Form:
    """Return a form on one type. If the type is packed, `compute` is applied to each half."""

    def compute_pair(*operands: Value) -> Value:
        lows, highs = zip(*map(split_pair, operands), strict=True)
        return join_pair(compute(*lows), compute(*highs))

    is_packed = type_name.endswith("x2")
    return create_form(
        type_name, [type_name] * operand_count, compute_pair if is_packed else compute
    )
