"""Runs a command on the emulator, and collects what the emulator recorded."""

import os
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.environment import Emulator, merge_variables
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.processes import find_live_processes, kill_process, read_running_kernels
from cudagate.emulator.trace import EventKind, TraceEvent, drop_handled_errors, iter_counted_events
from cudagate.util.errors import UsageError
from cudagate.util.policy import Waiver
from cudagate.util.signals import STOP_SIGNALS, forward_signals

_POLL_SECONDS = 0.05
_SIGNAL_POLL_SECONDS = 0.5
_KERNEL_GRACE_SECONDS = 2  # for a kernel to end after a signal
_CHILD_GRACE_SECONDS = 5  # for a background process to end after the command


@dataclass(frozen=True)
class CommandRun:
    exit_code: int  # 128 + N if signal N ended the command
    events: Sequence[TraceEvent]  # each distinct event, in order
    unexpected_events: Sequence[TraceEvent]  # without the errors that a pytest test read
    launch_counts: Mapping[str, int]  # by mangled name
    is_interrupted: bool  # the command failed after a signal that requests termination
    unfinished_kernels: Sequence[str]  # in which a process ended
    killed_processes: Sequence[str]  # they launched kernels, and outlived the command
    background_processes: Sequence[str]  # they launched none, and are still running
    is_trace_complete: bool


def run_command(
    argv: Sequence[str],
    emulator: Emulator,
    machine: EmulatedMachine,
    checks: Collection[CheckKind],
    waivers: Sequence[Waiver] = (),
) -> CommandRun:
    """Run `argv` with this process's files, environment, working directory and process group."""
    with tempfile.TemporaryDirectory(prefix="cudagate-", ignore_cleanup_errors=True) as directory:
        (trace_path := Path(directory, "trace")).touch()
        (completion_marker := Path(f"{trace_path}.complete")).touch()
        variables = emulator.get_variables(machine, trace_path, checks, waivers=waivers)
        try:
            process = subprocess.Popen(
                argv, env=merge_variables(os.environ, variables), close_fds=False
            )
        except OSError as error:
            fix = "give a program on PATH or an executable file after --"
            raise UsageError(f"cannot run {argv[0]!r}: {error.strerror}", fix) from None
        with forward_signals(process.send_signal) as received_signals:
            is_stopped = _wait_for_command(process, trace_path, received_signals)
            status = process.returncode
            survivors = _wait_for_children(trace_path, is_stopped=is_stopped)
            kernels = read_running_kernels(trace_path)
            killed_pids = [pid for pid in survivors if is_stopped or pid in kernels]
            for pid in killed_pids:
                kill_process(pid)
        is_interrupted = status != 0 and is_stopped
        events, unexpected_events, launch_counts = _summarize_trace(trace_path)
        return CommandRun(
            exit_code=128 - status if status < 0 else status,
            events=events,
            unexpected_events=unexpected_events,
            launch_counts=launch_counts,
            is_interrupted=is_interrupted,
            unfinished_kernels=list(dict.fromkeys(filter(None, kernels.values()))),
            killed_processes=[
                survivors[pid] for pid in killed_pids if pid in kernels and not is_interrupted
            ],
            background_processes=[survivors[pid] for pid in survivors if pid not in killed_pids],
            is_trace_complete=completion_marker.exists(),
        )


def _wait_for_command(
    process: subprocess.Popen[bytes], trace_path: Path, received_signals: set[int]
) -> bool:
    """Wait for `process`, and return whether a signal requested termination meanwhile."""
    is_stopped = False
    while process.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SIGNAL_POLL_SECONDS)
        if not received_signals.isdisjoint(STOP_SIGNALS):
            is_stopped = True
            received_signals.clear()
            _kill_hung_processes(trace_path)
    return is_stopped


def _kill_hung_processes(trace_path: Path) -> None:
    """Kill each process whose kernel does not end. Python handles no signal during a launch."""
    deadline = time.monotonic() + _KERNEL_GRACE_SECONDS
    kernels = read_running_kernels(trace_path)
    while pids := list(filter(kernels.get, find_live_processes(trace_path))):
        if time.monotonic() > deadline:
            for pid in pids:
                kill_process(pid)
            return
        time.sleep(_POLL_SECONDS)
        kernels = dict(kernels.items() & read_running_kernels(trace_path).items())


def _wait_for_children(trace_path: Path, *, is_stopped: bool) -> dict[int, str]:
    """Wait for the command's background processes, and return the names of those that remain."""
    deadline = time.monotonic() + (_KERNEL_GRACE_SECONDS if is_stopped else _CHILD_GRACE_SECONDS)
    while (processes := find_live_processes(trace_path)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return processes


def _summarize_trace(trace_path: Path) -> tuple[list[TraceEvent], list[TraceEvent], Counter[str]]:
    events, launch_counts = dict[TraceEvent, None](), Counter[str]()
    events_by_test = defaultdict[str, list[TraceEvent]](list)
    for event, count in iter_counted_events(trace_path):
        events.setdefault(event)
        events_by_test[event.test].append(event)
        if event.kind is EventKind.LAUNCH:
            launch_counts[event.kernel] += count
    # Only a test's own outcome shows whether an error was expected, so one outside a test remains.
    non_tests = ("", os.environ.get("PYTEST_CURRENT_TEST"))  # a test that runs this command
    unexpected_events = [
        event
        for test, test_events in events_by_test.items()
        for event in (drop_handled_errors(test_events) if test not in non_tests else test_events)
    ]
    return list(events), unexpected_events, launch_counts
