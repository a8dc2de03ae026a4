"""The clang route, compared with real CUDA 8 binaries and Debian's oldest driver."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile

import lz4.block
import pytest
from elftools.elf.elffile import ELFFile

from cudagate.builder.programs.cuda8_fatbin import pack_fatbin
from cudagate.packages.reader import read_artifact
from support.corpus import releases
from support.fixtures.built_project import ROOT, create_project, run_build
from support.fixtures.debian import extract_debs
from support.fixtures.fatbins import find_container_offsets
from support.fixtures.toolchain import create_once, run_cuobjdump

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]

CELL = "cuda80_cudnn71_py27"
ARCHS = [35, 50, 61]  # one of each GPU generation that the cell supports
FIELDS = (
    "kind version header_size payload_size compressed_size options_at minor major arch "
    "name_at name_size flags reserved size"
)
# CUDA 8's fatBinaryCtl.h declares these calls. They select an image and compile it, with no GPU.
LOADER_SCRIPT = """
import ctypes, sys
loader, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
fatbin = ctypes.create_string_buffer(sys.stdin.buffer.read())
cubin, size = ctypes.c_void_p(), ctypes.c_size_t()
SET_BINARY, SET_TARGET, SET_FLAGS, LINUX_64 = 1, 2, 3, ctypes.c_longlong(0x11)
if status := (
    loader.fatBinaryCtl_Create(ctypes.byref(handle))
    or loader.fatBinaryCtl(handle, SET_BINARY, fatbin)
    or loader.fatBinaryCtl(handle, SET_TARGET, int(sys.argv[2]))
    or loader.fatBinaryCtl(handle, SET_FLAGS, LINUX_64)
    or loader.fatBinaryCtl_PickCandidate(handle)
    or loader.fatBinaryCtl_Compile(handle, ctypes.byref(cubin), ctypes.byref(size))
):
    sys.exit(status)
sys.stdout.buffer.write(ctypes.string_at(cubin, size.value))
"""
NO_CANDIDATE = 3


def create_wheel_project(directory):
    """Create a project from this repository's matrix.yaml, with only wheels and `ARCHS`."""
    text = (ROOT / "matrix.yaml").read_text().replace("[conda, wheel]", "[wheel]")
    text = re.sub(r"(?m)^archs: .*", f"archs: [{', '.join(f'sm_{arch}' for arch in ARCHS)}]", text)
    (create_project(directory) / "matrix.yaml").write_text(text)
    return directory


@pytest.fixture(scope="module")
def cuda_8_project():
    return create_once(
        "cuda-8-project",
        lambda directory: run_build(create_wheel_project(directory), "--only", CELL),
    )


@pytest.fixture(scope="module")
def library(cuda_8_project):
    (wheel,) = cuda_8_project.glob("dist/*.whl")
    return zipfile.ZipFile(wheel).read("gate_ops/_native.so")


@pytest.fixture(scope="module")
def driver_390():
    package_suffixes = ("cuda1", "fatbinaryloader", "ptxjitcompiler1")
    root = extract_debs(
        "bullseye", *(f"libnvidia-legacy-390xx-{suffix}" for suffix in package_suffixes)
    )
    return root / "usr/lib/x86_64-linux-gnu"


def split_containers(data):
    extents = (
        (offset, 16 + struct.unpack_from("<Q", data, offset + 8)[0])
        for offset in find_container_offsets(data)
    )
    return [data[offset : offset + size] for offset, size in extents]


def iter_entries(container):
    """Yield each entry's header fields by name, parsed independently of cudagate."""
    offset = 16
    while offset < len(container):
        values = struct.unpack_from("<HHIQIIHHIIIQQQ", container, offset)
        entry = dict(zip(FIELDS.split(), values, strict=True))
        start, end = (
            offset + entry["header_size"],
            offset + entry["header_size"] + entry["payload_size"],
        )
        yield entry | {
            "rest_of_header": container[offset + 64 : start],
            "body": container[start:end],
        }
        offset = end


def decompress_ptx(entry):
    compressed_ptx = entry["body"][: entry["compressed_size"]]
    return lz4.block.decompress(compressed_ptx, uncompressed_size=entry["size"])


def get_entry_layout(entry):
    """Return the properties of a PTX `entry` that are independent of its text and arch."""
    padding = entry["body"][entry["compressed_size"] :]
    text = decompress_ptx(entry)
    variable_fields = ("payload_size", "compressed_size", "size", "arch", "body")
    return {name: value for name, value in entry.items() if name not in variable_fields} | {
        "aligned": entry["payload_size"] % 8 == 0,
        "padded with 1 to 8 zeros": 1 <= len(padding) <= 8 and not any(padding),
        "size is the text's": len(text) == entry["size"],
        "text ends in a NUL": text.endswith(b"\0"),
        "target is the header's": f".version 5.0\n.target sm_{entry['arch']}\n".encode() in text,
    }


def test_every_container_field_matches_cuda_8_output(library):
    (wheel,) = releases.fetch_releases(
        releases.select_releases(["cupy_cuda80"]), releases.get_default_directory()
    )
    with zipfile.ZipFile(wheel) as cupy:
        members = ("cupy/cuda/thrust.so", "cupy/_lib/libcudnn.so.7")
        reference_containers = [
            container for name in members for container in split_containers(cupy.read(name))
        ]
    ptx_entries = [
        entry
        for container in reference_containers
        for entry in iter_entries(container)
        if entry["kind"] == 1
    ]
    (entry_with_options,) = [entry for entry in ptx_entries if entry["header_size"] > 72]
    layouts = [get_entry_layout(entry) for entry in ptx_entries if entry is not entry_with_options]
    assert len(layouts) > 150 and all(layout == layouts[0] for layout in layouts)

    actual_containers = split_containers(library)
    assert len(actual_containers) == 3 and {data[:8] for data in actual_containers} == {
        data[:8] for data in reference_containers
    }
    for container in actual_containers:
        assert [entry["arch"] for entry in iter_entries(container)] == ARCHS
        assert [get_entry_layout(entry) for entry in iter_entries(container)] == [layouts[0]] * len(
            ARCHS
        )
    (repacked_entry,) = iter_entries(
        pack_fatbin({60: decompress_ptx(entry_with_options)}, " -maxrregcount=48 ")
    )
    assert get_entry_layout(repacked_entry) == get_entry_layout(entry_with_options)


def test_cuobjdump_finds_ptx_5_0_for_each_arch_and_no_cubin(library, tmp_path):
    (tmp_path / "native.so").write_bytes(library)
    dump = run_cuobjdump("--dump-ptx", "--dump-elf", tmp_path / "native.so")
    assert re.findall(r"\.version 5\.0\n\.target sm_(\d+)", dump) == [*map(str, ARCHS)] * 3
    assert "Fatbin elf code" not in dump


def test_driver_390_exports_every_call_that_gate_ops_looks_up(library, driver_390):
    source = (ROOT / "ops_src/csrc/driver.c").read_text()
    calls = re.findall(r"X\((cu\w+)\)", source)
    # cuda.h renames some functions, so read the symbol names from the built library.
    symbol_names = {name.decode() for name in re.findall(rb"(?<![\w])(cu[A-Z]\w+)\0", library)}
    assert len(calls) == 16 and {re.sub(r"_v\d$", "", name) for name in symbol_names} >= set(calls)
    assert "cuMemAlloc_v2" in symbol_names
    with (driver_390 / "nvidia/legacy-390xx/libcuda.so.1").open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported_names = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert symbol_names - exported_names == set()


def test_driver_390_compiles_each_fatbin_to_a_cubin(library, driver_390):
    (loader,) = driver_390.glob("libnvidia-fatbinaryloader.so.390.*")
    search_paths = [
        driver_390 / "nvidia/legacy-390xx",
        os.environ.get("LD_LIBRARY_PATH", driver_390),
    ]
    env = {"LD_LIBRARY_PATH": ":".join(map(str, search_paths))}

    def load_container(container, arch):
        argv = [sys.executable, "-I", "-S", "-c", LOADER_SCRIPT, loader, str(arch)]
        return subprocess.run(argv, input=container, env=env, capture_output=True)

    for container in split_containers(library):
        kernels = re.findall(rb"\.entry (\w+)", decompress_ptx(next(iter_entries(container))))
        for arch in ARCHS:
            process = load_container(container, arch)
            assert process.returncode == 0, process.stderr
            assert (process.stdout[:4], process.stdout[48]) == (b"\x7fELF", arch)  # e_flags
            assert kernels and all(b".text." + kernel in process.stdout for kernel in kernels)
    assert load_container(container, 30).returncode == NO_CANDIDATE
    newer_ptx = decompress_ptx(next(iter_entries(container))).replace(
        b".version 5.0", b".version 6.5"
    )
    assert load_container(pack_fatbin({35: newer_ptx}), 35).returncode != 0


def test_the_cuda_8_wheel_passes_on_the_emulator_and_is_pinned_for_a_k40m(
    cuda_8_project, cli, tmp_path
):
    project = shutil.copytree(cuda_8_project, tmp_path / "project")
    manifest = read_artifact(next(project.glob("dist/*.whl"))).manifest
    assert (manifest.route, manifest.cubins, str(manifest.cudnn_header)) == ("clang", (), "7.1.2")
    assert set(map(str, manifest.min_drivers.values())) == {"367.48"}
    assert manifest.toolchain["clang"].startswith("18.")

    run = cli("run", "--matrix", project / "matrix.yaml", "--only", CELL)
    assert run.code == 0, run.out + run.err
    assert re.search(rf"{CELL}\w+ +sm_35,sm_50,sm_61 +jit +>=367\.48 +emulated", run.out)
    machine_options = (
        "--gpu",
        "Tesla K40m",
        "--driver",
        "375.39",
        "--python",
        "2.7",
        "--format",
        "pip",
    )
    pin_run = cli("pin", "gate-ops", "--ledger", project / "release", *machine_options)
    assert "gate-ops==0.1.0+cu80.cudnn71" in pin_run.out
    assert "PTX only" in pin_run.out and "driver 367.48 or newer" in pin_run.out
    assert "you must provide libcudnn.so.7 (cuDNN 7.1 for CUDA 8.0)" in pin_run.out
    assert "cupy_cuda80-7.8.0" in pin_run.out


KERNEL = """
#include <stddef.h>
template <class T> __device__ T twice(T x) { return 2 * x; }
extern "C" __global__ void __launch_bounds__(64) k(float *a, double *b, size_t n) {
  __shared__ float s[64];
  s[threadIdx.x] = expf(a[0]) + sqrtf(a[1]) + fmaxf(a[2], SCALE) + twice(a[3]) + min(1, (int)n);
  __syncthreads();
  atomicAdd(a, s[0]);
  b[0] = sin(b[1]) + pow(b[2], b[3]);
}
"""
REJECTED_COMMANDS = {
    "--fatbin -arch=sm_35 k.cu": "no cubins",
    "--fatbin -arch=compute_35 -lineinfo k.cu": "--generate-line-info",
    "--fatbin -arch=compute_35 k.cu": "undeclared identifier 'SCALE'",
    "--fatbin -arch=compute_35 later.cu": "requires PTX ISA .version 6.0",
    "--fatbin -arch=compute_35 undefined.cu": "Unresolved extern function",
    "--fatbin -arch=compute_35 system.cu": "'stdio.h' file not found",
}


def test_the_nvcc_shim_compiles_math_and_rejects_features_unsupported_by_cuda_8(project, tmp_path):
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [8.0]")
    project.edit(", sm_70, sm_75", "")
    sources = {
        "k.cu": KERNEL,
        "later.cu": '__global__ void k() { asm volatile("bar.warp.sync 1;"); }',
        "undefined.cu": "__device__ void absent(); __global__ void k() { absent(); }",
        "system.cu": "#include <stdio.h>",
    }
    for name, text in sources.items():
        (project.directory / "ops_src" / name).write_text(text)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    flags = "-arch=compute_35 -DSCALE=2.f -std=c++11 -O2"
    lines = [
        f'nvcc --ptx {flags} k.cu -o "$OUT/plain.ptx"',
        f'nvcc --ptx {flags} -ftz=true -fmad=false k.cu -o "$OUT/strict.ptx"',
        f'nvcc --fatbin {flags} -maxrregcount=48 -use_fast_math k.cu -o "$OUT/k.fatbin"',
        *(
            f'if nvcc {arguments} 2> "$OUT/{index}"; then exit 1; fi'
            for index, arguments in enumerate(REJECTED_COMMANDS)
        ),
    ]
    settings = {"command": "\n".join(lines), "env": {"OUT": str(output_directory)}}
    project.add(f"builder: rattler-build\nbuild: {json.dumps(settings)}")
    project.build()

    assert "atom.global.add.f32" in (output_directory / "plain.ptx").read_text()
    assert "add.rn.ftz.f32" in (output_directory / "strict.ptx").read_text()
    assert "add.rn.ftz.f32" not in (output_directory / "plain.ptx").read_text()
    (entry,) = iter_entries((output_directory / "k.fatbin").read_bytes())
    assert b"--maxrregcount=48" in entry["rest_of_header"]
    for index, expected_message in enumerate(REJECTED_COMMANDS.values()):
        assert expected_message in (output_directory / str(index)).read_text()
