"""What an op's handler works with: its node, and a place to keep the layers that it makes."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from minidl import nn
from minidl.core.tensor import Tensor
from minidl.onnx import limits
from minidl.onnx.program import Node
from minidl.onnx.values import Value
from minidl_kernels import Array, Shape

Handler = TypeVar("Handler", bound=Callable[..., Any])

# By op: (step, *the node's inputs, **its attributes) -> a value, or a list of them.
HANDLERS: dict[str, Callable[..., Any]] = {}


def handles(*ops: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


class Parts:
    """The layers and tensors that the nodes have made, each with the node and its initializer."""

    def __init__(self) -> None:
        self.made: dict[Hashable, tuple[Any, Node, str]] = {}
        self.weights = 0

    def count(self, array: Array) -> None:
        self.weights += array.size
        limits.check_size([self.weights], limits.WEIGHTS, "its layers")


class Step:
    def __init__(self, node: Node, parts: Parts, after_layer: bool) -> None:
        self.node, self.op, self.parts, self.after_layer = node, node.op, parts, after_layer

    def layer(self, layer: nn.Module, source: str = "", **tensors: Array | None) -> nn.Module:
        """The node's layer. On the first run, that is this one, given these tensors."""
        node = self.node
        key: Hashable = node.outputs[0]
        if isinstance(layer, nn.Conv2D | nn.ConvTranspose2D | nn.Dense):
            # Nodes that read the same weights are one layer called twice. That does not follow
            # for a norm, since exporters store equal small tensors only once.
            key = node.op, repr(layer), repr(node.attributes), *node.inputs[1:]
        if key not in self.parts.made:
            for name, array in tensors.items():
                trained = not name.startswith("running_")
                setattr(layer, name, None if array is None else self._tensor(array, trained))
            layer.built = True
            self.parts.made[key] = layer.eval(), node, source
        return self.parts.made[key][0]  # type: ignore[no-any-return]

    def operand(self, value: Value, order: Sequence[int], position: int) -> Any:
        """An input's data for an op on tensors. A constant becomes a tensor that is kept."""
        if not value.is_constant:
            return value.laid_out(order)
        key = self.node.outputs[0], position
        if key not in self.parts.made:
            array = value.to_numpy() if value.known is None else value.known
            tensor = self._tensor(Value.of(array).laid_out(order), self._is_weight(value))
            self.parts.made[key] = tensor, self.node, value.source
        return self.parts.made[key][0]

    def broadcast(self, *values: Value) -> tuple[list[Any], Shape, Shape]:
        """The data of each, laid out as the largest is; and the result's shape and order."""
        shape = np.broadcast_shapes(*(value.shape for value in values))
        values = tuple(value.with_ndim(len(shape)) for value in values)
        largest = max(values, key=lambda value: (not value.is_constant, value.size))
        order = largest.order_with(*(axis for axis, n in enumerate(shape) if n != 1))
        if largest.is_constant:
            return [value.laid_out(order) for value in values], shape, order
        operands = [
            float(value.array.item())
            if value.is_constant and value.size == 1 and value.data.dtype != bool
            else self.operand(value, order, position)
            for position, value in enumerate(values)
        ]
        return operands, shape, order

    def _is_weight(self, value: Value) -> bool:
        """A file does not say what was trained. Not the input's normalisation, and not a mask."""
        if not (value.source and self.after_layer) or re.search(r"(mean|std)$", value.source):
            return False
        array = value.array
        is_mask = max(array.shape) < array.size and np.isin(array, (array.min(), array.max())).all()
        return not is_mask or "." in value.source or value.source.endswith(("embed", "embedding"))

    def _tensor(self, array: Array, trained: bool) -> Tensor:
        self.parts.count(array)
        return Tensor(
            array, requires_grad=trained, dtype=None if array.dtype == bool else "float32"
        )
