"""Strategies that each draw one valid call of an op, with PyTorch's equivalent."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import minidl as md
from tests.arrays import normal

BIG = (3, 143, 21)  # a back end may leave small arrays to NumPy: this is for its own kernels


class Call(NamedTuple):
    ours: Callable  # (*tensors)
    theirs: Callable | None  # (torch, *tensors); None if `ours` works on PyTorch's tensors too
    shapes: list
    positive: bool = False
    note: object = None  # the drawn options, for a failure's report

    def arrays(self):
        values = [normal(*shape, seed=seed) for seed, shape in enumerate(self.shapes)]
        return [np.asarray(abs(x) + 0.5) if self.positive else x for x in values]


def shapes(least=0):
    return npst.array_shapes(min_dims=least, max_dims=4, max_side=4)


def unary(ours, theirs=None, *, positive=False, least=0):
    return shapes(least).map(lambda shape: Call(ours, theirs, [shape], positive))


def activation(ours, theirs, *settings):
    """On inputs wide enough to reach every bend."""
    return unary(
        lambda x: getattr(md, ours)(x * 4, *settings),
        lambda torch, x: getattr(torch.nn.functional, theirs)(x * 4, *settings),
    )


def binary(ours, *, positive=False):
    pairs = npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=4)
    return pairs.map(lambda pair: Call(ours, None, pair.input_shapes, positive))


@st.composite
def reduction(draw, ours, theirs, shape=None):
    shape, keep = shape or draw(shapes(1)), draw(st.booleans())
    axis = draw(st.none() | npst.valid_tuple_axes(len(shape), min_size=1) | st.just(-1))
    every = tuple(range(len(shape))) if axis is None else axis
    return Call(
        lambda x: getattr(x, ours)(axis, keepdims=keep),
        lambda torch, x: getattr(x, theirs)(every, keepdim=keep),
        [shape],
        note=(axis, keep),
    )


@st.composite
def transpose(draw):
    shape = draw(shapes(1))
    axes = [axis - len(shape) * (axis % 2) for axis in draw(st.permutations(range(len(shape))))]
    return Call(lambda x: x.transpose(axes), lambda torch, x: x.permute(axes), [shape], note=axes)


@st.composite
def index(draw):
    shape = draw(shapes(1))
    mask = npst.arrays(bool, shape[:1])
    picks = npst.integer_array_indices(shape, result_shape=st.just((5,)))  # some come twice
    chosen = draw(npst.basic_indices(shape, allow_newaxis=True) | picks | mask)
    # PyTorch has no negative steps, so NumPy says which elements are meant.
    places = np.array(np.arange(math.prod(shape)).reshape(shape)[chosen])
    return Call(
        lambda x: x[chosen], lambda torch, x: x.take(torch.tensor(places)), [shape], note=chosen
    )


@st.composite
def pad(draw):
    shape = draw(shapes(1))
    widths = [draw(st.tuples(st.integers(0, 2), st.integers(0, 2))) for _ in shape]
    flat = [n for both in reversed(widths) for n in both]
    return Call(
        lambda x: md.pad(x, widths, value=0.5),
        lambda torch, x: torch.nn.functional.pad(x, flat, value=0.5),
        [shape],
        note=widths,
    )


@st.composite
def join(draw, name, lengths):
    shape = draw(shapes(1))
    axis = draw(st.integers(0, len(shape) - 1))
    return Call(
        lambda *parts: getattr(md, name)(parts, axis),
        lambda torch, *parts: getattr(torch, name)(parts, axis),
        [(*shape[:axis], n, *shape[axis + 1 :]) for n in lengths],
        note=axis,
    )


@st.composite
def dense(draw):
    batch, inputs, units = draw(shapes())[:2], draw(st.integers(1, 40)), draw(st.integers(1, 40))
    return Call(
        md.dense,
        lambda torch, x, w, bias=None: torch.nn.functional.linear(x, w.T, bias),
        [(*batch, inputs), (inputs, units), (units,)][: draw(st.sampled_from([3, 2]))],
    )


# Size, stride and dilation. A short list, because each may compile kernels of its own.
WINDOWS = [
    ((3, 3), (1, 1), (1, 1)),
    ((1, 1), (2, 2), (1, 1)),
    ((3, 3), (2, 2), (1, 1)),
    ((2, 3), (3, 1), (2, 1)),
    ((5, 5), (1, 1), (1, 1)),
    ((3, 2), (1, 2), (2, 3)),
]
POOLS = [((2, 2), (2, 2)), ((3, 3), (2, 2)), ((2, 3), (1, 3))]


def sides(padding, lengths, size, stride, dilation=(1, 1)):
    """(left, right, top, bottom), worked out apart from the code under test."""
    if padding != "same":
        rows, columns = {"valid": (0, 0), 1: (1, 1)}.get(padding, padding)
        return [n for both in (columns, rows) for n in np.broadcast_to(both, 2).tolist()]
    totals = [
        max(d * (k - 1) + 1 - (n % s or s), 0)
        for n, k, s, d in zip(lengths, size, stride, dilation)
    ]
    return [n for total in reversed(totals) for n in (total // 2, (total + 1) // 2)]


def padded(torch, x, margins, value=0):
    return torch.nn.functional.pad(x.permute(0, 3, 1, 2), margins, value=value)


@st.composite
def geometry(draw, channels, smallest=5):
    """Images, a window's size, the options that go with it, and their padding."""
    size, stride, dilation = draw(st.sampled_from(WINDOWS))
    lengths = draw(st.integers(smallest, 12)), draw(st.integers(smallest, 12))
    padding = draw(st.sampled_from(["valid", "same", 1, (2, 0), ((0, 3), (2, 1))]))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    shape = (draw(st.integers(1, 3)), *lengths, channels)
    return shape, size, options, sides(padding, lengths, size, stride, dilation)


@st.composite
def conv(draw, smallest=5):
    groups, each, out = draw(
        st.sampled_from([(1, 3, 4), (1, 1, 1), (1, 17, 19), (2, 3, 2), (5, 1, 1), (3, 1, 2)])
    )
    shape, size, options, margins = draw(geometry(groups * each, smallest))

    def theirs(torch, x, w, bias=None):
        steps = options["stride"], 0, options["dilation"], groups
        y = torch.conv2d(padded(torch, x, margins), w.permute(3, 2, 0, 1), bias, *steps)
        return y.permute(0, 2, 3, 1)

    every = [shape, (*size, each, groups * out), (groups * out,)]
    return Call(
        lambda *tensors: md.conv2d(*tensors, groups=groups, **options),
        theirs,
        every[: draw(st.sampled_from([3, 2]))],
        note=(options, groups),
    )


# With PyTorch's names. The last three are not monotone, so they may not swap places with a pool.
ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "sigmoid", "relu6", "leaky_relu")},
    **{"hard_sigmoid": "hardsigmoid", "silu": "silu", "gelu": "gelu", "hard_swish": "hardswish"},
}


@st.composite
def conv_block(draw):
    """The chains that a back end may fuse."""
    first, name = draw(conv(smallest=9)), draw(st.sampled_from(list(ACTIVATIONS)))
    order = draw(st.sampled_from(["act pool", "pool act", "act", "pool"])).split()

    def chain(y, **steps):
        for step in order:
            y = steps[step](y)
        return y

    def theirs(torch, *tensors):
        y = first.theirs(torch, *tensors).permute(0, 3, 1, 2)
        y = chain(
            y,
            act=getattr(torch.nn.functional, ACTIVATIONS[name]),
            pool=lambda y: torch.max_pool2d(y, 2),
        )
        return y.permute(0, 2, 3, 1)

    def ours(*tensors):
        y = first.ours(*tensors)
        return chain(y, act=getattr(md, name), pool=lambda y: md.max_pool2d(y, 2))

    return Call(ours, theirs, first.shapes, note=(first.note, name, order))


def unfold(torch, x, size, options, margins):
    steps = options["dilation"], 0, options["stride"]
    columns = torch.nn.functional.unfold(padded(torch, x, margins), size, *steps)
    columns = columns.reshape(len(x), x.shape[3], math.prod(size), -1).permute(0, 3, 2, 1)
    return columns.reshape(-1, math.prod(size) * x.shape[3])


@st.composite
def im2col(draw):
    shape, size, options, margins = draw(geometry(3))
    return Call(
        lambda x: md.im2col(x, size, **options),
        lambda torch, x: unfold(torch, x, size, options, margins),
        [shape],
        note=(size, options),
    )


@st.composite
def col2im(draw):
    shape, size, options, margins = draw(geometry(3))

    def theirs(torch, columns):  # the transpose of unfold
        x = torch.zeros(shape, dtype=columns.dtype, requires_grad=True)
        patches = unfold(torch, x, size, options, margins)
        return torch.autograd.grad(patches, x, columns, create_graph=True)[0]

    with md.use_backend("reference"):
        columns = md.im2col(np.zeros(shape), size, **options).shape
    return Call(lambda x: md.col2im(x, shape, size, **options), theirs, [columns], note=options)


@st.composite
def pool(draw, name, fill):
    size, stride = draw(st.sampled_from(POOLS))
    padding = draw(st.sampled_from(["valid", "same", 1, (0, 1)]))
    lengths = draw(st.integers(3, 9)), draw(st.integers(3, 9))

    def theirs(torch, x):
        x = padded(torch, x, sides(padding, lengths, size, stride), fill)
        return getattr(torch.nn.functional, name)(x, size, stride).permute(0, 2, 3, 1)

    return Call(
        lambda x: getattr(md, name)(x, size, stride=stride, padding=padding),
        theirs,
        [(draw(st.integers(1, 3)), *lengths, draw(st.sampled_from([3, 1, 19])))],
        note=(size, stride, padding),
    )


@st.composite
def batch_norm(draw, training, batch=None):
    channels = draw(st.sampled_from([3, 1, 19]))
    statistics = normal(channels), normal(channels, seed=1) ** 2 + 0.5

    def ours(x, weight, bias):
        running = [md.Tensor(values, dtype=x.dtype, device=x.device) for values in statistics]
        return md.batch_norm(x, weight, bias, *running, training=training)

    def theirs(torch, x, weight, bias):
        running = [torch.tensor(values, dtype=x.dtype) for values in statistics]
        y = torch.nn.functional.batch_norm(x.movedim(-1, 1), *running, weight, bias, training)
        return y.movedim(1, -1)

    batch = batch or (draw(st.integers(4, 6)), *draw(shapes())[:2])
    return Call(ours, theirs, [(*batch, channels), (channels,), (channels,)])


@st.composite
def cross_entropy(draw, last=lambda x: x, soft=False, shape=None):
    rows, classes = shape or (draw(st.integers(1, 5)), draw(st.integers(2, 20)))
    labels = draw(npst.arrays(np.int64, rows, elements=st.integers(0, classes - 1)))
    labels = np.eye(classes)[labels] * 0.75 + 0.25 / classes if soft else labels
    return Call(
        lambda x: md.cross_entropy(last(x), labels),
        lambda torch, x: torch.nn.functional.cross_entropy(x, torch.tensor(labels)),
        [(rows, classes)],
        note=labels,
    )


@st.composite
def binary_cross_entropy(draw, last=lambda x: x, shape=None):
    labels = draw(npst.arrays(float, shape or shapes(), elements=st.sampled_from([0, 1, 0.25])))

    def theirs(torch, x):
        targets = torch.tensor(labels, dtype=x.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(x, targets)

    return Call(lambda x: md.binary_cross_entropy(last(x), labels), theirs, [labels.shape])


@st.composite
def spread(draw, name, shape=None):
    shape = shape or (draw(st.integers(3, 5)), *draw(shapes())[:3])
    axis = draw(st.sampled_from([None, 0, (0, -1)][: 1 + len(shape)] + [1] * (shape == BIG)))
    keep, ddof = draw(st.booleans()), draw(st.integers(0, 1))
    return Call(
        lambda x: getattr(x, name)(axis, ddof=ddof, keepdims=keep),
        lambda torch, x: getattr(x, name)(axis, correction=ddof, keepdim=keep),
        [shape],
        note=(axis, keep, ddof),
    )


@st.composite
def along_axis(draw, name, shape=None):
    shape = shape or draw(shapes(1))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    ours, theirs = (lambda x: getattr(md, name)(x, axis)), lambda _, x: getattr(x, name)(axis)
    return Call(ours, theirs, [shape], note=axis)


def broadcast(ours, theirs, count):
    sets = npst.mutually_broadcastable_shapes(num_shapes=count, max_dims=4, max_side=4)
    return sets.map(lambda drawn: Call(ours, theirs, drawn.input_shapes))


@st.composite
def pad_with_pixels(draw):
    mode = draw(st.sampled_from(["reflect", "replicate", "circular"]))
    shape = draw(st.integers(1, 2)), 4, 5, draw(st.sampled_from([3, 4, 19]))
    widths = [draw(st.tuples(st.integers(0, 2), st.integers(0, 2))) for _ in range(2)]
    if draw(st.booleans()):  # the last two axes, as PyTorch has its images
        every, order = [(0, 0), (0, 0), *widths], (0, 1, 2, 3)
    else:
        every, order = [(0, 0), *widths, (0, 0)], (0, 3, 1, 2)

    def theirs(torch, x):
        y = torch.nn.functional.pad(x.permute(order), [*widths[1], *widths[0]], mode)
        return y.permute(np.argsort(order).tolist())

    return Call(lambda x: md.pad(x, every, mode=mode), theirs, [shape], note=(mode, every))


@st.composite
def upsample(draw, shape=None):
    lengths = draw(st.integers(2, 7)), draw(st.integers(2, 7))
    shape = shape or (draw(st.integers(1, 3)), *lengths, draw(st.sampled_from([3, 1, 4, 19])))
    mode = draw(st.sampled_from(["nearest", "bilinear"]))
    scale = draw(st.sampled_from([None, 2, (3, 1), (1.5, 2.3), 0.5]))
    size = None if scale else (draw(st.integers(1, 15)), draw(st.integers(1, 15)))

    def theirs(torch, x):
        y = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), size, scale, mode)
        return y.permute(0, 2, 3, 1)

    ours = partial(md.upsample2d, scale=scale, size=size, mode=mode)
    return Call(ours, theirs, [shape], note=(mode, scale, size))


@st.composite
def conv_transpose(draw):
    groups, each, out = draw(
        st.sampled_from([(1, 3, 4), (1, 1, 1), (1, 17, 19), (2, 3, 2), (5, 1, 1), (3, 2, 1)])
    )
    size, stride, dilation = draw(st.sampled_from([*WINDOWS, ((4, 4), (2, 2), (1, 1))]))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = draw(st.sampled_from([0, 1, (1, 0)]))
    options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
    shape = draw(st.integers(1, 3)), draw(st.integers(3, 7)), draw(st.integers(3, 7)), groups * each

    def theirs(torch, x, w, bias=None):
        y = torch.conv_transpose2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), bias, **options)
        return y.permute(0, 2, 3, 1)

    every = [shape, (*size, out, groups * each), (groups * out,)]
    ours = partial(md.conv_transpose2d, **options)
    return Call(ours, theirs, every[: draw(st.sampled_from([3, 2]))], note=options)


@st.composite
def layer_norm(draw, batch=None):
    width = draw(st.sampled_from([3, 1, 19, 32, 200]))
    return Call(
        md.layer_norm,
        lambda torch, x, w, b: torch.nn.functional.layer_norm(x, [width], w, b),
        [(*(batch or draw(shapes())[:3]), width), (width,), (width,)],
    )


@st.composite
def group_norm(draw, batch=None):
    groups, each = draw(st.sampled_from([(2, 3), (1, 5), (4, 4), (7, 3)]))

    def theirs(torch, x, w, b):
        return torch.nn.functional.group_norm(x.movedim(-1, 1), groups, w, b).movedim(1, -1)

    batch, channels = batch or draw(shapes(1))[:3], groups * each
    every = [(*batch, channels), (channels,), (channels,)]
    return Call(partial(md.group_norm, groups=groups), theirs, every, note=groups)
