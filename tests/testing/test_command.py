"""`cudagate test`, from dist/ to results/."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import cudagate
from cudagate.builder.environments import get_test_solve_request
from cudagate.builder.lock import Lock
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.files import compute_file_sha256
from support.fixtures.built_project import get_built_project, get_conda_artifact
from support.fixtures.demo_package import (
    MODULE,
    build_package_files,
    create_demo_project,
    write_matrix,
)
from support.fixtures.device_code import build_library
from support.fixtures.servers import wait_until

SCHEMA = json.loads((Path(cudagate.__file__).parent / "schemas/results.schema.json").read_text())


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    directory = tmp_path / "my próject"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


def get_result_fields(run, *keys):
    return [tuple(result[key] for key in keys) for result in run.json["results"]]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_built_package_is_retested_only_when_its_tests_change(cli, project_directory):
    shutil.copytree(get_built_project(), project_directory, dirs_exist_ok=True)
    first_run = cli("test", "--arch", "sm_35,7.5", "--only", "py37", "--json")
    assert first_run.code == 0, first_run.err
    assert get_result_fields(first_run, "arch", "runner", "evidence", "failed", "not_run") == [
        ("sm_35", "emulated", "emulated", 0, 2),
        ("sm_75", "emulated", "emulated", 0, 2),
    ]
    assert {result["sha256"] for result in first_run.json["results"]} == {
        compute_file_sha256(get_conda_artifact(project_directory))
    }
    for document in (
        first_run.json,
        *(json.loads(path.read_text()) for path in project_directory.glob("results/*")),
    ):
        jsonschema.validate(document, SCHEMA)

    second_run = cli("test", "--arch", "sm_35")
    assert "1 reused" in second_run.out
    assert "sm_35: 5 of 5 kernels ran" in second_run.out
    assert "sm_35, ran PTX sm_35, cubin-verified" in " ".join(second_run.out.split())
    assert "lists them: tests/test_conv.py::test_forward" in second_run.out

    (project_directory / "ops_src/tests/test_new.py").write_text(
        "def test_new(): assert '\\x1b[2J' == ''"
    )
    run_after_change = cli("test", "--arch", "sm_35")
    assert run_after_change.code == 1
    assert "sm_35: 1 test failed: tests/test_new.py::test_new" in run_after_change.out
    assert "\x1b" not in run_after_change.out
    result_files = project_directory.glob("results/*.sm_35.*")
    assert sorted(path.suffix for path in result_files) == [".json", ".log"]

    (project_directory / "ops_src/tests/test_new.py").unlink()
    assert "the tests failed on runner emulated" in cli("gate").out
    assert (cli("test", "--arch", "sm_35").code, "failed-tests" in cli("gate").out) == (0, False)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_missing_image_fails_only_its_arch_with_the_drivers_error(
    cli, project_directory, monkeypatch
):
    extra_yaml = "runners: [{kind: github, name: t4, archs: sm_80, labels: [gpu]}]"
    create_demo_project(
        project_directory, extra_yaml, files=build_package_files(("sm_80", "compute_80"))
    )
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    run = cli("test", "--arch", "75,80", "--json")
    assert (run.code, get_result_fields(run, "arch", "runner", "evidence")) == (
        1,
        [("sm_75", "emulated", "none"), ("sm_80", "t4", "emulated")],
    )
    assert "209" in json.loads(Path(run.json["results"][0]["path"]).read_text())["log"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_test_tool_does_not_satisfy_an_undeclared_dependency(cli, project_directory):
    create_demo_project(
        project_directory, files=build_package_files(module=f"import pluggy\n{MODULE}")
    )
    run = cli("test")
    assert run.code == 1
    assert "does not import with its declared dependencies alone" in run.out
    assert "No module named 'pluggy'" in run.out


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected_message"), [("conda", "cannot be installed"), ("wheel", "pip")]
)
def test_an_artifact_that_does_not_install_fails(cli, project_directory, kind, expected_message):
    create_demo_project(project_directory, kind=kind, depends=["numpy <0.1"])
    run = cli("test", "--json")
    assert (run.code, get_result_fields(run, "outcome")) == (1, [("failed",), ("failed",)])
    assert expected_message in run.json["results"][0]["reason"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_wheel_is_tested_with_only_its_declared_and_provided_libraries(cli, project_directory):
    toolkit = project_directory / "cuda/lib64"
    toolkit.mkdir(parents=True)
    for name in ("libcublas.so.12", "libcudart.so.12"):
        (toolkit / name).write_bytes(build_library(soname=name))
    extra_yaml = "toolkits: {12.9: {path: cuda}}\nprovided: [libcublas.so.*]"
    create_demo_project(project_directory, extra_yaml, kind="wheel", depends=["six"])
    (project_directory / "tests/test_libraries.py").write_text(
        "import ctypes, os, six\n"
        "def test_them():\n"
        "    ctypes.CDLL('libcublas.so.12')\n"
        "    assert os.listdir(os.environ['LD_LIBRARY_PATH'].split(':')[-1]) == ['libcublas.so.12']"
    )
    run = cli("test", "--arch", "sm_80", "--json")
    assert get_result_fields(run, "evidence", "passed") == [("emulated", 2)], run.err
    (result,) = run.json["results"]
    assert result["kernels"] == {
        "shipped": 3,
        "launched": 1,
        "never_launched": ["exotic", "overrun"],
    }
    assert "1 of 3 kernels ran; never launched: exotic, overrun" in run.err
    for spec_prefix in ("six==1.", "python=3.13.", "pytest="):
        assert any(package.startswith(spec_prefix) for package in result["installed"])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_package_that_the_emulator_cannot_run_is_static_and_no_failure(cli, project_directory):
    create_demo_project(project_directory)
    (project_directory / "tests/test_demo.py").write_text(
        "import demo\ndef test_x(): demo.run('exotic', [1])"
    )
    run = cli("test", "--arch", "sm_80")
    assert run.code == 3, run.out
    assert "the emulator cannot run this package" in run.out
    assert "gate.evidence requires stronger evidence on sm_80" in run.out
    assert "1 static only" in run.out


def test_a_missing_cell_is_unchecked_unless_it_is_optional(cli, project_directory):
    write_matrix(project_directory, "test: {command: 'true'}")
    run = cli("test")
    assert run.code == 3
    assert "run `cudagate build --only cuda129_py313`" in run.out
    write_matrix(
        project_directory, "test: {command: 'true'}\noptional: [{cuda: 12.9, reason: no toolkit}]"
    )
    run = cli("test")
    assert run.code == 0
    assert "not built, and optional: no toolkit" in run.out


def test_an_unreadable_artifact_or_result_is_unchecked(cli, project_directory):
    write_matrix(
        project_directory, "test: {command: 'true'}\noptional: [{cuda: 12.9, reason: no toolkit}]"
    )
    for name in ("dist/demo-1.0-x_0.conda", "results/x.result.json"):
        (project_directory / name).parent.mkdir()
        (project_directory / name).write_text("cut sho")
        run = cli("test")
        assert (run.code, Path(name).name in run.out) == (3, True)
        (project_directory / name).unlink()


@pytest.mark.network
@pytest.mark.toolchain
def test_a_named_runner_without_the_gpu_tests_nothing(cli, project_directory):
    create_demo_project(project_directory, "runners: [{kind: local, archs: sm_35}]")
    run = cli("test", "--runner", "local", "--json")
    assert (run.code, run.json["results"]) == (3, [])
    assert "no selected runner (local) has that GPU" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "there are no tests at"),
        (("--runner", "emulatd"), "did you mean 'emulated'"),
        (("--arch", "sm_35"), "no selected cell declares sm_35"),
        (("--arch", "banana"), "banana"),
    ],
)
def test_invalid_arguments_exit_with_a_usage_error(cli, project_directory, arguments, message):
    write_matrix(project_directory)
    run = cli("test", *arguments)
    assert (run.code, message in run.err) == (2, True)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_result_and_no_job_files(project_directory):
    marker_file = project_directory / "started"
    create_demo_project(
        project_directory,
        f"""test: {{command: 'echo $PWD > "{marker_file}"; sleep 600'}}""",
    )
    arguments = [sys.executable, "-m", "cudagate", "test", "--arch", "sm_80"]
    with subprocess.Popen(
        arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            wait_until(
                lambda: marker_file.exists() and marker_file.read_text(), lambda: "the job", 600
            )
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, list(project_directory.glob("results/*"))) == (130, [])
    assert not Path(marker_file.read_text().strip()).exists()


@pytest.mark.parametrize(
    ("extra_yaml", "code"),
    [
        ("gate: {evidence: static}", 0),
        ("gate: {evidence: {default: static, sm_80: emulated}}", 2),
        ("gate: {evidence: static}\ntest: {files: tsets}", 2),
    ],
)
def test_a_project_may_have_no_tests_only_under_a_static_policy(
    cli, project_directory, extra_yaml, code
):
    write_matrix(project_directory, extra_yaml)
    run = cli("test")
    assert (run.code, "not tested: every cell" in run.out) == (code, code == 0)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "outcome"), [(MODULE, "unsupported"), ("raise RuntimeError('broken')", "failed")]
)
def test_a_project_with_no_tests_is_installed_and_imported_on_demand(
    cli, project_directory, module, outcome
):
    extra_yaml = "gate: {evidence: static, install: true}"
    create_demo_project(project_directory, extra_yaml, files=build_package_files(module=module))
    shutil.rmtree(project_directory / "tests")
    assert "[not-installed]" in cli("gate").out
    assert get_result_fields(cli("test", "--json"), "outcome") == [(outcome,)] * 2
    output = cli("gate").out
    assert ("[not-installed]" in output, "[failed-tests]" in output) == (False, outcome == "failed")


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_the_tests_use_the_locked_builds(cli, project_directory):
    plan = create_demo_project(project_directory)
    lock = Lock(project_directory / "matrix.lock")
    older_packages = solve_environment(["python 3.13.*", "pytest 8.3.4"])
    lock.set_packages(get_test_solve_request(plan.cells[0], plan.matrix), older_packages)
    lock.write_file()
    (result,) = cli("test", "--arch", "sm_80", "--json").json["results"]
    assert any(package.startswith("pytest=8.3.4=") for package in result["installed"])
