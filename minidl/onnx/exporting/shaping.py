"""ONNX nodes for the steps that only move values about."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from minidl.nn.graph_functions import decode
from minidl.onnx.exporting.arithmetic import Converter, common_order
from minidl.onnx.exporting.builder import (
    FLOAT,
    Builder,
    Order,
    Value,
    file_order,
    plain,
    same_memory,
    without,
)
from minidl_kernels import Pair

END = np.iinfo(np.int64).max  # ONNX's Slice stops at the end of an axis, as Python's does
WHOLE = slice(None)


def _reshape(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    new = b.expected[0].shape
    if new == x.shape and new.count(None) < 2:
        return x
    in_order = same_memory(x.shape, x.order, plain(x.ndim))
    name = x.name if in_order else b.get(x, plain(x.ndim), x.dtype)
    if x.ndim and None not in x.shape[1:] and new[1:] == (math.prod(x.shape[1:]),):
        if in_order and x.order[0]:  # Flatten needs the batch in front
            name = b.get(x, plain(x.ndim), x.dtype)
        return replace(b.result(b.node("Flatten", name), (0, 1)), flattened=x)
    # One value per channel, or one channel, can be an NCHW image at no cost.
    order = file_order(len(new))
    order = order if same_memory(new, order, plain(len(new))) else plain(len(new))
    return b.result(b.reshape(name, tuple(new[axis] for axis in order)), order)


def _transpose(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """No node: only the record of where its axes are changes."""
    axes = [axis % x.ndim for axis in axes]
    return b.result(x.name, tuple(map(axes.index, x.order)))


def _concatenate(b: Builder, *parts: Value, axis: int) -> Value:
    order = common_order(parts)
    names = (b.get(x, order, b.expected[0].dtype) for x in parts)
    return b.result(b.node("Concat", *names, axis=order.index(axis)), order)


def _split(b: Builder, x: Value, indices_or_sections: Any, axis: int) -> list[Value]:
    lengths = [part.shape[axis] for part in b.expected]
    if x.shape[axis] is None and np.iterable(indices_or_sections):
        pairs = pairwise([None, *indices_or_sections, None])
        names = [_slice(b, x.name, {x.axis(axis): slice(*ends)}) for ends in pairs]
    else:
        sizes = [] if None in lengths else [b.constant(lengths)]
        names = b.node_with(len(lengths), "Split", x.name, *sizes, axis=x.axis(axis))
    return [b.result(name, x.order, number) for number, name in enumerate(names)]


def pad(
    b: Builder, x: Value, widths: Sequence[Pair], value: float = 0, mode: str = "constant"
) -> Value:
    name, sides = b.get(x), [widths[axis] for axis in x.order]
    pads = b.constant(np.transpose(sides).ravel())
    if mode == "constant":
        return b.result(b.node("Pad", name, pads, b.constant(value, FLOAT)), x.order)
    padded = [(i, n, both) for i, (n, both) in enumerate(zip(x.stored_shape, sides)) if any(both)]
    if mode == "edge" or (mode == "reflect" and all(max(both) < n for _, n, both in padded)):
        return b.result(b.node("Pad", name, pads, mode=mode), x.order)
    for axis, length, both in padded:  # Pad has no such mode, so the pixels are looked up
        sources = np.pad(np.arange(length), both, mode)  # type: ignore[call-overload]
        name = b.node("Gather", name, b.constant(sources), axis=axis)
    return b.result(name, x.order)


def _index(b: Builder, x: Value, index: Sequence[Any]) -> Value:
    """NumPy's indexing in stages: the new axes, the slices, and then the positions."""
    given = [*map(decode, index)]
    parts = _one_per_axis(given, x.ndim)
    if len(parts) == x.ndim and all(isinstance(p, slice) and p == WHOLE for p in parts):
        return x
    name, old = x.name, [axis for axis, part in enumerate(parts) if part is not None]
    order = [old[axis] for axis in x.order]
    if new := [axis for axis, part in enumerate(parts) if part is None]:
        name = b.node("Unsqueeze", name, b.constant(new))
        for axis in new:
            order.insert(axis, axis)
    slices = {order.index(i): p for i, p in enumerate(parts) if isinstance(p, slice) and p != WHOLE}
    name = _slice(b, name, slices) if slices else name
    picks = {i: p for i, p in enumerate(parts) if not isinstance(p, slice | None)}
    if sum(map(np.ndim, picks.values())) and (len(picks) > 1 or np.ndim(*picks.values()) > 1):
        places = [i for i, p in enumerate(given) if isinstance(p, int | np.ndarray)]
        together = places[-1] - places[0] == len(places) - 1
        return _gather_together(b, name, tuple(order), picks, min(picks) if together else 0)
    for place in sorted(map(order.index, picks), reverse=True):
        name = b.node("Gather", name, b.constant(picks[order[place]]), axis=place)
    return b.result(name, without(tuple(order), (i for i in picks if not np.ndim(picks[i]))))


def _one_per_axis(index: list[Any], ndim: int) -> list[Any]:
    """The same index with no mask and no `...`."""
    parts: list[Any] = []
    for part in index:
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool
        parts += part.nonzero() if is_mask else [part]
    rest = [WHOLE] * (ndim - sum(part is not None and part is not ... for part in parts))
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:gap], *rest, *parts[gap + 1 :]]


def _slice(b: Builder, name: str, slices: dict[int, slice]) -> str:
    rows = []
    for axis, part in slices.items():
        step = part.step or 1
        first, last = (0, END) if step > 0 else (-1, -END)
        start, stop = first if part.start is None else part.start, part.stop
        rows.append((start, last if stop is None else stop, axis, step))
    return b.node("Slice", name, *map(b.constant, zip(*rows)))


def _gather_together(
    b: Builder, name: str, order: Order, picks: dict[int, Any], place: int
) -> Value:
    """Several arrays of positions broadcast together. NumPy puts their axes at `place`."""
    others = [axis for axis in range(len(order)) if axis not in picks]
    name = b.node("Transpose", name, perm=[order.index(axis) for axis in [*picks, *others]])
    positions = np.stack(np.broadcast_arrays(*picks.values()), -1)
    picked = range(place, place + positions.ndim - 1)
    rest = (axis for axis in range(b.expected[0].ndim) if axis not in picked)
    return b.result(b.node("GatherND", name, b.constant(positions)), (*picked, *rest))


CONVERTERS: dict[str, Converter] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "split": _split,
    "pad": pad,
    "index": _index,
}
