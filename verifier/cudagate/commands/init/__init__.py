"""`cudagate init`: writes a project's first matrix.yaml and workflows."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from cudagate.commands.init.external_project import ExternalInitResult, init_external_project
from cudagate.commands.init.matrix_template import get_evidence_advice, render_matrix
from cudagate.commands.init.output_files import (
    GITIGNORE_ADVICE,
    SOURCE_ADVICE,
    find_repository_root,
    select_workflow_path,
    write_files,
)
from cudagate.commands.init.project_info import ProjectInfo, scan_project
from cudagate.commands.init.source_project import get_matrix_values
from cudagate.matrix.model import Builder
from cudagate.output.terminal import print_json
from cudagate.release.workflow import (
    PULL_REQUEST_WORKFLOW_FILE,
    WORKFLOW_FILE,
    get_installed_source,
    render_pull_request_workflow,
    render_release_workflow,
)
from cudagate.util.errors import ExitCode, UsageError
from cudagate.util.text import escape_control_characters, format_list


@dataclass(frozen=True)
class InitResult:
    project: ProjectInfo
    written: tuple[Path, ...]
    advice: tuple[str, ...]


def init_project(directory: Path, *, force: bool = False) -> InitResult:
    project = scan_project(directory)
    matrix_file = directory.resolve() / "matrix.yaml"
    root, source = find_repository_root(matrix_file), get_installed_source()
    matrix_path = matrix_file.relative_to(root).as_posix()
    files = {matrix_file: render_matrix(get_matrix_values(project))}
    for name, render_workflow in (
        (WORKFLOW_FILE, render_release_workflow),
        (PULL_REQUEST_WORKFLOW_FILE, render_pull_request_workflow),
    ):
        files[select_workflow_path(root / name)] = render_workflow(matrix_path, source)
    write_files(files, force=force)
    return InitResult(project, tuple(files), tuple(_iter_advice(project, source)))


def _iter_advice(project: ProjectInfo, source: str | None) -> Iterator[str]:
    if not project.has_cuda_sources:
        yield (
            "No .cu file was found. A package with no device code is blocked, unless it compiles "
            "kernels at run time."
        )
    if project.has_no_install_rule:
        yield "CMake has no install() rule. Add one: the package contains only what is installed."
    if project.calls_nvcc_with_no_archs:
        override_clause = f", instead of those at {format_list(project.fixed_archs, 5)}"
        yield (
            'Pass nvcc the archs in os.environ["NVCC_GENCODE"].split()'
            f"{override_clause if project.fixed_archs else ''}."
        )
    elif project.fixed_archs:
        yield (
            f"Archs are chosen at {format_list(project.fixed_archs, 5)}. `build.force_archs` "
            "overrides them with those of matrix.yaml."
        )
    if project.uses_native_arch:
        yield (
            "CMake stops at CUDA_ARCHITECTURES `native` where there is no GPU, before nvcc runs. "
            "Set it only `if(NOT DEFINED ENV{CUDAARCHS})`."
        )
    yield from get_evidence_advice(has_tests=bool(project.tests))
    yield "Check the versions and archs in matrix.yaml, and the conda names under `requirements`."
    yield GITIGNORE_ADVICE
    yield "Commit matrix.lock, which `cudagate lock` or the first build writes: CI requires it."
    if source is None:
        yield SOURCE_ADVICE
    yield "Then `cudagate plan` lists the cells, and `cudagate run` builds, tests and gates them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", type=Path, default=Path(), help="the project directory (default: .)"
    )
    parser.add_argument("--force", action="store_true", help="replace what an earlier init wrote")
    parser.add_argument(
        "--builder",
        choices=(Builder.CONDA_BUILD.value, Builder.EXTERNAL.value),
        help="default: external where there is a dist/ of CUDA packages, a feedstock, or a "
        "cibuildwheel config",
    )


def run(args: argparse.Namespace) -> int:
    result, project_kind = _init_project(args)
    written_paths = [os.path.relpath(path) for path in result.written]
    if args.json:
        kind = project_kind.name.lower()
        print_json({"schema": 1, "kind": kind, "written": written_paths, "advice": result.advice})
    else:
        lines = [f"Found {project_kind}.", *(f"Wrote {path}" for path in written_paths), ""]
        print(
            escape_control_characters(
                "\n".join([*lines, *(f"- {advice}" for advice in result.advice)])
            )
        )
    return ExitCode.PASSED


def _init_project(args: argparse.Namespace) -> tuple[InitResult | ExternalInitResult, StrEnum]:
    may_be_external = args.builder != Builder.CONDA_BUILD
    if external_result := may_be_external and init_external_project(
        args.directory, force=args.force
    ):
        return external_result, external_result.source
    if args.builder == Builder.EXTERNAL:
        raise UsageError(
            f"{args.directory} has no CUDA package in dist/, feedstock or cibuildwheel config",
            "put one release's packages into dist/, and run this again",
        )
    result = init_project(args.directory, force=args.force)
    return result, result.project.kind
