"""The graph of a computation, and the backward pass that applies the chain rule along it."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minidl.runtime.storage import add_arrays
from minidl_kernels import Array, Backend, Shape, SparseMatrix, Window

Gradients = Sequence[Array | None]


class Op:
    """One call of a differentiable function, on arrays. `forward` keeps what `backward` needs.

    Heavy sums go to `self.backend`, which may be NumPy, Numba or a GPU. All mean the same: read
    `backend.conv2d` as `conv2d` in minidl_kernels/reference, `backend.map(f, a)` as `f(a)`, and
    `backend.xp` as `np`.
    """

    backend: Backend  # `apply` sets these two
    needs_grad: Sequence[bool]  # for each input, whether anybody wants its gradient
    output_device: str | None = None  # if that is not the inputs'
    differentiable = True  # if not, it has no `backward`, and takes its inputs' types as they are

    # Traits: facts for code that watches ops. Skip them at first: no gradient depends on them.
    elementwise = False  # each output reads only the values at its own position
    reads_along: Shape | None = None  # or also their neighbours along these axes
    window: Window | None = None  # or the pixels under this window
    back_window: Window | None = None  # or those that have it under this window
    lines: tuple[SparseMatrix, SparseMatrix] | None = None  # or these rows and columns
    rearranges = False  # it only moves values about, so they may be of any type
    monotone = False  # raising an input never lowers an output
    has_weights = False  # the inputs after the first are weights
    buffers: Sequence[Any] = ()  # tensors that it uses beside its inputs, with no gradient
    keeps_probabilities = False  # given probabilities, its output must not pass for logits

    @property
    def name(self) -> str:
        return type(self).__name__

    def forward(self, *inputs: Any) -> Array:
        raise NotImplementedError

    def backward(self, grad: Array) -> Gradients:
        """Given the gradient of the loss with respect to the output, give that of each input."""
        raise NotImplementedError


class Node:
    """Where a value came from: an op, and the nodes of its inputs. A leaf has neither."""

    _counter = itertools.count()
    # Gives the tensor whose `grad` is to be filled in, or None. `retain_grad` sets it, as it does
    # for every leaf, to a weak reference: that tensor holds this node.
    grad_owner: Callable[[], Any] = staticmethod(lambda: None)
    error: str | None = None  # why no gradient may pass through it any more
    metadata: Any = None  # whatever a hook wants to keep with it

    def __init__(self, shape: Shape, op: Op | None = None, inputs: Sequence["Node | None"] = ()):
        self.shape, self.op, self.inputs = shape, op, inputs  # None: that input needs no gradient
        self.is_leaf, self.sequence_number = op is None, next(self._counter)


def topological_order(root: Node) -> list[Node]:
    """`root` and all that it came from, oldest first. A loop: graphs outgrow Python's stack."""
    found, todo = {root}, [root]
    while todo:
        node = todo.pop()
        if node.error:
            raise RuntimeError(node.error)
        for source in node.inputs:
            if source is not None and source not in found:
                found.add(source)
                todo.append(source)
    return sorted(found, key=lambda node: node.sequence_number)


def backward(root: Node, grad: Array, retain_graph: bool = False) -> Iterator[tuple[Node, Array]]:
    """Give each node with its gradient, from `root`, whose gradient is `grad`, to the leaves.

    A value is older than all its uses. So if the newest node goes first, every use has added to a
    node's gradient by the time that node's turn comes.
    """
    nodes, grads = topological_order(root), {root: grad}
    while nodes:
        node = nodes.pop()
        if node in grads:
            yield node, grads[node]
            _chain_rule(node, grads.pop(node), grads)
        if node.op and not retain_graph:  # let go of the arrays that its op kept
            node.op, node.inputs = None, ()
            node.error = "backward has already freed this graph: run the forward pass again"


def _chain_rule(node: Node, grad: Array, grads: dict[Node, Array]) -> None:
    """Turn a node's gradient into those of its inputs, and add them to what `grads` has so far."""
    if node.op is None:
        return
    for source, input_grad in zip(node.inputs, node.op.backward(grad)):
        if source is None or input_grad is None:
            continue
        if input_grad.shape != source.shape:
            input_grad = unbroadcast(node.op.backend, input_grad, source.shape)
        if source in grads:
            input_grad = add_arrays(node.op.backend, grads[source], input_grad)
        grads[source] = input_grad


def unbroadcast(backend: Backend, grad: Array, shape: Shape) -> Array:
    """Broadcasting copies a value, so its gradient is the sum over the copies."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != grad.shape[axis])
    return backend.sum(grad, axes).reshape(shape)


class _GradMode(threading.local):
    enabled = True


grad_mode = _GradMode()


@contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    previous, grad_mode.enabled = grad_mode.enabled, enabled
    try:
        yield
    finally:
        grad_mode.enabled = previous


def no_grad() -> Any:
    """Compute without recording a graph, in this thread. Works as a decorator too."""
    return set_grad_enabled(False)
