"""Reasons why a package without errors is reported as unchecked instead of passed."""

from collections.abc import Sequence
from itertools import chain

from cudagate.analysis.dynamic_linking import is_python_module
from cudagate.analysis.file_tree import is_in_site_packages
from cudagate.checks.context import CheckContext, path_matches
from cudagate.checks.result import RUN_TIME_KERNELS_PROBLEM, WaivedFinding
from cudagate.checks.rules import fatbin_integrity, runtime_compiler
from cudagate.checks.rules.device_code import list_kernel_compilers
from cudagate.cuda.libraries import is_driver_library
from cudagate.packages.inventory import ArtifactKind
from cudagate.packages.providers import find_component, is_nvidia_package
from cudagate.util.text import format_list

_PACKAGE_SUFFIXES = (".whl", ".conda", ".tar.bz2")


def get_unchecked_reason(
    context: CheckContext, completed_checks: Sequence[str], waived_findings: Sequence[WaivedFinding]
) -> str | None:
    paths = [binary.path for binary in context.inventory.binaries]
    for pattern in context.options.binaries:
        if not any(path_matches(path, pattern) for path in paths):
            return (
                f"--binary {pattern!r} matches none of the package's binaries "
                f"({format_list(paths, 4) or 'none'})"
            )
    if context.installation:
        return _get_installed_unchecked_reason(context)
    if not completed_checks:
        return "none of the selected checks applies to the package"
    corrupt_paths = [binary.path for binary in context.binaries if binary.faults]
    if corrupt_paths and fatbin_integrity.CHECK.name not in completed_checks:
        return (
            f"the device code of {format_list(corrupt_paths, 4)} is corrupt and cannot be read; "
            "run fatbin-integrity"
        )
    if context.target.archs and (packages := _find_unread_packages(context)):
        return (
            f"nested packages were not opened ({format_list(packages, 4)}); verify each separately"
        )
    if context.device_code or any(
        entry.finding.check == "device-code" for entry in waived_findings
    ):
        return None
    if context.target.is_cpu_variant:
        return None
    if runtime_compiler.CHECK.name in completed_checks and _has_bundled_compiler(context):
        return None
    has_embedded_code = any(binary.embedded for binary in context.binaries)
    if context.target.archs and not has_embedded_code and list_kernel_compilers(context):
        return RUN_TIME_KERNELS_PROBLEM
    if context.target.archs:
        return "the artifact has no loadable kernels, so the declared GPUs were not checked"
    if context.cuda_libraries or has_embedded_code:
        return None
    if context.binaries and context.label.is_cuda and "device-code" in completed_checks:
        return None  # device-code has already explained the absence of kernels
    opened_names = (
        name for binary in context.binaries if binary.host for name in binary.host.opened_names
    )
    if any(find_component(name) or is_driver_library(name) for name in opened_names):
        return None
    if context.loadable_binaries and any(
        is_nvidia_package(requirement.name) for requirement in context.dependencies
    ):
        return None
    return "nothing to verify: the artifact has no device code and uses no CUDA library"


def _get_installed_unchecked_reason(context: CheckContext) -> str | None:
    if unread_members := [
        member for member in context.inventory.unread if context.is_selected(member.path)
    ]:
        return f"{unread_members[0].path} cannot be read: {unread_members[0].reason}"
    manually_loaded_paths = [
        binary.path
        for binary in context.binaries
        if binary.embedded
        and not find_component(binary.name)
        and (is_python_module(binary) or not is_in_site_packages(binary.path))
        and context.roles.is_required(binary, context.package)
    ]
    if manually_loaded_paths and not (
        context.device_code or context.package.is_nvidia or _has_bundled_compiler(context)
    ):
        return f"all device code is loaded manually, in {format_list(manually_loaded_paths, 3)}"
    return None


def _has_bundled_compiler(context: CheckContext) -> bool:
    """Return whether the package has its own compiler for each GPU, which decides its verdict."""
    paths = {binary.path for binary in context.binaries}
    return bool(context.target.archs) and all(
        any(compiler.path in paths for compiler in chain(*context.find_compilers(gpu)))
        for gpu in context.target.archs
    )


def _find_unread_packages(context: CheckContext) -> list[str]:
    """Return the nested packages left unopened in a directory that has unpackaged binaries."""
    inventory = context.inventory
    if inventory.kind is not ArtifactKind.DIRECTORY or inventory.name:
        return []
    nested_paths = (member.path for member in inventory.unread if "/" in member.path)
    return [
        path
        for path in nested_paths
        if path.endswith(_PACKAGE_SUFFIXES) and context.is_selected(path)
    ]
