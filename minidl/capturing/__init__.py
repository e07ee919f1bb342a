"""Replay a step on the GPU without running its Python. This changes speed only, never a result.

A small network keeps a GPU waiting for Python to launch the next kernel. So a step is first
rehearsed, which shows what it depends on; then recorded as a graph; and from then on replayed,
for as long as all that it depends on stays as it was.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from minidl import autograd, replays
from minidl.capturing.arguments import Arguments
from minidl.capturing.recording import Recording
from minidl.capturing.rehearsal import Rehearsal
from minidl.errors import CaptureError
from minidl.nn.module import Module, is_observed

SHAPES = 8  # how many kinds of arguments are remembered, each with memory of its own

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def capture(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`step`, replayed as a CUDA graph when it is given a tensor on the GPU. Also a decorator.

    Its Python then runs only in the first calls, so pass whatever varies as an argument.
    """
    if not callable(step):
        raise TypeError(f"capture takes a function, not {step!r}")
    captured = Captured(step)
    return functools.wraps(step, updated=())(lambda *given, **named: captured(*given, **named))


class Captured:
    def __init__(
        self, step: Callable[..., Any], admits: Callable[[Module], bool] = lambda module: True
    ) -> None:
        self.step, self.admits, self.lock = step, admits, threading.Lock()
        self.plans: dict[Hashable, Rehearsal | Recording | None] = {}  # None: too large to record

    def __call__(self, *given: Any, **named: Any) -> Any:
        arguments = Arguments(given, named)
        followed = is_observed() or autograd.mode.witness or replays.is_watched()
        if followed or not arguments.can_replay:
            return self.step(*given, **named)
        with self.lock:
            plan = self.plan_for(arguments)
            if plan is None:
                return self.step(*given, **named)
            if isinstance(plan, Recording):
                return plan.replay(arguments)
            return plan.run(self.step, arguments)

    def plan_for(self, arguments: Arguments) -> Rehearsal | Recording | None:
        key = arguments.signature()
        plan = self.plans.pop(key, Rehearsal())
        if isinstance(plan, Recording) and not plan.is_ready():
            plan = Rehearsal()
        elif isinstance(plan, Rehearsal) and plan.is_settled():
            if not all(map(self.admits, plan.modules.values())):
                raise CaptureError("a module's forward may have to run at every step")
            try:
                plan = Recording(self.step, arguments, plan)
            except MemoryError:
                plan = None
            except Exception as error:  # it has just run without one, so recording is the cause
                raise CaptureError(f"this step cannot be captured: {error}") from error
        self.plans[key] = plan
        if len(self.plans) > SHAPES:
            del self.plans[next(iter(self.plans))]  # the least recently used
        return plan
