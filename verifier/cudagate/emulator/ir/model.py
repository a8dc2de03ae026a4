"""The typed IR of one kernel: a control-flow graph that includes the functions it calls.

The IR describes one thread. Registers are typed by width, and may be assigned more than once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, IntFlag

from cudagate.emulator.instructions.registry import Form
from cudagate.emulator.ptx.syntax import SourceLocation, Variable

UNKNOWN_LOCATION = SourceLocation("", 0)


@dataclass(eq=False, slots=True)
class Register:
    name: str
    width: int  # in bits; 1 for a predicate
    is_varying: bool = False  # known to differ between lanes, whatever is assigned to it
    header_offset: int | None = None  # for a special register, in `struct warp`


@dataclass(frozen=True, slots=True)
class Constant:
    bits: int
    width: int


@dataclass(frozen=True, slots=True)
class LaunchValue:
    """A value that is fixed for a launch: a parameter, a dimension or a variable's address."""

    offset: int  # in `struct launch_values`
    width: int


type Operand = Register | Constant | LaunchValue


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    GENERIC = 3


class Ordering(IntEnum):
    WEAK = 0
    VOLATILE = 1
    RELAXED = 2
    ACQUIRE = 3
    RELEASE = 4
    ACQUIRE_RELEASE = 5


class Scope(IntEnum):
    BLOCK = 0
    DEVICE = 1


class SiteFlag(IntFlag):
    """What the instrumentation passes tell the runtime about a call."""

    CHECKS_RACES = 1
    CHECKS_DEFINEDNESS = 2  # the call has a shadow for each data operand and result
    IS_POLLING = 4  # a load by which a thread may wait for another
    STORES_COMPUTED_VALUE = 8  # the stored value is the result of arithmetic, and not a copy
    WRITES_MEMORY = 16
    IS_COMPARE_AND_SWAP = 32
    REUSES_PATTERN = 64  # an earlier access has analyzed the same addresses
    IS_VOLATILE_DATA = 128  # a volatile access that the kernel's fences are expected to order
    MAY_BE_REPLICATED = 256  # threads that access one address here have equivalent values


@dataclass(frozen=True, slots=True)
class Access:
    """How a call accesses memory. The address is its first operand plus `offset`."""

    space: Space = Space.GENERIC
    offset: int = 0
    element_size: int = 0
    element_count: int = 1
    ordering: Ordering = Ordering.WEAK
    scope: Scope = Scope.DEVICE


@dataclass(eq=False, slots=True)
class Compute:
    """Arithmetic without side effects. Operands and results are resized to the form's types."""

    mnemonic: str
    form: Form
    results: list[Register]
    operands: list[Operand]
    location: SourceLocation


@dataclass(eq=False, slots=True)
class Call:
    """A call of `cudagate_<function>` in native/kernel/, for the lanes where `guard` is true."""

    function: str
    results: list[Register]
    operands: list[Operand]
    location: SourceLocation
    immediates: Sequence[int] = ()
    text: str = ""
    access: Access | None = None
    guard: Operand | None = None
    flags: SiteFlag = field(default=SiteFlag(0))
    pattern_slot: int = 0  # see codegen/patterns.py


class MaskOperator(Enum):
    ANY = "any"  # true if an operand is true
    ALL = "all"
    SELECT = "select"  # operands: if true, if false, condition


@dataclass(eq=False, slots=True)
class MaskLogic:
    """Logic on predicates that is computed for all 32 lanes with one scalar instruction."""

    operator: MaskOperator
    results: list[Register]
    operands: list[Operand]


type Instruction = Compute | Call | MaskLogic


@dataclass(eq=False, slots=True)
class Terminator:
    """The end of a block. Without a successor, the thread exits."""

    successors: list[Block] = field(default_factory=list)
    # With two successors, a predicate selects the first. A wider operand is a successor's index.
    selector: Operand | None = None
    # A call that may suspend the lanes, such as a barrier. They resume at the only successor.
    wait: Call | None = None
    location: SourceLocation = UNKNOWN_LOCATION


@dataclass(eq=False, slots=True)
class Block:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    terminator: Terminator = field(default_factory=Terminator)

    @property
    def only_exits(self) -> bool:
        return not self.instructions and not self.terminator.successors

    def iter_instructions(self) -> Iterator[Instruction]:
        """Yield the instructions, and then the terminator's call if it has one."""
        yield from self.instructions
        if self.terminator.wait:
            yield self.terminator.wait


@dataclass(frozen=True, slots=True)
class Array:
    """A shared or local variable. Its index in the kernel's list is part of its address."""

    name: str
    size: int
    alignment: int
    start: int = 0  # the low bits of its address


@dataclass(frozen=True, slots=True)
class Parameter:
    offset: int
    size: int


@dataclass(slots=True)
class Kernel:
    name: str
    blocks: list[Block]  # the entry block comes first
    parameters: list[Parameter]
    shared_arrays: list[Array]
    local_arrays: list[Array]
    variables: list[Variable]  # those in global memory, in the order of their `LaunchValue`s
    directives: dict[str, tuple[int, ...]]
    unsupported_features: list[str]  # each is reported only if a thread reaches it


def iter_used_registers(instruction: Instruction) -> Iterator[Register]:
    """Yield the registers whose values before `instruction` matter."""
    for operand in instruction.operands:
        if type(operand) is Register:
            yield operand
    if type(instruction) is Call and instruction.guard is not None:
        if type(instruction.guard) is Register:
            yield instruction.guard
        yield from instruction.results  # lanes with a false guard keep their values
