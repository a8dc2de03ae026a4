"""Parses the options that GNU-style linkers, ptxas and nvlink have in common."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


def expand_response_files(arguments: Iterable[str], directory: Path) -> Iterator[str]:
    """Yield `arguments`, with the content of each `@FILE` or `--options-file FILE` inlined."""
    remaining = iter(arguments)
    for argument in remaining:
        option, equals, value = argument.partition("=")
        if option in ("--options-file", "-optf"):
            names = (value if equals else next(remaining, "")).split(",")
        elif argument.startswith("@") and (directory / argument[1:]).is_file():
            names = [argument[1:]]
        else:
            yield argument
            continue
        for name in names:
            text = os.fsdecode((directory / name).read_bytes())
            yield from expand_response_files(shlex.split(text), directory)


def format_response_file(arguments: Iterable[str]) -> bytes:
    escaped_arguments = (re.sub(r"""([\s'"\\])""", r"\\\1", text) or "''" for text in arguments)
    return os.fsencode("\n".join(escaped_arguments))


def split_option(arguments: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Return the values of the option with `names`, and all other arguments.

    A value follows its name as the next argument or after `=`. For -L and -l it may be adjacent.
    """
    values, other_arguments, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in names:
            values.append(value if equals else next(remaining, ""))
        elif argument[:2] in {"-L", "-l"}.intersection(names):
            values.append(argument[2:])
        else:
            other_arguments.append(argument)
    return values, other_arguments


def find_library(file_name: str, arguments: Sequence[str], directory: Path) -> Path | None:
    """Return the first `file_name` in the -L directories of `arguments`."""
    search_path, _ = split_option(arguments, "-L", "--library-path")
    candidates = (directory / entry / file_name for entry in search_path)
    return next(filter(Path.is_file, candidates), None)
