"""The register-tile micro-kernel under every convolution and dense layer, and what follows it."""

from typing import Any

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline
from minidl_kernels.cpu.jit.formulas import add, contest, rectify
from minidl_kernels.cpu.jit.simd import (
    add_outer,
    at,
    lanes,
    lanes_in,
    load,
    prefetch,
    read,
    splat,
    store,
    write,
    zeros,
)
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS

MULTIPLY_ADD = 0.55  # cycles for one vector, as estimates of cost count them


def panel_width(dtype: np.dtype[Any]) -> int:
    """A product's right-hand matrix is packed into panels this many columns wide."""
    return TILE_VECTORS * lanes_in(dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@helper
def multiply(
    left: Any, depth: int, right: Any, result: Any, onto: Any, relu: bool, soon: Any
) -> None:
    """result[i, :] = onto[i, :] + the sum over k of a[rows[i] + depths[k]] * panel[k, :]

    left    (a, rows, row count, depths). Two tables of offsets describe the matrix, so it is read
            where it lies, be it an image's patches or a transpose.
    right   (panel, columns)
    result  (pointer, step between rows)
    onto    the same; a negative step stands for zeros
    soon    (pointer, step): memory to prefetch, one step for each step of the sums

    Whole tiles are computed, so `rows`, `result` and `onto` must have room for them.
    """
    vectors = (right[1] + lanes(left[0]) - 1) // lanes(left[0])
    if vectors >= TILE_VECTORS:
        _strip(TILE_VECTORS, left, depth, right, result, onto, relu, soon)
    elif TILE_VECTORS > 2 and vectors == 3:
        _strip(3, left, depth, right, result, onto, relu, soon)
    elif TILE_VECTORS > 2 and vectors == 2:
        _strip(2, left, depth, right, result, onto, relu, soon)
    else:
        _strip(1, left, depth, right, result, onto, relu, soon)


@inline
def _strip(
    vectors: int, left: Any, depth: int, right: Any, result: Any, onto: Any, relu: bool, soon: Any
) -> None:
    (a, rows, row_count, depths), panel, (ahead, pace) = left, right[0], soon
    (out, out_step), (start, start_step), width = result, onto, TILE_VECTORS * lanes(a)
    for i in range(0, row_count, TILE_ROWS):
        sums = zeros(a, TILE_ROWS, vectors)
        for k in range(depth):  # x86 has no register to spare here: one more variable spills
            sums = add_outer(sums, a, at(rows, i), depths[k], at(panel, k * width))
            prefetch(ahead, 0)
            ahead = at(ahead, pace)
        if start_step >= 0:
            sums = add(sums, load(at(start, i * start_step), TILE_ROWS, vectors, start_step))
        store(at(out, i * out_step), rectify(sums) if relu else sums, out_step)


@helper
def finish(
    sums: Pointer, taps: Any, bias: Pointer, relu: bool, out: Pointer, winners: Pointer, count: int
) -> None:
    """Write one pixel: the largest of some rows of sums, plus the bias, through ReLU if asked.

    `taps` is (the offsets of those rows, how many there are). They are read in whole vectors.
    """
    (offsets, tap_count), n = taps, lanes(sums)
    for f in range(0, count, n):
        best, winner = read(sums, sums, f, n), splat(sums, 0)
        if tap_count == 4:  # the usual pool, unrolled
            for tap in range(1, 4):
                best, winner = contest(
                    best, winner, read(sums, sums, offsets[tap] + f, n), splat(sums, tap)
                )
        else:
            for tap in range(1, tap_count):
                best, winner = contest(
                    best, winner, read(sums, sums, offsets[tap] + f, n), splat(sums, tap)
                )
        if tap_count > 1:
            write(winners, f, winner, count - f)
        best = add(best, read(sums, bias, f, count - f))
        write(out, f, rectify(best) if relu else best, count - f)
