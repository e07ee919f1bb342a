"""A model's layers, with their shapes, parameters and work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.core.tensor import Tensor
from minidl.nn import Module, Sequential, observe
from minidl.nn.built_in import is_built_in
from minidl.nn.module import check_shapes, per_input
from minidl.runtime.devices import use_backend
from minidl.terminal import format_table
from minidl_kernels import Shape


class LayerSummary(NamedTuple):
    name: str
    kind: str
    shape: Shape | None  # of its output, for one sample
    parameters: int
    multiply_adds: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for a table. Shapes and multiply-adds are for one sample."""

    input_shape: Shape | tuple[Shape, ...]
    layers: list[LayerSummary]  # in the order of their calls
    parameters: int
    trainable: int

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    def __repr__(self) -> str:
        rows = [["layer", "type", "output", "parameters", "multiply-adds"]]
        rows += [["input", "", _sizes(shape), "", ""] for shape in per_input(self.input_shape)]
        for name, kind, shape, parameters, work in self.layers:
            rows.append([name, kind, _sizes(shape), f"{parameters:,}", f"{work:,}"])
        rows.append(["total", "", "", f"{self.parameters:,}", f"{self.multiply_adds:,}"])
        if self.trainable != self.parameters:
            rows.append(["trainable", "", "", f"{self.trainable:,}", ""])
        return format_table(rows, text_columns=3)


def summary(
    model: Module, input_shape: Sequence[Any] | None = None, *more: Sequence[int]
) -> Summary:
    """Pass a blank sample through `model`, and note what each layer does with it.

    A model with several inputs takes a shape for each.
    """
    shape = model.input_shape if input_shape is None else input_shape
    if shape is None:
        raise ValueError("the size of the input is unknown: call summary(model, input_shape)")
    shapes = check_shapes(shape, *more)
    if not all(module.built for module in model.modules()):
        model.build(*shapes)
    names = {id(module): name for name, module in model.named_modules()}
    layers: list[LayerSummary] = []
    counted: set[int] = set()  # a shared weight counts once

    def note(module: Module, inputs: tuple[Any, ...], forward: Callable[..., Any]) -> Any:
        before, output = len(layers), forward(*inputs)
        own = [t for _, t in module.members() if isinstance(t, Tensor) and t.role == "parameter"]
        only_groups = len(layers) > before and (module is model or isinstance(module, Sequential))
        if own or not only_groups:
            size = sum(t.size for t in own if id(t) not in counted)
            counted.update(map(id, own))
            shown = output.shape[1:] if isinstance(output, Tensor) else None
            work = 0 if shown is None else module.multiply_adds((1, *shown))
            name = names.get(id(module), "")
            layers.append(LayerSummary(name, type(module).__name__, shown, size, work))
        return output

    # Built-in layers give their shapes for an empty batch too, which takes no time or memory.
    built_in = all(map(is_built_in, model.modules()))
    with model.evaluating(), use_backend("reference"), observe(note):  # compiles no kernel
        model(*(np.zeros((0 if built_in else 1, *shape), np.float32) for shape in shapes))
    weights = model.parameters()
    trainable = sum(weight.size for weight in weights if weight.requires_grad)
    given = tuple(shapes) if len(shapes) > 1 else shapes[0]
    return Summary(given, layers, sum(weight.size for weight in weights), trainable)


def _sizes(shape: Shape | None) -> str:
    return "" if shape is None else " x ".join(map(str, shape)) or "1"
