"""Copies that put an array into the order a kernel reads it in."""

import math

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.jit import Pointer, helper, kernel, share, team_for
from minidl_kernels.cpu.jit.simd import at, lanes, lanes_in, read, splat, transpose_block, write
from minidl_kernels.interface import Array
from minidl_kernels.window import Pair


def contiguous(x: Array) -> Array:
    if x.flags.c_contiguous:
        return x
    if x.ndim == 2 and x.flags.f_contiguous:
        return transposed(x.T)
    out = buffers.empty(x.shape, x.dtype)
    out[...] = x
    return out


def transposed(x: Array) -> Array:
    """A C-ordered copy with the last two axes swapped."""
    *stack, rows, columns = x.shape
    if min(rows, columns) < lanes_in(x.dtype) or x.size < 16384 or x.dtype.kind != "f":
        return np.ascontiguousarray(x.swapaxes(-1, -2))
    out = buffers.empty((*stack, columns, rows), x.dtype)
    _transpose(team_for(x.size), contiguous(x), out, math.prod(stack), rows, columns)
    return out


@kernel
def _transpose(
    me: int, team: int, x: Pointer, out: Pointer, stack: int, rows: int, columns: int
) -> None:
    n, side = lanes(x), 64  # squares that fit the fastest cache
    down, across = (rows + side - 1) // side, (columns + side - 1) // side
    first, last = share(me, team, stack * down * across)
    for square in range(first, last):
        start = square // (down * across) * rows * columns
        top, left = square // across % down * side, square % across * side
        for column in range(left, min(left + side, columns), n):
            for row in range(top, min(top + side, rows), n):
                i, j = min(row, rows - n), min(column, columns - n)  # edge blocks overlap
                source, target = at(x, start + i * columns + j), at(out, start + j * rows + i)
                transpose_block(source, columns, target, rows)


def padded(x: Array, before: Pair, after: Pair) -> Array:
    """Images with zeros around them. A negative margin crops."""
    if before == after == (0, 0):
        return contiguous(x)
    batch, height, width, channels = x.shape
    shape = (batch, before[0] + height + after[0], before[1] + width + after[1], channels)
    out = buffers.empty(shape, x.dtype)
    lines = height, width * channels, shape[1], shape[2] * channels
    _pad(team_for(out.size / 2), contiguous(x), out, batch, *lines, before[0], before[1] * channels)
    return out


@kernel
def _pad(
    me: int,
    team: int,
    x: Pointer,
    out: Pointer,
    batch: int,
    height: int,
    length: int,
    out_height: int,
    out_length: int,
    top: int,
    left: int,
) -> None:
    start = min(max(left, 0), out_length)
    stop = max(min(left + length, out_length), start)
    first, last = share(me, team, batch * out_height)
    for line in range(first, last):
        target, y = at(out, line * out_length), line % out_height - top
        end = stop if 0 <= y < height else start
        clear(target, start)
        copy(
            at(x, (line // out_height * height + y) * length + start - left),
            at(target, start),
            end - start,
        )
        clear(at(target, end), out_length - end)


@helper
def clear(out: Pointer, count: int) -> None:
    for i in range(0, count, lanes(out)):
        write(out, i, splat(out, 0), count - i)


@helper
def copy(source: Pointer, out: Pointer, count: int) -> None:
    for i in range(0, count, lanes(out)):
        write(out, i, read(out, source, i, count - i), count - i)
