"""Appends IR to a kernel's current block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count

from cudagate.emulator.instructions.registry import Form, get_form, get_type_width
from cudagate.emulator.ir.model import (
    UNKNOWN_LOCATION,
    Block,
    Call,
    Compute,
    Constant,
    Operand,
    Register,
    Terminator,
)
from cudagate.emulator.ptx.syntax import SourceLocation


@cache
def get_copy_form(type_name: str) -> Form:
    """Return a copy, which truncates to `type_name` and then extends by that type's sign."""
    return Form(
        result_types=(type_name,),
        operand_types=(type_name,),
        emit=lambda builder, operands: operands,
    )


def _get_bits_type(width: int) -> str:
    return "pred" if width == 1 else f"b{width}"


def create_copy(result: Register, operand: Operand, location: SourceLocation) -> Compute:
    type_name = _get_bits_type(result.width)
    return Compute(f"mov.{type_name}", get_copy_form(type_name), [result], [operand], location)


def get_lane_width(width: int) -> int:
    """Return the bits that each lane of a register occupies in a warp's frame."""
    return 1 if width == 1 else 64 if width > 32 else 32


class Emitter:
    def __init__(self) -> None:
        self._numbers = count()
        self.block = self.create_block("entry")
        self.location = UNKNOWN_LOCATION
        self.guard: Operand | None = None  # of the PTX instruction that is being lowered

    def create_block(self, name: str) -> Block:
        return Block(f"{name}.{next(self._numbers)}")

    def create_temporary(self, width: int) -> Register:
        return Register(f"%t{next(self._numbers)}", width)

    def compute(self, mnemonic: str, *operands: Operand | int) -> Register:
        """Apply a PTX instruction to `operands`, and return a temporary with its first result."""
        opcode, *modifiers = mnemonic.split(".")
        form = get_form(opcode, tuple(modifiers), len(operands) + 1)
        results = [self.create_temporary(get_type_width(form.result_types[0]))]
        values = [
            Constant(item % 2**64, 64) if isinstance(item, int) else item for item in operands
        ]
        self.block.instructions.append(Compute(mnemonic, form, results, values, self.location))
        return results[0]

    def assign(
        self, mnemonic: str, form: Form, results: Sequence[Register], operands: Sequence[Operand]
    ) -> None:
        """Assign the results of `form` in the lanes where the current guard is true."""
        targets = [self.create_temporary(item.width) if self.guard else item for item in results]
        self.block.instructions.append(Compute(mnemonic, form, targets, [*operands], self.location))
        if not self.guard:
            return
        for result, target in zip(results, targets, strict=True):
            type_name = f"b{max(32, result.width)}"
            select = get_form("selp", (type_name,), 4)
            choices = [target, result, self.guard]
            self.block.instructions.append(
                Compute(f"selp.{type_name}", select, [result], choices, self.location)
            )

    def copy(self, result: Register, operand: Operand, type_name: str = "") -> None:
        type_name = type_name or _get_bits_type(result.width)
        self.assign(f"mov.{type_name}", get_copy_form(type_name), [result], [operand])

    def resize_lanes(self, operand: Operand, width: int) -> Operand:
        """Return `operand` in the layout in which a call expects a value of `width` bits."""
        if isinstance(operand, Constant):
            return Constant(operand.bits % (1 << width), width)
        if operand.width >= width and get_lane_width(operand.width) == get_lane_width(width):
            return operand
        result = self.create_temporary(width)
        self.block.instructions.append(create_copy(result, operand, self.location))
        return result

    def call(self, call: Call) -> None:
        call.guard = call.guard or self.guard
        self.block.instructions.append(call)

    def wait(self, call: Call) -> None:
        """Append a call that may suspend the lanes."""
        next_block = self.create_block(call.function)
        self.terminate(Terminator([next_block], wait=call), next_block)

    def terminate(self, terminator: Terminator, next_block: Block | None = None) -> None:
        terminator.location = self.location
        self.block.terminator = terminator
        self.block = next_block or self.create_block("unreachable")

    def continue_at(self, block: Block) -> None:
        self.terminate(Terminator([block]), block)

    @contextmanager
    def branch_if(self, condition: Operand | None) -> Iterator[None]:
        """Put the instructions of the `with` body in blocks that only some lanes execute."""
        if condition is None:
            yield
            return
        body, end = self.create_block("then"), self.create_block("end")
        self.terminate(Terminator([body, end], condition), body)
        self.guard = None
        try:
            yield
        finally:
            self.continue_at(end)
