"""Making and comparing arrays in tests."""

import numpy as np

import minidl as md


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def leaf(values, device="cpu", dtype=None):
    return md.Tensor(values, requires_grad=True, device=device, dtype=dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """The same shape, NaN in the same places, and errors small beside the largest value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
