"""Run a step as usual, and find out which tensors, modules and optimizers it depends on."""

import gc
import operator
import weakref
from collections.abc import Callable
from typing import Any

from minidl import replays
from minidl.capturing.arguments import Arguments, remade, stand_in
from minidl.nn import Module, observe
from minidl.optim import Optimizer
from minidl.tensor import Tensor


class Rehearsal(replays.Watcher):
    """Tensors are held weakly: one that the user drops can no longer be what the step means."""

    def __init__(self, unsettled: int) -> None:
        self.unsettled = unsettled  # how many calls in a row have left new tensors behind
        self.uses: dict[int, tuple[weakref.ref[Tensor], set[replays.Use]]] = {}
        self.parts: dict[int, Module | Optimizer] = {}
        self.changes_arguments = False
        # As of the end of the call:
        self.older: list[tuple[weakref.ref[Tensor], bool]] = []  # each with its requires_grad
        self.written: list[weakref.ref[Tensor]] = []
        self.outlines: list[list[Any]] = []

    def run(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        for owner in getattr(step, "__self__", None), *arguments.values:
            if isinstance(owner, Module):
                self.note(owner, "consulted")
        result = remade(self.call(step, arguments), lambda tensor: tensor.array)
        self.written = [ref for ref, uses in self.uses.values() if "written" in uses]
        self.forget_gradients()
        if self.unsettled and self.has_left_tensors():
            gc.collect()  # they may be garbage
        self.unsettled = self.unsettled + 1 if self.has_left_tensors() else 0
        older = alive([ref for ref, _ in self.uses.values()])
        self.older = [(weakref.ref(tensor), tensor.requires_grad) for tensor in older]
        self.outlines = list(map(_outline, self.parts.values()))
        return result

    def call(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        """With stand-ins: the caller's own tensors would look like ones that the step needs."""
        values = [stand_in(x, x.array) if isinstance(x, Tensor) else x for x in arguments.values]
        pairs = [pair for pair in zip(arguments.values, values) if isinstance(pair[0], Tensor)]
        for _, lent in pairs:
            self.note(lent, "made")
        try:
            with replays.watching(self), observe(self.enter):
                return arguments.call(step, values)
        finally:
            for given, lent in pairs:
                if "written" in self.uses[id(lent)][1]:
                    given.replace(lent.array)
                    self.changes_arguments = True

    def enter(self, module: Module, inputs: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        self.note(module, "consulted")
        return run(*inputs)

    def note(self, what: Any, use: replays.Use) -> None:
        if use == "consulted":
            self.parts[id(what)] = what
            return
        known = self.uses.get(id(what))
        if known is None or known[0]() is not what:  # ids are reused
            known = self.uses[id(what)] = weakref.ref(what), set()
        known[1].add(use)

    def forget_gradients(self) -> None:
        """A replay has none to hand out: they are in its scratch space."""
        for tensor in alive(self.written):
            tensor.grad = None

    def has_left_tensors(self) -> bool:
        return any("made" in uses and ref() is not None for ref, uses in self.uses.values())

    def still_holds(self) -> bool:
        """Whether the step's Python would find what it found then, values aside."""
        for ref, trained in self.older:
            if (tensor := ref()) is None or tensor.requires_grad != trained:
                return False
        for now, before in zip(map(_outline, self.parts.values()), self.outlines):
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return all(tensor.grad is None for tensor in alive(self.written))


def alive(refs: list[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for ref in refs if (tensor := ref()) is not None]


def _outline(part: Module | Optimizer) -> list[Any]:
    """All that decides what it does, with lists and dicts opened up."""
    if isinstance(part, Optimizer):  # its settings are worked out anew for each replay
        todo: list[Any] = [part.rule, part.params, part.state]
    else:
        todo = [part.training, *vars(part).values()]
    found = []
    for value in todo:
        if isinstance(value, (list, dict)):
            todo += value.values() if isinstance(value, dict) else value
        else:
            found.append(value)
    return found
