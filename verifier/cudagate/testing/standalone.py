"""`cudagate test ARTIFACT...`: tests a wheel or conda package without a matrix."""

import hashlib
import platform
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import parse_tag, platform_tags

from cudagate.analysis.system_requirements import SystemRequirements
from cudagate.analysis.target import DeclaredTarget
from cudagate.checks.runner import analyze_artifact
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import (
    driver_supports_gpu,
    get_driver_cuda_version,
    get_min_driver_for_gpu,
)
from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version
from cudagate.packages.archives.formats import get_local_path
from cudagate.packages.compatibility import get_supported_tags, is_free_threaded, to_free_threaded
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.metadata import WheelMetadata
from cudagate.packages.reader import read_artifacts
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.conda.solve import BASELINE_VIRTUAL_PACKAGES
from cudagate.repositories.package_query import get_spec_name
from cudagate.testing.cached_environment import MAX_AGE_SECONDS
from cudagate.testing.config import TestConfig
from cudagate.testing.results import load_results
from cudagate.testing.run import (
    SessionResults,
    create_runners,
    filter_runners,
    make_no_runner_item,
    select_runner,
)
from cudagate.testing.session import Assignment, Session
from cudagate.testing.suite import compute_suite_digest
from cudagate.testing.targets import PACKAGE_SUFFIXES, ArtifactUnderTest, UntestedItem
from cudagate.util.cache import get_cache_directory, remove_tree
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.http import redact_urls
from cudagate.util.subprocesses import ProcessLauncher
from cudagate.util.text import format_list

_PYTHON_VERSIONS = ((2, 7), *((3, minor) for minor in range(5, 30)))


def build_standalone_target(
    path: Path, inventory: Inventory, archs: Sequence[Arch], extra_requirements: Sequence[str]
) -> ArtifactUnderTest:
    """Build the test target. Raise CannotCheckError if the artifact is for another platform."""
    python_requests = [
        spec for spec in extra_requirements if re.match(r"python\s*($|[=<>!~ ])", spec)
    ]
    other_requirements = tuple(
        _validate_requirement(spec, inventory)
        for spec in extra_requirements
        if spec not in python_requests
    )
    if inventory.wheel:
        python_specs = _select_wheel_python(inventory.wheel, python_requests)
    elif inventory.conda and inventory.conda.subdir in (SUBDIR, "noarch", ""):
        python_specs = _select_conda_python(inventory.conda.depends, python_requests)
    else:
        subdir = inventory.conda.subdir if inventory.conda else "no known platform"
        raise CannotCheckError(f"the package is for {subdir}, but this machine is {SUBDIR}")
    declared_target = DeclaredTarget(archs=tuple(archs))
    analysis = analyze_artifact(inventory, declared_target)
    drivers = {arch: _select_driver(arch, analysis.system_requirements) for arch in archs}
    cuda_major = (get_driver_cuda_version(min(drivers.values())) or TOOLKITS[0].version).major
    return ArtifactUnderTest(
        path=path,
        inventory=inventory,
        declared_target=declared_target,
        analysis=analysis,
        min_drivers=drivers,
        python_specs=python_specs,
        virtual_packages={
            "__cuda": str(
                max(
                    toolkit.version for toolkit in TOOLKITS if toolkit.version.major == cuda_major
                ).release
            ),
            "__cuda_arch": min(archs).base_arch.capability,
            "__glibc": platform.libc_ver()[1] or BASELINE_VIRTUAL_PACKAGES["__glibc"],
        },
        extra_requirements=other_requirements,
    )


def _validate_requirement(spec: str, inventory: Inventory) -> str:
    """Validate the --with value `spec`, so that pip cannot interpret it as an option."""
    if spec.endswith(PACKAGE_SUFFIXES) and "://" not in spec:
        if not Path(spec).is_file():
            raise UsageError(f"--with: there is no file {spec}")
        if spec.endswith(".whl") != bool(inventory.wheel):
            raise UsageError(f"--with: {spec} is not of the same format as {inventory.file}")
        return str(Path(spec).absolute())
    if inventory.wheel:
        try:
            Requirement(spec)
        except InvalidRequirement:
            raise UsageError(
                f"--with: {spec!r} is not a pip requirement", "write it like 'torch==2.10.*'"
            ) from None
    return spec


def _select_driver(arch: Arch, requirements: SystemRequirements) -> Version:
    """Return the minimum driver version on `arch` or, if unknown, the newest for `arch`."""
    if (minimum_driver := requirements.min_driver.get(arch)) and (
        requirements.binaries or requirements.runtime_minimum_drivers
    ):
        return minimum_driver
    drivers = [toolkit.driver for toolkit in TOOLKITS if driver_supports_gpu(toolkit.driver, arch)]
    return max(drivers, default=get_min_driver_for_gpu(arch) or TOOLKITS[-1].driver)


def _select_conda_python(depends: Sequence[str], requested_specs: Sequence[str]) -> tuple[str, ...]:
    if requested_specs:
        return tuple(re.sub(r"==\s*(\d+\.\d+)$", r"=\1", request) for request in requested_specs)
    if any(get_spec_name(spec) == "python" for spec in depends):
        return ("python",)
    return ("python {}.{}.*".format(*sys.version_info),)


def _select_wheel_python(wheel: WheelMetadata, requested_specs: Sequence[str]) -> tuple[str, ...]:
    """Return specs for the Python that can install `wheel` and is closest to the running one."""
    try:
        ranges = [SpecifierSet(request.removeprefix("python")) for request in requested_specs]
    except InvalidSpecifier:
        raise UsageError(
            f"--with: {format_list(requested_specs)} is not a valid version specifier",
            "write python==3.12",
        ) from None
    try:
        declared_range = SpecifierSet(wheel.requires_python or "")
    except InvalidSpecifier:
        declared_range = SpecifierSet()  # pip ignores it too
    tags = {tag for text in wheel.tags for tag in parse_tag(text)}
    current_version = sys.version_info
    for major, minor in sorted(
        _PYTHON_VERSIONS,
        key=lambda version: (
            version[0] != current_version[0],
            abs(version[1] - current_version[1]),
        ),
    ):
        releases = (f"{major}.{minor}.0", f"{major}.{minor}.99")
        if not all(
            any(map(specifier.contains, releases)) for specifier in (declared_range, *ranges)
        ):
            continue
        python = Version.from_parts(major, minor)
        for variant in (python, to_free_threaded(python)):
            if tags.intersection(get_supported_tags(variant, list(platform_tags()))):
                threading_specs = ["python-freethreading"] if is_free_threaded(variant) else []
                return (f"python {major}.{minor}.*", *threading_specs)
    condition = f"that meets {format_list(requested_specs)} " if requested_specs else ""
    raise CannotCheckError(
        f"no CPython {condition}on this machine installs {format_list(wheel.tags, 3)}"
    )


def run_standalone(
    artifacts: Sequence[str],
    config: TestConfig,
    *,
    archs: Sequence[Arch],
    extra_requirements: Sequence[str] = (),
    runner_names: Sequence[str] = (),
    results: Path | None = None,
) -> SessionResults:
    """Run all jobs without reusing results. No gate follows, so `static` evidence does not pass."""
    launcher = ProcessLauncher(Path.cwd())
    runners = create_runners((), launcher)
    runners = filter_runners(runners, runner_names) if runner_names else runners
    targets, untested_items = _load_targets(artifacts, sorted(set(archs)), extra_requirements)
    assignments, unassigned_archs = [], set()
    for target in targets:
        for arch, minimum_driver in target.min_drivers.items():
            if runner := select_runner(runners, arch, minimum_driver):
                assignments.append(Assignment(target, arch, runner))
            else:
                unassigned_archs.add(arch)
    if unassigned_archs:
        untested_items.append(make_no_runner_item(runners, unassigned_archs, required=True))
    # Avoid results/: a run of different tests would replace the results that the gate reads.
    directory = results or _get_cached_results_directory(targets)
    session = Session(config, compute_suite_digest(config), directory, launcher)
    new_results = session.run_assignments(assignments) if assignments else []
    return SessionResults(
        results=tuple(new_results),
        untested=tuple(untested_items),
        paths={result: path for path, result in load_results(directory).files.items()},
    )


def _get_cached_results_directory(targets: Sequence[ArtifactUnderTest]) -> Path:
    """Return a directory for the results of `targets`, and remove those of earlier weeks."""
    parent = get_cache_directory("results")
    for path in parent.iterdir():
        with suppress(OSError):  # a concurrent run removed it
            if time.time() > path.stat().st_mtime + MAX_AGE_SECONDS:
                remove_tree(path)
    digests = sorted(target.inventory.sha256 for target in targets)
    return parent / hashlib.sha256("".join(digests).encode()).hexdigest()[:12]


def _load_targets(
    artifacts: Sequence[str], archs: Sequence[Arch], extra_requirements: Sequence[str]
) -> tuple[list[ArtifactUnderTest], list[UntestedItem]]:
    paths = list(
        dict.fromkeys(path for location in artifacts for path in _find_package_files(location))
    )
    targets, untested_items = [], []
    for path, inventory in zip(paths, read_artifacts(paths), strict=True):
        if isinstance(inventory, UnreadableArtifact):
            untested_items.append(UntestedItem(inventory.file, inventory.cause))
            continue
        try:
            targets.append(build_standalone_target(path, inventory, archs, extra_requirements))
        except CannotCheckError as error:
            untested_items.append(UntestedItem(inventory.file, error.cause))
    return targets, untested_items


def _find_package_files(location: str) -> list[Path]:
    if (path := get_local_path(location)) is None:
        raise UsageError(
            f"{redact_urls(location)} is not a file on this machine", "download it first"
        )
    candidates = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    if not (
        files := [file.absolute() for file in candidates if file.name.endswith(PACKAGE_SUFFIXES)]
    ):
        raise UsageError(
            f"{location} is not a wheel, a conda package or a directory that contains one",
            f"name files that end in one of {format_list(PACKAGE_SUFFIXES)}",
        )
    return files
