"""Measure a model on labelled data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.data import Data, Dataset, as_dataset, batches
from minidl.nn import Module
from minidl.training.metrics import Tally
from minidl.training.replaying import forward_pass
from minidl.training.tables import format_table
from minidl.training.task import (
    Loss,
    Task,
    check_numbering,
    check_scale,
    find_task,
    known_classes,
    match_classes,
    trial_output,
)
from minidl_kernels import Array


@dataclass(frozen=True, eq=False)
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

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy:.3f}"
        return f"loss {self.loss:.4f}{accuracy}"


def evaluate(
    model: Module, data: Data, *, loss: Loss | None = None, batch_size: int = 32
) -> Evaluation:
    """The mean loss, accuracy and confusion table, in evaluation mode and with no augmentation."""
    dataset = as_dataset(data)
    output = trial_output(model, dataset)
    classes = known_classes(model, output)
    check_scale(model, model.preprocessing, dataset)
    check_numbering(classes, dataset)
    dataset = match_classes(dataset, classes, output)
    return measure(model, dataset, find_task(output, dataset, loss), batch_size)


def measure(model: Module, dataset: Dataset, task: Task, batch_size: int) -> Evaluation:
    tally, stream = Tally(task), batches(dataset, batch_size, device=model.device)
    forward = forward_pass(model, len(stream))
    with model.evaluating():
        for x, y in stream:
            output = forward(x)
            tally.add(task.score(output, y), output, y)
            del x, output  # their memory serves the next batch
    tally.read()
    confusion = tally.confusion if task.classes else None
    return Evaluation(tally.loss, tally.accuracy, confusion, dataset.classes)
