"""Selects from a store the PTX and the twins that belong to a package or a binary."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cudagate.binary.elf.link_digest import compute_link_digest
from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.records import Binary, Fatbin, ImageKind
from cudagate.binary.source import FormatError
from cudagate.builder.capture.store import CaptureStore
from cudagate.packages.device_code import (
    CapturedBinary,
    CubinSource,
    SavedPtx,
    SavedPtxIndex,
    hash_content,
    iter_package_binaries,
)


def collect_saved_ptx(artifact: Path, store: CaptureStore) -> SavedPtx:
    """Return what to save for an `artifact` that was built with a `store` of its own."""
    index = build_index(iter_package_binaries(artifact), store, omit_modified=True)
    return load_members(index, store)


def load_members(index: SavedPtxIndex, store: CaptureStore) -> SavedPtx:
    return SavedPtx(index, {name: store.read_member(name) for name in index.members})


def build_index(
    binaries: Iterable[tuple[Binary, Path]], store: CaptureStore, *, omit_modified: bool = False
) -> SavedPtxIndex:
    """Return the index for `binaries`, each of which comes with a file that has its content.

    With `omit_modified`, a cubin that has the kernels of a recorded one but different code is not
    listed: it was modified after assembly, so its tests will fail.
    """
    cubins: dict[str, CubinSource | None] = {}
    other_fatbins, captured_binaries = set(), []
    for binary, path in binaries:
        sources: dict[str, CubinSource | None] = {}
        missing_count = 0
        with path.open("rb") as file:
            for fatbin in binary.fatbins + binary.embedded:
                file.seek(fatbin.offset)
                content = file.read(fatbin.size)
                if any(map(store.has_signature, fatbin.cubins)):
                    fatbin_sources, count = _find_sources(fatbin, content, store, omit_modified)
                    sources |= fatbin_sources
                    missing_count += count
                else:
                    other_fatbins.add(hash_content(content))
                    missing_count += sum(bool(image.kernels) for image in fatbin.cubins)
        link_digest = compute_link_digest(path)
        twin = store.find_twin(link_digest) if link_digest else None
        if twin or binary.has_device_code:
            cubin_count = sum(map(bool, sources.values()))
            captured_binaries.append(
                CapturedBinary(binary.name, link_digest, cubin_count, missing_count, twin)
            )
        cubins |= sources
    version = next((source.ptxas for source in cubins.values() if source), None)
    return SavedPtxIndex(
        ptxas=version,
        cubins={
            digest: replace(source, ptxas=None) if source and source.ptxas == version else source
            for digest, source in cubins.items()
        },
        other_fatbins=tuple(sorted(other_fatbins)),
        binaries=tuple(captured_binaries),
    )


def _find_sources(
    fatbin: Fatbin, content: bytes, store: CaptureStore, omit_modified: bool
) -> tuple[dict[str, CubinSource | None], int]:
    """Return the source of each cubin by its hash, and how many cubins with kernels have none."""
    try:
        payloads = extract_images(fatbin, content, (ImageKind.CUBIN,))
    except FormatError:
        return {}, len(fatbin.cubins)  # `verify` reports the corruption
    sources: dict[str, CubinSource | None] = {}
    missing_count = 0
    for image, cubin in zip(fatbin.images, payloads, strict=True):
        if image.kind is not ImageKind.CUBIN:
            continue
        source = store.find_cubin(image, cubin)
        # Kernels with an empty body identify nothing, because CUB adds one to every cubin.
        has_own_kernels = bool((image.kernels or frozenset()) - image.hollow_kernels)
        is_modified = not source and has_own_kernels and store.has_signature(image)
        source = source if source and source.members else None  # -dlto links have no PTX
        missing_count += not source and bool(image.kernels)
        if not (is_modified and omit_modified):
            sources[hash_content(cubin)] = source
    return sources, missing_count
