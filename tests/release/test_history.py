"""Compare a release with earlier ones: regressions, frozen names and `--previous`."""

import re
import shutil
from dataclasses import replace

import pytest

from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.version import Version
from cudagate.release.regressions import iter_regressions
from cudagate.testing.results import CaseStatus
from support.fixtures.releases import (
    PY37,
    PY38,
    get_blocking_rules,
    serve_directory,
    snapshot_directory,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def build_next_version(project, version="1.1", **settings):
    project.set_version(version)
    project.update_matrix(**settings)
    project.build_and_test()


def test_a_rerun_replaces_the_staged_files(project, run_gate):
    run_gate()
    project.build_and_test()

    assert get_blocking_rules(run_gate()) == []
    (release,) = project.ledger.releases
    assert {entry.file: entry.sha256 for entry in release.artifacts} == snapshot_directory(
        project.dist
    )


@pytest.mark.parametrize("options", [(), ("--publish",)])
def test_earlier_releases_stay_in_the_ledger_and_the_channel(project, run_gate, options):
    run_gate(*options)
    first_release_files = snapshot_directory(project.dist)
    build_next_version(project)

    assert get_blocking_rules(run_gate()) == []
    assert [release.version for release in project.ledger.releases] == ["1.1", "1.0"]
    assert first_release_files.items() <= snapshot_directory(project.release / "linux-64").items()
    assert all(
        name in (project.release / "linux-64/repodata.json").read_text()
        for name in first_release_files
    )


@pytest.mark.parametrize("package_format", ["conda", "wheel"])
def test_a_published_name_is_immutable_until_the_build_number_increases(
    project, run_gate, package_format
):
    project.update_matrix(formats=[package_format])
    project.build_and_test()
    run_gate("--publish")
    project.build_and_test()

    run = run_gate()

    assert get_blocking_rules(run) == ["frozen-name", "frozen-name"]
    assert "package.build_number to 1" in run.json["reasons"][0]
    project.set_version("1.0", build_number=1)
    project.build_and_test()
    assert get_blocking_rules(run_gate("--publish")) == []
    assert len(project.ledger.published_files) == 4


@pytest.mark.parametrize("options", [(), ("--only", PY37)])
def test_gating_the_same_bytes_again_does_not_unfreeze_them(project, run_gate, options):
    run_gate("--publish")

    assert get_blocking_rules(run_gate(*options)) == []
    assert len(project.ledger.published_files) == 2


def test_publishing_freezes_every_name_in_the_channel(project, run_gate):
    run_gate()
    build_next_version(project)

    run = run_gate("--publish")

    assert "demo 1.0 build 0 was staged in the same channel" in run.json["warnings"][0]
    assert set(project.ledger.published_files) == {
        f"linux-64/{path.name}" for path in project.release.glob("*/*.conda")
    }
    assert len(project.ledger.published_files) == 4


def test_a_partial_release_is_not_published_with_a_later_one(project, run_gate):
    run_gate("--only", PY37)
    build_next_version(project)
    run_gate("--publish")

    assert {path.name for path in project.release.glob("*/*.conda")} == set(
        snapshot_directory(project.dist)
    )


@pytest.mark.parametrize(
    "change, expected_message",
    [
        ({"archs": ["sm_61", "sm_75"]}, "sm_35: no longer declared"),
        ({"python": ["3.7"]}, f"{PY38} (conda)"),
        ({"optional": [{"python": "3.8", "reason": "hard to build"}]}, f"{PY38} (conda)"),
    ],
)
def test_a_regression_blocks(project, run_gate, change, expected_message):
    run_gate("--publish")
    build_next_version(project, **change)

    run = run_gate()

    assert set(get_blocking_rules(run)) == {"loss"}
    assert expected_message in run.json["reasons"][0]
    assert "gate.allow_loss" in run.json["reasons"][0]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_restage_ignores_a_regression_against_a_staged_release(project, run_gate, version):
    run_gate()
    build_next_version(project, version, archs=["sm_61", "sm_75"])
    assert "--restage" in run_gate().json["reasons"][0]
    assert get_blocking_rules(run_gate("--restage")) == []
    assert get_blocking_rules(run_gate("--publish")) == []

    build_next_version(project, "1.2", archs=["sm_75"])
    run = run_gate("--restage")
    assert (get_blocking_rules(run), "--restage" in run.json["reasons"][0]) == (
        ["loss", "loss"],
        False,
    )


def test_a_partial_run_does_not_hide_a_regression_in_the_next_version(project, run_gate):
    run_gate()
    project.add_tested_artifact(PY37)
    run_gate("--only", PY37)
    build_next_version(project, archs=["sm_61", "sm_75"])

    assert get_blocking_rules(run_gate()) == ["loss", "loss"]


def test_regating_one_cell_leaves_a_staged_release_complete(project, run_gate):
    run_gate()
    first_release_files = snapshot_directory(project.dist)
    run_gate("--only", PY37)
    build_next_version(project)

    assert get_blocking_rules(run_gate()) == []
    assert first_release_files.items() <= snapshot_directory(project.release / "linux-64").items()


@pytest.mark.parametrize(("options", "is_retained"), [((), False), (("--publish",), True)])
def test_a_staged_file_that_fails_later_is_not_published_with_the_next_version(
    project, run_gate, options, is_retained
):
    run_gate(*options)
    failed_artifact = project.get_artifact_path()
    project.write_results(failed_artifact, [Arch(75)], hardware=True, status=CaseStatus.FAILED)
    build_next_version(project)

    run = run_gate("--publish")

    assert get_blocking_rules(run) == []
    assert run.json["warnings"][0].startswith(f"{failed_artifact.name} has failed its tests since")
    assert (project.release / "linux-64" / failed_artifact.name).exists() == is_retained
    assert (f"linux-64/{failed_artifact.name}" in project.ledger.published_files) == is_retained


def test_weaker_evidence_is_a_regression(project, run_gate):
    project.write_results(project.get_artifact_path(), [Arch(75)], hardware=True)
    run_gate("--publish")
    build_next_version(project)

    (reason,) = run_gate().json["reasons"]

    assert "sm_75: evidence fell from hardware to emulated" in reason


def test_an_equivalent_windows_driver_version_is_no_regression(project, run_gate):
    run_gate()
    old_entry = project.ledger.entries[0]

    def make_entry(driver):
        record = replace(old_entry.archs[Arch(61)], min_driver=Version.parse(driver))
        return replace(old_entry, archs={Arch(61): record})

    assert list(iter_regressions(make_entry("525.60.13"), make_entry("528.33"))) == []
    assert [
        regression.kind
        for regression in iter_regressions(make_entry("528.33"), make_entry("531.14"))
    ] == ["driver"]


def test_coverage_driver_ptx_and_glibc_can_each_regress(project, run_gate):
    run_gate()
    old_entry = replace(project.ledger.entries[0], glibc=Version.parse("2.14"))
    regressed_record = replace(
        old_entry.archs[Arch(61)], coverage=Coverage.JIT, min_driver=Version.parse("525")
    )
    new_entry = replace(
        old_entry,
        archs={**old_entry.archs, Arch(61): regressed_record},
        ptx=(),
        glibc=Version.parse("2.28"),
    )

    assert [regression.kind for regression in iter_regressions(old_entry, new_entry)] == [
        "coverage",
        "driver",
        "ptx",
        "glibc",
    ]
    assert list(iter_regressions(new_entry, old_entry)) == []
    assert list(iter_regressions(old_entry, replace(old_entry, glibc=Version.parse("2.17")))) == []


def test_a_waived_regression_passes_and_is_recorded(project, run_gate):
    run_gate("--publish")
    waiver = {"archs": ["sm_35"], "reason": "Kepler is retired"}
    build_next_version(project, archs=["sm_61", "sm_75"], gate={"allow_loss": [waiver]})

    for _ in range(2):
        run = run_gate("--publish")
        assert (get_blocking_rules(run), run.json["warnings"]) == ([], [])
        assert all("Kepler is retired" in text for text in project.ledger.releases[0].waived_losses)
        assert len(project.ledger.releases[0].waived_losses) == 2


@pytest.mark.parametrize("scope", [{"archs": ["sm_61"]}, {"cells": "*py27"}, {"what": "driver"}])
def test_a_waiver_with_a_different_scope_does_not_apply(project, run_gate, scope):
    run_gate("--publish")
    waivers = [{"reason": "unrelated waiver", **scope}]
    build_next_version(
        project, archs=["sm_61", "sm_75"], python=["3.7"], gate={"allow_loss": waivers}
    )

    run = run_gate()

    assert get_blocking_rules(run) == ["loss", "loss"]
    assert re.search("gate.allow_loss .*unrelated waiver", run.json["warnings"][0])


def test_a_staged_release_does_not_hide_a_regression_from_the_published_one(project, run_gate):
    run_gate("--publish")
    build_next_version(project, python=["3.7"], gate={"allow_loss": [{"reason": "a trial"}]})
    assert get_blocking_rules(run_gate()) == []
    build_next_version(project, "1.2", gate={"evidence": "emulated"})

    assert "demo 1.0 build 0 (published)" in run_gate().json["reasons"][0]


def test_a_fix_to_an_old_series_is_compared_with_that_series(project, run_gate):
    run_gate("--publish")
    build_next_version(project, "10.0", python=["3.7", "3.8", "3.9"])
    run_gate("--publish")
    build_next_version(project, "1.0.1", python=["3.7", "3.8"])
    assert get_blocking_rules(run_gate("--publish")) == []

    build_next_version(project, "10.1")
    assert get_blocking_rules(run_gate()) == ["loss"]


def test_a_lower_version_does_not_bypass_the_regression_check(project, run_gate):
    run_gate("--publish")
    build_next_version(project, "0.9", python=["3.7"])
    assert get_blocking_rules(run_gate()) == ["loss"]


def test_an_earlier_file_that_was_altered_is_not_served(project, run_gate):
    run_gate("--publish")
    modified_file = project.release / project.ledger.entries[0].path
    modified_file.write_bytes(b"other bytes")
    build_next_version(project)

    run = run_gate()

    assert modified_file.name in run.json["warnings"][0]
    assert not modified_file.exists()
    assert f"linux-64/{modified_file.name}" in project.ledger.published_files


class TestPrevious:
    @pytest.fixture
    def published_site(self, project, run_gate, tmp_path):
        """A copy of published version 1.0, with release/ removed as on a fresh CI machine."""
        run_gate("--publish")
        return project.release.rename(tmp_path / "published_site")

    @pytest.mark.parametrize("suffix", ["", "/", "/verified.json"])
    def test_a_url_is_extended_into_a_complete_channel(
        self, project, run_gate, published_site, suffix
    ):
        build_next_version(project)

        with serve_directory(published_site) as url:
            run = run_gate("--previous", url + suffix, "--publish")

        assert (get_blocking_rules(run), run.json["warnings"]) == ([], [])
        assert len(project.ledger.published_files) == 4
        assert all((project.release / entry.path).is_file() for entry in project.ledger.entries)

    @pytest.mark.parametrize("suffix", ["", "verified.json"])
    def test_regressions_and_frozen_names_from_the_previous_ledger_block(
        self, project, run_gate, published_site, suffix
    ):
        project.update_matrix(python=["3.7"])
        project.build_and_test()
        assert get_blocking_rules(run_gate("--previous", published_site / suffix)) == [
            "loss",
            "frozen-name",
        ]

    def test_two_ledgers_that_published_one_name_differently_block(
        self, project, run_gate, published_site
    ):
        project.build_and_test()
        run_gate("--publish")
        build_next_version(project)
        assert get_blocking_rules(run_gate("--previous", published_site)) == [
            "frozen-name",
            "frozen-name",
        ]

    def test_a_ledger_without_its_files_is_retained_with_a_warning(
        self, project, run_gate, published_site
    ):
        shutil.rmtree(published_site / "linux-64")
        build_next_version(project)

        run = run_gate("--previous", published_site)

        assert "2 files of earlier releases" in run.json["warnings"][0]
        assert len(project.ledger.releases) == 2

    def test_a_file_with_a_wrong_hash_stops_the_release(self, project, run_gate, published_site):
        next((published_site / "linux-64").glob("*.conda")).write_bytes(b"other bytes")
        build_next_version(project)

        run = run_gate("--previous", published_site)

        assert (run.code, project.release.exists()) == (3, False)
        assert "sha256" in run.err

    def test_a_missing_ledger_is_an_error_unless_the_release_is_the_first(self, run_gate, tmp_path):
        with serve_directory(tmp_path) as url:
            url_with_credentials = url.replace("://", "://me:hunter2@")
            run = run_gate("--previous", url_with_credentials)
            assert (run.code, "--first-release" in run.err) == (3, True)
            assert "hunter2" not in run.err + run.out
            assert run_gate("--previous", url, "--first-release").code == 0

    def test_first_release_does_not_ignore_an_existing_ledger(
        self, project, run_gate, published_site
    ):
        build_next_version(project, python=["3.7"])
        assert get_blocking_rules(run_gate("--previous", published_site, "--first-release")) == [
            "loss"
        ]

    def test_an_empty_location_is_rejected(self, run_gate):
        assert run_gate("--previous", "", "--first-release").code == 2
