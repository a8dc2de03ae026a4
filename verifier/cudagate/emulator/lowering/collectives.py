"""Lowers the instructions that several threads execute together: barriers, shuffles, votes."""

from collections.abc import Sequence
from enum import IntEnum

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Call, Constant, Operand, Ordering, Register
from cudagate.emulator.lowering.context import FunctionContext, Lowering, get_operands
from cudagate.emulator.lowering.emitter import get_lane_width
from cudagate.emulator.ptx.syntax import Expression, Instruction, IntegerLiteral, Name

ALL_LANES = Constant(0xFFFFFFFF, 32)

# The tuples are in the order of the enums in native/kernel/collectives.c and barriers.c.
_SHUFFLE_MODES = ("up", "down", "bfly", "idx")
_VOTE_MODES = ("ballot", "any", "all", "uni")
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_BARRIER_MODES = ("sync", "arrive", "popc", "and", "or")


class Collective(IntEnum):
    """`enum collective` in native/kernel/collectives.c."""

    SYNC = 0
    SHUFFLE = 1
    VOTE = 2
    MATCH = 3
    REDUCE = 4
    ELECT = 5
    MULTIPLY_MATRICES = 6
    LOAD_MATRICES = 7
    STORE_MATRICES = 8
    TRANSPOSE_MATRIX = 9
    MULTIPLY_FRAGMENTS = 10
    LOAD_FRAGMENT = 11
    STORE_FRAGMENT = 12
    MULTIPLY_IN_WARPGROUP = 13


class ImplicitBarrier(IntEnum):
    """The indexes in native/kernel/barriers.c of the barriers that an instruction implies."""

    CLUSTER_ARRIVAL = -1
    CLUSTER_WAIT = -2
    WARPGROUP = -3


def emit_implicit_barrier(
    context: FunctionContext, barrier: ImplicitBarrier, ordering: Ordering = Ordering.WEAK
) -> None:
    index, emitter = Constant(barrier % 2**32, 32), context.emitter
    emitter.wait(Call("barrier", [], [index], emitter.location, access=Access(ordering=ordering)))


def emit_collective(
    context: FunctionContext,
    collective: Collective,
    member_mask: Operand | None,
    results: Sequence[Register],
    operands: Sequence[Operand],
    immediates: Sequence[int] = (),
    access: Access | None = None,
) -> None:
    """Without a `member_mask`, the members are the lanes that are at the instruction."""
    call = Call(
        "exchange" if member_mask else "exchange_active",
        [*results],
        [member_mask or ALL_LANES, *operands],
        context.emitter.location,
        (collective, *immediates),
        access=access,
    )
    (context.emitter.wait if member_mask else context.emitter.call)(call)


def get_exact_results(
    context: FunctionContext, expressions: Sequence[Expression], *widths: int
) -> list[Register]:
    """Return one register of each of `widths`. A result that `expressions` omits is unused."""
    if len(expressions) > len(widths):
        raise InvalidPtxError(f"expected at most {len(widths)} results, got {len(expressions)}")
    padded = (*expressions, *[Name("_")] * (len(widths) - len(expressions)))
    results = list(map(context.get_result, padded, widths, strict=True))
    for result, width in zip(results, widths, strict=True):
        if get_lane_width(result.width) != width:
            raise InvalidPtxError(f"expected a result of {width} bits, got {result.name}")
    return results


def _lower_exchange(
    context: FunctionContext,
    instruction: Instruction,
    modifiers: Modifiers,
    collective: Collective,
    result_widths: Sequence[int],
    source_types: Sequence[str],
    *immediates: int,
) -> None:
    has_mask = bool(modifiers.take("sync"))
    modifiers.require_empty()
    destination, *sources = get_operands(instruction, 1 + len(source_types) + has_mask)
    member_mask = context.read_lanes(sources[-1], "b32") if has_mask else None
    operands = list(map(context.read_lanes, sources, source_types, strict=False))
    results = get_exact_results(context, context.get_elements(destination), *result_widths)
    emit_collective(context, collective, member_mask, results, operands, immediates)


def _lower_shuffle(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.require("b32")
    mode = _SHUFFLE_MODES.index(modifiers.require(*_SHUFFLE_MODES))
    _lower_exchange(context, instruction, modifiers, Collective.SHUFFLE, (32, 1), ["b32"] * 3, mode)


def _lower_vote(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    mode = _VOTE_MODES.index(modifiers.require(*_VOTE_MODES))
    modifiers.require("pred" if mode else "b32")
    _lower_exchange(
        context, instruction, modifiers, Collective.VOTE, [1 if mode else 32], ["pred"], mode
    )


def _lower_match(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    type_name, is_all = modifiers.require("b32", "b64"), modifiers.require("any", "all") == "all"
    immediates = is_all, type_name == "b64"
    _lower_exchange(
        context, instruction, modifiers, Collective.MATCH, (32, 1), [type_name], *immediates
    )


def _lower_reduce(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    type_name = modifiers.require("u32", "s32", "b32")
    immediates = _REDUCTIONS.index(modifiers.require(*_REDUCTIONS)), type_name == "s32"
    _lower_exchange(
        context, instruction, modifiers, Collective.REDUCE, [32], [type_name], *immediates
    )


def _lower_elect(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    _lower_exchange(context, instruction, modifiers, Collective.ELECT, (32, 1), ())


def _lower_active_mask(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.require("b32")
    results = get_exact_results(context, get_operands(instruction, 1), 32)
    ballot = [_VOTE_MODES.index("ballot")]
    emit_collective(context, Collective.VOTE, None, results, [Constant(1, 1)], ballot)


def _lower_barrier(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.discard("cta", "aligned")
    if modifiers.take("warp"):
        modifiers.require("sync")
        member_mask = context.read_lanes(get_operands(instruction, 1)[0], "b32")
        emit_collective(context, Collective.SYNC, member_mask, [], [])
        return
    if modifiers.take("cluster"):
        if modifiers.require("arrive", "wait") == "wait":
            emit_implicit_barrier(context, ImplicitBarrier.CLUSTER_WAIT)
        else:
            ordering = Ordering.RELAXED if modifiers.take("relaxed") else Ordering.RELEASE
            emit_implicit_barrier(context, ImplicitBarrier.CLUSTER_ARRIVAL, ordering)
        modifiers.discard("acquire", "release")
        return
    mode, results, votes = modifiers.require("sync", "arrive", "red"), [], []
    if mode == "red":
        mode = modifiers.require("popc", "and", "or")
        modifiers.require("u32" if mode == "popc" else "pred")
        modifiers.require_empty()
        destination, *sources, vote = get_operands(instruction, 3, 4)
        results = get_exact_results(context, [destination], 32 if mode == "popc" else 1)
        votes = [context.read_lanes(vote, "pred")]
    else:
        modifiers.require_empty()
        sources = list(get_operands(instruction, 1, 2))
    index, thread_count = (
        context.read_lanes(item, "u32") for item in (*sources, IntegerLiteral(0))[:2]
    )
    operands, immediates = [index, thread_count, *votes], [_BARRIER_MODES.index(mode)]
    is_plain = mode == "sync" and index == thread_count == Constant(0, 32)
    function = "sync_threads" if is_plain else "barrier"
    context.emitter.wait(Call(function, results, operands, instruction.location, immediates))


LOWERINGS: dict[str, Lowering] = {
    "shfl": _lower_shuffle,
    "vote": _lower_vote,
    "match": _lower_match,
    "redux": _lower_reduce,
    "elect": _lower_elect,
    "activemask": _lower_active_mask,
    **dict.fromkeys(("bar", "barrier"), _lower_barrier),
}
