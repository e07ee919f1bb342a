"""Matrix products. With only a few rows or columns, the time goes into reading the other matrix."""

from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, copy, fill_zeros, transposed
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import on_host
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import store_row_sums, vectorize
from minidl_kernels.cpu.jit.simd import (
    at,
    axpy,
    lanes,
    load,
    load_masked,
    load_vector,
    prefetch,
    store_vector,
    zeros,
)
from minidl_kernels.cpu.products.gemm import Gemm, run_gemm, strided_axis
from minidl_kernels.interface import Array

MAX_SKINNY_ROWS = 4  # with so few rows, a product is like a matrix times a vector
MIN_MULTIPLY_ADDS = 1 << 16  # up to this, NumPy is done before a kernel has started


@on_host
@np.errstate(all="ignore")
def _numpy_product(a: Array, b: Array, bias: Array | None) -> Array:
    return a @ b if bias is None else a @ b + bias


_add = on_host(np.add)


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    (rows, depth), columns = a.shape, b.shape[1]
    if max(rows, MAX_SKINNY_ROWS) * depth * columns <= MIN_MULTIPLY_ADDS or not rows:
        return _numpy_product(a, b, bias)
    if rows <= MAX_SKINNY_ROWS:
        return skinny(a, b, bias)
    if columns <= MAX_SKINNY_ROWS and depth > 16:
        out = transposed(skinny(b.T, a.T))
    elif _is_transposed(b) and bias is None and rows * (depth + columns) < depth * columns:
        out = transposed(tiled(b.T, a.T))  # cheaper than transposing b
    else:
        return tiled(a, b, bias)
    return out if bias is None else _add(out, bias)


def _is_transposed(x: Array) -> bool:
    return x.flags.f_contiguous and not x.flags.c_contiguous


def tiled(a: Array, b: Array, bias: Array | None = None) -> Array:
    (rows, depth), columns = a.shape, b.shape[1]
    a, strides = (a.T, (1, rows)) if _is_transposed(a) else (contiguous(a), (depth, 1))
    out = buffers.empty((rows, columns), a.dtype)
    axes = (
        strided_axis(rows, strides[0]),
        strided_axis(depth, strides[1]),
        strided_axis(depth, columns),
        strided_axis(rows, columns),
    )
    run_gemm(Gemm(*axes, columns), a, contiguous(b), out, bias)
    return out


def skinny(a: Array, b: Array, bias: Array | None = None) -> Array:
    """For an `a` of few rows: read `b` once, in the order that it lies in memory."""
    a, (depth, columns), num_threads = contiguous(a), b.shape, team_for(b.size / 2)
    if _is_transposed(b):
        out = buffers.empty((len(a), columns), a.dtype)
        _skinny_dot(num_threads, Static(len(a)), a, b.T, out, depth, columns)
        return out if bias is None else _add(out, bias)
    splits = num_threads * -(-depth // (num_threads * 2048))  # short sums keep float32 accurate
    partials = buffers.empty((splits, len(a), columns), a.dtype)
    addend = (a, False) if bias is None else (bias, True)
    _skinny_axpy(num_threads, a, contiguous(b), *addend, partials, len(a), depth, columns, splits)
    return add_partials(partials) if splits > 1 else partials[0]


@kernel
def _skinny_axpy(
    thread_id: int,
    num_threads: int,
    a: Pointer,
    b: Pointer,
    bias: Pointer,
    has_bias: int,
    partials: Pointer,
    rows: int,
    depth: int,
    columns: int,
    splits: int,
) -> None:
    """Each output row is a weighted sum of b's rows, which are taken four at a time."""
    first, last = share(thread_id, num_threads, splits)
    for split in range(first, last):
        out, (k_start, k_stop) = at(partials, split * rows * columns), share(split, splits, depth)
        fill_zeros(out, rows * columns)
        for i in range(rows if has_bias and split == 0 else 0):
            copy(bias, at(out, i * columns), columns)
        k = k_start
        while k < k_stop:
            source, unrolled = at(b, k * columns), k + 4 <= k_stop
            for i in range(rows):
                factors, target = at(a, i * depth + k), at(out, i * columns)
                f0 = factors[0]
                f1, f2, f3 = (factors[1], factors[2], factors[3]) if unrolled else (f0, f0, f0)
                for j in range(0, columns, lanes(a)):
                    remaining = columns - j
                    for ahead in range(4 + i, 8, rows):  # the passes take turns with the next four
                        prefetch(source, ahead * columns + j)
                    vector = load_vector(a, source, j, remaining)
                    total = axpy(f0, vector, load_vector(a, target, j, remaining))
                    if unrolled:
                        total = axpy(f1, load_vector(a, source, columns + j, remaining), total)
                        total = axpy(f2, load_vector(a, source, 2 * columns + j, remaining), total)
                        total = axpy(f3, load_vector(a, source, 3 * columns + j, remaining), total)
                    store_vector(target, j, total, remaining)
            k += 4 if unrolled else 1


@vectorize
def _add_product(total: Any, a: Any, b: Any) -> Any:
    return total + a * b


@kernel
def _skinny_dot(
    thread_id: int,
    num_threads: int,
    rows: int,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    depth: int,
    columns: int,
) -> None:
    """out[i, j] = a[i] . b[j]"""
    width = 2 * lanes(a)
    tail_start = depth // width * width
    first, last = share(thread_id, num_threads, columns)
    for j in range(first, last):
        sums, row = zeros(a, rows, 2), at(b, j * depth)
        for k in range(0, tail_start, width):
            prefetch(row, k + 1024)
            prefetch(row, k + 1024 + lanes(a))
            sums = _add_product(sums, load(at(a, k), rows, 2, depth), load(at(row, k), rows, 2, 0))
        if tail_start < depth:
            tail = load_masked(at(a, tail_start), rows, 2, depth, depth - tail_start)
            sums = _add_product(
                sums, tail, load_masked(at(row, tail_start), rows, 2, 0, depth - tail_start)
            )
        store_row_sums(at(out, j), sums, columns)
