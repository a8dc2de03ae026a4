"""The incompatibilities of a build with a machine, derived from its metadata and findings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from cudagate.analysis.environment import Environment
from cudagate.analysis.target import Machine, MachineTarget
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding
from cudagate.checks.fleet import merge_verifications
from cudagate.checks.result import Verification
from cudagate.checks.runner import run_checks
from cudagate.commands.common import metadata_filters
from cudagate.commands.pin.result import ArchRecords, Incompatibility, PinRequest, RejectedBuild
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.drivers import (
    driver_meets_minimum,
    get_driver_cuda_version,
    get_min_driver_for_toolkit,
    is_driver_beyond_table,
)
from cudagate.cuda.toolkits import TOOLKITS, find_first_toolkit, find_last_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import FIRST_FREE_THREADED, to_free_threaded
from cudagate.packages.metadata import WheelMetadata
from cudagate.packages.requirements import KNOWN_PYTHONS
from cudagate.release.ledger import ArchRecord, ReleasedFile
from cudagate.repositories.candidates import PublishedBuild
from cudagate.util.policy import Evidence
from cudagate.util.text import format_list

_MISSING_CODE_MESSAGES = {
    Coverage.NONE: "has no code for",
    Coverage.PARTIAL: "has kernels with no code for",
}


def check_index_metadata(build: PublishedBuild, request: PinRequest) -> tuple[Incompatibility, ...]:
    """Return the incompatibilities of `build` that its index metadata shows."""
    if build.withdrawn:
        return (Incompatibility(f"is {build.withdrawn}"),)
    if not metadata_filters.is_for_platform(build, request.subdir):
        return (Incompatibility(f"is not for {request.subdir}"),)
    if metadata_filters.is_non_cuda_variant(build):
        return (Incompatibility("is not a CUDA build"),)
    return (*check_build_toolkit(build, request), *_check_python_and_glibc(build, request))


def check_arch_records(
    records: ArchRecords, request: PinRequest, binary_by_arch: Mapping[Arch, str] | None = None
) -> tuple[Incompatibility, ...]:
    """Return the incompatibilities that the coverage, evidence and drivers in `records` show."""
    machine, incompatibilities = request.machine, []
    for arch in machine.archs:
        record, gpus = records.get(arch), machine.format_gpus([arch])
        if not records:
            incompatibilities.append(Incompatibility("is not a CUDA build"))
        elif record is None:
            incompatibilities.append(
                Incompatibility(f"was verified for {format_list(records)}, not for {gpus}")
            )
        elif not record.coverage.is_runnable:
            location = (
                f" in {binary_by_arch[arch]}" if binary_by_arch and arch in binary_by_arch else ""
            )
            incompatibilities.append(
                Incompatibility(f"{_MISSING_CODE_MESSAGES[record.coverage]} {gpus}{location}")
            )
        elif record.evidence is Evidence.NONE:
            incompatibilities.append(Incompatibility(f"has no evidence for {gpus}"))
        elif request.strict and record.coverage is not Coverage.NATIVE:
            incompatibilities.append(Incompatibility(f"has no native cubin for {gpus}"))
    for fleet_machine in request.machines:
        minimum_drivers = [
            records[arch].min_driver for arch in fleet_machine.archs if arch in records
        ]
        incompatibilities += _check_minimum_driver(
            max(filter(None, minimum_drivers), default=None), fleet_machine
        )
    return merge_incompatibilities(*incompatibilities)


def check_ledger_entry(entry: ReleasedFile, request: PinRequest) -> tuple[Incompatibility, ...]:
    """Return the incompatibilities of `entry` according to what the gate recorded."""
    incompatibilities = check_arch_records(entry.archs, request)
    if entry.glibc and request.glibc and entry.glibc > request.glibc:
        incompatibilities += (Incompatibility(f"requires glibc {entry.glibc}"),)
    return incompatibilities


def merge_incompatibilities(*incompatibilities: Incompatibility) -> tuple[Incompatibility, ...]:
    """Deduplicate `incompatibilities`, keeping only the highest of the driver requirements."""
    newest_driver = max(filter(None, (item.driver for item in incompatibilities)), default=None)
    return tuple(
        dict.fromkeys(item for item in incompatibilities if item.driver in (None, newest_driver))
    )


def select_recommended_builds(rejections: Sequence[RejectedBuild]) -> list[RejectedBuild]:
    """Return, per Python version, the rejected build that needs the fewest machine changes."""
    resolvable_rejections = [
        rejection
        for rejection in rejections
        if rejection.is_resolvable and rejection.is_recommendable
    ]
    min_count = min(
        (len(rejection.incompatibilities) for rejection in resolvable_rejections), default=0
    )
    rejections_by_python: dict[tuple[Version, ...], RejectedBuild] = {}
    for rejection in (
        rejection
        for rejection in resolvable_rejections
        if len(rejection.incompatibilities) == min_count
    ):
        driver, pythons = _get_required_changes(rejection)
        best_driver, _ = _get_required_changes(rejections_by_python.setdefault(pythons, rejection))
        if driver and best_driver and driver < best_driver:
            rejections_by_python[pythons] = rejection
    return [rejections_by_python[pythons] for pythons in sorted(rejections_by_python)]


def format_upgrade_advice(rejections: Sequence[RejectedBuild]) -> tuple[str, ...]:
    advice = []
    for rejection in select_recommended_builds(rejections):
        driver, pythons = _get_required_changes(rejection)
        changes = [f"driver {driver} or newer"] if driver else []
        changes += [metadata_filters.describe_pythons(pythons)] if pythons else []
        outcome = (
            "is compatible"
            if rejection.dependencies_checked
            else "may be compatible (its dependencies were not verified)"
        )
        outcome = outcome if rejection.verified else "may be compatible (it was not verified)"
        advice.append(f"with {' and '.join(changes)}, {rejection.build.file} {outcome}")
    return tuple(advice)


def _get_required_changes(rejection: RejectedBuild) -> tuple[Version | None, tuple[Version, ...]]:
    driver = max(filter(None, (item.driver for item in rejection.incompatibilities)), default=None)
    return driver, next((item.pythons for item in rejection.incompatibilities if item.pythons), ())


def check_cuda_versions(
    releases: Sequence[Version], request: PinRequest
) -> tuple[Incompatibility, ...]:
    """Return why none of the CUDA `releases` (oldest first) is compatible with the machines."""
    for arch in request.machine.archs if releases else ():
        if (last_toolkit := find_last_toolkit(arch)) and releases[0] > last_toolkit.version:
            gpus = request.machine.format_gpus([arch])
            return (Incompatibility(f"is for CUDA {releases[0]}, which no longer supports {gpus}"),)
    minimum_driver = min(filter(None, map(get_min_driver_for_toolkit, releases)), default=None)
    return merge_incompatibilities(
        *(
            item
            for machine in request.machines
            for item in _check_minimum_driver(minimum_driver, machine)
        )
    )


def check_build_toolkit(build: PublishedBuild, request: PinRequest) -> tuple[Incompatibility, ...]:
    incompatibilities = check_cuda_versions(metadata_filters.get_cuda_versions(build), request)
    if not all(item.driver for item in incompatibilities):
        return incompatibilities
    return merge_incompatibilities(
        *incompatibilities,
        *(o for machine in request.machines for o in _check_virtual_packages(build, machine)),
    )


def check_wheel_requirements(
    build: PublishedBuild, metadata: WheelMetadata, extras: Sequence[str], request: PinRequest
) -> tuple[Incompatibility, ...]:
    """Return the incompatibilities of the CUDA version that the wheel's requirements imply."""
    if missing_extras := [
        extra for extra in extras if extra not in metadata_filters.get_extras(build, metadata)
    ]:
        return (Incompatibility(f"has no extra {missing_extras[0]} that installs anything"),)
    requirements = metadata_filters.get_dependencies(build, metadata, extras, request.python)
    return check_cuda_versions(metadata_filters.get_required_cuda_versions(requirements), request)


def check_ptxas_releases(
    releases: Sequence[Version], request: PinRequest
) -> tuple[Incompatibility, ...]:
    """Return why none of the `releases` of a package's own ptxas can compile for the machines."""
    for arch in request.machine.archs if releases else ():
        if (first_toolkit := find_first_toolkit(arch)) and max(releases) < first_toolkit.version:
            gpus = request.machine.format_gpus([arch])
            return (
                Incompatibility(f"has the ptxas of CUDA {max(releases)}, which predates {gpus}"),
            )
    return check_cuda_versions(sorted(releases), request)


def has_undecided_cuda_range(build: PublishedBuild, machine: Machine) -> bool:
    """Return whether the `__cuda` range and the driver both exceed every known version."""
    specs = metadata_filters.get_requirements_on(build, "__cuda")
    is_unknown_driver = machine.driver is not None and is_driver_beyond_table(machine.driver)
    return is_unknown_driver and not any(
        metadata_filters.all_accept_version(specs, toolkit.version) for toolkit in TOOLKITS
    )


def _check_virtual_packages(build: PublishedBuild, machine: Machine) -> Iterator[Incompatibility]:
    """Yield the incompatibilities from the build's `__cuda` and `__cuda_arch` requirements."""
    reported_cuda = get_driver_cuda_version(machine.driver) if machine.driver else None
    specs = metadata_filters.get_requirements_on(build, "__cuda")
    if specs and not (reported_cuda and metadata_filters.all_accept_version(specs, reported_cuda)):
        first_toolkit = next(
            (
                toolkit
                for toolkit in TOOLKITS
                if metadata_filters.all_accept_version(specs, toolkit.version)
            ),
            None,
        )
        if first_toolkit and not (reported_cuda and reported_cuda >= first_toolkit.version):
            yield from _check_minimum_driver(first_toolkit.driver, machine)
        elif reported_cuda and not has_undecided_cuda_range(build, machine):
            yield Incompatibility(
                f"requires {format_list(specs)}, and the driver reports CUDA {reported_cuda}"
            )
    specs = metadata_filters.get_requirements_on(build, "__cuda_arch")
    if not metadata_filters.all_accept_version(
        specs, Version.parse(machine.archs[0].capability), exactly=True
    ):
        yield Incompatibility(f"requires {format_list(specs)}")


def _check_python_and_glibc(
    build: PublishedBuild, request: PinRequest
) -> Iterator[Incompatibility]:
    if request.python and not metadata_filters.supports_python(build, request.python):
        pythons = metadata_filters.get_python_versions(build)
        if pythons and request.python.release not in pythons:
            yield Incompatibility(
                f"is for {metadata_filters.describe_pythons(pythons)}", pythons=pythons
            )
        else:
            yield Incompatibility(f"does not install on CPython {request.python}")
    elif not request.python and not metadata_filters.supports_standard_python(build):
        free_threaded_pythons = (
            to_free_threaded(python) for python in KNOWN_PYTHONS if python >= FIRST_FREE_THREADED
        )
        supported_pythons = tuple(
            python
            for python in free_threaded_pythons
            if metadata_filters.supports_python(build, python)
        )
        yield Incompatibility(
            "does not support any standard CPython", pythons=supported_pythons[:1]
        )
    if request.glibc and not metadata_filters.supports_glibc(build, request.subdir, request.glibc):
        yield Incompatibility(f"requires a newer glibc than {request.glibc}")


def _check_minimum_driver(
    minimum_driver: Version | None, machine: Machine
) -> Iterator[Incompatibility]:
    if minimum_driver is None:
        return
    if (last_branch := machine.last_driver_branch) and minimum_driver.major > last_branch:
        yield Incompatibility(
            f"requires driver {minimum_driver}, and {last_branch} is the last for "
            f"{format_list(machine.gpus)}"
        )
    elif machine.driver and not driver_meets_minimum(machine.driver, minimum_driver):
        yield Incompatibility(f"requires driver {minimum_driver} or newer", driver=minimum_driver)


GPU_CHECKS = ("arch-coverage", "kernel-coverage", "driver-floor")


def run_checks_on_machines(
    environment: Environment, request: PinRequest, options: Options, python: Version | None
) -> list[Verification]:
    targets = (
        MachineTarget.from_machine(m, glibc=request.glibc, python=python) for m in request.machines
    )
    results = (run_checks([(environment, target)], options).packages for target in targets)
    return [merge_verifications(machine_results) for machine_results in zip(*results, strict=True)]


def build_arch_records(result: Verification, request: PinRequest) -> dict[Arch, ArchRecord]:
    return {
        arch: ArchRecord(
            not_run=(),
            coverage=result.coverage.get(arch, Coverage.NONE),
            min_driver=result.min_driver.get(arch),
            evidence=Evidence.STATIC,
        )
        for arch in request.machine.archs
    }


def get_gpu_incompatibilities(
    result: Verification, request: PinRequest
) -> tuple[Incompatibility, ...]:
    """Return the GPU incompatibilities in `result`, with any driver that resolves them."""
    binary_errors = (
        error for error in result.errors if error.code == "no-image-in-one" and error.binary
    )
    binary_by_arch = {
        gpu: str(error.binary).rpartition("/")[2] for error in binary_errors for gpu in error.archs
    }
    return check_arch_records(build_arch_records(result, request), request, binary_by_arch)


def convert_errors(
    errors: Sequence[Finding], reported_checks: Iterable[str] = ()
) -> tuple[Incompatibility, ...]:
    """Return an incompatibility for the first error of each check not in `reported_checks`."""
    skipped_checks = set(reported_checks)
    first_error_by_check = {
        error.check: error
        for error in reversed(errors)
        if error.check not in skipped_checks or error.code == "needs-musl"
    }
    return tuple(
        Incompatibility(f"fails {check}: {error.message}")
        for check, error in first_error_by_check.items()
    )


def iter_warning_notes(result: Verification, package_name: str = "") -> Iterator[str]:
    warnings = (
        warning
        for warning in reversed(result.warnings)
        if warning.code != "unused" or not package_name
    )
    for warning in {(warning.optional, warning.check): warning for warning in warnings}.values():
        heading = "runs, except" if warning.optional else f"warning, {warning.check}"
        yield f"{heading}: {f'{package_name}: ' if package_name else ''}{warning.message}"
