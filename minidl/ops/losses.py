"""Losses. Each gives one number: the mean over the batch."""

from typing import Any

import numpy as np

from minidl import replays
from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops.activations import logistic
from minidl.ops.logits import OnLogits, apply_loss, behind
from minidl.tensor import Tensor, adopt, as_tensor, together
from minidl_kernels import Array, Shape


class CrossEntropy(OnLogits):
    """-sum(targets * log(softmax(logits)))"""

    def __init__(self, one_hot: bool) -> None:
        self.one_hot = one_hot

    def forward(self, logits: Array, targets: Array) -> Array:
        self.log_p, self.targets = self.backend.log_softmax(logits), targets
        self.rows = logits.size // logits.shape[-1]
        return _total(self, self.backend.map(_surprise, self.log_p, targets), self.rows)

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.xp.asarray(grad / self.rows)
        # Rounded probabilities do not quite sum to 1.
        total = 1.0 if self.one_hot else self.backend.sum(self.targets, (self.targets.ndim - 1,))
        return [
            self.backend.map(_softmax_error, self.log_p, self.targets, total, scale),
            self.backend.map(_label_error, self.log_p, scale) if self.needs[1] else None,
            self.backend.map(_slope, self.log_p, self.targets, scale) if self.watched else None,
        ]


def _surprise(log_p: Any, target: Any) -> Any:
    return np.where(target == 0, 0 * np.maximum(log_p, -1), -target * log_p)  # 0 * -inf is 0 here


def _softmax_error(log_p: Any, target: Any, total: Any, scale: Any) -> Any:
    return (np.exp(log_p) * total - target) * scale


def _slope(log_p: Any, target: Any, scale: Any) -> Any:
    """-target / p: the gradient of a probability."""
    return np.where(target == 0, 0, -target * np.exp(-log_p) * scale)


class BinaryCrossEntropy(OnLogits):
    """-t log(p) - (1 - t) log(1 - p) with p = sigmoid(logit), arranged so as not to overflow."""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.logits, self.targets = logits, targets
        terms = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-abs(logits)))
        return _total(self, terms, logits.size)

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.xp.asarray(grad / self.logits.size)
        operands = self.logits, self.targets, scale
        return [
            self.backend.map(_sigmoid_error, *operands),
            self.backend.map(_label_error, self.logits, scale) if self.needs[1] else None,
            self.backend.map(_binary_slope, *operands) if self.watched else None,
        ]


def _sigmoid_error(logit: Any, target: Any, scale: Any) -> Any:
    return (logistic(logit) - target) * scale


def _binary_slope(logit: Any, target: Any, scale: Any) -> Any:
    yes, no = np.log(logistic(logit)), np.log(logistic(-logit))
    return _slope(yes, target, scale) - _slope(no, 1 - target, scale)


def _label_error(score: Any, scale: Any) -> Any:
    return -score * scale


def _total(op: Op, terms: Array, count: int) -> Array:
    mean: Array = op.backend.xp.asarray(terms.sum() / count)
    return mean


def cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `softmax`. Labels are class numbers or one-hot rows."""
    scores, given = _in_order(scores, labels)
    logits = behind(scores, "softmax")
    if not logits.shape or logits.shape[-1] < 2:
        raise ShapeError(
            f"cross_entropy needs a score for each of several classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy"
        )
    if given.shape != logits.shape:
        return apply_loss(CrossEntropy(True), scores, logits, _one_hot_beside(given, logits))
    replays.every_time(lambda: _check_rows(np.asarray(given)))
    return apply_loss(CrossEntropy(False), scores, logits, _beside(labels, logits))


def binary_cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `sigmoid`. Labels are 0, 1 or in between."""
    scores, given = _in_order(scores, labels)
    logits = behind(scores, "sigmoid")
    _check_same_shape(logits.shape, given.shape)
    replays.every_time(lambda: _check_between(np.asarray(given)))
    targets = _beside(labels, logits).reshape(logits.shape)
    return apply_loss(BinaryCrossEntropy(), scores, logits, targets)


def each_against_the_rest(scores: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy for a sigmoid for each class, where the labels are class numbers."""
    logits = behind(scores, "sigmoid")
    return apply_loss(BinaryCrossEntropy(), scores, logits, _one_hot_beside(labels, logits))


def mse(a: Any, b: Any) -> Tensor:
    """The mean squared difference."""
    a = _batch(as_tensor(a, like=b if isinstance(b, Tensor) else None))
    a, b = together(a, b)
    _check_same_shape(a.shape, b.shape)
    return ((a - b.reshape(a.shape)) ** 2).mean()  # type: ignore[no-any-return]


def are_distributions(rows: Array) -> Array:
    """For each row, whether it is probabilities that sum to 1, give or take their rounding."""
    return (rows >= 0).all(-1) & (abs(rows.sum(-1) - 1) < 0.05)  # type: ignore[no-any-return]


def _check_rows(labels: Array) -> None:
    wrong = ~are_distributions(labels)
    if wrong.any():
        row = np.argmax(wrong)
        raise ValueError(f"row {row} of the labels is not one-hot, nor probabilities that sum to 1")


def _check_between(labels: Array) -> None:
    wrong = ~((labels >= 0) & (labels <= 1))
    if wrong.any():
        raise ValueError(f"label {labels[wrong][0]} is not between 0 and 1; there are two classes")


def _check_same_shape(a: Shape, b: Shape) -> None:
    """A column matches a vector. Broadcasting them would compare everything with everything."""
    if a != b and a != (*b, 1) and b != (*a, 1):
        raise ShapeError(f"predictions of shape {a} do not match targets of shape {b}")


def _batch(scores: Any) -> Tensor:
    batch = as_tensor(scores)
    if 0 in batch.shape:
        raise ShapeError(f"there is no mean loss of an empty batch, shape {batch.shape}")
    return batch


def _in_order(scores: Any, labels: Any) -> tuple[Tensor, Tensor | Array]:
    """Keras takes the labels first, and that order would give a plausible number here too."""
    scores = _batch(scores)
    if isinstance(labels, Tensor) and labels.backend.captures:
        replays.refuse("its labels are on the GPU, from where they must be fetched to be checked")
    predicted = isinstance(labels, Tensor) and labels.probabilities
    plain = not (scores.probabilities or scores.requires_grad)
    if predicted and plain and scores.numpy().any() and np.isin(scores.numpy(), (0, 1)).all():
        raise ValueError("the arguments are swapped: give the scores, then the labels")
    return scores, labels if isinstance(labels, Tensor) else _numbers(labels)


def _numbers(labels: Any) -> Array:
    given = np.asarray(labels)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"labels must be numbers, not values of type {given.dtype}")
    return given


def _beside(labels: Any, scores: Tensor) -> Tensor:
    """Labels may stay on the host, where checking them makes no device wait."""
    return as_tensor(labels, like=scores).to(scores.device)


def _one_hot_beside(labels: Tensor | Array, logits: Tensor) -> Tensor:
    shape = logits.shape
    if labels.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise ShapeError(f"scores {shape} need labels of shape {shape[:-1]}, got {labels.shape}")
    dtype = logits.dtype if logits.dtype.kind == "f" else np.float32
    rows = replays.fresh(logits.backend, shape, dtype, lambda: _one_hot(np.asarray(labels), shape))
    return adopt(rows, logits.device)


def _one_hot(labels: Array, shape: Shape) -> Array:
    rows = labels.reshape(*shape[:-1], 1) == np.arange(shape[-1])
    if np.count_nonzero(rows) != labels.size:
        label = labels.reshape(-1)[np.argmin(rows.any(-1))]
        raise ValueError(
            f"label {label} is not one of the {shape[-1]} classes, 0 to {shape[-1] - 1}"
        )
    return rows  # type: ignore[no-any-return]
