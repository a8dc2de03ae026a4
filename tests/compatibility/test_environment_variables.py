"""The environment variables in commit 95e7a92's manual."""

import json
import re
import socket
from pathlib import Path

import pytest

from support.fixtures.demo_package import create_demo_project
from tests.compatibility import samples

RELEASED = Path(__file__).parent / "released/95e7a92"
BUILD_VARIABLES = (
    *("NVCC_GENCODE", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "CUPY_NVCC_GENERATE_CODE"),
    *("TF_CUDA_COMPUTE_CAPABILITIES", "HERMETIC_CUDA_COMPUTE_CAPABILITIES"),
    *("CUDA_ARCH_BIN", "CUDA_ARCH_PTX", "CUDAGATE_CELL", "CUDAGATE_VERSION", "CUDAGATE_AXIS_TORCH"),
    *("NVCC", "CUDACXX", "CUDA_HOME", "CUDNN_ROOT", "SETUPTOOLS_SCM_PRETEND_VERSION"),
)


def write_matrix(**settings):
    defaults = {"package": {"name": "ops", "version": "1.0"}, "python": "3.12"}
    Path("matrix.yaml").write_text(json.dumps(defaults | settings))


def read_recipe_scripts():
    return "\n".join(path.read_text() for path in Path("recipes").glob("*/*.sh"))


def test_a_recipe_exports_the_build_variables(cli):
    write_matrix(cuda="12.6", cudnn="9", archs="sm_80", axes={"torch": ["2.10"]})

    assert cli("render").code == 0

    export_lines = " ".join(re.findall(r"\bexport (.*)", read_recipe_scripts()))
    assert set(BUILD_VARIABLES) - set(re.findall(r"(?<!\S)\w+", export_lines)) == set()


def test_cudagate_cuda_version_selects_a_toolkit(cli, monkeypatch):
    write_matrix(cuda="8.0", archs="sm_35")
    assert cli("plan", "--json").json["cells"][0]["route"] == "clang"

    monkeypatch.setenv("CUDAGATE_CUDA_8_0", "toolkit")

    assert cli("plan", "--json").json["cells"][0]["route"] == "nvcc"


def test_a_recipe_reads_cudagate_cudnn_version(cli):
    toolkits = {"8.0": {"path": "toolkit", "cudnn_path": "cudnn"}}
    write_matrix(cuda="8.0", cudnn="7.1", archs="sm_35", toolkits=toolkits)

    assert cli("render").code == 0

    assert re.search(r"\$\{?CUDAGATE_CUDNN_8_0\b", read_recipe_scripts())


def test_the_release_workflow_installs_from_cudagate_source(cli):
    Path("ops.cu").write_text("__global__ void scale() {}\n")
    Path("setup.py").write_text("from setuptools import setup\nsetup(name='ops', version='1')")

    assert cli("init").code == 0

    assert "vars.CUDAGATE_SOURCE" in Path(".github/workflows/release.yml").read_text()


def test_cudagate_facts_selects_a_published_analysis_cache(cli, monkeypatch, empty_cache):
    monkeypatch.setenv("CUDAGATE_FACTS", str(RELEASED / "facts"))

    run = cli("audit", RELEASED / "channel", "gate-ops", "--no-patches", "--json")

    assert run.json["packages"][0]["builds"][0]["facts_from"] == (RELEASED / "facts").as_uri()


@pytest.mark.network
@pytest.mark.toolchain
def test_cudagate_http_timeout_sets_the_socket_timeout(cli, monkeypatch, server):
    timeouts, set_timeout = set(), socket.socket.settimeout

    def record_timeout(connection, seconds):
        timeouts.add(seconds)
        set_timeout(connection, seconds)

    monkeypatch.setattr(socket.socket, "settimeout", record_timeout)
    monkeypatch.setenv("CUDAGATE_HTTP_TIMEOUT", "123")
    package = samples.make_valid_package().move_into(server.directory)

    assert cli("verify", f"{server.url}/{package.name}").code == 0
    assert 123 in timeouts


@pytest.mark.parametrize(("value", "prints_traceback"), [("1", True), ("", False)])
def test_cudagate_traceback_locates_an_internal_error(cli, monkeypatch, value, prints_traceback):
    def raise_error(*_arguments, **_options):
        raise ZeroDivisionError

    monkeypatch.setattr("argparse.ArgumentParser.add_argument", raise_error)
    monkeypatch.setenv("CUDAGATE_TRACEBACK", value)

    run = cli("plan")

    assert (run.code, "Traceback" in run.err) == (3, prints_traceback)


def test_xdg_cache_home_locates_the_cache(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert str(tmp_path / "cudagate") in cli("cache", "--json").json.values()


@pytest.mark.network
@pytest.mark.toolchain
def test_cuobjdump_selects_the_program_for_the_cross_check(cli, monkeypatch, tmp_path):
    program = tmp_path / "recording-cuobjdump"
    program.write_text(f"#!/bin/sh\ntouch '{tmp_path}/called'\n")
    program.chmod(0o755)
    monkeypatch.setenv("CUOBJDUMP", str(program))

    cli("inspect", samples.make_valid_package(), "--cross-check")

    assert (tmp_path / "called").exists()


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_test_command_receives_its_variables(cli, working_directory):
    settings = """
        test:
          command: |
            test "$CUDAGATE_CELL $CUDAGATE_ARCH $CUDAGATE_EVIDENCE" = "cuda129_py313 sm_80 emulated"
            test -d "$CONDA_PREFIX/conda-meta"
            "$PYTHON" -c 'import demo; demo.run("add_one", [1.0])'
            echo '<testsuite><testcase name="from_junit"/></testsuite>' > "$CUDAGATE_JUNIT"
    """
    create_demo_project(working_directory, settings)

    run = cli("test", "--arch", "sm_80", "--json")

    assert run.code == 0, run.out
    assert [case["name"] for case in run.json["results"][0]["tests"]] == ["from_junit"]
