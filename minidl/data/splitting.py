"""Hold some samples out, so that a score on them says something about new ones."""

import numpy as np

from minidl.data.dataset import Data, Dataset, as_dataset
from minidl.data.pixels import Array


def split(
    data: Data, fraction: float = 0.2, *, seed: int = 0, stratify: bool = True
) -> tuple[Dataset, Dataset]:
    """(training, validation), the second with `fraction` of each class and never augmented.

    Copies of one picture count once, and stay on the same side.
    """
    dataset = as_dataset(data)
    if not 0 < fraction < 1:
        raise ValueError(f"the fraction to hold out must be between 0 and 1, not {fraction}")
    originals, copy_of = np.unique(_first_copies(dataset), return_inverse=True)
    labels = dataset.labels[originals]
    stratify = stratify and labels.ndim < 3  # a mask or a target picture has no one class
    if len(labels) < 2:
        raise ValueError(f"a split needs at least 2 different samples, and there are {len(labels)}")
    if stratify and dataset.classes and len(np.unique(labels, axis=0)) == len(labels):
        raise ValueError("no class has 2 different samples, so none can be on both sides")
    groups = _strata(labels, fraction) if stratify else np.zeros(len(labels), int)
    held_out = _stratified_sample(groups, fraction, np.random.default_rng(seed))[copy_of]
    return dataset.subset(~held_out), dataset.subset(held_out)._replace(augmented=False)


def _first_copies(dataset: Dataset) -> list[int]:
    """For each sample, the position of the first that is identical to it."""
    first: dict[bytes | int, int] = {}
    return [first.setdefault(dataset._fingerprint(i) or i, i) for i in range(len(dataset))]


def _strata(labels: Array, fraction: float) -> Array:
    """A group number per sample: its class, or 0 throughout for regression targets."""
    labels = labels.reshape(len(labels), -1)
    _, groups, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    numbers = labels.dtype.kind == "i" and labels.shape[1] == 1
    one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
    few = len(counts) <= max(2, len(labels) * fraction)
    if (numbers or one_hot or few) and counts.max() > 1:
        return groups.ravel()
    return np.zeros(len(labels), int)


def _stratified_sample(groups: Array, fraction: float, rng: np.random.Generator) -> Array:
    """A mask that picks `fraction` of each group."""
    counts = np.bincount(groups)
    # Round each share down, then hand the samples left over to the largest remainders.
    quotas, remainders = np.divmod(counts * fraction, 1)
    spare = round(len(groups) * fraction) - int(quotas.sum())
    quotas[np.lexsort((rng.random(len(counts)), -remainders))[:spare]] += 1
    quotas = np.minimum(np.maximum(quotas, 1), counts - 1)  # on both sides, or else in training
    order = np.lexsort((rng.random(len(groups)), groups))
    rank = np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups[order]]
    picked = np.zeros(len(groups), bool)
    picked[order] = rank < quotas[groups[order]]
    return picked
