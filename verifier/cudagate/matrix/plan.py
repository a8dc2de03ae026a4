"""The plan: one cell for each CUDA × cuDNN × Python × platform × extra axes, and `--only`."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

lazy from packaging.utils import canonicalize_name

from cudagate.cuda.arch import Arch, Coverage
from cudagate.cuda.drivers import get_driver_cuda_version
from cudagate.cuda.version import Version
from cudagate.matrix.model import (
    NO_CUDA,
    CudnnArchive,
    Matrix,
    PackageSettings,
    RequirementLists,
    Route,
    ToolkitSettings,
    WheelVariant,
)
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PackageFormat
from cudagate.util.errors import UsageError, suggest_choice
from cudagate.util.text import format_list

NVRTC_ASSEMBLER = Version.parse("11.8")  # the last ptxas that supports sm_35
CLANG_CUDA = Version.parse("8.0")  # the one CUDA that the clang route builds for


def get_torch_version(axes: Mapping[str, str]) -> Version | None:
    """Return the value of the `torch` axis, or None if it is absent or not a version."""
    value = axes.get("torch", "")
    return Version.parse(value) if re.fullmatch(Version.PATTERN, value) else None


@dataclass(frozen=True, kw_only=True)
class PlannedCoverage:
    """The planned coverage of one listed GPU by a cell's images."""

    arch: Arch
    coverage: Coverage
    image: Arch | None  # the cubin's or the PTX's arch
    min_driver: Version | None  # None if the GPU is not a declared target
    reason: str = ""  # why the GPU is not a declared target

    @property
    def is_declared(self) -> bool:
        return not self.reason

    @property
    def image_name(self) -> str:
        if self.image is None:
            return "no image"
        return (
            f"{self.image.compute} PTX" if self.coverage is Coverage.JIT else f"{self.image} cubin"
        )


@dataclass(frozen=True, kw_only=True)
class Cell(ABC):
    """One combination of the matrix axes. Each subclass represents a builder type."""

    variant: tuple[str, ...]  # the id's tokens between CUDA and Python: ("cudnn76",)
    package: PackageSettings
    cuda: Version
    cudnn: Version | None
    python: Version
    is_free_threaded: bool = False
    platform: Platform = Platform.LINUX_64
    axes: Mapping[str, str] = field(default_factory=dict)
    route: Route
    toolkit: ToolkitSettings
    cudnn_archive: CudnnArchive | None = None  # the source of the cell's cuDNN, if not a channel
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...]
    gpu_coverages: tuple[PlannedCoverage, ...]
    requirements: RequirementLists  # with {cuda}, {cudnn}, {python} and {<axis>} filled in
    wheel_variant: WheelVariant = WheelVariant.LOCAL
    has_wheel: bool = True  # False if another cell's abi3 wheel covers its Python
    keeps_abi3: bool = False  # the wheel may have an abi3 tag instead of a Python tag
    torch_index: str = ""  # where pip finds its torch, besides the configured indexes
    optional: str = ""  # why the release may omit this cell; empty when it is required

    @cached_property
    def id(self) -> str:
        cuda = "cpu" if self.is_cpu else f"cuda{self.cuda.compact}"
        python = f"py{self.python.compact}{'t' * self.is_free_threaded}"
        return "_".join((cuda, *self.variant, python, *self.platform.id_parts))

    @property
    def conda_python(self) -> str:
        """The conda spec of the cell's Python, with a build string if it is free-threaded."""
        return f"{self.python}.*" + f" *_{self.abi_tag}" * self.is_free_threaded

    @property
    def site_packages(self) -> str:
        return f"lib/python{self.python.release}{'t' * self.is_free_threaded}/site-packages"

    @property
    def is_cpu(self) -> bool:
        """Whether this is the CPU variant, which targets no GPU and needs no driver."""
        return self.cuda == NO_CUDA

    @property
    def torch(self) -> Version | None:
        return get_torch_version(self.axes)

    @property
    def archs(self) -> tuple[Arch, ...]:
        """The cell's declared target GPUs."""
        return tuple(coverage.arch for coverage in self.gpu_coverages if coverage.is_declared)

    @property
    def min_drivers(self) -> dict[Arch, Version]:
        return {
            coverage.arch: coverage.min_driver
            for coverage in self.gpu_coverages
            if coverage.min_driver
        }

    @property
    def min_driver(self) -> Version:
        """The oldest driver version that supports at least one target GPU."""
        return min(self.min_drivers.values())

    @property
    def min_cuda_version(self) -> Version:
        """The lower bound for conda's `__cuda`, derived from the minimum driver version."""
        return get_driver_cuda_version(self.min_driver) or self.cuda.release

    @property
    def build_string(self) -> str:
        identity = [
            [arch.sm for arch in self.cubins],
            [arch.compute for arch in self.ptx],
            [self.route, str(self.cuda.release), self.toolkit.gcc],
        ]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return f"{self.id}_h{digest[:7]}_{self.package.build_number}"

    @property
    def conda_filename(self) -> str:
        return f"{self.package.name}-{self.package.version}-{self.build_string}.conda"

    @property
    def wheel_name(self) -> str:
        suffix = self._variant_tokens if self.wheel_variant is WheelVariant.NAME else ()
        return "-".join((self.package.name, *suffix))

    @property
    def wheel_version(self) -> str:
        if self.wheel_variant is not WheelVariant.LOCAL:
            return self.package.version
        return f"{self.package.version}+{'.'.join(self._variant_tokens)}"

    @property
    def python_tag(self) -> str:
        return f"cp{self.python.compact}"

    @property
    def abi_tag(self) -> str:
        if self.python.major == 2:
            return f"{self.python_tag}mu"
        if self.is_free_threaded:
            return f"{self.python_tag}t"
        return self.python_tag + ("m" if self.python.release < Version.from_parts(3, 8) else "")

    @property
    def wheel_stem(self) -> str:
        """The file name before `-<platform>.whl`. A nonzero build number becomes the build tag."""
        build_tag = [str(self.package.build_number)] if self.package.build_number else []
        name = canonicalize_name(self.wheel_name).replace("-", "_")
        return "-".join((name, self.wheel_version, *build_tag, self.python_tag, self.abi_tag))

    def matches_wheel_name(self, file_name: str) -> bool:
        """Return whether `file_name` is the cell's wheel, with any tag of its platform."""
        stem, _, tag = file_name.removesuffix(".whl").rpartition("-")
        prefix = self.wheel_stem.rsplit("-", 2)[0]
        is_abi3 = stem in (f"{prefix}-{tags}" for tags in self.abi3_tags)
        is_match = self.has_wheel and (stem == self.wheel_stem or is_abi3)
        return is_match and file_name.endswith(".whl") and self.platform.accepts_wheel_tag(tag)

    @property
    def abi3_tags(self) -> list[str]:
        """The abi3 tags, such as cp311-abi3, that the wheel retains if the build produces one."""
        minors = range(2, self.python.minor + 1) if self.keeps_abi3 else ()
        return [f"cp3{minor}-abi3" for minor in minors]

    def get_formats(self, matrix: Matrix) -> tuple[PackageFormat, ...]:
        return tuple(
            format for format in matrix.formats if self.has_wheel or format is PackageFormat.CONDA
        )

    @property
    def _variant_tokens(self) -> tuple[str, ...]:
        return (f"cu{self.cuda.compact}", *self.variant)

    @property
    @abstractmethod
    def route_label(self) -> str:
        """The build route that reports show."""

    @property
    @abstractmethod
    def planned_build_string(self) -> str | None:
        """`build_string`, or None if the plan does not determine it."""

    @property
    @abstractmethod
    def planned_coverage(self) -> Mapping[Arch, PlannedCoverage]:
        """The coverage of each GPU whose image the plan determines."""

    @property
    @abstractmethod
    def required_cubins(self) -> tuple[Arch, ...]:
        """The cubins that every fatbin with kernels must contain."""

    @property
    @abstractmethod
    def rebuild_fix(self) -> str:
        """The fix for a missing or invalid artifact."""

    @abstractmethod
    def describe_missing_artifact(self, package_format: PackageFormat) -> str:
        """Return the message for a release in which the cell's artifact is missing."""

    @abstractmethod
    def has_planned_name(self, file_name: str, package_format: PackageFormat) -> bool:
        """Return whether `file_name` is the planned name of the cell's artifact."""


class BuiltCell(Cell):
    """A cell that cudagate builds. The plan determines its images and file names."""

    @property
    def route_label(self) -> str:
        return self.route

    @property
    def planned_build_string(self) -> str:
        return self.build_string

    @property
    def planned_coverage(self) -> Mapping[Arch, PlannedCoverage]:
        return {coverage.arch: coverage for coverage in self.gpu_coverages if coverage.is_declared}

    @property
    def required_cubins(self) -> tuple[Arch, ...]:
        return self.cubins

    @property
    def rebuild_fix(self) -> str:
        return f"run `cudagate build --only {self.id}`"

    def describe_missing_artifact(self, package_format: PackageFormat) -> str:
        return f"{self.get_planned_name(package_format)} was not built"

    def get_planned_name(self, package_format: PackageFormat) -> str:
        if package_format is PackageFormat.CONDA:
            return self.conda_filename
        return f"{self.wheel_stem}-<platform>.whl"

    def has_planned_name(self, file_name: str, package_format: PackageFormat) -> bool:
        if package_format is PackageFormat.CONDA:
            return file_name == self.conda_filename
        is_valid = bool(re.fullmatch(r"[\w.+!-]+", file_name, re.ASCII))
        return is_valid and self.matches_wheel_name(file_name)


class ExternalCell(Cell):
    """A cell that the project builds. It declares GPUs; the project chooses images and names."""

    @property
    def route_label(self) -> str:
        return "external"

    @property
    def planned_build_string(self) -> None:
        return None

    @property
    def planned_coverage(self) -> Mapping[Arch, PlannedCoverage]:
        return {}

    @property
    def required_cubins(self) -> tuple[Arch, ...]:
        return ()

    @property
    def rebuild_fix(self) -> str:
        return "put this release's build of it into dist/, or change the matrix"

    def describe_missing_artifact(self, package_format: PackageFormat) -> str:
        return "no file matches this cell"

    def has_planned_name(self, file_name: str, package_format: PackageFormat) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class DroppedCells:
    """Axis combinations that produce no cell, with the reason."""

    cuda: Version
    cudnn: Version | None
    python: Version | None = None  # None: every Python
    axes: tuple[tuple[str, str], ...] = ()
    reason: str
    platform: Platform | None = None  # None: every platform


@dataclass(frozen=True, kw_only=True)
class Plan:
    matrix: Matrix
    cells: tuple[Cell, ...]
    dropped: tuple[DroppedCells, ...] = ()
    left_out: tuple[Cell, ...] = ()  # the cells that --only did not select
    notes: tuple[str, ...] = ()

    @property
    def all_cells(self) -> tuple[Cell, ...]:
        return self.cells + self.left_out

    @cached_property
    def archs(self) -> tuple[Arch, ...]:
        """Every GPU listed for a selected cell, whether or not the cell supports it."""
        return tuple(
            sorted({coverage.arch for cell in self.cells for coverage in cell.gpu_coverages})
        )


def select_cells(plan: Plan, only: Sequence[str]) -> Plan:
    """Select the cells that match any pattern in `only`.

    A pattern is a cell id, a glob, a platform, or tokens of a cell id.
    """
    patterns = [token.strip() for text in only for token in text.split(",")]
    if not patterns:
        return plan
    selected_ids: set[str] = set()
    for pattern in patterns:
        # An exact id selects one cell, although other platforms' ids contain the same tokens.
        matches = {cell.id for cell in plan.cells if cell.id == pattern.lower()} or {
            cell.id for cell in plan.cells if _matches_pattern(pattern.lower(), cell)
        }
        if not matches:
            ids = [cell.id for cell in plan.cells]
            suggestion = suggest_choice(pattern, ids)
            fix = (
                suggestion
                if suggestion.startswith("did")
                else f"the cells are {format_list(ids, 12)}"
            )
            raise UsageError(f"--only {pattern!r} matches no cell of {plan.matrix.file}", fix)
        selected_ids |= matches
    return replace(
        plan,
        cells=tuple(cell for cell in plan.cells if cell.id in selected_ids),
        left_out=plan.left_out + tuple(cell for cell in plan.cells if cell.id not in selected_ids),
    )


def _matches_pattern(pattern: str, cell: Cell) -> bool:
    return (
        fnmatchcase(cell.id, pattern)
        or pattern in (cell.build_string, cell.platform)
        or set(pattern.split("_")) <= set(cell.id.split("_"))
    )
