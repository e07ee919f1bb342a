"""The register-tile micro-kernel under every convolution and dense layer, and what follows it."""

from typing import Any

import numpy as np

from minidl_kernels.cpu.formulas import add, at_least, contest
from minidl_kernels.cpu.jit import Pointer, helper, inline
from minidl_kernels.cpu.simd import (
    add_outer,
    at,
    lanes,
    lanes_in,
    load,
    read,
    splat,
    store,
    write,
    zeros,
)
from minidl_kernels.cpu.target import TILE_ROWS, TILE_VECTORS


def panel_width(dtype: np.dtype[Any]) -> int:
    """A product's right-hand matrix is packed into panels this many columns wide."""
    return TILE_VECTORS * lanes_in(dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@helper
def multiply(
    a: Pointer,
    rows: Pointer,
    row_count: int,
    depths: Pointer,
    depth: int,
    panel: Pointer,
    columns: int,
    out: Pointer,
    out_step: int,
    onto: bool,
) -> None:
    """out[i, :] = the sum over k of a[rows[i] + depths[k]] * panel[k, :], added `onto` it if asked.

    Two tables of offsets describe the left matrix, so it is read where it lies, be it an image's
    patches or a transpose. Whole tiles are computed: `rows` and `out` must have room for that.
    """
    n = lanes(a)
    if columns > (TILE_VECTORS - 1) * n:
        _strip(TILE_VECTORS, a, rows, row_count, depths, depth, panel, out, out_step, onto)
    elif TILE_VECTORS > 2 and columns > 2 * n:
        _strip(3, a, rows, row_count, depths, depth, panel, out, out_step, onto)
    elif TILE_VECTORS > 2 and columns > n:
        _strip(2, a, rows, row_count, depths, depth, panel, out, out_step, onto)
    else:
        _strip(1, a, rows, row_count, depths, depth, panel, out, out_step, onto)


@inline
def _strip(
    vectors: int,
    a: Pointer,
    rows: Pointer,
    row_count: int,
    depths: Pointer,
    depth: int,
    panel: Pointer,
    out: Pointer,
    out_step: int,
    onto: bool,
) -> None:
    for i in range(0, row_count, TILE_ROWS):
        target, starts = at(out, i * out_step), at(rows, i)
        sums = load(target, TILE_ROWS, vectors, out_step) if onto else zeros(a, TILE_ROWS, vectors)
        for k in range(depth):
            sums = add_outer(sums, a, starts, depths[k], at(panel, k * TILE_VECTORS * lanes(a)))
        store(target, sums, out_step)


@inline
def finish(
    sums: Pointer,
    taps: Pointer,
    tap_count: int,
    bias: Pointer,
    floor: Any,
    out: Pointer,
    winners: Pointer,
    count: int,
) -> None:
    """Write one pixel: the largest of its `tap_count` rows of sums, plus the bias, through ReLU."""
    n = lanes(sums)
    for f in range(0, count, n):
        best, winner = read(sums, sums, f, n), splat(sums, 0)
        if tap_count > 1:
            for tap in range(1, tap_count):
                value = read(sums, sums, taps[tap] + f, n)
                best, winner = contest(best, winner, value, splat(sums, tap))
            write(winners, f, winner, count - f)
        write(out, f, at_least(add(best, read(sums, bias, f, count - f)), floor), count - f)
