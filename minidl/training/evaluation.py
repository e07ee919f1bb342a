"""Measure a model on labelled data."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minidl import scales, tasks
from minidl.accel.capturing import automatic
from minidl.arity import dataset_for
from minidl.core.tensor import Tensor
from minidl.data import Data, Dataset, batches
from minidl.data.batching import as_tuple
from minidl.nn import Module
from minidl.tasks import Loss
from minidl.terminal import format_table
from minidl.training.metrics import RunningMetrics
from minidl.training.numbering import check_numbering, match_classes
from minidl.training.objective import Objective, check_loss, objective_for
from minidl_kernels import Array


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """`accuracy` and `confusion[true, predicted]` are None for regression."""

    loss: float
    accuracy: float | None
    confusion: Array | None
    classes: list[Any] | None

    def table(self) -> str:
        """The confusion table, without the classes that neither occur nor are predicted."""
        if self.confusion is None:
            raise ValueError("a regression has no confusion table")
        names = self.classes or range(len(self.confusion))
        used = np.flatnonzero(self.confusion.any(0) | self.confusion.any(1))
        header = ["true \\ predicted", *(names[i] for i in used)]
        return format_table([header, *([names[i], *self.confusion[i, used]] for i in used)])

    def __repr__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy:.3f}"
        return f"loss {self.loss:.4f}{accuracy}"


def evaluate(
    model: Module, data: Data, *, loss: Loss | None = None, batch_size: int = 32
) -> Evaluation:
    """The mean loss, accuracy and confusion table, in evaluation mode and with no augmentation."""
    check_loss(loss)
    dataset = dataset_for(model, data)
    output = check_inputs(model, scales.expected_by(model), dataset)
    classes = tasks.known_classes(model, output)
    check_numbering(classes, dataset)
    dataset = match_classes(dataset, classes, output)
    task = tasks.task_of(model)
    if task is None or not tasks.suits(task, output, dataset):
        if task and not loss:
            raise ValueError(
                f"the model's task is {task}, which these labels do not suit: check them, or "
                "pass the loss that is meant"
            )
        task = tasks.infer_task(output, dataset, loss)
    result = measure(model, dataset, objective_for(task, output, dataset.labels, loss), batch_size)
    if math.isnan(result.loss):
        raise FloatingPointError(
            "the model's output or the loss is NaN: check that the inputs and labels are finite "
            "and scaled as in training, and that no weight is NaN"
        )
    return result


def check_inputs(model: Module, expected: scales.InputSpec, dataset: Dataset) -> Tensor:
    """Refuse inputs on which a score would mislead. Gives the output for one of them."""
    for one, part in expected.by_input(dataset):
        scales.check_scale(model, one, part)
    output = tasks.trial_output(model, dataset)
    if output.ndim <= 2:  # a picture out for a picture in is meant for any size
        for one, part in expected.by_input(dataset):
            scales.check_size(one, part)
    return output


def measure(model: Module, dataset: Dataset, objective: Objective, batch_size: int) -> Evaluation:
    """The loss is NaN if any output is."""
    metrics, stream = RunningMetrics(objective), batches(dataset, batch_size, device=model.device)
    forward, peaks = automatic.for_batches(partial(tasks.run_model, model), len(stream)), []
    with model.evaluating():
        for x, y in stream:
            output = forward(*as_tuple(x))
            metrics.add(objective.score(output, y), output, y)
            peaks.append(output.array.max().reshape(1))
            del x, output  # their memory serves the next batch
    metrics.read()
    loss = math.nan if np.isnan(metrics.fetch(peaks)).any() else metrics.loss
    confusion = metrics.confusion if objective.classes else None
    return Evaluation(loss, metrics.accuracy, confusion, dataset.classes)
