"""Modules that arrange other modules."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from minidl.errors import ShapeError
from minidl.nn.layers import ACTIVATIONS, check_activation
from minidl.nn.module import Module
from minidl.tensor import Tensor


def _module(value: Any) -> Module:
    if not isinstance(value, Module):
        raise TypeError(f"expected a layer, such as nn.ReLU(), got {value!r}")
    return value


class Sequential(Module):
    """Layers applied one after another. With an `input_shape` it is built at once."""

    _is_slice = False

    def __init__(self, *layers: Module, input_shape: Sequence[int] | None = None) -> None:
        self.layers = [_module(layer) for layer in layers]
        if input_shape is not None:
            self.build(input_shape)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def train(self, training: bool = True) -> Self:
        super().train(training)
        for layer in self.layers if self._is_slice else ():  # the model holds these, not the slice
            layer.train(training)
        return self

    def members(self) -> Iterator[tuple[str, Any]]:
        return ((name.removeprefix("layers."), value) for name, value in super().members())

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        """A layer; or for a slice, a Sequential that shares those layers."""
        if isinstance(index, slice):
            part = Sequential(*self.layers[index])
            part._training, part._is_slice = self.training, True
            return part
        return self.layers[index]

    def __setitem__(self, index: int, layer: Module) -> None:
        self.layers[index] = _module(layer)
        if index in (-1, len(self) - 1):
            self.classes = self.task = None  # they were the old head's

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self.layers))})"


class Residual(Module):
    """`activation(main(x) + shortcut(x))`, where the default shortcut is `x` itself."""

    def __init__(
        self, main: Module, shortcut: Module | None = None, *, activation: str | None = None
    ) -> None:
        self.main, self.shortcut = _module(main), None if shortcut is None else _module(shortcut)
        self.activation = check_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        y, bypass = self.main(x), x if self.shortcut is None else self.shortcut(x)
        if y.shape != bypass.shape:
            raise ShapeError(f"the main branch gives {y.shape} but the shortcut {bypass.shape}")
        return ACTIVATIONS[self.activation](y + bypass)

    def __repr__(self) -> str:
        return f"Residual({self.main!r}, {self.shortcut!r}, activation={self.activation!r})"
