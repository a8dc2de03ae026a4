"""Exit codes and their exception classes."""

from collections.abc import Iterable
from enum import IntEnum
lazy import difflib


class ExitCode(IntEnum):
    PASSED = 0
    BLOCKED = 1
    USAGE = 2
    UNCHECKED = 3


class CudagateError(Exception):
    """A failure that the user can act on, described by `cause` and a suggested `fix`."""

    exit_code = ExitCode.UNCHECKED

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}" if self.fix else self.cause


class BlockedError(CudagateError):
    """An artifact or the release failed a check."""

    exit_code = ExitCode.BLOCKED


class UsageError(CudagateError):
    """An invalid argument or configuration file."""

    exit_code = ExitCode.USAGE


class CannotCheckError(CudagateError):
    """A check could not run: an unreadable artifact, no toolchain, no runner, no network."""

    exit_code = ExitCode.UNCHECKED


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a fix for a misspelled `value`: the closest of `choices`, or all of them."""
    valid_choices = list(choices)
    if close_matches := difflib.get_close_matches(value.lower(), valid_choices, n=1):
        return f"did you mean {close_matches[0]!r}?"
    return f"use one of: {', '.join(valid_choices)}"
