"""Checks that each binary has an image for each target GPU."""

from collections.abc import Sequence

from cudagate.analysis.coverage import BinaryCode
from cudagate.binary.records import Binary
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import (
    NO_KERNELS,
    FatbinSubset,
    find_missing_cubins,
    summarize_fatbins,
)
from cudagate.checks.finding import Check, CheckOutput, Finding, Severity, get_severity
from cudagate.checks.messages import (
    NO_IMAGE,
    OLDER_CODE_SYMPTOM,
    SLOW_START,
    Message,
    define_problem,
    format_gpus,
    format_images,
)
from cudagate.cuda.arch import DESKTOP_ARCHS, Arch, Coverage
from cudagate.cuda.libraries import find_cuda_releases
from cudagate.cuda.toolkits import find_last_toolkit
from cudagate.cuda.version import Version
from cudagate.util.text import format_list

CHECK = Check("arch-coverage")


def run(context: CheckContext) -> CheckOutput:
    for binary in context.binaries:
        if binary.embedded:
            sections = format_list(sorted({fatbin.section for fatbin in binary.embedded}))
            yield CHECK.skip_part(binary, f"manually loaded code, from {sections}")
            yield from _check_toolkit_release(context, binary)
    if not context.device_code:
        yield CHECK.skip_all(NO_KERNELS)
    elif context.target.archs:
        for code in context.device_code:
            yield from _check_target_gpus(context, code)
    else:
        if context.options.strict:
            yield CHECK.skip_part(
                None, "native cubins: --strict requires declared targets, such as --arch"
            )
        for code in context.device_code:
            yield from _check_jetson_only(code)
        yield from _check_single_generation(context)
        yield from _check_inconsistent_coverage(context)


def _check_toolkit_release(context: CheckContext, binary: Binary) -> CheckOutput:
    """Report GPUs that the CUDA release of a toolkit library, such as cuFFT, has dropped."""
    releases = () if binary.fatbins else find_cuda_releases(binary.name)
    last_toolkits = {gpu: find_last_toolkit(gpu) for gpu in context.target.archs if releases}
    if dropped_gpus := [
        gpu
        for gpu, last_toolkit in last_toolkits.items()
        if last_toolkit and last_toolkit.version.major < releases[0].major
    ]:
        yield CHECK.error(
            _describe_dropped_by_release(cuda=releases[0]), binary, archs=dropped_gpus
        )


def _check_target_gpus(context: CheckContext, code: BinaryCode) -> CheckOutput:
    binary, fatbin_summary, gpus = (
        code.binary,
        summarize_fatbins(code.fatbins, code),
        context.target.archs,
    )

    def get_gpus_with_coverage(coverage: Coverage) -> list[Arch]:
        return [gpu for gpu in gpus if code.get_coverage(gpu).coverage is coverage]

    if unsupported_gpus := get_gpus_with_coverage(Coverage.NONE):
        has_runnable_binary = any(
            other_code.get_coverage(unsupported_gpus[0]).coverage.is_runnable
            for other_code in context.device_code
        )
        yield CHECK.error(
            (
                _describe_no_image_in_binary
                if has_runnable_binary and not code.exact
                else _describe_no_image
            )(available=fatbin_summary),
            binary,
            archs=unsupported_gpus,
            kernels=code.kernels,
            cuda=code.toolkit or context.cuda,
        )
    if disputed_gpus := [gpu for gpu in gpus if code.get_coverage(gpu).is_disputed]:
        yield CHECK.warning(
            _describe_disputed_support(available=fatbin_summary), binary, archs=disputed_gpus
        )
    planned_cubins = context.target.cubins if code.exact else ()
    missing_cubins = find_missing_cubins(code, planned_cubins).get(code.fatbins, [])
    if missing_cubins := [
        arch for arch in missing_cubins if arch.base_arch not in unsupported_gpus
    ]:
        archs = {arch.base_arch for arch in missing_cubins}
        yield CHECK.error(
            _describe_missing_cubin(cubins=missing_cubins, available=fatbin_summary),
            binary,
            archs=archs,
            kernels=code.kernels,
        )
    strict, planned_archs = context.options.strict, {arch.base_arch for arch in planned_cubins}
    jit_gpus = [gpu for gpu in get_gpus_with_coverage(Coverage.JIT) if gpu not in planned_archs]
    # If only some fatbins fall back to PTX, kernel-coverage reports them.
    if jit_gpus := [
        gpu for gpu in jit_gpus if list(code.get_coverage(gpu).fatbins) == [Coverage.JIT]
    ]:
        is_listed = context.target.is_external and context.target.ptx
        is_expected = code.exact or is_listed or (code.is_nvidia and context.target.machine)
        severity = Severity.NOTE if is_expected and not strict else get_severity(strict)
        yield CHECK.create_finding(
            severity, _describe_jit(available=fatbin_summary), binary, archs=jit_gpus
        )
    if strict and (
        compatible_gpus := [
            gpu for gpu in get_gpus_with_coverage(Coverage.COMPATIBLE) if gpu not in planned_archs
        ]
    ):
        yield CHECK.error(
            _describe_no_native_cubin(available=fatbin_summary), binary, archs=compatible_gpus
        )


def _check_jetson_only(code: BinaryCode) -> CheckOutput:
    """Warn if an x86-64 binary supports a GPU generation only through its Jetson arch."""
    host = code.binary.host
    if not host or host.machine == "aarch64":
        return
    desktop_generations = {arch.generation for arch in code.cubins if not arch.is_tegra}
    jetson_archs = sorted(
        arch for arch in code.cubins if arch.is_tegra and arch.generation not in desktop_generations
    )
    generations = {arch.generation for arch in jetson_archs}
    unsupported_gpus = [
        gpu
        for gpu in DESKTOP_ARCHS
        if gpu.generation in generations and code.get_coverage(gpu).coverage is Coverage.NONE
    ]
    if unsupported_gpus:
        yield CHECK.warning(
            _describe_jetson_only(jetson_archs=jetson_archs, cpu=host.machine),
            code.binary,
            archs=unsupported_gpus,
        )


def _check_single_generation(context: CheckContext) -> CheckOutput:
    """Warn if a package supports only one older GPU generation, as with nvcc's default arch."""
    supported_gpus = [
        gpu
        for gpu in context.gpus
        if any(code.get_coverage(gpu).coverage.is_runnable for code in context.device_code)
    ]
    is_package = context.inventory.name is not None
    if (
        is_package
        and len({gpu.major for gpu in supported_gpus}) == 1
        and supported_gpus[-1] != context.gpus[-1]
    ):
        yield CHECK.warning(_describe_one_generation(supported_gpus=supported_gpus))


def _check_inconsistent_coverage(context: CheckContext) -> CheckOutput:
    """Report binaries that omit GPUs which other binaries support.

    The severity is NOTE, because the difference may be intentional.
    """
    built_gpus = [
        gpu
        for gpu in context.gpus
        if any(gpu in code.arch_profile.base_archs for code in context.device_code)
    ]
    for code in context.device_code:
        missing_gpus = [
            gpu for gpu in built_gpus if code.get_coverage(gpu).coverage is Coverage.NONE
        ]
        if missing_gpus and code.binary.path not in context.usage.variant_groups:
            yield CHECK.note(_describe_inconsistent_coverage(), code.binary, archs=missing_gpus)


# Messages


@define_problem("no-image")
def _describe_no_image(finding: Finding, available: FatbinSubset) -> Message:
    return Message(
        f"has no image for {format_gpus(finding)}: it has {format_images(available)}",
        NO_IMAGE,
        advice.suggest_archs(finding.archs),
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("no-image-in-one")
def _describe_no_image_in_binary(finding: Finding, available: FatbinSubset) -> Message:
    return Message(
        f"has no image for {format_gpus(finding)}: it has {format_images(available)}",
        NO_IMAGE,
        f"{advice.suggest_archs(finding.archs)}; if it is never loaded on these GPUs, waive it or "
        "exclude it with --binary",
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("dropped-by-release")
def _describe_dropped_by_release(finding: Finding, cuda: Version) -> Message:
    return Message(
        f"belongs to CUDA {cuda.major}, which has dropped {format_gpus(finding)}",
        NO_IMAGE,
        "use an older CUDA, or do not declare these GPUs",
        f"install a build for an older CUDA; {advice.suggest_other_build(finding.installer)}",
    )


@define_problem("disputed")
def _describe_disputed_support(finding: Finding, available: FatbinSubset) -> Message:
    return Message(
        f"has no cubin for {format_gpus(finding)}, and reports conflict on whether its others "
        f"run there: it has {format_images(available)}",
        NO_IMAGE,
        advice.suggest_archs(finding.archs),
        f"if you see that, install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("planned")
def _describe_missing_cubin(
    _finding: Finding, cubins: Sequence[Arch], available: FatbinSubset
) -> Message:
    return Message(
        f"is missing the planned cubin {format_list(cubins)}: it has {format_images(available)}",
        OLDER_CODE_SYMPTOM,
        "pass the cell's archs (NVCC_GENCODE) to every nvcc call, and build clean",
    )


@define_problem("jit")
def _describe_jit(finding: Finding, available: FatbinSubset) -> Message:
    return Message(
        f"supports {format_gpus(finding)} only by JIT: it has {format_images(available)}",
        SLOW_START,
        advice.suggest_archs(finding.archs),
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("not-native")
def _describe_no_native_cubin(finding: Finding, available: FatbinSubset) -> Message:
    return Message(
        f"has no native cubin, which --strict requires: it has {format_images(available)}",
        "",
        advice.suggest_archs(finding.archs),
    )


@define_problem("jetson-only")
def _describe_jetson_only(finding: Finding, jetson_archs: Sequence[Arch], cpu: str) -> Message:
    return Message(
        f"has the Jetson archs {format_list(jetson_archs)}, which no {cpu} machine has, and no "
        "image for the other GPUs of their generations",
        NO_IMAGE,
        advice.suggest_archs(finding.archs),
    )


@define_problem("one-generation")
def _describe_one_generation(_finding: Finding, supported_gpus: Sequence[Arch]) -> Message:
    return Message(
        f"the artifact runs only on {format_list(supported_gpus)}, and has no PTX for any later "
        "GPU",
        NO_IMAGE,
        "build with a list of archs, and with PTX for the newest",
    )


@define_problem("uneven")
def _describe_inconsistent_coverage(_finding: Finding) -> Message:
    return Message("has no image for GPUs that other binaries of the artifact are built for")


@define_problem("stack-dropped-gpu")
def describe_stack_dropped_gpu(
    finding: Finding, cuda: Version, generation: str, package: str, last: Version
) -> Message:
    return Message(
        f"this is a CUDA {cuda.major} stack, which has dropped {generation}, so it has no "
        f"code for {format_gpus(finding)}",
        NO_IMAGE,
        installer_fix=f"install a build of {package} for CUDA {last.major}; "
        f"{advice.suggest_other_build(finding.installer)}",
        names_gpus=True,
    )


@define_problem("stack-predates-gpu")
def describe_stack_predates_gpu(
    finding: Finding, cuda: Version, package: str, first: Version
) -> Message:
    return Message(
        f"this is a CUDA {cuda} stack, which is older than {format_gpus(finding)}",
        NO_IMAGE,
        installer_fix=f"install a build of {package} for CUDA {first} or newer; "
        f"{advice.suggest_other_build(finding.installer)}",
        names_gpus=True,
    )
