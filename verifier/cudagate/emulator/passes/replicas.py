"""Exempts the accesses of replicas from the race check.

If a Triton tensor has fewer elements than the block has threads, several threads compute each
element. One of them, the owner, stores it in global memory; the others are its replicas. A
replica's load may race with the owner's store, which is harmless if the loaded value is discarded.

A set of threads is represented by its *index bits*: the bitwise OR of its `%tid.x` values.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce

from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import (
    Block,
    Call,
    Compute,
    Constant,
    Instruction,
    Kernel,
    Operand,
    Ordering,
    Register,
    SiteFlag,
    Space,
    iter_used_registers,
)
from cudagate.emulator.lowering.emitter import Emitter
from cudagate.emulator.ptx.module import PtxModule

_THREAD_INDEX = layout.HEADER_REGISTERS["%tid.x"]
_THREAD_INDEXES = range(1024)
_ALL_BITS, _LANE_BITS = _THREAD_INDEXES[-1], layout.WARP_SIZE - 1
_MAX_EXPRESSION_DEPTH = 8
# On operands from 0 to `_ALL_BITS`, each gives the same result for every integer type.
_OPERATORS: dict[str, Callable[..., int]] = {
    "mov": int,
    "and": operator.and_,
    "or": operator.or_,
    "shr": operator.rshift,
    "bfe": lambda value, start, length: value >> start & (1 << length) - 1,
    "setp.eq": operator.eq,
    "setp.lt": operator.lt,
}
_INTEGER_MNEMONIC = re.compile(r"(.*)\.(?:[bu]16|[bu]32|[bu]64|(?<!bfe\.)s32)")

# The results of an instruction, or a register whose value comes from another block.
type _Value = Instruction | Register


def mark_replicated_stores(module: PtxModule, kernel: Kernel) -> None:
    """Triton manages shared memory itself, and lets replicas store there too. Their values can
    differ in rounding, because each lane adds the terms of a reduction in another order."""
    if not module.has_variable("global_smem") or "reqntid" not in kernel.directives:
        return
    for block in kernel.blocks:
        for item in block.iter_instructions():
            if isinstance(item, Call) and item.access and item.access.space is Space.SHARED:
                item.flags |= SiteFlag.MAY_BE_REPLICATED


def exempt_discarded_loads(kernel: Kernel) -> None:
    """Move each global load's race check to a copy, which only threads that use its value run."""
    if (used_bits := _find_used_bits(kernel)) is None:
        return
    for block in kernel.blocks:
        emitter = Emitter()
        for item in block.instructions:
            if (
                isinstance(item, Call)
                and _is_weak_global_load(item)
                and used_bits[item] != _ALL_BITS
            ):
                _emit_checked_copy(emitter, item, used_bits[item])
                item.flags &= ~SiteFlag.CHECKS_RACES
            emitter.block.instructions.append(item)
        block.instructions = emitter.block.instructions


def _is_weak_global_load(call: Call) -> bool:
    access = call.access if call.function == "load" else None
    return bool(access and access.space is Space.GLOBAL and access.ordering is Ordering.WEAK)


def _emit_checked_copy(emitter: Emitter, load: Call, index_bits: int) -> None:
    emitter.location = load.location
    other_bits = emitter.compute("and.b32", _THREAD_INDEX, _ALL_BITS & ~index_bits)
    guard = emitter.compute("setp.eq.b32", other_bits, 0)
    if load.guard:
        guard = emitter.compute("and.pred", guard, load.guard)
    results = [emitter.create_temporary(result.width) for result in load.results]
    emitter.call(replace(load, results=results, operands=[*load.operands], guard=guard))


class _DependenceGraph:
    """What each value is computed from, and which values have effects."""

    def __init__(self, kernel: Kernel) -> None:
        self.definitions = defaultdict[Operand | None, list[Instruction]](list)
        self.operands = defaultdict[_Value, list[_Value]](list)
        self.conditions = defaultdict[_Value, list[_Value]](list)  # of the enclosing branches
        self.effects: list[tuple[Operand | None, list[_Value]]] = []  # each has a guard
        self.load_inputs: list[_Value] = []  # a wrong one may fault, whatever uses the load
        self._indexes = {block: index for index, block in enumerate(kernel.blocks)}
        self._enclosing_regions: dict[Block, set[Block]] = {}
        for block in kernel.blocks:
            values: dict[Register, _Value] = {}
            for item in block.iter_instructions():
                self._add_instruction(item, values)
            if isinstance(selector := block.terminator.selector, Register):
                self._add_branch(block, values.get(selector, selector))

    def _add_instruction(self, item: Instruction, values: dict[Register, _Value]) -> None:
        inputs = [values.get(register, register) for register in iter_used_registers(item)]
        self.operands[item] += inputs
        if isinstance(item, Call) and not _is_exchange(item):
            if item.guard and item.results:  # the last inputs are the results' previous values
                del inputs[-len(item.results) :]
            if _is_weak_global_load(item):
                self.load_inputs += inputs
            else:
                self.effects.append((item.guard, inputs))
        for result in item.results:
            values[result] = item
            self.definitions[result].append(item)
            self.operands[result].append(item)

    def _add_branch(self, block: Block, condition: _Value) -> None:
        # The branch that repeats a loop decides no more than a branch around that loop does.
        region = _find_conditional_blocks(block, self._indexes)
        if (region := region or self._enclosing_regions.get(block)) is None:
            self.effects.append((None, [condition]))
            return
        for member in region:
            self._enclosing_regions.setdefault(member, region)
            for item in member.iter_instructions():
                self.conditions[item].append(condition)


def _find_used_bits(kernel: Kernel) -> defaultdict[_Value, int] | None:
    """Return the index bits of the threads in which each value can have an effect. Return None if
    no store is limited to some threads by their index."""
    graph = _DependenceGraph(kernel)
    get_enabled_bits = _create_guard_analysis(graph.definitions)
    uses = [(value, get_enabled_bits(guard)) for guard, inputs in graph.effects for value in inputs]
    if all(bits == _ALL_BITS for _, bits in uses):
        return None
    used_bits = _propagate_bits(uses, graph.operands, graph.conditions)
    load_uses = [(value, _ALL_BITS) for value in graph.load_inputs]
    used_bits.update(_propagate_bits(load_uses, graph.operands))
    return used_bits


def _propagate_bits(
    pending: list[tuple[_Value, int]], *edge_maps: defaultdict[_Value, list[_Value]]
) -> defaultdict[_Value, int]:
    """Return the bits of each value that those in `pending` depend on, which this empties."""
    used_bits = defaultdict[_Value, int](int)
    while pending:
        value, bits = pending.pop()
        if isinstance(value, Call) and _is_exchange(value):
            bits |= _LANE_BITS
        if value not in used_bits or bits & ~used_bits[value]:
            used_bits[value] |= bits
            pending += ((source, bits) for edges in edge_maps for source in edges[value])
    return used_bits


def _find_conditional_blocks(branch: Block, indexes: dict[Block, int]) -> set[Block] | None:
    """Return the blocks up to where the arms of `branch` rejoin. Return None if an arm exits,
    returns to `branch`, or does more than load and compute."""
    frontier, visited = set(branch.terminator.successors), set[Block]()
    while len(frontier) > 1:
        block = min(frontier, key=indexes.__getitem__)
        calls = (item for item in block.iter_instructions() if isinstance(item, Call))
        has_effect = any(not (_is_exchange(call) or _is_weak_global_load(call)) for call in calls)
        if has_effect or indexes[block] <= indexes[branch] or not block.terminator.successors:
            return None
        visited.add(block)
        frontier = frontier.union(block.terminator.successors) - visited
    return visited


def _is_exchange(call: Call) -> bool:
    """Return whether `call` only computes registers from those of the warp's lanes."""
    return call.function == "exchange" and not call.access


def _create_guard_analysis(
    definitions: defaultdict[Operand | None, list[Instruction]],
) -> Callable[[Operand | None], int]:
    """Return a function that gives the index bits of the threads in which a guard can be true."""

    def get_definition(operand: Operand | None, depth: int) -> Compute | None:
        items = definitions.get(operand, ()) if depth < _MAX_EXPRESSION_DEPTH else ()
        return items[0] if len(items) == 1 and isinstance(items[0], Compute) else None

    @cache
    def evaluate_operand(operand: Operand | None, depth: int) -> Sequence[int] | None:
        """Return the value for each thread index; None if it is unknown."""
        if operand is _THREAD_INDEX:
            return _THREAD_INDEXES
        if isinstance(operand, Constant):
            return [operand.bits] * len(_THREAD_INDEXES) if 0 <= operand.bits <= _ALL_BITS else None
        definition = get_definition(operand, depth)
        if not definition or operand is not definition.results[0]:
            return None
        match = _INTEGER_MNEMONIC.fullmatch(definition.mnemonic)
        if not match or match[1] not in _OPERATORS or len(definition.results) > 1:
            return None
        inputs = [evaluate_operand(item, depth + 1) or () for item in definition.operands]
        is_packing = match[1] == "mov" and len(inputs) > 1
        return (
            None if is_packing else list(map(_OPERATORS[match[1]], *inputs, strict=False)) or None
        )

    @cache
    def get_enabled_bits(guard: Operand | None, depth: int = 0) -> int:
        definition = get_definition(guard, depth)
        if definition and definition.mnemonic == "and.pred":
            first, second = (get_enabled_bits(item, depth + 1) for item in definition.operands)
            return first & second
        values = evaluate_operand(guard, 0) if isinstance(guard, Register) else None
        if values is None:
            return _ALL_BITS
        return reduce(operator.or_, (index for index in _THREAD_INDEXES if values[index]), 0)

    return get_enabled_bits
