"""The kernel interface on an NVIDIA GPU. Every method but `download` returns without waiting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels import noise
from minidl_kernels.cuda.elementwise import fused_loop, indexing, pooling, reductions, updates
from minidl_kernels.cuda.elementwise.rows import over_rows
from minidl_kernels.cuda.products import convolution, gemm
from minidl_kernels.cuda.runtime import graphs
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, pack_width
from minidl_kernels.cuda.runtime.uploads import Uploader
from minidl_kernels.graph import Graph
from minidl_kernels.interface import (
    IDENTITY,
    Array,
    Backend,
    ConvBlock,
    Formula,
    Shape,
    Update,
)
from minidl_kernels.sparse import SparseMatrix
from minidl_kernels.tracing import is_elementwise
from minidl_kernels.window import Window

DROPOUT = Kernel("dropout", "dropout")


class CudaBackend(Backend):
    device = "cuda"
    fuses = captures = True

    def __init__(self, cupy: Any) -> None:
        self.xp, self.gpu = cupy, Gpu(cupy)
        self.uploader = Uploader(self.gpu)

    def describe(self) -> dict[str, str]:
        properties = self.gpu.properties
        return {
            "gpu": f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB",
            "cupy": self.xp.__version__,
            "gpu products": "TF32" if self.gpu.tf32 else "float32",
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

    def graph(self) -> Graph:
        return graphs.CudaGraph(self.xp.cuda, self.free_bytes())

    # Memory

    def free_bytes(self) -> int:
        idle = self.xp.get_default_memory_pool().free_bytes()
        return int(self.xp.cuda.runtime.memGetInfo()[0] + idle)

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        if math.prod(shape) >= 2**59:  # CuPy's count of bytes would wrap round, and look small
            raise MemoryError(f"an array of shape {shape} does not fit in any memory")
        return self.gpu.empty(shape, dtype)

    def upload(self, values: Array, dtype: DTypeLike) -> Array:
        if isinstance(values, self.xp.ndarray):
            return self.gpu.copy(values, dtype)
        if graph := graphs.thread.graph:  # a constant of the graph
            with graph.paused():
                graph.keep_alive.append(array := self.uploader.upload(values, dtype))
            return array
        return self.uploader.upload(values, dtype)

    def overwrite(self, array: Array, values: Array) -> None:
        if isinstance(values, self.xp.ndarray):
            array[...] = values
        else:
            self.uploader.overwrite(array, values)

    def download(self, array: Array) -> Array:
        if graphs.thread.graph:
            raise RuntimeError("it reads a value from the GPU, which has not computed it yet")
        return self.xp.asnumpy(array)  # type: ignore[no-any-return]

    def index(self, x: Array, index: tuple[Any, ...]) -> Array:
        return indexing.pick(self.gpu, self.upload, x, index)

    def index_grad(self, grad: Array, x_shape: Shape, index: tuple[Any, ...]) -> Array:
        dx = self.full(x_shape, 0, grad.dtype)
        indexing.scatter_add(self.gpu, self.upload, dx, index, grad)
        return dx

    # Elementwise arithmetic and sums. What cannot be traced runs as CuPy's own kernels.

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        if plan := fused_loop.plan(formula, operands):
            return fused_loop.apply(self.gpu, plan, operands)[0]
        return super().map(formula, *operands)

    def map_all(
        self, formula: Formula, *operands: Array | float, into: Sequence[Array] = ()
    ) -> Sequence[Array]:
        if plan := fused_loop.plan(formula, operands):
            return fused_loop.apply(self.gpu, plan, operands, into)
        return super().map_all(formula, *operands, into=into)

    def sum(self, x: Array, axes: Shape) -> Array:
        if not axes:
            return x
        if x.dtype.kind != "f" or not x.size or set(axes) != set(range(len(axes))):
            return super().sum(x, axes)
        shape = (1,) * len(axes) + x.shape[len(axes) :]
        return self.bias_grad(x.reshape(-1, math.prod(shape))).reshape(shape)

    def max(self, x: Array, axes: Shape) -> Array:
        return super().max(x, axes) if axes else x

    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        if plan := fused_loop.plan(formula, operands, summed=True):
            return reductions.channel_sums(self.gpu, plan, operands)
        return super().channel_sums(formula, *operands)

    def moments(self, x: Array) -> tuple[Array, Array]:
        return reductions.moments(self.gpu, x)

    def softmax(self, x: Array, axis: int, log: bool = False) -> Array:
        if log and axis == x.ndim - 1:
            return over_rows(self.gpu, "log_softmax", x)
        return super().softmax(x, axis, log)

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Array]:
        statistics = self.empty((2, len(x), 1), x.dtype)
        return over_rows(self.gpu, "layer_norm", x, statistics, weight, bias, eps), statistics

    def layer_norm_grads(
        self, grad: Array, x: Array, statistics: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        dx = over_rows(self.gpu, "layer_norm_grad", x, statistics, weight, grad)
        weight_grad, bias_grad = self.channel_sums(
            lambda grad, x, mean, scale: (grad * (x - mean) * scale, grad), grad, x, *statistics
        )
        return dx, weight_grad, bias_grad

    def update_all(self, rule: Formula, changes: Sequence[Update], settings: Array) -> None:
        first = changes[0]
        if is_elementwise(rule, first.state, settings.shape[1]):
            updates.update(self.gpu, rule, changes, settings)
            return
        for (weight, grad, state), row in zip(changes, settings.astype(first.weight.dtype)):
            self.update(rule, weight, updates.materialized(self.gpu, grad), state, list(row))

    def dropout(self, x: Array, rate: float, key: Array) -> Array:
        y, threshold = self.empty(x.shape, x.dtype), np.uint64(noise.threshold(rate))
        self.gpu.launch_elementwise(DROPOUT, x.dtype, x.size, y, x, 1 / (1 - rate), key, threshold)
        return y

    # Products

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        return gemm.matmul(self.gpu, a, b, bias)

    def im2col(self, x: Array, window: Window) -> Array:
        return convolution.im2col(self.gpu, x, window)

    def col2im(self, columns: Array, x_shape: Shape, window: Window) -> Array:
        x = self.empty(x_shape, columns.dtype)
        convolution.col2im(
            self.gpu, x, columns, window, 1, convolution.single_chunk(x_shape, window)
        )
        return x

    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return convolution.forward(self.gpu, x, w, bias, window, groups, IDENTITY)

    def conv2d_input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array:
        return convolution.input_grad(self.gpu, grad, w, x_shape, window, groups)

    def conv2d_weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array:
        return convolution.weight_grad(self.gpu, grad, x, window, groups)

    # Pooling and resampling

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        return pooling.max_pool(self.gpu, x, window, IDENTITY)

    def max_pool_grad(self, grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
        grad = self.gpu.contiguous(grad)  # it also stands in for the output, which is not read
        return pooling.max_pool_grad(self.gpu, grad, grad, winners, x_shape, window, IDENTITY)

    def avg_pool(self, x: Array, window: Window) -> Array:
        return pooling.avg_pool(self.gpu, x, window)

    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array:
        return pooling.avg_pool_grad(self.gpu, grad, x_shape, window)

    def resample(self, x: Array, rows: SparseMatrix, columns: SparseMatrix) -> Array:
        size = rows.shape[0], columns.shape[0]
        y = self.empty((len(x), *size, x.shape[3]), x.dtype)
        tables = [
            self.upload(table, dtype)
            for m in (rows, columns)
            for table, dtype in ((m.starts, "q"), (m.columns, "q"), (m.values, x.dtype))
        ]
        kernel = Kernel("resample", "resample", pack_width(x.shape[3]))
        self.gpu.launch_elementwise(kernel, x.dtype, y.size, y, x, *x.shape[1:], *size, *tables)
        return y

    # Fused kernels

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        window, groups, activation, pool = block
        activation = activation or IDENTITY
        if pool:
            y = self.conv2d(x, w, bias, window, groups)
            return pooling.max_pool(self.gpu, y, pool, activation)
        return convolution.forward(self.gpu, x, w, bias, window, groups, activation), None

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
