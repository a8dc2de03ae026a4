"""Copies one artifact for each cell and format from dist/, and detects outdated ones."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudagate.analysis.build_targets import BuildTargets
from cudagate.analysis.cell_targets import find_cell, find_matching_cells, get_no_cell_reason
from cudagate.builder.conda.recipe import select_recipe
from cudagate.builder.dist import BuildStamp, DistDirectory
from cudagate.builder.environments import LockResolver
from cudagate.builder.inputs import (
    SourceTree,
    digest_packages,
    digest_planned_inputs,
    digest_recipe,
    find_changed_inputs,
)
from cudagate.builder.lock import Lock
from cudagate.builder.scheduler import find_project_sources
from cudagate.builder.toolchain.custom_toolkit import apply_toolkit_overrides
from cudagate.matrix.plan import Cell, Plan
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.reader import read_artifacts
from cudagate.release.decision import BlockReason, GateRule
from cudagate.util.cache import Workspace
from cudagate.util.files import iter_visible_files
from cudagate.util.text import format_list

_FORMATS = {
    ".conda": PackageFormat.CONDA,
    ".tar.bz2": PackageFormat.CONDA,
    ".whl": PackageFormat.WHEEL,
}


@dataclass(frozen=True)
class CandidateFile:
    name: str  # relative to dist/
    format: PackageFormat
    copy: Path
    content: Inventory | UnreadableArtifact
    build_targets: BuildTargets | None = None  # external builds only, like `cells`
    cells: tuple[Cell, ...] = ()


@dataclass
class DistContents:
    # Keyed by cell id and format.
    selected: dict[tuple[str, PackageFormat], CandidateFile] = field(default_factory=dict)
    reasons: list[BlockReason] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def collect_dist(plan: Plan, dist: Path, scratch_directory: Path) -> DistContents:
    dist_contents = DistContents()
    candidates_by_key: dict[tuple[str, PackageFormat], list[CandidateFile]] = {}
    cells = {cell.id: cell for cell in plan.cells}
    candidates = _copy_candidates(plan, dist, scratch_directory, dist_contents)
    match_builds = _match_external_builds if plan.matrix.is_external else _match_planned_builds
    for candidate, matched_cells in match_builds(candidates, plan, dist, dist_contents):
        for cell in matched_cells:
            if cell.id in cells:
                candidates_by_key.setdefault((cell.id, candidate.format), []).append(candidate)
    for (cell_id, package_format), matches in candidates_by_key.items():
        matches.sort(
            key=lambda match: not cells[cell_id].has_planned_name(match.name, package_format)
        )
        dist_contents.selected[cell_id, package_format] = matches[0]
        if len(matches) > 1:
            other_names = format_list(duplicate.name for duplicate in matches[1:])
            message = (
                f"the cell {cell_id} has {len(matches)} {package_format} packages; the others are "
                f"{other_names}"
            )
            fix = f"remove all but one from {dist.name}/"
            fix += ", or list what they differ in under `axes`" * plan.matrix.is_external
            dist_contents.reasons.append(
                BlockReason(GateRule.DUPLICATE, message, fix, matches[0].name)
            )
    return dist_contents


def _match_planned_builds(
    candidates: Sequence[CandidateFile], plan: Plan, dist: Path, dist_contents: DistContents
) -> Iterator[tuple[CandidateFile, Sequence[Cell]]]:
    """Yield each candidate with its planned cell; report others in `dist_contents`."""
    cells_by_prefix = _group_cells_by_name_prefix(plan)
    for candidate in candidates:
        cell = _find_file_cell(
            candidate, cells_by_prefix.get(_get_name_prefix(candidate.name), ()), plan
        )
        if cell is None or candidate.format not in cell.get_formats(plan.matrix):
            dist_contents.reasons.append(_build_stray_file_reason(candidate, dist))
        else:
            yield candidate, (cell,)


def _match_external_builds(
    candidates: Sequence[CandidateFile], plan: Plan, dist: Path, dist_contents: DistContents
) -> Iterator[tuple[CandidateFile, Sequence[Cell]]]:
    """Yield each candidate that covers a cell, with its cells; report others in `dist_contents`."""
    names_by_location: dict[tuple[str, str], str] = {}
    for candidate in candidates:
        name, content = candidate.name, candidate.content
        if isinstance(content, UnreadableArtifact):
            cause = content.cause.replace(str(candidate.copy), name)
            dist_contents.reasons.append(
                BlockReason(GateRule.UNREADABLE, cause, "rebuild the package", name)
            )
            continue
        build_targets = BuildTargets(content)
        location = (content.conda.subdir if content.conda else "", content.file)
        cells = find_matching_cells(build_targets, plan)
        if not cells and (unsupported_target := build_targets.out_of_scope_target):
            dist_contents.warnings.append(
                f"{dist.name}/{name} is for {unsupported_target}, and is not released"
            )
        elif not cells:
            dist_contents.reasons.append(
                replace(
                    _build_stray_file_reason(candidate, dist),
                    message=get_no_cell_reason(build_targets, plan),
                )
            )
        elif (existing_name := names_by_location.setdefault(location, name)) != name:
            message = (
                f"{existing_name} has the same name, and an index keeps only one file of a name"
            )
            fix = "use a distinct local version or build string for each variant, or remove one"
            dist_contents.reasons.append(BlockReason(GateRule.DUPLICATE, message, fix, name))
        else:
            yield replace(candidate, build_targets=build_targets, cells=cells), cells


def _copy_candidates(
    plan: Plan, dist: Path, scratch_directory: Path, dist_contents: DistContents
) -> list[CandidateFile]:
    copies: list[tuple[str, PackageFormat, Path]] = []
    for path in iter_visible_files(dist):
        name = path.relative_to(dist).as_posix()
        package_format = next(
            (
                package_format
                for suffix, package_format in _FORMATS.items()
                if name.lower().endswith(suffix)
            ),
            None,
        )
        if package_format is None:
            dist_contents.warnings.append(
                f"{dist.name}/{name} is not a package, and is not released"
            )
        elif any(cell.has_planned_name(name, package_format) for cell in plan.left_out):
            continue
        elif not path.is_file() or not os.access(path, os.R_OK):
            fix = "remove the file, or rebuild the cell"
            dist_contents.reasons.append(
                BlockReason(GateRule.UNREADABLE, "the path is not a readable file", fix, name)
            )
        else:
            copy = scratch_directory / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)  # not a link: a write to dist/ must not reach the release
            copies.append((name, package_format, copy))
    contents = read_artifacts([str(copy) for _, _, copy in copies]) if copies else ()
    return [CandidateFile(*copy, content) for copy, content in zip(copies, contents, strict=True)]


def _get_name_prefix(file: str) -> str:
    """Return a wheel's file name up to its Python tag, or a conda package's full file name."""
    return file.rsplit("-", 3)[0] if file.endswith(".whl") else file


def _group_cells_by_name_prefix(plan: Plan) -> dict[str, list[Cell]]:
    cells: dict[str, list[Cell]] = {}
    for cell in plan.cells:
        for file in (cell.conda_filename, f"{cell.wheel_stem}-any.whl"):
            cells.setdefault(_get_name_prefix(file), []).append(cell)
    return cells


def _find_file_cell(
    candidate: CandidateFile, prefix_cells: Sequence[Cell], plan: Plan
) -> Cell | None:
    """Return the cell that matches the file's name, else the cell that matches its content."""
    for cell in prefix_cells:
        if cell.has_planned_name(candidate.name, candidate.format):
            return cell
    return find_cell(candidate.content, plan) if isinstance(candidate.content, Inventory) else None


def _build_stray_file_reason(candidate: CandidateFile, dist: Path) -> BlockReason:
    fix = f"remove the file from {dist.name}/, or add its cell and format to the matrix"
    return BlockReason(GateRule.STRAY, "the plan has no such package", fix, candidate.name)


_OUTPUT_DESCRIPTORS = (1, 2)


def describe_outdated_builds(
    plan: Plan, workspace: Workspace, dist_contents: DistContents
) -> Iterator[str]:
    """Yield one message for each group of cells whose inputs changed in the same way.

    The inputs are those of `build`, except the toolchain, which the gate does not need installed.
    """
    matrix, dist, cells = (
        plan.matrix,
        DistDirectory(workspace),
        {cell.id: cell for cell in plan.cells},
    )
    stamps = {
        key: stamp
        for key, candidate in dist_contents.selected.items()
        if (stamp := dist.read_stamp(candidate.copy, with_ptx=False))
    }
    if matrix.is_external or not stamps or not matrix.source.is_dir():
        return
    sources = _exclude_redirected_output(
        find_project_sources(matrix, workspace), [*stamps.values()]
    )
    sources_digest, file_digests = sources.compute_digest(), sources.compute_file_digests()
    resolver = LockResolver(Lock.from_file(workspace.lock), matrix, frozen=True)
    cell_ids_by_message: dict[str, dict[str, None]] = {}
    for (cell_id, package_format), stamp in stamps.items():
        cell = apply_toolkit_overrides(cells[cell_id])
        inputs = digest_planned_inputs(cell, package_format, matrix, sources_digest)
        inputs["recipe"] = digest_recipe(select_recipe(cell, matrix, workspace.recipes))
        if packages := resolver.get_locked_packages(cell):
            inputs["lock"] = digest_packages(packages.select_for_format(package_format))
        elif workspace.lock.exists():
            inputs["lock"] = ""  # the cell's requirements are no longer those in the lock file
        if changed_inputs := find_changed_inputs(stamp.inputs, inputs):
            message = f"the {' and '.join(changed_inputs)} changed after the build"
            if stamp.files and (names := _list_changed_files(stamp.files, file_digests)):
                message += f" ({format_list(names, 3)})"
            cell_ids_by_message.setdefault(message, {})[cell_id] = None
    for message, cell_ids in cell_ids_by_message.items():
        yield f"{format_list(cell_ids, 3)}: {message}"


def _list_changed_files(
    old_digests: Mapping[str, str], new_digests: Mapping[str, str]
) -> list[str]:
    return sorted(
        name
        for name in {*old_digests, *new_digests}
        if old_digests.get(name) != new_digests.get(name)
    )


def _exclude_redirected_output(sources: SourceTree, stamps: list[BuildStamp]) -> SourceTree:
    """Return `sources` without new files that stdout or stderr is redirected to.

    For example, `cudagate gate > gate.txt` creates a file that is not a build input.
    """
    output_statuses = []
    for descriptor in _OUTPUT_DESCRIPTORS:
        with suppress(OSError):
            output_statuses.append(os.fstat(descriptor))

    def is_new_output(name: Path) -> bool:
        status = (sources.root / name).stat()
        is_output = any(os.path.samestat(status, output) for output in output_statuses)
        return is_output and all(str(name) not in stamp.files for stamp in stamps)

    return replace(sources, files=tuple(name for name in sources.files if not is_new_output(name)))
