"""The graph behind a tensor, as a drawing."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl import plots
from minidl.accel.fusion import unfuse
from minidl.core.graph import Node, Op, backward, topological_order
from minidl.core.hooks import Run
from minidl.core.tensor import Tensor
from minidl.explain.results import Result
from minidl.explain.trace import op_name
from minidl.nn import Module
from minidl.plots.canvas import BLUE, GREY, INK, LITERAL, ORANGE
from minidl.runtime.storage import Deferred, materialize
from minidl_kernels import Array, Shape

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure

SMALL = 16  # values; the drawing shows no larger array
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
    values = _as_written(tensor.node)
    ones = tensor.backend.full(tensor.shape, 1, tensor.dtype)
    grads = {node: _small(grad) for node, grad in backward(tensor.node, ones, retain_graph=True)}
    boxes: list[Box] = []
    places: dict[Node, int] = {}
    for node in filter(values.__contains__, topological_order(tensor.node)):
        inputs, constants = [], node.metadata[1] if node.metadata else ()
        for source, constant in itertools.zip_longest(_own_inputs(node), constants):
            if source is not None:
                inputs.append(places[source])
            elif constant is not None:
                boxes.append(Box("constant", constant[0], _small(constant[1]), None, []))
                inputs.append(len(boxes) - 1)
        made_by = op_name(node.op) if node.op else None
        name = " = ".join(filter(None, [labels.get(node), made_by])) or "leaf"
        places[node] = len(boxes)
        boxes.append(Box(name, node.shape, values[node], grads.get(node), inputs))
    return Graph(boxes)


def keep_small_values(run: Run, op: Op, inputs: Sequence[Any]) -> Tensor:
    """For the hook: a graph holds only what gradients need, and a drawing needs a little more."""
    result = run(op, inputs)
    if node := result.node:
        constants = op.elementwise and not all(op.needs_grad)
        node.metadata = _if_small(result._value), [*map(_constant, inputs)] if constants else ()
    return result


def _constant(x: Any) -> tuple[Shape, Any]:
    return ((), x) if type(x) is float else (x.shape, _if_small(x._value))


def _if_small(value: Any) -> Any:
    return value if not isinstance(value, Deferred) and value.size <= SMALL else None


def _own_inputs(node: Node) -> Sequence[Node | None]:
    """Without the extra one that a loss has to probabilities that it went round."""
    return node.inputs[: len(node.op.needs_grad)] if node.op else ()


def _as_written(root: Node) -> dict[Node, Array | None]:
    """Undo fusion behind `root`, and give each node's value if it is small."""
    values: dict[Node, Array | None] = {}
    todo = [root]
    while todo:
        if (node := todo.pop()) not in values:
            value = unfuse(node)
            if node.is_leaf and (leaf := node.grad_owner()) is not None:
                value = leaf.array
            values[node] = _small(node.metadata[0] if value is None and node.metadata else value)
            todo += filter(None, _own_inputs(node))
    return values


def _small(value: Any) -> Array | None:
    if value is None or np.prod(np.shape(value)) > SMALL:
        return None
    value = materialize(value)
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
