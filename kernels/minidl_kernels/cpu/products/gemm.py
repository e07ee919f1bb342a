"""A matrix product whose matrices are described, not copied.

An index of the im2col matrix is really three: a row is (image, y, x) and a column is (kernel row,
kernel column, channel). An `Axis` says how far in memory each of the three moves, so one kernel
computes a convolution, both its gradients and a dense layer.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise.pooling import NO_WINNERS
from minidl_kernels.cpu.jit import Launch, Static, team_for
from minidl_kernels.cpu.jit.target import TILE_ROWS
from minidl_kernels.cpu.products import gemm_kernel
from minidl_kernels.cpu.products.gemm_kernel import ROW_BLOCK, Axis, Plan
from minidl_kernels.cpu.products.microkernel import panel_width, round_up
from minidl_kernels.interface import Array

DEPTH_BLOCK = 256  # a block of the left matrix then stays in the first-level cache
PACKED_BYTES = 256 << 10  # and a packed block of the right matrix in the second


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
    return Launch(
        gemm_kernel.product, team, Static(int(product.lanewise)), plan, *axes, *arrays
    ), plan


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
