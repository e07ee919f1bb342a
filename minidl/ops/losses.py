"""Losses. Each gives one number: the mean over the batch."""

from functools import partial
from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor, to_same_device
from minidl.errors import ShapeError
from minidl.ops.activations import Sigmoid
from minidl.ops.host import FromHost, HostCall
from minidl.ops.logits import OnLogits, apply_loss, logits_of
from minidl.runtime.purity import pure
from minidl_kernels import Array, Shape


class CrossEntropy(OnLogits):
    """-sum(targets * log(softmax(logits)))"""

    def __init__(self, one_hot: bool) -> None:
        self.one_hot = one_hot

    def forward(self, logits: Array, targets: Array) -> Array:
        self.log_p, self.targets = self.backend.log_softmax(logits), targets
        self.rows = logits.size // logits.shape[-1]
        return _mean(
            self, self.backend.map(_negative_log_likelihood, self.log_p, targets), self.rows
        )

    def backward(self, grad: Array) -> Gradients:
        log_p, targets, scale = self.log_p, self.targets, self.backend.xp.asarray(grad / self.rows)
        # Rounded probabilities do not quite sum to 1.
        total = 1.0 if self.one_hot else self.backend.sum(targets, (targets.ndim - 1,))
        return [
            self.backend.map(_logits_grad, log_p, targets, total, scale),
            self.backend.map(_labels_grad, log_p, scale) if self.needs_grad[1] else None,
            self.backend.map(_probabilities_grad, log_p, targets, scale)
            if self.probabilities_need_grad()
            else None,
        ]


def _negative_log_likelihood(log_p: Any, target: Any) -> Any:
    return np.where(target == 0, 0 * np.maximum(log_p, -1), -target * log_p)  # 0 * -inf is 0 here


def _logits_grad(log_p: Any, target: Any, total: Any, scale: Any) -> Any:
    return (np.exp(log_p) * total - target) * scale


def _probabilities_grad(log_p: Any, target: Any, scale: Any) -> Any:
    """-target / p: the gradient of a probability."""
    return np.where(target == 0, 0, -target * np.exp(-log_p) * scale)


class BinaryCrossEntropy(OnLogits):
    """-t log(p) - (1 - t) log(1 - p) with p = sigmoid(logit), arranged so as not to overflow."""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.logits, self.targets = logits, targets
        terms = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-abs(logits)))
        return _mean(self, terms, logits.size)

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.xp.asarray(grad / self.logits.size)
        operands = self.logits, self.targets, scale
        return [
            self.backend.map(_binary_logits_grad, *operands),
            self.backend.map(_labels_grad, self.logits, scale) if self.needs_grad[1] else None,
            self.backend.map(_binary_probabilities_grad, *operands)
            if self.probabilities_need_grad()
            else None,
        ]


def _binary_logits_grad(logit: Any, target: Any, scale: Any) -> Any:
    return (Sigmoid.forward(logit) - target) * scale


def _binary_probabilities_grad(logit: Any, target: Any, scale: Any) -> Any:
    yes, no = np.log(Sigmoid.forward(logit)), np.log(Sigmoid.forward(-logit))
    return _probabilities_grad(yes, target, scale) - _probabilities_grad(no, 1 - target, scale)


def _labels_grad(score: Any, scale: Any) -> Any:
    return -score * scale


def _mean(op: Op, terms: Array, count: int) -> Array:
    mean: Array = op.backend.xp.asarray(terms.sum() / count)
    return mean


@pure
def cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `softmax`. Labels are class numbers or one-hot rows."""
    scores, given = _check_arguments(scores, labels)
    logits = logits_of(scores, "softmax")
    if not logits.shape or logits.shape[-1] < 2:
        raise ShapeError(
            f"cross_entropy needs a score for each of several classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy"
        )
    if given.shape != logits.shape:
        return apply_loss(CrossEntropy(True), scores, logits, _one_hot_targets(given, logits))
    apply(HostCall(_check_rows, given))
    return apply_loss(CrossEntropy(False), scores, logits, _targets(labels, logits))


@pure
def binary_cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `sigmoid`. Labels are 0, 1 or in between."""
    scores, given = _check_arguments(scores, labels)
    logits = logits_of(scores, "sigmoid")
    _check_same_shape(logits.shape, given.shape)
    apply(HostCall(_check_between, given))
    targets = _targets(labels, logits).reshape(logits.shape)
    return apply_loss(BinaryCrossEntropy(), scores, logits, targets)


@pure
def one_vs_rest_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy for a sigmoid for each class, where the labels are class numbers."""
    logits = logits_of(scores, "sigmoid")
    return apply_loss(BinaryCrossEntropy(), scores, logits, _one_hot_targets(labels, logits))


@pure
def mse(a: Any, b: Any) -> Tensor:
    """The mean squared difference."""
    return (_difference(a, b) ** 2).mean()


@pure
def mae(a: Any, b: Any) -> Tensor:
    """The mean absolute difference."""
    return abs(_difference(a, b)).mean()


def _difference(a: Any, b: Any) -> Tensor:
    a, b = to_same_device(_batch(as_tensor(a, like=b)), b)
    _check_same_shape(a.shape, b.shape)
    return a - b.reshape(a.shape)  # type: ignore[no-any-return]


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


def _check_arguments(scores: Any, labels: Any) -> tuple[Tensor, Tensor | Array]:
    """Keras takes the labels first, and that order would give a plausible number here too."""
    scores = _batch(scores)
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


def _targets(labels: Any, scores: Tensor) -> Tensor:
    """Labels may stay on the host, where checking them makes no device wait."""
    return as_tensor(labels, like=scores).to(scores.device)


def _one_hot_targets(labels: Tensor | Array, logits: Tensor) -> Tensor:
    shape = logits.shape
    if labels.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise ShapeError(f"scores {shape} need labels of shape {shape[:-1]}, got {labels.shape}")
    dtype = logits.dtype if logits.dtype.kind == "f" else np.float32
    encode = partial(_one_hot, shape=shape)
    return apply(FromHost(encode, shape, dtype, logits.device, labels))


def _one_hot(labels: Array, shape: Shape) -> Array:
    rows = labels.reshape(*shape[:-1], 1) == np.arange(shape[-1])
    if np.count_nonzero(rows) != labels.size:
        label = labels.reshape(-1)[np.argmin(rows.any(-1))]
        raise ValueError(
            f"label {label} is not one of the {shape[-1]} classes, 0 to {shape[-1] - 1}"
        )
    return rows  # type: ignore[no-any-return]
