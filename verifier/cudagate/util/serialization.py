"""JSON serialization of dataclasses, and of scalar values that are stored as strings; YAML parsing.

A field may have any type that msgspec supports, a `Scalar` or a `Path`. One with no default is
required, so a key that is added to a released format needs a default. Unknown keys are ignored.

The text is Python's own JSON: unlike msgspec's, it allows a BOM, and keeps file names and logs
that are not UTF-8. msgspec is imported on first use, since most runs of `verify` do not need it.
"""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

lazy import msgspec
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.error import YAMLError


class Scalar:
    """A value that compares by `_key` and round-trips through `str` and `parse`.

    It is not a dataclass, because msgspec serializes every dataclass as an object.
    """

    __slots__ = ("_key",)
    _key: tuple[Any, ...]
    PATTERN: ClassVar[str]  # regex of the serialized form, for the JSON schemas

    @classmethod
    def parse(cls, text: str) -> Self:
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if type(other) is type(self) else NotImplemented

    def __lt__(self, other: Self) -> bool:
        return self._key < other._key if type(other) is type(self) else NotImplemented

    def __le__(self, other: Self) -> bool:
        return self._key <= other._key if type(other) is type(self) else NotImplemented


class SchemaNumberError(ValueError):
    """A document has a schema number that this cudagate does not read."""


class YamlSyntaxError(ValueError):
    """Invalid YAML. Omits the parser's quotation of the line, which may contain a password."""

    def __init__(self, line_number: int | None, problem: str | None) -> None:
        subject = f"line {line_number}" if line_number else "the file"
        super().__init__(f"{subject} is not valid YAML{f': {problem}' if problem else ''}")
        self.line_number, self.problem = line_number, problem

    def format_location(self, file: Path) -> str:
        return f"{file}:{self.line_number}" if self.line_number else str(file)


def parse_yaml(data: bytes | str) -> Any:
    """Parse YAML with all scalars as strings, so that 3.10 does not become 3.1."""
    try:
        return YAML(typ="base", pure=True).load(data)
    except RecursionError:
        raise YamlSyntaxError(None, "nested too deeply") from None
    except (YAMLError, TypeError, AssertionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        raise YamlSyntaxError(mark.line + 1 if mark else None, problem) from None


def encode_json(value: object) -> bytes:
    return json.dumps(to_document(value), separators=(",", ":")).encode()


def decode_json[T](data: bytes | str, target_type: type[T]) -> T:
    """Parse JSON `data` as `target_type`. Raise ValueError with the cause and location."""
    return from_document(_parse_json(data), target_type)


def to_document(value: object) -> Any:
    """Convert `value` to dicts, lists, strings and numbers."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_encode_scalar)


def from_document[T](document: object, target_type: type[T]) -> T:
    """Convert parsed JSON to `target_type`. Raise ValueError with the cause and location."""
    try:
        return msgspec.convert(document, target_type, str_keys=True, dec_hook=_decode_scalar)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def read_document(data: bytes | str, schema: int, *required_keys: str) -> dict[str, Any]:
    """Parse a JSON object. Raise ValueError unless it has `schema` and `required_keys`."""
    document = from_document(_parse_json(data), dict[str, Any])
    if type(actual_schema := document.get("schema")) is not int:
        raise ValueError("the document has no schema number")
    if actual_schema != schema:
        raise SchemaNumberError(
            f"the document has schema {actual_schema}, and this cudagate reads schema {schema}"
        )
    if missing_keys := [key for key in required_keys if key not in document]:
        raise ValueError(f"the document is missing the key {missing_keys[0]!r}")
    return document


def build_json_schema(target_type: object) -> dict[str, Any]:
    def describe_type(custom_type: type) -> dict[str, str]:
        pattern = {"pattern": custom_type.PATTERN} if issubclass(custom_type, Scalar) else {}
        return {"type": "string", **pattern}

    return msgspec.json.schema(target_type, schema_hook=describe_type)


def _parse_json(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the document is not JSON: {error}") from None


def _encode_scalar(value: object) -> str:
    if not isinstance(value, Scalar | Path):
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
    return str(value)


def _decode_scalar(target_type: Any, text: object) -> object:
    if not isinstance(text, str):
        raise ValueError(f"Expected `str`, got `{type(text).__name__}`")
    return _parse_scalar(target_type, text)


@lru_cache(maxsize=1024)
def _parse_scalar(target_type: Any, text: str) -> object:
    """Parse `text` as `target_type`. Cached, because archs and versions repeat frequently."""
    return target_type.parse(text) if issubclass(target_type, Scalar) else Path(text)
