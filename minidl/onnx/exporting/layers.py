"""ONNX nodes for products, windows, norms and resizing. Most of them need NCHW."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minidl.onnx.exporting.arithmetic import Converter, broadcast
from minidl.onnx.exporting.builder import FLOAT, NCHW, Builder, Value, channels_first, fixed, plain
from minidl.onnx.exporting.shaping import pad
from minidl.ops.resampling import check_scale, upsample2d
from minidl.ops.windows import window_over
from minidl.runtime.devices import use_backend
from minidl_kernels import Window

FILTERS = (3, 2, 0, 1)  # ours are (height, width, in, out), and ONNX's (out, in, height, width)


def _window(image: Value, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    return window_over((1, *image.item_shape), size, stride, padding, dilation)


def _geometry(window: Window) -> dict[str, Any]:
    pads = *window.before, *window.after
    return {"kernel_shape": window.size, "strides": window.stride, "pads": pads}


def _convolve(
    op: str, b: Builder, x: Value, w: Value, bias: Value | None, window: Window, **more: Any
) -> Value:
    inputs = b.get(x, NCHW), b.get(w, FILTERS), *([b.get(bias)] if bias else [])
    name = b.node(op, *inputs, **_geometry(window), dilations=window.dilation, **more)
    return b.result(name, NCHW)


def _conv2d(b: Builder, x: Value, w: Value, bias: Value | None, groups: int, **steps: Any) -> Value:
    return _convolve("Conv", b, x, w, bias, _window(x, w.shape[:2], **steps), group=groups)


def _conv_transpose2d(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None,
    groups: int,
    output_padding: Any,
    **steps: Any,
) -> Value:
    y = b.expected[0]
    window = _window(y, w.shape[:2], **steps)
    extra = [  # "same" can need some too, when the stride is longer than the filter
        (y.shape[1 + i] + window.before[i] + window.after[i] - window.span(i)) % window.stride[i]
        for i in (0, 1)
    ]
    return _convolve("ConvTranspose", b, x, w, bias, window, group=groups, output_padding=extra)


def _pool(op: str, more: dict[str, int], b: Builder, x: Value, **steps: Any) -> Value:
    window = _window(x, **steps)
    if window.size == x.shape[1:3] and not any([*window.before, *window.after]):
        return b.result(b.node(f"Global{op}", b.get(x, NCHW)), NCHW)
    return b.result(b.node(op, b.get(x, NCHW), **_geometry(window), **more), NCHW)


def _im2col(b: Builder, x: Value, **steps: Any) -> Value:
    window = _window(x, **steps)
    sides = [*zip(window.before, window.after)]
    height, width = (n + sum(both) for n, both in zip(x.shape[1:3], sides))
    x = replace(x, name=b.get(x, plain(4)), dtype=FLOAT, order=plain(4))
    pixels = b.reshape(pad(b, x, [(0, 0), *sides, (0, 0)]).name, (None, height * width, x.shape[3]))
    numbers, spans = np.arange(height * width).reshape(height, width), map(window.span, (0, 1))
    patches = np.lib.stride_tricks.sliding_window_view(numbers, tuple(spans))
    patches = patches[*(slice(None, None, step) for step in (*window.stride, *window.dilation))]
    rows = b.node("Gather", pixels, b.constant(patches.ravel()), axis=1)
    return b.result(b.reshape(rows, b.expected[0].shape), plain(2))


def _dense(b: Builder, x: Value, w: Value, bias: Value | None) -> Value:
    maps = x.flattened
    if maps and maps.order[0] == 0 and maps.order != plain(maps.ndim) and w.array is not None:
        # Flatten the maps as they lie, and reorder the weight's rows to match.
        rows = w.array.reshape(1, *maps.shape[1:], -1).transpose(*maps.order, maps.ndim)
        x, w = replace(x, name=b.node("Flatten", maps.name)), fixed(rows.reshape(w.shape), w.name)
    inputs = b.get(x, plain(2)), b.get(w, plain(2)), *([b.get(bias)] if bias else [])
    return b.result(b.node("Gemm", *inputs), plain(2))


def _matmul(b: Builder, *operands: Value) -> Value:
    name = b.node("MatMul", *(b.get(x, plain(x.ndim)) for x in operands))
    return b.result(name, plain(b.expected[0].ndim))


def _moments(b: Builder, name: str, axes: list[int]) -> tuple[str, str, str]:
    """The mean, the values less their mean, and the variance."""
    mean = b.node("ReduceMean", name, axes=axes)
    centred = b.node("Sub", name, mean)
    squares = b.node("Pow", centred, b.constant(2, FLOAT))
    return mean, centred, b.node("ReduceMean", squares, axes=axes)


def _scale_and_shift(b: Builder, x: Value, weight: Value, bias: Value) -> Value:
    (name, scale, shift), order = broadcast(b, [x, weight, bias])
    return b.result(b.node("Add", b.node("Mul", name, scale), shift), order)


def _batch_norm(
    b: Builder, x: Value, *tensors: Value, training: bool, momentum: float, eps: float
) -> Value:
    order = channels_first(x.ndim)
    name, (weight, bias, *statistics) = b.get(x, order), map(b.get, tensors)
    if training:
        mean, _, variance = _moments(b, name, [0, *range(2, x.ndim)])
        statistics = [b.reshape(moment, x.shape[-1:]) for moment in (mean, variance)]
    name = b.node("BatchNormalization", name, weight, bias, *statistics, epsilon=eps)
    return b.result(name, order)


def _layer_norm(b: Builder, x: Value, weight: Value, bias: Value, eps: float) -> Value:
    if x.axis(-1) == x.ndim - 1:
        inputs = map(b.get, (x, weight, bias))
        return b.result(b.node("LayerNormalization", *inputs, axis=-1, epsilon=eps), x.order)
    # That node takes only the last axes, and would need a Transpose on either side.
    _, centred, variance = _moments(b, b.get(x), [x.axis(-1)])
    deviation = b.node("Sqrt", b.node("Add", variance, b.constant(eps, FLOAT)))
    return _scale_and_shift(b, b.result(b.node("Div", centred, deviation), x.order), weight, bias)


def _group_norm(b: Builder, x: Value, weight: Value, bias: Value, groups: int, eps: float) -> Value:
    """Each group as one channel of an instance norm, as PyTorch writes it."""
    order = channels_first(x.ndim)
    name = b.reshape(b.get(x, order), (None, groups, math.prod(x.item_shape) // groups))
    ones, zeros = b.constant(np.ones(groups), FLOAT), b.constant(np.zeros(groups), FLOAT)
    name = b.node("InstanceNormalization", name, ones, zeros, epsilon=eps)
    name = b.reshape(name, tuple(x.shape[axis] for axis in order))
    return _scale_and_shift(b, b.result(name, order), weight, bias)


def _upsample2d(b: Builder, x: Value, scale: Any, size: Any, mode: str) -> Value:
    name, old, new = b.get(x, NCHW), np.array(x.item_shape[:2]), np.array(b.expected[0].shape[1:3])
    scales = new / old if scale is None else np.array(check_scale(scale))
    if mode == "bilinear":
        if (new == old).all() and (scales != 1).any():  # runtimes would copy, not interpolate
            raise ValueError(f"ONNX cannot resize by {scale} where that leaves the size as it is")
        style = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
    else:
        style = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest" and (scales % 1).any():  # runtimes round differently, so look pixels up
        with use_backend("reference"):
            places = np.indices(tuple(old), FLOAT).transpose(1, 2, 0)[None]
            sources = upsample2d(places, scale, size=size).numpy()[0]
        name = b.node("Gather", name, b.constant(sources[:, 0, 0]), axis=2)
        return b.result(b.node("Gather", name, b.constant(sources[0, :, 1]), axis=3), NCHW)
    # A runtime rounds length * scale down, so float32 must not leave a scale just short.
    factors = np.array([1, 1, *scales], FLOAT)
    short = np.floor(factors[2:].astype(float) * old) < new
    factors[2:][short] = np.nextafter(factors[2:][short], FLOAT.type(np.inf))
    return b.result(b.node("Resize", name, "", b.constant(factors, FLOAT), **style), NCHW)


CONVERTERS: dict[str, Converter] = {
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "max_pool2d": partial(_pool, "MaxPool", {}),
    "avg_pool2d": partial(_pool, "AveragePool", {"count_include_pad": 1}),
    "im2col": _im2col,
    "dense": _dense,
    "matmul": _matmul,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "upsample2d": _upsample2d,
}
