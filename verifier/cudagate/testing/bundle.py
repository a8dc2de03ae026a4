"""Build the bundle: one directory per artifact, shared by its jobs on all archs and runners.

env/       the artifact, its dependencies and the test tools; only this outlives the run
suite/     the test files
agent/     the scripts that run a job
provided/  system-provided libraries
emulator/  an index of the fatbins, test twins, and for remote runners a portable emulator
"""

import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from cudagate.analysis.cell_targets import resolve_target
from cudagate.cuda.arch import Arch
from cudagate.emulator.artifact_index import iter_artifact_images, write_artifact_index
from cudagate.emulator.captures import CaptureSet, get_name_stem
from cudagate.emulator.cubin_verification import verify_cubins
from cudagate.emulator.machine import EmulatedMachine
from cudagate.matrix.model import KernelRequirement, RunnerSettings
from cudagate.packages.providers import find_component
from cudagate.testing.backends.base import make_runner
from cudagate.testing.backends.staging import BUNDLE_SUBDIRECTORIES
from cudagate.testing.cached_environment import CachedEnvironment
from cudagate.testing.config import TestConfig
from cudagate.testing.environment import (
    AGENT_DIRECTORY,
    ArtifactInstallError,
    find_site_packages,
    get_top_level_modules,
    install_artifact,
    install_test_tools,
    link_toolkit_libraries,
    list_installed_packages,
)
from cudagate.testing.job import ARTIFACT_INDEX_PATH, TWINS_PATH, JobBundle, RunnerJob, run_job
from cudagate.testing.outcomes import REAL_DRIVER_ERROR_PATTERN, parse_suite_run
from cudagate.testing.suite import build_test_command, has_no_tests
from cudagate.testing.targets import ArtifactUnderTest
from cudagate.testing.undeclared_libraries import describe_undeclared_libraries
from cudagate.util.subprocesses import ProcessLauncher
lazy from cudagate.builder.wheel.libraries import stage_provided_libraries
lazy from cudagate.emulator.portable import write_portable_emulator
lazy from cudagate.emulator.twins import install_twin

_NON_PUBLIC_MODULE = re.compile(r"__.*|tests?|testing|examples?|benchmarks?|docs?|conftest|setup")
_IMPORT_ERROR_PATTERN = re.compile(
    r"^(ImportError|ModuleNotFoundError|.*cannot open shared object).*", re.M
)


def build_bundle(
    target: ArtifactUnderTest,
    config: TestConfig,
    suite_directory: Path,
    environment: CachedEnvironment,
    launcher: ProcessLauncher,
    *,
    archs: Collection[Arch] = (),
    remote_archs: Collection[Arch] = (),
) -> JobBundle:
    """Populate the directory of `environment` for jobs on `archs` (default: all of `target`).

    Jobs on `remote_archs` can use the emulator on a host where cudagate is not installed.
    """
    provided = resolve_target(target.inventory, target.declared_target).provided
    artifact_key = ascii([target.inventory.sha256, provided])
    populate_directory = partial(
        _populate_directory, target, config, suite_directory, environment, archs, remote_archs
    )
    if environment.state.artifact_key == artifact_key:
        bundle = populate_directory()
    else:
        with environment.replace_artifact(artifact_key):
            install_artifact(target, config, environment, launcher)
            environment.accept_changes()
            launcher.raise_if_cancelled()
            bundle = populate_directory()
            _check_imports(bundle, config.test.timeout, launcher)
    if target.only_imports or (has_no_tests(config) and config.gate.install):
        bundle = replace(bundle, command=_build_import_command(bundle) or "true", has_tests=False)
    elif environment.state.tool_paths is None:
        with environment.record_test_tools():
            install_test_tools(target, config, environment, launcher)
    if environment.is_intact:
        environment.save_state()  # it stays usable if this process is killed
    return replace(
        bundle,
        test_only_modules=environment.state.test_only_modules,
        installed_packages=list_installed_packages(environment.prefix),
    )


def _populate_directory(
    target: ArtifactUnderTest,
    config: TestConfig,
    suite_directory: Path,
    environment: CachedEnvironment,
    archs: Collection[Arch],
    remote_archs: Collection[Arch],
) -> JobBundle:
    """Write everything but env/, in which the artifact is already installed."""
    directory, prefix = environment.directory, environment.prefix
    shutil.copytree(suite_directory, directory / "suite", symlinks=True)
    shutil.copytree(
        AGENT_DIRECTORY, directory / "agent", ignore=shutil.ignore_patterns("__pycache__")
    )
    for subdirectory in BUNDLE_SUBDIRECTORIES:
        (directory / subdirectory).mkdir(exist_ok=True)
    declared_target = resolve_target(target.inventory, target.declared_target)
    if config.matrix and target.cell and not target.cell.is_cpu:
        stage_provided_libraries(
            target.cell, config.matrix, declared_target.provided, directory / "provided"
        )
    link_toolkit_libraries(target, prefix, directory / "provided")
    binaries = _locate_installed_binaries(target, prefix)
    gpus = {arch.base_arch for arch in archs or target.archs}
    verification = verify_cubins(
        target.path, target.inventory, binaries, gpus, for_release=bool(target.cell)
    )
    write_artifact_index(verification, directory / ARTIFACT_INDEX_PATH)
    twins = _install_twins(target, verification.captures, binaries, prefix, directory / TWINS_PATH)
    if remote_archs:
        write_portable_emulator(
            ((image.content, image.saved_ptx) for image in iter_artifact_images(verification)),
            {EmulatedMachine(arch.base_arch, target.min_drivers[arch]) for arch in remote_archs},
            directory / "emulator",
            config.checks,
        )
    return JobBundle(
        directory=directory,
        target=target,
        command=build_test_command(config),
        needs_hardware=config.test.needs_hardware,
        provided=declared_target.provided,
        first_party_modules=get_top_level_modules(target),
        checks=config.checks,
        exempt_checks=config.test.skip_checks,
        waivers=config.waivers,
        cubin_verification=verification,
        twins=twins,
        has_selection=bool(config.test.selection),
        counts_every_kernel=config.gate.kernels is KernelRequirement.ALL,
    )


def _install_twins(
    target: ArtifactUnderTest,
    captures: CaptureSet,
    binaries: Mapping[str, Path],
    prefix: Path,
    directory: Path,
) -> tuple[str, ...]:
    """Install the test twins in `directory`, and return the paths of the binaries that have one."""
    stems = captures.twin_name_stems
    return tuple(
        binary.path
        for binary in target.inventory.binaries
        if captures and binary.host and binary.path in binaries
        if binary.has_device_code or get_name_stem(binary.name) in stems
        if install_twin(captures, binaries[binary.path], prefix, directory)
    )


def _locate_installed_binaries(target: ArtifactUnderTest, prefix: Path) -> dict[str, Path]:
    site_directory = find_site_packages(prefix)
    installed_paths = {}
    for binary in target.inventory.binaries:
        relative_path = re.sub(r"^(site-packages|[^/]+\.data/\w+)/", "", binary.path)
        candidates = (
            prefix / binary.path,
            site_directory / relative_path,
            prefix / relative_path,
            prefix / "bin" / relative_path,
        )
        if installed_path := next((path for path in candidates if path.is_file()), None):
            installed_paths[binary.path] = installed_path
    return installed_paths


def _build_import_command(bundle: JobBundle) -> str | None:
    candidates = sorted(
        name for name in bundle.first_party_modules if not _NON_PUBLIC_MODULE.fullmatch(name)
    )
    modules = [name for name in candidates if not name.startswith("_")] or candidates
    return f'cd "$HOME" && python -c "import {", ".join(modules)}"' if modules else None


def _check_imports(bundle: JobBundle, timeout: int, launcher: ProcessLauncher) -> None:
    """Import the artifact's modules before the test tools can mask an undeclared dependency."""
    if not (command := _build_import_command(bundle)):
        return
    runner = make_runner(RunnerSettings(kind="emulated"), launcher)
    job = RunnerJob(replace(bundle, command=command), bundle.target.archs[0], runner, timeout)
    # The preloaded emulator would define CUDA symbols that the environment's libraries lack.
    run = run_job(job, PurePosixPath(bundle.directory), preload=False)["emulated"]
    if any(event.runtime_file for event in parse_suite_run(run, (), timeout).events):
        run = run_job(job, PurePosixPath(bundle.directory))["emulated"]
    import_errors = [match[0] for match in _IMPORT_ERROR_PATTERN.finditer(run["log"])]
    # Other errors may be specific to the emulator or this arch; the tests will report them.
    is_emulator_error = REAL_DRIVER_ERROR_PATTERN.search(run["log"]) or any(
        event.message for event in parse_suite_run(run, (), timeout).events
    )
    if (
        run["status"]
        and import_errors
        and not is_emulator_error
        and not bundle.find_missing_provided_library(run["log"])
    ):
        cause = (
            "the artifact does not import with its declared dependencies alone: "
            f"{import_errors[-1]}"
        )
        raise ArtifactInstallError(f"{cause}{_format_toolkit_hint(bundle, cause)}\n{run['log']}")
    if error := describe_undeclared_libraries(run["libraries"], bundle):
        raise ArtifactInstallError(f"at import, {error}")


def _format_toolkit_hint(bundle: JobBundle, cause: str) -> str:
    match = re.search(r"([\w.+-]+): cannot open shared object", cause)
    if bundle.target.cell or not (match and find_component(match[1])):
        return ""
    return ". If users install CUDA themselves, pass the library's NVIDIA package to --with"
