"""Layer normalisation. A row stays in the cache from its sums to its result."""

from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.fused_loop import ROWS_PER_SUM
from minidl_kernels.cpu.elementwise.layout import contiguous, fill_zeros
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import constant
from minidl_kernels.cpu.jit import Pointer, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, store_row_sums, vectorize
from minidl_kernels.cpu.jit.simd import (
    at,
    lanes,
    load_vector,
    mask_columns,
    splat,
    store_vector,
)
from minidl_kernels.interface import Array


def forward(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Array]:
    y, statistics = buffers.empty(x.shape, x.dtype), buffers.empty((2, len(x), 1), x.dtype)
    inputs = map(contiguous, (x, weight, bias, constant(np.array([eps], x.dtype))))
    _forward(team_for(x.size + 30 * len(x)), *x.shape, *inputs, y, *statistics)
    return y, statistics


def backward(grad: Array, x: Array, statistics: Array, weight: Array) -> tuple[Array, Array, Array]:
    (rows, width), num_threads = x.shape, team_for(x.size + 30 * len(x))
    block = min(ROWS_PER_SUM, rows // num_threads + 1)
    dx, sums = (
        buffers.empty(x.shape, x.dtype),
        buffers.empty((-(-rows // block), 2, width), x.dtype),
    )
    inputs = map(contiguous, (grad, x, *statistics, weight))
    _backward(num_threads, rows, width, block, *inputs, dx, sums)
    weight_grad, bias_grad = add_partials(sums)
    return dx, weight_grad, bias_grad


@vectorize
def _squared_distance(x: Any, mean: Any) -> Any:
    return (x - mean) * (x - mean)


@vectorize
def _normalized(x: Any, mean: Any, scale: Any, weight: Any, bias: Any) -> Any:
    return (x - mean) * scale * weight + bias


@kernel
def _forward(
    thread_id: int,
    num_threads: int,
    rows: int,
    width: int,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: Pointer,
    y: Pointer,
    means: Pointer,
    scales: Pointer,
) -> None:
    first, last = share(thread_id, num_threads, rows)
    for i in range(first, last):
        row, total = at(x, i * width), splat(x, 0)
        for c in range(0, width, lanes(x)):
            total = add(total, load_vector(x, row, c, width - c))
        store_row_sums(at(means, i), total, 0)
        means[i] /= width
        mean, total = splat(x, means[i]), splat(x, 0)
        for c in range(0, width, lanes(x)):
            squares = _squared_distance(load_vector(x, row, c, width - c), mean)
            total = add(total, mask_columns(squares, 0, width - c))
        store_row_sums(at(scales, i), total, 0)
        scales[i] = 1 / np.sqrt(scales[i] / width + eps[0])
        scale = splat(x, scales[i])
        for c in range(0, width, lanes(x)):
            n = width - c
            w, b = load_vector(x, weight, c, n), load_vector(x, bias, c, n)
            result = _normalized(load_vector(x, row, c, n), mean, scale, w, b)
            store_vector(y, i * width + c, result, n)


@vectorize
def _summands(grad: Any, x: Any, mean: Any, scale: Any, weight: Any) -> Any:
    z = (x - mean) * scale
    return grad * z, grad * weight, grad * weight * z


@vectorize
def _input_grad(
    grad: Any, x: Any, mean: Any, scale: Any, weight: Any, offset: Any, slope: Any
) -> Any:
    return (grad * weight - offset - (x - mean) * scale * slope) * scale


@kernel
def _backward(
    thread_id: int,
    num_threads: int,
    rows: int,
    width: int,
    block: int,
    grad: Pointer,
    x: Pointer,
    means: Pointer,
    scales: Pointer,
    weight: Pointer,
    dx: Pointer,
    sums: Pointer,
) -> None:
    """Each block of rows leaves its part of the weight's gradient and of the bias's in `sums`."""
    first, last = share(thread_id, num_threads, (rows + block - 1) // block)
    for part in range(first, last):
        dw, db = at(sums, 2 * part * width), at(sums, (2 * part + 1) * width)
        fill_zeros(dw, 2 * width)
        for i in range(part * block, min(part * block + block, rows)):
            dy_row, row, out = at(grad, i * width), at(x, i * width), at(dx, i * width)
            mean, scale = splat(x, means[i]), splat(x, scales[i])
            offset = slope = splat(x, 0)
            for c in range(0, width, lanes(x)):
                n = width - c
                dy, w = load_vector(x, dy_row, c, n), load_vector(x, weight, c, n)
                dy_z, dz, dz_z = _summands(dy, load_vector(x, row, c, n), mean, scale, w)
                store_vector(dw, c, add(load_vector(x, dw, c, n), dy_z), n)
                store_vector(db, c, add(load_vector(x, db, c, n), dy), n)
                offset, slope = add(offset, dz), add(slope, dz_z)
            store_row_sums(out, offset, 0)  # out[0] is free until the loop below
            offset = splat(x, out[0] / width)
            store_row_sums(out, slope, 0)
            slope = splat(x, out[0] / width)
            for c in range(0, width, lanes(x)):
                n = width - c
                dy, w = load_vector(x, dy_row, c, n), load_vector(x, weight, c, n)
                result = _input_grad(dy, load_vector(x, row, c, n), mean, scale, w, offset, slope)
                store_vector(out, c, result, n)
