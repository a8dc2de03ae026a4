"""Plan the cells of a matrix."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from cudagate.cuda.arch import ArchList
from cudagate.cuda.cudnn import (
    CUDNN_JIT_LIMITATIONS,
    cudnn_runs_by_jit,
    get_cudnn_cuda_versions,
    resolve_cudnn,
)
from cudagate.cuda.toolkits import TOOLKITS, find_or_extrapolate_toolkit, find_toolkit
from cudagate.cuda.version import Version
from cudagate.matrix.model import (
    NO_CUDA,
    CellPattern,
    CudnnArchive,
    Matrix,
    RequirementLists,
    Route,
    ToolkitSettings,
    fill_placeholders,
)
from cudagate.matrix.plan import BuiltCell, Cell, DroppedCells, ExternalCell, Plan
from cudagate.matrix.planning_rules import (
    CellImages,
    get_torch_cuda_conflict,
    get_torch_python_conflict,
    get_unbuildable_reason,
    iter_rejected_arch_notes,
    plan_images,
    plan_wheels,
    restrict_to_torch_archs,
    select_route,
    set_torch_rejection_reasons,
)
from cudagate.matrix.schema.document import MatrixError
from cudagate.packages.compatibility import Platform, is_free_threaded
from cudagate.util.text import format_list


@dataclass(frozen=True)
class _Combination:
    """One combination of the matrix axes, before exclusion rules are applied."""

    cuda: Version
    cudnn: Version | None
    python: Version
    axes: Mapping[str, str]
    platform: Platform

    def matches_pattern(self, rule: CellPattern) -> bool:
        if rule.platform not in (None, self.platform):
            return False
        if is_free_threaded(rule.python) and not is_free_threaded(self.python):
            return False
        pairs = ((self.cuda, rule.cuda), (self.cudnn, rule.cudnn), (self.python, rule.python))
        return all(
            expected is None or (value is not None and value.starts_with(expected))
            for value, expected in pairs
        ) and all(self.axes.get(name) == value for name, value in rule.axes.items())

    def matches_archive(self, archive: CudnnArchive) -> bool:
        cudnn = self.cudnn
        return (
            cudnn is not None
            and self.cuda.release == archive.cuda.release
            and (cudnn.starts_with(archive.cudnn) or archive.cudnn.starts_with(cudnn))
        )


def make_plan(matrix: Matrix) -> Plan:
    """Expand `matrix` into a plan. Raise MatrixError if something that it lists cannot be built."""
    cells: dict[str, Cell] = {}
    dropped_cells: dict[DroppedCells, None] = {}  # an ordered set
    for include in (None, *matrix.include):
        for combination in _iter_combinations(matrix, include):
            outcome = _plan_combination(matrix, combination, include)
            if isinstance(outcome, Cell):
                _add_cell(cells, outcome, matrix, include)
            elif include:
                raise MatrixError(
                    matrix.file, include.line, outcome.reason, "change or remove this entry"
                )
            else:
                dropped_cells[outcome] = None
    plan = Plan(matrix=matrix, cells=tuple(cells.values()), dropped=tuple(dropped_cells))
    _require_all_archs_covered(plan)
    _require_all_platforms_covered(plan)
    plan = plan_wheels(plan)
    return replace(
        plan,
        notes=(
            *_iter_unused_entry_notes(matrix),
            *_iter_unknown_cuda_notes(plan),
            *dict.fromkeys(_iter_cudnn_jit_notes(plan)),
            *dict.fromkeys(iter_rejected_arch_notes(plan)),
        ),
    )


def _iter_combinations(matrix: Matrix, include: CellPattern | None) -> Iterator[_Combination]:
    pattern = include or CellPattern(line=0)
    cudnns: tuple[Version | None, ...] = (
        (pattern.cudnn,) if pattern.cudnn else matrix.cudnn or (None,)
    )
    axes = {**matrix.axes, **{name: (value,) for name, value in pattern.axes.items()}}
    platforms = (pattern.platform,) if pattern.platform else matrix.platforms
    cudas = (pattern.cuda,) if pattern.cuda else matrix.cuda
    for platform, cuda, requested_cudnn in itertools.product(platforms, cudas, cudnns):
        cudnn = (
            None
            if cuda == NO_CUDA
            else requested_cudnn and (resolve_cudnn(requested_cudnn, cuda) or requested_cudnn)
        )
        for python in (pattern.python,) if pattern.python else matrix.python:
            for values in itertools.product(*axes.values()):
                axis_values = dict(zip(axes, values, strict=True))
                yield _Combination(cuda, cudnn, python, axis_values, platform)


def _plan_combination(
    matrix: Matrix, combination: _Combination, include: CellPattern | None
) -> Cell | DroppedCells:
    dropped_cells = DroppedCells(cuda=combination.cuda, cudnn=combination.cudnn, reason="")
    if combination.cudnn and not resolve_cudnn(combination.cudnn, combination.cuda):
        return replace(
            dropped_cells,
            reason=f"NVIDIA released no cuDNN {combination.cudnn} for CUDA {combination.cuda}, "
            f"only for {format_list(get_cudnn_cuda_versions(combination.cudnn))}",
        )
    if not include and (rule := next(filter(combination.matches_pattern, matrix.exclude), None)):
        return replace(
            dropped_cells,
            python=rule.python and combination.python,
            axes=tuple(rule.axes.items()),
            platform=rule.platform,
            reason=f"excluded: {rule.reason}" if rule.reason else "listed under `exclude`",
        )
    if reason := get_unbuildable_reason(matrix, combination.cuda, combination.platform):
        return replace(dropped_cells, platform=combination.platform, reason=reason)
    if not include and (torch_drop := _check_torch_support(matrix, combination, dropped_cells)):
        return torch_drop
    cell = _create_cell(matrix, combination, include.archs if include else None)
    if not (cell.archs or cell.is_cpu):
        reasons = dict.fromkeys(coverage.reason for coverage in cell.gpu_coverages)
        return replace(dropped_cells, reason=f"no listed arch is left: {'; '.join(reasons)}")
    return cell


def _check_torch_support(
    matrix: Matrix, combination: _Combination, dropped_cells: DroppedCells
) -> DroppedCells | None:
    axes = combination.axes
    if reason := get_torch_cuda_conflict(matrix, axes, combination.cuda):
        return replace(dropped_cells, axes=(("torch", axes["torch"]),), reason=reason)
    if reason := get_torch_python_conflict(matrix, axes, combination.python):
        torch_axis = (("torch", axes["torch"]),)
        return replace(dropped_cells, python=combination.python, axes=torch_axis, reason=reason)
    return None


def _plan_cell_images(
    matrix: Matrix, combination: _Combination, route: Route, archs: ArchList | None
) -> CellImages:
    if combination.cuda == NO_CUDA:
        return CellImages((), (), ())
    archs = archs or matrix.archs.get_value(combination.cuda)
    if archs is None:
        raise MatrixError(
            matrix.file,
            matrix.lines["archs"],
            f"`archs` has no list for CUDA {combination.cuda}",
            f"add `{combination.cuda}:` or `default:` under `archs`",
        )
    toolkit = find_or_extrapolate_toolkit(combination.cuda)
    assert toolkit  # the parser only accepts known versions
    restricted_toolkit = restrict_to_torch_archs(toolkit, matrix, combination.axes)
    images = plan_images(
        restricted_toolkit, route, combination.cudnn, archs, adds_ptx=not matrix.is_external
    )
    rejected_archs = toolkit.archs - restricted_toolkit.archs
    return replace(
        images,
        gpu_coverages=set_torch_rejection_reasons(
            images.gpu_coverages, rejected_archs, combination.axes
        ),
    )


def _create_cell(matrix: Matrix, combination: _Combination, archs: ArchList | None) -> Cell:
    settings = matrix.toolkits.get_value(combination.cuda) or ToolkitSettings()
    route = select_route(matrix, combination.cuda, settings)
    images = _plan_cell_images(matrix, combination, route, archs)
    optional_rule = next(filter(combination.matches_pattern, matrix.optional), None)
    cell_type = ExternalCell if matrix.is_external else BuiltCell
    return cell_type(
        variant=_get_variant_tokens(matrix, combination),
        package=matrix.package,
        cuda=combination.cuda,
        cudnn=combination.cudnn,
        python=Version.from_parts(*combination.python.parts),
        is_free_threaded=is_free_threaded(combination.python),
        platform=combination.platform,
        axes=combination.axes,
        route=route,
        toolkit=settings,
        cudnn_archive=None if settings.cudnn_path else _find_cudnn_archive(matrix, combination),
        cubins=images.cubins,
        ptx=images.ptx,
        gpu_coverages=images.gpu_coverages,
        requirements=_expand_requirements(matrix, combination),
        wheel_variant=matrix.wheel.variant,
        torch_index=fill_placeholders(
            matrix.wheel.torch_index,
            {"cuda_digits": combination.cuda.compact},
            matrix,
            "wheel.torch_index",
        ),
        optional=optional_rule.reason if optional_rule else "",
    )


def _find_cudnn_archive(matrix: Matrix, combination: _Combination) -> CudnnArchive | None:
    matches = [archive for archive in matrix.cudnn_archives if combination.matches_archive(archive)]
    if len(matches) > 1:
        raise MatrixError(
            matrix.file,
            matches[1].line,
            f"two entries of `cudnn_archives` provide cuDNN {combination.cudnn} for CUDA "
            f"{combination.cuda}",
            f"remove this entry, or the entry on line {matches[0].line}",
        )
    return matches[0] if matches else None


def _get_variant_tokens(matrix: Matrix, combination: _Combination) -> tuple[str, ...]:
    tokens = [
        re.sub("[^a-z0-9]", "", f"{axis}{value}".lower())
        for axis, value in combination.axes.items()
    ]
    if cudnn := combination.cudnn:
        has_sibling = (
            sum(listed_cudnn.release == cudnn.release for listed_cudnn in matrix.cudnn) > 1
        )
        patch = f"p{cudnn.parts[2]}" if has_sibling and len(cudnn.parts) > 2 else ""
        tokens.insert(0, f"cudnn{cudnn.compact}{patch}")
    return tuple(tokens)


def _expand_requirements(matrix: Matrix, combination: _Combination) -> RequirementLists:
    versions = {
        "cuda": combination.cuda,
        "cudnn": combination.cudnn or "",
        "python": Version.from_parts(*combination.python.parts),
    }
    values: dict[str, object] = {**versions, **combination.axes}

    def expand_specs(specs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(fill_placeholders(spec, values, matrix, "requirements") for spec in specs)

    return RequirementLists(
        **{key: expand_specs(specs) for key, specs in vars(matrix.requirements).items()}
    )


def _add_cell(
    cells: dict[str, Cell], cell: Cell, matrix: Matrix, include: CellPattern | None
) -> None:
    """Add `cell` to `cells`.

    An `include` entry may replace a cell, but different cells must not share an id.
    """
    existing_cell = cells.get(cell.id, cell)
    if _get_axis_values(existing_cell) != _get_axis_values(cell):
        raise MatrixError(
            matrix.file,
            include.line if include else matrix.lines["cuda"],
            f"two cells would have the same id {cell.id}: "
            f"{format_list(_get_axis_values(existing_cell))} and "
            f"{format_list(_get_axis_values(cell))}",
            "remove one of the two cells",
        )
    cells[cell.id] = cell


def _get_axis_values(cell: Cell) -> tuple[object, ...]:
    return tuple(filter(None, (cell.cuda, cell.cudnn, cell.python, *cell.axes.values())))


def _require_all_archs_covered(plan: Plan) -> None:
    matrix = plan.matrix
    if all(cell.is_cpu for cell in plan.cells):
        reasons = dict.fromkeys(entry.reason for entry in plan.dropped) or ["none is for CUDA"]
        raise MatrixError(
            matrix.file,
            matrix.lines["cuda"],
            f"every cell is dropped: {'; '.join(reasons)}",
            "list compatible CUDA versions, cuDNN versions and archs",
        )
    arch_lists = filter(
        None, (matrix.archs.get_value(cuda) for cuda in matrix.cuda if cuda != NO_CUDA)
    )
    listed_gpus = {gpu for archs in arch_lists for gpu in archs.gpus}.union(plan.archs)
    if uncovered_gpus := sorted(listed_gpus - {arch for cell in plan.cells for arch in cell.archs}):
        reasons = dict.fromkeys(
            coverage.reason
            for cell in plan.cells
            for coverage in cell.gpu_coverages
            if coverage.arch in uncovered_gpus
        )
        raise MatrixError(
            matrix.file,
            matrix.lines["archs"],
            (
                f"no cell supports {format_list(uncovered_gpus)}: "
                f"{'; '.join(reasons) or 'its cells are dropped'}"
            ),
            "add a CUDA and cuDNN version that support it, or remove it from `archs`",
        )


def _require_all_platforms_covered(plan: Plan) -> None:
    for platform in plan.matrix.platforms:
        if not any(cell.platform is platform for cell in plan.cells):
            reasons = (entry.reason for entry in plan.dropped if entry.platform in (None, platform))
            raise MatrixError(
                plan.matrix.file,
                plan.matrix.lines.get("platforms", 1),
                f"no cell is for {platform}: {'; '.join(dict.fromkeys(reasons))}",
                "add a CUDA version available for the platform, or remove it from `platforms`",
            )


def _iter_cudnn_jit_notes(plan: Plan) -> Iterator[str]:
    for cell in plan.cells:
        cudnn = cell.cudnn
        if newer_gpus := [
            gpu for gpu in cell.archs if cudnn and cudnn_runs_by_jit(cudnn, cell.cuda, gpu)
        ]:
            yield (
                f"cuDNN {cudnn} for CUDA {cell.cuda} is older than {format_list(newer_gpus)}, "
                f"and runs "
                f"there by forward compatibility: {CUDNN_JIT_LIMITATIONS}"
            )


def _iter_unknown_cuda_notes(plan: Plan) -> Iterator[str]:
    for cuda in dict.fromkeys(cell.cuda for cell in plan.cells if not find_toolkit(cell.cuda)):
        yield (
            f"CUDA {cuda} is newer than this cudagate supports, so it is planned with the archs "
            f"and drivers of CUDA {TOOLKITS[-1].version}; its PTX may need a newer driver"
        )


def _iter_unused_entry_notes(matrix: Matrix) -> Iterator[str]:
    combinations = [
        combination
        for include in (None, *matrix.include)
        for combination in _iter_combinations(matrix, include)
    ]
    for key, rules in (("exclude", matrix.exclude), ("optional", matrix.optional)):
        for rule in rules:
            if not any(combination.matches_pattern(rule) for combination in combinations):
                yield f"{matrix.file}:{rule.line}: this `{key}` entry matches no cell"
    cudas = dict.fromkeys(combination.cuda for combination in combinations)
    for key, per_cuda in (("archs", matrix.archs), ("toolkits", matrix.toolkits)):
        for version, _ in per_cuda.by_cuda:
            if not any(cuda.starts_with(version) for cuda in cudas):
                location = f"{matrix.file}:{matrix.lines[key]}"
                yield (
                    f"{location}: `{key}` has an entry for CUDA {version}, which `cuda` does not "
                    f"list"
                )
    for archive in matrix.cudnn_archives:
        if not any(combination.matches_archive(archive) for combination in combinations):
            yield f"{matrix.file}:{archive.line}: this `cudnn_archives` entry matches no cell"
