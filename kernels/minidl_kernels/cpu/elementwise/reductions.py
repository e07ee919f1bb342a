"""The sum or the maximum of each row of a matrix, an array's range, and totals of partial sums."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Launch, Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, row_reduction, store_row_sums, vectorize
from minidl_kernels.cpu.jit.simd import (
    at,
    lanes,
    lanes_in,
    load_vector,
    splat,
    store_vector,
    sum_rows,
)
from minidl_kernels.interface import Array, Shape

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


def extremes_of_parts(x: Array) -> Array:
    """A few values, among which are the smallest and the largest of `x`, or else a NaN."""
    num_threads = team_for(x.size / 4)
    out = buffers.empty((num_threads, 3, lanes_in(x.dtype)), x.dtype)
    _extremes(num_threads, contiguous(x), out, x.size)
    return out


@vectorize
def _widen(low: Any, high: Any, nan: Any, x: Any) -> Any:
    return np.where(low < x, low, x), np.where(high > x, high, x), np.where(x != x, x, nan)


@kernel
def _extremes(thread_id: int, num_threads: int, x: Pointer, out: Pointer, size: int) -> None:
    n = lanes(x)
    first, last = share(thread_id, num_threads, size)
    low = high = nan = load_vector(x, x, 0, n)
    for i in range(first, last, n):
        low, high, nan = _widen(low, high, nan, load_vector(x, x, min(i, size - n), n))
    store_vector(out, 3 * thread_id * n, low, n)
    store_vector(out, (3 * thread_id + 1) * n, high, n)
    store_vector(out, (3 * thread_id + 2) * n, nan, n)


def add_partials(partials: Array, axis: int = 0, out: Array | None = None) -> Array:
    """Sum along an axis of a C-ordered array, in float64."""
    launch, shape = _prepare(partials.shape, partials.dtype, axis, team_for(partials.size / 4))
    launch(partials, out := buffers.empty(shape, partials.dtype) if out is None else out)
    return out


@lru_cache(maxsize=4096)
def _prepare(shape: Shape, dtype: Any, axis: int, num_threads: int) -> tuple[Launch, Shape]:
    before, (rows, *after) = shape[:axis], shape[axis:]
    sizes = math.prod(before), rows, math.prod(after)
    return Launch(_add_partials, num_threads, dtype, dtype, *sizes), (*before, *after)


@kernel
def _add_partials(
    thread_id: int, num_threads: int, x: Pointer, out: Pointer, matrices: int, rows: int, width: int
) -> None:
    first, last = share(thread_id, num_threads, (width + lanes(x) - 1) // lanes(x))
    for matrix in range(matrices):
        for j in range(first * lanes(x), last * lanes(x), lanes(x)):
            total = sum_rows(at(x, matrix * rows * width + j), rows, width, width - j)
            store_vector(out, matrix * width + j, total, width - j)
