"""Cached test environments: reuse, isolation between runs, concurrency and eviction."""

import errno
import os
import platform
import shutil
import subprocess
import sys
import time

import pytest

from cudagate.repositories.conda.package import read_package_file
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from cudagate.repositories.package_query import convert_to_pip_requirement
from cudagate.repositories.pypi.download import iter_pip_source_state
from cudagate.testing import cached_environment, environment_cache
from cudagate.testing.environment_cache import lease_environment
from cudagate.util.subprocesses import ProcessLauncher
from support.fixtures.demo_package import MODULE, PASSING_TEST, build_package_files, write_files
from support.fixtures.packages import make_conda, make_wheel

DEPENDENCY, ARTIFACT, TOOL = "site/dependency.py", "site/ops/__init__.py", "site/tool/__init__.py"


@pytest.fixture
def lease(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda key="key": lease_environment(key, ProcessLauncher(tmp_path))


def install_files(environment, link_source=None):
    with environment.replace_artifact("first"):
        write_files(environment.prefix, {DEPENDENCY: "x = 1", ARTIFACT: "y = 1"})
        (environment.prefix / "bin").mkdir()
        (environment.prefix / "bin/python").symlink_to(sys.executable)
        if link_source:
            os.link(link_source, environment.prefix / "site/linked.py")
        environment.state.artifact_files = frozenset([ARTIFACT])
        environment.accept_changes()
    with environment.record_test_tools():
        write_files(environment.prefix, {TOOL: ""})
    environment.save_state()


def list_files(environment):
    paths = environment.prefix.glob("site/**/*.*")
    return {str(path.relative_to(environment.prefix)) for path in paths}


def overwrite_in_place(path):
    """Change one byte, and keep the inode, the size and the mtime."""
    status = path.stat()
    time.sleep(0.02)  # the resolution of the ctime
    with path.open("r+b") as stream:
        stream.write(b"z")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_files_that_a_run_adds_are_removed(lease):
    with lease() as environment:
        install_files(environment)
        write_files(environment.directory, {"env/site/new/a.py": "", "env/site/a.pth": "", "b": ""})
    with lease() as environment:
        assert (environment.state.artifact_key, list_files(environment)) == (
            "first",
            {DEPENDENCY, ARTIFACT, TOOL},
        )
        assert not (environment.directory / "b").exists()


@pytest.mark.parametrize(
    "modify_file", [overwrite_in_place, os.unlink, lambda path: path.chmod(0o600)]
)
@pytest.mark.parametrize("path", [DEPENDENCY, TOOL, ARTIFACT])
def test_a_modified_file_is_never_reused(lease, path, modify_file):
    with lease() as environment:
        install_files(environment)
        modify_file(environment.prefix / path)
    with lease() as environment:
        assert environment.state.artifact_key == ""
        assert (DEPENDENCY in list_files(environment)) == (path == ARTIFACT)


def test_a_change_by_a_killed_run_is_found_by_the_next_run(lease):
    with lease() as environment:
        install_files(environment)
    overwrite_in_place(environment.prefix / DEPENDENCY)
    with lease() as environment:
        assert list_files(environment) == set()


def test_bytecode_of_a_run_is_replaced_by_that_of_the_source(lease):
    bytecode_path = f"site/__pycache__/dependency.{sys.implementation.cache_tag}.pyc"
    with lease() as environment:
        install_files(environment)
        write_files(environment.prefix, {bytecode_path: "written by a test"})
    with lease() as environment:
        assert b"dependency.py" in (environment.prefix / bytecode_path).read_bytes()


def test_a_write_through_a_hard_link_is_undone_in_every_environment(lease, tmp_path):
    package = read_package_file(make_conda(tmp_path, {"linked.py": "x = 1"}))
    cached_path = ensure_package_unpacked(package) / "linked.py"
    with lease() as environment:
        install_files(environment, cached_path)
    os.link(cached_path, tmp_path / "other.py")
    with lease() as environment:
        assert environment.state.artifact_key == "first"  # a new link is no modification
        overwrite_in_place(environment.prefix / "site/linked.py")

    assert (ensure_package_unpacked(package) / "linked.py").read_text() == "x = 1"
    assert (tmp_path / "other.py").read_text() == "x = 1"
    assert list_files(environment) == set()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_replacement_keeps_the_dependencies_and_no_partial_artifact(lease, error):
    with lease() as environment:
        install_files(environment)
    with pytest.raises(type(error)), lease() as environment, environment.replace_artifact("next"):
        assert os.listdir(environment.prefix / "site") == ["dependency.py"]
        write_files(environment.prefix, {ARTIFACT: "partial"})
        raise error
    with lease() as environment:
        assert (environment.state.artifact_key, list_files(environment)) == ("", {DEPENDENCY, TOOL})


def test_a_process_of_the_installation_ends_with_the_run(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    argv = cached_environment.build_python_command(tmp_path, "import time; time.sleep(600)")
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True) as process:
        process.stdin.close()  # as the kernel does for a killed run
        assert process.wait() == -9


def test_concurrent_runs_get_separate_environments(lease):
    with lease() as first, lease() as second:
        install_files(first)
        assert list_files(second) == set()


def test_a_corrupt_or_expired_environment_is_installed_again(lease, monkeypatch):
    with lease() as environment:
        install_files(environment)
    environment.state_path.write_text("corrupt")
    with lease() as environment:
        assert list_files(environment) == set()
        install_files(environment)
    monkeypatch.setattr(cached_environment, "MAX_AGE_SECONDS", 0)
    with lease() as environment:
        assert list_files(environment) == set()


def test_unused_environments_beyond_the_limit_are_evicted_oldest_first(lease, cli, monkeypatch):
    with lease("in-use") as used_environment:
        install_files(used_environment)
        entry_size = used_environment.state.snapshot.private_size
        monkeypatch.setattr(environment_cache, "MAX_TOTAL_SIZE", 2 * entry_size)
        for key in ("a", "b", "c"):
            time.sleep(0.02)  # the resolution of the mtime
            with lease(key) as environment:
                install_files(environment)
        parent = environment.directory.parent
        assert sorted(path.name for path in parent.glob("[!.]*")) == ["b-0", "c-0", "in-use-0"]
    assert "test-environments" in cli("cache").out
    assert (cli("cache", "clear").code, parent.exists()) == (0, False)


def test_a_new_file_in_a_local_source_changes_the_pip_state(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    initial_state = list(iter_pip_source_state("ops-"))
    (tmp_path / "ops-2.0-py3-none-any.whl").touch()
    assert list(iter_pip_source_state("ops-")) == initial_state
    (tmp_path / "dependency-2.0-py3-none-any.whl").touch()
    assert list(iter_pip_source_state("ops-")) != initial_state


@pytest.mark.parametrize(
    ("spec", "expected_requirement"),
    [
        ("scipy", "scipy"),
        ("scipy *", "scipy"),
        ("pytest 8.3", "pytest==8.3.*"),
        ("pytest=8.3.*", "pytest==8.3.*"),
        ("pytest==8.3.4", "pytest==8.3.4"),
        ("numpy >=1.16,<2", "numpy<2,>=1.16"),
        ("pytorch 2.10.*", "torch==2.10.*"),
        ("pytorch 2.10.* cuda*", None),
        ("numpy 1.16|1.17", None),
        ("conda-forge::gtest", None),
    ],
)
def test_a_conda_spec_is_converted_for_pip(spec, expected_requirement):
    assert convert_to_pip_requirement(spec) == expected_requirement


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_a_rebuilt_wheel_keeps_its_dependencies_and_nothing_of_earlier_runs(cli, tmp_path):
    def run_tests(files, version, assertion):
        shutil.rmtree(tmp_path / "dist", ignore_errors=True)
        tag = f"cp313-cp313-linux_{platform.machine()}"
        make_wheel(tmp_path / "dist", files, version=version, tag=tag, requires=["six"])
        test = f"""
            import importlib.util, os, demo, six
            def test_environment():
                assert {assertion}
                print(os.stat(six.__file__).st_ctime_ns, file=open({str(log_path)!r}, "a"))
                open(demo.__file__, "a").write("is_modified = True")
                open(os.path.dirname(six.__file__) + "/added.py", "w").close()
        """
        write_files(tmp_path / "tests", {"test_demo.py": PASSING_TEST, "test_more.py": test})
        return cli("test", tmp_path / "dist", "--tests", tmp_path / "tests", "--arch", "80")

    log_path, files = tmp_path / "ctimes", build_package_files()
    first_run = run_tests(files | {"demo/removed/a.py": ""}, "1.0", "__import__('demo.removed.a')")
    second_run = run_tests(
        files,
        "1.1",
        "not hasattr(demo, 'is_modified') "
        "and not any(map(importlib.util.find_spec, ['demo.removed', 'added']))",
    )
    assert (first_run.code, second_run.code) == (0, 0), first_run.out + second_run.out
    first_ctime, second_ctime = log_path.read_text().split()
    assert first_ctime == second_ctime

    undeclared_run = run_tests(files | {"demo/__init__.py": f"import pluggy\n{MODULE}"}, "1.1", "1")
    assert "does not import with its declared dependencies alone" in undeclared_run.out
