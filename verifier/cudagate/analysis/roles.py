"""The role of a binary in its package: required, optional or one of several variants."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache, cached_property

from cudagate.analysis.dynamic_linking import (
    Link,
    LinkGraph,
    LoadClosure,
    is_program,
    is_python_module,
)
from cudagate.analysis.environment import Environment, Package
from cudagate.analysis.file_tree import is_in_site_packages, is_loadable
from cudagate.analysis.installed.records import UnconditionalImports, find_unconditional_imports
from cudagate.binary.records import Binary
from cudagate.cuda.libraries import is_driver_library, is_system_library
from cudagate.cuda.version import Version
from cudagate.packages.metadata import parse_cuda_label
from cudagate.packages.providers import CUDART, NVRTC, find_component, find_provider, is_on_demand

_OTHER_VENDOR = r"(?:rocm|hip|xpu|sycl|musa|npu)[0-9]*"
_CUDA = r"(?:cuda|cu)[_-]?[0-9]{2,3}x?(?:_nocublaslt)?"
_ARCH = r"sm_?[0-9]{2,3}[af]?"
_TOKEN = re.compile(
    rf"(?<![a-z0-9])(?:(?P<maker>{_OTHER_VENDOR})|(?P<cuda>{_CUDA})|cuda|(?P<arch>{_ARCH})"
    r"|(?P<ffmpeg>ffmpeg)[0-9])(?![a-z0-9])"
)


def group_variants(binaries: Iterable[Binary]) -> dict[str, tuple[Binary, ...]]:
    """Map each variant's path to its group: binaries that differ only by a variant token.

    A token names a CUDA release, an arch, a GPU vendor or an FFmpeg version.
    """
    by_pattern = defaultdict(list)
    for binary in binaries:
        if _find_tokens(binary):
            by_pattern[
                _TOKEN.sub(_mask_token, _get_relative_path(binary)).partition(".so")[0]
            ].append(binary)
    # libops.so.1 and libops.so.1.2 are copies of one library, not variants.
    groups = (
        tuple(group) for group in by_pattern.values() if len(set(map(_find_tokens, group))) > 1
    )
    return {binary.path: group for group in groups for binary in group}


def is_for_other_vendor(binary: Binary) -> bool:
    return any(match["maker"] for match in _TOKEN.finditer(_get_relative_path(binary)))


def is_for_one_arch(binary: Binary) -> bool:
    return any(match["arch"] for match in _TOKEN.finditer(_get_relative_path(binary)))


def get_variant_cuda(binary: Binary) -> Version | None:
    return next(filter(None, map(parse_cuda_label, reversed(_find_tokens(binary)))), None)


def _find_tokens(binary: Binary) -> tuple[str, ...]:
    return tuple(
        match[0]
        for match in _TOKEN.finditer(_get_relative_path(binary))
        if _is_variant_token(match)
    )


def _mask_token(match: re.Match[str]) -> str:
    return (match["ffmpeg"] or "*") if _is_variant_token(match) else match[0]


def _is_variant_token(match: re.Match[str]) -> bool:
    """Reject a number that is not a CUDA release, such as the block size in ops_cuda_256."""
    return not match["cuda"] or parse_cuda_label(match["cuda"]) is not None


def _get_relative_path(binary: Binary) -> str:
    return binary.path.rpartition("-packages/")[2].lower()


class Role(StrEnum):
    NEEDED = "needed"  # the package fails without it
    VARIANT = "variant"  # required if it is the variant that is loaded
    OPTIONAL = "optional"  # the rest of the package works without it


class RoleClassifier:
    def __init__(self, environment: Environment, graph: LinkGraph) -> None:
        self._environment, self._graph = environment, graph
        self.get_variants = cache(self._find_variants)
        self.get_required_binaries = cache(self._find_required_binaries)
        self.get_unconditional_imports = cache(self._find_unconditional_imports)
        self._get_entry_points = cache(self._find_entry_points)

    def get_role(self, binary: Binary, package: Package) -> Role:
        if binary.path in self.get_variants(package):
            return Role.VARIANT
        return Role.NEEDED if self.is_required(binary, package) else Role.OPTIONAL

    def is_required(self, binary: Binary, package: Package) -> bool:
        """Return whether `package` or another package requires `binary` or one of its variants."""
        if binary.path not in self._environment.owner_by_path and not (
            self._environment.installation and is_loadable(binary)
        ):
            return True  # unknown for Windows DLLs, object files and standalone cubins
        paths = {variant.path for variant in self.get_variants(package).get(binary.path, (binary,))}
        return not paths.isdisjoint(self.get_required_binaries(package)) or not paths.isdisjoint(
            self._cross_package_libraries
        )

    def is_inferred_entry_point(self, binary: Binary, package: Package) -> bool:
        """Return whether `binary` is an entry point but neither a Python module nor a program."""
        is_entry = any(closure.root is binary for closure in self._get_entry_points(package))
        return is_entry and not (is_python_module(binary) or is_program(binary))

    def _find_variants(self, package: Package) -> dict[str, tuple[Binary, ...]]:
        return group_variants(binary for binary in package.inventory.binaries if binary.link_info)

    def _find_required_binaries(self, package: Package) -> dict[str, Binary]:
        """Return the binaries that `package` requires from any package, by path."""
        return {
            path: binary
            for closure in self._get_entry_points(package)
            for path, binary in closure.binaries.items()
        }

    @cached_property
    def _cross_package_libraries(self) -> set[str]:
        """The paths of the libraries that one package requires from another."""
        owner_by_path = self._environment.owner_by_path
        dependents = (package for package in self._environment.packages if not package.is_nvidia)
        return {
            path
            for dependent in dependents
            for path in self.get_required_binaries(dependent)
            if owner_by_path.get(path) is not dependent
        }

    def _find_entry_points(self, package: Package) -> list[LoadClosure]:
        variants = self.get_variants(package)
        closures = [
            closure
            for closure in self._graph.get_closures(package)
            if not (closure.root.path in variants and is_for_other_vendor(closure.root))
        ]
        entry_points = [
            closure
            for closure in closures
            if is_python_module(closure.root) or _is_cuda_program(closure.root)
        ]
        if not any(_count_package_kernels(closure, package) for closure in entry_points):
            entry_points += self._find_main_libraries(
                package,
                [closure for closure in closures if closure not in entry_points],
                entry_points,
            )
        else:  # a framework opens an extension that has no init function by its path
            extensions = (
                closure
                for closure in closures
                if closure not in entry_points and self._is_extension(closure.root)
            )
            entry_points += [
                closure for closure in extensions if _count_package_kernels(closure, package)
            ]
        return [
            closure
            for closure in entry_points
            if not self._is_missing_optional_library(closure, entry_points, package)
        ]

    def _find_main_libraries(
        self, package: Package, closures: Sequence[LoadClosure], modules: Sequence[LoadClosure]
    ) -> list[LoadClosure]:
        """Infer the libraries that ctypes or a framework opens if no module loads kernels."""
        closures = [
            closure
            for closure in closures
            if not (is_program(closure.root) or self._is_plugin(closure, package))
        ]
        if package.is_nvidia:
            if any(
                binary.path in self._cross_package_libraries for binary in package.loadable_binaries
            ):
                return []
            closures = [
                closure
                for closure in closures
                if (component := find_component(closure.root.name)) and not component.on_demand
            ]
            preferred_closures = [closure for closure in closures if closure.root.cudnn]
        else:
            # A library in a conda environment's lib/ is intended for other packages to link.
            preferred_closures = [
                closure
                for closure in closures
                if self._is_extension(closure.root) or posixpath.dirname(closure.root.path) == "lib"
            ]
        closures = [
            core_closure
            for closure in closures
            for core_closure in self._get_core_libraries(closure, package)
        ]
        kernel_counts = {closure: _count_package_kernels(closure, package) for closure in closures}
        if max_count := max(kernel_counts.values(), default=0):
            return [
                closure
                for closure in closures
                if closure in preferred_closures or kernel_counts[closure] == max_count
            ]
        if any(closure.uses_cuda for closure in modules):
            return []
        cuda_closures = [
            closure for closure in closures if any(map(_is_core_cuda_link, closure.links))
        ]
        return preferred_closures or cuda_closures or ([] if modules else list(closures))

    def _is_plugin(self, closure: LoadClosure, package: Package) -> bool:
        """Return whether `closure` relies on a library of the parent directory being loaded first.

        Such a library, as in lib/ucx/, is opened by the library that it cannot find itself.
        """
        directory = posixpath.dirname(self._environment.tree.get_path(closure.root))
        return not self._is_extension(closure.root) and any(
            owner is package and posixpath.dirname(path) == posixpath.dirname(directory)
            for link in closure.links
            if link.is_missing or link.is_uncertain
            for path, _, owner in self._environment.find_library_copies(link.soname)
        )

    def _get_core_libraries(self, closure: LoadClosure, package: Package) -> list[LoadClosure]:
        """Return the closures that represent `closure` as an entry point.

        If `closure` depends on an extra, return the directly linked libraries that load more than
        half of its kernels. Otherwise, or if there are none, return `closure` itself.
        """
        direct_links = [
            link for link in closure.links if link.dependent is closure.root and not link.is_dlopen
        ]
        providers = (find_provider(link.soname, package.requirements) for link in direct_links)
        if all(provider.is_required for provider in providers if provider):
            return [closure]
        kernel_count = _count_package_kernels(closure, package)
        linked_closures = (
            self._graph.load_standalone(link.library) for link in direct_links if link.library
        )
        return [
            core_closure
            for core_closure in linked_closures
            if 2 * _count_package_kernels(core_closure, package) > kernel_count
        ] or [closure]

    def _is_extension(self, binary: Binary) -> bool:
        """Return whether `binary` is named like a setuptools extension rather than a library."""
        is_in_site = is_in_site_packages(self._environment.tree.get_path(binary))
        return is_in_site and not binary.name.startswith("lib") and not is_program(binary)

    def _is_missing_optional_library(
        self, closure: LoadClosure, entry_points: Sequence[LoadClosure], package: Package
    ) -> bool:
        """Return whether `closure` links a missing optional library, such as cuTENSOR.

        Another CUDA entry point must work without that library, and the package must not import the
        root of `closure` unconditionally.
        """
        cuda_entries = [entry for entry in entry_points if entry is not closure and entry.uses_cuda]
        missing_sonames = [
            link.soname for link in closure.links if self._is_optional_library(link, package)
        ]
        if not any(
            all(link.soname != soname for link in entry.links)
            for soname in missing_sonames
            for entry in cuda_entries
        ):
            return False
        return (
            self._environment.tree.get_path(closure.root)
            not in self.get_unconditional_imports(package).files
        )

    def _is_optional_library(self, link: Link, package: Package) -> bool:
        if not link.is_missing or is_system_library(link.soname):
            return False
        related = (package, *self._environment.get_plugin_hosts(package))
        if any(
            owner in related for *_, owner in self._environment.find_library_copies(link.soname)
        ):
            return False
        provider = find_provider(link.soname, package.requirements)
        component = find_component(link.soname)
        if component and component.in_toolkit and not component.on_demand:
            # A wheel can leave a math library to an extra, and import its module on first use.
            is_extra = provider is not None and bool(provider.parent_extra)
            has_other_release = any(
                component.is_package(installed.name) for installed in self._environment.packages
            )
            return is_extra and component not in (CUDART, NVRTC) and not has_other_release
        return not provider.is_required if provider else package.inventory.conda is None

    def _find_unconditional_imports(self, package: Package) -> UnconditionalImports:
        installation = self._environment.installation
        if not (installation and package.record):
            return UnconditionalImports()
        return find_unconditional_imports(installation.disk, package.record, installation.sites)


def _is_cuda_program(binary: Binary) -> bool:
    return is_program(binary) and bool(binary.fatbins) and binary.path.startswith("bin/")


def _is_core_cuda_link(link: Link) -> bool:
    """Return whether `link` implies GPU computation. A link to a profiler library does not."""
    component = find_component(link.soname)
    is_core = not component.on_demand if component else is_driver_library(link.soname)
    return is_core and not link.is_dlopen and not is_on_demand(link.dependent.name)


def _count_package_kernels(closure: LoadClosure, package: Package) -> int:
    """Estimate the kernel count of `package` in `closure` from each fatbin's largest image."""
    binaries = (binary for binary in package.loadable_binaries if binary.path in closure.binaries)
    return sum(
        max(
            (len(image.kernels) if image.kernels is not None else 1 for image in fatbin.images),
            default=0,
        )
        for binary in binaries
        if package.is_nvidia or not find_component(binary.name)
        for fatbin in binary.fatbins
    )
