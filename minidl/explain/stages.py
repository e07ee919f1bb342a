"""A trace as the page shows it: columns of feature maps, and the numbers behind each value."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.explain.fields import all_boxes, as_pixels
from minidl.explain.trace import Step, Trace, op_name
from minidl_kernels import Array, Pair, Window

Region = tuple[slice, slice]  # rows and columns

BUDGET = 2_600_000  # exact numbers on a page, of 4 bytes each
MOST_UNITS = 24  # shown of a layer without rows and columns
MOST_PIXELS = 320  # along a side of a feature map's picture
LABELS = {
    "conv2d": "conv",
    "max_pool2d": "max pool",
    "avg_pool2d": "avg pool",
    "conv_transpose2d": "transposed conv",
    "upsample2d": "upsample",
    "leaky_relu": "leaky ReLU",
    "relu": "ReLU",
    "relu6": "ReLU6",
    "silu": "SiLU",
    "gelu": "GELU",
}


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
    def working(self) -> "Working | None":
        """How the page works out one of its values, if it knows how."""
        head = self.steps[0]
        if not self.op or (self.op.elementwise and not _joins_branches(head)):
            return None
        return WORKINGS.get(op_name(self.op))

    @property
    def is_channelwise(self) -> bool:
        """Whether each channel comes from the same one of its input, as in a pool or a sum."""
        if not (self.working and self.op.has_weights):
            return bool(self.working)
        return bool(1 < self.op.groups == self.value.shape[2] == _input(self).shape[3])  # depthwise

    def cost(self) -> int:
        """How many numbers it takes to explain every position."""
        if self.value.ndim == 1:
            return 0
        outputs = self.value[..., 0].size * len(self.channels) * len(self.steps)
        return outputs + (self.working.cost(self, outputs) if self.working else 0)


def _joins_branches(step: Step) -> bool:
    return [source.value.shape for source in step.sources] == [step.value.shape] * 2


def describe(trace: Trace, channels: int) -> list[dict[str, Any]]:
    stages = _group(trace)
    for stage in stages:
        stage.channels = _most_active(stage, channels)
    limit = _fair_limit([stage.cost() for stage in stages], BUDGET)
    edges, grads = all_boxes(trace), trace.gradients(None)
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
    stage_of: dict[Step, Stage] = {}
    for step in trace.steps.values():
        sources = list(dict.fromkeys(stage_of[source] for source in step.sources))
        only = step.sources[0] if len(step.sources) == 1 else None
        follows = only and uses[only] == 1 and sources[0].steps[-1] is only
        if only and step.op.rearranges and not step.is_map:  # a flatten has nothing new to show
            stage_of[step] = sources[0]
        elif only and follows and _rescales(step):
            stage_of[step] = sources[0]
            sources[0].steps.append(step)
        else:
            stage_of[step] = Stage([step], sources, np.empty(0, int))
    return list(dict.fromkeys(stage_of.values()))


def _rescales(step: Step) -> bool:
    """Whether each output is a version of one input, as in an activation or a normalisation."""
    op, axes = step.op, step.op.reads_along
    mixes_channels = op.has_weights and -1 in (axes or ())
    same_place = not op.rearranges and (op.elementwise or axes is not None)
    return same_place and not mixes_channels and step.value.shape == step.sources[0].value.shape


def _most_active(stage: Stage, count: int) -> Array:
    value = stage.value
    if value.ndim == 1:
        return np.sort(np.argsort(-np.abs(value), kind="stable")[:MOST_UNITS])
    if (
        stage.is_channelwise
        and stage.op.window
        and stage.sources[0].steps[-1] is stage.steps[0].sources[0]
    ):
        return stage.sources[0].channels  # so that a channel can be followed through it
    if stage.op is None:  # red, green and blue stay in order
        return np.arange(min(value.shape[2], count))
    # A map that is bright all over says little, so rank by how much each varies.
    activity = _inner(value).std((0, 1)) if value[..., 0].size > 1 else np.abs(value[0, 0])
    return np.argsort(-activity, kind="stable")[:count]


def _inner(maps: Array) -> Array:
    """Without the border, where padding makes an edge that can outshine the whole picture."""
    return maps[2:-2, 2:-2] if min(maps.shape[:2]) >= 24 else maps


def _fair_limit(costs: list[int], budget: int) -> float:
    """The most that one stage may cost. What small stages leave unspent goes to the large."""
    for index, cost in enumerate(sorted(costs)):
        if cost > (share := budget / (len(costs) - index)):
            return share
        budget -= cost
    return math.inf


def _region(stage: Stage, limit: float) -> Region:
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
    if stage.working and stage.op.has_weights:
        labels[0] += " {}\u00d7{}".format(*stage.op.window.size)
    return {
        "name": stage.steps[0].name,
        "ops": labels,
        "shape": stage.value.shape,
        "zeros": float(np.mean(stage.value == 0)),
        "channels": stage.channels.tolist(),
        "channelwise": stage.is_channelwise,
    }


def _pictures(stage: Stage, edges: Array) -> dict[str, Any]:
    every = math.ceil(max(stage.value.shape[:2]) / MOST_PIXELS)
    maps = stage.value[::every, ::every, stage.channels].transpose(2, 0, 1)
    boxes = edges[:, 0, ..., 0]
    return {
        # Single values on a scale each would all look alike.
        "maps": np.stack([quantize(values) for values in maps])
        if maps[0].size > 1
        else quantize(maps),
        "rows": as_pixels(boxes[0::2].min(2)).T.tolist(),
        "columns": as_pixels(boxes[1::2].min(1)).T.tolist(),
    }


def quantize(values: Array) -> Array:
    """Scaled to fill -127..127, which is all that a picture needs."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    high = np.abs(_inner(values)).max() or np.abs(values).max() or 1
    return np.array(np.round(np.clip(values / high, -1, 1) * 127), np.int8)


def _numbers(stage: Stage, region: Region, grads: dict[Step, Array]) -> dict[str, Any]:
    rows, columns = region
    values = np.stack([_shown(stage, region, step.value) for step in stage.steps])
    peaks = [_peak(values[-1, ..., slot]) for slot in range(len(stage.channels))]
    numbers = {
        "region": [rows.start, columns.start, *values.shape[1:3]],
        "peaks": [(rows.start + row, columns.start + column) for row, column in peaks],
        "values": values,
    }
    return numbers | (stage.working.numbers(stage, region, grads) if stage.working else {})


def _shown(stage: Stage, region: Region, array: Array) -> Array:
    return array[0, *region][..., stage.channels]


def _sum_numbers(stage: Stage, region: Region, _: Any) -> dict[str, Any]:
    return {"terms": np.stack([_shown(stage, region, s.value) for s in stage.steps[0].sources])}


def _window_numbers(stage: Stage, region: Region) -> dict[str, Any]:
    window = stage.op.window
    under = tuple(_input_span(window, part, axis) for axis, part in enumerate(region))
    x = stage.op.backend.download(stage.steps[0].operands[0])[0][under]
    return {"window": window._asdict(), "origin": [part.start for part in under], "input": x}


def _convolution_numbers(stage: Stage, region: Region, _: Any) -> dict[str, Any]:
    download, (_, w, bias) = stage.op.backend.download, stage.steps[0].operands
    return _window_numbers(stage, region) | {
        "weights": np.moveaxis(download(w)[..., stage.channels], 3, 0),
        "bias": None if bias is None else download(bias)[stage.channels],
        "groups": stage.op.groups,
    }


def _pool_numbers(stage: Stage, region: Region, grads: dict[Step, Array]) -> dict[str, Any]:
    head, numbers = stage.steps[0], _window_numbers(stage, region)
    grad = _shown(stage, region, grads.get(head, np.zeros_like(head.value)))
    return numbers | {"input": numbers["input"][..., stage.channels], "grad": grad}


def _max_pool_numbers(stage: Stage, region: Region, grads: dict[Step, Array]) -> dict[str, Any]:
    winners = _shown(stage, region, stage.op.backend.download(stage.op.winners))
    return _pool_numbers(stage, region, grads) | {"winners": winners.astype(np.int32)}


def _input(stage: Stage) -> Array:
    return stage.steps[0].sources[0].value


def _pool_cost(stage: Stage, outputs: int) -> int:
    return outputs + _input(stage)[..., stage.channels].size


class Working(NamedTuple):
    """The numbers that the page's script needs to work out one value of an op."""

    numbers: Callable[[Stage, Region, dict[Step, Array]], dict[str, Any]]
    cost: Callable[[Stage, int], int]  # how many they are, given how many outputs are shown


WORKINGS = {
    "add": Working(_sum_numbers, lambda stage, outputs: 2 * outputs // len(stage.steps)),
    "conv2d": Working(_convolution_numbers, lambda stage, _: _input(stage).size),
    "max_pool2d": Working(_max_pool_numbers, _pool_cost),
    "avg_pool2d": Working(_pool_numbers, _pool_cost),
}


def _input_span(window: Window, positions: slice, axis: int) -> slice:
    """The part of the input that the window reads at those positions."""
    first, last = (
        n * window.stride[axis] - window.before[axis] for n in (positions.start, positions.stop - 1)
    )
    return slice(max(first, 0), max(last + window.span(axis), 0))
