"""The op functions. Each validates its arguments, then passes contiguous arrays to the GPU."""

import numpy as np

from gate_ops import _native
from gate_ops._device import call_native, launch


def _as_tensor(op, name, value, ranks=None):
    array = np.asarray(value, order="C")
    if array.dtype != np.float32:
        raise TypeError("%s: %s must be float32, not %s" % (op, name, array.dtype))
    if ranks and array.ndim not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError("%s: %s must have %s axes, not %d" % (op, name, expected, array.ndim))
    return array


def _as_shaped_tensor(op, name, value, shape):
    array = _as_tensor(op, name, value)
    if array.shape != shape:
        raise ValueError("%s: %s must have shape %s, not %s" % (op, name, shape, array.shape))
    return array


def _get_narrowed_shape(op, a_shape, b_shape):
    if len(a_shape) not in (3, 4) or len(b_shape) not in (3, 4):
        raise ValueError("%s: a and b must be NCHW or NHW, not %s, %s" % (op, a_shape, b_shape))
    if a_shape[0] != b_shape[0]:
        raise ValueError("%s: a %s and b %s differ in batch size" % (op, a_shape, b_shape))
    if b_shape[-2] > a_shape[-2] or b_shape[-1] > a_shape[-1]:
        raise ValueError("%s: b %s is higher or wider than a %s" % (op, b_shape, a_shape))
    return a_shape[:-2] + b_shape[-2:]


def spatial_narrow_as(a, b):
    """Crop `a` (NCHW or NHW) to the height and width of `b`, keeping the top left corner."""
    op = "SpatialNarrowAs"
    a = _as_tensor(op, "a", a)
    out = np.empty(_get_narrowed_shape(op, a.shape, np.shape(b)), np.float32)
    sizes = (out.size,) + a.shape[-2:] + out.shape[-2:]
    launch(op, "spatial_narrow_as", "spatial_narrow_as", (a,), (out,), sizes)
    return out


def spatial_narrow_as_gradient(a, b, d_out):
    """Return the gradient for `a`, given the gradient of the cropped output."""
    op = "SpatialNarrowAsGradient"
    d_out = _as_shaped_tensor(op, "d_out", d_out, _get_narrowed_shape(op, np.shape(a), np.shape(b)))
    d_a = np.empty(np.shape(a), np.float32)
    sizes = (d_a.size,) + d_a.shape[-2:] + d_out.shape[-2:]
    launch(op, "spatial_narrow_as", "spatial_narrow_as_gradient", (d_out,), (d_a,), sizes)
    return d_a


def affine_channel(x, scale, bias):
    """Return x * scale + bias, for NCHW `x` and per-channel `scale` and `bias`."""
    op = "AffineChannel"
    x = _as_tensor(op, "x", x, ranks=(4,))
    _, channels, height, width = x.shape
    inputs = (
        x,
        _as_shaped_tensor(op, "scale", scale, (channels,)),
        _as_shaped_tensor(op, "bias", bias, (channels,)),
    )
    y = np.empty_like(x)
    launch(op, "affine_channel", "affine_channel", inputs, (y,), (x.size, channels, height * width))
    return y


def affine_channel_gradient(x, scale, d_y):
    """Return the gradients for x, scale and bias."""
    op = "AffineChannelGradient"
    x = _as_tensor(op, "x", x, ranks=(4,))
    batch, channels, height, width = x.shape
    inputs = (
        x,
        _as_shaped_tensor(op, "scale", scale, (channels,)),
        _as_shaped_tensor(op, "d_y", d_y, x.shape),
    )
    outputs = np.empty_like(x), np.empty(channels, np.float32), np.empty(channels, np.float32)
    sizes = batch, channels, height * width
    launch(op, "affine_channel", "affine_channel_gradient", inputs, outputs, sizes, channels)
    return outputs


def sum_tensors(tensors):
    """Return the sum of one or more arrays of one shape, added in order."""
    op = "Sum"
    tensors = list(tensors)
    if not tensors:
        raise ValueError("Sum: requires at least one tensor")
    shape = np.shape(tensors[0])
    parts = [
        _as_shaped_tensor(op, "tensor %d" % i, tensor, shape) for i, tensor in enumerate(tensors)
    ]
    stacked = np.concatenate([part.ravel() for part in parts])
    total = np.empty(shape, np.float32)
    launch(op, "sum", "sum_tensors", (stacked,), (total,), (total.size, len(tensors)))
    return total


def conv(x, w, pad=0, stride=1):
    """Cross-correlate `x` (NCHW) with the filters `w` (KCHW), through cuDNN."""
    op = "Conv"
    x, w = _as_tensor(op, "x", x, ranks=(4,)), _as_tensor(op, "w", w, ranks=(4,))
    if pad < 0 or stride < 1:
        raise ValueError("Conv: pad must be 0 or more, and stride 1 or more")
    if x.shape[1] != w.shape[1]:
        raise ValueError("Conv: x %s and w %s differ in channels" % (x.shape, w.shape))
    height, width = [(x.shape[i] + 2 * pad - w.shape[i]) // stride + 1 for i in (2, 3)]
    if height < 1 or width < 1:
        raise ValueError("Conv: w %s is larger than the padded x %s" % (w.shape, x.shape))
    y = np.empty((x.shape[0], w.shape[0], height, width), np.float32)
    # Conv uses cuDNN's kernels, so errors report the archs of an arbitrary fatbin of this build.
    call_native(op, "sum", _native.conv, (x, w), (y,), x.shape, w.shape, y.shape, pad, stride)
    return y
