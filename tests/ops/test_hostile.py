"""Whatever an op is given, each back end gives the reference's result or the same clear error.

Kernels do no bounds checks, so these calls test the checks in front of them. The huge sizes are
either harmless or far beyond any address space, so a failure here cannot exhaust the machine.
"""

import operator
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import minidl as md
from minidl.core.tensor import Tensor
from tests.arrays import assert_close, normal
from tests.ops.catalog import CALLS, LARGE

CLEAR = ValueError, TypeError, IndexError, OverflowError, MemoryError
LAYOUTS = ["plain", "reversed", "every other", "transposed", "broadcast", "read-only"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN


class Odd(NamedTuple):
    """A recipe for a tensor."""

    shape: tuple
    layout: str = "plain"
    dtype: str = "float32"

    def make(self, device):
        values = abs(normal(*self.shape) * 3) if self.dtype == "uint8" else normal(*self.shape) * 3
        whole = md.Tensor(values, dtype=self.dtype, device=device)
        array, xp = whole.array, whole.backend.xp
        if self.layout == "read-only" and device == "cpu":
            array = whole.numpy()
        elif self.shape and self.layout == "reversed":
            array = xp.flip(array)
        elif self.shape and self.layout == "every other":
            array = xp.repeat(array, 2, -1)[..., ::2]
        elif self.shape and self.layout == "transposed":
            array = array.T.copy().T
        elif self.shape and self.layout == "broadcast":
            array = xp.broadcast_to(array[..., :1], self.shape)
        tensor = Tensor.wrap(array, device)
        tensor.requires_grad = array.dtype.kind == "f"
        return tensor


def odd(shapes):
    dtypes = ["float32"] * 4 + ["float64", "int64", "uint8", "bool"]
    return st.builds(Odd, shapes, st.sampled_from(LAYOUTS), st.sampled_from(dtypes))


def usually(good, bad):
    """With several arguments, nearly every call would otherwise fail at the first check."""
    return st.sampled_from([good] * 9 + [bad]).flatmap(lambda strategy: strategy)


def near(best, *others):
    """A tensor that usually has one of these shapes, and most often the first."""
    return odd(usually(st.sampled_from([best] * (len(others) + 1) + [*others]), SHAPES))


SHAPES = npst.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)
ANY = odd(SHAPES)
IMAGES = near((2, 5, 6, 4), (0, 5, 6, 4), (1, 1, 1, 4), (1, 3, 0, 4), (1, 3, 3, 2))
MATRIX = near((3, 4), (0, 4), (4, 0), (4, 3), (0, 0), (4,))
VECTOR = near((4,))
NONSENSE = st.sampled_from(
    [0, -1, 2**31 - 1, 2**31, 2**70, 1.5, float("nan"), "3", None, True, (), (1, 2, 3), (2, -2)]
)
SIZE = usually(st.sampled_from([1, 2, 3, np.int8(2), [2, 3]]), NONSENSE)
STEP = usually(st.sampled_from([1, 1, 2]), NONSENSE)
PADDING = usually(st.sampled_from(["valid", "same", 1, [[0, 1], [1, 0]]]), NONSENSE)
AXIS = usually(st.integers(-2, 2), NONSENSE)
WINDOW = {"stride": STEP, "padding": PADDING, "dilation": STEP}
LABELS = st.sampled_from([[0, 1, 3], [], [0, 1, 4], [-1, 0, 0], [0.5, 1, 1], [2**62] * 3, "abc"])
INDEX = st.sampled_from(
    [0, -5, 2**70, [0, 0], [9], [], [True], 1.5, "a", None, np.s_[::-1], np.s_[2**70 :], np.s_[::0]]
)


def call(function, *arguments, **options):
    return st.tuples(st.just(function), st.tuples(*arguments), st.fixed_dictionaries(options))


def method(name):
    return lambda x, *arguments, **options: getattr(x, name)(*arguments, **options)


def one_of(*functions):
    return lambda number, *arguments: functions[number % len(functions)](*arguments)


def block(*arguments, **options):
    return md.max_pool2d(md.relu(md.conv2d(*arguments, **options)), 2, padding="same")


def batch_norm(x, weight, bias, mean, variance, training):
    return md.batch_norm(x, weight, bias, mean.detach(), abs(variance.detach()), training=training)


def dropout(x, rate):
    md.seed(0)
    return md.dropout(x, rate, training=True)


NUMBER = st.integers(0, 12)
FILTERS = near((3, 3, 4, 4), (1, 1, 4, 4), (3, 3, 2, 4), (3, 3, 4, 0), (0, 3, 4, 4))
CONV = {"groups": usually(st.sampled_from([1, 1, 2]), NONSENSE), **WINDOW}
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.ge
ELEMENTWISE = md.relu, md.tanh, md.sigmoid, abs, method("exp"), method("log"), method("sqrt")
ELEMENTWISE += md.relu6, md.leaky_relu, md.silu, md.gelu, md.hard_sigmoid, md.hard_swish
REDUCTIONS = "sum", "mean", "max", "min", "var", "std", "argmax", "squeeze"
MODES = st.sampled_from(["reflect", "edge", "wrap", "symmetric", "median"])
HOSTILE = {
    "arithmetic": call(one_of(*ARITHMETIC), NUMBER, MATRIX, MATRIX | NONSENSE),
    "power": call(operator.pow, MATRIX, VECTOR | st.sampled_from([2, 0, -1, 0.5, None, "2"])),
    "elementwise": call(one_of(*ELEMENTWISE), NUMBER, ANY),
    "softmax": call(one_of(md.softmax, md.log_softmax, md.flatten), NUMBER, ANY),
    "matmul": call(operator.matmul, MATRIX, MATRIX),
    "reduce": call(one_of(*map(method, REDUCTIONS), md.softmax, md.log_softmax), NUMBER, ANY, AXIS),
    "rearrange": call(one_of(method("reshape"), method("transpose")), NUMBER, MATRIX, AXIS, AXIS),
    "index": call(lambda x, *index: x[index], MATRIX, INDEX, INDEX),
    "join": call(lambda a, b, axis: md.concatenate([a, b], axis), MATRIX, MATRIX, AXIS),
    "stack": call(lambda a, b, axis: md.stack([a, b], axis), MATRIX, MATRIX, AXIS),
    "pad": call(md.pad, ANY, st.sampled_from([0, 1, (1, 2), -1, 2**50, 2**70, 0.5, [[1]], None])),
    "dense": call(md.dense, MATRIX, near((4, 4)), st.none() | VECTOR),
    "conv2d": call(md.conv2d, IMAGES, FILTERS, st.none() | VECTOR, **CONV),
    "conv block": call(block, IMAGES, FILTERS, st.none() | VECTOR, **CONV),
    "conv_transpose2d": call(
        md.conv_transpose2d,
        IMAGES,
        FILTERS,
        st.none() | VECTOR,
        output_padding=usually(st.just(0), STEP),
        **CONV,
    ),
    "upsample2d by a scale": call(
        md.upsample2d, IMAGES, SIZE, mode=st.sampled_from(["nearest", "bilinear"])
    ),
    "upsample2d to a size": call(md.upsample2d, IMAGES, size=SIZE, mode=st.just("bilinear")),
    "pad with pixels": call(
        md.pad, ANY, st.sampled_from([0, 1, (7, 2), -1, 2**50, 0.5]), mode=MODES
    ),
    "layer_norm": call(md.layer_norm, IMAGES | MATRIX, VECTOR, VECTOR),
    "group_norm": call(md.group_norm, IMAGES | MATRIX, VECTOR, VECTOR, groups=STEP),
    "choose": call(
        one_of(md.maximum, md.minimum, method("clip")), NUMBER, MATRIX, VECTOR | NONSENSE
    ),
    "where": call(md.where, MATRIX, MATRIX | NONSENSE, VECTOR | NONSENSE),
    "split": call(lambda x, parts, axis: md.split(x, parts, axis)[-1], MATRIX, SIZE, AXIS),
    "im2col": call(md.im2col, IMAGES, SIZE, **WINDOW),
    "col2im": call(
        md.col2im,
        near((4, 4), (0, 4)),
        st.sampled_from([(1, 3, 3, 1), (0, 3, 3, 1), (1, 3, 3), (1, -3, 3, 1), (2**31 - 1,) * 4]),
        usually(st.just(2), NONSENSE),
        stride=STEP,
    ),
    "max_pool2d": call(md.max_pool2d, IMAGES, SIZE, stride=STEP, padding=PADDING),
    "avg_pool2d": call(md.avg_pool2d, IMAGES, SIZE, stride=STEP, padding=PADDING),
    "batch_norm": call(batch_norm, IMAGES | MATRIX, VECTOR, VECTOR, VECTOR, VECTOR, st.booleans()),
    "dropout": call(dropout, ANY, usually(st.just(0.5), NONSENSE)),
    "cross_entropy": call(md.cross_entropy, MATRIX, LABELS | MATRIX),
    "binary_cross_entropy": call(md.binary_cross_entropy, near((3,), (3, 1)), LABELS | MATRIX),
    "mse": call(md.mse, MATRIX, MATRIX),
}


def outcome(device, function, arguments, options, weighted):
    """The result and the gradients, or the type of the error."""
    made = [x.make(device) if isinstance(x, Odd) else x for x in arguments]
    try:
        y = function(*made, **options)
    except CLEAR as error:
        assert str(error)
        return MemoryError if isinstance(error, MemoryError) else type(error)
    if y.requires_grad:  # a plain sum sends back a read-only gradient whose strides are all 0
        (y * normal(*y.shape) if weighted else y).sum().backward()
    return [y, *(x.grad for x in made if isinstance(x, md.Tensor) and x.grad is not None)]


def assert_same_outcome(device, *arguments):
    with md.use_backend("reference"):
        expected = outcome("cpu", *arguments)
    actual = outcome(device, *arguments)
    if isinstance(expected, type):
        assert actual is expected or {actual, expected} == {MemoryError, ValueError}  # too large
        return
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    for ours, theirs in zip(actual, expected):
        assert_close(np.asarray(ours, float), np.asarray(theirs, float), 1e-3)


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_arguments(device, name):
    share = 3 if "conv" in name or "pool" in name else 1  # they have the most arguments

    @settings(max_examples=settings.default.max_examples * share)
    @given(HOSTILE[name], st.booleans())
    def check(drawn, weighted):
        assert_same_outcome(device, *drawn, weighted)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_layout_does_not_change_a_result(device, name):
    @settings(max_examples=settings.default.max_examples // 8)
    @given(LARGE.get(name, CALLS[name]))
    def check(drawn):
        for layout in LAYOUTS[1:]:
            views = [Odd(shape, layout).make(device) for shape in drawn.shapes]
            copies = [md.Tensor(x, requires_grad=True) for x in views]
            results = [drawn.ours(*inputs) for inputs in (views, copies)]
            assert_close(*results, 1e-4)
            for y in results:  # with equal weights, a norm's gradient would be rounding alone
                rows = y.sum(-1) if y.ndim else y
                (rows * normal(*rows.shape)).sum().backward()
            for view, copy in zip(views, copies):
                assert_close(view.grad, copy.grad, 1e-4)

    check()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, w: md.conv2d(x, w, padding=2**30, stride=2**30),
        lambda x, w: md.conv2d(x, w, padding="same", dilation=2**29),
        lambda x, w: md.im2col(x, 2**30, padding="same"),
        lambda x, w: md.max_pool2d(x, 2**30, padding="same"),
        lambda x, w: md.avg_pool2d(x, 2**30, padding=2**29),
    ],
)
def test_a_small_result_cannot_cost_a_huge_padded_copy(attempt):
    with pytest.raises(md.ShapeError, match="too much for images of shape"):
        attempt(normal(1, 4, 4, 1), normal(3, 3, 1, 1))


def test_steps_that_are_never_taken_may_be_huge(device):
    x, w = md.Tensor(normal(1, 4, 4, 2), device=device), normal(1, 1, 2, 3)
    y = md.conv2d(x, w, stride=2**31 - 1, dilation=2**31 - 1)
    assert_close(y, x.numpy()[:, :1, :1] @ w[0, 0])
