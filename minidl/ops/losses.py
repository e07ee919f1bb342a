"""Losses. Each gives one number: the mean over the batch."""

import copy
from typing import Any

import numpy as np

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops.activations import logistic
from minidl.tensor import Tensor, adopt, apply, as_tensor
from minidl_kernels import Array, Shape


class CrossEntropy(Op):
    """-sum(targets * log(softmax(logits))), for rows of targets that sum to 1."""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.log_p, self.targets = self.backend.log_softmax(logits), targets
        self.rows = logits.size // logits.shape[-1]
        return _total(self, self.backend.map(_surprise, self.log_p, targets), self.rows)

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.xp.asarray(grad / self.rows)
        return [
            self.backend.map(_softmax_error, self.log_p, self.targets, scale),
            self.backend.map(_label_error, self.log_p, scale) if self.needs[1] else None,
        ]


def _surprise(log_p: Any, target: Any) -> Any:
    return np.where(target == 0, 0 * np.maximum(log_p, -1), -target * log_p)  # 0 * -inf is 0 here


def _softmax_error(log_p: Any, target: Any, scale: Any) -> Any:
    return (np.exp(log_p) - target) * scale


class BinaryCrossEntropy(Op):
    """-t log(p) - (1 - t) log(1 - p) with p = sigmoid(logit), arranged so as not to overflow."""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.logits, self.targets = logits, targets
        terms = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-abs(logits)))
        return _total(self, terms, logits.size)

    def backward(self, grad: Array) -> Gradients:
        scale = self.backend.xp.asarray(grad / self.logits.size)
        return [
            self.backend.map(_sigmoid_error, self.logits, self.targets, scale),
            self.backend.map(_label_error, self.logits, scale) if self.needs[1] else None,
        ]


def _sigmoid_error(logit: Any, target: Any, scale: Any) -> Any:
    return (logistic(logit) - target) * scale


def _label_error(score: Any, scale: Any) -> Any:
    return -score * scale


def _total(op: Op, terms: Array, count: int) -> Array:
    mean: Array = op.backend.xp.asarray(terms.sum() / count)
    return mean


def cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `softmax`. Labels are class numbers or one-hot rows."""
    logits, given = _logits(as_tensor(scores), "softmax"), _numbers(labels)
    if not logits.shape or logits.shape[-1] < 2:
        raise ShapeError(
            f"cross_entropy needs a score for each of several classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy"
        )
    if given.shape != logits.shape:
        return apply(CrossEntropy(), logits, _one_hot(given, logits.shape))
    wrong = (given < 0).any(-1) | ~(abs(given.sum(-1) - 1) < 1e-3)
    if wrong.any():
        row = np.argmax(wrong)
        raise ValueError(f"row {row} of the labels is not one-hot, nor probabilities that sum to 1")
    return apply(CrossEntropy(), logits, _beside(labels, logits))


def binary_cross_entropy(scores: Any, labels: Any) -> Tensor:
    """`scores` are logits, or the output of `sigmoid`. Labels are 0, 1 or in between."""
    logits, given = _logits(as_tensor(scores), "sigmoid"), _numbers(labels)
    _check_same_shape(logits.shape, given.shape)
    wrong = ~((given >= 0) & (given <= 1))
    if wrong.any():
        raise ValueError(f"label {given[wrong][0]} is not between 0 and 1; there are two classes")
    return apply(BinaryCrossEntropy(), logits, _beside(labels, logits).reshape(logits.shape))


def mse(a: Any, b: Any) -> Tensor:
    """The mean squared difference."""
    a = as_tensor(a, like=b if isinstance(b, Tensor) else None)
    b = _beside(b, a)
    _check_same_shape(a.shape, b.shape)
    return ((a - b.reshape(a.shape)) ** 2).mean()  # type: ignore[no-any-return]


def _check_same_shape(a: Shape, b: Shape) -> None:
    """A column matches a vector. Broadcasting them would compare everything with everything."""
    if a != b and a != (*b, 1) and b != (*a, 1):
        raise ShapeError(f"predictions of shape {a} do not match targets of shape {b}")
    if 0 in a:
        raise ShapeError(f"there is no mean loss of an empty batch, shape {a}")


def _numbers(labels: Any) -> Array:
    given = np.asarray(labels)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"labels must be numbers, not values of type {given.dtype}")
    return given


def _beside(labels: Any, scores: Tensor) -> Tensor:
    """Labels may stay on the host, where checking them makes no device wait."""
    return as_tensor(labels, like=scores).to(scores.device)


def _one_hot(labels: Array, shape: Shape) -> Array:
    if labels.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise ShapeError(f"scores {shape} need labels of shape {shape[:-1]}, got {labels.shape}")
    rows = labels.reshape(*shape[:-1], 1) == np.arange(shape[-1])
    if np.count_nonzero(rows) != labels.size:
        label = labels.reshape(-1)[np.argmin(rows.any(-1))]
        raise ValueError(
            f"label {label} is not one of the {shape[-1]} classes, 0 to {shape[-1] - 1}"
        )
    return rows  # type: ignore[no-any-return]


def _logits(scores: Tensor, function: str) -> Tensor:
    """Go back from probabilities to their logits: the log of a rounded probability is unstable."""
    if 0 in scores.shape:
        raise ShapeError(f"there is no mean loss of an empty batch, shape {scores.shape}")
    if scores.probabilities is None:
        return scores
    source, logits, steps = scores.probabilities
    if source != function:
        other = "binary_cross_entropy" if source == "sigmoid" else "cross_entropy"
        raise ValueError(f"these scores come from {source}: use {other}, or end with {function}")
    lost = logits is not None and scores.requires_grad and not logits.requires_grad
    if logits is None or lost or (function == "softmax" and not _keeps_rows(logits, steps)):
        raise ValueError(
            f"these scores were changed after {function}, so their logits are lost: "
            f"pass the logits, or the output of {function} as it is"
        )
    return _replay(steps, logits if scores.requires_grad else logits.detach())


def _replay(steps: tuple[Op, ...], x: Tensor) -> Tensor:
    for step in steps:
        x = apply(copy.copy(step), x)
    return x


def _keeps_rows(logits: Tensor, steps: tuple[Op, ...]) -> bool:
    """Whether each row after the steps holds all of one row from before them."""
    if not steps:
        return True
    classes = logits.shape[-1]
    numbered = adopt(np.arange(logits.size).reshape(logits.shape))
    places = _replay(tuple(s for s in steps if s.name != "Move"), numbered).numpy()
    if places.shape[-1:] != (classes,):
        return False
    return bool(
        (np.sort(places) == places[..., :1] // classes * classes + np.arange(classes)).all()
    )
