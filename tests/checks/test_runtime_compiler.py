"""Packages that compile kernels at run time are judged by ptxas or NVRTC."""

from dataclasses import replace

import pytest

from cudagate.cuda.version import Version
from support.fixtures.inventories import (
    get_findings,
    make_binary,
    make_cell_target,
    make_fatbin_record,
    make_target,
    make_wheel_inventory,
    verify_inventory,
)


def make_ptxas(release, name="ptxas"):
    version = release and Version.parse(release)
    return make_binary(path=f"triton/bin/{name}", type="executable", release=version)


def get_problem_codes(inventory, archs, driver=None):
    findings = get_findings(inventory, "runtime-compiler", make_target(archs, driver))
    return [(finding.severity, finding.code) for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize(
    ("release", "arch", "driver", "expected_code"),
    [
        ("12.8", "90", "535", None),
        ("12.8", "103", "580", "predates-gpu"),
        ("12.9", "121", "580", None),
        ("12.9", "110", "580", "predates-gpu"),
        ("13.0", "70", "580", "dropped-gpu"),
        ("12.3", "80", "470", "needs-driver"),
        ("13.9", "90", "580", None),
    ],
)
def test_a_bundled_ptxas_decides_the_verdict(release, arch, driver, expected_code):
    inventory = make_wheel_inventory(make_ptxas(release), name="triton")
    expected_codes = [("error", expected_code)] if expected_code else []
    assert get_problem_codes(inventory, arch, driver) == expected_codes
    verdict = verify_inventory(inventory, make_target(arch, driver)).verdict
    assert verdict == ("blocked" if expected_code else "pass")


@pytest.mark.parametrize("release", [None, "14.0"])
def test_a_ptxas_of_an_unknown_release_is_not_checked(release):
    inventory = make_wheel_inventory(make_ptxas(release), name="triton")
    assert verify_inventory(inventory, make_target("90", "620")).verdict == "unchecked"


@pytest.mark.parametrize(
    ("version", "failing_archs"), [("3.8.0", ["sm_100"]), ("3.9.0", ["sm_90", "sm_100"])]
)
def test_triton_selects_its_ptxas_by_the_gpu(version, failing_archs):
    binaries = make_ptxas("12.9"), make_ptxas("13.1", "ptxas-blackwell")
    inventory = make_wheel_inventory(*binaries, name="triton", version=version)
    (error,) = verify_inventory(inventory, make_target("80;90;100", "570")).errors
    assert [arch.sm for arch in error.archs] == failing_archs


@pytest.mark.parametrize(
    ("requirement", "calls", "arch", "expected_codes"),
    [
        ("nvidia-cuda-nvrtc-cu12", ["nvrtcGetCUBIN"], "121", []),
        ("nvidia-cuda-nvrtc-cu12<12.7", ["nvrtcGetCUBIN"], "120", [("error", "predates-gpu")]),
        ("nvidia-cuda-nvrtc-cu12<12.7", ["nvrtcGetPTX"], "120", [("warning", "older-ptx")]),
        ("nvidia-cuda-nvrtc-cu12", ["nvrtcGetPTX"], "37", [("error", "dropped-gpu")]),
    ],
)
def test_a_linked_nvrtc_is_judged_by_the_best_release_in_its_range(
    requirement, calls, arch, expected_codes
):
    imports = frozenset({"nvrtcCompileProgram", *calls})
    binary = make_binary(needed=("libnvrtc.so.12",), cuda_imports=imports)
    inventory = make_wheel_inventory(binary, requires=[requirement])
    assert get_problem_codes(inventory, arch) == expected_codes


@pytest.mark.parametrize(
    ("needed", "requires", "expected_verdict"),
    [
        (["libnccl.so.2"], [], "unchecked"),
        ([], ["triton"], "unchecked"),
        ([], ["nvidia-cublas-cu12; extra == 'cu12'"], "unchecked"),
        (["libcudart.so.12"], ["nvidia-cuda-runtime-cu12"], "blocked"),
        (["libtorch.so"], ["torch"], "blocked"),
        ([], [], "blocked"),
    ],
)
def test_a_binding_without_kernels_is_not_blocked_for_a_declared_gpu(
    needed, requires, expected_verdict
):
    inventory = make_wheel_inventory(make_binary(needed=tuple(needed)), requires=requires)
    assert verify_inventory(inventory, "89").verdict == expected_verdict


def test_a_matrix_build_that_lost_its_kernels_is_blocked_although_it_links_a_library():
    inventory = make_wheel_inventory(make_binary(needed=("libcublas.so.12",)))
    (error,) = get_findings(inventory, "device-code", make_cell_target("80"))
    assert error.severity == "error"


def test_a_package_without_a_compiler_has_no_finding():
    inventory = make_wheel_inventory(make_binary(make_fatbin_record("80")))
    assert get_findings(inventory, "runtime-compiler", "80") == []


@pytest.mark.parametrize(
    ("targets", "has_ptxas", "driver", "is_error"),
    [
        ("c52", False, "550", True),
        ("c52", False, "560", False),
        ("80 c52", False, "550", False),
        ("c52", True, "550", False),
    ],
)
def test_manually_loaded_ptx_requires_its_driver_unless_the_package_can_assemble_it(
    targets, has_ptxas, driver, is_error
):
    binary = replace(make_binary(), embedded=(make_fatbin_record(targets, cuda="12.6"),))
    inventory = make_wheel_inventory(binary, *[make_ptxas("12.6")] * has_ptxas)
    findings = get_findings(inventory, "driver-floor", make_target("89", driver))
    assert [finding.severity for finding in findings] == ["error"] * is_error
