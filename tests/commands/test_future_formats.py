"""Fatbin fields, sonames, labels and driver calls that are newer than cudagate's tables."""

import struct
from pathlib import Path

import pytest

from cudagate.cuda.drivers import NEWEST_CUDA, NEWEST_DRIVER
from support.fixtures.cuda_stacks import build_kernel_library, make_call_source
from support.fixtures.device_code import build_library
from support.fixtures.fatbins import make_cubin, make_fatbin, make_ptx
from support.fixtures.installed_environments import build_cudnn_library
from support.fixtures.packages import make_conda, make_wheel

MAJOR = NEWEST_CUDA.major + 1
NEXT_MINOR = f"{NEWEST_CUDA.major}.{NEWEST_CUDA.minor + 1}"
FUTURE_DRIVER = str(NEWEST_DRIVER.major + 30)
ENTRY_OFFSET, UNKNOWN_FLAG = 16, 1 << 40


def set_field(data, offset, layout, update):
    patched_data = bytearray(data)
    (value,) = struct.unpack_from(layout, data, offset)
    struct.pack_into(layout, patched_data, offset, update(value))
    return bytes(patched_data)


def add_unknown_flag(fatbin):
    return set_field(fatbin, ENTRY_OFFSET + 40, "<Q", lambda flags: flags | UNKNOWN_FLAG)


def make_future_abi_fatbin():
    """Return a cubin with the next ABI version, whose e_flags have another layout."""
    fatbin = make_fatbin(make_cubin("sm_90", toolkit="13.0"))
    elf_offset = fatbin.index(b"\x7fELF")
    fatbin = set_field(fatbin, elf_offset + 8, "<B", lambda version: version + 1)
    return set_field(fatbin, elf_offset + 48, "<I", lambda flags: flags << 8 & 0xFFFFFFFF)


def make_future_target_fatbin():
    fatbin = make_fatbin(make_ptx("sm_90", isa="19.0"))
    return fatbin.replace(b"sm_90\n.address_size 64", b"sm_90x\n.address_size64")


CUBIN = make_fatbin(make_cubin("sm_90"))
FUTURE_FATBINS = {
    "container-version": set_field(CUBIN, 4, "<H", lambda version: version + 1),
    "entry-version": set_field(CUBIN, ENTRY_OFFSET + 2, "<H", lambda version: version + 0x100),
    "compression": add_unknown_flag(CUBIN.replace(b"\x7fELF", b"\0\1\2\3")),
    "flag": add_unknown_flag(make_fatbin(make_ptx("sm_90"))),
    "cubin-abi": make_future_abi_fatbin(),
    "ptx-target": make_future_target_fatbin(),
}


def run_verify(cli, path, *arguments):
    result = cli("verify", path, *arguments, "--json")
    findings = result.json["artifacts"][0].get("findings", ())
    return result.code, [entry["message"] for entry in findings if entry["severity"] == "error"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("name", FUTURE_FATBINS)
def test_a_newer_fatbin_field_neither_passes_nor_blocks(cli, name):
    Path("libops.so").write_bytes(build_library(CUBIN, FUTURE_FATBINS[name]))
    assert run_verify(cli, "libops.so", "--arch", "9.0") == (3, [])


def test_a_native_cubin_that_decodes_is_not_affected_by_an_unknown_flag(cli):
    Path("ops.fatbin").write_bytes(add_unknown_flag(CUBIN))
    assert run_verify(cli, "ops.fatbin", "--arch", "9.0") == (0, [])


def test_a_cubin_for_a_newer_gpu_does_not_affect_known_gpus(cli):
    Path("ops.fatbin").write_bytes(
        make_fatbin(make_cubin("sm_90"), make_cubin("sm_190", toolkit="13.0"))
    )
    assert run_verify(cli, "ops.fatbin", "--arch", "9.0") == (0, [])
    assert run_verify(cli, "ops.fatbin") == (0, [])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("package_format", ["wheel", "conda"])
@pytest.mark.parametrize(
    ("cuda", "sonames"),
    [
        (NEXT_MINOR, [f"libcudart.so.{NEWEST_CUDA.major}", "libcurand.so.10"]),
        (f"{MAJOR}.0", [f"libcudart.so.{MAJOR}", f"libcublas.so.{MAJOR}", "libcufft.so.13"]),
        (f"{MAJOR}.0", [f"libcudart.so.{MAJOR}", "libcurand.so.10", "libcusparse.so.12"]),
        (f"{MAJOR}.0", [f"libcudart.so.{MAJOR}", "libcudnn.so.10"]),
    ],
    ids=["minor", "major", "unchanged-sonames", "cudnn"],
)
def test_a_package_for_a_newer_cuda_is_not_blocked(cli, package_format, cuda, sonames):
    major, compact = int(cuda.partition(".")[0]), cuda.replace(".", "")
    stems = [soname.partition(".")[0].removeprefix("lib") for soname in sonames]
    if package_format == "wheel":
        rpath = f"$ORIGIN/../nvidia/cu{major}/lib:$ORIGIN/../nvidia/cudnn/lib"
        names = {
            "cudart": f"cuda-runtime>={cuda},<{major + 1}",
            "cudnn": f"cudnn-cu{major}>=10,<11",
        }
        files = {
            "ops/libops.so": build_kernel_library(
                "sm_90", toolkit=cuda, needed=tuple(sonames), rpath=rpath
            )
        }
        requires = [f"nvidia-{names.get(stem, stem)}" for stem in stems]
        path = make_wheel(Path(), files, version=f"1.0+cu{compact}", requires=requires)
    else:
        names = {"cudart": f"cuda-cudart >={cuda},<{major + 1}", "cudnn": "libcudnn >=10,<11"}
        files = {
            "lib/libops.so": build_kernel_library("sm_90", toolkit=cuda, needed=tuple(sonames))
        }
        depends = [names.get(stem, f"lib{stem}") for stem in stems]
        depends += [f"cuda-version >={cuda},<{major + 1}", f"__cuda >={major}"]
        path = make_conda(Path(), files, build=f"cuda{compact}_0", depends=depends)
    arguments = ("--arch", "9.0", "--driver", FUTURE_DRIVER)
    assert run_verify(cli, path, *arguments) == (3 * (major == MAJOR), [])
    assert run_verify(cli, path, "--arch", "9.0")[1] == []
    assert run_verify(cli, path, "--arch", "9.0", "--driver", "570")[0] == 1


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(("driver", "expected_code"), [("580", 3), (FUTURE_DRIVER, 3), (None, 0)])
def test_an_unknown_driver_call_is_not_assumed_to_exist(cli, driver, expected_code):
    source = make_call_source("cuInit", "cuCtxCreate_v19")
    Path("libops.so").write_bytes(
        build_kernel_library("sm_90", source=source, needed=("libcuda.so.1",))
    )
    arguments = ["--driver", driver] if driver else []
    assert run_verify(cli, "libops.so", "--arch", "9.0", *arguments) == (expected_code, [])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(("version_number", "expected_code"), [(99900, 0), (100000, 3)])
def test_a_newer_cudnn_major_is_not_assumed_to_support_a_gpu(cli, version_number, expected_code):
    soname = f"libcudnn.so.{version_number // 10000}"
    files = {f"lib/{soname}": build_cudnn_library(version_number, 13000, soname=soname)}
    files["lib/libops.so"] = build_kernel_library("sm_75", needed=(soname,), rpath="$ORIGIN")
    assert run_verify(cli, make_conda(Path(), files), "--arch", "7.5") == (expected_code, [])


@pytest.mark.parametrize("gpu", ["19.0", "NVIDIA Z900"])
def test_an_unknown_gpu_is_a_usage_error(cli, gpu):
    Path("ops.fatbin").write_bytes(CUBIN)
    assert cli("verify", "ops.fatbin", "--machine", f"{gpu}:{FUTURE_DRIVER}").code == 2
