"""Kernel coverage: which of an artifact's kernels its tests launched."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cudagate.analysis.roles import Role
from cudagate.analysis.target import DeclaredTarget
from cudagate.binary.device_code.kernel_names import (
    LOOKUP_FUNCTIONS,
    demangle_symbol,
    format_short_name,
    get_qualified_name,
)
from cudagate.binary.records import Binary, Fatbin
from cudagate.checks.runner import analyze_artifact
from cudagate.cuda.arch import Arch, Coverage, select_image
from cudagate.emulator.trace import TraceEvent
from cudagate.packages.inventory import Inventory
from cudagate.packages.providers import find_component
from cudagate.testing.targets import ArtifactUnderTest
from cudagate.util.text import format_count, format_list

type _KernelIdentity = tuple[str, int, str]  # binary path, fatbin number, mangled name


@dataclass(frozen=True, kw_only=True)
class KernelCoverage:
    """Counts of the artifact's kernels for one GPU, and of those that the tests launched."""

    shipped: int
    launched: int
    never_launched: tuple[str, ...]  # mangled

    def find_unlaunched_kernels(self, exempt_patterns: Sequence[str]) -> tuple[str, ...]:
        """Return the unlaunched kernels with no name that matches `exempt_patterns`."""
        return tuple(
            name
            for name in self.never_launched
            if not any(
                fnmatchcase(alias, pattern)
                for pattern in exempt_patterns
                for alias in (name, get_qualified_name(name), format_short_name(name))
            )
        )


def describe_kernels(kernels: KernelCoverage | None, max_names: int | None = 10) -> str:
    if kernels is None:
        return "kernel coverage is not recorded"
    if not kernels.shipped:
        return "the artifact ships no kernels"
    text = f"{kernels.launched} of {format_count(kernels.shipped, 'kernel')} ran"
    names = format_kernel_names(kernels.never_launched, max_names)
    return f"{text}; never launched: {names}" if names else text


def format_kernel_names(symbols: Sequence[str], max_names: int | None = 10) -> str:
    """Format `symbols` as a list. Above `max_names`, group the instances of each template."""
    if max_names is None or len(symbols) <= max_names:
        return format_list(map(format_short_name, symbols))
    symbols_by_template: dict[str, list[str]] = {}
    for symbol in symbols:
        symbols_by_template.setdefault(get_qualified_name(symbol), []).append(symbol)
    names = [
        f"{name} ({len(instances)} instances)" if instances[1:] else format_short_name(instances[0])
        for name, instances in symbols_by_template.items()
    ]
    omitted_count = sum(map(len, list(symbols_by_template.values())[max_names:]))
    return format_list(names[:max_names]) + (f" and {omitted_count} more" if omitted_count else "")


def get_first_party_binaries(target: ArtifactUnderTest) -> list[Binary]:
    return _filter_first_party_binaries(target.inventory)


def _filter_first_party_binaries(inventory: Inventory) -> list[Binary]:
    """Return the binaries with device code, excluding bundled NVIDIA libraries if others exist."""
    binaries = inventory.device_binaries
    return [binary for binary in binaries if not find_component(binary.name)] or list(binaries)


def count_kernels(
    target: ArtifactUnderTest, gpu: Arch, launches: Iterable[TraceEvent]
) -> KernelCoverage | None:
    """Return the kernel coverage of `launches`, or None if an image's kernels cannot be read."""
    launched_kernels = {
        _get_kernel_identity(event.binary, event.fatbin_number, event.kernel)
        for event in launches
        if event.fatbin_number
    }
    used_paths = {
        *target.analysis.system_requirements.variants.get(gpu.base_arch, ()),
        *(path for path, _, _ in launched_kernels),
    }
    binaries = [
        binary
        for binary in get_first_party_binaries(target)
        if target.analysis.roles.get(binary.path) is not Role.VARIANT or binary.path in used_paths
    ]
    if (
        shipped_kernels := _find_launchable_kernels(
            target.inventory, binaries, gpu, launched_kernels
        )
    ) is None:
        return None
    return KernelCoverage(
        shipped=len(shipped_kernels),
        launched=len(shipped_kernels & launched_kernels),
        never_launched=tuple(sorted(name for _, _, name in shipped_kernels - launched_kernels)),
    )


def is_undercounted(coverage: KernelCoverage, inventory: Inventory, gpu: Arch) -> bool:
    """Return whether a stored `coverage` omits kernels of `inventory`, as in version 0.1.0."""
    roles = analyze_artifact(inventory, DeclaredTarget(archs=(gpu.base_arch,))).roles
    binaries = [
        binary
        for binary in _filter_first_party_binaries(inventory)
        if roles.get(binary.path) is not Role.VARIANT
    ]
    return coverage.shipped < len(_find_launchable_kernels(inventory, binaries, gpu) or ())


def _find_launchable_kernels(
    inventory: Inventory,
    binaries: Iterable[Binary],
    gpu: Arch,
    launched_kernels: Container[_KernelIdentity] = (),
) -> set[_KernelIdentity] | None:
    """Return the kernels of `binaries` that can be launched on `gpu`.

    Return None if the kernel names of an image cannot be read.
    """
    # Any binary of the artifact can obtain a registered fatbin's module with cuFuncGetModule.
    has_lookups = any(
        binary.host and not LOOKUP_FUNCTIONS.isdisjoint(binary.host.cuda_imports)
        for binary in inventory.binaries
        if not find_component(binary.name)
    )
    launchable_kernels = set()
    for binary in binaries:
        fatbins = binary.fatbins + binary.embedded
        # If a library registers no kernel, another binary may load its code explicitly.
        only_registers = not has_lookups and any(fatbin.registered for fatbin in fatbins)
        for fatbin_number, fatbin in enumerate(fatbins, 1):
            if (names := _get_selected_kernels(fatbin, gpu)) is None:
                return None
            unreachable_kernels = (only_registers and fatbin.unregistered) or frozenset()
            for name in names:
                identity = _get_kernel_identity(binary.path, fatbin_number, name)
                if identity in launched_kernels or name not in unreachable_kernels:
                    launchable_kernels.add(identity)
    return launchable_kernels


def _get_kernel_identity(binary: str, fatbin_number: int, kernel: str) -> _KernelIdentity:
    """Return a unique key. The linker merges template instances, so their fatbin number is 0."""
    # Only the mangled name of a template instance has a return type.
    is_template = demangle_symbol(kernel).startswith("void ")
    return binary, 0 if is_template else fatbin_number, kernel


def _get_selected_kernels(fatbin: Fatbin, gpu: Arch) -> frozenset[str] | None:
    """Return the kernel names of the image that the driver selects from `fatbin` for `gpu`."""
    cubins, ptx = (
        {image.arch: image for image in images} for images in (fatbin.cubins, fatbin.ptx)
    )
    coverage, arch = select_image(cubins, ptx, gpu.base_arch)
    return (ptx if coverage is Coverage.JIT else cubins)[arch].kernels if arch else fatbin.kernels
