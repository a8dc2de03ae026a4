"""The declared targets of a matrix cell, a manifest or an externally built artifact."""

from collections.abc import Sequence
from dataclasses import replace

from cudagate.analysis.build_targets import (
    FREE_THREADED,
    BuildTargets,
    normalize_name,
    strip_variant_suffix,
)
from cudagate.analysis.target import DeclaredTarget, MachineTarget, Target, TargetSource
from cudagate.packages.compatibility import get_package_platforms
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import Manifest, get_package_label
from cudagate.packages.providers import CUDNN, find_component
from cudagate.util.text import format_list
lazy from cudagate.matrix.model import Matrix
lazy from cudagate.matrix.plan import Cell, Plan


def build_cell_target(cell: Cell, matrix: Matrix) -> DeclaredTarget:
    return DeclaredTarget(
        source=TargetSource.MATRIX,
        cell=cell.id,
        archs=cell.archs,
        cubins=cell.required_cubins,
        ptx=cell.ptx,
        cuda=None if cell.is_cpu else cell.cuda,
        cudnn=cell.cudnn,
        python=cell.python,
        provided=matrix.provided,
        waivers=matrix.waivers,
        is_external=matrix.is_external,
        is_cpu_variant=cell.is_cpu,
    )


def resolve_target(inventory: Inventory, target: Target) -> Target:
    """Fill the unset fields of `target` from the artifact's manifest."""
    manifest = inventory.manifest
    target = replace(target, archs=tuple(sorted({arch.base_arch for arch in target.archs})))
    if isinstance(target, MachineTarget):
        return (
            replace(target, provided=manifest.provided) if manifest and inventory.sha256 else target
        )
    if target.is_cpu_variant:
        return target
    if manifest is None:
        return (
            target
            if target.archs or target.driver
            else replace(target, source=TargetSource.METADATA)
        )
    if not target.archs:
        target = _apply_manifest(target, manifest)
    # When verifying against a matrix, trust the manifest's `provided` only for what the matrix
    # cannot specify: the libraries of a toolkit directory chosen at build time, or of a CUDA
    # without wheels.
    trusts_manifest = target.source is not TargetSource.MATRIX
    provided_patterns = [
        pattern for pattern in manifest.provided if trusts_manifest or _is_toolkit_library(pattern)
    ]
    return replace(target, provided=tuple(dict.fromkeys([*target.provided, *provided_patterns])))


def _apply_manifest(target: DeclaredTarget, manifest: Manifest) -> DeclaredTarget:
    return replace(
        target,
        source=TargetSource.MANIFEST,
        cell=manifest.cell,
        archs=manifest.archs,
        cubins=manifest.cubins,
        ptx=manifest.ptx,
        cuda=manifest.cuda,
        cudnn=manifest.cudnn,
        python=manifest.python,
    )


def _is_toolkit_library(pattern: str) -> bool:
    component = find_component(pattern.rstrip("*"))
    return component is not None and (component.in_toolkit or component is CUDNN)


def find_cell(inventory: Inventory, plan: Plan) -> Cell | None:
    """Return the cell of an artifact: by its name, as installers do, else by manifest or label."""
    platforms = get_package_platforms(inventory)
    cells = tuple(cell for cell in plan.all_cells if cell.platform in platforms) or plan.all_cells
    if name := inventory.name:
        cells = tuple(
            cell
            for cell in cells
            if normalize_name(name) in map(normalize_name, (cell.package.name, cell.wheel_name))
        )
    if name_matches := [cell for cell in cells if _matches_cell_name(inventory, cell)]:
        return max(name_matches, key=lambda cell: len(cell.id))
    if inventory.manifest:
        return next((cell for cell in cells if cell.id == inventory.manifest.cell), None)
    label_matches = [cell for cell in cells if _matches_label(inventory, cell)]
    return label_matches[0] if len(label_matches) == 1 else None


def _matches_cell_name(inventory: Inventory, cell: Cell) -> bool:
    if conda := inventory.conda:
        return f"{conda.build}_".startswith(f"{cell.id}_")
    wheel = inventory.wheel
    return (
        wheel is not None
        and normalize_name(wheel.name) == normalize_name(cell.wheel_name)
        and normalize_name(wheel.version.partition("+")[2])
        == normalize_name(cell.wheel_version.partition("+")[2])
        and any(
            _matches_python_tag(tag, cell) or tag.startswith(tuple(cell.abi3_tags))
            for tag in wheel.tags
        )
    )


def _matches_python_tag(tag: str, cell: Cell) -> bool:
    is_free_threaded = f"-{cell.python_tag}t-" in tag
    return tag.startswith(f"{cell.python_tag}-") and is_free_threaded == cell.is_free_threaded


def _matches_label(inventory: Inventory, cell: Cell) -> bool:
    """Match `cell` by label and tags, for a package from another builder or a single library."""
    label, tags = get_package_label(inventory), inventory.wheel.tags if inventory.wheel else ()
    exact_tags = [tag for tag in tags if tag.startswith("cp") and "-abi3" not in tag]
    return (
        (not label.cuda or cell.cuda.starts_with(label.cuda))
        and (not label.cudnn or (cell.cudnn is not None and cell.cudnn.starts_with(label.cudnn)))
        and (not label.python or cell.python.starts_with(label.python))
        and (not exact_tags or any(_matches_python_tag(tag, cell) for tag in exact_tags))
    )


def find_matching_cells(build_targets: BuildTargets, plan: Plan) -> tuple[Cell, ...]:
    """Return the cells that match `build_targets`, in plan order, ignoring --only.

    The package version is ignored.
    """
    name, matrix = build_targets.inventory.name or "", plan.matrix
    if normalize_name(matrix.package.name) not in (
        normalize_name(name),
        strip_variant_suffix(name),
    ):
        return ()
    if build_targets.format not in matrix.formats or build_targets.out_of_scope_target not in (
        "",
        FREE_THREADED,
    ):
        return ()
    axes = {
        axis: build_targets.get_axis_values(axis, values)
        for axis, values in _collect_axes(plan).items()
    }
    return tuple(
        cell
        for cell in plan.all_cells
        if cell.platform in build_targets.platforms
        and cell.python.release
        in (build_targets.free_threaded_pythons if cell.is_free_threaded else build_targets.pythons)
        and _matches_cell_cuda(build_targets, cell)
        and all(value in axes[axis] for axis, value in cell.axes.items())
    )


def get_no_cell_reason(build_targets: BuildTargets, plan: Plan) -> str:
    unmatched_axes = (
        f"{axis} {format_list(options)}"
        for axis, options in _collect_axes(plan).items()
        if not build_targets.get_axis_values(axis, options)
    )
    details = "".join(f", and not for {text}" for text in unmatched_axes)
    return (
        f"{plan.matrix.file.name} has no cell for the artifact, which is {build_targets}{details}"
    )


def build_combined_target(
    build_targets: BuildTargets,
    cells: Sequence[Cell],
    matrix: Matrix,
    single_cell: Cell | None = None,
) -> DeclaredTarget:
    """Return the combined target of `cells`, or the target of `single_cell` if it is set."""
    selected_cells = [single_cell] if single_cell else cells
    target = build_cell_target(selected_cells[0], matrix)
    variants = {
        cuda: tuple(
            sorted(
                {
                    arch
                    for cell in selected_cells
                    if cell.cuda.starts_with(cuda)
                    for arch in cell.archs
                }
            )
        )
        for cuda in build_targets.cuda_by_library.values()
        if any(cell.cuda.starts_with(cuda) for cell in cells)
    }
    has_single_cuda = not variants and len({cell.cuda for cell in selected_cells}) == 1
    return replace(
        target,
        cell=format_list((cell.id for cell in selected_cells), 3),
        archs=tuple(sorted({arch for cell in selected_cells for arch in cell.archs})),
        ptx=tuple(sorted(set(target.ptx).intersection(*(cell.ptx for cell in selected_cells)))),
        cuda=target.cuda if has_single_cuda else None,
        cudnn=target.cudnn if len({cell.cudnn for cell in selected_cells}) == 1 else None,
        # With None, the artifact must work on every Python that it can be installed on.
        python=target.python if len(build_targets.pythons) == 1 else None,
        variants=tuple(sorted(variants.items())),
    )


def _collect_axes(plan: Plan) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for axis, value in dict.fromkeys(pair for cell in plan.all_cells for pair in cell.axes.items()):
        axes.setdefault(axis, []).append(value)
    return axes


def _matches_cell_cuda(build_targets: BuildTargets, cell: Cell) -> bool:
    if cell.is_cpu or build_targets.is_cpu_only:
        return cell.is_cpu and build_targets.is_cpu_only
    conda = build_targets.inventory.conda
    cudnn = build_targets.label.cudnn or (conda.host_cudnn if conda else None)
    if (
        cudnn
        and cell.cudnn
        and not (cell.cudnn.starts_with(cudnn) or cudnn.starts_with(cell.cudnn))
    ):
        return False
    return not build_targets.cuda_versions or any(
        map(cell.cuda.starts_with, build_targets.cuda_versions)
    )
