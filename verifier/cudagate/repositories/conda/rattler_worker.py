"""Runs rattler's asynchronous calls in child processes.

The calls cannot be cancelled, and Python crashes if it exits while a rattler thread is still inside
the interpreter. A child process can be killed, and exits with `os._exit`. It handles one call at a
time and is then reused, together with the repodata that it has parsed.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import IO, Any
lazy import asyncio

from cudagate.util.errors import CannotCheckError, CudagateError

_Child = subprocess.Popen[bytes]
_CHILD_SCRIPT = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_requests; "
    "serve_requests()"
)

_idle_children: list[_Child] = []
os.register_at_fork(after_in_child=_idle_children.clear)


class RattlerError(Exception):
    """Any of rattler's errors, which share no base class."""


def run_in_child[**P, T](
    function: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run the module-level coroutine `function` in a child process and return its result.

    An exception in the parent, such as KeyboardInterrupt, kills the child.
    """
    request = pickle.dumps((function, args, kwargs, dict(os.environ)))
    child = _acquire_child()
    assert child.stdin and child.stdout
    try:
        child.stdin.write(request)
        child.stdin.flush()
        result: T | Exception = pickle.load(child.stdout)
    except BrokenPipeError, EOFError, pickle.UnpicklingError:
        if (status := _kill_child(child)) == -signal.SIGINT:
            raise KeyboardInterrupt from None
        raise CannotCheckError(
            f"the process that solves and installs conda packages exited with status {status}",
            "check the free memory, and run the command again",
        ) from None
    except BaseException:
        _kill_child(child)
        raise
    _idle_children.append(child)
    if isinstance(result, Exception):
        raise result
    return result


def _acquire_child() -> _Child:
    with suppress(IndexError):
        while (child := _idle_children.pop()).poll() is not None:
            _kill_child(child)
        return child
    command = [sys.executable, "-c", _CHILD_SCRIPT, *map(os.path.abspath, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")


def _kill_child(child: _Child) -> int:
    with suppress(BrokenPipeError), child:
        child.kill()
    return child.wait()


@atexit.register
def _kill_idle_children() -> None:
    while _idle_children:
        _kill_child(_idle_children.pop())


def serve_requests() -> None:
    """Run the child's request loop. It exits as soon as the parent does, even during a call."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback
    # Link scripts inherit stdin and stdout, so use other file descriptors for the protocol.
    requests, responses = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        while requests.peek(1):
            threading.Thread(
                target=_handle_request, args=(responses, *pickle.load(requests))
            ).start()
    finally:
        os._exit(1)


def _handle_request(
    responses: IO[bytes], function: Any, args: Any, kwargs: Any, environment: Any
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    try:
        result = pickle.dumps(asyncio.run(function(*args, **kwargs)))
    except CudagateError as error:
        result = pickle.dumps(error)
    except BaseException as error:  # a Rust panic is not an Exception
        result = pickle.dumps(RattlerError(str(error).strip()))
    responses.write(result)
    responses.flush()
