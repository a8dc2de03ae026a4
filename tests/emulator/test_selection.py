"""The emulator selects the same image as a driver, or returns the driver's error."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from cudagate.emulator.environment import Emulator
from cudagate.emulator.trace import TraceOutcome
from cudagate.util.errors import CannotCheckError
from support.fixtures.emulator_driver import (
    compile_fatbin,
    get_emulator_variables,
    launch_on_emulator,
    prepare_emulator,
    run_on_emulator,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = """
extern "C" __global__ void arch(int *out) { *out = __CUDA_ARCH__; }
#if __CUDA_ARCH__ >= 700
extern "C" __global__ void newer(int *out) { *out = 1; }
#endif
"""
FORCE_JIT = {"CUDA_FORCE_PTX_JIT": "1"}


@pytest.fixture(scope="module")
def emulator_directory():
    def compile_kernels(directory):
        (directory / "arch.cu").write_text(SOURCE)
        for name, *flags in (
            ("mixed", "-gencode=arch=compute_60,code=sm_60", "-arch=sm_70"),
            ("cubin", "-gencode=arch=compute_75,code=sm_75"),
            ("zstd", "-arch=sm_75", "--compress-mode=size"),
        ):
            compile_fatbin(directory / "arch.cu", directory / f"{name}.fatbin", *flags)

    return prepare_emulator("selection", compile_kernels)


def launch_kernel(directory, fatbin="mixed", kernel="arch", **machine):
    return launch_on_emulator(directory, fatbin, kernel, np.zeros(1, np.int32), **machine)


@pytest.mark.parametrize(
    ("machine", "image", "coverage"),
    [
        ({"gpu": "sm_60"}, "sm_60", "native"),
        ({"gpu": "sm_61"}, "sm_60", "compatible"),
        ({"gpu": "sm_75"}, "sm_70", "compatible"),
        ({"gpu": "sm_120"}, "compute_70", "jit"),
        ({"gpu": "sm_70", "driver": "525.60.13"}, "sm_70", "native"),
        ({"gpu": "sm_86", "driver": "575"}, "compute_70", "jit"),
        ({"gpu": "sm_70", "env": FORCE_JIT}, "compute_70", "jit"),
    ],
)
def test_the_trace_records_the_selected_image_and_the_executed_ptx(
    emulator_directory, machine, image, coverage
):
    session = launch_kernel(emulator_directory, **machine)
    assert session.value[0][0] == 700
    assert [(event.kind, event.image, event.coverage, event.ptx) for event in session.events] == [
        (kind, image, coverage, "compute_70") for kind in ("image", "launch")
    ]


@pytest.mark.parametrize(
    ("machine", "code", "reason"),
    [
        ({"gpu": "sm_52"}, 209, "the fatbin has"),
        ({"gpu": "sm_60", "env": FORCE_JIT}, 209, "CUDA_FORCE_PTX_JIT"),
        ({"gpu": "sm_80", "fatbin": "cubin"}, 209, "the fatbin has sm_75"),
        ({"gpu": "sm_86", "driver": "570.124.06"}, 222, "PTX ISA 8.8"),
        ({"gpu": "sm_70", "driver": "470"}, 200, "cubins from CUDA 12.9"),
        ({"gpu": "sm_70", "driver": "525.60.12"}, 200, "needs driver 525.60.13"),
        ({"gpu": "sm_75", "driver": "535", "fatbin": "zstd"}, 200, "zstd"),
        ({"gpu": "sm_86", "env": {"CUDA_DISABLE_PTX_JIT": "1"}}, 223, "CUDA_DISABLE_PTX_JIT"),
        ({"gpu": "sm_35", "driver": "535"}, 100, "driver 535 does not support sm_35"),
        ({"gpu": "sm_60", "kernel": "newer"}, 500, "sm_60 image, which does not have this kernel"),
    ],
)
def test_an_image_that_a_driver_rejects_fails_with_the_driver_error(
    emulator_directory, machine, code, reason
):
    session = launch_kernel(emulator_directory, **machine)
    assert (session.code, session.failed_checks) == (code, ["no-kernel-image"])
    assert reason in session.trace_verdict.reason


def test_requesting_a_missing_kernel_fails_even_if_the_error_is_caught(
    emulator_directory,
):
    session = launch_kernel(emulator_directory, kernel="renamed")
    assert (session.code, session.trace_verdict.outcome) == (500, TraceOutcome.FAILED)
    assert "renamed: the host code requests this kernel" in session.trace_verdict.reason


def test_a_cubin_with_no_ptx_is_not_run(emulator_directory):
    session = launch_kernel(emulator_directory, "cubin")
    assert (session.code, session.trace_verdict.outcome) == (801, TraceOutcome.NOT_RUN)
    assert "no PTX" in session.trace_verdict.reason


def test_the_emulator_reports_the_requested_gpu_and_driver(emulator_directory):
    def query_versions(driver):
        ctypes.c_int.in_dll(driver.library, "cudagate_emulator")
        capability = [
            driver.call_for_handle("cuDeviceGetAttribute", number, 0).value for number in (75, 76)
        ]
        return capability, driver.call_for_handle("cuDriverGetVersion").value

    assert run_on_emulator(
        emulator_directory, query_versions, gpu="sm_37", driver="470.82"
    ).value == ([3, 7], 11040)


def test_calls_need_cu_init_and_a_context(emulator_directory):
    def load_without_context(driver):
        driver.call_function("cuInit", 0)
        driver.load_module("mixed")

    assert (
        run_on_emulator(
            emulator_directory, lambda driver: driver.load_module("mixed"), start=False
        ).code
        == 3
    )
    assert run_on_emulator(emulator_directory, load_without_context, start=False).code == 201


def test_a_directory_with_a_colon_is_rejected():
    with pytest.raises(CannotCheckError, match="LD_LIBRARY_PATH"):
        get_emulator_variables(Path("trace"), emulator=Emulator(Path("/a:b"), Path("cache")))
