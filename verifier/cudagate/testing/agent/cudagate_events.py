"""Test event log: one JSON line per event, written unbuffered so that a crash loses none.

session   a test framework started
expect    a test was collected; `detail` holds the reason if it is known not to run
unwanted  the user's -k expression deselected a collected test
file      a file contains tests; `status` is "asked" if it is under a path given to the framework
opened    the framework collected a file
start     a test started
aside     later activity is not attributed to the test, until `resume` or `close`
end       a test or test phase ended with `status`: passed, failed or not_run
close     the test finished, including its teardown
shadowed  a module of the artifact was imported from outside the environment
"""

import json
import os
import re
from fnmatch import fnmatchcase

MYPY = False
if MYPY:
    from typing import Any, Callable, Iterable

SETTINGS = json.loads(os.environ.get("CUDAGATE_WATCH", "{}"))  # type: dict[str, Any]
NEEDS_HARDWARE_REASON = "needs hardware"
MAX_DETAIL_LENGTH = 400
SPAN_EVENTS = ("start", "aside", "resume", "end", "close")
TEST_DEFINITION_PATTERN = re.compile(b"^[ \t]*(async def test|def test|class Test)", re.M)


def to_text(value):
    # type: (object) -> str
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    try:
        return type(b"".decode())(value)
    except UnicodeError:
        return repr(value)


def record_event(event, name="", status="", detail=""):
    # type: (str, str, str, object) -> None
    trace_path = SETTINGS["trace"]
    entry = {
        "event": event,
        "name": to_text(name),
        "status": status,
        "detail": to_text(detail).strip()[:MAX_DETAIL_LENGTH],
        "at": os.stat(trace_path).st_size if os.access(trace_path, os.F_OK) else 0,
        "worker": os.environ.get("PYTEST_XDIST_WORKER", ""),
    }
    write_bytes(SETTINGS["events"], os.O_APPEND, (json.dumps(entry) + "\n").encode("ascii"))
    if event in SPAN_EVENTS:  # start a new epoch; see emulator/trace.py
        write_bytes(trace_path + ".counters", 0, os.urandom(8))


def write_bytes(path, flags, data):
    # type: (str, int, bytes) -> None
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def record_test_files(patterns, requested_paths):
    # type: (Iterable[str], Iterable[str]) -> None
    """Record each file that contains tests, so that uncollected files can be detected."""
    work_directory = os.path.realpath(
        SETTINGS["work"].encode("utf-8") if str is bytes else SETTINGS["work"]  # type: ignore[comparison-overlap]
    )
    roots = tuple(os.path.realpath(path) + os.sep for path in requested_paths)
    for directory, subdirectories, names in os.walk(work_directory):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(names):
            path = os.path.join(directory, name)
            if any(fnmatchcase(name, pattern) for pattern in patterns) and os.path.isfile(path):
                with open(path, "rb") as stream:
                    if TEST_DEFINITION_PATTERN.search(stream.read()):
                        status = "asked" if (path + os.sep).startswith(roots) else ""
                        record_event("file", path[len(work_directory) + 1 :], status)


def run_in_child_process(test_name, run_test):
    # type: (str, Callable[[], object]) -> None
    """Run one test in a forked process, so that it inherits no CUDA error from another test."""
    child_pid = os.fork()
    if not child_pid:
        SETTINGS["isolate"], status = False, 1
        try:
            run_test()
            status = 0
        finally:
            os._exit(status)
    if os.waitpid(child_pid, 0)[1]:
        record_event("end", test_name, "failed", "the test process crashed")


def matches_test_patterns(name, patterns):
    # type: (str, Iterable[str]) -> bool
    """Return whether a pattern matches the test's ID, function name, class, file or directory."""
    name = to_text(name)
    base_name = name.partition("[")[0]
    separators = "/:" if ".py" in base_name else "."
    aliases = [name, base_name, base_name + "::", base_name.split(separators[-1])[-1]]
    aliases += [base_name[:index] for index, char in enumerate(base_name) if char in separators]
    return any(
        alias == pattern or fnmatchcase(alias, pattern.rstrip("/"))
        for pattern in patterns
        for alias in aliases
    )
