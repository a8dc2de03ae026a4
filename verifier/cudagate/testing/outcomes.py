"""The outcome of each test, from the agent's events, JUnit XML and the emulator's trace."""

import json
import re
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

from cudagate.binary.device_code.kernel_names import format_short_name
from cudagate.emulator import trace
from cudagate.emulator.check_kinds import CheckKind
from cudagate.testing.agent.cudagate_events import NEEDS_HARDWARE_REASON, matches_test_patterns
from cudagate.testing.results import FAILURE_SEPARATOR, CaseResult, CaseStatus
from cudagate.util.text import format_count, format_list

COMMAND_CASE_NAME = "(the test command)"
OUTSIDE_TESTS_NAME = "(outside any test)"
_STATUS_PRIORITY = (CaseStatus.FAILED, CaseStatus.NOT_RUN, CaseStatus.PASSED)
_EXIT_NO_TESTS = 5  # the exit status of pytest and unittest
_MAX_OFFSET = 1 << 62
_NOT_STARTED_REASON = "the run ended before this test started"
_NOT_COLLECTED_REASON = (
    "pytest did not collect this file; see --ignore, collect_ignore and norecursedirs"
)


@dataclass
class ReportedCase:
    """One test, as its framework reported it."""

    outcomes: list[tuple[CaseStatus, str]] = field(default_factory=list)
    spans: list[list[int]] = field(default_factory=list)  # [start, end) trace offsets
    not_started_reason: str = _NOT_STARTED_REASON
    is_deselected: bool = False
    worker: str = ""  # the pytest-xdist worker that ran it
    failure_offset: int = _MAX_OFFSET  # the size of the trace at its first failure

    @property
    def is_unfinished(self) -> bool:
        return bool(self.spans) and self.spans[-1][1] == _MAX_OFFSET

    def get_outcome(self, exit_description: str) -> tuple[CaseStatus, str]:
        if self.is_unfinished:
            return CaseStatus.FAILED, f"{exit_description} during this test"
        default_outcome = (CaseStatus.NOT_RUN, self.not_started_reason)
        return min(
            self.outcomes,
            key=lambda outcome: _STATUS_PRIORITY.index(outcome[0]),
            default=default_outcome,
        )

    def contains_event(self, offset: int, event: trace.TraceEvent) -> bool:
        is_same_worker = self.worker in ("", event.worker)
        return is_same_worker and any(start <= offset < end for start, end in self.spans)


@dataclass
class ReportedRun:
    cases: dict[str, ReportedCase] = field(default_factory=dict)
    shadowed_modules: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The spans of each worker that are attributed to no test.
    excluded_spans: dict[str, list[list[int]]] = field(default_factory=dict)

    def is_excluded_event(self, offset: int, event: trace.TraceEvent) -> bool:
        return any(
            start <= offset < end
            for worker in {"", event.worker}
            for start, end in self.excluded_spans.get(worker, ())
        )


def parse_reported_run(run: Mapping[str, Any], exit_description: str) -> ReportedRun:
    reported_run = ReportedRun()
    cases, has_framework = reported_run.cases, False
    test_files: dict[
        str, bool
    ] = {}  # test file -> whether it is under a path given to the framework
    collected_files = set()
    for line in run["events"].splitlines():
        try:
            event = json.loads(line)
        except ValueError:
            cases[OUTSIDE_TESTS_NAME] = ReportedCase(
                [(CaseStatus.NOT_RUN, "the test event log is corrupt")]
            )
            continue
        excluded_spans = reported_run.excluded_spans.setdefault(event["worker"], [])
        if event["event"] == "session":
            has_framework = True
        elif event["event"] == "shadowed":
            reported_run.shadowed_modules.append(
                f"{event['name']} was imported from {event['detail']}"
            )
        elif event["event"] == "file":
            test_files[event["name"]] = bool(event["status"] or test_files.get(event["name"]))
        elif event["event"] == "opened":
            collected_files.add(event["name"])
        elif event["event"] == "aside":
            excluded_spans.append([event["at"], _MAX_OFFSET])
        if event["event"] in ("resume", "close") and excluded_spans:
            excluded_spans[-1][1] = min(excluded_spans[-1][1], event["at"])
        if event["event"] in ("expect", "unwanted", "start", "end", "close"):
            _record_event(cases.setdefault(event["name"], ReportedCase()), event)
    if cases:  # otherwise the run ended before collection, which is reported anyway
        _add_uncollected_files(
            reported_run,
            {name: test_files[name] for name in test_files if name not in collected_files},
        )
    _merge_skipped_classes(cases)
    if deselected_cases := [
        cases.pop(name) for name, test in list(cases.items()) if test.is_deselected
    ]:
        reported_run.notes.append(f"-k left out {format_count(len(deselected_cases), 'test')}")
    if run["junit"].strip():
        has_framework = True
        cases = reported_run.cases = _parse_junit(run["junit"], recorded_names=cases) | cases
    status = run["status"]
    if not has_framework and not cases and status == 0:
        cases[COMMAND_CASE_NAME] = ReportedCase([(CaseStatus.PASSED, "")], [[0, _MAX_OFFSET - 1]])
    exited_normally = status is not None and 0 <= status < 128
    is_exit_explained = any(
        test.is_unfinished
        or (exited_normally and test.get_outcome(exit_description)[0] is CaseStatus.FAILED)
        for test in cases.values()
    )
    has_pass = any(
        test.get_outcome(exit_description)[0] is CaseStatus.PASSED for test in cases.values()
    )
    if (
        status != 0
        and not is_exit_explained
        and not (has_framework and status == _EXIT_NO_TESTS and not has_pass)
    ):
        last_line = [line.strip() for line in run["log"].strip().splitlines()[-1:]]
        cases[COMMAND_CASE_NAME] = ReportedCase(
            [(CaseStatus.FAILED, ": ".join([exit_description, *last_line])[:400])]
        )
    return reported_run


def _add_uncollected_files(reported_run: ReportedRun, files: Mapping[str, bool]) -> None:
    """Add uncollected `files` as not run, or as a note if the test command does not select them."""
    modules = {part for name in reported_run.cases if ".py" not in name for part in name.split(".")}
    uncollected_files = [name for name in files if PurePosixPath(name).stem not in modules]
    for name in filter(files.get, uncollected_files):
        reported_run.cases.setdefault(name, ReportedCase(not_started_reason=_NOT_COLLECTED_REASON))
    if unrequested_files := [name for name in uncollected_files if not files[name]]:
        reported_run.notes.append(
            f"the test command does not run {format_list(unrequested_files, 10)}"
        )


def _merge_skipped_classes(cases: dict[str, ReportedCase]) -> None:
    """Merge each skipped class, which unittest reports as an extra test, into its tests."""
    for name, group in list(cases.items()):
        if not group.spans and [status for status, _ in group.outcomes] == [CaseStatus.NOT_RUN]:
            for member in [test_name for test_name in cases if test_name.startswith(f"{name}.")]:
                cases[member].not_started_reason = group.outcomes[0][1]
                cases.pop(name, None)


def _record_event(test: ReportedCase, event: Mapping[str, Any]) -> None:
    if event["event"] == "expect" and event["detail"]:
        test.not_started_reason = event["detail"]
    elif event["event"] == "unwanted":
        test.is_deselected = True
    elif event["event"] == "start":
        test.spans.append([event["at"], _MAX_OFFSET])
        test.worker = event["worker"]
    elif event["event"] == "close":
        test.spans = [
            [start, event["at"] if end == _MAX_OFFSET else end] for start, end in test.spans
        ]
    elif event["event"] == "end":
        test.outcomes.append((CaseStatus(event["status"]), event["detail"]))
        if event["status"] == CaseStatus.FAILED:
            test.failure_offset = min(test.failure_offset, event["at"])


def _parse_junit(text: str, recorded_names: Collection[str]) -> dict[str, ReportedCase]:
    """Return the cases in the JUnit XML `text`, except those in `recorded_names`."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        return {
            COMMAND_CASE_NAME: ReportedCase(
                [(CaseStatus.NOT_RUN, f"the test command's JUnit file is corrupt: {error}")]
            )
        }
    if recorded_names and any(suite.get("name") == "pytest" for suite in root.iter("testsuite")):
        return {}
    cases: dict[str, ReportedCase] = {}
    for case in root.iter("testcase"):
        name = ".".join(filter(None, (case.get("classname"), case.get("name"))))
        if any(
            name == recorded_name or recorded_name.endswith(f"::{case.get('name')}")
            for recorded_name in recorded_names
        ):
            continue
        status, detail = CaseStatus.PASSED, ""
        if case.get("status") in ("notrun", "disabled") or case.get("result") == "skipped":
            status, detail = CaseStatus.NOT_RUN, "skipped"
        for tag in ("skipped", "error", "failure"):
            if (element := case.find(tag)) is not None:
                status = CaseStatus.NOT_RUN if tag == "skipped" else CaseStatus.FAILED
                detail = (element.get("message") or element.text or tag).strip()[:400]
        cases.setdefault(name, ReportedCase()).outcomes.append((status, detail))
    return cases


REAL_DRIVER_ERROR_PATTERN = re.compile(
    r"libnvidia-[\w.-]+: cannot open shared object|undefined symbol: cu[A-Z]\w*"
)


# Returns why an event's PTX belongs to another arch, or "" if it matches the GPU.
type ForeignPtxCheck = Callable[[trace.TraceEvent], str]


@dataclass(frozen=True, kw_only=True)
class SuiteRun:
    cases: tuple[CaseResult, ...]
    crash: str = ""  # how the test process ended, if that cut the run short
    unsupported_reasons: tuple[str, ...] = ()  # features that the emulator does not support
    # Each event that used another arch's PTX, mapped to the reason for the mismatch.
    foreign_ptx: Mapping[trace.TraceEvent, str] = field(default_factory=dict)
    inconclusive_tests: frozenset[str] = frozenset()  # unsupported feature or foreign PTX
    after_foreign_ptx: frozenset[str] = frozenset()  # suspect tests run after foreign PTX
    suspect_tests: frozenset[str] = frozenset()  # may have inherited an earlier test's error
    shadowed_modules: tuple[str, ...] = ()
    events: tuple[trace.TraceEvent, ...] = ()
    test_events: tuple[trace.TraceEvent, ...] = ()  # the `events` caused by a test
    launch_count: int = 0  # by tests
    notes: tuple[str, ...] = ()


def parse_suite_run(
    run: Mapping[str, Any],
    skip_patterns: Sequence[str],
    timeout: int,
    *,
    isolated: bool = False,
    explain_foreign_ptx: ForeignPtxCheck = lambda event: "",
) -> SuiteRun:
    """Parse one suite run from the agent report. `skip_patterns` match tests that need hardware."""
    exit_description = _describe_exit(run["status"], timeout)
    reported_run = parse_reported_run(run, exit_description)
    reported_cases = reported_run.cases
    rows = [
        (offset, event, count)
        for offset, line, count in run.get("trace", ())
        for event in trace.parse_trace(line)
    ]
    outside_events = [
        event
        for offset, event, _ in rows
        if not any(test.contains_event(offset, event) for test in reported_cases.values())
    ]
    foreign_ptx = {
        event: cause
        for _, event, _ in rows
        if event.kind is trace.EventKind.SUBSTITUTION and (cause := explain_foreign_ptx(event))
    }
    cases, unsupported_reasons, suspect_tests, inconclusive_tests, tests_after_foreign_ptx = (
        [],
        [],
        set(),
        set(),
        set(),
    )
    for name, test in reported_cases.items():
        status, detail = test.get_outcome(exit_description)
        may_be_skipped = (
            status is not CaseStatus.PASSED and name != COMMAND_CASE_NAME and not test.is_unfinished
        )
        if may_be_skipped and matches_test_patterns(name, skip_patterns):
            cases.append(_make_skipped_case(name))
            continue
        # An unsupported feature hit after the failure, as in a teardown, did not cause it.
        case_events = [
            event
            for offset, event, _ in rows
            if test.contains_event(offset, event)
            and (offset < test.failure_offset or event.kind in trace.FAILURE_KINDS)
        ]
        # A case without a span is an import or a complete program. An isolated test that launched
        # no kernel can inherit an emulator error only from the import.
        if status is CaseStatus.FAILED and (not test.spans or (isolated and not case_events)):
            case_events = outside_events
        elif status is CaseStatus.FAILED:
            earlier_events = [event for offset, event, _ in rows if offset < test.spans[0][0]]
            suspect_tests |= (
                {name} if trace.may_be_inherited(case_events, earlier_events) else set()
            )
            if any(event in foreign_ptx for event in earlier_events):
                tests_after_foreign_ptx.add(name)
            if isolated:  # it also inherits the results of foreign PTX run at import
                case_events += [
                    event
                    for event in earlier_events
                    if event in foreign_ptx and event in outside_events
                ]
        case = CaseResult(name=name, status=status, detail=detail)
        # A timeout is a failure, unless foreign PTX may have caused the hang.
        if "trace" in run and (
            run["status"] is not None or any(event in foreign_ptx for event in case_events)
        ):
            case, reason = _apply_trace_verdict(case, case_events, foreign_ptx)
            if reason:
                unsupported_reasons.append(reason)
                inconclusive_tests.add(name)
        cases.append(case)
    outside_case, reason = _apply_trace_verdict(
        CaseResult(name=OUTSIDE_TESTS_NAME, status=CaseStatus.PASSED), outside_events, foreign_ptx
    )
    if reason:  # not a test, so it is excluded from the test count
        unsupported_reasons.append(reason)
    elif outside_case.status is CaseStatus.FAILED and all(
        case.detail != outside_case.detail for case in cases
    ):
        cases.append(outside_case)
    test_offsets = _find_test_event_offsets(
        reported_run, cases, {offset: event for offset, event, _ in rows}
    )
    test_events = [(event, count) for offset, event, count in rows if offset in test_offsets]
    return SuiteRun(
        cases=tuple(cases),
        crash=_describe_crash(reported_cases, run, exit_description),
        unsupported_reasons=tuple(dict.fromkeys(unsupported_reasons)),
        foreign_ptx=foreign_ptx,
        inconclusive_tests=frozenset(inconclusive_tests),
        after_foreign_ptx=frozenset(tests_after_foreign_ptx - inconclusive_tests),
        suspect_tests=frozenset((suspect_tests | tests_after_foreign_ptx) - inconclusive_tests),
        shadowed_modules=tuple(dict.fromkeys(reported_run.shadowed_modules)),
        notes=tuple(reported_run.notes),
        events=tuple(dict.fromkeys(event for _, event, _ in rows)),
        test_events=tuple(dict.fromkeys(event for event, _ in test_events)),
        launch_count=sum(
            count for event, count in test_events if event.kind is trace.EventKind.LAUNCH
        ),
    )


def _describe_crash(
    cases: Mapping[str, ReportedCase], run: Mapping[str, Any], exit_description: str
) -> str:
    """Describe a signal, a timeout or an exit inside a test. Return "" for any other end."""
    test_name = next((name for name, test in cases.items() if test.is_unfinished), "")
    status = run["status"]
    if not test_name and status is not None and 0 <= status < 128:
        return ""
    text = f"the test process {exit_description}" + (f" during {test_name}" if test_name else "")
    if kernels := dict.fromkeys(map(format_short_name, run.get("running_kernels", ()))):
        text += f", in the kernel {format_list(kernels, 3)}"
    unstarted_count = sum(
        not (test.spans or test.outcomes) and test.not_started_reason == _NOT_STARTED_REASON
        for test in cases.values()
    )
    return text + (
        f", and {format_count(unstarted_count, 'test')} never started" * bool(unstarted_count)
    )


def _find_test_event_offsets(
    reported_run: ReportedRun, cases: Sequence[CaseResult], events: Mapping[int, trace.TraceEvent]
) -> set[int]:
    """Return the trace offsets of events caused by tests, excluding skipped tests."""
    tests = [
        (reported_run.cases[case.name], case.status)
        for case in cases
        if case.name in reported_run.cases
        if all(
            status is not CaseStatus.NOT_RUN for status, _ in reported_run.cases[case.name].outcomes
        )
    ]
    # JUnit cases have no trace span, so they may have caused any event outside other tests.
    has_untimed_pass = any(status is CaseStatus.PASSED and not test.spans for test, status in tests)
    return {
        offset
        for offset, event in events.items()
        if any(test.contains_event(offset, event) for test, _ in tests)
        or (
            has_untimed_pass
            and not any(test.contains_event(offset, event) for test in reported_run.cases.values())
        )
        if not reported_run.is_excluded_event(offset, event)
    }


def merge_isolated_rerun(first_run: SuiteRun, isolated_run: SuiteRun) -> SuiteRun:
    """Mark a suspect test inconclusive only if it also hits an emulator limit when isolated.

    A test that failed after foreign PTX is also inconclusive if it passes when isolated: a GPU
    fault in that PTX fails every later call in the process.
    """
    inconclusive_tests = {
        case.name: case
        for case in isolated_run.cases
        if case.name in isolated_run.inconclusive_tests
    }
    for case in isolated_run.cases:
        if case.name in first_run.after_foreign_ptx and case.status is CaseStatus.PASSED:
            detail = "the test fails only after a test that ran another arch's PTX"
            inconclusive_tests[case.name] = replace(case, status=CaseStatus.NOT_RUN, detail=detail)
    cases = (
        inconclusive_tests.get(case.name, case) if case.name in first_run.suspect_tests else case
        for case in first_run.cases
    )
    return replace(first_run, cases=tuple(cases), suspect_tests=frozenset())


def _make_skipped_case(name: str) -> CaseResult:
    return CaseResult(
        name=name, status=CaseStatus.NOT_RUN, detail=NEEDS_HARDWARE_REASON, needs_hardware=True
    )


def _apply_trace_verdict(
    case: CaseResult,
    events: Sequence[trace.TraceEvent],
    foreign_ptx: Mapping[trace.TraceEvent, str],
) -> tuple[CaseResult, str]:
    """Return `case` adjusted for `events`, and the reason it is inconclusive ("" if it is not)."""
    index = next((index for index, event in enumerate(events) if event in foreign_ptx), len(events))
    relevant_events = [*events[:index], *filter(_is_independent_of_ptx, events[index:])]
    verdict = trace.compute_verdict(relevant_events, passed=case.status is CaseStatus.PASSED)
    if verdict.reason and verdict.outcome is trace.TraceOutcome.FAILED:
        return replace(case, status=CaseStatus.FAILED, detail=verdict.reason), ""
    if reason := verdict.reason or (foreign_ptx[events[index]] if events[index:] else ""):
        gpu_faults = (str(event) for event in events[index:] if event.kind is trace.EventKind.FAULT)
        failure = next(gpu_faults, case.detail if case.status is CaseStatus.FAILED else "")
        detail = f"{reason}{FAILURE_SEPARATOR}{failure}" if failure else reason
        return replace(case, status=CaseStatus.NOT_RUN, detail=detail), reason
    if case.status is not CaseStatus.PASSED and (
        match := REAL_DRIVER_ERROR_PATTERN.search(case.detail)
    ):
        detail = f"the test needs a component of the real driver: {match[0]}"
        return replace(case, status=CaseStatus.NOT_RUN, detail=detail), detail
    return case, ""


def _is_independent_of_ptx(event: trace.TraceEvent) -> bool:
    """Return whether `event` would be a failure on a GPU regardless of which PTX was emulated."""
    is_host_event = event.kind in (trace.EventKind.REJECTED, trace.EventKind.HANDLED)
    return is_host_event or event.check is CheckKind.EMPTY_KERNEL


def _describe_exit(status: int | None, timeout: int) -> str:
    if status is None:
        return f"timed out after {timeout} s (test.timeout)"
    signal_number = -status if status < 0 else status - 128  # a shell reports a signal as 128 + N
    if signal_number in set(signal.Signals):
        return f"crashed with {signal.Signals(signal_number).name}"
    return f"exited with status {status}"
