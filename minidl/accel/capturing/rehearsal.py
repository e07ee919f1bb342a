"""Run a step as usual, and find out which tensors, modules, optimizers and values it depends on."""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

from minidl.accel.capturing.arguments import Arguments, placeholder
from minidl.accel.capturing.constants import Constants
from minidl.accel.capturing.surroundings import Place, Surroundings
from minidl.core import hooks
from minidl.core.graph import Op, grad_mode
from minidl.core.tensor import Tensor
from minidl.nn import Module, observe
from minidl.nn.module import temporary_modes
from minidl.optim.base import Optimizer, Step
from minidl.runtime.purity import is_pure
from minidl.runtime.watching import Access, Watcher, watched_by


class Rehearsal(Watcher):
    """It holds what it saw weakly: what the user drops can no longer be what the step means."""

    def __init__(self, last: "Rehearsal | None", trusted: bool) -> None:
        """A `trusted` step is pure if its modules and optimizers are, so one rehearsal will do."""
        self.last, self.constants = last, None if trusted else Constants()
        self.unsettled: int = last.unsettled if last else 0  # calls in a row that left tensors
        self.uses: dict[int, tuple[weakref.ref[Tensor], set[Access]]] = {}
        self.parts: dict[int, weakref.ref[Module | Optimizer]] = {}
        self.may_train = grad_mode.enabled or not trusted
        self.is_pure, self.changes_arguments = True, False
        # As of the end of the call:
        self.repeats = trusted  # whether it did just what the call before did
        self.digest: bytes | None = None
        self.places: list[Place] = []
        self.written: list[weakref.ref[Tensor]] = []
        self.with_gradients: set[int] = set()  # the ids of those, until they lose their gradients

    def run(self, step: Callable[..., Any], arguments: Arguments) -> Any:
        """Call `finish` once the result has let go of the step's own tensors."""
        self.roots = [step, *arguments.values]
        for owner in getattr(step, "__self__", None), *arguments.values:
            if isinstance(owner, Module):
                self.note(owner, "consulted")
        if self.constants:
            self.before = Surroundings(self.roots + _alive_parts(self.last))
        # With placeholders: the caller's own tensors would look like ones that the step needs.
        values = [placeholder(x, x.array) if isinstance(x, Tensor) else x for x in arguments.values]
        pairs = [pair for pair in zip(arguments.values, values) if isinstance(pair[0], Tensor)]
        for _, proxy in pairs:
            self.note(proxy, "made")
        noting = hooks.attached(self.constants.note_op) if self.constants else nullcontext()
        try:
            with watched_by(self), observe(self.note_module), hooks.attached(self.note_op), noting:
                return arguments.call(step, values)
        finally:
            for given, proxy in pairs:
                if "written" in self.uses[id(proxy)][1]:
                    given.replace(proxy.array)
                    self.changes_arguments = True
                if proxy.node and proxy.is_leaf and arguments.backend.device == "cpu":
                    given.requires_grad, given.grad = True, proxy.grad  # its caller may want it

    def finish(self) -> None:
        self.written = [ref for ref, uses in self.uses.values() if "written" in uses]
        self.with_gradients = {*map(id, alive(self.written))}
        for tensor in alive(self.written):  # a replay forgets these, so they are not left behind
            self.uses.pop(id(tensor.grad), None)
        if self.constants:
            self.compare(self.constants.digest())
        self.roots, self.last = [], None
        if self.unsettled and self.has_left_tensors():
            gc.collect()  # they may be garbage
        self.unsettled = self.unsettled + 1 if self.has_left_tensors() else 0
        self.external = [ref for ref, _ in self.uses.values() if ref() is not None]
        self.gradients = self.gradient_states()
        self.fingerprint = _Fingerprint(_alive_parts(self))

    def compare(self, digest: bytes | None) -> None:
        """A step that changes its surroundings may act otherwise next time, unless by a tally."""
        changes, after = self.before.changes(), Surroundings(self.roots + _alive_parts(self))
        tallies = {place.name for place in changes}
        self.places = [place for place in after.places if place.name not in tallies]
        self.digest = digest
        is_steady = all(map(after.is_tally, changes)) and after.can_be_watched
        self.repeats = bool(is_steady and digest and self.last and digest == self.last.digest)
        del self.before

    def note_module(self, module: Module, inputs: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        self.note(module, "consulted")
        return run(*inputs)

    def note_op(self, run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        if isinstance(op, Step):
            self.note(op.optimizer, "consulted")
            for weight in op.optimizer.params:  # one may yet get a gradient outside the step
                self.note(weight, "read")
        return run(op, inputs)

    def note(self, what: Any, access: Access) -> None:
        if access == "uploaded":
            if self.constants:
                self.constants.add(what)
        elif access == "consulted":
            if self.parts.get(id(what), lambda: None)() is not what:  # ids are reused
                self.parts[id(what)] = weakref.ref(what)
                self.is_pure &= is_pure(what)
        else:
            known = self.uses.get(id(what))
            if known is None or known[0]() is not what:
                known = self.uses[id(what)] = weakref.ref(what), set()
            known[1].add(access)

    def forget_gradients(self) -> None:
        """A replay has none to hand out: they are in its scratch space."""
        for tensor in alive(self.written):
            tensor.grad = None
        self.with_gradients = set()

    def gradient_states(self) -> list[tuple[bool, bool]]:
        """Whether each tensor is frozen, and whether `backward` would find nothing to add to."""
        kept, tensors = self.with_gradients, alive(self.external if self.may_train else ())
        return [(x.node is None, x.grad is None or id(x) in kept) for x in tensors]

    def has_left_tensors(self) -> bool:
        return any("made" in uses and ref() is not None for ref, uses in self.uses.values())

    def still_holds(self) -> bool:
        """Whether the step's Python would find what it found then, tensors' values aside."""
        return (
            self.gradient_states() == self.gradients
            and self.fingerprint.matches()
            and not any(map(Place.has_changed, self.places))
        )


def alive(refs: Any) -> list[Any]:
    return [value for value in map(call, refs) if value is not None]


def _alive_parts(rehearsal: Rehearsal | None) -> list[Any]:
    return alive(rehearsal.parts.values()) if rehearsal else []


class _Fingerprint:
    """All that decides what some modules and optimizers do, with lists and dicts opened up.

    It is checked before every replay, so it keeps the containers, which the garbage collector's
    `get_referents` lists in one call.
    """

    def __init__(self, parts: list[Module | Optimizer]) -> None:
        self.modules = [id(part) for part in parts if isinstance(part, Module)]
        self.optimizers = [weakref.ref(part) for part in parts if isinstance(part, Optimizer)]
        self.views: list[Any] = []
        todo = [vars(part) for part in parts if isinstance(part, Module)] + self.own_values()
        for value in todo:
            if isinstance(value, (list, dict)):
                self.views.append(value)
                todo += value.values() if isinstance(value, dict) else value
        self.values, self.lengths = self.now(), [*map(len, self.views)]

    def own_values(self) -> list[Any]:
        """An optimizer's settings are not among them: they are worked out anew for each replay."""
        used = map(attrgetter("rule", "params", "state"), alive(self.optimizers))
        modes = temporary_modes()
        return [*map(modes.get, self.modules if modes else ()), *chain(*used)]

    def now(self) -> list[Any]:
        return [*gc.get_referents(*self.views), *self.own_values()]

    def matches(self) -> bool:
        now = self.now()
        same = len(now) == len(self.values) and all(map(is_, now, self.values))
        return same and [*map(len, self.views)] == self.lengths
