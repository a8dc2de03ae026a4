"""Wheels with ordinary <<<>>> launches, as nvcc links them, tested with no matrix."""

import platform

import pytest

from support.fixtures.demo_package import write_files
from support.fixtures.device_code import build_library, compile_cuda
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import get_cuda_target_directory

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

TAG = f"py3-none-linux_{platform.machine()}"
SOURCE = """
__global__ void twice(float *x) { *x *= 2; }
__global__ void guarded(float *x) {
#if __CUDA_ARCH__ >= 800
  *x += 1;
#endif
}
__global__ void forgotten(float *x) { *x = 0; }

extern "C" int run(int which, int value) {
  float host = value, *device;
  if (cudaMalloc(&device, 4)) return -1;
  cudaMemcpy(device, &host, 4, cudaMemcpyHostToDevice);
  (which == 0 ? twice : which == 1 ? guarded : forgotten)<<<1, 1>>>(device);
  cudaMemcpy(&host, device, 4, cudaMemcpyDeviceToHost);
  return host;
}
"""
MODULE = "import ctypes\nrun = ctypes.CDLL(__path__[0] + '/libops.so').run"
TESTS = """
    import ops
    def test_twice(): assert ops.run(0, 2) == 4
    def test_guarded(): ops.run(1, 2)  # it checks nothing
"""


@pytest.fixture
def run_wheel(cli, tmp_path):
    def build_and_test_wheel(content, *arguments):
        wheel = make_wheel(tmp_path, {"ops/__init__.py": MODULE, "ops/libops.so": content}, tag=TAG)
        write_files(tmp_path, {"tests/test_ops.py": TESTS})
        return cli("test", wheel, "--tests", tmp_path / "tests", "--json", *arguments)

    return build_and_test_wheel


def compile_ops_library(*flags):
    return compile_cuda(("sm_75", "sm_80", "compute_80"), sources={"ops.cu": SOURCE}, flags=flags)


@pytest.fixture
def cudart_wheel(tmp_path):
    cudart = (get_cuda_target_directory() / "lib/libcudart.so.12").read_bytes()
    files = {"nvidia/cuda_runtime/lib/libcudart.so.12": cudart}
    return make_wheel(tmp_path, files, name="nvidia_cuda_runtime_cu12", tag=TAG)


def test_an_empty_kernel_body_fails_its_arch_and_the_other_is_verified(run_wheel, cudart_wheel):
    system_linked_library = compile_ops_library(
        "-Xlinker", f"-rpath,{get_cuda_target_directory() / 'lib'}"
    )

    run = run_wheel(system_linked_library, "--arch", "75,80", "--with", cudart_wheel)

    sm_75_result, sm_80_result = run.json["results"]
    assert (run.code, sm_75_result["outcome"], sm_80_result["evidence"]) == (
        1,
        "failed",
        "emulated",
    ), run.err
    assert "test_guarded" in sm_75_result["reason"] and "empty-kernel" in sm_75_result["reason"]
    assert "guarded(float*)" in sm_75_result["reason"]
    assert (sm_75_result["bound"], sm_80_result["bound"]) == (False, True)
    assert sm_80_result["kernels"] == {
        "shipped": 3,
        "launched": 2,
        "never_launched": ["_Z9forgottenPf"],
    }
    assert "sm_80: 2 of 3 kernels ran; never launched: forgotten(float*)" in run.err


def test_an_nvidia_wheel_substitutes_for_the_system_toolkit(run_wheel, cudart_wheel, tmp_path):
    requires = [f"nvidia-cuda-runtime-cu12 @ {cudart_wheel.as_uri()}"]
    cufft_wheel = make_wheel(tmp_path, {}, name="nvidia_cufft_cu12", tag=TAG, requires=requires)

    run = run_wheel(compile_ops_library(), "--arch", "80", "--with", cufft_wheel)

    assert (run.code, run.json["results"][0]["evidence"]) == (0, "emulated"), run.err


def test_a_missing_toolkit_fails_the_import_and_names_the_option(run_wheel):
    run = run_wheel(build_library(needed=["libcufft.so.7"]), "--arch", "80")

    assert run.code == 1
    assert "libcufft.so.7" in run.err and "--with" in run.err


def test_a_static_runtime_is_only_imported_and_shared_linking_is_advised(run_wheel):
    run = run_wheel(compile_ops_library("-cudart=static"), "--arch", "80")

    (result,) = run.json["results"]
    assert (run.code, result["evidence"], result["kernels"]["launched"]) == (3, "static", 0)
    assert "libops.so" in result["reason"] and "-cudart=shared" in result["reason"]
