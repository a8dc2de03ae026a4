"""Chooses the matrix.yaml values for a project that cudagate builds from source."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from cudagate.commands.init.matrix_template import MatrixValues
from cudagate.commands.init.project_info import ProjectInfo, ProjectKind
from cudagate.cuda.version import Version
from cudagate.matrix.model import Builder
from cudagate.matrix.project_metadata import PROJECT, TAG, read_project_version, read_tag_version
from cudagate.matrix.schema.keys import normalize_spdx_expression
from cudagate.packages.requirements import filter_allowed_releases, parse_conda_requirements
from cudagate.packages.torch_releases import TORCH_RELEASES, TorchRelease, find_torch_release
from cudagate.util.errors import UsageError

_CONDA_NAMES = {"torch": "pytorch"}
_BUILD_TOOLS = ("cmake", "ninja")
_IMPLICIT_REQUIREMENTS = {"pip", "python", "setuptools", "wheel"}
_PYTHONS = ("3.15", "3.14", "3.13", "3.12", "3.11", "3.10", "3.9")  # in order of preference
_DEFAULT_TORCH = Version.from_parts(2, 14)  # the newest version in cudagate's test suite

_ARCHS = "[sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]"

_WHEEL_SECTION = """\
wheel:
  manylinux: 2_28
  # variant: none  # a plain name and version, which PyPI needs, for a single variant"""
_FORCE_ARCHS = "  force_archs: true  # override the project's hard-coded archs with `archs`\n"
_SHARED_CUDART = "  cudart: shared  # tests then run the shipped binary, and not a test twin\n"
_CMAKE_BUILD = """\
  command: |
    cmake -S . -B build -G Ninja $CMAKE_ARGS \\
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$PREFIX"
    cmake --build build --target install
"""


def get_matrix_values(project: ProjectInfo) -> MatrixValues:
    torch = _select_torch(project)
    cudnn = "cudnn: [9]" if torch else "cudnn: [9.10]"
    return MatrixValues(
        builder=Builder.CONDA_BUILD,
        name=_get_package_name(project),
        version=_render_version(project),
        package_fields="".join(["  source: .\n", *_iter_optional_package_fields(project)]),
        formats=_render_formats(project),
        cuda=[torch.pypi_cuda if torch else "12.9"],
        python=[_select_python(project)],
        torch=[torch.version] if torch else [],
        archs=_ARCHS,
        tests=project.tests,
        sections=(
            f"{cudnn}\n" if "cudnn" in project.libraries else f"# {cudnn}\n",
            _render_requirements(project),
            _render_build_section(project),
        ),
    )


def _iter_optional_package_fields(project: ProjectInfo) -> Iterator[str]:
    summary = " ".join((project.metadata.summary or "").split())
    if summary and summary.isprintable():
        yield f"  summary: {json.dumps(summary, ensure_ascii=False)}\n"
    with suppress(UsageError):
        yield f"  license: {normalize_spdx_expression(project.metadata.license or '')}\n"
    if not project.uses_python:
        yield "  needs_python: false  # `python` below then only runs the build and the tests\n"


def _select_python(project: ProjectInfo) -> str:
    return next(iter(_get_supported_pythons(project, _select_torch(project))), _PYTHONS[0])


def _get_supported_pythons(project: ProjectInfo, torch: TorchRelease | None) -> list[str]:
    """Return the `_PYTHONS` versions that satisfy requires-python and have a `torch` wheel."""
    try:
        allowed_range = SpecifierSet(project.metadata.pythons or "")
    except InvalidSpecifier:
        allowed_range = SpecifierSet()
    pythons = list(allowed_range.filter(_PYTHONS))
    if torch:
        torch_range = SpecifierSet(f">={torch.oldest_python},<={torch.newest_python}")
        pythons = list(torch_range.filter(pythons or _PYTHONS))
    return pythons


def _select_torch(project: ProjectInfo) -> TorchRelease | None:
    """Return the torch release nearest to the default that `project`'s requirements allow."""
    if not project.uses_torch:
        return None
    releases_up_to_default = [
        release for release in TORCH_RELEASES if release.version <= _DEFAULT_TORCH
    ]
    releases = [*reversed(releases_up_to_default), *TORCH_RELEASES[len(releases_up_to_default) :]]
    releases.sort(key=lambda release: not _get_supported_pythons(project, release))
    requirements = (*project.metadata.build_requires, *project.metadata.dependencies)
    specs = (
        spec for name, spec in _iter_conda_specs(requirements, _PYTHONS[0]) if name == "pytorch"
    )
    accepted_versions = filter_allowed_releases(
        (release.version for release in releases), parse_conda_requirements(specs)
    )
    return find_torch_release(accepted_versions[0]) if accepted_versions else releases[0]


def _render_formats(project: ProjectInfo) -> str:
    if project.kind is ProjectKind.CMAKE:
        return "[conda]"
    abi3 = "\n  abi3: true" * project.metadata.is_abi3
    if not project.uses_torch:
        return "[conda]  # add `wheel` for pip users" + (abi3 and f"\nwheel:{abi3}")
    return f"[wheel]  # add `conda` where conda-forge has this pytorch\n{_WHEEL_SECTION}{abi3}"


def _get_package_name(project: ProjectInfo) -> str:
    name = project.metadata.name or project.directory.resolve().name
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-") or "my-package"


def _render_version(project: ProjectInfo) -> str | None:
    if project.metadata.is_versioned_by_git:
        with suppress(UsageError):
            return f"{TAG}  # from the git tag, currently {read_tag_version(project.directory)}"
    with suppress(UsageError):
        return (
            f"{PROJECT}  # from the project's metadata, currently "
            f"{read_project_version(project.directory)}"
        )
    return None


def _render_requirements(project: ProjectInfo) -> str:
    metadata, python = project.metadata, _select_python(project)
    build_specs = dict(_iter_conda_specs(metadata.build_requires, python))
    run_specs = dict(_iter_conda_specs(metadata.dependencies, python))
    test_specs = dict(_iter_conda_specs(metadata.test_dependencies, python))
    test_specs = {
        name: name for name in project.test_packages if name != _get_package_name(project)
    } | test_specs
    uses_cmake = (project.directory / "CMakeLists.txt").is_file()
    tools = [
        build_specs.pop(tool, tool) for tool in _BUILD_TOOLS if uses_cmake or tool in build_specs
    ]
    build_specs |= {name: name for name in sorted(project.libraries - {"cudnn"})}
    if project.uses_torch:
        tools = tools or ["ninja"]  # without it, torch compiles one file at a time
        build_specs["pytorch"] = run_specs["pytorch"] = "pytorch {torch}.* cuda*"
        build_specs["cuda-libraries-dev"] = "cuda-libraries-dev"  # torch's headers include them
    sections = {
        "build": tools,
        "host": list(build_specs.values()),
        "run": list(run_specs.values()),
        "test": [spec for name, spec in test_specs.items() if name not in run_specs],
    }
    lines = [f"  {name}: {json.dumps(specs)}\n" for name, specs in sections.items()]
    torch_note = " A wheel gets pip's torch for pytorch." if project.uses_torch else ""
    comment = f"# Conda packages, besides the compilers, CUDA and Python.{torch_note}\n"
    return "".join([comment, "requirements:\n", *lines])


def _iter_conda_specs(requirements: Iterable[str], python: str) -> Iterator[tuple[str, str]]:
    marker_environment = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
    }
    for text in requirements:
        try:
            requirement = Requirement(text)
            is_applicable = not requirement.marker or requirement.marker.evaluate(
                marker_environment
            )
        except ValueError:  # an invalid requirement or marker
            continue
        name = str(canonicalize_name(requirement.name))
        if is_applicable and name not in _IMPLICIT_REQUIREMENTS and not name.startswith("nvidia-"):
            name = _CONDA_NAMES.get(name, name)
            yield name, f"{name} {requirement.specifier}".strip()


def _render_build_section(project: ProjectInfo) -> str:
    section_body = _SHARED_CUDART if project.uses_runtime_launches else ""
    section_body += (
        _FORCE_ARCHS if project.fixed_archs and not project.calls_nvcc_with_no_archs else ""
    )
    section_body += (
        f"  env: {json.dumps(project.build_variables)}\n" if project.build_variables else ""
    )
    section_body += _CMAKE_BUILD if project.kind is ProjectKind.CMAKE else ""
    return section_body and f"build:\n{section_body}"
