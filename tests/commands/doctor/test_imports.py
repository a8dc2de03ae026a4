"""`doctor --import`, in a real virtualenv."""

import ctypes.util

import pytest

from support.fixtures.cuda_stacks import (
    DRIVER_ARGUMENTS,
    get_doctor_problems,
    get_package_report,
    make_call_source,
)
from support.fixtures.venvs import Venv, build_importable_module

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.fixture
def venv(env, cli):
    return Venv(env.prefix, cli)


def install_package(venv, init_code="", **link_options):
    venv.install_wheel(
        "ops",
        {
            "ops/__init__.py": f"from . import _C\n{init_code}",
            "ops/_C.so": build_importable_module(**link_options),
        },
    )


def test_code_runs_only_with_the_import_flag_and_this_is_reported(venv, tmp_path):
    install_package(venv, f"open({str(tmp_path / 'ran')!r}, 'w')")

    run = venv.run_doctor(*DRIVER_ARGUMENTS, gpu="A100")
    assert (run.code, "nothing was run" in run.out, (tmp_path / "ran").exists()) == (0, True, False)
    run = venv.run_doctor(*DRIVER_ARGUMENTS, "--import", gpu="A100")
    assert (run.code, "analysis and imports" in run.out, (tmp_path / "ran").exists()) == (
        0,
        True,
        True,
    )
    assert list(venv.prefix.rglob("*.pyc")) == []


@pytest.mark.parametrize(
    ("init_code", "expected_message"),
    [
        ("raise RuntimeError('no operator {nms}')", "RuntimeError: no operator {nms}"),
        ("import os; os.kill(os.getpid(), 11)", "Segmentation fault"),
        ("import os; os._exit(7)", "exit status 7"),
        ("input()", "EOFError"),
    ],
)
def test_a_runtime_failure_is_detected_only_with_the_import_flag(venv, init_code, expected_message):
    install_package(venv, init_code)
    assert get_doctor_problems(venv) == {}
    assert (
        expected_message
        in get_doctor_problems(venv, "--import")["ops", "error", "import"]["message"]
    )


def test_an_import_failure_found_statically_is_reported_once(venv):
    install_package(venv, source=make_call_source("nowhere"))
    [cause] = venv.run_doctor(*DRIVER_ARGUMENTS, "--import", "--json", gpu="A100").json["causes"]
    assert (cause["check"], cause["consequences"]) == ("symbols", 1)


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_an_import_that_requires_the_driver_of_another_machine_is_not_checked(venv):
    install_package(venv, needed=("libcuda.so.1",))
    package = get_package_report(venv, "ops", "--import")
    assert (package["verdict"], "driver" in package["not_checked"][0]) == ("unchecked", True)


def test_an_environment_with_no_python_is_not_checked(env):
    install_package(env)
    package = get_package_report(env, "ops", "--import")
    assert (package["verdict"], "bin/python" in package["not_checked"][0]) == ("unchecked", True)


def test_neither_cwd_nor_pythonpath_shadows_the_package(venv, monkeypatch):
    install_package(venv, "raise ImportError('broken')")
    with open("ops.py", "w"):
        monkeypatch.setenv("PYTHONPATH", ".")
    assert ("ops", "error", "import") in get_doctor_problems(venv, "--import")
