"""Multiply-adds on registers alone: as fast as this CPU can compute."""

from collections.abc import Callable

import numpy as np

from minidl_kernels import threads
from minidl_kernels.cpu.jit import Pointer, kernel
from minidl_kernels.cpu.jit.simd import at, axpy, lanes, load, store
from minidl_kernels.cpu.jit.target import TILE_ROWS, TILE_VECTORS
from minidl_kernels.cpu.products.microkernel import panel_width

STEPS = 1_000_000  # milliseconds' worth: short enough that some run goes uninterrupted


@kernel
def _fma_loop(thread_id: int, num_threads: int, steps: int, scale: Pointer, tiles: Pointer) -> None:
    """Each vector of the tile is an independent dependency chain, so the pipelines stay full."""
    width = TILE_VECTORS * lanes(tiles)
    tile = at(tiles, thread_id * TILE_ROWS * width)
    sums, factor = load(tile, TILE_ROWS, TILE_VECTORS, width), scale[0]
    for _ in range(steps):
        sums = axpy(factor, sums, sums)
    store(tile, sums, width)


def workload() -> tuple[Callable[[], object], int]:
    """A call, and how many floating-point operations it does."""
    scale = np.full(1, 1e-9, np.float32)
    tiles = np.ones((threads.count(), TILE_ROWS, panel_width(scale.dtype)), np.float32)
    return lambda: _fma_loop(len(tiles), STEPS, scale, tiles), 2 * STEPS * tiles.size
