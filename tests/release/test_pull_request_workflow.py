"""The pull-request workflow that `init` writes, and the `test` action."""

import json
import platform
import re
import sys
from pathlib import Path

import pytest

from cudagate.output.source_locations import SourceIndex
from cudagate.release.workflow import PULL_REQUEST_WORKFLOW_FILE, render_pull_request_workflow
from support.fixtures import github_actions
from support.fixtures.built_project import ROOT
from support.fixtures.demo_package import PASSING_TEST, build_package_files, write_files
from support.fixtures.packages import make_wheel
from support.fixtures.releases import Project

PYTHON_BIN = Path(sys.executable).parent
KERNELS = """\
extern "C" __global__ void add_one(float *x, int n) { if (threadIdx.x < n) x[threadIdx.x] += 1; }
extern "C" __global__ void overrun(float *x, int n) {
  x[n + threadIdx.x] = 1;
}
"""
FAILING_TESTS = """\
import demo
def test_overrun(): demo.run("overrun", [1.0])
class TestValues:
    def test_wrong(self): assert "<b>" == ""
"""


@pytest.fixture
def repository(tmp_path):
    directory = tmp_path / "repository"
    files = build_package_files(("sm_75", "compute_75"), kernels=KERNELS, flags=["-lineinfo"])
    make_wheel(directory / "dist", files, tag=f"cp313-cp313-linux_{platform.machine()}")
    tests = {"tests/test_demo.py": PASSING_TEST, "tests/test_more.py": FAILING_TESTS}
    write_files(directory, {"src/kernels.cu": KERNELS, **tests})
    return directory


def list_error_locations(log):
    return re.findall(r"^::error (.*?)::", log, re.MULTILINE)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_the_workflow_and_the_action_annotate_the_faulty_lines(cli, repository, tmp_path):
    """The build step copies a prebuilt wheel; the tests of `capture` run real builds."""

    def rewrite_script(script):
        script = script.replace("pip wheel . --no-deps -w dist", f"cp -r {tmp_path}/dist .")
        return re.sub(r"uv (venv|pip)(.*\\\n)?.*", ":", script)

    assert "cudagate capture --" in cli("init", repository).out
    matrix = repository / "matrix.yaml"
    matrix.write_text(re.sub(r"\[sm_75\+PTX.*", "[sm_75+PTX, sm_90]", matrix.read_text()))
    (repository / "dist").rename(tmp_path / "dist")
    workflow = github_actions.load_yaml(repository / PULL_REQUEST_WORKFLOW_FILE)
    run = github_actions.WorkflowRun(
        workflow, repository, tmp_path / "run", None, "", PYTHON_BIN, rewrite=rewrite_script
    ).run()

    assert run.results == {"plan": "success", "build": "success", "test": "failure"}, run.log
    expected_locations = [
        "file=src/kernels.cu,line=3,title=cudagate out-of-bounds",
        "file=tests/test_more.py,line=4,title=cudagate test failed",
    ]
    assert list_error_locations(run.log) == expected_locations, run.log
    assert "::sm_75, sm_90: overrun: " in run.log
    summary = (tmp_path / "run/test-0/summary").read_text()
    assert "## cudagate verify" in summary and "| sm_90 | FAILED | 1 | 2 | 0 | 2 of 2 |" in summary
    assert "<b>" not in summary

    inputs = {"matrix": "matrix.yaml", "arch": "sm_75", "artifacts": f"{tmp_path}/dist\n"}
    process = run_action(inputs, repository, tmp_path)
    assert (process.returncode, list_error_locations(process.stdout)) == (1, expected_locations)


def run_action(inputs, workspace, temp_directory):
    action = github_actions.load_yaml(ROOT / ".github/actions/test/action.yml")
    (step,) = (step for step in action["runs"]["steps"] if step.get("name") == "Test")
    defaults = {name: definition["default"] for name, definition in action["inputs"].items()}
    environment = {
        name: github_actions.expand_expressions(value, {"inputs": defaults | inputs})
        for name, value in step["env"].items()
    }
    environment |= {"RUNNER_TEMP": str(temp_directory), "GITHUB_WORKSPACE": str(workspace)}
    environment["GITHUB_STEP_SUMMARY"] = str(temp_directory / "summary")
    (temp_directory / "cudagate").symlink_to(PYTHON_BIN.parent)
    return github_actions.run_script(step["run"], workspace, environment)


def test_the_action_passes_each_line_as_one_argument_and_runs_none(tmp_path):
    make_wheel(tmp_path / "my dist", {"demo.py": ""}, tag="py3-none-any")
    write_files(tmp_path, {"tests/test_demo.py": ""})
    inputs = {"artifacts": "my dist/*.whl", "arch": "7.5;8.0", "requirements": "a==1.*\n$(touch b)"}
    process = run_action(inputs | {"arguments": "--timeout\n5"}, tmp_path, tmp_path)
    assert (process.returncode, (tmp_path / "b").exists()) == (2, False)
    assert "'$(touch b)' is not a pip requirement" in process.stdout


def test_cells_are_tested_on_hosted_runners_even_where_the_release_uses_gpus(tmp_path, cli):
    runners = [{"kind": "github", "labels": {"sm_75": ["self-hosted", "t4"]}}]
    project = Project.create(tmp_path, runners=runners)
    output = cli("plan", "--matrix", project.matrix, "--format", "github-cells").out
    jobs = json.loads(output.removeprefix("cells="))["include"]
    assert [(job["cell"], job["hosted_runner"]) for job in jobs] == [
        (cell.id, "ubuntu-latest") for cell in project.plan.cells
    ]


def test_the_workflow_has_no_secret_no_write_permission_and_no_expression_in_a_script():
    text = render_pull_request_workflow()
    workflow = github_actions.load_yaml(text)
    assert (workflow["permissions"], "secrets." in text) == ({"contents": "read"}, False)
    for job in workflow["jobs"].values():
        assert "permissions" not in job
        assert not any("${{" in step.get("run", "") for step in job["steps"])


@pytest.mark.parametrize(
    ("path", "expected_file"),
    [
        ("/tmp/build/work/a/ops.cu", "a/ops.cu"),
        ("../b/ops.cu", "b/ops.cu"),
        ("/tmp/ops.cu", None),
        ("/usr/local/cuda/include/util.cuh", None),
    ],
)
def test_a_path_of_the_build_is_mapped_only_to_a_unique_file(tmp_path, path, expected_file):
    write_files(tmp_path, dict.fromkeys(["a/ops.cu", "b/ops.cu", "util.cuh"], ""))
    assert SourceIndex(tmp_path).find_file(path) == expected_file


def test_a_kernel_is_located_by_its_definition(tmp_path):
    source = "__global__ void sum(int *);\n__global__ void __launch_bounds__(64)\nsum(int *p) {}"
    write_files(tmp_path, {"ops.cu": source})
    assert SourceIndex(tmp_path).find_kernel("sum") == ("ops.cu", 3)
