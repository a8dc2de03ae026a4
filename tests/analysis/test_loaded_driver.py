"""A driver library other than the machine's, and the parts of one library from two releases."""

import pytest

from support.fixtures.cuda_stacks import (
    build_driver,
    build_module,
    get_doctor_problems,
    make_definition_source,
    make_dlopen_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import MODULE_SOURCE, write_tree

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

DRIVER_ERROR = "ops", "error", "bundled-driver"


@pytest.fixture
def set_library_path(tmp_path, monkeypatch):
    def write_libraries(files):
        write_tree(tmp_path / "libraries", files)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "libraries"))

    return write_libraries


@pytest.mark.parametrize(
    ("branches", "gpu", "driver", "expected_symptom"),
    [
        ((), "A100", "575.57.08", None),
        ((), "A100", "580.95.05", "803"),
        ((), "A100", "575.64.03", "803"),
        ((), "A100", "535", None),
        ((), "RTX 3090", "535", "804"),
        ((535, 570), "A100", "535.104.05", None),
        ((535, 570), "A100", "555.42.02", "803"),
    ],
)
def test_a_compatibility_driver_must_fit_the_machine(
    env, set_library_path, branches, gpu, driver, expected_symptom
):
    env.install_wheel("ops", {"ops/_C.so": build_module()})
    set_library_path({"libcuda.so.1": build_driver("575.57.08", branches)})
    problems = get_doctor_problems(env, gpu=gpu, driver=driver)
    assert list(problems) == [DRIVER_ERROR] * bool(expected_symptom)
    assert not expected_symptom or expected_symptom in problems[DRIVER_ERROR]["symptom"]


def test_a_working_compatibility_driver_satisfies_the_minimum_driver(env, set_library_path):
    env.install_wheel("ops", {"ops/_C.so": build_module(toolkit="13.0")})
    assert ("ops", "error", "driver-floor") in get_doctor_problems(env, driver="535")
    set_library_path({"libcuda.so.1": build_driver("580.95.05", (535,))})
    assert get_doctor_problems(env, driver="535") == {}


def test_the_driver_of_this_host_is_ignored_for_another_machine(env, set_library_path):
    env.install_wheel("ops", {"ops/_C.so": build_module()})
    set_library_path({"libcuda.so.1": build_driver("575.57.08"), "libnvidia-ml.so.1": b""})
    assert get_doctor_problems(env) == {}


@pytest.mark.parametrize(
    ("stem", "symbol"), [("libcuda", "cuInit"), ("libnvidia-ml", "nvmlInit_v2")]
)
def test_a_stub_that_is_opened_by_its_link_name_is_an_error(env, set_library_path, stem, symbol):
    module = build_library(source=MODULE_SOURCE + make_dlopen_source(f"{stem}.so"))
    env.install_wheel("ops", {"ops/_C.so": module})
    stub = build_library(soname=f"{stem}.so.1", source=make_definition_source(symbol))
    set_library_path({f"{stem}.so": stub})
    assert get_doctor_problems(env)[DRIVER_ERROR]["code"] == "stub-loaded"


@pytest.mark.parametrize(("version", "is_error"), [("12.9.1.4", True), ("12.8.3.14", False)])
def test_the_parts_of_a_library_must_come_from_one_release(
    env, set_library_path, tmp_path, version, is_error
):
    part = build_library(soname="libcublasLt.so.12")
    cublas = build_library(
        soname="libcublas.so.12", needed=["libcublasLt.so.12"], runpath="$ORIGIN"
    )
    files = {
        "nvidia/cublas/lib/libcublas.so.12": cublas,
        "nvidia/cublas/lib/libcublasLt.so.12": part,
    }
    env.install_wheel("nvidia-cublas-cu12", files, version="12.8.4.1")
    module = build_module(needed=("libcublas.so.12",), runpath="$ORIGIN/../nvidia/cublas/lib")
    env.install_wheel("ops", {"ops/_C.so": module}, requires=["nvidia-cublas-cu12"])
    set_library_path({f"libcublasLt.so.{version}": part})
    (tmp_path / "libraries/libcublasLt.so.12").symlink_to(f"libcublasLt.so.{version}")
    assert (("ops", "error", "library-path") in get_doctor_problems(env)) == is_error
