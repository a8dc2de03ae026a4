"""Clusters, tensor copies and `wgmma`, with the mistakes that each invites."""

import ctypes
from ctypes import c_int, c_uint32, c_uint64
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.fixtures.emulator_driver import compile_fatbin, prepare_emulator, run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels/hopper.cu"
NO_FAULT, NO_FIRST_WAIT, NO_LAST_WAIT, WRONG_SIZE = map(c_int, range(4))
DATA_TYPES = {"int32": 3, "float16": 6, "float32": 7}  # CUtensorMapDataType
SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes that it spans


@dataclass
class TensorMap:
    """A kernel argument. `box` is rows by columns, and `column_count` may omit padding."""

    array: np.ndarray
    box: tuple
    span: int = 16
    column_count: int = 0
    row_step: int = 1
    fills_with_nan: bool = False

    def encode(self, driver, address):
        buffer = ctypes.create_string_buffer(192)
        encoded = (ctypes.c_char * 128).from_buffer(buffer, -ctypes.addressof(buffer) % 64)
        sizes = (c_uint64 * 2)(self.column_count or self.array.shape[1], len(self.array))
        driver.call_function(
            "cuTensorMapEncodeTiled",
            *(encoded, DATA_TYPES[self.array.dtype.name], 2, address, sizes),
            *((c_uint64 * 1)(self.array.strides[0]), (c_uint32 * 2)(*self.box[::-1])),
            *((c_uint32 * 2)(1, self.row_step), 0, SWIZZLES[self.span], 0, self.fills_with_nan),
        )
        return encoded


@pytest.fixture(scope="module")
def run_kernel():
    """The session's value has the final contents of the arrays, and then of the tensors."""

    def compile_kernels(directory):
        flags = "-gencode", "arch=compute_90a,code=compute_90a"
        compile_fatbin(SOURCE, directory / "hopper.fatbin", *flags)

    directory = prepare_emulator("hopper", compile_kernels)

    def run(kernel, *arguments, **dimensions):
        def launch(driver):
            values, tensors = list(arguments), []
            for index, argument in enumerate(arguments):
                if isinstance(argument, TensorMap):
                    tensors.append((driver.copy_to_device(argument.array), argument.array))
                    values[index] = argument.encode(driver, tensors[-1][0])
            arrays = driver.launch_kernel(
                driver.load_module("hopper"), kernel, *values, **dimensions
            )
            return arrays + [driver.copy_to_host(*tensor) for tensor in tensors]

        return run_on_emulator(directory, launch, gpu="sm_90")

    return run


def get_outputs(session):
    assert (session.code, session.failed_checks) == (0, []), session.trace_verdict.reason
    return session.value


def make_sequence(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def test_cluster_registers_describe_a_two_dimensional_cluster(run_kernel):
    (output,) = get_outputs(run_kernel("report_cluster", make_sequence(4, 6, 6), grid=(6, 4)))
    for y, x in np.ndindex(4, 6):
        assert output[y, x].tolist() == [y % 2 * 2 + x % 2, 4, y // 2 * 3 + x // 2, 6, 3, 1]


def test_a_grid_must_be_a_multiple_of_the_cluster(run_kernel):
    session = run_kernel("report_cluster", make_sequence(36), grid=(3, 2))
    assert (session.code, session.failed_checks) == (912, ["launch-resources"])


def test_blocks_read_and_update_the_shared_memory_of_others(run_kernel):
    data, dimensions = make_sequence(4, 64), {"grid": 4, "block": 64}
    (output,) = get_outputs(run_kernel("read_first_block", data, NO_FAULT, **dimensions))
    assert_array_equal(output, data[[0, 0, 2, 2], ::-1])
    session = run_kernel("add_in_last_block", make_sequence(1), NO_FAULT, **dimensions)
    assert get_outputs(session)[0][0] == 256


@pytest.mark.parametrize(
    ("kernel", "fault", "check"),
    [
        ("read_first_block", NO_FIRST_WAIT, "data-race"),
        ("read_first_block", NO_LAST_WAIT, "use-after-free"),
        ("add_in_last_block", NO_LAST_WAIT, "data-race"),
    ],
)
def test_a_missing_cluster_barrier_is_reported(run_kernel, kernel, fault, check):
    session = run_kernel(kernel, make_sequence(4, 64), fault, grid=4, block=64)
    assert set(session.failed_checks) == {check}


def test_a_multicast_and_asynchronous_stores_signal_other_blocks(run_kernel):
    data = make_sequence(32)
    session = run_kernel("multicast", data, np.zeros((4, 32), np.int32), grid=4, block=32)
    assert_array_equal(get_outputs(session)[1], np.tile(data, (4, 1)))
    session = run_kernel("send_to_peer", np.zeros((2, 32), np.int32), grid=2, block=32)
    assert_array_equal(get_outputs(session)[0], make_sequence(2, 32)[::-1])


def dump_box(run_kernel, tensor_map, x, y, fault=NO_FAULT):
    output = np.zeros((8, tensor_map.box[1]), np.int32)
    scalars = map(c_int, (x, y, output.nbytes))
    return run_kernel("dump_box", tensor_map, output, *scalars, fault, block=64)


@pytest.mark.parametrize(("x", "y"), [(4, 2), (-4, -3), (12, 15)])
def test_a_box_is_zero_outside_its_tensor(run_kernel, x, y):
    tensor = make_sequence(20, 20)
    session = dump_box(run_kernel, TensorMap(tensor, (8, 8), column_count=18), x, y)
    expected = np.pad(tensor[:, :18], 8)[y + 8 : y + 16, x + 8 : x + 16]
    assert_array_equal(get_outputs(session)[0] - 1, expected)


def test_a_box_can_skip_rows_and_be_filled_with_nan(run_kernel):
    tensor = make_sequence(12, 8).astype(np.float32)
    tensor_map = TensorMap(tensor, (16, 8), row_step=2, fills_with_nan=True)
    output = (get_outputs(dump_box(run_kernel, tensor_map, 0, 0))[0] - 1).view(np.float32)
    assert_array_equal(output[:6], tensor[::2])
    assert np.isnan(output[6:]).all()


@pytest.mark.parametrize(
    ("span", "last_row_order"), [(32, [1, 0]), (64, [3, 2, 1, 0]), (128, [7, 6, 5, 4, 3, 2, 1, 0])]
)
def test_a_swizzle_permutes_the_units_of_each_row(run_kernel, span, last_row_order):
    tensor = make_sequence(8, span // 4)
    session = dump_box(run_kernel, TensorMap(tensor, tensor.shape, span), 0, 0)
    output, units = (get_outputs(session)[0] - 1).reshape(8, -1, 4), tensor.reshape(8, -1, 4)
    assert_array_equal(output[0], units[0])
    assert_array_equal(output[7], units[7, last_row_order])


@pytest.mark.parametrize(
    ("x", "fault", "check"),
    [
        (0, NO_FIRST_WAIT, "uninitialized-read"),
        (0, WRONG_SIZE, "invalid-sync"),
        (1, NO_FAULT, "misaligned"),
    ],
)
def test_a_faulty_tensor_load_is_reported(run_kernel, x, fault, check):
    session = dump_box(run_kernel, TensorMap(make_sequence(8, 8), (8, 8)), x, 0, fault)
    assert session.failed_checks == [check]


def test_a_tensor_that_exceeds_its_allocation_is_reported(run_kernel):
    tensor_map = TensorMap(make_sequence(8, 8), (8, 8), column_count=12)
    assert dump_box(run_kernel, tensor_map, 4, 0).failed_checks == ["out-of-bounds"]


@pytest.mark.parametrize("box", [(8, 2), (257, 8)])
def test_an_invalid_box_is_not_encoded(run_kernel, box):
    assert dump_box(run_kernel, TensorMap(make_sequence(8, 8), box), 0, 0).code == 1


def test_a_box_is_stored_and_reduced_only_inside_its_tensor(run_kernel):
    expected = np.full((10, 12), -1, np.int32)
    arguments = TensorMap(expected.copy(), (8, 8), column_count=10), c_int(4), c_int(5)
    expected[5:, 4:10] = 2 * make_sequence(8, 8)[:5, :6] + 100
    session = run_kernel("store_box_twice", *arguments, NO_FAULT, block=64)
    assert_array_equal(get_outputs(session)[0], expected)
    session = run_kernel("store_box_twice", *arguments, NO_FIRST_WAIT, block=64)
    assert session.failed_checks == ["data-race"]


def test_a_kernel_can_modify_a_tensor_map(run_kernel):
    tensor_map, data = TensorMap(np.zeros((8, 8), np.int32), (8, 8)), make_sequence(3, 8)
    arguments = tensor_map, make_sequence(32), data, make_sequence(8, 8)
    output = get_outputs(run_kernel("replace_fields", *arguments, block=32))[2]
    assert_array_equal(output, np.pad(data, ((0, 5), (0, 0))))


def multiply(run_kernel, kernel, span, fault):
    a, b = (np.random.default_rng(rows).integers(-9, 9, (rows, 16)) for rows in (64, 16))
    maps = (TensorMap(m.astype(np.float16), (len(m), span // 2), span) for m in (a, b))
    output = np.zeros((64, 16), np.float32)
    return a, b, run_kernel(kernel, *maps, output, c_int(span), fault, block=128)


@pytest.mark.parametrize("span", [32, 64, 128])
def test_wgmma_multiplies_swizzled_static_arrays(run_kernel, span):
    a, b, session = multiply(run_kernel, "multiply_plain", span, NO_FAULT)
    assert_array_equal(get_outputs(session)[0], a @ b.T)
    a, b, session = multiply(run_kernel, "multiply_transposed", span, NO_FAULT)
    assert_array_equal(get_outputs(session)[0], -a @ b)


def test_a_write_to_an_operand_before_the_wait_is_a_race(run_kernel):
    *_, session = multiply(run_kernel, "multiply_plain", 128, NO_LAST_WAIT)
    assert session.failed_checks == ["data-race"]


def test_the_gpu_has_a_multiprocessor_for_each_block_of_the_largest_cluster(tmp_path):
    def get_multiprocessor_count(driver):
        return driver.call_for_handle("cuDeviceGetAttribute", 16, 0).value

    assert run_on_emulator(tmp_path, get_multiprocessor_count, gpu="sm_90").value >= 16
