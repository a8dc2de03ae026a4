"""Lists the differences between a GPU's recording and the emulator's."""

import math
import struct
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from support.conformance_kit.forms import Form
from support.conformance_kit.instructions import InstructionRecording
from support.conformance_kit.operands import FLOAT_LAYOUTS, THREAD_COUNT
from support.conformance_kit.tables import read_table

# For each float type: the struct format that decodes it, and the shift that aligns it.
_DECODINGS = {"f16": ("<e", 0), "bf16": ("<f", 16), "f64": ("<d", 0)}


@dataclass
class Comparison:
    identical_count: int = 0
    tolerated: list[str] = field(default_factory=list)  # differs only where PTX is unspecified
    differences: list[str] = field(default_factory=list)

    def format_summary(self) -> str:
        return (
            f"{self.identical_count} identical, {len(self.tolerated)} within tolerance, "
            f"{len(self.differences)} different"
        )


def get_section_path(directory: Path, section: str) -> Path:
    return directory / f"{section}.{'zip' if section == 'instructions' else 'tsv'}"


def _decode_floats(type_name: str, bits: int) -> list[float]:
    if type_name.endswith("x2"):
        return [_decode_floats(type_name[:-2], half)[0] for half in divmod(bits, 1 << 16)]
    code, shift = _DECODINGS.get(type_name, ("<f", 0))
    return list(struct.unpack_from(code, (bits << shift).to_bytes(8, "little")))


def _get_tolerance(form: Form, type_name: str) -> tuple[float, float]:
    """Return the relative and the absolute tolerance of a float result."""
    text = form.text
    if text.startswith("mma"):  # the order and the precision of the sum are unspecified
        tolerance = (
            2e-2 if "f16" in type_name else 4e-3 if "tf32" in text or "e4m3" in text else 1e-5
        )
        return tolerance, tolerance
    if "; add.f" in text:  # ptxas may fuse the mul and the add
        return (1e-5, 1e-5) if type_name == "f32" else (1e-13, 1e-13)
    if ".approx" not in text and ".full" not in text:
        return 0, 0
    if "f16" in type_name:
        return (2**-7, 2**-133) if type_name.startswith("bf16") else (2**-9, 2**-24)
    if text.startswith(("sin", "cos")):
        return 0, 2**-14
    if text.startswith("lg2"):
        return 2**-21, 2**-21
    if text.startswith("tanh"):
        return 2**-11, 0
    return (2**-19, 0) if type_name == "f64" else (2**-21, 2**-148)


def _is_tolerated(form: Form, type_name: str, operands: list[int], gpu: int, emulator: int) -> bool:
    """Return whether the PTX manual allows both results."""
    if type_name.removesuffix("x2") not in FLOAT_LAYOUTS:
        return form.text.startswith(("div.", "rem.")) and operands[1] == 0
    is_periodic = form.text.startswith(("sin", "cos"))
    if is_periodic and 100 * math.pi < abs(_decode_floats("f32", operands[0])[0]) < math.inf:
        return True
    relative, absolute = _get_tolerance(form, type_name)
    for a, b in zip(
        _decode_floats(type_name, gpu), _decode_floats(type_name, emulator), strict=True
    ):
        if math.isnan(a) and math.isnan(b):
            continue
        if not math.isclose(a, b, rel_tol=relative, abs_tol=absolute):
            return False
        if not (relative or absolute) and math.copysign(1, a) != math.copysign(1, b):
            return False
    return True


def _find_wrong_values(form: Form, inputs: list[bytes], gpu: bytes, emulator: bytes) -> list[str]:
    columns, messages = [array("Q", column) for column in inputs], []
    for index, (a, b) in enumerate(zip(array("Q", gpu), array("Q", emulator), strict=True)):
        if a == b:
            continue
        output_index, thread = divmod(index, THREAD_COUNT)
        operands = [column[thread] for column in columns]
        if not _is_tolerated(form, form.output_types[output_index], operands, a, b):
            messages.append(f"({', '.join(map(hex, operands[:4]))}): GPU {a:#x}, emulator {b:#x}")
    return messages


def compare_instructions(gpu: InstructionRecording, emulator: InstructionRecording) -> Comparison:
    comparison = Comparison()
    results = {form.text: x for form, x in zip(emulator.forms, emulator.results, strict=True)}
    for form, expected in zip(gpu.forms, gpu.results, strict=True):
        actual = results.get(form.text, "not recorded")
        if actual == expected:
            comparison.identical_count += 1
        elif isinstance(actual, str) or isinstance(expected, str):
            a, b = (result if isinstance(result, str) else "runs" for result in (expected, actual))
            comparison.differences.append(f"{form.text} GPU: {a}; emulator: {b}")
        elif wrong := _find_wrong_values(form, gpu.get_inputs(form), expected, actual):
            comparison.differences.append(f"{form.text} {len(wrong)} values, such as {wrong[0]}")
        else:
            comparison.tolerated.append(form.text)
    return comparison


def compare_section(gpu_directory: Path, emulator_directory: Path, section: str) -> Comparison:
    paths = [get_section_path(path, section) for path in (gpu_directory, emulator_directory)]
    if section == "instructions":
        return compare_instructions(*map(InstructionRecording.read_zip, paths))
    gpu, emulator = map(read_table, paths)
    comparison = Comparison()
    for name, expected in gpu.items():
        if (actual := emulator.get(name, "not recorded")) == expected:
            comparison.identical_count += 1
        else:
            comparison.differences.append(f"{name}: GPU: {expected}; emulator: {actual}")
    return comparison
