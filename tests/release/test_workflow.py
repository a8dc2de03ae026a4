import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cudagate.packages.metadata import PackageFormat
from cudagate.release import workflow as workflow_module
from cudagate.release.ledger import read_ledger
from cudagate.release.workflow import (
    WORKFLOW_FILE,
    ExternalBuild,
    get_installed_source,
    render_pull_request_workflow,
    render_release_workflow,
)
from cudagate.repositories.conda.install import ensure_tool_env
from cudagate.util.errors import UsageError
from support.fixtures import github_actions, publish_services
from support.fixtures.built_project import CELL, ROOT, create_project
from support.fixtures.releases import Project, serve_directory, snapshot_directory

COMMITTED_WORKFLOW = (ROOT / WORKFLOW_FILE).read_text()
ACTION = ROOT / ".github/actions/verify"
PUBLISHING_JOBS = ("publish", "upload")
PYTHON_BIN = Path(sys.executable).parent


def test_the_committed_workflow_matches_the_generated_workflow():
    assert render_release_workflow(source=".") == COMMITTED_WORKFLOW, "run `nox -s generate`"


@pytest.mark.parametrize(
    "path",
    [
        WORKFLOW_FILE,
        ".github/workflows/ci.yml",
        ".github/actions/check-lock/action.yml",
        ".github/actions/test/action.yml",
        ".github/actions/verify/action.yml",
        ".ci/run",
        ".pre-commit-hooks.yaml",
        "examples/cibuildwheel/pyproject.toml",
    ],
)
def test_each_installation_selects_the_required_python(path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    selected_versions = re.findall(r"python[ :]?(3\.[0-9]+)", (ROOT / path).read_text())

    assert set(selected_versions) == {project["requires-python"].removeprefix(">=")}


@pytest.mark.network
@pytest.mark.toolchain
def test_actionlint_accepts_our_workflows_and_one_written_for_another_project(tmp_path):
    tools = ensure_tool_env("actionlint", ["actionlint", "shellcheck"]) / "bin"
    workflows = shutil.copytree(ROOT / ".github", tmp_path / ".github") / "workflows"
    (tmp_path / ".git").mkdir()
    (workflows / "other.yml").write_text(render_release_workflow("gpu/my 'matrix' é.yaml"))
    step = {"uses": "./.github/actions/verify", "with": {"artifacts": "dist/*", "arch": "7.5"}}
    steps = [step, {"uses": "./.github/actions/check-lock", "with": {"files": "uv.lock"}}]
    steps.append({"uses": "./.github/actions/test", "with": {"arch": "sm_75"}})
    external_builds = [
        None,
        ExternalBuild(format=PackageFormat.CONDA),
        ExternalBuild(format=PackageFormat.WHEEL),
        ExternalBuild(format=PackageFormat.WHEEL, uses_torch=True, variables={"FORCE_CUDA": "1"}),
    ]
    for index, build in enumerate(external_builds):
        text = render_pull_request_workflow("gpu/my 'matrix' é.yaml", external_build=build)
        (workflows / f"pull-request-{index}.yml").write_text(text)
    caller = {"on": "push", "jobs": {"verify": {"runs-on": "ubuntu-latest", "steps": steps}}}
    (workflows / "caller.yml").write_text(json.dumps(caller))

    argv = [tools / "actionlint", "-shellcheck", tools / "shellcheck", "-verbose"]
    argv += ["-ignore", 'unexpected key "queue" for "concurrency"']  # newer than actionlint
    process = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 0, process.stdout
    assert "Found 0 errors in 8 files" in process.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob(".github/workflows/*")), ids=lambda p: p.name)
def test_only_publishing_can_write_and_no_script_contains_an_expression(path):
    workflow = github_actions.load_yaml(path)
    assert workflow["permissions"] == {"contents": "read"}
    for name, job in workflow["jobs"].items():
        assert ("write" in job.get("permissions", {}).values()) == (name in PUBLISHING_JOBS)
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            assert not re.search(r"pip install.* cudagate( |$)", step.get("run", ""))
            if "checkout" in step.get("uses", ""):
                assert (name != "publish", step["with"]["persist-credentials"]) == (True, False)


@pytest.mark.parametrize("name", ['a "b" $(c) `d`: é #.yaml', "<<DIST>>/{{ m }}.yaml", "no"])
def test_special_characters_in_a_path_are_escaped(name):
    assert github_actions.load_yaml(render_release_workflow(name))["env"]["MATRIX"] == name


@pytest.mark.parametrize("name", ["${{ secrets.X }}", "a\nb", "*/m.yaml", "../m.yaml", "/m.yaml"])
def test_a_path_that_github_would_misparse_is_rejected(name):
    with pytest.raises(UsageError):
        render_release_workflow(name)


@pytest.mark.parametrize("source", ["cudagate", "cudagate==0.1", ""])
def test_cudagate_is_never_installed_by_its_bare_name(source):
    with pytest.raises(UsageError, match="not on PyPI"):
        render_release_workflow(source=source)


@pytest.mark.parametrize(
    "url, source",
    [
        ("https://example.org/cudagate", "git+https://example.org/cudagate@abc"),
        ("https://me:secret@example.org/cudagate", None),
        ("file:///home/me/cudagate", None),
    ],
)
def test_only_a_public_git_url_is_used_as_the_source(monkeypatch, tmp_path, url, source):
    origin = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    metadata = workflow_module.metadata
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    assert get_installed_source() == source


def test_a_new_tag_does_not_cancel_a_pending_release():
    concurrency = github_actions.load_yaml(COMMITTED_WORKFLOW)["concurrency"]
    assert (concurrency["cancel-in-progress"], concurrency["queue"]) == (False, "max")


def test_no_job_that_can_write_checks_out_another_project():
    jobs = github_actions.load_yaml(render_release_workflow())["jobs"]
    assert not [name for name in PUBLISHING_JOBS if "checkout" in json.dumps(jobs[name])]


def run_workflow(text, repository, directory, python_bin=PYTHON_BIN, **settings):
    pages = repository.parent / "pages"
    with serve_directory(pages) as url:
        workflow = github_actions.load_yaml(text)
        return github_actions.WorkflowRun(
            workflow, repository, directory, pages, url, python_bin, **settings
        ).run()


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_the_workflows_own_commands_publish_a_real_cell(cli, tmp_path):
    repository = create_project(tmp_path / "repository", "builder: rattler-build\n")
    matrix = repository / "matrix.yaml"
    matrix.write_text(re.sub(r"archs: .*", "archs: [sm_35, sm_75]", matrix.read_text()))
    assert cli("lock", "--matrix", matrix).code == 0
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    shutil.copytree(ROOT / "verifier", repository / "verifier")
    install_directory = tmp_path / "run/plan-0/cudagate"

    def rewrite_script(script):
        if "uv venv" in script and install_directory.exists():
            return f'echo {install_directory}/bin >> "$GITHUB_PATH"'
        return script.replace("--no-cache", "").replace("3.15", sys.executable)

    settings = {"inputs": {"first_release": True}, "rewrite": rewrite_script}
    run = run_workflow(COMMITTED_WORKFLOW, repository, tmp_path / "run", **settings)

    assert {job for job, result in run.results.items() if result != "success"} == {"upload"}, (
        run.log
    )
    assert (install_directory / "bin/cudagate").exists()
    (release,) = read_ledger(run.pages).releases
    (entry,) = release.artifacts
    assert release.published
    uploaded_files = snapshot_directory(run.get_artifact_path(f"dist-{CELL}"))
    assert uploaded_files.keys() == {entry.file, f".ptx/{entry.file}.zip"}
    assert uploaded_files[entry.file] == entry.sha256
    assert all(record.bound for record in entry.archs.values())
    assert snapshot_directory(run.pages)[entry.path] == entry.sha256
    assert [record.evidence for record in entry.archs.values()] == ["emulated", "emulated"]
    assert "PASSED" in (run.get_artifact_path("report") / "report.html").read_text()


@pytest.mark.network
@pytest.mark.toolchain
class TestWithPrebuiltPackages:
    """The checkout has valid packages and results, so only a job's result can block the release."""

    @pytest.fixture
    def run_release(self, tmp_path):
        project = Project.create(tmp_path / "repository", python=["3.7"], archs=["sm_75"])
        project.build_and_test()

        def run_with_failure(failing=None, first=True):
            def rewrite_script(script):
                if failing and f"cudagate {failing} " in script:
                    return "exit 1"
                return script if re.search("cudagate (plan|gate)|sha256sum", script) else ""

            directory = tmp_path / f"run-{failing}-{first}"
            settings = {"inputs": {"first_release": first}, "rewrite": rewrite_script}
            return run_workflow(render_release_workflow(), project.directory, directory, **settings)

        return run_with_failure

    @pytest.mark.parametrize("job", ["plan", "build", "verify", "test"])
    def test_a_failed_job_blocks_and_nothing_is_published(self, run_release, job):
        run = run_release(failing=job)

        assert (run.results["gate"], run.results["publish"]) == ("failure", "skipped")
        assert f"the job {job} ended as 'failure'" in run.log
        assert ("ended as 'skipped'" in run.log) == (job != "test")
        assert "BLOCKED" in (run.get_artifact_path("report") / "report.html").read_text()
        assert not run.pages.exists()

    def test_a_later_release_requires_the_published_ledger(self, run_release, tmp_path):
        assert run_release(first=False).results["publish"] == "skipped"
        assert run_release(first=True).results["publish"] == "success"
        shutil.rmtree(tmp_path / "run-None-False")
        assert run_release(first=False).results["publish"] == "success"


class TestWithServices:
    def run_release(self, project, name, is_first_release):
        def rewrite_script(script):
            return "" if re.search("uv |cudagate (build|verify|test) ", script) else script

        settings = {
            "inputs": {"first_release": is_first_release},
            "secrets": {"PYPI_TOKEN": "test"},
        }
        directory = project.directory.parent / name
        return run_workflow(
            render_release_workflow(),
            project.directory,
            directory,
            rewrite=rewrite_script,
            **settings,
        )

    def create_project(self, tmp_path, target, pages):
        settings = {"publish": [target], "workflow": {"pages": pages}, "formats": ["wheel"]}
        project = Project.create(
            tmp_path / "repository", python=["3.7"], archs=["sm_75"], **settings
        )
        return project.build_and_test()

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_the_ledger_is_deployed_to_pages_and_the_wheel_to_an_index(self, tmp_path):
        with publish_services.run_pypiserver(tmp_path / "index") as url:
            target = {"to": "pypi", "upload_url": url, "url": f"{url}/simple"}
            project = self.create_project(tmp_path, target, "ledger")
            run = self.run_release(project, "run", is_first_release=True)

        assert set(run.results.values()) == {"success"}, run.log
        assert list(snapshot_directory(run.pages)) == ["verified.json"]
        assert snapshot_directory(tmp_path / "index") == snapshot_directory(project.dist)

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_without_pages_the_ledger_is_stored_in_github_releases(self, tmp_path, github):
        target = {"to": "github", "repository": f"{github.host}/me/demo"}
        project = self.create_project(tmp_path, target, "none")
        run = self.run_release(project, "first", is_first_release=True)
        assert (run.results["publish"], run.results["upload"]) == ("skipped", "success"), run.log

        run = self.run_release(project.build_and_test(), "other-bytes", is_first_release=False)

        assert (run.results["upload"], "frozen-name" in run.log) == ("skipped", True), run.log
        assert (run.pages.exists(), github.unexpected_hosts) == (False, [])


def test_with_no_source_the_workflow_fails_and_reports_the_variable(tmp_path):
    project = Project.create(tmp_path / "repository")
    text = render_release_workflow().replace("uv venv", ": uv venv")
    run = run_workflow(text, project.directory, tmp_path / "run")

    assert run.results["plan"] == "failure"
    assert "CUDAGATE_SOURCE: set this repository variable" in run.log


def test_a_cell_with_a_container_is_built_through_docker(tmp_path):
    """The tests have no container engine, so this checks only the command line."""
    steps = github_actions.load_yaml(COMMITTED_WORKFLOW)["jobs"]["build"]["steps"]
    context = {"matrix": {"container": "old/cuda:8.0"}}
    (script,) = (
        step["run"]
        for step in steps
        if "if" in step and github_actions.should_run(step, context, True)
    )
    mock_functions = 'python() { :; }; docker() { printf "%s\\n" "$@"; }\n'
    variables = {"IMAGE": "old/cuda:8.0", "CELL": "cuda80_py27", "MATRIX": "my matrix.yaml"}

    process = github_actions.run_script(
        mock_functions + script, tmp_path, variables | {"RUNNER_TEMP": str(tmp_path)}
    )

    argv = process.stdout.splitlines()
    assert argv[argv.index("--entrypoint") + 2] == "old/cuda:8.0"
    assert argv[-7:] == [
        "cudagate",
        "build",
        "--matrix",
        "my matrix.yaml",
        "--locked",
        "--only",
        "cuda80_py27",
    ]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "inputs, code, error_pattern",
    [
        ({"artifacts": "my dist/*py37*.conda\nmy dist/*py38*\n", "arch": "3.5;7.5+PTX"}, 0, None),
        ({"matrix": "matrix.yaml"}, 0, None),
        ({"arch": "sm_37", "strict": "true"}, 1, "::error .*arch-coverage"),
        ({"driver": "375.39"}, 1, "::error .*driver-floor"),
        ({"driver": "375.39", "arguments": "--ignore\ndriver-floor"}, 0, None),
        ({"strict": "maybe"}, 2, "::error::.*strict"),
        ({"arch": "$(touch run)"}, 2, r"cudagate: error: .*\$\(touch"),
        ({"artifacts": "nothing/*.whl\n$(touch run)"}, 3, r"::error .*\$\(touch run\)"),
    ],
)
def test_the_verify_action_forwards_its_inputs(project, tmp_path, inputs, code, error_pattern):
    inputs = {"artifacts": "my dist"} | inputs
    action = github_actions.load_yaml(ACTION / "action.yml")
    step = action["runs"]["steps"][-1]
    context = {
        "inputs": {key: definition["default"] for key, definition in action["inputs"].items()}
        | inputs
    }
    environment = {
        key: github_actions.expand_expressions(value, context) for key, value in step["env"].items()
    }
    environment |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    (tmp_path / "cudagate").symlink_to(PYTHON_BIN.parent)
    project.dist.rename(project.directory / "my dist")

    process = github_actions.run_script(step["run"], project.directory, environment)

    assert process.returncode == code, process.stdout
    errors = re.findall(r"^(?:::error|cudagate: error).*", process.stdout, re.MULTILINE)
    if error_pattern:
        assert any(re.match(error_pattern, error) for error in errors), process.stdout
    else:
        assert errors == []
    assert not (project.directory / "run").exists()
    assert (ACTION / "../../../pyproject.toml").is_file()
