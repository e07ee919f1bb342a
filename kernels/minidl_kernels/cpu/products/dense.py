"""Matrix products. With only a few rows or columns, the time goes into reading the other matrix."""

from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import clear, contiguous, transposed
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import lanewise, store_row_sums
from minidl_kernels.cpu.jit.simd import (
    at,
    axpy,
    lanes,
    load,
    load_masked,
    read,
    write,
    zeros,
)
from minidl_kernels.cpu.products.gemm import Product, compute, line
from minidl_kernels.interface import Array

FEW = 4
SMALL = 1 << 16  # multiply-adds that NumPy does on one thread, faster than a kernel starts

_numpy_product = np.errstate(all="ignore")(np.matmul)


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    (rows, depth), columns = a.shape, b.shape[1]
    if rows * depth * columns <= SMALL:
        out: Array = _numpy_product(a, b)
    elif rows <= FEW:
        out = few_rows(a, b)
    elif columns <= FEW and depth > 16:
        out = np.ascontiguousarray(few_rows(b.T, a.T).T)
    elif _is_transposed(b) and bias is None and rows * (depth + columns) < depth * columns:
        out = transposed(tiled(b.T, a.T))  # cheaper than transposing b
    else:
        return tiled(a, b, bias)
    if bias is not None:
        out += bias
    return out


def _is_transposed(x: Array) -> bool:
    return x.flags.f_contiguous and not x.flags.c_contiguous


def tiled(a: Array, b: Array, bias: Array | None = None) -> Array:
    (rows, depth), columns = a.shape, b.shape[1]
    a, steps = (a.T, (1, rows)) if _is_transposed(a) else (contiguous(a), (depth, 1))
    out = buffers.empty((rows, columns), a.dtype)
    axes = line(rows, steps[0]), line(depth, steps[1]), line(depth, columns), line(rows, columns)
    compute(Product(*axes, columns), a, contiguous(b), out, bias)
    return out


def few_rows(a: Array, b: Array) -> Array:
    """Stream through `b` once, in the order that it lies in memory."""
    a, (depth, columns), team = contiguous(a), b.shape, team_for(b.size / 2)
    if _is_transposed(b):
        out = buffers.empty((len(a), columns), a.dtype)
        _dots(team, Static(len(a)), a, b.T, out, depth, columns)
        return out
    pieces = team * -(-depth // (team * 2048))  # short runs keep float32 sums accurate
    parts = buffers.empty((pieces, len(a), columns), a.dtype)
    _combine(team, a, contiguous(b), parts, len(a), depth, columns, pieces)
    return parts.sum(0)  # type: ignore[no-any-return]


@kernel
def _combine(
    me: int,
    team: int,
    a: Pointer,
    b: Pointer,
    parts: Pointer,
    rows: int,
    depth: int,
    columns: int,
    pieces: int,
) -> None:
    """Each output row is a weighted sum of b's rows, which are taken four at a time."""
    first, last = share(me, team, pieces)
    for piece in range(first, last):
        out, (front, back) = at(parts, piece * rows * columns), share(piece, pieces, depth)
        clear(out, rows * columns)
        k = front
        while k < back:
            source, four = at(b, k * columns), k + 4 <= back
            for i in range(rows):
                factors, target = at(a, i * depth + k), at(out, i * columns)
                f0 = factors[0]
                f1, f2, f3 = (factors[1], factors[2], factors[3]) if four else (f0, f0, f0)
                for j in range(0, columns, lanes(a)):
                    rest = columns - j
                    total = axpy(f0, read(a, source, j, rest), read(a, target, j, rest))
                    if four:
                        total = axpy(f1, read(a, source, columns + j, rest), total)
                        total = axpy(f2, read(a, source, 2 * columns + j, rest), total)
                        total = axpy(f3, read(a, source, 3 * columns + j, rest), total)
                    write(target, j, total, rest)
            k += 4 if four else 1


@lanewise
def _add_product(total: Any, a: Any, b: Any) -> Any:
    return total + a * b


@kernel
def _dots(
    me: int, team: int, rows: int, a: Pointer, b: Pointer, out: Pointer, depth: int, columns: int
) -> None:
    """out[i, j] = a[i] . b[j]"""
    width = 2 * lanes(a)
    whole = depth // width * width
    first, last = share(me, team, columns)
    for j in range(first, last):
        sums, row = zeros(a, rows, 2), at(b, j * depth)
        for k in range(0, whole, width):
            sums = _add_product(sums, load(at(a, k), rows, 2, depth), load(at(row, k), rows, 2, 0))
        if whole < depth:
            ends = load_masked(at(a, whole), rows, 2, depth, depth - whole)
            sums = _add_product(sums, ends, load_masked(at(row, whole), rows, 2, 0, depth - whole))
        store_row_sums(at(out, j), sums, columns)
