"""ctypes bindings to libcuda.so.1. The library path selects NVIDIA's driver or the emulator."""

import ctypes
from collections.abc import Sequence

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DEFAULT_MAX_SHARED_BYTES = 48 * 1024


class DriverError(Exception):
    """A driver call failed. `code` is its CUresult, or None if the library did not load."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError(str(error)) from None
        self._call_driver("cuInit", 0)
        self._call_driver("cuCtxSetCurrent", self._call_with_output("cuDevicePrimaryCtxRetain", 0))

    def get_device_name(self) -> str:
        buffer = ctypes.create_string_buffer(256)
        self._call_driver("cuDeviceGetName", buffer, len(buffer), 0)
        return buffer.value.decode()

    def get_arch(self) -> int:
        """Return the sm number of the first device, such as 90."""
        major, minor = (
            self._call_with_output("cuDeviceGetAttribute", attribute, 0)
            for attribute in (_MAJOR, _MINOR)
        )
        return major.value * 10 + minor.value

    def get_cuda_version(self) -> int:
        """Return the newest CUDA version that the driver supports, such as 12040."""
        return self._call_with_output("cuDriverGetVersion").value

    def load_module(self, image: bytes) -> ctypes.c_uint64:
        """Load a fatbin or PTX text."""
        return self._call_with_output("cuModuleLoadData", image)

    def unload_module(self, module: ctypes.c_uint64) -> None:
        self._call_driver("cuModuleUnload", module)

    def get_kernel(self, module: ctypes.c_uint64, name: str) -> ctypes.c_uint64:
        return self._call_with_output("cuModuleGetFunction", module, name.encode())

    def launch_kernel(
        self,
        kernel: ctypes.c_uint64,
        arrays: Sequence[bytes],
        *,
        grid: int,
        block: int,
        shared_bytes: int = 0,
    ) -> list[bytes]:
        """Launch kernel(*arrays) and return the resulting contents of `arrays`."""
        addresses = [self._copy_to_device(array) for array in arrays]
        pointers = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
        if shared_bytes > _DEFAULT_MAX_SHARED_BYTES:
            self._call_driver("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED, shared_bytes)
        dimensions = (grid, 1, 1, block, 1, 1)
        self._call_driver("cuLaunchKernel", kernel, *dimensions, shared_bytes, None, pointers, None)
        self._call_driver("cuCtxSynchronize")
        return list(map(self._copy_to_host_and_free, addresses, map(len, arrays)))

    def _copy_to_device(self, array: bytes) -> ctypes.c_uint64:
        if not array:  # cuMemAlloc rejects 0 bytes
            return ctypes.c_uint64()
        size = ctypes.c_size_t(len(array))
        address = self._call_with_output("cuMemAlloc_v2", size)
        self._call_driver("cuMemcpyHtoD_v2", address, array, size)
        return address

    def _copy_to_host_and_free(self, address: ctypes.c_uint64, size: int) -> bytes:
        host_buffer = ctypes.create_string_buffer(size)
        if size:
            self._call_driver("cuMemcpyDtoH_v2", host_buffer, address, ctypes.c_size_t(size))
            self._call_driver("cuMemFree_v2", address)
        return host_buffer.raw

    def _call_driver(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise DriverError(f"{name} returned {code}", code)

    def _call_with_output(self, name: str, *arguments: object) -> ctypes.c_uint64:
        """Call the driver function `name` and return the value written to its first argument."""
        value = ctypes.c_uint64()
        self._call_driver(name, ctypes.byref(value), *arguments)
        return value
