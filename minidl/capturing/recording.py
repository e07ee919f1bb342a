"""A step as a graph, and the arrays whose addresses the graph holds."""

import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from minidl import replays
from minidl.capturing.arguments import Arguments, OnHost, remade, stand_in
from minidl.capturing.rehearsal import Rehearsal
from minidl.errors import CaptureError
from minidl.tensor import Tensor
from minidl_kernels import Array


class Home:
    """The array in which every recording reads and updates one tensor."""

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


class Recording(replays.Watcher):
    def __init__(self, step: Callable[..., Any], arguments: Arguments, seen: Rehearsal) -> None:
        """Nothing is computed or changed here, so an error loses nothing."""
        self.seen, self.backend, self.chores = seen, arguments.backend, []
        tensors = [tensor for ref, _ in seen.tensors if (tensor := ref()) is not None]
        # A graph has its own copy of what was on the CPU. Held here, those cannot change unseen.
        self.copied = [(weakref.ref(x), x.array) for x in tensors if not _is_on_gpu(x)]
        self.inputs = [self.input_for(x) for x in arguments.values]
        self.known = {id(x) for x in [*tensors, *self.inputs]}
        tensors = list(filter(_is_on_gpu, tensors))
        self.homes = [(weakref.ref(tensor), _home_for(tensor)) for tensor in tensors]
        self.graph = self.launches = self.backend.graph()
        try:
            with self.launches.recording(), replays.watching(self):
                values = [stand_in(x, x.array) if _is_on_gpu(x) else x for x in self.inputs]
                self.result = self.finish(arguments.call(step, values), tensors)
        finally:
            for tensor, (_, home) in zip(tensors, self.homes):
                tensor._value, tensor.device = home.array, home.device
            seen.forget_gradients()

    def input_for(self, x: Any) -> Any:
        if _is_on_gpu(x):
            return stand_in(x, self.backend.empty(x.shape, x.dtype))
        return OnHost(x) if isinstance(x, Tensor) else x

    def note(self, tensor: Tensor, use: replays.Use) -> None:
        if use == "made":
            self.known.add(id(tensor))
        elif id(tensor) not in self.known:
            raise CaptureError("it uses other tensors than it did in the call before")

    def finish(self, result: Any, tensors: list[Tensor]) -> Any:
        """Copy new values home. By way of other arrays, since one may lie in another's home."""
        moved = [
            (x, home) for x, (_, home) in zip(tensors, self.homes) if x._value is not home.array
        ]
        if not all(home.fits(x) for x, home in moved):
            raise CaptureError("it changes a tensor's type or device")
        result = remade(result, _copy if moved else lambda tensor: tensor.array)
        for array, (_, home) in zip([_copy(x) for x, _ in moved], moved):
            home.array[...] = array
        return result

    def is_ready(self) -> bool:
        for ref, home in self.homes:
            if (tensor := ref()) is None or tensor.home() is not home or not home.take_back(tensor):
                return False
        same = all(getattr(ref(), "_value", None) is array for ref, array in self.copied)
        return same and self.seen.is_unchanged()

    def replay(self, arguments: Arguments) -> Any:
        for ours, given in zip(self.inputs, arguments.values):
            if isinstance(ours, OnHost):
                ours._value = given.array
            elif isinstance(ours, Tensor):
                self.backend.overwrite(ours.array, given.array)
        for chore in self.chores:
            chore()
        self.launches.launch()
        return remade(self.result, _copy)  # or the next replay would change it


def _is_on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.backend.captures


def _copy(tensor: Tensor) -> Array:
    return tensor.backend.upload(tensor.array, tensor.dtype)


def _home_for(tensor: Tensor) -> Home:
    home: Home | None = tensor.home()
    return home if home and home.take_back(tensor) else Home(tensor)


def _holders(home: Any) -> int:
    return sys.getrefcount(home.array)


_NO_OTHERS = _holders(SimpleNamespace(array=object()))  # measured, as in storage.py
