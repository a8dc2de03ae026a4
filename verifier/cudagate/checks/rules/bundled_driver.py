"""Checks for driver libraries other than the machine's, which must match its kernel module."""

import posixpath
from dataclasses import replace
from typing import NamedTuple

from cudagate.analysis.loaded_driver import DriverMatch, is_host_driver, match_driver
from cudagate.analysis.target import Machine
from cudagate.binary.records import Binary, DriverKind, DynamicLinkInfo
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, get_severity
from cudagate.checks.messages import Message, define_problem
from cudagate.cuda.libraries import is_driver_library
from cudagate.cuda.version import Version
from cudagate.util.text import format_list

CHECK = Check("bundled-driver")


class _Location(NamedTuple):
    path: str
    variable_directory: str  # the entry of LD_LIBRARY_PATH that leads to `path`, or empty


def run(context: CheckContext) -> CheckOutput:
    if context.installation:
        yield from _check_loaded_drivers(context)
        return
    inventory, driver_kinds = context.inventory, {}
    for binary in context.binaries:
        host = binary.host or DynamicLinkInfo()
        if host.driver or is_driver_library(binary.name) or is_driver_library(host.soname or ""):
            driver_kinds[binary.path] = host.driver or DriverKind.REAL
    if not driver_kinds:
        # A file that cannot be parsed as a library still shadows the real driver.
        files = (
            path
            for path in inventory.members
            if path not in inventory.links and ".py" not in path[-4:]
        )
        driver_paths = sorted(path for path in files if is_driver_library(posixpath.basename(path)))
        driver_kinds = {path: DriverKind.REAL for path in driver_paths if context.is_selected(path)}
    for path, kind in driver_kinds.items():
        yield CHECK.error((_describe_stub if kind is DriverKind.STUB else _describe_driver)(), path)


def _check_loaded_drivers(context: CheckContext) -> CheckOutput:
    """Check the driver libraries that the loader resolves. Other installed copies are harmless."""
    library_path = context.installation.system.library_path if context.installation else ()
    for link in {
        (link.root.path, link.library_path): link
        for link in context.iter_links()
        if is_driver_library(link.soname)
    }.values():
        if not (link.library and link.library.host and link.library_path):
            continue
        directory = posixpath.dirname(link.library_path)
        location = _Location(link.library_path, directory * (directory in library_path))
        library, machine = link.library.host, context.target.machine
        if library.driver is DriverKind.STUB:
            finding = CHECK.error(_describe_stub_loaded(location), link.root)
        elif is_host_driver(context.environment, link.library_path):
            continue
        elif library.driver and library.release and machine and link.soname.startswith("libcuda"):
            finding = _check_driver_version(library, machine, location, link.root)
        elif link.library.path in context.environment.owner_by_path:
            severity = get_severity(library.driver is None)
            finding = CHECK.create_finding(severity, _describe_driver_loaded(location), link.root)
        else:
            continue
        yield replace(finding, fields={**finding.fields, "loaded_path": location.path})


def _check_driver_version(
    library: DynamicLinkInfo, machine: Machine, location: _Location, root: Binary
) -> Finding:
    match = match_driver(library, machine)
    if match is DriverMatch.UNKNOWN:
        return CHECK.warning(_describe_driver_loaded(location), root)
    if match in (DriverMatch.SAME_VERSION, DriverMatch.FORWARD_COMPATIBLE):
        return CHECK.note(_describe_compatible_driver(location, library.release, match), root)
    return CHECK.error(_describe_driver_mismatch(location, library, machine, match), root)


# Messages

_STUB_SYMPTOM = "CUDA driver is a stub library (error 34)"
_EXCLUDE_FIX = (
    "exclude the library (auditwheel repair --exclude libcuda.so.1); the GPU's driver installs it"
)
_DRIVER_MISMATCH_SYMPTOM = (
    "system has unsupported display driver / cuda driver combination (error 803)"
)


def _suggest_removal(location: _Location) -> str:
    if location.variable_directory:
        return f"remove {location.variable_directory} from LD_LIBRARY_PATH"
    return f"remove {location.path}"


@define_problem("stub")
def _describe_stub(_finding: Finding) -> Message:
    return Message(
        "is the link-time stub of NVIDIA's driver, and can be loaded instead of the machine's",
        _STUB_SYMPTOM,
        _EXCLUDE_FIX,
    )


@define_problem("driver")
def _describe_driver(_finding: Finding) -> Message:
    return Message(
        "is a library of NVIDIA's driver, and can be loaded instead of the machine's",
        _DRIVER_MISMATCH_SYMPTOM,
        _EXCLUDE_FIX,
    )


@define_problem("stub-loaded")
def _describe_stub_loaded(_finding: Finding, location: _Location) -> Message:
    return Message(
        f"will load the stub {location.path} instead of the driver",
        _STUB_SYMPTOM,
        installer_fix=_suggest_removal(location),
    )


@define_problem("driver-loaded")
def _describe_driver_loaded(_finding: Finding, location: _Location) -> Message:
    return Message(
        f"will load {location.path} instead of this machine's driver",
        _DRIVER_MISMATCH_SYMPTOM,
        installer_fix="unless it is a forward-compatibility package on a data-centre GPU, "
        + _suggest_removal(location),
    )


@define_problem("driver-fits")
def _describe_compatible_driver(
    _finding: Finding, location: _Location, version: Version | None, match: DriverMatch
) -> Message:
    relation = (
        "the machine's version"
        if match is DriverMatch.SAME_VERSION
        else "which supports the machine's kernel module on data-centre GPUs"
    )
    return Message(f"will load {location.path}, of driver {version}, {relation}")


@define_problem("driver-mismatch")
def _describe_driver_mismatch(
    _finding: Finding,
    location: _Location,
    driver_library: DynamicLinkInfo,
    machine: Machine,
    match: DriverMatch,
) -> Message:
    symptom = _DRIVER_MISMATCH_SYMPTOM
    if match is DriverMatch.OLDER:
        cause = f"which is older than the machine's driver {machine.driver}"
    elif match is DriverMatch.UNSUPPORTED_GPU:
        cause = f"and forward compatibility from driver {machine.driver} excludes GeForce GPUs"
        symptom = "forward compatibility was attempted on non supported HW (error 804)"
    else:
        branches = format_list(driver_library.compatible_branches)
        cause = f"which does not support driver {machine.driver}" + f", only {branches}" * bool(
            branches
        )
    return Message(
        f"will load {location.path}, of driver {driver_library.release}, {cause}",
        symptom,
        installer_fix=_suggest_removal(location),
    )
