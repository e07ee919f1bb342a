"""The two halves of a convolution's data movement, as ops of their own for study."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.checks import check_int
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.windows import Padding, Size, window_over
from minidl_kernels import Array, Shape, Window


class Im2col(Op):
    """Copying pixels into patches and adding patches into pixels are each other's gradient."""

    def __init__(self, patch: Window, image_shape: Shape) -> None:
        self.patch, self.image_shape = patch, image_shape

    def forward(self, x: Array) -> Array:
        return self.backend.im2col(x, self.patch)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.col2im(grad, self.image_shape, self.patch)]


class Col2im(Im2col):
    def forward(self, columns: Array) -> Array:
        return self.backend.col2im(columns, self.image_shape, self.patch)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.im2col(grad, self.patch)]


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
    columns, shape = as_tensor(columns), tuple(check_int(n, "image_shape", 0) for n in image_shape)
    window = window_over(shape, size, stride, padding, dilation)
    expected = (math.prod(window.output_shape(shape, 1)), window.taps * shape[3])
    if columns.shape != expected:
        raise ShapeError(f"images {shape} need a matrix of shape {expected}, got {columns.shape}")
    return apply(Col2im(window, shape), columns)
