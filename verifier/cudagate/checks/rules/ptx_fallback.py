"""Checks for PTX, which lets the driver compile kernels for GPUs newer than the build."""

from cudagate.analysis.coverage import BinaryCode, LoadableFatbin, collect_kernels
from cudagate.analysis.roles import get_variant_cuda
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import NO_KERNELS, FatbinSubset, summarize_fatbins
from cudagate.checks.finding import Check, CheckOutput, Finding, Severity
from cudagate.checks.messages import NO_IMAGE, Message, define_problem
from cudagate.cuda.arch import DESKTOP_ARCHS, Arch, ptx_runs_on, select_image

CHECK = Check("ptx-fallback", packaging_codes=("none",))


def run(context: CheckContext) -> CheckOutput:
    if not context.device_code:
        yield CHECK.skip_all(NO_KERNELS)
    for code in context.device_code:
        reported_fatbins: set[LoadableFatbin] = set()
        has_relocatable_ptx = any(fatbin.ptx for fatbin in code.binary.relocatable)
        is_ptx_dropped = has_relocatable_ptx and not any(fatbin.ptx for fatbin in code.fatbins)
        for expected_arch in (
            context.target.ptx if code.exact or not context.target.is_planned else ()
        ):
            if fatbins := [
                fatbin
                for fatbin in code.general_fatbins
                if not _has_ptx_fallback(fatbin, expected_arch, code)
            ]:
                reported_fatbins.update(fatbins)
                yield CHECK.error(
                    (
                        _describe_missing_planned_ptx
                        if code.exact
                        else _describe_missing_declared_ptx
                    )(
                        ptx=expected_arch,
                        subset=summarize_fatbins(fatbins, code),
                        is_dropped=is_ptx_dropped,
                    ),
                    code.binary,
                    archs=[expected_arch.base_arch],
                    kernels=collect_kernels(fatbins),
                )
        fatbins_without_ptx = [
            fatbin for fatbin in code.fatbins if all(arch.suffix for arch in fatbin.ptx)
        ]
        # Chip-specific code does not target later GPUs, and only NVIDIA can rebuild its libraries.
        portable_fatbins = {
            fatbin for fatbin in code.general_fatbins if not fatbin.is_chip_specific
        }.intersection(fatbins_without_ptx)
        if set(code.general_fatbins).intersection(fatbins_without_ptx) - reported_fatbins:
            is_actionable = (portable_fatbins or len(context.device_code) == 1) and not (
                code.is_nvidia or _has_newer_variant(context, code)
            )
            newest_arch = max(
                arch for fatbin in fatbins_without_ptx for arch in fatbin.cubins | fatbin.ptx
            ).base_arch
            severity = Severity.WARNING if is_actionable else Severity.NOTE
            subset = summarize_fatbins(fatbins_without_ptx, code)
            yield CHECK.create_finding(
                severity,
                _describe_no_ptx(subset=subset, is_dropped=is_ptx_dropped, ptx=newest_arch),
                code.binary,
            )


def _has_newer_variant(context: CheckContext, code: BinaryCode) -> bool:
    cuda_versions = map(get_variant_cuda, context.usage.variant_groups.get(code.binary.path, ()))
    variant_cuda = get_variant_cuda(code.binary)
    return any(variant_cuda and cuda and cuda > variant_cuda for cuda in cuda_versions)


def _has_ptx_fallback(fatbin: LoadableFatbin, expected_arch: Arch, code: BinaryCode) -> bool:
    """Return whether `fatbin` has PTX for `expected_arch` or an equivalent.

    Older portable PTX is equivalent, and so is newer PTX with cubins for the archs in between.
    """
    if code.exact or expected_arch in fatbin.ptx:
        return expected_arch in fatbin.ptx
    # PTX for the last arch of a generation also supports every later generation.
    max_arch = Arch(expected_arch.major * 10 + 9) if code.is_nvidia else expected_arch.base_arch
    portable_archs = [arch for arch in fatbin.ptx if not arch.suffix]
    if any(ptx_runs_on(arch, max_arch) for arch in portable_archs):
        return True
    newer_gpus = (gpu for gpu in DESKTOP_ARCHS if gpu > expected_arch.base_arch)
    return bool(portable_archs) and all(
        select_image(fatbin.cubins, portable_archs, gpu)[0].is_runnable for gpu in newer_gpus
    )


# Messages


def _create_message(problem: str, ptx: Arch, is_dropped: bool) -> Message:
    fix = f"add -gencode arch={ptx.compute},code={ptx.compute} ({ptx.capability}+PTX)"
    if is_dropped:
        problem += "; only some objects in __nv_relfatbin have PTX, so the driver cannot link them"
        fix += " for every object of the device link"
    return Message(problem, f"on a newer generation of GPU, {NO_IMAGE}", fix)


@define_problem("planned")
def _describe_missing_planned_ptx(
    _finding: Finding, ptx: Arch, subset: FatbinSubset, is_dropped: bool
) -> Message:
    return _create_message(f"is missing the planned PTX {ptx.compute} in {subset}", ptx, is_dropped)


@define_problem("claimed")
def _describe_missing_declared_ptx(
    _finding: Finding, ptx: Arch, subset: FatbinSubset, is_dropped: bool
) -> Message:
    return _create_message(
        f"is missing the declared PTX {ptx.compute} in {subset}", ptx, is_dropped
    )


@define_problem("none")
def _describe_no_ptx(
    _finding: Finding, subset: FatbinSubset, is_dropped: bool, ptx: Arch
) -> Message:
    return _create_message(f"has no PTX for future GPUs in {subset}", ptx, is_dropped)
