"""Compare the emulator with NVIDIA's cuda.h and CUDA runtime."""

import ctypes
import os
import re
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from cudagate.emulator import trace
from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.library import LIBRARY_NAME
from cudagate.emulator.native_toolchain import NATIVE_DIRECTORY
from cudagate.emulator.selection import CuResult
from support.fixtures.emulator_driver import get_emulator, get_emulator_variables, run_on_emulator
from support.fixtures.toolchain import get_cuda_target_directory, run_gcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def compile_with_cuda_h(*arguments):
    return run_gcc("-I", get_cuda_target_directory() / "include", "-include", "cuda.h", *arguments)


def read_exports(path):
    with path.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {symbol.name for symbol in symbols if isinstance(symbol["st_shndx"], int)}


def test_each_call_has_the_name_and_signature_that_cuda_h_declares():
    # This macro turns off the renaming, and declares every version under its own symbol.
    flags = "-D__CUDA_API_VERSION_INTERNAL", "-Wall", "-Wmissing-prototypes", "-Werror"
    compile_with_cuda_h(
        *flags,
        "-Wno-deprecated-declarations",
        "-D_GNU_SOURCE=",
        "-fsyntax-only",
        NATIVE_DIRECTORY / "libcuda.c",
    )


def test_each_constant_has_the_value_that_cuda_h_defines(tmp_path):
    headers = "".join(path.read_text() for path in NATIVE_DIRECTORY.glob("driver/*abi.h"))
    constants = re.findall(r"^ +(CU\w+) = (\d+),", headers, re.MULTILINE)
    constants += [(code.name, code.value) for code in CuResult]
    assert ("CUDA_ERROR_NO_BINARY_FOR_GPU", "209") in constants
    assertions = [f'_Static_assert({name} == {value}, "{name}");\n' for name, value in constants]
    (tmp_path / "constants.c").write_text("".join(assertions))
    compile_with_cuda_h("-fsyntax-only", tmp_path / "constants.c")


def test_the_library_has_the_checks_of_python_in_the_same_order():
    header = (NATIVE_DIRECTORY / "driver/checks.h").read_text()
    assert re.findall(r'X\(KIND_\w+, "([a-z-]+)"\)', header) == list(CheckKind)


@pytest.mark.parametrize("mode", ["-DPLAIN", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"])
def test_every_symbol_that_cuda_h_declares_is_exported(mode):
    expected_symbols = set(
        re.findall(r"CUresult\s+(cu\w+)\s*\(", compile_with_cuda_h(mode, "-E", "-xc", os.devnull))
    )
    exported_symbols = read_exports(get_emulator().library_directory / LIBRARY_NAME)
    assert "cuMemAlloc_v2" in expected_symbols
    assert expected_symbols <= exported_symbols


def test_every_call_of_the_real_runtime_is_exported():
    expected_symbols = read_exports(get_cuda_target_directory() / "lib/libcudart.so.12")
    assert "cudaGraphLaunch_ptsz" in expected_symbols
    assert expected_symbols <= read_exports(get_emulator().library_directory / LIBRARY_NAME)


def test_the_emulator_library_requires_at_most_glibc_2_17():
    versions = re.findall(
        rb"GLIBC_2\.(\d+)", (get_emulator().library_directory / LIBRARY_NAME).read_bytes()
    )
    assert max(map(int, versions)) <= 17


@pytest.mark.parametrize(
    ("name", "cuda", "symbol"),
    [
        ("cuMemAlloc", 12000, "cuMemAlloc_v2"),
        ("cuLaunchKernel", 12000, "cuLaunchKernel"),
        ("cuCtxCreate", 11030, "cuCtxCreate_v2"),
        ("cuCtxCreate", 13000, "cuCtxCreate_v4"),
    ],
)
def test_get_proc_address_returns_the_requested_version(name, cuda, symbol):
    def compare_addresses(driver):
        address = ctypes.c_void_p()
        arguments = name.encode(), ctypes.byref(address), cuda, ctypes.c_uint64(0), None
        driver.call_function("cuGetProcAddress_v2", *arguments)
        return address.value == ctypes.cast(getattr(driver.library, symbol), ctypes.c_void_p).value

    assert run_on_emulator(None, compare_addresses).value is True


@pytest.fixture
def run_runtime_program(tmp_path):
    """Return a function that runs a program with two calls to the real CUDA runtime.

    The function returns the program's error codes and trace events.
    """
    (tmp_path / "user.c").write_text(
        "#include <stdio.h>\nint cudaFree(void *);\n"
        'int main(void) { int first = cudaFree(0); printf("%d %d", first, cudaFree(0)); }'
    )
    libraries = "-lcudart_static", "-ldl", "-lrt", "-lpthread"
    run_gcc(
        "user.c", "-o", "user", "-L", get_cuda_target_directory() / "lib", *libraries, cwd=tmp_path
    )

    def run_with_driver(driver):
        log = tmp_path / "trace"
        log.touch()
        env = get_emulator_variables(log, driver=driver)
        output = subprocess.check_output([tmp_path / "user"], env=env)
        return [int(code) for code in output.split()], trace.parse_trace(log.read_text())

    return run_with_driver


def test_the_cuda_runtime_is_detected_and_reported(run_runtime_program):
    codes, events = run_runtime_program("580")
    assert all(codes)
    assert {(event.kind, event.runtime_file) for event in events} == {("runtime", "user")}
    assert trace.compute_verdict(events, passed=False).outcome == "not_run"


def test_a_driver_too_old_for_the_runtime_is_a_failure(run_runtime_program):
    codes, events = run_runtime_program("470")
    assert codes == [35, 35]
    verdict = trace.compute_verdict(events, passed=True)
    assert verdict.outcome == "failed"
    assert "CUDA 12 runtime, for which driver 470 is too old" in verdict.reason
