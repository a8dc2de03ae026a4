"""Checks that every fatbin and kernel has an image, since the driver selects one per fatbin."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cudagate.analysis.coverage import BinaryCode, ExemptionReason, LoadableFatbin, collect_kernels
from cudagate.binary.device_code.kernel_names import demangle_symbol, get_qualified_name
from cudagate.binary.records import Binary
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import (
    NO_KERNELS,
    FatbinSubset,
    find_missing_cubins,
    group_gpus,
    summarize_fatbins,
)
from cudagate.checks.finding import Check, CheckOutput, Finding, Problem, Severity, get_severity
from cudagate.checks.messages import (
    ARCH_GUARD_FIX,
    NO_IMAGE,
    OLDER_CODE_SYMPTOM,
    SLOW_START,
    Message,
    define_problem,
    format_gpus,
    format_images,
)
from cudagate.cuda.arch import Arch, Coverage, select_ptx
from cudagate.util.text import format_list

CHECK = Check("kernel-coverage", packaging_codes=("doubtful-excuse", "for-newer-gpus"))
Fatbins = tuple[LoadableFatbin, ...]


def run(context: CheckContext) -> CheckOutput:
    if not context.device_code:
        yield CHECK.skip_all(NO_KERNELS)
    for binary in context.binaries if context.device_code else ():
        yield from (
            CHECK.skip_part(binary, description) for description in _iter_unchecked_parts(binary)
        )
    for code in context.device_code:
        target_gpus = context.target.archs
        intended_gpus = target_gpus or [
            gpu for gpu in code.arch_profile.base_archs if gpu in context.gpus
        ]
        gpus = [
            gpu for gpu in intended_gpus if code.get_coverage(gpu).coverage is not Coverage.NONE
        ]
        yield from _check_fatbins(context, code, gpus)
        yield from _check_kernels(context, code, gpus)
        if target_gpus and not code.is_nvidia:
            yield from _check_uncertain_exemptions(code, gpus)
        if code.exact:
            yield from _check_planned_cubins(context, code)
        if unread_fatbins := [fatbin for fatbin in code.fatbins if not fatbin.has_kernel_names]:
            yield CHECK.skip_part(
                code.binary, f"the kernel names of {summarize_fatbins(unread_fatbins, code)}"
            )


def _create_fatbin_finding(
    severity: Severity,
    describe: Callable[[FatbinSubset], Problem],
    code: BinaryCode,
    fatbins: Sequence[LoadableFatbin],
    archs: Sequence[Arch],
) -> Finding:
    kernels, subset = collect_kernels(fatbins), summarize_fatbins(fatbins, code)
    return CHECK.create_finding(
        severity, describe(subset), code.binary, archs=archs, kernels=kernels
    )


def _iter_unchecked_parts(binary: Binary) -> Iterator[str]:
    if binary.faults:
        yield "corrupt fatbins"
    if binary.relocatable and not binary.fatbins:
        yield "relocatable code that was never device-linked"
    if any(fatbin.images and not (fatbin.cubins or fatbin.ptx) for fatbin in binary.fatbins):
        yield "fatbins of only LTO IR, which run on a GPU only after linking"


def _check_fatbins(context: CheckContext, code: BinaryCode, gpus: list[Arch]) -> CheckOutput:
    has_target, strict = bool(context.target.archs), context.options.strict

    def get_missing_fatbins(gpu: Arch) -> Fatbins:
        # Without target GPUs, a fatbin whose lowest arch is newer just requires a newer GPU.
        return tuple(
            fatbin
            for fatbin in code.get_coverage(gpu).get_fatbins(Coverage.NONE)
            if has_target or fatbin.lowest_arch <= gpu
        )

    def get_newer_fatbins(gpu: Arch) -> Fatbins:
        return tuple(
            fatbin
            for fatbin in code.get_coverage(gpu).get_fatbins(Coverage.NONE)
            if fatbin.lowest_arch > gpu
        )

    def get_jit_fatbins(gpu: Arch) -> Fatbins:
        gpu_coverage = code.get_coverage(gpu)
        is_mixed = any(level.rank > Coverage.JIT.rank for level in gpu_coverage.fatbins)
        # A plan accepts JIT for archs without a planned cubin. Missing cubins are reported
        # separately.
        should_report = not code.exact or (strict and gpu not in context.target.cubins)
        return gpu_coverage.get_fatbins(Coverage.JIT) if is_mixed and should_report else ()

    for fatbins, archs in group_gpus(gpus, get_missing_fatbins).items():
        yield _create_fatbin_finding(
            Severity.ERROR,
            _describe_no_image if has_target else _describe_stale_fatbins,
            code,
            fatbins,
            archs,
        )
    for fatbins, archs in group_gpus(gpus, get_jit_fatbins).items():
        # Only NVIDIA can add a cubin to its libraries.
        severity = Severity.NOTE if code.is_nvidia and not strict else get_severity(strict)
        yield _create_fatbin_finding(
            severity, _describe_jit if has_target else _describe_stale_jit, code, fatbins, archs
        )
    for fatbins, archs in group_gpus([] if has_target else gpus, get_newer_fatbins).items():
        yield _create_fatbin_finding(
            Severity.NOTE, _describe_newer_gpu_requirement, code, fatbins, archs
        )


def _check_uncertain_exemptions(code: BinaryCode, gpus: list[Arch]) -> CheckOutput:
    """Warn about fatbins that are exempt as dispatch variants but may be stale objects."""

    def get_untagged_fatbins(gpu: Arch) -> list[LoadableFatbin]:
        exempt_fatbins = code.get_coverage(gpu).exempt_fatbins.get(ExemptionReason.DISPATCH, ())
        return [
            fatbin
            for fatbin in exempt_fatbins
            if not fatbin.is_tagged and select_ptx(fatbin.ptx, gpu) is None
        ]

    if archs := [gpu for gpu in gpus if get_untagged_fatbins(gpu)]:
        fatbins = list(
            dict.fromkeys(fatbin for gpu in archs for fatbin in get_untagged_fatbins(gpu))
        )
        yield _create_fatbin_finding(
            Severity.WARNING, _describe_uncertain_exemption, code, fatbins, archs
        )


def _check_kernels(context: CheckContext, code: BinaryCode, gpus: list[Arch]) -> CheckOutput:
    has_target = bool(context.target.archs)
    for kernels, archs in group_gpus(gpus, lambda gpu: code.get_coverage(gpu).lost_kernels).items():
        yield CHECK.error(_describe_missing_kernels(), code.binary, archs=archs, kernels=kernels)

    def get_absent_kernels(gpu: Arch) -> frozenset[str]:
        gpu_coverage = code.get_coverage(gpu)
        if gpu in context.unusable_gpus and not code.is_nvidia:
            return gpu_coverage.newer_kernels | gpu_coverage.exempt_kernels
        return gpu_coverage.newer_kernels

    for kernels, archs in group_gpus(gpus, get_absent_kernels).items():
        if instance_pair := _find_unregistered_instance(code, kernels):
            # Host code launches these kernels, so the target fails. The package works until that
            # launch.
            is_installer = context.target.machine is not None
            severity = get_severity(has_target and not is_installer)
            yield CHECK.create_finding(
                severity,
                _describe_other_instance(instance_pair=instance_pair),
                code.binary,
                archs=archs,
                kernels=kernels,
                optional=is_installer,
            )
            continue
        blocking_kernels: frozenset[str] = frozenset()
        if context.target.has_declared_gpus:
            first_party_fatbins = (
                fatbin for fatbin in code.fatbins if not code.may_be_vendor_code(fatbin)
            )
            blocking_kernels = kernels & collect_kernels(first_party_fatbins)
        if blocking_kernels:
            yield CHECK.error(
                _describe_newer_gpu_kernels(), code.binary, archs=archs, kernels=blocking_kernels
            )
        if other_kernels := kernels - blocking_kernels:
            create_finding = CHECK.warning if has_target else CHECK.note
            yield create_finding(
                _describe_newer_gpu_kernels(), code.binary, archs=archs, kernels=other_kernels
            )


def _find_unregistered_instance(
    code: BinaryCode, missing_kernels: frozenset[str]
) -> tuple[str, str] | None:
    """Return an unregistered kernel and a missing kernel that instantiate the same template."""
    unregistered_kernels = sorted(
        name for fatbin in code.fatbins for name in fatbin.container.unregistered or ()
    )
    missing_by_template = (
        {get_qualified_name(name): name for name in sorted(missing_kernels, reverse=True)}
        if unregistered_kernels
        else {}
    )
    return next(
        (
            (name, missing_by_template[key])
            for name in unregistered_kernels
            if (key := get_qualified_name(name)) in missing_by_template
        ),
        None,
    )


def _check_planned_cubins(context: CheckContext, code: BinaryCode) -> CheckOutput:
    """Report fatbins that have another image instead of a planned cubin.

    `_check_fatbins` reports fatbins that have no usable image.
    """
    for fatbins, missing_archs in find_missing_cubins(code, context.target.cubins).items():
        missing_archs = [
            arch
            for arch in missing_archs
            if arch.base_arch not in context.target.archs
            or not set(fatbins) <= set(code.get_coverage(arch.base_arch).get_fatbins(Coverage.NONE))
        ]
        if missing_archs and fatbins != code.fatbins:
            archs = sorted({arch.base_arch for arch in missing_archs})
            yield _create_fatbin_finding(
                Severity.ERROR,
                partial(_describe_missing_cubin, cubins=missing_archs),
                code,
                fatbins,
                archs,
            )


# Messages

_REBUILD_FIX = (
    "delete stale objects, and build every .cu file and every linked static library with "
    "one arch list"
)
_NO_KERNEL_SYMPTOM = "invalid device function (error 98), or named symbol not found"


def _format_difference(instance_pair: Sequence[str]) -> str:
    """Format the first template argument in which two mangled kernel names differ."""
    names = [demangle_symbol(name) for name in instance_pair]
    start = next((index for index, (a, b) in enumerate(zip(*names, strict=False)) if a != b), 0)
    while start and (names[0][start - 1].isalnum() or names[0][start - 1] == "_"):
        start -= 1
    actual, expected = (name[start:].replace(">", ",").partition(",")[0][:60] for name in names)
    return f"{actual} where the host code expects {expected}"


@define_problem("no-image")
def _describe_no_image(finding: Finding, subset: FatbinSubset) -> Message:
    return Message(
        f"has no image for {format_gpus(finding)} in {subset}, with {format_images(subset)}",
        NO_IMAGE,
        _REBUILD_FIX,
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("stale")
def _describe_stale_fatbins(_finding: Finding, subset: FatbinSubset) -> Message:
    return Message(
        f"has no image for a GPU that the rest is built for in {subset}, with "
        f"{format_images(subset)}",
        NO_IMAGE,
        _REBUILD_FIX,
    )


@define_problem("jit")
def _describe_jit(finding: Finding, subset: FatbinSubset) -> Message:
    return Message(
        f"supports {format_gpus(finding)} only by JIT in {subset}, with {format_images(subset)}",
        SLOW_START,
        _REBUILD_FIX,
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("stale-jit")
def _describe_stale_jit(_finding: Finding, subset: FatbinSubset) -> Message:
    return Message(
        f"supports a GPU that the rest is built for only by JIT in {subset}, with "
        f"{format_images(subset)}",
        SLOW_START,
        _REBUILD_FIX,
    )


@define_problem("needs-newer-gpu")
def _describe_newer_gpu_requirement(_finding: Finding, subset: FatbinSubset) -> Message:
    return Message(f"requires a newer GPU in {subset} than in the rest")


@define_problem("doubtful-excuse")
def _describe_uncertain_exemption(finding: Finding, subset: FatbinSubset) -> Message:
    return Message(
        f"has no image for {format_gpus(finding)} in {subset}, which are exempt only because "
        "other code in it dispatches by arch",
        NO_IMAGE,
        f"if these kernels are your own, {_REBUILD_FIX}",
    )


@define_problem("lost")
def _describe_missing_kernels(finding: Finding) -> Message:
    return Message(
        "is missing kernels in the image that a GPU loads, although its other images have them",
        _NO_KERNEL_SYMPTOM,
        ARCH_GUARD_FIX,
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("for-newer-gpus")
def _describe_newer_gpu_kernels(_finding: Finding) -> Message:
    return Message(
        "has kernels that are compiled only for newer GPUs", _NO_KERNEL_SYMPTOM, ARCH_GUARD_FIX
    )


@define_problem("other-instance")
def _describe_other_instance(finding: Finding, instance_pair: Sequence[str]) -> Message:
    return Message(
        "has other instances of its kernels in the image that a GPU loads: "
        f"{_format_difference(instance_pair)}",
        _NO_KERNEL_SYMPTOM,
        "choose a kernel's template arguments without `__CUDA_ARCH__`, which is undefined in host "
        "code",
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("planned")
def _describe_missing_cubin(
    _finding: Finding, subset: FatbinSubset, cubins: Sequence[Arch]
) -> Message:
    return Message(
        f"is missing the planned cubin {format_list(cubins)} in {subset}, with "
        f"{format_images(subset)}",
        OLDER_CODE_SYMPTOM,
        _REBUILD_FIX,
    )
