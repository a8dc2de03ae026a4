"""The brand that NVML reports for a GPU, spelled as in an image's NVIDIA_REQUIRE_CUDA.

Source: nvmlBrandType_t in nvml.h. NVIDIA publishes no table from models to brands, so a product
line maps to each brand that it may report.
"""

import re

from cudagate.cuda.gpus import Gpu
from cudagate.cuda.version import Version

_FIRST_NVIDIA_BRAND_BRANCH = 460  # earlier drivers report every data center GPU as Tesla
_DATA_CENTER_BRANDS = ("tesla", "nvidia")
_BRANDS_BY_NAME = {
    r"titan": ("titan", "titanrtx", "geforce"),
    r"quadro|rtx ?(a|pro)|ada\b|\bt[0-9]{3,4}\b": ("quadro", "quadrortx", "nvidiartx"),
    r"geforce|\b(gtx|rtx|gt) ?[0-9]": ("geforce", "geforcertx"),
    r"tesla|\b(g?[abh]|l|t|v|p|k|m)[0-9]{1,3}[gs]?\b": _DATA_CENTER_BRANDS,
}
_ALL_BRANDS = ("unknown", *{brand: None for brands in _BRANDS_BY_NAME.values() for brand in brands})


def get_possible_brands(gpu: Gpu, driver: Version) -> tuple[str, ...]:
    """Return the brands that `gpu` may report: all, if only its arch is known."""
    if gpu.arch.is_tegra or "gb10" in gpu.name.lower():
        return _ALL_BRANDS
    matches = (
        brands
        for pattern, brands in _BRANDS_BY_NAME.items()
        if re.search(pattern, gpu.name.lower())
    )
    brands = next(matches, _ALL_BRANDS)
    if brands == _DATA_CENTER_BRANDS and driver.major < _FIRST_NVIDIA_BRAND_BRANCH:
        return ("tesla",)
    return brands
