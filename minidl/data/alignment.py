"""Augmentation changes a picture and never its label. So it must not move one that has a mask."""

from collections.abc import Iterator
from typing import Any

from minidl.data.dataset import Dataset, Selection, Zipped
from minidl.data.folder import ImageDataset
from minidl.data.transforms import ColorJitter

SMALLEST_MAP = 8  # pixels a side. Labels in a smaller table are more likely something else


def check_aligned(dataset: Dataset) -> None:
    if not any(_is_map_of(part.shape, dataset.labels.shape[1:]) for part in dataset.inputs):
        return
    for mover in _augmenters(dataset):
        if getattr(mover, "moves_pixels", not isinstance(mover, ColorJitter)):
            name = getattr(mover, "__name__", type(mover).__name__)
            raise ValueError(
                f"{name} may move a picture, and would leave its mask or target where it was: "
                "add moved copies of both to the data instead. If it is your own, and keeps "
                "each pixel in place, give it the attribute moves_pixels = False"
            )


def _is_map_of(picture: tuple[int, ...], label: tuple[int, ...]) -> bool:
    """Whether a label has something for each place in the picture, perhaps on a coarser grid."""
    if len(picture) < 2 or not label:
        return False
    height, width, *channels = picture
    if len(label) == 1:  # flattened
        return label[0] in (height * width, height * width * max(channels, default=1))
    same_ratio = label[0] > 1 and label[0] * width == label[1] * height
    return same_ratio or min(label[:2]) >= SMALLEST_MAP


def _augmenters(dataset: Any) -> Iterator[Any]:
    """Its transforms; or a user's dataset itself, whose `read` may do anything."""
    if not dataset.augmented:
        return
    if isinstance(dataset, Selection | Zipped):
        for part in dataset.parts:
            yield from _augmenters(part)
    else:
        yield from dataset.augment if isinstance(dataset, ImageDataset) else [dataset]
