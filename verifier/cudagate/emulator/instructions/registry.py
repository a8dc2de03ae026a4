"""Looks up the form of a pure, lane-wise instruction."""

from functools import lru_cache

from cudagate.emulator.instructions import (
    bit_fields,
    comparisons,
    conversions,
    floats,
    integers,
    logic,
    video,
)
from cudagate.emulator.instructions.form import Form, FormParser, get_type_width

__all__ = ["OPCODES", "Form", "get_form", "get_type_width"]

_PARSERS = {
    **integers.PARSERS,
    **logic.PARSERS,
    **bit_fields.PARSERS,
    **comparisons.PARSERS,
    **conversions.PARSERS,
    **video.PARSERS,
}
OPCODES = frozenset((*_PARSERS, *floats.PARSERS))


@lru_cache(maxsize=4096)
def get_form(
    opcode: str, modifiers: tuple[str, ...], operand_count: int, selectors: tuple[str, ...] = ()
) -> Form:
    """Return the form, or raise UnsupportedPtxError.

    `operand_count` includes the destination, and `p|q` counts as one. `selectors` is empty, or has
    one item for each operand of a video instruction: "", or for example "b0", "-" or "-h1".
    """
    parser = FormParser(opcode, modifiers, operand_count, selectors)
    has_float_type = any(modifier in floats.TYPES for modifier in modifiers)
    parse = (floats.PARSERS.get(opcode) if has_float_type else None) or _PARSERS.get(opcode)
    if parse is None:
        raise parser.create_error()
    form = parse(parser)
    expected_count = 1 + len(form.operand_types) - form.reads_carry
    if parser.remaining or any(parser.selectors) or operand_count != expected_count:
        raise parser.create_error()
    return form
