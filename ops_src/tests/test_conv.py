import numpy as np
from gate_ops import conv


def compute_reference(x, w, pad, stride):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)], "constant")
    rows, columns = [padded.shape[i] - w.shape[i] + 1 for i in (2, 3)]
    y = 0
    for i, j in np.ndindex(*w.shape[2:]):
        window = padded[:, :, i : i + rows : stride, j : j + columns : stride]
        y = y + np.einsum("nchw,kc->nkhw", window, w[:, :, i, j])
    return y


def test_forward(random, assert_close):
    x, w = random(2, 3, 8, 9), random(4, 3, 3, 3)
    assert_close(conv(x, w), compute_reference(x, w, 0, 1), atol=1e-4)


def test_forward_padded_and_strided(random, assert_close):
    x, w = random(2, 8, 33, 31), random(16, 8, 3, 5)
    assert_close(conv(x, w, pad=2, stride=2), compute_reference(x, w, 2, 2), atol=1e-3)
