"""The convolutional layers."""

from typing import Any

from minidl.checks import NCHW_HINT, check_images, check_int, check_pair
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import ShapeError
from minidl.nn import initializers
from minidl.nn.activations import Activated, Activation, activate, check_activation
from minidl.nn.built_in import built_in
from minidl.nn.initializers import Init
from minidl.nn.weighted import Weighted
from minidl.ops.conv_transpose import check_output_padding, conv_transpose2d, output_size
from minidl.ops.convolution import conv2d
from minidl.ops.windows import Padding, Size, check_steps, window_over
from minidl_kernels import Array, Shape, Window

__all__ = ["Conv2D", "ConvTranspose2D"]


class Convolution(Activated, Weighted):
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
        activation: Activation = None,
        init: Init = "glorot_uniform",
    ) -> None:
        self.filters, self.kernel_size = (
            check_int(filters, "filters"),
            check_pair(kernel_size, "kernel_size"),
        )
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.use_bias = check_int(groups, "groups"), use_bias
        self.activation, self.init = check_activation(activation), initializers.check(init)
        check_steps(padding, stride=stride, dilation=dilation)
        if self.filters % self.groups:
            raise ValueError(f"{filters} filters do not divide into {groups} groups")

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            x = as_tensor(x)
            _refuse_channels_first(x)
            inputs = self.inputs_in(x.shape)
            if x.shape[3] % self.groups:
                raise ShapeError(f"{x.shape[3]} channels do not divide into {self.groups} groups")
            self.create(inputs, x.device)
        y = self.convolve(
            x, stride=self.stride, padding=self.padding, dilation=self.dilation, groups=self.groups
        )
        return activate(self.activation, y)

    def convolve(self, x: Tensor, **steps: Any) -> Tensor:
        raise NotImplementedError

    def inputs_in(self, x_shape: Shape) -> int:
        """What `weight_shape` needs to know. It raises if the images do not suit the layer."""
        raise NotImplementedError

    def window_on(self, x_shape: Shape) -> Window:
        return window_over(x_shape, self.kernel_size, self.stride, self.padding, self.dilation)


@built_in
class Conv2D(Convolution):
    """`filters` learnt patterns, each compared with every patch of the image."""

    def convolve(self, x: Tensor, **steps: Any) -> Tensor:
        return conv2d(x, self.weight, self.bias, **steps)

    def inputs_in(self, x_shape: Shape) -> int:
        self.window_on(x_shape)
        return x_shape[3] // self.groups

    def weight_shape(self, inputs: int) -> Shape:
        return *self.kernel_size, inputs, self.filters


@built_in
class ConvTranspose2D(Convolution):
    """Each input pixel paints `filters` learnt patterns into an image `stride` times as large."""

    input_axis = -1

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Padding = 0,
        output_padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        use_bias: bool = True,
        activation: Activation = None,
        init: Init = "glorot_uniform",
    ) -> None:
        steps: Any = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        super().__init__(
            filters, kernel_size, **steps, use_bias=use_bias, activation=activation, init=init
        )
        check_output_padding(output_padding, stride, padding)
        self.output_padding = output_padding

    def convolve(self, x: Tensor, **steps: Any) -> Tensor:
        return conv_transpose2d(
            x, self.weight, self.bias, output_padding=self.output_padding, **steps
        )

    def inputs_in(self, x_shape: Shape) -> int:
        check_images(x_shape)
        output_size(
            x_shape, self.kernel_size, self.stride, self.padding, self.output_padding, self.dilation
        )
        return x_shape[3]

    def weight_shape(self, inputs: int) -> Shape:
        return *self.kernel_size, self.filters // self.groups, inputs

    def bias_shape(self, inputs: int) -> Shape:
        return (self.filters,)

    def initial(self, name: str, shape: Shape) -> Array:
        if name != "weight" or callable(self.init):
            return super().initial(name, shape)
        *size, outputs, inputs = shape  # a named init takes the axes for (in, out)
        drawn = super().initial(name, (*size, inputs // self.groups, outputs * self.groups))
        return drawn.reshape(shape)

    def multiply_adds(self, output_shape: Shape) -> int:
        """Those of the convolution that leads back from its output."""
        return super().multiply_adds(
            self.window_on(output_shape).output_shape(output_shape, self.weight.shape[3])
        )


def _refuse_channels_first(x: Tensor) -> None:
    """A first layer would take (batch, 3, 32, 32) for images 3 pixels high, and learn nonsense."""
    if x.role in ("input", "constant") and x.ndim == 4:  # deeper down, such shapes are real
        _, first, height, width = x.shape
        if (first in (1, 3) and height == width >= 8) or (first == 3 and min(height, width) >= 16):
            raise ShapeError(f"got images of shape {x.shape}{NCHW_HINT}")
