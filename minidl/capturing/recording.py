"""A step as a graph, and the arrays whose addresses the graph holds."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from minidl import replays
from minidl.capturing.arguments import Arguments, OnHost, is_on_gpu, remade, stand_in
from minidl.capturing.rehearsal import Rehearsal, alive
from minidl.errors import CaptureError
from minidl.tensor import Tensor
from minidl_kernels import Array


class Home:
    """The array in which every recording updates one tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.array, self.device = tensor.own_storage(), tensor.device
        tensor.home = weakref.ref(self)

    def fits(self, tensor: Tensor) -> bool:
        ours = self.device, self.array.shape, self.array.dtype
        return (tensor.device, tensor.shape, tensor.dtype) == ours

    def take_back(self, tensor: Tensor) -> bool:
        """Have the tensor hold this array again, as after `assign`, unless others can see it."""
        if tensor._value is self.array:
            return not tensor.is_shared
        if not (self.fits(tensor) and _holders(self) == _NO_OTHERS):
            return False
        self.array[...] = tensor.array
        tensor._value = self.array
        return True


class Recording(replays.Recorder):
    """Tensors that the step only reads are left alone, since other threads may be using them."""

    def __init__(self, step: Callable[..., Any], arguments: Arguments, last: Rehearsal) -> None:
        """Nothing is computed here, so an error loses nothing."""
        written = {id(x): x for x in alive(last.written)}
        if last.changes_arguments:
            raise CaptureError("it changes an argument in place: return the new value instead")
        if not all(map(is_on_gpu, written.values())):
            raise CaptureError("it changes a tensor on the CPU")
        read = [(x, x.array) for x in alive([ref for ref, _ in last.older]) if id(x) not in written]
        self.rehearsal, self.backend = last, arguments.backend
        self.homes = [(weakref.ref(x), _home_for(x)) for x in written.values()]
        self.sources = [(weakref.ref(x), weakref.ref(array)) for x, array in read]
        # The graph has its own copy of these. Held here, they cannot change in place unseen.
        self.on_host = [array for x, array in read if not is_on_gpu(x)]
        self.inputs = list(map(self.input_for, arguments.values))
        self.readable = {id(x) for x in [*self.inputs, *(x for x, _ in read)]}
        self.writable = set(written)
        self.graph, self.chores, self.late_chores = self.backend.graph(), [], []
        pairs = [(x, home) for x, (_, home) in zip(written.values(), self.homes)]
        try:
            with self.graph.recording(), replays.watching(self):
                values = [stand_in(x, x.array) if is_on_gpu(x) else x for x in self.inputs]
                self.result = _finish(arguments.call(step, values), pairs)
        finally:
            for tensor, home in pairs:
                tensor._value, tensor.device = home.array, home.device
            last.forget_gradients()

    def input_for(self, x: Any) -> Any:
        if is_on_gpu(x):
            return stand_in(x, self.backend.empty(x.shape, x.dtype))
        return OnHost(x) if isinstance(x, Tensor) else x

    def note(self, what: Any, use: replays.Use) -> None:
        if use == "made":
            self.writable.add(id(what))
        known = id(what) in self.writable or (use == "read" and id(what) in self.readable)
        if not known and use != "consulted":
            raise CaptureError("it uses other tensors than it did in the call before")

    @contextmanager
    def ready(self) -> Iterator[bool]:
        """Whether a replay would do what the step does. Meanwhile no thread can free its arrays."""
        held = [(ref(), array()) for ref, array in self.sources]
        same = all(tensor is not None and tensor._value is array for tensor, array in held)
        yield same and self.take_back_weights() and self.rehearsal.still_holds()

    def take_back_weights(self) -> bool:
        for ref, home in self.homes:
            if (tensor := ref()) is None or tensor.home() is not home or not home.take_back(tensor):
                return False
        return True

    def replay(self, arguments: Arguments) -> Any:
        for ours, given in zip(self.inputs, arguments.values):
            if isinstance(ours, OnHost):
                ours._value = given.array
            elif isinstance(ours, Tensor):
                self.backend.overwrite(ours.array, given.array)
        for chore in (*self.chores, *self.late_chores):
            chore()
        self.graph.launch()
        return remade(self.result, _copy)  # or the next replay would change it


def _finish(result: Any, pairs: list[tuple[Tensor, Home]]) -> Any:
    """Copy new values home. By way of other arrays, since one may lie in another's home."""
    moved = [(x, home) for x, home in pairs if x._value is not home.array]
    if not all(home.fits(x) for x, home in moved):
        raise CaptureError("it changes a tensor's type or device")
    result = remade(result, _copy)  # a result may be a weight, which must stay unshared
    for array, (_, home) in zip([_copy(x) for x, _ in moved], moved):
        home.array[...] = array
    return result


def _copy(tensor: Tensor) -> Array:
    return tensor.backend.upload(tensor.array, tensor.dtype)


def _home_for(tensor: Tensor) -> Home:
    home: Home | None = tensor.home()
    return home if home and home.take_back(tensor) else Home(tensor)


def _holders(home: Any) -> int:
    return sys.getrefcount(home.array)


_NO_OTHERS = _holders(SimpleNamespace(array=object()))  # measured, as in storage.py
