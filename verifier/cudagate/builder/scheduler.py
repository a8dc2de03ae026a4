"""Builds the cells of a plan in parallel, each in its own work directory."""

import errno
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

lazy from filelock import FileLock, Timeout

from cudagate.builder import build_status
from cudagate.builder.build_status import BuildStatusChecker, PendingBuild
from cudagate.builder.capture.collector import collect_saved_ptx
from cudagate.builder.conda.build import build_conda_package
from cudagate.builder.conda.recipe import warn_about_recipe_changes
from cudagate.builder.dist import BuildOutcome, BuildStatus, DistDirectory
from cudagate.builder.downloads import report_and_download
from cudagate.builder.environments import LockResolver, get_plan_lock_keys
from cudagate.builder.inputs import SourceTree, compute_digest, find_sources
from cudagate.builder.job import BuildJob, BuildProcesses
from cudagate.builder.legacy_cuda import validate_routes_for_source
from cudagate.builder.lock import Lock
from cudagate.builder.toolchain.cross_compilation import require_supported_platform
from cudagate.builder.toolchain.setup import (
    prepare_toolchain,
    prune_object_cache,
    uses_compiler_cache,
)
from cudagate.matrix.model import Matrix
from cudagate.matrix.plan import Plan
from cudagate.matrix.planning_rules import reject_external_builder
from cudagate.packages.metadata import PackageFormat
from cudagate.util import progress
from cudagate.util.cache import (
    Workspace,
    get_cache_directory,
    get_cache_root,
    get_entry_lock_path,
    remove_tree,
)
from cudagate.util.errors import CannotCheckError, CudagateError
from cudagate.util.files import acquire_lock
from cudagate.util.text import format_list
lazy from cudagate.builder.wheel.build import build_wheel

_MEMORY_PER_CELL = 2 << 30
_CGROUP = Path("/sys/fs/cgroup")


def get_usable_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _read_integers(cgroup / "cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def get_usable_memory(cgroup: Path = _CGROUP, meminfo: Path = Path("/proc/meminfo")) -> int:
    available_sizes = [
        int(line.split()[1]) * 1024
        for line in _read_text_or_empty(meminfo).splitlines()
        if line.startswith("MemAvailable:")
    ]
    limits = _read_integers(cgroup / "memory.max") + _read_integers(
        cgroup / "memory/memory.limit_in_bytes"
    )
    return min(available_sizes + limits, default=_MEMORY_PER_CELL)


def compute_parallelism(pending_count: int, cores: int, memory: int) -> int:
    return max(1, min(pending_count, cores, memory // _MEMORY_PER_CELL))


def _read_integers(file: Path) -> list[int]:
    return [int(token) for token in _read_text_or_empty(file).split() if token.isdigit()]


def _read_text_or_empty(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


@contextmanager
def create_work_directory(name: str) -> Iterator[Path]:
    """Yield an empty build directory called `name`.

    Use the same `name` for equal inputs, because nvcc embeds paths in symbols.
    """
    directory = get_cache_directory("work") / name
    with acquire_lock(get_entry_lock_path(directory), name):
        remove_tree(directory)
        directory.mkdir()
        try:
            yield directory
        finally:
            remove_tree(directory)


def remove_stale_work_directories() -> None:
    for directory in get_cache_directory("work").glob("[!.]*"):
        with suppress(Timeout), FileLock(get_entry_lock_path(directory), timeout=0):
            remove_tree(directory)


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    jobs: int | None = None
    force: bool = False  # build unchanged cells too
    locked: bool = False  # fail if the lock is stale
    reuse: bool = False  # share builds with other checkouts, through the cache


def build_plan(plan: Plan, workspace: Workspace, options: BuildOptions) -> tuple[BuildOutcome, ...]:
    """Build `plan`. Return an outcome for each selected cell and format, in plan order."""
    reject_external_builder(plan.matrix)
    require_supported_platform()
    validate_routes_for_source(plan)
    matrix, dist = plan.matrix, DistDirectory(workspace)
    sources = find_project_sources(matrix, workspace)
    with acquire_lock(workspace.state / "build.lock", "this project's dist/"):
        (workspace.state / ".gitignore").write_text("*\n")
        dist.remove_temporary_files()
        warn_about_recipe_changes(plan, workspace.recipes)
        resolver = LockResolver(Lock.from_file(workspace.lock), matrix, frozen=options.locked)
        checker = BuildStatusChecker(plan, workspace, dist, resolver, sources.compute_digest())
        checker.withdraw_outdated_unselected()
        items = list(checker.check_selected_cells(force=options.force))
        if resolver.is_modified:
            resolver.lock.retain_keys(get_plan_lock_keys(plan))
            resolver.lock.write_file()
            progress.log(f"{workspace.lock.name} was stale; it is now up to date")
        if options.reuse and not options.force:
            items = [
                build_status.restore_cached_build(item, dist)
                if isinstance(item, PendingBuild)
                else item
                for item in items
            ]
        pending_builds = [item for item in items if isinstance(item, PendingBuild)]
        outcomes = (
            _run_pending_builds(pending_builds, matrix, workspace, sources, options.jobs)
            if pending_builds
            else []
        )
        for outcome in outcomes if options.reuse else ():
            build_status.store_cached_build(outcome, dist)
        outcome_iterator = iter(outcomes)
        return tuple(
            next(outcome_iterator) if isinstance(item, PendingBuild) else item for item in items
        )


def find_project_sources(matrix: Matrix, workspace: Workspace) -> SourceTree:
    default_workspace = Workspace.from_matrix_file(matrix.file)
    outputs = [*vars(default_workspace).values(), *vars(workspace).values(), get_cache_root()]
    return find_sources(
        matrix.source, [*outputs, matrix.file.absolute()], exclude=matrix.build.exclude
    )


def _run_pending_builds(
    pending_builds: Sequence[PendingBuild],
    matrix: Matrix,
    workspace: Workspace,
    sources: SourceTree,
    jobs: int | None,
) -> list[BuildOutcome]:
    remove_stale_work_directories()
    if sources.compiled_files:
        progress.log(
            "warning: the source contains compiled files, which may end up in the package: "
            f"{format_list(sources.compiled_files, 5)}; delete any output of earlier builds"
        )
    cores = get_usable_cores()
    parallelism = (
        min(jobs, len(pending_builds))
        if jobs
        else compute_parallelism(len(pending_builds), cores, get_usable_memory())
    )
    with create_work_directory(f"sources-{compute_digest(workspace.state)[:12]}") as directory:
        # All cells build from one snapshot, so an edit during the run cannot make them differ.
        snapshot = sources.copy_to(directory / "snapshot")
        snapshot_inputs = {"sources": snapshot.compute_digest()}
        pending_builds = [
            replace(build, inputs=build.inputs | snapshot_inputs) for build in pending_builds
        ]
        report_and_download(pending_builds, matrix, parallelism)
        return _BuildRun(matrix, workspace, snapshot, BuildProcesses()).build_in_parallel(
            pending_builds, parallelism, cores
        )


@dataclass(frozen=True)
class _BuildRun:
    matrix: Matrix
    workspace: Workspace
    sources: SourceTree
    processes: BuildProcesses

    def build_in_parallel(
        self, pending_builds: Sequence[PendingBuild], parallelism: int, cores: int
    ) -> list[BuildOutcome]:
        finished_counter = itertools.count(1)

        def run_build(build: PendingBuild) -> BuildOutcome:
            outcome = self._build_artifact(build, max(1, cores // parallelism))
            duration = f" in {outcome.seconds:.0f} s" if outcome.file else ""
            progress_text = f"{next(finished_counter)} of {len(pending_builds)}"
            progress.show_status(
                f"{build.cell.id} ({build.format}): {outcome.status}{duration} ({progress_text})"
            )
            return outcome

        with ThreadPoolExecutor(parallelism) as pool:
            try:
                return list(pool.map(run_build, pending_builds))
            finally:
                self.processes.terminate_all()
                pool.shutdown(cancel_futures=True)

    def _build_artifact(self, build: PendingBuild, cores: int) -> BuildOutcome:
        name, start = f"{build.cell.id} ({build.format})", time.monotonic()
        log_path = self.workspace.state / "logs" / f"{build.cell.id}.{build.format}.log"
        try:
            with progress.track_task(f"building {name}"):
                file, sha256 = self._build_and_publish(build, cores, log_path)
        except (CudagateError, OSError) as error:
            build_error = error if isinstance(error, CudagateError) else _convert_os_error(error)
            outcome = BuildOutcome.from_error(
                build.cell, build.format, build_error, log_path if log_path.exists() else None
            )
        else:
            outcome = BuildOutcome(
                cell=build.cell,
                format=build.format,
                status=BuildStatus.BUILT,
                file=file,
                sha256=sha256,
                changed=build.changed,
                log=log_path,
                seconds=time.monotonic() - start,
            )
        return outcome

    def _build_and_publish(
        self, build: PendingBuild, cores: int, log_path: Path
    ) -> tuple[Path, str]:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        exclusion_log = "".join(
            f"excluded from the source: {str(path)!a}\n" for path in self.sources.excluded
        )
        log_path.write_text(exclusion_log)
        # Object files embed this path, so with a compiler cache it must not depend on the sources.
        is_cached = uses_compiler_cache(build.cell, self.matrix)
        identity = compute_digest(build.cell.package.name if is_cached else build.inputs)
        with create_work_directory(f"{build.cell.id}-{build.format}-{identity[:8]}") as directory:
            job = BuildJob(
                matrix=self.matrix,
                cell=build.cell,
                format=build.format,
                recipe=build.recipe,
                packages=build.packages,
                local_tools=build.local_tools,
                directory=directory,
                log_path=log_path,
                cores=cores,
                processes=self.processes,
            )
            self.sources.copy_to(job.source_directory)
            prepare_toolchain(job)
            artifact = _build_package(job)
            saved_ptx = collect_saved_ptx(artifact, job.capture_store)
            if is_cached:
                prune_object_cache(job)
                job.capture_store.prune(max_unused_size=0)
            file, stamp = DistDirectory(self.workspace).add_artifact(
                artifact,
                build.inputs,
                # Without cubins or twins, the artifact itself has all that the emulator needs.
                saved_ptx if job.cell.cubins or saved_ptx.modules else None,
                self.sources.compute_file_digests(),
            )
        return file, stamp.sha256


def _build_package(job: BuildJob) -> Path:
    if job.format is PackageFormat.CONDA:
        return build_conda_package(job)
    return build_wheel(job)


def _convert_os_error(error: OSError) -> CannotCheckError:
    is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    location = f"{error.filename}: " if error.filename else ""
    fix = (
        "free disk space (`cudagate cache` shows the cache), then run again" if is_disk_full else ""
    )
    return CannotCheckError(f"{location}{error.strerror or error}", fix)
