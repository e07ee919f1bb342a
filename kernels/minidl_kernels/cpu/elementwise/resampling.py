"""Resampling, a row of the result at a time: mix the rows that it reads, then their pixels."""

from typing import NamedTuple

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, copy
from minidl_kernels.cpu.graph import constant
from minidl_kernels.cpu.jit import Pointer, helper, kernel, share, team_for
from minidl_kernels.cpu.jit.simd import at, axpy, lanes, load_vector, splat, store_vector
from minidl_kernels.interface import Array
from minidl_kernels.sparse import SparseMatrix


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int


def resample(x: Array, rows: SparseMatrix, columns: SparseMatrix) -> Array:
    sizes = Sizes._make((*x.shape, rows.shape[0], columns.shape[0]))
    y = buffers.empty((sizes.batch, *sizes[4:], sizes.channels), x.dtype)
    num_threads = team_for((x.size + y.size) * max(8 / max(sizes.channels, 1), 0.25))
    scratch = buffers.empty((num_threads, *x.shape[2:]), x.dtype)
    tables = [constant(a) for m in (rows, columns) for a in (m.starts, m.columns, m.values)]
    _resample(num_threads, sizes, contiguous(x), y, scratch, *tables)
    return y


@kernel
def _resample(
    thread_id: int,
    num_threads: int,
    s: Sizes,
    x: Pointer,
    y: Pointer,
    scratch: Pointer,
    row_starts: Pointer,
    rows: Pointer,
    row_weights: Pointer,
    column_starts: Pointer,
    columns: Pointer,
    column_weights: Pointer,
) -> None:
    channels, length = s.channels, s.width * s.channels
    first, last = share(thread_id, num_threads, s.batch * s.out_height)
    for row in range(first, last):
        image, i = at(x, row // s.out_height * s.height * length), row % s.out_height
        start, stop = row_starts[i], row_starts[i + 1]
        if stop - start == 1 and row_weights[start] == 1:
            mixed = at(image, rows[start] * length)
        else:
            mixed = at(scratch, thread_id * length)
            _weighted_sum(mixed, image, length, rows, row_weights, start, stop)
        for j in range(s.out_width):
            pixel, start = at(y, (row * s.out_width + j) * channels), column_starts[j]
            _weighted_sum(
                pixel, mixed, channels, columns, column_weights, start, column_starts[j + 1]
            )


@helper
def _weighted_sum(
    out: Pointer, x: Pointer, length: int, picks: Pointer, weights: Pointer, start: int, stop: int
) -> None:
    """out = weights[start:stop] @ x[picks[start:stop]], where the rows of x have this length."""
    if stop - start == 1 and weights[start] == 1:
        copy(at(x, picks[start] * length), out, length)
        return
    for c in range(0, length, lanes(x)):
        total = splat(x, 0)
        for k in range(start, stop):
            total = axpy(weights[k], load_vector(x, x, picks[k] * length + c, length - c), total)
        store_vector(out, c, total, length - c)
