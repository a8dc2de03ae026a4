"""Helpers shared by the coverage checks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from cudagate.analysis.coverage import BinaryCode, LoadableFatbin
from cudagate.cuda.arch import Arch
from cudagate.util.text import format_count, format_list

NO_KERNELS = "the artifact has no kernels that a driver would load"


@dataclass(frozen=True)
class FatbinSubset:
    """A subset of a binary's fatbins, with the archs of their images."""

    count: int
    total: int
    origins: tuple[str, ...]
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...]

    def __str__(self) -> str:
        origins_text = f" ({format_list(self.origins, 3)})" if self.origins else ""
        return f"{self.count:,} of {format_count(self.total, 'fatbin')}{origins_text}"


def summarize_fatbins(fatbins: Sequence[LoadableFatbin], code: BinaryCode) -> FatbinSubset:
    return FatbinSubset(
        count=len(fatbins),
        total=len(code.fatbins),
        origins=tuple(sorted({fatbin.source_name for fatbin in fatbins if fatbin.source_name})),
        cubins=tuple(sorted({arch for fatbin in fatbins for arch in fatbin.cubins})),
        ptx=tuple(sorted({arch for fatbin in fatbins for arch in fatbin.ptx})),
    )


def group_gpus[K: Hashable](gpus: Iterable[Arch], key: Callable[[Arch], K]) -> dict[K, list[Arch]]:
    """Group `gpus` by `key`, omitting GPUs for which `key` returns a falsy value."""
    groups: dict[K, list[Arch]] = defaultdict(list)
    for gpu in gpus:
        if group_key := key(gpu):
            groups[group_key].append(gpu)
    return groups


def find_missing_cubins(
    code: BinaryCode, planned_archs: Iterable[Arch]
) -> dict[tuple[LoadableFatbin, ...], list[Arch]]:
    """Group `planned_archs` by the fatbins that are missing their cubin."""
    return group_gpus(
        planned_archs,
        lambda arch: tuple(fatbin for fatbin in code.fatbins if arch not in fatbin.cubins),
    )
