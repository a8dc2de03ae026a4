"""Access to the emulator's trace from a process under test. emulator/trace.py has its format."""

import ctypes
import json
import os
import re

MYPY = False
if MYPY:
    from typing import Any

TRACE_PATH = os.environ.get("CUDAGATE_EMULATOR_TRACE", "")
VARYING_NUMBER_PATTERN = re.compile(r"(?<!line )\b(0x[0-9a-f]+|[0-9]+)")


def get_worker():
    # type: () -> str
    return os.environ.get("PYTEST_XDIST_WORKER", "")


def get_trace_size():
    # type: () -> int
    return os.stat(TRACE_PATH).st_size if os.access(TRACE_PATH, os.F_OK) else 0


def write_bytes(path, flags, data):
    # type: (str, int, bytes) -> None
    """Write `data` without `open`, which a test may have replaced."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def start_epoch():
    # type: () -> None
    """Make every process write its next events to the trace, even those that it wrote before."""
    if TRACE_PATH:
        write_bytes(TRACE_PATH + ".counters", 0, os.urandom(8))


def append_event(kind, message):
    # type: (str, str) -> None
    line = json.dumps({"kind": kind, "message": message, "worker": get_worker()}) + "\n"
    write_bytes(TRACE_PATH, os.O_APPEND, line.encode("ascii"))


def read_events(offset):
    # type: (int) -> tuple[list[dict[str, Any]], int]
    """Return this worker's events with a message after `offset`, and the offset after them."""
    size = get_trace_size() - offset
    if size <= 0:
        return [], offset
    descriptor = os.open(TRACE_PATH, os.O_RDONLY)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        data = os.read(descriptor, size)
    finally:
        os.close(descriptor)
    data = data[: data.rfind(b"\n") + 1]
    lines = [line for line in data.split(b"\n") if b'"message"' in line]
    events = [json.loads(line.decode("utf-8", "replace")) for line in lines]
    own_events = [event for event in events if get_worker() in ("", event.get("worker"))]
    return own_events, offset + len(data)


def format_problem(check, kernel, message, source_file, line):
    # type: (str, str, str, str, int) -> str
    """Return the one-line form of an error or an unsupported feature."""
    location = "%s:%d" % (shorten_path(source_file), line) if source_file else ""
    subject = " at ".join(part for part in (kernel, location) if part)
    return ": ".join(part for part in (check, subject, message) if part)


def get_error_cause(check, kernel, message, source_file, line):
    # type: (str, str, str, str, int) -> tuple[object, ...]
    """Return a key that is equal for repetitions of an error with other threads or addresses."""
    if source_file:
        return check, kernel, source_file, line
    return check, kernel, VARYING_NUMBER_PATTERN.sub("", message)


def shorten_path(path):
    # type: (str) -> str
    """Return `path` relative to the working directory if it is below it."""
    try:
        prefix = os.path.join(os.getcwd(), "")
        return path[len(prefix) :] if path.startswith(prefix) else path
    except (OSError, UnicodeError):
        return path


def find_library_function(name):
    # type: (str) -> Any
    """Return the function `name` of the preloaded emulator, or None."""
    return getattr(ctypes.CDLL(None), name, None) if TRACE_PATH else None


def clear_faults():
    # type: () -> None
    """Let CUDA calls succeed again after a kernel's fault."""
    function = find_library_function("cudagate_clear_faults")
    if function:
        function()
