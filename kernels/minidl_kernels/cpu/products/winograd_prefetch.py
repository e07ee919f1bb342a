"""What the Winograd kernels prefetch.

The products work in the cache, so they have time to fetch for the transforms, which do not, and for
the products at the next point.
"""

from minidl_kernels.cpu.jit import Pointer, helper, share
from minidl_kernels.cpu.jit.simd import at, lanes, prefetch
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS, VECTOR_BYTES
from minidl_kernels.cpu.products.winograd_layout import (
    CACHE_LINE,
    Grid,
    Piece,
    Plan,
    Scratch,
    Sizes,
)


@helper
def prefetch_range(
    images: Pointer, grid: Grid, plan: Plan, first: int, pool_taps: int
) -> tuple[Pointer, int]:
    """Roughly the memory (start, length) of the block that is a row of tiles after tile `first`."""
    image = grid.height * grid.width * grid.channels // pool_taps
    tiles = grid.tiles_y * grid.tiles_x
    first += grid.tiles_x * 3 // 2
    if first + 2 * plan.tile_block > plan.tiles:  # past the array, each prefetch misses the TLB
        return images, 0
    return at(images, first * image // tiles), plan.tile_block * image // tiles


@helper
def prefetch_streams(
    plan: Plan,
    point: int,
    piece: Piece,
    column: int,
    images: tuple[Pointer, int],
    rows: int,
    depth: int,
    n: Sizes,
    s: Scratch,
) -> tuple[tuple[Pointer, int], tuple[Pointer, int]]:
    """What a panel's product, of these `rows` and `depth`, fetches for the work that follows it.

    That is the two arrays least likely to be in the cache. Of `images` it takes this point's share.
    """
    width, steps = TILE_VECTORS * lanes(s.square), (rows + TILE_ROWS - 1) // TILE_ROWS * depth
    first = at(piece.transformed, (point + 1) * plan.weight_stride + column * plan.channel_block)
    first_length = piece.channels.length * width
    if plan.piece_stride == 0:
        first = at(s.outputs, (point + 1) * plan.output_stride + column * plan.tile_block)
        first_length = plan.tile_block * width

    second_length = images[1] // (n.points // 2)
    second = at(images[0], point // 2 * second_length)
    if plan.piece_stride and first_length * VECTOR_BYTES > steps * CACHE_LINE * lanes(first):
        first_length = second_length = first_length // 2  # one stream would skip cache lines
        second = at(first, first_length)
    elif plan.channel_blocks > 1:
        block = at(
            s.inputs, piece.channels.start // plan.channel_block * n.points * plan.input_stride
        )
        second, second_length = at(block, (point + 1) * plan.input_stride), plan.input_stride
    return (first, (first_length + steps - 1) // steps), (
        second,
        (second_length + steps - 1) // steps,
    )


@helper
def prefetch_weights(w: Pointer, piece: Piece, flip: int, point: int, n: Sizes) -> None:
    """One point's share of a piece's untransformed weights, which lie in many short rows."""
    rows, columns = (piece.filters, piece.channels) if flip else (piece.channels, piece.filters)
    stride = n.channels if flip else n.filters
    first, last = share(point, n.points, max(rows.length, 0))
    for row in range(rows.start + first, rows.start + last):
        for tap in range(n.taps):
            start = at(w, tap * n.channels * n.filters + row * stride + columns.start)
            for i in range(0, columns.length, CACHE_LINE * lanes(w) // VECTOR_BYTES):
                prefetch(start, i)
