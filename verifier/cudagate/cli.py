"""The entry point: dispatches a command, and converts exceptions to messages and exit codes."""

import errno
import gc
import io
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
lazy import ctypes
lazy import resource
lazy import traceback

from cudagate.commands.registry import COMMANDS, build_parser
from cudagate.output.progress_display import ProgressDisplay
from cudagate.output.terminal import discard_output, print_json
from cudagate.util import progress
from cudagate.util.errors import (
    CannotCheckError,
    CudagateError,
    ExitCode,
    UsageError,
    suggest_choice,
)
from cudagate.util.text import escape_control_characters
from cudagate.util.version import __version__
lazy from cudagate.output.github import format_workflow_command

TRACEBACK_VARIABLE = "CUDAGATE_TRACEBACK"

# Out-of-memory messages of Python, the dynamic loader and zstd that come without a MemoryError.
_OUT_OF_MEMORY_PHRASES = (
    "can't start new thread",
    "can't allocate",
    "cannot allocate memory",
    "failed to map segment",
    "cannot map zero-fill",
    "not enough memory",
)
_OUT_OF_MEMORY_MESSAGE = (
    b"cudagate: error: there is not enough memory\n  fix: raise the memory limit\n"
)
_M_ARENA_MAX = -8  # glibc's option number for mallopt
_THREAD_STACK_SIZE = 1 << 20


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES)
    )


def explain_crash(error: BaseException) -> CannotCheckError:
    limit = _get_address_space_limit()
    limit_note = f"`ulimit -v` allows {limit // 10**6} MB" if limit else ""
    if is_out_of_memory(error):
        cause = ": ".join(filter(None, ("there is not enough memory", limit_note)))
        return CannotCheckError(cause, "increase the limit on memory or processes, and run again")
    if os.environ.get(TRACEBACK_VARIABLE):
        traceback.print_exception(error)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    location = f"{Path(frame.f_code.co_filename).name}, line {line}"
    report_hint = f"rerun with {TRACEBACK_VARIABLE}=1, and report the traceback"
    return CannotCheckError(
        f"cudagate {__version__} failed internally: {type(error).__name__}: {error} ({location})",
        f"{limit_note}, so increase that first; otherwise {report_hint}"
        if limit_note
        else report_hint,
    )


def configure_low_memory_mode() -> None:
    """Configure the process to fit under `ulimit -v`, and to exit if it runs out of memory."""
    sys.unraisablehook = _exit_if_out_of_memory
    if _get_address_space_limit():
        threading.stack_size(_THREAD_STACK_SIZE)  # the default reserves 8 MB per thread
    if sys.platform == "linux":
        # Each per-thread malloc arena reserves 64 MB and retains freed memory that other threads
        # could reuse.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)


def _exit_if_out_of_memory(unraisable: sys.UnraisableHookArgs) -> None:
    """Exit on an unraisable MemoryError: `Thread.start` hangs if the thread dies during startup."""
    if unraisable.exc_type is MemoryError:
        os.write(2, _OUT_OF_MEMORY_MESSAGE)
        os._exit(ExitCode.UNCHECKED)
    sys.__unraisablehook__(unraisable)


def _get_address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def program() -> int:
    """Apply process-wide garbage collector and memory settings, then call `main`."""
    gc.set_threshold(100_000)  # the default rescans large object graphs too often
    configure_low_memory_mode()
    exit_code = main()
    if exit_code == 128 + signal.SIGINT and threading.active_count() > 1:
        # A normal exit joins each thread, even one that is blocked on a stalled server.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_code)
    gc.freeze()  # collection at exit takes 10% of a small verify run
    return exit_code


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for unencodable characters
    own_arguments = list(takewhile(lambda argument: argument != "--", arguments))
    return run_with_error_reporting(lambda: _run_command(arguments), own_arguments)


def run_with_error_reporting(action: Callable[[], int], argv: Sequence[str]) -> int:
    """Return the exit code of `action`. Report an exception in the format that `argv` selects."""
    try:
        return action()
    except CudagateError as error:
        return _report_error(error, argv)
    except BrokenPipeError:
        discard_output()  # the reader, such as `head`, closed the pipe
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _report_error(_convert_os_error(error), argv)
    except KeyboardInterrupt:
        print("cudagate: interrupted; run the command again to resume", file=sys.stderr)
        return 128 + signal.SIGINT
    except SystemExit:
        raise
    except BaseException as error:  # a Rust panic does not derive from Exception
        return _report_error(explain_crash(error), argv)


def _run_command(argv: list[str]) -> int:
    if not argv:
        build_parser([]).print_help(sys.stderr)
        return ExitCode.USAGE
    if not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise UsageError(f"unknown command {argv[0]!r}", suggest_choice(argv[0], COMMANDS))
    argv, pytest_arguments = _split_pytest_arguments(argv)
    try:
        args = build_parser(argv[:1]).parse_args(argv, Namespace(pytest_arguments=pytest_arguments))
    except SystemExit as system_exit:  # argparse has printed help or a usage error
        return int(system_exit.code or 0)
    with progress.use_listener(ProgressDisplay()):
        exit_code = int(args.run(args))
    sys.stdout.flush()
    return exit_code


def _split_pytest_arguments(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split `test ... -- -x`. If no option follows `--`, the arguments are artifacts."""
    for index, (argument, next_argument) in enumerate(pairwise(argv)):
        if argv[0] == "test" and argument == "--" and next_argument.startswith("-"):
            return argv[:index], argv[index + 1 :]
    return argv, []


def _convert_os_error(error: OSError) -> CudagateError:
    if is_out_of_memory(error):
        return explain_crash(error)
    fixes = {
        errno.ENOSPC: "free disk space (`cudagate cache` shows the cache), then run again",
        errno.EDQUOT: "free disk quota, or point XDG_CACHE_HOME at another disk",
        errno.EACCES: "check the permissions of that path",
        errno.EISDIR: "specify a file, not a directory",
        errno.EROFS: "use a writable directory",
    }
    path_prefix = f"{error.filename}: " if error.filename else ""
    return CannotCheckError(
        f"{path_prefix}{error.strerror or error}", fixes.get(error.errno or 0, "")
    )


def _report_error(error: CudagateError, argv: Sequence[str]) -> int:
    print(escape_control_characters(f"cudagate: error: {error}"), file=sys.stderr)
    if "--json" in argv:
        print_json({"schema": 1, "error": error.cause, "fix": error.fix})
    elif "--format=github" in argv or ("--format", "github") in pairwise(argv):
        # Print to stderr, since the workflow parses the stdout of `plan` as step outputs.
        print(format_workflow_command("error", "error", str(error).splitlines()), file=sys.stderr)
    return int(error.exit_code)
