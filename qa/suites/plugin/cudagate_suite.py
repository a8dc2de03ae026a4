"""The pytest plugin of sample_run.py. It runs in the suite's environment, under the emulator.

Without a list of tests, it writes the collected node IDs. With one, it runs those tests, and
appends a JSON line before and after each, so that a crash loses no result.
"""

import json
import os
import signal
import time
from collections.abc import Generator
from importlib import import_module
from pathlib import Path

import pytest

trace = import_module("cudagate_trace")
# A nested pytest that a test starts must not load this plugin's settings.
settings = json.loads(os.environ.pop("CUDAGATE_SUITE_SETTINGS"))
reports: list[pytest.TestReport] = []


def append_record(**fields: object) -> None:
    with Path(settings["output_path"]).open("a") as stream:
        stream.write(json.dumps(fields) + "\n")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if "node_ids" in settings:
        node_ids = set(settings["node_ids"])
        items[:] = [item for item in items if item.nodeid in node_ids]
    else:
        Path(settings["output_path"]).write_text(json.dumps([item.nodeid for item in items]))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    reports.append(report)


def get_outcome(trace_offset: int) -> tuple[str, str]:
    """Return the status of the finished test, and its cause."""
    errors = import_module("cudagate_errors")  # pytest must import this plugin first
    events = trace.read_events(trace_offset)[0]
    failure = next((report for report in reports if report.failed), None)
    findings = errors.format_events(errors.select_errors(events, bool(failure)))
    unsupported_features = errors.format_events(
        [event for event in events if event["kind"] in ("unsupported", "runtime")]
    )
    if findings or unsupported_features:
        return "failed" if findings else "unsupported", (findings or unsupported_features)[0]
    if failure:
        crash = getattr(failure.longrepr, "reprcrash", None)
        return "failed", " ".join((crash.message if crash else failure.longreprtext).split())
    calls = [report for report in reports if report.when == "call"]
    if calls and not calls[-1].skipped:
        return "passed", ""
    skip = [report for report in reports if report.skipped][-1]
    return "skipped", skip.longrepr[2] if isinstance(skip.longrepr, tuple) else "expected failure"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    reports.clear()
    append_record(node_id=item.nodeid, status="started")
    trace_offset, start_time = trace.get_trace_size(), time.monotonic()
    signal.alarm(settings["timeout_seconds"])  # its default action also ends a running kernel
    result = yield
    signal.alarm(0)
    status, detail = get_outcome(trace_offset)
    seconds = round(time.monotonic() - start_time, 2)
    has_launch = b'"kind":"launch"' in Path(trace.TRACE_PATH).read_bytes()[trace_offset:]
    append_record(
        node_id=item.nodeid,
        status=status,
        detail=detail[:600],
        seconds=seconds,
        has_launch=has_launch,
    )
    return result
