"""A step as a graph, and the arrays whose addresses the graph holds."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minidl.accel.capturing.arguments import (
    Arguments,
    HostArgument,
    is_on_gpu,
    map_tensors,
    placeholder,
)
from minidl.accel.capturing.rehearsal import Rehearsal, alive
from minidl.accel.updates import NextSettings
from minidl.core import hooks
from minidl.core.graph import Op
from minidl.core.tensor import Tensor, record
from minidl.errors import CaptureError
from minidl.ops.host import FromHost, HostCall
from minidl.runtime import sharing
from minidl.runtime.watching import Access, Watcher, watched_by
from minidl_kernels import Array

HostCallback = Callable[[], object]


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
            return not tensor.is_shared
        if not self.fits(tensor) or sharing.is_shared(self, "array"):
            return False
        self.array[...] = tensor.array
        tensor._value = self.array
        return True


class Recording(Watcher):
    """Tensors that the step only reads are left alone, since other threads may be using them."""

    dry_run = True

    def __init__(self, step: Callable[..., Any], arguments: Arguments, last: Rehearsal) -> None:
        """Nothing is computed here, so an error loses nothing."""
        written = {id(x): x for x in alive(last.written)}
        if last.changes_arguments:
            raise CaptureError("it changes an argument in place: return the new value instead")
        if not all(map(is_on_gpu, written.values())):
            raise CaptureError("it changes a tensor on the CPU")
        read = [
            (x, x.array) for x in alive([ref for ref, _ in last.external]) if id(x) not in written
        ]
        self.rehearsal, self.backend = last, arguments.backend
        self.buffers = [(weakref.ref(x), _buffer_for(x)) for x in written.values()]
        self.sources = [(weakref.ref(x), weakref.ref(array)) for x, array in read]
        # The graph has its own copy of these. Held here, they cannot change in place unseen.
        self.on_host = [array for x, array in read if not is_on_gpu(x)]
        self.inputs = list(map(self.input_for, arguments.values))
        self.readable = {id(x) for x in [*self.inputs, *(x for x, _ in read)]}
        self.writable, self.graph = set(written), self.backend.graph()
        self.callbacks: list[HostCallback] = []  # what the host must do before each replay
        self.last_callbacks: list[HostCallback] = []  # once no check of labels can fail
        pairs = [(x, buffer) for x, (_, buffer) in zip(written.values(), self.buffers)]
        try:
            with self.graph.recording(), watched_by(self), hooks.attached(self.postpone):
                values = [placeholder(x, x.array) if is_on_gpu(x) else x for x in self.inputs]
                self.result = _finish(arguments.call(step, values), pairs)
        finally:
            for tensor, buffer in pairs:
                tensor._value, tensor.device = buffer.array, buffer.device
            last.forget_gradients()

    def postpone(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        """For the hook: a call on the host does not run now, but before each replay."""
        if not isinstance(op, HostCall):
            return run(op, inputs)
        if any(map(is_on_gpu, op.arguments)):
            raise CaptureError(
                f"its {op.what} are on the GPU, from where they must be fetched to be checked"
            )
        if not isinstance(op, FromHost):
            self.callbacks.append(op.call)
            return record(op, inputs, None)
        backend = self.backend
        if op.output_device != backend.device:
            raise CaptureError(f"part of it runs on the {op.output_device}")
        with self.graph.paused():
            array = backend.empty(op.shape, op.dtype)
        callbacks = self.last_callbacks if isinstance(op, NextSettings) else self.callbacks
        callbacks.append(lambda: backend.overwrite(array, op.call()))
        return record(op, inputs, array)

    def input_for(self, x: Any) -> Any:
        if is_on_gpu(x):
            return placeholder(x, self.backend.empty(x.shape, x.dtype))
        return HostArgument(x) if isinstance(x, Tensor) else x

    def note(self, what: Any, access: Access) -> None:
        if access == "made":
            self.writable.add(id(what))
        known = id(what) in self.writable or (access == "read" and id(what) in self.readable)
        if not known and access != "consulted":
            raise CaptureError("it uses other tensors than it did in the call before")

    @contextmanager
    def ready(self) -> Iterator[bool]:
        """Whether a replay would do what the step does. Meanwhile no thread can free its arrays."""
        held = [(ref(), array()) for ref, array in self.sources]
        same = all(tensor is not None and tensor._value is array for tensor, array in held)
        yield same and self.reclaim_weights() and self.rehearsal.still_holds()

    def reclaim_weights(self) -> bool:
        for ref, buffer in self.buffers:
            if (
                (tensor := ref()) is None
                or tensor.static_buffer() is not buffer
                or not buffer.reclaim(tensor)
            ):
                return False
        return True

    def replay(self, arguments: Arguments) -> Any:
        for ours, given in zip(self.inputs, arguments.values):
            if isinstance(ours, HostArgument):
                ours._value = given.array
            elif isinstance(ours, Tensor):
                self.backend.overwrite(ours.array, given.array)
        for callback in (*self.callbacks, *self.last_callbacks):
            callback()
        self.graph.launch()
        return map_tensors(self.result, _copy)  # or the next replay would change it


def _finish(result: Any, pairs: list[tuple[Tensor, StaticBuffer]]) -> Any:
    """Copy new values into their buffers, by way of copies: one may lie in another's buffer."""
    moved = [(x, buffer) for x, buffer in pairs if x._value is not buffer.array]
    if not all(buffer.fits(x) for x, buffer in moved):
        raise CaptureError("it changes a tensor's type or device")
    result = map_tensors(result, _copy)  # a result may be a weight, which must stay unshared
    for array, (_, buffer) in zip([_copy(x) for x, _ in moved], moved):
        buffer.array[...] = array
    return result


def _copy(tensor: Tensor) -> Array:
    return tensor.backend.upload(tensor.array, tensor.dtype)


def _buffer_for(tensor: Tensor) -> StaticBuffer:
    buffer: StaticBuffer | None = tensor.static_buffer()
    return buffer if buffer and buffer.reclaim(tensor) else StaticBuffer(tensor)
