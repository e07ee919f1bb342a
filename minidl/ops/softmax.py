"""Softmax: scores along an axis, as probabilities."""

from typing import Any

from minidl.checks import LARGEST, check_int
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl_kernels import Array, Shape


class AlongAxis(Op):
    def __init__(self, axis: int) -> None:
        self.axis, self.reads_along = axis, (axis,)


class Softmax(AlongAxis):
    def forward(self, x: Array) -> Array:
        self.y = self.backend.softmax(x, self.axis)  # exp(x) / sum(exp(x))
        return self.y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.softmax_grad(grad, self.y, self.axis)]  # y * (grad - sum(grad * y))


class LogSoftmax(AlongAxis):
    def forward(self, x: Array) -> Array:
        self.y = self.backend.softmax(x, self.axis, log=True)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        """grad - exp(y) * sum(grad)"""
        return [self.backend.softmax_grad(grad, self.y, self.axis, log=True)]


def softmax(x: Any, axis: int = -1) -> Tensor:
    """Turn scores along an axis into probabilities that sum to 1."""
    x = as_tensor(x)
    return apply(Softmax(_check_axis(x.shape, axis)), x)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = as_tensor(x)
    return apply(LogSoftmax(_check_axis(x.shape, axis)), x)


def _check_axis(shape: Shape, axis: int) -> int:
    if not -len(shape) <= check_int(axis, "axis", -LARGEST) < len(shape) or not shape[axis]:
        raise ShapeError(f"softmax needs scores along axis {axis}, got shape {shape}")
    return int(axis % len(shape))
