"""Check backward passes against finite differences."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import graph
from minidl.core.tensor import Tensor
from minidl.nn import Module
from minidl.runtime import randomness
from minidl.runtime.storage import materialize
from minidl_kernels import Array


def gradcheck(
    function: Callable[..., Tensor],
    *inputs: Any,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
    samples: int = 200,
) -> bool:
    """Nudge each input, and each parameter of a module, and compare the effect with its gradient.

    It works on float64 copies, and tries at most `samples` elements of each. Integer arrays, such
    as labels, are passed on as they are. Returns True, or raises AssertionError naming the element.
    """
    if samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    state = randomness.get_state()
    device = next((x.device for x in (function, *inputs) if isinstance(x, Module | Tensor)), "cpu")
    arguments = [_widen(x, device) for x in inputs]
    checked = {f"input {i}": x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
    if isinstance(function, Module):
        function = copy.deepcopy(function)
        function(*arguments)  # builds any layer that has yet to see an input
        checked |= function.to(dtype="float64").named_parameters()
    checked = {name: x for name, x in checked.items() if x.requires_grad}
    if not checked:
        raise ValueError("there is nothing to check: give float inputs, or a module with weights")

    def run() -> Tensor:
        randomness.set_state(state)  # the same dropout mask every time
        return function(*arguments)

    chance = np.random.default_rng(0)
    try:
        with graph.set_grad_enabled(True):
            output = run()
        if not isinstance(output, Tensor):
            raise TypeError(f"the function must return a tensor, not {type(output).__name__}")
        # Random weights turn any output into one number without letting errors cancel.
        weights = chance.standard_normal(output.shape)
        grads = _gradients(output, weights)
        for name, tensor in checked.items():
            analytic = grads.get(tensor.node, np.zeros(tensor.shape))
            for flat in np.sort(chance.permutation(tensor.size)[:samples]):
                index = tuple(map(int, np.unravel_index(flat, tensor.shape)))
                numeric = _slope(run, weights, tensor, index, eps)
                if not abs(analytic[index] - numeric) <= atol + rtol * abs(numeric):
                    raise AssertionError(
                        f"the gradient of {name} is wrong at element {index}: backward gives "
                        f"{analytic[index]:.8g}, finite differences give {numeric:.8g}"
                    )
    finally:
        randomness.set_state(state)
    return True


def _widen(x: Any, device: str) -> Any:
    if isinstance(x, Tensor | np.ndarray | list | float) and np.asarray(x).dtype.kind == "f":
        place = x.device if isinstance(x, Tensor) else device
        return Tensor(x, requires_grad=True, dtype="float64", device=place)
    return x


def _gradients(output: Tensor, weights: Array) -> dict[Any, Array]:
    """By leaf node, so that no tensor's `grad` changes."""
    if output.node is None:
        return {}
    backend = output.backend
    pairs = graph.backward(output.node, backend.upload(weights, output.dtype))
    return {node: backend.download(materialize(grad)) for node, grad in pairs if node.is_leaf}


def _slope(
    run: Callable[[], Tensor], weights: Array, tensor: Tensor, index: tuple[int, ...], eps: float
) -> float:
    original, outputs = tensor.numpy(), []
    for nudge in eps, -eps:
        values = original.copy()
        values[index] += nudge
        tensor.assign(values)
        with graph.no_grad():
            outputs.append(run().numpy())
    tensor.assign(original)
    return float(np.sum((outputs[0] - outputs[1]) * weights) / (2 * eps))
