"""Query the CUDA driver for its GPUs and print the result as one JSON line.

This runs in a separate process because loading a broken driver can crash or hang.
"""

import ctypes
import json
import os
import re
import sys

MYPY = False
if MYPY:
    from typing import Any

# Device files that a real driver keeps open on desktop Linux, Jetson or WSL.
KERNEL_DEVICE_PATTERN = re.compile(r"/dev/(nvidia|nvhost|nvgpu|nvmap|dxg)")
MAPPING_PATTERN = re.compile(r"^(\w+)-(\w+) [^/\n]*(/.*)$", re.M)
EMULATOR_SYMBOL = "cudagate_emulator"
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class DriverError(Exception):
    pass


def call_driver(driver, function_name, *arguments):
    # type: (ctypes.CDLL, str, *Any) -> None
    error_code = getattr(driver, function_name)(*arguments)
    if error_code:
        raise DriverError("%s returned error %d" % (function_name, error_code))


def query_integer(driver, function_name, *arguments):
    # type: (ctypes.CDLL, str, *Any) -> int
    result = ctypes.c_int()
    call_driver(driver, function_name, ctypes.byref(result), *arguments)
    return result.value


def describe_gpu(driver, index):
    # type: (ctypes.CDLL, int) -> dict[str, Any]
    device = query_integer(driver, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    call_driver(driver, "cuDeviceGetName", name, len(name), device)
    major = query_integer(driver, "cuDeviceGetAttribute", CAPABILITY_MAJOR, device)
    minor = query_integer(driver, "cuDeviceGetAttribute", CAPABILITY_MINOR, device)
    return {
        "index": index,
        "name": name.value.decode("utf-8", "replace"),
        "arch": "sm_%d%d" % (major, minor),
    }


def read_text(path):
    # type: (str) -> str
    try:
        with open(path, "rb") as stream:
            return stream.read().decode("utf-8", "replace")
    except EnvironmentError:
        return ""


def find_driver_path(driver):
    # type: (ctypes.CDLL) -> str
    """Return the path of the library that defines cuInit. WSL 2's libcuda.so.1 loads another."""
    address = ctypes.cast(getattr(driver, "cuInit", 0), ctypes.c_void_p).value or 0
    for match in MAPPING_PATTERN.finditer(read_text("/proc/self/maps")):
        if int(match.group(1), 16) <= address < int(match.group(2), 16):
            return match.group(3)
    return ""


def list_loaded_libcuda_paths():
    # type: () -> list[str]
    paths = re.findall(r" (/.*/libcuda\.so[.0-9]*)$", read_text("/proc/self/maps"), re.M)
    return sorted(set(paths))


def has_kernel_device():
    # type: () -> bool
    paths = ("/proc/self/fd/" + name for name in os.listdir("/proc/self/fd"))
    return any(KERNEL_DEVICE_PATTERN.match(os.path.realpath(path)) for path in paths)


def get_driver_version(library):
    # type: (str) -> str | None
    """Return the driver version, such as 470.57.02, from the name of `library` or /proc.

    The driver API does not expose this version.
    """
    match = re.search(r"\.so\.(\d{3,}(\.\d+)+)$", library) or re.search(
        r" (\d{3,}(\.\d+)+) ", read_text("/proc/driver/nvidia/version")
    )
    return match.group(1) if match else None


def probe_driver():
    # type: () -> dict[str, Any]
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"gpus": [], "problem": "no CUDA driver: %s" % error}
    library = find_driver_path(driver)
    result = {"gpus": [], "library": library}  # type: dict[str, Any]
    result["emulator"] = hasattr(driver, EMULATOR_SYMBOL)
    try:
        call_driver(driver, "cuInit", 0)
        result["cuda"] = query_integer(driver, "cuDriverGetVersion")
        gpu_count = query_integer(driver, "cuDeviceGetCount")
        result["gpus"] = [describe_gpu(driver, index) for index in range(gpu_count)]
    except (DriverError, AttributeError) as error:
        result["problem"] = "the CUDA driver does not work: %s" % error
    result["libraries"] = list_loaded_libcuda_paths()
    result["kernel_device"] = has_kernel_device()
    result["driver"] = get_driver_version(library) if result["kernel_device"] else None
    return result


if __name__ == "__main__":
    sys.stdout.write("\n" + json.dumps(probe_driver()) + "\n")
