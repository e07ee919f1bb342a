"""One step of `fit`: forward, loss, backward, update."""

from collections.abc import Callable
from functools import partial

from minidl.capturing import Captured
from minidl.tensor import Tensor
from minidl.training.callbacks import Callback, Run
from minidl.training.replaying import WhereSafe, is_ours
from minidl.training.task import Task

Outcome = tuple[Tensor, Tensor]  # the loss, and the model's output


class Step:
    def __init__(self, run: Run, task: Task, capture: bool | None) -> None:
        self.run, self.task, self.parts = run, task, (run.model, run.optimizer)
        self.weights = [*run.model.parameters(), *run.optimizer.params]
        # Not a method, which would close a cycle and keep a graph's memory after `fit` returns.
        self.plain = partial(_learn, run, task, self.weights)
        self.fast: Callable[[Tensor, Tensor], Outcome] = self.plain
        if capture and any(map(_looks_at_gradients, run.callbacks)):
            raise ValueError("capture=True leaves no moment for a callback's after_backward")
        if capture:
            self.fast = Captured(self.plain)
        elif capture is None and is_ours(task.loss) and is_ours(run.optimizer):
            self.fast = WhereSafe(self.plain)

    def __call__(self, x: Tensor, y: Tensor) -> Outcome:
        run = self.run  # a callback may have changed any of it
        hooked = any(map(_looks_at_gradients, run.callbacks))
        same = self.parts == (run.model, run.optimizer)
        return self.fast(x, y) if same and not hooked else self.plain(x, y)


def _learn(run: Run, task: Task, weights: list[Tensor], x: Tensor, y: Tensor) -> Outcome:
    try:
        output = run.model(x)
        loss = task.score(output, y)
        loss.backward()
        for hook in run.callbacks:
            hook.after_backward(run)
        run.optimizer.step()
    finally:
        forget_gradients(weights)
    return loss, output


def forget_gradients(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _looks_at_gradients(hook: Callback) -> bool:
    return getattr(hook.after_backward, "__func__", None) is not Callback.after_backward
