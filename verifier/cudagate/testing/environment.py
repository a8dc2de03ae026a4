"""Install an artifact with only its declared dependencies, then add the test tools."""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cudagate.packages.metadata import PackageFormat
from cudagate.packages.providers import is_nvidia_package
from cudagate.repositories.conda.package import CondaPackage, read_package_file
from cudagate.repositories.package_query import convert_to_pip_requirement
from cudagate.repositories.pypi.download import get_pip_settings
from cudagate.testing.cached_environment import CachedEnvironment, build_python_command
from cudagate.testing.config import TestConfig
from cudagate.testing.suite import get_test_tool_specs
from cudagate.testing.targets import PACKAGE_SUFFIXES, ArtifactUnderTest
from cudagate.util.cache import get_cache_directory
from cudagate.util.errors import BlockedError, CannotCheckError
from cudagate.util.files import compute_file_sha256
from cudagate.util.http import redact_urls
from cudagate.util.subprocesses import ProcessLauncher, ProcessOutput
lazy from cudagate.builder.environments import LockResolver, resolve_channels
lazy from cudagate.builder.lock import Lock
lazy from cudagate.builder.toolchain.custom_toolkit import apply_toolkit_overrides
lazy from cudagate.repositories.conda.install import install_packages
lazy from cudagate.repositories.conda.solve import UnsolvableError, solve_environment

AGENT_DIRECTORY = Path(__file__).parent / "agent"
_HOOK_MODULES = ("events", "pytest", "startup", "unittest")
# A link script or a clobbered file makes changes that a conda package's file list omits.
_CONDA_SIDE_EFFECT_PATTERN = re.compile(r"^bin/\..*-link\.sh$|__clobber")
_PYTEST_START_TIMEOUT_SECONDS = 120
_PIP_TIMEOUT_SECONDS = 3600
# Only index and network settings are inherited: user settings must not change what is installed.
_PIP_SETTINGS = re.compile(
    r"(extra-)?index-url|no-index|find-links|(client-)?cert|trusted-host|proxy|timeout|retries"
)
_PIP_INHERITED_VARIABLES = re.compile(
    r"HOME|NETRC|TMPDIR|(https?|no|all)_proxy|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE", re.IGNORECASE
)
_RUN_MODULE = "import runpy; runpy.run_module({!r}, None, '__main__', True)"
_PIP_TRANSIENT_ERROR = re.compile(r"Retrying|Could not fetch URL|HTTP error|Errno|timed out")
_MODULE_PATTERN = re.compile(r"([A-Za-z_]\w*)(\.py|(\.[\w-]+)?\.so|/.*\.(py|so))", re.ASCII)


class ArtifactInstallError(BlockedError):
    """The artifact is defective: its users could not install or import it either."""


def install_artifact(
    target: ArtifactUnderTest,
    config: TestConfig,
    environment: CachedEnvironment,
    launcher: ProcessLauncher,
) -> None:
    """Install the artifact, and those of its dependencies that `environment` lacks."""
    state, prefix = environment.state, environment.prefix
    if target.format is PackageFormat.CONDA:
        state.conda_packages = _select_conda_packages(target, config, state.conda_packages)
        install_packages(state.conda_packages, prefix, link_scripts=True)
    else:
        if not state.conda_packages:
            state.conda_packages = _solve_environment([*target.python_specs, "pip"], target, config)
            install_packages(state.conda_packages, prefix, link_scripts=True)
        _install_wheel(target, prefix, launcher)
    state.artifact_files = _find_artifact_files(target, prefix)


def _select_conda_packages(
    target: ArtifactUnderTest, config: TestConfig, previous_packages: Sequence[CondaPackage]
) -> tuple[CondaPackage, ...]:
    """Solve for the artifact, unless `previous_packages` are a solution for an earlier build."""
    artifact = read_package_file(target.path)
    _require_unchanged(target, artifact.sha256)
    files = [extra for extra in target.extra_requirements if extra.endswith(PACKAGE_SUFFIXES)]
    specs = [
        *target.python_specs,
        *(extra for extra in target.extra_requirements if extra not in files),
    ]
    local_packages = [artifact, *(read_package_file(Path(file)) for file in files)]
    if previous_packages:
        return (*local_packages, *(package for package in previous_packages if not package.file))
    try:
        return _solve_environment(specs, target, config, local_packages)
    except UnsolvableError as error:
        if target.cell is None:  # --with or a missing channel may be the cause
            raise
        raise ArtifactInstallError(
            f"the artifact's dependencies cannot be installed: {error.cause}"
        ) from None


def _find_artifact_files(target: ArtifactUnderTest, prefix: Path) -> frozenset[str] | None:
    """Return the artifact's installed files, or None if removing them is no clean uninstall."""
    metadata = target.inventory.wheel or target.inventory.conda
    assert metadata
    artifact_files, other_files = set[str](), set[str]()
    for package_format, name, files in _iter_installed_files(prefix):
        is_artifact = package_format is target.format and name == canonicalize_name(metadata.name)
        (artifact_files if is_artifact else other_files).update(files)
    is_separate = artifact_files and artifact_files.isdisjoint(other_files)
    has_side_effects = any(
        path.startswith("../") or _CONDA_SIDE_EFFECT_PATTERN.search(path) for path in artifact_files
    )
    return frozenset(artifact_files) if is_separate and not has_side_effects else None


def _iter_installed_files(prefix: Path) -> Iterator[tuple[PackageFormat, str, list[str]]]:
    """Yield each package's format, normalized name and files, relative to `prefix`."""
    conda_files = set[str]()
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_bytes())
        files = [*record["files"], f"conda-meta/{path.name}"]
        conda_files.update(files)
        yield PackageFormat.CONDA, canonicalize_name(record["name"]), files
    site_directory = find_site_packages(prefix).relative_to(prefix.resolve())
    for path in (prefix / site_directory).glob("*.dist-info/RECORD"):
        if str(path.relative_to(prefix)) not in conda_files:
            rows = csv.reader(os.fsdecode(path.read_bytes()).splitlines())
            files = [os.path.normpath(site_directory / row[0]) for row in rows if row]
            yield PackageFormat.WHEEL, canonicalize_name(path.parent.name.partition("-")[0]), files


def install_test_tools(
    target: ArtifactUnderTest,
    config: TestConfig,
    environment: CachedEnvironment,
    launcher: ProcessLauncher,
) -> None:
    """Install the test tools and the agent's hooks, without changing other packages."""
    prefix, site_directory = environment.prefix, find_site_packages(environment.prefix)
    initial_modules = _list_installed_modules(site_directory)
    # On Python 2, PyPI's pytest cannot start from a path that is not ASCII.
    uses_pip = target.format is PackageFormat.WHEEL and site_directory.parent.name != "python2.7"
    requirements_by_spec = {
        spec: convert_to_pip_requirement(spec) if uses_pip else None
        for spec in get_test_tool_specs(target.test_tools, config)
    }
    if specs := [spec for spec, requirement in requirements_by_spec.items() if not requirement]:
        _install_conda_tools(specs, target, config, environment)
    if requirements := list(filter(None, requirements_by_spec.values())):
        _install_pip_tools(requirements, target, prefix, launcher)
    environment.state.test_only_modules = _list_installed_modules(site_directory) - initial_modules
    for hook in _HOOK_MODULES:
        shutil.copy(AGENT_DIRECTORY / f"cudagate_{hook}.py", site_directory)
    (site_directory / "cudagate.pth").write_text("import cudagate_startup\n")
    if config.test.uses_pytest:
        _compile_pytest(prefix, launcher)


def _install_conda_tools(
    specs: Sequence[str],
    target: ArtifactUnderTest,
    config: TestConfig,
    environment: CachedEnvironment,
) -> None:
    prefix, packages = environment.prefix, environment.state.conda_packages
    pip_packages = {
        canonicalize_name(path.name.partition("-")[0])
        for path in find_site_packages(prefix).glob("*.dist-info")
    }
    tools = [
        package
        for package in _solve_environment(specs, target, config, packages)
        if package not in packages and canonicalize_name(package.name) not in pip_packages
    ]
    if tools:
        install_packages([*packages, *tools], prefix, link_scripts=True)
        environment.state.conda_tools = tuple(tools)


def _install_pip_tools(
    requirements: Sequence[str], target: ArtifactUnderTest, prefix: Path, launcher: ProcessLauncher
) -> None:
    constraints_path = prefix.parent / "constraints.txt"
    constraints_path.write_text("\n".join(_list_pip_packages(prefix)))
    # An unrelated project on the index may have a conda package's name, so never run its setup.py.
    names = ",".join(Requirement(requirement).name for requirement in requirements)
    options = [f"--constraint={constraints_path}", f"--only-binary={names}"]
    output = _run_pip_install([*options, *requirements], target, prefix, launcher)
    if output.status != 0:
        raise CannotCheckError(
            f"pip cannot install the test dependencies: {redact_urls(output.error_summary)}",
            "for a package that only conda has, write conda-forge::NAME under requirements.test"
            if target.test_tools
            else "",
        )


def _compile_pytest(prefix: Path, launcher: ProcessLauncher) -> None:
    """Start pytest with no tests, so that it and its plugins have bytecode before the first job."""
    (directory := prefix.parent / "empty").mkdir(exist_ok=True)
    (directory / "pytest.ini").touch()
    argv = [*build_python_command(prefix, _RUN_MODULE.format("pytest")), str(directory)]
    variables = {"HOME": str(directory), "LANG": "C.UTF-8", "PYTEST_PLUGINS": "cudagate_pytest"}
    launcher.run_process(argv, _PYTEST_START_TIMEOUT_SECONDS, env=variables)


def link_toolkit_libraries(target: ArtifactUnderTest, prefix: Path, directory: Path) -> None:
    """Link the libraries of the NVIDIA wheels from --with into `directory`, for LD_LIBRARY_PATH.

    These wheels and their dependencies replace a system CUDA toolkit, which a wheel finds without
    an RPATH.
    """
    if target.format is not PackageFormat.WHEEL:
        return
    names = list(dict.fromkeys(map(_get_requirement_name, target.extra_requirements)))
    for name in filter(is_nvidia_package, names):  # extended during iteration
        for package in distributions(name=name, path=[str(find_site_packages(prefix))]):
            dependency_names = {Requirement(text).name for text in package.requires or ()}
            names += sorted(dependency_names.difference(names))
            for file in package.files or ():
                if file.match("lib*.so*") and not (directory / file.name).exists():
                    (directory / file.name).symlink_to(file.locate())


def _get_requirement_name(spec: str) -> str:
    is_file = spec.endswith(".whl") and "://" not in spec
    return Path(spec).name.partition("-")[0] if is_file else Requirement(spec).name


def _solve_environment(
    specs: Iterable[str],
    target: ArtifactUnderTest,
    config: TestConfig,
    include: Sequence[CondaPackage] = (),
) -> tuple[CondaPackage, ...]:
    return solve_environment(
        specs,
        get_channels(config),
        virtual_packages=target.virtual_packages,
        include=include,
        prefer=get_locked_packages(target, config),
    )


def get_channels(config: TestConfig) -> tuple[str, ...]:
    return resolve_channels(config.matrix) if config.matrix else ()


def get_locked_packages(target: ArtifactUnderTest, config: TestConfig) -> tuple[CondaPackage, ...]:
    if not (matrix := config.matrix) or not target.cell or matrix.is_external:
        return ()
    resolver = LockResolver(Lock.from_file(config.workspace.lock), matrix, frozen=True)
    return resolver.get_preferred_test_packages(apply_toolkit_overrides(target.cell))


def list_installed_packages(prefix: Path) -> tuple[str, ...]:
    """Return `name=version=build` for each conda package and `name==version` for each pip one."""
    specs = ["=".join(path.stem.rsplit("-", 2)) for path in prefix.glob("conda-meta/*.json")]
    return tuple(sorted([*specs, *_list_pip_packages(prefix)]))


def _list_pip_packages(prefix: Path) -> list[str]:
    return [
        installer.parent.stem.replace("-", "==", 1)
        for installer in find_site_packages(prefix).glob("*.dist-info/INSTALLER")
        if installer.read_text(errors="replace").strip() == "pip"
    ]


def find_site_packages(prefix: Path) -> Path:
    return next(prefix.glob("lib/python[23].*/site-packages")).resolve()


def get_top_level_modules(target: ArtifactUnderTest) -> frozenset[str]:
    """Return the artifact's top-level modules, excluding non-extension shared libraries."""
    libraries = {
        binary.path
        for binary in target.inventory.binaries
        if binary.name.startswith("lib") and binary.host and not binary.host.python_inits
    }
    members: Iterable[str] = (path for path in target.inventory.members if path not in libraries)
    if target.format is PackageFormat.CONDA:
        members = (member.partition("site-packages/")[2] for member in members)
    paths = (re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member) for member in members)
    return frozenset(match[1] for member in paths if (match := _MODULE_PATTERN.fullmatch(member)))


def _list_installed_modules(site_directory: Path) -> frozenset[str]:
    names = (
        f"{path.name}/_.py" if path.is_dir() else path.name for path in site_directory.iterdir()
    )
    return frozenset(match[1] for name in names if (match := _MODULE_PATTERN.fullmatch(name)))


def _require_unchanged(target: ArtifactUnderTest, sha256: str) -> None:
    if sha256 != target.inventory.sha256:
        raise CannotCheckError(f"{target.path.name} changed during the test run; rerun the tests")


def _install_wheel(target: ArtifactUnderTest, prefix: Path, launcher: ProcessLauncher) -> None:
    wheel = Path(shutil.copy(target.path, prefix.parent))
    _require_unchanged(target, compute_file_sha256(wheel))
    output = _run_pip_install([str(wheel), *target.extra_requirements], target, prefix, launcher)
    wheel.unlink()
    if output.status != 0:
        is_inconclusive = (
            output.status is None
            or target.extra_requirements
            or _PIP_TRANSIENT_ERROR.search(output.stderr)
        )
        error_type = CannotCheckError if is_inconclusive else ArtifactInstallError
        raise error_type(f"pip cannot install the wheel: {redact_urls(output.error_summary)}")


def _run_pip_install(
    arguments: Sequence[str], target: ArtifactUnderTest, prefix: Path, launcher: ProcessLauncher
) -> ProcessOutput:
    environment = {
        name: text for name, text in os.environ.items() if _PIP_INHERITED_VARIABLES.fullmatch(name)
    }
    for key, value in get_pip_settings().items():
        if _PIP_SETTINGS.fullmatch(key):
            environment[f"PIP_{key.upper().replace('-', '_')}"] = value
    environment |= {
        "PATH": f"{prefix}/bin:{os.defpath}",
        "LANG": "C.UTF-8",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CACHE_DIR": str(get_cache_directory("pip")),
        "PIP_NO_PYTHON_VERSION_WARNING": "1",
    }
    argv = build_python_command(prefix, _RUN_MODULE.format("pip"))
    argv += ["--disable-pip-version-check", "--no-input", "install"]
    argv += ["--no-compile", "--prefer-binary"]
    if target.cell and target.cell.torch_index:
        argv += ["--extra-index-url", target.cell.torch_index]
    return launcher.run_process([*argv, *arguments], _PIP_TIMEOUT_SECONDS, env=environment)
