"""`cudagate plan`: lists the cells of a matrix, as text or JSON."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

lazy from rich.console import Console

from cudagate.commands.common.options import add_matrix_options, load_plan
from cudagate.cuda.arch import Arch, Coverage, parse_arch_list
from cudagate.matrix.model import Route
from cudagate.matrix.plan import Cell, DroppedCells, Plan
from cudagate.output.terminal import create_console, print_json
from cudagate.util.errors import ExitCode
from cudagate.util.text import escape_control_characters, format_count, format_list
lazy from cudagate.builder.legacy_cuda import validate_routes_for_source
lazy from cudagate.release.workflow import (
    build_cell_matrix,
    build_job_matrices,
    format_github_output,
)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {
        "schema": 1,
        "formats": list(plan.matrix.formats),
        "cells": [_cell_to_json(cell) for cell in plan.cells],
        "dropped": [_dropped_cells_to_json(dropped_cells) for dropped_cells in plan.dropped],
    }


def _cell_to_json(cell: Cell) -> dict[str, Any]:
    archive = cell.cudnn_archive
    return {
        "id": cell.id,
        "cuda": None if cell.is_cpu else str(cell.cuda),
        "cudnn": str(cell.cudnn) if cell.cudnn else None,
        "python": str(cell.python),
        "free_threaded": cell.is_free_threaded,
        "platform": cell.platform,
        "axes": dict(cell.axes),
        "cubins": [arch.sm for arch in cell.cubins],
        "ptx": [arch.compute for arch in cell.ptx],
        "route": cell.route_label,
        "cudnn_archive": archive and {"file": archive.file, "sha256": archive.sha256},
        "build_string": cell.planned_build_string,
        "optional": cell.optional or None,
        "archs": [arch.sm for arch in cell.archs],
        "coverage": {
            support.arch.sm: support.coverage
            for support in cell.gpu_coverages
            if support.is_declared
        },
        "served_by": {support.arch.sm: support.image_name for support in cell.gpu_coverages},
        "not_claimed": {
            support.arch.sm: support.reason
            for support in cell.gpu_coverages
            if not support.is_declared
        },
        "min_driver": {arch.sm: str(driver) for arch, driver in cell.min_drivers.items()},
        "cuda_floor": None if cell.is_cpu else str(cell.min_cuda_version),
    }


def _dropped_cells_to_json(dropped_cells: DroppedCells) -> dict[str, Any]:
    return {
        "cuda": str(dropped_cells.cuda),
        "cudnn": str(dropped_cells.cudnn) if dropped_cells.cudnn else None,
        "python": str(dropped_cells.python) if dropped_cells.python else None,
        "axes": dict(dropped_cells.axes),
        "platform": dropped_cells.platform,
        "reason": dropped_cells.reason,
    }


def print_plan(console: Console, plan: Plan) -> None:
    package = plan.matrix.package
    builder_clause = "by the project " if plan.matrix.is_external else ""
    lines = [
        f"{package.name} {package.version}: {format_count(len(plan.cells), 'cell')}, "
        f"built {builder_clause}as {' and '.join(plan.matrix.formats)}",
        "",
        *_format_grid(plan),
        *_format_section(
            "Covered by another arch's image",
            _group_notes_by_cells(plan, _describe_fallback_images),
        ),
        *_format_section("No cubins (jit)", _group_notes_by_cells(plan, _describe_ptx_only)),
        *_format_section(
            "cuDNN from an archive", _group_notes_by_cells(plan, _describe_cudnn_archive)
        ),
        *_format_section(
            "Not declared (-)", _group_notes_by_cells(plan, _describe_undeclared_archs)
        ),
        *_format_section(
            "Optional", _group_notes_by_cells(plan, lambda cell: iter([cell.optional]))
        ),
        *_format_section(
            "Dropped",
            [
                f"{_format_dropped_cells(dropped_cells)}: {dropped_cells.reason}"
                for dropped_cells in plan.dropped
            ],
        ),
    ]
    # A rich table takes seconds for a thousand cells and truncates IDs, so print plain columns.
    console.out(escape_control_characters("\n".join(lines)))


def _format_grid(plan: Plan) -> list[str]:
    archs = plan.archs
    rows = [["cell", "route", "driver", "PTX", *(arch.sm for arch in archs)]]
    for cell in plan.cells:
        coverage_by_arch = dict.fromkeys(cell.archs, "claimed") | {
            arch: support.coverage.value for arch, support in cell.planned_coverage.items()
        }
        ptx = format_arch_range(cell.ptx).replace("sm_", "compute_")
        coverage = (coverage_by_arch.get(arch, "-") for arch in archs)
        rows.append(
            [
                cell.id,
                cell.route_label,
                "-" if cell.is_cpu else f">={cell.min_driver}",
                ptx,
                *coverage,
            ]
        )
    return format_columns(rows)


def format_arch_range(archs: Sequence[Arch]) -> str:
    """Format `archs` as a range such as `sm_35..sm_61` if exact, otherwise as a list."""
    if len(archs) > 2 and not any(arch.suffix or arch.is_tegra for arch in archs):
        span = f"{min(archs)}..{max(archs)}"
        if set(parse_arch_list(span).gpus) == set(archs):
            return span
    return ",".join(map(str, archs))


def format_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return `rows` as lines, with each column padded to its widest entry."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]


def _describe_fallback_images(cell: Cell) -> Iterator[str]:
    for support in cell.planned_coverage.values():
        if support.coverage is not Coverage.NATIVE and support.image != support.arch:
            yield f"{support.arch} runs the {support.image_name}, from driver {support.min_driver}"


def _describe_ptx_only(cell: Cell) -> Iterator[str]:
    if not (cell.cubins or cell.is_cpu):
        yield "the driver compiles the PTX on first use; a custom nvcc would produce native cubins"


def _describe_cudnn_archive(cell: Cell) -> Iterator[str]:
    if cell.cudnn_archive:
        yield (
            f"the build extracts it from {cell.cudnn_archive.file}; users must provide the library"
        )


def _describe_undeclared_archs(cell: Cell) -> Iterator[str]:
    archs_by_reason: dict[str, list[Arch]] = {}
    for support in cell.gpu_coverages:
        if not support.is_declared:
            prefix = f"the {support.image_name} would run, but " if support.image else ""
            archs_by_reason.setdefault(prefix + support.reason, []).append(support.arch)
    for reason, archs in archs_by_reason.items():
        yield f"{format_list(archs)}: {reason}"


def _group_notes_by_cells(plan: Plan, get_notes: Callable[[Cell], Iterator[str]]) -> list[str]:
    """Return each distinct note once, below the IDs of the cells that share it."""
    cells_by_note: dict[str, list[str]] = {}
    for cell in plan.cells:
        for note in filter(None, get_notes(cell)):
            cells_by_note.setdefault(note, []).append(cell.id)
    notes_by_cells: dict[str, list[str]] = {}
    for note, ids in cells_by_note.items():
        notes_by_cells.setdefault(format_list(ids, 4), []).append(f"  {note}")
    return [line for ids, notes in notes_by_cells.items() for line in (ids, *notes)]


def _format_section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _format_dropped_cells(dropped_cells: DroppedCells) -> str:
    axes = (
        ("CUDA", dropped_cells.cuda),
        ("cuDNN", dropped_cells.cudnn),
        ("Python", dropped_cells.python),
    )
    labels = [f"{axis} {value}" for axis, value in (*axes, *dropped_cells.axes) if value]
    return " × ".join(filter(None, (*labels, dropped_cells.platform)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_options(parser)
    parser.add_argument(
        "--format",
        choices=("text", "json", "github", "github-cells"),
        default="text",
        help="github and github-cells: the job matrices of the release and the pull-request "
        "workflow, as lines for $GITHUB_OUTPUT",
    )


def run(args: argparse.Namespace) -> int:
    plan = load_plan(args)
    if any(cell.route is not Route.NVCC for cell in plan.cells):
        validate_routes_for_source(plan)
    if args.format == "github":
        if args.json:
            print_json({"schema": 1, **build_job_matrices(plan)})
        else:
            print(format_github_output(plan).rstrip("\n"))
    elif args.format == "github-cells":
        if args.json:
            print_json({"schema": 1, "cells": build_cell_matrix(plan)})
        else:
            print(f"cells={json.dumps(build_cell_matrix(plan))}")
    elif args.json or args.format == "json":
        print_json(plan_to_json(plan))
    else:
        print_plan(create_console(), plan)
    return ExitCode.PASSED
