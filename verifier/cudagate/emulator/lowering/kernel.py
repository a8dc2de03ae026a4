"""Lowers a kernel, and each function that it may call, into one control-flow graph."""

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import OPCODES
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import (
    Array,
    Call,
    Constant,
    Kernel,
    Parameter,
    Space,
    Terminator,
)
from cudagate.emulator.lowering import (
    async_copies,
    calls,
    clusters,
    collectives,
    control,
    matrices,
    memory,
    memory_barriers,
    surfaces,
    textures,
)
from cudagate.emulator.lowering.arithmetic import lower_arithmetic, lower_move
from cudagate.emulator.lowering.bulk_copies import lower_tensor_map
from cudagate.emulator.lowering.context import (
    FunctionContext,
    KernelContext,
    Lowering,
    NameScope,
)
from cudagate.emulator.lowering.emitter import Emitter
from cudagate.emulator.lowering.fragments import lower_wmma
from cudagate.emulator.lowering.instances import InstanceTable
from cudagate.emulator.lowering.symbols import KernelMemory, MemorySymbol
from cudagate.emulator.lowering.warpgroups import lower_wgmma
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import (
    BranchTargets,
    CompoundStatement,
    Function,
    Instruction,
    Label,
    Name,
    Signature,
    Variable,
)

_PREDICATED_LOWERINGS: dict[str, Lowering] = {
    "mov": lower_move,
    **memory.LOWERINGS,
    **surfaces.LOWERINGS,
    **textures.LOWERINGS,
    **async_copies.LOWERINGS,
    **memory_barriers.LOWERINGS,
    **clusters.LOWERINGS,
}
_BRANCHING_LOWERINGS: dict[str, Lowering] = {
    "wmma": lower_wmma,
    "wgmma": lower_wgmma,
    "tensormap": lower_tensor_map,
    **control.LOWERINGS,
    **collectives.LOWERINGS,
    **matrices.LOWERINGS,
}
_JUMP_OPCODES = ("bra", "ret", "exit")
_KNOWN_OPCODES = OPCODES.union(_PREDICATED_LOWERINGS, _BRANCHING_LOWERINGS, _JUMP_OPCODES)
_KERNEL_DIRECTIVES = (
    *("maxntid", "reqntid", "minnctapersm", "maxnctapersm", "maxnreg", "pragma"),
    *("explicitcluster", "reqnctapercluster", "maxclusterrank"),
)


def lower_kernel(module: PtxModule, name: str) -> Kernel:
    """`Kernel.blocks` has only the entry block until `order_blocks` has run."""
    emitter, (functions, callees) = Emitter(), _parse_reachable_functions(module, name)
    table, entry = InstanceTable(emitter, functions, callees), emitter.block
    context = KernelContext(module, KernelMemory(module), emitter, table)
    signature = functions[name].signature
    for directive in signature.directives:
        if directive not in _KERNEL_DIRECTIVES:
            raise UnsupportedPtxError(f"the kernel directive .{directive[:80]}")
    if table.has_recursion:
        context.memory.local_arrays[layout.STACK_INDEX] = Array("the stack", layout.STACK_SIZE, 16)
        emitter.copy(calls.STACK_POINTER, Constant(layout.STACK_INDEX << layout.ARRAY_SHIFT, 64))
        emitter.copy(calls.STACK_USAGE, Constant(0, 32))
    emitter.terminate(Terminator([table.get_instance(name).entry]))

    parameters = _place_parameters(signature)
    for instance in table.instances:
        function_context = FunctionContext(context, instance)
        _define_formals(function_context, parameters)
        _lower_function(function_context, instance.function.body)
    for instance in table.instances:
        if len(instance.exit.terminator.successors) > 1:
            instance.exit.terminator.selector = instance.return_index
    return Kernel(
        name=name,
        blocks=[entry],
        parameters=parameters,
        shared_arrays=context.memory.shared_arrays,
        local_arrays=context.memory.local_arrays,
        variables=context.memory.variables,
        directives=signature.directives,
        unsupported_features=context.unsupported_features,
    )


def _parse_reachable_functions(
    module: PtxModule, name: str
) -> tuple[dict[str, Function], dict[str, list[str]]]:
    """Return the functions by name, and the direct callees of each."""
    functions: dict[str, Function] = {}
    callees: dict[str, list[str]] = {}
    pending = [name]
    for name in pending:
        if name not in functions:
            functions[name] = module.parse_function(name)
            callees[name] = list(dict.fromkeys(calls.iter_callees(module, functions[name].body)))
            pending += callees[name]
    return functions, callees


def _place_parameters(signature: Signature) -> list[Parameter]:
    parameters, end = [], 0
    for variable in signature.parameters:
        offset = layout.align_up(end, variable.alignment)
        parameters.append(Parameter(offset, variable.size))
        end = offset + variable.size
        if not variable.size or end > layout.MAX_PARAMETERS_SIZE:
            raise InvalidPtxError(
                f"expected parameters of 1 to {layout.MAX_PARAMETERS_SIZE} bytes in all, "
                f"but {variable.name} has {variable.size} bytes at offset {offset}"
            )
    return parameters


def _define_formals(context: FunctionContext, kernel_parameters: list[Parameter]) -> None:
    signature = context.instance.signature
    if signature.is_kernel:
        for variable, parameter in zip(signature.parameters, kernel_parameters, strict=False):
            base, offset = layout.PARAMETERS_ADDRESS, parameter.offset
            context.define(variable.name, MemorySymbol(Space.GLOBAL, base, offset, variable.size))
        return
    variables = (*signature.results, *signature.parameters)
    for variable, formal in zip(variables, context.instance.formals, strict=True):
        if variable.space == "param":
            context.define(variable.name, MemorySymbol(Space.LOCAL, formal[0], 0, variable.size))
        else:
            context.define(variable.name, formal if len(formal) > 1 else formal[0])


def _lower_function(context: FunctionContext, body: CompoundStatement) -> None:
    emitter, instance = context.emitter, context.instance
    emitter.block = instance.entry
    if instance.is_recursive:  # the entry block is reserved for the frame's allocation
        emitter.continue_at(emitter.create_block("body"))
    _lower_scope(context, body)
    emitter.terminate(Terminator([instance.exit]))
    if context.frame_register:
        calls.emit_stack_frame(context, context.frame_register)


def _lower_scope(context: FunctionContext, scope: CompoundStatement) -> None:
    emitter = context.emitter
    context.scopes.append(NameScope())
    for statement in scope.statements:
        if isinstance(statement, Label):
            context.define(statement.name, emitter.create_block(statement.name))
        elif isinstance(statement, BranchTargets):
            context.define(statement.name, statement)
    for statement in scope.statements:
        if isinstance(statement, Instruction):
            _lower_guarded_instruction(context, statement)
        elif isinstance(statement, Label):
            emitter.continue_at(context.get_label(Name(statement.name)))
        elif isinstance(statement, Variable):
            context.declare(statement)
        elif isinstance(statement, CompoundStatement):
            _lower_scope(context, statement)
    context.scopes.pop()


def _lower_guarded_instruction(context: FunctionContext, instruction: Instruction) -> None:
    emitter = context.emitter
    emitter.location = instruction.location
    if instruction.opcode not in _KNOWN_OPCODES:  # a driver may reject it, even if it never runs
        cause = Modifiers(instruction.opcode, instruction.modifiers).create_error()
        raise UnsupportedPtxError(f"{cause} ({emitter.location})")
    try:
        if instruction.opcode in _JUMP_OPCODES:
            _apply_lowering(control.lower_jump, context, instruction)
            return
        if instruction.guard:
            emitter.guard = emitter.resize_lanes(context.read(instruction.guard, "pred"), 1)
        if lowering := _BRANCHING_LOWERINGS.get(instruction.opcode):
            with emitter.branch_if(emitter.guard):
                _apply_lowering(lowering, context, instruction)
        else:
            _apply_lowering(_PREDICATED_LOWERINGS.get(instruction.opcode), context, instruction)
    except InvalidPtxError as error:
        raise InvalidPtxError(f"{error} ({instruction.location})") from None
    finally:
        emitter.guard = None


def _apply_lowering(
    lowering: Lowering | None, context: FunctionContext, instruction: Instruction
) -> None:
    """An unsupported form becomes a call that ends the launch, if a thread reaches it."""
    emitter, block = context.emitter, context.emitter.block
    instruction_count = len(block.instructions)
    try:
        if lowering is None:
            lower_arithmetic(context, instruction)
        else:
            modifiers = Modifiers(instruction.opcode, instruction.modifiers)
            lowering(context, instruction, modifiers)
            modifiers.require_empty()
    except UnsupportedPtxError as error:
        del block.instructions[instruction_count:]
        emitter.block = block
        context.kernel.unsupported_features.append(str(error))
        emitter.call(Call("unsupported", [], [], instruction.location, text=str(error)))
