import subprocess
import sys

import pytest

from cudagate.builder.conda.recipe import render_recipe
from cudagate.builder.dist import DistDirectory
from cudagate.builder.inputs import digest_planned_inputs, digest_recipe
from cudagate.builder.scheduler import find_project_sources
from cudagate.packages.device_code import SavedPtx, SavedPtxIndex
from cudagate.packages.metadata import PackageFormat
from cudagate.util.cache import Workspace
from support.fixtures.releases import PY37, get_blocking_rules

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.fixture
def built_source(project, tmp_path):
    project.update_matrix(build={"exclude": ["tests", "**/*.rst"]})
    (project.directory / "src/kernel.cu").write_text("// the fault")
    matrix, workspace = project.plan.matrix, Workspace.from_matrix_file(project.matrix)
    sources = find_project_sources(matrix, workspace)
    artifact = project.get_artifact_path().rename(tmp_path / project.get_artifact_path().name)
    inputs = digest_planned_inputs(
        project.get_cell(PY37), PackageFormat.CONDA, matrix, sources.compute_digest()
    )
    inputs["recipe"] = digest_recipe(render_recipe(project.get_cell(PY37), matrix))
    saved_ptx = SavedPtx(SavedPtxIndex(ptxas=None, cubins={}, other_fatbins=()), {})
    DistDirectory(workspace).add_artifact(
        artifact, inputs, saved_ptx, sources.compute_file_digests()
    )
    return matrix.source


@pytest.mark.parametrize(
    "name", ["kernel.cu", "new.cuh", "README.md", "docs/value.txt", "table.bin"]
)
def test_an_unbuilt_source_change_is_staged_with_a_warning_and_not_published(
    built_source, run_gate, name
):
    assert run_gate().json["warnings"] == []

    (built_source / name).parent.mkdir(exist_ok=True)
    (built_source / name).write_text("// the fix")
    run = run_gate()

    assert get_blocking_rules(run) == []
    assert [text.partition(";")[0] for text in run.json["warnings"]] == [
        f"{PY37}: the sources changed after the build ({name})"
    ]
    assert get_blocking_rules(run_gate("--publish")) == ["outdated-build"]


def test_a_change_to_excluded_files_does_not_block_publishing(built_source, project, run_gate):
    for name in ("README.rst", "tests/test_new.py", ".kernel.cu.swp"):
        (built_source / name).write_text("new")
    for cell in project.plan.cells:
        project.write_results(project.get_artifact_path(cell.id), cell.archs)
    assert get_blocking_rules(run_gate("--publish")) == []


def test_a_changed_host_requirement_is_outdated(built_source, project, run_gate):
    project.update_matrix(requirements={"host": ["zlib"]})
    assert "outdated-build" in get_blocking_rules(run_gate("--publish"))


def test_the_redirected_output_of_the_gate_is_not_an_input(built_source, project):
    command = [sys.executable, "-m", "cudagate", "gate", "--publish", "--matrix", project.matrix]
    with (built_source / "gate.txt").open("w") as output:
        assert subprocess.run(command, stdout=output).returncode == 0
