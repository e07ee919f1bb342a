"""A matrix product whose matrices are described, not copied.

An index of the im2col matrix is really three: a row is (image, y, x) and a column is (kernel row,
kernel column, channel). An `Axis` says how far in memory each of the three moves, so one kernel
computes a convolution, both its gradients and a dense layer.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.jit import Launch, Pointer, Static, helper, inline, kernel, share, team_for
from minidl_kernels.cpu.simd import add_lanewise, at, lanes, prefetch, read, store, write, zeros
from minidl_kernels.cpu.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.tiles import NO_WINNERS, finish, multiply, panel_width, round_up
from minidl_kernels.interface import Array

ROW_BLOCK = 4 * TILE_ROWS
DEPTH_BLOCK = 256  # a block of the left matrix then stays in the first-level cache
PACKED_BYTES = 256 << 10  # and a packed block of the right matrix in the second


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


def line(length: int, step: int) -> Axis:
    return Axis(1, 1, length, 0, 0, step)


class Product(NamedTuple):
    """out[out_rows[i] + j] = the sum over k of a[a_rows[i] + a_depth[k]] * b[b_depth[k] + j]"""

    a_rows: Axis
    a_depth: Axis
    b_depth: Axis
    out_rows: Axis
    columns: int
    groups: int = 1  # independent products, whose outputs lie side by side
    a_group_step: int = 0
    b_group_step: int = 0
    taps: Axis = line(1, 0)  # a max-pool: keep the largest result over these shifts of `a`
    lanewise: bool = False  # column j reads a[... + j], as a depthwise convolution does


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


def compute(
    product: Product,
    a: Array,
    b: Array,
    out: Array,
    bias: Array | None = None,
    relu: bool = False,
    winners: Array | None = None,
) -> None:
    launch, plan = _prepare(product, a.dtype, out.size, bias is not None, relu, threads.count())
    floats = buffers.empty((launch.team, plan.floats), a.dtype)
    integers = buffers.empty((launch.team, plan.integers), np.int64)
    parts = out if plan.depth_parts == 1 else buffers.empty((plan.depth_parts, *out.shape), a.dtype)
    extras = floats if bias is None else bias, NO_WINNERS if winners is None else winners
    launch(a, b, parts, *extras, floats, integers)
    if parts is not out:
        parts.sum(0, out=out)


@lru_cache(maxsize=1024)
def _prepare(
    product: Product, dtype: np.dtype[Any], out_size: int, biased: bool, relu: bool, threads: int
) -> tuple[Launch, Plan]:
    rows, depth, taps = product.a_rows.length, product.a_depth.length, product.taps.length
    columns, width = product.columns, panel_width(dtype)
    team = team_for(rows * taps * (depth + 16) * product.groups * round_up(columns, width) / width)
    summable = taps == 1 and not relu and rows * columns * product.groups == out_size
    parts = _split(product, team, width, summable and depth >= team)
    # Shallower blocks if that lets `b` be read straight through, or `a` is read across its rows.
    shallow = (columns > 256 and rows <= 256) or product.a_depth.inner_step >= 128
    depth_block = depth if taps > 1 else -(-depth // -(-depth // (DEPTH_BLOCK >> shallow)))
    fitting = max(min(PACKED_BYTES // (depth_block * dtype.itemsize), 512) // width, 1) * width
    column_block = min(fitting, round_up(columns, width))
    floats = round_up((depth_block + taps * ROW_BLOCK + 2) * column_block, 1024) + 80
    integers = 2 * (depth_block + ROW_BLOCK + taps) + 16
    sizes = rows, depth, columns, taps, product.groups, product.a_group_step, product.b_group_step
    plan = Plan(*sizes, out_size, biased, relu, *parts, depth_block, column_block, floats, integers)
    axes = product.a_rows, product.a_depth, product.b_depth, product.out_rows, product.taps
    arrays = *[dtype] * 4, NO_WINNERS.dtype, dtype, np.dtype(np.int64)
    return Launch(_product, team, Static(int(product.lanewise)), plan, *axes, *arrays), plan


def _split(product: Product, team: int, width: int, by_depth: bool) -> tuple[int, int, int]:
    rows, depth, columns = product.a_rows.length, product.a_depth.length, product.columns

    def cycles(parts: tuple[int, int, int]) -> float:
        """For the busiest thread: to multiply, to read both matrices, and to add up parts."""
        m = round_up(-(-rows // parts[0]), TILE_ROWS) * product.taps.length
        n, k = round_up(-(-columns // parts[1]), width), -(-depth // parts[2])
        each = m * n * k / width + (m + n) * k / 3 + (parts[2] - 1) * rows * columns
        each += n * k / 4 * (parts[1] > 1)  # half rows of `b` are read more slowly
        return each * -(-product.groups * max(parts) // team)

    return min([(1, 1, 1), (team, 1, 1), (1, team, 1), *[(1, 1, team)] * by_depth], key=cycles)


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
def _multiply_lanewise(
    left: Any, depth: int, panel: Pointer, columns: int, out: Pointer, out_step: int
) -> None:
    (a, rows, row_count, depths), n = left, lanes(panel)
    for i in range(0, row_count, TILE_ROWS):
        for j in range(0, min(columns, TILE_VECTORS * n), n):
            sums = zeros(a, TILE_ROWS, 1)
            for k in range(depth):
                factors = at(panel, k * TILE_VECTORS * n + j)
                sums = add_lanewise(sums, at(a, j), at(rows, i), depths[k], factors, columns - j)
            store(at(out, i * out_step + j), sums, out_step)


@kernel
def _product(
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
    n, width, step, tap_count = lanes(a), TILE_VECTORS * lanes(a), plan.column_block, plan.taps
    packed, zero = at(floats, me * plan.floats), 0 * me  # a literal would compile helpers again
    sums = at(packed, (plan.depth_block + 1) * step)
    start = at(sums, tap_count * ROW_BLOCK * step)  # what the first block of depth is added to
    a_at = at(integers, me * plan.integers)
    out_at, depth_at = at(a_at, ROW_BLOCK), at(a_at, 2 * ROW_BLOCK)
    b_at, shifts = at(depth_at, plan.depth_block), at(depth_at, 2 * plan.depth_block)
    tap_sums = at(shifts, tap_count)
    _offsets(taps, zero, tap_count, shifts)
    for tap in range(tap_count):
        tap_sums[tap] = tap * ROW_BLOCK * step
    evenly_spaced = not lanewise and tap_count == 1 and out_rows.inner == plan.rows

    parts = plan.row_parts * plan.column_parts * plan.depth_parts
    first, last = share(me, team, plan.groups * parts)
    for item in range(first, last):
        group, part = item // parts, item % parts
        top, bottom = _part(part, plan.row_parts, plan.rows, np.int64(TILE_ROWS))
        left, right = _part(part, plan.column_parts, plan.columns, width)
        front, back = _part(part, plan.depth_parts, plan.depth, np.int64(1))
        for j in range(left, right, step):
            columns, column = min(step, right - j), group * plan.columns + j
            source = at(a, group * plan.a_group_step + j * lanewise)
            target = at(out, part % plan.depth_parts * plan.out_size + column)
            for f in range(0, columns, n):
                write(
                    start,
                    f,
                    read(a, bias, column + f, (columns - f) * plan.biased * (front == 0)),
                    n,
                )
            for k in range(front, back, plan.depth_block):
                depth = min(plan.depth_block, back - k)
                relu = plan.relu == 1 and k + depth == back
                _offsets(a_depth, k, depth, depth_at)
                _offsets(b_depth, k, depth, b_at)
                _pack(at(b, group * plan.b_group_step + j), b_at, depth, columns, packed)
                # While this block is multiplied, fetch the next, if it follows in one piece.
                ahead, tiles = (
                    at(b, b_at[depth - 1] + columns),
                    (bottom - top + TILE_ROWS - 1) // TILE_ROWS,
                )
                pace = (
                    (width + tiles - 1) // tiles
                    if columns == b_depth.inner_step and 0 < tiles <= 2 * width
                    else 0
                )
                for i in range(top, bottom, ROW_BLOCK):
                    rows = min(ROW_BLOCK, bottom - i)
                    _offsets(a_rows, i, rows, a_at)
                    _offsets(out_rows, i, rows, out_at)
                    for spare in range(rows, ROW_BLOCK):
                        a_at[spare] = a_at[0]
                    # Whole tiles go straight to `out`, and anything else by way of `sums`.
                    straight = columns // n * n if evenly_spaced and rows % TILE_ROWS == 0 else 0
                    straight = straight if straight == columns else straight // width * width
                    for p in range(0, columns, width):
                        panel = at(packed, p * (depth + 1))
                        for tap in range(tap_count):
                            block = at(source, shifts[tap] + p * lanewise), a_at, rows, depth_at
                            result, onto = (at(sums, tap_sums[tap] + p), step), (sums, zero - 1)
                            if p < straight:
                                result = at(target, out_at[0] + p), out_rows.inner_step
                                onto = (at(start, p), zero) if k == front else result
                            if lanewise:
                                _multiply_lanewise(
                                    block, depth, panel, columns - p, result[0], step
                                )
                            else:
                                multiply(
                                    block,
                                    depth,
                                    (panel, columns - p),
                                    result,
                                    onto,
                                    relu and p < straight,
                                    (ahead, pace),
                                )
                            ahead = at(ahead, (rows + TILE_ROWS - 1) // TILE_ROWS * depth * pace)
                    for row in range(rows if straight < columns else 0):
                        pixel, won = (
                            at(target, out_at[row] + straight),
                            at(winners, out_at[row] + column),
                        )
                        base = at(start, straight) if k == front else pixel
                        finish(
                            at(sums, row * step + straight),
                            (tap_sums, tap_count),
                            base,
                            relu,
                            pixel,
                            won,
                            columns - straight,
                        )


@helper
def _part(part: int, parts: int, count: int, unit: int) -> tuple[int, int]:
    """Where a part starts and stops, in whole units. With only one part, every `part` means it."""
    first, last = share(part % parts, parts, (count + unit - 1) // unit)
    return first * unit, min(last * unit, count)
