"""Hooks for unittest: record test outcomes and skip tests that need hardware."""

import ctypes
import re
import unittest

MYPY = False
if MYPY:
    from typing import Any, Callable

    from . import cudagate_events as events
else:
    import cudagate_events as events


def get_test_id(test):
    # type: (Any) -> str
    name = getattr(test, "test_case", test).id()  # a subtest uses its parent's ID
    return re.sub(r"^(?:setUp|tearDown)\w+ \((.*)\)$", r"\1", name)


def record_collected_tests(suite):
    # type: (Any) -> None
    if isinstance(suite, unittest.TestSuite):
        for test in suite:
            record_collected_tests(test)
    elif isinstance(suite, unittest.TestCase):
        events.record_event("expect", get_test_id(suite))


def make_end_recorder(status, detail=""):
    # type: (str, str) -> Callable[..., None]
    def record_end(test, cause=""):
        # type: (Any, Any) -> None
        if isinstance(cause, tuple):
            cause = cause[0].__name__ + ": " + events.to_text(cause[1])
        events.record_event("end", get_test_id(test), status, detail or cause)

    return record_end


def record_subtest_end(test, _subtest, error):
    # type: (Any, Any, Any) -> None
    if error:
        make_end_recorder("failed")(test, error)


def record_session_start():
    # type: () -> None
    events.record_event("session")
    events.record_test_files(["test*.py"], [])


def record_test_start(test):
    # type: (Any) -> None
    clear_faults = getattr(ctypes.CDLL(None), "cudagate_clear_faults", None)
    if clear_faults:  # on the emulator, an earlier test's fault must not fail this one
        clear_faults()
    events.record_event("start", get_test_id(test))


RESULT_CALLBACKS = {
    "startTestRun": record_session_start,
    "startTest": record_test_start,
    "stopTest": lambda test: events.record_event("close", get_test_id(test)),
    "addSuccess": make_end_recorder("passed"),
    "addFailure": make_end_recorder("failed"),
    "addError": make_end_recorder("failed"),
    "addSkip": make_end_recorder("not_run"),
    "addExpectedFailure": make_end_recorder("not_run", "expected to fail"),
    "addUnexpectedSuccess": make_end_recorder("failed", "passed, but was expected to fail"),
    "addSubTest": record_subtest_end,
}  # type: dict[str, Callable[..., None]]


def wrap_with_callback(original_method, callback):
    # type: (Callable[..., Any], Callable[..., None]) -> Callable[..., Any]
    def call_with_callback(self, *arguments):
        # type: (Any, *Any) -> Any
        callback(*arguments)
        return original_method(self, *arguments)

    return call_with_callback


def run_or_skip_test(test, result=None):
    # type: (Any, Any) -> Any
    is_unittest = isinstance(result, unittest.TestResult)  # pytest passes its own result type
    if is_unittest and events.matches_test_patterns(
        get_test_id(test), events.SETTINGS["leave_out"]
    ):
        result.startTest(test)
        result.addSkip(test, events.NEEDS_HARDWARE_REASON)
        result.stopTest(test)
    elif is_unittest and events.SETTINGS["isolate"]:
        events.run_in_child_process(get_test_id(test), lambda: test.run(result))
    else:
        return test.run(result)
    return result


def install_hooks():
    # type: () -> None
    for name, callback in RESULT_CALLBACKS.items():
        if hasattr(unittest.TestResult, name):
            setattr(
                unittest.TestResult,
                name,
                wrap_with_callback(getattr(unittest.TestResult, name), callback),
            )
    runner = unittest.TextTestRunner  # type: Any
    runner.run = wrap_with_callback(runner.run, record_collected_tests)
    unittest.TestCase.__call__ = run_or_skip_test  # type: ignore
