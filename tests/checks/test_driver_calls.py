"""Checks of the driver API functions that a binary imports."""

import pytest
from elftools.elf.elffile import ELFFile

from cudagate.binary.records import Binary, BinaryFormat, DynamicLinkInfo, Import
from cudagate.cuda.drivers import load_driver_call_versions
from cudagate.cuda.version import Version
from support.corpus.imports import find_stub_driver
from support.fixtures.cuda_stacks import (
    build_kernel_library,
    build_module,
    get_verify_problems,
    make_call_source,
    make_definition_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.inventories import get_severities, make_target, make_wheel_inventory
from support.fixtures.packages import make_wheel

NEW_DRIVER_CALL, DRIVER_SONAMES = "cuGreenCtxCreate", ("libcuda.so.1",)
OLD_DRIVER_ARGUMENTS = ("--arch", "8.0", "--driver", "535.104.05")


@pytest.fixture
def verify_wheel(cli, tmp_path):
    def verify_files(files, *arguments, **metadata):
        findings = get_verify_problems(cli, make_wheel(tmp_path, files, **metadata), *arguments)
        return {key: finding for key, finding in findings.items() if key[1] != "ptx-fallback"}

    return verify_files


@pytest.mark.toolchain
@pytest.mark.network
def test_the_driver_call_table_matches_the_exports_of_the_nvidia_stub():
    with find_stub_driver().open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported_names = {
            symbol.name
            for symbol in symbols
            if symbol.name[:2] == "cu" and symbol.name[2].isupper()
        }
    table_entries = {
        name
        for name, cuda in load_driver_call_versions().items()
        if cuda <= Version.from_parts(12, 9)
    }
    inline_functions = {"cuGetProcAddress_ptsz", "cuGetProcAddress_v2_ptsz"}
    assert table_entries - inline_functions == exported_names


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("call", "driver"),
    [
        (NEW_DRIVER_CALL, "550.54.14"),
        ("cuCtxCreate_v2", "450.51.05"),  # the GPU's minimum driver
        ("cuCtxCreate_v4", "555.42.02"),
        ("cuMemAllocAsync_ptsz", "460.27.03"),
    ],
)
def test_an_imported_call_sets_the_minimum_driver(cli, tmp_path, call, driver):
    files = {
        "ops/_C.so": build_module(
            source=make_call_source(call), needed=DRIVER_SONAMES, toolkit="11.0"
        )
    }
    result = cli("verify", make_wheel(tmp_path, files), "--arch", "8.0", "--json")
    assert result.json["artifacts"][0]["min_driver"] == {"sm_80": driver}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_module_does_not_load_on_a_driver_that_does_not_export_its_call(verify_wheel):
    files = {
        "ops/_C.so": build_module(source=make_call_source(NEW_DRIVER_CALL), needed=DRIVER_SONAMES)
    }
    assert (
        NEW_DRIVER_CALL
        in verify_wheel(files, *OLD_DRIVER_ARGUMENTS)["error", "driver-floor"]["message"]
    )
    assert verify_wheel(files, "--arch", "8.0", "--driver", "550.54.14") == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_weak_import_and_a_library_that_defines_the_call_require_no_driver(verify_wheel):
    weak_import_module = build_module(
        source=f"#pragma weak {NEW_DRIVER_CALL}\n{make_call_source(NEW_DRIVER_CALL)}",
        needed=DRIVER_SONAMES,
    )
    assert verify_wheel({"ops/_C.so": weak_import_module}, *OLD_DRIVER_ARGUMENTS) == {}
    files = {
        "ops/_C.so": build_module(
            source=make_call_source(NEW_DRIVER_CALL), needed=("libshim.so",), rpath="$ORIGIN"
        ),
        "ops/libshim.so": build_library(
            soname="libshim.so", source=make_definition_source(NEW_DRIVER_CALL)
        ),
    }
    assert verify_wheel(files, *OLD_DRIVER_ARGUMENTS) == {}


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(("binding", "severity"), [("lazy", "warning"), ("now", "error")])
def test_a_lazily_bound_call_in_a_program_only_warns(verify_wheel, binding, severity):
    stub = build_library(soname=DRIVER_SONAMES[0], source=make_definition_source(NEW_DRIVER_CALL))
    link_options = {"against": (stub,), "flags": (f"-Wl,-z,{binding}",), "is_program": True}
    program = build_kernel_library(
        "sm_80", source=f"{make_call_source(NEW_DRIVER_CALL)}int main() {{}}", **link_options
    )
    assert list(verify_wheel({"ops/tool": program}, *OLD_DRIVER_ARGUMENTS)) == [
        (severity, "driver-floor")
    ]


@pytest.mark.parametrize(("is_delayed", "severity"), [(False, "error"), (True, "warning")])
def test_a_newer_windows_driver_call_is_an_error_unless_delay_loaded(is_delayed, severity):
    host = DynamicLinkInfo(
        imports=(Import(NEW_DRIVER_CALL, library="nvcuda.dll", lazy=is_delayed),)
    )
    package = make_wheel_inventory(
        Binary("ops.dll", BinaryFormat.PE, windows=host), tag="py3-none-win_amd64"
    )
    assert get_severities(package, "driver-floor", make_target(driver="537.13")) == [severity]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("call", "needed", "source", "requires", "severity"),
    [
        ("cuInit", (), "", (), "error"),
        ("cuInit", ("libnvidia-ml.so.1",), "", (), "error"),
        ("nvmlInit_v2", DRIVER_SONAMES, "", (), "error"),
        ("cuFileRead", DRIVER_SONAMES, "", (), "error"),
        ("cuInit", ("libcudart.so.12",), "", ("nvidia-cuda-runtime-cu12",), "error"),
        ("cuInit", (), "ctypes.CDLL('libcuda.so.1', ctypes.RTLD_GLOBAL)", (), "warning"),
        ("cuInit", ("libtorch.so",), "", ("torch",), "warning"),
    ],
)
def test_a_call_whose_library_is_not_linked_is_reported(
    verify_wheel, call, needed, source, requires, severity
):
    files = {
        "ops/_C.so": build_module(source=make_call_source(call), needed=needed),
        "ops/__init__.py": source,
    }
    assert call in verify_wheel(files, requires=requires)[severity, "symbols"]["message"]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_call_that_is_newer_than_the_table_is_not_checked(cli, tmp_path):
    files = {
        "ops/_C.so": build_module(source=make_call_source("cuNotYetMade"), needed=DRIVER_SONAMES)
    }
    result = cli("verify", make_wheel(tmp_path, files), "--json").json["artifacts"][0]
    assert result["verdict"] == "pass"
    assert "cuNotYetMade" in str(result["not_checked"])
