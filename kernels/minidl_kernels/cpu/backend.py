"""The CPU back end: which kernel runs for which call."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels import buffers, threads
from minidl_kernels.cpu import updates
from minidl_kernels.cpu.elementwise import (
    fused_loop,
    layer_norm,
    layout,
    pooling,
    reductions,
    resampling,
    softmax,
)
from minidl_kernels.cpu.elementwise.dropout import dropout
from minidl_kernels.cpu.elementwise.fused_loop import MIN_ELEMENTS
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.graph import CpuGraph, constant, on_host, prepared, recorded
from minidl_kernels.cpu.jit import target
from minidl_kernels.cpu.products import (
    cost_model,
    dense,
    depthwise,
    implicit_im2col,
    sparse_backward,
)
from minidl_kernels.cpu.products.epilogue import epilogue_for
from minidl_kernels.graph import recorder, recorders
from minidl_kernels.interface import (
    QUIET,
    Array,
    ConvBlock,
    Formula,
    Shape,
    Update,
)
from minidl_kernels.reference import ReferenceBackend
from minidl_kernels.window import Window

# Work that is small or rare stays in NumPy. It has to be declared, so that a graph can repeat it.
NUMPY = ReferenceBackend()
_numpy_map, _numpy_map_all = on_host(NUMPY.map), on_host(NUMPY.map_all)
_numpy_sum, _numpy_max = on_host(NUMPY.sum), on_host(NUMPY.max)
_numpy_concatenate, _numpy_map_and_sum = on_host(NUMPY.concatenate), on_host(NUMPY.map_and_sum)
_numpy_softmax, _numpy_extremes = on_host(NUMPY.softmax), on_host(NUMPY.extremes)

MIN_SCORES = 768  # for softmax, which takes NumPy several passes, a kernel pays sooner


class Im2colBackend(ReferenceBackend):
    """Numba kernels, one op at a time, with every convolution an implicit im2col."""

    resample = staticmethod(resampling.resample)
    layer_norm_grads = staticmethod(layer_norm.backward)
    layer_norm = staticmethod(layer_norm.forward)
    dropout = staticmethod(dropout)
    im2col = staticmethod(on_host(NUMPY.im2col))
    col2im = staticmethod(on_host(NUMPY.col2im))

    def describe(self) -> dict[str, str]:
        return {
            "numba": numba.__version__,
            "vectors": f"{target.NAME}, {8 * target.VECTOR_BYTES} bits",
            "threads": str(threads.count()),
        }

    def compute(self, function: Callable[..., Any], *arrays: Any) -> Any:
        return on_host(function)(*arrays)

    def full(self, shape: Shape, value: float, dtype: DTypeLike) -> Array:
        _fill(out := buffers.empty(shape, dtype), value)
        return out

    def upload(self, values: Array, dtype: DTypeLike) -> Array:
        if not (recorders and (graph := recorder())):
            return super().upload(values, dtype)
        if graph.region_of(values):
            self.overwrite(out := buffers.empty(values.shape, dtype), values)
            return out
        with graph.paused():
            out = super().upload(values, dtype)
        return constant(out)

    overwrite = staticmethod(recorded(NUMPY.overwrite))
    reshape = staticmethod(recorded(NUMPY.reshape))

    def download(self, array: Array) -> Array:
        if recorders and (graph := recorder()) and not graph.is_constant(array):
            graph.problem = graph.problem or "it reads a tensor's values"
        return array

    def index(self, x: Array, index: tuple[Any, ...]) -> Array:
        return on_host(partial(NUMPY.index, index=index))(x)

    def index_grad(self, grad: Array, x_shape: Shape, index: tuple[Any, ...]) -> Array:
        return on_host(partial(NUMPY.index_grad, x_shape=x_shape, index=index))(grad)

    def cut(self, x: Array, axis: int, start: int, stop: int) -> Array:
        view = super().cut(x, axis, start, stop)
        if (
            view.flags.c_contiguous
            or view.size < MIN_ELEMENTS
            or not x.flags.c_contiguous
            or x.dtype.kind != "f"
        ):
            return view
        return layout.cut(x, axis, start, view.shape)

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        if (
            sum(part.size for part in parts) < MIN_ELEMENTS
            or axis == 0
            or parts[0].dtype.kind != "f"
        ):
            return _numpy_concatenate(parts, axis)
        return layout.concatenate(parts, axis)

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        for x in operands:
            if type(x) is not float and x.size >= MIN_ELEMENTS:  # type: ignore[union-attr]
                loop, unbroadcast = fused_loop.loop_for(formula, operands, 1)
                return loop(unbroadcast)[0] if loop else _numpy_map(formula, *operands)
        if recorders:
            return _numpy_map(formula, *operands)
        return np.asarray(QUIET.copy().run(formula, *operands))  # two calls fewer, for tiny arrays

    def map_all(
        self, formula: Formula, *operands: Array | float, into: Sequence[Array] = ()
    ) -> Sequence[Array]:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, None, least=1)
        if loop and loop.num_outputs:
            return loop(unbroadcast, into) if into else _prepared_loop(loop, unbroadcast)
        results = _numpy_map_all(formula, *operands)
        for array, result in zip(into, results):
            self.overwrite(array, result)
        return into or results

    def map_and_sum(self, formula: Formula, outputs: int, *operands: Array | float) -> list[Array]:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, outputs)
        if loop is None:
            return _numpy_map_and_sum(formula, outputs, *operands)
        return loop(unbroadcast)

    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        return self.map_and_sum(formula, 0, *operands)

    def bias_grad(self, grad: Array) -> Array:
        if grad.size < MIN_ELEMENTS:
            return _numpy_sum(grad, tuple(range(grad.ndim - 1))).reshape(-1)
        return super().bias_grad(grad)

    def image_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, 0, per_image=True)
        if loop is None:
            return on_host(NUMPY.image_sums)(formula, *operands)
        return [sums.reshape(loop.shape[0], 1, -1) for sums in loop(unbroadcast)]

    def sum(self, x: Array, axes: Shape) -> Array:
        if x.size < MIN_ELEMENTS or x.dtype.kind != "f":
            return _numpy_sum(x, axes)
        x, shape = contiguous(x), tuple([1 if i in axes else n for i, n in enumerate(x.shape)])
        if max(axes, default=-1) < len(axes):
            return self.bias_grad(x.reshape(-1, math.prod(shape))).reshape(shape)
        if min(axes) == x.ndim - len(axes):
            return reductions.reduce_rows(x, shape, is_max=False)
        if max(axes) - min(axes) == len(axes) - 1:
            stacked = x.reshape(math.prod(shape[: min(axes)]), -1, math.prod(shape[max(axes) :]))
            return self.image_sums(lambda x: [x], stacked)[0].reshape(shape)
        return _numpy_sum(x, axes)

    def max(self, x: Array, axes: Shape) -> Array:
        if x.size < MIN_ELEMENTS or x.ndim < 2 or axes != (x.ndim - 1,):
            return _numpy_max(x, axes)
        return reductions.reduce_rows(x, (*x.shape[:-1], 1), is_max=True)

    def softmax(self, x: Array, axis: int, log: bool = False) -> Array:
        if x.size < MIN_SCORES:
            return _numpy_softmax(x, axis, log)
        return softmax.forward(x, axis, log)

    def softmax_grad(self, grad: Array, y: Array, axis: int, log: bool = False) -> Array:
        if y.size < MIN_SCORES:
            return super().softmax_grad(grad, y, axis, log)
        return softmax.backward(grad, y, axis, log)

    def extremes(self, x: Array) -> Array:
        is_large = x.size >= 64 * MIN_ELEMENTS and x.dtype.kind == "f"
        return _numpy_extremes(reductions.extremes_of_parts(x) if is_large else x)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """In one pass. Shifting by a sample's mean avoids cancellation in E[x^2] - E[x]^2."""
        rows = contiguous(x).reshape(-1, x.shape[-1])
        shift = _mean_row(rows[:: len(rows) // 31 + 1])
        sums = self.channel_sums(_deviations, rows, shift)
        mean, variance = self.map_all(_moments, shift, *sums, float(len(rows)))
        return mean, variance

    def update(
        self,
        rule: Formula,
        weight: Array,
        grad: Array,
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        self.update_all(rule, [Update(weight, grad, state)], constant(np.array([settings], float)))

    def update_all(self, rule: Formula, changes: Sequence[Update], settings: Array) -> None:
        updates.update_all(rule, changes, settings)

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        return dense.matmul(a, b, _contiguous_or_none(bias))

    def algorithm(self, direction: cost_model.Pass, *problem: Any) -> Any:
        """The module that does this pass of a convolution."""
        return depthwise if depthwise.supports(*problem) else implicit_im2col

    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return self.conv_block(x, w, bias, ConvBlock(window, groups, None, None))[0]

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        window, groups, activation, pool = block
        if not x.size:
            return NUMPY.conv_block(x, w, bias, block)
        algorithm = self.algorithm("forward", x.shape, w.shape[3], window, groups, x.dtype)
        fused_pool = pool if pool and algorithm.can_fuse_pool(window, pool) else None
        relu = fused_pool is pool and activation is not None and activation.name == "relu"
        bias = _contiguous_or_none(bias)
        if activation and not relu and not pool:
            return self.conv_then_map(x, w, bias, window, groups, activation.forward), None
        y, winners = algorithm.conv_block(x, w, bias, window, groups, relu, fused_pool)
        if pool and not fused_pool:
            y, winners = self.max_pool(y, pool)
        return self.map(activation.forward, y) if activation and not relu else y, winners

    def conv2d_input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array:
        if not grad.size:
            return self.empty(x_shape, grad.dtype)
        algorithm = self.algorithm("input_grad", x_shape, w.shape[3], window, groups, w.dtype)
        return algorithm.input_grad(grad, w, x_shape, window, groups)  # type: ignore[no-any-return]

    def conv2d_weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array:
        if not grad.size:
            return super().conv2d_weight_grad(grad, x, window, groups)
        algorithm = self.algorithm("weight_grad", x.shape, grad.shape[3], window, groups, x.dtype)
        return algorithm.weight_grad(grad, x, window, groups)  # type: ignore[no-any-return]

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        if window.taps > 1 << 24:  # the kernel numbers taps in float32
            return on_host(NUMPY.max_pool)(x, window)
        return pooling.forward(x, window, is_max=True)

    def max_pool_grad(self, grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
        if window.taps > 1 << 24:
            return on_host(NUMPY.max_pool_grad)(grad, winners, x_shape, window)
        return pooling.backward(grad, winners, x_shape, window)

    def avg_pool(self, x: Array, window: Window) -> Array:
        return pooling.forward(x, window, is_max=False)[0]

    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array:
        return pooling.backward(grad, None, x_shape, window)


class CpuBackend(Im2colBackend):
    """Adds Winograd and fusion."""

    fuses = captures = True

    def graph(self) -> CpuGraph:
        return CpuGraph()

    def algorithm(self, direction: cost_model.Pass, *problem: Any) -> Any:
        return cost_model.choose_algorithm(direction, *problem)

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
        window, _, activation, pool = block
        problem = x.shape, w.shape[3], block, x.dtype, needs[0], threads.count()
        if winners is None or not (
            pool and needs[1] and x.size and cost_model.prefers_sparse_backward(*problem)
        ):
            return super().conv_block_grads(grad, y, winners, x, w, block, needs)
        relu_out = y if activation and activation.name == "relu" else None
        if activation and relu_out is None:
            grad = self.map(activation.backward, grad, y)
        return sparse_backward.backward(grad, relu_out, winners, x, w, window, pool, needs[0])

    def conv_then_map(
        self, x: Array, w: Array, bias: Array | None, window: Window, groups: int, *call: Any
    ) -> Array:
        formula, *operands = call
        shape = window.output_shape(x.shape, w.shape[3])
        if math.prod(shape) < MIN_ELEMENTS // 4:  # not worth compiling for
            return super().conv_then_map(x, w, bias, window, groups, *call)
        algorithm = self.algorithm("forward", x.shape, w.shape[3], window, groups, x.dtype)
        epilogue = epilogue_for(formula, operands, shape, x.dtype)
        if not epilogue or getattr(algorithm, "crops", False):
            return super().conv_then_map(x, w, bias, window, groups, *call)
        arguments = x, w, _contiguous_or_none(bias), window, groups, False, None, epilogue
        return algorithm.conv_block(*arguments)[0]  # type: ignore[no-any-return]


def _contiguous_or_none(bias: Array | None) -> Array | None:
    return None if bias is None else contiguous(bias)


def _deviations(x: Any, centre: Any) -> Any:
    return x - centre, (x - centre) * (x - centre)


def _moments(shift: Any, total: Any, squares: Any, count: Any) -> Any:
    error = total / count
    return shift + error, np.maximum(squares / count - error * error, 0)


@on_host
def _mean_row(rows: Array) -> Array:
    return np.add.reduce(rows) / len(rows)  # type: ignore[no-any-return]


_fill = recorded(np.ndarray.fill)
_prepared_loop = prepared(fused_loop.FusedLoop.__call__)
