"""Tracks undefined values through registers, and reports those that affect a result.

A value is undefined if it comes from uninitialized memory or from an absent lane of a shuffle.
Each register that may contain one gets a shadow: a predicate that is true where it is undefined.
Copying such a value or computing with it is no error. It is reported only where it decides an
address or a branch, or where something computed from it is stored in global memory. A branch that
only selects what to load is no error either; the loaded registers become undefined.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count

from cudagate.emulator.ir.model import (
    Block,
    Call,
    Compute,
    Constant,
    Instruction,
    Kernel,
    MaskLogic,
    MaskOperator,
    Operand,
    Register,
    SiteFlag,
    iter_used_registers,
)
from cudagate.emulator.lowering.collectives import Collective
from cudagate.emulator.lowering.memory import ATOMIC_OPERATIONS
from cudagate.emulator.ptx.syntax import SourceLocation

_DEFINED = Constant(0, 1)
# These may combine defined bits with padding, or mask undefined ones out. Shadows cannot tell
# which, so their result is undefined only if all their register operands are.
_BITWISE_OPCODES = frozenset({"and", "or", "lop3", "prmt", "bfi", "shf"})
_COPYING_OPCODES = _BITWISE_OPCODES | {"mov", "selp", "shl", "shr", "bfe", "cvt"}
_LOAD_FUNCTIONS = ("load", "fetch_texture")
_SURFACE_FUNCTIONS = ("locate_surface_element", "store_formatted_texel")
_SURFACE_LOCATION_SIZE = 5  # the operands for a handle, a layer and three coordinates


def instrument_definedness(kernel: Kernel) -> None:
    shadows = {
        register: Register(f"{register.name}.undefined", 1, is_varying=True)
        for register in _find_possibly_undefined(kernel)
    }
    predecessor_counts = Counter(
        successor for block in kernel.blocks for successor in block.terminator.successors
    )
    selectors: dict[Block, Operand] = {}  # of the branches that guard these blocks' loads
    loaded_registers = defaultdict[Block, list[Register]](list)
    for block in kernel.blocks:
        if selector := block.terminator.selector:
            for arm in _find_conditional_loads(block, predecessor_counts):
                selectors[arm] = selector
                loaded_registers[block] += (
                    result for call in _get_calls(arm) for result in call.results
                )
    for block in kernel.blocks:
        instrumenter = _BlockInstrumenter(shadows, selectors.get(block, _DEFINED))
        instrumenter.instrument_block(block, loaded_registers[block])


def _get_calls(block: Block) -> list[Call]:
    return [item for item in block.iter_instructions() if isinstance(item, Call)]


def _find_conditional_loads(block: Block, predecessor_counts: Counter[Block]) -> list[Block]:
    """Return the arms of the branch that ends `block`, if they rejoin and only load and compute."""
    successors = block.terminator.successors
    arms = [
        arm
        for arm in successors
        if predecessor_counts[arm] == len(arm.terminator.successors) == 1
        and all(call.function in _LOAD_FUNCTIONS for call in _get_calls(arm))
    ]
    for candidates in arms, arms[:1], arms[1:]:
        joins = {arm.terminator.successors[0] if arm in candidates else arm for arm in successors}
        if len(joins) == 1:
            return candidates
    return []


def _is_shuffle(call: Call) -> bool:
    return call.function.startswith("exchange") and call.immediates[0] == Collective.SHUFFLE


def _get_undefined_results(call: Call) -> list[Register]:
    """Return the results for which the runtime provides shadows."""
    if call.function in _LOAD_FUNCTIONS:
        return call.results
    return call.results[:1] if _is_shuffle(call) else []


def _find_possibly_undefined(kernel: Kernel) -> Iterable[Register]:
    dependents = defaultdict[Register, list[Register]](list)
    pending: list[Register] = []
    for block in kernel.blocks:
        for instruction in block.iter_instructions():
            if isinstance(instruction, Call):
                pending += _get_undefined_results(instruction)
            else:
                for register in iter_used_registers(instruction):
                    dependents[register] += instruction.results
    found: dict[Register, None] = {}
    while pending:
        if (register := pending.pop()) not in found:
            found[register] = None
            pending += dependents.get(register, ())
    return found


class _BlockInstrumenter:
    """In a block, a shadow is a temporary that is assigned once, so registers can share it."""

    def __init__(self, shadows: dict[Register, Register], selector: Operand) -> None:
        self._shadows = shadows
        self._current: dict[Register, Operand] = {}
        self._assigned: dict[Register, None] = {}
        self._computed: set[Operand] = set()  # registers last assigned by arithmetic
        self._reported: set[Operand] = {_DEFINED}
        self._output: list[Instruction] = []
        self._numbers = count()
        self._load_condition = self._get_shadow(selector)

    def instrument_block(self, block: Block, loaded_registers: list[Register]) -> None:
        """`loaded_registers` are those whose loads are the only effect of the block's branch."""
        for instruction in block.instructions:
            if isinstance(instruction, Call):
                self._instrument_call(instruction)
            elif isinstance(instruction, Compute):
                self._instrument_compute(instruction)
        terminator = block.terminator
        if terminator.selector and loaded_registers:
            condition = self._get_shadow(terminator.selector)
            for register in loaded_registers if condition != _DEFINED else ():
                self._add_shadow(register, condition)
        elif terminator.selector:
            self._report_use(terminator.selector, "a branch", terminator.location)
        wait = terminator.wait
        if wait and _is_shuffle(wait):
            wait.operands.append(self._get_shadow(wait.operands[1]))
        for register in self._assigned:
            self._emit(MaskOperator.ANY, [self._current[register]], self._shadows[register])
        for index, result in enumerate([*wait.results] if wait else ()):
            if wait and _is_shuffle(wait) and not index:
                wait.flags |= SiteFlag.CHECKS_DEFINEDNESS
                wait.results.append(self._shadows[result])
            elif result in self._shadows:
                self._emit(MaskOperator.ANY, [_DEFINED], self._shadows[result])
        block.instructions = self._output

    def _instrument_compute(self, compute: Compute) -> None:
        opcode = compute.mnemonic.partition(".")[0]
        operands = [operand for operand in compute.operands if not isinstance(operand, Constant)]
        shadow: Operand = _DEFINED
        if not any(operand in self._shadows for operand in operands):
            pass
        elif opcode == "selp":
            first, second, condition = map(self._get_shadow, compute.operands)
            if first != second:
                first = self._emit(MaskOperator.SELECT, [first, second, compute.operands[2]])
            shadow = self._combine(MaskOperator.ANY, [first, condition])
        elif compute.mnemonic in ("and.pred", "or.pred"):
            first, second = compute.operands
            shadow = self._get_logical_shadow(first, second, is_and=opcode == "and")
        elif opcode in ("setp", "set") and len(compute.operands) == 3:  # with a boolean operator
            first, second, condition = map(self._get_shadow, compute.operands)
            comparison = self._combine(MaskOperator.ANY, [first, second])
            shadow = self._combine(MaskOperator.ALL, [comparison, condition])
        else:
            operator = MaskOperator.ALL if opcode in _BITWISE_OPCODES else MaskOperator.ANY
            shadow = self._combine(operator, map(self._get_shadow, operands))
        self._output.append(compute)
        for result in compute.results:
            self._set_shadow(result, shadow, is_computed=opcode not in _COPYING_OPCODES)

    def _get_logical_shadow(self, first: Operand, second: Operand, *, is_and: bool) -> Operand:
        """An undefined operand does not matter if the other one decides the result."""
        terms = [self._combine(MaskOperator.ALL, map(self._get_shadow, (first, second)))]
        for operand, other in (first, second), (second, first):
            if (shadow := self._get_shadow(operand)) != _DEFINED:
                choices = [shadow, _DEFINED] if is_and else [_DEFINED, shadow]
                terms.append(self._emit(MaskOperator.SELECT, [*choices, other]))
        return self._combine(MaskOperator.ANY, terms)

    def _instrument_call(self, call: Call) -> None:
        load_condition = self._load_condition
        if call.function == "fetch_texture":  # any coordinates are valid, so they only propagate
            call.flags |= SiteFlag.CHECKS_DEFINEDNESS
            coordinates = map(self._get_shadow, call.operands[1:])
            load_condition = self._combine(MaskOperator.ANY, [load_condition, *coordinates])
        elif call.function in _SURFACE_FUNCTIONS:
            for operand in call.operands[:_SURFACE_LOCATION_SIZE]:
                self._report_use(operand, "a surface coordinate", call.location, call.guard)
        if call.function in ("load", "store", "atomic"):
            call.flags |= SiteFlag.CHECKS_DEFINEDNESS
            self._report_use(call.operands[0], "an address", call.location, call.guard)
        if call.function == "store":
            if self._computed.issuperset(call.operands[1:]):
                call.flags |= SiteFlag.STORES_COMPUTED_VALUE
            call.operands += list(map(self._get_shadow, call.operands[1:]))
        elif call.function == "atomic":
            if ATOMIC_OPERATIONS[call.immediates[0]] != "exch":
                call.flags |= SiteFlag.STORES_COMPUTED_VALUE
            call.operands.append(self._get_shadow(call.operands[-1]))
        elif _is_shuffle(call):
            call.flags |= SiteFlag.CHECKS_DEFINEDNESS
            call.operands.append(self._get_shadow(call.operands[1]))
        # Under a guard, the call assigns only some lanes of a result and of its shadow.
        shadows = {
            result: self._emit(MaskOperator.ANY, [self._get_shadow(result)])
            if call.guard
            else self._create_temporary()
            for result in _get_undefined_results(call)
        }
        for result in call.results:
            self._set_shadow(result, shadows.get(result, _DEFINED), is_computed=False)
        call.results += [shadows[result] for result in _get_undefined_results(call)]
        self._output.append(call)
        for result in shadows if load_condition != _DEFINED else ():
            self._add_shadow(result, load_condition)

    def _add_shadow(self, register: Register, shadow: Operand) -> None:
        combined = self._combine(MaskOperator.ANY, [self._get_shadow(register), shadow])
        self._set_shadow(register, combined, is_computed=False)

    def _report_use(
        self, operand: Operand, use: str, location: SourceLocation, guard: Operand | None = None
    ) -> None:
        if (shadow := self._get_shadow(operand)) not in self._reported:
            if guard:
                shadow = self._emit(MaskOperator.ALL, [shadow, guard])
            self._reported.add(shadow)
            self._output.append(Call("report_undefined", [], [], location, text=use, guard=shadow))

    def _get_shadow(self, operand: Operand) -> Operand:
        if not isinstance(operand, Register) or operand not in self._shadows:
            return _DEFINED
        if operand not in self._current:
            self._current[operand] = self._emit(MaskOperator.ANY, [self._shadows[operand]])
        return self._current[operand]

    def _set_shadow(self, register: Register, shadow: Operand, *, is_computed: bool) -> None:
        if register in self._shadows:
            self._current[register] = shadow
            self._assigned[register] = None
            (self._computed.add if is_computed else self._computed.discard)(register)

    def _combine(self, operator: MaskOperator, shadows: Iterable[Operand]) -> Operand:
        operands = list(dict.fromkeys(shadows))
        if _DEFINED in operands:
            if operator is MaskOperator.ALL:
                return _DEFINED
            operands.remove(_DEFINED)
        if len(operands) > 1:
            return self._emit(operator, operands)
        return operands[0] if operands else _DEFINED

    def _emit(
        self, operator: MaskOperator, operands: list[Operand], result: Register | None = None
    ) -> Register:
        result = result or self._create_temporary()
        self._output.append(MaskLogic(operator, [result], operands))
        return result

    def _create_temporary(self) -> Register:
        return Register(f"%undefined{next(self._numbers)}", 1, is_varying=True)
