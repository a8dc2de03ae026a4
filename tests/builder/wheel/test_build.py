"""A real build of gate_ops as a wheel."""

import re
import subprocess
import sys
import zipfile

import pytest

from cudagate.builder.wheel.libraries import stage_provided_libraries
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from cudagate.packages.reader import read_artifact
from support.fixtures.built_project import create_project, run_build
from support.fixtures.toolchain import create_once

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]


def create_wheel_project(directory, extra_yaml=""):
    matrix = create_project(directory, extra_yaml) / "matrix.yaml"
    text = matrix.read_text().replace("formats: [conda]", "formats: [wheel]")
    matrix.write_text(re.sub(r"archs: .*", "archs: [sm_35, sm_75]", text))
    return matrix


@pytest.fixture(scope="module")
def project():
    return create_once(
        "wheel-project", lambda directory: run_build(create_wheel_project(directory).parent)
    )


def test_the_wheel_is_named_for_its_cell_and_has_no_build_paths(project):
    (wheel,) = project.glob("dist/*.whl")
    assert wheel.name.startswith("gate_ops-0.1.0+cu102.cudnn76-cp37-cp37m-manylinux")
    inventory = read_artifact(wheel)
    (binary,) = inventory.binaries
    assert (binary.host.rpath, binary.host.runpath) == ((), ())
    assert inventory.manifest.provided == ("libcudnn.so.7",)
    assert inventory.wheel.requires_dist == ("numpy",)
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "libcu" in name]


def test_the_wheel_passes_verify_and_its_tests(cli, project, tmp_path):
    matrix = project / "matrix.yaml"
    assert cli("verify", project / "dist", "--matrix", matrix).code == 0
    test_run = cli("test", "--matrix", matrix, "--arch", "sm_35", "--results", tmp_path, "--json")
    (result,) = test_run.json["results"]
    assert (test_run.code, result["failed"], result["evidence"]) == (0, 0, "emulated")


def test_only_the_provided_libraries_are_staged(tmp_path):
    matrix = load_matrix(create_wheel_project(tmp_path / "project"))
    (cell,) = make_plan(matrix).cells
    staged_names = stage_provided_libraries(cell, matrix, ["libcudnn.so.7"], tmp_path / "lib")
    assert {name.partition(".")[0] for name in staged_names} == {"libcudnn"}
    load_script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cudnnGetVersion())"
    library = tmp_path / "lib/libcudnn.so.7"
    assert subprocess.check_output([sys.executable, "-c", load_script, library]) == b"7605\n"
    assert stage_provided_libraries(cell, matrix, [], tmp_path / "none") == ()


def test_a_command_that_produces_no_wheel_fails_its_cell(cli, tmp_path):
    matrix = create_wheel_project(tmp_path, "build: {wheel_command: 'true'}\n")
    build_run = cli("build", "--matrix", matrix)
    assert build_run.code == 1
    assert "no wheel" in build_run.out
    assert not list(tmp_path.glob("dist/*"))
