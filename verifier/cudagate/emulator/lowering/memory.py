"""Lowers loads, stores, atomics, fences and address conversions."""

from collections.abc import Sequence
from dataclasses import replace

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import get_type_width
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import (
    Access,
    Call,
    Constant,
    LaunchValue,
    Operand,
    Ordering,
    Register,
    Scope,
    Space,
)
from cudagate.emulator.lowering.arithmetic import SCALAR_TYPES
from cudagate.emulator.lowering.context import (
    FunctionContext,
    Lowering,
    describe,
    get_operands,
)
from cudagate.emulator.lowering.emitter import get_lane_width
from cudagate.emulator.lowering.symbols import MemorySymbol
from cudagate.emulator.ptx.syntax import Address, Expression, Instruction, IntegerLiteral, Name

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_SPACES = {
    "global": Space.GLOBAL,
    "const": Space.GLOBAL,
    **dict.fromkeys(SHARED_SPACES, Space.SHARED),
    "local": Space.LOCAL,
}
_PARAMETER_SPACES = ("param", "param::entry", "param::func")
_ORDERINGS = {
    "weak": Ordering.WEAK,
    "volatile": Ordering.VOLATILE,
    "relaxed": Ordering.RELAXED,
    "acquire": Ordering.ACQUIRE,
    "release": Ordering.RELEASE,
    "acq_rel": Ordering.ACQUIRE_RELEASE,
    "sc": Ordering.ACQUIRE_RELEASE,
}
_SCOPES = {"cta": Scope.BLOCK} | dict.fromkeys(("cluster", "gpu", "gl", "sys"), Scope.DEVICE)
_CACHE_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "mmio"),
    *("L2::64B", "L2::128B", "L2::256B", "L1::no_allocate"),
    *(f"L{n}::evict_{policy}" for n in "12" for policy in ("normal", "unchanged", "first", "last")),
)
# These two are in the order of the enums in native/kernel/atomics.c.
ATOMIC_OPERATIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
_ATOMIC_TYPES = ("u", "s", "f16", "bf16", "f32", "f64")


def take_space(context: FunctionContext, modifiers: Modifiers) -> Space:
    """A kernel's parameters are in global memory, and a device function's in local memory."""
    if name := modifiers.take(*_PARAMETER_SPACES):
        is_kernel = context.instance.signature.is_kernel or name == "param::entry"
        return Space.GLOBAL if is_kernel else Space.LOCAL
    return _SPACES.get(modifiers.take(*_SPACES), Space.GENERIC)


def _extend_parameter_address(
    context: FunctionContext, instruction: Instruction, space: Space, address: Operand
) -> Operand:
    """A kernel parameter's address may have been truncated to 32 bits, which leaves its offset."""
    is_parameter = any(name in _PARAMETER_SPACES for name in instruction.modifiers)
    if is_parameter and space is Space.GLOBAL and isinstance(address, Register):
        return context.emitter.compute("or.b64", address, layout.PARAMETERS_ADDRESS)
    return address


def take_semantics(modifiers: Modifiers, default: Ordering) -> tuple[Ordering, Scope]:
    ordering = _ORDERINGS.get(modifiers.take(*_ORDERINGS), default)
    return ordering, _SCOPES.get(modifiers.take(*_SCOPES), Scope.DEVICE)


def take_cache_hints(instruction: Instruction, modifiers: Modifiers) -> Instruction:
    """Return `instruction` without its cache policy operand."""
    modifiers.discard(*_CACHE_HINTS)
    if modifiers.take("L2::cache_hint"):
        return replace(instruction, operands=instruction.operands[:-1])
    return instruction


def resolve_address(
    context: FunctionContext, expression: Expression, access: Access
) -> tuple[Operand, Access]:
    """Return the base of an address, and `access` with its offset and its variable's space."""
    if not isinstance(expression, Address) or expression.arguments:
        raise InvalidPtxError(f"expected an address, got {describe(expression)}")
    space, base = access.space, expression.base
    value: Operand
    if isinstance(base, IntegerLiteral):
        value, offset = Constant(base.value % 2**64, 64), 0
    elif isinstance(symbol := context.find_symbol(base.name), MemorySymbol):
        space, value, offset = symbol.space, symbol.base, symbol.offset + base.offset
    else:
        value, offset = context.read(Name(base.name, suffix=base.suffix), "u64"), base.offset
    if not -(2**30) < offset < 2**30:
        value, offset = context.emitter.compute("add.u64", value, offset), 0
    width = 32 if space in (Space.SHARED, Space.LOCAL) else 64
    return context.emitter.resize_lanes(value, width), replace(access, space=space, offset=offset)


def emit_load(
    context: FunctionContext,
    results: Sequence[Register],
    type_name: str,
    base: Operand,
    access: Access,
    function: str = "load",
    operands: Sequence[Operand] = (),
    immediates: Sequence[int] = (),
) -> None:
    """Emit a call whose results are zero-extended, and convert them to the registers' widths."""
    emitter, width = context.emitter, get_type_width(type_name)
    targets = [
        result
        if get_lane_width(result.width) == get_lane_width(width)
        and (type_name[0] != "s" or result.width == width)
        else emitter.create_temporary(width)
        for result in results
    ]
    emitter.call(
        Call(function, targets, [base, *operands], emitter.location, immediates, access=access)
    )
    for result, target in zip(results, targets, strict=True):
        if target is not result:
            emitter.copy(result, target, type_name if type_name[0] == "s" else f"b{width}")


def _take_cache_ordering(modifiers: Modifiers) -> Ordering:
    """Programs communicate through accesses that bypass the L1 cache, as through volatile ones."""
    is_uncached = not modifiers.take("nc") and modifiers.take("cg", "cv", "wt")
    return Ordering.VOLATILE if is_uncached else Ordering.WEAK


def _take_access(
    context: FunctionContext, modifiers: Modifiers, default: Ordering
) -> tuple[str, Access]:
    type_name = modifiers.require(*SCALAR_TYPES)
    element_count = int(modifiers.take("v2", "v4", "v8")[1:] or 1)
    ordering, scope = take_semantics(modifiers, default)
    space, size = take_space(context, modifiers), get_type_width(type_name) // 8
    return type_name, Access(space, 0, size, element_count, ordering, scope)


def _get_data_operands(
    context: FunctionContext, expression: Expression, access: Access
) -> tuple[Expression, ...]:
    elements = context.get_elements(expression)
    if len(elements) != access.element_count:
        raise InvalidPtxError(f"expected {access.element_count} elements, got {len(elements)}")
    return elements


def _lower_load(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    type_name, access = _take_access(context, modifiers, _take_cache_ordering(modifiers))
    destination, address = get_operands(take_cache_hints(instruction, modifiers), 2)
    size = access.element_size
    elements = _get_data_operands(context, destination, access)
    results = [context.get_result(element, 8 * size) for element in elements]
    base, access = resolve_address(context, address, access)
    end = access.offset + size * len(results)
    if base == layout.PARAMETERS_ADDRESS and 0 < size <= end <= layout.MAX_PARAMETERS_SIZE:
        for index, result in enumerate(results):
            value = LaunchValue(layout.PARAMETERS_OFFSET + access.offset + index * size, 8 * size)
            context.emitter.copy(
                result, value, type_name if type_name[0] == "s" else f"b{8 * size}"
            )
    else:
        base = _extend_parameter_address(context, instruction, access.space, base)
        emit_load(context, results, type_name, base, access)


def _lower_store(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    type_name, access = _take_access(context, modifiers, _take_cache_ordering(modifiers))
    address, source = get_operands(take_cache_hints(instruction, modifiers), 2)
    elements = _get_data_operands(context, source, access)
    values = [context.read_lanes(element, type_name) for element in elements]
    base, access = resolve_address(context, address, access)
    context.emitter.call(Call("store", [], [base, *values], instruction.location, access=access))


def _lower_atomic(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    """A vector atomic is one atomic for each element."""
    operation = modifiers.require(*ATOMIC_OPERATIONS)
    type_name, access = _take_access(context, modifiers, Ordering.RELAXED)
    modifiers.discard("noftz")
    kind = type_name.removesuffix("x2") if "f" in type_name else type_name[0].replace("b", "u")
    if access.element_size == 1 or ("f" in kind and operation not in ("add", "min", "max")):
        raise modifiers.create_error()
    has_result = instruction.opcode == "atom"
    operand_count = 2 + has_result + (operation == "cas")
    expressions = get_operands(take_cache_hints(instruction, modifiers), operand_count)
    address, *sources = expressions[has_result:]
    base, access = resolve_address(context, address, access)
    immediates = ATOMIC_OPERATIONS.index(operation), _ATOMIC_TYPES.index(kind)
    source_vectors = [_get_data_operands(context, source, access) for source in sources]
    destinations = _get_data_operands(context, expressions[0], access) if has_result else ()
    for index in range(access.element_count):
        values = [context.read_lanes(vector[index], type_name) for vector in source_vectors]
        width = 8 * access.element_size
        results = [context.get_result(item, width) for item in destinations[index : index + 1]]
        offset = access.offset + index * access.element_size
        element = replace(access, offset=offset, element_count=1)
        emit_load(context, results, type_name, base, element, "atomic", values, immediates)


def _lower_fence(context: FunctionContext, instruction: Instruction, modifiers: Modifiers) -> None:
    if modifiers.take("proxy", "mbarrier_init"):  # there is one proxy, so there is nothing to order
        modifiers.discard_all()
        return
    modifiers.discard("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    ordering, scope = take_semantics(modifiers, Ordering.ACQUIRE_RELEASE)
    access = Access(ordering=ordering, scope=scope)
    context.emitter.call(Call("fence", [], [], instruction.location, access=access))


def _lower_convert_address(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    sign, space = -1 if modifiers.take("to") else 1, take_space(context, modifiers)
    modifiers.require("u64")
    destination, source = get_operands(instruction, 2)
    address = _extend_parameter_address(context, instruction, space, context.read(source, "u64"))
    if space is not Space.GLOBAL:
        address = context.emitter.compute("add.u64", address, sign * space << layout.WINDOW_SHIFT)
    context.emitter.copy(context.get_result(destination, 64), address)


def _lower_is_in_space(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    name = modifiers.require("global", "local", *SHARED_SPACES)
    emitter, space = context.emitter, _SPACES[name]
    destination, source = get_operands(instruction, 2)
    is_own_block = name in ("shared", "shared::cta")
    shift = layout.REMOTE_ADDRESS_SHIFT if is_own_block else layout.WINDOW_SHIFT
    window = emitter.compute("shr.u64", context.read(source, "u64"), shift)
    if space is Space.GLOBAL:
        distance = emitter.compute("sub.u32", window, Space.SHARED)
        result = emitter.compute("setp.gt.u32", distance, Space.LOCAL - Space.SHARED)
    else:
        result = emitter.compute("setp.eq.u64", window, space << layout.WINDOW_SHIFT - shift)
    emitter.copy(context.get_result(destination, 1), result)


def _lower_cache_hint(
    context: FunctionContext, instruction: Instruction, modifiers: Modifiers
) -> None:
    modifiers.discard_all()
    if instruction.opcode == "createpolicy" and instruction.operands:
        context.emitter.copy(context.get_result(instruction.operands[0], 64), Constant(0, 64))


# These apply the guard to each call and assignment, and so need no branch.
LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("ld", "ldu"), _lower_load),
    "st": _lower_store,
    **dict.fromkeys(("atom", "red"), _lower_atomic),
    **dict.fromkeys(("membar", "fence"), _lower_fence),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "createpolicy"), _lower_cache_hint),
    "cvta": _lower_convert_address,
    "isspacep": _lower_is_in_space,
}
