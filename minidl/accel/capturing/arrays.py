"""An array among a step's arguments, on the CPU, where the step was written for an array.

To minidl it is a tensor, whose values a replay can renew. To the step's own code it is still the
array that was given, but using it as one reads its values, and so rules a replay out.
"""

import sys
from itertools import takewhile
from traceback import walk_stack
from typing import Any, Self

import numpy as np

from minidl.core.tensor import Tensor
from minidl_kernels import Array

OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
SPECIAL = "lt le gt ge eq ne neg pos abs invert getitem setitem iter contains repr str"
METHODS = "sum mean max min argmax var std clip squeeze reshape transpose"  # that tensors have too


class ArrayArgument(Tensor):
    given: Array
    is_exposed = False  # whether the step has had the array itself, and so may have written to it

    @classmethod
    def of(cls, given: Array, copy: Array | None = None) -> Self:
        argument = cls(given) if copy is None else cls.wrap(copy)
        argument.given = given
        return argument

    @property
    def array(self) -> Array:
        if self.is_exposed:
            self._value = self.given.copy()
        return super().array

    @property
    def T(self) -> Any:
        return super().T if _is_with_minidl() else _exposed(self).T

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(_exposed(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), None, arguments, options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return function(*_exposed(arguments), **{k: _exposed(x) for k, x in options.items()})


def _exposed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_exposed, value))
    if not isinstance(value, ArrayArgument):
        return value
    value.numpy()  # a recording notices this
    value.is_exposed = True
    return value.given


def _is_with_minidl() -> bool:
    """Whether the step has handed it to a loss, say, or a module: they make arrays tensors."""
    modules = (str(f.f_globals.get("__name__")) for f, _ in walk_stack(sys._getframe(2)))
    in_step = takewhile(lambda name: name != f"{__package__}.arguments", modules)
    return any(name.startswith("minidl.") for name in in_step)


def _define(name: str) -> None:
    def method(self: ArrayArgument, *others: Any, **options: Any) -> Any:
        if hasattr(Tensor, name) and (Tensor in map(type, others) or _is_with_minidl()):
            return getattr(Tensor, name)(self, *others, **options)
        return getattr(_exposed(self), name)(*_exposed(others), **options)

    setattr(ArrayArgument, name, method)


_specials = [side + name for name in OPERATORS.split() for side in ("", "r", "i")] + SPECIAL.split()
for _name in *METHODS.split(), *map("__{}__".format, _specials):
    _define(_name)
