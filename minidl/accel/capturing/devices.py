"""How each device records a step. A GPU only lists its kernels; the CPU runs them as it goes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.accel.capturing.arguments import Arguments, HostArgument, is_on_gpu
from minidl.accel.capturing.recording import Recording
from minidl.accel.capturing.rehearsal import Rehearsal, alive
from minidl.accel.updates import NextSettings
from minidl.core import constant, hooks
from minidl.core.graph import Op, grad_mode
from minidl.core.tensor import Tensor, record
from minidl.errors import CaptureError
from minidl.ops.host import FromHost, HostCall
from minidl.runtime.storage import Deferred
from minidl.runtime.watching import Access
from minidl_kernels import Array

HostCallback = Callable[[], object]
IN_NUMPY = {constant.Logical, constant.ArgMax}  # ops that call it themselves. None has a gradient


class GpuRecording(Recording):
    """Nothing is computed here, so an error loses nothing."""

    dry_run = True

    def __init__(self, step: Callable[..., Any], arguments: Arguments, last: Rehearsal) -> None:
        super().__init__(arguments, last)
        # The graph has its own copy of these. Held here, they cannot change in place unseen.
        self.on_host = [x.array for x in alive(self.read) if not is_on_gpu(x)]
        self.callbacks: list[HostCallback] = []  # what the host must do before each replay
        self.last_callbacks: list[HostCallback] = []  # once no check of labels can fail
        try:
            with self.watching():
                self.finish(self.call(step, arguments))
        finally:
            self.return_to_buffers()
            last.forget_gradients()

    def input_for(self, x: Tensor) -> Tensor:
        return super().input_for(x) if is_on_gpu(x) else HostArgument(x)

    def on_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        """A call on the host does not run now, but before each replay."""
        if not isinstance(op, HostCall):
            return run(op, inputs)
        if any(map(is_on_gpu, op.arguments)):
            self.refuse(
                f"its {op.what} are on the GPU, from where they must be fetched to be checked"
            )
        if not isinstance(op, FromHost):
            self.callbacks.append(op.call)
            return record(op, inputs, None)
        backend = self.backend
        if op.output_device != backend.device:
            self.refuse(f"part of it runs on the {op.output_device}")
        with self.graph.paused():
            array = backend.empty(op.shape, op.dtype)
        callbacks = self.last_callbacks if isinstance(op, NextSettings) else self.callbacks
        callbacks.append(lambda: backend.overwrite(array, op.call()))
        return record(op, inputs, array)

    def launch(self, arguments: Arguments) -> None:
        for ours, given in zip(self.inputs, arguments.values):
            if isinstance(ours, HostArgument):
                ours._value = given.array
            elif isinstance(ours, Tensor):
                self.backend.overwrite(ours.array, given.array)
        for callback in (*self.callbacks, *self.last_callbacks):
            callback()
        self.graph.launch()


class CpuRecording(Recording):
    """The step really runs, so what cannot be replayed is only noted, as the graph's `problem`."""

    def run(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        graph = self.graph
        for x in filter(_is_tensor, self.inputs):
            graph.add_input(x.array)
        for x in alive(self.read):
            if x.device != "cpu":
                self.refuse("part of it runs on the GPU")
            elif x.requires_grad and grad_mode.enabled:  # some other step is likely to train it
                graph.add_fixed(x.array, keep=False)
            else:  # held by the graph, it cannot change in place unseen
                graph.add_fixed(x.array, "constant")
        for _, buffer in self.buffers:
            graph.add_fixed(buffer.array, keep=False)
        with self.watching():
            result = self.call(step, arguments)
            try:
                self.finish(result)
            except CaptureError as error:
                self.refuse(str(error))
                return result
            del result  # an array that outlives the recording keeps its memory
            self.return_to_buffers()
            if not graph.problem:
                self.rehearsal.forget_gradients()
        self.inputs = []
        return self.results()

    def refuse(self, reason: str) -> None:
        self.graph.problem = self.graph.problem or reason

    def on_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        graph = self.graph
        if op.backend is not self.backend or op.output_device not in (None, "cpu"):
            self.refuse("part of it runs on another back end")
        elif isinstance(op, HostCall):
            given = [x.array for x in op.arguments if isinstance(x, Tensor)]
            return record(op, inputs, graph.call(_with_arrays(op), *given))
        elif type(op) in IN_NUMPY:
            return record(op, inputs, graph.call(op.forward, *[x.array for x in inputs]))
        return run(op, inputs)

    def note(self, what: Any, access: Access) -> None:
        """A copy of an array that NumPy made, such as a result's, would pass for a constant."""
        super().note(what, access)
        if access == "read" and not isinstance(what._value, Deferred):
            self.graph.account_for(what._value)

    def launch(self, arguments: Arguments) -> None:
        self.graph.launch(*[x.array for x in arguments.values if isinstance(x, Tensor)])


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def _with_arrays(op: HostCall) -> Callable[..., Array | None]:
    """The op's call, with arrays to be given for those of its arguments that are tensors."""
    function, fixed = op.function, [None if _is_tensor(x) else [x] for x in op.arguments]
    dtype = op.dtype if isinstance(op, FromHost) else None

    def call(*arrays: Array) -> Array | None:
        given = iter(arrays)
        result = function(*[np.asarray(x[0]) if x else next(given) for x in fixed])
        return None if dtype is None else np.array(result, dtype, order="C")

    return call
