"""Edit the fatbins of a library in place, independently of cudagate's parser."""

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cramjam import lz4
from elftools.elf.elffile import ELFFile

from support.sample_project import SampleProjectError

_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_LZ4 = 0x2000
_PTX = 1


@dataclass(frozen=True)
class Image:
    header: bytes
    data: bytes  # decompressed

    @property
    def name(self) -> str:
        kind, arch = struct.unpack_from("<H26xI", self.header)
        return f"compute_{arch}" if kind == _PTX else f"sm_{arch}"

    @property
    def is_ptx(self) -> bool:
        return self.name.startswith("compute")

    def patch_header(self, offset: int, struct_format: str, *values: int) -> Image:
        header = bytearray(self.header)
        struct.pack_into(struct_format, header, offset, *values)
        return replace(self, header=bytes(header))


FatbinEdit = Callable[[list[Image]], list[Image]]


def iter_fatbins(library: bytes, kernel: str = "") -> Iterator[tuple[slice, list[Image]]]:
    """Yield the byte range and images of each fatbin in `library` that contains `kernel`."""
    section = ELFFile(io.BytesIO(library)).get_section_by_name(".nv_fatbin")
    if section is None:
        raise SampleProjectError("the library has no .nv_fatbin section")
    start, limit = section["sh_offset"], section["sh_offset"] + section["sh_size"]
    while (start := library.find(_MAGIC, start, limit)) >= 0:
        end = start + 16 + struct.unpack_from("<Q", library, start + 8)[0]
        images = list(_parse_images(library[start + 16 : end]))
        if any(kernel.encode() in image.data for image in images):
            yield slice(start, end), images
        start = end


def edit_fatbins(library: bytes, kernel: str, edit: FatbinEdit) -> bytes:
    """Apply `edit` to each fatbin with `kernel`, padding with zeros to preserve all offsets."""
    edited_library, has_changed = bytearray(library), False
    for byte_range, images in iter_fatbins(library, kernel):
        new_images = edit(list(images))
        has_changed |= new_images != images
        body = b"".join(map(_pack_entry, new_images))
        packed_fatbin, capacity = (
            _MAGIC + struct.pack("<Q", len(body)) + body,
            byte_range.stop - byte_range.start,
        )
        if len(packed_fatbin) > capacity:
            raise SampleProjectError(
                f"the edited fatbin requires {len(packed_fatbin) - capacity} more bytes"
            )
        edited_library[byte_range] = packed_fatbin.ljust(capacity, b"\0")
    if not has_changed:
        raise SampleProjectError("the edit changed no fatbin")
    return bytes(edited_library)


def _parse_images(body: bytes) -> Iterator[Image]:
    offset = 0
    while offset < len(body):
        header_size, size, compressed_size, flags, uncompressed_size = struct.unpack_from(
            "<4xIQI20xQ8xQ", body, offset
        )
        data = body[offset + header_size : offset + header_size + size]
        if flags & _LZ4:
            data = bytes(lz4.decompress_block(data[:compressed_size], output_len=uncompressed_size))
        yield Image(body[offset : offset + header_size], data)
        offset += header_size + size


def _pack_entry(image: Image) -> bytes:
    """Serialize `image`, always compressed, to leave space for edits that make an image longer."""
    compressed_data = bytes(lz4.compress_block(image.data, compression=12, store_size=False))
    payload = compressed_data + bytes(-len(compressed_data) % 8)
    (flags,) = struct.unpack_from("<Q", image.header, 40)
    image = image.patch_header(8, "<QI", len(payload), len(compressed_data))
    return image.patch_header(40, "<QQQ", flags | _LZ4, 0, len(image.data)).header + payload


def scramble_machine_code(image: Image) -> Image:
    sections = ELFFile(io.BytesIO(image.data)).iter_sections()
    code = next(section.data() for section in sections if section.name.startswith(".text"))
    return replace(image, data=image.data.replace(code, code[::-1]))
