"""Package analyses by sha256, in the user cache or published, and upgrades of older entries."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
lazy from compression import zstd

from cudagate.binary.records import Binary
from cudagate.cuda.libraries import is_ptxas_name
from cudagate.packages.package_analysis import PackageAnalysis
from cudagate.packages.wheel_variants import get_variant_label
from cudagate.repositories.candidates import SourceAddress, to_url
from cudagate.util import http, progress
from cudagate.util.cache import (
    SHARED_LIST_KEY,
    compress_with_checksum,
    deduplicate_string_lists,
    get_cache_directory,
)
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import write_atomically
from cudagate.util.serialization import build_json_schema, encode_json, from_document, to_document


def correct_unregistered_kernels(analysis: PackageAnalysis) -> PackageAnalysis | None:
    """Update `analysis` to the current rules of binary/device_code/kernel_names.py.

    Return None if the package must be analyzed again.
    """
    binaries = []
    for binary in analysis.inventory.binaries:
        if (corrected_binary := _correct_binary(binary)) is None:
            return None
        binaries.append(corrected_binary)
    return replace(analysis, inventory=replace(analysis.inventory, binaries=tuple(binaries)))


def _correct_binary(binary: Binary) -> Binary | None:
    imports = binary.link_info.cuda_imports if binary.link_info else frozenset()
    has_shared_cudart = "__cudaRegisterFunction" in imports
    fatbins = list(binary.fatbins)
    for index, fatbin in enumerate(fatbins):
        if not (fatbin.unregistered and fatbin.registered):
            continue  # all its kernels are already treated as reachable
        is_mangled = all(name.startswith("_Z") for name in fatbin.unregistered)
        if not is_mangled and not has_shared_cudart:
            fatbins[index] = replace(fatbin, unregistered=None)
        elif not (is_mangled and has_shared_cudart):
            return None  # requires the binary's strings and sections, which are not stored
    return replace(binary, fatbins=tuple(fatbins))


# Increment this when a fix to a parser changes the analysis of the same file.
FORMAT_VERSION = 1
# The format version and schema digest of release 0.1.0. Fields added since have defaults.
_FIRST_RELEASE_FORMAT = (1, "46f500ff5d69c24e")
_MAX_ENTRY_SIZE = 256 << 20  # bytes of uncompressed JSON


@dataclass(frozen=True)
class CachedAnalysis:
    analysis: PackageAnalysis
    origin: str = ""  # URL of the published cache; empty if analyzed locally


class AnalysisCache:
    """Cache of package analyses. A corrupt entry, or one in another format, is a cache miss."""

    def __init__(self, sources: Iterable[str] = (), publish_directory: Path | None = None) -> None:
        self._sources = [to_url(source) for source in sources]
        self._publish_directory = publish_directory
        for url in self._sources:
            if (directory := http.get_local_path(url)) and not directory.is_dir():
                raise UsageError(
                    f"the analysis cache {directory} is not a directory",
                    "set --facts to a directory or URL that --write-facts has populated",
                )

    def get_local(self, sha256: str) -> CachedAnalysis | None:
        """Return the analysis from the user cache, or None."""
        analysis = _read_entry(_get_local_path(sha256), sha256) if _is_sha256(sha256) else None
        return CachedAnalysis(analysis) if analysis else None

    def fetch_published(self, sha256: str) -> CachedAnalysis | None:
        """Return the analysis from the first published cache that has it, or None.

        Raises HttpError if a cache times out, fails or requires authentication.
        """
        for url in self._sources if _is_sha256(sha256) else ():
            if analysis := _fetch_analysis(url, sha256):
                return CachedAnalysis(analysis, SourceAddress.from_location(url).text)
        return None

    def save_local(self, analysis: PackageAnalysis) -> None:
        with suppress(OSError):  # a full or read-only cache is not an error
            write_atomically(
                _get_local_path(analysis.inventory.sha256), serialize_analysis(analysis)
            )

    def publish_analysis(self, cached_analysis: CachedAnalysis) -> None:
        """Write `cached_analysis` to the publish directory, if one is set.

        An analysis from another published cache is skipped, since its `origin` would be lost.
        """
        if self._publish_directory is None or cached_analysis.origin:
            return
        sha256 = cached_analysis.analysis.inventory.sha256
        entry_path = self._publish_directory / get_entry_name(sha256)
        if not cached_analysis.analysis.is_complete and _read_entry(entry_path, sha256):
            return
        try:
            write_atomically(entry_path, serialize_analysis(cached_analysis.analysis))
        except OSError as error:
            raise CannotCheckError(
                f"cannot write {entry_path}: {error.strerror}",
                "set --write-facts to another directory",
            ) from None


def get_entry_name(sha256: str) -> str:
    return f"{sha256}.json.zst"


def serialize_analysis(analysis: PackageAnalysis) -> bytes:
    shared_lists: dict[tuple[str, ...], int] = {}
    body = deduplicate_string_lists(to_document(analysis), shared_lists)
    document = {
        "schema": FORMAT_VERSION,
        "shape": compute_schema_digest(PackageAnalysis),
        "facts": body,
        "lists": list(shared_lists),
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    return compress_with_checksum(text)


def deserialize_analysis(data: bytes, sha256: str) -> PackageAnalysis | None:
    shared_lists: dict[Any, list[Any]] = defaultdict(list)  # filled after parsing
    try:
        if not 0 < (zstd.get_frame_info(data).decompressed_size or 0) <= _MAX_ENTRY_SIZE:
            return None
        first_frame = data[: zstd.get_frame_size(data)]  # only this frame's size was checked
        document = json.loads(
            zstd.decompress(first_frame),
            object_hook=lambda node: (
                shared_lists[node[SHARED_LIST_KEY]] if SHARED_LIST_KEY in node else node
            ),
        )
        stored_format = document["schema"], document["shape"]
        current_format = FORMAT_VERSION, compute_schema_digest(PackageAnalysis)
        if stored_format not in (current_format, _FIRST_RELEASE_FORMAT):
            return None
        for index, shared_list in shared_lists.items():
            shared_list += document["lists"][index]
        analysis = from_document(document["facts"], PackageAnalysis)
    except zstd.ZstdError, ValueError, LookupError, TypeError, RecursionError, MemoryError:
        return None
    if not _is_valid_analysis(analysis, sha256):
        return None
    if stored_format == _FIRST_RELEASE_FORMAT:
        return None if _is_incomplete(analysis) else correct_unregistered_kernels(analysis)
    return analysis


def _is_incomplete(analysis: PackageAnalysis) -> bool:
    """Return whether `analysis` lacks the release of a ptxas or a driver, or fatbin entries."""
    if get_variant_label(analysis.inventory.file):
        return True  # it also lacks variant.json
    binaries = analysis.inventory.binaries
    return any(
        is_ptxas_name(binary.name) or (binary.host and binary.host.driver) for binary in binaries
    ) or any(
        fatbin.unknown_kinds
        for binary in binaries
        for fatbin in binary.fatbins + binary.relocatable + binary.embedded
    )


def _is_valid_analysis(analysis: PackageAnalysis, sha256: str) -> bool:
    inventory = analysis.inventory
    link_infos = (binary.link_info for binary in inventory.binaries if binary.link_info)
    return (
        inventory.sha256 == sha256
        and bool(inventory.name and inventory.kernels_read)
        and all(tag.count("-") == 2 for tag in (inventory.wheel.tags if inventory.wheel else ()))
        and all(binary.path in inventory.members for binary in inventory.binaries)
        and not any(len(link_info.exports.hashes) % 8 for link_info in link_infos)
    )


def _fetch_analysis(url: str, sha256: str) -> PackageAnalysis | None:
    """Fetch an analysis from the published cache at `url`.

    The local copy is keyed by `url`, so it is used only while that cache is configured.
    """
    source_digest = hashlib.sha256(SourceAddress.from_location(url).text.encode()).hexdigest()[:16]
    cache_path = (
        get_cache_directory("published-facts") / f"{source_digest}-{get_entry_name(sha256)}"
    )
    if analysis := _read_entry(cache_path, sha256):
        return analysis
    try:
        data = http.fetch_document(f"{url}/{get_entry_name(sha256)}").content
    except http.HttpError as error:
        if error.may_be_missing:
            return None
        raise
    if not (analysis := deserialize_analysis(data, sha256)):
        progress.log(
            f"{SourceAddress.from_location(url)}/{get_entry_name(sha256)} is corrupt or has "
            "another format, so the package is read instead"
        )
    elif analysis.is_complete and not http.get_local_path(url):
        with suppress(OSError):
            write_atomically(cache_path, data)
    return analysis


def _read_entry(path: Path, sha256: str) -> PackageAnalysis | None:
    try:
        return deserialize_analysis(path.read_bytes(), sha256)
    except OSError:
        return None


def _get_local_path(sha256: str) -> Path:
    return get_cache_directory("facts") / get_entry_name(sha256)


def _is_sha256(text: str) -> bool:
    """Validate a hash from an untrusted index before it is used as a file name."""
    return bool(re.fullmatch(r"[0-9a-f]{64}", text))


@cache
def compute_schema_digest(record_type: type) -> str:
    """Hash the JSON keys and types of `record_type`, so that a new field needs no FORMAT_VERSION.

    Class names, docstrings, defaults and the order of fields do not affect the digest.
    """
    schema = build_json_schema(record_type)

    def normalize_schema(node: Any, ancestors: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [normalize_schema(item, ancestors) for item in node]
        if not isinstance(node, dict):
            return node
        if name := node.get("$ref", "").removeprefix("#/$defs/"):
            if name in ancestors:  # a recursive type
                return ancestors.index(name)
            return normalize_schema(schema["$defs"][name], (*ancestors, name))
        return {
            keyword: (
                {key: normalize_schema(value[key], ancestors) for key in sorted(value)}
                if keyword == "properties"
                else normalize_schema(value, ancestors)
            )
            for keyword, value in sorted(node.items())
            if keyword not in ("title", "description", "default", "required")
        }

    return hashlib.sha256(encode_json(normalize_schema(schema, ()))).hexdigest()[:16]
