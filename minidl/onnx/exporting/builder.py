"""ONNX nodes under construction, and the layout of each value between them.

minidl's images are NHWC and ONNX's are NCHW. A value is left in whatever order of axes its node
gave, and is transposed only for a node that needs another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import Array

Order = tuple[int, ...]  # the file holds `tensor.transpose(order)`
Lengths = tuple[Any, ...]  # a shape, with None for each length that depends on the batch size

NCHW = (0, 3, 1, 2)
FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: Lengths  # as minidl has it
    dtype: np.dtype[Any]
    order: Order
    array: Array | None = None  # of a weight or another constant
    is_batch: bool = False  # whether its first length is the batch size itself
    flattened: "Value | None" = None  # the batch that it has a row for each item of

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Lengths:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def item_shape(self) -> Lengths:
        """For the nodes that need to know every length but the first."""
        if None in self.shape[1:]:
            raise ValueError("it takes the batch for an axis of an image, which ONNX cannot")
        return self.shape[1:]

    def axis(self, axis: int) -> int:
        """Where one of minidl's axes is in the file."""
        return self.order.index(axis % self.ndim)


class Node(NamedTuple):
    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


def plain(ndim: int) -> Order:
    return tuple(range(ndim))


def channels_first(ndim: int) -> Order:
    return 0, ndim - 1, *range(1, ndim - 1)


def file_order(ndim: int) -> Order:
    """Of the file's inputs and outputs."""
    return NCHW if ndim == 4 else plain(ndim)


def without(order: Order, axes: Iterable[int]) -> Order:
    """The order of what is left when these axes are dropped."""
    kept = sorted(set(order) - set(axes))
    return tuple(kept.index(axis) for axis in order if axis in kept)


def same_memory(shape: Lengths, a: Order, b: Order) -> bool:
    """Whether two orders differ only in where they have the axes of length 1."""
    return [i for i in a if shape[i] != 1] == [i for i in b if shape[i] != 1]


def fixed(array: Any, name: str = "") -> Value:
    array = np.asarray(array)
    dtype = FLOAT if array.dtype.kind == "f" else array.dtype
    return Value(name, array.shape, dtype, plain(array.ndim), array)


class Builder:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.initializers: dict[str, Array] = {}
        self.layer = ""  # what new nodes are named after
        self.expected: list[Value] = []  # the shapes and types of the current step's results
        self._names = set(reserved)
        self._arranged: dict[tuple[Any, ...], str] = {}

    def result(self, name: str, order: Order, number: int = 0) -> Value:
        like = self.expected[number]
        return replace(like, name=name, order=order)

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.node_with(1, op, *inputs, **attributes)[0]

    def node_with(self, outputs: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        names = [self._unique(self._in_layer(op)) for _ in range(outputs)]
        self.nodes.append(Node(names[0], op, inputs, names, attributes))
        return names

    def constant(self, values: Any, dtype: np.dtype[Any] = INT, name: str = "") -> str:
        array = np.asarray(values, dtype)
        known = self.initializers.get(name)  # a layer may be called twice
        if known is None or known.dtype != dtype or not np.array_equal(known, array):
            name = self._unique(name or self._in_layer("constant"))
            self.initializers[name] = array
        return name

    def reshape(self, name: str, shape: Lengths) -> str:
        return self.node("Reshape", name, self.constant([-1 if n is None else n for n in shape]))

    def get(self, x: Value, order: Order | None = None, dtype: np.dtype[Any] = FLOAT) -> str:
        """The name of `x` with its axes in that order. Missing axes are added, as to broadcast."""
        order = x.order if order is None else order
        added = len(order) - x.ndim
        if x.array is not None:
            array = x.array.reshape((1,) * added + x.shape).transpose(order)
            return self.constant(array, dtype, x.name)
        key = x.name, x.order, order, dtype
        if key not in self._arranged:
            name = x.name if x.dtype == dtype else self.node("Cast", x.name, to=dtype)
            if added:
                name = self.node("Unsqueeze", name, self.constant(range(added)))
            now = *range(added), *(axis + added for axis in x.order)
            self._arranged[key] = self._transpose(name, (1,) * added + x.shape, now, order)
        return self._arranged[key]

    def _transpose(self, name: str, shape: Lengths, now: Order, order: Order) -> str:
        if now == order:
            return name
        if same_memory(shape, now, order) and shape.count(None) < 2:
            return self.reshape(name, tuple(shape[axis] for axis in order))
        return self.node("Transpose", name, perm=[now.index(axis) for axis in order])

    def _in_layer(self, name: str) -> str:
        return f"{self.layer}/{name}" if self.layer else name

    def _unique(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._names:
            name = f"{stem}_{(count := count + 1)}"
        self._names.add(name)
        return name

    def finish(self, outputs: dict[str, Value]) -> None:
        """Name the outputs, and drop whatever they do not need."""
        renamed: dict[str, str] = {}
        for name, value in outputs.items():
            source = self.get(value, file_order(value.ndim), value.dtype)
            if source in renamed or not any(source in node.outputs for node in self.nodes):
                source = self.node("Identity", source)
            renamed[source] = name
        needed, kept = set(renamed), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                ends = ([renamed.get(n, n) for n in names] for names in (node.inputs, node.outputs))
                kept.append(node._replace(inputs=next(ends), outputs=next(ends)))
        self.nodes = kept[::-1]
        self.initializers = {k: array for k, array in self.initializers.items() if k in needed}
