"""Optimizers. Each is some named state for every weight, and one rule that updates both."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minidl.checks import check_range
from minidl.core.graph import Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import RenamedAttribute, ShapeError
from minidl.runtime.purity import pure
from minidl.runtime.rules import parse_rule
from minidl_kernels import Array, Formula

Params = Iterable[Tensor]


class Optimizer:
    """Subclass it with `initial_state`, and a static `rule(w, grad, *state, *settings)`.

    The rule works on whole arrays, and returns the new weight and then the new state. Each setting
    is the optimizer's attribute of that name.
    """

    rule: Formula
    initial_state: Mapping[str, float] = {}
    learning_rate = RenamedAttribute("the learning rate is called lr")

    def __init__(self, params: Params, lr: float, **settings: Any) -> None:
        self.params = list({id(p): p for p in params}.values())
        if not self.params or not all(map(_is_weight, self.params)):
            raise ValueError(
                "an optimizer needs float leaf tensors to train, as model.parameters() gives"
            )
        check_range(lr=lr)
        self.lr = lr
        vars(self).update(parse_rule(self).with_defaults(settings))
        self.reset()

    def reset(self) -> None:
        """Forget the steps so far, and with them any momentum."""
        self.steps = [0] * len(self.params)  # frozen weights fall behind
        self.state: list[dict[str, Tensor]] = [{} for _ in self.params]

    def zero_grad(self) -> None:
        """Forget the gradients, which `backward` would otherwise add to."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Update every weight that has a gradient."""
        apply(Step(self))  # runs Step.forward, below

    def settings(self, step: int) -> tuple[float, ...]:
        """The rule's last arguments, for a weight's update number `step`, counted from 1."""
        return self.by_name(step=step)

    def by_name(self, **derived: float) -> tuple[float, ...]:
        """The settings that the rule names: from `derived`, or else the optimizer's attributes."""
        names = parse_rule(self).settings
        return tuple([derived[name] if name in derived else getattr(self, name) for name in names])

    def next_settings(self, index: int) -> list[float]:
        """Count one more update of this weight, and give the settings for it."""
        self.steps[index] += 1
        return [*map(float, self.settings(self.steps[index]))]

    def __repr__(self) -> str:
        hidden = "params", "steps", "state", "rule", "initial_state"
        shown = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if k not in hidden)
        size = sum(param.size for param in self.params)
        return f"<{type(self).__name__}({shown}): {size:,} weights, at step {max(self.steps):,}>"


class Step(Op):
    """An optimizer's step. It has no result, but as an op it too passes through the hook."""

    def __init__(self, optimizer: Optimizer) -> None:
        check_range(lr=optimizer.lr)
        self.optimizer, self.rule = optimizer, parse_rule(optimizer).formula
        self.due = {i: p for i, p in enumerate(optimizer.params) if p.grad is not None}
        self.grads = {i: _gradient_of(param) for i, param in self.due.items()}

    def forward(self) -> Array:
        for index, param in self.due.items():
            w, grad, state = param.writable_array(), self.grads[index].array, self.state(index)
            # This line changes the arrays: w, *state = rule(w, grad, *state, *settings)
            param.backend.update(self.rule, w, grad, state, self.optimizer.next_settings(index))
            param.replace(w)  # so that graphs which used the old values refuse a backward pass
        return np.empty(0)

    def state(self, index: int) -> list[Array]:
        """A weight's state is made on first use, and follows it to another device or type."""
        param, state = self.due[index], self.optimizer.state[index]
        shape, dtype = param.shape, param.dtype
        for name, value in self.optimizer.initial_state.items():
            if name not in state:
                state[name] = Tensor.wrap(param.backend.full(shape, value, dtype), param.device)
            if state[name].shape != shape:
                raise ShapeError(f"the optimizer's state does not fit a weight of shape {shape}")
            state[name] = state[name].to(param.device, dtype=dtype)
        return [state[name].writable_array() for name in self.optimizer.initial_state]


def _gradient_of(param: Tensor) -> Tensor:
    """A user may have set `grad` to any array."""
    grad = as_tensor(param.grad, like=param).to(param.device, dtype=param.dtype)
    if grad.shape != param.shape:
        raise ShapeError(f"a weight of shape {param.shape} has a gradient of shape {grad.shape}")
    return grad


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.dtype.kind == "f"


@pure  # a promise that its step depends on nothing but its attributes and the weights
class SGD(Optimizer):
    """velocity = momentum * velocity + grad;  w -= lr * velocity"""

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        *,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
    ) -> None:
        check_range(momentum=momentum, weight_decay=weight_decay)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.initial_state = {"velocity": 0} if momentum else {}
        self.rule = self._nesterov if nesterov else self._momentum if momentum else self._plain
        super().__init__(params, lr)
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay

    @staticmethod
    def _plain(w: Any, grad: Any, lr: Any, weight_decay: Any) -> Any:
        return w - lr * (grad + weight_decay * w)

    @staticmethod
    def _momentum(
        w: Any, grad: Any, velocity: Any, lr: Any, weight_decay: Any, momentum: Any
    ) -> Any:
        velocity = momentum * velocity + grad + weight_decay * w
        return w - lr * velocity, velocity

    @staticmethod
    def _nesterov(
        w: Any, grad: Any, velocity: Any, lr: Any, weight_decay: Any, momentum: Any
    ) -> Any:
        grad = grad + weight_decay * w
        velocity = momentum * velocity + grad
        return w - lr * (grad + momentum * velocity), velocity


@pure
class Adam(Optimizer):
    """w -= lr * mean(grad) / (sqrt(mean(grad**2)) + eps), with means that decay by `betas`

    Kingma and Ba, 2014.
    """

    initial_state = {"mean": 0, "square": 0}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr)
        check_range(1, beta1=betas[0], beta2=betas[1])
        check_range(eps=eps, weight_decay=weight_decay)
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay

    @staticmethod
    def rule(
        w: Any, grad: Any, mean: Any, square: Any,
        lr: Any, weight_decay: Any, rate1: Any, rate2: Any, unbias: Any, eps: Any,
    ) -> Any:  # fmt: skip
        grad = grad + weight_decay * w
        mean = mean + rate1 * (grad - mean)
        square = square + rate2 * (grad * grad - square)
        return w - lr * mean / (np.sqrt(square) * unbias + eps), mean, square

    def settings(self, step: int) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        # Both means start at 0, so early on they are too small by a factor of 1 - beta**step.
        lr, unbias = self.lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return self.by_name(lr=lr, rate1=1 - beta1, rate2=1 - beta2, unbias=unbias)


@pure
class RMSprop(Optimizer):
    """w -= lr * grad / (sqrt(mean(grad**2)) + eps), with a mean that decays by `rho`

    Tieleman and Hinton, 2012.
    """

    initial_state = {"square": 0}

    def __init__(self, params: Params, lr: float = 1e-3, *, rho: float = 0.9, eps: float = 1e-7):
        super().__init__(params, lr)
        check_range(1, rho=rho)
        check_range(eps=eps)
        self.rho, self.eps = rho, eps

    @staticmethod
    def rule(w: Any, grad: Any, square: Any, lr: Any, rate: Any, eps: Any) -> Any:
        square = square + rate * (grad * grad - square)
        return w - lr * grad / (np.sqrt(square) + eps), square

    def settings(self, step: int) -> tuple[float, ...]:
        return self.by_name(rate=1 - self.rho)


@pure
class Rprop(Optimizer):
    """w -= size * sign(grad), where each weight's size grows while its gradient keeps its sign

    Riedmiller and Braun, 1993. Sizes start at `lr`, change by `etas` and stay within `step_sizes`.
    Changing `lr` later scales every step in proportion. It is meant for full batches.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 0.1,
        *,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
    ) -> None:
        self.initial_state = {"direction": 0, "size": lr}
        super().__init__(params, lr)
        if not (lr > 0 and 0 < etas[0] < 1 < etas[1] and 0 <= step_sizes[0] <= step_sizes[1]):
            raise ValueError(
                f"Rprop needs lr above 0, etas on either side of 1 and step_sizes in order, "
                f"not {lr}, {etas} and {step_sizes}"
            )
        self.etas, self.step_sizes = etas, step_sizes

    @staticmethod
    def rule(
        w: Any, grad: Any, direction: Any, size: Any,
        scale: Any, shrink: Any, grow: Any, least: Any, most: Any,
    ) -> Any:  # fmt: skip
        agreement = np.sign(grad) * direction
        size = np.where(agreement > 0, size * grow, np.where(agreement < 0, size * shrink, size))
        size = np.minimum(np.maximum(size, least), most)
        direction = np.where(agreement < 0, 0, np.sign(grad))  # after overshooting, wait a step
        return w - scale * direction * size, direction, size

    def settings(self, step: int) -> tuple[float, ...]:
        (shrink, grow), (least, most) = self.etas, self.step_sizes
        scale = self.lr / self.initial_state["size"]
        return self.by_name(scale=scale, shrink=shrink, grow=grow, least=least, most=most)
