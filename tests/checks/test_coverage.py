from dataclasses import replace

import pytest

from cudagate.analysis.coverage import has_arch_in_name
from cudagate.analysis.roles import group_variants
from cudagate.binary.records import Binary, BinaryFormat, Fatbin, Image, ImageKind, ParseError
from cudagate.cuda.arch import Arch
from support.fixtures.inventories import (
    get_findings,
    get_severities,
    make_binary,
    make_binary_inventory,
    make_cell_target,
    make_conda_inventory,
    make_fatbin_record,
    make_image,
    make_wheel_inventory,
    verify_inventory,
)

ALL_TARGETS = "50 60 70 80 c80"


def get_coverage(inventory, archs, **options):
    return " ".join(verify_inventory(inventory, archs, **options).coverage.values())


def get_errors(inventory, target="", **options):
    return [
        (error.check, error.archs)
        for error in verify_inventory(inventory, target, **options).errors
    ]


def make_archs(*numbers):
    return tuple(map(Arch, numbers))


def test_each_coverage_level_is_reported():
    inventory = make_binary_inventory(make_binary(make_fatbin_record("35 50 70 75 c50")))
    assert get_coverage(inventory, "30,37,75,86") == "none compatible native jit"


def test_a_k80_cubin_does_not_cover_a_k40():
    assert get_errors(
        make_binary_inventory(make_binary(make_fatbin_record("37 50 c50"))), "35"
    ) == [("arch-coverage", make_archs(35))]


def test_a_v100_cubin_covers_a_t4():
    assert (
        verify_inventory(
            make_binary_inventory(make_binary(make_fatbin_record("70 c70"))), "75"
        ).findings
        == ()
    )


def test_artifact_coverage_is_the_minimum_over_its_binaries():
    package = make_wheel_inventory(
        make_binary(make_fatbin_record(ALL_TARGETS), path="a.so"),
        make_binary(make_fatbin_record("50"), path="b.so"),
    )
    result = verify_inventory(package, "70")
    assert result.coverage == {Arch(70): "none"}
    assert [error.binary for error in result.errors] == ["b.so"]


def test_one_stale_fatbin_among_thousands_is_found_without_targets():
    fatbins = [make_fatbin_record(ALL_TARGETS, f"k{n}") for n in range(3000)] + [
        make_fatbin_record("50 60", "_Z3sumPf")
    ]
    [error] = verify_inventory(make_binary_inventory(make_binary(*fatbins))).errors
    assert error.archs == make_archs(70, 80)
    assert "1 of 3,001 fatbins" in error.message
    assert "sum(float*)" in error.message


def test_a_stale_fatbin_with_ptx_warns_and_strict_blocks():
    inventory = make_binary_inventory(
        make_binary(
            make_fatbin_record(ALL_TARGETS),
            make_fatbin_record(ALL_TARGETS),
            make_fatbin_record("50 c50", "sum"),
        )
    )
    assert [(f.severity, f.kernels) for f in verify_inventory(inventory, "80").findings] == [
        ("warning", ("sum",))
    ]
    assert get_errors(inventory, "80", strict=True) == [("kernel-coverage", make_archs(80))]


def test_strict_rejects_a_compatible_cubin():
    assert get_errors(
        make_binary_inventory(make_binary(make_fatbin_record("70 c70"))), "70,75", strict=True
    ) == [("arch-coverage", make_archs(75))]


def test_a_missing_old_arch_is_a_note_unless_it_is_a_target():
    inventory = make_binary_inventory(
        make_binary(
            make_fatbin_record(ALL_TARGETS),
            make_fatbin_record(ALL_TARGETS),
            make_fatbin_record("70 80 c80"),
        )
    )
    assert [finding.severity for finding in verify_inventory(inventory).findings] == ["note"]
    assert get_errors(inventory, "50") == [("kernel-coverage", make_archs(50))]


@pytest.mark.parametrize("kernels", [(), ("_ZN3cub11EmptyKernelIvEEvv",)])
def test_a_fatbin_with_no_kernel_is_skipped(kernels):
    stub = Fatbin((make_image("30", kernels),))
    assert (
        verify_inventory(
            make_binary_inventory(make_binary(make_fatbin_record(ALL_TARGETS), stub)),
            make_cell_target("50,60,70,80"),
        ).errors
        == ()
    )


def test_a_fatbin_with_unread_kernel_names_is_checked_and_reported():
    unread_fatbin = Fatbin((Image(ImageKind.CUBIN, Arch(50)),))
    result = verify_inventory(
        make_binary_inventory(make_binary(make_fatbin_record(ALL_TARGETS), unread_fatbin)), "80"
    )
    assert result.coverage == {Arch(80): "partial"}
    assert any("kernel names" in skipped_check.reason for skipped_check in result.not_checked)


DISPATCH_FATBINS = (
    make_fatbin_record(ALL_TARGETS),
    make_fatbin_record(ALL_TARGETS),
    make_fatbin_record("50", "a"),
    make_fatbin_record("60", "b"),
    make_fatbin_record("70", "c"),
)


def test_dispatch_is_exempt_and_counted_with_or_without_targets():
    for target, count in (("", 3), ("70", 2)):
        result = verify_inventory(make_binary_inventory(make_binary(*DISPATCH_FATBINS)), target)
        assert result.errors == ()
        assert [exemption.fatbins for exemption in result.excused] == [count]


def test_dispatch_does_not_exempt_a_multi_arch_fatbin_or_an_uncovered_gpu():
    assert get_errors(
        make_binary_inventory(make_binary(*DISPATCH_FATBINS, make_fatbin_record("50 60 70"))), "80"
    ) == [("kernel-coverage", make_archs(80))]
    assert get_errors(make_binary_inventory(make_binary(*DISPATCH_FATBINS)), "35") == [
        ("arch-coverage", make_archs(35))
    ]


def test_newer_ptx_satisfies_a_target_if_cubins_cover_intermediate_gpus():
    assert (
        get_errors(
            make_binary_inventory(make_binary(make_fatbin_record("90 100 120 c120"))), "9.0+PTX"
        )
        == []
    )
    assert get_errors(
        make_binary_inventory(make_binary(make_fatbin_record("90 120 c120"))), "9.0+PTX"
    ) == [("ptx-fallback", make_archs(90))]
    assert get_errors(
        make_binary_inventory(make_binary(make_fatbin_record("90 100 120"))), "9.0+PTX"
    ) == [("ptx-fallback", make_archs(90))]


def test_one_probe_kernel_in_old_ptx_does_not_cover_a_dropped_generation():
    compute_fatbins = [
        make_fatbin_record(arch, *(f"k{arch}_{n}" for n in range(40)))
        for arch in ("75", "80", "90", "100")
    ]
    probe_inventory = make_binary_inventory(
        make_binary(*compute_fatbins, make_fatbin_record("75 80 90 100 c50", "probe"))
    )
    assert get_errors(probe_inventory, "70") == [("kernel-coverage", make_archs(70))]
    assert get_errors(probe_inventory, "75,80") == []
    generic_fatbin = make_fatbin_record("75 80 90 100 c50", *(f"general{n}" for n in range(20)))
    assert (
        get_errors(make_binary_inventory(make_binary(*compute_fatbins, generic_fatbin)), "70") == []
    )


def test_linked_in_dispatch_does_not_exempt_first_party_fatbins():
    first_party_fatbins = [make_fatbin_record("70 75", f"own{n}") for n in range(5)]
    variants = [make_fatbin_record(arch, f"gemm_sm{arch}") for arch in ("35", "50", "60")]
    assert get_errors(
        make_binary_inventory(
            make_binary(*first_party_fatbins, *variants, make_fatbin_record(ALL_TARGETS))
        ),
        "60",
    ) == [("kernel-coverage", make_archs(60))]


def test_an_exemption_without_arch_names_warns_except_in_nvidia_libraries():
    [warning] = verify_inventory(
        make_binary_inventory(make_binary(*DISPATCH_FATBINS)), "70"
    ).warnings
    assert warning.kernels == ("a", "b")
    assert (
        verify_inventory(
            make_binary_inventory(make_binary(*DISPATCH_FATBINS, path="libcusparse.so.11")), "70"
        ).warnings
        == ()
    )


def test_nvidia_libraries_may_restrict_kernels_to_newer_gpus():
    fatbins = (
        make_fatbin_record(ALL_TARGETS),
        make_fatbin_record(ALL_TARGETS),
        make_fatbin_record("60 70 80 c80"),
    )
    assert (
        get_coverage(make_binary_inventory(make_binary(*fatbins, path="libcublas.so.11")), "35,50")
        == "none native"
    )


def test_a_plan_allows_no_exemptions():
    assert (
        verify_inventory(
            make_binary_inventory(make_binary(*DISPATCH_FATBINS)), make_cell_target("50,60,70,80")
        ).verdict
        == "blocked"
    )


def test_a_bundled_nvidia_library_is_not_checked_against_the_plan():
    package = make_wheel_inventory(
        make_binary(make_fatbin_record(ALL_TARGETS)),
        make_binary(*DISPATCH_FATBINS, path="libs/libcublas-0a1b2c3d.so.11"),
    )
    assert get_errors(package, make_cell_target("50,60,70,80")) == []


def test_a_chip_specific_fatbin_is_exempt_but_an_entire_library_is_not():
    assert (
        get_coverage(
            make_binary_inventory(
                make_binary(make_fatbin_record(ALL_TARGETS), make_fatbin_record("90a"))
            ),
            "80,120",
        )
        == "native jit"
    )
    assert (
        get_coverage(make_binary_inventory(make_binary(make_fatbin_record("90a c90a"))), "90,120")
        == "native none"
    )


def test_a_kernel_name_does_not_exempt_a_fatbin_with_the_common_arch_list():
    inventory = make_binary_inventory(
        make_binary(make_fatbin_record("80 90 c90"), make_fatbin_record("80 90", "flash_sm80"))
    )
    assert get_coverage(inventory, "120") == "partial"


@pytest.mark.parametrize("name", ["sgemm_sm35_ldg", "_Z5Sm90Mma", "cutlass_80_x", "volta_h884"])
def test_an_arch_in_a_kernel_name_is_detected(name):
    assert has_arch_in_name([name])


@pytest.mark.parametrize(
    "name", ["adam", "adaptive_pool", "prism35", "sm12", "chopper", "lambada_"]
)
def test_no_arch_is_detected_in_other_kernel_names(name):
    assert not has_arch_in_name([name])


@pytest.mark.parametrize(
    ("arch_with_kernel", "name", "expected_severities"),
    [("70", "odd", ["error"]), ("90", "odd", ["error"]), ("70", "volta_odd", [])],
)
def test_a_kernel_missing_from_a_cubin_is_an_error_unless_named_for_an_arch(
    arch_with_kernel, name, expected_severities
):
    images = [
        make_image(arch, ["k", name] if arch == arch_with_kernel else ["k"])
        for arch in ("70", "80", "90")
    ]
    inventory = make_binary_inventory(make_binary(Fatbin(tuple(images))))
    assert [
        finding.severity for finding in get_findings(inventory, "kernel-coverage", "80")
    ] == expected_severities
    assert get_findings(inventory, "kernel-coverage", make_cell_target("80"))[0].severity == "error"


def test_a_plan_requires_each_cubin_even_if_another_is_compatible():
    plan = make_cell_target("35,37,50")
    assert get_errors(
        make_binary_inventory(make_binary(make_fatbin_record("35 50 c50"))), plan
    ) == [("arch-coverage", make_archs(37))]
    stale_inventory = make_binary_inventory(
        make_binary(make_fatbin_record("35 37 50 c50"), make_fatbin_record("35 50 c50", "sum"))
    )
    assert get_errors(stale_inventory, plan) == [("kernel-coverage", make_archs(37))]


def test_a_plan_requires_exact_ptx_and_an_arch_list_accepts_older_ptx():
    inventory = make_binary_inventory(make_binary(make_fatbin_record("70 75 c70")))
    assert get_errors(inventory, make_cell_target("70,75")) == [("ptx-fallback", make_archs(75))]
    assert get_errors(inventory, "7.0;7.5+PTX") == []


def test_ptx_is_counted_by_fatbin_and_chip_specific_ptx_is_no_fallback():
    [finding] = get_findings(
        make_binary_inventory(
            make_binary(make_fatbin_record("90 c90"), make_fatbin_record("90 c90a"))
        ),
        "ptx-fallback",
    )
    assert "1 of 2 fatbins" in finding.message


def make_device_linked_inventory(*objects, whole_program=()):
    binary = make_binary(make_fatbin_record("80"), *whole_program)
    return make_binary_inventory(replace(binary, relocatable=objects))


@pytest.mark.parametrize(
    ("library_images", "expected_coverage"),
    [("80 c80", "jit"), ("80 90 100 120 c120", "jit"), ("80 90", "none"), ("80", "none")],
)
def test_the_driver_links_relocatable_objects_if_each_has_an_image(
    library_images, expected_coverage
):
    inventory = make_device_linked_inventory(
        make_fatbin_record("80 c80"), make_fatbin_record(library_images, "helper")
    )
    assert get_coverage(inventory, "90") == expected_coverage
    assert bool(get_findings(inventory, "ptx-fallback")) == (expected_coverage == "none")


def test_jit_linking_requires_a_driver_for_the_ptx_of_the_objects():
    inventory = make_device_linked_inventory(make_fatbin_record("80 c80", cuda="12.8"))
    assert str(verify_inventory(inventory, "90").min_driver[Arch(90)]) == "570.26"


def test_jit_linking_does_not_cover_a_whole_program_object():
    inventory = make_device_linked_inventory(
        make_fatbin_record("80 c80"), whole_program=[make_fatbin_record("80", "other")]
    )
    assert get_coverage(inventory, "90") == "partial"


def test_jetson_archs_on_x86_warn_without_targets():
    fatbin = make_fatbin_record("53 62 72 75 c75")
    [warning] = verify_inventory(make_binary_inventory(make_binary(fatbin))).warnings
    assert warning.archs == make_archs(50, 52, 60, 61, 70)
    assert (
        verify_inventory(make_binary_inventory(make_binary(fatbin, machine="aarch64"))).warnings
        == ()
    )


def test_libraries_that_differ_are_a_note():
    package = make_wheel_inventory(
        make_binary(make_fatbin_record("75 80 c80"), path="a.so"),
        make_binary(make_fatbin_record("80 c80"), path="b.so"),
    )
    [note] = get_findings(package, "arch-coverage")
    assert (note.severity, note.binary, note.archs) == ("note", "b.so", make_archs(75))


def test_per_arch_cubin_files_are_checked_as_one_fatbin():
    files = [
        Binary(f"k/sum_sm{n}.cubin", BinaryFormat.CUBIN, 0, (make_fatbin_record(n),))
        for n in ("70", "80")
    ]
    assert get_coverage(make_wheel_inventory(*files), "70,80,90") == "native native none"


def test_a_fatbin_of_lto_ir_is_shown_as_not_checked():
    result = verify_inventory(
        make_binary_inventory(
            make_binary(make_fatbin_record(ALL_TARGETS), Fatbin((Image(ImageKind.LTO, Arch(80)),)))
        ),
        "80",
    )
    assert any("LTO IR" in skipped_check.reason for skipped_check in result.not_checked)


def test_code_outside_the_fatbin_section_never_satisfies_a_target():
    inventory = make_binary_inventory(
        replace(make_binary(), embedded=(replace(make_fatbin_record("80"), section=".data"),))
    )
    assert (
        verify_inventory(inventory, "80").verdict,
        verify_inventory(inventory, "80").coverage,
    ) == ("unchecked", {})
    assert verify_inventory(inventory).verdict == "pass"


@pytest.mark.parametrize("name", ["_Z11fermi_diracPf", "maxwell_step", "pascal_voc_loss"])
def test_a_generation_name_in_a_kernel_does_not_exempt_a_stale_object(name):
    result = verify_inventory(
        make_binary_inventory(
            make_binary(make_fatbin_record("75 80 90 c90"), make_fatbin_record("75", name))
        ),
        "75,90",
    )
    assert (result.verdict, result.excused) == ("blocked", ())

    guarded_fatbin = Fatbin((make_image("75", ("all", name)), make_image("90", ("all",))))
    assert get_severities(
        make_binary_inventory(make_binary(guarded_fatbin)), "kernel-coverage", "90"
    ) == ["error"]


@pytest.mark.parametrize(
    "variant", [make_fatbin_record("80", "ampere_gemm"), make_fatbin_record("75", "Volta_hmma")]
)
def test_a_kernel_named_for_its_target_generation_is_exempt(variant):
    result = verify_inventory(
        make_binary_inventory(make_binary(make_fatbin_record("75 80 90 c90"), variant)), "75,90"
    )
    assert (result.verdict, len(result.excused)) == ("pass", 1)


def test_strict_without_targets_is_reported_as_not_checked():
    skipped_checks = verify_inventory(
        make_binary_inventory(make_binary(make_fatbin_record("c75"))), strict=True
    ).not_checked
    assert any("--strict" in skipped_check.reason for skipped_check in skipped_checks)


def test_a_corrupt_binary_does_not_pass_when_its_check_is_disabled():
    corrupt_binary = replace(
        make_binary(path="lib/libcut.so"), faults=(ParseError("it is truncated"),)
    )
    result = verify_inventory(
        make_conda_inventory(make_binary(make_fatbin_record("75 c75")), corrupt_binary),
        "75",
        select=("arch-coverage",),
    )
    assert result.verdict == "unchecked"
    assert "libcut.so" in result.problem


def test_a_variant_selected_individually_is_not_exempted_by_its_siblings():
    cuda118_variant = make_binary(make_fatbin_record("75"), path="p/libops_cuda118.so")
    package = make_wheel_inventory(
        cuda118_variant,
        make_binary(make_fatbin_record("120", cuda="12.8"), path="p/libops_cuda128.so"),
    )
    assert get_errors(package, "120") == []
    assert get_errors(package, "120", binaries=("*cuda118.so",)) == [
        ("arch-coverage", make_archs(120))
    ]


@pytest.mark.parametrize("widths", [(64, 256), (128, 256)])
def test_a_number_that_is_not_a_cuda_version_does_not_form_a_variant(widths):
    narrow_path, wide_path = (f"p/libops_cuda_{width}.so" for width in widths)
    package = make_wheel_inventory(
        make_binary(make_fatbin_record("75"), path=narrow_path),
        make_binary(make_fatbin_record("80"), path=wide_path),
    )
    assert group_variants(package.binaries) == {}


def test_a_toolkit_library_with_embedded_code_omits_archs_that_its_cuda_dropped():
    def make_cufft(soname):
        embedded_fatbins = (replace(make_fatbin_record("75"), section=".ldata"),)
        return make_binary_inventory(
            replace(make_binary(path=soname, soname=soname), embedded=embedded_fatbins)
        )

    assert get_errors(make_cufft("libcufft.so.12"), "70,75") == [("arch-coverage", make_archs(70))]
    assert get_errors(make_cufft("libcufft.so.11"), "70,75") == []
