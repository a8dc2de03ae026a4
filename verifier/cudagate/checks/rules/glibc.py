"""Checks required symbol versions against the machine's glibc and the platform tag.

Source: auditwheel's manylinux policy, and glibc's NEWS for 2.34.
"""

import re
from collections.abc import Collection, Sequence

from cudagate.analysis.dynamic_linking import find_first_glibc, is_python_module
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, get_severity
from cudagate.checks.messages import Message, define_problem
from cudagate.cuda.libraries import is_system_library
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import (
    find_newest_required_version,
    get_declared_glibc,
    get_required_symbol_versions,
    parse_symbol_version,
)
from cudagate.packages.providers import find_component
from cudagate.util.text import format_list

CHECK = Check("glibc", packaging_codes=("above-promise", "libstdcxx", "symbol-above-promise"))
# Maps the highest glibc minor version of a range to the highest N of GLIBCXX_3.4.N.
_MAX_GLIBCXX_BY_GLIBC_MINOR = {5: 8, 12: 13, 17: 19, 26: 22, 28: 24, 31: 28, 34: 29, 38: 30, 41: 33}
# CUDA 8 and later do not run on manylinux1's glibc, so projects used that tag to mean 2.17.
_MANYLINUX1, _MANYLINUX1_EFFECTIVE = Version.from_parts(2, 5), Version.from_parts(2, 17)
_MERGED_LIBC = Version.from_parts(2, 34)
# libpthread, libdl and libutil were merged too, but every Python links them.
_MOVED_SYMBOLS = {
    "librt.so.1": re.compile(
        r"shm_(open|unlink)|timer_(create|delete|gettime|settime|getoverrun)|lio_listio(64)?"
        r"|aio_(cancel|error|fsync|init|read|return|suspend|write)(64)?"
        r"|mq_(open|close|unlink|[gs]etattr|notify|(timed)?(send|receive))"
    ),
    "libanl.so.1": re.compile(r"getaddrinfo_a|gai_(cancel|error|suspend)"),
}
_NON_C_PREFIXES = ("_Z", "Py", "_Py")


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
        return
    required_versions = {
        binary.path: newest_version
        for binary in context.loadable_binaries
        if (newest_version := find_newest_required_version(binary))
    }
    required_versions = {} if context.find_bundled_library("libc.so.6") else required_versions
    names = {
        name
        for binary in context.loadable_binaries
        for name in get_required_symbol_versions(binary)
    }
    if unknown_versions := sorted(
        name for name in names if name.startswith("GLIBC_ABI_") and not parse_symbol_version(name)
    ):
        yield CHECK.skip_part(
            None, f"{format_list(unknown_versions)}, which is newer than cudagate's tables"
        )
    tags = context.inventory.wheel.tags if context.inventory.wheel else ()
    if tags and all("-musllinux" in tag for tag in tags):
        yield from (CHECK.error(_describe_musllinux_mismatch(), path) for path in required_versions)
        return
    declared_glibc, target_glibc = (
        get_declared_glibc(tags, context.requirements),
        context.target.glibc,
    )
    if context.inventory.conda or declared_glibc:
        yield from _check_musl_linkage(context)
    if not (declared_glibc or target_glibc):
        version_suffix = (
            f"; it requires {max(required_versions.values())[0]}" if required_versions else ""
        )
        yield CHECK.skip_all(f"the artifact declares no glibc{version_suffix}")
    for path, (glibc, version) in required_versions.items():
        if target_glibc and glibc.release > target_glibc:
            yield CHECK.error(
                _describe_system_glibc_too_old(
                    glibc=glibc, version=version, available=target_glibc
                ),
                path,
            )
        elif declared_glibc and glibc.release > declared_glibc[0]:
            severity = get_severity(
                declared_glibc[0] != _MANYLINUX1 or glibc > _MANYLINUX1_EFFECTIVE
            )
            yield CHECK.create_finding(
                severity,
                _describe_declared_glibc_too_old(
                    glibc=glibc,
                    version=version,
                    source=declared_glibc[1],
                    oldest=declared_glibc[0],
                    is_wheel=bool(tags),
                ),
                path,
            )
    if target_glibc and context.assumes_system_libraries:
        yield from _check_unversioned_symbols(context, target_glibc, None)
    if declared_glibc:
        oldest_glibc = (
            _MANYLINUX1_EFFECTIVE if declared_glibc[0] == _MANYLINUX1 else declared_glibc[0]
        )
        yield from _check_unversioned_symbols(context, oldest_glibc, declared_glibc[1])
    if declared_glibc and tags and declared_glibc[0] != _MANYLINUX1:
        yield from _check_libstdcxx_version(context, *declared_glibc)


def _check_unversioned_symbols(
    context: CheckContext, glibc: Version, source: str | None
) -> CheckOutput:
    """Check C library symbols that were undefined at link time, and so have no symbol version.

    `source` is the tag or range that declares `glibc`, or None if it is the machine's version.
    """
    describe = _describe_promised_symbols if source else _describe_missing_symbols
    for load in context.loads:
        linked_sonames = {link.soname for link in load.links if not link.is_dlopen}
        missing_sonames = [
            link.soname
            for link in load.links
            if link.is_missing and not link.is_dlopen and not is_system_library(link.soname)
        ]
        libraries = [
            binary.host
            for binary in load.binaries.values()
            if binary.host and not is_system_library(binary.host.soname or binary.name)
        ]
        for binary in load.binaries.values():
            if not (
                binary.host and context.owns_binary(binary) and context.is_selected(binary.path)
            ):
                continue
            symbols = [
                symbol
                for symbol in binary.host.imports
                if not (symbol.version or symbol.weak or symbol.name.startswith(_NON_C_PREFIXES))
                and _is_missing_in_glibc(symbol.name, glibc, linked_sonames)
            ]
            for library in libraries if symbols else ():
                symbols = library.exports.find_unresolved(symbols)
            names = [symbol.name for symbol in symbols]
            if any(map(find_component, missing_sonames)):  # NVIDIA's libraries link librt
                names = [name for name in names if _find_former_library(name) != "librt.so.1"]
            if names:
                # A library that is not in the tree may define the symbols, or link their library.
                severity = get_severity(not missing_sonames)
                yield CHECK.create_finding(severity, describe(tuple(names), glibc, source), binary)


def _find_former_library(symbol: str) -> str | None:
    """Return the library that defined `symbol` before glibc 2.34, unless Python links it."""
    libraries = (name for name, pattern in _MOVED_SYMBOLS.items() if pattern.fullmatch(symbol))
    return next(libraries, None)


def _is_missing_in_glibc(symbol: str, glibc: Version, linked_sonames: Collection[str]) -> bool:
    if library := _find_former_library(symbol):
        return glibc < _MERGED_LIBC and library not in linked_sonames
    first_glibc = find_first_glibc(symbol)
    return first_glibc is not None and first_glibc > max(glibc, _MANYLINUX1_EFFECTIVE)


def _check_musl_linkage(context: CheckContext) -> CheckOutput:
    for binary, soname in context.iter_linked_names():
        if soname.startswith("libc.musl") and not context.find_bundled_library(soname):
            # If the package also has glibc binaries, this may be a variant selected at run time.
            is_certain = is_python_module(binary) or len(context.loadable_binaries) == 1
            yield CHECK.create_finding(
                get_severity(is_certain), _describe_musl_dependency(soname=soname), binary
            )


def _check_libstdcxx_version(context: CheckContext, glibc: Version, source: str) -> CheckOutput:
    """Warn about GLIBCXX versions that are too new for `glibc`.

    This is not an error, because many systems have a newer libstdc++.
    """
    max_patch = next(
        (
            max_patch
            for minor, max_patch in _MAX_GLIBCXX_BY_GLIBC_MINOR.items()
            if glibc.minor <= minor
        ),
        None,
    )
    if max_patch is None or context.find_bundled_library("libstdc++.so.6"):
        return
    for binary in context.loadable_binaries:
        uses_system_libstdcxx = binary.host is not None and "libstdc++.so.6" in binary.host.needed
        required_version = (
            find_newest_required_version(binary, "GLIBCXX") if uses_system_libstdcxx else None
        )
        if required_version and required_version[0] > (
            max_version := Version.from_parts(3, 4, max_patch)
        ):
            yield CHECK.warning(
                _describe_libstdcxx(
                    version=required_version[1], source=source, ceiling=max_version
                ),
                binary,
            )


# Messages


@define_problem("above-promise")
def _describe_declared_glibc_too_old(
    _finding: Finding, glibc: Version, version: str, source: str, oldest: Version, is_wheel: bool
) -> Message:
    return Message(
        f"requires glibc {glibc} for {version}, but {source} declares {oldest}",
        f"version `{version}' not found",
        (
            f"build against glibc {oldest} (an older sysroot or image), or tag it "
            f"manylinux_2_{glibc.minor}"
            if is_wheel
            else f"build against glibc {oldest} (an older sysroot or image), or increase the "
            "__glibc requirement"
        ),
    )


@define_problem("above-machine")
def _describe_system_glibc_too_old(
    _finding: Finding, glibc: Version, version: str, available: Version
) -> Message:
    return Message(
        f"requires glibc {glibc} for {version}, and the system has {available}",
        f"version `{version}' not found",
        installer_fix=f"use a system with glibc {glibc} or newer, or install an older "
        "build of the package",
    )


def _create_symbol_message(symbols: Sequence[str], glibc: Version, origin: str) -> Message:
    library = _find_former_library(symbols[0])
    cause = f"has only in {library}, which it does not link" if library else "does not have"
    return Message(
        f"requires {format_list(symbols, 3)}, which glibc {glibc} ({origin}) {cause}",
        f"undefined symbol: {symbols[0]}",
        f"link with -l{library.partition('.')[0].removeprefix('lib')}"
        if library
        else f"build against glibc {glibc}, and link with -Wl,--no-undefined where possible",
        f"`export LD_PRELOAD={library}`" if library else "use a system with a newer glibc",
    )


@define_problem("symbol-above-promise")
def _describe_promised_symbols(
    _finding: Finding, symbols: Sequence[str], glibc: Version, source: str | None
) -> Message:
    return _create_symbol_message(symbols, glibc, f"declared by {source}")


@define_problem("symbol-above-machine")
def _describe_missing_symbols(
    _finding: Finding, symbols: Sequence[str], glibc: Version, source: str | None
) -> Message:
    return _create_symbol_message(symbols, glibc, source or "the system's")


@define_problem("under-musllinux")
def _describe_musllinux_mismatch(_finding: Finding) -> Message:
    return Message(
        "requires glibc under a musllinux tag",
        "symbol not found, on import",
        "tag the wheel manylinux",
    )


@define_problem("needs-musl")
def _describe_musl_dependency(_finding: Finding, soname: str) -> Message:
    return Message(
        f"requires musl ({soname}), but the package is for glibc",
        f"{soname}: cannot open shared object file",
        "build the package on a system with glibc, or tag the wheel musllinux",
    )


@define_problem("libstdcxx")
def _describe_libstdcxx(_finding: Finding, version: str, source: str, ceiling: Version) -> Message:
    return Message(
        f"requires {version}, but {source} declares {ceiling}",
        f"version `{version}' not found",
        "build with the compiler of that manylinux image, or use a newer manylinux tag",
    )
