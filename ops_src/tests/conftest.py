import numpy as np
import pytest


@pytest.fixture
def random():
    """Return a function that generates seeded, nonzero float32 arrays of a given shape."""
    state = np.random.RandomState(2018)

    def make_array(*shape):
        magnitude = state.uniform(0.5, 2.0, shape)
        return np.asarray(magnitude * state.choice([-1, 1], shape), np.float32)

    return make_array


@pytest.fixture
def assert_close():
    def assert_arrays_close(actual, expected, rtol=1e-5, atol=1e-8):
        assert actual.dtype == np.float32
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)

    return assert_arrays_close


@pytest.fixture
def numeric_gradient():
    """Return central differences of sum(forward(x) * weights), for each element of x."""

    def estimate_gradient(forward, x, weights):
        step = 0.25  # the ops are linear in each input, so a large step adds no error
        gradient = np.empty(x.shape)
        for index in np.ndindex(*x.shape):
            above, below = x.copy(), x.copy()
            above[index] += step
            below[index] -= step
            change = forward(above).astype(np.float64) - forward(below)
            gradient[index] = (change * weights).sum() / (2 * step)
        return gradient

    return estimate_gradient
