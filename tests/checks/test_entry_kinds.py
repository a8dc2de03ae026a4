"""Verdicts on concatenated entries, Tile IR, and fatbin entries of an unknown kind."""

import json
import struct
from compression import zstd
from dataclasses import replace

import pytest

from cudagate.binary.fatbin import payloads
from cudagate.binary.reader import read_binary
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.emulator.selection import CuResult, choose_image
from cudagate.packages.package_analysis import analyze_package
from cudagate.repositories import analysis_cache
from support.fixtures.fatbins import ConcatEntry, make_cubin, make_fatbin, make_ptx, make_tile_entry
from support.fixtures.packages import make_wheel

UNKNOWN_ENTRY = replace(make_cubin("sm_90"), kind=512)


def make_concat_entry(*archs, **options):
    return ConcatEntry(
        tuple(make_cubin(arch, "other", toolkit="13.2") for arch in archs), **options
    )


@pytest.fixture
def write_fatbins(tmp_path):
    def write_file(*fatbins):
        (path := tmp_path / "ops.fatbin").write_bytes(b"".join(fatbins))
        return path

    return write_file


@pytest.fixture
def verify_fatbins(cli, write_fatbins):
    def run_verify(fatbins, archs, driver=None):
        """Return the exit code and the checks that reported an error."""
        arguments = ["--arch", archs] * bool(archs) + ["--driver", driver] * bool(driver)
        result = cli("verify", write_fatbins(*fatbins), *arguments, "--json")
        findings = result.json["artifacts"][0]["findings"]
        return result.code, {
            finding["check"] for finding in findings if finding["severity"] == "error"
        }

    return run_verify


def test_a_concatenated_fatbin_that_omits_an_arch_blocks(verify_fatbins):
    complete_fatbin = make_fatbin(make_cubin("sm_80"), make_cubin("sm_86"), make_cubin("sm_90"))
    incomplete_fatbin = make_fatbin(make_concat_entry("sm_80", "sm_86"))
    assert verify_fatbins([complete_fatbin, incomplete_fatbin], "8.0;9.0") == (
        1,
        {"kernel-coverage"},
    )


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(None, (0, set())), ("595", (0, set())), ("590", (1, {"driver-floor"}))],
)
def test_concatenated_cubins_cover_their_gpus_from_cuda_13_2(verify_fatbins, driver, expected):
    assert (
        verify_fatbins([make_fatbin(make_concat_entry("sm_80", "sm_90"))], "8.0;9.0", driver)
        == expected
    )


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
@pytest.mark.parametrize("padding", [0, payloads.MAX_BATCH_SIZE, payloads.MAX_IN_MEMORY_SIZE])
def test_each_member_has_its_own_kernels_at_any_size(write_fatbins, compression, padding):
    members = make_cubin("sm_80", "first", padding=padding), make_cubin("sm_90", "second")
    binary = read_binary(write_fatbins(make_fatbin(ConcatEntry(members, compression))))
    assert [image.kernels for image in binary.fatbins[0].images] == [{"first"}, {"second"}]


@pytest.mark.parametrize(
    ("offset", "value"),
    [
        (20, 4096),
        (64, 1),
        (64, 3),
        (68, 8),
        (72 + 8, 1 << 30),
        (136 + 4, 0),
        (136 + 28, 89),
        (200, 0),
    ],
    ids=[
        "table offset",
        "low count",
        "high count",
        "table size",
        "size",
        "overlap",
        "arch",
        "payload",
    ],
)
def test_a_corrupt_concatenated_entry_is_an_error(write_fatbins, offset, value):
    data = bytearray(make_fatbin(make_concat_entry("sm_80", "sm_90")))
    struct.pack_into("<I", data, 16 + offset, value)
    assert read_binary(write_fatbins(data)).faults


@pytest.mark.parametrize(
    ("arch", "version", "gpu", "driver", "expected"),
    [
        ("sm_80", (13, 3), "12.0", "610", (0, set())),
        ("sm_80", (13, 3), "12.0", "595", (1, {"driver-floor"})),
        ("sm_80", (13, 3), "7.5", "610", (1, {"arch-coverage"})),
        ("sm_90a", (13, 3), "10.0", "610", (1, {"arch-coverage"})),
        ("sm_80", (13, 1), "10.0", "590", (0, set())),
        ("sm_80", (13, 1), "8.0", "590", (1, {"driver-floor"})),
        ("sm_80", (13, 2), "9.0", "595", (1, {"driver-floor"})),
        ("sm_80", (15, 0), "9.0", "615", (1, {"driver-floor"})),
        ("sm_80", (15, 0), "9.0", "900", (3, set())),
    ],
)
def test_tile_ir_covers_later_gpus_with_a_driver_that_compiles_it(
    verify_fatbins, arch, version, gpu, driver, expected
):
    assert (
        verify_fatbins([make_fatbin(make_tile_entry(arch, version=version))], gpu, driver)
        == expected
    )


def test_inspect_lists_tile_ir(cli, write_fatbins):
    result = cli(
        "inspect", write_fatbins(make_fatbin(make_tile_entry("sm_90"))), "--kernels", "--json"
    )
    (binary,) = result.json["artifacts"][0]["binaries"].values()
    assert (binary["tile"], binary["kernels"]) == ({"tile_90": 1}, {"tile_90": ["kernel"]})


def test_the_emulator_selects_tile_ir_and_has_no_ptx_for_it(write_fatbins):
    images = read_binary(write_fatbins(make_fatbin(make_tile_entry("sm_80")))).fatbins[0].images
    choice = choose_image(images, Arch(90), Version.from_parts(610), force_jit=False)
    assert (choice.code, choice.image, choice.ptx) == (CuResult.CUDA_SUCCESS, 0, None)


@pytest.mark.parametrize(
    ("fatbins", "archs", "expected_code"),
    [
        ([make_fatbin(UNKNOWN_ENTRY)], "9.0", 3),
        ([make_fatbin(make_cubin("sm_90")), make_fatbin(UNKNOWN_ENTRY)], "9.0", 3),
        ([make_fatbin(make_cubin("sm_90")), make_fatbin(UNKNOWN_ENTRY)], "", 3),
        ([make_fatbin(make_cubin("sm_80"), UNKNOWN_ENTRY)], "8.0;9.0", 3),
        ([make_fatbin(make_ptx("sm_80"), UNKNOWN_ENTRY)], "9.0", 3),
        ([make_fatbin(make_cubin("sm_80"), UNKNOWN_ENTRY)], "8.0+PTX", 3),
        (
            [
                make_fatbin(make_cubin("sm_80")),
                make_fatbin(make_concat_entry("sm_80", version=(0, 2))),
            ],
            "8.0",
            3,
        ),
        ([make_fatbin(make_cubin("sm_80"), UNKNOWN_ENTRY)], "8.0", 0),
    ],
)
def test_an_unknown_kind_that_may_affect_the_verdict_is_unchecked(
    verify_fatbins, fatbins, archs, expected_code
):
    assert verify_fatbins(fatbins, archs) == (expected_code, set())


@pytest.mark.parametrize("skipped_kinds", [[], [128], [256]])
def test_a_schema_1_analysis_is_used_unless_it_skipped_entries(tmp_path, skipped_kinds):
    analysis = analyze_package(
        make_wheel(tmp_path, {"demo/ops.fatbin": make_fatbin(make_cubin("sm_80"))})
    )
    document = json.loads(zstd.decompress(analysis_cache.serialize_analysis(analysis)))
    document |= {"schema": 1, "shape": "46f500ff5d69c24e"}
    (container,) = document["facts"]["inventory"]["binaries"][0]["fatbins"]
    container["unknown_kinds"] = skipped_kinds
    container["images"][0].pop("concatenated", None)
    data = zstd.compress(json.dumps(document).encode())
    assert analysis_cache.deserialize_analysis(data, analysis.inventory.sha256) == (
        None if skipped_kinds else analysis
    )
