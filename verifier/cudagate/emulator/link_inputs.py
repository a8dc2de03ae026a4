"""Finds the PTX of a linker's inputs, and links it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.reader import HEAD_SIZE, detect_format, read_source
from cudagate.binary.records import BinaryFormat, Fatbin, ImageKind
from cudagate.binary.source import FormatError, MemorySource
from cudagate.cuda.arch import Arch, Coverage, select_image
from cudagate.emulator.cubin_sources import (
    load_cubin_source,
    store_cubin_source,
    store_missing_source_reason,
)
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.lowering.calls import SYSTEM_CALLS
from cudagate.emulator.module_records import DeviceModule
from cudagate.emulator.ptx.linker import LinkError, link_ptx, list_undefined_symbols
from cudagate.emulator.records import encode_record
from cudagate.emulator.selection import CuResult

_DEVICE_RUNTIME_PATH = Path(__file__).parent / "ptx/device_runtime.ptx"
_LINK_FAILURE = "the emulator cannot link this code"


def link_inputs(inputs: Sequence[bytes], gpu: Arch) -> bytes:
    """Return the linked PTX of `inputs`: PTX, cubins, fatbins, objects and static libraries.

    Raises UnsupportedPtxError if one that is not a library has no PTX of the code that `gpu` gets.
    """
    modules, library_members = list[bytes](), list[bytes]()
    for number, content in enumerate(inputs, 1):
        binary_format = detect_format("input.ptx", content[:HEAD_SIZE])
        sources = list(_iter_sources(content, binary_format, gpu))
        if binary_format is BinaryFormat.ARCHIVE:
            library_members += filter(None, sources)
        elif all(sources):
            modules += filter(None, sources)
        else:
            raise UnsupportedPtxError(f"input {number} has no PTX for {gpu}")
    if not modules:
        raise UnsupportedPtxError("no input but a library has device code")
    if len(inputs) == len(modules) == 1:
        return modules[0]
    return link_ptx(modules, [_DEVICE_RUNTIME_PATH.read_bytes(), *library_members])


def save_cubin_inputs(cubin: bytes, inputs: Sequence[bytes]) -> None:
    """Store the PTX of `inputs`, from which `cubin` was compiled, or why it is missing."""
    try:
        store_cubin_source(cubin, link_inputs(inputs, DeviceModule(cubin).images[0].arch))
    except (UnsupportedPtxError, InvalidPtxError, LinkError, FormatError) as error:
        store_missing_source_reason(cubin, f"{_LINK_FAILURE}: {error}")


def build_link_record(inputs: Sequence[bytes], gpu: Arch) -> bytes:
    """Return the record for cuLinkComplete: `ptx`, or else `result` and `message`."""
    try:
        ptx = link_inputs(inputs, gpu)
        undefined_names = [
            name
            for name in list_undefined_symbols(ptx)
            if name not in SYSTEM_CALLS and not name.startswith("__")
        ]
        # A library may define it in a member without PTX. A kernel that calls it is unsupported.
        has_library = any(
            detect_format("", content[:HEAD_SIZE]) is BinaryFormat.ARCHIVE for content in inputs
        )
        if undefined_names and not has_library:
            raise LinkError(f"Undefined reference to '{undefined_names[0]}'")
        return encode_record({"ptx": ptx.decode(errors="replace")})
    except UnsupportedPtxError as error:
        result, message = (
            CuResult.CUDA_ERROR_NOT_SUPPORTED,
            f"{_LINK_FAILURE}: {error}",
        )
    except (InvalidPtxError, LinkError) as error:
        result, message = CuResult.CUDA_ERROR_INVALID_PTX, str(error)
    except FormatError as error:
        result, message = CuResult.CUDA_ERROR_INVALID_IMAGE, str(error)
    return encode_record({"result": result.value, "message": message})


def _iter_sources(
    content: bytes, binary_format: BinaryFormat | None, gpu: Arch
) -> Iterator[bytes | None]:
    """Yield the PTX of each module in `content`; None for a module whose PTX is unknown."""
    if binary_format is BinaryFormat.PTX:
        yield None if b"\0" in (text := content.rstrip(b"\0")) else text  # LTO IR is binary
    elif binary_format is BinaryFormat.CUBIN:
        yield load_cubin_source(content)
    elif binary_format:
        binary = read_source("", binary_format, MemorySource(content), None)
        for fatbin in binary.relocatable or binary.fatbins:
            yield _select_source(fatbin, content[fatbin.offset : fatbin.offset + fatbin.size], gpu)
    else:
        yield None


def _select_source(fatbin: Fatbin, content: bytes, gpu: Arch) -> bytes | None:
    """PTX for another arch than the selected cubin's may have other code, so it is not used."""
    cubins, ptx = (
        {image.arch: index for index, image in enumerate(fatbin.images) if image.kind is kind}
        for kind in (ImageKind.CUBIN, ImageKind.PTX)
    )
    coverage, arch = select_image(cubins, ptx, gpu)
    if coverage is Coverage.NONE or arch not in ptx:
        return None
    return extract_images(fatbin, content, (ImageKind.PTX,))[ptx[arch]]
