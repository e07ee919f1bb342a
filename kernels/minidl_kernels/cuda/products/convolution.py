"""Convolution and its gradients as matrix products, with no im2col matrix in memory.

The one exception is the input's gradient at a stride above 1. Most taps then miss a pixel, so it
is cheaper to multiply first and let col2im add up the results, a chunk of the matrix at a time.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from minidl_kernels.cuda.products import depthwise, gemm, operands
from minidl_kernels.cuda.products.gemm import Gemm
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, pack_width
from minidl_kernels.cuda.runtime.structs import divisor, geometry
from minidl_kernels.interface import Activation, Array, Shape
from minidl_kernels.window import Window

WORKSPACE = 256 << 20  # bytes of the im2col matrix that exist at once


class Chunk(NamedTuple):
    """Some rows of the im2col matrix: whole images, or a piece of one."""

    images: slice
    first: int  # counted from the first row of these images
    rows: slice  # counted from the first row of the batch

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start  # type: ignore[no-any-return]


def single_chunk(x_shape: Shape, window: Window) -> Chunk:
    return Chunk(slice(None), 0, slice(0, math.prod(window.output_shape(x_shape, 1))))


def chunks(x_shape: Shape, window: Window, itemsize: int) -> Iterator[Chunk]:
    batch, height, width, _ = window.output_shape(x_shape, 0)
    per_image = height * width
    max_rows = max(1, WORKSPACE // (window.taps * x_shape[3] * itemsize))
    images = max(1, max_rows // per_image)
    for image in range(0, batch, images):
        start, stop = image * per_image, min(image + images, batch) * per_image
        for row in range(start, stop, max_rows):
            rows = slice(row, min(row + max_rows, stop))
            yield Chunk(slice(image, image + images), row - start, rows)


def im2col(gpu: Gpu, x: Array, window: Window) -> Array:
    columns = gpu.empty((single_chunk(x.shape, window).length, window.taps * x.shape[3]), x.dtype)
    kernel = Kernel("convolution", "im2col", pack_width(x.shape[3]))
    layout = geometry(x.shape, window)
    gpu.launch_elementwise(kernel, x.dtype, columns.size, columns, x, layout, divisor(window.taps))
    return columns


def col2im(gpu: Gpu, x: Array, columns: Array, window: Window, groups: int, chunk: Chunk) -> None:
    """Write into `x`. The chunks of an image must come in order, since later ones add to it."""
    images, group_channels = x[chunk.images], x.shape[3] // groups
    layout = geometry(x.shape, window), divisor(group_channels), chunk.first, chunk.length
    kernel = Kernel("convolution", "col2im", pack_width(group_channels))
    gpu.launch_elementwise(kernel, x.dtype, images.size, images, columns, *layout)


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
    problem = _forward_gemm(x.shape, w.shape, window, groups)
    return gemm.run(gpu, problem, shape, (x, w), bias, activation)


def input_grad(
    gpu: Gpu, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
) -> Array:
    if x_shape[3] == groups == w.shape[3]:
        return depthwise.input_grad(gpu, grad, w, x_shape, window)
    if window.stride == (1, 1):
        return gemm.run(gpu, _input_grad_gemm(x_shape, w.shape, window, groups), x_shape, (grad, w))
    dx, grads = gpu.empty(x_shape, grad.dtype), grad.reshape(-1, w.shape[3])
    for chunk in chunks(x_shape, window, grad.itemsize):
        problem = _columns_grad_gemm(chunk.length, w.shape, groups)
        shape = chunk.length, window.taps * x_shape[3]
        col2im(
            gpu, dx, gemm.run(gpu, problem, shape, (grads[chunk.rows], w)), window, groups, chunk
        )
    return dx


def weight_grad(gpu: Gpu, grad: Array, x: Array, window: Window, groups: int) -> Array:
    if x.shape[3] == groups == grad.shape[3]:
        return depthwise.weight_grad(gpu, grad, x, window)
    shape = *window.size, x.shape[3] // groups, grad.shape[3]
    return gemm.run(gpu, _weight_grad_gemm(x.shape, shape, window, groups), shape, (x, grad))


@lru_cache(maxsize=1024)
def _forward_gemm(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Gemm:
    patches = operands.patches(x_shape, window, groups)
    return Gemm(patches, operands.matrix(patches.columns, w_shape[3], groups), groups)


@lru_cache(maxsize=1024)
def _input_grad_gemm(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Gemm:
    grads = operands.flipped_patches(x_shape, w_shape[3], window, groups)
    return Gemm(grads, operands.filters_by_channel(w_shape, groups).T, groups)


@lru_cache(maxsize=1024)
def _columns_grad_gemm(rows: int, w_shape: Shape, groups: int) -> Gemm:
    weights = operands.matrix(math.prod(w_shape[:3]), w_shape[3], groups)
    return Gemm(operands.pixels(rows, w_shape[3], groups), weights.T, groups)


@lru_cache(maxsize=1024)
def _weight_grad_gemm(x_shape: Shape, w_shape: Shape, window: Window, groups: int) -> Gemm:
    patches = operands.patches(x_shape, window, groups)
    return Gemm(patches.T, operands.matrix(patches.rows, w_shape[3], groups), groups)
