"""The part of cudnn-version that finds stale file names, install records and headers on disk."""

import posixpath
import shlex
from collections.abc import Iterator, Sequence

from cudagate.analysis.environment import Package
from cudagate.analysis.installed.file_tree import DiskTree
from cudagate.checks.context import CheckContext
from cudagate.checks.cudnn_info import HEADERS, find_cudnn_copies
from cudagate.checks.finding import Check, Finding, get_severity
from cudagate.checks.messages import Message, define_problem, format_copies
from cudagate.cuda.cudnn import cudnn_is_compatible
from cudagate.cuda.libraries import split_soname
from cudagate.cuda.version import Version
from cudagate.packages.providers import CUDNN

CHECK = Check("cudnn-version")


def run(context: CheckContext) -> Iterator[Finding]:
    if not (context.installation and context.package.record):
        return
    disk = context.installation.disk
    for path in context.package.libraries:
        stem, number = split_soname(posixpath.basename(path))
        if stem == "libcudnn" and number.isdecimal():
            yield from _check_stale_library(disk, path, context.package)
    headers = (
        path
        for path in context.package.record.files
        if path.endswith(".h") and posixpath.basename(path) in HEADERS
    )
    for directory in dict.fromkeys(map(posixpath.dirname, headers)):
        yield from _check_header_version(disk, directory)


def run_on_environment(contexts: Sequence[CheckContext]) -> Iterator[Finding]:
    """Check for multiple cuDNN copies, and check the headers that no package owns."""
    environment, installation = contexts[0].environment, contexts[0].installation
    if not installation:
        return
    disk, include_directory = installation.disk, f"{installation.prefix}/include"
    copies = find_cudnn_copies(
        binary
        for context in contexts
        for load in context.loads
        for binary in load.binaries.values()
    )
    locations = {(posixpath.dirname(copy.binary.path), copy.version.major) for copy in copies}
    if len(locations) > 1:
        sorted_copies = sorted((copy.version, copy.binary.path) for copy in copies)
        yield CHECK.warning(
            _describe_multiple_copies(
                copies=tuple(sorted_copies), header=sorted_copies[-1][0], loaded=sorted_copies[0][0]
            )
        )
    records = [package.record.files for package in environment.packages if package.record]
    if not any(f"{include_directory}/{name}" in files for files in records for name in HEADERS):
        yield from _check_header_version(disk, include_directory)
    shared_versions = [copy.version for copy in copies if not copy.static]
    headers = (
        (directory, _read_header(disk, directory))
        for directory in installation.system.include_directories
    )
    directory, header = next((candidate for candidate in headers if candidate[1]), ("", None))
    if (
        header
        and shared_versions
        and header[1] not in shared_versions
        and disk.resolve_path(directory) != include_directory
    ):
        yield CHECK.warning(
            _describe_compiler_header(
                path=header[0],
                header=header[1],
                loaded=shared_versions[0],
                include=include_directory,
            )
        )


def _read_cudnn_version(disk: DiskTree, path: str) -> Version | None:
    binary = disk.get_binary(path)
    return binary.cudnn.version if binary and binary.cudnn else None


def _check_stale_library(disk: DiskTree, path: str, package: Package) -> Iterator[Finding]:
    """Report a libcudnn.so.N whose version differs from that of its siblings or install record."""
    binary, version = disk.get_binary(path), _read_cudnn_version(disk, path)
    if not version:
        return
    directory, name = posixpath.split(path)
    siblings = (
        (_read_cudnn_version(disk, sibling_path), sibling_path)
        for sibling_path in disk.glob_paths(directory, f"{name}.*")
    )
    sibling_names = {
        sibling_version: posixpath.basename(sibling_path)
        for sibling_version, sibling_path in siblings
        if sibling_version
    }
    recorded_version = _get_recorded_version(package)
    expected_version = max(filter(None, (*sibling_names, recorded_version)), default=version)
    if {*sibling_names, recorded_version or version} - {version}:
        is_stale = expected_version.release > version.release and recorded_version != version
        version_sources = [
            *sibling_names.items(),
            *([(recorded_version, f"the record of {package.name}")] if recorded_version else []),
        ]
        yield CHECK.create_finding(
            get_severity(is_stale),
            _describe_stale_link(
                loaded=version,
                copies=tuple(version_sources),
                header=expected_version,
                newest=sibling_names.get(expected_version),
                path=path,
            )
            if is_stale and expected_version in sibling_names
            else _describe_stale_library(
                loaded=version,
                copies=tuple(version_sources),
                header=expected_version,
                directory=directory,
            ),
            binary,
        )


def _check_header_version(disk: DiskTree, directory: str) -> Iterator[Finding]:
    if not (header := _read_header(disk, directory)):
        return
    path, header_version = header
    paths = disk.glob_paths(posixpath.dirname(directory), "lib*/libcudnn.so.[0-9]")
    libraries = {
        version: library for library in paths if (version := _read_cudnn_version(disk, library))
    }
    if libraries and header_version not in libraries:
        version = max(
            libraries, key=lambda candidate: (candidate.major == header_version.major, candidate)
        )
        yield CHECK.create_finding(
            get_severity(not cudnn_is_compatible(header=header_version, library=version)),
            _describe_header_mismatch(
                path=disk.get_display_name(path),
                header=header_version,
                library=disk.get_display_name(libraries[version]),
                loaded=version,
            ),
        )


def _read_header(disk: DiskTree, directory: str) -> tuple[str, Version] | None:
    for path in (f"{directory}/{name}" for name in HEADERS):
        if version := disk.read_cudnn_version(path):
            return path, version
    return None


def _get_recorded_version(package: Package) -> Version | None:
    try:
        version = (
            Version.parse(package.version)
            if any(map(CUDNN.is_package, package.all_names))
            else None
        )
    except ValueError:
        return None
    return Version.from_parts(*version.parts[:3]) if version and len(version.parts) > 2 else None


# Messages

_REINSTALL_FIX = (
    "reinstall cuDNN, so that both come from one release; then rebuild whatever was compiled with "
    "that header"
)


@define_problem("stale-link")
def _describe_stale_link(
    _finding: Finding,
    loaded: Version,
    copies: Sequence[tuple[Version, str]],
    header: Version,
    newest: str | None,
    path: str,
) -> Message:
    return Message(
        f"is cuDNN {loaded} by its content, and is loaded instead of {format_copies(copies)}",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        installer_fix=f"`ln -sf {shlex.quote(newest or '')} {shlex.quote(path)}`",
    )


@define_problem("stale")
def _describe_stale_library(
    _finding: Finding,
    loaded: Version,
    copies: Sequence[tuple[Version, str]],
    header: Version,
    directory: str,
) -> Message:
    return Message(
        f"is cuDNN {loaded} by its content, and is loaded instead of {format_copies(copies)}",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        installer_fix=f"remove {directory}/libcudnn*, and reinstall one cuDNN",
    )


@define_problem("header-differs")
def _describe_header_mismatch(
    _finding: Finding, path: str, header: Version, library: str, loaded: Version
) -> Message:
    return Message(
        f"{path} is of cuDNN {header}, and the library {library} is {loaded}",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        _REINSTALL_FIX,
        _REINSTALL_FIX,
    )


@define_problem("several")
def _describe_multiple_copies(
    _finding: Finding, copies: Sequence[tuple[Version, str]], header: Version, loaded: Version
) -> Message:
    return Message(
        f"there is more than one cuDNN: {format_copies(copies)}; a process that imports two "
        "of these packages may run one with the other's",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        "keep one cuDNN version, and install builds for that version",
    )


@define_problem("compiler-header")
def _describe_compiler_header(
    _finding: Finding, path: str, header: Version, loaded: Version, include: str
) -> Message:
    return Message(
        f"a compiler will find {path}, of cuDNN {header}, and this environment loads cuDNN "
        f"{loaded}; what was built here may not match",
        f"cuDNN compiled ({header}) and runtime ({loaded}) versions mismatch",
        "rebuild with the header that belongs to the library, as with "
        f"CUDNN_INCLUDE_DIR={shlex.quote(include)}",
    )
