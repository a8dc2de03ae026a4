"""Tags and version ranges that admit a glibc, a Python or a library that lacks a symbol."""

from dataclasses import replace

import pytest

from cudagate.binary.records import Binary, BinaryFormat, DynamicLinkInfo, Import
from support.fixtures.inventories import (
    get_severities,
    make_binary,
    make_conda_inventory,
    make_wheel_inventory,
)

MODULE_INITS = frozenset({"PyInit_ops"})


@pytest.mark.parametrize(
    ("symbol", "needed", "tag", "expected_severities"),
    [
        ("shm_open", [], "manylinux_2_28", ["error"]),
        ("timer_create", [], "manylinux2014", ["error"]),
        ("shm_open", ["librt.so.1"], "manylinux_2_28", []),
        ("shm_open", [], "manylinux_2_34", []),
        ("shm_open", ["libcudart.so.12"], "manylinux_2_28", []),
        ("shm_open", ["libother.so"], "manylinux_2_28", ["warning"]),
        ("pthread_create", [], "manylinux_2_28", []),
        ("gettid", [], "manylinux_2_28", ["error"]),
        ("gettid", [], "manylinux_2_31", []),
    ],
)
def test_an_unversioned_symbol_is_judged_by_the_glibc_of_the_tag(
    symbol, needed, tag, expected_severities
):
    binary = make_binary(needed=("libc.so.6", *needed), imports=(Import(symbol),))
    inventory = make_wheel_inventory(binary, tag=f"py3-none-{tag}_x86_64")
    assert get_severities(inventory, "glibc") == expected_severities


@pytest.mark.parametrize(
    ("dll", "tag", "expected_severities"),
    [
        ("python312.dll", "cp312-abi3", ["error"]),
        ("python3.dll", "cp312-abi3", []),
        ("python312.dll", "cp312-cp312", []),
    ],
)
def test_a_windows_abi3_module_must_import_the_unversioned_dll(dll, tag, expected_severities):
    link_info = DynamicLinkInfo(needed=(dll,), python_inits=MODULE_INITS)
    module = Binary("ops.pyd", BinaryFormat.PE, windows=link_info)
    inventory = make_wheel_inventory(module, tag=f"{tag}-win_amd64")
    assert get_severities(inventory, "python-abi") == expected_severities


@pytest.mark.parametrize(
    ("symbol", "requires_python", "expected_severities"),
    [
        ("PyDict_GetItemRef", None, ["error"]),
        ("PyDict_GetItemRef", ">=3.13", []),
        ("PyObject_GetBuffer", None, ["warning"]),
    ],
)
def test_an_abi3_symbol_must_exist_in_the_oldest_python(
    symbol, requires_python, expected_severities
):
    module = make_binary(
        path="ops.abi3.so", python_inits=MODULE_INITS, python_imports=frozenset({symbol})
    )
    inventory = make_wheel_inventory(module, tag="cp39-abi3-linux_x86_64")
    inventory = replace(inventory, wheel=replace(inventory.wheel, requires_python=requires_python))
    assert get_severities(inventory, "python-abi") == expected_severities


@pytest.mark.parametrize(("abi", "expected_severities"), [("none", ["error"]), ("cp27mu", [])])
def test_a_python_2_wheel_must_declare_its_unicode_width(abi, expected_severities):
    module = make_binary(
        path="ops.so",
        python_inits=frozenset({"initops"}),
        python_imports=frozenset({"PyUnicodeUCS4_Decode"}),
    )
    inventory = make_wheel_inventory(module, tag=f"cp27-{abi}-linux_x86_64")
    assert get_severities(inventory, "python-abi") == expected_severities


def make_importer(symbol, soname):
    return make_binary(needed=(soname,), imports=(Import(symbol, soname, soname),))


@pytest.mark.parametrize(
    ("symbol", "soname", "requirement", "has_warning"),
    [
        ("__nvJitLinkCreate_12_4", "libnvJitLink.so.12", "nvidia-nvjitlink-cu12", True),
        ("__nvJitLinkCreate_12_4", "libnvJitLink.so.12", "nvidia-nvjitlink-cu12>=12.4.99", False),
        ("__nvJitLinkCreate_12_0", "libnvJitLink.so.12", "nvidia-nvjitlink-cu12", False),
        ("cudaFuncGetName", "libcudart.so.12", "nvidia-cuda-runtime-cu12>=12.1", True),
        ("cudaFuncGetName", "libcudart.so.13", "nvidia-cuda-runtime", False),
        ("cudaMalloc", "libcudart.so.12", "nvidia-cuda-runtime-cu12", False),
    ],
)
def test_a_range_must_exclude_releases_that_lack_a_symbol(symbol, soname, requirement, has_warning):
    inventory = make_wheel_inventory(make_importer(symbol, soname), requires=[requirement])
    assert get_severities(inventory, "requirements") == ["warning"] * has_warning


def test_cuda_version_bounds_the_runtime_of_a_conda_package():
    binary = make_importer("cudaFuncGetName", "libcudart.so.12")
    inventory = make_conda_inventory(binary, depends=("cuda-cudart", "cuda-version >=12.9,<13"))
    assert get_severities(inventory, "requirements") == []
