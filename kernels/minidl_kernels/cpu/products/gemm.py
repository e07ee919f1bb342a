"""A general matrix product (GEMM) that reads its matrices in place, through strides.

An index of the im2col matrix is really three: a row is (image, y, x) and a column is (kernel row,
kernel column, channel). An `Axis` says how far in memory each of the three moves, so one kernel
computes a convolution, both its gradients and a dense layer.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise.pooling import NO_WINNERS
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import are_constant, prepared
from minidl_kernels.cpu.jit import Launch, Table, team_for
from minidl_kernels.cpu.jit.target import TILE_ROWS, VECTOR_BYTES
from minidl_kernels.cpu.products import gemm_kernel
from minidl_kernels.cpu.products.epilogue import Epilogue, bind
from minidl_kernels.cpu.products.gemm_kernel import ROW_BLOCK, Axis, Plan
from minidl_kernels.cpu.products.microkernel import microkernel_for, panel_width, round_up
from minidl_kernels.interface import Array

GROUP_PIECE = 1 << 15  # elements
PACKED_BYTES = VECTOR_BYTES << 13  # half of the second-level cache that comes with such vectors


def strided_axis(length: int, stride: int) -> Axis:
    """An ordinary matrix's axis, whose items are evenly spaced."""
    return Axis(1, 1, length, 0, 0, stride)


class Gemm(NamedTuple):
    """out[out_rows[i] + j] = the sum over k of a[a_rows[i] + a_depth[k]] * b[b_depth[k] + j]"""

    a_rows: Axis
    a_depth: Axis
    b_depth: Axis
    out_rows: Axis
    columns: int
    groups: int = 1  # independent products, whose outputs lie side by side
    a_group_stride: int = 0
    b_group_stride: int = 0
    pool_taps: Axis = strided_axis(1, 0)  # max-pool the results over these shifts of `a`


def run_gemm(
    gemm: Gemm,
    a: Array,
    b: Array,
    out: Array,
    bias: Array | None = None,
    relu: bool = False,
    winners: Array | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    routine, table = bind(epilogue, out)
    flags = bias is not None, relu, routine, are_constant(b)
    launch, plan = _prepare(gemm, a.dtype, out.size, *flags, threads.count())
    b = _packed(b, gemm) if plan.is_packed else b
    float_scratch = buffers.empty((launch.num_threads, plan.float_scratch), a.dtype)
    int_scratch = buffers.empty((launch.num_threads, plan.int_scratch), np.int64)
    splits = plan.depth_splits
    partials = out if splits == 1 else buffers.empty((splits, *out.shape), a.dtype)
    optional = float_scratch if bias is None else bias, NO_WINNERS if winners is None else winners
    launch(a, b, partials, *optional, float_scratch, int_scratch, *table)
    if partials is not out:
        add_partials(partials, out=out)


@prepared
def _packed(b: Array, gemm: Gemm) -> Array:
    """All of the right matrix in panels, as the kernel otherwise packs it a block at a time."""
    depth, width = gemm.b_depth.length, panel_width(b.dtype)
    packed = buffers.empty((gemm.groups, -(-gemm.columns // width), depth + 1, width), b.dtype)
    sizes = gemm.groups, gemm.b_group_stride, depth, gemm.columns, packed[0].size
    gemm_kernel.pack_all(1, gemm.b_depth, *sizes, b, packed, np.empty(depth, np.int64))
    return packed


@lru_cache(maxsize=1024)
def _prepare(
    gemm: Gemm,
    dtype: np.dtype[Any],
    out_size: int,
    has_bias: bool,
    relu: bool,
    routine: int,
    is_packed: bool,
    threads: int,
) -> tuple[Launch, Plan]:
    rows, depth, pool_taps = gemm.a_rows.length, gemm.a_depth.length, gemm.pool_taps.length
    columns, width = gemm.columns, panel_width(dtype)
    work = rows * pool_taps * (depth + 16) * gemm.groups * round_up(columns, width) / width
    num_threads = team_for(work)
    only_sums = pool_taps == 1 and not relu and not routine
    can_split_depth = only_sums and rows * columns * gemm.groups == out_size
    splits = _choose_splits(gemm, num_threads, width, can_split_depth and depth >= num_threads)
    depth_block, column_block = _choose_blocks(gemm, dtype, is_packed)
    float_scratch = round_up((depth_block + pool_taps * ROW_BLOCK + 2) * column_block, 1024) + 80
    int_scratch = 2 * (depth_block + ROW_BLOCK + pool_taps) + 16
    b_group_stride = (depth + 1) * round_up(columns, width) if is_packed else gemm.b_group_stride
    sizes = rows, depth, columns, pool_taps, gemm.groups, gemm.a_group_stride, b_group_stride
    blocks, scratch = (depth_block, column_block), (float_scratch, int_scratch)
    plan = Plan(
        *sizes,
        out_size,
        has_bias,
        relu,
        routine,
        is_packed,
        *splits,
        *blocks,
        *scratch,
        microkernel_for(dtype),
    )
    axes = gemm.a_rows, gemm.a_depth, gemm.b_depth, gemm.out_rows, gemm.pool_taps
    arrays = *[dtype] * 4, NO_WINNERS.dtype, dtype, np.dtype(np.int64), Table([dtype])
    return Launch(gemm_kernel.gemm, num_threads, plan, *axes, *arrays), plan


def _choose_blocks(gemm: Gemm, dtype: np.dtype[Any], is_packed: bool) -> tuple[int, int]:
    """The depth and the columns of a block. Only the first has an effect on rounding."""
    rows, depth, columns = gemm.a_rows.length, gemm.a_depth.length, gemm.columns
    elements, width = PACKED_BYTES // dtype.itemsize, panel_width(dtype)
    if gemm.pool_taps.length > 1:
        deepest = depth
    elif gemm.a_depth.inner_stride != 1 or (rows <= 256 and depth * columns > 32 * elements):
        # Neither matrix is used often enough to hide its reading: take both in memory order.
        deepest = 256 if max(columns, gemm.a_depth.inner_stride) < 128 else 128
    else:
        deepest = elements // 128
    depth_block = -(-depth // -(-depth // deepest))
    # With few rows, the time goes into fetching `b`. Small blocks let the next one be prefetched.
    widest = 64 if is_packed and rows < 2 * columns else min(elements // depth_block, 1024)
    return depth_block, min(max(widest // width, 1) * width, round_up(columns, width))


def _choose_splits(
    gemm: Gemm, num_threads: int, width: int, can_split_depth: bool
) -> tuple[int, int, int]:
    """How many ways the threads split the rows, the columns and the depth ("split-K")."""
    rows, depth, columns = gemm.a_rows.length, gemm.a_depth.length, gemm.columns

    def cycles(splits: tuple[int, int, int]) -> float:
        """For the busiest thread: to multiply, to read both matrices, and to add partial sums."""
        m = round_up(-(-rows // splits[0]), TILE_ROWS) * gemm.pool_taps.length
        n, k = round_up(-(-columns // splits[1]), width), -(-depth // splits[2])
        per_split = m * n * k / width + (m + n) * k / 3 + (splits[2] - 1) * rows * columns
        per_split += n * k / 4 * (splits[1] > 1)  # parts of `b`'s rows are read more slowly
        return per_split * -(-gemm.groups * max(splits) // num_threads)

    options = [(1, 1, 1), (num_threads, 1, 1), (1, num_threads, 1)]
    best = min(options + [(1, 1, num_threads)] * can_split_depth, key=cycles)
    # Groups share cache lines, so they take turns on each piece of the image while it is cached.
    pieces = num_threads * -(
        -max(rows, depth) * gemm.groups * columns // (num_threads * GROUP_PIECE)
    )
    # Each piece of the depth has partial sums of its own, which must not outweigh it.
    has_few_sums = can_split_depth and rows * gemm.groups * columns <= GROUP_PIECE
    if gemm.groups > 1 and pieces > num_threads and (rows > depth or has_few_sums):
        return (pieces, 1, 1) if rows > depth else (1, 1, pieces)
    return best
