"""Which algorithm suits a shape.

Costs are estimates in cycles of a core that does two vector multiply-adds per cycle. Timing the
algorithms instead would make the choice, and so the results' last bits, differ from run to run.
"""

import math
from functools import lru_cache
from types import ModuleType
from typing import Any, Literal

import numpy as np

from minidl_kernels.cpu.jit.simd import lanes_in
from minidl_kernels.cpu.products import depthwise, implicit_im2col, sparse_backward, winograd
from minidl_kernels.cpu.products.microkernel import FMA_CYCLES, round_up
from minidl_kernels.interface import ConvBlock, Shape
from minidl_kernels.window import Window

Pass = Literal["forward", "input_grad", "weight_grad"]

RELU_DENSITY = 0.6  # the usual share of a max-pool's outputs that are positive


@lru_cache(maxsize=4096)
def _costs(
    direction: Pass, x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> dict[ModuleType, float]:
    source, target = x_shape, window.output_shape(x_shape, filters)
    if direction == "input_grad":
        source, target = target, source
    (batch, height, width, outputs), inputs = target, source[3]
    per_tap = inputs / groups * math.ceil(outputs / lanes_in(dtype)) * FMA_CYCLES
    taps = window.taps / math.prod(window.stride) if direction == "input_grad" else window.taps
    costs: dict[ModuleType, float] = {
        implicit_im2col: (batch * height * width + 12) * taps * per_tap
    }
    if winograd.supports(x_shape, filters, window, groups, dtype):
        costs[winograd] = winograd.best_tile(target, inputs, window.size[0], dtype)[0]
    return costs


def choose_algorithm(
    direction: Pass, x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> ModuleType:
    """The module to use: `depthwise` if it can be, or the cheaper of the other two."""
    if depthwise.supports(x_shape, filters, window, groups, dtype):
        return depthwise
    costs = _costs(direction, x_shape, filters, window, groups, dtype)
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=1024)
def prefers_sparse_backward(
    x_shape: Shape,
    filters: int,
    block: ConvBlock,
    dtype: np.dtype[Any],
    input_grad: bool,
    threads: int,
) -> bool:
    """Whether `sparse_backward` is cheaper than the ordinary backward convolutions."""
    window, groups, activation, pool = block
    if not pool or not sparse_backward.supports(x_shape, window, groups, dtype, input_grad):
        return False
    y_shape, lanes = window.output_shape(x_shape, filters), lanes_in(dtype)
    directions: list[Pass] = ["weight_grad", "input_grad"] if input_grad else ["weight_grad"]
    dense_cost = sum(
        min(_costs(direction, x_shape, filters, window, groups, dtype).values())
        for direction in directions
    )
    dense_cost += 10 * math.prod(y_shape[:3]) * math.ceil(filters / lanes)  # to write the zeros

    patch = window.size[0] * math.ceil(window.size[1] * x_shape[3] / lanes)
    per_patch = patch * (2.9 if input_grad else 0.9)  # adding into memory costs two cycles more
    density = RELU_DENSITY if activation and activation.name == "relu" else 1
    winners = math.prod(pool.output_shape(y_shape, filters))
    sparse_cost = winners * (6 + density * per_patch) + (x_shape[0] + 4) * filters * 2 * per_patch
    # With an input gradient, each thread takes whole images, so some may stand idle.
    imbalance = round_up(x_shape[0], threads) / x_shape[0] if input_grad else 1
    return sparse_cost * imbalance < dense_cost
