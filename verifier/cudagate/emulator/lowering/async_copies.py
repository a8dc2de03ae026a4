"""Lowers `cp.async` (native/kernel/async_copies.c)."""

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Call, Space
from cudagate.emulator.lowering.bulk_copies import lower_bulk_copy
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.lowering.memory import resolve_address, take_cache_hints
from cudagate.emulator.lowering.memory_barriers import lower_copy_arrival
from cudagate.emulator.ptx.syntax import Instruction, IntegerLiteral


def _lower_copy(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    emitter, location = context.emitter, instruction.location
    modifiers.require("async")
    if modifiers.take("bulk"):
        lower_bulk_copy(context, instruction, modifiers)
    elif modifiers.take("mbarrier"):
        lower_copy_arrival(context, instruction, modifiers)
    elif step := modifiers.take("commit_group", "wait_group", "wait_all"):
        operands = get_operands(instruction, int(step == "wait_group"))
        if step != "wait_group":
            emitter.call(Call("commit_copies", [], [], location))
        if step != "commit_group":
            kept_count = context.read_lanes(operands[0] if operands else IntegerLiteral(0), "u32")
            emitter.call(Call("wait_for_copies", [], [kept_count], location))
    else:
        _lower_small_copy(context, take_cache_hints(instruction, modifiers), modifiers)


def _lower_small_copy(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    emitter = context.emitter
    modifiers.require("shared", "shared::cta")
    modifiers.require("global")
    modifiers.require_empty()
    destination, source, size, *limit = get_operands(instruction, 3, 4)
    if not isinstance(size, IntegerLiteral) or size.value not in (4, 8, 16):
        raise InvalidPtxError("expected a cp.async of 4, 8 or 16 bytes")
    source_size = context.read(limit[0] if limit else size, "u32")
    if source_size.width == 1:  # the `ignore-src` predicate
        source_size = emitter.compute("selp.u32", 0, size.value, source_size)
    target, access = resolve_address(context, destination, Access(Space.SHARED, 0, size.value))
    origin, source_access = resolve_address(context, source, Access(Space.GLOBAL))
    operands, immediates = (
        [target, origin, emitter.resize_lanes(source_size, 32)],
        [source_access.offset],
    )
    emitter.call(Call("start_copy", [], operands, emitter.location, immediates, access=access))


# This applies the guard to each call, and so needs no branch.
LOWERINGS: dict[str, Lowering] = {"cp": _lower_copy}
