"""What a step's Python can reach besides its arguments: closures, globals and attributes.

A replay has their values built in, so it is right only while they stay as they were.
"""

import dis
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from random import Random
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.core.tensor import Tensor
from minidl.optim.base import Optimizer

LIBRARIES = {"minidl", "minidl_kernels", "numpy", *sys.stdlib_module_names} - {"__main__"}
CALLED_UNNAMED = "__call__", "__getitem__", "__getattr__", "__next__", "forward", "rule", "settings"
GENERATORS = np.random.Generator, np.random.RandomState, Random
VALUES = int, float, complex, str, bytes, np.generic

# With more, looking for a change would take longer than a replay saves.
MAX_PLACES, MAX_BYTES = 20_000, 16 << 20


class Place(NamedTuple):
    read: Callable[[], Any]
    value: Any  # as it was
    name: str  # the variable or attribute through which the step gets there. "" if that is unknown

    def has_changed(self) -> bool:
        return not _same(self.read(), self.value)


class Surroundings:
    """Only the attributes are followed that the user's code names, and no library's code."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: list[Place] = []
        self.loads = Counter[str](dict.fromkeys(CALLED_UNNAMED, 0))  # of each name in the code
        self.seen: dict[int, Any] = {}
        self.owners: list[tuple[Any, set[str]]] = []  # each with the names tried on it so far
        self.todo, self.bytes = [(root, "") for root in roots], 0
        while self.todo and not self.is_too_large:
            while self.todo and not self.is_too_large:
                self._visit(*self.todo.pop())
            for owner, tried in self.owners:
                for name in self.loads.keys() - tried:
                    tried.add(name)
                    self._follow_attribute(owner, name)
        del self.todo, self.seen, self.owners

    @property
    def is_too_large(self) -> bool:
        return len(self.places) > MAX_PLACES or self.bytes > MAX_BYTES

    def changes(self) -> list[Place]:
        return [place for place in self.places if place.has_changed()]

    def is_tally(self, place: Place) -> bool:
        """Whether the code reads it only to add to it, as `calls += 1` does."""
        return bool(place.name) and self.loads[place.name] <= 1

    def _watch(self, read: Callable[[], Any], name: str) -> None:
        self.places.append(Place(read, value := read(), name))
        self.todo.append((value, name))

    def _visit(self, value: Any, name: str) -> None:
        if value is None or isinstance(value, (*VALUES, Tensor)) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self.bytes += value.nbytes
            self.places += (
                [] if self.is_too_large else [Place(value.tobytes, value.tobytes(), name)]
            )
        elif isinstance(value, GENERATORS):
            self.places.append(Place(partial(random_state, value), random_state(value), ""))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self.todo += [(value.__func__, ""), (value.__self__, "")]
        elif isinstance(value, partial):
            self.todo += [(value.func, ""), (value.args, name), (value.keywords, name)]
        elif isinstance(value, property | staticmethod | classmethod):
            self.todo.append((getattr(value, "fget", None) or value.__func__, ""))  # type: ignore[union-attr]
        elif isinstance(value, tuple):
            self.bytes += 1000 * len(value)
            self.todo += [(item, name) for item in value[:MAX_PLACES]]
        elif isinstance(value, list | set | dict):
            self._watch(partial(_items, value), name)
        elif not _is_library(value):
            self.owners.append((value, set()))

    def _visit_function(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if _is_library(function):  # such as a decorator's wrapper
                self.todo += [(f, "") for f in [_contents(cell)] if callable(f)]
            else:
                self._watch(partial(_contents, cell), name)
        if not _is_library(function):
            self.todo += [(function.__defaults__, ""), (function.__kwdefaults__, "")]
            self.loads.update(loads := _loads(function.__code__))
            for name in loads.keys() & function.__globals__.keys():
                self._watch(partial(function.__globals__.get, name), name)

    def _follow_attribute(self, owner: Any, name: str) -> None:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        spaces: list[Any] = [vars(kind) for kind in classes if not _is_library(kind)]
        if any(isinstance(space.get(name), MemberDescriptorType) for space in spaces):
            return self._watch(partial(getattr, owner, name, None), name)
        spaces.append(getattr(owner, "__dict__", {}))
        if any(name in space for space in spaces):
            for space in spaces:  # an optimizer reads its own settings, so none is a mere tally
                self._watch(partial(space.get, name), "" if isinstance(owner, Optimizer) else name)


def random_state(generator: Any) -> bytes:
    """Also of the modules `random` and `np.random`."""
    getters = (getattr(generator, name, None) for name in ("getstate", "get_state"))
    return pickle.dumps(next(filter(None, getters), lambda: generator.bit_generator.state)())


def _is_library(value: Any) -> bool:
    """Of a function, a class or a module."""
    if not isinstance(value, FunctionType | type | ModuleType):
        return False
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__module__ if isinstance(value, type) else value.__name__
    return str(name).partition(".")[0] in LIBRARIES


@cache
def _loads(code: CodeType) -> Counter[str]:
    """The names that code mentions, with how often it loads each. A string may be a name too."""
    loads = Counter[str]()
    for instruction in dis.get_instructions(code):
        if isinstance(value := instruction.argval, CodeType):
            loads.update(_loads(value))
        elif isinstance(value, str) and "FAST" not in instruction.opname:
            loads[value] += instruction.opname.startswith("LOAD")
    return loads


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, VALUES) and bool(a == b)
