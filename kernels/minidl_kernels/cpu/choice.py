"""Which algorithm suits a shape. These are estimates, never timings, so that runs repeat exactly."""

from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from minidl_kernels.cpu import direct, sparse, winograd
from minidl_kernels.interface import Array, ConvBlock, Shape
from minidl_kernels.window import Window


@lru_cache(maxsize=1024)
def convolution(
    x_shape: Shape, filters: int, window: Window, groups: int, dtype: np.dtype[Any]
) -> ModuleType:
    return winograd if winograd.supports(x_shape, filters, window, groups, dtype) else direct


def skips_zeros(x: Array, w: Array, block: ConvBlock, input_grad: bool) -> bool:
    return bool(x.size) and sparse.supports(x, block.window, block.groups, input_grad)
