"""Checks that every library that a binary links has a provider."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cudagate.analysis.dynamic_linking import Link, is_program, is_python_module
from cudagate.analysis.file_tree import PREFIX, SITE_PACKAGES
from cudagate.binary.records import Binary
from cudagate.checks import advice
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, Problem, Severity, get_severity
from cudagate.checks.messages import (
    NO_DLL,
    PROVIDED_FIX,
    Message,
    define_problem,
    format_load_error,
)
from cudagate.cuda.libraries import is_debug_runtime, is_system_library, strip_vendor_hash
from cudagate.cuda.version import Version
from cudagate.packages import providers
from cudagate.packages.compatibility import find_newest_required_version
from cudagate.packages.providers import NvidiaComponent
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_list

CHECK = Check("needed-libs")
_OLDEST_LIBSTDCXX = Version.from_parts(3, 4, 19)  # on the oldest system that conda-forge supports


@dataclass(frozen=True)
class LibraryOrigin:
    """The expected source of a library. Libraries with equal origins share a finding."""

    severity: Severity | None  # None if undetermined
    problem: Problem | str  # if undetermined, the reason
    # Fields that `_create_failing_origin` and `run` add to those of `problem`.
    fields: Mapping[str, bool] = field(default_factory=dict, hash=False)

    @property
    def is_problem(self) -> bool:
        return self.severity in (Severity.ERROR, Severity.WARNING)


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries and not context.windows_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
        return
    required_libraries: list[tuple[Binary, str, Link | None]] = [
        (context.get_responsible_binary(link), link.soname, link)
        for link in context.iter_links()
        if not link.is_dlopen
    ]
    required_libraries += [
        (binary, name, None) for binary, name in context.iter_linked_names() if binary.windows
    ]
    groups: dict[tuple[str | None, LibraryOrigin], set[str]] = defaultdict(set)
    for binary, soname, link in required_libraries:
        if context.is_selected(binary.path) and (
            origin := resolve_origin(context, binary, soname, link)
        ):
            groups[binary.path if origin.is_problem else None, origin].add(soname)
    for binary, name in context.iter_delay_loaded_dlls():
        if origin := resolve_origin(context, binary, name, None):
            delayed_origin = LibraryOrigin(
                Severity.WARNING, origin.problem, {**origin.fields, "delayed": True}
            )
            groups[(binary.path, delayed_origin) if origin.is_problem else (None, origin)].add(name)
    for (path, origin), sonames in groups.items():
        if origin.severity is None or isinstance(origin.problem, str):
            yield CHECK.skip_part(None, f"{format_list(sorted(sonames), 6)}: {origin.problem}")
        else:
            yield CHECK.create_finding(
                origin.severity, origin.problem, path, names=tuple(sorted(sonames)), **origin.fields
            )
    yield from _check_undeclared_libstdcxx(context)


def resolve_origin(
    context: CheckContext, binary: Binary, soname: str, link: Link | None
) -> LibraryOrigin | None:
    """Return the origin of `soname`, or None if the library is known to be available.

    `link` is None for a DLL.
    """
    if context.installation and link:
        return _resolve_installed_library(context, link)
    if (link and link.library and not link.is_uncertain) or is_system_library(soname):
        return None
    if not link and (
        context.find_bundled_library(soname) or context.dlls.find_copies(binary, soname)
    ):
        return _resolve_bundled_dll(context, binary, soname)
    if context.is_provided(soname):
        return LibraryOrigin(Severity.NOTE, _describe_provided_library())
    if soname.startswith(f"{PREFIX}/"):  # conda substitutes the real prefix on installation
        soname = soname.rpartition("/")[2]
    if "/" in soname:
        return _create_failing_origin(context, _describe_build_path())
    if is_debug_runtime(soname):
        return LibraryOrigin(Severity.ERROR, _describe_debug_runtime())
    # NVIDIA's packages provide a library only under its original name.
    is_renamed = providers.find_component(soname) and strip_vendor_hash(soname) != soname
    if not is_renamed and (provider := providers.find_provider(soname, context.dependencies)):
        return _resolve_declared_library(context, link, provider) if link else None
    if link and link.library and not context.owns_binary(link.library):
        return None  # a dependency verified in the same run has the library
    if bundled_library := context.find_bundled_library(soname):
        return _resolve_preloaded_library(context, soname) or _resolve_unreachable_library(
            context, binary, link, bundled_library
        )
    if not (context.inventory.conda or context.inventory.wheel):
        if context.target.is_planned and not providers.find_component(soname):
            return LibraryOrigin(Severity.WARNING, _describe_unlisted_library())
        return LibraryOrigin(None, "only a package declares where its libraries come from")
    if component := providers.find_component(soname):
        return _resolve_undeclared_cuda(context, soname, component, link)
    return _resolve_undeclared_library(context, soname, link)


def _resolve_bundled_dll(
    context: CheckContext, dependent: Binary, name: str
) -> LibraryOrigin | None:
    copies = context.dlls.find_copies(dependent, name)
    # The source code of an installed package is not scanned for search path changes.
    may_set_search_path = context.inventory.arranges_libraries or context.installation
    if not copies or may_set_search_path or context.dlls.is_on_search_path(dependent, name):
        return None
    if context.is_provided(name) or providers.find_provider(name, context.dependencies):
        return None
    return _resolve_preloaded_library(context, name) or LibraryOrigin(
        Severity.WARNING, _describe_unreachable_dll(shipped=copies[0].path)
    )


def _resolve_installed_library(context: CheckContext, link: Link) -> LibraryOrigin | None:
    if link.is_missing and is_system_library(link.soname) and context.assumes_system_libraries:
        return None
    copies = context.environment.find_library_copies(link.soname)
    if link.is_missing and not copies and context.is_provided(link.soname):
        return LibraryOrigin(None, "the library is listed as provided")
    is_first_party = context.owns_binary(link.dependent)
    if copies and (link.is_uncertain or link.is_missing):
        path, _, owner = copies[0]
        return LibraryOrigin(
            get_severity(link.is_missing),
            _describe_unreachable_library(
                dependent=link.dependent.name,
                is_first_party=is_first_party,
                owner=owner.name,
                is_uncertain=link.is_uncertain,
                directory=path.rpartition("/")[0],
            ),
        )
    if link.is_missing:
        owners = (context.environment.owner_by_path.get(link.dependent.path), context.package)
        requirements = (
            requirement for owner in owners if owner for requirement in owner.requirements
        )
        provider = providers.find_provider(link.soname, requirements)
        return LibraryOrigin(
            Severity.ERROR,
            _describe_missing_library(
                dependent=link.dependent.name, is_first_party=is_first_party, provider=provider
            ),
        )
    is_external = link.library and link.library.path not in context.environment.owner_by_path
    if is_external and providers.find_component(link.soname) and not copies:
        return LibraryOrigin(Severity.NOTE, _describe_system_library())
    return None


def _create_failing_origin(context: CheckContext, problem: Problem) -> LibraryOrigin:
    """Return an error origin for a conda package or a planned build, and otherwise a warning.

    Wheels often preload their libraries or rely on a system CUDA.
    """
    is_certain = context.target.is_planned or context.inventory.conda is not None
    return LibraryOrigin(get_severity(is_certain), problem, {"may_work": not is_certain})


def _resolve_declared_library(
    context: CheckContext, link: Link, provider: Requirement
) -> LibraryOrigin | None:
    component = providers.find_component(link.soname)
    if component is None:
        return None
    if provider.is_conda:
        directories = [
            f"{PREFIX}/lib",
            *(directory for directory in link.searched if f"{PREFIX}/targets/" in directory),
        ]
    else:
        directories = [
            f"{SITE_PACKAGES}/{directory}" for directory in component.get_directories_in(provider)
        ]
    if not set(directories).isdisjoint(link.searched):
        return None
    directory = "lib" if provider.is_conda else directories[-1].split("site-packages/")[1]
    return _resolve_preloaded_library(context, link.soname) or _create_failing_origin(
        context, _describe_unreachable_dependency(directory=directory)
    )


def _resolve_preloaded_library(context: CheckContext, soname: str) -> LibraryOrigin | None:
    if (framework := _find_framework(context)) and providers.find_component(soname):
        return LibraryOrigin(Severity.NOTE, _describe_framework_preload(framework=framework.name))
    return None


def _resolve_unreachable_library(
    context: CheckContext, dependent: Binary, link: Link | None, bundled_library: Binary
) -> LibraryOrigin:
    # The host program may already have loaded the plugin's sibling libraries.
    is_cuda_library = providers.find_component(bundled_library.name) and not (
        link and link.is_uncertain
    )
    if not (
        is_program(dependent)
        or is_python_module(dependent)
        or is_cuda_library
        or context.target.is_planned
    ):
        return LibraryOrigin(
            Severity.WARNING, _describe_missing_rpath(bundled_library.path), {"may_work": True}
        )
    return _create_failing_origin(context, _describe_missing_rpath(shipped=bundled_library.path))


def _resolve_undeclared_cuda(
    context: CheckContext, soname: str, component: NvidiaComponent, link: Link | None
) -> LibraryOrigin:
    is_conda, is_planned = context.inventory.conda is not None, context.target.is_planned
    package = component.conda[0] if is_conda else f"the nvidia-{component.wheel} wheel"
    if is_conda and component.in_toolkit and not (context.cuda and context.cuda.major >= 12):
        package = f"cudatoolkit (from CUDA 12, {package})"
    if (framework := _find_framework(context)) and not (is_planned and is_conda):
        return LibraryOrigin(Severity.NOTE, _describe_framework_library(framework=framework.name))
    if strip_vendor_hash(soname) == soname and not is_planned:
        for requirement in context.requirements:
            # A constraint on cudatoolkit only aligns the CUDA version.
            if component.is_provided_by(requirement) and requirement.name != "cudatoolkit":
                severity = Severity.WARNING if not context.device_code or link else Severity.NOTE
                return LibraryOrigin(
                    severity,
                    _describe_optional_provider(
                        optional_provider=requirement.name, package=package
                    ),
                )
        if is_conda and (indirect_provider := _find_indirect_provider(context, component)):
            return LibraryOrigin(
                Severity.WARNING,
                _describe_indirect_provider(
                    indirect_provider=indirect_provider.name, package=package
                ),
            )
    wheel_directory = f"{SITE_PACKAGES}/{component.wheel_directories[0]}"
    if (
        link
        and wheel_directory in link.searched
        and not any(map(providers.may_install_cuda, _get_unknown_dependencies(context)))
    ):
        return LibraryOrigin(Severity.ERROR, _describe_missing_requirement(package=package))
    return _create_failing_origin(context, _describe_undeclared_library(package=package))


def _resolve_undeclared_library(
    context: CheckContext, soname: str, link: Link | None
) -> LibraryOrigin:
    candidates = sorted(
        {
            requirement.name
            for requirement in _get_unknown_dependencies(context)
            if _may_provide_library(context, requirement, soname, link)
        }
    )
    dangling_symlinks = [
        path for path in context.inventory.links if path.rpartition("/")[2] == soname
    ]
    if dangling_symlinks:
        return _create_failing_origin(
            context, _describe_dangling_symlink(link=dangling_symlinks[0])
        )
    if not candidates:
        return _create_failing_origin(
            context, _describe_undeclared_library(package="the library's package")
        )
    if context.target.is_planned:
        return LibraryOrigin(
            Severity.WARNING, _describe_possible_providers(packages=tuple(candidates))
        )
    return LibraryOrigin(
        None, f"may be in {format_list(candidates, 4)}, whose file lists are unknown"
    )


def _may_provide_library(
    context: CheckContext, requirement: Requirement, soname: str, link: Link | None
) -> bool:
    """Return whether `requirement` may provide `soname`.

    The result is always true for a conda package. For a wheel, it requires evidence.
    """
    if requirement.is_conda:
        return True
    if requirement.name in context.environment.package_names and link:
        return False  # `requirement` is verified in the same run, without the library
    directories = (
        (directory.removeprefix(f"{SITE_PACKAGES}/") for directory in link.searched) if link else ()
    )
    return providers.wheel_may_provide(requirement, soname, directories)


def _check_undeclared_libstdcxx(context: CheckContext) -> CheckOutput:
    """Warn if a conda package requires a recent libstdc++ but does not declare it.

    Such a package loads the system's libstdc++.
    """
    names = {requirement.name for requirement in context.dependencies}
    is_covered = any(
        name.startswith("libstdcxx") for name in names
    ) or context.find_bundled_library("libstdc++.so.6")
    if context.installation or not context.inventory.conda or is_covered:
        return
    required_versions = [
        (newest_version, binary.path)
        for binary in context.loadable_binaries
        if (newest_version := find_newest_required_version(binary, "GLIBCXX"))
    ]
    if required_versions and max(required_versions)[0][0] > _OLDEST_LIBSTDCXX:
        (_, version), path = max(required_versions)
        yield CHECK.warning(_describe_libstdcxx(version=version), path)


def _get_unknown_dependencies(context: CheckContext) -> list[Requirement]:
    """Return the dependencies whose library lists are unknown."""
    return [
        requirement
        for requirement in context.dependencies
        if not providers.has_known_libraries(requirement)
    ]


def _find_framework(context: CheckContext) -> Requirement | None:
    return next(filter(providers.is_framework, context.dependencies), None)


def _find_indirect_provider(
    context: CheckContext, component: NvidiaComponent
) -> Requirement | None:
    """Return a dependency that may install `component` transitively.

    NVIDIA's packages depend only on toolkit components, never on cuDNN or NCCL.
    """
    for requirement in context.dependencies:
        if providers.has_known_libraries(requirement):
            if component.in_toolkit and providers.depends_on_toolkit(requirement, component):
                return requirement
        elif providers.may_install_cuda(requirement):
            return requirement
    return None


# Messages


def _get_sonames(finding: Finding) -> Sequence[str]:
    """Return the sonames, which `run` adds once it has grouped the libraries by origin."""
    sonames: Sequence[str] = finding.fields["names"]
    return sonames


@define_problem("provided")
def _describe_provided_library(finding: Finding) -> Message:
    return Message(
        f"{format_list(_get_sonames(finding), 6)}: listed as provided by the user's machine"
    )


@define_problem("loaded-first")
def _describe_framework_preload(finding: Finding, framework: str) -> Message:
    return Message(
        f"{format_list(_get_sonames(finding), 6)}: expected to be loaded first by {framework}"
    )


@define_problem("from-framework")
def _describe_framework_library(finding: Finding, framework: str) -> Message:
    return Message(
        f"{format_list(_get_sonames(finding), 6)}: expected from {framework}, whose build must "
        "be for the same CUDA"
    )


@define_problem("from-the-system")
def _describe_system_library(finding: Finding) -> Message:
    return Message(f"{format_list(_get_sonames(finding), 6)}: taken from outside the environment")


@define_problem("by-build-path")
def _describe_build_path(finding: Finding) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, by a path of the build machine"
        + (
            "; loading succeeds only if the library is preloaded or installed on the system"
            if finding.fields.get("may_work")
            else ""
        ),
        format_load_error(finding),
        "link with -l and -L instead",
    )


@define_problem("debug-runtime")
def _describe_debug_runtime(finding: Finding) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, which only Visual Studio installs",
        NO_DLL,
        "build in the Release configuration (/MD, not /MDd)",
    )


@define_problem("not-provided")
def _describe_unlisted_library(finding: Finding) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, which is not listed as provided",
        format_load_error(finding),
        PROVIDED_FIX,
    )


@define_problem("declared-off-path")
def _describe_unreachable_dependency(finding: Finding, directory: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, from a declared package whose directory "
        "is not on its RPATH or RUNPATH"
        + (
            "; loading succeeds only if the library is preloaded or installed on the system"
            if finding.fields.get("may_work")
            else ""
        ),
        format_load_error(finding),
        f"add the environment's {directory} to its RPATH, relative to $ORIGIN",
    )


@define_problem("off-path")
def _describe_missing_rpath(finding: Finding, shipped: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, which is in the artifact but not on its "
        "RPATH or RUNPATH"
        + (
            "; loading succeeds only if the library is preloaded or installed on the system"
            if finding.fields.get("may_work")
            else ""
        ),
        format_load_error(finding),
        f"add the directory of {shipped} to its RPATH, relative to $ORIGIN",
    )


@define_problem("in-another-folder")
def _describe_unreachable_dll(finding: Finding, shipped: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, which is in a directory that no Python "
        "source adds to the search",
        NO_DLL,
        f"put {shipped} in the same directory, or call os.add_dll_directory before the import",
    )


@define_problem("from-optional")
def _describe_optional_provider(finding: Finding, optional_provider: str, package: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, from the optional {optional_provider}",
        format_load_error(finding),
        f"depend on {package}, or bundle it; {PROVIDED_FIX}",
        f"install {optional_provider} too",
    )


@define_problem("may-come-with")
def _describe_indirect_provider(finding: Finding, indirect_provider: str, package: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}"
        + (" at the first call" if finding.fields.get("delayed") else "")
        + ", which the package neither bundles nor declares; it may be provided by "
        f"{indirect_provider}",
        format_load_error(finding),
        f"depend on {package}, or bundle it; {PROVIDED_FIX}",
    )


@define_problem("requirement-lost")
def _describe_missing_requirement(finding: Finding, package: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, and its RPATH points into {package}, "
        "which the package does not declare",
        format_load_error(finding),
        f"depend on {package}; a build step has probably dropped that requirement",
    )


@define_problem("undeclared")
def _describe_undeclared_library(finding: Finding, package: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}"
        + (" at the first call" if finding.fields.get("delayed") else "")
        + ", which the package neither bundles nor declares"
        + (
            "; loading succeeds only if the library is preloaded or installed on the system"
            if finding.fields.get("may_work")
            else ""
        ),
        format_load_error(finding),
        f"depend on {package}, or bundle it; {PROVIDED_FIX}",
        advice.suggest_library(finding.installer, _get_sonames(finding)[0]),
    )


@define_problem("dangling")
def _describe_dangling_symlink(finding: Finding, link: str) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, but {link} is a link to a file that is "
        "not in the package"
        + (
            "; loading succeeds only if the library is preloaded or installed on the system"
            if finding.fields.get("may_work")
            else ""
        ),
        format_load_error(finding),
        "package the link's target, or depend on the package that provides it",
    )


@define_problem("maybe-in")
def _describe_possible_providers(finding: Finding, packages: Sequence[str]) -> Message:
    return Message(
        f"requires {format_list(_get_sonames(finding))}, which may or may not be in "
        f"{format_list(packages, 4)}",
        format_load_error(finding),
        f"depend on the library's package; {PROVIDED_FIX}",
    )


@define_problem("libstdcxx")
def _describe_libstdcxx(_finding: Finding, version: str) -> Message:
    return Message(
        f"requires {version}, and the package does not depend on libstdcxx, so it may load the "
        "system's",
        f"version `{version}' not found",
        "add the C++ compiler to the recipe's build requirements, or depend on libstdcxx",
        "install libstdcxx too",
    )


@define_problem("not-found")
def _describe_missing_library(
    finding: Finding, dependent: str, is_first_party: bool, provider: Requirement | None
) -> Message:
    return Message(
        ("" if is_first_party else f"loads {dependent}, which ")
        + f"requires {format_list(_get_sonames(finding))}, which the loader will not find",
        f"{_get_sonames(finding)[0]}: cannot open shared object file: No such file or directory",
        installer_fix=advice.suggest_library(finding.installer, _get_sonames(finding)[0], provider),
    )


@define_problem("out-of-reach")
def _describe_unreachable_library(
    finding: Finding,
    dependent: str,
    is_first_party: bool,
    owner: str,
    is_uncertain: bool,
    directory: str,
) -> Message:
    return Message(
        ("" if is_first_party else f"loads {dependent}, which ")
        + f"requires {format_list(_get_sonames(finding))}; {owner} has it, in a directory that is "
        "not searched" + (", so this works only if it is loaded first" if is_uncertain else ""),
        f"{_get_sonames(finding)[0]}: cannot open shared object file: No such file or directory",
        installer_fix=f"`export LD_LIBRARY_PATH={shlex.quote(directory)}`",
    )
