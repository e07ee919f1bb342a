"""The range and size of a model's inputs. Pictures on another scale give confident nonsense."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from minidl import models
from minidl.data import ArrayDataset, Dataset, Preprocessing
from minidl.data.preprocessing import normalize_steps, pixel_range
from minidl.nn import Module
from minidl.nn.module import per_input, walk
from minidl.runtime.devices import backend_for
from minidl_kernels import Array, Shape

Range = tuple[float, float]

SAMPLES = 64  # that stand for a whole array
MANY_VALUES = 1 << 19  # from here on, a kernel finds their range sooner than NumPy does
# A value this many times a typical sample's largest is a fault. Features vary more than pixels.
WILD_PIXEL, WILD_FEATURE = 1e4, 1e8


class InputSpec(NamedTuple):
    """What inputs should be like. None stands for "not known"."""

    preprocessing: Preprocessing | None
    range: Any  # with several inputs, these two have an item for each
    shape: Any

    def by_input(self, dataset: Dataset) -> Iterator[tuple["InputSpec", Dataset]]:
        """The checks below take one input at a time."""
        pairs = zip(cycle(per_input(self.range)), cycle(per_input(self.shape)))
        return zip((InputSpec(self.preprocessing, *pair) for pair in pairs), dataset.inputs)


def expected_by(model: Module) -> InputSpec:
    """A model that has yet to be trained has a size that it was built for, but none it needs."""
    return InputSpec(
        model.preprocessing, model.input_range, model.input_range and model.input_shape
    )


def expected_after(dataset: Dataset) -> InputSpec:
    values = (d.x if isinstance(d, ArrayDataset) else _some_values(d) for d in dataset.inputs)
    spans = tuple(map(_range, values))
    return InputSpec(dataset.preprocessing, spans if len(spans) > 1 else spans[0], dataset.shape)


@lru_cache(maxsize=64)
def range_of(preprocessing: Preprocessing) -> Range:
    black, white = pixel_range(preprocessing)
    return float(black.min()), float(white.max())


def as_text(span: Range) -> str:
    """Pixels that reach 254 are still on the scale 0..255."""
    usual = (full for full in ((0, 1), (0, 255)) if _within(span, full) and span[1] > full[1] / 2)
    return "{:.3g}..{:.3g}".format(*next(usual, span))


def could_have_made(preprocessing: Preprocessing, dataset: Dataset) -> bool:
    return all(
        preprocessing.shape == part.shape
        and not _other_scale(range_of(preprocessing), _some_values(part), part.shape)
        for part in dataset.inputs
    )


def check_scale(model: Module, expected: InputSpec, dataset: Dataset) -> None:
    theirs, ours, known = dataset.preprocessing, expected.preprocessing, expected.range
    # A part of a model has the whole's preprocessing, but may take features and not pictures.
    prepared = range_of(ours) if ours and ours.shape[2:] == dataset.shape[2:] else None
    in_doubt = theirs or (prepared and known and prepared != known)
    if in_doubt and any(isinstance(m, models.Normalize) for _, m in walk(model)):
        known = range_of(theirs) if theirs else prepared or known  # that layer reads the batch's
    elif ours and theirs and normalize_steps(ours) != normalize_steps(theirs):
        raise ValueError(
            f"the model is trained on pictures with {normalize_steps(ours) or 'no Normalize'}, "
            f"but these have {normalize_steps(theirs) or 'none'}: give them the same transform"
        )
    if (known := known or prepared) is None:
        return
    values = _some_values(dataset)
    if theirs and (given := _range(values)) and _within(given, range_of(theirs)):
        if theirs == ours and _within(known, range_of(theirs)):
            return
        values = _grey_levels(theirs)  # however dark or pale these few are, they are on that scale
    if _other_scale(known, values, dataset.shape):
        how = "pass files, or prepare each with model.preprocessing(picture)"
        raise ValueError(
            f"the model takes values in {as_text(known)}, but these are in "
            f"{as_text(_range(values) or known)}: "
            + (how if ours and not theirs else "scale them as the training data was")
        )


def check_outliers(dataset: Dataset, span: Range | None) -> None:
    """One wild value leaves the loss finite, yet swamps BatchNorm's statistics for good."""
    if span is None or not isinstance(dataset, ArrayDataset):
        return
    some = _some_values(dataset)
    typical = np.median(abs(some).reshape(len(some), -1).max(1))
    limit = WILD_PIXEL if _is_picture(dataset.shape) and typical else WILD_FEATURE
    if max(map(abs, span)) > limit * max(typical, 1):
        place = np.unravel_index(abs(dataset.x).argmax(), dataset.x.shape)
        raise FloatingPointError(
            f"sample {place[0]} holds {dataset.x[place]:g}, where most go only to {typical:.3g}: "
            "training could become NaN or infinite, so correct it or leave it out"
        )


def check_size(expected: InputSpec, dataset: Dataset) -> None:
    """Global pooling lets a network run on any size, but it has learnt its features at one."""
    if expected.shape and len(expected.shape) == 3 and dataset.shape[:2] != expected.shape[:2]:
        trained, given = ("x".join(map(str, s[:2])) for s in (expected.shape, dataset.shape))
        raise ValueError(
            f"the model is trained on pictures of {trained}, but these are {given}: read them at "
            f"that size or, if this one is meant, set model.input_shape = {dataset.shape}"
        )


def _other_scale(known: Range, values: Array, shape: Shape) -> bool:
    """Room is left for noise, for pictures that are merely dark or pale, and for rare features."""
    ends = backend_for("cpu").extremes(values) if values.size >= MANY_VALUES else values
    if math.prod(shape) < 2 or not any(known) or (given := _range(ends)) is None:
        return False
    (low, high), usual, reach = given, max(map(abs, known)), max(map(abs, given))
    if reach > 8 * max(usual, 1) and np.mean(abs(values) > 8 * usual) > 0.01:  # 0..255 for 0..1
        return _is_picture(shape) or _within(given, (0, 255))
    if low == high:
        return False
    if not _is_picture(shape):  # features vary in every way, so only this one slip is certain
        was_8_bit = _within(known, (0, 255)) and usual > 127 and math.prod(shape) >= 16
        return bool(was_8_bit and _within(given, (0, 1)) and (values % 1).any())
    floor = known[0] - (known[1] - known[0]) / 4
    return bool(
        (usual >= 16 and reach <= min(usual / 16, 3))  # 0..1 for 0..255
        or (reach < usual / 200 and len(np.unique(values)) > 2)  # divided by 255 twice
        or (reach > 100 * usual)  # and the reverse
        or (low < floor and np.mean(values < floor) > 1 / 4)  # normalised for plain
        or (known[0] <= -0.4 and 0 <= low < 0.02 and 0.8 < high <= 1)  # and the reverse
    )


def _is_picture(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[:2]) > 1


def _some_values(dataset: Dataset) -> Array:
    """Samples from all over the dataset; for picture files, every shade that they could have."""
    if isinstance(dataset, ArrayDataset):
        return dataset.x[:: len(dataset) // SAMPLES or 1]
    if dataset.preprocessing:
        return _grey_levels(dataset.preprocessing)
    return np.asarray(dataset.subset(slice(None, None, len(dataset) // 8 or 1)).arrays()[0])


def _grey_levels(preprocessing: Preprocessing) -> Array:
    return np.linspace(*range_of(preprocessing), 256)


def _within(inner: Range, outer: Range) -> bool:
    slack = (outer[1] - outer[0]) / 100  # for rounding
    return outer[0] - slack <= inner[0] and inner[1] <= outer[1] + slack


def _range(values: Array) -> Range | None:
    low, high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
    return (low, high) if math.isfinite(high - low) else None
