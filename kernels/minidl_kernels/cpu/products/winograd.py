"""Winograd convolution: transform small tiles, multiply once per point, transform back.

A point is one position in a transformed tile. At each point the products over all channels form an
ordinary matrix product, (tiles, channels) times (channels, filters). A thread transforms a block of
tiles, and multiplies it by one piece of the weights after another, so that what one step writes is
still in the cache for the next.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.elementwise.pooling import NO_WINNERS
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import are_constant, constant, prepared
from minidl_kernels.cpu.jit import team_for
from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.products import winograd_kernels
from minidl_kernels.cpu.products.epilogue import Epilogue, bind
from minidl_kernels.cpu.products.microkernel import FMA_CYCLES, round_up
from minidl_kernels.cpu.products.winograd_layout import EDGE_TABLE
from minidl_kernels.cpu.products.winograd_plan import Layout, layout_for
from minidl_kernels.cpu.products.winograd_transforms import KERNEL_SIZES, tile_sizes
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window


def supports(
    x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> bool:
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    square = window.size[0] == window.size[1] and window.size[0] in KERNEL_SIZES
    return plain and square and min(x_shape[3], filters) >= lanes_in(dtype)


def can_fuse_pool(window: Window, pool: Window) -> bool:
    """Whether the pool's windows divide a tile of some size."""
    return pool == Window(*[(pool.size[0],) * 2] * 2) and pool.size[0] in tile_sizes(window.size[0])


@lru_cache(maxsize=4096)
def best_tile(
    y_shape: Shape, channels: int, size: int, dtype: np.dtype[Any], pool: int = 1
) -> tuple[float, int]:
    """The cycles that a convolution takes with the tile that suits it, and that tile's side.

    Larger tiles multiply less, but waste more at the edges and have more weights to transform,
    or to read if a graph keeps them. In a wide layer, a block of them also outgrows the L2 cache.
    """
    batch, height, width, filters = y_shape
    inputs, outputs = (math.ceil(n / lanes_in(dtype)) for n in (channels, filters))
    is_wide = (channels + filters) * dtype.itemsize >= 512

    def cycles(tile_size: int) -> float:
        tiles = batch * math.ceil(height / tile_size) * math.ceil(width / tile_size)
        side = tile_size + size - 1  # of a transformed tile
        transforms = (tiles * (inputs + outputs) + 0.45 * channels * outputs) * (4 + side / 1.5)
        products = round_up(tiles, 2) * channels * outputs * FMA_CYCLES
        misses = max(side / 6, 1) ** 0.5 if is_wide else 1
        return float(misses * side**2 * (products + transforms) + 4 * size**2 * channels * outputs)

    return min((cycles(n), n) for n in tile_sizes(size) if n % pool == 0)


def conv_block(
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    relu: bool,
    pool: Window | None,
    epilogue: Epilogue | None = None,
    flip: bool = False,
) -> tuple[Array, Array | None]:
    """Convolve, then max-pool and apply ReLU if asked, before anything leaves the cache."""
    batch, height, width, filters = window.output_shape(x.shape, w.shape[2 if flip else 3])
    size = pool.size[0] if pool else 1
    y = buffers.empty((batch, height // size, width // size, filters), x.dtype)
    winners = buffers.empty(y.shape, np.uint8) if pool else NO_WINNERS
    bias = constant(np.zeros(filters, x.dtype)) if bias is None else bias
    computed_shape = batch, height // size * size, width // size * size, filters
    x, w, (routine, table) = contiguous(x), contiguous(w), bind(epilogue, y)
    layout = _layout(x, computed_shape, window, False, size, are_constant(w))

    def launch(layout: Layout, w: Array, pieces: Array, are_ready: bool) -> Array:
        arguments = x, w, flip, pieces, are_ready, bias, relu, size, y, winners, routine
        _launch(winograd_kernels.forward, layout, arguments, table)
        return pieces

    if layout.is_kept:  # convolving one tile fills in every piece
        one_tile = layout._replace(num_threads=1, plan=layout.plan._replace(tiles=1, tile_splits=1))
        kept = prepared(lambda w: launch(one_tile, w, _pieces(layout, w), False))(w)
        launch(layout, w, kept, True)
    else:
        launch(layout, w, _pieces(layout, w), False)
    return y, winners if pool else None


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int = 1) -> Array:
    return conv_block(x, w, bias, window, groups, False, None)[0]


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int = 1) -> Array:
    """A convolution of the gradient with the kernel flipped, and channels and filters swapped."""
    (top, left), (bottom, right), edge = window.before, window.after, window.size[0] - 1
    full = window._replace(before=(edge - top, edge - left), after=(edge - bottom, edge - right))
    return conv_block(grad, w, None, full, groups, False, None, flip=True)[0]


def weight_grad(grad: Array, x: Array, window: Window, groups: int = 1) -> Array:
    layout = _layout(x, grad.shape, window, True)
    shape = (*window.size, x.shape[3], grad.shape[3])
    partials = buffers.empty((layout.plan.tile_splits, *shape), x.dtype)
    arguments = contiguous(x), contiguous(grad), partials, _pieces(layout, x)
    _launch(winograd_kernels.weight_grad, layout, arguments, [])
    return partials.reshape(shape) if len(partials) == 1 else add_partials(partials)


def _pieces(layout: Layout, like: Array) -> Array:
    plan = layout.plan
    last = (plan.filter_blocks * plan.channel_blocks - 1) * plan.piece_stride
    size = (layout.num_threads - 1) * plan.thread_stride + last + plan.piece_size
    return buffers.empty((size,), like.dtype)


def _launch(kernel: Any, layout: Layout, arguments: Any, table: list[Array]) -> None:
    (num_threads, x_grid, y_grid, plan, offsets, _), x = layout, arguments[0]
    scratch = (
        buffers.empty((num_threads, plan.float_scratch), x.dtype),
        buffers.empty((num_threads, EDGE_TABLE), np.int64),
    )
    kernel(num_threads, x_grid, y_grid, plan, constant(offsets), *arguments, *scratch, table=table)


def _layout(
    x: Array,
    y_shape: Shape,
    window: Window,
    backward: bool,
    pool: int = 1,
    is_constant: bool = False,
) -> Layout:
    _, tile_size = best_tile(y_shape, x.shape[3], window.size[0], x.dtype, pool)
    num_threads = team_for((math.prod(y_shape[:3]) + 32) * x.shape[3] * y_shape[3] / 4)
    return layout_for(
        x.shape, y_shape, window, x.dtype, num_threads, backward, tile_size, pool, is_constant
    )
