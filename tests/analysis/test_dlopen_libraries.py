"""Libraries loaded with dlopen, and PTX generated at run time."""

import pytest

from support.fixtures.cuda_stacks import (
    DRIVER_ARGUMENTS,
    build_module,
    get_doctor_problems,
    get_package_report,
    get_verify_problems,
    make_call_source,
    make_definition_source,
    make_dlopen_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import LIB_RPATH
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

BUILTINS = "libnvrtc-builtins.so.12.4"


def make_nvrtc_files(runpath="$ORIGIN"):
    source = make_dlopen_source(BUILTINS) + make_definition_source("nvrtcGetPTX", "nvrtcGetCUBIN")
    return {
        "nvidia/cuda_nvrtc/lib/libnvrtc.so.12": build_library(
            soname="libnvrtc.so.12", source=source, runpath=runpath
        ),
        f"nvidia/cuda_nvrtc/lib/{BUILTINS}": build_library(soname=BUILTINS),
    }


def install_nvrtc_dependent(env, *symbols, runpath="$ORIGIN"):
    env.install_wheel("nvidia-cuda-nvrtc-cu12", make_nvrtc_files(runpath), version="12.4.127")
    dependent_library = build_library(
        source=make_call_source(*symbols, "cuModuleLoadData"),
        needed=["libnvrtc.so.12", "libcuda.so.1"],
        runpath="$ORIGIN/../nvidia/cuda_nvrtc/lib",
    )
    env.install_wheel(
        "sim", {"sim/libsim.so": dependent_library}, requires=["nvidia-cuda-nvrtc-cu12"]
    )


def test_cudnn_without_its_sublibraries_is_an_error(env, cli, tmp_path):
    main_library, sublibrary = "libcudnn-0123abcd.so.8", "libcudnn_ops_infer.so.8"
    source = make_dlopen_source(sublibrary) + "long cudnnGetVersion(void) { return 8907; }"
    files = {
        "ops/_C.so": build_module(needed=(main_library,), rpath="$ORIGIN/../ops.libs"),
        f"ops.libs/{main_library}": build_library(soname=main_library, source=source),
    }
    env.install_wheel("ops", files)

    assert sublibrary in get_doctor_problems(env)["ops", "error", "opened-libs"]["message"]
    assert sublibrary in cli("verify", make_wheel(tmp_path, files)).out
    env.install_wheel("ops", files | {f"ops.libs/{sublibrary}": build_library(soname=sublibrary)})
    assert get_doctor_problems(env) == {}


@pytest.mark.parametrize("runpath", ["$ORIGIN", None])
def test_nvrtc_requires_a_runpath_to_its_builtins(env, cli, tmp_path, runpath):
    install_nvrtc_dependent(env, "nvrtcGetCUBIN", runpath=runpath)
    wheel = make_wheel(
        tmp_path, make_nvrtc_files(runpath), name="nvidia-cuda-nvrtc-cu12", version="12.4.127"
    )

    for findings in (get_doctor_problems(env), get_verify_problems(cli, wheel)):
        assert {key[-1] for key in findings} == (set() if runpath else {"opened-libs"})
        assert all(BUILTINS in finding["message"] for finding in findings.values())


@pytest.mark.parametrize(
    ("version", "is_linked", "is_valid"),
    [("12.4.127", True, True), ("12.4.127", False, False), ("12.1.105", True, False)],
)
def test_a_vendored_nvrtc_uses_the_builtins_that_are_linked(env, version, is_linked, is_valid):
    main_library, sublibrary = "libnvrtc-0123abcd.so.12", f"libnvrtc-builtins-4567abcd.so.{version}"
    files = {
        "ops/_C.so": build_module(
            needed=(main_library, sublibrary)[: 1 + is_linked], rpath="$ORIGIN/../ops.libs"
        ),
        f"ops.libs/{main_library}": build_library(
            soname=main_library, source=make_dlopen_source(BUILTINS)
        ),
        f"ops.libs/{sublibrary}": build_library(soname=sublibrary),
    }
    env.install_wheel("ops", files)
    assert (("ops", "error", "opened-libs") not in get_doctor_problems(env)) == is_valid


def test_a_missing_lazily_loaded_cublas_is_an_error(env):
    dlopen_source = make_dlopen_source("libcublas.so.12")
    env.install_wheel("ops", {"ops/_C.so": build_module(source=dlopen_source, runpath=LIB_RPATH)})
    assert "libcublas.so.12" in get_doctor_problems(env)["ops", "error", "opened-libs"]["message"]

    env.install_conda("libcublas", {"lib/libcublas.so.12": build_library(soname="libcublas.so.12")})
    assert get_doctor_problems(env) == {}


def test_the_report_lists_the_limitations_of_static_analysis(env):
    env.install_wheel(
        "ops", {"ops/_C.so": build_module(source=make_dlopen_source("libplugin_%s.so"))}
    )
    install_nvrtc_dependent(env, "nvrtcGetCUBIN")
    run = env.run_doctor(*DRIVER_ARGUMENTS, gpu="A100")
    unchecked_section = " ".join(run.out.split()).partition("not checked")[2]
    assert run.code == 0
    assert (
        "opened by name (ops" in unchecked_section
        and "compiled at run time (sim" in unchecked_section
    )


@pytest.mark.parametrize(
    ("symbols", "driver", "verdict"),
    [
        (["nvrtcGetPTX"], "525.60.13", "blocked"),
        (["nvrtcGetPTX"], "550.54.14", "pass"),
        (["nvrtcGetPTX", "nvrtcGetCUBIN"], "525.60.13", "pass"),
    ],
)
def test_ptx_from_an_nvrtc_newer_than_the_driver_is_blocked(env, symbols, driver, verdict):
    install_nvrtc_dependent(env, *symbols)
    package = get_package_report(env, "sim", gpu="T4", driver=driver)
    errors = [finding["check"] for finding in package["findings"] if finding["severity"] == "error"]
    assert (package["verdict"], errors) == (verdict, ["driver-floor"] * (verdict == "blocked"))


def test_a_jit_compiler_requires_no_kernels_and_its_ptx_test_files_are_ignored(cli, tmp_path):
    files = {
        "jit/_C.so": build_library(
            source="void PyInit__C(void) {}" + make_dlopen_source("libcuda.so.1")
        )
    }
    ptx = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .func f()\n{\nret;\n}\n"
    requires = ['nvidia-cuda-nvrtc-cu12; extra == "cu12"']
    for extra_files in ({}, {"jit/tests/data/error.ptx": ptx, "jit/tests/data/warn.ptx": ptx}):
        wheel = make_wheel(tmp_path, files | extra_files, name="jit-cuda", requires=requires)
        assert get_verify_problems(cli, wheel) == {}
