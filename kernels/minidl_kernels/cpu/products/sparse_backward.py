"""Backward through ReLU, max-pool and convolution at once.

Only a window's winner has a gradient, and only if ReLU let it through. So instead of multiplying
mostly zeros, list each filter's live winners, and visit the patch under each.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import clear, contiguous, padded, transposed
from minidl_kernels.cpu.jit import Pointer, Static, inline, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, lanewise
from minidl_kernels.cpu.jit.simd import (
    add_into,
    at,
    axpy,
    keep,
    lanes,
    lanes_in,
    load,
    load_masked,
    read,
    splat,
    write,
    zeros,
)
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.microkernel import round_up
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

SEGMENT = 64  # pooled pixels that are listed together
REGISTERS = TILE_ROWS * TILE_VECTORS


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
    reach: int  # from a pooled pixel past every patch up to it
    segment: int
    scratch: int


def supports(
    x_shape: Shape, window: Window, groups: int, dtype: np.dtype[Any], input_grad: bool
) -> bool:
    """A patch's rows must be contiguous and, to be written back, at least a vector long."""
    long_enough = not input_grad or window.size[1] * x_shape[3] >= lanes_in(dtype)
    return groups == 1 and window.dilation[1] == 1 and window.size[0] <= REGISTERS and long_enough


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
    x, grad, filters = padded(x, window.before, window.after), contiguous(grad), w.shape[3]
    sizes, taps = _sizes(x.shape, grad.shape, window, pool)
    team = team_for(grad.size * w.size / filters / 8)
    tile = (
        Static(window.size[0]),
        Static(_vectors(window, sizes.run / lanes_in(x.dtype), input_grad)),
    )
    gates = (grad, False) if gate is None else (contiguous(gate), True)
    by_filter, dx = (
        (transposed(w.reshape(-1, filters)), buffers.empty(x.shape, x.dtype))
        if input_grad
        else (x, x)
    )
    floats = buffers.empty((team, sizes.scratch), x.dtype)
    scratch = floats, buffers.empty((team, 2 * SEGMENT + 16), np.int64)
    _backward(
        team, *tile, sizes, grad, *gates, winners, taps, x, by_filter, dx, input_grad, *scratch
    )

    totals = floats[:, : w.size + filters].sum(0)
    dw = transposed(totals[: w.size].reshape(filters, -1)).reshape(w.shape)
    (top, left), (bottom, right) = window.before, window.after
    cropped = padded(dx, (-top, -left), (-bottom, -right)) if input_grad else None
    return cropped, dw, totals[w.size :].copy()


def _vectors(window: Window, needed: float, input_grad: bool) -> int:
    """How many vectors of each row of a patch to hold in registers."""
    fitting = math.floor(needed) if input_grad else math.ceil(needed)  # writes stay in the patch
    most = min(REGISTERS // window.size[0], fitting, 4)
    return min(range(most, 0, -1), key=lambda n: math.ceil(needed / n) * (n + 0.5))


@lru_cache(maxsize=1024)
def _sizes(x_shape: Shape, grad_shape: Shape, window: Window, pool: Window) -> tuple[Sizes, Array]:
    """And where each tap of the pool has its patch."""
    (batch, height, width, channels), (_, pooled_height, pooled_width, filters) = (
        x_shape,
        grad_shape,
    )
    down, across = window.stride[0] * width * channels, window.stride[1] * channels
    taps = np.add.outer(np.arange(pool.size[0]) * down, np.arange(pool.size[1]) * across).ravel()
    line, run = window.dilation[0] * width * channels, window.size[1] * channels
    pixels, weights = pooled_height * pooled_width, window.size[0] * run * filters
    sizes = Sizes(
        batch=batch,
        image=height * width * channels,
        pixels=pixels,
        pooled_width=pooled_width,
        filters=filters,
        down=pool.stride[0] * down,
        across=pool.stride[1] * across,
        start=-pool.before[0] * down - pool.before[1] * across,
        line=line,
        run=run,
        reach=int(taps[-1])
        + (window.size[0] - 1) * line
        + run
        + pooled_width * pool.stride[1] * across,
        segment=-(-pixels // -(-pixels // SEGMENT)),
        scratch=round_up(weights + filters + SEGMENT * (filters + 17) + 256, 16),
    )
    return sizes, taps.astype(np.int64)


@kernel
def _backward(
    me: int,
    team: int,
    rows: int,
    vectors: int,
    s: Sizes,
    grad: Pointer,
    gate: Pointer,
    gated: int,
    winners: Pointer,
    taps: Pointer,
    x: Pointer,
    w: Pointer,
    dx: Pointer,
    input_grad: int,
    floats: Pointer,
    integers: Pointer,
) -> None:
    n, filters, run, line, chunk = lanes(x), s.filters, s.run, s.line, vectors * lanes(x)
    dw, corners = at(floats, me * s.scratch), at(integers, me * (2 * SEGMENT + 16))
    db, patches = at(dw, filters * rows * run), at(corners, SEGMENT)
    values = at(dw, s.scratch - SEGMENT - 16)
    incoming = at(values, -SEGMENT * (filters + 16))
    clear(dw, s.scratch)

    per_image = (s.pixels + s.segment - 1) // s.segment
    unit = per_image if input_grad else 1  # patches overlap, so one thread writes a whole image
    first, last = share(me, team, s.batch * per_image // unit)
    cleared = first * s.image
    for item in range(first * unit, last * unit):
        image, pixel = item // per_image, item % per_image * s.segment
        count, origin = min(s.segment, s.pixels - pixel), (image * s.pixels + pixel) * filters
        _find_corners(s, image, pixel, count, corners)
        _let_through(at(grad, origin), at(gate, origin), gated, count, filters, incoming, db)
        reach = corners[count - 1] + s.reach
        near_the_end = run < chunk and reach + chunk > s.batch * s.image
        if input_grad:  # zeroed just ahead of its use, while it stays in the cache
            end = (image + 1) * s.image
            end = end if pixel + count == s.pixels else max(min(reach, end), cleared)
            clear(at(dx, cleared), end - cleared)
            cleared = end

        for f in range(filters):
            live, column, won = (
                0,
                at(incoming, (f - f % n) * count + f % n),
                at(winners, origin + f),
            )
            for i in range(count):
                values[live], patches[live] = column[i * n], corners[i] + taps[won[i * filters]]
                live += column[i * n] != 0
            for r in range(0, run, chunk):
                left = max(min(r, run - chunk), 0)  # the last chunk steps back to stay in the patch
                weights, sums = f * rows * run + left, zeros(x, rows, vectors)
                for i in range(live):
                    patch = at(x, left + patches[i])
                    seen = (
                        load_masked(patch, rows, vectors, line, run)
                        if near_the_end
                        else load(patch, rows, vectors, line)
                    )
                    sums = axpy(values[i], seen, sums)
                add_into(at(dw, weights), 1, keep(sums, r - left, run - left), run)
                if input_grad:
                    part = keep(load(at(w, weights), rows, vectors, run), r - left, chunk)
                    for i in range(live):
                        add_into(at(dx, left + patches[i]), values[i], part, line)


@inline
def _find_corners(s: Sizes, image: int, pixel: int, count: int, corners: Pointer) -> None:
    y, x = pixel // s.pooled_width, pixel % s.pooled_width
    for i in range(count):
        corners[i] = image * s.image + s.start + y * s.down + x * s.across
        y, x = (y, x + 1) if x + 1 < s.pooled_width else (y + 1, 0)


@inline
def _let_through(
    grad: Pointer, gate: Pointer, gated: int, count: int, filters: int, out: Pointer, db: Pointer
) -> None:
    """Take a segment's gradient back through ReLU, and add it to that of the bias."""
    n = lanes(grad)
    for f in range(0, filters, n):
        total = splat(grad, 0)
        for i in range(count):
            passed = read(grad, grad, i * filters + f, filters - f)
            if gated:
                passed = _through_relu(passed, read(grad, gate, i * filters + f, filters - f))
            write(out, f * count + i * n, passed, n)
            total = add(total, passed)
        add_into(at(db, f), 1, total, 0)


@lanewise
def _through_relu(grad: Any, y: Any) -> Any:
    return np.where(y <= 0, 0, grad)
