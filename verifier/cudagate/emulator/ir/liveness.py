"""Finds the registers that are live between blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cudagate.emulator.ir.model import Block, Kernel, Register, iter_used_registers


@dataclass(frozen=True, slots=True)
class Liveness:
    """Sets of registers are integers, with the bit `indexes[register]` for each member."""

    registers: list[Register]  # those that are live at the start of any block, or across a wait
    indexes: dict[Register, int]
    live_in: dict[Block, int]
    live_out: dict[Block, int]
    assigned: dict[Block, int]

    def contains(self, register_set: int, register: Register) -> bool:
        return register in self.indexes and bool(register_set >> self.indexes[register] & 1)

    def create_set(self, registers: Iterable[Register]) -> int:
        return sum({1 << self.indexes[item] for item in registers if item in self.indexes})

    def iter_registers(self, register_set: int) -> Iterator[Register]:
        return (self.registers[index] for index in iter_bit_indexes(register_set))


def iter_bit_indexes(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def analyze_liveness(kernel: Kernel) -> Liveness:
    exposed: dict[Block, list[Register]] = {}  # read before any assignment in the block
    assigned: dict[Block, set[Register]] = {}
    registers: dict[Register, None] = {}
    for block in kernel.blocks:
        reads, writes = exposed.setdefault(block, []), assigned.setdefault(block, set())
        for instruction in block.iter_instructions():
            reads += (item for item in iter_used_registers(instruction) if item not in writes)
            writes.update(instruction.results)
        if isinstance(selector := block.terminator.selector, Register) and selector not in writes:
            reads.append(selector)
        registers.update(dict.fromkeys(reads))
        if wait := block.terminator.wait:  # the runtime uses these after other lanes have run
            registers.update(dict.fromkeys((*iter_used_registers(wait), *wait.results)))

    variables = [register for register in registers if register.header_offset is None]
    indexes = {register: index for index, register in enumerate(variables)}
    liveness = Liveness(variables, indexes, {}, dict.fromkeys(kernel.blocks, 0), {})
    for block in kernel.blocks:
        liveness.live_in[block] = liveness.create_set(exposed[block])
        liveness.assigned[block] = liveness.create_set(assigned[block])
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(kernel.blocks):
            live_out = 0
            for successor in block.terminator.successors:
                live_out |= liveness.live_in[successor]
            if live_out != liveness.live_out[block]:
                has_changed = True
                liveness.live_out[block] = live_out
                liveness.live_in[block] |= live_out & ~liveness.assigned[block]
    return liveness
