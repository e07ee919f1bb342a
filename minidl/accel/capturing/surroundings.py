"""What a step's Python can reach besides its arguments: closures, globals and attributes.

A replay has their values built in, so it is right only while they stay as they were.
"""

import dis
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from random import Random, SystemRandom
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from minidl.core.tensor import Tensor
from minidl.optim.base import Optimizer

LIBRARIES = {"minidl", "minidl_kernels", "numpy", *sys.stdlib_module_names} - {"__main__"}
# What Python or minidl looks up, though the user's code does not name it.
UNNAMED = {"forward", "function", "rule", "settings", "__wrapped__", "__call__", "__getattr__"}
UNNAMED |= {"__getitem__", "__iter__", "__len__", "__bool__", "__float__", "__array__", "__enter__"}
REFLECTIVE = {"getattr", "hasattr", "vars", "asdict", "astuple", "__dict__"}  # of any attribute
# These give values that differ from call to call, and from no place that could be watched.
VOLATILE = {"default_rng", "urandom", "environ", "getenv", "time", "perf_counter", "monotonic"}
GENERATORS = np.random.Generator, np.random.RandomState, Random
CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
CONTAINERS = list, set, dict, deque, bytearray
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
        self.names, self.read = {*UNNAMED}, set[str]()  # in the code; and those not just tallied
        self.is_opaque = False  # whether something can change unseen, as an iterator does
        self.seen: dict[tuple[int, str], Any] = {}
        self.owners: list[tuple[Any, list[Any], set[str]]] = []  # with their dicts, and names left
        self.todo, self.bytes = [(root, "") for root in roots], 0
        while self.todo and self.can_be_watched:
            while self.todo and self.can_be_watched:
                self._visit(*self.todo.pop())
            for owner in self.owners:
                self._follow_attributes(*owner)
        del self.todo, self.seen, self.owners

    @property
    def can_be_watched(self) -> bool:
        is_small = len(self.places) <= MAX_PLACES and self.bytes <= MAX_BYTES
        return is_small and not self.is_opaque and self.names.isdisjoint(VOLATILE)

    def changes(self) -> list[Place]:
        return [place for place in self.places if place.has_changed()]

    def is_tally(self, place: Place) -> bool:
        """Whether the code reads it only to add to it, as `calls += 1` does."""
        return bool(place.name) and place.name not in self.read

    def _watch(self, read: Callable[[], Any], name: str) -> None:
        self.places.append(Place(read, value := read(), name))
        self.todo.append((value, name))

    def _visit(self, value: Any, name: str) -> None:
        key = id(value), name if isinstance(value, CONTAINERS) else ""  # a tally may have an alias
        if value is None or isinstance(value, (*VALUES, Tensor)) or key in self.seen:
            return
        self.seen[key] = value
        if isinstance(value, np.ndarray):
            self.bytes += value.nbytes
            if self.can_be_watched:
                self.places.append(Place(value.tobytes, value.tobytes(), name))
        elif isinstance(value, Iterator | SystemRandom):
            self.is_opaque = True
        elif isinstance(value, GENERATORS):
            self.places.append(Place(partial(random_state, value), random_state(value), ""))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self.todo += [(getattr(value, "__func__", None), ""), (value.__self__, "")]
        elif isinstance(value, partial):
            self.todo += [(value.func, ""), (value.args, name), (value.keywords, name)]
        elif isinstance(value, property | staticmethod | classmethod):
            self.todo.append((getattr(value, "fget", None) or value.__func__, ""))  # type: ignore[union-attr]
        elif isinstance(value, tuple):
            self.bytes += 1000 * len(value)
            self.todo += [(item, name) for item in value[:MAX_PLACES]]
        elif isinstance(value, CONTAINERS):
            self._watch(partial(_items, value), name)
        elif not _is_library(value):
            self._add_owner(value)

    def _visit_function(self, function: FunctionType) -> None:
        self._add_owner(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if _is_library(function):  # such as a decorator's wrapper
                self.todo += [(f, "") for f in [_contents(cell)] if callable(f)]
            else:
                self._watch(partial(_contents, cell), name)
        if not _is_library(function):
            self.todo += [(function.__defaults__, ""), (function.__kwdefaults__, "")]
            names, read, variables, imported = _mentions(function.__code__)
            self.names |= names
            self.read |= read
            self.todo += [(sys.modules.get(name), "") for name in imported]
            for name in function.__globals__.keys() & (names if "globals" in names else variables):
                self._watch(partial(function.__globals__.get, name), name)

    def _add_owner(self, owner: Any) -> None:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        spaces: list[Any] = [vars(kind) for kind in classes if not _is_library(kind)]
        spaces.append(getattr(owner, "__dict__", {}))
        self.owners.append((owner, spaces, set().union(*spaces)))

    def _follow_attributes(self, owner: Any, spaces: list[Any], untried: set[str]) -> None:
        names = untried & self.names
        if self.names & REFLECTIVE and not isinstance(owner, Optimizer | ModuleType | type):
            names |= untried & spaces[-1].keys()
            self.places.append(Place(partial(len, spaces[-1]), len(spaces[-1]), ""))
        untried -= names
        for name in names:
            if any(isinstance(space.get(name), MemberDescriptorType) for space in spaces):
                self._watch(partial(getattr, owner, name, None), name)
                continue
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


class Mentions(NamedTuple):
    names: set[str]  # a string may be one too
    read: set[str]  # those that are not just tallied
    globals: set[str]
    imports: set[str]


@cache
def _mentions(code: CodeType) -> Mentions:
    found = Mentions(set(), set(), set(), set())
    steps = [i for i in dis.get_instructions(code) if i.opname not in ("COPY", "EXTENDED_ARG")]
    for position, step in enumerate(steps):
        if isinstance(value := step.argval, CodeType):
            for ours, inner in zip(found, _mentions(value)):
                ours |= inner
        elif isinstance(value, str) and "FAST" not in step.opname:
            found.names.add(value)
            is_load = step.opname.startswith("LOAD") and step.opname != "LOAD_CLOSURE"
            if is_load and not _is_tallied(steps[position : position + 5]):
                found.read.add(value)
            if step.opname.endswith(("_GLOBAL", "_NAME")):
                (found.imports if step.opname == "IMPORT_NAME" else found.globals).add(value)
    return found


def _is_tallied(steps: list[dis.Instruction]) -> bool:
    """Whether the first loads a name in `calls += 1`, `counts["calls"] += 1` or `calls.append`."""
    first, *words = ["1" if step.opname in CONSTANTS else step.argrepr or "[]" for step in steps]
    as_key = [["[]", "1", "+="]] * (first == "1")
    forms = [["1", "+="], ["1", "[]", "1", "+="], *as_key]
    return any(words[: len(form)] == form for form in forms) or steps[1].argval == "append"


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
