"""Build a conda package with conda-build or rattler-build, using only the locked packages."""

import os
from pathlib import Path

from cudagate.builder.conda.recipe import replace_source_path, strip_standalone_lines
from cudagate.builder.environments import BUILD_VIRTUAL_PACKAGES
from cudagate.builder.job import BuildError, BuildJob
from cudagate.matrix.model import Builder
from cudagate.repositories.conda.install import ensure_shared_env
from cudagate.repositories.conda.local_channel import (
    create_conda_pkgs_dir,
    create_local_channel,
    create_rattler_pkgs_dir,
)

_VIRTUAL_PACKAGE_OVERRIDES = {
    "CONDA_OVERRIDE_CUDA": BUILD_VIRTUAL_PACKAGES["__cuda"],
    "CONDA_OVERRIDE_CUDA_ARCH": "",
}
_ZSTD_LEVEL = "10"  # the default, 19, takes minutes for a large CUDA library


def build_conda_package(job: BuildJob) -> Path:
    recipe_directory, output_directory = job.directory / "recipe", job.directory / "out"
    recipe_directory.mkdir()
    for name, text in replace_source_path(strip_standalone_lines(job.recipe), "../source").items():
        (recipe_directory / name).write_bytes(text.encode())
    is_conda_build = job.matrix.builder is Builder.CONDA_BUILD
    packages = job.packages.build + job.packages.host
    channel = create_local_channel(
        packages, job.directory / "channel", include_hashes=is_conda_build
    )
    tools_prefix = ensure_shared_env(job.matrix.builder, job.packages.builder)
    run_builder = _run_conda_build if is_conda_build else _run_rattler_build
    run_builder(job, tools_prefix, recipe_directory, channel, output_directory)
    artifact = output_directory / job.cell.platform / job.cell.conda_filename
    if not artifact.is_file():
        raise BuildError(
            f"{job.matrix.builder} did not produce {artifact.name}", "see the build log"
        )
    return artifact


def _run_conda_build(
    job: BuildJob, tools_prefix: Path, recipe_directory: Path, channel: Path, output_directory: Path
) -> None:
    package_cache = create_conda_pkgs_dir(
        job.packages.build + job.packages.host, channel, job.directory / "pkgs"
    )
    job.run_command(
        [
            *(tools_prefix / "bin/conda-build", recipe_directory),
            *("--override-channels", "--channel", channel.as_uri()),
            *("--croot", output_directory, "--no-build-id", "--no-locking"),
            *("--package-format", "conda", "--zstd-compression-level", _ZSTD_LEVEL),
            *("--no-test", "--no-anaconda-upload", "--quiet"),
        ],
        env={
            **_VIRTUAL_PACKAGE_OVERRIDES,
            "PATH": _prepend_to_path(tools_prefix),
            "CONDA_PKGS_DIRS": str(package_cache),
            "CONDA_REGISTER_ENVS": "false",
            "CONDA_SAFETY_CHECKS": "disabled",  # the cache has verified these files
        },
    )


def _run_rattler_build(
    job: BuildJob, tools_prefix: Path, recipe_directory: Path, channel: Path, output_directory: Path
) -> None:
    create_rattler_pkgs_dir(job.packages.build + job.packages.host, job.directory / "rattler/pkgs")
    job.run_command(
        [
            *(tools_prefix / "bin/rattler-build", "build", "--recipe", recipe_directory),
            *("--channel", channel.as_uri(), "--output-dir", output_directory, "--no-build-id"),
            *("--target-platform", job.cell.platform),
            *("--package-format", f"conda:{_ZSTD_LEVEL}", "--test", "skip"),
            *("--log-style", "plain", "--wrap-log-lines", "false"),
        ],
        env={
            **_VIRTUAL_PACKAGE_OVERRIDES,
            "PATH": _prepend_to_path(tools_prefix),
            "RATTLER_CACHE_DIR": str(job.directory / "rattler"),
        },
    )


def _prepend_to_path(tools_prefix: Path) -> str:
    return f"{tools_prefix}/bin:{os.environ.get('PATH', os.defpath)}"
