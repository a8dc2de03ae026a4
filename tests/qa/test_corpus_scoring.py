import sys

import pytest

from qa.corpus import image_counts
from qa.corpus.results import Mismatch, Outcome, format_summary, meets_targets
from qa.corpus.verdicts import find_artifact_mismatches, find_environment_mismatches
from support.corpus.cli_client import CliReport, CudagateCli, NoReportError
from support.corpus.environments import Environment
from support.corpus.releases import Release

GLIBC = {"check": "glibc", "severity": "error", "message": "ops.so requires glibc 2.34"}
GLIBC_WARNING = GLIBC | {"severity": "warning"}
RPATH = {"check": "rpath", "severity": "error", "message": "ops.so searches /home"}
DEFECTIVE_LABEL = {"fault": "too new a glibc", "findings": ["^glibc"]}


@pytest.mark.parametrize(
    ("label", "exit_code", "findings", "expected_mismatches"),
    [
        ({}, 0, [GLIBC_WARNING], []),
        ({}, 1, [GLIBC], [Mismatch.FALSE_ERROR]),
        ({}, 1, [], [Mismatch.FALSE_ERROR]),
        ({}, 3, [], [Mismatch.UNCHECKED]),
        ({"no_cuda": True}, 3, [], []),
        ({"no_cuda": True}, 0, [], [Mismatch.MISS]),
        (DEFECTIVE_LABEL, 1, [GLIBC], []),
        (DEFECTIVE_LABEL, 0, [GLIBC_WARNING], []),
        (DEFECTIVE_LABEL, 0, [], [Mismatch.MISS]),
        (DEFECTIVE_LABEL, 1, [RPATH], [Mismatch.FALSE_ERROR, Mismatch.MISS]),
        (DEFECTIVE_LABEL | {"blocks": True}, 0, [GLIBC_WARNING], [Mismatch.MISS]),
    ],
)
def test_an_artifact_verdict_is_compared_with_its_label(
    label, exit_code, findings, expected_mismatches
):
    report = CliReport(exit_code, {"artifacts": [{"findings": findings, "problem": "no CUDA"}]})
    actual_mismatches = find_artifact_mismatches(Release("a.whl", "", 1, **label), report)
    assert [mismatch for mismatch, _ in actual_mismatches] == expected_mismatches


@pytest.mark.parametrize(
    ("defect", "failure", "exit_code", "findings", "expected_mismatches"),
    [
        ("", None, 0, [], []),
        ("", None, 1, [GLIBC], [Mismatch.FALSE_ERROR]),
        ("", "ImportError", 0, [], [Mismatch.MISS]),
        ("too new a glibc", None, 0, [], [Mismatch.MISS]),
        ("too new a glibc", "ImportError", 1, [GLIBC], []),
        ("too new a glibc", "ImportError", 1, [RPATH, GLIBC_WARNING], [Mismatch.WRONG_CAUSE]),
        ("too new a glibc", "ImportError", 3, [], [Mismatch.UNCHECKED]),
    ],
)
def test_doctor_is_compared_with_the_import_result(
    defect, failure, exit_code, findings, expected_mismatches
):
    environment = Environment("e", [], [], [], fault=defect, cause="glibc" if defect else "")
    report = CliReport(exit_code, {"findings": [], "packages": [{"findings": findings}]})
    actual_mismatches = find_environment_mismatches(environment, failure, report)
    assert [mismatch for mismatch, _ in actual_mismatches] == expected_mismatches


def test_the_summary_separates_held_out_cases_and_omits_unmeasured_counts():
    missed_outcome = Outcome("b", "artifact", held_out=True, mismatches=[(Mismatch.MISS, "x")] * 2)
    valid_outcome = Outcome(
        "a", "artifact", held_out=False, checked_kinds={Mismatch.MISS}, warning_count=1
    )
    assert list(format_summary([missed_outcome, valid_outcome])) == [
        "artifacts: 1",
        "  median warnings per valid entry: 1 (at most 2)",
        "  with a miss: 0",
        "held-out artifacts: 1",
        "  with a miss: 1",
    ]
    assert not meets_targets([missed_outcome])


@pytest.mark.parametrize(("warning_counts", "expected"), [((0, 2, 9), True), ((0, 3, 3), False)])
def test_the_median_valid_artifact_may_have_two_warnings(warning_counts, expected):
    assert (
        meets_targets([Outcome("a", "artifact", False, warning_count=n) for n in warning_counts])
        == expected
    )


def test_counts_differ_by_an_image_or_by_a_binary_missing_from_one_side():
    binary = {"format": "elf", "faults": [], "other_sections": {}, "cubins": {"sm_80": 2}}
    inspection = {"binaries": {"a.so": binary}}
    assert not list(image_counts.find_differences(inspection, {"a.so": {"images": "sm_80×2"}}))
    assert list(
        image_counts.find_differences(inspection, {"a.so": {"images": "sm_80×2 compute_80×1"}})
    ) == ["a.so: cudagate counts sm_80×2; cuobjdump sm_80×2 compute_80×1"]
    assert list(image_counts.find_differences(inspection, {"b.so": {"images": "sm_80×2"}})) == [
        "b.so: cudagate finds no device code",
        "a.so: cudagate counts sm_80×2; cuobjdump none",
    ]


def test_a_report_is_saved_as_json_and_as_text(tmp_path):
    script = "import sys; print('{}' if '--json' in sys.argv else 'BLOCKED'); sys.exit(1)"
    program = CudagateCli((sys.executable, "-c", script), report_directory=tmp_path)
    assert program.run_json("doctor", report_name="env.T4:580") == CliReport(1, {})
    assert (tmp_path / "env.T4_580.json").read_text() == "{}\n"
    assert (tmp_path / "env.T4_580.txt").read_text() == "BLOCKED\n"


def test_a_crash_raises_no_report_error():
    with pytest.raises(NoReportError, match="doctor exited with 1: ZeroDivisionError"):
        CudagateCli((sys.executable, "-c", "1 / 0")).run_json("doctor")
