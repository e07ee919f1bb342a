"""Run a step as usual, and find out which tensors, modules and optimizers it depends on."""

import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from minidl.accel.capturing.arguments import Arguments, map_tensors, placeholder
from minidl.core import hooks
from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.nn import Module, observe
from minidl.optim.base import Optimizer, Step
from minidl.runtime.watching import Access, Watcher, watched_by


class Rehearsal(Watcher):
    """Tensors are held weakly: one that the user drops can no longer be what the step means."""

    def __init__(self, unsettled: int) -> None:
        self.unsettled = unsettled  # how many calls in a row have left new tensors behind
        self.uses: dict[int, tuple[weakref.ref[Tensor], set[Access]]] = {}
        self.parts: dict[int, Module | Optimizer] = {}
        self.changes_arguments = False
        # As of the end of the call:
        self.external: list[tuple[weakref.ref[Tensor], bool]] = []  # each with its requires_grad
        self.written: list[weakref.ref[Tensor]] = []
        self.fingerprints: list[list[Any]] = []

    def run(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        for owner in getattr(step, "__self__", None), *arguments.values:
            if isinstance(owner, Module):
                self.note(owner, "consulted")
        result = map_tensors(self.call(step, arguments), lambda tensor: tensor.array)
        self.written = [ref for ref, uses in self.uses.values() if "written" in uses]
        self.forget_gradients()
        if self.unsettled and self.has_left_tensors():
            gc.collect()  # they may be garbage
        self.unsettled = self.unsettled + 1 if self.has_left_tensors() else 0
        external = alive([ref for ref, _ in self.uses.values()])
        self.external = [(weakref.ref(tensor), tensor.requires_grad) for tensor in external]
        self.fingerprints = list(map(_fingerprint, self.parts.values()))
        return result

    def call(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        """With placeholders: the caller's own tensors would look like ones that the step needs."""
        values = [placeholder(x, x.array) if isinstance(x, Tensor) else x for x in arguments.values]
        pairs = [pair for pair in zip(arguments.values, values) if isinstance(pair[0], Tensor)]
        for _, proxy in pairs:
            self.note(proxy, "made")
        try:
            with watched_by(self), observe(self.note_module), hooks.attached(self.note_op):
                return arguments.call(step, values)
        finally:
            for given, proxy in pairs:
                if "written" in self.uses[id(proxy)][1]:
                    given.replace(proxy.array)
                    self.changes_arguments = True

    def note_module(self, module: Module, inputs: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        self.note(module, "consulted")
        return run(*inputs)

    def note_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        if isinstance(op, Step):
            self.note(op.optimizer, "consulted")
        return run(op, inputs)

    def note(self, what: Any, access: Access) -> None:
        if access == "consulted":
            self.parts[id(what)] = what
            return
        known = self.uses.get(id(what))
        if known is None or known[0]() is not what:  # ids are reused
            known = self.uses[id(what)] = weakref.ref(what), set()
        known[1].add(access)

    def forget_gradients(self) -> None:
        """A replay has none to hand out: they are in its scratch space."""
        for tensor in alive(self.written):
            tensor.grad = None

    def has_left_tensors(self) -> bool:
        return any("made" in uses and ref() is not None for ref, uses in self.uses.values())

    def still_holds(self) -> bool:
        """Whether the step's Python would find what it found then, values aside."""
        for ref, trained in self.external:
            if (tensor := ref()) is None or tensor.requires_grad != trained:
                return False
        for now, before in zip(map(_fingerprint, self.parts.values()), self.fingerprints):
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return all(tensor.grad is None for tensor in alive(self.written))


def alive(refs: list[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for ref in refs if (tensor := ref()) is not None]


def _fingerprint(part: Module | Optimizer) -> list[Any]:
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
