"""Backward through ReLU, max-pool and convolution at once.

Only a window's winner has a gradient, and only if ReLU let it through. So instead of multiplying
mostly zeros, list each filter's live winners, and visit the patch under each.
"""

from typing import NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.layout import clear, contiguous, padded, transposed
from minidl_kernels.cpu.simd import (
    add_into,
    at,
    axpy,
    keep,
    lanes,
    lanes_in,
    load,
    load_masked,
    zeros,
)
from minidl_kernels.cpu.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.interface import Array
from minidl_kernels.window import Window

SEGMENT = 64  # pooled pixels that are listed together


class Sizes(NamedTuple):
    batch: int
    image: int  # elements in one padded image
    pixels: int  # pooled pixels in one image
    pooled_width: int
    filters: int
    down: int  # in the image, from one pooled pixel to the next
    across: int
    start: int
    line: int  # from one row of a patch to the next
    run: int  # elements in one row of a patch
    reach: int  # from a pooled pixel to the end of its last patch
    segment: int
    scratch: int


def tile_vectors(window: Window, channels: int, dtype: np.dtype[np.floating]) -> int:
    """How many vectors of each row of a patch to hold in registers."""
    run = window.size[1] * channels
    most = max(min(TILE_ROWS * TILE_VECTORS // window.size[0], run // lanes_in(dtype), 4), 1)
    if run < 2 * lanes_in(dtype):
        return 1
    return min(range(most, 0, -1), key=lambda n: -(-run // (n * lanes_in(dtype))) * (n + 0.5))


def supports(x: Array, window: Window, groups: int, input_grad: bool) -> bool:
    """A patch's rows must be contiguous, and to be written back at least a vector long."""
    long_enough = not input_grad or window.size[1] * x.shape[3] >= lanes_in(x.dtype)
    return groups == 1 and window.dilation[1] == 1 and window.size[0] <= 12 and long_enough


def backward(
    grad: Array,
    gate: Array | None,
    winners: Array,
    x: Array,
    w: Array,
    window: Window,
    pool: Window,
    input_grad: bool,
) -> tuple[Array | None, Array, Array]:
    """The gradients of x, w and the bias. `gate` is ReLU's output, if there was one."""
    x, grad = padded(x, window.before, window.after), contiguous(grad)
    (batch, height, width, channels), filters = x.shape, w.shape[3]
    down, across = window.stride[0] * width * channels, window.stride[1] * channels
    taps = (np.arange(pool.size[0])[:, None] * down + np.arange(pool.size[1]) * across).ravel()
    line, run, pixels = (
        window.dilation[0] * width * channels,
        window.size[1] * channels,
        grad.shape[1] * grad.shape[2],
    )
    segment = -(-pixels // -(-pixels // SEGMENT))
    sizes = Sizes(
        batch, height * width * channels, pixels, grad.shape[2], filters, pool.stride[0] * down, pool.stride[1] * across,
        -pool.before[0] * down - pool.before[1] * across, line, run, int(taps[-1]) + (window.size[0] - 1) * line + run,
        segment, (w.size + filters + SEGMENT + 256) // 16 * 16,
    )  # fmt: skip
    team = team_for(grad.size * w.size / filters / 8)
    dx = buffers.empty(x.shape, x.dtype) if input_grad else x
    by_filter = transposed(w.reshape(-1, filters)) if input_grad else x
    floats, integers = (
        buffers.empty((team, sizes.scratch), x.dtype),
        np.empty((team, 2 * SEGMENT + 16), np.int64),
    )
    tile = Static(window.size[0]), Static(tile_vectors(window, channels, x.dtype))
    gates = (grad, False) if gate is None else (contiguous(gate), True)
    _backward(
        team,
        *tile,
        sizes,
        grad,
        *gates,
        winners,
        taps,
        x,
        by_filter,
        dx,
        input_grad,
        floats,
        integers,
    )
    totals = floats[:, : w.size + filters].sum(0)
    dw = transposed(totals[: w.size].reshape(filters, -1)).reshape(w.shape)
    (top, left), (bottom, right) = window.before, window.after
    return (
        padded(dx, (-top, -left), (-bottom, -right)) if input_grad else None,
        dw,
        totals[w.size :].copy(),
    )


@kernel
def _backward(
    me: int, team: int, rows: int, vectors: int, s: Sizes, grad: Pointer, gate: Pointer, gated: int, winners: Pointer, taps: Pointer,
    x: Pointer, w: Pointer, dx: Pointer, input_grad: int, floats: Pointer, integers: Pointer,
) -> None:  # fmt: skip
    filters, run, line, chunk = s.filters, s.run, s.line, vectors * lanes(x)
    dw = at(floats, me * s.scratch)
    db, values = at(dw, filters * rows * run), at(dw, s.scratch - SEGMENT - 16)
    corners = at(integers, me * (2 * SEGMENT + 16))
    patches = at(corners, SEGMENT)
    clear(dw, s.scratch)

    per_image = (s.pixels + s.segment - 1) // s.segment
    unit = per_image if input_grad else 1  # patches overlap, so one thread writes a whole image
    first, last = share(me, team, s.batch * per_image // unit)
    cleared = first * s.image
    for item in range(first * unit, last * unit):
        image, pixel = item // per_image, item % per_image * s.segment
        count, py, px = (
            min(s.segment, s.pixels - pixel),
            pixel // s.pooled_width,
            pixel % s.pooled_width,
        )
        for i in range(count):
            corners[i] = image * s.image + s.start + py * s.down + px * s.across
            py, px = (py, px + 1) if px + 1 < s.pooled_width else (py + 1, 0)
        reach = (corners[count - 1] + s.reach) + s.pooled_width * s.across
        if input_grad:  # zeroed just ahead of its use, while it stays in the cache
            end = (image + 1) * s.image
            end = end if pixel + count == s.pixels else max(min(reach, end), cleared)
            clear(at(dx, cleared), end - cleared)
            cleared = end
        near_the_end = run < chunk and reach + chunk > s.batch * s.image

        for f in range(filters):
            live, total = 0, 0.0
            for i in range(count):
                place = (image * s.pixels + pixel + i) * filters + f
                values[live], patches[live] = grad[place], corners[i] + taps[winners[place]]
                live += (grad[place] != 0) & ((gated == 0) | (not gate[place] <= 0))
            for i in range(live):
                total += values[i]
            db[f] += total
            for r in range(0, run, chunk):
                left = max(min(r, run - chunk), 0)  # the last chunk steps back to stay in the patch
                weights, source, sums = f * rows * run + left, at(x, left), zeros(x, rows, vectors)
                if near_the_end:
                    for i in range(live):
                        sums = axpy(
                            values[i],
                            load_masked(at(source, patches[i]), rows, vectors, line, run),
                            sums,
                        )
                else:
                    for i in range(live):
                        sums = axpy(
                            values[i], load(at(source, patches[i]), rows, vectors, line), sums
                        )
                sums = keep(sums, r - left, run - left)
                add_into(at(dw, weights), 1, sums, run)
                if input_grad:
                    kernel_part = keep(load(at(w, weights), rows, vectors, run), r - left, chunk)
                    for i in range(live):
                        add_into(at(dx, left + patches[i]), values[i], kernel_part, line)
