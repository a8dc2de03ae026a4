"""The program of test_triton.py: it launches Triton kernels without torch, and prints JSON."""

import ctypes
import json
import os

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

driver = ctypes.CDLL("libcuda.so.1")


class DeviceArray:
    def __init__(self, shape, dtype, values=None):
        self.host, self.dtype = np.empty(shape, dtype), np.dtype(dtype)
        self.address, self.size = ctypes.c_uint64(), ctypes.c_size_t(self.host.nbytes)
        assert driver.cuMemAlloc_v2(ctypes.byref(self.address), self.size) == 0
        if values is not None:
            self.host[...] = values
            assert driver.cuMemcpyHtoD_v2(self.address, self.host.ctypes, self.size) == 0

    def data_ptr(self):
        return self.address.value

    def copy_to_host(self):
        assert driver.cuMemcpyDtoH_v2(self.host.ctypes, self.address, self.size) == 0
        return self.host


@triton.jit
def normalize_rows(source, output, totals, column_count, block_size: tl.constexpr):
    columns = tl.arange(0, block_size)
    offsets, mask = tl.program_id(0) * column_count + columns, columns < column_count
    values = tl.load(source + offsets, mask)
    total = tl.sum(tl.where(mask, values, 0))
    tl.store(output + offsets, values / total, mask)
    tl.atomic_add(totals, total)


@triton.jit
def scale_in_place(values, block_size: tl.constexpr):
    """With 4 warps, replicas load after the owners store, or round the sum differently."""
    offsets = tl.arange(0, block_size)
    row = tl.load(values + offsets)
    tl.store(values + offsets, libdevice.tanh(row) / tl.sum(row * row))


@triton.autotune(
    [
        triton.Config({"step": 128}, num_stages=13),  # needs too much shared memory
        triton.Config({"step": 128}, num_stages=4),  # needs over 48 KiB
        triton.Config({"step": 16}, num_stages=2),
    ],
    key=[],
    cache_results=True,
)
@triton.jit
def multiply_matrices(left, right, output, depth, step: tl.constexpr):
    rows, columns, steps = tl.arange(0, 64), tl.arange(0, 16), tl.arange(0, step)
    sums = tl.zeros((64, 16), tl.float32)
    for start in range(0, depth, step):
        left_tile = tl.load(left + rows[:, None] * depth + start + steps[None, :])
        right_tile = tl.load(right + (start + steps[:, None]) * 16 + columns[None, :])
        sums = tl.dot(left_tile, right_tile, sums)
    tl.store(output + rows[:, None] * 16 + columns[None, :], sums)


@triton.jit
def add_tile(source, output):
    output.atomic_add([0, 0], source.load([0, 0]))


@triton.jit
def sum_without_atomic(source, total):
    value = tl.sum(tl.load(source + tl.arange(0, 8)))
    tl.store(total, tl.load(total) + value)  # data-race


@triton.jit
def broadcast_without_barrier(counter, output):
    value = tl.load(counter)  # data-race
    tl.store(output + tl.arange(0, 128), value)
    tl.store(counter, value + 1)  # data-race


@triton.jit
def sum_uninitialized(source, total):
    tl.store(total, tl.sum(tl.load(source + tl.arange(0, 8))))  # uninitialized-read


@triton.jit
def fill_without_mask(output):
    tl.store(output + tl.arange(0, 128), 1.0)  # out-of-bounds


def main():
    triton.runtime.driver.active.set_current_device(0)
    generator, results = np.random.default_rng(0), {}

    source = DeviceArray((3, 200), np.float32, generator.integers(1, 9, (3, 200)))
    output, total = DeviceArray((3, 200), np.float32), DeviceArray(1, np.float32, 0)
    normalize_rows[(3,)](source, output, total, 200, 256)
    expected = source.host / source.host.sum(1, keepdims=True)
    results["row_error"] = float(abs(output.copy_to_host() - expected).max())
    results["total_error"] = float(total.copy_to_host()[0] - source.host.sum())

    for block_size in 16, 128:
        scale_in_place[(1,)](output, block_size)

    # As for a kernel from Triton's disk cache, the emulator no longer observes ptxas.
    del os.environ["LD_PRELOAD"]
    left = DeviceArray((64, 256), np.float16, generator.integers(-4, 5, (64, 256)))
    right = DeviceArray((256, 16), np.float16, generator.integers(-4, 5, (256, 16)))
    product = DeviceArray((64, 16), np.float32)
    multiply_matrices[(1,)](left, right, product, 256)
    results["product_error"] = float(abs(product.copy_to_host() - left.host @ right.host).max())
    results["stage_count"] = multiply_matrices.best_config.num_stages
    doubled = DeviceArray((64, 16), np.float32, 0)
    descriptors = (
        TensorDescriptor(array, [64, 16], [16, 1], [64, 16]) for array in (product, doubled)
    )
    add_tile[(2,)](*descriptors)
    results["tile_error"] = float(abs(doubled.copy_to_host() - 2 * product.host).max())
    print(json.dumps(results))

    sum_without_atomic[(2,)](source, total)
    broadcast_without_barrier[(1,)](total, output)
    sum_uninitialized[(1,)](DeviceArray(8, np.float32), total)
    fill_without_mask[(1,)](DeviceArray(100, np.float32))


main()
