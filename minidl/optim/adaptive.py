"""Optimizers that find a step size for each weight, from the gradients that it has had."""

from typing import Any

import numpy as np

from minidl.checks import check_range
from minidl.optim.base import Optimizer
from minidl.optim.groups import Params
from minidl.runtime.purity import pure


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
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        for group in self.by_group():
            check_range(1, beta1=group.betas[0], beta2=group.betas[1])
            check_range(eps=group.eps, weight_decay=group.weight_decay)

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
class AdamW(Adam):
    """w -= lr * weight_decay * w, and then Adam's step

    Loshchilov and Hutter, 2017. Adam adds the decay to the gradient, and then divides it away
    wherever gradients are large.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay)

    @staticmethod
    def rule(
        w: Any, grad: Any, mean: Any, square: Any,
        lr: Any, decay: Any, rate1: Any, rate2: Any, unbias: Any, eps: Any,
    ) -> Any:  # fmt: skip
        return Adam.rule(w - decay * w, grad, mean, square, lr, 0, rate1, rate2, unbias, eps)

    def by_name(self, **derived: float) -> tuple[float, ...]:
        return super().by_name(decay=self.lr * self.weight_decay, **derived)


@pure
class RMSprop(Optimizer):
    """w -= lr * grad / (sqrt(mean(grad**2)) + eps), with a mean that decays by `rho`

    Tieleman and Hinton, 2012.
    """

    initial_state = {"square": 0}

    def __init__(self, params: Params, lr: float = 1e-3, *, rho: float = 0.9, eps: float = 1e-7):
        super().__init__(params, lr)
        self.rho, self.eps = rho, eps
        for group in self.by_group():
            check_range(1, rho=group.rho)
            check_range(eps=group.eps)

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
        self.etas, self.step_sizes = etas, step_sizes
        for group in self.by_group():
            (shrink, grow), (least, most) = group.etas, group.step_sizes
            if not (group.lr > 0 and 0 < shrink < 1 < grow and 0 <= least <= most):
                raise ValueError(
                    f"Rprop needs lr above 0, etas on either side of 1 and step_sizes in order, "
                    f"not {group.lr}, {group.etas} and {group.step_sizes}"
                )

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
        start, (shrink, grow) = self.initial_state["size"], self.etas
        # Every size starts at the optimizer's lr, so a group with its own counts in other units.
        scale, (least, most) = (
            self.lr / start,
            np.multiply(self.step_sizes, start / self.initial_lr),
        )
        return self.by_name(scale=scale, shrink=shrink, grow=grow, least=least, most=most)
