"""Convolution and its gradients as matrix products, with no im2col matrix in memory.

The one exception is the input's gradient at a stride above 1. Most taps then miss a pixel, so it
is cheaper to multiply first and let col2im collect, a part of the matrix at a time.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from minidl_kernels.cuda.products import depthwise, gemm, operands
from minidl_kernels.cuda.products.gemm import Product
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, width_for
from minidl_kernels.cuda.runtime.structs import divisor, geometry
from minidl_kernels.interface import Activation, Array, Shape
from minidl_kernels.window import Window

WORKSPACE = 256 << 20  # bytes of the im2col matrix that exist at once


class Part(NamedTuple):
    """Some rows of the im2col matrix: whole images, or a piece of one."""

    images: slice
    first: int  # counted from the first row of these images
    rows: slice  # counted from the first row of the batch

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start  # type: ignore[no-any-return]


def whole(x_shape: Shape, window: Window) -> Part:
    return Part(slice(None), 0, slice(0, math.prod(window.output_shape(x_shape, 1))))


def parts(x_shape: Shape, window: Window, itemsize: int) -> Iterator[Part]:
    batch, height, width, _ = window.output_shape(x_shape, 0)
    each = height * width
    fitting = max(1, WORKSPACE // (window.taps * x_shape[3] * itemsize))
    images = max(1, fitting // each)
    for image in range(0, batch, images):
        start, stop = image * each, min(image + images, batch) * each
        for row in range(start, stop, fitting):
            rows = slice(row, min(row + fitting, stop))
            yield Part(slice(image, image + images), row - start, rows)


def im2col(gpu: Gpu, x: Array, window: Window) -> Array:
    columns = gpu.empty((whole(x.shape, window).length, window.taps * x.shape[3]), x.dtype)
    kernel = Kernel("convolution", "im2col", width_for(x.shape[3]))
    where = geometry(x.shape, window)
    gpu.each(kernel, x.dtype, columns.size, columns, x, where, divisor(window.taps))
    return columns


def col2im(gpu: Gpu, x: Array, columns: Array, window: Window, groups: int, part: Part) -> None:
    """Write into `x`. The pieces of an image must come in order."""
    images, each = x[part.images], x.shape[3] // groups
    where = geometry(x.shape, window), divisor(each), part.first, part.length
    kernel = Kernel("convolution", "col2im", width_for(each))
    gpu.each(kernel, x.dtype, images.size, images, columns, *where)


def forward(
    gpu: Gpu,
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    activation: Activation,
) -> Array:
    if x.shape[3] == groups == w.shape[3]:
        return depthwise.forward(gpu, x, w, bias, window, activation)
    shape = window.output_shape(x.shape, w.shape[3])
    job = _forward(x.shape, w.shape, window, groups)
    return gemm.run(gpu, job, shape, (x, w), bias, activation)


def input_grad(
    gpu: Gpu, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
) -> Array:
    if x_shape[3] == groups == w.shape[3]:
        return depthwise.input_grad(gpu, grad, w, x_shape, window)
    if window.stride == (1, 1):
        return gemm.run(gpu, _backward(x_shape, w.shape, window, groups), x_shape, (grad, w))
    dx, grads = gpu.empty(x_shape, grad.dtype), grad.reshape(-1, w.shape[3])
    for part in parts(x_shape, window, grad.itemsize):
        job = _to_columns(part.length, w.shape, groups)
        shape = part.length, window.taps * x_shape[3]
        col2im(gpu, dx, gemm.run(gpu, job, shape, (grads[part.rows], w)), window, groups, part)
    return dx


def weight_grad(gpu: Gpu, grad: Array, x: Array, window: Window, groups: int) -> Array:
    if x.shape[3] == groups == grad.shape[3]:
        return depthwise.weight_grad(gpu, grad, x, window)
    shape = *window.size, x.shape[3] // groups, grad.shape[3]
    return gemm.run(gpu, _to_weights(x.shape, shape, window, groups), shape, (x, grad))


@lru_cache(maxsize=1024)
def _forward(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Product:
    patches = operands.patches(x_shape, window, groups)
    return Product(patches, operands.matrix(patches.columns, w_shape[3], groups), groups)


@lru_cache(maxsize=1024)
def _backward(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Product:
    grads = operands.flipped_patches(x_shape, w_shape[3], window, groups)
    return Product(grads, operands.filters_by_channel(w_shape, groups).T, groups)


@lru_cache(maxsize=1024)
def _to_columns(rows: int, w_shape: Shape, groups: int) -> Product:
    weights = operands.matrix(math.prod(w_shape[:3]), w_shape[3], groups)
    return Product(operands.pixels(rows, w_shape[3], groups), weights.T, groups)


@lru_cache(maxsize=1024)
def _to_weights(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Product:
    patches = operands.patches(x_shape, window, groups)
    return Product(patches.T, operands.matrix(patches.rows, w_shape[3], groups), groups)
