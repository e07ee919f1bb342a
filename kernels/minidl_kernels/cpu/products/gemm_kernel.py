"""The kernel behind `gemm.py`: pack a block of `b`, then multiply the rows of `a` by it."""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline, kernel, share
from minidl_kernels.cpu.jit.simd import (
    at,
    lanes,
    load_vector,
    prefetch,
    store_vector,
)
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.epilogue import run_epilogue
from minidl_kernels.cpu.products.microkernel import multiply_panel, store_pixel

ROW_BLOCK = 4 * TILE_ROWS
CACHE_LINE = 16  # elements


class Axis(NamedTuple):
    """Three nested counters, outermost first, and the stride of each in memory."""

    outer: int
    middle: int
    inner: int
    outer_stride: int
    middle_stride: int
    inner_stride: int
    start: int = 0

    @property
    def length(self) -> int:
        return self.outer * self.middle * self.inner


class Plan(NamedTuple):
    """A product's sizes, and how it is cut into splits for threads and blocks for caches."""

    rows: int
    depth: int
    columns: int
    pool_taps: int
    groups: int
    a_group_stride: int
    b_group_stride: int
    out_size: int
    has_bias: int
    relu: int
    epilogue: int  # the address of its routine, or 0
    is_packed: int  # whether `b` is in panels already
    row_splits: int  # threads split one of the rows, the columns and the depth
    column_splits: int
    depth_splits: int
    depth_block: int
    column_block: int
    float_scratch: int  # elements for each thread
    int_scratch: int
    microkernel: int


class Scratch(NamedTuple):
    """One thread's working memory."""

    packed: Pointer  # a block of the right matrix
    sums: Pointer  # for each tap of the pool, a block of results
    bias: Pointer
    a_rows: Pointer  # the rest are tables of offsets
    out_rows: Pointer
    a_depth: Pointer
    b_depth: Pointer
    a_taps: Pointer
    sum_taps: Pointer


class Block(NamedTuple):
    """A range of rows, of columns and of depth, with the pointers moved to its first column."""

    a: Pointer
    right: tuple[Pointer, int]  # the panels of `b`, and the rows from one to the next
    out: Pointer
    winners: Pointer
    rows: tuple[int, int]  # start and stop
    first_column: int
    columns: int
    depth: int
    is_first: bool  # later blocks add to what is in `out`
    is_last: bool


@kernel
def gemm(
    thread_id: int,
    num_threads: int,
    plan: Plan,
    a_rows: Axis,
    a_depth: Axis,
    b_depth: Axis,
    out_rows: Axis,
    pool_taps: Axis,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    bias: Pointer,
    winners: Pointer,
    float_scratch: Pointer,
    int_scratch: Pointer,
    table: Pointer,
) -> None:
    float_scratch = at(float_scratch, thread_id * plan.float_scratch)
    int_scratch = at(int_scratch, thread_id * plan.int_scratch)
    s = _partition_scratch(plan, pool_taps, float_scratch, int_scratch)
    splits = plan.row_splits * plan.column_splits * plan.depth_splits
    first_item, last_item = share(thread_id, num_threads, plan.groups * splits)
    for item in range(first_item, last_item):
        split, group = item // plan.groups, item % plan.groups
        rows = _split_range(split, plan.row_splits, plan.rows, np.int64(TILE_ROWS))
        column_start, column_stop = _split_range(
            split, plan.column_splits, plan.columns, TILE_VECTORS * lanes(a)
        )
        k_start, k_stop = _split_range(split, plan.depth_splits, plan.depth, np.int64(1))
        for j in range(column_start, column_stop, plan.column_block):
            columns, column = min(plan.column_block, column_stop - j), group * plan.columns + j
            source = at(a, group * plan.a_group_stride)
            target = at(out, split % plan.depth_splits * plan.out_size + column)
            bias_count = columns if plan.has_bias and k_start == 0 else 0
            for f in range(0, columns, lanes(a)):
                store_vector(s.bias, f, load_vector(a, bias, column + f, bias_count - f), lanes(a))
            for k in range(k_start, k_stop, plan.depth_block):
                depth = min(plan.depth_block, k_stop - k)
                _fill_offsets(a_depth, k, depth, s.a_depth)
                start = at(b, group * plan.b_group_stride)
                if plan.is_packed:
                    panels = at(start, j * (plan.depth + 1) + k * TILE_VECTORS * lanes(a))
                    right, next_b = (
                        (panels, plan.depth + 1),
                        (at(panels, depth * columns), depth * columns),
                    )
                else:
                    _fill_offsets(b_depth, k, depth, s.b_depth)
                    _pack(at(start, j), s.b_depth, depth, columns, s.packed)
                    follows = columns == b_depth.inner_stride and k + 2 * depth <= k_stop
                    right = s.packed, depth + 1
                    next_b = at(start, s.b_depth[depth - 1] + columns), depth * columns * follows
                first, last = k == k_start, k + depth == k_stop
                block = Block(
                    source,
                    right,
                    target,
                    at(winners, column),
                    rows,
                    column,
                    columns,
                    depth,
                    first,
                    last,
                )
                ahead = _next_a(plan, a_rows, a_depth, block, s), next_b
                if (
                    plan.rows > 2 * plan.depth
                    and columns == out_rows.inner_stride
                    and plan.pool_taps == 1
                ):
                    ahead = ahead[0], _rows_ahead(out_rows, target, block, s)
                _multiply_rows(plan, a_rows, out_rows, block, s, ahead, table)


@helper
def _next_a(plan: Plan, a_rows: Axis, a_depth: Axis, block: Block, s: Scratch) -> Any:
    """What to prefetch of `a` during a block, as (start, length), if it is all of one range."""
    end = at(block.a, s.a_depth[block.depth - 1] + s.a_taps[plan.pool_taps - 1])
    if plan.groups > 1:
        return end, 0
    if a_depth.inner_stride == 1:
        start, length = _rows_ahead(a_rows, end, block, s)
        return start, length * (block.depth == plan.depth)
    length = s.a_depth[block.depth - 1] - s.a_depth[0]  # it is transposed: the next block of depth
    _fill_offsets(a_rows, plan.rows - 1, np.int64(1), s.a_rows)
    return at(end, s.a_rows[0]), length * (plan.row_splits == 1 and not block.is_last)


@helper
def _rows_ahead(axis: Axis, matrix: Pointer, block: Block, s: Scratch) -> tuple[Pointer, int]:
    """The memory of a block's rows, but starting a little further on."""
    _fill_offsets(axis, block.rows[0], np.int64(1), s.a_rows)
    _fill_offsets(axis, max(block.rows[1] - 1, 0), np.int64(1), s.out_rows)
    return at(matrix, s.a_rows[0] + ROW_BLOCK * axis.inner_stride), s.out_rows[0] - s.a_rows[0]


@helper
def _stream(memory: Any, done: int, steps: int) -> tuple[Pointer, int]:
    """For `multiply_panel`: how to prefetch a range in so many steps, of which some are done."""
    start, length = memory
    return at(start, int(length * (done / steps))), min((length + steps - 1) // steps, CACHE_LINE)


@kernel
def pack_all(
    thread_id: int,
    num_threads: int,
    b_depth: Axis,
    groups: int,
    group_stride: int,
    depth: int,
    columns: int,
    packed_stride: int,
    b: Pointer,
    packed: Pointer,
    rows: Pointer,
) -> None:
    _fill_offsets(b_depth, np.int64(0), depth, rows)
    for i in range(groups):
        _pack(at(b, i * group_stride), rows, depth, columns, at(packed, i * packed_stride))


@inline
def _multiply_rows(
    plan: Plan, a_rows: Axis, out_rows: Axis, block: Block, s: Scratch, ahead: Any, table: Pointer
) -> None:
    """Multiply the rows by the packed block, and meanwhile prefetch the two ranges `ahead`."""
    n, stride, columns, depth = lanes(block.a), plan.column_block, block.columns, block.depth
    (row_start, row_stop), width = block.rows, TILE_VECTORS * n
    tiles, done = (row_stop - row_start + TILE_ROWS - 1) // TILE_ROWS, 0
    steps = tiles * ((columns + width - 1) // width) * plan.pool_taps * depth
    relu = plan.relu == 1 and block.is_last
    # Full tiles of evenly spaced rows are stored directly in `out`. The rest go into `s.sums`, and
    # from there to their pixels.
    can_store_directly = plan.pool_taps == 1 and out_rows.inner == plan.rows
    full_columns = columns if columns % n == 0 else columns // width * width
    for i in range(row_start, row_stop, ROW_BLOCK):
        rows = min(ROW_BLOCK, row_stop - i)
        direct_columns = full_columns if can_store_directly and rows % TILE_ROWS == 0 else 0
        _fill_offsets(a_rows, i, rows, s.a_rows)
        _fill_offsets(out_rows, i, rows, s.out_rows)
        for extra in range(rows, ROW_BLOCK):
            s.a_rows[extra] = s.a_rows[0]  # the last tile is computed in full, so pad it
        for p in range(0, columns, width):
            panel = at(block.right[0], p * block.right[1]), columns - p
            for tap in range(plan.pool_taps):
                left = at(block.a, s.a_taps[tap]), s.a_rows, rows, s.a_depth
                result = at(s.sums, s.sum_taps[tap] + p), np.int64(stride)
                addend = s.sums, np.int64(-1)
                if p < direct_columns:
                    result = at(block.out, s.out_rows[0] + p), np.int64(out_rows.inner_stride)
                    addend = (at(s.bias, p), np.int64(0)) if block.is_first else result
                streams = _stream(ahead[0], done, steps), _stream(ahead[1], done, steps)
                clamps = relu and p < direct_columns
                multiply_panel(
                    plan.microkernel, left, depth, panel, result, addend, clamps, streams
                )
                done += (rows + TILE_ROWS - 1) // TILE_ROWS * depth
        for row in range(rows if direct_columns < columns else 0):
            sums = at(s.sums, row * stride + direct_columns)
            offset = s.out_rows[row] + direct_columns
            pixel = at(block.out, offset)
            winners = at(block.winners, offset)
            pool_taps = s.sum_taps, plan.pool_taps
            pixel_addend = at(s.bias, direct_columns) if block.is_first else pixel
            store_pixel(
                sums, pool_taps, pixel_addend, relu, pixel, winners, columns - direct_columns
            )
        if plan.epilogue and block.is_last:
            corner = s.out_rows[0], block.first_column
            run_epilogue(plan.epilogue, table, corner, rows, columns, out_rows.inner_stride)


@inline
def _partition_scratch(
    plan: Plan, pool_taps: Axis, float_scratch: Pointer, int_scratch: Pointer
) -> Scratch:
    sums = at(float_scratch, (plan.depth_block + 1) * plan.column_block)
    depths = at(int_scratch, 2 * ROW_BLOCK)
    a_taps, sums_per_tap = at(depths, 2 * plan.depth_block), ROW_BLOCK * plan.column_block
    _fill_offsets(pool_taps, np.int64(0), plan.pool_taps, a_taps)
    for tap in range(plan.pool_taps):
        a_taps[plan.pool_taps + tap] = tap * sums_per_tap
    return Scratch(
        packed=float_scratch,
        sums=sums,
        bias=at(sums, plan.pool_taps * sums_per_tap),
        a_rows=int_scratch,
        out_rows=at(int_scratch, ROW_BLOCK),
        a_depth=depths,
        b_depth=at(depths, plan.depth_block),
        a_taps=a_taps,
        sum_taps=at(a_taps, plan.pool_taps),
    )


@helper
def _split_range(split: int, splits: int, count: int, unit: int) -> tuple[int, int]:
    """Where split number `split % splits` of `count` items starts and stops, in whole units."""
    first, last = share(split % splits, splits, (count + unit - 1) // unit)
    return first * unit, min(last * unit, count)


@helper
def _fill_offsets(axis: Axis, first: int, count: int, table: Pointer) -> None:
    """Where items `first` to `first + count` of an axis lie."""
    run, inner, stride = first // axis.inner, first % axis.inner, axis.inner_stride
    outer, middle, done = run // axis.middle, run % axis.middle, 0
    while done < count:
        offset = (
            axis.start + outer * axis.outer_stride + middle * axis.middle_stride + inner * stride
        )
        stop = min(done + axis.inner - inner, count)
        for i in range(done, stop):
            table[i], offset = offset, offset + stride
        done, inner = stop, 0
        outer, middle = (outer, middle + 1) if middle + 1 < axis.middle else (outer + 1, 0)


@inline
def _pack(b: Pointer, rows: Pointer, depth: int, columns: int, packed: Pointer) -> None:
    """Copy a block of the right matrix into panels, each contiguous, with zeros past the edge.

    A spare row after each panel avoids cache conflicts, which power-of-two strides would cause.
    """
    n, width = lanes(b), TILE_VECTORS * lanes(b)
    for k in range(depth):
        source, prefetch_at = at(b, rows[k]), at(b, rows[min(k + 4, depth - 1)])
        for p in range(0, columns, width):
            prefetch(prefetch_at, p)
            for j in range(0, width, n):
                vector = load_vector(b, source, p + j, columns - p - j)
                store_vector(packed, p * (depth + 1) + k * width + j, vector, n)
