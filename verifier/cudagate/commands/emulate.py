"""`cudagate emulate`: runs any command on the emulator, once for each arch."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cudagate.cuda.arch import Arch, parse_arch_list
from cudagate.cuda.drivers import driver_supports_gpu, parse_driver
from cudagate.cuda.gpus import find_gpu
from cudagate.cuda.version import Version
from cudagate.emulator.check_kinds import ALL_CHECKS, CheckKind
from cudagate.emulator.machine import MAX_DEVICE_COUNT, EmulatedMachine, get_newest_driver
from cudagate.util.capture_files import (
    CAPTURE_FIX,
    DEFAULT_OUTPUT_DIRECTORY,
    SHARED_CUDART_FIX,
    is_trusted_directory,
    list_capture_files,
    list_package_directories,
)
from cudagate.util.errors import ExitCode, UsageError
from cudagate.util.files import write_json
from cudagate.util.policy import parse_skipped_checks
from cudagate.util.text import escape_control_characters, format_count
lazy from cudagate.binary.device_code.kernel_names import demangle_symbol, format_short_name
lazy from cudagate.checks.waivers import load_project_settings
lazy from cudagate.commands.common.options import remove_emulate_report
lazy from cudagate.emulator.capture_requests import prepare_run_directory, read_notes
lazy from cudagate.emulator.compile_server import use_compile_server
lazy from cudagate.emulator.environment import Emulator
lazy from cudagate.emulator.hooks.cudagate_trace import get_error_cause
lazy from cudagate.emulator.run import CommandRun, run_command
lazy from cudagate.emulator.selection import is_ptx_for_arch
lazy from cudagate.emulator.trace import (
    FAILURE_KINDS,
    UNSUPPORTED_KINDS,
    EventKind,
    TraceEvent,
    describe_library_calls,
)
lazy from cudagate.packages.providers import find_component
lazy from cudagate.util.cache import create_scratch_directory

REPORT_SCHEMA = 1
DEFAULT_GPU = Arch(80)
_MAX_PRINTED_LINES = 20  # of each kind, for each run


@dataclass(frozen=True, kw_only=True)
class EmulatorError:
    """An error that a check found."""

    kind: str
    kernel: str | None  # demangled; None for an error of the host code
    file: str | None  # None without line information
    line: int | None
    message: str
    test: str | None  # the pytest test in which it first occurred
    summary: str  # all of the above on one line


@dataclass(frozen=True, kw_only=True)
class EmulatorRun:
    """One run of the command."""

    arch: Arch
    driver: Version
    exit_code: int  # the command's own
    errors: tuple[EmulatorError, ...]
    unsupported: tuple[str, ...]
    kernels: Mapping[str, int]  # the number of launches of each demangled kernel
    notes: tuple[str, ...]


@dataclass(frozen=True)
class EmulationResult:
    runs: tuple[EmulatorRun, ...]

    @property
    def exit_code(self) -> int:
        if any(run.errors for run in self.runs):
            return ExitCode.BLOCKED
        if any(run.unsupported for run in self.runs):
            return ExitCode.UNCHECKED
        return next((run.exit_code for run in self.runs if run.exit_code), ExitCode.PASSED)

    def to_json(self) -> dict[str, Any]:
        """Return the document that --report writes."""
        error_keys = ("kind", "kernel", "file", "line", "message", "test")
        runs = [
            {
                "arch": run.arch.sm,
                "driver": str(run.driver),
                "exit_code": run.exit_code,
                "errors": [{key: vars(error)[key] for key in error_keys} for error in run.errors],
                "unsupported": list(run.unsupported),
                "kernels": dict(run.kernels),
                "notes": list(run.notes),
            }
            for run in self.runs
        ]
        return {"schema": REPORT_SCHEMA, "runs": runs}


def emulate(
    command: Sequence[str | os.PathLike[str]],
    *,
    gpu: str | Iterable[str] = (),
    arch: str | Iterable[str] = (),
    driver: str | None = None,
    device_count: int = 1,
    skip_check: str | Iterable[str] = (),
    capture_directory: str | os.PathLike[str] | None = None,
) -> EmulationResult:
    """Run `command`, a program and its arguments, on the emulator: once for each `gpu` and `arch`.

    The command inherits this process's standard streams, environment and working directory.
    """
    machines = _parse_machines(_to_list(gpu), _to_list(arch), driver, device_count)
    checks = _parse_checks(_to_list(skip_check))
    return EmulationResult(tuple(_iter_runs(command, machines, checks, capture_directory)))


def _to_list(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _split_at_commas(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def _parse_machines(
    gpu_names: Sequence[str], arch_lists: Sequence[str], driver: str | None, device_count: int
) -> list[EmulatedMachine]:
    if not 1 <= device_count <= MAX_DEVICE_COUNT:
        raise UsageError(f"--device-count must be from 1 to {MAX_DEVICE_COUNT}, got {device_count}")
    gpus = [find_gpu(name).arch.base_arch for name in _split_at_commas(gpu_names)]
    gpus += [gpu for text in arch_lists for gpu in parse_arch_list(text).gpus]
    version = None if driver is None else parse_driver(driver)
    machines = [
        EmulatedMachine(gpu, version or get_newest_driver(gpu), device_count)
        for gpu in dict.fromkeys(gpus or [DEFAULT_GPU])
    ]
    for machine in machines:
        if not driver_supports_gpu(machine.driver, machine.gpu):
            fix = "choose another --gpu or --arch, or omit --driver"
            raise UsageError(f"driver {machine.driver} does not support {machine.gpu.sm}", fix)
    return machines


def _parse_checks(skipped_lists: Sequence[str]) -> frozenset[CheckKind]:
    return ALL_CHECKS - parse_skipped_checks(skipped_lists)


def _iter_runs(
    command: Sequence[str | os.PathLike[str]],
    machines: Sequence[EmulatedMachine],
    checks: frozenset[CheckKind],
    capture_directory: str | os.PathLike[str] | None,
) -> Iterator[EmulatorRun]:
    if isinstance(command, str) or not command:
        fix = "write `cudagate emulate -- pytest`, or in Python `emulate(['pytest'])`"
        raise UsageError(f"expected a program and its arguments, got {command!r}", fix)
    argv = [os.fspath(argument) for argument in command]
    waivers = load_project_settings(Path.cwd()).waivers
    output_directory = _find_output_directory(capture_directory)
    with use_compile_server() as server_name:
        emulator = Emulator.prepare_local(server_name)
        for machine in machines:
            with _use_captures(emulator, output_directory) as (run_emulator, notes):
                command_run = run_command(argv, run_emulator, machine, checks, waivers)
            yield _summarize_run(command_run, machine, notes)
            if command_run.is_interrupted:
                return


def _find_output_directory(capture_directory: str | os.PathLike[str] | None) -> Path | None:
    """Return the directory with the captures to use: by default the nearest dist/ that has any."""
    if capture_directory is None:
        paths = (path / DEFAULT_OUTPUT_DIRECTORY for path in (Path.cwd(), *Path.cwd().parents))
        trusted_paths = (path for path in paths if is_trusted_directory(path, Path.cwd()))
        return next((path for path in trusted_paths if _has_captures(path)), None)
    if not _has_captures(directory := Path(capture_directory)):
        fix = "give the --output-directory of `cudagate capture`, which contains .ptx/"
        raise UsageError(f"--capture-directory: there is no capture in {directory}", fix)
    return directory


def _has_captures(output_directory: Path) -> bool:
    return bool(list_capture_files(list_package_directories(output_directory)))


@contextmanager
def _use_captures(
    emulator: Emulator, output_directory: Path | None
) -> Iterator[tuple[Emulator, list[str]]]:
    """Yield the emulator for one run, and a list that gets the notes on captures afterwards."""
    notes: list[str] = []
    if not output_directory:
        yield emulator, notes
        return
    with create_scratch_directory() as directory:
        twin_directory = prepare_run_directory(directory, output_directory)
        yield (
            replace(
                emulator,
                artifact_directory=directory,
                requests_captures=True,
                twin_directory=twin_directory,
            ),
            notes,
        )
        notes += read_notes(directory)


def _summarize_run(
    command_run: CommandRun, machine: EmulatedMachine, capture_notes: Sequence[str]
) -> EmulatorRun:
    events, kernels = command_run.events, Counter[str]()
    for name, count in command_run.launch_counts.items():
        kernels[_demangle_kernel(name)] += count
    errors_by_cause: dict[tuple[object, ...], TraceEvent] = {}
    for event in command_run.unexpected_events:
        if event.kind in FAILURE_KINDS:
            cause = get_error_cause(
                event.check or "", event.kernel, event.message, event.file, event.line
            )
            errors_by_cause.setdefault(cause, event)
    return EmulatorRun(
        arch=machine.gpu,
        driver=machine.driver,
        exit_code=command_run.exit_code,
        errors=tuple(map(_convert_error, errors_by_cause.values())),
        unsupported=tuple(dict.fromkeys(_iter_unsupported_reasons(command_run))),
        kernels=kernels,
        notes=(
            *capture_notes,
            *dict.fromkeys(filter(None, map(_get_note, events))),
            *describe_library_calls(events),
            *(
                f"a process ended while it ran the kernel {format_short_name(kernel)}"
                for kernel in command_run.unfinished_kernels
            ),
            *(
                f"{name} still runs in the background, and its CUDA calls are not checked"
                for name in command_run.background_processes
            ),
        ),
    )


def _iter_unsupported_reasons(command_run: CommandRun) -> Iterator[str]:
    events = command_run.events
    yield from (_describe_unsupported(event) for event in events if event.kind in UNSUPPORTED_KINDS)
    for name in command_run.killed_processes:
        yield f"{name} launched kernels and outlived the command, so it was killed; wait for it"
    if not command_run.is_trace_complete:
        yield "a process could not record its events; free disk space, or set TMPDIR"


def _demangle_kernel(name: str) -> str:
    return demangle_symbol(name).removeprefix("void ")


def _convert_error(event: TraceEvent) -> EmulatorError:
    test = event.test.rpartition(" (")[0]  # without the phase
    return EmulatorError(
        kind=str(event.check or CheckKind.DEVICE_ASSERT),
        kernel=_demangle_kernel(event.kernel) or None,
        file=event.file or None,
        line=event.line or None,
        message=event.message,
        test=test or None,
        summary=f"{event} [{test}]" if test else str(event),
    )


def _describe_unsupported(event: TraceEvent) -> str:
    is_user_code = event.kind is EventKind.RUNTIME and not find_component(event.runtime_file)
    fix = (
        f". If that is your code, it links cudart statically: {CAPTURE_FIX}, or {SHARED_CUDART_FIX}"
    )
    return f"{event}{fix if is_user_code else ''}"


def _get_note(event: TraceEvent) -> str:
    if event.kind is EventKind.SUBSTITUTION and not is_ptx_for_arch(event.ptx, event.image):
        return (
            f"{event.location or 'a module'}: a GPU runs the {event.image} cubin, but the emulator "
            f"ran {event.ptx} PTX, which can take other __CUDA_ARCH__ branches; "
            f"{CAPTURE_FIX}"
        )
    if event.kind in (EventKind.UNCHECKED, EventKind.WAIVED):
        return str(event)
    return event.message if event.kind is EventKind.HOST_OPS else ""


def format_run(run: EmulatorRun, *, always_summarize: bool) -> Iterator[str]:
    """Yield the diagnostics of `run`. There are none if it used no kernel and had no problem."""
    errors = [error.summary for error in run.errors]
    for label, lines in (("note", run.notes), ("unsupported", run.unsupported), ("error", errors)):
        yield from (f"{label}: {line}" for line in lines[:_MAX_PRINTED_LINES])
        if (omitted_count := len(lines) - _MAX_PRINTED_LINES) > 0:
            yield f"{label}: {omitted_count} more; --report lists all"
    if always_summarize or run.kernels or errors or run.unsupported:
        launch_count = sum(run.kernels.values())
        yield (
            f"{run.arch.sm}, driver {run.driver}: "
            f"{launch_count} {'launch' if launch_count == 1 else 'launches'} of "
            f"{format_count(len(run.kernels), 'kernel')}, {format_count(len(errors), 'error')}"
            + (f", {len(run.unsupported)} unsupported" if run.unsupported else "")
            + (f"; the command exited with {run.exit_code}" if run.exit_code else "")
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "exit codes: 1 if a check failed, else 3 if the command needed an unsupported feature, "
        "else the command's own"
    )
    parser.add_argument(
        "--gpu", action="append", default=[], metavar="NAME", help="the GPU, such as T4"
    )
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        metavar="LIST",
        help=f"run the command once for each of these archs (default: {DEFAULT_GPU.sm})",
    )
    parser.add_argument(
        "--driver", metavar="VERSION", help="the driver (default: the newest for the GPU)"
    )
    parser.add_argument(
        "--device-count", type=int, default=1, metavar="N", help="the number of GPUs (default: 1)"
    )
    parser.add_argument(
        "--skip-check",
        action="append",
        default=[],
        metavar="KIND[,KIND]",
        help=f"turn checks off: {', '.join(CheckKind)}",
    )
    parser.add_argument(
        "--capture-directory",
        type=Path,
        metavar="DIR",
        help="the output directory of `cudagate capture` (default: the nearest dist/ upwards)",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="the program to run, and its arguments",
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    machines = _parse_machines(args.gpu, args.arch, args.driver, args.device_count)
    if args.report and not args.report.absolute().parent.is_dir():
        raise UsageError(f"--report: there is no directory {args.report.parent}")
    if args.report:
        remove_emulate_report(args.report)
    runs = []
    for emulator_run in _iter_runs(
        command, machines, _parse_checks(args.skip_check), args.capture_directory
    ):
        runs.append(emulator_run)
        for line in format_run(emulator_run, always_summarize=len(machines) > 1):
            print(escape_control_characters(f"cudagate: {line}"), file=sys.stderr, flush=True)
    result = EmulationResult(tuple(runs))
    if args.report:
        write_json(args.report, result.to_json())
    return result.exit_code
