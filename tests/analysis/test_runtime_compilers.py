"""The compilers of an installed environment."""

import pytest

from support.fixtures.cuda_stacks import (
    build_kernel_library,
    build_ptxas,
    get_doctor_problems,
    get_package_report,
    make_definition_source,
    make_dlopen_source,
    make_torch_files,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import write_tree

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.fixture
def triton_env(env):
    env.install_wheel("triton", {"triton/bin/ptxas": build_ptxas("12.8")}, version="3.5.0")
    return env


def test_triton_fails_on_a_gpu_that_its_ptxas_predates(triton_env):
    assert get_doctor_problems(triton_env, gpu="H100") == {}
    problems = get_doctor_problems(triton_env, gpu="B300")
    assert list(problems) == [("triton", "error", "runtime-compiler")]


def test_a_framework_runs_except_for_its_triton(triton_env):
    triton_env.install_wheel("torch", make_torch_files("sm_100"), requires=["triton"])
    package = get_package_report(triton_env, "triton", gpu="B300")
    assert (package["verdict"], package["except"]) == ("pass", ["the kernels that ptxas compiles"])
    triton_env.install_wheel("fused-ops", {"fused_ops.py": ""}, requires=["triton"])
    assert get_package_report(triton_env, "triton", gpu="B300")["verdict"] == "blocked"


def test_an_environment_variable_replaces_the_ptxas_of_triton(triton_env, tmp_path, monkeypatch):
    write_tree(tmp_path, {"cuda/ptxas": build_ptxas("13.0")})
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "cuda/ptxas"))
    assert get_doctor_problems(triton_env, gpu="B300") == {}
    assert ("triton", "error", "runtime-compiler") in get_doctor_problems(triton_env, gpu="V100")


def test_xla_is_judged_by_the_ptxas_of_the_environment(env):
    plugin = build_kernel_library("sm_120", source=make_definition_source("GetPjrtApi"))
    env.install_wheel("jax-cuda12-pjrt", {"jax_plugins/xla_cuda_plugin.so": plugin})
    files = {"nvidia/cuda_nvcc/bin/ptxas": build_ptxas("12.8")}
    env.install_wheel("nvidia-cuda-nvcc-cu12", files, version="12.8.93")
    key = "jax-cuda12-pjrt", "error", "runtime-compiler"
    assert key not in get_doctor_problems(env, gpu="RTX 5090")
    assert key in get_doctor_problems(env, gpu="GB10")


def test_a_python_package_is_judged_by_the_nvrtc_that_it_requires(env):
    builtins = "libnvrtc-builtins.so.13.0"
    nvrtc = build_library(
        soname="libnvrtc.so.13", source=make_dlopen_source(builtins), runpath="$ORIGIN"
    )
    files = {"nvidia/cu13/lib/libnvrtc.so.13": nvrtc}
    files[f"nvidia/cu13/lib/{builtins}"] = build_library(soname=builtins)
    env.install_wheel("nvidia-cuda-nvrtc", files, version="13.0.88")
    env.install_wheel("jit", {"jit.py": ""}, requires=["nvidia-cuda-nvrtc"])
    key = "jit", "error", "runtime-compiler"
    assert get_doctor_problems(env) == {}
    assert get_doctor_problems(env, gpu="V100")[key]["code"] == "dropped-gpu"
    assert get_doctor_problems(env, driver="570")[key]["code"] == "needs-driver"
