"""The libraries that the dynamic loader would load, and the symbols that stay undefined."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from cudagate.analysis.environment import Environment, Package
from cudagate.analysis.file_tree import PREFIX, is_in_site_packages
from cudagate.analysis.installed.records import calls_dlopen, preloads_library
from cudagate.analysis.installed.system import read_ld_cache
from cudagate.analysis.loader import LibraryLookup, Loader
from cudagate.binary.reader import read_file_link_info
from cudagate.binary.records import Binary, DynamicLinkInfo, Import
from cudagate.cuda.libraries import (
    DRIVER_SONAME,
    DRIVER_SONAMES,
    is_driver_library,
    is_system_library,
    split_soname,
    strip_vendor_hash,
)
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import parse_symbol_version
from cudagate.packages.providers import CUDNN, NVRTC, find_component, find_provider

_PATHFINDER = "cuda-pathfinder"  # NVIDIA's loader for the libraries of its wheels
_SYSTEM_LIBRARIES = ("libc.so.6", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1")
# These were separate libraries before glibc 2.34.
_LEGACY_GLIBC_LIBRARIES = (
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "libutil.so.1",
)


class SymbolResolver:
    """Resolves imports, caching the result for direct dependencies, which define most symbols."""

    def __init__(self) -> None:
        self._unresolved: dict[tuple[str, ...], list[Import]] = {}

    def find_undefined(
        self, dependent: Binary, direct_libraries: Sequence[Binary], scope: Sequence[Binary]
    ) -> list[Import]:
        """Return the non-weak imports of `dependent` that no library in `scope` defines.

        `direct_libraries` is the subset of `scope` that `dependent` links directly.
        """
        key = (dependent.path, *(library.path for library in direct_libraries))
        if key not in self._unresolved:
            required_symbols = [
                symbol
                for symbol in (dependent.host or DynamicLinkInfo()).imports
                if not symbol.weak
            ]
            self._unresolved[key] = _filter_undefined(required_symbols, direct_libraries)
        # A copy relocation in a program does not define the symbol.
        copied_symbols = [symbol for symbol in self._unresolved[key] if symbol.copied]
        regular_symbols = [symbol for symbol in self._unresolved[key] if not symbol.copied]
        indirect_libraries = [library for library in scope if library.path not in key]
        return _filter_undefined(copied_symbols, indirect_libraries) + _filter_undefined(
            regular_symbols, [dependent, *indirect_libraries]
        )


def _filter_undefined(imports: list[Import], libraries: Sequence[Binary]) -> list[Import]:
    tables = (library.host.exports for library in libraries if library.host)
    for exports in sorted(tables, key=lambda exports: -len(exports.hashes)):
        imports = imports and exports.find_unresolved(imports)
    return imports


def is_system_symbol(name: str) -> bool:
    """Return whether this machine's C or C++ standard library exports `name`.

    Such a symbol is likely to exist on any Linux system. Every process has loaded those libraries,
    so a binary works without linking them.
    """
    libraries = _read_system_libraries()
    return not libraries or any(library.exports.provides_symbol(name) for library in libraries)


def find_first_glibc(name: str) -> Version | None:
    """Return the oldest glibc version under which this machine's C library exports `name`."""
    versions = (
        release
        for library in _read_system_libraries()
        if library.exports.provides_symbol(name)
        for version in library.exports.defined_versions
        if version.startswith("GLIBC_2")
        and (release := parse_symbol_version(version))
        and library.exports.provides_symbol(name, version)
    )
    return min(versions, default=None)


@cache
def _read_system_libraries() -> list[DynamicLinkInfo]:
    ld_cache = read_ld_cache(Path("/etc/ld.so.cache"))
    if not all(name in ld_cache for name in _SYSTEM_LIBRARIES):
        return []
    files = (
        Path(path)
        for name in (*_SYSTEM_LIBRARIES, *_LEGACY_GLIBC_LIBRARIES)
        for path in ld_cache.get(name, ())[:1]
    )
    return [info for file in files if file.is_file() and (info := read_file_link_info(file))]


@dataclass(frozen=True, eq=False)
class Link:
    """One library that `dependent` requires when `root` is loaded."""

    root: Binary
    dependent: Binary
    soname: str
    library: Binary | None
    library_path: str | None  # the path that the loader opens
    searched: tuple[str, ...]
    is_dlopen: bool  # loaded with dlopen at run time
    is_uncertain: bool  # not on the search path, and not known to be preloaded

    @property
    def is_missing(self) -> bool:
        """Whether the library was not found. Driver libraries are assumed to be present."""
        return self.library is None and not is_driver_library(self.soname)


@dataclass(frozen=True, eq=False)
class LoadClosure:
    """A module, program or library with all the libraries that it loads transitively."""

    root: Binary
    links: tuple[Link, ...]

    @cached_property
    def binaries(self) -> dict[str, Binary]:
        """The loaded binaries by path, in the loader's symbol search order."""
        libraries = (link.library for link in self.links if link.library)
        return {binary.path: binary for binary in (self.root, *libraries)}

    @cached_property
    def uses_cuda(self) -> bool:
        names = (link.soname for link in self.links if not link.is_dlopen)
        return any(
            binary.has_device_code or binary.cudnn for binary in self.binaries.values()
        ) or any(
            find_component(name) or is_driver_library(name) for name in (self.root.name, *names)
        )


def is_python_module(binary: Binary) -> bool:
    """Return whether Python can import `binary`. A lib*.so may export another module's PyInit."""
    return bool(binary.host and binary.host.python_inits) and (
        not binary.name.startswith("lib") or ".cpython-" in binary.name or ".abi3" in binary.name
    )


def is_program(binary: Binary) -> bool:
    return binary.host is not None and binary.host.type == "executable"


def get_dlopened_components(binary: Binary) -> list[str]:
    """Return the sub-libraries that a cuDNN or NVRTC `binary` loads with dlopen."""
    link_info, component = binary.host, find_component(binary.name)
    if not (link_info and component in (CUDNN, NVRTC)):
        return []
    stem, version = split_soname(link_info.soname or binary.name)
    names = (name for name in link_info.opened_names if find_component(name) is component)
    # cuDNN 9 appends its major version to the name at run time.
    suffix = f".{version.partition('.')[0]}" if component is CUDNN else ""
    sonames = (name + suffix if name.endswith(".so") else name for name in names)
    return sorted({name for name in sonames if "%" not in name and split_soname(name)[0] != stem})


def _get_dlopened_driver_names(binary: Binary) -> list[str]:
    """Return the driver libraries that `binary` opens. The CUDA runtime always opens libcuda.

    Code that names both libcuda.so.1 and libcuda.so tries the soname first.
    """
    if not binary.host or binary.host.driver:
        return []
    names = {*binary.host.opened_names} & DRIVER_SONAMES
    names |= {DRIVER_SONAME} if binary.has_device_code else set()
    return sorted(name for name in names if f"{name}.1" not in names)


def _is_never_opened(link: Link, links: Iterable[Link]) -> bool:
    """Return whether `link` is a dlopen of NVRTC builtins that are already linked.

    The linked copy may have been renamed with a vendor hash.
    """
    if not (link.is_dlopen and link.is_missing and find_component(link.soname) is NVRTC):
        return False
    linked_sonames = (
        strip_vendor_hash(entry.soname) for entry in links if entry.library and not entry.is_dlopen
    )
    return any(f"{name}.".startswith(f"{link.soname}.") for name in linked_sonames)


class LinkGraph:
    def __init__(self, environment: Environment) -> None:
        self._environment, self._tree = environment, environment.tree
        self._loader = Loader(
            read_library=self._read_library,
            resolve_path=self._tree.resolve_path,
            get_dlopen_names=self._get_dlopen_names,
        )
        if installation := environment.installation:
            system = installation.system
            preloads = ((self._tree.get_link_info(path), path) for path in system.preloads)
            self._loader = replace(
                self._loader,
                library_path=system.library_path,
                system=system.search_directories,
                lib=system.lib,
                preloaded={info.soname: path for info, path in preloads if info and info.soname},
            )
        self.get_closures = cache(self._compute_closures)
        self.calls_dlopen = cache(self._check_calls_dlopen)
        self._preloads_library = cache(self._check_source_preloads)
        self._loaded_at_import = cache(self._find_import_time_libraries)
        self.symbol_resolver = SymbolResolver()
        self._standalone_cache: dict[str, LoadClosure] = {}

    def iter_links(self, package: Package) -> Iterator[Link]:
        return (link for closure in self.get_closures(package) for link in closure.links)

    def get_loaded_binaries(self, package: Package) -> dict[str, Binary]:
        """Return the binaries of `package` and all the libraries that they load, by path."""
        return {
            path: binary
            for closure in self.get_closures(package)
            for path, binary in closure.binaries.items()
        }

    def load_standalone(self, binary: Binary) -> LoadClosure:
        """Simulate loading `binary` in a process that has loaded nothing else."""
        if binary.path not in self._standalone_cache:
            self._standalone_cache[binary.path] = self._build_closure(binary, self._loader, set())
        return self._standalone_cache[binary.path]

    def can_find_library(self, link: Link, soname: str) -> bool:
        """Return whether the dependent of `link` would find `soname` on the same search path."""
        link_info, location = (
            link.dependent.host or DynamicLinkInfo(),
            self._tree.get_path(link.dependent),
        )
        return self._loader.find_library(soname, location, link_info, link.searched) is not None

    def _compute_closures(self, package: Package) -> tuple[LoadClosure, ...]:
        """Return the load closure of each root binary of `package`.

        Other libraries are loaded by their dependents and inherit the dependents' RPATH.
        """
        binaries = {binary.path: binary for binary in package.loadable_binaries}
        linked_paths = {
            path
            for binary in binaries.values()
            for path in self.load_standalone(binary).binaries
            if path != binary.path
        }
        closures: list[LoadClosure] = []
        loaded_paths: set[str] = set()
        for binary in sorted(binaries.values(), key=lambda binary: binary.path in linked_paths):
            if binary.path not in loaded_paths or is_python_module(binary):
                closures.append(self._load_in_context(binary, package))
                loaded_paths.update(closures[-1].binaries)
        return tuple(closures)

    def _load_in_context(self, root: Binary, package: Package) -> LoadClosure:
        environment = self._environment
        if is_program(root):
            return self.load_standalone(root)
        # An extension of torch finds torch's libraries because `import torch` came first.
        preloaded_paths = dict(self._loader.preloaded)
        if is_in_site_packages(self._tree.get_path(root)):
            for dependency in environment.get_resolved(package):
                if dependency.package.is_framework and dependency.requirement.is_required:
                    preloaded_paths = self._loaded_at_import(dependency.package) | preloaded_paths
        uncertain_sonames: set[str] = set()

        def find_fallback(soname: str) -> str | None:
            path, is_certain = self._find_preloaded(soname, root, package)
            uncertain_sonames.update([] if is_certain else [soname])
            return path

        return self._build_closure(
            root,
            replace(self._loader, preloaded=preloaded_paths, find_fallback=find_fallback),
            uncertain_sonames,
        )

    def _find_preloaded(
        self, soname: str, root: Binary, package: Package
    ) -> tuple[str | None, bool]:
        """Find a library that is not on the search path but may already be loaded.

        Return its path or None, and whether it is certain to be loaded.
        """
        environment = self._environment
        for dependent in () if is_python_module(root) else self._dependents_by_path[root.path]:
            for link in self.load_standalone(dependent).links:
                if link.soname == soname and link.library_path:
                    return link.library_path, True
        copies = environment.find_library_copies(soname)
        if not copies or not is_in_site_packages(self._tree.get_path(root)):
            return self._find_in_plugin_directory(soname, root, package), False
        frameworks = [entry for entry in environment.packages if entry.is_framework]
        plugin_hosts = environment.get_plugin_hosts(package)
        related_packages = [*environment.get_all_dependencies(package), *frameworks, *plugin_hosts]
        hosts = [
            entry for entry in related_packages if not entry.is_nvidia and entry is not package
        ]
        # The package's modules load first, and a host loads all of a package's plug-ins together.
        has_modules = any(map(is_python_module, package.loadable_binaries))
        is_loaded_late = not is_python_module(root) and (has_modules or plugin_hosts)
        for host in [package, *hosts] if is_loaded_late else hosts:
            if path := self._loaded_at_import(host).get(soname):
                return path, True
        path, _, owner = min(copies, key=lambda copy: copy[2] not in (package, *related_packages))
        if not environment.installation:
            return (path, False) if owner is not package else (None, False)
        if package.is_nvidia and not is_python_module(root):
            return path, owner is not package  # callers load its dependencies first
        is_preloaded = self.is_preloaded_by_source(package, soname, owner)
        return None if is_preloaded is False else path, bool(is_preloaded)

    def is_preloaded_by_source(self, package: Package, soname: str, owner: Package) -> bool | None:
        """Return whether Python code loads the library `soname` of `owner` for `package`.

        Return None if the code has the means to load it, but is not known to.
        """
        environment = self._environment
        dependencies = environment.get_all_dependencies(package)
        is_declared = owner in dependencies or bool(find_provider(soname, package.requirements))
        is_related = is_declared or owner is package or owner.is_framework
        is_related = is_related or owner in environment.get_plugin_hosts(package)
        loaders = [package, owner] if is_related and not owner.is_nvidia else [package]
        results = [self._preloads_library(loader, soname) for loader in loaders]
        if any(results):
            return is_related or None
        if is_declared and any(_PATHFINDER in entry.all_names for entry in dependencies):
            return owner.is_nvidia or None
        if None in results or (is_declared and self.calls_dlopen(package)):
            return None
        return False

    def is_loaded_at_import(self, package: Package, soname: str) -> bool:
        """Return whether importing `package`, a dependency or a framework loads `soname`."""
        frameworks = (entry for entry in self._environment.packages if entry.is_framework)
        hosts = (package, *self._environment.get_all_dependencies(package), *frameworks)
        return any(soname in self._loaded_at_import(host) for host in hosts if not host.is_nvidia)

    def _find_in_plugin_directory(self, soname: str, root: Binary, package: Package) -> str | None:
        """Find `soname` in the directory of the plug-in `root`, which a program may search."""
        if is_python_module(root) or not any(map(is_program, package.loadable_binaries)):
            return None
        directory = posixpath.dirname(self._tree.get_path(root))
        paths = (
            path
            for path, _, owner in self._environment.find_library_copies(soname)
            if owner is package
        )
        return next((path for path in paths if posixpath.dirname(path) == directory), None)

    def _find_import_time_libraries(self, package: Package) -> dict[str, str]:
        roots = [binary for binary in package.loadable_binaries if is_python_module(binary)]
        closures = [self.load_standalone(root) for root in roots or package.loadable_binaries]
        paths = {
            binary.name: self._tree.get_path(binary)
            for binary in ([] if roots else package.loadable_binaries)
        }
        links = (
            link
            for closure in closures
            for link in closure.links
            if not is_system_library(link.soname)
        )
        return paths | {link.soname: link.library_path for link in links if link.library_path}

    def _check_calls_dlopen(self, package: Package) -> bool:
        installation, record = self._environment.installation, package.record
        return bool(installation and record and calls_dlopen(installation.disk, record))

    def _check_source_preloads(self, package: Package, soname: str) -> bool | None:
        installation, record = self._environment.installation, package.record
        return (
            preloads_library(installation.disk, record, soname)
            if installation and record
            else False
        )

    @cached_property
    def _dependents_by_path(self) -> dict[str, list[Binary]]:
        """For each library path, the binaries that load it directly or transitively."""
        dependents = defaultdict(list)
        for package in self._environment.packages:
            for binary in package.loadable_binaries:
                for path in list(self.load_standalone(binary).binaries)[1:]:
                    dependents[path].append(binary)
        return dependents

    def _build_closure(
        self, root: Binary, loader: Loader, uncertain_sonames: set[str]
    ) -> LoadClosure:
        inherited_rpath = () if is_program(root) else self._python_rpath
        lookups = loader.simulate_load(self._tree.get_path(root), inherited_rpath)
        links = [self._build_link(root, lookup, uncertain_sonames) for lookup in lookups]
        return LoadClosure(root, tuple(link for link in links if not _is_never_opened(link, links)))

    def _build_link(self, root: Binary, lookup: LibraryLookup, uncertain_sonames: set[str]) -> Link:
        return Link(
            root=root,
            dependent=self._tree.get_binary(lookup.dependent) or root,
            soname=lookup.soname,
            library=self._tree.get_binary(lookup.resolved_path) if lookup.resolved_path else None,
            library_path=posixpath.normpath(lookup.resolved_path) if lookup.resolved_path else None,
            searched=lookup.searched,
            is_dlopen=lookup.is_dlopen,
            is_uncertain=lookup.assumed and lookup.soname in uncertain_sonames,
        )

    @cached_property
    def _python_rpath(self) -> tuple[str, ...]:
        """The interpreter's RPATH, which its modules inherit. Conda's Python includes lib/."""
        installation = self._environment.installation
        if installation is None:
            return (f"{PREFIX}/lib",) if self._environment.packages[0].inventory.conda else ()
        program = installation.python.program
        if not (program and program.host) or program.host.runpath:
            return ()
        location = self._tree.get_path(program)
        return tuple(self._loader.expand_entry(entry, location) for entry in program.host.rpath)

    def _read_library(self, path: str) -> DynamicLinkInfo | None:
        installation = self._environment.installation
        is_allowed = installation is None or installation.system.allows_path(path)
        return self._tree.get_link_info(path) if is_allowed else None

    def _get_dlopen_names(self, path: str) -> Iterable[str]:
        binary = self._tree.get_binary(path)
        if binary is None:
            return ()
        return [*get_dlopened_components(binary), *_get_dlopened_driver_names(binary)]
