"""Sums that run inside an expression's own pass, beside the reference back end in float64."""

import numpy as np
import pytest

import minidl as md
from minidl.accel import fused_ops
from minidl.runtime.devices import use_backend

SHAPE = 9, 70, 61

# Each with the shape of b.
CASES = {
    "sum of products": (lambda a, b: (a * b).sum(), SHAPE),
    "mean with a row": (lambda a, b: (a * b).mean((0, 1), keepdims=True), (61,)),
    "mean of a sum": (lambda a, b: (a + b).mean((1, 0)), SHAPE),
    "sum along the rows": (lambda a, b: (a * b).sum(-1), SHAPE),
    "sum with a gate": (lambda a, b: (a * b).sum(), (9, 1, 61)),
    "product with a row": (lambda a, b: a * b, (1, 61)),
    "difference from a mean": (lambda a, b: a - b.mean((0, 1)), SHAPE),
    "row used twice": (lambda a, b: a * b + b, (61,)),
    "gradient that is broadcast": (lambda a, b: (a * b).mean(1), (61,)),
}


def results(function, b_shape, dtype, device="cpu"):
    rng = np.random.default_rng(0)
    a, b = (
        md.Tensor(rng.random(shape), requires_grad=True, dtype=dtype, device=device)
        for shape in (SHAPE, b_shape)
    )
    y = function(a, b)
    y.backward(rng.random(y.shape))
    return y.numpy(), a.grad.numpy(), b.grad.numpy()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    with use_backend("reference"):
        expected = results(*CASES[name], "float64")
    for ours, theirs in zip(results(*CASES[name], "float32", device), expected):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6 * abs(theirs).max())


@pytest.mark.accel
def test_terms_are_stored_only_if_somebody_holds_them():
    a = md.Tensor(np.full(SHAPE, 3.0), requires_grad=True)
    total = (a * a).sum()
    assert total.item() == 9 * a.size
    assert type(total.node.op.fused) is fused_ops.ElementwiseThenSum

    terms = a * a
    total = terms.sum()
    terms.retain_grad()
    total.backward()
    assert (terms.grad.numpy() == 1).all() and (a.grad.numpy() == 6).all()


def test_a_sum_is_of_the_values_at_the_call():
    a = md.Tensor(np.ones(SHAPE))
    total = (a * 2).sum()
    a.assign(np.zeros(SHAPE))
    assert total.item() == 2 * a.size
