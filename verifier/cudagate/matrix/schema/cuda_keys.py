"""Parsers for CUDA versions and archs, and the keys of the `cudnn_archives` list."""

import posixpath
import re
from collections.abc import Callable, Hashable

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from cudagate.cuda.arch import Arch, ArchList, parse_arch_list
from cudagate.cuda.cudnn import NEWEST_KNOWN_CUDNN, get_cudnn_cuda_versions
from cudagate.cuda.toolkits import (
    NEWEST_ON_CONDA_FORGE,
    TOOLKITS,
    find_or_extrapolate_toolkit,
    find_toolkit,
)
from cudagate.cuda.version import Version
from cudagate.matrix.model import NO_CUDA, CudnnArchive, PerArch, PerCuda
from cudagate.matrix.schema.document import YamlNode
from cudagate.matrix.schema.value_parsers import (
    LINE,
    SCALAR_SCHEMA,
    Key,
    ValueParser,
    make_item_or_list_schema,
    make_list_parser,
    make_object_schema,
    make_regex_parser,
    make_scalar_parser,
    parse_with_location,
    read_keys,
)
from cudagate.packages.compatibility import FIRST_FREE_THREADED, to_free_threaded
from cudagate.util.errors import UsageError
from cudagate.util.text import format_list

_WILDCARD = re.compile(r"\.[x*]$", re.IGNORECASE)
_OLDEST_PYTHON_3 = Version.from_parts(3, 5)


def _parse_version(text: str) -> Version:
    """Parse a full or partial version. 7, 7.x and 7.* are equivalent."""
    try:
        return Version.parse(_WILDCARD.sub("", text))
    except ValueError:
        raise UsageError(f"{text!r} is not a version", "write numbers and dots: 10.2") from None


def _parse_cuda_version(text: str) -> Version:
    version = _parse_version(text)
    same_major_versions = [row.version for row in TOOLKITS if row.version.major == version.major]
    if len(version.parts) == 1 and same_major_versions:
        if _WILDCARD.search(text) or len(same_major_versions) == 1:
            return max(
                (
                    candidate
                    for candidate in same_major_versions
                    if candidate <= NEWEST_ON_CONDA_FORGE
                ),
                default=same_major_versions[0],
            )
        raise UsageError(
            f"CUDA {text} could be {format_list(same_major_versions)}",
            f"use one of those versions, or {text}.x for the newest on conda-forge",
        )
    if not find_or_extrapolate_toolkit(version):
        expanded_version = Version.from_compact(version.major)
        known_versions = (
            format_list(same_major_versions) or f"{TOOLKITS[0].version} to {TOOLKITS[-1].version}"
        )
        fix = (
            f"did you mean {expanded_version}?"
            if find_toolkit(expanded_version)
            else f"the known versions are {known_versions}"
        )
        raise UsageError(f"unknown CUDA version {text}", fix)
    return version


def _allow_cpu(parse_version: Callable[[str], Version]) -> ValueParser[Version]:
    return make_scalar_parser(
        lambda text: NO_CUDA if text.lower() == NO_CUDA.text else parse_version(text)
    )


def _parse_cudnn_version(text: str) -> Version:
    version = _parse_version(text)
    if not get_cudnn_cuda_versions(version):
        raise UsageError(
            f"unknown cuDNN version {text}",
            f"write a release from 5.0 to {NEWEST_KNOWN_CUDNN}, such as 7.6, or a major such as 7",
        )
    return version


def _allow_free_threaded(parse_version: Callable[[str], Version]) -> ValueParser[Version]:
    def parse_python(text: str) -> Version:
        if not re.fullmatch(r"[0-9.]+[tT]", text):
            return parse_version(text)
        if (version := parse_version(text[:-1])) < FIRST_FREE_THREADED:
            raise UsageError(
                f"Python {text} does not exist", f"write {FIRST_FREE_THREADED}t or later"
            )
        return to_free_threaded(version)

    return make_scalar_parser(parse_python)


def _parse_python_version(text: str) -> Version:
    version = _parse_version(text)
    is_python_3 = version.major == 3 and version >= _OLDEST_PYTHON_3
    if not is_python_3 and version.release != Version.from_parts(2, 7):
        is_truncated_310 = version.major == 3 and version.minor == 1
        fix = (
            "did you mean 3.10?"
            if is_truncated_310
            else f"write 2.7, or {_OLDEST_PYTHON_3} or later"
        )
        raise UsageError(f"Python {text} is not supported", fix)
    return version


def _read_arch_list(node: YamlNode) -> ArchList:
    for item in node.get_items():  # parse each item first, so that errors have the right line
        if not re.match(r"-|arch=", item.get_text()):  # half of an nvcc flag cannot be parsed alone
            parse_with_location(item, parse_arch_list, item.get_text())
    return parse_with_location(
        node, parse_arch_list, ",".join(item.get_text() for item in node.get_items())
    )


VERSION = make_scalar_parser(_parse_version)
CUDA = make_scalar_parser(_parse_cuda_version)
CUDA_OR_CPU = _allow_cpu(_parse_cuda_version)
VERSION_OR_CPU = _allow_cpu(_parse_version)
CUDNN = make_scalar_parser(_parse_cudnn_version)
PYTHON = _allow_free_threaded(_parse_python_version)
PYTHON_OR_MAJOR = _allow_free_threaded(_parse_version)
ARCH_LIST = ValueParser(_read_arch_list, make_item_or_list_schema(SCALAR_SCHEMA))
GPUS: ValueParser[tuple[Arch, ...]] = ValueParser(
    lambda node: _read_arch_list(node).gpus, ARCH_LIST.schema
)


def _read_mapping_with_default[K, T](
    node: YamlNode,
    parse_key: Callable[[str], K],
    normalize_key: Callable[[K], Hashable],
    value_parser: ValueParser[T],
) -> tuple[T | None, list[tuple[K, T]]]:
    """Return the default value and the other entries of the mapping `node`.

    Keys that are equal under `normalize_key` are duplicates.
    """
    default, entries = None, []
    key_nodes: dict[Hashable, YamlNode] = {}
    for key, entry in node.get_entries():
        is_default = key.get_text().lower() == "default"
        parsed_key = None if is_default else parse_with_location(key, parse_key, key.get_text())
        first_key = key_nodes.setdefault(
            None if parsed_key is None else normalize_key(parsed_key), key
        )
        if first_key is not key:
            raise key.make_duplicate_error(first_key)
        if parsed_key is None:
            default = value_parser.read(entry)
        else:
            entries.append((parsed_key, value_parser.read(entry)))
    return default, entries


def make_per_cuda_parser[T](
    value_parser: ValueParser[T], *, allow_single_value: bool
) -> ValueParser[PerCuda[T]]:
    def read_node(node: YamlNode) -> PerCuda[T]:
        if allow_single_value and not node.is_mapping:
            return PerCuda(value_parser.read(node))
        default, entries = _read_mapping_with_default(
            node, _parse_version, lambda cuda: cuda.parts, value_parser
        )
        return PerCuda(default, tuple(entries))

    mapping_schema = {"type": "object", "additionalProperties": value_parser.schema}
    return ValueParser(
        read_node,
        {"anyOf": [value_parser.schema, mapping_schema]} if allow_single_value else mapping_schema,
    )


def make_per_arch_parser[T](value_parser: ValueParser[T]) -> ValueParser[PerArch[T]]:
    def read_node(node: YamlNode) -> PerArch[T]:
        if not node.is_mapping:
            return PerArch(value_parser.read(node))
        default, entries = _read_mapping_with_default(
            node, parse_arch_list, lambda archs: archs.gpus, value_parser
        )
        # The shorter list takes precedence, so `sm_75` overrides `sm_35..sm_75` in any order.
        entries.sort(key=lambda entry: -len(entry[0].gpus))
        return PerArch(default, {gpu: value for archs, value in entries for gpu in archs.gpus})

    mapping_schema = {"type": "object", "additionalProperties": value_parser.schema}
    return ValueParser(read_node, {"anyOf": [value_parser.schema, mapping_schema]})


def _parse_wheel_name(text: str) -> str:
    try:
        parse_wheel_filename(text)
    except InvalidWheelFilename:
        raise UsageError(
            f"{text!r} is not the file name of a wheel",
            "use a full name, like name-1.0-cp36-cp36m-manylinux1_x86_64.whl, or use `location`",
        ) from None
    return text


_MEMBER_PATH = ValueParser(lambda node: posixpath.normpath(LINE.read(node)))
_KEYS = {
    "cuda": Key(CUDA, "The CUDA version that this cuDNN was built for.", required=True),
    "cudnn": Key(CUDNN, "The cuDNN version, as `cudnn` lists it.", required=True),
    "wheel": Key(make_scalar_parser(_parse_wheel_name), "The file name of a wheel on pip's index."),
    "location": Key(LINE, "Or the URL or path of a .zip, .whl, .conda or tar archive."),
    "sha256": Key(
        make_regex_parser(
            "[0-9a-f]{64}", "a sha256", "write the 64 digits of `sha256sum`", lower=True
        ),
        "The sha256 of the wheel or archive.",
        required=True,
    ),
    "header": Key(_MEMBER_PATH, "The path of cudnn.h inside it.", required=True),
    "library": Key(_MEMBER_PATH, "The path of libcudnn.so.N inside it.", required=True),
}


def _read_archive(node: YamlNode) -> CudnnArchive:
    values = read_keys(node, _KEYS)
    if ("wheel" in values) == ("location" in values):
        raise node.make_error(
            f"an entry of `{node.label}` requires either `wheel` or `location`",
            "set `wheel` for a file on pip's index, or `location` for a URL or a path",
        )
    return CudnnArchive(line=node.line, **values)


CUDNN_ARCHIVES = make_list_parser(ValueParser(_read_archive, make_object_schema(_KEYS)))
