"""Pooling, a vector of channels at a time. A window is clipped to the image, never padded."""

from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import clear, contiguous
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, contest, lanewise
from minidl_kernels.cpu.jit.simd import at, axpy, lanes, read, splat, write
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

# A max-pool's `winners` are its argmax: the tap of each window that held the maximum.
NO_WINNERS = np.empty(0, np.uint8)  # for a kernel's `winners`, when there is no max-pool


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    rows: int
    columns: int
    stride_y: int
    stride_x: int
    top: int
    left: int


def _sizes(shape: Shape, window: Window) -> Sizes:
    out = window.output_shape(shape, 0)[1:3]
    return Sizes._make((*shape, *out, *window.size, *window.stride, *window.before))


def forward(x: Array, window: Window, largest: bool) -> tuple[Array, Array]:
    y = buffers.empty(window.output_shape(x.shape, x.shape[3]), x.dtype)
    winners = buffers.empty(y.shape, window.winner_dtype) if largest else NO_WINNERS
    team = team_for(y.size * window.taps / 2)
    _forward(team, Static(int(largest)), _sizes(x.shape, window), contiguous(x), y, winners)
    return y, winners


def backward(grad: Array, winners: Array | None, x_shape: Shape, window: Window) -> Array:
    dx, largest = buffers.empty(x_shape, grad.dtype), Static(int(winners is not None))
    winners = NO_WINNERS if winners is None else contiguous(winners)
    _backward(team_for(dx.size), largest, _sizes(x_shape, window), contiguous(grad), winners, dx)
    return dx


@kernel
def _forward(
    me: int, team: int, largest: int, s: Sizes, x: Pointer, y: Pointer, winners: Pointer
) -> None:
    channels, width, columns = s.channels, s.width, s.columns
    first, last = share(me, team, s.batch * s.out_height)
    for line in range(first, last):
        top = line % s.out_height * s.stride_y - s.top
        i0, i1 = max(-top, 0), min(s.rows, s.height - top)
        for ox in range(s.out_width):
            left, out = ox * s.stride_x - s.left, (line * s.out_width + ox) * channels
            j0, j1 = max(-left, 0), min(columns, width - left)
            corner = at(x, ((line // s.out_height * s.height + top) * width + left) * channels)
            for c in range(0, channels, lanes(x)):
                result, winner = splat(x, -np.inf if largest else 0.0), splat(x, i0 * columns + j0)
                for i in range(i0, i1):
                    row = splat(x, 0)  # summed row by row, which keeps large windows accurate
                    for j in range(j0, j1):
                        value = read(x, corner, (i * width + j) * channels + c, channels - c)
                        if largest:
                            result, winner = contest(
                                result, winner, value, splat(x, i * columns + j)
                            )
                        else:
                            row = add(row, value)
                    if not largest:
                        result = axpy(1 / (s.rows * columns), row, result)
                write(y, out + c, result, channels - c)
                if largest:
                    write(winners, out + c, winner, channels - c)


@lanewise
def _add_if_won(total: Any, grad: Any, winner: Any, tap: Any) -> Any:
    return total + np.where(winner == tap, grad, 0)


@kernel
def _backward(
    me: int, team: int, largest: int, s: Sizes, grad: Pointer, winners: Pointer, dx: Pointer
) -> None:
    """Each line of the image collects from the windows over it, so no two threads meet."""
    channels, width, columns, weight = s.channels, s.width, s.columns, 1 / (s.rows * s.columns)
    first, last = share(me, team, s.batch * s.height)
    for line in range(first, last):
        target, y = at(dx, line * width * channels), line % s.height + s.top
        clear(target, width * channels)
        for oy in range(
            max((y - s.rows) // s.stride_y + 1, 0), min(y // s.stride_y + 1, s.out_height)
        ):
            first_tap = (y - oy * s.stride_y) * columns
            out_line = (line // s.height * s.out_height + oy) * s.out_width
            for ox in range(s.out_width):
                left, out = ox * s.stride_x - s.left, (out_line + ox) * channels
                for c in range(0, channels, lanes(dx)):
                    rest = channels - c
                    incoming = read(dx, grad, out + c, rest)
                    winner = read(dx, winners, out + c, rest) if largest else incoming
                    for j in range(max(-left, 0), min(columns, width - left)):
                        place = (left + j) * channels + c
                        total = read(dx, target, place, rest)
                        if largest:
                            total = _add_if_won(total, incoming, winner, splat(dx, first_tap + j))
                        else:
                            total = axpy(weight, incoming, total)
                        write(target, place, total, rest)
