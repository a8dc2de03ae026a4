"""Lowers `mbarrier`, and the instructions that signal one (native/kernel/memory_barriers.c)."""

from dataclasses import replace
from enum import IntFlag

from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import get_type_width
from cudagate.emulator.ir.model import Access, Call, Constant, Operand, Ordering, Register, Space
from cudagate.emulator.lowering import memory
from cudagate.emulator.lowering.arithmetic import SCALAR_TYPES
from cudagate.emulator.lowering.collectives import get_exact_results
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.lowering.memory import SHARED_SPACES, resolve_address, take_semantics
from cudagate.emulator.ptx.syntax import Expression, Instruction, IntegerLiteral

BARRIER_COMPLETION = "mbarrier::complete_tx::bytes"


class _Update(IntFlag):
    """`enum barrier_update`."""

    ARRIVES = 1
    DROPS_OUT = 2
    EXPECTS_BYTES = 4
    COMPLETES_BYTES = 8
    AWAITS_COPIES = 16


def _emit_barrier_call(
    context: FunctionContext,
    function: str,
    address: Expression,
    access: Access,
    value: Operand,
    results: list[Register],
    update: int = 0,
) -> None:
    emitter = context.emitter
    base, access = resolve_address(context, address, access)
    operands = [base, emitter.resize_lanes(value, 32)]
    emitter.call(Call(function, results, operands, emitter.location, [update], access=access))


def _take_barrier_access(modifiers: Modifiers, default: Ordering) -> Access:
    space = Space.SHARED if modifiers.take(*SHARED_SPACES) else Space.GENERIC
    ordering, scope = take_semantics(modifiers, default)
    modifiers.require("b64")
    return Access(space, element_size=8, ordering=ordering, scope=scope)


def _lower_barrier(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    operation = modifiers.require(
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "expect_tx",
        "complete_tx",
        "test_wait",
        "try_wait",
    )
    if operation.endswith("wait"):
        modifiers.discard("parity")
        access = _take_barrier_access(modifiers, Ordering.ACQUIRE)
        destination, address, state, *_timeout = get_operands(instruction, 3, 4)
        results, phase = get_exact_results(context, [destination], 1), context.read(state, "b32")
        _emit_barrier_call(context, "test_memory_barrier", address, access, phase, results)
        return
    access = _take_barrier_access(modifiers, Ordering.RELEASE)
    function, results, update = "update_memory_barrier", [], _Update(0)
    if operation.startswith("arrive"):
        modifiers.discard("noComplete")
        destination, address, *counts = get_operands(instruction, 2, 3)
        results, update = get_exact_results(context, [destination], 64), _Update.ARRIVES
        update |= _Update.DROPS_OUT * (operation == "arrive_drop")
        update |= _Update.EXPECTS_BYTES * bool(modifiers.take("expect_tx"))
    else:
        address, *counts = get_operands(instruction, 1 if operation == "inval" else 2)
        if operation.endswith("_tx"):
            update = _Update.EXPECTS_BYTES if operation == "expect_tx" else _Update.COMPLETES_BYTES
        else:
            function = "initialize_memory_barrier"
    count = context.read(counts[0] if counts else IntegerLiteral(operation != "inval"), "u32")
    _emit_barrier_call(context, function, address, access, count, results, update)


def lower_copy_arrival(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    """Lower `cp.async.mbarrier.arrive`."""
    modifiers.require("arrive")
    count = Constant(int(bool(modifiers.take("noinc"))), 32)  # else it first adds an arrival
    access = _take_barrier_access(modifiers, Ordering.RELEASE)
    (address,) = get_operands(instruction, 1)
    update = _Update.ARRIVES | _Update.AWAITS_COPIES
    _emit_barrier_call(context, "update_memory_barrier", address, access, count, [], update)


def emit_byte_completion(
    context: FunctionContext, address: Expression, size: Operand, space: Space = Space.SHARED
) -> None:
    access, update = Access(space, ordering=Ordering.RELEASE), _Update.COMPLETES_BYTES
    _emit_barrier_call(context, "update_memory_barrier", address, access, size, [], update)


def _lower_write(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    """Lower `st` or `red`. With `.async`, they signal the mbarrier in their last operand."""
    lower_access = memory.LOWERINGS[instruction.opcode]
    if not (modifiers.take("async") and modifiers.take(BARRIER_COMPLETION)):
        lower_access(context, instruction, modifiers)
        return
    address, value, barrier = get_operands(instruction, 3)
    lower_access(context, replace(instruction, operands=(address, value)), modifiers)
    type_name = next(name for name in instruction.modifiers if name in SCALAR_TYPES)
    size = len(context.get_elements(value)) * get_type_width(type_name) // 8
    space = Space.SHARED if "shared::cluster" in instruction.modifiers else Space.GENERIC
    emit_byte_completion(context, barrier, Constant(size, 32), space)


# These apply the guard to each call, and so need no branch.
LOWERINGS: dict[str, Lowering] = {
    "mbarrier": _lower_barrier,
    **dict.fromkeys(("st", "red"), _lower_write),
}
