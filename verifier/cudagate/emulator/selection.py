"""Which image of a fatbin a driver loads, and which PTX the emulator runs for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from cudagate.analysis.minimum_driver import iter_image_minimums
from cudagate.binary.records import Image, ImageKind
from cudagate.cuda.arch import Arch, Coverage, select_image, select_ptx
from cudagate.cuda.drivers import driver_meets_minimum, get_min_driver_for_ptx
from cudagate.cuda.version import Version


class CuResult(IntEnum):
    """The driver's result codes, named as in cuda.h."""

    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209
    CUDA_ERROR_INVALID_PTX = 218
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
    CUDA_ERROR_NOT_SUPPORTED = 801


@dataclass(frozen=True, slots=True)
class ImageChoice:
    code: CuResult
    message: str = ""
    coverage: Coverage = Coverage.NONE
    image: int | None = None  # indexes into the fatbin's images
    ptx: int | None = None  # the PTX that runs for it


def get_image_name(image: Image) -> str:
    if image.kind in (ImageKind.LTO, ImageKind.TILE):
        return f"{image.kind}_{image.arch.number}"
    return image.arch.compute if image.kind is ImageKind.PTX else image.arch.sm


def is_ptx_for_arch(ptx_name: str, image_name: str) -> bool:
    """Return whether two `get_image_name` values have one target, as compute_90a and sm_90a do."""
    return ptx_name.partition("_")[2] == image_name.partition("_")[2]


def choose_image(
    images: Sequence[Image], gpu: Arch, driver: Version, force_jit: bool
) -> ImageChoice:
    cubins = {} if force_jit else _index_by_arch(images, ImageKind.CUBIN)
    ptx = _index_by_arch(images, ImageKind.PTX)
    jit_sources = _index_by_arch(images, ImageKind.TILE) | ptx
    coverage, arch = select_image(cubins, jit_sources, gpu)
    if arch is None:
        image_names = ", ".join(map(get_image_name, images)) or "nothing"
        jit_note = ", and CUDA_FORCE_PTX_JIT rules out cubins" if force_jit else ""
        message = f"no kernel image is available; the fatbin has {image_names}{jit_note}"
        return ImageChoice(CuResult.CUDA_ERROR_NO_BINARY_FOR_GPU, message)

    index = (jit_sources if coverage is Coverage.JIT else cubins)[arch]
    image = images[index]
    for minimum in iter_image_minimums(image, images, gpu):
        if minimum.driver and not driver_meets_minimum(driver, minimum.driver):
            name = get_image_name(image)
            message = f"{name} needs driver {minimum.driver} or newer, for {minimum.cause}"
            is_isa = image.ptx_isa is not None and minimum.driver == get_min_driver_for_ptx(
                image.ptx_isa
            )
            if is_isa:
                return ImageChoice(CuResult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, message)
            return ImageChoice(CuResult.CUDA_ERROR_INVALID_IMAGE, message)

    # The PTX nearest to the selected image is likeliest to take the same __CUDA_ARCH__ branches.
    nearest_arch = (
        arch if arch in ptx else select_ptx(ptx, arch.base_arch) or min(ptx, default=None)
    )
    return ImageChoice(
        CuResult.CUDA_SUCCESS, "", coverage, index, ptx[nearest_arch] if nearest_arch else None
    )


def find_selected_cubin(images: Sequence[Image], gpu: Arch) -> int | None:
    """Return the index of the cubin that `gpu` gets, or None if it gets PTX or nothing."""
    cubins = _index_by_arch(images, ImageKind.CUBIN)
    coverage, arch = select_image(cubins, _index_by_arch(images, ImageKind.PTX), gpu)
    return None if arch is None or coverage is Coverage.JIT else cubins[arch]


def describe_empty_kernels(images: Sequence[Image], index: int) -> dict[str, str]:
    """Return an error message for each kernel whose body is empty in image `index`.

    A kernel that is empty in every image is intentional, like one that only prints, and is omitted.
    """
    selected_image, messages = images[index], {}
    for kernel in selected_image.hollow_kernels:
        images_with_body = (
            image
            for image in images
            if kernel in (image.kernels or ()) and kernel not in image.hollow_kernels
        )
        if other_image := next(images_with_body, None):
            is_silent = kernel in selected_image.silent_kernels
            messages[kernel] = (
                f"the kernel {'does nothing' if is_silent else 'only prints or aborts'} in "
                f"{get_image_name(selected_image)}, the image that the GPU gets, and has a body in "
                f"{get_image_name(other_image)}"
            )
    return messages


def _index_by_arch(images: Sequence[Image], kind: ImageKind) -> dict[Arch, int]:
    return {image.arch: index for index, image in enumerate(images) if image.kind is kind}
