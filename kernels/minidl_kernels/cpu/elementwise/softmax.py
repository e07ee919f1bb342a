"""Softmax down the columns of a stack of matrices, a vector of columns at a time."""

import math
from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.elementwise.reductions import SUM_BLOCK
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, vectorize
from minidl_kernels.cpu.jit.simd import at, lanes, load_vector, splat, store_vector
from minidl_kernels.interface import Array

_maximum, _exp, _log = vectorize(np.maximum), vectorize(np.exp), vectorize(np.log)
_subtract, _multiply, _divide = map(vectorize, (np.subtract, np.multiply, np.divide))


def forward(x: Array, axis: int, log: bool) -> Array:
    y = buffers.empty(x.shape, x.dtype)
    _softmax(team_for(x.size), Static(int(log)), *_sizes(x, axis), contiguous(x), y)
    return y


def backward(grad: Array, y: Array, axis: int) -> Array:
    dx = buffers.empty(y.shape, y.dtype)
    _softmax_grad(team_for(y.size / 2), *_sizes(y, axis), contiguous(grad), contiguous(y), dx)
    return dx


def _sizes(x: Array, axis: int) -> tuple[int, int, int]:
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


@kernel
def _softmax(
    thread_id: int,
    num_threads: int,
    log: Any,
    matrices: int,
    rows: int,
    width: int,
    x: Pointer,
    y: Pointer,
) -> None:
    vectors, end = (width + lanes(x) - 1) // lanes(x), rows * width
    first, last = share(thread_id, num_threads, matrices * vectors)
    for item in range(first, last):
        column = item % vectors * lanes(x)
        start, n = item // vectors * end + column, width - column
        scores, out, largest, total = at(x, start), at(y, start), splat(x, -np.inf), splat(x, 0)
        for i in range(0, end, width):
            largest = _maximum(largest, load_vector(x, scores, i, n))
        for block in range(0, end, SUM_BLOCK * width):
            partial_sum = splat(x, 0)
            for i in range(block, min(block + SUM_BLOCK * width, end), width):
                shifted = _subtract(load_vector(x, scores, i, n), largest)
                power = _exp(shifted)
                store_vector(out, i, shifted if log else power, n)
                partial_sum = add(partial_sum, power)
            total = add(total, partial_sum)
        total = _log(total) if log else total
        for i in range(0, end, width):
            value = load_vector(x, out, i, n)
            store_vector(out, i, _subtract(value, total) if log else _divide(value, total), n)


@kernel
def _softmax_grad(
    thread_id: int,
    num_threads: int,
    matrices: int,
    rows: int,
    width: int,
    grad: Pointer,
    y: Pointer,
    dx: Pointer,
) -> None:
    vectors, end = (width + lanes(y) - 1) // lanes(y), rows * width
    first, last = share(thread_id, num_threads, matrices * vectors)
    for item in range(first, last):
        column = item % vectors * lanes(y)
        start, n, total = item // vectors * end + column, width - column, splat(y, 0)
        for i in range(start, start + end, width):
            total = add(total, _multiply(load_vector(y, grad, i, n), load_vector(y, y, i, n)))
        for i in range(start, start + end, width):
            centred = _subtract(load_vector(y, grad, i, n), total)
            store_vector(dx, i, _multiply(load_vector(y, y, i, n), centred), n)
