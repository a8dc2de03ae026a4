"""Checks installed versions against requirements, and declared ranges against the binaries."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cudagate.analysis.environment import Package, ResolvedDependency
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, get_severity
from cudagate.checks.messages import Message, define_problem, format_load_error, format_requirements
from cudagate.cuda.libraries import find_cuda_releases, find_symbol_release
from cudagate.cuda.version import Version
from cudagate.packages.providers import (
    FRAMEWORKS,
    find_component,
    find_provider,
    is_framework,
    is_nvidia_package,
)
from cudagate.packages.requirements import Requirement, filter_allowed_releases
from cudagate.util.text import format_list

CHECK = Check("requirements", packaging_codes=("siblings-differ",))
# The C++ namespaces of the frameworks, whose ABI is unstable across minor releases.
_UNSTABLE_API = re.compile(
    r"_Z(?:T[VIS])?NK?(?:3c10|2at|5torch|6caffe2|10tensorflow|3tsl)(?!6stable|10headeronly)"
)
_RELEASES = tuple(Version.from_parts(major, minor) for major in (1, 2, 3) for minor in range(40))


def run(context: CheckContext) -> CheckOutput:
    if context.installation:
        for dependency in context.environment.get_active_dependencies(context.package):
            yield from _check_installed_version(context, dependency)
        yield from _check_missing_dependencies(context)
    elif context.inventory.name:
        yield from _check_framework_range(context)
        yield from _check_cpu_build_allowed(context)
        yield from _check_lower_bounds(context)
        yield from _check_sibling_wheels(context)
    else:
        yield CHECK.skip_all("only a package has requirements")


def _check_installed_version(context: CheckContext, dependency: ResolvedDependency) -> CheckOutput:
    requirement, installed_package = dependency.requirement, dependency.package
    conda = installed_package.inventory.conda
    matches_build = (
        not (requirement.build and conda)
        or fnmatchcase(conda.build, requirement.build)
        or requirement.build[0] == "^"
    )
    if not (requirement.allows_version(installed_package.version) and matches_build):
        yield CHECK.create_finding(
            get_severity(_is_breaking_mismatch(context, requirement, installed_package)),
            _describe_unmet_requirement(
                requirement=requirement,
                installed=str(installed_package),
                dependency=installed_package.name,
                dependency_version=installed_package.version,
                is_replaceable=installed_package.is_nvidia or not installed_package.is_framework,
            ),
        )


def _is_breaking_mismatch(
    context: CheckContext, requirement: Requirement, installed_package: Package
) -> bool:
    """Return whether the version of `installed_package` violates `requirement` enough to fail.

    Version pins are often stricter than necessary.
    """
    if not installed_package.loadable_binaries or installed_package.is_nvidia:
        return False  # NVIDIA keeps each soname compatible; `symbols` reports exceptions
    numbers = [
        int(number) for number in re.findall(r"[0-9]{1,9}", installed_package.version)[:2]
    ] or [0]
    loaded_binaries = context.graph.get_loaded_binaries(context.package)
    is_linked = (
        any(binary.path in loaded_binaries for binary in installed_package.loadable_binaries)
        or "cuda" in requirement.parent_extra
    )
    if is_linked or (requirement.versions.startswith("==") and installed_package.label.is_cuda):
        return not requirement.allows_release(Version.from_parts(*numbers))
    return bool(context.package.loadable_binaries) and not requirement.allows_release(
        Version.from_parts(numbers[0])
    )


def _check_missing_dependencies(context: CheckContext) -> CheckOutput:
    """Report dependencies that are not installed. needed-libs reports missing shared libraries."""
    assert context.installation
    installed_names = {*context.environment.package_names, *context.installation.unbuilt}
    missing_requirements = [
        requirement
        for requirement in context.dependencies
        if requirement.name not in installed_names and not requirement.name.startswith("__")
    ]
    if missing_requirements:
        modules = context.roles.get_unconditional_imports(context.package).missing
        is_cuda = any(
            is_nvidia_package(requirement.name) or is_framework(requirement)
            for requirement in missing_requirements
        )
        if modules:
            yield CHECK.error(
                _describe_missing_import(
                    modules=tuple(modules), requirements=tuple(missing_requirements)
                )
            )
        else:
            create_finding = CHECK.warning if is_cuda else CHECK.note
            yield create_finding(
                _describe_missing_dependency(
                    requirements=tuple(missing_requirements),
                    is_singular=len(missing_requirements) == 1,
                )
            )


def _check_framework_range(context: CheckContext) -> CheckOutput:
    ranges = [requirement for requirement in context.requirements if is_framework(requirement)]
    frameworks = [requirement for requirement in ranges if requirement.is_required]
    allowed_releases = [
        release
        for release in _RELEASES
        if all(
            requirement.allows_release(release)
            for requirement in ranges
            if requirement.is_required or requirement.is_conda
        )
    ]
    if not frameworks or len(allowed_releases) < 2 or context.package.name in FRAMEWORKS:
        return
    dependents = [
        binary
        for binary, soname in context.iter_linked_names()
        if find_provider(soname, frameworks)
        and any(
            _UNSTABLE_API.match(symbol.name)
            for symbol in (binary.host.imports if binary.host else ())
        )
    ]
    if dependents:
        framework = frameworks[0].name
        names = tuple(dict.fromkeys(binary.name for binary in dependents))
        yield CHECK.warning(
            _describe_open_range(requirement=frameworks[0], framework=framework, users=names)
        )
        return
    # A framework may change its CUDA version, and thus its libraries, between releases.
    framework_sonames = {
        soname
        for binary, soname in context.iter_linked_names()
        if len({release.major for release in find_cuda_releases(soname)}) == 1
        and binary.path not in context.usage.variant_groups
        and not (
            context.find_bundled_library(soname) or find_provider(soname, context.requirements)
        )
    }
    if framework_sonames and context.inventory.wheel:
        yield CHECK.warning(
            _describe_open_range_of_cuda(
                names=tuple(sorted(framework_sonames)),
                framework=frameworks[0].name,
                requirement=frameworks[0],
            )
        )


def _check_cpu_build_allowed(context: CheckContext) -> CheckOutput:
    """Warn if the requirements allow the CPU build of a framework.

    In conda, the CPU and CUDA builds have the same name and version.
    """
    ranges = [
        requirement
        for requirement in context.requirements
        if is_framework(requirement) and requirement.is_conda
    ]
    if any(
        keyword in f"{requirement.name} {requirement.build}"
        for requirement in ranges
        for keyword in ("cuda", "gpu")
    ):
        return
    cuda_sonames = {
        soname
        for _, soname in context.iter_linked_names()
        if "_cuda" in soname
        and find_provider(soname, ranges)
        and not context.find_bundled_library(soname)
    }
    if cuda_sonames:
        yield CHECK.warning(
            _describe_allowed_cpu_build(names=tuple(sorted(cuda_sonames)), framework=ranges[0].name)
        )


def _check_lower_bounds(context: CheckContext) -> CheckOutput:
    """Warn if the range of an NVIDIA library allows a release that lacks an imported symbol."""
    newest_symbols: dict[Requirement, tuple[Version, str]] = {}
    for binary in context.loadable_binaries:
        for symbol in binary.host.imports if binary.host else ():
            soname = symbol.library or ""
            if symbol.weak or not find_component(soname) or context.find_bundled_library(soname):
                continue
            release = find_symbol_release(soname, symbol.name)
            if release and (provider := find_provider(soname, context.dependencies)):
                entry = release, symbol.name
                newest_symbols[provider] = max(entry, newest_symbols.get(provider, entry))
    for provider, (release, name) in newest_symbols.items():
        ranges = [
            requirement
            for requirement in context.requirements
            if requirement.name in (provider.name, "cuda-version")
            and (requirement.is_required or requirement.is_conda)
        ]
        older_releases = (
            Version.from_parts(release.major, minor) for minor in range(release.minor)
        )
        if filter_allowed_releases(older_releases, ranges):
            yield CHECK.warning(_describe_missing_lower_bound(provider, release, name))


def _check_sibling_wheels(context: CheckContext) -> CheckOutput:
    """Warn if a wheel omits a CUDA requirement that another wheel of the same release declares."""

    def get_cuda_requirements(package: Package) -> set[str]:
        return {
            requirement.name
            for requirement in package.requirements
            if requirement.is_required and is_nvidia_package(requirement.name)
        }

    def get_release_key(package: Package) -> tuple[object, ...]:
        tags = package.inventory.wheel.tags if package.inventory.wheel else ()
        platforms = {
            re.sub(r"(many|musl)?linux[0-9_]*_", "", tag.rpartition("-")[2]) for tag in tags
        }
        return package.all_names, package.version, package.label.cuda, platforms

    for sibling in map(Package, context.environment.siblings):
        if context.inventory.wheel and get_release_key(sibling) == get_release_key(context.package):
            if missing_names := get_cuda_requirements(sibling) - get_cuda_requirements(
                context.package
            ):
                file = sibling.inventory.file
                yield CHECK.warning(
                    _describe_sibling_mismatch(sibling=file, names=tuple(sorted(missing_names)))
                )
            else:
                continue
            return


# Messages


@define_problem("unmet")
def _describe_unmet_requirement(
    finding: Finding,
    requirement: Requirement,
    installed: str,
    dependency: str,
    dependency_version: str,
    is_replaceable: bool,
) -> Message:
    return Message(
        f"the package requires `{requirement}`, and {installed} is installed",
        "an undefined symbol or a missing operator at import",
        installer_fix=(
            f"install the {dependency} that it requires: "
            f"{advice.suggest_install(finding.installer, [requirement])}"
            if is_replaceable
            else f"install the release that was built for {dependency} {dependency_version}: "
            f"{advice.suggest_matching_release(finding.installer, dependency, dependency_version)}"
        ),
    )


@define_problem("absent")
def _describe_missing_dependency(
    finding: Finding, requirements: Sequence[Requirement], is_singular: bool
) -> Message:
    return Message(
        (
            f"the package requires {format_requirements(requirements)}, which is not installed"
            if is_singular
            else f"the package requires {format_requirements(requirements, 3)}, which are not "
            "installed"
        ),
        format_load_error(finding),
        installer_fix="install the dependencies: "
        f"{advice.suggest_dependencies(finding.installer, requirements)}",
    )


@define_problem("import-absent")
def _describe_missing_import(
    finding: Finding, modules: Sequence[str], requirements: Sequence[Requirement]
) -> Message:
    return Message(
        f"the package imports {format_list(modules, 3)} at startup, and its requirements "
        f"{format_requirements(requirements, 3)} are not installed",
        f"ModuleNotFoundError: No module named '{modules[0]}'",
        installer_fix="install the dependencies: "
        f"{advice.suggest_dependencies(finding.installer, requirements)}",
    )


@define_problem("open-range")
def _describe_open_range(
    _finding: Finding, requirement: Requirement, framework: str, users: Sequence[str]
) -> Message:
    return Message(
        f"`{requirement}` allows several releases of {framework}, but its C++ API, which "
        f"{format_list(users, 2)} uses, changes with each",
        "an undefined symbol at import, with any other release",
        f"require the minor release that it was built against, as in `{framework}==2.6.*`",
        f"install the package with the {framework} that it was built for, and run `cudagate "
        "doctor`",
    )


@define_problem("open-range-of-cuda")
def _describe_open_range_of_cuda(
    finding: Finding, names: Sequence[str], framework: str, requirement: Requirement
) -> Message:
    return Message(
        f"the package loads {format_list(names, 3)} from {framework}, but `{requirement}` allows "
        "releases for another CUDA",
        format_load_error(finding),
        "depend on the wheels that contain these libraries, or narrow the range",
        f"install the package with a {framework} for that CUDA",
    )


@define_problem("no-lower-bound")
def _describe_missing_lower_bound(
    _finding: Finding, requirement: Requirement, release: Version, symbol: str
) -> Message:
    return Message(
        f"`{requirement}` allows releases before {release}, which lack {symbol}",
        f"undefined symbol: {symbol}, where an older release is installed already",
        f"require `{requirement.name}>={release}`",
        f"install `{requirement.name}>={release}`",
    )


@define_problem("admits-cpu-build")
def _describe_allowed_cpu_build(finding: Finding, names: Sequence[str], framework: str) -> Message:
    return Message(
        f"the package links {format_list(names, 3)}, but its requirements allow a CPU build of "
        f"{framework}",
        format_load_error(finding),
        f"require `{framework} * cuda*`",
        f"install the package with `{framework} * cuda*`",
    )


@define_problem("siblings-differ")
def _describe_sibling_mismatch(finding: Finding, sibling: str, names: Sequence[str]) -> Message:
    return Message(
        f"the package's requirements differ from those of {sibling}, which also has "
        f"{format_list(names)}",
        format_load_error(finding),
        "use the same CUDA requirements in every wheel of a release",
    )
