"""Compare the results of complete nvcc-compiled kernels (optimized and -G) with NumPy."""

import ctypes
import struct
from ctypes import c_int

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.fixtures.emulator_driver import launch_on_emulator, run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.fixture(params=["optimised", "debug"])
def run_kernel(request, emulated_kernels):
    def launch_kernel(kernel, *arguments, **launch_dimensions):
        session = launch_on_emulator(
            emulated_kernels, request.param, kernel, *arguments, **launch_dimensions
        )
        kinds = [kind for kind in session.event_kinds if kind != "unchecked"]  # register limits
        assert kinds == ["image", "launch"], session.trace_verdict.reason
        return session.value

    return launch_kernel


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def make_int_array(*shape):
    return np.zeros(shape, np.int32)


def test_every_thread_of_a_three_dimensional_grid_runs_once(run_kernel):
    (out,) = run_kernel("coordinates", make_int_array(24, 1024), grid=(2, 3, 4), block=(16, 8, 8))
    assert_array_equal(out, np.arange(24)[:, None] * 1000 + np.arange(1024))


def test_shared_tiles_and_barriers_multiply_matrices(run_kernel, rng):
    a, b = rng.random((2, 24, 24), np.float32)
    *_, c = run_kernel(
        "matrix_product", a, b, np.zeros_like(a), c_int(24), grid=(3, 3), block=(8, 8)
    )
    assert_allclose(c, a @ b, rtol=1e-5)


def test_a_barrier_does_not_wait_for_exited_threads(run_kernel):
    (data,) = run_kernel(
        "reverse_some", np.arange(50, dtype=np.int32), c_int(50), block=64, shared=200
    )
    assert_array_equal(data, np.arange(50)[::-1])


def test_atomics_on_shared_and_global_memory(run_kernel, rng):
    values = rng.integers(0, 250, 600, np.uint8)
    outputs = make_int_array(16), np.zeros(1, np.float32), make_int_array(1)
    _, bins, total, maximum = run_kernel("histogram", values, *outputs, grid=6, block=100)
    assert_array_equal(bins, np.bincount(values % 16))
    assert (total[0], maximum[0]) == (values.sum(), values.max())


def test_a_kernel_with_a_spin_lock_terminates(run_kernel):
    assert run_kernel("count_under_lock", make_int_array(2), grid=2, block=40)[0].tolist() == [
        0,
        80,
    ]


def test_shuffles_and_votes(run_kernel, rng):
    values = rng.integers(0, 1000, (2, 32), np.int32)
    out = run_kernel("warp_steps", values, np.zeros((2, 32, 7), np.uint32), block=64)[1]
    lane = np.arange(32)
    assert_array_equal(out[..., 0], values[:, np.where(lane + 3 < 32, lane + 3, lane)])
    assert_array_equal(out[..., 1], values[:, np.where(lane % 8 >= 2, lane - 2, lane)])
    assert_array_equal(out[..., 2], values[:, lane ^ 5])
    assert_array_equal(out[..., 3], values[:, lane // 16 * 16 + 1])
    assert_array_equal(out[:, 9, 4], (values & 1) @ 2**lane)
    assert_array_equal(out[..., 5], (values & 1).sum())
    assert_array_equal(out[..., 6], (values[:, :, None] & 3 == values[:, None, :] & 3) @ 2**lane)


@pytest.mark.parametrize("fatbin", ["optimised", "debug"])
def test_code_that_relies_on_lockstep_is_a_race_on_sm_75(emulated_kernels, fatbin, rng):
    values = rng.integers(0, 1000, 64, np.int32)
    session = launch_on_emulator(emulated_kernels, fatbin, "lockstep_sum", values, block=64)
    assert (session.value[0][0], set(session.failed_checks)) == (values.sum(), {"data-race"})


def test_recursion_and_pointers_to_local_arrays(run_kernel):
    (out,) = run_kernel("calls", make_int_array(10), c_int(10), block=10)
    assert (-out).tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


def test_math_library_functions_match_numpy(run_kernel):
    x = np.array([0.001, 0.5, 1, 3, 100, 2e5, 7e6], np.float32)  # the last two take the slow path
    out = run_kernel("math_library", x, np.zeros((7, 6)), block=7)[1].T
    x_float64 = x.astype(np.float64)
    assert_allclose(
        out[:4],
        [np.sin(x_float64), np.exp(-x_float64 / 1e5), np.log(x_float64), x_float64**-0.5],
        1e-5,
    )
    assert_allclose(out[4:], [np.cos(x_float64), x_float64**0.3], rtol=1e-14)


@pytest.mark.parametrize("fatbin", ["optimised", "debug"])
def test_structs_vectors_and_module_variables_with_packed_arguments(emulated_kernels, fatbin):
    data = np.arange(12, dtype=np.float32).reshape(3, 4)

    def launch_with_packed_arguments(driver):
        module = driver.call_for_handle(
            "cuModuleLoad", bytes(emulated_kernels / f"{fatbin}.fatbin")
        )
        function = driver.call_for_handle("cuModuleGetFunction", module, b"structs_and_globals")
        address = driver.copy_to_device(data)
        packed_arguments = struct.pack("<b7x b7xd3i4x Q", 1, -1, 2.5, 10, 20, 30, address.value)
        buffer, size = (
            ctypes.create_string_buffer(packed_arguments),
            ctypes.c_size_t(len(packed_arguments)),
        )
        extra_options = (ctypes.c_void_p * 5)(
            1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0
        )
        driver.call_function(
            "cuLaunchKernel", function, 1, 1, 1, 3, 1, 1, 0, None, None, extra_options
        )
        counter = driver.call_for_handle("cuModuleGetGlobal_v2", None, module, b"launches")
        return driver.copy_to_host(address, data), driver.copy_to_host(counter, make_int_array(1))

    out, launch_count = run_on_emulator(emulated_kernels, launch_with_packed_arguments).value
    x, y, z, w = data.T
    assert_array_equal(out.T, [w * [0.5, -2, 8], z * 2.5, y + np.array([11, 21, 31]), -x])
    assert launch_count[0] == 43
