"""Checks that a variant wheel runs on every machine that its properties select it for."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason, get_severity
from cudagate.checks.messages import NO_IMAGE, Message, define_problem
from cudagate.cuda.arch import DESKTOP_ARCHS, Arch
from cudagate.cuda.drivers import get_driver_cuda_version, get_min_driver_for_gpu
from cudagate.cuda.version import Version
from cudagate.packages.wheel_variants import (
    LOWER_BOUND,
    NVIDIA_NAMESPACE,
    OLDEST_VARIANT_CUDA,
    SM_ARCH,
    UPPER_BOUND,
    Features,
    get_variant_label,
    list_sm_arch_values,
)
from cudagate.util.text import format_list

CHECK = Check("wheel-variant")

_BOUND_VALUE = re.compile(r"[1-9][0-9](\.(0|[1-9][0-9]?))?")
_VALUE_PATTERNS = {
    LOWER_BOUND: _BOUND_VALUE,
    UPPER_BOUND: _BOUND_VALUE,
    SM_ARCH: re.compile(r"[1-9][0-9]{1,2}_real|[1-9][0-9]?0_virtual"),
}


def run(context: CheckContext) -> CheckOutput:
    wheel = context.inventory.wheel
    if not wheel or context.target.machine:
        return  # on an installer's machine, the other checks judge the bytes
    file_label, variant = get_variant_label(context.inventory.file), wheel.variant
    if variant and variant.error:
        yield CHECK.error(_describe_invalid_metadata(cause=variant.error))
    elif (variant.label if variant else "") != file_label and context.inventory.sha256:
        yield CHECK.error(_describe_label_mismatch(file_label, variant.label if variant else ""))
    elif variant and (features := variant.properties.get(NVIDIA_NAMESPACE)):
        yield from _check_nvidia_features(context, features)


def _check_nvidia_features(context: CheckContext, features: Features) -> CheckOutput:
    values_by_feature: dict[str, list[str]] = {}
    for feature, values in features.items():
        if not (pattern := _VALUE_PATTERNS.get(feature)):
            yield InconclusiveReason(f"the variant feature nvidia :: {feature} is unknown")
            continue
        values_by_feature[feature] = list(filter(pattern.fullmatch, values))
        if unknown_values := [value for value in values if not pattern.fullmatch(value)]:
            yield CHECK.warning(_describe_unmatched_values(feature, unknown_values))
    gpus = _list_selecting_gpus(values_by_feature.get(SM_ARCH, ()))
    if gpus and not context.device_code:
        yield CHECK.skip_part(None, "the variant's sm_arch, since the wheel has no kernels")
    variant_context = replace(context, target=replace(context.target, archs=gpus))
    requirements = variant_context.system_requirements
    if context.device_code and (
        missing_gpus := [gpu for gpu in gpus if not variant_context.get_coverage(gpu).is_runnable]
    ):
        yield CHECK.error(_describe_missing_archs(features[SM_ARCH]), archs=missing_gpus)
    bounds = list(map(Version.parse, values_by_feature.get(LOWER_BOUND, ())))
    bound = min(bounds, default=OLDEST_VARIANT_CUDA)
    required_cuda_by_gpu = {
        gpu: cuda
        for gpu, driver in requirements.min_driver.items()
        if (cuda := get_driver_cuda_version(driver)) and cuda > max(bound, _get_first_cuda(gpu))
        # Without sm_arch, a GPU that only compiles the PTX is not a declared use.
        if gpus or variant_context.is_built_for(gpu)
    }
    if required_cuda_by_gpu:
        problem = _describe_low_bound(min(bounds, default=None), max(required_cuda_by_gpu.values()))
        yield CHECK.create_finding(get_severity(bool(bounds)), problem, archs=required_cuda_by_gpu)


def _list_selecting_gpus(values: Sequence[str]) -> tuple[Arch, ...]:
    """Return the GPUs that `values` name, and the later desktop GPUs that they also match."""
    named_gpus = {Arch(int(value.partition("_")[0])) for value in values if value.endswith("_real")}
    matching_gpus = {
        gpu for gpu in DESKTOP_ARCHS if not set(values).isdisjoint(list_sm_arch_values(gpu))
    }
    return tuple(sorted(named_gpus | matching_gpus))


def _get_first_cuda(gpu: Arch) -> Version:
    """Return the lowest CUDA version that a driver for `gpu` reports."""
    driver = get_min_driver_for_gpu(gpu)
    return (driver and get_driver_cuda_version(driver)) or OLDEST_VARIANT_CUDA


# Messages

_REJECTED_SYMPTOM = "installers reject or skip the wheel"


@define_problem("invalid")
def _describe_invalid_metadata(_finding: Finding, cause: str) -> Message:
    return Message(
        f"variant.json is invalid: {cause}", _REJECTED_SYMPTOM, "write it as PEP 825 specifies"
    )


@define_problem("label")
def _describe_label_mismatch(_finding: Finding, file_label: str, metadata_label: str) -> Message:
    file_text = f"the variant label {file_label}" if file_label else "no variant label"
    metadata_text = f"describes {metadata_label}" if metadata_label else "is missing"
    return Message(
        f"the file name has {file_text}, and variant.json {metadata_text}",
        _REJECTED_SYMPTOM if file_label else "installers select the wheel for every machine",
        "build the variant again; renaming a wheel does not change its variant",
    )


@define_problem("unmatched-value")
def _describe_unmatched_values(_finding: Finding, feature: str, values: Sequence[str]) -> Message:
    example = "90_real or 120_virtual" if feature == SM_ARCH else "12.8"
    return Message(
        f"no machine reports nvidia :: {feature} :: {format_list(values, 4)}",
        "installers select another wheel",
        f"use a value such as {example}",
    )


@define_problem("no-image")
def _describe_missing_archs(finding: Finding, values: Sequence[str]) -> Message:
    return Message(
        f"the variant's sm_arch ({format_list(values)}) matches GPUs that it has no code for",
        NO_IMAGE,
        f"{advice.suggest_archs(finding.archs)}, or correct sm_arch",
    )


@define_problem("lower-bound")
def _describe_low_bound(
    _finding: Finding, bound: Version | None, required_cuda: Version
) -> Message:
    declaration = f"is {bound}" if bound else "is missing"
    return Message(
        f"the variant's {LOWER_BOUND} {declaration}, and its code requires CUDA {required_cuda}",
        "CUDA driver version is insufficient for CUDA runtime version (error 35), or error 222",
        f"set {LOWER_BOUND} to {required_cuda}",
    )
