"""A recorder that also notices what a list of steps could not repeat."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from minidl.core.graph import Op, no_grad
from minidl.core.movement import Reshape
from minidl.core.tensor import Tensor
from minidl.graphs.recording import Call, Recorder, Value, frames, is_users, users_line
from minidl.nn import Module, observe
from minidl.nn.graph import is_described
from minidl.nn.programs import tensors_in
from minidl.ops.batch_norm import batch_norm
from minidl.runtime.watching import Access, Watcher, watched_by
from minidl_kernels import Shape

_current = threading.local()

# Code may treat only a large batch differently, as by taking it in chunks. A real one would be
# slow, so one pass has a batch of the first size, and tells `forward` that it has the second.
REAL_BATCH, PRETENDED_BATCH = 7, 1031


class WatchfulRecorder(Recorder, Watcher):
    def __init__(self, model: Module, whole: set[int]) -> None:
        """The modules with the ids in `whole` are run without a look inside."""
        super().__init__()
        self.whole = whole
        self.state = {id(tensor): name for name, tensor in model.state().items()}
        self.problem: str | None = None  # kept, not raised, since `forward` might catch it
        self.pretends = False
        self.asked_for_batch = False
        self.settings: dict[int, bool] = {}  # by id, each mode and `requires_grad` at the start
        self.measuring: set[int] = set()  # by id, the modules whose code has asked for a size

    def run(self, model: Module, *inputs: Tensor) -> Call:
        _current.recorder, self.settings = self, _settings(model)
        try:
            with watched_by(self):
                return super().run(model, *inputs)
        finally:
            _current.recorder = None

    def _begin(self, what: Op | Module, inputs: Sequence[Any]) -> Call:
        used = (
            _settings(what)
            if isinstance(what, Module)
            else {id(x): x.requires_grad for x in tensors_in(inputs)}
        )
        if any(self.settings.get(key, now) != now for key, now in used.items()):
            self.refuse("uses a part whose mode or requires_grad `forward` has changed")
        return super()._begin(what, inputs)

    def call_module(
        self, module: Module, inputs: tuple[Any, ...], forward: Callable[..., Any]
    ) -> Any:
        if id(module) not in self.whole:
            return self._apart_from(inputs, forward(*inputs))
        # In evaluation a layer gives the same shapes, and changes no statistics.
        with self._inside_op(), observe(None), module.in_mode(False), no_grad():
            result = self._apart_from(inputs, forward(*inputs))
        for tensor in tensors_in(result):
            self.new_value(tensor)
        return result

    def _apart_from(self, inputs: tuple[Any, ...], result: Any) -> Any:
        """Dropout returns its input in evaluation, and the two must not be taken for one value."""
        return (
            result[...]
            if isinstance(result, Tensor) and any(result is x for x in inputs)
            else result
        )

    def new_value(self, tensor: Tensor, computed: bool = True) -> Value:
        if computed:
            tensor.__class__ = Measured
        return super().new_value(tensor, computed)

    def note(self, what: Any, access: Access) -> None:
        if self.in_op or not self.stack or not isinstance(what, Tensor) or access == "made":
            return
        if is_described(self.stack[-1].what) or _called_from(batch_norm):  # type: ignore[arg-type]
            return
        name, value = self.state.get(id(what)), self.known(what)
        if name and access == "written":
            self.refuse(f"changes the tensor {name!r}")
        elif _called_from(Tensor._become):  # `x += y` is an op, and then this
            return
        elif (value and value.computed) or (name and what.dtype.kind == "f"):
            self.refuse("reads a tensor's values, to branch on them or to compute with NumPy")

    def refuse(self, reason: str) -> None:
        self.problem = self.problem or f"{users_line()} {reason}"


def _settings(module: Module) -> dict[int, bool]:
    modes = {id(m): m.training for m in module.modules()}
    return modes | {id(tensor): tensor.requires_grad for tensor in module.state().values()}


def _called_from(function: Any) -> bool:
    return any(frame.f_code is function.__code__ for frame in frames())


def _note_measuring() -> None:
    recorder = getattr(_current, "recorder", None)
    if recorder and recorder.stack and is_users(sys._getframe(2)):
        recorder.measuring.add(id(recorder.stack[-1].what))


class Measured(Tensor):
    """Code that asks for a picture's size may branch on it, where no trial size would show that."""

    @property
    def shape(self) -> Any:
        return self._shape_for(sys._getframe(1))

    def __len__(self) -> int:
        return self._shape_for(sys._getframe(1))[0] if self.ndim else super().__len__()

    def _shape_for(self, caller: FrameType) -> Shape:
        shape, recorder = self._value.shape, getattr(_current, "recorder", None)
        if not (recorder and is_users(caller)):
            return shape
        recorder.asked_for_batch = True
        lies = recorder.pretends and shape[:1] == (REAL_BATCH,)
        return _Shape((PRETENDED_BATCH, *shape[1:]) if lies else shape)

    def reshape(self, *shape: Any) -> Tensor:
        """The one use of the batch size that steps can repeat."""
        lengths = Reshape(shape).shape
        if getattr(getattr(_current, "recorder", None), "pretends", False):
            lengths = tuple(
                n if n % PRETENDED_BATCH else n // PRETENDED_BATCH * REAL_BATCH for n in lengths
            )
        return super().reshape(lengths)

    @property
    def size(self) -> int:
        _note_measuring()
        return super().size


class _Shape(tuple[int, ...]):
    def __getitem__(self, index: Any) -> Any:
        if index not in (
            0,
            -1,
            len(self) - 1,
            slice(1),
            slice(-1, None),
        ):  # the batch and the channels
            _note_measuring()
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        _note_measuring()
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        _note_measuring()
        return super().__eq__(other)

    __hash__ = tuple.__hash__
