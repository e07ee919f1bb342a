"""The CPU back end: which kernel runs for which call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np

from minidl_kernels import threads
from minidl_kernels.cpu import choice, dense, direct, elementwise, pooling, sparse, target
from minidl_kernels.cpu.dropout import dropout
from minidl_kernels.cpu.layout import contiguous
from minidl_kernels.interface import Array, ConvBlock, Formula, Shape, flushing
from minidl_kernels.reference import ReferenceBackend
from minidl_kernels.tracing import is_traceable
from minidl_kernels.window import Window

SMALL = 8192  # elements that NumPy handles before a kernel has started
CHUNK = 1 << 20  # elements of a gradient that stay in the cache until the update reads them


class Im2colBackend(ReferenceBackend):
    """Numba kernels, one op at a time, with every convolution an implicit im2col."""

    def describe(self) -> dict[str, str]:
        return {
            "numba": numba.__version__,
            "vectors": f"{target.NAME}, {8 * target.VECTOR_BYTES} bits",
            "threads": str(threads.count()),
        }

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        plan = _compilable(formula, operands)
        if plan is None:
            return super().map(formula, *operands)
        out = self.empty(plan[0].shape, plan[1])
        elementwise.run(formula, operands, *plan, [out])
        return out

    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        plan = _compilable(formula, operands)
        if plan is None or plan[0].width != plan[0].shape[-1]:
            return super().channel_sums(formula, *operands)
        return elementwise.run(formula, operands, *plan, [])

    def moments(self, x: Array) -> tuple[Array, Array]:
        """In one pass. Measuring from a rough mean keeps the variance from cancelling."""
        rows = x.reshape(-1, x.shape[-1])
        sample = rows[:: len(rows) // 31 + 1]
        rough = sample.sum(0) / len(sample)
        error, square = (total / len(rows) for total in self.channel_sums(_deviations, rows, rough))
        return rough + error, np.maximum(square - error * error, 0)

    def update(
        self,
        rule: Formula,
        weight: Array,
        grad: Array,
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        _update(flushing(rule), weight, [grad], state, settings)

    def dropout(self, x: Array, rate: float, key: int) -> Array:
        return dropout(x, rate, key)

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        return dense.matmul(a, b, _plain(bias))

    def algorithm(
        self, x_shape: Shape, filters: int, window: Window, groups: int, dtype: Any
    ) -> Any:
        return direct

    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        return self.conv_block(x, w, bias, ConvBlock(window, groups, None, None))[0]

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        window, groups, activation, pool = block
        if not x.size:
            return ReferenceBackend().conv_block(x, w, bias, block)
        algorithm = self.algorithm(x.shape, w.shape[3], window, groups, x.dtype)
        relu, inside = (
            bool(activation and activation.name == "relu"),
            pool and algorithm.can_pool(pool),
        )
        relu &= bool(inside or not pool)  # before a separate pool, it would change the winners
        y, winners = algorithm.block(
            x, w, _plain(bias), window, groups, relu, pool if inside else None
        )
        if pool and not inside:
            y, winners = self.max_pool(y, pool)
        return self.map(activation.forward, y) if activation and not relu else y, winners

    def conv2d_input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array:
        if not grad.size:
            return self.empty(x_shape, grad.dtype)
        algorithm = self.algorithm(x_shape, w.shape[3], window, groups, w.dtype)
        return algorithm.input_grad(grad, w, x_shape, window, groups)  # type: ignore[no-any-return]

    def conv2d_weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array:
        if not grad.size:
            return super().conv2d_weight_grad(grad, x, window, groups)
        algorithm = self.algorithm(x.shape, grad.shape[3], window, groups, x.dtype)
        return algorithm.weight_grad(grad, x, window, groups)  # type: ignore[no-any-return]

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        if window.taps > 1 << 24:  # the kernel numbers taps in float32
            return super().max_pool(x, window)
        return pooling.forward(x, window, largest=True)

    def max_pool_grad(self, grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
        if window.taps > 1 << 24:
            return super().max_pool_grad(grad, winners, x_shape, window)
        return pooling.backward(grad, winners, x_shape, window)

    def avg_pool(self, x: Array, window: Window) -> Array:
        return pooling.forward(x, window, largest=False)[0]

    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array:
        return pooling.backward(grad, None, x_shape, window)


class CpuBackend(Im2colBackend):
    """Adds Winograd and fusion."""

    fuses = True

    def algorithm(
        self, x_shape: Shape, filters: int, window: Window, groups: int, dtype: Any
    ) -> Any:
        return choice.convolution(x_shape, filters, window, groups, dtype)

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
        if (
            winners is None
            or not pool
            or not needs[1]
            or not choice.skips_zeros(x, w, block, needs[0])
        ):
            return super().conv_block_grads(grad, y, winners, x, w, block, needs)
        gate = y if activation and activation.name == "relu" else None
        if activation and gate is None:
            grad = self.map(activation.backward, grad, y)
        return sparse.backward(grad, gate, winners, x, w, window, pool, needs[0])

    def update_from_factors(
        self,
        rule: Formula,
        weight: Array,
        factors: tuple[Array, Array],
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        x, grad = factors
        if 0 < len(x) <= dense.FEW and weight.shape[1] >= 64:
            terms = [*contiguous(x)[:, :, None], *contiguous(grad)]
            _update(_from_factors(flushing(rule), len(x)), weight, terms, state, settings)
            return
        step = max(CHUNK // weight.shape[1], 1)
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            part = self.matmul(contiguous(x[:, rows]).T, grad)
            self.update(rule, weight[rows], part, [slot[rows] for slot in state], settings)


def _plain(bias: Array | None) -> Array | None:
    return None if bias is None else contiguous(bias)


def _deviations(x: Any, centre: Any) -> Any:
    return x - centre, (x - centre) * (x - centre)


def _compilable(
    formula: Formula, operands: Sequence[Any]
) -> tuple[elementwise.Layout, np.dtype[Any]] | None:
    arrays = [x for x in operands if type(x) is not float]
    if max(x.size for x in arrays) < SMALL:
        return None
    dtype = arrays[0].dtype
    if dtype.kind != "f" or any(x.dtype != dtype for x in arrays):
        return None
    layout = elementwise.layout_of(tuple(() if type(x) is float else x.shape for x in operands))
    if layout is None or 0 in layout.shape or not is_traceable(formula, len(operands)):
        return None
    return layout, dtype


def _update(
    rule: Formula,
    weight: Array,
    grads: Sequence[Array],
    state: Sequence[Array],
    settings: Sequence[float],
) -> None:
    operands = [weight, *grads, *state, *settings, float(np.finfo(weight.dtype).tiny)]
    if len(grads) == 1:
        kinds = (elementwise.WHOLE,) * (2 + len(state)) + (elementwise.NUMBER,) * (
            len(settings) + 1
        )
        layout: Any = elementwise.Layout((weight.size,), kinds, 1)
    else:
        layout = elementwise.layout_of(tuple(np.shape(x) for x in operands))
    elementwise.run(rule, operands, layout, weight.dtype, [weight, *state])


@cache
def _from_factors(rule: Formula, rank: int) -> Formula:
    """The rule, with its gradient given as `rank` columns and as many rows."""

    def formula(weight: Any, *rest: Any) -> Any:
        first, *others = (column * row for column, row in zip(rest[:rank], rest[rank:]))
        return rule(weight, sum(others, first), *rest[2 * rank :])

    return formula
