"""`cudagate diff`: reports the differences between two builds."""

import argparse
from collections.abc import Iterator

from cudagate.binary.device_code.kernel_names import demangle_symbol, format_short_name
from cudagate.commands.diff.compare import (
    Change,
    ChangeEffect,
    ChangeKind,
    ComparedBuild,
    Difference,
    diff,
)
from cudagate.cuda.gpus import describe_arch
from cudagate.output.terminal import print_json
from cudagate.util.text import (
    escape_control_characters,
    format_byte_size,
    format_count,
    format_list,
)

_MAX_KERNELS = 5
_TITLES = {
    ChangeKind.GPUS: "GPUs",
    ChangeKind.KERNELS: "kernels",
    ChangeKind.PTX: "PTX",
    ChangeKind.DRIVERS: "drivers",
    ChangeKind.GLIBC: "glibc",
}


def format_diff(difference: Difference, *, all_kernels: bool = False) -> str:
    lines = [f"old: {difference.old.file}", f"new: {difference.new.file}"]
    for effect in ChangeEffect:
        if changes := [change for change in difference.changes if change.effect is effect]:
            lines += ["", effect.value.capitalize()]
        for change in changes:
            lines.append(f"  {_TITLES[change.kind]:<9}{_describe_change(change)}")
            lines += (f"{'':<13}{name}" for name in _format_kernel_names(change, all_kernels))
    lines += ["", *_format_size_table(difference.old, difference.new), ""]
    lines += [f"not checked: {reason}" for reason in difference.not_checked]
    return "\n".join(
        escape_control_characters(line).replace("\n", " ")
        for line in (*lines, _format_summary(difference))
    )


def diff_to_json(difference: Difference) -> dict[str, object]:
    sides = {"old": difference.old, "new": difference.new}
    return {
        "schema": 1,
        "verdict": difference.verdict.value,
        **{
            name: {"file": side.file, "sha256": side.sha256 or None, "sizes": dict(side.sizes)}
            for name, side in sides.items()
        },
        **{
            effect.value: [
                _change_to_json(change) for change in difference.changes if change.effect is effect
            ]
            for effect in ChangeEffect
        },
        "not_checked": list(difference.not_checked),
    }


def _change_to_json(change: Change) -> dict[str, object]:
    return {
        "kind": change.kind.value,
        "archs": [arch.sm for arch in change.archs],
        "binaries": list(change.binaries),
        "old": change.old or None,
        "new": change.new or None,
        "kernels": [demangle_symbol(name) for name in change.kernels],
        "message": _describe_change(change),
    }


def _describe_change(change: Change) -> str:
    transition = f"{change.old} → {change.new}"
    location = f" in {format_list(change.binaries, 1)}" if change.binaries else ""
    if change.kind is ChangeKind.GPUS:
        return (
            f"{format_list(describe_arch(arch, 1) for arch in change.archs)}: "
            f"{transition}{location}"
        )
    if change.kind is ChangeKind.KERNELS:
        gpu_clause = f", on {format_list(change.archs)}" if change.archs else ""
        qualifier = " with other parameters" if change.effect is ChangeEffect.CHANGED else ""
        return f"{format_count(len(change.kernels), 'kernel')}{qualifier}{location}{gpu_clause}"
    if change.kind is ChangeKind.PTX:
        return transition if change.old and change.new else change.old or change.new
    gpu_clause = f", on {format_list(change.archs)}" if change.archs else ""
    return f"the oldest that works: {transition}{gpu_clause}"


def _format_kernel_names(change: Change, all_kernels: bool) -> list[str]:
    if all_kernels:
        return sorted(map(demangle_symbol, change.kernels))
    names = list(dict.fromkeys(map(format_short_name, change.kernels[: 20 * _MAX_KERNELS])))
    names = names[:_MAX_KERNELS]
    omitted_count = len(change.kernels) - len(names)
    return [*names, f"and {omitted_count:,} more (--kernels lists all)"] if omitted_count else names


def _format_size_table(old: ComparedBuild, new: ComparedBuild) -> Iterator[str]:
    def get_sort_key(name: str) -> tuple[bool, int, str]:
        return name.startswith("compute"), int("".join(filter(str.isdigit, name))), name

    yield f"{'Device code':<16}{'old':>9}{'new':>9}{'change':>9}"
    names = sorted({*old.sizes, *new.sizes}, key=get_sort_key)
    rows = [(name, old.sizes.get(name, 0), new.sizes.get(name, 0)) for name in names]
    rows.append(("total", sum(old.sizes.values()), sum(new.sizes.values())))
    for name, old_size, new_size in rows:
        change = f"{new_size / old_size - 1:+.0%}" if old_size and new_size != old_size else ""
        formatted_sizes = (format_byte_size(size) if size else "-" for size in (old_size, new_size))
        yield f"  {name:<14}{''.join(f'{cell:>9}' for cell in (*formatted_sizes, change))}".rstrip()


def _format_summary(difference: Difference) -> str:
    if difference.losses:
        kinds = dict.fromkeys(_TITLES[change.kind] for change in difference.losses)
        return f"The new build has regressions: {format_list(kinds)}."
    if difference.not_checked:
        return "No regression was found, but not everything could be compared."
    if any(change.effect is ChangeEffect.LOST for change in difference.changes):
        return "The new build has only regressions that --allow lists."
    return "The new build has no regressions."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="an artifact: a file, a directory or a URL")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument("--arch", metavar="LIST", help="compare only these GPUs (default: all)")
    parser.add_argument(
        "--binary",
        action="append",
        default=[],
        metavar="GLOB",
        help="compare only these binaries; may be repeated",
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        choices=[kind.value for kind in ChangeKind],
        help="report regressions of this kind, but exit 0; may be repeated",
    )
    parser.add_argument("--kernels", action="store_true", help="list every removed or added kernel")


def run(args: argparse.Namespace) -> int:
    difference = diff(args.old, args.new, arch=args.arch, binary=args.binary, allow=args.allow)
    if args.json:
        print_json(diff_to_json(difference))
    else:
        print(format_diff(difference, all_kernels=args.kernels))
    return difference.exit_code
