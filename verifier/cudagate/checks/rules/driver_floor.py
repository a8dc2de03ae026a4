"""Compares each GPU's minimum driver version with the target, installed or declared driver."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from cudagate.analysis.compilers import get_nvrtc_release, is_xla_plugin
from cudagate.analysis.minimum_driver import MinimumDriver, get_highest_minimum, iter_image_minimums
from cudagate.analysis.system_requirements import find_unknown_driver_calls
from cudagate.binary.records import Binary
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import NO_KERNELS, group_gpus
from cudagate.checks.finding import (
    Check,
    CheckOutput,
    Finding,
    InconclusiveReason,
    Severity,
    get_severity,
)
from cudagate.checks.messages import (
    INVALID_IMAGE_SYMPTOM,
    Message,
    define_problem,
    format_gpus,
    format_implicit_subject,
)
from cudagate.cuda import drivers
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.toolkits import TOOLKITS, find_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.providers import NVRTC, find_component
from cudagate.packages.requirements import Requirement, filter_allowed_releases

CHECK = Check("driver-floor", packaging_codes=("declared",))
# NVIDIA has also published lower minimum versions for CUDA 9.1 and for CUDA 12 on Windows.
_DISPUTED_MINIMUM_DRIVERS = {
    Version.parse(minimum_driver): Version.parse(lower)
    for minimum_driver, lower in (("390.46", "387.26"), ("391.29", "387.26"), ("528.33", "527.41"))
}


def run(context: CheckContext) -> CheckOutput:
    if not (
        context.device_code
        or any(binary.embedded for binary in context.binaries)
        or context.system_requirements.runtime_minimum_drivers
        or context.call_minimum_drivers
    ):
        yield CHECK.skip_all(NO_KERNELS)
        return
    gpus = [gpu for gpu in context.gpus if _has_code(context, gpu)]
    for code in context.device_code:
        unknown_causes = {
            minimum_driver.cause
            for gpu in gpus
            for minimum_driver in code.get_coverage(gpu).minimum_drivers
            if minimum_driver.driver is None or minimum_driver.is_lower_bound
        }
        for cause in sorted(unknown_causes):
            yield CHECK.skip_part(code.binary, f"the driver required by {cause}")
    for call in context.call_minimum_drivers:
        if call.minimum_driver.is_lower_bound:
            yield CHECK.skip_part(call.path, f"the driver required by {call.minimum_driver.cause}")
    yield from _check_last_driver_branch(context, gpus)
    if driver := context.target.driver:
        yield from _check_driver_gpu_support(context, gpus, driver)
        yield from _check_driver_version(context, gpus, driver)
        yield from _check_lower_bounds(context, gpus, driver)
        yield from _check_lazily_bound_calls(context, driver)
        yield from _check_unknown_calls(context, driver)
        yield from _check_nvrtc_ptx(context, driver)
        yield from _check_embedded_ptx(context, driver)
    yield from _check_declared_range(context, gpus)


def _has_code(context: CheckContext, gpu: Arch) -> bool:
    """Return whether the package has device code for `gpu`.

    For a target GPU one binary is sufficient, because findings on the other binaries may be waived.
    """
    if context.target.archs:
        coverage_flags = (
            code.get_coverage(gpu).coverage is not Coverage.NONE for code in context.device_code
        )
        return not context.device_code or any(coverage_flags)
    return context.get_coverage(gpu) is not Coverage.NONE


def _group_failing_gpus(
    context: CheckContext, gpus: Iterable[Arch], is_failing: Callable[[Arch, Version], bool]
) -> dict[tuple[str | None, MinimumDriver], list[Arch]]:
    """Group `gpus` by the binary path and minimum driver for which `is_failing` is true.

    The label's requirement, whose path is None, is included only if no binary fails.
    """
    gpus_by_requirement: dict[tuple[str | None, MinimumDriver], list[Arch]] = defaultdict(list)
    for gpu in gpus:
        minimum_drivers = context.system_requirements.minimum_drivers.get(
            gpu, context.system_requirements.runtime_minimum_drivers
        )
        unmet_requirements = [
            (path, minimum_driver)
            for path, minimum_driver in minimum_drivers.items()
            if minimum_driver.driver and is_failing(gpu, minimum_driver.driver)
        ]
        for key in [
            key for key in unmet_requirements if key[0] and _is_binary_used(context, key[0], gpu)
        ] or [key for key in unmet_requirements if key[0] is None]:
            gpus_by_requirement[key].append(gpu)
    return gpus_by_requirement


def _is_binary_used(context: CheckContext, path: str, gpu: Arch) -> bool:
    """Return whether the binary at `path` affects the result for `gpu`.

    Without target GPUs, one loadable variant is sufficient.
    """
    return (
        bool(context.target.archs)
        or context.usage.affects_coverage(path, gpu)
        or (path not in context.usage.variant_groups)
    )


def _check_last_driver_branch(context: CheckContext, gpus: list[Arch]) -> CheckOutput:
    def is_failing(gpu: Arch, minimum_driver: Version) -> bool:
        return drivers.driver_has_dropped_gpu(minimum_driver, gpu)

    for (path, minimum_driver), affected_gpus in _group_failing_gpus(
        context, gpus, is_failing
    ).items():
        for last_branch, archs in group_gpus(affected_gpus, drivers.get_last_driver_branch).items():
            is_intended = any(map(context.is_built_for, archs))
            default_severity = Severity.WARNING if is_intended else Severity.NOTE
            severity = Severity.ERROR if context.target.archs else default_severity
            yield CHECK.create_finding(
                severity,
                _describe_no_supported_driver(minimum_driver=minimum_driver, last=last_branch),
                path,
                archs=archs,
            )


def _check_driver_gpu_support(
    context: CheckContext, gpus: list[Arch], driver: Version
) -> CheckOutput:
    machine = context.target.machine
    if machine and machine.is_local:
        return  # the local driver reported these GPUs itself
    unsupported_gpus = [
        gpu
        for gpu in (machine.archs if machine else gpus)
        if not drivers.driver_supports_gpu(driver, gpu)
    ]
    if not context.target.archs:
        if gpus and unsupported_gpus == gpus:
            yield CHECK.error(_describe_no_gpu_for_driver(driver=driver), archs=gpus)
        return
    dropped_gpus = [gpu for gpu in unsupported_gpus if drivers.driver_has_dropped_gpu(driver, gpu)]
    for last_branch, archs in group_gpus(dropped_gpus, drivers.get_last_driver_branch).items():
        yield CHECK.error(
            _describe_driver_dropped_gpu(driver=driver, last=last_branch), archs=archs
        )
    newer_gpus = [gpu for gpu in unsupported_gpus if gpu not in dropped_gpus]
    for first_driver, archs in group_gpus(newer_gpus, drivers.get_min_driver_for_gpu).items():
        platform_driver = context.package.to_platform_driver(first_driver)
        yield CHECK.error(
            _describe_driver_predates_gpu(driver=driver, first=platform_driver), archs=archs
        )


def _check_driver_version(context: CheckContext, gpus: list[Arch], driver: Version) -> CheckOutput:
    def is_failing(_gpu: Arch, minimum_driver: Version) -> bool:
        return not drivers.driver_meets_minimum(driver, minimum_driver)

    supported_gpus = [gpu for gpu in gpus if drivers.driver_supports_gpu(driver, gpu)]
    failures = _group_failing_gpus(
        context, gpus if context.target.archs else supported_gpus, is_failing
    )
    if not context.gpus:  # no kernels and no target GPUs
        minimum_drivers = context.system_requirements.runtime_minimum_drivers.items()
        failures = {
            (path, minimum_driver): []
            for path, minimum_driver in minimum_drivers
            if minimum_driver.driver
            and not drivers.driver_meets_minimum(driver, minimum_driver.driver)
        }
    all_gpus_fail = {gpu for archs in failures.values() for gpu in archs} >= set(supported_gpus)
    for (path, minimum_driver), archs in failures.items():
        lower_minimum = minimum_driver.driver and _DISPUTED_MINIMUM_DRIVERS.get(
            minimum_driver.driver
        )
        is_disputed = lower_minimum and drivers.driver_meets_minimum(driver, lower_minimum)
        is_uncertain = is_disputed or _is_optional_engine(context, path)
        severity = get_severity(
            (all_gpus_fail or _is_intended_target(context, archs)) and not is_uncertain
        )
        yield CHECK.create_finding(
            severity,
            _describe_outdated_driver(minimum_driver=minimum_driver, driver=driver),
            path,
            archs=archs,
        )


def _check_lower_bounds(context: CheckContext, gpus: list[Arch], driver: Version) -> CheckOutput:
    """Yield an inconclusive reason for code that is newer than the version tables.

    The minimum driver of such code is only a lower bound.
    """
    causes = {
        minimum_driver.cause
        for gpu in gpus
        for path, minimum_driver in context.system_requirements.minimum_drivers.get(gpu, {}).items()
        if minimum_driver.is_lower_bound and (path is None or _is_binary_used(context, path, gpu))
    }
    causes |= {
        minimum_driver.cause
        for minimum_driver in context.system_requirements.runtime_minimum_drivers.values()
        if minimum_driver.is_lower_bound
    }
    if causes and drivers.driver_meets_minimum(driver, drivers.NEWEST_DRIVER):
        yield _make_outdated_table_reason(min(causes), driver)


def _check_unknown_calls(context: CheckContext, driver: Version) -> CheckOutput:
    for load in context.loads:
        for binary in filter(context.owns_binary, load.binaries.values()):
            if _is_call_required(context, binary) and (
                names := find_unknown_driver_calls(binary, load)
            ):
                yield _make_outdated_table_reason(f"the driver call {names[0]}", driver)


def _is_call_required(context: CheckContext, binary: Binary) -> bool:
    return context.usage.is_checked(binary.path) and not context.usage.is_optional(
        binary.path, None
    )


def _make_outdated_table_reason(cause: str, driver: Version) -> InconclusiveReason:
    return InconclusiveReason(
        f"cannot determine whether driver {driver} supports {cause}: this cudagate supports CUDA "
        f"up to {drivers.NEWEST_CUDA}; upgrade cudagate"
    )


def _check_lazily_bound_calls(context: CheckContext, driver: Version) -> CheckOutput:
    """Warn about lazily bound calls that `driver` does not export.

    This is not an error, because the caller may check the driver version first.
    """
    for call in context.call_minimum_drivers:
        minimum_driver = replace(
            call.minimum_driver,
            driver=context.package.to_platform_driver(call.minimum_driver.driver),
        )
        if (
            not call.is_required_at_load
            and minimum_driver.driver
            and not drivers.driver_meets_minimum(driver, minimum_driver.driver)
        ):
            yield CHECK.warning(
                _describe_lazily_bound_call(minimum_driver=minimum_driver, driver=driver), call.path
            )


def _is_optional_engine(context: CheckContext, path: str | None) -> bool:
    """Return whether `path` is a PTX-only NVIDIA library in a package that also has NVIDIA cubins.

    Such a library is loaded on demand.
    """
    vendor_code = [code for code in context.device_code if code.is_nvidia]
    cubin_paths = [code.binary.path for code in vendor_code if code.cubins]
    return bool(cubin_paths) and path in {code.binary.path for code in vendor_code}.difference(
        cubin_paths
    )


def _check_nvrtc_ptx(context: CheckContext, driver: Version) -> CheckOutput:
    """Check that `driver` supports NVRTC's PTX. Minor version compatibility covers only cubins."""
    for link in context.iter_links():
        calls = link.dependent.host.cuda_imports if link.dependent.host else frozenset()
        uses_only_ptx = "nvrtcGetPTX" in calls and "nvrtcGetCUBIN" not in calls
        if (
            uses_only_ptx
            and context.owns_binary(link.dependent)
            and find_component(link.soname) is NVRTC
        ):
            cuda = get_nvrtc_release(context.environment, link.library) if link.library else None
            toolkit = cuda and find_toolkit(cuda)
            minimum_driver = toolkit and drivers.get_min_driver_for_ptx(toolkit.ptx_isa)
            is_lower_bound = cuda is not None and cuda > drivers.NEWEST_CUDA
            minimum_driver = drivers.NEWEST_DRIVER if is_lower_bound else minimum_driver
            if not minimum_driver:
                yield CHECK.skip_part(
                    link.dependent, "the PTX that it generates with an unknown NVRTC"
                )
            elif not drivers.driver_meets_minimum(driver, minimum_driver):
                driver_cuda = drivers.get_driver_cuda_version(driver)
                yield CHECK.error(
                    _describe_nvrtc_too_new(
                        cuda=cuda,
                        minimum_driver=minimum_driver,
                        driver=driver,
                        readable=driver_cuda,
                    ),
                    link.dependent,
                )
            elif is_lower_bound:
                yield _make_outdated_table_reason(f"PTX from NVRTC {cuda}", driver)


def _check_embedded_ptx(context: CheckContext, driver: Version) -> CheckOutput:
    """Check binaries whose manually loaded code is all PTX that `driver` cannot compile.

    Which image such a binary loads is unknown, but none would work. A package with a compiler may
    assemble the PTX itself.
    """
    package, gpus = context.package, context.target.archs
    if package.is_nvidia or package.is_framework or is_xla_plugin(package):
        return
    for binary in context.binaries:
        images = [image for fatbin in binary.embedded for image in fatbin.images]
        if not images or not all(image.ptx_isa for image in images) or find_component(binary.name):
            continue
        oldest_image = min(images, key=lambda image: image.ptx_isa or drivers.NEWEST_CUDA)
        minimum_driver = get_highest_minimum(iter_image_minimums(oldest_image, images))
        version = minimum_driver and package.to_platform_driver(minimum_driver.driver)
        if not (minimum_driver and version) or drivers.driver_meets_minimum(driver, version):
            continue
        if not any(map(context.find_compilers, gpus)):
            problem = _describe_outdated_driver(replace(minimum_driver, driver=version), driver)
            yield CHECK.error(problem, binary)


def _check_declared_range(context: CheckContext, gpus: list[Arch]) -> CheckOutput:
    """Check the declared conda range against the minimum driver of each of `gpus`.

    CUDA releases are compared, because `__cuda` does not identify a driver version.
    """
    versioned_requirements = [
        requirement
        for requirement in context.declared_requirements
        if requirement.is_conda and requirement.versions
    ]
    cuda_requirements = [
        requirement for requirement in versioned_requirements if requirement.name == "__cuda"
    ]
    ranges = cuda_requirements or [
        requirement
        for requirement in versioned_requirements
        if requirement.name in ("cudatoolkit", "cuda-version")
    ]
    oldest_cuda = min(
        filter_allowed_releases((toolkit.version for toolkit in TOOLKITS), ranges), default=None
    )
    if not ranges or oldest_cuda is None:
        return
    # Without `__cuda`, packages for CUDA 11 and later constrain only the major version.
    if not cuda_requirements and oldest_cuda.major >= 11:
        oldest_cuda = Version.from_parts(oldest_cuda.major, 0)

    def get_cuda_release(driver: Version | None) -> Version:
        return (driver and drivers.get_driver_cuda_version(driver)) or oldest_cuda

    def is_failing(gpu: Arch, minimum_driver: Version) -> bool:
        # A machine with this GPU has at least the driver that introduced it.
        return get_cuda_release(minimum_driver) > max(
            oldest_cuda, get_cuda_release(drivers.get_min_driver_for_gpu(gpu))
        )

    checked_gpus = (
        gpus if cuda_requirements else [gpu for gpu in gpus if _is_intended_target(context, [gpu])]
    )
    for (path, minimum_driver), archs in _group_failing_gpus(
        context, checked_gpus, is_failing
    ).items():
        severity = get_severity(bool(cuda_requirements) and _is_intended_target(context, archs))
        yield CHECK.create_finding(
            severity,
            _describe_declared_range(
                minimum_driver=minimum_driver,
                declared_range=ranges[0],
                oldest=oldest_cuda,
                cuda=get_cuda_release(minimum_driver.driver),
            ),
            path,
            archs=archs,
        )


def _is_intended_target(context: CheckContext, archs: list[Arch]) -> bool:
    return bool(context.target.archs) or any(map(context.is_built_for, archs))


# Messages

_NO_DEVICE_SYMPTOM = "no CUDA-capable device is detected (error 100)"
_SEPARATE_CALL_FIX = "verify these GPUs in a separate call, with a separate --driver"
_OLD_DRIVER_SYMPTOM = "CUDA driver version is insufficient for CUDA runtime version (error 35)"
_NEW_PTX_SYMPTOM = "the provided PTX was compiled with an unsupported toolchain (error 222)"
_SYMPTOM_AND_FIX = {
    "runtime": (_OLD_DRIVER_SYMPTOM, "build with an older CUDA"),
    "ptx": (_NEW_PTX_SYMPTOM, "add a cubin for each of these GPUs"),
    "tile": ("the driver cannot compile the Tile IR", "add a cubin for each of these GPUs"),
    "concat": ("no kernel image that the driver can read", "build without --concat"),
    "compression": (INVALID_IMAGE_SYMPTOM, "build with --compress-mode=speed"),
    "call": (
        "undefined symbol, or an entry point that is not found, on loading",
        "resolve that call with cuGetProcAddress if the driver exports it",
    ),
}


def _suggest_driver(finding: Finding, driver: Version | None) -> str:
    """Return the start of a fix that upgrades to `driver`, or "" if `driver` dropped the GPU."""
    last_branch = finding.installer.machine.last_driver_branch if finding.installer else None
    if last_branch and driver and drivers.get_driver_branch(driver) > last_branch:
        return ""
    return f"install driver {driver} or newer; or "


def _suggest_older_cuda(finding: Finding) -> str:
    return f"install a build for an older CUDA; {advice.suggest_other_build(finding.installer)}"


@define_problem("past-last")
def _describe_no_supported_driver(
    finding: Finding, minimum_driver: MinimumDriver, last: int | None
) -> Message:
    return Message(
        f"{format_implicit_subject(finding)}requires driver {minimum_driver.driver_text} for "
        f"{minimum_driver.cause}, but the drivers for these GPUs end at {last}",
        _SYMPTOM_AND_FIX[minimum_driver.kind][0],
        _SYMPTOM_AND_FIX[minimum_driver.kind][1],
        _suggest_older_cuda(finding),
    )


@define_problem("too-old")
def _describe_outdated_driver(
    finding: Finding, minimum_driver: MinimumDriver, driver: Version
) -> Message:
    return Message(
        f"{format_implicit_subject(finding)}requires driver {minimum_driver.driver_text} for "
        f"{minimum_driver.cause}"
        + (", and you have" if finding.installer else ", and the declared driver is")
        + f" driver {driver}",
        _SYMPTOM_AND_FIX[minimum_driver.kind][0],
        f"{_SYMPTOM_AND_FIX[minimum_driver.kind][1]}, or require driver {minimum_driver.driver}",
        _suggest_driver(finding, minimum_driver.driver) + _suggest_older_cuda(finding),
    )


@define_problem("late-call")
def _describe_lazily_bound_call(
    finding: Finding, minimum_driver: MinimumDriver, driver: Version
) -> Message:
    return Message(
        f"may call {minimum_driver.cause}, which requires driver {minimum_driver.driver}, not "
        f"{driver}",
        "undefined symbol, or a crash, at that call",
        f"check cuDriverGetVersion before that call, or require driver {minimum_driver.driver}",
        _suggest_driver(finding, minimum_driver.driver) + _suggest_older_cuda(finding),
    )


@define_problem("declared")
def _describe_declared_range(
    finding: Finding,
    minimum_driver: MinimumDriver,
    declared_range: Requirement,
    oldest: Version,
    cuda: Version,
) -> Message:
    return Message(
        f"{format_implicit_subject(finding)}requires driver {minimum_driver.driver_text} for "
        f"{minimum_driver.cause}, but `{declared_range}` allows installation on a CUDA {oldest} "
        "driver",
        _SYMPTOM_AND_FIX[minimum_driver.kind][0],
        f"declare `__cuda >={cuda}` under run_constrained",
    )


@define_problem("no-gpu-for-driver")
def _describe_no_gpu_for_driver(_finding: Finding, driver: Version) -> Message:
    return Message(
        f"driver {driver} supports none of the GPUs that the artifact has code for",
        _NO_DEVICE_SYMPTOM,
        "declare another driver, or build for the GPUs of this one",
    )


@define_problem("driver-dropped-gpu")
def _describe_driver_dropped_gpu(finding: Finding, driver: Version, last: int | None) -> Message:
    return Message(
        f"driver {driver} does not support {format_gpus(finding)}, whose drivers end at {last}",
        _NO_DEVICE_SYMPTOM,
        _SEPARATE_CALL_FIX,
        f"install a driver of branch {last}, the last for that GPU",
    )


@define_problem("driver-predates-gpu")
def _describe_driver_predates_gpu(
    finding: Finding, driver: Version, first: Version | None
) -> Message:
    return Message(
        f"driver {driver} does not support {format_gpus(finding)}, whose drivers start at {first}",
        _NO_DEVICE_SYMPTOM,
        _SEPARATE_CALL_FIX,
        f"install driver {first} or newer",
    )


@define_problem("nvrtc-too-new")
def _describe_nvrtc_too_new(
    finding: Finding,
    cuda: Version | None,
    minimum_driver: Version,
    driver: Version,
    readable: Version | None,
) -> Message:
    return Message(
        f"generates PTX with NVRTC {cuda} at run time, which requires driver {minimum_driver}, "
        f"not {driver}",
        _NEW_PTX_SYMPTOM,
        "request a cubin from NVRTC (nvrtcGetCUBIN), which any driver of that major loads",
        _suggest_driver(finding, minimum_driver) + f"install the NVRTC of CUDA {readable}",
    )


@define_problem("stack-needs-driver")
def describe_stack_driver_requirement(
    finding: Finding, minimum_driver: MinimumDriver, driver: Version, package: str
) -> Message:
    return Message(
        f"this is a CUDA {minimum_driver.cuda and minimum_driver.cuda.major} stack, which "
        f"requires driver {minimum_driver.driver}, and you have driver {driver}",
        _SYMPTOM_AND_FIX[minimum_driver.kind][0],
        installer_fix=_suggest_driver(finding, minimum_driver.driver)
        + f"install a build of {package} for an older CUDA; "
        f"{advice.suggest_other_build(finding.installer)}",
        names_gpus=True,
    )
