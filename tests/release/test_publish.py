"""Publishing with the real twine, anaconda and gh clients to loopback servers."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
import requests

from cudagate.repositories.pypi.download import install_python_tools
from support.fixtures import publish_services
from support.fixtures.releases import (
    PY37,
    Project,
    get_blocking_rules,
    serve_directory,
    snapshot_directory,
)

LEDGER_ONLY = {"pages": "ledger"}
T4 = ("--gpu", "T4", "--driver", "470.82.01", "--python", "3.7")


def create_project(directory, *targets, formats=("wheel",), **settings):
    project = Project.create(
        directory / "project", python=["3.7"], formats=formats, publish=targets, **settings
    )
    return project.build_and_test()


def run_gate(cli, project, *options):
    return cli("gate", "--matrix", project.matrix, "--json", *options)


def run_publish(cli, project, *options):
    run = cli("publish", "--release", project.release, "--json", "--wait=0", *options)
    return run.code, [file["state"] for file in run.json.get("files", ())] or run.json["error"]


def pin_from_ledger_only(cli, project, *options):
    site = project.directory / "site"
    site.mkdir(exist_ok=True)
    shutil.copy(project.release / "verified.json", site)
    with serve_directory(site) as url:
        return cli("pin", "demo", "--ledger", url, *T4, *options)


class TestPackageIndex:
    @pytest.fixture
    def project(self, tmp_path, monkeypatch):
        for name in ("TWINE_USERNAME", "TWINE_PASSWORD"):
            monkeypatch.setenv(name, "test")
        with publish_services.run_pypiserver(tmp_path / "index") as url:
            yield create_project(
                tmp_path, {"to": "pypi", "upload_url": url, "url": f"{url}/simple"}
            )

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_gated_files_are_uploaded_once_and_pin_finds_them(self, cli, project, tmp_path):
        assert f"{project.release} contains no release" in run_publish(cli, project)[1]
        run_gate(cli, project)
        assert "is only staged" in run_publish(cli, project)[1]
        run_gate(cli, project, "--publish")
        assert run_publish(cli, project, "--check") == (1, ["missing"])
        assert "is not listed in http" in pin_from_ledger_only(cli, project).out

        assert run_publish(cli, project) == (0, ["uploaded"])

        assert snapshot_directory(tmp_path / "index") == snapshot_directory(project.dist)
        assert run_publish(cli, project) == run_publish(cli, project, "--check") == (0, ["present"])
        (tmp_path / "pins.txt").write_text(pin_from_ledger_only(cli, project).out)
        argv = shlex.split("-m pip download --no-deps --python-version 3.7 -r pins.txt -d got")
        index_url = project.ledger.releases[0].destinations[0].url
        argv += ["--platform=manylinux2014_x86_64", f"--index-url={index_url}"]
        subprocess.run([sys.executable, *argv], cwd=tmp_path, check=True)
        assert snapshot_directory(tmp_path / "got") == snapshot_directory(project.dist)

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_a_file_that_changed_after_the_gate_is_not_uploaded(self, cli, project, tmp_path):
        run_gate(cli, project, "--publish")
        shutil.copy(
            project.write_package(project.get_cell(PY37), "wheel"), project.release / "wheels"
        )

        code, error = run_publish(cli, project)

        assert (code, "is not the file that passed the gate" in error) == (1, True)
        assert snapshot_directory(tmp_path / "index") == {}

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_a_sha256_mismatch_under_a_gated_name_blocks(self, cli, project, tmp_path):
        run_gate(cli, project, "--publish")
        shutil.copy(project.write_package(project.get_cell(PY37), "wheel"), tmp_path / "index")

        assert run_publish(cli, project) == (1, ["different"])
        assert "is not the file that was verified" in pin_from_ledger_only(cli, project).err

    @pytest.mark.network
    @pytest.mark.toolchain
    def test_an_upload_missing_from_the_index_is_reported_as_unconfirmed(
        self, cli, project, tmp_path
    ):
        upload_url = project.plan.matrix.publish[0].upload_url
        with serve_directory(tmp_path / "nothing") as url:
            project.update_matrix(publish=[{"to": "pypi", "upload_url": upload_url, "url": url}])
            run_gate(cli, project, "--publish")
            assert run_publish(cli, project) == (3, ["unconfirmed"])
            # The file name already exists.
            assert "twine exited with status 1" in run_publish(cli, project)[1]


@pytest.mark.toolchain
@pytest.mark.network
def test_conda_packages_are_uploaded_to_anaconda_with_their_label(cli, tmp_path, monkeypatch):
    client = install_python_tools("anaconda-client", ["anaconda-client==1.17.*"])
    # The cached script's shebang is the interpreter that installed it, which may be deleted.
    launcher = tmp_path / "anaconda"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{client}/bin/anaconda" "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(client))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANACONDA_API_TOKEN", "test")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")  # disable client telemetry
    with publish_services.AnacondaMock(tmp_path / "channel") as server:
        for name, value in server.proxy_variables.items():
            monkeypatch.setenv(name, value)
        addresses = {"upload_url": f"{server.url}/api", "url": f"{server.url}/channel"}
        target = {"to": "anaconda", "owner": "team", "label": "rc", **addresses}
        project = create_project(tmp_path, target, formats=["conda", "wheel"])
        run_gate(cli, project, "--publish")

        assert run_publish(cli, project) == (0, ["uploaded"])

        assert (server.staged, server.unexpected_hosts) == ([("team", ["rc"])], [])
        assert f"conda install -c {server.url}/channel " in pin_from_ledger_only(cli, project).out


@pytest.mark.network
@pytest.mark.toolchain
def test_the_files_and_the_ledger_are_uploaded_to_a_github_release(cli, tmp_path, github):
    project = create_project(tmp_path, {"to": "github", "repository": f"{github.host}/me/demo"})
    run_gate(cli, project, "--publish")
    older_release = shutil.copytree(project.release, tmp_path / "older")

    assert run_publish(cli, project) == (0, ["uploaded"])

    (wheel,) = project.dist.iterdir()
    assert github.assets[wheel.name] == wheel.read_bytes()
    download_url = f"https://{github.host}/me/demo/releases/download/v1.0"
    line = cli("pin", "demo", "--ledger", download_url, *T4).out.splitlines()[-1]
    assert line.startswith(f"demo @ {download_url}/demo-1.0%2Bcu102-cp37")

    project.set_version("1.0", build_number=1)
    run_gate(cli, project.build_and_test(), "--publish")
    assert run_publish(cli, project) == (0, ["uploaded"])
    run = cli("publish", "--release", older_release)
    assert run.code == 1 and "the local ledger" in run.err
    assert github.assets["verified.json"] == (project.release / "verified.json").read_bytes()
    assert github.unexpected_hosts == []


@pytest.mark.network
@pytest.mark.toolchain
def test_a_bucket_that_returns_403_for_missing_files_works_as_a_channel(cli, tmp_path):
    project = create_project(tmp_path, formats=["conda", "wheel"])
    run_gate(cli, project, "--publish")
    first_release_files = {entry.path: entry.sha256 for entry in project.ledger.entries}
    with publish_services.serve_s3_bucket(project.release, tmp_path / "log") as url:
        assert requests.get(f"{url}/linux-64/repodata.json.zst").status_code == 403
        for source in ("--ledger", url), ("--channel", url), ("--index", f"{url}/simple"):
            run = cli("pin", "demo", *source, *T4)
            assert (run.code, url in run.out) == (0, True), run.err
        assert cli("pin", "other", "--index", f"{url}/simple", *T4).code != 3
        assert cli("pin", "demo", "--channel", f"{url}/private", *T4).code == 3

        shutil.rmtree(project.release)
        project.set_version("1.1")
        project.build_and_test()
        assert "--first-release" in run_gate(cli, project, "--previous", f"{url}/new").out
        assert run_gate(cli, project, "--publish", "--previous", url).code == 0
    assert first_release_files.items() < snapshot_directory(project.release).items()


@pytest.mark.network
@pytest.mark.toolchain
def test_publishing_exits_with_0_when_a_full_disk_prevents_writing_reports(tmp_path):
    project = create_project(tmp_path)
    code = """if True:
        import errno, os, sys
        from cudagate.cli import program

        def raise_disk_full(event, details):
            if event == "open" and "/results/" in str(details[0]) and details[2] & os.O_CREAT:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        sys.addaudithook(raise_disk_full)
        sys.exit(program())
    """
    argv = [sys.executable, "-c", code, "gate", "--matrix", project.matrix, "--publish"]
    with open("/dev/full", "w") as stream:
        process = subprocess.run(argv, stdout=stream, stderr=subprocess.PIPE, text=True)

    assert (process.returncode, project.ledger.releases[0].published) == (0, True), process.stderr
    assert "report.html was not written (No space left on device)" in process.stderr


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "settings, message",
    [
        ({}, "+cu102"),
        ({"formats": ["conda"]}, "no file of the release goes to PyPI"),
        (
            {"formats": ["conda", "wheel"], "wheel": {"variant": "name"}, "workflow": LEDGER_ONLY},
            "`pages` is ledger",
        ),
        ({"wheel": {"variant": "name"}}, None),
    ],
)
def test_the_gate_blocks_a_release_that_cannot_be_uploaded(cli, tmp_path, settings, message):
    run = run_gate(cli, create_project(tmp_path, {"to": "pypi"}, **settings))
    assert get_blocking_rules(run) == (["unpublishable"] if message else [])
    assert not message or message in run.out


@pytest.mark.parametrize(
    "target, message",
    [
        ({"to": "pypi", "url": "https://example.org/simple"}, "one of them is missing"),
        ({"to": "pypi", "upload_url": "https://me:secret@example.org"}, "with no credentials"),
        ({"to": "pypi", "label": "rc"}, "`label` is not valid for pypi"),
        ({"to": "anaconda"}, "requires `owner`"),
        ({"to": "github", "repository": "me/demo", "tag": "--draft"}, "is not a tag"),
    ],
)
def test_an_invalid_publish_target_is_reported(cli, tmp_path, target, message):
    run = cli("plan", "--matrix", Project.create(tmp_path, publish=[target]).matrix)
    assert (run.code, message in run.err, "secret" in run.err) == (2, True, False)
