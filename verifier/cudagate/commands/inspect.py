"""`cudagate inspect`: lists the contents of artifacts. schemas/inspect.schema.json has its JSON."""

import argparse
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cudagate.binary.fatbin.container import describe_unknown_kinds
from cudagate.binary.records import Binary, BinaryFormat, Fatbin, Image, ImageKind, count_images
from cudagate.output.terminal import print_json
from cudagate.packages.cross_check import CrossCheck, run_cross_check
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.reader import Location, read_artifacts
from cudagate.util.errors import ExitCode
from cudagate.util.text import (
    escape_control_characters,
    format_byte_size,
    format_count,
    format_list,
)
lazy from cudagate.binary.device_code.kernel_names import demangle_symbol


@dataclass(frozen=True)
class Inspection:
    artifact: Inventory | UnreadableArtifact
    cross_check: CrossCheck | None = None  # None unless requested

    @property
    def exit_code(self) -> ExitCode:
        if isinstance(self.artifact, UnreadableArtifact):
            return ExitCode.UNCHECKED
        if any(binary.faults for binary in self.artifact.binaries):
            return ExitCode.BLOCKED
        return (
            ExitCode.UNCHECKED
            if self.cross_check and self.cross_check.differences
            else ExitCode.PASSED
        )


def inspect_artifacts(
    locations: Iterable[Location], *, kernels: bool = False, compare: bool = False
) -> tuple[Inspection, ...]:
    """Read artifacts. `kernels` also reads the kernel names, and `compare` runs cuobjdump."""
    return tuple(
        Inspection(
            artifact,
            run_cross_check(artifact) if compare and isinstance(artifact, Inventory) else None,
        )
        for artifact in read_artifacts(locations, kernels)
    )


Json = dict[str, Any]


def inspections_to_json(inspections: Iterable[Inspection]) -> Json:
    return {
        "schema": 1,
        "artifacts": [_inspection_to_json(inspection) for inspection in inspections],
    }


def format_target_name(image: Image) -> str:
    """Return the image's arch in the syntax of nvcc's `code=`. Tile IR has the prefix `tile`."""
    prefix = {ImageKind.CUBIN: "sm", ImageKind.PTX: "compute"}.get(image.kind, image.kind.value)
    return f"{prefix}_{image.arch.number}{image.arch.suffix}"


def group_kernels_by_target(fatbins: Iterable[Fatbin]) -> dict[str, set[str]]:
    images = [image for fatbin in fatbins for image in fatbin.images if image.kernels is not None]
    kernels: dict[str, set[str]] = defaultdict(set)
    for image in sorted(images, key=lambda image: (image.kind, image.arch)):
        kernels[format_target_name(image)].update(image.kernels or ())
    return dict(kernels)


def group_by_section(fatbins: Iterable[Fatbin]) -> dict[str, list[Fatbin]]:
    sections = defaultdict(list)
    for fatbin in fatbins:
        sections[fatbin.section].append(fatbin)
    return dict(sections)


def list_distinct_values(fatbins: Iterable[Fatbin], get_value: Callable[[Image], Any]) -> list[str]:
    values = {get_value(image) for fatbin in fatbins for image in fatbin.images}
    return [str(value) for value in sorted(values - {None})]


def _inspection_to_json(inspection: Inspection) -> Json:
    artifact = inspection.artifact
    if isinstance(artifact, UnreadableArtifact):
        error = {"cause": artifact.cause, "fix": artifact.fix}
        return {"file": artifact.file, "sha256": None, "binaries": {}, "error": error}
    document = _inventory_to_json(artifact)
    if inspection.cross_check:
        document["cross_check"] = inspection.cross_check.to_json()
    return document


def _inventory_to_json(inventory: Inventory) -> Json:
    package = inventory.conda or inventory.wheel
    device_binaries: Json = {}
    host_binaries: Json = {}
    for binary in inventory.binaries:
        if binary.has_device_code or binary.faults:
            device_binaries[binary.path] = _device_code_to_json(
                binary, inventory.kernels_read
            ) | _host_info_to_json(binary)
        else:
            host_binaries[binary.path] = _host_info_to_json(binary)
    return {
        "file": inventory.file,
        "sha256": inventory.sha256 or None,
        "kind": inventory.kind,
        "size": inventory.size,
        "package": asdict(package) if package else None,
        "manifest": inventory.manifest.to_json() if inventory.manifest else None,
        "binaries": device_binaries,
        "host_binaries": host_binaries,
        "cudnn_headers": {path: str(version) for path, version in inventory.cudnn_headers.items()},
        "not_read": [asdict(unread_file) for unread_file in inventory.unread],
    }


def _device_code_to_json(binary: Binary, with_kernels: bool) -> Json:
    other_sections = group_by_section(binary.relocatable + binary.embedded)
    return _fatbins_to_json(binary.fatbins, with_kernels) | {
        "other_sections": {
            name: _fatbins_to_json(code, with_kernels) for name, code in other_sections.items()
        },
        "faults": [asdict(error) for error in binary.faults],
    }


def _fatbins_to_json(fatbins: Sequence[Fatbin], with_kernels: bool) -> Json:
    def count_by_target(kind: ImageKind) -> dict[str, int]:
        return {
            format_target_name(Image(kind, arch)): count
            for arch, count in count_images(fatbins, kind).items()
        }

    document: Json = {
        "cubins": count_by_target(ImageKind.CUBIN),
        "ptx": count_by_target(ImageKind.PTX),
        "lto": count_by_target(ImageKind.LTO),
        "tile": count_by_target(ImageKind.TILE),
        "fatbins": len(fatbins),
        "ptx_isa": list_distinct_values(fatbins, lambda image: image.ptx_isa),
        "compression": list_distinct_values(fatbins, lambda image: image.compression),
        "unknown_kinds": sorted({kind for fatbin in fatbins for kind in fatbin.unknown_kinds}),
    }
    if with_kernels:
        document["toolkits"] = list_distinct_values(fatbins, lambda image: image.toolkit)
        document["kernels"] = {
            target: sorted(names) for target, names in group_kernels_by_target(fatbins).items()
        }
    return document


def _host_info_to_json(binary: Binary) -> Json:
    host, cudnn = binary.host, binary.cudnn
    document: Json = {
        "format": binary.format,
        "size": binary.size,
        "needed": list(host.needed) if host else [],
    }
    if host:
        document |= {
            "machine": host.machine,
            "soname": host.soname,
            "rpath": list(host.rpath),
            "runpath": list(host.runpath),
            "symbol_versions": {lib: list(names) for lib, names in host.symbol_versions.items()},
            "driver": host.driver,
        }
    if cudnn:
        document["cudnn"] = {
            "version": cudnn.version and str(cudnn.version),
            "cuda": cudnn.cuda and str(cudnn.cuda),
            "static": cudnn.static,
        }
    return document


_LABEL_WIDTH = 11
_MAX_LISTED = 5
_KIND_LABELS = {
    ImageKind.CUBIN: "cubins",
    ImageKind.PTX: "PTX",
    ImageKind.LTO: "LTO IR",
    ImageKind.TILE: "Tile IR",
}


def format_inspection(inspection: Inspection) -> Iterator[str]:
    return (
        escape_control_characters(line).replace("\n", "\\n")
        for line in _iter_inspection_lines(inspection)
    )


def _iter_inspection_lines(inspection: Inspection) -> Iterator[str]:
    artifact = inspection.artifact
    if isinstance(artifact, UnreadableArtifact):
        yield f"{artifact.file}: cannot be read: {artifact.cause}"
        if artifact.fix:
            yield f"  fix: {artifact.fix}"
        return
    yield artifact.file
    yield from _format_package(artifact)
    notable_binaries = [binary for binary in artifact.binaries if _is_notable(binary)]
    for binary in notable_binaries:
        yield ""
        yield from _format_binary(binary, artifact.kernels_read)
    yield ""
    yield f"  {_format_summary(artifact)}"
    for unread_file in artifact.unread[:_MAX_LISTED]:
        yield f"  not read: {unread_file.path}: {unread_file.reason}"
    if len(artifact.unread) > _MAX_LISTED:
        yield f"  not read: {len(artifact.unread) - _MAX_LISTED:,} more; --json lists them"
    if inspection.cross_check:
        yield from _format_cross_check(inspection.cross_check)


def _is_notable(binary: Binary) -> bool:
    is_driver = binary.host and binary.host.driver
    return bool(binary.has_device_code or binary.faults or binary.cudnn or is_driver)


def _format_summary(inventory: Inventory) -> str:
    device_count, binary_count = len(inventory.device_binaries), len(inventory.binaries)
    if not device_count:
        return f"no device code in {format_count(binary_count, 'binary', 'binaries')}"
    return f"device code in {device_count:,} of {format_count(binary_count, 'binary', 'binaries')}"


def _format_row(label: str, items: Iterable[str], indent: int = 4) -> Iterator[str]:
    """Yield the lines for `label` and `items`, wrapping only between items."""
    prefix = " " * indent + label.ljust(_LABEL_WIDTH - 1) + " "
    text = ", ".join(escape_control_characters(item).replace(" ", "\0") for item in items)
    for line in textwrap.wrap(
        text,
        shutil.get_terminal_size((100, 24)).columns,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield line.replace("\0", " ")


def _format_package(inventory: Inventory) -> Iterator[str]:
    conda, wheel, manifest = inventory.conda, inventory.wheel, inventory.manifest
    details = [inventory.kind.value, format_byte_size(inventory.size)]
    if conda:
        details = [
            f"{conda.name} {conda.version} {conda.build}",
            conda.subdir or "conda",
            *details[1:],
        ]
    elif wheel:
        details = [f"{wheel.name} {wheel.version}", *wheel.tags, *details[1:]]
    rows = {
        "package" if conda or wheel else "file": details,
        "sha256": [inventory.sha256] if inventory.sha256 else [],
        "depends": conda.depends if conda else (),
        "constrains": conda.constrains if conda else (),
        "requires": [
            requirement for requirement in wheel.requires_dist if "extra ==" not in requirement
        ]
        if wheel
        else (),
        "manifest": [f"cell {manifest.cell}", *map(str, manifest.archs)] if manifest else (),
        "cudnn.h": [f"{version} in {path}" for path, version in inventory.cudnn_headers.items()],
    }
    for label, items in rows.items():
        yield from _format_row(label, items, indent=2)


def _format_binary(binary: Binary, with_kernels: bool) -> Iterator[str]:
    host = binary.host
    attributes = [host.machine if host else "Windows" if binary.format is BinaryFormat.PE else ""]
    attributes += [
        format_byte_size(binary.size),
        format_count(len(binary.fatbins), "fatbin") * bool(binary.fatbins),
    ]
    yield f"  {binary.path}  ({', '.join(filter(None, attributes))})"
    for kind, label in _KIND_LABELS.items():
        placeholder = (
            ["none"] if binary.fatbins and kind in (ImageKind.CUBIN, ImageKind.PTX) else []
        )
        yield from _format_row(label, _format_image_counts(binary.fatbins, kind) or placeholder)
    yield from _format_row("built with", _describe_toolchain(binary.fatbins))
    for section, fatbins in group_by_section(binary.relocatable + binary.embedded).items():
        counts = [count for kind in ImageKind for count in _format_image_counts(fatbins, kind)]
        if counts:
            usage = "for JIT linking" if fatbins[0] in binary.relocatable else "not counted above"
            yield from _format_row("elsewhere", [f"{section} ({usage}): {counts[0]}", *counts[1:]])
    if unknown_kinds := sorted(
        {kind for fatbin in binary.fatbins for kind in fatbin.unknown_kinds}
    ):
        yield from _format_row("skipped", [describe_unknown_kinds(unknown_kinds)])
    if cudnn := binary.cudnn:
        details = [f"for CUDA {cudnn.cuda}" * bool(cudnn.cuda), "linked in" * cudnn.static]
        yield from _format_row(
            "cuDNN", filter(None, [str(cudnn.version or "no version in this file"), *details])
        )
    if host:
        yield from _format_row("is", [f"NVIDIA's libcuda ({host.driver})"] if host.driver else ())
        yield from _format_row("needs", host.needed)
        yield from _format_row("RPATH", host.rpath)
        yield from _format_row("RUNPATH", host.runpath)
    for error in binary.faults[:_MAX_LISTED]:
        location = f"{error.section} at {error.offset:#x}: " if error.section else ""
        yield from _format_row("DAMAGED", [location + error.cause])
    if len(binary.faults) > _MAX_LISTED:
        yield from _format_row("DAMAGED", [f"{len(binary.faults) - _MAX_LISTED:,} more errors"])
    if with_kernels:
        yield from _format_kernels(binary.fatbins, "")
        for section, fatbins in group_by_section(binary.embedded).items():
            yield from _format_kernels(fatbins, f" in {section}")


def _format_image_counts(fatbins: Sequence[Fatbin], kind: ImageKind) -> list[str]:
    counts = count_images(fatbins, kind)
    return [f"{format_target_name(Image(kind, arch))} ×{count:,}" for arch, count in counts.items()]


def _describe_toolchain(fatbins: Sequence[Fatbin]) -> Iterator[str]:
    if toolkits := list_distinct_values(fatbins, lambda image: image.toolkit):
        yield f"CUDA {' and '.join(toolkits)}"
    if versions := list_distinct_values(fatbins, lambda image: image.ptx_isa):
        yield f"PTX ISA {' and '.join(versions)}"
    if methods := [
        method
        for method in list_distinct_values(fatbins, lambda image: image.compression)
        if method != "none"
    ]:
        yield f"{' and '.join(methods)} compression"
    if any(image.concatenated for fatbin in fatbins for image in fatbin.images):
        yield "concatenated entries"


def _format_kernels(fatbins: Sequence[Fatbin], location: str) -> Iterator[str]:
    """Yield the kernels grouped by target set, largest group first to expose outliers."""
    targets_by_kernel, groups = defaultdict(list), defaultdict(list)
    for target, names in group_kernels_by_target(fatbins).items():
        for name in names:
            targets_by_kernel[name].append(target)
    for name, targets in targets_by_kernel.items():
        groups[tuple(targets)].append(name)
    for shared_targets, kernels in sorted(
        groups.items(), key=lambda group: (-len(group[1]), group[0])
    ):
        yield (
            f"    {format_count(len(kernels), 'kernel')}{location} for "
            f"{format_list(shared_targets)}:"
        )
        for name in sorted(map(demangle_symbol, kernels)):
            yield f"      {name}"


def _format_cross_check(result: CrossCheck) -> Iterator[str]:
    if not result.ran:
        yield f"  cross-check: not checked: {result.reason}"
        return
    program = f"cuobjdump {result.version}"
    if result.agreed or not (result.differences or result.refused):
        count_text = format_count(len(result.agreed), "binary", "binaries")
        yield f"  cross-check: {program} agrees on {count_text} with device code"
    for entry in result.differences:
        yield f"  cross-check: {program} DISAGREES on {entry}"
    for entry in result.refused:
        yield f"  cross-check: not checked: {program} rejects {entry}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="+",
        metavar="ARTIFACT",
        help="a .whl, .conda, .tar.bz2, .so, .a, .o, .dll, .fatbin, .cubin, a directory or a URL",
    )
    parser.add_argument(
        "--kernels", action="store_true", help="decompress every image, and list kernels by arch"
    )
    parser.add_argument(
        "--cross-check",
        action="store_true",
        help="compare the counts with those of a cuobjdump, if one is present",
    )


def run(args: argparse.Namespace) -> int:
    inspections = inspect_artifacts(args.artifacts, kernels=args.kernels, compare=args.cross_check)
    if args.json:
        print_json(inspections_to_json(inspections))
    else:
        for index, inspection in enumerate(inspections):
            if index:
                print()
            for line in format_inspection(inspection):
                print(line)
    exit_codes = {inspection.exit_code for inspection in inspections}
    return ExitCode.BLOCKED if ExitCode.BLOCKED in exit_codes else max(exit_codes)
