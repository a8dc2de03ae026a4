"""The syntax tree of PTX. Names are unresolved, and instructions have no meaning yet."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """A line of CUDA source, or of the PTX itself if `file` is empty."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else f"PTX line {self.line}"


@dataclass(frozen=True, slots=True)
class Name:
    """A register, variable, function or label: `%r1`, `!%p1`, `-%r1.b0`, `table+8`."""

    name: str
    prefix: str = ""  # "!" or "-"
    suffix: str = ""  # a vector component or a video selector, without its dot
    offset: int = 0


@dataclass(frozen=True, slots=True)
class IntegerLiteral:
    value: int


@dataclass(frozen=True, slots=True)
class FloatLiteral:
    bits: int
    width: int  # 32 or 64


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]`, or `[texture, coordinates]`."""

    base: Name | IntegerLiteral
    arguments: tuple[Expression, ...] = ()


@dataclass(frozen=True, slots=True)
class Group:
    """A vector `{a, b}`, a pair of results `a|b`, or the parameter list `(a, b)` of a call."""

    delimiter: str  # "{", "|" or "("
    elements: tuple[Expression, ...]


type Expression = Name | IntegerLiteral | FloatLiteral | Address | Group


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str
    type_name: str
    element_size: int  # in bytes, of one scalar
    vector_length: int
    dimensions: tuple[int, ...]  # 0 stands for an open length
    alignment: int
    count: int | None  # `%r<9>` declares %r0 to %r8
    qualifiers: frozenset[str]  # such as "extern" and "managed"
    initializer: str

    @property
    def size(self) -> int:
        """The size in bytes; 0 for an array of open length."""
        size = self.element_size * self.vector_length
        for length in self.dimensions:
            size *= length
        return size


@dataclass(slots=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Expression, ...]
    guard: Name | None
    location: SourceLocation

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True, slots=True)
class Label:
    name: str


@dataclass(frozen=True, slots=True)
class BranchTargets:
    """`name: .branchtargets a, b;`, the table of a `brx.idx`."""

    name: str
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CompoundStatement:
    """The statements between a pair of braces."""

    statements: list[Statement]


type Statement = Instruction | Label | Variable | BranchTargets | CompoundStatement


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    is_kernel: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]  # such as {"maxntid": (256, 1, 1)}


@dataclass(frozen=True, slots=True)
class Function:
    signature: Signature
    body: CompoundStatement
