"""The events that the emulator records, and what they mean for the test that was running.

A trace is a file of JSON lines, each appended by one write. Its size before and after a test gives
the events of that test; under pytest-xdist, `worker` separates concurrent tests.

A repeated event is not written again. Its `counter` is an index into TRACE.counters, an array of
64-bit repetition counts that each process maps. The first element is the epoch: test hooks change
it between tests, and each event is then written once more.

TRACE.running.PID starts with the name of the kernel that this process is running, and a NUL.
A process that cannot write to the trace removes TRACE.complete, if it exists, and exits.
"""

import json
import struct
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.hooks.cudagate_trace import format_problem
from cudagate.util.text import escape_control_characters
lazy from cudagate.binary.device_code.kernel_names import format_short_name

_COUNTER = struct.Struct("=Q")


class EventKind(StrEnum):
    IMAGE = "image"  # a module was loaded, and an image selected
    LAUNCH = "launch"  # a kernel ran, to its end or to a fault
    SUBSTITUTION = "substitution"  # shipped PTX is about to run, or be queried, for a cubin
    REJECTED = "rejected"  # an error whichever PTX runs: no image, a grid that is too large ...
    FAULT = "fault"  # an error of the PTX that ran, or of a copy
    WAIVED = "waived"  # a fault or a rejection that a waiver accepts
    HANDLED = "handled"  # the host code read the recoverable error with this message and kernel
    UNSUPPORTED = "unsupported"  # an instruction or a call that the emulator lacks, or no PTX
    RUNTIME = "runtime"  # NVIDIA's own CUDA runtime tried to start, which it cannot here
    UNCHECKED = "unchecked"  # a limit of the GPU that the emulator cannot check for a kernel
    HOST_OPS = "host_ops"  # PyTorch's own ops run on the CPU in this process
    LIBRARY = "library"  # the CPU computed a call of cuDNN, cuBLAS or cuFFT, which `message` names


FAILURE_KINDS = (EventKind.FAULT, EventKind.REJECTED)
UNSUPPORTED_KINDS = (EventKind.UNSUPPORTED, EventKind.RUNTIME)


@dataclass(frozen=True, slots=True)
class TraceEvent:
    kind: EventKind
    message: str = ""  # empty for IMAGE, LAUNCH and SUBSTITUTION
    code: int = 0  # a CUresult
    check: CheckKind | None = None  # set for FAILURE_KINDS and WAIVED
    kernel: str = ""  # mangled
    file: str = ""  # the source location, if the PTX has line information
    line: int = 0
    binary: str = ""  # the file that contains the module, if there is one
    fatbin_number: int = 0  # 1-based; 0 unless the fatbin belongs to the artifact under test
    fatbin_count: int = 0
    image: str = ""  # what the driver selects, such as "sm_35" or "compute_70"
    coverage: str = ""  # native, compatible or jit
    ptx: str = ""  # what runs for it, such as "compute_70"
    runtime_file: str = ""  # the name of the file that contains NVIDIA's runtime
    worker: str = field(default="", compare=False)  # the pytest-xdist worker
    test: str = field(default="", compare=False)  # PYTEST_CURRENT_TEST
    counter: int = field(default=0, compare=False)  # 0 if repetitions are not counted

    @property
    def location(self) -> str:
        if not self.fatbin_number:
            return Path(self.binary).name
        return f"{self.binary}, fatbin {self.fatbin_number} of {self.fatbin_count}"

    @property
    def is_kernel_fault(self) -> bool:
        return self.kind is EventKind.FAULT and bool(self.kernel)

    def __str__(self) -> str:
        kernel = format_short_name(self.kernel)
        if self.message:
            text = format_problem(self.check or "", kernel, self.message, self.file, self.line)
            text += f" (in {self.location})" if self.binary and not self.is_kernel_fault else ""
            is_excused = self.kind in (EventKind.WAIVED, EventKind.HANDLED)
            return escape_control_characters(f"{self.kind}: {text}" if is_excused else text)
        action = f"selected {self.image} ({self.coverage})"
        if self.kind is EventKind.LAUNCH:
            action += f", ran PTX {self.ptx}"
        elif self.kind is EventKind.SUBSTITUTION:
            action += f", replaced by PTX {self.ptx}"
        return escape_control_characters(": ".join(filter(None, (self.location, kernel, action))))


class TraceOutcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not_run"


@dataclass(frozen=True, slots=True)
class TraceVerdict:
    outcome: TraceOutcome
    reason: str = ""  # empty if the outcome is the one that the test reported


def describe_library_calls(events: Iterable[TraceEvent]) -> list[str]:
    """Return a note that names the library calls which the CPU computed, if there are any."""
    names = sorted({event.message for event in events if event.kind is EventKind.LIBRARY})
    note = f"the CPU computed these calls in place of NVIDIA's kernels: {', '.join(names)}"
    return [note] if names else []


def parse_trace(text: str) -> tuple[TraceEvent, ...]:
    """Parse `text`. A corrupt line becomes a fault, since it may have been one."""
    return tuple(_parse_event(line) for line in text.split("\n") if line.strip())


def _parse_event(line: str) -> TraceEvent:
    try:
        fields = json.loads(line)
        fields.pop("kernel_short_name", None)  # for hooks/, which cannot demangle
        kind, check = EventKind(fields.pop("kind")), fields.pop("check", None)
        return TraceEvent(kind, check=check and CheckKind(check), **fields)
    except ValueError, TypeError, KeyError, AttributeError:
        return TraceEvent(EventKind.FAULT, f"the trace has a corrupt line: {line[:80]}")


def iter_counted_events(trace_path: Path) -> Iterator[tuple[TraceEvent, int]]:
    """Yield each line of the trace as an event, with the number of times that it occurred."""
    events = parse_trace(trace_path.read_text(errors="replace"))
    last_counter = max((event.counter for event in events), default=0)
    with Path(f"{trace_path}.counters").open("a+b") as stream:
        stream.seek(0)
        counters = stream.read((last_counter + 1) * _COUNTER.size)
    for event in events:
        offset = event.counter * _COUNTER.size
        yield event, 1 + (_COUNTER.unpack_from(counters, offset)[0] if offset else 0)


def drop_handled_errors(events: Collection[TraceEvent]) -> list[TraceEvent]:
    """Return `events` without the recoverable errors that the host code read."""
    handled = {(event.kernel, event.message) for event in events if event.kind is EventKind.HANDLED}
    return [
        event
        for event in events
        if event.kind not in FAILURE_KINDS or (event.kernel, event.message) not in handled
    ]


def compute_verdict(events: Iterable[TraceEvent], *, passed: bool) -> TraceVerdict:
    """Return the outcome of a test with `events`, which itself reported `passed`.

    An error fails the test, unless it is recoverable, the host code read it and the test passed.
    Otherwise an unsupported feature makes it "not run".
    """
    events = drop_handled_errors(list(events)) if passed else list(events)
    for outcome, kinds in (
        (TraceOutcome.FAILED, FAILURE_KINDS),
        (TraceOutcome.NOT_RUN, UNSUPPORTED_KINDS),
    ):
        if cause := next((event for event in events if event.kind in kinds), None):
            return TraceVerdict(outcome, str(cause))
    return TraceVerdict(TraceOutcome.PASSED if passed else TraceOutcome.FAILED)


def may_be_inherited(events: Iterable[TraceEvent], earlier_events: Iterable[TraceEvent]) -> bool:
    """Return whether a failed test with `events` must be rerun in a new process.

    NVIDIA's runtime tries to start once, and gives later callers the same error without calling
    the driver. In a new process, such a test gets its own event, while a real failure recurs.
    """
    is_explained = any(event.kind in (*UNSUPPORTED_KINDS, *FAILURE_KINDS) for event in events)
    return not is_explained and any(event.kind in UNSUPPORTED_KINDS for event in earlier_events)
