"""Receptive fields: which pixels of the input can change a value.

Every value carries the box of pixels that it depends on, and an op's box is the smallest around
those of the values that it reads. A box is kept as (top, left, -bottom, -right), so that joining
boxes is taking a minimum, and infinity is no box at all. The channels of a pixel share one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import plots
from minidl.checks import check_pair
from minidl.explain.inputs import as_rgb, one_picture
from minidl.explain.maps import picture_shape
from minidl.explain.results import Result
from minidl.explain.trace import Step, Trace
from minidl.nn import Module
from minidl.plots.canvas import ORANGE
from minidl.plots.pictures import draw
from minidl_kernels import Array, Pair, SparseMatrix, Window
from minidl_kernels.reference.convolution import gather

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure


@dataclass(frozen=True, eq=False)
class Field(Result):
    """The pixels `image[top:bottom, left:right]`."""

    top: int
    left: int
    bottom: int
    right: int
    title: str = field(repr=False)
    image: Array = field(repr=False)

    @property
    def size(self) -> Pair:
        return self.bottom - self.top, self.right - self.left

    @property
    def mask(self) -> Array:
        inside = np.zeros(self.image.shape[:2], bool)
        inside[self.top : self.bottom, self.left : self.right] = True
        return inside

    def figure(self) -> "Figure":
        from matplotlib.patches import Rectangle

        figure, (height, width) = plots.figure(4.6, 4, self.title), self.size
        axes = figure.add_subplot(xlabel=f"receptive field: {height} x {width} pixels")
        draw(axes, self.image * np.where(self.mask, 1, 0.45)[..., None])
        corner = self.left - 0.5, self.top - 0.5
        axes.add_patch(Rectangle(corner, width, height, fill=False, color=ORANGE, linewidth=2))
        return figure


def receptive_field(
    model: Module, layer: str | int, position: Pair | None = None, *, x: Any = None
) -> Field:
    """Of one (row, column) of a layer, by default the middle one, in the picture `x` or a blank."""
    x = one_picture(model, np.full(picture_shape(model, None), 0.8) if x is None else x)
    trace = Trace(model, x)
    step = trace.layer(layer)
    trace.node(step)
    edges = all_boxes(trace)[step]
    edges = edges[:, 0] if step.is_map else _joined([edges]).reshape(4, 1, 1, 1)
    rows, columns = edges.shape[1:3]
    row, column = (
        (rows // 2, columns // 2) if position is None else check_pair(position, "position", 0)
    )
    if row >= rows or column >= columns:
        raise ValueError(f"layer {layer} has {rows}x{columns} positions, so no {position}")
    top, left, bottom, right = as_pixels(edges[:, row, column, 0]).tolist()
    title = f"Layer {layer}, row {row}, column {column}"
    return Field(top, left, bottom, right, title, as_rgb(model, x))


def as_pixels(edges: Array) -> Array:
    """(top, left, bottom, right), all 0 for a value that sees only padding."""
    return np.where(np.isfinite(edges), np.abs(edges), 0).astype(np.int32)


def all_boxes(trace: Trace) -> dict[Step, Array]:
    """For each step, an array of shape (4, *its shape without channels, 1)."""
    rows, columns = np.indices(trace.input.value.shape[1:3], np.float32)
    edges = {trace.input: np.stack([rows, columns, -rows - 1, -columns - 1])[:, None, ..., None]}
    for step in list(trace.steps.values())[1:]:
        boxes = _propagate(step, [edges[source] for source in step.sources])
        edges[step] = np.broadcast_to(boxes, (4, *step.value.shape[:-1], 1))
    return edges


def _propagate(step: Step, given: list[Array]) -> Array:
    """The boxes of an op's output, from those of its inputs and the traits that it declares."""
    op, first, ndim = step.op, given[0], step.value.ndim
    aligned = ndim and all(source.value.ndim == ndim for source in step.sources)
    if aligned and not (op.has_weights and any(op.needs_grad[1:])):  # or weights see the input too
        if op.lines:
            return _through(_through(first, op.lines[0], 2), op.lines[1], 3)
        if op.window and first.shape[1] == 1:
            return gather(first[:, 0], op.window, np.inf).min(3)[:, None]  # type: ignore[no-any-return]
        if op.back_window:
            lines = [_painted(op.back_window, step.value.shape[1 + i], i) for i in (0, 1)]
            return _through(_through(first, lines[0], 2), lines[1], 3)
        if op.elementwise or op.reads_along is not None:
            axes = tuple(axis % ndim + 1 for axis in op.reads_along or ())
            return reduce(np.minimum, [box.min(axes, keepdims=True) for box in given])  # type: ignore[no-any-return]
    if op.rearranges and ndim:
        moved = map(step.rearrange, first)
        return np.stack([edge.min(-1, keepdims=True, initial=np.inf) for edge in moved])
    return _joined(given).reshape(4, *[1] * max(ndim, 1))  # an unknown op may read anything


def _painted(window: Window, length: int, axis: int) -> SparseMatrix:
    """For each of `length` lines, the positions of the window that cover it."""
    position, tap = np.indices((window.positions(length, axis), window.size[axis]))
    line = position * window.stride[axis] + tap * window.dilation[axis] - window.before[axis]
    return SparseMatrix((length, len(position)), line, position, (line >= 0) & (line < length))


def _through(boxes: Array, matrix: SparseMatrix, axis: int) -> Array:
    """Along an axis, each new line joins the boxes of the lines that the matrix gives it."""
    old = np.moveaxis(boxes, axis, 0)
    new = np.full((matrix.shape[0], *old.shape[1:]), np.inf, boxes.dtype)
    np.minimum.at(new, matrix.rows, old[matrix.columns])
    return np.moveaxis(new, 0, axis)


def _joined(boxes: Sequence[Array]) -> Array:
    return np.min([box.reshape(4, -1).min(1) for box in boxes], axis=0)  # type: ignore[no-any-return]
