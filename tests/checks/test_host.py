from dataclasses import replace

import pytest

from cudagate.binary.device_code.kernel_names import (
    demangle_symbol,
    format_short_name,
    get_qualified_name,
)
from cudagate.binary.records import Binary, BinaryFormat
from support.fixtures.inventories import (
    V,
    get_severities,
    make_binary,
    make_cell_target,
    make_conda_inventory,
    make_fatbin_record,
    make_wheel_inventory,
    verify_inventory,
)


@pytest.mark.parametrize(
    ("platform", "symbol_version", "expected"),
    [
        ("manylinux_2_24_x86_64", "GLIBC_2.34", ["error"]),
        ("manylinux_2_24_x86_64", "GLIBC_2.3.4", []),
        ("manylinux2014_x86_64", "GLIBC_2.17", []),
        ("manylinux2010_x86_64", "GLIBC_2.14", ["error"]),
        ("manylinux2014_x86_64", "GLIBCXX_3.4.21", ["warning"]),
        ("manylinux_2_34_x86_64", "GLIBCXX_3.4.29", []),
        ("manylinux_2_34_x86_64", "GLIBCXX_3.4.30", ["warning"]),
        ("manylinux_2_35_x86_64", "GLIBC_ABI_DT_RELR", ["error"]),
        ("manylinux_2_36_x86_64", "GLIBC_ABI_DT_RELR", []),
        ("musllinux_1_2_x86_64", "GLIBC_2.17", ["error"]),
        ("linux_x86_64", "GLIBC_2.34", []),
    ],
)
def test_symbol_versions_are_checked_against_the_platform_tag(platform, symbol_version, expected):
    binary = make_binary(
        needed=("libstdc++.so.6",), symbol_versions={"any": (symbol_version, "GLIBC_PRIVATE")}
    )
    assert (
        get_severities(make_wheel_inventory(binary, tag=f"py3-none-{platform}"), "glibc")
        == expected
    )


@pytest.mark.parametrize(
    ("platform", "expected"), [("manylinux2014_x86_64", ["error"]), ("musllinux_1_2_x86_64", [])]
)
def test_a_musl_library_requires_a_musllinux_tag(platform, expected):
    binary = make_binary(needed=("libc.musl-x86_64.so.1",))
    assert (
        get_severities(make_wheel_inventory(binary, tag=f"py3-none-{platform}"), "glibc")
        == expected
    )


def make_module(name, init="PyInit_m", imports=(), **host_fields):
    return make_binary(
        path=name, python_inits=frozenset([init]), python_imports=frozenset(imports), **host_fields
    )


CP37, CP38 = (f"m.cpython-{abi}-x86_64-linux-gnu.so" for abi in ("37m", "38"))


@pytest.mark.parametrize(
    ("tag", "modules", "is_valid"),
    [
        ("cp37-cp37m", [make_module(CP37)], True),
        ("cp38-cp38", [make_module(CP37)], False),
        ("cp313-cp313t", [make_module("m.cpython-313-x86_64-linux-gnu.so")], False),
        ("py3-none", [make_module(CP37)], False),
        ("py3-none", [make_module(CP37), make_module(CP38)], True),
        ("cp39-cp39", [make_module(CP37), make_module(CP38)], False),
        ("cp37-abi3", [make_module("m.abi3.so")], True),
        ("cp37-abi3", [make_module(CP37)], False),
        ("cp313-cp313t", [make_module("m.abi3.so")], False),
        ("cp313-cp313", [make_module("m.abi3.so")], True),
        ("cp39-cp39", [make_module("m.pypy39-pp73-x86_64-linux-gnu.so")], False),
        ("pp39-pypy39_pp73", [make_module("m.pypy39-pp73-x86_64-linux-gnu.so")], True),
        ("cp39-cp39", [make_module("m.cpython-39-aarch64-linux-gnu.so")], False),
        ("cp310-cp311", [make_module("m.so")], False),
        ("cp311-cp311m", [make_module("m.so")], False),
        ("cp37-cp37", [make_module("m.so")], False),
        ("cp27-cp27mu", [make_module("m.so")], False),
        ("cp27-cp27mu", [make_module("m.so", "initm", ["PyUnicodeUCS4_Decode"])], True),
        ("cp27-cp27m", [make_module("m.so", "initm", ["PyUnicodeUCS4_Decode"])], False),
        ("cp37-cp37m", [make_module("m.so", machine="aarch64")], False),
    ],
)
def test_modules_must_match_the_wheel_abi_tag(tag, modules, is_valid):
    package = make_wheel_inventory(*modules, tag=f"{tag}-linux_x86_64")
    assert set(get_severities(package, "python-abi")) == (set() if is_valid else {"error"})


def test_each_python_of_a_tag_set_requires_its_module():
    package = make_wheel_inventory(make_module(CP37), make_module(CP38))
    for minor_versions, expected in (((7, 8), set()), ((7, 8, 9), {"error"})):
        tags = tuple(f"cp3{minor}-none-linux_x86_64" for minor in minor_versions)
        tagged_package = replace(package, wheel=replace(package.wheel, tags=tags))
        assert set(get_severities(tagged_package, "python-abi")) == expected


def test_a_library_for_ctypes_with_the_suffix_of_another_python_only_warns():
    package = make_wheel_inventory(make_binary(path=CP38), tag="cp39-cp39-linux_x86_64")
    assert get_severities(package, "python-abi") == ["warning"]


@pytest.mark.parametrize(("abi", "expected"), [("cp313", []), ("cp313t", ["error"])])
def test_a_free_threaded_conda_package_rejects_a_gil_module(abi, expected):
    extension = make_module("m.cpython-313-x86_64-linux-gnu.so")
    package = make_conda_inventory(extension, depends=(f"python_abi 3.13.* *_{abi}",))
    assert get_severities(package, "python-abi") == expected


def test_a_pure_python_tag_on_a_wheel_with_a_library_is_an_error():
    assert get_severities(
        make_wheel_inventory(make_binary(), tag="py3-none-any"), "python-abi"
    ) == ["error"]


def test_a_python_version_mismatch_with_the_cell_is_an_error():
    package = make_conda_inventory(make_module(CP38), depends=("python >=3.8,<3.9.0a0",))
    assert get_severities(package, "python-abi") == []
    assert get_severities(package, "python-abi", make_cell_target("75", python=V("3.7"))) == [
        "error"
    ]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("$ORIGIN/../lib", []), ("/usr/local/cuda", ["warning"]), ("lib", ["warning"])],
)
def test_a_search_path_not_relative_to_origin_warns(entry, expected):
    assert get_severities(make_wheel_inventory(make_binary(runpath=(entry,))), "rpath") == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("libcuda-0a1b2c3d.so.1", ["error"]), ("libcudart.so.12", []), ("libcuda_ops.so", [])],
)
def test_a_bundled_driver_is_detected_under_a_vendored_name(name, expected):
    assert (
        get_severities(make_wheel_inventory(make_binary(path=f"libs/{name}")), "bundled-driver")
        == expected
    )


def test_device_code_checks_run_on_a_dll_and_linux_checks_are_skipped():
    dll = Binary("ops.dll", BinaryFormat.PE, fatbins=(make_fatbin_record("75 c75"),))
    result = verify_inventory(make_wheel_inventory(dll, tag="py3-none-win_amd64"), "75")
    assert result.verdict == "pass"
    assert {"glibc", "rpath"} <= {skipped_check.check for skipped_check in result.not_checked}


def test_kernel_names_are_demangled_and_shortened():
    mangled_name = "_ZN3ops12_GLOBAL__N_13sumIfEEvPT_"
    assert demangle_symbol(mangled_name) == "void ops::(anonymous namespace)::sum<float>(float*)"
    assert get_qualified_name(mangled_name) == "ops::(anonymous namespace)::sum"
    assert format_short_name(mangled_name, width=10) == "ops::(anonymous namespace)::sum<…>"
    assert demangle_symbol("__nv_static_27__abc_4_a_cu_def__Z3sumPf") == "sum(float*)"
    assert [demangle_symbol(name) for name in ("f", "_Z")] == ["f", "_Z"]
