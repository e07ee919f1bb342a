"""A convolution as part of a larger one, whose other weights are zeros.

Multiplying by zeros can pay. Merged groups fill a vector where one group would not, and with no
groups, no dilation and at least a vector of channels, Winograd's algorithm applies.
"""

from functools import lru_cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, padded
from minidl_kernels.cpu.graph import on_host
from minidl_kernels.cpu.products.epilogue import Epilogue
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window


class Embedded(NamedTuple):
    """The larger convolution, and the module that computes it. It stands in for such a module."""

    algorithm: ModuleType
    channels: int
    filters: int
    window: Window
    groups: int
    crops: bool  # whether it has more filters, so that its output is not the final one

    def can_fuse_pool(self, window: Window, pool: Window) -> bool:
        return not self.crops and self.algorithm.can_fuse_pool(self.window, pool)

    def conv_block(
        self,
        x: Array,
        w: Array,
        bias: Array | None,
        window: Window,
        groups: int,
        relu: bool,
        pool: Window | None,
        epilogue: Epilogue | None = None,
    ) -> tuple[Array, Array | None]:
        operands = _resized(x, self.channels), self._spread(w, window, groups)
        bias = None if bias is None else _resized(bias, self.filters)
        block = self.window, self.groups, relu, pool, epilogue
        y, winners = self.algorithm.conv_block(*operands, bias, *block)
        return _resized(y, w.shape[3]), winners

    def forward(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return self.conv_block(x, w, bias, window, groups, False, None)[0]

    def input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array:
        operands = _resized(grad, self.filters), self._spread(w, window, groups)
        shape = *x_shape[:3], self.channels
        dx = self.algorithm.input_grad(*operands, shape, self.window, self.groups)
        return _resized(dx, x_shape[3])

    def weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array:
        operands = _resized(grad, self.filters), _resized(x, self.channels)
        dw = self.algorithm.weight_grad(*operands, self.window, self.groups)
        shape = *window.size, x.shape[3] // groups, grad.shape[3]
        taken: Array = on_host(partial(np.take, indices=_places(self, shape, window, groups)))(dw)
        return taken

    @property
    def weight_shape(self) -> Shape:
        return *self.window.size, self.channels // self.groups, self.filters

    def _spread(self, w: Array, window: Window, groups: int) -> Array:
        places = _places(self, w.shape, window, groups)
        return on_host(partial(_scattered, places, self.weight_shape))(w)


@lru_cache(maxsize=256)
def _places(larger: Embedded, shape: Shape, window: Window, groups: int) -> Array:
    """Where each weight lies among those of the larger convolution."""
    y, x, channel, f = np.indices(shape, sparse=True)
    gap_y, gap_x = (own // theirs for own, theirs in zip(window.dilation, larger.window.dilation))
    first_channel = f // (shape[3] // groups) % (groups // larger.groups) * shape[2]
    index = np.broadcast_arrays(y * gap_y, x * gap_x, first_channel + channel, f)
    return np.ravel_multi_index(index, larger.weight_shape)


def _scattered(places: Array, shape: Shape, w: Array) -> Array:
    larger = buffers.empty(shape, w.dtype)
    larger.fill(0)
    larger.reshape(-1)[places] = w
    return larger


def _resized(x: Array, channels: int) -> Array:
    """With its last axis cut short, or filled up with zeros."""
    if x.shape[-1] == channels:
        return x
    rows = contiguous(x).reshape(1, -1, x.shape[-1], 1)
    return padded(rows, (0, 0), (0, channels - x.shape[-1])).reshape(*x.shape[:-1], channels)
