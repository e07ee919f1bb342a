"""What every optimizer does, and the simplest one: stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from minidl.checks import check_range
from minidl.core.graph import Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import RenamedAttribute, ShapeError
from minidl.optim.groups import Params, overridden, read_groups
from minidl.runtime.purity import pure
from minidl.runtime.rules import parse_rule
from minidl_kernels import Array, Formula


class Optimizer:
    """Subclass it with `initial_state`, and a static `rule(w, grad, *state, *settings)`.

    The rule works on whole arrays, and returns the new weight and then the new state. Each setting
    is the optimizer's attribute of that name. `params` may be groups with settings of their own:
    `[{"params": body.parameters(), "lr": 1e-4}, {"params": head.parameters()}]`.
    """

    rule: Formula
    initial_state: Mapping[str, float] = {}
    learning_rate = RenamedAttribute("the learning rate is called lr")

    def __init__(self, params: Params, lr: float, **settings: Any) -> None:
        check_range(lr=lr)
        self.lr = self.initial_lr = lr
        vars(self).update(parse_rule(self).with_defaults(settings))
        self.params, self.overrides = read_groups(params, self)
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
        group = overridden(self, self.overrides[index])  # itself, unless there are groups
        return [*map(float, group.settings(self.steps[index]))]

    def by_group(self) -> list[Self]:
        """For each group, a copy of the optimizer as it is now, with the group's settings."""
        return [overridden(self, own) for own in {id(own): own for own in self.overrides}.values()]

    def __repr__(self) -> str:
        hidden = "params", "steps", "state", "rule", "initial_state", "initial_lr", "overrides"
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


@pure  # it reads nothing but its own attributes, so its step is the same each time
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
        self.rule = self._plain
        super().__init__(params, lr)
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        for group in self.by_group():
            check_range(momentum=group.momentum, weight_decay=group.weight_decay)
            if group.momentum:
                self.initial_state, self.rule = {"velocity": 0}, self._momentum

    @staticmethod
    def _plain(w: Any, grad: Any, lr: Any, weight_decay: Any) -> Any:
        return w - lr * (grad + weight_decay * w)

    @staticmethod
    def _momentum(
        w: Any, grad: Any, velocity: Any, lr: Any, weight_decay: Any, momentum: Any, nesterov: Any
    ) -> Any:
        velocity = momentum * velocity + grad + weight_decay * w
        ahead = grad + weight_decay * w + momentum * velocity  # Nesterov's look at the next step
        return w - lr * np.where(nesterov, ahead, velocity), velocity
