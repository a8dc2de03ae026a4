"""Lowers `mov`, and the instructions whose meaning is in emulator/instructions/."""

from dataclasses import replace

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import get_form, get_type_width
from cudagate.emulator.ir.model import Operand
from cudagate.emulator.lowering.context import FunctionContext, get_operands
from cudagate.emulator.ptx.syntax import Expression, Group, Instruction, Name

SCALAR_TYPES = (
    *(f"{kind}{width}" for kind in "bsu" for width in (8, 16, 32, 64)),
    *("f16", "bf16", "f16x2", "bf16x2", "f32", "f64"),
)


def lower_arithmetic(context: FunctionContext, instruction: Instruction) -> None:
    expressions = instruction.operands
    if instruction.opcode[0] == "v":
        selectors, expressions = _split_video_selectors(expressions)
        form = get_form(instruction.opcode, instruction.modifiers, len(expressions), selectors)
    else:
        form = get_form(instruction.opcode, instruction.modifiers, len(expressions))
    source_types = form.operand_types[: len(form.operand_types) - form.reads_carry]
    destination, *sources = expressions
    destinations = destination.elements if isinstance(destination, Group) else (destination,)
    if len(destinations) > len(form.result_types) - form.writes_carry:
        raise InvalidPtxError(f"too many results for {instruction.mnemonic}")
    operands = list(map(context.read, sources, source_types, strict=True))
    widths = map(get_type_width, form.result_types)
    results = list(map(context.get_result, destinations, widths, strict=False))
    if form.reads_carry:
        operands.append(context.carry)
    if form.writes_carry:
        results.append(context.carry)
    context.emitter.assign(instruction.mnemonic, form, results, operands)


def _split_video_selectors(
    expressions: tuple[Expression, ...],
) -> tuple[tuple[str, ...], tuple[Expression, ...]]:
    selectors = (
        item.prefix + item.suffix if isinstance(item, Name) else "" for item in expressions
    )
    return tuple(selectors), tuple(
        replace(item, prefix="", suffix="") if isinstance(item, Name) else item
        for item in expressions
    )


def lower_move(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    """Copy a value, pack a vector into a register, or unpack a register into a vector."""
    emitter = context.emitter
    type_name, is_vector = modifiers.require("pred", *SCALAR_TYPES), modifiers.take("v2", "v4")
    destinations, sources = map(context.get_elements, get_operands(instruction, 2))
    width, counts = get_type_width(type_name), {len(destinations), len(sources)}
    part_width = width // max(*counts, 1)
    values: list[Operand]
    if len(counts) == 1 and (is_vector or counts == {1}):
        values = [context.read(source, type_name) for source in sources]
        if is_vector:  # the destinations may overlap the sources
            values = [emitter.compute("or.b64", value, 0) for value in values]
    elif counts not in ({1, 2}, {1, 4}) or part_width < 8:
        raise InvalidPtxError(f"the vectors of {instruction.mnemonic} do not fit its type")
    elif len(destinations) == 1:
        packed, *parts = (context.read(source, f"b{part_width}") for source in sources)
        for index, part in enumerate(parts, start=1):
            shifted = emitter.compute(f"shl.b{width}", part, index * part_width)
            packed = emitter.compute(f"or.b{width}", packed, shifted)
        values = [packed]
    else:
        packed = context.read(sources[0], type_name)
        shifts = range(part_width, width, part_width)
        values = [packed, *(emitter.compute(f"shr.b{width}", packed, shift) for shift in shifts)]
        width = part_width
    for destination, value in zip(destinations, values, strict=True):
        emitter.copy(context.get_result(destination, width), value)
