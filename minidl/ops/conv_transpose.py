"""Transposed convolution: a convolution with its forward pass and its input gradient swapped.

Each input pixel adds a copy of the filter, scaled by its value, into a larger image.
"""

from typing import Any

import numpy as np

from minidl.checks import (
    check_bias,
    check_enlarged,
    check_images,
    check_int,
    check_pair,
    layout_hint,
)
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.windows import Padding, Size, margins, window_over
from minidl_kernels import Array, Pair, Shape, Window


class ConvTranspose2d(Op):
    has_weights = True
    back_window: Window

    def __init__(self, y_shape: Shape, window: Window, groups: int, output_padding: Size) -> None:
        """`window` is that of the convolution that leads from the output to the input."""
        self.y_shape, self.back_window, self.groups = y_shape, window, groups
        self.output_padding = output_padding

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        y = self.backend.conv2d_input_grad(x, w, self.y_shape, self.back_window, self.groups)
        return y if bias is None else self.backend.map(np.add, y, bias)

    def backward(self, grad: Array) -> Gradients:
        backend, window, groups = self.backend, self.back_window, self.groups
        needs_x, needs_w, needs_bias = self.needs_grad
        return (
            backend.conv2d(grad, self.w, None, window, groups) if needs_x else None,
            backend.conv2d_weight_grad(self.x, grad, window, groups) if needs_w else None,
            backend.bias_grad(grad) if needs_bias else None,
        )


def conv_transpose2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Enlarge images with filters (height, width, out / groups, in). `padding` crops the result."""
    x, groups = as_tensor(x, like=w), check_int(groups, "groups")
    w, bias = as_tensor(w, like=x), None if bias is None else as_tensor(bias, like=x)
    _check_filters(x.shape, w.shape, groups)
    size, channels = (w.shape[0], w.shape[1]), w.shape[2] * groups
    check_bias(bias, channels)
    lengths = output_size(x.shape, size, stride, padding, output_padding, dilation)
    y_shape = check_enlarged((len(x), *lengths, channels))
    window = window_over(y_shape, size, stride, padding, dilation)
    return apply(ConvTranspose2d(y_shape, window, groups, output_padding), x, w, bias)


def output_size(
    x_shape: Shape, size: Pair, stride: Size, padding: Padding, output_padding: Size, dilation: Size
) -> list[int]:
    """Several sizes convolve down to one: `output_padding` says how much more than the least."""
    window = Window(size, check_pair(stride, "stride"), check_pair(dilation, "dilation"))
    extra, sides = check_output_padding(output_padding, stride, padding), margins(padding)
    if isinstance(sides, str):
        return [x_shape[1 + axis] * window.stride[axis] for axis in (0, 1)]
    lengths = [
        (x_shape[1 + axis] - 1) * window.stride[axis]
        + window.span(axis)
        + extra[axis]
        - sum(sides[axis])
        for axis in (0, 1)
    ]
    if min(lengths) < 1:
        raise ShapeError(f"padding {padding} crops away all that images of shape {x_shape} give")
    return lengths


def check_output_padding(output_padding: Size, stride: Size, padding: Padding) -> Pair:
    extra = check_pair(output_padding, "output_padding", 0)
    if any(n >= step for n, step in zip(extra, check_pair(stride, "stride"))):
        raise ValueError(
            f"output_padding must be less than the stride {stride}, not {output_padding}"
        )
    if padding == "same" and any(extra):
        raise ValueError(
            'padding="same" sets the size to the input\'s times the stride: drop output_padding'
        )
    return extra


def _check_filters(x_shape: Shape, w_shape: Shape, groups: int) -> None:
    check_images(x_shape)
    if len(w_shape) != 4 or 0 in w_shape:
        raise ShapeError(f"expected weights (height, width, out / groups, in), got {w_shape}")
    if x_shape[3] != w_shape[3]:
        raise ShapeError(
            f"weights (height, width, out / groups, in) of shape {w_shape} expect {w_shape[3]} "
            f"input channels, but got images of shape {x_shape}{layout_hint(x_shape)}"
        )
    if x_shape[3] % groups:
        raise ShapeError(f"{x_shape[3]} channels do not divide into {groups} groups")
