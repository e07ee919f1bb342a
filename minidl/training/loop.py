"""The training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from minidl.checks import check_int
from minidl.core import graph
from minidl.core.tensor import Tensor
from minidl.data import Data, Dataset, batches
from minidl.data.batching import as_tuple
from minidl.nn import BatchNorm, Module
from minidl.nn.module import held_in_eval
from minidl.optim import Optimizer
from minidl.runtime import randomness
from minidl.tasks import Loss
from minidl.training import progress
from minidl.training.callbacks import Callback, EachEpoch, EarlyStopping, Run, reconsider_stop
from minidl.training.checkpoints import Checkpoint
from minidl.training.evaluation import Evaluation, measure
from minidl.training.history import History
from minidl.training.metrics import RunningMetrics, mean_iou
from minidl.training.preparation import check_optimizer, prepare
from minidl.training.recovery import Snapshot
from minidl.training.schedules import Schedule, check_schedule, has_run_out
from minidl.training.step import TrainStep, forget_gradients

Batch = tuple[Any, Tensor]
INTERRUPTED = "interrupted"
LARGE = 1e3  # a weight of this size may be a sign that the last update overshot
READ_EVERY = 0.25  # seconds between looks at the metrics


def fit(
    model: Module,
    train: Data,
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    ignore_index: int | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    validation: Data | None = None,
    shuffle: bool = True,
    steps_per_epoch: int | None = None,
    schedule: Schedule | None = None,
    clip_norm: float | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback | Callable[[Run], object]] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    capture: bool | None = None,
    verbose: bool | None = None,
) -> History:
    """Train `model` in place. The defaults are Adam, and the loss that suits outputs and labels.

    Labels equal to `ignore_index`, such as a mask's 255, count for nothing.
    `clip_norm` limits the length of each step's gradient. `patience` turns on early stopping.
    `checkpoint` is a file written after each epoch, from which `resume=True` carries on exactly.
    Ctrl-C ends the run and keeps the model trained so far.
    `capture` replays each step as a graph; by default, if all its parts are minidl's own.
    """
    epochs, batch_size = check_int(epochs, "epochs"), check_int(batch_size, "batch_size")
    hooks = [hook if isinstance(hook, Callback) else EachEpoch(hook) for hook in callbacks]
    if patience is not None:
        if validation is None:
            raise ValueError("early stopping needs validation data")
        hooks.append(EarlyStopping(patience))
    if isinstance(resume, str | os.PathLike):
        raise TypeError("resume is True or False: the file to resume from goes in `checkpoint`")
    if resume and checkpoint is None:
        raise ValueError("resume=True needs the checkpoint file to resume from")
    setup = prepare(model, train, validation, loss, ignore_index)
    run = Run(model, check_optimizer(optimizer, model), hooks, History(), randomness.new_key())
    if schedule:
        check_schedule(schedule, run.optimizer, epochs)
    step = TrainStep(run, setup.objective, clip_norm, capture)
    loop = _Loop(
        run, step, setup.train, setup.validation, batch_size, shuffle, steps_per_epoch, verbose
    )
    if checkpoint is not None:
        loop.checkpoint = Checkpoint(checkpoint, run, loop.settings())
        loop.checkpoint.open(resume)
        reconsider_stop(run)
        had_no_classes = run.history.epochs and not run.history.accuracy
        if had_no_classes and setup.objective.classes and not loss:
            raise ValueError(f"{checkpoint} was not trained as a classifier: pass the loss it had")
    setup.store_on(model)
    try:
        with _training(model):
            loop.train(epochs, schedule)
    except KeyboardInterrupt:
        run.stop(INTERRUPTED)
    finally:
        for hook in hooks:
            hook.after_fit(run)
    if run.history.stopped:
        progress.print_line(run.history.stopped, verbose)
    return run.history


@contextmanager
def _training(model: Module) -> Iterator[None]:
    held = held_in_eval(model)
    with model.in_mode(True), graph.set_grad_enabled(True):
        for module in held:
            module.training = False
        yield


@dataclass
class _Loop:
    run: Run
    take_step: TrainStep
    dataset: Dataset
    validation: Dataset | None
    batch_size: int
    shuffle: bool
    steps_per_epoch: int | None
    verbose: bool | None
    checkpoint: Checkpoint | None = None

    def __post_init__(self) -> None:
        self.per_pass = _steps_per_pass(self.run.model, len(self.dataset), self.batch_size)
        given = self.steps_per_epoch
        self.steps = self.per_pass if given is None else check_int(given, "steps_per_epoch")
        self.objective = self.take_step.objective
        self.interrupts = progress.DeferredInterrupts()

    def settings(self) -> dict[str, object]:
        """What decides the batches, and so must be the same when a run resumes."""
        return {
            "samples": len(self.dataset),
            "classes": self.dataset.classes,
            "batch_size": self.batch_size,
            "steps_per_epoch": self.steps,
            "shuffle": bool(self.shuffle),
        }

    def train(self, epochs: int, schedule: Schedule | None) -> None:
        run, history = self.run, self.run.history
        forget_gradients(self.take_step.weights)
        self.last_good, first = Snapshot(run.model, run.optimizer), history.epochs
        with closing(self.endless_batches()) as stream, self.interrupts.listening():
            while history.epochs < epochs and not history.stopped:
                started = time.perf_counter()
                if schedule:
                    run.optimizer.lr = schedule(history.epochs)
                    if not run.optimizer.lr and has_run_out(schedule, history.lr, epochs):
                        return self.stop_at_rate_0(epochs, nothing_done=history.epochs == first)
                metrics = self.train_epoch(stream, f"epoch {history.epochs + 1}/{epochs}")
                if metrics.batches == self.steps:
                    self.finish_epoch(metrics, started, epochs)

    def stop_at_rate_0(self, epochs: int, nothing_done: bool) -> None:
        reason = (
            f"the schedule's rate is 0 from epoch {self.run.history.epochs + 1} on, so nothing "
            f"more would be learnt: pass one for all {epochs} epochs"
        )
        if nothing_done:
            raise ValueError(reason)
        self.run.stop(reason)

    def train_epoch(self, stream: Iterator[Batch], title: str) -> RunningMetrics:
        metrics, history, read_at = RunningMetrics(self.objective), self.run.history, 0.0
        images = self.steps * self.batch_size if self.steps_per_epoch else len(self.dataset)
        with progress.progress_bar(title, images, self.verbose) as bar:
            for step in range(1, self.steps + 1):
                with self.interrupts:
                    self.step(stream, metrics)
                if step == self.steps or history.stopped or time.perf_counter() > read_at:
                    metrics.read()
                    if metrics.first_non_finite:
                        raise self.diverged("the loss", metrics.first_non_finite)
                    progress.show_metrics(bar, metrics)
                    read_at = time.perf_counter() + READ_EVERY
                if history.stopped:
                    break
        return metrics

    def step(self, stream: Iterator[Batch], metrics: RunningMetrics) -> None:
        run = self.run
        x, y = next(stream)
        metrics.add(*self.take_step(*as_tuple(x), y), y)
        run.step += 1
        for hook in run.callbacks:
            hook.after_step(run)

    def finish_epoch(self, metrics: RunningMetrics, started: float, epochs: int) -> None:
        run, history = self.run, self.run.history
        scores = {"loss": metrics.loss, "accuracy": metrics.accuracy, "lr": float(run.optimizer.lr)}
        scores["mean_iou"] = mean_iou(metrics.iou)
        snapshot = self.checked_weights()
        if self.validation:
            result = self.finite_result(self.validation, "the validation loss")
            scores |= {"val_loss": result.loss, "val_accuracy": result.accuracy}
            scores["val_mean_iou"] = result.mean_iou
        with self.interrupts:
            self.last_good = snapshot
            history.append(**scores, seconds=time.perf_counter() - started)
            progress.print_line(progress.epoch_line(history, epochs), self.verbose)
            for hook in run.callbacks:
                hook.after_epoch(run)
            if self.checkpoint:
                self.checkpoint.save()

    def checked_weights(self) -> Snapshot:
        """No loss has yet seen the last update, and a bad one must not be kept or saved."""
        snapshot = Snapshot(self.run.model, self.run.optimizer)
        for name in snapshot.overflowed_since(self.last_good):
            raise self.diverged(name, self.steps)
        if max(snapshot.sizes.values()) > LARGE and not self.validation:
            self.finite_result(self.dataset.subset(slice(2)), "the loss")
        return snapshot

    def finite_result(self, dataset: Dataset, what: str) -> Evaluation:
        result = measure(self.run.model, dataset, self.objective, self.batch_size)
        if not math.isfinite(result.loss):
            raise self.diverged(what, self.steps)
        return result

    def diverged(self, what: str, step: int) -> FloatingPointError:
        """Go back to the last good weights, and give the error to raise."""
        self.last_good.restore()
        done = self.run.history.epochs
        return FloatingPointError(
            f"{what} became NaN or infinite at epoch {done + 1}, step {step}: lower the learning "
            "rate, and check that the inputs are finite and scaled. The weights are back as they "
            f"were {f'after epoch {done}' if done else 'at the start'}"
        )

    def endless_batches(self) -> Generator[Batch, None, None]:
        """Pass after pass. The step's number alone says what comes next, so a run can resume."""
        while True:
            passes, done = divmod(self.run.step, self.per_pass)
            one_pass = batches(
                self.dataset,
                self.batch_size,
                shuffle=self.shuffle,
                augment=True,
                seed=self.run.order + passes,
                device=self.run.model.device,
            )
            yield from itertools.islice(one_pass, done, self.per_pass)


def _steps_per_pass(model: Module, samples: int, batch_size: int) -> int:
    """A last batch of one sample has no statistics, so with BatchNorm it is left out."""
    normalizes = any(isinstance(m, BatchNorm) and not m.frozen for m in model.modules())
    lone = normalizes and samples > batch_size and samples % batch_size == 1
    return math.ceil(samples / batch_size) - lone
