"""A kernel that fails to launch or is empty on a declared GPU is an error."""

import json
from dataclasses import replace

import pytest

import cudagate
from cudagate.analysis.coverage import has_arch_in_name
from cudagate.binary.records import Fatbin, Image, ImageKind
from cudagate.cuda.arch import Arch
from support.fixtures import external_packages
from support.fixtures.channels import add_conda
from support.fixtures.cuda_stacks import get_doctor_problems, get_verify_problems
from support.fixtures.device_code import build_library, compile_cuda, make_cubin
from support.fixtures.device_code import make_fatbin as fatbin
from support.fixtures.inventories import (
    make_binary,
    make_binary_inventory,
    make_fatbin_record,
    verify_inventory,
)
from support.fixtures.packages import make_wheel
from support.fixtures.releases import Project, get_blocking_rules

GUARDED_SOURCE = """
__global__ void portable(int *p) { *p = 1; }
__global__ void empty_on_turing(int *p) {
#if __CUDA_ARCH__ >= 800
  *p += 1;
#endif
}
__global__ void traps_on_turing(int *p) {
#if __CUDA_ARCH__ >= 800
  *p += 2;
#else
  __trap();
#endif
}
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
__global__ void absent_on_turing(int *p) { *p += 3; }
#endif
"""
EXPECTED_ERRORS = {
    ("hollow-kernels", "silent", "empty_on_turing(int*)"),
    ("hollow-kernels", "loud", "traps_on_turing(int*)"),
    ("kernel-coverage", "for-newer-gpus", "absent_on_turing(int*)"),
}
POINTER_KERNEL = "_Z5scalePf"  # scale(float*)
CUB_KERNEL = "_ZN3cub21CUB_200800_SM_700_80016DeviceScanKernelIPfEEvT_"


def compile_guarded_library(newest_image="sm_90"):
    sources = {"ops.cu": GUARDED_SOURCE}
    return compile_cuda(("sm_75", newest_image), sources=sources, flags=("-cudart=static",))


def get_errors(artifact_json):
    return {
        (finding["check"], finding["code"], *finding["kernels"])
        for finding in artifact_json["findings"]
        if finding["severity"] == "error"
    }


def make_fatbin(*, portable=True, **bodies_by_kernel):
    """Return a fatbin for sm_75, sm_80 and sm_90, with kernel bodies as in `bodies_by_kernel`."""
    return make_fatbin_for_archs("75 80 90", bodies_by_kernel, portable=portable)


def make_fatbin_for_archs(archs, bodies_by_kernel, *, portable=True):
    kernels = frozenset({*bodies_by_kernel, *["portable"] * portable})
    images = []
    for arch in archs.split():
        empty_kernels = frozenset(
            kernel for kernel, bodies in bodies_by_kernel.items() if arch not in bodies.split()
        )
        fields = {
            "kernels": kernels,
            "hollow_kernels": empty_kernels,
            "silent_kernels": empty_kernels,
        }
        images.append(Image(kind=ImageKind.CUBIN, arch=Arch.parse(f"sm_{arch}"), **fields))
    return Fatbin(tuple(images))


def get_severities(fatbins, archs, check="hollow-kernels"):
    findings = verify_inventory(make_binary_inventory(make_binary(*fatbins)), archs).findings
    return {
        kernel: finding.severity
        for finding in findings
        if finding.check == check
        for kernel in finding.kernels
    }


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path, {"ops/libops.so": compile_guarded_library()})


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "option", [("--arch", "7.5;9.0"), ("--gpu", "T4"), ("--machine", "T4:580")]
)
def test_each_option_that_declares_a_gpu_blocks(cli, wheel, option):
    run = cli("verify", wheel, *option, "--json")
    assert (run.code, get_errors(run.json["artifacts"][0])) == (1, EXPECTED_ERRORS)


@pytest.mark.network
@pytest.mark.toolchain
def test_the_python_api_blocks(wheel):
    result = cudagate.verify(wheel, arch="7.5;9.0", isolated=True)
    assert result.exit_code == 1
    assert [error.archs for error in result.artifacts[0].errors] == [(Arch(75),)] * 3


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("options", [(), ("--arch", "9.0")])
def test_an_undeclared_gpu_does_not_block(cli, wheel, options):
    assert cli("verify", wheel, *options).code == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_waivers_accept_the_kernels_that_they_list(cli, wheel, tmp_path):
    waiver_file = tmp_path / "waivers.json"
    waivers = [
        {"check": check, "kernel": "*_on_turing", "reason": "guarded by host code"}
        for check in ("hollow-kernels", "kernel-coverage")
    ]
    waiver_file.write_text(json.dumps(waivers))
    run = cli("verify", wheel, "--arch", "7.5", "--waivers", waiver_file, "--json")
    assert (run.code, len(run.json["artifacts"][0]["waived"])) == (0, 3)


@pytest.mark.network
@pytest.mark.toolchain
def test_doctor_reports_an_empty_kernel_as_a_warning(env):
    env.install_wheel("ops", {"ops/libops.so": compile_guarded_library()})
    assert set(get_doctor_problems(env, gpu="T4")) == {("ops", "warning", "hollow-kernels")}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_body_that_only_newer_ptx_has_is_compared(cli, tmp_path):
    wheel = make_wheel(tmp_path, {"ops/libops.so": compile_guarded_library("compute_90")})
    run = cli("verify", wheel, "--arch", "7.5", "--json")
    assert get_errors(run.json["artifacts"][0]) == EXPECTED_ERRORS


@pytest.mark.network
@pytest.mark.toolchain
def test_the_gate_blocks_an_external_build(cli, tmp_path):
    matrix_settings = {
        "cuda": ["12.9"],
        "python": ["3.12"],
        "archs": ["sm_75", "sm_90"],
        "formats": ["wheel"],
    }
    project = Project.create(
        tmp_path / "project", builder="external", gate={"evidence": "static"}, **matrix_settings
    )
    external_packages.make_external_wheel(project.dist, compile_guarded_library())
    run = cli("gate", "--matrix", project.directory / "matrix.yaml", "--json")
    assert (run.code, set(get_blocking_rules(run))) == (1, {"hollow-kernels", "kernel-coverage"})


@pytest.mark.network
@pytest.mark.toolchain
def test_audit_blocks_only_for_a_declared_gpu(cli, tmp_path):
    channel = tmp_path / "channel"
    for day in (1, 2):
        add_conda(channel, f"1.{day}", day=day, files={"lib/libops.so": compile_guarded_library()})
    assert cli("audit", channel, "ops", "--no-patches").code == 0
    assert cli("audit", channel, "ops", "--no-patches", "--gpu", "T4").code == 1


@pytest.mark.parametrize(
    ("kernel", "body_archs", "expected"),
    [
        ("_ZN7cutlass6KernelI4GemmEEvv", "80 90", "note"),
        ("gemm_sm80", "80 90", "note"),
        ("apply_cc90", "90", "note"),
        ("ampere_gemm", "80 90", "note"),
        ("_Z11tma_scatterPf", "90", "note"),
        ("_Z11tma_scatterPf", "80 90", "error"),
        ("_Z6bitmapPf", "90", "error"),
        ("maxwell_step", "80 90", "error"),
        (CUB_KERNEL, "80 90", "error"),
        ("only_for_one_major", "80", "error"),
    ],
)
def test_a_kernel_is_exempt_only_if_its_name_identifies_its_archs(kernel, body_archs, expected):
    assert get_severities([make_fatbin(**{kernel: body_archs})], "75") == {kernel: expected}


def test_a_kernel_for_a_range_of_archs_is_exempt_if_it_has_a_counterpart():
    fatbins = [make_fatbin(ranged="80", counterpart="75 90")]
    assert get_severities(fatbins, "75,90") == {"ranged": "note"}


@pytest.mark.parametrize(
    ("kernel", "is_silent", "expected"),
    [
        ("_Z4copyILi8EfLb0EEvPT0_", True, "warning"),  # copy<8, float, false>
        ("_Z4copyILi8EfLb1EEvPT0_", False, "warning"),  # copy<8, float, true>
        ("_Z4copyILi8EfLb1EEvPT0_", True, "error"),
        ("_Z4copyILi4EdLb0EEvPT0_", False, "error"),  # copy<4, double, false>
    ],
)
def test_an_instance_with_another_vector_width_warns(kernel, is_silent, expected):
    images = make_fatbin(**{kernel: "90", "_Z4copyILi4EfLb0EEvPT0_": "75 80 90"}).images
    if not is_silent:
        images = tuple(replace(image, silent_kernels=frozenset()) for image in images)
    assert get_severities([Fatbin(images)], "75") == {kernel: expected}


def test_a_kernel_with_only_an_arch_specific_body_is_exempt():
    assert get_severities([make_fatbin_for_archs("80 90a", {"tma": "90a"})], "80") == {
        "tma": "note"
    }


def test_nothing_is_exempt_on_a_gpu_where_no_kernel_has_a_body():
    only_fatbin = make_fatbin(gemm_sm80="80 90", portable=False)
    assert get_severities([only_fatbin], "75") == {"gemm_sm80": "error"}
    assert get_severities([only_fatbin, make_fatbin()], "75") == {"gemm_sm80": "note"}


@pytest.mark.network
@pytest.mark.toolchain
def test_nothing_is_exempt_on_a_gpu_whose_images_have_no_kernel(cli, tmp_path):
    library = build_library(fatbin(make_cubin("sm_75", ()), make_cubin("sm_90", "gemm_sm90")))
    findings = get_verify_problems(
        cli, make_wheel(tmp_path, {"ops/libops.so": library}), "--arch", "7.5"
    )
    assert findings["error", "kernel-coverage"]["kernels"] == ["gemm_sm90"]


@pytest.mark.parametrize(
    ("kernel", "archs", "portable", "expected"),
    [
        (POINTER_KERNEL, "75", True, "error"),
        (POINTER_KERNEL, "75 80 90", True, "warning"),
        (POINTER_KERNEL, "75 80 90", False, "error"),
        ("_Z5scaleIfEvPT_", "75", True, None),  # scale<float>(float*)
        ("_Z7warm_upv", "75", False, None),
    ],
)
def test_severity_of_a_kernel_that_is_empty_in_every_image(kernel, archs, portable, expected):
    fatbins = [make_fatbin_for_archs(archs, {kernel: ""}, portable=portable)]
    assert get_severities(fatbins, "75").get(kernel) == expected
    assert get_severities(fatbins, "") == {}


def test_statically_linked_vendor_code_does_not_exempt_first_party_kernels():
    first_party_fatbins = [make_fatbin(first_party="80 90"), make_fatbin(), make_fatbin()]
    vendor_fatbins = [
        make_fatbin_for_archs(arch, {f"gemm_sm{arch}": arch}) for arch in ("75", "80", "90")
    ]
    vendor_fatbins.append(make_fatbin_for_archs("70 75 80 90", {"gemv_sm80": "70 75 80 90"}))
    vendor_fatbins.append(make_fatbin_for_archs("70 75 80 90", {"vendor_gemv": "80 90"}))
    expected = {"first_party": "error", "vendor_gemv": "warning"}
    assert get_severities([*first_party_fatbins, *vendor_fatbins], "75") == expected


@pytest.mark.parametrize(("name", "expected"), [("volta_sgemm", "warning"), ("own_sm80", "error")])
def test_vendor_code_that_was_pruned_to_the_usual_archs_only_warns(name, expected):
    fatbins = [make_fatbin(gemv="80 90"), make_fatbin(**{name: "75 80 90"})]
    fatbins += [
        make_fatbin_for_archs(arch, {f"gemm_sm{arch}": arch}) for arch in ("75", "80", "90")
    ]
    assert get_severities(fatbins, "75") == {"gemv": expected}


@pytest.mark.parametrize("namespace", ["CUB_200800_SM_700_800", "THRUST_300102_SM_750_1000_NS"])
def test_an_abi_namespace_is_not_parsed_as_an_arch(namespace):
    assert not has_arch_in_name([f"_ZN3cub{len(namespace)}{namespace}6KernelEv"])
    assert has_arch_in_name([f"_ZN3cub{len(namespace)}{namespace}11Kernel_sm80Ev"])


def test_a_stale_object_with_cub_kernels_is_not_exempt():
    stale_fatbin = make_fatbin_for_archs("70", {CUB_KERNEL: "70"}, portable=False)
    fatbins = [make_fatbin_record("70 80 90"), make_fatbin_record("70 80 90"), stale_fatbin]
    assert get_severities(fatbins, "90", "kernel-coverage") == {CUB_KERNEL: "error"}


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("arch", "expected"), [("7.5", {"warning"}), ("8.0", set()), ("9.0", {"error"})]
)
def test_an_on_demand_library_is_exempt_only_below_its_oldest_arch(cli, tmp_path, arch, expected):
    soname = "libnvjpeg.0123abcd.so.12"
    files = {
        "ops/libops.so": build_library(
            fatbin(make_cubin("sm_75"), make_cubin("sm_80"), make_cubin("sm_90"))
        ),
        f"ops.libs/{soname}": build_library(fatbin(make_cubin("sm_80")), soname=soname),
    }
    options = ("--arch", arch, "--select", "arch-coverage")
    assert {
        key[0] for key in get_verify_problems(cli, make_wheel(tmp_path, files), *options)
    } == expected
