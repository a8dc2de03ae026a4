"""Lowers `wgmma` (native/kernel/warpgroup_products.c)."""

import math
import re

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir.model import Access, Space
from cudagate.emulator.lowering.bulk_copies import TransferKind, emit_group_step, get_immediate
from cudagate.emulator.lowering.collectives import (
    ALL_LANES,
    Collective,
    ImplicitBarrier,
    emit_collective,
    emit_implicit_barrier,
    get_exact_results,
)
from cudagate.emulator.lowering.context import FunctionContext, get_operands
from cudagate.emulator.lowering.matrices import ELEMENT_WIDTHS
from cudagate.emulator.ptx.syntax import Instruction

_SHAPE = re.compile(r"m64n(\d{1,3})k(8|16|32)")
_FACTOR_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")
_DEPTH_BITS = 256  # of one row of A
_MAX_COLUMN_COUNT = 256


def lower_wgmma(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    modifiers.discard("sync", "aligned")
    step = modifiers.require("mma_async", "fence", "commit_group", "wait_group")
    if step == "mma_async":
        _lower_multiply(context, instruction, modifiers)
    elif step != "fence":  # that orders registers, which have their results at once here
        emit_group_step(context, instruction, step, TransferKind.PRODUCT_OPERAND)
    if step == "wait_group":
        emit_implicit_barrier(context, ImplicitBarrier.WARPGROUP)


def _lower_multiply(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    if not (shape := _SHAPE.fullmatch(modifiers.take_matching(_SHAPE.fullmatch))):
        raise modifiers.create_error()
    n, k = int(shape[1]), int(shape[2])
    d = modifiers.require("f16", "f32", "s32")
    a, b = (modifiers.require(*_FACTOR_TYPES) for _ in "ab")
    saturates = bool(modifiers.take("satfinite"))
    modifiers.require_empty()
    is_valid_depth = k * ELEMENT_WIDTHS[a] == k * ELEMENT_WIDTHS[b] == _DEPTH_BITS
    if not is_valid_depth or n not in range(8, _MAX_COLUMN_COUNT + 1, 8):
        raise modifiers.create_error()

    destination, left, right, adds_previous, *options = get_operands(instruction, 4, 6, 7, 8)
    accumulators, left_operands = context.get_elements(destination), context.get_elements(left)
    if len(accumulators) != n * ELEMENT_WIDTHS[d] // 64 or len(left_operands) not in (1, 4):
        raise InvalidPtxError(f"wrong number of registers for {instruction.mnemonic[:80]}")
    is_a_in_registers = len(left_operands) > 1
    sign = math.prod(map(get_immediate, options[:2]))
    is_a_transposed, is_b_transposed = (0, 0, *map(get_immediate, options[2:]))[-2:]
    if (is_a_transposed or is_b_transposed) and k != 16:
        raise modifiers.create_error()
    operands = [
        context.read_lanes(adds_previous, "pred"),
        context.read_lanes(right, "b64"),
        *(
            context.read_lanes(item, "b32" if is_a_in_registers else "b64")
            for item in left_operands
        ),
        *(context.read_lanes(item, "b32") for item in accumulators),
    ]
    results = get_exact_results(context, accumulators, *[32] * len(accumulators))
    # The fields of `struct warpgroup_product`.
    types = map(list(ELEMENT_WIDTHS).index, (a, b, d, d))
    register_counts = 4, 2, ELEMENT_WIDTHS[d] // 8
    flags = saturates, False, False, is_a_transposed, is_b_transposed
    immediates = 16, k, *types, *register_counts, *flags, n, sign, len(left_operands)
    emit_collective(
        context,
        Collective.MULTIPLY_IN_WARPGROUP,
        ALL_LANES,
        results,
        operands,
        immediates,
        Access(Space.SHARED),
    )
