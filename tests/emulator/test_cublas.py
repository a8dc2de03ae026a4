"""cuBLAS's products and level 1 on the CPU."""

import numpy as np
import pytest

from cudagate.emulator.environment import Emulator
from support.fixtures.emulator_driver import get_emulator
from support.fixtures.nvidia_libraries import make_random_array, run_with_library

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.toolchain]

CUBLAS = "libcublas.so.10"
DTYPES = {"S": "float32", "D": "float64", "C": "complex64", "Z": "complex128", "H": "float16"}
OPERATIONS = (lambda matrix: matrix, lambda matrix: matrix.mT, lambda matrix: matrix.mT.conj())
INVALID_VALUE, NOT_SUPPORTED = 7, 15
ONE, ZERO = np.float32(1), np.float32(0)


def run_call(name, *arguments, **options):
    """Call `name` with a handle. Each array is in device memory; the result has their values."""

    def call_with_arrays(client):
        handle = client.create_handle("cublasCreate_v2")
        arrays = {
            index: item for index, item in enumerate(arguments) if isinstance(item, np.ndarray)
        }
        addresses = {
            index: client.copy_to_device(array) for index, array in arrays.items() if array.ndim
        }
        client.call_function(name, handle, *(addresses.get(*pair) for pair in enumerate(arguments)))
        return [
            client.copy_to_host(addresses[index], array) if array.ndim else array
            for index, array in arrays.items()
        ]

    return run_with_library(CUBLAS, call_with_arrays, **options)


def get_outputs(name, *arguments):
    session = run_call(name, *arguments)
    assert (session.code, [str(event) for event in session.events]) == (0, [name])
    return session.value


def assert_close(actual, expected):
    tolerance = 8 * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def widen(array):
    return array.astype(np.result_type(array, "float64"))


@pytest.mark.parametrize(
    ("prefix", "suffix", "a_operation", "b_operation"),
    [("S", "", 0, 0), ("D", "_64", 1, 0), ("C", "", 0, 2), ("Z", "", 2, 1), ("H", "", 1, 1)],
)
def test_strided_batched_gemm_equals_numpy(prefix, suffix, a_operation, b_operation):
    # Each matrix is the leading block of a column-major 6 x 7 one.
    a, b, c = make_random_array((3, 2, 7, 6), DTYPES[prefix])
    alpha, beta = make_random_array(2, DTYPES[prefix])
    (m, n, k), expected = (3, 4, 5), widen(c)
    left, right = OPERATIONS[a_operation](widen(a).mT), OPERATIONS[b_operation](widen(b).mT)
    block = expected.mT[:, :m, :n]
    block[:] = alpha * left[:, :m, :k] @ right[:, :k, :n] + beta * block
    arguments = a_operation, b_operation, m, n, k, alpha, a, 6, 42, b, 6, 42, beta, c, 6, 42, 2
    assert_close(get_outputs(f"cublas{prefix}gemmStridedBatched{suffix}", *arguments)[2], expected)


@pytest.mark.parametrize(
    ("input_dtype", "input_type", "output_dtype", "output_type", "compute_type"),
    [
        ("float16", 2, "float32", 0, 68),
        ("float16", 2, "float32", 0, 0),
        ("int8", 3, "int32", 10, 72),
    ],
)
def test_gemm_ex_mixes_precisions(input_dtype, input_type, output_dtype, output_type, compute_type):
    a, b = (make_random_array((2, 4, 4)) * 60).round().astype(input_dtype)
    c, (alpha, beta) = np.ones((4, 4), output_dtype), np.array([30, 2], output_dtype)
    inputs = a, input_type, 4, b, input_type, 4
    arguments = 0, 0, 4, 4, 4, alpha, *inputs, beta, c, output_type, 4, compute_type, -1
    expected = 30 * widen(b) @ widen(a) + 2
    np.testing.assert_array_equal(get_outputs("cublasGemmEx", *arguments)[2], expected)


@pytest.mark.parametrize("is_strided", [False, True])
def test_batched_gemm_ex_equals_numpy(is_strided):
    matrices = make_random_array((3, 2, 4, 4))

    def run_gemm(client):
        addresses = [*map(client.copy_to_device, matrices)]
        a, b, c = (
            (address, 0, 4, 16)
            if is_strided
            else (client.copy_to_device(np.array([address, address + 64])), 0, 4)
            for address in addresses
        )
        name = "cublasGemmStridedBatchedEx" if is_strided else "cublasGemmBatchedEx"
        handle = client.create_handle("cublasCreate_v2")
        client.call_function(name, handle, 0, 0, 4, 4, 4, ONE, *a, *b, ONE, *c, 2, 68, -1)
        return client.copy_to_host(addresses[2], matrices[2])

    a, b, c = widen(matrices)
    assert_close(run_with_library(CUBLAS, run_gemm).value, b @ a + c)


def test_batched_gemv_reads_pointers_and_scalars_from_the_device():
    a, x = make_random_array((2, 3, 4)), make_random_array((2, 8))

    def run_gemv(client):
        handle, y = client.create_handle("cublasCreate_v2"), client.allocate_memory(24)
        client.call_function("cublasSetPointerMode_v2", handle, 1)
        a_array, x_array, y_array = (
            client.copy_to_device(np.array(addresses))
            for addresses in (
                [*map(client.copy_to_device, a)],
                [*map(client.copy_to_device, x)],
                [y, y + 12],
            )
        )
        alpha, beta = map(client.copy_to_device, (ONE, ZERO))
        arguments = 1, 4, 3, alpha, a_array, 4, x_array, -2, beta, y_array, 1, 2
        client.call_function("cublasSgemvBatched", handle, *arguments)
        result = np.zeros((2, 5), "float32")
        client.call_function("cublasGetMatrix", 3, 2, 4, y, 3, result, 5)
        return result

    session = run_with_library(CUBLAS, run_gemv)
    assert session.event_kinds == ["library"]
    assert_close(session.value, np.pad(np.matvec(widen(a), x[:, 6::-2]), [(0, 0), (0, 2)]))


X, Y = make_random_array((2, 6), "complex64")
U, V = make_random_array((2, 6), "float64")
MAGNITUDES = abs(X.real) + abs(X.imag)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Cdotc_v2", (3, X, 2, Y, -1, np.array(0j, "complex64")), [np.vdot(X[::2], Y[2::-1])]),
        ("Ddot_v2_64", (6, U, 1, V, 1, np.array(0.0)), [U @ V]),
        ("Scnrm2_v2", (6, X, 1, np.array(ZERO)), [np.linalg.norm(X)]),
        ("Dnrm2_v2", (2, np.array([3e200, 4e200]), 1, np.array(0.0)), [5e200]),
        ("Scasum_v2", (6, X, 1, np.array(ZERO)), [MAGNITUDES.sum()]),
        ("Caxpy_v2", (6, np.complex64(2j), X, 1, Y, 1), [2j * X + Y]),
        ("Csscal_v2", (3, np.float32(2), X, 2), [X * np.tile([2, 1], 3)]),
        ("ScalEx", (6, np.float32(2), 0, U.astype("float16"), 2, 1, 0), [2 * U]),
        ("Dcopy_v2", (6, U, 1, V, -1), [U[::-1]]),
        ("Cswap_v2", (6, X, 1, Y, 1), [Y, X]),
        (
            "Crot_v2",
            (6, X, 1, Y, 1, np.float32(2), np.complex64(3j)),
            [2 * X + 3j * Y, 2 * Y + 3j * X],
        ),
        (
            "Drotm_v2",
            (6, U, 1, V, 1, np.void(np.array([0.0, 9, 2, 3, 9]).tobytes())),
            [U + 3 * V, 2 * U + V],
        ),
        (
            "Drotm_v2",
            (6, U, 1, V, 1, np.void(np.array([1.0, 2, 9, 9, 3]).tobytes())),
            [2 * U + V, 3 * V - U],
        ),
        ("Drotg_v2", tuple(map(np.array, (4.0, 3.0, 0.0, 0.0))), [5, 0.6, 0.8, 0.6]),
    ],
)
def test_level_1_equals_numpy(name, arguments, expected):
    outputs = get_outputs(f"cublas{name}", *arguments)[-len(expected) :]
    for output, expected_output in zip(outputs, expected, strict=True):
        assert_close(output, expected_output)


def test_a_modified_rotation_eliminates_the_second_component():
    def rotate_vector(client):
        handle, parameters = client.create_handle("cublasCreate_v2"), np.zeros(5)
        d1, d2, x1, y1 = np.array([[2.0], [3], [4], [1]])
        x, y = client.copy_to_device(x1), client.copy_to_device(y1)
        client.call_function("cublasDrotmg_v2", handle, d1, d2, x1, y1, parameters)
        client.call_function("cublasDrotm_v2", handle, 1, x, 1, y, 1, parameters)
        return np.concat([d1 * client.copy_to_host(x, x1) ** 2, client.copy_to_host(y, y1)])

    assert_close(run_with_library(CUBLAS, rotate_vector).value, [2 * 4**2 + 3, 0])


def test_an_index_starts_at_1_and_fills_its_result():
    assert get_outputs("cublasIcamax_v2_64", 6, X, 1, np.array(-1))[1] == MAGNITUDES.argmax() + 1
    assert get_outputs("cublasIdamin_v2", 6, U, 1, np.array(-1, "int32"))[1] == abs(U).argmin() + 1


A = np.ones((2, 2), "float32")
HALF = np.float16(1)


@pytest.mark.parametrize(
    ("name", "arguments", "status", "checks"),
    [
        ("Sgemm_v2", (0, 0, 2, 2, 2, ONE, A, 1, A, 2, ONE, A, 2), INVALID_VALUE, []),
        ("Sgemm_v2", (3, 0, 2, 2, 2, ONE, A, 2, A, 2, ONE, A, 2), INVALID_VALUE, []),
        ("Sgemv_v2", (0, 2, 2, ONE, A, 2, A, 0, ONE, A, 1), INVALID_VALUE, []),
        ("Sgemm_v2", (0, 0, 2, 2, 2, ZERO, None, 2, None, 2, ONE, A, 2), 0, []),
        ("Sgemm_v2", (0, 0, 2, 2, 2, ONE, A, 3, A, 2, ONE, A, 2), 700, ["out-of-bounds"]),
        ("Sscal_v2", (4, A, A, 1), 13, ["out-of-bounds"]),  # alpha is in device memory
        ("Sasum_v2", (5, A, 1, ZERO), 13, ["out-of-bounds"]),
        ("SgemmEx", (0, 0, 1, 1, 1, ONE, A, 1, 1, A, 1, 1, ONE, A, 0, 1), NOT_SUPPORTED, []),
        ("Hgemm", (0, 0, 1, 1, 1, HALF, A, 1, A, 1, HALF, A, 1), 8, []),
    ],
)
def test_an_invalid_argument_gives_a_status_or_a_finding(name, arguments, status, checks):
    session = run_call(f"cublas{name}", *arguments, gpu="sm_52")
    assert (session.code, session.failed_checks) == (status, checks)


@pytest.mark.parametrize(("waits", "checks"), [(False, ["stream-race"]), (True, [])])
def test_calls_in_unordered_streams_race(waits, checks):
    def scale_in_two_streams(client):
        handle, x = client.create_handle("cublasCreate_v2"), client.copy_to_device(A)
        client.call_function("cuCtxSynchronize")
        for _ in range(2):
            stream = client.create_handle("cuStreamCreate", 0)
            client.call_function("cublasSetStream_v2", handle, stream)
            client.call_function("cublasSscal_v2", handle, 4, ONE, x, 1)
            if waits:  # a result in host memory waits for the stream
                client.call_function("cublasSasum_v2", handle, 4, x, 1, ZERO)

    assert run_with_library(CUBLAS, scale_in_two_streams).failed_checks == checks


@pytest.mark.parametrize("name", ["cublasStrsm_v2", "cublasLtMatmul"])
def test_a_call_that_the_emulator_lacks_is_named(name):
    session = run_call(name)
    assert (session.code, session.trace_verdict.outcome) == (NOT_SUPPORTED, "not_run")
    assert session.trace_verdict.reason.startswith(f"{name} ")


def test_a_product_is_unsupported_on_a_runner_without_openblas(tmp_path):
    emulator = Emulator(get_emulator().library_directory, tmp_path)
    session = run_call("cublasSgemv_v2", 0, 2, 2, ONE, A, 2, A, 1, ONE, A, 1, emulator=emulator)
    assert (session.code, session.trace_verdict.outcome) == (NOT_SUPPORTED, "not_run")
    assert "needs the CPU library openblas" in session.trace_verdict.reason
