"""Losses for classification: the cross-entropy of a softmax, and that of a sigmoid."""

from typing import Any

import numpy as np

from minidl.checks import check_finite
from minidl.core.graph import Gradients
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import ShapeError
from minidl.ops.activations import Sigmoid
from minidl.ops.labels import as_labels, class_weights, from_binary, from_numbers, from_rows
from minidl.ops.logits import OnLogits, apply_loss, logits_of
from minidl.runtime.purity import pure
from minidl_kernels import Array

REDUCTIONS = "mean", "sum", "none"


class Entropy(OnLogits):
    """What both losses know of their labels: see `labels.Targets`."""

    def __init__(self, total: Any, count: Any, reduction: str) -> None:
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r:.60}")
        self.total, self.reduces = total, reduction != "none"
        self.count = count if reduction == "mean" else 1.0

    def mean(self, terms: Array) -> Array:
        if not self.reduces:
            return terms
        total = self.backend.sum(terms, tuple(range(terms.ndim))).reshape(())
        return self.backend.map(_divided, total, self.count)


def _divided(total: Any, count: Any) -> Any:
    return total / (count + (count == 0))  # if all is ignored, the mean is 0 and not NaN


class CrossEntropy(Entropy):
    """-sum(targets * log(softmax(logits)))"""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.log_p, self.targets = self.backend.log_softmax(logits), targets
        terms = self.backend.map(_surprise, self.log_p, targets)
        return self.mean(
            terms if self.reduces else self.backend.sum(terms, (terms.ndim - 1,))[..., 0]
        )

    def backward(self, grad: Array) -> Gradients:
        log_p, targets, total = self.log_p, self.targets, self.total
        scale = self.backend.map(_divided, grad, self.count) if self.reduces else grad[..., None]
        if total is None:
            total = self.backend.sum(targets, (targets.ndim - 1,))
        return [
            self.backend.map(_logits_grad, log_p, targets, total, scale),
            self.backend.map(_labels_grad, log_p, scale) if self.needs_grad[1] else None,
            self.backend.map(_probabilities_grad, log_p, targets, scale)
            if self.probabilities_need_grad()
            else None,
        ]


def _surprise(log_p: Any, target: Any) -> Any:
    return -target * np.where(target == 0, np.maximum(log_p, -1), log_p)  # 0 * -inf is 0 here


def _logits_grad(log_p: Any, target: Any, total: Any, scale: Any) -> Any:
    return (np.exp(log_p) * total - target) * scale


def _labels_grad(log_p: Any, scale: Any) -> Any:
    return -log_p * scale


def _probabilities_grad(log_p: Any, target: Any, scale: Any) -> Any:
    """-target / p: the gradient of a probability."""
    return np.where(target == 0, 0, -target * np.exp(-log_p) * scale)


class BinaryCrossEntropy(Entropy):
    """-yes log(p) - no log(1 - p) with p = sigmoid(logit), arranged so as not to overflow.

    For a label t, `yes` is t times its weight and `no` is 1 - t. Their sum is the total.
    """

    def __init__(self, total: Any, count: Any, reduction: str, weight: Tensor | None = None):
        super().__init__(total, count, reduction)
        self.weight = weight if weight is None else weight.array

    def forward(self, logits: Array, targets: Array) -> Array:
        yes, total = targets, self.total
        if self.weight is not None:
            yes = self.backend.map(np.multiply, targets, self.weight)
            total = self.backend.map(lambda total, t, yes: total - t + yes, total, targets, yes)
        self.operands = logits, yes, total
        return self.mean(self.backend.map(_binary_entropy, *self.operands))

    def backward(self, grad: Array) -> Gradients:
        scale, each = self.backend.map(_divided, grad, self.count), self.backend.map
        logits, weight = self.operands[0], 1.0 if self.weight is None else self.weight
        return [
            each(_binary_logits_grad, *self.operands, scale),
            each(_binary_labels_grad, logits, weight, scale) if self.needs_grad[1] else None,
            each(_binary_probabilities_grad, *self.operands, scale)
            if self.probabilities_need_grad()
            else None,
        ]


def _binary_entropy(logit: Any, yes: Any, total: Any) -> Any:
    return total * np.maximum(logit, 0) - logit * yes + total * np.log1p(np.exp(-abs(logit)))


def _binary_logits_grad(logit: Any, yes: Any, total: Any, scale: Any) -> Any:
    return (Sigmoid.forward(logit) * total - yes) * scale


def _binary_labels_grad(logit: Any, weight: Any, scale: Any) -> Any:
    return ((weight - 1) * _binary_entropy(logit, 1, 1) - logit) * scale


def _binary_probabilities_grad(logit: Any, yes: Any, total: Any, scale: Any) -> Any:
    log_p, log_q = np.log(Sigmoid.forward(logit)), np.log(Sigmoid.forward(-logit))
    return _probabilities_grad(log_p, yes, scale) - _probabilities_grad(log_q, total - yes, scale)


@pure
def cross_entropy(
    scores: Any,
    labels: Any,
    *,
    weight: Any = None,
    label_smoothing: float = 0,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`scores` are logits, or the output of `softmax`. Labels are class numbers or one-hot rows.

    `weight` has a factor for each class. `label_smoothing` spreads that share of each label over
    all classes. Labels equal to `ignore_index` count for nothing.
    """
    scores = _check_order(as_batch(scores), labels)
    logits, given = logits_of(scores, "softmax"), as_labels(labels)
    if not logits.shape or (classes := logits.shape[-1]) < 2:
        raise ShapeError(
            f"cross_entropy needs a score for each of several classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy"
        )
    if not 0 <= (spread := check_finite(label_smoothing, "label_smoothing")) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {spread}")
    if weight is not None and (weight := class_weights(weight, logits, "weight")).shape != (
        classes,
    ):
        raise ShapeError(
            f"{classes} classes need a weight of shape {(classes,)}, not {weight.shape}"
        )
    if given.shape != logits.shape:
        targets, total, count = from_numbers(given, logits, ignore_index, weight, spread)
    elif ignore_index is None:
        targets, total, count = from_rows(labels, logits, weight, spread)
    else:
        raise ValueError("ignore_index needs class numbers as labels, not one-hot rows")
    return apply_loss(CrossEntropy(total, count, reduction), scores, logits, targets)


@pure
def binary_cross_entropy(
    scores: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`scores` are logits, or the output of `sigmoid`. Labels are 0, 1 or in between.

    `pos_weight` multiplies the loss of the 1s: one number, or one for each output. Labels equal to
    `ignore_index` count for nothing.
    """
    scores = _check_order(as_batch(scores), labels)
    logits = logits_of(scores, "sigmoid")
    targets, kept, count = from_binary(labels, logits, ignore_index)
    if pos_weight is not None:
        pos_weight = class_weights(pos_weight, logits, "pos_weight")
        pairs = zip(reversed(pos_weight.shape), reversed(logits.shape))
        if pos_weight.ndim > logits.ndim or any(n not in (1, wanted) for n, wanted in pairs):
            raise ShapeError(f"pos_weight {pos_weight.shape} does not fit scores {logits.shape}")
    op = BinaryCrossEntropy(kept, count, reduction, pos_weight)
    return apply_loss(op, scores, logits, targets)


@pure
def one_vs_rest_loss(scores: Tensor, labels: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Binary cross-entropy for a sigmoid for each class, where the labels are class numbers."""
    logits, classes = logits_of(scores, "sigmoid"), float(scores.shape[-1])
    targets, kept, count = from_numbers(labels, logits, ignore_index)
    count = (
        float(logits.size)
        if ignore_index is None
        else logits.backend.map(np.multiply, count, classes)
    )
    op = BinaryCrossEntropy(kept, count, "mean")
    return apply_loss(op, scores, logits, targets)


def as_batch(scores: Any) -> Tensor:
    batch = as_tensor(scores)
    if 0 in batch.shape:
        raise ShapeError(f"there is no mean loss of an empty batch, shape {batch.shape}")
    return batch


def _check_order(scores: Tensor, labels: Any) -> Tensor:
    """Keras takes the labels first, and that order would give a plausible number here too."""
    predicted = isinstance(labels, Tensor) and labels.probabilities
    plain = not (scores.probabilities or scores.requires_grad)
    if predicted and plain and scores.numpy().any() and np.isin(scores.numpy(), (0, 1)).all():
        raise ValueError("the arguments are swapped: give the scores, then the labels")
    return scores
