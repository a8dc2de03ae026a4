"""Infers the build targets of an externally built artifact from its binaries and metadata."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cudagate.analysis.coverage import BinaryCode
from cudagate.analysis.roles import get_variant_cuda, group_variants
from cudagate.cuda.arch import Arch
from cudagate.cuda.libraries import find_cuda_releases, is_driver_library, to_linux_soname
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import Platform, get_package_platforms, get_supported_pythons
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import (
    PackageFormat,
    PackageLabel,
    get_package_label,
    get_variant_text,
)
from cudagate.packages.providers import find_component, is_kernel_compiler
from cudagate.packages.requirements import Requirement, filter_allowed_releases, get_requirements
from cudagate.util.text import format_list

FREE_THREADED = "free-threaded Python"
_VARIANT_IN_NAME = re.compile(r"(-((cuda|cu)-?[0-9]{0,3}x?|cudnn[0-9]+|cpu|gpu))+$")
_OTHER_VENDOR = re.compile(r"(?<![a-z])(rocm|xpu)")
# Alternative names of an axis in labels and requirements.
_AXIS_ALIASES = {"torch": ("pytorch", "pt"), "pytorch": ("torch", "pt")}


def normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def strip_variant_suffix(name: str) -> str:
    """Return `name` normalized and without a variant suffix: `cupy` for cupy_cuda12x."""
    return _VARIANT_IN_NAME.sub("", normalize_name(name))


def get_common_ptx(codes: Sequence[BinaryCode]) -> tuple[Arch, ...]:
    """Return the PTX archs common to all non-exempt fatbins of `codes`."""
    ptx_sets = [fatbin.ptx for code in codes for fatbin in code.general_fatbins]
    return tuple(sorted(frozenset.intersection(*ptx_sets))) if ptx_sets else ()


@dataclass(frozen=True)
class BuildTargets:
    inventory: Inventory

    @property
    def format(self) -> PackageFormat:
        return PackageFormat.WHEEL if self.inventory.wheel else PackageFormat.CONDA

    @cached_property
    def label(self) -> PackageLabel:
        return get_package_label(self.inventory)

    @cached_property
    def platforms(self) -> tuple[Platform, ...]:
        return get_package_platforms(self.inventory)

    @cached_property
    def pythons(self) -> tuple[Version, ...]:
        return get_supported_pythons(self.inventory)

    @cached_property
    def free_threaded_pythons(self) -> tuple[Version, ...]:
        return get_supported_pythons(self.inventory, free_threaded=True)

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return tuple(
            requirement
            for requirement in get_requirements(self.inventory)
            if not requirement.parent_extra
        )

    @cached_property
    def device_code(self) -> tuple[BinaryCode, ...]:
        """The project's binaries with kernels or, if there are none, the bundled NVIDIA ones."""
        codes = [code for code in map(BinaryCode, self.inventory.binaries) if code.fatbins]
        return tuple([code for code in codes if not code.is_nvidia] or codes)

    @cached_property
    def cuda_by_library(self) -> dict[str, Version]:
        """The CUDA version of each library that is shipped in several CUDA variants, by path."""
        variants = group_variants(binary for binary in self.inventory.binaries if binary.link_info)
        versions = {
            binary.path: cuda
            for binary in self.inventory.binaries
            if binary.path in variants and (cuda := get_variant_cuda(binary))
        }
        return versions if len(set(versions.values())) > 1 else {}

    def get_code_for_cuda(self, cuda: Version) -> list[BinaryCode]:
        """Return the binaries with kernels that are loaded with `cuda`."""
        versions = self.cuda_by_library
        return [
            code
            for code in self.device_code
            if cuda.starts_with(versions.get(code.binary.path, cuda))
        ]

    @cached_property
    def is_cpu_only(self) -> bool:
        """Whether the artifact needs no CUDA. Its label takes precedence over its binaries."""
        if self.label.is_cuda or self.label.is_without_cuda:
            return self.label.is_without_cuda
        if not self.inventory.binaries:
            return not any(map(is_kernel_compiler, self.requirements))
        link_infos = (binary.host for binary in self.inventory.binaries if binary.host)
        names = [
            *self._iter_linked_names(),
            *(name for info in link_infos for name in info.opened_names),
        ]
        uses_cuda = any(find_component(name) or is_driver_library(name) for name in names)
        return not (uses_cuda or self.inventory.device_binaries)

    @cached_property
    def cuda_versions(self) -> tuple[Version, ...]:
        """The CUDA releases or major versions that the artifact targets. Empty if unknown."""
        if self.cuda_by_library:
            return tuple(sorted(set(self.cuda_by_library.values())))
        label_cuda = self.label.cuda
        hints = [
            label_cuda,
            *self._get_toolkit_versions(),
            self._get_declared_cuda(),
            self._infer_linked_cuda(),
        ]
        consistent_hints = [
            hint for hint in hints if hint and (not label_cuda or hint.starts_with(label_cuda))
        ]
        return tuple(
            [hint for hint in consistent_hints if len(hint.parts) > 1] or consistent_hints
        )[:1]

    def get_axis_values(self, axis: str, values: Sequence[str]) -> list[str]:
        """Return the supported `values` of a custom `axis`: by label, else by requirements."""
        text = f"{self.inventory.name} {get_variant_text(self.inventory)}".lower()
        names = (axis, *_AXIS_ALIASES.get(axis, ()))
        prefix = rf"(?<![a-z])(?:{'|'.join(names)})[_.-]?"
        if label_values := [value for value in values if _is_in_label(value, prefix, text)]:
            return label_values
        if re.search(rf"{prefix}[0-9]", get_variant_text(self.inventory).lower()):
            return []
        ranges = [requirement for requirement in self.requirements if requirement.name in names]
        return [value for value in values if _is_in_range(value, ranges)]

    @property
    def out_of_scope_target(self) -> str:
        """A description of the artifact's target if a matrix needs no cell for it, else ""."""
        inventory = self.inventory
        if not inventory.name:
            return ""
        if not self.platforms:
            tags = inventory.wheel.tags if inventory.wheel else ()
            subdirs = [inventory.conda.subdir] if inventory.conda else []
            return format_list(dict.fromkeys([*subdirs, *(tag.rpartition("-")[2] for tag in tags)]))
        if _OTHER_VENDOR.search(get_variant_text(inventory).lower()):
            return "another vendor's GPUs"
        if self.pythons:
            return ""
        return FREE_THREADED if self.free_threaded_pythons else "no CPython"

    def __str__(self) -> str:
        cuda = (
            f"CUDA {format_list(self.cuda_versions)}" if self.cuda_versions else "an unknown CUDA"
        )
        oldest_python, newest_python = (
            (self.pythons or ("none",))[0],
            (self.pythons or ("none",))[-1],
        )
        python = f"Python {oldest_python}" + (
            "" if oldest_python == newest_python else " and later"
        )
        target_descriptions = [
            "the CPU only" if self.is_cpu_only else cuda,
            python,
            *self.platforms,
        ]
        package = f"{self.inventory.name} {self.inventory.version}"
        return f"a {self.format} package of {package} for {', '.join(target_descriptions)}"

    def _get_toolkit_versions(self) -> list[Version]:
        """Return the toolkit releases that compiled the kernels, by descending fatbin count."""
        fatbin_counts = Counter[Version]()
        for code in self.device_code:
            if code.toolkit and not code.is_nvidia:
                fatbin_counts[code.toolkit.release] += len(code.fatbins)
        return [cuda for cuda, _ in fatbin_counts.most_common()]

    def _get_declared_cuda(self) -> Version | None:
        ranges = [
            entry for entry in self.requirements if entry.name in ("cuda-version", "cudatoolkit")
        ]
        releases = filter_allowed_releases((toolkit.version for toolkit in TOOLKITS), ranges)
        return releases[0] if len({release.major for release in releases}) == 1 else None

    def _infer_linked_cuda(self) -> Version | None:
        candidates = [
            set(releases_of_name)
            for name in self._iter_linked_names()
            if (releases_of_name := find_cuda_releases(name))
        ]
        releases = set.intersection(*candidates) if candidates else set()
        if len(releases) == 1:
            return releases.pop()
        majors = {release.major for release in releases}
        return Version.from_parts(*majors) if len(majors) == 1 else None

    def _iter_linked_names(self) -> Iterator[str]:
        for binary in self.inventory.binaries:
            yield from map(to_linux_soname, binary.link_info.needed if binary.link_info else ())


def _is_in_label(value: str, prefix: str, text: str) -> bool:
    """Return whether `text` contains `value`. A number must follow `prefix`: torch2.8 or pt28."""
    alternatives = "|".join(map(re.escape, {value.lower(), value.lower().replace(".", "")}))
    if value[0].isdigit():
        return bool(re.search(rf"{prefix}(?:{alternatives})(?![0-9])", text))
    return bool(re.search(rf"(?:{prefix}|(?<![a-z]))(?:{alternatives})(?![a-z])", text))


def _is_in_range(value: str, ranges: Sequence[Requirement]) -> bool:
    try:
        return bool(filter_allowed_releases([Version.parse(value)], ranges))
    except ValueError:  # not a version, so no range applies
        return True
