"""Find the artifacts to test in dist/, and the cells that have none."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from platform import libc_ver

from cudagate.analysis.build_targets import BuildTargets
from cudagate.analysis.cell_targets import (
    build_cell_target,
    build_combined_target,
    find_cell,
    find_matching_cells,
)
from cudagate.analysis.target import Target
from cudagate.checks.runner import ArtifactAnalysis, analyze_artifact
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.matrix.model import Matrix
from cudagate.matrix.plan import BuiltCell, Cell, Plan
from cudagate.packages.compatibility import get_host_platform
from cudagate.packages.inventory import ArtifactKind, Inventory, UnreadableArtifact
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.reader import read_artifacts
from cudagate.repositories.conda.solve import BASELINE_VIRTUAL_PACKAGES
from cudagate.util.files import iter_visible_files

PACKAGE_SUFFIXES = (".conda", ".tar.bz2", ".whl")

type InventoryMap = Mapping[Path, Inventory | UnreadableArtifact]  # by absolute path


@dataclass(frozen=True, kw_only=True)
class ArtifactUnderTest:
    path: Path
    inventory: Inventory
    declared_target: Target
    analysis: ArtifactAnalysis
    min_drivers: Mapping[Arch, Version]  # for each arch to test
    python_specs: tuple[str, ...]  # the conda specs that choose its Python
    virtual_packages: Mapping[str, str]  # the virtual packages that its environment is solved for
    test_tools: tuple[str, ...] = ()  # conda specs
    extra_requirements: tuple[str, ...] = ()  # requirements or files from --with
    cell: Cell | None = None  # None when there is no matrix
    only_imports: bool = False  # a CPU variant: GPU tests do not apply

    @classmethod
    def from_cell(
        cls, path: Path, inventory: Inventory, cell: Cell, matrix: Matrix
    ) -> ArtifactUnderTest:
        declared_target = build_cell_target(cell, matrix)
        analysis = analyze_artifact(inventory, declared_target)
        return cls(
            path=path,
            inventory=inventory,
            declared_target=declared_target,
            analysis=analysis,
            min_drivers=_compute_minimum_drivers(analysis, cell),
            python_specs=(f"python {cell.conda_python}",),
            virtual_packages=_get_virtual_packages(cell),
            test_tools=cell.requirements.test,
            cell=cell,
        )

    @property
    def archs(self) -> tuple[Arch, ...]:
        return tuple(self.min_drivers)

    @property
    def cell_id(self) -> str:
        return self.cell.id if self.cell else ""

    @property
    def format(self) -> PackageFormat:
        return (
            PackageFormat.WHEEL
            if self.inventory.kind is ArtifactKind.WHEEL
            else PackageFormat.CONDA
        )


@dataclass(frozen=True)
class UntestedItem:
    what: str  # a cell's id or a file's name
    reason: str
    required: bool = True  # if True, the run cannot pass


# (targets, untested items, the (cell ID, format) pairs that have a file)
_TargetScan = tuple[list[ArtifactUnderTest], list[UntestedItem], set[tuple[str, PackageFormat]]]


def find_targets(
    plan: Plan, dist: Path, archs: Collection[Arch], inventories: InventoryMap
) -> tuple[tuple[ArtifactUnderTest, ...], tuple[UntestedItem, ...]]:
    """Return the artifacts of `inventories` to test, in plan order, and the untested items.

    Only the selected cells that declare any of `archs` are included.
    """
    cells = _select_cells(plan, archs)
    other_platform_items = tuple(_iter_other_platform_items(cells, plan))
    cells = [cell for cell in cells if cell.platform is get_host_platform()]
    find_artifacts = _find_external_targets if plan.matrix.is_external else _find_built_targets
    targets, untested_items, covered_formats = find_artifacts(plan, cells, inventories)
    for cell in cells:
        if missing_formats := [
            package_format
            for package_format in cell.get_formats(plan.matrix)
            if (cell.id, package_format) not in covered_formats
        ]:
            untested_items.append(_make_missing_item(cell, missing_formats, dist))
    cell_order = [cell.id for cell in cells]
    targets.sort(key=lambda target: cell_order.index(target.cell_id))
    return tuple(targets), (*untested_items, *other_platform_items)


def _select_cells(plan: Plan, archs: Collection[Arch]) -> list[Cell]:
    return [
        cell for cell in plan.cells if not archs or set(archs) & set(_get_job_archs(cell, plan))
    ]


def _get_job_archs(cell: Cell, plan: Plan) -> tuple[Arch, ...]:
    """Return the archs of `cell`. A CPU variant has none, so it uses the plan's lowest arch."""
    return cell.archs or (min(arch for plan_cell in plan.all_cells for arch in plan_cell.archs),)


def _iter_other_platform_items(cells: Sequence[Cell], plan: Plan) -> Iterator[UntestedItem]:
    platforms = dict.fromkeys(cell.platform for cell in cells)
    for platform in (candidate for candidate in platforms if candidate is not get_host_platform()):
        reason = f"run the tests on a {platform} machine"
        reason = reason if platform.is_linux else "cudagate runs no tests on Windows"
        # If some tests can run on this platform, leave it to the gate to report these cells.
        is_required = (
            get_host_platform() not in platforms and platform not in plan.matrix.gate.untested
        )
        yield UntestedItem(f"the cells for {platform}", reason, is_required)


def read_dist_inventories(plan: Plan, dist: Path, archs: Collection[Arch] = ()) -> InventoryMap:
    """Read the packages in `dist`, except those that are named after an unselected cell."""
    if plan.matrix.is_external:
        paths = list(iter_visible_files(dist))
    else:
        selected_cells = _select_cells(plan, archs)
        unselected_cells = [cell for cell in plan.all_cells if cell not in selected_cells]
        paths = [
            path
            for path in sorted(dist.glob("[!.]*"))
            if not any(
                path.name == cell.conda_filename or cell.matches_wheel_name(path.name)
                for cell in unselected_cells
            )
        ]
    paths = [
        path.absolute()
        for path in paths
        if path.name.endswith(PACKAGE_SUFFIXES) and not path.is_dir()
    ]
    return dict(zip(paths, read_artifacts(paths), strict=True))


def _find_built_targets(
    plan: Plan, cells: Sequence[Cell], inventories: InventoryMap
) -> _TargetScan:
    targets, untested_items = [], []
    for path, inventory in inventories.items():
        if isinstance(inventory, UnreadableArtifact):
            untested_items.append(UntestedItem(inventory.file, inventory.cause))
        elif not (cell := find_cell(inventory, plan)):
            untested_items.append(
                UntestedItem(inventory.file, "the file matches no cell of the matrix", False)
            )
        elif cell in cells:
            targets.append(ArtifactUnderTest.from_cell(path, inventory, cell, plan.matrix))
    return targets, untested_items, {(target.cell_id, target.format) for target in targets}


def _find_external_targets(
    plan: Plan, cells: Sequence[Cell], inventories: InventoryMap
) -> _TargetScan:
    """Return one target per file, even if the file matches several cells."""
    targets, untested_items, covered_formats = [], [], set[tuple[str, PackageFormat]]()
    for path, inventory in inventories.items():
        if isinstance(inventory, UnreadableArtifact):
            untested_items.append(UntestedItem(inventory.file, inventory.cause))
            continue
        build_targets = BuildTargets(inventory)
        if not (matching_cells := find_matching_cells(build_targets, plan)):
            untested_items.append(
                UntestedItem(inventory.file, "the file matches no cell of the matrix", False)
            )
        elif selected_cells := [cell for cell in matching_cells if cell in cells]:
            targets.append(
                _build_external_target(path, build_targets, matching_cells, selected_cells, plan)
            )
            covered_formats |= {(cell.id, build_targets.format) for cell in selected_cells}
    return targets, untested_items, covered_formats


def _compute_minimum_drivers(analysis: ArtifactAnalysis, cell: Cell) -> dict[Arch, Version]:
    """Return the minimum driver per arch. PTX or driver API calls may raise the plan's value."""
    required_drivers = analysis.system_requirements.min_driver
    return {
        arch: max(minimum_driver, required_drivers.get(arch, minimum_driver))
        for arch, minimum_driver in cell.min_drivers.items()
    }


def _build_external_target(
    path: Path,
    build_targets: BuildTargets,
    matching_cells: Sequence[Cell],
    selected_cells: Sequence[Cell],
    plan: Plan,
) -> ArtifactUnderTest:
    """Build a target with the artifact's oldest Python and, as a solver would, its newest CUDA."""
    cell = max(sorted(selected_cells, key=lambda cell: cell.python), key=lambda cell: cell.cuda)
    declared_target = build_combined_target(
        build_targets, matching_cells, plan.matrix, single_cell=cell
    )
    analysis = analyze_artifact(build_targets.inventory, declared_target)
    drivers = _compute_minimum_drivers(analysis, cell)
    virtual_packages = {"__glibc": libc_ver()[1] or BASELINE_VIRTUAL_PACKAGES["__glibc"]}
    if cell.is_cpu:
        (arch,) = _get_job_archs(cell, plan)
        drivers = {
            arch: min(
                plan_cell.min_drivers[arch]
                for plan_cell in plan.all_cells
                if arch in plan_cell.archs
            )
        }
    else:
        virtual_packages |= _get_virtual_packages(cell)
    torch_version = cell.axes.get("torch")
    return ArtifactUnderTest(
        path=path,
        inventory=build_targets.inventory,
        declared_target=declared_target,
        analysis=analysis,
        min_drivers=drivers,
        python_specs=(f"python {cell.conda_python}",),
        virtual_packages=virtual_packages,
        test_tools=cell.requirements.test,
        extra_requirements=(f"torch=={torch_version}.*",)
        if torch_version and build_targets.format is PackageFormat.WHEEL
        else (),
        cell=cell,
        only_imports=cell.is_cpu,
    )


def _get_virtual_packages(cell: Cell) -> dict[str, str]:
    return {
        "__cuda": str(max(cell.min_cuda_version, cell.cuda.release)),
        "__cuda_arch": min(cell.archs).base_arch.capability,
    }


def _make_missing_item(cell: Cell, formats: list[PackageFormat], dist: Path) -> UntestedItem:
    if cell.optional:
        return UntestedItem(cell.id, f"not built, and optional: {cell.optional}", required=False)
    format_names = " or ".join(
        "conda package" if package_format is PackageFormat.CONDA else "wheel"
        for package_format in formats
    )
    fix = f"; {cell.rebuild_fix}" if isinstance(cell, BuiltCell) else ""
    return UntestedItem(cell.id, f"{dist} has no {format_names} for this cell{fix}")
