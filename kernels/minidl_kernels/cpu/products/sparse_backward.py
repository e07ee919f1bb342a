"""Backward through ReLU, max-pool and convolution at once.

Only a pooling window's maximum (its winner) has a gradient, and only if ReLU let it through. So
instead of multiplying mostly zeros, list each filter's nonzero gradients, and visit only the input
patch under each.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, fill_zeros, padded, transposed
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import constant
from minidl_kernels.cpu.jit import Pointer, Static, inline, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, vectorize
from minidl_kernels.cpu.jit.simd import (
    at,
    axpy,
    axpy_in_place,
    lanes,
    lanes_in,
    load,
    load_masked,
    load_vector,
    mask_columns,
    splat,
    store_vector,
    zeros,
)
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.microkernel import round_up
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

SEGMENT = 64  # pooled pixels whose nonzero gradients are listed at a time
REGISTERS = TILE_ROWS * TILE_VECTORS


class Sizes(NamedTuple):
    batch: int
    image: int  # elements in one padded image
    pixels: int  # pooled pixels in one image
    pooled_width: int
    filters: int
    stride_y: int  # in the image, from one pooled pixel to the next
    stride_x: int
    start: int  # of the first pooling window, which is negative in the pool's padding
    row_stride: int  # from one row of a patch to the next
    row_length: int  # elements in one row of a patch
    extent: int  # from a window's offset to beyond all that it and earlier windows read
    segment: int
    scratch: int


def supports(
    x_shape: Shape, window: Window, groups: int, dtype: np.dtype[Any], input_grad: bool
) -> bool:
    """A patch's rows must be contiguous and, to be written back, at least a vector long."""
    fills_a_vector = not input_grad or window.size[1] * x_shape[3] >= lanes_in(dtype)
    contiguous_rows = groups == 1 and window.dilation[1] == 1
    return contiguous_rows and window.size[0] <= REGISTERS and fills_a_vector


def backward(
    grad: Array,
    relu_out: Array | None,
    winners: Array,
    x: Array,
    w: Array,
    window: Window,
    pool: Window,
    input_grad: bool,
) -> tuple[Array | None, Array, Array]:
    """The gradients of x, w and the bias. `relu_out` is ReLU's output, if there was one."""
    x, grad, filters = padded(x, window.before, window.after), contiguous(grad), w.shape[3]
    sizes, taps = _sizes(x.shape, grad.shape, window, pool)
    num_threads = team_for(grad.size * w.size / filters / 8)
    tile = (
        Static(window.size[0]),
        Static(_vectors_per_row(window, sizes.row_length / lanes_in(x.dtype), input_grad)),
    )
    relu_arguments = (grad, False) if relu_out is None else (contiguous(relu_out), True)
    w_transposed, dx = (
        (transposed(w.reshape(-1, filters)), buffers.empty(x.shape, x.dtype))
        if input_grad
        else (x, x)
    )
    float_scratch = buffers.empty((num_threads, sizes.scratch), x.dtype)
    scratch = float_scratch, buffers.empty((num_threads, 2 * SEGMENT + 16), np.int64)
    arrays = grad, *relu_arguments, winners, constant(taps), x, w_transposed, dx
    _backward(num_threads, *tile, sizes, *arrays, input_grad, *scratch)

    totals = add_partials(float_scratch)
    dw = transposed(totals[: w.size].reshape(filters, -1)).reshape(w.shape)
    (top, left), (bottom, right) = window.before, window.after
    cropped = padded(dx, (-top, -left), (-bottom, -right)) if input_grad else None
    return cropped, dw, totals[w.size : w.size + filters]


def _vectors_per_row(window: Window, needed: float, input_grad: bool) -> int:
    """How many vectors of each row of a patch to hold in registers."""
    useful = math.floor(needed) if input_grad else math.ceil(needed)  # writes stay in the patch
    limit = min(REGISTERS // window.size[0], useful, 4)
    return min(range(limit, 0, -1), key=lambda n: math.ceil(needed / n) * (n + 0.5))


@lru_cache(maxsize=1024)
def _sizes(x_shape: Shape, grad_shape: Shape, window: Window, pool: Window) -> tuple[Sizes, Array]:
    """The kernel's sizes, and the offset of the input patch under each tap of the pool."""
    batch, height, width, channels = x_shape
    _, pooled_height, pooled_width, filters = grad_shape
    stride_y, stride_x = window.stride[0] * width * channels, window.stride[1] * channels
    taps = np.add.outer(
        np.arange(pool.size[0]) * stride_y, np.arange(pool.size[1]) * stride_x
    ).ravel()
    row_stride, row_length = window.dilation[0] * width * channels, window.size[1] * channels
    pixels, weights = pooled_height * pooled_width, window.size[0] * row_length * filters
    sizes = Sizes(
        batch=batch,
        image=height * width * channels,
        pixels=pixels,
        pooled_width=pooled_width,
        filters=filters,
        stride_y=pool.stride[0] * stride_y,
        stride_x=pool.stride[1] * stride_x,
        start=-pool.before[0] * stride_y - pool.before[1] * stride_x,
        row_stride=row_stride,
        row_length=row_length,
        extent=int(taps[-1])
        + (window.size[0] - 1) * row_stride
        + row_length
        + pooled_width * pool.stride[1] * stride_x,
        segment=-(-pixels // -(-pixels // SEGMENT)),
        scratch=round_up(weights + filters + SEGMENT * (filters + 17) + 256, 16),
    )
    return sizes, taps.astype(np.int64)


@kernel
def _backward(
    thread_id: int,
    num_threads: int,
    rows: int,
    vectors: int,
    s: Sizes,
    grad: Pointer,
    relu_out: Pointer,
    has_relu: int,
    winners: Pointer,
    taps: Pointer,
    x: Pointer,
    w: Pointer,
    dx: Pointer,
    input_grad: int,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> None:
    n, filters, row_length, row_stride = lanes(x), s.filters, s.row_length, s.row_stride
    chunk = vectors * lanes(x)
    dw = at(float_scratch, thread_id * s.scratch)
    windows = at(int_scratch, thread_id * (2 * SEGMENT + 16))
    db, patches = at(dw, filters * rows * row_length), at(windows, SEGMENT)
    values = at(dw, s.scratch - SEGMENT - 16)
    grad_block = at(values, -SEGMENT * (filters + 16))
    fill_zeros(dw, s.scratch)

    per_image = (s.pixels + s.segment - 1) // s.segment
    unit = per_image if input_grad else 1  # patches overlap, so one thread writes a whole image
    first, last = share(thread_id, num_threads, s.batch * per_image // unit)
    zeroed = first * s.image
    for item in range(first * unit, last * unit):
        image, pixel = item // per_image, item % per_image * s.segment
        count, origin = min(s.segment, s.pixels - pixel), (image * s.pixels + pixel) * filters
        _find_windows(s, image, pixel, count, windows)
        _relu_backward(
            at(grad, origin), at(relu_out, origin), has_relu, count, filters, grad_block, db
        )
        extent = windows[count - 1] + s.extent
        needs_mask = row_length < chunk and extent + chunk > s.batch * s.image
        if input_grad:  # zeroed just ahead of its use, while it stays in the cache
            end = (image + 1) * s.image
            end = end if pixel + count == s.pixels else max(min(extent, end), zeroed)
            fill_zeros(at(dx, zeroed), end - zeroed)
            zeroed = end

        for f in range(filters):
            nonzeros = 0
            column = at(grad_block, (f - f % n) * count + f % n)
            filter_winners = at(winners, origin + f)
            for i in range(count):  # list the nonzeros without a branch: a zero is overwritten
                value, patch_offset = column[i * n], windows[i] + taps[filter_winners[i * filters]]
                values[nonzeros], patches[nonzeros] = value, patch_offset
                nonzeros += column[i * n] != 0
            for r in range(0, row_length, chunk):
                # The last chunk steps back to stay in the patch. `mask_columns` drops the overlap.
                left = max(min(r, row_length - chunk), 0)
                weights, sums = f * rows * row_length + left, zeros(x, rows, vectors)
                for i in range(nonzeros):
                    patch = at(x, left + patches[i])
                    inputs = (
                        load_masked(patch, rows, vectors, row_stride, row_length)
                        if needs_mask
                        else load(patch, rows, vectors, row_stride)
                    )
                    sums = axpy(values[i], inputs, sums)
                sums = mask_columns(sums, r - left, row_length - left)
                axpy_in_place(at(dw, weights), 1, sums, row_length)
                if input_grad:
                    w_tile = load(at(w, weights), rows, vectors, row_length)
                    w_tile = mask_columns(w_tile, r - left, chunk)
                    for i in range(nonzeros):
                        axpy_in_place(at(dx, left + patches[i]), values[i], w_tile, row_stride)


@inline
def _find_windows(s: Sizes, image: int, pixel: int, count: int, windows: Pointer) -> None:
    """The offset in the input of each pooled pixel's first patch."""
    y, x = pixel // s.pooled_width, pixel % s.pooled_width
    for i in range(count):
        windows[i] = image * s.image + s.start + y * s.stride_y + x * s.stride_x
        y, x = (y, x + 1) if x + 1 < s.pooled_width else (y + 1, 0)


@inline
def _relu_backward(
    grad: Pointer,
    relu_out: Pointer,
    has_relu: int,
    count: int,
    filters: int,
    out: Pointer,
    db: Pointer,
) -> None:
    """Take a segment's gradient back through ReLU, and add it to that of the bias."""
    n = lanes(grad)
    for f in range(0, filters, n):
        total = splat(grad, 0)
        for i in range(count):
            value = load_vector(grad, grad, i * filters + f, filters - f)
            if has_relu:
                value = _relu_grad(value, load_vector(grad, relu_out, i * filters + f, filters - f))
            store_vector(out, f * count + i * n, value, n)
            total = add(total, value)
        axpy_in_place(at(db, f), 1, total, 0)


@vectorize
def _relu_grad(grad: Any, y: Any) -> Any:
    return np.where(y <= 0, 0, grad)
