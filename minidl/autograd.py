"""The graph of a computation, and the backward walk that applies the chain rule along it."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from minidl_kernels import Array, Backend, Shape


class Pending:
    """An array that is computed when first read. Only `ops/fusion.py` makes these."""

    shape: Shape
    dtype: Any

    def compute(self) -> Array:
        raise NotImplementedError


Gradients = Sequence[Array | Pending | None]


def computed(value: Array | Pending) -> Array:
    return value.compute() if isinstance(value, Pending) else value


class Op(ABC):
    """One call of a differentiable function. `forward` keeps on `self` what `backward` needs."""

    backend: Backend  # the one in use at the call, which the backward pass uses too
    needs: tuple[bool, ...]  # for each input, whether anybody wants its gradient
    rearranges = False  # True if it only moves values about, whatever their type
    mixes = False  # True if probabilities in give something like probabilities out

    @abstractmethod
    def forward(self, *inputs: Any) -> Array: ...

    @abstractmethod
    def backward(self, grad: Array) -> Gradients:
        """Given the gradient of the loss with respect to the output, give that of each input."""

    @property
    def name(self) -> str:
        return type(self).__name__


def _nobody() -> None:
    return None


class Node:
    """Where a value came from: an op and the nodes of its inputs. A leaf has neither.

    Nodes point only towards the leaves and never own a tensor, so the graph has no cycles.
    """

    _clock = itertools.count()
    owner: Callable[[], Any] = staticmethod(_nobody)  # weakly, the tensor that keeps its gradient
    fault: str | None = None  # why no gradient may pass through it any more
    value: Array | None = None  # kept if it is small enough to print in a drawing of the graph

    def __init__(
        self, shape: Shape, dtype: Any, op: Op | None = None, inputs: Sequence["Node | None"] = ()
    ) -> None:
        self.shape, self.dtype, self.op, self.inputs = shape, dtype, op, inputs
        self.is_leaf = op is None
        self.time = next(self._clock)

    def prepare(self) -> None:
        """Called before a walk reads `op` and `inputs`."""

    def free(self) -> None:
        self.op, self.inputs = None, ()
        self.fault = "backward has already freed this graph: run the forward pass again"


def ancestors(root: Node) -> list[Node]:
    """`root` and all it came from, oldest first. A loop, since graphs outgrow Python's stack."""
    found, todo = {root}, [root]
    while todo:
        node = todo.pop()
        if node.fault:
            raise RuntimeError(node.fault)
        node.prepare()
        for source in node.inputs:
            if source is not None and source not in found:
                found.add(source)
                todo.append(source)
    return sorted(found, key=attrgetter("time"))


def walk(root: Node, grad: Array, *, free: bool = True) -> Iterator[tuple[Node, Array | Pending]]:
    """Give each node with its gradient, from `root` back to the leaves.

    A value is older than all its uses. So taking the newest node first, every use has added its
    share to a node's gradient by the time that node's turn comes.
    """
    nodes = ancestors(root)
    grads: dict[Node, Array | Pending] = {root: grad}
    while nodes:
        node = nodes.pop()
        if (total := grads.pop(node, None)) is None:
            continue
        yield node, total
        if node.op is None:
            continue
        for source, share in zip(node.inputs, node.op.backward(computed(total))):
            if source is None or share is None:
                continue
            if share.dtype != source.dtype:
                share = computed(share).astype(source.dtype)
            if source in grads:
                share = node.op.backend.map(add, computed(grads[source]), computed(share))
            grads[source] = share
        share = None  # or this frame would keep an array alive through the next op
        if free:
            node.free()


def add(a: Any, b: Any) -> Any:
    return a + b


Witness = Callable[[Op, Sequence[Any], Any], None]  # of (op, operands, result)


class _Mode(threading.local):
    recording = True
    witness: Witness | None = None


mode = _Mode()


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    previous, mode.recording = mode.recording, enabled
    try:
        yield
    finally:
        mode.recording = previous


@contextmanager
def witnessing(witness: Witness) -> Iterator[None]:
    previous, mode.witness = mode.witness, witness
    try:
        yield
    finally:
        mode.witness = previous


@contextmanager
def no_grad() -> Iterator[None]:
    """Compute without recording a graph, in this thread. Works as a decorator too."""
    with recording(False):
        yield
