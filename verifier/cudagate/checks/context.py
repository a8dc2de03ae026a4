"""The input of a rule: one package of an environment, the target and the options."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from cudagate.analysis.compilers import Compiler, CompilerFinder
from cudagate.analysis.coverage import BinaryCode
from cudagate.analysis.dynamic_linking import Link, LinkGraph, LoadClosure, is_python_module
from cudagate.analysis.environment import DeclaredDependency, Environment, Installation, Package
from cudagate.analysis.file_tree import is_loadable
from cudagate.analysis.installed.imports import EmulatedImporter
from cudagate.analysis.loader import BundledDlls
from cudagate.analysis.roles import RoleClassifier
from cudagate.analysis.system_requirements import (
    DriverCallRequirement,
    SystemRequirements,
    compute_system_requirements,
    iter_call_requirements,
)
from cudagate.analysis.target import Target
from cudagate.analysis.usage import BinaryUsage, merge_device_code_files
from cudagate.binary.records import Binary, BinaryFormat
from cudagate.cuda.arch import ALL_ARCHS, DESKTOP_ARCHS, Arch, Coverage
from cudagate.cuda.libraries import is_driver_library
from cudagate.cuda.version import Version
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import PackageLabel
from cudagate.packages.providers import find_component
from cudagate.packages.requirements import Requirement
from cudagate.util.policy import Waiver


@dataclass(frozen=True, kw_only=True)
class Options:
    select: tuple[str, ...] = ()  # check names; empty means all
    ignore: tuple[str, ...] = ()
    binaries: tuple[str, ...] = ()  # glob patterns for member paths; empty means all
    skipped: tuple[str, ...] = ()  # glob patterns for binaries that are never loaded
    strict: bool = False  # require a native cubin for each target GPU
    waivers: tuple[Waiver, ...] = ()
    cross_check: bool = False  # compare the counts of images with cuobjdump's
    imports: bool = False  # import each installed package in a child process
    emulated_importer: EmulatedImporter | None = None  # runs those imports on the emulator


NO_HOST_CODE = "the artifact has no library or program for Linux"
_THOR_BEFORE_CUDA_13 = Arch(101)


def path_matches(path: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches all of `path`, or the part after any slash."""
    return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}")


@dataclass(frozen=True, kw_only=True)
class CheckContext:
    environment: Environment
    graph: LinkGraph
    roles: RoleClassifier
    package: Package
    target: Target
    options: Options

    @property
    def inventory(self) -> Inventory:
        return self.package.inventory

    @property
    def label(self) -> PackageLabel:
        return self.package.label

    @property
    def installation(self) -> Installation | None:
        return self.environment.installation

    @property
    def assumes_system_libraries(self) -> bool:
        """Whether system libraries are assumed to exist although they are not in the file tree."""
        return not self.installation or self.installation.is_planned

    @property
    def cuda(self) -> Version | None:
        return self.target.cuda or self.label.cuda

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return self.package.requirements

    @cached_property
    def declared_requirements(self) -> list[DeclaredDependency]:
        """The unresolved requirements, for which a solver may choose any version in range."""
        return self.environment.get_unresolved(self.package)

    @cached_property
    def dependencies(self) -> tuple[Requirement, ...]:
        """The requirements that are installed together with the package."""
        return tuple(requirement for requirement in self.requirements if requirement.is_required)

    def is_selected(self, path: str) -> bool:
        included_patterns, skipped_patterns = self.options.binaries, self.options.skipped
        return not any(path_matches(path, pattern) for pattern in skipped_patterns) and (
            not included_patterns
            or any(path_matches(path, pattern) for pattern in included_patterns)
        )

    def is_provided(self, soname: str) -> bool:
        return any(fnmatchcase(soname, pattern) for pattern in self.target.provided)

    def find_bundled_library(self, soname: str) -> Binary | None:
        """Return the package's library named `soname`, even if the loader cannot find it.

        Both file names and sonames match.
        """
        copies = self.environment.find_library_copies(soname)
        dlls = (dll for dll in self.inventory.binaries if dll.name.lower() == soname.lower())
        bundled_libraries = (binary for _, binary, owner in copies if owner is self.package)
        return next(dlls if soname.lower().endswith(".dll") else bundled_libraries, None)

    def owns_binary(self, binary: Binary) -> bool:
        return binary.path in self._binary_paths

    @cached_property
    def _binary_paths(self) -> frozenset[str]:
        return frozenset(binary.path for binary in self.inventory.binaries)

    @cached_property
    def binaries(self) -> tuple[Binary, ...]:
        return tuple(binary for binary in self.inventory.binaries if self.is_selected(binary.path))

    @cached_property
    def loadable_binaries(self) -> tuple[Binary, ...]:
        """The shared libraries and programs for Linux."""
        return tuple(filter(is_loadable, self.binaries))

    @cached_property
    def windows_binaries(self) -> tuple[Binary, ...]:
        return tuple(binary for binary in self.binaries if binary.format is BinaryFormat.PE)

    @cached_property
    def dlls(self) -> BundledDlls:
        return BundledDlls(self.inventory)

    @cached_property
    def loads(self) -> tuple[LoadClosure, ...]:
        """The package's load closures, except those of skipped binaries.

        `options.binaries` only filters findings; binaries in `options.skipped` are not loaded.
        """
        loads = self.graph.get_closures(self.package)
        return tuple(
            load for load in loads if not self.options.skipped or self.is_selected(load.root.path)
        )

    def iter_links(self) -> Iterator[Link]:
        return (link for load in self.loads for link in load.links)

    def get_responsible_binary(self, link: Link) -> Binary:
        """Return the package's binary on which an error of `link` is reported."""
        return link.dependent if self.owns_binary(link.dependent) else link.root

    def iter_linked_names(self) -> Iterator[tuple[Binary, str]]:
        """Yield each binary with each of its DT_NEEDED entries or imported DLLs."""
        for binary in (*self.loadable_binaries, *self.windows_binaries):
            yield from (
                (binary, soname) for soname in (binary.link_info.needed if binary.link_info else ())
            )

    def iter_delay_loaded_dlls(self) -> Iterator[tuple[Binary, str]]:
        """Yield each binary with each DLL that it loads only on the first call."""
        for binary in self.windows_binaries:
            if host := binary.windows:
                yield from ((binary, name) for name in host.delay_loaded if name not in host.needed)

    @cached_property
    def cuda_libraries(self) -> frozenset[str]:
        """The names of the NVIDIA libraries that the package links or contains."""
        names = {soname for _, soname in self.iter_linked_names()} | {
            binary.name for binary in self.binaries
        }
        return frozenset(name for name in names if find_component(name) or is_driver_library(name))

    @cached_property
    def device_code(self) -> tuple[BinaryCode, ...]:
        """The device code of each binary that has kernels."""
        exact = self.target.is_planned

        def read_device_code() -> tuple[BinaryCode, ...]:
            binary_codes = (
                BinaryCode(binary, exact=exact) for binary in merge_device_code_files(self.binaries)
            )
            return tuple(code for code in binary_codes if code.fatbins)

        paths = tuple(binary.path for binary in self.binaries)
        return self.environment.get_or_compute(
            (BinaryCode, self.package, paths, exact), read_device_code
        )

    @cached_property
    def gpus(self) -> tuple[Arch, ...]:
        """The target's GPUs, or by default all GPUs for the binaries' CPU architecture."""
        if not self.device_code and any(binary.embedded for binary in self.binaries):
            return ()  # the GPU support of manually loaded code cannot be determined
        if self.target.archs or not self.device_code:
            return self.target.archs
        built_archs = {arch.base_arch for code in self.device_code for arch in code.cubins}
        cpus = {code.binary.host.machine for code in self.device_code if code.binary.host}
        if "aarch64" in cpus:
            return tuple(sorted({*ALL_ARCHS, *built_archs} - {_THOR_BEFORE_CUDA_13}))
        plausible_archs = {arch for arch in built_archs if not (arch.is_tegra and cpus)}
        return tuple(sorted({*DESKTOP_ARCHS, *plausible_archs}))

    @cached_property
    def unusable_gpus(self) -> frozenset[Arch]:
        """The declared GPUs on which no first-party kernel has a body; no exemption applies."""
        codes = [code for code in self.device_code if not code.is_nvidia]
        return frozenset(
            gpu
            for gpu in (self.target.archs if self.target.has_declared_gpus else ())
            if not any(code.has_working_kernel(gpu) for code in codes)
        )

    @cached_property
    def usage(self) -> BinaryUsage:
        package_scope = (self.environment, self.graph, self.roles, self.package)
        return BinaryUsage(*package_scope, self.target, self.binaries, self.device_code)

    @cached_property
    def system_requirements(self) -> SystemRequirements:
        gpus = self.gpus if self.device_code or not self.target.machine else ()
        return compute_system_requirements(
            self.package,
            self.binaries,
            self.device_code,
            gpus,
            self.cuda,
            self.usage,
            self.call_minimum_drivers,
        )

    @cached_property
    def call_minimum_drivers(self) -> tuple[DriverCallRequirement, ...]:
        return tuple(dict.fromkeys(iter_call_requirements(self.binaries, self.loads)))

    def find_compilers(self, gpu: Arch) -> list[list[Compiler]]:
        """Return the alternatives for each compiler that the package runs for `gpu`."""
        if self.package.is_nvidia and not any(map(is_python_module, self.loadable_binaries)):
            return []  # a compiler's own package is checked through its users
        finder = CompilerFinder(self.environment, self.graph, self.package)
        ptxas = [compiler for compiler in finder.find_ptxas(gpu) if self.is_selected(compiler.path)]
        return list(filter(None, (ptxas, finder.find_nvrtc(self.binaries))))

    def get_coverage(self, gpu: Arch) -> Coverage:
        return self.system_requirements.coverage.get(gpu, Coverage.NONE)

    def is_built_for(self, gpu: Arch) -> bool:
        """Return whether every binary has a native cubin for `gpu`.

        A native cubin implies that the package is intended to support `gpu`.
        """
        return self.get_coverage(gpu) is Coverage.NATIVE
