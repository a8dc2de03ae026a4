"""Resolves the names and operands of the function that is being lowered."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.instructions.modifiers import Modifiers
from cudagate.emulator.instructions.registry import get_type_width
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Block, Constant, Operand, Register, Space
from cudagate.emulator.lowering.emitter import Emitter
from cudagate.emulator.lowering.instances import FunctionInstance, InstanceTable
from cudagate.emulator.lowering.special_registers import read_special_register
from cudagate.emulator.lowering.symbols import (
    KernelMemory,
    MemorySymbol,
    Symbol,
    create_registers,
    get_function_address,
)
from cudagate.emulator.ptx.expressions import encode_number
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import (
    Expression,
    FloatLiteral,
    Group,
    Instruction,
    IntegerLiteral,
    Name,
    Variable,
)

_NUMBERED_NAME = re.compile(r"(.*?)(0|[1-9]\d{0,8})")
_COMPONENT_INDEXES = {name: index % 4 for index, name in enumerate("xyzwrgba")}


@dataclass(slots=True)
class NameScope:
    symbols: dict[str, Symbol] = field(default_factory=dict)
    register_ranges: dict[str, Variable] = field(default_factory=dict)  # by prefix, as in `%r<9>`


@dataclass(slots=True)
class KernelContext:
    module: PtxModule
    memory: KernelMemory
    emitter: Emitter
    functions: InstanceTable
    unsupported_features: list[str] = field(default_factory=list)


class FunctionContext:
    def __init__(self, kernel: KernelContext, instance: FunctionInstance) -> None:
        self.kernel = kernel
        self.instance = instance
        self.emitter = kernel.emitter
        self.scopes = [NameScope()]
        self.carry = Register("%carry", 1)
        self.registers = [self.carry]
        # The frame contains the arguments of calls, and the variables of a recursive function.
        self.frame_register = Register("%frame", 64) if instance.is_recursive else None
        self.frame_size = 0
        self.local_variables_size = 0
        self._variable_count = 0

    def define(self, name: str, symbol: Symbol) -> None:
        if self.scopes[-1].symbols.setdefault(name, symbol) is not symbol:
            raise InvalidPtxError(f"{name} is defined twice")

    def declare(self, variable: Variable) -> None:
        if variable.space == "reg":
            if variable.count is None:
                self.define(variable.name, self._add_registers(variable.name, variable))
            else:
                self.scopes[-1].register_ranges[variable.name] = variable
        elif variable.space == "param" or (
            variable.space == "local" and self.instance.is_recursive
        ):
            self.local_variables_size += variable.size if variable.space == "local" else 0
            self.define(variable.name, self.allocate_in_frame(variable.size, variable.alignment))
        else:
            self._variable_count += 1  # scopes may use one name more than once
            key = f"{self.instance.signature.name}.{variable.name}.{self._variable_count}"
            self.define(variable.name, self.kernel.memory.place_variable(key, variable))

    def allocate_in_frame(self, size: int, alignment: int) -> MemorySymbol:
        offset = layout.align_up(self.frame_size, alignment)
        self.frame_size = offset + size
        if self.frame_size > layout.STACK_SIZE:
            raise UnsupportedPtxError(f"a stack frame of more than {layout.STACK_SIZE} bytes")
        base = self.frame_register or self.kernel.memory.reserve_frame(
            self.instance.signature.name, self.frame_size
        )
        return MemorySymbol(Space.LOCAL, base, offset, size)

    def find_symbol(self, name: str) -> Symbol | None:
        for scope in reversed(self.scopes):
            if name in scope.symbols:
                return scope.symbols[name]
            if scope.register_ranges and (numbered := _NUMBERED_NAME.fullmatch(name)):
                family = scope.register_ranges.get(numbered[1])
                if family and int(numbered[2]) < (family.count or 0):
                    return scope.symbols.setdefault(name, self._add_registers(name, family))
        return self.kernel.memory.find_module_variable(name)

    def get_label(self, expression: Expression) -> Block:
        symbol = self.find_symbol(expression.name) if isinstance(expression, Name) else None
        if not isinstance(symbol, Block):
            raise InvalidPtxError(f"expected a label, got {describe(expression)}")
        return symbol

    def get_elements(self, expression: Expression) -> tuple[Expression, ...]:
        """Return the components of a vector operand, or else the operand alone."""
        if isinstance(expression, Group):
            return expression.elements
        if isinstance(expression, Name) and not expression.suffix:
            symbol = self.find_symbol(expression.name)
            if isinstance(symbol, tuple):
                return tuple(Name(expression.name, suffix=name) for name in "xyzw"[: len(symbol)])
        return (expression,)

    def get_result(self, expression: Expression, width: int) -> Register:
        """Return the register that `expression` names; a temporary of `width` bits for `_`."""
        if isinstance(expression, Name) and not expression.prefix and not expression.offset:
            if expression.name == "_":
                return self.emitter.create_temporary(width)
            if isinstance(symbol := self._find_component(expression), Register):
                return symbol
        raise InvalidPtxError(f"expected a register, got {describe(expression)}")

    def read(self, expression: Expression, type_name: str) -> Operand:
        """Return the value of a source operand. That of a variable is its address."""
        if isinstance(expression, IntegerLiteral | FloatLiteral):
            width = get_type_width(type_name)
            return Constant(encode_number(expression, type_name, width), width)
        if not isinstance(expression, Name):
            raise InvalidPtxError(f"expected a scalar operand, got {describe(expression)}")
        symbol, offset = self._find_component(expression), expression.offset
        value: Operand
        if isinstance(symbol, Register):
            value = symbol
        elif isinstance(symbol, MemorySymbol):
            needs_64_bits = symbol.space is Space.GLOBAL and not symbol.is_kernel_parameter
            if needs_64_bits and get_type_width(type_name) < 64:
                raise UnsupportedPtxError(f"a 32-bit address of {expression.name}")
            value, offset = symbol.base, offset + symbol.offset
        else:
            value = self._read_builtin(expression)
        if expression.prefix == "!":
            return self.emitter.compute("not.pred", value)
        if expression.prefix:
            return self.emitter.compute("neg.s64", value)
        return self.emitter.compute("add.u64", value, offset) if offset else value

    def read_lanes(self, expression: Expression, type_name: str) -> Operand:
        """Return a source operand for a call."""
        return self.emitter.resize_lanes(
            self.read(expression, type_name), get_type_width(type_name)
        )

    def _find_component(self, name: Name) -> Symbol | None:
        symbol = self.find_symbol(name.name)
        if symbol is None or not name.suffix:
            return symbol
        if isinstance(symbol, tuple) and _COMPONENT_INDEXES.get(name.suffix, 4) < len(symbol):
            return symbol[_COMPONENT_INDEXES[name.suffix]]
        raise InvalidPtxError(f"{name.name} has no component .{name.suffix}")

    def _read_builtin(self, expression: Name) -> Operand:
        """Return a special register, or the address of a function."""
        name = ".".join(filter(None, (expression.name, expression.suffix)))
        if value := read_special_register(self.emitter, name):
            return value
        if (address := get_function_address(self.kernel.module, name)) is not None:
            return Constant(address, 64)
        if self.kernel.module.declares_function(name):
            raise UnsupportedPtxError(f"the address of {name}, which another module defines")
        if re.fullmatch(r"%[a-z_]{4,}[\w.]*|%pm\d\w*", name):
            raise UnsupportedPtxError(f"the special register {name}")
        raise InvalidPtxError(f"{name[:80]} is not a register or a variable")

    def _add_registers(self, name: str, variable: Variable) -> Register | tuple[Register, ...]:
        registers = create_registers(name, variable)
        self.registers += registers
        return registers if len(registers) > 1 else registers[0]


def describe(expression: Expression) -> str:
    return (
        expression.name[:80] if isinstance(expression, Name) else type(expression).__name__.lower()
    )


def get_operands(instruction: Instruction, *counts: int) -> tuple[Expression, ...]:
    """Return the operands, of which there must be one of `counts`."""
    if len(instruction.operands) not in counts:
        raise InvalidPtxError(
            f"expected {' or '.join(map(str, counts))} operands for {instruction.mnemonic[:80]}, "
            f"got {len(instruction.operands)}"
        )
    return instruction.operands


type Lowering = Callable[[FunctionContext, Instruction, Modifiers], None]
