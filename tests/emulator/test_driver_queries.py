"""The driver calls with which Numba, Warp and cuda.core inspect kernels and pointers."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64

import numpy as np
import pytest

from support.fixtures.emulator_driver import run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PTX = b""".version 8.0
.target sm_75
.address_size 64
.visible .global .u32 counter = 5;
.visible .entry increment(.param .u8 flag, .param .u64 output) .maxntid 96, 1, 1 {
  .reg .b32 %value;
  .reg .b64 %address;
  ld.param.u64 %address, [output];
  atom.global.add.u32 %value, [counter], 1;
  st.global.u32 [%address], %value;
}
"""
LIBRARY_OPTIONS = (None, None, 0, None, None, 0)
MEMORY_TYPE, IS_MANAGED, RANGE_START, RANGE_SIZE = 2, 8, 11, 12
COOPERATIVE, COMPLETION_EVENT = 2, 12


def load_kernel(driver):
    library = driver.call_for_handle("cuLibraryLoadData", PTX, *LIBRARY_OPTIONS)
    return driver.call_for_handle("cuLibraryGetKernel", library, b"increment")


def launch_increment(driver, kernel, attribute_id=0):
    """Launch `kernel` with one attribute whose value is 1, and return the previous `counter`."""
    output, flag = driver.copy_to_device(template := np.zeros(1, np.uint32)), c_int()
    attribute = (c_int * 18)(attribute_id, 0, 1)
    config = (c_uint64 * 7)(*[1 << 32 | 1] * 3, 0, 0, ctypes.addressof(attribute), 1)
    arguments = (c_uint64 * 2)(ctypes.addressof(flag), ctypes.addressof(output))
    driver.call_function("cuLaunchKernelEx", config, kernel, arguments, None)
    return driver.copy_to_host(output, template).item()


def test_a_library_loads_without_a_context_and_has_variables_for_each_device():
    def launch_on_devices(driver):
        driver.call_function("cuInit", 0)
        kernel, counters = load_kernel(driver), []
        for device in (0, 0, 1, 0):
            context = driver.call_for_handle("cuDevicePrimaryCtxRetain", device)
            driver.call_function("cuCtxSetCurrent", context)
            counters.append(launch_increment(driver, kernel))
        driver.call_function("cuDevicePrimaryCtxReset_v2", 0)
        return [*counters, launch_increment(driver, kernel, COOPERATIVE)]

    env = {"CUDAGATE_EMULATOR_DEVICE_COUNT": "2"}
    assert run_on_emulator(None, launch_on_devices, env=env, start=False).value == [5, 6, 5, 7, 5]


def test_an_unsupported_launch_attribute_is_named():
    session = run_on_emulator(
        None, lambda driver: launch_increment(driver, load_kernel(driver), COMPLETION_EVENT)
    )
    assert session.code == 801
    assert "launch attribute 12" in session.trace_verdict.reason


def test_a_kernel_reports_its_name_parameters_and_best_block_size():
    def query_kernel(driver):
        kernel, name, offset, size = load_kernel(driver), c_char_p(), c_size_t(), c_size_t()
        driver.call_function("cuKernelGetName", byref(name), kernel)
        outputs = byref(offset), byref(size)
        driver.call_function("cuKernelGetParamInfo", kernel, c_size_t(1), *outputs)
        grid_size, block_size = c_int(), c_int()
        outputs = byref(grid_size), byref(block_size)
        driver.call_function(
            "cuOccupancyMaxPotentialBlockSize", *outputs, kernel, None, c_size_t(), 0
        )
        return name.value, offset.value, size.value, grid_size.value, block_size.value

    # sm_75 has 1024 resident threads in 16 blocks, which blocks of 96 threads cannot fill.
    assert run_on_emulator(None, query_kernel).value == (b"increment", 8, 8, 32, 64)


def test_the_available_shared_memory_is_the_most_that_keeps_the_blocks_resident():
    def query_shared_size(driver):
        name = "cuOccupancyAvailableDynamicSMemPerBlock"
        return driver.call_for_handle(name, load_kernel(driver), 4, 32).value

    assert run_on_emulator(None, query_shared_size).value == 65536 // 4


def test_pointer_attributes_describe_the_allocation_and_reject_other_memory():
    def query_pointers(driver):
        start = driver.call_for_handle("cuMemAllocManaged", c_size_t(100), 1).value
        values = [
            driver.call_for_handle("cuPointerGetAttribute", attribute, c_uint64(start + 9)).value
            for attribute in (MEMORY_TYPE, IS_MANAGED, RANGE_SIZE, RANGE_START)
        ]
        output = c_uint64()
        code = driver.library.cuPointerGetAttribute(byref(output), MEMORY_TYPE, byref(output))
        return *values[:3], values[3] == start, code

    assert run_on_emulator(None, query_pointers).value == (2, 1, 100, True, 1)
