"""Parses cubins and PTX modules, and finds raw images outside any fatbin."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

lazy import zstandard

from cudagate.binary.device_code.empty_kernels import (
    EmptyKernelKind,
    classify_ptx_kernel,
    find_empty_cubin_kernels,
)
from cudagate.binary.elf import sections as elf_sections
from cudagate.binary.elf.sections import EM_CUDA, MAGIC, SHT_NOTE, SHT_SYMTAB, Elf
from cudagate.binary.fatbin.container import get_arch, get_version
from cudagate.binary.records import Compression, Image, ImageKind
from cudagate.binary.source import (
    WINDOW_SIZE,
    FormatError,
    MemorySource,
    Source,
    SourceFile,
    SourceSlice,
    check_range,
    decode_name,
    find_all,
    find_bytes,
    iter_windows,
    read_up_to,
)
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version

# The only kernel in the Tile code that `nvcc --enable-tile` writes for a file with no Tile kernel.
_TILE_PLACEHOLDER = [b"__$dummy_kernel"]


@dataclass(frozen=True, slots=True)
class ImageContents:
    kernels: list[bytes]
    empty_kernels: dict[bytes, EmptyKernelKind]
    toolkit: Version | None = None

    def apply_to(self, image: Image, name_pool: NameSetPool) -> Image:
        if self.kernels == _TILE_PLACEHOLDER:
            return replace(image, toolkit=self.toolkit, kernels=frozenset())
        silent_kernels = [
            name for name, kind in self.empty_kernels.items() if kind is EmptyKernelKind.SILENT
        ]
        return replace(
            image,
            toolkit=self.toolkit,
            kernels=name_pool.intern_kernel_names(self.kernels),
            hollow_kernels=name_pool.intern_names(self.empty_kernels),
            silent_kernels=name_pool.intern_names(silent_kernels),
        )


class NameSetPool:
    """Interns sets of kernel names, since most images of a fatbin have the same set."""

    def __init__(self) -> None:
        self._sets: dict[frozenset[str], frozenset[str]] = {}
        self._last: tuple[list[bytes], frozenset[str]] = [], frozenset()

    def intern_names(self, names: Collection[bytes]) -> frozenset[str]:
        decoded_names = frozenset(map(sys.intern, map(decode_name, names)))
        return self._sets.setdefault(decoded_names, decoded_names)

    def intern_kernel_names(self, names: list[bytes]) -> frozenset[str]:
        """Intern `names`, reusing the previous result if equal to avoid hashing long names."""
        sorted_names, cached_entry = sorted(names), self._last
        if sorted_names != cached_entry[0]:
            cached_entry = self._last = sorted_names, self.intern_names(names)
        return cached_entry[1]


_STO_ENTRY = 0x10
_IS_KERNEL = bytes(other & _STO_ENTRY for other in range(256))
_LAST_OLD_ABI = 7
_ABI_VERSION_OFFSET, _FUTURE_ABI_VERSIONS = 8, range(9, 16)  # a higher one is corruption
_SHT_CUDA_COMPAT = 0x70000086
_RELEASE_PATTERN = re.compile(rb"release ([0-9]{1,3})\.([0-9]{1,3}),")
_VIRTUAL_ARCH_OFFSET = 26  # in .note.nv.cuinfo, after the note's header, owner and version
_LEADING_SECTIONS = 24  # the notes come before the sections of the kernels


def open_cubin(source: Source) -> Elf:
    if read_up_to(source, 0, len(MAGIC)) != MAGIC:
        raise FormatError("the image is not an ELF file")
    cubin = Elf(source)
    if cubin.machine != EM_CUDA:
        raise FormatError(
            f"the image is an ELF file for a CPU: machine {cubin.machine}, expected {EM_CUDA}"
        )
    return cubin


def has_newer_abi(source: Source) -> bool:
    head = read_up_to(source, 0, _ABI_VERSION_OFFSET + 1)
    return head.startswith(MAGIC) and head[-1] in _FUTURE_ABI_VERSIONS


def get_arch_number(cubin: Elf) -> int:
    number = (cubin.flags if cubin.abi_version <= _LAST_OLD_ABI else cubin.flags >> 8) & 0xFF
    if number < 10:
        raise FormatError(f"the image is for arch {number}, which cannot exist")
    return number


def read_virtual_arch(content: bytes) -> int | None:
    """Return the arch number of a cubin's source PTX, or None if it is not recorded."""
    cubin = open_cubin(MemorySource(content))
    if cubin.abi_version <= _LAST_OLD_ABI:
        return cubin.flags >> 16 & 0xFF or None
    for section in islice(cubin.iter_sections(), _LEADING_SECTIONS):
        if cubin.get_full_section_name(section) == ".note.nv.cuinfo":
            field = cubin.read_section(section)[_VIRTUAL_ARCH_OFFSET : _VIRTUAL_ARCH_OFFSET + 2]
            return int.from_bytes(field, "little") or None
    return None


def read_contents(cubin: Elf) -> ImageContents:
    check_range(cubin.source, 0, cubin.end)
    symbols = cubin.get_symbol_table(SHT_SYMTAB)
    if symbols is None:
        return ImageContents([], {}, read_toolkit_version(cubin))
    kernels = symbols.get_defined_functions(_IS_KERNEL)
    empty_kernels = dict(find_empty_cubin_kernels(cubin, get_arch_number(cubin), symbols, kernels))
    return ImageContents(
        [name for name, _, _ in kernels], empty_kernels, read_toolkit_version(cubin)
    )


def read_toolkit_version(cubin: Elf) -> Version | None:
    """Return the CUDA version that assembled `cubin`; the newest, if it was linked from several."""
    if cubin.abi_version <= _LAST_OLD_ABI:
        return get_version(*divmod(cubin.version, 10)) if 40 <= cubin.version < 200 else None
    notes = b"".join(
        cubin.source.read(section.offset, min(section.size, 4096))
        for section in islice(cubin.iter_sections(), _LEADING_SECTIONS)
        if section.type == SHT_NOTE
    )
    releases = [(int(major), int(minor)) for major, minor in _RELEASE_PATTERN.findall(notes)]
    return get_version(*max(releases)) if releases else None


def read_cubin(source: Source) -> Image:
    """Read a standalone cubin (outside any fatbin), taking the arch from its own headers."""
    cubin = open_cubin(source)
    image = Image(ImageKind.CUBIN, _read_arch(cubin), stored_size=cubin.end, size=cubin.end)
    return read_contents(cubin).apply_to(image, NameSetPool())


def _read_arch(cubin: Elf) -> Arch:
    """Return the arch. A cubin does not record an `f` suffix; it runs on the base arch's GPUs."""
    number = get_arch_number(cubin)
    if cubin.abi_version <= _LAST_OLD_ABI:
        # Other archs use this bit differently.
        is_arch_specific = number == 90 and bool(cubin.flags & 0x800)
    else:
        compat_section = cubin.find_section(_SHT_CUDA_COMPAT)
        has_marker = compat_section is not None and cubin.read_section(compat_section).startswith(
            b"\2\x09\1"
        )
        is_arch_specific = number >= 90 and (has_marker or bool(cubin.flags & 0x8))
    return get_arch(number, "a" if is_arch_specific else "")


_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_HEADER = re.compile(
    rb"\s*\.version\s+([0-9]{1,3})\.([0-9]{1,3})\s+"
    rb"\.target\s+(?:\w+\s*,\s*)*(?:sm|compute)_([1-9][0-9]{1,2})([af]?)\b"
)
_ENTRY = re.compile(rb"\.entry\s+([A-Za-z_$%][\w$]*)")
_MAX_PREAMBLE_SIZE = 1 << 16
_WINDOW_OVERLAP = 1 << 17  # longer than any kernel name
_MAX_PREFIX_LENGTH = 256


def parse_header(source: Source) -> tuple[Version, Arch]:
    """Return the `.version` and `.target` directives that start every module."""
    # The short read is nearly always enough; it may end in the middle of the target.
    text = _COMMENT.sub(b" ", read_up_to(source, 0, 1024))
    match = _HEADER.match(text)
    if not match or match.end() == len(text):
        match = _HEADER.match(_COMMENT.sub(b" ", read_up_to(source, 0, _MAX_PREAMBLE_SIZE)))
    if not match:
        raise FormatError("the image does not start with PTX's .version and .target")
    return get_version(int(match[1]), int(match[2])), get_arch(int(match[3]), match[4].decode())


def read_ptx_contents(source: Source) -> ImageContents:
    names, empty_kernels = [], {}
    for offset in range(0, source.size, WINDOW_SIZE):
        lookbehind = min(offset, _MAX_PREFIX_LENGTH)
        text = read_up_to(source, offset - lookbehind, lookbehind + WINDOW_SIZE + _WINDOW_OVERLAP)
        index = find_bytes(text, b".entry", lookbehind)
        while 0 <= index < lookbehind + WINDOW_SIZE:
            line = text[max(0, index - _MAX_PREFIX_LENGTH) : index].rpartition(b"\n")[2]
            next_index = find_bytes(text, b".entry", index + 1)
            if (match := _ENTRY.match(text, index)) and _is_definition(line):
                names.append(match[1])
                end = len(text) if next_index < 0 else next_index
                if kind := classify_ptx_kernel(text, match.end(), end):
                    empty_kernels[names[-1]] = kind
            index = next_index
    return ImageContents(names, empty_kernels)


def _is_definition(line_prefix: bytes) -> bool:
    """Return whether an `.entry` after `line_prefix` defines a kernel of this module."""
    if (
        b"//" in line_prefix
        or line_prefix.rfind(b"/*") > line_prefix.rfind(b"*/")
        or line_prefix.count(b'"') % 2
    ):
        return False
    return not line_prefix.rstrip().endswith(b".extern")


def read_ptx(source: Source) -> Image:
    """Read standalone PTX (outside any fatbin)."""
    isa, arch = parse_header(source)
    image = Image(ImageKind.PTX, arch, stored_size=source.size, size=source.size, ptx_isa=isa)
    return read_ptx_contents(source).apply_to(image, NameSetPool())


_CUBIN_SIGNATURE = elf_sections.MAGIC + b"\2\1\1"
_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"
_PTX_SIGNATURE = b"\n.target sm_"
MIN_IMAGE_SIZE = 64


def find_raw_images(data: SourceSlice) -> Iterator[tuple[int, Image]]:
    """Yield (offset, image) for each raw cubin, zstd-compressed cubin and PTX string in `data`."""
    text_end = 0
    for offset, signature in find_all(data, _CUBIN_SIGNATURE, _ZSTD_SIGNATURE, _PTX_SIGNATURE):
        remaining_data = SourceSlice(data, offset, data.size - offset)
        with suppress(FormatError):  # most matches are false positives
            if signature == _CUBIN_SIGNATURE:
                yield data.offset + offset, read_cubin(remaining_data)
            elif signature == _ZSTD_SIGNATURE:
                yield data.offset + offset, _read_compressed_cubin(remaining_data)
            elif offset >= text_end:
                text = _find_ptx_module(data, offset)
                text_end = text.offset + text.size
                if (image := read_ptx(text)).kernels:
                    yield data.offset + text.offset, image


def _read_compressed_cubin(frame: Source) -> Image:
    """Return the image from its ELF header alone, because the end of the frame is unknown."""
    try:
        size = zstandard.frame_content_size(read_up_to(frame, 0, 18))
        blocks = zstandard.ZstdDecompressor().read_to_iter(SourceFile(frame), 1 << 16, 64)
        header = next(iter(blocks), b"")
    except zstandard.ZstdError:
        raise FormatError("the data is not a zstd frame") from None
    arch = get_arch(get_arch_number(open_cubin(MemorySource(header))), "")
    return Image(ImageKind.CUBIN, arch, Compression.ZSTD, size=max(size, 0))


def _find_ptx_module(data: Source, target_offset: int) -> SourceSlice:
    search_start = max(0, target_offset - 64)
    start = search_start + max(
        0, data.read(search_start, target_offset - search_start).rfind(b".version")
    )
    parse_header(MemorySource(read_up_to(data, start, 128)))
    for offset, text in iter_windows(SourceSlice(data, start, data.size - start)):
        if (end := text.find(0)) >= 0:
            return SourceSlice(data, start, offset + end)
    return SourceSlice(data, start, data.size - start)
