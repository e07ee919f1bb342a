"""Run a step as usual, and find out which tensors and modules it depends on."""

import gc
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from minidl import replays
from minidl.capturing.arguments import Arguments, remade, stand_in
from minidl.errors import CaptureError
from minidl.nn import Module, observe
from minidl.tensor import Tensor

SETTLING = 3  # calls in a row that may make lasting tensors, such as an optimizer's state


class Rehearsal(replays.Watcher):
    """Tensors are held weakly: one that the user drops can no longer be what the step means."""

    def __init__(self) -> None:
        self.unsettled = 0
        self.finished = False

    def run(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        self.finished = False
        self.seen: dict[int, tuple[weakref.ref[Tensor], set[replays.Use]]] = {}
        self.modules: dict[int, Module] = {}
        values = [self.lend(x) if isinstance(x, Tensor) else x for x in arguments.values]
        with replays.watching(self), observe(self.enter):
            result = arguments.call(step, values)
        result, values = remade(result, lambda tensor: tensor.array), []
        self.updated = [ref for ref, uses in self.seen.values() if "written" in uses]
        self.forget_gradients()
        older = _alive([ref for ref, uses in self.seen.values() if "made" not in uses])
        self.tensors = [(weakref.ref(tensor), tensor.requires_grad) for tensor in older]
        self.outlines = [(module, _outline(module)) for module in self.modules.values()]
        self.finished = True
        return result

    def lend(self, x: Tensor) -> Tensor:
        """The caller's own tensor would look like one that the step depends on."""
        tensor = stand_in(x, x.array)
        self.note(tensor, "made")
        return tensor

    def note(self, tensor: Tensor, use: replays.Use) -> None:
        known = self.seen.get(id(tensor))
        if known is None or known[0]() is not tensor:  # ids are reused
            known = self.seen[id(tensor)] = weakref.ref(tensor), set()
        known[1].add(use)

    def enter(self, module: Module, inputs: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        self.modules[id(module)] = module
        return run(*inputs)

    def forget_gradients(self) -> None:
        """A replay has none to hand out: they are in its scratch space."""
        for tensor in _alive(self.updated):
            tensor.grad = None

    def is_settled(self) -> bool:
        """Whether the next call will do just what the last one did."""
        if not self.finished:
            return False
        if self.unsettled == SETTLING - 1 and self.has_kept_tensors():
            gc.collect()  # they may be garbage
        self.unsettled = self.unsettled + 1 if self.has_kept_tensors() else 0
        if self.unsettled >= SETTLING:
            raise CaptureError(
                "this step cannot be captured: each call leaves a new tensor or gradient behind. "
                "Return tensors instead of storing them, and update or freeze every weight"
            )
        return not self.unsettled and self.is_unchanged()

    def has_kept_tensors(self) -> bool:
        return any("made" in uses and ref() is not None for ref, uses in self.seen.values())

    def is_unchanged(self) -> bool:
        """Whether the step's Python would still find what it found then, values aside."""
        for ref, trained in self.tensors:
            if (tensor := ref()) is None or tensor.requires_grad != trained:
                return False
        if any(tensor.grad is not None for tensor in _alive(self.updated)):
            return False
        for module, before in self.outlines:
            now = _outline(module)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return True


def _alive(refs: list[weakref.ref[Tensor]]) -> Iterator[Tensor]:
    return (tensor for ref in refs if (tensor := ref()) is not None)


def _outline(module: Module) -> list[Any]:
    """Its mode and attributes, and what its lists and dicts hold."""
    found = [module.training, *vars(module).values()]
    for value in vars(module).values():
        if type(value) is list:
            found += value
        elif type(value) is dict:
            found += value.values()
    return found
