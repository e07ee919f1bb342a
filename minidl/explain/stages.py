"""A trace as the page shows it: columns of feature maps, and the numbers behind each value."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.devices import backend_for
from minidl.explain.centres import WINDOWED
from minidl.explain.fields import POINTWISE, all_edges, as_pixels
from minidl.explain.trace import Step, Trace, op_name
from minidl.operators import Add
from minidl.ops.convolution import Conv2d
from minidl.ops.pooling import MaxPool2d
from minidl_kernels import Array, Pair, Window

BUDGET = 2_600_000  # exact numbers on a page, of 4 bytes each
MOST_UNITS = 24  # shown of a layer without rows and columns
MOST_PIXELS = 320  # along a side of a feature map's picture
LABELS = {"conv2d": "conv", "max_pool2d": "max pool", "avg_pool2d": "avg pool", "relu": "ReLU"}


@dataclass(eq=False)
class Stage:
    """An op, with those after it that act value by value: a convolution and its ReLU, say."""

    steps: list[Step]
    sources: list["Stage"]
    channels: Array  # those on the page

    @property
    def op(self) -> Any:
        return self.steps[0].op

    @property
    def value(self) -> Array:
        last = self.steps[-1]
        return last.value[0] if last.is_map else last.value.ravel()

    @property
    def is_sum(self) -> bool:
        shapes = [source.value.shape for source in self.steps[0].sources]
        return type(self.op) is Add and shapes == [self.steps[0].value.shape] * 2

    def cost(self) -> int:
        """How many numbers it takes to explain every position."""
        if self.value.ndim == 1:
            return 0
        outputs = self.value[..., 0].size * len(self.channels) * (len(self.steps) + 2 * self.is_sum)
        if not isinstance(self.op, WINDOWED):
            return outputs
        x = self.steps[0].sources[0].value
        is_conv = isinstance(self.op, Conv2d)
        return outputs + x.size if is_conv else 2 * outputs + x[..., self.channels].size


def describe(trace: Trace, channels: int) -> list[dict[str, Any]]:
    stages = _group(trace)
    for stage in stages:
        stage.channels = _most_active(stage, channels)
    limit = _fair_limit([stage.cost() for stage in stages], BUDGET)
    edges, grads = all_edges(trace), trace.gradients(None)
    columns = []
    for stage in stages:
        column = _outline(stage) | {"sources": [stages.index(s) for s in stage.sources]}
        if stage.value.ndim == 1:
            column["values"] = stage.value[stage.channels]
        else:
            column |= _pictures(stage, edges[stage.steps[-1]])
            column |= _numbers(stage, _region(stage, limit), grads)
        columns.append(column)
    return columns


def _group(trace: Trace) -> list[Stage]:
    uses = Counter(source for step in trace.steps.values() for source in step.sources)
    home: dict[Step, Stage] = {}
    for step in trace.steps.values():
        sources = list(dict.fromkeys(home[source] for source in step.sources))
        only = step.sources[0] if len(step.sources) == 1 else None
        follows = only and uses[only] == 1 and sources[0].steps[-1] is only
        if only and step.op.rearranges and not step.is_map:  # a flatten has nothing new to show
            home[step] = sources[0]
        elif only and follows and isinstance(step.op, POINTWISE) and _alike(step, only):
            home[step] = sources[0]
            sources[0].steps.append(step)
        else:
            home[step] = Stage([step], sources, np.empty(0, int))
    return list(dict.fromkeys(home.values()))


def _alike(a: Step, b: Step) -> bool:
    return a.value.shape == b.value.shape


def _most_active(stage: Stage, count: int) -> Array:
    value = stage.value
    if value.ndim == 1:
        return np.sort(np.argsort(-np.abs(value), kind="stable")[:MOST_UNITS])
    if _is_pool(stage) and stage.sources[0].steps[-1] is stage.steps[0].sources[0]:
        return stage.sources[0].channels  # so that a channel can be followed through it
    if stage.op is None:  # red, green and blue stay in order
        return np.arange(min(value.shape[2], count))
    # A map that is bright all over says little, so rank by how much each varies.
    activity = _inner(value).std((0, 1)) if value[..., 0].size > 1 else np.abs(value[0, 0])
    return np.argsort(-activity, kind="stable")[:count]


def _inner(maps: Array) -> Array:
    """Without the border, where padding makes an edge that can outshine the whole picture."""
    return maps[2:-2, 2:-2] if min(maps.shape[:2]) >= 24 else maps


def _is_pool(stage: Stage) -> bool:
    return isinstance(stage.op, WINDOWED) and not isinstance(stage.op, Conv2d)


def _fair_limit(costs: list[int], budget: int) -> float:
    """The most that one stage may cost. What small stages leave unspent goes to the large."""
    for index, cost in enumerate(sorted(costs)):
        if cost > (share := budget / (len(costs) - index)):
            return share
        budget -= cost
    return math.inf


def _region(stage: Stage, limit: float) -> tuple[slice, slice]:
    """The most active rectangle of positions that `limit` pays for."""
    maps = stage.value[..., stage.channels]
    changes = (np.diff(maps, axis=axis, prepend=maps.take([0], axis)) for axis in (0, 1))
    activity = np.hypot(*changes).sum(2)
    scale = math.sqrt(min(limit / stage.cost(), 1))
    height, width = (max(int(length * scale), 1) for length in activity.shape)
    bands = sliding_window_view(activity, height, axis=0).sum(2)
    totals = sliding_window_view(bands, width, axis=1).sum(2)
    top, left = _peak(totals)
    return slice(top, top + height), slice(left, left + width)


def _peak(values: Array) -> Pair:
    return divmod(int(values.argmax()), int(values.shape[1]))


def _outline(stage: Stage) -> dict[str, Any]:
    names = [op_name(step.op) if step.op else "input" for step in stage.steps]
    labels = [LABELS.get(name, name.replace("_", " ")) for name in names]
    if isinstance(stage.op, Conv2d):
        labels[0] += " {}\u00d7{}".format(*stage.op.window.size)
    return {
        "name": stage.steps[0].name,
        "ops": labels,
        "shape": stage.value.shape,
        "zeros": float(np.mean(stage.value == 0)),
        "channels": stage.channels.tolist(),
        "channelwise": _is_pool(stage) or stage.is_sum,
    }


def _pictures(stage: Stage, edges: Array) -> dict[str, Any]:
    every = math.ceil(max(stage.value.shape[:2]) / MOST_PIXELS)
    maps = stage.value[::every, ::every, stage.channels].transpose(2, 0, 1)
    boxes = edges[:, 0, ..., 0]
    return {
        # Single values on a scale each would all look alike.
        "maps": np.stack([shades(values) for values in maps]) if maps[0].size > 1 else shades(maps),
        "rows": as_pixels(boxes[0::2].min(2)).T.tolist(),
        "columns": as_pixels(boxes[1::2].min(1)).T.tolist(),
    }


def shades(values: Array) -> Array:
    """Scaled to fill -127..127, which is all that a picture needs."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    high = np.abs(_inner(values)).max() or np.abs(values).max() or 1
    return np.array(np.round(np.clip(values / high, -1, 1) * 127), np.int8)


def _numbers(stage: Stage, region: tuple[slice, slice], grads: dict[Step, Array]) -> dict[str, Any]:
    def kept(array: Array) -> Array:
        return array[0, *region][..., stage.channels]

    head, op, (rows, columns) = stage.steps[0], stage.op, region
    values = np.stack([kept(step.value) for step in stage.steps])
    peaks = [_peak(values[-1, ..., slot]) for slot in range(len(stage.channels))]
    numbers: dict[str, Any] = {
        "region": [rows.start, columns.start, *values.shape[1:3]],
        "peaks": [(rows.start + row, columns.start + column) for row, column in peaks],
        "values": values,
    }
    if stage.is_sum:
        numbers["terms"] = np.stack([kept(source.value) for source in head.sources])
    if not isinstance(op, WINDOWED):
        return numbers
    download = backend_for(op.backend.device).download
    under = tuple(_under(op.window, part, axis) for axis, part in enumerate(region))
    x = download(head.operands[0])[0][under]
    numbers |= {"window": op.window._asdict(), "origin": [part.start for part in under]}
    if isinstance(op, Conv2d):
        w, bias = (
            None if a is None else download(a)[..., stage.channels] for a in head.operands[1:]
        )
        assert w is not None
        return numbers | {
            "input": x,
            "weights": np.moveaxis(w, 3, 0),
            "bias": bias,
            "groups": op.groups,
        }
    if isinstance(op, MaxPool2d):
        numbers["winners"] = kept(download(op.winners)).astype(np.int32)
    grad = grads.get(head, np.zeros_like(head.value))
    return numbers | {"input": x[..., stage.channels], "grad": kept(grad)}


def _under(window: Window, positions: slice, axis: int) -> slice:
    """The part of the input that the window reads at those positions."""
    first, last = (
        n * window.stride[axis] - window.before[axis] for n in (positions.start, positions.stop - 1)
    )
    return slice(max(first, 0), max(last + window.span(axis), 0))
