from pathlib import Path

import pytest

from support.fixtures.emulator_driver import compile_fatbin, prepare_emulator
from support.fixtures.toolchain import create_once, get_cuda_target_directory, run_nvcc

KERNELS = Path(__file__).parent / "kernels"


@pytest.fixture(scope="session")
def emulated_kernels():
    """The directory of an emulator prepared for kernels/*.cu."""

    def compile_kernels(directory):
        compile_fatbin(KERNELS / "faults.cu", directory / "faults.fatbin")
        compile_fatbin(KERNELS / "programs.cu", directory / "optimised.fatbin")
        # A debug build makes every address generic and every library function a call.
        debug_flags = "-G", "-gencode", "arch=compute_75,code=compute_75"
        compile_fatbin(KERNELS / "programs.cu", directory / "debug.fatbin", *debug_flags)

    return prepare_emulator("kernels", compile_kernels)


@pytest.fixture(scope="session")
def ops_library():
    """The path of kernels/ops.cu, compiled with line information and a shared cudart."""

    def build_library(directory):
        rpath = f"-rpath,{get_cuda_target_directory() / 'lib'}"
        flags = "-shared", "-Xcompiler=-fPIC", "-cudart=shared", "-Xlinker", rpath
        run_nvcc(*flags, "-arch=sm_75", "-lineinfo", KERNELS / "ops.cu", "-o", directory / "ops.so")

    return create_once("emulator-ops", build_library) / "ops.so"
