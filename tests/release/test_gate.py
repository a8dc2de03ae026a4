import json
import shutil

import pytest

from cudagate.cuda.arch import Arch
from cudagate.release import gate as gate_module
from cudagate.testing.results import CaseResult, CaseStatus, JobOutcome
from cudagate.util.files import compute_file_sha256
from support.fixtures.packages import make_conda
from support.fixtures.releases import PY37, PY38, get_blocking_rules, snapshot_directory

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

TURING = Arch(75)


def test_a_valid_release_passes_and_its_files_are_in_the_channel(project, run_gate):
    run = run_gate()

    assert (run.code, run.json["verdict"], run.json["reasons"]) == (0, "pass", [])
    repodata = json.loads((project.release / "linux-64/repodata.json").read_text())
    indexed_hashes = {name: record["sha256"] for name, record in repodata["packages.conda"].items()}
    assert (
        indexed_hashes
        == snapshot_directory(project.dist)
        == {entry.file: entry.sha256 for entry in project.ledger.entries}
    )
    assert all(
        compute_file_sha256(project.release / "linux-64" / name) == indexed_hashes[name]
        for name in indexed_hashes
    )
    record = project.ledger.entries[0].archs[Arch(35)]
    assert (record.coverage, str(record.min_driver)) == ("native", "450.80.02")
    assert record.evidence == "emulated"


def test_all_blocking_rules_are_reported_and_the_release_is_unchanged(project, run_gate):
    run_gate("--publish")
    initial_snapshot = snapshot_directory(project.release)
    project.get_artifact_path(PY38).unlink()
    project.write_package(project.get_cell(PY37), drop=["sm_35"])
    make_conda(project.dist, {"x": "x"}, name="other")
    (project.results / "cut.result.json").write_text("{")

    run = run_gate("--jobs", '{"build": {"result": "success"}, "test": {"result": "skipped"}}')

    assert set(get_blocking_rules(run)) == {
        *("failed-job", "stray-file", "arch-coverage", "evidence", "missing-cell"),
        *("damaged-result", "loss", "frozen-name"),
    }
    assert snapshot_directory(project.release) == initial_snapshot


@pytest.mark.parametrize(
    "defect, rule, expected_text",
    [
        ({"drop": ["sm_35"]}, "arch-coverage", ["ops.so", "sm_35"]),
        ({"stale": True}, "kernel-coverage", ["ops.so", "total", "sm_35", "sm_61"]),
    ],
)
def test_a_failed_check_blocks_even_with_passing_results(
    project, run_gate, defect, rule, expected_text
):
    project.add_tested_artifact(**defect)

    run = run_gate()

    assert set(get_blocking_rules(run)) == {rule}
    assert all(term in " ".join(run.json["reasons"]) for term in expected_text)
    assert not project.release.exists()


def test_a_build_from_another_matrix_is_checked_against_the_plan(project, run_gate):
    original_matrix = project.matrix.read_text()
    project.update_matrix(archs=["sm_61", "sm_75"])
    project.build_and_test()
    project.matrix.write_text(original_matrix)

    assert {"not-as-planned", "arch-coverage"} <= set(get_blocking_rules(run_gate()))


@pytest.mark.parametrize(
    "defect, expected_text",
    [
        ({"index": {"version": "2.0"}}, "2.0, expected 1.0"),
        ({"index": {"name": "other"}}, "other, expected demo"),
        ({"index": {"build": "other_0"}}, "other_0, expected"),
        ({"index": {"subdir": "../escape"}}, "../escape, expected linux-64"),
        ({"manifest": None}, "no manifest"),
        ({"constrains": []}, "__cuda >=11.0"),
        ({"depends": ["cudatoolkit 10.2.*"]}, "does not depend on python"),
        ({"depends": ["python 3.7.*"]}, "CUDA 8.0"),
        ({"depends": ["python 3.7.*", "cudatoolkit >=10.1,<11"]}, "allow CUDA 10.1, not only 10.2"),
        ({"suffix": ".tar.bz2"}, ".tar.bz2, expected demo-1.0-"),
    ],
)
def test_an_artifact_must_match_the_plan(project, run_gate, defect, expected_text):
    project.get_artifact_path().unlink()
    project.add_tested_artifact(**defect)

    run = run_gate()

    assert "not-as-planned" in get_blocking_rules(run)
    assert expected_text in " ".join(run.json["reasons"])


@pytest.mark.parametrize("name", ["demo-0.9-old_0.conda", "old/demo-1.0-x_0.conda"])
def test_a_second_package_of_a_cell_blocks(project, run_gate, name):
    (project.dist / name).parent.mkdir(exist_ok=True)
    shutil.copy(project.get_artifact_path(), project.dist / name)

    run = run_gate()

    assert get_blocking_rules(run) == ["duplicate"]
    assert name in run.json["reasons"][0]


def test_an_unplanned_format_blocks_the_release(project, run_gate):
    project.add_tested_artifact(form="wheel")
    assert get_blocking_rules(run_gate()) == ["stray-file"]


def test_a_wheel_over_the_size_limit_blocks(project, run_gate):
    project.update_matrix(wheel={"max_size": "0.1 kB"})
    assert "too-large" not in get_blocking_rules(run_gate())
    project.update_matrix(formats=["conda", "wheel"])
    project.add_tested_artifact(form="wheel")
    assert "too-large" in get_blocking_rules(run_gate())


def test_other_files_are_not_released_and_do_not_block(project, run_gate):
    (project.dist / "demo-1.0.tar.gz").write_text("an sdist")
    (project.dist / ".1234.part").write_text("left by a killed build")

    run = run_gate()

    assert get_blocking_rules(run) == []
    assert run.json["warnings"] == ["dist/demo-1.0.tar.gz is not a package, and is not released"]
    assert not any("tar.gz" in name for name in snapshot_directory(project.release))


@pytest.mark.parametrize("truncated_size", [0, 500])
def test_an_unreadable_artifact_blocks(project, run_gate, truncated_size):
    project.get_artifact_path().write_bytes(
        project.get_artifact_path().read_bytes()[:truncated_size]
    )

    run = run_gate()

    assert get_blocking_rules(run) == ["unreadable"]
    assert ".draft" not in run.json["reasons"][0]


def test_results_count_only_for_the_bytes_that_were_tested(project, run_gate):
    project.write_package(project.get_cell(PY37))

    run = run_gate()

    assert get_blocking_rules(run) == ["evidence"]
    assert run.json["blocks"][0]["archs"] == ["sm_35", "sm_61", "sm_75"]


def test_results_count_only_for_the_tests_that_ran(project, run_gate):
    (project.directory / "src/tests/test_new.py").write_text("def test_new(): ...\n")
    assert get_blocking_rules(run_gate()) == ["evidence", "evidence"]


def test_the_policy_can_require_hardware_evidence_for_one_arch(project, run_gate):
    project.update_matrix(gate={"evidence": {"default": "emulated", "sm_75": "hardware"}})
    assert [block["archs"] for block in run_gate().json["blocks"]] == [["sm_75"], ["sm_75"]]

    for cell in (PY37, PY38):
        project.write_results(project.get_artifact_path(cell), [TURING], hardware=True)

    assert get_blocking_rules(run_gate()) == []
    levels = [record.evidence for record in project.ledger.entries[0].archs.values()]
    assert levels == ["emulated", "emulated", "hardware"]


def test_a_static_policy_requires_no_results_and_records_static_evidence(project, run_gate):
    project.update_matrix(gate={"evidence": "static"})
    shutil.rmtree(project.results)

    assert get_blocking_rules(run_gate()) == []
    assert {record.evidence for record in project.ledger.entries[0].archs.values()} == {"static"}


@pytest.mark.parametrize("policy", ["static", "emulated"])
def test_a_failure_overrides_passing_results(project, run_gate, policy):
    project.update_matrix(gate={"evidence": policy})
    project.write_results(
        project.get_artifact_path(), [TURING], hardware=True, status=CaseStatus.FAILED
    )

    run = run_gate()

    assert get_blocking_rules(run) == ["failed-tests"]
    assert "test_scale" in run.json["reasons"][0]


def test_fixes_are_suggested_for_a_package_that_cannot_be_emulated(project, run_gate):
    artifact = project.write_package(project.get_cell(PY37))
    fields = {"outcome": JobOutcome.UNSUPPORTED, "reason": "it uses the CUDA runtime", "tests": ()}
    project.write_results(artifact, project.get_cell(PY37).archs, **fields)

    (reason,) = run_gate().json["reasons"]

    assert "it uses the CUDA runtime" in reason
    assert "evidence: static" in reason


def test_the_cases_of_a_test_that_needs_hardware_are_counted(project, cli):
    not_run_fields = {"status": CaseStatus.NOT_RUN, "needs_hardware": True}
    tests = [CaseResult(name=f"t.py::test_large[{n}]", **not_run_fields) for n in range(50)]
    tests.append(CaseResult(name="t.py::test_scale", status=CaseStatus.PASSED))
    project.write_results(
        project.write_package(project.get_cell(PY37)),
        project.get_cell(PY37).archs,
        tests=tuple(tests),
    )

    assert "t.py::test_large (50 cases)" in cli("gate", "--matrix", project.matrix).out


def test_the_fix_lists_the_tests_that_cannot_be_emulated(project, run_gate):
    tests = (
        CaseResult(name="t.py::test_scale", status=CaseStatus.PASSED),
        CaseResult(name="t.py::test_triton[1]", status=CaseStatus.NOT_RUN),
    )
    artifact = project.write_package(project.get_cell(PY37))
    project.write_results(
        artifact, project.get_cell(PY37).archs, outcome=JobOutcome.UNSUPPORTED, tests=tests
    )

    (reason,) = run_gate().json["reasons"]

    assert "list t.py::test_triton under `test.needs_hardware`" in reason


def test_a_missing_optional_cell_is_listed_and_a_broken_one_blocks(project, run_gate):
    project.update_matrix(optional=[{"python": "3.8", "reason": "no toolkit"}])
    project.get_artifact_path(PY38).unlink()

    run = run_gate()

    assert get_blocking_rules(run) == []
    assert run.json["not_built"] == [{"cell": PY38, "format": "conda", "reason": "no toolkit"}]
    project.add_tested_artifact(PY38, drop=["sm_35"])
    assert get_blocking_rules(run_gate()) == ["arch-coverage"]


def test_an_empty_release_blocks(project, run_gate):
    project.update_matrix(optional=[{"cuda": "10.2", "reason": "no toolkit"}])
    shutil.rmtree(project.dist)
    assert get_blocking_rules(run_gate()) == ["missing-cell"]


def test_a_waived_finding_passes_and_is_recorded_in_the_ledger(project, run_gate):
    project.update_matrix(
        waivers=[{"check": "kernel-coverage", "kernel": "total", "reason": "unused"}]
    )
    project.add_tested_artifact(stale=True)

    run = run_gate()

    assert get_blocking_rules(run) == []
    assert "unused" in run.json["waived"][0]
    entry = next(entry for entry in project.ledger.entries if entry.cell == PY37)
    assert [waiver.reason for waiver in entry.waivers] == ["unused"]
    assert entry.archs[Arch(35)].coverage == "partial"


def test_the_checked_bytes_are_released_even_if_dist_changes(project, run_gate, monkeypatch):
    checked_files, evaluate_release = snapshot_directory(project.dist), gate_module.evaluate_release

    def evaluate_and_overwrite_artifact(*arguments):
        decision = evaluate_release(*arguments)
        with project.get_artifact_path().open("r+b") as stream:
            stream.write(b"other bytes")
        return decision

    monkeypatch.setattr(gate_module, "evaluate_release", evaluate_and_overwrite_artifact)

    assert get_blocking_rules(run_gate()) == []
    assert checked_files.items() <= snapshot_directory(project.release / "linux-64").items()


@pytest.mark.parametrize("result", ["failure", "cancelled", "skipped"])
def test_a_ci_job_that_did_not_succeed_blocks(run_gate, result):
    assert get_blocking_rules(run_gate("--jobs", json.dumps({"test": {"result": result}}))) == [
        "failed-job"
    ]


@pytest.mark.parametrize("jobs", ["", "{}", "[]", '{"test": "success"}', '{"test": {}}'])
def test_empty_or_malformed_job_results_are_rejected(project, run_gate, jobs):
    assert run_gate("--jobs", jobs).code == 2
    assert not project.release.exists()


@pytest.mark.parametrize("directory", [".", "src", "dist", "dist/out", "mine"])
def test_a_directory_that_is_not_a_release_is_never_replaced(project, run_gate, directory):
    (project.directory / "mine").mkdir()
    (project.directory / "mine/notes.txt").write_text("keep")
    initial_snapshot = snapshot_directory(project.directory)

    run = run_gate("--release", project.directory / directory)

    assert run.code == 2
    assert initial_snapshot.items() <= snapshot_directory(project.directory).items()


def test_an_error_leaves_no_report_of_an_earlier_pass(project, run_gate):
    run_gate()
    (project.release / "verified.json").write_text("{")

    run = run_gate()

    assert run.code == 3
    assert "is not a valid ledger" in run.err
    assert not (project.results / "report.html").exists()


class TestOnly:
    def test_a_cell_subset_passes_and_is_marked_partial(self, project, run_gate):
        project.get_artifact_path(PY38).write_text("broken, and not selected")

        run = run_gate("--only", PY37)

        assert get_blocking_rules(run) == []
        assert run.json["partial"] and project.ledger.releases[0].partial
        assert [entry.cell for entry in project.ledger.entries] == [PY37]

    def test_a_partial_release_cannot_be_published(self, project, run_gate):
        run = run_gate("--only", PY37, "--publish")

        assert run.code == 2
        assert "partial release cannot be published" in run.err
        assert not project.release.exists()

    def test_the_other_cells_stay_in_the_ledger(self, project, run_gate):
        run_gate()
        project.get_artifact_path(PY38).unlink()
        project.add_tested_artifact(PY37)

        assert get_blocking_rules(run_gate("--only", PY37)) == []
        assert sorted(entry.cell for entry in project.ledger.entries) == [PY37, PY38]
        assert all(release.partial for release in project.ledger.releases)
        project.update_matrix(python=["3.7"])
        assert get_blocking_rules(run_gate()) == ["loss"]

    def test_a_complete_run_replaces_partial_releases(self, project, run_gate):
        run_gate("--only", PY37)
        run_gate("--only", PY38)
        run_gate("--publish")

        (release,) = project.ledger.releases
        assert (release.partial, release.published, len(release.artifacts)) == (False, True, 2)
