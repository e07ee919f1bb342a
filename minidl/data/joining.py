"""Lay datasets end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.data.dataset import ArrayDataset, Data, Dataset, Selection, Zipped, as_dataset
from minidl.data.names import check_spelling
from minidl.data.pixels import Array


def concatenate(*datasets: Data | Sequence[Data]) -> Dataset:
    """Join datasets, given one by one or in a list. Named classes are matched by name."""
    given: Any = datasets[0] if len(datasets) == 1 else datasets
    parts = [as_dataset(part) for part in ([given] if isinstance(given, Dataset) else given)]
    if not parts:
        raise ValueError("there are no datasets to concatenate")
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ValueError(
            f"cannot concatenate samples of different shapes: {sorted(shapes, key=str)}"
        )
    if len({(part.classes is None, part.labels.ndim) for part in parts}) > 1:
        raise ValueError("cannot concatenate different kinds of label (names, numbers, rows)")
    classes = parts[0].classes
    if any(part.classes != classes for part in parts):
        classes = sorted({name for part in parts for name in part.classes or ()})
        check_spelling(classes)
    labels = np.concatenate([part.with_classes(classes).labels for part in parts])
    if len(parts[0].inputs) > 1:
        by_input = zip(*(part.inputs for part in parts))
        return Zipped([_join(list(each), labels, classes) for each in by_input], labels, classes)
    return _join(parts, labels, classes)


def _join(parts: list[Dataset], labels: Array, classes: list[str] | None) -> Dataset:
    if len({part.preprocessing for part in parts} - {None}) > 1:
        raise ValueError("cannot concatenate datasets that are preprocessed differently")
    joined = Selection(parts, np.arange(len(labels)), labels, classes)
    blocks = [part.x for part in parts if isinstance(part, ArrayDataset)]
    if len(blocks) < len(parts):
        return joined
    in_memory = ArrayDataset(np.concatenate(blocks), labels, classes)
    return as_dataset(in_memory, preprocessing=joined.preprocessing)
