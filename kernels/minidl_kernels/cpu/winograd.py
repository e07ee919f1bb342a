"""Winograd convolution: transform 4x4 tiles, multiply once per point, transform back.

At each point the products over all channels form an ordinary matrix product, (tiles, channels)
times (channels, filters). A thread takes a slice of the filters and a block of tiles at a time,
so that what one stage writes is still in the cache for the next.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.jit import Pointer, Static, helper, inline, kernel, share, team_for
from minidl_kernels.cpu.layout import clear, contiguous, transposed
from minidl_kernels.cpu.simd import at, distance, lanes, lanes_in, splat
from minidl_kernels.cpu.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.tiles import finish, multiply, panel_width, round_up
from minidl_kernels.cpu.transforms import (
    OUTPUTS,
    transform_input,
    transform_output,
    transform_output_grad,
    transform_weight_grad,
    transform_weights,
)
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

SLICE_BYTES = 4 << 20  # of transformed weights, for each thread
TABLE = 64  # room for one offset per point
NO_WINNERS = np.empty(0, np.uint8)


class Grid(NamedTuple):
    """How tiles lie on a batch of images."""

    height: int
    width: int
    channels: int
    top: int
    left: int
    down: int  # tiles
    across: int


class Plan(NamedTuple):
    tiles: int
    block: int  # tiles at a time
    tile_parts: int
    slice: int  # filters at a time
    slices: int
    stride: int  # between the tiles of one point in the transformed input
    input_step: int  # between points, in each of the three transformed arrays
    weight_step: int
    output_step: int
    floats: int  # of scratch space, for each thread
    integers: int


def supports(
    x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> bool:
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    square = window.size in ((3, 3), (4, 4), (5, 5))
    return plain and square and min(x_shape[3], filters) >= lanes_in(dtype)


def can_pool(pool: Window) -> bool:
    """Whether its windows divide a tile."""
    return pool in (Window((2, 2), (2, 2)), Window((4, 4), (4, 4)))


@lru_cache(maxsize=1024)
def _plan(
    x_shape: Shape, y_shape: Shape, window: Window, dtype: np.dtype[Any], team: int, backward: bool
) -> tuple[Grid, Grid, Plan]:
    (batch, height, width, filters), channels = y_shape, x_shape[3]
    down, across = -(-height // OUTPUTS), -(-width // OUTPUTS)
    tiles, points, panel = (
        batch * down * across,
        (OUTPUTS + window.size[0] - 1) ** 2,
        panel_width(dtype),
    )
    slices = -(-points * channels * filters * dtype.itemsize // SLICE_BYTES)
    # Threads that split the tiles both transform every weight; split the filters, every tile.
    by_filter = (slices > 1 or tiles < filters) and filters >= team * panel
    slices = round_up(slices, team) if by_filter else slices
    width_of_slice = round_up(-(-filters // slices), panel)
    tile_parts = 1 if by_filter else min(team, tiles)
    each = -(-tiles // tile_parts)
    most = TUNE.get("wb", 64) if backward else TUNE.get("fb", 24)
    block = round_up(-(-each // -(-each // most)), 1 if backward else TILE_ROWS)
    stride = _spread(channels)
    steps = (
        _spread(block * stride),
        _spread(round_up(channels, TILE_ROWS) * width_of_slice),
        _spread(block * width_of_slice),
    )
    floats = points * sum(steps) + _spread(OUTPUTS**2 * filters) + _spread(max(channels, filters))
    integers = 8 * TABLE + block + round_up(channels, TILE_ROWS) + 16
    return (
        Grid(x_shape[1], x_shape[2], channels, *window.before, down, across),
        Grid(height, width, filters, 0, 0, down, across),
        Plan(
            tiles,
            block,
            tile_parts,
            width_of_slice,
            -(-filters // width_of_slice),
            stride,
            *steps,
            floats,
            integers,
        ),
    )


TUNE: dict[str, int] = {}


def _spread(count: int) -> int:
    """An odd number of cache lines, so that a column does not crowd into a few cache sets."""
    return (-(-count // 16) | 1) * 16


def _team(y_shape: Shape, channels: int) -> int:
    return team_for(
        y_shape[0] * y_shape[1] * y_shape[2] * y_shape[3] * channels / 4 + 8 * y_shape[3] * channels
    )


def _scratch(team: int, plan: Plan, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    return buffers.empty((team, plan.floats), dtype), np.empty((team, plan.integers), np.int64)


def block(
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
    size, (batch, height, width, filters) = (
        pool.size[0] if pool else 1,
        window.output_shape(x.shape, w.shape[3]),
    )
    y = buffers.empty((batch, height // size, width // size, filters), x.dtype)
    winners = buffers.empty(y.shape, np.uint8) if pool else None
    used = batch, height // size * size, width // size * size, filters
    team = _team(used, x.shape[3])
    source, target, plan = _plan(x.shape, used, window, x.dtype, team, False)
    bias = np.zeros(filters, x.dtype) if bias is None else bias
    _forward(
        team, Static(window.size[0]), source, target, plan, contiguous(x), contiguous(w), flip, bias, relu, size, y,
        NO_WINNERS if winners is None else winners, *_scratch(team, plan, x.dtype),
    )  # fmt: skip
    return y, winners


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int = 1) -> Array:
    return block(x, w, bias, window, groups, False, None)[0]


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int = 1) -> Array:
    """A convolution of the gradient with the kernel turned round."""
    (top, left), (bottom, right), edge = window.before, window.after, window.size[0] - 1
    full = window._replace(before=(edge - top, edge - left), after=(edge - bottom, edge - right))
    return block(grad, transposed(w), None, full, groups, False, None, flip=True)[0]


def weight_grad(grad: Array, x: Array, window: Window, groups: int = 1) -> Array:
    team = _team(grad.shape, x.shape[3])
    source, target, plan = _plan(x.shape, grad.shape, window, x.dtype, team, True)
    parts = buffers.empty((plan.tile_parts, *window.size, x.shape[3], grad.shape[3]), x.dtype)
    arrays = contiguous(x), contiguous(grad), parts, *_scratch(team, plan, x.dtype)
    _weight_grad(team, Static(window.size[0]), source, target, plan, *arrays)
    return parts.reshape(parts.shape[1:]) if len(parts) == 1 else parts.sum(0)


@helper
def _steps(table: Pointer, count: int, first: int, step: int) -> Pointer:
    for i in range(count):
        table[i] = first + i * step
    return table


@helper
def _locate(
    images: Pointer, grid: Grid, tile: int, side: int, blank: Pointer, tables: Pointer
) -> tuple[Pointer, Pointer]:
    """A tile's corner, and the offsets of its pixels. Those outside the image point at `blank`."""
    line, column = tile // grid.across, tile % grid.across
    top, left = line % grid.down * OUTPUTS - grid.top, column * OUTPUTS - grid.left
    corner = at(
        images, ((line // grid.down * grid.height + top) * grid.width + left) * grid.channels
    )
    if tile >= 0 and 0 <= top <= grid.height - side and 0 <= left <= grid.width - side:
        return corner, tables
    for i in range(side):
        for j in range(side):
            offset = (i * grid.width + j) * grid.channels
            inside = (0 <= top + i < grid.height) & (0 <= left + j < grid.width)
            tables[i * side + j], tables[TABLE + i * side + j] = (
                offset,
                offset if inside else distance(corner, blank),
            )
    return corner, at(tables, TABLE)


@inline
def _transform_inputs(
    size: int,
    x: Pointer,
    grid: Grid,
    first: int,
    count: int,
    blank: Pointer,
    tables: Pointer,
    out: Pointer,
    out_at: Pointer,
    stride: int,
) -> None:
    for t in range(count):
        corner, pixels = _locate(x, grid, first + t, OUTPUTS + size - 1, blank, tables)
        for channel in range(0, grid.channels, lanes(x)):
            c = min(channel, grid.channels - lanes(x))  # the last vector steps back to fit
            transform_input(size, at(corner, c), pixels, at(out, t * stride + c), out_at)


@kernel
def _forward(
    me: int, team: int, size: int, source: Grid, target: Grid, plan: Plan, x: Pointer, w: Pointer, flip: int, bias: Pointer, relu: int,
    pool: int, y: Pointer, winners: Pointer, floats: Pointer, integers: Pointer,
) -> None:  # fmt: skip
    n, channels, filters, zero = lanes(x), source.channels, target.channels, me * 0
    width, points, taps = TILE_VECTORS * n, (OUTPUTS + size - 1) ** 2, size * size
    inputs = at(floats, me * plan.floats)
    weights = at(inputs, points * plan.input_step)
    outputs = at(weights, points * plan.weight_step)
    square = at(outputs, points * plan.output_step)
    blank = at(square, OUTPUTS * OUTPUTS * filters)
    tables = at(integers, me * plan.integers)
    input_at = _steps(at(tables, 2 * TABLE), points, zero, plan.input_step)
    weight_at = _steps(at(tables, 3 * TABLE), points, zero, plan.weight_step)
    output_at = _steps(at(tables, 4 * TABLE), points, zero, plan.output_step)
    square_at = _steps(at(tables, 5 * TABLE), zero + OUTPUTS * OUTPUTS, zero, filters)
    tap_at = _steps(
        at(tables, 6 * TABLE),
        taps,
        flip * (taps - 1) * channels * filters,
        (1 - 2 * flip) * channels * filters,
    )
    tile_at = _steps(at(tables, 8 * TABLE), plan.block, zero, plan.stride)
    channel_at, pool_at = (
        _steps(at(tile_at, plan.block), channels, zero, zero + 1),
        at(tables, 7 * TABLE),
    )
    for tap in range(pool * pool):
        pool_at[tap] = (tap // pool * OUTPUTS + tap % pool) * filters
    clear(blank, channels)
    _locate(x, source, zero - 1, OUTPUTS + size - 1, blank, tables)
    floor, side = splat(x, 0.0 if relu else -np.inf), OUTPUTS // pool
    out_height, out_width = target.height // pool, target.width // pool

    first, last = share(me, team, plan.slices * plan.tile_parts)
    for item in range(first, last):
        left = item // plan.tile_parts * plan.slice
        columns = min(plan.slice, filters - left)
        for c in range(channels):
            for j in range(0, columns, n):
                packed = at(weights, j // width * width * channels + c * width + j % width)
                transform_weights(
                    size, at(w, c * filters + min(left + j, filters - n)), tap_at, packed, weight_at
                )
        front, back = share(item % plan.tile_parts, plan.tile_parts, plan.tiles)
        for start in range(front, back, plan.block):
            count = min(plan.block, back - start)
            _transform_inputs(
                size, x, source, start, count, blank, tables, inputs, input_at, plan.stride
            )
            for point in range(points):
                for j in range(0, columns, width):
                    panel, into = (
                        at(weights, weight_at[point] + j * channels),
                        at(outputs, output_at[point] + j),
                    )
                    multiply(
                        at(inputs, input_at[point]),
                        tile_at,
                        count,
                        channel_at,
                        channels,
                        panel,
                        columns - j,
                        into,
                        plan.slice,
                        me < 0,
                    )
            for t in range(count):
                for j in range(0, columns, n):
                    transform_output(
                        size,
                        at(outputs, t * plan.slice + j),
                        output_at,
                        at(square, min(left + j, filters - n)),
                        square_at,
                    )
                line, px = (start + t) // target.across, (start + t) % target.across * side
                image, py = line // target.down, line % target.down * side
                for i in range(min(side, out_height - py)):
                    for j in range(min(side, out_width - px)):
                        pixel = (
                            (image * out_height + py + i) * out_width + px + j
                        ) * filters + left
                        sums = at(square, (i * OUTPUTS + j) * pool * filters + left)
                        finish(
                            sums,
                            pool_at,
                            pool * pool,
                            at(bias, left),
                            floor,
                            at(y, pixel),
                            at(winners, pixel),
                            columns,
                        )


@kernel
def _weight_grad(
    me: int,
    team: int,
    size: int,
    source: Grid,
    target: Grid,
    plan: Plan,
    x: Pointer,
    grad: Pointer,
    parts: Pointer,
    floats: Pointer,
    integers: Pointer,
) -> None:
    n, channels, filters, zero = lanes(x), source.channels, target.channels, me * 0
    width, points, taps = TILE_VECTORS * n, (OUTPUTS + size - 1) ** 2, size * size
    rows = (channels + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    inputs = at(floats, me * plan.floats)
    weights = at(inputs, points * plan.input_step)
    outputs = at(weights, points * plan.weight_step)
    blank = at(outputs, points * plan.output_step)
    tables = at(integers, me * plan.integers)
    input_at = _steps(at(tables, 2 * TABLE), points, zero, plan.input_step)
    weight_at = _steps(at(tables, 3 * TABLE), points, zero, plan.weight_step)
    output_at = _steps(at(tables, 4 * TABLE), points, zero, plan.output_step)
    tap_at, grad_tables = (
        _steps(at(tables, 5 * TABLE), taps, zero, channels * filters),
        at(tables, 6 * TABLE),
    )
    tile_at = _steps(at(tables, 8 * TABLE), plan.block, zero, plan.stride)
    channel_at = _steps(at(tile_at, plan.block), rows, zero, zero + 1)
    clear(blank, max(channels, filters))
    _locate(x, source, zero - 1, OUTPUTS + size - 1, blank, tables)
    _locate(grad, target, zero - 1, zero + OUTPUTS, blank, grad_tables)

    first, last = share(me, team, plan.slices * plan.tile_parts)
    for item in range(first, last):
        left, part = item // plan.tile_parts * plan.slice, item % plan.tile_parts
        columns = min(plan.slice, filters - left)
        front, back = share(part, plan.tile_parts, plan.tiles)
        for start in range(front, back, plan.block):
            count = min(plan.block, back - start)
            _transform_inputs(
                size, x, source, start, count, blank, tables, inputs, input_at, plan.stride
            )
            for t in range(count):
                corner, pixels = _locate(
                    grad, target, start + t, zero + OUTPUTS, blank, grad_tables
                )
                for j in range(0, columns, n):
                    packed = at(outputs, j // width * width * plan.block + t * width + j % width)
                    transform_output_grad(
                        size, at(corner, min(left + j, filters - n)), pixels, packed, output_at
                    )
            for point in range(points):
                for j in range(0, columns, width):
                    panel, into = (
                        at(outputs, output_at[point] + j * plan.block),
                        at(weights, weight_at[point] + j * rows),
                    )
                    multiply(
                        at(inputs, input_at[point]),
                        channel_at,
                        channels,
                        tile_at,
                        count,
                        panel,
                        columns - j,
                        into,
                        width,
                        start > front,
                    )
        for c in range(channels):
            for j in range(0, columns, n):
                sums = at(weights, j // width * width * rows + c * width + j % width)
                dw = at(parts, (part * taps * channels + c) * filters + min(left + j, filters - n))
                transform_weight_grad(size, sums, weight_at, dw, tap_at)
