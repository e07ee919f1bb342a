"""Convolutions and pools, over one axis or two."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl import nn
from minidl.onnx import limits
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, from_data
from minidl.ops.shaping import pad
from minidl_kernels import Array, Pair

Numbers = Sequence[int] | None


def channels_last(function: Callable[[Any], Any], x: Value) -> Value:
    """Run a function of (batch, ..., channels) on a value that ONNX sees as (n, channels, ...)."""
    order = (*range(2, x.ndim), 1)
    if x.shape[0] == 1:
        return from_data(function(x.laid_out(order)), order, x.ndim)
    data = x.laid_out((0, *order))  # each example is several images
    y = function(data.reshape(len(data) * x.shape[0], *data.shape[2:]))
    return from_data(y.reshape(len(data), x.shape[0], *y.shape[1:]), (0, *order), x.ndim)


def _on_images(function: Callable[[Any], Any], x: Value) -> Value:
    """A sequence is taken as an image one pixel high."""
    y = channels_last(function, x.reshape([*x.shape[:2], *_pair(x.shape[2:])]))
    return y if x.ndim == 4 else y.reshape([*y.shape[:2], y.shape[3]])


def _pair(numbers: Numbers, default: int = 1) -> Pair:
    if numbers and len(numbers) > 2:
        raise UnsupportedError(f"{len(numbers)}-D windows")
    *_, rows, columns = default, default, *(numbers or ())
    return rows, columns


class Axis(NamedTuple):
    """How a window moves along the rows, or along the columns."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def sides(self) -> Pair:
        return self.before, self.after

    def padded_by(self, total: int, auto_pad: str) -> "Axis":
        """Split evenly, with the odd pixel at the end for SAME_UPPER and otherwise at the start."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def same(self, auto_pad: str) -> "Axis":
        if not auto_pad.startswith("SAME"):
            return self
        last_start = (math.ceil(self.length / self.stride) - 1) * self.stride
        return self.padded_by(max(last_start + self.span - self.length, 0), auto_pad)

    def rounded_up(self) -> "Axis":
        """For `ceil_mode`: room for a last window that overhangs, unless it misses the image."""
        room = self.length + sum(self.sides) - self.span
        last_start = math.ceil(room / self.stride) * self.stride
        starts_inside = last_start < self.before + self.length
        return self._replace(after=self.after + (last_start - room) * starts_inside)


def _axes(x: Value, size: Numbers, strides: Numbers, dilations: Numbers, pads: Numbers) -> Any:
    count, pads = x.ndim - 2, pads or ()
    if len(size or ()) != count or count < 1:
        raise ValueError(f"a window of {size} does not suit shape {x.shape}")
    steps = map(_pair, (x.shape[2:], size, strides, dilations))
    return list(map(Axis, *steps, _pair(pads[:count], 0), _pair(pads[count:], 0)))


def _steps(rows: Axis, columns: Axis) -> dict[str, Any]:
    """As a person would write them: one number where that says it all."""

    def short(a: Any, b: Any) -> Any:
        return a if a == b and isinstance(a, int) else (a, b)

    return {
        "stride": short(rows.stride, columns.stride),
        "padding": short(short(*rows.sides), short(*columns.sides)),
    }


def _convolve(
    step: Step, kind: Any, x: Value, w: Value, bias: Any, axes: list[Axis], **options: Any
) -> Value:
    size, dilation = (axes[0].size, axes[1].size), (axes[0].dilation, axes[1].dilation)
    options |= _steps(*axes) | {"dilation": 1 if dilation == (1, 1) else dilation}
    layer = kind(kernel_size=size, use_bias=bias is not None, **options)
    weight = w.array.reshape(*w.shape[:2], *size).transpose(2, 3, 1, 0)
    return _on_images(step.layer(layer, w.source, weight=weight, bias=bias and bias.array), x)


@handles("Conv")
def conv(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    axes = [axis.same(auto_pad) for axis in _axes(x, w.shape[2:], strides, dilations, pads)]
    return _convolve(step, nn.Conv2D, x, w, bias, axes, filters=w.shape[0], groups=group)


@handles("ConvTranspose")
def conv_transpose(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    axes, extras = _axes(x, w.shape[2:], strides, dilations, pads), [*_pair(output_padding, 0)]
    for i, axis in enumerate(axes):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = _pair(output_shape)[i] if output_shape else axis.length * axis.stride
            excess = (axis.length - 1) * axis.stride + axis.span + extras[i] - wanted
            axes[i] = axis.padded_by(max(excess, 0), auto_pad)
            extras[i] -= min(excess, 0)
    options = {"filters": w.shape[1] * group, "groups": group}
    extra = tuple(extras) if any(extras) else 0
    return _convolve(step, nn.ConvTranspose2D, x, w, bias, axes, output_padding=extra, **options)


@handles("MaxPool", "AveragePool")
def pool(
    step: Step,
    x: Value,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
) -> Value:
    asked = [axis.same(auto_pad) for axis in _axes(x, kernel_shape, strides, dilations, pads)]
    if any(axis.span != axis.size for axis in asked):
        raise UnsupportedError("dilated pooling")
    axes = [axis.rounded_up() for axis in asked] if ceil_mode and auto_pad == "NOTSET" else asked
    limits.check_size(axis.length + sum(axis.sides) for axis in axes)
    # minidl's pools pad by at most half of their window.
    apart = any(max(axis.sides) > axis.size // 2 for axis in axes)
    inner = [axis._replace(before=0, after=0) for axis in axes] if apart else axes
    kind, fill = (nn.MaxPool2D, -math.inf) if step.op == "MaxPool" else (nn.AvgPool2D, 0)
    layer = step.layer(kind((axes[0].size, axes[1].size), **_steps(*inner)))

    def run(images: Any) -> Any:
        widths = [(0, 0), *(axis.sides for axis in axes), (0, 0)]
        y = layer(pad(images, widths, value=fill) if apart else images)
        if kind is nn.MaxPool2D:
            return y
        # Its mean was over the whole window, of which only a share counts.
        shares = np.outer(*map(_counted, asked, y.shape[1:3], [count_include_pad] * 2))
        return y if (shares == 1).all() else y / shares[:, :, None].astype(np.float32)

    return _on_images(run, x)


def _counted(axis: Axis, windows: int, with_padding: int) -> Array:
    """The share of each window that lies on the image, or on the padding that was asked for."""
    starts = np.arange(windows) * axis.stride - axis.before
    low, high = (-axis.before, axis.length + axis.after) if with_padding else (0, axis.length)
    inside: Array = np.minimum(starts + axis.size, high) - np.maximum(starts, low)
    return inside / axis.size
