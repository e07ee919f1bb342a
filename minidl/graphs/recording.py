"""Run a model once, and keep every call of a module or an op, with its values."""

import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from minidl.core import hooks
from minidl.core.graph import Node, Op, grad_mode, set_grad_enabled
from minidl.core.tensor import Tensor
from minidl.nn import Module, observe
from minidl.nn.programs import tensors_in


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"line {self.number} of {self.file}" + (f" (`{text}`)" if text else "")


@dataclass(eq=False)
class Value:
    """A tensor as it was at one moment: `x += y` later gives it another array and node."""

    tensor: Tensor
    array: Any
    node: Node | None
    computed: bool  # in this pass, or given to it


@dataclass(eq=False)
class Call:
    what: Op | Module
    inputs: list[Any]  # Values; for an op, also floats and None
    line: Line
    no_grad: bool  # whether gradients were off, and on around the module that makes the call
    outputs: list[Value] = field(default_factory=list)
    result: Any = None  # as a module returned it
    body: list["Call"] = field(default_factory=list)  # a module's own calls


class Recorder:
    def __init__(self, gradients_everywhere: bool = False) -> None:
        """With `gradients_everywhere`, a module has them even if called under `no_grad`."""
        self.gradients_everywhere = gradients_everywhere
        self.stack: list[Call] = []  # the modules that are running
        self.finished: list[Call] = []  # every call of a module that has returned
        self.in_op = False
        self._grad_was_on = True  # when the innermost module began
        self._by_tensor: dict[int, Value] = {}
        self._by_array: dict[int, Value] = {}

    def run(self, model: Module, *inputs: Tensor) -> Call:
        for x in inputs:
            self.new_value(x)
        with hooks.attached(self._note_op), observe(self._note_module), set_grad_enabled(True):
            model(*inputs)
        return self.finished[-1]

    def new_value(self, tensor: Tensor, computed: bool = True) -> Value:
        with self._inside_op():
            value = Value(tensor, tensor.array, tensor.node, computed)  # read now, so nothing fuses
        self._by_tensor[id(tensor)] = value
        if computed:
            self._by_array.setdefault(id(value.array), value)
        return value

    def known(self, tensor: Any) -> Value | None:
        """After `x += y`, x is known by the array that it took from the sum."""
        value = self._by_tensor.get(id(tensor))
        return (
            value
            if value and value.array is tensor._value
            else self._by_array.get(id(tensor._value))
        )

    def _value(self, x: Any) -> Any:
        return self.known(x) or self.new_value(x, False) if isinstance(x, Tensor) else x

    def _begin(self, what: Op | Module, inputs: Sequence[Any]) -> Call:
        no_grad = self._grad_was_on and not grad_mode.enabled
        call = Call(what, [*map(self._value, inputs)], users_line(), no_grad)
        if self.stack:
            self.stack[-1].body.append(call)
        return call

    def _note_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        if self.in_op:
            return run(op, inputs)
        call = self._begin(op, [*inputs, *op.buffers])
        with self._inside_op():
            result = run(op, inputs)
        call.outputs = [self.new_value(result, computed=bool(inputs))]
        return result

    def _note_module(
        self, module: Module, inputs: tuple[Any, ...], forward: Callable[..., Any]
    ) -> Any:
        call = self._begin(module, tensors_in([inputs, getattr(forward, "keywords", {})]))
        outer, self._grad_was_on = self._grad_was_on, grad_mode.enabled or self.gradients_everywhere
        self.stack.append(call)
        try:
            with set_grad_enabled(self._grad_was_on):
                call.result = self.call_module(module, inputs, forward)
        finally:
            self.stack.pop()
            self._grad_was_on = outer
        call.outputs = [*map(self._value, tensors_in(call.result))]
        self.finished.append(call)
        return call.result

    def call_module(
        self, module: Module, inputs: tuple[Any, ...], forward: Callable[..., Any]
    ) -> Any:
        return forward(*inputs)

    @contextmanager
    def _inside_op(self) -> Iterator[None]:
        outer, self.in_op = self.in_op, True
        try:
            yield
        finally:
            self.in_op = outer


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("minidl", "minidl_kernels", "numpy", "contextlib")


def users_line() -> Line:
    """The innermost line on the stack that is not a library's."""
    lines = (Line(f.f_code.co_filename, f.f_lineno) for f in frames() if is_users(f))
    return next(lines, Line("minidl", 0))
