"""Checks that extension modules match the Python ABI and CPU in the package's tags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cudagate.analysis.loader import get_cpu_arch
from cudagate.binary.records import (
    PYTHON_3_INIT_PREFIXES,
    PYTHON_EXPORT_HOOKS,
    Binary,
    DynamicLinkInfo,
)
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, Problem, get_severity
from cudagate.checks.messages import Message, define_problem, format_subject
from cudagate.cuda.libraries import is_system_library
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import is_free_threaded
from cudagate.packages.requirements import (
    KNOWN_PYTHONS,
    build_python_requirement,
    filter_allowed_releases,
)
from cudagate.packages.stable_abi import get_stable_abi_versions, is_exported_by
from cudagate.util.text import format_list

CHECK = Check("python-abi", packaging_codes=("impossible-tag", "stable-abi", "unstable-abi"))
_SUFFIX = re.compile(r"\.cpython-(3)([0-9]{1,2})([a-z]*)(?:-[^.]+)?\.so$")
_PYD_SUFFIX = re.compile(r"\.cp(3)([0-9]{1,2})t?-win")
_TRIPLE = re.compile(r"\.(?:cpython-3[0-9a-z]+|abi3t?)-([a-z0-9_]+)-linux-[a-z]+\.so$")
_STABLE_ABIS = ("abi3", "abi3t")
_STABLE_SUFFIX = re.compile(r"\.(abi3t?)(-[^.]+)?\.so$")
# Python 3.15 added PyModExport_ (PEP 793), .abi3t.so (PEP 803) and stable ABI suffixes with a
# platform.
_PYTHON_3_15 = Version.from_parts(3, 15)
_TRIPLE_CPUS = {"x86_64": "x86_64", "aarch64": "aarch64", "ppc64le": "powerpc64le"}
_CPYTHON_TAG = re.compile(r"cp([23])([0-9]{1,2})([a-z]*)")
_CONDA_SITE = re.compile(r"lib/python([23])\.([0-9]{1,2})t?/")
_CONDA_ABI = re.compile(r"_cp3[0-9]{1,2}([mt]?)$")
# Where conda-forge's noarch packages keep the files of one target, for cross-compilation.
_CROSS_TARGET_PATH = re.compile(r"targets/[\w.-]+-linux/|[\w.-]+-linux-gnu/|lib/gcc/")
_CPUS = re.compile(r"(x86_64|aarch64|ppc64le|i686|s390x|armv7l|riscv64)$")
_WINDOWS_PLATFORMS = {
    "x86_64": ("win_amd64", "win-64"),
    "aarch64": ("win_arm64", "win-arm64"),
    "i686": ("win32", "win-32"),
}
_SUBDIRS = {"linux-64": "x86_64", "linux-aarch64": "aarch64", "linux-ppc64le": "ppc64le"}
_PYTHON_DLL = re.compile(r"(?i)python(3)([0-9]{1,2})(t?)\.dll")


@dataclass(frozen=True)
class Interpreters:
    """The Python interpreters for which the package can be installed."""

    source: str
    pythons: tuple[Version, ...] = ()  # empty means any version
    flags: str | None = None  # of the ABI tag: m, mu, t
    is_explicit_list: bool = False  # the versions are listed, not given as an open range
    includes_free_threaded: bool = False  # from an abi3t tag or the target


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries and not context.windows_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
        return
    is_package = context.inventory.wheel or context.inventory.conda
    if not (is_package or context.target.python):
        yield CHECK.skip_all("only a package has a Python and a CPU tag")
        return
    yield from _check_cpu(context)
    yield from _check_impossible_tags(context)
    yield from _check_stable_abi(context)
    interpreters, target_python = _get_supported_interpreters(context), context.target.python
    if target_python and context.installation:
        # The installer has already checked the tags, so only the files matter.
        flags = "t" if context.installation.python.is_free_threaded else None
        flags = flags or ("" if target_python >= Version.from_parts(3, 8) else None)
        interpreters = Interpreters(
            f"the environment's Python {target_python}", (target_python.release,), flags
        )
    elif (
        target_python and interpreters.pythons and target_python.release not in interpreters.pythons
    ):
        yield CHECK.error(
            _describe_target_mismatch(declared_version=target_python, source=interpreters.source)
        )
    elif target_python and (not interpreters.pythons or context.target.machine):
        interpreters = Interpreters(
            f"the declared Python {target_python}",
            (target_python.release,),
            interpreters.flags,
            includes_free_threaded=is_free_threaded(target_python),
        )
    for binary in (*context.loadable_binaries, *context.windows_binaries):
        if (host := binary.link_info) and (
            mismatch := _find_abi_mismatch(context, binary, host, interpreters)
        ):
            # A wheel's library with no init function may be opened by a fixed path.
            is_certain = (
                bool(host.python_inits) or context.target.is_planned or not context.inventory.wheel
            )
            yield CHECK.create_finding(get_severity(is_certain), mismatch, binary)


def _check_impossible_tags(context: CheckContext) -> CheckOutput:
    tags = context.inventory.wheel.tags if context.inventory.wheel else ()
    if tags and not any(map(_is_valid_tag, tags)):
        yield CHECK.error(_describe_impossible_tag(tags=tags))


def _get_stable_abi_version(context: CheckContext) -> Version | None:
    """Return the oldest Python version in the wheel's abi3 and abi3t tags."""
    tags = context.inventory.wheel.tags if context.inventory.wheel else ()
    matches = (_CPYTHON_TAG.fullmatch(tag.partition("-")[0]) for tag in tags if "-abi3" in tag)
    return min((_parse_python_version(match) for match in matches if match), default=None)


def _check_stable_abi(context: CheckContext) -> CheckOutput:
    """Check imports against the stable ABI of the oldest tagged Python.

    The `symbols` check covers installed packages.
    """
    oldest_python = _get_stable_abi_version(context)
    if not oldest_python or context.installation:
        return
    oldest_python = max(
        oldest_python, min(_get_supported_interpreters(context).pythons or (oldest_python,))
    )
    added_versions = get_stable_abi_versions()
    for binary in (*context.loadable_binaries, *context.windows_binaries):
        host = binary.link_info
        names = sorted(host.python_imports) if host and host.python_inits else []
        if newer_symbols := [
            name for name in names if added_versions.get(name, oldest_python) > oldest_python
        ]:
            # libpython had some symbols before they joined the stable ABI; python3.dll did not.
            absent_symbols = [
                name
                for name in newer_symbols
                if binary.windows or not is_exported_by(name, oldest_python)
            ]
            symbols = tuple(absent_symbols or newer_symbols)
            required_python = max(added_versions[name] for name in symbols)
            yield CHECK.create_finding(
                get_severity(bool(absent_symbols)),
                _describe_stable_abi(
                    symbols=symbols, required=required_python, oldest=oldest_python
                ),
                binary,
            )
        if unstable_symbols := [name for name in names if name not in added_versions]:
            yield CHECK.warning(
                _describe_unstable_abi(symbols=tuple(unstable_symbols), oldest=oldest_python),
                binary,
            )


def _is_valid_tag(tag: str) -> bool:
    """Return whether the ABI in `tag` matches its Python version and flags (PEP 425, PEP 3149)."""
    python, _, remainder = tag.partition("-")
    if not (abi := _CPYTHON_TAG.fullmatch(remainder.partition("-")[0])):
        return True
    version, flags = _parse_python_version(abi), abi[3]
    expects_m_flag = version < Version.from_parts(3, 8)
    return python == f"cp{abi[1]}{abi[2]}" and ("m" in flags) == expects_m_flag


def _check_cpu(context: CheckContext) -> CheckOutput:
    wheel, conda = context.inventory.wheel, context.inventory.conda
    platforms = {tag.rpartition("-")[2] for tag in wheel.tags} if wheel else set()
    platforms |= {conda.subdir} if conda and conda.subdir else set()
    if context.installation:  # once installed, only the interpreter's CPU matters
        python = context.installation.python.program
        platforms = (
            {f"linux_{python.host.machine}"} if python and python.host else platforms - {"any"}
        )
    cpus = {match[1] for name in platforms if (match := _CPUS.search(name)) and "linux" in name}
    cpus |= {_SUBDIRS[name] for name in platforms & _SUBDIRS.keys()}
    yield from _check_windows_cpu(context, platforms)
    if not platforms or (not cpus and any("linux" in name for name in platforms)):
        return
    mismatched_binaries = [
        binary
        for binary in context.loadable_binaries
        if binary.host and binary.host.machine not in cpus
    ]
    # A package may include helpers for other CPUs, and a noarch one files for cross-compilation.
    affects_all = len(mismatched_binaries) == len(context.loadable_binaries) and platforms != {
        "noarch"
    }
    affects_all = affects_all and not context.windows_binaries
    for binary in mismatched_binaries:
        if platforms == {"noarch"} and _CROSS_TARGET_PATH.match(binary.path):
            continue
        if host := binary.host:
            severity = get_severity(affects_all or bool(host.python_inits))
            yield CHECK.create_finding(
                severity,
                _describe_cpu(cpu=f"Linux on {host.machine}", platforms=sorted(platforms)),
                binary,
            )


def _check_windows_cpu(context: CheckContext, platforms: set[str]) -> CheckOutput:
    hosts = [(binary, binary.windows) for binary in context.windows_binaries if binary.windows]
    mismatched_paths = {
        binary.path
        for binary, host in hosts
        if platforms and platforms.isdisjoint(_WINDOWS_PLATFORMS.get(host.machine, platforms))
    }
    # A 32-bit program runs on any Windows, and a .NET library is marked as 32-bit.
    native_paths = [binary.path for binary, host in hosts if "mscoree.dll" not in host.needed]
    affects_all = mismatched_paths.issuperset(native_paths) and all(
        name.startswith("win") for name in platforms
    )
    affects_all = affects_all and all(host.type == "shared" for _, host in hosts)
    for binary, host in hosts:
        if binary.path not in mismatched_paths:
            yield from _check_imported_dll_cpus(context, binary, host)
        elif host.python_inits or (affects_all and binary.path in native_paths):
            cpu = f"Windows on {host.machine}"
            yield CHECK.error(_describe_cpu(cpu=cpu, platforms=sorted(platforms)), binary)


def _check_imported_dll_cpus(
    context: CheckContext, binary: Binary, host: DynamicLinkInfo
) -> CheckOutput:
    for name in dict.fromkeys((*host.needed, *host.delay_loaded)):
        copies = () if is_system_library(name) else context.dlls.find_copies(binary, name)
        if copies and (cpu := get_cpu_arch(copies[0])) != host.machine:
            yield CHECK.create_finding(
                get_severity(name in host.needed),
                _describe_dll_cpu(binary_cpu=host.machine, shipped=copies[0].path, cpu=cpu),
                binary,
            )


def _get_supported_interpreters(context: CheckContext) -> Interpreters:
    if wheel := context.inventory.wheel:
        tags = [tag.split("-") for tag in wheel.tags if tag.count("-") == 2]
        source = f"the tag {format_list(sorted({f'{python}-{abi}' for python, abi, _ in tags}))}"
        cpython_matches = [
            match
            for python, abi, _ in tags
            if (match := _CPYTHON_TAG.fullmatch(python if abi == "none" else abi))
        ]
        if cpython_matches:
            pythons = sorted(
                {Version.from_parts(int(match[1]), int(match[2])) for match in cpython_matches}
            )
            has_single_abi = (
                len({match[0] for match in cpython_matches}) == 1 and tags[0][1] != "none"
            )
            flags = cpython_matches[0][3] if has_single_abi else None
            return Interpreters(source, tuple(pythons), flags, is_explicit_list=True)
        majors = {python[2:3] for python, _, _ in tags}
        pythons = [python for python in KNOWN_PYTHONS if str(python.major) in majors]
        abi_tags = {abi for _, abi, _ in tags}
        if abi_tags.issubset(_STABLE_ABIS) and (oldest_python := _get_stable_abi_version(context)):
            pythons = [python for python in pythons if python >= oldest_python]
        if wheel.requires_python:
            pythons = filter_allowed_releases(
                pythons, [build_python_requirement(wheel.requires_python)]
            )
        return Interpreters(source, tuple(pythons), includes_free_threaded="abi3t" in abi_tags)
    ranges = [
        requirement
        for requirement in context.dependencies
        if requirement.name in ("python", "python_abi")
    ]
    if any(requirement.versions for requirement in ranges):
        abis = (_CONDA_ABI.search(requirement.build) for requirement in ranges)
        flags = next((abi[1] for abi in abis if abi), None)
        source = format_list(f"`{requirement}`" for requirement in ranges)
        return Interpreters(source, tuple(filter_allowed_releases(KNOWN_PYTHONS, ranges)), flags)
    if python := context.label.python:
        return Interpreters(f"the label py{python.compact}", (python,))
    return Interpreters("no Python requirement")


def _find_abi_mismatch(
    context: CheckContext, binary: Binary, host: DynamicLinkInfo, interpreters: Interpreters
) -> Problem | None:
    """Return the ABI mismatch that prevents one of `interpreters` from importing `binary`."""
    # A ctypes library may have the suffix of the Python that built it, but works with any version.
    if not interpreters.pythons or (len(interpreters.pythons) > 1 and not host.python_inits):
        return None
    suffix = _SUFFIX.search(binary.name)
    site = _CONDA_SITE.match(binary.path) if context.inventory.conda else None
    dll = next(filter(None, map(_PYTHON_DLL.fullmatch, host.needed)), None)
    if (
        dll
        and interpreters.pythons != (_parse_python_version(dll),)
        and len(_find_module_copies(context, binary, _PYD_SUFFIX)) < 2
    ):
        python = _parse_python_version(dll)
        only = f"{' only' * (python in interpreters.pythons)} (it imports {dll[0]})"
        return _describe_build_mismatch(python=python, only=only, source=interpreters.source)
    for match, describe in ((suffix, _describe_build_mismatch), (site, _describe_install_mismatch)):
        if match is None:
            continue
        module_copies = _find_module_copies(context, binary, match.re)
        supported_pythons = set(map(_parse_python_version, module_copies)).intersection(
            interpreters.pythons
        )
        if len(module_copies) > 1 and supported_pythons:
            if interpreters.is_explicit_list and (
                missing_pythons := sorted(set(interpreters.pythons) - supported_pythons)
            ):
                return _describe_no_copy(pythons=missing_pythons, source=interpreters.source)
            continue
        python = _parse_python_version(match)
        if interpreters.pythons != (python,):
            return describe(python, " only" * (python in interpreters.pythons), interpreters.source)
        if match is suffix and interpreters.flags not in (None, match[3]):
            return _describe_other_abi(
                abi=f"the ABI cp{match[1]}{match[2]}{match[3]}", source=interpreters.source
            )
    if host.python_inits and (
        mismatch := _find_suffix_mismatch(context, binary, host, interpreters)
    ):
        return mismatch
    majors = {3 if name.startswith(PYTHON_3_INIT_PREFIXES) else 2 for name in host.python_inits}
    if majors and majors.isdisjoint(python.major for python in interpreters.pythons):
        return _describe_other_major(major=majors.pop(), source=interpreters.source)
    # Conda's Python 2.7 for Linux has wide Unicode.
    width = {"m": 2, "mu": 4}.get(interpreters.flags or "", 4 if context.inventory.conda else None)
    if width and host.unicode_width not in (None, width):
        return _describe_unicode_width(width=host.unicode_width, source=interpreters.source)
    # A wheel without an ABI flag is installed for both widths.
    is_for_both_widths = context.inventory.wheel and not (width or context.target.machine)
    if host.unicode_width and is_for_both_widths:
        return _describe_unicode_width(width=host.unicode_width, source=interpreters.source)
    return None


def _find_suffix_mismatch(
    context: CheckContext, binary: Binary, host: DynamicLinkInfo, interpreters: Interpreters
) -> Problem | None:
    """Return a mismatch if one of `interpreters` rejects the suffix or entry point of `binary`."""
    stem = binary.path.removesuffix(binary.name) + binary.name.partition(".")[0]
    if (
        sum(other_binary.path.startswith(f"{stem}.") for other_binary in context.inventory.binaries)
        > 1
    ):
        return None  # another copy may have the correct suffix
    stable_suffix = _STABLE_SUFFIX.search(binary.name)
    is_threaded = interpreters.flags == "t" or interpreters.includes_free_threaded
    if is_threaded and stable_suffix and stable_suffix[1] == "abi3":
        return _describe_free_threading_mismatch(source=interpreters.source)
    if min(interpreters.pythons) < _PYTHON_3_15:
        if stable_suffix and stable_suffix[0] != ".abi3.so":
            return _describe_newer_python(
                feature=f"the suffix {stable_suffix[0]}", source=interpreters.source
            )
        if all(name.startswith(PYTHON_EXPORT_HOOKS) for name in host.python_inits):
            return _describe_newer_python(
                feature=f"the entry point {min(host.python_inits)}", source=interpreters.source
            )
    if interpreters.flags is not None and ".pypy" in binary.name:
        return _describe_other_abi(abi="PyPy", source=interpreters.source)
    triple, cpu = _TRIPLE.search(binary.name), _TRIPLE_CPUS.get(host.machine)
    if triple and cpu and triple[1] != cpu:
        return _describe_suffix_cpu(cpu=host.machine, named=triple[1], source=interpreters.source)
    return None


def _parse_python_version(match: re.Match[str]) -> Version:
    return Version.from_parts(int(match[1]), int(match[2]))


def _find_module_copies(
    context: CheckContext, binary: Binary, version_pattern: re.Pattern[str]
) -> list[re.Match[str]]:
    """Return the `version_pattern` match for each copy of the module `binary`.

    A py3-none wheel may contain one copy per Python version.
    """
    module = version_pattern.sub("*", binary.path)
    paths = (other_binary.path for other_binary in context.inventory.binaries)
    matching_paths = (path for path in paths if version_pattern.sub("*", path) == module)
    return [match for path in matching_paths if (match := version_pattern.search(path))]


# Messages

_IMPORT_SYMPTOM = "ModuleNotFoundError, or an undefined symbol on import"
_REBUILD_FIX = "build with the Python that the package is for, in a clean directory"
_ABI3_SYMPTOM = "an undefined symbol on import, with some of the Pythons that the tag declares"


def _create_python_message(problem: str, source: str) -> Message:
    fix = "recreate the environment, and install its packages with its own Python"
    return Message(f"{problem}, under {source}", _IMPORT_SYMPTOM, _REBUILD_FIX, fix)


@define_problem("claimed")
def _describe_target_mismatch(finding: Finding, declared_version: Version, source: str) -> Message:
    return Message(
        f"{format_subject(finding)} is declared for Python {declared_version}, but has {source}",
        _IMPORT_SYMPTOM,
        _REBUILD_FIX,
    )


@define_problem("impossible-tag")
def _describe_impossible_tag(_finding: Finding, tags: Sequence[str]) -> Message:
    return Message(
        f"no Python accepts the tag {format_list(tags, 3)}",
        "is not a supported wheel on this platform",
        "use the tag of the Python that built it, such as cp37-cp37m or cp311-cp311",
    )


@define_problem("stable-abi")
def _describe_stable_abi(
    _finding: Finding, symbols: Sequence[str], required: Version, oldest: Version
) -> Message:
    return Message(
        f"uses {format_list(symbols, 3)}, which the stable ABI has from Python {required}, but "
        f"its tag declares {oldest}",
        _ABI3_SYMPTOM,
        f"build with Py_LIMITED_API set for Python {oldest}, or tag it cp{required.compact}-abi3",
    )


@define_problem("unstable-abi")
def _describe_unstable_abi(_finding: Finding, symbols: Sequence[str], oldest: Version) -> Message:
    return Message(
        f"uses {format_list(symbols, 3)}, which is outside the stable ABI that its tag declares",
        _ABI3_SYMPTOM,
        f"build with Py_LIMITED_API set for Python {oldest}, or build a wheel for each Python",
    )


@define_problem("cpu")
def _describe_cpu(_finding: Finding, cpu: str, platforms: Sequence[str]) -> Message:
    return Message(
        f"is for {cpu}, but the package is for {format_list(platforms)}",
        "cannot open shared object file, or wrong ELF class",
        "tag the package for the platform that it was built on",
    )


@define_problem("dll-cpu")
def _describe_dll_cpu(_finding: Finding, binary_cpu: str, shipped: str, cpu: str | None) -> Message:
    return Message(
        f"is for {binary_cpu}, but imports {shipped}, which is for {cpu}",
        "DLL load failed: %1 is not a valid Win32 application",
        f"bundle that DLL's build for {binary_cpu}",
    )


@define_problem("built-for")
def _describe_build_mismatch(_finding: Finding, python: Version, only: str, source: str) -> Message:
    return _create_python_message(f"is built for Python {python}{only}", source)


@define_problem("installed-for")
def _describe_install_mismatch(
    _finding: Finding, python: Version, only: str, source: str
) -> Message:
    return _create_python_message(f"is installed for Python {python}{only}", source)


@define_problem("no-copy")
def _describe_no_copy(_finding: Finding, pythons: Sequence[Version], source: str) -> Message:
    return _create_python_message(f"has no copy for Python {format_list(pythons)}", source)


@define_problem("other-abi")
def _describe_other_abi(_finding: Finding, abi: str, source: str) -> Message:
    return _create_python_message(f"is built for {abi}", source)


@define_problem("other-major")
def _describe_other_major(_finding: Finding, major: int, source: str) -> Message:
    return _create_python_message(f"is a module for Python {major}", source)


@define_problem("unicode-width")
def _describe_unicode_width(_finding: Finding, width: int, source: str) -> Message:
    return _create_python_message(f"is built for {width}-byte Unicode (UCS{width})", source)


@define_problem("not-free-threaded")
def _describe_free_threading_mismatch(_finding: Finding, source: str) -> Message:
    return _create_python_message(
        "is built for the stable ABI abi3, which free-threaded Python cannot load", source
    )


@define_problem("newer-python")
def _describe_newer_python(_finding: Finding, feature: str, source: str) -> Message:
    return _create_python_message(f"has {feature}, which requires Python 3.15", source)


@define_problem("suffix-cpu")
def _describe_suffix_cpu(_finding: Finding, cpu: str, named: str, source: str) -> Message:
    return _create_python_message(f"is for {cpu}, but has the suffix of {named}", source)
