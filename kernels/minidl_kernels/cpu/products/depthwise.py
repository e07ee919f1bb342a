"""Depthwise convolution, where a filter reads only its own channel: a vector of channels at a time.

No product of matrices is left in it, so it is computed directly, on a row of a few output pixels
that share their inputs. Small groups go the same way, with their channels swapped about within a
vector. The image is never padded: a table of offsets leads from outside it to a pixel of zeros.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, fill_zeros
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import constant, on_host
from minidl_kernels.cpu.jit import Pointer, Static, helper, kernel, share, team_for
from minidl_kernels.cpu.jit.simd import at, distance, lanes, lanes_in
from minidl_kernels.cpu.products.depthwise_tiles import (
    Stencil,
    add_taps,
    add_weight_grads,
    load_pixels,
    store_pixels,
)
from minidl_kernels.cpu.products.epilogue import Epilogue, bind, epilogue_for, run_epilogue
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)
PIXELS_PER_SUM = 16384  # summing in blocks keeps float32 accurate
MAX_TAPS = 128  # in one row of a filter, over a group's channels. Each is unrolled


class Sizes(NamedTuple):
    """A tile of the target is computed from the source. For the input's gradient, that is dx."""

    batch: int
    source_height: int
    source_width: int
    height: int
    width: int
    channels: int
    size_y: int
    stride_y: int
    dilation_y: int
    top: int
    tile: int  # pixels in one
    first_left: int  # where a row's first tile starts, which may be outside the image
    first_origin: int  # the column of the source from which that tile counts its own
    origin_step: int
    columns: int  # of the source that a tile reads
    row_weights: int  # in one row of all the filters
    splits: int
    epilogue: int


def supports(x_shape: Shape, filters: int, window: Window, groups: int, dtype: Any) -> bool:
    """Each group must have as many filters as channels, and lie within a vector."""
    group = x_shape[3] // groups
    fits = lanes_in(dtype) % group == 0 and group * window.size[1] <= MAX_TAPS
    return groups > 1 and filters == x_shape[3] and fits and window.stride[1] <= 8


def can_fuse_pool(window: Window, pool: Window) -> bool:
    return False


def conv_block(
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    relu: bool,
    pool: None,
    epilogue: Epilogue | None = None,
) -> tuple[Array, None]:
    y = buffers.empty(window.output_shape(x.shape, w.shape[3]), x.dtype)
    if relu:
        epilogue = epilogue_for(_relu, [], y.shape, y.dtype)
    _launch(FORWARD, x, contiguous(w), y, window, groups, bias, epilogue)
    return y, None


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    return conv_block(x, w, bias, window, groups, False, None)[0]


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int) -> Array:
    dx, w = buffers.empty(x_shape, grad.dtype), contiguous(w)
    _launch(INPUT_GRAD, grad, _swap_within_groups(w) if w.shape[2] > 1 else w, dx, window, groups)
    return dx


@on_host
def _swap_within_groups(w: Array) -> Array:
    """Channels for filters."""
    group = w.shape[2]
    return np.ascontiguousarray(w.reshape(-1, group, w.shape[3] // group, group).swapaxes(1, 3))


def weight_grad(grad: Array, x: Array, window: Window, groups: int) -> Array:
    sizes = _plan(WEIGHT_GRAD, x.shape, grad.shape, window, groups, x.dtype, _team(grad, window))[1]
    shape = sizes.splits, *window.size, x.shape[3] // groups, x.shape[3]
    partials = buffers.empty(shape, x.dtype)
    _launch(WEIGHT_GRAD, x, partials, contiguous(grad), window, groups)
    return add_partials(partials)


def _team(target: Array, window: Window) -> int:
    return team_for(target.size * window.taps / 8)


def _launch(
    direction: int,
    source: Array,
    w: Array,
    target: Array,
    window: Window,
    groups: int,
    bias: Array | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    num_threads, (routine, table) = _team(target, window), bind(epilogue, target)
    problem = direction, source.shape, target.shape, window, groups, w.dtype, num_threads
    stencil, s, columns, zeros = _plan(*problem)
    offsets = buffers.empty((num_threads, s.size_y * (s.columns + 2) + 16), np.int64)
    s, tables = s._replace(epilogue=routine) if routine else s, (constant(columns), offsets)
    arrays = contiguous(source), w, zeros if bias is None else bias, target, constant(zeros)
    _convolve(num_threads, Static(direction), Static(stencil), s, *arrays, *tables, table=table)


@lru_cache(maxsize=1024)
def _plan(
    direction: int, source: Shape, target: Shape, window: Window, groups: int, dtype: Any, team: int
) -> tuple[Stencil, Sizes, Array, Array]:
    (batch, height, width, channels), stride, left = target, window.stride[1], window.before[1]
    if direction == INPUT_GRAD:  # each tile starts where a window does, so all have one stencil
        first_left, unit = -(left % stride), stride
    else:
        first_left, unit = 0, 1
    lengths = {-(-n // unit) * unit for n in (4, 7, 8)}
    tile = min(lengths, key=lambda n: (math.ceil((width - first_left) / n) * (n + 1), -n))
    steps = (left // stride, tile // stride) if direction == INPUT_GRAD else (-left, tile * stride)
    geometry = window.size[1], stride, window.dilation[1], direction == INPUT_GRAD
    stencil = Stencil(*geometry, tile, channels // groups, min(channels, lanes_in(dtype)))
    columns = np.array(stencil.columns(), np.int64)
    splits = team * -(-batch * height * width // (team * PIXELS_PER_SUM))
    vertical = window.size[0], window.stride[0], window.dilation[0], window.before[0]
    horizontal = tile, first_left, *steps, len(columns), window.size[1] * stencil.group * channels
    sizes = Sizes._make((*source[:3], *target[1:], *vertical, *horizontal, splits, 0))
    return stencil, sizes, columns, np.zeros(channels, dtype)


@kernel
def _convolve(
    thread_id: int,
    num_threads: int,
    direction: int,
    stencil: Any,
    s: Sizes,
    source: Pointer,
    w: Pointer,
    bias: Pointer,
    target: Pointer,
    zeros: Pointer,
    columns: Pointer,
    scratch: Pointer,
    table: Pointer,
) -> None:
    """For the weight's gradient, `target` is the output's gradient and `w` takes partial sums."""
    rows = at(scratch, thread_id * (s.size_y * (s.columns + 2) + 16))
    taps, offsets = at(rows, s.size_y), at(rows, 2 * s.size_y)
    channels, n = s.channels, min(lanes(w), s.channels)
    first, last = share(thread_id, num_threads, s.splits)
    for split in range(first, last):
        weights = w
        if direction == WEIGHT_GRAD:
            weights = at(w, split * s.size_y * s.row_weights)
            fill_zeros(weights, s.size_y * s.row_weights)
        top, bottom = share(split, s.splits, s.batch * s.height)
        for row in range(top, bottom):
            count = _find_rows(direction == INPUT_GRAD, s, row, rows, taps)
            origin, was_inside = s.first_origin, False
            for left in range(s.first_left, s.width, s.tile):
                corner = at(source, origin * channels)
                inside = (
                    origin + columns[0] >= 0 and origin + columns[s.columns - 1] < s.source_width
                )
                if not (inside and was_inside):  # tiles inside the image share their offsets
                    _find_pixels(s, origin, columns, rows, count, distance(corner, zeros), offsets)
                origin, was_inside = origin + s.origin_step, inside
                start, stop = max(-left, 0), min(s.tile, s.width - left)
                pixels = at(target, (row * s.width + left) * channels)
                for channel in range(0, channels, n):
                    c = min(channel, channels - n)  # the last vector steps back to fit
                    if direction == WEIGHT_GRAD:
                        grads = load_pixels(stencil, at(pixels, c), channels, stop, channel - c)
                        for i in range(count):
                            inputs = at(corner, c), at(offsets, i * s.columns)
                            add_weight_grads(
                                stencil, grads, inputs, at(weights, taps[i] + c), channels
                            )
                    else:
                        sums = load_pixels(stencil, at(bias, c), 0, 1 << 30, 0)
                        for i in range(count):
                            inputs = at(corner, c), at(offsets, i * s.columns)
                            sums = add_taps(
                                stencil, sums, inputs, at(weights, taps[i] + c), channels
                            )
                        store_pixels(stencil, sums, at(pixels, c), channels, start, stop)
                if direction == FORWARD and s.epilogue:
                    first_pixel = (row * s.width + left) * channels, 0
                    run_epilogue(s.epilogue, table, first_pixel, stop, channels, channels)


@helper
def _find_rows(is_transposed: bool, s: Sizes, row: int, rows: Pointer, taps: Pointer) -> int:
    """List the source's rows that reach a row of the target, each with its row of the filters."""
    image, y, count = row // s.height, row % s.height, 0
    for tap in range(s.size_y):
        source_y, remainder = y * s.stride_y - s.top + tap * s.dilation_y, 0
        if is_transposed:
            source_y, remainder = divmod(y + s.top - tap * s.dilation_y, s.stride_y)
        if remainder == 0 and 0 <= source_y < s.source_height:
            rows[count] = (image * s.source_height + source_y) * s.source_width * s.channels
            taps[count], count = tap * s.row_weights, count + 1
    return count


@helper
def _find_pixels(
    s: Sizes, origin: int, columns: Pointer, rows: Pointer, count: int, outside: int, out: Pointer
) -> None:
    """The offset of each pixel that a tile reads, from its origin in the source's first row."""
    for j in range(s.columns):
        is_inside = 0 <= origin + columns[j] < s.source_width
        for i in range(count):
            out[i * s.columns + j] = rows[i] + columns[j] * s.channels if is_inside else outside
