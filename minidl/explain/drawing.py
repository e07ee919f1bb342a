"""The graph behind a tensor, as a drawing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl import autograd, plots
from minidl.autograd import Node
from minidl.explain.results import Result
from minidl.explain.trace import op_name
from minidl.nn import Module
from minidl.operators import Binary
from minidl.plots.canvas import BLUE, GREY, INK, LITERAL, ORANGE
from minidl.tensor import Tensor
from minidl_kernels import Array, Shape

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure

SMALL = 16  # values; the graph keeps none larger
MOST_DRAWN = 500  # boxes
CHARACTER, LINE, GAP = 0.076, 0.15, 0.36  # inches


class Box(NamedTuple):
    name: str
    shape: Shape
    value: Array | None  # None if it is large
    grad: Array | None
    inputs: list[int]  # places in the list of boxes

    def lines(self) -> list[str]:
        lines = [f"{self.name} {self.shape}" if self.shape else self.name]
        for label, array in ("value ", self.value), ("grad  ", self.grad):
            if array is not None:
                digits: Any = {"float_kind": "{:.4g}".format}
                text = np.array2string(array, 44, prefix=label, formatter=digits)
                lines += filter(None, (label + text).splitlines())
        return lines


@dataclass(frozen=True, eq=False)
class Graph(Result):
    boxes: list[Box]  # inputs come before their users, and the tensor itself last

    def figure(self) -> "Figure":
        if len(self.boxes) > MOST_DRAWN:
            raise ValueError(f"{len(self.boxes)} nodes are too many to draw: {MOST_DRAWN} at most")
        texts = [box.lines() for box in self.boxes]
        sizes = np.array(
            [(max(map(len, t)) * CHARACTER + 0.2, len(t) * LINE + 0.16) for t in texts]
        )
        centres, routes = _lay_out(self.boxes, sizes)
        corners = np.vstack([centres - sizes / 2, centres + sizes / 2, *routes])
        low, high = corners.min(0) - GAP, corners.max(0) + GAP
        figure = plots.figure(*(high - low))
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        axes.set_axis_off()
        for box, lines, (x, y) in zip(self.boxes, texts, centres):
            edge, fill = (BLUE, "#ebf4ff") if box.inputs else (ORANGE, "#fff5eb")
            frame = {"boxstyle": "round,pad=0.5", "edgecolor": edge, "facecolor": fill}
            style = {"family": "monospace", "size": 9, "color": INK, "bbox": frame, **LITERAL}
            axes.text(x, y, "\n".join(lines), ha="center", va="center", ma="left", **style)
        for route in routes:
            axes.plot(*route[:-1].T, color=GREY, linewidth=1)
            arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0}
            axes.annotate("", tuple(route[-1]), tuple(route[-2]), arrowprops=arrow, zorder=1)
        return figure


def graph(tensor: Tensor, names: Mapping[str, Tensor] | Module | None = None) -> Graph:
    """Every value that `tensor` came from, with the gradient of its sum. Call it before `backward`.

    `names` labels tensors, or a model's parameters. No `grad` changes, and the graph stays usable.
    """
    if not isinstance(tensor, Tensor) or tensor.node is None:
        raise ValueError("this has no graph: compute it from a tensor with requires_grad=True")
    given = names.named_parameters() if isinstance(names, Module) else names or {}
    labels = {named.node: name for name, named in given.items()}
    nodes, values = _unfused(tensor.node)
    ones = tensor.backend.full(tensor.shape, 1, tensor.dtype)
    walk = autograd.walk(tensor.node, ones, free=False)
    grads = {node: _small(grad) for node, grad in walk}
    boxes: list[Box] = []
    places: dict[Node, int] = {}
    for node in nodes:
        inputs = []
        for side, source in enumerate(node.inputs):
            if source is None and isinstance(node.op, Binary):
                constant = getattr(node.op, "operands", (None, None))[side]
                boxes.append(Box("constant", node.op.shapes[side], _small(constant), None, []))
                inputs.append(len(boxes) - 1)
            elif source is not None:
                inputs.append(places[source])
        made_by = op_name(node.op) if node.op else None
        name = " = ".join(filter(None, [labels.get(node), made_by])) or "leaf"
        places[node] = len(boxes)
        boxes.append(Box(name, node.shape, values[node], grads.get(node), inputs))
    return Graph(boxes)


def _unfused(root: Node) -> tuple[list[Node], dict[Node, Array | None]]:
    """The nodes as they were written, and their values. Fusion skips no node that is watched."""
    owners, values, todo = {}, {}, [root]
    while todo:
        if (node := todo.pop()) not in owners:
            held = node.owner().array if node.is_leaf and node.owner() is not None else node.value
            owners[node], values[node] = node.owner, _small(getattr(node, "link", None) or held)
            node.owner = lambda: root
            todo += filter(None, node.inputs)
    try:
        return autograd.ancestors(root), values
    finally:
        for node, owner in owners.items():
            node.owner = owner


def _small(value: Any) -> Array | None:
    if value is None or np.prod(np.shape(value)) > SMALL:
        return None
    value = autograd.computed(value)
    return np.array(value.get() if hasattr(value, "get") else value)  # from a GPU, or not


def _lay_out(boxes: list[Box], sizes: Array) -> tuple[Array, list[Array]]:
    """The centre of each box, with the result at the bottom, and the points along each arrow.

    Rows are filled upwards. An arrow that passes a row gets a narrow place of its own in it.
    """
    levels, centres = np.zeros(len(boxes), int), np.zeros((len(boxes), 2))
    for index in reversed(range(len(boxes))):
        for source in boxes[index].inputs:
            levels[source] = max(levels[source], levels[index] + 1)
    rising: list[tuple[int, list[Any]]] = []  # unfinished arrows: their source, their points so far
    routes, floor = [], 0.0
    for level in range(levels.max() + 1):
        row = np.flatnonzero(levels == level).tolist()
        ends = {box: [points for source, points in rising if source == box] for box in row}
        rising = [arrow for arrow in rising if arrow[0] not in ends]
        places: list[Any] = [(np.mean([p[-1][0] for p in ends[b]] or 0), b, []) for b in row]
        places += [(points[-1][0], -1, points) for _, points in rising]
        height, widths = sizes[row, 1].max(), [*sizes[row, 0], *[0] * len(rising)]
        left = -(sum(widths) + len(widths) * GAP / 2) / 2
        for (_, box, points), width in sorted(zip(places, widths), key=lambda pair: pair[0][0]):
            x, left = left + width / 2 + GAP / 4, left + width + GAP / 2
            if box < 0:
                points += [(x, floor), (x, floor + height)]
                continue
            centres[box], reach = (x, floor + height / 2), (0, sizes[box, 1] / 2)
            routes += [np.array([*points, centres[box] - reach][::-1]) for points in ends[box]]
            rising += [(source, [np.add(centres[box], reach)]) for source in boxes[box].inputs]
        floor += height + GAP
    return centres, routes
