"""What each layer holds."""

from collections.abc import Callable
from typing import Any

from minidl.nn import Module, Sequential, observe
from minidl.tensor import as_tensor
from minidl_kernels import Array


def activations(model: Module, x: Any) -> dict[str, Array]:
    """Every layer's output by name, in the order of their calls."""
    names = {id(module): name for name, module in model.named_modules()}
    outputs = {}

    def note(module: Module, inputs: tuple[Any, ...], forward: Callable[..., Any]) -> Any:
        output = forward(*inputs)
        if module is not model and not isinstance(module, Sequential):
            outputs[names[id(module)]] = output.numpy()
        return output

    with model.evaluating(), observe(note):
        model(as_tensor(x).to(model.device))
    return outputs
