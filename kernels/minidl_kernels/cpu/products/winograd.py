"""Winograd convolution: transform small tiles, multiply once per point, transform back.

A point is one position in a transformed tile. At each point the products over all channels form an
ordinary matrix product, (tiles, channels) times (channels, filters). A thread takes a block of
filters and a block of tiles at a time, so that what one step writes is still in the cache for the
next.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, transposed
from minidl_kernels.cpu.elementwise.pooling import NO_WINNERS
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import are_constant, constant, prepared
from minidl_kernels.cpu.jit import Static, team_for
from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.jit.target import TILE_ROWS
from minidl_kernels.cpu.products import winograd_kernels
from minidl_kernels.cpu.products.epilogue import Epilogue, bind
from minidl_kernels.cpu.products.microkernel import (
    FMA_CYCLES,
    microkernel_for,
    panel_width,
    round_up,
)
from minidl_kernels.cpu.products.winograd_kernels import BOTH, ONLY_MULTIPLY, ONLY_TRANSFORM
from minidl_kernels.cpu.products.winograd_layout import TABLES, Grid, Plan
from minidl_kernels.cpu.products.winograd_transforms import KERNEL_SIZES, tile_sizes
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

FILTER_BLOCK_BYTES = 10 << 20  # of transformed weights, for each thread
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

    def cycles(tile_size: int) -> float:
        tiles = batch * math.ceil(height / tile_size) * math.ceil(width / tile_size)
        side = tile_size + size - 1  # of a transformed tile
        transforms = (tiles * (inputs + outputs) + 0.75 * channels * outputs) * (4 + side / 1.5)
        products = round_up(tiles, TILE_ROWS) * channels * outputs * FMA_CYCLES
        return side**2 * (products + transforms)

    return min((cycles(n), n) for n in tile_sizes(size) if n % pool == 0)


def conv_block(
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    relu: bool,
    pool: Window | None,
    epilogue: Epilogue | None = None,
    flip: bool = False,
) -> tuple[Array, Array | None]:
    """Convolve, then max-pool and apply ReLU if asked, before anything leaves the cache."""
    batch, height, width, filters = window.output_shape(x.shape, w.shape[3])
    size = pool.size[0] if pool else 1
    y = buffers.empty((batch, height // size, width // size, filters), x.dtype)
    winners = buffers.empty(y.shape, np.uint8) if pool else NO_WINNERS
    bias = constant(np.zeros(filters, x.dtype)) if bias is None else bias
    computed_shape = batch, height // size * size, width // size * size, filters
    layout = _layout(x, computed_shape, window, FORWARD_BLOCK, size)
    x, w, (routine, table) = contiguous(x), contiguous(w), bind(epilogue, y)

    def launch(w: Array, mode: int, kept: Array) -> None:
        arguments = x, w, flip, mode, kept, bias, relu, size, y, winners, routine
        _launch(winograd_kernels.forward, layout, window, arguments, table)

    @prepared
    def transformed(w: Array) -> Array:
        points = (layout.x_grid.tile_size + window.size[0] - 1) ** 2
        kept = buffers.empty(
            (layout.plan.filter_blocks, points, layout.plan.weight_stride), w.dtype
        )
        launch(w, ONLY_TRANSFORM, kept)
        return kept

    launch(w, *((ONLY_MULTIPLY, transformed(w)) if are_constant(w) else (BOTH, w)))
    return y, winners if pool else None


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int = 1) -> Array:
    return conv_block(x, w, bias, window, groups, False, None)[0]


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int = 1) -> Array:
    """A convolution of the gradient with the kernel flipped, and channels and filters swapped."""
    (top, left), (bottom, right), edge = window.before, window.after, window.size[0] - 1
    full = window._replace(before=(edge - top, edge - left), after=(edge - bottom, edge - right))
    return conv_block(grad, transposed(w), None, full, groups, False, None, flip=True)[0]


def weight_grad(grad: Array, x: Array, window: Window, groups: int = 1) -> Array:
    layout = _layout(x, grad.shape, window, BACKWARD_BLOCK)
    shape = (*window.size, x.shape[3], grad.shape[3])
    partials = buffers.empty((layout.plan.tile_splits, *shape), x.dtype)
    arguments = contiguous(x), contiguous(grad), partials
    _launch(winograd_kernels.weight_grad, layout, window, arguments, [])
    return partials.reshape(shape) if len(partials) == 1 else add_partials(partials)


class Layout(NamedTuple):
    num_threads: int
    x_grid: Grid
    y_grid: Grid
    plan: Plan


def _launch(
    kernel: Any, layout: Layout, window: Window, arguments: Any, table: list[Array]
) -> None:
    (num_threads, x_grid, y_grid, plan), x = layout, arguments[0]
    scratch = (
        buffers.empty((num_threads, plan.float_scratch), x.dtype),
        buffers.empty((num_threads, plan.int_scratch), np.int64),
    )
    size = window.size[0]
    variant = Static((size, x_grid.tile_size))
    kernel(
        num_threads, variant, Static(size), x_grid, y_grid, plan, *arguments, *scratch, table=table
    )


def _layout(x: Array, y_shape: Shape, window: Window, max_tiles: int, pool: int = 1) -> Layout:
    _, tile_size = best_tile(y_shape, x.shape[3], window.size[0], x.dtype, pool)
    num_threads = team_for((math.prod(y_shape[:3]) + 32) * x.shape[3] * y_shape[3] / 4)
    return _plan(x.shape, y_shape, window, x.dtype, num_threads, max_tiles, tile_size)


@lru_cache(maxsize=1024)
def _plan(
    x_shape: Shape,
    y_shape: Shape,
    window: Window,
    dtype: np.dtype[Any],
    num_threads: int,
    max_tiles: int,
    tile_size: int,
) -> Layout:
    (batch, height, width, filters), channels = y_shape, x_shape[3]
    panel = panel_width(dtype)
    tiles_y, tiles_x = -(-height // tile_size), -(-width // tile_size)
    tiles, points = batch * tiles_y * tiles_x, (tile_size + window.size[0] - 1) ** 2

    # Threads that split the tiles each transform every weight. Threads that split the filters each
    # transform every tile. So split whichever there is more of.
    filter_blocks = -(-points * channels * filters * dtype.itemsize // FILTER_BLOCK_BYTES)
    if (filter_blocks > 1 or tiles < filters) and filters >= num_threads * panel:
        filter_blocks, tile_splits = round_up(filter_blocks, num_threads), 1
    else:
        tile_splits = min(num_threads, tiles)
    filter_block = round_up(-(-filters // filter_blocks), panel)
    tiles_per_split = -(-tiles // tile_splits)
    max_tiles //= 2 if max_tiles == FORWARD_BLOCK and channels >= 128 else 1
    tile_block = round_up(-(-tiles_per_split // -(-tiles_per_split // max_tiles)), TILE_ROWS)

    stride, rows = _odd_cache_lines(channels), round_up(channels, TILE_ROWS)
    strides = (
        _odd_cache_lines(tile_block * stride),
        _odd_cache_lines(rows * filter_block),
        _odd_cache_lines(tile_block * filter_block),
    )
    float_scratch = (
        points * sum(strides)
        + _odd_cache_lines(tile_size * tile_size * filters + panel)
        + _odd_cache_lines(max(channels, filters))
    )
    plan = Plan(
        tiles,
        tile_block,
        tile_splits,
        filter_block,
        -(-filters // filter_block),
        stride,
        *strides,
        float_scratch,
        TABLES + tile_block + rows + 16,
        microkernel_for(dtype),
    )
    x_grid = Grid(x_shape[1], x_shape[2], channels, *window.before, tile_size, tiles_y, tiles_x)
    y_grid = Grid(height, width, filters, 0, 0, tile_size, tiles_y, tiles_x)
    return Layout(num_threads, x_grid, y_grid, plan)


def _odd_cache_lines(count: int) -> int:
    """Round a stride up to an odd number of cache lines, which avoids cache conflicts."""
    return (-(-count // 16) | 1) * 16
