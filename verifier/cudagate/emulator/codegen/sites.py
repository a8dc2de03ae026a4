"""Builds a kernel's constant data: a `struct site` for each call, and what the sites refer to.

Generated code passes a call only its site, which has the offsets of its operands. That keeps the
code small, and so quick to compile.
"""

import struct
from collections.abc import Sequence

from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Access, Call, Constant
from cudagate.emulator.lowering.emitter import get_lane_width

_SITE = struct.Struct("<IIiiiiI2BH4B")
_NO_ACCESS = Access()


class SiteTable:
    def __init__(self) -> None:
        self.data = bytearray()
        self.count = 0
        self._constants: dict[bytes, int] = {}

    def add_site(
        self,
        call: Call,
        operands: Sequence[int | Constant],
        results: Sequence[int],
        resume_block: int = 0,
        live_uniforms: Sequence[int] = (),
    ) -> int:
        """Return the site's offset. An integer operand or result is an offset in the frame.

        A site refers to constant data by a negative offset from its own address.
        """
        references = [
            self._intern_bytes(call.location.file.encode(errors="replace") + b"\0"),
            self._intern_bytes(call.text.encode(errors="replace") + b"\0"),
            self._intern_bytes(struct.pack(f"<{len(live_uniforms) + 1}I", *live_uniforms, 0)),
        ]
        vectors = {
            item: self._intern_bytes(_encode_vector(item))
            for item in operands
            if isinstance(item, Constant)
        }
        start, access = len(self.data), call.access or _NO_ACCESS
        self.data += _SITE.pack(
            self.count,
            call.location.line,
            *(offset - start for offset in references),
            access.offset,
            resume_block or call.pattern_slot,
            *(access.space | access.scope << 4, access.ordering, call.flags),
            *(access.element_size, access.element_count, len(operands), len(results)),
        )
        values = [item if isinstance(item, int) else vectors[item] - start for item in operands]
        values += (*results, *call.immediates)
        self.data += struct.pack(f"<{len(values)}I", *(value % 2**32 for value in values))
        self.count += 1
        return start

    def _intern_bytes(self, content: bytes) -> int:
        if content not in self._constants:
            self.data += bytes(-len(self.data) % 32)
            self._constants[content] = len(self.data)
            self.data += content + bytes(-len(content) % 4)
        return self._constants[content]


def _encode_vector(constant: Constant) -> bytes:
    if constant.width == 1:
        return (b"\xff" if constant.bits else b"\0") * (layout.WARP_SIZE // 8)
    return constant.bits.to_bytes(get_lane_width(constant.width) // 8, "little") * layout.WARP_SIZE
