"""The kernels behind `winograd.py`, each followed by its steps.

The transforms take channels and filters a vector at a time. The last vector steps back to fit, and
so repeats a few of them. `variant` is the static pair (kernel size, output tile size).

The steps are `inline`. As helpers LLVM would optimise each twice, alone and again in its kernel,
which takes longer and here gives larger code.
"""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline, kernel, share
from minidl_kernels.cpu.jit.simd import at, lanes
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.epilogue import run_epilogue
from minidl_kernels.cpu.products.microkernel import multiply_panel, store_pixel
from minidl_kernels.cpu.products.winograd_layout import (
    TABLE,
    Grid,
    Plan,
    Range,
    Scratch,
    Sizes,
    arange,
    locate_tile,
    panel_address,
    partition_scratch,
    prefetch_part,
    prefetch_range,
)
from minidl_kernels.cpu.products.winograd_transforms import (
    input_transform,
    output_grad_transform,
    output_transform,
    weight_grad_transform,
    weight_transform,
)

# Constant weights are transformed once and `kept`. Others are transformed a block at a time.
BOTH, ONLY_TRANSFORM, ONLY_MULTIPLY = range(3)


@kernel
def forward(
    thread_id: int,
    num_threads: int,
    variant: Any,
    kernel_size: int,
    x_grid: Grid,
    y_grid: Grid,
    plan: Plan,
    x: Pointer,
    w: Pointer,
    flip: int,
    mode: int,
    kept: Pointer,
    bias: Pointer,
    relu: int,
    pool: int,
    y: Pointer,
    winners: Pointer,
    epilogue: int,
    float_scratch: Pointer,
    int_scratch: Pointer,
    table: Pointer,
) -> None:
    """At each point, (tiles, channels) times (channels, filters). `flip` reverses the taps."""
    side = y_grid.tile_size + kernel_size - 1  # of an input tile
    n = Sizes(x_grid.channels, y_grid.channels, y_grid.tile_size, side**2)
    s = partition_scratch(thread_id, plan, n, float_scratch, int_scratch)
    taps, tap = kernel_size * kernel_size, n.channels * n.filters
    tap_offsets = arange(s.free_tables, taps, flip * (taps - 1) * tap, -tap if flip else tap)
    out = _prepare_output(y, winners, y_grid, pool, n, s)
    locate_tile(x, x_grid, np.int64(-1), side, s.zero_pixel, s.x_tables)

    first, last = share(thread_id, num_threads, plan.filter_blocks * plan.tile_splits)
    for item in range(first, last):
        filters = _block(item // plan.tile_splits * plan.filter_block, plan.filter_block, n.filters)
        block = item // plan.tile_splits * n.points * plan.weight_stride
        weights = s.weights.data if mode == BOTH else at(kept, block)
        if mode == BOTH or (mode == ONLY_TRANSFORM and item % plan.tile_splits == 0):
            _transform_weights(variant, w, tap_offsets, filters, weights, n, s)
        start, stop = share(item % plan.tile_splits, plan.tile_splits, plan.tiles)
        for tile in range(start, start if mode == ONLY_TRANSFORM else stop, plan.tile_block):
            tiles = _block(tile, plan.tile_block, stop)
            _transform_inputs(variant, kernel_size, x, x_grid, tiles, plan.tile_stride, s)
            next_x = prefetch_range(x, x_grid, plan, tile + tiles.length, np.int64(1))
            next_y = prefetch_range(y, y_grid, plan, tile, pool * pool)
            _multiply_by_weights(plan, tiles, filters, weights, (next_x, next_y), n, s)
            for t in range(tiles.length):
                _transform_output(variant, t * plan.filter_block, filters, out, n, s)
                _store_tile(tile + t, y_grid, filters, bias, relu, out, n, epilogue, table)


class Output(NamedTuple):
    """Where results go: into a buffer of one tile, and from there, pooled, into `y`."""

    tile: Pointer
    pixel_offsets: Pointer  # in that buffer
    pool_offsets: Pointer  # of a pooling window's taps, in that buffer
    pool: int  # the window's side, or 1 without a pool
    tile_size: int  # this and the rest are as after pooling
    height: int
    width: int
    y: Pointer
    winners: Pointer


@inline
def _prepare_output(
    y: Pointer, winners: Pointer, grid: Grid, pool: int, n: Sizes, s: Scratch
) -> Output:
    tile = at(s.zero_pixel, max(n.channels, n.filters))
    pixel_offsets, pool_offsets = at(s.free_tables, TABLE), at(s.free_tables, 2 * TABLE)
    arange(pixel_offsets, n.tile_size * n.tile_size, np.int64(0), n.filters)
    for i in range(pool * pool):
        pool_offsets[i] = (i // pool * n.tile_size + i % pool) * n.filters
    tile_size, height, width = n.tile_size // pool, grid.height // pool, grid.width // pool
    return Output(tile, pixel_offsets, pool_offsets, pool, tile_size, height, width, y, winners)


@helper
def _block(start: int, length: int, stop: int) -> Range:
    return Range(start, min(length, stop - start))


@inline
def _transform_weights(
    variant: Any,
    w: Pointer,
    tap_offsets: Pointer,
    filters: Range,
    out: Pointer,
    n: Sizes,
    s: Scratch,
) -> None:
    """G @ w @ G.T for every channel of a block of filters, packed into panels."""
    for c in range(n.channels):
        for j in range(0, filters.length, lanes(w)):
            taps = at(w, c * n.filters + min(filters.start + j, n.filters - lanes(w)))
            packed = panel_address(out, n.channels, c, j)
            weight_transform(variant, taps, tap_offsets, packed, s.weights.offsets)


@inline
def _transform_inputs(
    variant: Any, kernel_size: int, x: Pointer, grid: Grid, tiles: Range, stride: int, s: Scratch
) -> None:
    """B.T @ x @ B for every channel of a block of tiles."""
    for t in range(tiles.length):
        side = grid.tile_size + kernel_size - 1
        corner, pixels = locate_tile(x, grid, tiles.start + t, side, s.zero_pixel, s.x_tables)
        for channel in range(0, grid.channels, lanes(x)):
            c = min(channel, grid.channels - lanes(x))
            out = at(s.inputs.data, t * stride + c)
            input_transform(variant, at(corner, c), pixels, out, s.inputs.offsets)


@inline
def _multiply_by_weights(
    plan: Plan, tiles: Range, filters: Range, weights: Pointer, ranges: Any, n: Sizes, s: Scratch
) -> None:
    """outputs = inputs @ weights at each point. The points take turns to prefetch two `ranges`."""
    width, work = TILE_VECTORS * lanes(s.inputs.data), tiles.length * n.channels
    for point in range(n.points):
        inputs = at(s.inputs.data, s.inputs.offsets[point])
        left = inputs, s.tile_offsets, tiles.length, s.channel_offsets
        upcoming = prefetch_part(ranges[point % 2], point // 2, n.points // 2, work)
        for j in range(0, filters.length, width):
            panel = at(weights, s.weights.offsets[point] + j * n.channels)
            sums = at(s.outputs.data, s.outputs.offsets[point] + j)
            right = panel, filters.length - j
            result, zeros = (sums, plan.filter_block), (sums, np.int64(-1))
            multiply_panel(
                plan.microkernel, left, n.channels, right, result, zeros, 0, (upcoming, upcoming)
            )


@inline
def _transform_output(
    variant: Any, row_offset: int, filters: Range, out: Output, n: Sizes, s: Scratch
) -> None:
    """A.T @ outputs @ A for one tile, into the tile buffer."""
    for j in range(0, filters.length, lanes(out.y)):
        sums = at(s.outputs.data, row_offset + j)
        pixels = at(out.tile, min(filters.start + j, n.filters - lanes(out.y)))
        output_transform(variant, sums, s.outputs.offsets, pixels, out.pixel_offsets)


@inline
def _store_tile(
    tile: int,
    grid: Grid,
    filters: Range,
    bias: Pointer,
    relu: int,
    out: Output,
    n: Sizes,
    epilogue: int,
    table: Pointer,
) -> None:
    """Pool the tile buffer, add the bias, apply ReLU, and write what lies inside the image."""
    row, left = tile // grid.tiles_x, tile % grid.tiles_x * out.tile_size
    image, top = row // grid.tiles_y, row % grid.tiles_y * out.tile_size
    pool_taps, bias = (out.pool_offsets, out.pool * out.pool), at(bias, filters.start)
    pixels = min(out.tile_size, out.width - left)
    for i in range(min(out.tile_size, out.height - top)):
        start = ((image * out.height + top + i) * out.width + left) * n.filters
        for j in range(pixels):
            offset = start + j * n.filters + filters.start
            sums = at(out.tile, (i * n.tile_size + j) * out.pool * n.filters + filters.start)
            y, winners = at(out.y, offset), at(out.winners, offset)
            store_pixel(sums, pool_taps, bias, relu == 1, y, winners, filters.length)
        if epilogue:
            run_epilogue(epilogue, table, (start, filters.start), pixels, filters.length, n.filters)


@kernel
def weight_grad(
    thread_id: int,
    num_threads: int,
    variant: Any,
    kernel_size: int,
    x_grid: Grid,
    y_grid: Grid,
    plan: Plan,
    x: Pointer,
    grad: Pointer,
    partials: Pointer,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> None:
    """At each point, (channels, tiles) times (tiles, filters), summed over the blocks of tiles.

    Each split of the tiles writes a gradient of its own into `partials`, for the caller to add up.
    """
    side = y_grid.tile_size + kernel_size - 1  # of an input tile
    n = Sizes(x_grid.channels, y_grid.channels, y_grid.tile_size, side**2)
    s = partition_scratch(thread_id, plan, n, float_scratch, int_scratch)
    taps, tap = kernel_size * kernel_size, n.channels * n.filters
    tap_offsets = arange(at(s.free_tables, 2 * TABLE), taps, np.int64(0), tap)
    locate_tile(x, x_grid, np.int64(-1), side, s.zero_pixel, s.x_tables)
    locate_tile(grad, y_grid, np.int64(-1), n.tile_size, s.zero_pixel, s.free_tables)
    rows = (n.channels + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS  # of a matrix of `s.weights`

    first, last = share(thread_id, num_threads, plan.filter_blocks * plan.tile_splits)
    for item in range(first, last):
        filters = _block(item // plan.tile_splits * plan.filter_block, plan.filter_block, n.filters)
        split = item % plan.tile_splits
        start, stop = share(split, plan.tile_splits, plan.tiles)
        for tile in range(start, stop, plan.tile_block):
            tiles = _block(tile, plan.tile_block, stop)
            _transform_inputs(variant, kernel_size, x, x_grid, tiles, plan.tile_stride, s)
            _transform_output_grads(variant, grad, y_grid, plan, tiles, filters, n, s)
            next_x = prefetch_range(x, x_grid, plan, tile + tiles.length, np.int64(1))
            next_grad = prefetch_range(grad, y_grid, plan, tile + tiles.length, np.int64(1))
            _multiply_by_grads(plan, tiles, filters, rows, tile > start, (next_x, next_grad), n, s)
        dw = at(partials, split * taps * tap)
        _transform_weight_grads(variant, dw, tap_offsets, filters, rows, n, s)


@inline
def _transform_output_grads(
    variant: Any,
    grad: Pointer,
    grid: Grid,
    plan: Plan,
    tiles: Range,
    filters: Range,
    n: Sizes,
    s: Scratch,
) -> None:
    """A @ grad @ A.T for a block of tiles and of filters, packed into panels."""
    for t in range(tiles.length):
        tile = tiles.start + t
        corner, pixels = locate_tile(grad, grid, tile, n.tile_size, s.zero_pixel, s.free_tables)
        for j in range(0, filters.length, lanes(grad)):
            source = at(corner, min(filters.start + j, n.filters - lanes(grad)))
            packed = panel_address(s.outputs.data, plan.tile_block, t, j)
            output_grad_transform(variant, source, pixels, packed, s.outputs.offsets)


@inline
def _multiply_by_grads(
    plan: Plan,
    tiles: Range,
    filters: Range,
    rows: int,
    accumulate: bool,
    ranges: Any,
    n: Sizes,
    s: Scratch,
) -> None:
    """weights (+)= inputs.T @ outputs at each point, prefetching as the forward products do."""
    width, work = TILE_VECTORS * lanes(s.inputs.data), tiles.length * n.channels
    for point in range(n.points):
        inputs = at(s.inputs.data, s.inputs.offsets[point])
        left = inputs, s.channel_offsets, n.channels, s.tile_offsets  # swapped tables transpose it
        upcoming = prefetch_part(ranges[point % 2], point // 2, n.points // 2, work)
        for j in range(0, filters.length, width):
            panel = at(s.outputs.data, s.outputs.offsets[point] + j * plan.tile_block)
            sums = at(s.weights.data, s.weights.offsets[point] + j * rows)
            right, result = (panel, filters.length - j), (sums, width)
            addend = sums, width if accumulate else -1
            if n.channels * filters.length > 8192:  # the sums outgrow the cache: prefetch them
                upcoming = at(sums, 2 * TILE_ROWS * width), TILE_ROWS * width // tiles.length + 1
            multiply_panel(
                plan.microkernel, left, tiles.length, right, result, addend, 0, (upcoming, upcoming)
            )


@inline
def _transform_weight_grads(
    variant: Any, dw: Pointer, tap_offsets: Pointer, filters: Range, rows: int, n: Sizes, s: Scratch
) -> None:
    """G.T @ weights @ G for every channel of a block of filters."""
    for c in range(n.channels):
        for j in range(0, filters.length, lanes(dw)):
            taps = at(dw, c * n.filters + min(filters.start + j, n.filters - lanes(dw)))
            packed = panel_address(s.weights.data, rows, c, j)
            weight_grad_transform(variant, packed, s.weights.offsets, taps, tap_offsets)
