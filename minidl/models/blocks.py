"""The blocks that the ImageNet networks are made of."""

from functools import partial

import numpy as np

from minidl import nn
from minidl.checks import check_images
from minidl.core.tensor import Tensor
from minidl.errors import ShapeError
from minidl.nn.built_in import BuiltIn, built_in
from minidl.nn.functions import as_module
from minidl.ops.pooling import avg_pool2d
from minidl.ops.shaping import flatten
from minidl_kernels import Array, Shape


def conv_norm(
    filters: int, size: int, stride: int = 1, groups: int = 1, init: str = "glorot_uniform"
) -> list[nn.Module]:
    # BatchNorm subtracts the mean, so a bias would do nothing.
    conv = nn.Conv2D(
        filters, size, stride=stride, padding=size // 2, groups=groups, use_bias=False, init=init
    )
    return [conv, nn.BatchNorm()]


# Glorot's rule would count every filter of a depthwise convolution as fed by each input. With
# weights that small, a network evaluates at chance until BatchNorm's running averages catch up.
he_conv_norm = partial(conv_norm, init="he_uniform")


def starting_at_zero(main: nn.Sequential) -> nn.Sequential:
    """Zero the last BatchNorm's scale, so that a residual block starts as its shortcut alone.

    A deep network then learns like a shallow one at first (Goyal and others, 2017).
    """
    main[-1].init = _zeros
    return main


def _zeros(shape: Shape, _: np.random.Generator) -> Array:
    return np.zeros(shape)


def inverted_residual(
    inputs: int,
    outputs: int,
    *,
    expansion: int,
    size: int,
    stride: int,
    activation: type[nn.Module],
    squeeze_to: int | None = None,
) -> nn.Module:
    """Widen, filter each channel on its own, and narrow. The shortcut joins the narrow ends."""
    wide = inputs * expansion
    layers = [*he_conv_norm(wide, 1), activation()] if expansion > 1 else []
    layers += [*he_conv_norm(wide, size, stride, groups=wide), activation()]  # depthwise
    if squeeze_to:
        gate = nn.Sequential(nn.Dense(squeeze_to), activation(), nn.Dense(wide), nn.Sigmoid())
        layers.append(SqueezeExcitation(gate))
    # No activation at the end: with so few channels, it would destroy information.
    main = nn.Sequential(*layers, *he_conv_norm(outputs, 1))
    return nn.Residual(starting_at_zero(main)) if stride == 1 and inputs == outputs else main


@built_in
class SqueezeExcitation(BuiltIn):
    """Scale each channel by a weight that `gate` computes from the means of all the channels."""

    def __init__(self, gate: nn.Module) -> None:
        self.gate = as_module(gate)

    def forward(self, x: Tensor) -> Tensor:
        check_images(x.shape)
        batch, height, width, channels = x.shape
        weights: Tensor = self.gate(flatten(avg_pool2d(x, (height, width))))
        if weights.shape != (batch, channels):
            raise ShapeError(f"the gate gives {weights.shape} for images of {channels} channels")
        return x * weights.reshape((batch, 1, 1, channels))

    def child_names(self) -> list[str]:
        return ["gate"]
