"""Verification targets: the machines that packages must support, and their requirements."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import get_last_driver_branch
from cudagate.cuda.gpus import Gpu
from cudagate.cuda.version import Version
from cudagate.util.policy import Waiver
from cudagate.util.text import format_list


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    driver: Version | None = None  # None: unknown, so not checked
    is_local: bool = False  # the GPUs are installed in the local host

    @property
    def archs(self) -> tuple[Arch, ...]:
        return tuple(sorted({gpu.arch for gpu in self.gpus}))

    @property
    def last_driver_branch(self) -> int | None:
        """The last driver branch that supports all `gpus`, or None if current drivers do."""
        return min(filter(None, map(get_last_driver_branch, self.archs)), default=None)

    @property
    def label(self) -> str:
        """The machine in the syntax of `--machine`."""
        names = "+".join(gpu.name for gpu in self.gpus)
        return f"{names}:{self.driver}" if self.driver else names

    @classmethod
    def from_fleet(cls, fleet: Sequence[Machine]) -> Machine:
        """Merge all GPUs and the oldest driver of `fleet`. For reports only, not for checks."""
        if len(fleet) == 1:
            return fleet[0]
        gpus = dict.fromkeys(gpu for machine in fleet for gpu in machine.gpus)
        return cls(tuple(gpus), min(filter(None, (entry.driver for entry in fleet)), default=None))

    def format_gpus(self, archs: Sequence[Arch]) -> str:
        return format_list(gpu for gpu in self.gpus if gpu.arch in archs)

    def __str__(self) -> str:
        return f"{format_list(self.gpus)}{f' with driver {self.driver}' if self.driver else ''}"


class TargetSource(StrEnum):
    ARCH = "arch"  # --arch or --driver
    MATRIX = "matrix"
    MANIFEST = "manifest"
    METADATA = "metadata"  # inferred from the artifact's name and metadata
    MACHINE = "machine"  # an installer's query about a machine


@dataclass(frozen=True, kw_only=True)
class _BaseTarget:
    archs: tuple[Arch, ...] = ()  # GPUs that must be able to run the code
    driver: Version | None = None  # the oldest driver that must work
    python: Version | None = None
    provided: tuple[str, ...] = ()  # soname globs that the user's machine provides
    fleet: tuple[Machine, ...] = ()  # all those of --machine; see checks/fleet.py


@dataclass(frozen=True, kw_only=True)
class DeclaredTarget(_BaseTarget):
    """The GPUs and versions that a maintainer declares for an artifact.

    `DeclaredTarget()` declares nothing; the values are then read from the artifact's manifest or
    name.
    """

    source: TargetSource = TargetSource.ARCH
    cell: str | None = None
    cubins: tuple[Arch, ...] = ()  # cubins required in every fatbin with kernels
    ptx: tuple[Arch, ...] = ()  # likewise PTX; the `+PTX` of an arch list
    cuda: Version | None = None
    cudnn: Version | None = None
    waivers: tuple[Waiver, ...] = ()  # those of matrix.yaml
    any_variant: bool = False  # one CUDA variant that supports a GPU is sufficient
    archs_are_inferred: bool = False  # cudagate chose `archs`; the user did not specify them
    is_external: bool = False  # the matrix lists GPUs, and another builder chose the images
    is_cpu_variant: bool = False  # declared not to require CUDA
    # The declared GPUs of each CUDA variant. An empty tuple means that another cell covers it.
    variants: tuple[tuple[Version, tuple[Arch, ...]], ...] = ()
    no_cell_reason: str = ""  # why the matrix that was given has no cell for the artifact

    machine: ClassVar[None] = None
    glibc: ClassVar[None] = None

    @property
    def has_declared_gpus(self) -> bool:
        """Whether a maintainer declared `archs`, so that every kernel launch on them must work."""
        return bool(self.archs) and not self.archs_are_inferred

    @property
    def is_planned(self) -> bool:
        """Whether the target comes from a build plan, which requires every image and library."""
        return self.source in (TargetSource.MATRIX, TargetSource.MANIFEST) and not self.is_external


@dataclass(frozen=True, kw_only=True)
class MachineTarget(_BaseTarget):
    """The machine that a user installs on."""

    machine: Machine
    glibc: Version | None = None

    # A machine declares nothing about the build. Checks read these constants from either type.
    source: ClassVar[TargetSource] = TargetSource.MACHINE
    cell: ClassVar[None] = None
    cubins: ClassVar[tuple[Arch, ...]] = ()
    ptx: ClassVar[tuple[Arch, ...]] = ()
    cuda: ClassVar[None] = None
    cudnn: ClassVar[None] = None
    waivers: ClassVar[tuple[Waiver, ...]] = ()
    any_variant: ClassVar[bool] = False
    is_external: ClassVar[bool] = False
    is_cpu_variant: ClassVar[bool] = False
    variants: ClassVar[tuple[tuple[Version, tuple[Arch, ...]], ...]] = ()
    no_cell_reason: ClassVar[str] = ""
    has_declared_gpus: ClassVar[bool] = False
    is_planned: ClassVar[bool] = False

    @classmethod
    def from_machine(
        cls,
        machine: Machine,
        *,
        glibc: Version | None = None,
        python: Version | None = None,
        provided: tuple[str, ...] = (),
        fleet: Sequence[Machine] = (),
    ) -> MachineTarget:
        return cls(
            machine=machine,
            archs=machine.archs,
            driver=machine.driver,
            glibc=glibc,
            python=python,
            provided=provided,
            fleet=tuple(fleet),
        )


type Target = DeclaredTarget | MachineTarget
