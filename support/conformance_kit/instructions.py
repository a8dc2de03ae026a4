"""Runs instruction forms on the driver, and stores their inputs and outputs in a zip file."""

import json
import multiprocessing
import zipfile
from array import array
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .driver import Driver, DriverError
from .forms import Form, get_register_width
from .operands import THREAD_COUNT, generate_values

COLUMN_BYTES = 8 * THREAD_COUNT  # each input and output is a column of 64-bit words


@dataclass(frozen=True)
class InstructionRecording:
    forms: list[Form]
    results: list[bytes | str]  # for each form, its output columns or the driver's error
    input_columns: dict[str, bytes]

    def get_inputs(self, form: Form) -> list[bytes]:
        return [
            self.input_columns[f"{name}-{index}"] for index, name in enumerate(form.input_types)
        ]

    def write_zip(self, path: Path) -> None:
        errors = {i: result for i, result in enumerate(self.results) if isinstance(result, str)}
        outputs = b"".join(result for result in self.results if isinstance(result, bytes))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
            archive.writestr("forms.json", json.dumps(self.forms))
            archive.writestr("errors.json", json.dumps(errors))
            archive.writestr("outputs", outputs)
            for name, column in self.input_columns.items():
                archive.writestr(f"inputs/{name}", column)

    @classmethod
    def read_zip(cls, path: Path) -> "InstructionRecording":
        with zipfile.ZipFile(path) as archive, archive.open("outputs") as outputs:
            forms = [Form(*fields) for fields in json.loads(archive.read("forms.json"))]
            errors = json.loads(archive.read("errors.json"))
            results = [
                errors.get(str(index)) or outputs.read(len(form.output_types) * COLUMN_BYTES)
                for index, form in enumerate(forms)
            ]
            names = [name for name in archive.namelist() if name.startswith("inputs/")]
            columns = {name.removeprefix("inputs/"): archive.read(name) for name in names}
        return cls(forms, results, columns)


def generate_input_columns(forms: Sequence[Form]) -> dict[str, bytes]:
    keys = sorted({(name, index) for form in forms for index, name in enumerate(form.input_types)})
    return {
        f"{name}-{index}": array("Q", generate_values(name, index)).tobytes()
        for name, index in keys
    }


def generate_header(arch: int) -> str:
    """Target at most sm_90, the newest architecture that the candidate forms cover."""
    return f".version 8.4\n.target sm_{min(arch, 90)}\n.address_size 64\n"


def generate_kernel(name: str, form: Form) -> str:
    """Return a kernel in which each thread applies `form` to one row of the input columns."""
    lines = [
        f".visible .entry {name}(.param .u64 in_param, .param .u64 out_param)",
        "{",
        ".reg .b64 in, out, offset;",
        ".reg .b32 thread;",
        ".reg .pred p;",
        "mov.u32 thread, %tid.x;",
        "mul.wide.u32 offset, thread, 8;",
    ]
    for pointer in "in", "out":
        lines += (
            f"ld.param.u64 {pointer}, [{pointer}_param];",
            f"cvta.to.global.u64 {pointer}, {pointer};",
            f"add.u64 {pointer}, {pointer}, offset;",
        )
    stores = []
    for index, width in enumerate(map(get_register_width, form.input_types)):
        lines.append(f".reg .b{width} a{index};")
        lines.append(f"ld.global.b{width} a{index}, [in+{index * COLUMN_BYTES}];")
    for index, width in enumerate(map(get_register_width, form.output_types)):
        lines.append(f".reg .b{width} d{index};")
        stores.append(f"st.global.b{width} [out+{index * COLUMN_BYTES}], d{index};")
    return "\n".join((*lines, form.text, *stores, "ret;", "}\n"))


_get_driver = cache(Driver)


def _run_form(form: Form, inputs: list[bytes]) -> bytes | str:
    driver = _get_driver()
    arrays = b"".join(inputs), bytes(len(form.output_types) * COLUMN_BYTES)
    try:
        text = generate_header(driver.get_arch()) + generate_kernel("kernel", form)
        module = driver.load_module(text.encode())
        kernel = driver.get_kernel(module, "kernel")
        outputs = driver.launch_kernel(kernel, arrays, grid=1, block=THREAD_COUNT)[1]
        driver.unload_module(module)
    except DriverError as error:
        return str(error)
    return outputs


def record_instructions(
    forms: list[Form], input_columns: dict[str, bytes], job_count: int
) -> InstructionRecording:
    recording = InstructionRecording(forms, [], input_columns)
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as pool:
        inputs = map(recording.get_inputs, forms)
        recording.results.extend(pool.map(_run_form, forms, inputs, chunksize=16))
    return recording
