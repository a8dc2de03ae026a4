"""Checks that exactly one cuDNN is used at run time and that it is no older than the header."""

from collections import defaultdict
from collections.abc import Sequence

from cudagate.analysis.environment import Package
from cudagate.checks import cudnn_info
from cudagate.checks.context import CheckContext
from cudagate.checks.cudnn_info import CudnnHeader
from cudagate.checks.finding import Check, CheckOutput, Finding
from cudagate.checks.messages import (
    Message,
    define_problem,
    format_copies,
    format_requirements,
    format_subject,
)
from cudagate.checks.rules import cudnn_files
from cudagate.cuda.cudnn import cudnn_is_compatible
from cudagate.cuda.version import Version
from cudagate.packages.providers import CUDNN
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_list

CHECK = Check(
    cudnn_files.CHECK.name,
    packaging_codes=("carried-and-declared", "label-against-claim", "header-against-label"),
)


def run(context: CheckContext) -> CheckOutput:
    header, linked_majors = (
        cudnn_info.get_cudnn_header(context),
        cudnn_info.get_linked_majors(context),
    )
    if (
        cudnn_binaries := cudnn_info.find_cudnn_binaries(context)
    ) and not cudnn_info.find_bundled_copies(context):
        yield CHECK.skip_part(cudnn_binaries[0], "the cuDNN library, whose version cannot be read")
    yield from _check_multiple_copies(context)
    yield from _check_target_version(context, header)
    yield from _check_declared_ranges(context, header)
    yield from _check_loaded_version(context, header)
    yield from _check_extra_range(context)
    if not header and linked_majors and not CUDNN.is_package(context.inventory.name or ""):
        yield CHECK.skip_part(None, "the version of cudnn.h, which the package does not record")
    version_sources = [(header.version, header.source)] if header else []
    version_sources += (
        [(context.target.cudnn, "the declared targets")] if context.target.cudnn else []
    )
    version_sources += [(context.label.cudnn, "its label")] if context.label.cudnn else []
    for major, binary in linked_majors.items():
        for version, source in [entry for entry in version_sources if entry[0].major != major][:1]:
            yield CHECK.error(
                _describe_major_mismatch(
                    major=major,
                    source=source,
                    header=version,
                    loaded=next(
                        (
                            copy.version
                            for copy in cudnn_info.find_cudnn_copies(
                                binary
                                for load in context.loads
                                for binary in load.binaries.values()
                            )
                        ),
                        major,
                    ),
                ),
                binary,
            )
    yield from cudnn_files.run(context)


def _check_multiple_copies(context: CheckContext) -> CheckOutput:
    if context.installation:  # two copies conflict only if one process loads both
        groups = [cudnn_info.find_cudnn_copies(load.binaries.values()) for load in context.loads]
        cudnn_copies = max(groups, key=len, default=[])
    else:
        cudnn_copies = cudnn_info.find_bundled_copies(context)
    copies = {copy.version: (copy.version, copy.binary.path) for copy in cudnn_copies}
    for major, binary in (
        cudnn_info.get_linked_majors(context).items() if not context.installation else ()
    ):
        if all(version.major != major for version in copies):
            copies[Version.from_parts(major)] = (
                Version.from_parts(major),
                f"the library that {binary.path} links",
            )
    if len(copies) > 1:
        yield CHECK.error(_describe_multiple_copies(copies=tuple(copies.values())))
    elif (ranges := cudnn_info.get_declared_ranges(context)) and ranges[0].is_required:
        for binary in cudnn_info.find_cudnn_binaries(context)[:1]:
            if not CUDNN.is_package(context.inventory.name or ""):
                yield CHECK.warning(
                    _describe_redundant_dependency(declared_range=ranges[0]), binary
                )


def _check_target_version(context: CheckContext, header: CudnnHeader | None) -> CheckOutput:
    target_version, label_version = context.target.cudnn, context.label.cudnn
    if (
        target_version
        and label_version
        and not (
            target_version.starts_with(label_version) or label_version.starts_with(target_version)
        )
    ):
        yield CHECK.error(
            _describe_label_mismatch(label=label_version, declared_version=target_version)
        )
    expected_version = target_version or label_version
    if (
        expected_version
        and header
        and not header.version.starts_with(Version.from_parts(*expected_version.parts[:2]))
    ):
        yield CHECK.error(
            _describe_header_mismatch(
                header=header.version, source=header.source, expected=expected_version
            )
        )


def _check_loaded_version(context: CheckContext, header: CudnnHeader | None) -> CheckOutput:
    """Compare the bundled or loaded cuDNN with the version that the package was built against."""
    loaded_binaries = (binary for load in context.loads for binary in load.binaries.values())
    external_copies = cudnn_info.find_cudnn_copies(
        binary for binary in loaded_binaries if not context.owns_binary(binary)
    )
    external_copies = (
        [] if context.package.is_nvidia else [copy for copy in external_copies if not copy.static]
    )
    for copy in (*cudnn_info.find_bundled_copies(context), *external_copies):
        # A library supports code built against any earlier minor release of its major version.
        supported_versions = [
            Version.from_parts(copy.version.major, minor) for minor in range(copy.version.minor + 1)
        ]
        unmet_requirements = [
            requirement
            for requirement in context.requirements
            if CUDNN.is_package(requirement.name)
            and (requirement.is_required or requirement.is_conda)
            and not any(map(requirement.allows_release, supported_versions))
        ]
        if header and not cudnn_is_compatible(header=header.version, library=copy.version):
            yield (
                CHECK.error(
                    _describe_older_loaded_cudnn(
                        header=header.version,
                        source=header.source,
                        loaded=copy.version,
                        path=copy.binary.path,
                    )
                )
                if copy in external_copies
                else CHECK.error(
                    _describe_older_bundled_cudnn(
                        loaded=copy.version, header=header.version, source=header.source
                    ),
                    copy.binary,
                    path=copy.binary.path,
                )
            )
        elif unmet_requirements and copy in external_copies:
            yield CHECK.error(
                _describe_undeclared_cudnn(
                    declared_range=unmet_requirements[0], loaded=copy.version, path=copy.binary.path
                )
            )


def _check_extra_range(context: CheckContext) -> CheckOutput:
    """Compare the installed cuDNN with a lower bound that only an extra of the wheel declares.

    Installers ignore the range unless the extra is requested, but it shows the header version.
    """
    if not (context.installation and cudnn_info.may_load_cudnn(context)):
        return
    ranges_by_package: dict[Package, list[Requirement]] = defaultdict(list)
    for dependency in context.environment.get_resolved(context.package):
        if CUDNN.is_package(dependency.requirement.name):
            ranges_by_package[dependency.package].append(dependency.requirement)
    for package, ranges in ranges_by_package.items():
        for copy in cudnn_info.find_cudnn_copies(package.loadable_binaries)[:1]:
            if all(
                requirement.parent_extra and _requires_newer_minor(requirement, copy.version)
                for requirement in ranges
            ):
                yield CHECK.error(
                    _describe_undeclared_cudnn(ranges[0], copy.version, copy.binary.path)
                )


def _requires_newer_minor(requirement: Requirement, version: Version) -> bool:
    older_releases = (
        Version.from_parts(version.major, minor) for minor in range(version.minor + 1)
    )
    has_newer_minor = any(
        bound.major == version.major and bound.minor > version.minor
        for bound in requirement.named_versions
    )
    return has_newer_minor and not any(map(requirement.allows_release, older_releases))


def _check_declared_ranges(context: CheckContext, header: CudnnHeader | None) -> CheckOutput:
    ranges, releases = (
        cudnn_info.get_declared_ranges(context),
        cudnn_info.get_installable_releases(context),
    )
    cudnn_binaries, linked_majors = (
        cudnn_info.find_cudnn_binaries(context),
        cudnn_info.get_linked_majors(context),
    )
    if header and (linked_majors or not cudnn_binaries):
        version = header.version
        # The range is wrong even if no channel currently has the old release.
        incompatible_releases = [
            release
            for release in cudnn_info.get_installable_releases(context, any_cuda=True)
            if not cudnn_is_compatible(header=version, library=release)
        ]
        if incompatible_releases:
            yield CHECK.error(
                _describe_loose_lower_bound(
                    header=version,
                    source=header.source,
                    ranges=ranges,
                    invalid_releases=incompatible_releases,
                    next_major=version.major + 1,
                )
            )
            return
    for major, binary in linked_majors.items() if not cudnn_binaries else ():
        if other_major_releases := [release for release in releases if release.major != major]:
            yield CHECK.error(
                _describe_range_major_mismatch(
                    major=major,
                    ranges=ranges,
                    invalid_releases=other_major_releases,
                    next_major=major + 1,
                ),
                binary,
            )


# Messages

_CUDNN_ROOT_FIX = "use cudnn.h and libcudnn from one directory (CUDNN_ROOT), and rebuild"
_CUDNN_MISMATCH_SYMPTOM = (
    "a cuDNN version mismatch at import, an undefined symbol, or CUDNN_STATUS_BAD_PARAM"
)


@define_problem("other-major")
def _describe_major_mismatch(
    _finding: Finding, major: int, source: str, header: Version, loaded: Version | int
) -> Message:
    return Message(
        f"links libcudnn.so.{major}, but {source} specifies cuDNN {header}",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        _CUDNN_ROOT_FIX,
    )


@define_problem("two")
def _describe_multiple_copies(finding: Finding, copies: Sequence[tuple[Version, str]]) -> Message:
    return Message(
        f"{format_subject(finding)} has two cuDNNs: {format_copies(copies)}",
        "a crash or CUDNN_STATUS_EXECUTION_FAILED, depending on the load order",
        "build every library against one cuDNN, and bundle or declare only that version",
        "install builds of these libraries that use the same cuDNN",
    )


@define_problem("carried-and-declared")
def _describe_redundant_dependency(_finding: Finding, declared_range: Requirement) -> Message:
    return Message(
        f"bundles a cuDNN while the package also depends on `{declared_range}`: two cuDNNs",
        _CUDNN_MISMATCH_SYMPTOM,
        "either bundle cuDNN or declare the dependency",
    )


@define_problem("label-against-claim")
def _describe_label_mismatch(
    _finding: Finding, label: Version, declared_version: Version
) -> Message:
    return Message(
        f"the artifact is labelled cuDNN {label}, not {declared_version}",
        _CUDNN_MISMATCH_SYMPTOM,
        _CUDNN_ROOT_FIX,
    )


@define_problem("header-against-label")
def _describe_header_mismatch(
    finding: Finding, header: Version, source: str, expected: Version
) -> Message:
    return Message(
        f"{format_subject(finding)} was built against cuDNN {header} (by {source}), but is "
        f"labelled or declared as cuDNN {expected}",
        _CUDNN_MISMATCH_SYMPTOM,
        _CUDNN_ROOT_FIX,
    )


@define_problem("carries-older")
def _describe_older_bundled_cudnn(
    finding: Finding, loaded: Version, header: Version, source: str
) -> Message:
    return Message(
        f"bundles cuDNN {loaded}, but {format_subject(finding)} was built against cuDNN {header} "
        f"(by {source})",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        _CUDNN_ROOT_FIX,
    )


@define_problem("loads-older")
def _describe_older_loaded_cudnn(
    finding: Finding, header: Version, source: str, loaded: Version, path: str
) -> Message:
    return Message(
        f"{format_subject(finding)} was built against cuDNN {header} (by {source}), and will "
        f"load cuDNN {loaded} from {path}",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        _CUDNN_ROOT_FIX,
        f"replace that library with cuDNN {header}, or install a build for cuDNN {loaded.release}",
    )


@define_problem("loads-unasked")
def _describe_undeclared_cudnn(
    finding: Finding, declared_range: Requirement, loaded: Version, path: str
) -> Message:
    return Message(
        f"{format_subject(finding)} requires `{declared_range}`, and will load cuDNN {loaded} "
        f"from {path}",
        _CUDNN_MISMATCH_SYMPTOM,
        _CUDNN_ROOT_FIX,
        f"replace that library with `{declared_range}`, or install a build for cuDNN "
        f"{loaded.release}",
    )


@define_problem("range-admits-older")
def _describe_loose_lower_bound(
    finding: Finding,
    header: Version,
    source: str,
    ranges: Sequence[Requirement],
    invalid_releases: Sequence[Version],
    next_major: int,
) -> Message:
    return Message(
        f"{format_subject(finding)} was built against cuDNN {header} (by {source}), but "
        f"{format_requirements(ranges)} allows cuDNN {format_list(invalid_releases, 3)}",
        _CUDNN_MISMATCH_SYMPTOM,
        f"pin cuDNN to >={header},<{next_major}; if that is not the intended cuDNN, "
        f"{_CUDNN_ROOT_FIX}",
    )


@define_problem("range-admits-major")
def _describe_range_major_mismatch(
    _finding: Finding,
    major: int,
    ranges: Sequence[Requirement],
    invalid_releases: Sequence[Version],
    next_major: int,
) -> Message:
    return Message(
        f"links libcudnn.so.{major}, but {format_requirements(ranges)} allows cuDNN "
        f"{format_list(invalid_releases, 3)}",
        f"libcudnn.so.{major}: cannot open shared object file",
        f"pin cuDNN to >={major},<{next_major}",
    )
