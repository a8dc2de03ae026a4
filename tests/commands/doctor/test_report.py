"""The text report of `doctor`: the root cause first, with one fix, on one screen."""

import re

import pytest

from support.fixtures.cuda_stacks import (
    DRIVER_ARGUMENTS,
    build_kernel_library,
    build_module,
    make_call_source,
    make_torch_files,
)
from support.fixtures.device_code import build_library, make_cubin, make_fatbin
from support.fixtures.installed_environments import MODULE_SOURCE, SITE_PACKAGES, write_tree

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

LIBRARY_MAJORS = {
    "cublas": 13,
    "cufft": 12,
    "curand": 10,
    "cusolver": 12,
    "cusparse": 12,
    "nccl": 2,
}
EXTENSIONS = ("vision", "audio", "attention")
SCREEN_LINES = 24


@pytest.fixture
def torch_stack(env, monkeypatch):
    """A torch for CUDA 13, its required NVIDIA wheels, and three dependent extensions."""
    monkeypatch.setenv("COLUMNS", "100")
    sonames = {
        library_name: f"lib{library_name}.so.{major}"
        for library_name, major in LIBRARY_MAJORS.items()
    }
    for library_name, soname in sonames.items():
        binary = build_kernel_library("sm_75", "sm_80", toolkit="13.0", soname=soname)
        env.install_wheel(
            f"nvidia-{library_name}", {f"nvidia/lib/{soname}": binary}, version="13.0.1"
        )
    files = make_torch_files("sm_75", "sm_80", toolkit="13.0", needed=tuple(sonames.values()))
    env.install_wheel(
        "torch",
        files,
        version="2.14.1",
        requires=[f"nvidia-{library_name}" for library_name in LIBRARY_MAJORS],
    )
    for name in EXTENSIONS:
        binary = build_module("sm_75", "sm_80", toolkit="13.0", needed=("libtorch_cuda.so",))
        env.install_wheel(name, {f"{name}/_C.so": binary}, requires=["torch==2.14.1"])
    return env


def diagnose_on_volta(env, *arguments):
    return env.run_doctor("--driver", "535.104.05", *arguments, gpu="V100")


def get_first_paragraph(run):
    return " ".join(run.out.split("\n\n")[1].split())


def test_a_stack_that_has_dropped_the_gpu_is_one_cause_with_one_fix(torch_stack):
    run = diagnose_on_volta(torch_stack)

    assert (run.code, run.out.count("fix:")) == (1, 1)
    assert re.search(
        r"CUDA 13\S* stack.*Volta.*fix: .*cudagate pin torch", get_first_paragraph(run)
    )
    assert len(run.out.splitlines()) <= SCREEN_LINES


def test_a_driver_that_is_too_old_for_the_stack_is_one_cause(torch_stack):
    run = torch_stack.run_doctor("--driver", "535.104.05", gpu="A100")

    assert (run.code, run.out.count("fix:")) == (1, 1)
    assert "580" in get_first_paragraph(run)
    assert len(run.out.splitlines()) <= SCREEN_LINES


def test_the_consequences_are_counted_and_verbose_shows_each(torch_stack):
    document = diagnose_on_volta(torch_stack, "--json").json
    findings = [finding for package in document["packages"] for finding in package["findings"]]
    errors = [finding for finding in findings if finding["severity"] == "error"]
    brief_output, verbose_output = (
        " ".join(diagnose_on_volta(torch_stack, *arguments).out.split())
        for arguments in ((), ("-v",))
    )

    [cause] = document["causes"]
    assert cause["consequences"] >= len(LIBRARY_MAJORS) + len(EXTENSIONS)
    assert f"{cause['consequences']} more errors" in brief_output
    assert not any(error["message"] in brief_output for error in errors)
    assert all(error["message"] in verbose_output for error in errors)


def test_a_version_mismatch_is_reported_before_the_resulting_missing_symbol(torch_stack):
    old_module = build_module(source=make_call_source("_ZN3c104pickEi"), needed=("libc10.so",))
    torch_stack.install_wheel("old", {"old/_C.so": old_module}, requires=["torch==2.5.1"])

    run = torch_stack.run_doctor(*DRIVER_ARGUMENTS, gpu="A100")

    assert "requires `torch==2.5.1`, and torch 2.14.1 is installed" in get_first_paragraph(run)
    assert (run.out.count("fix:"), re.findall(r"WILL FAIL +(\S+)", run.out)) == (1, ["old"])


def test_many_unrelated_errors_are_truncated_to_the_line_limit(env, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    for number in range(20):
        files = {f"ops{number}/_C.so": build_module(needed=(f"libabsent{number}.so",))}
        env.install_wheel(f"ops{number}", files)

    run = env.run_doctor(*DRIVER_ARGUMENTS, gpu="A100")

    assert "20 of 20 CUDA packages will fail" in run.out
    assert len(run.out.splitlines()) <= 30


@pytest.mark.parametrize("columns", [60, 80, 132])
@pytest.mark.parametrize("arguments", [(), ("-v",)])
def test_lines_wrap_and_only_a_command_or_a_path_overflows(
    torch_stack, monkeypatch, columns, arguments
):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = diagnose_on_volta(torch_stack, *arguments).out.splitlines()

    overlong_lines = [line for line in lines if len(line) > columns]
    assert [
        overlong_line
        for overlong_line in overlong_lines
        if "`" not in overlong_line and str(torch_stack.prefix) not in overlong_line
    ] == []
    assert any(columns - 20 < len(line) <= columns for line in lines)


STATES = {
    "sound": lambda env: None,
    "no image": lambda env: env.install_wheel("bad", {"bad/_C.so": build_module("sm_90")}),
    "no library": lambda env: env.install_wheel(
        "bad", {"bad/_C.so": build_module(needed=("libnccl.so.2",))}
    ),
    "an optional part": lambda env: env.install_wheel(
        "part", {"part/_C.so": build_module(), "part/libhopper.so": build_kernel_library("sm_90")}
    ),
    "code that is loaded manually": lambda env: env.install_wheel(
        "hand",
        {
            "hand/_C.so": build_library(
                source=MODULE_SOURCE, sections={".rodata": make_fatbin(make_cubin("sm_35"))}
            )
        },
    ),
    "a corrupt record": lambda env: write_tree(
        env.prefix / SITE_PACKAGES, {"cut-1.dist-info/RECORD": ""}
    ),
}


@pytest.mark.parametrize("set_up_state", STATES.values(), ids=STATES)
@pytest.mark.parametrize("arguments", [(), ("-v",)])
def test_no_headline_contradicts_a_verdict(env, set_up_state, arguments):
    env.install_wheel("ops", {"ops/_C.so": build_module()})
    set_up_state(env)
    run, document = (
        env.run_doctor(*DRIVER_ARGUMENTS, *options, gpu="A100")
        for options in (arguments, ["--json"])
    )

    headings = {"pass": "runs", "blocked": "WILL FAIL", "unchecked": "not checked"}
    for package in document.json["packages"]:
        heading = "runs, except" if package["except"] else headings[package["verdict"]]
        [line] = re.findall(rf"(?m)^{heading} .*\b{package['name']} 1\.0.*", run.out)
        assert package["verdict"] == "pass" or "native" not in line
    assert run.code == document.code
    assert ("WILL FAIL" in run.out) == ("will fail" in run.out) == (run.code == 1)
    assert ("No errors in" in run.out) == (run.code == 0)
