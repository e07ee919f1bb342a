"""Layers hold parameters and call ops. Each argument is kept as an attribute of the same name."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.nn import initializers
from minidl.nn.initializers import Init
from minidl.nn.module import Module
from minidl.ops import activations, shaping
from minidl.ops.convolution import conv2d
from minidl.ops.dense import dense
from minidl.ops.dropout import check_rate, dropout
from minidl.ops.normalization import batch_norm, check_settings
from minidl.ops.pooling import avg_pool2d, max_pool2d
from minidl.ops.windows import NCHW, Padding, Size, check_images, margins, pair, whole, window_over
from minidl.tensor import Tensor, as_tensor
from minidl_kernels import Array, Shape

ACTIVATIONS: dict[str | None, Callable[[Any], Tensor]] = {
    None: as_tensor,
    "relu": activations.relu,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "softmax": activations.softmax,
}


def check_activation(name: str | None) -> str | None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from {list(ACTIVATIONS)}")
    return name


class Layer(Module):
    def arguments(self) -> dict[str, Any]:
        """What it was made with."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def __repr__(self) -> str:
        known = inspect.signature(type(self)).parameters
        given = [f"{n}={v!r}" for n, v in self.arguments().items() if v != known[n].default]
        return f"{type(self).__name__}({', '.join(given)})"


class Weighted(Layer):
    """A layer that makes its weights when it first sees how wide its input is."""

    built = False
    weight: Tensor
    bias: Tensor | None

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias"):
            raise AttributeError(f"{self!r} has no {name} until it is built: call build(shape)")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        kept = value is None or (isinstance(value, Tensor) and value.role != "result")
        if name in ("weight", "bias") and not kept:
            raise TypeError(f"this {name} would not be trained or saved: use {name}.assign(values)")
        super().__setattr__(name, value)

    def create(self, x: Tensor, weight: Array, use_bias: bool = True) -> None:
        self.weight = self.parameter(weight, x)
        self.bias = self.parameter(np.zeros(weight.shape[-1]), x) if use_bias else None
        self.built, self.device = True, x.device

    def parameter(self, values: Array, x: Tensor) -> Tensor:
        tensor = Tensor(values, requires_grad=True, device=x.device)
        tensor.requires_grad = not self.frozen
        return tensor

    def multiply_adds(self, output_shape: Shape) -> int:
        return math.prod(output_shape) * math.prod(self.weight.shape[:-1])


class Conv2D(Weighted):
    """`filters` learnt patterns, each compared with every patch of the image."""

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Padding = "valid",
        dilation: Size = 1,
        groups: int = 1,
        use_bias: bool = True,
        activation: str | None = None,
        init: Init = "glorot_uniform",
    ) -> None:
        self.filters, self.kernel_size = whole(filters, "filters"), pair(kernel_size, "kernel_size")
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.use_bias = whole(groups, "groups"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)
        _check_steps(padding, stride=stride, dilation=dilation)
        if self.filters % self.groups:
            raise ValueError(f"{filters} filters do not divide into {groups} groups")

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            _refuse_channels_first(x)
            self.create(x, initializers.draw(self.init, self.weight_shape(x.shape)), self.use_bias)
        y = conv2d(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        return ACTIVATIONS[self.activation](y)

    def weight_shape(self, x_shape: Shape) -> Shape:
        window_over(x_shape, self.kernel_size, self.stride, self.padding, self.dilation)
        if x_shape[3] % self.groups:
            raise ShapeError(f"{x_shape[3]} channels do not divide into {self.groups} groups")
        return (*self.kernel_size, x_shape[3] // self.groups, self.filters)


def _check_steps(padding: Padding, **steps: Size) -> None:
    """So that a mistake is reported on the line that makes the layer."""
    margins(padding)
    for name, value in steps.items():
        pair(value, name)


def _refuse_channels_first(x: Tensor) -> None:
    """A first layer would take (batch, 3, 32, 32) for images 3 pixels high, and learn nonsense."""
    if x.role in ("input", "constant") and x.ndim == 4:  # deeper down, such shapes are real
        _, first, height, width = x.shape
        if (first in (1, 3) and height == width >= 8) or (first == 3 and min(height, width) >= 16):
            raise ShapeError(f"got images of shape {x.shape}{NCHW}")


class Dense(Weighted):
    """`units` weighted sums of the whole input."""

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool = True,
        activation: str | None = None,
        init: Init = "glorot_uniform",
    ) -> None:
        self.units, self.use_bias = whole(units, "units"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            shape = (_channels(x), self.units)
            self.create(x, initializers.draw(self.init, shape), self.use_bias)
        return ACTIVATIONS[self.activation](dense(x, self.weight, self.bias))


class BatchNorm(Weighted):
    """Normalises each channel: by the batch in training, by running averages otherwise."""

    def __init__(self, *, momentum: float = 0.1, eps: float = 1e-5) -> None:
        check_settings(momentum, eps)
        self.momentum, self.eps = momentum, eps

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            self.create(x, np.ones(_channels(x)))
            self.running_mean = Tensor(np.zeros(_channels(x)), device=x.device)
            self.running_var = Tensor(np.ones(_channels(x)), device=x.device)
        state = self.weight, self.bias, self.running_mean, self.running_var
        training = self.training and not self.frozen
        return batch_norm(x, *state, training=training, momentum=self.momentum, eps=self.eps)

    def multiply_adds(self, output_shape: Shape) -> int:
        return 0  # published counts leave it out, since it can be folded into the layer before


def _channels(x: Tensor) -> int:
    if not x.shape or not x.shape[-1]:
        raise ShapeError(f"expected features along the last axis, got shape {x.shape}")
    return x.shape[-1]


class Pool2D(Layer):
    def __init__(self, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> None:
        self.size, self.stride, self.padding = pair(size, "size"), stride, padding
        _check_steps(padding, stride=size if stride is None else stride)


class MaxPool2D(Pool2D):
    """The largest value in each window."""

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.size, stride=self.stride, padding=self.padding)


class AvgPool2D(Pool2D):
    """The mean of each window."""

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, self.size, stride=self.stride, padding=self.padding)


class GlobalAvgPool2D(Layer):
    """The mean of each channel: (batch, height, width, channels) becomes (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        check_images(x.shape)
        return shaping.flatten(avg_pool2d(x, (x.shape[1], x.shape[2])))


class Dropout(Layer):
    """In training, zeroes a random share `rate` of its input."""

    def __init__(self, rate: float) -> None:
        self.rate = check_rate(rate)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate, training=self.training)


class Flatten(Layer):
    forward = staticmethod(shaping.flatten)


class ReLU(Layer):
    forward = staticmethod(activations.relu)


class Tanh(Layer):
    forward = staticmethod(activations.tanh)


class Sigmoid(Layer):
    forward = staticmethod(activations.sigmoid)


class Softmax(Layer):
    forward = staticmethod(activations.softmax)
