"""cuFFT's transforms on the CPU."""

import numpy as np
import pytest

from support.fixtures.nvidia_libraries import make_random_array, run_with_library

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.toolchain]

CUFFT = "libcufft.so.10"
TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
REAL, COMPLEX = make_random_array((2, 3, 7), "float64"), make_random_array((2, 3, 7), "complex128")


def run_transform(kind, plan_name, plan_arguments, signal, template, *direction):
    """Return the session, whose value is the output. It is in place if `template` is None."""

    def transform_signal(client):
        plan, source = (
            client.create_handle(plan_name, *plan_arguments),
            client.copy_to_device(signal),
        )
        target = source if template is None else client.copy_to_device(np.zeros_like(template))
        client.call_function(f"cufftExec{kind}", plan, source, target, *direction)
        return client.copy_to_host(target, signal if template is None else template)

    return run_with_library(CUFFT, transform_signal)


@pytest.mark.parametrize(
    ("kind", "signal", "expected", "direction"),
    [
        ("Z2Z", COMPLEX, np.fft.fftn(COMPLEX), [-1]),
        ("C2C", COMPLEX.astype("complex64"), np.fft.ifftn(COMPLEX).astype("complex64") * 42, [1]),
        ("D2Z", REAL, np.fft.rfftn(REAL), []),
        ("C2R", np.fft.rfftn(REAL).astype("complex64"), REAL.astype("float32") * 42, []),
    ],
)
def test_a_3d_transform_equals_numpy(kind, signal, expected, direction):
    plan = "cufftPlan3d", (2, 3, 7, TYPES[kind])
    session = run_transform(kind, *plan, signal, expected, *direction)
    assert [str(event) for event in session.events] == [f"cufftExec{kind}"]
    np.testing.assert_allclose(session.value, expected, atol=500 * np.finfo(expected.dtype).eps)


def test_an_in_place_real_transform_has_padded_rows():
    padded = np.pad(REAL, [(0, 0), (0, 0), (0, 1)]).astype("float32")
    session = run_transform("R2C", "cufftPlan1d", (7, TYPES["R2C"], 6), padded, None)
    np.testing.assert_allclose(session.value.view("complex64"), np.fft.rfft(REAL), atol=1e-5)


def test_the_advanced_layout_embeds_and_interleaves_signals():
    signal, expected = make_random_array((2, 5, 8), "complex128"), np.zeros((3, 7, 2), "complex128")
    expected[:] = np.moveaxis(np.fft.fft2(signal[:, :3, :7]), 0, -1)
    sizes, embedding = np.array([[3, 7], [5, 8]], "int32")
    arguments = 2, sizes, embedding, 1, 40, sizes, 2, 1, TYPES["Z2Z"], 2
    session = run_transform("Z2Z", "cufftPlanMany", arguments, signal, expected, -1)
    np.testing.assert_allclose(session.value, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "plan_arguments", "status", "checks"),
    [
        ("Z2Z", (0, TYPES["Z2Z"], 1), 8, []),
        ("Z2Z", (42, 0, 1), 3, []),
        ("C2C", (42, TYPES["Z2Z"], 1), 1, []),
        ("Z2Z", (43, TYPES["Z2Z"], 1), 700, ["out-of-bounds"]),
    ],
)
def test_an_invalid_argument_gives_a_status_or_a_finding(kind, plan_arguments, status, checks):
    session = run_transform(kind, "cufftPlan1d", plan_arguments, COMPLEX, None, 1)
    assert (session.code, session.failed_checks) == (status, checks)


def test_a_plan_is_made_in_two_steps_and_callbacks_are_unsupported():
    def get_statuses(client):
        plan, size = client.create_handle("cufftCreate"), np.ones(1, "int64")
        arguments = plan, *[client.copy_to_device(REAL)] * 2
        return [
            client.get_status("cufftExecZ2D", *arguments),
            client.get_status("cufftMakePlan2d", plan, 2, 4, TYPES["Z2D"], size),
            client.get_status("cufftExecZ2D", *arguments),
            client.get_status("cufftXtSetCallback", plan),
            client.get_status("cufftDestroy", plan),
            client.get_status("cufftExecZ2D", *arguments),
        ]

    session = run_with_library(CUFFT, get_statuses)
    assert session.value == [1, 0, 0, 16, 0, 1]
    assert session.trace_verdict.reason.startswith("cufftXtSetCallback ")
