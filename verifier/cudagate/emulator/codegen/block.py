"""Generates the LLVM IR of one block's steps.

In the generated function, `%warp` is the frame, `%launch` is `struct launch_values`, and `%mask`
has a bit for each active lane. Lane loops run from lane `%first_lane` up to `%end_lane`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from cudagate.emulator.codegen.builder import IrBuilder, Value
from cudagate.emulator.codegen.frame import Frame
from cudagate.emulator.codegen.schedule import LaneLoop, Step
from cudagate.emulator.codegen.sites import SiteTable
from cudagate.emulator.instructions.registry import get_type_width
from cudagate.emulator.ir.model import (
    Call,
    Compute,
    Constant,
    LaunchValue,
    MaskLogic,
    MaskOperator,
    Operand,
    Register,
    Space,
    Terminator,
    iter_used_registers,
)
from cudagate.emulator.lowering.emitter import get_lane_width

VECTOR_LANES = 8
_LANE_BITS = f"<{', '.join(f'i32 {1 << lane}' for lane in range(VECTOR_LANES))}>"


@dataclass(frozen=True, slots=True)
class KernelState:
    """What the generators of all blocks share."""

    builder: IrBuilder
    frame: Frame
    sites: SiteTable
    varying: set[Register]


class BlockGenerator:
    def __init__(
        self,
        kernel: KernelState,
        label: str,
        is_live_out: Callable[[Register], bool],
        is_protected: Callable[[Register], bool],
    ) -> None:
        """A register `is_protected` if an assignment must preserve its inactive lanes."""
        self._builder, self._frame = kernel.builder, kernel.frame
        self._sites, self._varying = kernel.sites, kernel.varying
        self._emit = kernel.builder.emit_instruction
        self._is_live_out, self._is_protected = is_live_out, is_protected
        self._label = label
        # The values that are in LLVM operands: uniform registers, and varying predicates as i32.
        self._uniforms: dict[Register, Value] = {}
        self._masks: dict[Register, str] = {}
        self._last_uses: dict[Register, int] = {}  # step indexes

    def generate_steps(self, steps: Sequence[Step], terminator: Terminator) -> None:
        for index, step in enumerate(steps):
            self._last_uses |= dict.fromkeys(_iter_step_registers(step), index)
        if terminator.wait:
            self._last_uses |= dict.fromkeys(iter_used_registers(terminator.wait), len(steps))
        if isinstance(terminator.selector, Register):
            self._last_uses[terminator.selector] = len(steps)
        self._builder.lines.append(f"{self._label}:")
        for index, step in enumerate(steps):
            if isinstance(step, LaneLoop):
                self._generate_loop(step, index)
            elif isinstance(step, Call):
                self.generate_call(step)
            elif isinstance(step, MaskLogic):
                self._generate_mask_logic(step)
            else:
                for result, value in self._compute_results(step, self.read_uniform):
                    self._write_uniform(result, value)
            for register in _iter_step_registers(step):
                if self._last_uses[register] == index:
                    self._frame.release_temporary(register)

    def generate_call(
        self, call: Call, resume_block: int = 0, live_uniforms: Sequence[int] = ()
    ) -> str:
        """Return the call's i32 result, which for a wait tells whether the lanes may continue."""
        builder, function, mask = self._builder, call.function, "%mask"
        if call.guard:
            mask = self._emit(f"and i32 %mask, {self.read_mask(call.guard)}")
        for register in (*call.operands, *(call.results if call.guard else ())):
            if not isinstance(register, Register) or self._frame.is_persistent(register):
                continue
            if register in self._masks:
                self._store_scalar(register, f"i32 {self._masks[register]}")
        operands, arguments = call.operands, [f"i32 {mask}"]
        if function == "load_uniform":
            address = self.read_uniform(operands[0]).resize_to(64)
            operands, arguments = [], [*arguments, address.get_typed_text()]
        elif call.access and function in ("load", "store"):  # these have specialized versions
            address_width = 32 if call.access.space in (Space.SHARED, Space.LOCAL) else 64
            function += f"_{call.access.element_size}_at_u{address_width}"
        offset = self._sites.add_site(
            call,
            [self._frame.get_offset(item) if type(item) is Register else item for item in operands],  # type: ignore[misc]
            [self._frame.get_offset(result) for result in call.results],
            resume_block,
            live_uniforms,
        )
        for result in call.results:
            self._uniforms.pop(result, None)
            self._masks.pop(result, None)
        types = ", ".join(argument.partition(" ")[0] for argument in arguments)
        builder.declarations.add(f"declare i32 @cudagate_{function}(ptr, ptr, {types}) #0")
        site = f"ptr getelementptr (i8, ptr @sites, i64 {offset})"
        return self._emit(
            f"call i32 @cudagate_{function}(ptr %warp, {site}, {', '.join(arguments)})"
        )

    def read_uniform(self, operand: Operand) -> Value:
        builder, width = self._builder, operand.width
        if isinstance(operand, Constant):
            return builder.create_constant(operand.bits, width)
        if isinstance(operand, LaunchValue):
            address = self._emit(f"getelementptr i8, ptr %launch, i64 {operand.offset}")
            return builder.wrap_bits(self._emit(f"load i{width}, ptr {address}, align 1"), width)
        if operand not in self._uniforms:
            bits = self._emit(f"load i64, ptr {self._get_address(operand)}")
            self._uniforms[operand] = builder.wrap_bits(bits, 64).resize_to(width)
        return self._uniforms[operand]

    def read_mask(self, operand: Operand) -> str:
        """Return a predicate as an i32 with a bit for each lane."""
        if not isinstance(operand, Register) or operand not in self._varying or operand.width > 1:
            return self.read_uniform(operand).resize_to(1).resize_to(32, True).get_text()
        if operand not in self._masks:
            self._masks[operand] = self._emit(f"load i32, ptr {self._get_address(operand)}")
        return self._masks[operand]

    def _write_uniform(self, register: Register, value: Value) -> None:
        self._uniforms[register] = value
        if self._is_live_out(register):
            self._store_scalar(register, value.resize_to(64).get_typed_text())

    def _write_mask(self, register: Register, bits: str) -> None:
        self._masks[register] = bits
        if not self._frame.is_persistent(register):
            return
        if self._is_protected(register):
            old_bits = self._emit(f"load i32, ptr {self._get_address(register)}")
            changes = self._emit(f"and i32 %mask, {self._emit(f'xor i32 {old_bits}, {bits}')}")
            bits = self._emit(f"xor i32 {old_bits}, {changes}")
        self._store_scalar(register, f"i32 {bits}")

    def _store_scalar(self, register: Register, typed_value: str) -> None:
        address = self._get_address(register)
        self._builder.lines.append(f"store {typed_value}, ptr {address}")

    def _get_address(self, register: Register, base: str = "%warp") -> str:
        return self._emit(f"getelementptr i8, ptr {base}, i64 {self._frame.get_offset(register)}")

    def _generate_mask_logic(self, logic: MaskLogic) -> None:
        masks = list(map(self.read_mask, logic.operands))
        if logic.operator is MaskOperator.SELECT:
            difference = self._emit(f"xor i32 {masks[0]}, {masks[1]}")
            bits = self._emit(
                f"xor i32 {masks[1]}, {self._emit(f'and i32 {difference}, {masks[2]}')}"
            )
        else:
            opcode = "or" if logic.operator is MaskOperator.ANY else "and"
            bits = reduce(lambda a, b: self._emit(f"{opcode} i32 {a}, {b}"), masks)
        self._write_mask(logic.results[0], bits)

    def _compute_results(
        self, compute: Compute, read: Callable[[Operand], Value]
    ) -> Iterator[tuple[Register, Value]]:
        form = compute.form
        operands = [
            read(operand).resize_to(get_type_width(type_name))
            for operand, type_name in zip(compute.operands, form.operand_types, strict=True)
        ]
        values = form.emit(self._builder, operands)
        for result, value, type_name in zip(
            compute.results, values, form.result_types, strict=False
        ):
            yield result, value.resize_to(result.width, type_name[0] == "s")

    def _generate_loop(self, loop: LaneLoop, step_index: int) -> None:
        builder = self._builder
        inputs = self._read_loop_inputs(loop)
        label = builder.create_name()[1:]
        lane, next_lane = builder.create_name(), builder.create_name()
        builder.lines += (f"br label %{label}", f"{label}:")
        phis = [f"{lane} = phi i64 [%first_lane, %{self._label}], [{next_lane}, %{label}]"]
        phi_position = len(builder.lines)
        builder.lane_count = VECTOR_LANES
        body = _LoopBody(builder, self._frame, lane, inputs)
        final_writes = {result: item for item in loop.instructions for result in item.results}
        masks = {}
        for compute in loop.instructions:
            for result, value in list(self._compute_results(compute, body.read_lanes)):
                body.values[result] = value
                is_needed = self._last_uses[result] > step_index or self._is_live_out(result)
                if final_writes[result] is not compute or not is_needed:
                    continue
                if result.width > 1:
                    body.store_lanes(result, value, preserves_inactive=self._is_protected(result))
                else:
                    bits = builder.create_name()
                    masks[result] = self._emit(f"or i32 {bits}, {body.pack_predicate(value)}")
                    phis.append(
                        f"{bits} = phi i32 [0, %{self._label}], [{masks[result]}, %{label}]"
                    )
        builder.lane_count = 1
        builder.lines[phi_position:phi_position] = phis
        builder.lines.append(f"{next_lane} = add i64 {lane}, {VECTOR_LANES}")
        is_done = self._emit(f"icmp eq i64 {next_lane}, %end_lane")
        self._label = f"{label}.end"
        builder.lines += (
            f"br i1 {is_done}, label %{self._label}, label %{label}",
            f"{self._label}:",
        )
        for result, bits in masks.items():
            self._write_mask(result, bits)

    def _read_loop_inputs(self, loop: LaneLoop) -> dict[Operand, str]:
        """Return the scalar of each uniform operand, and the mask of each varying predicate."""
        inputs: dict[Operand, str] = {}
        assigned: set[Register] = set()
        for compute in loop.instructions:
            for operand in compute.operands:
                if isinstance(operand, Constant) or operand in assigned or operand in inputs:
                    continue
                if operand.width == 1:
                    inputs[operand] = self.read_mask(operand)
                elif operand not in self._varying:
                    inputs[operand] = self.read_uniform(operand).get_text()
            assigned.update(compute.results)
        return inputs


class _LoopBody:
    """Reads and writes the `VECTOR_LANES` lanes that start at `lane`."""

    def __init__(
        self, builder: IrBuilder, frame: Frame, lane: str, inputs: dict[Operand, str]
    ) -> None:
        self.values: dict[Operand, Value] = {}
        self._builder, self._frame, self._lane, self._inputs = builder, frame, lane, inputs
        self._emit = builder.emit_instruction
        self._shift = self._emit(f"trunc i64 {lane} to i32")
        self._bases: dict[int, str] = {}
        self._active_lanes: Value | None = None

    def read_lanes(self, operand: Operand) -> Value:
        if isinstance(operand, Constant):
            return self._builder.create_constant(operand.bits, operand.width)
        if (value := self.values.get(operand)) is None:
            if isinstance(operand, Register) and operand not in self._inputs:
                value = self._load_slot(operand).resize_to(operand.width)
            elif operand.width == 1:
                value = self._unpack_mask(self._inputs[operand])
            else:
                value = self._broadcast_scalar(self._inputs[operand], operand.width)
            self.values[operand] = value
        return value

    def store_lanes(self, register: Register, value: Value, *, preserves_inactive: bool) -> None:
        value = value.resize_to(get_lane_width(register.width))
        if preserves_inactive:
            self._active_lanes = self._active_lanes or self._unpack_mask("%mask")
            value = self._active_lanes.select_bits(value, self._load_slot(register))
        operands = f"{value.get_typed_text()}, ptr {self._get_address(register)}"
        self._builder.lines.append(f"store {operands}, align 32")

    def pack_predicate(self, value: Value) -> str:
        """Return an i32 that has these lanes of `value` at their positions in the warp."""
        bits = self._emit(f"bitcast {value.get_typed_text()} to i{VECTOR_LANES}")
        return self._emit(
            f"shl i32 {self._emit(f'zext i{VECTOR_LANES} {bits} to i32')}, {self._shift}"
        )

    def _unpack_mask(self, mask: str) -> Value:
        lane_bits = self._builder.wrap_bits(_LANE_BITS, 32)
        bits = self._broadcast_scalar(self._emit(f"lshr i32 {mask}, {self._shift}"), 32)
        return (bits & lane_bits).compare_with("eq", lane_bits)

    def _broadcast_scalar(self, scalar: str, width: int) -> Value:
        vector = f"<{VECTOR_LANES} x i{width}>"
        first = self._emit(f"insertelement {vector} poison, i{width} {scalar}, i32 0")
        indexes = f"<{VECTOR_LANES} x i32> zeroinitializer"
        text = self._emit(f"shufflevector {vector} {first}, {vector} poison, {indexes}")
        return self._builder.wrap_bits(text, width)

    def _load_slot(self, register: Register) -> Value:
        width, address = get_lane_width(register.width), self._get_address(register)
        text = self._emit(f"load <{VECTOR_LANES} x i{width}>, ptr {address}, align 32")
        return self._builder.wrap_bits(text, width)

    def _get_address(self, register: Register) -> str:
        width = get_lane_width(register.width)
        if width not in self._bases:
            self._bases[width] = self._emit(f"getelementptr i{width}, ptr %warp, i64 {self._lane}")
        offset = self._frame.get_offset(register)
        return self._emit(f"getelementptr i8, ptr {self._bases[width]}, i64 {offset}")


def _iter_step_registers(step: Step) -> Iterator[Register]:
    for instruction in step.instructions if isinstance(step, LaneLoop) else (step,):
        yield from iter_used_registers(instruction)
        yield from instruction.results
