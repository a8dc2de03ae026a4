"""The conformance kit: packing it, its recordings, and their comparison."""

import shutil
import subprocess
import sys
from array import array

import pytest

from qa.conformance.comparison import compare_instructions, compare_section
from qa.conformance.kit import pack_kit
from support.conformance_kit.forms import create_form
from support.conformance_kit.instructions import InstructionRecording
from support.conformance_kit.operands import THREAD_COUNT
from support.conformance_kit.tables import write_table

ONE = 0x3F800000


def create_column(value):
    return array("Q", [value] * THREAD_COUNT).tobytes()


def create_recording(spelling, operand, result):
    type_name = spelling.split(".")[-1]
    columns = {f"{type_name}-{index}": create_column(operand) for index in (0, 1)}
    results = [result if isinstance(result, str) else create_column(result)]
    return InstructionRecording([create_form(spelling, *[type_name] * 3)], results, columns)


@pytest.mark.parametrize(
    ("spelling", "operand", "gpu_result", "emulator_result", "is_tolerated"),
    [
        ("add.f32", ONE, ONE, ONE + 1, False),
        ("add.f32", ONE, 0, 0x80000000, False),
        ("add.f32", ONE, 0x7FFFFFFF, 0xFFC00000, True),
        ("add.f16x2", ONE, 0x7FFF_0000, 0x7E00_0001, False),
        ("add.f32", ONE, ONE, "cuLaunchKernel returned 801", False),
        ("div.approx.f32", ONE, ONE, ONE + 2, True),
        ("div.approx.f32", ONE, 0x20000000, 0x20800000, False),
        ("sin.approx.f32", ONE, ONE, 0, False),
        ("sin.approx.f32", 0x4F000000, ONE, 0, True),
        ("div.u32", 0, 1, 2, True),
        ("div.u32", 1, 1, 2, False),
    ],
)
def test_only_an_unspecified_result_is_tolerated(
    spelling, operand, gpu_result, emulator_result, is_tolerated
):
    comparison = compare_instructions(
        create_recording(spelling, operand, gpu_result),
        create_recording(spelling, operand, emulator_result),
    )

    assert len(comparison.tolerated) == is_tolerated
    assert len(comparison.differences) == (not is_tolerated)


def test_a_recording_with_an_error_round_trips(tmp_path):
    failed, passed = create_recording("add.f32", ONE, "error"), create_recording("sub.f32", ONE, 7)
    recording = InstructionRecording(
        failed.forms + passed.forms, failed.results + passed.results, passed.input_columns
    )

    recording.write_zip(tmp_path / "instructions.zip")

    assert InstructionRecording.read_zip(tmp_path / "instructions.zip") == recording


def test_a_changed_or_missing_row_differs(tmp_path):
    tables = {"gpu": {"a": "0\tx", "b": "0\ty", "c": "1\t"}, "emulator": {"a": "0\tx", "b": "3\ty"}}
    for name, table in tables.items():
        (tmp_path / name).mkdir()
        write_table(tmp_path / name / "programs.tsv", table)

    comparison = compare_section(tmp_path / "gpu", tmp_path / "emulator", "programs")

    assert comparison.identical_count == 1
    assert comparison.differences == [
        "b: GPU: 0\ty; emulator: 3\ty",
        "c: GPU: 1\t; emulator: not recorded",
    ]


def test_a_moved_kit_needs_no_packages_and_reports_a_missing_gpu(tmp_path):
    pack_kit(tmp_path / "packed")
    kit_directory = shutil.move(tmp_path / "packed", tmp_path / "moved here")
    command = [sys._base_executable, "-S", kit_directory / "run.py", tmp_path / "recording"]

    process = subprocess.run(
        command, env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )

    assert process.returncode == 3, process.stderr
    assert "The kit needs a CUDA driver and a GPU" in process.stderr
