"""Softmax and its gradient, each in one visit to memory.

The array is a stack of matrices, with the softmax down their columns. A kernel takes a strip at a
time: some vectors that lie a stride apart. How it finds them depends on the shape.

    COLUMNS     neighbouring columns, a lane for each
    LONG_ROW    along the last axis, one row, whose lanes are combined in the end
    SHORT_ROWS  one would leave lanes idle, so several are transposed, to have a lane for each
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.elementwise.reductions import SUM_BLOCK
from minidl_kernels.cpu.jit import Launch, Pointer, Static, helper, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, row_reduction, store_row_sums, vectorize
from minidl_kernels.cpu.jit.simd import (
    at,
    lanes,
    lanes_in,
    load_vector,
    mask_columns,
    prefetch,
    splat,
    store_vector,
    transpose_block,
)
from minidl_kernels.interface import Array, Shape

COLUMNS, LONG_ROW, SHORT_ROWS = range(3)
LONG = 7  # vectors in a row


def _larger_of(a: Any, b: Any) -> Any:
    return np.where(a > b, a, b)  # it may drop a NaN, which gets to every result through the sum


_larger, _store_largest = vectorize(_larger_of), row_reduction(_larger_of)
_exp, _log, _reciprocal = vectorize(np.exp), vectorize(np.log), vectorize(lambda x: 1 / x)
_subtract, _multiply = vectorize(np.subtract), vectorize(np.multiply)
_masked = vectorize(lambda x, kept: np.where(kept, x, -np.inf))
_input_grad = vectorize(lambda grad, y, total: y * (grad - total))
_log_input_grad = vectorize(lambda grad, y, total: grad - np.exp(y) * total)


class Plan(NamedTuple):
    strips: int
    size: int  # of the array
    length: int  # of the axis
    width: int  # of a matrix
    stride: int  # from one vector of a strip to the next
    end: int  # of a strip
    scratch: int  # for each strip that a thread holds


def forward(x: Array, axis: int, log: bool) -> Array:
    return _run(_softmax, axis, log, contiguous(x))


def backward(grad: Array, y: Array, axis: int, log: bool) -> Array:
    return _run(_softmax_grad, axis, log, contiguous(grad), contiguous(y))


def _run(function: kernel, axis: int, log: bool, *inputs: Array) -> Array:
    shape, dtype = inputs[0].shape, inputs[0].dtype
    launch, scratch = _prepare(function, shape, dtype, axis, log, len(inputs), threads.count())
    launch(*inputs, out := buffers.empty(shape, dtype), buffers.empty(scratch, dtype))
    return out


@lru_cache(maxsize=1024)
def _prepare(
    function: kernel, shape: Shape, dtype: np.dtype[Any], axis: int, log: bool, inputs: int, _: int
) -> tuple[Launch, Shape]:
    """The launch and the shape of its scratch. The thread count is part of the cache's key."""
    matrices, length, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    size, n = math.prod(shape), lanes_in(dtype)
    if width > 1:
        layout, strips, stride, end = COLUMNS, matrices * -(-width // n), width, length * width
    elif length >= LONG * n:
        layout, strips, stride, end = LONG_ROW, matrices, n, length
    else:
        layout, strips, stride, end = SHORT_ROWS, -(-matrices // n), n, length * n
    plan = Plan(strips, size, length, width, stride, end, (LONG + 1) * n * n)
    launch = Launch(
        function, team_for(size), Static(int(log)), Static(layout), plan, *[dtype] * (inputs + 2)
    )
    return launch, (launch.num_threads, inputs, plan.scratch)


@kernel
def _softmax(
    thread_id: int,
    num_threads: int,
    log: Any,
    layout: Any,
    plan: Plan,
    x: Pointer,
    y: Pointer,
    scratch: Pointer,
) -> None:
    strip, stride, end = at(scratch, thread_id * plan.scratch), plan.stride, plan.end
    is_row = layout == LONG_ROW
    first, last = share(thread_id, num_threads, plan.strips)
    for item in range(first, last):
        start, count, ahead, room = _locate(x, plan, item, last)
        scores, out = (strip, strip) if layout == SHORT_ROWS else (at(x, start), at(y, start))
        if layout == SHORT_ROWS:
            _to_strip(at(x, start), room, plan.length, strip)
        largest, total = splat(x, -np.inf), splat(x, 0)
        for i in range(0, end, stride):
            largest = _larger(largest, _load_scores(scores, i, count - i * is_row))
        if layout == LONG_ROW:
            _store_largest(strip, largest, 0)
            largest = splat(x, strip[0])
        for block in range(0, end, SUM_BLOCK * stride):
            partial_sum = splat(x, 0)
            for i in range(block, min(block + SUM_BLOCK * stride, end), stride):
                shifted = _subtract(_load_scores(scores, i, count - i * is_row), largest)
                power = _exp(shifted)
                store_vector(out, i, shifted if log else power, count - i * is_row)
                partial_sum = add(partial_sum, power)
                prefetch(x, ahead + i)
                prefetch(y, ahead + i)
            total = add(total, partial_sum)
        total = _summed_across(total, strip) if is_row else total
        total = _log(total) if log else _reciprocal(total)
        for i in range(0, end, stride):
            n = count - i * is_row
            value = load_vector(x, out, i, n)
            store_vector(out, i, _subtract(value, total) if log else _multiply(value, total), n)
        if layout == SHORT_ROWS:
            _from_strip(strip, at(y, start), room, plan.length)


@kernel
def _softmax_grad(
    thread_id: int,
    num_threads: int,
    log: Any,
    layout: Any,
    plan: Plan,
    grad: Pointer,
    y: Pointer,
    dx: Pointer,
    scratch: Pointer,
) -> None:
    strip, stride, end = at(scratch, 2 * thread_id * plan.scratch), plan.stride, plan.end
    is_row = layout == LONG_ROW
    first, last = share(thread_id, num_threads, plan.strips)
    for item in range(first, last):
        start, count, ahead, room = _locate(y, plan, item, last)
        grads, ys, out, total = at(grad, start), at(y, start), at(dx, start), splat(y, 0)
        if layout == SHORT_ROWS:
            _to_strip(grads, room, plan.length, strip)
            _to_strip(ys, room, plan.length, at(strip, plan.scratch))
            grads, ys, out = strip, at(strip, plan.scratch), strip
        for i in range(0, end, stride):
            n = count - i * is_row
            g = load_vector(y, grads, i, n)
            total = add(total, g if log else _multiply(g, load_vector(y, ys, i, n)))
            prefetch(grad, ahead + i)
        total = _summed_across(total, strip) if is_row else total
        for i in range(0, end, stride):
            n = count - i * is_row
            g, p = load_vector(y, grads, i, n), load_vector(y, ys, i, n)
            result = _log_input_grad(g, p, total) if log else _input_grad(g, p, total)
            store_vector(out, i, result, n)
            prefetch(y, ahead + i)
            prefetch(dx, ahead + i)
        if layout == SHORT_ROWS:
            _from_strip(strip, at(dx, start), room, plan.length)


@helper
def _locate(like: Pointer, plan: Plan, item: int, last: int) -> tuple[int, int, int, int]:
    """A strip's start, how many values lie side by side there, and what to prefetch.

    Last, for short rows, the room that is left from there of a share that ends at strip `last`.
    """
    n, start = lanes(like), item * plan.end
    if plan.width > 1:
        matrix, vector = divmod(item, (plan.width + n - 1) // n)
        start = matrix * plan.end + vector * n
        return start, plan.width - vector * n, start + n, 0
    room = min(last * plan.end, plan.size) - start
    return start, plan.end, start + max(plan.end, 512), room


@helper
def _load_scores(scores: Pointer, offset: int, count: int) -> Any:
    """Lanes past `count` hold -inf, which adds nothing to a maximum or to a sum of powers."""
    x = load_vector(scores, scores, offset, count)
    return x if count >= lanes(scores) else _masked(x, mask_columns(splat(scores, 1), 0, count))


@helper
def _summed_across(vector: Any, scratch: Pointer) -> Any:
    store_row_sums(scratch, vector, 0)
    return splat(scratch, scratch[0])


@helper
def _to_strip(rows: Pointer, room: int, length: int, strip: Pointer) -> None:
    """A square may be wider than a row. Near the end of the `room` it would then reach beyond."""
    n = lanes(rows)
    if (n - 1) * length + max(length, n) <= room:
        for j in range(0, length, n):
            j = max(min(j, length - n), 0)  # the last square overlaps the one before
            transpose_block(at(rows, j), length, at(strip, j * n), n)
    else:
        for i in range(n * length):  # LLVM would take a second to unroll two nested loops
            strip[i % length * n + i // length] = rows[i] if i < room else 0


@helper
def _from_strip(strip: Pointer, rows: Pointer, room: int, length: int) -> None:
    """What a square writes beyond a short row is overwritten by the next rows."""
    n = lanes(rows)
    if (n - 1) * length + max(length, n) <= room:
        for j in range(0, length, n):
            j = max(min(j, length - n), 0)
            transpose_block(at(strip, j * n), n, at(rows, j), length)
    else:
        for i in range(min(n * length, room)):
            rows[i] = strip[i % length * n + i // length]
