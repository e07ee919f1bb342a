"""Pooling: shrink each channel by summarising small windows."""

from typing import Any

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops import fusion
from minidl.ops.windows import Padding, Size, window_over
from minidl.tensor import Tensor, apply, as_tensor
from minidl_kernels import Array, Shape, Window


class MaxPool2d(Op):
    mixes = True

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        y, self.winners = self.backend.max_pool(x, self.window)
        return y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.max_pool_grad(grad, self.winners, self.x_shape, self.window)]


class AvgPool2d(Op):
    mixes = True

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
    window = _pool_window(x.shape, size, stride, padding)
    shape = window.output_shape(x.shape, x.shape[3])
    return fusion.extend(MaxPool2d(window), shape, x, pool=window)


def avg_pool2d(x: Any, size: Size, *, stride: Size | None = None, padding: Padding = 0) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    x = as_tensor(x)
    return apply(AvgPool2d(_pool_window(x.shape, size, stride, padding)), x)


def _pool_window(shape: Shape, size: Size, stride: Size | None, padding: Padding) -> Window:
    window = window_over(shape, size, size if stride is None else stride, padding, 1)
    (height, width), (top, left), (bottom, right) = window.size, window.before, window.after
    if max(top, bottom) > height // 2 or max(left, right) > width // 2:
        raise ShapeError(
            f"padding {padding} is more than half of the {height}x{width} window, "
            f"over images of shape {shape}"
        )
    return window
