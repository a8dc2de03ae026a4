"""The gate accepts emulated evidence only from a run with every check that the matrix requires."""

import json
from dataclasses import replace

import pytest

from cudagate.testing.config import TestConfig
from cudagate.testing.results import JobOutcome, load_results, save_result, supersedes_result
from cudagate.testing.suite import compute_suite_digest
from cudagate.util.policy import CheckKind
from support.fixtures.releases import get_blocking_rules

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

WITHOUT_DATA_RACE = tuple(kind for kind in CheckKind if kind is not CheckKind.DATA_RACE)


def update_results(project, **fields):
    for path, result in load_results(project.results).files.items():
        path.unlink()
        save_result(project.results, replace(result, **fields))


def test_a_skipped_check_blocks_unless_the_matrix_skips_it(project, run_gate):
    update_results(project, checks=WITHOUT_DATA_RACE)
    blocked_run = run_gate()
    assert set(get_blocking_rules(blocked_run)) == {"evidence"}
    assert "the run skipped data-race" in blocked_run.out

    project.update_matrix(test={"skip_checks": ["data-race"]})
    suite = compute_suite_digest(TestConfig.from_matrix(project.plan.matrix))
    update_results(project, exempt_checks=(CheckKind.DATA_RACE,), suite=suite)

    assert run_gate().code == 0
    records = [record for entry in project.ledger.entries for record in entry.archs.values()]
    assert {record.checks for record in records} == {WITHOUT_DATA_RACE}


def test_a_result_without_checks_opens_and_says_that_none_ran(project, run_gate):
    for path in load_results(project.results).files:
        document = json.loads(path.read_text())
        del document["checks"], document["exempt_checks"]
        path.write_text(json.dumps(document))

    run = run_gate()

    assert set(get_blocking_rules(run)) == {"evidence"}
    assert "no sanitizer check ran" in run.out


def test_a_new_waiver_makes_results_stale(project, run_gate):
    project.update_matrix(waivers=[{"check": "data-race", "kernel": "k", "reason": "benign"}])
    assert set(get_blocking_rules(run_gate())) == {"evidence"}


def test_a_run_that_skips_a_check_does_not_replace_a_failure(project):
    passed_result = load_results(project.results).results[0]
    failed_result = replace(passed_result, outcome=JobOutcome.FAILED)
    assert supersedes_result(passed_result, failed_result)
    assert not supersedes_result(replace(passed_result, checks=WITHOUT_DATA_RACE), failed_result)
