"""Checks that every imported symbol and symbol version is defined by a library that is loaded."""

import re
from collections.abc import Iterator, Sequence

from cudagate.analysis.dynamic_linking import (
    Link,
    LoadClosure,
    is_program,
    is_python_module,
    is_system_symbol,
)
from cudagate.analysis.environment import Package
from cudagate.analysis.file_tree import is_in_site_packages
from cudagate.analysis.system_requirements import (
    find_driver_imports,
    get_linked_sonames,
    has_unresolved_libraries,
    is_driver_symbol,
    provides_driver_symbol,
)
from cudagate.binary.records import Binary, DynamicLinkInfo, Import
from cudagate.checks import advice
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, get_severity
from cudagate.checks.messages import Message, define_problem, format_kernels
from cudagate.cuda.libraries import is_driver_library, is_system_library
from cudagate.packages.compatibility import parse_symbol_version
from cudagate.packages.providers import has_known_libraries, may_install_cuda
from cudagate.util.text import format_list

CHECK = Check("symbols")
_PYTHON_SYMBOL_PATTERN = re.compile(r"_?Py")
_DRIVER_CALL_PATTERN = re.compile(r"cu(?!File)[A-Z]")
_DEVICE_LINK_SYMBOL = "__cudaRegisterLinkedBinary"  # device-code reports it


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries and not context.windows_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
        return
    for load in context.loads:
        if not (results := list(_check_symbol_versions(context, load))):
            results = list(_check_undefined_symbols(context, load))
        yield from results
        yield from _check_driver_linkage(context, load)
    yield from _check_windows_imports(context)


def _check_symbol_versions(context: CheckContext, load: LoadClosure) -> CheckOutput:
    for link in load.links:
        host, library = link.dependent.host, link.library and link.library.host
        responsible_binary = _get_responsible_binary(context, link.dependent, load)
        if not (host and library and context.is_selected(responsible_binary.path)):
            continue
        required_versions = host.symbol_versions.get(link.soname, ())
        missing_versions = [
            name for name in required_versions if not library.exports.accepts_version(name)
        ]
        if missing_versions and not (
            context.owns_binary(link.dependent) and _is_glibc_too_old(context, missing_versions)
        ):
            yield CHECK.error(
                _describe_missing_version(
                    dependent=link.dependent.name,
                    is_first_party=link.dependent is responsible_binary,
                    versions=tuple(missing_versions),
                    library=link.soname,
                    provider_paths=_get_owner_names(context, [link]),
                    loaded_path=link.library_path,
                    conda_provider=_get_conda_owner(context, link),
                ),
                responsible_binary,
            )


def _get_responsible_binary(context: CheckContext, dependent: Binary, load: LoadClosure) -> Binary:
    """Return the binary on which to report an error of `dependent`.

    A required library may fail only when an optional root loads it. Then return that root.
    """
    roles, package = context.roles, context.package
    is_optional = context.target.machine and not roles.is_required(load.root, package)
    is_shared = is_optional and roles.is_required(dependent, package)
    return dependent if context.owns_binary(dependent) and not is_shared else load.root


def _get_conda_owner(context: CheckContext, link: Link) -> tuple[str, str] | None:
    owner = context.environment.owner_by_path.get(link.library.path if link.library else "")
    is_other_package = owner is not context.package
    return (
        (owner.name, owner.version)
        if owner and owner.inventory.conda and is_other_package
        else None
    )


def _is_glibc_too_old(context: CheckContext, versions: list[str]) -> bool:
    """Return whether any of `versions` is newer than the target's glibc.

    The glibc check reports that case.
    """
    glibc = context.target.glibc
    return any(
        glibc and (release := parse_symbol_version(name)) and release > glibc for name in versions
    )


def _check_undefined_symbols(context: CheckContext, load: LoadClosure) -> CheckOutput:
    if any(
        link.is_missing and not link.is_dlopen and not _is_assumed_system_library(context, link)
        for link in load.links
    ):
        if not context.installation:
            yield CHECK.skip_part(None, "symbols of libraries that its dependencies provide")
        return
    scope = _get_lookup_scope(context, load)
    for dependent in load.binaries.values():
        is_system_binary = (
            dependent.path not in context.environment.owner_by_path
            and is_system_library((dependent.host and dependent.host.soname) or dependent.name)
        )
        responsible_binary = _get_responsible_binary(context, dependent, load)
        if is_system_binary or not context.is_selected(responsible_binary.path):
            continue
        links = [link for link in load.links if link.dependent is dependent and not link.is_dlopen]
        unresolved_symbols = context.graph.symbol_resolver.find_undefined(
            dependent, [link.library for link in links if link.library], scope
        )
        undefined_symbols = [
            symbol
            for symbol in unresolved_symbols
            if not _is_external_symbol(context, symbol, scope)
        ]
        if new_driver_calls := [
            symbol
            for symbol in undefined_symbols
            if _may_be_new_driver_call(context, symbol, load, scope)
        ]:
            names = format_list([symbol.name for symbol in new_driver_calls], 3)
            yield CHECK.skip_part(dependent, f"{names}, which no known driver exports")
            undefined_symbols = [
                symbol for symbol in undefined_symbols if symbol not in new_driver_calls
            ]
        if not undefined_symbols:
            continue
        if all(_may_be_preloaded(context, symbol, load) for symbol in undefined_symbols):
            yield CHECK.skip_part(
                dependent, "symbols that only a library which is loaded first can provide"
            )
            continue
        # Python and ctypes bind all symbols at load time. An executable binds each on its first
        # call.
        is_lazy = is_program(load.root) and all(symbol.lazy for symbol in undefined_symbols)
        is_entry = is_python_module(load.root) or is_program(load.root)
        is_certain = (
            is_entry
            or bool(context.installation)
            or any(symbol.version for symbol in undefined_symbols)
        )
        if is_certain or load.uses_cuda:
            yield CHECK.create_finding(
                get_severity(is_certain and not is_lazy),
                (
                    _describe_string_abi
                    if _has_string_abi_mismatch(dependent, undefined_symbols, links)
                    else _describe_undefined_symbols
                )(
                    dependent=dependent.name,
                    is_first_party=dependent is responsible_binary,
                    provider_paths=_get_owner_names(
                        context, _find_likely_providers(undefined_symbols, links)
                    ),
                    symbols=tuple(symbol.name for symbol in undefined_symbols),
                    is_lazy=is_lazy,
                ),
                responsible_binary,
            )


def _check_driver_linkage(context: CheckContext, load: LoadClosure) -> CheckOutput:
    preloaded_sonames = (
        (binary.host and binary.host.soname) or binary.name
        for binary in _get_preloaded_binaries(context)
    )
    sonames = [*get_linked_sonames(load), *preloaded_sonames]
    for dependent in load.binaries.values():
        if not (context.owns_binary(dependent) and context.is_selected(dependent.path)):
            continue
        calls = [
            symbol
            for symbol in find_driver_imports(dependent, load)
            if not provides_driver_symbol(sonames, symbol.name)
        ]
        if calls:
            is_lazy = is_program(load.root) and all(symbol.lazy for symbol in calls)
            may_work = has_unresolved_libraries(load) or _may_preload_driver(context, load)
            yield CHECK.create_finding(
                get_severity(not (is_lazy or may_work)),
                _describe_driver_not_linked(
                    symbols=tuple(symbol.name for symbol in calls),
                    may_work=may_work,
                    is_lazy=is_lazy,
                ),
                dependent,
            )


def _may_preload_driver(context: CheckContext, load: LoadClosure) -> bool:
    if is_program(load.root):
        return False
    if not (is_python_module(load.root) and context.inventory.name):
        return True  # the host process may have loaded the driver
    host_only_link_infos = (
        binary.host
        for binary in context.package.loadable_binaries
        if binary.host and not binary.has_device_code
    )
    return (
        context.inventory.arranges_libraries
        or context.graph.calls_dlopen(context.package)
        or any(any(map(is_driver_library, host.opened_names)) for host in host_only_link_infos)
        or any(
            may_install_cuda(requirement) and not has_known_libraries(requirement)
            for requirement in context.dependencies
        )
    )


def _may_be_new_driver_call(
    context: CheckContext, symbol: Import, load: LoadClosure, scope: list[Binary]
) -> bool:
    matches_driver_api = _DRIVER_CALL_PATTERN.match(symbol.name) and provides_driver_symbol(
        get_linked_sonames(load), symbol.name
    )
    return bool(matches_driver_api) and not _has_local_driver(context, scope)


def _has_local_driver(context: CheckContext, scope: list[Binary]) -> bool:
    machine, sonames = (
        context.target.machine,
        (binary.host.soname or "" for binary in scope if binary.host),
    )
    return bool(machine and machine.is_local and any(map(is_driver_library, sonames)))


def _is_assumed_system_library(context: CheckContext, link: Link) -> bool:
    """Return whether `link` is a C or C++ runtime library that is assumed to exist on any Linux."""
    return context.assumes_system_libraries and bool(
        re.match(r"ld|lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+)\.so", link.soname)
    )


def _get_lookup_scope(context: CheckContext, load: LoadClosure) -> list[Binary]:
    """Return the binaries in symbol lookup order, starting with the interpreter's closure."""
    python = context.installation.python.program if context.installation else None
    is_hosted = python and not is_program(load.root)
    interpreter_binaries = (
        context.graph.load_standalone(python).binaries.values() if python and is_hosted else ()
    )
    return [*interpreter_binaries, *_get_preloaded_binaries(context), *load.binaries.values()]


def _get_preloaded_binaries(context: CheckContext) -> list[Binary]:
    paths = context.installation.system.preloads if context.installation else ()
    return list(filter(None, map(context.environment.tree.get_binary, paths)))


def _is_external_symbol(context: CheckContext, symbol: Import, scope: list[Binary]) -> bool:
    """Return whether `symbol` comes from a machine library that is outside the file tree."""
    name, installation = symbol.name, context.installation
    if name.startswith(_DEVICE_LINK_SYMBOL):
        return True
    if symbol.version and _is_glibc_too_old(context, [symbol.version]):
        return True
    if _PYTHON_SYMBOL_PATTERN.match(name):
        return not (installation and installation.python.program)
    if is_driver_symbol(name):  # see `_check_driver_linkage` and driver-floor
        return not _has_local_driver(context, scope)
    if installation and any(binary.name.startswith(("libc.so", "libc-")) for binary in scope):
        # The interpreter is not resolved yet, but it will load system libraries such as libm.
        has_no_python = installation.is_planned and not installation.python.program
        return has_no_python and not symbol.library and is_system_symbol(name)
    return is_system_library(symbol.library) if symbol.library else is_system_symbol(name)


def _may_be_preloaded(context: CheckContext, symbol: Import, load: LoadClosure) -> bool:
    """Return whether `symbol` may come from an RTLD_GLOBAL library or from a plugin's host."""
    if symbol.library or is_program(load.root):
        return False
    environment = context.environment
    if any(map(may_install_cuda, environment.get_unresolved(context.package))):
        return True
    loaded_sonames = {binary.host.soname for binary in load.binaries.values() if binary.host} - {
        None
    }
    frameworks = (candidate for candidate in environment.packages if candidate.is_framework)
    related_packages = [
        context.package,
        *environment.get_all_dependencies(context.package),
        *frameworks,
    ]
    providers = [
        host
        for host in _iter_global_libraries(related_packages)
        if host.soname not in loaded_sonames and host.exports.provides_symbol(symbol.name)
    ]
    if providers and context.installation and is_python_module(load.root):
        # Python loads the module itself, so other code must open the provider first.
        binaries = (binary for package in related_packages for binary in package.loadable_binaries)
        opened_names = {
            name for binary in binaries if binary.host for name in binary.host.opened_names
        }
        is_named = any(host.soname in opened_names for host in providers)
        return is_named or any(map(context.graph.calls_dlopen, related_packages))
    return bool(providers)


def _iter_global_libraries(packages: list[Package]) -> Iterator[DynamicLinkInfo]:
    """Yield the link info of each binary except Python modules, which use RTLD_LOCAL."""
    binaries = (binary for package in packages for binary in package.loadable_binaries)
    return (
        binary.host
        for binary in binaries
        if binary.host and not (is_python_module(binary) and is_in_site_packages(binary.path))
    )


def _find_likely_providers(undefined_symbols: list[Import], links: list[Link]) -> list[Link]:
    """Return the links to the libraries that most likely should define `undefined_symbols`.

    Prefer libraries named by the symbol versions, then libraries whose name is a prefix of a
    symbol.
    """
    named_libraries = {symbol.library for symbol in undefined_symbols}
    candidates = [link for link in links if not is_system_library(link.soname)]
    stems = {link: link.soname.removeprefix("lib").partition(".")[0].lower() for link in candidates}
    prefix_matches = [
        link
        for link in candidates
        if any(
            symbol.name.lower().lstrip("_").startswith(stems[link]) for symbol in undefined_symbols
        )
    ]
    is_cxx = all(symbol.name.startswith("_Z") for symbol in undefined_symbols)
    cxx_libraries = [
        link for link in candidates if is_cxx and not link.soname.startswith(("libcu", "libnv"))
    ]
    return (
        [link for link in links if link.soname in named_libraries]
        or prefix_matches
        or cxx_libraries
        or candidates
    )


def _get_owner_names(context: CheckContext, links: list[Link]) -> tuple[str, ...]:
    """Return the package that owns each library, or its path if it has no owner."""
    paths = [link.library.path for link in links if link.library]
    owners = {str(context.environment.owner_by_path.get(path) or path): None for path in paths}
    return tuple(name for name in owners if name != str(context.package) or len(owners) == 1)


def _has_string_abi_mismatch(
    dependent: Binary, undefined_symbols: list[Import], links: list[Link]
) -> bool:
    def uses_cxx11_abi(binary: Binary) -> bool:
        return any(
            "__cxx11" in symbol.name for symbol in (binary.host.imports if binary.host else ())
        )

    libraries = [
        link.library for link in _find_likely_providers(undefined_symbols, links) if link.library
    ]
    if any("__cxx11" in symbol.name or "B5cxx11" in symbol.name for symbol in undefined_symbols):
        return bool(libraries) and not any(map(uses_cxx11_abi, libraries))
    uses_old_abi = any(re.search(r"^_Z.*[KRPE]Ss", symbol.name) for symbol in undefined_symbols)
    return uses_old_abi and not uses_cxx11_abi(dependent) and any(map(uses_cxx11_abi, libraries))


def _check_windows_imports(context: CheckContext) -> CheckOutput:
    """Check the symbols that are imported from bundled DLLs.

    Windows binds each symbol to one DLL, so imports from other DLLs cannot be checked.
    """
    for binary in context.windows_binaries:
        host = binary.windows or DynamicLinkInfo()
        dlls = {}
        for name in (*host.needed, *host.delay_loaded):
            copies = context.dlls.find_copies(binary, name)
            if is_system_library(name) and not context.dlls.is_on_search_path(binary, name):
                continue  # the system's copy may be loaded instead
            if len(copies) > 1:
                yield CHECK.skip_part(
                    binary, f"the symbols of {name}, which it bundles several times"
                )
            elif copies and copies[0].windows:
                dlls[name] = copies[0].windows.exports
        missing_symbols = [
            symbol
            for symbol in host.imports
            if symbol.library in dlls and not dlls[symbol.library].provides_symbol(symbol.name)
        ]
        if missing_symbols:
            is_lazy = all(symbol.lazy for symbol in missing_symbols)
            yield CHECK.create_finding(
                get_severity(not is_lazy),
                _describe_undefined_symbols(
                    dependent=binary.name,
                    is_first_party=True,
                    symbols=tuple(symbol.name for symbol in missing_symbols),
                    provider_paths=tuple(
                        dict.fromkeys(str(symbol.library) for symbol in missing_symbols)
                    ),
                    is_lazy=is_lazy,
                ),
                binary,
            )


# Messages


def _format_symptom(symbols: Sequence[str], is_lazy: bool) -> str:
    failure_time = "at its first call" if is_lazy else "on loading"
    return f"undefined symbol: {format_list(symbols, 1)}, {failure_time}"


def _suggest_matching_build(finding: Finding, providers: Sequence[str]) -> str:
    fix = f"install a build of it that was built for {format_list(providers, 2)}"
    if advice.is_from_pip(finding.installer):
        fix += f", or build the package from source: {advice.suggest_rebuild(finding.installer)}"
    return fix


@define_problem("version")
def _describe_missing_version(
    finding: Finding,
    dependent: str,
    is_first_party: bool,
    versions: Sequence[str],
    library: str,
    provider_paths: Sequence[str],
    loaded_path: str | None,
    conda_provider: tuple[str, str] | None,
) -> Message:
    return Message(
        ("" if is_first_party else f"loads {dependent}, which ")
        + f"requires the version {format_list(versions)} of {library}, which "
        f"{format_list(provider_paths)} does not define",
        f"version `{versions[0]}' not found",
        f"build against the {library} that the package bundles or declares",
        (
            f"install a newer {library}: "
            f"{advice.suggest_update(finding.installer, *conda_provider)}"
            if conda_provider
            else f"install a newer {library} than {loaded_path}"
        ),
    )


@define_problem("undefined")
def _describe_undefined_symbols(
    finding: Finding,
    dependent: str,
    is_first_party: bool,
    symbols: Sequence[str],
    provider_paths: Sequence[str],
    is_lazy: bool,
) -> Message:
    return Message(
        ("" if is_first_party else f"loads {dependent}, which ")
        + f"requires {format_kernels(symbols, 2)}, which no loaded library defines"
        + (f" (not {format_list(provider_paths, 2)})" if provider_paths else ""),
        _format_symptom(symbols, is_lazy),
        "link the library that defines it, in the release that the package bundles or declares",
        (
            _suggest_matching_build(finding, provider_paths)
            if provider_paths
            else "install a build that was built for this environment"
        ),
    )


@define_problem("driver-not-linked")
def _describe_driver_not_linked(
    _finding: Finding, symbols: Sequence[str], may_work: bool, is_lazy: bool
) -> Message:
    return Message(
        f"requires {format_kernels(symbols, 2)} of NVIDIA's driver, but does not link that library"
        + (
            "; the symbols resolve only if a dependency or LD_PRELOAD loads the driver"
            if may_work
            else ""
        ),
        _format_symptom(symbols, is_lazy),
        "link the binary with -lcuda (-lnvidia-ml for NVML), from the toolkit's lib/stubs",
    )


@define_problem("string-abi")
def _describe_string_abi(
    finding: Finding,
    dependent: str,
    is_first_party: bool,
    provider_paths: Sequence[str],
    symbols: Sequence[str],
    is_lazy: bool,
) -> Message:
    return Message(
        ("" if is_first_party else f"loads {dependent}, which ")
        + f"is built for another C++ string ABI than {format_list(provider_paths, 2)}, and cannot "
        f"resolve {format_kernels(symbols, 2)}",
        _format_symptom(symbols, is_lazy),
        "build with that library's value of _GLIBCXX_USE_CXX11_ABI",
        _suggest_matching_build(finding, provider_paths),
    )
