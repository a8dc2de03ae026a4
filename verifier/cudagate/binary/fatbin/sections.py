"""Assigns fatbin containers to the sections of their host file, and validates those sections."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from cudagate.binary import source as binary_source
from cudagate.binary.device_code import images
from cudagate.binary.elf import sections as elf_sections
from cudagate.binary.elf.sections import (
    ET_REL,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHT_NOBITS,
    SHT_PROGBITS,
    Elf,
)
from cudagate.binary.fatbin.container import (
    NEWER_CONTAINER_KIND,
    SIGNATURE,
    FatbinContainer,
    is_newer_container,
)
from cudagate.binary.records import FATBIN_SECTION, RELOCATABLE_SECTION, Fatbin, ParseError
from cudagate.binary.source import (
    FormatError,
    Source,
    SourceSlice,
    check_range,
    decode_name,
    is_zero,
    iter_windows,
    read_up_to,
)

AR_MAGIC = b"!<arch>\n"
WRAPPER_SECTION = ".nvFatBinSegment"
_AR_HEADER = struct.Struct("16s32x10s2s")
_PE_HEADER = struct.Struct("<4s2xH12xH2x")
_PE_SECTION = struct.Struct("<8sI4xII16x")
_PE_NAMES = {name[:8]: name for name in (FATBIN_SECTION, RELOCATABLE_SECTION, WRAPPER_SECTION)}
_NEVER_DEVICE_CODE = (".eh_frame", ".gcc_except_table", ".data.rel.ro", ".got", ".rodata.cst")


@dataclass(frozen=True, slots=True)
class SectionRange:
    """A section's name and its byte range in the binary."""

    name: str
    start: int
    end: int
    is_data: bool = False  # may contain a raw cubin or PTX


@dataclass(frozen=True, slots=True)
class ObjectFile:
    """A file with one section table: the binary itself, or an object in a static library."""

    start: int
    end: int
    regions: tuple[SectionRange, ...] | None  # None without a readable section table
    is_linked: bool = True
    object_name: str | None = None
    elf: Elf | None = None


def read_elf_object(elf: Elf, start: int = 0, object_name: str | None = None) -> ObjectFile:
    regions = []
    for section in elf.iter_sections():
        if section.type in (0, SHT_NOBITS) or not section.size:
            continue
        check_range(elf.source, section.offset, section.size)
        name, offset = elf.get_section_name(section), start + section.offset
        is_data = (
            section.type == SHT_PROGBITS
            and section.flags & (SHF_ALLOC | SHF_EXECINSTR) == SHF_ALLOC
            and not name.startswith(_NEVER_DEVICE_CODE)
        )
        regions.append(SectionRange(name, offset, offset + section.size, is_data))
    _check_overlap(regions, elf.source)
    end = start + elf.source.size
    return ObjectFile(start, end, tuple(regions) or None, elf.type != ET_REL, object_name, elf)


def read_pe_object(source: Source) -> ObjectFile:
    header_offset = int.from_bytes(source.read(0x3C, 4), "little")
    signature, section_count, optional_size = _PE_HEADER.unpack(
        source.read(header_offset, _PE_HEADER.size)
    )
    if signature != b"PE\0\0":
        raise FormatError(
            f"the PE header is corrupt: signature {signature.hex()}, expected 50450000"
        )
    table = source.read(
        header_offset + _PE_HEADER.size + optional_size, section_count * _PE_SECTION.size
    )
    regions = []
    for raw_name, virtual_size, raw_size, offset in _PE_SECTION.iter_unpack(table):
        if raw_size and offset:
            check_range(source, offset, raw_size)
            name = decode_name(raw_name.rstrip(b"\0"))
            end = offset + min(virtual_size or raw_size, raw_size)
            regions.append(
                SectionRange(_PE_NAMES.get(name, name), offset, end, name.endswith("data"))
            )
    _check_overlap(regions, source)
    return ObjectFile(0, source.size, tuple(regions))


def _check_overlap(regions: list[SectionRange], source: Source) -> None:
    """Reject heavily overlapping sections: each is scanned, so the scan time would be unbounded."""
    if sum(region.end - region.start for region in regions) > 2 * source.size:
        raise FormatError("the sections overlap")


def iter_archive_objects(source: Source) -> Iterator[ObjectFile]:
    for name, member in _iter_archive_members(source):
        head = read_up_to(member, 0, len(AR_MAGIC))
        if head == AR_MAGIC:
            raise FormatError(f"the member {name} is another static library, which no linker opens")
        if not head.startswith(elf_sections.MAGIC):
            yield ObjectFile(member.offset, member.offset + member.size, None, False, name)
            continue
        try:
            object_file = read_elf_object(Elf(member), member.offset, name)
        except FormatError as error:
            raise FormatError(f"the member {name} is corrupt: {error}") from None
        yield object_file


def _iter_archive_members(source: Source) -> Iterator[tuple[str, SourceSlice]]:
    offset, member_count, long_names, last_member_offset = len(AR_MAGIC), 0, b"", 0
    while offset < source.size:
        member_count += 1
        binary_source.check_limit(
            member_count, binary_source.MAX_MEMBER_COUNT, "the number of objects", "members"
        )
        name, size, terminator = _AR_HEADER.unpack(source.read(offset, _AR_HEADER.size))
        if terminator != b"`\n" or not size.strip().isdigit():
            raise FormatError(f"the member header at byte {offset:,} is corrupt")
        member, name = SourceSlice(source, offset + _AR_HEADER.size, int(size)), name.rstrip()
        offset += _AR_HEADER.size + member.size + member.size % 2
        if name == b"//":
            long_names = read_up_to(member, 0, binary_source.MAX_METADATA_SIZE)
        elif name == b"/" and member_count == 1 and member.size >= 4:
            # Only the symbol index reveals an archive that is truncated between two members.
            if symbol_count := int.from_bytes(member.read(0, 4), "big"):
                last_member_offset = int.from_bytes(member.read(4 * symbol_count, 4), "big")
        elif name.startswith(b"#1/") and name[3:].isdigit():  # BSD: the name precedes the data
            length = min(int(name[3:]), binary_source.MAX_PATH_LENGTH)
            name = member.read(0, length).rstrip(b"\0")
            yield (
                decode_name(name),
                SourceSlice(source, member.offset + length, member.size - length),
            )
        elif name.startswith(b"/") and name[1:].isdigit():
            name = long_names[int(name[1:]) : int(name[1:]) + 1024]
            yield decode_name(name.partition(b"/\n")[0].partition(b"\0")[0]), member
        elif not name.startswith(b"/"):
            yield decode_name(name.removesuffix(b"/")), member
    if last_member_offset:
        check_range(source, last_member_offset, _AR_HEADER.size)


_DEVICE_SECTIONS = (FATBIN_SECTION, RELOCATABLE_SECTION)
_MAX_PADDING = 256  # the container alignment on aarch64
_WRAPPER_MAGIC = (0x466243B1).to_bytes(4, "little")
_OFFSET = attrgetter("offset")


class FatbinClassifier:
    def __init__(self, source: Source, containers: Sequence[FatbinContainer]) -> None:
        self._source, self._containers = source, containers
        self.fatbins: list[Fatbin] = []
        self.relocatable: list[Fatbin] = []
        self.embedded: list[Fatbin] = []
        self.errors: list[ParseError] = []
        self.host_data: list[SourceSlice] = []  # data sections, without the containers in them

    def add_object(self, object_file: ObjectFile) -> None:
        if object_file.regions is None:
            # Without a section table, treat every valid container as loadable.
            containers = self._get_containers(SectionRange("", object_file.start, object_file.end))
            self.fatbins += self._build_fatbins(
                [c for c in containers if not c.parse_error], "", object_file
            )
            self.errors += [
                ParseError(c.parse_error, c.offset)
                for c in containers
                if c.parse_error and c.images
            ]
            return
        has_linked_code = any(region.name == FATBIN_SECTION for region in object_file.regions)
        for region in object_file.regions:
            containers = self._get_containers(region)
            if region.name not in _DEVICE_SECTIONS:
                self._add_embedded(
                    region, [c for c in containers if not c.parse_error], object_file
                )
                continue
            self._check_section(region, containers, object_file)
            valid_containers = [c for c in containers if not c.parse_error and c.end <= region.end]
            is_loaded = region.name == FATBIN_SECTION or not (
                object_file.is_linked or has_linked_code
            )
            (self.fatbins if is_loaded else self.relocatable).extend(
                self._build_fatbins(valid_containers, region.name, object_file)
            )
        self._check_section_starts(object_file.regions)

    def _check_section_starts(self, regions: Sequence[SectionRange]) -> None:
        """Report each container that spans the start of a section.

        A container's bytes are not spooled, so the section would be unreadable.
        """
        reported_offsets = {error.offset for error in self.errors}
        for region in regions:
            if index := bisect_left(self._containers, region.start, key=_OFFSET):
                previous_container = self._containers[index - 1]
                spans_start = (
                    previous_container.end > region.start
                    and previous_container.size > len(SIGNATURE)
                )
                if spans_start and previous_container.offset not in reported_offsets:
                    reported_offsets.add(previous_container.offset)
                    cause = "a container crosses the start of a section"
                    self.errors.append(ParseError(cause, previous_container.offset, region.name))

    def _get_containers(self, region: SectionRange) -> Sequence[FatbinContainer]:
        first_index = bisect_left(self._containers, region.start, key=_OFFSET)
        return self._containers[
            first_index : bisect_right(self._containers, region.end - 1, key=_OFFSET)
        ]

    def _build_fatbins(
        self, containers: Sequence[FatbinContainer], section: str, object_file: ObjectFile
    ) -> list[Fatbin]:
        for container in containers:
            for cause in sorted(container.payload_errors):
                self.errors.append(ParseError(cause, container.offset, section or FATBIN_SECTION))
        return [container.to_fatbin(section, object_file.object_name) for container in containers]

    def _add_embedded(
        self, region: SectionRange, containers: Sequence[FatbinContainer], object_file: ObjectFile
    ) -> None:
        # A library may use a custom payload encoding here, so an unreadable one is not an error.
        fatbins = [
            container.to_fatbin(region.name, object_file.object_name) for container in containers
        ]
        for gap in self._iter_gaps(region, containers) if region.is_data else ():
            self.host_data.append(gap)
            for offset, image in (
                images.find_raw_images(gap) if gap.size >= images.MIN_IMAGE_SIZE else ()
            ):
                size, name = image.stored_size, object_file.object_name
                fatbins.append(Fatbin((image,), region.name, offset, size, object_name=name))
                binary_source.check_limit(
                    len(fatbins), binary_source.MAX_IMAGE_COUNT, "the number of images", "images"
                )
        self.embedded += sorted(fatbins, key=_OFFSET)

    def _check_section(
        self, region: SectionRange, containers: Sequence[FatbinContainer], object_file: ObjectFile
    ) -> None:
        """Check that a device code section contains only complete containers and zero padding."""
        invalid_container_ends = set()
        for container in containers:
            if container.parse_error:
                self.errors.append(ParseError(container.parse_error, container.offset, region.name))
                invalid_container_ends.add(container.end)
            elif container.end > region.end:
                cause = "a container extends past the end of its section"
                self.errors.append(ParseError(cause, container.offset, region.name))
        for gap in self._iter_gaps(region, containers):
            if gap.offset in invalid_container_ends:
                continue
            head = read_up_to(gap, 0, _MAX_PADDING + len(SIGNATURE)).lstrip(b"\0")
            if is_newer_container(head):
                kinds = (NEWER_CONTAINER_KIND,)
                fatbin = Fatbin((), region.name, gap.offset, gap.size, unknown_kinds=kinds)
                (self.fatbins if region.name == FATBIN_SECTION else self.relocatable).append(fatbin)
            elif not all(is_zero(data) for _, data in iter_windows(gap)):
                cause = f"{gap.size:,} bytes belong to no container"
                self.errors.append(ParseError(cause, gap.offset, region.name))
            elif gap.size >= _MAX_PADDING and self._is_container_missing(object_file):
                cause = (
                    f"{gap.size:,} zero bytes are located where the host code expects a container"
                )
                self.errors.append(ParseError(cause, gap.offset, region.name))

    def _is_container_missing(self, object_file: ObjectFile) -> bool:
        """Return whether `object_file` has fewer containers than fatbin wrappers.

        Each container has one wrapper. Wrappers are counted by magic number, because the Windows
        linker may pad them.
        """
        regions = object_file.regions or ()
        wrapper_sections = (
            SourceSlice(self._source, r.start, r.end - r.start)
            for r in regions
            if r.name == WRAPPER_SECTION
        )
        wrapper_count = sum(
            data.count(_WRAPPER_MAGIC)
            for section in wrapper_sections
            for _, data in iter_windows(section)
        )
        container_count = sum(
            len(self._get_containers(r)) for r in regions if r.name in _DEVICE_SECTIONS
        )
        return container_count < wrapper_count

    def _iter_gaps(
        self, region: SectionRange, containers: Sequence[FatbinContainer]
    ) -> Iterator[SourceSlice]:
        offset = region.start
        for start, end in [*((c.offset, c.end) for c in containers), (region.end, region.end)]:
            if start > offset:
                yield SourceSlice(self._source, offset, start - offset)
            offset = end
