"""Every algorithm, forced, on ragged sizes and guarded memory."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minidl as md
from minidl_kernels import Window, get_backend, threads
from minidl_kernels.cpu.graph import CpuGraph
from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.products import (
    cost_model,
    depthwise,
    implicit_im2col,
    sparse_backward,
    winograd,
)
from minidl_kernels.cpu.products.winograd_transforms import KERNEL_SIZES, tile_sizes
from tests.kernels.cpu import checks
from tests.kernels.cpu.guards import guarding

sides = st.sampled_from(["start", "end"])
widths = st.sampled_from([1, 1, 1, 2, 19])
FLOAT = np.dtype("float32")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def images(least_channels=1):
    channels = st.integers(least_channels, 45)
    return st.tuples(st.integers(1, 4), st.integers(1, 23), st.integers(1, 23), channels)


def windows(size, dilation):
    return st.builds(Window, size, pairs(1, 3), dilation, pairs(0, 4), pairs(0, 4))


@st.composite
def pools(draw):
    size = draw(pairs(1, 4))
    margins = st.tuples(st.integers(0, size[0] // 2), st.integers(0, size[1] // 2))
    return Window(size, draw(pairs(1, 4)), (1, 1), draw(margins), draw(margins))


def fits(window, shape):
    return min(window.output_shape(shape, 1)) > 0


@pytest.fixture(autouse=True, params=[2, 3], ids="{}threads".format)
def num_threads(request, monkeypatch):
    """Share even the smallest job, also among more threads than it has pieces."""
    monkeypatch.setattr(threads, "_chosen", request.param)
    monkeypatch.setattr("minidl_kernels.cpu.jit.decorators.MIN_PARALLEL_CYCLES", -1)


@settings(max_examples=150)
@given(
    images(),
    st.integers(1, 40),
    windows(pairs(1, 5), pairs(1, 3)),
    st.sampled_from([1, 1, 2, 3, "depthwise"]),
    sides,
)
def test_implicit_im2col(shape, filters, window, groups, side):
    assume(fits(window, shape))
    if groups == "depthwise":
        filters = groups = shape[3]
    else:
        shape, filters = (*shape[:3], shape[3] * groups), filters * groups
    with guarding(side) as draw:
        checks.check_convolution(draw, implicit_im2col, shape, filters, window, groups)
        for pool in Window((2, 2), (2, 2)), Window((1, 3), (2, 3)):
            if fits(pool, window.output_shape(shape, 1)):
                checks.check_block(draw, implicit_im2col, shape, filters, window, pool, groups)


@settings(max_examples=60)
@given(images(), st.integers(1, 9), st.sampled_from([1, 2, 4, 6]), pairs(1, 2), pairs(0, 2), sides)
def test_every_embedding(shape, filters, groups, dilation, padding, side):
    """A 2x2 filter with gaps is a 3x3 one, so Winograd needs few kernels here."""
    shape, size = (*shape[:3], (shape[3] % 7 + 1) * groups), [4 - gap for gap in dilation]
    window = Window(tuple(size), (1, 1), dilation, padding, padding)
    assume(fits(window, shape))
    problem = shape, filters * groups, window, groups, FLOAT
    for algorithm in cost_model._costs("forward", *problem):
        with guarding(side) as draw, mock.patch.object(winograd, "best_tile", lambda *_: (0, 4)):
            checks.check_convolution(draw, algorithm, *problem[:4])


def test_groups_take_turns_on_pieces_of_a_large_image():
    with guarding("end") as draw:
        checks.check_convolution(draw, implicit_im2col, (3, 50, 51, 18), 30, Window((2, 2)), 3)


@pytest.mark.slow  # each size and tile compiles kernels of its own
@pytest.mark.parametrize("size, tile", [(k, n) for k in KERNEL_SIZES for n in tile_sizes(k)])
@settings(max_examples=12)
@given(images(16), st.integers(16, 70), pairs(0, 7), pairs(0, 7), sides)
def test_winograd(monkeypatch, size, tile, shape, filters, before, after, side):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: (0, tile))
    window = Window((size, size), before=before, after=after)
    assume(fits(window, shape))
    with guarding(side) as draw:
        checks.check_convolution(draw, winograd, shape, filters, window)
        for pool in (Window((n, n), (n, n)) for n in (2, 3, 4)):
            if tile % pool.size[0] == 0 and fits(pool, window.output_shape(shape, 1)):
                checks.check_block(draw, winograd, shape, filters, window, pool)


def check_depthwise(shape, window, group, side):
    groups = max(shape[3] // group, 2)
    shape = (*shape[:3], groups * group)
    assume(fits(window, shape) and depthwise.supports(shape, shape[3], window, groups, FLOAT))
    with guarding(side) as draw:
        checks.check_convolution(draw, depthwise, shape, shape[3], window, groups)


# A stencil is compiled for each width, stride and dilation along a row, each group size, and each
# number of channels below a vector's. These are those settings, with the images' width.
STENCILS = [(3, 1, 1, 1, 37, 14), (3, 2, 2, 1, 3, 9), (2, 1, 1, 4, 20, 8)]


@pytest.mark.parametrize("size, stride, dilation, group, channels, width", STENCILS)
@settings(max_examples=15)
@given(images(), windows(pairs(1, 5), pairs(1, 3)), sides)
def test_depthwise(size, stride, dilation, group, channels, width, shape, drawn, side):
    columns = (size, stride, dilation, 1, 1)
    window = Window(*((pair[0], column) for pair, column in zip(drawn, columns, strict=True)))
    check_depthwise((*shape[:2], width, channels), window, group, side)


@pytest.mark.slow
@pytest.mark.parametrize("group", [n for n in (1, 2, 4, 8, 16) if n <= lanes_in(FLOAT)])
@settings(max_examples=settings.default.max_examples // 6)
@given(st.data(), sides)
def test_depthwise_with_any_stencil(group, data, side):
    shape = data.draw(st.tuples(st.integers(1, 3), *[st.integers(5, 23)] * 2, st.integers(2, 45)))
    check_depthwise(shape, data.draw(windows(pairs(1, 7), pairs(1, 3))), group, side)


@pytest.mark.parametrize("group, stride", [(1, 2), (2, 1)])
def test_depthwise_passes_a_gradient_check(group, stride):
    rng, groups = np.random.default_rng(0), 10 // group
    x, w, bias = (rng.standard_normal(shape) for shape in [(2, 7, 6, 10), (3, 3, group, 10), 10])
    assert depthwise.supports(x.shape, 10, Window((3, 3), (stride, stride)), groups, x.dtype)

    def block(x, w, bias):
        return md.relu(md.conv2d(x, w, bias, stride=stride, padding="same", groups=groups))

    assert md.gradcheck(block, x, w, bias, samples=30)


@pytest.mark.parametrize("algorithm", [implicit_im2col, winograd, depthwise])
@settings(max_examples=10)
@given(images(17), st.integers(17, 70), sides)
def test_epilogues(algorithm, shape, filters, side):
    window, groups = Window((3, 3), before=(1, 1), after=(1, 1)), 1
    if algorithm is depthwise:
        shape, groups = (*shape[:2], 14, filters), filters
    with guarding(side) as draw:
        checks.check_epilogue(draw, algorithm, shape, filters, window, groups)


@pytest.mark.parametrize("algorithm", [implicit_im2col, winograd])
@pytest.mark.parametrize(
    "shape, filters", [((1, 6, 5, 300), 530), ((9, 30, 30, 16), 17), ((3, 34, 34, 149), 230)]
)
@pytest.mark.slow
def test_sizes_beyond_one_block(algorithm, shape, filters):
    with guarding("end") as draw:
        checks.check_convolution(draw, algorithm, shape, filters, Window((3, 3)))
        checks.check_block(draw, algorithm, shape, filters, Window((3, 3)), Window((2, 2), (2, 2)))


@pytest.mark.parametrize(
    "shape, filters", [((1, 5, 5, 300), 530), ((9, 18, 18, 300), 130), ((2, 30, 30, 40), 150)]
)
def test_winograd_gives_the_same_bits_with_weights_that_a_graph_keeps(shape, filters):
    rng, window, graph = np.random.default_rng(0), Window((3, 3)), CpuGraph()
    x, w = (rng.standard_normal(s, np.float32) for s in (shape, (3, 3, shape[3], filters)))
    graph.add_fixed(x)
    graph.add_fixed(w, "constant")
    with graph.recording():
        y = winograd.forward(x, w, None, window)
    x += 1
    expected = winograd.forward(x, w, None, window)
    w[...] = 0  # a replay must not need them
    graph.launch()
    np.testing.assert_array_equal(y, expected)


@settings(max_examples=150)
@given(
    images(),
    st.integers(1, 20),
    windows(
        size=st.tuples(st.just(3), st.integers(1, 4)), dilation=st.sampled_from([(1, 1), (2, 1)])
    ),
    pools(),
    st.booleans(),
    sides,
)
def test_backward_through_winners_only(shape, filters, window, pool, input_grad, side):
    assume(fits(window, shape) and fits(pool, window.output_shape(shape, 1)))
    input_grad &= sparse_backward.supports(shape, window, 1, FLOAT, input_grad)
    with guarding(side) as draw:
        checks.check_sparse(draw, shape, filters, window, pool, input_grad)


@settings(max_examples=100)
@given(images(), pools(), sides)
def test_pooling(shape, window, side):
    assume(fits(window, shape))
    with guarding(side) as draw:
        checks.check_pooling(draw, shape, window)


def test_a_pool_of_more_taps_than_a_byte_counts():
    with guarding("end") as draw:
        checks.check_pooling(draw, (2, 41, 40, 5), Window((20, 20), (20, 20)))


@given(st.integers(2, 150), st.integers(1, 700), st.integers(1, 600), sides)
def test_matrix_products(rows, depth, columns, side):
    with guarding(side) as draw:
        checks.check_products(draw, rows, depth, columns)


@given(st.integers(2, 300), st.integers(8200, 50000), sides)
def test_formulas_and_sums(columns, size, side):
    with guarding(side) as draw:
        checks.check_formulas(draw, size // columns + 1, columns)


@given(st.integers(1, 70), st.integers(1, 20) | st.integers(20, 300), widths, sides)
def test_softmax(rows, length, width, side):
    with guarding(side) as draw:
        checks.check_softmax(draw, (rows, length, width), 1)


@pytest.mark.parametrize("length", [5, 201])
@pytest.mark.parametrize("log", [False, True])
def test_softmax_keeps_a_fault_to_its_own_row(length, log):
    x = np.random.default_rng(0).standard_normal((200, length), np.float32)
    x[1, 0], x[3, -1], x[5, 2], x[7, 1], x[9] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    expected = checks.REFERENCE.softmax(x, 1, log)
    np.testing.assert_allclose(get_backend("cpu").softmax(x, 1, log), expected, rtol=1e-5)


@pytest.mark.parametrize("place", [0, 12345, -1])
@pytest.mark.parametrize("value", [-9, 9, np.inf, np.nan])
def test_extremes(place, value):
    with guarding("end") as draw:
        x = draw(600_001)
        x[place] = value
        np.testing.assert_array_equal(get_backend("cpu").extremes(x), [x.min(), x.max()])


@pytest.mark.parametrize(
    "function", [np.exp, np.log, np.log1p, np.tanh, np.sign, checks.Sigmoid.forward]
)
def test_compiled_functions_are_accurate_everywhere(function):
    sizes = np.geomspace(1e-30, 1e30, 6000)
    special = [0, np.inf, -np.inf, np.nan, 88.7, 88.8]
    x = np.concatenate([sizes, -sizes, np.linspace(-90, 90, 6000), special]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(get_backend("cpu").map(function, x), expected, rtol=2e-6, atol=2e-38)


@pytest.mark.parametrize("algorithm", [implicit_im2col, winograd])
@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize("activation", [md.relu, md.tanh])
def test_each_algorithm_passes_a_gradient_check(monkeypatch, algorithm, skip_zeros, activation):
    monkeypatch.setattr(cost_model, "choose_algorithm", lambda *_: algorithm)
    monkeypatch.setattr(cost_model, "prefers_sparse_backward", lambda *_: skip_zeros)
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(shape) / 4 for shape in [(2, 7, 6, 9), (3, 3, 9, 11), 11])

    def block(x, w, bias):
        return md.max_pool2d(activation(md.conv2d(x, w, bias, padding="same")), 2)

    assert md.gradcheck(block, x, w, bias, samples=30)


@pytest.mark.parametrize("algorithm", [implicit_im2col, winograd])
def test_nan_passes_through_a_fused_block(algorithm):
    rng, window, pool = np.random.default_rng(0), Window((3, 3)), Window((2, 2), (2, 2))
    w = rng.standard_normal((3, 3, 16, 16), np.float32)
    for row, column in np.ndindex(10, 10):
        x = rng.standard_normal((1, 10, 10, 16), np.float32)
        x[0, row, column, 5] = np.nan
        expected = checks.REFERENCE.max_pool(checks.REFERENCE.conv2d(x, w, None, window, 1), pool)[
            0
        ]
        assert np.isnan(
            algorithm.conv_block(x, w, None, window, 1, True, pool)[0][np.isnan(expected)]
        ).all()
