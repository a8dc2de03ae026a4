"""CUDA ops that take and return float32 NumPy arrays and never run on the CPU."""

from gate_ops import _cudnn, _native
from gate_ops._device import GpuError, gpu_arch
from gate_ops._ops import (
    affine_channel,
    affine_channel_gradient,
    conv,
    spatial_narrow_as,
    spatial_narrow_as_gradient,
    sum_tensors,
)

__all__ = [
    "GpuError",
    "affine_channel",
    "affine_channel_gradient",
    "conv",
    "gpu_arch",
    "spatial_narrow_as",
    "spatial_narrow_as_gradient",
    "sum_tensors",
]

_cudnn.require_compatible(*_native.cudnn_versions())
