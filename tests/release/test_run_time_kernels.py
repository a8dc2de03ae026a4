"""The gate on packages that ship no kernels, and compile them at run time."""

import pytest

from cudagate.cuda.arch import Arch
from support.fixtures.external_packages import build_cpu_library, make_external_wheel
from support.fixtures.packages import make_wheel
from support.fixtures.releases import Project, get_blocking_rules

ARCHS = (Arch(80), Arch(90))


@pytest.fixture
def project(tmp_path):
    settings = {"cuda": ["12.9"], "python": ["3.12"], "archs": ["sm_80", "sm_90"]}
    gate = {"evidence": "static"}
    return Project.create(tmp_path, builder="external", formats=["wheel"], gate=gate, **settings)


def make_python_wheel(project, requirement):
    files = {"demo/__init__.py": b""}
    return make_wheel(project.dist, files, tag="py3-none-any", requires=[requirement])


@pytest.mark.parametrize("requirement", ["triton>=3", "nvidia-cuda-nvrtc-cu12"])
def test_the_package_needs_passing_tests_on_each_arch_and_no_waiver(project, run_gate, requirement):
    wheel = make_python_wheel(project, requirement)
    project.write_results(wheel, ARCHS[:1])
    assert get_blocking_rules(run_gate()) == ["evidence"]
    project.write_results(wheel, ARCHS)
    assert get_blocking_rules(run_gate()) == []


def test_pin_offers_the_package_from_the_driver_that_was_tested(project, run_gate, cli):
    project.write_results(make_python_wheel(project, "triton"), ARCHS)
    run_gate()
    options = "--ledger", project.release, "--gpu", "A100", "--python", "3.12", "--driver"
    codes = [cli("pin", "demo", *options, driver).code for driver in ("470.82.01", "450.80.02")]
    assert codes == [0, 1]


def test_verify_leaves_the_declared_gpus_unchecked(project, cli):
    assert cli("verify", make_python_wheel(project, "triton"), "--arch", "sm_80").code == 3
    assert cli("verify", make_python_wheel(project, "numpy"), "--arch", "sm_80").code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_a_dependency_on_triton_does_not_excuse_an_extension_without_kernels(project, run_gate):
    wheel = make_external_wheel(
        project.dist, build_cpu_library(), version="1.0+cu129", requires=["triton"]
    )
    project.write_results(wheel, ARCHS)
    assert "device-code" in get_blocking_rules(run_gate())
