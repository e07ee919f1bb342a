"""Each kernel against the reference, where the tests shared by all back ends do not reach."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from minidl import optim
from minidl_kernels import Update, Window, get_backend, tracing
from minidl_kernels.cuda.elementwise import updates
from minidl_kernels.cuda.products import convolution
from minidl_kernels.cuda.runtime import codegen, launch, structs
from tests.arrays import assert_close, normal
from tests.kernels.cuda.tour import WINDOW, assert_agrees, every_function, tour

REFERENCE = get_backend("reference")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kernel(cuda, dtype):
    tour(cuda, dtype)


def test_every_kernel_with_64_bit_indices(cuda, monkeypatch):
    monkeypatch.setattr(launch, "INT64_INDEX_FROM", 0)
    tour(cuda, "float32")


def test_an_image_of_more_than_2_to_the_31_values(emulated, monkeypatch):
    """Only its corners are read, so the other pages never exist."""
    side, window = 50_000, Window((1, 1), stride=(49_999, 49_999))
    unreserved = mmap.MAP_PRIVATE | 0x4000  # Linux's MAP_NORESERVE
    memory = np.ndarray((1, side, side, 1), "float32", mmap.mmap(-1, 4 * side**2, unreserved))
    memory[0, :: side - 1, :: side - 1, 0] = [[1, 2], [3, 4]]
    x = emulated.xp.ndarray(memory)
    assert emulated.im2col(x, window).tolist() == [[1], [2], [3], [4]]
    monkeypatch.setattr(launch, "INT64_INDEX_FROM", 2**63)
    with pytest.raises(AssertionError, match="overflow"):
        emulated.im2col(x, window)


@pytest.mark.parametrize("rows", [0, 7, 20, 45], ids="{} rows fit".format)  # an image has 20
@pytest.mark.parametrize("groups", [1, 2])
def test_convolution_within_a_workspace(cuda, monkeypatch, rows, groups):
    x, w, grad = normal(5, 7, 6, 4), normal(3, 2, 4 // groups, 6), normal(5, 4, 5, 6)
    row = WINDOW.taps * 4 * 8
    monkeypatch.setattr(convolution, "WORKSPACE", rows * row)
    assert max(chunk.length for chunk in convolution.chunks(x.shape, WINDOW, 8)) <= max(rows, 1)
    assert_agrees(cuda, "conv2d", x, w, None, WINDOW, groups)
    assert_agrees(cuda, "conv2d_input_grad", grad, w, x.shape, WINDOW, groups)
    assert_agrees(cuda, "conv2d_weight_grad", grad, x, WINDOW, groups)


def test_max_pool_gives_ties_and_nan_to_the_first(cuda):
    x = np.random.default_rng(0).choice(
        [0, 1, -np.inf, np.nan], (4, 7, 7, 3), p=[0.1, 0.1, 0.7, 0.1]
    )
    assert_agrees(cuda, "max_pool", x, Window((3, 3), (2, 2), before=(1, 1), after=(1, 1)))


def test_max_pool_of_more_than_256_taps(cuda):
    x, window = np.arange(18 * 18.0).reshape(1, 18, 18, 1), Window((17, 17))
    assert_agrees(cuda, "max_pool", x, window)
    y, winners = REFERENCE.max_pool(x, window)
    assert_agrees(cuda, "max_pool_grad", y, winners, x.shape, window)


def test_formulas_treat_special_values_as_numpy_does(cuda):
    names = tracing.ARITHMETIC + tracing.COMPARISONS + tracing.LOGIC + tracing.FUNCTIONS
    names += ("rounded_multiply",)
    assert set(codegen.EXPRESSIONS) == set(names)
    assert {step[0] for step in tracing.trace(every_function, 2).steps} >= set(names)
    values = np.float32([0, -0.0, 1, -2.5, 1e-3, 30, np.inf, -np.inf, np.nan])
    a, b = (grid.reshape(1, -1) for grid in np.meshgrid(values, values))
    ours = cuda.channel_sums(every_function, cuda.upload(a, "f"), cuda.upload(b, "f"))
    for actual, expected in zip(ours, REFERENCE.channel_sums(every_function, a, b), strict=True):
        np.testing.assert_allclose(cuda.download(actual), expected, rtol=1e-6)


@given(npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=3))
def test_any_broadcast(cuda, drawn):
    assert_agrees(cuda, "map", np.subtract, *(np.array(normal(*s)) for s in drawn.input_shapes))


@pytest.mark.parametrize("shape", [(300, 2), (7, 3, 40), (5, 1001)])
def test_log_softmax_of_few_classes_and_many(cuda, shape):
    assert_agrees(cuda, "log_softmax", (normal(*shape) * 50).astype("f"))


def test_long_sums_do_not_drift(cuda):
    x = cuda.full((300_001, 3), 0.1, "float32")
    assert_close(cuda.download(cuda.bias_grad(x)), np.full(3, 30_000.1), 2e-7)


s = np.s_
INDICES = [
    (np.array([2, 0, 2, -1]),),
    (s[:], np.array([[1], [1]]), np.array([0, 4])),
    (np.array([0, 0]), s[::-2], np.array([1, 1])),
    (1, s[:], np.array([3, 3])),
    (..., np.array([4, 4, 0])),
    (None, np.array(1), None),
    (normal(3, 4) > 0,),
    (s[1:], normal(4, 5) > 0),
    (np.zeros(3, bool),),
    (True, 1),
    (s[2**70 : -(2**70) : -(2**70)], -1),
]


@pytest.mark.parametrize("index", INDICES)
def test_indexing_follows_numpy(cuda, index):
    x = normal(3, 4, 5)
    assert_close(cuda.download(cuda.index(cuda.upload(x, "d"), index)), x[index])
    grad = normal(*x[index].shape)
    expected = np.zeros(x.shape)
    np.add.at(expected, index, grad)
    assert_close(cuda.download(cuda.index_grad(cuda.upload(grad, "d"), x.shape, index)), expected)


@pytest.mark.parametrize(
    "index", [(np.array([3]),), (0, np.array([-5])), (np.ones(4, bool),), (0, 0, np.array([0]))]
)
def test_a_position_out_of_range_does_not_wrap_around(cuda, index):
    with pytest.raises(IndexError):
        cuda.index(cuda.full((3, 4), 0, "float32"), index)


@given(st.integers(0, 2**64 - 1), st.floats(0, 0.999))
def test_dropout_draws_the_same_mask_as_the_cpu(cuda, key, rate):
    assert_agrees(cuda, "dropout", normal(20, 30), rate, np.uint64([key]))


@pytest.mark.parametrize("rule", [optim.SGD._momentum, lambda w, g, v, lr, *_: (w - lr * g, v**3)])
def test_one_launch_updates_many_weights_each_with_its_own_settings(cuda, monkeypatch, rule):
    """More than a table holds, of ragged sizes, some with gradients in factors."""
    monkeypatch.setattr(updates, "MIN_SIZE", 40)
    shapes = [(1 + number * 7 % 11, 1 + number % 9) for number in range(100)] + [(40, 77)]
    settings, results = abs(normal(len(shapes), 4)), []
    for backend in cuda, REFERENCE:
        changes = []
        for number, (rows, columns) in enumerate(shapes):
            arrays = normal(3, rows), normal(3, columns), *normal(3, rows, columns)
            x, dy, grad, weight, state = (backend.upload(array, "f") for array in arrays)
            changes.append(Update(weight, grad if number % 3 else (x, dy), [state]))
        backend.update_all(rule, changes, backend.upload(settings, "d"))
        results.append([backend.download(a) for c in changes for a in (c.weight, *c.state)])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(2, 1), (5000, 1), (3000, 12), (700, 130), (9, 1028)])
def test_moments_survive_a_large_mean_and_an_odd_first_value(cuda, shape):
    x = (normal(*shape) + 1e4).astype("f")
    x[0, 0] = 3e4
    for ours, theirs in zip(cuda.moments(cuda.upload(x, "f")), (np.mean, np.var)):
        np.testing.assert_allclose(cuda.download(ours), theirs(x, 0, np.float64), rtol=2e-7)


@given(st.integers(1, 2**29), st.integers(0, 2**31 - 1))
def test_a_divisor_divides(value, number):
    fields = structs.divisor(value).fields
    for n in number, 2**31 - 1, number // value * value, max(number // value * value - 1, 0):
        assert ((n * fields["multiplier"] >> 32) + n) >> fields["shift"] == n // value
    assert fields["multiplier"] < 2**32
