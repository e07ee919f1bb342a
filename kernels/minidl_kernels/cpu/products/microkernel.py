"""The register-tile micro-kernel under every convolution and dense layer."""

from typing import Any

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline
from minidl_kernels.cpu.jit.formulas import add, apply_relu, update_argmax
from minidl_kernels.cpu.jit.simd import (
    add_outer_product,
    at,
    lanes,
    lanes_in,
    load,
    load_vector,
    prefetch,
    splat,
    store,
    store_vector,
    zeros,
)
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS

FMA_CYCLES = 0.55  # for one vector multiply-add, in the cost estimates


def panel_width(dtype: np.dtype[Any]) -> int:
    """A product's right-hand matrix is packed into panels this many columns wide."""
    return TILE_VECTORS * lanes_in(dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@helper
def multiply_panel(
    left: Any, depth: int, right: Any, result: Any, addend: Any, relu: bool, upcoming: Any
) -> None:
    """result[i, :] = addend[i, :] + the sum over k of a[rows[i] + depths[k]] * panel[k, :]

    left      (a, rows, row count, depths). Two tables of offsets describe the matrix, so it is
              read in place, be it an image's patches or a transpose.
    right     (panel, columns)
    result    (pointer, row stride)
    addend    the same; a negative stride stands for zeros
    upcoming  (pointer, stride): memory to prefetch, one stride further at each k

    Full tiles are computed, so `rows`, `result` and `addend` must have room for them.
    """
    vectors = (right[1] + lanes(left[0]) - 1) // lanes(left[0])
    if vectors >= TILE_VECTORS:
        _multiply_tiles(TILE_VECTORS, left, depth, right, result, addend, relu, upcoming)
    elif TILE_VECTORS > 2 and vectors == 3:
        _multiply_tiles(3, left, depth, right, result, addend, relu, upcoming)
    elif TILE_VECTORS > 2 and vectors == 2:
        _multiply_tiles(2, left, depth, right, result, addend, relu, upcoming)
    else:
        _multiply_tiles(1, left, depth, right, result, addend, relu, upcoming)


@inline
def _multiply_tiles(
    vectors: int,
    left: Any,
    depth: int,
    right: Any,
    result: Any,
    addend: Any,
    relu: bool,
    upcoming: Any,
) -> None:
    (a, rows, row_count, depths), panel, (prefetch_at, prefetch_stride) = left, right[0], upcoming
    (out, out_stride), (initial, initial_stride), width = result, addend, TILE_VECTORS * lanes(a)
    for i in range(0, row_count, TILE_ROWS):
        sums = zeros(a, TILE_ROWS, vectors)
        for k in range(depth):  # x86 has no register to spare here: one more variable spills
            sums = add_outer_product(sums, a, at(rows, i), depths[k], at(panel, k * width))
            prefetch(prefetch_at, 0)
            prefetch_at = at(prefetch_at, prefetch_stride)
        if initial_stride >= 0:
            tile = load(at(initial, i * initial_stride), TILE_ROWS, vectors, initial_stride)
            sums = add(sums, tile)
        store(at(out, i * out_stride), apply_relu(sums) if relu else sums, out_stride)


@helper
def store_pixel(
    sums: Pointer,
    pool_taps: Any,
    bias: Pointer,
    relu: bool,
    out: Pointer,
    winners: Pointer,
    count: int,
) -> None:
    """Write one output pixel: max-pool some rows of sums, add the bias, and apply ReLU if asked.

    `pool_taps` is (the offsets of those rows, how many there are). They are read in whole vectors.
    """
    (offsets, tap_count), n = pool_taps, lanes(sums)
    for f in range(0, count, n):
        best, winner = load_vector(sums, sums, f, n), splat(sums, 0)
        if tap_count == 4:  # the usual pool, unrolled
            for tap in range(1, 4):
                value = load_vector(sums, sums, offsets[tap] + f, n)
                best, winner = update_argmax(best, winner, value, splat(sums, tap))
        else:
            for tap in range(1, tap_count):
                value = load_vector(sums, sums, offsets[tap] + f, n)
                best, winner = update_argmax(best, winner, value, splat(sums, tap))
        if tap_count > 1:
            store_vector(winners, f, winner, count - f)
        best = add(best, load_vector(sums, bias, f, count - f))
        store_vector(out, f, apply_relu(best) if relu else best, count - f)
