"""Networks described once, as plain data, from which every framework builds its own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Shape = tuple[int, ...]

RPROP_STEPS = 1e-10, 0.1  # the least and the largest, as in the fashion tutorial


@dataclass(frozen=True)
class Conv:
    filters: int
    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    bias: bool = True


@dataclass(frozen=True)
class ConvTranspose:
    filters: int
    size: int
    stride: int
    padding: int = 0


@dataclass(frozen=True)
class Upsample:
    scale: int
    mode: str  # "nearest" or "bilinear"


@dataclass(frozen=True)
class ReflectPad:
    width: int


@dataclass(frozen=True)
class GroupNorm:
    groups: int


@dataclass(frozen=True)
class Pool:
    kind: str  # "max" or "avg"
    size: int
    stride: int
    padding: int = 0


@dataclass(frozen=True)
class Dense:
    units: int


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Residual:
    """relu(main(x) + shortcut(x)), where an empty shortcut is x itself."""

    main: "Layers"
    shortcut: "Layers" = ()


@dataclass(frozen=True)
class Bypass:
    """main(x) + x, with no activation after the sum."""

    main: "Layers"


@dataclass(frozen=True)
class Gate:
    """Squeeze-and-excitation: scale each channel by what `layers` make of the channels' means."""

    layers: "Layers"


# Layers without options are named, as the activations are: batch_norm, layer_norm, flatten,
# global_pool and global_max_pool.
Layer = (
    Conv
    | ConvTranspose
    | Upsample
    | ReflectPad
    | GroupNorm
    | Pool
    | Dense
    | Dropout
    | Residual
    | Bypass
    | Gate
    | str
)
Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Network:
    input_shape: Shape
    layers: Layers
    loss: str = "cross_entropy"  # or "binary_cross_entropy" (both on logits), or "squared_error"
    optimizer: str = "sgd"  # or "momentum", "adam", "rmsprop", "rprop"
    lr: float = 0.01

    def without_dropout(self) -> "Network":
        return replace(self, layers=tuple(x for x in self.layers if not isinstance(x, Dropout)))


def output_shape(layers: Layers, shape: Shape) -> Shape:
    """The shape of one example after `layers`."""
    for layer in layers:
        match layer:
            case Conv(filters, size, stride, padding, dilation):
                span = dilation * (size - 1) + 1
                shape = (*((n + 2 * padding - span) // stride + 1 for n in shape[:2]), filters)
            case Pool(_, size, stride, padding):
                shape = (*((n + 2 * padding - size) // stride + 1 for n in shape[:2]), shape[2])
            case ConvTranspose(filters, size, stride, padding):
                shape = (*((n - 1) * stride + size - 2 * padding for n in shape[:2]), filters)
            case Upsample(scale):
                shape = (shape[0] * scale, shape[1] * scale, shape[2])
            case ReflectPad(width):
                shape = (shape[0] + 2 * width, shape[1] + 2 * width, shape[2])
            case Dense(units):
                shape = (units,)
            case Residual(main):
                shape = output_shape(main, shape)
            case "flatten":
                shape = (math.prod(shape),)
            case "global_pool" | "global_max_pool":
                shape = shape[-1:]
    return shape


def walk(layers: Layers, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    """Every layer with the shape of its input; a residual block gives main, then shortcut."""
    for layer in layers:
        match layer:
            case Residual(main, shortcut):
                yield from walk(main, shape)
                yield from walk(shortcut, shape)
            case Bypass(main):
                yield from walk(main, shape)
            case Gate(inner):
                yield from walk(inner, shape[-1:])
            case _:
                yield layer, shape
        shape = output_shape((layer,), shape)


def multiply_adds(layers: Layers, shape: Shape) -> int:
    """Multiply-adds of the convolutions and dense layers, for one example."""
    total = 0
    for layer, seen in walk(layers, shape):
        outputs = math.prod(output_shape((layer,), seen))
        if isinstance(layer, Conv):
            total += outputs * layer.size**2 * seen[-1] // layer.groups
        elif isinstance(layer, ConvTranspose):
            total += math.prod(seen) * layer.size**2 * layer.filters
        elif isinstance(layer, Dense):
            total += outputs * seen[-1]
    return total


def fresh_weights(network: Network, he: bool = False) -> list[Array]:
    """Glorot-uniform weights and zero biases, in the order of `walk` and in minidl's layout.

    Glorot's rule lets a signal die out in depthwise layers, so networks of them ask for He's.
    """
    rng = np.random.default_rng(0)

    def uniform(*shape: int) -> Array:
        fans = shape[-2] if he else sum(shape[-2:])
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * fans))
        return (rng.random(shape, np.float32) - 0.5) * (2 * limit)

    weights = []
    for layer, shape in walk(network.layers, network.input_shape):
        match layer:
            case Conv(filters, size, groups=groups, bias=bias):
                weights.append(uniform(size, size, shape[-1] // groups, filters))
                weights += [np.zeros(filters, np.float32)] * bias
            case Dense(units):
                weights += [uniform(shape[-1], units), np.zeros(units, np.float32)]
            case ConvTranspose(filters, size):
                weights += [uniform(size, size, filters, shape[-1]), np.zeros(filters, np.float32)]
            case "batch_norm" | "layer_norm" | GroupNorm():
                weights += [np.ones(shape[-1], np.float32), np.zeros(shape[-1], np.float32)]
    return weights


def normalised(filters: int, size: int, stride: int = 1, groups: int = 1) -> Layers:
    return Conv(filters, size, stride, size // 2, groups=groups, bias=False), "batch_norm"


def basic_block(filters: int, stride: int) -> Residual:
    main = (*normalised(filters, 3, stride), "relu", *normalised(filters, 3))
    return Residual(main, normalised(filters, 1, stride) if stride > 1 else ())


POOL2, POOL4 = Pool("max", 2, 2), Pool("max", 4, 4)

# fmt: off
NETWORKS = {
    "horses": Network((300, 300, 3), (
        Conv(16, 3), "relu", POOL2, Conv(32, 3), "relu", POOL2, Conv(64, 3), "relu", POOL2,
        "flatten", Dense(512), "relu", Dense(1),
    ), "binary_cross_entropy", "rmsprop", 1e-3),
    "cards": Network((100, 100, 4), (
        Conv(40, 4), "relu", Conv(40, 4), "relu", POOL4, Dropout(0.25),
        Conv(80, 4), "relu", Conv(80, 4), "relu", POOL4, Dropout(0.35),
        "flatten", Dense(256), "relu", Dropout(0.25), Dense(4),
    ), optimizer="adam", lr=1e-3),
    "flowers": Network((224, 224, 3), (
        Conv(16, 5), "relu", POOL2, Conv(32, 5), "relu", POOL2,
        "flatten", Dense(512), "relu", Dense(64), "relu", Dense(5),
    ), optimizer="adam", lr=1e-3),
    "resnet18": Network((224, 224, 3), (
        *normalised(64, 7, 2), "relu", Pool("max", 3, 2, 1),
        basic_block(64, 1), basic_block(64, 1), basic_block(128, 2), basic_block(128, 1),
        basic_block(256, 2), basic_block(256, 1), basic_block(512, 2), basic_block(512, 1),
        "global_pool", Dense(5),
    ), lr=0.1),
    "faces": Network((28, 28, 1), (
        Conv(20, 5), "tanh", POOL2, Conv(50, 5), "tanh", POOL2,
        "flatten", Dense(500), "tanh", Dense(40),
    ), optimizer="momentum"),
    "fashion": Network((784,), (
        Dense(2), "sigmoid", Dense(3), "sigmoid",
    ), "squared_error", "rprop", 0.1),
}

# What `minidl train --model small_cnn` builds for the flower photos.
SMALL_CNN = Network((64, 64, 3), (
    *(x for filters in (32, 64, 128, 128) for x in (Conv(filters, 3, padding=1), "relu", POOL2)),
    "flatten", Dropout(0.25), Dense(128), "relu", Dropout(0.25), Dense(5),
), optimizer="adam", lr=2e-3)

# The seven training workloads, as (network, batch size).
WORKLOADS = (
    ("horses", 128), ("cards", 40), ("flowers", 2), ("resnet18", 2), ("resnet18", 32),
    ("faces", 40), ("fashion", 18_900),
)
# fmt: on
