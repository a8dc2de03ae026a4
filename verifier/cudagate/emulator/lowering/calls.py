"""Lowers function calls to assignments and jumps, so that the runtime has no call stack."""

from collections.abc import Iterator, Sequence
from itertools import chain

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Access, Call, Constant, Operand, Register, Space, Terminator
from cudagate.emulator.lowering.context import (
    FunctionContext,
    describe,
)
from cudagate.emulator.lowering.instances import CallSite, FunctionInstance
from cudagate.emulator.lowering.memory import emit_load, resolve_address
from cudagate.emulator.lowering.symbols import MemorySymbol, get_function_address
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import (
    Address,
    CompoundStatement,
    Expression,
    Group,
    Instruction,
    Name,
)

STACK_POINTER = Register("%stack_pointer", 64)
# A lower bound of the bytes that a GPU's stack would contain. The emulator's frames are larger.
STACK_USAGE = Register("%stack_usage", 32)
_RETURN_ADDRESS_SIZE = 8

# The functions that the driver provides: their name in native/kernel/, and the sizes of their
# results and parameters.
SYSTEM_CALLS = {
    "vprintf": ("printf", (4,), (8, 8)),
    "malloc": ("malloc", (8,), (8,)),
    "cudaGraphSetConditional": ("set_condition", (), (8, 4)),
    "free": ("free", (), (8,)),
    "__assertfail": ("fail_assertion", (), (8, 8, 4, 8, 8)),
}


def iter_callees(module: PtxModule, scope: CompoundStatement) -> Iterator[str]:
    """Yield the defined functions that the statements of `scope` may call."""
    for statement in scope.statements:
        if isinstance(statement, CompoundStatement):
            yield from iter_callees(module, statement)
        elif isinstance(statement, Instruction) and statement.opcode == "call":
            results, target, arguments = _split_operands(statement)
            yield from _find_targets(module, target.name, len(results), len(arguments))


def _split_operands(
    instruction: Instruction,
) -> tuple[Sequence[Expression], Name, Sequence[Expression]]:
    match instruction.operands:
        case [Group("(", results), Name() as target, *rest]:
            pass
        case [Name() as target, *rest]:
            results = ()
        case _:
            raise InvalidPtxError("expected the name of a function in a call")
    return results, target, rest[0].elements if rest and isinstance(rest[0], Group) else ()


def _find_targets(
    module: PtxModule, name: str, result_count: int, argument_count: int
) -> list[str]:
    if definition := module.resolve_function(name):
        return [definition]
    if module.declares_function(name):
        return []
    signatures = map(module.get_signature, module.address_taken_functions)
    return [
        signature.name
        for signature in signatures
        if (len(signature.results), len(signature.parameters)) == (result_count, argument_count)
    ]


def lower_call(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    modifiers.discard("uni")
    emitter, module = context.emitter, context.kernel.module
    results, target, arguments = _split_operands(instruction)
    callees = _find_targets(module, target.name, len(results), len(arguments))
    if module.resolve_function(target.name):
        _emit_call(context, context.kernel.functions.get_instance(callees[0]), results, arguments)
    elif module.declares_function(target.name):
        _emit_system_call(context, target.name, results, arguments)
    else:
        pointer, end = context.read(target, "u64"), emitter.create_block("end_call")
        for name in callees:
            address = get_function_address(module, name) or 0
            with emitter.branch_if(emitter.compute("setp.eq.u64", pointer, address)):
                _emit_call(context, context.kernel.functions.get_instance(name), results, arguments)
                emitter.terminate(Terminator([end]))
        message = "a call through a pointer that is not the address of a matching function"
        emitter.call(Call("trap", [], [], instruction.location, text=message))
        emitter.terminate(Terminator(), end)


def _emit_call(
    context: FunctionContext,
    callee: FunctionInstance,
    results: Sequence[Expression],
    arguments: Sequence[Expression],
) -> None:
    """A `.param` is passed by reference, and a `.reg` by value."""
    emitter, signature = context.emitter, callee.signature
    counts = len(signature.results), len(signature.parameters)
    if signature.is_kernel or (len(results), len(arguments)) != counts:
        raise InvalidPtxError(f"the call of {signature.name} does not match its declaration")
    variables = (*signature.results, *signature.parameters)
    inputs: list[tuple[Register, Operand]] = []
    outputs: list[tuple[Register, Register]] = []
    for index, actual in enumerate((*results, *arguments)):
        formal, variable = callee.formals[index], variables[index]
        symbol = context.find_symbol(actual.name) if isinstance(actual, Name) else None
        is_local = isinstance(symbol, MemorySymbol) and symbol.space is Space.LOCAL
        if is_local != (variable.space == "param"):
            raise UnsupportedPtxError(f"the argument {describe(actual)} for a .{variable.space}")
        elements = context.get_elements(actual)
        if len(elements) != len(formal):
            raise InvalidPtxError(f"expected {len(formal)} elements for {variable.name}")
        for register, element in zip(formal, elements, strict=True):
            if index < len(results) and not is_local:
                outputs.append((context.get_result(element, register.width), register))
            else:
                value = context.read(element, "u64" if is_local else variable.type_name)
                inputs.append((register, _copy_to_temporary(context, value)))

    site = CallSite(emitter.create_block("save"), emitter.create_block("restore"))
    if context.instance.signature.name in callee.reachable:
        context.instance.recursive_calls.append(site)
    emitter.continue_at(site.before)
    emitter.continue_at(emitter.create_block("call"))
    for register, value in inputs:
        emitter.copy(register, value)
    return_blocks = callee.exit.terminator.successors
    emitter.copy(callee.return_index, Constant(len(return_blocks), 32))
    return_blocks.append(emitter.create_block("return"))
    emitter.terminate(Terminator([callee.entry]), return_blocks[-1])
    values = [_copy_to_temporary(context, register) for _, register in outputs]
    emitter.continue_at(site.after)
    emitter.continue_at(emitter.create_block("returned"))
    for (result, _), value in zip(outputs, values, strict=True):
        emitter.copy(result, value)


def _copy_to_temporary(context: FunctionContext, value: Operand) -> Operand:
    """A recursive call assigns the registers of its own caller."""
    temporary = context.emitter.create_temporary(value.width)
    context.emitter.copy(temporary, value)
    return temporary


def _emit_system_call(
    context: FunctionContext,
    name: str,
    results: Sequence[Expression],
    arguments: Sequence[Expression],
) -> None:
    function, result_sizes, parameter_sizes = SYSTEM_CALLS.get(name, ("", (), ()))
    if not function or len(arguments) != len(parameter_sizes) or len(results) > len(result_sizes):
        raise UnsupportedPtxError(f"the device function {name}")
    emitter = context.emitter

    def resolve_parameter(expression: Expression, size: int) -> tuple[Operand, Access]:
        if not isinstance(expression, Name):
            raise UnsupportedPtxError(f"a constant argument for {name}")
        return resolve_address(context, Address(expression), Access(Space.LOCAL, 0, size))

    values = [emitter.create_temporary(8 * size) for size in parameter_sizes]
    for value, argument, size in zip(values, arguments, parameter_sizes, strict=True):
        emit_load(context, [value], f"b{8 * size}", *resolve_parameter(argument, size))
    outputs = [emitter.create_temporary(8 * size) for size in result_sizes]
    emitter.call(Call(function, outputs, [*values], emitter.location))
    for result, output in zip(results, outputs, strict=False):
        base, access = resolve_parameter(result, output.width // 8)
        emitter.call(Call("store", [], [base, output], emitter.location, access=access))


def emit_stack_frame(context: FunctionContext, frame: Register) -> None:
    """Give a recursive function, once its body is lowered, a frame for its local state."""
    emitter, instance = context.emitter, context.instance
    registers = [*context.registers, *chain(*instance.formals), instance.return_index]
    offsets = [context.allocate_in_frame(8, 8).offset for _ in registers]
    frame_size = layout.align_up(context.frame_size, 16)
    usage = context.local_variables_size + _RETURN_ADDRESS_SIZE

    emitter.block = instance.entry
    emitter.copy(frame, STACK_POINTER)
    emitter.copy(STACK_POINTER, emitter.compute("add.u64", STACK_POINTER, frame_size))
    emitter.copy(STACK_USAGE, emitter.compute("add.u32", STACK_USAGE, usage))
    emitter.call(Call("check_stack", [], [STACK_POINTER, STACK_USAGE], emitter.location))
    emitter.block = instance.exit
    emitter.copy(STACK_POINTER, frame)
    emitter.copy(STACK_USAGE, emitter.compute("sub.u32", STACK_USAGE, usage))

    for site in instance.recursive_calls:
        emitter.block = site.before
        base = emitter.resize_lanes(frame, 32)
        for register, offset in zip(registers, offsets, strict=True):
            value = emitter.resize_lanes(register, max(8, register.width))
            access = Access(Space.LOCAL, offset, max(1, register.width // 8))
            emitter.call(Call("store", [], [base, value], emitter.location, access=access))
        emitter.block = site.after
        emitter.copy(frame, emitter.compute("sub.u64", STACK_POINTER, frame_size))
        base = emitter.resize_lanes(frame, 32)
        for register, offset in zip(registers, offsets, strict=True):
            access = Access(Space.LOCAL, offset, max(1, register.width // 8))
            emit_load(context, [register], f"b{8 * access.element_size}", base, access)
