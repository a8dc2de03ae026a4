"""Writes text and JSON to standard output, and wraps lines to the terminal's width."""

import json
import os
import re
import sys
from pathlib import Path
lazy import shutil

lazy from rich.console import Console

_NON_TTY_WIDTH = 120


def print_json(document: object) -> None:
    json.dump(document, sys.stdout, indent=2)
    sys.stdout.write("\n")


def shorten_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def discard_output() -> None:
    """Redirect stdout to the null device, so that the flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def is_color_enabled() -> bool:
    """Return whether to use color. Without color, reports avoid the slow import of rich."""
    return sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))


def create_console(*, stderr: bool = False) -> Console:
    """Return a console with markup disabled. Use `rich.text.Text` to style output."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _NON_TTY_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


_DEFAULT_WIDTH = 120
_TOKEN_PATTERN = re.compile(r"(?:`[^`']*`|`[^`]*`(?=[\s,;.:]|$)|\S)+ *")


def get_terminal_width() -> int:
    return max(shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns, 40)


def wrap_text(text: str, width: int, start_column: int, indent: int) -> str:
    """Wrap `text` to `width`.

    The first line starts at `start_column`, and later lines start at `indent`.
    """
    lines = [""]
    for token in _TOKEN_PATTERN.findall(text):
        if lines[-1] and start_column + len(lines[-1]) + len(token.rstrip()) > width:
            lines.append("")
            start_column = indent
        lines[-1] += token
    return f"\n{' ' * indent}".join(line.rstrip() for line in lines)
