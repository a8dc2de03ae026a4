"""`cudagate test ARTIFACT --tests DIRECTORY --arch LIST`, with no matrix."""

import platform
import sys

import pytest

from cudagate.cuda.arch import Arch
from cudagate.packages.reader import read_artifact
from cudagate.testing.standalone import build_standalone_target
from support.fixtures.demo_package import PASSING_TEST, build_package_files, write_files
from support.fixtures.device_code import build_library
from support.fixtures.packages import make_conda, make_wheel

HOST_PYTHON_SPEC = "python {}.{}.*".format(*sys.version_info)
LINUX = f"linux_{platform.machine()}"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    write_files(tmp_path, {"gpu tests/test_demo.py": PASSING_TEST})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def summarize_run(run):
    return run.code, [(result["arch"], result["evidence"]) for result in run.json["results"]]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_wheel_runs_on_its_archs_with_the_requested_packages(cli, project_directory):
    make_wheel(project_directory / "wheelhouse", build_package_files(), tag=f"cp313-cp313-{LINUX}")
    write_files(project_directory, {"gpu tests/test_with.py": "def test_it(): import six"})
    run = cli(
        "test", "wheelhouse", "--tests", "gpu tests", "--arch", "70,86", "--with", "six", "--json"
    )
    assert summarize_run(run) == (1, [("sm_70", "none"), ("sm_86", "emulated")]), run.err
    assert "no kernel image" in run.json["results"][0]["reason"]
    assert sorted(path.name for path in project_directory.iterdir()) == ["gpu tests", "wheelhouse"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_missing_test_dependency_error_suggests_the_with_option(cli, project_directory):
    files = build_package_files() | {
        "libhelper.so": build_library()
    }  # no module, so it is not imported
    wheel = make_wheel(project_directory, files, tag=f"cp313-cp313-{LINUX}")
    write_files(project_directory, {"gpu tests/test_with.py": "import six"})
    options = "--tests", "gpu tests", "--arch", "80", "--results", "results"
    run = cli("test", wheel, *options, "--", "--continue-on-collection-errors")
    assert run.code == 1
    assert "If only the tests need six, add each one's package with --with" in run.out
    (log,) = project_directory.glob("results/*.log")
    assert log.name in run.out and "1 passed, 1 error" in log.read_text()


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_conda_package_is_incomplete_until_unsupported_tests_are_excluded(cli, project_directory):
    files = {
        f"lib/python3.13/site-packages/{name}": data for name, data in build_package_files().items()
    }
    package = make_conda(project_directory, files, depends=["python 3.13.*"])
    write_files(
        project_directory,
        {"gpu tests/test_x.py": "import demo\ndef test_x(): demo.run('exotic', [1])"},
    )
    arguments = ("test", str(package), "--tests", "gpu tests", "--arch", "sm_80", "--json")
    assert summarize_run(cli(*arguments)) == (3, [("sm_80", "static")])
    assert summarize_run(cli(*arguments, "--needs-hardware", "test_x")) == (
        0,
        [("sm_80", "emulated")],
    )
    filtered_run = cli(*arguments, "-k", "adds")
    assert (filtered_run.code, filtered_run.json["results"][0]["notes"]) == (
        0,
        ["-k left out 1 test"],
    )


@pytest.mark.parametrize(
    ("tag", "extra_requirements", "expected_specs"),
    [
        (f"cp27-cp27mu-{LINUX}", [], ("python 2.7.*",)),
        (f"cp37-cp37m-{LINUX}", [], ("python 3.7.*",)),
        (f"cp39-abi3-{LINUX}", [], (HOST_PYTHON_SPEC,)),
        (f"cp39-abi3-{LINUX}", ["python==3.9"], ("python 3.9.*",)),
        (f"cp314-cp314t-{LINUX}", [], ("python 3.14.*", "python-freethreading")),
        ("py3-none-any", [], (HOST_PYTHON_SPEC,)),
    ],
)
def test_the_wheel_tag_determines_the_python_specs(
    project_directory, tag, extra_requirements, expected_specs
):
    wheel = make_wheel(project_directory, {"demo.py": ""}, tag=tag)
    assert (
        build_standalone_target(
            wheel, read_artifact(wheel), [Arch(80)], extra_requirements
        ).python_specs
        == expected_specs
    )


def test_a_wheel_for_another_platform_is_not_tested(cli, project_directory):
    wheel = make_wheel(project_directory, {"demo.py": ""}, tag="cp312-cp312-win_amd64")
    run = cli("test", str(wheel), "--tests", "gpu tests", "--arch", "80")
    assert (run.code, "installs cp312-cp312-win_amd64" in run.out) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dist --arch 80", "needs --tests"),
        ("dist --tests .", "needs --arch"),
        ("--tests . --arch 80", "--tests needs an artifact"),
        ("-- -x", "PYTEST_OPTION` needs an artifact"),
        ("dist --tests . --arch 80 --only x", "--only cannot be used"),
        ("dist --tests tsets --arch 80", "there are no tests at tsets"),
        ("lib.so --tests . --arch 80", "is not a wheel"),
        ("dist --tests . --arch 80 --with=--pre", "not a pip requirement"),
        ("dist --tests . --arch 80 --with x.whl", "there is no file x.whl"),
    ],
)
def test_invalid_arguments_exit_with_a_usage_error(cli, project_directory, arguments, message):
    make_wheel(project_directory / "dist", {"demo.py": ""}, tag="py3-none-any")
    run = cli("test", *arguments.split())
    assert (run.code, message in run.err) == (2, True), run.err
