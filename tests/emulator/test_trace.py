import pytest

from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.trace import (
    EventKind,
    TraceEvent,
    TraceOutcome,
    compute_verdict,
    may_be_inherited,
    parse_trace,
)


def make_events(*kinds):
    return [TraceEvent(EventKind(kind), f"a {kind}") for kind in kinds]


@pytest.mark.parametrize(
    ("kinds", "passed", "outcome"),
    [
        (["image", "launch"], True, TraceOutcome.PASSED),
        (["image", "launch"], False, TraceOutcome.FAILED),
        ([], False, TraceOutcome.FAILED),
        (["launch", "fault"], True, TraceOutcome.FAILED),
        (["rejected"], True, TraceOutcome.FAILED),
        (["launch", "unsupported"], True, TraceOutcome.NOT_RUN),
        (["runtime"], False, TraceOutcome.NOT_RUN),
        (["runtime", "rejected"], False, TraceOutcome.FAILED),
    ],
)
def test_the_outcome_of_a_test_follows_from_its_events(kinds, passed, outcome):
    assert compute_verdict(make_events(*kinds), passed=passed).outcome is outcome


def test_only_an_unexplained_failure_after_an_unsupported_call_is_rerun():
    assert may_be_inherited([], make_events("runtime"))
    assert not may_be_inherited([], make_events("launch"))
    assert not may_be_inherited(make_events("fault"), make_events("runtime"))


@pytest.mark.parametrize("line", ['{"kind":"laun', "[]", "7", '{"kind":"new"}', "{}"])
def test_a_corrupt_line_is_parsed_as_a_fault_event(line):
    assert [event.kind for event in parse_trace(f'{{"kind":"launch"}}\n{line}\n')] == [
        "launch",
        "fault",
    ]


def test_an_event_is_formatted_as_one_escaped_line():
    module = {"binary": "a.so", "fatbin_number": 1, "fatbin_count": 2, "coverage": "native"}
    event = TraceEvent(EventKind.LAUNCH, kernel="k\x1b", image="sm_35", ptx="compute_70", **module)
    assert str(event) == r"a.so, fatbin 1 of 2: k\x1b: selected sm_35 (native), ran PTX compute_70"


def test_an_error_starts_with_its_kind_its_kernel_and_its_source_line():
    location = {"kernel": "_Z5scalePfi", "file": "ops.cu", "line": 5}
    event = TraceEvent(EventKind.FAULT, "a write", 700, CheckKind.OUT_OF_BOUNDS, **location)
    assert str(event) == "out-of-bounds: scale(float*, int) at ops.cu:5: a write"
