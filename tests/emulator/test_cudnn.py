"""cuDNN's convolution on the CPU, with the descriptors of the installed cuDNN 7.6."""

import ctypes
import sys

import numpy as np
import pytest

import cudagate
from support.fixtures.nvidia_libraries import get_nvidia_prefix, make_random_array, run_with_library
from support.fixtures.toolchain import run_gcc

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.toolchain]

CUDNN = "libcudnn.so.7"
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}
BAD_PARAM, NOT_SUPPORTED = 3, 9
ONE, ZERO = np.float32(1), np.float32(0)


def to_integers(values):
    return np.array(values, "int32")


def create_tensor(client, array, *, is_filter=False, is_nhwc=False):
    """Return the descriptor and the device address of `array`, whose axes are in NCHW order."""
    data_type, shape = DATA_TYPES[array.dtype.name], (array.ndim, to_integers(array.shape))
    if is_filter:
        descriptor = client.create_handle("cudnnCreateFilterDescriptor")
        client.call_function("cudnnSetFilterNdDescriptor", descriptor, data_type, is_nhwc, *shape)
    else:
        descriptor = client.create_handle("cudnnCreateTensorDescriptor")
        client.call_function("cudnnSetTensorNdDescriptorEx", descriptor, is_nhwc, data_type, *shape)
    return descriptor, client.copy_to_device(np.moveaxis(array, 1, -1) if is_nhwc else array)


def create_convolution(client, padding, stride, dilation, *, mode=1, groups=1, compute_type=0):
    descriptor = client.create_handle("cudnnCreateConvolutionDescriptor")
    settings = len(padding), *map(to_integers, (padding, stride, dilation)), mode, compute_type
    client.call_function("cudnnSetConvolutionNdDescriptor", descriptor, *settings)
    client.call_function("cudnnSetConvolutionGroupCount", descriptor, groups)
    return descriptor


def compute_reference(x, w, padding, stride, dilation, *, mode=1, groups=1):
    axes = tuple(range(2, x.ndim))
    w = w if mode else np.flip(w, axes)
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), *((size, size) for size in padding)])
    extents = (np.array(w.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, extents, axes)
    windows = windows[..., *(slice(None, None, step) for step in (*stride, *dilation))]
    summed_axes = (1, *range(x.ndim, windows.ndim)), (1, *axes)
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    outputs = [np.tensordot(*pair, summed_axes) for pair in pairs]
    return np.moveaxis(np.concatenate(outputs, -1), -1, 1)


def compute_gradient(forward, array, output_gradient):
    """Return the gradient of the linear function `forward`, from its value at each unit array."""
    units = np.eye(array.size).reshape(-1, *array.shape)
    return np.reshape([np.vdot(forward(unit), output_gradient) for unit in units], array.shape)


@pytest.mark.parametrize(
    ("dtype", "x_shape", "w_shape", "geometry", "options", "is_nhwc"),
    [
        ("float32", (2, 3, 5, 6), (4, 3, 3, 2), ((0, 0), (1, 1), (1, 1)), {}, False),
        ("float64", (2, 4, 6, 7), (6, 2, 2, 3), ((3, 1), (2, 3), (2, 1)), {"groups": 2}, True),
        ("float16", (1, 2, 5, 5), (3, 2, 3, 3), ((1, 1), (2, 1), (1, 2)), {"mode": 0}, False),
        ("float32", (1, 2, 4, 3, 5), (2, 2, 2, 3, 2), ((1, 2, 0), (2, 1, 3), (2, 1, 1)), {}, False),
    ],
)
def test_each_direction_equals_numpy(dtype, x_shape, w_shape, geometry, options, is_nhwc):
    def compute_forward(x, w):
        return compute_reference(x, w, *geometry, **options)

    x, w = make_random_array(x_shape, dtype), make_random_array(w_shape, dtype)
    y = make_random_array(compute_forward(x, w).shape, dtype)
    alpha, beta = np.array([2, 0.5], "float64" if dtype == "float64" else "float32")
    cases = {
        "Forward": ("xwy", 2 * compute_forward(x, w) + y / 2),
        "BackwardData": (
            "wyx",
            2 * compute_gradient(lambda x: compute_forward(x, w), x, y) + x / 2,
        ),
        "BackwardFilter": (
            "xyw",
            2 * compute_gradient(lambda w: compute_forward(x, w), w, y) + w / 2,
        ),
    }

    def run_directions(client):
        handle, arrays, results = client.create_handle("cudnnCreate"), {"x": x, "w": w, "y": y}, {}
        descriptor = create_convolution(
            client, *geometry, **options, compute_type=dtype == "float64"
        )
        for name, (order, _) in cases.items():
            first, second, output = (
                create_tensor(client, arrays[key], is_filter=key == "w", is_nhwc=is_nhwc)
                for key in order
            )
            arguments = handle, alpha, *first, *second, descriptor, 1, None, 0, beta, *output
            client.call_function(f"cudnnConvolution{name}", *arguments)
            template = np.moveaxis(arrays[order[2]], 1, -1 if is_nhwc else 1)
            results[name] = np.moveaxis(
                client.copy_to_host(output[1], template), -1 if is_nhwc else 1, 1
            )
        return results

    session = run_with_library(CUDNN, run_directions)
    assert [str(event) for event in session.events] == [f"cudnnConvolution{name}" for name in cases]
    for name, (_, expected) in cases.items():
        tolerance = 100 * np.finfo(dtype).eps if dtype == "float64" else np.finfo(dtype).eps
        np.testing.assert_allclose(session.value[name], expected, tolerance, tolerance)


class ForwardCase:
    """A 3 x 3 convolution of 2 channels to 3, whose attributes a test can replace."""

    GEOMETRY = (0, 0), (2, 2), (1, 1)
    X, W, Y = (make_random_array(shape) for shape in ((2, 2, 5, 5), (3, 2, 3, 3), (2, 3, 2, 2)))

    def __init__(self, client):
        self.client, self.handle = client, client.create_handle("cudnnCreate")
        self.x, self.y = create_tensor(client, self.X), create_tensor(client, self.Y)
        self.w = create_tensor(client, self.W, is_filter=True)
        self.descriptor = create_convolution(client, *self.GEOMETRY)
        self.algorithm, self.beta = 0, ZERO

    def run_forward(self):
        inputs = *self.x, *self.w, self.descriptor, self.algorithm, None, 0
        return self.client.get_status(
            "cudnnConvolutionForward", self.handle, ONE, *inputs, self.beta, *self.y
        )


def test_the_bias_and_tensor_calls_equal_numpy():
    bias, y = make_random_array((1, 3, 1, 1)), ForwardCase.Y

    def run_calls(client):
        case, bias_tensor = ForwardCase(client), create_tensor(client, bias)
        nhwc_tensor = create_tensor(client, y, is_nhwc=True)
        activation = client.create_handle("cudnnCreateActivationDescriptor")
        client.call_function("cudnnSetActivationDescriptor", activation, 1, 0, ctypes.c_double(0))
        inputs = ONE, *case.x, *case.w, case.descriptor, 1, None, 0
        fused_arguments = *inputs, ONE, *nhwc_tensor, *bias_tensor, activation, *case.y
        results = []
        for name, arguments, address, template in (
            ("AddTensor", (ONE, *bias_tensor, ONE, *case.y), case.y[1], y),
            ("ConvolutionBiasActivationForward", fused_arguments, case.y[1], y),
            ("TransformTensor", (ONE, *nhwc_tensor, ZERO, *case.y), case.y[1], y),
            ("ConvolutionBackwardBias", (ONE, *case.y, ZERO, *bias_tensor), bias_tensor[1], bias),
            ("ScaleTensor", (*case.y, np.float32(3)), case.y[1], y),
            ("SetTensor", (*case.y, np.float32(7)), case.y[1], y),
        ):
            client.call_function(f"cudnn{name}", case.handle, *arguments)
            results.append(client.copy_to_host(address, template))
        return results

    forward = compute_reference(ForwardCase.X, ForwardCase.W, *ForwardCase.GEOMETRY)
    fused, bias_gradient = np.maximum(forward + y + bias, 0), y.sum((0, 2, 3), keepdims=True)
    expected_results = y + bias, fused, y, bias_gradient, 3 * y, np.full_like(y, 7)
    results = run_with_library(CUDNN, run_calls).value
    for result, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_algorithms_that_need_a_unit_stride_are_listed_last_as_unsupported():
    def list_algorithms(client):
        case = ForwardCase(client)
        arguments = case.handle, case.x[0], case.w[0], case.descriptor, case.y[0]
        count, results = to_integers([0]), np.zeros((9, 12), "int32")
        client.call_function(
            "cudnnGetConvolutionForwardAlgorithm_v7", *arguments, 9, count, results
        )
        size = np.ones(1, "int64")
        statuses = [
            client.get_status("cudnnGetConvolutionForwardWorkspaceSize", *arguments, index, size)
            for index in (1, 6)
        ]
        return results[: count[0], :2].tolist(), statuses, size[0]

    algorithms = [[1, 0], [2, 0], [0, 0], *([index, NOT_SUPPORTED] for index in range(3, 8))]
    assert run_with_library(CUDNN, list_algorithms).value == (algorithms, [0, NOT_SUPPORTED], 0)


@pytest.mark.parametrize(
    ("edit", "status", "checks"),
    [
        (lambda case: {"y": create_tensor(case.client, case.X)}, BAD_PARAM, []),
        (lambda case: {"y": create_tensor(case.client, case.Y[:, :, :1])}, BAD_PARAM, []),
        (lambda case: {"x": create_tensor(case.client, case.X.astype("float64"))}, BAD_PARAM, []),
        (lambda case: {"x": (case.x[0], None)}, BAD_PARAM, []),
        (lambda case: {"algorithm": 3}, NOT_SUPPORTED, []),
        (lambda case: {"y": (case.y[0], case.y[1] + 4)}, 0, ["out-of-bounds"]),
        (lambda case: {"x": (case.x[0], case.X)}, 0, ["out-of-bounds"]),
        (lambda case: {"y": (case.y[0], case.x[1] + 2)}, 0, ["misaligned"]),
        (lambda case: case.client.call_function("cuMemFree_v2", case.w[1]), 0, ["use-after-free"]),
        (
            lambda case: case.client.call_function("cudnnDestroy", case.handle),
            BAD_PARAM,
            ["invalid-handle"],
        ),
        (lambda case: {"y": (case.y[0], case.client.allocate_memory(96))}, 0, []),
        (
            lambda case: {"y": (case.y[0], case.client.allocate_memory(96)), "beta": ONE},
            0,
            ["uninitialized-read"],
        ),
    ],
)
def test_an_invalid_argument_gives_a_status_or_a_finding(edit, status, checks):
    def run_edited_case(client):
        case = ForwardCase(client)
        vars(case).update(edit(case) or {})
        return case.run_forward(), client.get_status("cuCtxSynchronize")

    session = run_with_library(CUDNN, run_edited_case)
    errors = {"out-of-bounds": 700, "use-after-free": 700, "misaligned": 716}
    assert session.failed_checks == checks
    assert session.value == (status, errors.get("".join(checks), 0))


def test_a_call_that_the_emulator_lacks_is_named():
    def call_softmax(client):
        return client.get_status("cudnnSoftmaxForward", client.create_handle("cudnnCreate"))

    session = run_with_library(CUDNN, call_softmax)
    assert (session.value, session.trace_verdict.outcome) == (NOT_SUPPORTED, "not_run")
    assert session.trace_verdict.reason.startswith("cudnnSoftmaxForward ")


@pytest.mark.parametrize(
    ("version", "cuda", "options", "status", "reason"),
    [
        (7605, 9020, {"gpu": "sm_75"}, 8, "cuDNN 7.6.5 for CUDA 9.2 supports sm_30 to sm_72"),
        (8907, 12020, {"gpu": "sm_37", "driver": "470"}, 1, "driver 470 is too old"),
        (8907, 11080, {"gpu": "sm_37"}, 6, "supports sm_50 to sm_90"),
        (91100, 12090, {"gpu": "sm_70"}, 3007, "supports sm_75 to sm_121"),
        (90100, 11080, {"gpu": "sm_100"}, 5000, "supports sm_50 to sm_90"),
        (90100, 12040, {"gpu": "sm_100"}, 2000, ""),  # it runs, and rejects the null descriptor
        (6021, 8000, {"gpu": "sm_61"}, 9, "cuDNN 6.0.21 for CUDA 8.0, which the emulator lacks"),
    ],
)
def test_the_installed_version_decides_the_gpus(tmp_path, version, cuda, options, status, reason):
    (tmp_path / "cudnn.c").write_text(
        f"long cudnnGetVersion(void) {{ return {version}; }}\n"
        f"long cudnnGetCudartVersion(void) {{ return {cuda}; }}\n"
    )
    run_gcc("-shared", "-fPIC", "cudnn.c", "-o", "libcudnn.so", cwd=tmp_path)

    def run_forward(client):
        handle = client.create_handle("cudnnCreate")
        client.call_function("cudnnConvolutionForward", handle, *[None] * 12)

    session = run_with_library(tmp_path / "libcudnn.so", run_forward, **options)
    assert session.code == status
    assert reason in session.trace_verdict.reason
    assert bool(session.events) == bool(reason)


def test_a_program_that_has_not_loaded_cudnn_fails():
    session = run_with_library(None, lambda client: client.create_handle("cudnnCreate"))
    assert (session.code, session.trace_verdict.outcome) == (1, "failed")
    assert "has not loaded libcudnn" in session.trace_verdict.reason


def test_emulate_serves_calls_from_dlsym_and_names_them():
    code = f"""
from ctypes import *
cuda, cudnn = CDLL("libcuda.so.1"), CDLL({str(get_nvidia_prefix() / "lib" / CUDNN)!r})
handle, tensor, y = c_void_p(), c_void_p(), c_void_p()
exit(
    cudnn.cudnnCreate(byref(handle))
    or cudnn.cudnnCreateTensorDescriptor(byref(tensor))
    or cudnn.cudnnSetTensor4dDescriptor(tensor, 0, 0, 1, 1, 1, 1)
    or cuda.cuMemAlloc_v2(byref(y), c_size_t(4))
    or cudnn.cudnnSetTensor(handle, tensor, y, byref(c_float(1)))
)"""
    result = cudagate.emulate([sys.executable, "-c", code], arch="sm_75")
    assert result.exit_code == 0
    assert result.runs[0].notes == (
        "the CPU computed these calls in place of NVIDIA's kernels: cudnnSetTensor",
    )
