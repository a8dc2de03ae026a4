"""Determines the binaries and device code files that a package uses on each GPU."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import takewhile

from cudagate.analysis.coverage import BinaryCode
from cudagate.analysis.dynamic_linking import LinkGraph
from cudagate.analysis.environment import Environment, Package
from cudagate.analysis.roles import (
    RoleClassifier,
    get_variant_cuda,
    group_variants,
    is_for_one_arch,
    is_for_other_vendor,
)
from cudagate.analysis.target import Target
from cudagate.binary.records import Binary, BinaryFormat, Fatbin
from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.drivers import driver_meets_minimum, get_min_driver_for_toolkit
from cudagate.cuda.libraries import is_system_library
from cudagate.cuda.toolkits import find_first_toolkit, find_last_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.providers import CUDART, is_on_demand, is_optional_cudnn_engine

Family = Sequence[Binary]
_NO_VERSION = Version.from_parts(0)


class BinaryUsage:
    """Usage of the user-selected `binaries`. Variants are grouped only among `binaries`."""

    def __init__(
        self,
        environment: Environment,
        graph: LinkGraph,
        roles: RoleClassifier,
        package: Package,
        target: Target,
        binaries: Sequence[Binary],
        codes: Sequence[BinaryCode],
    ) -> None:
        self._environment, self._graph, self._roles = environment, graph, roles
        self._package, self._target = package, target
        self._codes = {code.binary.path: code for code in codes}
        self._binaries = {binary.path: binary for binary in binaries}
        self._get_best_variant = cache(self._find_best_variant)

    @cached_property
    def variant_groups(self) -> Mapping[str, Family]:
        """By path, the variants that the package selects among at run time.

        A variant that another binary links is always loaded, and is excluded.
        """
        variants = group_variants(binary for binary in self._binaries.values() if binary.link_info)
        links = self._graph.iter_links(self._package) if variants else ()
        linked_paths = {
            link.library.path
            for link in links
            if link.library and link.dependent.path not in variants
        }
        return {
            path: group
            for path, group in variants.items()
            if path not in linked_paths or is_for_one_arch(self._binaries[path])
        }

    def is_checked(self, path: str, gpu: Arch | None = None) -> bool:
        """Return whether errors in binary `path` are reported for `gpu` (None: any GPU)."""
        if not (group := self.variant_groups.get(path)):
            return True
        binary, target = self._binaries[path], self._target
        if is_for_other_vendor(binary):
            return all(map(is_for_other_vendor, group))
        if target.variants and (cuda := get_variant_cuda(binary)):
            declared_archs = dict(target.variants).get(cuda)
            if not declared_archs or (gpu and gpu not in declared_archs):
                return False
            if not is_for_one_arch(binary):
                return True
        if target.machine or (gpu and (target.any_variant or is_for_one_arch(binary))):
            return any(
                self._get_best_variant(path, arch) is binary
                for arch in ([gpu] if gpu else target.archs)
            )
        if gpu is None or not target.archs:
            return True
        return self._supports_gpu(binary, gpu) or not any(
            self._supports_gpu(variant, gpu) for variant in group
        )

    def affects_coverage(self, path: str, gpu: Arch) -> bool:
        """Return whether `path` determines the package's coverage and minimum driver on `gpu`."""
        has_multiple_variants = sum(gpu in archs for _, archs in self._target.variants) > 1
        if path in self.variant_groups and (has_multiple_variants or not self._target.archs):
            return self._get_best_variant(path, gpu) is self._binaries[path]
        return self.is_checked(path, gpu) and not self.is_optional(path, gpu)

    def is_optional(self, path: str, gpu: Arch | None = None) -> bool:
        """Return whether the package works without binary `path`.

        For a maintainer's target, only on-demand libraries are optional.
        """
        binary, code = self._binaries.get(path), self._codes.get(path)
        if binary is None:
            return False
        is_installer = self._target.machine is not None
        if gpu and is_on_demand(binary.name):
            names = (entry.binary.name for entry in self._codes.values())
            if code and self._fails_on_declared_gpu(code, gpu):
                return False
            return is_installer or not all(map(is_on_demand, names))
        if not is_installer:
            return False
        if not self._roles.is_required(binary, self._package):
            return True
        return bool(gpu and code and self._is_for_other_gpus(code, gpu))

    @cached_property
    def framework_cuda(self) -> tuple[Package, Version] | None:
        """The framework, with its CUDA version, that selects among CUDA-specific variants."""
        environment = self._environment
        for framework in (package for package in environment.packages if package.is_framework):
            runtimes = (
                package
                for package in environment.get_all_dependencies(framework)
                if CUDART.is_package(package.name)
            )
            for cuda in (
                framework.label.cuda,
                *(_parse_cuda_release(runtime.version) for runtime in runtimes),
            ):
                if cuda and len(cuda.parts) > 1:
                    return framework, cuda
        return None

    def select_variant(self, group: Family, cuda: Version) -> Binary | None:
        """Return the variant for `cuda`, else for the closest earlier release of the same major."""
        versioned_variants = [
            (version, -len(variant.name), variant.path)
            for variant in group
            if (version := get_variant_cuda(variant))
        ]
        compatible_variants = [
            entry
            for entry in versioned_variants
            if entry[0].major == cuda.major and entry[0] <= cuda
        ]
        return self._binaries[max(compatible_variants)[2]] if compatible_variants else None

    def _find_best_variant(self, path: str, gpu: Arch) -> Binary:
        group = self.variant_groups[path]
        if self.framework_cuda and (
            selected_variant := self.select_variant(group, self.framework_cuda[1])
        ):
            return selected_variant

        def rank_variant(binary: Binary) -> tuple[object, ...]:
            code = self._codes.get(binary.path)
            result = code.get_coverage(gpu) if code else None
            min_driver = result.min_driver if result else None
            is_installed = self._environment.installation is not None
            closures = self._graph.get_closures(self._package) if is_installed else ()
            links = (
                link
                for closure in closures
                for link in closure.links
                if closure.root is binary or link.dependent is binary
            )
            return (
                not is_for_other_vendor(binary),
                gpu in dict(self._target.variants).get(get_variant_cuda(binary) or _NO_VERSION, ()),
                not any(link.is_missing and not is_system_library(link.soname) for link in links),
                bool(
                    result
                    and result.coverage.is_runnable
                    and self._is_driver_sufficient(min_driver)
                ),
                self._supports_gpu(binary, gpu),
                result.coverage.rank if result else 0,
                # Without a target driver, prefer the variant with the lowest minimum driver.
                0 if self._target.driver or not min_driver else -min_driver.major,
                get_variant_cuda(binary) or _NO_VERSION,
                -len(binary.name),
            )

        return max(group, key=rank_variant)

    def _supports_gpu(self, binary: Binary, gpu: Arch) -> bool:
        """Return whether the CUDA release in the name of `binary` supports `gpu` and the driver."""
        if not (cuda := get_variant_cuda(binary)):
            return not is_for_other_vendor(binary)
        first_toolkit, last_toolkit = find_first_toolkit(gpu), find_last_toolkit(gpu)
        is_supported = (
            not first_toolkit
            or first_toolkit.version <= cuda
            or first_toolkit.version.starts_with(cuda)
        ) and (
            not last_toolkit
            or cuda.release <= last_toolkit.version
            or cuda.major == last_toolkit.version.major
        )
        return is_supported and self._is_driver_sufficient(get_min_driver_for_toolkit(cuda))

    def _is_driver_sufficient(self, min_driver: Version | None) -> bool:
        driver, min_driver = self._target.driver, self._package.to_platform_driver(min_driver)
        return not (driver and min_driver) or driver_meets_minimum(driver, min_driver)

    def _fails_on_declared_gpu(self, code: BinaryCode, gpu: Arch) -> bool:
        """Return whether the on-demand library `code` fails on a declared `gpu` that it targets.

        A library whose lowest arch is newer than `gpu`, such as cuSPARSELt, does not target `gpu`.
        """
        if not self._target.has_declared_gpus or gpu not in self._target.archs:
            return False
        if is_optional_cudnn_engine(code.binary.name) or all(
            fatbin.lowest_arch > gpu for fatbin in code.fatbins
        ):
            return False
        gpu_coverage = code.get_coverage(gpu)
        return not (
            gpu_coverage.coverage.is_runnable
            and self._is_driver_sufficient(gpu_coverage.min_driver)
        )

    def _is_for_other_gpus(self, code: BinaryCode, gpu: Arch) -> bool:
        """Return whether `code` targets only other GPUs and a required library runs on `gpu`."""
        if code.get_coverage(gpu).coverage is not Coverage.NONE:
            return False
        is_inferred = self._roles.is_inferred_entry_point(code.binary, self._package)
        return all(
            fatbin.is_chip_specific or (is_inferred and fatbin.lowest_arch > gpu)
            for fatbin in code.fatbins
        ) and any(
            sibling.get_coverage(gpu).coverage.is_runnable
            and self._roles.is_required(sibling.binary, self._package)
            for sibling in self._codes.values()
            if not sibling.is_nvidia and self.is_checked(sibling.binary.path, gpu)
        )


def _parse_cuda_release(version: str) -> Version | None:
    try:
        cuda = Version.parse(version).release
    except ValueError:
        return None
    return cuda if cuda.major >= 8 else None


_DEVICE_CODE_FORMATS = (BinaryFormat.CUBIN, BinaryFormat.PTX, BinaryFormat.FATBIN)
_TEST_DATA = re.compile(r"(^|/)(tests?|testing|testdata|examples?)/")


def merge_device_code_files(binaries: Sequence[Binary]) -> list[Binary]:
    """Merge per-arch files, such as sum_sm70.cubin and sum_sm80.cubin, into one fatbin."""
    binaries = [
        file
        for file in binaries
        if not (file.format in _DEVICE_CODE_FORMATS and _TEST_DATA.search(file.path))
    ]
    ungrouped_binaries, groups = [], defaultdict(list)
    for binary in binaries:
        if pattern := _get_group_pattern(binary):
            groups[pattern].append(binary)
        else:
            ungrouped_binaries.append(binary)
    if sum(map(len, groups.values())) < 2:
        return list(binaries)
    fatbins = tuple(
        Fatbin(
            tuple(image for file in files for fatbin in file.fatbins for image in fatbin.images),
            source=pattern,
        )
        for pattern, files in groups.items()
    )
    columns = map(set, zip(*groups, strict=False))
    common_prefix = "".join(
        column.pop() for column in takewhile(lambda column: len(column) == 1, columns)
    )
    path = common_prefix if len(groups) == 1 else f"{common_prefix.rstrip('*')}*"
    return [*ungrouped_binaries, Binary(path, BinaryFormat.FATBIN, fatbins=fatbins)]


def _get_group_pattern(binary: Binary) -> str | None:
    """Return `binary.path` as a glob over archs and suffixes, or None if it has no arch."""
    if binary.format not in _DEVICE_CODE_FORMATS:
        return None
    arch_numbers = {image.arch.number for fatbin in binary.fatbins for image in fatbin.images}
    if len(arch_numbers) != 1:
        return None
    major, minor = divmod(arch_numbers.pop(), 10)
    arch_pattern = rf"(?i)(?:(?:sm|compute|cc)[_-]?)?(?<![0-9]){major}[._]?{minor}(?![0-9])[af]?"
    stem, match_count = re.subn(arch_pattern, "*", posixpath.splitext(binary.path)[0])
    return f"{stem.removesuffix('*')}*" if match_count else None
