"""One library is the runtime of each libcudart that a process links or opens."""

import subprocess
import sys

import pytest

from cudagate.emulator.native_toolchain import NATIVE_DIRECTORY
from support.fixtures.emulator_driver import get_emulator_variables, read_events
from support.fixtures.toolchain import create_once, get_cuda_target_directory, run_gcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SONAME_VERSIONS = {"8.0": 8000, "9.2": 9020, "10.2": 10020, "11.0": 11000, "12": 12000, "13": 13000}
# test_runtime_abi.py compares layouts.h with NVIDIA's headers.
CALLER = """
#include <stdio.h>
#include "runtime/layouts.h"
int cudaGetDeviceProperties(struct cudaDeviceProp *, int), cudaRuntimeGetVersion(int *);
int cudaSetDevice(int), cudaMallocAsync(void **, size_t, void *);
const char *cudaGetErrorName(int);

void describe(void) {
  struct cudaDeviceProp properties;
  int version, error = cudaSetDevice(9);
  cudaRuntimeGetVersion(&version);
  cudaGetDeviceProperties(&properties, 0);
  printf("%d %d %d %d %s\\n", version, properties.major, properties.maxThreadsPerMultiProcessor,
         error, cudaGetErrorName(error));
}

void allocate_async(void) {
  void *pointer;
  printf("%d\\n", cudaMallocAsync(&pointer, 4, NULL));
}
"""


@pytest.fixture(scope="module")
def caller_directory():
    """Has caller-VERSION.so for each version, linked with an empty libcudart of that soname."""

    def build_callers(directory):
        (directory / "caller.c").write_text(CALLER)
        for suffix, version in SONAME_VERSIONS.items():
            soname = f"libcudart-0123abcd.so.{suffix}"
            run_gcc(
                "-shared", "-xc", "/dev/null", f"-Wl,-soname,{soname}", "-o", soname, cwd=directory
            )
            flags = f"-DRUNTIME_VERSION={version}", f"-I{NATIVE_DIRECTORY}", "-shared", "-fPIC"
            libraries = "-Wl,--no-as-needed,-rpath,$ORIGIN", soname
            run_gcc(*flags, "caller.c", *libraries, "-o", f"caller-{version}.so", cwd=directory)

    return create_once("runtime-versions", build_callers)


@pytest.fixture
def run_python(tmp_path):
    def run_code(code, driver="580"):
        (trace_path := tmp_path / "trace").touch()
        argv = [sys.executable, "-S", "-c", f"import ctypes\n{code}"]
        env = get_emulator_variables(trace_path, driver=driver)
        return subprocess.check_output(argv, env=env, text=True), read_events(trace_path)

    return run_code


def test_each_caller_in_one_process_gets_its_layouts_and_error_numbers(
    caller_directory, run_python
):
    versions = list(SONAME_VERSIONS.values()) * 2
    output, events = run_python(
        f"for version in {versions}: "
        f"ctypes.CDLL(f'{caller_directory}/caller-{{version}}.so').describe()"
    )
    assert output.splitlines() == [
        f"{version} 7 1024 {10 if version < 10010 else 101} cudaErrorInvalidDevice"
        for version in versions
    ]
    assert events == ()


@pytest.mark.parametrize(
    ("version", "driver", "error"),
    [(11000, "450.80.02", 36), (11000, "460.27.03", 0), (12000, "470", 35), (13000, "575", 35)],
)
def test_a_call_fails_on_a_driver_that_is_too_old(
    caller_directory, run_python, version, driver, error
):
    code = f"ctypes.CDLL('{caller_directory}/caller-{version}.so').allocate_async()"
    assert run_python(code, driver)[0] == f"{error}\n"


def test_a_libcudart_that_is_opened_by_path_is_emulated(run_python):
    path = get_cuda_target_directory() / "lib/libcudart.so"
    output, events = run_python(
        f"runtime, value = ctypes.CDLL('{path}'), ctypes.c_int()\n"
        "print(runtime.cudaFree(None), runtime.cudaRuntimeGetVersion(ctypes.byref(value)), value)\n"
        "print(hasattr(runtime, 'cudaLaunch'))"  # removed in CUDA 10.1
    )
    assert (output, events) == ("0 0 c_int(12090)\nFalse\n", ())


def test_rtld_next_is_relative_to_the_caller_of_dlsym(tmp_path, run_python):
    source = "#define _GNU_SOURCE\n#include <dlfcn.h>\nint get_value(void) { return VALUE; }\n"
    source += 'int call_next(void) { return ((int (*)(void))dlsym(RTLD_NEXT, "get_value"))(); }'
    (tmp_path / "value.c").write_text(source)
    flags = "-shared", "-fPIC", "value.c", "-ldl", "-Wl,--no-as-needed"
    run_gcc(*flags, "-DVALUE=2", "-o", "next.so", cwd=tmp_path)
    run_gcc(*flags, "-DVALUE=1", tmp_path / "next.so", "-o", "first.so", cwd=tmp_path)
    assert run_python(f"print(ctypes.CDLL('{tmp_path}/first.so').call_next())")[0] == "2\n"


@pytest.mark.parametrize(("name", "kinds"), [("libnvrtc.so.12", []), ("libother.so", ["runtime"])])
def test_nvrtc_is_declined_an_export_table_without_an_event(tmp_path, run_python, name, kinds):
    (tmp_path / "request.c").write_text(
        "int cuGetExportTable(void **, void *);\n"
        "int request(void) { void *table; char id[16] = {0}; return cuGetExportTable(&table, id); }"
    )
    run_gcc("-shared", "-fPIC", "request.c", "-o", name, cwd=tmp_path)
    output, events = run_python(f"print(ctypes.CDLL('{tmp_path / name}').request())")
    assert (output, [event.kind for event in events]) == ("801\n", kinds)
