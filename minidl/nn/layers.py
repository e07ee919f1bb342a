"""Layers hold parameters and call ops. Each argument is kept as an attribute of the same name."""

import math
from typing import Any

import numpy as np

from minidl.checks import NCHW_HINT, check_images, check_int, check_pair
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import ShapeError
from minidl.nn import initializers
from minidl.nn.activations import ACTIVATIONS, check_activation
from minidl.nn.built_in import Layer, built_in
from minidl.nn.initializers import Init
from minidl.ops import shaping
from minidl.ops.convolution import conv2d
from minidl.ops.dense import dense
from minidl.ops.dropout import check_rate, dropout
from minidl.ops.normalization import batch_norm, check_settings
from minidl.ops.pooling import avg_pool2d, max_pool2d
from minidl.ops.windows import Padding, Size, margins, window_over
from minidl_kernels import Array, Shape, Window

__all__ = [
    "AvgPool2D",
    "BatchNorm",
    "Conv2D",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool2D",
    "MaxPool2D",
]


class Weighted(Layer):
    """A layer that makes its weights when it first sees how wide its input is."""

    built = False
    init: Init
    use_bias = True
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

    def weight_shape(self, inputs: int) -> Shape:
        """For so many inputs to each unit or filter. The last axis is the outputs."""
        raise NotImplementedError

    def tensor_shapes(self, inputs: int) -> dict[str, Shape]:
        weight, per_output = self.weight_shape(inputs), ["bias"] if self.use_bias else []
        return {"weight": weight} | dict.fromkeys([*per_output, *self.buffers], weight[-1:])

    def create(self, inputs: int, device: str) -> None:
        for name, shape in self.tensor_shapes(inputs).items():
            is_parameter = name not in self.buffers
            tensor = Tensor(self.initial(name, shape), requires_grad=is_parameter, device=device)
            tensor.requires_grad = is_parameter and not self.frozen
            setattr(self, name, tensor)
        vars(self).setdefault("bias", None)
        self.built, self.device = True, device

    def initial(self, name: str, shape: Shape) -> Array:
        if name == "weight":
            return initializers.draw(self.init, shape)
        return np.full(shape, self.buffers.get(name, 0), np.float32)

    def multiply_adds(self, output_shape: Shape) -> int:
        return math.prod(output_shape) * math.prod(self.weight.shape[:-1])


@built_in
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
        self.filters, self.kernel_size = (
            check_int(filters, "filters"),
            check_pair(kernel_size, "kernel_size"),
        )
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.use_bias = check_int(groups, "groups"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)
        _check_steps(padding, stride=stride, dilation=dilation)
        if self.filters % self.groups:
            raise ValueError(f"{filters} filters do not divide into {groups} groups")

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            _refuse_channels_first(x)
            self.window_on(x.shape)  # fails now, before any weight is drawn, if it does not fit
            if x.shape[3] % self.groups:
                raise ShapeError(f"{x.shape[3]} channels do not divide into {self.groups} groups")
            self.create(x.shape[3] // self.groups, x.device)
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

    def weight_shape(self, inputs: int) -> Shape:
        return *self.kernel_size, inputs, self.filters

    def window_on(self, x_shape: Shape) -> Window:
        return window_over(x_shape, self.kernel_size, self.stride, self.padding, self.dilation)


def _check_steps(padding: Padding, **steps: Size) -> None:
    """So that a mistake is reported on the line that makes the layer."""
    margins(padding)
    for name, value in steps.items():
        check_pair(value, name)


def _refuse_channels_first(x: Tensor) -> None:
    """A first layer would take (batch, 3, 32, 32) for images 3 pixels high, and learn nonsense."""
    if x.role in ("input", "constant") and x.ndim == 4:  # deeper down, such shapes are real
        _, first, height, width = x.shape
        if (first in (1, 3) and height == width >= 8) or (first == 3 and min(height, width) >= 16):
            raise ShapeError(f"got images of shape {x.shape}{NCHW_HINT}")


@built_in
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
        self.units, self.use_bias = check_int(units, "units"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            self.create(_channels(x), x.device)
        return ACTIVATIONS[self.activation](dense(x, self.weight, self.bias))

    def weight_shape(self, inputs: int) -> Shape:
        return inputs, self.units


@built_in
class BatchNorm(Weighted):
    """Normalises each channel: by the batch in training, by running averages otherwise."""

    buffers = {"running_mean": 0, "running_var": 1}
    init = staticmethod(lambda shape, _: np.ones(shape))

    def __init__(self, *, momentum: float = 0.1, eps: float = 1e-5) -> None:
        check_settings(momentum, eps)
        self.momentum, self.eps = momentum, eps

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            self.create(_channels(x), x.device)
        state = self.weight, self.bias, self.running_mean, self.running_var
        training = self.training and not self.frozen
        return batch_norm(x, *state, training=training, momentum=self.momentum, eps=self.eps)

    def weight_shape(self, inputs: int) -> Shape:
        return (inputs,)

    def multiply_adds(self, output_shape: Shape) -> int:
        return 0  # published counts leave it out, since it can be folded into the layer before


def _channels(x: Tensor) -> int:
    if not x.shape or not x.shape[-1]:
        raise ShapeError(f"expected features along the last axis, got shape {x.shape}")
    return x.shape[-1]


class Pool2D(Layer):
    def __init__(self, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> None:
        self.size, self.stride, self.padding = check_pair(size, "size"), stride, padding
        _check_steps(padding, stride=size if stride is None else stride)

    def window_on(self, x_shape: Shape) -> Window:
        return window_over(x_shape, self.size, self.stride or self.size, self.padding, 1)


@built_in
class MaxPool2D(Pool2D):
    """The largest value in each window."""

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.size, stride=self.stride, padding=self.padding)


@built_in
class AvgPool2D(Pool2D):
    """The mean of each window."""

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, self.size, stride=self.stride, padding=self.padding)


@built_in
class GlobalAvgPool2D(Layer):
    """The mean of each channel: (batch, height, width, channels) becomes (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        check_images(x.shape)
        return shaping.flatten(avg_pool2d(x, (x.shape[1], x.shape[2])))


@built_in
class Dropout(Layer):
    """In training, zeroes a random share `rate` of its input."""

    def __init__(self, rate: float) -> None:
        self.rate = check_rate(rate)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate, training=self.training)


@built_in
class Flatten(Layer):
    forward = staticmethod(shaping.flatten)
