"""Shorten a gradient that is too long, so that one odd batch cannot throw the weights far."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor, as_tensor
from minidl.optim.groups import as_list


def clip_grad_norm(params: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale all gradients alike, so that as one vector they are no longer than `max_norm`.

    Call it between `backward` and `step`. It gives their length before, as a tensor.
    """
    check_max_norm(max_norm, "max_norm")
    weights = list({id(w): w for w in as_list(params) if w.grad is not None}.values())
    if not weights:
        return Tensor(0.0)
    grads = [as_tensor(weight.grad, like=weight) for weight in weights]
    device, backend = grads[0].device, grads[0].backend
    squares = backend.concatenate([_sum_of_squares(grad).to(device).array for grad in grads], 0)
    norm = backend.map(np.sqrt, backend.sum(squares, (0,))).reshape(())
    scale = Tensor.wrap(backend.map(_scale, norm, float(max_norm)), device)
    for weight, grad in zip(weights, grads):
        weight.grad = grad * scale.to(grad.device, dtype=grad.dtype)
    return Tensor.wrap(norm, device)


def check_max_norm(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, float | int | np.number) or not value > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r:.60}")


def _sum_of_squares(x: Tensor) -> Tensor:
    (total,) = x.backend.channel_sums(lambda x: [x * x], x.backend.reshape(x.array, (x.size, 1)))
    return Tensor.wrap(total, x.device)


def _scale(norm: Any, max_norm: Any) -> Any:
    """With an `if`, Python would have to wait for a GPU to work the norm out."""
    return np.minimum(max_norm / (norm + 1e-6), 1)
