import struct
from dataclasses import replace

import pytest

from cudagate.binary import source as binary_source
from cudagate.binary.fatbin import payloads
from cudagate.binary.fatbin.extract import read_payloads
from cudagate.binary.records import ImageKind
from cudagate.binary.source import WINDOW_SIZE, LimitError
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from support.fixtures.fatbins import (
    LTO,
    FatbinEntry,
    corrupt_container,
    make_cubin,
    make_fatbin,
    make_ptx,
)

COMPRESSIONS = (None, "lz4", "zstd")


def patch_field(data, offset, struct_format, value):
    patched_data = bytearray(data)
    struct.pack_into(struct_format, patched_data, offset, value)
    return bytes(patched_data)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_arch_versions_and_kernels_are_parsed_from_an_image(parse_binary, compression):
    cubin_entry = make_cubin("sm_35", ["a", "b"], toolkit="10.2", compression=compression)
    ptx_entry = make_ptx("compute_75", ["a", "b"], isa="6.5", compression=compression)
    (container,) = parse_binary(make_fatbin(cubin_entry, ptx_entry, source="src/ops.cu")).fatbins
    cubin_image, ptx_image = container.images
    assert (cubin_image.kind, cubin_image.arch, cubin_image.toolkit) == (
        "cubin",
        Arch(35),
        Version.from_parts(10, 2),
    )
    assert (ptx_image.kind, ptx_image.arch, ptx_image.ptx_isa) == (
        "ptx",
        Arch(75),
        Version.from_parts(6, 5),
    )
    assert cubin_image.compression == ptx_image.compression == (compression or "none")
    assert cubin_image.size == len(cubin_entry.payload)
    assert cubin_image.kernels == {"a", "b"}
    assert cubin_image.kernels is ptx_image.kernels
    assert container.source == "src/ops.cu"


def test_arch_suffixes_and_the_toolkit_are_parsed_from_the_new_abi(parse_binary):
    entries = make_cubin("sm_90a"), make_cubin("sm_100f", toolkit="13.1"), make_ptx("compute_120a")
    images = parse_binary(make_fatbin(*entries)).fatbins[0].images
    assert [image.arch.sm for image in images] == ["sm_90a", "sm_100f", "sm_120a"]
    assert images[1].toolkit == Version.from_parts(13, 1)


def test_no_payload_is_read_when_kernel_parsing_is_disabled(parse_binary):
    binary = parse_binary(
        make_fatbin(replace(make_cubin("sm_70"), payload=b"garbage!")), kernels=False
    )
    assert binary.fatbins[0].images[0].kernels is None
    assert not binary.faults


def test_empty_containers_padding_and_long_headers_are_valid(parse_binary):
    binary = parse_binary(
        make_fatbin() + bytes(248) + make_fatbin(make_cubin("sm_70"), source="x.o " * 9000)
    )
    assert [len(container.images) for container in binary.fatbins] == [0, 1]
    assert not binary.faults


def test_lto_has_its_own_kind_and_an_unknown_kind_is_reported(parse_binary):
    non_cubin_entries = FatbinEntry(LTO, Arch(80), b"bitcode"), FatbinEntry(0x40, Arch(0), b"new")
    (container,) = parse_binary(make_fatbin(*non_cubin_entries, make_cubin("sm_80"))).fatbins
    assert [image.kind for image in container.images] == [ImageKind.LTO, ImageKind.CUBIN]
    assert container.unknown_kinds == (0x40,)


@pytest.mark.parametrize(
    ("offset", "layout", "value", "cause"),
    [
        (0, "<I", 0x12345678, "belong to no container"),
        (4, "<H", 200, "belong to no container"),
        (8, "<Q", 1 << 50, "past the end of the file"),
        (8, "<Q", 0, "belong to no container"),
        (16 + 4, "<I", 0, "entries end before"),
        (16 + 8, "<Q", 4096, "past the end of its container"),
        (16 + 16, "<I", 4096, "compressed bytes in a payload of"),
        (16 + 16, "<I", 20, "LZ4 data is corrupt"),
        (16 + 28, "<I", 0, "arch 0"),
        (16 + 28, "<I", 75, "sm_70"),
        (16 + 32, "<I", 4096, "source name"),
        (16 + 56, "<Q", 0, "is empty"),
        (16 + 56, "<Q", 9999, "does not decompress to the stated"),
        (16 + 56, "<Q", 1 << 62, "does not decompress to the stated"),
    ],
)
def test_a_corrupt_field_is_an_error_and_adjacent_containers_are_read(
    parse_binary, offset, layout, value, cause
):
    valid_fatbin = make_fatbin(make_cubin("sm_70", compression="lz4"))
    binary = parse_binary(
        valid_fatbin + patch_field(valid_fatbin, offset, layout, value) + valid_fatbin
    )
    (parse_error,) = binary.faults
    assert cause in parse_error.cause
    assert {0, 2 * len(valid_fatbin)} <= {container.offset for container in binary.fatbins}


def test_a_corrupt_container_yields_no_fatbin(parse_binary):
    assert parse_binary(corrupt_container(make_fatbin(make_cubin("sm_70")))).fatbins == ()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (replace(make_cubin("sm_70"), payload=bytes(64)), "not an ELF file"),
        (replace(make_cubin("sm_70"), payload=make_cubin("sm_70").payload[:-64]), "truncated"),
        (replace(make_ptx("compute_70"), payload=bytes(64)), ".version and .target"),
        (replace(make_ptx("compute_80"), arch=Arch(70)), "compute_80"),
        (replace(make_ptx("compute_70", isa="8.8"), version=(6, 5)), "PTX ISA 8.8"),
    ],
)
def test_a_payload_that_contradicts_its_header_is_an_error(parse_binary, entry, cause):
    binary = parse_binary(make_fatbin(entry))
    assert cause in binary.faults[0].cause
    assert binary.fatbins[0].images[0].kernels is None


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_kernels_are_parsed_from_an_image_above_the_in_memory_limit(parse_binary, compression):
    large_cubin = make_cubin(
        "sm_80", ["big"], compression=compression, padding=payloads.MAX_IN_MEMORY_SIZE
    )
    binary = parse_binary(
        make_fatbin(large_cubin, make_cubin("sm_86", ["small"], compression=compression))
    )
    assert [image.kernels for image in binary.fatbins[0].images] == [{"big"}, {"small"}]


def test_an_image_over_the_limit_is_rejected_before_decompression(parse_binary):
    decompression_bomb = patch_field(
        make_fatbin(make_cubin("sm_80", compression="zstd")), 16 + 56, "<Q", 8 * binary_source.GiB
    )
    with pytest.raises(LimitError, match="limit of 1 GiB"):
        parse_binary(decompression_bomb)


def test_the_number_of_images_is_limited(parse_binary, monkeypatch):
    monkeypatch.setattr(binary_source, "MAX_IMAGE_COUNT", 10)
    with pytest.raises(LimitError, match="number of images"):
        parse_binary(make_fatbin() * 11)


def test_only_defined_ptx_entries_are_kernels(parse_binary):
    text = b"""// .entry commented(
        /* header */ .version 8.0
        .target sm_90a, debug
        .file 1 "/src/.entry in_a_path.cu"
        .extern .entry elsewhere();
        .func helper() { ret; }
        .weak .entry weak$1() { ret; }
        .visible .entry
            _Z4realPf(.param .u64 x) { ret; } /* .entry hidden */
    """
    (image,) = parse_binary(text, "module.ptx").fatbins[0].images
    assert (image.arch, image.kernels) == (Arch(90, "a"), {"weak$1", "_Z4realPf"})


@pytest.mark.parametrize("bytes_before_boundary", range(0, 12, 3))
def test_a_ptx_entry_is_found_across_a_window_boundary(parse_binary, bytes_before_boundary):
    text = (
        b".version 8.0\n.target sm_90\n".ljust(WINDOW_SIZE - bytes_before_boundary)
        + b".entry split() {}"
    )
    assert parse_binary(text, "module.ptx").fatbins[0].images[0].kernels == {"split"}


def test_read_payloads_decompresses(tmp_path):
    cubin_entry, ptx_entry = (
        make_cubin("sm_70", compression="zstd"),
        make_ptx("compute_70", compression="lz4"),
    )
    path = tmp_path / "two.fatbin"
    path.write_bytes(make_fatbin(cubin_entry, ptx_entry) + make_fatbin(ptx_entry))
    source = ptx_entry.payload.rstrip(b"\0")
    assert [payloads for _, payloads in read_payloads(path)] == [
        (cubin_entry.payload, source),
        (source,),
    ]
    assert next(read_payloads(path, (ImageKind.PTX,)))[1] == (b"", source)
