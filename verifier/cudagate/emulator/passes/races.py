"""Marks the accesses that native/kernel/races.c checks."""

from collections import defaultdict

from cudagate.emulator.ir.model import (
    Call,
    Kernel,
    Operand,
    Ordering,
    Register,
    SiteFlag,
    Space,
    iter_used_registers,
)
from cudagate.emulator.lowering.memory import ATOMIC_OPERATIONS

_ACCESS_FUNCTIONS = ("load", "store", "atomic")


def instrument_races(kernel: Kernel) -> None:
    """Local memory is private to a thread, so its accesses need no check."""
    calls = [
        call
        for block in kernel.blocks
        for call in block.iter_instructions()
        if isinstance(call, Call) and call.access and call.access.space is not Space.LOCAL
    ]
    for call in calls:
        call.flags |= SiteFlag.CHECKS_RACES
        if call.function in ("store", "atomic", "store_formatted_texel"):
            call.flags |= SiteFlag.WRITES_MEMORY
        if call.function == "atomic" and ATOMIC_OPERATIONS[call.immediates[0]] == "cas":
            call.flags |= SiteFlag.IS_COMPARE_AND_SWAP
    if any(call.function == "fence" for call in calls):
        _mark_volatile_data(kernel, calls)


def _mark_volatile_data(kernel: Kernel, calls: list[Call]) -> None:
    """A kernel with fences uses `volatile` both for flags and for the data that they guard.

    A load may read a flag if its value can steer a thread. All other accesses are to data.
    """
    accesses = [call for call in calls if call.access and call.access.ordering is Ordering.VOLATILE]
    control_registers = _find_control_registers(kernel) if accesses else set()
    for call in accesses:
        if control_registers.isdisjoint(call.results):
            call.flags |= SiteFlag.IS_VOLATILE_DATA


def _find_control_registers(kernel: Kernel) -> set[Register]:
    """Return the registers that may decide a predicate or an address, also through memory that
    only the block can read."""
    sources = defaultdict[Register, list[Register]](list)
    pending: list[Operand | None] = [block.terminator.selector for block in kernel.blocks]
    for block in kernel.blocks:
        for item in block.iter_instructions():
            if type(item) is Call and item.access and item.function in _ACCESS_FUNCTIONS:
                is_global = item.access.space is Space.GLOBAL
                pending += item.operands[:1] if is_global else item.operands
                continue
            for result in item.results:
                sources[result] += iter_used_registers(item)
                if result.width == 1:
                    pending.append(result)
    found: set[Register] = set()
    while pending:
        if type(register := pending.pop()) is Register and register not in found:
            found.add(register)
            pending += sources.get(register, ())
    return found
