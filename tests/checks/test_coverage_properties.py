"""Compares the coverage checks with a model based only on NVIDIA's compatibility rules."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cudagate.cuda.arch import Arch
from support.fixtures.inventories import (
    make_binary,
    make_binary_inventory,
    make_cell_target,
    make_fatbin_record,
    verify_inventory,
)

ARCH_NUMBERS = (35, 37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90)
COVERAGE_CHECKS = ("arch-coverage", "kernel-coverage", "ptx-fallback")

gpus = st.sampled_from(ARCH_NUMBERS)
fatbin_specs = st.tuples(st.frozensets(gpus, min_size=1), st.frozensets(gpus, max_size=1))
libraries = st.lists(fatbin_specs, min_size=1, max_size=6)
property_settings = settings(max_examples=150)


def make_inventory(library):
    fatbins = [
        make_fatbin_record(" ".join([*map(str, cubins), *(f"c{n}" for n in ptx)]), f"k{index}")
        for index, (cubins, ptx) in enumerate(library)
    ]
    return make_binary_inventory(make_binary(*fatbins))


def run_coverage_checks(library, target, **options):
    return verify_inventory(make_inventory(library), target, select=COVERAGE_CHECKS, **options)


def can_load(fatbin_spec, gpu):
    cubins, ptx = fatbin_spec
    return any(n // 10 == gpu // 10 and n <= gpu for n in cubins) or any(n <= gpu for n in ptx)


@property_settings
@given(libraries, gpus)
def test_every_fatbin_that_cannot_load_is_reported_or_counted_as_exempt(library, gpu):
    result = run_coverage_checks(library, str(gpu))
    unloadable_kernels = {
        f"k{index}" for index, fatbin_spec in enumerate(library) if not can_load(fatbin_spec, gpu)
    }
    reported_kernels = {kernel for error in result.errors for kernel in error.kernels}

    assert reported_kernels <= unloadable_kernels
    assert len(unloadable_kernels - reported_kernels) <= sum(
        exemption.fatbins for exemption in result.excused
    )
    assert (result.verdict == "pass") == result.coverage[Arch(gpu)].is_runnable


@property_settings
@given(st.lists(fatbin_specs, min_size=1, max_size=2), gpus)
def test_two_fatbins_are_never_classified_as_dispatch(library, gpu):
    has_passed = run_coverage_checks(library, str(gpu)).verdict == "pass"
    assert has_passed == all(can_load(fatbin_spec, gpu) for fatbin_spec in library)


@property_settings
@given(libraries, st.frozensets(gpus, min_size=1, max_size=2))
def test_a_plan_passes_exactly_when_every_fatbin_has_all_planned_images(library, plan):
    repaired_library = [(cubins | plan, {max(plan)}) for cubins, _ in library]
    target = make_cell_target(",".join(map(str, plan)))
    is_complete = all(plan <= cubins and max(plan) in ptx for cubins, ptx in library)

    assert (run_coverage_checks(library, target).verdict == "pass") == is_complete
    assert run_coverage_checks(repaired_library, target).verdict == "pass"


@property_settings
@given(st.frozensets(gpus, min_size=2), st.integers(1, 5), st.data())
def test_a_plan_blocks_any_one_missing_cubin_and_reports_its_kernel(plan, count, data):
    fatbin_index, missing_arch = (
        data.draw(st.integers(0, count - 1)),
        data.draw(st.sampled_from(sorted(plan))),
    )
    library = [
        (plan - {missing_arch} if n == fatbin_index else plan, {max(plan)}) for n in range(count)
    ]

    [error] = run_coverage_checks(library, make_cell_target(",".join(map(str, plan)))).errors

    assert (error.archs, error.kernels) == ((Arch(missing_arch),), (f"k{fatbin_index}",))


@property_settings
@given(libraries, st.randoms(use_true_random=False))
def test_the_result_is_independent_of_fatbin_order(library, random):
    shuffled_library = random.sample(library, len(library))
    assert (
        run_coverage_checks(shuffled_library, "").coverage
        == run_coverage_checks(library, "").coverage
    )


@property_settings
@given(fatbin_specs, st.integers(1, 4))
def test_a_uniform_library_has_no_error_without_targets(fatbin_spec, count):
    assert run_coverage_checks([fatbin_spec] * count, "").errors == ()


@property_settings
@given(libraries, gpus)
def test_strict_passes_only_native_code(library, gpu):
    result = run_coverage_checks(library, str(gpu), strict=True)
    assert (result.verdict == "pass") == (result.coverage[Arch(gpu)] == "native")
