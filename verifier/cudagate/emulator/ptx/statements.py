"""Parses the body of a function."""

import re
from collections.abc import Mapping
from functools import lru_cache

from cudagate.emulator.errors import InvalidPtxError
from cudagate.emulator.ptx.declarations import parse_variables
from cudagate.emulator.ptx.expressions import IDENTIFIER, parse_operands
from cudagate.emulator.ptx.syntax import (
    BranchTargets,
    CompoundStatement,
    Instruction,
    Label,
    Name,
    SourceLocation,
)

_MAX_SCOPE_DEPTH = 100
_STATEMENT = re.compile(
    r"\s*+(?:"
    r"(?P<brace>[{}])"
    r"|\.loc\s(?P<location>[^\n]*)"
    rf"|(?P<label>{IDENTIFIER})\s*:(?!:)"
    r"(?:\s*\.(?P<table>branchtargets|calltargets|callprototype)(?P<entries>[^;]*);)?"
    r"|(?P<directive>\.[^;]*);"
    rf"|(?:@\s*(?P<negation>!?)\s*(?P<guard>{IDENTIFIER})\s+)?"
    r"(?P<mnemonic>[a-z][\w.:]*+)(?P<operands>[^;]*);"
    r"|;)",
    re.ASCII,
)
_POSITION = re.compile(r"(?:^|inlined_at)\s*(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})")
_LIBRARY_FILE = re.compile(
    r"(cuda|nvidia|targets)[^ ]*/include/|/include/(crt|cuda|sm_|device_)|/triton/(\w+/)*language/"
)


def parse_body(text: str, first_line: int, files: Mapping[int, str]) -> CompoundStatement:
    """Parse the text between a function's braces. `files` maps `.file` indexes to paths."""
    scopes = [CompoundStatement([])]
    locations = _LocationTracker(files)
    position = counted_position = 0
    line = first_line
    while match := _STATEMENT.match(text, position):
        position = match.end()
        statements = scopes[-1].statements
        if mnemonic := match["mnemonic"]:
            start = match.start("mnemonic")
            line += text.count("\n", counted_position, start)
            counted_position = start
            statements.append(
                Instruction(
                    *_split_mnemonic(mnemonic),
                    parse_operands(match["operands"]),
                    Name(match["guard"], match["negation"]) if match["guard"] else None,
                    locations.current or SourceLocation("", line),
                )
            )
        elif match["location"]:
            locations.update(match["location"])
        elif match["brace"] == "{":
            if len(scopes) > _MAX_SCOPE_DEPTH:
                raise InvalidPtxError(f"braces are nested more than {_MAX_SCOPE_DEPTH} deep")
            scopes.append(CompoundStatement([]))
            statements.append(scopes[-1])
        elif match["brace"]:
            if len(scopes) == 1:
                raise InvalidPtxError(f"unexpected `}}` after line {line}")
            scopes.pop()
        elif match["table"] == "branchtargets":
            labels = tuple(label.strip() for label in match["entries"].split(","))
            statements.append(BranchTargets(match["label"], labels))
        elif match["label"] and not match["table"]:
            statements.append(Label(match["label"]))
        elif (directive := match["directive"]) and not directive.startswith(".pragma"):
            statements += parse_variables(directive)
    if remainder := text[position:].strip():
        raise InvalidPtxError(f"expected a statement after line {line}, got `{remainder[:40]}`")
    return scopes[0]


@lru_cache(maxsize=4096)
def _split_mnemonic(mnemonic: str) -> tuple[str, tuple[str, ...]]:
    opcode, *modifiers = mnemonic.split(".")
    return opcode, tuple(modifiers)


class _LocationTracker:
    """Follows `.loc` directives. Code inlined from CUDA or Triton itself gets its caller's line."""

    def __init__(self, files: Mapping[int, str]) -> None:
        self.current: SourceLocation | None = None
        self._files = files
        self._resolved: dict[tuple[str, str, str], SourceLocation] = {}

    def update(self, directive: str) -> None:
        if not (positions := _POSITION.findall(directive)):
            return
        location = self._create_location(positions[0])
        if len(positions) > 1 and _LIBRARY_FILE.search(location.file):
            location = self._resolved.get(positions[1]) or self._create_location(positions[1])
        if location.file and location.line:
            self.current = self._resolved[positions[0]] = location

    def _create_location(self, position: tuple[str, str, str]) -> SourceLocation:
        return SourceLocation(self._files.get(int(position[0]), ""), int(position[1]))
