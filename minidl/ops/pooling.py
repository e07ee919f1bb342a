"""Pooling shrinks each channel. Its sums are in minidl_kernels/reference/pooling.py."""

from typing import Any

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.ops.windows import Padding, Size, pool_window
from minidl_kernels import Array, Window


class MaxPool2d(Op):
    monotone = keeps_probabilities = True
    window: Window

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        y, self.winners = self.backend.max_pool(x, self.window)  # and where in its window each is
        return y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.max_pool_grad(grad, self.winners, self.x_shape, self.window)]


class AvgPool2d(Op):
    keeps_probabilities = True
    window: Window

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        return self.backend.avg_pool(x, self.window)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.avg_pool_grad(grad, self.x_shape, self.window)]


def max_pool2d(x: Any, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> Tensor:
    """The largest value in each window. A tie goes to the first; `stride` defaults to `size`."""
    x = as_tensor(x)
    return apply(MaxPool2d(pool_window(x.shape, size, stride, padding)), x)


def avg_pool2d(x: Any, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    x = as_tensor(x)
    return apply(AvgPool2d(pool_window(x.shape, size, stride, padding)), x)
