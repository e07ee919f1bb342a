"""One step of `fit`: forward, loss, backward, update."""

import inspect

from minidl.capturing import Captured
from minidl.errors import CaptureError
from minidl.tensor import Tensor
from minidl.training.callbacks import Callback, Run
from minidl.training.task import Task

Outcome = tuple[Tensor, Tensor]  # the loss, and the model's output


class Step:
    def __init__(self, run: Run, task: Task, capture: bool | None) -> None:
        self.run, self.task, self.insists = run, task, capture
        self.weights = [*run.model.parameters(), *run.optimizer.params]
        self.parts, self.captured = (run.model, run.optimizer), None
        # A replay skips Python. So unasked, it replaces only code that is known to allow for that.
        hooked = any(
            getattr(hook.after_backward, "__func__", None) is not Callback.after_backward
            for hook in run.callbacks
        )
        if capture and hooked:
            raise ValueError("capture=True leaves no moment for a callback's after_backward")
        if capture:
            self.captured = Captured(self.learn)
        elif capture is None and not hooked and _is_ours(task.loss) and _is_ours(run.optimizer):
            self.captured = Captured(self.learn, admits=_is_ours)

    def __call__(self, x: Tensor, y: Tensor) -> Outcome:
        if (
            self.captured
            and x.backend.captures
            and self.parts == (self.run.model, self.run.optimizer)
        ):
            try:
                outcome: Outcome = self.captured(x, y)
                return outcome
            except CaptureError:
                if self.insists:
                    raise
                self.captured = None
        return self.learn(x, y)

    def learn(self, x: Tensor, y: Tensor) -> Outcome:
        try:
            output = self.run.model(x)
            loss = self.task.score(output, y)
            loss.backward()
            for hook in self.run.callbacks:
                hook.after_backward(self.run)
            self.run.optimizer.step()
        finally:
            self.forget_gradients()
        return loss, output

    def forget_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None


def _is_ours(part: object) -> bool:
    """Whether minidl defines this function or object, and any function that has been set on it."""
    inner = filter(inspect.isroutine, getattr(part, "__dict__", {}).values())
    return all(str(getattr(x, "__module__", "")).startswith("minidl.") for x in (part, *inner))
