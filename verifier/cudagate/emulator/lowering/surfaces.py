"""Lowers `suld`, `sust` and `sured` to an address computation and an ordinary memory access."""

from collections.abc import Iterator
from contextlib import contextmanager

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import get_type_width
from cudagate.emulator.ir.model import Access, Call, Constant, Operand, Ordering, Register, Space
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.lowering.emitter import Emitter
from cudagate.emulator.lowering.memory import ATOMIC_OPERATIONS, emit_load
from cudagate.emulator.lowering.textures import GEOMETRIES, ZERO, read_location
from cudagate.emulator.ptx.syntax import Expression, Instruction

_BOUNDARY_MODES = ("trap", "clamp", "zero")  # in the order of native/kernel/surfaces.c
_DATA_TYPES = ("b8", "b16", "b32", "b64")
_CACHE_OPERATIONS = ("ca", "cg", "cs", "cv", "wb", "wt")


def _create_call(
    context: FunctionContext,
    function: str,
    address: Expression,
    modifiers: Modifiers,
    access_size: int,
    *,
    is_x_scaled: bool,
) -> Call:
    """Return a call with the location and the immediates that surfaces.c expects."""
    geometry = GEOMETRIES[modifiers.require("1d", "2d", "3d", "a1d", "a2d")]
    boundary_mode = _BOUNDARY_MODES.index(modifiers.take(*_BOUNDARY_MODES) or "trap")
    operands = read_location(context, address, geometry, "s32", modifiers)
    immediates = (*geometry, boundary_mode, access_size, is_x_scaled)
    return Call(function, [], operands, context.emitter.location, immediates)


def _locate_element(
    context: FunctionContext,
    address: Expression,
    modifiers: Modifiers,
    access: Access,
    *,
    is_x_scaled: bool = False,
) -> tuple[Register, Register]:
    """Return the address, which is 0 for a discarded access, and whether channels are signed."""
    size = access.element_size * access.element_count
    call = _create_call(
        context, "locate_surface_element", address, modifiers, size, is_x_scaled=is_x_scaled
    )
    pointer, is_signed = context.emitter.create_temporary(64), context.emitter.create_temporary(1)
    call.results += pointer, is_signed
    context.emitter.call(call)
    return pointer, is_signed


@contextmanager
def _restrict_guard(emitter: Emitter, condition: Operand) -> Iterator[None]:
    """Apply the instructions of the `with` body only in lanes where `condition` is true too."""
    outer_guard = emitter.guard
    emitter.guard = (
        emitter.compute("and.pred", outer_guard, condition) if outer_guard else condition
    )
    try:
        yield
    finally:
        emitter.guard = outer_guard


def _take_data(
    context: FunctionContext, expression: Expression, modifiers: Modifiers
) -> tuple[str, tuple[Expression, ...], Access]:
    """Return the type, the elements and the access of a load or a store."""
    modifiers.discard(*_CACHE_OPERATIONS)
    type_name, count = modifiers.require(*_DATA_TYPES), int(modifiers.take("v2", "v4")[1:] or 1)
    if len(elements := context.get_elements(expression)) != count:
        raise InvalidPtxError(f"expected {count} elements, got {len(elements)}")
    return type_name, elements, Access(Space.GLOBAL, 0, get_type_width(type_name) // 8, count)


def _lower_load(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    emitter, (destination, address) = context.emitter, get_operands(instruction, 2)
    modifiers.require("b")
    type_name, elements, access = _take_data(context, destination, modifiers)
    pointer, _ = _locate_element(context, address, modifiers, access)
    results = [context.get_result(element, 8 * access.element_size) for element in elements]
    for result in results:
        emitter.copy(result, Constant(0, result.width))
    with _restrict_guard(emitter, emitter.compute("setp.ne.u64", pointer, 0)):
        emit_load(context, results, type_name, pointer, access)


def _lower_store(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    emitter, (address, source) = context.emitter, get_operands(instruction, 2)
    is_formatted = modifiers.require("b", "p") == "p"
    type_name, elements, access = _take_data(context, source, modifiers)
    values = [context.read_lanes(element, type_name) for element in elements]
    if not is_formatted:
        pointer, _ = _locate_element(context, address, modifiers, access)
        with _restrict_guard(emitter, emitter.compute("setp.ne.u64", pointer, 0)):
            emitter.call(Call("store", [], [pointer, *values], emitter.location, access=access))
    elif type_name == "b32":
        call = _create_call(
            context, "store_formatted_texel", address, modifiers, 0, is_x_scaled=True
        )
        call.operands += values + [ZERO] * (4 - len(values))
        call.access = Access(Space.GLOBAL)
        emitter.call(call)
    else:
        raise modifiers.create_error()


def _lower_reduction(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    """With `.p`, the surface's format decides whether values are signed."""
    emitter, (address, source) = context.emitter, get_operands(instruction, 2)
    is_formatted = modifiers.require("b", "p") == "p"
    operation = ATOMIC_OPERATIONS.index(modifiers.require("add", "min", "max", "and", "or"))
    type_name = modifiers.require("u32", "s32", "b32", "u64", "s64", "b64")
    access = Access(Space.GLOBAL, 0, get_type_width(type_name) // 8, ordering=Ordering.RELAXED)
    value = context.read_lanes(source, type_name)
    pointer, has_signed_channels = _locate_element(
        context, address, modifiers, access, is_x_scaled=is_formatted
    )
    is_located = emitter.compute("setp.ne.u64", pointer, 0)
    conditions = {type_name[0] == "s": is_located}  # by whether the operation is signed
    if is_formatted:
        is_signed = emitter.compute("and.pred", is_located, has_signed_channels)
        conditions = {True: is_signed, False: emitter.compute("xor.pred", is_located, is_signed)}
    for is_signed_type, condition in conditions.items():
        with _restrict_guard(emitter, condition):
            emit_load(
                context,
                [],
                type_name,
                pointer,
                access,
                "atomic",
                [value],
                (operation, is_signed_type),
            )


LOWERINGS: dict[str, Lowering] = {
    "suld": _lower_load,
    "sust": _lower_store,
    "sured": _lower_reduction,
}
