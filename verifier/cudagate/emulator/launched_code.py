"""Whether the kernels that a job launched ran the code that its GPU would run.

A cubin with no saved PTX is compared here, after the run, with the shipped PTX that replaced it.
So only what a test launches costs any time, however large the library.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from cudagate.binary.device_code.images import read_virtual_arch
from cudagate.binary.device_code.machine_code import (
    MachineCode,
    read_entry_options,
    read_note_options,
)
from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.source import FormatError
from cudagate.emulator.cubin_verification import CubinVerification, InstalledFatbin
from cudagate.emulator.selection import get_image_name, is_ptx_for_arch
from cudagate.emulator.trace import EventKind, TraceEvent
from cudagate.repositories.conda.ptxas import AssemblyError, assemble_machine_code, find_assembler
from cudagate.util.errors import CannotCheckError
from cudagate.util.text import format_byte_size

# Bytes of PTX that one job may assemble.
MAX_ASSEMBLED_SIZE = 16_000_000

_TARGET_DIRECTIVE = re.compile(rb"^([ \t]*\.target\s+)sm_\w+", re.MULTILINE)


@dataclass(frozen=True)
class _Substitution:
    """Shipped PTX that ran in place of a cubin."""

    installed: InstalledFatbin
    cubin_index: int
    ptx_index: int


@dataclass(frozen=True)
class _CubinPair:
    """A shipped cubin, and the cubin that ptxas makes from the PTX that replaced it."""

    shipped: MachineCode
    assembled: MachineCode
    ptxas_version: str


class LaunchedCode:
    """Compares, kernel by kernel, the PTX that one job ran with the cubin that its GPU gets."""

    def __init__(self, verification: CubinVerification) -> None:
        self.verification = verification
        self._fatbins = {(fatbin.binary, fatbin.number): fatbin for fatbin in verification.fatbins}
        self._assembled_size = 0
        # The keys are `_get_image_key` values.
        self._assemblies: dict[tuple[object, ...], _CubinPair | str] = {}
        self._has_own_arch: dict[tuple[object, ...], bool] = {}
        self._mismatches: dict[tuple[object, ...], str] = {}

    def explain_foreign_ptx(self, event: TraceEvent) -> str:
        """Return why the event's PTX is another arch's code; empty if it is the GPU's own."""
        if not event.ptx or event.ptx == event.image:
            return ""
        if (key := _get_image_key(event)) not in self._has_own_arch:
            self._has_own_arch[key] = self._is_ptx_for_cubin_arch(event)
        return "" if self._has_own_arch[key] else self._explain_mismatch(event)

    def explain_unverified(self, events: Iterable[TraceEvent]) -> str:
        """Return why the launches are not proven to be the GPU's machine code; empty if all are."""
        launches = [event for event in events if event.kind is EventKind.LAUNCH and event.ptx]
        causes = (self._explain_mismatch(event) for event in launches if event.ptx != event.image)
        return next(filter(None, causes), "") if launches else "no kernel ran"

    def _find_substitution(self, event: TraceEvent) -> _Substitution | None:
        """Return None if the event's fatbin is a dependency's."""
        if not (installed := self._fatbins.get((event.binary, event.fatbin_number))):
            return None
        indexes = {
            get_image_name(image): index for index, image in enumerate(installed.fatbin.images)
        }
        return _Substitution(installed, indexes[event.image], indexes[event.ptx])

    def _is_ptx_for_cubin_arch(self, event: TraceEvent) -> bool:
        """`arch=compute_75,code=sm_80` makes an sm_80 cubin with compute_75's branches."""
        if not is_ptx_for_arch(event.ptx, event.image):
            return False
        if substitution := self._find_substitution(event):
            installed, index = substitution.installed, substitution.cubin_index
            with suppress(FormatError):
                cubin = extract_images(installed.fatbin, installed.read_content())[index]
                return read_virtual_arch(cubin) in (
                    None,
                    installed.fatbin.images[index].arch.number,
                )
        return True

    def _explain_mismatch(self, event: TraceEvent) -> str:
        """Return why the event's kernel may not assemble to its cubin; empty if it does."""
        if (key := (*_get_image_key(event), event.kernel)) not in self._mismatches:
            cause = self._compare_kernel(event)
            self._mismatches[key] = (
                cause
                and f"{event.location}: {event.ptx} ran in place of {event.image}, and {cause}"
            )
        return self._mismatches[key]

    def _compare_kernel(self, event: TraceEvent) -> str:
        if not (substitution := self._find_substitution(event)):
            return "that binary is not the artifact's"
        if (key := _get_image_key(event)) not in self._assemblies:
            self._assemblies[key] = self._assemble_ptx(substitution)
        if isinstance(assembly := self._assemblies[key], str):
            return self.verification.no_assembler_reason or assembly
        if assembly.assembled.compute_digest([event.kernel]) == assembly.shipped.compute_digest(
            [event.kernel]
        ):
            return ""
        return (
            self.verification.no_assembler_reason
            or f"ptxas {assembly.ptxas_version} makes other code of it"
        )

    def _assemble_ptx(self, substitution: _Substitution) -> _CubinPair | str:
        """Assemble the PTX for the cubin's arch. Returns the cause if that is not possible."""
        fatbin = substitution.installed.fatbin
        cubin_image = fatbin.images[substitution.cubin_index]
        ptx_image = fatbin.images[substitution.ptx_index]
        if not cubin_image.toolkit:
            return "the cubin does not say which CUDA assembled it"
        if self._assembled_size + ptx_image.size > MAX_ASSEMBLED_SIZE:
            return f"a job assembles at most {format_byte_size(MAX_ASSEMBLED_SIZE)} of PTX"
        self._assembled_size += ptx_image.size
        try:
            if not (assembler := find_assembler(cubin_image.toolkit)):
                return f"the ptxas of CUDA {cubin_image.toolkit} is not published"
            content = substitution.installed.read_content()
            payloads = extract_images(fatbin, content)
            cubin, ptx = payloads[substitution.cubin_index], payloads[substitution.ptx_index]
            arch = cubin_image.arch
            if ptx_image.arch.number > arch.number or ptx_image.arch.suffix:
                # ptxas rejects this `.target`, although the instructions may all exist on `arch`.
                ptx = _TARGET_DIRECTIVE.sub(rb"\g<1>" + arch.sm.encode(), ptx, count=1)
            options = read_note_options(cubin) or [
                f"-arch={arch.sm}",
                *read_entry_options(content)[substitution.ptx_index],
            ]
            assembled = assemble_machine_code(assembler, ptx, options)
            return _CubinPair(MachineCode.from_cubin(cubin), assembled, str(assembler.version))
        except CannotCheckError as error:
            return error.cause
        except (AssemblyError, FormatError) as error:
            return f"it could not be assembled: {error}"


def _get_image_key(event: TraceEvent) -> tuple[object, ...]:
    return event.binary, event.fatbin_number, event.image, event.ptx
