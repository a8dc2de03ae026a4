"""Record what this machine's CUDA driver and first GPU do. Exit with 3 if a section fails."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from .driver import Driver, DriverError
from .forms import generate_forms
from .instructions import InstructionRecording, generate_input_columns, record_instructions
from .processes import KitError
from .tables import TABLE_RECORDERS, Settings, write_table

SECTIONS = ("instructions", *TABLE_RECORDERS)
_INVALID_PTX = "cuModuleLoadData returned 218"


def _read_driver_version() -> str | None:
    """Return the version of NVIDIA's kernel module, such as 580.65.06, if it is loaded."""
    path = Path("/proc/driver/nvidia/version")
    match = re.search(r"\d{3,}(\.\d+)+", path.read_text()) if path.exists() else None
    return match[0] if match else None


def _record_instruction_section(
    reference_directory: Path | None, job_count: int
) -> InstructionRecording:
    if reference_directory:
        reference = InstructionRecording.read_zip(reference_directory / "instructions.zip")
        return record_instructions(reference.forms, reference.input_columns, job_count)
    forms = generate_forms()
    recording = record_instructions(forms, generate_input_columns(forms), job_count)
    indices = [index for index, result in enumerate(recording.results) if result != _INVALID_PTX]
    return InstructionRecording(
        [forms[index] for index in indices],
        [recording.results[index] for index in indices],
        recording.input_columns,
    )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--reference",
        type=Path,
        metavar="DIR",
        help="run the instruction forms and inputs of this recording",
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    return parser.parse_args()


def main() -> int:
    args = _parse_arguments()
    try:
        driver = Driver()
    except DriverError as error:
        print(f"The kit needs a CUDA driver and a GPU: {error}", file=sys.stderr)
        return 3
    machine = {
        "gpu": driver.get_device_name(),
        "arch": driver.get_arch(),
        "cuda": driver.get_cuda_version(),
        "driver": _read_driver_version(),
    }
    args.output_directory.mkdir(parents=True, exist_ok=True)
    (args.output_directory / "machine.json").write_text(json.dumps(machine, indent=2) + "\n")
    exit_status = 0
    with tempfile.TemporaryDirectory(prefix="conformance-") as build_directory:
        settings = Settings(driver.get_arch(), args.jobs, Path(build_directory))
        for section in args.sections:
            print(f"Recording {section}", file=sys.stderr)
            try:
                if section == "instructions":
                    recording = _record_instruction_section(args.reference, args.jobs)
                    recording.write_zip(args.output_directory / "instructions.zip")
                else:
                    table = TABLE_RECORDERS[section](settings)
                    write_table(args.output_directory / f"{section}.tsv", table)
            except KitError as error:
                print(f"Cannot record {section}: {error}", file=sys.stderr)
                exit_status = 3
    return exit_status
