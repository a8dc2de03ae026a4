"""Runs a command under ptrace, and calls a handler when a selected descendant exits.

Tracing needs no wrapper, PATH entry or environment variable, so it also sees tools that are called
by absolute path or with a cleared environment. Only fork, exec, exit and signals stop a process.
"""

import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudagate.util.errors import CannotCheckError

# From <linux/ptrace.h> and <linux/wait.h>.
_CONT, _DETACH, _SETOPTIONS, _GETEVENTMSG = 7, 17, 0x4200, 0x4201
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
_EVENT_FORK, _EVENT_VFORK, _EVENT_CLONE, _EVENT_EXEC, _EVENT_EXIT, _EVENT_STOP = 1, 2, 3, 4, 6, 128
_O_EXITKILL = 1 << 20
_WALL, _WNOTHREAD = 0x40000000, 0x20000000

_OPTIONS = _O_EXITKILL | sum(
    1 << event for event in (_EVENT_FORK, _EVENT_VFORK, _EVENT_CLONE, _EVENT_EXEC)
)
_POLL_SECONDS = 0.005
_GRACE_SECONDS = 2
_MAX_HANDLER_THREADS = 256  # each handler blocks one process, so the build's -j is the real limit
_PID_SIZE = 4


class TracingError(CannotCheckError):
    """The kernel refused to trace the command, which therefore did not start."""


@dataclass(frozen=True)
class Invocation:
    """A process at the time of its exec."""

    executable: Path
    argv: tuple[str, ...]
    directory: Path
    environment: dict[str, str]


# Runs after a process has called exit(0), and before its parent can observe that.
type ExitHandler = Callable[[Invocation, TracedProcess], None]
type HandlerSelector = Callable[[Path, Sequence[str]], ExitHandler | None]  # executable, argv


def _call_ptrace(request: int, pid: int, data: int = 0) -> bool:
    """Return False on failure, as when `pid` was killed in the meantime."""
    return bool(_LIBC.ptrace(request, pid, None, ctypes.c_void_p(data)) != -1)


_LIBC = ctypes.CDLL(None, use_errno=True)


class TracedProcess:
    """A command and its descendants. A dedicated thread traces them, as ptrace requires.

    Descendants that outlive a successful command are detached. They are terminated if the command
    fails, or if this process dies.
    """

    def __init__(
        self, argv: Sequence[str], select_handler: HandlerSelector, **popen_options: Any
    ) -> None:
        """Start `argv`. Raise OSError if it cannot be executed, or TracingError."""
        self._select_handler = select_handler
        self._tracees: set[int] = set()
        self._handlers: dict[int, tuple[ExitHandler, Invocation]] = {}
        self._running_handlers: dict[Future[None], int] = {}
        self._handler_pool = ThreadPoolExecutor(_MAX_HANDLER_THREADS)
        self._helpers: set[TracedProcess] = set()
        self._is_terminating = False
        self._status: int | None = None
        self._error: BaseException | None = None
        (pid_reader, pid_writer), (reply_reader, reply_writer) = os.pipe(), os.pipe()

        def wait_for_tracer() -> None:  # runs in the child, before its exec
            os.close(reply_writer)
            os.write(pid_writer, os.getpid().to_bytes(_PID_SIZE))
            if os.read(reply_reader, 1) != b"1":
                raise PermissionError

        self._thread = threading.Thread(
            target=self._trace, args=(pid_reader, reply_writer), daemon=True
        )
        self._thread.start()
        try:
            self._process = subprocess.Popen(argv, preexec_fn=wait_for_tracer, **popen_options)
        except BaseException:
            os.write(pid_writer, bytes(_PID_SIZE))  # in case no child was forked
            self._thread.join()
            if self._error:
                raise self._error from None
            raise
        finally:
            for descriptor in (pid_reader, pid_writer, reply_reader, reply_writer):
                os.close(descriptor)

    def wait(self) -> int:
        """Return the exit status, or -N after signal N. Raise the first exception of a handler."""
        self._thread.join()
        self._process.returncode = -signal.SIGKILL if self._status is None else self._status
        if self._error:
            raise self._error
        return self._process.returncode

    def send_signal(self, number: int) -> None:
        # Popen.send_signal calls waitpid, which would consume the tracer's notifications.
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def run_helper(
        self, argv: Sequence[str], select_handler: HandlerSelector, **options: Any
    ) -> int:
        """Run `argv` from an exit handler. It is killed if this process's command fails."""
        helper = TracedProcess(argv, select_handler, stdin=subprocess.DEVNULL, **options)
        self._helpers.add(helper)
        if self._is_terminating:
            helper.send_signal(signal.SIGKILL)
        try:
            return helper.wait()
        finally:
            self._helpers.remove(helper)

    def _trace(self, pid_reader: int, reply_writer: int) -> None:
        if not (pid := int.from_bytes(os.read(pid_reader, _PID_SIZE))):
            return
        self._root_pid = pid
        if not _call_ptrace(_SEIZE, pid, _OPTIONS):
            self._error = TracingError(
                f"the build cannot be traced: ptrace failed ({os.strerror(ctypes.get_errno())})",
                "run it outside a debugger, strace, QEMU or another `cudagate capture`, and with "
                "kernel.yama.ptrace_scope at 0 or 1",
            )
        os.write(reply_writer, b"0" if self._error else b"1")
        # When this thread exits, the kernel kills every process that is still attached to it.
        try:
            with self._handler_pool, suppress(ChildProcessError):  # no tracee is left
                while self._status is None:
                    self._process_event(block=True)
                if self._status:
                    self._terminate_tracees()
                else:
                    self._detach_tracees()
        except BaseException as error:
            self._error = error

    def _terminate_tracees(self) -> None:
        self._is_terminating = True
        for helper in self._helpers.copy():
            helper.send_signal(signal.SIGKILL)
        for number in (signal.SIGTERM, signal.SIGKILL):  # SIGTERM lets tools delete partial output
            signaled_pids: set[int] = set()
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline:
                for pid in self._tracees - signaled_pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
                signaled_pids |= self._tracees
                self._process_event(block=False)

    def _detach_tracees(self) -> None:
        for pid in self._tracees:
            _call_ptrace(_INTERRUPT, pid)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._running_handlers or time.monotonic() < deadline:
            self._process_event(block=False)

    def _process_event(self, *, block: bool) -> None:
        for future in [future for future in self._running_handlers if future.done()]:
            self._error = self._error or future.exception()
            self._resume(self._running_handlers.pop(future))
        flags = 0 if block and not self._running_handlers else os.WNOHANG
        pid, status = os.waitpid(-1, flags | _WALL | _WNOTHREAD)
        if not pid and self._running_handlers:
            wait(self._running_handlers, _POLL_SECONDS, FIRST_COMPLETED)
        elif not pid:
            time.sleep(_POLL_SECONDS)
        elif os.WIFSTOPPED(status):
            self._tracees.add(pid)
            self._handle_stop(pid, status >> 16, os.WSTOPSIG(status))
        else:
            self._tracees.discard(pid)
            self._handlers.pop(pid, None)
            if pid == self._root_pid and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)

    def _handle_stop(self, pid: int, event: int, signal_number: int) -> None:
        if event == _EVENT_EXEC:
            self._register_handler(pid)
        elif event == _EVENT_EXIT and pid in self._handlers and not _read_exit_status(pid):
            handler, invocation = self._handlers.pop(pid)
            self._running_handlers[self._handler_pool.submit(handler, invocation, self)] = pid
            return
        elif event == _EVENT_STOP and signal_number != signal.SIGTRAP and self._status is None:
            _call_ptrace(_LISTEN, pid)  # job control: it stays stopped until SIGCONT
            return
        self._resume(pid, 0 if event else signal_number)

    def _resume(self, pid: int, signal_number: int = 0) -> None:
        _call_ptrace(_DETACH if self._status == 0 else _CONT, pid, signal_number)

    def _register_handler(self, pid: int) -> None:
        self._handlers.pop(pid, None)
        with suppress(OSError):  # it was killed, or its executable is not readable
            executable = Path(os.readlink(f"/proc/{pid}/exe"))
            argv = _read_strings(f"/proc/{pid}/cmdline")
            if handler := self._select_handler(executable, argv):
                variables = (item.partition("=") for item in _read_strings(f"/proc/{pid}/environ"))
                environment = {name: value for name, _, value in variables if name}
                directory = Path(os.readlink(f"/proc/{pid}/cwd"))
                self._handlers[pid] = handler, Invocation(executable, argv, directory, environment)
                _call_ptrace(_SETOPTIONS, pid, _OPTIONS | 1 << _EVENT_EXIT)


def _read_exit_status(pid: int) -> int:
    status = ctypes.c_ulong(1)
    _call_ptrace(_GETEVENTMSG, pid, ctypes.addressof(status))
    return status.value


def _read_strings(path: str) -> tuple[str, ...]:
    with open(path, "rb") as file:
        return tuple(os.fsdecode(file.read()).split("\0")[:-1])
