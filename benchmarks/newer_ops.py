"""The ops of newer networks: each at a small and a large size, and drawn from a seed."""

import math
import operator
from collections.abc import Callable
from random import Random
from typing import Any

from benchmarks.breadth import BATCHES, CHANNELS, EXPRESSIONS, LEAST_WORK, chain, fits
from benchmarks.networks import ConvTranspose, GroupNorm, Layer, Network, ReflectPad, Upsample

SIZES = (8, 16, 16, 32), (16, 56, 56, 96)
ACTIVATIONS = "leaky_relu", "relu6", "silu", "gelu", "hard_sigmoid", "hard_swish"
LAYERS: tuple[Layer, ...] = (
    *ACTIVATIONS,
    *(
        ConvTranspose(32, 2, 2),
        ConvTranspose(32, 4, 2, 1),
        Upsample(2, "nearest"),
        Upsample(2, "bilinear"),
    ),
    *(ReflectPad(2), "layer_norm", GroupNorm(8), "global_max_pool"),
)

# As breadth.EXPRESSIONS, on arrays of (batch, pixels, channels).
TENSOR_OPS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "where(a > b, a, b)": lambda f, a, b: f.where(a > b, a, b),
    "maximum(a, b)": lambda f, a, b: f.maximum(a, b),
    "minimum(a, b)": lambda f, a, b: f.minimum(a, b),
    "clip(a, 0.5, 1)": lambda f, a, b: f.clip(a, 0.5, 1),
    "min(a, -1)": lambda f, a, b: f.min(a, -1),
    "var(a, 1)": lambda f, a, b: f.var(a, 1),
    "std(a, -1)": lambda f, a, b: f.std(a, -1),
    "softmax(a, 1)": lambda f, a, b: f.softmax_along(a, 1),
    "log_softmax(a, 1)": lambda f, a, b: f.log_softmax_along(a, 1),
    "product of split(a, 2, -1)": lambda f, a, b: operator.mul(*f.split(a, 2, -1)),
    "mae(a, b)": lambda f, a, b: f.mae(a, b),
}
CROSS_ENTROPY = "cross_entropy(a, labels)"


def expression(name: str) -> Callable[[Any, Any, Any], Any]:
    others = {"chain": chain, CROSS_ENTROPY: lambda f, a, labels: f.cross_entropy(a, labels)}
    return (EXPRESSIONS | TENSOR_OPS | others)[name]


def drawn(seed: int) -> list[tuple[Network, int]]:
    """One layer of each kind, with its options and its input drawn."""
    rng = Random(f"newer layers {seed}")

    def transposed(_: int) -> Layer:
        size, stride = rng.choice(((2, 2), (3, 2), (4, 2), (3, 1), (5, 3)))
        return ConvTranspose(rng.choice(CHANNELS), size, stride, rng.choice((0, (size - 1) // 2)))

    kinds: list[Callable[[int], Layer]] = [
        transposed,
        lambda _: Upsample(rng.choice((2, 2, 3, 4)), "nearest"),
        lambda _: Upsample(rng.choice((2, 2, 3, 4)), "bilinear"),
        lambda _: ReflectPad(rng.randint(1, 4)),
        lambda channels: GroupNorm(rng.choice([g for g in range(1, 33) if channels % g == 0])),
        lambda _: "layer_norm",
        lambda _: "global_max_pool",
        lambda _: rng.choice(ACTIVATIONS),
    ]
    return [_draw(rng, kind) for kind in kinds]


def _draw(rng: Random, kind: Callable[[int], Layer]) -> tuple[Network, int]:
    while True:
        batch, side, channels = rng.choice(BATCHES), rng.randint(7, 112), rng.choice(CHANNELS)
        layer, shape = kind(channels), (side, side, channels)
        least = LEAST_WORK if isinstance(layer, ConvTranspose) else 0
        if fits((layer,), shape, batch, least) and (least or batch * math.prod(shape) >= 2e5):
            return Network(shape, (layer,)), batch
