"""What all layers with weights share."""

import math
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.errors import ShapeError
from minidl.nn import initializers
from minidl.nn.built_in import Layer
from minidl.nn.initializers import Init
from minidl_kernels import Array, Shape


class Weighted(Layer):
    """A layer that makes its weights when it first sees how wide its input is."""

    built = False
    init: Init
    use_bias = True
    weight: Tensor
    bias: Tensor | None

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias"):
            raise AttributeError(f"{self!r} has no {name} until it is built: call build(shape)")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        kept = value is None or (isinstance(value, Tensor) and value.role != "result")
        if name in ("weight", "bias") and not kept:
            raise TypeError(f"this {name} would not be trained or saved: use {name}.assign(values)")
        super().__setattr__(name, value)

    def weight_shape(self, inputs: int) -> Shape:
        """For so many inputs to each unit or filter."""
        raise NotImplementedError

    def bias_shape(self, inputs: int) -> Shape:
        return self.weight_shape(inputs)[-1:]

    def tensor_shapes(self, inputs: int) -> dict[str, Shape]:
        per_output = [*["bias"] * bool(self.use_bias), *self.buffers]
        return {"weight": self.weight_shape(inputs)} | dict.fromkeys(
            per_output, self.bias_shape(inputs)
        )

    def create(self, inputs: int, device: str) -> None:
        for name, shape in self.tensor_shapes(inputs).items():
            is_parameter = name not in self.buffers
            tensor = Tensor(self.initial(name, shape), requires_grad=is_parameter, device=device)
            tensor.requires_grad = is_parameter and not self.frozen
            setattr(self, name, tensor)
        vars(self).setdefault("bias", None)
        self.built, self.device = True, device

    def initial(self, name: str, shape: Shape) -> Array:
        if name == "weight":
            return initializers.draw(self.init, shape)
        return np.full(shape, self.buffers.get(name, 0), np.float32)

    def multiply_adds(self, output_shape: Shape) -> int:
        return math.prod(output_shape) * math.prod(self.weight.shape[:-1])


def last_axis(x: Tensor) -> int:
    if not x.shape or not x.shape[-1]:
        raise ShapeError(f"expected features along the last axis, got shape {x.shape}")
    return x.shape[-1]
