"""Fail a job whose tests loaded a CUDA library that a user's installation would lack."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import TypedDict

from cudagate.cuda.libraries import is_driver_library
from cudagate.packages.providers import CUDART, find_component
from cudagate.testing.job import AgentReport, JobBundle
from cudagate.testing.results import JobOutcome, JobResult
from cudagate.util.text import format_list

_RUN_NAMES = ("emulated", "hardware", "jit")


class LoadedLibrary(TypedDict):
    """An entry of a run's `libraries`, as agent/cudagate_loader_log.py writes it."""

    path: str
    requester: str  # the binary that linked or opened it
    is_external: bool
    is_requester_external: bool


def fail_on_undeclared_libraries(
    result: JobResult, bundle: JobBundle, report: AgentReport
) -> JobResult:
    runs = (report[name] for name in _RUN_NAMES if name in report)
    libraries = [library for run in runs for library in run["libraries"]]
    if not (error := describe_undeclared_libraries(libraries, bundle)):
        return result
    reason = f"{result.reason.rstrip('.')}. Also, {error}" if result.is_failure else error
    return replace(result, outcome=JobOutcome.FAILED, reason=reason)


def describe_undeclared_libraries(
    libraries: Sequence[LoadedLibrary], bundle: JobBundle
) -> str | None:
    """Return the cause and the fix, or None if every CUDA library is declared or provided."""
    if paths := find_external_cuda_libraries(libraries, bundle.provided):
        alternative = (
            "list it under `provided`"
            if bundle.target.cell
            else "pass the library's NVIDIA package to --with"
        )
        return (
            f"{format_list(paths, 3)} came from outside the test environment. Declare a dependency "
            "that has each such library, and set an RPATH that reaches it. If users install CUDA "
            f"themselves, {alternative}"
        )
    if binary_names := sorted(_find_binaries_without_cudart(libraries, bundle)):
        return (
            f"{format_list(binary_names, 3)} uses the CUDA runtime, but no process loaded "
            "libcudart: only the emulator defined its symbols. Link it with -lcudart"
        )
    return None


def find_external_cuda_libraries(
    libraries: Iterable[LoadedLibrary], provided: Sequence[str]
) -> list[str]:
    """Return the paths of CUDA libraries outside the bundle that match no glob of `provided`."""
    return sorted(
        {
            library["path"]
            for library in libraries
            if library["is_external"]
            and find_component(name := PurePosixPath(library["path"]).name)
            if not _is_provided(name, provided) and not _is_system_dependency(library, provided)
        }
    )


def _is_provided(file_name: str, provided: Sequence[str]) -> bool:
    """Match `file_name` against `provided`; libcudart.so.13 also matches .so and .so.13.0.96."""
    return any(
        fnmatchcase(file_name, glob)
        or file_name.startswith(f"{glob}.")
        or glob.startswith(f"{file_name}.")
        for glob in provided
    )


def _is_system_dependency(library: LoadedLibrary, provided: Sequence[str]) -> bool:
    """Return whether `library` was loaded by an external driver, CUDA or `provided` library."""
    requester = PurePosixPath(library["requester"]).name
    return library["is_requester_external"] and bool(
        is_driver_library(requester)
        or find_component(requester)
        or _is_provided(requester, provided)
    )


def _find_binaries_without_cudart(
    libraries: Iterable[LoadedLibrary], bundle: JobBundle
) -> Iterator[str]:
    """Yield loaded binaries that use the CUDA runtime although only the emulator provided it."""
    loaded_names = {PurePosixPath(library["path"]).name for library in libraries}
    if CUDART in map(find_component, loaded_names):
        return
    for binary in bundle.target.inventory.binaries:
        imports = binary.host.cuda_imports if binary.host else frozenset()
        if binary.name in loaded_names and "__cudaRegisterFatBinary" in imports:
            yield binary.name
