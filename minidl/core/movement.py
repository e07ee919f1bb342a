"""The ops that only move values about. Each one's gradient moves them back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.core.graph import Gradients, Op
from minidl.errors import ShapeError
from minidl.runtime.devices import backend_for, transfer
from minidl.runtime.storage import Storage
from minidl_kernels import Array, Shape


class Reshape(Op):
    rearranges = True

    def __init__(self, shape: Any) -> None:
        self.shape = _integers(shape)

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        try:
            return self.backend.reshape(x, self.shape)
        except ValueError:
            raise ShapeError(f"cannot reshape {x.shape} into {self.shape}") from None

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.reshape(grad, self.x_shape)]


class Transpose(Op):
    rearranges = True

    def __init__(self, axes: Any, ndim: int) -> None:
        self.axes = _integers(axes) or tuple(reversed(range(ndim)))

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Array) -> Gradients:
        return [grad.transpose(np.argsort([axis % grad.ndim for axis in self.axes]).tolist())]


class Index(Op):
    rearranges = True

    def __init__(self, index: Any) -> None:
        self.index = tuple(map(_copy_positions, index if isinstance(index, tuple) else [index]))

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        return self.backend.index(x, self.index)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.index_grad(grad, self.x_shape, self.index)]


class Move(Op):
    """A copy on another device, or of another type."""

    rearranges = elementwise = True

    def __init__(self, device: str, dtype: Any) -> None:
        self.output_device, self.target, self.dtype = device, backend_for(device), dtype

    def forward(self, x: Array) -> Array:
        self.x_dtype = x.dtype
        return transfer(x, self.backend, self.target, self.dtype)

    def backward(self, grad: Array) -> Gradients:
        return [transfer(grad, self.target, self.backend, self.x_dtype)]


def squeezed(shape: Shape, axis: Any) -> Shape:
    ones = [i for i, length in enumerate(shape) if length == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, len(shape))
    if not set(axes) <= set(ones):
        raise ShapeError(f"cannot squeeze axis {axis} of shape {shape}: its length is not 1")
    return tuple(length for i, length in enumerate(shape) if i not in axes)


def _integers(values: Any) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return tuple(values[0] if len(values) == 1 and np.iterable(values[0]) else values)


def _copy_positions(part: Any) -> Any:
    """The backward pass reads an index, and by then the caller may have changed its arrays."""
    if not isinstance(part, Storage | np.ndarray | Sequence):
        return part
    positions = np.array(part)
    return positions.astype(np.intp) if isinstance(part, Sequence) and not part else positions
