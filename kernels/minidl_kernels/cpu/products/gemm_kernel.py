"""The kernel behind `product.py`: pack a block of the right matrix, and run the left past it."""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline, kernel, share
from minidl_kernels.cpu.jit.simd import add_lanewise, at, lanes, prefetch, read, store, write, zeros
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.microkernel import finish, multiply

ROW_BLOCK = 4 * TILE_ROWS


class Axis(NamedTuple):
    """Three nested counters, outermost first, and the step that each takes in memory."""

    outer: int
    middle: int
    inner: int
    outer_step: int
    middle_step: int
    inner_step: int
    start: int = 0

    @property
    def length(self) -> int:
        return self.outer * self.middle * self.inner


class Plan(NamedTuple):
    rows: int
    depth: int
    columns: int
    taps: int
    groups: int
    a_group_step: int
    b_group_step: int
    out_size: int
    biased: int
    relu: int
    row_parts: int  # threads split one of the rows, the columns and the depth
    column_parts: int
    depth_parts: int
    depth_block: int
    column_block: int
    floats: int  # of scratch space, for each thread
    integers: int


class Scratch(NamedTuple):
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
    out: Pointer
    winners: Pointer
    columns: int
    depth: int
    is_first: bool  # later blocks add to what is in `out`
    relu: bool


@kernel
def product(
    me: int,
    team: int,
    lanewise: int,
    plan: Plan,
    a_rows: Axis,
    a_depth: Axis,
    b_depth: Axis,
    out_rows: Axis,
    taps: Axis,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    bias: Pointer,
    winners: Pointer,
    floats: Pointer,
    integers: Pointer,
) -> None:
    s = _carve(plan, taps, at(floats, me * plan.floats), at(integers, me * plan.integers))
    parts = plan.row_parts * plan.column_parts * plan.depth_parts
    first, last = share(me, team, plan.groups * parts)
    for item in range(first, last):
        group, part = item // parts, item % parts
        top, bottom = _part(part, plan.row_parts, plan.rows, np.int64(TILE_ROWS))
        left, right = _part(part, plan.column_parts, plan.columns, TILE_VECTORS * lanes(a))
        front, back = _part(part, plan.depth_parts, plan.depth, np.int64(1))
        for j in range(left, right, plan.column_block):
            columns, column = min(plan.column_block, right - j), group * plan.columns + j
            source = at(a, group * plan.a_group_step + j * lanewise)
            target = at(out, part % plan.depth_parts * plan.out_size + column)
            biased = columns if plan.biased and front == 0 else 0
            for f in range(0, columns, lanes(a)):
                write(s.bias, f, read(a, bias, column + f, biased - f), lanes(a))
            for k in range(front, back, plan.depth_block):
                depth = min(plan.depth_block, back - k)
                _offsets(a_depth, k, depth, s.a_depth)
                _offsets(b_depth, k, depth, s.b_depth)
                _pack(at(b, group * plan.b_group_step + j), s.b_depth, depth, columns, s.packed)
                relu = plan.relu == 1 and k + depth == back
                block = Block(source, target, at(winners, column), columns, depth, k == front, relu)
                in_one_piece = columns == b_depth.inner_step and k + 2 * depth <= back
                following = at(b, s.b_depth[depth - 1] + columns - 1), in_one_piece
                _run_rows(lanewise, plan, a_rows, out_rows, top, bottom, block, s, following)


@inline
def _run_rows(
    lanewise: int,
    plan: Plan,
    a_rows: Axis,
    out_rows: Axis,
    top: int,
    bottom: int,
    block: Block,
    s: Scratch,
    following: Any,
) -> None:
    """Multiply some rows by the packed block. Meanwhile fetch the next, if it lies in one piece."""
    n, step, columns, depth = lanes(block.a), plan.column_block, block.columns, block.depth
    width, tiles = TILE_VECTORS * n, (bottom - top + TILE_ROWS - 1) // TILE_ROWS
    ahead, in_one_piece = following
    pace = (width + tiles - 1) // tiles if in_one_piece and 0 < tiles <= 2 * width else 0
    # Whole tiles of evenly spaced rows go straight to `out`, and the rest by way of `sums`.
    simple = not lanewise and plan.taps == 1 and out_rows.inner == plan.rows
    whole = columns if columns % n == 0 else columns // width * width
    for i in range(top, bottom, ROW_BLOCK):
        rows = min(ROW_BLOCK, bottom - i)
        straight = whole if simple and rows % TILE_ROWS == 0 else 0
        _offsets(a_rows, i, rows, s.a_rows)
        _offsets(out_rows, i, rows, s.out_rows)
        for spare in range(rows, ROW_BLOCK):
            s.a_rows[spare] = s.a_rows[0]
        for p in range(0, columns, width):
            panel, relu = (at(s.packed, p * (depth + 1)), columns - p), block.relu and p < straight
            for tap in range(plan.taps):
                left = at(block.a, s.a_taps[tap] + p * lanewise), s.a_rows, rows, s.a_depth
                result, onto = (
                    (at(s.sums, s.sum_taps[tap] + p), np.int64(step)),
                    (s.sums, np.int64(-1)),
                )
                if p < straight:
                    result = at(block.out, s.out_rows[0] + p), np.int64(out_rows.inner_step)
                    onto = (at(s.bias, p), np.int64(0)) if block.is_first else result
                if lanewise:
                    _multiply_lanewise(left, depth, panel, result)
                else:
                    multiply(left, depth, panel, result, onto, relu, (ahead, pace))
                ahead = at(ahead, (rows + TILE_ROWS - 1) // TILE_ROWS * depth * pace)
        for row in range(rows if straight < columns else 0):
            sums, place = at(s.sums, row * step + straight), s.out_rows[row] + straight
            pixel, winners, taps = (
                at(block.out, place),
                at(block.winners, place),
                (s.sum_taps, plan.taps),
            )
            base = at(s.bias, straight) if block.is_first else pixel
            finish(sums, taps, base, block.relu, pixel, winners, columns - straight)


@inline
def _carve(plan: Plan, taps: Axis, floats: Pointer, integers: Pointer) -> Scratch:
    sums, depths = (
        at(floats, (plan.depth_block + 1) * plan.column_block),
        at(integers, 2 * ROW_BLOCK),
    )
    a_taps, each = at(depths, 2 * plan.depth_block), ROW_BLOCK * plan.column_block
    _offsets(taps, np.int64(0), plan.taps, a_taps)
    for tap in range(plan.taps):
        a_taps[plan.taps + tap] = tap * each
    return Scratch(
        packed=floats,
        sums=sums,
        bias=at(sums, plan.taps * each),
        a_rows=integers,
        out_rows=at(integers, ROW_BLOCK),
        a_depth=depths,
        b_depth=at(depths, plan.depth_block),
        a_taps=a_taps,
        sum_taps=at(a_taps, plan.taps),
    )


@helper
def _part(part: int, parts: int, count: int, unit: int) -> tuple[int, int]:
    """Where a part starts and stops, in whole units. With only one part, every `part` means it."""
    first, last = share(part % parts, parts, (count + unit - 1) // unit)
    return first * unit, min(last * unit, count)


@helper
def _offsets(axis: Axis, first: int, count: int, table: Pointer) -> None:
    """Where items `first` to `first + count` of an axis lie."""
    run, inner, step = first // axis.inner, first % axis.inner, axis.inner_step
    outer, middle, done = run // axis.middle, run % axis.middle, 0
    while done < count:
        offset = axis.start + outer * axis.outer_step + middle * axis.middle_step + inner * step
        stop = min(done + axis.inner - inner, count)
        for i in range(done, stop):
            table[i], offset = offset, offset + step
        done, inner = stop, 0
        outer, middle = (outer, middle + 1) if middle + 1 < axis.middle else (outer + 1, 0)


@inline
def _pack(b: Pointer, rows: Pointer, depth: int, columns: int, packed: Pointer) -> None:
    """Copy a block of the right matrix into panels, each contiguous, with zeros past the edge.

    A spare row after each panel keeps them from crowding into the same cache sets.
    """
    n, width = lanes(b), TILE_VECTORS * lanes(b)
    for k in range(depth):
        source, ahead = at(b, rows[k]), at(b, rows[min(k + 4, depth - 1)])
        for p in range(0, columns, width):
            prefetch(ahead, p)
            for j in range(0, width, n):
                vector = read(b, source, p + j, columns - p - j)
                write(packed, p * (depth + 1) + k * width + j, vector, n)


@inline
def _multiply_lanewise(left: Any, depth: int, right: Any, result: Any) -> None:
    """As `multiply`, but each column reads an element of `a` of its own."""
    (a, rows, row_count, depths), (panel, columns), (out, out_step) = left, right, result
    n = lanes(a)
    for i in range(0, row_count, TILE_ROWS):
        for j in range(0, min(columns, TILE_VECTORS * n), n):
            sums = zeros(a, TILE_ROWS, 1)
            for k in range(depth):
                factors = at(panel, k * TILE_VECTORS * n + j)
                sums = add_lanewise(sums, at(a, j), at(rows, i), depths[k], factors, columns - j)
            store(at(out, i * out_step + j), sums, out_step)
