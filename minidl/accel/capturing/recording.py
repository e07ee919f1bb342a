"""A step as a graph, and the arrays whose addresses the graph holds."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import call, is_
from typing import Any

from minidl.accel.capturing.arguments import Arguments, map_tensors, placeholder
from minidl.accel.capturing.rehearsal import Rehearsal, alive
from minidl.core import hooks
from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.errors import CaptureError
from minidl.runtime import sharing
from minidl.runtime.watching import Access, Watcher, watched_by
from minidl_kernels import Array

MISSING = object()


class StaticBuffer:
    """The array in which every recording updates one tensor: a graph holds fixed addresses."""

    def __init__(self, tensor: Tensor) -> None:
        self.array, self.device = tensor.writable_array(), tensor.device
        tensor.static_buffer = weakref.ref(self)

    def fits(self, tensor: Tensor) -> bool:
        ours = self.device, self.array.shape, self.array.dtype
        return (tensor.device, tensor.shape, tensor.dtype) == ours

    def reclaim(self, tensor: Tensor) -> bool:
        """Have the tensor hold this array again, as after `assign`, unless others can see it."""
        if tensor._value is self.array:
            return not sharing.is_shared(self, "array", known=1)
        if not self.fits(tensor) or sharing.is_shared(self, "array"):
            return False
        self.array[...] = tensor.array
        tensor._value = self.array
        return True


class Recording(Watcher):
    """What both devices share. `devices.py` has the rest.

    Tensors that the step only reads are left alone, since other threads may be using them.
    """

    result: Any

    def __init__(self, arguments: Arguments, last: Rehearsal) -> None:
        self.rehearsal, self.backend, self.replays = last, arguments.backend, 0
        written = {id(x): x for x in alive(last.written)}
        if last.changes_arguments:
            raise CaptureError("it changes an argument in place: return the new value instead")
        for x in written.values():
            if x.device != self.backend.device:
                raise CaptureError(f"it changes a tensor on the {x.device.upper()}")
        read = [x for x in alive(last.external) if id(x) not in written]
        self.buffers = [(weakref.ref(x), _buffer_for(x)) for x in written.values()]
        self.read, self.sources = [*map(weakref.ref, read)], [weakref.ref(x.array) for x in read]
        self.inputs = [self.input_for(x) if isinstance(x, Tensor) else x for x in arguments.values]
        self.readable, self.writable = set(map(id, self.inputs + read)), set(written)
        self.graph: Any = self.backend.graph()

    def input_for(self, x: Tensor) -> Tensor:
        """What stands for an argument while the step is recorded."""
        return placeholder(x, self.backend.upload(x.array, x.dtype))

    def on_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        """For the hook."""
        raise NotImplementedError

    def refuse(self, reason: str) -> None:
        raise CaptureError(reason)

    def launch(self, arguments: Arguments) -> None:
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.graph.recording(), watched_by(self), hooks.attached(self.on_op):
            yield

    def call(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        """With placeholders of its own, which the step is free to change."""
        own = [isinstance(x, Tensor) and x.device == self.backend.device for x in self.inputs]
        values = [placeholder(x, x.array) if is_own else x for x, is_own in zip(self.inputs, own)]
        return arguments.call(step, values)

    def finish(self, result: Any) -> None:
        """Copy new values into their buffers, by way of copies: one may lie in another's buffer."""
        moved = [(x, buffer) for x, buffer in self.pairs() if x._value is not buffer.array]
        if not all(buffer.fits(x) for x, buffer in moved):
            raise CaptureError("it changes a tensor's type or device")
        self.result = map_tensors(result, _copy)  # it may be a weight, which must stay unshared
        for array, (_, buffer) in zip([_copy(x) for x, _ in moved], moved):
            self.backend.overwrite(buffer.array, array)

    def pairs(self) -> list[tuple[Tensor, StaticBuffer]]:
        return [(x, buffer) for ref, buffer in self.buffers if (x := ref()) is not None]

    def return_to_buffers(self) -> None:
        for tensor, buffer in self.pairs():
            tensor._value, tensor.device = buffer.array, buffer.device

    def note(self, what: Any, access: Access) -> None:
        if access == "made":
            self.writable.add(id(what))
        known = id(what) in self.writable or (access == "read" and id(what) in self.readable)
        if not known and access in ("read", "written"):
            self.refuse("it uses other tensors than it did in the call before")

    @contextmanager
    def ready(self) -> Iterator[bool]:
        """Whether a replay would do what the step does. Meanwhile no thread can free its arrays."""
        held = [*map(call, self.sources)]
        values = [MISSING if x is None else x._value for x in map(call, self.read)]
        same = all(map(is_, held, values))
        yield same and self.reclaim_weights() and self.rehearsal.still_holds()

    def reclaim_weights(self) -> bool:
        pairs = self.pairs()
        return len(pairs) == len(self.buffers) and all(
            tensor.static_buffer() is buffer and buffer.reclaim(tensor) for tensor, buffer in pairs
        )

    def replay(self, arguments: Arguments) -> Any:
        self.launch(arguments)
        self.replays += 1
        return self.results()

    def results(self) -> Any:
        return map_tensors(self.result, _copy)  # or the next replay would change them


def _copy(tensor: Tensor) -> Array:
    return tensor.backend.upload(tensor.array, tensor.dtype)


def _buffer_for(tensor: Tensor) -> StaticBuffer:
    buffer: StaticBuffer | None = tensor.static_buffer()
    return buffer if buffer and buffer.reclaim(tensor) else StaticBuffer(tensor)
