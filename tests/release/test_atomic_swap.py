"""release/ is replaced atomically."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

from cudagate.release import atomic_swap
from cudagate.util.files import compute_file_sha256
from support.fixtures.releases import Project, snapshot_directory

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

# Runs the gate in forks, killing each at a later file system change, until one completes. An audit
# hook intercepts each change.
KILL_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
import filelock, rattler.index
import cudagate.commands.gate
from cudagate.cli import main
from cudagate.release import atomic_swap as swap

project, states, exchange = sys.argv[1:]
CHANGES = {"os.rename", "os.link", "os.symlink", "os.mkdir", "os.rmdir", "os.remove"}
if exchange == "no":
    swap.DirectorySwap._can_exchange = lambda self: False
for step in itertools.count():
    os.chdir(shutil.copytree(project, f"{states}/{step}", symlinks=True))
    if not os.fork():
        countdown = itertools.count(step, -1)
        def hook(event, arguments):
            if event in CHANGES or (event == "open" and arguments[2] & os.O_WRONLY):
                if next(countdown) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        os._exit(main(["gate", "--publish"]))
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status != -signal.SIGKILL:
        sys.exit(status)
"""


def get_consistent_versions(project):
    """Assert that the ledger, the index and the files agree, and return the released versions."""
    repodata = json.loads((project.release / "linux-64/repodata.json").read_text())
    indexed_hashes = {name: record["sha256"] for name, record in repodata["packages.conda"].items()}
    file_hashes = {
        path.name: compute_file_sha256(path) for path in project.release.glob("*/*.conda")
    }
    assert (
        indexed_hashes
        == file_hashes
        == {entry.file: entry.sha256 for entry in project.ledger.entries}
    )
    return [release.version for release in project.ledger.releases]


def list_leftover_staging_directories(project):
    staging_directories = project.directory.glob(".release.draft-*")
    return [
        directory for directory in staging_directories if directory != project.release.resolve()
    ]


@pytest.fixture(params=["yes", "no"], ids=["exchange", "link"])
def can_exchange(request, monkeypatch):
    """ "yes" if the file system can atomically exchange two directories, "no" to simulate NFS."""

    def raise_einval(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    if request.param == "no":
        monkeypatch.setattr(atomic_swap, "_exchange_paths", raise_einval)
    return request.param


@pytest.fixture
def second_release(project, run_gate, can_exchange):
    project.update_matrix(python=["3.7"])
    project.build_and_test()
    assert run_gate("--publish").code == 0
    (project.release / "notes").mkdir()
    (project.release / "notes/.user-file").write_text("user content")
    project.set_version("1.1")
    return project.build_and_test()


def test_sigkill_at_any_step_leaves_the_old_or_the_new_release(
    second_release, can_exchange, cli, tmp_path
):
    states_directory = tmp_path / "states"
    argv = [
        sys.executable,
        "-c",
        KILL_AT_EVERY_STEP,
        second_release.directory,
        states_directory,
        can_exchange,
    ]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

    killed_projects = [Project(directory) for directory in sorted(states_directory.iterdir())]
    assert len(killed_projects) > 20
    assert {
        tuple(get_consistent_versions(killed_project)) for killed_project in killed_projects
    } == {
        ("1.0",),
        ("1.1", "1.0"),
    }
    assert all((project.release / "notes/.user-file").is_file() for project in killed_projects)
    for killed_project in killed_projects[::4]:
        assert cli("gate", "--matrix", killed_project.matrix, "--publish", "--json").code == 0
        assert (
            get_consistent_versions(killed_project),
            list_leftover_staging_directories(killed_project),
        ) == (["1.1", "1.0"], [])
        assert (killed_project.release / "notes/.user-file").read_text() == "user content"


def test_a_full_disk_at_any_write_leaves_the_old_release(second_release, run_gate, monkeypatch):
    initial_snapshot, original_fsync, failure_count = (
        snapshot_directory(second_release.release),
        os.fsync,
        0,
    )
    for step in itertools.count():
        countdown = itertools.count(step, -1)

        def fail_fsync(descriptor, countdown=countdown):
            if next(countdown) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            original_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fail_fsync)
        run = run_gate()
        assert (run.code, list_leftover_staging_directories(second_release)) == (3, [])
        assert "free disk space" in run.err
        if snapshot_directory(second_release.release) != initial_snapshot:
            break
        failure_count += 1
    assert failure_count > 5
    assert get_consistent_versions(second_release) == ["1.1", "1.0"]


def test_a_write_over_the_file_size_limit_leaves_the_old_release(second_release):
    initial_snapshot = snapshot_directory(second_release.release)
    command = f"ulimit -f 1; exec {sys.executable} -B -m cudagate gate"

    process = subprocess.run(
        ["sh", "-c", command], cwd=second_release.directory, capture_output=True
    )

    assert (process.returncode, b"Traceback" in process.stderr) == (3, False)
    assert (
        snapshot_directory(second_release.release),
        list_leftover_staging_directories(second_release),
    ) == (initial_snapshot, [])


def test_concurrent_gates_each_extend_the_ledger(project, tmp_path):
    commands = []
    for version in ("1.0", "1.1", "1.2"):
        other_project = Project.create(tmp_path / version)
        other_project.set_version(version)
        argv = ["--matrix", other_project.build_and_test().matrix, "--release", project.release]
        commands.append([sys.executable, "-m", "cudagate", "gate", "--publish", *argv])

    processes = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for argv in commands]

    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sorted(get_consistent_versions(project)) == ["1.0", "1.1", "1.2"]


def test_a_user_symlink_is_followed_and_preserved(project, run_gate, tmp_path, can_exchange):
    channel_directory = tmp_path / "www" / "channel"
    channel_directory.mkdir(parents=True)
    project.release.symlink_to(channel_directory)

    assert [run_gate().code, run_gate().code] == [0, 0]
    assert project.release.readlink() == channel_directory
    assert (channel_directory / "verified.json").is_file()


def test_an_interrupted_conversion_to_a_symlink_is_recovered(project, run_gate):
    run_gate("--publish")
    project.release.rename(project.directory / ".release.draft-previous")
    shutil.rmtree(project.dist)

    assert run_gate().code == 1
    assert get_consistent_versions(project) == ["1.0"]
