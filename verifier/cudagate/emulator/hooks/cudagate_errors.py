"""Plugin for pytest 4.6 and later: fails a test for the errors that the emulator found in it."""

import pytest
from _pytest._code import ExceptionInfo

MYPY = False
if MYPY:
    from typing import Any, Iterator

    from . import cudagate_trace as trace
else:
    import cudagate_trace as trace

MAX_REPORTED_PROBLEMS = 10


def format_events(events):
    # type: (list[dict[str, Any]]) -> list[str]
    lines, causes = [], set()
    for event in events:
        fields = (
            event.get("check", ""),
            event.get("kernel_short_name") or event.get("kernel", ""),
            event["message"],
            event.get("file", ""),
            event.get("line", 0),
        )
        if trace.get_error_cause(*fields) not in causes:
            causes.add(trace.get_error_cause(*fields))
            lines.append(trace.format_problem(*fields))
    return lines[:MAX_REPORTED_PROBLEMS]


def select_errors(events, has_failed):
    # type: (list[dict[str, Any]], bool) -> list[dict[str, Any]]
    """Return the errors. One that the host code read counts only if the test `has_failed`."""
    handled = [
        (event.get("kernel"), event["message"]) for event in events if event["kind"] == "handled"
    ]
    return [
        event
        for event in events
        if event["kind"] in ("fault", "rejected")
        and (has_failed or (event.get("kernel"), event["message"]) not in handled)
    ]


def create_failure(message):
    # type: (str) -> Any
    try:
        pytest.fail(message, pytrace=False)
    except pytest.fail.Exception:
        return ExceptionInfo.from_current()


class ErrorReporter(object):
    def __init__(self):
        # type: () -> None
        self.offset = 0

    def pytest_runtest_logstart(self):
        # type: () -> None
        trace.clear_faults()  # from an import
        trace.start_epoch()
        self.offset = trace.get_trace_size()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call):
        # type: (Any) -> Iterator[None]
        has_failed = call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception)
        events, self.offset = trace.read_events(self.offset)
        errors = format_events(select_errors(events, has_failed))
        unsupported_features = format_events(
            [event for event in events if event["kind"] in ("unsupported", "runtime")]
        )
        if errors or unsupported_features:
            trace.clear_faults()
            trace.start_epoch()
        if errors and not has_failed:
            call.excinfo, errors = create_failure("\n".join(errors)), []

        outcome = yield  # type: Any
        description = outcome.get_result().longrepr
        if hasattr(description, "addsection"):
            for title, lines in (("errors", errors), ("unsupported", unsupported_features)):
                if lines:
                    description.addsection("cudagate: " + title, "\n".join(lines))
            if errors and description.reprcrash:
                description.reprcrash.message = errors[0]  # for the summary


def pytest_configure(config):
    # type: (Any) -> None
    if trace.TRACE_PATH:
        config.pluginmanager.register(ErrorReporter(), "cudagate-error-reporter")
