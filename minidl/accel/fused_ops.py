"""The ops that do the work of several, in fewer passes over memory."""

import math
from collections.abc import Sequence
from typing import Any

import minidl_kernels as kernels
from minidl.accel.expressions import Expression
from minidl.core.graph import Gradients, Op
from minidl.core.reductions import Reduction
from minidl.ops.activations import Activate
from minidl.ops.batch_norm import BatchNorm, input_grad
from minidl.ops.convolution import Conv2d
from minidl_kernels import Array, Shape


class ConvBlock(Op):
    """Convolution, activation and max-pool at once: the large map between them never exists."""

    def __init__(self, conv: Conv2d, activation: Activate | None = None, pool: Op | None = None):
        formulas, pool_window = None, pool.window if pool else None
        if activation:
            pair = activation.activation
            formulas = kernels.Activation(activation.name, pair.forward, pair.backward)
        self.block = kernels.ConvBlock(conv.window, conv.groups, formulas, pool_window)

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        self.y, self.winners = self.backend.conv_block(x, w, bias, self.block)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        saved = self.y, self.winners, self.x, self.w
        return self.backend.conv_block_grads(grad, *saved, self.block, self.needs_grad)


class Elementwise(Op):
    """An expression in one pass, and all its gradients in another."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def forward(self, *leaves: Any) -> Array:
        self.leaves = leaves
        return self.backend.map(self.expression.forward, *leaves)

    def backward(self, grad: Array) -> Gradients:
        results, grads = self.expression.results, [grad]
        rows = rows_among(self.leaves, grad.shape) if grad.flags.c_contiguous else None
        if rows and (summed := tuple([i for i in rows if results[i] is not None])):
            return self.summing_backward(grad, summed)
        if any(results):
            grads += self.backend.map_all(self.expression.backward, grad, *self.leaves)
        return [None if n is None else grads[n] for n in results]

    def summing_backward(self, grad: Array, summed: tuple[int, ...]) -> Gradients:
        """The gradient of a row that was broadcast is summed in the same pass, and never stored."""
        formula, stored = self.expression.backward_and_sums(summed)
        values = self.backend.map_and_sum(formula, len(stored), grad, *self.leaves)
        by_number: dict[int | None, Array] = {0: grad, **dict(zip(stored, values))}
        grads = [*map(by_number.get, self.expression.results)]
        for i, total in zip(summed, values[len(stored) :]):
            grads[i] = total.reshape(self.leaves[i].shape)
        return grads


def rows_among(leaves: Sequence[Any], shape: Shape) -> list[int] | None:
    """Which are one row of this shape. None unless each of the others is a number or fills it."""
    rows = []
    for i, x in enumerate(leaves):
        if type(x) is not float and x.shape != shape:
            if x.shape[-1:] != shape[-1:] or math.prod(x.shape) != shape[-1]:
                return None
            rows.append(i)
    return rows


class ElementwiseThenSum(Elementwise):
    """A sum or a mean over at least the leading axes, whose terms are never stored."""

    def __init__(self, expression: Expression, reduction: Reduction) -> None:
        self.expression, self.reduction = expression, reduction

    def forward(self, *leaves: Any) -> Array:
        self.leaves, leading = leaves, len(self.reduction.x_shape) - 1
        (sums,) = self.backend.channel_sums(self.expression.as_term, *leaves)
        return self.reduction.forward(sums.reshape(*[1] * leading, -1))

    def backward(self, grad: Array) -> Gradients:
        spread: Any = self.reduction.backward(grad)
        return super().backward(spread[0])


class ConvThenElementwise(Op):
    """The expression is the convolution's epilogue. It has no gradient."""

    def __init__(self, conv: Conv2d, expression: Expression) -> None:
        self.conv, self.formula = (conv.window, conv.groups), expression.forward

    def forward(self, x: Array, w: Array, bias: Array | None, *leaves: Any) -> Array:
        return self.backend.conv_then_map(x, w, bias, *self.conv, self.formula, *leaves)


class BatchNormThenElementwise(BatchNorm):
    """The expression, such as a residual sum and an activation, joins the same passes."""

    def __init__(self, norm: BatchNorm, expression: Expression) -> None:
        super().__init__(norm.mean, norm.variance, norm.eps, norm.reads_along or ())
        self.results, self.formulas = expression.results, expression.after_batch_norm

    def forward(self, x: Array, weight: Array, bias: Array, *leaves: Any) -> Array:
        self.operands, self.leaves = (x, *self.coefficients(weight), bias), leaves
        return self.backend.map(self.formulas[0], *self.operands, *leaves)

    def backward(self, grad: Array) -> Gradients:
        (own, *others), operands = self.results, (grad, *self.operands, *self.leaves)
        stored = max(filter(None, self.results)) if any(others) else 0
        grads = [grad, *self.backend.map_and_sum(self.formulas[1], stored, *operands)]
        if (own or 0) <= stored:  # the gradient of its own output is at hand
            own_grads = self.gradients(grads[-2:], input_grad, grads[own or 0], *self.operands)
        else:
            own_grads = self.gradients(grads[-2:], self.formulas[2], *operands)
        return *own_grads, *[None if n is None else grads[n] for n in others]
