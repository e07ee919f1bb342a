"""Modules that arrange other modules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from minidl.core.tensor import Tensor
from minidl.errors import ShapeError
from minidl.nn.activations import Activated, Activation, activate, check_activation
from minidl.nn.built_in import BuiltIn, built_in
from minidl.nn.functions import as_module
from minidl.nn.module import Module
from minidl.ops.shaping import concatenate

__all__ = ["Concatenate", "Residual", "Sequential"]


class Numbered(BuiltIn):
    """Any number of modules, named by their positions."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers = [as_module(layer) for layer in layers]

    def members(self) -> Iterator[tuple[str, Any]]:
        return ((name.removeprefix("layers."), value) for name, value in super().members())

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def child_names(self) -> list[str]:
        return [str(position) for position in range(len(self))]

    def arguments(self) -> dict[str, Any]:
        return {}  # `input_shape` is not among them, since it would run the layers

    @classmethod
    def assemble(cls, children: dict[str, Module], arguments: dict[str, Any]) -> Self:
        if arguments:
            raise ValueError(f"a {cls.__name__} has arguments that do not belong to it")
        return cls(*(children[str(position)] for position in range(len(children))))


@built_in
class Sequential(Numbered):
    """Layers or functions, applied one after another. With an `input_shape` it is built at once."""

    _is_slice = False

    def __init__(
        self, *layers: Callable[..., Any], input_shape: Sequence[int] | None = None
    ) -> None:
        super().__init__(*layers)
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

    def __getitem__(self, index: int | slice) -> Any:
        """A layer; or for a slice, a Sequential that shares those layers."""
        if isinstance(index, slice):
            part = Sequential(*self.layers[index])
            part._training, part._is_slice = self.training, True
            return part
        return self.layers[index]

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        self.layers[index] = as_module(layer)
        if index in (-1, len(self) - 1):
            self.classes = self.task = None  # they were the old head's


@built_in
class Concatenate(Numbered):
    """Gives its input to each branch, and joins their outputs along the channels."""

    def __init__(self, *branches: Callable[..., Any]) -> None:
        if not branches:
            raise ValueError(
                "Concatenate needs its branches, as in Concatenate(nn.Identity(), layer)"
            )
        super().__init__(*branches)

    def forward(self, x: Tensor) -> Tensor:
        return concatenate([branch(x) for branch in self.layers], -1)

    def __getitem__(self, index: int) -> Module:
        return self.layers[index]


@built_in
class Residual(Activated):
    """`activation(main(x) + shortcut(x))`, where the default shortcut is `x` itself."""

    def __init__(
        self, main: Module, shortcut: Module | None = None, *, activation: Activation = None
    ) -> None:
        self.main, self.shortcut = (
            as_module(main),
            None if shortcut is None else as_module(shortcut),
        )
        self.activation = check_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        y, bypass = self.main(x), x if self.shortcut is None else self.shortcut(x)
        if y.shape != bypass.shape:
            raise ShapeError(f"the main branch gives {y.shape} but the shortcut {bypass.shape}")
        return activate(self.activation, y + bypass)

    def child_names(self) -> list[str]:
        return ["main", "shortcut", *super().child_names()]
