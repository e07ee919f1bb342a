"""Where the Winograd kernels find things: tiles in images, and their matrices in scratch memory.

The transforms read and write through tables of offsets, so the same code serves a tile inside an
image, a tile that overlaps the padding, and a tile whose points lie in separate matrices.
The last vector of channels or filters steps back to fit an image, but has a place of its own here.
"""

from typing import NamedTuple

from minidl_kernels.cpu.elementwise.layout import fill_zeros
from minidl_kernels.cpu.jit import Pointer, helper, share
from minidl_kernels.cpu.jit.simd import at, distance, lanes
from minidl_kernels.cpu.jit.target import TILE_VECTORS

CACHE_LINE = 64  # bytes
EDGE_TABLE = 80  # room for the offsets of the largest tile's pixels, and a gap between threads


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
    """How the work is cut into splits for threads and blocks for caches, and what does it."""

    tiles: int
    tile_block: int  # tiles at a time
    tile_splits: int
    filter_block: int  # filters at a time
    filter_blocks: int
    channel_block: int  # channels at a time
    channel_blocks: int
    tile_stride: int  # between the rows of a matrix of transformed inputs
    input_stride: int  # between the matrices of two points, in each of the transformed arrays
    weight_stride: int
    output_stride: int
    piece_stride: int  # between pieces of transformed weights; 0 if each replaces the last
    thread_stride: int  # between the pieces of two threads; 0 if they share one array
    piece_size: int
    float_scratch: int  # elements for each thread
    kernel_size: int
    microkernel: int  # this and the rest are the addresses of routines
    input_transform: int
    weight_transform: int  # these two transform the gradients, in the kernel for `weight_grad`
    output_transform: int


class Sizes(NamedTuple):
    channels: int
    filters: int
    tile_size: int
    points: int  # in a transformed tile
    taps: int


class Range(NamedTuple):
    """A block of tiles, of channels or of filters."""

    start: int
    length: int


class Piece(NamedTuple):
    """The weights of one block of channels and one block of filters."""

    channels: Range
    filters: Range
    transformed: Pointer  # a matrix for each point, packed into panels


class Offsets(NamedTuple):
    """Tables of offsets. A kernel gets them in one array, which first says where each starts."""

    inputs: Pointer  # these three: of each point's matrix
    outputs: Pointer
    weights: Pointer
    tiles: Pointer  # of the rows of a matrix of inputs
    channels: Pointer  # and of its columns
    taps: Pointer  # in the weights
    square_taps: Pointer  # in `Scratch.square`
    x_pixels: Pointer  # of a tile inside an image
    y_pixels: Pointer
    tile_pixels: Pointer  # in `Scratch.tile`
    pool_taps: Pointer  # of a pooling window there


class Scratch(NamedTuple):
    """One thread's working memory. The first two have a matrix for each point."""

    inputs: Pointer  # (tiles, channels), with all the points of one block of channels together
    outputs: Pointer  # (tiles, filters), or their gradient
    square: Pointer  # for each tap, a square of transposed weights, one vector on a side
    zero_pixel: Pointer  # stands in for the padding
    tile: Pointer  # of results, on their way to the output
    edge_pixels: Pointer  # the offsets in a tile that overlaps the padding


@helper
def unpack_offsets(t: Pointer) -> Offsets:
    points = at(t, t[0]), at(t, t[1]), at(t, t[2])
    matrices = at(t, t[3]), at(t, t[4]), at(t, t[5]), at(t, t[6])
    return Offsets(*(points + matrices + (at(t, t[7]), at(t, t[8]), at(t, t[9]), at(t, t[10]))))


@helper
def partition_scratch(
    thread_id: int, plan: Plan, n: Sizes, float_scratch: Pointer, int_scratch: Pointer
) -> Scratch:
    inputs = at(float_scratch, thread_id * plan.float_scratch)
    outputs = at(inputs, plan.channel_blocks * n.points * plan.input_stride)
    square = at(outputs, n.points * plan.output_stride)
    zero_pixel = at(square, n.taps * lanes(inputs) * lanes(inputs))
    fill_zeros(zero_pixel, max(n.channels, n.filters))
    tile = at(zero_pixel, max(n.channels, n.filters))
    return Scratch(
        inputs, outputs, square, zero_pixel, tile, at(int_scratch, thread_id * EDGE_TABLE)
    )


@helper
def block_at(start: int, length: int, stop: int) -> Range:
    return Range(start, min(length, stop - start))


@helper
def split_work(thread_id: int, num_threads: int, plan: Plan) -> tuple[int, int, int, int]:
    """Where a thread's tiles start and stop, and where its pieces do."""
    split, splits = thread_id // plan.tile_splits, num_threads // plan.tile_splits
    first, last = share(split, splits, plan.filter_blocks)
    start, stop = share(thread_id % plan.tile_splits, plan.tile_splits, plan.tiles)
    return start, stop, first * plan.channel_blocks, last * plan.channel_blocks


@helper
def locate_piece(pieces: Pointer, index: int, plan: Plan, n: Sizes) -> Piece:
    """The pieces are in order of their filters, and then of their channels."""
    f, c = index // plan.channel_blocks, index % plan.channel_blocks
    return Piece(
        block_at(c * plan.channel_block, plan.channel_block, n.channels),
        block_at(f * plan.filter_block, plan.filter_block, n.filters),
        at(pieces, index * plan.piece_stride),
    )


@helper
def panel_address(packed: Pointer, rows: int, row: int, column: int) -> Pointer:
    """Where an element lies in a matrix that is packed into panels, for `multiply_panel`."""
    width = TILE_VECTORS * lanes(packed)
    return at(packed, (column // width * rows + row) * width + column % width)


@helper
def locate_tile(
    images: Pointer, grid: Grid, tile: int, side: int, inner_pixels: Pointer, s: Scratch
) -> tuple[Pointer, Pointer]:
    """A tile's corner, and the offsets of its pixels. Those in the padding lead to `zero_pixel`."""
    row, column = tile // grid.tiles_x, tile % grid.tiles_x
    top = row % grid.tiles_y * grid.tile_size - grid.pad_top
    left = column * grid.tile_size - grid.pad_left
    pixel = (row // grid.tiles_y * grid.height + top) * grid.width + left
    corner = at(images, pixel * grid.channels)
    if 0 <= top <= grid.height - side and 0 <= left <= grid.width - side:
        return corner, inner_pixels
    padding = distance(corner, s.zero_pixel)
    for i in range(side):
        for j in range(side):
            inside = (0 <= top + i < grid.height) & (0 <= left + j < grid.width)
            s.edge_pixels[i * side + j] = inner_pixels[i * side + j] if inside else padding
    return corner, s.edge_pixels
