"""Removes blocks, copies and instructions that do no work, which saves compilation time."""

from collections import Counter

from cudagate.emulator.ir.model import (
    Block,
    Call,
    Compute,
    Constant,
    Instruction,
    Kernel,
    Operand,
    Register,
    iter_used_registers,
)


def merge_blocks(kernel: Kernel) -> None:
    """Bypass empty blocks, and append each block to its predecessor if it has only that one."""
    blocks, predecessor_counts = [kernel.blocks[0]], Counter[Block]()
    for block in blocks:
        successors = block.terminator.successors
        successors[:] = map(_skip_empty_blocks, successors)
        for successor in successors:
            blocks += [successor] if successor not in predecessor_counts else []
            predecessor_counts[successor] += 1
    merged: set[Block] = set()
    for block in blocks:
        while block not in merged and (target := _get_jump_target(block)):
            if predecessor_counts[target] > 1 or target is block:
                break
            block.instructions += target.instructions
            block.terminator = target.terminator
            merged.add(target)


def _get_jump_target(block: Block) -> Block | None:
    terminator = block.terminator
    is_jump = len(terminator.successors) == 1 and not terminator.wait and not terminator.selector
    return terminator.successors[0] if is_jump else None


def _skip_empty_blocks(block: Block) -> Block:
    visited = {block}
    while not block.instructions and (target := _get_jump_target(block)) and target not in visited:
        visited.add(block := target)
    return block


def propagate_invariants(kernel: Kernel) -> None:
    """Replace each register whose only assignment copies a constant or a special register."""
    instructions = [item for block in kernel.blocks for item in block.iter_instructions()]
    assignment_counts = Counter(result for item in instructions for result in item.results)
    values: dict[Operand, Operand] = {}
    for instruction in instructions:
        operands = instruction.operands
        operands[:] = [
            values.get(item, item) if type(item) is Register else item for item in operands
        ]
        if isinstance(instruction, Compute) and instruction.mnemonic.startswith("mov.b"):
            (result,), (source,) = instruction.results, operands
            if assignment_counts[result] > 1 or instruction.mnemonic != f"mov.b{result.width}":
                continue
            if isinstance(source, Constant):
                values[result] = Constant(source.bits % (1 << result.width), result.width)
            elif source.width == result.width and _is_invariant(source):
                values[result] = source


def _is_invariant(operand: Operand) -> bool:
    return not isinstance(operand, Register) or operand.header_offset is not None


def remove_dead_code(kernel: Kernel) -> None:
    """Remove the arithmetic on which no call or branch depends, and unused results of atomics."""
    definitions: dict[Register, list[Instruction]] = {}
    pending: list[Operand | None] = []
    for block in kernel.blocks:
        pending.append(block.terminator.selector)
        for instruction in block.iter_instructions():
            if isinstance(instruction, Call):
                pending += (*instruction.operands, instruction.guard)
            else:
                for result in instruction.results:
                    definitions.setdefault(result, []).append(instruction)
    used: set[Register] = set()
    while pending:
        if isinstance(register := pending.pop(), Register) and register not in used:
            used.add(register)
            for instruction in definitions.get(register, ()):
                pending += iter_used_registers(instruction)
    for block in kernel.blocks:
        block.instructions = [
            item
            for item in block.instructions
            if isinstance(item, Call) or not used.isdisjoint(item.results)
        ]
        for item in block.instructions:
            if (
                isinstance(item, Call)
                and item.function == "atomic"
                and used.isdisjoint(item.results)
            ):
                item.results = []
