"""The gate accepts emulated evidence only if the emulator ran the code compiled for that arch."""

import json
from dataclasses import replace

import pytest

from cudagate.cuda.arch import Arch
from cudagate.release.regressions import iter_regressions
from cudagate.testing.results import ImageUse, JobOutcome, load_results, supersedes_result
from cudagate.util.policy import Evidence
from support.fixtures.releases import PY37, get_blocking_rules

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

FOREIGN_PTX = {"outcome": JobOutcome.UNCHECKED, "own_code": False, "reason": "foreign PTX"}


def replace_results(project, **fields):
    """Rebuild the PY37 package, and replace its test results with results that have `fields`."""
    cell = project.get_cell(PY37)
    artifact = project.write_package(cell)
    for path, result in load_results(project.results).files.items():
        if result.file == artifact.name:
            path.unlink()
    project.write_results(artifact, cell.archs, **fields)


def get_records(project):
    return [
        record
        for entry in project.ledger.entries
        if entry.cell == PY37
        for record in entry.archs.values()
    ]


def test_foreign_ptx_passes_only_a_static_policy(project, run_gate):
    replace_results(project, **FOREIGN_PTX)
    assert set(get_blocking_rules(run_gate())) == {"evidence"}

    project.update_matrix(gate={"evidence": "static", "install": True})

    assert run_gate().code == 0
    assert {(record.evidence, record.own_code) for record in get_records(project)} == {
        ("static", False)
    }


@pytest.mark.parametrize(
    ("ptx", "is_cubin_verified", "expected_rules"),
    [
        ("compute_75", False, {"evidence"}),
        ("", False, {"evidence"}),
        ("compute_75", True, set()),
        ("compute_35", False, set()),
    ],
)
def test_a_result_of_release_0_1_0_counts_only_if_it_shows_same_arch_code(
    project, run_gate, ptx, is_cubin_verified, expected_rules
):
    replace_results(
        project, bound=is_cubin_verified, images=(ImageUse(selected="sm_35", ptx_ran=ptx),)
    )
    for path, result in load_results(project.results).files.items():
        if result.images:
            document = json.loads(path.read_text())
            del document["own_code"]
            path.write_text(json.dumps(document))

    assert set(get_blocking_rules(run_gate())) == expected_rules


def test_a_result_that_records_foreign_ptx_cannot_state_emulated(project):
    path = next(project.results.iterdir())
    path.write_text(json.dumps(json.loads(path.read_text()) | {"own_code": False}))

    assert len(load_results(project.results).read_errors) == 1


def test_foreign_ptx_replaces_a_failure_unless_same_arch_code_failed_the_same_tests(project):
    passed_result = load_results(project.results).results[0]
    failed_result, foreign_ptx_result = (
        replace(passed_result, outcome=JobOutcome.FAILED),
        replace(passed_result, **FOREIGN_PTX),
    )

    assert not supersedes_result(foreign_ptx_result, failed_result)
    assert supersedes_result(foreign_ptx_result, replace(failed_result, own_code=None))


def test_an_unverified_0_1_0_entry_counts_as_static_in_regression_checks(project, run_gate):
    run_gate()
    entry, arch = project.ledger.entries[0], Arch(35)

    def replace_record(**fields):
        return replace(entry, archs={arch: replace(entry.archs[arch], **fields)})

    unverified_entry = replace_record(own_code=False)
    static_entry = replace_record(own_code=False, evidence=Evidence.STATIC)

    assert unverified_entry.archs[arch].proven_evidence == "static"
    assert list(iter_regressions(unverified_entry, static_entry)) == []
    assert [regression.kind for regression in iter_regressions(replace_record(), static_entry)] == [
        "evidence"
    ]
