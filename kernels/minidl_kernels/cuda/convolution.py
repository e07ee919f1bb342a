"""Convolution as in the reference: our kernels copy the patches, and cuBLAS multiplies them.

The whole im2col matrix can be far larger than the images, so it is made a part at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl_kernels.cuda.launch import Gpu, Kernel, geometry
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

WORKSPACE = 256 << 20  # bytes of the im2col matrix that exist at once
IM2COL, COL2IM = Kernel("convolution", "im2col"), Kernel("convolution", "col2im")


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


def im2col(gpu: Gpu, x: Array, window: Window, groups: int, part: Part) -> Array:
    """(groups, rows, taps * channels / groups)"""
    columns = gpu.empty((groups, part.length, window.taps * x.shape[3] // groups), x.dtype)
    where = geometry(x.shape, window), groups, part.first, part.length
    gpu.launch(IM2COL, x.dtype, columns.size, columns, x[part.images], *where)
    return columns


def col2im(gpu: Gpu, x: Array, columns: Array, window: Window, groups: int, part: Part) -> None:
    """Write into `x`. The pieces of an image must come in order."""
    images, where = x[part.images], (geometry(x.shape, window), groups, part.first, part.length)
    gpu.launch(COL2IM, x.dtype, images.size, images, columns, *where)


def forward(gpu: Gpu, x: Array, w: Array, window: Window, groups: int) -> Array:
    x, y = gpu.contiguous(x), gpu.empty(window.output_shape(x.shape, w.shape[3]), x.dtype)
    filters, outputs = _matrices(w, groups), _matrices(y, groups)
    for part in parts(x.shape, window, x.itemsize):
        _multiply(gpu, im2col(gpu, x, window, groups, part), filters, outputs[:, part.rows])
    return y


def input_grad(
    gpu: Gpu, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
) -> Array:
    dx = gpu.empty(x_shape, grad.dtype)
    grads, filters = _matrices(grad, groups), _matrices(w, groups).swapaxes(1, 2)
    for part in parts(x_shape, window, grad.itemsize):
        columns = gpu.empty((groups, part.length, filters.shape[2]), grad.dtype)
        _multiply(gpu, grads[:, part.rows], filters, columns)
        col2im(gpu, dx, columns, window, groups, part)
        del columns  # so that the next part can have its memory
    return dx


def weight_grad(gpu: Gpu, grad: Array, x: Array, window: Window, groups: int) -> Array:
    x, grads = gpu.contiguous(x), _matrices(grad, groups)
    dw = gpu.empty((*window.size, x.shape[3] // groups, grad.shape[3]), x.dtype)
    if not x.size:
        dw.fill(0)
    for number, part in enumerate(parts(x.shape, window, x.itemsize)):
        share = gpu.empty(dw.shape, dw.dtype) if number else dw
        columns = im2col(gpu, x, window, groups, part).swapaxes(1, 2)
        _multiply(gpu, columns, grads[:, part.rows], _matrices(share, groups))
        del columns
        if number:
            dw += share
    return dw


def _matrices(array: Array, groups: int) -> Array:
    """(groups, rows, last axis / groups): a view, if the array is contiguous."""
    rows = math.prod(array.shape[:3])
    return array.reshape(rows, groups, array.shape[3] // groups).swapaxes(0, 1)


def _multiply(gpu: Gpu, a: Array, b: Array, out: Array) -> None:
    """Each group's product."""
    if len(out) == 1:
        gpu.cupy.dot(a[0], b[0], out=out[0])
    else:
        out[...] = a @ b
