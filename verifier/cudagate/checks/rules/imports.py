"""`doctor --import`: imports each package in a subprocess and reports the result."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from cudagate.analysis.installed.imports import (
    ImportResult,
    ImportTrace,
    get_import_variables,
    import_in_child,
)
from cudagate.analysis.installed.records import get_top_level_modules
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason, Severity
from cudagate.checks.messages import Message, define_problem, format_kernels
from cudagate.packages.providers import find_component
from cudagate.util.text import format_list

CHECK = Check("import", installed_only=True)
_MISSING_DRIVER_PATTERN = re.compile(
    r"lib(cuda|nvidia-ml)\.so[.0-9]*: cannot open shared object file|NVML Shared Library Not Found"
)
_LIBRARY_CHECKS = ("needed-libs", "opened-libs")


def run(context: CheckContext) -> CheckOutput:
    machine = context.target.machine
    for module, result in _import_modules(context):
        trace = result.trace or ImportTrace()
        if result.problem:
            yield InconclusiveReason(f"`import {module}` {result.problem}")
        elif trace.unsupported:
            yield InconclusiveReason(
                f"`import {module}` needs what the emulator lacks: {trace.unsupported[0]}"
            )
        elif result.error is None:
            yield CHECK.note(_describe_import_success(module, result.trace))
        elif _MISSING_DRIVER_PATTERN.search(result.error) and not (machine and machine.is_local):
            yield InconclusiveReason(
                f"`import {module}` requires the GPU's driver, which is not installed on this "
                "machine"
            )
        else:
            yield CHECK.error(_describe_import_failure(module=module, error_text=result.error))
        yield from _check_trace(context, module, trace)


def _import_modules(context: CheckContext) -> list[tuple[str, ImportResult]]:
    """Import each top-level module: once, or on the emulator once for each arch of the machine."""
    installation, record = context.installation, context.package.record
    if not (installation and record):
        return []
    environment, machine = context.environment, context.target.machine
    importer = context.options.emulated_importer
    # `nvidia` is a namespace directory of NVIDIA's wheels, without code.
    modules = [
        name for name in get_top_level_modules(record, installation.sites) if name != "nvidia"
    ]
    results = []
    for module in modules:
        if not (importer and machine):
            run_import = partial(import_in_child, installation, module, get_import_variables())
            results.append((module, environment.get_or_compute((ImportResult, module), run_import)))
            continue
        for gpu in {gpu.arch: gpu for gpu in machine.gpus}.values():
            single_gpu_machine = replace(machine, gpus=(gpu,), driver=context.target.driver)
            run_import = partial(importer, installation, module, single_gpu_machine)
            key = ImportResult, module, gpu.arch, context.target.driver
            results.append((module, environment.get_or_compute(key, run_import)))
    return results


def _check_trace(context: CheckContext, module: str, trace: ImportTrace) -> CheckOutput:
    for error_text in trace.errors:
        yield CHECK.error(_describe_gpu_error(module, error_text, is_handled=False))
    for error_text in trace.handled_errors:
        yield CHECK.warning(_describe_gpu_error(module, error_text, is_handled=True))
    for name, requester in trace.failed_opens.items():
        if not context.is_provided(name):
            copies = context.environment.find_library_copies(name)
            directory = posixpath.dirname(copies[0][0]) if copies else None
            caller = posixpath.basename(requester)
            yield CHECK.warning(_describe_failed_open(module, name, caller, directory))
    if trace.missing_symbols:
        yield CHECK.note(_describe_missing_symbols(module, trace.missing_symbols))


def refute_library_findings(context: CheckContext, findings: Iterable[Finding]) -> list[Finding]:
    """Replace with a note each finding about libraries that the emulated imports all loaded.

    The loader does not search again for a soname that is loaded.
    """
    results = _import_modules(context) if context.options.emulated_importer else []
    traces = [result.trace for _, result in results if result.trace and result.error is None]
    loaded_paths = {name: path for trace in traces for name, path in trace.loaded_paths.items()}

    def refute_finding(finding: Finding) -> Finding:
        names = finding.fields.get("names", ()) if finding.check in _LIBRARY_CHECKS else ()
        if finding.severity is Severity.NOTE or not (names and loaded_paths.keys() >= set(names)):
            return finding
        note = CHECK.note(_describe_preloaded_libraries(names), finding.binary)
        return replace(note, installer=finding.installer)

    return list(map(refute_finding, findings))


# Messages


def _format_cuda_libraries(loaded_paths: Mapping[str, str]) -> str:
    paths = (
        posixpath.normpath(path) for name, path in loaded_paths.items() if find_component(name)
    )
    return format_list(sorted(path.rpartition("-packages/")[2] for path in paths))


@define_problem("works")
def _describe_import_success(_finding: Finding, module: str, trace: ImportTrace | None) -> Message:
    if trace is None:
        return Message(f"`import {module}` works")
    libraries = _format_cuda_libraries(trace.loaded_paths) or "no CUDA library"
    kernels = format_kernels(sorted(trace.launch_counts), 3) or "no kernel"
    return Message(
        f"`import {module}` works on the emulator. It loads {libraries}, and launches {kernels}"
    )


@define_problem("fails")
def _describe_import_failure(finding: Finding, module: str, error_text: str) -> Message:
    reinstall = advice.suggest_reinstall(finding.installer)
    return Message(
        f"`import {module}` fails: {error_text}",
        error_text,
        installer_fix=f"fix the error in that message, or {reinstall}",
    )


@define_problem("gpu-error")
def _describe_gpu_error(
    _finding: Finding, module: str, error_text: str, is_handled: bool
) -> Message:
    return Message(
        f"`import {module}` {'handles' if is_handled else 'causes'} a GPU error: {error_text}",
        "a fallback to the CPU" if is_handled else "a CUDA error at import or at the next call",
    )


@define_problem("open-failed")
def _describe_failed_open(
    finding: Finding, module: str, soname: str, caller: str, directory: str | None
) -> Message:
    return Message(
        f"`import {module}` tries to open {soname}, from {caller}, and loads no version of it",
        f"{soname}: cannot open shared object file, or a silent fallback to the CPU",
        installer_fix=f"`export LD_LIBRARY_PATH={shlex.quote(directory)}`"
        if directory
        else advice.suggest_library(finding.installer, soname),
    )


@define_problem("lookup-failed")
def _describe_missing_symbols(_finding: Finding, module: str, symbols: Sequence[str]) -> Message:
    return Message(f"`import {module}` looks up {format_list(symbols, 5)}, and finds no definition")


@define_problem("preloaded")
def _describe_preloaded_libraries(_finding: Finding, names: Sequence[str]) -> Message:
    return Message(
        f"cannot find {format_list(names, 6)} by its search path, but the import loads it first"
    )
