"""`doctor --emulate`: imports a module on the emulator, with the dynamic loader's log enabled."""

import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from cudagate.analysis.environment import Installation
from cudagate.analysis.installed.imports import (
    EmulatedImporter,
    ImportResult,
    ImportTrace,
    get_import_variables,
    import_in_child,
)
from cudagate.analysis.target import Machine
from cudagate.binary.records import CUDA_API_PATTERN
from cudagate.cuda.libraries import split_soname
from cudagate.emulator.compile_server import use_compile_server
from cudagate.emulator.environment import Emulator, merge_variables
from cudagate.emulator.machine import EmulatedMachine, get_newest_driver
from cudagate.emulator.trace import (
    FAILURE_KINDS,
    UNSUPPORTED_KINDS,
    EventKind,
    TraceEvent,
    drop_handled_errors,
    iter_counted_events,
)
from cudagate.packages.providers import find_component
from cudagate.testing.agent.cudagate_loader_log import (
    LOG_ENTRY,
    LOG_PREFIX,
    get_logging_variables,
)

_FAILED_LOOKUP = re.compile(r"symbol lookup error: undefined symbol: (\w+)")


@contextmanager
def use_emulated_importer() -> Iterator[EmulatedImporter]:
    with use_compile_server() as server_name:
        yield partial(_import_on_emulator, Emulator.prepare_local(server_name))


def _import_on_emulator(
    emulator: Emulator, installation: Installation, module: str, machine: Machine
) -> ImportResult:
    (gpu,) = machine.archs
    emulated_machine = EmulatedMachine(gpu, machine.driver or get_newest_driver(gpu))
    with tempfile.TemporaryDirectory(prefix="cudagate-", ignore_cleanup_errors=True) as directory:
        (trace_path := Path(directory, "trace")).touch()
        variables = emulator.get_variables(emulated_machine, trace_path)
        variables |= get_logging_variables(directory)
        result = import_in_child(
            installation, module, merge_variables(get_import_variables(), variables)
        )
        if result.problem:
            return result
        # A library that a subprocess loads is not available to the importing process.
        log_path = Path(directory, f"{LOG_PREFIX}.{result.process_id}")
        if not log_path.exists():
            return ImportResult(problem="left no log of glibc's dynamic loader")
        with log_path.open(errors="surrogateescape") as lines:
            trace = _parse_loader_log(lines, installation)
        return replace(result, trace=_add_emulator_events(trace, trace_path))


def _parse_loader_log(lines: Iterable[str], installation: Installation) -> ImportTrace:
    loaded_paths, requesters, missing_symbols = {}, dict[str, str](), dict[str, None]()
    for line in lines:
        if entry := LOG_ENTRY.search(line):
            if path := entry["path"]:
                name = posixpath.basename(path)
                is_cuda_library = find_component(name) is not None
                link_info = installation.disk.get_link_info(path) if is_cuda_library else None
                loaded_paths[(link_info and link_info.soname) or name] = path
            elif entry["name"] and "dynamically loaded" in line:
                requesters.setdefault(posixpath.basename(entry["name"]), entry["requester"])
        elif (lookup := _FAILED_LOOKUP.search(line)) and CUDA_API_PATTERN.match(lookup[1]):
            missing_symbols[lookup[1]] = None
    loaded_stems = {split_soname(name)[0] for name in loaded_paths}
    failed_opens = {
        name: requester
        for name, requester in requesters.items()
        if find_component(name) and split_soname(name)[0] not in loaded_stems
    }
    return ImportTrace(
        loaded_paths=loaded_paths, failed_opens=failed_opens, missing_symbols=tuple(missing_symbols)
    )


def _add_emulator_events(trace: ImportTrace, trace_path: Path) -> ImportTrace:
    events, launch_counts = list[TraceEvent](), Counter[str]()
    for event, count in iter_counted_events(trace_path):
        events.append(event)
        if event.kind is EventKind.LAUNCH:
            launch_counts[event.kernel] += count

    def format_events(
        candidates: Iterable[TraceEvent], kinds: Collection[EventKind]
    ) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(event) for event in candidates if event.kind in kinds))

    errors = format_events(drop_handled_errors(events), FAILURE_KINDS)
    all_errors = format_events(events, FAILURE_KINDS)
    return replace(
        trace,
        launch_counts=launch_counts,
        errors=errors,
        handled_errors=tuple(error for error in all_errors if error not in errors),
        unsupported=format_events(events, UNSUPPORTED_KINDS),
    )
