"""Ways to watch and steer a training run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from minidl.checks import check_int
from minidl.nn import Module
from minidl.optim import Optimizer
from minidl.training.history import History
from minidl_kernels import Array

STOPPED_EARLY = "stopped early"


@dataclass
class Run:
    """Everything about a run that changes as it goes, and so what a checkpoint holds."""

    model: Module
    optimizer: Optimizer
    callbacks: Sequence["Callback"]
    history: History
    order: int  # the seed of shuffling and augmentation
    step: int = 0  # finished so far, in all epochs

    def stop(self, reason: str = "stopped by a callback") -> None:
        """End the run after this step. An unfinished epoch is not recorded."""
        self.history.stopped = reason


class Callback:
    """Override any of the hooks. What `get_state` gives is kept in checkpoints."""

    def after_backward(self, run: Run) -> None:
        """Each weight has its `grad`, and the optimizer has yet to use it."""

    def after_step(self, run: Run) -> None:
        """The weights are updated."""

    def after_epoch(self, run: Run) -> None:
        """The epoch is validated and in `run.history`."""

    def after_fit(self, run: Run) -> None:
        """The run is over, even if by an error."""

    def get_state(self) -> dict[str, Array]:
        return {}

    def set_state(self, state: dict[str, Array]) -> None:
        """Take back what `get_state` gave."""


class EachEpoch(Callback):
    """What a plain function among the callbacks becomes."""

    def __init__(self, function: Callable[[Run], object]) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"expected a Callback instance or a function, not {function!r}")
        self.function = function

    def after_epoch(self, run: Run) -> None:
        self.function(run)


class EarlyStopping(Callback):
    """Stop after `patience` epochs with no new lowest validation loss; end on the best weights."""

    def __init__(self, patience: int) -> None:
        self.patience = check_int(patience, "patience")
        self.best: dict[str, Array] = {}

    def after_epoch(self, run: Run) -> None:
        if np.argmin(run.history.val_loss) + 1 == run.history.epochs:
            self.best = {name: tensor.numpy() for name, tensor in run.model.state().items()}
        self.stop_if_due(run)

    def stop_if_due(self, run: Run) -> None:
        best = int(np.argmin(run.history.val_loss)) + 1
        if run.history.epochs - best >= self.patience:
            run.stop(f"{STOPPED_EARLY}: the validation loss was lowest in epoch {best}")

    def after_fit(self, run: Run) -> None:
        tensors = run.model.state()
        for name, values in self.best.items():
            tensors[name].assign(values)

    def get_state(self) -> dict[str, Array]:
        return self.best

    def set_state(self, state: dict[str, Array]) -> None:
        self.best = state


def reconsider_stop(run: Run) -> None:
    """A run that had stopped resumes if what stopped it has changed, or is gone."""
    stoppers = [hook for hook in run.callbacks if isinstance(hook, EarlyStopping)]
    reason = run.history.stopped
    if reason and (reason.startswith(STOPPED_EARLY) or len(stoppers) == len(run.callbacks)):
        run.history.stopped = None
        for stopper in stoppers if run.history.val_loss else ():
            stopper.stop_if_due(run)


class GradientNorms(Callback):
    """Records the length of each parameter's gradient at every step."""

    def __init__(self) -> None:
        self.norms: dict[str, list[float]] = {}  # by parameter name; filled in after each epoch
        self._unread: dict[str, list[Array]] = {}

    def after_backward(self, run: Run) -> None:
        for name, weight in run.model.named_parameters().items():
            if weight.grad is not None:
                squares = (weight.grad**2).sum()
                self._unread.setdefault(name, []).append(squares.array)

    def after_epoch(self, run: Run) -> None:
        for name, squares in self._unread.items():
            self.norms.setdefault(name, []).extend(float(total) ** 0.5 for total in squares)
        self._unread = {}

    after_fit = after_epoch

    def get_state(self) -> dict[str, Array]:
        return {name: np.array(norms) for name, norms in self.norms.items()}

    def set_state(self, state: dict[str, Array]) -> None:
        self.norms = {name: norms.tolist() for name, norms in state.items()}
