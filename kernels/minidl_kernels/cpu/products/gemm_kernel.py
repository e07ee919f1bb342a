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
    """A range of columns and of depth, with the pointers moved to its start."""

    a: Pointer
    panels: Pointer  # of `b`
    panel_rows: int  # from one panel to the next
    out: Pointer
    winners: Pointer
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
    first, last = share(thread_id, num_threads, plan.groups * splits)
    for item in range(first, last):
        group, split = item // splits, item % splits
        row_start, row_stop = _split_range(split, plan.row_splits, plan.rows, np.int64(TILE_ROWS))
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
                right = at(b, group * plan.b_group_stride)
                if plan.is_packed:
                    panels = at(right, j * (plan.depth + 1) + k * TILE_VECTORS * lanes(a))
                    panel_rows, next_block = plan.depth + 1, (b, False)
                else:
                    _fill_offsets(b_depth, k, depth, s.b_depth)
                    _pack(at(right, j), s.b_depth, depth, columns, s.packed)
                    panels, panel_rows = s.packed, depth + 1
                    next_is_contiguous = columns == b_depth.inner_stride and k + 2 * depth <= k_stop
                    next_block = at(b, s.b_depth[depth - 1] + columns - 1), next_is_contiguous
                outputs, ends = (target, at(winners, column)), (k == k_start, k + depth == k_stop)
                block = Block(
                    source,
                    panels,
                    panel_rows,
                    outputs[0],
                    outputs[1],
                    column,
                    columns,
                    depth,
                    ends[0],
                    ends[1],
                )
                _multiply_rows(
                    plan, a_rows, out_rows, row_start, row_stop, block, s, next_block, table
                )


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
    plan: Plan,
    a_rows: Axis,
    out_rows: Axis,
    row_start: int,
    row_stop: int,
    block: Block,
    s: Scratch,
    next_block: Any,
    table: Pointer,
) -> None:
    """Multiply some rows by the packed block. Prefetch the next block, if it is contiguous."""
    n, stride, columns, depth = lanes(block.a), plan.column_block, block.columns, block.depth
    width, tiles = TILE_VECTORS * n, (row_stop - row_start + TILE_ROWS - 1) // TILE_ROWS
    (prefetch_at, next_is_contiguous), relu = next_block, plan.relu == 1 and block.is_last
    prefetches = next_is_contiguous and 0 < tiles <= 2 * width
    prefetch_stride = (width + tiles - 1) // tiles if prefetches else 0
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
            panel = at(block.panels, p * block.panel_rows), columns - p
            for tap in range(plan.pool_taps):
                left = at(block.a, s.a_taps[tap]), s.a_rows, rows, s.a_depth
                result = at(s.sums, s.sum_taps[tap] + p), np.int64(stride)
                addend = s.sums, np.int64(-1)
                if p < direct_columns:
                    result = at(block.out, s.out_rows[0] + p), np.int64(out_rows.inner_stride)
                    addend = (at(s.bias, p), np.int64(0)) if block.is_first else result
                upcoming = prefetch_at, prefetch_stride
                multiply_panel(
                    left, depth, panel, result, addend, relu and p < direct_columns, upcoming
                )
                steps = (rows + TILE_ROWS - 1) // TILE_ROWS * depth
                prefetch_at = at(prefetch_at, steps * prefetch_stride)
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
