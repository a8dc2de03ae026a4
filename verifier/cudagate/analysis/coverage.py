"""How a binary supports a GPU, evaluated for each fatbin and kernel as the driver selects images.

Libraries such as cuDNN contain a fatbin per GPU generation and dispatch among them at run time.
Stale object files look similar, but share one old arch list, whereas dispatch produces many.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from cudagate.analysis.jit_linking import add_relocatable_ptx
from cudagate.analysis.minimum_driver import (
    MinimumDriver,
    get_highest_minimum,
    get_image_toolkit,
    iter_image_minimums,
)
from cudagate.binary.records import RELOCATABLE_SECTION, Binary, Fatbin, Image, ImageKind
from cudagate.cuda.arch import (
    ALL_ARCHS,
    Arch,
    Coverage,
    cubin_is_disputed_on,
    get_weakest_coverage,
    select_cubin,
    select_image,
)
from cudagate.cuda.drivers import get_min_driver_for_gpu
from cudagate.cuda.version import Version
from cudagate.packages.providers import find_component

# Each starts with a literal, which lets `re` skip through megabytes of names.
_ARCH_NUMBERS = "|".join(str(arch.number) for arch in ALL_ARCHS)
_NUMBER_TAGS = (
    # CUB_200800_SM_750_900 and its Thrust equivalent are ABI namespaces, shared by every kernel.
    re.compile(rf"sm(?<![a-z]sm)(?<!cub_\d{{6}}_sm)(?<!thrust_\d{{6}}_sm)_?(?:{_ARCH_NUMBERS})"),
    re.compile(rf"_cc(?:{_ARCH_NUMBERS})"),
    re.compile(rf"cutlass_(?<![a-z]cutlass_)(?:{_ARCH_NUMBERS})_"),
)
_GENERATION_NAMES = {arch.generation: arch.generation.lower() for arch in ALL_ARCHS}
_GENERATION_NAMES["Ada"] = "ada_"  # not adam or adaptive
_GENERATION_TAGS = {
    name: re.compile(rf"{word}(?<![a-z]{word})") for name, word in _GENERATION_NAMES.items()
}


def has_arch_in_name(kernels: Iterable[str], compiled_archs: Iterable[Arch] = ALL_ARCHS) -> bool:
    """Return whether a kernel name contains an arch, as `sgemm_sm35_ldg` and `volta_scudnn` do.

    GPU generations are named after scientists, as are `fermi_dirac` and `maxwell_step`, so a
    generation name matches only if an arch in `compiled_archs` has that generation's major version.
    """
    text = "\n".join(kernels).lower()
    majors = {arch.major for arch in compiled_archs}
    patterns = {_GENERATION_TAGS[arch.generation] for arch in ALL_ARCHS if arch.major in majors}
    return any(tag.search(text) for tag in (*_NUMBER_TAGS, *patterns))


def is_real_kernel(name: str) -> bool:
    """Return False for the EmptyKernel that CUB's headers add to every translation unit."""
    return not ("11EmptyKernel" in name and "cub" in name)


class LoadableFatbin:
    """The images of one fatbin that a driver can load."""

    def __init__(self, fatbin: Fatbin) -> None:
        self.container = fatbin
        self.images = tuple(image for image in fatbin.images if image.kind is not ImageKind.LTO)
        self.cubins = frozenset(
            image.arch for image in self.images if image.kind is ImageKind.CUBIN
        )
        # Tile IR supports the same GPUs as PTX for its arch.
        self.ptx = frozenset(image.arch for image in self.images if image.kind.is_jit_compiled)
        self._kernel_sets = {image.kernels for image in self.images if image.kernels is not None}

    @property
    def may_have_kernels(self) -> bool:
        """Whether the fatbin has kernels. An image with unreadable names is assumed
        to have some.
        """
        if not self._kernel_sets:
            return bool(self.images)
        return self.has_unread_cubins or any(
            is_real_kernel(name) for names in self._kernel_sets for name in names
        )

    @property
    def has_unread_cubins(self) -> bool:
        return any(image.kernels is None and image.kind is ImageKind.CUBIN for image in self.images)

    @property
    def has_kernel_names(self) -> bool:
        return bool(self._kernel_sets) and not self.has_unread_cubins

    @property
    def has_inconsistent_kernels(self) -> bool:
        """Whether the fatbin's images contain different sets of kernels."""
        return len(self._kernel_sets) > 1

    @cached_property
    def kernels(self) -> frozenset[str]:
        """The launchable kernels: those that host code registers or may register."""
        names = frozenset(filter(is_real_kernel, frozenset().union(*self._kernel_sets)))
        # If host code registers none of them, it must launch them by other means.
        return (self.container.unregistered and names - self.container.unregistered) or names

    @cached_property
    def is_tagged(self) -> bool:
        return has_arch_in_name(self.kernels)

    @cached_property
    def is_named_for_its_arch(self) -> bool:
        return self.is_tagged and has_arch_in_name(self.kernels, self.cubins | self.ptx)

    @property
    def is_narrow(self) -> bool:
        return len({arch.major for arch in self.cubins or self.ptx}) <= 2

    @property
    def is_chip_specific(self) -> bool:
        return all(image.arch.suffix for image in self.images)

    @property
    def has_chip_specific_cubin(self) -> bool:
        return any(arch.suffix for arch in self.cubins)

    @property
    def lowest_arch(self) -> Arch:
        return min(self.cubins | self.ptx).base_arch

    @property
    def source_name(self) -> str | None:
        """The object or source file that the fatbin was compiled from, if recorded."""
        source = self.container.source or ""
        return self.container.object_name or (source if 0 < len(source) < 120 else None)

    def get_images(self, kind: ImageKind, arch: Arch) -> tuple[Image, ...]:
        """Return the images of `kind` for `arch`. ImageKind.PTX includes Tile IR."""
        is_jit = kind.is_jit_compiled
        return tuple(
            image
            for image in self.images
            if image.kind.is_jit_compiled == is_jit and image.arch == arch
        )

    def get_selected_image(self, gpu: Arch) -> Image | None:
        """Return the image that the driver loads on `gpu`, or None if no image runs there."""
        coverage, arch = select_image(self.cubins, self.ptx, gpu)
        kind = ImageKind.PTX if coverage is Coverage.JIT else ImageKind.CUBIN
        return self.get_images(kind, arch)[0] if arch else None

    def get_comparable_images(self, selected_image: Image) -> list[Image]:
        """Return the images whose kernels `selected_image` is expected to contain.

        ptxas and the device link remove dead code, so a cubin supersedes the PTX of its own arch.
        """
        return [
            image
            for image in self.images
            if image.kind is selected_image.kind
            or image.kind is ImageKind.CUBIN
            or image.arch not in self.cubins
        ]


def get_kernel_fatbins(binary: Binary) -> tuple[LoadableFatbin, ...]:
    """Return the fatbins to check: those with kernels. Link stubs and host-only files have none."""
    fatbins = [
        fatbin for fatbin in map(LoadableFatbin, add_relocatable_ptx(binary)) if fatbin.images
    ]
    kernel_fatbins = tuple(fatbin for fatbin in fatbins if fatbin.may_have_kernels)
    # A static library of device functions has no kernels, but needs every arch for linking.
    return kernel_fatbins or tuple(
        entry for entry in fatbins if entry.container.section == RELOCATABLE_SECTION
    )


def collect_kernels(fatbins: Iterable[LoadableFatbin]) -> frozenset[str]:
    return frozenset().union(*(fatbin.kernels for fatbin in fatbins))


_MIN_DISPATCH_ARCH_LISTS = 3


class ExemptionReason(StrEnum):
    CHIP_SPECIFIC = "built for one chip or family alone"
    NAMED = "named for an arch"
    DISPATCH = "in a library that dispatches by arch"
    VARIANT = "in a variant that is not loaded on these GPUs"


@dataclass(frozen=True)
class ArchProfile:
    """The arch lists that a library was compiled with, inferred from its fatbins."""

    baseline: frozenset[Arch]  # the most common cubin arch list
    dispatches: bool
    # For an NVIDIA library, the oldest arch that its general-purpose code supports.
    vendor_min_arch: Arch | None = None

    @property
    def base_archs(self) -> tuple[Arch, ...]:
        return tuple(sorted({arch.base_arch for arch in self.baseline}))

    def get_exemption(self, fatbin: LoadableFatbin) -> ExemptionReason | None:
        """Return why `fatbin` may omit a GPU that the library's other fatbins support, or None."""
        if fatbin.is_chip_specific:
            return ExemptionReason.CHIP_SPECIFIC
        # NVIDIA compiles a file for fewer archs only if other files cover the rest.
        if self.vendor_min_arch and (
            fatbin.lowest_arch > self.vendor_min_arch or fatbin.cubins < self.baseline
        ):
            return ExemptionReason.DISPATCH
        if self.dispatches and fatbin.is_tagged:
            return ExemptionReason.DISPATCH
        if self.dispatches and (fatbin.is_narrow or fatbin.has_chip_specific_cubin):
            # If NVIDIA's code is linked into a project, the baseline is the project's list.
            is_baseline = self.vendor_min_arch is None and fatbin.cubins == self.baseline
            return None if is_baseline else ExemptionReason.DISPATCH
        # A fatbin with the baseline arch list is not specialized, whatever its kernel names.
        if fatbin.is_narrow and _misses_baseline_arch(fatbin.cubins, self.baseline):
            is_named = fatbin.is_tagged if self.vendor_min_arch else fatbin.is_named_for_its_arch
            return ExemptionReason.NAMED if is_named else None
        return None


def infer_arch_profile(
    fatbins: Sequence[LoadableFatbin], *, is_nvidia: bool = False
) -> ArchProfile:
    cubin_fatbins = [fatbin for fatbin in fatbins if fatbin.cubins]
    arch_lists = {fatbin.cubins for fatbin in cubin_fatbins}
    if len(arch_lists) <= 1:
        return ArchProfile(next(iter(arch_lists), frozenset()), dispatches=False)
    counts = Counter(fatbin.cubins for fatbin in cubin_fatbins if not fatbin.is_tagged)
    counts = counts or Counter(fatbin.cubins for fatbin in cubin_fatbins)
    baseline = max(counts, key=lambda archs: (counts[archs], len(archs), sorted(archs)[::-1]))
    narrow_lists = {fatbin.cubins for fatbin in cubin_fatbins if fatbin.is_narrow}
    incomplete_count = sum(_misses_baseline_arch(archs, baseline) for archs in narrow_lists)
    dispatches = incomplete_count >= _MIN_DISPATCH_ARCH_LISTS
    return ArchProfile(
        baseline, dispatches, _get_min_general_arch(cubin_fatbins) if is_nvidia else None
    )


def _get_min_general_arch(fatbins: Sequence[LoadableFatbin]) -> Arch:
    return min(
        fatbin.lowest_arch
        for fatbin in [entry for entry in fatbins if not entry.is_narrow] or fatbins
    )


def _misses_baseline_arch(cubins: frozenset[Arch], baseline: frozenset[Arch]) -> bool:
    return not baseline <= cubins and any(
        select_cubin(cubins, arch.base_arch) is None for arch in baseline
    )


_MIN_KERNELS_PER_PROBE = 100
_VENDOR_KERNEL = re.compile(r"(maxwell|volta|turing|ampere)_\w*(gemm|cudnn)")
# The Tensor Memory Accelerator and warpgroup MMA exist from sm_90 on.
_HOPPER_FEATURE = re.compile(r"(?<![a-zA-Z])(tma|wgmma)(?![a-z])|(Tma|TMA|Wgmma)(?![a-z])")
_HOPPER = Arch(90)


@dataclass(frozen=True, kw_only=True)
class GpuCoverage:
    gpu: Arch
    coverage: Coverage
    # `fatbins` excludes exempt fatbins.
    fatbins: Mapping[Coverage, tuple[LoadableFatbin, ...]] = field(default_factory=dict)
    exempt_fatbins: Mapping[ExemptionReason, tuple[LoadableFatbin, ...]] = field(
        default_factory=dict
    )
    # Kernels missing from the selected image, although another image of its fatbin has them.
    lost_kernels: frozenset[str] = frozenset()
    newer_kernels: frozenset[str] = frozenset()  # only images for newer GPUs have them
    exempt_kernels: frozenset[str] = frozenset()  # written specifically for other GPUs
    minimum_drivers: frozenset[MinimumDriver] = frozenset()
    is_disputed: bool = False  # sources disagree on whether these cubins run on `gpu`

    def get_fatbins(self, coverage: Coverage) -> tuple[LoadableFatbin, ...]:
        return self.fatbins.get(coverage, ())

    @property
    def missing_kernels(self) -> frozenset[str]:
        return collect_kernels(self.get_fatbins(Coverage.NONE)) | self.lost_kernels

    @property
    def min_driver(self) -> Version | None:
        """The minimum driver for the images and the GPU. A runtime library may need a newer one."""
        minimum = get_highest_minimum(self.minimum_drivers)
        drivers = (minimum.driver if minimum else None, get_min_driver_for_gpu(self.gpu))
        return max(filter(None, drivers), default=None) if self.fatbins else None


class BinaryCode:
    """The device code of one binary. With `exact`, as under a build plan, no fatbin is exempt."""

    def __init__(self, binary: Binary, *, exact: bool = False) -> None:
        self.binary = binary
        self.is_nvidia = find_component(binary.name) is not None
        self.exact = exact and not self.is_nvidia  # plans exclude bundled libraries
        self.fatbins = get_kernel_fatbins(binary)
        self._by_gpu: dict[Arch, GpuCoverage] = {}

    @cached_property
    def arch_profile(self) -> ArchProfile:
        return infer_arch_profile(self.fatbins, is_nvidia=self.is_nvidia)

    @cached_property
    def kernels(self) -> frozenset[str]:
        return collect_kernels(self.fatbins)

    @cached_property
    def cubins(self) -> frozenset[Arch]:
        """The cubin archs across all fatbins. This union overstates the binary's coverage."""
        return frozenset().union(*(fatbin.cubins for fatbin in self.fatbins))

    @property
    def toolkit(self) -> Version | None:
        """The newest CUDA release that compiled any of the images."""
        images = (image for _, fatbins in self._fatbin_groups for image in fatbins[0].images)
        return max(filter(None, map(get_image_toolkit, images)), default=None)

    @cached_property
    def general_fatbins(self) -> tuple[LoadableFatbin, ...]:
        """The fatbins that are not exempt, and so are required on every GPU."""
        required_fatbins = [
            fatbin
            for exemption, fatbins in self._fatbin_groups
            if not exemption
            for fatbin in fatbins
        ]
        return tuple(required_fatbins) or self.fatbins

    def get_coverage(self, gpu: Arch) -> GpuCoverage:
        if gpu not in self._by_gpu:
            result = self._compute_coverage(gpu.base_arch)
            disputed_archs = [arch for arch in self.cubins if cubin_is_disputed_on(arch, gpu)]
            if disputed_archs and not (result.coverage.is_runnable or self.exact):
                nearest_result = self._compute_coverage(max(disputed_archs))
                coverage = get_weakest_coverage([nearest_result.coverage, Coverage.COMPATIBLE])
                result = replace(nearest_result, gpu=gpu, coverage=coverage, is_disputed=True)
            self._by_gpu[gpu] = result
        return self._by_gpu[gpu]

    @cached_property
    def _fatbin_groups(self) -> list[tuple[ExemptionReason | None, list[LoadableFatbin]]]:
        """Fatbins grouped by exemption and image properties, reducing thousands to a few dozen."""
        groups: dict[tuple[ExemptionReason | None, object], list[LoadableFatbin]] = defaultdict(
            list
        )
        for fatbin in self.fatbins:
            signature = tuple(
                (
                    image.kind,
                    image.arch,
                    image.compression,
                    image.ptx_isa,
                    image.toolkit,
                    image.concatenated,
                )
                for image in fatbin.images
            )
            groups[
                None if self.exact else self.arch_profile.get_exemption(fatbin), signature
            ].append(fatbin)
        return [(exemption, fatbins) for (exemption, _), fatbins in groups.items()]

    @cached_property
    def _inconsistent_fatbins(self) -> frozenset[LoadableFatbin]:
        return frozenset(fatbin for fatbin in self.fatbins if fatbin.has_inconsistent_kernels)

    def _compute_coverage(self, gpu: Arch) -> GpuCoverage:
        selections = [
            (exemption, fatbins, *select_image(fatbins[0].cubins, fatbins[0].ptx, gpu))
            for exemption, fatbins in self._fatbin_groups
        ]
        best_coverage = max(
            (entry[2] for entry in selections), key=lambda level: level.rank, default=Coverage.NONE
        )
        if best_coverage is Coverage.NONE:
            return GpuCoverage(
                gpu=gpu,
                coverage=best_coverage,
                fatbins={best_coverage: self.fatbins} if self.fatbins else {},
            )
        if self._has_only_probe_kernels(
            gpu,
            (fatbin for _, group, level, _ in selections if level.is_runnable for fatbin in group),
        ):
            selections = [(None, *entry[1:]) for entry in selections]
        fatbins_by_coverage: dict[Coverage, list[LoadableFatbin]] = defaultdict(list)
        fatbins_by_exemption: dict[ExemptionReason, list[LoadableFatbin]] = defaultdict(list)
        minimums: set[MinimumDriver] = set()
        lost_kernels: set[str] = set()
        newer_kernels: set[str] = set()
        exempt_kernels: set[str] = set()
        for exemption, fatbins, coverage, arch in selections:
            # An exempt fatbin never lowers the coverage that another fatbin provides.
            if not exemption or coverage is best_coverage:
                fatbins_by_coverage[coverage] += fatbins
            elif coverage is not Coverage.COMPATIBLE:
                fatbins_by_exemption[exemption] += fatbins
                continue
            if arch is None:
                continue
            kind = ImageKind.PTX if coverage is Coverage.JIT else ImageKind.CUBIN
            for image in fatbins[0].get_images(kind, arch):
                minimums.update(iter_image_minimums(image, fatbins[0].images, gpu))
            for fatbin in self._inconsistent_fatbins.intersection(fatbins):
                lost_names, newer_names, exempt_names = self._classify_missing_kernels(
                    fatbin, fatbin.get_images(kind, arch), gpu
                )
                lost_kernels |= lost_names
                newer_kernels |= newer_names
                exempt_kernels |= exempt_names
                if exempt_names:
                    fatbins_by_exemption[ExemptionReason.NAMED].append(fatbin)
        return GpuCoverage(
            gpu=gpu,
            coverage=Coverage.PARTIAL
            if lost_kernels or Coverage.NONE in fatbins_by_coverage
            else get_weakest_coverage(fatbins_by_coverage),
            fatbins={coverage: tuple(fatbins) for coverage, fatbins in fatbins_by_coverage.items()},
            exempt_fatbins={
                reason: tuple(fatbins) for reason, fatbins in fatbins_by_exemption.items()
            },
            lost_kernels=frozenset(lost_kernels),
            newer_kernels=frozenset(newer_kernels),
            exempt_kernels=frozenset(exempt_kernels),
            minimum_drivers=frozenset(minimums),
        )

    def _has_only_probe_kernels(
        self, gpu: Arch, runnable_fatbins: Iterable[LoadableFatbin]
    ) -> bool:
        """Return whether `gpu` is older than every cubin and can run at most 1% of the kernels.

        A library that has dropped a GPU may keep one kernel in old PTX to detect the device.
        """
        if not self.cubins or gpu >= min(self.cubins).base_arch:
            return False
        return len(collect_kernels(runnable_fatbins)) * _MIN_KERNELS_PER_PROBE <= len(self.kernels)

    def _classify_missing_kernels(
        self, fatbin: LoadableFatbin, selected_images: tuple[Image, ...], gpu: Arch
    ) -> tuple[set[str], set[str], set[str]]:
        """Classify the kernels of `fatbin` that are missing from `selected_images`.

        Return three sets: lost kernels, kernels only for newer GPUs, and arch-specific kernels.
        """
        if any(image.kernels is None for image in selected_images):
            return set(), set(), set()
        missing_names = set(fatbin.kernels).difference(
            *(image.kernels or () for image in selected_images)
        )
        if self.exact:
            return missing_names, set(), set()
        lost_names: set[str] = set()
        newer_names: set[str] = set()
        specific_names: set[str] = set()
        for image in fatbin.get_comparable_images(selected_images[0]):
            general_names = lost_names if image.arch.number <= gpu.number else newer_names
            (specific_names if image.arch.suffix else general_names).update(
                filter(is_real_kernel, missing_names.intersection(image.kernels or ()))
            )
        arch_tagged_names = {
            name for name in lost_names | newer_names if self.is_arch_specific(name, fatbin)
        }
        return (
            lost_names - arch_tagged_names,
            newer_names - lost_names - arch_tagged_names,
            arch_tagged_names | (specific_names - lost_names - newer_names),
        )

    def is_arch_specific(self, kernel: str, fatbin: LoadableFatbin) -> bool:
        """Return whether the name `kernel` shows that it is written for some GPUs only."""
        if "cutlass" in kernel:
            return True
        body_archs = [
            image.arch
            for image in fatbin.images
            if kernel in (image.kernels or ()) and kernel not in image.hollow_kernels
        ]
        if body_archs and min(body_archs).base_arch >= _HOPPER and _HOPPER_FEATURE.search(kernel):
            return True
        is_dispatching = self.is_nvidia or self.arch_profile.dispatches
        return has_arch_in_name([kernel], ALL_ARCHS if is_dispatching else body_archs)

    def may_be_vendor_code(self, fatbin: LoadableFatbin) -> bool:
        """Return whether `fatbin` may be NVIDIA's, whose host code selects kernels by arch.

        Statically linked cuBLAS or cuDNN adds run-time dispatch and its own arch lists.
        """
        if self.is_nvidia:
            return True
        if self.exact or not self.arch_profile.dispatches:
            return False
        if fatbin.cubins == self.arch_profile.baseline:
            return self._has_vendor_kernels  # nvprune reduces NVIDIA's list to the project's
        return fatbin.is_narrow or fatbin.cubins in self._tagged_arch_lists

    @cached_property
    def _has_vendor_kernels(self) -> bool:
        """Whether cuBLAS or cuDNN is linked in, and shares the library's usual arch list."""
        is_shared = self.arch_profile.baseline in self._tagged_arch_lists
        return is_shared and any(map(_VENDOR_KERNEL.match, self.kernels))

    @cached_property
    def _tagged_arch_lists(self) -> frozenset[frozenset[Arch]]:
        return frozenset(fatbin.cubins for fatbin in self.fatbins if fatbin.is_tagged)

    def has_working_kernel(self, gpu: Arch) -> bool:
        """Return whether an image that `gpu` loads has, or may have, a kernel with a body."""
        return any(
            image.kernels is None
            or not fatbin.kernels.isdisjoint(image.kernels - image.hollow_kernels)
            for fatbin in self.fatbins
            if (image := fatbin.get_selected_image(gpu))
        )
