"""The normalisation that pretrained weights expect, as a layer."""

from collections.abc import Sequence

import numpy as np

from minidl import nn
from minidl.data import Preprocessing, transforms
from minidl.errors import ShapeError
from minidl.nn.layers import Layer
from minidl.ops.windows import check_images, layout_hint
from minidl.tensor import Tensor


class Normalize(Layer):
    """(pixel - mean) / std for pixels in 0..1, undoing first any Normalize in their transform."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        checked = transforms.Normalize(mean, std)
        self.mean, self.std = checked.mean, checked.std

    def forward(self, x: Tensor) -> Tensor:
        check_images(x.shape)
        scale, shift = 1 / np.array(self.std), -np.divide(self.mean, self.std)
        if x.shape[3] not in (1, len(shift)):
            raise ShapeError(f"expected {len(shift)} channels, got {x.shape}{layout_hint(x.shape)}")
        # A dataset's batch says how it was made. Other input is taken to be made the model's way.
        made = x.preprocessing or self.preprocessing
        for step in made.transform if made else ():
            if isinstance(step, transforms.Normalize):
                scale, shift = scale * step.std, shift + scale * step.mean
        row = (x.shape[2], len(shift))  # broadcasting along a last axis of 3 is slow
        return x * np.full(row, scale) + np.full(row, shift)


def set_preprocessing(model: nn.Module, preprocessing: Preprocessing | None) -> None:
    """Say how pictures become inputs, to the model and to any pretrained part within it."""
    for module in model.modules():
        vars(module)["preprocessing"] = preprocessing
