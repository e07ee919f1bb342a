"""Losses for regression: how far values are from their targets, on average."""

from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor, to_same_device
from minidl.ops.labels import check_same_shape
from minidl.ops.losses import as_batch
from minidl.runtime.purity import pure
from minidl_kernels import Array, Formula


class MeanError(Op):
    """The mean of `error(a, b)`, which depends only on a - b. `slope` is its gradient for a."""

    def __init__(self, error: Formula, slope: Formula) -> None:
        self.error, self.slope = error, slope

    def forward(self, a: Array, b: Array) -> Array:
        self.a, self.b = a, b
        columns = [self.backend.reshape(x, (-1, 1)) for x in (a, b)]
        (total,) = self.backend.channel_sums(self.error, *columns)
        return self.backend.map(np.divide, total, float(a.size)).reshape(())

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.map(np.divide, grad, float(self.a.size))
        return [
            self.backend.map(self.slope, scale, self.a, self.b) if self.needs_grad[0] else None,
            self.backend.map(self.slope, scale, self.b, self.a) if self.needs_grad[1] else None,
        ]


@pure
def mse(a: Any, b: Any) -> Tensor:
    """The mean squared difference."""
    op = MeanError(lambda a, b: [(a - b) ** 2], lambda grad, a, b: grad * 2 * (a - b))
    return apply(op, *_matched(a, b))


@pure
def mae(a: Any, b: Any) -> Tensor:
    """The mean absolute difference."""
    op = MeanError(lambda a, b: [abs(a - b)], lambda grad, a, b: grad * np.sign(a - b))
    return apply(op, *_matched(a, b))


def _matched(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    a, b = to_same_device(as_batch(as_tensor(a, like=b)), b)
    check_same_shape(a.shape, b.shape)
    return a, b if b.shape == a.shape else b.reshape(a.shape)
