"""The compilers with which a package builds kernels at run time: ptxas and NVRTC."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cudagate.analysis.dynamic_linking import LinkGraph, get_dlopened_components
from cudagate.analysis.environment import Environment, Package
from cudagate.binary.records import Binary
from cudagate.cuda.arch import Arch
from cudagate.cuda.libraries import find_cuda_releases, is_ptxas_name, split_soname, to_linux_soname
from cudagate.cuda.version import Version
from cudagate.packages.providers import NVRTC
from cudagate.packages.requirements import Requirement, filter_allowed_releases

_XLA_ENTRY_POINT = "GetPjrtApi"
_NEWER_PTXAS = "ptxas-blackwell"
# Triton's get_ptxas() selects _NEWER_PTXAS from sm_100 on, and from sm_90 on since this release.
_TRITON_WITH_HOPPER_SPLIT = (3, 9)


@dataclass(frozen=True, kw_only=True)
class Compiler:
    name: str  # "ptxas" or "NVRTC"
    release: Version | None  # None if it cannot be read
    path: str  # the compiler's file, or the soname if a solver has yet to choose the file
    is_resolved: bool = True  # false if a solver has yet to choose the release
    # The caller may request PTX for an older arch, which the driver compiles for a newer GPU.
    can_fall_back: bool = False


def find_ptxas_binaries(package: Package) -> list[Binary]:
    return [binary for binary in package.loadable_binaries if is_ptxas_name(binary.name)]


def is_xla_plugin(package: Package) -> bool:
    """Return whether `package` contains XLA for CUDA, which compiles every computation."""
    return any(
        binary.has_device_code
        and binary.host
        and binary.host.exports.provides_symbol(_XLA_ENTRY_POINT)
        for binary in package.loadable_binaries
    )


def is_nvrtc_requirement(requirement: Requirement) -> bool:
    """Return whether `requirement` selects NVRTC itself, and not a whole conda toolkit."""
    if requirement.is_conda:
        return NVRTC.is_package(requirement.name)
    return NVRTC.is_provided_by(requirement)


def get_nvrtc_release(environment: Environment, nvrtc: Binary) -> Version | None:
    """Return the CUDA release of `nvrtc`.

    The soname has only the major version; the name of the builtins library also has the minor
    version.
    """
    owner = environment.owner_by_path.get(nvrtc.path)
    texts = [split_soname(name)[1] for name in (*get_dlopened_components(nvrtc), nvrtc.name)]
    for text in (*texts, owner.version if owner and owner.is_nvidia else ""):
        if re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,3}", text):
            return Version.parse(text).release
    return None


def _is_nvrtc_name(name: str) -> bool:
    return split_soname(to_linux_soname(name))[0] == "libnvrtc"


class CompilerFinder:
    """Finds the compilers of one package. Each result lists alternatives, of which one is used."""

    def __init__(self, environment: Environment, graph: LinkGraph, package: Package) -> None:
        self._environment, self._graph, self._package = environment, graph, package

    def find_ptxas(self, gpu: Arch) -> list[Compiler]:
        """Return the package's own ptxas for `gpu`, or else that of NVIDIA's packages."""
        binaries = self._select_bundled_ptxas(gpu) or [
            binary
            for provider in self._list_ptxas_providers()
            for binary in find_ptxas_binaries(provider)
        ]
        return [
            Compiler(
                name="ptxas", release=binary.host.release if binary.host else None, path=binary.path
            )
            for binary in binaries
        ]

    def _select_bundled_ptxas(self, gpu: Arch) -> list[Binary]:
        binaries = find_ptxas_binaries(self._package)
        if any(binary.name == _NEWER_PTXAS for binary in binaries):
            version = tuple(map(int, re.findall(r"[0-9]{1,9}", self._package.version)))
            first_arch = Arch(90 if version >= _TRITON_WITH_HOPPER_SPLIT else 100)
            binaries = [
                binary
                for binary in binaries
                if (binary.name == _NEWER_PTXAS) == (gpu >= first_arch)
            ]
        return [self._find_override(binary) or binary for binary in binaries]

    def _find_override(self, ptxas: Binary) -> Binary | None:
        """Return the program that an environment variable substitutes for Triton's `ptxas`."""
        installation = self._environment.installation
        if not installation or "triton" not in self._package.name.lower():
            return None
        variable = f"TRITON_{ptxas.name.upper().replace('-', '_')}_PATH"
        path = installation.system.ptxas_overrides.get(variable)
        return installation.disk.get_binary(path) if path else None

    def _list_ptxas_providers(self) -> list[Package]:
        """Return the NVIDIA packages that the package requires, directly or through one another.

        XLA searches the environment, and another package declares its requirements.
        """
        environment, cuda = self._environment, self._package.label.cuda
        if is_xla_plugin(self._package):
            return [
                candidate
                for candidate in environment.packages
                if candidate.is_nvidia
                and (not cuda or candidate.version.startswith(f"{cuda.major}."))
            ]
        providers: list[Package] = []
        pending = [self._package]
        while pending:
            for dependency in environment.get_resolved(pending.pop()):
                provider = dependency.package
                is_new = provider.is_nvidia and provider not in providers
                if is_new and dependency.requirement.is_required:
                    providers.append(provider)
                    pending.append(provider)
        return providers

    def find_nvrtc(self, binaries: Sequence[Binary]) -> list[Compiler]:
        """Return the NVRTC that `binaries` link, or else each one that the package may open."""
        return list(dict.fromkeys(self._iter_linked_nvrtc(binaries))) or list(
            dict.fromkeys(self._iter_opened_nvrtc(binaries))
        )

    def _iter_linked_nvrtc(self, binaries: Sequence[Binary]) -> Iterator[Compiler]:
        libraries = {
            (link.dependent.path, link.soname): link.library
            for link in self._graph.iter_links(self._package)
        }
        for binary in binaries:
            link_info = binary.link_info
            calls = link_info.cuda_imports if link_info else frozenset()
            if not link_info or "nvrtcCompileProgram" not in calls:
                continue
            can_fall_back = "nvrtcGetPTX" in calls
            for soname in filter(_is_nvrtc_name, link_info.needed):
                if library := libraries.get((binary.path, soname)):
                    yield self._create_nvrtc(library, can_fall_back)
                elif not self._environment.installation:
                    yield from self._iter_installable_nvrtc(soname, can_fall_back)

    def _iter_installable_nvrtc(self, soname: str, can_fall_back: bool) -> Iterator[Compiler]:
        ranges = [
            requirement
            for requirement in self._package.requirements
            if requirement.is_required and is_nvrtc_requirement(requirement)
        ]
        for release in filter_allowed_releases(find_cuda_releases(to_linux_soname(soname)), ranges):
            yield Compiler(
                name="NVRTC",
                release=release,
                path=soname,
                is_resolved=False,
                can_fall_back=can_fall_back,
            )

    def _iter_opened_nvrtc(self, binaries: Sequence[Binary]) -> Iterator[Compiler]:
        names = {
            name
            for binary in binaries
            if binary.host
            for name in binary.host.opened_names
            if _is_nvrtc_name(name)
        }
        is_declared = any(map(is_nvrtc_requirement, self._package.requirements))
        for owner in self._environment.packages if names or is_declared else ():
            for library in owner.loadable_binaries:
                soname = (library.host and library.host.soname) or library.name
                is_related = owner is self._package or (owner.is_nvidia and is_declared)
                if _is_nvrtc_name(soname) and (is_related or soname in names):
                    yield self._create_nvrtc(library, can_fall_back=True)

    def _create_nvrtc(self, library: Binary, can_fall_back: bool) -> Compiler:
        release = get_nvrtc_release(self._environment, library)
        return Compiler(
            name="NVRTC", release=release, path=library.path, can_fall_back=can_fall_back
        )
