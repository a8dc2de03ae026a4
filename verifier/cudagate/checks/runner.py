"""Runs the checks: selects the CUDA packages, applies each rule and adjusts severities."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cudagate.analysis.cell_targets import resolve_target
from cudagate.analysis.compilers import find_ptxas_binaries, is_nvrtc_requirement
from cudagate.analysis.coverage import ExemptionReason, LoadableFatbin
from cudagate.analysis.dynamic_linking import LinkGraph, is_python_module
from cudagate.analysis.environment import Environment, Package
from cudagate.analysis.installed.records import InstallRecord
from cudagate.analysis.loaded_driver import get_effective_driver
from cudagate.analysis.roles import Role, RoleClassifier, get_variant_cuda, is_for_other_vendor
from cudagate.analysis.system_requirements import SystemRequirements
from cudagate.analysis.target import DeclaredTarget, Target
from cudagate.binary.records import Binary
from cudagate.checks.context import CheckContext, Options, path_matches
from cudagate.checks.cudnn_info import HEADERS
from cudagate.checks.finding import (
    Check,
    Finding,
    InconclusiveReason,
    Installer,
    NotChecked,
    Severity,
)
from cudagate.checks.inconclusive import get_unchecked_reason
from cudagate.checks.messages import create_inherited_problem
from cudagate.checks.registry import (
    ENVIRONMENT_RULES,
    get_applicable_rules,
    get_disabled_reason,
    validate_options,
    validate_waived_checks,
)
from cudagate.checks.result import Exemption, Verdict, Verification, WaivedFinding
from cudagate.checks.rules.device_code import list_kernel_compilers
from cudagate.checks.rules.imports import refute_library_findings
from cudagate.checks.unknown_entries import filter_refutable_findings
from cudagate.checks.waivers import apply_waivers, create_unused_waiver_finding
from cudagate.cuda.arch import Arch
from cudagate.cuda.libraries import is_driver_library
from cudagate.packages.inventory import ArtifactKind, Inventory
from cudagate.packages.providers import find_component, is_optional_cudnn_engine
from cudagate.util.http import redact_urls
from cudagate.util.policy import Waiver
from cudagate.util.text import format_list

EXTERNAL_PACKAGE_NAME = "outside the environment"


def select_packages(environment: Environment, graph: LinkGraph) -> list[Package]:
    """Return the packages to check.

    The dependencies of an archive only provide libraries, so they are excluded.
    """
    if not environment.installation:
        return [environment.packages[0]]
    selected_packages = {
        candidate
        for candidate in environment.packages
        if _involves_cuda(candidate, environment, graph)
    }
    # Add extensions of a CUDA framework, and packages that reject a selected package's version.
    selected_packages |= {
        candidate
        for candidate in environment.packages
        if _depends_on_selected_package(candidate, selected_packages, environment, graph)
    }
    selected_packages |= {
        host for package in selected_packages for host in environment.get_plugin_hosts(package)
    }
    packages = [package for package in environment.packages if package in selected_packages]
    return packages + _build_system_packages(packages, environment, graph)


def _involves_cuda(package: Package, environment: Environment, graph: LinkGraph) -> bool:
    if any(load.uses_cuda for load in graph.get_closures(package)) or package.inventory.unread:
        return True
    if not package.loadable_binaries and any(
        binary.fatbins for binary in package.inventory.binaries
    ):
        return True
    requirements = (requirement for requirement in package.requirements if requirement.is_required)
    if not package.is_nvidia and (
        find_ptxas_binaries(package) or any(map(is_nvrtc_requirement, requirements))
    ):
        return True
    if not package.is_nvidia and any(
        binary.host and any(map(is_driver_library, binary.host.opened_names))
        for binary in package.loadable_binaries
    ):
        return True
    names = (path.rpartition("/")[2] for path in (package.record.files if package.record else ()))
    if package.is_nvidia:  # the libraries may have been deleted
        return any(name in HEADERS or (".so" in name and find_component(name)) for name in names)
    return package.label.is_cuda and any(".so" in name for name in names)


def _depends_on_selected_package(
    package: Package, selected_packages: set[Package], environment: Environment, graph: LinkGraph
) -> bool:
    owners = (environment.owner_by_path.get(path) for path in graph.get_loaded_binaries(package))
    return any(
        owner in selected_packages and owner.is_framework for owner in owners if owner
    ) or any(
        dependency.package in selected_packages
        and not dependency.requirement.allows_version(dependency.package.version)
        for dependency in environment.get_active_dependencies(package)
    )


def _build_system_packages(
    packages: list[Package], environment: Environment, graph: LinkGraph
) -> list[Package]:
    """Wrap the loaded CUDA libraries that no package owns in one package, excluding the driver."""
    loaded_binaries = {
        path: binary
        for package in packages
        for path, binary in graph.get_loaded_binaries(package).items()
    }
    binaries = tuple(
        binary
        for path, binary in sorted(loaded_binaries.items())
        if path not in environment.owner_by_path
        and (binary.has_device_code or binary.cudnn)
        and not is_driver_library((binary.host and binary.host.soname) or binary.name)
    )
    record = InstallRecord(
        name=EXTERNAL_PACKAGE_NAME, note=format_list((binary.path for binary in binaries), 3)
    )
    inventory = Inventory(EXTERNAL_PACKAGE_NAME, "", ArtifactKind.DIRECTORY, binaries=binaries)
    return [Package(inventory, record=record)] if binaries else []


def adjust_severity(finding: Finding, check: Check, context: CheckContext) -> Iterator[Finding]:
    """Yield `finding` without the archs on which its binary is not loaded.

    Downgrade an ERROR in an optional binary to WARNING or NOTE.
    """
    if installer := build_installer(context):
        is_packaging_error = finding.code in check.packaging_codes
        severity = Severity.NOTE if is_packaging_error else finding.severity
        finding = replace(finding, installer=installer, severity=severity)
    usage, path = context.usage, finding.binary
    if path is None:
        yield finding
        return
    gpus: list[Arch | None] = [*finding.archs] or [None]
    checked_gpus = [gpu for gpu in gpus if usage.is_checked(path, gpu)]
    optional_gpus = [gpu for gpu in checked_gpus if usage.is_optional(path, gpu)]
    if required_gpus := [gpu for gpu in checked_gpus if gpu not in optional_gpus]:
        yield replace(finding, archs=tuple(filter(None, required_gpus)))
    if optional_gpus:
        severity, is_error = finding.severity, finding.severity is Severity.ERROR
        if is_error and _should_warn(finding, context):
            severity = Severity.WARNING
        elif is_error or installer:
            severity = Severity.NOTE
        archs, is_optional = tuple(filter(None, optional_gpus)), is_error or finding.optional
        yield replace(finding, archs=archs, severity=severity, optional=is_optional)


def build_installer(context: CheckContext) -> Installer | None:
    if not (machine := context.target.machine):
        return None
    installation, record = context.installation, context.package.record
    is_conda = installation and installation.has_conda
    return Installer(
        machine=machine,
        is_planned=bool(installation and installation.is_planned),
        fleet=context.target.fleet,
        package=context.inventory.name or "",
        version=context.package.version,
        python=context.target.python,
        launcher=installation.python.launcher if installation else None,
        has_pip=not installation or "pip" in context.environment.package_names,
        made_by_uv=bool(installation and installation.made_by_uv),
        channel=(record.channel if record else "") if context.inventory.conda else None,
        conda_prefix=installation.prefix if installation and is_conda else None,
    )


def _should_warn(finding: Finding, context: CheckContext) -> bool:
    """Return whether to report an error in an optional binary as a warning.

    An error in an RDMA or MPI plugin, for example, is only a note.
    """
    if finding.archs:
        return not is_optional_cudnn_engine((finding.binary or "").rpartition("/")[2])
    loads = (load for load in context.loads if finding.binary in load.binaries)
    names = (*finding.fields.get("names", ()),)
    involves_cuda = any(map(find_component, names)) or any(
        load.uses_cuda or is_python_module(load.root) for load in loads
    )
    return involves_cuda and not context.package.is_nvidia


@dataclass(frozen=True)
class CheckResults:
    packages: tuple[Verification, ...]
    findings: tuple[Finding, ...] = ()  # not specific to one package


@dataclass
class _PackageRun:
    """The accumulated output of the rules for one package."""

    context: CheckContext
    waivers: tuple[Waiver, ...]
    findings: list[Finding] = field(default_factory=list)
    waived: list[WaivedFinding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    inconclusive_reasons: list[InconclusiveReason] = field(default_factory=list)


def run_checks(
    cases: Sequence[tuple[Environment, Target]], options: Options | None = None
) -> CheckResults:
    """Run every applicable rule on each package of each environment, against its target."""
    options = options or Options()
    validate_options(options)
    package_runs, environment_findings = [], []
    for environment, target in cases:
        contexts = list(_iter_contexts(environment, target, options))
        case_runs = [_run_rules(context) for context in contexts]
        for package_run, inherited_findings in [
            (package_run, list(_iter_inherited_errors(package_run, case_runs)))
            for package_run in case_runs
        ]:
            package_run.findings += inherited_findings
        package_runs += case_runs
        rules = ENVIRONMENT_RULES if environment.installation and contexts else ()
        environment_findings += [finding for rule in rules for finding in rule(contexts)]
    used_waivers = {entry.waiver for package_run in package_runs for entry in package_run.waived}
    file_counts = Counter(package_run.context.inventory.file for package_run in package_runs)
    verifications = (
        _build_verification(package_run, used_waivers, file_counts) for package_run in package_runs
    )
    return CheckResults(tuple(verifications), tuple(dict.fromkeys(environment_findings)))


def check_artifact(
    inventory: Inventory, target: Target | None = None, options: Options | None = None
) -> Verification:
    """Check one artifact. Without `target`, use its manifest, or else its name and metadata."""
    return run_checks(
        [(Environment.from_artifact(inventory), target or DeclaredTarget())], options
    ).packages[0]


@dataclass(frozen=True)
class ArtifactAnalysis:
    system_requirements: SystemRequirements
    roles: Mapping[str, Role]  # by the path of each binary with kernels
    compiles_kernels: bool  # whether it uses a run-time compiler such as NVRTC or Triton


def analyze_artifact(inventory: Inventory, target: Target) -> ArtifactAnalysis:
    """Return the requirements and binary roles of one artifact, without running any check."""
    (context,) = _iter_contexts(Environment.from_artifact(inventory), target, Options())
    return ArtifactAnalysis(
        context.system_requirements,
        _get_binary_roles(context),
        bool(list_kernel_compilers(context)),
    )


def _get_binary_roles(context: CheckContext) -> dict[str, Role]:
    return {
        code.binary.path: context.roles.get_role(code.binary, context.package)
        for code in context.device_code
    }


def _iter_contexts(
    environment: Environment, target: Target, options: Options
) -> Iterator[CheckContext]:
    graph = environment.get_or_compute(LinkGraph, lambda: LinkGraph(environment))
    roles = RoleClassifier(environment, graph)
    if target.machine and (driver := get_effective_driver(environment, target.machine)):
        target = replace(target, driver=driver)
    for package in select_packages(environment, graph):
        yield CheckContext(
            environment=environment,
            graph=graph,
            roles=roles,
            package=package,
            target=resolve_target(package.inventory, target),
            options=replace(
                options, binaries=_filter_binary_patterns(package, environment, options.binaries)
            ),
        )


def _filter_binary_patterns(
    package: Package, environment: Environment, patterns: Sequence[str]
) -> tuple[str, ...]:
    """Return `patterns` without the patterns that match only sibling artifacts.

    If no pattern matches `package`, return all `patterns`.
    """

    def matches_artifact(pattern: str, artifact: Inventory) -> bool:
        return any(path_matches(binary.path, pattern) for binary in artifact.binaries)

    matching_patterns = [
        pattern for pattern in patterns if matches_artifact(pattern, package.inventory)
    ]
    sibling_patterns = [
        pattern
        for pattern in patterns
        if any(matches_artifact(pattern, sibling) for sibling in environment.siblings)
    ]
    return tuple(
        pattern
        for pattern in patterns
        if not matching_patterns or pattern in matching_patterns or pattern not in sibling_patterns
    )


def _run_rules(context: CheckContext) -> _PackageRun:
    options = context.options
    package_run = _PackageRun(
        context, tuple(dict.fromkeys(context.target.waivers + options.waivers))
    )
    validate_waived_checks((waiver.check for waiver in package_run.waivers), "a waiver")
    flag = "--skip" if options.skipped else "--binary"
    package_run.not_checked += [
        NotChecked(check="all", reason=f"not selected by {flag}", binary=binary.path)
        for binary in context.inventory.binaries
        if not context.is_selected(binary.path)
    ]
    package_run.not_checked += [
        NotChecked(check="all", reason=_get_variant_skip_reason(binary), binary=binary.path)
        for binary in context.binaries
        if not context.target.machine and not context.usage.is_checked(binary.path)
        if get_variant_cuda(binary) not in dict(context.target.variants)
    ]
    # If no binary is selected, the checks would only report that the artifact is empty.
    is_empty = (
        bool(options.binaries or (options.skipped and package_run.not_checked))
        and not context.binaries
    )
    for check, rule in get_applicable_rules(context):
        disabled_reason = get_disabled_reason(check.name, options) or (
            is_empty and "no binary is selected"
        )
        results = [check.skip_all(disabled_reason)] if disabled_reason else list(rule(context))
        for result in results:
            if isinstance(result, Finding):
                package_run.findings += adjust_severity(result, check, context)
            elif isinstance(result, InconclusiveReason):
                package_run.inconclusive_reasons.append(result)
            else:
                package_run.not_checked.append(result)
        if not any(isinstance(result, NotChecked) and result.entirely for result in results):
            package_run.checked.append(check.name)
    if context.target.no_cell_reason:
        reason = "the matrix's declared targets: no cell matches the artifact"
        package_run.not_checked.append(NotChecked(check="all", reason=reason))
        package_run.inconclusive_reasons.append(InconclusiveReason(context.target.no_cell_reason))
    package_run.findings, inconclusive_reasons = filter_refutable_findings(
        context, refute_library_findings(context, package_run.findings)
    )
    package_run.inconclusive_reasons += inconclusive_reasons
    package_run.findings, package_run.waived = apply_waivers(
        dict.fromkeys(package_run.findings), package_run.waivers
    )
    return package_run


def _get_variant_skip_reason(variant: Binary) -> str:
    if is_for_other_vendor(variant):
        return "a variant for another vendor's GPUs"
    return "a variant for a CUDA that the matrix does not list"


def _iter_inherited_errors(
    package_run: _PackageRun, package_runs: Sequence[_PackageRun]
) -> Iterator[Finding]:
    """Yield one error per other package that owns a failing library required by `package_run`."""
    context = package_run.context
    required_binaries = (
        context.roles.get_required_binaries(context.package) if len(package_runs) > 1 else {}
    )
    reported_problems = [(finding.code, finding.fields) for finding in package_run.findings]
    for other_run in package_runs:
        errors = (finding for finding in other_run.findings if finding.severity is Severity.ERROR)
        for error in errors if other_run is not package_run else ():
            binary = required_binaries.get(error.binary or "")
            if (
                binary
                and not context.owns_binary(binary)
                and (error.code, error.fields) not in reported_problems
            ):
                problem = create_inherited_problem(error, str(other_run.context.package))
                installer = build_installer(context)
                yield replace(
                    error,
                    code=problem.code,
                    kernels=(),
                    fields=problem.fields,
                    render_text=problem.render_text,
                    installer=installer,
                )
                break


def _build_verification(
    package_run: _PackageRun, used_waivers: set[Waiver], file_counts: Counter[str]
) -> Verification:
    context, inventory = package_run.context, package_run.context.inventory
    unused_waivers = (
        waiver
        for waiver in package_run.waivers
        if waiver not in used_waivers and waiver.check in package_run.checked
    )
    findings = sorted(
        [*package_run.findings, *map(create_unused_waiver_finding, unused_waivers)],
        key=lambda finding: finding.severity.rank,
    )
    problems = (reason.problem for reason in package_run.inconclusive_reasons)
    problem = next(problems, None) or get_unchecked_reason(
        context, package_run.checked, package_run.waived
    )
    is_blocked = any(finding.severity is Severity.ERROR for finding in findings)
    return Verification(
        file=inventory.file,
        sha256=inventory.sha256 or None,
        verdict=Verdict.BLOCKED if is_blocked else Verdict.UNCHECKED if problem else Verdict.PASS,
        target=context.target,
        label=context.label,
        needs=context.system_requirements,
        findings=tuple(findings),
        waived=tuple(package_run.waived),
        excused=tuple(_iter_exemptions(context)),
        checked=tuple(package_run.checked),
        not_checked=tuple(dict.fromkeys(package_run.not_checked)),
        location=redact_urls(inventory.location) if file_counts[inventory.file] > 1 else None,
        problem=None if is_blocked else problem,
        prefix=context.installation.prefix if context.installation else None,
        roles=_get_binary_roles(context),
        package=context.package if context.installation else None,
    )


def _iter_exemptions(context: CheckContext) -> Iterator[Exemption]:
    for code in context.device_code:
        fatbins: dict[ExemptionReason, set[LoadableFatbin]] = defaultdict(set)
        archs: dict[ExemptionReason, list[Arch]] = defaultdict(list)
        for gpu in context.gpus:
            for reason, exempt_fatbins in code.get_coverage(gpu).exempt_fatbins.items():
                fatbins[reason].update(exempt_fatbins)
                archs[reason].append(gpu)
        for reason in sorted(fatbins):
            yield Exemption(
                binary=code.binary.path,
                reason=reason.value,
                fatbins=len(fatbins[reason]),
                archs=tuple(archs[reason]),
            )
        if unused_gpus := [
            gpu
            for gpu in context.target.archs
            if not context.usage.is_checked(code.binary.path, gpu)
        ]:
            yield Exemption(
                binary=code.binary.path,
                reason=ExemptionReason.VARIANT.value,
                fatbins=len(code.fatbins),
                archs=tuple(unused_gpus),
            )
