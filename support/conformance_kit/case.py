"""Serializable instruction test case. Uses only the standard library, so the kit can include it."""

from dataclasses import dataclass

# Bit pattern of infinity for each float type: a greater magnitude is a NaN.
_INFINITIES = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F80_0000, "f64": 0x7FF << 52}


@dataclass(frozen=True)
class Case:
    name: str
    kernel: str
    ptx: str  # a complete module
    arch: int  # the first sm that has the instruction
    last_arch: int | None  # the last sm on which the result is specified
    grid: int
    block: int
    shared: int
    arrays: list[str]  # hex data, one per kernel pointer; the first is the output
    element: str  # the output's type, such as u32 or f16
    expected: list[int | str | None]  # each element's bits, "nan" for any NaN, None for anything

    def supports_arch(self, arch: int) -> bool:
        return self.arch <= arch <= (self.last_arch or arch)

    def find_differences(self, output: bytes) -> list[str]:
        element_size = len(self.arrays[0]) // 2 // len(self.expected)
        if len(output) != element_size * len(self.expected):
            return [f"the output has {len(output)} bytes, not {element_size * len(self.expected)}"]
        differences = []
        for index, expected in enumerate(self.expected):
            bits = int.from_bytes(
                output[index * element_size : (index + 1) * element_size], "little"
            )
            if expected == "nan":
                if bits % 2 ** (element_size * 8 - 1) <= _INFINITIES[self.element]:
                    differences.append(f"element {index} is {bits:#x}, not a NaN")
            elif expected is not None and bits != expected:
                differences.append(f"element {index} is {bits:#x}, not {expected:#x}")
        return differences
