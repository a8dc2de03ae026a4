"""The evidence levels and waivers that matrix.yaml, the checks and the gate share."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from cudagate.util.errors import UsageError, suggest_choice


class Evidence(StrEnum):
    """A level of evidence, listed weakest first. Compare by `rank` or `meets`, never by `<`."""

    NONE = "none"
    STATIC = "static"
    EMULATED = "emulated"
    HARDWARE = "hardware"

    @property
    def rank(self) -> int:
        return list(Evidence).index(self)

    def meets(self, required: Evidence) -> bool:
        return self.rank >= required.rank


class CheckKind(StrEnum):
    """A kind of error that the emulator reports, in the order of its native/driver/checks.h."""

    OUT_OF_BOUNDS = "out-of-bounds"
    MISALIGNED = "misaligned"
    USE_AFTER_FREE = "use-after-free"
    DATA_RACE = "data-race"
    STREAM_RACE = "stream-race"
    UNINITIALIZED_READ = "uninitialized-read"
    INVALID_SYNC = "invalid-sync"
    LAUNCH_RESOURCES = "launch-resources"
    STACK_OVERFLOW = "stack-overflow"
    INVALID_HANDLE = "invalid-handle"
    DEVICE_ASSERT = "device-assert"
    NO_KERNEL_IMAGE = "no-kernel-image"
    EMPTY_KERNEL = "empty-kernel"


ALL_CHECKS = frozenset(CheckKind)


def parse_skipped_checks(name_lists: Iterable[str]) -> frozenset[CheckKind]:
    """Parse the values of --skip-check, each of which is a list with commas."""
    names = [name.strip() for name_list in name_lists for name in name_list.split(",")]
    for name in names:
        if name not in ALL_CHECKS:
            cause = f"--skip-check: there is no check {name!r}"
            raise UsageError(cause, suggest_choice(name, map(str, CheckKind)))
    return frozenset(map(CheckKind, names))


@dataclass(frozen=True, kw_only=True)
class Waiver:
    check: str
    reason: str
    binary: str = "*"  # a glob over the member's path or its file name
    kernel: str = "*"  # a glob over the mangled or demangled name
    archs: tuple[str, ...] = ()  # as sm_NN; empty means all


def select_emulator_waivers(waivers: Iterable[Waiver], sm: str | None = None) -> tuple[Waiver, ...]:
    """Return those of `waivers` that name a check of the emulator, and apply to the arch `sm`."""
    return tuple(
        waiver
        for waiver in waivers
        if waiver.check in ALL_CHECKS and (not sm or not waiver.archs or sm in waiver.archs)
    )
