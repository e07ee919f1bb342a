"""Resize: along each axis, every new pixel is a weighted sum of a few old ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import nn
from minidl.onnx import limits
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, from_data, integers
from minidl.ops import resampling
from minidl_kernels import Array

# Where new pixel i lies among the old ones, for the old length, the new one and the scale.
POSITIONS: dict[str, Callable[[Array, int, int, float], Array]] = {
    "asymmetric": lambda i, old, new, scale: i / scale,
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, old, new, scale: ((i + 0.5) / scale - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda i, old, new, scale: (i + 0.5 - new / 2) / scale + (old - 1) / 2,
    "align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


@handles("Resize")
def resize(
    step: Step,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if coordinate_transformation_mode not in POSITIONS:
        raise UnsupportedError(coordinate_transformation_mode)
    chosen = [x.axis(axis) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in chosen]
    targets = _targets(lengths, scales, integers(sizes), keep_aspect_ratio_policy)
    matrices = {}
    for axis, old, (new, scale) in zip(chosen, lengths, targets, strict=True):
        if new == old and scale == 1:
            continue
        limits.check_size([new, old], limits.FOLDED, "its matrix")
        positions = POSITIONS[coordinate_transformation_mode](np.arange(new), old, new, scale)
        if mode == "nearest":
            nearest = ROUNDINGS[nearest_mode](positions.round(9)).clip(0, old - 1)
            matrices[axis] = nearest[:, None] == np.arange(old)
        else:
            width = max(1 / scale, 1) if antialias else 1
            matrices[axis] = _weights(positions, old, mode, cubic_coeff_a, width, exclude_outside)
    return _upsampled(step, x, matrices) or _multiplied(x, matrices)


def _targets(old: list[int], scales: Any, sizes: list[int], policy: str) -> list[tuple[int, float]]:
    """The new length and the scale of each axis."""
    if not sizes:
        return [(int(np.float32(n) * s), float(s)) for n, s in zip(old, scales.array, strict=True)]
    ratios = [new / n for new, n in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [(int(n * scale + 0.5), scale) for n in old]


def _weights(positions: Array, old: int, mode: str, a: float, width: float, inside: int) -> Array:
    """A row for each new pixel. Beyond the image, its edge is repeated unless `inside` is set."""
    reach = math.ceil(width * {"linear": 1, "cubic": 2}[mode])
    taps = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    d = abs(taps - positions[:, None]) / width
    if mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:  # Keys's cubic
        near, far = ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        weights = np.where(d <= 1, near, far * (d < 2))
    if inside:
        weights *= (taps >= 0) & (taps < old)
    matrix, rows = np.zeros((len(positions), old), np.float32), np.arange(len(positions))[:, None]
    np.add.at(matrix, (rows, taps.clip(0, old - 1)), weights / weights.sum(1, keepdims=True))
    return matrix


def _upsampled(step: Step, x: Value, matrices: dict[int, Array]) -> Value | None:
    """By minidl's own op, if that has the same weights."""
    if x.is_constant or len(x.order) != 3 or matrices.keys() != {*x.order[:2]}:
        return None
    pair = [matrices[axis] for axis in x.order[:2]]
    for mode in resampling.MODES:
        if all(np.allclose(matrix, _native(mode, *matrix.shape), atol=1e-6) for matrix in pair):
            (height, old_height), (width, old_width) = (matrix.shape for matrix in pair)
            if height % old_height or width % old_width:
                y = resampling.upsample2d(x.laid_out(x.order), size=(height, width), mode=mode)
            else:
                layer = nn.Upsample2D((height // old_height, width // old_width), mode=mode)
                y = step.layer(layer)(x.laid_out(x.order))
            return from_data(y, x.order, x.ndim)
    return None


def _native(mode: str, new: int, old: int) -> Array:
    sparse, matrix = resampling.MODES[mode](old, new, old / new), np.zeros((new, old), np.float32)
    np.add.at(matrix, (sparse.rows, sparse.columns), sparse.values)
    return matrix


def _multiplied(x: Value, matrices: dict[int, Array]) -> Value:
    for axis, matrix in matrices.items():
        order = x.order_with(axis)
        data, place = x.laid_out(order), 1 + order.index(axis)
        outer, inner = data.shape[:place], data.shape[place + 1 :]
        stack = data.reshape(math.prod(outer), x.shape[axis], math.prod(inner))
        y = matrix.astype(np.float32) @ stack
        x = from_data(y.reshape(*outer, len(matrix), *inner), order, x.ndim)
    return x
