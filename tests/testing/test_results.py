import json
import shutil
from dataclasses import replace

import pytest

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.testing.gpus import DetectedGpu
from cudagate.testing.results import (
    CaseResult,
    CaseStatus,
    JobOutcome,
    JobResult,
    compute_arch_evidence,
    load_results,
    save_result,
    supersedes_result,
)
from cudagate.util.policy import CheckKind

SM_75, SHA = Arch(75), "a" * 64
EMULATED_GPU = DetectedGpu(
    name="emulator", arch=SM_75, driver=Version.from_parts(470), cuda=None, real=False
)
T4 = replace(EMULATED_GPU, name="T4", real=True)
PASSED = CaseResult(name="test_a", status=CaseStatus.PASSED)
FAILED = CaseResult(name="test_b", status=CaseStatus.FAILED)
SKIPPED = CaseResult(name="test_c", status=CaseStatus.NOT_RUN)
LISTED = replace(SKIPPED, needs_hardware=True)

EMULATED = JobResult(
    file="x.conda",
    sha256=SHA,
    arch=SM_75,
    runner="emulated",
    suite="s",
    outcome=JobOutcome.PASSED,
    gpu=EMULATED_GPU,
    launches=3,
    own_code=True,
    checks=tuple(CheckKind),
    tests=(PASSED, LISTED),
    log="é <b>",
)
HARDWARE = replace(EMULATED, runner="box", gpu=T4, launches=None, tests=(PASSED,))
BROKEN = replace(HARDWARE, outcome=JobOutcome.FAILED, reason="wrong sum", tests=(FAILED,))
RUNNER_LOST = replace(HARDWARE, outcome=JobOutcome.UNCHECKED, reason="lost", gpu=None, tests=())


@pytest.mark.parametrize(
    ("result", "evidence"),
    [
        (EMULATED, "emulated"),
        (HARDWARE, "hardware"),
        (replace(EMULATED, outcome=JobOutcome.UNSUPPORTED), "static"),
        (replace(EMULATED, launches=0), "none"),
        (replace(EMULATED, tests=(LISTED,)), "none"),
        (replace(EMULATED, tests=(PASSED, SKIPPED)), "none"),
        (replace(EMULATED, tests=(PASSED, FAILED)), "none"),
        (replace(HARDWARE, tests=(PASSED, LISTED)), "none"),
        (replace(HARDWARE, jit_tests=(FAILED,)), "none"),
        (replace(HARDWARE, gpu=replace(T4, arch=Arch(70))), "none"),
        (replace(HARDWARE, gpu=None), "none"),
    ],
)
def test_evidence_is_derived_from_the_result_fields(result, evidence):
    assert result.evidence == evidence


def test_the_best_result_counts_unless_there_is_a_failure():
    assert (
        compute_arch_evidence([EMULATED, RUNNER_LOST, HARDWARE], SHA, SM_75, "s").evidence
        == "hardware"
    )
    test_evidence = compute_arch_evidence([EMULATED, RUNNER_LOST], SHA, SM_75, "s")
    assert (test_evidence.evidence, test_evidence.reasons) == ("emulated", ("runner box: lost",))
    test_evidence = compute_arch_evidence([HARDWARE, EMULATED, BROKEN], SHA, SM_75, "s")
    assert (test_evidence.evidence, test_evidence.failed, test_evidence.results[0]) == (
        "none",
        True,
        BROKEN,
    )


def test_a_result_counts_only_for_its_bytes_arch_and_tests():
    assert compute_arch_evidence([HARDWARE], "b" * 64, SM_75, "s").evidence == "none"
    assert compute_arch_evidence([HARDWARE], SHA, Arch(70), "s").evidence == "none"
    test_evidence = compute_arch_evidence([HARDWARE], SHA, SM_75, "other")
    assert (test_evidence.evidence, test_evidence.reasons) == (
        "none",
        ("the tests have changed since they ran",),
    )


def test_only_a_verdict_from_an_equivalent_run_replaces_a_failure():
    assert supersedes_result(HARDWARE, BROKEN)
    assert supersedes_result(HARDWARE, RUNNER_LOST)
    for new_result in (
        RUNNER_LOST,
        replace(EMULATED, runner="box"),
        replace(HARDWARE, runner="other"),
    ):
        assert not supersedes_result(new_result, BROKEN)
    assert not supersedes_result(HARDWARE, replace(BROKEN, gpu=EMULATED_GPU))
    assert not supersedes_result(RUNNER_LOST, HARDWARE)


@pytest.mark.parametrize(
    "rerun_results", [(), (EMULATED,), (RUNNER_LOST,), (replace(EMULATED, runner="box"),)]
)
def test_editing_the_tests_does_not_clear_a_failure(rerun_results):
    earlier_failure = replace(BROKEN, suite="before the edit")
    assert compute_arch_evidence([earlier_failure, *rerun_results], SHA, SM_75, "s").failed
    assert not any(supersedes_result(new_result, earlier_failure) for new_result in rerun_results)
    assert (
        compute_arch_evidence([earlier_failure, *rerun_results, HARDWARE], SHA, SM_75, "s").evidence
        == "hardware"
    )


def test_result_directories_from_many_machines_merge_by_copying(tmp_path):
    for machine, result in (("one", HARDWARE), ("two", BROKEN), ("three", EMULATED)):
        save_result(tmp_path / machine, replace(result, runner="../same name"))
        shutil.copytree(tmp_path / machine, tmp_path / "all", dirs_exist_ok=True)
    save_result(tmp_path / "all/nested", EMULATED)
    loaded_results = load_results(tmp_path / "all")
    assert (
        len(loaded_results.results),
        loaded_results.read_errors,
        EMULATED in loaded_results.results,
    ) == (4, (), True)
    assert compute_arch_evidence(loaded_results.results, SHA, SM_75, "s").failed


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"schema": 2}, "schema 2"),
        ({"evidence": "hardware"}, "'evidence' is hardware"),
        ({"tests": [1]}, "Expected `object`, got `int` - at `$.tests[0]`"),
        ({"gpu": {}}, "missing required field `name`"),
        ({"arch": 75}, "Expected `str`, got `int` - at `$.arch`"),
    ],
)
def test_a_corrupt_result_is_reported_and_not_counted(tmp_path, change, expected_message):
    path = save_result(tmp_path, EMULATED)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    loaded_results = load_results(tmp_path)
    assert loaded_results.results == ()
    assert (
        path.name in loaded_results.read_errors[0]
        and expected_message in loaded_results.read_errors[0]
    )
