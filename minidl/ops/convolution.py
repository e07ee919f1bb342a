"""Convolution, and the im2col that it is made of. `minidl_kernels.reference` does the sums."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops import fusion
from minidl.ops.windows import NCHW, Padding, Size, check_images, whole, window_over
from minidl.tensor import Tensor, apply, as_tensor
from minidl_kernels import Array, Shape, Window


class Conv2d(Op):
    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        return self.backend.conv2d(x, w, bias, self.window, self.groups)

    def backward(self, grad: Array) -> Gradients:
        backend, x, w, geometry = self.backend, self.x, self.w, (self.window, self.groups)
        return [
            backend.conv2d_input_grad(grad, w, x.shape, *geometry) if self.needs[0] else None,
            backend.conv2d_weight_grad(grad, x, *geometry) if self.needs[1] else None,
            backend.bias_grad(grad) if self.needs[2] else None,
        ]


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters (height, width, in / groups, out) over images (batch, height, width, in)."""
    x = as_tensor(x, like=w if isinstance(w, Tensor) else None)
    w, bias = as_tensor(w, like=x), None if bias is None else as_tensor(bias, like=x)
    groups = whole(groups, "groups")
    _check_filters(x.shape, w.shape, groups)
    filters = w.shape[3]
    if bias is not None and bias.shape != (filters,):
        raise ShapeError(f"expected a bias of shape {(filters,)}, got {bias.shape}")
    window = window_over(x.shape, (w.shape[0], w.shape[1]), stride, padding, dilation)
    return fusion.start(Conv2d(window, groups), window.output_shape(x.shape, filters), x, w, bias)


def _check_filters(x_shape: Shape, w_shape: Shape, groups: int) -> None:
    check_images(x_shape)
    if len(w_shape) != 4 or 0 in w_shape:
        raise ShapeError(f"expected weights (height, width, in / groups, out), got {w_shape}")
    if w_shape[3] % groups:
        raise ShapeError(f"{w_shape[3]} filters do not divide into {groups} groups")
    channels = w_shape[2] * groups
    if x_shape[3] != channels:
        raise ShapeError(
            f"weights of shape {w_shape} expect {channels} input channels, but got images of "
            f"shape {x_shape}{NCHW if x_shape[1] == channels else ''}"
        )


class Im2col(Op):
    """Copying pixels into patches and adding patches into pixels are each other's gradient."""

    def __init__(self, window: Window, image_shape: Shape) -> None:
        self.window, self.image_shape = window, image_shape

    def forward(self, x: Array) -> Array:
        return self.backend.im2col(x, self.window)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.col2im(grad, self.image_shape, self.window)]


class Col2im(Im2col):
    def forward(self, columns: Array) -> Array:
        return self.backend.col2im(columns, self.image_shape, self.window)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.im2col(grad, self.window)]


def im2col(
    x: Any, size: Size, *, stride: Size = 1, padding: Padding = "valid", dilation: Size = 1
) -> Tensor:
    """A matrix with one row for each position of a window, holding the patch under it.

    `im2col(x, w.shape[:2]) @ w.reshape(-1, filters)` is `conv2d(x, w)`, one pixel to a row.
    """
    x = as_tensor(x)
    return apply(Im2col(window_over(x.shape, size, stride, padding, dilation), x.shape), x)


def col2im(
    columns: Any,
    image_shape: Sequence[int],
    size: Size,
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
) -> Tensor:
    """Add each row of an im2col matrix back into images, where its patch came from."""
    columns, shape = as_tensor(columns), tuple(whole(n, "image_shape", 0) for n in image_shape)
    window = window_over(shape, size, stride, padding, dilation)
    expected = (math.prod(window.output_shape(shape, 1)), window.taps * shape[3])
    if columns.shape != expected:
        raise ShapeError(f"images {shape} need a matrix of shape {expected}, got {columns.shape}")
    return apply(Col2im(window, shape), columns)
