"""Checks the compiler of a package's run-time kernels against each GPU and the driver."""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

from cudagate.analysis.compilers import Compiler, is_xla_plugin
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason, Problem
from cudagate.checks.messages import INVALID_IMAGE_SYMPTOM, Message, define_problem, format_gpus
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import (
    NEWEST_CUDA,
    driver_meets_minimum,
    get_driver_cuda_version,
    get_min_driver_for_toolkit,
)
from cudagate.cuda.toolkits import TOOLKITS, find_first_toolkit, find_last_toolkit, find_toolkit
from cudagate.cuda.version import Version

CHECK = Check("runtime-compiler")


class _Support(IntEnum):
    """How a compiler supports a machine, from worst to best."""

    DROPPED_GPU = 0
    PREDATES_GPU = 1
    REQUIRES_NEWER_DRIVER = 2
    OLDER_PTX_ONLY = 3
    UNKNOWN = 4
    SUPPORTED = 5


def run(context: CheckContext) -> CheckOutput:
    if not context.target.archs:
        if context.find_compilers(Arch(80)):
            yield CHECK.skip_all("no GPU is declared")
        return
    gpus_by_result: dict[tuple[_Support, Compiler], list[Arch]] = defaultdict(list)
    for gpu in context.target.archs:
        for alternatives in context.find_compilers(gpu):
            results = (
                (_get_support(context, compiler, gpu), compiler) for compiler in alternatives
            )
            best_result = max(
                results, key=lambda entry: (entry[0], entry[1].release or NEWEST_CUDA)
            )
            gpus_by_result[best_result].append(gpu)
    for (support, compiler), gpus in gpus_by_result.items():
        yield from _report_support(context, support, compiler, gpus)


def _get_support(context: CheckContext, compiler: Compiler, gpu: Arch) -> _Support:
    release, driver = compiler.release, context.target.driver
    if release is None:
        return _Support.UNKNOWN
    minimum_driver = context.package.to_platform_driver(get_min_driver_for_toolkit(release))
    is_driver_too_old = (
        driver and minimum_driver and not driver_meets_minimum(driver, minimum_driver)
    )
    first_toolkit, last_toolkit = find_first_toolkit(gpu), find_last_toolkit(gpu)
    if last_toolkit and last_toolkit is not TOOLKITS[-1] and release > last_toolkit.version:
        return _Support.DROPPED_GPU
    is_too_old = release < first_toolkit.version if first_toolkit else release <= NEWEST_CUDA
    if is_too_old and not compiler.can_fall_back:
        return _Support.PREDATES_GPU
    if is_driver_too_old:
        return _Support.REQUIRES_NEWER_DRIVER
    if is_too_old:
        return _Support.OLDER_PTX_ONLY
    # A later minor release keeps the archs and the minimum driver of its major release.
    is_known = first_toolkit and (find_toolkit(release) or release.major == NEWEST_CUDA.major)
    return _Support.SUPPORTED if is_known else _Support.UNKNOWN


def _report_support(
    context: CheckContext, support: _Support, compiler: Compiler, gpus: Sequence[Arch]
) -> CheckOutput:
    release, driver = compiler.release, context.target.driver
    if support is _Support.UNKNOWN or release is None:
        cause = (
            f"CUDA {release} is not in cudagate's tables" if release else "its release is unknown"
        )
        reason = f"the kernels that {compiler.path} compiles, because {cause}"
        yield CHECK.skip_part(None, reason)
        if _is_essential(context):
            yield InconclusiveReason(f"cannot check {reason}")
    elif support is _Support.SUPPORTED:
        if compiler.is_resolved:
            yield CHECK.note(_describe_supported_compiler(compiler), archs=gpus)
    elif support is _Support.OLDER_PTX_ONLY:
        yield CHECK.warning(_describe_older_ptx(compiler), archs=gpus)
    elif support is _Support.REQUIRES_NEWER_DRIVER:
        minimum_driver = context.package.to_platform_driver(get_min_driver_for_toolkit(release))
        problem = _describe_driver_requirement(compiler, minimum_driver, driver)
        yield _create_failure(context, problem, compiler, gpus)
    else:
        describe = _describe_dropped_gpu if support is _Support.DROPPED_GPU else _describe_newer_gpu
        yield _create_failure(context, describe(compiler), compiler, gpus)


def _create_failure(
    context: CheckContext, problem: Problem, compiler: Compiler, gpus: Sequence[Arch]
) -> Finding:
    if _is_essential(context) or not context.target.machine:
        return CHECK.error(problem, archs=gpus, loaded_path=compiler.path)
    part = f"the kernels that {compiler.name} compiles"
    return CHECK.warning(problem, archs=gpus, optional=True, part=part)


def _is_essential(context: CheckContext) -> bool:
    """Return whether the package does no GPU work without its compiler.

    A framework installs Triton for one feature, such as torch.compile, and works without it.
    """
    environment, package = context.environment, context.package
    if context.device_code:
        return is_xla_plugin(package)
    dependents = [
        dependent
        for dependent in environment.packages
        if any(
            dependency.package is package and dependency.requirement.is_required
            for dependency in environment.get_resolved(dependent)
        )
    ]
    return not dependents or not all(dependent.is_framework for dependent in dependents)


# Messages


def _format_compiler(compiler: Compiler) -> str:
    path = compiler.path.rpartition("-packages/")[2]
    release = f"{compiler.release}" if compiler.is_resolved else f"{compiler.release} at best"
    return f"kernels are compiled at run time by {compiler.name} {release} ({path})"


def _format_rejection(finding: Finding, compiler: Compiler) -> str:
    if compiler.name == "ptxas":
        return f"ptxas fatal: Value '{finding.archs[0]}' is not defined for option 'gpu-name'"
    return "nvrtc: error: invalid value for --gpu-architecture (-arch)"


def _create_message(
    finding: Finding, compiler: Compiler, problem: str, symptom: str, expected_release: str
) -> Message:
    fix = f"use the {compiler.name} of CUDA {expected_release}"
    if "triton/" in compiler.path:
        variable = compiler.path.rpartition("/")[2].upper().replace("-", "_")
        installer_fix = f"set TRITON_{variable}_PATH to the ptxas of CUDA {expected_release}"
    else:
        installer_fix = f"install the {compiler.name} of CUDA {expected_release}"
    return Message(
        f"{_format_compiler(compiler)}, {problem}",
        symptom,
        fix,
        f"{installer_fix}, or another build; {advice.suggest_other_build(finding.installer)}",
    )


def _format_first_release(finding: Finding) -> str:
    toolkit = find_first_toolkit(finding.archs[-1])
    return f"{toolkit.version} or newer" if toolkit else f"after {NEWEST_CUDA}"


@define_problem("supported")
def _describe_supported_compiler(finding: Finding, compiler: Compiler) -> Message:
    return Message(f"{_format_compiler(compiler)}, which supports {format_gpus(finding)}")


@define_problem("predates-gpu")
def _describe_newer_gpu(finding: Finding, compiler: Compiler) -> Message:
    return _create_message(
        finding,
        compiler,
        f"which is older than {format_gpus(finding)}",
        _format_rejection(finding, compiler),
        _format_first_release(finding),
    )


@define_problem("older-ptx")
def _describe_older_ptx(finding: Finding, compiler: Compiler) -> Message:
    return _create_message(
        finding,
        compiler,
        f"which is older than {format_gpus(finding)}; this works only if the package requests PTX "
        "for an older arch",
        _format_rejection(finding, compiler),
        _format_first_release(finding),
    )


@define_problem("dropped-gpu")
def _describe_dropped_gpu(finding: Finding, compiler: Compiler) -> Message:
    toolkit = find_last_toolkit(finding.archs[0]) or TOOLKITS[-1]
    return _create_message(
        finding,
        compiler,
        f"which has dropped {format_gpus(finding)}",
        _format_rejection(finding, compiler),
        f"{toolkit.version} or older",
    )


@define_problem("needs-driver")
def _describe_driver_requirement(
    finding: Finding, compiler: Compiler, minimum_driver: Version | None, driver: Version | None
) -> Message:
    driver_cuda = driver and get_driver_cuda_version(driver)
    return _create_message(
        finding,
        compiler,
        f"whose cubins require driver {minimum_driver}, not {driver}",
        INVALID_IMAGE_SYMPTOM,
        f"{driver_cuda} or older",
    )
