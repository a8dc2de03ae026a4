"""Calls of cuBLAS, cuDNN and cuFFT in a capturing stream."""

import numpy as np
import pytest

from support.fixtures.nvidia_libraries import make_random_array, run_with_library

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.toolchain]

CUBLAS = "libcublas.so.10"
STREAM_CAPTURE_INVALIDATED, CUBLAS_STATUS_EXECUTION_FAILED = 901, 13


def begin_capture(client):
    stream = client.create_handle("cuStreamCreate", 0)
    client.call_function("cuStreamBeginCapture_v2", stream, 2)
    return stream


def launch_captured_graph(client, stream, launch_count):
    graph = np.zeros(1, "int64")
    client.call_function("cuStreamEndCapture", stream, graph)
    executable = client.create_handle("cuGraphInstantiateWithFlags", int(graph[0]), 0)
    for _ in range(launch_count):
        client.call_function("cuGraphLaunch", executable, stream)
    client.call_function("cuCtxSynchronize")


def test_cublas_reads_a_host_scalar_at_capture_and_a_device_scalar_at_launch():
    matrix = make_random_array((3, 3))

    def capture_calls(client):
        handle, stream = client.create_handle("cublasCreate_v2"), begin_capture(client)
        zeros = np.zeros_like(matrix)
        a, c, norm = (client.create_handle("cuMemAlloc_v2", matrix.nbytes) for _ in range(3))
        scalar = np.array(2, "float32")
        client.call_function("cublasSetStream_v2", handle, stream)
        client.call_function(
            "cublasSgemm_v2", handle, 0, 0, 3, 3, 3, scalar, a, 3, a, 3, np.float32(1), c, 3
        )
        scalar[...] = 100
        client.call_function("cublasSetPointerMode_v2", handle, 1)
        client.call_function("cublasSnrm2_v2", handle, 9, a, 1, norm)
        client.call_function("cublasSscal_v2", handle, 9, norm, c, 1)
        client.call_function("cublasDestroy_v2", handle)
        upload_stream = client.create_handle("cuStreamCreate", 1)
        for address, array in (a, matrix), (c, zeros):
            client.call_function(
                "cuMemcpyHtoDAsync_v2", address, array, array.nbytes, upload_stream
            )
        launch_captured_graph(client, stream, 2)
        return client.copy_to_host(c, matrix)

    session = run_with_library(CUBLAS, capture_calls)
    norm, product = np.linalg.norm(matrix), 2 * matrix @ matrix
    assert (session.code, session.failed_checks) == (0, [])
    np.testing.assert_allclose(session.value, (product * norm + product) * norm, rtol=1e-5)


def test_a_cublas_result_on_the_host_invalidates_the_capture():
    def capture_norm(client):
        handle, values = client.create_handle("cublasCreate_v2"), np.ones(4, "float32")
        address, stream = client.copy_to_device(values), begin_capture(client)
        client.call_function("cublasSetStream_v2", handle, stream)
        status = client.get_status("cublasSnrm2_v2", handle, 4, address, 1, values)
        return status, client.get_status("cuStreamEndCapture", stream, 0)

    session = run_with_library(CUBLAS, capture_norm)
    assert session.value == (CUBLAS_STATUS_EXECUTION_FAILED, STREAM_CAPTURE_INVALIDATED)


def test_a_captured_transform_outlives_its_plan():
    signal = make_random_array(6, "complex128")

    def capture_transform(client):
        plan, address = (
            client.create_handle("cufftPlan1d", 6, 0x69, 1),
            client.copy_to_device(signal),
        )
        client.call_function("cufftSetStream", plan, stream := begin_capture(client))
        client.call_function("cufftExecZ2Z", plan, address, address, -1)
        client.call_function("cufftDestroy", plan)
        launch_captured_graph(client, stream, 2)
        return client.copy_to_host(address, signal)

    session = run_with_library("libcufft.so.10", capture_transform)
    np.testing.assert_allclose(session.value, np.fft.fft(np.fft.fft(signal)))


def test_a_captured_cudnn_call_outlives_its_descriptor():
    tensor = make_random_array(6)

    def capture_scaling(client):
        handle, address = client.create_handle("cudnnCreate"), client.copy_to_device(tensor)
        descriptor = client.create_handle("cudnnCreateTensorDescriptor")
        client.call_function("cudnnSetTensor4dDescriptor", descriptor, 0, 0, 1, 1, 2, 3)
        client.call_function("cudnnSetStream", handle, stream := begin_capture(client))
        client.call_function("cudnnScaleTensor", handle, descriptor, address, np.float32(2))
        client.call_function("cudnnDestroyTensorDescriptor", descriptor)
        launch_captured_graph(client, stream, 3)
        return client.copy_to_host(address, tensor)

    assert run_with_library("libcudnn.so.7", capture_scaling).value.tolist() == list(tensor * 8)
