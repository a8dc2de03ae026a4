"""Checks that the CUDA libraries that a binary opens with dlopen are available."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from cudagate.analysis.dynamic_linking import Link
from cudagate.binary.records import Binary
from cudagate.checks import advice
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, Severity, get_severity
from cudagate.checks.messages import PROVIDED_FIX, Message, define_problem
from cudagate.cuda.libraries import (
    LIBRARY_BY_CONSTRUCTOR,
    is_driver_library,
    list_sonames,
    split_soname,
)
from cudagate.packages.metadata import parse_cuda_label
from cudagate.packages.providers import (
    CUBLAS,
    CUDNN,
    find_component,
    find_provider,
    is_on_demand,
    may_install_cuda,
)
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_list

CHECK = Check("opened-libs")


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
        return
    yield from _check_sublibraries(context)
    if not context.package.is_nvidia:
        yield from _check_opened_libraries(context)
        yield from _check_unreachable_libraries(context)
    names = (
        name
        for binary in context.loadable_binaries
        if binary.host
        for name in binary.host.opened_names
    )
    if not all(
        is_driver_library(name) or (find_component(name) and "%" not in name) for name in names
    ):
        yield CHECK.skip_part(None, "other libraries that it opens by name at run time")


def _check_sublibraries(context: CheckContext) -> CheckOutput:
    """Check the sublibraries that the front-end libraries of cuDNN and NVRTC open at run time."""
    missing_sonames: dict[str, set[str]] = defaultdict(set)
    unreachable_sonames: dict[tuple[str, str, bool], set[str]] = defaultdict(set)
    for link in context.iter_links():
        if not (link.is_dlopen and (link.is_missing or link.is_uncertain)) or is_driver_library(
            link.soname
        ):
            continue
        path = context.get_responsible_binary(link).path
        if not context.is_selected(path) or context.is_provided(link.soname):
            continue
        if copies := context.environment.find_library_copies(link.soname):
            unreachable_sonames[path, copies[0][0].rpartition("/")[0], link.is_missing].add(
                link.soname
            )
        elif _is_sublibrary_required(context, link):
            missing_sonames[path].add(link.soname)
    is_certain = bool(context.installation or context.inventory.conda or context.target.is_planned)
    for path, names in missing_sonames.items():
        yield CHECK.create_finding(
            get_severity(is_certain), _describe_missing_sublibrary(names=tuple(sorted(names))), path
        )
    for (path, directory, is_missing), names in unreachable_sonames.items():
        severity = get_severity(is_missing and bool(context.installation))
        yield CHECK.create_finding(
            severity,
            _describe_unreachable_sublibrary(names=tuple(sorted(names)), directory=directory),
            path,
        )


def _is_sublibrary_required(context: CheckContext, link: Link) -> bool:
    """Return whether `link` must resolve. NVIDIA's own packages ship all required sublibraries."""
    owner = context.environment.owner_by_path.get(link.dependent.path)
    if is_on_demand(link.soname) or (owner is None or owner.is_nvidia):
        return False
    return bool(context.installation) or not find_provider(link.soname, context.requirements)


def _check_opened_libraries(context: CheckContext) -> CheckOutput:
    """Report missing libraries that a binary may open with dlopen.

    A library named in a string constant may never be opened, so only a missing cuBLAS is an error.
    """
    links_by_dependent = _get_links_by_dependent(context)
    for binary in context.loadable_binaries:
        link = links_by_dependent.get(binary.path)
        if (
            not link
            or find_component(binary.name)
            or not (names := _find_missing_libraries(context, binary, link))
        ):
            continue
        cublas_names = tuple(name for name in names if find_component(name) is CUBLAS)
        if cublas_names and binary.has_device_code:
            # cuBLASLt alone serves an optional fast path, such as an FP8 product.
            is_essential = not all(name.startswith("libcublasLt") for name in cublas_names)
            yield CHECK.create_finding(
                get_severity(bool(context.installation) and is_essential),
                _describe_missing_library(names=cublas_names),
                binary,
            )
            names = [name for name in names if name not in cublas_names]
        if cudnn_names := tuple(name for name in names if _is_called_cudnn(context, binary, name)):
            yield CHECK.warning(_describe_missing_library(names=("libcudnn.so",)), binary)
            names = [name for name in names if name not in cudnn_names]
        if names:
            yield CHECK.create_finding(
                Severity.NOTE, _describe_missing_library(names=tuple(names)), binary
            )


def _check_unreachable_libraries(context: CheckContext) -> CheckOutput:
    """Report installed libraries that the package opens, and that its search paths do not reach.

    A library counts as reachable if any of the package's binaries that open it can find it.
    """
    if not context.installation:
        return
    links_by_soname: dict[str, list[Link]] = defaultdict(list)
    for link in _get_links_by_dependent(context).values():
        if context.owns_binary(link.dependent) and not find_component(link.dependent.name):
            for soname in _list_opened_sonames(context, link.dependent):
                links_by_soname[soname].append(link)
    graph, package = context.graph, context.package
    loaded_sonames = {link.soname for link in context.iter_links() if link.library}
    available_stems, unreachable_copies = set(), {}
    for soname, links in links_by_soname.items():
        copies = context.environment.find_library_copies(soname)
        if (
            soname in loaded_sonames
            or context.is_provided(soname)
            or any(graph.can_find_library(link, soname) for link in links)
            or (copies and graph.is_loaded_at_import(package, soname))
        ):
            available_stems.add(split_soname(soname)[0])
        elif copies and copies[0][2].is_nvidia:
            unreachable_copies[soname] = copies[0]
    names_by_group: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
    for soname, (path, _, owner) in sorted(unreachable_copies.items()):
        if split_soname(soname)[0] in available_stems:
            continue
        if not (is_preloaded := graph.is_preloaded_by_source(package, soname, owner)):
            binary = links_by_soname[soname][0].dependent
            is_essential = find_component(soname) is CUBLAS and binary.has_device_code
            is_error = is_essential and is_preloaded is False
            names_by_group[binary.path, path.rpartition("/")[0], is_error].append(soname)
    for (path, directory, is_error), names in names_by_group.items():
        problem = _describe_unreachable_sublibrary(names=tuple(names), directory=directory)
        yield CHECK.create_finding(get_severity(is_error), problem, path)


def _get_links_by_dependent(context: CheckContext) -> dict[str, Link]:
    """Return one link for each binary, whose `searched` is the search path of its dlopen calls."""
    return {link.dependent.path: link for link in context.iter_links()}


def _list_opened_sonames(context: CheckContext, binary: Binary) -> list[str]:
    """Return the sonames of the CUDA libraries that `binary` may open.

    A name that is built at run time shows in the dlsym names. If even its stem is a parameter, the
    package's requirements name the libraries.
    """
    if not binary.host:
        return []
    names = [name for name in binary.host.opened_names if find_component(name)]
    stems = {LIBRARY_BY_CONSTRUCTOR[name] for name in binary.host.dlsym_names}
    if any(name.startswith(("lib%", "lib{")) for name in binary.host.opened_names):
        stems |= {
            stem
            for stem in LIBRARY_BY_CONSTRUCTOR.values()
            if find_provider(f"{stem}.so", context.dependencies)
        }
    literal_names = [name for name in names if "%" not in name and split_soname(name)[1]]
    stems -= {split_soname(name)[0] for name in literal_names}
    toolkits = (code.toolkit for code in context.device_code if code.binary is binary)
    cuda = context.cuda or next(toolkits, None)
    sonames = []
    for stem in sorted(stems):
        provider = find_provider(f"{stem}.so", context.dependencies)
        sonames += list_sonames(stem, (provider and parse_cuda_label(provider.name)) or cuda)
    return literal_names + sonames


def _find_missing_libraries(context: CheckContext, binary: Binary, link: Link) -> list[str]:
    """Return the libraries that `binary` may open and of which no version is available."""
    names_by_stem = defaultdict(list)
    for name in _list_opened_sonames(context, binary):
        # A dlsym name also occurs in a statically linked copy of the library, or in a profiler.
        is_literal = binary.host is not None and name in binary.host.opened_names
        if (
            is_literal
            or _is_called_cudnn(context, binary, name)
            or find_provider(name, _list_family_requirements(context))
        ):
            names_by_stem[split_soname(name)[0]].append(name)

    def is_available(name: str) -> bool:
        if context.is_provided(name) or context.environment.find_library_copies(name):
            return True
        if context.installation:
            return context.graph.can_find_library(link, name)
        return bool(find_provider(name, context.requirements)) or any(
            map(may_install_cuda, context.dependencies)
        )

    return [max(names) for names in names_by_stem.values() if not any(map(is_available, names))]


def _is_called_cudnn(context: CheckContext, binary: Binary, soname: str) -> bool:
    """Return whether `soname` is a cuDNN that an installed binary with kernels calls by dlsym."""
    if not (context.installation and binary.host and binary.has_device_code) or binary.cudnn:
        return False
    stems = {LIBRARY_BY_CONSTRUCTOR[name] for name in binary.host.dlsym_names}
    return find_component(soname) is CUDNN and split_soname(soname)[0] in stems


def _list_family_requirements(context: CheckContext) -> list[Requirement]:
    """Return the requirements of the package, and of the packages that pin it to one version."""
    environment = context.environment
    dependents = (
        dependent
        for dependent in environment.packages
        if any(
            dependency.package is context.package
            and dependency.requirement.versions.startswith("==")
            for dependency in environment.get_resolved(dependent)
        )
    )
    return [entry for package in (context.package, *dependents) for entry in package.requirements]


# Messages


@define_problem("part-absent")
def _describe_missing_sublibrary(finding: Finding, names: Sequence[str]) -> Message:
    return Message(
        f"opens {format_list(names, 6)} at run time, which no package provides",
        f"could not load library {names[0]}, and then an abort",
        f"bundle the complete product, or depend on the library's package; {PROVIDED_FIX}",
        advice.suggest_library(finding.installer, names[0]),
    )


@define_problem("part-off-path")
def _describe_unreachable_sublibrary(
    _finding: Finding, names: Sequence[str], directory: str
) -> Message:
    return Message(
        f"opens {format_list(names, 6)} at run time, which is present but not on its RPATH or "
        "RUNPATH",
        f"failed to open {names[0]}",
        "add the library's directory to the RUNPATH, relative to $ORIGIN",
        f"`export LD_LIBRARY_PATH={shlex.quote(directory)}`",
    )


@define_problem("absent")
def _describe_missing_library(finding: Finding, names: Sequence[str]) -> Message:
    return Message(
        f"may open {format_list(names, 6)} at run time, which no package provides",
        f"library {names[0]} is not found or cannot be loaded, at the first use of the GPU",
        f"depend on the library's package; {PROVIDED_FIX}",
        advice.suggest_library(finding.installer, names[0]),
    )
