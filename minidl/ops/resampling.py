"""Upsampling, and padding with an image's own pixels: new rows and columns mixed from the old."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from minidl.checks import check_enlarged, check_finite, check_images, check_pair
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.windows import Size
from minidl_kernels import Array, Pair, Shape, SparseMatrix, Window

Scale = float | tuple[float, float]


class Resample(Op):
    """`rows @ channel @ columns.T`, for each channel. Its gradient uses their transposes."""

    keeps_probabilities = True
    lines: tuple[SparseMatrix, SparseMatrix]

    def __init__(self, rows: SparseMatrix, columns: SparseMatrix) -> None:
        self.lines = rows, columns

    def forward(self, x: Array) -> Array:
        return self.backend.resample(x, *self.lines)

    def backward(self, grad: Array) -> Gradients:
        rows, columns = self.lines
        return [self.backend.resample(grad, rows.T, columns.T)]


class Upsample2d(Resample):
    def __init__(self, lines: Iterable[SparseMatrix], scale: Any, size: Any, mode: str) -> None:
        super().__init__(*lines)
        self.scale, self.size, self.mode = scale, size, mode


class PadWithPixels(Resample):
    name = "Pad"

    def __init__(self, x_shape: Shape, sides: list[Pair], mode: str) -> None:
        super().__init__(*(_padded(n, both, mode) for n, both in zip(x_shape[1:3], sides)))
        self.widths, self.mode = [(0, 0), *sides, (0, 0)], mode
        before, after = zip(*sides)
        self.window = Window((1, 1), before=before, after=after)  # where the image now lies


# Each takes the old and the new length of an axis, and how many old pixels make a new one.


@lru_cache(maxsize=256)
def _nearest(old: int, new: int, step: float) -> SparseMatrix:
    sources = np.arange(new, dtype=np.float32) * np.float32(step)  # rounded as PyTorch rounds
    return SparseMatrix((new, old), np.arange(new), np.minimum(sources.astype(int), old - 1), 1)


@lru_cache(maxsize=256)
def _bilinear(old: int, new: int, step: float) -> SparseMatrix:
    centres = np.clip((np.arange(new) + 0.5) * step - 0.5, 0, old - 1)
    before, weight = centres.astype(int), centres % 1
    return SparseMatrix((new, old), np.arange(new), [before, before + 1], [1 - weight, weight])


MODES = {"nearest": _nearest, "bilinear": _bilinear}


def upsample2d(
    x: Any, scale: Scale | None = None, *, size: Size | None = None, mode: str = "nearest"
) -> Tensor:
    """Resize images by a `scale`, or to a `size`. `mode` is "nearest" or "bilinear"."""
    x, interpolation = as_tensor(x), MODES[check_mode(mode)]
    check_images(x.shape)
    if (scale is None) == (size is None):
        raise ValueError("upsample2d needs a scale or a size, and not both")
    old = x.shape[1:3]
    if scale is None:
        new = [*check_pair(size, "size")]
        steps = [a / b for a, b in zip(old, new)]
    else:
        steps = [1 / factor for factor in check_scale(scale)]
        new = [int(length * factor) for length, factor in zip(old, check_scale(scale))]
    if 0 in new:
        raise ShapeError(f"a scale of {scale} leaves nothing of images of shape {x.shape}")
    check_enlarged((len(x), *new, x.shape[3]))
    return apply(Upsample2d(map(interpolation, old, new, steps), scale, size, mode), x)


def check_mode(mode: str) -> str:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}: choose from {list(MODES)}")
    return mode


def check_scale(scale: Any) -> tuple[float, float]:
    pair = scale if isinstance(scale, tuple | list) else (scale, scale)
    if len(pair) != 2 or min(check_finite(factor, "scale") for factor in pair) <= 0:
        raise ValueError(f"scale must be one number above 0, or two, not {scale!r}")
    return float(pair[0]), float(pair[1])


@lru_cache(maxsize=256)
def _padded(length: int, sides: Pair, mode: Any) -> SparseMatrix:
    sources = np.pad(np.arange(length), sides, mode)
    return SparseMatrix((len(sources), length), np.arange(len(sources)), sources, 1)


def pad_with_pixels(x: Tensor, widths: list[Pair], mode: str) -> Tensor:
    """`np.pad`, in one of its modes that only copy values."""
    if 0 in x.shape[1:] or (x.shape[:1] == (0,) and any(widths[0])):
        raise ShapeError(f"shape {x.shape} has no values to pad with")
    if x.ndim == 4 and not any([*widths[0], *widths[3]]):
        check_enlarged((len(x), *(x.shape[i] + sum(widths[i]) for i in (1, 2)), x.shape[3]))
        return apply(PadWithPixels(x.shape, widths[1:3], mode), x)
    for axis, sides in enumerate(widths):
        if any(sides):  # seen as images one pixel wide, with this axis for their height
            outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = x.reshape(math.prod(outer), length, 1, math.prod(inner))
            x = pad_with_pixels(x, [(0, 0), sides, (0, 0), (0, 0)], mode)
            x = x.reshape(*outer, length + sum(sides), *inner)
    return x
