"""Lowers branches, returns and traps."""

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Call, Terminator
from cudagate.emulator.lowering.calls import lower_call
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.ptx.syntax import BranchTargets, Instruction, Name

_TRAP_MESSAGES = {"trap": "the kernel executed a trap", "brkpt": "the kernel hit a breakpoint"}


def lower_jump(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    """Lower `bra`, `ret` or `exit`, with its guard."""
    modifiers.discard("uni")
    emitter = context.emitter
    operands = get_operands(instruction, int(instruction.opcode == "bra"))
    if operands:
        target = context.get_label(operands[0])
    elif instruction.opcode == "ret":
        target = context.instance.exit
    else:
        target = emitter.create_block("exit")
    if guard := instruction.guard:
        next_block = emitter.create_block("next")
        successors = [next_block, target] if guard.prefix else [target, next_block]
        condition = emitter.resize_lanes(context.read(Name(guard.name), "pred"), 1)
        emitter.terminate(Terminator(successors, condition), next_block)
    else:
        emitter.terminate(Terminator([target]))


def _lower_indexed_branch(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.require("idx")
    modifiers.discard("uni")
    index, table_name = get_operands(instruction, 2)
    table = context.find_symbol(table_name.name) if isinstance(table_name, Name) else None
    if not isinstance(table, BranchTargets):
        raise InvalidPtxError("expected a .branchtargets list in brx.idx")
    targets = [context.get_label(Name(label)) for label in table.labels]
    context.emitter.terminate(Terminator(targets, context.read_lanes(index, "u32")))


def _lower_trap(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    message = _TRAP_MESSAGES[instruction.opcode]
    context.emitter.call(Call("trap", [], [], instruction.location, text=message))
    context.emitter.terminate(Terminator())


def _lower_scheduling_hint(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    """These do nothing: polling loops yield, grids do not overlap, registers are unlimited."""
    modifiers.discard("u32", "wait", "launch_dependents", "inc", "dec", "sync", "aligned")


LOWERINGS: dict[str, Lowering] = {
    "brx": _lower_indexed_branch,
    "call": lower_call,
    **dict.fromkeys(_TRAP_MESSAGES, _lower_trap),
    **dict.fromkeys(("nanosleep", "griddepcontrol", "setmaxnreg"), _lower_scheduling_hint),
}
