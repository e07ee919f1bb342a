"""Winograd convolution: transform small tiles, multiply once per point, transform back.

At each point the products over all channels form an ordinary matrix product, (tiles, channels)
times (channels, filters). A thread takes a slice of the filters and a block of tiles at a time,
so that what one stage writes is still in the cache for the next.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, transposed
from minidl_kernels.cpu.elementwise.pooling import NO_WINNERS
from minidl_kernels.cpu.jit import Static, team_for
from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.jit.target import TILE_ROWS
from minidl_kernels.cpu.products import winograd_kernels
from minidl_kernels.cpu.products.microkernel import FMA_CYCLES, panel_width, round_up
from minidl_kernels.cpu.products.winograd_kernels import TABLES, Grid, Plan
from minidl_kernels.cpu.products.winograd_transforms import KERNEL_SIZES, tile_sizes
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

SLICE_BYTES = 10 << 20  # of transformed weights, for each thread
FORWARD_BLOCK, BACKWARD_BLOCK = 24, 64  # tiles at a time


def supports(
    x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> bool:
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    square = window.size[0] == window.size[1] and window.size[0] in KERNEL_SIZES
    return plain and square and min(x_shape[3], filters) >= lanes_in(dtype)


def can_fuse_pool(window: Window, pool: Window) -> bool:
    """Whether the pool's windows divide a tile of some size."""
    return pool == Window(*[(pool.size[0],) * 2] * 2) and pool.size[0] in tile_sizes(window.size[0])


@lru_cache(maxsize=4096)
def best_tile(
    y_shape: Shape, channels: int, size: int, dtype: np.dtype[Any], pool: int = 1
) -> tuple[float, int]:
    """The cycles that a convolution takes with the tile that suits it, and that tile's side.

    Larger tiles multiply less, but waste more at the edges and have more weights to transform.
    """
    batch, height, width, filters = y_shape
    inputs, outputs = (math.ceil(n / lanes_in(dtype)) for n in (channels, filters))

    def cycles(side: int) -> float:
        tiles, points = batch * math.ceil(height / side) * math.ceil(width / side), side + size - 1
        transforms = (tiles * (inputs + outputs) + 0.75 * channels * outputs) * (4 + points / 1.5)
        return points**2 * (
            round_up(tiles, TILE_ROWS) * channels * outputs * FMA_CYCLES + transforms
        )

    return min((cycles(side), side) for side in tile_sizes(size) if side % pool == 0)


def conv_block(
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    relu: bool,
    pool: Window | None,
    flip: bool = False,
) -> tuple[Array, Array | None]:
    """Convolve, then max-pool and apply ReLU if asked, before anything leaves the cache."""
    batch, height, width, filters = window.output_shape(x.shape, w.shape[3])
    size = pool.size[0] if pool else 1
    y = buffers.empty((batch, height // size, width // size, filters), x.dtype)
    winners = buffers.empty(y.shape, np.uint8) if pool else NO_WINNERS
    bias = np.zeros(filters, x.dtype) if bias is None else bias
    used = batch, height // size * size, width // size * size, filters
    arguments = contiguous(x), contiguous(w), flip, bias, relu, size, y, winners
    _launch(
        winograd_kernels.forward, _layout(x, used, window, FORWARD_BLOCK, size), window, *arguments
    )
    return y, winners if pool else None


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int = 1) -> Array:
    return conv_block(x, w, bias, window, groups, False, None)[0]


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int = 1) -> Array:
    """A convolution of the gradient with the kernel turned round."""
    (top, left), (bottom, right), edge = window.before, window.after, window.size[0] - 1
    full = window._replace(before=(edge - top, edge - left), after=(edge - bottom, edge - right))
    return conv_block(grad, transposed(w), None, full, groups, False, None, flip=True)[0]


def weight_grad(grad: Array, x: Array, window: Window, groups: int = 1) -> Array:
    layout = _layout(x, grad.shape, window, BACKWARD_BLOCK)
    shape = (*window.size, x.shape[3], grad.shape[3])
    parts = buffers.empty((layout.plan.tile_parts, *shape), x.dtype)
    _launch(winograd_kernels.weight_grad, layout, window, contiguous(x), contiguous(grad), parts)
    return parts.reshape(shape) if len(parts) == 1 else parts.sum(0)


class Layout(NamedTuple):
    num_threads: int
    source: Grid
    target: Grid
    plan: Plan


def _launch(kernel: Any, layout: Layout, window: Window, x: Array, *arguments: Any) -> None:
    num_threads, source, target, plan = layout
    scratch = (
        buffers.empty((num_threads, plan.float_scratch), x.dtype),
        buffers.empty((num_threads, plan.int_scratch), np.int64),
    )
    size = window.size[0]
    kernel(
        num_threads,
        Static((size, source.side)),
        Static(size),
        source,
        target,
        plan,
        x,
        *arguments,
        *scratch,
    )


def _layout(x: Array, y_shape: Shape, window: Window, most: int, pool: int = 1) -> Layout:
    _, side = best_tile(y_shape, x.shape[3], window.size[0], x.dtype, pool)
    num_threads = team_for((math.prod(y_shape[:3]) + 32) * x.shape[3] * y_shape[3] / 4)
    return _plan(x.shape, y_shape, window, x.dtype, num_threads, most, side)


@lru_cache(maxsize=1024)
def _plan(
    x_shape: Shape,
    y_shape: Shape,
    window: Window,
    dtype: np.dtype[Any],
    num_threads: int,
    most: int,
    side: int,
) -> Layout:
    (batch, height, width, filters), channels = y_shape, x_shape[3]
    panel = panel_width(dtype)
    down, across = -(-height // side), -(-width // side)
    tiles, points = batch * down * across, (side + window.size[0] - 1) ** 2

    # Threads that split the tiles all transform every weight, and the other way round.
    slices = -(-points * channels * filters * dtype.itemsize // SLICE_BYTES)
    by_filter = (slices > 1 or tiles < filters) and filters >= num_threads * panel
    slices, tile_parts = (
        (round_up(slices, num_threads), 1) if by_filter else (slices, min(num_threads, tiles))
    )
    columns, each = round_up(-(-filters // slices), panel), -(-tiles // tile_parts)
    most //= 2 if most == FORWARD_BLOCK and channels >= 128 else 1
    count = round_up(-(-each // -(-each // most)), TILE_ROWS)

    stride, rows = _spread(channels), round_up(channels, TILE_ROWS)
    steps = _spread(count * stride), _spread(rows * columns), _spread(count * columns)
    float_scratch = (
        points * sum(steps)
        + _spread(side * side * filters + panel)
        + _spread(max(channels, filters))
    )
    plan = Plan(
        tiles,
        count,
        tile_parts,
        columns,
        -(-filters // columns),
        stride,
        *steps,
        float_scratch,
        TABLES + count + rows + 16,
    )
    source = Grid(x_shape[1], x_shape[2], channels, *window.before, side, down, across)
    return Layout(num_threads, source, Grid(height, width, filters, 0, 0, side, down, across), plan)


def _spread(count: int) -> int:
    """An odd number of cache lines, so that a column does not crowd into a few cache sets."""
    return (-(-count // 16) | 1) * 16
