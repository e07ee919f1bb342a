"""Which ops run as one kernel, and the ops that do so."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import minidl_kernels as kernels
from minidl.accel import updates
from minidl.core.graph import Gradients, Op
from minidl.ops.activations import Activate, Activation
from minidl.ops.batch_norm import BatchNorm, input_grad, normalized, summands
from minidl.ops.convolution import Conv2d
from minidl.ops.dense import Dense
from minidl.ops.pooling import MaxPool2d
from minidl.optim.base import Step
from minidl_kernels import Array, Formula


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


class ActivatedBatchNorm(BatchNorm):
    """Batch normalisation and the activation after it, in the same passes over memory."""

    def __init__(self, norm: BatchNorm, activation: Activate) -> None:
        super().__init__(norm.mean, norm.variance, norm.eps, norm.reads_along or ())
        self.formulas = _composed(activation.activation)  # type: ignore[arg-type]


@cache
def _composed(activation: type[Activation]) -> tuple[Formula, Formula, Formula]:
    """Going back, the activation's input is computed again, which is quicker than reading it."""

    def before_activation(grad: Any, *operands: Any) -> Any:
        x = normalized(*operands[:4])
        return activation.backward(grad, activation.forward(x) if activation.uses_output else x)

    return (
        lambda *operands: activation.forward(normalized(*operands)),
        lambda grad, *operands: summands(before_activation(grad, *operands), *operands),
        lambda grad, *operands: input_grad(before_activation(grad, *operands), *operands),
    )


def is_activation(op: Op) -> bool:
    return isinstance(op, Activate)


def is_monotone_activation(op: Op) -> bool:
    """A block pools first and keeps only its output, which suits no other kind of activation."""
    return isinstance(op, Activate) and op.monotone and op.activation.uses_output


def is_max_pool(op: Op) -> bool:
    return isinstance(op, MaxPool2d)


class Chain(NamedTuple):
    """Each follower may come once, in any order. Then `fused(first, **followers)` does them all."""

    fused: Callable[..., Op]
    followers: dict[str, Callable[[Op], bool]]


# By the op that starts the chain.
CHAINS: dict[type[Op], Chain] = {
    Conv2d: Chain(ConvBlock, {"activation": is_monotone_activation, "pool": is_max_pool}),
    BatchNorm: Chain(ActivatedBatchNorm, {"activation": is_activation}),
}

# For single ops: (op, inputs) -> the op to run in its place, which may be itself.
REPLACEMENTS: dict[type[Op], Callable[[Any, Sequence[Any]], Op]] = {
    Dense: updates.factor_weight_grad,
    Step: updates.batch_step,
}
