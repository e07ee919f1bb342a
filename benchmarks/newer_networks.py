"""ResNet-50, MobileNetV2 and EfficientNet-B0, and networks like them drawn from a seed.

As in breadth.py, the draws know nothing of minidl's kernels. Change them only to widen them.
"""

from collections.abc import Iterator
from random import Random

from benchmarks.breadth import CLASSES, fits
from benchmarks.networks import (
    NETWORKS,
    Array,
    Bypass,
    Conv,
    Dense,
    Gate,
    Layers,
    Network,
    Pool,
    Residual,
    Upsample,
    fresh_weights,
    normalised,
    output_shape,
    walk,
)

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
SIDES = (32, 48, 57, 64, 96, 128, 160, 224)
WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 112, 160, 13, 27, 37, 51, 75)
ACTIVATIONS = ("relu", "relu6", "silu", "gelu", "hard_swish", "leaky_relu")
LEAST_WORK = 1e8  # forward multiply-adds per batch
LEAST_SIDE = 4  # of a feature map, so that BatchNorm has values to average at batch 1


def gate(width: int, narrow: int, activation: str, last: str = "sigmoid") -> Gate:
    return Gate((Dense(narrow), activation, Dense(width), last))


def inverted_residual(
    inputs: int, outputs: int, expansion: int, size: int, stride: int, activation: str, *gates: Gate
) -> Layers:
    wide = inputs * expansion
    main = (*normalised(wide, 1), activation) if expansion > 1 else ()
    main += (*normalised(wide, size, stride, wide), activation, *gates, *normalised(outputs, 1))
    return (Bypass(main),) if stride == 1 and inputs == outputs else main


def bottleneck(inputs: int, outputs: int, stride: int, middle: int, groups: int = 1) -> Residual:
    main = (*normalised(middle, 1), "relu", *normalised(middle, 3, stride, groups), "relu")
    shortcut = () if stride == 1 and inputs == outputs else normalised(outputs, 1, stride)
    return Residual((*main, *normalised(outputs, 1)), shortcut)


def resnet50() -> Layers:
    layers, inputs = (*normalised(64, 7, 2), "relu", Pool("max", 3, 2, 1)), 64
    for width, blocks, first_stride in (256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2):
        for stride in [first_stride] + [1] * (blocks - 1):
            layers += (bottleneck(inputs, width, stride, width // 4),)
            inputs = width
    return layers


def mobile(stages: list[tuple[int, ...]], activation: str, gated: bool) -> Layers:
    layers, inputs = (*normalised(32, 3, 2), activation), 32
    for expansion, width, blocks, first_stride, size in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            gates = [gate(inputs * expansion, inputs // 4, activation)] * gated
            layers += inverted_residual(inputs, width, expansion, size, stride, activation, *gates)
            inputs = width
    return (*layers, *normalised(1280, 1), activation)


def for_imagenet(backbone: Layers) -> Network:
    return Network((224, 224, 3), (*backbone, "global_pool", Dense(1000)), optimizer="momentum")


# fmt: off
# The papers' tables: expansion, width, blocks, the first block's stride, and the filters' size.
MOBILENET_V2 = [
    (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3), (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3), (6, 320, 1, 1, 3),
]
EFFICIENTNET_B0 = [
    (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5), (6, 320, 1, 1, 3),
]
# fmt: on

# Each is the network of the same name in `md.models`.
NEWER = {
    "resnet50": for_imagenet(resnet50()),
    "mobilenet_v2": for_imagenet(mobile(MOBILENET_V2, "relu6", gated=False)),
    "efficientnet_b0": for_imagenet(mobile(EFFICIENTNET_B0, "silu", gated=True)),
}
IMAGENET = {"resnet18": for_imagenet(NETWORKS["resnet18"].layers[:-2]), **NEWER}


def norm_settings(layers: Layers) -> Iterator[tuple[float, float]]:
    """The scale and the shift of each normalisation, in the order of `walk`."""
    for layer in layers:
        if isinstance(layer, Residual | Bypass):
            *inner, _ = norm_settings(layer.main)
            yield from (*inner, (0.2, 0.0), *norm_settings(getattr(layer, "shortcut", ())))
        elif layer in ("batch_norm", "layer_norm"):
            yield 1.0, 1.5


def stable_weights(network: Network) -> list[Array]:
    """Weights from which a deep network does not multiply rounding errors, so it can be checked.

    With scales of 1 and shifts of 0, PyTorch's two layouts give MobileNetV2 updates 18% apart. So
    residual branches start small, and most values lie clear of the activations' corners.
    """
    weights = fresh_weights(network, he=True)
    scales = [n for n, weight in enumerate(weights) if (weight == 1).all()]
    for n, (scale, shift) in zip(scales, norm_settings(network.layers), strict=True):
        weights[n][:], weights[n + 1][:] = scale, shift
    return weights


def draw_block(rng: Random, inputs: int, activation: str) -> Layers:
    """A block in the style of MobileNet, EfficientNet, ResNeXt, ConvNeXt or a decoder."""
    style = rng.choice(("inverted",) * 4 + ("grouped",) * 2 + ("separable", "convnext", "decoder"))
    size, stride = rng.choice((3, 3, 5, 5, 7)), rng.choice((1, 1, 2))
    outputs = inputs if stride == 1 and rng.random() < 0.6 else rng.choice(WIDTHS)
    if style == "inverted":
        expansion, last = rng.choice((1, 2, 3, 4, 6, 6)), rng.choice(("sigmoid", "hard_sigmoid"))
        gates = [gate(inputs * expansion, inputs // 4, activation, last)] * (rng.random() < 0.5)
        return inverted_residual(inputs, outputs, expansion, size, stride, activation, *gates)
    if style == "grouped":
        groups, channels_each = rng.randint(4, 16), rng.choice((4, 4, 6, 8, 8, 12, 16))
        return (bottleneck(inputs, outputs, stride, groups * channels_each, groups),)
    if style == "separable":
        depthwise = normalised(inputs, size, stride, inputs)
        return (*depthwise, activation, *normalised(outputs, 1), activation)
    if style == "convnext":
        depthwise = Conv(inputs, size, padding=size // 2, groups=inputs), "layer_norm"
        return (Bypass((*depthwise, Conv(4 * inputs, 1), activation, Conv(inputs, 1))),)
    return (Upsample(2, rng.choice(("nearest", "bilinear"))), *normalised(outputs, 3), activation)


def draw_network(rng: Random, batch: int) -> Network:
    """A classifier of three to eight blocks, redrawn until it fits the limits on work."""
    while True:
        side, activation = rng.choice(SIDES), rng.choice(ACTIVATIONS)
        shape = (side, side, 3)
        layers = (*normalised(rng.choice((16, 24, 27, 32)), 3, 2), activation)
        for _ in range(rng.randint(3, 8)):
            layers += draw_block(rng, output_shape(layers, shape)[-1], activation)
        layers += ("global_pool", Dense(CLASSES))
        sides = [seen[0] for _, seen in walk(layers, shape) if len(seen) == 3]
        if min(sides) >= LEAST_SIDE and fits(layers, shape, batch, LEAST_WORK):
            # Not Adam: a bias that the next BatchNorm cancels has a gradient of pure rounding,
            # whose sign no two frameworks agree on.
            return Network(shape, layers, optimizer=rng.choice(("sgd", "momentum")))


def drawn(seed: int) -> list[tuple[Network, int]]:
    """One network for each batch size."""
    rng = Random(f"newer networks {seed}")
    return [(draw_network(rng, batch), batch) for batch in BATCHES]
