"""Copies that put an array into the order a kernel reads it in."""

import math
from collections.abc import Sequence

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.graph import on_host, prepared, recorded
from minidl_kernels.cpu.jit import Pointer, helper, kernel, share, team_for
from minidl_kernels.cpu.jit.simd import (
    at,
    lanes,
    lanes_in,
    load_vector,
    splat,
    store_vector,
    transpose_block,
)
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Pair

copy_into = recorded(np.copyto)
_as_contiguous = on_host(np.ascontiguousarray)


def contiguous(x: Array) -> Array:
    if x.flags.c_contiguous:
        return x
    if x.ndim == 2 and x.flags.f_contiguous:
        return transposed(x.T)
    out = buffers.empty(x.shape, x.dtype)
    copy_into(out, x)
    return out


@prepared
def transposed(x: Array) -> Array:
    """A C-ordered copy with the last two axes swapped."""
    *batch, rows, columns = x.shape
    if min(rows, columns) < lanes_in(x.dtype) or x.size < 16384 or x.dtype.kind != "f":
        return _as_contiguous(x.swapaxes(-1, -2))
    out = buffers.empty((*batch, columns, rows), x.dtype)
    _transpose(team_for(x.size), contiguous(x), out, math.prod(batch), rows, columns)
    return out


@kernel
def _transpose(
    thread_id: int, num_threads: int, x: Pointer, out: Pointer, batch: int, rows: int, columns: int
) -> None:
    n, block = lanes(x), 64  # a block of this side fits the L1 cache
    blocks_y, blocks_x = (rows + block - 1) // block, (columns + block - 1) // block
    first, last = share(thread_id, num_threads, batch * blocks_y * blocks_x)
    for item in range(first, last):
        start = item // (blocks_y * blocks_x) * rows * columns
        top, left = item // blocks_x % blocks_y * block, item % blocks_x * block
        for column in range(left, min(left + block, columns), n):
            for row in range(top, min(top + block, rows), n):
                i, j = min(row, rows - n), min(column, columns - n)  # edge blocks overlap
                source, target = at(x, start + i * columns + j), at(out, start + j * rows + i)
                transpose_block(source, columns, target, rows)


def padded(x: Array, before: Pair, after: Pair) -> Array:
    """Images with zeros around them. Negative padding crops."""
    if before == after == (0, 0):
        return contiguous(x)
    batch, height, width, channels = x.shape
    shape = (batch, before[0] + height + after[0], before[1] + width + after[1], channels)
    out = buffers.empty(shape, x.dtype)
    row_sizes = height, width * channels, shape[1], shape[2] * channels
    top, left = before[0], before[1] * channels
    _pad(team_for(out.size / 2), contiguous(x), out, batch, *row_sizes, top, left)
    return out


@kernel
def _pad(
    thread_id: int,
    num_threads: int,
    x: Pointer,
    out: Pointer,
    batch: int,
    height: int,
    row_length: int,
    out_height: int,
    out_row_length: int,
    top: int,
    left: int,
) -> None:
    start = min(max(left, 0), out_row_length)
    stop = max(min(left + row_length, out_row_length), start)
    first, last = share(thread_id, num_threads, batch * out_height)
    for row in range(first, last):
        target, y = at(out, row * out_row_length), row % out_height - top
        end = stop if 0 <= y < height else start
        fill_zeros(target, start)
        copy(
            at(x, (row // out_height * height + y) * row_length + start - left),
            at(target, start),
            end - start,
        )
        fill_zeros(at(target, end), out_row_length - end)


def cut(x: Array, axis: int, start: int, shape: Shape) -> Array:
    """A copy of the part of this shape that starts so far along an axis."""
    out, rows = buffers.empty(shape, x.dtype), math.prod(shape[:axis])
    width, offset = out.size // rows, start * math.prod(shape[axis + 1 :])
    _copy_rows(team_for(out.size / 2), rows, width, x, offset, x.size // rows, out, 0, width)
    return out


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    shape, length, offset = parts[0].shape, sum(part.shape[axis] for part in parts), 0
    out = buffers.empty((*shape[:axis], length, *shape[axis + 1 :]), parts[0].dtype)
    rows = math.prod(shape[:axis])
    for part in map(contiguous, parts):
        width = part.size // rows
        _copy_rows(
            team_for(part.size / 2), rows, width, part, 0, width, out, offset, out.size // rows
        )
        offset += width
    return out


@kernel
def _copy_rows(
    thread_id: int,
    num_threads: int,
    rows: int,
    width: int,
    x: Pointer,
    x_start: int,
    x_stride: int,
    out: Pointer,
    out_start: int,
    out_stride: int,
) -> None:
    first, last = share(thread_id, num_threads, rows)
    for i in range(first, last):
        copy(at(x, x_start + i * x_stride), at(out, out_start + i * out_stride), width)


@helper
def fill_zeros(out: Pointer, count: int) -> None:
    for i in range(0, count, lanes(out)):
        store_vector(out, i, splat(out, 0), count - i)


@helper
def copy(source: Pointer, out: Pointer, count: int) -> None:
    for i in range(0, count, lanes(out)):
        store_vector(out, i, load_vector(out, source, i, count - i), count - i)
