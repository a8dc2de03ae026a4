import pytest

from cudagate.binary.device_code.machine_code import MachineCode
from support.fixtures.toolchain import run_nvcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = """
extern __device__ int first(), second();
__global__ void call(int *x) { *x = CALLEE(); }
"""


def test_the_digest_depends_on_a_relocation_target_but_not_on_line_information(tmp_path):
    (tmp_path / "call.cu").write_text(SOURCE)

    def compute_digest(*flags):
        run_nvcc("--cubin", "-rdc=true", "-arch=sm_80", *flags, "call.cu", cwd=tmp_path)
        return MachineCode.from_cubin((tmp_path / "call.cubin").read_bytes()).compute_digest()

    digest = compute_digest("-DCALLEE=first")
    assert compute_digest("-DCALLEE=first", "-lineinfo") == digest
    assert compute_digest("-DCALLEE=second") != digest
