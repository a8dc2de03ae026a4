"""Parallel blocks produce the same memory, output and fault as sequential execution."""

from ctypes import c_int

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cudagate.emulator.trace import TraceOutcome
from support.fixtures.emulator_driver import (
    compile_fatbin,
    launch_on_emulator,
    prepare_emulator,
    run_on_emulator,
)
from tests.emulator.conftest import KERNELS

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

BLOCKS, STEPS = 512, 50_000
_GROWTH = pow(1664525, STEPS, 1664524 * 2**32)
INITIAL_VALUES = np.arange(BLOCKS + 1, dtype=np.uint32)


def compute_slow_result(value):
    """Return the result of the kernels' SLOWLY macro for `value`, in closed form."""
    return (_GROWTH * int(value) + (_GROWTH - 1) // 1664524 * 1013904223) % 2**32


@pytest.fixture(scope="module")
def emulator_directory():
    def compile_kernels(directory):
        ptx_flags = "-gencode", "arch=compute_50,code=compute_50"
        compile_fatbin(KERNELS / "blocks.cu", directory / "blocks.fatbin", *ptx_flags)

    return prepare_emulator("blocks", compile_kernels)


@pytest.fixture
def run_kernel(emulator_directory):
    def launch_kernel(kernel, *arguments, grid=BLOCKS):
        return launch_on_emulator(emulator_directory, "blocks", kernel, *arguments, grid=grid)

    return launch_kernel


@pytest.mark.parametrize(
    ("kernel", "dtype", "read_offset", "write_offset"),
    [
        ("own_word", np.uint32, 0, 0),
        ("own_byte", np.uint8, 0, 0),
        ("after_the_last", np.uint32, 0, 1),
        ("before_the_next", np.uint32, 1, 0),
    ],
)
def test_blocks_run_in_order(run_kernel, kernel, dtype, read_offset, write_offset):
    expected = INITIAL_VALUES.astype(dtype)
    for block in range(BLOCKS):
        expected[block + write_offset] = (
            compute_slow_result(expected[block + read_offset]) % 256**expected.itemsize
        )
    assert_array_equal(run_kernel(kernel, INITIAL_VALUES.astype(dtype)).value[0], expected)


def test_atomics_execute_in_block_order(run_kernel):
    values = [compute_slow_result(block) for block in range(BLOCKS)]
    assert run_kernel("takes_a_ticket", INITIAL_VALUES).value[0].tolist() == [BLOCKS, *values]
    (total,) = run_kernel("sums_floats", np.zeros(1, np.float32)).value[0]
    assert total == np.cumsum(values, dtype=np.float32)[-1]


def test_the_fault_of_the_first_faulting_block_is_reported(run_kernel):
    session = run_kernel("own_word", INITIAL_VALUES[:300])
    assert session.code == 700
    assert "block (300,0,0)" in session.trace_verdict.reason


def test_blocks_can_wait_for_a_later_block(run_kernel):
    assert (
        run_kernel("waits_for_the_last", np.zeros(9, np.uint32), grid=8).value[0].tolist()
        == [5] * 9
    )


def test_printf_writes_each_line_once_and_in_order(run_kernel, capfd):
    assert run_kernel("prints_its_number", INITIAL_VALUES).code == 0
    assert capfd.readouterr().out.split() == [str(n) for n in range(BLOCKS // 2, BLOCKS)]


def test_printf_formats_values_and_returns_the_argument_count(emulator_directory, capfd):
    (counts,) = launch_on_emulator(
        emulator_directory, "blocks", "prints_values", np.ones(2, np.int32)
    ).value
    line = "-1     7|ff  |+1.50 1.000000e+10 z -1099511627776 -2 so some 100%"
    assert capfd.readouterr().out == f"{line}\nplain\n"
    assert counts.tolist() == [10, 0]


def test_printf_of_an_unterminated_string_is_out_of_bounds(emulator_directory):
    assert (
        launch_on_emulator(
            emulator_directory, "blocks", "prints_text", np.frombuffer(b"endless", "u1")
        ).code
        == 700
    )


def launch_with_shared_memory(directory, gpu, *, requested_size, launch_size, used_size):
    """Launch `fills_shared`, which has 1 KiB of static shared memory.

    `requested_size`, `launch_size` and `used_size` are bytes of dynamic shared memory.
    """

    def configure_and_launch_kernel(driver):
        module = driver.load_module("blocks")
        if requested_size:
            function = driver.call_for_handle("cuModuleGetFunction", module, b"fills_shared")
            driver.call_function(
                "cuFuncSetAttribute", function, 8, requested_size
            )  # MAX_DYNAMIC_SHARED_SIZE_BYTES
        data = np.zeros(1, np.int32)
        return driver.launch_kernel(
            module, "fills_shared", data, c_int(used_size // 4), shared=launch_size
        )[0][0]

    return run_on_emulator(directory, configure_and_launch_kernel, gpu=gpu)


@pytest.mark.parametrize(
    ("arch", "limit_kib"), [(61, 48), (70, 96), (75, 64), (80, 163), (86, 99), (90, 227), (120, 99)]
)
def test_shared_memory_is_limited_to_the_gpu_maximum(emulator_directory, arch, limit_kib):
    gpu, max_size = f"sm_{arch}", (limit_kib - 1) * 1024
    assert (
        launch_with_shared_memory(
            emulator_directory,
            gpu,
            requested_size=max_size,
            launch_size=max_size,
            used_size=max_size,
        ).value
        == max_size // 4
    )
    assert (
        launch_with_shared_memory(
            emulator_directory,
            gpu,
            requested_size=max_size,
            launch_size=max_size,
            used_size=max_size + 4,
        ).code
        == 700
    )
    assert (
        launch_with_shared_memory(
            emulator_directory, gpu, requested_size=max_size + 1, launch_size=4, used_size=4
        ).code
        == 1
    )


@pytest.mark.parametrize(("requested_size", "launch_size"), [(0, 48 * 1024), (60_000, 60_004)])
def test_a_launch_with_more_shared_memory_than_requested_fails(
    emulator_directory, requested_size, launch_size
):
    session = launch_with_shared_memory(
        emulator_directory,
        "sm_80",
        requested_size=requested_size,
        launch_size=launch_size,
        used_size=4,
    )
    assert (session.code, session.trace_verdict.outcome) == (1, TraceOutcome.FAILED)
    assert "MaxDynamicSharedMemorySize" in session.trace_verdict.reason
