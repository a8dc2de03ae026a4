"""Time torchvision's roi_align on the CPU and its kernel on the emulator, and print JSON.

roi_align.py runs this with a Python that has torch. Arguments: fatbin path, kernel name and number
of rounds.
"""

import ctypes
import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

BOXES, CHANNELS, SIDE, BINS, SAMPLES, SCALE = 50, 256, 50, 7, 2, 1 / 16
OUTPUTS = BOXES * CHANNELS * BINS * BINS
BLOCK = 512  # as torchvision launches it


class Driver:
    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", 0))

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            sys.exit(f"{name} gave error {code}")

    def get(self, name: str, *arguments: object) -> c_uint64:
        value = c_uint64()
        self.call(name, ctypes.byref(value), *arguments)
        return value

    def copy_to_device(self, tensor: Any) -> c_uint64:
        address = self.get("cuMemAlloc_v2", c_size_t(tensor.nbytes))
        self.call("cuMemcpyHtoD_v2", address, c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes))
        return address


def measure_cpu_seconds(workload: Callable[[], object]) -> float:
    start_time = time.process_time()
    workload()
    return time.process_time() - start_time


def main(fatbin: str, kernel: str, rounds: str) -> None:
    torch, ops = importlib.import_module("torch"), importlib.import_module("torchvision.ops")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    features = torch.rand(1, CHANNELS, SIDE, SIDE)
    corners = (torch.rand(BOXES, 2, 2) * SIDE / SCALE).sort(dim=1).values.reshape(BOXES, 4)
    boxes = torch.cat([torch.zeros(BOXES, 1), corners], dim=1)

    def run_on_cpu() -> Any:
        return ops.roi_align(features, boxes, BINS, SCALE, SAMPLES)

    driver, expected = Driver(), run_on_cpu()
    module = driver.get("cuModuleLoad", os.fsencode(fatbin))
    function = driver.get("cuModuleGetFunction", module, kernel.encode())
    output = driver.copy_to_device(torch.zeros_like(expected))
    sizes = map(c_int, (CHANNELS, SIDE, SIDE, BINS, BINS, SAMPLES))
    values: list[Any] = [c_int(OUTPUTS), driver.copy_to_device(features), c_float(SCALE), *sizes]
    values += c_bool(False), driver.copy_to_device(boxes), output
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))

    def run_on_emulator() -> None:
        dimensions = math.ceil(OUTPUTS / BLOCK), 1, 1, BLOCK, 1, 1
        driver.call("cuLaunchKernel", function, *dimensions, 0, None, pointers, None)
        driver.call("cuCtxSynchronize")

    run_on_emulator()  # this launch also compiles the kernel
    actual = torch.empty_like(expected)
    driver.call("cuMemcpyDtoH_v2", c_void_p(actual.data_ptr()), output, c_size_t(actual.nbytes))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    workloads = run_on_cpu, run_on_emulator
    print(
        json.dumps(
            [[measure_cpu_seconds(workload) for workload in workloads] for _ in range(int(rounds))]
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
