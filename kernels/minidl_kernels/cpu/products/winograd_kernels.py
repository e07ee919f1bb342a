"""The kernels behind `winograd.py`, each followed by its steps.

The transforms take channels and filters a vector at a time. The last vector steps back to fit, and
so repeats a few of them. The transforms are called by address, so a kernel is compiled only once.

The steps are `inline`. As helpers LLVM would optimise each twice, alone and again in its kernel,
which takes longer and here gives larger code.
"""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.jit import Pointer, inline, kernel
from minidl_kernels.cpu.jit.native import call
from minidl_kernels.cpu.jit.simd import at, lanes, transpose_block
from minidl_kernels.cpu.jit.target import TILE_VECTORS
from minidl_kernels.cpu.products.epilogue import run_epilogue
from minidl_kernels.cpu.products.microkernel import multiply_panel, store_pixel
from minidl_kernels.cpu.products.winograd_layout import (
    Grid,
    Offsets,
    Piece,
    Plan,
    Range,
    Scratch,
    Sizes,
    block_at,
    locate_piece,
    locate_tile,
    panel_address,
    partition_scratch,
    split_work,
    unpack_offsets,
)
from minidl_kernels.cpu.products.winograd_prefetch import (
    prefetch_range,
    prefetch_streams,
    prefetch_weights,
)


@kernel
def forward(
    thread_id: int,
    num_threads: int,
    x_grid: Grid,
    y_grid: Grid,
    plan: Plan,
    offsets: Pointer,
    x: Pointer,
    w: Pointer,
    flip: int,
    pieces: Pointer,
    are_ready: int,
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
    """At each point, (tiles, channels) times (channels, filters).

    `flip` reverses the taps, and swaps the channels and filters of `w`. It is transformed into
    `pieces`, unless those `are_ready`.
    """
    side, taps = y_grid.tile_size + plan.kernel_size - 1, plan.kernel_size * plan.kernel_size
    n = Sizes(x_grid.channels, y_grid.channels, y_grid.tile_size, side * side, taps)
    s = partition_scratch(thread_id, plan, n, float_scratch, int_scratch)
    o, out = unpack_offsets(offsets), _prepare_output(y, winners, y_grid, pool)

    pieces = at(pieces, thread_id * plan.thread_stride)
    start, stop, first, last = split_work(thread_id, num_threads, plan)
    for tile in range(start, stop, plan.tile_block):
        tiles = block_at(tile, plan.tile_block, stop)
        _transform_inputs(x, x_grid, tiles, plan, s, o)
        next_x = prefetch_range(x, x_grid, plan, tile + tiles.length, np.int64(1))
        next_y = prefetch_range(y, y_grid, plan, tile, pool * pool)
        transforms = not are_ready and (tile == start or plan.piece_stride == 0)
        for index in range(first, last):
            piece = locate_piece(pieces, index, plan, n)
            upcoming = locate_piece(pieces, index + 1, plan, n)
            if transforms:
                _transform_weights(w, flip, piece, plan, n, s, o)
            for point in range(n.points):
                if transforms and index + 1 < last:
                    prefetch_weights(w, upcoming, flip, point, n)
                images = next_y if point % 2 else next_x
                _multiply_by_weights(plan, point, tiles, piece, images, n, s, o)
            if upcoming.channels.start == 0:  # these filters have met every channel
                filters = piece.filters
                for t in range(tiles.length):
                    _transform_output(plan, t, filters, out, n, s, o)
                    _store_tile(
                        tile + t, y_grid, filters, bias, relu, out, n, s, o, epilogue, table
                    )


class Output(NamedTuple):
    """Where results go: from the buffer of one tile, pooled, into `y`."""

    pool: int  # the window's side, or 1 without a pool
    tile_size: int  # this and the rest are as after pooling
    height: int
    width: int
    y: Pointer
    winners: Pointer


@inline
def _prepare_output(y: Pointer, winners: Pointer, grid: Grid, pool: int) -> Output:
    return Output(pool, grid.tile_size // pool, grid.height // pool, grid.width // pool, y, winners)


@inline
def _transform_weights(
    w: Pointer, flip: int, piece: Piece, plan: Plan, n: Sizes, s: Scratch, o: Offsets
) -> None:
    """G @ w @ G.T for a piece, a square of channels and filters at a time."""
    (channels, filters, out), side = piece, lanes(w)
    tap_offsets = o.square_taps if flip else o.taps
    for i in range(0, channels.length, side):
        for j in range(0, filters.length, side):
            c, f = channels.start + i, min(filters.start + j, n.filters - side)
            taps, stride = at(w, c * n.filters + f), n.filters
            if flip:
                top = min(c, n.channels - side)
                for tap in range(n.taps):
                    source = at(w, ((n.taps - 1 - tap) * n.filters + f) * n.channels + top)
                    transpose_block(source, n.channels, at(s.square, tap * side * side), side)
                taps, stride = at(s.square, (c - top) * side), side
            for row in range(min(side, channels.length - i)):
                packed = panel_address(out, plan.channel_block, i + row, j)
                call(plan.weight_transform, at(taps, row * stride), tap_offsets, packed, o.weights)


@inline
def _transform_inputs(
    x: Pointer, grid: Grid, tiles: Range, plan: Plan, s: Scratch, o: Offsets
) -> None:
    """B.T @ x @ B for every channel of a block of tiles."""
    for t in range(tiles.length):
        side = grid.tile_size + plan.kernel_size - 1
        corner, pixels = locate_tile(x, grid, tiles.start + t, side, o.x_pixels, s)
        for channel in range(0, grid.channels, lanes(x)):
            c = min(channel, grid.channels - lanes(x))
            out = at(s.inputs, t * plan.tile_stride + o.channels[channel] + c - channel)
            call(plan.input_transform, at(corner, c), pixels, out, o.inputs)


@inline
def _multiply_by_weights(
    plan: Plan,
    point: int,
    tiles: Range,
    piece: Piece,
    images: Any,
    n: Sizes,
    s: Scratch,
    o: Offsets,
) -> None:
    """outputs (+)= inputs @ weights, at one point."""
    (channels, filters, weights), width = piece, TILE_VECTORS * lanes(s.square)
    inputs, rows, depth = at(s.inputs, o.inputs[point]), tiles.length, channels.length
    left = inputs, o.tiles, rows, at(o.channels, channels.start)
    for j in range(0, filters.length, width):
        panel = at(weights, o.weights[point] + j * plan.channel_block)
        sums = at(s.outputs, o.outputs[point] + j)
        right, result = (panel, filters.length - j), (sums, plan.filter_block)
        addend = sums, plan.filter_block if channels.start else -1
        ahead = prefetch_streams(plan, point, piece, j, images, rows, depth, n, s)
        multiply_panel(plan.microkernel, left, depth, right, result, addend, 0, ahead)


@inline
def _transform_output(
    plan: Plan, row: int, filters: Range, out: Output, n: Sizes, s: Scratch, o: Offsets
) -> None:
    """A.T @ outputs @ A for one tile, into the tile buffer."""
    for j in range(0, filters.length, lanes(out.y)):
        sums = at(s.outputs, row * plan.filter_block + j)
        pixels = at(s.tile, min(filters.start + j, n.filters - lanes(out.y)))
        call(plan.output_transform, sums, o.outputs, pixels, o.tile_pixels)


@inline
def _store_tile(
    tile: int,
    grid: Grid,
    filters: Range,
    bias: Pointer,
    relu: int,
    out: Output,
    n: Sizes,
    s: Scratch,
    o: Offsets,
    epilogue: int,
    table: Pointer,
) -> None:
    """Pool the tile buffer, add the bias, apply ReLU, and write what lies inside the image."""
    row, left = tile // grid.tiles_x, tile % grid.tiles_x * out.tile_size
    image, top = row // grid.tiles_y, row % grid.tiles_y * out.tile_size
    pool_taps, bias = (o.pool_taps, out.pool * out.pool), at(bias, filters.start)
    pixels = min(out.tile_size, out.width - left)
    for i in range(min(out.tile_size, out.height - top)):
        start = ((image * out.height + top + i) * out.width + left) * n.filters
        for j in range(pixels):
            offset = start + j * n.filters + filters.start
            sums = at(s.tile, (i * n.tile_size + j) * out.pool * n.filters + filters.start)
            y, winners = at(out.y, offset), at(out.winners, offset)
            store_pixel(sums, pool_taps, bias, relu == 1, y, winners, filters.length)
        if epilogue:
            run_epilogue(epilogue, table, (start, filters.start), pixels, filters.length, n.filters)


@kernel
def weight_grad(
    thread_id: int,
    num_threads: int,
    x_grid: Grid,
    y_grid: Grid,
    plan: Plan,
    offsets: Pointer,
    x: Pointer,
    grad: Pointer,
    partials: Pointer,
    pieces: Pointer,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> None:
    """At each point, (channels, tiles) times (tiles, filters), summed over the blocks of tiles.

    Each split of the tiles writes a gradient of its own into `partials`, for the caller to add up.
    """
    side, taps = y_grid.tile_size + plan.kernel_size - 1, plan.kernel_size * plan.kernel_size
    n = Sizes(x_grid.channels, y_grid.channels, y_grid.tile_size, side * side, taps)
    s = partition_scratch(thread_id, plan, n, float_scratch, int_scratch)
    o = unpack_offsets(offsets)

    pieces = at(pieces, thread_id * plan.thread_stride)
    dw = at(partials, thread_id % plan.tile_splits * n.taps * n.channels * n.filters)
    start, stop, first, last = split_work(thread_id, num_threads, plan)
    for tile in range(start, stop, plan.tile_block):
        tiles, is_last = block_at(tile, plan.tile_block, stop), tile + plan.tile_block >= stop
        _transform_inputs(x, x_grid, tiles, plan, s, o)
        next_x = prefetch_range(x, x_grid, plan, tile + tiles.length, np.int64(1))
        next_grad = prefetch_range(grad, y_grid, plan, tile + tiles.length, np.int64(1))
        for index in range(first, last):
            piece = locate_piece(pieces, index, plan, n)
            if piece.channels.start == 0:
                _transform_output_grads(grad, y_grid, plan, tiles, piece.filters, n, s, o)
            for point in range(n.points):
                if is_last:
                    prefetch_weights(dw, piece, np.int64(0), point, n)
                images = next_grad if point % 2 else next_x
                _multiply_by_grads(plan, point, tiles, piece, tile > start, images, n, s, o)
            if is_last:
                _transform_weight_grads(dw, piece, plan, n, s, o)


@inline
def _transform_output_grads(
    grad: Pointer,
    grid: Grid,
    plan: Plan,
    tiles: Range,
    filters: Range,
    n: Sizes,
    s: Scratch,
    o: Offsets,
) -> None:
    """A @ grad @ A.T for a block of tiles and of filters, packed into panels."""
    for t in range(tiles.length):
        tile = tiles.start + t
        corner, pixels = locate_tile(grad, grid, tile, n.tile_size, o.y_pixels, s)
        for j in range(0, filters.length, lanes(grad)):
            source = at(corner, min(filters.start + j, n.filters - lanes(grad)))
            packed = panel_address(s.outputs, plan.tile_block, t, j)
            call(plan.output_transform, source, pixels, packed, o.outputs)


@inline
def _multiply_by_grads(
    plan: Plan,
    point: int,
    tiles: Range,
    piece: Piece,
    accumulate: bool,
    images: Any,
    n: Sizes,
    s: Scratch,
    o: Offsets,
) -> None:
    """weights (+)= inputs.T @ outputs, at one point."""
    (channels, filters, weights), width = piece, TILE_VECTORS * lanes(s.square)
    inputs, rows, depth = at(s.inputs, o.inputs[point]), channels.length, tiles.length
    left = inputs, at(o.channels, channels.start), rows, o.tiles  # transposed
    for j in range(0, filters.length, width):
        panel = at(s.outputs, o.outputs[point] + j * plan.tile_block)
        sums = at(weights, o.weights[point] + j * plan.channel_block)
        right, result = (panel, filters.length - j), (sums, width)
        addend = sums, width if accumulate else -1
        ahead = prefetch_streams(plan, point, piece, j, images, rows, depth, n, s)
        multiply_panel(plan.microkernel, left, depth, right, result, addend, 0, ahead)


@inline
def _transform_weight_grads(
    dw: Pointer, piece: Piece, plan: Plan, n: Sizes, s: Scratch, o: Offsets
) -> None:
    """G.T @ weights @ G for a piece."""
    channels, filters, weights = piece
    for i in range(channels.length):
        for j in range(0, filters.length, lanes(dw)):
            f = min(filters.start + j, n.filters - lanes(dw))
            taps = at(dw, (channels.start + i) * n.filters + f)
            packed = panel_address(weights, plan.channel_block, i, j)
            call(plan.weight_transform, packed, o.weights, taps, o.taps)
