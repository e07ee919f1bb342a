"""Check labels on the host, where no device has to wait, and turn them into a loss's targets."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.checks import LARGEST, check_int
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.host import FromHost, HostCall
from minidl.runtime.devices import backend_for
from minidl_kernels import Array, Backend, Shape

Labels = Tensor | Array


class Targets(NamedTuple):
    """Beside the logits, on their device. The last two are numbers or arrays."""

    values: Tensor  # one for each logit
    total: Any  # of each prediction's targets: 1, unless weighted or ignored. None if not known
    count: Any  # what a mean divides by


def as_labels(labels: Any) -> Labels:
    if isinstance(labels, Tensor):
        return labels
    given = np.asarray(labels)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"labels must be numbers, not values of type {given.dtype}")
    return given


def check_ignore_index(label: Any) -> int | None:
    return None if label is None else check_int(label, "ignore_index", -LARGEST)


def check_same_shape(a: Shape, b: Shape) -> None:
    """A column matches a vector. Broadcasting them would compare everything with everything."""
    if a != b and a != (*b, 1) and b != (*a, 1):
        raise ShapeError(f"predictions of shape {a} do not match targets of shape {b}")


def _send(make: Any, shape: Shape, logits: Tensor, values: Any) -> Tensor:
    """`make(values)`, with the type and device of the logits."""
    dtype = logits.dtype if logits.dtype.kind == "f" else np.float32
    return apply(FromHost(make, shape, dtype, logits.device, values))


# Class numbers


def from_numbers(
    labels: Labels,
    logits: Tensor,
    ignore_index: int | None,
    weight: Tensor | None = None,
    spread: float = 0,
) -> Targets:
    """One-hot rows. Only the numbers travel: the rows are made on the device."""
    numbers, backend = _numbers(labels, logits, check_ignore_index(ignore_index)), logits.backend
    classes = logits.shape[-1]
    positions = backend.compute(partial(backend.xp.arange, classes, dtype=numbers.dtype))

    def rows(factor: Any, hot: float, cold: float) -> Array:
        return backend.map(_one_hot, numbers, positions, factor, hot, cold, logits.array)

    factors: Any = 1.0 if weight is None else weight.array
    total: Any = 1.0 if ignore_index is None else backend.map(_unless_ignored, numbers)
    if weight is not None or not spread:
        values = rows(factors, 1.0, 0.0)
    if weight is not None:
        total = backend.sum(values, (values.ndim - 1,))
    count = float(numbers.size) if isinstance(total, float) else _sum(backend, total)
    if spread:
        values = rows(factors, 1 - spread + spread / classes, spread / classes)
        total = total if weight is None else None
    return Targets(Tensor.wrap(values, logits.device), total, count)


def _one_hot(number: Any, position: Any, factor: Any, hot: Any, cold: Any, logit: Any) -> Any:
    """`logit` is not read. Its size tells a back end whether this is worth compiling."""
    return factor * np.where(number == position, hot, _unless_ignored(number) * cold)


def _sum(backend: Backend, weights: Array) -> Array:
    """What a mean divides by, so that the weights average out."""
    return backend.sum(weights, tuple(range(weights.ndim))).reshape(())


def _unless_ignored(number: Any) -> Any:
    """1 for a class, and 0 for -1."""
    return np.minimum(number + 1, 1)


def _numbers(labels: Labels, logits: Tensor, ignore_index: int | None) -> Array:
    """A column of classes beside the rows of logits. An ignored label becomes -1."""
    *rows, classes = shape = logits.shape
    if labels.shape not in (shape[:-1], (*rows, 1)):
        raise ShapeError(f"scores {shape} need labels of shape {shape[:-1]}, got {labels.shape}")

    def column(labels: Array) -> Array:
        labels = labels.reshape(*rows, 1)
        if ignore_index is None:
            check_classes(labels, classes)
            return labels
        kept = labels != ignore_index
        check_classes(numbers := labels * kept, classes)
        return np.subtract(numbers, ~kept, dtype=np.float32)  # type: ignore[no-any-return]

    return _send(column, (*rows, 1), logits, labels).array


def check_classes(labels: Array, classes: int) -> None:
    whole = labels.dtype.kind != "f" or (labels == np.rint(labels)).all()
    if labels.size and not (whole and labels.min() >= 0 and labels.max() < classes):
        label = labels[~np.isin(labels, range(classes))][0]
        hint = f"; to leave it out, pass ignore_index={label:g}" * (label in (-100, -1, 255))
        raise ValueError(
            f"label {label} is not one of the {classes} classes, 0 to {classes - 1}{hint}"
        )


# Probabilities


def from_rows(labels: Any, logits: Tensor, weight: Tensor | None, spread: float) -> Targets:
    """Labels that give each class a probability. They may have a gradient."""
    apply(HostCall(_check_rows, as_labels(labels)))
    values, classes = as_tensor(labels, like=logits).to(logits.device), logits.shape[-1]
    values = values * (1 - spread) + spread / classes if spread else values
    # Rounded probabilities do not quite sum to 1, so their total is not known.
    return Targets(values if weight is None else values * weight, None, logits.size / classes)


def are_distributions(rows: Array) -> Array:
    """For each row, whether it is probabilities that sum to 1, give or take their rounding."""
    sums = backend_for("cpu").sum(np.asarray(rows, np.float32), (rows.ndim - 1,))[..., 0]
    close: Array = abs(sums - 1) < 0.05
    return close if rows.min(initial=0) >= 0 else close & (rows >= 0).all(-1)


def _check_rows(labels: Array) -> None:
    if not (right := are_distributions(labels)).all():
        row = np.argmin(right)
        raise ValueError(f"row {row} of the labels is not one-hot, nor probabilities that sum to 1")


def from_binary(labels: Any, logits: Tensor, ignore_index: int | None) -> Targets:
    """A label in 0..1 for each logit. They may have a gradient."""
    given, shape = as_labels(labels), logits.shape
    check_same_shape(shape, given.shape)
    apply(HostCall(partial(_check_between, ignore_index=check_ignore_index(ignore_index)), given))
    values = as_tensor(labels, like=logits).to(logits.device)
    values = values if values.shape == shape else values.reshape(shape)
    if ignore_index is None:
        return Targets(values, 1.0, float(logits.size))
    kept = _send(lambda labels: labels.reshape(shape) != ignore_index, shape, logits, given)
    return Targets(values * kept, kept.array, _sum(logits.backend, kept.array))


def _check_between(labels: Array, ignore_index: int | None) -> None:
    labels = labels if ignore_index is None else labels * (labels != ignore_index)
    if not (labels.min() >= 0 and labels.max() <= 1):
        label = labels[~((labels >= 0) & (labels <= 1))][0]
        raise ValueError(f"label {label} is not between 0 and 1; there are two classes")


# Weights


def class_weights(values: Any, logits: Tensor, name: str) -> Tensor:
    """Beside the logits. Those on a GPU are not checked, which would make it wait."""
    if isinstance(values, Tensor) and values.requires_grad:
        raise ValueError(f"{name} gets no gradient: pass {name}.detach()")
    if isinstance(values, Tensor) and values.device != "cpu":
        return values.to(logits.device, dtype=logits.dtype if logits.dtype.kind == "f" else "f")

    def checked(weights: Array) -> Array:
        if weights.dtype.kind not in "biuf" or not 0 <= weights.min() <= weights.max() < np.inf:
            raise ValueError(f"{name} must be finite numbers, none below 0, not {values!r:.60}")
        return weights

    shape = values.shape if isinstance(values, Tensor) else np.shape(values)
    return _send(checked, shape, logits, values)
