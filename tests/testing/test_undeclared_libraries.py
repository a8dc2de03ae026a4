"""CUDA libraries that the tests load from the runner, and that a user's installation would lack."""

import platform
from dataclasses import replace

import pytest

from cudagate.testing.undeclared_libraries import describe_undeclared_libraries
from support.fixtures.demo_package import write_files
from support.fixtures.device_code import build_library, compile_cuda
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import get_cuda_target_directory
from tests.testing.test_hardware import ON_GPU, install_driver, run_on_gpu_runner  # noqa: F401

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

TAG = f"py3-none-linux_{platform.machine()}"
SOURCE = """
__global__ void twice(float *x) { *x *= 2; }
extern "C" int run() {
  float host = 2, *device;
  cudaMalloc(&device, 4);
  cudaMemcpy(device, &host, 4, cudaMemcpyHostToDevice);
  twice<<<1, 1>>>(device);
  cudaMemcpy(&host, device, 4, cudaMemcpyDeviceToHost);
  return host;
}
"""
EAGER_MODULE = "import ctypes\nrun = ctypes.CDLL(__path__[0] + '/libops.so').run"
LAZY_MODULE = "import ctypes\ndef run(): return ctypes.CDLL(__path__[0] + '/libops.so').run()"
WHEEL_RPATH = "$ORIGIN/../nvidia/cuda_runtime/lib"


@pytest.fixture
def system_directory(tmp_path):
    directory = tmp_path / "system"
    directory.mkdir()
    return directory


def write_library(directory, soname, **link_options):
    (directory / soname).write_bytes(
        build_library(source="int value;", soname=soname, **link_options)
    )
    return directory / soname


def format_loading_test(path):
    """Return the source of a test that loads the library at `path` in a child process."""
    return f"""
        import subprocess, sys
        def test_load():
            subprocess.check_call([sys.executable, "-c", "import ctypes; ctypes.CDLL('{path}')"])
    """


def test_a_system_library_in_a_child_process_fails(each_format_harness, system_directory):
    path = write_library(system_directory, "libnccl.so.2")
    result = each_format_harness.run(format_loading_test(path))
    assert (result.outcome, result.evidence, result.passed) == ("failed", "none", 2)
    assert str(path) in result.reason


@pytest.mark.parametrize(
    ("soname", "provided", "expected"),
    [
        ("libnccl.so.2", ("libnccl.so.*",), "passed"),
        ("libnccl.so.2.27.3", ("libnccl.so.2",), "passed"),
        ("libnccl.so.21", ("libnccl.so.2",), "failed"),
        ("libnvidia-ml.so.1", (), "passed"),
    ],
)
def test_provided_and_driver_libraries_are_accepted(
    harness, system_directory, soname, provided, expected
):
    path = write_library(system_directory, soname)
    assert harness.run(format_loading_test(path), provided=provided).outcome == expected


def test_a_dependency_of_a_provided_library_is_accepted(harness, system_directory):
    write_library(system_directory, "libnvJitLink.so.12")
    link_options = {"needed": ["libnvJitLink.so.12"], "runpath": "$ORIGIN"}
    path = write_library(system_directory, "libcusparse.so.12", **link_options)
    result = harness.run(format_loading_test(path), provided=("libcusparse.so.12",))
    assert result.outcome == "passed", result.reason


@pytest.mark.parametrize(("provided", "expected"), [((), "none"), (("libnccl.so.2",), "hardware")])
def test_a_system_library_fails_on_hardware(
    harness,
    system_directory,
    install_driver,  # noqa: F811
    provided,
    expected,
):
    install_driver("80")
    path = write_library(system_directory, "libnccl.so.2")
    files = ON_GPU | {"tests/test_more.py": format_loading_test(path)}
    result = run_on_gpu_runner(harness, files=files, provided=provided)
    assert (result.gpu.real, result.evidence, result.is_failure) == (True, expected, not provided)


@pytest.mark.parametrize(
    ("module", "is_declared", "has_wheel_rpath", "expected_code"),
    [
        (EAGER_MODULE, False, True, 1),
        (LAZY_MODULE, False, True, 1),
        (LAZY_MODULE, True, False, 1),
        (LAZY_MODULE, True, True, 0),
    ],
    ids=["at import", "at the first call", "declared but unreachable", "declared"],
)
def test_the_emulator_does_not_hide_a_system_cudart(
    cli, tmp_path, module, is_declared, has_wheel_rpath, expected_code
):
    cudart = get_cuda_target_directory() / "lib/libcudart.so.12"
    rpath = f"{cudart.parent}:{WHEEL_RPATH}" if has_wheel_rpath else cudart.parent
    flags = ("-Xlinker", f"-rpath,{rpath}")
    content = compile_cuda(("sm_80", "compute_80"), sources={"ops.cu": SOURCE}, flags=flags)
    runtime_files = {f"nvidia/cuda_runtime/lib/{cudart.name}": cudart.read_bytes()}
    runtime = make_wheel(tmp_path, runtime_files, name="nvidia_cuda_runtime_cu12", tag=TAG)
    requires = [f"nvidia-cuda-runtime-cu12 @ {runtime.as_uri()}"] * is_declared
    files = {"ops/__init__.py": module, "ops/libops.so": content}
    wheel = make_wheel(tmp_path, files, tag=TAG, requires=requires)
    write_files(tmp_path, {"tests/test_ops.py": "import ops\ndef test(): assert ops.run() == 4"})

    run = cli("test", wheel, "--tests", tmp_path / "tests", "--arch", "80", "--json")

    assert run.code == expected_code, run.err
    assert (str(cudart) in run.json["results"][0]["reason"]) == bool(expected_code)


@pytest.mark.parametrize("is_cudart_loaded", [False, True])
def test_the_emulator_does_not_hide_an_unlinked_cudart(harness, is_cudart_loaded):
    target = harness.bundle.target
    (binary,) = target.inventory.binaries
    host = replace(binary.host, cuda_imports=frozenset({"__cudaRegisterFatBinary"}))
    inventory = replace(target.inventory, binaries=(replace(binary, host=host),))
    bundle = replace(harness.bundle, target=replace(target, inventory=inventory))
    libraries = [
        {"path": name, "requester": "", "is_external": False, "is_requester_external": False}
        for name in [binary.name, *["libcudart.so.12"] * is_cudart_loaded]
    ]
    assert (describe_undeclared_libraries(libraries, bundle) is None) == is_cudart_loaded
