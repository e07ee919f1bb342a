"""Pooling, a vector of channels at a time. A window is clipped to the image, never padded."""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, fill_zeros
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, update_argmax, vectorize
from minidl_kernels.cpu.jit.simd import at, axpy, lanes, load_vector, splat, store_vector
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

# A max-pool's `winners` are its argmax: the tap of each window that held the maximum.
NO_WINNERS = np.empty(0, np.uint8)  # passed to a kernel when there is no max-pool


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    size_y: int
    size_x: int
    stride_y: int
    stride_x: int
    top: int
    left: int


def _sizes(shape: Shape, window: Window) -> Sizes:
    out = window.output_shape(shape, 0)[1:3]
    return Sizes._make((*shape, *out, *window.size, *window.stride, *window.before))


def forward(x: Array, window: Window, is_max: bool) -> tuple[Array, Array]:
    y = buffers.empty(window.output_shape(x.shape, x.shape[3]), x.dtype)
    winners = buffers.empty(y.shape, window.winner_dtype) if is_max else NO_WINNERS
    num_threads = team_for(y.size * window.taps / 2)
    _forward(num_threads, Static(int(is_max)), _sizes(x.shape, window), contiguous(x), y, winners)
    return y, winners


def backward(grad: Array, winners: Array | None, x_shape: Shape, window: Window) -> Array:
    dx, is_max = buffers.empty(x_shape, grad.dtype), Static(int(winners is not None))
    winners = NO_WINNERS if winners is None else contiguous(winners)
    _backward(team_for(dx.size), is_max, _sizes(x_shape, window), contiguous(grad), winners, dx)
    return dx


@kernel
def _forward(
    thread_id: int,
    num_threads: int,
    is_max: int,
    s: Sizes,
    x: Pointer,
    y: Pointer,
    winners: Pointer,
) -> None:
    channels, width, size_x = s.channels, s.width, s.size_x
    first, last = share(thread_id, num_threads, s.batch * s.out_height)
    for row in range(first, last):
        top = row % s.out_height * s.stride_y - s.top
        i0, i1 = max(-top, 0), min(s.size_y, s.height - top)
        for ox in range(s.out_width):
            left, out = ox * s.stride_x - s.left, (row * s.out_width + ox) * channels
            j0, j1 = max(-left, 0), min(size_x, width - left)
            corner = at(x, ((row // s.out_height * s.height + top) * width + left) * channels)
            for c in range(0, channels, lanes(x)):
                result, winner = splat(x, -np.inf if is_max else 0.0), splat(x, i0 * size_x + j0)
                for i in range(i0, i1):
                    row_sum = splat(x, 0)  # summed row by row, which keeps large windows accurate
                    for j in range(j0, j1):
                        value = load_vector(x, corner, (i * width + j) * channels + c, channels - c)
                        if is_max:
                            result, winner = update_argmax(
                                result, winner, value, splat(x, i * size_x + j)
                            )
                        else:
                            row_sum = add(row_sum, value)
                    if not is_max:
                        result = axpy(1 / (s.size_y * size_x), row_sum, result)
                store_vector(y, out + c, result, channels - c)
                if is_max:
                    store_vector(winners, out + c, winner, channels - c)


@vectorize
def _add_if_argmax(total: Any, grad: Any, winner: Any, tap: Any) -> Any:
    return total + np.where(winner == tap, grad, 0)


@kernel
def _backward(
    thread_id: int,
    num_threads: int,
    is_max: int,
    s: Sizes,
    grad: Pointer,
    winners: Pointer,
    dx: Pointer,
) -> None:
    """Each row of `dx` gathers from the windows over it, so no two threads write to one element."""
    channels, width, size_x, weight = s.channels, s.width, s.size_x, 1 / (s.size_y * s.size_x)
    first, last = share(thread_id, num_threads, s.batch * s.height)
    for row in range(first, last):
        target, y = at(dx, row * width * channels), row % s.height + s.top
        fill_zeros(target, width * channels)
        for oy in range(
            max((y - s.size_y) // s.stride_y + 1, 0), min(y // s.stride_y + 1, s.out_height)
        ):
            first_tap = (y - oy * s.stride_y) * size_x
            out_row = (row // s.height * s.out_height + oy) * s.out_width
            for ox in range(s.out_width):
                left, out = ox * s.stride_x - s.left, (out_row + ox) * channels
                for c in range(0, channels, lanes(dx)):
                    remaining = channels - c
                    grad_vector = load_vector(dx, grad, out + c, remaining)
                    winner = load_vector(dx, winners, out + c, remaining) if is_max else grad_vector
                    for j in range(max(-left, 0), min(size_x, width - left)):
                        offset = (left + j) * channels + c
                        total = load_vector(dx, target, offset, remaining)
                        if is_max:
                            total = _add_if_argmax(
                                total, grad_vector, winner, splat(dx, first_tap + j)
                            )
                        else:
                            total = axpy(weight, grad_vector, total)
                        store_vector(target, offset, total, remaining)
