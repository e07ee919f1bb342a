"""Decide, call by call, how a captured step runs.

In a small network, Python takes as long to launch a kernel as the kernel takes to run. So a step is
first rehearsed, which shows what it depends on; then recorded as a graph; and from then on
replayed, for as long as all that it depends on stays as it was.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from minidl import accel
from minidl.accel.capturing.arguments import Arguments, map_tensors
from minidl.accel.capturing.devices import CpuRecording, GpuRecording
from minidl.accel.capturing.recording import Recording
from minidl.accel.capturing.rehearsal import Rehearsal
from minidl.core import hooks
from minidl.errors import CaptureError
from minidl.nn.module import is_observed
from minidl.runtime import sharing

MAX_PLANS = 8  # how many kinds of arguments are remembered, each with memory of its own
MAX_WARMUP_CALLS = 3  # in a row that may leave new tensors behind, such as an optimizer's state
MIN_REPLAYS = 3  # a recording that has served fewer was not worth making

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def capture(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`step`, replayed without its Python once that has run a few times. Also a decorator.

    The results are the same to the bit. It needs a tensor among its arguments.
    """
    if not callable(step):
        raise TypeError(f"capture takes a function, not {step!r}")
    captured = Captured(step)
    return functools.wraps(step, updated=())(lambda *given, **named: captured(*given, **named))


@dataclass
class Plan:
    """How a step runs on one kind of arguments."""

    rehearsal: Rehearsal | None = None
    recording: Recording | None = None
    plain_calls: float = 0  # before the next rehearsal
    setbacks: int = 0  # in a row

    def back_off(self) -> None:
        """Something varies. The more often that happens, the longer until the next try."""
        self.setbacks += 1
        if self.setbacks > MAX_WARMUP_CALLS + 1:
            self.rehearsal, self.plain_calls = None, 2 ** min(self.setbacks - 2, 10)

    def give_up(self) -> None:
        self.rehearsal, self.recording, self.plain_calls = None, None, math.inf


class Captured:
    def __init__(
        self, step: Callable[..., Any], automatic: bool = False, max_plans: int = MAX_PLANS
    ) -> None:
        """If it is `automatic`, the step is pure provided that its modules and optimizers are."""
        self.step, self.automatic, self.max_plans = step, automatic, max_plans
        self.lock = threading.Lock()
        self.plans: dict[Hashable, Plan] = {}  # the least recently used first

    def __call__(self, *given: Any, **named: Any) -> Any:
        watched = is_observed() or hooks.any_attached()  # a replay would hide the ops from them
        # A replay updates weights in place, so it must be able to tell that they are not shared.
        if accel.enabled and sharing.COUNTS_ARE_EXACT and not watched:
            arguments = Arguments(given, named)
            if arguments.can_replay:
                with self.turn() as is_ours:
                    if is_ours and (results := self.follow_plan(arguments)):
                        return results[0]
                if arguments.backend.device != "cpu":  # where arrays always arrive as tensors
                    return arguments.call(self.step, arguments.values)
        return self.step(*given, **named)

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Nobody waits for it: the thread that has it may be slow, or gone after a fork."""
        is_ours = self.lock.acquire(blocking=False)
        try:
            yield is_ours
        finally:
            if is_ours:
                self.lock.release()

    def follow_plan(self, arguments: Arguments) -> list[Any]:
        """The step's result in a list, which is empty if the step is still to run plainly."""
        key, is_full = arguments.signature(), len(self.plans) == self.max_plans
        # Arguments that are new each time, such as a step's number, are not worth rehearsing.
        plan = self.plans[key] = self.plans.pop(key, Plan(plain_calls=is_full))
        if len(self.plans) > self.max_plans:
            del self.plans[next(iter(self.plans))]
        try:
            return self.replay(plan, arguments) or self.prepare(plan, arguments)
        except CaptureError:
            if self.forgives(arguments):
                plan.give_up()
                return []
            del self.plans[key]  # all starts over
            raise

    def forgives(self, arguments: Arguments) -> bool:
        """Whether a step that cannot be replayed just runs plainly."""
        return self.automatic or arguments.backend.device == "cpu"

    def replay(self, plan: Plan, arguments: Arguments) -> list[Any]:
        if recording := plan.recording:
            with recording.ready() as ready:
                if ready:
                    return [recording.replay(arguments)]
            plan.recording = None
            plan.setbacks *= recording.replays < MIN_REPLAYS
            plan.back_off()
        return []

    def prepare(self, plan: Plan, arguments: Arguments) -> list[Any]:
        if last := plan.rehearsal:
            if last.unsettled >= MAX_WARMUP_CALLS:
                raise _refusal(
                    "each call leaves a new tensor or gradient behind. Return tensors instead of "
                    "storing them, and update or freeze every weight within the step"
                )
            if last.repeats and not last.unsettled and last.still_holds():
                plan.rehearsal = None
                return self.record(plan, arguments, last)
            plan.back_off()
        if plan.plain_calls:
            plan.plain_calls -= 1
            return []
        return [self.rehearse(plan, arguments)]

    def rehearse(self, plan: Plan, arguments: Arguments) -> Any:
        rehearsal, plan.rehearsal = Rehearsal(plan.rehearsal, self.automatic), None
        result = rehearsal.run(self.step, arguments)
        try:
            if self.automatic and not rehearsal.is_pure:
                raise _refusal("some of its Python may have to run every time")
            result = map_tensors(result, lambda tensor: tensor.array)
        except CaptureError:
            if not self.forgives(arguments):
                raise
            plan.give_up()
            return result
        rehearsal.finish()
        # On the CPU a step may yet prove to be a plain function, which keeps its gradients.
        if arguments.backend.device != "cpu" or any(p.recording for p in self.plans.values()):
            rehearsal.forget_gradients()
        plan.rehearsal = rehearsal
        return result

    def record(self, plan: Plan, arguments: Arguments, last: Rehearsal) -> list[Any]:
        if arguments.backend.device == "cpu":
            recording = CpuRecording(arguments, last)
            result = recording.run(self.step, arguments)
            plan.recording = recording
            if recording.graph.problem:
                plan.give_up()
            return [result]
        try:
            plan.recording = GpuRecording(self.step, arguments, last)
        except MemoryError:
            plan.give_up()
        except Exception as error:  # it has just run without one, so recording is the cause
            raise _refusal(error) from error
        return self.replay(plan, arguments)


def _refusal(reason: object) -> CaptureError:
    return CaptureError(f"this step cannot be captured: {reason}")
