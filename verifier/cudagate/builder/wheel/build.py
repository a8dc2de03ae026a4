"""Builds a cell's wheel with a shell command, in the environments of its conda package."""

import os
import shlex
from pathlib import Path

from cudagate.builder.conda.recipe import render_build_script
from cudagate.builder.job import BuildError, BuildJob
from cudagate.builder.toolchain.cross_compilation import get_build_platform
from cudagate.builder.wheel.manylinux import prepare_manylinux_linking
from cudagate.builder.wheel.pytorch import install_torch
from cudagate.builder.wheel.repair import finalize_wheel
from cudagate.matrix.model import WHEEL_SIZE_FIX
from cudagate.packages.metadata import Manifest, parse_manifest
from cudagate.repositories.conda.install import install_packages
from cudagate.util.text import format_list

# Activate the environments as conda-build does. The compilers' scripts set CC and CFLAGS.
_ACTIVATION = """\
for CONDA_PREFIX in "$PREFIX" "$BUILD_PREFIX"; do
  export CONDA_PREFIX PATH="$CONDA_PREFIX/bin:$PATH"
  for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    if [ -f "$script" ]; then source "$script"; fi
  done
done
"""


def run_in_build_environment(job: BuildJob, command: str) -> Manifest:
    """Run the bash `command` in the source directory, in the environment of a recipe build.

    Call this function only once per job.
    """
    install_packages(job.packages.build, job.build_prefix)
    install_packages(job.packages.host, job.host_prefix)
    if wheels := job.packages.wheels:
        command = install_torch(wheels, job.cell, job.host_prefix) + command
    command = prepare_manylinux_linking(job) + command
    manifest_path, script_path = job.directory / "manifest.json", job.directory / "build.sh"
    script_text = render_build_script(
        job.cell, job.matrix, command, shlex.quote(str(manifest_path))
    )
    script_path.write_bytes(os.fsencode(_ACTIVATION + script_text))
    variables = {
        "CONDA_BUILD": "1",
        "PREFIX": str(job.host_prefix),
        "BUILD_PREFIX": str(job.build_prefix),
        "SRC_DIR": str(job.source_directory),
        "PYTHON": str(job.host_prefix / "bin/python"),
        "PY_VER": str(job.cell.python.release),
        "PKG_NAME": job.cell.package.name,
        "PKG_VERSION": job.cell.package.version,
        "build_platform": get_build_platform(),
        "target_platform": job.cell.platform,
        "PIP_NO_INDEX": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    if job.packages.qemu:  # the compilers' scripts then configure CMake
        variables["CONDA_BUILD_CROSS_COMPILATION"] = "1"
    job.run_command(["bash", script_path], env=variables, cwd=job.source_directory)
    return parse_manifest(manifest_path.read_bytes())


DEFAULT_COMMAND = '"$PYTHON" -m pip wheel . -v --no-deps --no-build-isolation -w "$WHEEL_DIR"'


def build_wheel(job: BuildJob) -> Path:
    output_directory = job.directory / "wheels"
    output_directory.mkdir()
    existing_wheels = set(job.source_directory.glob("dist/*.whl"))
    command = job.matrix.build.wheel_command or DEFAULT_COMMAND
    manifest = run_in_build_environment(
        job, f"export WHEEL_DIR={shlex.quote(str(output_directory))}\n{command}"
    )
    wheels = sorted(output_directory.glob("*.whl")) or sorted(
        set(job.source_directory.glob("dist/*.whl")) - existing_wheels
    )
    if len(wheels) != 1:
        raise BuildError(
            f"the build produced {format_list(wheel.name for wheel in wheels) or 'no wheel'}",
            "change build.wheel_command to write one wheel into $WHEEL_DIR",
        )
    if job.packages.wheels and not manifest.torch:
        raise BuildError(
            f"torch {job.cell.torch} cannot be imported where the wheel was built",
            "check `requirements.host` for a package that conflicts with torch",
        )
    local_directories = [
        installation.libraries
        for installation in (job.cudnn_directories, job.local_tools.toolkit)
        if installation
    ]
    settings = job.matrix.wheel
    if settings.abi3 and job.cell.keeps_abi3 and "-abi3" not in wheels[0].name:
        raise BuildError(
            f"`wheel.abi3` is set, but the build produced {wheels[0].name}",
            "build the project for the limited API, or remove `wheel.abi3`",
        )
    final_wheel = finalize_wheel(
        wheels[0],
        job.cell,
        manifest,
        manylinux=settings.manylinux,
        library_directories=[*local_directories, job.host_prefix / "lib", job.build_prefix / "lib"],
        work_directory=job.directory / "finishing",
        run_command=lambda argv, variables: job.run_command(argv, env=variables),
    )
    if cause := settings.get_size_error(final_wheel.stat().st_size):
        raise BuildError(cause, WHEEL_SIZE_FIX)
    return final_wheel
