"""Helpers that read text files and format text for display."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from cudagate.util.errors import UsageError

MAX_TEXT_BYTES = 20_000_000
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape `text`, so that a name from an artifact cannot inject terminal sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def read_text(file: Path) -> str:
    """Read the user-specified `file`, normalizing line endings to LF."""
    try:
        with file.open("rb") as stream:
            return read_stream(stream, str(file))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}", "check the path") from None
    except ValueError:  # the path contains a NUL
        raise UsageError(
            f"{str(file)[:200]!r} is not the name of a file", "correct the file"
        ) from None


def read_stream(stream: BinaryIO, name: str) -> str:
    if len(content := stream.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise UsageError(
            f"{name} is larger than {format_byte_size(MAX_TEXT_BYTES)}", "check the path"
        )
    return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content), "replace"))


def format_count(count: int, noun: str, plural_noun: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural_noun or noun + 's'}"


def format_list(items: Iterable[object], max_count: int | None = None) -> str:
    """Join `items` as `a, b, c`, or as `a, b and 7 more` if there are more than `max_count`."""
    names = [str(item) for item in items]
    if max_count is None or len(names) <= max_count:
        return ", ".join(names)
    return f"{', '.join(names[:max_count])} and {len(names) - max_count:,} more"


def format_byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
