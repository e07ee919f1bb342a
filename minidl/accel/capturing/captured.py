"""Decide, call by call, how a captured step runs.

A small network keeps a GPU waiting for Python to launch the next kernel. So a step is first
rehearsed, which shows what it depends on; then recorded as a graph; and from then on replayed,
for as long as all that it depends on stays as it was.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from minidl import accel
from minidl.accel.capturing.arguments import Arguments
from minidl.accel.capturing.recording import Recording
from minidl.accel.capturing.rehearsal import Rehearsal
from minidl.core import hooks
from minidl.errors import CaptureError
from minidl.nn.module import is_observed
from minidl.runtime import sharing

MAX_PLANS = 8  # how many kinds of arguments are remembered, each with memory of its own
MAX_WARMUP_CALLS = (
    3  # calls in a row that may leave new tensors behind, such as an optimizer's state
)
TOO_LARGE = "too large"

Plan = Rehearsal | Recording | str | None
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
        self, step: Callable[..., Any], may_skip: Callable[[Any], bool] = lambda part: True
    ) -> None:
        """`may_skip` says whether the Python of a module or an optimizer may be skipped."""
        self.step, self.may_skip, self.lock = step, may_skip, threading.Lock()
        self.plans: dict[Hashable, Plan] = {}  # the least recently used first

    def __call__(self, *given: Any, **named: Any) -> Any:
        arguments = Arguments(given, named)
        watched = is_observed() or hooks.any_attached()  # a replay would hide the ops from them
        # A replay updates weights in place, so it must be able to tell that they are not shared.
        if watched or not (arguments.can_replay and accel.enabled and sharing.COUNTS_ARE_EXACT):
            return self.step(*given, **named)
        with self.lock:
            key = arguments.signature()
            plan = self.plans.pop(key, None)  # so after a CaptureError, all starts over
            if isinstance(plan, Rehearsal):
                plan = self.record_if_settled(plan, arguments)
            if isinstance(plan, Recording):
                with plan.ready() as ready:
                    if ready:
                        self.remember(key, plan)
                        return plan.replay(arguments)
            if plan is TOO_LARGE:
                self.remember(key, plan)
                return self.step(*given, **named)
            plan = Rehearsal(plan.unsettled if isinstance(plan, Rehearsal) else 0)
            result = plan.run(self.step, arguments)
            self.remember(key, plan)
            return result

    def record_if_settled(self, last: Rehearsal, arguments: Arguments) -> Plan:
        if last.unsettled >= MAX_WARMUP_CALLS:
            raise _refusal(
                "each call leaves a new tensor or gradient behind. Return tensors instead of "
                "storing them, and update or freeze every weight within the step"
            )
        if not all(map(self.may_skip, last.parts.values())):
            raise _refusal("some of its Python may have to run every time")
        if last.unsettled or not last.still_holds():
            return last
        try:
            return Recording(self.step, arguments, last)
        except MemoryError:
            return TOO_LARGE
        except Exception as error:  # it has just run without one, so recording is the cause
            raise _refusal(error) from error

    def remember(self, key: Hashable, plan: Plan) -> None:
        self.plans[key] = plan
        if len(self.plans) > MAX_PLANS:
            del self.plans[next(iter(self.plans))]


def _refusal(reason: object) -> CaptureError:
    return CaptureError(f"this step cannot be captured: {reason}")
