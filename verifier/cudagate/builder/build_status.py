"""Determines which cells are up to date, reusable from the cache, unbuildable or outdated."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cudagate.builder.conda.recipe import Recipe, select_recipe
from cudagate.builder.dist import BuildOutcome, BuildStamp, BuildStatus, DistDirectory
from cudagate.builder.environments import CellPackages, LockResolver
from cudagate.builder.inputs import (
    compute_digest,
    digest_planned_inputs,
    digest_toolchain_inputs,
    find_changed_inputs,
)
from cudagate.builder.toolchain.cross_compilation import get_build_platform, is_cross_build
from cudagate.builder.toolchain.custom_toolkit import (
    LocalTools,
    NoToolchainError,
    apply_toolkit_overrides,
    find_local_tools,
)
from cudagate.matrix.plan import Cell, Plan
from cudagate.packages.device_code import get_saved_ptx_path, read_saved_ptx
from cudagate.packages.metadata import PackageFormat
from cudagate.util.cache import Workspace, get_cache_directory, get_entry_lock_path, remove_tree
from cudagate.util.errors import CannotCheckError, CudagateError, UsageError
from cudagate.util.files import acquire_lock


@dataclass(frozen=True, kw_only=True)
class PendingBuild:
    """An artifact that must be built, with the inputs of its build."""

    cell: Cell
    format: PackageFormat
    recipe: Recipe
    packages: CellPackages
    local_tools: LocalTools
    inputs: dict[str, str]
    changed: tuple[str, ...]


@dataclass(frozen=True)
class BuildStatusChecker:
    """Compares dist/ with the plan, and withdraws outdated artifacts before any build starts.

    An interrupted run therefore leaves no outdated artifact that could be released.
    """

    plan: Plan
    workspace: Workspace
    dist: DistDirectory
    resolver: LockResolver
    source_digest: str

    def check_selected_cells(self, *, force: bool) -> Iterator[PendingBuild | BuildOutcome]:
        matrix = self.plan.matrix
        for cell in map(apply_toolkit_overrides, self.plan.cells):
            recipe = select_recipe(cell, matrix, self.workspace.recipes)
            try:
                packages, local_tools = self._resolve_toolchain(cell)
            except CudagateError as error:
                for format in cell.get_formats(matrix):
                    for artifact in self.dist.find_artifacts(cell, format):
                        self.dist.withdraw_artifact(artifact, "the cell's toolchain is unavailable")
                    yield BuildOutcome.from_error(cell, format, error)
                continue
            for format in cell.get_formats(matrix):
                format_packages = packages.select_for_format(format)
                yield self._check_artifact(
                    cell, format, recipe, format_packages, local_tools, force
                )

    def withdraw_outdated_unselected(self) -> None:
        """Withdraw the outdated artifacts of cells that are not selected.

        An artifact with no stamp, such as one from another machine, is left for the gate to check.
        """
        matrix = self.plan.matrix
        planned_artifacts, selected_cell_ids = [], {cell.id for cell in self.plan.cells}
        for cell in self.plan.all_cells:
            for format in cell.get_formats(matrix):
                planned_artifacts += (artifacts := self.dist.find_artifacts(cell, format))
                for artifact in artifacts if cell.id not in selected_cell_ids else ():
                    stamp = self.dist.read_stamp(artifact)
                    if stamp and (
                        changed_inputs := find_changed_inputs(
                            stamp.inputs, self._digest_known_inputs(cell, format)
                        )
                    ):
                        self.dist.withdraw_artifact(
                            artifact, f"the {' and '.join(changed_inputs)} changed"
                        )
        self.dist.withdraw_unplanned(matrix.package, planned_artifacts)

    def _resolve_toolchain(self, cell: Cell) -> tuple[CellPackages, LocalTools]:
        build_platform = get_build_platform()
        if cell.platform is not build_platform and not is_cross_build(cell, build_platform):
            fix = (
                f"build the cell on {cell.platform}, and on this machine pass `--only "
                f"{build_platform}`"
            )
            raise NoToolchainError(
                f"a {build_platform} machine cannot build for {cell.platform}", fix
            )
        # Check a configured directory first: its error is more useful, and it needs no network.
        local_tools = find_local_tools(cell, self.plan.matrix) if cell.toolkit.path else None
        return self.resolver.resolve_packages(cell), local_tools or find_local_tools(
            cell, self.plan.matrix
        )

    def _check_artifact(
        self,
        cell: Cell,
        format: PackageFormat,
        recipe: Recipe,
        packages: CellPackages,
        local_tools: LocalTools,
        force: bool,
    ) -> PendingBuild | BuildOutcome:
        inputs = digest_planned_inputs(cell, format, self.plan.matrix, self.source_digest)
        inputs |= digest_toolchain_inputs(recipe, packages, local_tools)
        changed_inputs: tuple[str, ...] = ()
        artifacts = self.dist.find_artifacts(cell, format)
        if len(artifacts) == 1:
            stamp = self.dist.read_stamp(artifacts[0])
            changed_inputs = find_changed_inputs(stamp.inputs, inputs) if stamp else ("artifact",)
            if stamp and not changed_inputs and not force:
                return BuildOutcome(
                    cell=cell,
                    format=format,
                    status=BuildStatus.UNCHANGED,
                    file=artifacts[0],
                    sha256=stamp.sha256,
                )
        for artifact in artifacts:
            self.dist.withdraw_artifact(artifact, reason="")
        return PendingBuild(
            cell=cell,
            format=format,
            recipe=recipe,
            packages=packages,
            local_tools=local_tools,
            inputs=inputs,
            changed=changed_inputs,
        )

    def _digest_known_inputs(self, cell: Cell, format: PackageFormat) -> dict[str, str]:
        """Return the input digests of an unselected `cell` that need no solver run."""
        matrix, cell = self.plan.matrix, apply_toolkit_overrides(cell)
        inputs = digest_planned_inputs(cell, format, matrix, self.source_digest)
        try:
            local_tools = find_local_tools(cell, matrix)
        except CannotCheckError, UsageError:
            return inputs
        if not (packages := self.resolver.get_locked_packages(cell)):
            return inputs | {"lock": ""}
        recipe = select_recipe(cell, matrix, self.workspace.recipes)
        return inputs | digest_toolchain_inputs(
            recipe, packages.select_for_format(format), local_tools
        )


def restore_cached_build(
    pending_build: PendingBuild, dist: DistDirectory
) -> BuildOutcome | PendingBuild:
    """Copy the cached build into `dist` if it is valid and has the same inputs.

    Return `pending_build` on a cache miss.
    """
    cell, format = pending_build.cell, pending_build.format
    with _lock_cache_entry(cell, format) as directory:
        cached_dist = _open_cached_dist(directory)
        for artifact in cached_dist.find_artifacts(cell, format):
            if (stamp := cached_dist.read_stamp(artifact)) and stamp.inputs == pending_build.inputs:
                file = _copy_artifact(artifact, stamp, dist)
                status = BuildStatus.REUSED
                return BuildOutcome(
                    cell=cell, format=format, status=status, file=file, sha256=stamp.sha256
                )
    return pending_build


def store_cached_build(outcome: BuildOutcome, dist: DistDirectory) -> None:
    if outcome.file and (stamp := dist.read_stamp(outcome.file)):
        # Ignore a full disk: it only causes a later rebuild.
        with suppress(OSError), _lock_cache_entry(outcome.cell, outcome.format) as directory:
            remove_tree(directory)
            _copy_artifact(outcome.file, stamp, _open_cached_dist(directory))


@contextmanager
def _lock_cache_entry(cell: Cell, format: PackageFormat) -> Iterator[Path]:
    directory = (
        get_cache_directory("builds") / compute_digest((cell.package.name, cell.id, format))[:16]
    )
    with acquire_lock(get_entry_lock_path(directory), f"the last build of {cell.id}"):
        yield directory


def _open_cached_dist(directory: Path) -> DistDirectory:
    return DistDirectory(Workspace.from_matrix_file(directory / "matrix.yaml"))


def _copy_artifact(artifact: Path, stamp: BuildStamp, destination: DistDirectory) -> Path:
    ptx = read_saved_ptx(get_saved_ptx_path(artifact)) if stamp.kept_ptx else None
    return destination.add_artifact(artifact, stamp.inputs, ptx, stamp.files)[0]
