"""For each check, an artifact built by real compilers that fails only that check."""

import re
from pathlib import Path

import pytest

from cudagate.checks.registry import CHECK_NAMES
from support.fixtures import device_code as device_code
from support.fixtures.channels import build_ops_library
from support.fixtures.cuda_stacks import build_ptxas
from support.fixtures.inventories import make_manifest
from support.fixtures.packages import make_conda, make_wheel
from support.fixtures.wheel_variants import make_nvidia_properties, make_variant_wheel

ARCHS = ("sm_70", "sm_80", "compute_80")
SOURCES = {
    "sum.cu": device_code.make_cuda_source("sum"),
    "scale.cu": device_code.make_cuda_source("scale"),
}
CUDART = ["cuda-cudart >=12.9,<13"]
CUDNN_7_1 = "unsigned long cudnnGetVersion(void) { return 7103; }"
NEEDS_GLIBC_2_14 = """
#include <string.h>
void copy(void *to, void *from, size_t size) { memcpy(to, from, size); }
"""
CALLS_TORCH = "void _ZN3c104pickEi(int); void f(void) { _ZN3c104pickEi(0); }"
OPENS_BUILTINS = """
void *dlopen(const char *, int);
void *f(void) { return dlopen("libnvrtc-builtins.so.12.9", 2); }
"""
ARCH_GUARDED_SOURCE = (
    "__global__ void scale(float *x) {\n#if __CUDA_ARCH__ < 800\nx[0] += 1;\n#endif\n}\n"
)
WARNING_ONLY_CHECKS = ("rpath", "requirements", "executable-stack")


def build_valid_library():
    return device_code.compile_cuda(ARCHS, sources=SOURCES)


def make_package(directory, files=(), ops=None, depends=(), **metadata):
    files = {"lib/libops.so": ops or build_valid_library(), **dict(files)}
    return make_conda(directory, files, depends=[*CUDART, *depends], **metadata)


def make_stale_library(library):
    last_index = len(re.findall(b"\x50\xed\x55\xba\x01\x00\x10\x00", library)) - 1
    return device_code.remove_images(library, "sm_70", container=last_index)


def build_version_mismatch_files():
    shipped_library, newer_library = (
        device_code.build_library(
            soname="libcore.so", source="void f(void) {}", versions={version: "f"}
        )
        for version in ("CORE_1", "CORE_2")
    )
    dependent_library = device_code.build_library(
        source="void f(void); void g() { f(); }", against=[newer_library], rpath="$ORIGIN"
    )
    return {"lib/libcore.so": shipped_library, "lib/libuser.so": dependent_library}


FAILING_PACKAGE_BUILDERS = {
    "device-code": lambda directory: make_package(
        directory, ops=device_code.build_library(source="int f(void) { return 1; }")
    ),
    "arch-coverage": lambda directory: make_package(
        directory, ops=device_code.remove_images(build_valid_library(), "sm_70")
    ),
    "kernel-coverage": lambda directory: make_package(
        directory, ops=make_stale_library(build_valid_library())
    ),
    "ptx-fallback": lambda directory: make_package(
        directory, ops=device_code.remove_images(build_valid_library(), "compute_80")
    ),
    "driver-floor": lambda directory: make_package(directory, constrains=["__cuda >=11.2"]),
    "runtime-compiler": lambda directory: make_package(
        directory, {"bin/ptxas": build_ptxas("13.0")}
    ),
    "fatbin-integrity": lambda directory: make_package(
        directory, ops=device_code.corrupt_container(build_valid_library(), 1)
    ),
    "needed-libs": lambda directory: make_package(
        directory, {"lib/libx.so": device_code.build_library(needed=["libnccl.so.2"])}
    ),
    "cuda-version": lambda directory: make_package(directory, build="cuda118_0"),
    "cudnn-version": lambda directory: make_package(
        directory,
        depends=["cudnn >=8.9,<9.11"],
        manifest=make_manifest(cuda="12.9", header="9.1.0"),
    ),
    "cudnn-arch": lambda directory: make_package(
        directory,
        {"lib/libcudnn.so.7": device_code.build_library(source=CUDNN_7_1, soname="libcudnn.so.7")},
    ),
    "bundled-driver": lambda directory: make_package(
        directory,
        {
            "lib/libcuda.so": device_code.build_library(
                source="int cuInit() {}", soname="libcuda.so.1"
            )
        },
    ),
    "rpath": lambda directory: make_package(
        directory, {"lib/libx.so": device_code.build_library(runpath="/opt/build/lib")}
    ),
    "glibc": lambda directory: make_package(
        directory,
        {"lib/libx.so": device_code.build_library(source=NEEDS_GLIBC_2_14)},
        depends=["__glibc >=2.12"],
    ),
    "python-abi": lambda directory: make_package(
        directory,
        {
            "lib/m.cpython-38-x86_64-linux-gnu.so": device_code.build_library(
                source="void PyInit_m() {}"
            )
        },
        depends=["python >=3.7,<3.8"],
    ),
    "requirements": lambda directory: make_package(
        directory,
        {"lib/libx.so": device_code.build_library(needed=["libc10.so"], source=CALLS_TORCH)},
        depends=["pytorch"],
    ),
    "hollow-kernels": lambda directory: make_package(
        directory, ops=device_code.compile_cuda(ARCHS, sources={"k.cu": ARCH_GUARDED_SOURCE})
    ),
    "opened-libs": lambda directory: make_package(
        directory,
        {
            "lib/libnvrtc.so.12": device_code.build_library(
                source=OPENS_BUILTINS, soname="libnvrtc.so.12"
            )
        },
    ),
    "wheel-variant": lambda directory: make_variant_wheel(
        directory,
        "gpu",
        make_nvidia_properties("60_real", lower="12.0"),
        {"ops/_ops.so": build_ops_library(*ARCHS)},
    ),
    "symbols": lambda directory: make_package(directory, build_version_mismatch_files()),
    "executable-stack": lambda directory: make_package(
        directory, {"lib/libx.so": device_code.build_library(flags=["-Wl,-z,execstack"])}
    ),
}


def get_problems(cli, artifact):
    result = cli("verify", artifact, "--arch", "7.0;8.0+PTX", "--json")
    findings = result.json["artifacts"][0]["findings"]
    return result.code, [finding for finding in findings if finding["severity"] != "note"]


@pytest.mark.network
@pytest.mark.toolchain
def test_the_valid_package_has_no_errors_or_warnings(cli, tmp_path):
    assert get_problems(cli, make_package(tmp_path)) == (0, [])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("check", CHECK_NAMES)
def test_each_failing_package_fails_only_its_check(cli, tmp_path, check):
    exit_code, findings = get_problems(cli, FAILING_PACKAGE_BUILDERS[check](tmp_path))

    assert {finding["check"] for finding in findings} == {check}
    assert exit_code == (0 if check in WARNING_ONLY_CHECKS else 1)
    assert all(finding["symptom"] and finding["fix"] for finding in findings)


@pytest.mark.parametrize("check", CHECK_NAMES)
def test_the_check_has_an_entry_in_the_docs(check):
    assert f"\n## {check}\n" in (Path(__file__).parents[2] / "docs/checks.md").read_text()


@pytest.mark.network
@pytest.mark.toolchain
def test_a_stale_object_is_blocked_with_its_library_kernel_and_gpus(cli, tmp_path):
    _, [finding] = get_problems(
        cli, make_package(tmp_path, ops=make_stale_library(build_valid_library()))
    )

    assert finding["kernels"] in (["sum(float*)"], ["scale(float*)"])
    for expected_text in ("lib/libops.so", finding["kernels"][0], "sm_70", "V100"):
        assert expected_text in finding["message"]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_kernel_that_nvcc_compiles_out_of_one_arch_is_reported(cli, tmp_path):
    source = (
        f"#if __CUDA_ARCH__ < "
        f"800\n{device_code.make_cuda_source('old')}#endif\n{device_code.make_cuda_source('kept')}"
    )
    fatbin = device_code.compile_cuda(ARCHS[:2], sources={"ops.cu": source}, output="-fatbin")
    artifact = make_wheel(tmp_path, {"ops/_ops.so": device_code.build_library(fatbin)})

    result = cli("verify", artifact, "--arch", "70,80", "--json").json["artifacts"][0]

    assert result["coverage"] == {"sm_70": "native", "sm_80": "partial"}
    assert result["findings"][0]["kernels"] == ["old(float*)"]
