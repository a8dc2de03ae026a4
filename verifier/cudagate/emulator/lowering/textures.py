"""Lowers `tex`, `tld4` and `txq` to the calls of native/kernel/texture_fetches.c."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Call, Constant, Operand, Register, Space
from cudagate.emulator.lowering.context import FunctionContext, Lowering, describe, get_operands
from cudagate.emulator.ptx.syntax import Address, Expression, Group, Instruction

ZERO = Constant(0, 32)


class Geometry(NamedTuple):
    """The fields of `struct texture_geometry`, which are the first immediates of a call."""

    dimension_count: int
    is_layered: bool = False
    is_cubemap: bool = False

    @property
    def coordinate_count(self) -> int:
        return 3 if self.is_cubemap else self.dimension_count


GEOMETRIES = {
    "1d": Geometry(1),
    "2d": Geometry(2),
    "3d": Geometry(3),
    "a1d": Geometry(1, is_layered=True),
    "a2d": Geometry(2, is_layered=True),
    "cube": Geometry(2, is_cubemap=True),
    "acube": Geometry(2, is_layered=True, is_cubemap=True),
}


class _FetchMode(IntEnum):
    BY_INDEX = 0
    BASE = 1
    LEVEL = 2
    GRADIENT = 3
    GATHER = 4


_MIPMAP_MODES = {"base": _FetchMode.BASE, "level": _FetchMode.LEVEL, "grad": _FetchMode.GRADIENT}
_LEVEL_OPERAND_COUNTS = {_FetchMode.LEVEL: 1, _FetchMode.GRADIENT: 2}
_CHANNELS = ("r", "g", "b", "a")
_AXES = ("width", "height", "depth")


def _read_vector(
    context: FunctionContext, elements: Sequence[Expression], count: int, type_name: str
) -> list[Operand]:
    """Return the first `count` of `elements`, padded with zeros to three components."""
    if len(elements) < count:
        raise InvalidPtxError(f"expected {count} components, got {len(elements)}")
    values = [context.read_lanes(element, type_name) for element in elements[:count]]
    return values + [ZERO] * (3 - count)


def read_location(
    context: FunctionContext,
    address: Expression,
    geometry: Geometry,
    coordinate_type: str,
    modifiers: Modifiers,
) -> list[Operand]:
    """Return the handle, the layer and three coordinates of `[handle, {coordinates}]`."""
    if not isinstance(address, Address) or len(address.arguments) != 1:
        raise modifiers.create_error()  # an explicit sampler, or the syntax of PTX 1
    elements = context.get_elements(address.arguments[0])
    coordinates = _read_vector(
        context, elements[geometry.is_layered :], geometry.coordinate_count, coordinate_type
    )
    layer = context.read_lanes(elements[0], "u32") if geometry.is_layered else ZERO
    return [context.read_lanes(address.base, "u64"), layer, *coordinates]


def _lower_fetch(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    geometry = GEOMETRIES[modifiers.require(*GEOMETRIES)]
    result_count = int(modifiers.require("v2", "v4")[1])
    result_type = modifiers.require(
        *(("f16x2",) if result_count == 2 else ("u32", "s32", "f32", "f16"))
    )
    coordinate_type = modifiers.require("s32", "f32")
    channel = 0
    if instruction.opcode == "tld4":
        mode, channel = _FetchMode.GATHER, _CHANNELS.index(modifiers.require(*_CHANNELS))
    else:
        mode = _MIPMAP_MODES[modifiers.take(*_MIPMAP_MODES) or "base"]
    if coordinate_type == "s32":
        if mode is not _FetchMode.BASE or geometry.is_cubemap:
            raise modifiers.create_error()
        mode = _FetchMode.BY_INDEX

    level_count = _LEVEL_OPERAND_COUNTS.get(mode, 0)
    destination, address, *rest = get_operands(
        instruction, *range(2 + level_count, 5 + level_count)
    )
    operands = read_location(context, address, geometry, coordinate_type, modifiers)
    match rest[level_count:]:
        case []:
            operands += [ZERO] * 3
        case [Group(elements=offsets)] if not geometry.is_cubemap:
            operands += _read_vector(context, offsets, geometry.dimension_count, "s32")
        case _:  # a depth comparison, which CUDA has no way to enable
            raise modifiers.create_error()
    component_count = geometry.coordinate_count if mode is _FetchMode.GRADIENT else 1
    for vector in rest[:level_count]:
        operands += _read_vector(context, context.get_elements(vector), component_count, "f32")

    emitter = context.emitter
    channels = [emitter.create_temporary(32) for _ in _CHANNELS]
    immediates = (*geometry, mode, channel)
    access = Access(Space.GLOBAL)
    emitter.call(
        Call("fetch_texture", channels, operands, emitter.location, immediates, access=access)
    )
    _assign_results(context, destination, _convert_channels(context, [*channels], result_type))


def _convert_channels(
    context: FunctionContext, channels: list[Register], result_type: str
) -> list[Register]:
    compute = context.emitter.compute
    if result_type == "f16":
        return [compute("cvt.rn.f16.f32", channel) for channel in channels]
    if result_type == "f16x2":
        return [compute("cvt.rn.f16x2.f32", channels[low + 1], channels[low]) for low in (0, 2)]
    return channels


def _assign_results(
    context: FunctionContext, destination: Expression, values: list[Register]
) -> None:
    """`destination` is a vector, or `vector|predicate`. No array is sparse, so that is true."""
    match destination:
        case Group("|", (destination, predicate)):
            context.emitter.copy(context.get_result(predicate, 1), Constant(1, 1))
    elements = context.get_elements(destination)
    if len(elements) != len(values):
        raise InvalidPtxError(f"expected {len(values)} elements, got {len(elements)}")
    for element, value in zip(elements, values, strict=True):
        context.emitter.copy(context.get_result(element, value.width), value)


def _lower_query(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    """Only sizes: the manual defines the other attributes by the source language's enums."""
    has_level = bool(modifiers.take("level"))
    axis = _AXES.index(modifiers.require(*_AXES))
    modifiers.require("b32")
    destination, address, *level = get_operands(instruction, 2 + has_level)
    if not isinstance(address, Address):
        raise InvalidPtxError(f"expected an address, got {describe(address)}")
    operands = [
        context.read_lanes(address.base, "u64"),
        context.read_lanes(level[0], "u32") if level else ZERO,
    ]
    results, immediates = [context.get_result(destination, 32)], (instruction.opcode == "suq", axis)
    context.emitter.call(
        Call("query_texture_size", results, operands, instruction.location, immediates)
    )


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("tex", "tld4"), _lower_fetch),
    **dict.fromkeys(("txq", "suq"), _lower_query),
}
