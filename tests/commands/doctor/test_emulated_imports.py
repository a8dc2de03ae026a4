"""`doctor --emulate`, in a real virtualenv."""

import pytest

from support.fixtures.cuda_stacks import DRIVER_ARGUMENTS, get_doctor_problems, get_package_report
from support.fixtures.device_code import build_library
from support.fixtures.venvs import Venv, build_importable_module

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

DRIVER_PRELUDE = """
import ctypes
driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) == 0
assert driver.cuCtxSetCurrent(handle) == 0
"""
LAUNCH_SOURCE = """
ptx = b".version 8.4\\n.target sm_80\\n.address_size 64\\n.visible .entry probe() { ret; }"
function = ctypes.c_void_p()
status = driver.cuModuleLoadData(ctypes.byref(handle), ptx)
assert status == 0, f"error {status}"
driver.cuModuleGetFunction(ctypes.byref(function), handle, b"probe")
driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None)
"""


@pytest.fixture
def isolated_home(tmp_path, monkeypatch):
    """Keep the user's cache, which has the compiled emulator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


@pytest.fixture
def venv(env, cli):
    return Venv(env.prefix, cli)


def install_package(venv, init_source, **link_options):
    module = build_importable_module(**link_options)
    venv.install_wheel("ops", {"ops/__init__.py": init_source, "ops/_C.so": module})


def install_cufft(venv):
    files = {"nvidia/cufft/lib/libcufft.so.11": build_library(soname="libcufft.so.11")}
    venv.install_wheel("nvidia-cufft-cu12", files)


def get_import_findings(venv, **machine):
    findings = get_package_report(venv, "ops", "--emulate", **machine)["findings"]
    return {finding["code"]: finding for finding in findings if finding["check"] == "import"}


def test_the_import_runs_as_the_named_machine(venv):
    install_package(
        venv, f"from . import _C{DRIVER_PRELUDE}{LAUNCH_SOURCE}", needed=("libcuda.so.1",)
    )
    assert "launches probe" in get_import_findings(venv, driver="550")["works"]["message"]
    assert "error 222" in get_import_findings(venv, driver="535")["fails"]["message"]


def test_a_failed_dlopen_that_the_package_ignores_is_reported(venv):
    install_cufft(venv)
    source = "import ctypes\ntry: ctypes.CDLL('lib%s.so.11' % 'tffuc'[::-1])\nexcept OSError: pass"
    install_package(venv, source)
    assert get_doctor_problems(venv, "--import") == {}
    finding = get_import_findings(venv)["open-failed"]
    assert (finding["severity"], "nvidia/cufft/lib" in finding["fix"]) == ("warning", True)


def test_an_observed_preload_refutes_the_static_error(venv):
    install_cufft(venv)
    source = """
import ctypes
path = __path__[0] + "/../nvidia/{0}/lib/lib{0}.so.11".format("tffuc"[::-1])
getattr(ctypes, "LLDC"[::-1])(path)
from . import _C
"""
    install_package(venv, source, needed=("libcufft.so.11",))
    assert list(get_doctor_problems(venv)) == [("ops", "error", "needed-libs")]
    assert get_doctor_problems(venv, "--emulate") == {}


def test_an_import_that_the_emulator_cannot_run_is_not_checked(venv):
    install_package(venv, f"{DRIVER_PRELUDE}assert driver.cuGraphicsUnregisterResource(None) == 0")
    package = get_package_report(venv, "ops", "--emulate")
    assert package["verdict"] == "unchecked"
    assert "cuGraphicsUnregisterResource" in package["not_checked"][0]


def test_a_lock_file_cannot_be_emulated(cli):
    result = cli("doctor", "--lock", "uv.lock", "--emulate", "--gpu", "A100", *DRIVER_ARGUMENTS)
    assert result.code == 2
