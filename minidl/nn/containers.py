"""Modules that arrange other modules."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from minidl.core.tensor import Tensor
from minidl.errors import ShapeError
from minidl.nn.activations import ACTIVATIONS, check_activation
from minidl.nn.built_in import BuiltIn, built_in
from minidl.nn.module import Module

__all__ = ["Residual", "Sequential"]


def _module(value: Any) -> Module:
    if not isinstance(value, Module):
        raise TypeError(f"expected a layer, such as nn.ReLU(), got {value!r}")
    return value


@built_in
class Sequential(BuiltIn):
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

    def child_names(self) -> list[str]:
        return [str(position) for position in range(len(self))]

    def arguments(self) -> dict[str, Any]:
        return {}  # `input_shape` is not among them, since it would run the layers

    @classmethod
    def assemble(cls, children: dict[str, Module], arguments: dict[str, Any]) -> Self:
        if arguments:
            raise ValueError("a Sequential has arguments that do not belong to it")
        return cls(*(children[str(position)] for position in range(len(children))))


@built_in
class Residual(BuiltIn):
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

    def child_names(self) -> list[str]:
        return ["main", "shortcut"]
