"""Checks that the libraries of an installed package match its install record."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cudagate.analysis.environment import Package
from cudagate.analysis.file_tree import is_in_site_packages
from cudagate.analysis.installed.file_tree import DiskTree, is_shared_object
from cudagate.analysis.installed.records import get_top_level_modules
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason, get_severity
from cudagate.checks.messages import Message, define_problem, format_load_error
from cudagate.packages.providers import find_component
from cudagate.util.text import format_list

CHECK = Check("installed-files", installed_only=True)


def run(context: CheckContext) -> CheckOutput:
    installation, record = context.installation, context.package.record
    if not (installation and record):
        return
    disk = installation.disk
    libraries = [
        path
        for path in record.files
        if is_shared_object(path) and context.is_selected(disk.get_display_name(path))
    ]
    init_files = [
        f"{site}/{name}/__init__.py"
        for site in installation.sites
        for name in get_top_level_modules(record, [site])
    ]
    expected_paths = [
        *libraries,
        *(path for path in init_files if path in record.files and not context.package.is_nvidia),
    ]
    if missing_paths := [path for path in expected_paths if _is_file_missing(disk, path)]:
        names = tuple(map(_strip_site_packages, map(disk.get_display_name, missing_paths)))
        is_required = not context.package.loadable_binaries or any(
            _is_file_required(context, path) for path in missing_paths
        )
        yield CHECK.create_finding(
            get_severity(is_required),
            _describe_missing_files(files=names, package=str(context.package)),
        )
        yield InconclusiveReason(f"missing files cannot be checked: {format_list(names, 3)}")
    changed_paths_by_writer: dict[Package | None, list[str]] = defaultdict(list)
    for path in libraries:
        binary, recorded_sha256 = disk.get_binary(path), record.files[path]
        if binary and recorded_sha256 and disk.sha256[binary.path] != recorded_sha256:
            changed_paths_by_writer[
                _find_overwriting_package(context, path, disk.sha256[binary.path])
            ].append(binary.path)
    for writer, paths in changed_paths_by_writer.items():
        if writer is None:
            yield CHECK.warning(
                _describe_modified_files(
                    files=tuple(map(_strip_site_packages, paths)), package=str(context.package)
                )
            )
        else:
            # A newer NVIDIA library usually works. The `symbols` check reports when it does not.
            is_nvidia_library = all(find_component(path.rpartition("/")[2]) for path in paths)
            severity = get_severity(
                not is_nvidia_library
                or _parse_version_numbers(writer) < _parse_version_numbers(context.package)
            )
            yield CHECK.create_finding(
                severity,
                _describe_overwritten_files(
                    writer=str(writer),
                    files=tuple(map(_strip_site_packages, paths)),
                    package=str(context.package),
                    writer_name=writer.name,
                    writer_is_conda=bool(writer.inventory.conda),
                ),
            )


def _parse_version_numbers(package: Package) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", package.version)]


def _strip_site_packages(name: str) -> str:
    return name.rpartition("-packages/")[2]


def _is_file_missing(disk: DiskTree, path: str) -> bool:
    """Return whether `path` is missing.

    A dangling development symlink such as libcuda.so may be intentional, so it does not count as
    missing.
    """
    return not disk.is_file(path) and not (path.endswith(".so") and disk.read_link(path))


def _is_file_required(context: CheckContext, path: str) -> bool:
    """Return whether Python imports `path` or a required binary links it."""
    name = path.rpartition("/")[2]
    if is_in_site_packages(path) and not name.startswith("lib"):
        return True
    return any(
        link.is_missing and link.soname == name and context.roles.is_required(link.root, package)
        for package in context.environment.packages
        for link in context.graph.iter_links(package)
    )


def _find_overwriting_package(context: CheckContext, path: str, sha256: str) -> Package | None:
    other_packages = (
        package
        for package in context.environment.packages
        if package.record and package is not context.package
    )
    return next(
        (
            package
            for package in other_packages
            if package.record and package.record.files.get(path) == sha256
        ),
        None,
    )


# Messages

_IMPORT_SYMPTOM = "ImportError, or a missing attribute or operator"


@define_problem("gone")
def _describe_missing_files(finding: Finding, files: Sequence[str], package: str) -> Message:
    return Message(
        f"the install record lists {format_list(files, 2)}, which is missing; uninstalling a "
        "package that shares the file causes this",
        format_load_error(finding),
        installer_fix=f"install {package} again: {advice.suggest_reinstall(finding.installer)}",
    )


@define_problem("changed")
def _describe_modified_files(finding: Finding, files: Sequence[str], package: str) -> Message:
    return Message(
        f"{format_list(files, 2)} differs from its record, and was checked as it is now",
        "nothing, if it was stripped or patched intentionally",
        installer_fix=f"install {package} again: {advice.suggest_reinstall(finding.installer)}",
    )


@define_problem("overwritten")
def _describe_overwritten_files(
    finding: Finding,
    writer: str,
    files: Sequence[str],
    package: str,
    writer_name: str,
    writer_is_conda: bool,
) -> Message:
    return Message(
        f"{writer} has overwritten {format_list(files, 2)}, which both packages own",
        f"an undefined symbol, {_IMPORT_SYMPTOM}",
        installer_fix=f"keep only {package}: "
        f"{advice.suggest_removal(finding.installer, writer_name, writer_is_conda)}, and then "
        f"{advice.suggest_reinstall(finding.installer)}",
    )
