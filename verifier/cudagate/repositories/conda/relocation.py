"""The replacement of a build's prefix with an environment's, as conda does it on installation."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path


def replace_prefix(content: bytes, old_prefix: bytes, new_prefix: bytes) -> bytes:
    if b"\0" not in content:
        new_content = content.replace(old_prefix, new_prefix)
        first_line, newline, remaining_lines = new_content.partition(b"\n")
        if first_line.startswith(b"#!" + new_prefix) and (
            len(first_line) > 127 or b" " in new_prefix
        ):
            first_line = b"#!/usr/bin/env " + first_line.rpartition(b"/bin/")[2]
        return first_line + newline + remaining_lines
    if len(new_prefix) > len(old_prefix):
        return content  # too long to patch; binaries find libraries by relative paths

    def replace_and_pad(match: re.Match[bytes]) -> bytes:
        return match[0].replace(old_prefix, new_prefix).ljust(len(match[0]), b"\0")

    return re.sub(re.escape(old_prefix) + b"[^\0]*", replace_and_pad, content)


def restore_prefix(content: bytes, old_prefix: bytes, new_prefix: bytes) -> bytes:
    """Undo `replace_prefix` in a binary file."""

    def restore_string(match: re.Match[bytes]) -> bytes:
        text = match[1].replace(new_prefix, old_prefix)
        return text.ljust(len(match[0]), b"\0") if len(text) < len(match[0]) else match[0]

    return re.sub(b"(" + re.escape(new_prefix) + b"[^\0]*)\0*", restore_string, content)


def find_replaced_prefix(path: Path) -> tuple[bytes, bytes] | None:
    """Return the old and the new prefix, if conda replaced one when it installed `path`."""
    for prefix in path.parents:
        relative_path = str(path.relative_to(prefix))
        for record_path in prefix.glob("conda-meta/*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                for entry in json.loads(record_path.read_bytes())["paths_data"]["paths"]:
                    if entry["_path"] == relative_path and entry.get("prefix_placeholder"):
                        return os.fsencode(entry["prefix_placeholder"]), os.fsencode(prefix)
    return None
