"""Run the conformance kit's instruction forms on the emulator."""

import re
import subprocess

import pytest

from cudagate.emulator.compiler import build_ir
from cudagate.emulator.ptx.module import PtxModule
from qa.conformance.kit import replay_recording
from support.conformance_kit.forms import generate_forms
from support.conformance_kit.instructions import (
    InstructionRecording,
    generate_header,
    generate_input_columns,
    generate_kernel,
)
from support.fixtures.toolchain import get_cuda_tools


def find_valid_forms(directory):
    """Return the candidate forms in whose kernel ptxas finds no error for sm_90."""
    forms, source = generate_forms(), directory / "candidates.ptx"
    lines = [generate_header(90), *(generate_kernel(f"k{i}", form) for i, form in enumerate(forms))]
    source.write_text("\n".join(line.replace("\n", " ") for line in lines))
    command = [get_cuda_tools() / "bin/ptxas", "-arch=sm_90", source, "-o", directory / "output"]
    diagnostics = subprocess.run(command, capture_output=True, text=True).stderr
    invalid_lines = set(map(int, re.findall(r"line (\d+); error", diagnostics)))
    return [form for line, form in enumerate(forms, start=2) if line not in invalid_lines]


@pytest.mark.network
@pytest.mark.toolchain
def test_each_form_that_ptxas_accepts_is_supported_and_a_sample_runs(tmp_path):
    valid_forms = find_valid_forms(tmp_path)
    assert len(valid_forms) == 1782
    for form in valid_forms:
        module = PtxModule(generate_header(90) + generate_kernel("k", form))
        assert build_ir(module, "k", ()).unsupported_features == []

    forms = valid_forms[::20]
    reference = InstructionRecording(forms, ["not run"] * len(forms), generate_input_columns(forms))
    reference.write_zip(tmp_path / "instructions.zip")
    (tmp_path / "machine.json").write_text('{"arch": 90}')

    diagnostics = replay_recording(tmp_path, tmp_path / "emulator", ["instructions"], job_count=1)

    recording = InstructionRecording.read_zip(tmp_path / "emulator/instructions.zip")
    pairs = zip(recording.forms, recording.results, strict=True)
    assert [form.text for form, result in pairs if isinstance(result, str)] == [], diagnostics
    assert recording.forms == forms
