"""Where a feature map lies on the picture: each cell at the centre of its receptive field.

Stretching a map over the whole picture is right only if every layer is padded evenly. So each
step gets a placement: the 3x3 matrix that takes its (row, column, 1) to the picture's.
"""

import math
from typing import Any

import numpy as np

from minidl.explain.trace import Step, Trace
from minidl_kernels import Array, Pair, Window


def placement(trace: Trace, last: Step) -> Array:
    placements = {trace.input: np.eye(3)}
    for step in trace.steps.values():
        if step.is_map and step.sources:
            # Where a gate or a bias joins a map, it is the map that has a place.
            source = max(step.sources, key=lambda s: s.is_map * math.prod(s.value.shape[1:3]))
            source = source if source.is_map else trace.input
            placements[step] = placements[source] @ _to_source(source, step)
    return placements[last] if last in placements else _stretch(trace.input, last)


def _to_source(source: Step, step: Step) -> Array:
    """From a step's positions to those of its source."""
    op = step.op
    if op.window:
        return _through(op.window)
    if op.back_window:
        return np.linalg.inv(_through(op.back_window))
    if source in step.sources and op.rearranges and not op.elementwise:
        return _moved(source, step)
    return _stretch(source, step)


def _through(window: Window) -> Array:
    middles = [(window.span(axis) - 1) / 2 - window.before[axis] for axis in (0, 1)]
    return _matrix(window.stride, middles)


def _moved(source: Step, step: Step) -> Array:
    """Slices, flips and transposes: move each cell's coordinates, and see where they land."""
    coordinates = np.indices(source.value.shape[1:3])[..., None]
    before = np.stack([step.rearrange(c)[0].mean(2).ravel() for c in coordinates], 1)
    after = np.indices(step.value.shape[1:3]).reshape(2, -1).T
    fitted = np.linalg.lstsq(np.column_stack([after, np.ones(len(after))]), before)[0].T
    matrix = np.vstack([fitted, [0, 0, 1]])
    return matrix if abs(np.linalg.det(matrix)) > 1e-6 else _stretch(source, step)


def _stretch(source: Step, step: Step) -> Array:
    scales = np.divide(source.value.shape[1:3], step.value.shape[1:3])
    return _matrix(scales, (scales - 1) / 2)


def _matrix(scales: Any, offsets: Any) -> Array:
    return np.array([[scales[0], 0, offsets[0]], [0, scales[1], offsets[1]], [0, 0, 1]], float)


def to_picture_grid(values: Array, placement: Array, size: Pair, shrink: int = 1) -> Array:
    """The map at the picture's `size`, divided by `shrink`. It fades out past its outer cells."""
    grid = [-(-length // shrink) for length in size]
    scales = np.divide(size, grid)
    pixels = np.vstack([np.indices(grid).reshape(2, -1), np.ones(math.prod(grid))])
    cells: Array = (np.linalg.inv(placement) @ _matrix(scales, (scales - 1) / 2) @ pixels)[:2]
    padded = np.pad(values, (1, 2))
    cells = np.clip(cells + 1, 0, np.add(values.shape, 1)[:, None])
    (row, column), (down, right) = cells.astype(int), cells % 1
    above, below = (
        padded[r, column] * (1 - right) + padded[r, column + 1] * right for r in (row, row + 1)
    )
    return (above * (1 - down) + below * down).reshape(grid).astype(np.float32)  # type: ignore[no-any-return]
