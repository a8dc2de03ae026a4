"""Each symbol is looked up in the library that the loader would load."""

import sys
from pathlib import Path

import pytest

from support.fixtures.cuda_stacks import (
    build_module,
    get_doctor_problems,
    get_verify_problems,
    make_call_source,
    make_definition_source,
    make_torch_files,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import LIB_RPATH, write_tree
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PICK_INT, PICK_CHAR = "_ZN3c104pickEi", "_ZN3c104pickEa"
SAY_OLD = "_ZN3c103sayERKSs"
SAY_NEW = "_ZN3c103sayERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


def install_extension(env, source, *, torch_defines):
    env.install_wheel("torch", make_torch_files(defines=torch_defines), version="2.5.1")
    env.install_wheel(
        "ext", {"ext/_C.so": build_module(source=source, needed=("libc10.so",))}, requires=["torch"]
    )


def test_an_extension_for_the_installed_torch_is_valid(env):
    install_extension(env, make_call_source(PICK_INT, SAY_OLD), torch_defines=[PICK_INT, SAY_OLD])
    assert get_doctor_problems(env) == {}


def test_a_changed_torch_function_signature_is_an_error(env):
    install_extension(env, make_call_source(PICK_INT), torch_defines=[PICK_CHAR])
    ((key, finding),) = get_doctor_problems(env).items()
    assert key == ("ext", "error", "symbols")
    assert "c10::pick(int)" in finding["message"] and "torch 2.5.1" in finding["message"]
    assert f"undefined symbol: {PICK_INT}" in finding["symptom"]


def test_a_string_abi_mismatch_is_reported(env):
    install_extension(env, make_call_source(SAY_NEW), torch_defines=[SAY_OLD])
    finding = get_doctor_problems(env)["ext", "error", "symbols"]
    assert finding["code"] == "string-abi"
    assert "torch 2.5.1" in finding["message"]


def test_a_weak_symbol_may_remain_undefined(env):
    install_extension(
        env, f"#pragma weak {PICK_INT}\n{make_call_source(PICK_INT)}", torch_defines=[]
    )
    assert get_doctor_problems(env) == {}


def test_symbols_resolve_against_the_copy_on_ld_library_path(env, tmp_path, monkeypatch):
    new_library, old_library = (
        build_library(soname="libnccl.so.2", source=make_definition_source(name))
        for name in ("ncclNew", "ncclOld")
    )
    env.install_conda("nccl", {"lib/libnccl.so.2": new_library})
    dependent_module = build_module(
        source=make_call_source("ncclNew"), needed=("libnccl.so.2",), runpath=LIB_RPATH
    )
    env.install_wheel("ops", {"ops/_C.so": dependent_module})
    assert get_doctor_problems(env) == {}

    write_tree(tmp_path, {"old/libnccl.so.2": old_library})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "old"))

    assert "ncclNew" in get_doctor_problems(env)["ops", "error", "symbols"]["message"]
    [cause] = env.run_doctor("--json", gpu="A100").json["causes"]
    assert f"{tmp_path}/old " in cause["fix"] and "LD_LIBRARY_PATH" in cause["fix"]


@pytest.mark.parametrize(
    ("soname", "version"),
    [("libstdc++.so.6", "GLIBCXX_3.4.99"), ("libm.so.6", "GLIBC_ABI_NOT_YET")],
)
def test_a_symbol_version_missing_from_a_system_library_is_an_error(env, soname, version):
    newer_library = build_library(
        soname=soname,
        source=make_definition_source("f"),
        versions={version: "f"},
        flags=["-nostdlib"],
    )
    env.install_wheel(
        "ops", {"ops/_C.so": build_module(source=make_call_source("f"), against=(newer_library,))}
    )
    assert version in get_doctor_problems(env)["ops", "error", "symbols"]["message"]


@pytest.mark.parametrize(
    ("symbol", "should_fail"), [("PyLong_FromLong", False), ("PyFrom_Later", True)]
)
def test_python_symbols_resolve_against_the_environment_interpreter(env, symbol, should_fail):
    env.install_wheel("ops", {"ops/_C.so": build_module(source=make_call_source(symbol))})
    (env.prefix / "bin").mkdir()
    (env.prefix / "bin/python").symlink_to(Path(sys.executable).resolve())
    assert set(get_doctor_problems(env)) == (
        {("ops", "error", "symbols")} if should_fail else set()
    )


def test_a_module_for_a_different_python_version_is_an_error(env):
    env.install_wheel("ops", {"ops/_C.cpython-311-x86_64-linux-gnu.so": build_module()})
    assert set(get_doctor_problems(env)) == {("ops", "error", "python-abi")}


@pytest.mark.parametrize(
    ("minimum_python", "name", "is_valid"),
    [
        ("cp38", "PyLong_FromLong", True),
        ("cp311", "PyType_GetName", True),
        ("cp38", "PyType_GetName", False),
        ("cp38", "_PyLong_AsByteArray", False),
    ],
)
def test_an_abi3_tag_must_match_the_imported_symbols(cli, tmp_path, minimum_python, name, is_valid):
    files = {"ops/_C.abi3.so": build_module(source=make_call_source(name))}
    findings = get_verify_problems(
        cli, make_wheel(tmp_path, files, tag=f"{minimum_python}-abi3-linux_x86_64")
    )
    messages = [
        finding["message"] for (_, check), finding in findings.items() if check == "python-abi"
    ]
    assert [name in message for message in messages] == ([] if is_valid else [True])


def test_an_unlinked_sibling_library_is_an_error_unless_preloaded(env):
    files = {"ops/_C.so": build_module(source=make_call_source("helper"))}
    files["ops/libhelper.so"] = build_library(
        soname="libhelper.so", source=make_definition_source("helper")
    )
    env.install_wheel("ops", files | {"ops/__init__.py": "from . import _C"})
    assert set(get_doctor_problems(env)) == {("ops", "error", "symbols")}

    preload_code = "import ctypes\nctypes.CDLL(HELPER, ctypes.RTLD_GLOBAL)\nfrom . import _C"
    env.install_wheel("ops", files | {"ops/__init__.py": preload_code})
    assert get_doctor_problems(env) == {}


def test_plugin_symbols_resolve_against_the_library_that_loads_the_plugin(env):
    core_library = build_library(soname="libcore.so", source=make_definition_source("host_call"))
    files = {
        "ops/_C.so": build_module(needed=("libcore.so",), rpath="$ORIGIN"),
        "ops/libcore.so": core_library,
    }
    env.install_wheel(
        "ops", files | {"ops/libplugin.so": build_library(source=make_call_source("host_call"))}
    )
    assert get_doctor_problems(env) == {}


def test_artifacts_that_are_verified_together_resolve_each_other(cli, tmp_path):
    def verify_wheels(symbol, *, with_provider=True):
        core_library = build_library(soname="libcore.so", source=make_definition_source(symbol))
        provider_wheel = make_wheel(tmp_path, {"core/libcore.so": core_library}, name="core")
        link_options = {"needed": ("libcore.so",), "rpath": "$ORIGIN/../core"}
        files = {
            "ops/_C.so": build_module(
                "sm_80", "sm_90", source=make_call_source("wanted"), **link_options
            )
        }
        dependent_wheel = make_wheel(tmp_path, files, name="ops", requires=["core==1.0"])
        return set(
            get_verify_problems(
                cli, dependent_wheel, *[provider_wheel] * with_provider, "--ignore", "ptx-fallback"
            )
        )

    assert verify_wheels("wanted") == set()
    assert verify_wheels("another") == {("error", "symbols")}
    assert ("error", "symbols") not in verify_wheels("another", with_provider=False)


def test_a_preloaded_library_exports_its_symbols_to_every_module(env, tmp_path, monkeypatch):
    env.install_wheel("ops", {"ops/_C.so": build_module(source=make_call_source("shimmed"))})
    write_tree(tmp_path, {"libshim.so": build_library(source=make_definition_source("shimmed"))})
    assert set(get_doctor_problems(env)) == {("ops", "error", "symbols")}

    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libshim.so"))

    assert get_doctor_problems(env) == {}
