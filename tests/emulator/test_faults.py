"""A GPU fault fails the test. A feature that the emulator does not support is reported as not run.

The session's verdict assumes that the host code ignored every error.
"""

import ctypes
from ctypes import c_int, c_size_t

import numpy as np
import pytest

from cudagate.emulator.trace import TraceOutcome
from support.fixtures.emulator_driver import DriverError, launch_on_emulator, run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

DATA = np.zeros(8, np.int32)
ACCESSES = [
    "read_global",
    "write_global",
    "update_global",
    "write_shared",
    "write_dynamic_shared",
    "write_local",
]


@pytest.fixture
def run_kernel(emulated_kernels):
    def launch_kernel(kernel, index, data=DATA, shared=32, **launch_dimensions):
        return launch_on_emulator(
            emulated_kernels,
            "faults",
            kernel,
            data,
            c_int(index),
            shared=shared,
            **launch_dimensions,
        )

    return launch_kernel


@pytest.mark.parametrize("kernel", ACCESSES)
def test_the_last_element_is_in_bounds(run_kernel, kernel):
    assert run_kernel(kernel, 7).event_kinds == ["image", "launch"]


@pytest.mark.parametrize("index", [8, -1, 100_000])
@pytest.mark.parametrize("kernel", ACCESSES)
def test_out_of_bounds_fails(run_kernel, kernel, index):
    session = run_kernel(kernel, index)
    assert (session.code, session.trace_verdict.outcome) == (700, TraceOutcome.FAILED)
    assert session.event_kinds == ["image", "fault", "launch"]
    assert (session.events[1].check, session.events[1].kernel) == ("out-of-bounds", kernel)


def test_a_fault_reports_its_offset_and_ptx_line(run_kernel):
    reason = run_kernel("write_global", 8).trace_verdict.reason
    assert "write of 4 bytes at offset 32 of the 32-byte device allocation" in reason
    assert "(PTX line" in reason


@pytest.mark.parametrize(
    ("kernel", "code", "check"),
    [
        ("write_bytes_on", 716, "misaligned"),
        ("checks", 710, "device-assert"),
        ("traps", 719, "device-assert"),
        ("breaks", 719, "device-assert"),
        ("deadlocks", 719, "invalid-sync"),
    ],
)
def test_other_faults_fail(run_kernel, kernel, code, check):
    session = run_kernel(kernel, 2, block=4)
    assert (session.code, session.failed_checks) == (code, [check])


@pytest.mark.parametrize(
    "launch_dimensions", [{"block": 1025}, {"grid": (1, 65536)}, {"shared": 49153}]
)
def test_a_launch_with_invalid_dimensions_fails(run_kernel, launch_dimensions):
    session = run_kernel("write_global", 0, **launch_dimensions)
    assert (session.code, session.failed_checks) == (1, ["launch-resources"])


def test_freed_memory_and_host_memory_are_out_of_bounds(emulated_kernels):
    def write_after_free(driver):
        address = driver.copy_to_device(DATA)
        driver.call_function("cuMemFree_v2", address)
        driver.copy_to_device(DATA)
        driver.launch_kernel(driver.load_module("faults"), "write_global", address, c_int(0))

    host_pointer = ctypes.c_void_p(DATA.ctypes.data)
    assert run_on_emulator(emulated_kernels, write_after_free).code == 700
    assert (
        launch_on_emulator(emulated_kernels, "faults", "write_global", host_pointer, c_int(0)).code
        == 700
    )


def test_a_kernel_can_access_managed_memory(emulated_kernels):
    def write_managed_memory(driver):
        address = driver.call_for_handle("cuMemAllocManaged", c_size_t(8), 1)
        driver.launch_kernel(driver.load_module("faults"), "write_global", address, c_int(1))
        return c_int.from_address(address.value + 4).value

    assert run_on_emulator(emulated_kernels, write_managed_memory).value == 1


def test_a_copy_past_the_end_fails(emulated_kernels):
    session = run_on_emulator(
        emulated_kernels,
        lambda driver: driver.copy_to_host(driver.copy_to_device(DATA), np.zeros(9, np.int32)),
    )
    assert (session.code, session.failed_checks) == (1, ["out-of-bounds"])


def test_a_copy_from_freed_memory_fails():
    def copy_after_free(driver):
        address = driver.copy_to_device(DATA)
        driver.call_function("cuMemFree_v2", address)
        driver.copy_to_host(address, DATA)

    session = run_on_emulator(None, copy_after_free)
    assert (session.code, session.failed_checks) == (1, ["use-after-free"])


def test_a_fault_invalidates_the_context_as_on_a_gpu(emulated_kernels):
    def upload_after_fault(driver):
        with pytest.raises(DriverError):
            driver.launch_kernel(driver.load_module("faults"), "write_global", DATA, c_int(8))
        driver.copy_to_device(DATA)

    assert run_on_emulator(emulated_kernels, upload_after_fault).code == 700


def test_uninitialized_memory_is_not_zero(emulated_kernels, run_kernel):
    floats = np.zeros(4, np.float32)
    session = run_on_emulator(
        emulated_kernels,
        lambda driver: driver.copy_to_host(
            driver.call_for_handle("cuMemAlloc_v2", c_size_t(16)), floats
        ),
    )
    assert np.isnan(session.value).all()
    assert np.isnan(run_kernel("read_unwritten_shared", 3, floats).value[0][0])


def test_an_unsupported_instruction_is_not_run(run_kernel):
    session = run_kernel("executes_unsupported", 1)
    assert (session.code, session.trace_verdict.outcome) == (801, TraceOutcome.NOT_RUN)
    assert "pmevent" in session.trace_verdict.reason
    assert "launch" not in session.event_kinds


def test_unbounded_recursion_overflows_the_stack(run_kernel):
    session = run_kernel("recurses", 10_000_000)
    assert (session.code, session.failed_checks) == (714, ["stack-overflow"])


@pytest.mark.parametrize("kernel", ["prints", "checks"])
def test_an_unexecuted_error_path_emits_no_fault_event(run_kernel, kernel):
    assert run_kernel(kernel, 0).event_kinds == ["image", "launch"]


def test_a_missing_driver_call_is_not_run(emulated_kernels):
    session = run_on_emulator(
        emulated_kernels, lambda driver: driver.call_for_handle("cuImportExternalMemory", 0)
    )
    assert (session.code, session.trace_verdict.outcome) == (801, TraceOutcome.NOT_RUN)
    assert "the driver call cuImportExternalMemory" in session.trace_verdict.reason


def test_an_unsupported_call_does_not_mask_a_fault(emulated_kernels):
    def fault_after_unsupported_call(driver):
        driver.library.cuImportExternalMemory(None, 0)
        driver.launch_kernel(driver.load_module("faults"), "write_global", DATA, c_int(8))

    session = run_on_emulator(emulated_kernels, fault_after_unsupported_call)
    assert session.event_kinds == ["unsupported", "image", "fault", "launch"]
    assert session.trace_verdict.outcome is TraceOutcome.FAILED


def test_an_unwritable_trace_terminates_the_process(emulated_kernels, tmp_path):
    variables = {"CUDAGATE_EMULATOR_TRACE": str(tmp_path / "absent" / "trace")}
    with pytest.raises(AssertionError, match="crashed"):
        run_on_emulator(
            emulated_kernels, lambda driver: driver.load_module("faults").value, env=variables
        )
