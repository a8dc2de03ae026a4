"""Checks an installed environment or a lock file against each machine."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cudagate.analysis.environment import Environment
from cudagate.analysis.installed.discovery import get_active_prefix, open_environments
from cudagate.analysis.target import Machine, MachineTarget
from cudagate.checks.context import Options
from cudagate.checks.waivers import Settings, load_project_settings
from cudagate.commands.common.machines import (
    find_machines,
    get_local_glibc,
    parse_python_option,
    parse_version_option,
    split_tokens,
    to_string_tuple,
)
from cudagate.commands.doctor.diagnosis import Diagnosis, LockSummary, diagnose_machine
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import NEWEST_CUDA, get_driver_cuda_version, is_driver_beyond_table
from cudagate.cuda.version import Version
from cudagate.lockfiles.model import InstallOptions
from cudagate.packages.requirements import parse_conda_requirements
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.repositories.package_reader import BuildReader
from cudagate.util.errors import UsageError
from cudagate.util.http import DEFAULT_DOWNLOAD_LIMIT
lazy from cudagate.analysis.resolved import open_planned_environment
lazy from cudagate.commands.doctor.emulated_import import use_emulated_importer
lazy from cudagate.commands.doctor.image import ImageRequest, diagnose_image
lazy from cudagate.lockfiles.conda_files import solve_conda_request
lazy from cudagate.lockfiles.format_detection import read_lock
lazy from cudagate.lockfiles.model import (
    LockContents,
    PipRequest,
    PlatformVariant,
    get_default_python,
    normalize_names,
)
lazy from cudagate.lockfiles.pip_solver import find_upgradable, review_source, solve_pip_request
lazy from cudagate.repositories.conda.solve import UnsolvableError
lazy from cudagate.repositories.package_set import PackageSet
lazy from cudagate.repositories.pypi.pylock import NoVariantError
lazy from cudagate.repositories.pypi.target_python import DEFAULT_GLIBC, WheelHost

_FUTURE_CUDA_VERSIONS = tuple(Version.from_parts(NEWEST_CUDA.major + step, 99) for step in range(2))


@dataclass(frozen=True, kw_only=True)
class LockRequest:
    file: Path
    choice: InstallOptions
    reader: BuildReader
    on_this_system: bool  # this machine provides the libraries that no package contains
    provided: tuple[str, ...] = ()  # soname globs that the machines provide
    selects_variants: bool = False  # solve requirements as uv does with its wheel-variants preview


def diagnose_lock_file(
    request: LockRequest, fleet: Sequence[Machine], options: Options
) -> Diagnosis:
    contents = read_lock(request.file, request.choice)
    resolver = _LockResolver(request, contents)
    diagnoses = []
    for machine in fleet:
        packages, rejection, inconclusive_reasons = resolver.resolve_packages(machine)
        unbuilt_messages = _find_cuda_source_packages(packages, contents, options)
        summary = LockSummary(
            file=request.file,
            format=contents.format,
            is_solved=contents.packages is None,
            python=packages.python,
            glibc=request.choice.glibc,
            unbuilt=tuple(unbuilt_messages),
            omitted_sections=contents.omission_notes,
        )
        environment = resolver.open_environment(packages)
        assert environment.installation
        template = Diagnosis(
            prefix=request.file.resolve(),
            machine=machine,
            packages=(),
            not_checked=(
                *environment.installation.unreadable,
                *unbuilt_messages.values(),
                *inconclusive_reasons,
            ),
            lock=summary,
            refusal=rejection,
        )
        target = MachineTarget.from_machine(
            machine,
            fleet=fleet,
            glibc=request.choice.glibc,
            python=environment.installation.python.version,
            provided=request.provided,
        )
        diagnoses.append(diagnose_machine(template, [(environment, target)], machine, options))
    return Diagnosis.from_fleet(diagnoses)


class _Solution(NamedTuple):
    packages: PackageSet
    rejection: str = ""  # the installer's error message; empty on success
    unsatisfied_name: str = ""  # the virtual package that caused `rejection`


class _LockResolver:
    """Solves and opens package sets, and caches them across machines."""

    def __init__(self, request: LockRequest, contents: LockContents) -> None:
        self._request, self._contents, self._choice = request, contents, request.choice
        self._solved: dict[tuple[object, ...], _Solution] = {}
        self._opened: dict[PackageSet, Environment] = {}

    def resolve_packages(self, machine: Machine) -> tuple[PackageSet, str, tuple[str, ...]]:
        """Return the packages, the installer's rejection message, and any inconclusive reasons."""
        driver = machine.driver
        packages, rejection = self._resolve_for_cuda(
            machine, get_driver_cuda_version(driver) if driver else NEWEST_CUDA
        )
        # An unknown driver may report a newer CUDA, for which the installer may select other
        # packages.
        if is_driver_beyond_table(driver) if driver else rejection:
            for cuda in _FUTURE_CUDA_VERSIONS:
                later_packages, later_rejection = self._resolve_for_cuda(machine, cuda)
                if not later_rejection and (rejection or later_packages.builds != packages.builds):
                    reason = (
                        f"what is installed on {machine.label} depends on whether its driver "
                        f"reports a CUDA after {NEWEST_CUDA}, the newest that this cudagate "
                        "supports"
                    )
                    return later_packages if rejection else packages, "", (reason,)
        return packages, rejection, ()

    def _resolve_for_cuda(self, machine: Machine, cuda: Version | None) -> tuple[PackageSet, str]:
        variant_target = None
        if self._contents.has_wheel_variants or self._request.selects_variants:
            variant_target = VariantTarget(cuda or Version.from_parts(0), machine.archs[-1])
        solution = self._solve_cached(cuda, None, variant_target)
        if solution.unsatisfied_name == "__cuda_arch":  # set by a conda plugin that few users have
            solution = self._solve_cached(cuda, machine.archs[0], variant_target)
        packages = solution.packages
        requested_python = self._choice.python
        if (
            requested_python
            and packages.python
            and packages.python.release != requested_python.release
        ):
            cause = f"{self._request.file} installs Python {packages.python}"
            raise UsageError(cause, "omit --python")
        return packages, solution.rejection

    def _solve_cached(
        self, cuda: Version | None, gpu: Arch | None, variant_target: VariantTarget | None
    ) -> _Solution:
        contents = self._contents
        if contents.variants:
            return _select_pixi_variant(contents.variants, cuda, self._choice.glibc)
        # conda chooses builds by the driver, so an environment.yml differs between machines.
        key = (cuda, gpu, variant_target) if contents.conda else (variant_target,)
        if key not in self._solved:
            try:
                self._solved[key] = _Solution(self._select_packages(cuda, gpu, variant_target))
            except NoVariantError as error:
                self._solved[key] = _Solution(PackageSet(builds=()), str(error))
            except UnsolvableError as error:
                if variant_target and "wheel variant" in error.cause:
                    rejection = f"uv cannot install it: {' '.join(error.explanation)}"
                    return self._solved.setdefault(key, _Solution(PackageSet(builds=()), rejection))
                if not (requirements := error.cuda_requirements):
                    fix = "change the file, or pass the --python and the --glibc of the machines"
                    raise UnsolvableError(f"{self._request.file}: {error.cause}", fix) from None
                gpu_clause = f" and the GPU is {gpu}" if gpu else ""
                condition = f"where the driver reports CUDA {cuda}{gpu_clause}"
                name, spec = next(iter(requirements.items()))
                rejection = f"conda cannot solve it {condition}: {spec} is required"
                self._solved[key] = _Solution(PackageSet(builds=()), rejection, name)
        return self._solved[key]

    def open_environment(self, packages: PackageSet) -> Environment:
        if packages not in self._opened:
            self._opened[packages] = open_planned_environment(
                packages.download_candidates,
                self._request.reader,
                python=packages.python,
                on_this_system=self._request.on_this_system,
                unbuilt=frozenset(source.name for source in packages.sources),
            )
        return self._opened[packages]

    def _select_packages(
        self, cuda: Version | None, gpu: Arch | None, variant_target: VariantTarget | None
    ) -> PackageSet:
        choice = replace(self._choice, variant_target=variant_target)
        contents = self._contents
        if contents.has_wheel_variants:
            contents = read_lock(self._request.file, choice)
        if contents.packages:
            return contents.packages
        conda, pip = contents.conda, contents.pip
        conda_set = PackageSet(builds=())
        if conda:
            python = [f"python {choice.python}.*"] if choice.python else []
            specs = (*conda.specs, *python, *["pip"] * bool(pip))
            conda_set = solve_conda_request(replace(conda, specs=specs), cuda, choice.glibc, gpu)
        return self._add_pip_packages(conda_set, pip, variant_target) if pip else conda_set

    def _add_pip_packages(
        self, conda_set: PackageSet, pip: PipRequest, variant_target: VariantTarget | None
    ) -> PackageSet:
        """Return `conda_set` plus the wheels that pip would install for `pip`.

        pip keeps a conda-installed package unless a requirement excludes its version. conda runs
        pip with --upgrade, so each package listed in the file is upgraded to its newest release.
        """
        python = conda_set.python or self._choice.python or pip.python
        host = WheelHost(
            python or get_default_python(self._request.file.parent),
            self._choice.glibc,
            variant_target=variant_target,
        )
        reader = self._request.reader
        if not conda_set.builds:
            return solve_pip_request(pip, host, reader)
        conda_packages = self.open_environment(conda_set).packages
        retained_versions = {
            name: package.version for package in conda_packages for name in package.pip_names
        }
        retained_versions = {
            name: v for name, v in retained_versions.items() if pip.allows_version(name, v)
        }
        for name in find_upgradable(pip, host, retained_versions):
            del retained_versions[name]
        while True:
            wheels = solve_pip_request(pip, host, reader, retained_versions.keys())
            combined_set = replace(wheels, builds=(*conda_set.builds, *wheels.builds))
            requirements = (
                n
                for p in self.open_environment(combined_set).packages
                if p.inventory.wheel
                for n in p.requirements
            )
            conflicting_names = {
                n.name
                for n in requirements
                if n.is_required and not n.allows_version(retained_versions.get(n.name, ""))
            }
            if conflicting_names.isdisjoint(retained_versions):
                return combined_set
            retained_versions = {
                name: version
                for name, version in retained_versions.items()
                if name not in conflicting_names
            }


def _select_pixi_variant(
    variants: Sequence[PlatformVariant], cuda: Version | None, glibc: Version
) -> _Solution:
    """Select a variant and, as pixi does, check its `__cuda` and `__glibc` requirements."""
    driver_cuda = cuda or Version.from_parts(0)
    compatible_variants = (
        variant for variant in variants if not variant.cuda or variant.cuda <= driver_cuda
    )
    packages, virtual_packages = (
        next(compatible_variants, variants[-1]).packages,
        {"__cuda": driver_cuda, "__glibc": glibc},
    )
    for build in packages.builds:
        for requirement in parse_conda_requirements(
            spec for spec in build.depends if spec.startswith("__")
        ):
            if requirement.name in virtual_packages and not requirement.allows_version(
                str(actual_version := virtual_packages[requirement.name])
            ):
                cause = f"{build.name} requires {requirement}, and the machine has {actual_version}"
                rejection = f"pixi cannot install it: {cause}"
                return _Solution(PackageSet(builds=()), rejection, requirement.name)
    return _Solution(packages)


def _find_cuda_source_packages(
    packages: PackageSet, contents: LockContents, options: Options
) -> dict[str, str]:
    """Map each source package that may compile CUDA code to a message with the reason."""
    messages = {}
    for source in packages.sources:
        if any(fnmatchcase(source.name, glob) for glob in options.skipped):
            continue
        source_review = review_source(source)
        is_unknown = contents.pip and source_review.requirements is None
        if (
            reason := source_review.cuda_reason
            or "its requirements are unknown until it is built" * bool(is_unknown)
        ):
            title = f"{source.name} {source.version}".strip()
            messages[title] = (
                f"{title} is built from a {source.kind.value} when it is installed, "
                f"and {reason}; "
                f"run `doctor` after that, or accept it with --skip {source.name}"
            )
    return messages


def doctor(
    prefix: str | os.PathLike[str] | None = None,
    *,
    gpu: str | Iterable[str] = (),
    driver: str | None = None,
    machine: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    imports: bool = False,
    emulate: bool = False,
    provided: str | Iterable[str] = (),
    image: str | os.PathLike[str] | None = None,
    platform: str | None = None,
    image_env: str | Iterable[str] = (),
    lock: str | os.PathLike[str] | None = None,
    python: str | None = None,
    glibc: str | None = None,
    extra: str | Iterable[str] = (),
    group: str | Iterable[str] = (),
    package: str | Iterable[str] = (),
    environment: str | None = None,
    wheel_variants: bool = False,
    max_download: float = DEFAULT_DOWNLOAD_LIMIT / 1e9,
    facts: str | Iterable[str] = (),
    write_facts: str | os.PathLike[str] | None = None,
) -> Diagnosis:
    """Check an environment, an image or a lock file. Arguments match the CLI options.

    Raises CudagateError for an invalid argument, or if `prefix` contains no environment.
    """
    options = Options(skipped=to_string_tuple(skip), imports=imports or emulate)
    assignments = to_string_tuple(image_env)
    if image is None and (platform or assignments):
        raise UsageError("--platform and --image-env apply to an image", "pass --image IMAGE")
    if image is not None and (lock is not None or options.imports):
        raise UsageError("--image installs and runs nothing", "omit --lock, --import and --emulate")
    if lock is None:
        if (
            python
            or glibc
            or to_string_tuple(extra)
            or to_string_tuple(group)
            or to_string_tuple(package)
            or environment
            or wheel_variants
        ):
            raise UsageError(
                "--python, --glibc, --extra, --group, --package, --environment and "
                "--wheel-variants choose from a lock file",
                "pass --lock FILE, or omit those options",
            )
        if image is not None:
            image_request = ImageRequest(
                location=os.fspath(image),
                platform=platform,
                prefix=None if prefix is None else os.fspath(prefix),
                assignments=assignments,
                download_limit=round(max_download * 1e9),
                provided=split_tokens(provided),
            )
            return diagnose_image(image_request, find_machines(machine, gpu, driver), options)
        directory = Path(prefix) if prefix is not None else get_active_prefix()
        fleet = find_machines(machine, gpu, driver)
        with use_emulated_importer() if emulate else nullcontext() as importer:
            options = replace(options, emulated_importer=importer)
            return _diagnose_prefix(directory, fleet, options, split_tokens(provided))
    if prefix is not None or options.imports:
        raise UsageError("--lock installs nothing", "omit --prefix, --import and --emulate")
    # The lazy imports used below take longer than checking a small environment.
    install_options = InstallOptions(
        python=parse_python_option(python),
        glibc=parse_version_option("--glibc", glibc, "2.28") or get_local_glibc() or DEFAULT_GLIBC,
        extras=normalize_names(split_tokens(extra)),
        groups=normalize_names(split_tokens(group)),
        members=normalize_names(split_tokens(package)),
        environment=environment,
    )
    analysis_directory = None if write_facts is None else Path(write_facts)
    reader = BuildReader(round(max_download * 1e9), to_string_tuple(facts), analysis_directory)
    settings = _load_lock_settings(Path(lock))
    request = LockRequest(
        file=Path(lock),
        choice=install_options,
        reader=reader,
        on_this_system=not glibc,
        provided=split_tokens(provided) + settings.provided,
        selects_variants=wheel_variants,
    )
    return diagnose_lock_file(request, find_machines(machine, gpu, driver, settings), options)


def _load_lock_settings(lock: Path) -> Settings:
    """Return the settings for `lock`. A project in a subdirectory may define its own machines."""
    lock_settings = load_project_settings(Path(os.path.abspath(lock)).parent)
    return (
        lock_settings
        if lock_settings.machines
        else load_project_settings(Path.cwd()) + Settings(provided=lock_settings.provided)
    )


def _diagnose_prefix(
    directory: Path, fleet: Sequence[Machine], options: Options, provided: tuple[str, ...]
) -> Diagnosis:
    environments = open_environments(directory)
    installations = [
        environment.installation for environment in environments if environment.installation
    ]
    is_image = any(installation.disk.is_image for installation in installations)
    if options.imports and is_image:
        raise UsageError(
            "--import cannot run the Python of an unpacked image",
            "run `cudagate doctor --import` in a container of it",
        )
    template = Diagnosis(
        prefix=directory.resolve(),
        machine=fleet[0],
        packages=(),
        not_checked=tuple(
            line for installation in installations for line in installation.unreadable
        ),
        is_image=is_image,
        imported=options.imports,
        is_emulated=options.emulated_importer is not None,
    )
    diagnoses = []
    for machine in fleet:
        targets = (
            MachineTarget.from_machine(
                machine,
                glibc=installation.glibc_version,
                python=installation.python.version,
                provided=provided,
                fleet=fleet,
            )
            for installation in installations
        )
        cases = list(zip(environments, targets, strict=True))
        diagnoses.append(diagnose_machine(template, cases, machine, options))
    return Diagnosis.from_fleet(diagnoses)
