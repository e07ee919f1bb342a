"""Ops that only move values about. Each works on the data in whatever layout it has."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from minidl.onnx import limits
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, from_data, integers
from minidl.ops import shaping
from minidl.ops.selection import where


@handles("Identity")
def identity(_: Step, x: Value) -> Value:
    return x


@handles("Transpose")
def transpose(_: Step, x: Value, *, perm: list[int] | None = None) -> Value:
    return x.transpose(perm or list(reversed(range(x.ndim))))


@handles("Reshape")
def reshape(_: Step, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    lengths = [n if n or allowzero else x.shape[i] for i, n in enumerate(integers(shape))]
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size // -math.prod(lengths)
    return x.reshape(lengths)


@handles("Flatten")
def flatten(_: Step, x: Value, *, axis: int = 1) -> Value:
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@handles("Squeeze")
def squeeze(_: Step, x: Value, axes: Value | None = None) -> Value:
    gone = {x.axis(axis) for axis in integers(axes)}
    return x.reshape([n for i, n in enumerate(x.shape) if (i not in gone if axes else n != 1)])


@handles("Unsqueeze")
def unsqueeze(_: Step, x: Value, axes: Value) -> Value:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), integers(axes)).shape)


@handles("DepthToSpace")
def depth_to_space(_: Step, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, channels, height, width), k = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape([n, k, k, channels // k**2, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        x = x.reshape([n, channels // k**2, k, k, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return x.reshape([n, channels // k**2, height * k, width * k])


@handles("SpaceToDepth")
def space_to_depth(_: Step, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, channels, height, width), k = x.shape, blocksize
    x = x.reshape([n, channels, height // k, k, width // k, k])
    x = x.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return x.reshape([n, channels * k * k, height // k, width // k])


@handles("Concat")
def concat(step: Step, *parts: Value, axis: int) -> Value:
    first = max(parts, key=lambda part: (not part.is_constant, part.size))
    axis = first.axis(axis)
    if len({(x.shape[:axis], x.shape[axis + 1 :], x.ndim) for x in parts}) > 1:
        raise ValueError(f"cannot join shapes {[x.shape for x in parts]} along axis {axis}")
    order = first.order_with(axis)
    place = 1 + order.index(axis)
    if first.is_constant:
        return from_data(np.concat([x.laid_out(order) for x in parts], place), order, first.ndim)
    data = [step.operand(x, order, position) for position, x in enumerate(parts)]
    if any(x.is_constant for x in parts):  # such as a class token: broadcast it over the batch
        corners = data[parts.index(first)][(slice(None), *[slice(1)] * len(order))]
        data = [where(False, corners, d) if x.is_constant else d for x, d in zip(parts, data)]
    return from_data(shaping.concatenate(data, place), order, first.ndim)


@handles("Split")
def split(
    step: Step, x: Value, lengths: Value | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis, count = x.axis(axis), len(step.node.outputs)
    sizes = integers(lengths) or [math.ceil(x.shape[axis] / count)] * count
    if len(sizes) != count or (lengths and sum(sizes) != x.shape[axis]):
        raise ValueError(f"cannot split a length of {x.shape[axis]} into {sizes}")
    order = x.order_with(axis)
    cut: Any = np.split if x.is_constant else shaping.split
    parts = cut(x.laid_out(order), list(accumulate(sizes[:-1])), 1 + order.index(axis))
    return [from_data(part, order, x.ndim) for part in parts]


def _index(x: Value, by_axis: dict[int, Any]) -> Value:
    """With slices, or with positions along one axis."""
    order = x.order_with(*by_axis)
    index = (slice(None), *(by_axis.get(axis, slice(None)) for axis in order))
    return from_data(x.laid_out(order)[index], order, x.ndim)


@handles("Slice")
def slice_(_: Step, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts, by_axis = integers(starts), {}
    axes, steps = integers(axes) or range(len(starts)), integers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, integers(ends), steps, strict=True):
        length = x.shape[x.axis(axis)]
        kept = range(length)[max(start, -length) : end : step]  # ONNX never starts before 0
        if kept != range(length):
            stop = None if kept.stop < 0 else kept.stop
            by_axis[x.axis(axis)] = slice(kept.start, stop, step) if kept else slice(0, 0)
    return _index(x, by_axis) if by_axis else x


@handles("Gather")
def gather(_: Step, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, positions = x.axis(axis), indices.array.ravel()
    shape, length = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if ((positions < -length) | (positions >= length)).any():
        raise ValueError(f"an index is out of range for a length of {length}")
    positions = positions % max(length, 1)
    if positions.size and (np.diff(positions) == 1).all():  # a slice, which copies nothing
        first, count = int(positions[0]), len(positions)
        x = x if count == length else _index(x, {axis: slice(first, first + count)})
    else:
        x = _index(x, {axis: positions})
    return x.reshape(shape)


def _broadcast(x: Value, shape: Any) -> Value:
    limits.check_size(shape)
    shape = np.broadcast_shapes(x.shape, tuple(shape))
    x = x.with_ndim(len(shape))
    order = x.order_with(*(axis for axis, n in enumerate(shape) if n != 1))
    data, lengths = x.laid_out(order), [shape[axis] for axis in order]
    if x.is_constant:
        return Value(np.broadcast_to(data, (len(data), *lengths)), shape, order)
    if shape != x.shape:
        ones = np.ones([1, *(shape[i] if x.shape[i] == 1 else 1 for i in order)], data.dtype)
        data = data & ones if data.dtype == bool else data * ones
    return Value(data, shape, order)


@handles("Expand")
def expand(_: Step, x: Value, shape: Value) -> Value:
    return _broadcast(x, integers(shape))


@handles("Tile")
def tile(_: Step, x: Value, repeats: Value) -> Value:
    pairs = list(zip(integers(repeats), x.shape, strict=True))
    spread = x.reshape([n for length in x.shape for n in (1, length)])
    tiles = _broadcast(spread, [n for pair in pairs for n in pair])
    return tiles.reshape([count * length for count, length in pairs])


@handles("Pad")
def pad(
    _: Step, x: Value, pads: Value, fill: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    chosen, amounts = [x.axis(axis) for axis in integers(axes)] or range(x.ndim), integers(pads)
    sides = zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True)
    widths = {axis: (before, after) for axis, before, after in sides if before or after}
    limits.check_size(n + sum(widths.get(axis, ())) for axis, n in enumerate(x.shape))
    crops = {
        axis: slice(max(-before, 0), x.shape[axis] + min(after, 0))
        for axis, (before, after) in widths.items()
        if min(before, after) < 0
    }
    x = _index(x, crops) if crops else x
    order = x.order_with(*widths)
    table = np.maximum([(0, 0), *(widths.get(axis, (0, 0)) for axis in order)], 0)
    if x.data.dtype.kind != "f" and not x.is_constant:
        raise UnsupportedError("padding integers or booleans that depend on the input")
    value = fill.array.item() if fill and fill.size and mode == "constant" else 0
    padded = shaping.pad(x.laid_out(order), table, mode=mode, value=value)
    return from_data(
        padded.numpy().astype(x.data.dtype) if x.is_constant else padded, order, x.ndim
    )
