"""Where the Winograd kernels find things: tiles in images, and their matrices in scratch memory.

The transforms read and write through tables of offsets, so the same code serves a tile inside an
image, a tile that overlaps the padding, and a tile whose points lie in separate matrices.
"""

from typing import NamedTuple

import numpy as np

from minidl_kernels.cpu.elementwise.layout import fill_zeros
from minidl_kernels.cpu.jit import Pointer, helper
from minidl_kernels.cpu.jit.simd import at, distance, lanes
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS

TABLE = 64  # room for one offset for each point of the largest tile
TABLES = 9 * TABLE


class Grid(NamedTuple):
    """How tiles lie on a batch of images."""

    height: int
    width: int
    channels: int
    pad_top: int
    pad_left: int
    tile_size: int  # of an output tile. Input tiles are larger, and overlap
    tiles_y: int  # in one image
    tiles_x: int


class Plan(NamedTuple):
    """How the work is cut into splits for threads and blocks for caches."""

    tiles: int
    tile_block: int  # tiles at a time
    tile_splits: int
    filter_block: int  # filters at a time
    filter_blocks: int
    tile_stride: int  # between the rows of one point's matrix of transformed inputs
    input_stride: int  # between the matrices of two points, in each of the transformed arrays
    weight_stride: int
    output_stride: int
    float_scratch: int  # elements for each thread
    int_scratch: int
    microkernel: int


class Sizes(NamedTuple):
    channels: int
    filters: int
    tile_size: int
    points: int  # in a transformed tile


class Range(NamedTuple):
    """A block of tiles or of filters."""

    start: int
    length: int


class Transformed(NamedTuple):
    """A matrix for each point of a transformed tile."""

    data: Pointer
    offsets: Pointer


class Scratch(NamedTuple):
    """One thread's working memory."""

    inputs: Transformed  # (tiles, channels)
    weights: Transformed  # (channels, filters), or their gradient
    outputs: Transformed  # (tiles, filters), or their gradient
    tile_offsets: Pointer  # of the rows of a matrix of `inputs`
    channel_offsets: Pointer  # and of its columns
    zero_pixel: Pointer  # stands in for the padding
    x_tables: Pointer  # the two tables of `locate_tile`
    free_tables: Pointer  # three more, for the kernel's own use


@helper
def partition_scratch(
    thread_id: int, plan: Plan, n: Sizes, float_scratch: Pointer, int_scratch: Pointer
) -> Scratch:
    tables, zero = at(int_scratch, thread_id * plan.int_scratch), np.int64(0)
    inputs = at(float_scratch, thread_id * plan.float_scratch)
    weights = at(inputs, n.points * plan.input_stride)
    outputs = at(weights, n.points * plan.weight_stride)
    zero_pixel = at(outputs, n.points * plan.output_stride)
    fill_zeros(zero_pixel, max(n.channels, n.filters))
    tile_offsets, channel_offsets = at(tables, TABLES), at(tables, TABLES + plan.tile_block)
    return Scratch(
        Transformed(inputs, arange(tables, n.points, zero, plan.input_stride)),
        Transformed(weights, arange(at(tables, TABLE), n.points, zero, plan.weight_stride)),
        Transformed(outputs, arange(at(tables, 2 * TABLE), n.points, zero, plan.output_stride)),
        arange(tile_offsets, plan.tile_block, zero, plan.tile_stride),
        arange(channel_offsets, n.channels + TILE_ROWS - 1, zero, np.int64(1)),
        zero_pixel,
        x_tables=at(tables, 3 * TABLE),
        free_tables=at(tables, 5 * TABLE),
    )


@helper
def arange(table: Pointer, count: int, first: int, stride: int) -> Pointer:
    """Fill a table with evenly spaced offsets."""
    for i in range(count):
        table[i] = first + i * stride
    return table


@helper
def panel_address(packed: Pointer, rows: int, row: int, column: int) -> Pointer:
    """Where an element lies in a matrix that is packed into panels, for `multiply_panel`."""
    width = TILE_VECTORS * lanes(packed)
    return at(packed, (column // width * rows + row) * width + column % width)


@helper
def locate_tile(
    images: Pointer, grid: Grid, tile: int, side: int, zero_pixel: Pointer, tables: Pointer
) -> tuple[Pointer, Pointer]:
    """A tile's corner, and the offsets of its pixels. Those in the padding lead to `zero_pixel`.

    Tiles inside the image all share the first of two tables, which a call for tile -1 fills.
    """
    row, column = tile // grid.tiles_x, tile % grid.tiles_x
    top = row % grid.tiles_y * grid.tile_size - grid.pad_top
    left = column * grid.tile_size - grid.pad_left
    pixel = (row // grid.tiles_y * grid.height + top) * grid.width + left
    corner = at(images, pixel * grid.channels)
    if tile >= 0 and 0 <= top <= grid.height - side and 0 <= left <= grid.width - side:
        return corner, tables
    for i in range(side):
        for j in range(side):
            tables[i * side + j] = offset = (i * grid.width + j) * grid.channels
            inside = (0 <= top + i < grid.height) & (0 <= left + j < grid.width)
            tables[TABLE + i * side + j] = offset if inside else distance(corner, zero_pixel)
    return corner, at(tables, TABLE)


@helper
def prefetch_range(
    images: Pointer, grid: Grid, plan: Plan, first: int, pool_taps: int
) -> tuple[Pointer, int]:
    """Roughly the memory (start, length) of the block that is a row of tiles after tile `first`.

    The products work in the cache, so they have time to prefetch for the transforms, which do not.
    """
    image = grid.height * grid.width * grid.channels // pool_taps
    tiles = grid.tiles_y * grid.tiles_x
    first += grid.tiles_x * 3 // 2
    if first + 2 * plan.tile_block > plan.tiles:  # past the array, each prefetch misses the TLB
        return images, 0
    return at(images, first * image // tiles), plan.tile_block * image // tiles


@helper
def prefetch_part(
    memory: tuple[Pointer, int], part: int, parts: int, work: int
) -> tuple[Pointer, int]:
    """Where a part of a range starts, and the stride that covers it during one panel's product.

    `work` is that product's rows times its depth.
    """
    length = memory[1] // parts
    return at(memory[0], part * length), (length * TILE_ROWS + work - 1) // work
