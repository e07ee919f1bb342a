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
from minidl_kernels.cpu.products.embedding import Embedded
from minidl_kernels.cpu.products.microkernel import FMA_CYCLES, round_up
from minidl_kernels.interface import ConvBlock, Shape
from minidl_kernels.window import Window

Pass = Literal["forward", "input_grad", "weight_grad"]

RELU_DENSITY = 0.6  # the usual share of a max-pool's outputs that are positive


Algorithm = ModuleType | Embedded


@lru_cache(maxsize=4096)
def _costs(
    direction: Pass, x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> dict[Algorithm, float]:
    costs: dict[Algorithm, float] = {}
    lanes, pixels = lanes_in(dtype), math.prod(window.output_shape(x_shape, 1))
    for channels, larger_filters, larger_window, merged in _embeddings(
        x_shape[3], filters, window, groups, lanes
    ):
        problem = (*x_shape[:3], channels), larger_filters, larger_window, merged, dtype
        for module, cost in _direct_costs(direction, *problem).items():
            if problem == (x_shape, filters, window, groups, dtype):
                costs[module] = cost
                continue
            embedded = Embedded(
                module, channels, larger_filters, larger_window, merged, larger_filters > filters
            )
            copied = math.prod(x_shape[:3]) * (channels > x_shape[3]) + pixels * embedded.crops
            costs[embedded] = cost + 30 * copied + 4 * math.prod(embedded.weight_shape) + 100_000
    return costs


def _embeddings(channels: int, filters: int, window: Window, groups: int, lanes: int) -> list[Any]:
    """The convolution itself, with some of its groups merged, and in the form for Winograd."""
    merged = {(channels, filters, window, n) for n in range(1, groups + 1) if groups % n == 0}
    dense = window._replace(size=(window.span(0), window.span(1)), dilation=(1, 1))
    return sorted(merged | {(max(channels, lanes), max(filters, lanes), dense, 1)})


def _direct_costs(
    direction: Pass, x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> dict[ModuleType, float]:
    source, target = x_shape, window.output_shape(x_shape, filters)
    if direction == "input_grad":
        source, target = target, source
    (batch, height, width, outputs), inputs = target, source[3]
    vectors = math.ceil(outputs / groups / lanes_in(dtype))
    per_tap = inputs * (vectors + 0.4 * (vectors == 1)) * FMA_CYCLES  # one vector waits for loads
    taps = window.taps / math.prod(window.stride) if direction == "input_grad" else window.taps
    per_pixel = taps * per_tap + 10 * (groups - 1)  # each group is stored on its own
    costs: dict[ModuleType, float] = {implicit_im2col: (batch * height * width + 12) * per_pixel}
    if winograd.supports(x_shape, filters, window, groups, dtype):
        costs[winograd] = winograd.best_tile(target, inputs, window.size[0], dtype)[0]
    return costs


@lru_cache(maxsize=4096)
def choose_algorithm(
    direction: Pass, x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> Algorithm:
    """`depthwise` where it applies, and otherwise the cheapest."""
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
