"""What a model's outputs mean for a dataset: which loss fits, and which class each one picks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.data import Dataset
from minidl.nn import Module, observe
from minidl.ops.losses import binary_cross_entropy, cross_entropy, mse
from minidl.tensor import Tensor
from minidl_kernels import Array

Loss = Callable[[Tensor, Tensor], Tensor]


class Task(NamedTuple):
    loss: Loss
    classes: int | None  # None where accuracy means nothing, as in regression


def trial_output(model: Module, dataset: Dataset) -> Tensor:
    """The output for one sample. Getting it builds any layer that has no weights yet."""
    if not len(dataset):
        raise ValueError("the dataset has no samples")
    x = Tensor(dataset[0][0][None], device=model.device)
    x.preprocessing = dataset.preprocessing  # as a batch has it, for a pretrained model to read
    with model.evaluating(), observe(None):
        return run_model(model, x)


def run_model(model: Module, x: Tensor) -> Tensor:
    output = model(x)
    if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
        raise TypeError("the model must return one tensor, with a row for each sample")
    return output


def width(output: Tensor) -> int:
    return output.shape[-1] if output.ndim > 1 else 1


def class_count(output: Tensor) -> int:
    """A single output tells two classes apart."""
    return max(2, width(output))


def last_function(output: Tensor) -> str | None:
    """Which of softmax and sigmoid made `output`; None for logits."""
    return output.probabilities.function if output.probabilities else None


def find_task(output: Tensor, dataset: Dataset, loss: Loss | None) -> Task:
    labels, sigmoid = dataset.labels, last_function(output) == "sigmoid"
    binary = bool(((labels == 0) | (labels == 1)).all())
    if width(output) == 1:
        classifies = binary or dataset.classes is not None
        loss = loss or (binary_cross_entropy if classifies else mse)
        # Under another loss a plain output is no logit, so nothing says where its threshold is.
        return Task(loss, 2 if loss is binary_cross_entropy or (classifies and sigmoid) else None)
    if labels.shape[1:] == output.shape[1:]:
        one_hot = binary and bool((labels.sum(-1) == 1).all())
        if loss is None and last_function(output) == "softmax":
            loss = cross_entropy
        loss = loss or (
            cross_entropy if one_hot and not sigmoid else binary_cross_entropy if binary else mse
        )
        return Task(loss, width(output) if one_hot or loss is cross_entropy else None)
    numbers = labels[0].size * width(output) == output.size and bool((labels % 1 == 0).all())
    loss = loss or (_each_against_the_rest if sigmoid and numbers else cross_entropy)
    return Task(loss, width(output) if numbers else None)


def _each_against_the_rest(output: Tensor, labels: Tensor) -> Tensor:
    rows = labels.numpy().reshape(*output.shape[:-1], 1) == np.arange(width(output))
    return binary_cross_entropy(output, rows)


def picked_classes(output: Tensor) -> Array:
    """The class that each output stands for. It stays on the device."""
    if width(output) > 1:
        return output.array.argmax(-1).reshape(-1)  # type: ignore[no-any-return]
    return output.array.reshape(-1) > (0.5 if last_function(output) else 0)


def true_classes(labels: Array, output: Tensor) -> Array:
    if width(output) == 1:
        return labels.reshape(-1) > 0.5
    return (labels.argmax(-1) if labels.shape == output.shape else labels).reshape(-1)


def known_classes(model: Module, output: Tensor) -> list[Any] | None:
    """The model's classes, unless they belong to a head that has since been replaced."""
    return model.classes if len(model.classes or ()) == class_count(output) else None


def match_classes(dataset: Dataset, classes: Sequence[Any] | None, output: Tensor) -> Dataset:
    """Number the dataset's classes as the model's outputs are numbered."""
    count, names = class_count(output), dataset.classes
    if classes is not None or names is None or len(names) == count:
        return dataset.with_classes(classes)
    numbers = [str(number) for number in range(count)]
    if set(names) <= set(numbers):
        return dataset.with_classes(numbers)
    raise ValueError(
        f"the model has {width(output)} output(s), but the data has {len(names)} classes"
    )
