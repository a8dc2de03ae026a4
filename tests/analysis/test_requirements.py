"""Compare declared requirements with the installed packages and with the binaries."""

import pytest

from support.fixtures.cuda_stacks import (
    build_module,
    get_doctor_problems,
    get_verify_problems,
    make_call_source,
    make_torch_files,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import LIB_RPATH, SITE_PACKAGES
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PICK = "_ZN3c104pickEi"


def make_extension_files(source=""):
    return {"ext/_C.so": build_module(source=source, needed=("libc10.so",))}


@pytest.mark.parametrize(
    ("requirement", "severity"),
    [
        ("torch==2.5.1", None),
        ("torch>=2.0", None),
        ("torch==2.7.0; python_version < '3'", None),
        ("torch==2.5.0", "warning"),
        ("torch==2.7.0", "error"),
        ("Torch<2.5", "error"),
    ],
)
def test_the_installed_torch_version_is_checked_against_the_requirement(env, requirement, severity):
    env.install_wheel("torch", make_torch_files(), version="2.5.1+cu124")
    env.install_wheel("ext", make_extension_files(), requires=[requirement])
    findings = get_doctor_problems(env)
    assert set(findings) == ({("ext", severity, "requirements")} if severity else set())
    assert all(
        finding["code"] == "unmet" and "torch 2.5.1+cu124" in finding["message"]
        for finding in findings.values()
    )


def test_an_unmet_conda_version_range_is_an_error(env):
    env.install_conda(
        "pytorch",
        {f"{SITE_PACKAGES}/{name}": data for name, data in make_torch_files().items()},
        "2.5.1",
    )
    files = {f"{SITE_PACKAGES}/{name}": data for name, data in make_extension_files().items()}
    env.install_conda("ext", files, depends=["pytorch >=2.7.0,<2.8.0a0"])
    assert "conda install -p" in get_doctor_problems(env)["ext", "error", "requirements"]["fix"]


def test_an_extra_applies_once_its_packages_are_installed(env):
    requires = ['plugin==0.4.30; extra == "cuda12"', 'pytest<3; extra == "test"']
    env.install_wheel("jx", {"jx/__init__.py": ""}, requires=requires)
    env.install_wheel("plugin", {"plugin/_C.so": build_module()}, version="0.4.30")
    assert get_doctor_problems(env) == {}

    (env.prefix / SITE_PACKAGES / "plugin-0.4.30.dist-info").rename(env.prefix / "removed")
    env.install_wheel("plugin", {"plugin/_C.so": build_module()}, version="0.6.0")
    assert "0.4.30" in get_doctor_problems(env)["jx", "error", "requirements"]["message"]


@pytest.mark.parametrize(
    ("init_code", "should_fail"), [("import numpy", True), ("import os", False)]
)
def test_a_requirement_that_is_absent_fails_only_a_package_that_imports_it(
    env, init_code, should_fail
):
    env.install_wheel(
        "ops", {"ops/__init__.py": init_code, "ops/_C.so": build_module()}, requires=["numpy"]
    )
    assert set(get_doctor_problems(env)) == (
        {("ops", "error", "requirements")} if should_fail else set()
    )


@pytest.mark.parametrize(
    ("requirement", "symbol", "is_too_wide"),
    [
        ("torch", PICK, True),
        ("torch>=2.6", PICK, True),
        ("torch==2.6.*", PICK, False),
        ("torch>=2.6,<2.7", PICK, False),
        ("torch", "aoti_torch_empty_strided", False),  # the stable C API
    ],
)
def test_a_wide_torch_version_range_warns_if_the_cxx_api_is_used(
    cli, tmp_path, requirement, symbol, is_too_wide
):
    wheel = make_wheel(
        tmp_path, make_extension_files(make_call_source(symbol)), requires=[requirement]
    )
    assert (("warning", "requirements") in get_verify_problems(cli, wheel)) == is_too_wide


def test_a_requirement_declared_only_by_a_sibling_wheel_is_reported(cli, tmp_path):
    files = {
        "ops/_C.so": build_module(needed=("libcudnn.so.9",), rpath="$ORIGIN/../nvidia/cudnn/lib")
    }
    incomplete_wheel = make_wheel(tmp_path, files, tag="cp311-cp311-linux_x86_64")
    requires = ["nvidia-cudnn-cu13>=9.12,<10"]
    complete_wheel = make_wheel(tmp_path, files, tag="cp312-cp312-linux_x86_64", requires=requires)

    findings = get_verify_problems(cli, incomplete_wheel, complete_wheel)

    assert "libcudnn.so.9" in findings["error", "needed-libs"]["message"]
    assert "nvidia-cudnn-cu13" in findings["warning", "requirements"]["message"]
    assert {"needed-libs", "requirements"}.isdisjoint(
        check for _, check in get_verify_problems(cli, complete_wheel, incomplete_wheel)
    )


@pytest.mark.parametrize(("pinned_version", "is_valid"), [("11.7.99", True), ("11.0.221", False)])
def test_an_exact_pin_must_provide_the_required_soname(cli, tmp_path, pinned_version, is_valid):
    dependent_library = build_library(
        needed=["libnvrtc.so.11.2"], rpath="$ORIGIN/../nvidia/cuda_nvrtc/lib"
    )
    requires = [f"nvidia-cuda-nvrtc-cu11=={pinned_version}"]
    findings = get_verify_problems(
        cli, make_wheel(tmp_path, {"ops/libops.so": dependent_library}, requires=requires)
    )
    assert (findings == {}) == is_valid


@pytest.mark.parametrize(
    ("version_number", "version", "should_fail"), [(7605, "7.6.5", False), (7103, "7.1.3", True)]
)
def test_the_cudnn_version_in_the_build_string_is_checked_against_the_installed_version(
    env, version_number, version, should_fail
):
    env.install_cudnn(version_number, version, 9000)
    files = {
        f"{SITE_PACKAGES}/ops/_C.so": build_module(
            "sm_61", needed=("libcudnn.so.7",), rpath=LIB_RPATH
        )
    }
    env.install_conda("ops", files, build="cuda90_cudnn76_0")
    expected = {("ops", "error", "cudnn-version")} if should_fail else set()
    assert set(get_doctor_problems(env, gpu="GTX 1060")) == expected
