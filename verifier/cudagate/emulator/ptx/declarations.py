"""Parses the declarations of registers, variables and functions."""

import re

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.ptx.expressions import IDENTIFIER
from cudagate.emulator.ptx.syntax import Signature, Variable

_SPACES = frozenset({"reg", "param", "local", "shared", "global", "const"})
_QUALIFIERS = frozenset({"visible", "weak", "extern", "common", "ptr", "managed"})
_TYPE_SIZES = {f"{kind}{width}": width // 8 for kind in "bsu" for width in (8, 16, 32, 64)} | {
    "pred": 1,
    "f16": 2,
    "bf16": 2,
    "f16x2": 4,
    "bf16x2": 4,
    "f32": 4,
    "f64": 8,
    "b128": 16,
    "texref": 8,  # a reference is a variable that contains the handle of an object
    "surfref": 8,
}
_KEYWORD = re.compile(r"\s*\.(?:align\s+(\d{1,6})|attribute\s*\(\s*\.(\w+)[^)]*\)|(\w+))")
_DECLARATOR = re.compile(
    rf"\s*({IDENTIFIER})\s*(?:<\s*(\d{{1,9}})\s*>)?((?:\s*\[\d{{0,12}}\])*)\s*"
)
_SIGNATURE = re.compile(
    r"\.(entry|func)\s*(?:\.attribute\s*\([^)]*\)\s*)?(?:\(([^)]*)\))?"
    rf"\s*({IDENTIFIER})\s*(?:\(([^)]*)\))?(.*)",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"\.(\w+)([\d\s,]*)")


def parse_variables(text: str) -> tuple[Variable, ...]:
    """Parse a declaration without its semicolon, such as `.reg .b32 a, b`."""
    keywords: list[str] = []
    alignment = position = 0
    while match := _KEYWORD.match(text, position):
        position = match.end()
        if not match[1]:
            keywords.append(match[2] or match[3])
        elif "ptr" not in keywords:  # after .ptr, it is the alignment of the pointer's target
            alignment = int(match[1])
    summary = " ".join(text[:200].split())[:80]
    spaces = [keyword for keyword in keywords if keyword in _SPACES]
    vectors = [keyword for keyword in keywords if keyword in ("v2", "v4")]
    types = [keyword for keyword in keywords if keyword not in {*_SPACES, *_QUALIFIERS, *vectors}]
    if not spaces or not types:
        raise InvalidPtxError(f"expected a state space and a type in `{summary}`")
    if len(types) > 1 or types[0] not in _TYPE_SIZES:
        raise UnsupportedPtxError(f"the declaration `{summary}`")
    element_size, vector_length = _TYPE_SIZES[types[0]], int(vectors[0][1]) if vectors else 1
    declarators, _, initializer = text[position:].partition("=")
    variables = []
    for declarator in declarators.split(","):
        if not (match := _DECLARATOR.fullmatch(declarator)):
            raise InvalidPtxError(f"expected a name in `{summary}`")
        variables.append(
            Variable(
                name=match[1],
                space=spaces[0],
                type_name=types[0],
                element_size=element_size,
                vector_length=vector_length,
                dimensions=tuple(int(n or 0) for n in re.findall(r"\[(\d*)\]", match[3])),
                alignment=alignment or min(element_size * vector_length, 16),
                count=int(match[2]) if match[2] else None,
                qualifiers=_QUALIFIERS.intersection(keywords),
                initializer=initializer.strip(),
            )
        )
    return tuple(variables)


def find_function_name(header: str) -> tuple[str, bool] | None:
    """Return the name that `header` declares and whether it is a kernel; None for a variable."""
    match = _SIGNATURE.search(header)
    return match and (match[3], match[1] == "entry")


def parse_signature(header: str) -> Signature:
    """Parse the text that precedes a function's body."""
    if not (match := _SIGNATURE.search(header)):
        raise InvalidPtxError(f"expected a function, got `{header[:80]}`")
    kind, results, name, parameters, directives = match.groups()
    return Signature(
        name=name,
        is_kernel=kind == "entry",
        results=_parse_parameters(results),
        parameters=_parse_parameters(parameters),
        directives={
            keyword: tuple(map(int, re.findall(r"\d{1,9}", values)))
            for keyword, values in _DIRECTIVE.findall(directives)
        },
    )


def _parse_parameters(text: str | None) -> tuple[Variable, ...]:
    return tuple(parse_variables(item)[0] for item in (text or "").split(",") if item.strip())
