"""Decides how many copies of each device function a kernel's control-flow graph has.

A copy for each call site lets lanes reconverge right after a call that only some of them make.
Recursive functions, and all others once the copies are too large, share one copy.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from cudagate.emulator.ir.model import Block, Register
from cudagate.emulator.lowering.emitter import Emitter
from cudagate.emulator.lowering.symbols import create_registers
from cudagate.emulator.ptx.syntax import CompoundStatement, Function, Signature, Variable

_MAX_COPIED_STATEMENTS = 8000


@dataclass(slots=True)
class CallSite:
    """The empty blocks before and after a call, in which a recursive caller saves registers."""

    before: Block
    after: Block


@dataclass(eq=False, slots=True)
class FunctionInstance:
    """One copy of a function's blocks. A call assigns its registers and jumps."""

    function: Function
    entry: Block
    exit: Block
    # The results and then the parameters. A `.param` has one register, with the argument's address.
    formals: list[tuple[Register, ...]]
    return_index: Register  # selects the successor of `exit`
    reachable: Collection[str]  # the functions that it may call, directly or not
    recursive_calls: list[CallSite] = field(default_factory=list)

    @property
    def signature(self) -> Signature:
        return self.function.signature

    @property
    def is_recursive(self) -> bool:
        return self.signature.name in self.reachable


class InstanceTable:
    def __init__(
        self, emitter: Emitter, functions: Mapping[str, Function], callees: Mapping[str, list[str]]
    ) -> None:
        self.instances: list[FunctionInstance] = []  # it grows while they are lowered
        self._emitter, self._functions = emitter, functions
        self._reachable = {name: _find_reachable(callees, name) for name in functions}
        self._latest: dict[str, FunctionInstance] = {}
        self._copied_count = 0

    @property
    def has_recursion(self) -> bool:
        return any(name in reachable for name, reachable in self._reachable.items())

    def get_instance(self, name: str) -> FunctionInstance:
        """Return the copy that a new call of `name` uses."""
        function = self._functions[name]
        if latest := self._latest.get(name):
            count = self._copied_count + _count_statements(function.body)
            if latest.is_recursive or count > _MAX_COPIED_STATEMENTS:
                return latest
            self._copied_count = count
        signature = function.signature
        variables = () if signature.is_kernel else (*signature.results, *signature.parameters)
        self._latest[name] = FunctionInstance(
            function=function,
            entry=self._emitter.create_block("function"),
            exit=self._emitter.create_block("exit"),
            formals=list(map(_create_formal, variables)),
            return_index=self._emitter.create_temporary(32),
            reachable=self._reachable[name],
        )
        self.instances.append(self._latest[name])
        return self._latest[name]


def _find_reachable(callees: Mapping[str, list[str]], name: str) -> set[str]:
    reachable, pending = set[str](), list(callees[name])
    while pending:
        if (name := pending.pop()) not in reachable:
            reachable.add(name)
            pending += callees[name]
    return reachable


def _count_statements(body: CompoundStatement) -> int:
    return 1 + sum(
        _count_statements(item) if isinstance(item, CompoundStatement) else 1
        for item in body.statements
    )


def _create_formal(variable: Variable) -> tuple[Register, ...]:
    if variable.space == "param":
        return (Register(variable.name, 64),)
    return create_registers(variable.name, variable)
