"""The sum or the maximum of each row of a matrix, and the total of partial sums."""

import math

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, row_reduction, store_row_sums, vectorize
from minidl_kernels.cpu.jit.simd import at, lanes, load_vector, splat, store_vector, sum_rows
from minidl_kernels.interface import Array

SUM_BLOCK = 4096  # summing in blocks keeps float32 accurate

_maximum, _store_row_max = vectorize(np.maximum), row_reduction(np.maximum)


def reduce_rows(x: Array, shape: tuple[int, ...], is_max: bool) -> Array:
    """Reduce the trailing axes of `x` that have length 1 in `shape`."""
    out = buffers.empty(shape, x.dtype)
    _reduce_rows(
        team_for(x.size / 2), Static(int(is_max)), contiguous(x), out, out.size, x.size // out.size
    )
    return out


@kernel
def _reduce_rows(
    thread_id: int, num_threads: int, is_max: int, x: Pointer, out: Pointer, rows: int, length: int
) -> None:
    n = lanes(x)
    first, last = share(thread_id, num_threads, rows)
    for i in range(first, last):
        row = at(x, i * length)
        if is_max and length < n:
            out[i] = row[0]
            for j in range(length):
                out[i] = np.maximum(out[i], row[j])
        elif is_max:
            best = load_vector(x, row, length - n, n)  # the last vector may overlap: no harm
            for j in range(0, length - n, n):
                best = _maximum(best, load_vector(x, row, j, n))
            _store_row_max(at(out, i), best, 0)
        else:
            total = splat(x, 0)
            for start in range(0, length, SUM_BLOCK):
                partial_sum = splat(x, 0)
                for j in range(start, min(start + SUM_BLOCK, length), n):
                    partial_sum = add(partial_sum, load_vector(x, row, j, length - j))
                total = add(total, partial_sum)
            store_row_sums(at(out, i), total, 0)


def add_partials(partials: Array, axis: int = 0, out: Array | None = None) -> Array:
    """Sum along an axis of a C-ordered array, in float64."""
    before, (rows, *after) = partials.shape[:axis], partials.shape[axis:]
    out = buffers.empty((*before, *after), partials.dtype) if out is None else out
    sizes = math.prod(before), rows, math.prod(after)
    _add_partials(team_for(partials.size / 4), partials, out, *sizes)
    return out


@kernel
def _add_partials(
    thread_id: int, num_threads: int, x: Pointer, out: Pointer, matrices: int, rows: int, width: int
) -> None:
    first, last = share(thread_id, num_threads, (width + lanes(x) - 1) // lanes(x))
    for matrix in range(matrices):
        for j in range(first * lanes(x), last * lanes(x), lanes(x)):
            total = sum_rows(at(x, matrix * rows * width + j), rows, width, width - j)
            store_vector(out, matrix * width + j, total, width - j)
