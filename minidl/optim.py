"""Optimizers. Each is some state for every weight, and one rule that updates both.

A rule is a formula, `(weight, grad, *state, *settings) -> (weight, *state)`, which the back end
applies to whole arrays or compiles into a single pass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from minidl import replays
from minidl.errors import Foreign, ShapeError
from minidl.ops import fusion
from minidl.tensor import Tensor, adopt, as_tensor
from minidl_kernels import Array, Backend, Formula, Update


class Optimizer(ABC):
    rule: Formula
    initial_state: tuple[float, ...]
    learning_rate = Foreign("the learning rate is called lr")

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        self.params = list({id(p): p for p in params}.values())
        if not self.params or not all(map(_is_weight, self.params)):
            raise ValueError(
                "an optimizer needs float leaf tensors to train, as model.parameters() gives"
            )
        _check(math.inf, lr=lr)
        self.lr = lr
        self.reset()

    def reset(self) -> None:
        """Forget the steps so far, and with them any momentum."""
        self.steps = [0] * len(self.params)  # frozen weights fall behind
        self.state: list[list[Tensor]] = [[] for _ in self.params]

    @abstractmethod
    def settings(self, step: int) -> tuple[float, ...]:
        """The rule's last arguments, for a weight's update number `step`, counted from 1."""

    def zero_grad(self) -> None:
        """Forget the gradients, which `backward` would otherwise add to."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Update every weight that has a gradient."""
        replays.note(self, "consulted")
        replays.every_time(lambda: _check(math.inf, lr=self.lr))
        groups: dict[tuple[Backend, Any], dict[int, Update]] = {}  # a back end takes each at once
        for index, param in enumerate(self.params):
            if param.grad is not None:
                group = groups.setdefault((param.backend, param.dtype), {})
                group[index] = self._prepare(index, param)
        for (backend, _), group in groups.items():
            shape, advance = (len(group), len(self.settings(1))), partial(self._advance, [*group])
            settings = replays.fresh(backend, shape, np.float64, advance, late=True)
            backend.update_all(self.rule, list(group.values()), settings)
            for index, update in group.items():
                self.params[index].replace(update.weight)

    def _prepare(self, index: int, param: Tensor) -> Update:
        grad = as_tensor(param.grad, like=param).to(param.device, dtype=param.dtype)
        if grad.shape != param.shape:
            raise ShapeError(
                f"a weight of shape {param.shape} has a gradient of shape {grad.shape}"
            )
        return Update(param.own_storage(), fusion.unmultiplied(grad), self._state(index, param))

    def _advance(self, indices: list[int]) -> Array:
        """Count a step for these weights, and give a row of settings for each."""
        rows = []
        for index in indices:
            self.steps[index] += 1
            rows.append(self.settings(self.steps[index]))
        return np.array(rows, np.float64)

    def _state(self, index: int, param: Tensor) -> list[Array]:
        """Made on first use, and kept with the weight if that moves to another device."""
        shape, device, dtype = param.shape, param.device, param.dtype
        state = self.state[index] or [
            adopt(param.backend.full(shape, value, dtype), device) for value in self.initial_state
        ]
        if [slot.shape for slot in state] != [shape] * len(self.initial_state):
            raise ShapeError(f"the optimizer's state does not fit a weight of shape {shape}")
        self.state[index] = state = [slot.to(device, dtype=dtype) for slot in state]
        return [slot.own_storage() for slot in state]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.dtype.kind == "f"


def _check(limit: float, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < limit:
            raise ValueError(f"{name} must be at least 0 and less than {limit}, not {value}")


def sgd(w: Any, grad: Any, lr: Any, decay: Any) -> Any:
    return (w - lr * (grad + decay * w),)


def sgd_momentum(w: Any, grad: Any, velocity: Any, lr: Any, decay: Any, momentum: Any) -> Any:
    velocity = momentum * velocity + grad + decay * w
    return w - lr * velocity, velocity


def sgd_nesterov(w: Any, grad: Any, velocity: Any, lr: Any, decay: Any, momentum: Any) -> Any:
    grad = grad + decay * w
    velocity = momentum * velocity + grad
    return w - lr * (grad + momentum * velocity), velocity


class SGD(Optimizer):
    """velocity = momentum * velocity + grad;  w -= lr * velocity"""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        *,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr)
        _check(math.inf, momentum=momentum, weight_decay=weight_decay)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.momentum, self.weight_decay = momentum, weight_decay
        self.rule = sgd_nesterov if nesterov else sgd_momentum if momentum else sgd
        self.initial_state = (0,) if momentum else ()

    def settings(self, step: int) -> tuple[float, ...]:
        return (self.lr, self.weight_decay, *([self.momentum] if self.initial_state else []))


def adam(w: Any, grad: Any, mean: Any, square: Any, *settings: Any) -> Any:
    lr, decay, rate1, rate2, unbias, eps = settings
    grad = grad + decay * w
    mean = mean + rate1 * (grad - mean)
    square = square + rate2 * (grad * grad - square)
    return w - lr * mean / (np.sqrt(square) * unbias + eps), mean, square


class Adam(Optimizer):
    """w -= lr * mean(grad) / (sqrt(mean(grad**2)) + eps), with means that decay by `betas`"""

    initial_state = (0, 0)

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr)
        _check(1, beta1=betas[0], beta2=betas[1])
        _check(math.inf, eps=eps, weight_decay=weight_decay)
        self.rule, self.betas, self.eps, self.weight_decay = adam, betas, eps, weight_decay

    def settings(self, step: int) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        # Both means start at 0, so early on they are too small by a factor of 1 - beta**step.
        lr, unbias = self.lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return lr, self.weight_decay, 1 - beta1, 1 - beta2, unbias, self.eps


def rmsprop(w: Any, grad: Any, square: Any, lr: Any, rate: Any, eps: Any) -> Any:
    square = square + rate * (grad * grad - square)
    return w - lr * grad / (np.sqrt(square) + eps), square


class RMSprop(Optimizer):
    """w -= lr * grad / (sqrt(mean(grad**2)) + eps), with a mean that decays by `rho`"""

    initial_state = (0,)

    def __init__(
        self, params: Iterable[Tensor], lr: float = 1e-3, *, rho: float = 0.9, eps: float = 1e-7
    ) -> None:
        super().__init__(params, lr)
        _check(1, rho=rho)
        _check(math.inf, eps=eps)
        self.rule, self.rho, self.eps = rmsprop, rho, eps

    def settings(self, step: int) -> tuple[float, ...]:
        return self.lr, 1 - self.rho, self.eps


def rprop(w: Any, grad: Any, previous: Any, size: Any, *settings: Any) -> Any:
    scale, shrink, grow, smallest, largest = settings
    agreement = np.sign(grad) * previous
    size = np.where(agreement > 0, size * grow, np.where(agreement < 0, size * shrink, size))
    size = np.minimum(np.maximum(size, smallest), largest)
    direction = np.where(agreement < 0, 0, np.sign(grad))  # after overshooting, wait a step
    return w - scale * direction * size, direction, size


class Rprop(Optimizer):
    """w -= size * sign(grad), where each weight's size grows while its gradient keeps its sign

    Sizes start at `lr`, change by `etas` and stay within `step_sizes`. Changing `lr` later scales
    every step in proportion. It is meant for full batches.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.1,
        *,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
    ) -> None:
        super().__init__(params, lr)
        if not (lr > 0 and 0 < etas[0] < 1 < etas[1] and 0 <= step_sizes[0] <= step_sizes[1]):
            raise ValueError(
                f"Rprop needs lr above 0, etas on either side of 1 and step_sizes in order, "
                f"not {lr}, {etas} and {step_sizes}"
            )
        self.rule, self.initial_state, self.etas, self.step_sizes = rprop, (0, lr), etas, step_sizes

    def settings(self, step: int) -> tuple[float, ...]:
        return self.lr / self.initial_state[1], *self.etas, *self.step_sizes
