"""Generates `cudagate_code`, the `struct code` (native/kernel/kernel.h) that the driver reads."""

import math
from collections.abc import Iterable, Sequence

from cudagate.emulator.codegen.kernel import GeneratedKernel
from cudagate.emulator.ir.model import Array, Kernel
from cudagate.emulator.lowering.initializers import GlobalVariable

_BYTE_ESCAPES = [f"\\{byte:02x}" for byte in range(256)]

type _Field = str | int  # the symbol of a pointer, or a 64-bit integer


class DescriptorWriter:
    """Every field of these structs has 8 bytes, and each list ends with a zero first field."""

    def __init__(self) -> None:
        self._definitions: list[str] = []

    def write_code(self, kernel_symbol: str, variables: Sequence[GlobalVariable]) -> str:
        """Return the LLVM text of all definitions. `kernel_symbol` may be "null"."""
        indexes = {variable.name: index for index, variable in enumerate(variables)}
        table = self._define_list(
            (
                self._define_bytes(variable.name.encode() + b"\0"),
                variable.size,
                len(variable.initial_bytes),
                self._define_bytes(variable.initial_bytes),
                int(variable.is_managed),
                self._define_list(
                    (item.size, item.offset, item.first_byte, indexes[item.variable], item.addend)
                    for item in variable.relocations
                ),
            )
            for variable in variables
        )
        code = f"@cudagate_code = constant {_format_struct((kernel_symbol, table))}"
        return "\n".join((*self._definitions, code, ""))

    def define_kernel(self, kernel: Kernel, generated: GeneratedKernel) -> str:
        """Return the symbol of the `struct kernel`."""
        required_block = (*kernel.directives.get("reqntid", (0, 0, 0)), 1, 1, 1)[:3]
        fields: Sequence[_Field] = (
            self._define_bytes(kernel.name.encode() + b"\0"),
            self._define_list((item.size, item.offset) for item in kernel.parameters),
            math.prod(kernel.directives.get("maxntid", required_block)[:3]),
            *required_block,
            *(*kernel.directives.get("reqnctapercluster", (0, 0, 0)), 1, 1, 1)[:3],
            int("explicitcluster" in kernel.directives),
            math.prod(kernel.directives.get("maxclusterrank", (0,))),
            len(kernel.variables),
            self._define_arrays(kernel.shared_arrays),
            self._define_arrays(kernel.local_arrays),
            self._define_list((symbol,) for symbol in generated.block_functions),
            self._define_bytes(bytes(generated.sites.data), "@sites"),
            generated.sites.count,
            generated.frame.size,
            generated.frame.uniform_size,
        )
        return self._define_constant(_format_struct(fields))

    def _define_arrays(self, arrays: Iterable[Array]) -> str:
        return self._define_list(
            (
                self._define_bytes(array.name.encode() + b"\0"),
                array.size,
                array.alignment,
                array.start,
            )
            for array in arrays
        )

    def _define_list(self, elements: Iterable[Sequence[_Field]]) -> str:
        fields = [field for element in elements for field in element]
        return self._define_constant(_format_struct([*fields, 0]))

    def _define_bytes(self, data: bytes, symbol: str = "") -> str:
        text = "".join(map(_BYTE_ESCAPES.__getitem__, data))
        return self._define_constant(f'[{len(data)} x i8] c"{text}", align 32', symbol)

    def _define_constant(self, typed_value: str, symbol: str = "") -> str:
        symbol = symbol or f"@data{len(self._definitions)}"
        self._definitions.append(f"{symbol} = private constant {typed_value}")
        return symbol


def _format_struct(fields: Sequence[_Field]) -> str:
    types = ["ptr" if isinstance(field, str) else "i64" for field in fields]
    values = (field if isinstance(field, str) else field % 2**64 for field in fields)
    typed_values = (f"{name} {value}" for name, value in zip(types, values, strict=True))
    return f"{{{', '.join(types)}}} {{{', '.join(typed_values)}}}"
