"""A YAML file as nodes with line numbers. Every scalar stays a string, so 3.10 stays 3.10."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from cudagate.util.errors import UsageError


class MatrixError(UsageError):
    def __init__(self, file: Path, line: int, cause: str, fix: str) -> None:
        super().__init__(f"{file}:{line}: {cause}", fix)
        self.file = file
        self.line = line


_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MAX_MERGE_DEPTH = 16
_SYNTAX_FIX = (
    "check the indentation and brackets there, and quote text that contains `:`, `#` or `*`"
)


@dataclass(frozen=True)
class YamlNode:
    file: Path
    label: str  # the key path, such as "package.name"
    yaml: nodes.Node

    @property
    def line(self) -> int:
        return int(self.yaml.start_mark.line) + 1

    @property
    def is_null(self) -> bool:
        return str(self.yaml.tag).endswith(":null")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.yaml, nodes.MappingNode)

    def make_error(self, cause: str, fix: str) -> MatrixError:
        return MatrixError(self.file, self.line, cause, fix)

    def get_text(self) -> str:
        if self.is_null:
            raise self.make_error(f"`{self.label}` has no value", "set a value, or remove the key")
        if not isinstance(self.yaml, nodes.ScalarNode):
            raise self.make_error(
                f"`{self.label}` must be one value, not a "
                f"{'mapping' if self.is_mapping else 'list'}",
                "write one value, in quotes if it starts with `[` or `{` or contains `: `",
            )
        return str(self.yaml.value)

    def get_items(self) -> list[YamlNode]:
        """Return the items of a list. A single value is treated as a one-item list."""
        if isinstance(self.yaml, nodes.SequenceNode):
            return [YamlNode(self.file, self.label, item) for item in self.yaml.value]
        return [] if self.is_null else [self]

    def split_tokens(self) -> list[YamlNode]:
        """Split a scalar at commas, semicolons and whitespace."""
        return [
            YamlNode(self.file, self.label, nodes.ScalarNode("!", token, self.yaml.start_mark))
            for token in re.findall(r"[^\s,;]+", self.get_text()) or [""]
        ]

    def get_entries(self, depth: int = 0) -> list[tuple[YamlNode, YamlNode]]:
        """Return the key and value nodes of a mapping, with `<<` merge keys expanded."""
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.make_error(
                f"`{self.label}` must be a mapping"
                if self.label
                else "the file is not a YAML mapping",
                "write lines such as `key: value`, with a space after the colon",
            )
        if depth > _MAX_MERGE_DEPTH:
            raise self.make_error("`<<` merges a mapping into itself", "merge another anchor")
        explicit_entries: dict[str, tuple[YamlNode, YamlNode]] = {}
        merged_entries: dict[str, tuple[YamlNode, YamlNode]] = {}
        for yaml_key, yaml_value in self.yaml.value:
            key = YamlNode(self.file, self.label or "a key", yaml_key)
            name = key.get_text().strip()
            value = YamlNode(self.file, f"{self.label}.{name}".lstrip("."), yaml_value)
            if name == "<<":
                for source in YamlNode(self.file, self.label, yaml_value).get_items():
                    for entry in source.get_entries(depth + 1):
                        merged_entries.setdefault(entry[0].get_text().strip(), entry)
            elif name in explicit_entries:
                raise key.make_duplicate_error(explicit_entries[name][0])
            else:
                explicit_entries[name] = key, value
        return list({**merged_entries, **explicit_entries}.values())

    def make_duplicate_error(self, first_key: YamlNode) -> MatrixError:
        return self.make_error(
            f"duplicate key {self.get_text()!r}, first defined on line {first_key.line}",
            "merge the two, or remove one",
        )


def read_yaml_document(file: Path) -> YamlNode:
    text = _decode_text(file, _read_file_bytes(file))
    # Text pasted from a web page has no-break spaces, which YAML rejects as indentation.
    text = re.sub(r"(?m)^[- \xa0]+|[:,]\xa0+", lambda match: match[0].replace("\xa0", " "), text)
    try:
        root = YAML(typ="safe", pure=True).compose(text)
    except YAMLError as error:
        raise _make_syntax_error(file, text, error) from None
    except RecursionError:
        raise MatrixError(file, 1, "the file is nested too deeply", _SYNTAX_FIX) from None
    if root is None:
        raise MatrixError(file, 1, "the file is empty", "`cudagate init` writes one to start from")
    return YamlNode(file, "", root)


def _read_file_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(
            f"cannot read {file}: {error.strerror}",
            "specify the file with --matrix FILE, or write one with `cudagate init`",
        ) from None


def _decode_text(file: Path, data: bytes) -> str:
    fallback_encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    encoding = next(
        (name for bom, name in _BYTE_ORDER_MARKS if data.startswith(bom)), fallback_encoding
    )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MatrixError(
            file, line, "this line is not UTF-8 text", "save the file as UTF-8"
        ) from None


def _make_syntax_error(file: Path, text: str, error: YAMLError) -> MatrixError:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return MatrixError(
            file, line, "this line contains a control character", "remove the character"
        )
    line = int(error.problem_mark.line) + 1
    line_text = "".join(text.splitlines()[line - 1 : line])
    if line_text.startswith("```"):
        return MatrixError(file, line, "this is a Markdown fence, not YAML", "remove the ``` lines")
    if "\t" in line_text:
        return MatrixError(file, line, "YAML does not allow a tab here", "use spaces instead")
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context}, from line {error.context_mark.line + 1})"
    return MatrixError(file, line, f"not valid YAML: {error.problem}{context}", _SYNTAX_FIX)
