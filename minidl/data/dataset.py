"""Labelled samples, and the ways to pick from them and join them."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from minidl.data.names import check_spelling
from minidl.data.pixels import Array
from minidl.data.preprocessing import Preprocessing


class Dataset:
    """Float32 samples of one `shape`, each with a label. A subclass supplies `read`."""

    shape: tuple[Any, ...]  # with several inputs, a shape for each
    preprocessing: Preprocessing | None = None
    augmented = False  # whether training sees random variations of the samples

    def __init__(
        self, shape: Sequence[Any], labels: ArrayLike, classes: Sequence[str] | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.labels, self.classes = _encode(labels)
        if classes is not None:
            self.labels, self.classes = self._numbered_as(classes)

    def read(self, index: int, out: Array, rng: np.random.Generator | None = None) -> None:
        """Write one sample into `out`, augmented if given `rng`. Called from several threads."""
        raise NotImplementedError(f"{type(self).__name__} must define read(index, out, rng)")

    def _read_error(self, index: int) -> str | None:
        """Why this sample's file cannot be read, if it has one that cannot."""
        return None

    def _fingerprint(self, index: int) -> bytes | None:
        """The same for copies of one picture. None if that is not known."""
        return None

    @property
    def inputs(self) -> Sequence["Dataset"]:
        """A dataset for each of a model's inputs: as a rule, only this one."""
        return [self]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not isinstance(index, int | np.integer):
            raise TypeError("a dataset is indexed by one number; for several, use subset(indices)")
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no sample {index} in a dataset of {len(self)}")
        sample = np.empty(self.shape, np.float32)
        self.read(index % len(self), sample)
        label = self.labels[index]
        return sample, label if label.ndim else label.item()

    def __repr__(self) -> str:
        parts = [f"{len(self)} samples of shape {self.shape}", *["augmented"] * self.augmented]
        if self.classes:
            shown = [f"{name!r:.30} {self._count(n)}" for n, name in enumerate(self.classes[:6])]
            parts.append(f"{len(self.classes)} classes: {', '.join(shown)}")
            parts += ["..."] * (len(self.classes) > 6)
        elif len(self):
            parts.append(f"labels from {self.labels.min():g} to {self.labels.max():g}")
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    def _count(self, number: int) -> int:
        return int(
            np.sum(self.labels[..., number] > 0.5 if self._one_hot else self.labels == number)
        )

    def arrays(self) -> tuple[Any, Array]:
        """All samples, never augmented, and all labels, as new arrays."""
        x = np.empty((len(self), *self.shape), np.float32)
        for index in range(len(self)):
            self.read(index, x[index, ...])
        return x, self.labels.copy()

    def subset(self, indices: Iterable[int] | Array | slice) -> "Dataset":
        """The samples picked by positions, a slice or a boolean mask. The classes stay the same."""
        if not isinstance(indices, slice | np.ndarray):
            indices = np.array(list(indices) or np.empty(0, int))
        try:
            positions = np.arange(len(self))[indices]
        except IndexError as error:
            raise ValueError(f"bad subset of {len(self)} samples: {error}") from None
        if positions.ndim != 1:
            raise ValueError(f"subset takes a flat list of positions, not shape {positions.shape}")
        return self._take(positions)

    def _take(self, positions: Array) -> "Dataset":
        return Selection([self], positions, self.labels[positions], self.classes)

    def with_classes(self, names: Sequence[str] | None) -> Self:
        """The same samples, numbered by their class's position in `names` (a model's classes)."""
        if names is None or list(names) == self.classes:
            return self
        labels, classes = self._numbered_as(names)
        return self._replace(labels=labels, classes=classes)

    def _numbered_as(self, classes: Sequence[str]) -> tuple[Array, list[str]]:
        names = [str(name) for name in classes]
        number = {name: position for position, name in enumerate(names)}
        if len(number) < len(names):
            raise ValueError(f"class names must differ from each other: {_abbreviated(names)}")
        if self.classes is None:  # numbers keep their values
            if self.labels.dtype.kind == "i" and self.labels.size == len(self):
                for label in self.labels[(self.labels < 0) | (self.labels >= len(names))]:
                    raise ValueError(f"label {label} is not one of the {len(names)} classes")
            return self.labels, names
        used = self.classes if self._one_hot else [self.classes[i] for i in self._numbers_in_use()]
        if unknown := [name for name in used if name not in number]:
            raise ValueError(
                f"unknown class {_abbreviated(unknown)}: the classes are {_abbreviated(names)}"
            )
        table = np.array([number.get(name, -1) for name in self.classes], np.int64)
        if not self._one_hot:
            old = self.labels.astype(np.int64)
            known = (old >= 0) & (old < len(table))  # a mask's 255 is no class, and stays
            return _read_only(np.where(known, table.take(old, mode="clip"), old)), names
        rows = np.zeros((*self.labels.shape[:-1], len(names)), self.labels.dtype)
        rows[..., table] = self.labels
        return _read_only(rows), names

    def _numbers_in_use(self) -> Array:
        return np.flatnonzero(np.isin(range(len(self.classes or ())), self.labels))

    @property
    def _one_hot(self) -> bool:
        return self.labels.ndim in (2, 4) and self.labels.shape[-1] > 1  # rows, or masks of them

    def _replace(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


class ArrayDataset(Dataset):
    """Samples in one float32 array, which the dataset takes over: `as_dataset` copies for you."""

    def __init__(self, x: Array, y: ArrayLike, classes: Sequence[str] | None = None) -> None:
        super().__init__(x.shape[1:], y, classes)
        if x.ndim == 0 or len(x) != len(self.labels):
            raise ValueError(f"inputs of shape {x.shape} do not go with {len(self.labels)} labels")
        self.x = _read_only(np.ascontiguousarray(x, np.float32))

    def read(self, index: int, out: Array, rng: np.random.Generator | None = None) -> None:
        out[...] = self.x[index]

    def _fingerprint(self, index: int) -> bytes | None:
        sample = self.x[index]
        # A few features, a one-hot row and a blank picture are alike without being copies.
        by_chance = sample.size < 16 or np.count_nonzero(sample != sample.min()) < 2
        return None if by_chance else hashlib.sha256(sample.data).digest()

    def arrays(self) -> tuple[Array, Array]:
        return self.x.copy(), self.labels.copy()

    def _take(self, positions: Array) -> Dataset:
        return self._replace(
            x=_read_only(self.x[positions]), labels=_read_only(self.labels[positions])
        )


class Selection(Dataset):
    """Samples of other datasets, by their position in those datasets laid end to end."""

    def __init__(
        self, parts: list[Dataset], positions: Array, labels: Array, classes: list[str] | None
    ) -> None:
        super().__init__(parts[0].shape, labels, classes)
        self.parts, self.positions = parts, positions
        self.starts = np.cumsum([0] + [len(part) for part in parts])
        self.preprocessing = next((p.preprocessing for p in parts if p.preprocessing), None)
        self.augmented = any(part.augmented for part in parts)

    def read(self, index: int, out: Array, rng: np.random.Generator | None = None) -> None:
        part, index = self._find(index)
        part.read(index, out, rng if part.augmented else None)

    def _read_error(self, index: int) -> str | None:
        part, index = self._find(index)
        return part._read_error(index)

    def _fingerprint(self, index: int) -> bytes | None:
        part, index = self._find(index)
        return part._fingerprint(index)

    def _find(self, index: int) -> tuple[Dataset, int]:
        position = self.positions[index]
        which = np.searchsorted(self.starts, position, side="right") - 1
        return self.parts[which], int(position - self.starts[which])


class Zipped(Dataset):
    """Samples for a model with several inputs, each of which comes from an array or a dataset."""

    def __init__(self, x: Sequence[Any], y: ArrayLike, classes: Sequence[str] | None = None):
        self.parts = [part if isinstance(part, Dataset) else _copied(part, y) for part in x]
        super().__init__([part.shape for part in self.parts], y, classes)
        if set(counts := list(map(len, self.parts))) != {len(self)}:
            raise ValueError(f"inputs of {counts} samples do not go with {len(self)} labels")
        if any(len(part.inputs) > 1 for part in self.parts):
            raise ValueError("an input cannot itself be a dataset of several inputs")
        self.augmented = any(part.augmented for part in self.parts)
        if len({part.preprocessing for part in self.parts}) == 1:
            self.preprocessing = self.parts[0].preprocessing

    @property
    def inputs(self) -> Sequence[Dataset]:
        shared = {"preprocessing": self.preprocessing} if self.preprocessing else {}
        return [part._replace(**shared) for part in self.parts]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        x, label = tuple(part[index][0] for part in self.parts), self.labels[index]
        return x, label if label.ndim else label.item()

    def arrays(self) -> tuple[Any, Array]:
        return tuple(part.arrays()[0] for part in self.parts), self.labels.copy()

    def _fingerprint(self, index: int) -> bytes | None:
        found = [part._fingerprint(index) for part in self.parts]
        return b"".join(filter(None, found)) if all(found) else None

    def _take(self, positions: Array) -> Dataset:
        parts = [part._take(positions) for part in self.parts]
        return self._replace(parts=parts, labels=_read_only(self.labels[positions]))


Data = Dataset | tuple[Any, Any]


def as_dataset(
    data: Data,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """A dataset as it is, or one made from a copy of an `(x, y)` pair of arrays.

    `y` holds class numbers, class names, one-hot rows, masks or regression targets. For a model
    with several inputs, `x` is a tuple with an array or a dataset for each.
    """
    if not isinstance(data, Dataset):
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise TypeError(f"expected a dataset or an (x, y) pair, not {type(data).__name__}")
        data = Zipped(*data) if _has_several_inputs(*data) else _copied(*data)
    if preprocessing is not None:
        data = data._replace(preprocessing=preprocessing)
    return data.with_classes(classes)


def _copied(x: Any, y: ArrayLike) -> Dataset:
    return ArrayDataset(np.array(x, np.float32, order="C"), y)


def _has_several_inputs(x: Any, y: Any) -> bool:
    """A tuple or list with an item for each label is the samples, whatever else it could be."""
    if not (isinstance(x, tuple | list) and len(x) > 1 and np.iterable(x[0]) and np.iterable(y)):
        return False
    return isinstance(x[0], Dataset) or len(x) != len(y) == len(x[0])  # type: ignore[arg-type]


def _encode(y: ArrayLike) -> tuple[Array, list[str] | None]:
    """Labels as int64 or float32, with the class names if they were text."""
    labels = np.asarray(y)
    if labels.dtype == object:  # as pandas gives them
        if len({isinstance(label, str) for label in labels.flat}) > 1:
            raise ValueError("the labels mix text with other values; is one missing?")
        labels = np.array(labels.tolist())
    if labels.ndim == 0 or labels.dtype.kind not in "biufUST":
        raise TypeError("labels must be numbers or text, one per sample, with none missing")
    if labels.dtype.kind in "biuf":
        return _read_only(labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)), None
    if labels.size != len(labels):
        raise ValueError(f"expected one class name per sample, not shape {labels.shape}")
    text = labels.astype(str) if labels.dtype.kind == "S" else labels
    names, numbers = np.unique(text.ravel(), return_inverse=True)
    check_spelling(names.tolist())
    return _read_only(numbers.astype(np.int64)), names.tolist()


def _read_only(array: Array) -> Array:
    array.flags.writeable = False  # batches share this memory
    return array


def _abbreviated(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
