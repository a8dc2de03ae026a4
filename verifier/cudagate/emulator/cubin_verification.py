"""Verifies that the PTX which the emulator runs is the source of the cubin that a GPU would run.

The PTX is assembled again, and must give the cubin's machine code. For a build by cudagate, a
mismatch is an error. For another build, it only means that the capture cannot be used.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cudagate.binary.device_code.images import parse_header
from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.records import Fatbin, ImageKind
from cudagate.binary.source import FormatError, MemorySource
from cudagate.cuda.arch import Arch
from cudagate.emulator.captures import Capture, CaptureSet, get_capture_directories
from cudagate.emulator.cubin_reproduction import MissingToolError, describe_mismatch
from cudagate.emulator.selection import find_selected_cubin, get_image_name
from cudagate.packages.device_code import (
    CubinSource,
    get_saved_ptx_path,
    hash_content,
    read_saved_index,
)
from cudagate.packages.inventory import Inventory
from cudagate.util.errors import CannotCheckError
lazy from cudagate.emulator.ptx.linker import LinkError, link_ptx

type CubinKey = tuple[str, int, int]  # binary path, fatbin offset, image index


@dataclass(frozen=True)
class InstalledFatbin:
    binary: str  # its path in the artifact
    number: int  # 1-based
    count: int  # of the fatbins in `binary`
    path: Path
    fatbin: Fatbin

    def __str__(self) -> str:
        return f"{self.binary}, fatbin {self.number} of {self.count}"

    def get_cubin_key(self, index: int) -> CubinKey:
        return self.binary, self.fatbin.offset, index

    def read_content(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.fatbin.offset)
            return file.read(self.fatbin.size)


@dataclass
class CubinVerification:
    """What is known about the cubins of an installed artifact before its tests run."""

    fatbins: Sequence[InstalledFatbin] = ()
    saved_ptx: dict[CubinKey, bytes] = field(default_factory=dict)  # assembles to that cubin
    errors: dict[CubinKey, str] = field(default_factory=dict)
    unchecked_reason: str = ""  # why the cubins could not be compared with their saved PTX
    no_assembler_reason: str = ""  # why the saved PTX cannot be used on this machine
    captures: CaptureSet = field(default_factory=CaptureSet)

    def find_error(self, gpu: Arch) -> str | None:
        """Return the error of a cubin that `gpu` gets, whether or not a test launches it."""
        for installed in self.fatbins if self.errors else ():
            index = find_selected_cubin(installed.fatbin.images, gpu)
            if index is not None and (error := self.errors.get(installed.get_cubin_key(index))):
                return f"{installed}: {error}"
        return None


def verify_cubins(
    artifact: Path,
    inventory: Inventory,
    binaries: Mapping[str, Path],
    gpus: Collection[Arch],
    *,
    for_release: bool = True,
) -> CubinVerification:
    """Compare the cubins that `gpus` get with the PTX that the build of `artifact` saved.

    Unless it is `for_release`, the artifact may have been downloaded without that PTX.
    """
    path = get_saved_ptx_path(artifact)
    verification = CubinVerification(tuple(_iter_installed_fatbins(inventory, binaries)))
    own_capture = None
    if inventory.manifest and inventory.manifest.keeps_ptx and (for_release or path.exists()):
        try:
            own_capture = Capture(path, read_saved_index(path))
        except ValueError as error:
            verification.unchecked_reason = _describe_unreadable(path, error)
            return verification
        verification.captures = CaptureSet([own_capture])
    else:
        verification.captures = CaptureSet.from_directories(get_capture_directories(artifact), path)

    def verify_fatbin(installed: InstalledFatbin) -> None:
        selections = {find_selected_cubin(installed.fatbin.images, gpu) for gpu in gpus}
        indexes = sorted(index for index in selections if index is not None)
        if indexes and own_capture:
            _compare_own_cubins(verification, installed, indexes, own_capture)
        elif indexes and verification.captures:
            content = installed.read_content()
            for index, ptx in find_captured_ptx(
                verification.captures, installed.path, installed.fatbin, content, indexes
            ).items():
                verification.saved_ptx[installed.get_cubin_key(index)] = ptx

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(verify_fatbin, verification.fatbins))
    return verification


def _iter_installed_fatbins(
    inventory: Inventory, binaries: Mapping[str, Path]
) -> Iterator[InstalledFatbin]:
    for binary in inventory.device_binaries:
        fatbins = binary.fatbins + binary.embedded
        for number, fatbin in enumerate(fatbins if binary.path in binaries else (), start=1):
            yield InstalledFatbin(binary.path, number, len(fatbins), binaries[binary.path], fatbin)


def find_captured_ptx(
    captures: CaptureSet, binary: Path, fatbin: Fatbin, content: bytes, indexes: Sequence[int]
) -> dict[int, bytes]:
    """Return the verified PTX of the cubins with `indexes`. Report the others to `captures`."""
    try:
        payloads = extract_images(fatbin, content)
    except FormatError:
        return {}  # loading the fatbin reports this
    verified_ptx = {}
    for index in indexes:
        if not (candidates := captures.find_sources(payloads[index])):
            if fatbin.images[index].kernels != frozenset():
                captures.report_missing(binary)
            continue
        for capture, source in candidates:
            try:
                verified_ptx[index] = _verify_source(capture, source, fatbin, payloads, index)
                break
            except (_MismatchError, MissingToolError, CannotCheckError, ValueError) as error:
                cause = error.cause if isinstance(error, CannotCheckError) else error
                captures.report_unusable(capture.path, binary, str(cause))
    return verified_ptx


def _describe_unreadable(path: Path, error: ValueError) -> str:
    return (
        f"the PTX that its build saved in {path.parent.name}/{path.name} cannot be read "
        f"({error}); copy that file along with the artifact, or build it again"
    )


def _compare_own_cubins(
    verification: CubinVerification,
    installed: InstalledFatbin,
    indexes: Sequence[int],
    capture: Capture,
) -> None:
    if hash_content(content := installed.read_content()) in capture.index.other_fatbins:
        return
    try:
        payloads = extract_images(installed.fatbin, content)
    except FormatError as error:
        keys = map(installed.get_cubin_key, indexes)
        verification.errors |= dict.fromkeys(keys, f"an image is damaged: {error}")
        return
    for index in indexes:
        digest, key = hash_content(payloads[index]), installed.get_cubin_key(index)
        if digest not in capture.index.cubins:
            verification.errors[key] = (
                f"its {get_image_name(installed.fatbin.images[index])} cubin is none that the "
                "build made: it was changed after ptxas wrote it, or the saved PTX is another "
                "build's"
            )
        elif source := capture.index.cubins[digest]:
            try:
                verification.saved_ptx[key] = _verify_source(
                    capture, source, installed.fatbin, payloads, index
                )
            except _MismatchError as error:
                if source.inputs:  # the link may also have had prebuilt inputs
                    verification.captures.report_unusable(capture.path, installed.path, str(error))
                else:
                    verification.errors[key] = str(error)
            except MissingToolError as error:
                verification.no_assembler_reason = str(error)
            except CannotCheckError as error:
                verification.unchecked_reason = error.cause
            except ValueError as error:
                verification.unchecked_reason = _describe_unreadable(capture.path, error)


class _MismatchError(Exception):
    """The PTX of a capture does not give the machine code of a cubin."""


def _verify_source(
    capture: Capture, source: CubinSource, fatbin: Fatbin, payloads: Sequence[bytes], index: int
) -> bytes:
    """Return the PTX to run for cubin `index`. Raise ValueError if `capture` is corrupt."""
    modules, description = capture.read_members(source.members), "its saved PTX"
    if source.ptx and (shipped := _find_shipped_ptx(modules[source.ptx], fatbin, payloads)):
        modules[source.ptx], description = shipped
    subject = f"its {get_image_name(fatbin.images[index])} cubin"
    if mismatch := describe_mismatch(payloads[index], source, modules, capture.index.ptxas):
        raise _MismatchError(f"{subject} is not {description} assembled: {mismatch}")
    try:
        return modules.get(source.ptx) or link_ptx([modules[name] for name in source.members])
    except LinkError as error:
        raise _MismatchError(f"the emulator cannot link the PTX of {subject}: {error}") from None


def _find_shipped_ptx(
    saved_ptx: bytes, fatbin: Fatbin, payloads: Sequence[bytes]
) -> tuple[bytes, str] | None:
    """Return the fatbin's PTX for the target of `saved_ptx`, and a description of it.

    That copy has priority: newer GPUs get it, and no other job would test it.
    """
    with suppress(FormatError):
        _, target = parse_header(MemorySource(saved_ptx))
        for image, payload in zip(fatbin.images, payloads, strict=True):
            if image.kind is ImageKind.PTX and image.arch == target and payload:
                return payload, f"the shipped {get_image_name(image)} PTX"
    return None
