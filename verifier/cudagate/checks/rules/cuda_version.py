"""Checks that the label, linked sonames and declared range specify one CUDA version."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from cudagate.analysis.minimum_driver import get_image_toolkit
from cudagate.binary.records import Binary
from cudagate.checks.context import CheckContext
from cudagate.checks.coverage_helpers import FatbinSubset, summarize_fatbins
from cudagate.checks.finding import Check, CheckOutput, Finding, Severity, get_severity
from cudagate.checks.messages import (
    Message,
    define_problem,
    format_requirements,
    format_span,
    format_subject,
)
from cudagate.cuda.libraries import (
    find_cuda_releases,
    get_toolkit_soname,
    split_soname,
    strip_vendor_hash,
    to_linux_soname,
)
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import get_metadata_label, parse_cuda_label
from cudagate.packages.providers import CUDART, NVRTC, find_component
from cudagate.packages.requirements import Requirement, filter_allowed_releases
from cudagate.util.text import format_list

CHECK = Check(
    "cuda-version",
    packaging_codes=("renamed", "declares-other", "links-other", "mixed", "newer-compiler"),
)
_RELEASES = tuple(toolkit.version for toolkit in TOOLKITS)
_LAST_CUDATOOLKIT = Version.from_parts(11, 8)
_FIRST_CU11_WHEEL = Version.from_parts(11, 7)


def run(context: CheckContext) -> CheckOutput:
    yield from _check_labels(context)
    for binary in (*context.loadable_binaries, *context.windows_binaries):
        needed_sonames = binary.link_info.needed if binary.link_info else ()
        yield from _check_linked_libraries(context, binary, needed_sonames, is_certain=True)
    for binary, pairs in groupby(context.iter_delay_loaded_dlls(), key=itemgetter(0)):
        yield from _check_linked_libraries(
            context, binary, [name for _, name in pairs], is_certain=False
        )
    yield from _check_compiler_version(context)
    if not context.installation:
        yield from _check_unlabelled_wheel(context)
        yield from _check_name_collision(context)


def _check_linked_libraries(
    context: CheckContext, binary: Binary, names: Sequence[str], is_certain: bool
) -> CheckOutput:
    if releases_by_soname := {
        name: releases for name in names if (releases := find_cuda_releases(to_linux_soname(name)))
    }:
        yield from _check_sonames_against_label(
            context, binary, releases_by_soname, get_severity(is_certain)
        )
        yield from _check_sonames_against_ranges(
            context, binary, releases_by_soname, get_severity(is_certain)
        )


def _get_label_releases(label: Version) -> list[Version]:
    """Return the releases that match `label`.

    If none matches, return the newest known release with the same major version.
    """
    releases = [
        release
        for release in _RELEASES
        if release.starts_with(Version.from_parts(*label.parts[:2]))
    ]
    return releases or [release for release in _RELEASES if release.major == label.major][-1:]


def _get_toolkit_ranges(context: CheckContext) -> list[Requirement]:
    return [
        requirement
        for requirement in context.requirements
        if requirement.name in ("cudatoolkit", "cuda-version")
    ]


def _check_labels(context: CheckContext) -> CheckOutput:
    label_cuda, target_cuda, manifest = (
        context.label.cuda,
        context.target.cuda,
        context.inventory.manifest,
    )
    if target_cuda and label_cuda and not target_cuda.starts_with(label_cuda):
        yield CHECK.error(
            _describe_label_mismatch(
                label=label_cuda, text=context.label.text, declared_version=target_cuda
            )
        )
    wheel = context.inventory.wheel
    recorded_cuda = get_metadata_label(wheel).cuda if wheel else None
    if (
        label_cuda
        and recorded_cuda
        and not (label_cuda.starts_with(recorded_cuda) or recorded_cuda.starts_with(label_cuda))
    ):
        yield CHECK.error(_describe_renamed_file(label=label_cuda, recorded=recorded_cuda))
    if target_cuda and manifest and manifest.cuda.release != target_cuda.release:
        yield CHECK.error(
            _describe_manifest_mismatch(recorded=manifest.cuda, declared_version=target_cuda)
        )
    if not (cuda := context.cuda):
        return
    for requirement in context.requirements:
        is_toolkit = (
            requirement in _get_toolkit_ranges(context) or requirement.name == CUDART.conda[0]
        )
        wheel_cuda = (
            None
            if requirement.is_conda or not requirement.is_required
            else _get_wheel_cuda_major(requirement)
        )
        # From CUDA 11 on, a build may declare any release of its major version.
        release = (
            Version.from_parts(cuda.major)
            if cuda.major >= 11
            else Version.from_parts(*cuda.parts[:2])
        )
        if (is_toolkit and not requirement.allows_release(release)) or wheel_cuda not in (
            None,
            cuda.major,
        ):
            yield CHECK.error(_describe_requirement_mismatch(cuda=cuda, requirement=requirement))


def _get_wheel_cuda_major(requirement: Requirement) -> int | None:
    """Return the CUDA major version in a name such as nvidia-cublas-cu12."""
    cuda = parse_cuda_label(requirement.name) if requirement.name.startswith("nvidia-") else None
    return cuda.major if cuda else None


def _check_sonames_against_label(
    context: CheckContext,
    binary: Binary,
    releases_by_soname: dict[str, tuple[Version, ...]],
    severity: Severity,
) -> CheckOutput:
    # A package with one library per CUDA version has that version in each file name.
    cuda = context.target.cuda or parse_cuda_label(binary.name) or context.cuda
    expected_releases = set(_get_label_releases(cuda)) if cuda else set()
    mismatched_names = [
        name
        for name, releases in releases_by_soname.items()
        if expected_releases and expected_releases.isdisjoint(releases)
    ]
    if mismatched_names:
        yield CHECK.create_finding(
            severity,
            _describe_soname_mismatch(
                cuda=cuda, linked={name: releases_by_soname[name] for name in mismatched_names}
            ),
            binary,
        )
    elif not set(_RELEASES).intersection(*releases_by_soname.values()):
        yield CHECK.warning(_describe_mixed_releases(linked=releases_by_soname), binary)


def _check_sonames_against_ranges(
    context: CheckContext,
    binary: Binary,
    releases_by_soname: dict[str, tuple[Version, ...]],
    severity: Severity,
) -> CheckOutput:
    """Check that every CUDA release that a solver may choose provides the linked sonames."""
    mismatches: dict[tuple[tuple[Requirement, ...], tuple[Version, ...]], list[str]] = {}
    for name, releases in releases_by_soname.items():
        if not context.find_bundled_library(name):
            ranges, installable_releases = _get_installable_releases(context, name)
            if invalid_releases := tuple(
                release for release in installable_releases if release not in releases
            ):
                mismatches.setdefault((tuple(ranges), invalid_releases), []).append(name)
    for (declared_ranges, invalid_releases), names in mismatches.items():
        valid_releases = [
            release
            for release in _RELEASES
            if all(release in releases_by_soname[name] for name in names)
        ]
        yield CHECK.create_finding(
            severity,
            _describe_range_without_soname(
                names=tuple(names),
                ranges=declared_ranges,
                invalid_releases=invalid_releases,
                valid_releases=valid_releases or releases_by_soname[names[0]],
            ),
            binary,
        )


def _get_installable_releases(
    context: CheckContext, soname: str
) -> tuple[list[Requirement], list[Version]]:
    """Return the requirements on the provider of `soname`, and the allowed CUDA releases."""
    component = find_component(soname)
    providers = [
        requirement
        for requirement in context.declared_requirements
        if requirement.is_required and component and component.is_provided_by(requirement)
    ]
    if not providers or component is None:
        return [], []
    library, _ = split_soname(to_linux_soname(soname))
    ranges = [
        *providers,
        *(
            requirement
            for requirement in _get_toolkit_ranges(context)
            if requirement not in providers
        ),
    ]
    releases = list(_RELEASES)
    for requirement in ranges:
        if major := _get_wheel_cuda_major(requirement):
            releases = [release for release in releases if release.major == major]
            # Only these wheels share the toolkit's version numbers.
            if requirement.versions and component in (CUDART, NVRTC):
                releases = filter_allowed_releases(releases, [requirement])
            if major == _FIRST_CU11_WHEEL.major:
                releases = [
                    release for release in releases if release >= _FIRST_CU11_WHEEL
                ] or releases
        elif requirement.name != "cudatoolkit" and component.is_package(requirement.name):
            # Such a package is versioned like its soname and exists since CUDA 12 (13 for wheels).
            first_major = 12 if requirement.is_conda else 13
            releases = [
                release
                for release in releases
                if release.major >= first_major
                and requirement.allows_release(_get_soname_major(library, release))
            ]
        else:
            releases = filter_allowed_releases(releases, [requirement])
        if requirement.name == "cudatoolkit" and requirement.is_required:
            releases = [release for release in releases if release <= _LAST_CUDATOOLKIT]
    if not releases:  # no known release satisfies all ranges: use only the first
        releases = (
            filter_allowed_releases(_RELEASES, providers[:1])
            if providers[0].name == "cudatoolkit"
            else []
        )
    return ranges, releases


def _get_soname_major(library: str, cuda: Version) -> Version:
    _, version = split_soname(get_toolkit_soname(library, cuda) or "")
    return Version.from_parts(Version.parse(version or "0").major)


def _check_compiler_version(context: CheckContext) -> CheckOutput:
    """Check the toolkit version recorded in the images, since a static runtime has no soname."""
    first_party_code = [code for code in context.device_code if not code.is_nvidia]
    # A plan may assemble cubins with a newer ptxas, and then records the required driver.
    is_planned = context.target.is_planned or context.inventory.manifest is not None
    version_mismatches = []
    for code in first_party_code:
        if cuda := context.target.cuda or parse_cuda_label(code.binary.name) or context.cuda:
            compilers = {
                fatbin: compiler
                for fatbin in code.fatbins
                for image in fatbin.images
                if image.ptx_isa or not is_planned
                if (compiler := get_image_toolkit(image)) and compiler.major > cuda.major
            }
            version_mismatches += [(code, cuda, compilers)] if compilers else []
    # If only some fatbins are newer, the code may load them only when the driver supports them.
    affects_all = sum(len(compilers) for *_, compilers in version_mismatches) == sum(
        len(code.fatbins) for code in first_party_code
    )
    for code, cuda, compilers in version_mismatches:
        yield CHECK.create_finding(
            get_severity(affects_all and not is_planned),
            _describe_newer_compiler(
                cuda=cuda,
                compiler=max(compilers.values()),
                subset=summarize_fatbins(list(compilers), code),
            ),
            code.binary,
        )


def _check_unlabelled_wheel(context: CheckContext) -> CheckOutput:
    if not context.inventory.wheel or context.label.cuda:
        return
    runtimes = {
        soname
        for _, soname in context.iter_linked_names()
        if find_component(soname) is CUDART
        and not context.find_bundled_library(soname)
        and not any(map(CUDART.is_provided_by, context.dependencies))
    }
    if len(runtimes) == 1:
        yield CHECK.note(_describe_unlabelled_wheel(runtime=runtimes.pop()))


def _check_name_collision(context: CheckContext) -> CheckOutput:
    """Report builds for different CUDA versions that have the same file name.

    A package index stores only one file per name.
    """
    inventory = context.inventory
    duplicates = [
        sibling for sibling in context.environment.siblings if sibling.file == inventory.file
    ]
    if (
        inventory.name
        and duplicates
        and len(cuda_signatures := set(map(_get_cuda_signature, [inventory, *duplicates])) - {""})
        > 1
    ):
        yield CHECK.error(_describe_name_collision(cuda_versions=tuple(sorted(cuda_signatures))))


def _get_cuda_signature(inventory: Inventory) -> str:
    hosts = (binary.host for binary in inventory.binaries if binary.host)
    runtimes = {
        strip_vendor_hash(soname)
        for host in hosts
        for soname in host.needed
        if find_component(soname) is CUDART
    }
    images = (
        image
        for binary in inventory.binaries
        for fatbin in binary.fatbins
        for image in fatbin.images
    )
    return " + ".join(
        sorted(runtimes or {f"CUDA {image.toolkit}" for image in images if image.toolkit})
    )


# Messages

_CUDA_MISMATCH_SYMPTOM = "cannot open shared object file, or invalid device function"
_REBUILD_FIX = "rebuild the package from the correct recipe; do not rename or relabel a package"


def _format_releases(releases_by_soname: Mapping[str, Sequence[Version]]) -> str:
    return format_list(
        f"{name} (CUDA {format_span(cudas)})" for name, cudas in releases_by_soname.items()
    )


@define_problem("label-against-claim")
def _describe_label_mismatch(
    _finding: Finding, label: Version, text: str, declared_version: Version
) -> Message:
    return Message(
        f"the artifact is labelled CUDA {label} ({text}), not {declared_version}",
        _CUDA_MISMATCH_SYMPTOM,
        _REBUILD_FIX,
    )


@define_problem("renamed")
def _describe_renamed_file(_finding: Finding, label: Version, recorded: Version) -> Message:
    return Message(
        f"the file is named for CUDA {label}, but its METADATA declares CUDA {recorded}",
        _CUDA_MISMATCH_SYMPTOM,
        _REBUILD_FIX,
    )


@define_problem("manifest-against-claim")
def _describe_manifest_mismatch(
    _finding: Finding, recorded: Version, declared_version: Version
) -> Message:
    return Message(
        f"the manifest declares CUDA {recorded}, not {declared_version}",
        _CUDA_MISMATCH_SYMPTOM,
        _REBUILD_FIX,
    )


@define_problem("declares-other")
def _describe_requirement_mismatch(
    finding: Finding, cuda: Version, requirement: Requirement
) -> Message:
    return Message(
        f"{format_subject(finding)} is for CUDA {cuda}, but it declares `{requirement}`",
        _CUDA_MISMATCH_SYMPTOM,
        f"depend on CUDA {cuda}",
    )


@define_problem("links-other")
def _describe_soname_mismatch(
    _finding: Finding, cuda: Version | None, linked: Mapping[str, Sequence[Version]]
) -> Message:
    return Message(
        f"is labelled or declared as CUDA {cuda}, but links {_format_releases(linked)}",
        _CUDA_MISMATCH_SYMPTOM,
        f"link against CUDA {cuda}: check CUDA_HOME, and the nvcc on PATH",
    )


@define_problem("mixed")
def _describe_mixed_releases(_finding: Finding, linked: Mapping[str, Sequence[Version]]) -> Message:
    return Message(
        f"links libraries of different CUDA releases: {_format_releases(linked)}",
        _CUDA_MISMATCH_SYMPTOM,
        "link against one toolkit",
    )


@define_problem("range-lacks-soname")
def _describe_range_without_soname(
    _finding: Finding,
    names: Sequence[str],
    ranges: Sequence[Requirement],
    invalid_releases: Sequence[Version],
    valid_releases: Sequence[Version],
) -> Message:
    return Message(
        f"links {format_list(names)}, but {format_requirements(ranges)} allows installation with "
        f"CUDA {format_list(invalid_releases, 4)}, which does not provide that soname",
        f"{names[0]}: cannot open shared object file",
        f"narrow the dependency to CUDA {format_span(valid_releases)}",
        f"install the package with CUDA {format_span(valid_releases)}",
    )


@define_problem("newer-compiler")
def _describe_newer_compiler(
    _finding: Finding, cuda: Version, compiler: Version, subset: FatbinSubset
) -> Message:
    return Message(
        f"is labelled or declared as CUDA {cuda}, but CUDA {compiler} compiled {subset}",
        "CUDA driver version is insufficient (error 35), on the drivers of its label",
        f"compile with the nvcc of CUDA {cuda}, or correct the label",
    )


@define_problem("unlabelled")
def _describe_unlabelled_wheel(_finding: Finding, runtime: str) -> Message:
    return Message(
        f"the wheel requires {runtime}, and its file name does not specify the CUDA version",
        fix="add a local version such as +cu118, so that builds for two CUDA versions differ in "
        "name",
    )


@define_problem("name-clash")
def _describe_name_collision(_finding: Finding, cuda_versions: Sequence[str]) -> Message:
    return Message(
        f"builds for different CUDA versions share this file name: {format_list(cuda_versions)}",
        "cannot open shared object file, for the users of the build that is replaced",
        "put the CUDA version in the name, the local version or the build string",
    )
