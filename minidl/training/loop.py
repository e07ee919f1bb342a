"""The training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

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
from minidl.training.task import (
    Loss,
    Task,
    find_task,
    known_classes,
    match_classes,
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
    verbose: bool | None = None,
) -> History:
    """Train `model` in place. The defaults are Adam, and the loss that suits outputs and labels.

    `patience` turns on early stopping. `checkpoint` is a file written after each epoch, from which
    `resume=True` carries on exactly. Ctrl-C ends the run and keeps the model trained so far.
    """
    epochs, batch_size = whole(epochs, "epochs"), whole(batch_size, "batch_size")
    hooks = [hook if isinstance(hook, Callback) else EachEpoch(hook) for hook in callbacks]
    if patience is not None:
        if validation is None:
            raise ValueError("early stopping needs validation data")
        hooks.append(EarlyStopping(patience))
    dataset, held_out, task = _prepare(model, train, validation, loss)
    run = Run(model, _checked(optimizer, model), hooks, History(), randomness.new_key())
    per_pass = _steps_per_pass(model, len(dataset), batch_size)
    steps = per_pass if steps_per_epoch is None else whole(steps_per_epoch, "steps_per_epoch")
    file = (
        None
        if checkpoint is None
        else Checkpoint(
            checkpoint,
            run,
            {
                "samples": len(dataset),
                "classes": dataset.classes,
                "batch_size": batch_size,
                "steps_per_epoch": steps,
                "shuffle": bool(shuffle),
            },
        )
    )
    if file:
        file.open(resume)
    elif resume:
        raise ValueError("resume=True needs the checkpoint file to resume from")
    model.classes, model.input_shape = dataset.classes, dataset.shape
    if dataset.preprocessing or getattr(model.preprocessing, "shape", None) != dataset.shape:
        set_preprocessing(model, dataset.preprocessing)

    history, interrupts = run.history, progress.Interrupts()
    images = steps * batch_size if steps_per_epoch else len(dataset)
    stream = _endless_batches(run, dataset, batch_size, shuffle, per_pass)
    with closing(stream), interrupts.listening(), model.in_mode(True), autograd.recording(True):
        try:
            while history.epochs < epochs and not history.stopped:
                started, title = time.perf_counter(), f"epoch {history.epochs + 1}/{epochs}"
                if schedule:
                    run.optimizer.lr = _rate(schedule, history.epochs)
                with progress.progress_bar(title, images, verbose) as bar:
                    tally = _train_epoch(run, task, stream, steps, interrupts, bar)
                if tally.batches < steps:
                    break
                result = measure(model, held_out, task, batch_size) if held_out else None
                if result and not math.isfinite(result.loss):
                    raise _diverged(
                        "the validation loss became NaN or infinite", history.epochs + 1, steps
                    )
                with interrupts:
                    history.append(loss=tally.loss, accuracy=tally.accuracy, lr=run.optimizer.lr)
                    if result:
                        history.append(val_loss=result.loss, val_accuracy=result.accuracy)
                    history.append(seconds=time.perf_counter() - started)
                    progress.say(progress.epoch_line(history, epochs), verbose)
                    for hook in hooks:
                        hook.after_epoch(run)
                    if file or history.epochs == epochs:
                        _check_weights(run, steps)
                    if file:
                        file.save()
        except KeyboardInterrupt:
            run.stop(INTERRUPTED)
    for hook in hooks:
        hook.after_fit(run)
    if history.stopped:
        progress.say(history.stopped, verbose)
    return history


def _train_epoch(
    run: Run,
    task: Task,
    stream: Iterator[Batch],
    steps: int,
    interrupts: progress.Interrupts,
    bar: object,
) -> Tally:
    tally, read_at = Tally(task), 0.0
    weights = [*run.model.parameters(), *run.optimizer.params]
    _forget_gradients(weights)
    for step in range(1, steps + 1):
        with interrupts:
            try:
                _backward(run.model, task, next(stream), tally)
                for hook in run.callbacks:
                    hook.after_backward(run)
                run.optimizer.step()
            finally:
                _forget_gradients(weights)
            run.step += 1
            for hook in run.callbacks:
                hook.after_step(run)
        if step == steps or run.history.stopped or time.perf_counter() > read_at:
            tally.read()
            if tally.first_fault:
                raise _diverged(
                    "the loss became NaN or infinite", run.history.epochs + 1, tally.first_fault
                )
            if run.history.stopped:
                break
            if bar is not None:
                progress.show_tally(bar, tally)
            read_at = time.perf_counter() + READ_EVERY
    return tally


def _backward(model: Module, task: Task, batch: Batch, tally: Tally) -> None:
    """A function of its own, so that the step's tensors are gone when it returns."""
    x, y = batch
    output = model(x.to(model.device))
    loss = task.loss(output, y)
    tally.add(loss, output, y)
    loss.backward()


def _forget_gradients(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _endless_batches(
    run: Run, dataset: Dataset, batch_size: int, shuffle: bool, per_pass: int
) -> Generator[Batch, None, None]:
    """Pass after pass. The step's number alone says which batch is next, so a run can resume."""
    while True:
        passes, done = divmod(run.step, per_pass)
        one = batches(dataset, batch_size, shuffle=shuffle, augment=True, seed=run.order + passes)
        yield from itertools.islice(one, done, per_pass)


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
    return dataset, match_classes(held_out, dataset.classes, trial_output(model, held_out)), task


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
    return optimizer


def _rate(schedule: Schedule, epoch: int) -> float:
    lr = float(schedule(epoch))
    if not 0 <= lr < math.inf:
        raise ValueError(f"the schedule gave a learning rate of {lr} for epoch {epoch}")
    return lr


def _check_weights(run: Run, step: int) -> None:
    """No loss has yet seen the last update, and a bad one must not replace a good checkpoint."""
    for name, weight in run.model.named_parameters().items():
        if not weight.backend.xp.isfinite(weight.array).all():
            raise _diverged(f"{name} became NaN or infinite", run.history.epochs, step)


def _diverged(what: str, epoch: int, step: int) -> FloatingPointError:
    return FloatingPointError(
        f"{what} at epoch {epoch}, step {step}: "
        "lower the learning rate, and check that the inputs are finite and scaled"
    )
