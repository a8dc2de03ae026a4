"""Lowers the instructions on distributed shared memory (native/kernel/clusters.c)."""

from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Call
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.ptx.syntax import Instruction


def _lower_address_query(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    """Lower `mapa` or `getctarank`."""
    emitter, is_mapping = context.emitter, instruction.opcode == "mapa"
    modifiers.discard("shared::cluster")
    modifiers.require("u32", "u64")
    destination, address, *ranks = get_operands(instruction, 2 + is_mapping)
    operands = [context.read_lanes(address, "u64"), *(context.read_lanes(r, "u32") for r in ranks)]
    result = emitter.create_temporary(64)
    function = "map_address" if is_mapping else "get_address_rank"
    emitter.call(Call(function, [result], operands, instruction.location))
    emitter.copy(context.get_result(destination, 64), result)


LOWERINGS: dict[str, Lowering] = dict.fromkeys(("mapa", "getctarank"), _lower_address_query)
