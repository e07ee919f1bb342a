"""How a Winograd convolution is cut into splits for threads and blocks for caches.

Transformed weights are several times as large as the weights. Small ones are stored, and meet a few
tiles at a time. Large ones would have to come back from memory. So they meet many tiles at a time,
in pieces that fit the L2 cache, and each piece overwrites the one before.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.jit.target import TILE_ROWS
from minidl_kernels.cpu.products.microkernel import microkernel_for, panel_width, round_up
from minidl_kernels.cpu.products.winograd_layout import CACHE_LINE, Grid, Offsets, Plan
from minidl_kernels.cpu.products.winograd_transforms import transform_for
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

LARGE_WEIGHTS = 4_500_000  # bytes, once transformed
FEW_TILES, SOME_TILES, MANY_TILES = 24, 36, 72  # at a time
PIECE_CHANNELS = 48  # of large weights: whole vectors, and a multiple of TILE_ROWS


class Layout(NamedTuple):
    num_threads: int
    x_grid: Grid
    y_grid: Grid
    plan: Plan
    offsets: Array
    is_kept: bool  # whether a graph keeps the transformed weights


@lru_cache(maxsize=1024)
def layout_for(
    x_shape: Shape,
    y_shape: Shape,
    window: Window,
    dtype: np.dtype[Any],
    num_threads: int,
    backward: bool,
    tile_size: int,
    pool: int,
    is_constant: bool,
) -> Layout:
    """Of the convolution itself, or else `backward`, of its weight gradient.

    Whether the weight `is_constant` must not change the order of a sum, and so the channel blocks.
    """
    (batch, height, width, filters), channels, size = y_shape, x_shape[3], window.size[0]
    panel, line = panel_width(dtype), CACHE_LINE // dtype.itemsize
    tiles_y, tiles_x = -(-height // tile_size), -(-width // tile_size)
    tiles, points = batch * tiles_y * tiles_x, (tile_size + size - 1) ** 2
    is_large = points * channels * filters * dtype.itemsize > LARGE_WEIGHTS
    # Reading large ones from memory is slower than making them, unless long products hide it.
    is_kept = is_constant and (not is_large or points < 3 * window.taps or tiles >= SOME_TILES)

    # Threads that split the tiles each transform every weight. Threads that split the filters each
    # transform every tile. So split whichever there is more of.
    by_filters = (is_large or tiles < filters) and filters >= num_threads * panel
    tile_splits, filter_splits = (1, num_threads) if by_filters else (min(num_threads, tiles), 1)
    most_tiles, most_filters, most_channels = _largest_blocks(channels, is_large, backward, dtype)
    most_tiles = min(most_tiles, SOME_TILES) if is_kept else most_tiles
    tile_block = _even_block(-(-tiles // tile_splits), most_tiles, TILE_ROWS)
    filter_block = _even_block(-(-filters // filter_splits), most_filters, line)
    channel_block = round_up(min(channels, most_channels), TILE_ROWS)
    filter_blocks, channel_blocks = -(-filters // filter_block), -(-channels // channel_block)

    stride, columns = _odd_cache_lines(min(channel_block, channels)), round_up(filter_block, panel)
    input_stride = _odd_cache_lines(tile_block * stride)
    weight_stride = _odd_cache_lines(channel_block * columns)
    output_stride = _odd_cache_lines(tile_block * columns)
    piece_size = points * weight_stride
    piece_strides = 0, piece_size
    if is_kept:
        piece_strides = piece_size, 0
    elif not is_large or (backward and tiles > tile_splits * tile_block):  # to add up gradients
        piece_strides = piece_size, 0 if by_filters else filter_blocks * channel_blocks * piece_size
    float_scratch = (
        points * (channel_blocks * input_stride + output_stride)
        + _odd_cache_lines(window.taps * lanes_in(dtype) ** 2)
        + _odd_cache_lines(tile_size * tile_size * filters + panel)
        + _odd_cache_lines(max(channels, filters))
    )
    transforms = ("B.T", "G.T", "A") if backward else ("B.T", "G", "A.T")
    plan = Plan(
        *(tiles, tile_block, tile_splits),
        *(filter_block, filter_blocks, channel_block, channel_blocks),
        *(stride, input_stride, weight_stride, output_stride, *piece_strides, piece_size),
        float_scratch,
        size,
        microkernel_for(dtype),
        *(transform_for(name, size, tile_size, dtype) for name in transforms),
    )
    x_grid = Grid(x_shape[1], x_shape[2], channels, *window.before, tile_size, tiles_y, tiles_x)
    y_grid = Grid(height, width, filters, 0, 0, tile_size, tiles_y, tiles_x)
    offsets = _offsets(x_grid, y_grid, plan, pool, lanes_in(dtype))
    return Layout(tile_splits * filter_splits, x_grid, y_grid, plan, offsets, is_kept)


def _offsets(x: Grid, y: Grid, plan: Plan, pool: int, lanes: int) -> Array:
    def square(side: int, width: int, channels: int) -> Array:
        return np.add.outer(np.arange(side) * width, np.arange(side)).ravel() * channels

    side = y.tile_size + plan.kernel_size - 1
    points, taps = np.arange(side**2), np.arange(plan.kernel_size**2)
    channels = np.arange(x.channels + TILE_ROWS - 1).clip(max=x.channels - 1)  # for full tiles
    repeated = (channels >= x.channels // lanes * lanes) * (-x.channels % lanes)
    block, column = np.divmod(channels, plan.channel_block)
    tables = Offsets(
        inputs=points * plan.input_stride,
        outputs=points * plan.output_stride,
        weights=points * plan.weight_stride,
        tiles=np.arange(plan.tile_block) * plan.tile_stride,
        channels=block * len(points) * plan.input_stride + column + repeated,
        taps=taps * x.channels * y.channels,
        square_taps=taps * lanes**2,
        x_pixels=square(side, x.width, x.channels),
        y_pixels=square(y.tile_size, y.width, y.channels),
        tile_pixels=square(y.tile_size, y.tile_size, y.channels),
        pool_taps=square(pool, y.tile_size, y.channels),
    )
    starts = np.cumsum([len(tables), *map(len, tables[:-1])])
    return np.concatenate([starts, *tables], dtype=np.int64)


def _largest_blocks(
    channels: int, is_large: bool, backward: bool, dtype: np.dtype[Any]
) -> tuple[int, int, int]:
    """Of tiles, of filters and of channels. CPUs with narrower vectors have smaller caches too."""
    line = CACHE_LINE // dtype.itemsize
    if is_large:
        return MANY_TILES, max(panel_width(dtype), 2 * line), PIECE_CHANNELS
    tiles = FEW_TILES // 2 if channels >= 16 * lanes_in(dtype) else FEW_TILES
    return SOME_TILES if backward else tiles, 4 * line, channels


def _even_block(count: int, most: int, multiple: int) -> int:
    """The size that cuts `count` evenly, into as few blocks as `most` allows."""
    return round_up(-(-count // -(-count // most)), multiple)


def _odd_cache_lines(count: int) -> int:
    """Round a stride up to an odd number of cache lines, which avoids cache conflicts."""
    return (-(-count // 16) | 1) * 16
