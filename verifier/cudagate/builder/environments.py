"""The environments of a cell, from the lock file or the solver, and updates to the lock file."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from cudagate.builder.lock import Lock, LockedArchive, LockedWheel, SolveRequest
from cudagate.builder.requirements import (
    CLANG_SPECS,
    FATBINARY_SPECS,
    FIRST_CONDA_CUDA,
    get_conda_requirements,
)
from cudagate.builder.toolchain.cross_compilation import QEMU, get_build_platform, is_cross_build
from cudagate.builder.toolchain.cudnn_archive import (
    create_archive_lock_entry,
    validate_cudnn_for_cell,
)
from cudagate.builder.toolchain.custom_toolkit import (
    NoToolchainError,
    apply_toolkit_overrides,
    format_cudnn_setting,
    format_toolkit_setting,
)
from cudagate.builder.wheel.pytorch import get_torch_solve_request, solve_torch, without_conda_torch
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.matrix.model import Builder, Matrix, Route
from cudagate.matrix.plan import CLANG_CUDA, Cell, Plan
from cudagate.matrix.planning_rules import get_possible_routes, reject_external_builder
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.conda.package import CondaPackage
from cudagate.repositories.conda.solve import UnsolvableError, search_packages, solve_environment
from cudagate.repositories.package_query import get_spec_name
from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.errors import CudagateError, UsageError
from cudagate.util.files import acquire_lock, back_up_file
from cudagate.util.text import format_list

_BUILDER_SPECS = {
    Builder.CONDA_BUILD: ("conda-build 26.3.*", "python 3.12.*"),
    Builder.RATTLER_BUILD: ("rattler-build 0.63.*", "patchelf"),
}
# Packages such as pytorch depend on `__cuda`. Every build overrides it with a version that is new
# enough for any cell, so that the machine's driver does not affect the solve.
BUILD_VIRTUAL_PACKAGES = {"__cuda": f"{TOOLKITS[-1].version.major}.99"}
_NVIDIA_PACKAGES = ("cudatoolkit", "cuda-version", "cudnn", *(f"cuda-nvcc_{p}" for p in Platform))


class StaleLockError(UsageError):
    """The lock is frozen and is missing an environment that a cell requires."""


@dataclass(frozen=True, kw_only=True)
class CellPackages:
    build: tuple[CondaPackage, ...]
    host: tuple[CondaPackage, ...]
    builder: tuple[CondaPackage, ...] = ()  # conda-build or rattler-build
    fatbinary: tuple[CondaPackage, ...] = ()  # on the NVRTC route
    clang: tuple[CondaPackage, ...] = ()  # on the clang route
    qemu: tuple[CondaPackage, ...] = ()  # in a cross build
    cudnn_archive: LockedArchive | None = None
    wheel_host: tuple[CondaPackage, ...] = ()  # set if it differs from `host`
    wheels: tuple[LockedWheel, ...] = ()  # pip's torch, for the wheel

    def select_for_format(self, format: PackageFormat) -> CellPackages:
        """Return the packages that build `format`, with its host environment in `host`."""
        if format is PackageFormat.WHEEL:
            return replace(self, host=self.wheel_host or self.host, wheel_host=())
        return replace(self, wheel_host=(), wheels=())

    @property
    def conda_packages(self) -> tuple[CondaPackage, ...]:
        return self.build + self.host + self.builder + self.fatbinary + self.clang + self.qemu


def get_solve_requests(
    cell: Cell, matrix: Matrix, machine: Platform | None = None
) -> dict[str, SolveRequest]:
    """Return the solve requests for building `cell` on `machine`, keyed by CellPackages field name.

    The host environment is first, because it is the most likely to be unsolvable.
    """
    requirements = get_conda_requirements(cell, matrix)
    specs = {"host": requirements.host, "build": requirements.build}
    if get_torch_solve_request(cell, matrix):
        name = "wheel_host" if PackageFormat.CONDA in matrix.formats else "host"
        specs[name] = without_conda_torch(requirements.host)
    if PackageFormat.CONDA in matrix.formats:
        specs["builder"] = _BUILDER_SPECS[matrix.builder]
    if cell.route is Route.NVRTC:
        specs["fatbinary"] = FATBINARY_SPECS
    if cell.route is Route.CLANG:
        specs["clang"] = CLANG_SPECS
    machine = _select_build_platform(cell, machine or get_build_platform())
    if is_cross_build(cell, machine):
        specs["qemu"] = (QEMU,)
    return {
        name: SolveRequest(
            environment_specs, matrix.channels, cell.platform if "host" in name else machine
        )
        for name, environment_specs in specs.items()
    }


def _select_build_platform(cell: Cell, machine: Platform) -> Platform:
    """Return `machine` for a cross build, else the platform of `cell`.

    This lets an Arm machine lock x86-64 cells.
    """
    return machine if is_cross_build(cell, machine) else cell.platform


def get_test_solve_request(cell: Cell, matrix: Matrix) -> SolveRequest:
    """Return the solve request for the test environment of `cell`, an optional lock entry."""
    tools = ["pytest"] if matrix.test.uses_pytest else []
    run_specs = get_conda_requirements(cell, matrix).run
    if get_torch_solve_request(cell, matrix) and PackageFormat.CONDA not in matrix.formats:
        run_specs = without_conda_torch(run_specs)
    specs = (f"python {cell.conda_python}", "pip", *run_specs, *tools)
    return SolveRequest((*specs, *cell.requirements.test), matrix.channels, cell.platform)


def resolve_channels(matrix: Matrix) -> tuple[str, ...]:
    """Return the matrix's channels, with relative paths resolved against the matrix's directory."""
    return tuple(
        str(matrix.resolve_path(channel)) if channel.startswith(".") else channel
        for channel in matrix.channels
    )


def get_cell_lock_keys(cell: Cell, matrix: Matrix) -> set[str]:
    """Return the keys of all lock entries for `cell`."""
    requests_per_platform = (
        get_solve_requests(cell, matrix, platform)
        for platform in (Platform.LINUX_64, cell.platform)
    )
    keys = {request.key for requests in requests_per_platform for request in requests.values()}
    keys.add(get_test_solve_request(cell, matrix).key)
    if torch_request := get_torch_solve_request(cell, matrix):
        keys.add(torch_request.key)
    return keys | {cell.cudnn_archive.key} if cell.cudnn_archive else keys


def get_plan_lock_keys(plan: Plan) -> set[str]:
    """Return the lock keys of all cells, with and without local toolkit directories."""
    cells = (
        replace(cell, route=route, toolkit=replace(cell.toolkit, path=path, cudnn_path=cudnn_path))
        for cell in plan.all_cells
        for route in get_possible_routes(cell.cuda, cell.toolkit, cell.route)
        for path in (cell.toolkit.path, "named")
        for cudnn_path in (cell.toolkit.cudnn_path, "named")
    )
    return {key for cell in cells for key in get_cell_lock_keys(cell, plan.matrix)}


class LockResolver:
    """Looks up a cell's packages in the lock, solving missing environments unless `frozen`."""

    def __init__(self, lock: Lock, matrix: Matrix, *, frozen: bool = False) -> None:
        self.lock = lock
        self.is_modified = False  # whether the lock needs writing
        self._matrix = matrix
        self._frozen = frozen
        self._channels = resolve_channels(matrix)

    def get_locked_packages(self, cell: Cell) -> CellPackages | None:
        environments = {}
        for name, request in get_solve_requests(cell, self._matrix).items():
            if (packages := self.lock.get_packages(request, self._channels)) is None:
                return None
            environments[name] = packages
        torch_request = get_torch_solve_request(cell, self._matrix)
        wheels = self.lock.wheels.get(torch_request.key) if torch_request else ()
        archive = self.lock.archives.get(cell.cudnn_archive.key) if cell.cudnn_archive else None
        if wheels is None or (cell.cudnn_archive and not archive):
            return None
        return CellPackages(**environments, cudnn_archive=archive, wheels=wheels)

    def resolve_packages(self, cell: Cell) -> CellPackages:
        """Return the packages of `cell`.

        Raise NoToolchainError if no channel has the cell's CUDA or cuDNN.
        """
        if not self.get_locked_packages(cell):
            self._add_to_lock(cell)
        packages = self.get_locked_packages(cell)
        assert packages
        if packages.cudnn_archive:
            validate_cudnn_for_cell(cell, packages.cudnn_archive)
        return packages

    def lock_test_environment(self, cell: Cell) -> None:
        """Lock the test environment of `cell`. `cudagate test` reports an unsolvable one."""
        request = get_test_solve_request(cell, self._matrix)
        if not self._frozen and self.lock.get_packages(request, self._channels) is None:
            with (
                suppress(UnsolvableError),
                progress.track_task(f"solving the test environment of {cell.id}"),
            ):
                self._solve_and_lock(request)

    def lock_native_build(self, cell: Cell) -> None:
        """Lock `cell` for a build on its own platform, as `build --locked` requires on Arm."""
        for request in get_solve_requests(cell, self._matrix, cell.platform).values():
            if not self._frozen and self.lock.get_packages(request, self._channels) is None:
                try:
                    self._solve_and_lock(request)
                except UnsolvableError as error:
                    cause = error.cause.partition(":\n")[0]
                    progress.log(f"warning: {cell.id} is not locked for {cell.platform}: {cause}")

    def _solve_and_lock(self, request: SolveRequest) -> None:
        packages = solve_environment(
            request.specs,
            self._channels,
            virtual_packages=BUILD_VIRTUAL_PACKAGES,
            subdir=request.platform,
        )
        self.lock.set_packages(request, packages)

    def get_preferred_test_packages(self, cell: Cell) -> tuple[CondaPackage, ...]:
        """Return the locked test and host packages of `cell`. Test packages take precedence."""
        host_request = get_solve_requests(cell, self._matrix)["host"]
        environments = (
            self.lock.get_packages(request, self._channels) or ()
            for request in (host_request, get_test_solve_request(cell, self._matrix))
        )
        return tuple(
            {package.name: package for packages in environments for package in packages}.values()
        )

    def _add_to_lock(self, cell: Cell) -> None:
        self._require_nvidia_packages(cell)
        if self._frozen:
            raise StaleLockError(
                f"{self.lock.file.name} is stale: missing the environments of {cell.id}",
                "run `cudagate lock` and commit the file",
            )
        if (archive := cell.cudnn_archive) and archive.key not in self.lock.archives:
            self.lock.archives[archive.key] = create_archive_lock_entry(archive, self._matrix)
            self.is_modified = True
        for request in get_solve_requests(cell, self._matrix).values():
            if self.lock.get_packages(request, self._channels) is None:
                with progress.track_task(f"solving {format_list(request.specs, 3)}"):
                    self._solve_and_lock(request)
                self.is_modified = True
        if (
            torch_request := get_torch_solve_request(cell, self._matrix)
        ) and torch_request.key not in self.lock.wheels:
            self.lock.wheels[torch_request.key] = solve_torch(cell)
            self.is_modified = True

    def _require_nvidia_packages(self, cell: Cell) -> None:
        if missing_specs := list(self._iter_missing_specs(cell)):
            fixes = []
            if cell.cudnn and not (cell.toolkit.cudnn_path or cell.cudnn_archive):
                fixes.append(f"`cudnn_archives` or {format_cudnn_setting(cell)}")
            if (
                any(get_spec_name(spec) != "cudnn" for spec in missing_specs)
                and not cell.toolkit.path
            ):
                fixes[:0] = _get_compiler_fixes(cell)
            raise NoToolchainError(
                f"no channel has {' or '.join(spec.removesuffix('.*') for spec in missing_specs)}",
                f"set {' and '.join(fixes)}, or add `channels` that have the missing packages",
            )

    def _iter_missing_specs(self, cell: Cell) -> Iterator[str]:
        environments = get_solve_requests(cell, self._matrix)
        specs = {
            spec: environments[name].platform
            for name in ("host", "build")
            for spec in environments[name].specs
            if get_spec_name(spec) in _NVIDIA_PACKAGES
        }
        # Decided without querying the channel, so that an up-to-date build needs no network.
        is_too_old = cell.cuda < FIRST_CONDA_CUDA and not self._matrix.channels
        return (
            spec
            for spec in specs
            if is_too_old or not search_packages(spec, self._channels, specs[spec])
        )


def _get_compiler_fixes(cell: Cell) -> list[str]:
    if cell.route is Route.CLANG:  # cudatoolkit only selects the cuDNN build
        return []
    clang_hint = " or `route: clang`" if cell.cuda.release == CLANG_CUDA else ""
    return [format_toolkit_setting(cell) + clang_hint]


@dataclass(frozen=True)
class LockResult:
    stale: tuple[Cell, ...]  # cells whose environments were missing from the file
    unused: int  # environments that no cell needs
    problems: tuple[tuple[Cell, CudagateError], ...]  # the cells that cannot be locked


def lock_plan(plan: Plan, workspace: Workspace, *, check: bool, update: bool) -> LockResult:
    """Lock the selected cells. `check` only reports; `update` solves them all again."""
    reject_external_builder(plan.matrix)
    cells = [apply_toolkit_overrides(cell) for cell in plan.cells]
    with nullcontext() if check else acquire_lock(workspace.state / "build.lock", "the lock file"):
        start_empty = update and not plan.left_out  # this also repairs a corrupt file
        if start_empty and not check:
            _back_up_invalid_lock(workspace)
        lock = Lock(workspace.lock) if start_empty else Lock.from_file(workspace.lock)
        if update:
            outdated_keys = {key for cell in cells for key in get_cell_lock_keys(cell, plan.matrix)}
            lock.retain_keys(lock.keys - outdated_keys)
        unused_keys = lock.keys - get_plan_lock_keys(plan)
        resolver = LockResolver(lock, plan.matrix, frozen=check)
        stale_cells, problems = [], []
        for cell, was_locked in [(cell, resolver.get_locked_packages(cell)) for cell in cells]:
            try:
                resolver.resolve_packages(cell)
                resolver.lock_test_environment(cell)
                resolver.lock_native_build(cell)
                stale_cells += [] if was_locked else [cell]
            except StaleLockError:
                stale_cells.append(cell)
            except (NoToolchainError, UnsolvableError) as error:
                problems.append((cell, error))
        if not check:
            lock.retain_keys(lock.keys - unused_keys)
            lock.write_file()
    return LockResult(tuple(stale_cells), len(unused_keys), tuple(problems))


def _back_up_invalid_lock(workspace: Workspace) -> None:
    """Back up the lock file if it is invalid.

    The file may belong to another tool, such as a pixi.lock next to a matrix named pixi.yaml.
    """
    try:
        Lock.from_file(workspace.lock)
    except UsageError:
        back_up_file(workspace.lock, workspace.state, "is replaced, and is not a valid lock file")
