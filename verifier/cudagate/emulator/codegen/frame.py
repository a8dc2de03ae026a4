"""Assigns each register a slot in the warp's frame.

The frame is `struct warp`, the uniform registers that are live between blocks, the varying ones,
and then temporaries. A varying register has one element for each lane, or one bit if it is a
predicate.
"""

from collections import defaultdict
from collections.abc import Iterable

from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Register
from cudagate.emulator.lowering.emitter import get_lane_width

SCALAR_SLOT_SIZE = 8
_VECTOR_ALIGNMENT = 64


class Frame:
    def __init__(self, persistent: Iterable[Register], varying: set[Register]) -> None:
        self.size = layout.FRAME_HEADER_SIZE
        self._varying = varying
        self._persistent: dict[Register, int] = {}
        self._temporaries: dict[Register, int] = {}
        self._free_slots = defaultdict[int, list[int]](list)  # by size
        registers = [item for item in dict.fromkeys(persistent) if item.header_offset is None]
        for register in (item for item in registers if item not in varying):
            self._persistent[register] = self._allocate_slot(SCALAR_SLOT_SIZE)
        self.uniform_size = self.size - layout.FRAME_HEADER_SIZE
        for register in sorted(filter(varying.__contains__, registers), key=self._get_slot_size):
            self._persistent[register] = self._allocate_slot(self._get_slot_size(register))

    def is_persistent(self, register: Register) -> bool:
        """Return whether the register has one slot for the whole kernel."""
        return register in self._persistent or register.header_offset is not None

    def get_offset(self, register: Register) -> int:
        """Return the register's slot. A temporary gets one at its first use."""
        if register.header_offset is not None:
            return register.header_offset
        if offset := self._persistent.get(register) or self._temporaries.get(register):
            return offset
        size = self._get_slot_size(register)
        free_slots = self._free_slots[size]
        offset = free_slots.pop() if free_slots else self._allocate_slot(size)
        self._temporaries[register] = offset
        return offset

    def release_temporary(self, register: Register) -> None:
        if offset := self._temporaries.pop(register, 0):
            self._free_slots[self._get_slot_size(register)].append(offset)

    def _get_slot_size(self, register: Register) -> int:
        if register.width == 1 or register not in self._varying:
            return SCALAR_SLOT_SIZE
        return get_lane_width(register.width) // 8 * layout.WARP_SIZE

    def _allocate_slot(self, size: int) -> int:
        offset = layout.align_up(self.size, min(size, _VECTOR_ALIGNMENT))
        self.size = offset + size
        return offset
