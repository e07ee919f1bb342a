"""How weights start."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.runtime.randomness import generator
from minidl_kernels import Array, Shape

# A name from the table below, or a function (shape, NumPy random generator) -> array
Init = str | Callable[[Shape, np.random.Generator], Any]


def _uniform(shape: Shape, limit: float) -> Array:
    values = generator.random(shape, np.float32)
    values -= 0.5
    values *= 2 * limit
    return values


def _normal(shape: Shape, deviation: float) -> Array:
    values = generator.standard_normal(shape, np.float32)
    values *= deviation
    return values


# Scaled by how many inputs feed a unit and how many it feeds, so that signals keep their size.
NAMED: dict[str, Callable[[Shape, int, int], Array]] = {
    "glorot_uniform": lambda shape, fan_in, fan_out: _uniform(
        shape, (6 / (fan_in + fan_out)) ** 0.5
    ),
    "he_uniform": lambda shape, fan_in, _: _uniform(shape, (6 / fan_in) ** 0.5),
    "he_normal": lambda shape, fan_in, _: _normal(shape, (2 / fan_in) ** 0.5),
    "normal": lambda shape, *_: _normal(shape, 1),
    "zeros": lambda shape, *_: np.zeros(shape, np.float32),
}


def check(init: Init) -> Init:
    if not callable(init) and init not in NAMED:
        raise ValueError(f"unknown init {init!r}: choose from {list(NAMED)}, or give a function")
    return init


def draw(init: Init, shape: Shape) -> Array:
    """Weights whose last two axes are (in, out)."""
    if not callable(init):
        taps = math.prod(shape[:-2])
        return NAMED[init](shape, taps * shape[-2], taps * shape[-1])
    values = np.asarray(init(shape, generator))
    if values.shape != shape:
        raise ShapeError(f"init was asked for shape {shape} and gave {values.shape}")
    return values
