"""Parsers for the values in matrix.yaml. Each reads a YAML node and has a JSON schema."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cudagate.matrix.schema.document import MatrixError, YamlNode
from cudagate.util.errors import UsageError, suggest_choice

Schema = dict[str, Any]

SCALAR_SCHEMA: Schema = {"type": ["string", "number"]}


@dataclass(frozen=True)
class ValueParser[T_co]:
    read: Callable[[YamlNode], T_co]
    schema: Schema = field(default_factory=lambda: SCALAR_SCHEMA)


@dataclass(frozen=True)
class Key:
    parser: ValueParser[Any]
    description: str
    required: bool = False


def parse_with_location[T](node: YamlNode, parse: Callable[[str], T], text: str) -> T:
    """Call `parse(text)`, and add the line of `node` to any UsageError that it raises."""
    try:
        return parse(text)
    except MatrixError:
        raise
    except UsageError as error:
        raise node.make_error(f"`{node.label}`: {error.cause}", error.fix) from None


def make_scalar_parser[T](
    parse: Callable[[str], T], schema: Schema = SCALAR_SCHEMA
) -> ValueParser[T]:
    return ValueParser(
        lambda node: parse_with_location(node, parse, node.get_text().strip()), schema
    )


def make_regex_parser(
    pattern: str, description: str, fix: str, *, lower: bool = False
) -> ValueParser[str]:
    def parse_text(text: str) -> str:
        normalized_text = text.lower() if lower else text
        if not re.fullmatch(pattern, normalized_text):
            raise UsageError(f"{text!r} is not {description}", fix)
        return normalized_text

    return make_scalar_parser(parse_text)


def make_choice_parser[T](options: Iterable[T]) -> ValueParser[T]:
    options_by_name = {str(option): option for option in options}

    def parse_choice(text: str) -> T:
        name = text.lower().replace("_", "-")
        if name not in options_by_name:
            raise UsageError(
                f"{text!r} is not a valid choice", suggest_choice(text, options_by_name)
            )
        return options_by_name[name]

    return make_scalar_parser(parse_choice, {"enum": list(options_by_name)})


def make_integer_parser(minimum: int) -> ValueParser[int]:
    def parse_integer(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) < minimum:
            raise UsageError(
                f"{text!r} is not a valid integer", f"write {minimum} or more, in digits"
            )
        return int(text)

    return make_scalar_parser(parse_integer, {"type": "integer", "minimum": minimum})


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise UsageError(f"{text!r} is neither true nor false", "write true or false")
    return text.lower() in ("true", "yes", "on")


def _parse_free_text(text: str) -> str:
    if not text:
        raise UsageError("the text is empty", "provide a non-empty value")
    return " ".join(text.split())


BOOLEAN = make_scalar_parser(_parse_boolean, {"type": "boolean"})
LINE = make_regex_parser(
    r"[^\x00-\x1f\x7f-\x9f\u2028\u2029]+", "one line of text", "remove the line breaks"
)
SCRIPT = make_regex_parser(r"[^\x00]+", "a command", "write a shell command")


def _parse_byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmg])(i?)b", text.lower())):
        raise UsageError(f"{text!r} is not a size", "use a value such as 100 MB or 2 GiB")
    return round(float(match[1]) * float((1024 if match[3] else 1000) ** " kmg".index(match[2])))


BYTE_COUNT = make_scalar_parser(_parse_byte_count)
FREE_TEXT = make_scalar_parser(_parse_free_text)


def make_item_or_list_schema(item_schema: Schema) -> Schema:
    return {"anyOf": [item_schema, {"type": "array", "items": item_schema}]}


def make_list_parser[T](item_parser: ValueParser[T]) -> ValueParser[tuple[T, ...]]:
    return ValueParser(
        lambda node: tuple(map(item_parser.read, node.get_items())),
        make_item_or_list_schema(item_parser.schema),
    )


def make_token_list_parser[T](item_parser: ValueParser[T]) -> ValueParser[tuple[T, ...]]:
    """Return a parser for a list of tokens that also accepts `a, b` and removes duplicates."""

    def read_tokens(node: YamlNode) -> tuple[T, ...]:
        values = (
            item_parser.read(token) for entry in node.get_items() for token in entry.split_tokens()
        )
        return tuple({str(value): value for value in values}.values())

    return ValueParser(read_tokens, make_item_or_list_schema(item_parser.schema))


def make_mapping_parser[T](
    key_parser: ValueParser[str], value_parser: ValueParser[T]
) -> ValueParser[dict[str, T]]:
    return ValueParser(
        lambda node: {
            key_parser.read(name): value_parser.read(entry) for name, entry in node.get_entries()
        },
        {"type": "object", "additionalProperties": value_parser.schema},
    )


def normalize_key_name(key: YamlNode) -> str:
    return re.sub(r"[- ]", "_", key.get_text().strip().lower())


def read_keys(node: YamlNode, keys: Mapping[str, Key]) -> dict[str, Any]:
    """Return the parsed values of the mapping `node` by key name.

    Keys that start with `x-` or `.` contain YAML anchors and are skipped.
    """
    key_nodes: dict[str, YamlNode] = {}
    values = {}
    for key, value in node.get_entries():
        name = normalize_key_name(key)
        if name.startswith(("x_", ".")):
            continue
        if name not in keys:
            location = f" in `{node.label}`" if node.label else ""
            raise key.make_error(
                f"unknown key {key.get_text()!r}{location}", suggest_choice(name, keys)
            )
        if name in key_nodes:
            raise key.make_duplicate_error(key_nodes[name])
        key_nodes[name] = key
        if keys[name].required and not value.get_items():
            raise key.make_error(
                f"`{value.label}` is empty", f"set a value: {keys[name].description}"
            )
        if not value.is_null:
            values[name] = keys[name].parser.read(value)
    for name, spec in keys.items():
        if spec.required and name not in values:
            raise node.make_error(
                f"`{node.label or node.file.name}` is missing the key `{name}`",
                f"add `{name}:` ({spec.description.rstrip('.')})",
            )
    return values


def make_object_schema(keys: Mapping[str, Key]) -> Schema:
    return {
        "type": "object",
        "properties": {
            name: {"description": key.description, **key.parser.schema}
            for name, key in keys.items()
        },
        "required": [name for name, key in keys.items() if key.required],
        "patternProperties": {r"^(x-|\.)": {}},
        "additionalProperties": False,
    }


def make_record_parser[T](constructor: Callable[..., T], **keys: Key) -> ValueParser[T]:
    return ValueParser(lambda node: constructor(**read_keys(node, keys)), make_object_schema(keys))
