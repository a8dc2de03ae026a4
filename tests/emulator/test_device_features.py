import ctypes
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support.fixtures.emulator_driver import (
    compile_fatbin,
    launch_on_emulator,
    prepare_emulator,
    run_on_emulator,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels/device_features.cu"
PRODUCTS = "half_16_16_16 half_32_8_16 bfloat_8_32_16 tf32_16_16_8 int8_32_8_16 double_8_8_4"


@pytest.fixture(scope="module")
def fatbin_directory():
    def compile_kernels(directory):
        flags = "-w", "-gencode", "arch=compute_90,code=compute_90"
        compile_fatbin(SOURCE, directory / "features.fatbin", *flags)

    return prepare_emulator("device-features", compile_kernels)


@pytest.fixture
def run_kernel(fatbin_directory):
    return partial(launch_on_emulator, fatbin_directory, "features", gpu="sm_90")


@pytest.mark.parametrize("kernel", PRODUCTS.split())
def test_wmma_multiplies_matrices(run_kernel, kernel):
    m, n, k = map(int, kernel.split("_")[1:])
    a, b, c = np.random.default_rng(0).integers(-7, 8, (3, 32, 32)).astype(np.float32)
    expected = c.copy()
    expected[:m, :n] += a[:m, :k] @ b[:n, :k].T
    session = run_kernel(kernel, a, b, c, block=32)
    assert (session.code, session.failed_checks) == (0, [])
    np.testing.assert_array_equal(session.value[2], expected)


@pytest.mark.parametrize("method", ["barrier", "small_copies", "bulk_copy"])
def test_an_mbarrier_orders_accesses_only_if_threads_wait_for_it(run_kernel, method):
    data = np.arange(128, dtype=np.int32)
    synchronized, unsynchronized = (
        run_kernel(f"reverse_with_{method}", data, ctypes.c_int(is_faulty), block=128)
        for is_faulty in (0, 1)
    )
    assert (synchronized.code, synchronized.failed_checks) == (0, [])
    assert synchronized.value[0].tolist() == data[::-1].tolist()
    assert "data-race" in unsynchronized.failed_checks


@pytest.mark.parametrize(
    ("size", "free_count", "allocation_count"), [(64, 1, 32), (1 << 20, 0, 8), (1 << 30, 1, 0)]
)
def test_malloc_succeeds_up_to_the_heap_limit(run_kernel, size, free_count, allocation_count):
    arguments = map(ctypes.c_int, (size, 15, free_count))
    session = run_kernel("use_heap", np.zeros(32, np.int32), *arguments, block=32)
    assert session.failed_checks == []
    assert session.value[0].tolist() == [
        (lane + 1) * (lane < allocation_count) for lane in range(32)
    ]


@pytest.mark.parametrize(
    ("index", "free_count", "check"), [(16, 1, "out-of-bounds"), (0, 2, "use-after-free")]
)
def test_heap_memory_is_checked(run_kernel, index, free_count, check):
    arguments = map(ctypes.c_int, (64, index, free_count))
    assert run_kernel("use_heap", np.zeros(32, np.int32), *arguments).failed_checks == [check]


@pytest.mark.parametrize(("is_faulty", "expected_checks"), [(0, set()), (1, {"data-race"})])
def test_a_cooperative_launch_synchronizes_its_grid(fatbin_directory, is_faulty, expected_checks):
    data = np.arange(128, dtype=np.int32)

    def launch_cooperatively(driver):
        module = driver.load_module("features")
        function = driver.call_for_handle("cuModuleGetFunction", module, b"reverse_across_blocks")
        values = driver.copy_to_device(data), ctypes.c_int(is_faulty)
        pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        dimensions = 2, 1, 1, 64, 1, 1
        driver.call_function("cuLaunchCooperativeKernel", function, *dimensions, 0, None, pointers)
        return driver.copy_to_host(values[0], data).tolist()

    session = run_on_emulator(fatbin_directory, launch_cooperatively, gpu="sm_90")
    assert (session.code, set(session.failed_checks)) == (0, expected_checks)
    assert (session.value == data[::-1].tolist()) == (not is_faulty)
