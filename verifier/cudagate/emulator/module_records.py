"""Describes what a driver does with the bytes that a program loads as a module.

native/driver/modules.c and functions.c read the resulting record. Its keys are:

result, message          the CUresult of loading the module, and the reason for an error
image, image_index       the selected image; `coverage` and `binary_version` describe it
ptx, ptx_digest          the PTX that runs, if there is any; `ptx_version` is its arch number
no_ptx_hint              the end of the message for a cubin whose source PTX is unknown
has_kernel_names         present if the kernels of the selected image can be read
kernel:NAME              the short demangled name of each kernel of the selected image
resources:NAME           the fields of its `KernelResources`, if the selected image is a cubin
empty:NAME, absent:NAME  the error for a kernel that has a body, or exists, only in other images
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from cudagate.binary.device_code.images import parse_header
from cudagate.binary.device_code.kernel_names import format_short_name
from cudagate.binary.device_code.resources import read_kernel_resources
from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.fatbin.payloads import ImagePool, KernelReader
from cudagate.binary.reader import HEAD_SIZE, detect_format, read_source
from cudagate.binary.records import Binary, BinaryFormat, Image, ImageKind
from cudagate.binary.source import FormatError, LimitError, MemorySource
from cudagate.cuda.arch import Coverage
from cudagate.emulator.cubin_sources import explain_missing_source, load_cubin_source
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.records import compute_digest, encode_record
from cudagate.emulator.selection import (
    CuResult,
    choose_image,
    describe_empty_kernels,
    get_image_name,
)
from cudagate.util.capture_files import CAPTURE_FIX


@dataclass(frozen=True, slots=True)
class ModuleRecord:
    fields: Mapping[str, object]
    ptx: bytes | None = None  # the PTX that runs
    is_jit_compiled: bool = False  # a real driver compiles that PTX too
    image_index: int | None = None
    kernels: frozenset[str] = frozenset()

    def encode(self) -> bytes:
        return encode_record(self.fields)


def make_error_record(result: CuResult, message: str) -> ModuleRecord:
    return ModuleRecord({"result": result.value, "message": message})


def get_ptx_version(ptx: bytes, image: Image) -> int:
    """Return the arch number of `ptx`, which runs for `image`. A cubin's PTX is never newer."""
    try:
        return min(parse_header(MemorySource(ptx))[1].number, image.arch.number)
    except FormatError:
        return image.arch.number  # compiling the PTX reports the error


class DeviceModule:
    """A fatbin, a cubin or PTX text."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._format = detect_format("module.ptx", content[:HEAD_SIZE])

    @cached_property
    def _binary(self) -> Binary:
        if self._format not in (BinaryFormat.FATBIN, BinaryFormat.CUBIN, BinaryFormat.PTX):
            raise FormatError("the image is not a fatbin, a cubin or PTX")
        with ImagePool() as pool:
            binary = read_source("", self._format, MemorySource(self._content), KernelReader(pool))
        if not binary.fatbins:
            raise FormatError(binary.faults[0].cause if binary.faults else "the fatbin is corrupt")
        return binary

    @property
    def images(self) -> Sequence[Image]:
        return self._binary.fatbins[0].images

    @cached_property
    def _payloads(self) -> tuple[bytes, ...]:
        return extract_images(self._binary.fatbins[0], self._content, (ImageKind.PTX,))

    def _describe_resources(self, index: int) -> dict[str, object]:
        fatbin = self._binary.fatbins[0]
        if (image := fatbin.images[index]).kind is not ImageKind.CUBIN or not image.kernels:
            return {}
        cubin = extract_images(fatbin, self._content, (ImageKind.CUBIN,))[index]
        return {
            f"resources:{name}": " ".join(map(str, astuple(resources)))
            for name, resources in read_kernel_resources(cubin, image.arch.number).items()
            if name in image.kernels
        }

    def build_record(self, machine: EmulatedMachine, *, force_jit: bool) -> ModuleRecord:
        try:
            return self._select_image(machine, force_jit)
        except LimitError as error:
            return make_error_record(CuResult.CUDA_ERROR_NOT_SUPPORTED, str(error))
        except FormatError as error:
            if self._format is BinaryFormat.PTX:
                return make_error_record(CuResult.CUDA_ERROR_INVALID_PTX, str(error))
            return make_error_record(CuResult.CUDA_ERROR_INVALID_IMAGE, str(error))

    def _select_image(self, machine: EmulatedMachine, force_jit: bool) -> ModuleRecord:
        images = self.images
        choice = choose_image(images, machine.gpu, machine.driver, force_jit)
        if choice.image is None:
            return make_error_record(choice.code, choice.message)
        image, is_jit_compiled = images[choice.image], choice.coverage is Coverage.JIT
        fields: dict[str, object] = {
            "image": get_image_name(image),
            "image_index": choice.image,
            "coverage": choice.coverage,
            "binary_version": (machine.gpu if is_jit_compiled else image.arch).number,
        }
        ptx = None
        if choice.ptx is not None and (ptx := self._payloads[choice.ptx] or None):
            fields["ptx"] = get_image_name(images[choice.ptx])
        elif self._format is BinaryFormat.CUBIN:
            if ptx := load_cubin_source(self._content):
                fields["ptx"] = fields["image"]
            else:
                fields["no_ptx_hint"] = f"; {explain_missing_source(self._content)}"
        else:
            fields["no_ptx_hint"] = f"; {CAPTURE_FIX}"
        if ptx:
            fields["ptx_digest"] = compute_digest(ptx)
            fields["ptx_version"] = get_ptx_version(ptx, image)
        fields |= self._describe_resources(choice.image)
        return ModuleRecord(
            fields | _describe_kernels(images, choice.image),
            ptx,
            is_jit_compiled and image.kind is ImageKind.PTX,
            choice.image,
            image.kernels or frozenset(),
        )


def _describe_kernels(images: Sequence[Image], index: int) -> dict[str, object]:
    if (kernels := images[index].kernels) is None:
        return {}
    fields: dict[str, object] = {"has_kernel_names": 1}
    fields |= {f"kernel:{name}": format_short_name(name) for name in sorted(kernels)}
    fields |= {
        f"empty:{name}": message for name, message in describe_empty_kernels(images, index).items()
    }
    for image in images:
        for name in sorted((image.kernels or frozenset()) - kernels):
            fields[f"absent:{name}"] = (
                f"the GPU gets the {get_image_name(images[index])} image, which does not have this "
                f"kernel; {get_image_name(image)} has it"
            )
    return fields
