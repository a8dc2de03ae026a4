"""Finds the registers that are uniform: equal in all lanes of a warp that run together.

A uniform register is stored and computed once for the warp. That is correct if its operands are
uniform, and if it is never assigned while other lanes wait at a block that needs its old value.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from cudagate.emulator.ir.liveness import Liveness, iter_bit_indexes
from cudagate.emulator.ir.model import (
    Block,
    Call,
    Compute,
    Instruction,
    Kernel,
    Register,
    Space,
    iter_used_registers,
)


@dataclass(frozen=True, slots=True)
class Divergence:
    varying: set[Register]
    # For each block, a bit for the index of each block at which other lanes may wait meanwhile.
    waiting: dict[Block, int]
    # For each block, the set of registers that those other lanes still need.
    protected: dict[Block, int]


def analyze_divergence(kernel: Kernel, liveness: Liveness) -> Divergence:
    """`kernel.blocks` must be in execution order."""
    dependents = defaultdict[Register, list[Register]](list)
    sources: list[Register] = []
    for block in kernel.blocks:
        for instruction in block.iter_instructions():
            if can_be_uniform(instruction):
                for register in iter_used_registers(instruction):
                    dependents[register] += instruction.results
                if isinstance(instruction, Compute) and len(instruction.results) > 1:
                    for result in instruction.results:  # it runs either once, or for each lane
                        dependents[result] += instruction.results
                sources += (result for result in instruction.results if result.is_varying)
            else:
                sources += instruction.results
    sources += (register for register in dependents if register.is_varying)

    varying: set[Register] = set()
    while True:
        while sources:
            if (register := sources.pop()) not in varying:
                varying.add(register)
                sources += dependents.get(register, ())
        waiting = _find_waiting_blocks(kernel.blocks, varying)
        protected = _find_protected_registers(kernel.blocks, waiting, liveness)
        overwritten = 0
        for block in kernel.blocks:
            overwritten |= protected[block] & liveness.assigned[block]
        sources += (item for item in liveness.iter_registers(overwritten) if item not in varying)
        if not sources:
            return Divergence(varying, waiting, protected)


def can_be_uniform(instruction: Instruction) -> bool:
    """Return whether uniform operands give uniform results."""
    if isinstance(instruction, Call):
        return (
            instruction.function == "load"
            and instruction.guard is None
            and instruction.access is not None
            and instruction.access.space in (Space.GLOBAL, Space.SHARED)
        )
    return isinstance(instruction, Compute)


def _find_waiting_blocks(blocks: list[Block], varying: set[Register]) -> dict[Block, int]:
    indexes = {block: index for index, block in enumerate(blocks)}
    waiting = [0] * len(blocks)
    has_changed = True
    while has_changed:
        has_changed = False
        for index, block in enumerate(blocks):
            for target_set, has_target in _iter_outcomes(block, indexes, varying):
                candidates = waiting[index] | target_set
                # The earliest block with lanes runs next, and all later ones keep waiting.
                limit = (1 << target_set.bit_length()) - 1 if has_target else candidates
                for next_index in iter_bit_indexes(candidates & limit):
                    later_blocks = candidates >> next_index + 1 << next_index + 1
                    if later_blocks & ~waiting[next_index]:
                        waiting[next_index] |= later_blocks
                        has_changed |= next_index <= index
    return dict(zip(blocks, waiting, strict=True))


def _iter_outcomes(
    block: Block, indexes: dict[Block, int], varying: set[Register]
) -> Iterable[tuple[int, bool]]:
    """Return the sets of blocks that the lanes may go to, and whether some lane certainly does."""
    terminator = block.terminator
    targets = [0 if item.only_exits else 1 << indexes[item] for item in terminator.successors]
    if terminator.selector in varying:
        return [(sum(set(targets)), all(targets))]
    outcomes = [(target, bool(target)) for target in targets]
    return [*outcomes, (0, False)] if terminator.wait or not targets else outcomes


def _find_protected_registers(
    blocks: list[Block], waiting: dict[Block, int], liveness: Liveness
) -> dict[Block, int]:
    register_sets: dict[int, int] = {}
    for block_set in set(waiting.values()):
        register_sets[block_set] = 0
        for index in iter_bit_indexes(block_set):
            register_sets[block_set] |= liveness.live_in[blocks[index]]
    return {block: register_sets[waiting[block]] for block in blocks}
