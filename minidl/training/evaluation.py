"""Measure a model on labelled data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl import scales, tasks
from minidl.accel.capturing import automatic
from minidl.arity import dataset_for
from minidl.core.tensor import Tensor
from minidl.data import Data, Dataset, batches
from minidl.data.batching import as_tuple
from minidl.nn import Module
from minidl.ops.distances import mse
from minidl.tasks import Loss
from minidl.terminal import format_table
from minidl.training.metrics import RunningMetrics, mean_iou
from minidl.training.numbering import check_numbering, fill_ignored, match_classes
from minidl.training.objective import Objective, check_loss, ignored_label, objective_for
from minidl_kernels import Array

MAX_UNREAD = 1 << 22  # predicted classes that may wait to be counted: masks have many


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """`accuracy` and `confusion[true, predicted]` are None for regression.

    For a segmentation they count pixels, and `iou` has each class's intersection over union.
    """

    loss: float
    accuracy: float | None
    confusion: Array | None
    classes: list[Any] | None
    iou: Array | None = None

    @property
    def mean_iou(self) -> float | None:
        """Over the classes that occur or are predicted. None, except for a segmentation."""
        return mean_iou(self.iou)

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
        overlap = "" if self.iou is None else f", mean IoU {self.mean_iou:.3f}"
        return f"loss {self.loss:.4f}{accuracy}{overlap}"


def evaluate(
    model: Module,
    data: Data,
    *,
    loss: Loss | None = None,
    ignore_index: int | None = None,
    batch_size: int = 32,
) -> Evaluation:
    """The mean loss, accuracy and confusion table, in evaluation mode and with no augmentation.

    Labels equal to `ignore_index` are left out. By default that is the one which `fit` was given.
    """
    check_loss(loss)
    dataset = dataset_for(model, data)
    output = check_inputs(model, scales.expected_by(model), dataset)
    classes, ignored = tasks.known_classes(model, output), ignored_label(loss, ignore_index)
    one_hot = tasks.are_rows(dataset.labels, output) and model.task in tasks.ONE_CLASS
    if ignored is None and not one_hot and tasks.plain_loss(loss) is not mse:
        ignored = model.ignore_index
    check_numbering(classes, dataset)
    dataset = match_classes(dataset, classes, output, ignored)
    task, filled = tasks.task_of(model), fill_ignored(dataset, ignored)
    if task is None or not tasks.suits(task, output, filled):
        if task and not loss:
            raise ValueError(
                f"the model's task is {task}, which these labels do not suit: check them, or "
                "pass the loss that is meant"
            )
        task = tasks.infer_task(output, filled, loss)
    objective = objective_for(task, output, dataset.labels, loss, ignored)
    result = measure(model, dataset, objective, batch_size)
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
    forward, peaks = automatic.for_batches(tasks.run_model, model, len(stream)), []
    with model.evaluating():
        for x, y in stream:
            output = forward(*as_tuple(x))
            metrics.add(objective.score(output, y), output, y)
            peaks.append(output.array.max().reshape(1))
            del x, output  # their memory serves the next batch
            if metrics.unread > MAX_UNREAD:
                metrics.read()
    metrics.read()
    loss = math.nan if np.isnan(metrics.fetch(peaks)).any() else metrics.loss
    confusion = metrics.confusion if objective.classes else None
    return Evaluation(loss, metrics.accuracy, confusion, dataset.classes, metrics.iou)
