"""A value of the ONNX graph, for each example of a batch, in whatever layout it happens to be.

The graph only ever sees one example: a value's `shape` is what it would be in the file at a batch
of 1. The real batch is an extra first axis that no node can touch. So a file whose shapes say
"1" works for any batch, and all arithmetic on shapes is constant.

Transposes and reshapes only change how the data is labelled. It moves when an op asks for a layout
that it does not have, so images stay NHWC from one convolution to the next.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.onnx.program import UnsupportedError
from minidl_kernels import Array, Shape


@dataclass(frozen=True, eq=False)
class Value:
    data: Any  # a tensor with the batch first; for a constant, an array with a batch of 1
    shape: Shape
    order: Shape  # the axes as they lie in `data`, slowest first; any of length 1 may be missing
    known: Array | None = None  # its numbers in ONNX's layout, if a node may read them
    source: str = ""  # the initializer that it comes from, if it may be a weight

    @classmethod
    def of(cls, array: Any, source: str = "") -> "Value":
        array = np.asarray(array)
        return cls(array[None], array.shape, tuple(range(array.ndim)), array, source)

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.data, Tensor)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> Array:
        if self.known is None:
            raise UnsupportedError("weights, shapes or indices that depend on the input")
        return self.known

    def axis(self, number: int) -> int:
        if not -self.ndim <= number < self.ndim:
            raise ValueError(f"shape {self.shape} has no axis {number}")
        return number % self.ndim

    def holding(self, data: Any) -> "Value":
        """Other data, laid out alike."""
        return Value(data, self.shape, self.order)

    def order_with(self, *axes: int) -> Shape:
        """Its order, with any of these axes that it lacks."""
        return (*(axis for axis in axes if axis not in self.order), *self.order)

    def laid_out(self, order: Sequence[int]) -> Any:
        """Its data as (batch, *the lengths of these axes)."""
        data, moved = self.data, [axis for axis in order if axis in self.order]
        if self._long(order) != self._long(self.order):
            moved += [axis for axis in self.order if axis not in order]
            data = _with_shape(data, [self.shape[axis] for axis in self.order])
            data = data.transpose(0, *(1 + self.order.index(axis) for axis in moved))
        return _with_shape(data, [self.shape[axis] for axis in order])

    def to_numpy(self) -> Array:
        """The first example, in ONNX's layout."""
        return np.asarray(self.laid_out(range(self.ndim)))[0, ...]

    def transpose(self, axes: Sequence[int]) -> "Value":
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"{axes} is no order for the axes of shape {self.shape}")
        shape = tuple(self.shape[axis] for axis in axes)
        known = None if self.known is None else self.known.transpose(axes)
        return replace(self, shape=shape, order=tuple(map(axes.index, self.order)), known=known)

    def reshape(self, shape: Sequence[int]) -> "Value":
        """Data moves only if axes that merge are not side by side in it."""
        shape = tuple(shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} into {shape}")
        if shape == self.shape:
            return self
        runs = sorted(
            _matching_runs(self.shape, shape),
            key=lambda run: min(map(self.order_with(*run[0]).index, run[0])),
        )
        old, new = (tuple(axis for run in runs for axis in run[side]) for side in (0, 1))
        data = self.data if old == self._long(self.order) else self.laid_out(old)
        known = None if self.known is None else self.known.reshape(shape)
        return Value(data, shape, new, known, self.source)

    def with_ndim(self, ndim: int) -> "Value":
        """With axes of length 1 in front, as in broadcasting."""
        extra = ndim - self.ndim
        known = None if self.known is None else self.known[(None,) * extra + (...,)]
        order = tuple(axis + extra for axis in self.order)
        return replace(self, shape=(1,) * extra + self.shape, order=order, known=known)

    def _long(self, axes: Sequence[int]) -> Shape:
        return tuple(axis for axis in axes if self.shape[axis] != 1)


def from_data(data: Any, order: Sequence[int], ndim: int) -> Value:
    """The value whose axes lie in this order after the batch axis. Any others have length 1."""
    lengths = dict(zip(order, data.shape[1:], strict=True))
    return Value(data, tuple(lengths.get(axis, 1) for axis in range(ndim)), tuple(order))


def integers(value: Any) -> list[int]:
    """From an attribute or an input: many options have changed from the one to the other."""
    numbers = value.array if isinstance(value, Value) else () if value is None else value
    if np.size(numbers) > 2**16:
        raise ValueError(f"expected a short list of numbers, not {np.size(numbers):,}")
    return [int(number) for number in np.ravel(numbers)]


def _with_shape(data: Any, lengths: Sequence[int]) -> Any:
    return data if data.shape[1:] == tuple(lengths) else data.reshape(len(data), *lengths)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same values. Length 1 is skipped."""
    before, after = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    if 0 in old:
        yield before, after
        return
    while before:
        ours, theirs = [before.pop(0)], [after.pop(0)]
        while gap := math.prod(old[i] for i in ours) - math.prod(new[i] for i in theirs):
            (ours if gap < 0 else theirs).append((before if gap < 0 else after).pop(0))
        yield ours, theirs
