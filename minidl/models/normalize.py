"""The normalisation that pretrained weights expect, as a layer."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from minidl import nn
from minidl.checks import check_images, layout_hint
from minidl.core.tensor import Tensor, apply
from minidl.data import Preprocessing, transforms
from minidl.data.preprocessing import normalize_steps
from minidl.errors import ShapeError
from minidl.nn.built_in import Layer, built_in
from minidl.ops.host import HostCall
from minidl_kernels import Array


@built_in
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
        done = normalize_steps(made)
        for step in done:
            scale, shift = scale * step.std, shift + scale * step.mean
        if not (done or x.preprocessing) and x.size:
            _check_pixels(x)
        row = (x.shape[2], len(shift))  # broadcasting along a last axis of 3 is slow
        return x * np.full(row, scale) + np.full(row, shift)


def _check_pixels(x: Tensor) -> None:
    """Leaves room for added noise, but not for pixels that are normalised or in 0..255."""
    # A picture that is being optimised, as in style transfer, may drift much further.
    margin = 32 if x.requires_grad or x.role == "parameter" else 0.5
    ends = Tensor.wrap(x.backend.extremes(x.array), x.device)
    what = "bare pixels (not from a dataset that has a preprocessing)"
    apply(HostCall(partial(_check_range, margin), ends, what=what))


def _check_range(margin: float, ends: Array) -> None:
    low, high = ends.tolist()
    if low < -margin or high > 1 + margin:
        raise ValueError(
            f"this model normalises its own input, so it takes pixels in 0..1, not {low:.3g} to "
            f"{high:.3g}: scale or clip them or, for arrays from a normalised dataset, first call "
            "md.models.set_preprocessing(model, dataset.preprocessing)"
        )


def set_preprocessing(model: nn.Module, preprocessing: Preprocessing | None) -> None:
    """Say how pictures become inputs, to the model and to any pretrained part within it."""
    for module in model.modules():
        vars(module)["preprocessing"] = preprocessing
