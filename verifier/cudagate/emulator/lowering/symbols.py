"""What the names of a module refer to, and where its variables are placed."""

import re
from dataclasses import dataclass, replace

from cudagate.emulator.errors import UnsupportedPtxError
from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Array, Block, Constant, LaunchValue, Operand, Register, Space
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import BranchTargets, Variable

_DESCRIPTOR_RANGE = 1 << 18
_SWIZZLE_ALIGNMENT = 1024


@dataclass(frozen=True, slots=True)
class MemorySymbol:
    """A variable at `base + offset` in `space`."""

    space: Space
    base: Operand
    offset: int
    size: int

    @property
    def is_kernel_parameter(self) -> bool:
        return self.base == layout.PARAMETERS_ADDRESS


type Symbol = Register | tuple[Register, ...] | MemorySymbol | Block | BranchTargets


class KernelMemory:
    """Places the variables that one kernel uses, in the order of their first use."""

    def __init__(self, module: PtxModule) -> None:
        self.shared_arrays = [Array("", 0, 1), Array("dynamic shared memory", 0, 16)]
        self.local_arrays = [Array("", 0, 1), Array("the stack", 0, 16)]
        self.variables: list[Variable] = []
        self._module = module
        self._symbols: dict[str, MemorySymbol] = {}
        self._frame_indexes: dict[str, int] = {}

    def find_module_variable(self, name: str) -> MemorySymbol | None:
        if name not in self._symbols and self._module.has_variable(name):
            return self.place_variable(name, self._module.get_variable(name))
        return self._symbols.get(name)

    def place_variable(self, key: str, variable: Variable) -> MemorySymbol:
        """All copies of a function use the same `key` for a variable, and so share it."""
        if key not in self._symbols:
            if variable.space in ("shared", "local"):
                self._symbols[key] = self._add_array(variable)
            else:
                self._symbols[key] = self._add_global_variable(replace(variable, name=key))
        return self._symbols[key]

    def reserve_frame(self, function_name: str, size: int) -> Constant:
        """Return the address of the frame of a function that is not recursive."""
        array = Array(f"the frame of {function_name}", size, 16)
        if function_name not in self._frame_indexes:
            self._frame_indexes[function_name] = self._append_array(self.local_arrays, array)
        index = self._frame_indexes[function_name]
        if size > self.local_arrays[index].size:
            self.local_arrays[index] = array
        return Constant(index << layout.ARRAY_SHIFT, 64)

    def _add_array(self, variable: Variable) -> MemorySymbol:
        """Place a shared or local variable in an array of its own, which has exact bounds."""
        is_shared = variable.space == "shared"
        space, arrays = Space.LOCAL, self.local_arrays
        if is_shared:
            space, arrays = Space.SHARED, self.shared_arrays
        if is_shared and not variable.size:  # all `extern __shared__` arrays are the same memory
            index = layout.DYNAMIC_SHARED_INDEX
        else:
            name = _get_source_name(variable.name)
            start = self._reserve_shared_range(variable) if is_shared else 0
            index = self._append_array(
                arrays, Array(name, variable.size, variable.alignment, start)
            )
        address = index << layout.ARRAY_SHIFT | arrays[index].start
        return MemorySymbol(space, Constant(address, 64), 0, variable.size)

    def _reserve_shared_range(self, variable: Variable) -> int:
        """Return the low bits of the address of a static shared array.

        A `wgmma` descriptor has only those bits, so they differ between arrays. Dynamic shared
        memory starts at 0, and the static arrays are placed downward from the end of the range.
        """
        end = self.shared_arrays[-1].start or _DESCRIPTOR_RANGE
        natural_alignment = min(1 << (variable.size - 1).bit_length(), _SWIZZLE_ALIGNMENT)
        return max(0, end - variable.size) & -max(16, natural_alignment, variable.alignment)

    def _append_array(self, arrays: list[Array], array: Array) -> int:
        """Return the index of `array`."""
        is_shared = arrays is self.shared_arrays
        max_count = layout.MAX_SHARED_ARRAY_COUNT if is_shared else layout.MAX_ARRAY_COUNT
        if len(arrays) == max_count or array.size > layout.MAX_ARRAY_SIZE:
            raise UnsupportedPtxError(
                f"the variable {array.name}: the limits are {max_count} arrays "
                f"of {layout.MAX_ARRAY_SIZE} bytes"
            )
        arrays.append(array)
        return len(arrays) - 1

    def _add_global_variable(self, variable: Variable) -> MemorySymbol:
        if "extern" in variable.qualifiers or variable.space not in ("global", "const"):
            raise UnsupportedPtxError(f"the variable {variable.name}, which another module defines")
        if len(self.variables) == layout.MAX_VARIABLE_COUNT:
            raise UnsupportedPtxError(f"more than {layout.MAX_VARIABLE_COUNT} variables")
        address = LaunchValue(layout.VARIABLES_OFFSET + 8 * len(self.variables), 64)
        self.variables.append(variable)
        return MemorySymbol(Space.GLOBAL, address, 0, variable.size)


def create_registers(name: str, variable: Variable) -> tuple[Register, ...]:
    """Return a register for each component of `variable`."""
    if variable.space != "reg" or variable.dimensions or variable.element_size > 8:
        raise UnsupportedPtxError(f"the .{variable.space} {name} of {variable.size} bytes")
    width = 1 if variable.type_name == "pred" else 8 * variable.element_size
    return tuple(Register(name, width) for _ in range(variable.vector_length))


def _get_source_name(name: str) -> str:
    """Return `tile` for `_ZZ6kernelPfE4tile`, the mangled name of a function's static variable."""
    for match in reversed([*re.finditer(r"E(\d+)", name)] if name.startswith("_ZZ") else []):
        identifier, suffix = (
            name[match.end() :][: int(match[1])],
            name[match.end() + int(match[1]) :],
        )
        if len(identifier) == int(match[1]) and re.fullmatch(r"(_+\d+_?)?", suffix):
            return identifier
    return name


def get_function_address(module: PtxModule, name: str) -> int | None:
    """Return the value of a pointer to the function `name`; None if it is not defined."""
    definition = module.resolve_function(name)
    if definition is None:
        return None
    return layout.FUNCTION_ADDRESS_BASE + 16 * module.function_indexes[definition]
