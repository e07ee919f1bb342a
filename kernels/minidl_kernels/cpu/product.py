"""A matrix product whose matrices are described, not copied.

An index of the im2col matrix is really three: a row is (image, y, x) and a column is (kernel row,
kernel column, channel). An `Axis` says how far in memory each of the three moves, so one kernel
computes a convolution, both its gradients and a dense layer.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.jit import Pointer, Static, helper, inline, kernel, share, team_for
from minidl_kernels.cpu.simd import add_lanewise, at, lanes, read, splat, store, write, zeros
from minidl_kernels.cpu.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.tiles import finish, multiply, panel_width, round_up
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
    row_parts: int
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
    plain = product.out_rows.length * product.columns * product.groups == out.size
    work = product.a_rows.length * product.a_depth.length * product.taps.length * product.groups
    team = team_for(work * max(product.columns, 8) / 8)
    plan = _plan(product, team, a.dtype, plain and not relu and winners is None)
    floats = buffers.empty((team, plan.floats), a.dtype)
    integers = np.empty((team, plan.integers), np.int64)
    parts = out if plan.depth_parts == 1 else buffers.empty((plan.depth_parts, *out.shape), a.dtype)
    _product(
        team, Static(int(product.lanewise)), plan, *product[:4], product.taps, a, b, parts, out.size,
        floats if bias is None else bias, bias is not None, relu, NO_WINNERS if winners is None else winners, floats, integers,
    )  # fmt: skip
    if parts is not out:
        parts.sum(0, out=out)


NO_WINNERS = np.empty(0, np.uint8)


@lru_cache(maxsize=1024)
def _plan(product: Product, team: int, dtype: np.dtype[Any], may_split_depth: bool) -> Plan:
    rows, depth, taps = product.a_rows.length, product.a_depth.length, product.taps.length
    columns, width = product.columns, panel_width(dtype)

    def cycles(parts: tuple[int, int, int]) -> float:
        """For the busiest thread: to multiply, to read both matrices, and to add up parts."""
        m, n, k = -(-rows // parts[0]), -(-columns // parts[1]), -(-depth // parts[2])
        m, n = round_up(m, TILE_ROWS) * taps, round_up(n, width)
        each = m * n * k / width + (m + n) * k / 3 + (parts[2] - 1) * rows * columns
        return each * -(-product.groups * parts[0] * parts[1] * parts[2] // team)

    choices = [(1, 1, 1), (team, 1, 1), (1, team, 1)]
    choices += [(1, 1, team)] * (may_split_depth and depth >= team)
    parts = min(choices, key=cycles)
    depth_block = depth if taps > 1 else -(-depth // -(-depth // DEPTH_BLOCK))
    fitting = max(min(PACKED_BYTES // (depth_block * dtype.itemsize), 512) // width, 1) * width
    column_block = min(fitting, round_up(columns, width))
    floats = round_up((depth_block + taps * ROW_BLOCK + 1) * column_block, 1024) + 80
    integers = 2 * (depth_block + ROW_BLOCK + taps) + 16
    return Plan(
        rows,
        depth,
        columns,
        taps,
        *product[5:8],
        *parts,
        depth_block,
        column_block,
        floats,
        integers,
    )


@helper
def _offsets(axis: Axis, first: int, count: int, table: Pointer) -> None:
    """Where items `first` to `first + count` of an axis lie."""
    run, inner = first // axis.inner, first % axis.inner
    outer, middle = run // axis.middle, run % axis.middle
    offset = (
        axis.start + outer * axis.outer_step + middle * axis.middle_step + inner * axis.inner_step
    )
    for i in range(count):
        table[i] = offset
        inner, offset = inner + 1, offset + axis.inner_step
        if inner == axis.inner:
            inner, middle = 0, middle + 1
            if middle == axis.middle:
                middle, outer = 0, outer + 1
            offset = axis.start + outer * axis.outer_step + middle * axis.middle_step


@inline
def _pack(b: Pointer, rows: Pointer, depth: int, columns: int, packed: Pointer) -> None:
    """Copy a block of the right matrix into panels, each contiguous, with zeros past the edge."""
    n = lanes(b)
    for k in range(depth):
        for j in range(0, columns, n):
            within = j % (TILE_VECTORS * n)
            place = (j - within) * depth + k * TILE_VECTORS * n + within
            write(packed, place, read(b, b, rows[k] + j, columns - j), n)


@inline
def _multiply_lanewise(
    a: Pointer,
    rows: Pointer,
    row_count: int,
    depths: Pointer,
    depth: int,
    panel: Pointer,
    columns: int,
    out: Pointer,
    out_step: int,
) -> None:
    n = lanes(a)
    for i in range(0, row_count, TILE_ROWS):
        for j in range(0, min(columns, TILE_VECTORS * n), n):
            sums = zeros(a, TILE_ROWS, 1)
            for k in range(depth):
                factors = at(panel, k * TILE_VECTORS * n + j)
                sums = add_lanewise(sums, at(a, j), at(rows, i), depths[k], factors, columns - j)
            store(at(out, i * out_step + j), sums, out_step)


@kernel
def _product(
    me: int, team: int, lanewise: int, plan: Plan, a_rows: Axis, a_depth: Axis, b_depth: Axis, out_rows: Axis, taps: Axis,
    a: Pointer, b: Pointer, out: Pointer, out_size: int, bias: Pointer, biased: int, relu: int, winners: Pointer, floats: Pointer, integers: Pointer,
) -> None:  # fmt: skip
    n, step, tap_count = lanes(a), plan.column_block, plan.taps
    width = TILE_VECTORS * n
    packed = at(floats, me * plan.floats)
    sums = at(packed, plan.depth_block * step)
    start = at(sums, tap_count * ROW_BLOCK * step)  # what the first block of depth adds to
    a_at = at(integers, me * plan.integers)
    out_at, depth_at = at(a_at, ROW_BLOCK), at(a_at, 2 * ROW_BLOCK)
    b_at, shifts = at(depth_at, plan.depth_block), at(depth_at, 2 * plan.depth_block)
    tap_sums = at(shifts, tap_count)
    _offsets(taps, me * 0, tap_count, shifts)
    for tap in range(tap_count):
        tap_sums[tap] = tap * ROW_BLOCK * step

    parts = plan.row_parts * plan.column_parts * plan.depth_parts  # at most one of them is above 1
    first, last = share(me, team, plan.groups * parts)
    for item in range(first, last):
        group, part = item // parts, item % parts
        top, bottom = share(
            part % plan.row_parts, plan.row_parts, (plan.rows + TILE_ROWS - 1) // TILE_ROWS
        )
        left, right = share(
            part % plan.column_parts, plan.column_parts, (plan.columns + width - 1) // width
        )
        front, back = share(part % plan.depth_parts, plan.depth_parts, plan.depth)
        bottom, right = min(bottom * TILE_ROWS, plan.rows), min(right * width, plan.columns)
        for j in range(left * width, right, step):
            columns, column = min(step, right - j), group * plan.columns + j
            source = at(a, group * plan.a_group_step + j * lanewise)
            target = at(out, part % plan.depth_parts * out_size + column)
            for f in range(0, columns, n):
                write(start, f, read(a, bias, column + f, (columns - f) * biased * (front == 0)), n)
            for k in range(front, back, plan.depth_block):
                depth = min(plan.depth_block, back - k)
                floor = splat(a, 0.0 if relu and k + depth == back else -np.inf)
                _offsets(a_depth, k, depth, depth_at)
                _offsets(b_depth, k, depth, b_at)
                _pack(at(b, group * plan.b_group_step + j), b_at, depth, columns, packed)
                for i in range(top * TILE_ROWS, bottom, ROW_BLOCK):
                    rows = min(ROW_BLOCK, bottom - i)
                    _offsets(a_rows, i, rows, a_at)
                    _offsets(out_rows, i, rows, out_at)
                    for spare in range(rows, ROW_BLOCK):
                        a_at[spare] = a_at[0]
                    for p in range(0, columns, width):
                        panel = at(packed, p * depth)
                        for tap in range(tap_count):
                            shifted, into = (
                                at(source, shifts[tap] + p * lanewise),
                                at(sums, tap_sums[tap] + p),
                            )
                            if lanewise:
                                _multiply_lanewise(
                                    shifted,
                                    a_at,
                                    rows,
                                    depth_at,
                                    depth,
                                    panel,
                                    columns - p,
                                    into,
                                    step,
                                )
                            else:
                                multiply(
                                    shifted,
                                    a_at,
                                    rows,
                                    depth_at,
                                    depth,
                                    panel,
                                    columns - p,
                                    into,
                                    step,
                                    me < 0,
                                )
                    for row in range(rows):
                        pixel = at(target, out_at[row])
                        finish(
                            at(sums, row * step),
                            tap_sums,
                            tap_count,
                            start if k == front else pixel,
                            floor,
                            pixel,
                            at(winners, out_at[row] + column),
                            columns,
                        )
