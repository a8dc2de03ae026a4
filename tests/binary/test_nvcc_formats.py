"""Concatenated entries and Tile IR, as nvcc 13.5 writes them."""

import shutil
import subprocess

import numpy as np
import pytest

from cudagate.binary.device_code.machine_code import read_entry_options
from cudagate.binary.fatbin.extract import read_payloads
from cudagate.binary.reader import read_binary
from cudagate.binary.records import ImageKind
from cudagate.cuda.toolkits import find_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.cross_check import count_dumped_images, count_images
from support.fixtures.emulator_driver import launch_on_emulator, prepare_emulator
from support.fixtures.nvcc135 import compile_source, get_tool, make_gencode_flags

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SIMT_SOURCE = 'extern "C" __global__ void scale(float *x) { x[threadIdx.x] *= 3; }\n'
TILE_SOURCE = """
#include "cuda_tile.h"
extern "C" __tile_global__ void tile_add(float *x) { x[0] = x[1] + 1.0f; }
extern "C" __tile_global__ void tile_scale(float *x) { x[0] = x[1] * 3.0f; }
"""
TARGETS = make_gencode_flags("sm_80", "sm_90a", "sm_100f", "sm_103", "compute_75", "compute_90")
TILE_FLAGS = ("-std=c++20", "--enable-tile", "-c")


def read_images(path):
    ((fatbin, payloads),) = read_payloads(path)
    rows = zip(fatbin.images, payloads, read_entry_options(path.read_bytes()), strict=True)
    return {
        (image.kind, image.arch): (
            image.kernels,
            image.toolkit,
            image.ptx_isa,
            payload.rstrip(b"\0"),
            options,
        )
        for image, payload, options in rows
    }


@pytest.mark.parametrize(
    "flags", [(), ("--compress-mode=speed", "-Xptxas=-O2"), ("-rdc=true", "-Xfatbin=-ident=ops.cu")]
)
def test_concatenated_images_equal_separate_images(flags):
    separate_path = compile_source(SIMT_SOURCE, "-fatbin", *TARGETS, *flags)
    concatenated_path = compile_source(SIMT_SOURCE, "-fatbin", *TARGETS, *flags, "--concat")
    binary = read_binary(concatenated_path)
    assert not binary.faults
    assert [image.concatenated for image in binary.fatbins[0].images] == [True] * 6
    assert read_images(concatenated_path) == read_images(separate_path)
    assert count_images(binary) == count_dumped_images(get_tool("cuobjdump"), concatenated_path)


def test_tile_ir_has_kernel_names_and_requires_the_driver_of_its_version(cli):
    path = compile_source(TILE_SOURCE, *TILE_FLAGS, *make_gencode_flags("compute_90"))
    images = [image for fatbin in read_binary(path).fatbins for image in fatbin.images]
    (image,) = (image for image in images if image.kind is ImageKind.TILE)
    assert (image.kernels, image.toolkit) == ({"tile_add", "tile_scale"}, Version.from_parts(13, 5))
    targets = [("9.0;12.0", "620"), ("9.0", "615"), ("8.0", "620")]
    exit_codes = [
        cli("verify", path, "--arch", arch, "--driver", driver).code for arch, driver in targets
    ]
    assert exit_codes == [0, 1, 1]


@pytest.mark.parametrize(("source", "expected_code"), [("", 0), (TILE_SOURCE, 1)])
def test_only_real_tile_kernels_require_code_for_turing(cli, source, expected_code):
    """nvcc emits no Tile code for sm_75, and emits a placeholder if a file has no Tile kernel."""
    targets = make_gencode_flags("sm_75", "sm_80", "compute_80")
    path = compile_source(source + SIMT_SOURCE, *TILE_FLAGS, *targets)
    assert cli("verify", path, "--arch", "7.5;8.0;9.0").code == expected_code


def test_the_toolkit_table_agrees_with_nvcc():
    toolkit = find_toolkit(Version.from_parts(13, 5))
    (fatbin,) = read_binary(compile_source(SIMT_SOURCE, "-fatbin", *TARGETS)).fatbins
    assert {image.ptx_isa for image in fatbin.ptx} == {toolkit.ptx_isa}
    nvcc_output = subprocess.check_output([get_tool("nvcc"), "--list-gpu-code"], text=True)
    assert set(nvcc_output.split()) == {arch.base_arch.sm for arch in toolkit.archs}


def test_the_emulator_runs_concatenated_ptx():
    targets = make_gencode_flags("sm_80", "sm_90", "compute_80", "compute_90")
    path = compile_source(SIMT_SOURCE, "-fatbin", *targets, "--concat")
    directory = prepare_emulator("concat", lambda output: shutil.copy(path, output / "ops.fatbin"))
    session = launch_on_emulator(
        directory, "ops", "scale", np.ones(1, np.float32), gpu="sm_90", driver="620"
    )
    assert session.value[0][0] == 3
    assert {(event.image, event.ptx) for event in session.events} == {("sm_90", "compute_90")}
