"""Turns a block's instructions into steps, each of which runs once for the whole warp."""

from dataclasses import dataclass, field

from cudagate.emulator.codegen.patterns import share_patterns
from cudagate.emulator.ir.divergence import can_be_uniform
from cudagate.emulator.ir.model import (
    Block,
    Call,
    Compute,
    Constant,
    Instruction,
    Operand,
    Register,
    iter_used_registers,
)
from cudagate.emulator.lowering.emitter import create_copy
from cudagate.emulator.ptx.syntax import SourceLocation

# A longer loop spills registers, and more pending results no longer fit the L1 cache.
_MAX_LOOP_LENGTH = 400
_MAX_HOISTED_CALLS = 16


@dataclass(slots=True)
class LaneLoop:
    """Arithmetic on varying registers, which runs as one loop over vectors of lanes."""

    instructions: list[Compute]


type Step = LaneLoop | Instruction


@dataclass(slots=True)
class _Queue[T: Instruction]:
    instructions: list[T] = field(default_factory=list)
    reads: set[Register] = field(default_factory=set)
    writes: set[Register] = field(default_factory=set)

    def append(self, instruction: T, reads: list[Register]) -> None:
        self.instructions.append(instruction)
        self.reads.update(reads)
        self.writes.update(instruction.results)

    def must_precede(self, instruction: Instruction, reads: list[Register]) -> bool:
        return bool(self.instructions) and not (
            self.writes.isdisjoint(reads)
            and self.writes.isdisjoint(instruction.results)
            and self.reads.isdisjoint(instruction.results)
        )


def schedule_block(block: Block, varying: set[Register]) -> list[Step]:
    """Delay varying arithmetic until a call needs it, so that loops are few and long."""
    steps: list[Step] = []
    loop, after_loop, hoisted_count = _Queue[Compute](), _Queue[Instruction](), 0

    def flush_queues() -> None:
        nonlocal loop, after_loop, hoisted_count
        steps.extend([LaneLoop(loop.instructions)] if loop.instructions else [])
        steps.extend(after_loop.instructions)
        loop, after_loop, hoisted_count = _Queue(), _Queue(), 0

    instructions = _legalize_calls(block, varying)
    share_patterns(instructions)
    for instruction in instructions:
        reads = list(iter_used_registers(instruction))
        is_blocked = after_loop.must_precede(instruction, reads)
        if isinstance(instruction, Compute) and not varying.isdisjoint(instruction.results):
            if is_blocked or len(loop.instructions) == _MAX_LOOP_LENGTH:
                flush_queues()
            loop.append(instruction, reads)
            continue
        is_blocked = is_blocked or loop.must_precede(instruction, reads)
        if isinstance(instruction, Call):
            hoisted_count += bool(loop.instructions)
            if is_blocked or hoisted_count > _MAX_HOISTED_CALLS:
                flush_queues()
        elif is_blocked:
            after_loop.append(instruction, reads)
            continue
        steps.append(instruction)
    flush_queues()
    return steps


def _legalize_calls(block: Block, varying: set[Register]) -> list[Instruction]:
    """Copy the uniform operands of calls to varying registers, which are added to `varying`."""
    instructions: list[Instruction] = []

    def broadcast_operand(operand: Operand, location: SourceLocation) -> Operand:
        if isinstance(operand, Constant) or operand in varying:
            return operand
        varying.add(result := Register("%broadcast", operand.width))
        instructions.append(create_copy(result, operand, location))
        return result

    for instruction in block.instructions:
        copies = []
        if isinstance(instruction, Call):
            location = instruction.location
            if can_be_uniform(instruction) and instruction.operands[0] not in varying:
                instruction.function = "load_uniform"
                for index, result in enumerate(instruction.results):
                    if result in varying and not result.is_varying:
                        instruction.results[index] = Register("%uniform", result.width)
                        copies.append(create_copy(result, instruction.results[index], location))
            else:
                instruction.operands = [
                    broadcast_operand(x, location) for x in instruction.operands
                ]
        instructions += (instruction, *copies)
    terminator = block.terminator
    if wait := terminator.wait:
        wait.operands = [broadcast_operand(item, wait.location) for item in wait.operands]
    if terminator.selector and terminator.selector.width > 1:
        terminator.selector = broadcast_operand(terminator.selector, terminator.location)
    return instructions
