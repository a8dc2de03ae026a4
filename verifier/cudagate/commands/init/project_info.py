"""Scans a project for its build system, CUDA usage and tests."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from cudagate.matrix.project_metadata import ProjectMetadata, read_metadata, read_text
from cudagate.testing.suite import read_test_paths
from cudagate.util.errors import UsageError

# Settings in pyproject.toml or setup.cfg apply to the tests without being listed here.
_PYTEST_CONFIG_FILES = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_PYTEST_FILE_PATTERN = re.compile(r"(test_.*|.*_test|conftest|__init__)\.py")
_EXTENSION_PATTERN = r"(?i)(extension|add_module|add_library)\s*\(\s*(name\s*=\s*)?[\"']?{}\b"
# The modules whose conda package has another name.
_CONDA_PACKAGE_BY_MODULE = {
    "PIL": "pillow",
    "cv2": "opencv",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "torch": "pytorch",
    "yaml": "pyyaml",
    "_pytest": "pytest",
}


def select_test_paths(files: Iterable[Path], directory: Path) -> tuple[str, ...]:
    """Return the value for `test.files`; empty if `files` contains no pytest file."""
    tests = [path for path in files if path.match("test_*.py") or path.match("*_test.py")]

    def filter_test_directories(names: Iterable[str]) -> list[str]:
        return [
            name for name in names if any(path.is_relative_to(directory / name) for path in tests)
        ]

    test_paths = (
        filter_test_directories(read_test_paths(directory))
        or filter_test_directories(("tests", "test"))[:1]
    )
    config_files = (name for name in _PYTEST_CONFIG_FILES if (directory / name).is_file())
    return (*test_paths, *config_files) if test_paths else ()


def find_imported_packages(
    directory: Path, tests: Iterable[str], files: list[Path], build_text: str
) -> list[str]:
    """Return the packages that `tests` always import, except extensions named in `build_text`."""
    scripts = [path for path in files if path.suffix == ".py"]
    local_modules = {
        part for path in scripts for part in path.relative_to(directory).with_suffix("").parts
    }
    suite_scripts = [
        path for path in scripts if any(path.is_relative_to(directory / name) for name in tests)
    ]
    # pytest imports only these and what they import, and not a script that lies beside them.
    imported_scripts = [path for path in suite_scripts if _PYTEST_FILE_PATTERN.fullmatch(path.name)]
    modules = set[str]()
    for path in imported_scripts:  # extended during iteration
        imports = list(_iter_top_level_imports(path))
        modules.update(name.partition(".")[0] for name in imports)
        components = {part for name in imports for part in name.split(".")}
        imported_scripts += [
            script
            for script in suite_scripts
            if script.stem in components and script not in imported_scripts
        ]
    third_party_modules = modules - local_modules - sys.stdlib_module_names - {""}
    # An extension module has no file in the source, but the build files name it.
    extensions = {
        m
        for m in third_party_modules
        if re.search(_EXTENSION_PATTERN.format(re.escape(m)), build_text)
    }
    names = {
        _CONDA_PACKAGE_BY_MODULE.get(module, module.lower().replace("_", "-"))
        for module in third_party_modules - extensions
    }
    return sorted(name for name in names - {"pytest"} if re.fullmatch("[a-z0-9][a-z0-9-]*", name))


def _iter_top_level_imports(path: Path) -> Iterator[str]:
    """Yield the dotted names that `path` imports. An import under `try` or `if` may be optional."""
    try:
        statements = ast.parse(read_text(path)).body
    except SyntaxError, ValueError:
        return
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


_SOURCE_SUFFIXES = {".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp"}
_BUILD_FILES = {"setup.py", "CMakeLists.txt", "pyproject.toml", "Makefile"}
_IGNORED_DIRECTORIES = {"build", "dist", "release", "results", "recipes", "venv", "node_modules"}
# Header name prefix -> the conda package that provides the header.
_CONDA_PACKAGE_BY_HEADER = {
    **{
        name: f"lib{name}-dev"
        for name in ("cublas", "cufft", "curand", "cusolver", "cusparse", "npp", "nvjpeg")
    },
    **{name: f"cuda-{name}-dev" for name in ("nvml", "nvrtc", "nvtx")},
    "cuda_profiler_api": "cuda-profiler-api",
    "cudnn": "cudnn",
    "nccl": "nccl",
}
_INCLUDE_PATTERN = re.compile(rf"#\s*include\s*[<\"]({'|'.join(_CONDA_PACKAGE_BY_HEADER)})")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_RUNTIME_LAUNCH = re.compile(r"<<<|\bcudaLaunch\w*Kernel|#\s*include\s*[<\"](thrust|cub)/")
_ARCH_VARIABLES = re.compile("NVCC_GENCODE|CUDAARCHS|CUDA_ARCH")
_CMAKE_NATIVE = re.compile(r'CUDA_ARCHITECTURES[\s="]+native')
_CMAKE_TORCH = re.compile(r"(?i)find_package\s*\(\s*Torch\b")
_CMAKE_PYTHON = re.compile(r"(?i)find_package\s*\(\s*(Python|pybind11|nanobind)")
# With no GPU, a setup.py builds for the CPU, or downloads a wheel, unless one of these is set.
_FORCE_CUDA_VARIABLE = re.compile(
    r"""(?:getenv|environ\.get)\(\s*["'](\w*FORCE_(?:CUDA|BUILD))["'][^)]*\)"""
    r"""(?:\s*==\s*["'](\w+)["'])?""",
    re.ASCII,
)
_FIXED_ARCHS = re.compile(
    r"arch=(compute|sm)_[0-9]|-arch[ =](sm_[0-9]|native)|"
    r"CUDA_ARCHITECTURES[\s=\"]+([0-9]|native|all)|TORCH_CUDA_ARCH_LIST[\"']\]\s*=\s*[\"']"
)


class ProjectKind(StrEnum):
    TORCH = "a torch extension"
    SCIKIT_BUILD = "a scikit-build-core project"
    SETUPTOOLS = "a setuptools project"
    PYTHON = "a Python project"
    CMAKE = "a CMake project"


@dataclass(frozen=True, kw_only=True)
class ProjectInfo:
    directory: Path
    kind: ProjectKind
    metadata: ProjectMetadata
    has_cuda_sources: bool
    libraries: frozenset[str]  # as conda packages, such as "libcublas-dev"
    uses_python: bool
    uses_torch: bool
    uses_runtime_launches: bool
    tests: tuple[str, ...]  # for `test.files`
    test_packages: tuple[str, ...]  # packages that the tests import
    build_variables: Mapping[str, str]  # environment variables that enable the CUDA build
    fixed_archs: tuple[str, ...]  # file:line of each hard-coded arch list
    calls_nvcc_with_no_archs: bool
    has_no_install_rule: bool
    uses_native_arch: bool = False


def scan_project(directory: Path) -> ProjectInfo:
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory", "specify the project's root directory")
    metadata = read_metadata(directory)
    kind = _detect_project_kind(directory, metadata)
    has_cuda_sources = has_launches = False
    libraries: set[str] = set()
    fixed_archs: list[str] = []
    build_text = ""  # the concatenated build files
    files = list(_iter_project_files(directory))
    for path in files:
        if path.suffix in _SOURCE_SUFFIXES:
            code = _COMMENT.sub("", read_text(path))
            has_cuda_sources |= path.suffix == ".cu"
            has_launches |= bool(_RUNTIME_LAUNCH.search(code))
            libraries.update(
                _CONDA_PACKAGE_BY_HEADER[header] for header in _INCLUDE_PATTERN.findall(code)
            )
        elif path.name in _BUILD_FILES or path.suffix == ".cmake":
            lines = [line.partition("#")[0] for line in read_text(path).splitlines()]
            build_text += "\n".join([*lines, ""])
            fixed_archs += (
                f"{path.relative_to(directory)}:{line_number}"
                for line_number, line in enumerate(lines, 1)
                if _FIXED_ARCHS.search(line)
            )
    uses_torch = kind is ProjectKind.TORCH or bool(_CMAKE_TORCH.search(build_text))
    calls_nvcc = kind is ProjectKind.SETUPTOOLS and "nvcc" in build_text.lower()
    tests = select_test_paths(files, directory)
    return ProjectInfo(
        directory=directory,
        kind=kind,
        metadata=metadata,
        has_cuda_sources=has_cuda_sources,
        libraries=frozenset(libraries),
        uses_python=kind is not ProjectKind.CMAKE
        or uses_torch
        or bool(_CMAKE_PYTHON.search(build_text)),
        uses_torch=uses_torch,
        uses_runtime_launches=has_launches or uses_torch,
        tests=tests,
        test_packages=tuple(find_imported_packages(directory, tests, files, build_text)),
        build_variables={
            name: value or "1" for name, value in _FORCE_CUDA_VARIABLE.findall(build_text)
        },
        fixed_archs=tuple(fixed_archs),
        calls_nvcc_with_no_archs=calls_nvcc and not _ARCH_VARIABLES.search(build_text),
        uses_native_arch=bool(_CMAKE_NATIVE.search(build_text)),
        has_no_install_rule=kind is ProjectKind.CMAKE
        and not re.search(r"(?i)\binstall\s*\(", build_text),
    )


def find_tests(directory: Path) -> tuple[str, ...]:
    return select_test_paths(_iter_project_files(directory), directory)


def _detect_project_kind(directory: Path, metadata: ProjectMetadata) -> ProjectKind:
    if "cpp_extension" in read_text(directory / "setup.py"):
        return ProjectKind.TORCH
    if metadata.backend.startswith("scikit_build_core"):
        return ProjectKind.SCIKIT_BUILD
    if metadata.backend.startswith("setuptools") or (directory / "setup.py").is_file():
        return ProjectKind.SETUPTOOLS
    if metadata.backend:
        return ProjectKind.PYTHON
    if (directory / "CMakeLists.txt").is_file():
        return ProjectKind.CMAKE
    raise UsageError(
        f"{directory} has no setup.py, CMakeLists.txt, or pyproject.toml with a build backend",
        "run this in the project's root directory, or write matrix.yaml manually (docs/matrix.md)",
    )


def _iter_project_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = sorted(
            f for f in subdirectories if f[0] != "." and f not in _IGNORED_DIRECTORIES
        )
        yield from (Path(parent, name) for name in sorted(names))
