"""The planner's rules for one cell: its images, build route, torch axis and wheel."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from cudagate.cuda import drivers
from cudagate.cuda.arch import Arch, ArchList, Coverage, select_image
from cudagate.cuda.cudnn import cudnn_runs_by_jit, get_cudnn_gpu_range
from cudagate.cuda.toolkits import Toolkit, find_first_toolkit, find_toolkit
from cudagate.cuda.version import Version
from cudagate.matrix.model import NO_CUDA, Matrix, Route, ToolkitSettings
from cudagate.matrix.plan import (
    CLANG_CUDA,
    NVRTC_ASSEMBLER,
    Cell,
    DroppedCells,
    Plan,
    PlannedCoverage,
    get_torch_version,
)
from cudagate.matrix.schema.document import MatrixError
from cudagate.packages.compatibility import Platform, is_free_threaded
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.torch_releases import find_torch_release
from cudagate.util.text import format_list


@dataclass(frozen=True)
class CellImages:
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...]
    gpu_coverages: tuple[PlannedCoverage, ...]


@cache
def plan_images(
    toolkit: Toolkit,
    route: Route,
    cudnn: Version | None,
    arch_list: ArchList,
    *,
    adds_ptx: bool = True,
) -> CellImages:
    """Return the images and GPU coverage for `arch_list`.

    Unless `adds_ptx` is set, only explicitly listed PTX is included.
    """
    assembler = find_toolkit(NVRTC_ASSEMBLER) if route is Route.NVRTC else toolkit
    assert assembler
    cubins = tuple(arch for arch in arch_list.targets if arch in toolkit.archs & assembler.archs)
    # Only PTX without an arch suffix runs on later GPUs.
    portable_archs = ([arch for arch in cubins if not arch.suffix] or cubins) if adds_ptx else ()
    ptx = tuple(sorted({*portable_archs[-1:], *(arch for arch in arch_list.ptx if arch in cubins)}))
    if route is Route.CLANG:  # a cubin from a later ptxas would need a later driver
        cubins, ptx = (), cubins
    coverages = []
    for gpu in arch_list.gpus:
        coverage, image = select_image(cubins, ptx, gpu)
        min_driver = _compute_min_driver(gpu, coverage, toolkit, assembler)
        if image is None:
            reason = _get_missing_image_reason(gpu, arch_list, toolkit)
        else:
            reason = _get_unsupported_reason(gpu, min_driver, toolkit, cudnn)
        coverages.append(
            PlannedCoverage(
                arch=gpu,
                coverage=coverage,
                image=image,
                min_driver=None if reason else min_driver,
                reason=reason,
            )
        )
    return CellImages(cubins, ptx, tuple(coverages))


def _compute_min_driver(
    gpu: Arch, coverage: Coverage, toolkit: Toolkit, assembler: Toolkit
) -> Version:
    if coverage is Coverage.JIT:
        image_driver: Version | None = drivers.get_min_driver_for_ptx(toolkit.ptx_isa)
    else:
        image_driver = drivers.get_min_driver_for_toolkit(assembler.version)
    lower_bounds = (
        image_driver,
        drivers.get_min_driver_for_toolkit(toolkit.version),
        drivers.get_min_driver_for_gpu(gpu),
    )
    return max(filter(None, lower_bounds))


def _get_missing_image_reason(gpu: Arch, arch_list: ArchList, toolkit: Toolkit) -> str:
    target = next(arch for arch in arch_list.targets if arch.base_arch == gpu)
    if target in toolkit.archs:
        return f"ptxas {NVRTC_ASSEMBLER}, which the NVRTC route uses, has removed {target}"
    first_toolkit = find_first_toolkit(target)
    if first_toolkit and first_toolkit.version > toolkit.version:
        return f"{target} requires CUDA {first_toolkit.version}, and no older listed arch covers it"
    return f"CUDA {toolkit.version} has removed {target}"


def _get_unsupported_reason(
    gpu: Arch, min_driver: Version, toolkit: Toolkit, cudnn: Version | None
) -> str:
    if cudnn and (gpu_range := get_cudnn_gpu_range(cudnn, toolkit.version)):
        oldest_gpu, newest_gpu = gpu_range
        if not oldest_gpu <= gpu <= newest_gpu and not cudnn_runs_by_jit(
            cudnn, toolkit.version, gpu
        ):
            return (
                f"cuDNN {cudnn} for CUDA {toolkit.version} supports {oldest_gpu} to {newest_gpu} "
                f"only"
            )
    if not drivers.driver_supports_gpu(min_driver, gpu):
        last_branch = drivers.get_last_driver_branch(gpu)
        return (
            f"the cell requires driver {min_driver}, but the last driver for {gpu} is {last_branch}"
        )
    return ""


_FIRST_ARM_CUDA = Version.from_parts(11, 0)
_NVRTC_MAJORS = range(9, NVRTC_ASSEMBLER.major + 1)


def get_directory_variable(component: str, cuda: Version) -> str:
    """Return the name of the variable that sets the directory of `component` (CUDA or CUDNN)."""
    return f"CUDAGATE_{component}_{cuda.major}_{cuda.minor}"


def select_route(matrix: Matrix, cuda: Version, settings: ToolkitSettings) -> Route:
    """Return the configured or default route. Raise MatrixError if it cannot build `cuda`."""
    if matrix.is_external:
        return Route.NVCC
    has_custom_nvcc = settings.path or settings.container

    def make_error(cause: str, fix: str) -> MatrixError:
        return MatrixError(matrix.file, matrix.lines["toolkits"], cause, fix)

    if settings.route is Route.NVRTC and cuda.major > NVRTC_ASSEMBLER.major:
        raise make_error(
            f"the NVRTC route ends at CUDA {NVRTC_ASSEMBLER}, and cannot build CUDA {cuda}",
            "use `route: nvcc`; conda-forge has nvcc from CUDA 12 on",
        )
    if settings.route is Route.CLANG and cuda.release != CLANG_CUDA:
        raise make_error(
            f"the clang route is for CUDA {CLANG_CUDA}, and cannot build CUDA {cuda}",
            "remove `route` to get the default for that CUDA",
        )
    if settings.route is Route.CLANG and has_custom_nvcc:
        raise make_error(
            "the clang route uses no toolkit, but `path` or `container` specifies one",
            "remove `route` to get native cubins from that toolkit's nvcc",
        )
    if settings.route or has_custom_nvcc:
        return settings.route or Route.NVCC
    if cuda.release == CLANG_CUDA:
        # An added channel may contain a CUDA 8 toolkit, which conda-forge does not.
        may_have_nvcc = matrix.channels or os.environ.get(get_directory_variable("CUDA", cuda))
        return Route.NVCC if may_have_nvcc else Route.CLANG
    return Route.NVRTC if cuda.major in _NVRTC_MAJORS else Route.NVCC


def reject_external_builder(matrix: Matrix) -> None:
    if matrix.is_external:
        raise MatrixError(
            matrix.file,
            matrix.lines["builder"],
            "with `builder: external`, cudagate has no recipes, lock or builds",
            "put the project's own builds into dist/, and run `cudagate run`",
        )


def get_unbuildable_reason(matrix: Matrix, cuda: Version, platform: Platform) -> str:
    """Return why no route can build `cuda` on `platform`, or an empty string if one can."""
    if cuda == NO_CUDA and not matrix.is_external:
        raise MatrixError(
            matrix.file,
            matrix.lines["cuda"],
            "cudagate does not build a CPU variant",
            "remove `cpu`, or set `builder: external` and build every variant yourself",
        )
    if matrix.is_external or platform is Platform.LINUX_64:
        return ""
    if not platform.is_linux:
        raise MatrixError(
            matrix.file,
            matrix.lines.get("platforms") or matrix.lines["include"],
            f"cudagate does not build for {platform}",
            "set `builder: external`, and put the project's own builds into dist/",
        )
    if cuda < _FIRST_ARM_CUDA:
        return f"CUDA for Arm servers began with {_FIRST_ARM_CUDA}"
    route = select_route(matrix, cuda, matrix.toolkits.get_value(cuda) or ToolkitSettings())
    if route is not Route.NVCC:
        return (
            f"the {route} route is for linux-64 only; configure a custom toolkit under `toolkits`"
        )
    return ""


def get_shim_route(cuda: Version) -> Route:
    """Return the route that builds for a CUDA version before 12 without nvcc."""
    return Route.CLANG if cuda.release == CLANG_CUDA else Route.NVRTC


def get_possible_routes(cuda: Version, settings: ToolkitSettings, route: Route) -> set[Route]:
    """Return the build routes that a cell may use on any host, given its local `route`."""
    is_machine_dependent = cuda.release == CLANG_CUDA and not (
        settings.route or settings.path or settings.container
    )
    return {Route.CLANG, Route.NVCC} if is_machine_dependent else {route}


def get_torch_python_conflict(matrix: Matrix, axes: Mapping[str, str], python: Version) -> str:
    if not (torch := find_torch_release(get_torch_version(axes))):
        return ""
    if is_free_threaded(python) and matrix.builds_wheels:
        return "cudagate cannot yet solve pip's torch for a free-threaded Python"
    newest_python = torch.newest_python
    # conda-forge often builds for the next Python too.
    if PackageFormat.WHEEL not in matrix.formats:
        newest_python = Version.from_parts(newest_python.major, newest_python.minor + 1)
    if torch.oldest_python <= python.release <= newest_python:
        return ""
    return (
        f"torch {torch.version} was released for Python {torch.oldest_python} to "
        f"{torch.newest_python}"
    )


def get_torch_cuda_conflict(matrix: Matrix, axes: Mapping[str, str], cuda: Version) -> str:
    """Return why the torch version in `axes` cannot be used with `cuda`, or an empty string.

    torch accepts any nvcc with the same CUDA major version as torch's own build.
    """
    if cuda == NO_CUDA or not (torch := find_torch_release(get_torch_version(axes))):
        return ""
    if cuda.major not in torch.cuda_majors:
        return f"torch {torch.version} was released for CUDA {format_list(torch.cuda_majors)} only"
    uses_pypi_torch = matrix.builds_wheels and not matrix.wheel.torch_index
    if uses_pypi_torch and cuda.major != torch.pypi_cuda.major:
        return (
            f"PyPI's torch {torch.version} is for CUDA {torch.pypi_cuda}; `wheel.torch_index` can "
            "specify an index with other builds"
        )
    return ""


def restrict_to_torch_archs(toolkit: Toolkit, matrix: Matrix, axes: Mapping[str, str]) -> Toolkit:
    """Return `toolkit` without the archs that this torch version does not pass to nvcc."""
    torch = find_torch_release(get_torch_version(axes))
    if not torch or matrix.is_external:
        return toolkit
    return replace(toolkit, archs=toolkit.archs & torch.archs)


def set_torch_rejection_reasons(
    coverages: tuple[PlannedCoverage, ...], rejected_archs: frozenset[Arch], axes: Mapping[str, str]
) -> tuple[PlannedCoverage, ...]:
    """Return `coverages`, setting the reason for each GPU in `rejected_archs` with no image."""
    return tuple(
        replace(coverage, reason=_format_rejection(axes, [coverage.arch]))
        if coverage.image is None and coverage.arch in rejected_archs
        else coverage
        for coverage in coverages
    )


def iter_rejected_arch_notes(plan: Plan) -> Iterator[str]:
    for cell in () if plan.matrix.is_external else plan.cells:
        if rejected_archs := _get_rejected_targets(cell, plan.matrix):
            yield f"{_format_rejection(cell.axes, rejected_archs)}, so its cells have no such cubin"


def _get_rejected_targets(cell: Cell, matrix: Matrix) -> list[Arch]:
    torch, arch_list = find_torch_release(cell.torch), matrix.archs.get_value(cell.cuda)
    return (
        [arch for arch in arch_list.targets if arch not in torch.archs]
        if torch and arch_list
        else []
    )


def _format_rejection(axes: Mapping[str, str], archs: list[Arch]) -> str:
    names = format_list(arch.capability for arch in archs)
    return f"torch {get_torch_version(axes)} rejects {names} in TORCH_CUDA_ARCH_LIST"


def plan_wheels(plan: Plan) -> Plan:
    """Assign wheels to the cells of `plan`.

    Among cells that differ only in Python version, the oldest may produce an abi3 wheel.
    """
    matrix = plan.matrix
    if not matrix.builds_wheels:
        return plan
    oldest_by_variant: dict[object, Cell] = {}
    for cell in sorted(plan.cells, key=lambda cell: cell.python):
        if cell.python >= Version.from_parts(3, 2) and not cell.is_free_threaded:
            oldest_by_variant.setdefault(_get_variant_key(cell), cell)
    cells, dropped_cells = [], list(plan.dropped)
    for cell in plan.cells:
        oldest_cell = oldest_by_variant.get(_get_variant_key(cell), cell)
        if cell.is_free_threaded:  # free-threaded Python cannot load abi3 modules
            cells.append(cell)
        elif oldest_cell is cell or cell.python < oldest_cell.python:
            cells.append(replace(cell, keeps_abi3=cell.python.major > 2))
        elif not matrix.wheel.abi3 or cell.gpu_coverages != oldest_cell.gpu_coverages:
            cells.append(cell)
        elif PackageFormat.CONDA in matrix.formats:
            cells.append(replace(cell, has_wheel=False))
        else:
            dropped_cells.append(_drop_abi3_covered_cell(oldest_cell, cell))
    plan = replace(plan, cells=tuple(cells), dropped=tuple(dict.fromkeys(dropped_cells)))
    _require_distinct_names(plan)
    return plan


def _get_variant_key(cell: Cell) -> object:
    return cell.cuda, cell.variant, cell.platform


def _drop_abi3_covered_cell(abi3_cell: Cell, cell: Cell) -> DroppedCells:
    return DroppedCells(
        cuda=cell.cuda,
        cudnn=cell.cudnn,
        python=cell.python,
        axes=tuple(cell.axes.items()),
        reason=f"the abi3 wheel that is built and tested with Python {abi3_cell.python} covers it",
    )


def _require_distinct_names(plan: Plan) -> None:
    cells_by_name: dict[object, Cell] = {}
    for cell in plan.cells:
        name = (cell.wheel_name, cell.wheel_version, cell.platform)
        if _get_variant_key(
            existing_cell := cells_by_name.setdefault(name, cell)
        ) != _get_variant_key(cell):
            raise MatrixError(
                plan.matrix.file,
                plan.matrix.lines.get("wheel", 1),
                f"the wheels of {existing_cell.id} and {cell.id} would both be "
                f"{cell.wheel_name} {cell.wheel_version}",
                "`wheel.variant: none` requires a single variant; use `local` or `name`",
            )
