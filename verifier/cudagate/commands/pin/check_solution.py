"""Checks one published package, or a solved set of packages, against the machines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from cudagate.analysis.compilers import CompilerFinder, find_ptxas_binaries
from cudagate.analysis.dynamic_linking import LinkGraph
from cudagate.analysis.environment import Environment, Package
from cudagate.analysis.resolved import open_planned_environment
from cudagate.checks.context import Options, path_matches
from cudagate.checks.finding import Finding
from cudagate.checks.result import Verdict, Verification
from cudagate.commands.common.supported_gpus import compute_gpu_support, get_platform_archs
from cudagate.commands.pin.incompatibilities import (
    GPU_CHECKS,
    build_arch_records,
    convert_errors,
    get_gpu_incompatibilities,
    iter_warning_notes,
    run_checks_on_machines,
)
from cudagate.commands.pin.result import (
    CompatibleBuild,
    Incompatibility,
    PinRequest,
    RejectedBuild,
    ResolvedDependencies,
)
from cudagate.commands.pin.solve import IncompatibleDependency, SolvedSet, format_upper_bound
from cudagate.cuda.arch import Arch, Coverage, get_weakest_coverage
from cudagate.cuda.drivers import driver_meets_minimum, get_min_driver_for_toolkit
from cudagate.cuda.toolkits import find_first_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.inventory import Inventory
from cudagate.packages.providers import NVRTC
from cudagate.release.ledger import ArchRecord
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.package_reader import BuildReader
from cudagate.util.policy import Evidence

NO_DEVICE_CODE = Incompatibility("contains no device code, and installs no package that does")


def check_published_file(
    build: PublishedBuild, inventory: Inventory, request: PinRequest, options: Options
) -> CompatibleBuild | RejectedBuild:
    environment = Environment.from_artifact(inventory)
    compiler_records = (
        {}
        if inventory.device_binaries
        else _build_compiler_records(environment, environment.packages[0], request)
    )
    if not (inventory.device_binaries or inventory.unread or compiler_records):
        return RejectedBuild(build, (NO_DEVICE_CODE,))
    (result,) = run_checks_on_machines(environment, request, options, request.python)
    if result.verdict is Verdict.UNCHECKED:
        incompatibility = Incompatibility(f"cannot be checked: {result.problem}")
        return RejectedBuild(build, (incompatibility,), unreadable=True)
    records = compiler_records or build_arch_records(result, request)
    incompatibilities = () if compiler_records else get_gpu_incompatibilities(result, request)
    if not incompatibilities and not all(record.min_driver for record in records.values()):
        cause = (
            "was built with a CUDA newer than cudagate supports, so its minimum driver is unknown"
        )
        return RejectedBuild(build, (Incompatibility(cause),), unreadable=True)
    has_gpu_error = any(error.check in GPU_CHECKS for error in result.errors)
    incompatibilities += convert_errors(
        result.errors, (*(GPU_CHECKS if incompatibilities else ()), "glibc")
    )
    # A tag that understates the required glibc is harmless if the machine's glibc is new enough.
    glibc = result.needs.glibc
    if glibc and request.glibc and glibc > request.glibc:
        incompatibilities += (Incompatibility(f"requires glibc {glibc}"),)
    if incompatibilities:
        support = compute_gpu_support(inventory, get_platform_archs(inventory), options).by_arch
        supported_archs = tuple(arch for arch in support if support[arch].runs)
        return RejectedBuild(
            build,
            incompatibilities,
            runs_on=supported_archs,
            has_incompatible_kernels=has_gpu_error,
        )
    notes = list(iter_warning_notes(result))
    if not request.glibc and any(finding.code == "above-promise" for finding in result.findings):
        notes.append(f"requires glibc {glibc}, which is newer than it declares")
    return CompatibleBuild(records=records, notes=tuple(notes))


def _build_compiler_records(
    environment: Environment, package: Package, request: PinRequest
) -> dict[Arch, ArchRecord]:
    """Return records for a package with its own ptxas, which `runtime-compiler` judges, or {}."""
    if not find_ptxas_binaries(package):
        return {}
    graph = environment.get_or_compute(LinkGraph, lambda: LinkGraph(environment))
    records = {}
    for arch in request.machine.archs:
        compilers = CompilerFinder(environment, graph, package).find_ptxas(arch)
        releases = filter(None, (compiler.release for compiler in compilers))
        records[arch] = ArchRecord(
            not_run=(),
            coverage=Coverage.NATIVE,
            min_driver=min(filter(None, map(get_min_driver_for_toolkit, releases)), default=None),
            evidence=Evidence.STATIC,
        )
    return records


@dataclass(frozen=True)
class PackageSetResult:
    outcome: CompatibleBuild | RejectedBuild
    incompatible_dependencies: tuple[IncompatibleDependency, ...] = ()  # the causes of a rejection
    extras: tuple[str, ...] = ()  # extras of the build that would install its missing libraries


def check_package_set(
    solved_set: SolvedSet, request: PinRequest, reader: BuildReader, options: Options
) -> PackageSetResult:
    """Check `solved_set` on the requested machines. The last build in the set is the one to pin."""
    root = solved_set.builds[-1]
    environment = open_planned_environment(
        solved_set.candidates,
        reader,
        python=solved_set.python,
        subdir=request.subdir,
        on_this_system=request.machine.is_local,
    )
    assert environment.installation
    if read_errors := environment.installation.unreadable:
        incompatibility = Incompatibility(
            f"depends on a package that cannot be read: {read_errors[0]}"
        )
        return PackageSetResult(RejectedBuild(root, (incompatibility,), unreadable=True))
    builds = dict(zip(environment.packages, solved_set.builds, strict=True))
    root_package = environment.packages[-1]
    python = environment.installation.python.version
    results = run_checks_on_machines(
        environment, request, _scope_options_to_root(options, root_package), python
    )
    missing_library_errors = [
        error for result in results for error in result.errors if _is_missing_system_library(error)
    ]
    incompatibilities, incompatible_dependencies = (
        list[Incompatibility](),
        list[IncompatibleDependency](),
    )
    for result in results:
        errors = [
            e for e in result.errors if e.code != "inherited" and e not in missing_library_errors
        ]
        package_reasons = _get_incompatibilities(result, errors, request)
        if package_reasons and (build := builds.get(_get_package(result))) and build is not root:
            incompatibilities += IncompatibleDependency(
                build, package_reasons
            ).inherited_incompatibilities
        else:
            incompatibilities += package_reasons
        incompatible_dependencies += (
            _iter_incompatible_dependencies(result, errors, package_reasons, builds)
            if package_reasons
            else ()
        )
    if incompatibilities:
        is_resolvable = all(
            dependency.build is not root for dependency in incompatible_dependencies
        )
        rejection = RejectedBuild(root, tuple(incompatibilities))
        return PackageSetResult(
            rejection, tuple(incompatible_dependencies) if is_resolvable else ()
        )
    outcome = _build_set_outcome(root, environment, results, request)
    if isinstance(outcome, RejectedBuild):
        return PackageSetResult(outcome)
    library_names = sorted(
        {
            name
            for error in missing_library_errors
            for name in _get_root_cause(error).fields["names"]
        }
    )
    providers = (error.fields.get("provider") for error in missing_library_errors)
    extras = {
        requirement.parent_extra
        for requirement in providers
        if requirement in root_package.requirements
    }
    compatible_build = replace(
        outcome, dependencies=ResolvedDependencies(system_libraries=tuple(library_names))
    )
    return PackageSetResult(compatible_build, extras=tuple(map(canonicalize_name, extras)))


def _scope_options_to_root(options: Options, root_package: Package) -> Options:
    """Return `options` with `--binary` applied only to the device binaries of `root_package`."""
    paths = (binary.path for binary in root_package.inventory.device_binaries if options.binaries)
    unselected_paths = (
        p for p in paths if not any(path_matches(p, glob) for glob in options.binaries)
    )
    return replace(options, binaries=(), skipped=tuple(unselected_paths))


def _get_package(result: Verification) -> Package:
    assert result.package
    return result.package


def _get_root_cause(error: Finding) -> Finding:
    return _get_root_cause(error.fields["cause"]) if error.code == "inherited" else error


def _is_missing_system_library(error: Finding) -> bool:
    """Return whether `error` reports a missing library that a wheel expects from the system.

    Always False for a conda package, which must not depend on system libraries.
    """
    cause = _get_root_cause(error)
    provider = cause.fields.get("provider")
    is_wheel = cause.installer is not None and cause.installer.channel is None
    is_missing = (cause.check, cause.code) in (
        ("needed-libs", "not-found"),
        ("opened-libs", "absent"),
    )
    return is_wheel and is_missing and not (provider and provider.is_required)


def _get_incompatibilities(
    result: Verification, errors: Sequence[Finding], request: PinRequest
) -> tuple[Incompatibility, ...]:
    has_gpu_error = any(error.check in GPU_CHECKS for error in errors)
    is_strict = request.strict and not _get_package(result).is_nvidia
    gpu_reasons = (
        get_gpu_incompatibilities(result, request)
        if result.coverage and (has_gpu_error or is_strict)
        else ()
    )
    return gpu_reasons + convert_errors(errors, GPU_CHECKS if gpu_reasons else ())


def _iter_incompatible_dependencies(
    result: Verification,
    errors: Sequence[Finding],
    incompatibilities: tuple[Incompatibility, ...],
    builds: dict[Package, PublishedBuild],
) -> Iterator[IncompatibleDependency]:
    """Yield the dependencies whose version causes `errors`, or else the package of `result`."""
    package = _get_package(result)
    for error in errors:
        if error.code == "nvrtc-too-new":
            max_cuda: Version = error.fields["readable"]
            cause = Incompatibility(
                f"writes PTX that driver {error.fields['driver']} cannot compile"
            )
            upper_bound = f"<{max_cuda.major}.{max_cuda.minor + 1}"
            related_builds = (
                b for b in builds.values() if NVRTC.is_package(b.name) or b.name == "cudatoolkit"
            )
            incompatible_dependencies = [
                IncompatibleDependency(build, (cause,), upper_bound) for build in related_builds
            ]
        else:
            cause = Incompatibility(f"does not define symbols that {package.name} uses")
            providers = error.fields.get("provider_paths", ()) if error.check == "symbols" else ()
            related_builds = (
                b
                for dependency, b in builds.items()
                if str(dependency) in providers and dependency.is_framework
            )
            incompatible_dependencies = [
                IncompatibleDependency(build, (cause,), format_upper_bound(build))
                for build in related_builds
            ]
        if incompatible_dependencies:
            yield from incompatible_dependencies
            return
    if build := builds.get(package):
        is_intrinsic = any(error.check in (*GPU_CHECKS, "cudnn-arch") for error in errors)
        yield IncompatibleDependency(
            build,
            incompatibilities,
            "" if _cuda_predates_gpu(errors) else format_upper_bound(build),
            is_intrinsic,
        )


def _cuda_predates_gpu(errors: Sequence[Finding]) -> bool:
    """Return whether the CUDA in `errors` is older than the GPU, so no older release can help."""
    return any(
        cuda < first_toolkit.version
        for error in errors
        if isinstance(cuda := error.fields.get("cuda"), Version) and len(cuda.parts) > 1
        for first_toolkit in filter(None, map(find_first_toolkit, error.archs))
    )


def _build_set_outcome(
    root: PublishedBuild,
    environment: Environment,
    results: Sequence[Verification],
    request: PinRequest,
) -> CompatibleBuild | RejectedBuild:
    root_package = environment.packages[-1]
    for result in results:
        if result.verdict is Verdict.UNCHECKED:
            cause = f"cannot be checked: in {result.package}, {result.problem}"
            return RejectedBuild(root, (Incompatibility(cause),), unreadable=True)
    kernel_results = [result for result in results if result.coverage]
    # NVIDIA's libraries determine coverage only if no other package has kernels.
    primary_results = [result for result in kernel_results if not _get_package(result).is_nvidia]
    is_root_checked = any(result.package is root_package for result in results)
    if not primary_results and (is_root_checked or not root_package.loadable_binaries):
        primary_results = kernel_results
    records = {} if primary_results else _build_compiler_records(environment, root_package, request)
    if not (primary_results or records):
        return RejectedBuild(root, (NO_DEVICE_CODE,))
    requested_names = {
        canonicalize_name(query.name) for query in (request.query, *request.additional_queries)
    }
    for result in results:
        is_requested = result.package is root_package or not requested_names.isdisjoint(
            _get_package(result).all_names
        )
        if is_requested and any(finding.code == "cpu-extension" for finding in result.findings):
            prefix = (
                "" if result.package is root_package else f"depends on {result.package}, which "
            )
            return RejectedBuild(
                root, (Incompatibility(f"{prefix}has operators only for the CPU"),)
            )
    records = records or {
        arch: _build_arch_record(arch, primary_results, kernel_results, request)
        for arch in request.machine.archs
    }
    if unsupported_archs := [
        arch for arch, record in records.items() if not record.coverage.is_runnable
    ]:
        return RejectedBuild(
            root,
            (Incompatibility(f"has no code for {request.machine.format_gpus(unsupported_archs)}"),),
        )
    notes = (
        note for result in results for note in iter_warning_notes(result, _get_package(result).name)
    )
    return CompatibleBuild(records=records, notes=tuple(notes))


def _build_arch_record(
    arch: Arch,
    primary_results: Sequence[Verification],
    all_results: Sequence[Verification],
    request: PinRequest,
) -> ArchRecord:
    """Combine the results for `arch`.

    A package that passed despite missing code or too high a minimum driver is optional, and is
    ignored.
    """
    coverages = [
        level
        for result in primary_results
        if (level := result.coverage.get(arch)) and level.is_runnable
    ]
    drivers = [m.driver for m in request.machines if m.driver and arch in m.archs]
    minimum_drivers = (
        minimum_driver for result in all_results if (minimum_driver := result.min_driver.get(arch))
    )
    return ArchRecord(
        not_run=(),
        coverage=get_weakest_coverage(coverages) if coverages else Coverage.NONE,
        min_driver=max(
            (f for f in minimum_drivers if all(driver_meets_minimum(d, f) for d in drivers)),
            default=None,
        ),
        evidence=Evidence.STATIC,
    )
