"""Checks the target GPUs against cuDNN's supported range, regardless of the images it contains."""

from collections.abc import Sequence

from cudagate.checks import advice, cudnn_info
from cudagate.checks.context import CheckContext
from cudagate.checks.cudnn_info import CudnnCopy
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason, Severity
from cudagate.checks.messages import (
    Message,
    define_problem,
    format_gpus,
    format_requirements,
    format_span,
    format_subject,
)
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.cudnn import (
    CUDNN_JIT_LIMITATIONS,
    NEWEST_KNOWN_CUDNN,
    cudnn_runs_by_jit,
    cudnn_supports_gpu,
    get_cudnn_gpu_range,
    get_first_cudnn,
)
from cudagate.cuda.version import Version
from cudagate.packages.requirements import Requirement, filter_allowed_releases

CHECK = Check("cudnn-arch")


def run(context: CheckContext) -> CheckOutput:
    gpus = list(context.target.archs)
    gpus = gpus or [gpu for gpu in context.gpus if context.get_coverage(gpu) is not Coverage.NONE]
    cudnn_binaries, copies = (
        cudnn_info.find_cudnn_binaries(context),
        cudnn_info.find_bundled_copies(context),
    )
    for copy in copies:
        yield from _check_cudnn_release(
            context, gpus, copy, copy.version, copy.cuda or context.cuda
        )
    if copies or (context.installation and not cudnn_binaries):
        return  # an installed cuDNN is checked with its own package
    if releases := cudnn_info.get_installable_releases(context):
        yield from _check_cudnn_range(context, gpus, releases)
    elif version := context.target.cudnn or context.label.cudnn:
        yield from _check_cudnn_release(context, gpus, None, version, context.cuda)
    elif cudnn_binaries:
        yield CHECK.skip_part(cudnn_binaries[0], "the cuDNN library, whose version cannot be read")
    elif cudnn_info.get_linked_majors(context):
        yield CHECK.skip_all("the artifact does not declare its runtime cuDNN version")


def _get_arch_severity(context: CheckContext, archs: list[Arch]) -> Severity:
    if context.target.archs:
        return Severity.ERROR
    return Severity.WARNING if any(map(context.is_built_for, archs)) else Severity.NOTE


def _is_unsupported(cudnn: Version, cuda: Version | None, gpu: Arch) -> bool:
    return cudnn_supports_gpu(cudnn, cuda, gpu) is False and not cudnn_runs_by_jit(cudnn, cuda, gpu)


def _check_cudnn_release(
    context: CheckContext,
    gpus: list[Arch],
    copy: CudnnCopy | None,
    cudnn: Version,
    cuda: Version | None,
) -> CheckOutput:
    binary, supported_range = copy.binary if copy else None, get_cudnn_gpu_range(cudnn, cuda)
    if supported_range is None:
        yield CHECK.skip_part(binary, f"cuDNN {cudnn}, which is not in cudagate's tables")
        is_used = bool(copy) or cudnn_info.is_cudnn_used(context)
        if cudnn > NEWEST_KNOWN_CUDNN and context.target.archs and is_used:
            yield InconclusiveReason(
                f"the GPUs that cuDNN {cudnn} supports are unknown; upgrade cudagate"
            )
        return
    if unsupported_gpus := [gpu for gpu in gpus if _is_unsupported(cudnn, cuda, gpu)]:
        yield CHECK.create_finding(
            _get_arch_severity(context, unsupported_gpus),
            (
                _describe_planned_cudnn
                if copy is None
                else _describe_static_cudnn
                if copy.static
                else _describe_library
            )(cudnn=cudnn, cuda=cuda, oldest=supported_range[0], newest=supported_range[1]),
            binary,
            archs=unsupported_gpus,
        )
    if jit_gpus := [gpu for gpu in context.target.archs if cudnn_runs_by_jit(cudnn, cuda, gpu)]:
        yield CHECK.warning(
            _describe_jit_fallback(cudnn=cudnn, cuda=cuda),
            binary,
            archs=jit_gpus,
            oldest=supported_range[0],
            newest=supported_range[1],
        )


def _check_cudnn_range(
    context: CheckContext, gpus: list[Arch], releases: list[Version]
) -> CheckOutput:
    """Check that the installable cuDNN `releases` support `gpus`.

    A solver selects the newest release, so a failure of an older release is only a warning.
    """
    # Recipes often declare a cuDNN that no binary of theirs calls.
    is_used = context.target.is_planned or cudnn_info.is_cudnn_used(context)
    gpus_by_releases: dict[tuple[Version, ...], list[Arch]] = {}
    for gpu in gpus:
        if failing_releases := tuple(
            release for release in releases if _is_unsupported(release, context.cuda, gpu)
        ):
            gpus_by_releases.setdefault(failing_releases, []).append(gpu)
    for failing_releases, archs in gpus_by_releases.items():
        working_releases = [release for release in releases if release not in failing_releases]
        severity = _get_arch_severity(context, archs)
        if severity is Severity.ERROR and not (is_used and releases[-1] in failing_releases):
            severity = Severity.WARNING
        yield CHECK.create_finding(
            severity,
            _describe_range(
                ranges=cudnn_info.get_declared_ranges(context),
                failing_releases=failing_releases,
                working_releases=working_releases,
            )
            if working_releases
            else _describe_unsupported_range(
                ranges=cudnn_info.get_declared_ranges(context), failing_releases=failing_releases
            ),
            archs=archs,
        )
    ranges = cudnn_info.get_declared_ranges(context)
    jit_gpus = [
        gpu
        for gpu in context.target.archs
        if cudnn_runs_by_jit(releases[-1], context.cuda, gpu)
        and not filter_allowed_releases(filter(None, [get_first_cudnn(gpu)]), ranges)
    ]
    if jit_gpus and is_used:
        yield CHECK.warning(
            _describe_jit_fallback(cudnn=releases[-1], cuda=context.cuda), archs=jit_gpus
        )


# Messages

_CONVOLUTION_SYMPTOM = (
    "CUDNN_STATUS_EXECUTION_FAILED or CUDNN_STATUS_ARCH_MISMATCH in a convolution"
)
_UNSUPPORTED_GPU_FIX = (
    "build with a CUDA and a cuDNN that support these GPUs, or do not declare them"
)


def _format_cudnn(cudnn: Version, cuda: Version | None) -> str:
    return f"cuDNN {cudnn} for CUDA {cuda}" if cuda else f"cuDNN {cudnn}"


@define_problem("library")
def _describe_library(
    finding: Finding, cudnn: Version, cuda: Version | None, oldest: Arch, newest: Arch
) -> Message:
    return Message(
        f"is {_format_cudnn(cudnn, cuda)}, which supports {oldest} to {newest} only",
        _CONVOLUTION_SYMPTOM,
        _UNSUPPORTED_GPU_FIX,
        f"install a cuDNN that supports {format_gpus(finding)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("linked-in")
def _describe_static_cudnn(
    finding: Finding, cudnn: Version, cuda: Version | None, oldest: Arch, newest: Arch
) -> Message:
    return Message(
        f"has linked in {_format_cudnn(cudnn, cuda)}, which supports {oldest} to {newest} only",
        _CONVOLUTION_SYMPTOM,
        _UNSUPPORTED_GPU_FIX,
        "a cuDNN that is installed elsewhere is not used, so install another build; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("planned")
def _describe_planned_cudnn(
    finding: Finding, cudnn: Version, cuda: Version | None, oldest: Arch, newest: Arch
) -> Message:
    return Message(
        f"{format_subject(finding)} is for {_format_cudnn(cudnn, cuda)}, "
        f"which supports {oldest} to {newest} only",
        _CONVOLUTION_SYMPTOM,
        _UNSUPPORTED_GPU_FIX,
    )


@define_problem("by-jit")
def _describe_jit_fallback(finding: Finding, cudnn: Version, cuda: Version | None) -> Message:
    subject = "is" if finding.binary else f"{format_subject(finding)} is for"
    return Message(
        f"{subject} {_format_cudnn(cudnn, cuda)}, "
        f"which is older than {format_gpus(finding)}: {CUDNN_JIT_LIMITATIONS}",
        "a slow first convolution, or CUDNN_STATUS_NOT_SUPPORTED",
        "use a cuDNN that supports these GPUs natively",
        f"install a newer cuDNN; {advice.suggest_other_build(finding.installer)}",
    )


@define_problem("range")
def _describe_range(
    _finding: Finding,
    ranges: Sequence[Requirement],
    failing_releases: Sequence[Version],
    working_releases: Sequence[Version],
) -> Message:
    return Message(
        f"{format_requirements(ranges)} allows cuDNN {format_span(failing_releases)}, which does "
        "not support these GPUs",
        _CONVOLUTION_SYMPTOM,
        f"pin cuDNN to {format_span(working_releases)}",
        f"install the package with cuDNN {format_span(working_releases)}",
    )


@define_problem("whole-range")
def _describe_unsupported_range(
    _finding: Finding, ranges: Sequence[Requirement], failing_releases: Sequence[Version]
) -> Message:
    return Message(
        f"{format_requirements(ranges)} allows cuDNN {format_span(failing_releases)}, which does "
        "not support these GPUs",
        _CONVOLUTION_SYMPTOM,
        "use another cuDNN, or drop these GPUs",
    )
