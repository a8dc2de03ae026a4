"""An index of a PTX module, which may define thousands of kernels. Each is parsed on demand."""

import re
from dataclasses import dataclass
from functools import cached_property

from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.ptx.declarations import find_function_name, parse_signature, parse_variables
from cudagate.emulator.ptx.expressions import IDENTIFIER
from cudagate.emulator.ptx.statements import parse_body
from cudagate.emulator.ptx.syntax import Function, Signature, Variable

_COMMENT = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.DOTALL)
_LOCATION = re.compile(r"^[ \t]*\.loc[ \t].*", re.MULTILINE)
_LINE_DIRECTIVE = re.compile(
    r"\s*\.(?:version\s+(?P<version>\d{1,3}\.\d{1,3})"
    r"|target\s+(?:sm|compute)_(?P<target>\d{1,4})\w*(?:\s*,\s*\w+)*"
    r"|address_size\s+(?P<address_size>\d+)"
    r'|file\s+(?P<file_index>\d{1,9})\s+"(?P<path>[^"\n]*)"[^\n]*'
    r"|loc\s[^\n]*)"
)
_HEADER_END = re.compile(r"[;{=]")
_ALIAS = re.compile(rf"\s*\.alias\s+({IDENTIFIER})\s*,\s*({IDENTIFIER})\s*")
_DECLARED_NAME = re.compile(rf"(?<![.\w$%]){IDENTIFIER}")
_COPIED_NAME = re.compile(rf"mov\.[ub]64\s+{IDENTIFIER}\s*,\s*({IDENTIFIER})")


@dataclass(frozen=True, slots=True)
class _Definition:
    header: str
    body: slice
    first_line: int
    is_kernel: bool


@dataclass(frozen=True, slots=True)
class TopLevelStatement:
    """A declaration or a definition, at `start:end` of the module's text."""

    header: str  # the text before its body or initializer
    start: int
    end: int
    has_body: bool

    @property
    def is_function(self) -> bool:
        return bool(find_function_name(self.header))

    @property
    def names(self) -> list[str]:
        """The functions or variables that it declares."""
        if function := find_function_name(self.header):
            return [function[0]]
        is_variable = not self.header.lstrip().startswith((".section", ".alias", ".pragma"))
        return _DECLARED_NAME.findall(self.header) if is_variable else []


class PtxModule:
    """Raises InvalidPtxError if the top-level structure of `text` is malformed."""

    def __init__(self, text: str) -> None:
        self.version = ""
        self.target = 0  # such as 80 for sm_80
        # LLVM gives the nth line of inline assembly the line of its statement plus n.
        text = _INLINE_ASSEMBLY.sub(lambda match: _LOCATION.sub("", match[0]), text)
        self.text = _COMMENT.sub(_replace_comment, text.rstrip("\0"))
        self.statements: list[TopLevelStatement] = []
        self._address_size = 64
        self._files: dict[int, str] = {}
        self._definitions: dict[str, _Definition] = {}
        self._aliases: dict[str, str] = {}
        self._external_functions: set[str] = set()
        self._declarations: dict[str, str] = {}
        self._index_statements()
        if not self.version or not self.target:
            raise InvalidPtxError("expected a .version and a .target directive")

    @cached_property
    def kernel_names(self) -> frozenset[str]:
        return frozenset(name for name, item in self._definitions.items() if item.is_kernel)

    @property
    def variable_names(self) -> frozenset[str]:
        return frozenset(self._declarations)

    def has_variable(self, name: str) -> bool:
        return name in self._declarations

    def get_variable(self, name: str) -> Variable:
        variables = {item.name: item for item in parse_variables(self._declarations[name])}
        if name not in variables:
            raise InvalidPtxError(f"expected a declaration of the variable {name}")
        return variables[name]

    def resolve_function(self, name: str) -> str | None:
        """Return the name of the definition behind `name`; None if the module has none."""
        name = self._aliases.get(name, name)
        return name if name in self._definitions else None

    def declares_function(self, name: str) -> bool:
        return name in self._external_functions or name in self._definitions

    def get_signature(self, name: str) -> Signature:
        return parse_signature(self._definitions[name].header)

    def parse_function(self, name: str) -> Function:
        if self._address_size != 64:
            raise UnsupportedPtxError(f"{self._address_size}-bit addresses")
        definition = self._definitions[name]
        body = parse_body(self.text[definition.body], definition.first_line, self._files)
        return Function(self.get_signature(name), body)

    @cached_property
    def function_indexes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._definitions)}

    @cached_property
    def address_taken_functions(self) -> tuple[str, ...]:
        """The device functions that an indirect call may reach."""
        names = _COPIED_NAME.findall(self.text)
        for declaration in self._declarations.values():
            names += _DECLARED_NAME.findall(declaration.partition("=")[2])
        functions = dict.fromkeys(filter(None, map(self.resolve_function, names)))
        return tuple(name for name in functions if not self._definitions[name].is_kernel)

    def _index_statements(self) -> None:
        text = self.text
        position = counted_position = 0
        line = 1
        while True:
            while directive := _LINE_DIRECTIVE.match(text, position):
                self._read_directive(directive)
                position = directive.end()
            if not (delimiter := _HEADER_END.search(text, position)):
                break
            header, end = text[position : delimiter.start()], delimiter.end()
            if not header.lstrip().startswith(".") and (header.strip() or delimiter[0] != ";"):
                break
            if delimiter[0] == "{":
                end = self._find_closing_brace(end)
                line += text.count("\n", counted_position, delimiter.end())
                counted_position = delimiter.end()
                self._add_definition(header, slice(delimiter.end(), end - 1), line)
            else:
                if delimiter[0] == "=" and not (end := text.find(";", end) + 1):
                    break
                self._add_declaration(header, text[position : end - 1])
            self.statements.append(TopLevelStatement(header, position, end, delimiter[0] == "{"))
            position = end
        if remainder := text[position : position + 1000].strip():
            raise InvalidPtxError(f"expected a directive, got `{remainder[:40]}`")

    def _read_directive(self, directive: re.Match[str]) -> None:
        if directive["version"]:
            self.version = directive["version"]
        elif directive["target"]:
            self.target = int(directive["target"])
        elif directive["address_size"]:
            self._address_size = int(directive["address_size"][:9])
        elif directive["file_index"]:
            self._files[int(directive["file_index"])] = directive["path"]

    def _find_closing_brace(self, position: int) -> int:
        """Return the position after the brace that closes the one before `position`."""
        depth = 1
        while depth:
            if not (end := self.text.find("}", position) + 1):
                raise InvalidPtxError("expected `}` before the end of the module")
            depth += self.text.count("{", position, end) - 1
            position = end
        return position

    def _add_definition(self, header: str, body: slice, first_line: int) -> None:
        if function := find_function_name(header):
            name, is_kernel = function
            if name in self._definitions:
                raise InvalidPtxError(f"the function {name} is defined twice")
            self._definitions[name] = _Definition(header, body, first_line, is_kernel)
        elif not header.lstrip().startswith(".section"):
            raise InvalidPtxError(f"expected a function, got `{header.strip()[:80]}`")

    def _add_declaration(self, header: str, statement: str) -> None:
        if function := find_function_name(header):
            self._external_functions.add(function[0])
        elif alias := _ALIAS.fullmatch(header):
            self._aliases[alias[1]] = alias[2]
        elif not header.lstrip().startswith(".pragma"):
            self._declarations |= dict.fromkeys(_DECLARED_NAME.findall(header), statement)


def _replace_comment(match: re.Match[str]) -> str:
    """Keep strings, and the line numbers of the text that follows."""
    text = match[0]
    return text if text[0] == '"' else "\n" * text.count("\n") or " "
