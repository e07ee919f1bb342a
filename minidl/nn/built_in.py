"""What minidl's own modules declare, so that a file can describe one and make it again."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from minidl.nn.module import Module
from minidl.runtime.purity import pure
from minidl_kernels import Shape, Window


class BuiltIn(Module):
    """It keeps each argument of its constructor as an attribute of the same name."""

    buffers: Mapping[str, float] = {}  # tensors that are saved but not trained, and how they start
    input_axis = -2  # of its weight: how many inputs each unit or filter has

    def child_names(self) -> list[str]:
        """The arguments that are modules."""
        return []

    def arguments(self) -> dict[str, Any]:
        """The other arguments."""
        names = [n for n in inspect.signature(type(self)).parameters if n not in self.child_names()]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def tensor_shapes(self, inputs: int) -> dict[str, Shape]:
        """The tensors that it has once it is built, for so many inputs to each unit or filter."""
        return {}

    def window_on(self, x_shape: Shape) -> Window | None:
        """The window that it slides over images of this shape, if it has one."""
        return None

    @classmethod
    def assemble(cls, children: dict[str, Module], arguments: dict[str, Any]) -> Self:
        """A new one, without running it or drawing weights."""
        return cls(**children, **arguments)


class Layer(BuiltIn):
    """One step of a network, with no modules inside it."""

    def _printed_members(self) -> Iterable[tuple[str, Any]]:
        own = self.tensor_shapes(1)  # its arguments say enough about these
        return [(name, member) for name, member in super()._printed_members() if name not in own]


Class = TypeVar("Class", bound=type[BuiltIn])

BUILT_IN: dict[str, type[BuiltIn]] = {}


def built_in(cls: Class) -> Class:
    """Register a class for saving and loading. Its name becomes part of the file format."""
    BUILT_IN[cls.__name__] = pure(cls)
    return cls


def is_built_in(module: Module) -> bool:
    """A subclass is not: it may do anything."""
    return BUILT_IN.get(type(module).__name__) is type(module)
