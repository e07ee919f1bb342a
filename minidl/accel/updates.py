"""A faster optimizer step: all weights in one call, and a dense layer's gradient never stored."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minidl.checks import check_range
from minidl.core.graph import Op
from minidl.core.tensor import Tensor, apply
from minidl.ops.dense import Dense
from minidl.ops.host import FromHost
from minidl.optim.base import Optimizer, Step
from minidl.runtime.storage import Deferred
from minidl_kernels import Array, Backend, Update


class Factors(Deferred):
    """A dense layer's weight gradient, `x.T @ grad`, which an update can use unmultiplied."""

    def __init__(self, backend: Backend, x: Array, grad: Array) -> None:
        self.backend, self.pair = backend, (x, grad)
        self.shape, self.dtype = (x.shape[1], grad.shape[1]), x.dtype

    def compute(self) -> Array:
        return self.backend.matmul(self.pair[0].T, self.pair[1])


class FactoredDense(Dense):
    name = "Dense"

    def __init__(self, plain: Dense) -> None:
        self.backend, self.needs_grad = plain.backend, plain.needs_grad

    def weight_grad(self, grad: Array) -> Any:
        return Factors(self.backend, self.x, grad)


def factor_weight_grad(op: Dense, inputs: Sequence[Any]) -> Op:
    """If the factors are the smaller thing to keep, and no op is waiting for their product."""
    x, w, _ = inputs
    if op.needs_grad[1] and op.backend.fuses and w.is_leaf and len(x) * sum(w.shape) < w.size:
        return FactoredDense(op)
    return op


class NextSettings(FromHost):
    """The settings for a step. Getting them counts the step, which cannot be taken back."""


class BatchedStep(Op):
    """A GPU updates all its weights of one type in one launch, reading settings from its memory."""

    def __init__(self, step: Step) -> None:
        self.step, self.backend, self.needs_grad = step, step.backend, ()

    def forward(self) -> Array:
        step = self.step
        groups: dict[tuple[Backend, Any], dict[int, Update]] = {}
        for index, param in step.due.items():
            update = Update(
                param.writable_array(), _unmultiplied(step.grads[index]), step.state(index)
            )
            groups.setdefault((param.backend, param.dtype), {})[index] = update
        for (backend, _), group in groups.items():
            backend.update_all(step.rule, list(group.values()), self.settings([*group], backend))
            for index, update in group.items():
                step.due[index].replace(update.weight)
        return np.empty(0)

    def settings(self, indices: list[int], backend: Backend) -> Array:
        """A row for each of these weights."""
        optimizer = self.step.optimizer
        shape, rows = (len(indices), len(optimizer.settings(1))), partial(_rows, optimizer, indices)
        return apply(NextSettings(rows, shape, np.float64, backend.device)).array


def batch_step(step: Step, inputs: Sequence[Any]) -> Op:
    return BatchedStep(step) if any(param.backend.fuses for param in step.due.values()) else step


def _rows(optimizer: Optimizer, indices: list[int]) -> Array:
    check_range(lr=optimizer.lr)  # a replay makes no Step, which would check it
    return np.array([optimizer.next_settings(index) for index in indices], np.float64)


def _unmultiplied(grad: Tensor) -> Array | tuple[Array, Array]:
    return grad._value.pair if isinstance(grad._value, Factors) else grad.array
