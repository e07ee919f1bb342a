"""A folder or a pixel table as a labelled dataset, with as little as possible said about it."""

import math
from pathlib import Path

import numpy as np

from minidl import data
from minidl.data.pixels import CHANNELS
from minidl.data.transforms import Normalize
from minidl_kernels import Array, Pair, Shape

MODES = {channels: mode for mode, channels in CHANNELS.items()}
MAX_NUMBERED = 1000  # each number up to the largest label costs an output


def typical_size(pictures: data.ImageDataset) -> Pair:
    """The median of a few pictures from all over the folder."""
    some = pictures.paths[:: math.ceil(len(pictures) / 7)]
    height, width = np.median([data.load_image(path).shape[:2] for path in some], axis=0)
    return int(height), int(width)


def read_table(path: Path, size: Pair | None, order: str, label: str | int | None) -> data.Dataset:
    """Values stay as written; the preprocessing brings a picture into the same range."""
    table = data.read_csv(path, label=label)
    shape, labels = _image_shape(table.shape[0], size), table.labels
    if labels.dtype.kind == "f":
        odd = labels[labels % 1 != 0][0]
        raise ValueError(f"the label {odd:g} in {path} is not a class: choose one with --label")
    if labels.min() < 0 or (table.classes is None and labels.max() >= MAX_NUMBERED):
        labels = labels.astype(str)
    x = table.x.reshape((len(table), *shape), order="F" if order == "F" else "C")
    black, white = _value_range(x)
    stretch = Normalize(-black / (white - black), 1 / (white - black))
    preprocessing = data.Preprocessing((shape[0], shape[1]), MODES[shape[2]], transform=stretch)
    return data.as_dataset(data.ArrayDataset(x, labels, table.classes), preprocessing=preprocessing)


def _image_shape(values: int, size: Pair | None) -> Shape:
    """Colour is never guessed: a 7x7 table that has lost a column would pass for 4x4x3."""
    height, width = size or (math.isqrt(values),) * 2
    for channels in MODES if size else [1]:
        if height * width * channels == values:
            return height, width, channels
    wanted = "grey square: give --size HEIGHTxWIDTH" if size is None else "image of that --size"
    raise ValueError(f"a row has {values} values beside its label, which make no {wanted}")


def _value_range(x: Array) -> tuple[float, float]:
    """The values that stand for black and for white."""
    black, white = min(float(x.min()), 0), max(float(x.max()), 1)
    if white - black > 1e6:
        raise ValueError(f"values from {black:g} to {white:g} are not pixels")
    return black, 255 if 128 <= white <= 255 else white
