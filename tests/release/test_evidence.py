"""The gate's handling of kernel coverage, modified tests, and staged files that fail later."""

import shutil

import pytest

from cudagate.testing.config import TestConfig
from cudagate.testing.kernel_coverage import KernelCoverage
from cudagate.testing.results import CaseStatus
from cudagate.testing.suite import hash_suite_files
from support.fixtures.releases import PY37, PY38, get_blocking_rules

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PARTIAL_COVERAGE = KernelCoverage(shipped=5, launched=3, never_launched=("_Z5scalePf", "total"))


def replace_test_results(project, **fields):
    shutil.rmtree(project.results)
    for cell in project.plan.cells:
        project.write_results(project.get_artifact_path(cell.id), cell.archs, **fields)


def test_every_report_lists_the_kernels_that_never_ran(project, run_gate, cli):
    replace_test_results(project, kernels=PARTIAL_COVERAGE)
    expected_summary = "3 of 5 kernels ran; never launched: scale(float*), total"
    run = run_gate()
    assert (get_blocking_rules(run), run.json["kernels"][0]["summary"]) == ([], expected_summary)
    assert run.json["kernels"][0]["kernels"]["never_launched"] == list(
        PARTIAL_COVERAGE.never_launched
    )
    assert expected_summary in cli("gate", "--matrix", project.matrix).out
    assert expected_summary in (project.results / "report.html").read_text()


@pytest.mark.parametrize(
    ("kernels", "exempt_kernels", "should_pass"),
    [
        (KernelCoverage(shipped=5, launched=5, never_launched=()), ["x"], True),
        (PARTIAL_COVERAGE, ["total"], False),
        (PARTIAL_COVERAGE, ["scale", "tot*"], True),
        (None, ["*"], False),
    ],
)
def test_the_policy_can_require_every_kernel_to_be_launched(
    project, run_gate, kernels, exempt_kernels, should_pass
):
    project.update_matrix(gate={"kernels": "all", "allow_unlaunched": exempt_kernels})
    replace_test_results(project, kernels=kernels)
    run = run_gate()
    assert set(get_blocking_rules(run)) == (set() if should_pass else {"unlaunched-kernels"})
    assert ("not recorded" in run.json["kernels"][0]["summary"]) == (kernels is None)


def test_a_stored_count_that_omits_a_kernel_does_not_satisfy_the_policy(project, run_gate):
    project.update_matrix(gate={"kernels": "all"})
    replace_test_results(project, kernels=KernelCoverage(shipped=0, launched=0, never_launched=()))
    assert set(get_blocking_rules(run_gate())) == {"unlaunched-kernels"}


def test_a_new_test_file_invalidates_results_but_a_swap_file_does_not(project, run_gate):
    replace_test_results(
        project, suite_files=hash_suite_files(TestConfig.from_matrix(project.plan.matrix))
    )
    (project.directory / "src/tests/.test_ops.py.swp").write_text("vim")
    assert get_blocking_rules(run_gate()) == []
    (project.directory / "src/tests/stray.txt").write_text("")
    assert "have changed since they ran: tests/stray.txt" in run_gate().json["reasons"][0]


@pytest.mark.parametrize("failing_cell_ids", [[PY37], [PY37, PY38]])
def test_a_staged_artifact_that_fails_later_is_withdrawn(project, run_gate, cli, failing_cell_ids):
    def run_pin():
        machine = ("--gpu", "sm_61", "--driver", "470", "--python", "3.7")
        return cli("pin", "demo", "--ledger", project.release, *machine).code

    assert (get_blocking_rules(run_gate()), run_pin()) == ([], 0)
    for cell in map(project.get_cell, failing_cell_ids):
        project.write_results(
            project.get_artifact_path(cell.id), cell.archs, hardware=True, status=CaseStatus.FAILED
        )
    run = run_gate()
    assert run.json["withdrawn"] == [
        project.get_artifact_path(cell).name for cell in failing_cell_ids
    ]
    assert "`pin` no longer offers it" in run.json["warnings"][0]
    assert (set(get_blocking_rules(run)), run_pin()) == ({"failed-tests"}, 1)
    assert len(list(project.release.glob("*/*.conda"))) == 2 - len(failing_cell_ids)

    replace_test_results(project)
    assert (get_blocking_rules(run_gate()), run_pin()) == ([], 0)


def test_a_published_artifact_that_fails_later_is_retained_with_a_warning(project, run_gate):
    run_gate("--publish")
    project.write_results(
        project.get_artifact_path(), project.get_cell(PY37).archs, status=CaseStatus.FAILED
    )
    run = run_gate()
    assert (run.json["withdrawn"], len(project.ledger.entries)) == ([], 2)
    assert "it is retained, because it is published" in run.json["warnings"][0]
