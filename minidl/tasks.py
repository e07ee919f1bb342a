"""What a model's outputs mean. It is decided from the training labels, and kept on the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minidl.arity import check_input_count
from minidl.core.tensor import Tensor
from minidl.data import Dataset
from minidl.nn import Module, observe
from minidl.ops.activations import sigmoid
from minidl.ops.distances import mae, mse
from minidl.ops.labels import are_distributions
from minidl.ops.losses import binary_cross_entropy, cross_entropy
from minidl.ops.probabilities import probability_function
from minidl.ops.softmax import softmax
from minidl_kernels import Array

Loss = Callable[[Tensor, Tensor], Tensor]

# These names are part of the file format.
ONE_CLASS = (
    "classification",
    "one_vs_rest",  # one class too, but each output is a logit of its own
    "segmentation",  # a class for each pixel
)
TASKS = (*ONE_CLASS, "multilabel", "regression")


def task_of(model: Module) -> str | None:
    if model.task not in (*TASKS, None):
        raise ValueError(f"a model's `task` is one of {', '.join(TASKS)}, not {model.task!r:.60}")
    return model.task


def plain_loss(loss: Any) -> Any:
    """Without the options that `functools.partial` gave it. Any distance counts as `mse`."""
    function = loss.func if type(loss) is partial else loss
    return mse if function is mae else function


def trial_output(model: Module, dataset: Dataset) -> Tensor:
    """The output for one sample. Getting it builds any layer that has no weights yet."""
    if not len(dataset):
        raise ValueError("the dataset has no samples")
    check_input_count(model, len(dataset.inputs))
    inputs = [Tensor(part[0][0][None], device=model.device) for part in dataset.inputs]
    for x, part in zip(inputs, dataset.inputs):
        x.preprocessing = part.preprocessing  # as a batch has it, for a pretrained model to read
    with model.evaluating(), observe(None):
        return run_model(model, *inputs)


def run_model(model: Module, *inputs: Tensor) -> Tensor:
    output = model(*inputs)
    if not isinstance(output, Tensor) or output.shape[:1] != inputs[0].shape[:1]:
        raise TypeError("the model must return one tensor, with a row for each sample")
    return output


def width(output: Tensor) -> int:
    return output.shape[-1] if output.ndim > 1 else 1


def class_count(output: Tensor) -> int:
    """A single output tells two classes apart."""
    return max(2, width(output))


def known_classes(model: Module, output: Tensor) -> list[Any] | None:
    """The model's classes, unless they belong to a head that has since been replaced."""
    if isinstance(model.classes, int):
        raise TypeError("a model's `classes` holds their names: keep a count under another name")
    return model.classes if len(model.classes or ()) == class_count(output) else None


def last_function(output: Tensor) -> str | None:
    """The softmax or sigmoid that the model ends with. One that weighs other values is a gate."""
    trail = output.probabilities
    return None if trail and trail.factors else probability_function(output)


def choose_task(
    task: str | None, output: Tensor, dataset: Dataset, loss: Loss | None
) -> str | None:
    """What training on `dataset` teaches a model that has this `task` so far.

    Rows that happen to be one-hot do not make a multi-label model a classifier.
    """
    loss = plain_loss(loss)
    usual = binary_cross_entropy if task in ("multilabel", "one_vs_rest") else cross_entropy
    overruled = loss in (mse, cross_entropy, binary_cross_entropy) and loss is not usual
    has_classes = task is not None and task != "regression" and width(output) > 1
    if has_classes and not overruled and suits(task, output, dataset):
        return task
    return infer_task(output, dataset, loss)


def suits(task: str | None, output: Tensor, dataset: Dataset) -> bool:
    """Whether these could be labels for that task."""
    labels = dataset.labels
    if not one_per_output(labels, output):
        return task in ONE_CLASS
    if task == "regression":
        return dataset.classes is None
    if task == "multilabel" or width(output) == 1:
        return bool(labels.min() >= 0 and labels.max() <= 1)
    return bool(are_distributions(labels).all())


def one_per_output(labels: Array, output: Tensor) -> bool:
    return width(output) == 1 or labels.shape[1:] == output.shape[1:]


def are_rows(labels: Array, output: Tensor) -> bool:
    """Whether the labels have a value for each of several outputs, as one-hot rows have."""
    return width(output) > 1 and labels.shape[1:] == output.shape[1:]


def infer_task(output: Tensor, dataset: Dataset, loss: Loss | None) -> str | None:
    """None if the labels are something that only the user's own loss understands."""
    labels, function, loss = dataset.labels, last_function(output), plain_loss(loss)
    task: str | None
    if output.ndim == 4 and width(output) == 1 and loss is None:
        _refuse_8_bit_masks(labels)
    if (
        output.ndim == 4
        and function == "sigmoid"
        and loss is binary_cross_entropy
        and _has_shades(labels)
    ):
        task = "regression"  # an autoencoder
    elif width(output) == 1:
        task = _of_one_output(dataset, function, loss)
    elif one_per_output(labels, output):
        task = _of_rows(labels, function, loss)
    elif (labels % 1).any():
        task = "regression" if loss else None  # such as a mean and a variance for each label
    else:
        task = "classification" if labels[0].size * width(output) == output.size else None
    if task == "regression" and loss is None:
        _refuse_smoothed(labels)
    return "segmentation" if task == "classification" and output.ndim == 4 else task


def _of_one_output(dataset: Dataset, function: str | None, loss: Loss | None) -> str | None:
    labels = dataset.labels
    if loss not in (None, mse) and (abs(labels) == 1).all() and labels.min() < 0:
        return None  # classes as a hinge loss has them
    # A sigmoid cannot reach these, so they are classes, and their loss will say what is wrong.
    out_of_reach = function and not loss and ((labels < 0) | (labels > 1)).any()
    classes = _are_binary(labels) or dataset.classes is not None or out_of_reach
    classifies = loss is binary_cross_entropy or (classes and (function or loss is not mse))
    return "classification" if classifies else "regression"


def _of_rows(labels: Array, function: str | None, loss: Loss | None) -> str:
    binary, distributions = _are_binary(labels), are_distributions(labels).all()
    if loss is cross_entropy or (function == "softmax" and (distributions or not loss)):
        return "classification"
    if distributions and not loss and not _has_two_values(labels):
        raise ValueError(
            "each row of labels sums to about 1, so they may be probabilities of classes or "
            "numbers to predict: pass loss=md.cross_entropy, or loss=md.mse"
        )
    if distributions and (binary or loss is not mse):
        return "one_vs_rest" if loss is binary_cross_entropy else "classification"
    if loss is binary_cross_entropy or (binary and (function or loss is not mse)):
        return "multilabel"
    return "regression"


def _are_binary(labels: Array) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())


def _has_two_values(labels: Array) -> bool:
    """As 0s and 1s have, smoothed or not."""
    low, high = labels.min(), labels.max()
    return bool(0 <= low < 0.5 < high <= 1 and ((labels == low) | (labels == high)).all())


def _has_shades(labels: Array) -> bool:
    """As pictures have. A mask has them only along its edges."""
    return bool(np.mean((labels > 0) & (labels < 1)) > 0.1) and not _has_two_values(labels)


def _refuse_8_bit_masks(labels: Array) -> None:
    if labels.max() == 255 and np.isin(labels, (0, 1, 255)).all():
        raise ValueError(
            "these masks hold 255: divide them by 255 if it marks the object, or pass "
            "ignore_index=255 if it marks pixels to leave out"
        )


def _refuse_smoothed(labels: Array) -> None:
    if labels.size >= 8 and _has_two_values(labels):
        low, high = labels.min(), labels.max()
        raise ValueError(
            f"the labels are all {low:g} or {high:g}, which may be smoothed classes or numbers to "
            "predict: pass loss=md.binary_cross_entropy, or loss=md.mse"
        )


def squashed(task: str | None, logits: Tensor) -> Tensor:
    separate = width(logits) == 1 or task in ("multilabel", "one_vs_rest")
    return sigmoid(logits) if separate else softmax(logits)


def class_probabilities(task: str | None, output: Tensor, ready: Tensor | None = None) -> Array:
    """A column for each class, on the output's device. `ready` is the output already `squashed`."""
    if probability_function(output) is None:
        output = squashed(task, output) if ready is None else ready
    if width(output) > 1:
        return output.array
    second = output.array[:, None] if output.ndim == 1 else output.array
    return output.backend.xp.concatenate([1 - second, second], -1)  # type: ignore[no-any-return]


def refuse_nan(values: Array, inputs: Any = None) -> None:
    """`argmax` would take NaN for the first class. `inputs` names the rows."""
    if (faults := np.isnan(values)).any():
        row = np.argwhere(faults)[0, 0]
        raise FloatingPointError(
            f"the model's output is NaN for {inputs[row] if inputs else f'input {row}'}: check "
            "that the input is finite and scaled as in training, and that no weight is NaN"
        )
