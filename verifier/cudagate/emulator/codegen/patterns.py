"""Lets the accesses of a block that have the same base address share its analysis.

native/kernel/patterns.c keeps each analysis in a slot. Slot 0 is for those that are used once.
"""

from collections.abc import Iterable

from cudagate.emulator.ir.model import Call, Instruction, Operand, SiteFlag, Space

_SLOT_COUNT = 16
_ACCESSES = ("load", "store", "atomic")


def share_patterns(instructions: Iterable[Instruction]) -> None:
    slots: dict[Operand, tuple[int, int, Space]] = {}  # base → slot, access size and space
    next_slot = 0
    for item in instructions:
        if isinstance(item, Call) and item.function in _ACCESSES and item.access and not item.guard:
            base, size = item.operands[0], item.access.element_size * item.access.element_count
            if base in slots and slots[base][1:] == (size, item.access.space):
                item.flags |= SiteFlag.REUSES_PATTERN
            else:
                next_slot = next_slot % (_SLOT_COUNT - 1) + 1
                slots = {key: value for key, value in slots.items() if value[0] != next_slot}
                slots[base] = next_slot, size, item.access.space
            item.pattern_slot = slots[base][0]
        for result in item.results:
            slots.pop(result, None)
