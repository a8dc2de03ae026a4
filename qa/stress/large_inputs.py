"""Verify very large inputs under a memory limit. Each ends with a defect that must be detected."""

import io
import json
import os
import struct
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from cudagate.util.text import format_byte_size
from qa.mutate.archives import edit_package
from support.fatbin_editor import Image, edit_fatbins, iter_fatbins
from support.measurement import Measurement, measure_command
from support.sample_project import ARCHS, SampleProject

HUGE_BYTES = 5 * 10**9
WHEEL_COUNT = 500
MEMORY_LIMIT_MIB = 512  # RLIMIT_DATA, which includes thread stacks and untouched memory
MAX_PEAK_MIB = 256
_CUBIN_PADDING = 2**20


def verify_huge_wheel(baseline: SampleProject, temp_directory: Path) -> Iterator[tuple[str, bool]]:
    wheel = temp_directory / "huge-1.0-cp37-cp37m-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        _write_wheel_metadata(archive, "huge")
        with archive.open("huge/_native.so", "w", force_zip64=True) as member:
            member.writelines(_iter_huge_library(_extract_library(baseline, temp_directory)))
    size = format_byte_size(wheel.stat().st_size)
    report, measurement = _verify_with_memory_limit(wheel, temp_directory)
    wheel.unlink()
    coverage = report["artifacts"][0]["coverage"]
    yield (
        (
            f"a wheel of {size}, whose last fatbin has no sm_35: {coverage}; "
            f"{_format_usage(measurement)}"
        ),
        coverage == {"sm_35": "partial", "sm_61": "native", "sm_75": "native"}
        and measurement.peak_mib <= MAX_PEAK_MIB,
    )


def verify_many_wheels(baseline: SampleProject, temp_directory: Path) -> Iterator[tuple[str, bool]]:
    directory, library = temp_directory / "many", _extract_library(baseline, temp_directory)
    directory.mkdir()
    wheels = [
        directory / f"many{index:03}-1.0-cp37-cp37m-linux_x86_64.whl"
        for index in range(WHEEL_COUNT)
    ]
    for wheel in wheels:
        content = edit_fatbins(library, "", _drop_sm_35) if wheel == wheels[-1] else library
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
            _write_wheel_metadata(archive, wheel.name.partition("-")[0])
            archive.writestr("many/_native.so", content)
    os.truncate(wheels[-2], wheels[-2].stat().st_size // 2)
    report, measurement = _verify_with_memory_limit(directory, temp_directory)
    verdicts = Counter(artifact["verdict"] for artifact in report["artifacts"])
    yield (
        (
            f"{WHEEL_COUNT} wheels, one truncated and one without sm_35: {dict(verdicts)}; "
            f"{_format_usage(measurement)}"
        ),
        verdicts == {"pass": WHEEL_COUNT - 2, "unchecked": 1, "blocked": 1}
        and measurement.peak_mib <= MAX_PEAK_MIB,
    )


def _verify_with_memory_limit(location: Path, temp_directory: Path) -> tuple[Any, Measurement]:
    report = temp_directory / "report.json"
    limit_wrapper = [
        "sh",
        "-c",
        f'ulimit -d {MEMORY_LIMIT_MIB * 1024} && exec "$@" >"$0"',
        str(report),
    ]
    command = [sys.executable, "-m", "cudagate", "verify", "--json", "--arch", ",".join(ARCHS)]
    measurement = measure_command([*limit_wrapper, *command, str(location)], exit_codes=(0, 1, 3))
    return json.loads(report.read_text()), measurement


def _format_usage(measurement: Measurement) -> str:
    return (
        f"{measurement.seconds:.0f} s, peak {measurement.peak_mib:.0f} MiB under a limit of "
        f"{MEMORY_LIMIT_MIB}"
    )


def _extract_library(baseline: SampleProject, temp_directory: Path) -> bytes:
    (package,) = baseline.directory.glob("dist/[!.]*")
    package_copy = temp_directory / package.name
    package_copy.write_bytes(package.read_bytes())
    with edit_package(package_copy) as files:
        return next(data for name, data in files.items() if name.endswith(".so"))


def _write_wheel_metadata(wheel: zipfile.ZipFile, name: str) -> None:
    dist_info = f"{name}-1.0.dist-info"
    wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nTag: cp37-cp37m-linux_x86_64\n")


def _drop_sm_35(images: list[Image]) -> list[Image]:
    return [image for image in images if image.name != "sm_35"]


def _iter_huge_library(library: bytes) -> Iterator[bytes]:
    """Yield `library` in chunks, with .nv_fatbin moved to the end and filled with
    padded fatbins.
    """
    _, images = next(iter_fatbins(library))
    complete_fatbin, incomplete_fatbin = (
        _build_padded_fatbin(images),
        _build_padded_fatbin(_drop_sm_35(images)),
    )
    fatbin_count = -(-HUGE_BYTES // len(complete_fatbin))
    elf = ELFFile(io.BytesIO(library))
    header_offset = elf["e_shoff"] + elf.get_section_index(".nv_fatbin") * elf["e_shentsize"]
    elf_bytes = bytearray(library + bytes(-len(library) % 8))
    for byte_range, _ in iter_fatbins(library):
        elf_bytes[byte_range] = bytes(byte_range.stop - byte_range.start)
    struct.pack_into(
        "<QQ",
        elf_bytes,
        header_offset + 24,
        len(elf_bytes),
        fatbin_count * len(complete_fatbin) + len(incomplete_fatbin),
    )
    yield bytes(elf_bytes)
    yield from (complete_fatbin for _ in range(fatbin_count))
    yield incomplete_fatbin


def _build_padded_fatbin(images: list[Image]) -> bytes:
    body = b""
    for image in images:
        data = image.data + (b"" if image.is_ptx else os.urandom(_CUBIN_PADDING))
        data += bytes(-len(data) % 8)
        uncompressed_image = image.patch_header(8, "<QI", len(data), 0).patch_header(
            40, "<QQQ", 0x11, 0, 0
        )
        body += uncompressed_image.header + data
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body
