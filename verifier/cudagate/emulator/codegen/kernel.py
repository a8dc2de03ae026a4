"""Generates the LLVM functions of a kernel.

Each function contains a range of blocks, and runs one set of lanes from a given block. It returns
to the scheduler (native/kernel/scheduler.c) when the lanes diverge, exit or are suspended, or when
other lanes wait at an earlier block. So `%mask` never changes inside a function.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cudagate.emulator.codegen.block import VECTOR_LANES, BlockGenerator, KernelState
from cudagate.emulator.codegen.builder import IrBuilder
from cudagate.emulator.codegen.frame import Frame
from cudagate.emulator.codegen.schedule import schedule_block
from cudagate.emulator.codegen.sites import SiteTable
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.divergence import analyze_divergence
from cudagate.emulator.ir.liveness import Liveness, analyze_liveness
from cudagate.emulator.ir.model import (
    UNKNOWN_LOCATION,
    Block,
    Call,
    Constant,
    Kernel,
    Register,
    iter_used_registers,
)
from cudagate.emulator.lowering.emitter import create_copy

# These two are not blocks. See `struct branch` in native/kernel/kernel.h.
_EXITED, _SUSPENDED = 0xFFFFFFFF, 0xFFFFFFFE
_BRANCH_TYPE = "{i64, i32}"
_MAX_FUNCTION_LENGTH = 1500  # IR instructions. LLVM's time grows faster than a function's length.
_PROLOGUE = f"""\
%low = call i32 @llvm.cttz.i32(i32 %mask, i1 true)
%low.start = and i32 %low, {-VECTOR_LANES}
%first_lane = zext i32 %low.start to i64
%high = call i32 @llvm.ctlz.i32(i32 %mask, i1 true)
%high.skipped = and i32 %high, {-VECTOR_LANES}
%high.end = sub i32 {layout.WARP_SIZE}, %high.skipped
%end_lane = zext i32 %high.end to i64
%earliest = getelementptr i8, ptr %warp, i64 {layout.EARLIEST_WAITING_BLOCK_OFFSET}"""
_DECLARATIONS = (
    "declare i32 @llvm.cttz.i32(i32, i1)",
    "declare i32 @llvm.ctlz.i32(i32, i1)",
    "attributes #0 = { nounwind nonlazybind }",
)


@dataclass(frozen=True, slots=True)
class GeneratedKernel:
    text: str  # the functions and their declarations
    block_functions: list[str]  # for each block, the symbol of the function that contains it
    sites: SiteTable
    frame: Frame


def generate_kernel(kernel: Kernel, builder: IrBuilder) -> GeneratedKernel:
    """`kernel.blocks` must be in execution order."""
    return _KernelGenerator(kernel, builder).generate_functions()


def _initialize_registers(entry: Block, liveness: Liveness) -> None:
    """Zero the registers that may be read before they are assigned, so results are repeatable."""
    registers = liveness.live_in[entry]
    entry.instructions[:0] = (
        create_copy(register, Constant(0, register.width), UNKNOWN_LOCATION)
        for register in liveness.iter_registers(registers)
    )
    liveness.live_in[entry] = 0
    liveness.assigned[entry] |= registers


class _KernelGenerator:
    def __init__(self, kernel: Kernel, builder: IrBuilder) -> None:
        self._blocks, self._builder = kernel.blocks, builder
        self._indexes = {block: index for index, block in enumerate(kernel.blocks)}
        self._liveness = liveness = analyze_liveness(kernel)
        _initialize_registers(kernel.blocks[0], liveness)
        self._divergence = analyze_divergence(kernel, liveness)
        varying = self._divergence.varying | {
            *filter(lambda r: r.is_varying, layout.HEADER_REGISTERS.values())
        }
        self._steps = {block: schedule_block(block, varying) for block in kernel.blocks}

        # If some lanes can be suspended while others run, their registers are protected everywhere.
        waits = {block: wait for block in kernel.blocks if (wait := block.terminator.wait)}
        wait_operands = [item for wait in waits.values() for item in iter_used_registers(wait)]
        self._suspended_registers: set[Register] = set()
        if any(self._divergence.waiting[block] for block in waits):
            live_across_waits = 0
            for block in waits:
                live_across_waits |= liveness.live_out[block]
            self._suspended_registers = {
                *wait_operands,
                *liveness.iter_registers(live_across_waits),
            }
        self._uniform_registers = liveness.create_set(set(liveness.registers) - varying)
        frame = Frame((*liveness.registers, *wait_operands), varying)
        self._state = KernelState(builder, frame, SiteTable(), varying)
        self._function_blocks = range(0)
        self._stubs: dict[str, str] = {}  # the current function's extra blocks, by label

    def generate_functions(self) -> GeneratedKernel:
        builder, block_functions = self._builder, list[str]()
        for number, indexes in enumerate(self._iter_block_ranges()):
            symbol, first, *others = f"@blocks{number}", *indexes
            parameters = "ptr %warp, ptr %launch, i32 %mask, i32 %block"
            cases = " ".join(f"i32 {index}, label %block{index}" for index in others)
            builder.lines += (
                f"define internal {_BRANCH_TYPE} {symbol}({parameters}) nounwind {{",
                _PROLOGUE,
                f"switch i32 %block, label %block{first} [{cases}]",
            )
            self._function_blocks, self._stubs = indexes, {}
            for index in self._function_blocks:
                self._generate_block(self._blocks[index])
            builder.lines += (*(f"{label}:\n{text}" for label, text in self._stubs.items()), "}")
            block_functions += [symbol] * len(self._function_blocks)
        declarations = sorted(builder.declarations.union(_DECLARATIONS))
        text = "\n".join((*builder.lines, *declarations))
        return GeneratedKernel(text, block_functions, self._state.sites, self._state.frame)

    def _iter_block_ranges(self) -> Iterator[range]:
        start = length = 0
        for end, block in enumerate(self._blocks, start=1):
            length += len(block.instructions) + 2
            if length > _MAX_FUNCTION_LENGTH or end == len(self._blocks):
                yield range(start, end)
                start, length = end, 0

    def _generate_block(self, block: Block) -> None:
        liveness, terminator, lines = self._liveness, block.terminator, self._builder.lines
        live_out, protected = liveness.live_out[block], self._divergence.protected[block]
        generator = BlockGenerator(
            self._state,
            f"block{self._indexes[block]}",
            is_live_out=lambda register: liveness.contains(live_out, register),
            is_protected=lambda register: (
                register in self._suspended_registers or liveness.contains(protected, register)
            ),
        )
        generator.generate_steps(self._steps[block], terminator)
        emit, selector = self._builder.emit_instruction, terminator.selector
        indexes = [
            _EXITED if item.only_exits else self._indexes[item] for item in terminator.successors
        ]
        if selector and selector.width > 1:
            table = len(indexes), *indexes
            generator.generate_call(
                Call("branch_indexed", [], [selector], terminator.location, table)
            )
            lines.append(_format_return(_SUSPENDED))
            return
        labels = [self._get_jump_label(block, index) for index in indexes]
        if terminator.wait:
            uniforms = liveness.iter_registers(live_out & self._uniform_registers)
            offsets = list(map(self._state.frame.get_offset, uniforms))
            result = generator.generate_call(terminator.wait, indexes[0], offsets)
            condition = emit(f"icmp ne i32 {result}, 0")
            suspension = self._get_return_label(_SUSPENDED)
            lines.append(f"br i1 {condition}, label %{labels[0]}, label %{suspension}")
        elif selector is None:
            lines.append(f"br label %{labels[0]}" if labels else _format_return(_EXITED))
        elif selector not in self._state.varying:
            condition = generator.read_uniform(selector).get_text()
            lines.append(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        else:
            taken = emit(f"and i32 %mask, {generator.read_mask(selector)}")
            for label, lanes in (labels[1], "0"), (labels[0], "%mask"):
                condition, other = (
                    emit(f"icmp eq i32 {taken}, {lanes}"),
                    self._builder.create_name(),
                )
                lines += (f"br i1 {condition}, label %{label}, label {other}", f"{other[1:]}:")
            blocks = f"{{i64 {indexes[0] | indexes[1] << 32}, i32 poison}}"
            branch = emit(f"insertvalue {_BRANCH_TYPE} {blocks}, i32 {taken}, 1")
            lines.append(f"ret {_BRANCH_TYPE} {branch}")

    def _get_jump_label(self, source: Block, target_index: int) -> str:
        """Return the label at which all active lanes go from `source` to the block."""
        if target_index not in self._function_blocks:
            return self._get_return_label(target_index)
        if not self._divergence.waiting[source] & (2 << target_index) - 1:
            return f"block{target_index}"
        label = f"enter{target_index}"
        self._stubs[label] = (
            f"%{label}.earliest = load i32, ptr %earliest\n"
            f"%{label}.is_first = icmp ult i32 {target_index}, %{label}.earliest\n"
            f"br i1 %{label}.is_first, label %block{target_index}, "
            f"label %{self._get_return_label(target_index)}"
        )
        return label

    def _get_return_label(self, target_index: int) -> str:
        self._stubs[f"return{target_index}"] = _format_return(target_index)
        return f"return{target_index}"


def _format_return(target_index: int) -> str:
    """Return the instruction that sends all active lanes to one block, through the scheduler."""
    return f"ret {_BRANCH_TYPE} {{i64 {target_index | _SUSPENDED << 32}, i32 -1}}"
