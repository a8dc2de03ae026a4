"""The gate preserves the files in release/ that it did not write, or changes nothing."""

import os
import shutil
import stat

import pytest

from cudagate.testing.results import CaseStatus
from support.fixtures.releases import PY37, get_blocking_rules, snapshot_directory

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

USER_FILES = (
    *("NOTES.md", "CNAME", ".nojekyll", "index.html", "docs/index.html", "docs/.git/HEAD"),
    *("linux-64/README", "simple/other/index.html", "archive/old.whl", ".incoming/notes"),
)


@pytest.fixture
def release_directory(project, run_gate):
    project.update_matrix(formats=["conda", "wheel"])
    project.build_and_test()
    assert get_blocking_rules(run_gate()) == []
    for name in USER_FILES:
        (project.release / name).parent.mkdir(parents=True, exist_ok=True)
        (project.release / name).write_text(name)
    return project.release


def assert_user_files_exist(release_directory):
    assert [(release_directory / name).read_text() for name in USER_FILES] == list(USER_FILES)


@pytest.mark.parametrize("options", [(), ("--publish",), ("--restage",)])
def test_a_pass_preserves_user_files(release_directory, project, run_gate, options):
    project.set_version("1.1")
    project.build_and_test()

    run = run_gate(*options)

    assert (get_blocking_rules(run), run.json["warnings"] if options != ("--publish",) else []) == (
        [],
        [],
    )
    assert_user_files_exist(release_directory)
    packages = {path.name for path in release_directory.glob("[lw]*/demo*")}
    assert packages == {entry.file for entry in project.ledger.entries}


def test_withdrawing_a_failed_file_preserves_user_files(release_directory, project, run_gate):
    project.write_results(
        project.get_artifact_path(), project.get_cell(PY37).archs, status=CaseStatus.FAILED
    )

    assert run_gate().json["withdrawn"] == [project.get_artifact_path().name]
    assert not (release_directory / "linux-64" / project.get_artifact_path().name).exists()
    assert_user_files_exist(release_directory)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_symlinks_modes_and_empty_directories_are_preserved(
    release_directory, project, run_gate, monkeypatch, has_hard_links
):
    def reject_link(*arguments, **options):
        raise PermissionError

    links = {"latest": "linux-64", "dangling": "missing", "source": str(project.directory / "src")}
    for name, target in links.items():
        (release_directory / name).symlink_to(target)
    (release_directory / "empty").mkdir()
    modes = {".": 0o750, "docs": 0o555, "CNAME": 0o600, "empty": 0o700}
    for name, mode in modes.items():
        (release_directory / name).chmod(mode)
    if has_hard_links:
        os.mkfifo(release_directory / "fifo")
    else:
        monkeypatch.setattr(os, "link", reject_link)

    assert get_blocking_rules(run_gate()) == []

    assert {name: os.readlink(release_directory / name) for name in links} == links
    assert {n: stat.S_IMODE((release_directory / n).stat().st_mode) for n in modes} == modes
    assert (release_directory / "fifo").is_fifo() == has_hard_links
    assert (project.directory / "src/tests/test_ops.py").exists()
    assert not list(project.directory.glob(".release.draft-*"))


def test_only_a_signature_of_changed_content_is_reported(release_directory, project, run_gate):
    signatures = (
        "SHA256SUMS.asc",
        f"linux-64/{project.get_artifact_path().name}.sig",
        "NOTES.md.asc",
    )
    for name in signatures:
        (release_directory / name).write_text("signature")

    (warning,) = run_gate("--publish").json["warnings"]

    assert [name in warning for name in signatures] == [True, False, False]
    assert all((release_directory / name).exists() for name in signatures)


@pytest.mark.parametrize(
    "name",
    [
        "linux-64/demo-9-0.conda",
        "wheels/demo-9-py3-none-any.whl",
        "noarch/repodata.json.zst",
        ".git/HEAD",
    ],
)
def test_an_ungated_package_an_index_or_a_repository_is_rejected(release_directory, run_gate, name):
    (release_directory / name).parent.mkdir(exist_ok=True)
    (release_directory / name).write_text("user content")
    initial_snapshot = snapshot_directory(release_directory)

    assert (run_gate("--publish").code, snapshot_directory(release_directory)) == (
        2,
        initial_snapshot,
    )


def test_a_user_file_at_a_path_that_the_release_uses_is_rejected(project, run_gate):
    run_gate()
    (project.release / "simple").mkdir()
    (project.release / "simple/index.html").write_text("user content")
    initial_snapshot = snapshot_directory(project.release)
    project.update_matrix(formats=["conda", "wheel"])
    project.build_and_test()

    assert (run_gate().code, snapshot_directory(project.release)) == (2, initial_snapshot)


def test_a_renamed_symlink_keeps_its_target_directory(project, run_gate):
    run_gate()
    staging_directory = shutil.move(
        project.release, project.directory / ".release.draft-0123456789ab"
    )
    (project.directory / "release.old").symlink_to(staging_directory)

    assert get_blocking_rules(run_gate()) == []
    assert (project.directory / "release.old/verified.json").is_file()


@pytest.mark.parametrize("name", ["matrix.yaml", "results/report.html"])
def test_the_report_overwrites_only_an_earlier_report(project, run_gate, name):
    path = project.directory / name
    if not path.exists():
        path.write_text("<!DOCTYPE html>\n<html><title>pytest report</title></html>")
    original_bytes = path.read_bytes()

    assert (run_gate("--report", path).code, path.read_bytes()) == (2, original_bytes)


def test_junit_overwrites_only_a_junit_report(project, cli):
    first_package, second_package = sorted(project.dist.glob("*.conda"))
    initial_snapshot, junit_path = snapshot_directory(project.dist), project.directory / "junit.xml"

    assert (
        cli("verify", "--junit", first_package, second_package).code,
        snapshot_directory(project.dist),
    ) == (
        2,
        initial_snapshot,
    )
    assert [
        cli("verify", "--junit", junit_path, path).code for path in (first_package, second_package)
    ] == [0, 0]
    assert second_package.name in junit_path.read_text()
