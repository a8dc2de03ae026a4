"""Mutations that use a fatbin entry kind or a PTX ISA of a later CUDA."""

import struct
from collections.abc import Iterator
from dataclasses import replace

from qa.mutate.mutation import Mutation, mutate_fatbins
from support.fatbin_editor import Image

_KERNEL = "sum_tensors"
_TILE_KIND, _CONCAT_KIND, _UNKNOWN_KIND = 128, 256, 512
_HEADER_SIZE = 64


def generate_mutations() -> Iterator[Mutation]:
    for name, edit, rule in (
        ("concatenate one fatbin, without sm_61", _concatenate_without_pascal, "kernel-coverage"),
        ("label every image of one fatbin with an unknown kind", _label_as_unknown, "unreadable"),
        ("replace one fatbin with Tile IR for sm_80", _replace_with_tile_ir, "kernel-coverage"),
        ("PTX: declare an ISA newer than the table", _set_future_isa, "driver-floor"),
    ):
        yield replace(mutate_fatbins(name, _KERNEL, edit), blocked_by=rule)


def _set_future_isa(images: list[Image]) -> list[Image]:
    """Set an unknown PTX ISA version and drop the sm_7x cubins, so that sm_75 loads the PTX."""
    return [
        image.patch_header(24, "<HH", 0, 19) if image.is_ptx else image
        for image in images
        if not image.name.startswith("sm_7")
    ]


def _label_as_unknown(images: list[Image]) -> list[Image]:
    return [image.patch_header(0, "<H", _UNKNOWN_KIND) for image in images]


def _replace_with_tile_ir(images: list[Image]) -> list[Image]:
    strings = struct.pack("<B7x", 1) + _KERNEL.encode()
    bytecode = b"\x7fTileIR\0" + bytes([13, 3, 0, 0, 2, 6, 1, 0, 0, 2, 0, 0, 1, len(strings)])
    image = Image(images[0].header, bytecode + strings + b"\0").patch_header(0, "<H", _TILE_KIND)
    return [image.patch_header(24, "<HHI", 0, 13 * 256 + 3, 80)]


def _concatenate_without_pascal(images: list[Image]) -> list[Image]:
    members = [image for image in images if image.name != "sm_61"]
    table, payload = b"", b""
    for image in members:
        member = image.patch_header(4, "<IQII", len(payload), len(image.data), 0, 0)
        table += member.patch_header(32, "<IIQQQ", 0, 0, 0x11, 0, 0).header[:_HEADER_SIZE]
        payload += image.data
    table = struct.pack("<II", len(members), 8 + len(table)) + table
    fields = (_CONCAT_KIND, 0x101, _HEADER_SIZE + len(table), _HEADER_SIZE, 1, 0x11)
    return [Image(struct.pack("<HHI12xIH14xQ16x", *fields) + table, payload)]
