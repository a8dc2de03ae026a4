"""The child process for rattler calls is interruptible and never outlives its parent."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from cudagate.repositories.conda.rattler_worker import RattlerError, run_in_child
from cudagate.util.errors import CannotCheckError, UsageError
from support.fixtures import child_functions

ROOT = Path(__file__).parents[2]
PARENT_SCRIPT = """
import signal, sys
from concurrent.futures import ThreadPoolExecutor
from cudagate.repositories.conda.rattler_worker import run_in_child
from support.fixtures.child_functions import hang

def time_out(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, time_out)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    if sys.argv[1] == "thread":
        with ThreadPoolExecutor() as pool:
            pool.submit(run_in_child, hang).result()
    else:
        run_in_child(hang)
except BaseException as error:
    print(type(error).__name__)
"""


@contextmanager
def start_blocked_parent(calling_thread):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT, calling_thread],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        assert parent.stderr.readline() == "hanging\n"
        yield parent


@pytest.mark.parametrize(
    ("calling_thread", "send_signal", "signal_number", "expected_stdout"),
    [
        ("main", os.killpg, signal.SIGINT, "KeyboardInterrupt\n"),
        ("thread", os.killpg, signal.SIGINT, "KeyboardInterrupt\n"),
        ("main", os.kill, signal.SIGINT, "KeyboardInterrupt\n"),
        ("main", os.kill, signal.SIGALRM, "TimeoutError\n"),
        ("main", os.kill, signal.SIGKILL, ""),
    ],
)
def test_a_call_ends_with_its_parent_and_prints_nothing(
    calling_thread, send_signal, signal_number, expected_stdout
):
    with start_blocked_parent(calling_thread) as parent:
        time.sleep(0.05)  # let the parent block on the result
        send_signal(parent.pid, signal_number)
        # The child shares stderr, which therefore closes only when both have ended.
        assert parent.communicate(timeout=60) == (expected_stdout, "")


def test_a_child_is_reused_and_receives_the_current_environment(monkeypatch):
    child_pid, _ = run_in_child(child_functions.get_pid_and_variable, "CHOICE")
    monkeypatch.setenv("CHOICE", "new")
    assert run_in_child(child_functions.get_pid_and_variable, "CHOICE") == (child_pid, "new")
    assert child_pid != os.getpid()


def test_cudagate_errors_propagate_and_others_become_rattler_errors():
    with pytest.raises(UsageError, match="fix: this"):
        run_in_child(child_functions.raise_error, UsageError("why", "this"))
    with pytest.raises(RattlerError, match="why"):
        run_in_child(child_functions.raise_error, RuntimeError("why"))


def test_a_terminated_child_is_an_error_and_is_replaced():
    with pytest.raises(CannotCheckError, match="exited with status 7"):
        run_in_child(child_functions.exit_with_status, 7)
    assert run_in_child(child_functions.get_pid_and_variable, "NOT_SET")[1] is None
