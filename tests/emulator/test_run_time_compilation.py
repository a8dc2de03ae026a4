"""Code from the real NVRTC, nvJitLink and ptxas, and from the driver's linker."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cudagate.cuda.arch import Arch
from cudagate.emulator import trace
from cudagate.emulator.environment import merge_variables
from cudagate.emulator.link_inputs import link_inputs
from cudagate.emulator.ptx.linker import LinkError, link_ptx
from cudagate.emulator.ptx.module import PtxModule
from cudagate.repositories.conda.install import ensure_tool_env
from support.fixtures.emulator_driver import get_emulator, get_emulator_variables, run_on_emulator
from support.fixtures.toolchain import (
    create_once,
    get_cuda_target_directory,
    get_cuda_tools,
    run_gcc,
    use_initial_cache,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

EXPECTED_OUTPUT = "100 110 120 130\n"
PTX_HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"
STORE_KERNEL = """
.visible .entry store(.param .u64 output) {
  .reg .b64 %address;
  ld.param.u64 %address, [output];
  st.global.u32 [%address], VALUE;
}
"""


@use_initial_cache
def get_compiler_directory():
    specs = "cuda-version 12.9.*", "cuda-nvrtc-dev", "libnvjitlink-dev"
    return next((ensure_tool_env("jit-compilers", specs) / "targets").iterdir())


@pytest.fixture(scope="module")
def client():
    def build_client(directory):
        flags = []
        for root in get_cuda_target_directory(), get_compiler_directory():
            flags += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        flags += ["-lcudart", f"-L{get_emulator().library_directory}", "-lcuda"]
        source = Path(__file__).parent / "kernels/jit_client.c"
        run_gcc(source, *flags, "-lnvrtc", "-lnvJitLink", "-o", directory / "client")

    return create_once("jit-client", build_client) / "client"


@pytest.fixture
def run_program(tmp_path):
    """Return a function that runs a program on the emulator, and returns its output and events."""

    def run_on_sm_75(*argv, **variables):
        (trace_path := tmp_path / "trace").write_text("")
        env = merge_variables(os.environ, get_emulator_variables(trace_path)) | variables
        output = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True).stdout
        return output, trace.parse_trace(trace_path.read_text())

    return run_on_sm_75


@pytest.mark.parametrize(
    ("arguments", "image"),
    [
        ("nvrtc ptx", "compute_75"),
        ("nvrtc cubin", "sm_75"),
        ("nvjitlink ptx cubin", "sm_75"),
        ("nvjitlink ltoir ltoir", "sm_75"),
        ("nvjitlink ltoir ptx", "sm_75"),
        ("culink ptx cubin", "compute_75"),
    ],
)
def test_compiled_and_linked_code_runs_as_the_image_that_the_gpu_gets(
    client, run_program, arguments, image
):
    output, events = run_program(client, *arguments.split())
    assert output == EXPECTED_OUTPUT
    assert [(event.kind, event.image, event.ptx) for event in events] == [
        ("image", image, image),
        ("launch", image, image),
    ]


def test_a_library_runs_on_the_second_device(client, run_program):
    variables = {"DEVICE": "1", "CUDAGATE_EMULATOR_DEVICE_COUNT": "2"}
    assert run_program(client, "culink", "ptx", "ptx", **variables)[0] == EXPECTED_OUTPUT


def test_an_error_in_a_linked_function_has_that_units_source_line(client, run_program):
    _, events = run_program(client, "nvjitlink", "ptx", "ptx", THREAD_COUNT="5")
    faults = [(event.check, Path(event.file).name, event.line) for event in events if event.check]
    assert faults == [("out-of-bounds", "callee.cu", 3)]


@pytest.mark.parametrize(
    ("formats", "message"),
    [("ptx", "Undefined reference to '_Z5scalei'"), ("ptx ptx ptx", "Multiple definition of")],
)
def test_the_drivers_linker_logs_its_error(client, run_program, formats, message):
    assert message in run_program(client, "culink", *formats.split())[0]


def launch_store_kernel(cubin_path):
    def load_and_launch(driver):
        module = driver.call_for_handle("cuModuleLoad", bytes(cubin_path))
        return driver.launch_kernel(module, "store", np.zeros(1, np.uint32))[0].item()

    return run_on_emulator(None, load_and_launch)


def test_a_cubin_is_unsupported_until_ptxas_assembles_it_on_the_emulator(run_program, tmp_path):
    value = int.from_bytes(os.urandom(4))  # the store of sources outlives the test
    (tmp_path / "store.ptx").write_text(PTX_HEADER + STORE_KERNEL.replace("VALUE", str(value)))
    cubin_path = tmp_path / "store.cubin"
    argv = get_cuda_tools() / "bin/ptxas", "-arch", "sm_75", tmp_path / "store.ptx"
    subprocess.run([*argv, "-o", cubin_path], check=True)
    verdict = launch_store_kernel(cubin_path).trace_verdict
    assert verdict.outcome == "not_run" and "disk cache" in verdict.reason
    run_program(*argv, "-o", cubin_path)
    assert launch_store_kernel(cubin_path).value == value


def test_nvrtc_is_wrapped_through_dlsym_and_is_absent_until_loaded(run_program, tmp_path):
    value = int.from_bytes(os.urandom(3))
    source = f'extern "C" __global__ void store(int *output) {{ *output = {value}; }}'
    script = f"""
from ctypes import *
print(hasattr(CDLL(None), "nvrtcGetCUBIN"), hasattr(CDLL(None), "nvJitLinkCreate"))
nvrtc = CDLL("{get_compiler_directory()}/lib/libnvrtc.so.12")
program, size = c_void_p(), c_size_t()
nvrtc.nvrtcCreateProgram(byref(program), {source.encode()!r}, None, 0, None, None)
nvrtc.nvrtcCompileProgram(program, 1, (c_char_p * 1)(b"-arch=sm_75"))
nvrtc.nvrtcGetCUBINSize(program, byref(size))
nvrtc.nvrtcGetCUBIN(program, cubin := create_string_buffer(size.value))
open("{tmp_path}/store.cubin", "wb").write(cubin)
"""
    assert run_program(sys.executable, "-S", "-c", script) == ("False False\n", ())
    assert launch_store_kernel(tmp_path / "store.cubin").value == value


GRID_BARRIER_KERNEL = """
.extern .func (.param .b64 result) cudaCGGetIntrinsicHandle(.param .b32 scope);
.extern .func (.param .b32 result) cudaCGSynchronize(.param .b64 handle, .param .b32 flags);
.visible .entry count_blocks(.param .u64 output) {
  .reg .b32 %count;
  .reg .b64 %address;
  .param .b32 flags;
  .param .b32 status;
  .param .b64 handle;
  ld.param.u64 %address, [output];
  red.global.add.u32 [%address], 1;
  st.param.b32 [flags], 0;
  call (handle), cudaCGGetIntrinsicHandle, (flags);
  call (status), cudaCGSynchronize, (handle, flags);
  ld.global.u32 %count, [%address];
  red.global.add.u32 [%address+4], %count;
}
"""


def test_the_grid_barrier_of_libcudadevrt_orders_all_blocks():
    library = (get_cuda_target_directory() / "lib/libcudadevrt.a").read_bytes()
    ptx = link_inputs([(PTX_HEADER + GRID_BARRIER_KERNEL).encode(), library], Arch(75))

    def launch_cooperatively(driver):
        module = driver.call_for_handle("cuModuleLoadData", ptx)
        function = driver.call_for_handle("cuModuleGetFunction", module, b"count_blocks")
        output = driver.copy_to_device(template := np.zeros(2, np.uint32))
        arguments = ctypes.pointer(ctypes.pointer(output))
        shape = 3, 1, 1, 2, 1, 1
        driver.call_function("cuLaunchCooperativeKernel", function, *shape, 0, None, arguments)
        return driver.copy_to_host(output, template).tolist()

    session = run_on_emulator(None, launch_cooperatively)
    assert (session.value, session.failed_checks) == ([6, 36], [])


def link_texts(*modules, library=()):
    encoded = [[(PTX_HEADER + text).encode() for text in texts] for texts in (modules, library)]
    return PtxModule(link_ptx(*encoded).decode())


def test_a_strong_definition_overrides_an_earlier_weak_or_extern_one():
    module = link_texts(
        ".weak .global .u32 x = 1;", ".visible .global .u32 x = 2;", ".extern .global .u32 x;"
    )
    assert module.get_variable("x").initializer == "2"
    with pytest.raises(LinkError, match="'x'"):
        link_texts(".visible .global .u32 x = 1;", ".visible .global .u32 x = 2;")


def test_a_library_member_is_linked_only_for_an_undefined_symbol():
    members = [
        ".visible .global .u32 indirect;",
        ".visible .global .u32 unused;",
        ".visible .global .u32 direct; .extern .global .u32 indirect;",
    ]
    module = link_texts(".extern .global .u32 direct;", library=members)
    assert module.variable_names == {"direct", "indirect"}
