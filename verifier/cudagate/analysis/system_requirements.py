"""The system requirements of a package, including the driver symbols that it imports."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cudagate.analysis.coverage import BinaryCode
from cudagate.analysis.dynamic_linking import LoadClosure, is_program
from cudagate.analysis.environment import Package
from cudagate.analysis.minimum_driver import MinimumDriver, get_highest_minimum, get_runtime_minimum
from cudagate.analysis.usage import BinaryUsage
from cudagate.binary.records import Binary, Import
from cudagate.cuda.arch import Arch, Coverage, get_weakest_coverage
from cudagate.cuda.drivers import (
    NEWEST_CUDA,
    get_first_driver_reporting,
    get_min_driver_for_gpu,
    load_driver_call_versions,
)
from cudagate.cuda.libraries import (
    find_cuda_releases,
    get_future_runtime_release,
    is_driver_library,
    is_system_library,
    to_linux_soname,
)
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import find_newest_required_version, get_declared_glibc
from cudagate.packages.providers import CUDART, find_component

_AUXILIARY_DRIVER_SYMBOL = re.compile(r"nvml[A-Z]|cuvid[A-Z]|NvEnc|NvOF|optix")
_DRIVER_CALL = re.compile(r"cu(?!File|Obj)[A-Z]")  # cuFile and cuObject are other libraries
_WINDOWS_DRIVER = "nvcuda.dll"


@dataclass(frozen=True)
class DriverCallRequirement:
    path: str
    minimum_driver: MinimumDriver
    is_required_at_load: bool  # the binary does not load on an older driver


def is_driver_symbol(name: str) -> bool:
    return name in load_driver_call_versions() or bool(_AUXILIARY_DRIVER_SYMBOL.match(name))


def find_driver_imports(dependent: Binary, closure: LoadClosure) -> list[Import]:
    """Return the driver symbols that `dependent` imports and `closure` does not define.

    Some libraries define the driver API themselves, and dlopen the driver on the first call.
    """
    imports = dependent.host.imports if dependent.host else ()
    symbols = [symbol for symbol in imports if not symbol.weak and is_driver_symbol(symbol.name)]
    for library in closure.binaries.values() if symbols else ():
        if library.host and not (
            library.host.driver or is_driver_library(library.host.soname or library.name)
        ):
            symbols = library.host.exports.find_unresolved(symbols)
    return symbols


def find_unknown_driver_calls(dependent: Binary, closure: LoadClosure) -> list[str]:
    """Return the imports of `dependent` that only a driver newer than the tables can define."""
    imports = dependent.host.imports if dependent.host else ()
    symbols = [
        symbol
        for symbol in imports
        if _DRIVER_CALL.match(symbol.name)
        and not (symbol.weak or symbol.version or is_driver_symbol(symbol.name))
    ]
    if not symbols or not provides_driver_symbol(get_linked_sonames(closure), "cuInit"):
        return []
    for library in closure.binaries.values():
        symbols = library.host.exports.find_unresolved(symbols) if library.host else symbols
    return [] if has_unresolved_libraries(closure) else [symbol.name for symbol in symbols]


def get_linked_sonames(closure: LoadClosure) -> list[str]:
    """Return the linked sonames of `closure`, excluding those loaded privately with dlopen."""
    return [link.soname for link in closure.links if not link.is_dlopen]


def provides_driver_symbol(sonames: Iterable[str], name: str) -> bool:
    """Return whether a driver library in `sonames` provides `name`. NVML is a separate library."""
    drivers = filter(is_driver_library, sonames)
    return any(("nvidia-ml" in soname) == name.startswith("nvml") for soname in drivers)


def has_unresolved_libraries(closure: LoadClosure) -> bool:
    """Return whether `closure` is missing a library that may link or replace the driver."""
    missing_sonames = (
        link.soname for link in closure.links if link.is_missing and not link.is_dlopen
    )
    return any(
        not is_system_library(name) and find_component(name) is not CUDART
        for name in missing_sonames
    )


def iter_call_requirements(
    binaries: Sequence[Binary], closures: Iterable[LoadClosure]
) -> Iterator[DriverCallRequirement]:
    paths = {binary.path for binary in binaries}
    for closure in closures:
        for dependent in (binary for path, binary in closure.binaries.items() if path in paths):
            if calls := find_driver_imports(dependent, closure):
                uses_driver = provides_driver_symbol(
                    get_linked_sonames(closure), "cuInit"
                ) or not has_unresolved_libraries(closure)
                # Python and ctypes bind all symbols at load time; a program binds lazily.
                lazy_calls = [
                    symbol
                    for symbol in calls
                    if not uses_driver or (symbol.lazy and is_program(closure.root))
                ]
                yield from _iter_newest_calls(dependent, calls, lazy_calls)
    for binary in binaries:
        imports = binary.windows.imports if binary.windows else ()
        calls = [symbol for symbol in imports if symbol.library == _WINDOWS_DRIVER]
        yield from _iter_newest_calls(binary, calls, [symbol for symbol in calls if symbol.lazy])


def _iter_newest_calls(
    binary: Binary, calls: list[Import], lazy_calls: list[Import]
) -> Iterator[DriverCallRequirement]:
    for is_required_at_load, symbols in (
        (True, set(calls).difference(lazy_calls)),
        (False, set(lazy_calls)),
    ):
        versioned_calls = [
            (cuda, symbol.name)
            for symbol in symbols
            if (cuda := load_driver_call_versions().get(symbol.name))
        ]
        cuda, name = max(versioned_calls, default=(TOOLKITS[0].version, ""))
        if cuda > TOOLKITS[0].version:
            cause = f"{name}, a driver call of CUDA {cuda}"
            minimum = MinimumDriver(
                get_first_driver_reporting(cuda), cause, "call", cuda, cuda > NEWEST_CUDA
            )
            yield DriverCallRequirement(binary.path, minimum, is_required_at_load)


MinimumDrivers = Mapping[str | None, MinimumDriver]  # by binary path; None: from the label


@dataclass(frozen=True, kw_only=True)
class SystemRequirements:
    coverage: Mapping[Arch, Coverage] = field(default_factory=dict)
    # For each supported GPU, unless a component is newer than cudagate's tables.
    min_driver: Mapping[Arch, Version] = field(default_factory=dict)
    glibc: Version | None = None  # the oldest version on which it installs and loads
    binaries: Mapping[str, Mapping[Arch, Coverage]] = field(default_factory=dict)
    # The binaries that determine `coverage`.
    counted: Mapping[Arch, tuple[str, ...]] = field(default_factory=dict)
    # The variants among `counted`.
    variants: Mapping[Arch, tuple[str, ...]] = field(default_factory=dict)
    minimum_drivers: Mapping[Arch, MinimumDrivers] = field(default_factory=dict)  # of all binaries
    runtime_minimum_drivers: MinimumDrivers = field(default_factory=dict)  # independent of the GPU


def compute_system_requirements(
    package: Package,
    binaries: Sequence[Binary],
    codes: Sequence[BinaryCode],
    gpus: Sequence[Arch],
    cuda: Version | None,
    usage: BinaryUsage,
    calls: Sequence[DriverCallRequirement],
) -> SystemRequirements:
    common_minimums = _collect_runtime_minimums(binaries, cuda if codes else None)
    for call in calls:
        if call.is_required_at_load:
            common_minimums.setdefault(call.path, []).append(call.minimum_driver)

    def convert_minimum(minimum: MinimumDriver) -> MinimumDriver:
        return replace(minimum, driver=package.to_platform_driver(minimum.driver))

    runtime_minimums = {
        path: convert_minimum(get_highest_minimum(entries) or entries[0])
        for path, entries in common_minimums.items()
    }
    coverage, min_driver, counted_paths, minimums = {}, {}, {}, {}
    for gpu in gpus:
        minimums_by_path = {path: list(entries) for path, entries in common_minimums.items()}
        for code in codes:
            minimums_by_path.setdefault(code.binary.path, []).extend(
                code.get_coverage(gpu).minimum_drivers
            )
        minimums[gpu] = {
            path: convert_minimum(minimum)
            for path, entries in minimums_by_path.items()
            if (minimum := get_highest_minimum(entries))
        }
        used_codes = [
            code for code in codes if usage.affects_coverage(code.binary.path, gpu)
        ] or codes
        counted_paths[gpu] = tuple(code.binary.path for code in used_codes)
        coverage[gpu] = get_weakest_coverage(code.get_coverage(gpu).coverage for code in used_codes)
        applicable_minimums = [
            minimum
            for path, entries in minimums_by_path.items()
            if path is None or path in counted_paths[gpu] or usage.affects_coverage(path, gpu)
            for minimum in entries
        ]
        drivers = [
            *(minimum.driver for minimum in applicable_minimums),
            get_min_driver_for_gpu(gpu),
        ]
        is_supported = coverage[gpu] is not Coverage.NONE
        if (
            is_supported
            and any(drivers)
            and not any(minimum.is_too_new for minimum in applicable_minimums)
        ):
            min_driver[gpu] = max(filter(None, map(package.to_platform_driver, drivers)))
    required_binaries = [
        binary
        for binary in binaries
        if usage.is_checked(binary.path) and not usage.is_optional(binary.path)
    ]
    return SystemRequirements(
        coverage=coverage,
        min_driver=min_driver,
        glibc=_get_minimum_glibc(package, required_binaries),
        binaries={
            code.binary.path: {gpu: code.get_coverage(gpu).coverage for gpu in gpus}
            for code in codes
        },
        counted=counted_paths,
        variants={
            gpu: tuple(path for path in paths if path in usage.variant_groups)
            for gpu, paths in counted_paths.items()
        },
        minimum_drivers=minimums,
        runtime_minimum_drivers=runtime_minimums,
    )


def _collect_runtime_minimums(
    binaries: Sequence[Binary], cuda: Version | None
) -> dict[str | None, list[MinimumDriver]]:
    by_path: dict[str | None, list[MinimumDriver]] = {}
    if cuda:
        by_path[None] = [get_runtime_minimum(cuda, f"CUDA {cuda}")]
    for binary in binaries:
        names = list(binary.link_info.needed) if binary.link_info else []
        component = find_component(binary.name)
        if binary.host and (component is CUDART or (component and binary.has_device_code)):
            names.append(binary.host.soname or binary.name)
        minimums = [
            get_runtime_minimum(release, name)
            for name in names
            if (release := _get_oldest_release(to_linux_soname(name)))
        ]
        if minimums:
            by_path[binary.path] = minimums
    return by_path


def _get_oldest_release(soname: str) -> Version | None:
    return next(iter(find_cuda_releases(soname)), None) or get_future_runtime_release(soname)


def _get_minimum_glibc(package: Package, binaries: Sequence[Binary]) -> Version | None:
    wheel = package.inventory.wheel
    declared = get_declared_glibc(wheel.tags if wheel else (), package.requirements)
    entries = (*map(find_newest_required_version, binaries), declared)
    return max((entry[0].release for entry in entries if entry), default=None)
