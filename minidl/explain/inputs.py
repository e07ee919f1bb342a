"""From what a user gives to what a model takes, and back to something to look at."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.arity import check_one_input
from minidl.core.tensor import Tensor
from minidl.data import batches
from minidl.data.preprocessing import pixel_range
from minidl.nn import Module
from minidl.training.prediction import as_inputs
from minidl_kernels import Array


def in_batches(model: Module, inputs: Any, size: int | None = None) -> Iterator[Tensor]:
    """Anything that `predict` takes, or one image of any size. By default, all in one batch."""
    check_one_input(model)
    if isinstance(inputs, Tensor | np.ndarray) and inputs.ndim == 3:
        is_image = len(model.input_shape or inputs.shape) == 3
        inputs = np.asarray(inputs)[None] if is_image else inputs
    dataset = as_inputs(model, inputs)
    return (x for x, _ in batches(dataset, size or len(dataset)))


def one_picture(model: Module, inputs: Any) -> Tensor:
    x = next(in_batches(model, inputs, 2))
    if len(x) > 1:
        raise ValueError("this explains one picture at a time, but was given several")
    if x.ndim != 4:
        raise ValueError(f"expected a picture, (height, width, channels), not shape {x.shape[1:]}")
    return x


def as_rgb(model: Module, x: Tensor) -> Array:
    """The first picture of a batch as RGB in 0..1, with any normalisation undone."""
    black, white = pixel_range(x.preprocessing or model.preprocessing)
    pixels = np.nan_to_num((x.numpy()[0] - black) / (white - black))
    pixels = pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels.mean(2, keepdims=True)
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    return np.broadcast_to((pixels - low) / (high - low), (*pixels.shape[:2], 3))
