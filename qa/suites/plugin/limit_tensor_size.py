"""A pytest plugin that skips a test as soon as it uses a CUDA tensor above a size limit."""

import gc
from importlib import import_module

import pytest

MAX_ELEMENT_COUNT = 2**23


def pytest_configure() -> None:
    host_ops = import_module("cudagate_torch").HostOps
    original_create_view = host_ops.create_view

    def create_view(self: object, tensor: object) -> object:
        if tensor.numel() > MAX_ELEMENT_COUNT:  # type: ignore[attr-defined]
            pytest.skip(f"too large: a tensor has over {MAX_ELEMENT_COUNT:,} elements")
        return original_create_view(self, tensor)

    host_ops.create_view = create_view


def pytest_runtest_setup() -> None:
    """Free the tensors to which the traceback of a skipped test refers."""
    torch = import_module("torch")
    free_size, total_size = torch.cuda.mem_get_info()
    if total_size - free_size > MAX_ELEMENT_COUNT:
        gc.collect()
