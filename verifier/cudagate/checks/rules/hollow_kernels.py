"""Checks for empty kernel bodies, which an arch guard leaves: they launch but compute nothing."""

import re
from collections import defaultdict
from collections.abc import Iterator

from cudagate.analysis.coverage import BinaryCode, LoadableFatbin
from cudagate.binary.device_code.kernel_names import demangle_symbol
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import NO_KERNELS
from cudagate.checks.finding import Check, CheckOutput, Finding, Problem, Severity, get_severity
from cudagate.checks.messages import ARCH_GUARD_FIX, Message, define_problem
from cudagate.cuda.arch import Arch
from cudagate.util.text import format_list

CHECK = Check("hollow-kernels")
# Template arguments in a mangled name.
_INTEGER_ARGUMENT = re.compile(r"L[ijlmxy]\d+E")
_INTEGER_OR_BOOL_ARGUMENT = re.compile(r"L[bijlmxy]\d+E")


def run(context: CheckContext) -> CheckOutput:
    if not context.device_code:
        yield CHECK.skip_all(NO_KERNELS)
    # NVIDIA's libraries choose their kernels by the GPU.
    for code in (code for code in context.device_code if not code.is_nvidia):
        fatbins = [
            fatbin
            for fatbin in code.fatbins
            if any(image.hollow_kernels & fatbin.kernels for image in fatbin.images)
        ]
        groups: dict[tuple[Severity, Problem], dict[Arch, set[str]]] = defaultdict(dict)
        for gpu in (context.target.archs or code.arch_profile.base_archs) if fatbins else ():
            for fatbin in fatbins:
                for kernel, severity, problem in _classify_kernels(context, code, fatbin, gpu):
                    groups[severity, problem].setdefault(gpu, set()).add(kernel)
        for (severity, problem), kernels_by_gpu in groups.items():
            kernels = set().union(*kernels_by_gpu.values())
            yield CHECK.create_finding(
                severity, problem, code.binary, archs=kernels_by_gpu, kernels=kernels
            )


def _classify_kernels(
    context: CheckContext, code: BinaryCode, fatbin: LoadableFatbin, gpu: Arch
) -> Iterator[tuple[str, Severity, Problem]]:
    """Yield the name, severity and problem of each kernel with an empty body on `gpu`."""
    if not (image := fatbin.get_selected_image(gpu)):
        return
    if not (empty_kernels := image.hollow_kernels & fatbin.kernels):
        return
    working_kernels = fatbin.kernels.intersection(image.kernels or ()) - empty_kernels
    working_templates = {
        pattern: {pattern.sub("", kernel) for kernel in working_kernels}
        for pattern in (_INTEGER_ARGUMENT, _INTEGER_OR_BOOL_ARGUMENT)
    }
    for kernel in empty_kernels:
        is_silent = kernel in image.silent_kernels
        body_archs = [
            other_image.arch
            for other_image in fatbin.get_comparable_images(image)
            if kernel in (other_image.kernels or ()) and kernel not in other_image.hollow_kernels
        ]
        if image.arch in body_archs:
            continue
        if not body_archs:
            if is_silent and (
                severity := _classify_always_empty_kernel(context, code, fatbin, kernel, gpu)
            ):
                yield kernel, severity, _describe_always_empty_kernels()
            continue
        # Host code selects a tile size or a vector width by arch. A bool may select a feature
        # instead, so it counts only if the kernel reports the failure.
        pattern = _INTEGER_ARGUMENT if is_silent else _INTEGER_OR_BOOL_ARGUMENT
        is_tuning = pattern.sub("", kernel) in working_templates[pattern]
        if code.exact or gpu in context.unusable_gpus:
            severity = Severity.ERROR
        elif _is_for_other_gpus(code, fatbin, kernel, body_archs, working_kernels):
            severity = Severity.NOTE
        elif context.target.has_declared_gpus:
            severity = get_severity(not (is_tuning or code.may_be_vendor_code(fatbin)))
        else:
            is_relevant = bool(context.target.archs) or min(body_archs) < image.arch
            should_warn = (
                is_silent and is_relevant and not (is_tuning or code.arch_profile.dispatches)
            )
            severity = Severity.WARNING if should_warn else Severity.NOTE
        yield (
            kernel,
            severity,
            _describe_silent_kernels() if is_silent else _describe_trapping_kernels(),
        )


def _classify_always_empty_kernel(
    context: CheckContext, code: BinaryCode, fatbin: LoadableFatbin, kernel: str, gpu: Arch
) -> Severity | None:
    """Return the severity for a kernel that is empty in every image, or None if intentional.

    A kernel without a pointer parameter has no output, and `if constexpr` can leave template
    instances empty.
    """
    if not context.target.has_declared_gpus or "*" not in (declaration := demangle_symbol(kernel)):
        return None
    if gpu in context.unusable_gpus:
        return Severity.ERROR
    is_template = declaration.startswith("void ")  # only a template's symbol has a return type
    if is_template or code.is_arch_specific(kernel, fatbin):
        return None
    # Across three or more majors, the cause is a disabled feature rather than an arch guard.
    return get_severity(fatbin.is_narrow and not code.may_be_vendor_code(fatbin))


def _is_for_other_gpus(
    code: BinaryCode,
    fatbin: LoadableFatbin,
    kernel: str,
    body_archs: list[Arch],
    working_kernels: frozenset[str],
) -> bool:
    """Return whether host code appears to select `kernel` by arch, as in CUTLASS."""
    if all(arch.suffix for arch in body_archs) or code.is_arch_specific(kernel, fatbin):
        return True
    empty_archs = [image.arch for image in fatbin.images if kernel in image.hollow_kernels]
    if not (min(empty_archs) < min(body_archs) and max(body_archs) < max(empty_archs)):
        return False
    # A kernel for a closed range of archs needs a counterpart among `working_kernels`.
    return any(
        image.arch in body_archs and not working_kernels.isdisjoint(image.hollow_kernels)
        for image in fatbin.images
    )


# Messages


@define_problem("silent")
def _describe_silent_kernels(finding: Finding) -> Message:
    return Message(
        "has kernels that do nothing in the image that a GPU loads, and work in another",
        "zeros or unchanged output, with no error",
        ARCH_GUARD_FIX,
        f"install a build with code for {format_list(finding.archs)}; "
        f"{advice.suggest_other_build(finding.installer)}",
    )


@define_problem("always-empty")
def _describe_always_empty_kernels(_finding: Finding) -> Message:
    return Message(
        "has kernels that take a pointer and have an empty body in every image",
        "zeros or unchanged output, with no error",
        ARCH_GUARD_FIX,
    )


@define_problem("loud")
def _describe_trapping_kernels(_finding: Finding) -> Message:
    return Message(
        "has kernels that only trap, assert or print in the image that a GPU loads",
        "a device-side assertion, or a message that the GPU is not supported",
        ARCH_GUARD_FIX,
    )
