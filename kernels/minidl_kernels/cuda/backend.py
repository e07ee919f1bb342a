"""The kernel interface on an NVIDIA GPU. Every method but `download` returns without waiting."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels import noise
from minidl_kernels.cuda import convolution, elementwise, indexing, pooling
from minidl_kernels.cuda.launch import Gpu, Kernel
from minidl_kernels.cuda.pooling import IDENTITY
from minidl_kernels.cuda.uploads import Uploader
from minidl_kernels.interface import Activation, Array, Backend, ConvBlock, Formula, Shape, flushing
from minidl_kernels.window import Window

DROPOUT, LOG_SOFTMAX = Kernel("dropout", "dropout"), Kernel("softmax", "log_softmax")


def uses_tf32() -> bool:
    """Whether cuBLAS may round a product's factors to 10 bits. This is CuPy's own switch."""
    return int(os.environ.get("CUPY_TF32", 0)) > 0


class CudaBackend(Backend):
    device = "cuda"
    fuses = True

    def __init__(self, cupy: Any) -> None:
        self.xp, self.gpu = cupy, Gpu(cupy)
        self.uploader = Uploader(self.gpu)

    def describe(self) -> dict[str, str]:
        cuda = self.xp.cuda
        card = cuda.runtime.getDeviceProperties(cuda.runtime.getDevice())
        return {
            "gpu": f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB",
            "cupy": self.xp.__version__,
            "gpu products": "TF32" if uses_tf32() else "float32",
        }

    def seconds(self, work: Callable[[], object]) -> float:
        cuda = self.xp.cuda
        start, end = cuda.Event(), cuda.Event()
        cuda.runtime.deviceSynchronize()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1000

    # Memory

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        if math.prod(shape) >= 2**59:  # CuPy's count of bytes would wrap round, and look small
            raise MemoryError(f"an array of shape {shape} does not fit in any memory")
        return self.gpu.empty(shape, dtype)

    def upload(self, values: Array, dtype: DTypeLike) -> Array:
        if isinstance(values, self.xp.ndarray):
            return self.gpu.copy(values, dtype)
        return self.uploader.upload(values, dtype)

    def download(self, array: Array) -> Array:
        return self.xp.asnumpy(array)  # type: ignore[no-any-return]

    def pick(self, x: Array, index: tuple[Any, ...]) -> Array:
        return indexing.pick(self.gpu, x, index)

    def pick_grad(self, grad: Array, x_shape: Shape, index: tuple[Any, ...]) -> Array:
        dx = self.full(x_shape, 0, grad.dtype)
        indexing.add_picked(self.gpu, dx, index, grad)
        return dx

    # Elementwise arithmetic and sums. What cannot be traced runs as CuPy's own kernels.

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        if not elementwise.compiles(formula, operands):
            return super().map(formula, *operands)
        return elementwise.apply(self.gpu, formula, operands)

    def sum(self, x: Array, axes: Shape) -> Array:
        return super().sum(x, axes) if axes else x

    def max(self, x: Array, axes: Shape) -> Array:
        return super().max(x, axes) if axes else x

    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        if not elementwise.compiles(formula, operands):
            return super().channel_sums(formula, *operands)
        return elementwise.channel_sums(self.gpu, formula, operands)

    def log_softmax(self, x: Array) -> Array:
        y = self.empty(x.shape, x.dtype)
        self.gpu.launch(LOG_SOFTMAX, x.dtype, math.prod(x.shape[:-1]), y, x, x.shape[-1])
        return y

    def update(
        self,
        rule: Formula,
        weight: Array,
        grad: Array,
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        tiny = float(np.finfo(weight.dtype).tiny)
        operands: list[Array | float] = [weight, grad, *state, *settings, tiny]
        if elementwise.compiles(flushing(rule), operands):
            elementwise.apply(self.gpu, flushing(rule), operands, [weight, *state])
        else:
            super().update(rule, weight, grad, state, settings)

    def dropout(self, x: Array, rate: float, key: int) -> Array:
        y, draw = self.empty(x.shape, x.dtype), (np.uint64(key), np.uint64(noise.threshold(rate)))
        self.gpu.launch(DROPOUT, x.dtype, x.size, y, x, 1 / (1 - rate), *draw)
        return y

    # Products

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        if max(*a.shape, *b.shape) >= 2**31:
            raise ValueError(f"matrices of shapes {a.shape} and {b.shape} are too long for cuBLAS")
        y = self.empty((a.shape[0], b.shape[1]), a.dtype)
        self.xp.dot(a, b, out=y)
        return self._finish(y, bias, IDENTITY)

    def im2col(self, x: Array, window: Window) -> Array:
        columns = convolution.im2col(self.gpu, x, window, 1, convolution.whole(x.shape, window))
        return columns.reshape(columns.shape[1:])

    def col2im(self, columns: Array, x_shape: Shape, window: Window) -> Array:
        x = self.empty(x_shape, columns.dtype)
        convolution.col2im(self.gpu, x, columns, window, 1, convolution.whole(x_shape, window))
        return x

    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return self._finish(convolution.forward(self.gpu, x, w, window, groups), bias, IDENTITY)

    def conv2d_input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array:
        return convolution.input_grad(self.gpu, grad, w, x_shape, window, groups)

    def conv2d_weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array:
        return convolution.weight_grad(self.gpu, grad, x, window, groups)

    def _finish(self, y: Array, bias: Array | None, activation: Activation) -> Array:
        """Add the bias to a new product and activate it, in place."""
        if bias is not None:
            return elementwise.apply(self.gpu, _after_bias(activation.forward), [y, bias], [y])
        if activation is not IDENTITY:
            return elementwise.apply(self.gpu, activation.forward, [y], [y])
        return y

    # Pooling

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        return pooling.max_pool(self.gpu, x, None, window, IDENTITY)

    def max_pool_grad(self, grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
        grad = self.gpu.contiguous(grad)  # it also stands in for the output, which is not read
        return pooling.max_pool_grad(self.gpu, grad, grad, winners, x_shape, window, IDENTITY)

    def avg_pool(self, x: Array, window: Window) -> Array:
        return pooling.avg_pool(self.gpu, x, window)

    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array:
        return pooling.avg_pool_grad(self.gpu, grad, x_shape, window)

    # Fused kernels

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        y = convolution.forward(self.gpu, x, w, block.window, block.groups)
        if block.pool:
            return pooling.max_pool(self.gpu, y, bias, block.pool, block.activation or IDENTITY)
        return self._finish(y, bias, block.activation or IDENTITY), None

    def conv_block_grads(
        self,
        grad: Array,
        y: Array,
        winners: Array | None,
        x: Array,
        w: Array,
        block: ConvBlock,
        needs: Sequence[bool],
    ) -> Sequence[Array | None]:
        window, groups, activation, pool = block
        if activation is None or pool is None or winners is None:
            return super().conv_block_grads(grad, y, winners, x, w, block, needs)
        bias_grad = self.channel_sums(activation.backward, grad, y)[0] if needs[2] else None
        shape = window.output_shape(x.shape, w.shape[3])
        grad = pooling.max_pool_grad(self.gpu, grad, y, winners, shape, pool, activation)
        plain, others = ConvBlock(window, groups, None, None), (*needs[:2], False)
        return *super().conv_block_grads(grad, y, None, x, w, plain, others)[:2], bias_grad


@cache
def _after_bias(formula: Formula) -> Formula:
    return lambda x, bias: formula(x + bias)
