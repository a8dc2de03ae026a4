"""Links relocatable PTX modules into one, as nvlink links their cubins.

The result is for this package's parser: it has no debug sections, and repeats prototypes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cudagate.emulator.ptx.expressions import IDENTIFIER
from cudagate.emulator.ptx.module import PtxModule, TopLevelStatement

_QUALIFIER = re.compile(r"\.(extern|visible|weak|common|shared)\b")
_HEADER_DIRECTIVE = re.compile(r"^[ \t]*\.(?:version|target|address_size)\b.*", re.MULTILINE)
_FILE_INDEX = re.compile(r"(\.file\s+|\.loc\s+|\binlined_at\s+)(\d+)")
# A string matches too, so that the words of a file name are not renamed.
_SYMBOL_REFERENCE = re.compile(rf'"[^"\n]*"|(?<![.\w$%]){IDENTIFIER}(?![.\w$])')
_FILE_INDEXES_PER_MODULE = 100_000


class LinkError(Exception):
    """A real linker rejects the inputs too."""


@dataclass(frozen=True)
class _Symbol:
    name: str
    statement: TopLevelStatement
    qualifiers: frozenset[str]

    @property
    def is_definition(self) -> bool:
        if self.statement.is_function:
            return self.statement.has_body
        return "extern" not in self.qualifiers

    @property
    def is_local(self) -> bool:
        return self.qualifiers.isdisjoint(("visible", "weak", "common"))


class _LinkInput:
    def __init__(self, ptx: bytes) -> None:
        self.module = PtxModule(ptx.decode(errors="replace"))
        self.symbols = [
            _Symbol(name, statement, frozenset(_QUALIFIER.findall(statement.header)))
            for statement in self.module.statements
            for name in statement.names
        ]
        definitions = [symbol for symbol in self.symbols if symbol.is_definition]
        self.local_names = {symbol.name for symbol in definitions if symbol.is_local}
        self.exports = {symbol.name: symbol for symbol in definitions if not symbol.is_local}

    @cached_property
    def imported_names(self) -> set[str]:
        """`.extern .shared` declares dynamic shared memory, which no module defines."""
        names = {symbol.name for symbol in self.symbols if "shared" not in symbol.qualifiers}
        return names - self.local_names - self.exports.keys()


def link_ptx(modules: Sequence[bytes], library_members: Sequence[bytes] = ()) -> bytes:
    """Link `modules`, and those `library_members` that define a symbol which is still undefined.

    Undefined symbols stay external. Raises LinkError for a symbol with two strong definitions, and
    InvalidPtxError for a malformed module.
    """
    inputs = [_LinkInput(ptx) for ptx in modules]
    version = max((item.module.version for item in inputs), key=float)
    header = _HEADER_DIRECTIVE.findall(max(inputs, key=lambda item: item.module.target).module.text)
    header = [f".version {version}", *(line for line in header if ".version" not in line)]
    members = [_LinkInput(ptx) for ptx in library_members]
    while member := _find_needed_member(inputs, members):
        inputs.append(member)
    definitions = _select_definitions(inputs)
    texts = (
        _rewrite_module(item, index, definitions, renamed_locals)
        for index, (item, renamed_locals) in enumerate(_iter_clashing_locals(inputs))
    )
    return "\n".join((*header, *texts)).encode()


def list_undefined_symbols(ptx: bytes) -> list[str]:
    return sorted(_LinkInput(ptx).imported_names)


def _find_needed_member(
    inputs: Sequence[_LinkInput], members: Iterable[_LinkInput]
) -> _LinkInput | None:
    undefined_names = {name for item in inputs for name in item.imported_names}
    undefined_names -= {name for item in inputs for name in item.exports}
    return next((item for item in members if not undefined_names.isdisjoint(item.exports)), None)


def _select_definitions(inputs: Sequence[_LinkInput]) -> dict[str, _Symbol]:
    """Return the strong definition of each exported name, or else its first one."""
    definitions: dict[str, _Symbol] = {}
    for symbol in (symbol for item in inputs for symbol in item.exports.values()):
        previous = definitions.setdefault(symbol.name, symbol)
        if previous is not symbol and "visible" in symbol.qualifiers:
            if "visible" in previous.qualifiers:
                raise LinkError(f"Multiple definition of '{symbol.name}'")
            definitions[symbol.name] = symbol
    return definitions


def _iter_clashing_locals(inputs: Sequence[_LinkInput]) -> Iterator[tuple[_LinkInput, set[str]]]:
    """Yield each input with its local names that are global, or local to an earlier input."""
    used_names = {name for item in inputs for name in (*item.exports, *item.imported_names)}
    for item in inputs:
        yield item, item.local_names & used_names
        used_names |= item.local_names


def _rewrite_module(
    item: _LinkInput, index: int, definitions: dict[str, _Symbol], renamed_locals: set[str]
) -> str:
    """Return the text of input number `index`, without the symbols that another input defines."""
    superseded_counts = Counter(
        symbol.statement
        for symbol in item.symbols
        if symbol.name not in item.local_names
        and definitions.get(symbol.name, symbol) is not symbol
    )
    text, parts, position = item.module.text, [], 0
    for statement in item.module.statements:
        is_debug_section = statement.header.lstrip().startswith(".section")
        if is_debug_section or 0 < superseded_counts[statement] == len(statement.names):
            parts.append(text[position : statement.start])
            position = statement.end
    text = _HEADER_DIRECTIVE.sub("", "".join((*parts, text[position:])))
    if index:
        offset = index * _FILE_INDEXES_PER_MODULE
        text = _FILE_INDEX.sub(lambda match: f"{match[1]}{int(match[2]) + offset}", text)
    if renamed_locals:
        text = _SYMBOL_REFERENCE.sub(
            lambda match: f"{match[0]}${index}" if match[0] in renamed_locals else match[0], text
        )
    return text
