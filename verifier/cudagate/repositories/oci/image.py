"""Selects one image at a location, and streams its verified layers."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cudagate.binary.source import FormatError, LimitError, check_limit
from cudagate.repositories.oci.documents import (
    Blob,
    Descriptor,
    ImageConfig,
    ImageManifest,
    ImagePlatform,
    ProcessConfig,
    SavedImage,
    join_document,
    parse_document,
    validate_digest,
    verify_chunks,
)
from cudagate.repositories.oci.layout import Layout, decompress_chunks, open_layout
from cudagate.repositories.oci.registry import Reference, Registry
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.text import format_list

MAX_LAYER_COUNT = 500  # the limit of overlayfs
_MAX_INDEX_DEPTH = 4
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_PATH_SYNTAX = re.compile(r"[./~].*|[^:]*\.(tar|tgz|tar\.\w+|sif)(:.*)?")
_MEMBER_DIGEST = re.compile(r"(?:blobs/sha256/|sha256:)?([0-9a-f]{64})(?:\.json|\.tar\.gz)?")
_INDEX, _SAVED_MANIFEST = Blob("index.json"), Blob("manifest.json")

type BlobStore = Layout | Registry


@dataclass(frozen=True)
class Layer:
    blob: Blob
    diff_id: str  # the digest of the uncompressed tar data


@dataclass(frozen=True, kw_only=True)
class ContainerImage:
    store: BlobStore
    image_id: str  # the digest of the config
    platform: ImagePlatform
    process: ProcessConfig
    layers: tuple[Layer, ...]

    def stream_layer(
        self, layer: Layer, consume_chunks: Callable[[Iterator[bytes]], object]
    ) -> None:
        """Pass the tar data of `layer` to `consume_chunks`, and then verify both of its digests."""

        def consume_blob(stored_chunks: Iterator[bytes]) -> None:
            subject = f"the layer {layer.blob}"
            if layer.blob.digest != layer.diff_id:
                stored_chunks = verify_chunks(
                    stored_chunks, subject, layer.blob.digest, layer.blob.size
                )
            chunks = verify_chunks(decompress_chunks(stored_chunks), subject, layer.diff_id)
            consume_chunks(chunks)
            deque(chunks, 0)
            deque(stored_chunks, 0)

        self.store.stream_blob(layer.blob, consume_blob)


@contextmanager
def open_image(location: str, platform: ImagePlatform | None) -> Iterator[ContainerImage]:
    """Open PATH, PATH:NAME, `-` or a registry reference. Errors in the block name `location`."""
    local_image = _find_local_image(location)
    reference = None if local_image else Reference.parse(location)
    try:
        if local_image:
            with open_layout(local_image[0]) as layout:
                yield _select_local_image(layout, local_image[1], platform)
        elif reference:
            registry = Registry(reference)
            yield _select_image(registry, registry.read_root_manifest(), platform)
    except FormatError as error:
        raise CannotCheckError(f"{location}: {error}", "save or push the image again") from None
    except LimitError as error:
        raise CannotCheckError(
            f"{location}: {error.cause}", "unpack the image, and pass its root to --prefix"
        ) from None
    except OSError as error:
        raise CannotCheckError(
            f"{error.filename or location}: {error.strerror or error}",
            "check the path, and the free space in TMPDIR and in the cache",
        ) from None


def _find_local_image(location: str) -> tuple[Path | None, str] | None:
    """Return the path, which is None for standard input, and the name of an image in it."""
    if location == "-":
        return None, ""
    if not location or "\0" in location:
        raise UsageError(f"--image {location!r} is not a path or a reference", "name an image")
    separators = [match.start() for match in re.finditer(":", location)]
    for end in (len(location), *separators):
        path = location[:end]
        is_archive = os.path.exists(path) and not os.path.isdir(path)
        if is_archive or (path and os.path.isfile(os.path.join(path, _INDEX.path))):
            return Path(path), location[end + 1 :]
    if os.path.isdir(location):
        raise CannotCheckError(
            f"{location} is not an OCI layout: it has no {_INDEX.path}",
            "pass an unpacked image's root to --prefix, or write a registry reference as "
            f"docker://{location}",
        )
    if _PATH_SYNTAX.fullmatch(location):
        raise CannotCheckError(f"{location} does not exist", "check the path")
    return None


def _select_local_image(
    layout: Layout, name: str, platform: ImagePlatform | None
) -> ContainerImage:
    if layout.has_blob(_INDEX):
        index = parse_document(layout.read_manifest(_INDEX), ImageManifest, _INDEX.path)
        if descriptors := index.manifests:
            names = [_get_names(descriptor) for descriptor in descriptors]
            descriptors = _filter_by_name(descriptors, names, name)
            return _select_from_index(layout, descriptors, platform, 0)
    if not layout.has_blob(_SAVED_MANIFEST):
        raise CannotCheckError(
            "the file or directory lists no image in index.json or manifest.json",
            "write it with `docker save`; the output of `docker export` has no config",
        )
    entries = parse_document(
        layout.read_manifest(_SAVED_MANIFEST), list[SavedImage], "manifest.json"
    )
    entries = _filter_by_name(entries, [entry.repo_tags or [] for entry in entries], name)
    if len(entries) != 1:
        raise FormatError(f"manifest.json lists {len(entries)} untagged images, expected 1")
    config, *layers = map(_to_member_blob, (entries[0].config, *(entries[0].layers or ())))
    return _read_image(layout, config, layers, platform)


def _to_member_blob(path: str) -> Blob:
    match = _MEMBER_DIGEST.fullmatch(path)
    return Blob(path, match and f"sha256:{match[1]}")


def _get_names(descriptor: Descriptor) -> list[str]:
    return list(filter(None, map((descriptor.annotations or {}).get, _NAME_ANNOTATIONS)))


def _filter_by_name[T](entries: Sequence[T], names: Sequence[Sequence[str]], name: str) -> list[T]:
    """Return the `entries` of the image `name`, which may be empty if only one image is named."""
    spellings = {name, f"{name}:latest"}
    matches = [
        (entry, entry_names)
        for entry, entry_names in zip(entries, names, strict=True)
        if not name
        or not spellings.isdisjoint(map(_shorten_name, entry_names))
        or name in entry_names
    ]
    choices = format_list(dict.fromkeys(entry[0] for entry in names if entry), 10) or "no names"
    if name and not matches:
        raise UsageError(f"there is no image {name!r}", f"use one of: {choices}")
    named_matches = [(entry, entry_names) for entry, entry_names in matches if entry_names]
    has_one_digest = len({getattr(entry, "digest", id(entry)) for entry, _ in named_matches}) < 2
    if not has_one_digest and len({entry_names[0] for _, entry_names in named_matches}) > 1:
        raise UsageError("there are several images", f"pass PATH:NAME, with one of: {choices}")
    return [entry for entry, _ in named_matches or matches]


def _shorten_name(name: str) -> str:
    return re.sub(r"^(docker\.io/(library/)?|localhost/)", "", name)


def _select_image(
    store: BlobStore, content: bytes, platform: ImagePlatform | None, depth: int = 0
) -> ContainerImage:
    manifest = parse_document(content, ImageManifest, "the manifest")
    if manifest.manifests:
        return _select_from_index(store, manifest.manifests, platform, depth + 1)
    if not manifest.config:
        raise FormatError(
            f"the manifest has schemaVersion {manifest.schema_version} and no config, expected an "
            "image of schemaVersion 2"
        )
    layers = [Blob.from_descriptor(layer) for layer in manifest.layers or ()]
    return _read_image(store, Blob.from_descriptor(manifest.config), layers, platform)


def _select_from_index(
    store: BlobStore, descriptors: Sequence[Descriptor], platform: ImagePlatform | None, depth: int
) -> ContainerImage:
    check_limit(depth, _MAX_INDEX_DEPTH, "the nesting of indexes", "levels")
    # `docker save` keeps the index, and only the platforms that were pulled.
    candidates = {
        descriptor.digest: descriptor
        for descriptor in descriptors
        if descriptor.platform != ImagePlatform("unknown", "unknown")  # an attestation
        and store.has_blob(Blob.from_descriptor(descriptor))
    }.values()
    expected_platform = platform or ImagePlatform.get_default()
    matches = [entry for entry in candidates if entry.platform == expected_platform]
    if not matches and len(candidates) == 1:
        matches = list(candidates)
    if not matches:
        if not candidates:
            raise FormatError("the index refers to no manifest that is present")
        platforms = dict.fromkeys(str(entry.platform or "unspecified") for entry in candidates)
        raise UsageError(
            f"the index has no image for {expected_platform}",
            f"pass --platform with one of: {format_list(platforms)}",
        )
    return _select_image(
        store, store.read_manifest(Blob.from_descriptor(matches[0])), platform, depth
    )


def _read_image(
    store: BlobStore, config_blob: Blob, layers: Sequence[Blob], platform: ImagePlatform | None
) -> ContainerImage:
    check_limit(len(layers), MAX_LAYER_COUNT, "the number of layers", "layers")
    content = store.stream_blob(
        config_blob,
        lambda chunks: join_document(
            verify_chunks(chunks, "the config", config_blob.digest, config_blob.size)
        ),
    )
    config = parse_document(content, ImageConfig, "the image config")
    actual_platform = ImagePlatform(config.os, config.architecture)
    if config.os != "linux":
        raise CannotCheckError(f"the image is for {actual_platform}", "check a Linux image")
    if platform and platform != actual_platform:
        raise UsageError(f"the image is for {actual_platform}, not {platform}", "omit --platform")
    diff_ids = config.rootfs.diff_ids or []
    if len(diff_ids) != len(layers):
        raise FormatError(
            f"the config lists {len(diff_ids)} layers, and the manifest {len(layers)}"
        )
    if missing_blob := next((blob for blob in layers if not store.has_blob(blob)), None):
        raise FormatError(f"the layer {missing_blob} is missing")
    return ContainerImage(
        store=store,
        image_id=f"sha256:{hashlib.sha256(content).hexdigest()}",
        platform=actual_platform,
        process=config.config or ProcessConfig(),
        layers=tuple(map(Layer, layers, map(validate_digest, diff_ids), strict=True)),
    )
