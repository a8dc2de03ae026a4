"""The matrix inferred for an external build, and the CUDA settings in its build scripts."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase

from cudagate.cuda.arch import DESKTOP_ARCHS, Arch, ArchList, parse_arch_list
from cudagate.cuda.toolkits import find_or_extrapolate_toolkit, find_toolkit
from cudagate.cuda.version import Version
from cudagate.matrix.model import Route
from cudagate.matrix.planning_rules import plan_images
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PackageFormat
from cudagate.util.errors import UsageError


class InferenceSource(StrEnum):
    DIST = "built packages"
    FEEDSTOCK = "a feedstock"
    CIBUILDWHEEL = "a cibuildwheel config"


@dataclass(frozen=True, order=True)
class InferredCell:
    platform: Platform
    cuda: Version  # NO_CUDA for the CPU variant
    python: Version
    torch: Version | None = None


@dataclass(frozen=True, kw_only=True)
class InferredMatrix:
    source: InferenceSource
    name: str
    version: str | None
    formats: tuple[PackageFormat, ...]
    cells: frozenset[InferredCell]
    archs: Mapping[tuple[Platform, Version], ArchList]  # for each platform and CUDA of the cells
    advice: tuple[str, ...] = ()


def compute_supported_archs(
    cuda: Version, cubins: Collection[Arch], ptx: Collection[Arch]
) -> ArchList:
    """Return the archs of `cubins` and `ptx`, plus every other GPU that can run one of them."""
    toolkit = find_or_extrapolate_toolkit(cuda)
    assert toolkit
    built_archs = {arch.base_arch for arch in (*cubins, *ptx) if arch.is_known} & toolkit.archs
    newest_ptx = tuple(sorted(arch for arch in ptx if arch in built_archs))[-1:]
    compatible_archs = (
        gpu
        for gpu in DESKTOP_ARCHS
        if any(not a.suffix and a.major == gpu.major and a <= gpu for a in cubins)
        or any(arch <= gpu for arch in newest_ptx)
    )
    arch_list = ArchList(tuple(sorted({*built_archs, *compatible_archs})), newest_ptx)
    gpu_coverages = plan_images(toolkit, Route.NVCC, None, arch_list, adds_ptx=False).gpu_coverages
    return ArchList(
        tuple(coverage.arch for coverage in gpu_coverages if coverage.is_declared), newest_ptx
    )


GUESSED_ARCHS_ADVICE = "No arch list was found in the build, so `archs` is a guess. Correct it."
_DEFAULT_ARCHS = parse_arch_list("sm_60,sm_70,sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_120")
_ARCH_LIST_PATTERN = re.compile(
    r"""(TORCH_CUDA_ARCH_LIST|CUDAARCHS|CUDA_ARCHITECTURES)["']?(?::STRING)?\s*[=:]\s*"""
    r"""(?:"([^"]*)"|'([^']*)'|([^\s"']+))"""
)
_CUDA_CONDITION_PATTERN = re.compile(r"""cuda_compiler_version\W{0,8}==?\s*["']?([0-9][0-9.*]*)""")
_CUDA_VERSION_PATTERN = re.compile(
    r"(?i)cuda(?:[-_]?(?:toolkit|nvcc|compiler|minimal-build|version))?[-_/:=\s\"']{0,3}v?"
    r"([0-9]{1,2})[._-]([0-9])(?![0-9])"
)


def get_default_archs(cuda: Version) -> ArchList:
    return compute_supported_archs(cuda, _DEFAULT_ARCHS.cubins, ())


def find_cuda_version(text: str) -> Version | None:
    """Return the first known CUDA version in `text`, e.g. cuda-toolkit-12-6 or cuda12_8."""
    versions = (
        Version.from_parts(int(major), int(minor))
        for major, minor in _CUDA_VERSION_PATTERN.findall(text)
    )
    return next(filter(find_toolkit, versions), None)


def find_arch_list(script: str, cuda: Version) -> ArchList | None:
    """Return the arch list that `script` sets for `cuda`. The script is parsed, never executed.

    Only shell conditions on conda-forge's `cuda_compiler_version` are evaluated.
    """
    arch_text = ""
    branches: list[list[bool]] = []  # per open `if`: [this branch is active, a branch was taken]
    for line in (raw_line.partition("#")[0].strip() for raw_line in script.splitlines()):
        globs = _CUDA_CONDITION_PATTERN.findall(line)
        condition_met = not globs or any(fnmatchcase(str(cuda), glob) for glob in globs)
        keyword = line.partition(" ")[0]
        if keyword == "if" and not line.endswith("fi"):
            branches.append([condition_met, condition_met and bool(globs)])
        elif keyword in ("elif", "else") and branches:
            is_branch_taken = branches[-1][1]
            branches[-1] = [
                condition_met and not is_branch_taken,
                is_branch_taken or (condition_met and bool(globs)),
            ]
        elif keyword == "fi" and branches:
            branches.pop()
        elif (
            condition_met
            and all(is_active for is_active, _ in branches)
            and (match := _ARCH_LIST_PATTERN.search(line))
        ):
            text = match[2] or match[3] or match[4] or ""
            arch_text = text.replace(f"${{{match[1]}}}", arch_text).replace(
                f"${match[1]}", arch_text
            )
    with suppress(UsageError):  # such as `all`, which depends on the toolkit
        archs = parse_arch_list(arch_text)
        supported_archs = compute_supported_archs(cuda, archs.cubins, archs.ptx)
        return supported_archs if supported_archs.cubins else None
    return None
