"""Lowers bulk copies, tensor copies and `tensormap` (native/kernel/bulk_copies.c)."""

from dataclasses import replace
from enum import IntEnum

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import (
    Access,
    Call,
    Constant,
    Operand,
    Ordering,
    SiteFlag,
    Space,
)
from cudagate.emulator.lowering.collectives import ALL_LANES, Collective, emit_collective
from cudagate.emulator.lowering.context import FunctionContext, describe, get_operands
from cudagate.emulator.lowering.memory import (
    ATOMIC_OPERATIONS,
    SHARED_SPACES,
    resolve_address,
    take_cache_hints,
    take_semantics,
    take_space,
)
from cudagate.emulator.lowering.memory_barriers import BARRIER_COMPLETION, emit_byte_completion
from cudagate.emulator.ptx.syntax import Address, Expression, Instruction, IntegerLiteral

# The values of `enum tensor_type` (native/kernel/tensor_map.h) that a reduction can name.
_ELEMENT_TYPES = {"u32": 2, "b32": 2, "s32": 3, "u64": 4, "b64": 4, "s64": 5}
_ELEMENT_TYPES |= {"f16": 6, "f32": 7, "f64": 9, "bf16": 10}
# The offset and the element size of each field of `struct tensor_map`.
_TENSOR_MAP_FIELDS = {
    "global_address": (0, 8),
    "global_stride": (16, 8),
    "global_dim": (56, 4),
    "box_dim": (76, 4),
    "element_stride": (96, 4),
    "rank": (116, 1),
    "elemtype": (117, 1),
    "interleave_layout": (118, 1),
    "swizzle_mode": (119, 1),
    "swizzle_atomicity": (120, 1),
    "fill_mode": (121, 1),
}
_MAX_TENSOR_RANK = 5
_UNUSED = Constant(0, 32)


class TransferKind(IntEnum):
    """`enum transfer_kind` in native/kernel/transfers.c."""

    OUTGOING_COPY = 1
    PRODUCT_OPERAND = 2


def emit_group_step(
    context: FunctionContext, instruction: Instruction, step: str, kind: TransferKind
) -> None:
    """Emit a `commit_group` or a `wait_group` for the transfers of one kind."""
    counts = list(map(get_immediate, get_operands(instruction, int(step == "wait_group"))))
    function = "wait_for_transfers" if counts else "commit_transfers"
    context.emitter.call(Call(function, [], [], instruction.location, [kind, *counts]))


def get_immediate(expression: Expression) -> int:
    if not isinstance(expression, IntegerLiteral):
        raise InvalidPtxError(f"expected an integer, got {describe(expression)}")
    return expression.value


def lower_bulk_copy(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    if modifiers.take("prefetch"):
        modifiers.discard_all()
        return
    if step := modifiers.take("commit_group", "wait_group"):
        modifiers.discard("read")
        emit_group_step(context, instruction, step, TransferKind.OUTGOING_COPY)
        return
    instruction = take_cache_hints(instruction, modifiers)
    rank = (
        int(modifiers.require("1d", "2d", "3d", "4d", "5d")[0]) if modifiers.take("tensor") else 0
    )
    operation, element_type = "exch", 0
    if modifiers.take("reduce"):
        operation = modifiers.require(*ATOMIC_OPERATIONS)
        element_type = 0 if rank else _ELEMENT_TYPES[modifiers.require(*_ELEMENT_TYPES)]
    spaces = [
        Space.GLOBAL if modifiers.require("global", *SHARED_SPACES) == "global" else Space.SHARED
        for _ in ("destination", "source")
    ]
    has_barrier = modifiers.require(BARRIER_COMPLETION, "bulk_group") == BARRIER_COMPLETION
    is_multicast = bool(modifiers.take("multicast::cluster"))
    modifiers.discard("tile", "noftz", "cta_group::1")
    modifiers.require_empty()

    expressions = get_operands(instruction, 2 + (not rank) + has_barrier + is_multicast)
    is_load = has_barrier and operation == "exch"
    shared_expression, other_expression = expressions[:2] if is_load else expressions[1::-1]
    if rank:
        other_expression, sizes = _split_coordinates(context, other_expression, rank)
    else:
        sizes = expressions[2:3]
    barrier = expressions[2 + (not rank)] if has_barrier else None
    shared_address, access = resolve_address(context, shared_expression, Access(Space.SHARED))
    operands = [
        shared_address,
        _compute_generic_address(context, other_expression, spaces[is_load]),
        _compute_shared_address(context, barrier) if barrier else _UNUSED,
        context.read_lanes(expressions[-1], "u32") if is_multicast else _UNUSED,
        *(context.read_lanes(size, "u32") for size in sizes),
    ]
    # The fields of `struct bulk_immediates`.
    immediates = rank, is_multicast, ATOMIC_OPERATIONS.index(operation), element_type
    call = Call("load_bulk", [], operands, instruction.location, immediates, access=access)
    if is_load:
        context.emitter.call(call)
        return
    if not barrier:
        context.emitter.call(replace(call, function="read_bulk_source", operands=[*operands]))
    if operation != "exch":
        call.access, call.flags = replace(access, ordering=Ordering.RELAXED), SiteFlag.WRITES_MEMORY
    context.emitter.call(replace(call, function="store_bulk"))
    if barrier:
        emit_byte_completion(context, barrier, operands[-1])


def _split_coordinates(
    context: FunctionContext, expression: Expression, rank: int
) -> tuple[Expression, tuple[Expression, ...]]:
    """Split `[map, {x, y}]` into the map's address and the coordinates."""
    if isinstance(expression, Address) and len(expression.arguments) == 1:
        coordinates = context.get_elements(expression.arguments[0])
        if len(coordinates) == rank:
            return Address(expression.base), coordinates
    raise InvalidPtxError(f"expected a tensor map and {rank} coordinates")


def _compute_generic_address(
    context: FunctionContext, expression: Expression, space: Space
) -> Operand:
    base, access = resolve_address(context, expression, Access(space))
    return context.emitter.compute("add.u64", base, (space << layout.WINDOW_SHIFT) + access.offset)


def _compute_shared_address(context: FunctionContext, expression: Expression) -> Operand:
    base, access = resolve_address(context, expression, Access(Space.SHARED))
    return context.emitter.compute("add.u32", base, access.offset)


def lower_tensor_map(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    if modifiers.require("replace", "cp_fenceproxy") == "replace":
        _lower_field_replacement(context, instruction, modifiers)
    else:
        _lower_tensor_map_copy(context, instruction, modifiers)


def _lower_field_replacement(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    field = modifiers.require(*_TENSOR_MAP_FIELDS)
    offset, size = _TENSOR_MAP_FIELDS[field]
    space = take_space(context, modifiers)
    modifiers.discard("tile", "b1024", "b32", "b64")
    modifiers.require_empty()
    if field == "global_stride" and float(context.kernel.module.version) <= 8.5:
        raise UnsupportedPtxError(
            "tensormap.replace.global_stride before PTX 8.6, where its unit depends on ptxas"
        )
    address, *axes, value = get_operands(instruction, 2, 3)
    axis = get_immediate(axes[0]) if axes else 0
    if not 0 <= axis < _MAX_TENSOR_RANK:
        raise InvalidPtxError(f"expected an axis below {_MAX_TENSOR_RANK}, got {axis}")
    base, access = resolve_address(context, address, Access(space, element_size=size))
    access = replace(access, offset=access.offset + offset + axis * size)
    operands = [base, context.read_lanes(value, f"b{8 * size}")]
    context.emitter.call(Call("store", [], operands, instruction.location, access=access))


def _lower_tensor_map_copy(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    """Each lane copies one word of the 128 bytes."""
    emitter, location = context.emitter, instruction.location
    ordering, scope = take_semantics(modifiers, Ordering.RELEASE)
    modifiers.discard("global", "shared::cta", "tensormap::generic", "sync", "aligned")
    modifiers.require_empty()
    destination, source, _size = get_operands(instruction, 3)
    emit_collective(context, Collective.SYNC, ALL_LANES, [], [])
    word, offset = emitter.create_temporary(32), emitter.compute("mul.wide.u32", layout.LANE_ID, 4)
    source_address, destination_address = (
        emitter.compute("add.u64", _compute_generic_address(context, expression, space), offset)
        for expression, space in ((source, Space.SHARED), (destination, Space.GLOBAL))
    )
    access = Access(element_size=4)
    emitter.call(Call("load", [word], [source_address], location, access=access))
    emitter.call(Call("store", [], [destination_address, word], location, access=access))
    emit_collective(context, Collective.SYNC, ALL_LANES, [], [])
    emitter.call(Call("fence", [], [], location, access=Access(ordering=ordering, scope=scope)))
