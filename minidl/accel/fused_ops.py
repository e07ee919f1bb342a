"""The ops that do the work of several, in fewer passes over memory."""

from typing import Any

import minidl_kernels as kernels
from minidl.accel.expressions import Expression
from minidl.core.graph import Gradients, Op
from minidl.ops.activations import Activate
from minidl.ops.batch_norm import BatchNorm, input_grad
from minidl.ops.convolution import Conv2d
from minidl_kernels import Array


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
        if any(results):
            grads += self.backend.map_all(self.expression.backward, grad, *self.leaves)
        return [None if n is None else grads[n] for n in results]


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
