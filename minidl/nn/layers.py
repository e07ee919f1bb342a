"""Layers hold parameters and call ops. Each argument is kept as an attribute of the same name."""

import math
from collections.abc import Sequence

from minidl.checks import check_images, check_int, check_pair
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import ShapeError
from minidl.nn import initializers
from minidl.nn.activations import Activated, Activation, activate, check_activation
from minidl.nn.built_in import Layer, built_in
from minidl.nn.initializers import Init
from minidl.nn.weighted import Weighted, last_axis
from minidl.ops import shaping
from minidl.ops.dense import dense
from minidl.ops.dropout import check_rate, dropout
from minidl.ops.pooling import avg_pool2d, max_pool2d
from minidl.ops.resampling import Scale, check_mode, check_scale, upsample2d
from minidl.ops.windows import Padding, Size, check_steps, window_over
from minidl_kernels import Shape, Window

__all__ = [
    "AvgPool2D",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool2D",
    "GlobalMaxPool2D",
    "Identity",
    "MaxPool2D",
    "Reshape",
    "Upsample2D",
]


@built_in
class Dense(Activated, Weighted):
    """`units` weighted sums of the whole input."""

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool = True,
        activation: Activation = None,
        init: Init = "glorot_uniform",
    ) -> None:
        self.units, self.use_bias = check_int(units, "units"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            self.create(last_axis(x), x.device)
        return activate(self.activation, dense(x, self.weight, self.bias))

    def weight_shape(self, inputs: int) -> Shape:
        return inputs, self.units


class Pool2D(Layer):
    def __init__(self, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> None:
        self.size, self.stride, self.padding = check_pair(size, "size"), stride, padding
        check_steps(padding, stride=size if stride is None else stride)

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
class GlobalMaxPool2D(Layer):
    """The largest value of each channel, as (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        check_images(x.shape)
        return shaping.flatten(max_pool2d(x, (x.shape[1], x.shape[2])))


@built_in
class Upsample2D(Layer):
    """Images `scale` times as large. `mode` is "nearest" or "bilinear"."""

    def __init__(self, scale: Scale, *, mode: str = "nearest") -> None:
        check_scale(scale)
        self.scale, self.mode = scale, check_mode(mode)

    def forward(self, x: Tensor) -> Tensor:
        return upsample2d(x, self.scale, mode=self.mode)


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


@built_in
class Reshape(Layer):
    """Gives each example this shape, as in `Reshape(7, 7, 32)`. One length may be -1."""

    def __init__(self, shape: int | Sequence[int], *more: int) -> None:
        lengths = [*shape, *more] if isinstance(shape, Sequence) else [shape, *more]
        self.shape = tuple(check_int(length, "a length", -1) for length in lengths)
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(
                f"a shape has no length of 0, and at most one of -1, unlike {self.shape}"
            )

    def forward(self, x: Tensor) -> Tensor:
        rows = shaping.flatten(x)
        size, known = rows.shape[1], abs(math.prod(self.shape))
        shape = [size // known if length == -1 else length for length in self.shape]
        if math.prod(shape) != size:
            raise ShapeError(f"cannot reshape examples of shape {x.shape[1:]} into {self.shape}")
        return rows.reshape(len(rows), *shape)


@built_in
class Identity(Layer):
    """Its input, as for the skip connection in a `Concatenate`."""

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor(x)
