"""How outputs are scored against labels: the loss, and the class that each one picks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.core import hooks
from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.ops.distances import mse
from minidl.ops.labels import check_ignore_index
from minidl.ops.losses import binary_cross_entropy, cross_entropy, one_vs_rest_loss
from minidl.ops.probabilities import probability_function
from minidl.tasks import (
    ONE_CLASS,
    Loss,
    are_rows,
    class_count,
    last_function,
    one_per_output,
    plain_loss,
    width,
)
from minidl_kernels import Array

TRIAL_BATCH = 8
OUR_LOSSES = mse, cross_entropy, binary_cross_entropy, one_vs_rest_loss


class Objective(NamedTuple):
    loss: Loss
    classes: int | None  # None where accuracy means nothing, as in regression
    per_pixel: bool  # whether each pixel has one of those classes
    ignore_index: int | None
    class_weights: Array | None  # if the loss divides by the sum of its labels' weights
    label_shape: Sequence[int] | None = None  # of one sample's label, if the loss needs it reshaped

    def divisor(self, labels: Array) -> float:
        """What a batch's mean loss divides by, and so its weight in the mean of many batches."""
        if self.ignore_index is None and self.class_weights is None:
            return len(labels)
        kept = labels if self.ignore_index is None else labels[labels != self.ignore_index]
        weights = self.class_weights
        return kept.size if weights is None else float(weights[kept.astype(np.intp)].sum())

    def score(self, output: Tensor, labels: Tensor) -> Tensor:
        if self.label_shape is not None:
            labels = labels.reshape(len(labels), *self.label_shape)
        loss = self.loss(output, labels)
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise TypeError("the loss function must return a tensor of one number, the mean")
        return loss


def check_loss(loss: Any) -> None:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function, such as md.mse, not {loss!r}")


def ignored_label(loss: Loss | None, ignore_index: int | None) -> int | None:
    """The label to leave out, which may have been given to the loss."""
    own, given = _options(loss).get("ignore_index"), check_ignore_index(ignore_index)
    if len({own, given} - {None}) > 1:
        raise ValueError(f"ignore_index is {given}, but the loss has ignore_index={own}")
    return own if given is None else given


def _options(loss: Any) -> dict[str, Any]:
    return loss.keywords if type(loss) is partial and plain_loss(loss) in OUR_LOSSES else {}


def objective_for(
    task: str | None, output: Tensor, labels: Array, loss: Loss | None, ignore_index: int | None
) -> Objective:
    loss = loss or _default_loss(task, output, labels)
    plain, rows = plain_loss(loss), are_rows(labels, output)
    # Under another loss one plain output is no logit, so nothing says where its threshold is.
    threshold = plain is binary_cross_entropy or last_function(output)
    picks = task in ONE_CLASS and (width(output) > 1 or bool(threshold))
    if ignore_index is not None and (plain is mse or (picks and rows)):
        raise ValueError("ignore_index needs class numbers as labels, not one-hot rows or values")
    if ignore_index is not None and plain in OUR_LOSSES:
        loss = partial(loss, ignore_index=ignore_index)  # type: ignore[call-arg]
    weight = None if rows else _options(loss).get("weight")
    objective = Objective(
        loss,
        classes=class_count(output) if picks else None,
        per_pixel=picks and output.ndim == 4,
        ignore_index=ignore_index,
        class_weights=None if weight is None else np.asarray(weight),
    )
    if plain in OUR_LOSSES or (width(output) > 1 and task != "regression"):
        return objective
    return _without_broadcasting(objective, output, labels)


def _default_loss(task: str | None, output: Tensor, labels: Array) -> Loss:
    if task == "regression":
        return mse
    separate = task in ("multilabel", "one_vs_rest") or last_function(output) == "sigmoid"
    if task is None or not (separate or width(output) == 1):
        return cross_entropy
    return binary_cross_entropy if one_per_output(labels, output) else one_vs_rest_loss


def _without_broadcasting(objective: Objective, output: Tensor, labels: Array) -> Objective:
    """A column of outputs minus a vector of labels compares every sample with every other.

    The user's loss may or may not allow for that, so it is tried with the labels in both shapes.
    """
    vector = output.shape[1:-1]
    forms = [vector, (*vector, 1)]
    if labels.shape[1:] not in forms:
        return objective
    forms.remove(labels.shape[1:])
    outputs = output.numpy()[[0] * TRIAL_BATCH]
    some = labels[np.linspace(0, len(labels) - 1, TRIAL_BATCH, dtype=int)]

    def faults(option: Objective) -> tuple[bool, int]:
        scores = Tensor(outputs, requires_grad=True, device=output.device)
        return _try_loss(option, scores, Tensor(some))

    return min(objective, objective._replace(label_shape=forms[0]), key=faults)


def _try_loss(objective: Objective, output: Tensor, labels: Tensor) -> tuple[bool, int]:
    """Whether it fails, and how often it broadcasts a column against a vector."""
    crossings = 0

    def note(run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        nonlocal crossings
        shapes = {x.shape for x in inputs if isinstance(x, Tensor)}
        crossings += op.elementwise and any(s and (*s, 1) in shapes for s in shapes)
        return run(op, inputs)

    try:
        with hooks.attached(note), np.errstate(all="ignore"):
            objective.score(output, labels)
    except Exception:  # if it fails on a real batch too, that will show
        return True, crossings
    return False, crossings


def predicted_classes(output: Tensor) -> Array:
    """The class that each output stands for. It stays on the device."""
    if width(output) > 1:
        return output.array.argmax(-1).reshape(-1)  # type: ignore[no-any-return]
    return output.array.reshape(-1) > (0.5 if probability_function(output) else 0)


def true_classes(labels: Array, output: Tensor) -> Array:
    if width(output) == 1:
        return labels.reshape(-1) > 0.5
    return (labels.argmax(-1) if labels.shape == output.shape else labels).reshape(-1)
