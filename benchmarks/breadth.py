"""Networks, layers and expressions drawn from a seed, to show speed away from the tutorials.

The draws know nothing of minidl's kernels. Change them only to widen them: a generator adjusted
after seeing results no longer measures anything.
"""

import math
from collections.abc import Callable
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.networks import (
    Conv,
    Dense,
    Dropout,
    Layer,
    Layers,
    Network,
    Pool,
    Residual,
    Shape,
    multiply_adds,
    normalised,
    output_shape,
    walk,
)

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
CHANNELS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 5, 13, 27, 37, 51, 75)
CLASSES = 5  # the drawn networks train on the flower photos
# Forward multiply-adds per batch: enough that arithmetic matters, few enough for a short run.
LEAST_WORK, MOST_WORK = 2e7, 2e9
MOST_VALUES = 2e7  # in any one feature map of a batch

# Each takes a framework's functions `f` and two positive arrays of one shape.
EXPRESSIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "a + b": lambda f, a, b: a + b,
    "a * b - a / b": lambda f, a, b: a * b - a / b,
    "exp(a) * log(b)": lambda f, a, b: f.exp(a) * f.log(b),
    "sqrt(a ** 2 + b ** 2)": lambda f, a, b: f.sqrt(a**2 + b**2),
    "relu(a - b)": lambda f, a, b: f.relu(a - b),
    "tanh(a) * sigmoid(b)": lambda f, a, b: f.tanh(a) * f.sigmoid(b),
    "softmax(a * b)": lambda f, a, b: f.softmax(a * b),
    "sum(a * b)": lambda f, a, b: f.sum(a * b, None),
    "sum(a, -1) + max(b, -1)": lambda f, a, b: f.sum(a, -1) + f.max(b, -1),
    "a - mean(b, 0)": lambda f, a, b: a - f.mean(b, 0),
}

# Functions that give an expression's result its shape, and no more.
SHAPES_ONLY = SimpleNamespace(
    **dict.fromkeys(("exp", "log", "sqrt", "relu", "tanh", "sigmoid", "softmax"), np.ones_like),
    **dict.fromkeys(("sum", "mean", "max", "min", "var", "std"), np.sum),
    **dict.fromkeys(
        ("where", "maximum", "minimum", "clip", "softmax_along", "log_softmax_along"),
        lambda a, *_: a,
    ),
    split=np.split,
    mae=lambda a, b: 0.0,
)

CHAIN_OPS = 60


def chain(f: Any, a: Any, b: Any) -> Any:
    """CHAIN_OPS operations in a row, for arrays so small that only overhead is left."""
    x = a
    for _ in range(CHAIN_OPS // 3):
        x = f.tanh(x * b + a)
    return x


def draw_conv(rng: Random, channels: int, style: str) -> Conv:
    """One of the styles plain, pointwise, strided, dilated, grouped and depthwise."""
    size = 1 if style == "pointwise" else rng.choice((2, 3, 3, 3, 4, 5, 5, 6, 7))
    filters, groups = rng.choice(CHANNELS), 1
    if style == "depthwise":
        filters = groups = channels
    elif style == "grouped":
        groups = rng.choice([g for g in (2, 3, 4, 8) if channels % g == 0] or [1])
        filters = groups * math.ceil(filters / groups)
    strides = {"strided": (2, 2, 3), "depthwise": (1, 1, 2)}.get(style, (1,))
    dilation = rng.choice((2, 3)) if style == "dilated" else 1
    padding = rng.choice((0, dilation * (size - 1) // 2))
    return Conv(filters, size, rng.choice(strides), padding, dilation, groups)


def draw_pool(rng: Random, kind: str) -> Pool:
    size, stride = rng.choice(((2, 2), (2, 2), (3, 2), (3, 3), (3, 1), (4, 4)))
    padded = kind == "max" and size == 3 and rng.random() < 0.5
    return Pool(kind, size, stride, int(padded))


def draw_block(rng: Random, channels: int, first: bool) -> Layers:
    styles = ["plain", "plain", "plain", "strided"]
    if not first:
        styles += ["pointwise", "dilated", "grouped", "depthwise", "residual"]
    style = rng.choice(styles)
    if style == "residual":
        return (Residual((*normalised(channels, 3), "relu", *normalised(channels, 3))),)
    conv = draw_conv(rng, channels, style)
    block: list[Layer] = [conv]
    if rng.random() < 0.4:
        block = [Conv(**vars(conv) | {"bias": False}), "batch_norm"]
    block.append(rng.choice(("relu", "relu", "relu", "tanh")))
    if rng.random() < 0.5:
        block.append(draw_pool(rng, rng.choice(("max", "max", "avg"))))
    return tuple(block)


def fits(layers: Layers, shape: Shape, batch: int, least: float = LEAST_WORK) -> bool:
    maps = [seen for _, seen in walk(layers, shape)] + [output_shape(layers, shape)]
    return (
        all(min(seen) >= 1 and batch * math.prod(seen) <= MOST_VALUES for seen in maps)
        and least <= batch * multiply_adds(layers, shape) <= MOST_WORK
    )


def draw_network(rng: Random, batch: int) -> Network:
    """A classifier of two to six blocks, redrawn until it fits the limits on work."""
    while True:
        side = rng.choice((28, 32, 48, 57, 64, 96, 128, 150, 224))
        shape = (side, side, rng.choice((1, 3, 3)))
        layers: Layers = ()
        for _ in range(rng.randint(2, 6)):
            layers += draw_block(rng, output_shape(layers, shape)[-1], first=not layers)
        features = math.prod(output_shape(layers, shape))
        layers += ("flatten" if features <= 20_000 and rng.random() < 0.7 else "global_pool",)
        if rng.random() < 0.6:
            layers += (Dense(rng.choice((32, 100, 128, 256, 500))), "relu")
            layers += (Dropout(0.3),) * (rng.random() < 0.3)
        layers += (Dense(CLASSES),)
        optimizer, lr = rng.choice((("sgd", 0.01), ("momentum", 0.01), ("adam", 1e-3)))
        if fits(layers, shape, batch):
            return Network(shape, layers, optimizer=optimizer, lr=lr)


def networks(seed: int) -> list[tuple[Network, int]]:
    """One network for each batch size."""
    rng = Random(f"networks {seed}")
    return [(draw_network(rng, batch), batch) for batch in BATCHES]


def draw_layer(rng: Random, style: str) -> tuple[Network, int]:
    while True:
        batch, side, channels = rng.choice(BATCHES), rng.randint(7, 112), rng.choice(CHANNELS)
        shape: Shape = (side, side, channels)
        layer: Layer
        if style == "dense":
            shape, layer = (rng.randint(64, 8192),), Dense(rng.randint(10, 2048))
        elif style in ("max", "avg"):
            layer = draw_pool(rng, style)
        elif style == "batch_norm":
            layer = style
        else:
            layer = draw_conv(rng, channels, style)
            if style == "grouped" and layer.groups == 1:
                continue
        if isinstance(layer, Conv | Dense):
            if fits((layer,), shape, batch):
                return Network(shape, (layer,)), batch
        elif fits((layer,), shape, batch, 0) and batch * math.prod(shape) >= 2e5:
            return Network(shape, (layer,)), batch


def layers(seed: int) -> list[tuple[Network, int]]:
    """Single layers of every style."""
    rng = Random(f"layers {seed}")
    styles = "plain plain pointwise strided dilated grouped depthwise dense max avg batch_norm"
    return [draw_layer(rng, style) for style in styles.split()]


def expressions(seed: int) -> list[tuple[str, Shape]]:
    """Each expression on a matrix of 30 thousand to 4 million values."""
    rng = Random(f"expressions {seed}")
    drawn = []
    for name in EXPRESSIONS:
        values, columns = 10 ** rng.uniform(4.5, 6.6), round(10 ** rng.uniform(1, 3.3))
        drawn.append((name, (round(values / columns), columns)))
    return drawn


def tiny_shapes(seed: int) -> list[Shape]:
    rng = Random(f"tiny {seed}")
    return [(1,), (rng.randint(2, 8), rng.randint(2, 16))]


def epochs(seed: int) -> list[tuple[Network, int]]:
    """Two networks on RGB images, for whole epochs at everyday batch sizes."""
    rng = Random(f"epochs {seed}")
    drawn: list[tuple[Network, int]] = []
    while len(drawn) < 2:
        batch = rng.choice((32, 64))
        network = draw_network(rng, batch)
        if network.input_shape[-1] == 3:
            drawn.append((network, batch))
    return drawn
