"""Parse a file into a `Binary` in a single pass."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cudagate.binary.cudnn import read_cudnn
from cudagate.binary.device_code import images
from cudagate.binary.device_code.kernel_names import mark_unregistered_kernels
from cudagate.binary.elf import sections as elf_sections
from cudagate.binary.elf.link_info import get_machine_name, read_link_info
from cudagate.binary.fatbin import container
from cudagate.binary.fatbin import sections as fatbin_sections
from cudagate.binary.fatbin.container import FatbinContainer
from cudagate.binary.fatbin.payloads import ImagePool, KernelReader
from cudagate.binary.fatbin.sections import FatbinClassifier, ObjectFile, SectionRange
from cudagate.binary.pe import read_pe_link_info
from cudagate.binary.records import (
    FATBIN_SECTION,
    Binary,
    BinaryFormat,
    DynamicLinkInfo,
    Fatbin,
    ParseError,
)
from cudagate.binary.source import (
    FileSource,
    FormatError,
    LimitError,
    SkippedBytesCallback,
    Source,
    Spool,
    Stream,
    iter_windows,
    read_up_to,
)

HEAD_SIZE = 64  # bytes that `detect_format` needs
_SUFFIXES = {
    "so": BinaryFormat.ELF,
    "o": BinaryFormat.ELF,
    "a": BinaryFormat.ARCHIVE,
    "dll": BinaryFormat.PE,
    "pyd": BinaryFormat.PE,
    "fatbin": BinaryFormat.FATBIN,
    "cubin": BinaryFormat.CUBIN,
    "ptx": BinaryFormat.PTX,
}
_SUFFIX = re.compile(r"\.(?:(so)(?:\.[0-9]+)*|(\w+))\Z")
_OTHER_ACCELERATORS = frozenset({164, 205, 224, 247})  # Hexagon, Intel GPUs, AMD GPUs, BPF


def guess_format_from_name(path: str) -> BinaryFormat | None:
    match = _SUFFIX.search(path)
    return _SUFFIXES.get((match[1] or match[2]).lower()) if match else None


def detect_format(path: str, head: bytes) -> BinaryFormat | None:
    """Detect the format from `head`, or for PTX, which has no signature, from `path`."""
    if head.startswith(elf_sections.MAGIC):
        machine = elf_sections.parse_machine(head)
        if machine in _OTHER_ACCELERATORS:
            return None
        return BinaryFormat.CUBIN if machine == elf_sections.EM_CUDA else BinaryFormat.ELF
    if head.startswith(fatbin_sections.AR_MAGIC):
        return BinaryFormat.ARCHIVE
    if head.startswith(container.MAGIC):
        return BinaryFormat.FATBIN
    if head.startswith(b"MZ") and b"\0" in head:
        return BinaryFormat.PE
    return BinaryFormat.PTX if path.endswith(".ptx") else None


def read_binary(
    path: Path, name: str | None = None, *, kernels: bool = True, device_code: bool = True
) -> Binary | None:
    """Parse `path`, or return None if it is not a binary. Parse errors are stored in `faults`.

    With `device_code=False`, read only the host code's tables and skip the fatbins.
    """
    with path.open("rb") as file:
        source, name = FileSource(file), name or path.name
        kind = detect_format(name, read_up_to(source, 0, HEAD_SIZE))
        if kind is None:
            return None
        if not device_code:
            return _build_binary(name, kind, source, None)
        with ImagePool() as pool:
            return read_source(name, kind, source, KernelReader(pool) if kernels else None)


def read_file_link_info(path: Path) -> DynamicLinkInfo | None:
    """Read only the dynamic linking tables of `path`, so `opened_names` is empty.

    Return None unless `path` is a valid host ELF file. Raise OSError if it cannot be opened.
    """
    with path.open("rb") as file:
        source = FileSource(file)
        if detect_format(path.name, read_up_to(source, 0, HEAD_SIZE)) is not BinaryFormat.ELF:
            return None
        try:
            return read_link_info(elf_sections.Elf(source), path.name, scan_constants=False)
        except FormatError, LimitError:
            return None


def read_source(
    path: str, kind: BinaryFormat, source: Source, kernels: KernelReader | None
) -> Binary:
    stream = Stream(data for _, data in iter_windows(source))
    return _build_binary(
        path, kind, source, _scan_containers(kind, stream, source.size, _discard_bytes, kernels)
    )


def read_stream(
    path: str, kind: BinaryFormat, stream: Stream, size: int, kernels: KernelReader | None
) -> Binary:
    """Parse an archive member, spooling the bytes outside fatbins for random access."""
    with Spool(size) as spool:
        containers = _scan_containers(kind, stream, size, spool.write, kernels)
        for chunk in stream.iter_chunks(size - stream.position):
            spool.write(stream.position - len(chunk), chunk)
        stream.read_to_end()
        return _build_binary(path, kind, spool, containers)


def _discard_bytes(offset: int, data: memoryview) -> None:
    pass


def _scan_containers(
    kind: BinaryFormat,
    stream: Stream,
    size: int,
    on_skipped: SkippedBytesCallback,
    kernel_reader: KernelReader | None,
) -> list[FatbinContainer]:
    if kind in (BinaryFormat.CUBIN, BinaryFormat.PTX):
        return []
    containers = list(
        container.scan_containers(
            stream, size, on_skipped, kernel_reader.on_payload if kernel_reader else None
        )
    )
    if kernel_reader:
        kernel_reader.wait_for_jobs()
    return containers


def _build_binary(
    path: str, kind: BinaryFormat, source: Source, containers: Sequence[FatbinContainer] | None
) -> Binary:
    binary = Binary(path, kind, source.size)
    try:
        if kind in (BinaryFormat.CUBIN, BinaryFormat.PTX):
            image = (
                images.read_cubin(source) if kind is BinaryFormat.CUBIN else images.read_ptx(source)
            )
            return replace(binary, fatbins=(Fatbin((image,), "", size=source.size),))
        return _add_host_info(binary, source, containers)
    except FormatError as error:
        classifier = FatbinClassifier(source, containers or ())
        classifier.add_object(ObjectFile(0, source.size, None))
        return replace(
            binary,
            fatbins=tuple(classifier.fatbins),
            faults=(ParseError(str(error)), *classifier.errors),
        )


def _add_host_info(
    binary: Binary, source: Source, containers: Sequence[FatbinContainer] | None
) -> Binary:
    classifier, host, cudnn = FatbinClassifier(source, containers or ()), None, None
    has_wrappers = False
    for object_file in _read_object_files(binary.format, source):
        if containers is not None:
            classifier.add_object(object_file)
        has_wrappers |= any(
            region.name == fatbin_sections.WRAPPER_SECTION for region in object_file.regions or ()
        )
        if object_file.elf is None or object_file.elf.machine == elf_sections.EM_CUDA:
            continue
        if binary.format is BinaryFormat.ELF:
            host = read_link_info(object_file.elf, binary.name)
        host = host or DynamicLinkInfo(
            get_machine_name(object_file.elf), object_file.elf.bits, "object"
        )
        cudnn = cudnn or read_cudnn(object_file.elf, host.soname or binary.name)
    windows_host = None
    if binary.format is BinaryFormat.PE:
        try:
            windows_host = read_pe_link_info(source)
        except FormatError as error:
            classifier.errors.append(ParseError(str(error)))
    fatbins, link_info = classifier.fatbins, host or windows_host
    if classifier.host_data:
        is_linked = link_info is not None and link_info.type != "object"
        imports = [symbol.name for symbol in link_info.imports] if link_info and is_linked else None
        fatbins = mark_unregistered_kernels(
            fatbins, classifier.host_data, imports, has_wrappers=has_wrappers
        )
    return replace(
        binary,
        fatbins=tuple(fatbins),
        relocatable=tuple(classifier.relocatable),
        embedded=tuple(classifier.embedded),
        faults=tuple(classifier.errors),
        host=host,
        cudnn=cudnn,
        windows=windows_host,
    )


def _read_object_files(kind: BinaryFormat, source: Source) -> Iterable[ObjectFile]:
    match kind:
        case BinaryFormat.ELF:
            return [fatbin_sections.read_elf_object(elf_sections.Elf(source))]
        case BinaryFormat.ARCHIVE:
            return fatbin_sections.iter_archive_objects(source)
        case BinaryFormat.PE:
            return [fatbin_sections.read_pe_object(source)]
        case _:
            return [ObjectFile(0, source.size, (SectionRange(FATBIN_SECTION, 0, source.size),))]
