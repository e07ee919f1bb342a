"""Layers as their definitions read, one multiply-add at a time: a convolution is seven loops."""

from typing import NamedTuple

import numba
import numpy as np

from minidl_kernels import Array, Shape, Window, buffers, threads
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share

FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)


class Images(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int


class Axis(NamedTuple):
    taps: int
    stride: int
    dilation: int
    padding: int


def axes_of(window: Window) -> list[Axis]:
    return list(map(Axis, window.size, window.stride, window.dilation, window.before))


@kernel
def _loops(
    thread_id: int,
    num_threads: int,
    direction: int,
    inputs: Images,
    outputs: Images,
    rows: Axis,
    columns: Axis,
    groups: int,
    x: Pointer,
    w: Pointer,
    y: Pointer,
) -> None:
    """Visit every term y += x * w. The three passes differ only in which array they add to."""
    depth, filters = inputs.channels // groups, outputs.channels
    # No two threads may add to one element.
    first_n, stop_n = (
        (0, inputs.batch)
        if direction == WEIGHT_GRAD
        else share(thread_id, num_threads, inputs.batch)
    )
    first_f, stop_f = (
        share(thread_id, num_threads, filters) if direction == WEIGHT_GRAD else (0, filters)
    )
    for n in range(first_n, stop_n):
        for i in range(outputs.height):
            for j in range(outputs.width):
                for f in range(first_f, stop_f):
                    y_index = ((n * outputs.height + i) * outputs.width + j) * filters + f
                    first_channel = f // (filters // groups) * depth
                    for a in range(rows.taps):
                        row = i * rows.stride + a * rows.dilation - rows.padding
                        for b in range(columns.taps):
                            column = j * columns.stride + b * columns.dilation - columns.padding
                            if not (0 <= row < inputs.height and 0 <= column < inputs.width):
                                continue
                            pixel = (n * inputs.height + row) * inputs.width + column
                            for c in range(depth):
                                x_index = pixel * inputs.channels + first_channel + c
                                w_index = ((a * columns.taps + b) * depth + c) * filters + f
                                if direction == FORWARD:
                                    y[y_index] += x[x_index] * w[w_index]
                                elif direction == INPUT_GRAD:
                                    x[x_index] += y[y_index] * w[w_index]
                                else:
                                    w[w_index] += y[y_index] * x[x_index]


def _run(direction: int, x: Array, w: Array, y: Array, window: Window, groups: int) -> Array:
    result = (y, x, w)[direction]
    result.fill(0)
    shapes = Images(*x.shape), Images(*y.shape)
    _loops(threads.count(), Static(direction), *shapes, *axes_of(window), groups, x, w, y)
    return result


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    y = buffers.empty(window.output_shape(x.shape, w.shape[3]), x.dtype)
    _run(FORWARD, x, w, y, window, groups)
    return y if bias is None else y + bias


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int) -> Array:
    return _run(INPUT_GRAD, buffers.empty(x_shape, w.dtype), w, grad, window, groups)


def weight_grad(grad: Array, x: Array, window: Window, groups: int) -> Array:
    dw = buffers.empty((*window.size, x.shape[3] // groups, grad.shape[3]), x.dtype)
    return _run(WEIGHT_GRAD, x, dw, grad, window, groups)


@numba.njit(parallel=True, cache=True)
def matmul(a: Array, b: Array) -> Array:
    c = np.empty((a.shape[0], b.shape[1]), a.dtype)
    for i in numba.prange(a.shape[0]):
        for j in range(b.shape[1]):
            total = np.float32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total
    return c
