"""One cell in one format: runs its subprocesses and extracts errors from their log."""

import errno
import os
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from cudagate.builder.capture.recorder import BuildRecorder
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.capture.tracer import HandlerSelector, TracedProcess, TracingError
from cudagate.builder.conda.recipe import Recipe
from cudagate.builder.environments import CellPackages
from cudagate.builder.toolchain.cudnn_archive import ensure_cudnn_unpacked
from cudagate.builder.toolchain.custom_toolkit import InstallDirectories, LocalTools
from cudagate.matrix.model import Matrix
from cudagate.matrix.plan import Cell
from cudagate.packages.metadata import PackageFormat
from cudagate.util import progress
from cudagate.util.errors import BlockedError

CAPTURES_DIRECTORY = "captures"  # in the toolchain directory

_ERROR = re.compile(
    r"\b(error|fatal)\b\s*(#?[\w-]+)?\s*:|\w+Error\b:|CMake Error|undefined reference"
    r"|No space left on device|Disk quota exceeded|command not found|No such file or directory$"
    r"|^╰─▶",  # rattler-build's marker for a cause
    re.IGNORECASE,
)
_SECONDARY_ERROR = re.compile(
    r"^(\++ |except |\")|CalledProcessError|BuildScriptException|subprocess-exited"
    r"|failed-wheel|legacy-install|Command errored out|(Failed|Could not) (to )?build"
    r"|Script failed|Error:\s+×"
)
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INDENT = re.compile(r"^[\s│]*")  # pip indents a build's output, and rattler-build draws a bar
# The location lines that gcc and ld print before an error.
_LOCATION_CONTEXT = re.compile(
    r"^(In file included )?from \S+:\d+[:,]|: [Ii]n (\w+ )+(['‘`]|of )| required "
)
_FOLLOW_UP_NOTE = re.compile(r": note: |^Call Stack \(")
_MAX_MESSAGE_LINES, _MAX_LINE_LENGTH = 60, 1000


def extract_errors(log: str, max_count: int = 5) -> list[str]:
    """Return the lines of the first `max_count` errors in `log`, which cause the later errors.

    If `log` has no errors, return its last `max_count` lines.
    """
    lines = [_ANSI_ESCAPE.sub("", raw_line).rstrip() for raw_line in log.splitlines()]
    lines = [line for line in lines if _strip_indent(line)]
    messages: dict[str, list[str]] = {}
    start = end = 0
    while start < len(lines) and len(messages) < max_count:
        text = _strip_indent(lines[start])
        if _ERROR.search(text) and not _SECONDARY_ERROR.search(text):
            context_lines = takewhile(
                lambda line: _LOCATION_CONTEXT.search(_strip_indent(line)),
                reversed(lines[end:start]),
            )
            continuation_lines = list(_iter_continuation_lines(lines, start))
            end = start + 1 + len(continuation_lines)
            message = [*map(_strip_indent, reversed([*context_lines])), text, *continuation_lines]
            messages.setdefault(text, _truncate_message(message))
            start = end
        else:
            start += 1
    tail = [text for text in map(_strip_indent, lines) if not _SECONDARY_ERROR.search(text)][
        -max_count:
    ]
    return [
        line[:_MAX_LINE_LENGTH]
        for line in [
            message_line for message_lines in messages.values() for message_line in message_lines
        ]
        or tail
    ]


def _iter_continuation_lines(lines: Sequence[str], start: int) -> Iterator[str]:
    """Yield the remaining lines of the message at `start`, which compilers and CMake indent."""
    indent = _get_indent_width(lines[start])
    if _strip_indent(lines[start]).startswith("╰"):
        return  # only box-drawing output follows
    for index in range(start + 1, len(lines)):
        if _get_indent_width(lines[index]) <= indent and not _FOLLOW_UP_NOTE.search(
            _strip_indent(lines[index])
        ):
            return
        yield lines[index][min(indent, _get_indent_width(lines[index])) :]


def _truncate_message(message: list[str]) -> list[str]:
    half_line_count, omitted_count = _MAX_MESSAGE_LINES // 2, len(message) - _MAX_MESSAGE_LINES
    if omitted_count <= 0:
        return message
    return [
        *message[:half_line_count],
        f"[{omitted_count} more lines are in the log]",
        *message[-half_line_count:],
    ]


def _strip_indent(line: str) -> str:
    return _INDENT.sub("", line)


def _get_indent_width(line: str) -> int:
    return len(line) - len(_strip_indent(line))


# The program runs in its own process group, with a watchdog that reads a pipe from this process.
# When this process exits, even by SIGKILL, the pipe closes and the watchdog kills the group.
_WATCHDOG_SCRIPT = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -KILL 0; } & exec "$@" 3<&-'

# Builds inherit no other environment variables, which would be untracked inputs.
_INHERITED_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|(https?|no|all)_proxy|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE", re.IGNORECASE
)


class BuildError(BlockedError):
    """A cell's build ran and failed."""


class BuildProcesses:
    """The subprocesses of one run. `terminate_all` kills them together."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pipes: set[int] = set()
        self._stopped = False

    def run_command(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str],
        log_path: Path,
        select_handler: HandlerSelector,
    ) -> int:
        command = [str(argument) for argument in argv]
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if _INHERITED_VARIABLES.fullmatch(name)
        }
        with self._lock:
            if self._stopped:
                raise KeyboardInterrupt
            read_fd, write_fd = os.pipe()
            self._pipes.add(write_fd)
        try:
            with log_path.open("ab", buffering=0) as output:
                output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
                return _run_traced(
                    ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *command],
                    select_handler,
                    cwd=cwd,
                    env={"PATH": os.defpath, **inherited_variables, "LANG": "C.UTF-8", **env},
                    stdin=read_fd,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        finally:
            os.close(read_fd)
            with self._lock:
                if self._stopped:
                    raise KeyboardInterrupt
                self._pipes.remove(write_fd)
                os.close(write_fd)

    def terminate_all(self) -> None:
        with self._lock:
            self._stopped = True
            while self._pipes:
                os.close(self._pipes.pop())


def _run_traced(argv: Sequence[str], select_handler: HandlerSelector, **popen_options: Any) -> int:
    try:
        return TracedProcess(argv, select_handler, **popen_options).wait()
    except TracingError as error:
        progress.log(f"warning: {error.cause}, so no PTX and no test twin is saved; {error.fix}")
        return subprocess.call(argv, **popen_options)


_MIN_FREE_BYTES = 8 << 20
_PATH_PREFIX_PATTERN = r"/(\S*_placehold\w*/|\S*/work/)?"  # long path prefixes to strip from errors


@dataclass(frozen=True, kw_only=True)
class BuildJob:
    matrix: Matrix
    cell: Cell  # `toolkit` includes directories set by environment variables
    format: PackageFormat
    recipe: Recipe
    packages: CellPackages
    local_tools: LocalTools
    directory: Path  # starts empty, has a shell-safe path, and is removed afterwards
    log_path: Path
    cores: int
    processes: BuildProcesses

    @property
    def cudnn_directories(self) -> InstallDirectories | None:
        """The directories of the cell's cuDNN, or None if cuDNN is a conda host package."""
        archive = self.cell.cudnn_archive
        return ensure_cudnn_unpacked(archive, self.matrix) if archive else self.local_tools.cudnn

    @property
    def source_directory(self) -> Path:
        """A copy of the project's source, which the build may modify."""
        return self.directory / "source"

    @property
    def toolchain_directory(self) -> Path:
        return self.directory / "toolchain"

    @cached_property
    def capture_store(self) -> CaptureStore:
        return CaptureStore(self.toolchain_directory / CAPTURES_DIRECTORY)

    @property
    def temp_directory(self) -> Path:
        return self.directory / "tmp"

    @property
    def build_prefix(self) -> Path:
        return self.directory / "build_env"

    @property
    def host_prefix(self) -> Path:
        return self.directory / "host_env"

    def run_command(
        self,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """Run `argv` with its output appended to the log. Raise BuildError if it fails."""
        private_directories = {"HOME": self.directory / "home", "TMPDIR": self.temp_directory}
        for directory in private_directories.values():
            directory.mkdir(exist_ok=True)
        variables = {
            **{name: str(directory) for name, directory in private_directories.items()},
            "CUDAGATE_TOOLCHAIN": str(self.toolchain_directory),
            **(env or {}),
        }
        if status := self.processes.run_command(
            argv,
            cwd=cwd or self.directory,
            env=variables,
            log_path=self.log_path,
            select_handler=BuildRecorder(self.capture_store).select_handler,
        ):
            for path in (self.directory, self.log_path):
                if shutil.disk_usage(path).free < _MIN_FREE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            log_text = self.log_path.read_text(errors="replace")
            errors = extract_errors(
                re.sub(re.escape(str(self.directory)) + _PATH_PREFIX_PATTERN, "", log_text)
            )
            raise BuildError("\n".join([f"the build exited with status {status}:", *errors]))
