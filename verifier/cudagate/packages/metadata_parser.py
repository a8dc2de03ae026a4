"""Parse the metadata of wheels and conda packages."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

lazy from packaging.tags import Tag, parse_tag
lazy from packaging.utils import InvalidWheelFilename, canonicalize_name

from cudagate.binary.source import FormatError
from cudagate.packages.metadata import (
    CondaMetadata,
    DeclaredVariant,
    Manifest,
    WheelMetadata,
    get_conda_manifest_path,
    is_manifest_path,
    parse_manifest,
)
from cudagate.packages.wheel_variants import (
    VariantMetadata,
    parse_wheel_name,
    resolve_variant_markers,
)

CONDA_INDEX = "info/index.json"
_CONDA_BUILD_RECIPE = "info/recipe/meta.yaml"
_RATTLER_RECIPE = "info/recipe/rendered_recipe.yaml"
_WHEEL_FILE = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL)")
_VARIANT_FILE = re.compile(r"[^/]+\.dist-info/variant\.json")
_HEADER = re.compile(r"(?:From |([!-9;-~]*):|[ \t])(.*+(?:\n[ \t].*+)*+)\n?")
_MAX_TAG_DOTS = 45  # a compressed tag expands to the product of its parts

MemberContents = Mapping[str, bytes]


def is_metadata(path: str) -> bool:
    return (
        path in (CONDA_INDEX, _CONDA_BUILD_RECIPE, _RATTLER_RECIPE)
        or bool(_WHEEL_FILE.fullmatch(path))
        or bool(_VARIANT_FILE.fullmatch(path))
        or is_manifest_path(path)
    )


def parse_conda_metadata(contents: MemberContents) -> CondaMetadata:
    if CONDA_INDEX not in contents:
        raise FormatError(f"the file is not a conda package: it has no {CONDA_INDEX}")
    try:
        index = json.loads(contents[CONDA_INDEX])
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{CONDA_INDEX} is not JSON: {error}") from None
    if not isinstance(index, dict) or not index.get("name") or not index.get("version"):
        raise FormatError(f"{CONDA_INDEX} has no name or no version")
    timestamp = _get_field(index, "timestamp", int | float, 0)
    if not 0 < timestamp < 1e15:
        timestamp = 0
    return CondaMetadata(
        name=_get_field(index, "name", str, ""),
        version=_get_field(index, "version", str, ""),
        build=_get_field(index, "build", str, ""),
        build_number=_get_field(index, "build_number", int, 0),
        subdir=_get_field(index, "subdir", str, ""),
        depends=_get_specs(index, "depends"),
        constrains=_get_specs(index, "constrains"),
        timestamp=int(timestamp if timestamp > 1e11 else timestamp * 1000) or None,  # or seconds
        noarch=_parse_noarch(index.get("noarch")),
        host_packages=_parse_host_packages(contents),
    )


def _get_field(index: Mapping[str, Any], key: str, expected_type: Any, default: Any) -> Any:
    value = index.get(key)
    if value is not None and not isinstance(value, expected_type):
        raise FormatError(f"{key!r} in {CONDA_INDEX} has the wrong type")
    return default if value is None else value


def _get_specs(index: Mapping[str, Any], key: str) -> tuple[str, ...]:
    specs = tuple(_get_field(index, key, list, ()))
    if not all(isinstance(spec, str) and spec.strip() for spec in specs):
        raise FormatError(f"{key!r} in {CONDA_INDEX} contains a value that is not a package spec")
    return specs


def _parse_noarch(value: object) -> str | None:
    return (value if isinstance(value, str) else "generic") if value else None


def _parse_host_packages(contents: MemberContents) -> tuple[str, ...]:
    """Parse the recipe's host packages by indentation, because a YAML parser takes seconds."""
    if _RATTLER_RECIPE in contents:
        block = _get_yaml_block(
            _get_yaml_block(_decode_lines(contents[_RATTLER_RECIPE]), "finalized_dependencies:"),
            "  host:",
        )
        files = (re.fullmatch(r" *(?:- )?fn: (\S+)\.(?:conda|tar\.bz2)", line) for line in block)
        return tuple(" ".join(file[1].rsplit("-", 2)) for file in files if file)
    block = _get_yaml_block(
        _get_yaml_block(_decode_lines(contents.get(_CONDA_BUILD_RECIPE, b"")), "requirements:"),
        "  host:",
    )
    pins = (re.fullmatch(r" *- (\S+ [0-9][\w.+!]* [\w.+]+)", line) for line in block)
    return tuple(pin[1] for pin in pins if pin)


def _decode_lines(text: bytes) -> list[str]:
    return text.decode(errors="replace").splitlines()


def _get_yaml_block(lines: list[str], key: str) -> list[str]:
    """Return the lines nested under `key`. conda-build indents by two or four spaces."""
    for key_line in (key, " " * (len(key) - len(key.lstrip())) + key):
        if key_line in lines:
            indent = key_line.removesuffix(key_line.lstrip())
            following_lines = lines[lines.index(key_line) + 1 :]
            child_prefixes = (indent + " ", indent + "- ")
            end_indexes = (
                index
                for index, line in enumerate(following_lines)
                if line and not line.startswith(child_prefixes)
            )
            return following_lines[: next(end_indexes, len(following_lines))]
    return []


def find_dist_info_directories(contents: MemberContents) -> list[str]:
    return sorted({path.partition("/")[0] for path in contents if _WHEEL_FILE.fullmatch(path)})


def parse_wheel_metadata(contents: MemberContents, file_name: str) -> WheelMetadata:
    """Parse a wheel's metadata. The tags come from `file_name` if it is a valid wheel name."""
    directories = find_dist_info_directories(contents)
    if not directories:
        raise FormatError("the file is not a wheel: it has no .dist-info/METADATA")
    project = canonicalize_name(file_name.partition("-")[0])
    matching_directories = [
        dist_info
        for dist_info in directories
        if canonicalize_name(dist_info.partition("-")[0]) == project
    ]
    directory = (matching_directories or directories)[0]
    name, _, version = directory.removesuffix(".dist-info").partition("-")
    metadata_headers = _parse_headers(contents.get(f"{directory}/METADATA", b""))
    wheel_headers = _parse_headers(contents.get(f"{directory}/WHEEL", b""))
    try:
        _, _, build_tag, file_name_tags = parse_wheel_name(file_name)
        tags = _sort_tags(file_name_tags, file_name)
    except InvalidWheelFilename:
        build_tag, tags = (
            (),
            tuple(tag for text in wheel_headers.get("tag", ()) for tag in _expand_tag(text)),
        )
    variant = _parse_variant(contents.get(f"{directory}/variant.json"))
    label, properties = (variant.label, variant.properties) if variant else ("", {})
    return WheelMetadata(
        name=metadata_headers.get("name", [name])[0],
        version=metadata_headers.get("version", [version])[0],
        tags=tags,
        build="".join(map(str, build_tag)) or wheel_headers.get("build", [""])[0],
        requires_dist=tuple(
            resolve_variant_markers(text, label, properties) if "variant_" in text else text
            for text in metadata_headers.get("requires-dist", ())
        ),
        requires_python=next(iter(metadata_headers.get("requires-python", ())), None),
        variant=variant,
    )


def _parse_variant(content: bytes | None) -> DeclaredVariant | None:
    if content is None:
        return None
    try:
        variants = VariantMetadata.from_document(json.loads(content)).variants
    except (ValueError, RecursionError) as error:
        return DeclaredVariant(error=str(error)[:300])
    if len(variants) != 1:
        return DeclaredVariant(error=f"it describes {len(variants)} variants, expected 1")
    ((label, properties),) = variants.items()
    return DeclaredVariant(
        label,
        {
            namespace: {feature: tuple(values) for feature, values in features.items()}
            for namespace, features in properties.items()
        },
    )


def _expand_tag(text: str) -> tuple[str, ...]:
    """Expand the compressed tag `text`: py2.py3-none-any expands to two tags."""
    try:
        return _sort_tags(parse_tag(text), text) if text.count(".") <= _MAX_TAG_DOTS else ()
    except ValueError:
        return ()


def _sort_tags(tags: Iterable[Tag], text: str) -> tuple[str, ...]:
    """Sort `tags`, which packaging returns as a set, by their position in `text`."""
    find_index = text.lower().rfind
    sorted_tags = sorted(
        tags,
        key=lambda tag: (
            find_index(tag.interpreter),
            find_index(tag.abi),
            find_index(tag.platform),
            str(tag),
        ),
    )
    return tuple(map(str, sorted_tags))


def _parse_headers(text: bytes) -> dict[str, list[str]]:
    """Parse headers like packaging.metadata, whose import would slow a small `verify` by 5%."""
    decoded_text, offset = re.sub(r"\r\n?", "\n", text.decode(errors="replace")), 0
    headers: dict[str, list[str]] = {}
    while header := _HEADER.match(decoded_text, offset):
        if header[1]:
            headers.setdefault(header[1].lower(), []).append(" ".join(header[2].split()))
        offset = header.end()
    return headers


def read_package_manifest(contents: MemberContents, conda: CondaMetadata | None) -> Manifest | None:
    """Return the package's manifest. Raise if it is corrupt, to avoid using a weaker target."""
    if conda:
        paths = [get_conda_manifest_path(conda.name)]
    else:
        paths = [path for path in contents if is_manifest_path(path) and ".dist-info/" in path]
    for path in sorted(paths):
        if path in contents:
            try:
                return parse_manifest(contents[path])
            except ValueError as error:
                raise FormatError(f"the manifest {path} cannot be read: {error}") from None
    return None
