"""The typed contents of matrix.yaml, and the placeholders in its values."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from cudagate.cuda.arch import Arch, ArchList
from cudagate.cuda.version import Version
from cudagate.matrix.schema.document import MatrixError
from cudagate.matrix.schema.publish_keys import PublishTarget, WorkflowSettings
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PackageFormat
from cudagate.util.errors import suggest_choice
from cudagate.util.http import get_url_file_name
from cudagate.util.policy import CheckKind, Evidence, Waiver
from cudagate.util.text import format_byte_size

WHEEL_SIZE_FIX = "list fewer archs, build with `-Xfatbin -compress-all`, or increase the limit"
NO_CUDA = Version((), (0,), "cpu")  # sentinel CUDA version for the CPU variant


class Route(StrEnum):
    NVCC = "nvcc"
    NVRTC = "nvrtc"
    CLANG = "clang"


class Builder(StrEnum):
    CONDA_BUILD = "conda-build"
    RATTLER_BUILD = "rattler-build"
    EXTERNAL = "external"  # the project puts its own artifacts into dist/


class CudartLinking(StrEnum):
    PROJECT = "project"  # the project decides; nvcc and CMake default to static
    SHARED = "shared"


class KernelRequirement(StrEnum):
    ANY = "any"
    ALL = "all"


class WheelVariant(StrEnum):
    LOCAL = "local"
    NAME = "name"
    NONE = "none"


@dataclass(frozen=True)
class PerArch[T]:
    """A default value with per-arch overrides."""

    default: T | None = None
    by_arch: Mapping[Arch, T] = field(default_factory=dict)

    def get_value(self, arch: Arch) -> T | None:
        return self.by_arch.get(arch.base_arch, self.default)


@dataclass(frozen=True)
class PerCuda[T]:
    """Values keyed by CUDA version or major version. The most specific key takes precedence."""

    default: T | None = None
    by_cuda: tuple[tuple[Version, T], ...] = ()

    def get_value(self, cuda: Version) -> T | None:
        matches = [entry for entry in self.by_cuda if cuda.starts_with(entry[0])]
        return max(matches, key=lambda entry: len(entry[0].parts))[1] if matches else self.default


@dataclass(frozen=True, kw_only=True)
class PackageSettings:
    name: str
    version: str
    source: str = "."  # as written; Matrix.source is the resolved path
    build_number: int = 0
    summary: str = ""
    license: str = ""
    # These two only affect the recipe, so they are excluded from the build settings digest.
    license_file: str = field(default="", repr=False)
    homepage: str = field(default="", repr=False)
    needs_python: bool = True


@dataclass(frozen=True, kw_only=True)
class ToolkitSettings:
    route: Route | None = None  # Cell.route has the default filled in
    path: str | None = None  # as written; see Matrix.resolve_path
    cudnn_path: str | None = None
    gcc: int | None = None
    container: str | None = None


@dataclass(frozen=True, kw_only=True)
class CudnnArchive:
    """A published package or archive that contains a cuDNN which no channel provides."""

    line: int
    cuda: Version
    cudnn: Version
    wheel: str = ""  # a file on pip's index; or else
    location: str = field(default="", repr=False)  # a path, or a URL that may contain credentials
    sha256: str
    header: str  # both are paths inside the archive
    library: str

    @property
    def file(self) -> str:
        return self.wheel or get_url_file_name(self.location)

    @property
    def key(self) -> str:
        """The archive's key in the lock and the cache. It does not depend on the mirror."""
        identity = f"{self.sha256}\n{self.header}\n{self.library}"
        return hashlib.sha256(identity.encode()).hexdigest()[:12]


@dataclass(frozen=True, kw_only=True)
class RequirementLists:
    build: tuple[str, ...] = ()  # conda specs
    host: tuple[str, ...] = ()
    run: tuple[str, ...] = ()
    test: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    command: str | None = None
    wheel_command: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # values may contain {placeholders}
    cuda_arch_constraint: bool = False
    cudart: CudartLinking = CudartLinking.PROJECT
    force_archs: bool = False
    compiler_cache: bool = False
    exclude: tuple[str, ...] = ()  # globs over paths relative to the source


@dataclass(frozen=True, kw_only=True)
class WheelSettings:
    variant: WheelVariant = WheelVariant.LOCAL
    # Excluded from the repr, because existing build stamps contain a digest of it.
    torch_index: str = field(default="", repr=False)  # may contain {cuda_digits}
    manylinux: Version | None = field(default=None, repr=False)  # the tag's glibc
    abi3: bool = field(default=False, repr=False)
    max_size: int | None = field(default=None, repr=False)  # bytes

    def get_size_error(self, size: int) -> str:
        if self.max_size is None or size <= self.max_size:
            return ""
        return (
            f"the wheel has {format_byte_size(size)}, which is "
            f"{format_byte_size(size - self.max_size)} over "
            "`wheel.max_size`"
        )


@dataclass(frozen=True, kw_only=True)
class TestSettings:
    files: tuple[str, ...] = ("tests",)  # relative to the source
    command: str | None = None  # None: pytest on the files
    needs_hardware: tuple[str, ...] = ()  # globs over test ids
    skip_checks: tuple[CheckKind, ...] = ()  # the gate accepts results without these
    timeout: int = 600  # seconds, per artifact and arch
    selection: str = ""  # pytest's -k; only the command line sets it

    @property
    def uses_pytest(self) -> bool:
        return not self.command or bool(re.search(r"\bpy\.?test\b", self.command))


@dataclass(frozen=True, kw_only=True)
class RunnerSettings:
    kind: str
    name: str = ""  # filled in from the host or the kind
    archs: tuple[Arch, ...] = ()  # the GPUs that the runner provides
    driver: Version | None = None
    jobs: int | None = None
    timeout: int | None = None
    queue_timeout: int = 3600
    host: str | None = None
    workdir: str | None = None
    options: tuple[str, ...] = ()  # further arguments for ssh, srun or sbatch
    submit: str = "srun"
    partition: str | None = None
    gres: PerArch[str] = field(default_factory=PerArch)
    constraint: PerArch[str] = field(default_factory=PerArch)
    labels: PerArch[tuple[str, ...]] = field(default_factory=PerArch)


@dataclass(frozen=True, kw_only=True)
class AllowedRegression:
    """A regression from the previous release that the gate accepts."""

    reason: str
    cells: str = "*"  # a glob over cell ids
    archs: tuple[Arch, ...] = ()  # empty means all
    what: tuple[str, ...] = ()  # empty means all


@dataclass(frozen=True, kw_only=True)
class GatePolicy:
    evidence: PerArch[Evidence] = field(default_factory=PerArch)
    allow_loss: tuple[AllowedRegression, ...] = ()
    install: bool = False
    kernels: KernelRequirement = KernelRequirement.ANY
    allow_unlaunched: tuple[str, ...] = ()  # globs over kernels' names
    untested: tuple[Platform, ...] = ()

    def for_platform(self, platform: Platform) -> GatePolicy:
        """Return the policy that applies to the cells of `platform`."""
        if platform not in self.untested:
            return self
        return replace(self, evidence=PerArch(Evidence.STATIC), install=False)

    def get_required_evidence(self, arch: Arch) -> Evidence:
        return self.evidence.get_value(arch) or Evidence.EMULATED


@dataclass(frozen=True, kw_only=True)
class CellPattern:
    """An entry of `include`, `exclude` or `optional`. An unset field matches any value."""

    line: int
    cuda: Version | None = None
    cudnn: Version | None = None
    python: Version | None = None
    platform: Platform | None = None
    axes: Mapping[str, str] = field(default_factory=dict)
    archs: ArchList | None = None
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Matrix:
    file: Path
    lines: Mapping[str, int]  # of the top-level keys, for messages
    package: PackageSettings
    cuda: tuple[Version, ...]
    python: tuple[Version, ...]
    archs: PerCuda[ArchList]
    cudnn: tuple[Version, ...] = ()
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    include: tuple[CellPattern, ...] = ()
    exclude: tuple[CellPattern, ...] = ()
    optional: tuple[CellPattern, ...] = ()
    platforms: tuple[Platform, ...] = (Platform.LINUX_64,)
    formats: tuple[PackageFormat, ...] = (PackageFormat.CONDA,)
    builder: Builder = Builder.CONDA_BUILD
    channels: tuple[str, ...] = ()  # searched before conda-forge
    toolkits: PerCuda[ToolkitSettings] = field(default_factory=PerCuda)
    cudnn_archives: tuple[CudnnArchive, ...] = ()
    provided: tuple[str, ...] = ()  # globs over sonames
    requirements: RequirementLists = RequirementLists()
    build: BuildSettings = field(default_factory=BuildSettings)
    wheel: WheelSettings = WheelSettings()
    test: TestSettings = TestSettings()
    runners: tuple[RunnerSettings, ...] = ()
    waivers: tuple[Waiver, ...] = ()
    gate: GatePolicy = field(default_factory=GatePolicy)
    publish: tuple[PublishTarget, ...] = ()
    workflow: WorkflowSettings = field(default_factory=WorkflowSettings)

    @property
    def is_external(self) -> bool:
        return self.builder is Builder.EXTERNAL

    @property
    def builds_wheels(self) -> bool:
        """Whether cudagate builds wheels for this matrix."""
        return PackageFormat.WHEEL in self.formats and not self.is_external

    @property
    def source(self) -> Path:
        return self.resolve_path(self.package.source)

    def resolve_path(self, path: str) -> Path:
        """Resolve `path` relative to the directory of the matrix file."""
        return (self.file.absolute().parent / Path(path).expanduser()).resolve()


_PLACEHOLDER = re.compile(r"(?<![${])\{(\w+)\}")  # neither ${name} nor {{name}}


def fill_placeholders(text: str, values: Mapping[str, object], matrix: Matrix, key: str) -> str:
    """Replace each {name} in `text` with its entry in `values`.

    `key` is the matrix key for error messages, such as `build.env`.
    """

    def get_replacement(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise MatrixError(
                matrix.file,
                matrix.lines[key.partition(".")[0]],
                f"`{key}` has the unknown placeholder {match[0]}",
                suggest_choice(match[1], values),
            )
        return str(values[match[1]])

    return _PLACEHOLDER.sub(get_replacement, text)
