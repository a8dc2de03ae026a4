import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cudagate.builder import environments
from cudagate.builder.lock import Lock, SolveRequest
from cudagate.packages.compatibility import Platform
from cudagate.repositories.conda.local_channel import index_channel
from support.fixtures.built_project import CELL, ROOT
from support.fixtures.packages import make_conda


def forbid_solving(monkeypatch):
    monkeypatch.setattr(
        environments, "solve_environment", lambda *_, **__: pytest.fail("it solved")
    )


def test_the_committed_lock_is_current_and_contains_no_host_or_path(cli, monkeypatch):
    forbid_solving(monkeypatch)
    run = cli("lock", "--check", "--matrix", ROOT / "matrix.yaml")
    assert run.code == 0, run.out
    text = (ROOT / "matrix.lock").read_text()
    assert "://" not in text and '"/' not in text


@pytest.mark.network
def test_a_stale_lock_is_detected_and_only_changed_environments_are_solved(project, monkeypatch):
    assert project.run("lock").code == 0
    lock_path = project.directory / "matrix.lock"
    old_environments = json.loads(lock_path.read_text())["environments"]
    project.edit("run: [numpy]", "host: [six]")

    assert project.run("lock", "--check", "--json").json["stale"] == [CELL]
    assert project.run("lock", "--check").code == 1
    assert "stale" in project.build("--locked", code=2)[CELL]["error"]
    assert json.loads(lock_path.read_text())["environments"] == old_environments

    assert project.run("lock").code == 0
    new_environments = json.loads(lock_path.read_text())["environments"]
    added_keys = new_environments.keys() - old_environments.keys()
    # The other added key belongs to the test environment.
    (host_key,) = (key for key in added_keys if "pytest" not in new_environments[key]["specs"])
    assert any("/six-" in name for name in new_environments[host_key]["packages"])
    assert {
        key
        for key, environment in new_environments.items()
        if "python 3.7.*" in environment["specs"]
    } == added_keys
    forbid_solving(monkeypatch)
    assert project.run("lock").code == project.run("lock", "--check").code == 0


@pytest.mark.network
def test_an_extra_channel_provides_cuda_8_and_its_url_is_not_locked(project):
    channel = project.directory / "attic"
    for name, version in (("cudatoolkit", "8.0"), ("cudnn", "7.1.3")):
        (channel / "linux-64").mkdir(parents=True, exist_ok=True)
        make_conda(channel / "linux-64", {f"share/{name}": "x"}, name=name, version=version)
    index_channel(channel)
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [8.0]\ncudnn: [7.1]")
    project.edit(", sm_70, sm_75", "")
    failed_run = project.run("lock")
    assert failed_run.code == 3 and "`channels`" in failed_run.out

    project.add("channels: [./attic]\ntoolkits: {8.0: {route: nvrtc}}")
    assert project.run("lock").code == 0
    text = (project.directory / "matrix.lock").read_text()
    assert "attic/cudatoolkit-8.0-0.conda" in text and "my proj" not in text
    assert "has no NVRTC 8.0" in project.build(code=3)["cuda80_cudnn71_py37"]["error"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("<<<<<<< HEAD", "lock --update"),
        ("[]", "lock --update"),
        ('{"schema": 1, "packages": {}, "environments": {"a": 1}}', "lock --update"),
        ('{"schema": 2}', "schema 2"),
    ],
)
def test_an_invalid_lock_is_rejected_and_not_modified(project, text, expected_message):
    (project.directory / "matrix.lock").write_text(text)
    run = project.run("build")
    assert run.code == 2 and expected_message in run.err
    assert (project.directory / "matrix.lock").read_text() == text


@pytest.mark.network
def test_update_replaces_a_corrupt_lock(project):
    (project.directory / "matrix.lock").write_text("<<<<<<< HEAD")
    assert project.run("lock", "--update").code == 0
    assert project.run("lock", "--check").code == 0
    assert next(project.directory.glob(".cudagate/backups/*/*.lock")).read_text() == "<<<<<<< HEAD"


@pytest.mark.network
def test_a_package_that_requires_cuda_is_locked_without_a_driver(project):
    channel = project.directory / "attic"
    (channel / "linux-64").mkdir(parents=True)
    make_conda(channel / "linux-64", {"share/a": "x"}, name="gpu-only", depends=["__cuda"])
    index_channel(channel)
    project.edit("run: [numpy]", "host: [gpu-only]\nchannels: [./attic]")
    assert project.run("lock").code == 0
    assert "attic/gpu-only-" in (project.directory / "matrix.lock").read_text()


def test_identical_file_names_are_locked_per_platform(tmp_path):
    committed_lock = Lock.from_file(ROOT / "matrix.lock")
    x86_package = next(
        package
        for key in committed_lock._environments
        for package in committed_lock.get_packages(SimpleNamespace(key=key), ())
        if package.subdir == "linux-64"
    )
    arm_package = replace(x86_package, subdir="linux-aarch64", sha256="a" * 64)
    packages_by_request = {
        SolveRequest((record.name,), (), Platform(record.subdir)): record
        for record in (x86_package, arm_package)
    }
    lock = Lock(tmp_path / "matrix.lock")
    for request, package in packages_by_request.items():
        lock.set_packages(request, [package])
    lock.write_file()
    assert {
        request: Lock.from_file(lock.file).get_packages(request, ())[0]
        for request in packages_by_request
    } == packages_by_request
