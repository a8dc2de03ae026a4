"""Libraries whose dlopen name is built at run time, or that Python code preloads."""

import pytest

from support.fixtures.cuda_stacks import (
    build_module,
    get_doctor_problems,
    get_package_report,
    make_dlopen_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import build_cudnn_library

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

LOADER_SOURCE = "import ctypes\ndef load(path): ctypes.CDLL(path)"


def install_nvidia_library(env, component, soname, library=None, version="12.1"):
    files = {f"nvidia/{component}/lib/{soname}": library or build_library(soname=soname)}
    env.install_wheel(f"nvidia-{component}-cu12", files, version=version)


def install_dlsym_user(env, symbol, requirement, python_source="", runpath=None):
    source = make_dlopen_source(".so") + f'char *symbol = "{symbol}";'
    files = {"ops/_C.so": build_module(source=source, toolkit="12.1", runpath=runpath)}
    env.install_wheel("ops", files | {"ops/__init__.py": python_source}, requires=[requirement])


@pytest.mark.parametrize(
    ("runpath", "python_source", "expected_severity"),
    [
        (None, "", "error"),
        (None, LOADER_SOURCE, "warning"),
        (None, f"{LOADER_SOURCE}\nload('libcublas.so.12')", None),
        ("$ORIGIN/../nvidia/cublas/lib", "", None),
    ],
)
def test_a_library_that_only_dlsym_names_must_be_reachable(
    env, runpath, python_source, expected_severity
):
    install_nvidia_library(env, "cublas", "libcublas.so.12")
    install_dlsym_user(env, "cublasCreate_v2", "nvidia-cublas-cu12", python_source, runpath)
    expected_keys = [("ops", expected_severity, "opened-libs")] if expected_severity else []
    assert list(get_doctor_problems(env)) == expected_keys


@pytest.mark.parametrize(
    ("requirement", "is_error"),
    [("nvidia-cublas-cu12; extra == 'cuda'", True), ("six; extra == 'x'", False)],
)
def test_an_absent_library_is_an_error_if_dlsym_and_a_requirement_name_it(
    env, requirement, is_error
):
    install_dlsym_user(env, "cublasCreate_v2", requirement)
    assert list(get_doctor_problems(env)) == [("ops", "error", "opened-libs")] * is_error


def test_an_absent_cublaslt_without_cublas_is_a_warning(env):
    module = build_module(source=make_dlopen_source("libcublasLt.so.12"))
    env.install_wheel("ops", {"ops/_C.so": module})
    assert list(get_doctor_problems(env)) == [("ops", "warning", "opened-libs")]


def test_an_absent_undeclared_cudnn_that_dlsym_names_is_a_warning(env):
    install_dlsym_user(env, "cudnnCreate", "six; extra == 'x'")
    assert list(get_doctor_problems(env)) == [("ops", "warning", "opened-libs")]


def test_the_requirements_name_the_libraries_of_a_format_string(env):
    install_nvidia_library(env, "cufft", "libcufft.so.11")
    module = build_module(source=make_dlopen_source("lib%s.so.%s"))
    env.install_wheel("ops", {"ops/_C.so": module}, requires=["nvidia-cufft-cu12"])
    finding = get_doctor_problems(env)["ops", "warning", "opened-libs"]
    assert finding["fix"].endswith("nvidia/cufft/lib'")


@pytest.mark.parametrize(
    ("python_source", "requires", "expected_severity"),
    [
        ("", ["nvidia-cufft-cu12"], "error"),
        (LOADER_SOURCE, [], "error"),
        (LOADER_SOURCE, ["nvidia-cufft-cu12"], "warning"),
        ("", ["cuda-pathfinder", "cuda-toolkit[cufft]; extra == 'ctk'"], None),
    ],
)
def test_a_declared_library_is_no_error_if_the_package_can_preload_it(
    env, python_source, requires, expected_severity
):
    install_nvidia_library(env, "cufft", "libcufft.so.11")
    env.install_wheel("cuda-pathfinder", {"cuda/pathfinder/__init__.py": ""})
    files = {"ops/_C.so": build_module(needed=("libcufft.so.11",)), "ops/loader.py": python_source}
    env.install_wheel("ops", files, requires=requires)
    expected_keys = [("ops", expected_severity, "needed-libs")] if expected_severity else []
    assert list(get_doctor_problems(env)) == expected_keys


@pytest.mark.parametrize(
    ("init_source", "verdict"), [("", "pass"), ("from . import fft", "blocked")]
)
def test_a_math_library_of_an_extra_is_optional_unless_its_module_is_imported(
    env, init_source, verdict
):
    files = {"ops/_C.so": build_module(), "ops/fft.so": build_module(needed=("libcufft.so.11",))}
    requires = ["nvidia-cufft-cu12; extra == 'ctk'"]
    env.install_wheel("ops", files | {"ops/__init__.py": init_source}, requires=requires)
    assert get_package_report(env, "ops")["verdict"] == verdict


@pytest.mark.parametrize(
    ("bound", "is_error"), [(">=9.8,<10", True), (">=9.1", False), ("==9.0.*", False)]
)
def test_the_range_of_an_extra_gives_the_oldest_cudnn(env, bound, is_error):
    cudnn = build_cudnn_library(90100, 12040, soname="libcudnn.so.9")
    install_nvidia_library(env, "cudnn", "libcudnn.so.9", cudnn, "9.1.0.70")
    requirement = f"nvidia-cudnn-cu12{bound}; extra == 'with-cuda'"
    install_dlsym_user(env, "cudnnCreate", requirement, runpath="$ORIGIN/../nvidia/cudnn/lib")
    assert (("ops", "error", "cudnn-version") in get_doctor_problems(env)) == is_error
