"""Formats the IR as text, for `python -m cudagate.emulator.compiler` and for tests."""

from collections.abc import Iterable, Iterator

from cudagate.emulator.ir.model import (
    Access,
    Call,
    Compute,
    Constant,
    Instruction,
    Kernel,
    Operand,
    Register,
    Terminator,
)


def format_kernel(kernel: Kernel) -> str:
    return "\n".join(_iter_lines(kernel)) + "\n"


def _iter_lines(kernel: Kernel) -> Iterator[str]:
    yield f"kernel {kernel.name}"
    for space, arrays in ("shared", kernel.shared_arrays), ("local", kernel.local_arrays):
        yield from (f"  {space} {array.name}[{array.size}]" for array in arrays if array.size)
    for block in kernel.blocks:
        yield f"{block.name}:"
        yield from (f"  {format_instruction(item)}" for item in block.iter_instructions())
        yield f"  {_format_terminator(block.terminator)}"


def format_instruction(instruction: Instruction) -> str:
    assignment = f"{_format_operands(instruction.results)} = " if instruction.results else ""
    operands = _format_operands(instruction.operands)
    if isinstance(instruction, Compute):
        return f"{assignment}{instruction.mnemonic} {operands}  ; {instruction.location}"
    if not isinstance(instruction, Call):
        return f"{assignment}{instruction.operator.value} {operands}"
    details = [
        *([_format_access(instruction.access)] if instruction.access else []),
        *map(str, instruction.immediates),
        *([repr(instruction.text)] if instruction.text else []),
        *(str(flag.name).lower() for flag in instruction.flags),
        *([f"if {_format_operand(instruction.guard)}"] if instruction.guard else []),
    ]
    call = " ".join((f"{instruction.function}({operands})", *details))
    return f"{assignment}{call}  ; {instruction.location}"


def _format_access(access: Access) -> str:
    semantics = f".{access.ordering.name}.{access.scope.name}" if access.ordering else ""
    extent = f"{access.element_count}x{access.element_size}{access.offset:+}"
    return f"[{access.space.name}{semantics} {extent}]".lower()


def _format_terminator(terminator: Terminator) -> str:
    successors = ", ".join(block.name for block in terminator.successors)
    if terminator.selector:
        return f"branch {_format_operand(terminator.selector)}: {successors}"
    return f"jump {successors}" if successors else "exit"


def _format_operands(operands: Iterable[Operand]) -> str:
    return ", ".join(map(_format_operand, operands))


def _format_operand(operand: Operand) -> str:
    if isinstance(operand, Register):
        return f"{operand.name}:{operand.width}"
    if isinstance(operand, Constant):
        return f"{operand.bits:#x}"
    return f"launch[{operand.offset}]:{operand.width}"
