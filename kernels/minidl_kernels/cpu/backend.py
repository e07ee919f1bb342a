"""The CPU back end: which kernel runs for which call."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise import (
    fused_loop,
    layer_norm,
    layout,
    pooling,
    reductions,
    resampling,
    short_rows,
    softmax,
)
from minidl_kernels.cpu.elementwise.dropout import dropout
from minidl_kernels.cpu.elementwise.fused_loop import MIN_ELEMENTS
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import target
from minidl_kernels.cpu.products import cost_model, dense, implicit_im2col, sparse_backward
from minidl_kernels.interface import (
    Array,
    ConvBlock,
    Formula,
    Shape,
    flush_subnormals,
    from_factors,
)
from minidl_kernels.reference import ReferenceBackend
from minidl_kernels.tracing import is_elementwise
from minidl_kernels.window import Window

SMALLEST_NORMAL = {4: float(np.finfo(np.float32).tiny), 8: float(np.finfo(np.float64).tiny)}
GRAD_CHUNK = 1 << 20  # elements of a gradient that stay in the cache until the update reads them


class Im2colBackend(ReferenceBackend):
    """Numba kernels, one op at a time, with every convolution an implicit im2col."""

    resample = staticmethod(resampling.resample)
    layer_norm_grads = staticmethod(layer_norm.backward)
    layer_norm = staticmethod(layer_norm.forward)

    def describe(self) -> dict[str, str]:
        return {
            "numba": numba.__version__,
            "vectors": f"{target.NAME}, {8 * target.VECTOR_BYTES} bits",
            "threads": str(threads.count()),
        }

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
            return super().concatenate(parts, axis)
        return layout.concatenate(parts, axis)

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, 1)
        if loop is None:
            return super().map(formula, *operands)
        out = buffers.empty(loop.shape, loop.dtype)
        loop(unbroadcast, [out])
        return out

    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, 0)
        return super().channel_sums(formula, *operands) if loop is None else loop(unbroadcast, [])

    def image_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        loop, unbroadcast = fused_loop.loop_for(formula, operands, 0, per_image=True)
        if loop is None:
            return super().image_sums(formula, *operands)
        return [sums.reshape(loop.shape[0], 1, -1) for sums in loop(unbroadcast, [])]

    def sum(self, x: Array, axes: Shape) -> Array:
        if x.size < MIN_ELEMENTS or x.dtype.kind != "f":
            return super().sum(x, axes)
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        if set(axes) == set(range(len(axes))):
            return self.bias_grad(x.reshape(-1, math.prod(shape))).reshape(shape)
        if set(axes) == set(range(x.ndim - len(axes), x.ndim)):
            return reductions.reduce_rows(x, shape, is_max=False)
        if max(axes) - min(axes) == len(axes) - 1:
            stacked = x.reshape(math.prod(shape[: min(axes)]), -1, math.prod(shape[max(axes) :]))
            return self.image_sums(lambda x: [x], stacked)[0].reshape(shape)
        return super().sum(x, axes)

    def max(self, x: Array, axes: Shape) -> Array:
        if x.size < MIN_ELEMENTS or x.ndim < 2 or axes != (x.ndim - 1,):
            return super().max(x, axes)
        return reductions.reduce_rows(x, (*x.shape[:-1], 1), is_max=True)

    def softmax(self, x: Array, axis: int, log: bool = False) -> Array:
        if log and axis == x.ndim - 1 and short_rows.suits(x):
            return short_rows.log_softmax(x)
        if x.size < MIN_ELEMENTS or axis == x.ndim - 1:
            return super().softmax(x, axis, log)
        return softmax.forward(x, axis, log)

    def softmax_grad(self, grad: Array, y: Array, axis: int) -> Array:
        if y.size < MIN_ELEMENTS or axis == y.ndim - 1:
            return super().softmax_grad(grad, y, axis)
        return softmax.backward(grad, y, axis)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """In one pass. Shifting by a sample's mean avoids cancellation in E[x^2] - E[x]^2."""
        rows = x.reshape(-1, x.shape[-1])
        sample = rows[:: len(rows) // 31 + 1]
        shift = sample.sum(0) / len(sample)
        error, square = (total / len(rows) for total in self.channel_sums(_deviations, rows, shift))
        return shift + error, np.maximum(square - error * error, 0)

    def update(
        self,
        rule: Formula,
        weight: Array,
        grad: Array,
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        if not is_elementwise(rule, state, len(settings)):
            return super().update(rule, weight, grad, state, settings)
        _update(flush_subnormals(rule), weight, [grad], state, settings)

    def dropout(self, x: Array, rate: float, key: Array) -> Array:
        return dropout(x, rate, key.item())

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        return dense.matmul(a, b, _contiguous_or_none(bias))

    def algorithm(self, direction: cost_model.Pass, *problem: Any) -> Any:
        """The module that does this pass of a convolution."""
        return implicit_im2col

    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return self.conv_block(x, w, bias, ConvBlock(window, groups, None, None))[0]

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        window, groups, activation, pool = block
        if not x.size:
            return ReferenceBackend().conv_block(x, w, bias, block)
        algorithm = self.algorithm("forward", x.shape, w.shape[3], window, groups, x.dtype)
        fused_pool = pool if pool and algorithm.can_fuse_pool(window, pool) else None
        relu = fused_pool is pool and activation is not None and activation.name == "relu"
        bias = _contiguous_or_none(bias)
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
            return super().max_pool(x, window)
        return pooling.forward(x, window, is_max=True)

    def max_pool_grad(self, grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
        if window.taps > 1 << 24:
            return super().max_pool_grad(grad, winners, x_shape, window)
        return pooling.backward(grad, winners, x_shape, window)

    def avg_pool(self, x: Array, window: Window) -> Array:
        return pooling.forward(x, window, is_max=False)[0]

    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array:
        return pooling.backward(grad, None, x_shape, window)


class CpuBackend(Im2colBackend):
    """Adds Winograd and fusion."""

    fuses = True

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

    def update_from_factors(
        self,
        rule: Formula,
        weight: Array,
        factors: tuple[Array, Array],
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        x, grad = factors
        if not is_elementwise(rule, state, len(settings)):  # it must see the whole gradient at once
            return super().update_from_factors(rule, weight, factors, state, settings)
        if 0 < len(x) <= dense.MAX_SKINNY_ROWS and weight.shape[1] >= 64:
            terms = [*contiguous(x)[:, :, None], *contiguous(grad)]
            _update(from_factors(flush_subnormals(rule), len(x)), weight, terms, state, settings)
            return
        step = max(GRAD_CHUNK // weight.shape[1], 1)
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            part = self.matmul(contiguous(x[:, rows]).T, grad)
            self.update(rule, weight[rows], part, [slot[rows] for slot in state], settings)


def _contiguous_or_none(bias: Array | None) -> Array | None:
    return None if bias is None else contiguous(bias)


def _deviations(x: Any, centre: Any) -> Any:
    return x - centre, (x - centre) * (x - centre)


def _update(
    rule: Formula,
    weight: Array,
    grads: Sequence[Array],
    state: Sequence[Array],
    settings: Sequence[float],
) -> None:
    if not weight.size:
        return
    shapes = weight.shape, *[x.shape for x in grads], *[weight.shape] * len(state)
    shapes = (*[shape or (1,) for shape in shapes], *[()] * (len(settings) + 1))
    loop = fused_loop.prepare(
        rule, shapes, shapes[0], weight.dtype, 1 + len(state), threads.count()
    )
    assert loop
    loop([weight, *grads, *state, *settings, SMALLEST_NORMAL[weight.itemsize]], [weight, *state])
