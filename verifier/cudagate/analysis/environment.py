"""An environment: packages over one file tree, either installed or resolved."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

lazy from packaging.utils import canonicalize_name

from cudagate.analysis.file_tree import ArchiveTree, FileTree, is_loadable
from cudagate.analysis.installed.file_tree import DiskTree
from cudagate.analysis.installed.records import InstallRecord
from cudagate.analysis.installed.system import System
from cudagate.binary.records import Binary, DriverKind
from cudagate.cuda.drivers import to_windows_driver
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import parse_symbol_version
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import PackageLabel, get_package_label
from cudagate.packages.providers import FRAMEWORKS, is_nvidia_package
from cudagate.packages.requirements import Requirement, get_requirements


@dataclass(frozen=True, eq=False)
class Package:
    inventory: Inventory
    libraries: tuple[str, ...] = ()  # all paths to its libraries, including symlinks
    record: InstallRecord | None = None  # None for an archive
    python: Version | None = None  # the Python that it is installed for
    is_in_image: bool = False  # an image can contain several environments

    @property
    def name(self) -> str:
        return self.inventory.name or self.inventory.file

    @property
    def version(self) -> str:
        return self.inventory.version or ""

    @cached_property
    def loadable_binaries(self) -> tuple[Binary, ...]:
        return tuple(filter(is_loadable, self.inventory.binaries))

    @cached_property
    def is_for_windows(self) -> bool:
        return not self.loadable_binaries and any(
            binary.windows for binary in self.inventory.binaries
        )

    def to_platform_driver(self, linux_driver: Version | None) -> Version | None:
        """Convert `linux_driver` to its Windows equivalent if the package is for Windows."""
        return (
            to_windows_driver(linux_driver)
            if linux_driver and self.is_for_windows
            else linux_driver
        )

    @cached_property
    def label(self) -> PackageLabel:
        return get_package_label(self.inventory)

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return get_requirements(self.inventory, self.python)

    @cached_property
    def all_names(self) -> frozenset[str]:
        """All names of the package in requirements: conda's pytorch is pip's torch."""
        return frozenset({self.name.lower(), canonicalize_name(self.name), *self.pip_names})

    @cached_property
    def pip_names(self) -> frozenset[str]:
        """The names of the Python distributions in an installed conda package."""
        files = self.record.files if self.record and self.inventory.conda else ()
        split_paths = (
            path.split("/") for path in files if path.endswith(("/METADATA", "/PKG-INFO"))
        )
        names = (
            path_components[-2].partition("-")[0]
            for path_components in split_paths
            if path_components[-3] == "site-packages"
        )
        return frozenset(map(canonicalize_name, names))

    @property
    def is_nvidia(self) -> bool:
        """Whether the package is a component of CUDA itself."""
        return is_nvidia_package(self.name)

    @property
    def is_framework(self) -> bool:
        return self.name.lower() in FRAMEWORKS

    def __str__(self) -> str:
        build = self.inventory.conda.build if self.inventory.conda else ""
        if (wheel := self.inventory.wheel) and wheel.variant:
            build = wheel.variant.label
        return f"{self.name} {self.version} {build}".strip()


DeclaredDependency = Requirement  # only its version range is known, not its files


@dataclass(frozen=True)
class ResolvedDependency:
    """A dependency whose files are in the tree."""

    requirement: Requirement
    package: Package


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    launcher: str | None = None  # the environment's bin/python
    program: Binary | None = None
    version: Version | None = None
    is_free_threaded: bool = False


@dataclass(frozen=True, kw_only=True)
class Installation:
    """The properties of an installed or planned environment that an archive does not have."""

    disk: DiskTree
    prefix: str
    sites: tuple[str, ...]
    python: Interpreter
    system: System
    made_by_uv: bool = False
    unbuilt: frozenset[str] = frozenset()  # planned packages that will be built from source
    unreadable: tuple[str, ...] = ()  # corrupt install records, each with its error
    is_planned: bool = False  # not installed: `disk` is built from package analyses

    @property
    def has_conda(self) -> bool:
        return self.disk.is_directory(self.disk.resolve_path(f"{self.prefix}/conda-meta"))

    @property
    def glibc_version(self) -> Version | None:
        paths = (
            posixpath.join(directory, "libc.so.6") for directory in self.system.search_directories
        )
        libraries = filter(
            None, map(self.disk.get_link_info, filter(self.system.allows_path, paths))
        )
        libc = max(libraries, key=lambda link_info: link_info.bits, default=None)
        versions = map(parse_symbol_version, libc.exports.defined_versions if libc else ())
        return max(filter(None, versions), default=None)


class Environment:
    def __init__(
        self,
        tree: FileTree,
        packages: Sequence[Package],
        installation: Installation | None = None,
        siblings: Sequence[Inventory] = (),
    ) -> None:
        self.tree, self.packages, self.installation = tree, tuple(packages), installation
        self.siblings = tuple(siblings)  # artifacts that are released with it, and not installed
        self._cache: dict[Hashable, Any] = {}
        self.owner_by_path = {
            binary.path: package
            for package in packages[::-1]
            for binary in package.loadable_binaries
        }

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached value for `key`, calling `compute` on a cache miss.

        The value must be independent of the target, because all machines of a fleet share it.
        """
        if key not in self._cache:
            self._cache[key] = compute()
        value: T = self._cache[key]
        return value

    @classmethod
    def from_artifact(cls, inventory: Inventory, siblings: Sequence[Inventory] = ()) -> Environment:
        """Build an environment of `inventory`, followed by its dependencies among `siblings`."""
        other_artifacts = [sibling for sibling in siblings if sibling is not inventory]
        inventories = [
            inventory,
            *_select_sibling_dependencies(Package(inventory), other_artifacts),
        ]
        tree = ArchiveTree(inventories)
        packages = [
            Package(artifact, tuple(tree.list_library_paths(artifact))) for artifact in inventories
        ]
        return cls(tree, packages, siblings=other_artifacts)

    def get_resolved(self, package: Package) -> list[ResolvedDependency]:
        if len(self.packages) == 1:
            return []
        pairs = (
            (requirement, self._by_name.get(requirement.name))
            for requirement in package.requirements
        )
        return [
            ResolvedDependency(requirement, provider)
            for requirement, provider in pairs
            if provider and provider is not package
        ]

    def get_active_dependencies(self, package: Package) -> list[ResolvedDependency]:
        """Return the resolved dependencies whose version ranges apply.

        The ranges of an extra apply only if all of its requirements are installed.
        """
        unused_extras = {
            requirement.parent_extra
            for requirement in package.requirements
            if requirement.name not in self.package_names
        }
        dependencies = self.get_resolved(package)
        satisfying_packages = {
            entry.package
            for entry in dependencies
            if entry.requirement.allows_version(entry.package.version)
        }
        return [
            entry
            for entry in dependencies
            if not entry.requirement.parent_extra
            or not (
                entry.requirement.parent_extra in unused_extras
                or entry.package in satisfying_packages
            )
        ]

    @property
    def package_names(self) -> Collection[str]:
        return self._by_name.keys()

    def get_unresolved(self, package: Package) -> list[DeclaredDependency]:
        """Return the requirements left to a solver. An installation has none."""
        if self.installation:
            return []
        resolved_requirements = {
            dependency.requirement for dependency in self.get_resolved(package)
        }
        return [
            requirement
            for requirement in package.requirements
            if requirement not in resolved_requirements
        ]

    def get_all_dependencies(self, package: Package) -> list[Package]:
        """Return the transitive dependencies of `package` in the tree, including optional ones."""
        visited = {package: None}
        pending = [package]
        while pending:
            for dependency in self.get_resolved(pending.pop(0)):
                if dependency.package not in visited:
                    visited[dependency.package] = None
                    pending.append(dependency.package)
        return list(visited)[1:]

    def get_plugin_hosts(self, package: Package) -> list[Package]:
        """Return the packages that require the plug-in `package` and whose libraries it links."""
        needed_sonames = {
            name
            for binary in package.loadable_binaries
            if binary.host
            for name in binary.host.needed
        }
        owners = dict.fromkeys(
            owner for name in sorted(needed_sonames) for *_, owner in self.find_library_copies(name)
        )
        return [
            owner
            for owner in owners
            if any(dependency.package is package for dependency in self.get_resolved(owner))
        ]

    def find_library_copies(self, soname: str) -> list[tuple[str, Binary, Package]]:
        """Return all non-stub libraries named `soname`, whether or not the loader finds them."""
        return self._libraries_by_soname.get(soname, [])

    @cached_property
    def _by_name(self) -> dict[str, Package]:
        return {name: package for package in self.packages[::-1] for name in package.all_names}

    @cached_property
    def _libraries_by_soname(self) -> dict[str, list[tuple[str, Binary, Package]]]:
        libraries = defaultdict(list)
        for package in self.packages:
            for path in package.libraries:
                binary = self.tree.get_binary(path)
                if binary and binary.host and binary.host.driver is not DriverKind.STUB:
                    names = {posixpath.basename(path), binary.host.soname or binary.name}
                    for name in () if "/stubs/" in path else names:
                        libraries[name].append((path, binary, package))
        return libraries


def _select_sibling_dependencies(
    package: Package, siblings: Sequence[Inventory]
) -> list[Inventory]:
    """Return, for each requirement, the only sibling that satisfies it.

    A requirement that several siblings satisfy is left to a solver.
    """
    inventory, selected_siblings = package.inventory, []
    candidates = [
        Package(sibling) for sibling in siblings if sibling.kind is inventory.kind and sibling.name
    ]
    for requirement in package.requirements if candidates else ():
        matches = [
            entry
            for entry in candidates
            if requirement.name in entry.all_names and requirement.allows_version(entry.version)
        ]
        if (
            requirement.is_required
            and len(matches) == 1
            and _have_common_platform(inventory, matches[0].inventory)
        ):
            selected_siblings.append(matches[0].inventory)
    return selected_siblings


def _have_common_platform(first_inventory: Inventory, second_inventory: Inventory) -> bool:
    def get_platforms(inventory: Inventory) -> set[object]:
        return {
            (binary.format, binary.host.machine) for binary in inventory.binaries if binary.host
        }

    cuda_versions = {
        Package(inventory).label.cuda for inventory in (first_inventory, second_inventory)
    } - {None}
    return len(cuda_versions) < 2 and not get_platforms(first_inventory).isdisjoint(
        get_platforms(second_inventory)
    )
