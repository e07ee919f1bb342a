"""NumPy's functions give NumPy's values for tensors, and keep the graph."""

import numpy as np
import pytest

import minidl as md
from minidl.ops.numpy_functions import TABLE
from tests.arrays import assert_close, leaf, normal

A, B = abs(normal(3, 4)) + 0.5, abs(normal(3, 4, seed=1)) + 0.5
BINARY = np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum
UNARY = np.negative, np.absolute, np.square, np.sqrt, np.exp, np.log, np.log2, np.log10, np.tanh
REDUCTIONS = np.sum, np.mean, np.max, np.amax, np.min, np.amin, np.var, np.std
COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal

# For each function, calls of it as `f` on the tensor `a`.
CALLS = {
    **{f: lambda f, a: [f(a, a[0] + 0.1), f(a, B), f(B, a), f(np.float32(1), a)] for f in BINARY},
    **{f: lambda f, a: [f(a)] for f in (*UNARY, np.ravel)},
    **{f: lambda f, a: [f(a), f(a, 1), f(a, axis=(0,), keepdims=True)] for f in REDUCTIONS},
    **{f: lambda f, a: [a * f(a, 1), a * f(B, a)] for f in COMPARISONS},
    **{f: lambda f, a: [a * f(B > 1, a > 1)] for f in (np.bitwise_and, np.bitwise_or)},
    **{f: lambda f, a: [f(a, B.T), f(B, a[0]), f(a[0], a[1])] for f in (np.matmul, np.dot)},
    **{f: lambda f, a: [f([a, B]), f((a, a), axis=-1)] for f in (np.concatenate, np.stack)},
    **{f: lambda f, a: [f(a[None], 0, -1)] for f in (np.swapaxes, np.moveaxis)},
    np.ndim: lambda f, a: [a * f(a)],
    np.invert: lambda f, a: [a * f(a > 1)],
    np.var: lambda f, a: [f(a), f(a, 0, ddof=1)],
    np.where: lambda f, a: [f(a > 1, a, 0.1 * a), f(B > 1, 0, a), f(B[0] > 1, a, B)],
    np.clip: lambda f, a: [f(a, 0.8, 1.2), f(a, None, 1), f(B, a_min=a, a_max=9)],
    np.linalg.norm: lambda f, a: [f(a), f(a, "fro"), f(a, 2, 1), f(a[0], 1), f(a, axis=0)],
    np.split: lambda f, a: [*f(a, 3), *f(a, [1, 3], axis=1)],
    np.pad: lambda f, a: [f(a, 1, constant_values=2), f(a, (5, 2), "symmetric")],
    np.reshape: lambda f, a: [f(a, (2, -1)), f(a, 12)],
    np.squeeze: lambda f, a: [f(a[None, :1]), f(a[None, :1], axis=1)],
    np.expand_dims: lambda f, a: [f(a, -1), f(a, axis=(0, 2))],
    np.transpose: lambda f, a: [f(a), f(a[None], (1, 0, 2))],
    np.flip: lambda f, a: [f(a), f(a, 1)],
}


@pytest.mark.parametrize("function", TABLE, ids=lambda function: function.__name__)
def test_values_are_numpys_and_gradients_are_right(device, function):
    def calls(a):
        return CALLS[function](function, a)

    for ours, expected in zip(calls(leaf(A, device, "float64")), calls(A), strict=True):
        assert ours.requires_grad and ours.device == device
        assert_close(ours, expected, 1e-12)
    joined = lambda a: md.concatenate([y.reshape(-1) for y in calls(a)])  # noqa: E731
    assert md.gradcheck(joined, leaf(A, device), samples=4)


def test_a_forward_written_in_numpy_gives_tensors_without_gradients_too():
    with md.no_grad():
        assert isinstance(np.mean(np.exp(md.Tensor(A))), md.Tensor)


def test_the_norm_of_zeros_has_a_gradient_of_zero():
    bias = leaf(np.zeros(3))
    np.linalg.norm(bias).backward()
    assert bias.grad.tolist() == [0, 0, 0]


def test_labels_stay_whole_numbers():
    labels = md.Tensor([2**40 + 1, 3])
    assert np.concatenate([labels, labels]).tolist() == [2**40 + 1, 3] * 2
    assert np.where(labels > 3)[0].tolist() == [0]
    assert np.isnan(leaf([np.nan, 1])).tolist() == [True, False]


def test_an_array_is_left_alone_when_adding_to_it_is_refused():
    total = np.zeros(2)
    with pytest.raises(TypeError, match="drop this tensor's gradient"):
        total += leaf([1.0, 2.0])
    assert not total.any()
