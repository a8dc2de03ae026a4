"""A real build of gate_ops, installed and run on the emulator."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from cudagate.binary.fatbin.extract import read_payloads
from cudagate.binary.records import ImageKind
from cudagate.cuda.arch import Arch
from cudagate.emulator import trace
from cudagate.emulator.environment import merge_variables
from cudagate.repositories.conda.install import install_packages
from cudagate.repositories.conda.package import read_package_file
from cudagate.repositories.conda.solve import solve_environment
from support.fixtures import fatbins
from support.fixtures.built_project import ROOT, get_built_project, get_conda_artifact
from support.fixtures.emulator_driver import get_emulator_variables
from support.fixtures.toolchain import create_once, run_gcc

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]

SUM = "import gate_ops, numpy; gate_ops.sum_tensors([numpy.ones(3, 'float32')])"


@pytest.fixture(scope="module")
def prefix():
    def install_package(directory):
        package = read_package_file(get_conda_artifact(get_built_project()))
        install_packages(solve_environment(["pytest", "setuptools"], include=[package]), directory)

    return create_once("gate-ops-installed", install_package)


def find_native_library(directory):
    (library,) = directory.glob("gate_ops/_native*.so")
    return library


def get_site_packages(prefix):
    return prefix / "lib" / "python3.7" / "site-packages"


@pytest.fixture
def run_python(prefix, tmp_path):
    """Return a function that runs Python in `prefix` and returns (exit code, output, trace)."""

    def run_in_prefix(*arguments, emulated=False, gpu="sm_35", preload=False, **env):
        log = tmp_path / "trace"
        log.write_text("")
        if emulated:
            variables = get_emulator_variables(log, gpu, preload=preload)
            env |= merge_variables({"LD_LIBRARY_PATH": str(prefix / "lib")}, variables)
        process = subprocess.run(
            [prefix / "bin" / "python", "-B", *arguments],
            cwd=tmp_path,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return process.returncode, process.stdout, trace.parse_trace(log.read_text())

    return run_in_prefix


@pytest.fixture
def run_op_tests(run_python, tmp_path):
    shutil.copytree(ROOT / "ops_src" / "tests", tmp_path / "tests")
    return lambda *arguments, **options: run_python(
        "-m", "pytest", "-q", "--tb=line", *arguments, **options
    )


@pytest.fixture
def patch_package(prefix, tmp_path):
    """Return a function that copies the package to the start of Python's import path.

    The function modifies the copy's native library with `edit`.
    """

    def copy_and_patch_package(edit):
        shutil.copytree(get_site_packages(prefix) / "gate_ops", tmp_path / "gate_ops")
        library = find_native_library(tmp_path)
        library.write_bytes(edit(library))

    return copy_and_patch_package


def replace_in_ptx(library, kernel, old_bytes, new_bytes):
    """Return the bytes of `library` with `old_bytes` replaced by `new_bytes` in `kernel`'s PTX.

    The fatbin that contains `kernel` is reduced to the sm_35 cubin and the PTX.
    """
    for fatbin, payloads in read_payloads(library):
        if kernel not in fatbin.images[0].kernels:
            continue
        images = {
            (image.kind, image.arch.number): payload
            for image, payload in zip(fatbin.images, payloads, strict=True)
        }
        ptx = images[ImageKind.PTX, 75]
        assert old_bytes in ptx
        container = fatbins.make_fatbin(
            fatbins.FatbinEntry(fatbins.CUBIN, Arch(35), images[ImageKind.CUBIN, 35]),
            replace(
                fatbins.make_ptx("compute_75"), payload=ptx.replace(old_bytes, new_bytes) + b"\0"
            ),
        )
        assert len(container) <= fatbin.size
        data, end = library.read_bytes(), fatbin.offset + fatbin.size
        return data[: fatbin.offset] + container.ljust(fatbin.size, b"\0") + data[end:]
    raise AssertionError(f"no fatbin has {kernel}")


def test_the_op_tests_pass_and_run_every_kernel(run_op_tests):
    code, output, events = run_op_tests("--ignore=tests/test_conv.py", emulated=True)
    assert code == 0, output
    assert {(event.kind, event.image, event.ptx) for event in events} == {
        (kind, "sm_35", "compute_75") for kind in ("image", "substitution", "launch")
    }
    assert len({event.kernel for event in events if event.kernel}) == 5


def test_the_conv_tests_pass_with_the_convolution_on_the_cpu(run_op_tests):
    code, output, events = run_op_tests("tests/test_conv.py", emulated=True, preload=True)
    assert code == 0, output
    assert trace.compute_verdict(events, passed=True).outcome == "passed"
    calls = {event.message for event in events if event.kind == "library"}
    assert calls == {"cudnnConvolutionForward"}


def test_a_wrong_constant_in_the_packaged_ptx_fails_an_op_test(run_op_tests, patch_package):
    ptx_zero, ptx_one = b"0f00000000", b"0f3F800000"
    patch_package(lambda library: replace_in_ptx(library, "spatial_narrow_as", ptx_zero, ptx_one))
    code, output, events = run_op_tests("tests/test_spatial_narrow_as.py", emulated=True)
    assert code == 1
    assert "test_gradient[small]" in output
    assert "test_forward" not in output
    assert trace.compute_verdict(events, passed=False).outcome == "failed"


def test_an_error_reports_the_op_the_gpu_and_the_archs_of_its_own_fatbin(run_python, patch_package):
    patch_package(lambda library: replace_in_ptx(library, "sum_tensors", b"ret", b"ret"))
    code, output, _ = run_python("-c", SUM, emulated=True, gpu="sm_61")
    assert code == 1
    assert output.endswith(
        "GpuError: Sum failed on a GPU of arch sm_61: cuModuleLoadData returned "
        "CUDA_ERROR_NO_BINARY_FOR_GPU (209): no kernel image is available for execution on the "
        "device. Built for: sm_35, compute_75.\n"
    )


def test_without_a_gpu_the_package_imports_and_an_op_raises(run_python):
    code, output, _ = run_python("-c", SUM, CUDA_VISIBLE_DEVICES="")
    assert code == 1
    assert "GpuError: Sum failed on a machine with no usable GPU" in output


@pytest.mark.parametrize(
    ("loaded_version", "reported_version"),
    [(7600, None), (7103, "7.1.3"), (8907, "8.9.7"), (91002, "9.10.2")],
)
def test_import_compares_the_loaded_cudnn_with_the_header(
    run_python, tmp_path, loaded_version, reported_version
):
    # conda-forge has one cuDNN 7, so other versions are simulated by a cudnnGetVersion stub.
    (tmp_path / "other.c").write_text(f"long cudnnGetVersion(void) {{ return {loaded_version}; }}")
    run_gcc("-shared", "-fPIC", "other.c", "-o", "other.so", cwd=tmp_path)
    code, output, _ = run_python("-c", "import gate_ops", LD_PRELOAD="./other.so")
    assert code == bool(reported_version), output
    assert (
        not reported_version
        or f"against cuDNN 7.6.5, but cuDNN {reported_version} is loaded" in output
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no GPU archs were specified"),
        ({"NVCC_GENCODE": "-arch=native"}, "no GPU archs were specified"),
        ({"NVCC_GENCODE": "-gencode arch=compute_75,code=sm_75"}, "set CUDA_HOME"),
    ],
)
def test_the_build_requires_explicit_archs_and_cuda_home(prefix, tmp_path, variables, message):
    source = shutil.copytree(ROOT / "ops_src", tmp_path / "source")
    command = [prefix / "bin" / "python", "-B", "setup.py", "build_ext"]
    process = subprocess.run(command, cwd=source, env=variables, capture_output=True, text=True)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr
