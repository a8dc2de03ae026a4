"""Plugin for pytest 4.6 and later: records test outcomes and skips tests that need hardware."""

import gc
import os

import pytest

MYPY = False
if MYPY:
    from typing import Any, Iterator

    from . import cudagate_events as events
else:
    import cudagate_events as events

if hasattr(gc, "freeze") and "PYTEST_CURRENT_TEST" not in os.environ:
    gc.freeze()  # only pytest's own objects exist so far, and each collection would scan them


def get_test_id(node):
    # type: (Any) -> str
    """Return the ID of `node` relative to the test directory, regardless of pytest's rootdir."""
    path = events.to_text(getattr(node, "path", None) or str(node.fspath))
    prefix = events.SETTINGS["work"] + "/"
    _, separator, suffix = events.to_text(node.nodeid).partition("::")
    return path[len(prefix) :] + separator + suffix if path.startswith(prefix) else str(node.nodeid)


def get_report_reason(report):
    # type: (Any) -> object
    if hasattr(report, "wasxfail"):
        return "expected to fail"
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = events.to_text(crash.message if crash else report.longrepr).strip().splitlines()
    return " ".join(line.strip() for line in (lines[:5] if crash else lines[-1:]))


def record_report(node, report):
    # type: (Any, Any) -> None
    if not report.passed:
        events.record_event(
            "end",
            get_test_id(node),
            "not_run" if report.skipped else "failed",
            get_report_reason(report),
        )


def get_requested_fixtures(item):
    # type: (Any) -> set[str]
    """Return the names of the fixtures that `item` requests, directly or transitively."""
    fixture_info = getattr(item, "_fixtureinfo", None)
    names = list(fixture_info.argnames) if fixture_info else []
    for name in names:
        for definition in fixture_info.name2fixturedefs.get(name, ()):  # type: ignore[union-attr]
            names.extend(argument for argument in definition.argnames if argument not in names)
    return set(names)


def wrap_outermost(hook):
    # type: (Any) -> Any
    """Mark `hook` as the outermost wrapper, so that it receives reports after all other plugins."""
    return pytest.hookimpl(hookwrapper=True, tryfirst=True)(hook)


class Recorder(object):
    def __init__(self):
        # type: () -> None
        self.passed_ids = set()  # type: set[str]
        self.requested_fixtures = set()  # type: set[str]
        self.in_test_body = False

    def pytest_sessionstart(self, session):
        # type: (Any) -> None
        config = session.config
        events.record_test_files(config.getini("python_files"), config.args)

    def pytest_itemcollected(self, item):
        # type: (Any) -> None
        events.record_event("expect", get_test_id(item))
        if events.matches_test_patterns(get_test_id(item), events.SETTINGS["leave_out"]):
            item.add_marker(pytest.mark.skip(reason=events.NEEDS_HARDWARE_REASON))

    def pytest_deselected(self, items):
        # type: (list[Any]) -> None
        for item in items:
            event = "unwanted" if events.SETTINGS["selects"] else "expect"
            events.record_event(event, get_test_id(item), detail="deselected")

    @wrap_outermost
    def pytest_make_collect_report(self, collector):
        # type: (Any) -> Iterator[None]
        outcome = yield  # type: Any
        if isinstance(collector, pytest.File):
            events.record_event("opened", get_test_id(collector))
        record_report(collector, outcome.get_result())

    @wrap_outermost
    def pytest_fixture_setup(self, fixturedef):
        # type: (Any) -> Iterator[None]
        """Exclude unrequested conftest.py fixtures, such as a warm-up, from the test's trace."""
        is_from_conftest = str(getattr(fixturedef.func, "__module__", "")).endswith("conftest")
        is_excluded = (
            is_from_conftest
            and not self.in_test_body
            and fixturedef.argname not in self.requested_fixtures
        )
        if is_excluded:
            events.record_event("aside")
        yield
        if is_excluded:
            events.record_event("resume")

    @wrap_outermost
    def pytest_runtest_call(self):
        # type: () -> Iterator[None]
        self.in_test_body = True
        yield
        self.in_test_body = False
        events.record_event("aside")

    @wrap_outermost
    def pytest_runtest_protocol(self, item):
        # type: (Any) -> Iterator[None]
        events.record_event("start", get_test_id(item))
        self.requested_fixtures = get_requested_fixtures(item)
        outcome = yield  # type: Any
        if item.nodeid in self.passed_ids and not outcome.excinfo:
            events.record_event("end", get_test_id(item), "passed")
        elif outcome.excinfo:
            events.record_event("end", get_test_id(item), "not_run", "pytest was stopped")
        events.record_event("close", get_test_id(item))

    @wrap_outermost
    def pytest_runtest_makereport(self, item):
        # type: (Any) -> Iterator[None]
        outcome = yield  # type: Any
        report = outcome.get_result()
        record_report(item, report)
        if report.passed and report.when == "call":
            self.passed_ids.add(item.nodeid)


class Isolator(object):
    def pytest_runtest_protocol(self, item):
        # type: (Any) -> bool | None
        if not events.SETTINGS["isolate"]:
            return None
        events.run_in_child_process(
            get_test_id(item), lambda: item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        )
        return True


def pytest_configure(config):
    # type: (Any) -> None
    is_nested_run = "PYTEST_CURRENT_TEST" in os.environ
    if events.SETTINGS and not is_nested_run:
        events.record_event("session")
        config.pluginmanager.register(Recorder(), "cudagate-recorder")
        config.pluginmanager.register(Isolator(), "cudagate-isolator")
