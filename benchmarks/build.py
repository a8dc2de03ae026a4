"""Benchmark `cudagate build` against standalone conda-build on the same recipe."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from cudagate.builder.conda.recipe import render_recipe, strip_standalone_lines
from cudagate.builder.environments import LockResolver
from cudagate.builder.job import BuildJob, BuildProcesses
from cudagate.builder.lock import Lock
from cudagate.builder.requirements import get_conda_requirements
from cudagate.builder.scheduler import get_usable_cores
from cudagate.builder.toolchain.custom_toolkit import LocalTools
from cudagate.builder.toolchain.setup import prepare_toolchain
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.model import Builder
from cudagate.matrix.planner import make_plan
from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.conda.install import ensure_shared_env
from cudagate.util.cache import get_cache_directory
from cudagate.util.errors import CudagateError
from support.measurement import (
    BenchmarkTarget,
    Measurement,
    aggregate_runs,
    describe_machine,
    measure_command,
    print_targets,
)

ROOT = Path(__file__).resolve().parent.parent
_REPEATS = 3
_CELLS_PER_FLAVOUR = 10
_WIDE_MATRIX = """\
package: {name: wide, version: 1.0}
cuda: [9.2, 10.2]
cudnn: [7.6]
python: [3.7, 3.8, 3.9, 3.10, 3.11]
archs: [sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75]
axes:
  flavour: [%s]
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.build", description=__doc__)
    parser.add_argument("--cell", default="cuda102_cudnn76_py37", help="the cell to compare")
    parser.add_argument(
        "--part", choices=("cell", "unchanged", "plan"), help="run only this benchmark"
    )
    args = parser.parse_args()
    print(describe_machine(), flush=True)
    targets: list[BenchmarkTarget] = []
    with tempfile.TemporaryDirectory(dir=get_cache_directory("bench")) as temp_directory:
        if args.part in (None, "unchanged"):
            targets.append(_benchmark_noop_build(Path(temp_directory)))
        if args.part in (None, "cell"):
            targets += _benchmark_single_cell(Path(temp_directory), args.cell)
        if args.part in (None, "plan"):
            targets.append(_benchmark_plan_scaling(Path(temp_directory)))
    return print_targets(targets)


def _benchmark_noop_build(scratch_directory: Path) -> BenchmarkTarget:
    """Compare a no-op build with a full build. A warm package cache makes the target stricter."""
    project = _copy_project(scratch_directory / "whole")
    cold_build = _print_measurement("cold build of every cell", _measure_cudagate(project, "build"))
    noop_build = aggregate_runs([_measure_cudagate(project, "build") for _ in range(_REPEATS)])
    _print_measurement("no-op build", noop_build)
    percent = 100 * noop_build.seconds / cold_build.seconds
    return BenchmarkTarget(
        "no-op build relative to the cold build", percent, 2, at_most=True, unit="%"
    )


def _benchmark_single_cell(scratch_directory: Path, cell: str) -> list[BenchmarkTarget]:
    measurements_by_builder = {}
    for builder in Builder:
        project = _copy_project(scratch_directory / builder, builder=builder, formats="[conda]")
        _measure_cudagate(project, "render")
        # The first run may populate the package cache; the median excludes it.
        runs = [
            _measure_cudagate(project, "build", "--only", cell, "--force") for _ in range(_REPEATS)
        ]
        measurements_by_builder[builder] = _print_measurement(
            f"{cell}, cudagate with {builder}", aggregate_runs(runs)
        )
    baseline = _measure_conda_build(
        scratch_directory / Builder.CONDA_BUILD, cell, scratch_directory / "plain"
    )
    _print_measurement(f"{cell}, plain conda-build", baseline)
    return [
        BenchmarkTarget(
            f"a warm cell with {builder}",
            baseline.seconds / measurements_by_builder[builder].seconds,
            threshold,
        )
        for builder, threshold in ((Builder.CONDA_BUILD, 4), (Builder.RATTLER_BUILD, 10))
    ]


def _measure_conda_build(project: Path, cell_id: str, directory: Path) -> Measurement:
    """Time conda-build on the rendered recipe, with all conda-forge packages already unpacked.

    It uses the same conda-build, compiler and cores as cudagate. Toolchain setup is not timed.
    """
    matrix = load_matrix(project / "matrix.yaml")
    cell = next(cell for cell in make_plan(matrix).cells if cell.id == cell_id)
    job = BuildJob(
        matrix=matrix,
        cell=cell,
        format=PackageFormat.CONDA,
        recipe={},
        packages=LockResolver(Lock.from_file(project / "matrix.lock"), matrix).resolve_packages(
            cell
        ),
        local_tools=LocalTools(),
        directory=directory,
        log_path=directory / "log",
        cores=get_usable_cores(),
        processes=BuildProcesses(),
    )
    prepare_toolchain(job)
    bin_directory = ensure_shared_env(Builder.CONDA_BUILD, job.packages.builder) / "bin"
    env = {
        **os.environ,
        "PATH": f"{bin_directory}:{os.environ['PATH']}",
        "CONDA_PKGS_DIRS": str(get_cache_directory("bench") / "conda-pkgs"),
        "CONDA_REGISTER_ENVS": "false",
        "CUDAGATE_TOOLCHAIN": str(job.toolchain_directory),
    }
    channel_options = ("--override-channels", "--channel", "conda-forge")
    requirements = get_conda_requirements(cell, matrix)
    fetch_arguments = (
        "create",
        "--yes",
        "--download-only",
        "--prefix",
        str(directory / "unused"),
        *channel_options,
    )
    measure_command(
        [bin_directory / "conda", *fetch_arguments, *requirements.build, *requirements.host],
        env=env,
    )
    options = (
        "--croot",
        str(directory / "out"),
        "--no-test",
        "--no-anaconda-upload",
        *channel_options,
    )
    recipe = project / "recipes" / cell_id
    for name, text in strip_standalone_lines(render_recipe(cell, matrix)).items():
        (recipe / name).write_text(text)
    return measure_command([bin_directory / "conda-build", recipe, *options], env=env)


def _benchmark_plan_scaling(scratch_directory: Path) -> BenchmarkTarget:
    seconds = {}
    for cell_count in (100, 1000):
        project = scratch_directory / f"wide{cell_count}"
        project.mkdir()
        flavours = ", ".join(f"f{number}" for number in range(cell_count // _CELLS_PER_FLAVOUR))
        (project / "matrix.yaml").write_text(_WIDE_MATRIX % flavours)
        plans, renders = [], []
        for _ in range(_REPEATS):
            shutil.rmtree(project / "recipes", ignore_errors=True)
            plans.append(_measure_cudagate(project, "plan"))
            renders.append(_measure_cudagate(project, "render"))
        if (recipe_count := len(list(project.glob("recipes/cuda*")))) != cell_count:
            raise CudagateError(
                f"the matrix for {cell_count} cells produced {recipe_count} recipes"
            )
        seconds[cell_count] = (
            _print_measurement(f"plan, {cell_count} cells", aggregate_runs(plans)).seconds
            + _print_measurement(f"render, {cell_count} cells", aggregate_runs(renders)).seconds
        )
    ratio = seconds[1000] / seconds[100]
    return BenchmarkTarget(
        "plan and render of 1,000 cells relative to 100", ratio, 12, at_most=True
    )


def _copy_project(directory: Path, **overrides: str) -> Path:
    """Copy the example project to `directory`, applying `overrides` to its matrix.yaml keys."""
    shutil.copytree(ROOT / "ops_src", directory / "ops_src")
    shutil.copy(ROOT / "matrix.lock", directory)
    text = (ROOT / "matrix.yaml").read_text()
    for key, value in overrides.items():
        text = re.sub(rf"(?m)^{key}:.*\n", "", text) + f"{key}: {value}\n"
    (directory / "matrix.yaml").write_text(text)
    return directory


def _measure_cudagate(project: Path, *arguments: str) -> Measurement:
    return measure_command([sys.executable, "-m", "cudagate", *arguments], cwd=project)


def _print_measurement(label: str, measurement: Measurement) -> Measurement:
    print(
        f"{measurement.seconds:7.2f} s  {measurement.cpu_seconds:7.2f} s of CPU  {label}",
        flush=True,
    )
    return measurement


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CudagateError as error:
        sys.exit(f"benchmarks.build: {error}")
