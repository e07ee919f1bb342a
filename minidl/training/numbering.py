"""Number a dataset's classes as the model's outputs are numbered."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.data import Dataset
from minidl.tasks import class_count, width


def check_numbering(classes: Sequence[Any] | None, dataset: Dataset) -> None:
    """As text, "10" sorts before "2", so a model without classes could mean either numbering."""
    names = dataset.classes or []
    numbers = [str(number) for number in range(len(names))]
    if classes is None and names != numbers and set(names) == set(numbers):
        raise ValueError(
            "the classes are numbers sorted as text, and the model does not say how it numbers "
            f"them: set model.classes to list(range({len(names)})) if it learnt from integer "
            "labels, or else to its training dataset's classes"
        )


def fill_ignored(dataset: Dataset, ignore_index: int | None) -> Dataset:
    """With another of its labels in place of the ignored one, for code that looks for classes."""
    if ignore_index is None or (kept := dataset.labels != ignore_index).all():
        return dataset
    if not kept.any():
        raise ValueError(f"every label is {ignore_index}, which is ignored")
    other = dataset.labels.flat[kept.argmax()]
    return dataset._replace(labels=np.where(kept, dataset.labels, other))


def match_classes(
    dataset: Dataset, classes: Sequence[Any] | None, output: Tensor, ignore_index: int | None
) -> Dataset:
    filled = fill_ignored(dataset, ignore_index)
    matched = _match(filled, classes, output)
    if filled is dataset:
        return matched
    ignored = dataset.labels == ignore_index
    return matched._replace(labels=np.where(ignored, dataset.labels, matched.labels))


def _match(dataset: Dataset, classes: Sequence[Any] | None, output: Tensor) -> Dataset:
    count, names = class_count(output), dataset.classes
    if classes is not None and names is None:
        return _with_numerals_as_names(dataset, classes).with_classes(classes)
    if classes is not None or names is None or len(names) == count:
        return dataset.with_classes(classes)
    numbers = [str(number) for number in range(count)]
    if set(names) <= set(numbers):
        return dataset.with_classes(numbers)
    raise ValueError(
        f"the model has {width(output)} output(s), but the data has {len(names)} classes"
    )


def _with_numerals_as_names(dataset: Dataset, classes: Sequence[Any]) -> Dataset:
    """If the classes are called "1", "10" and "2", the label 2 may be a name or a position."""
    labels, names = dataset.labels, [str(name) for name in classes]
    if not all(name.removeprefix("-").isdecimal() for name in names):
        return dataset
    positions = {int(name): position for position, name in enumerate(names)}
    rows = labels.shape[1:] == (len(names),)
    used = np.unique(labels.argmax(1) if rows else labels).tolist()
    moved = [label for label in used if positions.get(label) != label]
    if not moved or not positions.keys() >= set(used):
        return dataset
    if set(used) <= set(range(len(names))):
        label = int(moved[0])
        raise ValueError(
            f"label {label} could mean the class '{label}', or the class at that position, "
            f"{names[label]!r}: for the first give labels as text, with y.astype(str), and for "
            "the second pass data.as_dataset((x, y), classes=model.classes)"
        )
    numbered = np.vectorize(positions.get, otypes=[np.int64])(labels)
    numbered.flags.writeable = False
    return dataset._replace(labels=numbered)
