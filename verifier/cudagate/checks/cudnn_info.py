"""The cuDNN versions that an artifact was built against, bundles, or can be installed with."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cudagate.binary.records import Binary
from cudagate.checks.context import CheckContext
from cudagate.cuda.cudnn import NEWEST_KNOWN_CUDNN, get_cudnn_cuda_versions
from cudagate.cuda.libraries import split_soname, to_linux_soname
from cudagate.cuda.version import Version
from cudagate.packages.providers import CUDNN, find_component
from cudagate.packages.requirements import Requirement, filter_allowed_releases

HEADERS = ("cudnn_version.h", "cudnn.h")
_FIRST_MAJOR = 5


@dataclass(frozen=True)
class CudnnHeader:
    version: Version
    source: str


@dataclass(frozen=True)
class CudnnCopy:
    """A cuDNN that is a shared library or is statically linked into a binary."""

    binary: Binary
    version: Version
    cuda: Version | None
    static: bool


def get_cudnn_header(context: CheckContext) -> CudnnHeader | None:
    """Return the cuDNN header version that the build recorded.

    A binary that links cuDNN does not record the minor version.
    """
    inventory = context.inventory
    if inventory.manifest and (version := inventory.manifest.cudnn_header):
        return CudnnHeader(version, "its manifest")
    if inventory.conda and (version := inventory.conda.host_cudnn):
        return CudnnHeader(version, "its recipe")
    if (version := context.label.cudnn) and len(version.parts) > 1:
        return CudnnHeader(version, "its label")
    for path, version in sorted(inventory.cudnn_headers.items()):
        return CudnnHeader(version, path)
    return None


def find_cudnn_binaries(context: CheckContext) -> list[Binary]:
    """Return the binaries that are a cuDNN library or link one statically."""
    return [binary for binary in context.binaries if binary.cudnn]


def find_cudnn_copies(binaries: Iterable[Binary]) -> list[CudnnCopy]:
    """Return one copy per version. Since cuDNN 8, one version consists of several libraries."""
    copies_by_version: dict[Version, CudnnCopy] = {}
    for binary in binaries:
        build = binary.cudnn
        version = build and (build.version or _parse_version_from_name(binary))
        if (
            build
            and version
            and (version not in copies_by_version or not copies_by_version[version].cuda)
        ):
            copies_by_version[version] = CudnnCopy(binary, version, build.cuda, build.static)
    return list(copies_by_version.values())


def find_bundled_copies(context: CheckContext) -> list[CudnnCopy]:
    """Return the cuDNN copies that the package bundles."""
    copies = find_cudnn_copies(find_cudnn_binaries(context))
    header_versions = set(context.inventory.cudnn_headers.values())
    if not copies and len(header_versions) == 1:  # a complete cuDNN with its own header
        return [
            CudnnCopy(binary, min(header_versions), None, False)
            for binary in find_cudnn_binaries(context)[:1]
        ]
    return copies


def _parse_version_from_name(binary: Binary) -> Version | None:
    match = re.search(r"\.so\.([0-9]{1,2}\.[0-9]{1,2}\.[0-9]{1,2})$", binary.name)
    return Version.parse(match[1]) if match and find_component(binary.name) is CUDNN else None


def is_cudnn_used(context: CheckContext) -> bool:
    imports_cudnn = any(binary.host and binary.host.imports_cudnn for binary in context.binaries)
    return imports_cudnn or bool(get_linked_majors(context))


def may_load_cudnn(context: CheckContext) -> bool:
    """Return whether a binary of the package links cuDNN, or has names with which to open it."""
    return is_cudnn_used(context) or any(
        name.startswith(("cudnn", "libcudnn"))
        for binary in context.binaries
        if binary.host
        for name in (*binary.host.dlsym_names, *binary.host.opened_names)
    )


def get_linked_majors(context: CheckContext) -> dict[int, Binary]:
    """Map each dynamically linked cuDNN major version to a binary that links it."""
    majors: dict[int, Binary] = {}
    for binary, soname in context.iter_linked_names():
        major = split_soname(to_linux_soname(soname))[1].partition(".")[0]
        if find_component(soname) is CUDNN and major.isdecimal() and len(major) < 4:
            majors.setdefault(int(major), binary)
    return majors


def get_declared_ranges(context: CheckContext) -> list[Requirement]:
    """Return the cuDNN requirements, excluding a wheel's optional extras."""
    return [
        requirement
        for requirement in context.declared_requirements
        if CUDNN.is_package(requirement.name) and (requirement.is_required or requirement.is_conda)
    ]


def get_installable_releases(context: CheckContext, *, any_cuda: bool = False) -> list[Version]:
    """Return the cuDNN minor releases that the declared ranges allow.

    Unless `any_cuda` is set, prefer the releases that exist for the artifact's CUDA version.
    """
    ranges = get_declared_ranges(context)
    if not ranges:
        return []
    majors = range(_FIRST_MAJOR, NEWEST_KNOWN_CUDNN.major + 1)
    known_releases = (
        Version.from_parts(major, minor)
        for major in majors
        for minor in range(NEWEST_KNOWN_CUDNN.minor + 1)
    )
    named_releases = (
        version.release for requirement in ranges for version in requirement.named_versions
    )
    releases = filter_allowed_releases(
        sorted(filter(get_cudnn_cuda_versions, {*known_releases, *named_releases})), ranges
    )
    cuda = context.cuda
    if cuda is None or any_cuda:
        return releases
    matching_releases = [
        release
        for release in releases
        if any(
            cuda.starts_with(cuda_version) or cuda_version.starts_with(cuda)
            for cuda_version in get_cudnn_cuda_versions(release)
        )
    ]
    return matching_releases or releases
