"""The kernels behind `winograd.py`.

Channels and filters are taken a vector at a time. The last vector steps back to fit, and so
repeats a few of them.
"""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.elementwise.layout import fill_zeros
from minidl_kernels.cpu.jit import Pointer, helper, inline, kernel, share
from minidl_kernels.cpu.jit.simd import at, distance, lanes
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products import winograd_transforms
from minidl_kernels.cpu.products.microkernel import epilogue, multiply_panel

TABLE = 64  # room for one offset per point
TABLES = 9 * TABLE


class Grid(NamedTuple):
    """How tiles lie on a batch of images."""

    height: int
    width: int
    channels: int
    top: int  # padding
    left: int
    side: int  # from one tile to the next
    down: int  # tiles in an image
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
    float_scratch: int  # of scratch space, for each thread
    int_scratch: int


@kernel
def forward(
    thread_id: int,
    num_threads: int,
    form: Any,
    size: int,
    source: Grid,
    target: Grid,
    plan: Plan,
    x: Pointer,
    w: Pointer,
    flip: int,
    bias: Pointer,
    relu: int,
    pool: int,
    y: Pointer,
    winners: Pointer,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> None:
    n, width, channels, filters = (
        lanes(x),
        TILE_VECTORS * lanes(x),
        source.channels,
        target.channels,
    )
    side, points, tap = target.side, (target.side + size - 1) ** 2, channels * filters
    spaces, tile_at, channel_at, blank, tables = _carve(
        thread_id, plan, source, target, points, float_scratch, int_scratch
    )
    (inputs, input_at), (weights, weight_at), (outputs, output_at) = spaces
    square = at(blank, max(channels, filters))  # one tile of results
    square_at = _steps(at(tables, 2 * TABLE), side * side, np.int64(0), filters)
    tap_at = _steps(
        at(tables, 3 * TABLE), size * size, flip * (size * size - 1) * tap, -tap if flip else tap
    )
    pool_at = at(tables, 4 * TABLE)
    for i in range(pool * pool):
        pool_at[i] = (i // pool * side + i % pool) * filters
    _locate(x, source, np.int64(-1), side + size - 1, blank, tables)
    pooled, out_height, out_width = side // pool, target.height // pool, target.width // pool

    first, last = share(thread_id, num_threads, plan.slices * plan.tile_parts)
    for item in range(first, last):
        left = item // plan.tile_parts * plan.slice
        columns = min(plan.slice, filters - left)
        for c in range(channels):
            for j in range(0, columns, n):
                taps = at(w, c * filters + min(left + j, filters - n))
                winograd_transforms.weight_transform(
                    form, taps, tap_at, _in_panel(weights, channels, c, j), weight_at
                )
        front, back = share(item % plan.tile_parts, plan.tile_parts, plan.tiles)
        for start in range(front, back, plan.block):
            count = min(plan.block, back - start)
            _transform_inputs(
                form, size, x, source, start, count, blank, tables, spaces[0], plan.stride
            )
            ahead = (
                _stream(x, source, plan, start + count, 1),
                _stream(y, target, plan, start, pool * pool),
            )
            for point in range(points):
                tiles = at(inputs, input_at[point]), tile_at, count, channel_at
                soon = _piece(ahead[point % 2], point // 2, points // 2, count * channels)
                for j in range(0, columns, width):
                    panel = at(weights, weight_at[point] + j * channels), columns - j
                    into = at(outputs, output_at[point] + j)
                    multiply_panel(
                        tiles,
                        channels,
                        panel,
                        (into, plan.slice),
                        (into, np.int64(-1)),
                        np.bool_(False),
                        soon,
                    )
            for t in range(count):
                for j in range(0, columns, n):
                    results = at(square, min(left + j, filters - n))
                    winograd_transforms.output_transform(
                        form, at(outputs, t * plan.slice + j), output_at, results, square_at
                    )
                line, px = (start + t) // target.across, (start + t) % target.across * pooled
                image, py = line // target.down, line % target.down * pooled
                for i in range(min(pooled, out_height - py)):
                    for j in range(min(pooled, out_width - px)):
                        pixel = (
                            (image * out_height + py + i) * out_width + px + j
                        ) * filters + left
                        sums, window = (
                            at(square, (i * side + j) * pool * filters + left),
                            (pool_at, pool * pool),
                        )
                        epilogue(
                            sums,
                            window,
                            at(bias, left),
                            relu == 1,
                            at(y, pixel),
                            at(winners, pixel),
                            columns,
                        )


@kernel
def weight_grad(
    thread_id: int,
    num_threads: int,
    form: Any,
    size: int,
    source: Grid,
    target: Grid,
    plan: Plan,
    x: Pointer,
    grad: Pointer,
    parts: Pointer,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> None:
    """At each point, (channels, tiles) times (tiles, filters), summed over the blocks of tiles."""
    n, width, channels, filters = (
        lanes(x),
        TILE_VECTORS * lanes(x),
        source.channels,
        target.channels,
    )
    side, points, tap = target.side, (target.side + size - 1) ** 2, channels * filters
    spaces, tile_at, channel_at, blank, tables = _carve(
        thread_id, plan, source, target, points, float_scratch, int_scratch
    )
    (inputs, input_at), (weights, weight_at), (outputs, output_at) = spaces
    grad_tables, tap_at = (
        at(tables, 2 * TABLE),
        _steps(at(tables, 4 * TABLE), size * size, np.int64(0), tap),
    )
    _locate(x, source, np.int64(-1), side + size - 1, blank, tables)
    _locate(grad, target, np.int64(-1), side, blank, grad_tables)
    rows = (channels + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS

    first, last = share(thread_id, num_threads, plan.slices * plan.tile_parts)
    for item in range(first, last):
        left, part = item // plan.tile_parts * plan.slice, item % plan.tile_parts
        columns = min(plan.slice, filters - left)
        front, back = share(part, plan.tile_parts, plan.tiles)
        for start in range(front, back, plan.block):
            count = min(plan.block, back - start)
            _transform_inputs(
                form, size, x, source, start, count, blank, tables, spaces[0], plan.stride
            )
            for t in range(count):
                corner, pixels = _locate(grad, target, start + t, side, blank, grad_tables)
                for j in range(0, columns, n):
                    tile, packed = (
                        at(corner, min(left + j, filters - n)),
                        _in_panel(outputs, plan.block, t, j),
                    )
                    winograd_transforms.output_grad_transform(form, tile, pixels, packed, output_at)
            ahead = (
                _stream(x, source, plan, start + count, 1),
                _stream(grad, target, plan, start + count, 1),
            )
            for point in range(points):
                turned = at(inputs, input_at[point]), channel_at, channels, tile_at
                soon = _piece(ahead[point % 2], point // 2, points // 2, count * channels)
                for j in range(0, columns, width):
                    panel = at(outputs, output_at[point] + j * plan.block), columns - j
                    into = at(weights, weight_at[point] + j * rows)
                    onto = into, width if start > front else -1
                    if channels * columns > 8192:  # the sums themselves are the longer wait
                        soon = at(into, 2 * TILE_ROWS * width), TILE_ROWS * width // count + 1
                    multiply_panel(turned, count, panel, (into, width), onto, np.bool_(False), soon)
        for c in range(channels):
            for j in range(0, columns, n):
                dw = at(parts, part * size * size * tap + c * filters + min(left + j, filters - n))
                winograd_transforms.weight_grad_transform(
                    form, _in_panel(weights, rows, c, j), weight_at, dw, tap_at
                )


@helper
def _carve(
    thread_id: int,
    plan: Plan,
    source: Grid,
    target: Grid,
    points: int,
    float_scratch: Pointer,
    int_scratch: Pointer,
) -> Any:
    """Divide up a thread's scratch space. Each transformed array comes with its points' offsets."""
    tables, zero = at(int_scratch, thread_id * plan.int_scratch), np.int64(0)
    inputs = (
        at(float_scratch, thread_id * plan.float_scratch),
        _steps(tables, points, zero, plan.input_step),
    )
    weights = (
        at(inputs[0], points * plan.input_step),
        _steps(at(tables, TABLE), points, zero, plan.weight_step),
    )
    outputs = (
        at(weights[0], points * plan.weight_step),
        _steps(at(tables, 2 * TABLE), points, zero, plan.output_step),
    )
    blank = at(outputs[0], points * plan.output_step)
    fill_zeros(blank, max(source.channels, target.channels))
    tile_at = _steps(at(tables, TABLES), plan.block, zero, plan.stride)
    channel_at = _steps(at(tile_at, plan.block), source.channels + TILE_ROWS - 1, zero, zero + 1)
    return (inputs, weights, outputs), tile_at, channel_at, blank, at(tables, 3 * TABLE)


@helper
def _steps(table: Pointer, count: int, first: int, step: int) -> Pointer:
    for i in range(count):
        table[i] = first + i * step
    return table


@inline
def _stream(
    images: Pointer, grid: Grid, plan: Plan, first: int, shrink: int
) -> tuple[Pointer, int]:
    """Roughly the memory that a block will touch, a row of tiles on from tile `first`.

    The products wait for no memory, so they fetch it for the transforms, which would.
    """
    image, tiles = grid.height * grid.width * grid.channels // shrink, grid.down * grid.across
    first += grid.across * 3 // 2
    if first + 2 * plan.block > plan.tiles:  # past the array, each try would search the page tables
        return images, 0
    return at(images, first * image // tiles), plan.block * image // tiles


@helper
def _piece(stream: Any, piece: int, pieces: int, work: int) -> tuple[Pointer, int]:
    """Where a piece of a stream starts, and the pace that covers it during one panel's `work`."""
    length = stream[1] // pieces
    return at(stream[0], piece * length), (length * TILE_ROWS + work - 1) // work


@helper
def _in_panel(packed: Pointer, rows: int, row: int, column: int) -> Pointer:
    width = TILE_VECTORS * lanes(packed)
    return at(packed, (column // width * rows + row) * width + column % width)


@helper
def _locate(
    images: Pointer, grid: Grid, tile: int, side: int, blank: Pointer, tables: Pointer
) -> tuple[Pointer, Pointer]:
    """A tile's corner, and the offsets of its pixels. Those outside the image point at `blank`.

    Tiles inside the image all share the first of two tables, which a call for tile -1 fills.
    """
    line, column = tile // grid.across, tile % grid.across
    top, left = line % grid.down * grid.side - grid.top, column * grid.side - grid.left
    corner = at(
        images, ((line // grid.down * grid.height + top) * grid.width + left) * grid.channels
    )
    if tile >= 0 and 0 <= top <= grid.height - side and 0 <= left <= grid.width - side:
        return corner, tables
    for i in range(side):
        for j in range(side):
            tables[i * side + j] = offset = (i * grid.width + j) * grid.channels
            inside = (0 <= top + i < grid.height) & (0 <= left + j < grid.width)
            tables[TABLE + i * side + j] = offset if inside else distance(corner, blank)
    return corner, at(tables, TABLE)


@inline
def _transform_inputs(
    form: Any,
    size: int,
    x: Pointer,
    grid: Grid,
    first: int,
    count: int,
    blank: Pointer,
    tables: Pointer,
    out: Any,
    stride: int,
) -> None:
    for t in range(count):
        corner, pixels = _locate(x, grid, first + t, grid.side + size - 1, blank, tables)
        for channel in range(0, grid.channels, lanes(x)):
            c = min(channel, grid.channels - lanes(x))
            winograd_transforms.input_transform(
                form, at(corner, c), pixels, at(out[0], t * stride + c), out[1]
            )
