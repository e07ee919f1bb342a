"""The training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from minidl import autograd, randomness
from minidl.data import Data, Dataset, as_dataset, batches
from minidl.models import set_preprocessing
from minidl.nn import BatchNorm, Module
from minidl.ops.windows import whole
from minidl.optim import Adam, Optimizer
from minidl.tensor import Tensor
from minidl.training import progress
from minidl.training.callbacks import Callback, EachEpoch, EarlyStopping, Run
from minidl.training.checkpoints import Checkpoint
from minidl.training.evaluation import measure
from minidl.training.history import History
from minidl.training.metrics import Tally
from minidl.training.schedules import Schedule
from minidl.training.step import Step, forget_gradients
from minidl.training.task import (
    Loss,
    Task,
    check_numbering,
    check_scale,
    find_task,
    known_classes,
    match_classes,
    too_bright,
    trial_output,
)

Batch = tuple[Tensor, Tensor]
INTERRUPTED = "interrupted"
READ_EVERY = 0.25  # seconds between looks at the metrics


def fit(
    model: Module,
    train: Data,
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    validation: Data | None = None,
    shuffle: bool = True,
    steps_per_epoch: int | None = None,
    schedule: Schedule | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback | Callable[[Run], object]] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    capture: bool | None = None,
    verbose: bool | None = None,
) -> History:
    """Train `model` in place. The defaults are Adam, and the loss that suits outputs and labels.

    `patience` turns on early stopping. `checkpoint` is a file written after each epoch, from which
    `resume=True` carries on exactly. Ctrl-C ends the run and keeps the model trained so far.
    On a GPU, `capture` replays each step as a graph; by default, if all its parts are minidl's own.
    """
    epochs, batch_size = whole(epochs, "epochs"), whole(batch_size, "batch_size")
    hooks = [hook if isinstance(hook, Callback) else EachEpoch(hook) for hook in callbacks]
    if patience is not None:
        if validation is None:
            raise ValueError("early stopping needs validation data")
        hooks.append(EarlyStopping(patience))
    dataset, held_out, task = _prepare(model, train, validation, loss)
    run = Run(model, _checked(optimizer, model), hooks, History(), randomness.new_key())
    step = Step(run, task, capture)
    loop = _Loop(run, step, dataset, held_out, batch_size, shuffle, steps_per_epoch, verbose)
    if checkpoint is not None:
        loop.checkpoint = Checkpoint(checkpoint, run, loop.settings())
        loop.checkpoint.open(resume)
    elif resume:
        raise ValueError("resume=True needs the checkpoint file to resume from")
    model.classes, model.input_shape = dataset.classes, dataset.shape
    old = model.preprocessing  # arrays keep it, if it could have made them
    if dataset.preprocessing or not old or old.shape != dataset.shape or too_bright(old, dataset):
        set_preprocessing(model, dataset.preprocessing)
    try:
        with model.in_mode(True), autograd.recording(True):
            loop.train(epochs, schedule)
    except KeyboardInterrupt:
        run.stop(INTERRUPTED)
    finally:
        for hook in hooks:
            hook.after_fit(run)
    if run.history.stopped:
        progress.say(run.history.stopped, verbose)
    return run.history


@dataclass
class _Loop:
    run: Run
    take_step: Step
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
        self.steps = self.per_pass if given is None else whole(given, "steps_per_epoch")
        self.task = self.take_step.task
        self.interrupts = progress.Interrupts()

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
        with closing(self.endless_batches()) as stream, self.interrupts.listening():
            while history.epochs < epochs and not history.stopped:
                started = time.perf_counter()
                if schedule:
                    run.optimizer.lr = schedule(history.epochs)
                tally = self.train_epoch(stream, f"epoch {history.epochs + 1}/{epochs}")
                if tally.batches == self.steps:
                    self.finish_epoch(tally, started, epochs)

    def train_epoch(self, stream: Iterator[Batch], title: str) -> Tally:
        tally, history, read_at = Tally(self.task), self.run.history, 0.0
        images = self.steps * self.batch_size if self.steps_per_epoch else len(self.dataset)
        with progress.progress_bar(title, images, self.verbose) as bar:
            for step in range(1, self.steps + 1):
                with self.interrupts:
                    self.step(stream, tally)
                if step == self.steps or history.stopped or time.perf_counter() > read_at:
                    tally.read()
                    if tally.first_fault:
                        raise self.diverged("the loss", tally.first_fault)
                    progress.show_tally(bar, tally)
                    read_at = time.perf_counter() + READ_EVERY
                if history.stopped:
                    break
        return tally

    def step(self, stream: Iterator[Batch], tally: Tally) -> None:
        run = self.run
        x, y = next(stream)
        tally.add(*self.take_step(x, y), y)
        run.step += 1
        for hook in run.callbacks:
            hook.after_step(run)

    def finish_epoch(self, tally: Tally, started: float, epochs: int) -> None:
        run, history = self.run, self.run.history
        scores = {"loss": tally.loss, "accuracy": tally.accuracy, "lr": float(run.optimizer.lr)}
        if self.checkpoint or history.epochs + 1 == epochs:
            self.check_weights()
        if self.validation:
            result = measure(run.model, self.validation, self.task, self.batch_size)
            if not math.isfinite(result.loss):
                raise self.diverged("the validation loss", self.steps)
            scores |= {"val_loss": result.loss, "val_accuracy": result.accuracy}
        with self.interrupts:
            history.append(**scores, seconds=time.perf_counter() - started)
            progress.say(progress.epoch_line(history, epochs), self.verbose)
            for hook in run.callbacks:
                hook.after_epoch(run)
            if self.checkpoint:
                self.checkpoint.save()

    def check_weights(self) -> None:
        """No loss has yet seen the last update, and a bad one must not be kept or saved."""
        for name, weight in self.run.model.named_parameters().items():
            if not math.isfinite(weight.detach().sum().item()):
                raise self.diverged(name, self.steps)

    def diverged(self, what: str, step: int) -> FloatingPointError:
        return FloatingPointError(
            f"{what} became NaN or infinite at epoch {self.run.history.epochs + 1}, step {step}: "
            "lower the learning rate, and check that the inputs are finite and scaled"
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


def _prepare(
    model: Module, train: Data, validation: Data | None, loss: Loss | None
) -> tuple[Dataset, Dataset | None, Task]:
    """Match the data to the model, so that whatever does not fit fails before the first step."""
    dataset = as_dataset(train)
    output = trial_output(model, dataset)
    classes = known_classes(model, output)
    if classes and dataset.classes and set(map(str, classes)).isdisjoint(dataset.classes):
        classes = None  # the model is being taught something else
    dataset = match_classes(dataset, classes, output)
    task = find_task(output, dataset, loss)
    if validation is None:
        return dataset, None, task
    held_out = as_dataset(validation)
    check_scale(model, dataset.preprocessing, held_out)
    check_numbering(dataset.classes, held_out)
    held_out = match_classes(held_out, dataset.classes, trial_output(model, held_out))
    if task.classes and held_out.classes is None:  # only for its check of the labels
        held_out.with_classes([str(number) for number in range(task.classes)])
    return dataset, held_out, task


def _checked(optimizer: Optimizer | None, model: Module) -> Optimizer:
    trainable = {id(weight) for weight in model.parameters() if weight.requires_grad}
    if not trainable:
        raise ValueError("there is nothing to train: the model has no weights, or all are frozen")
    if optimizer is None:
        return Adam(model.parameters())
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer such as optim.Adam(...), not {optimizer!r}")
    if trainable.isdisjoint(map(id, optimizer.params)):
        raise ValueError("the optimizer holds none of this model's trainable weights")
    held = set(map(id, optimizer.params))
    if trainable - held and held - set(map(id, model.parameters())):
        raise ValueError("the optimizer is older than some of this model's layers: make a new one")
    return optimizer
