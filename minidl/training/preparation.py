"""Match data and optimizer to the model, so that what does not fit fails before the first step."""

from typing import NamedTuple

from minidl import scales, tasks
from minidl.arity import dataset_for
from minidl.data import Data, Dataset
from minidl.data.alignment import check_aligned
from minidl.data.batching import check_readable
from minidl.models import set_preprocessing
from minidl.nn import Module
from minidl.ops.labels import check_classes
from minidl.optim import Adam, Optimizer
from minidl.tasks import Loss
from minidl.training.evaluation import check_inputs
from minidl.training.numbering import check_numbering, fill_ignored, match_classes
from minidl.training.objective import Objective, check_loss, ignored_label, objective_for


class Setup(NamedTuple):
    """What a run is to teach a model."""

    train: Dataset
    validation: Dataset | None
    task: str | None
    objective: Objective
    inputs: scales.InputSpec

    def store_on(self, model: Module) -> None:
        """So that `evaluate`, `predict` and the model's file need guess none of it."""
        model.task, model.classes = self.task, self.train.classes
        model.ignore_index = self.objective.ignore_index
        made, model.input_range, model.input_shape = self.inputs
        old = model.preprocessing  # arrays keep it, if it could have made them
        if made or not (old and scales.could_have_made(old, self.train)):
            set_preprocessing(model, made)


def prepare(
    model: Module, train: Data, validation: Data | None, loss: Loss | None, ignore_index: int | None
) -> Setup:
    check_loss(loss)
    ignored = ignored_label(loss, ignore_index)
    dataset = dataset_for(model, train)
    held_out = None if validation is None else dataset_for(model, validation)
    check_aligned(dataset)
    check_readable(dataset, held_out)
    inputs = scales.expected_after(dataset)
    for expected, part in inputs.by_input(dataset):
        scales.check_outliers(part, expected.range)
    known = tasks.task_of(model) if all(m.built for m in model.modules()) else None  # a new head
    output = tasks.trial_output(model, dataset)
    classes = tasks.known_classes(model, output)
    if classes and dataset.classes and set(map(str, classes)).isdisjoint(dataset.classes):
        classes = None  # the model is being taught something else
    dataset = match_classes(dataset, classes, output, ignored)
    task = tasks.choose_task(known, output, fill_ignored(dataset, ignored), loss)
    objective = objective_for(task, output, dataset.labels, loss, ignored)
    if held_out is not None:
        check_numbering(dataset.classes, held_out)
        meant = inputs._replace(shape=None) if model.input_shape == held_out.shape else inputs
        output = check_inputs(model, meant, held_out)
        held_out = match_classes(held_out, dataset.classes, output, ignored)
        if objective.classes and held_out.labels.dtype.kind == "i":  # now, not after an epoch
            check_classes(fill_ignored(held_out, ignored).labels, objective.classes)
    return Setup(dataset, held_out, task, objective, inputs)


def check_optimizer(optimizer: Optimizer | None, model: Module) -> Optimizer:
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
