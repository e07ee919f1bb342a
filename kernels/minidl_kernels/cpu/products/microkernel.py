"""The register-tile micro-kernel under every convolution and dense layer."""

from functools import cache
from typing import Any

import numpy as np

from minidl_kernels.cpu.jit import Pointer, helper, inline
from minidl_kernels.cpu.jit.formulas import add, apply_relu, update_argmax
from minidl_kernels.cpu.jit.launch import compiled
from minidl_kernels.cpu.jit.native import call
from minidl_kernels.cpu.jit.simd import (
    add_outer_products,
    at,
    lanes,
    lanes_in,
    load,
    load_vector,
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


@cache
def microkernel_for(dtype: np.dtype[Any]) -> int:
    """The `routine` that `multiply_panel` takes. Called by address, it is compiled only once."""
    table, pair = np.dtype(np.int64), (dtype, 0)
    return compiled(_multiply_panel, dtype, table, 0, table, 0, *pair * 3, 0, *pair * 2)


@helper
def multiply_panel(
    routine: int, left: Any, depth: int, right: Any, result: Any, addend: Any, relu: int, ahead: Any
) -> None:
    """result[i, :] = addend[i, :] + the sum over k of a[rows[i] + depths[k]] * panel[k, :]

    left    (a, rows, row count, depths). Two tables of offsets describe the matrix, so it is
            read in place, be it an image's patches or a transpose.
    right   (panel, columns)
    result  (pointer, row stride)
    addend  the same; a negative stride stands for zeros
    ahead   two streams to prefetch, each (pointer, stride): one stride further at each k of a tile

    Full tiles may be computed, so `rows`, `result` and `addend` must have room for them.
    """
    call(
        routine,
        *(left + (depth,) + right + result + addend + (np.int64(relu),) + ahead[0] + ahead[1]),
    )


def _multiply_panel(
    a: Pointer,
    rows: Pointer,
    row_count: int,
    depths: Pointer,
    depth: int,
    panel: Pointer,
    columns: int,
    out: Pointer,
    out_stride: int,
    addend: Pointer,
    addend_stride: int,
    relu: int,
    first: Pointer,
    first_stride: int,
    second: Pointer,
    second_stride: int,
) -> None:
    vectors, i = (columns + lanes(a) - 1) // lanes(a), 0
    while i < row_count:
        product = a, at(rows, i), depths, depth, panel
        ahead = (first, first_stride), (second, second_stride)
        result = (
            at(out, i * out_stride),
            out_stride,
            at(addend, i * addend_stride),
            addend_stride,
            relu,
        )
        height = 2 if vectors >= TILE_VECTORS and row_count - i <= 4 else TILE_ROWS
        if height == 2:
            _multiply_tile(2, TILE_VECTORS, product, result, ahead)
        elif vectors >= TILE_VECTORS:
            _multiply_tile(TILE_ROWS, TILE_VECTORS, product, result, ahead)
        elif TILE_VECTORS > 2 and vectors == 3:
            _multiply_tile(TILE_ROWS, 3, product, result, ahead)
        elif TILE_VECTORS > 2 and vectors == 2:
            _multiply_tile(TILE_ROWS, 2, product, result, ahead)
        else:
            _multiply_tile(TILE_ROWS, 1, product, result, ahead)
        i += height
        first, second = at(first, depth * first_stride), at(second, depth * second_stride)


@inline
def _multiply_tile(height: int, vectors: int, product: Any, result: Any, ahead: Any) -> None:
    out, out_stride, addend, addend_stride, relu = result
    sums = add_outer_products(zeros(out, height, vectors), product, ahead)
    if addend_stride >= 0:
        sums = add(sums, load(addend, height, vectors, addend_stride))
    store(out, apply_relu(sums) if relu else sums, out_stride)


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
