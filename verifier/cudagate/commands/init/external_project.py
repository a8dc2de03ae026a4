"""Detects a project's external build, and generates its matrix.yaml and workflow."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cudagate.commands.init.external_sources import (
    infer_from_cibuildwheel,
    infer_from_dist,
    infer_from_feedstock,
)
from cudagate.commands.init.inferred_matrix import InferenceSource, InferredCell, InferredMatrix
from cudagate.commands.init.matrix_template import (
    MatrixValues,
    get_evidence_advice,
    join_values,
    render_matrix,
)
from cudagate.commands.init.output_files import (
    GITIGNORE_ADVICE,
    SOURCE_ADVICE,
    find_repository_root,
    select_workflow_path,
    write_files,
)
from cudagate.commands.init.project_info import find_tests, scan_project
from cudagate.cuda.arch import ArchList
from cudagate.cuda.version import Version
from cudagate.matrix.model import NO_CUDA, Builder
from cudagate.matrix.project_metadata import parse_public_version
from cudagate.packages.metadata import PackageFormat
from cudagate.release.workflow import (
    PULL_REQUEST_WORKFLOW_FILE,
    ExternalBuild,
    get_installed_source,
    render_pull_request_workflow,
)
from cudagate.util.errors import UsageError

_AXES = ("platform", "cuda", "python", "torch")
_OUTPUT_DIRECTORIES = ("dist", "wheelhouse")
_CAPTURE_ADVICE = (
    "Build with `cudagate capture -- YOUR BUILD COMMAND`, and keep dist/.ptx/ with the packages. "
    "Otherwise the emulator cannot test a static cudart, or an arch that ships no PTX."
)
_CIBUILDWHEEL_ADVICE = (
    "That step uses pip. Under cibuildwheel, capture must run inside the container: see "
    "docs/capture.md."
)
_FEEDSTOCK_ADVICE = f"{_CAPTURE_ADVICE} No workflow was written, as conda-smithy generates them."


def _get_matrix_values(inferred_matrix: InferredMatrix, tests: tuple[str, ...]) -> MatrixValues:
    cells = inferred_matrix.cells
    axis_values = {axis: sorted({getattr(cell, axis) for cell in cells} - {None}) for axis in _AXES}
    axis_values["cuda"].sort(key=lambda cuda: cuda == NO_CUDA)
    default_archs = _get_default_archs(inferred_matrix)
    version = parse_public_version(inferred_matrix.version or "")
    return MatrixValues(
        builder=Builder.EXTERNAL,
        name=re.sub("[^a-z0-9._]+", "-", inferred_matrix.name.lower()).strip("-._") or "my-package",
        version=f'"{version}"' if version else None,
        formats=f"[{join_values(inferred_matrix.formats)}]",
        platforms=axis_values["platform"],
        cuda=axis_values["cuda"],
        python=axis_values["python"],
        torch=axis_values["torch"],
        archs="".join(
            f"\n  {cuda}: {_format_arch_list(archs)}" for cuda, archs in default_archs.items()
        ),
        tests=tests,
        sections=(
            _format_section("exclude", _iter_exclusions(cells, axis_values)),
            _format_section(
                "include", _iter_arch_overrides(inferred_matrix, default_archs, axis_values)
            ),
        ),
    )


def _get_default_archs(inferred_matrix: InferredMatrix) -> dict[Version, ArchList]:
    """Return, for each CUDA version, the arch list that most platforms use."""
    counts: dict[Version, Counter[ArchList]] = {}
    for (_, cuda), archs in sorted(inferred_matrix.archs.items(), key=lambda item: item[0]):
        counts.setdefault(cuda, Counter())[archs] += 1
    return {cuda: counts[cuda].most_common(1)[0][0] for cuda in sorted(counts)}


def _iter_exclusions(
    cells: frozenset[InferredCell], values: Mapping[str, list[object]]
) -> Iterator[dict[str, object]]:
    """Yield `exclude` patterns for the combinations missing from `cells`, most general first."""
    axes = [axis for axis in _AXES if len(values[axis]) > 1]
    yielded_patterns: list[dict[str, object]] = []
    for axis_count in range(2, len(axes) + 1):
        for names in itertools.combinations(axes, axis_count):
            existing_combinations = {tuple(getattr(cell, name) for name in names) for cell in cells}
            for combination in itertools.product(*(values[name] for name in names)):
                pattern = dict(zip(names, combination, strict=True))
                if combination not in existing_combinations and not any(
                    p.items() <= pattern.items() for p in yielded_patterns
                ):
                    yielded_patterns.append(pattern)
                    yield pattern


def _iter_arch_overrides(
    inferred_matrix: InferredMatrix,
    default_archs: Mapping[Version, ArchList],
    values: Mapping[str, list[object]],
) -> Iterator[dict[str, object]]:
    for (platform, cuda), archs in sorted(inferred_matrix.archs.items(), key=lambda item: item[0]):
        if archs == default_archs[cuda]:
            continue
        cells = sorted(c for c in inferred_matrix.cells if (c.platform, c.cuda) == (platform, cuda))
        # An entry without a Python version would re-add the excluded ones.
        is_complete = len(cells) == len(values["python"]) * max(1, len(values["torch"]))
        patterns = [{"platform": platform, "cuda": cuda}] if is_complete else list(map(vars, cells))
        yield from ({**pattern, "archs": _format_arch_list(archs)} for pattern in patterns)


def _format_section(key: str, patterns: Iterable[Mapping[str, object]]) -> str:
    lines = (join_values(f"{k}: {v}" for k, v in pattern.items() if v) for pattern in patterns)
    text = "".join(f"  - {{{line}}}\n" for line in lines)
    return text and f"{key}:\n{text}"


def _format_arch_list(archs: ArchList) -> str:
    return f"[{join_values(arch.sm + '+PTX' * (arch in archs.ptx) for arch in archs.cubins)}]"


@dataclass(frozen=True)
class ExternalInitResult:
    source: InferenceSource
    written: tuple[Path, ...]
    advice: tuple[str, ...]


def init_external_project(directory: Path, *, force: bool = False) -> ExternalInitResult | None:
    """Write matrix.yaml and a workflow, or return None if `directory` has no external build.

    Built packages take precedence over a build configuration.
    """
    if directory.is_dir() and directory.resolve().name in _OUTPUT_DIRECTORIES:
        directory = directory.resolve().parent
    candidates = ((name, infer_from_dist(directory / name)) for name in _OUTPUT_DIRECTORIES)
    output_name, inferred_matrix = next((pair for pair in candidates if pair[1]), ("dist", None))
    if not (
        inferred_matrix := inferred_matrix
        or infer_from_feedstock(directory)
        or infer_from_cibuildwheel(directory)
    ):
        return None
    matrix_file, tests = directory.resolve() / "matrix.yaml", find_tests(directory)
    files = {matrix_file: render_matrix(_get_matrix_values(inferred_matrix, tests))}
    root, source = find_repository_root(matrix_file), get_installed_source()
    build_advice = [_FEEDSTOCK_ADVICE]
    if inferred_matrix.source is not InferenceSource.FEEDSTOCK:
        workflow_file = select_workflow_path(root / PULL_REQUEST_WORKFLOW_FILE)
        files[workflow_file] = render_pull_request_workflow(
            matrix_file.relative_to(root).as_posix(),
            source,
            _describe_build(directory, inferred_matrix),
        )
        build_advice = [
            _CAPTURE_ADVICE,
            f"{workflow_file.name} does that for each pull request. Check its step `Build`.",
            *([_CIBUILDWHEEL_ADVICE] * (inferred_matrix.source is InferenceSource.CIBUILDWHEEL)),
            *([] if source else [SOURCE_ADVICE]),
        ]
    write_files(files, force=force)
    platforms = {cell.platform for cell in inferred_matrix.cells}
    evidence_advice = get_evidence_advice(has_tests=bool(tests), platforms=platforms)
    advice = (*inferred_matrix.advice, *evidence_advice, *build_advice, *_iter_advice(output_name))
    return ExternalInitResult(inferred_matrix.source, tuple(files), advice)


def _describe_build(directory: Path, inferred_matrix: InferredMatrix) -> ExternalBuild:
    if PackageFormat.WHEEL not in inferred_matrix.formats:
        return ExternalBuild(format=PackageFormat.CONDA)
    try:
        project = scan_project(directory)
    except UsageError:  # no known build system
        return ExternalBuild(format=PackageFormat.WHEEL)
    return ExternalBuild(
        format=PackageFormat.WHEEL, uses_torch=project.uses_torch, variables=project.build_variables
    )


def _iter_advice(output_name: str) -> Iterator[str]:
    if output_name != "dist":
        yield f"Move the packages from {output_name}/ into dist/."
    yield GITIGNORE_ADVICE
    yield "`cudagate run` verifies, tests and gates dist/."
    yield (
        "Before your release workflow uploads anything, run `cudagate test` and "
        "`cudagate gate --publish --previous URL`, with the URL of the last release."
    )
    yield "To build with cudagate: `cudagate init --force --builder conda-build`."
