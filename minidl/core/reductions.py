"""The ops behind `sum`, `mean`, `max`, `var` and their kin."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.core.graph import Gradients, Op
from minidl.errors import ShapeError
from minidl_kernels import Array, Shape

Axis = int | Iterable[int] | None


class Reduction(Op):
    """A back end leaves each reduced axis in the shape, with length 1: that is `kept_shape`."""

    keeps_probabilities = True

    def __init__(self, x_shape: Shape, axis: Any, keepdims: bool) -> None:
        every = tuple(range(len(x_shape)))
        self.axes = self.reads_along = (
            every if axis is None else normalize_axis_tuple(axis, len(every))
        )
        self.x_shape, self.dropped = x_shape, () if keepdims else self.axes
        self.count = float(math.prod([x_shape[axis] for axis in self.axes]))
        self.kept_shape = tuple([1 if i in self.axes else x_shape[i] for i in every])


class Sum(Reduction):
    def forward(self, x: Array) -> Array:
        return self.backend.sum(x, self.axes).squeeze(self.dropped)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.xp.broadcast_to(grad.reshape(self.kept_shape), self.x_shape)]


class Mean(Reduction):
    def forward(self, x: Array) -> Array:
        total = self.backend.sum(x, self.axes)
        return self.backend.map(np.divide, total, self.count).squeeze(self.dropped)

    def backward(self, grad: Array) -> Gradients:
        each = self.backend.map(np.divide, grad, self.count)
        return [self.backend.xp.broadcast_to(each.reshape(self.kept_shape), self.x_shape)]


class Max(Reduction):
    def forward(self, x: Array) -> Array:
        if not self.count:
            raise ShapeError(f"shape {x.shape} has no values to take the largest or smallest of")
        self.x, self.y = x, self.extreme(x)
        return self.y.squeeze(self.dropped)

    def extreme(self, x: Array) -> Array:
        return self.backend.max(x, self.axes)

    def backward(self, grad: Array) -> Gradients:
        """Equal maxima split the gradient between them."""
        backend, x, y = self.backend, self.x, self.y
        is_maximum = backend.map(_where_equal, x, y, backend.full(y.shape, 1, y.dtype))
        each = backend.map(np.divide, grad.reshape(y.shape), backend.sum(is_maximum, self.axes))
        return [backend.map(_where_equal, x, y, each)]


class Min(Max):
    def extreme(self, x: Array) -> Array:
        return self.backend.map(np.negative, super().extreme(self.backend.map(np.negative, x)))


class Var(Reduction):
    def __init__(self, x_shape: Shape, axis: Any, keepdims: bool, ddof: float) -> None:
        super().__init__(x_shape, axis, keepdims)
        self.ddof, self.freedom = ddof, max(self.count - ddof, 0.0)

    def forward(self, x: Array) -> Array:
        each, total = self.backend.map, self.backend.sum
        self.x, self.mean = x, each(np.divide, total(x, self.axes), self.count)
        squares = each(lambda x, mean: (x - mean) * (x - mean), x, self.mean)
        return each(np.divide, total(squares, self.axes), self.freedom).squeeze(self.dropped)

    def backward(self, grad: Array) -> Gradients:
        slope = self.backend.map(np.divide, grad.reshape(self.kept_shape), self.freedom / 2)
        return [
            self.backend.map(lambda x, mean, slope: (x - mean) * slope, self.x, self.mean, slope)
        ]


class Std(Var):
    def forward(self, x: Array) -> Array:
        self.y = self.backend.map(np.sqrt, super().forward(x))
        return self.y

    def backward(self, grad: Array) -> Gradients:
        """Where all values are equal the root has no slope, and PyTorch too gives 0."""
        return super().backward(
            self.backend.map(lambda g, y: np.where(y == 0, 0, g / (2 * y)), grad, self.y)
        )


def _where_equal(a: Any, b: Any, value: Any) -> Any:
    return (a == b) * value
