"""Checks of the imports of a Windows wheel, with DLLs linked by GNU ld."""

from dataclasses import replace

import pytest

from cudagate.binary.records import Binary, BinaryFormat, DynamicLinkInfo
from support.fixtures.cuda_stacks import get_verify_problems
from support.fixtures.device_code import make_cubin, make_fatbin, make_ptx
from support.fixtures.inventories import get_severities, make_conda_inventory, make_wheel_inventory
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import run_windows_tool

TAG = "cp311-cp311-win_amd64"
HASH = "0123456789abcdef" * 2


@pytest.fixture
def build_dll(tmp_path):
    def link_dll(name, exports, imports=None, directory="ops"):
        """Link a DLL. `imports` maps a DLL name to the one function imported from it."""
        imports = imports or {}
        for dll_name, function in imports.items():
            (tmp_path / "in.def").write_text(f'LIBRARY "{dll_name}"\nEXPORTS\n{function}\n')
            run_windows_tool("dlltool", "-d", "in.def", "-l", f"{dll_name}.a", cwd=tmp_path)
        (tmp_path / "code.bin").write_bytes(make_fatbin(make_cubin("sm_80"), make_ptx("sm_80")))
        lines = [f".globl {exports}", f"{exports}:", *(f"call {f}" for f in imports.values())]
        lines += ['.section .rdata,"dr"', '.asciz "kernel"']
        lines += ['.section .nv_fatb,"dr"', '.incbin "code.bin"', ""]
        (tmp_path / "ops.s").write_text("\n".join(lines))
        (tmp_path / "ops.def").write_text(f"EXPORTS\n{exports}\n")
        run_windows_tool("as", "ops.s", "-o", "ops.o", cwd=tmp_path)
        inputs = ["ops.o", "ops.def", *(f"{dll_name}.a" for dll_name in imports)]
        run_windows_tool("ld", "-shared", "-e0", *inputs, "-o", name, cwd=tmp_path)
        return {f"{directory}/{name}": (tmp_path / name).read_bytes()}

    return link_dll


@pytest.fixture
def verify_wheel(cli, tmp_path):
    return lambda files, **fields: get_verify_problems(
        cli, make_wheel(tmp_path, files, tag=TAG, **fields)
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_windows_python_and_driver_dlls_are_assumed_present(build_dll, verify_wheel):
    imports = {"KERNEL32.dll": "Sleep", "python311.dll": "Py_Exit", "nvcuda.dll": "cuInit"}
    assert verify_wheel(build_dll("_C.pyd", "PyInit__C", imports)) == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_cuda_library_must_be_bundled_or_declared(build_dll, verify_wheel):
    files = build_dll("_C.pyd", "PyInit__C", {"cublas64_12.dll": "cublasCreate_v2"})
    assert "cublas64_12.dll" in verify_wheel(files)["warning", "needed-libs"]["message"]
    assert "DLL load failed" in verify_wheel(files)["warning", "needed-libs"]["symptom"]
    assert verify_wheel(files, requires=["nvidia-cublas-cu12"]) == {}
    assert verify_wheel(files | build_dll("CUBLAS64_12.dll", "cublasCreate_v2")) == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_function_missing_from_the_bundled_dll_is_an_error(build_dll, verify_wheel):
    files = build_dll("_C.pyd", "PyInit__C", {"core.dll": "imported_symbol"})
    assert verify_wheel(files | build_dll("core.dll", "imported_symbol")) == {}
    assert (
        "imported_symbol"
        in verify_wheel(files | build_dll("core.dll", "other_symbol"))["error", "symbols"][
            "message"
        ]
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_a_module_linked_to_another_python_is_an_error(build_dll, verify_wheel):
    files = build_dll("_C.pyd", "PyInit__C", {"python310.dll": "Py_Exit"})
    assert "3.10" in verify_wheel(files)["error", "python-abi"]["message"]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_runtime_that_mismatches_the_cuda_label_is_an_error(build_dll, verify_wheel):
    files = build_dll("_C.pyd", "PyInit__C", {"cudart64_12.dll": "cudaFree"})
    assert ("error", "cuda-version") in verify_wheel(files, version="1.0+cu118")


@pytest.mark.network
@pytest.mark.toolchain
def test_a_driver_vendored_by_delvewheel_is_an_error(build_dll, verify_wheel):
    name = f"nvcuda-{HASH}.dll"
    files = build_dll("_C.pyd", "PyInit__C", {name: "cuInit"}) | build_dll(name, "cuInit")
    assert set(verify_wheel(files)) == {("error", "bundled-driver")}


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, []) for name in ("MFReadWrite", "AVICAP32", "D3DCOMPILER_47", "webservices")),
        *((name, []) for name in ("MSVCP140_ATOMIC_WAIT", "VCRUNTIME140_1", "VCOMP140")),
        *((name, ["error"]) for name in ("MSVCP140D", "VCRUNTIME140_1D", "VCOMP140D", "ucrtbased")),
        (f"msvcp140-{HASH}", ["warning"]),
        (f"cudart64_12-{HASH}", ["warning"]),
    ],
)
def test_only_system_and_redistributable_dlls_are_assumed_present(
    build_dll, verify_wheel, name, expected
):
    files = build_dll("_C.pyd", "PyInit__C", {f"{name}.dll": "f"})
    findings = verify_wheel(files, requires=["nvidia-cuda-runtime-cu12"])
    assert list(findings) == [(severity, "needed-libs") for severity in expected]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("nvJitLink_120_0.dll", "nvidia-nvjitlink-cu12"),
        ("nvfatbin_120_0.dll", "nvidia-nvfatbin-cu12"),
        ("cupti64_2024.1.1.dll", "nvidia-cuda-cupti-cu12"),
        ("cusparseLt.dll", "nvidia-cusparselt-cu12"),
    ],
)
def test_irregular_nvidia_dll_names_map_to_their_packages(build_dll, verify_wheel, name, package):
    files = build_dll("_C.pyd", "PyInit__C", {name: "f"})
    assert verify_wheel(files, requires=[package]) == {}
    assert package.removesuffix("-cu12") in verify_wheel(files)["warning", "needed-libs"]["fix"]


def make_pe_binary(path, **fields):
    return Binary(path, BinaryFormat.PE, windows=DynamicLinkInfo(**fields))


def make_pyd_binary(path="ops/_C.pyd", **fields):
    return make_pe_binary(path, python_inits=frozenset({"PyInit__C"}), **fields)


def test_a_delay_loaded_dll_is_checked_and_only_warns():
    module = make_pyd_binary(delay_loaded=("cublas64_11.dll", "shell32.dll"))
    assert get_severities(make_conda_inventory(module, subdir="win-64"), "needed-libs") == [
        "warning"
    ]
    assert get_severities(
        make_wheel_inventory(module, tag=TAG, version="1.0+cu129"), "cuda-version"
    ) == ["warning"]
    valid_package = make_wheel_inventory(
        module, tag=TAG, version="1.0+cu118", requires=["nvidia-cublas-cu11"]
    )
    assert (
        get_severities(valid_package, "needed-libs")
        == get_severities(valid_package, "cuda-version")
        == []
    )


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("source", "expect_warning"),
    [
        ({}, True),
        ({"ops/__init__.py": "print(os.environ['PATH'])"}, True),
        ({"ops/tests/test_ops.py": "os.add_dll_directory(lib)"}, True),
        ({"ops/__init__.py": "os.add_dll_directory(lib)"}, False),
        ({"ops/__init__.py": "os.environ['PATH'] += lib"}, False),
        ({"ops/_load.py": "ctypes.WinDLL(core)"}, False),
    ],
)
def test_a_dll_in_another_directory_requires_python_code_that_locates_it(
    build_dll, verify_wheel, source, expect_warning
):
    files = build_dll("_C.pyd", "PyInit__C", {"core.dll": "f"}) | build_dll(
        "core.dll", "f", directory="ops/lib"
    )
    assert list(verify_wheel(files | source)) == [("warning", "needed-libs")] * expect_warning


def test_dlls_are_resolved_in_the_windows_search_directories():
    core_dll = make_pe_binary("ops/core.dll")
    module = make_pyd_binary(needed=("core.dll",))
    plugin = make_pe_binary("ops/plugins/jpeg.dll", needed=("core.dll",))
    for valid_package in (
        make_wheel_inventory(module, core_dll, plugin, tag=TAG),
        make_wheel_inventory(
            module, replace(core_dll, path="demo-1.0.data/platlib/ops/core.dll"), tag=TAG
        ),
        make_conda_inventory(
            module, replace(core_dll, path="Library/bin/core.dll"), subdir="win-64"
        ),
    ):
        assert get_severities(valid_package, "needed-libs") == []
    assert get_severities(make_wheel_inventory(core_dll, plugin, tag=TAG), "needed-libs") == [
        "warning"
    ]


@pytest.mark.network
@pytest.mark.toolchain
def test_the_only_copy_of_a_dll_must_export_the_function_in_any_directory(build_dll, verify_wheel):
    files = build_dll("_C.pyd", "PyInit__C", {"core.dll": "imported_symbol"})
    files |= build_dll("core.dll", "other_symbol", directory="ops.libs")
    assert ("error", "symbols") in verify_wheel(files)
    assert ("error", "symbols") not in verify_wheel(
        files | build_dll("core.dll", "imported_symbol", directory="ops/new")
    )


def test_a_dll_for_another_cpu_is_an_error():
    module, arm_dll = (
        make_pyd_binary(needed=("core.dll",)),
        make_pe_binary("ops/core.dll", machine="aarch64"),
    )
    assert get_severities(make_wheel_inventory(module, arm_dll, tag=TAG), "python-abi") == ["error"]
    assert get_severities(make_wheel_inventory(arm_dll, tag=TAG), "python-abi") == ["error"]
    assert (
        get_severities(
            make_wheel_inventory(module, arm_dll, make_pe_binary("ops/x64/core.dll"), tag=TAG),
            "python-abi",
        )
        == []
    )
    launcher = make_pe_binary("ops/launcher.exe", machine="i686", type="executable")
    assert get_severities(make_wheel_inventory(launcher, tag=TAG), "python-abi") == []
