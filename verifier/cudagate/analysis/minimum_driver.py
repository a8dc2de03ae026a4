"""The minimum driver version that an image or a runtime library requires, with its cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from cudagate.binary.records import Compression, Image, ImageKind
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import (
    CONCAT_DRIVER,
    NEWEST_CUDA,
    ZSTD_DRIVER,
    get_first_driver_reporting,
    get_first_tile_ir_cuda,
    get_min_driver_for_ptx,
    get_min_driver_for_toolkit,
)
from cudagate.cuda.toolkits import TOOLKITS, find_toolkit_for_ptx
from cudagate.cuda.version import Version

_UNKNOWN_TOOLKIT_CAUSE = "cubins with no toolkit version"


@dataclass(frozen=True)
class MinimumDriver:
    driver: Version | None  # None: unknown from the binary and the tables
    cause: str
    kind: Literal["runtime", "ptx", "tile", "compression", "concat", "call"] = "runtime"
    cuda: Version | None = None  # the release that sets it
    is_lower_bound: bool = False  # newer than the tables; `driver` is their last entry

    @property
    def driver_text(self) -> str:
        return f"{self.driver}{' or newer' * self.is_lower_bound}"

    @property
    def is_too_new(self) -> bool:
        """Whether the CUDA release is newer than cudagate's version tables."""
        return self.is_lower_bound or (self.driver is None and self.cause != _UNKNOWN_TOOLKIT_CAUSE)


def get_runtime_minimum(cuda: Version, cause: str) -> MinimumDriver:
    is_lower_bound = cuda.major > NEWEST_CUDA.major
    return MinimumDriver(
        get_min_driver_for_toolkit(cuda), cause, cuda=cuda, is_lower_bound=is_lower_bound
    )


def iter_image_minimums(
    image: Image, siblings: Iterable[Image], gpu: Arch | None = None
) -> Iterator[MinimumDriver]:
    """Yield the driver requirements of `image` on `gpu`, which defaults to the image's arch.

    `siblings` are the images of the same fatbin.
    """
    if image.compression is Compression.ZSTD:
        yield MinimumDriver(ZSTD_DRIVER, "zstd compression", "compression")
    if image.concatenated:
        yield MinimumDriver(CONCAT_DRIVER, "concatenated fatbin entries", "concat")
    if image.kind is ImageKind.TILE:
        cuda = max(image.toolkit or NEWEST_CUDA, get_first_tile_ir_cuda(gpu or image.arch))
        cause = f"Tile IR {image.toolkit}"
        yield MinimumDriver(
            get_first_driver_reporting(cuda), cause, "tile", cuda, is_lower_bound=cuda > NEWEST_CUDA
        )
    elif image.kind is ImageKind.PTX:
        driver = get_min_driver_for_ptx(image.ptx_isa) if image.ptx_isa else None
        cause = f"PTX ISA {image.ptx_isa or 'of an unknown version'}"
        is_lower_bound = image.ptx_isa is not None and image.ptx_isa > TOOLKITS[-1].ptx_isa
        yield MinimumDriver(driver, cause, "ptx", get_image_toolkit(image), is_lower_bound)
    elif toolkit := image.toolkit or _infer_toolkit_from_ptx(siblings):
        yield get_runtime_minimum(toolkit, f"cubins from CUDA {toolkit}")
    else:
        yield MinimumDriver(None, _UNKNOWN_TOOLKIT_CAUSE)


def get_highest_minimum(minimums: Iterable[MinimumDriver]) -> MinimumDriver | None:
    known_minimums = (minimum for minimum in minimums if minimum.driver)
    return max(
        known_minimums,
        key=lambda minimum: (minimum.driver, minimum.is_lower_bound, minimum.cause),
        default=None,
    )


def get_image_toolkit(image: Image) -> Version | None:
    """Return the CUDA release that compiled `image`, or None if unknown."""
    return image.toolkit or _infer_toolkit_from_ptx([image])


def _infer_toolkit_from_ptx(images: Iterable[Image]) -> Version | None:
    isa = max((image.ptx_isa for image in images if image.ptx_isa), default=None)
    toolkit = find_toolkit_for_ptx(isa) if isa else None
    return toolkit.version if toolkit else None
