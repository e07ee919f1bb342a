"""One step of `fit`: forward, loss, backward, update."""

from collections.abc import Callable, Sequence
from functools import partial

from minidl.accel.capturing import Captured
from minidl.core import graph
from minidl.core.tensor import Tensor
from minidl.optim.clipping import check_max_norm, clip_grad_norm
from minidl.runtime.purity import is_pure
from minidl.tasks import plain_loss
from minidl.training.callbacks import Callback, Run
from minidl.training.objective import Objective

Outcome = tuple[Tensor, Tensor]  # the loss, and the model's output
Check = Callable[[Run, Objective, Sequence[Tensor], Tensor], None]


class TrainStep:
    def __init__(
        self, run: Run, objective: Objective, clip_norm: float | None, capture: bool | None
    ) -> None:
        if clip_norm is not None:
            check_max_norm(clip_norm, "clip_norm")
        self.run, self.objective, self.parts = run, objective, (run.model, run.optimizer)
        self.weights = [*run.model.parameters(), *run.optimizer.params]
        # Not a method, which would close a cycle and keep a graph's memory after `fit` returns.
        self.plain = partial(_train_step, run, objective, clip_norm, self.weights, [_check_reached])
        self.fast: Callable[..., Outcome] = self.plain
        if capture and any(map(_looks_at_gradients, run.callbacks)):
            raise ValueError("capture=True leaves no moment for a callback's after_backward")
        if capture:
            self.fast = Captured(self.plain)
        elif capture is None and is_pure(plain_loss(objective.loss)) and is_pure(run.optimizer):
            self.fast = Captured(self.plain, automatic=True)

    def __call__(self, *batch: Tensor) -> Outcome:
        """`batch` is the inputs, and then the labels."""
        run = self.run  # a callback may have changed any of it
        hooked = any(map(_looks_at_gradients, run.callbacks))
        same = self.parts == (run.model, run.optimizer)
        return self.fast(*batch) if same and not hooked else self.plain(*batch)


def _train_step(
    run: Run,
    objective: Objective,
    clip_norm: float | None,
    weights: list[Tensor],
    once: list[Check],
    *batch: Tensor,
) -> Outcome:
    *x, y = batch
    try:
        output = run.model(*x)
        loss = objective.score(output, y)
        loss.backward()
        for hook in run.callbacks:
            hook.after_backward(run)
        while once:
            once.pop()(run, objective, x, y)
        if clip_norm is not None:
            clip_grad_norm(run.optimizer.params, clip_norm)
        run.optimizer.step()
    finally:
        forget_gradients(weights)
    return loss, output


def _check_reached(run: Run, objective: Objective, x: Sequence[Tensor], y: Tensor) -> None:
    """A layer with no gradient would keep its random weights, and the rest would hide that."""
    held = set(map(id, run.optimizer.params))
    weights = {n: w for n, w in run.model.named_parameters().items() if id(w) in held}
    idle = {name: w.node for name, w in weights.items() if w.requires_grad and w.grad is None}
    if not idle:
        return
    with run.model.in_mode(False):  # one that training skips at random is used in this mode
        loss = objective.score(run.model(*x), y)
    one = loss.backend.full(loss.shape, 1, loss.dtype)
    reached = {node for node, _ in graph.backward(loss.node, one)} if loss.node else set()
    if names := [name for name, node in idle.items() if node not in reached]:
        raise ValueError(
            f"no gradient reaches {', '.join(names[:8])}{', ...' * (len(names) > 8)}: use that "
            "layer in forward, with no detach(), numpy() or no_grad after it, or else freeze() it"
        )


def forget_gradients(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _looks_at_gradients(hook: Callback) -> bool:
    return getattr(hook.after_backward, "__func__", None) is not Callback.after_backward
